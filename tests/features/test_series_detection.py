import numpy as np
import pandas as pd
import pytest

from itp.features.kriging import SeriesKeys, build_series_index
from itp.features.series_detection import detect_period, detect_series_keys


def detect_keys(columns, rows=slice(None), categories=(), dates=(), **options):
    values = np.column_stack(columns).astype(float)[rows]
    indices = np.arange(values.shape[1])
    level_counts = np.where(np.isin(indices, categories), np.nanmax(values, 0) + 1, 0).astype(int)
    return detect_series_keys(values, level_counts, np.isin(indices, dates), **options)


def draw_walks(rng, entity_count, length):
    walks = rng.normal(size=(entity_count, length, 2)).cumsum(1) + 5 * rng.normal(size=(entity_count, 1, 2))
    return walks.reshape(-1, 2)


@pytest.mark.parametrize("layout", ["by_entity", "by_time", "shuffled"])
def test_panel_keys_are_found_in_any_row_order(layout):
    rng = np.random.default_rng(0)
    entities, years = np.repeat(np.arange(30), 15), np.tile(np.arange(1990, 2005), 30)
    rows = {"by_entity": np.arange(450), "by_time": years.argsort(kind="stable"), "shuffled": rng.permutation(450)}
    keys = detect_keys([draw_walks(rng, 30, 15), 7 * entities + 100, years], rows[layout])
    assert keys == SeriesKeys((3,), ("value",), 2)


def test_row_order_alone_is_found():
    assert detect_keys([draw_walks(np.random.default_rng(0), 1, 200)]) == SeriesKeys()


def test_irregular_dates_are_found_in_shuffled_rows():
    rng = np.random.default_rng(0)
    dates = 1.6e9 + rng.exponential(1e5, 300).cumsum()
    keys = detect_keys([dates, draw_walks(rng, 1, 300)], rng.permutation(300), dates=[0])
    assert keys == SeriesKeys((0,), ("value",))


def test_calendar_parts_are_combined():
    rng = np.random.default_rng(0)
    hours = pd.date_range("2019-12-15", periods=900, freq="h")
    keys = detect_keys([hours.year, hours.month, hours.day, hours.hour, draw_walks(rng, 1, 900)], rng.permutation(900))
    assert keys == SeriesKeys((0, 1, 2, 3), ("year", "month", "day", "hour"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sort_column", [None, 0, 1])
def test_independent_rows_have_no_order(seed, sort_column):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=600)
    amounts = labels + rng.normal(size=600)
    columns = [labels, amounts, amounts + rng.normal(size=600), (5 * amounts + rng.normal(size=600)).round()]
    rows = slice(None) if sort_column is None else columns[sort_column].argsort(kind="stable")
    assert detect_keys(columns, rows, categories=[0]) is None


def test_explicit_keys_are_kept_without_evidence():
    rng = np.random.default_rng(0)
    columns = [rng.normal(size=(100, 2)), rng.integers(5, size=100)]
    assert detect_keys(columns, order=SeriesKeys((0,), ("value",)), entity=2) == SeriesKeys((0,), ("value",), 2)
    assert detect_keys(columns, order=SeriesKeys((0,), ("value",))).time_columns == (0,)
    assert detect_keys(columns, entity=2).entity_column == 2


def test_period_is_found_only_in_a_seasonal_series():
    rng = np.random.default_rng(0)
    walks = draw_walks(rng, 1, 700)
    index = build_series_index(walks, SeriesKeys())
    assert detect_period(walks, index) is None
    assert detect_period(walks + 3 * rng.normal(size=(7, 2))[np.arange(700) % 7], index) == 7
