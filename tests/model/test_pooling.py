"""Tiny models that embed and rerank, in a worker, against sentence-transformers."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

from tests.support import encoders, tiny
from tests.support.engines import BACKENDS, NATIVE
from tests.support.exporting import export, start
from tests.support.interpreter import interpreted
from tests.support.rows import drain, updates
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.padding import strip_padding
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_model.backends.ops import StepLimits
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.decoding.pooling import PoolingRow
from tokenloom_model.engine import Engine
from tokenloom_model.loading import load_model
from tokenloom_model.scheduling.queries import Pool
from tokenloom_model.scheduling.rows import Prompt
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_tokenizer.encoder import Encoder

TEXTS = [
    "the cat",
    "a",
    "naïve café, 日本語 🙈 walked over there .",
    "the dog sat on the mat , " * 30,
]
QUERY = "where sat the cat"
KINDS = {
    "bert": encoders.save_embedder,
    "bert cls": partial(encoders.save_embedder, mode="cls", normalised=False),
    "bert max and mean": partial(encoders.save_embedder, mode=["max", "mean_sqrt_len_tokens"]),
    "xlm-roberta": partial(encoders.save_embedder, model_type="xlm-roberta"),
    "qwen3": partial(encoders.save_embedder, model_type="qwen3", mode="lasttoken"),
    "qwen3 mean": partial(encoders.save_embedder, model_type="qwen3"),
    "bert reranker": encoders.save_reranker,
    "xlm-roberta reranker": partial(encoders.save_reranker, model_type="xlm-roberta"),
    "qwen3 reranker": partial(encoders.save_reranker, model_type="qwen3"),
    "qwen3 asking reranker": encoders.save_asking_reranker,
}


class Subject:
    def __init__(self, folder, kind):
        self.folder, reference = folder, KINDS[kind](folder)
        if "reranker" in kind:
            self.expected = reference.predict([(QUERY, text) for text in TEXTS])[:, None]
            items = [
                EncodeItem(text=QUERY, pooled={"document": t, "truncate": True}) for t in TEXTS
            ]
        else:
            self.expected = reference.encode(TEXTS, prompt_name="query")
            own = {"prompt": encoders.PROMPTS["query"], "truncate": True}
            items = [EncodeItem(text=text, pooled=own) for text in TEXTS]
        response = Encoder(folder).encode(items)
        self.reports = [response.pooled[n] for n in range(len(TEXTS))]
        self.ids = strip_padding(response.ids)

    def vectors(self, engine, whole, chosen=range(len(TEXTS))):  # noqa: B008
        rows = [
            PoolingRow(Prompt(self.ids[n]), Pool(0, self.reports[n].second_from), whole)
            for n in chosen
        ]
        found = {event.row: event.vector for event in updates(drain(engine, *rows))}
        return np.array([np.frombuffer(found[row], np.float32) for row in rows])

    def served(self, *chosen, **settings):
        model = start(self.folder, **settings)
        return self.vectors(model.engine, model.whole_texts, *chosen)


@pytest.fixture(scope="module", params=KINDS)
def subject(request, tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("pooling"), request.param)


@pytest.mark.parametrize("backend", [BACKENDS[0], BACKENDS[-1]])
def test_it_agrees_with_sentence_transformers_and_cuts_as_that_does(subject, backend):
    assert subject.served(backend=backend) == pytest.approx(subject.expected, abs=1e-4)
    assert [subject.reports[n].truncated for n in (0, 1, 3)] == [False, False, True]


def test_no_bit_depends_on_the_batch_the_step_or_the_kernels(subject):
    alone = np.concatenate([subject.served([n]) for n in range(len(TEXTS))])
    for backend, step in zip(NATIVE, (7, 60, 1024), strict=False):
        found = subject.served(
            [3, 2, 1, 0] * 5, backend=backend, step_tokens=step, max_sequences=32
        )
        assert np.array_equal(found, np.tile(alone[::-1], (5, 1)))


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["xlm-roberta", "bert reranker", "qwen3 asking reranker"])
def test_the_gpus_kernels_agree_and_are_exact(tmp_path, kind):
    subject, model = Subject(tmp_path, kind), load_model(tmp_path, interpreted())

    def run(*chosen):
        runner = model.new_runner(16, StepLimits(96, 4, 64))
        return subject.vectors(
            Engine(Scheduler(BlockPool(16), 96, 4), runner), model.whole_texts, chosen
        )

    assert (both := run(2, 1)) == pytest.approx(subject.expected[[2, 1]], abs=1e-4)
    assert np.array_equal(run(1), both[1:])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    encoders.save_embedder(folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "'weightedmean' is not impl"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt is False"),
        ("config.json", {"model_type": "mpnet"}, "model_type 'mpnet', which is not implemented"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "not among the prom"),
        ("sentence_bert_config.json", {"max_seq_length": "9"}, "max_seq_length is '9'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(bert, tmp_path, file, changes, message):
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / file, **changes)
    with pytest.raises(FatalError, match=message):
        start(tmp_path)


def test_a_module_that_is_lacking_is_refused_by_name(bert, tmp_path):
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    dense = {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}
    path = tmp_path / "modules.json"
    path.write_text(json.dumps([*json.loads(path.read_text()), dense]))
    with pytest.raises(FatalError, match=r"module sentence_transformers\.models\.Dense is not"):
        start(tmp_path)


def test_the_fingerprint_follows_the_pooling_and_an_export_is_refused(bert, tmp_path):
    shutil.copytree(bert, folder := tmp_path / "copy")
    assert start(folder).fingerprint == start(bert).fingerprint
    tiny.edit_json(folder / "1_Pooling/config.json", pooling_mode="cls")
    assert start(folder).fingerprint != start(bert).fingerprint
    with pytest.raises(FatalError, match="embeds or reranks, and cannot be exported"):
        export(bert, tmp_path / "export")
