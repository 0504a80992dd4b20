"""The flags that several commands share. Each flag also reads TOKENLOOM_<FLAG>."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from tokenloom.cli import children, reporting
from tokenloom.runtime.hub import ModelSource
from tokenloom_gateway.settings import GatewaySettings

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

DEFAULT_MODEL = "openai-community/gpt2"
Command = TypeVar("Command", bound=Callable[..., Any])
Settings = TypeVar("Settings", bound="DataclassInstance")

FILE = click.Path(path_type=Path, readable=False)  # Whoever reads it says what is wrong.
PORT = click.IntRange(0, 65535)
COUNT = click.IntRange(0, 2**32 - 1)
POSITIVE = click.IntRange(1, 2**31 - 1)


class Number(click.FloatRange):
    """Click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(value := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return value


class Folder(click.Path):
    """Click's own takes an empty value, as from an unset variable, for the current folder."""

    def __init__(self, exists: bool = False):
        super().__init__(exists=exists, file_okay=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("It is empty; name a folder.", param, ctx)
        return super().convert(value, param, ctx)


class Models(click.ParamType):  # type: ignore[type-arg]  # Generic only in recent releases.
    name = "model"
    envvar_list_splitter = ","

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return ModelSource.parse(value) if isinstance(value, str) else value


SECONDS = Number(0, 10**9, min_open=True)


def option(flag: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    variable = "TOKENLOOM_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    settings.setdefault("show_default", settings.get("default") is not None)
    if isinstance(kind := settings.get("type"), click.IntRange | click.FloatRange):
        settings["metavar"] = "N" if isinstance(kind, click.IntRange) else "X"
    elif kind is FILE:
        settings["metavar"] = "FILE"
    return click.option(flag, *names, envvar=variable, cls=_Option, **settings)


def setting(owner: type, flag: str, text: str, **settings: Any) -> Callable[[Command], Command]:
    """A flag whose default is that of its field in the dataclass `owner`."""
    field = flag.partition("/")[0].removeprefix("--").replace("-", "_")
    return option(flag, default=getattr(owner, field), help=text, **settings)


def count(flag: str, text: str) -> Callable[[Command], Command]:
    return option(flag, type=COUNT, help=text)


def number(flag: str, text: str) -> Callable[[Command], Command]:
    return option(flag, type=float, metavar="X", help=text)


class _Option(click.Option):
    def get_help_extra(self, ctx: click.Context) -> Any:
        extra = super().get_help_extra(ctx)
        extra.pop("range", None)  # The bounds of integer types would only clutter the help.
        return extra


def group(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for each in reversed(options):
            command = each(command)
        return command

    return apply


def settings_from(kind: type[Settings], flags: Mapping[str, Any]) -> Settings:
    return kind(**{field.name: flags[field.name] for field in dataclasses.fields(kind)})


def on_command_line(name: str) -> bool:
    """As against a flag's default or its variable."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def start_reporting(flags: Mapping[str, Any], own_log: bool = False) -> reporting.Reporter:
    if flags["supervised"]:
        children.stop_with_parent()
    return reporting.start(
        flags["log_level"], flags["supervised"], flags.get("log_format") == "json", own_log
    )


def logs(default: str = "info") -> Callable[[Command], Command]:
    levels = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
    return group(
        option("--log-level", type=levels, default=default, help="What to log."),
        click.option("--supervised", is_flag=True, hidden=True),
    )


def once_each(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    for name, times in Counter(name for name, _ in pairs).items():
        if times > 1:
            raise click.BadParameter(f"{name!r} is given twice")
    return dict(pairs)


def _distinct(context: click.Context, parameter: click.Parameter, sources: Any) -> Any:
    return tuple(once_each([(source.name, source) for source in sources]).values())


def _text_encoding(context: click.Context, parameter: click.Parameter, name: str) -> str:
    try:
        "a".encode(name)  # Which also refuses codecs that are not for text, such as base64.
    except (LookupError, ValueError):
        raise click.BadParameter(
            f"{name!r} is not an encoding; try one such as cp1252, mac-roman, shift-jis or gbk"
        ) from None
    return name


encoding = option(
    "--encoding",
    default="utf-8",
    metavar="NAME",
    callback=_text_encoding,
    help="Of input with no byte-order mark, such as cp1252 for a CSV file from Excel.",
)
MODEL_HELP = (
    "A hub id (ID, or ID:TAG for a GGUF file, with an optional @REVISION), a folder or a GGUF "
    "file. NAME=MODEL serves it under another name."
)
adapters = option(
    *("--adapter", "adapters"),
    type=Models(),
    metavar="NAME=ADAPTER",
    multiple=True,
    callback=_distinct,
    help="A PEFT LoRA adapter, as a folder or a hub id, to serve as the model NAME. Repeatable.",
)
models = option(
    *("--model", "models"),
    type=Models(),
    multiple=True,
    default=[DEFAULT_MODEL],
    callback=_distinct,
    help=f"{MODEL_HELP} Repeatable.",
)
redis_prefix = option(
    "--redis-prefix",
    default="tokenloom",
    help="Starts every Redis key. Deployments with different prefixes never meet.",
)
host = setting(GatewaySettings, "--host", "The interface to listen on.")
