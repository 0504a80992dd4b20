"""`make test-agents`: a tool loop on a real model, through each client's quick-start code."""

import json
import os
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from tests.agents.quick_starts import LOOPS
from tests.support.processes import Deployment, free_port, health

MODEL = "HuggingFaceTB/SmolLM3-3B"
PYTHON = Path(__file__).parents[2] / ".tools/agents/bin/python"
pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def server(integration):
    port = free_port()
    with Deployment() as deployment:
        flags = ("--model", MODEL, "--http-port", port, "--log-format=json")
        server = deployment.start("serve", "--port", deployment.port, *flags)
        server.wait_until(lambda: health(deployment.address) == "SERVING", 1800)
        server.url = f"http://127.0.0.1:{port}"
        yield server


def answered(server):
    lines = (json.loads(line) for line in server.output().splitlines() if line.startswith("{"))
    return [line for line in lines if line.get("kind") == "generate" and line["code"] == "OK"]


@pytest.mark.parametrize("name", LOOPS)
def test_a_tool_loop(server, name):
    settings = {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "ANTHROPIC_BASE_URL": server.url,
        "OPENAI_API_KEY": "any",
        "ANTHROPIC_API_KEY": "any",
        "NO_PROXY": "127.0.0.1",
        "LANGSMITH_TRACING": "false",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }
    before, script = len(answered(server)), Path(__file__).with_name("quick_starts.py")
    command = [PYTHON, script, name, MODEL]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result, turns = json.loads(done.stdout.splitlines()[-1]), answered(server)[before:]
    shares = [later["cached_tokens"] / turn["prompt_tokens"] for turn, later in pairwise(turns)]
    print(f"\n{name}: {len(turns)} turns, {min(shares, default=0):.0%} cached, {result}")
    assert "Paris" in result["asked"][0]
    assert "23" in result["answer"]
    assert min(shares) >= 0.9
