"""Check the metrics, the alert rules and dashboards against a real Prometheus."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import dashboards
from servers import DEPLOY, Cluster, Failure, Processes, Prometheus, eventually, fetch

RULES = DEPLOY / "prometheus/alerts.yml"
RULE_TESTS = DEPLOY / "prometheus/alerts.test.yml"
DASHBOARD = DEPLOY / "grafana/geminga.json"

# The only names that break promtool's rules whatever their type. Pulsar's dashboards need them.
PULSAR_SIZES = re.compile(rb"pulsar_entry_size_le_\d+_[km]b\b")
COMPLAINT = b" metric names should not contain abbreviated units"

SELECTOR = re.compile(r"\b(?:up|(?:geminga|pulsar|bookie|bookkeeper|process)_\w+)\b(?:\{[^}]*\})?")
AFTER_A_KILL = {
    "GemingaNodeDown",
    "GemingaBookieDown",
    "GemingaLedgersUnderReplicated",
    "GemingaCoordVoterMissing",
}


def promtool(*words: object, text: bytes = b"") -> tuple[int, bytes]:
    command = ["promtool", *map(str, words)]
    done = subprocess.run(command, input=text, capture_output=True, check=False)
    return done.returncode, done.stdout + done.stderr


def must_accept(*words: object, text: bytes = b"") -> None:
    status, output = promtool(*words, text=text)
    if status != 0:
        raise Failure(f"promtool {' '.join(map(str, words))}:\n{output.decode()}")


def check_files() -> None:
    must_accept("check", "config", DEPLOY / "prometheus/prometheus.yml")
    must_accept("check", "rules", RULES)
    must_accept("test", "rules", RULE_TESTS)
    alerts = re.findall(r"- alert: (\w+)", RULES.read_text())
    if untested := [name for name in alerts if name not in RULE_TESTS.read_text()]:
        raise Failure(f"{RULE_TESTS.name} has no case for {untested}")
    print(f"promtool accepts the configuration and {len(alerts)} rules, and their tests pass")


def check_metrics(cluster: Cluster) -> None:
    complaints = set()
    for address in cluster.addresses:
        text = fetch(address, "/metrics")
        complaints |= set(promtool("check", "metrics", text=text)[1].splitlines())
        rest = [line for line in text.splitlines(keepends=True) if not PULSAR_SIZES.search(line)]
        must_accept("check", "metrics", text=b"".join(rest))
    if others := [it for it in complaints if PULSAR_SIZES.sub(b"", it) != COMPLAINT]:
        raise Failure(f"promtool check metrics: {others}")
    print(f"promtool accepts the metrics, but for the units in {len(complaints)} of Pulsar's names")


def must_have_data(prometheus: Prometheus, what: str, queries: list[str]) -> None:
    eventually(lambda: [f"{what}: no data for {it}" for it in queries if not prometheus.series(it)])


def check_rules(prometheus: Prometheus) -> None:
    def rules() -> list[dict[str, str]]:
        return [rule for group in prometheus.ask("rules")["groups"] for rule in group["rules"]]

    eventually(lambda: [str(rule) for rule in rules() if rule["health"] != "ok"])
    selectors = sorted({found for rule in rules() for found in SELECTOR.findall(rule["query"])})
    if len(selectors) < len(AFTER_A_KILL):
        raise Failure("Prometheus has not loaded the rules")
    must_have_data(prometheus, RULES.name, selectors)
    print(f"{RULES.name}: all {len(selectors)} series return data")


def check_dashboard(prometheus: Prometheus, path: Path, excuse: re.Pattern[str] | None) -> None:
    queries = dashboards.queries(prometheus, path)
    excused = [query for query in queries if excuse and excuse.search(query)]
    must_have_data(prometheus, path.name, [query for query in queries if query not in excused])
    empty = [query for query in excused if not prometheus.series(query)]
    print(f"{path.name}: {len(queries) - len(empty)} of {len(queries)} queries return data")
    for query in empty:
        print(f"    empty: {' '.join(query.split())}")


def check_alerts(prometheus: Prometheus, cluster: Cluster) -> None:
    def raised() -> set[str]:
        return {labels["alertname"] for labels in prometheus.series("ALERTS")} & AFTER_A_KILL

    eventually(lambda: [f"{name} is raised for a healthy cluster" for name in raised()])
    cluster.nodes[-1].kill()
    eventually(lambda: [f"killing a node did not raise {it}" for it in AFTER_A_KILL - raised()])
    print(f"killing a node raises {', '.join(sorted(AFTER_A_KILL))}")


def check_cluster(processes: Processes, arguments: argparse.Namespace) -> None:
    cluster = Cluster(processes, arguments.binary.resolve())
    prometheus = Prometheus(processes, cluster.addresses)
    cluster.load("acme/shop")
    cluster.load("globex/plant")
    ready = ["sum(up) == 3", "count(count by (tenant) (geminga_namespace_consumers > 0)) == 2"]
    must_have_data(prometheus, "the scrapes", ready)
    check_metrics(cluster)
    check_rules(prometheus)
    check_dashboard(prometheus, DASHBOARD, None)
    for path in arguments.dashboards:
        check_dashboard(prometheus, path, arguments.may_be_empty)
    check_alerts(prometheus, cluster)


def run(arguments: argparse.Namespace) -> None:
    if missing := [it for it in ("prometheus", "promtool", "setpriv") if not shutil.which(it)]:
        raise Failure(f"{' and '.join(missing)} must be installed")
    check_files()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="monitoring-", dir=arguments.dir) as directory,
        Processes(Path(directory).resolve()) as processes,
    ):
        try:
            check_cluster(processes, arguments)
        except Failure:
            print(processes.last_words(), file=sys.stderr)
            raise


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("dashboards", nargs="*", type=Path, help="further Grafana dashboards to check")
    add("--may-be-empty", type=re.compile, metavar="REGEX", help="their queries that need no data")
    add("--binary", type=Path, required=True)
    add("--dir", type=Path, required=True, help="where the nodes may keep data")
    try:
        run(parser.parse_args())
    except (Failure, OSError) as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
