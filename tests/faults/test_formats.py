"""A constrained stream outlives its worker and its gateway."""

from tests.faults.streams import Reader, moving_again, results
from tests.support.formats import PERSON

FORMATS = {
    "sampled": {"json_schema": {"type": "array", "items": PERSON, "minItems": 20}, "seed": 7},
    "beams": {"regex": r"([a-z]{2,5} \d){200}", "num_beams": 2},
}


def test_constrained_streams_keep_their_bits_through_both_deaths(cluster):
    def start(client):
        settings = {"max_new_tokens": 80, "logprobs": 1}
        return {kind: Reader(client, "a", **settings, **each) for kind, each in FORMATS.items()}

    gateway, worker = cluster.gateway(), cluster.worker(pace=0.1)
    client = cluster.client(gateway)
    readers = {kind: reader.under_way() for kind, reader in start(client).items()}
    worker.kill()
    gateway.wait_for("was lost with 2 rows")
    cluster.worker(pace=0.01)
    moving_again(readers)
    gateway.kill()
    cluster.gateway(port=gateway.port)
    assert results(readers) == results(start(client))
