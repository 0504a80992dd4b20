"""Metrics, traces and logs, from real processes."""

import contextlib
import json
import secrets
import urllib.request
from http.client import HTTPConnection

import grpc
import pytest
from opentelemetry import trace

from tests.faults.streams import LONG, Reader
from tests.support import tiny
from tests.support.cluster import Cluster
from tests.support.processes import free_port, run, wait_until
from tests.support.watching import DIRECT, Collector, Scrape
from tokenloom import Client, TokenloomError
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub

FIVE = {"max_new_tokens": 5, "ignore_eos": True}
PARENT = "00f067aa0ba902b7"


def new_trace(sampled=True):
    trace_id = secrets.token_hex(16)
    return trace_id, f"00-{trace_id}-{PARENT}-0{sampled:d}"


@pytest.fixture
def stub(watched):
    with grpc.insecure_channel(watched.front.address, CHANNEL_OPTIONS) as channel:
        yield GenerationServiceStub(channel)


def test_counters_agree_with_what_callers_were_told(watched):
    before = watched.scrape()
    streams = [list(watched.caller.stream("the cat sat on the mat " * 8, **FIVE)) for _ in range(2)]
    after = watched.scrape()
    prompt, cached = streams[0][-1].usage.prompt_tokens, streams[1][-1].usage.cached_tokens
    expected = {
        "prompt_tokens_total": 2 * prompt,
        "prefix_cache_queries_total": 2 * prompt,
        "prefix_cache_hits_total": cached,
        "generation_tokens_total": 10,
        "tokenized_texts_total": 2,
        "requests_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 10 - sum(len(each[0].token_ids) for each in streams),
        "request_queue_time_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
    }
    assert cached > 0
    tiny = {"model_name": "tiny"}
    assert {name: after(name, **tiny) - before(name, **tiny) for name in expected} == expected
    assert after("request_success_total", finished_reason="length") >= 2


def test_bulk_work_is_counted_but_is_in_no_latency(watched):
    list(watched.caller.stream("the cat", **LONG))
    before = watched.scrape()
    list(watched.caller.stream("the cat", priority="bulk", **FIVE))
    watched.caller.score("the cat", priority="bulk")
    after = watched.scrape()
    assert after("requests_total", code="OK") - before("requests_total", code="OK") == 2
    for name in (
        "time_to_first_token",
        "inter_token_latency",
        "e2e_request_latency",
        "request_queue_time",
    ):
        assert after(f"{name}_seconds_count") == before(f"{name}_seconds_count") > 0


def test_gauges_follow_a_full_worker_and_a_model_that_has_none(watched):
    def state():
        scrape = watched.scrape()
        names = ("num_requests_running", "num_requests_waiting")
        idle = [scrape(name, model_name="idle") for name in ("workers", "num_requests_waiting")]
        return sum(scrape(name, model_name="tiny") for name in names), *idle

    assert wait_until(lambda: state() == (0, 0, 0))
    with Client(watched.front.address, model="idle") as client:
        Reader(client, "the")
        wait_until(lambda: state() == (0, 0, 1))
    [worker] = [each for each in watched.roles[1:] if each.poll() is None]
    readers = [Reader(watched.caller, prompt, **LONG) for prompt in ("a dog", "the cat")]
    wait_until(lambda: state() == (2, 0, 0))
    assert 0 < Scrape(watched.metrics[worker])("kv_cache_usage_perc") <= 1
    for reader in readers:
        reader.result()
    assert watched.scrape()("num_preemptions_total") > 0  # Both do not fit 320 tokens.
    wait_until(lambda: state() == (0, 0, 0) and watched.scrape()("kv_cache_usage_perc") == 0)


@pytest.mark.parametrize(("ending", "cause"), [("kill", "lost"), ("terminate", "drained")])
def test_a_failover_is_counted_logged_and_traced(watched, ending, cause):
    reader = Reader(watched.caller, "the cat", **LONG).under_way()
    getattr(watched.roles[-1], ending)()
    watched.roles[-1].wait()
    watched.roles.append(watched.new_worker())
    reader.result()
    assert watched.scrape()("failovers_total", model_name="tiny", cause=cause) == 1
    (line,) = watched.logged(reader.deltas[0].request_id)
    assert (line["code"], line["failovers"]) == ("OK", 1)
    names = [span.name for span in watched.collector.trace(line["trace_id"], 5)]
    assert names.count("queue") == 2


def test_one_trace_joins_the_callers_and_crosses_every_role(watched):
    trace_id, _ = new_trace()
    sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    context = trace.SpanContext(int(trace_id, 16), int(PARENT, 16), False, sampled)
    with trace.use_span(trace.NonRecordingSpan(context)):
        answer = watched.caller.generate("the cat", **FIVE)
    spans = {span.name: span for span in watched.collector.trace(trace_id, 4)}
    root = spans["generate"]
    assert {name: (span.service, span.parent) for name, span in spans.items()} == {
        "generate": ("tokenloom-gateway", PARENT),
        "tokenize": ("tokenloom-tokenizer", root.id),
        "queue": ("tokenloom-gateway", root.id),
        "run": ("tokenloom-worker", root.id),
    }
    assert root.attributes["tokenloom.request_id"] == answer.request_id
    assert root.attributes["tokenloom.generated_tokens"] == 5


def test_each_request_of_an_exchange_may_have_its_own_trace_or_none(watched, stub):
    (call_trace, call_header), (own_trace, own_header) = new_trace(), new_trace()
    headers = {"call": "", "own": own_header, "unsampled": new_trace(False)[1], "bad": "00-x"}
    generate = pb.GenerateRequest(model="tiny", text="a dog", **FIVE)
    sent = (pb.ExchangeRequest(id=k, generate=generate, traceparent=v) for k, v in headers.items())
    responses = list(stub.Exchange(sent, metadata=[("traceparent", call_header)]))
    lines = {r.id: watched.logged(r.delta.request_id)[0] for r in responses if r.delta.request_id}
    traces = {name: line.get("trace_id") for name, line in lines.items()}
    assert traces.pop("bad") not in (None, call_trace)
    assert traces == {"call": call_trace, "own": own_trace, "unsampled": None}
    assert {line["code"] for line in lines.values()} == {"OK"}
    assert len({line["call_id"] for line in lines.values()}) == 1


def test_the_id_that_a_caller_gets_finds_its_line_over_grpc_and_http(watched, stub):
    _, call = stub.Score.with_call(pb.ScoreRequest(model="tiny", texts=["the cat"]))
    (line,) = watched.logged(dict(call.trailing_metadata())["x-request-id"])
    assert (line["kind"], line["model"], line["code"]) == ("score", "tiny", "OK")

    trace_id, header = new_trace()
    request = urllib.request.Request(
        f"http://127.0.0.1:{watched.http_port}/v1/completions",
        json.dumps({"model": "tiny", "prompt": "the", "max_tokens": 2}).encode(),
        {"Content-Type": "application/json", "traceparent": header},
    )
    with DIRECT.open(request) as response:
        (line,) = watched.logged(response.headers["x-request-id"])
    assert (line["kind"], line["trace_id"], line["code"]) == ("generate", trace_id, "OK")


def test_what_a_caller_sent_reaches_no_log_no_span_and_no_label(watched):
    watched.caller.generate("a private prompt", **FIVE)
    for refused in (watched.caller.generate, watched.caller.tokenize):
        with pytest.raises(TokenloomError, match="a private name") as failure:
            refused("a private prompt", model="a private name")
        (line,) = watched.logged(failure.value.request_id)
        assert line["code"] == "NOT_FOUND"
    outputs = [process.output() for process in (watched.front, *watched.roles)]
    assert all({"time", "level"} < set(json.loads(x)) for o in outputs for x in o.splitlines())
    assert "private" not in str([outputs, watched.collector.spans, watched.scrape().samples])


@pytest.mark.integration
def test_serve_shows_its_children_and_sends_their_last_spans_as_it_stops(tmp_path):
    tiny.save_model(tmp_path)
    with Collector() as collector, Cluster(tmp_path) as cluster:
        port, metrics = free_port(), free_port()
        flags = ("--port", port, "--metrics-port", metrics, "--otlp-endpoint", collector.url)
        server = cluster.start(
            *("serve", "--model", cluster.model, "--threads=1", "--log-format=json", *flags),
            env={"OTEL_BSP_SCHEDULE_DELAY": "600000"},
        ).wait_for("Serving")
        with Client(f"127.0.0.1:{port}") as client:
            client.generate("the cat", **FIVE)
        scrape = Scrape(f"127.0.0.1:{metrics}")
        server.terminate()
        assert server.wait() == 0
        assert all(map(json.loads, server.output().splitlines()))
    names = ("requests_total", "tokenized_texts_total", "generation_tokens_total")
    assert [scrape(name) for name in names] == [1, 1, 5]
    assert {scrape("num_requests_waiting", role=role) for role in ("gateway", "worker")} == {0}
    assert {span.name for span in collector.spans} == {"generate", "tokenize", "queue", "run"}


def test_a_busy_metrics_port_or_a_collector_without_a_scheme_is_refused(watched):
    port = watched.metrics[watched.front].rpartition(":")[2]
    busy = run("tokenizer", "--metrics-port", port, "--log-format=json")
    assert busy.returncode == 1
    assert f"cannot listen on 127.0.0.1:{port}" in json.loads(busy.stderr)["message"]
    wrong = run("tokenizer", "--otlp-endpoint=127.0.0.1:4317")
    assert (wrong.returncode, "http://HOST:4317" in wrong.stderr) == (2, True)


def test_an_aged_connection_is_given_up_so_that_a_balancer_can_choose_again(watched):
    def peers():
        connections = watched.front.net_connections("tcp")
        return {c.raddr.port for c in connections if c.raddr and c.laddr.port == watched.front.port}

    first = watched.caller.list_models() and peers()
    wait_until(lambda: watched.caller.list_models() and peers() - first, 30)

    def closes():
        connection.request("GET", "/health")
        with connection.getresponse() as response:
            return response.read() and response.will_close

    with contextlib.closing(HTTPConnection("127.0.0.1", watched.http_port)) as connection:
        assert not closes()
        wait_until(closes, 30)
