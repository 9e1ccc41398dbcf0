"""The benchmarks' logic, without a server."""

import io
import tempfile
import unittest
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch
from xml.etree import ElementTree

from . import report, verdicts, workload
from .compare import continued
from .figure import Figure, medians
from .jvm import Line
from .process import MeasurementError
from .results import Case, Results, Run
from .rounds import Comparison
from .systems import kafka
from .traffic import Pace, from_report
from .usage import Sample, Usage
from .workload import Workload

PLAIN = 'description = "d"\nsize = "1KiB"\n'


def run(case: Case, system: str, rate: int, cpu_seconds: float = 1, p99: float = 100) -> Run:
    latency = {"p50_us": 10, "p99_us": p99, "p99_9_us": 2 * p99, "curve": [[50, 10], [99, p99]]}
    return Run(case, system, 0, rate, 1, cpu_seconds, 0.5, 100, publish=latency)


def results_of(*runs: Run, description: str = "") -> Results:
    plain = Workload("plain", description, 1024)
    workloads = {"plain": plain, "batched": replace(plain, name="batched", batch_bytes=4096)}
    return Results({}, {each.system: "1" for each in runs}, workloads, list(runs))


class WithDirectory(unittest.TestCase):
    def setUp(self) -> None:
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))


class Workloads(WithDirectory):
    def test_the_built_in_ones_load_and_refer_to_each_other(self) -> None:
        built_in = {each.name: each for each in workload.select([])}
        self.assertEqual(built_in["1k-1p-batched"].batch_messages, 128)
        for each in built_in.values():
            self.assertTrue(built_in[each.quick_reference].quick if each.quick_reference else True)

    def test_a_file_saved_on_windows_reads_the_same(self) -> None:
        file = self.directory / "mine.toml"
        file.write_bytes(("\ufeff\n" + PLAIN).replace("\n", "\r\n").encode())
        self.assertEqual(workload.select([str(file)]), [Workload("mine", "d", 1024)])
        file.write_bytes(PLAIN.encode("utf-16"))
        self.assertRaisesRegex(MeasurementError, "UTF-8", workload.read, file)

    def test_mistakes_are_named(self) -> None:
        for line, message in [
            ("partitons = 2", "did you mean partitions"),
            ("partitions = true", "whole number"),
            ('batch_bytes = "1 kB"', "a size such as"),
            ('quorum = "2/3/2"', "E/Qw/Qa"),
            ("consumers = 2", "another subscription_type"),
            ('layer = "ledger"\nkeys = 5', "keys does not go with"),
            ("rate = 5", "go together"),
        ]:
            with self.subTest(line), self.assertRaisesRegex(ValueError, message):
                workload.parse("mine", PLAIN + line)
        self.assertRaisesRegex(ValueError, "its name", workload.parse, "a b", PLAIN)


class Verdicts(unittest.TestCase):
    def missed(self, *runs: Run) -> list[str]:
        figures = verdicts.figures(results_of(*runs))
        self.assertTrue(figures)
        return [f"{f.name} {f.unit} {f.reference_name}" for f in figures if not f.met]

    def test_batches_need_three_times_and_single_messages_five(self) -> None:
        rates = {"geminga": 400, "pulsar": 100}
        runs = [run(Case(name), *pair) for name in ("plain", "batched") for pair in rates.items()]
        self.assertEqual(self.missed(*runs), ["plain: messages /CPU-s pulsar"])

    def test_the_median_must_beat_every_peer(self) -> None:
        ours = [run(Case("plain"), "geminga", rate) for rate in (10, 90, 900)]
        peers = run(Case("plain"), "kafka", 100), run(Case("plain"), "nats", 80)
        self.assertEqual(self.missed(*ours, *peers), ["plain: messages /s kafka"])

    def test_at_half_rate_only_the_tails_count(self) -> None:
        case = Case("plain", half_rate=True)
        runs = run(case, "geminga", 99, p99=25), run(case, "pulsar", 100, p99=100)
        self.assertEqual(
            self.missed(*runs), ["plain, half of Pulsar's rate: publish p99.9 µs pulsar"]
        )

    def test_a_drain_is_not_judged_by_the_cpu_time_that_it_shares(self) -> None:
        results = results_of(run(Case("plain"), "geminga", 9), run(Case("plain"), "pulsar", 8))
        results.workloads["plain"] = Workload("plain", "", 1024, backlog=1 << 20, rate=77)
        self.assertEqual([figure.unit for figure in verdicts.figures(results)], ["/s"])
        [table] = (each for each in report.tables(results) if each.title.startswith("Latency"))
        self.assertEqual(table.title, "Latency in µs, beside a draining backlog")
        self.assertEqual(table.rows[0][:3], ["plain", "geminga", "77"])

    def test_each_side_of_a_figure_has_its_own_median(self) -> None:
        sides = iter([(1, 60), (2, 40), (9, 50)])
        self.enterContext(redirect_stderr(io.StringIO()))
        [figure] = medians(lambda: [Figure("f", "u", *next(sides), "r", at_most=1)], 3)
        self.assertEqual((figure.measured, figure.reference), (2, 50))


class Accounting(unittest.TestCase):
    def test_only_the_measured_window_is_charged(self) -> None:
        usage = Usage([Sample(10, 0, 0), Sample(11, 1, 0), Sample(12, 1.5, 0), Sample(13, 9, 0)])
        self.assertAlmostEqual(usage.between(10.5, 12).server_cpu_seconds, 1)

    def test_a_message_that_one_subscription_lacks_fails_the_run(self) -> None:
        stages = {"publish": {"messages": 10}, "consume": {"messages": 29}}
        self.assertRaisesRegex(MeasurementError, "29 came", from_report, stages, 3)
        line = Line(0, "2026-01-01 10:00:00:000, 2026-01-01 10:00:02:500, 1.0, 0.4, 9, 3.6, 0")
        self.assertEqual(kafka.consumed([line], [9])[0].seconds, 2.5)
        self.assertRaisesRegex(MeasurementError, "arrived", kafka.consumed, [line], [10])


class Reports(WithDirectory):
    def test_results_resume_only_under_the_same_conditions(self) -> None:
        results = results_of(run(Case("plain"), "geminga", 5))
        results.save(self.directory)
        self.assertEqual(continued(Results.read(self.directory), results), results)
        rebuilt = replace(results, versions={"geminga": "2"})
        self.assertRaisesRegex(MeasurementError, "geminga was 1", continued, results, rebuilt)

    def test_a_resumed_case_keeps_its_rate(self) -> None:
        case, results = Case("plain", half_rate=True), results_of(run(Case("plain"), "pulsar", 100))
        self.assertEqual(results.half_rate(case), 50)
        results.runs.append(replace(run(case, "pulsar", 40), target_rate=40))
        self.assertEqual(results.half_rate(case), 40)

    def test_an_interrupted_comparison_does_not_pass(self) -> None:
        results = results_of()
        comparison = Comparison(Mock(), {}, results, Mock(), 1, Pace(1, 1))
        with patch.object(comparison, "measure_idle", side_effect=KeyboardInterrupt):
            self.assertRaises(KeyboardInterrupt, comparison.run, [], ["idle"])
        self.assertIn("--resume", results.failures["the rest"])
        comparison.run([], ["idle"])
        self.assertEqual(results.failures, {})

    def test_users_text_stays_text(self) -> None:
        text = "<script>|&\n</svg>"
        case = Case("plain", half_rate=True)
        report.write(results_of(run(case, text, 5), description=text), self.directory)
        self.assertNotIn("<script>", (self.directory / "report.html").read_text())
        self.assertIn(r"| \<script\>\|\& \</svg\> |", (self.directory / "report.md").read_text())
        plot = ElementTree.parse(self.directory / "latency-plain.svg")
        self.assertIn(text, list(plot.getroot().itertext()))
