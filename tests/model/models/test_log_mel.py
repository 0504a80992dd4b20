import numpy as np
import pytest
import torch

from tests.support.speech import passage, silence
from tests.support.transcribing import features
from tokenloom_model.kernels.ops import CPU
from tokenloom_model.models.log_mel import LogMel

CHANCE = np.random.default_rng(0)
CLIPS = {
    "empty": lambda: silence(0),
    "one sample": lambda: np.array([-32768], np.int16),
    "speech": lambda: passage(1),
    "a whisper of noise": lambda: CHANCE.integers(-1, 2, 20_000, np.int16),
    "full scale to the last sample": lambda: CHANCE.choice([-32768, 32767], 480_000).astype("<i2"),
}


@pytest.mark.parametrize("mels", [80, 128])
@pytest.mark.parametrize("clip", CLIPS)
def test_features_are_those_of_transformers(clip, mels):
    samples = CLIPS[clip]()
    ours = LogMel(mels, CPU)(samples.tobytes())
    torch.testing.assert_close(ours, features(samples, mels)[0].T, atol=2e-4, rtol=0)


def test_the_fourier_transform_has_no_rounding_that_an_order_could_change():
    log_mel = LogMel(80, CPU)
    for table in (log_mel._cos, log_mel._sin):
        assert torch.equal(table, table.round())
        assert table.abs().sum(1).max() * 2**16 < 2**53
