from pathlib import Path

import pytest

import experiments
from experiments.__main__ import main
from experiments.study.loader import read_study

STUDIES = Path(experiments.__file__).parent / "studies"


def parse_trials(tmp_path, text):
    path = tmp_path / "study.toml"
    path.write_text(text)
    return read_study(path).trials


@pytest.mark.parametrize(("name", "count"), [("smoke", 36), ("middle", 648), ("networks", 24), ("full", 14760)])
def test_bundled_studies_expand_to_expected_trial_counts(name, count):
    assert len(read_study(STUDIES / f"{name}.toml").trials) == count


def test_grid_overrides_shared_keys_and_deduplicates_trials(tmp_path):
    trials = parse_trials(tmp_path, "rows = [50, 60]\n[[grid]]\nseed = [0, 1]\n[[grid]]\nrows = [60, 70]")
    assert sorted((trial.rows, trial.seed) for trial in trials) == [(50, 0), (50, 1), (60, 0), (60, 1), (70, 0)]
    assert len({trial.key for trial in trials}) == 5


def test_baseline_runs_once_regardless_of_network_settings(tmp_path):
    trials = parse_trials(tmp_path, 'method = ["paper", "lightgbm"]\nbody = ["mlp", "resnet"]\nmasks = [1, 2]')
    assert [trial.method for trial in trials] == ["paper"] * 4 + ["lightgbm"]


def test_equivalent_values_produce_one_trial(tmp_path):
    text = 'mechanism = ["mnar", "MNAR"]\nnoise = [1, 1.0]\nexperts = ["trees+mixtures", "mixtures + trees"]'
    assert len(parse_trials(tmp_path, text)) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("embeding = 8", "Unknown key 'embeding'. Did you mean 'embedding'?"),
        ("[[grids]]", "Did you mean 'grid'?"),
        ("[grid]\nrows = 50", "[[grid]]"),
        ("[[grid]]\nrows = 50\n[[grid]]\nbody = 'resnt'", "grid 2: Unknown body 'resnt'"),
        ("rows = [1000, -5]", "rows must be an integer from 20, not -5"),
        ("rows = []", "rows is an empty list"),
        ("seed = true", "seed must be an integer"),
        ("noise = nan", "noise must be a number from 0"),
        ("rate = 0", "rate must be a number above 0"),
        ("masks = 3", "at most 2 here, not 3"),
        ("mechanism = 3", "Unknown mechanism 3"),
        ("experts = 'tree'", "Unknown experts 'tree'"),
        ("relation = 'math:nothing'", "Cannot load the relation 'math:nothing'"),
        ("relation = 'math:sqrt'", "relation fails on 3 columns"),
        ("csv = 'absent.csv'", "absent.csv"),
        ("csv = 'tables/orders.csv'\nnoise = 0.1", "noise describes a synthetic table"),
        ("csv = 'tables/orders.csv'\nrows = 140", "has 150 rows: too few for rows = 140"),
        ("rows = = 3", "line 1"),
    ],
)
def test_invalid_config_is_rejected_before_any_trial(table_directory, tmp_path, capsys, text, message):
    (tmp_path / "study.toml").write_text(text)
    assert main(["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "study.toml" in line
    assert message in line
    assert not (tmp_path / "out").exists()
