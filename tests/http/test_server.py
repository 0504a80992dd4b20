"""The port on its own, with handlers that stand in for the request path."""

import asyncio
import contextlib
import ssl

import httpx2
import openai
import pytest
import trustme

from tests.support.processes import free_port
from tokenloom.runtime import rpc
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.health import Health
from tokenloom.tls import Tls
from tokenloom_gateway.admission.callers import Callers
from tokenloom_gateway.admission.gate import Gate
from tokenloom_gateway.http.server import HttpServer
from tokenloom_gateway.settings import GatewaySettings


async def one_event_then_nothing(request, caller, reply):
    await reply.event(b'{"choices": []}')
    await asyncio.Event().wait()


async def events_for_ever(request, caller, reply):
    while True:
        await reply.event(b"0" * (1 << 20))


async def crash(request, caller, reply):
    raise KeyError("inner detail")


class Port:
    def __init__(self, handler=crash, write_timeout=30):
        self.gate, self.health = Gate(Callers({}), write_timeout), Health()
        self.number, routes = free_port(), {"/v1/completions": ("POST", handler)}
        self.server = HttpServer(
            GatewaySettings(http_port=self.number), self.gate, self.health, routes
        )

    @contextlib.asynccontextmanager
    async def open(self, tls=None, verify=False):
        url = f"{'https' if tls else 'http'}://127.0.0.1:{self.number}"
        async with (
            self.server.listening(tls, rpc.Sharing.NONE),
            httpx2.AsyncClient(base_url=url, verify=verify, trust_env=False, timeout=60) as web,
        ):
            yield web


async def test_health_follows_readiness():
    async with (port := Port()).open() as web:
        for ready, status in ((False, 503), (True, 200), (False, 503)):
            await port.health.set(ready)
            assert (await web.get("/health")).status_code == status


async def test_a_stream_that_is_cut_off_ends_in_an_error():
    async with (port := Port(one_event_then_nothing)).open() as web:
        api = openai.AsyncOpenAI(base_url=f"{web.base_url}/v1", api_key="a", http_client=web)
        stream = await api.completions.create(model="", prompt="", stream=True)
        await anext(stream)
        assert len(port.gate) == 1
        await port.gate.cut_off()
        with pytest.raises(openai.APIError, match="this gateway is stopping"):
            await anext(stream)


async def test_a_stopping_gateway_sends_new_calls_elsewhere():
    async with (port := Port()).open() as web:
        port.gate.draining.set()
        port.server.refuse_new_calls()
        response = await web.post("/v1/completions")
    assert response.status_code == 503
    assert (response.headers["retry-after"], response.headers["connection"]) == ("0", "close")


async def test_a_caller_that_stops_reading_is_cut_off():
    port = Port(events_for_ever, write_timeout=0.05)
    async with port.open() as web, web.stream("POST", "/v1/completions") as response:
        await port.gate.emptied()
        with pytest.raises(httpx2.TransportError):
            await response.aread()


async def test_a_crash_is_logged_and_not_shown(caplog):
    async with Port().open() as web:
        response = await web.post("/v1/completions")
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "inner detail" in caplog.text
    assert "inner detail" not in response.text


async def test_a_busy_port_is_named():
    async with (port := Port()).open():
        with pytest.raises(FatalError, match=f"{port.number}: Address already in use"):
            await port.open().__aenter__()


@pytest.mark.parametrize("mutual", [False, True])
@pytest.mark.parametrize("signer", [None, "ours", "another"])
async def test_tls_takes_the_callers_that_grpc_would(tmp_path, mutual, signer):
    authorities = {"ours": trustme.CA(), "another": trustme.CA()}
    ca, pem = tmp_path / "ca.pem", tmp_path / "server.pem"
    authorities["ours"].cert_pem.write_to_path(ca)
    authorities["ours"].issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.create_default_context(cafile=ca)
    if signer:
        authorities[signer].issue_cert("caller").configure_cert(context)
    refused = mutual and signer != "ours"
    async with Port().open(Tls(ca if mutual else None, pem, pem), context) as web:
        with (
            pytest.raises((httpx2.TransportError, ssl.SSLError))
            if refused
            else contextlib.nullcontext()
        ):
            assert (await web.get("/health")).status_code == 503
