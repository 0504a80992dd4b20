"""Embeddings and reranking: their options, calls and results."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any, TypedDict

from tokenloom.client import requests
from tokenloom.client.building import build
from tokenloom.client.requests import Priority, is_single
from tokenloom.client.results import Usage, read_usage
from tokenloom.client.unary import Calls, slices, texts_in
from tokenloom.v1 import generation_pb2 as pb


class _Options(TypedDict, total=False):
    prompt_name: str | None
    prompt: str | None
    truncate: bool
    priority: Priority | None
    fingerprint: str
    cache_salt: str
    model: str


class EmbedOptions(_Options, total=False):
    dimensions: int | None


class RerankOptions(_Options, total=False):
    top_n: int | None
    max_document_tokens: int | None


@dataclass(frozen=True)
class Embedding:
    vector: list[float]
    tokens: int  # That the model read.
    truncated: bool
    fingerprint: str  # The model's. Vectors with different ones do not belong in one index.


class Embeddings(list[Embedding]):
    usage: Usage

    @property
    def vectors(self) -> list[list[float]]:
        return [each.vector for each in self]


@dataclass(frozen=True)
class Ranked:
    index: int  # Among the documents.
    score: float
    document: str
    tokens: int  # That the model read, the query's included.
    truncated: bool


class Ranking(list[Ranked]):
    """The best first."""

    usage: Usage
    fingerprint: str  # Empty if there were no documents.


def _fields(options: Any, kind: type, default_model: str) -> dict[str, Any]:
    shared = requests.fields_from(options, kind, default_model)
    return shared | {"priority": requests.priority_number(options.get("priority"))}


def embed(text: Any, default_model: str, **options: Any) -> Calls:
    text = text.tolist() if hasattr(text, "tolist") else text  # NumPy's, pandas' or torch's.
    shared, single = _fields(options, EmbedOptions, default_model), is_single(text)
    items = [text] if single else text
    if all(isinstance(each, Sized) and not isinstance(each, str | bytes) for each in items):
        lists = [{"token_ids": [{"ids": list(ids)} for ids in part]} for part in slices(items, len)]
    else:
        lists = [{"texts": part} for part in slices(texts_in(items, "texts"), len)]
    messages = [build(pb.EmbedRequest, **shared, **each) for each in lists]

    def read(responses: list[pb.EmbedResponse]) -> Embedding | Embeddings:
        found = Embeddings(
            Embedding(each.values[:], each.tokens, each.truncated, response.fingerprint)
            for response in responses
            for each in response.embeddings
        )
        found.usage = read_usage(*(response.usage for response in responses))
        return found[0] if single else found

    return Calls("Embed", messages, read, pins=True)


def rerank(query: str, documents: Iterable[str], default_model: str, **options: Any) -> Calls:
    if isinstance(documents, str):
        raise TypeError("documents must be a list of texts")
    if not isinstance(query, str):
        raise TypeError(f"query must be text, not {type(query).__name__}")
    shared = _fields(options, RerankOptions, default_model)
    parts = list(slices(texts_in(documents, "documents"), lambda each: len(query) + len(each)))
    messages = [build(pb.RerankRequest, **shared, query=query, documents=part) for part in parts]

    def read(responses: list[pb.RerankResponse]) -> Ranking:
        found, first = list[Ranked](), 0
        for part, response in zip(parts, responses, strict=True):
            found += (
                Ranked(
                    first + each.index, each.score, part[each.index], each.tokens, each.truncated
                )
                for each in response.results
            )
            first += len(part)
        found.sort(key=lambda each: -each.score)
        ranking = Ranking(found[: options.get("top_n") or None])
        ranking.usage = read_usage(*(response.usage for response in responses))
        ranking.fingerprint = responses[0].fingerprint if responses else ""
        return ranking

    return Calls("Rerank", messages, read, pins=True)
