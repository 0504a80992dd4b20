"""Lets web pages of the listed origins read this port's answers."""

from collections.abc import Collection

from aiohttp import web

_EXPOSED = "Request-Id, Retry-After, Retry-After-Ms, X-Request-Id, X-Should-Retry"


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def headers_for(request: web.Request, origins: Collection[str]) -> dict[str, str]:
    if not origins:
        return {}
    headers, origin = {"Vary": "Origin"}, request.headers.get("Origin", "")
    if "*" not in origins and origin not in origins:
        return headers
    headers["Access-Control-Allow-Origin"] = "*" if "*" in origins else origin
    if not is_preflight(request):
        return headers | {"Access-Control-Expose-Headers": _EXPOSED}
    wanted = request.headers.get("Access-Control-Request-Headers", "")
    return headers | {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": wanted if wanted.isascii() else "",
        "Access-Control-Max-Age": "600",
    }
