"""The entry point: one line for any expected failure, and nothing from libraries."""

import contextlib
import os
import signal
import sys
import warnings
from importlib import import_module
from typing import NoReturn

# Each command's module. A role starts sooner for loading only its own.
_COMMANDS = {
    "batch": "batch.command",
    "bench": "bench",
    "check": "fetching",
    "export": "export",
    "gateway": "roles",
    "gateway-process": "gateway_processes",
    "generate": "generate",
    "score": "score",
    "serve": "serve",
    "status": "status",
    "tokenizer": "roles",
    "transcribe": "transcribe",
    "worker": "roles",
}


def _quiet_libraries() -> None:
    warnings.simplefilter("ignore")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Children are always new programs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's matrices are small here.


def _terminate(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)


def _run() -> int:
    import click

    from tokenloom.cli import reporting
    from tokenloom.client.results import TokenloomError
    from tokenloom.runtime.errors import FatalError

    @click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
    @click.version_option(package_name="tokenloom")
    def tokenloom() -> None:
        """Generate text and transcribe speech, exactly and fast, as a gRPC service."""

    for name in _COMMANDS.keys() & sys.argv[1:2] or _COMMANDS:
        module = import_module(f"tokenloom.cli.{_COMMANDS[name]}")
        tokenloom.add_command(getattr(module, name.replace("-", "_")))
    try:
        return int(tokenloom.main(prog_name="tokenloom", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return 128 + signal.SIGINT
    except (FatalError, TokenloomError, OSError) as error:
        reporting.current().failed(str(error))
        return 1
    finally:
        reporting.current().close()


def main() -> NoReturn:
    _quiet_libraries()
    if None in (sys.stdin, sys.stdout, sys.stderr):
        sys.exit("Error: a standard stream is closed; redirect it to /dev/null instead")
    signal.signal(signal.SIGTERM, _terminate)
    try:
        status = _run()
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit as exit_:
        status = exit_.code if isinstance(exit_.code, int) else 1
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    # All is closed by now. Tearing down torch and gRPC's threads would only add a wait and noise.
    os._exit(status)
