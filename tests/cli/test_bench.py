import json

import grpc
import pytest

from tests.support.processes import free_port, run
from tokenloom import TokenloomError, Usage
from tokenloom.cli.bench import Timing, describe, spread, summarise


def test_percentiles_are_values_that_were_measured():
    figures = spread([n / 1000 for n in range(200, 0, -1)])
    assert figures == {"mean": 100.5, "p50": 100, "p90": 180, "p95": 190, "p99": 198, "max": 200}
    assert set(spread([0.007]).values()) == {7}


def test_failed_requests_add_to_no_rate_and_no_latency():
    good = Timing(0.1, [0.01, 0.03], 0.14, Usage(5, 0, 3))
    bad = Timing(9, [9], 9, error=TokenloomError(grpc.StatusCode.UNAVAILABLE, "gone"))
    assert describe(summarise([good, bad, good], 2)).splitlines() == [
        "2 requests completed in 2.0 s, 1 failed with UNAVAILABLE",
        "1.0 requests, 3.0 generated tokens and 5.0 prompt tokens a second",
        "0.0% of the prompt tokens came from a cache",
        "",
        "Milliseconds     mean    p50     p90     p95     p99     max",
        "First token      100.0   100.0   100.0   100.0   100.0   100.0",
        "Between tokens   20.0    10.0    30.0    30.0    30.0    30.0",
        "Whole request    140.0   140.0   140.0   140.0   140.0   140.0",
    ]
    assert describe(summarise([bad], 2)).startswith("0 requests completed in 2.0 s, 1 failed")


@pytest.mark.parametrize("pace", ["--concurrency=3", "--rate=200"])
def test_every_request_has_the_lengths_that_were_asked_for(tiny_service, pace):
    sizes = ("--requests=7", "--prompt-tokens=40", "--max-new-tokens=9")
    done = run("bench", "--address", tiny_service, *sizes, pace, "--json")
    figures = json.loads(done.stdout)
    assert (done.returncode, done.stderr, figures["completed"], figures["failed"]) == (0, "", 7, {})
    tokens = [figures[f"{kind}_tokens"] for kind in ("prompt", "cached", "generated")]
    assert tokens == [7 * 40, 0, 7 * 9]
    assert 0 < figures["time_to_first_token_ms"]["max"] <= figures["e2e_request_latency_ms"]["max"]


def test_conversations_report_how_much_of_their_past_was_cached(tiny_service):
    sizes = ("--requests=3", "--turns=3", "--system-tokens=32", "--prompt-tokens=20")
    command = ("bench", "--address", tiny_service, *sizes, "--max-new-tokens=9")
    figures = json.loads(run(*command, "--json").stdout)
    assert (figures["completed"], figures["prompt_tokens"]) == (9, 3 * (52 + 81 + 110))
    assert figures["earlier_turns_cached_share"] == round((28 + 57) / (29 + 58), 4)
    text = run(*command).stdout
    assert ("of the earlier turns" in text, "of later turns" in text) == (True, True)
    done = run(*command, "--system-tokens=600000")
    assert (done.returncode, "3 failed with INVALID_ARGUMENT" in done.stdout) == (1, True)


def test_a_wrong_model_or_address_is_one_line_and_no_figures(tiny_service):
    for flags, words in (
        (("--address", tiny_service, "--model=other"), "'other' is not served"),
        (("--address", f"127.0.0.1:{free_port()}"), "no gateway answers"),
    ):
        done = run("bench", *flags)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert words in done.stderr
