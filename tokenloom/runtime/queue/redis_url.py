"""From --redis-url to a client: one server, or whichever a group of Sentinels names as master."""

from typing import Any
from urllib.parse import urlsplit

from redis import asyncio as redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tokenloom.runtime.errors import FatalError

_SENTINEL_PORT = 26379


def where(url: str) -> str:
    """Names the server in a message, without the password."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] or parts.path


def open_clients(url: str) -> list[Any]:
    """The client to use, then any others that must be closed with it. Does no I/O."""
    # The client's own retries could push a batch twice.
    options = {"retry": Retry(NoBackoff(), 0), "socket_connect_timeout": 2, "socket_timeout": 5}
    try:
        if urlsplit(url).scheme.endswith("+sentinel"):
            clients = _through_sentinels(url, options)
        else:
            clients = [redis.from_url(url, **options)]
        clients[0].connection_pool.make_connection()  # Checks the URL's options.
    except (ValueError, TypeError):
        raise FatalError(
            "--redis-url must look like redis://:PASSWORD@HOST:PORT/DB, rediss://..., unix://PATH "
            "or redis+sentinel://HOST:PORT,HOST:PORT/MASTER/DB, with only options that redis-py "
            "knows and with any of / ? # @ in the password percent-encoded"
        ) from None
    return clients


def _through_sentinels(url: str, options: dict[str, Any]) -> list[Any]:
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    master, _, database = parts.path.strip("/").partition("/")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not master or not all(address.hostname for address in addresses):
        raise ValueError
    scheme = parts.scheme.removesuffix("+sentinel")
    settings = options | dict(parse_url(f"{scheme}://{login}{at}/{database}?{parts.query}"))
    if settings.pop("connection_class", None):
        settings["ssl"] = True
    own = {name: value for name, value in settings.items() if name.startswith("ssl")}
    own |= {name: settings.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    sentinels: Any = redis.Sentinel(
        [(str(address.hostname), address.port or _SENTINEL_PORT) for address in addresses],
        sentinel_kwargs=options | own | {"socket_timeout": 1},
    )
    return [sentinels.master_for(master, **settings), *sentinels.sentinels]
