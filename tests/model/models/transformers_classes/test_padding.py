from hypothesis import given
from hypothesis import strategies as st

from tokenloom_model.models.transformers.cache import passes
from tokenloom_model.scheduling.plan import Chunk


def chunks(spans):
    return [Chunk([], start, start + size, []) for start, size in spans]


@given(st.lists(st.tuples(st.integers(0, 40_000), st.integers(1, 256)), min_size=1))
def test_passes_keep_the_order_and_bound_the_padding(spans):
    groups = list(passes(chunks(spans)))
    assert [chunk for group in groups for chunk in group] == chunks(spans)
    for group in groups:
        sizes = [chunk.end - chunk.start for chunk in group]
        assert len(group) * max(sizes) <= 1.25 * sum(sizes) + 32
        assert len(group) == 1 or len(group) * max(chunk.end for chunk in group) <= 32_768


def test_decoding_rows_share_a_pass_that_a_long_prompt_does_not_widen():
    spans = [(length, 1) for length in range(200, 8, -3)] + [(0, 100), (0, 90)]
    assert [len(group) for group in passes(chunks(spans))] == [64, 2]
