import random
import re
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from tests.support.gguf_files import rewritten
from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.gguf_files.header import read_header
from tokenloom.runtime.gguf_files.tensors import read_tensors


def check(path):
    """All that a worker reads before it loads a tensor."""
    read_tensors(path)
    read_card(path)


def assert_refused(path, words):
    with pytest.raises(FatalError, match=re.escape(words)) as refusal:
        check(path)
    assert str(path.parent) in str(refusal.value)


def written(path, content):
    path.write_bytes(content)
    return path


def test_the_header_is_what_the_package_reads(tiny_gguf):
    header, reader = read_header(tiny_gguf.whole), gguf.GGUFReader(tiny_gguf.whole)
    assert [(t.name, t.type, t.shape, t.start, t.bytes) for t in header.tensors] == [
        (t.name, t.tensor_type, t.data.shape, t.data_offset, t.n_bytes) for t in reader.tensors
    ]
    for key, read in (("tokens", header.strings), ("token_type", header.numbers)):
        assert read(f"tokenizer.ggml.{key}") == reader.fields[f"tokenizer.ggml.{key}"].contents()


def test_a_file_cut_anywhere_is_called_cut(tiny_gguf, tmp_path):
    content, start = tiny_gguf.whole.read_bytes(), read_header(tiny_gguf.whole).tensors[0].start
    for size in (*range(30), *range(30, start, 97), start, len(content) // 2, len(content) - 1):
        path = written(tmp_path / f"{size}.gguf", content[:size])
        assert_refused(path, f"is cut short or damaged: it has {size} bytes")


def test_a_file_that_ends_in_zeros_is_refused_and_one_matrix_of_zeros_is_not(tiny_gguf, tmp_path):
    content = tiny_gguf.whole.read_bytes()
    last = max(t.start for t in read_header(tiny_gguf.whole).tensors if len(t.shape) == 2)
    check(written(tmp_path / "one.gguf", content[:last].ljust(len(content), b"\0")))
    half = content[: len(content) // 2].ljust(len(content), b"\0")
    assert_refused(written(tmp_path / "half.gguf", half), "its last tensors are all zeros")


@pytest.mark.parametrize(
    ("opening", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"\n<!doctype html>", "is a web page"),
        (b"tjgg\3\0\0\0", "is not a GGUF file: it starts with b'tjgg'"),
        (b"GGUF\0\0\0\3", "is big-endian"),
        (b"GGUF\1\0\0\0", "is in version 1 of GGUF"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), f"the count of keys is {2**60}"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), f"the count of tensors is {2**60}"),
    ],
)
def test_a_file_of_another_kind_is_named_for_what_it_is(opening, words, tmp_path):
    assert_refused(written(tmp_path / "model.gguf", opening + bytes(100)), words)


def test_a_changed_byte_in_the_header_causes_no_traceback_and_no_large_allocation(
    tiny_gguf, tmp_path
):
    content, start = tiny_gguf.whole.read_bytes(), read_header(tiny_gguf.whole).tensors[0].start
    chance, refused = random.Random(0), 0
    # The vocabulary takes most of the header, and the options and tensors lie at its two ends.
    places = [*chance.sample(range(1200), 120), *chance.sample(range(start - 1800, start), 120)]
    tracemalloc.start()
    try:
        for at in places + chance.sample(range(start), 60):
            changed = bytes([content[at] ^ chance.choice([1, 16, 128, 255])])
            path = written(tmp_path / f"{at}.gguf", content[:at] + changed + content[at + 1 :])
            try:
                check(path)
            except FatalError:
                refused += 1
            path.unlink()
        assert tracemalloc.get_traced_memory()[1] < 3 * len(content) + (8 << 20)
    finally:
        tracemalloc.stop()
    assert refused > 150


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"values": {"general.architecture": "mamba"}}, "'mamba', which is not implemented"),
        ({"values": {"general.type": "adapter"}}, "only a model can be served"),
        ({"values": {"llama.expert_group_count": 8}}, "expert_group_count is 8, which is not"),
        ({"values": {"llama.expert_count": 8}}, "llama.expert_used_count is missing"),
        ({"values": {"llama.block_count": "2"}}, "block_count is '2', but must be of type int"),
        ({"values": {"llama.block_count": 3}}, "has no tensor blk.2.attn_norm.weight"),
        ({"values": {"llama.block_count": 1}}, "has 9 tensors that llama does not use"),
        ({"values": {"llama.feed_forward_length": 512}}, "but the metadata implies [512, 256]"),
        ({"values": {"llama.rope.dimension_count": 32}}, "only 64, the size of a head"),
        ({"values": {"tokenizer.ggml.pre": "new"}}, "pre is 'new', which is not implemented"),
        ({"values": {"tokenizer.ggml.model": "t5"}}, "model is 't5', which is not implemented"),
        ({"values": {"general.sampling.mirostat": 2}}, "mirostat is 2, which is not implemented"),
        ({"without": ["llama.context_length"]}, "llama.context_length is missing"),
        ({"without": ["tokenizer.ggml.tokens"]}, "so the file has no tokenizer"),
        ({"tensors": [("v.patch", np.ones(4, np.float32), None)]}, "not use, such as v.patch"),
    ],
)
def test_what_cannot_run_is_refused_by_name(changes, words, tiny_gguf, tmp_path):
    assert_refused(rewritten(tiny_gguf.whole, tmp_path / "model.gguf", **changes), words)


def test_each_fault_of_a_split_model_names_its_part(tiny_gguf, tmp_path):
    first, second, third = (tmp_path / part.name for part in tiny_gguf.parts)
    for part in tiny_gguf.parts:
        shutil.copy(part, tmp_path)
    check(first)
    assert_refused(second, "is a later part of a split model")
    assert_refused(shutil.copy(first, tmp_path / "b.gguf"), "must end with -00001-of-00003.gguf")
    written(third, third.read_bytes()[:-1])
    assert_refused(first, f"{third} is cut short")
    shutil.copy(second, third)
    assert_refused(first, f"{third} does not belong with {first.name}: its split.no is 1, not 2")
    second.unlink()
    assert_refused(first, f"{second} is missing: it is part 2 of 3")


def test_a_file_that_is_replaced_during_a_start_is_not_read(tiny_gguf, tmp_path):
    tensors = read_tensors(path := shutil.copy(tiny_gguf.whole, tmp_path / "model.gguf"))
    written(path, b"")
    with pytest.raises(FatalError, match="changed while it was being read"):
        tensors["norm.weight"].header.open()
