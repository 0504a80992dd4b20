"""The fingerprints and bits that the first release gave. Never write these values again.

Streams, stored batch jobs and users' own records rely on them. They are read through the command
and the client, so that nothing here changes when what computes them does.
"""

import hashlib
import struct

import pytest

from tests.support.engines import NATIVE
from tests.support.processes import GPT2, SMOLLM2
from tokenloom import Client

PROMPT = "The lighthouse keeper climbed the stairs, counted 365 of them, and wrote in his log that"
DECODINGS = {
    "greedy": {},
    "sampled": {"temperature": 0.9, "top_k": 200, "top_p": 0.95, "seed": 7},
}
# For each precision and model: the fingerprint, and each decoding's tokens and hash of bits.
RELEASED = {
    "float32": {
        GPT2: {
            "fingerprint": "0971258233e0b5e123f60ce7a585f326",
            "greedy": ([339, 550, 1043, 257, 366, 548, 1588, 1271, 286, 262], "2a229263ac32571c"),
            "sampled": ([612, 547, 4153, 1450, 508, 7482, 284, 6654, 11, 475], "fafeccf794514d0a"),
        },
        SMOLLM2: {
            "fingerprint": "d1f20d01a45a9bc756cccc535744783b",
            "greedy": ([260, 1230, 761, 2420, 288, 216, 35, 38, 38, 30], "2e8b9497c5f16a86"),
            "sampled": ([260, 5353, 436, 476, 33, 37, 40, 18, 284, 965], "ff4d6469462591c5"),
        },
    },
    "bfloat16": {
        GPT2: {
            "fingerprint": "f79712c800052eba37f651620a7cefd6",
            "greedy": ([339, 550, 1043, 257, 366, 548, 1588, 1271, 286, 262], "073b4660b6cd86df"),
            "sampled": (
                [612, 547, 4153, 1450, 508, 7482, 284, 13694, 262, 8946],
                "9f93282b55c4b3b1",
            ),
        },
        SMOLLM2: {
            "fingerprint": "1ee4b3b0ad3ae67745f9123ce923f29e",
            "greedy": ([260, 1230, 761, 2420, 288, 216, 35, 38, 38, 30], "2e8b9497c5f16a86"),
            "sampled": ([260, 5353, 436, 476, 33, 37, 40, 18, 284, 965], "ff4d6469462591c5"),
        },
    },
    "bfloat16, by the processor's own instructions": {
        GPT2: {
            "fingerprint": "356da8f89f9f95f7e81fb82b3891df86",
            "greedy": ([339, 550, 1043, 257, 366, 548, 1588, 1271, 286, 262], "a543398f91e13ba4"),
            "sampled": (
                [612, 547, 4153, 1450, 508, 7482, 284, 13694, 262, 8946],
                "ea7943a8c895298b",
            ),
        },
        SMOLLM2: {
            "fingerprint": "1bdad6afc8fc9d3c535fb3da2155416b",
            "greedy": ([260, 1230, 761, 2420, 288, 216, 35, 38, 38, 30], "6caa24e4ff55a89c"),
            "sampled": ([260, 5353, 436, 476, 33, 37, 40, 18, 284, 965], "a111bf8b45582e73"),
        },
    },
    "int8": {
        GPT2: {
            "fingerprint": "e3d0230f5c8f80b62cf0e74e93b53e31",
            "greedy": ([339, 550, 1043, 257, 366, 548, 1588, 1271, 286, 1402], "0e818e4a77262fd1"),
            "sampled": ([612, 547, 4153, 1450, 508, 7482, 284, 6654, 11, 475], "5dfb1b9aff1cea9c"),
        },
        SMOLLM2: {
            "fingerprint": "bd00245555479e3f2ad49b0f410aab52",
            "greedy": ([260, 1230, 761, 2420, 288, 216, 35, 38, 38, 30], "66855a91e845b4ab"),
            "sampled": ([260, 5353, 436, 476, 33, 37, 40, 18, 284, 965], "c335a72341ba53d0"),
        },
    },
}


def bits(answer):
    """The log-probabilities of the prompt, the answer and the answer's alternatives."""
    output = answer.outputs[0]
    values = [*answer.prompt_score.logprobs, *output.logprobs]
    values += [value for position in output.alternatives for value in position.values()]
    return hashlib.sha256(struct.pack(f"<{len(values)}f", *values)).hexdigest()[:16]


def behaviour(client, model):
    seen = {}
    for name, decoding in DECODINGS.items():
        request = {"model": model, "max_new_tokens": 10, "ignore_eos": True} | decoding
        answer = client.generate(PROMPT, logprobs=3, prompt_logprobs=0, **request)
        # Without log-probabilities, the head is screened.
        assert client.generate(PROMPT, **request).token_ids == answer.token_ids
        seen |= {"fingerprint": answer.fingerprint, name: (answer.token_ids, bits(answer))}
    return seen


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_gpt2_and_smollm2_keep_their_fingerprints_and_bits(deployment, precision, backend):
    flags = (f"--precision={precision}", f"--backend={backend}", "--threads=1", "--step-tokens=16")
    deployment.serve(f"--model={GPT2}", f"--model={SMOLLM2}", *flags)
    with Client(deployment.address) as client:
        seen = {model: behaviour(client, model) for model in (GPT2, SMOLLM2)}
    allowed = [RELEASED[precision]]
    if (precision, backend) == ("bfloat16", "cpu-avx512"):
        allowed.append(RELEASED["bfloat16, by the processor's own instructions"])
    assert seen in allowed
