"""The flags of a model worker, one for each field of WorkerSettings."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import click

from tokenloom.cli import options
from tokenloom.cli.options import POSITIVE, Number, group, option
from tokenloom_model import settings
from tokenloom_model.settings import (
    CPU_POOLING_SIZES,
    CPU_SIZES,
    CPU_SPEECH_SIZES,
    GPU_SIZES,
    WorkerSettings,
)

_setting = partial(options.setting, WorkerSettings)


def _device(context: click.Context, parameter: click.Parameter, value: str) -> str:
    if not re.fullmatch(settings.DEVICE_PATTERN, value):
        raise click.BadParameter(f"{value!r} is not auto, cpu, cuda or cuda:N")
    return value


class _Fraction(Number):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if auto := re.fullmatch(r"auto(?:/([1-9][0-9]{0,8}))?", str(value)):
            return settings.AutoFraction(int(auto[1] or 1))
        return super().convert(value, param, ctx)


def _by_device(size: str) -> str:
    return f"{getattr(CPU_SIZES, size)}, or {getattr(GPU_SIZES, size)} on a GPU"


def settings_from(values: Mapping[str, Any]) -> WorkerSettings:
    chosen = options.settings_from(WorkerSettings, values)
    if chosen.draft_model and chosen.speculation != "auto":
        raise click.UsageError(f"--draft-model excludes --speculation {chosen.speculation}.")
    if not chosen.prefix_cache and (chosen.prefix_cache_dir or chosen.prefix_cache_host_mib):
        flag = "dir" if chosen.prefix_cache_dir else "host-mib"
        raise click.UsageError(f"--prefix-cache-{flag} excludes --no-prefix-cache.")
    return chosen


chat_template = option(
    "--chat-template",
    type=options.FILE,
    show_default="the model's own",
    help="A Jinja template for chats. The tokenizer worker and model workers need the same one.",
)
flags = group(
    chat_template,
    _setting(
        "--device",
        "Where the model runs; auto takes a GPU if there is one.",
        metavar="[auto|cpu|cuda|cuda:N]",
        callback=_device,
    ),
    option(
        "--threads",
        type=click.IntRange(1, 1024),
        show_default="the cores available",
        help="Threads for the kernels.",
    ),
    option(
        "--precision",
        type=click.Choice([settings.AUTO_PRECISION, *settings.PRECISIONS]),
        default=settings.AUTO_PRECISION,
        show_default="an export's own; on a GPU, the checkpoint's 16-bit type; "
        "stored for a quantised model; or float32",
        help="What the model computes in. float16 needs a GPU. int8, int4 and stored take one "
        "only with --device cuda.",
    ),
    option(
        "--kv-precision",
        type=click.Choice(settings.KV_PRECISIONS),
        default=settings.AUTO_PRECISION,
        show_default="float16 with int4 and stored; on a GPU, the model's float type; or float32",
        help="What the KV cache holds.",
    ),
    _setting(
        "--backend",
        "The CPU kernels to run; auto takes the fastest.",
        type=click.Choice(settings.BACKENDS),
    ),
    _setting(
        "--cublas/--no-cublas",
        "On a GPU, run linear layers through cuBLAS. Answers are then not exact.",
    ),
    option(
        "--step-tokens",
        type=POSITIVE,
        show_default=_by_device("step_tokens")
        + f"; on a CPU, {CPU_SPEECH_SIZES.step_tokens} for Whisper and "
        f"{CPU_POOLING_SIZES.step_tokens} to embed or rerank",
        help="The most tokens in one step. Longer prompts are chunked.",
    ),
    option(
        "--max-sequences",
        type=POSITIVE,
        show_default=_by_device("max_sequences"),
        help="The most sequences that run at once.",
    ),
    option(
        "--kv-cache-tokens",
        type=POSITIVE,
        show_default="by --memory-fraction",
        help="The size of the KV cache.",
    ),
    option(
        "--memory-fraction",
        type=_Fraction(0, 1, min_open=True),
        default="auto",
        show_default=_by_device("memory_fraction"),
        help="How much of the memory left after loading the KV cache may grow into. "
        "auto/N is an Nth of the default.",
    ),
    _setting(
        "--prefix-cache/--no-prefix-cache",
        "Keep finished requests' KV blocks for later prompts that start alike.",
    ),
    option(
        "--prefix-cache-tokens",
        type=POSITIVE,
        show_default="all of it; less for bulk work and Whisper on a CPU",
        help="How much of the KV cache may hold such blocks.",
    ),
    option(
        "--prefix-cache-dir",
        type=options.Folder(),
        show_default="none",
        help="Also keep such blocks in this folder, for other workers and for after a restart.",
    ),
    _setting(
        "--prefix-cache-disk-mib",
        "The most that the folder holds, for all its workers together.",
        type=POSITIVE,
    ),
    option(
        "--prefix-cache-host-mib",
        type=options.COUNT,
        show_default="on a GPU with --prefix-cache-dir, a quarter of what is available; or 0",
        help="Host memory for blocks that the KV cache evicts.",
    ),
    _setting(
        "--speculation",
        "Where draft tokens come from; lookup keeps no draft model. Answers do not change.",
        type=click.Choice(settings.SPECULATIONS),
    ),
    option(
        "--draft-model",
        metavar="MODEL",
        help="A smaller model with the same vocabulary to draft with, named as for --model.",
    ),
    _setting(
        "--screen-head/--no-screen-head",
        "On the CPU, rule out tokens with an int8 copy of the output head. Answers are the same.",
    ),
)
