import numpy as np
import pytest
import torch

from tests.support.engines import NATIVE
from tests.support.speech import passage, silence
from tests.support.transcribing import features
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.models.whisper.log_mel import LogMel

CHANCE = np.random.default_rng(0)
CLIPS = {
    "empty": lambda: silence(0),
    "one sample": lambda: np.array([-32768], np.int16),
    "speech": lambda: passage(1),
    "a whisper of noise": lambda: CHANCE.integers(-1, 2, 20_000, np.int16),
    "full scale to the last sample": lambda: CHANCE.choice([-32768, 32767], 480_000).astype("<i2"),
}


@pytest.mark.parametrize("mels", [80, 128])
@pytest.mark.parametrize(
    "clip", [pytest.param(c, marks=[pytest.mark.integration] * (c == "speech")) for c in CLIPS]
)
def test_features_are_those_of_transformers_with_the_same_bits_on_every_back_end(clip, mels):
    samples = CLIPS[clip]()
    ours = LogMel(mels, open_backend("reference", 1))(samples.tobytes())
    for backend in NATIVE:
        assert torch.equal(LogMel(mels, open_backend(backend, 3))(samples.tobytes()), ours)
    torch.testing.assert_close(ours, features(samples, mels)[0].T, atol=2e-4, rtol=0)


def test_the_fourier_transform_has_no_rounding_that_an_order_could_change():
    bank = LogMel(80, open_backend("reference", 1)).bank
    signs = torch.tensor([1, -1]).repeat(100)
    for table, mirror in ((bank.cos, -signs), (bank.sin, signs)):
        assert torch.equal(table.flip(0), table * mirror)
        assert torch.equal(table, table.round())
        assert table.abs().sum(1).max() * 2**16 < 2**53
