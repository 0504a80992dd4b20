import sys
from types import SimpleNamespace

import pytest
import torch
import triton

from tokenloom.runtime.errors import FatalError
from tokenloom_model.backends.cuda import memory
from tokenloom_model.backends.cuda.ops import CudaOps
from tokenloom_model.backends.devices import open_device
from tokenloom_model.backends.errors import WrongKernelError
from tokenloom_model.settings import WorkerSettings

pytestmark = pytest.mark.triton


def opened(**settings):
    return open_device(WorkerSettings(**settings), 1)


@pytest.fixture
def gpus(monkeypatch):
    """Torch sees an H100, an A100 and a T4, on which nothing is run."""
    majors = [9, 8, 7]
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(CudaOps, "check_basics", lambda ops: None)
    for name, answer in {
        "is_available": lambda: True,
        "device_count": lambda: len(majors),
        "set_device": lambda device: None,
        "get_device_name": lambda index: "Tesla T4",
        "get_device_capability": lambda index: (majors[index], 0),
        "get_device_properties": lambda device: SimpleNamespace(
            major=majors[device.index], minor=0, multi_processor_count=100
        ),
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)


def test_auto_takes_the_cpu_when_there_is_no_gpu():
    assert opened().family == "cpu"


def test_auto_takes_the_first_gpu_unless_cpu_kernels_are_named(gpus):
    ops = opened(precision="bfloat16")
    assert (ops.name, str(ops.device), ops.dtype) == ("cuda-sm90", "cuda:0", torch.bfloat16)
    assert opened(device="cpu").family == opened(backend="cpu-portable").family == "cpu"


@pytest.mark.parametrize(
    ("precision", "reported"), [("int8", "int8"), ("int4", "int4"), ("stored", "float32")]
)
def test_a_low_bit_precision_takes_a_gpu_only_if_that_is_named(gpus, caplog, precision, reported):
    with caplog.at_level("INFO"):
        assert opened(precision=precision).family == "cpu"
    assert "only with --device cuda" in caplog.text
    ops = opened(precision=precision, device="cuda")
    assert (ops.name, ops.precision) == ("cuda-sm90", reported)


def test_architecture_triton_and_cublas_each_make_another_family(gpus, monkeypatch):
    kinds = [opened(), opened(device="cuda:1"), opened(cublas=True)]
    monkeypatch.setattr(triton, "__version__", "3.99.0")
    assert len({ops.family for ops in [*kinds, opened()]}) == 4
    assert [(ops.name, ops.exact) for ops in kinds] == [
        ("cuda-sm90", True),
        ("cuda-sm80", True),
        ("cuda-sm90-cublas", False),
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"device": "cuda:3"}, "cuda:3 cannot be used: torch sees 3 GPUs"),
        ({"device": "cuda:2"}, "Tesla T4 is older than Ampere"),
        ({"device": "cuda", "backend": "reference"}, "--backend reference runs on the CPU"),
        ({"device": "cuda", "precision": "int4", "cublas": True}, "--cublas needs float weights"),
        ({"device": "cpu", "precision": "float16"}, "--precision float16 needs a GPU"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(gpus, settings, words):
    with pytest.raises(FatalError, match=words):
        opened(**settings)


def no_compiler(ops):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda patch: patch.setitem(sys.modules, "triton", None), "Triton is not installed"),
        (lambda patch: patch.setattr(triton, "__version__", "3.2.0"), "needs Triton 3.6"),
        (lambda patch: patch.setattr(CudaOps, "check_basics", no_compiler), "C compiler"),
    ],
)
def test_an_unusable_gpu_is_an_error_if_named_and_otherwise_a_warning(
    gpus, monkeypatch, caplog, spoil, words
):
    spoil(monkeypatch)
    with pytest.raises(FatalError, match=words):
        opened(device="cuda")
    assert opened().family == "cpu"
    assert words in caplog.text


def test_a_gpu_whose_kernels_are_wrong_stops_the_worker_even_if_it_was_not_named(gpus, monkeypatch):
    def wrong(ops):
        raise WrongKernelError("the GPU's kernel for the norms is wrong")

    monkeypatch.setattr(CudaOps, "check_basics", wrong)
    with pytest.raises(FatalError, match=r"^the GPU's kernel for the norms is wrong$"):
        opened()


def test_free_memory_leaves_room_for_what_a_trial_keeps_and_what_it_passes_through(monkeypatch):
    gib, use = 1 << 30, {"now": 10, "peak": 50}
    for name, answer in {
        "empty_cache": lambda: None,
        "reset_peak_memory_stats": lambda device: use.update(peak=use["now"]),
        "memory_reserved": lambda device: use["now"] * gib,
        "max_memory_reserved": lambda device: use["peak"] * gib,
        "mem_get_info": lambda device: ((80 - use["now"]) * gib, 80 * gib),
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    free = memory.free_at_peak("cuda:0", lambda: use.update(now=12, peak=max(use["peak"], 15)))
    assert 64.5 * gib < free < 65 * gib
