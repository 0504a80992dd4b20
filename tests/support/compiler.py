"""Compiles the kernels for a GPU that is not here, and prints a line of JSON for each.

Run as `python -m tests.support.compiler ARCHITECTURE`, without TRITON_INTERPRET. The kernels are
reached through the operations, so they are specialised just as they are in a worker.
"""

import itertools
import json
import re
import sys
from dataclasses import replace
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from tests.support.quantised_matrices import KINDS, random_matrix
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda import attention, cache, edits, linear, logits, lora, penalties
from tokenloom_model.backends.cuda.ops import CudaOps
from tokenloom_model.backends.cuda.tiling import TILES
from tokenloom_model.backends.ops import (
    CPU,
    AttentionSpec,
    CacheShape,
    ExpertsSpec,
    FlatBatch,
    Lora,
    Ragged,
)
from tokenloom_model.backends.recurrent import DelaySpec, DeltaSpec, StateSlot
from tokenloom_model.scheduling.queries import SamplingParams

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # The most that one program may have.


class AbsentGpu:
    def __init__(self, architecture):
        self.get_current_target = partial(GPUTarget, "cuda", architecture, 32)
        self.get_current_device = self.get_current_stream = lambda *device: 0


def launch_everything(ops, rows):
    """The rows' number also moves every array of indices off its alignment, or onto it."""
    x, vector = torch.zeros(rows, 2048), torch.zeros(2048)
    ints = torch.zeros(2 * rows, dtype=torch.int32)[rows:]
    plain = ops.prepare_linear([torch.zeros(256, 2048)])
    gated = ops.prepare_linear([torch.zeros(256, 2048)], torch.zeros(256), gated=True)
    kinds = itertools.cycle([(plain, torch.zeros(rows, 256)), (gated, None)])
    for tile, activation, (layer, residual) in zip(TILES, Activation, kinds, strict=False):
        linear.linear(x, layer, activation, residual, tile)
    linear.linear(x, gated, Activation.RELU, None, None)
    change = Lora(0, torch.zeros(rows, 2048), torch.zeros(128, rows), 2.0)
    lora.add_loras(torch.zeros(rows, 256), x, ops.prepare_loras([[change] * rows], True), ints)
    ops.embed(plain, ints)
    ops.layer_norm(x, vector, vector, 1e-5)
    ops.rms_norm(x, vector, 1e-5)

    store = ops.new_cache(CacheShape(2, 2, 128), 2)
    starts = torch.zeros(2 * rows + 1, dtype=torch.int32)[rows:]
    batch = FlatBatch(ints, ints, starts, ints, ragged=Ragged(starts, 1000 * rows))
    with_sinks = AttentionSpec(8, 1, 512, 1.0, borrows=True, sinks=vector)
    for spec in (AttentionSpec(12, 2, 128, 0.1, 4096), with_sinks):
        ops.attention(x, layer := ops.prepare_attention(spec, store, 0), batch)
        ways = ops.tiling.for_attention(spec, ops.dtype)
        attention.attend(torch.zeros(40 + rows, 2048), layer, batch, ways, 100)
    both_ways = AttentionSpec(4, 4, 64, 0.1, causal=False)
    ops.attention(x, ops.prepare_attention(both_ways, store.view(2, 2, 8, 16, 64), 0), batch)
    unmasked = ops.prepare_attention(AttentionSpec(4, 4, 64, 0.1), store.view(2, 2, 8, 16, 64), 0)
    table = ints[:, None].repeat(1, rows)
    queries = torch.zeros(3 * rows, 2048)  # Few enough to be split at first, and then too many.
    ops.full_attention(queries, unmasked, replace(batch, block_table=table, ragged=None), 1500)
    cache.copy_blocks(store, ints, ints)

    down = ops.prepare_linear([torch.zeros(2048, 128)], vector)
    routing = ExpertsSpec(2, Activation.CLAMPED_SILU, scales=vector)
    ops.experts(x, torch.zeros(rows, 3), ops.prepare_experts(routing, [(gated, down)] * 3), x)
    net = DeltaSpec(2, 4, 128, 128, Activation.SILU, False, torch.zeros(4, 1024), vector, vector)
    slot = StateSlot(torch.zeros(2, 2, net.unit_floats), rows)
    ops.delta_net(x, x, ops.prepare_state(net, slot), ints[:, None].repeat(1, 8))
    ops.delay(x, ops.prepare_state(DelaySpec(2048), slot), ints[:, None].repeat(1, 8))

    ops.head_norm(x, torch.zeros(14, 128), 1e-5)
    ops.rotary(x, 14, 128, ints, torch.zeros(9, 128))
    scores = torch.zeros(rows, 50_257)
    ops.top_k(ops.log_softmax(scores), rows)
    ops.sample(scores, [SamplingParams()] * rows)
    edits.edit(scores, ints, ints)
    logits.look_up(scores, ints, ints, ints, ints)
    logits.pool(scores, ints)
    counts = torch.zeros(9, dtype=torch.int32)
    penalties.penalise(scores, ints, ints, penalties.Spans(*[ints] * 4), counts, counts)


def launch_quantised(ops, rows):
    """Each format in one of the tiles, and the commonest in all."""
    ids, relu = torch.zeros(rows, dtype=torch.int32), Activation.RELU
    for kind, tile in [*zip(KINDS, itertools.cycle(TILES)), *(("Q4_K", each) for each in TILES)]:
        layer = ops.prepare_linear([matrix := random_matrix(kind, 256, 1024)], gated=True)
        linear.linear(x := torch.zeros(rows, matrix.shape[1]), layer, relu, None, tile)
    ops.embed(layer, ids)
    up = ops.prepare_linear(
        [random_matrix("4 bits by 128, zeros, reordered", 256, 1024)], gated=True
    )
    down = ops.prepare_linear([random_matrix("MXFP4", 1024, 128)])
    ops.experts(
        x, torch.zeros(rows, 3), ops.prepare_experts(ExpertsSpec(2, relu), [(up, down)] * 3)
    )
    ops = CudaOps(CPU, ops.dtype, rounds_to="int4")
    ops.linear(x, layer := ops.prepare_linear([torch.ones(64, 1024)]))
    ops.embed(layer, ids)


def main():
    triton.runtime.driver.set_active(AbsentGpu(architecture := int(sys.argv[1])))
    compiled, run = {}, JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.metadata.shared > (limit := SHARED_MEMORY[architecture]):  # As loading it would.
            raise OutOfResources(kernel.metadata.shared, limit, "shared memory")
        compiled.setdefault(kernel.hash, (kernel, precision, rows))

    JITFunction.run = compile_only
    for precision, rows in itertools.product(("float32", "float16", "bfloat16"), (3, 1, 16)):
        launch_everything(ops := CudaOps(CPU, getattr(torch, precision)), rows)
        if precision == "bfloat16":
            launch_quantised(ops, rows)
    for kernel, precision, rows in compiled.values():
        products = sorted(set(re.findall(r"\bw?g?mma\S*\.m\d+n\d+k\d+\S*", kernel.asm["ptx"])))
        facts = {"name": kernel.name, "precision": precision, "rows": rows, "products": products}
        sizes = {"shared": kernel.metadata.shared, "code": len(kernel.asm["cubin"])}
        print(json.dumps(facts | sizes))


if __name__ == "__main__":
    main()
