"""The engines that run in their caller's process. Each gets a process of its own here."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.workload import THREADS, Job, Prompt

SCORING_BATCH = 16


class Transformers:
    def __init__(self, folder: Path):
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(THREADS)
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._model.generation_config.eos_token_id = None

    def generate(self, job: Job) -> list[list[int]]:
        import torch

        ids = torch.tensor([prompt.ids for prompt in job.prompts])
        with torch.inference_mode():
            out = self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=job.new_tokens,
                num_beams=job.beams,
            )
        return out[:, ids.shape[1] :].tolist()

    def score(self, lines: list[Prompt]) -> list[float]:
        """Each line's log-probability after the start token, in right-padded batches."""
        import torch
        from torch.nn.functional import cross_entropy
        from torch.nn.utils.rnn import pad_sequence

        totals = []
        for start in range(0, len(lines), SCORING_BATCH):
            rows = [
                torch.tensor([self._model.config.bos_token_id, *line.ids])
                for line in lines[start : start + SCORING_BATCH]
            ]
            ids = pad_sequence(rows, batch_first=True)
            mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            with torch.inference_mode():
                logits = self._model(ids, attention_mask=mask, use_cache=False).logits
                totals += [
                    -cross_entropy(own[: len(row) - 1], row[1:], reduction="sum").item()
                    for own, row in zip(logits, rows, strict=True)
                ]
        return totals


class CTranslate2:
    """One replica on all the threads or, with `replicas`, the batch split between several."""

    def __init__(self, folder: Path, replicas: int):
        import ctranslate2
        from tokenizers import Tokenizer

        self._replicas = replicas
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        with tempfile.TemporaryDirectory() as converted:
            ctranslate2.converters.TransformersConverter(str(folder)).convert(converted, force=True)
            self._generator = ctranslate2.Generator(
                converted,
                compute_type="float32",
                inter_threads=replicas,
                intra_threads=THREADS // replicas,
            )

    def generate(self, job: Job) -> list[list[int]]:
        results = self._generator.generate_batch(
            [[self._tokenizer.id_to_token(token) for token in p.ids] for p in job.prompts],
            max_batch_size=-(-len(job.prompts) // self._replicas),
            max_length=job.new_tokens,
            beam_size=job.beams,
            end_token=[],
            include_prompt_in_result=False,  # Lets it run the prompt in one pass.
        )
        return [result.sequences_ids[0] for result in results]


_engine: Any = None


def _start(build: Callable[..., Any], *arguments: Any) -> None:
    global _engine
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    _engine = build(*arguments)


def _timed(method: str, job: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = getattr(_engine, method)(job)
    return time.perf_counter() - start, result


class Peer(ProcessPoolExecutor):
    def __init__(self, build: Callable[..., Any], *arguments: Any):
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (build, *arguments))

    def timed(self, method: str, job: Any) -> tuple[float, Any]:
        """Timed inside the peer's process, so that passing the job costs it nothing."""
        return self.submit(_timed, method, job).result()
