"""Renders the Helm chart, and the sets of values that the tests try."""

import json
import os
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/tokenloom"
MONITORED = {
    "autoscaling": {"enabled": True},
    "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True},
}
VALUES = {
    "default": {},
    "everything": {
        "image": {"repository": "example.com/ml/tokenloom", "tag": "1.2", "pullSecrets": ["pull"]},
        "models": [
            {"source": "Qwen/Qwen3-8B", "revision": "0123456", "gpus": 1, "minReplicas": 0},
            {"source": "openai/whisper-tiny", "name": "1", "args": ["--max-sequences=8"]},
            {"source": "/shared/a", "name": "A" * 90, "previous": "/shared/b", "imageTag": "1.3"},
        ],
        "worker": {"nodeSelector": {"pool": "ml"}, "podLabels": {"team": "a"}},
        "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
        "modelCache": {"size": "100Gi", "storageClass": "shared"},
        "prefixCache": {"gibibytes": 200, "storageClass": "fast"},
        "gateway": {"processes": 3},
        "hub": {"token": "a-token"},
        "apiKeys": {"keys": ["one", "two 8"]},
        "tls": {"existingSecret": "public", "requireClientCertificate": True},
        "internal": {"tlsSecret": "internal"},
        "networkPolicy": {"callers": [{"namespaceSelector": {"matchLabels": {"calls": "yes"}}}]},
        "autoscaling": {"enabled": True, "authenticationRef": "prometheus"},
        "monitoring": MONITORED["monitoring"]
        | {"labels": {"release": "monitoring"}, "otlpEndpoint": "http://collector:4317"},
        "extraEnv": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
        "extraVolumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}],
        "extraVolumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    },
    "outside": {
        "redis": {"existingSecret": "redis"},
        "internal": {"existingSecret": "internal"},
        "apiKeys": {"existingSecret": "keys"},
        "hub": {"existingSecret": "hub"},
        "modelCache": {"existingClaim": "models"},
        "prefixCache": {"gibibytes": 5, "existingClaim": "prefixes"},
        "service": {"httpPort": 0},
        "networkPolicy": {"enabled": False},
        "listenAddress": "::",
    },
}


def helm(*arguments, values, kubeconfig=os.devnull):
    """It knows of no cluster but the one that is given."""
    command = ["helm", *map(str, arguments), "--values=-"]
    env = os.environ | {"KUBECONFIG": str(kubeconfig)}
    return subprocess.run(
        command, input=json.dumps(values), env=env, capture_output=True, text=True, timeout=120
    )


def render(values, release="loom"):
    done = helm("template", release, CHART, "--namespace=ml", values=values)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.load_all(done.stdout, yaml.CSafeLoader) if each]


def of_kind(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def selects(labels, deployment):
    return labels.items() <= deployment["spec"]["template"]["metadata"]["labels"].items()


def container(deployment):
    (only,) = deployment["spec"]["template"]["spec"]["containers"]
    return only
