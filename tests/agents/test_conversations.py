"""The newer families with their real chat templates, through the service."""

import pytest

from tests.support import families, tiny
from tokenloom import Client

SYSTEM = {"role": "system", "content": "the cat sat on the mat. " * 12}
MODELS = {
    "qwen3.5": {"model_type": "qwen3_5_moe_text", **tiny.QWEN35_MOE},
    "gemma4": {"model_type": "gemma4_text", **tiny.GEMMA4_SHARED},
    "gpt-oss": {"model_type": "gpt_oss", **tiny.GPT_OSS},
}


def asking(turn):
    return {"role": "user", "content": f"Question {turn}: " + "and a dog walked over there. " * 3}


@pytest.mark.parametrize("name", MODELS)
def test_six_turns_whose_reasoning_is_dropped_come_from_the_cache(deployment, tmp_path, name):
    families.save(tmp_path, families.FAMILIES[name], **MODELS[name])
    deployment.serve(f"--model={tmp_path}", "--threads=1")
    chat, earlier, cached = [SYSTEM], 0, 0
    with Client(deployment.address) as client:

        def ask(messages, **options):
            return client.generate(
                messages, max_new_tokens=24, ignore_eos=True, logprobs=1, **options
            )

        for turn in range(6):
            answer = ask(chat := [*chat, asking(turn)])
            cached += answer.usage.cached_tokens
            last, chat = chat, [*chat, {"role": "assistant", "content": f"Answer {turn}. " * 4}]
            # An answer without its reasoning is new to the model, so only the prompts count.
            earlier += answer.usage.prompt_tokens if turn < 5 else 0
        assert cached >= 0.9 * earlier

        cold = ask(last, cache_salt="c")
        assert (cold.usage.cached_tokens, cold.outputs) == (0, answer.outputs)
        other = ask([SYSTEM, {"role": "user", "content": "Something else."}])
        system = client.generate(SYSTEM["content"], max_new_tokens=1).usage.prompt_tokens
        assert other.usage.cached_tokens > system - 16
