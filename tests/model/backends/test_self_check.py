"""A GPU is trusted only after a check. Here the interpreter's kernels are given faults to find."""

import subprocess

import pytest
import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from tests.support import tiny
from tests.support.exporting import start
from tests.support.interpreter import interpreted
from tests.support.quantised_matrices import random_matrix
from tokenloom.runtime.errors import FatalError
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda import (
    cache,
    edits,
    launch,
    linear,
    norms,
    penalties,
    rotation,
    sampling,
)
from tokenloom_model.backends.cuda import ops as cuda
from tokenloom_model.backends.cuda.ops import CudaOps
from tokenloom_model.backends.errors import WrongKernelError
from tokenloom_model.backends.ops import AttentionSpec, ExpertsSpec, Lora
from tokenloom_model.backends.recurrent import DelaySpec, DeltaSpec

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ATTENTION = AttentionSpec(4, 2, 16, 0.25, 4096, sinks=torch.zeros(4))
NET = DeltaSpec(1, 2, 8, 8, Activation.SILU, False, torch.ones(4, 32), *-torch.ones(2, 2))


def check(ops, part):
    if part == "basics":
        return ops.check_basics()
    if part in ("quantised", "experts"):
        up = ops.prepare_linear([random_matrix("Q4_K", 64, 256)], gated=True)
        if part == "experts":
            down = ops.prepare_linear([torch.randn(256, 32)])
            ops.prepare_experts(ExpertsSpec(1, Activation.SILU), [(up, down)])
    return ops.check_kernels(
        [ATTENTION] * (part == "attention"), [NET, DelaySpec(20)] * (part == "states")
    )


def spoil(monkeypatch, owner, name, change, when=lambda *arguments: True):
    def spoilt(*arguments):
        result = sound(*arguments)
        return change(result) if when(*arguments) else result

    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, spoilt)


def test_adapters_and_an_encoders_attention_are_checked_if_a_model_has_them(monkeypatch):
    def check_both():
        ops = interpreted()
        ops.prepare_loras([[Lora(0, torch.ones(1, 4), torch.ones(4, 1), 1.0)]], gated=False)
        ops.check_kernels([AttentionSpec(2, 2, 16, 0.25, causal=False)], [])
        return ops

    assert check_both().exact
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "add_loras", lambda *arguments: None)
        with pytest.raises(WrongKernelError, match="adapters"):
            check_both()
    spoil(
        monkeypatch,
        CudaOps,
        "attention",
        torch.neg,
        lambda ops, x, layer, batch: not layer.spec.causal,
    )
    with pytest.raises(WrongKernelError, match="an encoder's attention"):
        check_both()


def last_bit(result):
    return (result.view(torch.int16 if result.itemsize == 2 else torch.int32) ^ 1).view(
        result.dtype
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_sound_kernels_keep_every_tile_and_stay_exact(precision, caplog):
    ops = interpreted(precision)
    for part in ("basics", "experts", "attention", "states"):
        check(ops, part)
    assert ops.exact
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert ops.tiling.describe() == [
        "float weights: tiles of 16, 32, 64, 128 rows",
        "4-bit weights in groups of 32 within 256, 16-bit scales with offsets: "
        "tiles of 16, 32, 64, 128 rows",
        "attention with 2 heads of 16 a key and a window and sinks: "
        f"{32 if precision == 'float32' else 128} rows for prompts, keys split between programs",
    ]


KERNELS = [
    ("basics", linear, "linear", "float weights"),
    ("basics", norms, "norm", "the norms"),
    ("quantised", linear, "linear", "4-bit weights"),
    ("experts", cuda, "experts", "experts"),
    ("attention", cuda, "attend", "attention with"),
    ("states", cuda, "delta_net", "recurrent layers"),
    ("states", cuda, "delay", "recurrent layers"),
]


@pytest.mark.parametrize(
    ("owner", "name", "result", "words"),
    [
        (penalties, "penalise", None, "penalties and masks"),
        (edits, "edit", None, "penalties and masks"),
        (cache, "copy_blocks", None, "copying blocks"),
        (linear, "embed", torch.zeros(1, 512), "embedding with float weights"),
    ],
)
def test_a_kernel_that_does_nothing_stops_the_worker(monkeypatch, owner, name, result, words):
    monkeypatch.setattr(owner, name, lambda *arguments: result)
    with pytest.raises(WrongKernelError, match=f"kernel for {words} is wrong"):
        interpreted().check_basics()


@pytest.mark.parametrize(("part", "owner", "name", "words"), KERNELS)
def test_a_wrong_kernel_stops_the_worker(monkeypatch, part, owner, name, words):
    spoil(monkeypatch, owner, name, lambda result: result.roll(1, 1))
    with pytest.raises(WrongKernelError, match=f"kernel for {words}.* is wrong: .* an error of"):
        check(interpreted("float16"), part)


def test_a_worker_that_rounds_checks_those_formats_and_its_rotation(monkeypatch):
    ops = interpreted("float16", rounds_to="int4")
    up = ops.prepare_linear([torch.randn(64, 40)], gated=True)
    ops.prepare_experts(
        ExpertsSpec(1, Activation.SILU), [(up, ops.prepare_linear([torch.randn(32, 32)]))]
    )
    list(ops.round_layers(iter(())))
    ops.check_kernels([], [])
    assert sorted(line[:5] for line in ops.tiling.describe()) == ["4-bit", "5-bit"]
    assert ops.exact
    spoil(monkeypatch, rotation, "rotate_inputs", lambda result: result.roll(1, 1))
    with pytest.raises(WrongKernelError, match="kernel for rotating inputs is wrong"):
        interpreted("float16", rounds_to="int4").check_kernels([], [])


def test_a_kernel_is_wrong_if_it_gives_no_numbers_or_picks_other_tokens(monkeypatch):
    monkeypatch.setattr(sampling, "sample", lambda *arguments: arguments[-1].fill_(1))
    with pytest.raises(WrongKernelError, match="picking tokens"):
        interpreted().check_basics()
    spoil(monkeypatch, linear, "linear", lambda result: result * torch.nan)
    with pytest.raises(WrongKernelError, match="an error of nan"):
        interpreted().check_basics()


@pytest.mark.parametrize(("part", "owner", "name", "words"), KERNELS)
def test_bits_that_follow_the_batch_end_exactness(monkeypatch, caplog, part, owner, name, words):
    spoil(monkeypatch, owner, name, last_bit, lambda x, *others: x is not None and len(x) < 5)
    ops = interpreted("float16")
    family = ops.family
    check(ops, part)
    assert (ops.exact, ops.speculates) == (False, False)
    assert ops.family != family
    assert f"not exact here: the bits of {words}" in caplog.text


def test_a_worker_on_such_a_gpu_says_that_it_is_not_exact(tmp_path, monkeypatch):
    tiny.save_model(tmp_path, num_hidden_layers=1, hidden_size=24, num_attention_heads=2)
    monkeypatch.setattr(CudaOps, "check_layers", CudaOps.check_kernels)
    sound = start(tmp_path, "float16", device="cuda", step_tokens=2)
    spoil(monkeypatch, cuda, "attend", last_bit, lambda queries, *others: len(queries) < 5)
    varying = start(tmp_path, "float16", device="cuda", step_tokens=2)
    assert (sound.exact, varying.exact) == (True, False)
    assert sound.fingerprint != varying.fingerprint


def test_a_tile_that_rounds_differently_or_does_not_fit_is_not_used(monkeypatch, caplog):
    def too_large(result):
        raise launch.TooLargeError("too large")

    spoil(monkeypatch, linear, "linear", last_bit, lambda *a: a[-1].size == 64)
    spoil(monkeypatch, linear, "linear", too_large, lambda *a: a[-1].size == 128)
    spoil(monkeypatch, cuda, "attend", last_bit, lambda *a: a[3].splits or a[3].wide == 128)
    ops = interpreted("float16")
    check(ops, "basics")
    check(ops, "attention")
    assert ops.exact
    assert [line.partition(": ")[2] for line in ops.tiling.describe()] == [
        "tiles of 16, 32 rows",
        "32 rows for prompts, keys not split between programs",
    ]
    assert "Not using tiles of 64 rows for float weights" in caplog.text


def launch_with(monkeypatch, run, stages=1):
    class Kernel:
        __name__ = "_linear"

        def __getitem__(self, grid):
            return run

    monkeypatch.setattr(launch, "INTERPRETED", False)
    launch.launch(Kernel(), (1,), stages=stages)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (CompilationError("def f():\n    x", None, "no such type"), ": no such type$"),
        (
            PTXASError("Internal error\n`ptxas` stderr:\nptxas fatal   : bad\n\nRepro"),
            "fatal +: bad$",
        ),
        (RuntimeError("Failed to find C compiler. Please specify via CC"), "C compiler"),
        (subprocess.CalledProcessError(1, ["gcc", "a.c"]), "gcc.*non-zero exit"),
        (PermissionError(13, "Permission denied", "/.triton"), "TRITON_CACHE_DIR must name"),
        (OutOfResources(200_000, 101_376, "shared memory"), "needs 200000 of shared memory"),
    ],
)
def test_an_error_of_tritons_is_one_line_with_its_cause(monkeypatch, error, words):
    def fail(**options):
        raise error

    with pytest.raises(FatalError, match=words) as raised:
        launch_with(monkeypatch, fail)
    assert "the kernel _linear" in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_card_with_less_shared_memory_gets_fewer_stages(monkeypatch):
    def run(num_stages, **options):
        tried.append(num_stages)
        if num_stages > 2:
            raise OutOfResources(200_000, 101_376, "shared memory")

    tried = []
    launch_with(monkeypatch, run, stages=4)
    assert tried == [4, 3, 2]
