"""The flags of a gateway, one for each field of GatewaySettings."""

from pathlib import Path

import click

from tokenloom.cli import server_flags
from tokenloom.cli.options import FILE, PORT, POSITIVE, SECONDS, Number, group, host, option
from tokenloom_gateway.settings import GatewaySettings

flags = group(
    host,
    option("--port", type=PORT, default=GatewaySettings.port, help="The public port."),
    option("--http-port", type=PORT, help="Also serve an OpenAI-compatible API on this port."),
    option(
        "--worker-port",
        type=PORT,
        default=GatewaySettings.worker_port,
        show_default="a free one",
        help="The port that model workers connect to.",
    ),
    server_flags.health_port,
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
    option(
        "--write-timeout",
        type=SECONDS,
        default=GatewaySettings.write_timeout,
        help="Seconds after which a caller that reads nothing is cancelled.",
    ),
    option(
        "--max-connection-age",
        type=Number(1, 2_000_000),
        show_default="never",
        help="Seconds after which a caller is asked to reconnect. Its open calls go on.",
    ),
    server_flags.drain_timeout,
    option("--tls-cert", type=FILE, help="Serve the public port with TLS: its certificate chain."),
    option("--tls-key", type=FILE, help="The certificate's key."),
    option("--tls-client-ca", type=FILE, help="Mutual TLS: who must have signed each caller."),
    option(
        "--api-keys",
        type=FILE,
        help="Require an API key. Each line is a key, or a key and its concurrency limit.",
    ),
    option(
        "--key-concurrency",
        type=POSITIVE,
        default=GatewaySettings.key_concurrency,
        help="How many sequences a key with no limit of its own may have open.",
    ),
    option(
        "--max-audio-hours",
        type=Number(0, 10**6, min_open=True),
        default=GatewaySettings.max_audio_hours,
        help="The longest audio file to accept.",
    ),
    option(
        "--spool-mib",
        type=POSITIVE,
        default=GatewaySettings.spool_mib,
        help="Disk for all the audio that is being transcribed.",
    ),
    option(
        "--spool-dir",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        show_default="the temporary folder",
        help="Where that audio is kept.",
    ),
)
