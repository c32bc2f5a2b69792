from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import itp


@pytest.fixture
def patients(run_cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.integers(18, 68, 400), "bmi": rng.normal(28, 4, 400).round(1)})
    table["obese"], table["pressure"] = (table["bmi"] >= 30) * 1, (90 + table["age"] + rng.normal(0, 4, 400)).round()
    table = table.mask((rng.random(table.shape) < 0.2) & (table.columns != "pressure"))
    table.to_csv("data.csv", index=False)
    return table


def test_draws_match_impute_multiple(run_cli, patients):
    options = ["--bounds", "age=20..", "--derived", "obese=bmi>=30", "--exclude", "bmi=pressure", "--delta", "age=1"]
    outputs = ["-o", "out.csv", "--long", "long.csv", "--report", "report.html", "--changes", "changes.csv"]
    result = run_cli("fill", "data.csv", "--draws", 2, *options, *outputs)
    expected = itp.impute_multiple(
        itp.read_table("data.csv"),
        2,
        bounds={"age": (20, None)},
        derived={"obese": "bmi>=30"},
        exclude={"bmi": ["pressure"]},
        delta={"age": 1},
    )
    pd.testing.assert_frame_equal(pd.read_csv("out.2.csv"), expected[1], check_dtype=False)
    pd.testing.assert_frame_equal(pd.read_csv("long.csv"), expected.to_long(), check_dtype=False)
    assert f"mean {patients['bmi'].mean():.4g}" in result.output_text
    assert "Patterns of missingness" in Path("report.html").read_text()
    assert pd.read_csv("changes.csv").eval("low <= new <= high").all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--delta age=1", "applies only to random draws"),
        ("--long long.csv", "--long needs --draws"),
        ("--draws 2 --bounds age=18", "takes COLUMN=LOW..HIGH"),
    ],
)
def test_invalid_draw_options_are_rejected(run_cli, patients, options, message):
    result = run_cli("fill", "data.csv", *options.split())
    assert result.status == 2
    assert message in result.output_text


def test_long_layout_writes_a_missing_level_as_r_reads_it(run_cli, patients):
    patients.assign(obese=patients["obese"].map({0: "no", 1: "yes"})).to_csv("data.csv", index=False)
    run_cli("fill", "data.csv", "--draws", 1, "-o", "out.csv", "--long", "long.csv")
    long = pd.read_csv("long.csv", keep_default_na=False)
    assert (long["obese"] == "NA").tolist() == patients["obese"].isna().tolist() + [False] * 400
