import pytest
import transformers
from hypothesis import HealthCheck, settings

from tests.support import tiny
from tests.support.processes import Deployment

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


@pytest.fixture
def deployment():
    with Deployment() as deployment:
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
    with Deployment() as deployment:
        deployment.serve(f"--model=tiny={tiny_model}", "--threads=1")
        yield deployment.address
