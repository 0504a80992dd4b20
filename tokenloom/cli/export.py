"""`tokenloom export`: saves a model in the form that workers map into memory."""

import logging
import signal
import sys
from pathlib import Path
from typing import Any

import click

from tokenloom.cli import options
from tokenloom.runtime import hub
from tokenloom.runtime.manifest import EXPORT_PRECISIONS
from tokenloom_model.exports.staging import check_vacant
from tokenloom_model.settings import AUTO_PRECISION

_log = logging.getLogger(__name__)


@click.command()
@click.argument("model")
@click.argument("target", metavar="DIR", type=click.Path(readable=False))
@options.option(
    "--precision",
    type=click.Choice([AUTO_PRECISION, *EXPORT_PRECISIONS]),
    default=AUTO_PRECISION,
    help="What the export runs in; auto is float32, or that of an export given as MODEL.",
)
@options.logs()
def export(model: str, target: str, precision: str, **flags: Any) -> None:
    """Save MODEL, a hub id or a folder, in the new folder DIR.

    --model DIR then needs no network and starts quickly, and the workers on a host share its
    weights. It gives the same answers as MODEL at that precision.
    """
    if not (model and target):
        raise click.UsageError(f"{'DIR' if model else 'MODEL'} is empty.")
    reporter = options.start_reporting(flags)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, lambda number, frame: sys.exit(128 + number))
    place = Path(target).expanduser()
    check_vacant(place)

    def check(folder: Path) -> None:
        from tokenloom_model.exports import writing

        writing.check(folder, precision)

    source = hub.ModelSource.parse(model)
    folder = hub.fetch(source, True, reporter.progress, before_weights=check, licences=True)
    # A path would mean nothing where the export goes.
    is_local = Path(source.location).expanduser().is_dir()
    name = folder.resolve().name if is_local else source.location
    reporter.progress(f"Packing {name}", 0, 1)
    from tokenloom_model.exports.writing import write_export

    manifest = write_export(name, folder, place, precision, reporter.progress)
    size = manifest.weights_bytes / 2**20
    _log.info("Exported %s to %s: %.1f MiB in %s", name, target, size, manifest.precision)
