import struct

from hypothesis import given
from hypothesis import strategies as st

from tokenloom.runtime.padding import pad_left, strip_padding


def test_rows_are_padded_on_the_left():
    assert struct.unpack("<6I", pad_left([[7], [1, 2, 3]]).matrix) == (0, 0, 7, 1, 2, 3)


@given(st.lists(st.lists(st.sampled_from([0, 1, 2**32 - 1]))))
def test_padding_is_removed_by_length_even_where_tokens_look_like_it(rows):
    assert strip_padding(pad_left(rows)) == rows
