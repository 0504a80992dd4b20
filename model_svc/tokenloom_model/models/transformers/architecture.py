"""Finds the class that a config.json describes, and refuses what the config alone rules out.

transformers is given values and tensors, never the folder, so it cannot find code there to run.
"""

import contextlib
import inspect
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tokenloom.runtime.errors import FatalError
from tokenloom_model.config import Config

# Layers whose whole state is a key and a value for each token, or nothing.
_PAGEABLE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}
# Keys that name code to run, such as a kernel on the hub, or that change what a pass returns.
_DROPPED = (
    *("auto_map", "_implementation", "_implementation_internal", "transformers_weights"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
)


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Any
    attention: str | None  # None: the class's default.
    values: int  # How many weights it has.

    @property
    def name(self) -> str:
        return str(self.model_class.__name__)


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """What transformers raises over a checkpoint has no common base."""
    try:
        yield
    except FatalError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise FatalError(f"{what}: {type(error).__name__}: {cause}") from error


def read_architecture(values: Mapping[str, Any]) -> Architecture:
    os.environ["USE_HUB_KERNELS"] = "NO"  # By default transformers downloads kernels and runs them.
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    options = Config(values)
    name = _class_name(options)
    with refusing(f"config.json does not describe a {name}"):
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(_harmless(values))
        text = config.get_text_config()
        _refuse_unpageable(options, getattr(transformers, name), text)
        # The default attention leaves out the cap, without a word.
        attention = "eager" if getattr(text, "attn_logit_softcapping", None) else None
        with torch.device("meta"):
            empty = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                config, attn_implementation=attention, trust_remote_code=False
            )
    return Architecture(type(empty), empty.config, attention, empty.num_parameters())


def _class_name(options: Config) -> str:
    model_type = options.get("model_type", "")
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        why = f"which is no causal language model in transformers {transformers.__version__}"
        if model_type not in transformers.CONFIG_MAPPING and "auto_map" in options:
            why += "; a checkpoint's own code (auto_map) is never run"
        raise options.refusal("model_type", why)
    if options.get("is_encoder_decoder", False):
        raise options.refusal("model_type", "which is an encoder with a decoder")
    for part in (options, Config(options.optional("text_config", dict) or {}, "text_config.")):
        if part.optional("quantization_config", dict) is not None:
            raise part.refusal("quantization_config", "which is not implemented")
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    saved_as: list[object] = options.get("architectures", [])
    heads = (name, "ForCausalLM", "ForConditionalGeneration", "Model")
    if not all(str(each).endswith(heads) for each in saved_as):
        raise options.refusal("architectures", "which is not a text generation model")
    return str(name)


def _harmless(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _harmless(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if not str(name).endswith(_DROPPED)
    }


def _refuse_unpageable(options: Config, model_class: Any, text: Any) -> None:
    if others := set(getattr(text, "layer_types", None) or ()) - _PAGEABLE_LAYERS:
        layers = " and ".join(sorted(others))
        raise options.refusal("model_type", f"whose {layers} layers are not implemented")
    if "cache" not in inspect.signature(model_class.forward).parameters:
        raise options.refusal("model_type", "which has no cache of keys and values")
    if getattr(text, "use_bidirectional_attention", None) in (True, "all") or (
        type(text) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        and not getattr(text, "is_decoder", False)
    ):
        raise options.refusal("model_type", "set up as an encoder, which does not generate text")
