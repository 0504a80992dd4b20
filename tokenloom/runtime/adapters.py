"""A PEFT adapter's small files: what it asks for, and which model it was trained on."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.runtime import model_files
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_files import ADAPTER_CONFIG, has_file, read_file, read_json

MERGE = "merge it into its base model with PEFT's merge_and_unload, and serve that"
_READ = ("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
# They matter only in training, or choose layers, which the tensors show.
_HARMLESS = (
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config", "qalora_group_size"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "eva_config", "ensure_weight_tying"),
)
# Other ways to start training also change the base model's weights.
_ALLOWED = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_MEANINGS = {
    "use_dora": "DoRA",
    "modules_to_save": "a module that is saved whole",
    "init_lora_weights": "an adapter that changes its base model's weights",
}
# What is added to a model's name when it is quantised or converted.
_FORMAT = re.compile(
    r"([-_.](gguf|awq|gptq|autoround|bnb|unsloth|hf|quantized|dynamic|block|(mx|nv)?fp\d+|bf16"
    r"|int\d|\dbits?|w\da\d+|i1|imatrix|qat|i?q\d_\w+))+$"
)


@dataclass(frozen=True)
class AdapterConfig:
    base: str  # A folder or a hub id. Empty if it does not say.
    revision: str
    rank: int
    alpha: float
    rank_pattern: dict[str, Any]
    alpha_pattern: dict[str, Any]
    rank_stabilised: bool

    def rank_of(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.rank))

    def scale_of(self, module: str) -> float:
        rank, alpha = self.rank_of(module), _by_pattern(self.alpha_pattern, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.rank_stabilised else rank)


def read_adapter_config(folder: Path) -> AdapterConfig:
    """Raises FatalError. An option that is set and unknown may change answers, so it is refused."""
    values = read_json(path := folder / ADAPTER_CONFIG)

    def refusal(name: str, why: str) -> FatalError:
        return FatalError(f"{path}: {name} is {values.get(name)!r:.80}, {why}")

    def numbers(name: str, given: list[Any], whole: bool) -> None:
        for each in given:
            is_number = type(each) in (int, float) and math.isfinite(each)
            if not (type(each) is int and each > 0 if whole else is_number):
                raise refusal(name, f"but needs {'positive integers' if whole else 'numbers'}")

    def pattern(name: str, whole: bool) -> dict[str, Any]:
        if not isinstance(given := values.get(name) or {}, dict):
            raise refusal(name, "but must be a JSON object")
        numbers(name, list(given.values()), whole)
        try:
            for key in given:
                _by_pattern({key: 0}, "", 0)
        except re.error as error:
            raise refusal(name, f"which has a bad pattern: {error}") from error
        return given

    if values.get("peft_type") != "LORA":
        raise refusal("peft_type", f"and only LORA is implemented; {MERGE}")
    for name, value in values.items():
        if value and name not in (*_READ, *_HARMLESS) and value not in _ALLOWED.get(name, ()):
            raise refusal(name, f"and {_MEANINGS.get(name, 'that')} is not implemented; {MERGE}")
    numbers("r", [rank := values.get("r", 8)], whole=True)
    numbers("lora_alpha", [alpha := values.get("lora_alpha", 8)], whole=False)
    return AdapterConfig(
        base=str(values.get("base_model_name_or_path") or ""),
        revision=str(values.get("revision") or ""),
        rank=rank,
        alpha=alpha,
        rank_pattern=pattern("rank_pattern", whole=True),
        alpha_pattern=pattern("alpha_pattern", whole=False),
        rank_stabilised=bool(values.get("use_rslora")),
    )


def _by_pattern(pattern: dict[str, Any], module: str, default: float) -> float:
    """As in PEFT, the first key that matches the end of the module's name wins."""
    found = (value for key, value in pattern.items() if re.match(rf"(.*\.)?({key})$", module))
    return next(found, default)


def plain_name(model: str) -> str:
    """Without its owner and its format, so that a quantised copy has its original's."""
    name = _FORMAT.sub("", Path(model).name.lower())
    if model.lower().endswith("gguf"):  # Some are named as OWNER_MODEL.
        name = re.sub(r"^[a-z-]+_(?=[a-z])", "", name)
    return name.removeprefix("meta-")


def hub_id_of(model: Path) -> str:
    """Empty unless it lies in the hub's cache."""
    cached = re.search(r"/models--([^/]+)/snapshots/", f"{model.absolute()}/")
    return cached[1].replace("--", "/") if cached else ""


def check_template(adapter: Path, model: Path) -> None:
    """An adapter's chats are written by its model's template, so the two must agree."""
    if (own := template_of(adapter)) and own != template_of(model):
        raise FatalError(
            f"the adapter {adapter} has another chat template than {model}; serve it alone with "
            "--model, or choose one template for both with --chat-template"
        )


def template_of(folder: Path) -> object:
    if has_file(path := folder / model_files.CHAT_TEMPLATE):
        return read_file(path).decode("utf-8-sig", "replace").split()
    stated = read_json(folder / model_files.TOKENIZER_CONFIG, optional=True).get("chat_template")
    return stated.split() if isinstance(stated, str) else stated
