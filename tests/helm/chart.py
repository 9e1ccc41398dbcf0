"""Rendering the chart, from values or by the manual's own commands."""

import json
import re
import subprocess
from pathlib import Path

import yaml
from support import run

ROOT = Path(__file__).resolve().parents[2]
CHART = str(ROOT / "deploy/helm/geminga")

SECURED = {
    "tls": {"secretName": "clients"},
    "peerTls": {"secretName": "nodes"},
    "secretFiles": {"auth": {"token_secret_file": "auth/secret.key"}},
}
ON_ONE_NODE = {"antiAffinity": "preferred", "replicas": 1}
EVERYTHING = SECURED | {
    "image": {"repository": "registry.example.com/geminga", "tag": "1", "pullSecrets": ["pull"]},
    "io": "uring",
    "seccompProfile": {"type": "Localhost", "localhostProfile": "geminga.json"},
    "tls": {"secretName": "clients", "only": False},
    "quorum": "5/3/2",
    "bookie": {"replicas": 6, "rack": "node", "journal": {"storageClassName": "nvme"}},
    "coord": {"replicas": 5},
    "broker": {
        "secretFiles": {"offload.secret_file": "s3/key"},
        "env": [{"name": "NO_COLOR", "value": "1"}],
        "podLabels": {"team": "a"},
        "podAnnotations": {"note": "b"},
        "nodeSelector": {"pool": "c"},
        "tolerations": [{"key": "pool", "operator": "Exists"}],
        "priorityClassName": "system-cluster-critical",
        "serviceAccountName": "default",
    },
    "proxy": {
        "antiAffinity": "required",
        "settings": {"advertise": "pulsar.example.com"},
        "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
    },
}
VALUES = {
    "default": {},
    "secured": SECURED,
    "everything": EVERYTHING,
    "etcd": {"metadataUrl": "etcd://etcd:2379", "proxy": {"replicas": 0}},
    "zookeeper": {"metadataUrl": "zk://a:2181,b:2181/geminga"},
    "least": {
        "quorum": "1/1/1",
        "bookie": ON_ONE_NODE | {"journal": {"separate": False}},
        "coord": ON_ONE_NODE,
        "broker": ON_ONE_NODE,
        "proxy": ON_ONE_NODE,
    },
}


def helm(*words, values):
    return run("helm", *words, "--values", "-", stdin=json.dumps(values))


def parse(manifests):
    return [it for it in yaml.safe_load_all(manifests) if it]


def render(values, release="geminga"):
    return parse(helm("template", release, CHART, values=values))


def named(objects, kind, name):
    (found,) = (it for it in objects if (it["kind"], it["metadata"]["name"]) == (kind, name))
    return found


def follow(headings, directory, prelude=""):
    """Runs the commands under headings of docs/kubernetes.md, in what looks like a clone."""
    page = (ROOT / "docs/kubernetes.md").read_text()
    sections = {it.partition("\n")[0]: it for it in re.split(r"^#+ ", page, flags=re.MULTILINE)}
    blocks = [re.findall(r"```sh\n(.*?)```", sections[it], re.DOTALL) for it in headings]
    assert all(blocks)
    (directory / "deploy").symlink_to(ROOT / "deploy")
    script = "\n".join([prelude, 'geminga() { "$SERVER_BINARY" "$@"; }', *map("".join, blocks)])
    subprocess.run(["bash", "-ec", script], cwd=directory, check=True)
