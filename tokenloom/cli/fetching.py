"""Fetches a model's files, without downloading weights that no worker could run."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from tokenloom.cli import options, reporting, worker_flags
from tokenloom.cli.children import Child, as_flags, supervising
from tokenloom.runtime import hub
from tokenloom.runtime.errors import FatalError
from tokenloom_model.precision import with_precision_of
from tokenloom_model.settings import WorkerSettings


def fetch_model(source: hub.ModelSource, settings: WorkerSettings) -> Path:
    alone = dataclasses.replace(settings, draft_model=None)
    folder = _fetch(source, lambda folder: _check(source.name, folder, alone))
    with_precision_of(folder, settings)  # An export that is unfit is refused before torch loads.
    return folder


def fetch_draft(settings: WorkerSettings, served: Iterable[Path]) -> WorkerSettings:
    """Returns the settings with the draft model, if there is one, as a folder."""
    if not settings.draft_model:
        return settings
    source = hub.ModelSource(settings.draft_model, settings.draft_model)

    def with_draft(draft: Path) -> WorkerSettings:
        return dataclasses.replace(settings, draft_model=str(draft.absolute()))

    def check_pairs(draft: Path) -> None:
        for folder in served:
            _check(source.name, folder, with_draft(draft))

    try:
        return with_draft(_fetch(source, check_pairs))
    except FatalError as error:
        if "--draft-model" in str(error):
            raise
        raise FatalError(f"--draft-model: {error}") from error


def _fetch(source: hub.ModelSource, before_weights: Callable[[Path], None]) -> Path:
    return hub.fetch(source, True, reporting.current().progress, before_weights=before_weights)


def _check(name: str, folder: Path, settings: WorkerSettings) -> None:
    """In a child, because the caller may be a gateway, which never loads torch."""
    values = dataclasses.asdict(settings) | {"folder": folder, "log_level": "error"}
    with supervising() as children:
        children.append(Child(f"the check of {name}", ["check", *as_flags(values)]))
        children[0].ready.result()


@click.command(hidden=True)
@click.option("--folder", type=Path, required=True)
@worker_flags.flags
@options.logs()
def check(folder: Path, **flags: Any) -> None:
    """Fail if the model's small files show that it cannot run."""
    reporter = options.start_reporting(flags)
    from tokenloom_model import startup

    startup.check(folder, worker_flags.settings_from(flags))
    reporter.ready()
