"""Prometheus's own tool parses every query, and evaluates the alerts and the scaler."""

import subprocess

import pytest

from tests.deploy import queries
from tests.deploy.chart import MONITORED, of_kind, render

WHERE = 'namespace="ml",job="loom-tokenloom-metrics",model_name="m"'


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def series(name, values, labels='instance="a"'):
    name = name if name.startswith("process") else f"tokenloom:{name}"
    return {"series": f"{name}{{{WHERE},{labels}}}", "values": values}


def gives(query, values, minute):
    samples = [{"labels": labels, "value": value} for labels, value in values.items()]
    return {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}


@pytest.fixture(scope="module")
def objects(integration):
    return render(MONITORED | {"models": [{"source": "m"}]})


def test_the_rules_and_every_other_query_parse(objects, tmp_path):
    (rules,) = of_kind(objects, "PrometheusRule").values()
    others = queries.panels(objects) + queries.scalers(objects)
    recorded = [{"record": f"query{index}", "expr": each} for index, each in enumerate(others)]
    groups = [*rules["spec"]["groups"], {"name": "others", "rules": recorded}]
    promtool("check", "rules", queries.write(tmp_path / "rules", {"groups": groups}))


def test_the_scaler_adds_up_waiting_and_running_and_needs_no_worker(objects, tmp_path):
    (query,) = queries.scalers(objects)
    waiting = [series("num_requests_waiting", "3", f'instance="{each}"') for each in "ab"]
    cases = [
        ([*waiting, series("num_requests_running", "10")], {"{}": 16}),
        (waiting, {"{}": 6}),
        ([], {}),  # KEDA then keeps the replicas as they are.
    ]
    tests = [{"input_series": s, "promql_expr_test": [gives(query, v, 0)]} for s, v in cases]
    promtool("test", "rules", queries.write(tmp_path / "tests", {"tests": tests}))


def test_each_alert_is_quiet_while_all_is_well_and_fires_when_it_is_not(objects, tmp_path):
    def gauge(well, ill):
        return f"{well}x30 {ill}x30"

    def counter(well, ill):
        return f"0+{well}x30 {30 * well + ill}+{ill}x30"

    first_token = "time_to_first_token_seconds_bucket"
    inputs = [
        series("workers", gauge(0, 0)),
        series("num_requests_waiting", gauge(0, 2)),
        series("queue_up", gauge(1, 0)),
        series("requests_total", counter(100, 100), 'code="OK"'),
        series("requests_total", counter(0, 5), 'code="UNAVAILABLE"'),
        series("requests_total", counter(1, 20), 'code="RESOURCE_EXHAUSTED"'),
        series(first_token, counter(100, 50), 'le="4.0"'),
        series(first_token, counter(100, 100), 'le="10.0"'),
        series(first_token, counter(100, 100), 'le="+Inf"'),
        series("num_preemptions_total", counter(60, 60)),
        series("kv_cache_usage_perc", gauge(0.5, 0.99)),
        series("failovers_total", counter(0, 1), 'cause="lost"'),
        series("failovers_total", counter(1, 1), 'cause="drained"'),
        series("open_calls", gauge(1, 1)),
        series("process_cpu_seconds_total", counter(20, 58)),
        series("process_cpu_seconds_total", counter(120, 120), 'instance="worker"'),
    ]
    (rules,) = of_kind(objects, "PrometheusRule").values()
    firing = 'count(count by (alertname) (ALERTS{alertstate="firing"}))'
    checks = [gives(firing, {}, 30), gives(firing, {"{}": len(queries.alerts(objects))}, 60)]
    test = {
        "rule_files": [str(queries.write(tmp_path / "rules", rules["spec"]))],
        "tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}],
    }
    promtool("test", "rules", queries.write(tmp_path / "tests", test))
