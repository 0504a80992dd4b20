"""llama.cpp through its C API, batching many sequences in each call as its server does."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path

import llama_cpp as llama
import numpy as np
from llama_cpp._logger import set_verbose

from benchmarks.peers.arrivals import replay
from benchmarks.quality import Prediction, from_logits
from benchmarks.workload import THREADS, Job, Request


@dataclass
class _Sequence:
    tokens: list[int]
    final_length: int
    computed: int = 0


class LlamaCpp:
    def __init__(
        self,
        file: Path,
        slots: int = 64,
        slot_tokens: int = 1024,
        flash: int = -1,
        unified: bool = False,
    ):
        self._file, self._slots = file, slots
        set_verbose(False)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = slots, slots * slot_tokens
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.flash_attn_type = flash
        settings.kv_unified = unified
        self._context = model and llama.llama_init_from_model(model, settings)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not load {file}")
        self._memory = llama.llama_get_memory(self._context)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._step_tokens = settings.n_batch
        self._batch = llama.llama_batch_init(self._step_tokens, 0, 1)
        self._waiting: deque[_Sequence] = deque()
        self._running: dict[int, _Sequence] = {}  # By slot.

    def generate(self, job: Job) -> list[list[int]]:
        return self.answer([Request(0, prompt, job.new_tokens) for prompt in job.prompts])

    def answer(self, requests: list[Request]) -> list[list[int]]:
        sequences = []

        def add(request: Request) -> None:
            ids = request.prompt.ids
            sequences.append(_Sequence(list(ids), len(ids) + request.new_tokens))
            self._waiting.append(sequences[-1])

        replay(requests, add, lambda: self._waiting or self._running, self._step)
        return [s.tokens[-r.new_tokens :] for s, r in zip(sequences, requests, strict=True)]

    def weight_bytes(self, _: None) -> int:
        return self._file.stat().st_size

    def predict(self, ids: list[int]) -> Prediction:
        return from_logits(self.logits(ids), ids)

    def logits(self, ids: list[int]) -> np.ndarray:
        logits = self._decode([(0, position, token, True) for position, token in enumerate(ids)])
        llama.llama_memory_seq_rm(self._memory, 0, -1, -1)
        return logits

    def _step(self) -> None:
        for slot in range(self._slots):
            if self._waiting and slot not in self._running:
                self._running[slot] = self._waiting.popleft()
        entries, choosing = [], []
        # In order of slot, because it runs only neighbouring slots together.
        for slot, sequence in sorted(self._running.items()):
            known = len(sequence.tokens)
            end = min(known, sequence.computed + self._step_tokens - len(entries))
            for position in range(sequence.computed, end):
                entries.append((slot, position, sequence.tokens[position], position == known - 1))
            sequence.computed = end
            if end == known:
                choosing.append(slot)
        for slot, token in zip(choosing, self._decode(entries).argmax(1).tolist(), strict=True):
            sequence = self._running[slot]
            sequence.tokens.append(token)
            if len(sequence.tokens) == sequence.final_length:
                del self._running[slot]
                llama.llama_memory_seq_rm(self._memory, slot, -1, -1)

    def _decode(self, entries: list[tuple[int, int, int, bool]]) -> np.ndarray:
        """Takes (slot, position, token, wanted), and gives logits: [wanted, vocabulary]."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (slot, position, token, wanted) in enumerate(entries):
            batch.seq_id[index][0], batch.n_seq_id[index] = slot, 1
            batch.pos[index], batch.token[index], batch.logits[index] = position, token, wanted
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = sum(wanted for *_, wanted in entries), self._vocabulary
        if not shape[0]:  # Part of a long prompt.
            return np.empty(shape)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)
