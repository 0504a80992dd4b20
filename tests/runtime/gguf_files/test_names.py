import pytest

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.gguf_files.names import listing, tagged

FILES = [
    *("README.md", "mmproj-F16.gguf", "imatrix.gguf", "m-f16.gguf", "m-BF16.gguf"),
    *("m.Q4_K.gguf", "m.Q4_K_M.gguf", "m-IQ4_XS.gguf", "m-Q4_0.gguf", "m-Q4_0_4_4.gguf"),
    *("m-UD-Q4_K_XL.gguf", "Q8_0/m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("Q4_K_M", "m.Q4_K_M.gguf"),
        ("q4_k", "m.Q4_K.gguf"),
        ("Q4_0", "m-Q4_0.gguf"),
        ("F16", "m-f16.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q8_0", "Q8_0/m-00001-of-00002.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
        ("Q4_XS", None),
    ],
)
def test_a_tag_finds_the_first_file_of_its_model(tag, name):
    assert tagged(FILES, tag, "owner") == name


def test_only_models_are_listed():
    assert listing(FILES) == "BF16, F16, IQ4_XS, Q4_0, Q4_0_4_4, Q4_K, Q4_K_M, Q8_0, UD-Q4_K_XL"


def test_a_tag_that_two_models_have_is_refused_with_their_names():
    files = ["1b-Q4_0.gguf", "3b-Q4_0.gguf"]
    with pytest.raises(FatalError, match="give one of these as the tag: 1b-Q4_0, 3b-Q4_0"):
        tagged(files, "Q4_0", "owner")
    assert tagged(files, "3b-Q4_0", "owner") == files[1]
