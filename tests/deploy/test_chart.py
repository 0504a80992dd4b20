"""The rendered chart, without running it."""

import functools
from importlib import import_module

import kubernetes_validate
import pytest

from tests.deploy.chart import CHART, VALUES, container, helm, of_kind, render, selects
from tokenloom.runtime.release import release

# Where each kind's schema is. Importing them takes seconds, which collecting should not pay.
CUSTOM = {
    "ScaledObject": "cloudcoil.models.keda.v1alpha1",
    "ServiceMonitor": "cloudcoil.models.prometheus_operator.v1",
    "PrometheusRule": "cloudcoil.models.prometheus_operator.v1",
}
pytestmark = pytest.mark.integration
PREFIX = "a-release-name-that-is-a-f4f6e"  # What `rendered` begins its names with.
every_set = pytest.mark.parametrize("values", VALUES)


@functools.cache
def rendered(values):
    return render(VALUES[values], "a-release.name-that-is-as-long-as-helm-allows-one-to")


def validate(each, version):
    if (kind := each["kind"]) in CUSTOM:
        getattr(import_module(CUSTOM[kind]), kind).model_validate(each, extra="forbid")
    else:
        kubernetes_validate.validate(each, version, strict=True)


@every_set
def test_helm_lint_passes(values):
    done = helm("lint", "--strict", CHART, values=VALUES[values])
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("values", "version"), [("default", "1.27"), ("everything", "1.37"), ("outside", "1.33")]
)
def test_every_object_fits_its_schema_with_no_unknown_field(values, version):
    for each in rendered(values):
        validate(each, version)
        assert len(each["metadata"]["name"]) <= 63


@pytest.mark.parametrize("kind", ["Deployment", *CUSTOM])
def test_the_schemas_refuse_a_misspelt_field(kind):
    each, *_ = of_kind(rendered("everything"), kind).values()
    with pytest.raises(Exception, match="replikas"):
        validate(each | {"spec": each["spec"] | {"replikas": 1}}, "1.37")


@every_set
def test_each_deployment_has_its_own_pods_a_budget_and_time_to_drain(values):
    deployments = of_kind(rendered(values), "Deployment")
    budgets = of_kind(rendered(values), "PodDisruptionBudget")
    for name, deployment in deployments.items():
        selector = deployment["spec"]["selector"]
        assert [n for n, d in deployments.items() if selects(selector["matchLabels"], d)] == [name]
        if (role := container(deployment))["name"] == "redis":
            continue
        assert budgets[name]["spec"]["selector"] == selector
        flags = dict(each.split("=", 1) for each in role["args"])
        linger = int(
            role["lifecycle"]["preStop"]["exec"]["command"][1] if "lifecycle" in role else 0
        )
        grace = deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
        assert grace > linger + int(flags.get("--drain-timeout", 2)) + 2


def test_internal_ports_admit_only_the_roles_that_use_them():
    deployments = of_kind(rendered("default"), "Deployment").values()

    def roles(selector):
        return sorted(
            container(d)["name"] for d in deployments if selects(selector["matchLabels"], d)
        )

    admitted = {}
    for policy in of_kind(rendered("default"), "NetworkPolicy").values():
        (role,) = roles(policy["spec"]["podSelector"])
        for rule in policy["spec"]["ingress"]:
            peers = [name for peer in rule.get("from", []) for name in roles(peer["podSelector"])]
            admitted[role, rule["ports"][0]["port"]] = peers if "from" in rule else "anyone"
    public = [("gateway", 50051), ("gateway", 8000)]
    metrics = [(role, 9400) for role in ("gateway", "tokenizer", "worker")]
    assert admitted == dict.fromkeys(public + metrics, "anyone") | {
        ("gateway", 50053): ["worker"],
        ("tokenizer", 50052): ["gateway"],
        ("redis", 6379): ["gateway", "worker"],
    }


def test_a_gpu_worker_keeps_its_compiled_kernels_on_the_model_volume():
    found = []
    for deployment in of_kind(rendered("everything"), "Deployment").values():
        role, pod = container(deployment), deployment["spec"]["template"]["spec"]
        for each in role["env"]:
            if each["name"] == "TRITON_CACHE_DIR":
                (mount,) = (m for m in role["volumeMounts"] if m["mountPath"] in each["value"])
                (volume,) = (v for v in pod["volumes"] if v["name"] == mount["name"])
                found.append(("cuda" in role["image"], "persistentVolumeClaim" in volume))
    assert found == [(True, True)]


@pytest.mark.parametrize(
    ("values", "claim", "mib"),
    [("everything", f"{PREFIX}-prefixes", 184_200), ("outside", "prefixes", 4605)],
)
def test_model_workers_alone_share_the_volume_for_prefixes(values, claim, mib):
    made = of_kind(rendered(values), "PersistentVolumeClaim")
    assert (claim in made) == (values == "everything")
    for deployment in of_kind(rendered(values), "Deployment").values():
        role, pod = container(deployment), deployment["spec"]["template"]["spec"]
        volume = {"name": "prefixes", "persistentVolumeClaim": {"claimName": claim}}
        found = (
            volume in pod.get("volumes", ()),
            {"--prefix-cache-dir=/prefixes", f"--prefix-cache-disk-mib={mib}"} <= {*role["args"]},
        )
        assert found == (role["name"] == "worker",) * 2


def test_workers_may_reach_every_process_of_a_gateway():
    policies = of_kind(rendered("everything"), "NetworkPolicy")
    rules = policies[f"{PREFIX}-gateway"]["spec"]["ingress"]
    assert {rule["ports"][0]["port"] for rule in rules} >= {50053, 50054, 50055}
    gateway = of_kind(rendered("everything"), "Deployment")[f"{PREFIX}-gateway"]
    assert "--gateway-processes=3" in container(gateway)["args"]


def test_each_model_has_its_own_workers_and_scaler():
    deployments = of_kind(rendered("everything"), "Deployment")
    scalers = [each["spec"] for each in of_kind(rendered("everything"), "ScaledObject").values()]
    scaled = [deployments[scaler["scaleTargetRef"]["name"]] for scaler in scalers]
    assert not any("replicas" in each["spec"] for each in scaled)
    assert [scaler["minReplicaCount"] for scaler in scalers] == [0, 1, 1]
    workers = list(map(container, scaled))
    assert [each["image"].partition("tokenloom-")[2] for each in workers] == [
        *("worker-cuda:1.2", "worker-cpu:1.2", "worker-cpu:1.3")
    ]
    assert [each["resources"]["limits"].get("nvidia.com/gpu") for each in workers] == [
        1,
        None,
        None,
    ]
    assert {"--device=cuda", "--model=Qwen/Qwen3-8B=Qwen/Qwen3-8B@0123456"} < {*workers[0]["args"]}


def test_secrets_are_in_no_object_but_a_secret():
    values = {"hub": {"token": "hush"}, "apiKeys": {"keys": ["hush"]}}
    assert "hush" not in str(render(values | {"redis": {"url": "redis://:hush@redis"}}))
    assert not of_kind(rendered("outside"), "Secret")


def test_the_default_images_are_this_release():
    images = [container(d)["image"] for d in of_kind(rendered("default"), "Deployment").values()]
    assert f"tokenloom-gateway:{release()}" in images


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"gateway": {"replica": 3}}, "replica"),
        ({"prefixCache": {"existingClaim": "a"}}, "needs prefixCache.gibibytes"),
        ({"models": []}, "models"),
        ({"models": [{"source": "a/b", "gpus": 2}]}, "gpus"),
        ({"models": [{"source": "a/b"}, {"source": "c/d", "name": "a/b"}]}, "is given twice"),
        ({"models": [{"source": "/a", "revision": "b"}]}, "cannot have a revision"),
        ({"worker": {"minReplicas": 9}}, "above its maxReplicas"),
        ({"autoscaling": {"enabled": True}}, "needs monitoring.serviceMonitor"),
        ({"tls": {"requireClientCertificate": True}}, "needs tls.existingSecret"),
    ],
)
def test_wrong_values_are_refused_by_name(values, words):
    done = helm("template", CHART, values=values)
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr


def test_a_models_adapters_go_to_its_workers_and_are_named_to_the_tokenizer_workers():
    models = [
        {"source": "a/b", "name": "m", "adapters": {"x": "c/d@1", "y": "/y"}},
        {"source": "e"},
    ]
    flags = [
        [flag for flag in container(each)["args"] if flag.startswith("--adapter")]
        for each in of_kind(render({"models": models}), "Deployment").values()
    ]
    assert sorted(filter(None, flags)) == [
        ["--adapter-of=x=m", "--adapter-of=y=m"],
        ["--adapter=x=c/d@1", "--adapter=y=/y"],
    ]
