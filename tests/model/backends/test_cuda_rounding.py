"""--precision int8 and int4 on the Triton kernels."""

from types import SimpleNamespace

import pytest
import torch

from tests.support import tiny
from tests.support.exporting import export, start
from tests.support.interpreter import interpreted
from tests.support.rows import answer, drain, greedy, scored
from tokenloom.runtime.errors import FatalError
from tokenloom_model import loaded
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda import rotation, rounding
from tokenloom_model.backends.ops import CPU, ExpertsSpec
from tokenloom_model.runners.chunks import indices

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
SMALL = {"hidden_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = SMALL | tiny.QWEN35_MOE | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
HYBRID |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"num_experts": 2, "num_experts_per_tok": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def miss(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("width", [7, 32, 600])
def test_the_kernel_rotates_as_torch_does_and_back(width):
    x, spread = torch.randn(3, width), torch.rand(width) + 0.5
    rotated = rotation.rotate_inputs(x, spread, torch.float32)
    assert torch.equal(rotated, rotation.rotate(x * spread) / 8)
    torch.testing.assert_close(rotation.restore_weights(rotation.rotate(x / spread) / 4, spread), x)


@pytest.mark.parametrize(
    ("precision", "outputs", "head", "bits", "error"),
    [
        ("int8", 600, False, 8, 0.006),
        ("int4", 600, False, 4, 0.09),
        ("int4", 40, False, 5, 0.045),
        ("int4", 600, True, 6, 0.023),
    ],
)
def test_a_layer_takes_its_bits_and_loses_what_they_must(precision, outputs, head, bits, error):
    ops, weight = interpreted(rounds_to=precision), torch.randn(outputs, 500)
    layer, x = ops.prepare_linear([weight]), torch.randn(20, 500)
    if head:
        ops.prepare_head(layer)
    assert torch.equal(ops.embed(layer, indices([3, 1])), weight[[3, 1]])  # It still waits.
    assert error / 2 < miss(together := ops.linear(x, layer), x @ weight.T) < error
    assert torch.equal(ops.linear(x[7:8], layer), together[7:8])
    assert miss(ops.embed(layer, indices(range(8))), weight[:8]) < error
    assert ops.weight_bytes(outputs * 512) == outputs * 512 * (bits + 0.5) / 8


def test_huge_inputs_cost_far_less_once_they_have_been_seen():
    weight, sizes = torch.randn(300, 256), torch.ones(256)
    sizes[::50] = 100
    sample, x = (torch.randn(64, 256) * sizes for _ in range(2))

    def loss(seen):
        matrix, spread = rounding.rounded([weight], 4, seen, CPU)
        return miss(rotation.rotate(x * spread) / 8 @ matrix.dense().T, x @ weight.T)

    assert loss(sample) < loss(None) / 2.5


@pytest.mark.parametrize("value", [0.0, 1e-12, torch.nan, torch.inf])
def test_tiny_weights_stay_numbers_and_damaged_ones_do_not(value):
    weight = torch.zeros(4, 64)
    weight[1, 5] = value
    matrix, spread = rounding.rounded([weight], 4, torch.zeros(2, 64), CPU)
    assert (matrix.dense() * spread).isfinite().all() == (value < 1)


@pytest.mark.parametrize("unrounded", [(), (1,)])
def test_gates_biases_and_experts_keep_their_places(unrounded):
    x, scores, spec = torch.randn(5, 40), torch.randn(5, 3), ExpertsSpec(2, Activation.SILU)
    shapes = (24, 40), (24, 40), (48,), (40, 24), (40,)
    experts = [[torch.randn(shape) for shape in shapes] for _ in range(3)]

    def results(ops):
        layers = [
            (
                ops.prepare_linear([gate, value], bias, gated=True, precise=n in unrounded),
                ops.prepare_linear([down], last_bias),
            )
            for n, (gate, value, bias, down, last_bias) in enumerate([*experts, experts[0]])
        ]
        alone = ops.linear(x, layers.pop()[0], Activation.SILU)
        return alone, ops.experts(x, scores, ops.prepare_experts(spec, layers))

    for ours, exact in zip(
        results(interpreted(rounds_to="int8")), results(interpreted()), strict=True
    ):
        assert 0 < miss(ours, exact) < 0.015


def test_a_model_loses_about_as_much_as_on_the_cpu_and_keeps_its_bits_in_any_chunk(tmp_path):
    def logprobs(served, tokens):
        values = answer(drain(served.engine, row := scored(tokens, 1)), row)[2]
        return torch.tensor([each.value for each in values])

    tiny.save_model(tmp_path, "qwen3_5_moe_text", **HYBRID)
    served = start(tmp_path, "int4", device="cuda", step_tokens=48, speculation="off")
    assert (served.precision, served.exact) == ("int4", True)
    row = greedy(prompt := list(range(5, 45)), 3, alternatives=0)
    choices = answer(drain(served.engine, row), row)[0][0]
    ours = logprobs(served, tokens := prompt + [choice.token for choice in choices])
    assert ours[-3:].tolist() == [choice.logprob.value for choice in choices]
    exact, on_the_cpu = (logprobs(start(tmp_path, each), tokens) for each in ("float32", "int4"))
    assert 0.5 < miss(ours, exact) / miss(on_the_cpu, exact) < 1.5


def test_a_model_that_is_not_native_is_refused(tmp_path):
    tiny.save_model(tmp_path, "gpt_neox")
    with pytest.raises(FatalError, match="no native model, so it runs only in floats, not in"):
        start(tmp_path, "int4", device="cuda")


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_rounded_export_is_refused_as_a_draft_model_too(tmp_path, precision):
    tiny.save_model(source := tmp_path / "source", num_hidden_layers=1, **SMALL)
    draft = export(source, tmp_path / "export", precision)
    with pytest.raises(FatalError, match=f"is in {precision}, so it cannot run on cuda-"):
        start(source, precision, device="cuda", draft_model=str(draft))


def test_floats_that_wait_count_against_the_hosts_memory_and_not_the_gpus(monkeypatch):
    weights = SimpleNamespace(values=8 << 20, stored_bytes=None, unpacked_bytes=32 << 20)
    ops = SimpleNamespace(precision="int4", device=torch.device("cuda"))
    assert loaded.bytes_to_load(weights, ops) == 5 << 20
    loaded.refuse_if_the_host_lacks_room(weights, ops)
    monkeypatch.setattr(loaded, "available_memory", lambda: 31 << 20)
    with pytest.raises(FatalError, match="takes 32 MiB of the host's memory and only 31 MiB"):
        loaded.refuse_if_the_host_lacks_room(weights, ops)
