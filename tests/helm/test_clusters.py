"""The rendered pods make a cluster, which serves the stock Python client."""

import json
import os
import socket
import ssl
import subprocess
import threading
import urllib.error
import urllib.request

import pulsar
import pytest
from certificates import create
from chart import VALUES, follow, parse, render
from controllers import DNS_SECONDS, Kubernetes
from stores import Etcd
from support import run, wait_until

PROXY = "geminga-proxy.default.svc.cluster.local"
SMALL = {"storage": {"segment_bytes": "2MiB", "reserve_bytes": "4MiB"}, "log.rollover_entries": 200}
QUICK = {"dnsCacheSeconds": DNS_SECONDS, "settings": SMALL}

# For the manual's commands: a Secret is a directory, and installing is rendering.
STAND_INS = rf"""
kubectl() {{
    [ "$1 $2 $3" = "create secret generic" ]
    mkdir -p "secrets/$4"
    for file in "${{@:5}}"; do IFS== read -r _ key path <<<"$file"; cp "${{path:-$key}}" "secrets/$4/$key"; done
}}
helm() {{
    [ "$1" = install ]
    command helm template "${{@:2}}" --values <(echo '{json.dumps(QUICK)}') --values uring.yaml >rendered.yaml
}}
"""


@pytest.fixture
def kubernetes(tmp_path):
    cluster = Kubernetes(tmp_path)
    yield cluster
    cluster.close()
    for log in sorted(tmp_path.glob("*.log")):
        print(f"== {log.name}\n{log.read_text()[-4000:]}")


class Traffic:
    """A stock client at its defaults, which publishes all the while and reads it all at the end."""

    def __init__(self, url, directory, **options):
        log = pulsar.FileLogger(pulsar.LoggerLevel.Info, str(directory / "client.log"))
        self._client = pulsar.Client(url, logger=log, **options)
        self._topics = [f"topic{number}" for number in range(4)]
        self._client.subscribe(self._topics, "audit").close()
        self._producers = [self._client.create_producer(it) for it in self._topics]
        self._sent, self._results, self._stopping = 0, [], threading.Event()
        self._send()
        wait_until(lambda: self._results, "a receipt")
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self._thread.start()

    def _send(self):
        producer = self._producers[self._sent % len(self._producers)]
        producer.send_async(b"%d" % self._sent, lambda result, _: self._results.append(result))
        self._sent += 1

    def _keep_sending(self):
        while not self._stopping.wait(0.02):
            self._send()

    def verify(self):
        self._stopping.set()
        self._thread.join()
        wait_until(lambda: len(self._results) == self._sent, "every send to end")
        assert set(self._results) == {pulsar.Result.Ok}
        consumer, missing = self._client.subscribe(self._topics, "audit"), set(range(self._sent))
        while missing:
            missing.discard(int(consumer.receive(60_000).data()))
        self._client.close()


def test_the_defaults_serve_through_an_upgrade_of_every_pod(kubernetes, tmp_path):
    kubernetes.apply(render(QUICK))
    first = set(kubernetes.pods.values())
    assert len(first) == 10
    traffic = Traffic(f"pulsar://{PROXY}:6650", tmp_path)
    kubernetes.apply(render(QUICK | {"image": {"tag": "next"}}))
    assert not first & set(kubernetes.pods.values())
    traffic.verify()

    bookie = kubernetes.pods["geminga-bookie-0"]
    assert all(any(it.glob("*/*")) for it in bookie.claims().values())
    listed = json.loads(bookie.execute("geminga", "admin", "bookies", "list", "--json"))["bookies"]
    assert sorted(it["rack"] for it in listed) == ["zone-0", "zone-1", "zone-2"]
    bookie.execute("geminga", "doctor")


def test_the_manuals_secured_cluster_outlasts_a_machine_and_a_certificate(kubernetes, tmp_path):
    follow(["io_uring", "Securing it"], tmp_path, STAND_INS)
    kubernetes.apply(parse((tmp_path / "rendered.yaml").read_text()))
    ca, token = str(tmp_path / "clients-ca.pem"), (tmp_path / "operator.jwt").read_text().strip()
    trust = ssl.create_default_context(cafile=ca)

    def get(path, headers):
        request = urllib.request.Request(f"https://{PROXY}:8443{path}", headers=headers)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        return json.load(opener.open(request, timeout=30))

    with pytest.raises(urllib.error.HTTPError, match="401"):
        get("/admin/v2/tenants", {})
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((PROXY, 6650))
    traffic = Traffic(
        f"pulsar+ssl://{PROXY}:6651",
        tmp_path,
        tls_trust_certs_file_path=ca,
        tls_validate_hostname=True,
        authentication=pulsar.AuthenticationToken(token),
    )

    def census():
        """The store may be between leaders."""
        try:
            return get("/geminga/v1/bookies", {"Authorization": f"Bearer {token}"})["bookies"]
        except urllib.error.HTTPError as error:
            assert error.code == 503

    def bookies():
        return wait_until(census, "the list of bookies")

    before = {it["id"] for it in bookies()}
    kubernetes.lose_machine("geminga-bookie-1")
    kubernetes.lose_machine("geminga-coord-1")
    kubernetes.settle()
    (new,) = (it for it in bookies() if it["id"] not in before)
    assert new["ledgers"] > 0
    assert not any(it["ledgers"] for it in bookies() if it["state"] != "writable")
    traffic.verify()
    kubernetes.pods["geminga-broker-0"].execute("geminga", "metadata", "backup", "/tmp/backup")

    secret = tmp_path / "secrets/geminga-clients"
    issuer = ["-CA", ca, "-CAkey", str(tmp_path / "clients-ca.key")]
    create(secret / "tls", *issuer, "-addext", "basicConstraints=CA:FALSE")
    renewed = (secret / "tls.pem").rename(secret / "tls.crt").read_text()
    for pod in kubernetes.pods.values():
        pod.project_secrets()
    wait_until(lambda: ssl.get_server_certificate((PROXY, 8443)) == renewed, "the new certificate")


def test_an_outside_store_and_no_proxy(kubernetes, tmp_path):
    host = kubernetes.free_hosts.pop()
    kubernetes.names["etcd"] = host.address
    command = host.command(*Etcd([host]).command(host, tmp_path / "etcd"))
    with subprocess.Popen(command, env={"PATH": os.environ["PATH"]}) as etcd:
        try:
            kubernetes.apply(render(VALUES["etcd"] | QUICK))
            assert len(kubernetes.pods) == 5
            # As a client inside Kubernetes, which can reach each broker.
            run("mount", "--bind", str(tmp_path / "hosts"), "/etc/hosts")
            Traffic("pulsar://geminga-broker.default.svc.cluster.local:6650", tmp_path).verify()
            run("umount", "/etc/hosts")
        finally:
            etcd.kill()
