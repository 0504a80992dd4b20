"""Reads the Dockerfile, and carries out a stage's COPY and RUN steps in a folder."""

import shutil
import subprocess

from tests.deploy.chart import ROOT
from tests.support.processes import environment

DOCKERFILE = ROOT / "deploy/Dockerfile"
PREFIX = "/opt/tokenloom"


def stages():
    """Each stage's instructions, after those of the stage that it starts from."""
    found, steps = {}, []
    for line in DOCKERFILE.read_text().replace("\\\n", "").splitlines():
        word, _, text = line.partition(" ")
        if word == "FROM":
            base, _, name = text.split()
            steps = found[name] = list(found.get(base, []))
        elif word.isupper():
            steps.append((word, text))
    return found


def bare_environment():
    """With nothing of the checkout in it."""
    return {name: value for name, value in environment().items() if name != "PYTHONPATH"}


def build(stage, folder, python):
    """`folder/STAGE` stands for its /src, and `folder/STAGE-env` for its /opt/tokenloom.

    No ARG is set, so torch comes from pip's usual index.
    """
    if (work := folder / stage).exists():
        return work
    work.mkdir()
    for word, text in stages()[stage]:
        if word == "RUN":
            env = bare_environment()
            env["PATH"] = f"{python.parent}:{env['PATH']}"
            subprocess.run(
                text.replace(PREFIX, f"{work}-env"), shell=True, cwd=work, env=env, check=True
            )
        elif word == "COPY":
            *sources, target = text.split()
            origin = ROOT
            if sources[0].startswith("--from="):
                origin = build(sources.pop(0).removeprefix("--from="), folder, python)
            for source in (origin / each.removeprefix("/src/") for each in sources):
                if source.is_dir():
                    ignored = shutil.ignore_patterns("__pycache__", "*.so")
                    shutil.copytree(source, work / target, ignore=ignored)
                else:
                    (work / target).mkdir(exist_ok=True)
                    shutil.copy(source, work / target)
    return work
