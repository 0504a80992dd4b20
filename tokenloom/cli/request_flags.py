"""The flags that set a generation request's fields. The gateway checks their ranges."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, cast

import click

from tokenloom.cli import options
from tokenloom.cli.options import COUNT, count, number, option
from tokenloom.cli.text_input import check_argument, decode
from tokenloom.client.requests import GenerateOptions
from tokenloom_gateway.admission.chats import EFFORTS


def _template_args(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        value = text and json.loads(text, object_pairs_hook=options.once_each)
    except ValueError as error:
        raise click.BadParameter(f"not valid JSON: {error}") from error
    if text and not isinstance(value, dict):
        raise click.BadParameter('give a JSON object, such as {"enable_thinking": false}')
    return value


def _schema(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is None or text.lstrip().startswith("{"):
        return text
    try:
        with open(text, "rb") as file:
            return decode(file, text, encoding=None)  # JSON is UTF-8, whatever the prompts are.
    except OSError as error:
        problem = f"it is not a JSON object, nor a file that can be read ({error.strerror})"
        raise click.BadParameter(problem) from error


def _logit_bias(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> Any:
    pairs = []
    for text in texts:
        token, _, bias = text.partition("=")
        try:
            pairs.append((COUNT.convert(int(token), parameter, context), float(bias)))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not ID=BIAS, such as 50256=-100") from None
    return options.once_each(pairs) or None


class _Whole(click.ParamType):  # type: ignore[type-arg]  # Generic only in recent releases.
    """Text that is not split at spaces when it comes from a variable."""

    name = "text"
    envvar_list_splitter = "\0"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return check_argument(value)


cache_salt = option("--cache-salt", type=_Whole(), help="Use the prefix cache of this name.")
flags = options.group(
    count("--max-new-tokens", "The most tokens to generate.  [default: 256, or what fits]"),
    count("--min-new-tokens", "Allow no end token before this many."),
    option("--ignore-eos", is_flag=True, help="Treat the end token as an ordinary one."),
    number("--temperature", "0 is greedy.  [default: 1 if a sampling flag is given, else 0]"),
    count("--top-k", "Sample from the N likeliest tokens."),
    number("--top-p", "Sample from the likeliest tokens that hold this much probability."),
    number("--min-p", "Sample from tokens at least this likely, relative to the best."),
    option("--seed", type=click.IntRange(0, 2**64 - 1), help="Makes sampling repeatable."),
    count("--num-sequences", "How many samples or beams to return."),
    option(
        "--model-defaults",
        is_flag=True,
        help="Sample as the checkpoint recommends, and let an answer fill the context.",
    ),
    count("--num-beams", "Search with this many beams."),
    number("--length-penalty", "Beams score log-probability / length ** X.  [default: 1]"),
    option("--early-stopping", is_flag=True, help="End the search once enough beams have ended."),
    number("--repetition-penalty", "Above 1, discourages tokens seen before."),
    number("--presence-penalty", "Lowers the logit of each token generated before."),
    number("--frequency-penalty", "Lowers it once for each time."),
    count("--no-repeat-ngram-size", "Let no run of N tokens come twice."),
    option(
        "--logit-bias",
        metavar="ID=BIAS",
        multiple=True,
        callback=_logit_bias,
        help="Add -100 to 100 to this token's logit. Repeatable.",
    ),
    option("--stop", type=_Whole(), multiple=True, help="End before this text. Repeatable."),
    option(
        *("--stop-token-id", "stop_token_ids"),
        type=COUNT,
        multiple=True,
        help="End at this token. Repeatable.",
    ),
    option(
        "--json-schema",
        type=_Whole(),
        metavar="FILE|JSON",
        callback=_schema,
        help="Answer with JSON that is valid for this schema.",
    ),
    option("--regex", type=_Whole(), help="Answer with text that matches this in full."),
    count("--logprobs", "Report log-probabilities, with N alternatives. Implies --json."),
    count("--prompt-logprobs", "The same for the prompt's tokens."),
    count("--truncate-prompt-tokens", "Keep N tokens: the last ones, or a chat's last turns."),
    option("--literal-special-tokens", is_flag=True, help="Read control tokens as plain text."),
    option(
        "--priority",
        type=click.Choice(["interactive", "bulk"]),
        help="Bulk work gives way to interactive work.  [default: interactive; bulk for batch]",
    ),
    option("--fingerprint", help="Let only a worker with this fingerprint answer."),
    cache_salt,
    option("--chat", is_flag=True, help="Send each prompt as a user's message."),
    option("--system", type=_Whole(), help="A system message. Implies --chat."),
    option("--prefill", type=_Whole(), help="How the assistant's answer begins. Implies --chat."),
    option(
        "--template-args",
        metavar="JSON",
        callback=_template_args,
        help="Variables for the chat template. Implies --chat.",
    ),
    option(
        "--reasoning-effort",
        type=click.Choice(list(EFFORTS)),
        show_default="as the template has it",
        help="How long a chat model may reason; none turns that off. Implies --chat.",
    ),
    count("--reasoning-budget", "The most tokens that it may reason for. Implies --chat."),
)
# The client's options that have no flag, nor a place in a batch job.
TOOL_OPTIONS = frozenset({"tools", "tool_choice", "parallel_tool_calls"})


def generate_options(values: Mapping[str, Any]) -> GenerateOptions:
    names = GenerateOptions.__optional_keys__ - {"model", "continue_final_message"} - TOOL_OPTIONS
    settings = {name: values[name] for name in names}
    settings["continue_final_message"] = bool(values["prefill"])
    return cast(GenerateOptions, settings)


def has_format(settings: Mapping[str, Any]) -> bool:
    return any(settings.get(name) is not None for name in ("json_schema", "regex"))


def opening_messages(values: Mapping[str, Any]) -> list[dict[str, str]] | None:
    """What comes before the user's first message, or None if the prompts are not a chat."""
    if values["system"] is not None:
        return [{"role": "system", "content": values["system"]}]
    implying = ("template_args", "prefill", "reasoning_effort", "reasoning_budget")
    implied = any(values[name] is not None for name in implying)
    return [] if values["chat"] or implied else None
