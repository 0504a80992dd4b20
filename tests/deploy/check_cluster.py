"""`make test-cluster`: the chart on a real kube-apiserver, on loopback. No pod is ever run."""

import contextlib
import json
import secrets
import subprocess

import pytest
import trustme

from tests.deploy.chart import CHART, ROOT, VALUES, container, helm, of_kind
from tests.support.processes import Process, free_port

pytestmark = pytest.mark.integration
CUSTOM = {
    "ScaledObject": "keda.sh/v1alpha1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}


class Api(contextlib.ExitStack):
    def start(self, folder):
        authority, token, port = trustme.CA(), secrets.token_hex(16), free_port()
        issued = authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
        authority.cert_pem.write_to_path(folder / "ca")
        issued.cert_chain_pems[0].write_to_path(folder / "crt")
        issued.private_key_pem.write_to_path(key := folder / "key")
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.enter_context(
            Process(
                *("etcd", f"--data-dir={folder / 'etcd'}", f"--initial-cluster=default={peer}"),
                *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
                *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            )
        )
        server = Process(
            *("kube-apiserver", f"--etcd-servers={store}", f"--secure-port={port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
            *(f"--tls-cert-file={folder / 'crt'}", f"--tls-private-key-file={key}"),
            *(f"--token-auth-file={folder / 'tokens'}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            "--service-account-issuer=test",
        )
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config = folder / "config"
        self._config.write_text(json.dumps(config))
        self.enter_context(server)
        server.wait_until(lambda: self.kubectl("get", "--raw=/readyz").stdout == "ok")

    def kubectl(self, *arguments, sent=None):
        files = f"--kubeconfig={self._config}", f"--cache-dir={self._config.parent}"
        command = ["kubectl", *files, *arguments]
        return subprocess.run(command, input=json.dumps(sent), capture_output=True, text=True)

    def create(self, version, kind, metadata, *flags, **rest):
        sent = {"apiVersion": version, "kind": kind, "metadata": metadata, **rest}
        return self.kubectl("create", "--validate=strict", "--filename=-", *flags, sent=sent)

    def namespace(self, name):
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        self.create("v1", "Namespace", {"name": name, "labels": labels}).check_returncode()
        self.create("v1", "ServiceAccount", {"name": "default", "namespace": name})

    def install(self, namespace, values):
        """Or upgrades. Returns the Deployments and Secrets that the server then holds."""
        arguments = ("upgrade", "--install", "loom", CHART, "--namespace", namespace)
        done = helm(*arguments, values=values, kubeconfig=self._config)
        assert done.returncode == 0, done.stderr
        assert "warning" not in done.stderr.lower(), done.stderr
        listed = self.kubectl("get", "deployments,secrets", "--namespace", namespace, "-o=json")
        return json.loads(listed.stdout)["items"]

    def try_pod(self, namespace, template):
        metadata = template["metadata"] | {"name": "trial", "namespace": namespace}
        return self.create("v1", "Pod", metadata, "--dry-run=server", spec=template["spec"])


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Api() as api:
        api.start(tmp_path_factory.mktemp("cluster"))
        # These take any fields. `make test` holds the objects to the operators' schemas.
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        for kind, api_version in CUSTOM.items():
            (group, name), plural = api_version.split("/"), f"{kind.lower()}s"
            version = {"name": name, "served": True, "storage": True}
            spec = {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
            }
            definition = "apiextensions.k8s.io/v1", "CustomResourceDefinition"
            api.create(*definition, {"name": f"{plural}.{group}"}, spec=spec).check_returncode()
        api.kubectl("wait", "--for=condition=Established", "crd", "--all").check_returncode()
        yield api


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_installs_and_its_pods_are_admitted_at_the_restricted_level(api, name):
    api.namespace(namespace := f"values-{name}")
    deployments = of_kind(api.install(namespace, VALUES[name]), "Deployment")
    assert len(deployments) >= 3
    for deployment in deployments.values():
        done = api.try_pod(namespace, template := deployment["spec"]["template"])
        assert (done.returncode, done.stderr) == (0, "")
    template["spec"]["securityContext"]["runAsNonRoot"] = False
    assert "violates PodSecurity" in api.try_pod(namespace, template).stderr


def test_upgrades_keep_the_secrets_and_remember_the_previous_revision(api):
    def upgrade(revision, **values):
        objects = api.install(
            "upgrades", values | {"models": [{"source": "m", "revision": revision}]}
        )
        flags = container(of_kind(objects, "Deployment")["loom-tokenloom-tokenizer"])["args"]
        secret = of_kind(objects, "Secret")["loom-tokenloom"]["data"]
        return [flag for flag in flags if "model" in flag], secret

    api.namespace("upgrades")
    flags, secret = upgrade("a")
    assert flags == ["--model=m=m@a"]
    second = ["--model=m=m@b", "--previous-model=m=m@a"], secret
    assert upgrade("b") == second
    assert upgrade("b", logLevel="debug") == second
    assert upgrade("a") == (["--model=m=m@a", "--previous-model=m=m@b"], secret)


def test_compose_accepts_its_file():
    command = ["docker-compose", "--file", ROOT / "deploy/compose.yaml", "--profile=cuda"]
    done = subprocess.run([*command, "config", "--quiet"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
