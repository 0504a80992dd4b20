"""`make gpu-check`, rehearsed with no more packages than a GPU host is promised to have."""

import re
import subprocess
import sys
import time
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


def rehearse(folder, arguments):
    hidden = modules_beyond_the_needed()
    assert {"redis", "av", "grpc_health", "gguf"} <= hidden
    hiding = f"import sys\nsys.modules.update(dict.fromkeys({sorted(hidden)}))"
    (folder / "sitecustomize.py").write_text(hiding)
    done = subprocess.run(
        ["make", "-s", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--rehearse {arguments}"],
        cwd=ROOT,
        env=environment(PYTHONPATH=str(folder)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_first_part_gives_a_verdict_and_the_tiles_that_it_kept(tmp_path):
    output = rehearse(tmp_path, "--only quick")
    assert re.search(r"Verdict after \d+ s: the rehearsal passed, on no GPU", output)
    assert re.search(r"^kept +8-bit float weights.*: tiles of 16, ", output, re.MULTILINE)
    assert "Left out: GGUF's formats, which need the gguf package" in output
    assert "17 checks passed and 0 failed" in output


def test_the_rehearsal_passes_every_check_and_prints_its_tables(tmp_path):
    output = rehearse(tmp_path, "--rounds 1 --only llama --only whisper")
    assert "18 checks passed and 0 failed" in output
    assert "| against transformers |" in output
    assert "| of the tensor cores' rate |" in output
    assert "| until the early half is back |" in output


def test_adapters_and_encoders_are_rehearsed(tmp_path):
    assert "5 checks passed and 0 failed" in rehearse(tmp_path, "--only adapters --only encoder")


def test_checks_that_hang_get_a_verdict_meanwhile_and_fail_the_run(capsys):
    report, output = Report(), ""
    with report.verdict(0.01):
        while "Verdict: it hangs or is too slow" not in (
            output := output + capsys.readouterr().out
        ):
            time.sleep(0.01)
    assert "do not use this GPU" in capsys.readouterr().out
    assert report.finish() == 1


def test_a_failed_check_or_a_crash_fails_the_run_but_does_not_end_it(capsys):
    report = Report()
    with report.verdict(60):
        pass
    assert "this GPU gives right and exact answers" in capsys.readouterr().out
    with report.section("first"):
        report.error_within("close", 0.1, peer_error=0.01)
        report.error_within("a number", float("nan"), peer_error=0.01)
        raise RuntimeError("CUDA error")
    with report.section("second"):
        report.check("goes on", True)
    assert report.finish() == 1
    assert "1 checks passed and 3 failed" in capsys.readouterr().out
