import pytest

from tokenloom.runtime.errors import FatalError
from tokenloom_model.backends import devices


def test_without_native_kernels_auto_falls_back_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(devices, "runnable_builds", list)
    ops = devices.open_backend("auto", 1)
    assert (ops.name, ops.exact) == ("reference", False)
    assert "not exact" in caplog.text


def test_a_build_that_the_processor_cannot_run_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "runnable_builds", lambda: ["portable", "avx2"])
    assert devices.open_backend("auto", 1).name == "cpu-avx2"
    with pytest.raises(FatalError, match="cpu-avx512 cannot run here"):
        devices.open_backend("cpu-avx512", 1)
