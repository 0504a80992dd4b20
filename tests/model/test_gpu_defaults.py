"""What `auto` means on a GPU. Torch is made to see one, on which nothing is run."""

import dataclasses
import json
import math
import struct
from types import SimpleNamespace

import click
import pytest
import torch

from tests.support import tiny
from tests.support.exporting import export, start
from tokenloom.cli import worker_flags
from tokenloom.cli.children import as_flags
from tokenloom.runtime.errors import FatalError
from tokenloom_model import startup
from tokenloom_model.backends.cuda.ops import CudaOps  # While kernels are still interpreted.
from tokenloom_model.loading import default_sizes, open_device_for, open_weights
from tokenloom_model.precision import with_precision_of
from tokenloom_model.settings import CPU_SIZES, GPU_SIZES, WorkerSettings

pytestmark = pytest.mark.triton
GIB = 1 << 30


@pytest.fixture
def gpu(monkeypatch):
    """Of 24 GB."""
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(CudaOps, "check_basics", lambda ops: None)
    properties = SimpleNamespace(major=8, minor=9, multi_processor_count=100)
    for name, answer in {
        "is_available": True,
        "device_count": 1,
        "set_device": None,
        "empty_cache": None,
        "get_device_capability": (8, 9),
        "get_device_properties": properties,
        "mem_get_info": (23 * GIB, 24 * GIB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def save_hollow(folder, shape, stored="BF16", **config):
    """Weights of any size, in a sparse file."""
    size = math.prod(shape) * (4 if stored == "F32" else 2)
    tensor = {"dtype": stored, "shape": shape, "data_offsets": [0, size]}
    header = json.dumps({"weight": tensor}).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    tiny.byte_level_tokenizer().save(str(folder / "tokenizer.json"))


def opened(folder, **settings):
    return open_device_for(folder, with_precision_of(folder, WorkerSettings(**settings)), 1)


def parsed(*flags):
    command = click.command()(worker_flags.flags(lambda **values: values))
    return worker_flags.settings_from(command.main(list(flags), standalone_mode=False))


def test_a_7b_bfloat16_checkpoint_fits_a_gpu_of_24_gb(gpu, tmp_path):
    save_hollow(tmp_path, [7000, 10**6], torch_dtype="bfloat16")
    assert open_weights(tmp_path, opened(tmp_path), print).values == 7 * 10**9
    with pytest.raises(FatalError, match="the weights take 26702 MiB in float32"):
        open_weights(tmp_path, opened(tmp_path, precision="float32"), print)


def test_so_does_one_of_another_architecture_before_its_weights_are_fetched(gpu, tmp_path):
    save_hollow(tmp_path, [1], model_type="gpt_neox", dtype="bfloat16", num_hidden_layers=14)
    (tmp_path / "model.safetensors").unlink()
    startup.check(tmp_path, parsed())
    with pytest.raises(FatalError, match="the weights take"):
        startup.check(tmp_path, parsed("--precision=float32"))


@pytest.mark.parametrize(
    ("stored", "config", "precision"),
    [
        ("F16", {"dtype": "float16"}, "float16"),
        ("F32", {"torch_dtype": "bfloat16"}, "bfloat16"),
        ("F32", {"text_config": {"dtype": "bfloat16"}}, "bfloat16"),
        ("BF16", {}, "bfloat16"),
        ("F16", {"dtype": "float32"}, "float16"),
        ("F32", {"dtype": "float32"}, "float32"),
    ],
)
def test_auto_is_the_16_bit_type_on_a_gpu_and_float32_on_the_cpu(
    gpu, tmp_path, stored, config, precision
):
    save_hollow(tmp_path, [4], stored, **config)
    assert (type(ops := opened(tmp_path)), ops.precision) == (CudaOps, precision)
    assert opened(tmp_path, device="cpu").precision == "float32"


def test_an_export_keeps_its_own_precision_on_a_gpu(gpu, tmp_path):
    tiny.save_model(tmp_path / "source").bfloat16().save_pretrained(tmp_path / "source")
    assert opened(export(tmp_path / "source", tmp_path / "export")).precision == "float32"


def test_sizes_are_the_devices_unless_they_are_given(gpu, tmp_path):
    def sizes(*flags):
        settings = parsed(*flags)
        return settings.sizes(default_sizes(tmp_path, open_device_for(tmp_path, settings, 1)))

    save_hollow(tmp_path, [4])
    assert sizes() == (2048, 256, 0.9)
    assert sizes("--device=cpu") == (256, 128, 0.5)
    given = ("--step-tokens=256", "--max-sequences=128", "--memory-fraction=0.5")
    assert sizes(*given) == (256, 128, 0.5)
    save_hollow(tmp_path, [4], model_type="phi")
    assert sizes() == (2048, 256, 0.7)


@pytest.mark.parametrize(
    ("flags", "on_cpu", "on_gpu"),
    [
        ([], 0.25, 0.45),
        (["--memory-fraction=auto/2"], 0.125, 0.225),
        (["--memory-fraction=1"], 0.5, 0.5),
    ],
)
def test_a_share_of_memory_can_be_divided_before_the_device_is_known(flags, on_cpu, on_gpu):
    values = dataclasses.asdict(parsed(*flags))
    values["memory_fraction"] /= 2  # As `serve` does for two models.
    child = parsed(*as_flags(values))
    assert [child.sizes(each).memory_fraction for each in (CPU_SIZES, GPU_SIZES)] == [
        on_cpu,
        on_gpu,
    ]


@pytest.mark.parametrize("value", ["auto/0", "auto/x", "0", "nan"])
def test_a_bad_share_of_memory_is_refused(value):
    with pytest.raises(click.BadParameter):
        parsed(f"--memory-fraction={value}")


def test_a_worker_reports_the_precision_and_runs_with_the_sizes_it_chose(tmp_path, monkeypatch):
    """Under Triton's interpreter, which has a CPU's sizes unless it is told otherwise."""
    tiny.save_model(tmp_path, num_hidden_layers=1).half().save_pretrained(tmp_path)
    sizes = GPU_SIZES._replace(step_tokens=4, max_sequences=3)
    monkeypatch.setattr(startup, "default_sizes", lambda *_: sizes)
    model = start(tmp_path, device="cuda", max_sequences=None)
    assert (model.precision, model.engine.scheduler.max_sequences) == ("float16", 3)
    assert model.fingerprint == start(tmp_path, "float16", device="cuda").fingerprint
