"""A format that crashes or stalls llguidance costs only a process."""

import asyncio
import json

from tests.support import tiny
from tests.support.formats import END
from tokenloom_gateway.formats.checkers import Checkers
from tokenloom_gateway.formats.questions import Question

DEFINITION = tiny.byte_level_tokenizer().to_str()


def question(schema, cpu_seconds=5.0):
    model = "hash", tiny.VOCAB_SIZE, (END,), DEFINITION
    return Question("json_schema", json.dumps(schema), {}, *model, cpu_seconds)


async def test_a_crash_and_a_timeout_are_refusals_and_later_checks_work():
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2500)}
    deep = question({"$ref": "#/$defs/0", "$defs": links | {"2500": {}}})
    fields = {f"p{n}": {"pattern": f"^[a-z]{{1,{n}}}x{n}$"} for n in range(1, 2000)}
    slow = question({"properties": fields}, cpu_seconds=0.01)
    checkers = Checkers()
    crashed, stalled, fine = await asyncio.gather(*map(checkers.ask, (deep, slow, question({}))))
    assert "nested too deeply" in crashed.refusal
    assert "takes over 0.01 s to compile" in stalled.refusal
    assert fine.grammar
    assert not fine.refusal
