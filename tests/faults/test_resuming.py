"""`received`, as a caller in any language would use it: cut at every token, nothing differs."""

import grpc
import pytest

from tests.support.cluster import Cluster
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub


@pytest.fixture(scope="module")
def stub(model, integration):
    with Cluster(model) as cluster:
        cluster.redis()
        cluster.tokenizer()
        cluster.worker(pace=0.001)
        with grpc.insecure_channel(cluster.gateway().address, CHANNEL_OPTIONS) as channel:
            yield GenerationServiceStub(channel)


def request(**fields):
    return pb.GenerateRequest(**{"text": "the", "max_new_tokens": 24, "logprobs": 1} | fields)


def resumed(original, answer, received):
    again = pb.GenerateRequest(fingerprint=answer.fingerprint, received=received)
    again.MergeFrom(original)
    return again


def test_a_stream_resumes_after_any_of_its_messages(stub):
    for settings in (
        {"seed": 3, "num_sequences": 3, "stop_token_ids": range(40, 50), "prompt_logprobs": 0},
        {"num_beams": 3, "num_sequences": 2, "no_repeat_ngram_size": 2},
    ):
        deltas = list(stub.GenerateStream(original := request(**settings)))
        answer = stub.Generate(original)
        got = [pb.Output(index=output.index) for output in answer.outputs]
        for delta in deltas:
            for output in delta.outputs:
                text = got[output.index].text + output.text
                got[output.index].MergeFrom(output)
                got[output.index].text = text
            received = [
                pb.Progress(index=o.index, token_ids=o.token_ids, text_bytes=len(o.text.encode()))
                for o in got
            ]
            rest = stub.Generate(resumed(original, answer, received))
            whole = [pb.Output.FromString(output.SerializeToString()) for output in got]
            for output in rest.outputs:
                whole[output.index].MergeFrom(output)
                whole[output.index].text = got[output.index].text + output.text
            assert whole == list(answer.outputs)
            assert rest.usage.generated_tokens == answer.usage.generated_tokens
            assert not rest.HasField("prompt_score")
        assert len(deltas) > 3


def ids(stub, text):
    return stub.Tokenize(pb.TokenizeRequest(texts=[text])).token_ids[0].ids[:]


@pytest.mark.parametrize(
    ("text", "dropped", "stop", "arrived"),
    [
        ("cat sat", 0, "satellite", "cat "),
        ("cat \N{SNOWMAN}", 1, "zzz", "cat "),
        ("cat", 0, "z", "c"),
    ],
    ids=["the start of a stop string", "part of a character", "text that had not arrived"],
)
def test_what_was_held_back_comes_once(stub, text, dropped, stop, arrived):
    tokens = ids(stub, text)[: -dropped or None]
    original = request(stop=[stop], max_new_tokens=len(tokens) + 3, ignore_eos=True)
    received = [pb.Progress(token_ids=tokens, text_bytes=len(arrived))]
    parts = stub.Generate(resumed(original, stub.Generate(original), received)).outputs
    every_token = pb.TokenIds(ids=[*tokens, *parts[0].token_ids])
    assert [arrived + parts[0].text] == stub.Detokenize(
        pb.DetokenizeRequest(token_ids=[every_token])
    ).texts


def test_a_stop_string_that_straddles_the_break_is_found(stub):
    free = stub.Generate(original := request(seed=5, ignore_eos=True))
    tokens = free.outputs[0].token_ids
    rows = [pb.TokenIds(ids=[token]) for token in tokens]
    pieces = stub.Detokenize(pb.DetokenizeRequest(token_ids=rows)).texts
    cut = next(
        n
        for n in range(2, 24)
        if (pieces[n - 1] + pieces[n]).isascii() and pieces[n - 1] and pieces[n]
    )
    original.stop.append(pieces[cut - 1] + pieces[cut])
    (expected,) = stub.Generate(original).outputs
    received = [pb.Progress(token_ids=tokens[:cut], text_bytes=len(expected.text.encode()))]
    (rest,) = stub.Generate(resumed(original, free, received)).outputs
    assert (rest.text, rest.token_ids, rest.finish_reason) == (
        "",
        [tokens[cut]],
        pb.FINISH_REASON_STOP,
    )


@pytest.mark.parametrize(
    ("fields", "progress", "code", "words"),
    [
        ({"fingerprint": ""}, [{}], "INVALID_ARGUMENT", "without fingerprint"),
        ({"fingerprint": "f00"}, [{}], "FAILED_PRECONDITION", "no worker .* 'f00'"),
        ({"top_k": 4}, [{}], "INVALID_ARGUMENT", "without seed"),
        ({}, [{"index": 1}], "INVALID_ARGUMENT", "index 1"),
        ({}, [{}, {}], "INVALID_ARGUMENT", "twice"),
        ({}, [{"token_ids": [999]}], "INVALID_ARGUMENT", "token id 999"),
        ({}, [{"token_ids": [70] * 25}], "INVALID_ARGUMENT", "25 tokens"),
        ({}, [{"token_ids": [70, 2, 70]}], "INVALID_ARGUMENT", "goes on past"),
        ({}, [{"token_ids": [70], "text_bytes": 9}], "INVALID_ARGUMENT", "text_bytes 9"),
        ({"num_beams": 2}, [{"token_ids": [70, 70]}], "FAILED_PRECONDITION", "does not start"),
    ],
)
def test_progress_that_no_stream_gave_is_refused(stub, fields, progress, code, words):
    fields = {"fingerprint": stub.Generate(request()).fingerprint} | fields
    with pytest.raises(grpc.RpcError, match=words) as caught:
        stub.Generate(request(received=progress, **fields))
    assert caught.value.code().name == code
