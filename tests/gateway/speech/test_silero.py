import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.recordings import recording
from tokenloom_gateway.speech.silero import FRAME, Detector, is_state

# Whole numbers only, so that the input is itself the same everywhere.
SAWS = """
import numpy as np
time = np.arange(200 * 512)
saws = (time * (3 + time // 4000 % 5) % 400 - 200) * (time // 2500 % 7 * 20) + time**2 % 89
samples = saws.astype(np.int16)
"""
DIGEST = "5c5b44641714c832"


@pytest.fixture(scope="module")
def samples(integration):
    samples, _ = recording(1, 20)
    return samples[: len(samples) // FRAME * FRAME]


def test_probabilities_are_those_of_the_makers_own_model(samples):
    threads = torch.get_num_threads()
    import silero_vad  # It sets torch's threads.

    waveform = torch.from_numpy(samples / 32768).float()[None]
    expected = silero_vad.load_silero_vad().audio_forward(waveform, 16_000)[0].numpy()
    torch.set_num_threads(threads)
    assert expected.min() < 0.01 < 0.99 < expected.max()
    np.testing.assert_allclose(Detector().probabilities(samples), expected, atol=2e-3)


def test_the_pieces_that_audio_comes_in_change_no_bit(samples):
    cuts = np.random.default_rng(0).choice(np.arange(1, len(samples) // FRAME), 90, replace=False)
    detector = Detector()
    pieces = [detector.probabilities(each) for each in np.split(samples, np.sort(cuts) * FRAME)]
    assert np.concatenate(pieces).tobytes() == Detector().probabilities(samples).tobytes()


def test_a_detector_goes_on_from_anothers_state(samples):
    (first := Detector()).probabilities(samples[: 100 * FRAME])
    assert is_state(first.state)
    assert not is_state(first.state[:-8] + np.float64("nan").tobytes())
    rest = Detector(first.state).probabilities(samples[100 * FRAME :])
    assert rest.tobytes() == Detector().probabilities(samples)[100:].tobytes()


@pytest.mark.integration
@pytest.mark.parametrize(
    "machine",
    [
        {"OPENBLAS_NUM_THREADS": "2"},
        {"OPENBLAS_CORETYPE": "Nehalem", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4"},
    ],
    ids=["this one", "one without AVX"],
)
def test_every_machine_gives_the_same_bits_and_loads_no_torch(machine):
    code = f"""{SAWS}
import sys
from tokenloom_gateway.speech.silero import Detector
sys.stdout.buffer.write(Detector().probabilities(samples).tobytes())
assert "torch" not in sys.modules
"""
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | machine)
    assert len(set(np.frombuffer(found))) > 100
    assert hashlib.sha256(found).hexdigest()[:16] == DIGEST
