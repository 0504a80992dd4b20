"""Quantised weights on the Triton kernels: in their own size, with the bits of widened ones."""

import pytest
import torch

from tests.support.exporting import PROMPT, start
from tests.support.interpreter import DTYPES, interpreted
from tests.support.quantised_checkpoints import save_quantised
from tests.support.quantised_matrices import KINDS, random_matrix
from tests.support.rows import answer, drain, greedy
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda import linear
from tokenloom_model.backends.cuda.tiling import TILES
from tokenloom_model.backends.ops import ExpertsSpec
from tokenloom_model.backends.quantised import dense
from tokenloom_model.runners.chunks import indices

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
REORDERED = "4 bits by 128, zeros, reordered"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_as_widened(kinds, ours, widened):
    """Reordered inputs are summed in the order in which they are stored."""
    if REORDERED in kinds:
        torch.testing.assert_close(ours, widened, atol=1e-5 * widened.abs().max(), rtol=0)
    else:
        assert torch.equal(ours, widened)


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_holds_just_the_values_of_the_file_in_about_its_bytes(kind):
    ops, matrix = interpreted(), random_matrix(kind, 7)
    assert torch.equal(ops.embed(ops.prepare_linear([matrix]), indices(range(7))), dense(matrix))
    large = random_matrix(kind, 8, 4096)
    stored = sum(each.nbytes for each in vars(large).values() if isinstance(each, torch.Tensor))
    if kind.startswith("4 bits"):  # `Groups` has a byte for each code, and the file half of one.
        stored -= large.codes.nbytes // 2
    assert ops.prepare_linear([large]).parts[0].rows.nbytes <= 1.04 * stored


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_the_bits_of_its_widened_weights_in_any_tile(kind, precision):
    ops, matrix, bias = interpreted(precision), random_matrix(kind, 22), torch.randn(22)
    x, residual = torch.randn(3, matrix.shape[1]), torch.randn(3, 11)
    coded, widened = (ops.prepare_linear([each], bias, True) for each in (matrix, dense(matrix)))
    small, large = (linear.linear(x, coded, Activation.SILU, residual, TILES[n]) for n in (0, -1))
    assert torch.equal(small, large)
    assert_as_widened([kind], small, ops.linear(x, widened, Activation.SILU, residual))


@pytest.mark.parametrize(
    ("kinds", "gated"),
    [
        (("Q4_K", "Q4_K", "Q6_K"), False),
        (("floats", "Q5_0", "float8"), False),
        ([REORDERED] * 3, False),
        (("Q4_0", "Q4_0"), True),
        (("Q8_0", "floats"), True),
    ],
)
def test_parts_may_be_stored_in_different_ways(kinds, gated):
    ops, parts = interpreted(), [random_matrix(kind, 24, 256) for kind in kinds]
    bias, x = torch.randn(24 * len(parts)), torch.randn(7, 256)
    residual = torch.randn(7, 24 if gated else len(bias))
    layers = (ops.prepare_linear(each, bias, gated) for each in (parts, list(map(dense, parts))))
    assert_as_widened(kinds, *(ops.linear(x, each, Activation.GELU, residual) for each in layers))


@pytest.mark.parametrize(
    ("gate", "value", "down"),
    [("Q4_K", "Q4_K", "Q6_K"), ("MXFP4",) * 3, (REORDERED,) * 3, ("Q8_0", "Q4_0", "float8")],
)
def test_experts_give_the_bits_of_their_widened_weights(gate, value, down):
    ops, x, scores = interpreted(), torch.randn(2, 256), torch.randn(2, 3)
    matrices = [[random_matrix(kind, 256, 256) for kind in (gate, value, down)] for _ in range(3)]

    def mixed(form):
        layers = [
            (ops.prepare_linear(list(map(form, up)), gated=True), ops.prepare_linear([form(last)]))
            for *up, last in matrices
        ]
        return ops.experts(x, scores, ops.prepare_experts(ExpertsSpec(2, Activation.SILU), layers))

    assert_as_widened([gate], mixed(lambda matrix: matrix), mixed(dense))


@pytest.mark.parametrize("kind", ["awq", "gptq-act-order", "fp8-block"])
def test_a_quantised_checkpoint_runs_in_16_bits_by_default(tmp_path, kind):
    model = save_quantised(tmp_path, kind, num_hidden_layers=1)
    served = start(tmp_path, device="cuda", step_tokens=8)
    assert (served.precision, served.exact) == ("bfloat16", True)
    row = greedy(PROMPT, 1, alternatives=0)
    (choice,) = answer(drain(served.engine, row), row)[0][0]
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)
    assert choice.logprob.value == pytest.approx(expected[choice.token].item(), abs=0.1)
    assert choice.logprob.value == pytest.approx(expected.max().item(), abs=0.1)


@pytest.mark.parametrize("precision", DTYPES)
def test_the_weights_count_at_their_own_size_unless_cublas_widens_them(precision):
    matrix, values = random_matrix("Q4_0", 8, 1024), 8 * 1024
    for cublas, size in ((False, matrix.data.nbytes), (True, values * DTYPES[precision].itemsize)):
        (ops := interpreted(precision, cublas)).prepare_linear([matrix])
        assert ops.weight_bytes(values) == size
