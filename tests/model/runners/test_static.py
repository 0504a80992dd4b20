"""The GPU's runner on CPU tensors: all of it but the capture and replay of its graphs."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import tiny
from tests.support.engines import Bench, native_model, random_prompts
from tests.support.formats import matcher, tiny_matchers
from tests.support.interpreter import interpreted
from tests.support.rows import answer, beams, drain, greedy, sampled, scored
from tokenloom_model.backends.cuda import edits, penalties
from tokenloom_model.backends.cuda.runner import graphs
from tokenloom_model.backends.cuda.runner.buffers import Mirror
from tokenloom_model.backends.cuda.runner.runner import StaticRunner
from tokenloom_model.backends.ops import CPU, KvCache, StepLimits
from tokenloom_model.backends.penalties import pack_penalties
from tokenloom_model.cache.layout import ONE_GROUP
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.cache.table import ints
from tokenloom_model.engine import Engine
from tokenloom_model.runners.chunks import indices
from tokenloom_model.scheduling.queries import Edits, Penalties
from tokenloom_model.scheduling.scheduler import Scheduler

# Padding's rows hold whatever the memory held, which NumPy may find fault with.
pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
SHORT, LONG = random_prompts([3, 18], tiny.VOCAB_SIZE)
MATCHERS = tiny_matchers(tiny.byte_level_tokenizer())
SMALL = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
TWO_LAYERS = SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 1}
ONE_OF_EACH = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
ONE_OF_EACH |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


def static_engine(model, tokens=32, sequences=8, blocks=16, **options):
    runner = StaticRunner(model, CPU, blocks, StepLimits(tokens, sequences, 256), **options)
    return Engine(Scheduler(BlockPool(blocks), tokens, sequences, layout=model.layout), runner)


def engine_for(folder, precision="float32", **settings):
    return static_engine(native_model(folder, interpreted(precision)), **settings)


def answers(engine, rows):
    events = drain(engine, *rows)
    return [answer(events, row) for row in rows]


def leaves(value):
    value = list(value.items()) if isinstance(value, dict) else value
    return (
        [x for each in value for x in leaves(each)] if isinstance(value, list | tuple) else [value]
    )


@pytest.mark.parametrize(
    ("model_type", "options", "precision", "tolerance"),
    [
        ("gpt2", SMALL, "float32", 1e-4),
        (
            "qwen3",
            SMALL | {"head_dim": 20, "num_hidden_layers": 2, "num_key_value_heads": 1},
            "float16",
            2e-2,
        ),
        ("mistral", SMALL | {"sliding_window": 9, "num_key_value_heads": 1}, "bfloat16", 1e-1),
        ("gemma3_text", TWO_LAYERS | tiny.GEMMA3 | {"sliding_window": 2}, "bfloat16", 1e-1),
        ("smollm3", TWO_LAYERS | tiny.SMOLLM3, "float16", 2e-2),
        ("phi3", SMALL | tiny.phi3(original=17) | {"num_key_value_heads": 1}, "float32", 1e-4),
        ("gpt_oss", TWO_LAYERS | tiny.GPT_OSS, "float16", 2e-2),
        ("qwen3_moe", SMALL | tiny.EXPERTS, "float32", 1e-4),
        ("qwen3_5_moe_text", TWO_LAYERS | tiny.QWEN35_MOE | ONE_OF_EACH, "float16", 2e-2),
        ("gemma4_text", TWO_LAYERS | tiny.GEMMA4_MOE | tiny.GEMMA4_SHARED, "float32", 1e-4),
    ],
)
def test_a_tiny_model_agrees_with_transformers(tmp_path, model_type, options, precision, tolerance):
    model = tiny.save_model(tmp_path, model_type, **options)
    row = greedy(LONG, 3, alternatives=2)
    ((outputs, _, _),) = answers(engine_for(tmp_path, precision, tokens=16), [row])
    with torch.no_grad():
        logits = model(torch.tensor([row.sequences[0].tokens[:-1]])).logits[0, len(LONG) - 1 :]
    for choice, expected in zip(outputs[0], logits.log_softmax(1), strict=True):
        assert choice.logprob.value == pytest.approx(expected.max().item(), abs=tolerance)
        for token, logprob in [(choice.token, choice.logprob.value), *choice.logprob.alternatives]:
            assert logprob == pytest.approx(expected[token].item(), abs=tolerance)


def mixed_rows():
    rules = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "alternatives": 1}
    rules["logit_bias"] = {token: token % 5 - 2.5 for token in range(0, tiny.VOCAB_SIZE, 3)}
    return [
        greedy(SHORT, 3, **rules, constraint=matcher(MATCHERS, "[a-f]{9}")),
        beams(LONG, 3, 2, no_repeat_ngram_size=1, **rules),
        sampled(SHORT[:2], 2, temperature=0.9, top_k=30, top_p=0.8, seed=2**63 + 3),
        scored(SHORT, new_tokens=1),
        greedy(LONG[:17], 2, end_tokens=range(1, 400), min_new_tokens=2),
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.save_model(folder, **SMALL, num_key_value_heads=1)
    return folder


@pytest.fixture(scope="module")
def together(folder):
    """The answers of one mixed batch, and what each of its steps sent and fetched."""
    engine, steps = engine_for(folder), []
    with pytest.MonkeyPatch.context() as patch:

        def count(owner, name):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda *a: steps[-1].update([name]) or original(*a))

        for name in ("upload", "download"):
            count(Mirror, name)
        plan = engine.scheduler.plan
        patch.setattr(engine.scheduler, "plan", lambda: steps.append(Counter()) or plan())
        return answers(engine, mixed_rows()), steps


def test_every_way_of_decoding_agrees_with_the_cpu(folder, together):
    expected = answers(Bench(folder).engine(), mixed_rows())
    assert leaves(together[0]) == pytest.approx(leaves(expected), abs=1e-4)


def test_a_step_is_one_transfer_for_each_graph_and_one_back(together):
    assert list(filter(None, together[1])) == [{"upload": 2, "download": 1}] * 3


def test_answers_keep_their_bits_in_other_chunks_and_company(folder, together):
    engine = engine_for(folder, tokens=7, sequences=3, blocks=3)
    assert answers(engine, mixed_rows()) == together[0]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    options = TWO_LAYERS | tiny.QWEN35_MOE | ONE_OF_EACH | {"num_experts": 3, "head_dim": 128}
    tiny.save_model(folder := tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe_text", **options)
    return folder


def test_states_keep_their_bits_through_snapshots_forks_and_other_chunks(hybrid):
    def rows():
        (prompt,) = random_prompts([41], tiny.VOCAB_SIZE)
        return [greedy(prompt, 1, alternatives=1), beams(prompt, 2, 2, alternatives=0)]

    together = answers(engine_for(hybrid, tokens=64, blocks=32), sharing := rows())
    assert sharing[1].cached_tokens == 32
    assert answers(engine_for(hybrid, tokens=32, blocks=32), rows()) == together
    expected = answers(Bench(hybrid).engine(), rows())
    assert leaves(together) == pytest.approx(leaves(expected), abs=1e-4)


def test_reads_that_overflow_the_buffers_take_several_rounds(folder, monkeypatch):
    def rows():
        return [greedy([n], 1, end_tokens=range(n, 403), min_new_tokens=1) for n in range(1, 8)]

    engine, uploads, upload = engine_for(folder, spare_words=0), [], Mirror.upload
    monkeypatch.setattr(Mirror, "upload", lambda *a: uploads.append(a[1]) or upload(*a))
    assert answers(engine, rows()) == answers(Bench(folder).engine(), rows())
    assert len(uploads) == 1 + 2


def test_a_token_takes_the_best_score_of_those_merged_into_it():
    scores = torch.tensor([[1.0, 5.0, 7.0, 2.0]])
    packed = ints(edits.pack(Edits(merged=[0, 1, 2], banned=[2]), 4))
    edits.edit(scores, indices([1]), indices([0, *packed]))
    assert scores.tolist() == [[7.0, 5.0, -torch.inf, 2.0]]


def test_the_largest_edits_fit_the_room_kept_for_them():
    largest = Edits(merged=range(50), banned=range(50), mask=bytes(8))
    assert len(edits.pack(largest, 50)) == 4 * edits.most_words(50)
    biased = Penalties(None, bias=dict.fromkeys(range(50), 1.0))
    assert len(pack_penalties(biased)) == 4 * penalties.most_words(50)


@pytest.mark.parametrize("model", ["folder", "hybrid"])
def test_what_is_captured_never_reads_a_tensor_on_the_host(request, model, monkeypatch):
    """A value read there would be frozen into the graph, or would fail its capture."""
    used = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            used.add(function.__name__.partition(".")[0])
            return function(*arguments, **keywords or {})

    def capture(works, device):
        with Recorder():
            for work in works:
                work()
        return works

    monkeypatch.setattr(graphs, "capture", capture)
    engine_for(request.getfixturevalue(model), tokens=1)
    assert "index_select" in used
    assert not used & {"_local_scalar_dense", "nonzero", "lift_fresh", "equal"}


@pytest.mark.parametrize(
    ("most", "sizes"),
    [(1, [1]), (7, [1, 2, 4, 7]), (256, [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256])],
)
def test_the_ladder_ends_at_the_step_budget(most, sizes):
    assert graphs.ladder(most) == sizes


class Spy:
    """Computes nothing, and keeps each batch as the device would see it."""

    layout, hears, adapted, predictor = ONE_GROUP, False, False, None

    def __init__(self):
        self.batches = []

    def new_cache(self, blocks):
        return KvCache(torch.zeros(blocks, 1), {})

    def forward(self, batch, cache):
        assert batch.wanted is batch.wanted_batch is None
        assert torch.equal(batch.rotary_rows, batch.positions)
        sent = batch.positions, batch.starts, batch.block_table, batch.ragged.starts
        self.batches.append([x.tolist() for x in (batch.token_ids, *sent)])
        self.addresses = tuple(x.data_ptr() for x in sent)
        return torch.zeros(len(batch.token_ids), 1)

    def logits(self, hidden):
        return torch.zeros(len(hidden), 5)


def test_any_plan_reaches_the_model_padded_and_at_fixed_addresses():
    model = Spy()
    engine = static_engine(model, tokens=100, sequences=24, blocks=300)
    arrivals = [[250, 1, 90], [2] * 40, [17], [1], [131, 5], [3]]
    addresses, sizes = set(), set()
    while arrivals or not engine.scheduler.idle:
        if engine.scheduler.idle:
            for prompt in random_prompts(arrivals.pop(), 400, seed=len(arrivals)):
                engine.scheduler.add(greedy(prompt, 0))
        plan = engine.scheduler.plan()
        readings = engine.runner.run(plan.step)
        ids, positions, starts, table, tables = model.batches[-1]
        for index, chunk in enumerate(plan.step.chunks):
            own = slice(starts[index], starts[index + 1])
            assert ids[own] == chunk.tokens[chunk.start : chunk.end]
            assert positions[own] == list(range(chunk.start, chunk.end))
            assert table[tables[index] : tables[index + 1]] == list(chunk.blocks)
        total = starts[len(plan.step.chunks)]
        assert set(starts[len(plan.step.chunks) :]) == {total}
        assert not any(ids[total:] + positions[total:])
        assert len(ids) == min(size for size in graphs.ladder(100) if size >= total)
        addresses.add(model.addresses)
        sizes.add(len(ids))
        engine.scheduler.commit(plan, readings)
    assert len(addresses) == 1
    assert sizes == {1, 4, 32, 48, 100}
