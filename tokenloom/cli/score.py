"""`tokenloom score`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import click
import grpc

from tokenloom.cli import connection, reporting
from tokenloom.cli.options import count, encoding, group, option
from tokenloom.cli.printing import write_json
from tokenloom.cli.request_flags import cache_salt
from tokenloom.cli.text_input import check_argument, decode
from tokenloom.client.results import Score, Scores, TokenloomError

_LINES_PER_CALL = 128

score_flags = group(
    option("--context", default="", show_default=False, help="Text that comes before every line."),
    count("--stride", "Score a line past the context in windows this far apart."),
    option("--per-token", is_flag=True, help="Also give each token's id and log-probability."),
)


@click.command()
@click.argument("file", type=click.File("rb"), default="-")
@encoding
@score_flags
@cache_salt
@connection.flags
def score(file: BinaryIO, context: str, stride: int | None, per_token: bool, **flags: Any) -> int:
    """Print the log-probability and perplexity of each line of FILE, or of standard input.

    Each result is a line of JSON. Blank lines are passed over.
    """
    if file.isatty():
        raise click.UsageError("Give a FILE, or pipe lines in.")
    name = "standard input" if file.name == "<stdin>" else file.name
    every = decode(file, name, flags["encoding"]).split("\n")
    # Files that were joined end to end have a byte-order mark where each began.
    numbered = enumerate((text.removeprefix("\ufeff") for text in every), 1)
    lines = [(number, text) for number, text in numbered if text.strip()]
    status = 0
    with connection.connect(flags) as client:
        reporter = reporting.current()
        call: Callable[..., Any] = partial(
            client.score,
            context=check_argument(context),
            stride=stride,
            cache_salt=flags["cache_salt"] or "",
            timeout=flags["timeout"],
        )
        call("")  # A fault in the flags is reported once, and not for each line.
        for start in range(0, len(lines), _LINES_PER_CALL):
            part = lines[start : start + _LINES_PER_CALL]
            reporter.progress("Scoring", start, len(lines))
            results = list(_score_each(call, [text for _, text in part]))
            reporter.progress("Scoring", len(lines), len(lines))  # Clears the bar from the screen.
            for (number, text), result in zip(part, results, strict=True):
                record: dict[str, object] = {"line": number, "text": text}
                if isinstance(result, TokenloomError):
                    problem = result.message.replace("texts[0]", "the line")
                    reporter.failed(f"line {number}: {problem}")
                    record["error"], status = {"code": result.code.name, "message": problem}, 1
                else:
                    record |= score_fields(result, per_token)
                write_json(record)
    return status


def _score_each(
    call: Callable[[list[str]], Scores], texts: list[str]
) -> Iterator[Score | TokenloomError]:
    """One bad text fails a whole call, before any work is done, so halving finds it cheaply."""
    try:
        yield from call(texts)
    except TokenloomError as error:
        if error.code not in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED):
            raise
        if len(texts) == 1:
            yield error
        else:
            yield from _score_each(call, texts[: len(texts) // 2])
            yield from _score_each(call, texts[len(texts) // 2 :])


def score_fields(result: Score, per_token: bool) -> dict[str, object]:
    fields: dict[str, object] = {
        "tokens": len(result.token_ids),
        "logprob": result.logprob,
        "perplexity": result.perplexity,
    }
    if per_token:
        fields |= {"token_ids": result.token_ids, "logprobs": result.logprobs}
    return fields
