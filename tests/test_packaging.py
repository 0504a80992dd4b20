"""A wheel built from the source distribution, installed outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.processes import environment

pytestmark = pytest.mark.integration
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("compiler", "backend"), [("c++", "on cpu-"), ("absent", "not exact")])
def test_the_installed_wheel_generates(tmp_path, compiler, backend):
    def run(*command):
        env = environment(CXX=compiler)
        return subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True
        )

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # This lends the dependencies. It does not lend the checkout, which another .pth file adds.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    flags = ("--max-new-tokens", "12", "--log-level", "info")
    done = run(
        tmp_path / "env/bin/tokenloom", "generate", *flags, "I would like to walk with my cat"
    )
    assert done.stdout == ", but I don't want to be a burden to my\n"
    assert backend in done.stderr
