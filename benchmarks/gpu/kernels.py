"""Each kind of kernel through the check that a worker makes at start."""

import importlib.util

import torch

from benchmarks.gpu.report import Report
from benchmarks.gpu.scale import Scale
from tests.support.quantised_matrices import random_matrix
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda.ops import CudaOps
from tokenloom_model.backends.cuda.rounding import rounded
from tokenloom_model.backends.ops import CPU, AttentionSpec, ExpertsSpec
from tokenloom_model.backends.quantised import BLOCK_TYPES
from tokenloom_model.backends.recurrent import DelaySpec, DeltaSpec


def run(formats: tuple[str, ...], scale: Scale, report: Report) -> None:
    if not importlib.util.find_spec("gguf") and set(formats) & set(BLOCK_TYPES):
        report.leave_out("GGUF's formats, which need the gguf package")
        formats = tuple(each for each in formats if each not in BLOCK_TYPES)
    device = torch.device("cuda:0" if scale.device == "cuda" else "cpu")
    ops = CudaOps(device, torch.bfloat16, rounds_to="int4")
    _check_rounding(ops, report)
    ups = [ops.prepare_linear([random_matrix(kind, 64, 512)], gated=True) for kind in formats]
    down = ops.prepare_linear([torch.randn(512, 32)], precise=True)
    ops.prepare_experts(ExpertsSpec(1, Activation.SILU), [(ups[-1], down)])
    dim = scale.head_dim
    weights = torch.randn(4, 4 * dim), -torch.rand(2), torch.randn(2)
    ops.check_kernels(
        [AttentionSpec(4, 1, dim, 1.0, 4096, sinks=torch.zeros(4))],
        [DeltaSpec(1, 2, dim, dim, Activation.SILU, False, *weights), DelaySpec(dim)],
    )
    report.kernels(ops)


def _check_rounding(ops: CudaOps, report: Report) -> None:
    weight, x = torch.randn(72, 512, generator=torch.Generator().manual_seed(0)).split([64, 8])
    here, there = (rounded([weight], 4, x.to(each), each)[0] for each in (CPU, ops.device))
    report.check("int4 rounds as on the host", there.codes.cpu().equal(here.codes))
    exact = x @ weight.T
    miss = ops.linear(x.to(ops.device), ops.prepare_linear([weight])).cpu() - exact
    share = (miss.norm() / exact.norm()).item()
    report.check("a rounded layer stays near its floats", share < 0.06, f"off by {share:.1%}")
