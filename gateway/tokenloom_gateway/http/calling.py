"""What the three chat APIs share of tools and their history."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits
from tokenloom_gateway.http import fields
from tokenloom_gateway.http.fields import Body, Object, Text

# The fields of a chat, as all three name them.
NAMES = {"chat.tools": "tools", "chat.tool_choice": "tool_choice"}
MODES = {
    "auto": pb.TOOL_MODE_UNSPECIFIED,
    "none": pb.TOOL_MODE_NONE,
    "required": pb.TOOL_MODE_REQUIRED,
}
Mode = Literal["auto", "none", "required"]
AT_MOST = fields.at_most(limits.MAX_TOOLS)
Direct = Annotated[Any, fields.only(["direct"], [])]  # Of `allowed_callers`: the model itself.


class Function(Body):
    name: Text
    description: Text = ""
    parameters: Object | None = None
    strict: bool = False

    def to_proto(self, where: str) -> pb.Tool:
        schema = self.parameters
        text = "" if schema is None else fields.checked_json(where, schema, limits.MAX_SCHEMA_BYTES)
        return pb.Tool(
            name=self.name, description=self.description, parameters=text, strict=self.strict
        )


def choice(mode: str, parallel: bool, names: Sequence[str] = ()) -> pb.ToolChoice | None:
    wanted = pb.ToolChoice(mode=MODES[mode], single=not parallel, names=names)
    return wanted if wanted.ListFields() else None


def named(name: str) -> pb.ToolChoice | None:
    return choice("required", parallel=False, names=[name])


def allowed(mode: str, parallel: bool, names: Sequence[str]) -> pb.ToolChoice | None:
    """An empty list allows no tool, whereas a ToolChoice with no names allows all."""
    return choice(mode if names else "none", parallel, names)


def in_turns(messages: Iterable[pb.ChatMessage]) -> list[pb.ChatMessage]:
    """Joins a role's successive messages, as APIs do that give one turn as several items."""
    turns: list[list[pb.ChatMessage]] = []
    for message in messages:
        if not turns or turns[-1][0].role != message.role or message.role == "tool":
            turns.append([])
        turns[-1].append(message)
    return [
        pb.ChatMessage(
            role=turn[0].role,
            tool_call_id=turn[0].tool_call_id,
            content="\n".join(each.content for each in turn if each.content),
            reasoning="\n".join(each.reasoning for each in turn if each.reasoning),
            tool_calls=(call for each in turn for call in each.tool_calls),
        )
        for turn in turns
    ]
