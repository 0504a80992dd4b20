"""The PromQL of the dashboard, the alerts and the scalers."""

import json

import yaml

from tests.deploy.chart import of_kind


def scalers(objects):
    triggers = [each["spec"]["triggers"] for each in of_kind(objects, "ScaledObject").values()]
    return [trigger["metadata"]["query"] for each in triggers for trigger in each]


def alerts(objects):
    (rules,) = of_kind(objects, "PrometheusRule").values()
    return [rule["expr"] for group in rules["spec"]["groups"] for rule in group["rules"]]


def panels(objects):
    (config,) = of_kind(objects, "ConfigMap").values()
    dashboard = json.loads(config["data"]["tokenloom.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    return [query.replace("$__rate_interval", "1m") for query in queries]


def write(path, content):
    path.write_text(yaml.safe_dump(content))
    return path
