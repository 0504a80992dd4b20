"""The in-process engines on Whisper. Like Tokenloom, they are timed from samples to tokens."""

import io
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.workload import THREADS, Clip

_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def _features(clips: list[Clip]) -> Any:
    from transformers import WhisperFeatureExtractor

    scaled = [clip.samples.astype("float32") / 32768 for clip in clips]
    return WhisperFeatureExtractor()(scaled, sampling_rate=16_000, return_tensors="pt")[
        "input_features"
    ]


def _batches(clips: list[Clip], size: int) -> list[list[Clip]]:
    return [clips[start : start + size] for start in range(0, len(clips), size)]


class TransformersWhisper:
    def __init__(self, folder: Path, batch_size: int):
        import torch
        from transformers import WhisperForConditionalGeneration

        torch.set_num_threads(THREADS)
        self._batch_size = batch_size
        self._model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)

    def transcribe(self, clips: list[Clip]) -> list[list[int]]:
        import torch

        rows = []
        for batch in _batches(clips, self._batch_size):
            with torch.inference_mode():
                out = self._model.generate(_features(batch), language="en", task="transcribe")
            rows += out.tolist()
        return [[token for token in row if token < self._model.config.eos_token_id] for row in rows]


class CTranslate2Whisper:
    """One replica on all the threads or, with `replicas`, the clips split between several."""

    def __init__(self, folder: Path, replicas: int):
        import ctranslate2
        import torch

        torch.set_num_threads(THREADS)
        self._replicas = replicas
        with tempfile.TemporaryDirectory() as converted:
            ctranslate2.converters.TransformersConverter(str(folder)).convert(converted, force=True)
            self._model = ctranslate2.models.Whisper(
                converted,
                compute_type="float32",
                inter_threads=replicas,
                intra_threads=THREADS // replicas,
            )

    def transcribe(self, clips: list[Clip]) -> list[list[int]]:
        from ctranslate2 import StorageView

        batches = _batches(clips, -(-len(clips) // self._replicas))
        arrays = [_features(batch).numpy() for batch in batches]  # A view does not own its array.
        pending = [
            self._model.generate(
                StorageView.from_array(array),
                [_PROMPT] * len(array),
                beam_size=1,
                asynchronous=True,
            )
            for array in arrays
        ]
        return [each.result().sequences_ids[0] for batch in pending for each in batch]


class FasterWhisper:
    """With its voice-activity filter: a window at a time or, with `batch_size`, in batches."""

    def __init__(self, folder: Path, beams: int, batch_size: int | None):
        import ctranslate2
        import faster_whisper

        with tempfile.TemporaryDirectory() as converted:
            ctranslate2.converters.TransformersConverter(str(folder)).convert(converted, force=True)
            shutil.copy(folder / "tokenizer.json", converted)
            self._model = faster_whisper.WhisperModel(
                converted, device="cpu", compute_type="float32", cpu_threads=THREADS
            )
        self._options = {"beam_size": beams, "vad_filter": True}
        if batch_size:
            self._model = faster_whisper.BatchedInferencePipeline(self._model)
            self._options["batch_size"] = batch_size

    def write_down(self, recording: Clip) -> list[str]:
        segments, _ = self._model.transcribe(io.BytesIO(recording.file), **self._options)
        return ["".join(segment.text for segment in segments)]
