"""How a text becomes a vector, or a pair a score, by sentence-transformers' files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenloom.runtime import model_files
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import TextConfig
from tokenloom.runtime.model_files import CONFIG, has_file, read_json, read_json_value

EMBED, RERANK = "embed", "rerank"
ENCODERS = ("bert", "roberta", "xlm-roberta")
# In the order in which the older form of the file joins them, and by their names there.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ROLES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_CLASSIFIER = "ForSequenceClassification"
_TASKS = ("feature-extraction", "sequence-classification", "text-generation")


@dataclass(frozen=True)
class Pooling:
    task: str
    length: int  # The most tokens that it takes.
    modes: tuple[str, ...]  # Their results lie side by side.
    dimensions: int = 1
    normalised: bool = False
    # A score is the first one's logit less any second's. With none, it is a classifier's output.
    answer_tokens: tuple[int, ...] = ()
    sigmoid: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lower_case: bool = False
    # Set: texts go through the chat template, as contents that are "flat" or "structured".
    message_format: str = ""
    template_arguments: dict[str, Any] = field(default_factory=dict)


def read_pooling(folder: Path) -> Pooling | None:
    """None for a model that generates or transcribes. Raises FatalError."""
    config = TextConfig(folder)
    classes = config.get("architectures")
    classifies = isinstance(classes, list) and any(str(n).endswith(_CLASSIFIER) for n in classes)
    modules = _modules(folder)
    if not (modules or classifies or config.get("model_type") in ENCODERS):
        return None
    own = _Settings(folder / model_files.TRANSFORMER_CONFIG)
    whole = _Settings(folder / model_files.SENTENCE_CONFIG)
    if (kind := whole.get("model_type", "CrossEncoder")) not in (
        "SentenceTransformer",
        "CrossEncoder",
    ):
        raise whole.refusal("model_type", f"and a {kind} is not implemented")
    common = _text_settings(folder, config, own, whole)
    match list(modules)[1:]:
        case ["Pooling"] | ["Pooling", "Normalize"] if not classifies:
            modes = _modes(modules["Pooling"])
        case [] if not (classifies or modules):
            modes = ("mean",)
        case [] if classifies:
            if (labels := len(config.get("id2label") or "ab")) != 1:
                raise FatalError(
                    f"{folder / CONFIG}: id2label has {labels} labels, and a reranker has one"
                )
            mode = "cls" if config.get("model_type") in ENCODERS else "lasttoken"
            return Pooling(RERANK, modes=(mode,), sigmoid=_sigmoid(config, whole), **common)
        case ["LogitScore"] if not classifies and config.get("model_type") not in ENCODERS:
            tokens, sigmoid = _answer_tokens(modules["LogitScore"], config), _sigmoid(config, whole)
            return Pooling(
                RERANK, modes=("lasttoken",), answer_tokens=tokens, sigmoid=sigmoid, **common
            )
        case _:
            raise FatalError(
                f"{folder / model_files.MODULES}: the modules {', '.join(modules)} are not "
                f"implemented together for {classes}"
            )
    usual = 768 if config.get("model_type") in ENCODERS else None
    width = config.get("hidden_size") or config.get("n_embd") or usual
    if type(width) is not int:
        raise FatalError(f"{folder / CONFIG}: hidden_size is {width!r}, not a positive integer")
    normalised = "Normalize" in modules
    return Pooling(
        EMBED, modes=modes, dimensions=width * len(modes), normalised=normalised, **common
    )


class _Settings:
    def __init__(self, path: Path, optional: bool = True):
        self.values, self._path = read_json(path, optional), path

    def get(self, name: str, default: Any) -> Any:
        if (value := self.values.get(name)) is not None and type(value) is not type(default):
            raise self.refusal(name, f"but must be of type {type(default).__name__}")
        return default if value is None else value

    def refusal(self, name: str, why: str) -> FatalError:
        return FatalError(f"{self._path}: {name} is {self.values.get(name)!r:.80}, {why}")


def _modules(folder: Path) -> dict[str, Path]:
    """By class, in order, with each one's folder."""
    if not has_file(path := folder / model_files.MODULES):
        return {}
    listed, modules = read_json_value(path), dict[str, Path]()
    for module in listed if isinstance(listed, list) and listed else [None]:
        kind, place = (module.get("type"), module.get("path")) if type(module) is dict else (0, 0)
        if not (isinstance(kind, str) and isinstance(place, str) and "/" not in place):
            raise FatalError(f"{path} must list modules, each with a type and a folder as its path")
        name, known = kind.rpartition(".")[2], ("Pooling", "Normalize", "LogitScore")
        if not kind.startswith("sentence_transformers.") or name not in ("Transformer", *known):
            raise FatalError(
                f"{path}: the module {kind} is not implemented; there are Transformer, "
                f"{', '.join(known)}"
            )
        if name in modules or (name == "Transformer" and not place) == bool(modules):
            raise FatalError(f"{path} must begin with a Transformer in the model's own folder")
        modules[name] = folder / place
    return modules


def _text_settings(
    folder: Path, config: TextConfig, own: _Settings, whole: _Settings
) -> dict[str, Any]:
    for name in (
        "query_length",
        "document_length",
        "query_expansion",
        "model_args",
        "tokenizer_args",
    ):
        if own.values.get(name):
            raise own.refusal(name, "which is not implemented")
    if own.get("transformer_task", _TASKS[0]) not in _TASKS:
        raise own.refusal("transformer_task", "which is not implemented")
    processing = own.get("processing_kwargs", {})
    if any(value for name, value in processing.items() if name != "chat_template"):
        raise own.refusal("processing_kwargs", "and only its chat_template is implemented")
    if whole.values.get("truncate_dim"):
        raise whole.refusal("truncate_dim", "which is not implemented; ask for dimensions instead")
    prompts = whole.get("prompts", {})
    prompts = {name: text for name, text in prompts.items() if text is not None}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise whole.refusal("prompts", "but each must be text")
    for role, names in _ROLES.items():
        prompts[role] = next((prompts[name] for name in names if prompts.get(name)), "")
    if (default := whole.get("default_prompt_name", "")) and default not in prompts:
        raise whole.refusal("default_prompt_name", "which is not among the prompts")
    message = own.get("modality_config", {}).get("message")
    return {
        "length": _length(folder, config, own),
        "prompts": dict(sorted(prompts.items())),
        "default_prompt": prompts.get(default, ""),
        "lower_case": own.get("do_lower_case", False),
        "message_format": str(message.get("format", "flat")) if type(message) is dict else "",
        "template_arguments": dict(sorted(dict(processing.get("chat_template") or {}).items())),
    }


def _length(folder: Path, config: TextConfig, own: _Settings) -> int:
    positions = config.context_length
    if str(config.get("model_type")).endswith("roberta"):  # Its positions begin after the pad's.
        pad = config.get("pad_token_id")
        positions -= 1 + (pad if type(pad) is int else 1)
    if (stated := own.get("max_seq_length", 0)) < 0:
        raise own.refusal("max_seq_length", "but must be a positive integer")
    usual = read_json(folder / model_files.TOKENIZER_CONFIG, optional=True).get("model_max_length")
    usual = usual if isinstance(usual, int | float) and usual >= 1 else positions
    return int(min(stated or usual, positions))


def _modes(folder: Path) -> tuple[str, ...]:
    settings = _Settings(folder / CONFIG, optional=False)
    stated = settings.values.get("pooling_mode")
    modes = [mode for name, mode in _MODES.items() if settings.get(f"pooling_mode_{name}", False)]
    modes = stated if isinstance(stated, list) else [stated] if stated else modes or ["mean"]
    for mode in modes or [""]:
        if mode == "weightedmean" or mode not in _MODES.values():
            raise FatalError(f"{folder / CONFIG}: the pooling mode {mode!r:.80} is not implemented")
    if not settings.get("include_prompt", True) and modes != ["lasttoken"]:
        raise settings.refusal("include_prompt", "which is not implemented")
    return tuple(modes)


def _answer_tokens(folder: Path, config: TextConfig) -> tuple[int, ...]:
    settings, tokens = _Settings(folder / CONFIG, optional=False), []
    for name in ("true_token_id", "false_token_id"):
        if name == "true_token_id" or settings.values.get(name) is not None:
            tokens.append(settings.get(name, -1))
            if not 0 <= tokens[-1] < config.vocab_size:
                raise settings.refusal(name, "which is not a token of the vocabulary")
    return tuple(tokens)


def _sigmoid(config: TextConfig, whole: _Settings) -> bool:
    nested = config.get("sentence_transformers")
    named = whole.get("activation_fn", "") or (type(nested) is dict and nested.get("activation_fn"))
    named = named or config.get("sbert_ce_default_activation_function") or "Sigmoid"
    if (kind := str(named).rpartition(".")[2]) not in ("Identity", "Sigmoid"):
        raise FatalError(
            f"the activation {named} is not implemented; there are Identity and Sigmoid"
        )
    return kind == "Sigmoid"
