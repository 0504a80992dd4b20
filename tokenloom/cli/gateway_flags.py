"""The flags of a gateway, one for each field of GatewaySettings."""

from tokenloom.cli.options import PORT, POSITIVE, SECONDS, Number, group, host, option
from tokenloom_gateway.settings import GatewaySettings

flags = group(
    host,
    option("--port", type=PORT, default=GatewaySettings.port, help="The public port."),
    option(
        "--worker-port",
        type=PORT,
        default=GatewaySettings.worker_port,
        show_default="a free one",
        help="The port that model workers connect to.",
    ),
    option(
        "--advertise-address",
        metavar="HOST[:PORT]",
        show_default="this host",
        help="Where model workers reach this gateway.",
    ),
    option(
        "--max-backlog",
        type=POSITIVE,
        default=GatewaySettings.max_backlog,
        help="How many requests may wait for a worker.",
    ),
    option(
        "--queue-timeout",
        type=SECONDS,
        default=GatewaySettings.queue_timeout,
        help="Seconds that a request waits for a missing worker, tokenizer worker or Redis.",
    ),
    option(
        "--worker-timeout",
        type=Number(2, 10**9),
        default=GatewaySettings.worker_timeout,
        help="Seconds of silence after which a model worker counts as gone.",
    ),
)
