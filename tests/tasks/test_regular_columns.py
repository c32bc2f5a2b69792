"""Calendar steps and cycles as exact rules across rows."""

import numpy as np
import pandas as pd
import pytest

import itp
from itp import api
from itp.config import ModelConfig
from itp.features.kriging import SeriesKeys, build_series_index
from itp.features.series_rules import apply_difference_rules, find_difference_rules

pytestmark = pytest.mark.usefixtures("short_training")

ROW_COUNT = 63
GAPS = [0, 7, 20, 21, 22, 40, ROW_COUNT - 2, ROW_COUNT - 1]
WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]


def make_dates(frequency, start="1990-01-01 09:30"):
    return pd.date_range(start, periods=ROW_COUNT, freq=frequency)


def find_row_order_rules(column, level_count=0):
    values = np.array(column, float)[:, None]
    return find_difference_rules(values, np.zeros(values.shape, bool), np.array([level_count]), SeriesKeys())


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    "column",
    [
        *(make_dates(frequency).as_unit("s").asi8 for frequency in ("MS", "ME", "QS", "QE", "YS", "YE", "B")),
        (make_dates("MS") + pd.Timedelta(days=14)).as_unit("s").asi8,
        np.resize(np.arange(1, 13), ROW_COUNT),
        np.resize([0, 30, 15, 45], ROW_COUNT),
    ],
)
def test_gaps_in_a_regular_column_are_exact(column, direction):
    expected = column[::direction, None].astype(float)
    values = expected.copy()
    values[GAPS] = np.nan
    rules, index = find_row_order_rules(values[:, 0]), build_series_index(values, SeriesKeys())
    np.testing.assert_array_equal(apply_difference_rules(rules, values, np.zeros(values.shape, bool), index), expected)


def test_long_numeric_cycle_must_ascend_or_descend():
    counter = np.arange(52)
    assert find_row_order_rules(np.tile(counter, 6))
    assert find_row_order_rules(np.tile(counter[::-1], 6))
    assert not find_row_order_rules(np.tile(np.random.default_rng(0).permutation(counter), 6))


def test_shuffled_or_pasted_columns_have_no_cycle():
    rng = np.random.default_rng(0)
    for period in rng.integers(2, 13, 200):
        assert not find_row_order_rules(rng.permutation(np.resize(np.arange(period), 40)), period)
    assert not find_row_order_rules(np.tile(rng.integers(30_000, 90_000, 20), 4))


@pytest.fixture(scope="module")
def tables():
    noise = np.random.default_rng(0).normal(50, 9, ROW_COUNT).round(1)
    shifts = {"day": make_dates("D", "2024-03-01")[: ROW_COUNT // 3].repeat(3), "shift": np.resize([*"ABC"], ROW_COUNT)}
    return {
        "calendar": pd.DataFrame(
            {"closing": make_dates("ME", "2019-01-31"), "duty": np.resize(WEEKDAYS, ROW_COUNT), "amount": noise}
        ),
        "shifts": pd.DataFrame(shifts | {"output": noise / 9 + np.resize([0, 40, 90], ROW_COUNT)}),
    }


@pytest.mark.parametrize(
    ("name", "columns", "text"),
    [
        ("calendar", ["closing", "duty"], "closing = previous closing + 1 month (month end)"),
        ("shifts", ["shift"], "shift cycles through B, C, A"),
    ],
)
def test_fill_applies_and_lists_the_rules(tables, name, columns, text):
    incomplete = tables[name].copy()
    incomplete.loc[GAPS, columns] = None
    model = api.fit_fill_model(incomplete, ModelConfig(effort="quick"))
    assert text in [rule.text for rule in model.rules]
    pd.testing.assert_frame_equal(model.fill(incomplete), tables[name])


def test_verify_repairs_a_wrong_date_and_a_wrong_level(tables):
    rows = tables["calendar"].copy()
    rows.loc[13, "closing"] -= pd.Timedelta(days=1)
    rows.loc[30, "duty"] = "Sun"
    report = itp.verify(rows, effort="quick")
    assert "duty cycles through Mon, Tue" in " ".join(report.findings.reason)
    pd.testing.assert_frame_equal(report.repaired(), tables["calendar"])
