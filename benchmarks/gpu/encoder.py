"""The checks of a model that embeds."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

from benchmarks.gpu.report import Report
from benchmarks.gpu.scale import NOISE, Scale, word_tokenizer
from benchmarks.gpu.subject import Subject
from tests.support.rows import drain, updates
from tokenloom_model.decoding.pooling import PoolingRow
from tokenloom_model.scheduling.queries import Pool
from tokenloom_model.scheduling.rows import Prompt


def _ours(subject: Subject, texts: list[list[int]]) -> list[bytes]:
    rows = [PoolingRow(Prompt(ids), Pool(), True) for ids in texts]
    found = {event.row: event.vector for event in updates(drain(subject.engine(), *rows))}
    return [found[row] for row in rows]


def _theirs(subject: Subject, texts: list[list[int]], dtype: torch.dtype) -> torch.Tensor:
    model = subject.peer(BertModel, dtype)
    batches = (torch.tensor([ids], device=subject.scale.device) for ids in texts)
    return torch.cat([model(each).last_hidden_state[0].float().mean(0).cpu() for each in batches])


def run(name: str, folder: Path, scale: Scale, rounds: int, report: Report) -> None:
    model = BertModel(config := BertConfig(**scale.encoder.options))
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * NOISE
    model.save_pretrained(folder)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=word_tokenizer(config.vocab_size))
    tokenizer.save_pretrained(folder)
    for precision in scale.encoder.precisions:
        with report.section(precision):
            subject = Subject(folder, scale, 16 * scale.step_tokens, precision=precision)
            subject.report_kernels(report)
            texts = [subject.prompt(length) for length in scale.lengths]
            alone = [_ours(subject, [ids])[0] for ids in texts]
            values = np.frombuffer(b"".join(alone), np.float32).tolist()
            claim = "vectors agree with transformers"
            subject.report_parity(report, values, partial(_theirs, subject, texts), claim)
            crowd = [subject.prompt(3 + index % 40) for index in range(scale.crowd)]
            found = _ours(subject, crowd + texts)[len(crowd) :]
            report.check("the same bits in a crowd", found == alone)
