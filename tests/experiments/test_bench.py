import json

import numpy as np
import pandas as pd
import pytest

import synth
from experiments.__main__ import main
from experiments.bench import baselines, calibration
from experiments.bench.impute import compute_relative_errors
from experiments.datasets import read_sample, select_supported_columns
from experiments.results import ResultStore


def run_bench(table_directory, options, task="impute"):
    return main(["bench", task, str(table_directory), "--out", str(table_directory.parent / "out"), *options.split()])


def read_records(table_directory, task="impute"):
    return ResultStore(table_directory.parent / "out" / task).read_records()


def test_ids_and_dates_are_dropped(table_directory):
    table = select_supported_columns(read_sample(table_directory / "orders.csv", 120, seed=0))
    assert list(table) == ["city", "region", "quantity", "weight_kg", "return_reason"]
    assert len(table) == 120


@pytest.mark.parametrize("impute", [baselines.impute_missforest, baselines.impute_lightgbm])
def test_baselines_beat_mean_imputation_and_change_only_gaps(impute, monkeypatch):
    monkeypatch.setattr(baselines, "FOREST_TREES", 10)
    truth = select_supported_columns(synth.orders(300)[["product", "unit_price", "quantity", "total"]])
    gap_mask = synth.gaps(truth)
    filled = impute(truth.mask(gap_mask), 0)
    assert filled.notna().all(axis=None)
    assert ((filled.astype(object) == truth.astype(object)) | gap_mask).all(axis=None)
    assert np.mean(list(compute_relative_errors(truth, filled, gap_mask).values())) < 0.6


@pytest.mark.parametrize("seed", range(3))
def test_relative_error_is_zero_for_truth_and_one_for_unfilled(seed):
    truth = select_supported_columns(synth.orders(150, seed))
    gap_mask = synth.gaps(truth, "MNAR", seed=seed)
    assert set(compute_relative_errors(truth, truth, gap_mask).values()) == {0}
    assert set(compute_relative_errors(truth, truth.mask(gap_mask), gap_mask).values()) == {1}


def test_run_resumes_and_rejects_changed_settings(table_directory, capsys):
    assert run_bench(table_directory, "--methods mean") == 0
    trials = sorted((table_directory.parent / "out").rglob("trials/*.json"))
    assert len(trials) == 6
    deleted_record = json.loads(trials[0].read_text())
    trials[0].unlink()
    capsys.readouterr()
    assert run_bench(table_directory, "--methods mean") == 0
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert json.loads(trials[0].read_text())["by_column"] == deleted_record["by_column"]
    assert run_bench(table_directory, "--methods mean --max-rows 100") == 2


def test_failed_trial_is_recorded_and_retried(table_directory, capsys):
    (table_directory / "broken.csv").write_text("")
    assert run_bench(table_directory, "--methods mean --mechanisms mcar") == 1
    assert ["failure" in record for record in read_records(table_directory)] == [True, False, False]
    main(["summary", str(table_directory.parent / "out")])
    assert "- broken MCAR mean: InputError" in capsys.readouterr().out
    (table_directory / "broken.csv").write_text((table_directory / "linear.csv").read_text())
    assert run_bench(table_directory, "--methods mean --mechanisms mcar") == 0
    assert not any("failure" in record for record in read_records(table_directory))


@pytest.mark.parametrize("options", ["--methods forest", "--methods itp-quick-no-unknown", "--tables absent"])
def test_unknown_name_is_rejected_before_run(table_directory, options, capsys):
    assert run_bench(table_directory, options) == 2
    assert options.split()[1] in capsys.readouterr().err
    assert not (table_directory.parent / "out").exists()


def test_summary_lists_tables_where_baseline_wins(tmp_path, capsys):
    results = ResultStore(tmp_path / "impute")
    results.register_settings({"seed": 0})
    for method, errors in {"itp-quick": (0.2, 0.8), "lightgbm": (0.4, 0.9), "missforest": (0.5, 0.64)}.items():
        for table, error in zip("ab", errors, strict=True):
            record = {"table": table, "mechanism": "MAR", "method": method, "error": error, "seconds": 1.0}
            results.save((table, method), record)
    assert main(["summary", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "| **geometric mean** | 0.400 | 0.600 | 0.566 |" in output
    assert "| itp-quick | 0.791 | 1.250 | 1 of 2 | b (missforest, 1.25) |" in output


def test_calibration_metrics_detect_overconfidence():
    rng = np.random.default_rng(0)
    truth = pd.DataFrame({"size": rng.random(4000), "level": np.where(rng.random(4000) < 0.7, None, "a")})
    ranges = pd.DataFrame({"row": truth.index, "column": "size", "low": 0.05, "high": 0.95})
    levels = pd.DataFrame({"row": truth.index, "column": "level", "value": None, "probability": 0.7})
    metrics = calibration.score_predictions(pd.concat([ranges, levels], ignore_index=True), truth)
    assert metrics["coverage"] == pytest.approx(0.9, abs=0.02)
    assert metrics["calibration_error"] < 0.02
    overconfident = calibration.score_predictions(levels.assign(probability=1.0), truth)
    assert overconfident["calibration_error"] == pytest.approx(0.3, abs=0.02)


def test_ablation_method_fills_gaps(table_directory):
    assert run_bench(table_directory, "--methods itp-quick-no-trees --tables linear --mechanisms MAR") == 0
    assert read_records(table_directory)[0]["error"] < 0.8


@pytest.mark.usefixtures("short_training")
def test_calibration_task_reports_coverage(table_directory, capsys):
    assert run_bench(table_directory, "--methods itp-quick --tables orders --rate 0.4", task="calibration") == 0
    assert 0 <= read_records(table_directory, "calibration")[0]["calibration_error"] < 0.5
    assert main(["summary", str(table_directory.parent / "out")]) == 0
    assert "Coverage of 90% ranges" in capsys.readouterr().out
