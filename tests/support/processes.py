"""Real Redis servers and `tokenloom` processes on loopback, for the tests and the benchmark."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenloom import Client
from tokenloom.client.requests import CHANNEL_OPTIONS

TOKENLOOM = str(Path(sys.executable).with_name("tokenloom"))
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


# Below the ports that the system hands out, and apart from those of tests in other processes.
_PORTS = itertools.cycle(range(first := 10_000 + os.getpid() % 73 * 300, first + 300))


def free_port():
    for port in itertools.islice(_PORTS, 300):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result


def alive(processes):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def environment(**extra):
    return {k: v for k, v in os.environ.items() if not k.startswith("TOKENLOOM_")} | extra


def run(*arguments, stdin=b"", env=None):
    """Runs a command to its end."""
    command = [TOKENLOOM, *map(str, arguments)]
    done = subprocess.run(
        command, input=stdin, capture_output=True, env=environment(**env or {}), timeout=240
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def health(address, service=""):
    with grpc.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
        try:
            request = health_pb2.HealthCheckRequest(service=service)
            status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=5).status
        except grpc.RpcError:
            return None
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


def check_signal_ends_all(server, children, number):
    server.send_signal(number)
    status = server.wait(60)
    if number == signal.SIGKILL:
        wait_until(lambda: not alive(children), 30)
    else:
        assert (status, alive(children)) == (0, [])
    assert "Traceback" not in server.output()


class Process(psutil.Popen):
    def __init__(self, *command):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        super().__init__(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=environment(),
        )

    def output(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def wait_until(self, condition, *seconds):
        def holds():
            assert self.poll() is None, self.output()
            return condition()

        return wait_until(holds, *seconds)

    def __exit__(self, *exception):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.resume()
            self.terminate()
            try:
                self.wait(10)
            except psutil.TimeoutExpired:
                self.kill()
                self.wait()
        self._log.close()


def start_redis(stack, port, *flags, program="redis-server"):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    flags = ("--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder, *flags)
    server = stack.enter_context(Process(program, *flags))
    server.wait_until(lambda: "Ready to accept" in server.output())
    return server


class Deployment(contextlib.ExitStack):
    """Starts processes, and ends them all on exit."""

    def __init__(self):
        super().__init__()
        self.port, self.tokenizer_port, self.redis_port = free_port(), free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.redis_url = f"redis://127.0.0.1:{self.redis_port}"

    def start(self, *arguments):
        return self.enter_context(Process(TOKENLOOM, *arguments))

    def redis(self):
        return start_redis(self, self.redis_port)

    def tokenizer(self, *models):
        flags = [f"--model={model}" for model in models]
        return self.start("tokenizer", "--port", self.tokenizer_port, *flags)

    def gateway(self, *flags):
        tokenizer = f"--tokenizer=127.0.0.1:{self.tokenizer_port}"
        return self.start(
            "gateway", "--port", self.port, tokenizer, "--redis-url", self.redis_url, *flags
        )

    def worker(self, model, *flags):
        return self.start("worker", "--model", model, "--redis-url", self.redis_url, *flags)

    def serve(self, *flags):
        server = self.start("serve", "--port", self.port, *flags)
        server.wait_until(lambda: health(self.address) == "SERVING")
        return server

    def workers(self):
        if health(self.address) != "SERVING":
            return 0
        with Client(self.address) as client:
            return sum(model.workers for model in client.list_models())

    def wait_for_workers(self, count):
        wait_until(lambda: self.workers() == count)
