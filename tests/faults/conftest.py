import pytest

from tests.faults.streams import results, start_all
from tests.support import tiny
from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    tiny.save_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """Other weights behind the same tokenizer, and so another fingerprint."""
    tiny.save_model(folder := tmp_path_factory.mktemp("other"), seed=1)
    return folder


@pytest.fixture(scope="session")
def undisturbed(model, integration):
    with Cluster(model) as cluster:
        cluster.redis()
        cluster.tokenizer()
        cluster.worker()
        return results(start_all(cluster.client(cluster.gateway())))


@pytest.fixture
def bare(model, integration):
    with Cluster(model) as cluster:
        yield cluster


@pytest.fixture
def cluster(bare):
    bare.redis_server = bare.redis()
    bare.tokenizer()
    return bare
