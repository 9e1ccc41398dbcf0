"""The targets that a comparison's medians are held to."""

import statistics
from collections.abc import Iterator

from .figure import Figure
from .results import Case, Measure, Results, Run, percentile

PEERS = ("pulsar", "bookkeeper", "kafka", "nats")

CPU_RATIO_UNBATCHED = 5
CPU_RATIO_BATCHED = 3
TAILS = [("p99", "p99_us", 1 / 3), ("p99.9", "p99_9_us", 1 / 5)]
STAGES = [("publish", "publish"), ("end-to-end", "end_to_end")]
IDLE_MEMORY_SHARE = 0.1

# Medians of short runs of one binary differ by about this much.
BASELINE_SHARE = 0.85


def against(
    results: Results, case: Case, peer: str, measure: Measure, name: str, unit: str, **bound: float
) -> Iterator[Figure]:
    ours, theirs = (results.median(case, system, measure) for system in ("geminga", peer))
    if ours is not None and theirs is not None:
        yield Figure(f"{case}: {name}", unit, ours, theirs, peer, **bound)


def throughput(results: Results) -> Iterator[Figure]:
    for case in (case for case in results.cases() if not case.half_rate):
        for peer, share in [*((peer, 1) for peer in PEERS), ("baseline", BASELINE_SHARE)]:
            yield from against(results, case, peer, Run.rate, "messages", "/s", at_least=share)


def efficiency(results: Results) -> Iterator[Figure]:
    for case in (case for case in results.cases() if not case.half_rate):
        if not results.has_one_load(case):
            continue
        is_batched = results.workloads[case.workload].batch_bytes is not None
        ratio = CPU_RATIO_BATCHED if is_batched else CPU_RATIO_UNBATCHED
        measure = Run.per_cpu_second
        yield from against(results, case, "pulsar", measure, "messages", "/CPU-s", at_least=ratio)


def latency(results: Results) -> Iterator[Figure]:
    for case in (case for case in results.cases() if case.half_rate):
        for stage_name, stage in STAGES:
            for tail, key, share in TAILS:
                measure, name = percentile(stage, key), f"{stage_name} {tail}"
                yield from against(results, case, "pulsar", measure, name, "µs", at_most=share)


def memory(results: Results) -> Iterator[Figure]:
    ours, theirs = (results.idle_mib.get(system) for system in ("geminga", "pulsar"))
    if ours and theirs:
        medians = statistics.median(ours), statistics.median(theirs)
        yield Figure("Idle: resident memory", "MiB", *medians, "pulsar", at_most=IDLE_MEMORY_SHARE)


def scaling(results: Results) -> Iterator[Figure]:
    """One workload against another, which needs neither a peer nor a baseline."""
    for name, workload in results.workloads.items():
        if other := workload.quick_reference:
            ours, theirs = (
                results.median(Case(each), "geminga", Run.rate) for each in (name, other)
            )
            if ours and theirs:
                yield Figure(f"{name}: messages", "/s", ours, theirs, other, workload.quick_share)


def figures(results: Results) -> list[Figure]:
    parts = (throughput, efficiency, latency, memory, scaling)
    return [figure for part in parts for figure in part(results)]
