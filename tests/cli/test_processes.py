"""How the commands start, fail and stop."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.processes import alive, check_signal_ends_all, free_port, run, wait_until

pytestmark = pytest.mark.integration


def assert_one_line(done, *words):
    assert done.returncode == 1
    assert done.stdout == ""
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: ")
    assert all(str(word) in line for word in words), line


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_serve(cold_deployment, tiny_model, number):
    server = cold_deployment.serve("--model", tiny_model)
    children = server.children(recursive=True)
    assert len(children) == 2
    check_signal_ends_all(server, children, number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("moment", ["starting", "streaming"])
def test_no_child_outlives_generate(deployment, tiny_model, number, moment):
    flags = ("--model", tiny_model, "--ignore-eos", "--max-new-tokens=400000")
    command = deployment.start("generate", *flags, "a")
    command.wait_until(lambda: len(command.children(recursive=True)) == 3)
    if moment == "streaming":
        command.wait_until(command.output)
    children = command.children(recursive=True)
    command.send_signal(number)
    status = command.wait(60)
    if number == signal.SIGKILL:
        wait_until(lambda: not alive(children), 30)
    else:
        assert (status, alive(children)) == (128 + number, [])
    assert "Traceback" not in command.output()


@pytest.mark.parametrize(
    "command", [["generate", "a"], ["serve", "--port=0"], ["tokenizer", "--port=0"]]
)
@pytest.mark.parametrize("model", ["nobody/nothing", "./no/such/folder", "not a name!"])
def test_a_wrong_model_name_gets_one_line(command, model):
    assert_one_line(run(*command, "--model", model), model)


def test_a_config_that_is_not_implemented_gets_one_line(tmp_path):
    tiny.save_model(tmp_path)
    tiny.edit_json(tmp_path / "config.json", hidden_act="mish")
    assert_one_line(run("generate", "--model", tmp_path, "a"), "hidden_act", "mish")


@pytest.mark.parametrize(
    "command",
    [["serve"], ["tokenizer"], ["gateway", "--tokenizer=x:1", "--redis-url=unix:///none"]],
)
def test_a_busy_port_gets_one_line(command):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        port = busy.getsockname()[1]
        assert_one_line(run(*command, "--port", port), port, "in use")


def test_an_unreachable_redis_gets_one_line_and_no_fall_back(tiny_model):
    where = f"127.0.0.1:{free_port()}"
    commands = [
        ["serve", "--port=0", "--model", tiny_model],
        ["worker", "--model", tiny_model],
        ["gateway", "--port=0", f"--tokenizer={where}"],
    ]
    with ThreadPoolExecutor() as pool:  # Each waits 15 s.
        for done in pool.map(lambda c: run(*c, f"--redis-url=redis://{where}"), commands):
            assert_one_line(done, "Redis", where)
    assert_one_line(run(*commands[1], f"--redis-url={where}"), "--redis-url")
    assert_one_line(run(*commands[1], f"--redis-url=redis://{where}?odd=1"), "--redis-url")


def test_an_address_with_no_gateway_gets_one_line():
    address = f"127.0.0.1:{free_port()}"
    assert_one_line(run("generate", "--address", address, "a"), address)
