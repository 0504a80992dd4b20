"""Runs a full step and a few small ones at start, so that no request pays for first use."""

import time
from functools import partial

import torch

from tokenloom.runtime.checkpoint import ModelCard
from tokenloom.runtime.control_tokens import SpeechTokens
from tokenloom_model.cache.clip import CLIP_SAMPLES
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.decoding.pooling import PoolingRow
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.decoding.speech import Listening, SpeechRow
from tokenloom_model.decoding.speech_rules import SpeechRules
from tokenloom_model.engine import Engine
from tokenloom_model.loaded import LoadedModel
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.queries import Pool
from tokenloom_model.scheduling.rows import Failure, Prompt, Row
from tokenloom_model.scheduling.scheduler import Scheduler

_NEW_TOKENS = 3
_SHORT_STEP = 16
_MOST_SECONDS = 0.5  # A CPU that needs longer for a full step loses little by first use.


class DamagedWeightsError(Exception):
    """The logits are not numbers."""


def warm_up(model: LoadedModel, runner: Runner, card: ModelCard, blocks: int, tokens: int) -> float:
    """Returns the seconds that a step of so many tokens takes."""
    if model.ops.device.type == "cpu" and not card.speech and tokens > _SHORT_STEP:
        estimate = _longest_step(model, runner, card, blocks, _SHORT_STEP) * tokens / _SHORT_STEP
        if estimate > _MOST_SECONDS:
            return estimate
    return _longest_step(model, runner, card, blocks, tokens)


def _longest_step(
    model: LoadedModel, runner: Runner, card: ModelCard, blocks: int, tokens: int
) -> float:
    """It has a scheduler of its own, so that nothing of it stays in the prefix cache."""
    engine = Engine(Scheduler(BlockPool(blocks), tokens, 1, layout=model.layout), runner)
    length = min(
        card.context_length,
        engine.scheduler.longest_sequence(card.context_length),
        tokens + _NEW_TOKENS,
    )
    if card.speech:
        engine.scheduler.add(_silence(card.speech))
    elif card.pooling:
        engine.scheduler.add(
            PoolingRow(Prompt([0] * min(length, tokens)), Pool(), model.whole_texts)
        )
    elif length > _NEW_TOKENS:
        rules = Rules(_NEW_TOKENS, alternatives=1)
        engine.scheduler.add(SingleRow(Prompt([0] * (length - _NEW_TOKENS)), rules))
    longest = 0.0
    while not engine.idle:
        start = time.monotonic()
        failed = any(isinstance(event, Failure) for event in engine.step())
        longest = max(longest, time.monotonic() - start)
        # These tokens are no real text, so they may overflow float16 or upset a foreign class.
        if failed and model.exact and model.ops.dtype != torch.float16:
            raise DamagedWeightsError
    return longest


def _silence(speech: SpeechTokens) -> Row:
    decode = partial(SingleRow, rules=SpeechRules(_NEW_TOKENS, alternatives=0, speech=speech))
    prompt = Prompt([speech.start, *list(speech.languages.values())[:1]])
    listening = Listening(survey_languages=bool(speech.languages), align=True)
    return SpeechRow(prompt, bytes(2 * CLIP_SAMPLES), speech, listening, decode)
