import numpy as np
import pandas as pd
import pytest

import synth
from synth import Recipe


def test_three_column_tables_match_formulas():
    linear, exponential = (Recipe(name, noise=0).table(50) for name in ("linear", "exponential"))
    assert np.allclose(linear.x3, 2 * linear.x1 + 3 * linear.x2 + 1)
    assert np.allclose(exponential.x3, np.exp(2 * linear.x1 + 3 * linear.x2))


@pytest.mark.parametrize("width", [2, 3, 12])
@pytest.mark.parametrize("relation", ["linear", "exponential", lambda x: np.sin(6 * x[:, 0])])
def test_noise_is_fraction_of_standard_deviation(relation, width):
    exact, noisy = (Recipe(relation, width, noise).table(5000, seed=3).iloc[:, -1] for noise in (0, 0.2))
    assert (noisy - exact).std() / exact.std() == pytest.approx(0.2, rel=0.1)


@pytest.mark.parametrize("sharp", [True, False])
@pytest.mark.parametrize(("mechanism", "covariate"), [("MAR", "x1"), ("MNAR", "x3")])
def test_empty_cells_depend_on_covariate(mechanism, covariate, sharp):
    complete = Recipe("exponential").table(5000)[covariate]
    empty = Recipe("exponential", mechanism=mechanism, sharp=sharp).table(5000).x3.isna()
    assert empty.mean() == pytest.approx(0.2, abs=0.02)
    assert complete[empty].median() > complete.quantile(0.7)
    assert (complete[empty].min() > complete[~empty].max()) == sharp


def test_oracle_score_matches_closed_form():
    # With 20% of outputs empty at random, an input is either exact or unknown.
    best = synth.best_possible(Recipe(noise=0, mechanism="MCAR"))
    assert best.nrmse == pytest.approx(2 * 0.2**0.5 / 3, rel=0.03)
    assert best.empty_accuracy == pytest.approx(1 - 0.2 / 3, abs=0.005)


@pytest.mark.parametrize("sharp", [True, False])
@pytest.mark.parametrize("mechanism", synth.MECHANISMS)
def test_oracle_residuals_are_unbiased_across_prediction_quantiles(mechanism, sharp):
    recipe = Recipe("exponential", noise=0.3, mechanism=mechanism, sharp=sharp)
    table = recipe.table(2000, seed=5)
    values, p_empty = synth.best_answers(recipe, table)
    for name in table:
        error = table[name] - values[name]
        groups = error.groupby(pd.qcut(values[name].rank(method="first").where(error.notna()), 5, labels=False))
        assert (groups.mean().abs() < 4 * groups.sem()).all()
    assert p_empty.x3.mean() == pytest.approx(table.x3.isna().mean(), abs=0.025)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relation": "cubic"}, "cubic"),
        ({"mechanism": "MRA"}, "MRA"),
        ({"width": 1}, "width"),
        ({"noise": -1}, "noise"),
        ({"share": 1.5}, "share"),
        ({"relation": lambda x: x}, "one finite number"),
    ],
)
def test_invalid_option_error_names_option(options, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**options).table(5)
