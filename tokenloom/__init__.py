"""Tokenloom's Python client. It needs only grpc and protobuf."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenloom.client.aio import AsyncClient
    from tokenloom.client.pooling import Embedding, Embeddings, Ranked, Ranking
    from tokenloom.client.requests import GenerateOptions
    from tokenloom.client.results import (
        Generation,
        Model,
        Output,
        Score,
        Scores,
        TokenloomError,
        ToolCall,
        Usage,
    )
    from tokenloom.client.subtitles import to_subtitles
    from tokenloom.client.sync import Client
    from tokenloom.client.transcripts import Segment, TranscribeOptions, Transcription, Word
    from tokenloom.tls import Tls

__all__ = [
    "AsyncClient",
    "Client",
    "Embedding",
    "Embeddings",
    "GenerateOptions",
    "Generation",
    "Model",
    "Output",
    "Ranked",
    "Ranking",
    "Score",
    "Scores",
    "Segment",
    "Tls",
    "TokenloomError",
    "ToolCall",
    "TranscribeOptions",
    "Transcription",
    "Usage",
    "Word",
    "to_subtitles",
]
_MODULES = {
    "AsyncClient": "client.aio",
    "Client": "client.sync",
    "GenerateOptions": "client.requests",
    **dict.fromkeys(("Embedding", "Embeddings", "Ranked", "Ranking"), "client.pooling"),
    "Segment": "client.transcripts",
    "Tls": "tls",
    "TranscribeOptions": "client.transcripts",
    "Transcription": "client.transcripts",
    "Word": "client.transcripts",
    "to_subtitles": "client.subtitles",
}

if not TYPE_CHECKING:
    # On first use, so that the command line can set gRPC's environment before gRPC loads.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")
        return getattr(import_module(f"tokenloom.{_MODULES.get(name, 'client.results')}"), name)
