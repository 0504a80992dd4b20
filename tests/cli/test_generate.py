import json
import os
import pty
import subprocess

import click
import pytest

from tests.support.processes import TOKENLOOM, environment, run
from tokenloom import Client, GenerateOptions
from tokenloom.cli.generate import generate as generate_command
from tokenloom.v1.generation_pb2 import GenerateRequest


@pytest.fixture
def expected(tiny_service):
    def texts(*prompts):
        with Client(tiny_service) as client:
            return [answer.text for answer in client.generate(list(prompts), max_new_tokens=9)]

    return texts


@pytest.fixture
def generate(tiny_service):
    flags = ("generate", "--address", tiny_service, "--max-new-tokens=9")
    return lambda *arguments, **options: run(*flags, *arguments, **options)


@pytest.mark.integration
def test_with_no_address_it_runs_gpt2_and_prints_only_the_result():
    done = run("generate", "--max-new-tokens", "12", "I would like to walk with my cat")
    assert done.stdout == ", but I don't want to be a burden to my\n"
    (line,) = done.stderr.splitlines()
    assert "warning: the answer ran out of tokens after 12" in line
    assert done.returncode == 0


def test_answers_come_in_the_order_of_the_prompts(generate, expected):
    prompts = ["the cat " * 200, "a", "[bold]b"]
    texts = expected(*prompts)
    assert generate(*prompts).stdout == "".join(f"{text}\n" for text in texts)
    assert generate("--echo", prompts[2]).stdout == f"{prompts[2]}{texts[2]}\n"
    lines = [json.loads(line) for line in generate("--json", *prompts).stdout.split("\n")[:-1]]
    assert [(line["prompt"], line["outputs"][0]["text"]) for line in lines] == [
        *zip(prompts, texts, strict=True)
    ]


@pytest.mark.integration
def test_a_bad_prompt_costs_only_its_own_answer():
    done = run("generate", "--max-new-tokens=3", "cat " * 1100, "Music has been very soothing")
    assert (done.returncode, done.stdout) == (1, " to me.\n")
    line, cut = done.stderr.splitlines()
    assert "prompt 2: the answer ran out of tokens" in cut
    assert line.startswith("Error: prompt 1:")
    assert "1024" in line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_piped_prompt_is_read_as_people_save_it(generate, encoding):
    done = generate("--json", stdin="café\r\n cat \r\n".encode(encoding))
    assert json.loads(done.stdout)["prompt"] == "café\n cat "


def test_piped_text_in_another_encoding_is_refused_with_its_line(generate):
    done = generate(stdin="a\ncafé".encode("cp1252"))
    assert done.returncode == 1
    assert "line 2 has the byte 0xe9; name its encoding, as in --encoding cp1252" in done.stderr
    done = generate("--json", "--encoding=cp1252", stdin="a\ncafé".encode("cp1252"))
    assert json.loads(done.stdout)["prompt"] == "a\ncafé"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--encoding=base64"], "not an encoding"),
        (["--logit-bias=cat=1"], "not ID=BIAS"),
        (["--logit-bias=7=1", "--logit-bias=7=2"], "7 is given twice"),
        (['--template-args={"a": 1, "a": 2}'], "'a' is given twice"),
    ],
)
def test_a_flag_that_cannot_be_read_is_refused(flags, cause):
    with pytest.raises(click.BadParameter, match=cause):
        generate_command.main([*flags, "a"], standalone_mode=False)


@pytest.mark.parametrize("mode", ["--no-echo", "--json", "--num-sequences=2"])
def test_a_format_that_runs_out_of_tokens_is_a_failure(generate, mode):
    done = generate(mode, '--json-schema={"type":"array","minItems":300}', "a")
    assert (done.returncode, "[" in done.stdout) == (1, True)
    assert "ran out of tokens after 9, before the format was complete" in done.stderr


@pytest.mark.parametrize("flag", ["--regex=ab", "--max-new-tokens=0"])
def test_an_answer_that_was_not_cut_gets_no_word(generate, flag):
    done = generate(flag, "the cat")
    assert (done.returncode, done.stderr) == (0, "")


def test_a_bias_reaches_the_request(generate):
    (output,) = json.loads(generate("--json", "--logit-bias=77=100", "a").stdout)["outputs"]
    assert output["token_ids"] == [77] * 9


def test_a_salt_chooses_the_prefix_cache(generate):
    def cached(salt):
        done = generate("--json", f"--cache-salt={salt}", "the dog " * 40)
        return json.loads(done.stdout)["usage"]["cached_tokens"]

    assert [bool(cached(salt)) for salt in ("one", "two", "one")] == [False, False, True]


def test_flags_come_from_the_environment_too(tiny_service, expected):
    env = {"TOKENLOOM_ADDRESS": tiny_service, "TOKENLOOM_MAX_NEW_TOKENS": "9"}
    assert run("generate", "a", env=env).stdout == f"{expected('a')[0]}\n"


def test_a_worker_flag_with_an_address_is_refused(generate):
    done = generate("--threads=2", "a")
    assert done.returncode == 2
    assert "--threads" in done.stderr


def test_a_closed_pipe_ends_it_quietly(tiny_service):
    flags = f"--address {tiny_service} --ignore-eos --max-new-tokens 400000"
    command = f"{TOKENLOOM} generate {flags} a | head -c 5"
    done = subprocess.run(command, shell=True, capture_output=True, env=environment(), timeout=60)
    assert (len(done.stdout), done.stderr) == (5, b"")


def test_a_terminal_sees_progress_and_standard_output_does_not(tiny_model, expected):
    terminal, far_end = pty.openpty()
    command = [TOKENLOOM, "generate", "--model", tiny_model, "--max-new-tokens=9", "a"]
    env = environment(TERM="xterm", COLUMNS="200")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=far_end, env=env) as process:
        os.close(far_end)
        screen = b""
        try:
            while chunk := os.read(terminal, 4096):
                screen += chunk
        except OSError:
            os.close(terminal)  # Linux's way of saying that the far end has closed.
        assert process.stdout.read().decode() == f"{expected('a')[0]}\n"
    assert f"Loading {tiny_model}".encode() in screen


def test_decoding_flags_reach_the_request(generate, tiny_service):
    flags = ("--seed=3", "--num-sequences=2", "--top-p=0.9", "--stop", "t h", "--stop-token-id=7")
    settings = {"seed": 3, "num_sequences": 2, "top_p": 0.9, "stop": "t h", "stop_token_ids": [7]}
    with Client(tiny_service) as client:
        first, second = client.generate("a", max_new_tokens=9, logprobs=0, **settings).outputs
    assert generate(*flags, "a").stdout == f"[1] {first.text}\n[2] {second.text}\n"
    record = json.loads(generate(*flags, "--logprobs=0", "a").stdout)
    assert (record["seed"], record["outputs"][1]["logprobs"]) == (3, second.logprobs)


def test_the_client_and_the_flags_cover_every_field():
    fields = set(GenerateRequest.DESCRIPTOR.fields_by_name) - {"text", "token_ids", "chat"}
    fields.remove("received")  # The client sets it itself, when it resumes.
    assert fields <= GenerateOptions.__optional_keys__
    assert fields <= {parameter.name for parameter in generate_command.params}


@pytest.mark.integration
@pytest.mark.parametrize("command", ["generate", "score"])
def test_empty_input_is_an_error_and_not_an_empty_prompt(command):
    done = run(command)
    assert (done.returncode, done.stderr) == (1, "Error: standard input is empty\n")
