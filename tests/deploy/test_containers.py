"""The Dockerfile and the Compose file, as far as they can be checked without building."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import ROOT, VALUES, container, of_kind, render
from tests.deploy.dockerfile import DOCKERFILE, stages
from tokenloom.cli import roles

SERVICES = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
install = runpy.run_path(ROOT / "deploy/install.py")


@pytest.mark.integration
def test_hadolint_finds_nothing():
    hadolint = Path(sys.executable).with_name("hadolint")
    done = subprocess.run([hadolint, "--no-color", DOCKERFILE], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("target", install["TARGETS"])
def test_an_image_runs_as_the_charts_user_and_only_workers_get_torch(target):
    steps = stages()[target]
    assert [text for word, text in steps if word == "USER"][-1] == "10001:10001"
    names = {re.split(r"[^\w.-]", each)[0] for each in install["requirements"](target, ROOT)}
    assert "grpcio" in names
    assert ("torch" in names) == ("transformers" in names) == target.startswith("worker")


@pytest.mark.integration
def test_the_charts_images_are_the_dockerfiles_targets():
    deployments = of_kind(render(VALUES["everything"]), "Deployment").values()
    images = re.findall(
        r"tokenloom-([\w-]+):", " ".join(container(d)["image"] for d in deployments)
    )
    assert set(images) == set(install["TARGETS"]) <= set(stages())


@pytest.mark.parametrize("service", [name for name in SERVICES if "build" in SERVICES[name]])
def test_each_compose_service_has_the_flags_that_its_command_needs(service, monkeypatch):
    spec = SERVICES[service]
    for name, value in spec["environment"].items():
        monkeypatch.setenv(name, re.sub(r"\$\{\w+:-(.*)\}", r"\1", value))
    default = yaml.safe_load(dict(stages()[spec["build"]["target"]])["CMD"])
    role, *flags = spec.get("command", default)
    values = getattr(roles, role).make_context(role, flags).params
    assert service.startswith(role)
    assert values["metrics_port"] == 9400
    assert values["redis_url"] == "redis://redis:6379"
    assert int(spec["stop_grace_period"].rstrip("s")) > values.get("drain_timeout", 2)
