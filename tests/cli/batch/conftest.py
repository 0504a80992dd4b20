import contextlib
import shutil

import pytest

from tests.cli.batch.stand_in import VERSION_1, Service
from tokenloom.cli import connection


@pytest.fixture
def service(monkeypatch, tmp_path):
    service = Service()
    monkeypatch.setattr(connection, "connect", lambda flags: contextlib.nullcontext(service))
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "job"))
    return service
