"""Calibration of intervals, probabilities, draws and suggestions."""

import numpy as np
import pandas as pd
import pytest

import itp
from itp.api import fit_general_model
from itp.config import ModelConfig

QUICK = ModelConfig(effort="quick")


def make_people(row_count, seed):
    rng = np.random.default_rng(seed)
    age = rng.uniform(20, 70, row_count)
    return pd.DataFrame(
        {
            "age": age,
            "income": np.exp(age / 30 + rng.normal(0, age / 150)),
            "owns": rng.random(row_count) < 1 / (1 + np.exp(-(age - 45) / 8)),
            "city": rng.choice(["Lyon", "Lille", "Nice", "Paris"], row_count, p=[0.2, 0.1, 0.1, 0.6]),
            "pension": np.where(age > 60, rng.normal(900, 50, row_count), np.nan),
            "luck": rng.normal(size=row_count),
        }
    )


@pytest.fixture(scope="module")
def model():
    return fit_general_model(make_people(4000, 0), ModelConfig())


@pytest.fixture(scope="module")
def held_out():
    return make_people(3000, 1)


def test_intervals_have_90_percent_coverage(model, held_out):
    coverages = []
    for lost in (["income"], ["luck"], ["age", "owns", "pension", "city"]):
        predictions = model.predict(held_out, lost).query("column == @lost[0]").set_index("row")
        coverages.append(held_out[lost[0]].between(predictions["low"], predictions["high"]).mean())
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.03)
    # One column is calibrated on 400 held-out rows, which leaves a standard error of 0.015.
    assert coverages == pytest.approx([0.9] * 3, abs=0.045)


def test_interval_width_grows_with_noise(model, held_out):
    predictions = model.predict(held_out, ["income"])
    width = (predictions["high"] - predictions["low"]) / predictions["value"]
    assert width[held_out["age"] > 60].mean() > 1.8 * width[held_out["age"] < 30].mean()


def test_probabilities_are_calibrated(model, held_out):
    predictions = model.predict(held_out, ["owns"])
    accuracy = (
        (predictions["value"] == held_out["owns"]).groupby(pd.qcut(predictions["probability"], 4), observed=True).mean()
    )
    confidence = predictions["probability"].groupby(pd.qcut(predictions["probability"], 4), observed=True).mean()
    np.testing.assert_allclose(accuracy, confidence, atol=0.05)


def test_evaluate_identifies_predictable_columns(model):
    scores = model.evaluate()
    assert scores.index[scores["predictable"]].tolist() == ["age", "income", "owns"]
    assert abs(scores.loc["luck", "skill"]) < 0.03
    assert scores.loc["luck", "error"] == pytest.approx(1, abs=0.1)


def test_draws_preserve_variance_and_correlations(model, held_out):
    first, second = model.sample(held_out.drop(columns=["age", "income", "pension"]), n=2)
    assert not first.equals(second)
    assert first["age"].std() == pytest.approx(held_out["age"].std(), rel=0.1)
    assert first["age"].corr(first["income"]) == pytest.approx(held_out["age"].corr(held_out["income"]), abs=0.1)
    assert (first["pension"].notna() == (first["age"] > 60)).mean() > 0.97
    assert (first["income"] > 0).all()


def test_draws_include_parameter_uncertainty():
    rng = np.random.default_rng(0)
    small = pd.DataFrame(rng.normal(size=(40, 2)), columns=["x", "y"])
    rows = pd.DataFrame({"x": rng.normal(size=1000)})
    means = [draw["y"].mean() for draw in fit_general_model(small, QUICK).sample(rows, n=40)]
    assert 0.1 < np.std(means) < 0.25  # expected 0.16; 0.03 without parameter uncertainty


def test_suggest_ranks_values_of_unentered_columns(model):
    suggestions = model.suggest({"AGE ": "65", "luck": None})
    assert list(suggestions) == ["income", "owns", "city", "pension"]
    assert [suggestion.value for suggestion in suggestions["owns"]] == [True, False]
    assert suggestions["city"][0].value == "Paris"
    assert suggestions["pension"][0].low < 900 < suggestions["pension"][0].high
    assert model.suggest({"age": 30})["pension"][0].value is None


def test_prefix_filters_levels(model):
    cities = model.suggest({}, prefix={"city": "l"})["city"]
    assert [suggestion.value for suggestion in cities] == ["Lyon", "Lille"]
    assert sum(suggestion.probability for suggestion in cities) == pytest.approx(1)
    assert model.suggest({}, prefix={"city": "x"})["city"] == []


def test_suggest_accepts_unseen_level_and_rejects_invalid_input(model):
    assert "city" not in model.suggest({"city": "Oslo"})
    with pytest.raises(itp.InputError, match=r"'old'.*'age'"):
        model.suggest({"age": "old"})
    with pytest.raises(itp.InputError, match="incme"):
        model.suggest({"incme": 3})


@pytest.mark.parametrize("row_count", [60, 150, 300])
def test_noise_columns_are_not_predictable(row_count):
    rng = np.random.default_rng(row_count)
    noise = pd.DataFrame(rng.exponential(size=(row_count, 6))).assign(level=rng.choice(list("abc"), row_count))
    assert not fit_general_model(noise, QUICK).evaluate()["predictable"].any()
