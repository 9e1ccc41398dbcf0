"""Reads a Grafana dashboard's queries, and fills in its variables as Grafana would at first."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from servers import Failure, Prometheus

BUILT_IN = {"__rate_interval": "10s", "__interval": "10s", "__range": "1m"}


def expressions(part: Any) -> Iterator[str]:
    """Rows hold panels, and panels hold targets."""
    if part.get("expr", "").strip():
        yield part["expr"]
    for key in ("rows", "panels", "targets"):
        for inner in part.get(key, []):
            yield from expressions(inner)


def filled(text: str, values: dict[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        return values.get(match[1] or match[2], match[0])

    return re.sub(r"\$(\w+)|\$\{(\w+)\}", value, text)


def choices(prometheus: Prometheus, variable: Any, values: dict[str, str]) -> list[str]:
    query = variable["query"]
    query = filled(query if isinstance(query, str) else query["query"], values)
    if match := re.fullmatch(r"label_values\((.*), *(\w+)\)", query):
        found = [labels[match[2]] for labels in prometheus.series(match[1]) if match[2] in labels]
    else:
        pairs = (
            [f'{name}="{it}"' for name, it in each.items()] for each in prometheus.series(query)
        )
        found = ["{" + ",".join(each) + "}" for each in pairs]
    if pattern := variable.get("regex", "").strip("/"):
        matches = (re.search(pattern, each) for each in found)
        found = [match[match.lastindex or 0] for match in matches if match]
    return sorted(set(found))


def queries(prometheus: Prometheus, path: Path) -> list[str]:
    try:
        dashboard = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise Failure(f"{path} is not JSON: {error}") from None
    values = dict(BUILT_IN)
    for variable in dashboard.get("templating", {}).get("list", []):
        if variable["type"] == "query":
            if not (offered := choices(prometheus, variable, values)):
                raise Failure(f"{path.name}: the picker {variable['name']} is empty")
            chosen = offered if variable.get("includeAll") else offered[:1]
            values[variable["name"]] = "|".join(chosen)
    if not (found := [filled(each, values) for each in expressions(dashboard)]):
        raise Failure(f"{path} has no query")
    return found
