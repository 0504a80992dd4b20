"""Transcribes in this process, through our engine and through transformers."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import transformers

from tokenloom_model.decoding.beams import BeamRow, BeamSettings
from tokenloom_model.decoding.single import GREEDY, SingleRow
from tokenloom_model.decoding.speech import Listening, SpeechRow
from tokenloom_model.decoding.speech_rules import SpeechRules
from tokenloom_model.scheduling.queries import SamplingParams
from tokenloom_model.scheduling.rows import Prompt


@dataclass(frozen=True, eq=False)
class Window:
    """At most 30 s of int16 samples, and what is asked of them."""

    samples: np.ndarray
    language: str | None = None  # None: detect it.
    task: str = "transcribe"
    timestamps: bool = False
    beams: int = 1
    previous: tuple[int, ...] = ()
    new_tokens: int | None = None  # None: all that the context leaves.
    draw: SamplingParams = GREEDY
    align: bool = False
    survey: bool = False

    def prompt(self, speech):
        tokens = [speech.previous, *self.previous] if self.previous else []
        tokens.append(speech.start)
        if speech.languages:
            tokens += speech.languages[self.language or "fr"], speech.tasks[self.task]
        return tokens if self.timestamps else [*tokens, speech.no_timestamps]

    def row(self, card, scope=b""):
        speech, prompt = card.speech, self.prompt(card.speech)
        rules = SpeechRules(
            self.new_tokens or card.context_length - len(prompt),
            end_tokens=frozenset([speech.end]),
            alternatives=0,
            speech=speech,
        )
        decode = functools.partial(SingleRow, rules=rules, draw=self.draw)
        if self.beams > 1:
            decode = functools.partial(BeamRow, rules=rules, settings=BeamSettings(self.beams))
        detect = bool(speech.languages) and self.language is None
        listening = Listening(detect, self.survey, self.align)
        return SpeechRow(Prompt(prompt, scope), self.samples.tobytes(), speech, listening, decode)


def features(samples, mels):
    extractor = transformers.WhisperFeatureExtractor(feature_size=mels)
    scaled = samples.astype(np.float32) / 32768
    return extractor(scaled, sampling_rate=16_000, return_tensors="pt").input_features


@dataclass(frozen=True)
class Expected:
    tokens: list[int]
    logprobs: list[float]
    language_token: int | None
    language_probability: float
    no_speech: float


@torch.inference_mode()
def expected(model, speech, window):
    """One call of `generate`, with the numbers that its no-speech rule would look at."""
    encoded = model.model.encoder(features(window.samples, model.config.num_mel_bins))

    def probabilities_after(tokens):
        logits = model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([tokens])).logits
        return logits[0, -1].double().softmax(0)

    out = model.generate(
        encoder_outputs=transformers.modeling_outputs.BaseModelOutput(encoded[0]),
        output_scores=True,
        **_options(speech, window),
    )
    sequence, length = out.sequences[0].tolist(), len(window.prompt(speech))
    tokens, opening = sequence[length:], sequence[: sequence.index(speech.start) + 1]
    logprobs = [s[0].log_softmax(0)[t].item() for s, t in zip(out.scores, tokens, strict=True)]
    language, share = sequence[len(opening)] if speech.languages else None, 0.0
    if speech.languages and window.language is None:
        alone = probabilities_after([speech.start])
        share = float(alone[language] / alone[list(speech.languages.values())].sum())
    no_speech = float(probabilities_after(opening)[speech.no_speech])
    return Expected(tokens, logprobs, language, share, no_speech)


@torch.inference_mode()
def expected_ends(model, speech, window):
    """The tokens, and their `token_timestamps` in steps of 20 ms."""
    extractor = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
    scaled = window.samples.astype(np.float32) / 32768
    heard = extractor(scaled, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True)
    out = model.generate(**heard, return_token_timestamps=True, **_options(speech, window))
    length = len(window.prompt(speech))
    ends = (out["token_timestamps"][0, length:] * 50).round().int()
    return out["sequences"][0, length:].tolist(), ends.tolist()


def _options(speech, window):
    options = {"language": window.language, "task": window.task} if speech.languages else {}
    if window.previous:
        options["prompt_ids"] = torch.tensor([speech.previous, *window.previous])
    return options | {
        "return_timestamps": window.timestamps,
        "num_beams": window.beams,
        "max_new_tokens": window.new_tokens,
        "force_unique_generate_call": True,
        "return_dict_in_generate": True,
    }
