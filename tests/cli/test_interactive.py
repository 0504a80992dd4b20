import os
import pty
import signal
import subprocess

from tests.support.processes import SMOLLM2, TOKENLOOM, environment
from tokenloom import Client


class Terminal(subprocess.Popen):
    """`generate` with a terminal for its input."""

    def __init__(self, *flags):
        self._keyboard, far_end = pty.openpty()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        super().__init__([TOKENLOOM, "generate", *flags], stdin=far_end, env=environment(), **pipes)
        os.close(far_end)

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def __exit__(self, *exception):
        self.kill()
        os.close(self._keyboard)
        super().__exit__(*exception)


def test_a_chat_remembers_its_turns(deployment):
    deployment.serve("--model", SMOLLM2)
    messages = [{"role": "system", "content": "Be brief."}]
    with Client(deployment.address) as client:
        for question in ("My cat is called Tom.", "What is my cat called?"):
            messages.append({"role": "user", "content": question})
            answer = client.generate(messages, max_new_tokens=16)
            messages.append({"role": "assistant", "content": answer.text})
        ids, text = client.tokenize([messages[:-1], "a"])
        assert (len(ids), len(text)) == (answer.usage.prompt_tokens, 1)
    assert "Tom" in answer.text
    with Terminal(
        "--address", deployment.address, "--system=Be brief.", "--max-new-tokens=16"
    ) as terminal:
        terminal.type(f"{messages[1]['content']}\n\n{messages[3]['content']}\n\x04")
        output, _ = terminal.communicate(timeout=120)
    assert output.decode() == f"{messages[2]['content']}\n{messages[4]['content']}\n"
    assert terminal.returncode == 0

    flags = ("--address", deployment.address, "--max-new-tokens=2", "--prefill=Monday, Tuesday,")
    with Terminal(*flags) as terminal:
        terminal.type("List the days of the week.\n\x04")
        output, errors = terminal.communicate(timeout=120)
    assert (output, terminal.returncode) == (b" Wednesday,\n", 0)
    assert b"the answer ran out of tokens after 2" in errors


def test_a_format_that_was_cut_fails_the_run_when_it_ends(tiny_service):
    with Terminal("--address", tiny_service, "--regex=[ab]{50}", "--max-new-tokens=2") as terminal:
        terminal.type("a\nb\n\x04")
        _, errors = terminal.communicate(timeout=60)
    assert (terminal.returncode, errors.count(b"before the format was complete")) == (1, 2)


def test_ctrl_c_stops_an_answer_and_not_the_loop(tiny_service):
    with Terminal("--address", tiny_service, "--ignore-eos", "--max-new-tokens=400000") as terminal:
        terminal.type("a\n")
        assert terminal.stdout.read(1)
        terminal.send_signal(signal.SIGINT)
        terminal.type("\x04")
        _, errors = terminal.communicate(timeout=60)
    assert (terminal.returncode, errors.count(b"> ")) == (0, 2)


def test_a_model_that_cannot_chat_says_so_at_once(tiny_service):
    with Terminal("--address", tiny_service, "--chat") as terminal:
        _, errors = terminal.communicate(timeout=60)
    assert (terminal.returncode, errors.count(b"no chat template")) == (1, 1)
