"""Turns results into one HTML page, the same in Markdown, and each plot as an SVG file."""

import html
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import plots, verdicts
from .figure import HEADINGS
from .results import Case, Measure, Results, Run, percentile

TITLE = "Geminga beside its peers"
INTRODUCTION = (
    "Every system syncs before it acknowledges, and every run checks that all its messages arrived. "
    "Figures are medians of alternating runs. Flat out, latency is mostly time spent queueing. "
    "Kafka's tool gives it in whole milliseconds."
)
STYLE = """
body { font: 15px/1.45 sans-serif; max-width: 78em; margin: 2em auto; padding: 0 1em; color: #111; background: white }
div { overflow-x: auto } svg { max-width: 100%; height: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 9px; text-align: left; border-bottom: 1px solid #ddd }
.missed { background: #fde3d8 }
"""


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]


def number(value: float | None, digits: int = 0) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def throughput_row(results: Results, case: Case, system: str) -> list[str]:
    def median(measure: Measure) -> float:
        return results.median(case, system, measure) or 0

    rates = [run.rate() for run in results.of(case, system)]
    return [
        *(str(case), system, number(median(Run.rate))),
        f"{min(rates):,.0f} to {max(rates):,.0f} ({len(rates)})",
        number(median(Run.rate) * results.workloads[case.workload].size / 1e6),
        number(median(Run.per_cpu_second)) if results.has_one_load(case) else "",
        f"{median(lambda run: run.server_cpu_seconds / run.seconds):.0%}",
        f"{median(lambda run: run.load_busy):.0%}",
        f"{median(lambda run: run.compiling):.0%}",
        number(median(lambda run: run.resident_mib)),
    ]


def latency_row(results: Results, case: Case, system: str) -> list[str]:
    measures = [
        percentile(stage, key)
        for stage in ("publish", "end_to_end")
        for key in ("p50_us", "p99_us", "p99_9_us")
    ]
    rate = results.workloads[case.workload].rate or results.median(case, system, Run.rate)
    cells = (number(results.median(case, system, each)) for each in measures)
    return [str(case), system, number(rate), *cells]


def pacing(results: Results, case: Case) -> str:
    if case.half_rate:
        return "at half of Pulsar's rate"
    return "flat out" if results.has_one_load(case) else "beside a draining backlog"


def tables(results: Results) -> Iterator[Table]:
    pairs = [(case, system) for case in results.cases() for system in results.systems(case)]
    yield Table("Not measured", ["What", "Why"], [list(each) for each in results.failures.items()])
    yield Table("Targets", HEADINGS, [figure.cells() for figure in verdicts.figures(results)])
    headings = ["Workload", "System", "Messages/s", "Range (runs)", "MB/s", "Messages/CPU-s"]
    rows = [throughput_row(results, *pair) for pair in pairs if not pair[0].half_rate]
    yield Table(
        "Flat out", [*headings, "Server CPU", "Load CPU", "Compiling", "Resident MiB"], rows
    )
    tails = [f"{stage} {p}" for stage in ("Publish", "End to end") for p in ("p50", "p99", "p99.9")]
    for title in sorted({pacing(results, case) for case in results.cases()}):
        rows = [latency_row(results, *pair) for pair in pairs if pacing(results, pair[0]) == title]
        yield Table(f"Latency in µs, {title}", [*headings[:3], *tails], rows)
    rows = [[name, number(statistics.median(mib))] for name, mib in results.idle_mib.items() if mib]
    yield Table("Idle and empty", ["System", "Resident MiB"], rows)
    rows = [
        [
            name,
            workload.description,
            "; ".join(map(": ".join, results.absences.get(name, {}).items())),
        ]
        for name, workload in results.workloads.items()
    ]
    yield Table("Workloads", ["Name", "What", "Who sat out"], rows)
    rows = [[server, number(each, 2)] for server, each in results.syncs.items()]
    yield Table("Syncs with one message in flight", ["Server", "Syncs of the disk a message"], rows)
    rows = [[key, str(value)] for key, value in (results.versions | results.conditions).items()]
    yield Table("Conditions", ["Of", "Value"], rows)


def median_curves(results: Results, case: Case, stage: str) -> dict[str, plots.Curve]:
    curves: dict[str, plots.Curve] = {}
    for system in results.systems(case):
        latencies = (getattr(run, stage) for run in results.of(case, system))
        # All runs have the same percentiles, as far as each one's samples reach.
        columns = zip(*(each["curve"] for each in latencies if each), strict=False)
        if curve := [(at[0][0], statistics.median(value for _, value in at)) for at in columns]:
            curves[system] = curve
    return curves


def drawings(results: Results) -> Iterator[tuple[str, str]]:
    """File names, with their SVG."""
    flat_out = [case for case in results.cases() if not case.half_rate]
    alone = [case for case in flat_out if results.has_one_load(case)]
    for file, title, measure, cases in [
        ("throughput.svg", "Messages a second", Run.rate, flat_out),
        ("efficiency.svg", "Messages a server CPU-second", Run.per_cpu_second, alone),
    ]:
        if cases:
            groups = {
                str(case): {
                    system: results.median(case, system, measure) or 0
                    for system in results.systems(case)
                }
                for case in cases
            }
            yield file, plots.bars(title, groups)
    for case in results.cases():
        is_paced = case.half_rate or results.workloads[case.workload].rate
        if is_paced and (publish := median_curves(results, case, "publish")):
            name = re.sub(r"[^\w-]", "_", case.workload) + ("-java" if case.java_client else "")
            end_to_end = median_curves(results, case, "end_to_end")
            yield f"latency-{name}.svg", plots.percentiles(f"Latency: {case}", publish, end_to_end)


def html_table(table: Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        opening = '<tr class="missed">' if cells[-1] == "MISSED" else "<tr>"
        return (
            opening + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"
        )

    rows = row("th", table.headings) + "".join(row("td", cells) for cells in table.rows)
    return f"<h2>{html.escape(table.title)}</h2>\n<div><table>\n{rows}</table></div>\n"


def markdown_table(table: Table) -> str:
    def row(cells: list[str]) -> str:
        escaped = (re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    rule = "|---" * len(table.headings) + "|\n"
    return f"## {table.title}\n\n{row(table.headings)}{rule}{''.join(map(row, table.rows))}"


def write(results: Results, directory: Path) -> None:
    filled, svgs = [table for table in tables(results) if table.rows], dict(drawings(results))
    page = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{TITLE}</title><style>{STYLE}</style>\n<h1>{TITLE}</h1><p>{INTRODUCTION}</p>",
        *svgs.values(),
        *map(html_table, filled),
        "</html>\n",
    ]
    images = "".join(f"![{file.removesuffix('.svg')}]({file})\n" for file in svgs)
    markdown = [f"# {TITLE}\n", f"{INTRODUCTION}\n", images, *map(markdown_table, filled)]
    files = svgs | {"report.html": "\n".join(page), "report.md": "\n".join(markdown)}
    for file, text in files.items():
        (directory / file).write_text(text, encoding="utf-8")
