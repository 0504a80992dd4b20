import pytest

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.worker_pb2 import SamplingDefaults
from tokenloom_gateway.admission.sampling import with_defaults

TUNED = {"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}
SEARCH = {"num_beams": 4, "length_penalty": 2}
LONG = {"min_new_tokens": 99, "no_repeat_ngram_size": 3}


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
        (SEARCH, {}, SEARCH),
        (SEARCH, {"temperature": 0, "num_sequences": 4}, SEARCH),
        (SEARCH, {"stop": ["."]}, {"temperature": 1}),
        (SEARCH, {"temperature": 0.5}, {}),
        (SEARCH, {"num_beams": 1}, {"temperature": 1}),
        ({"min_length": 14}, {"temperature": 0}, {"min_new_tokens": 4}),
        ({"min_length": 4}, {"temperature": 0}, {}),
        (LONG, {"temperature": 0}, LONG | {"min_new_tokens": 50}),
        (LONG, {"temperature": 0, "regex": "a"}, {}),
    ],
)
def test_a_checkpoint_fills_in_only_what_a_request_leaves_out(checkpoint, given, added):
    filled = with_defaults(GenerateRequest(**given), SamplingDefaults(**checkpoint), 10, 50)
    assert filled == GenerateRequest(**given, **added)
