"""Builds of the kernels that this machine's Python cannot load give the portable build's bits.

Each takes minutes to compile, so each has a make target of its own. They need an x86 host.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from scripts.build_kernels import FOLDER, X86_BUILDS

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1800)]
HERE, SOURCES = Path(__file__).parent, FOLDER / "src"
FLAGS = ("-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-pthread")
FLAGS += ("-Werror=missing-field-initializers",)  # A layer's new field must be set in the digest.
SANITIZERS = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def build(folder, *flags, compiler="c++", sources=SOURCES):
    program = folder / "digest"
    command = [compiler, *FLAGS, *flags, "-I", sources, HERE / "digest.cpp", "-o", program]
    subprocess.run(command, check=True)
    return program


def run(*command, dots, **environment):
    """`dots` is the way in which it must have multiplied."""
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert dots in done.stderr
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    lines = run(build(tmp_path_factory.mktemp("portable"), "-O1"), dots="PairDots")
    assert len(lines) > 200
    assert not [line for line in lines if "NaN" in line]
    return lines


def as_calls(match):
    """An `asm` statement's instructions, as calls with the same operands in the same order."""
    operands = re.findall(r'"[+=]?v"\((\w+)\)', match[2])
    text = re.sub(r"%(\d)", lambda number: operands[int(number[1])], match[1])
    return " ".join("{}({});".format(*each.split(" ", 1)) for each in text.split(r"\n\t"))


def test_avx512_emulated(tmp_path, expected):
    sources = shutil.copytree(SOURCES, tmp_path / "src")
    simd = sources / "simd.h"
    simd.write_text(re.sub(r'asm\("(v[^"]*)"(.*)\);', as_calls, simd.read_text()))
    flags = ("-O1", "-Wno-psabi", *X86_BUILDS["avx2"], "-include", HERE / "emulated_avx512.h")
    program = build(tmp_path, *flags, sources=sources)
    assert run(program, dots="ByteDots") == expected
    assert run(program, dots="VnniDots", avx512vnni="1") == expected


def test_arm_under_qemu(tmp_path, expected):
    program = build(tmp_path, "-O3", "-static", compiler="aarch64-linux-gnu-g++")
    for processor, dots in (("cortex-a72", "PairDots"), ("neoverse-n1", "ArmDots")):
        assert run("qemu-aarch64", "-cpu", processor, program, dots=dots) == expected


def test_avx2_under_sanitizers(tmp_path, expected):
    assert run(build(tmp_path, *SANITIZERS, *X86_BUILDS["avx2"]), dots="ByteDots") == expected
