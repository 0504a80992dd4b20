"""`make gpu-check`, rehearsed with no more packages than a GPU host is promised to have."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from benchmarks.gpu.__main__ import NEEDED
from benchmarks.gpu.report import Report
from tests.support.processes import environment

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.triton


def modules_beyond_the_needed():
    def plain(requirement):
        return re.match(r"[\w-]+", requirement)[0].replace("_", "-").lower()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    owners = {module: set(map(plain, names)) for module, names in packages_distributions().items()}
    others = set(map(plain, project["dependencies"])).difference(*(owners[m] for m in NEEDED))
    return {module for module, names in owners.items() if names & others}


def test_the_rehearsal_passes_every_check_and_prints_its_tables(tmp_path):
    hidden = modules_beyond_the_needed()
    assert {"redis", "av", "grpc_health"} <= hidden
    hiding = f"import sys\nsys.modules.update(dict.fromkeys({sorted(hidden)}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    arguments = "ARGS=--rehearse --rounds 1 --only llama --only whisper"
    done = subprocess.run(
        ["make", "-s", "gpu-check", f"PYTHON={sys.executable}", arguments],
        cwd=ROOT,
        env=environment(PYTHONPATH=str(tmp_path)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "14 checks passed and 0 failed" in done.stdout
    assert "| against transformers |" in done.stdout
    assert "| until the early half is back |" in done.stdout


def test_a_failed_check_or_a_crash_fails_the_run_but_does_not_end_it(capsys):
    report = Report()
    with report.section("first"):
        report.error_within("close", 0.1, peer_error=0.01)
        report.error_within("a number", float("nan"), peer_error=0.01)
        raise RuntimeError("CUDA error")
    with report.section("second"):
        report.check("goes on", True)
    assert report.finish() == 1
    assert "1 checks passed and 3 failed" in capsys.readouterr().out
