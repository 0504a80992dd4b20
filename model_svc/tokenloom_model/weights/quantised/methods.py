"""Finds a folder's quantisation options, and the method that reads them."""

from collections.abc import Callable
from pathlib import Path

from tokenloom.runtime.model_config import read_stated
from tokenloom.runtime.model_files import AWQ_CONFIG, GPTQ_CONFIG, read_json
from tokenloom_model.weights.quantised import awq, compressed_tensors, fp4, fp8, gptq
from tokenloom_model.weights.quantised.options import Options
from tokenloom_model.weights.quantised.scheme import SchemeOf

_METHODS: dict[str, Callable[[Options], SchemeOf]] = {
    "awq": awq.read_options,
    "compressed-tensors": compressed_tensors.read_options,
    "fbgemm_fp8": fp8.read_options,
    "fp8": fp8.read_options,
    "gptq": gptq.read_options,
    "mxfp4": fp4.read_options,
}


def read_quantisation(folder: Path) -> SchemeOf | None:
    """Refuses the options that are not implemented, without the weights. None: there are none."""
    if not (found := _find(folder)):
        return None
    options, implied = found
    options.refuse_if_set("load_in_4bit", "load_in_8bit")  # bitsandbytes did not always say so.
    return _METHODS[options.one_of("quant_method", _METHODS, implied)](options)


def _find(folder: Path) -> tuple[Options, str] | None:
    """With the method that is meant if they name none."""
    config = Options(read_stated(folder))
    for part in (config, config.section("text_config")):
        for name in ("quantization_config", "compression_config"):
            if part.values.get(name) is not None:
                return part.section(name), ""
    # Early releases of AutoGPTQ and AutoAWQ left config.json as it was.
    for name, method in ((GPTQ_CONFIG, "gptq"), (AWQ_CONFIG, "awq")):
        if values := read_json(folder / name, optional=True):
            return Options(values, file=name), method
    return None
