"""A pytest plugin that decides which tests `make check` runs, and in what order all run."""

import contextlib
import functools
import pkgutil
import platform
from collections import Counter

import pytest

# What starts a process, and what asks the hub for a model.
_GUARDED = (
    "subprocess.Popen.__init__",
    "multiprocessing.process.BaseProcess.start",
    "tests.support.speech._espeak",  # Its cache would let a test pass on what another had started.
    "huggingface_hub.model_info",
    "transformers.utils.hub.hf_hub_download",
    "transformers.utils.hub.try_to_load_from_cache",
)
_REFUSAL = (
    "This starts a process or fetches a real model, which `make check` must not. Mark the test "
    "`integration`, or have the fixture that does it ask for the `integration` fixture."
)
_refusing = False


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="Interpret every kernel case.")
    parser.addini("run_first", "Test files, the longest first, to start with.", type="linelist")


@pytest.fixture(scope="session")
def integration():
    """A fixture that starts a process or fetches a real model asks for this, to mark its users."""


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "integration" in item.fixturenames:
            item.add_marker("integration")
    if not config.getoption("every_case"):
        _thin_out(items)
    rank = {config.rootpath / name: at for at, name in enumerate(config.getini("run_first"))}
    items.sort(key=lambda item: rank.get(item.path, len(rank)))


def _thin_out(items):
    """Triton's interpreter is slow, so a test marked `one_in(n)` gives it every nth case."""
    seen = Counter()
    for item in items:
        if (share := item.get_closest_marker("one_in")) and item.get_closest_marker("triton"):
            if seen[item.function] % share.args[0]:
                reason = f"Triton's interpreter runs one case in {share.args[0]}; see --every-case"
                item.add_marker(pytest.mark.skip(reason))
            seen[item.function] += 1


def pytest_sessionstart():
    platform.platform()  # Libraries ask for it, and the first call runs `uname`.
    for target in _GUARDED:
        owner, _, name = target.rpartition(".")
        owner = pkgutil.resolve_name(owner)
        setattr(owner, name, _guard(getattr(owner, name)))


def _guard(function):
    @functools.wraps(function)
    def guarded(*arguments, **options):
        if _refusing:
            pytest.fail(_REFUSAL)
        return function(*arguments, **options)

    return guarded


@contextlib.contextmanager
def _refuse(refusing):
    global _refusing
    _refusing = refusing
    try:
        yield
    finally:
        _refusing = False


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    with _refuse(True):  # `make check` imports every test file.
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with _refuse(not (item.get_closest_marker("integration") or item.get_closest_marker("triton"))):
        return (yield)
