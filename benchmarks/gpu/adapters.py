"""The checks of LoRA adapters. A GPU host need not have PEFT, so transformers gets them merged."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from benchmarks.gpu.report import Report
from benchmarks.gpu.scale import NOISE, Scale, word_tokenizer
from benchmarks.gpu.subject import Subject, answers, token_logprobs
from tests.support.rows import adapted, scored
from tests.support.tiny import save_model
from tokenloom.runtime.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tokenloom_model.scheduling.rows import Row

_RANKS = (5, 16)


def _save(folder: Path, model: torch.nn.Module, rank: int) -> dict[str, torch.Tensor]:
    """Returns what it adds to each weight."""
    tensors, changes = {}, {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            down = torch.randn(rank, layer.in_features) / layer.in_features**0.5
            up = torch.randn(layer.out_features, rank) / rank
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
            changes[f"{name}.weight"] = up @ down
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    return changes


def run(name: str, folder: Path, scale: Scale, rounds: int, report: Report) -> None:
    options, (precision,) = scale.adapted.options, scale.adapted.precisions
    tokenizer = word_tokenizer(options["vocab_size"])
    model = save_model(folder / "base", noise=NOISE, tokenizer=tokenizer, **options)
    loras = [folder / str(rank) for rank in _RANKS]
    changes = [{}, *(_save(lora, model, rank) for lora, rank in zip(loras, _RANKS, strict=True))]
    subject = Subject(folder / "base", scale, 2048, loras, precision=precision)
    subject.report_kernels(report)
    prompt, places = subject.prompt(max(*scale.lengths, 4)), range(len(changes))

    def row(place: int) -> Row:
        return adapted(place, scored(prompt, 1))

    together = answers(subject.engine(), [*map(row, places)])

    def theirs(dtype: torch.dtype) -> torch.Tensor:
        values = []
        for change in changes:
            peer = subject.peer(AutoModelForCausalLM, torch.float32)
            for weight, added in change.items():
                peer.get_parameter(weight).add_(added.to(scale.device))
            values.append(token_logprobs(peer.to(dtype), prompt))
        return torch.cat(values)

    ours = [each.value for _, _, logprobs in together for each in logprobs]
    subject.report_parity(report, ours, theirs)
    alone = [answers(subject.engine(), [row(place)])[0] for place in places]
    report.check("the same bits beside other adapters' rows", together == alone)
    base = Subject(folder / "base", scale, 2048, precision=precision)
    report.check("the base model keeps its bits", answers(base.engine(), [row(0)]) == alone[:1])
