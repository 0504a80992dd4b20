"""`tokenloom generate`."""

import sys
from typing import Any

import click

from tokenloom.cli import connection, options, reporting
from tokenloom.cli.options import option
from tokenloom.cli.printing import JsonPrinter, TextPrinter
from tokenloom.cli.text_input import check_argument, decode
from tokenloom.client.requests import GenerateOptions

_COUNT = click.IntRange(0, 2**32 - 1)


@click.command()
@click.argument("prompts", nargs=-1, metavar="[PROMPT]...")
@option(
    "--max-new-tokens",
    type=_COUNT,
    show_default="256, or what is left of the context",
    help="The most tokens to generate.",
)
@option("--ignore-eos", is_flag=True, help="Treat the end token as an ordinary one.")
@option("--truncate-prompt-tokens", type=options.POSITIVE, help="Keep only the last N of a prompt.")
@option("--literal-special-tokens", is_flag=True, help="Read control tokens' spellings as text.")
@option(
    "--echo/--no-echo",
    default=None,
    show_default="on a terminal",
    help="Print each prompt before its continuation.",
)
@option("--json", "as_json", is_flag=True, help="Print a line of JSON for each prompt.")
@connection.flags
def generate(prompts: tuple[str, ...], echo: bool | None, as_json: bool, **flags: Any) -> int:
    """Stream the continuation of each PROMPT, or of standard input.

    The prompts run as one batch and are printed in order.
    """
    if not prompts and sys.stdin.isatty():
        raise click.UsageError("Give a PROMPT, or pipe one in.")
    texts = [check_argument(prompt) for prompt in prompts] or [_piped_prompt()]
    settings: Any = {
        k: flags[k] for k in GenerateOptions.__optional_keys__ - {"model"} if k in flags
    }
    echo = sys.stdout.isatty() if echo is None else echo
    printer = JsonPrinter(texts) if as_json else TextPrinter(texts, echo)
    status = 0
    with connection.connect(flags) as client:
        for delta in client.stream(texts, timeout=flags["timeout"], raise_errors=False, **settings):
            for failure in printer.add(delta):
                where = f"prompt {failure.prompt_index + 1}: " if len(texts) > 1 else ""
                reporting.current().failed(f"{where}{failure.error and failure.error.message}")
                status = 1
    return status


def _piped_prompt() -> str:
    """All of standard input, less the line ending that `echo` and editors add."""
    return decode(sys.stdin.buffer, "standard input").removesuffix("\n")
