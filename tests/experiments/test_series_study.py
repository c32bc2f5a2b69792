import numpy as np
import pandas as pd
import pytest

import synth
from experiments.__main__ import main
from experiments.study.series import interpolate_gaps

STUDY = """
kind = "series"
length = 80
width = 2
effort = "quick"
[[grid]]
method = ["itp", "interpolation"]
"""


def test_study_compares_methods_on_the_same_gaps(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    assert main(["run", str(tmp_path / "study.toml"), "--out", str(tmp_path), "--jobs", "1"]) == 0
    assert main(["report", str(tmp_path)]) == 0
    trials = pd.read_csv(tmp_path / "trials.csv", index_col="method")
    assert trials["best_rmse"].nunique() == 1
    assert trials.loc["interpolation", "times_best"] > 1
    assert trials.loc["itp", "coverage"] > 0.6
    assert "| table | interpolation | itp |" in (tmp_path / "report.md").read_text(encoding="utf-8")


def test_interpolation_follows_dates_within_each_entity():
    recipe = synth.SeriesRecipe(length=5, entities=2, width=1)
    table = recipe.generate_table("shuffled")
    truth = table["date"].dt.day + np.where(table["entity"] == "E0001", 0.0, 100.0)
    table["y1"] = truth.mask(table["date"].dt.day.isin([2, 3]))
    assert interpolate_gaps(recipe, table)["y1"].tolist() == pytest.approx(truth.tolist())


@pytest.mark.parametrize("setting", ["rate = 1", "correlation = 1", "length = 1", "gaps = 'blocks'"])
def test_invalid_setting_is_rejected_before_any_trial(tmp_path, capsys, setting):
    (tmp_path / "study.toml").write_text(f"kind = 'series'\n{setting}")
    assert main(["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]) == 2
    assert setting.split()[0] in capsys.readouterr().err
