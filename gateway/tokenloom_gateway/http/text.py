"""The paths for text and models. Each is a thin shape around the request path that gRPC takes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from tokenloom.runtime.errors import quoted
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.limits import MAX_CALL_TOKENS
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.generation.generator import Generator
from tokenloom_gateway.http import chat, completions
from tokenloom_gateway.http.answering import Answer
from tokenloom_gateway.http.blocks import BlockAnswer
from tokenloom_gateway.http.body import read_json
from tokenloom_gateway.http.errors import HttpError
from tokenloom_gateway.http.messages.answer import MessageAnswer
from tokenloom_gateway.http.reply import Reply
from tokenloom_gateway.http.responses.answer import ResponseAnswer
from tokenloom_gateway.http.server import Routes


class TextRoutes:
    def __init__(self, catalog: Catalog, generator: Generator, max_backlog: int):
        self._catalog = catalog
        self._generator = generator
        self._sequences_at_once = max_backlog // 2  # One list must not fill the backlog.
        self._created = int(time.time())
        self.table: Routes = {
            "/v1/completions": ("POST", self._complete),
            "/v1/chat/completions": ("POST", self._chat),
            "/v1/responses": ("POST", partial(self._in_blocks, ResponseAnswer)),
            "/v1/messages": ("POST", partial(self._in_blocks, MessageAnswer)),
            "/v1/models": ("GET", self._list_models),
            "/v1/models/{model:.+}": ("GET", self._show_model),
        }

    async def _complete(self, request: web.Request, caller: Caller, reply: Reply) -> None:
        order = await read_json(request, caller, completions.read_order, MAX_CALL_TOKENS)
        await Answer(order, self._generator, caller, reply).send(self._sequences_at_once)

    async def _chat(self, request: web.Request, caller: Caller, reply: Reply) -> None:
        order = await read_json(request, caller, chat.read_order)
        await Answer(order, self._generator, caller, reply).send(self._sequences_at_once)

    async def _in_blocks(
        self,
        read: Callable[[dict[str, Any]], BlockAnswer],
        request: web.Request,
        caller: Caller,
        reply: Reply,
    ) -> None:
        await (await read_json(request, caller, read)).send(self._generator, caller, reply)

    async def _list_models(self, request: web.Request, caller: Caller, reply: Reply) -> None:
        await reply.json({"object": "list", "data": list((await self._models()).values())})

    async def _show_model(self, request: web.Request, caller: Caller, reply: Reply) -> None:
        name, models = request.match_info["model"], await self._models()
        if name not in models:
            problem = f"model {quoted(name)} is not served; see /v1/models"
            raise HttpError(404, problem, "model", "model_not_found")
        await reply.json(models[name])

    async def _models(self) -> dict[str, dict[str, Any]]:
        return {
            model.name: {
                "id": model.name,
                "object": "model",
                "created": self._created,
                "owned_by": "tokenloom",
                "max_model_len": model.context_length,
            }
            | ({"parent": model.base_model} if model.base_model else {})
            for model in await self._catalog.models()
        }
