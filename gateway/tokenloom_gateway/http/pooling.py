"""OpenAI's /v1/embeddings, and /v1/rerank as Cohere's and Jina's clients call it."""

import base64
from array import array
from typing import Annotated, Any, ClassVar, Literal

from aiohttp import web
from pydantic import BeforeValidator, Field

from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.slices import in_slices
from tokenloom_gateway.generation.pooling import Pooler
from tokenloom_gateway.http import fields
from tokenloom_gateway.http.body import read_json
from tokenloom_gateway.http.errors import HttpError, bad_value
from tokenloom_gateway.http.fields import NO, YES, Body, Item, Text, Uint32
from tokenloom_gateway.http.reply import Reply, json_array_of, json_object, to_json
from tokenloom_gateway.http.server import Routes
from tokenloom_gateway.telemetry import calls

_Positive = Annotated[int, Field(ge=1, le=2**32 - 1), BeforeValidator(fields.whole)]
_Ids = Annotated[list[Uint32], fields.WHOLE]
_AT_MOST = fields.at_most(limits.MAX_POOLED_TEXTS)


class _Shared(Body):
    model: Text = ""
    prompt_name: Text = ""
    prompt: Text | None = None
    truncate: bool = False
    priority: Literal["interactive", "bulk"] = "interactive"
    fingerprint: Text = ""
    cache_salt: Text = ""
    user: Text = ""

    def shared(self) -> dict[str, Any]:
        names = ("model", "prompt_name", "prompt", "truncate", "fingerprint", "cache_salt")
        priority = pb.PRIORITY_BULK if self.priority == "bulk" else None
        return {name: getattr(self, name) for name in names} | {"priority": priority}


class _EmbeddingsBody(_Shared):
    INSTEAD: ClassVar = {"input_type": "prompt_name", "truncate_prompt_tokens": "truncate"}

    input: Any
    dimensions: _Positive | None = None
    encoding_format: Literal["float", "base64"] = "float"


class _Texts(Body):
    input: Annotated[list[Text], _AT_MOST]


class _Tokens(Body):
    input: Annotated[list[_Ids], _AT_MOST]


class _Document(Item):
    text: Text


_Either = Annotated[Annotated[_Document, YES] | Annotated[Text, NO], fields.IS_OBJECT]


class _RerankBody(_Shared):
    INSTEAD: ClassVar = {"texts": "documents", "top_k": "top_n", "truncation": "truncate"}

    query: Text
    documents: Annotated[list[_Either], _AT_MOST]
    top_n: _Positive | None = None
    return_documents: bool = False
    max_tokens_per_doc: _Positive | None = None  # Cohere's way to ask for a cut.
    rank_fields: list[Literal["text"]] = Field(default_factory=list)


def _read_embeddings(members: dict[str, Any]) -> tuple[pb.EmbedRequest, bool]:
    body = _EmbeddingsBody.read(members)
    given = body.input
    if given == []:
        raise bad_value("input", "is empty")
    if not isinstance(given, list) or isinstance(given[0], int):
        given = [given]
    request = pb.EmbedRequest(dimensions=body.dimensions or 0, **body.shared())
    if isinstance(given[0], list):
        request.token_ids.extend(
            pb.TokenIds(ids=ids) for ids in _Tokens.read({"input": given}).input
        )
    else:
        request.texts.extend(_Texts.read({"input": given}).input)
    return request, body.encoding_format == "base64"


def _read_rerank(members: dict[str, Any]) -> tuple[pb.RerankRequest, bool]:
    body = _RerankBody.read(members)
    request = pb.RerankRequest(
        query=body.query,
        documents=[each if isinstance(each, str) else each.text for each in body.documents],
        top_n=body.top_n or 0,
        max_document_tokens=body.max_tokens_per_doc or 0,
        **body.shared(),
    )
    request.truncate |= bool(body.max_tokens_per_doc)
    return request, body.return_documents


def _head(response: pb.EmbedResponse | pb.RerankResponse) -> dict[str, Any]:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), response.usage.prompt_tokens)
    return {"model": response.model, "system_fingerprint": response.fingerprint, "usage": usage}


def _cut(item: pb.Embedding | pb.Ranked) -> dict[str, bool]:
    return {"truncated": True} if item.truncated else {}


class PoolingRoutes:
    def __init__(self, pooler: Pooler):
        self._pooler = pooler
        self.table: Routes = {
            "/v1/embeddings": ("POST", self._embed),
            "/v1/rerank": ("POST", self._rerank),
            "/v2/rerank": ("POST", self._rerank),
        }

    async def _embed(self, request: web.Request, caller: Caller, reply: Reply) -> None:
        wanted, packed = await read_json(request, caller, _read_embeddings, limits.MAX_CALL_TOKENS)
        try:
            response = await self._pooler.embed(wanted, caller)
        except RequestError as error:
            raise HttpError.of(error, {"texts": "input", "token_ids": "input"}) from None

        def entry(index: int, embedding: pb.Embedding) -> bytes:
            values = embedding.values[:]
            given = base64.b64encode(array("f", values)).decode() if packed else values
            return to_json(
                {"object": "embedding", "index": index, "embedding": given} | _cut(embedding)
            )

        data = json_array_of(iter([entry(*each)]) for each in enumerate(response.embeddings))
        answer = {"object": "list", **_head(response), "data": data}
        await reply.whole_from(in_slices(json_object(answer), caller))

    async def _rerank(self, request: web.Request, caller: Caller, reply: Reply) -> None:
        wanted, with_documents = await read_json(request, caller, _read_rerank)
        try:
            response = await self._pooler.rerank(wanted, caller)
        except RequestError as error:
            is_coheres = request.path.startswith("/v2/")
            raise HttpError.of(
                error, {"truncate": "max_tokens_per_doc"} if is_coheres else {}
            ) from None

        def entry(result: pb.Ranked) -> bytes:
            text = {"document": {"text": wanted.documents[result.index]}} if with_documents else {}
            return to_json(
                {"index": result.index, "relevance_score": result.score} | text | _cut(result)
            )

        results = json_array_of(iter([entry(each)]) for each in response.results)
        answer = {"id": calls.current().id, **_head(response), "results": results}
        await reply.whole_from(in_slices(json_object(answer), caller))
