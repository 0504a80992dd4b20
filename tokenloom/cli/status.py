"""`tokenloom status`."""

from collections.abc import Iterator, Sequence
from typing import Any

import click
import grpc
from google.protobuf import json_format

from tokenloom.cli import connection, reporting
from tokenloom.cli.options import option
from tokenloom.cli.printing import table, write, write_json
from tokenloom.client.gateways import Gateways
from tokenloom.client.requests import DEFAULT_ADDRESS
from tokenloom.runtime.errors import FatalError
from tokenloom.v1 import status_pb2 as pb
from tokenloom.v1.status_pb2_grpc import StatusServiceStub

_SECONDS = 10


@click.command()
@option(
    "--address",
    metavar="HOST:PORT",
    default=DEFAULT_ADDRESS,
    help="The gateway to ask, or several separated by commas.",
)
@connection.access_flags
@option("--json", "as_json", is_flag=True, help="Print a line of JSON for each gateway.")
def status(as_json: bool, **flags: Any) -> int:
    """Show a gateway's models, workers, caches and queue."""
    addresses = [each.strip() for each in flags["address"].split(",") if each.strip()]
    if not addresses:
        raise click.UsageError("--address is empty.")
    failed = 0
    for address in addresses:
        try:
            answer = _ask(flags | {"address": address})
        except FatalError as error:
            reporting.current().failed(str(error))
            failed = 1
            continue
        if as_json:
            fields = json_format.MessageToDict(answer, True, preserving_proto_field_name=True)
            write_json({"address": address, **fields})
        else:
            write("\n".join(_describe(address, answer)) + "\n")
    return failed


def _ask(flags: dict[str, Any]) -> pb.GetStatusResponse:
    gateways = connection.opened(Gateways, flags, library=grpc, retry_timeout=0)
    with gateways.channels[0] as channel:
        try:
            answer: pb.GetStatusResponse = StatusServiceStub(channel).GetStatus(
                pb.GetStatusRequest(), timeout=_SECONDS, metadata=gateways.metadata
            )
        except grpc.RpcError as error:
            raise connection.unanswered(flags, error.code(), error.details() or "") from error
    return answer


def _describe(address: str, answer: pb.GetStatusResponse) -> Iterator[str]:
    queue = "reachable" if answer.queue_reachable else "NOT reachable"
    calls = f"{answer.open_calls} open calls"
    yield f"Gateway {address}: release {answer.release}, {calls}, queue {queue}\n"
    models = [
        (
            *(model.name, len(model.workers)),
            sum(worker.load.running for worker in model.workers),
            sum(worker.load.waiting for worker in model.workers),
            model.queued,
        )
        for model in answer.models
    ]
    yield table(("MODEL", "WORKERS", "RUNNING", "WAITING", "QUEUED"), models)
    if workers := [_worker(m.name, worker) for m in answer.models for worker in m.workers]:
        titles = ("WORKER", "MODEL", "RELEASE", "BACKEND", "PRECISION", "FINGERPRINT")
        yield table((*titles, "RUNNING", "WAITING", "KV CACHE"), workers)
        caches = [_cache(worker.load) for model in answer.models for worker in model.workers]
        yield table(("WORKER", "CACHE SIZE", "CACHED TOKENS", "HIT RATE"), caches)
    adapted = [worker for model in answer.models for worker in model.workers if worker.adapters]
    if rows := [(each.load.name or "-", ", ".join(each.adapters)) for each in adapted]:
        yield table(("WORKER", "ADAPTERS"), rows)


def _worker(model: str, worker: pb.WorkerStatus) -> Sequence[object]:
    load = worker.load
    return (
        *(load.name or "-", model, load.release or "-"),
        *(worker.backend, worker.precision, worker.fingerprint),
        *(load.running, load.waiting, f"{load.kv_cache_usage:.0%}"),
    )


def _cache(load: pb.WorkerLoad) -> Sequence[object]:
    rate = f"{load.prefix_cache_hit_rate:.1%}" if load.HasField("prefix_cache_hit_rate") else "-"
    return load.name or "-", load.kv_cache_tokens or "-", load.prefix_cache_tokens, rate
