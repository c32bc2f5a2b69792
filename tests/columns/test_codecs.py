import dataclasses
import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.stored import TAG_BY_CLASS

DAYS = pd.date_range("2024-03-28", periods=6)
TIMESTAMPS = pd.date_range("2024-03-30 21:10", periods=6, freq="127min", tz="Europe/Paris")
COLUMNS = {
    "int64": pd.Series([5, 9, 5, -2, 7, 30]),
    "uint8": pd.Series([5, 9, 5, 2, 7, 255], dtype="uint8"),
    "Int64": pd.Series([5, 9, 5, 2, 7, None], dtype="Int64"),
    "float32": pd.Series([0.1, 0.7, 0.3, 2.5, 1.1, None], dtype="float32"),
    "Float32": pd.Series([0.1, 0.7, 0.3, 2.5, 1.1, None], dtype="Float32"),
    "float64": pd.Series([0.1, 1e-9, 1e12, 2.5, 1 / 3, None]),
    "bool": pd.Series([True, False] * 3),
    "boolean": pd.Series([True, False, True, True, False, None], dtype="boolean"),
    "category": pd.Series(pd.Categorical(list("abaabb"), list("cba"))),
    "ordered": pd.Series(pd.Categorical(list("SMLSML"), list("SML"), ordered=True)),
    "intervals": pd.Series(pd.cut([1, 5, 9, 1, 5, 9], [0, 3, 6, 9])),
    "str": pd.Series(["a", "b", "a", "b", "a", None]),
    "string": pd.Series(["a", "b", "a", "b", "a", None], dtype="string"),
    "object": pd.Series(["a", 1, "a", 1, 2.5, None], dtype=object),
    "tuples": pd.Series([(1, 2), (3, 4)] * 3),
    "object numbers": pd.Series([5, 9, 5, 2, 7, pd.NA], dtype=object),
    "decimals": pd.Series([Decimal("1.25"), Decimal("0.1")] * 3),
    "text numbers": pd.Series(["$1,200.50", "$3.00", "$14.10", "$0.99", "$7.00", None]),
    "datetime": pd.Series(DAYS),
    "nanoseconds": pd.Series(TIMESTAMPS.tz_localize(None).as_unit("ns") + pd.Timedelta("123ms")),
    "zoned": pd.Series(TIMESTAMPS),
    "zoned days": pd.Series(DAYS.tz_localize("Europe/Paris")),
    "date objects": pd.Series(DAYS.date),
    "datetime objects": pd.Series(list(TIMESTAMPS.to_pydatetime()), dtype=object),
    "time objects": pd.Series(TIMESTAMPS.time),
    "text dates": pd.Series(DAYS.strftime("%d/%m/%Y")),
    "periods": pd.Series(pd.PeriodIndex(["2024Q1", "2024Q2"] * 3, freq="Q")),
    "timedelta": pd.Series(pd.to_timedelta([1, 5, 90, 2, 7, None], unit="min")),
    "sparse": pd.Series([0, 0, 1.5, 0, 2, 0], dtype=pd.SparseDtype(float, 0)),
    "arrow int": pd.Series([5, 9, 5, 2, 7, None], dtype="int16[pyarrow]"),
    "arrow bool": pd.Series([True, False] * 3, dtype="bool[pyarrow]"),
    "arrow text": pd.Series(list("ababab"), dtype=pd.ArrowDtype(pa.string())),
    "arrow date": pd.Series(DAYS.date, dtype="date32[pyarrow]"),
    "arrow zoned": pd.Series(TIMESTAMPS).astype(pd.ArrowDtype(pa.timestamp("us", "Europe/Paris"))),
    "arrow duration": pd.Series([dt.timedelta(hours=n) for n in range(6)], dtype="duration[us][pyarrow]"),
    "arrow decimal": pd.Series([Decimal("1.25"), Decimal("0.10")] * 3, dtype=pd.ArrowDtype(pa.decimal128(5, 2))),
}
# A model file stores these values as text, and stores only dtype names that pandas can parse.
UNRESTORABLE_DTYPES = {"intervals", "tuples", "sparse", "arrow decimal", "arrow text"}
parametrize_dtypes = pytest.mark.parametrize("name", COLUMNS)


def infer_and_align(series, **options):
    frame = pd.DataFrame({"x": series, "other": 1.5})
    frame.index = [1000, 7, 7, 3, 9, 2, 11, 12][: len(frame)]
    schema = Schema.infer_predictable(InputFrame.from_data(frame), **options)
    return frame, schema, schema.align_rows(InputFrame.from_data(frame))


def write_first_cell(aligned, value):
    write_mask = np.zeros_like(aligned.target_mask)
    write_mask[0, 0] = True
    return aligned.write_cells(np.full(write_mask.shape, value), write_mask)["x"]


@parametrize_dtypes
def test_write_changes_only_selected_cells_and_keeps_dtype(name):
    frame, _, aligned = infer_and_align(COLUMNS[name])
    before, rng = frame.copy(), np.random.default_rng(1)
    for _ in range(3):
        source_rows, write_mask = rng.integers(5, size=6), rng.random((6, 1)) < [0.5, 0]
        expected = frame.iloc[np.where(write_mask[:, 0], source_rows, range(6))].set_axis(frame.index)
        pd.testing.assert_frame_equal(
            aligned.write_cells(aligned.cells.values[source_rows], write_mask), expected, check_exact=True
        )
    pd.testing.assert_frame_equal(frame, before)


@parametrize_dtypes
def test_blank_can_be_written_to_any_dtype(name):
    frame, _, aligned = infer_and_align(COLUMNS[name])
    output = write_first_cell(aligned, np.nan)
    assert pd.isna(output.iloc[0])
    widened = {"int64": "Int64", "uint8": "UInt8", "bool": "boolean"}
    assert output.dtype == widened.get(name, frame["x"].dtype)


@parametrize_dtypes
def test_absent_column_is_restored_with_original_dtype(name):
    frame, schema, aligned = infer_and_align(COLUMNS[name])
    aligned_without_column = schema.align_rows(InputFrame.from_data(frame[["other"]]))
    restored = aligned_without_column.write_cells(aligned.cells.values, aligned_without_column.target_mask)
    assert list(restored) == ["x", "other"]
    if name not in UNRESTORABLE_DTYPES:
        assert restored["x"].dtype == frame["x"].dtype
        assert restored["x"].dropna().tolist() == frame["x"].dropna().tolist()


@parametrize_dtypes
def test_empty_frame_round_trips(name):
    frame, schema, _ = infer_and_align(COLUMNS[name])
    aligned = schema.align_rows(InputFrame.from_data(frame.iloc[:0]))
    pd.testing.assert_frame_equal(aligned.write_cells(aligned.cells.values, aligned.target_mask), frame.iloc[:0])


@parametrize_dtypes
def test_scalar_and_vectorized_codecs_agree(name):
    _, schema, aligned = infer_and_align(COLUMNS[name])
    column, values = schema.columns[0], aligned.cells.values[:5, 0]
    for cell, value, decoded in zip(COLUMNS[name], values, column.decode(values), strict=False):
        assert column.decode_one(value) == decoded
        for raw_value in (cell, decoded, column.format_value(value)):
            assert column.encode_one(raw_value) == pytest.approx(value, rel=1e-7 if column.kind == "number" else 1e-15)
    assert np.isnan(column.encode_one("no such thing"))
    assert column.decode_one(np.nan) is None


def is_storable(value):
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return type(value) in TAG_BY_CLASS and is_storable(fields)
    if isinstance(value, list | tuple):
        return all(map(is_storable, value))
    return type(value) in (type(None), bool, int, float, str)


@parametrize_dtypes
def test_schema_is_serializable(name):
    assert is_storable(infer_and_align(COLUMNS[name])[1])


def test_encode_one_parses_user_text():
    def get_column(name):
        return infer_and_align(COLUMNS[name])[1].columns[0]

    assert get_column("int64").encode_one(" 42") == 42
    assert type(get_column("Int64").decode_one(4.0)) is int
    assert get_column("bool").decode_one(get_column("bool").encode_one("TRUE")) is True
    assert get_column("text dates").decode_one(get_column("text dates").encode_one("2024-03-01")) == "01/03/2024"
    assert get_column("datetime").decode_one(get_column("datetime").encode_one("2024-03-01")) == pd.Timestamp(
        "2024-03-01"
    )
    cities = infer_and_align(pd.Series(["Lyon", "Lyon", "lyon", "Nice", "Nice"]))[1].columns[0]
    assert [cities.format_value(cities.encode_one(text)) for text in (" NICE", "lyon", "LYON")] == ["Nice", "lyon", ""]


@pytest.mark.parametrize("pair", [("text dates", "datetime"), ("date objects", "datetime"), ("arrow zoned", "zoned")])
def test_date_encoding_is_independent_of_dtype(pair):
    (frame, schema, aligned), (other, other_schema, other_aligned) = (infer_and_align(COLUMNS[name]) for name in pair)
    assert schema.columns[0].step == other_schema.columns[0].step
    for values in (
        other_aligned,
        schema.align_rows(InputFrame.from_data(other)),
        other_schema.align_rows(InputFrame.from_data(frame)),
    ):
        np.testing.assert_array_equal(values.cells.values, aligned.cells.values)


@pytest.mark.parametrize(
    ("name", "value", "cell"),
    [
        ("uint8", 300.0, 255),
        ("uint8", -4.0, 0),
        ("Int64", 2.6, 3),
        ("int64", 1e30, 2**63 - 1024),
        ("float64", 2.625, 2.625),
        ("float32", 1e300, np.finfo("float32").max),
        ("text numbers", 4321.0, "$4,321.00"),
        ("date objects", 86400 * 0.8, dt.date(1970, 1, 2)),
    ],
)
def test_values_are_rounded_and_clipped_to_dtype(name, value, cell):
    assert write_first_cell(infer_and_align(COLUMNS[name])[2], value).iloc[0] == cell


@pytest.mark.parametrize("dtype", ["int64", "uint64", "Int64", object])
def test_large_integers_stay_exact(dtype):
    large = [2**62 + n for n in (1, 3, 3, 5)]
    aligned = infer_and_align(pd.Series(large, dtype=dtype))[2]
    for value in (7.0, np.nan):
        assert write_first_cell(aligned, value).tolist()[1:] == large[1:]
    assert (
        write_first_cell(infer_and_align(pd.Series(large, dtype=dtype), kinds={"x": "category"})[2], 0.0).iloc[0]
        == large[1]
    )


def test_negative_zero_and_infinity_are_preserved():
    aligned = infer_and_align(pd.Series([1.0, -0.0, np.inf]))[2]
    assert aligned.unparsed_mask[:, 0].tolist() == [False, False, True]
    assert write_first_cell(aligned, 2.0).astype(str).tolist() == ["2.0", "-0.0", "inf"]


@pytest.mark.parametrize(
    ("training_values", "new_values", "dtype", "cell"),
    [
        (["a", "a", "b"], pd.Series(["b", None], dtype="category"), "category", "a"),
        (["a", "a", "b"], pd.Series([np.nan, np.nan]), pd.Series(["a"]).dtype, "a"),
        ([True, True, False], pd.Series([np.nan, np.nan]), "boolean", True),
        ([True, True, False], pd.Series(["False", "?"], dtype="string"), "string", "True"),
        (["007", "007", "010"], pd.Series([10, 10]), "int64", 7),
        ([1.5, 1.5, 2], pd.Series([2, 2]), object, 1.5),
        (["a", "a", "1"], pd.Series([1, 1]), object, "a"),
    ],
)
def test_dtype_widens_only_when_level_requires_it(training_values, new_values, dtype, cell):
    schema = infer_and_align(pd.Series(training_values), kinds={"x": "category"})[1]
    aligned = schema.align_rows(InputFrame.from_data(pd.DataFrame({"x": new_values, "other": 1.5})))
    output = write_first_cell(aligned, 0.0)
    assert not aligned.unparsed_mask.any()
    assert (output.dtype, output.iloc[0]) == (dtype, cell)


@pytest.mark.parametrize("name", ["datetime", "zoned", "text dates", "date objects", "timedelta"])
def test_all_nan_column_accepts_dates(name):
    frame, schema, full = infer_and_align(COLUMNS[name])
    output = write_first_cell(schema.align_rows(InputFrame.from_data(frame.assign(x=np.nan))), full.cells.values[0, 0])
    assert (output.dtype, output.iloc[0]) == (frame["x"].dtype, frame["x"].iloc[0])


def test_schema_import_avoids_heavy_libraries():
    code = "import sys, itp.columns.schema; sys.exit(bool({'torch', 'sklearn', 'scipy'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
