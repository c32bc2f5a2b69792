import numpy as np
import pandas as pd
import pytest

import itp
from itp import api
from itp.config import ModelConfig

pytestmark = pytest.mark.usefixtures("short_training")

ROW_COUNT = 500


def find_formula_texts(**columns):
    model = api.fit_fill_model(pd.DataFrame(columns), ModelConfig(effort="quick"))
    return [rule.text for rule in model.rules if "=" in rule.text]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("minute_step", [1, 5, 15])
def test_an_exact_formula_is_preferred_to_rounded_integers(seed, minute_step):
    rng = np.random.default_rng(seed)
    hour, minute = rng.integers(5, 24, 800), rng.integers(0, 60 // minute_step, 800) * minute_step
    time = 100 * hour + minute
    assert find_formula_texts(hour=hour, minute=minute, time=time) == ["time = 100 x hour + minute"]
    assert find_formula_texts(hour=hour, minute=minute - 20, time=time - 20) == ["time = 100 x hour + minute"]
    assert find_formula_texts(hour=hour, time=time) in ([], ["hour = floor(0.01 x time)"])
    assert find_formula_texts(hour=hour, time=time + 1000) == []


def test_integers_that_were_rounded_still_give_a_formula():
    celsius = np.random.default_rng(0).uniform(0, 90, ROW_COUNT)
    assert find_formula_texts(c=celsius.round(), f=(1.8 * celsius + 32).round()) == ["f = 1.8 x c + 32"]


@pytest.fixture(scope="module")
def incomplete():
    rng = np.random.default_rng(0)
    height, units = rng.normal(171, 9, ROW_COUNT).round(), rng.integers(1, 9, ROW_COUNT)
    weight, price = (rng.normal(24, 4, ROW_COUNT) * height**2 / 1e4).round(1), rng.uniform(2, 40, ROW_COUNT).round(2)
    zone, month = rng.integers(0, 8, ROW_COUNT), rng.integers(1, 13, ROW_COUNT)
    frame = pd.DataFrame({"height": height, "weight": weight, "bmi": (weight / height**2 * 1e4).round(1)})
    frame = frame.assign(units=units, price=price, total=(units * price).round(2))
    frame = frame.assign(zone=[f"z{each}" for each in zone], fee=zone // 2 * 2.5)
    frame = frame.assign(month=month, season=np.array(["winter", "spring", "summer", "autumn"])[month % 12 // 3])
    return frame.mask(rng.random(frame.shape) < 0.2).astype({"units": "Int64"})


@pytest.mark.parametrize("method", ["likely", "mean", "imputer"])
def test_filled_rows_satisfy_formulas_and_lookups(incomplete, method):
    if method == "imputer":
        filled = itp.Imputer(effort="quick").fit_transform(incomplete)
    else:
        filled = itp.fill(incomplete, estimate=method, blanks="fill", effort="quick")
    assert filled.notna().all(axis=None)
    assert filled.mask(incomplete.isna()).equals(incomplete)
    assert (filled.bmi - filled.weight / filled.height**2 * 1e4).abs().max() <= 0.05 + 1e-9
    assert (filled.total - filled.units * filled.price).abs().max() < 1e-9
    assert filled.fee.equals(filled.zone.str[1].astype(int) // 2 * 2.5)
    assert filled.groupby(filled.month.round() % 12 // 3).season.nunique().max() == 1


@pytest.mark.parametrize("estimate", ["likely", "mean"])
def test_a_filled_date_matches_its_weekday_and_month(estimate):
    rng = np.random.default_rng(0)
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 1500, ROW_COUNT), "D")
    frame = pd.DataFrame({"date": dates, "weekday": dates.day_name(), "month": dates.month_name()})
    filled = itp.fill(frame.mask(rng.random(frame.shape) < 0.15), estimate=estimate, blanks="fill", effort="quick")
    assert filled.date.dt.day_name().tolist() == filled.weekday.tolist()
    assert filled.date.dt.month_name().tolist() == filled.month.tolist()


@pytest.mark.parametrize("price_step", [1, 0.05])
def test_an_exact_formula_keeps_decimals_that_its_column_lacked_in_training(price_step):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"price": rng.integers(2, 300, 200) * price_step, "units": 2 * rng.integers(1, 6, 200)}).round(
        2
    )
    table["total"] = (table["price"] * table["units"]).round(1)
    model, row = itp.TableModel(effort="quick").fit(table), {"price": 4.99, "units": 2, "total": 9.98}
    for name in ("total", "price"):
        known, expected = {key: value for key, value in row.items() if key != name}, row[name]
        rows = pd.DataFrame([known | {name: np.nan}])
        assert model.suggest(known)[name][0].value == model.explain(known, name).prediction == expected
        assert model.predict(rows, [name]).loc[0, ["value", "low", "high"]].tolist() == [expected] * 3
        assert model.fill(rows)[name][0] == model.fill(rows, estimate="mean")[name][0] == expected
    assert model.verify([row]).repaired() == [row]
    if price_step < 1:  # among whole prices, 4.99 is itself suspect
        assert model.verify([row | {"total": 9980.0}]).findings["suggestion"].tolist() == [9.98]
    assert model.fill(pd.DataFrame([{"price": 4.0, "units": np.nan, "total": 9.0}]))["units"][0] == 2


def test_a_running_balance_keeps_the_decimals_of_an_unusual_amount():
    amount = np.random.default_rng(0).integers(-300, 400, 200) / 10
    amount[-1] = 4.99
    ledger = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=200), "amount": amount})
    ledger["balance"] = expected = amount.cumsum().round(2)
    ledger.loc[199, "balance"] = np.nan
    assert itp.fill(ledger, effort="quick")["balance"][199] == expected[199]
