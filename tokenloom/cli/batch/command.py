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

from tokenloom.cli import connection, reporting, request_flags
from tokenloom.cli.batch import openai_requests, pinning
from tokenloom.cli.batch.input_file import FORMATS, read_rows
from tokenloom.cli.batch.job import Answer, Job, Meter
from tokenloom.cli.batch.output import Output, open_output
from tokenloom.cli.batch.record import AFRESH, JobRecord, load_record, save_record
from tokenloom.cli.batch.rows import INPUT_RULES, Layout, Spool
from tokenloom.cli.batch.table_quotes import QUOTES
from tokenloom.cli.batch.tasks import JOB_OPTIONS, Embed, Generate, Score, Task
from tokenloom.cli.options import POSITIVE, encoding, on_command_line, option, settings_from
from tokenloom.cli.score import score_flags
from tokenloom.cli.text_input import check_argument
from tokenloom.client.results import TokenloomError
from tokenloom.runtime.errors import FatalError

SOME_ROWS_FAILED = 3  # The exit status.
# Those that decide answers, and so are in the job's record. A cache's salt decides none.
_FLAGS: dict[type[Task], set[str]] = {
    Generate: {*Generate.row_settings, *JOB_OPTIONS, "chat", "system"}
    - openai_requests.NAMES
    - {"cache_salt"},
    Score: {*Score.row_settings, "per_token"} - {"cache_salt"},
    Embed: {*Embed.row_settings, *Embed.job_options} - {"cache_salt"},
}
_ERRORS_SHOWN = 10
_CUT_FORMAT = "the answer ran out of tokens before the format was complete"


@click.command()
@click.argument("file", type=click.File("rb"), metavar="INPUT")
@option("--output", type=Path, metavar="OUT", required=True, help="The JSON Lines file to write.")
@option("--format", type=click.Choice(FORMATS), show_default="by name", help="What INPUT is.")
@option("--column", metavar="NAME", help="The column or field of prompts.  [default: prompt]")
@option("--id-column", metavar="NAME", help="The column or field of ids.  [default: id]")
@option(
    *("--ignore", "ignored"),
    metavar="NAME",
    multiple=True,
    help="Pass over this column or field, even if it looks like a setting. Repeatable.",
)
@encoding
@option(
    "--quotes",
    type=click.Choice(QUOTES),
    show_default="csv, unless that may merge rows",
    help="Whether a table's quotes enclose cells, or are part of their text.",
)
@option(
    "--allow-model-change",
    is_flag=True,
    help="If the job's fingerprint has gone, go on with the model that is here.",
)
@option("--concurrency", type=click.IntRange(1, 4096), default=256, help="Rows to send at once.")
@request_flags.flags
@option("--continue-final-message", is_flag=True, help="Go on from each chat's last message.")
@option("--score", is_flag=True, help="Score each row's text, and generate nothing.")
@score_flags
@option("--embed", is_flag=True, help="Embed each row's text, with an embedding model.")
@option("--prompt-name", metavar="NAME", help="With --embed: the model's prompt to put first.")
@option("--prompt", metavar="TEXT", help="With --embed: your own, such as 'passage: ' for E5.")
@option("--dimensions", type=POSITIVE, help="With --embed: keep only so many of each vector's.")
@option("--truncate", is_flag=True, help="With --embed: cut texts that are too long, and say so.")
@connection.flags
def batch(file: BinaryIO, **flags: Any) -> int:
    """Generate for, score or embed every row of INPUT: plain text, JSON Lines, CSV or TSV.

    Run it again to continue a job that was stopped. The exit status is 0 if every row has an
    answer, 3 if some have an error line instead or ran out of tokens before their format was
    complete, and 1 if the job did not finish.
    """
    if file.isatty():
        raise click.UsageError("Give a file as INPUT, or pipe rows in.")
    _check_output(flags["output"], file)
    name = "standard input" if file.name == "<stdin>" else file.name
    task = _task(flags)
    with (
        open_output(flags["output"], task) as output,
        # Beside the output, because the usual temporary folder may be held in memory.
        tempfile.TemporaryFile(dir=output.path.parent) as copy,
    ):
        earlier = None if output.is_empty else load_record(output.path)
        rules = earlier.input_rules if earlier else INPUT_RULES
        layout = settings_from(Layout, flags | {"rules": rules})
        spool = Spool(read_rows(file, name, layout, task.row_settings), copy, task.is_chat)
        date = pinning.asked_date(flags)
        record = JobRecord(task.name, spool.count, spool.sha256, dict(task.settings), date=date)
        if earlier:
            if difference := earlier.difference(record):
                raise FatalError(f"{output.path} is from a job that {difference}; {AFRESH}")
            record = dataclasses.replace(earlier, date=earlier.date or record.date)
        output.verify(spool.read())
        with connection.connect(flags) as client:
            call = {"priority": flags["priority"] or "bulk", "timeout": flags["timeout"]}
            call["cache_salt"] = flags["cache_salt"] or ""
            call["model"] = pinning.model_name(client, flags, spool.models)
            task.try_out(client, call)
            next_row = output.rows + 1
            defaults = spool.has_model_defaults or flags["model_defaults"]
            models = pinning.live_models(client, call["model"], defaults, task.model_task)
            model = pinning.choose_model(models, flags, earlier, next_row)
            pinning.check_named(model, spool.models)
            record = pinning.pinned(record, model, next_row, spool.has_chats)
            if record != earlier:
                save_record(output.path, record)
            task.begin(model, record)
            call["fingerprint"] = model.fingerprint
            job = Job(task, client, call, flags["concurrency"])
            unanswered = islice(spool.read(), output.rows, None)
            with contextlib.closing(job.answers(unanswered)) as answers:
                _write(answers, output, spool.count)
    return SOME_ROWS_FAILED if output.failed_rows or output.cut_formats else 0


def _check_output(path: Path, source: BinaryIO) -> None:
    if str(path) == "-":
        raise click.UsageError("--output needs a file, from which the job can be continued.")
    if path.exists() and os.path.samestat(path.stat(), os.fstat(source.fileno())):
        raise click.UsageError("--output is the input; name another file.")


def _task(flags: Mapping[str, Any]) -> Task:
    if flags["score"] and flags["embed"]:
        raise click.UsageError("--score does not go with --embed.")
    if flags["embed"] and not (flags["address"] or flags["model"]):
        raise click.UsageError("--embed needs an embedding model as --model, or an --address.")
    kind = Score if flags["score"] else Embed if flags["embed"] else Generate
    for parameter in click.get_current_context().command.params:
        for other in _FLAGS.keys() - {kind}:
            if parameter.name in _FLAGS[other] and on_command_line(parameter.name):
                relation = (
                    f"needs --{other.name}"
                    if kind is Generate
                    else f"does not go with --{kind.name}"
                )
                raise click.UsageError(f"{parameter.opts[0]} {relation}.")
    check_argument(flags["context"])
    check_argument(flags["prompt"] or "")
    given = {name: flags[name] for name in sorted(_FLAGS[kind])}
    given = {k: v for k, v in given.items() if v not in (None, ()) and v is not False}
    if given.get("context") == "":
        del given["context"]
    return kind(json.loads(json.dumps(given)))  # As they come back from a record.


def _write(answers: Iterator[Answer], output: Output, total: int) -> None:
    reporter = reporting.current()
    if 0 < output.rows < total:
        reporter.log(logging.INFO, f"Continuing after row {output.rows:,} of {total:,}")
    meter, shown = Meter(output.rows, total), 0
    reporter.progress("Batch", meter.done, total, meter.describe())
    try:
        for number, row, fields, tokens in answers:
            cut_formats = output.cut_formats
            output.append(number, row, fields)
            meter.add(tokens)
            reporter.progress("Batch", meter.done, total, meter.describe())
            if shown < _ERRORS_SHOWN and ("error" in fields or output.cut_formats > cut_formats):
                problem = fields["error"]["message"] if "error" in fields else _CUT_FORMAT
                reporter.failed(f"line {row.line}: {problem}")
                shown += 1
    except TokenloomError as error:
        raise FatalError(
            f"{error}. {output.rows:,} of {total:,} rows are written; run the same command again "
            "to continue"
        ) from error
    rate = f", at {meter.rate}" if meter.has_run else " from an earlier run"
    failed = f"; {output.failed_rows:,} of them failed" if output.failed_rows else ""
    reporter.log(logging.INFO, f"{output.path} has all {total:,} rows{rate}{failed}")
    if output.cut_rows:
        formats = f", {output.cut_formats:,} of them before their format was complete"
        reporter.log(
            logging.WARNING,
            f"{output.cut_rows:,} of {total:,} rows ran out of tokens"
            f'{formats if output.cut_formats else ""}; their finish_reason is "length", and '
            "max_new_tokens sets the limit",
        )
