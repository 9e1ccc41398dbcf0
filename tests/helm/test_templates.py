"""What the chart renders and refuses."""

import re

import kubernetes_validate
import pytest
from chart import CHART, ROOT, SECURED, VALUES, helm, named, parse, render
from support import Failure


def container(objects, role):
    workload = named(objects, "Deployment" if role == "proxy" else "StatefulSet", f"geminga-{role}")
    return workload["spec"]["template"]["spec"]["containers"][0]


def variables(objects, role):
    return {it["name"]: it.get("value") for it in container(objects, role)["env"]}


@pytest.mark.parametrize("name", VALUES)
def test_it_lints_and_fits_the_schemas_of_kubernetes(name):
    helm("lint", "--strict", CHART, values=VALUES[name])
    for each in render(VALUES[name]):
        kubernetes_validate.validate(each, "1.34", strict=True)


def test_it_has_the_version_of_the_server():
    version = re.search(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[1]
    assert container(render({}), "broker")["image"] == f"geminga:{version}"


def test_settings_keep_their_values_and_a_roles_own_win():
    objects = render(
        {
            "settings": {
                "log": {"rollover_entries": 20_000_000},
                "log_level": "warn",
                "broker.auto_create_topics": False,
                "auth": {"metrics_roles": ["a", 'b: "$(POD_NAME)"']},
            },
            "bookie": {"settings": {"log_level": "debug", "shards": 4}},
        }
    )
    broker, bookie = variables(objects, "broker"), variables(objects, "bookie")
    assert broker["GEMINGA_LOG_ROLLOVER_ENTRIES"] == "20000000"
    assert broker["GEMINGA_BROKER_AUTO_CREATE_TOPICS"] == "false"
    assert broker["GEMINGA_AUTH_METRICS_ROLES"] == 'a,b: "$$(POD_NAME)"'
    assert (broker["GEMINGA_LOG_LEVEL"], bookie["GEMINGA_LOG_LEVEL"]) == ("warn", "debug")
    assert bookie["GEMINGA_SHARDS"] == "4"
    assert len(bookie) == len(container(objects, "bookie")["env"])


@pytest.mark.parametrize(
    "quorum, bookies, may_go",
    [("3/3/2", 3, 1), ("3/3/3", 3, 0), ("3/3/3", 4, 1), ("2/2/2", 3, 1), ("3/3/1", 4, 0)],
)
def test_a_bookie_may_be_evicted_only_if_the_quorum_spares_it(quorum, bookies, may_go):
    objects = render({"quorum": quorum, "bookie": {"replicas": bookies}})
    budget = named(objects, "PodDisruptionBudget", "geminga-bookie")
    assert budget["spec"]["maxUnavailable"] == may_go


@pytest.mark.parametrize(
    "values, words",
    [
        ({"quorum": "2/3/2"}, "none larger"),
        ({"quorum": "3,3,2"}, "quorum"),
        ({"bookie": {"replicas": 2}}, "at least 3"),
        ({"bookies": {}}, "bookies"),
        ({"coord": {"replicas": 2}}, "coord/replicas"),
        ({"metadataUrl": "etcd:2379"}, "metadataUrl"),
        ({"io": "uring"}, "denies io_uring"),
        ({"seccompProfile": {"type": "Localhost"}}, "localhostProfile"),
        ({"tls": {"secretName": "a"}}, "tls.only needs peerTls"),
        ({"tls": {"secretName": "a"}, "peerTls": {"secretName": "a"}}, "must differ"),
        ({"secretFiles": SECURED["secretFiles"]}, "pass for a node"),
        ({"settings": {"auth": {"token_jwks": "https://id"}}}, "pass for a node"),
        (SECURED | {"proxy": {"settings": {"auth.anonymous_role": "a"}}}, "same for every role"),
        ({"secretFiles": {"etcd": {"ca_file": "etcd"}}}, "SECRET/KEY"),
        ({"settings": {"http_port": 80}}, "fixed"),
        ({"broker": {"settings": {"cluster": {"quorum": "1/1/1"}}}}, "Set quorum"),
        ({"settings": {"advertise": "a"}}, "proxy.settings"),
        ({"settings": {"maxMessageSize": 1}}, "not a key"),
        ({"settings": {"tls": {"require_client_certificate": True}}}, "probes"),
    ],
)
def test_values_that_cannot_work_are_refused(values, words):
    with pytest.raises(Failure, match=words):
        render(values)


def test_racks_are_nodes_where_a_pod_is_not_told_its_zone():
    older = ["template", "geminga", CHART, "--kube-version=1.34.3-eks-1"]
    variables = container(parse(helm(*older, values={})), "bookie")["env"]
    source = {"fieldRef": {"fieldPath": "spec.nodeName"}}
    assert {"name": "GEMINGA_RACK", "valueFrom": source} in variables
    with pytest.raises(Failure, match="needs Kubernetes 1.35"):
        helm(*older, values={"bookie": {"rack": "zone"}})


@pytest.mark.parametrize("release", ["1st", "a.b", "a" * 46])
def test_so_is_a_name_that_no_service_or_pod_could_have(release):
    with pytest.raises(Failure, match="must start with a letter"):
        render({}, release)
