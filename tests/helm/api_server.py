"""The chart in a real API server with its controllers. There are no nodes, so no pod runs."""

import json
import os
import subprocess

import pytest
from chart import CHART, VALUES, follow, helm, render
from network import Network
from stores import Etcd
from support import run, wait_until


@pytest.fixture(scope="module", autouse=True)
def control_plane(tmp_path_factory):
    site, host = tmp_path_factory.mktemp("kubernetes"), Network([]).clients
    key = str(site / "accounts.key")
    run("openssl", "genrsa", "-out", key)
    (site / "tokens").write_text("secret,admin,1,system:masters\n")
    os.environ["KUBECONFIG"] = str(site / "config")
    for words in (
        f"set-cluster here --server=https://{host.address}:6443 --insecure-skip-tls-verify",
        "set-credentials admin --token=secret",
        "set-context here --cluster=here --user=admin",
        "use-context here",
    ):
        run("kubectl", "config", *words.split())
    servers = []

    def start(*command):
        environment = {"PATH": os.environ["PATH"]}
        with (site / f"{len(servers)}.log").open("wb") as log:
            servers.append(subprocess.Popen(command, stderr=log, env=environment))

    start(*Etcd([host]).command(host, site / "etcd"))
    start(
        "kube-apiserver",
        f"--etcd-servers=http://{host.address}:2379",
        *(f"--{it}-address={host.address}" for it in ("bind", "advertise")),
        f"--cert-dir={site}",
        f"--token-auth-file={site / 'tokens'}",
        "--service-cluster-ip-range=10.78.0.0/24",
        "--service-account-issuer=https://kubernetes.default.svc",
        *(f"--service-account-{it}-file={key}" for it in ("key", "signing-key")),
    )
    ask = ["kubectl", "get", "--raw=/readyz"]
    wait_until(
        lambda: not subprocess.run(ask, check=False, capture_output=True).returncode, "it", pause=2
    )
    start(
        "kube-controller-manager",
        f"--kubeconfig={site / 'config'}",
        "--controllers=statefulset,deployment,replicaset,serviceaccount,disruption",
        "--leader-elect=false",
        "--secure-port=0",
    )
    yield
    for server in servers:
        server.kill()
        server.wait()


def await_pods(namespace, count):
    def pods():
        return json.loads(run("kubectl", "get", "pods", "-n", namespace, "-o=json"))["items"]

    wait_until(lambda: len(pods()) >= count, f"{count} pods in {namespace}", pause=1)


@pytest.mark.parametrize("name", VALUES)
def test_its_pods_are_admitted_as_restricted_and_it_can_be_upgraded(name):
    values, release = VALUES[name], "a" * 45
    name = f"with-{name}"
    run("kubectl", "create", "namespace", name)
    run("kubectl", "label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    helm("install", release, CHART, "-n", name, values=values)
    await_pods(name, sum(it["spec"].get("replicas", 0) for it in render(values)))
    helm("upgrade", release, CHART, "-n", name, values=values | {"settings": {"log_level": "warn"}})


def test_the_manuals_commands(tmp_path):
    run("kubectl", "create", "namespace", "manual")
    run("kubectl", "config", "set-context", "here", "--namespace=manual")
    follow(["io_uring", "Securing it"], tmp_path)
    await_pods("manual", 10)
