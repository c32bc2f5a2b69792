import datetime as dt
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pytest

from itp import InputError
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema


def copy_first_row_to_last(data, fit_on=None):
    rows = InputFrame.from_data(data)
    aligned = Schema.infer_predictable(InputFrame.from_data(data if fit_on is None else fit_on)).align_rows(rows)
    write_mask = np.zeros_like(aligned.target_mask)
    write_mask[-1] = True
    return rows.to_source_type(aligned.write_cells(aligned.cells.values[[0] * len(rows)], write_mask))


def test_polars_dtypes_and_values_are_preserved():
    frame = pl.DataFrame(
        [
            pl.Series("large", [4, 2**62 + 1, None, None]),
            pl.Series("small", [4, 5, 6, None], pl.UInt8),
            pl.Series("float", [0.1, float("nan"), None, None], pl.Float32),
            pl.Series("flag", [True, False, None, None]),
            pl.Series("text", ["a", "b", "a", None]),
            pl.Series("level", ["a", "b", "a", None], pl.Categorical),
            pl.Series("size", ["M", "S", "M", None], pl.Enum(["S", "M", "L"])),
            pl.Series("day", [dt.date(2024, 1, 5), dt.date(2024, 1, 9), None, None]),
            pl.Series("at", [dt.datetime(2024, 1, 5, 3)] * 3 + [None]).dt.replace_time_zone("Asia/Tokyo"),
            pl.Series("took", [dt.timedelta(minutes=5)] * 3 + [None], pl.Duration("ms")),
            pl.Series("clock", [dt.time(9, 30)] * 3 + [None]),
            pl.Series("price", [Decimal("1.25")] * 3 + [None], pl.Decimal(6, 2)),
            pl.Series("nothing", [None] * 4),
        ]
    )
    polars.testing.assert_frame_equal(copy_first_row_to_last(frame), frame[[0, 1, 2, 0]], check_exact=True)


def test_absent_polars_column_is_restored():
    frame = pl.DataFrame([pl.Series("n", [4, 5], pl.Int16), pl.Series("c", ["a", "a"]), pl.Series("v", [1.5, 2.5])])
    schema, rows = Schema.infer_predictable(InputFrame.from_data(frame)), InputFrame.from_data(frame.select("v"))
    aligned = schema.align_rows(rows)
    restored = rows.to_source_type(
        aligned.write_cells(schema.align_rows(InputFrame.from_data(frame)).cells.values, aligned.target_mask)
    )
    polars.testing.assert_frame_equal(restored, frame)


def test_polars_null_column_accepts_predictions():
    frame = pl.DataFrame({"n": [4, 5], "c": ["a", "a"]})
    rows = InputFrame.from_data(pl.DataFrame({"n": [None], "c": [None]}))
    aligned = Schema.infer_predictable(InputFrame.from_data(frame)).align_rows(rows)
    assert rows.to_source_type(aligned.write_cells(np.array([[4.0, 0.0]]), aligned.cells.empty)).rows() == [(4, "a")]


@pytest.mark.parametrize(
    "array",
    [
        np.array([[1.5, 2], [3, 4], [np.nan, 5]], "float32"),
        np.array([[1, 2], [3, 4], [9, 5]], "uint8"),
        np.array([[1, "a"], [3, "b"], [None, "a"]], object),
        np.array([["1.50", "a"], ["3.25", "b"], ["", "a"]]),
    ],
)
def test_numpy_array_round_trips(array):
    np.testing.assert_array_equal(copy_first_row_to_last(array), array[[0, 1, 0]], strict=True)


def test_list_of_rows_round_trips():
    assert copy_first_row_to_last([[1, "a"], [2**62 + 1, "a"], [None, None]]) == [[1, "a"], [2**62 + 1, "a"], [1, "a"]]


def test_array_columns_are_matched_by_position():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    assert copy_first_row_to_last(frame.to_numpy(), frame).tolist() == [[1, 3], [1, 3]]
    with pytest.raises(InputError, match="3 columns"):
        copy_first_row_to_last(np.ones((2, 3)), frame)


def test_absent_record_key_is_masked_and_none_is_empty():
    records = [{"n": 1, "c": "a"}, {"n": None}]
    aligned = Schema.infer_predictable(InputFrame.from_data(records)).align_rows(InputFrame.from_data(records))
    assert aligned.cells.empty[1].tolist() == [True, False]
    assert aligned.target_mask[1].tolist() == [False, True]
    assert copy_first_row_to_last(records) == [records[0]] * 2


def test_file_table_provides_mask_locked_cells_and_total_rows():
    frame = pd.DataFrame({"city": ["Lyon", "Lyon", "Total"], "sum": [1.0, np.nan, 1.0]})
    table = SimpleNamespace(frame=frame, mask=frame.isna(), locked=frame == 1, totals=np.array([False, False, True]))
    schema = Schema.infer_predictable(InputFrame.from_data(table))
    aligned = schema.align_rows(InputFrame.from_data(table))
    assert schema.get_column("city").levels == ["Lyon"]
    assert np.argwhere(aligned.target_mask).tolist() == [[1, 1]]
    assert aligned.locked.tolist() == [[False, True], [False, False], [True, True]]
    assert aligned.cells.masked[2].all()
    assert not aligned.unparsed_mask.any()
    assert InputFrame.from_data(table).to_source_type(frame) is frame


@pytest.mark.parametrize(
    "data",
    [
        "orders.csv",
        None,
        {"a": 1},
        [1, 2],
        [[1, 2], [3]],
        np.zeros(3),
        pd.Series([1]),
        pl.LazyFrame({"a": [1]}),
        pd.DataFrame([[1, 2]], columns=["a", "a"]),
    ],
)
def test_non_tabular_input_is_rejected(data):
    with pytest.raises(InputError):
        InputFrame.from_data(data)
