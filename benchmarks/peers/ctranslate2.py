"""CTranslate2's generator. It takes whole batches, so it cannot serve requests as they arrive."""

from pathlib import Path

import ctranslate2
import numpy as np
from tokenizers import Tokenizer

from benchmarks.quality import Prediction, from_logits
from benchmarks.workload import THREADS, Job


class CTranslate2:
    """One replica on all the threads or, with `replicas`, the batch split between several."""

    def __init__(self, model: Path, checkpoint: Path, precision: str, replicas: int):
        self._replicas = replicas
        self._tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        self._generator = ctranslate2.Generator(
            str(model),
            compute_type=precision,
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

    def predict(self, ids: list[int]) -> Prediction:
        return from_logits(np.array(self._generator.forward_batch([ids]))[0], ids)
