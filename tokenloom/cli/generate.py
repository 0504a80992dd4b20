"""`tokenloom generate`."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from tokenloom.cli import connection, reporting, request_flags
from tokenloom.cli.options import option
from tokenloom.cli.printing import JsonPrinter, TextPrinter, write
from tokenloom.cli.text_input import check_argument, decode
from tokenloom.client.results import Generation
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
@connection.flags
def generate(prompts: tuple[str, ...], **flags: Any) -> int:
    """Stream the continuation of each PROMPT, or of standard input.

    The prompts run as one batch and are printed in order. With no prompt on a terminal, it asks
    for one after another.
    """
    interactive = not prompts and sys.stdin.isatty()
    texts = [check_argument(prompt) for prompt in prompts]
    if not texts and not interactive:
        # Less the line ending that `echo` and editors add.
        texts = [decode(sys.stdin.buffer, "standard input").removesuffix("\n")]
    history = request_flags.opening_messages(flags)
    with connection.connect(flags) as client:
        if interactive:
            _converse(client, history, flags)
            return 0
        return int(any(answer.error for answer in _answer(client, texts, history, flags)))


def _answer(
    client: Client, texts: Sequence[str], history: Messages | None, flags: Mapping[str, Any]
) -> list[Generation]:
    """Prints the answers as they come, and returns them whole."""
    prompts: list[Any] = [
        text if history is None else [*history, {"role": "user", "content": text}] for text in texts
    ]
    scores = flags["logprobs"], flags["prompt_logprobs"]
    echo = sys.stdout.isatty() and history is None if flags["echo"] is None else flags["echo"]
    printer = (
        JsonPrinter(texts)
        if flags["as_json"] or scores != (None, None) or flags["max_new_tokens"] == 0
        else TextPrinter(texts, echo, numbered=(flags["num_sequences"] or 1) > 1)
    )
    settings = request_flags.generate_options(flags)
    answers = []
    deltas = client.stream(prompts, timeout=flags["timeout"], raise_errors=False, **settings)
    with contextlib.closing(deltas):
        for delta in deltas:
            for answer in printer.add(delta):
                answers.append(answer)
                if answer.error:
                    where = f"prompt {answer.prompt_index + 1}: " if len(texts) > 1 else ""
                    reporting.current().failed(where + answer.error.message)
    return answers


def _converse(client: Client, history: Messages | None, flags: Mapping[str, Any]) -> None:
    """A chat remembers its turns; plain prompts stand alone."""
    if history is not None:  # A model that cannot chat says so before anything is typed.
        trial = [*history, {"role": "user", "content": "Hello"}]
        client.tokenize(trial, template_args=flags["template_args"], timeout=flags["timeout"])
    if sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
    click.echo("Type a prompt. Ctrl-C stops an answer and Ctrl-D ends.", err=True)
    while True:
        try:
            # `input` writes its prompt to standard output, which a file must not get.
            click.echo("" if sys.stdout.isatty() else "> ", err=True, nl=False)
            text = check_argument(input("> " if sys.stdout.isatty() else ""))
        except EOFError:
            click.echo(err=True)
            return
        if not text:
            continue
        try:
            (answer,) = _answer(client, [text], history, flags)
        except KeyboardInterrupt:
            write("\n")
            continue
        if history is not None and not answer.error:
            history.append({"role": "user", "content": text})
            history.append({"role": "assistant", "content": answer.text})
