"""Columns that are rounded to significant digits rather than to a number of decimals."""

import numpy as np
import pandas as pd
import pytest

import itp
from itp.columns.continuous import NumberColumn, infer_notation


def fit_column(values):
    return NumberColumn("x", "number").fit_values(np.asarray(values, float), np.float64)


@pytest.mark.parametrize("digit_count", [1, 2, 3, 6])
def test_snap_rounds_like_the_column(digit_count):
    rng = np.random.default_rng(digit_count)
    seen, new = rng.lognormal(-5, 6, (2, 300)) * rng.choice([-1, 1], (2, 300))
    column = fit_column([float(f"{value:.{digit_count}g}") for value in seen])
    assert column.significant_digits == digit_count
    assert column.round_to_step(new).tolist() == [float(f"{value:.{digit_count}g}") for value in new]
    np.testing.assert_array_equal(column.round_to_step(np.array([0, np.nan])), [0, np.nan])


@pytest.mark.parametrize("decimals", [0, 2, 15])
def test_fixed_decimals_are_not_significant_digits(decimals):
    assert fit_column(np.random.default_rng(0).lognormal(3, 2, 500).round(decimals)).significant_digits == 0


def test_rounded_counts_stay_whole():
    column = fit_column([float(f"{value:.2g}") for value in np.random.default_rng(0).lognormal(5, 3, 300).round()])
    assert column.round_to_step(np.array([3.4, 12345.0])).tolist() == [3, 12000]


@pytest.mark.parametrize("template", ["{:.3g}", "{:#.3g}", "{:.3G}", "{:.2e}"])
def test_the_notation_writes_new_values_like_the_old(template):
    seen, new = (
        [template.format(value).removesuffix(".") for value in values]
        for values in 10 ** np.random.default_rng(0).uniform(-9, 6, (2, 300))
    )
    notation, values = infer_notation(np.array(seen, object), name="x"), np.array(list(map(float, new)))
    assert [notation.format(value) for value in values] == notation.format_all(values) == new


def test_fills_draws_and_suggestions_have_the_digits_of_the_column():
    rng = np.random.default_rng(0)
    dose, volume = rng.lognormal(0, 3, 200).round(4) + 0.001, rng.integers(3, 90, 200)
    frame = pd.DataFrame({"dose": dose, "volume": volume})
    frame["ratio"] = [float(f"{value:.3g}") for value in dose / volume]
    model, rows = itp.TableModel(effort="quick").fit(frame), frame[:20].assign(ratio=np.nan)
    rows.loc[:9, "dose"] = np.nan
    values = [*model.fill(rows, ["ratio"])["ratio"], *model.sample(rows, mask=["ratio"], n=1)[0]["ratio"]]
    values += [model.suggest(row)["ratio"][0].value for row in ({"volume": 7}, {"dose": 1.2345, "volume": 7})]
    assert values == [float(f"{value:.3g}") for value in values]
