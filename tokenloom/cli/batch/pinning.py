"""Chooses the model and the date that all of a job's rows are pinned to, in every run of it."""

import contextlib
import dataclasses
import logging
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

import click

from tokenloom.cli import reporting
from tokenloom.cli.batch.record import AFRESH, JobRecord, ModelChange
from tokenloom.client.results import Model
from tokenloom.client.sync import Client
from tokenloom.runtime.errors import FatalError, quoted


def today() -> str:
    return datetime.now(UTC).date().isoformat()


def asked_date(flags: Mapping[str, Any]) -> str:
    _, dated, date = str(flags["fingerprint"] or "").partition("@")
    for form in ("%Y-%m-%d", "%Y-%m-%dT%H:%M:%S"):
        with contextlib.suppress(ValueError):
            return datetime.strptime(date, form).strftime(form)
    if dated:
        raise click.UsageError("--fingerprint takes a date after its @, such as 2026-01-31.")
    return ""


def model_name(client: Client, flags: Mapping[str, Any], named: Collection[str]) -> str:
    """Empty for the gateway's only model of the kind. `named` are the models that rows ask for."""
    if flags["address"] and flags["model"]:  # A service of our own has just the one.
        return str(flags["model"])
    served = {model.name for model in client.list_models(timeout=10) if model.name in named}
    return served.pop() if len(served) == 1 else ""


def live_models(client: Client, name: str, with_defaults: bool, task: str) -> list[Model]:
    """A job that takes a checkpoint's defaults is pinned to those too."""
    return [
        dataclasses.replace(model, fingerprint=f"{model.fingerprint}+{model.defaults}")
        if with_defaults and model.defaults
        else model
        for model in client.list_models(timeout=10)
        if model.workers and not model.speech and model.task in ("", task)
        if model.name == name or not (name or model.base_model)
    ]


def choose_model(
    live: list[Model], flags: Mapping[str, Any], earlier: JobRecord | None, next_row: int
) -> Model:
    asked = str(flags["fingerprint"] or "").partition("@")[0]
    served = ", ".join(f"{model.name} ({model.fingerprint})" for model in live) or "none"
    fitting = [m for m in live if asked in ("", m.fingerprint, m.fingerprint.partition("+")[0])]
    if not fitting:
        raise FatalError(f"no worker has the model and fingerprint asked for; there is {served}")
    if earlier:
        last = earlier.model_at(next_row)
        if same := [model for model in fitting if model.fingerprint == last.fingerprint]:
            fitting = same
        elif flags["embed"] or not flags["allow_model_change"]:
            cure = "go on with that one by adding --allow-model-change, or"
            if flags["embed"]:
                cure = "vectors of the two do not belong in one file, so"
            raise FatalError(
                f"{flags['output']} is from a job that ran on {last.model} ({last.fingerprint}), "
                f"and the model here is {served}: its weights, tokenizer, defaults, precision or "
                f"back end differ; {cure} {AFRESH}"
            )
    model = max(fitting, key=lambda model: model.workers)
    if not model.exact:
        warning = f"The {model.backend} back end is not exact, so another run may answer otherwise"
        reporting.current().log(logging.WARNING, warning)
    return model


def check_named(model: Model, named: Collection[str]) -> None:
    """Once, where each row would fail for it."""
    if named and model.name not in named:
        raise FatalError(other_model(min(named), model.name))


def other_model(named: str, served: str) -> str:
    return (
        f"the body's model is {quoted(named)} and the job's is {served!r}; choose the job's with "
        "--model, or pass over the body's with --ignore model"
    )


def pinned(record: JobRecord, model: Model, next_row: int, has_chats: bool) -> JobRecord:
    """The record of a job that goes on from `next_row`."""
    if next_row > record.rows:
        return record
    last = record.model_at(next_row)
    if next_row > 1 and last.fingerprint != model.fingerprint:
        reporting.current().log(
            logging.WARNING,
            f"From row {next_row:,} on, {model.name} ({model.fingerprint}) answers in place of "
            f"{last.model} ({last.fingerprint})",
        )
    record = record.going_on(ModelChange(next_row, model.name, model.fingerprint))
    return dataclasses.replace(record, date=record.date or (today() if has_chats else ""))
