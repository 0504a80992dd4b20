"""What keeps `make check` free of processes and real models."""

import multiprocessing
import subprocess

import pytest
import transformers

from tests.support.processes import GPT2
from tests.support.speech import say
from tokenloom.runtime.hub import ModelSource, fetch

REFUSED = {
    "a program": lambda: subprocess.run(["true"]),
    "a fork": lambda: multiprocessing.Process().start(),
    "speech": lambda: say("Yes."),
    "our download": lambda: fetch(ModelSource.parse(GPT2), weights=False),
    "transformers' download": lambda: transformers.AutoConfig.from_pretrained(GPT2),
}


@pytest.mark.parametrize("action", REFUSED)
def test_an_unmarked_test_fails_if_it_starts_a_process_or_fetches_a_model(action):
    with pytest.raises(pytest.fail.Exception, match="Mark the test `integration`"):
        REFUSED[action]()


def test_a_fixture_marks_the_tests_that_use_it(deployment, request):
    assert request.node.get_closest_marker("integration")


def test_the_files_that_run_first_exist(pytestconfig):
    names = pytestconfig.getini("run_first")
    assert [name for name in names if not (pytestconfig.rootpath / name).is_file()] == []
