"""Reshapes a chat with tools so that its template shows every call, result and instruction."""

from collections.abc import Iterable, Iterator

from tokenloom.runtime.chat_formats import hermes
from tokenloom.runtime.chat_formats.base import Message, ReasoningFormat
from tokenloom.runtime.chat_formats.writing import write_calls
from tokenloom_tokenizer.tool_support import ToolSupport


def fitted(
    messages: list[Message], support: ToolSupport, reasoning: ReasoningFormat | None
) -> list[Message]:
    """`reasoning` is written before each call that is written back.

    Without that, even an empty one, SmolLM3 does not take the call for its own, and makes it again.
    """
    tools = support.format or hermes.TOOLS[0]
    several = support.shows_several if support.shows_calls else tools.between is not None
    result: list[Message] = []
    for message in map(tools.adapt, _in_call_order(messages, several)):
        if "tool_calls" in message and not support.shows_calls:
            written = write_calls(tools, message.pop("tool_calls"))
            message["content"] = "\n".join(filter(None, (message["content"], written)))
            if reasoning and reasoning.closing not in message["content"]:
                thought = message.pop("reasoning_content", "")
                before = f"{reasoning.opening}\n{thought}\n{reasoning.closing}\n"
                message["content"] = before + "\n" * bool(thought) + message["content"]
        if message["role"] == "tool" and not support.marks_results:
            # Or the model takes it for the user's words, and calls again.
            message["content"] = message["content"].join(tools.around_result)
        previous = result[-1]["role"] if result else None
        message["role"], joins = _placed(message["role"], previous, support)
        if joins:
            result[-1]["content"] += f"\n{message['content']}"
        else:
            result.append(message)
    return result


def _placed(role: str, previous: str | None, support: ToolSupport) -> tuple[str, bool]:
    """The role under which a message is shown, and whether it joins the one before it."""
    if role == "system":
        if support.shows_later_system if previous else support.shows_system:
            return role, False
        if previous == role:
            return role, True
    elif role == "tool":
        if support.shows_results:
            return role, previous == role and not support.marks_results
        return "user", previous == "user"
    elif role != "user":
        return role, False
    return "user", support.alternates and previous in ("user", "tool")


def _in_call_order(messages: list[Message], several: bool) -> Iterator[Message]:
    """Most templates show no ids, so a result's place says whose it is.

    Unless a message may have `several`, parallel calls become successive ones.
    """
    groups: list[list[Message]] = []  # Each is a message and the results that follow it.
    for message in messages:
        if message["role"] != "tool" or not groups:
            groups.append([])
        groups[-1].append(message)
    for message, *results in groups:
        yield from _with_results(message, results, several)


def _with_results(message: Message, results: Iterable[Message], several: bool) -> Iterator[Message]:
    calls = message.get("tool_calls", [])
    places = {call["id"]: at for at, call in enumerate(calls)}
    ordered = sorted(results, key=lambda each: places.get(each.get("tool_call_id"), len(calls)))
    for call in [] if several else calls[:-1]:
        yield message | {"tool_calls": [call]}
        if ordered and ordered[0].get("tool_call_id", call["id"]) == call["id"]:
            yield ordered.pop(0)
        message = {"role": message["role"], "content": "", "tool_calls": calls[-1:]}
    yield message
    yield from ordered
