"""Who is calling: API keys, TLS, and how much each key may have running at once."""

import codecs
import contextlib
import functools
import hashlib
import sys
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from tokenloom.runtime.errors import FatalError, RequestError, fatal_os_errors, overloaded
from tokenloom.runtime.trust import checked_tls
from tokenloom.tls import Tls
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.counts import Count
from tokenloom_gateway.admission.limits import Allowance, Take
from tokenloom_gateway.settings import GatewaySettings

_RETRY_SECONDS = 0.25
# Beyond a key's limit, for calls that hold no sequence, such as an idle Exchange.
SPARE_CALLS = 1024
_MAX_FILE_BYTES = 16 << 20
CALLER_NAME = ContextVar("caller", default="")  # Of the call that the running task serves.


def _memory() -> Allowance:
    return Allowance(limits.MAX_HELD_BYTES, "bytes of requests in memory")


@dataclass(eq=False)
class Caller:
    """An API key or, on a gateway without keys, one connection of a host."""

    name: str  # The key's digest, or the host's address.
    connection: str = ""  # Empty for a key.
    limit: int = sys.maxsize  # Sequences at once.
    memory: Allowance = field(default_factory=_memory)  # Shared with the gateway's other callers.
    _held: Count = field(default_factory=Count)
    _calls: Count = field(default_factory=Count)

    @property
    def room(self) -> int:
        """How many more sequences it may have running."""
        return self.limit - self._held.total

    @functools.cached_property
    def id(self) -> bytes:
        """What workers know it by."""
        return _digest(self.name)[:16]

    def scope(self, cache_salt: str) -> bytes:
        """Only rows of one scope share cached prefixes. No salt reaches into another key's."""
        if not cache_salt:
            return self.id
        owner = b"" if self.connection else self.id
        return _digest(f"{owner.hex()}/{cache_salt}")[:16]

    def keeping(self, size: int = 0) -> contextlib.AbstractContextManager[Take]:
        """Counts that many bytes, and any more that are taken, toward the gateway's memory."""
        return self.memory.claim(self.name, size)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Keeps one key from taking all of the gateway's open calls."""
        before = self._calls.add(1) - 1
        try:
            if before >= self.limit + SPARE_CALLS:
                raise overloaded(f"this API key has {before} open calls, which is its limit")
            yield
        finally:
            self._calls.add(-1)

    @contextlib.contextmanager
    def holding(self, sequences: int) -> Iterator[None]:
        """A request that is larger than the limit may run, but only alone."""
        before = self._held.add(sequences) - sequences
        try:
            if before and before + sequences > self.limit:
                raise overloaded(
                    f"this API key has {before} sequences running, the request adds {sequences} "
                    f"and its limit is {self.limit}",
                    _RETRY_SECONDS,
                )
            yield
        finally:
            self._held.add(-sequences)


class Callers:
    def __init__(self, keys: Mapping[str, int], new_count: Callable[[], Count] = Count):
        """`keys` have their limits. With none, anyone may call."""
        self._memory = _memory()
        # By digest, so that the time a look-up takes says nothing about a key.
        self._by_digest = {
            (digest := _digest(key)): Caller(
                digest.hex(), "", limit, self._memory, new_count(), new_count()
            )
            for key, limit in keys.items()
        }

    def identify(self, authorization: str, peer: str) -> Caller:
        """`peer` is written as gRPC writes it, such as "ipv6:[::1]:50000"."""
        if not self._by_digest:
            return Caller(host_of(peer), connection=peer, memory=self._memory)
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            problem = "this gateway needs an API key; send 'authorization: Bearer KEY'"
        elif caller := self._by_digest.get(_digest(key.strip())):
            return caller
        else:
            problem = "this gateway does not know that API key"
        raise RequestError(grpc.StatusCode.UNAUTHENTICATED, problem)


def host_of(peer: str) -> str:
    """The same for a host's every connection, to either port and in either family."""
    host = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
    return "127.0.0.1" if host == "::1" else host.removeprefix("::ffff:")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def read_keys(path: Path, default_limit: int) -> dict[str, int]:
    """Each line is a key and perhaps its limit. No message repeats a line, which is a secret."""
    keys = {}
    for number, line in enumerate(_text(path).splitlines(), 1):
        words = f" {line}".replace("\t", " ").partition(" #")[0].split()
        if not words:
            continue
        key, *rest = words
        limit = " ".join(rest) or str(default_limit)
        if not (key.isascii() and key.isprintable()):
            problem = "a key can hold only printable ASCII"
        elif key in keys:
            problem = "this key is listed twice"
        elif not (limit.isascii() and limit.isdigit() and len(limit) < 20 and int(limit) > 0):
            problem = "write a key, and after it nothing or a limit of 1 or more"
        else:
            keys[key] = int(limit)
            continue
        raise FatalError(f"--api-keys {path}, line {number}: {problem}")
    if not keys:
        raise FatalError(f"--api-keys {path} holds no key")
    return keys


def _text(path: Path) -> str:
    with fatal_os_errors(f"read --api-keys {path}"), path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise FatalError(f"--api-keys {path} is larger than {_MAX_FILE_BYTES >> 20} MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


@dataclass(frozen=True)
class Access:
    """What guards the public port. It is read first, so that a mistake shows at once."""

    keys: Mapping[str, int] = field(repr=False)
    tls: Tls | None

    @classmethod
    def read(cls, settings: GatewaySettings) -> "Access":
        """Raises FatalError."""
        tls = None
        if settings.tls_cert and settings.tls_key:
            tls = checked_tls(Tls(settings.tls_client_ca, settings.tls_cert, settings.tls_key))
        elif settings.tls_cert or settings.tls_key or settings.tls_client_ca:
            raise FatalError("TLS needs both --tls-cert and --tls-key")
        keys = read_keys(settings.api_keys, settings.key_concurrency) if settings.api_keys else {}
        return cls(keys, tls)
