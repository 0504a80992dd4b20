"""The paths that turn text into tokens and back, or only count them."""

from typing import Annotated, Any, ClassVar

from aiohttp import web

from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import chats, limits, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.slices import in_slices
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.generation import tokenizing
from tokenloom_gateway.http import chat, fields
from tokenloom_gateway.http.body import read_json
from tokenloom_gateway.http.errors import HttpError, bad_value, missing
from tokenloom_gateway.http.fields import Body, Text, Uint32
from tokenloom_gateway.http.messages import request as messages
from tokenloom_gateway.http.reply import Reply, json_array, json_object
from tokenloom_gateway.http.server import Routes


class _TokenizeBody(chat.Conversation):
    INSTEAD: ClassVar = {"text": "prompt", "content": "prompt"}

    model: Text = ""
    prompt: Text | None = None
    messages: chat.Messages | None = None  # type: ignore[assignment]
    add_special_tokens: bool = True  # To a prompt. A chat has just those of its template.


class _DetokenizeBody(Body):
    model: Text = ""
    tokens: Annotated[list[Uint32], fields.at_most(limits.MAX_CALL_TOKENS), fields.WHOLE]


def _read_tokenize(members: dict[str, Any]) -> tuple[pb.TokenizeRequest, bool]:
    body = _TokenizeBody.read(members)
    if body.prompt is None and body.messages is None:
        raise missing("prompt")
    if body.prompt is None:
        return pb.TokenizeRequest(model=body.model, chats=[body.chat()]), True
    if body.messages is not None:
        raise bad_value("prompt", "cannot go with messages; remove one")
    return pb.TokenizeRequest(model=body.model, texts=[body.prompt]), body.add_special_tokens


def _read_count(members: dict[str, Any]) -> pb.TokenizeRequest:
    request = messages.CountBody.read(members).request()
    chat = chats.prompted(request) if request.chat.messages else request.chat
    return pb.TokenizeRequest(model=request.model, chats=[chat])


class TokenRoutes:
    def __init__(self, catalog: Catalog):
        self._catalog = catalog
        self.table: Routes = {
            "/tokenize": ("POST", self._tokenize),
            "/detokenize": ("POST", self._detokenize),
            "/v1/messages/count_tokens": ("POST", self._count),
        }

    async def _tokenize(self, request: web.Request, caller: Caller, reply: Reply) -> None:
        wanted, start_token = await read_json(request, caller, _read_tokenize)
        ids = (await self._ids(wanted, caller, start_token)).ids
        context = (await self._catalog.route_to_any(wanted.model)).tokenizer.context_length
        answer = {"count": len(ids), "max_model_len": context, "tokens": json_array(ids)}
        await reply.whole_from(in_slices(json_object(answer), caller))

    async def _count(self, request: web.Request, caller: Caller, reply: Reply) -> None:
        wanted = await read_json(request, caller, _read_count)
        await reply.json({"input_tokens": len((await self._ids(wanted, caller, True)).ids)})

    async def _ids(self, wanted: pb.TokenizeRequest, caller: Caller, start: bool) -> pb.TokenIds:
        try:
            for text in wanted.texts:  # Here, to be refused under the names that the caller knows.
                limits.check_text("prompt", text)
            for each in wanted.chats:
                validation.check_chat("chat", each)
            return (await tokenizing.tokenize(wanted, self._catalog, caller, start)).token_ids[0]
        except RequestError as error:
            raise HttpError.of(error, chat.NAMES) from None

    async def _detokenize(self, request: web.Request, caller: Caller, reply: Reply) -> None:
        body = await read_json(request, caller, _DetokenizeBody.read, limits.MAX_CALL_TOKENS)
        wanted = pb.DetokenizeRequest(model=body.model, token_ids=[pb.TokenIds(ids=body.tokens)])
        try:
            [text] = (await tokenizing.detokenize(wanted, self._catalog, caller)).texts
        except RequestError as error:
            raise HttpError.of(error, {"token_ids": "tokens"}) from None
        await reply.json({"prompt": text})
