import functools

import pytest

from tests.support import families
from tests.support.families import FAMILIES, InProcess


@pytest.fixture(scope="package")
def model_of(tmp_path_factory, integration):
    @functools.cache
    def made(name):
        model = InProcess(families.save(tmp_path_factory.mktemp("family"), FAMILIES[name]))
        model.family = FAMILIES[name]
        return model

    return made


@pytest.fixture(params=FAMILIES)
def model(request, model_of):
    return model_of(request.param)
