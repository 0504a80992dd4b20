"""The `tokenloom-client` distribution, in environments that hold nothing else."""

import subprocess
import sys
import tomllib
import venv
from pathlib import Path

from tests.support.processes import environment

ROOT = Path(__file__).parents[2]
FIRST_GRPCIO_WHEELS = {(3, 12): "1.59.0", (3, 13): "1.66.2", (3, 14): "1.75.1"}


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def oldest_dependencies():
    """The declared floors, or for grpcio the first release with a wheel for this Python."""
    floors = dict(each.split(">=") for each in project(ROOT / "client")["dependencies"])
    floors["grpcio"] = FIRST_GRPCIO_WHEELS.get(sys.version_info[:2], floors["grpcio"])
    return [f"{name}=={version}" for name, version in floors.items()]


def output_of(*command, cwd):
    """Runs it with no compiler, and with nothing that would put the checkout on its path."""
    env = environment(CC="absent", CXX="absent")
    env = {k: v for k, v in env.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment_with(folder, *requirements) -> Path:
    """The python of a new environment in `folder`. It does not even have pip."""
    venv.create(folder / "env", symlinks=True)
    python = folder / "env/bin/python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    output_of(*pip, "install", "--no-compile", "--only-binary=grpcio", *requirements, cwd=folder)
    return python


def environment_with_client(folder) -> Path:
    """The python of a new environment with the client's wheel and its oldest dependencies.

    The wheel is built from the source distribution, and both are left in `folder / "dist"`.
    Run that python outside the checkout, or with `-I`: it could import the checkout otherwise.
    """
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    build = (sys.executable, "-m", "build", "--no-isolation")
    output_of(*build, "--outdir", folder / "dist", ROOT / "client", cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    return environment_with(folder, wheel, *oldest_dependencies())
