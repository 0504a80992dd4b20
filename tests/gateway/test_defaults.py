import pytest

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.worker_pb2 import SamplingDefaults
from tokenloom_gateway.decoding import with_defaults

TUNED = {"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}


@pytest.mark.parametrize(
    ("checkpoint", "given", "added"),
    [
        ({}, {}, {"temperature": 1}),
        (TUNED, {}, TUNED),
        (TUNED, {"temperature": 0, "top_k": 0}, {"repetition_penalty": 1.25}),
        (TUNED, {"num_beams": 2}, {"repetition_penalty": 1.25}),
        ({"temperature": 0}, {"seed": 1, "top_p": 1}, {"temperature": 0}),
        ({"temperature": 0}, {"top_p": 0.5}, {"temperature": 1}),
        ({"temperature": 0}, {"num_sequences": 2}, {"temperature": 1}),
    ],
)
def test_a_checkpoint_fills_in_only_what_a_request_leaves_out(checkpoint, given, added):
    filled = with_defaults(GenerateRequest(**given), SamplingDefaults(**checkpoint))
    assert filled == GenerateRequest(**given, **added)
