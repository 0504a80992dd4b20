"""A row's logits have the same bits whatever happens around it. No tolerance anywhere."""

import hashlib
from functools import partial

import pytest
import torch

from scripts.make_gguf import quantise
from tests.support import tiny
from tests.support.engines import NATIVE, Bench, random_prompts
from tests.support.processes import GPT2, SMOLLM2
from tests.support.quantised_checkpoints import save_quantised
from tests.support.rows import answer, beams, drain, greedy, sampled, scored
from tokenloom.runtime.hub import ModelSource, fetch

PROMPTS = random_prompts([1, 2, 15, 16, 17, 33, 64, 100, 7, 7, 7, 7, 7, 7], tiny.VOCAB_SIZE)
NEW_TOKENS = 24
MODELS = {
    "gpt2": {"model_type": "gpt2"},
    "mistral-window": {"model_type": "mistral", "sliding_window": 21},
    "gemma3": {"model_type": "gemma3_text", **tiny.GEMMA3, "sliding_window": 21},
    "phi3-longrope": {"model_type": "phi3", **tiny.phi3(original=80)},
    "qwen3": {"model_type": "qwen3", "head_dim": 80},
    "gpt-oss": {"model_type": "gpt_oss", **tiny.GPT_OSS, "sliding_window": 21},
    "qwen3.5-moe": {"model_type": "qwen3_5_moe_text", **tiny.QWEN35_MOE, "head_dim": 128},
    "gemma4": {"model_type": "gemma4_text", **tiny.GEMMA4_MOE | tiny.GEMMA4_SHARED},
}
QUANTISED = ("int4", "gptq-act-order")


def bits(results):
    return [(tokens, hashlib.sha256(logits.numpy()).hexdigest()) for tokens, logits in results]


@pytest.fixture(
    scope="module",
    params=[*MODELS, *QUANTISED, pytest.param("Q4_K_M", marks=pytest.mark.integration)],
)
def load(request, tmp_path_factory):
    """Takes a back end and a number of threads."""
    folder, name = tmp_path_factory.mktemp("model"), request.param
    if name in MODELS:
        tiny.save_model(folder, **MODELS[name])
        return partial(Bench, folder)
    if name == "int4":
        tiny.save_model(folder, **MODELS["gemma3"])
        return partial(Bench, folder, precision="int4")
    if name == "Q4_K_M":
        folder = quantise(request.getfixturevalue("tiny_gguf").whole, folder / "m.gguf", name)
    else:
        save_quantised(folder, name)
    return partial(Bench, folder, precision="stored")


@pytest.fixture(scope="module")
def alone(load):
    bench = load("cpu-portable", threads=1)
    return bits(bench.greedy([prompt], NEW_TOKENS)[0] for prompt in PROMPTS)


@pytest.mark.parametrize("backend", NATIVE)
class TestOnEachBuild:
    @pytest.mark.parametrize("threads", [1, 2, 5])
    def test_in_one_batch_at_any_thread_count(self, load, alone, backend, threads):
        assert bits(load(backend, threads).greedy(PROMPTS, NEW_TOKENS)) == alone

    @pytest.mark.parametrize("step_tokens", [1, 7, 50])
    def test_under_any_chunking_with_rows_joining(self, load, alone, backend, step_tokens):
        results = load(backend).greedy(PROMPTS, NEW_TOKENS, 3, step_tokens=step_tokens)
        assert bits(results) == alone

    def test_after_preemption(self, load, alone, backend):
        bench = load(backend)
        assert bits(bench.greedy(PROMPTS, NEW_TOKENS, blocks=9, states=2)) == alone
        assert bench.scheduler.preemptions > 0


def mixed_rows():
    stem, long, short = PROMPTS[6], PROMPTS[7], PROMPTS[1]
    rules = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "alternatives": 3}
    return [
        greedy(stem, 30, no_repeat_ngram_size=2, **rules),
        beams([*stem, 5], 25, 4, end_tokens=range(0, 400, 40), **rules),
        *(sampled(stem, 30, temperature=0.9, top_p=0.8, sequence_index=i) for i in range(3)),
        scored([*stem, *long], score_from=len(stem)),
        beams(short, 40, 3, alternatives=0),
        scored(long, new_tokens=20),
        sampled(short, 40, temperature=1.4, top_k=30, min_p=0.01, seed=7),
        greedy([*stem[:40], *short], 30, alternatives=0),
    ]


def answers(engine, rows):
    events = drain(engine, *rows)
    assert engine.scheduler.blocks.available == engine.scheduler.blocks.size
    return [answer(events, row) for row in rows]


@pytest.fixture(scope="module")
def mixed_alone(load):
    portable = load("cpu-portable", threads=1)
    return [answers(portable.engine(), [row])[0] for row in mixed_rows()]


@pytest.mark.parametrize("backend", NATIVE)
def test_every_way_of_decoding_mixed_cold_warm_and_preempted(load, mixed_alone, backend):
    bench, alone = load(backend), mixed_alone
    assert answers(engine := bench.engine(), mixed_rows()) == alone
    assert answers(engine, warm := mixed_rows()) == alone
    assert warm[0].cached_tokens == 48
    # Beams with states cannot count on sharing their prompt.
    tight = {"blocks": 24, "states": 8} if bench.model.layout.state_blocks else {"blocks": 13}
    for step_tokens, max_unused in [(256, None), (3, None), (19, 0)]:
        engine = bench.engine(**tight, step_tokens=step_tokens, max_unused=max_unused)
        assert answers(engine, mixed_rows()) == alone
        assert engine.scheduler.preemptions > 0 or step_tokens == 3


@pytest.mark.integration
@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_real_checkpoints_have_the_same_bits_on_every_build(name):
    folder = fetch(ModelSource.parse(name), weights=True)
    prompts = random_prompts([3, 16, 30, 5, 15], 40_000)
    fastest = Bench(folder, threads=1)
    alone = bits(fastest.greedy([prompt], 4)[0] for prompt in prompts)
    assert bits(fastest.greedy(prompts, 4, blocks=4, step_tokens=19)) == alone
    assert fastest.scheduler.preemptions > 0
    for backend in NATIVE:
        count = 1 if backend == "cpu-portable" else len(prompts)  # It is slow on x86.
        assert bits(Bench(folder, backend).greedy(prompts[:count], 4)) == alone[:count]


def test_the_comparison_sees_a_single_bit():
    logits = torch.ones(2, 3)
    nudged = logits.clone()
    nudged[1, 2] = torch.nextafter(nudged[1, 2], torch.tensor(2.0))
    assert bits([([0], logits)]) != bits([([0], nudged)])
