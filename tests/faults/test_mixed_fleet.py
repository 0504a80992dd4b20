"""Workers of two releases under one fingerprint."""

import grpc
import pytest

from tests.support.cluster import Cluster
from tokenloom import TokenloomError

BIASED = {"max_new_tokens": 3, "logit_bias": {7: 100}}


def as_the_first_release():
    """It announces no features, and ignores logit_bias."""
    from tokenloom.runtime import features
    from tokenloom_model.serving import wire

    def read_row(message, *rest, read=wire.read_row):
        message.ClearField("logit_bias")
        return read(message, *rest)

    features.FEATURES, features.tasks_of, wire.read_row = (), lambda *kind: [], read_row


@pytest.mark.integration
def test_a_request_goes_only_to_a_worker_that_has_its_features(tiny_model):
    with Cluster(tiny_model) as cluster:
        cluster.redis()
        flags = ("--redis-url", cluster.redis_url, "--model", cluster.model, "--threads=1")
        old = cluster.start("worker", *flags, prepare=as_the_first_release)
        cluster.tokenizer()
        client = cluster.client(gateway := cluster.gateway(), retry_timeout=0)
        old.wait_for("worker ready")
        plain = client.generate([1, 2], max_new_tokens=3).token_ids
        assert plain != [7, 7, 7]
        with pytest.raises(TokenloomError, match="lack logit_bias") as caught:
            client.generate([1, 2], **BIASED)
        assert (caught.value.code, caught.value.retry_after) == (grpc.StatusCode.UNAVAILABLE, 1)

        cluster.worker()
        cluster.wait_for_workers(2, gateway)
        answers = client.generate([[1, 2]] * 100, timeout=60, **BIASED)
        assert [answer.token_ids for answer in answers] == [[7, 7, 7]] * 100
        assert client.generate([1, 2], max_new_tokens=3).token_ids == plain
