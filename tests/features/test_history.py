"""Candidates from the rows above, without the row-wise model. tests/tasks/test_suggest_history.py covers both."""

import dataclasses
from datetime import date

import numpy as np
import pandas as pd
import pytest

from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.features.history import HistoryCache, fit_history
from itp.features.history_generators import WINDOW_ROW_COUNT, CellEncoder


def make_ledger(row_count, seed=0):
    rng = np.random.default_rng(seed)
    accounts = rng.integers(0, 6, row_count)
    credits, debits = rng.integers(1, 90000, (2, row_count)) / 100
    return pd.DataFrame(
        {
            "invoice": [f"INV-{number:04d}" for number in range(row_count)],
            "account": [f"account {'abcdef'[index]}" for index in accounts],
            "city": np.array(["Oslo", "Lima", "Pune", "Cork", "Graz", "Nara"])[accounts],
            "visit": pd.Series(accounts).groupby(accounts).cumcount() * 3 + accounts * 1000,
            "credit": credits,
            "debit": debits,
            "balance": np.cumsum(credits - debits).round(2),
        }
    )


def encode_frame(encoder, frame):
    return encoder.encode_rows(InputFrame.from_data(frame), len(frame))


def fit_cache(frame):
    schema = Schema.infer_columns(InputFrame.from_data(frame))
    return HistoryCache(schema, fit_history(encode_frame(CellEncoder(schema), frame), schema.columns), len(frame))


def predict_cell(cache, history, typed, name):
    """Return the likeliest value of column `name`, as a cell, and its probability."""
    index, column_index = cache.get_index(history), history.columns.get_loc(name)
    prediction = index.predict_values(index.encoder.encode_row(typed), {column_index: 1})[column_index]
    [(value, probability)], column = prediction.items(), index.encoder.schema.columns[column_index]
    return column.decode_one(value) if column.kind in ("number", "date") else value, probability


def replay_cell(cache, frame, position, name):
    return predict_cell(cache, frame[:position], frame.iloc[position, : frame.columns.get_loc(name)].to_dict(), name)


@pytest.fixture(scope="module")
def ledger():
    frame = make_ledger(200)
    return frame, fit_cache(frame[:180])


@pytest.mark.parametrize("name", ["invoice", "city", "visit", "balance"])
def test_deterministic_columns_are_exact_and_confident(ledger, name):
    frame, cache = ledger
    for position in range(190, 200):
        value, probability = replay_cell(cache, frame, position, name)
        assert value == frame[name][position]
        assert probability > 0.9


def test_unpredictable_cells_have_low_probability(ledger):
    frame, cache = ledger
    assert predict_cell(cache, frame, {}, "balance")[1] < 0.05
    assert predict_cell(cache, frame, {}, "city")[1] < 0.5


def test_in_place_edit_of_the_history_is_seen(ledger):
    frame, cache = ledger
    history = frame.copy()
    assert predict_cell(cache, history, {}, "invoice")[0] == "INV-0200"
    history.loc[199, "invoice"] = "INV-0500"
    assert predict_cell(cache, history, {}, "invoice")[0] == "INV-0501"


def test_appended_rows_are_encoded_as_in_a_new_encoder():
    frame = make_ledger(WINDOW_ROW_COUNT + 3).astype({"credit": "float32", "city": "category", "visit": "Int64"})
    frame["day"] = pd.date_range("2020-01-01", periods=len(frame), tz="Europe/Oslo")
    frame.loc[WINDOW_ROW_COUNT] = None
    schema = Schema.infer_columns(InputFrame.from_data(frame[:100]))
    encoder = CellEncoder(schema)
    for stop in range(WINDOW_ROW_COUNT - 2, len(frame) + 1):
        expected = encode_frame(CellEncoder(schema), frame[:stop])
        assert np.array_equal(encode_frame(encoder, frame[:stop]), expected)


def test_fitted_state_holds_no_values(ledger):
    model = ledger[1].get_index(ledger[0]).model
    assert all(value.dtype.kind in "ifb" for value in dataclasses.asdict(model).values())
    assert model.generators.max() < 8


@pytest.mark.parametrize("frequency", ["D", "W", "MS", "ME", "h"])
@pytest.mark.parametrize("date_format", [None, "%Y-%m-%d %H:%M", "%d %b %Y %H:%M"])
def test_date_series_continues_after_few_rows(frequency, date_format):
    dates = pd.Series(pd.date_range("2023-06-01", periods=10, freq=frequency))
    frame = pd.DataFrame({"day": dates.dt.strftime(date_format) if date_format else dates})
    cache = fit_cache(frame[:6])
    assert [replay_cell(cache, frame, row, "day")[0] for row in range(6, 10)] == list(frame["day"][6:])


def test_monthly_series_returns_to_its_day_after_february():
    days = [date(2023, month, 30) for month in range(7, 13)]
    frame = pd.DataFrame({"day": [*days, date(2024, 1, 30), date(2024, 2, 29), date(2024, 3, 30)]})
    cache = fit_cache(frame[:6])
    assert [replay_cell(cache, frame, row, "day")[0] for row in (7, 8)] == list(frame["day"][7:])


def test_carry_and_restart():
    hours = np.arange(200)
    frame = pd.DataFrame({"day": hours // 8, "hour": hours % 8})
    cache = fit_cache(frame[:180])
    for name in frame:
        assert [replay_cell(cache, frame, row, name)[0] for row in range(180, 200)] == list(frame[name][180:])


def test_shuffled_table_is_not_ordered():
    frame = pd.DataFrame(np.random.default_rng(0).choice(list("abc"), (300, 2)), columns=["x", "y"])
    assert not fit_cache(frame).get_index(frame).model.is_ordered.any()


@pytest.mark.parametrize("row_count", [1, 2])
def test_tiny_tables_and_empty_history(row_count):
    frame = make_ledger(3)
    cache = fit_cache(frame[:row_count])
    assert cache.get_index(frame[:0]) is None
    assert predict_cell(cache, frame[:1], {}, "city")[0] == frame["city"][0]


@pytest.mark.parametrize("value", [None, True, 0.1, -3, 2**62 + 1, 1e20, "007", "A-1/x", "12345678901234", "a b"])
def test_encoding_round_trip(value):
    rows = InputFrame.from_data([{"note": "x"}])
    encoder = CellEncoder(Schema.infer_columns(rows, kinds={"note": "text"}))
    assert encoder.decode_cell(encoder.encode_value(0, value)) == value


def test_rotation_proposes_the_values_that_are_due():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"person": np.concatenate([rng.permutation(list("abcdefgh")) for _ in range(40)])})
    cache = fit_cache(frame[:240])
    hits = [replay_cell(cache, frame, row, "person")[0] == frame["person"][row] for row in range(240, 320)]
    assert np.mean(hits) > 0.22  # chance is 0.125


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(["a", None, "b", "b"], dtype="category"),
        pd.Series([1, None, 2, 2], dtype="Int64"),
        pd.Series([True, None, False, False], dtype="boolean"),
        pd.Series([[1], 1, "b", "b"]),
        pd.Series([1.0, np.inf, 2**40, 2**40]),
        pd.to_timedelta(pd.Series(["1h", None, "2h", "2h"])),
    ],
)
def test_copy_down_for_any_dtype(column):
    frame = pd.DataFrame({"x": column.iloc[[0, 1, 2, 3, 3, 3]]})
    assert predict_cell(fit_cache(frame), frame, {}, "x")[0] == column[3]
