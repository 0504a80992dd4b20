"""`make test-images`: each image's install steps in a clean environment. They fetch gigabytes."""

import json
import re
import subprocess
import venv

import pytest

from tests.deploy.chart import ROOT
from tests.deploy.dockerfile import bare_environment, build
from tests.support import tiny
from tests.support.processes import Deployment, Process, free_port
from tests.support.watching import Collector, Scrape
from tokenloom import Client

pytestmark = [pytest.mark.integration, pytest.mark.timeout(1800)]


def normal(name):
    return re.sub(r"[-_.]+", "-", name).lower()


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    venv.create(base := tmp_path_factory.mktemp("python"), with_pip=True, symlinks=True)
    folder = tmp_path_factory.mktemp("images")
    return lambda target: f"{build(f'{target}-packages', folder, base / 'bin/python')}-env/bin"


def ask(programs, code):
    command = [f"{programs}/python", "-I", "-c", f"import json; {code}"]
    return json.loads(subprocess.check_output(command, env=bare_environment()))


def installed(programs):
    listed = "{d.name: d.version for d in m.distributions()}"
    found = ask(programs, f"import importlib.metadata as m; print(json.dumps({listed}))")
    return {normal(name): version.partition("+")[0] for name, version in found.items()}


@pytest.mark.parametrize("target", ["gateway", "tokenizer", "worker-cpu", "worker-cuda"])
def test_every_package_is_pinned_and_only_workers_have_torch(image, target):
    lines = re.findall(r"^([\w.-]+)==(.+)$", (ROOT / "constraints.txt").read_text(), re.M)
    pins = {normal(name): version for name, version in lines}
    packages = installed(image(target))
    assert ("torch" in packages) == target.startswith("worker")
    loose = [name for name, version in packages.items() if pins.get(name) != version]
    # A CUDA build of torch names the versions of these itself.
    assert [name for name in loose if not re.match("nvidia|cuda|triton", name)] == ["tokenloom"]
    if target == "worker-cuda":
        assert ask(image(target), "import torch, triton; print(json.dumps(torch.version.cuda))")


def test_the_build_fails_if_the_kernels_do_not_compile(tmp_path, monkeypatch):
    venv.create(base := tmp_path / "python", with_pip=True, symlinks=True)
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(subprocess.CalledProcessError):
        build("wheel", tmp_path, base / "bin/python")
    assert list(tmp_path.glob("wheel/dist/*-any.whl"))


@pytest.mark.parametrize("worker", ["worker-cpu", "worker-cuda"])
def test_the_installed_roles_serve_together_with_compiled_kernels(image, worker, tmp_path):
    tiny.save_model(tmp_path)
    with Deployment() as deployment, Collector() as collector:

        def start(target, *arguments):
            command = ("env", "-u", "PYTHONPATH", f"{image(target)}/tokenloom", *arguments)
            flags = ("--metrics-port", port := free_port(), "--otlp-endpoint", collector.url)
            process = deployment.enter_context(Process(*command, *flags))
            process.wait_until(lambda: " ready " in process.output())
            return f"127.0.0.1:{port}"

        deployment.redis()
        model, redis = f"--model=tiny={tmp_path}", f"--redis-url={deployment.redis_url}"
        ports = ("--port", deployment.port, "--http-port=0")
        tokenizer = f"--tokenizer=127.0.0.1:{deployment.tokenizer_port}"
        metrics = [
            start("tokenizer", "tokenizer", model, "--port", deployment.tokenizer_port),
            start(worker, "worker", model, redis, "--device=cpu"),
            start("gateway", "gateway", tokenizer, redis, *ports),
        ]
        with Client(deployment.address) as client:
            answer = client.generate("the cat", regex="[a-z]{3}")
            assert re.fullmatch("[a-z]{3}", answer.text)
            assert client.list_models()[0].backend.startswith("cpu-")
        assert Scrape(*metrics)("generation_tokens_total") == answer.usage.generated_tokens
        deployment.close()
