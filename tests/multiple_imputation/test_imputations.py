import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal

import itp

DERIVED = {"obese": "bmi >= 30"}


@pytest.fixture(scope="module")
def patients():
    rng = np.random.default_rng(0)
    age, bmi = rng.integers(18, 68, 300), rng.normal(28, 4, 300).round(1)
    table = pd.DataFrame({"id": [f"P{code}" for code in rng.permutation(9000)[:300]], "age": age, "bmi": bmi})
    table["obese"], table["site"] = (bmi >= 30).astype(int), rng.choice(["north", "south", "<east>"], 300)
    table["seen"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=300), "D")
    table["pressure"] = (90 + 0.8 * age + rng.normal(0, 4, 300)).round()
    table["age"] = table["age"].mask(rng.random(300) < 0.6 * (table["pressure"] > 125))
    return table.assign(**{name: table[name].mask(rng.random(300) < 0.2) for name in ("bmi", "obese", "site", "seen")})


@pytest.fixture(scope="module")
def imputations(patients):
    return itp.impute_multiple(patients, 4, derived=DERIVED, bounds={"bmi": (None, 36)})


def test_tables_keep_observed_cells_and_differ_in_the_gaps(patients, imputations):
    assert len(imputations) == len(imputations[:]) == 4
    for table in imputations:
        assert table.notna().all(axis=None)
        assert_frame_equal(table.mask(patients.isna()), patients)
        assert table["age"].between(18, 67).all()
        assert (table["age"] % 1 == 0).all()
    assert not imputations[0].equals(imputations[1])


def test_derived_column_and_bounds_hold_in_every_draw(patients, imputations):
    for table in imputations:
        assert (table["obese"] == (table["bmi"] >= 30)).all()
        assert table.loc[patients["bmi"].isna(), "bmi"].max() <= 36


def test_delta_shifts_only_the_draws_of_its_column(patients, imputations):
    shifted = itp.impute_multiple(patients, 4, derived=DERIVED, bounds={"bmi": (None, 36)}, delta={"age": 2.5})
    difference = pd.concat(shifted)["age"] - pd.concat(imputations)["age"]
    assert difference[patients["age"].notna()].eq(0).all()
    assert difference[patients["age"].isna()].mean() == pytest.approx(2.5, abs=0.1)
    assert_frame_equal(shifted[1].drop(columns="age"), imputations[1].drop(columns="age"))
    assert "shifted by +2.5" in shifted.methods


def test_excluded_predictor_does_not_inform_the_draws(patients, imputations):
    excluded = itp.impute_multiple(patients[["age", "bmi", "pressure"]], 4, exclude={"age": "pressure"})
    drawn, drawn_without = (pd.concat(each).loc[patients["age"].isna()] for each in (imputations, excluded))
    assert drawn["age"].corr(drawn["pressure"]) > 0.7
    assert abs(drawn_without["age"].corr(drawn_without["pressure"])) < 0.2


def test_long_layout_starts_with_the_incomplete_table(patients, imputations):
    long = imputations.to_long()
    assert long[".imp"].tolist() == np.arange(5).repeat(300).tolist()
    assert long[".id"].tolist() == list(range(1, 301)) * 5
    assert_frame_equal(long.iloc[:300, 2:], patients)
    assert_frame_equal(long.iloc[-300:, 2:].reset_index(drop=True), imputations[-1])


def test_diagnostics_describe_the_gaps(patients, imputations, tmp_path):
    patterns = imputations.patterns
    assert patterns.loc[patterns["age"], "rows"].sum() == patients["age"].isna().sum()
    assert imputations.gap_predictors.query("column == 'age'")["predictor"].iloc[0] == "pressure"
    mean = imputations.comparison.set_index(["column", "statistic"]).loc[("age", "mean")]
    assert mean["observed"] == pytest.approx(patients["age"].mean())
    assert mean["imputed"] > mean["observed"] + 5
    assert f"itp {itp.__version__} (4 imputations" in imputations.methods
    imputations.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 5
    assert "<east>" not in page + imputations._repr_html_()


def test_draws_obey_formulas_lookups_and_inequalities():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"count": rng.integers(1, 9, 300), "price": rng.integers(100, 900, 300) / 10})
    table["total"], table["city"] = (table["count"] * table["price"]).round(1), rng.choice([*"abcdef"], 300)
    table["region"], table["start"] = (
        table["city"].isin([*"abc"]).map({True: "N", False: "S"}),
        rng.integers(0, 60, 300),
    )
    table["end"] = table["start"] + rng.geometric(0.1, 300) - 1
    draws = pd.concat(itp.impute_multiple(table.mask(rng.random(table.shape) < 0.15), 3))
    assert ((draws["count"] * draws["price"] - draws["total"]).abs() > 0.01).mean() < 0.01
    assert (draws["city"].isin([*"abc"]) == (draws["region"] == "N")).all()
    assert (draws["end"] >= draws["start"]).all()


@pytest.mark.parametrize("columns", [["day", "level"], ["level"]])
def test_a_series_gets_continuous_paths(columns):
    path = np.random.default_rng(2).normal(size=200).cumsum()
    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200), "level": path})
    table.loc[90:105, "level"] = np.nan
    draws = itp.impute_multiple(table[columns], 2, effort="quick", without=["network", "trees"])
    assert all(draw["level"].diff()[90:107].abs().mean() < 2 for draw in draws)
    assert "adjacent rows" in draws.methods


def test_a_sorted_table_is_no_series():
    rng = np.random.default_rng(3)
    size = np.sort(rng.normal(size=300)) + rng.normal(0, 0.2, 300)
    table = pd.DataFrame({"size": size, "weight": size + rng.normal(0, 0.2, 300), "cost": size**2}).round(2)
    table["weight"] = table["weight"].mask(rng.random(300) < 0.3)
    assert "Gibbs chain" in itp.impute_multiple(table, 1).methods


def test_rounding_keeps_draws_within_the_observed_range():
    rng = np.random.default_rng(4)
    ages = np.append([0.42, 0.42], rng.geometric(0.2, 298))
    table = pd.DataFrame({"age": ages, "height": ages + rng.normal(0, 0.5, 300)})
    table.loc[200:, "age"] = np.nan
    table.loc[290:, "height"] = -3
    assert pd.concat(itp.impute_multiple(table, 3, order=None))["age"].min() == 0.42


def test_result_has_the_type_of_the_input(patients):
    numbers = patients[["age", "pressure"]]
    assert isinstance(itp.impute_multiple(pl.from_pandas(numbers), 1)[0], pl.DataFrame)
    assert not np.isnan(itp.impute_multiple(numbers.to_numpy(), 1)[0]).any()
    assert_frame_equal(itp.impute_multiple(numbers.dropna(), 2)[1], numbers.dropna())


def test_mostly_blank_column_is_reported(patients):
    table = patients[["bmi", "pressure"]].assign(bmi=patients["bmi"].where(patients.index % 3 == 0))
    with pytest.warns(UserWarning, match="Blanks in \\['bmi'\\] were left empty"):
        itp.impute_multiple(table, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "at least 1"),
        ({"bounds": (0, 1)}, "dict by column name"),
        ({"bounds": {"age": (60, 20)}}, "must be \\(low, high\\)"),
        ({"bounds": {"site": (0, 1)}}, "'site' is category"),
        ({"delta": {"age": "2"}}, "must be a number"),
        ({"exclude": {"age": ["presure"]}}, "pressure"),
        ({"derived": {"obese": "weight > 3"}}, "formula of column 'obese' failed"),
        ({"derived": {"obese": lambda rows: rows["bmi"] > 20}}, "contradicts its value"),
    ],
)
def test_invalid_options_are_rejected(patients, options, message):
    with pytest.raises(itp.InputError, match=message):
        itp.impute_multiple(patients, **options)
