import json

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import synth
from experiments.__main__ import main
from experiments.study.analysis import SETTING_KEYS, compute_contrasts
from experiments.study.report import read_trials

SMALL_STUDY = """
mechanism = "MAR"
rows = [100, 400]
test_rows = 200
seed = [0, 1]
[[grid]]
body = "mlp"
embedding = [4, 8]
steps = 120
[[grid]]
method = "lightgbm"
"""


def run_study(directory, text, *options):
    (directory / "study.toml").write_text(text)
    common_options = ["--out", str(directory / "out"), "--jobs", "1", "--device", "cpu"]
    return main(["run", str(directory / "study.toml"), *common_options, *options])


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    assert run_study(directory, SMALL_STUDY) == 0
    assert main(["report", str(directory / "out")]) == 0
    return directory / "out"


def test_all_trials_learn_and_share_test_rows(output_directory):
    trials = pd.read_csv(output_directory / "trials.csv")
    assert len(trials) == len(list(output_directory.glob("trials/*.json"))) == 12
    assert trials["best_nrmse"].nunique() == 1
    assert trials["nrmse"].nunique() == 12
    assert trials["times_best"].between(0.95, 2).all()
    assert (trials["empty_accuracy"] > 0.95).all()


def test_report_contains_tables_spread_oracle_score_and_plots(output_directory):
    report, trials = (output_directory / "report.md").read_text(), pd.read_csv(output_directory / "trials.csv")
    scores = trials.query("method == 'lightgbm' and rows == 400")["nrmse"]
    assert f"{scores.mean():.4f} ± {scores.std():.4f}" in report
    assert f"| best possible | {trials['best_nrmse'][0]:.4f} |" in report
    assert "| model | 100 | 400 |" in report
    assert "| model | 4 | 8 |" in report
    for axis in ("rows", "embedding"):
        assert (output_directory / f"nrmse_by_{axis}.png").read_bytes().startswith(b"\x89PNG")


def test_tensorboard_logs_curves_and_hparams(output_directory):
    events = EventAccumulator(str(next(output_directory.glob("tensorboard/paper.*")))).Reload()
    assert len(events.Scalars("network 1/held-out loss")) > 5
    assert len(events.Scalars("nrmse")) == 1
    assert b"embedding" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_rerun_executes_only_missing_trials_deterministically(output_directory, capsys):
    before, deleted_trial = read_trials(output_directory), next(output_directory.glob("trials/paper.*"))
    deleted_trial.rename(deleted_trial.with_suffix(".partial"))
    capsys.readouterr()
    assert run_study(output_directory.parent, SMALL_STUDY) == 0
    progress = capsys.readouterr().err
    assert "12 trials, of which 1 are still to run" in progress
    assert "[1/1, 0:00:00 left]" in progress
    pd.testing.assert_frame_equal(read_trials(output_directory).drop(columns="seconds"), before.drop(columns="seconds"))


def test_check_option_runs_no_trials(tmp_path):
    assert run_study(tmp_path, SMALL_STUDY, "--check") == 0
    assert main(["report", str(tmp_path / "out")]) == 2


def test_failed_trial_is_recorded_and_retried_without_stopping_study(tmp_path, capsys):
    text = "rows = 50\ntest_rows = 50\nsteps = 10\nrate = [1e30, 0.01, 0.02]"
    assert run_study(tmp_path, text) == 1
    assert read_trials(tmp_path / "out")["failure"].notna().tolist() == [False, False, True]
    assert main(["report", str(tmp_path / "out")]) == 0
    assert "diverged" in (tmp_path / "out" / "report.md").read_text()
    assert run_study(tmp_path, text) == 1
    assert "of which 1 are still to run" in capsys.readouterr().err


def test_report_handles_all_trials_failed(tmp_path):
    assert run_study(tmp_path, "rows = 50\ntest_rows = 50\nsteps = 10\nrate = 1e30") == 1
    assert main(["report", str(tmp_path / "out")]) == 0


def test_every_method_runs_on_csv_and_modified_csv_is_rejected(tmp_path, capsys):
    orders = synth.orders(300)[["order_id", "city", "region", "weight_kg", "returned", "return_reason"]]
    orders.to_csv(tmp_path / "orders.csv", index=False)
    text = """
    csv = "orders.csv"
    method = ["paper", "default", "lightgbm", "tablemodel"]
    steps = 100
    [[grid]]
    [[grid]]
    method = "paper"
    experts = "mixtures+rules"
    """
    assert run_study(tmp_path, text) == 0
    assert main(["report", str(tmp_path / "out")]) == 0
    trials = pd.read_csv(tmp_path / "out" / "trials.csv")
    assert trials[["rows", "test_rows"]].to_numpy().tolist() == [[240, 60]] * 5
    assert (trials["empty_accuracy"] > 0.98).all()
    assert (trials["level_accuracy"] > 0.6).all()
    assert "best possible" not in (tmp_path / "out" / "report.md").read_text()
    orders[::-1].to_csv(tmp_path / "orders.csv", index=False)
    assert run_study(tmp_path, text) == 2
    assert "Choose another directory" in capsys.readouterr().err


def test_custom_relation_gets_oracle_score(tmp_path, monkeypatch):
    (tmp_path / "custom_relations.py").write_text("def compute_product(inputs):\n    return inputs.prod(axis=1)\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        run_study(
            tmp_path, 'relation = "custom_relations:compute_product"\ncolumns = 4\nmethod = "lightgbm"\ntest_rows = 100'
        )
        == 0
    )
    [path] = tmp_path.glob("out/trials/*.json")
    assert 1 < json.loads(path.read_text())["times_best"] < 3


def test_own_imputers_are_compared_and_timed(tmp_path):
    methods = '["sklearn.impute:SimpleImputer", "sklearn.impute:KNNImputer"]'
    settings = 'mechanism = "MAR"\nmissing_rate = [0.1, 0.4]\nsharp = false\nrows = 100\ntest_rows = 50\nseed = [0, 1]'
    assert run_study(tmp_path, f"method = {methods}\n{settings}") == 0
    assert main(["report", str(tmp_path / "out")]) == 0
    contrasts = pd.read_csv(tmp_path / "out" / "contrasts.csv")
    pairs = contrasts.query("axis == 'method' and measure == 'times_best'")
    assert pairs["first"].tolist() == ["sklearn.impute:KNNImputer"] * 2
    assert (pairs["difference"] > 0).all()
    assert {"missing_rate", "sharp", "embedding"} & set(contrasts) == {"missing_rate"}
    report = (tmp_path / "out" / "report.md").read_text()
    assert "| Seconds |" in report
    assert "## Methods compared" in report
    assert "by training rows" not in report
    assert run_study(tmp_path, 'method = "sklearn.impute:Absent"') == 2


def test_missforest_predicts_masked_column_from_training_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.bench.baselines.FOREST_TREES", 5)
    assert run_study(tmp_path, 'method = "experiments.study.models:MissForest"\nrows = 200\ntest_rows = 40') == 0
    [path] = tmp_path.glob("out/trials/*.json")
    assert json.loads(path.read_text())["nrmse"] < 0.4


def test_contrast_is_significant_only_beyond_seed_variance():
    errors = {"mlp": [0.20, 0.30, 0.40], "resnet": [0.21, 0.28, 0.41], "transformer": [0.10, 0.21, 0.30]}
    rows = [
        dict.fromkeys(SETTING_KEYS) | {"method": "paper", "body": body, "seed": seed, "nrmse": error}
        for body in errors
        for seed, error in enumerate(errors[body])
    ]
    actual = compute_contrasts(pd.DataFrame(rows)).set_index(["first", "second"])["better"]
    assert actual.to_dict() == {
        ("mlp", "resnet"): "neither",
        ("mlp", "transformer"): "second",
        ("resnet", "transformer"): "second",
    }
