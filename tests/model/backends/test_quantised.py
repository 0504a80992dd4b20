"""Quantised matrices on the kernels: the file's own values, and the same bits however they run."""

import pytest
import torch

from tests.support.engines import NATIVE
from tests.support.quantised_matrices import KINDS, random_blocks, random_matrix
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.backends.quantised import BLOCK_TYPES, dense

ROWS = [*range(1, 20), 40, 150]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def builds():
    return [open_backend(name, threads, "stored") for name in NATIVE for threads in (1, 3)]


def error(result, expected):
    return (result - expected).norm() / expected.norm()


def whole_inputs(rows, inputs):
    """Rounding to 8 bits leaves these as they are, in whatever order."""
    return torch.randint(-1, 2, (rows, inputs)) * 127.0


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_holds_the_values_of_the_file_in_about_its_bytes(builds, kind):
    matrix = random_matrix(kind, 77)
    expected, x = dense(matrix), whole_inputs(5, matrix.shape[1])
    for ops in builds:
        layer = ops.prepare_linear([matrix])
        rows = ops.embed(layer, torch.arange(77, dtype=torch.int32))
        torch.testing.assert_close(rows, expected, rtol=0, atol=2e-7 * expected.abs().max())
        assert error(ops.linear(x, layer), x.double() @ expected.double().T) < 1e-6
    if kind in BLOCK_TYPES:
        large = random_matrix(kind, 64, 1024)
        assert ops.prepare_linear([large]).arrays["codes"].nbytes <= 1.02 * large.data.nbytes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gated", [False, True])
def test_every_build_batch_and_thread_count_gives_the_same_bits(builds, kind, gated):
    matrix = random_matrix(kind, 45 * (1 + gated))
    bias, x = torch.randn(matrix.shape[0]), torch.randn(max(ROWS), matrix.shape[1])
    x[1, 32:64], residual = 0, torch.randn(len(x), 45)
    reference = open_backend("reference", 1)
    layer = reference.prepare_linear([matrix], bias, gated)
    expected = reference.linear(x, layer, Activation.SILU, residual)
    results = []
    for ops in builds:
        layer = ops.prepare_linear([matrix], bias, gated)
        results.append(whole := ops.linear(x, layer, Activation.SILU, residual))
        assert error(whole, expected) < 0.01
        assert torch.equal(whole, results[0])
        for rows in ROWS:
            part = ops.linear(x[-rows:], layer, Activation.SILU, residual[-rows:])
            assert torch.equal(part, whole[-rows:])


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.parametrize("fill", [0x00, 0x77, 0x7F, 0x80, 0xFF])
def test_the_largest_sums_do_not_overflow(builds, kind, fill):
    matrix = random_blocks(kind, 32, 256, fill)
    x = torch.tensor([[127.0], [-127.0]]).repeat(10, 256)
    scale = 127 * 256 * dense(matrix).abs().max()
    for ops in builds:
        for rows in (2, 20):
            result = ops.linear(x[:rows], ops.prepare_linear([matrix]))
            expected = x[:rows] @ dense(matrix).T
            torch.testing.assert_close(result, expected, rtol=0, atol=1e-5 * scale + 1e-3)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row(builds, value):
    x = torch.randn(3, 256)
    x[1, 20], x[2] = value, 0
    for ops in builds:
        result = ops.linear(x, ops.prepare_linear([random_matrix("Q4_K", 40, 256)]))
        assert result.isfinite().sum(1).tolist() == [40, 0, 40]
        assert not result[2].any()


@pytest.mark.parametrize(
    ("kinds", "gated"),
    [
        (("Q4_K", "Q4_K", "Q6_K"), False),
        (("floats", "Q5_0", "float8"), False),
        (["4 bits by 128, zeros, reordered"] * 3, False),
        (("Q4_0", "Q4_0"), True),
        (("Q8_0", "floats"), True),
    ],
)
def test_parts_may_be_stored_in_different_ways(builds, kinds, gated):
    parts = [random_matrix(kind, 24, 256) for kind in kinds]
    bias, x = torch.randn(24 * len(parts)), whole_inputs(7, 256) / 127
    residual = torch.randn(7, 24 if gated else len(bias))
    expected, *results = (
        ops.linear(x, ops.prepare_linear(parts, bias, gated), Activation.GELU, residual)
        for ops in (open_backend("reference", 1), *builds)
    )
    assert error(results[0], expected) < 1e-5
    assert all(torch.equal(result, results[0]) for result in results)


def test_float32_widens_the_weights_and_rounds_no_input():
    matrix, ops = random_matrix("Q4_K", 40), open_backend("auto", 1)
    x = torch.randn(3, matrix.shape[1])
    results = (ops.linear(x, ops.prepare_linear([each])) for each in (matrix, dense(matrix)))
    assert torch.equal(*results)
