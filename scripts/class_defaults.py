"""Writes the table of values that a config.json may leave to its class in transformers.

The tokenizer worker reads them there, since it cannot import transformers. Run this after a change
to the version in constraints.txt.
"""

import json
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tokenloom.runtime.model_config import CLASS_DEFAULTS, CONTEXT_NAMES

_NAMES = (
    *("vocab_size", "bos_token_id", "eos_token_id"),
    *("original_max_position_embeddings", "attn_temperature_tuning", "floor_scale"),
)


def _defaults(model_type: str) -> dict[str, Any]:
    config = transformers.CONFIG_MAPPING[model_type]()
    text = config.get_text_config()
    values = {name: getattr(text, name, None) for name in _NAMES}
    values[CONTEXT_NAMES[0]] = next(
        filter(None, (getattr(text, name, None) for name in CONTEXT_NAMES)), None
    )
    values["rotary"] = bool(getattr(text, "rope_parameters", None)) or None
    if text is not config:
        values["text_model_type"] = text.model_type
    return {name: value for name, value in values.items() if value is not None}


def table() -> dict[str, dict[str, Any]]:
    rows = {}
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            rows[model_type] = _defaults(model_type)
        except Exception:  # A class that has no defaults of its own leaves nothing to fill in.
            continue
    for text_type in {row.get("text_model_type") for row in rows.values()} - {None}:
        if text_type in transformers.CONFIG_MAPPING:
            rows[text_type] = _defaults(text_type)
    return dict(sorted(rows.items()))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    lines = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in table().items())
    CLASS_DEFAULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
