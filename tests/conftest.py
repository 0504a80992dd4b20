import atexit
import gc
import os
import signal
import sys

# The suite is the same on any machine: it sees no GPU, and Triton's kernels are interpreted.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
# Container images often forbid bytecode, and hundreds of processes would compile the same source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Torch reads this when imported. Its idle threads would spin on cores that other tests wait for.
os.environ.update(OMP_WAIT_POLICY="PASSIVE")

import pytest
import transformers
from hypothesis import HealthCheck, settings

from tests.support import gguf_files, tiny
from tests.support.forked import ForkedDeployment
from tests.support.processes import Deployment
from tests.support.speech import WHISPER_TINY

sys.dont_write_bytecode = False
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


def pytest_collectstart():
    gc.disable()  # Collecting the tests imports millions of objects, and all of them stay.


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.


@pytest.fixture
def deployment(integration):
    with ForkedDeployment() as deployment:
        yield deployment


@pytest.fixture
def cold_deployment(integration):
    """Starts new programs, for tests of how processes start and end. A worker takes seconds."""
    with Deployment() as deployment:
        yield deployment


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Its context is so long that a request for all of it runs until it is cancelled."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny.save_model(folder, max_position_embeddings=500_000)
    return folder


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory, integration):
    return gguf_files.Sample(tmp_path_factory.mktemp("gguf"))


# A service is forked in under a second, which is less than it would use by idling through the run.
@pytest.fixture(scope="module")
def tiny_service(tiny_model, integration):
    """The address of `serve` with the tiny model, named tiny."""
    with ForkedDeployment() as deployment:
        deployment.serve(f"--model=tiny={tiny_model}", "--threads=1")
        yield deployment.address


@pytest.fixture(scope="module")
def whisper_service(tiny_model, integration):
    """The address of a gateway with whisper-tiny, named whisper, and the tiny model's tokenizer."""
    with ForkedDeployment() as deployment:
        deployment.redis()
        deployment.worker(f"whisper={WHISPER_TINY}", "--threads=2")
        deployment.tokenizer(f"whisper={WHISPER_TINY}", f"tiny={tiny_model}")
        deployment.gateway()
        deployment.wait_for_workers(1)
        yield deployment.address
