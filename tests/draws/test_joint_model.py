"""The draws preserve the relations that an analysis estimates, where the gaps depend on the outcome."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import itp
from itp.draws.regression import compute_log_mass, sample_censored_regression, sample_truncated_normal

ROW_COUNT = 1500


def add_gaps(table, names, rng):
    probability = expit(5 * table["y"].rank(pct=True) - 3.6)
    return table.assign(**{name: table[name].mask(rng.random(len(table)) < probability) for name in names})


def fit_slopes(table, terms):
    outcome, *inputs = (table.eval(term, engine="python").to_numpy(float) for term in terms)
    return np.linalg.lstsq(np.column_stack([*inputs, np.ones(len(table))]), outcome)[0][:-1]


@pytest.mark.parametrize(
    ("formula", "terms", "tolerance"),
    [
        ("x + x**2 + z + noise", ["y", "x", "x**2", "z"], 0.08),
        ("x + z + x * z + noise", ["y", "x", "z", "x * z"], 0.08),
        ("exp(x + 0.1 * z + 0.05 * noise)", ["log(y)", "x", "z"], 0.05),
        ("x + 2 * (group == 1) * x + noise", ["y", "x", "x * (group == 1)"], 0.08),
    ],
)
def test_draws_keep_the_slopes_of_the_full_data(formula, terms, tolerance):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["x", "z", "noise"])
    table["group"] = rng.integers(3, size=ROW_COUNT)
    table.insert(0, "y", table.eval(formula, engine="python"))
    gaps = add_gaps(table.drop(columns="noise"), ["x", "z", "group"], rng)
    draws = itp.impute_multiple(gaps, 4, kinds={"group": "category"})
    slopes = np.mean([fit_slopes(draw, terms) for draw in draws], 0)
    np.testing.assert_allclose(slopes, fit_slopes(table, terms), rtol=tolerance)


def test_draws_exceed_the_observed_range_only_in_sparse_tails():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=400), "age": rng.uniform(18, 67, 400), "score": rng.beta(9, 3, 400)})
    table["y"] = table["x"] + table["x"] ** 2 + table["age"] / 20 + 5 * table["score"] + rng.normal(0, 0.5, 400)
    table = table.round(3)
    gaps = add_gaps(table, ["x", "age", "score"], rng)
    gaps.loc[table["y"].nlargest(6).index, "x"] = np.nan
    draws = pd.concat(itp.impute_multiple(gaps, 5))
    assert gaps["x"].max() < draws["x"].max() == pytest.approx(table["x"].max(), abs=0.7)
    assert draws["x"].equals(draws["x"].round(3))
    assert draws["age"].between(gaps["age"].min(), gaps["age"].max()).all()
    assert draws["score"].between(0, 1, inclusive="neither").all()


def test_closely_related_cells_that_are_missing_together_follow_the_outcome():
    rng = np.random.default_rng(1)
    x, noise, error = rng.normal(size=(3, ROW_COUNT))
    table = pd.DataFrame({"x": x, "twin": x + 0.02 * error, "y": x + noise})
    gaps = add_gaps(table, ["x"], rng).assign(twin=lambda rows: rows["twin"].mask(rows["x"].isna()))
    draws = pd.concat(itp.impute_multiple(gaps, 4))
    assert (draws["twin"] - draws["x"]).std() == pytest.approx(0.02, rel=0.25)
    assert draws["x"].corr(draws["y"]) == pytest.approx(table["x"].corr(table["y"]), abs=0.03)


def test_a_point_mass_keeps_its_share_and_its_exact_value():
    rng = np.random.default_rng(6)
    y = rng.normal(size=600)
    table = pd.DataFrame({"y": y, "spend": np.exp(rng.normal(y / 2)) * (y + rng.normal(size=600) > 0)})
    draws = pd.concat(itp.impute_multiple(add_gaps(table, ["spend"], rng), 4))
    assert (draws["spend"] == 0).mean() == pytest.approx((table["spend"] == 0).mean(), abs=0.03)
    assert draws["spend"].isin([0]).equals(draws["spend"] < 1e-9)


def test_between_variance_includes_parameter_uncertainty():
    """With 40 of 400 values observed, the pooled variance of the mean must be that of 40 values."""
    rng = np.random.default_rng(2)
    table = pd.DataFrame(rng.normal(size=(400, 2)), columns=["x", "other"])
    table.loc[40:, "x"] = np.nan
    draws = itp.impute_multiple(table, 60, blanks="fill", order=None)
    pooled = itp.pool([draw["x"].mean() for draw in draws], [draw["x"].sem() ** 2 for draw in draws])
    assert pooled["std_error"].item() == pytest.approx(table["x"].sem(), rel=0.3)


def test_drawn_gate_opens_and_closes_its_follow_up():
    rng = np.random.default_rng(3)
    is_smoker, amounts = rng.random(ROW_COUNT) < 0.4, rng.integers(1, 30, ROW_COUNT)
    table = pd.DataFrame({"smoker": np.where(is_smoker, "yes", "no"), "amount": np.where(is_smoker, amounts, np.nan)})
    table["y"] = is_smoker * (0.5 + 0.1 * amounts) + rng.normal(size=ROW_COUNT)
    gaps = add_gaps(table, ["smoker", "amount"], rng)
    draws = pd.concat(itp.impute_multiple(gaps, 4))
    assert draws["amount"].notna().equals(draws["smoker"] == "yes")
    assert (draws["smoker"] == "yes").mean() == pytest.approx(is_smoker.mean(), abs=0.025)
    assert draws["amount"].corr(draws["y"]) == pytest.approx(table["amount"].corr(table["y"]), abs=0.06)


def test_a_tail_of_gaps_is_not_a_skip_pattern():
    rng = np.random.default_rng(4)
    table = pd.DataFrame(rng.normal(size=(600, 3)), columns=["x", "y", "income"])
    table["x"] = table["x"].mask(rng.random(600) < expit(4 * table["y"] - 3))
    table["income"] = table["income"].mask(table["y"] < -1)
    [draw] = itp.impute_multiple(table, 1)
    assert draw["x"].notna().all()
    assert draw["income"].isna().equals(table["income"].isna())


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (30, 31), (-np.inf, -40), (0.5, np.inf)])
def test_truncated_normal_is_exact_in_the_tails(low, high):
    lows, highs, expected = np.full(4000, float(low)), np.full(4000, float(high)), stats.truncnorm(low, high)
    draws = sample_truncated_normal(lows, highs, np.random.default_rng(0))
    assert stats.kstest(draws, expected.cdf).pvalue > 0.01
    log_mass = stats.norm.logpdf(draws[0]) - expected.logpdf(draws[0])
    assert compute_log_mass(lows[:1], highs[:1]) == pytest.approx([log_mass])


def test_censored_regression_recovers_slope_and_scale():
    rng = np.random.default_rng(5)
    x = rng.normal(size=(1, 4000))
    latent = 0.8 * x + 0.3 * rng.normal(size=x.shape)
    lows, highs = np.where(latent < 0, -1e4, latent), np.maximum(latent, 0)
    draw = sample_censored_regression(np.stack([x**0, x], 1), lows, highs, x < np.inf, False, None, rng)
    assert (*draw.coefficients[0], *draw.error_std) == pytest.approx((0, 0.8, 0.3), abs=0.04)
