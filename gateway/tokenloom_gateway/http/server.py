"""The HTTP port: it takes each call through the gate, and gives each failure its API's shape."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from weakref import WeakKeyDictionary

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tokenloom.runtime import rpc
from tokenloom.runtime.errors import FatalError, RequestError, quoted
from tokenloom.runtime.health import Health
from tokenloom.tls import Tls
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.gate import Gate, stopping
from tokenloom_gateway.http import cors
from tokenloom_gateway.http.errors import HttpError
from tokenloom_gateway.http.messages import answer as anthropic
from tokenloom_gateway.http.reply import Reply
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.telemetry import calls

_LISTEN_BACKLOG = 4096
_FLUSH_SECONDS = 1.0  # For the last errors to reach their callers.
_log = logging.getLogger(__name__)
# aiohttp logs the bytes of a request that it cannot parse, and they may hold a key or a prompt.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)

Handler = Callable[[web.Request, Caller, Reply], Awaitable[None]]
Routes = dict[str, tuple[str, Handler]]  # By path, with the method.
Action = Callable[[web.Request, Reply], Awaitable[None]]


class HttpServer:
    def __init__(self, settings: GatewaySettings, gate: Gate, health: Health, routes: Routes):
        self.port = settings.http_port or 0  # The one that it took, once it listens.
        self._host = settings.host
        self._origins = settings.cors_origins
        self._max_age = settings.max_connection_age
        self._first_used: WeakKeyDictionary[object, float] = WeakKeyDictionary()
        self._gate = gate
        self._health = health
        self._refusing = False
        self._app = web.Application()
        self._add("/health", "GET", self._check_health)
        for path, (method, handler) in routes.items():
            self._add(path, method, partial(self._admit, handler))
        self._paths = [path for path in routes if "{" not in path]
        self._add("/{path:.*}", "*", self._refuse_path)

    @contextlib.asynccontextmanager
    async def listening(self, tls: Tls | None, sharing: rpc.Sharing) -> AsyncIterator[None]:
        host, port = self._host, self.port
        if sharing is not rpc.Sharing.JOINS:
            rpc.check_port(host, port)
        runner = web.AppRunner(
            self._app,
            handler_cancellation=True,  # When the connection drops.
            access_log=None,
            logger=_SILENT,
            shutdown_timeout=_FLUSH_SECONDS,
        )
        await runner.setup()
        try:
            # As gRPC does, "::" takes both families. asyncio would give it only IPv6.
            bound, context = None if host == "::" else host, tls.server_context() if tls else None
            site = web.TCPSite(
                runner,
                bound,
                port,
                ssl_context=context,
                backlog=_LISTEN_BACKLOG,
                reuse_port=sharing is not rpc.Sharing.NONE,
            )
            try:
                await site.start()
            except OSError as error:
                raise FatalError(f"cannot listen on {rpc.join_address(host, port)}") from error
            self.port = runner.addresses[0][1]
            if sharing is not rpc.Sharing.JOINS:
                where = "https" if tls else "http", rpc.join_address(host, self.port)
                _log.info("OpenAI-compatible API on %s://%s/v1", *where)
            yield
        finally:
            await runner.cleanup()

    def refuse_new_calls(self) -> None:
        self._refusing = True

    def _add(self, path: str, method: str, action: Action) -> None:
        async def handle(request: web.Request) -> web.StreamResponse:
            is_anthropics = request.path.startswith("/v1/messages")
            reply = Reply(request, self._gate, anthropic.error_body if is_anthropics else None)
            reply.response.headers.update(cors.headers_for(request, self._origins))
            if self._origins and cors.is_preflight(request):  # A browser sends it with no key.
                return web.Response(status=204, headers=reply.response.headers)
            if self._has_aged(request.task):
                reply.response.force_close()
            try:
                _check_method(request, method, reply)
                await action(request, reply)
            except RequestError as error:
                await reply.fail(HttpError.of(error))
            except (web.RequestPayloadError, HttpProcessingError):
                await reply.fail(HttpError(400, "the body is not encoded as its headers say"))
            except ConnectionError:
                pass  # The caller has gone.
            except Exception:
                _log.exception("A request failed unexpectedly")
                await reply.fail(HttpError(500, "see the gateway's log"))
            if "Content-Encoding" in request.headers and not request.content.is_eof():
                await reply.finish_and_hang_up()  # aiohttp would go on inflating the rest.
            return reply.response

        self._app.router.add_route("*", path, handle)

    def _has_aged(self, connection: object) -> bool:
        """It is known by its task, since uvloop's transports take no weak reference."""
        if not self._max_age:
            return False
        now = time.monotonic()
        return now - self._first_used.setdefault(connection, now) > self._max_age

    async def _admit(self, handler: Handler, request: web.Request, reply: Reply) -> None:
        peer = request.transport.get_extra_info("peername") if request.transport else None
        address = rpc.join_address(*peer[:2]) if peer else ""
        key = request.headers.get("X-Api-Key")  # As Anthropic's libraries send it.
        authorization = request.headers.get("Authorization") or (f"Bearer {key}" if key else "")
        this = calls.Call(request.headers.get("traceparent", ""))
        reply.response.headers.update({calls.ID_HEADER: this.id, "Request-Id": this.id})
        with calls.observed(this):
            if self._refusing:
                raise stopping()
            async with self._gate.admitted(authorization, f"http:{address}") as caller:
                await handler(request, caller, reply)

    async def _check_health(self, request: web.Request, reply: Reply) -> None:
        if not self._health.ready:
            raise HttpError(503, "this gateway is not ready", retry_after=1)
        await reply.json({"status": "ok"})

    async def _refuse_path(self, request: web.Request, reply: Reply) -> None:
        problem = f"{quoted(request.path)} is not served; there are: {', '.join(self._paths)}"
        raise HttpError(404, problem, reason="unknown_url")


def _check_method(request: web.Request, method: str, reply: Reply) -> None:
    if method not in ("*", "GET" if request.method == "HEAD" else request.method):
        reply.response.headers["Allow"] = method
        raise HttpError(405, f"{quoted(request.path)} takes {method}, not {request.method}")
