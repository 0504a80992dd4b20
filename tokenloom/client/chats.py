"""Turns a chat, its tools and its reasoning settings into a message. They have OpenAI's shapes."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from tokenloom.client.building import build, invalid, json_text
from tokenloom.v1 import generation_pb2 as pb

Chat = Sequence[Mapping[str, Any]]  # Messages, each with a "role". docs/client.md has the rest.
_MODES = {"auto": pb.TOOL_MODE_UNSPECIFIED, "none": pb.TOOL_MODE_NONE}
_MODES["required"] = pb.TOOL_MODE_REQUIRED


class ChatOptions(TypedDict, total=False):
    """For prompts that are chats. None leaves one absent."""

    template_args: Mapping[str, Any] | None
    continue_final_message: bool
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None  # "auto", "none", "required" or a tool's name.
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None


def chat_message(chat: Any, options: ChatOptions) -> pb.Chat:
    arguments, effort = options.get("template_args"), options.get("reasoning_effort")
    reasoning = {"effort": effort, "max_tokens": options.get("reasoning_budget")}
    message: pb.Chat = build(
        pb.Chat,
        messages=[_message(each) if isinstance(each, Mapping) else each for each in chat],
        template_args_json=json_text("template_args", arguments) if arguments else "",
        continue_final_message=options.get("continue_final_message"),
        tools=[_function("tools", tool, "parameters") for tool in options.get("tools") or ()],
        tool_choice=_choice(options.get("tool_choice"), options.get("parallel_tool_calls")),
        reasoning=reasoning if any(each is not None for each in reasoning.values()) else None,
    )
    return message


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    message = {name: value for name, value in given.items() if value is not None}
    if "reasoning_content" in message:
        message["reasoning"] = message.pop("reasoning_content")
    if isinstance(message.get("content"), list):
        message["content"] = "\n".join(map(_text, message["content"]))
    calls = message.get("tool_calls", ())
    return message | {"tool_calls": [_function("tool_calls", each, "arguments") for each in calls]}


def _text(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise invalid(f"a chat can hold only text, and a message's content has {repr(part)[:80]}")


def _function(option: str, given: Any, as_json: str) -> dict[str, Any]:
    """Its members, whether or not some are under "function". `as_json` may be text already."""
    if not isinstance(given, Mapping) or not isinstance(given.get("function", {}), Mapping):
        raise invalid(f"{option} must be a list of dicts, and has {repr(given)[:80]}")
    members = {**given, **given.get("function", {})}
    members.pop("function", None)
    if (kind := members.pop("type", "function")) != "function":
        raise invalid(f"{option} has the type {kind!r}; only functions are supported")
    if not isinstance(members.get(as_json), str | None):
        members[as_json] = json_text(as_json, members[as_json])
    return members


def _choice(choice: Any, parallel: bool | None) -> dict[str, Any] | None:
    if isinstance(choice, Mapping):
        name = _function("tool_choice", choice, "parameters").get("name")
    elif choice is None or choice in _MODES:
        wanted = {"mode": _MODES[choice or "auto"], "single": parallel is False}
        return wanted if any(wanted.values()) else None
    else:
        name = choice
    return {"mode": pb.TOOL_MODE_REQUIRED, "names": [name], "single": True}
