import os
import signal
from collections import Counter

import pytest
import transformers
from hypothesis import HealthCheck, settings

from tests.support import tiny
from tests.support.forked import ForkedDeployment
from tests.support.speech import WHISPER_TINY

# The suite is the same on any machine: it sees no GPU, and Triton's kernels are interpreted.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="Interpret every kernel case.")


def pytest_collection_modifyitems(config, items):
    """Triton's interpreter is slow, so a test marked `one_in(n)` gives it every nth case."""
    seen, dropped = Counter(), set()
    for item in [] if config.getoption("every_case") else items:
        if (share := item.get_closest_marker("one_in")) and item.get_closest_marker("triton"):
            if seen[item.function] % share.args[0]:
                dropped.add(item)
            seen[item.function] += 1
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def deployment():
    with ForkedDeployment() as deployment:
        yield deployment


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Its context is so long that a request for all of it runs until it is cancelled."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny.save_model(folder, max_position_embeddings=500_000)
    return folder


@pytest.fixture(scope="session")
def tiny_service(tiny_model):
    """The address of `serve` with the tiny model, named tiny."""
    with ForkedDeployment() as deployment:
        deployment.serve(f"--model=tiny={tiny_model}", "--threads=1")
        yield deployment.address


@pytest.fixture(scope="session")
def whisper_service(tiny_model):
    """The address of a gateway with whisper-tiny, named whisper, and the tiny model's tokenizer."""
    with ForkedDeployment() as deployment:
        deployment.redis()
        deployment.worker(f"whisper={WHISPER_TINY}", "--threads=2")
        deployment.tokenizer(f"whisper={WHISPER_TINY}", f"tiny={tiny_model}")
        deployment.gateway()
        deployment.wait_for_workers(1)
        yield deployment.address
