"""What the benchmark's figures rest on."""

from benchmarks.bench import prose
from benchmarks.workload import MODEL


def test_no_prompt_comes_twice_so_none_is_found_in_a_cache(integration):
    assert prose().take(32) != prose(MODEL).take(32)
