"""`tokenloom generate`."""

import contextlib
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from tokenloom.cli import connection, reporting, request_flags
from tokenloom.cli.options import encoding, option
from tokenloom.cli.printing import JsonPrinter, TextPrinter, write
from tokenloom.cli.text_input import check_argument, decode
from tokenloom.client.results import Generation, Output
from tokenloom.client.sync import Client

Messages = list[dict[str, str]]


@click.command()
@click.argument("prompts", nargs=-1, metavar="[PROMPT]...")
@request_flags.flags
@option(
    "--echo/--no-echo",
    default=None,
    show_default="on a terminal",
    help="Print each prompt before its continuation.",
)
@option("--json", "as_json", is_flag=True, help="Print a line of JSON for each prompt.")
@encoding
@connection.flags
def generate(prompts: tuple[str, ...], **flags: Any) -> int:
    """Stream the continuation of each PROMPT, or of standard input.

    The prompts run as one batch and are printed in order. With no prompt on a terminal, it asks
    for one after another. The exit status is 1 if a prompt fails, or if an answer runs out of
    tokens before its --json-schema or --regex is complete.
    """
    interactive = not prompts and sys.stdin.isatty()
    texts = [check_argument(prompt) for prompt in prompts]
    if not texts and not interactive:
        # Less the line ending that `echo` and editors add.
        texts = [decode(sys.stdin.buffer, "standard input", flags["encoding"]).removesuffix("\n")]
    history = request_flags.opening_messages(flags)
    with connection.connect(flags) as client:
        if interactive:
            return _converse(client, history, flags)
        answers = _answer(client, texts, history, flags)
        return int(any(answer.error or _breaks_format(answer, flags) for answer in answers))


def _answer(
    client: Client, texts: Sequence[str], history: Messages | None, flags: Mapping[str, Any]
) -> list[Generation]:
    """Prints the answers as they come, and returns them whole."""
    begun = [{"role": "assistant", "content": flags["prefill"]}] if flags["prefill"] else []
    prompts: list[Any] = [
        text if history is None else [*history, {"role": "user", "content": text}, *begun]
        for text in texts
    ]
    scores = flags["logprobs"], flags["prompt_logprobs"]
    echo = sys.stdout.isatty() and history is None if flags["echo"] is None else flags["echo"]
    echoed = [text + (flags["prefill"] or "") for text in texts]
    printer = (
        JsonPrinter(texts)
        if flags["as_json"] or scores != (None, None) or flags["max_new_tokens"] == 0
        else TextPrinter(echoed, echo, numbered=(flags["num_sequences"] or 1) > 1)
    )
    settings = request_flags.generate_options(flags)
    answers = []
    deltas = client.stream(prompts, timeout=flags["timeout"], raise_errors=False, **settings)
    with contextlib.closing(deltas):
        for delta in deltas:
            for answer in printer.add(delta):
                answers.append(answer)
                where = f"prompt {answer.prompt_index + 1}: " if len(texts) > 1 else ""
                _report(answer, where, flags)
    return answers


def _cut(answer: Generation) -> list[Output]:
    """Not the empty output of a request that only scores."""
    return [each for each in answer.outputs if each.finish_reason == "length" and each.token_ids]


def _breaks_format(answer: Generation, flags: Mapping[str, Any]) -> bool:
    return request_flags.has_format(flags) and bool(_cut(answer))


def _report(answer: Generation, where: str, flags: Mapping[str, Any]) -> None:
    reporter = reporting.current()
    if answer.error:
        reporter.failed(where + answer.error.message)
    elif cut := _cut(answer):
        which = "the answer"
        if len(answer.outputs) > 1:
            which = f"answer{'s' * (len(cut) > 1)} {', '.join(str(each.index + 1) for each in cut)}"
        problem = f"{where}{which} ran out of tokens after {len(cut[0].token_ids):,}"
        if _breaks_format(answer, flags):
            reporter.failed(f"{problem}, before the format was complete; raise --max-new-tokens")
        else:
            reporter.log(logging.WARNING, f"{problem}; --max-new-tokens sets the limit")


def _converse(client: Client, history: Messages | None, flags: Mapping[str, Any]) -> int:
    """A chat remembers its turns; plain prompts stand alone."""
    if history is not None:  # A model that cannot chat says so before anything is typed.
        trial = [*history, {"role": "user", "content": "Hello"}]
        client.tokenize(trial, template_args=flags["template_args"], timeout=flags["timeout"])
    if sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
    click.echo("Type a prompt. Ctrl-C stops an answer and Ctrl-D ends.", err=True)
    status = 0
    while True:
        try:
            # `input` writes its prompt to standard output, which a file must not get.
            click.echo("" if sys.stdout.isatty() else "> ", err=True, nl=False)
            text = check_argument(input("> " if sys.stdout.isatty() else ""))
        except EOFError:
            click.echo(err=True)
            return status
        if not text:
            continue
        try:
            (answer,) = _answer(client, [text], history, flags)
        except KeyboardInterrupt:
            write("\n")
            continue
        status |= _breaks_format(answer, flags)
        if history is not None and not answer.error:
            history.append({"role": "user", "content": text})
            history.append({"role": "assistant", "content": (flags["prefill"] or "") + answer.text})
