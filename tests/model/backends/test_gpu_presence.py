import warnings

import pytest
import torch

from tokenloom.runtime.errors import FatalError
from tokenloom_model.backends import gpu_presence
from tokenloom_model.backends.devices import open_device
from tokenloom_model.settings import WorkerSettings

pytestmark = pytest.mark.filterwarnings("ignore")  # As the command does.
TOO_OLD = (
    "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU "
    "driver by downloading and installing a new version."
)


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Has a CUDA build of torch and no GPU. Its devices and programs are in the folder given."""
    for variable in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpu_presence, "DEVICES", tmp_path)
    monkeypatch.setattr(gpu_presence, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    add_pci_device(tmp_path, "0x8086")
    return tmp_path


def add_pci_device(host, vendor):
    (device := host / "pci" / vendor).mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text("0x030200\n")


def old_driver(patch, host):
    def is_available():
        warnings.warn(f"CUDA initialization: {TOO_OLD}", stacklevel=1)
        return False

    patch.setattr(torch.cuda, "is_available", is_available)


def old_driver_whose_warning_was_spent(patch, host):
    def init():
        raise RuntimeError(TOO_OLD)

    patch.setattr(torch.cuda, "device_count", lambda: 1)
    patch.setattr(torch.cuda, "init", init)


def cpu_torch(patch, host):
    (host / "nvidia0").touch()
    patch.setattr(torch.version, "cuda", None)


def rocm_torch(patch, host):
    patch.setattr(torch.version, "cuda", None)
    patch.setattr(torch.cuda, "is_available", lambda: True)


def hidden(patch, host):
    (host / "nvidia-smi").touch(0o755)
    patch.setenv("CUDA_VISIBLE_DEVICES", "7")


def no_driver(patch, host):
    add_pci_device(host, "0x10de")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (old_driver, "too old .found version 11040.; .* CUDA 13.0"),
        (old_driver_whose_warning_was_spent, "too old .found version 11040."),
        (cpu_torch, "is not a CUDA build"),
        (rocm_torch, "ROCm"),
        (hidden, "CUDA_VISIBLE_DEVICES is '7'"),
        (no_driver, "no driver"),
    ],
)
def test_one_line_names_why_a_gpu_goes_unused(host, monkeypatch, caplog, spoil, words):
    spoil(monkeypatch, host)
    with pytest.raises(FatalError, match=words) as refusal:
        open_device(WorkerSettings(device="cuda"), 1)
    assert open_device(WorkerSettings(device="cpu"), 1).family == "cpu"
    assert open_device(WorkerSettings(), 1).family == "cpu"
    cause = str(refusal.value).partition("cannot be used: ")[2]
    assert caplog.messages == [f"Running on the CPU, since the GPU cannot be used: {cause}"]
    assert "\n" not in cause


def test_a_host_without_a_gpu_says_nothing(host, caplog):
    assert open_device(WorkerSettings(), 1).family == "cpu"
    assert caplog.messages == []


def test_a_gpu_that_was_hidden_on_purpose_is_not_reported(host, monkeypatch, caplog):
    (host / "nvidia0").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert open_device(WorkerSettings(), 1).family == "cpu"
    assert caplog.messages == []
