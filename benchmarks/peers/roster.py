"""Which peers there are, and the ways to set each up."""

import json
from importlib.metadata import distributions, version
from pathlib import Path

from benchmarks.peers import conversion
from benchmarks.peers.process import PACKAGES, Peer
from benchmarks.workload import THREADS

PEERS = {
    "openvino": "OpenVINO",
    "llama.cpp": "llama.cpp",
    "ctranslate2": "CTranslate2",
    "transformers": "transformers",
    "sentence-transformers": "sentence-transformers",
    "onnxruntime": "ONNX Runtime",
}
_PACKAGES = {
    "OpenVINO": "openvino-genai",
    "llama.cpp": "llama-cpp-python",
    "CTranslate2": "ctranslate2",
    "ONNX Runtime": "onnxruntime",
}
GENERATORS = ("OpenVINO", "llama.cpp", "CTranslate2", "transformers")


def release(peer: str) -> str:
    if peer not in _PACKAGES:
        return f"{peer} {version(peer)}"
    for found in distributions(name=_PACKAGES[peer], path=[str(PACKAGES)]):
        return f"{_PACKAGES[peer]} {found.version}"
    raise SystemExit(f"{_PACKAGES[peer]} is not in {PACKAGES}; `make bench` installs it")


def _is_16_bit(folder: Path) -> bool:
    config = json.loads((folder / "config.json").read_text())
    return config.get("dtype", config.get("torch_dtype")) in ("float16", "bfloat16")


def start(peer: str, folder: Path, precision: str) -> list[Peer]:
    """`precision` is float32, or int8 for the peer's own 8-bit mode."""
    if peer == "transformers":
        return [Peer("benchmarks.peers.transformers:Transformers", folder)]
    model = conversion.cached(peer, release(peer), folder, precision)
    if peer == "OpenVINO":
        models = [model]
        if precision == "float32" and _is_16_bit(folder):  # It too can widen weights as it goes.
            models.append(conversion.cached(peer, release(peer), folder, conversion.STORED))
        return [Peer("benchmarks.peers.openvino:OpenVINO", each, precision) for each in models]
    if peer == "llama.cpp":
        return [Peer("benchmarks.peers.llama_cpp:LlamaCpp", model)]
    return [
        Peer("benchmarks.peers.ctranslate2:CTranslate2", model, folder, precision, replicas)
        for replicas in (1, THREADS)
    ]
