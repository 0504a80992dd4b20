"""A checkpoint's multi-token predictor as a source of drafts."""

import pytest
import torch
from safetensors.torch import load_file

from scripts.make_gguf import convert
from tests.support import tiny
from tests.support.drafting import always_drafting
from tests.support.engines import random_prompts
from tests.support.exporting import behaviour, export, start
from tests.support.gguf_files import conversion, save_checkpoint
from tests.support.quantised_checkpoints import edit_tensors
from tests.support.rows import drain, greedy
from tokenloom.runtime.errors import FatalError
from tokenloom_model.speculation import drafters

(PROMPT,) = random_prompts([45], tiny.VOCAB_SIZE)
KINDS = {"qwen3_5_text": tiny.QWEN35, "qwen3_5_moe_text": tiny.QWEN35_MOE}


@pytest.fixture
def drafts(monkeypatch):
    """Each step drafts three tokens if it can. Lists each draft's known tokens and its guesses."""
    made, write = [], drafters.CopyDrafter.write

    def noting(self, drafts, catch_up):
        write(self, drafts, catch_up)
        made.extend((d.sequence.tokens[: d.known], d.sequence.tokens[d.known :]) for d in drafts)

    monkeypatch.setattr(drafters.CopyDrafter, "write", noting)
    with always_drafting(3):
        yield made


@torch.no_grad()
def expected_guesses(model, predictor, known, count):
    """Each position takes its token and the hidden vector before it, by transformers' layers."""
    body, tokens = model.model, list(known)
    hidden = body(torch.tensor([known[:-1]])).last_hidden_state
    hidden = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
    for _ in range(count):
        embedded = predictor.pre_fc_norm_embedding(body.embed_tokens(torch.tensor([tokens])))
        x = predictor.fc(torch.cat([embedded, predictor.pre_fc_norm_hidden(hidden)], 2))
        mask = torch.full((len(tokens),) * 2, -torch.inf).triu(1)[None, None]
        angles = body.rotary_emb(x, torch.arange(len(tokens))[None, None])
        last = predictor.norm(predictor.layers[0](x, angles, mask))[:, -1:]
        tokens.append(model.lm_head(last).argmax().item())
        hidden = torch.cat([hidden, last], 1)
    return tokens[len(known) :]


@pytest.mark.parametrize("kind", KINDS)
def test_its_guesses_are_those_of_its_layers_in_transformers(tmp_path, drafts, kind):
    model = tiny.save_model(tmp_path, kind, **KINDS[kind])
    predictor, engine = tiny.add_predictor(tmp_path, model), start(tmp_path, step_tokens=19).engine
    drain(engine, greedy(PROMPT, 9))
    drain(engine, again := greedy(PROMPT[:40] + PROMPT[:5], 9))
    assert again.cached_tokens == 32
    assert len(drafts) > 10
    for known, guesses in drafts:
        assert guesses == expected_guesses(model, predictor, known, len(guesses))


def test_a_predictor_that_is_right_has_its_drafts_accepted_and_changes_no_bit(tmp_path, drafts):
    """Its branches are weak, so the model and its predictor both mostly follow the last token."""
    model = tiny.save_model(tmp_path, "qwen3_5_text", noise=0.004, **tiny.QWEN35)
    tiny.add_predictor(tmp_path, model)
    copied = {f"mtp.layers.0.{k}": v for k, v in model.model.layers[-1].state_dict().items()}
    copied |= {f"mtp.{name}.weight": torch.zeros(72) for name in ("norm", "pre_fc_norm_embedding")}
    copied |= {"mtp.fc.weight": torch.eye(72, 144), "model.embed_tokens.weight": lambda x: x * 4}
    edit_tensors(tmp_path, copied)
    drafting = start(tmp_path)
    assert behaviour(drafting) == behaviour(start(tmp_path, speculation="off"))
    counts = drafting.engine.speculator.counts
    assert 0.3 * counts.tokens < counts.accepted < counts.tokens


def test_it_is_no_part_of_the_fingerprint_and_is_read_only_to_draft(tmp_path):
    model = tiny.save_model(tmp_path, "qwen3_5_text", **tiny.QWEN35)
    without = behaviour(start(tmp_path))
    tiny.add_predictor(tmp_path, model)
    assert behaviour(start(tmp_path)) == without
    edit_tensors(tmp_path, {"mtp.fc.weight": None})
    assert behaviour(start(tmp_path, speculation="lookup")) == without
    with pytest.raises(FatalError, match=r"no tensor mtp\.fc\.weight"):
        start(tmp_path)


@pytest.mark.parametrize("form", ["int4", pytest.param("gguf", marks=pytest.mark.integration)])
def test_an_export_and_a_gguf_file_keep_it(tmp_path, drafts, form):
    def guesses(path, precision="auto"):
        drafts.clear()
        drain(start(path, precision).engine, greedy(PROMPT, 9))
        return drafts.copy()

    save_checkpoint(source := tmp_path / "source", "qwen3_5_moe_text", **tiny.QWEN35_MOE)
    if form == "gguf":
        convert([conversion(source)])
        assert guesses(source / "model.gguf") == guesses(source) != []
    else:
        assert guesses(export(source, tmp_path / "export", form)) == guesses(source, form) != []


@pytest.mark.integration
def test_a_gguf_file_may_lack_its_predictor_but_not_its_model(tmp_path):
    save_checkpoint(tmp_path, "qwen3_5_text", **tiny.QWEN35)
    convert([conversion(tmp_path), conversion(tmp_path, "F32", "--mtp", name="mtp-alone")])
    stored = load_file(tmp_path / "model.safetensors")
    edit_tensors(tmp_path, {name: None for name in stored if name.startswith("mtp.")})
    convert([conversion(tmp_path, name="lacking")])  # Its config still counts one.
    assert behaviour(start(tmp_path / "lacking.gguf")) == behaviour(start(tmp_path / "model.gguf"))
    with pytest.raises(FatalError, match="holds only a multi-token predictor"):
        start(tmp_path / "mtp-alone.gguf")
