import pytest

from tests.gateway.speech.audio.files import decode, decode_live


@pytest.fixture(params=[decode, decode_live], ids=["file", "live"])
def heard(request):
    """From a file's bytes to its samples, in each of the two ways that they can come."""
    return request.param
