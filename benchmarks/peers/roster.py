"""Which peers there are, and the ways to set each up."""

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
}
_PACKAGES = {
    "OpenVINO": "openvino-genai",
    "llama.cpp": "llama-cpp-python",
    "CTranslate2": "ctranslate2",
}


def release(peer: str) -> str:
    if peer == "transformers":
        return f"transformers {version(peer)}"
    for found in distributions(name=_PACKAGES[peer], path=[str(PACKAGES)]):
        return f"{_PACKAGES[peer]} {found.version}"
    raise SystemExit(f"{_PACKAGES[peer]} is not in {PACKAGES}; `make bench` installs it")


def start(peer: str, folder: Path, precision: str) -> list[Peer]:
    """`precision` is float32, or int8 for the peer's own 8-bit mode."""
    if peer == "transformers":
        return [Peer("benchmarks.peers.transformers:Transformers", folder)]
    model = conversion.cached(peer, release(peer), folder, precision)
    if peer == "OpenVINO":
        return [Peer("benchmarks.peers.openvino:OpenVINO", model, precision)]
    if peer == "llama.cpp":
        return [Peer("benchmarks.peers.llama_cpp:LlamaCpp", model)]
    return [
        Peer("benchmarks.peers.ctranslate2:CTranslate2", model, folder, precision, replicas)
        for replicas in (1, THREADS)
    ]
