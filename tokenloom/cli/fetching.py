"""Fetches a model's files, without downloading weights that no worker could run."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from tokenloom.cli import options, reporting, worker_flags
from tokenloom.cli.children import Child, as_flags, supervising
from tokenloom.runtime import hub
from tokenloom_model.settings import WorkerSettings


def fetch_model(source: hub.ModelSource, settings: WorkerSettings) -> Path:
    def check(folder: Path) -> None:
        """In a child, because the caller may be a gateway, which never loads torch."""
        values = dataclasses.asdict(settings) | {"folder": folder, "log_level": "error"}
        with supervising() as children:
            children.append(Child(f"the check of {source.name}", ["check", *as_flags(values)]))
            children[0].ready.result()

    return hub.fetch(source, True, reporting.current().progress, before_weights=check)


@click.command(hidden=True)
@click.option("--folder", type=Path, required=True)
@worker_flags.flags
@options.logs()
def check(folder: Path, **flags: Any) -> None:
    """Fail if the model's small files show that it cannot run."""
    reporter = options.start_reporting(flags)
    from tokenloom_model import startup

    startup.check(folder, options.settings_from(WorkerSettings, flags))
    reporter.ready()
