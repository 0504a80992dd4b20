"""The checks of Whisper: many clips at once, of which half end early."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration

from benchmarks.comparison import heading, row
from benchmarks.gpu.report import Report
from benchmarks.gpu.scale import NOISE, Scale, word_tokenizer
from benchmarks.gpu.subject import Subject
from benchmarks.gpu.timing import seconds
from tests.support.rows import answer, drain, updates
from tests.support.tiny_whisper import save_whisper
from tests.support.transcribing import Window, features
from tokenloom_model.cache.clip import CLIP_POSITIONS, SAMPLE_RATE
from tokenloom_model.scheduling.rows import Event, Prefilled, Row

_MELS = 80


def run(name: str, folder: Path, scale: Scale, rounds: int, report: Report) -> None:
    options = dict(scale.whisper.options)
    tokenizer = word_tokenizer(options.pop("words"))
    save_whisper(folder, tokenizer=tokenizer, noise=NOISE, num_mel_bins=_MELS, **options)
    chance = np.random.default_rng(0)
    windows = [
        Window(
            chance.normal(0, 3000, SAMPLE_RATE * (25 if index % 2 else 4)).astype(np.int16),
            language="en",
            new_tokens=scale.clip_tokens[index % 2],
            align=True,
            survey=True,
        )
        for index in range(scale.clips)
    ]
    # The interpreter would take minutes for a clip, so a rehearsal uses the CPU's kernels.
    settings = {"device": scale.device, "step_tokens": 8 * CLIP_POSITIONS}
    cache_tokens = scale.clips * 2 * CLIP_POSITIONS
    for precision in scale.whisper.precisions:
        with report.section(precision):
            subject = Subject(folder, scale, cache_tokens, precision=precision, **settings)
            subject.report_kernels(report)
            check(subject, windows, report)
            if rounds and precision == scale.whisper.precisions[-1]:
                compare(subject, windows, rounds)


def _transcribe(subject: Subject, windows: list[Window]) -> tuple[list[Any], list[float]]:
    """Each clip's answer, and the seconds until it ended."""
    engine, rows = subject.engine(), [window.row(subject.card) for window in windows]
    start, events, ended = time.perf_counter(), [], {}
    for each in rows:
        engine.scheduler.add(each)
    while not engine.idle:
        events += (news := engine.step())
        ended |= {update.row: time.perf_counter() - start for update in updates(news)}
    return [_findings(events, each) for each in rows], [ended[each] for each in rows]


def _findings(events: list[Event], each: Row) -> tuple[Any, ...]:
    """Its answer, then its stretches and its token times."""
    own = [event for event in events if event.row is each]
    heard = [event.heard for event in own if isinstance(event, Prefilled)]
    return *answer(events, each), heard, updates(own)[-1].token_ends


def check(subject: Subject, windows: list[Window], report: Report) -> None:
    together, ended = _transcribe(subject, windows)
    claim = f"of {len(windows)} clips, the half that end early come back first"
    report.check(claim, max(ended[::2]) < min(ended[1::2]))
    chunked = subject.engine(step_tokens=700)
    rows = [window.row(subject.card) for window in windows[-2:]]
    alone = [_findings(drain(chunked, each), each) for each in rows]
    report.check("the same bits alone, with the encoder in pieces", alone == together[-2:])

    speech, window, choices = subject.card.speech, windows[-1], together[-1][0][0]
    prompt, device = window.prompt(speech), subject.scale.device
    ids = torch.tensor([*prompt, *(choice.token for choice in choices)], device=device)

    def theirs(dtype: torch.dtype) -> torch.Tensor:
        model = subject.peer(WhisperForConditionalGeneration, dtype)
        heard = features(window.samples, _MELS).to(device, dtype)
        logits = model(heard, decoder_input_ids=ids[None, :-1]).logits[0, len(prompt) - 1 :].float()
        logits[:, list(speech.suppressed)] = -torch.inf
        logits[0, list(speech.suppressed_first)] = -torch.inf
        return logits.log_softmax(1).gather(1, ids[len(prompt) :, None]).flatten().cpu()

    subject.report_parity(report, [choice.logprob.value for choice in choices], theirs)


def compare(subject: Subject, windows: list[Window], rounds: int) -> None:
    """transformers keeps a clip in its batch until the last ends, so all run to the long length."""
    peer, (short, long) = subject.peer(WhisperForConditionalGeneration), subject.scale.clip_tokens
    heard = torch.cat([features(window.samples, _MELS) for window in windows])
    options = {"language": "en", "task": "transcribe", "force_unique_generate_call": True}

    def generate(batch: torch.Tensor) -> None:
        peer.generate(batch, max_new_tokens=long, **options).tolist()

    theirs = seconds(generate, lambda: heard.to(subject.scale.device, peer.dtype), rounds)
    ended = np.median([_transcribe(subject, windows)[1] for _ in range(rounds)], axis=0)
    heading(
        f"whisper, {subject.settings.precision}, {len(windows)} clips of {short} or {long} tokens, "
        "in process: seconds. Only ours includes spectrograms, token times and languages.",
        *("engine", "until the early half is back", "until all are back"),
    )
    row("Tokenloom", f"{ended[::2].max():.2f}", f"{ended.max():.2f}")
    row("transformers", f"{theirs:.2f}", f"{theirs:.2f}")
