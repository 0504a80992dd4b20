"""What LoRA adapters cost: in a batch that mixes them, and in memory."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.bench import Bench, folder
from benchmarks.comparison import Rounds, heading, row
from benchmarks.service import Service
from benchmarks.workload import SECOND_MODEL, Job

_RANK, _IN_USE = 16, 8
_BASE, _MIXED = "no adapters loaded", f"{_IN_USE} adapters, taken in turn"
_IDLE, _ONE = f"{_IN_USE} loaded, none used", "one adapter for all"


def _save(target: Path, seed: int) -> int:
    """On every projection, in float32, as PEFT saves them. Returns its bytes."""
    config = json.loads((folder(SECOND_MODEL) / "config.json").read_text())
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
    shapes = {f"self_attn.{n}": (width, keys if n in "kv" else width) for n in "qkvo"}
    shapes |= {"mlp.gate": (width, inner), "mlp.up": (width, inner), "mlp.down": (inner, width)}
    chance = np.random.default_rng(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}_proj.lora_{half}.weight": (
            chance.standard_normal(shape, np.float32) * 0.02
        )
        for layer in range(config["num_hidden_layers"])
        for name, (inputs, outputs) in shapes.items()
        for half, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK)))
    }
    target.mkdir()
    save_file(tensors, target / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}
    (target / "adapter_config.json").write_text(json.dumps(options))
    return sum(each.nbytes for each in tensors.values())


class _Asking:
    """A service whose prompts take these models in turn."""

    def __init__(self, service: Service, *models: str):
        self._service, self._models = service, models

    def timed(self, method: str, job: Job) -> tuple[float, Any]:
        salt = {"cache_salt": " ".join(self._models)}  # Others get the same prompts.
        return self._service.timed(method, replace(job, models=self._models, sampling=salt))


def adapters(bench: Bench) -> None:
    streams, names = (
        bench.sizes.adapter_streams,
        [f"a{n}" for n in range(bench.sizes.many_adapters)],
    )
    with tempfile.TemporaryDirectory() as own:
        size = [_save(Path(own, name), seed) for seed, name in enumerate(names)][-1]
        flags = [f"--adapter={name}={own}/{name}" for name in names]
        base, some, many = (
            bench.serve(*flags[:count], model=SECOND_MODEL) for count in (0, _IN_USE, len(names))
        )
    added = many.worker_process.memory_info().rss - base.worker_process.memory_info().rss
    engines = {
        _BASE: [base],
        _MIXED: [_Asking(some, *names[:_IN_USE])],
        _ONE: [_Asking(some, names[0])],
        _IDLE: [_Asking(some, "")],
    }
    rounds = Rounds(engines, "generate", lambda: bench.job(streams, SECOND_MODEL), bench.rounds)
    heading(
        f"{streams} streams of {bench.sizes.shape} on {SECOND_MODEL}, adapters of rank {_RANK}",
        *("", "tokens a second", "of the base model's"),
    )
    for name in engines:
        rate = rounds.rate(name, streams * bench.sizes.new_tokens)
        row(name, rate, "" if name == _BASE else rounds.speed_up(_BASE, name))
    print(
        f"\n{len(names)} adapters of {len(names) * size >> 20} MiB in all add {added >> 20} MiB to "
        f"a worker, and {many.start_seconds - base.start_seconds:.1f} s to its start"
    )
