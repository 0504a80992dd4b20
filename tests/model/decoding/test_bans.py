import pytest
import torch

from tests.support import tiny
from tests.support.exporting import PROMPT, start
from tests.support.rows import answer, drain
from tokenloom.runtime.errors import FatalError
from tokenloom.v1 import worker_pb2
from tokenloom_model.serving import wire

# Each is made from the answer that the model gives without it.
BANS = {
    "suppress_tokens": lambda plain: [plain[2], tiny.VOCAB_SIZE + 5],
    "begin_suppress_tokens": lambda plain: [plain[0], plain[3]],
    "bad_words_ids": lambda plain: [plain[2:4], [plain[6]]],
}


def tokens(model, beams):
    message = worker_pb2.Row(max_new_tokens=8, repetition_penalty=1)
    if beams > 1:
        message.beams.CopyFrom(worker_pb2.Beams(width=beams, returned=1, length_penalty=1))
    row = wire.read_row(message, PROMPT, model)
    return [choice.token for choice in answer(drain(model.engine, row), row)[0][0]]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("name", BANS)
def test_a_checkpoints_bans_give_the_tokens_of_transformers(tmp_path, name, beams):
    reference = tiny.save_model(tmp_path)
    plain = tokens(before := start(tmp_path), beams)
    setting = {name: BANS[name](plain)}
    tiny.edit_json(tmp_path / "generation_config.json", **setting)
    expected = reference.generate(
        torch.tensor([PROMPT]), max_new_tokens=8, num_beams=beams, eos_token_id=None, **setting
    )[0, len(PROMPT) :].tolist()
    assert tokens(after := start(tmp_path), beams) == expected != plain
    assert after.fingerprint != before.fingerprint


@pytest.mark.parametrize("setting", [{"suppress_tokens": "5"}, {"bad_words_ids": [5, 6]}])
def test_a_malformed_ban_is_refused_by_name(tmp_path, setting):
    tiny.save_model(tmp_path)
    tiny.edit_json(tmp_path / "generation_config.json", **setting)
    with pytest.raises(FatalError, match=f"{next(iter(setting))} has .* not a list of token ids"):
        start(tmp_path)
