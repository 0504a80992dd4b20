"""A tokenizer worker holds no state, so another can answer in its place."""

import pytest

from tests.faults.streams import results, start_all
from tokenloom import TokenloomError


@pytest.mark.parametrize("ending", ["dies", "stays frozen"])
def test_a_call_that_a_tokenizer_worker_never_answers_goes_to_another(bare, undisturbed, ending):
    bare.redis()
    first, second = bare.tokenizer(), bare.tokenizer()
    gateway = bare.gateway()
    bare.worker()
    bare.wait_for_workers(1, gateway)
    for process in (first, second):
        process.suspend()
    readers = start_all(client := bare.client(gateway))
    with pytest.raises(TokenloomError, match="DEADLINE_EXCEEDED"):
        client.tokenize("the", timeout=0.5)
    if ending == "dies":
        first.kill()
    second.resume()
    assert results(readers) == undisturbed
    assert all(client.tokenize("the") for _ in range(4))  # Whichever's turn it is.


def test_requests_wait_for_the_only_tokenizer_worker_until_the_queue_timeout(bare, undisturbed):
    bare.redis()
    tokenizer = bare.tokenizer()
    patient, hasty = bare.gateway(), bare.gateway("--queue-timeout=0.5")
    bare.worker()
    tokenizer.kill()
    readers = start_all(bare.client(patient))
    with pytest.raises(TokenloomError, match=f"UNAVAILABLE: the tokenizer .*:{tokenizer.port}"):
        bare.client(hasty).generate("the")
    bare.tokenizer(port=tokenizer.port)
    assert results(readers) == undisturbed
