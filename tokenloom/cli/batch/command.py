"""The command: its flags, and a job from start or from where it stopped."""

import contextlib
import dataclasses
import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import click
from click.core import ParameterSource

from tokenloom.cli import connection, reporting, request_flags
from tokenloom.cli.batch.job import Answer, Job
from tokenloom.cli.batch.meter import Meter
from tokenloom.cli.batch.output import Output, open_output
from tokenloom.cli.batch.reading import FORMATS, Layout, read_rows
from tokenloom.cli.batch.record import AFRESH, JobRecord, load_record, save_record
from tokenloom.cli.batch.rows import Spool
from tokenloom.cli.batch.tasks import Generate, Score, Task
from tokenloom.cli.options import option
from tokenloom.cli.score import score_flags
from tokenloom.cli.text_input import check_argument
from tokenloom.client.results import Model, TokenloomError
from tokenloom.client.sync import Client
from tokenloom.runtime.errors import FatalError

SOME_ROWS_FAILED = 3  # The exit status.
_FLAGS = {
    Generate: {*Generate.row_settings, "chat", "system"},
    Score: {*Score.row_settings, "per_token"},
}
_ERRORS_SHOWN = 10


@click.command()
@click.argument("file", type=click.File("rb"), metavar="INPUT")
@option("--output", type=Path, metavar="OUT", required=True, help="The JSON Lines file to write.")
@option("--format", type=click.Choice(FORMATS), show_default="by name", help="What INPUT is.")
@option("--column", metavar="NAME", help="The column or field of prompts.  [default: prompt]")
@option("--id-column", metavar="NAME", help="The column or field of ids.  [default: id]")
@option("--concurrency", type=click.IntRange(1, 4096), default=256, help="Rows to send at once.")
@request_flags.flags
@option("--score", is_flag=True, help="Score each row's text, and generate nothing.")
@score_flags
@connection.flags
def batch(file: BinaryIO, **flags: Any) -> int:
    """Generate for, or score, every row of INPUT: plain text, JSON Lines, CSV or TSV.

    Run it again to continue a job that was stopped. The exit status is 0 if every row has an
    answer, 3 if some have an error line instead, and 1 if the job did not finish.
    """
    if file.isatty():
        raise click.UsageError("Give a file as INPUT, or pipe rows in.")
    _check_output(flags["output"], file)
    name = "standard input" if file.name == "<stdin>" else file.name
    task = _task(flags)
    layout = Layout(flags["format"], flags["column"], flags["id_column"])
    with (
        open_output(flags["output"], task.prompt_field) as output,
        # Beside the output, because the usual temporary folder may be held in memory.
        tempfile.TemporaryFile(dir=output.path.parent) as copy,
    ):
        spool = Spool(read_rows(file, name, layout, task.row_settings), copy)
        record = JobRecord(task.name, spool.count, spool.sha256, dict(task.settings))
        earlier = None if output.is_empty else load_record(output.path)
        if earlier and (difference := earlier.difference(record)):
            raise FatalError(f"{output.path} is from a job that {difference}; {AFRESH}")
        output.verify(spool.read())
        with connection.connect(flags) as client:
            call = {"priority": flags["priority"] or "bulk", "timeout": flags["timeout"]}
            task.try_out(client, call)
            model = _choose_model(client, flags, earlier)
            if not earlier:
                chosen = dataclasses.replace(
                    record, model=model.name, fingerprint=model.fingerprint
                )
                save_record(output.path, chosen)
            call["fingerprint"] = model.fingerprint
            job = Job(task, client, call, flags["concurrency"])
            with contextlib.closing(
                job.answers(islice(spool.read(), output.rows, None))
            ) as answers:
                _write(answers, output, spool.count)
    return SOME_ROWS_FAILED if output.failed_rows else 0


def _check_output(path: Path, source: BinaryIO) -> None:
    if str(path) == "-":
        raise click.UsageError("--output needs a file, from which the job can be continued.")
    if path.exists() and os.path.samestat(path.stat(), os.fstat(source.fileno())):
        raise click.UsageError("--output is the input; name another file.")


def _task(flags: Mapping[str, Any]) -> Task:
    kind, other = (Score, Generate) if flags["score"] else (Generate, Score)
    context = click.get_current_context()
    for parameter in context.command.params:
        source = context.get_parameter_source(name := parameter.name or "")
        if name in _FLAGS[other] and source is ParameterSource.COMMANDLINE:
            relation = "does not go with" if flags["score"] else "needs"
            raise click.UsageError(f"{parameter.opts[0]} {relation} --score.")
    check_argument(flags["context"])
    given = {name: flags[name] for name in sorted(_FLAGS[kind])}
    given = {k: v for k, v in given.items() if v not in (None, ()) and v is not False}
    if given.get("context") == "":
        del given["context"]
    return kind(json.loads(json.dumps(given)))  # As they come back from a record.


def _choose_model(client: Client, flags: Mapping[str, Any], earlier: JobRecord | None) -> Model:
    """One fingerprint answers all of a job, in every run of it."""
    name = flags["model"] if flags["address"] else None  # A service of our own has just the one.
    live = [m for m in client.list_models(timeout=10) if m.workers and name in (None, "", m.name)]
    wanted = {flags["fingerprint"], earlier and earlier.fingerprint} - {None, ""}
    if not (fitting := [model for model in live if wanted <= {model.fingerprint}]):
        served = ", ".join(f"{model.name} ({model.fingerprint})" for model in live) or "none"
        if earlier:
            raise FatalError(
                f"{flags['output']} is from a job that ran on {earlier.model} "
                f"({earlier.fingerprint}), and the model here is {served}: its weights, tokenizer, "
                f"precision or back end differ; {AFRESH}"
            )
        raise FatalError(f"no worker has the model and fingerprint asked for; there is {served}")
    model = max(fitting, key=lambda model: model.workers)
    if not model.exact:
        warning = f"The {model.backend} back end is not exact, so another run may answer otherwise"
        reporting.current().log(logging.WARNING, warning)
    return model


def _write(answers: Iterator[Answer], output: Output, total: int) -> None:
    reporter = reporting.current()
    if 0 < output.rows < total:
        reporter.log(logging.INFO, f"Continuing after row {output.rows:,} of {total:,}")
    meter, failed_before = Meter(output.rows, total), output.failed_rows
    reporter.progress("Batch", meter.done, total, meter.describe())
    try:
        for number, row, fields, tokens in answers:
            output.append(number, row, fields)
            meter.add(tokens)
            reporter.progress("Batch", meter.done, total, meter.describe())
            if "error" in fields and output.failed_rows - failed_before <= _ERRORS_SHOWN:
                reporter.failed(f"line {row.line}: {fields['error']['message']}")
    except TokenloomError as error:
        raise FatalError(
            f"{error}. {output.rows:,} of {total:,} rows are written; run the same command again "
            "to continue"
        ) from error
    rate = f", at {meter.rate}" if meter.has_run else " from an earlier run"
    failed = f"; {output.failed_rows:,} of them failed" if output.failed_rows else ""
    reporter.log(logging.INFO, f"{output.path} has all {total:,} rows{rate}{failed}")
