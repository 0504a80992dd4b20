"""A transcription outlives its worker and its gateway, and no segment changes."""

import threading
from functools import partial

import pytest

from tests.support.cluster import Cluster
from tests.support.processes import free_port
from tests.support.speech import RATE, WHISPER_TINY, encode, passage
from tokenloom import Client, TokenloomError
from tokenloom.client.transcripts import join

KEY = "opens-the-gateway"


@pytest.fixture(scope="module")
def roles(tmp_path_factory, integration):
    (keys := tmp_path_factory.mktemp("access") / "keys").write_text(f"{KEY} 2\n")
    with Cluster(WHISPER_TINY) as roles:
        roles.redis()
        roles.tokenizer()
        roles.running_worker = roles.worker("--threads=2")
        roles.start_gateway = partial(roles.gateway, "--api-keys", keys, port=free_port())
        roles.running_gateway = roles.start_gateway()
        roles.address = roles.running_gateway.address
        yield roles


@pytest.fixture(scope="module")
def long_file():
    return encode(passage(10))


@pytest.fixture(scope="module")
def undisturbed(roles, long_file):
    with Client(roles.address, api_key=KEY) as client:
        return client.transcribe(long_file)


def test_a_worker_killed_in_the_middle_of_a_window_changes_nothing(roles, long_file, undisturbed):
    with Client(roles.address, api_key=KEY) as client:
        stream = client.transcribe_stream(long_file)
        next(delta for delta in stream if delta.partial)
        roles.running_worker.kill()
        roles.running_worker = roles.worker("--threads=2")
        whole = join(stream)
    assert (whole.text, whole.segments) == (undisturbed.text, undisturbed.segments)


def test_a_file_and_a_live_stream_go_on_when_their_gateway_is_killed(roles, long_file, undisturbed):
    data, killed = passage(2).tobytes(), threading.Event()

    def speaker():
        yield data[: 8 * RATE]
        killed.wait(120)
        yield data[8 * RATE :]

    def until_text(stream):
        return [next(delta for delta in stream if delta.segments)]

    with Client(roles.address, api_key=KEY) as client:
        expected = join(client.transcribe_live([data], sample_rate=RATE))
        live = client.transcribe_live(speaker(), sample_rate=RATE)
        heard = until_text(live)
        file = client.transcribe_stream(long_file)
        read = until_text(file)
        roles.running_gateway.kill()
        roles.running_gateway.wait()
        roles.running_gateway = roles.start_gateway()
        killed.set()
        for before, rest, whole in ((read, file, undisturbed), (heard, live, expected)):
            resumed = join([*before, *rest])
            assert (resumed.text, resumed.segments) == (whole.text, whole.segments)
            assert resumed.request_id != before[0].request_id


def test_speech_needs_a_key_and_counts_against_its_limit(roles, long_file):
    with Client(roles.address) as stranger, pytest.raises(TokenloomError, match="UNAUTHENTICATED"):
        stranger.transcribe(long_file)
    done = threading.Event()
    with Client(roles.address, api_key=KEY, retry_timeout=0) as client:
        live = client.transcribe_live(iter(done.wait, True), sample_rate=RATE, num_beams=2)
        next(live)
        with pytest.raises(TokenloomError, match="RESOURCE_EXHAUSTED: this API key has 2"):
            client.transcribe(long_file)
        done.set()
