"""`tokenloom-client`, installed as users install it, with the oldest releases that it allows."""

import shutil
import socket
import subprocess
import sys
import zipfile
from contextlib import suppress

import pytest

from tests.support.relay import Relay
from tests.support.small_client import (
    ROOT,
    environment_with,
    environment_with_client,
    oldest_dependencies,
    output_of,
    project,
)
from tokenloom import Client

pytestmark = pytest.mark.integration

IMPORT_EVERYTHING = """
import importlib, pkgutil, tokenloom

for module in pkgutil.walk_packages(tokenloom.__path__, "tokenloom."):
    importlib.import_module(module.name)
for name in tokenloom.__all__:
    getattr(tokenloom, name)
"""
CALLS = """
import asyncio, sys
from tokenloom import AsyncClient, Client, TokenloomError

options = {"max_new_tokens": 4, "ignore_eos": True, "logprobs": 2, "timeout": 60}
with Client(sys.argv[1]) as client:
    print(client.generate("the cat", **options).outputs)
    print([answer.outputs for answer in client.generate(["a dog", [5, 6]], **options)])
    print([id for delta in client.stream("the cat", **options) for id in delta.token_ids])
    print([id for delta in client.stream(["a dog"], **options) for id in delta.token_ids])
    print(client.score("sat on the mat"), client.tokenize("naïve"), client.detokenize([5, 6]))
    for call in (client.generate, lambda _, **options: client.transcribe(b"audio", **options)):
        try:
            call("the cat", model="absent")
        except TokenloomError as error:
            print(error.code)

async def main():
    async with AsyncClient(sys.argv[1]) as client:
        print((await client.generate("the cat", **options)).outputs)
        print([id async for delta in client.stream(["a dog"], **options) for id in delta.token_ids])

asyncio.run(main())
"""
CALLS_AGAIN = """
import sys
from tokenloom import Client

with Client(sys.argv[1]) as client:
    print(client.list_models()[0].name, flush=True)
    input()
    print(client.list_models()[0].name)
"""


class Outage(Relay):
    _refusals = 0

    def begin(self):
        """Breaks the open connections, and refuses the next two."""
        self._refusals = 2
        for each in self._sockets[1:]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _dial(self):
        if self._refusals:
            self._refusals -= 1
            raise ConnectionRefusedError
        return super()._dial()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("small_client")


@pytest.fixture(scope="module")
def python(folder, integration):
    return environment_with_client(folder)


def installed(python):
    pip = (sys.executable, "-m", "pip", "--python", python)
    return set(output_of(*pip, "freeze", "--all", cwd=python.parent).splitlines())


def test_the_wheel_brings_only_grpcio_and_protobuf(python):
    others = installed(python) - set(oldest_dependencies())
    # Recent releases of grpcio, which a recent Python needs, bring typing_extensions.
    (client,) = (each for each in others if not each.startswith("typing_extensions"))
    assert client.startswith("tokenloom-client")
    assert not (python.parent / "tokenloom").exists()


def test_the_wheel_is_pure_and_typed_and_has_nothing_of_the_service(python, folder):
    wheel = folder / f"dist/tokenloom_client-{project(ROOT)['version']}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {"tokenloom/py.typed", "tokenloom/v1/generation_pb2.pyi"} <= names
    assert any(name.endswith("/LICENSE") for name in names)
    service = ("tokenloom/cli/", "tokenloom/runtime/", "tokenloom/v1/worker")
    assert not any(name.startswith(service) for name in names)


def test_every_module_finds_what_it_imports(python, folder):
    output_of(python, "-c", IMPORT_EVERYTHING, cwd=folder)


def test_the_oldest_releases_get_the_answers_of_the_newest(python, folder, tiny_service):
    answers = output_of(python, "-c", CALLS, tiny_service, cwd=folder)
    assert answers == output_of(sys.executable, "-c", CALLS, tiny_service, cwd=folder)
    with Client(tiny_service) as client:
        assert (
            str(client.generate("the cat", max_new_tokens=4, ignore_eos=True).token_ids) in answers
        )


def test_the_oldest_grpcio_reconnects_after_an_outage(python, tiny_service, monkeypatch):
    # Or gRPC's own slow poll of the socket would sometimes finish the handshake in time.
    monkeypatch.setenv("GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        Outage(int(tiny_service.rpartition(":")[2])) as outage,
        subprocess.Popen([python, "-I", "-c", CALLS_AGAIN, outage.address], **pipes) as caller,
    ):
        assert caller.stdout.readline() == "tiny\n"
        outage.begin()
        assert caller.communicate("\n")[0] == "tiny\n"


def test_it_installs_from_a_git_url(tmp_path):
    repository = tmp_path / "repository"
    for name in ("client", "tokenloom"):
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    settings = ("user.name=Test", "user.email=test@example.com", "commit.gpgsign=false")
    git = ("git", *(word for setting in settings for word in ("-c", setting)))
    for command in (["init"], ["add", "."], ["commit", "--message=The client"]):
        output_of(*git, *command, cwd=repository)

    url = f"git+file://localhost{repository}#subdirectory=client"  # An older pip needs a host.
    python = environment_with(tmp_path, f"tokenloom-client @ {url}")

    output_of(python, "-c", IMPORT_EVERYTHING, cwd=tmp_path)
    version = "from importlib.metadata import version; print(version('tokenloom-client'))"
    assert output_of(python, "-c", version, cwd=tmp_path).strip() == project(ROOT)["version"]


def test_the_whole_project_depends_on_no_package_of_ours():
    whole = project(ROOT)
    for requirements in (whole["dependencies"], *whole["optional-dependencies"].values()):
        assert not any(each.lower().startswith("tokenloom") for each in requirements)
