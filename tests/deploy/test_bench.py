import json
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from chipnode import Recognizer
from chipnode.cli.commands.bench import format_capacity_report
from chipnode.deployment.capacity import measurement
from chipnode.deployment.capacity.load_generator import LatencyResult, ThroughputResult, start_node_with_load
from chipnode.deployment.capacity.measurement import CapacityReport, recommend_budget_ms
from tests.harness import run_cli, run_cli_expecting_error


def test_bench_measures_node_on_user_chips(sar_bundle, radar_directory):
    options = "--seconds", "0.2", "--threads", "2", "--json"
    report = json.loads(run_cli("bench", sar_bundle, radar_directory, *options).stdout)
    assert report["model"] == Recognizer.load(sar_bundle).bundle.id
    assert sum(report["capacity"]["exits"].values()) == pytest.approx(1)
    loads = [trial["chips_per_s"] / report["capacity"]["chips_per_s"] for trial in report["unhurried"]]
    assert loads == pytest.approx([0.1, 0.5, 0.9])
    planned_trial = report["unhurried"][-1]
    assert 0 < planned_trial["p50_ms"] <= planned_trial["p99_ms"] < report["budget_ms"]
    assert report["check"]["chips_per_s"] == planned_trial["chips_per_s"]


def test_bench_recommends_budget_for_rate_with_synthetic_chips(thermal_bundle):
    text = run_cli("bench", thermal_bundle, "--seconds", "0.1", "--rate", "0.5").stdout
    assert "For 0.5 chips per second, set --budget-ms" in text
    assert "synthetic chips" in text


def test_measure_latency_counts_deadline_misses(sar_bundle, radar_chips):
    with start_node_with_load([str(sar_bundle)], 0.001, list(radar_chips)) as generator:
        trial = generator.measure_latency(200, 0.1)
    assert (trial.chip_count, trial.deadline_miss_rate) == (20, 1)


def test_measure_throughput_does_not_overload_node_with_large_chips(sar_bundle, radar_chips):
    chip = np.pad(radar_chips[0], 464, "reflect").astype(np.float32)
    with start_node_with_load([str(sar_bundle)], 600_000, [chip]) as generator:
        assert 0 not in generator.measure_throughput(0.3).exit_fractions


def test_measure_capacity_increases_budget_after_failed_validation(sar_bundle, monkeypatch):
    @contextmanager
    def start_fake_node(_, budget_ms, chips):
        yield SimpleNamespace(
            measure_throughput=lambda seconds: ThroughputResult(400, {1: 1}, 0.1),
            measure_latency=lambda rate, seconds: LatencyResult(rate, 100, 1, 2, 0.02 * (budget_ms < 50)),
        )

    monkeypatch.setattr(measurement, "start_node_with_load", start_fake_node)
    report = measurement.measure_capacity(sar_bundle, None, None, 1, [])
    assert (report.budget_ms, report.validation.chips_per_s, report.validation.deadline_miss_rate) == (50, 360, 0)


def test_format_capacity_report_warns_about_unreliable_results():
    reliable_report = format_capacity_report(
        CapacityReport("id", True, ThroughputResult(400, {1: 1}, 0.1), [], 10, LatencyResult(200, 20, 1, 2, 0))
    )
    unreliable_report = format_capacity_report(
        CapacityReport("id", False, ThroughputResult(400, {1: 1}, 0.9), [], 10, LatencyResult(200, 20, 1, 20, 0.2))
    )
    for warning in ("--rate", "load generator", "synthetic chips"):
        assert warning in unreliable_report
        assert warning not in reliable_report


@pytest.mark.parametrize(("p99_ms", "budget_ms"), [(0.4, 10), (5, 10), (5.1, 20), (24, 50), (400, 1000)])
def test_recommend_budget_rounds_up_twice_p99(p99_ms, budget_ms):
    assert recommend_budget_ms(p99_ms) == budget_ms


def test_bench_rejects_rate_above_throughput(sar_bundle):
    assert "--rate 1e+09" in run_cli_expecting_error("bench", sar_bundle, "--seconds", "0.05", "--rate", "1e9")


def test_bench_rejects_invalid_chips(sar_bundle, tmp_path):
    np.save(tmp_path / "blank.npy", np.full((64, 64), np.nan, np.float32))
    assert "NaN" in run_cli_expecting_error("bench", sar_bundle, tmp_path, "--seconds", "0.05")
