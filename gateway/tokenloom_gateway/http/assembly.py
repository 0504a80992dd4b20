"""Puts the HTTP port together from the parts that the gRPC port uses."""

from tokenloom.runtime.health import Health
from tokenloom_gateway.admission.gate import Gate
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.generation.generator import Generator
from tokenloom_gateway.http.audio import AudioRoutes
from tokenloom_gateway.http.server import HttpServer
from tokenloom_gateway.http.text import TextRoutes
from tokenloom_gateway.http.uploads import Uploads
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.speech.audio.spool import Spool
from tokenloom_gateway.speech.transcriber import Transcriber


def http_server(
    settings: GatewaySettings,
    gate: Gate,
    health: Health,
    catalog: Catalog,
    generator: Generator,
    transcriber: Transcriber,
    spool: Spool,
) -> HttpServer:
    text = TextRoutes(catalog, generator, settings.max_backlog)
    audio = AudioRoutes(transcriber, Uploads(spool))
    routes = text.table | audio.table
    return HttpServer(settings, gate, health, routes)
