"""Rows of every kind in one batch, against transformers on each alone."""

import pytest
import torch

from tests.support import oracle, rows, tiny
from tests.support.engines import NATIVE, random_prompts
from tests.support.tiny import ABSENT
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.engine import Engine
from tokenloom_model.loading import load_model
from tokenloom_model.scheduling.scheduler import Scheduler

NO_GROUPS = {"num_key_value_heads": ABSENT}
ARCHITECTURES = {
    "opt": NO_GROUPS | {"ffn_dim": 90, "word_embed_proj_dim": 48},  # Learned positions.
    "gpt_neox": NO_GROUPS | {"rotary_pct": 0.5},
    "gpt_neo": NO_GROUPS | {"attention_types": [[["global", "local"], 1]], "window_size": 7},
    "bloom": NO_GROUPS | {"max_position_embeddings": ABSENT},  # ALiBi, from the mask.
    "mpt": NO_GROUPS | {"max_position_embeddings": ABSENT},  # ALiBi, from the distance.
    "falcon": NO_GROUPS,  # One key head.
    "phi": {},
    "gemma3_text": {"head_dim": 16, "sliding_window": 7, "final_logit_softcapping": 2.0},
    "gemma2": {"head_dim": 16, "sliding_window": 7, "attn_logit_softcapping": 0.5},
    "olmoe": {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "pad_token_id": 0,
        "intermediate_size": 96,
    },
    "deepseek_v3": {  # Keys and values of different sizes.
        "num_key_value_heads": 6,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 12,
    },
}


def load(folder, dtype=torch.float32):
    ops = open_backend(NATIVE[-1], 1)
    ops.dtype = dtype
    model = load_model(folder, ops)
    assert model.backend == "transformers"
    return model


def engine_for(model, blocks=64, step_tokens=41):
    return Engine(Scheduler(BlockPool(blocks), step_tokens, 16), model.new_runner(blocks, None))


def tokens_and_logprobs(events, row):
    choices = rows.answer(events, row)[0][0]
    return [c.token for c in choices], [c.logprob.value for c in choices if c.logprob]


def expected_logprobs(reference, tokens, start):
    table = oracle.logprobs_after(reference, tokens, start)
    return pytest.approx(table[range(len(table)), tokens[start:]].tolist(), **oracle.CLOSE)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_batched_answer_equals_the_solo_one(tmp_path, model_type):
    reference = tiny.save_model(tmp_path, model_type, **ARCHITECTURES[model_type])
    engine = engine_for(load(tmp_path), blocks=11)
    prompts = random_prompts([1, 45, 6, 19, 14, 30], tiny.VOCAB_SIZE)
    prompts.insert(2, [*prompts[1][:32], 9])  # Reads blocks that the row before it is filling.
    ends = oracle.END_TOKENS
    greedy = [rows.greedy(p, 12 - i, ends, alternatives=0) for i, p in enumerate(prompts[:4])]
    sampled = rows.sampled(prompts[4], 15, temperature=0.8, seed=3)
    beams, scored = rows.beams(prompts[5], 8, 3, ends), rows.scored(prompts[6], score_from=4)
    events = []
    for row in (*greedy, sampled, beams, scored):  # Each joins a batch that is under way.
        engine.scheduler.add(row)
        events += engine.step()
    events += rows.drain(engine)

    for i, row in enumerate(greedy):
        tokens, logprobs = tokens_and_logprobs(events, row)
        ((expected, _),) = oracle.expected_outputs(
            reference, prompts[i], {"max_new_tokens": 12 - i}
        )
        assert tokens == expected
        assert logprobs == expected_logprobs(reference, prompts[i] + tokens, len(prompts[i]))
    tokens, logprobs = tokens_and_logprobs(events, sampled)
    assert logprobs == expected_logprobs(reference, prompts[4] + tokens, len(prompts[4]))
    settings = {"max_new_tokens": 8, "num_beams": 3}
    ((expected, _),) = oracle.expected_outputs(reference, prompts[5], settings)
    assert tokens_and_logprobs(events, beams)[0] == expected
    logprobs = [each.value for each in scored.prompt_logprobs]
    assert logprobs == expected_logprobs(reference, prompts[6], 4)
    assert greedy[2].cached_tokens == 32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_stays_close(tmp_path, dtype):
    reference = tiny.save_model(tmp_path, "phi")
    model = load(tmp_path, dtype)
    scored = [rows.scored(prompt) for prompt in random_prompts([50, 9], tiny.VOCAB_SIZE)]
    rows.drain(engine_for(model), *scored)
    assert model.block_bytes * 2 == load(tmp_path).block_bytes
    for row in scored:
        expected = expected_logprobs(reference, row.prompt.tokens, 1).expected
        assert [each.value for each in row.prompt_logprobs] == pytest.approx(expected, abs=0.3)


def test_what_a_row_left_in_the_cache_never_reaches_another(tmp_path):
    tiny.save_model(tmp_path, "phi")
    model = load(tmp_path)

    def answers(poisoned):
        engine = engine_for(model)
        for store in engine.runner.stores:
            store.fill_(torch.nan if poisoned else 0)
        batch = [rows.greedy(prompt, 4) for prompt in random_prompts([3, 20], tiny.VOCAB_SIZE)]
        events = rows.drain(engine, *batch)
        return [rows.answer(events, row) for row in batch]

    assert answers(poisoned=True) == answers(poisoned=False)
