"""Every kernel, compiled to machine code for the A100, the L4 and the H100 with no GPU present."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.compiler import SHARED_MEMORY
from tests.support.interpreter import DTYPES
from tests.support.processes import environment
from tests.support.quantised_matrices import KINDS
from tokenloom_model.backends import cuda

pytestmark = [pytest.mark.triton, pytest.mark.parametrize("architecture", SHARED_MEMORY)]


def compile_for(architecture):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compiler", str(architecture)],
        cwd=Path(__file__).parents[3],
        env=environment(TRITON_INTERPRET="0"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def compiled(integration):
    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_MEMORY, pool.map(compile_for, SHARED_MEMORY), strict=True))


def test_every_kernel_compiles_and_fits(compiled, architecture):
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    declared = set(re.findall(r"^@kernel\(.*?^def (\w+)", source, re.MULTILINE | re.DOTALL))
    assert {kernel["name"] for kernel in compiled[architecture]} == declared
    for kernel in compiled[architecture]:
        assert kernel["code"] > 0
        assert kernel["shared"] <= SHARED_MEMORY[architecture], kernel


def test_no_length_or_address_needs_another_compilation(compiled, architecture):
    first = compiled[architecture][0]["rows"]
    assert [kernel for kernel in compiled[architecture] if kernel["rows"] != first] == []


@pytest.mark.parametrize("precision", DTYPES)
def test_products_use_tensor_cores_in_16_bits_and_never_tf32(compiled, architecture, precision):
    multiplying = [
        kernel
        for kernel in compiled[architecture]
        if kernel["precision"] == precision and kernel["name"] in ("_linear", "_attend", "_grouped")
    ]
    # Four tiles, the store after cuBLAS, ten kinds of attention, and an expert's two layers.
    # In float32 the largest heads have no wide tile.
    # In bfloat16 also each quantised format, one in three more tiles, an expert's layers, and int4.
    count = {"float32": 16, "float16": 17, "bfloat16": 17 + len(KINDS) + 6}[precision]
    assert len(multiplying) == count
    products = [kernel["products"] for kernel in multiplying if kernel["products"]]
    assert len(products) == (0 if precision == "float32" else count - 1)
    operands = "bf16" if precision == "bfloat16" else "f16"
    for instruction in (each for kernel in products for each in kernel):
        assert re.search(rf"k16\S*\.f32\.{operands}\.{operands}", instruction)
