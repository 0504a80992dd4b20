"""Fetches a model's files, without downloading weights that no worker could run."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from tokenloom.cli import options, reporting, worker_flags
from tokenloom.cli.children import Child, as_flags, supervising
from tokenloom.runtime import hub
from tokenloom.runtime.adapters import hub_id_of, plain_name, read_adapter_config
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import read_stated
from tokenloom.runtime.pooling_config import read_pooling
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


def fetch_adapters(
    sources: Iterable[hub.ModelSource], models: Mapping[str, Path]
) -> dict[str, dict[str, Path]]:
    """For each model, its adapters' folders by name."""
    found: dict[str, dict[str, Path]] = {name: {} for name in models}
    for source in sources:
        if source.name in models:
            raise FatalError(f"--adapter {source.name} has the name of a model; give it another")
        folder = hub.fetch_adapter(source, reporting.current().progress).absolute()
        found[_model_for(source.name, folder, models)][source.name] = folder
    return found


def _model_for(name: str, adapter: Path, models: Mapping[str, Path]) -> str:
    """The only one that generates text, or else the one that the adapter names."""
    base, fitting = read_adapter_config(adapter).base, dict(models)
    if len(fitting) > 1:
        fitting = {
            model: folder
            for model, folder in fitting.items()
            if not read_pooling(folder) and read_stated(folder).get("model_type") != "whisper"
        }
    if len(fitting) > 1:
        fitting = {
            model: folder
            for model, folder in fitting.items()
            if plain_name(base) in map(plain_name, (model, hub_id_of(folder) or str(folder)))
        }
    if len(fitting) != 1:
        raise FatalError(
            f"--adapter {name} is for {base or 'a model that it does not name'}, and exactly one "
            f"of the models must have that name: {', '.join(models)}"
        )
    return next(iter(fitting))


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
