"""Runs a rendered chart as local processes, doing what a kubelet and the controllers would.

Each pod has a loopback address of its own, so the chart's ports stay as they are. Only the paths of
volumes and the names of Services are replaced.
"""

import base64
import contextlib
import random
import re
import socket
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deploy.chart import container, of_kind, render, selects
from tests.deploy.services import ClusterIp, Headless
from tests.support.forked import Forked
from tests.support.processes import Process
from tests.support.sabotage import sabotage
from tokenloom.client.requests import CHANNEL_OPTIONS


@dataclass
class Pod:
    deployment: dict
    ip: str
    process: object

    def port(self, name):
        ports = container(self.deployment)["ports"]
        return next((each["containerPort"] for each in ports if each["name"] == name), None)

    def passes(self, probe):
        if tcp := probe.get("tcpSocket"):
            with socket.socket() as connection:
                return connection.connect_ex((self.ip, tcp["port"])) == 0
        request = health_pb2.HealthCheckRequest(service=probe["grpc"]["service"])
        options = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))
        with grpc.insecure_channel(f"{self.ip}:{probe['grpc']['port']}", options) as channel:
            try:
                answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=5)
            except grpc.RpcError:
                return False
        return answer.status == answer.SERVING


class Node(contextlib.ExitStack):
    def __init__(self, claims, secrets):
        """`claims` gives a folder for each claim, and `secrets` the data of existing Secrets."""
        super().__init__()
        self.ready, self.services = [], {}
        self._claims, self._secrets = claims, dict(secrets)

    def apply(self, values):
        """Pods follow only when they are rolled. The chart's Secret is kept, as Helm keeps it."""
        self.objects = render(values | {"listenAddress": "$(POD_IP)"})
        self.deployments = {
            container(d)["name"]: d for d in of_kind(self.objects, "Deployment").values()
        }
        for name, secret in of_kind(self.objects, "Secret").items():
            self._secrets.setdefault(
                name, {k: base64.b64decode(v) for k, v in secret["data"].items()}
            )
        for name, service in of_kind(self.objects, "Service").items():
            for port in service["spec"]["ports"]:
                if (address := f"{name}:{port['port']}") not in self.services:
                    self.services[address] = self._serve(service["spec"], port).address

    def endpoints(self, selector, port):
        pods = [pod for pod in self.ready if selects(selector, pod.deployment) and pod.port(port)]
        return [(pod.ip, pod.port(port)) for pod in pods]

    def start(self, role):
        """Returns the pod once it has passed every probe that it has."""
        deployment = self.deployments[role]
        spec, ip = (
            container(deployment),
            ".".join(map(str, [127, *random.sample(range(1, 255), 3)])),
        )
        folders, env = self._mount(deployment), {}

        def expand(text):
            text = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)
            text = re.sub(r"[\w-]+:\d+$", lambda match: self.services.get(match[0], match[0]), text)
            mounts = "|".join(folders)
            return (
                re.sub(rf"(^|=)({mounts})(?=/|$)", lambda m: m[1] + folders[m[2]], text)
                if folders
                else text
            )

        for variable in spec["env"]:
            match variable:
                case {"value": value}:
                    env[variable["name"]] = expand(value)
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    env[variable["name"]] = ip
                case _:
                    source = variable["valueFrom"]["secretKeyRef"]
                    env[variable["name"]] = self._secrets[source["name"]][source["key"]].decode()
        program, *arguments = map(expand, spec["command"] + spec["args"])
        if program == "tokenloom":
            process = Forked(*arguments, env=env, prepare=partial(sabotage, 0.01, False))
        else:
            process = Process(program, *arguments)
        pod = Pod(deployment, ip, self.enter_context(process))
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            if probe in spec:
                process.wait_until(partial(pod.passes, spec[probe]))
        self.ready.append(pod)
        return pod

    def pod(self, role):
        return next(pod for pod in self.ready if container(pod.deployment)["name"] == role)

    def stop(self, pod):
        """With no preStop pause, which only makes it harder."""
        self.ready.remove(pod)
        pod.process.terminate()
        assert pod.process.wait(60) == 0, pod.process.output()

    def roll(self, role):
        old = self.pod(role)
        if old.deployment["spec"]["strategy"].get("type") == "Recreate":
            self.stop(old)
            self.start(role)
        else:
            self.start(role)
            self.stop(old)

    def _serve(self, spec, port):
        endpoints = partial(self.endpoints, spec["selector"], port["targetPort"])
        headless = spec.get("clusterIP") == "None"
        return self.enter_context(
            Headless(endpoints, port["port"]) if headless else ClusterIp(endpoints)
        )

    def _mount(self, deployment):
        folders = {}
        for volume in deployment["spec"]["template"]["spec"].get("volumes", []):
            folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            if claim := volume.get("persistentVolumeClaim"):
                folder = self._claims[claim["claimName"]]
            elif secret := volume.get("secret"):
                data = self._secrets[secret["secretName"]]
                for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                    (folder / item["path"]).write_bytes(data[item["key"]])
            folders[volume["name"]] = str(folder)
        mounts = container(deployment).get("volumeMounts", [])
        return {mount["mountPath"]: folders[mount["name"]] for mount in mounts}
