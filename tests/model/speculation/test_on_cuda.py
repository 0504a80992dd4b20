"""Each source of drafts on the GPU's runner, under Triton's interpreter."""

import pytest

from tests.support import tiny
from tests.support.drafting import always_drafting
from tests.support.exporting import start
from tests.support.formats import matcher, tiny_matchers
from tests.support.rows import answer, drain, greedy, sampled
from tokenloom_model.speculation import drafters

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
MATCHERS = tiny_matchers(tiny.byte_level_tokenizer())
SMALL = {"hidden_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = SMALL | tiny.QWEN35 | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
HYBRID |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def drafting():
    with always_drafting(2):
        yield


def answers(folder, make_rows, **settings):
    engine = start(folder, **{"device": "cuda", "step_tokens": 12} | settings).engine
    events = drain(engine, *(rows := make_rows()))
    return [answer(events, row) for row in rows], engine.speculator and engine.speculator.counts


def test_lookup(tmp_path):
    def rows():
        repeating = {"logit_bias": {5: 30.0, 6: 30.0}, "frequency_penalty": 0.4, "alternatives": 1}
        return [greedy([5, 6, 5, 6, 5, 5, 6], 9, **repeating)]

    tiny.save_model(tmp_path, num_hidden_layers=1, **SMALL)
    drafted, counts = answers(tmp_path, rows)
    assert drafted == answers(tmp_path, rows, speculation="off")[0]
    assert 0 < counts.accepted < counts.tokens


def test_a_draft_model_whose_guesses_hold_takes_states_through_them(tmp_path):
    def rows():
        return [
            sampled([3, 4], 6, temperature=1.0, seed=1),
            greedy([9], 6, repetition_penalty=1.5, constraint=matcher(MATCHERS, "[a-f]{20}")),
        ]

    tiny.save_model(tmp_path, "qwen3_5_text", **HYBRID)
    drafted, counts = answers(tmp_path, rows, draft_model=str(tmp_path))
    assert drafted == answers(tmp_path, rows, speculation="off")[0]
    assert counts.accepted == counts.tokens > 4


def test_a_predictor_guesses_as_it_does_on_the_cpu(tmp_path, monkeypatch):
    def rows():
        return [greedy([3, 4, 5], 5, alternatives=1)]

    def noting(self, drafts, catch_up):
        write(self, drafts, catch_up)
        made.extend(draft.sequence.tokens.copy() for draft in drafts)

    made, write = [], drafters.CopyDrafter.write
    monkeypatch.setattr(drafters.CopyDrafter, "write", noting)
    tiny.add_predictor(tmp_path, tiny.save_model(tmp_path, "qwen3_5_text", **HYBRID))
    assert answers(tmp_path, rows)[0] == answers(tmp_path, rows, speculation="off")[0]
    on_the_gpu, made[:] = made.copy(), []
    answers(tmp_path, rows, device="cpu")
    assert on_the_gpu == made != []
