import numpy as np
import pytest

from itp.features.kriging import SeriesKeys, build_series_index
from itp.features.series_rules import apply_difference_rules, find_difference_rules


def fill_by_rules(values, keys, empty=None):
    empty = np.zeros(values.shape, bool) if empty is None else empty
    rules = find_difference_rules(values, empty, np.zeros(values.shape[1], int), keys)
    return apply_difference_rules(rules, values, empty, build_series_index(values, keys))


@pytest.mark.parametrize("direction", [1, -1])
def test_ledger_cells_are_recovered_exactly(direction):
    rng = np.random.default_rng(0)
    amounts = rng.normal(0, 80, 100).round(2)
    debits, credits = np.where(amounts < 0, -amounts, np.nan), np.where(amounts >= 0, amounts, np.nan)
    expected = np.column_stack([np.arange(100) + 41, debits, credits, 500 + amounts.cumsum()])[::direction]
    empty = np.isnan(expected)
    values = expected.copy()
    values[[0, 7, 8, 99], 0] = values[[0, 20, 21, 22, 99], 3] = values[50, 1:3] = np.nan
    np.testing.assert_allclose(fill_by_rules(values, SeriesKeys(), empty), expected)


def test_entity_constants_and_ages_are_copied_and_other_columns_are_not():
    rng = np.random.default_rng(0)
    entities, years = np.tile(np.arange(20), 6), np.repeat([2000, 2001, 2004, 2005, 2009, 2010], 20)
    births = rng.integers(1950, 1990, 20)[entities]
    expected = np.column_stack([entities, years, births, years - births, rng.normal(size=120)])
    values = expected.copy()
    values[[0, 45, 119], 2:] = expected[[0, 45, 119], 4] = np.nan
    np.testing.assert_allclose(fill_by_rules(values, SeriesKeys((1,), ("value",), 0)), expected)


def test_regular_dates_are_recovered():
    expected = np.column_stack([1.6e9 + 86_400 * np.arange(40), np.random.default_rng(0).normal(size=40)])
    values = expected.copy()
    values[[0, 10, 11, 39], 0] = np.nan
    np.testing.assert_array_equal(fill_by_rules(values, SeriesKeys((0,), ("value",))), expected)


def test_counter_is_not_filled_across_a_jump():
    values = np.append(np.arange(200.0), np.arange(500.0, 700))[:, None]
    values[[5, 200]] = np.nan
    np.testing.assert_array_equal(fill_by_rules(values, SeriesKeys())[[5, 200], 0], [5, np.nan])
