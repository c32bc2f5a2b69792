import datetime as dt
import io
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from itp import InputError, read_table

FRAME = pd.DataFrame(
    {
        "count": pd.array([1, None, 3], "UInt8"),
        "id": pd.array([2**53 + 1, None, 5], "Int64"),
        "size": pd.Categorical(["S", None, "L"], ["S", "M", "L"], ordered=True),
        "share": pd.array([0.1, None, 0.3], "float32"),
        "cost": [Decimal("1.50"), None, Decimal("2.25")],
        "day": [dt.date(2024, 1, 13), None, dt.date(2024, 3, 1)],
        "at": pd.to_datetime(["2024-01-13 09:00", None, "2024-01-14 10:00"]).tz_localize("Europe/Paris"),
        "ok": pd.array([True, None, False], "boolean"),
        "word": [" a ", "?", "None"],
    },
    index=[10, 30, 15],
)


def test_filled_cells_take_column_types(read_content, write_to_bytes):
    table = read_content(FRAME.to_parquet(), "in.parquet")
    assert table.frame.loc[0].tolist()[:5] == [1, str(2**53 + 1), "S", 0.1, 1.5]
    assert (table.mask.sum(axis=None), table.address(1, "word")) == (1, "row 2")
    assert write_to_bytes(table, table.frame, "out.parquet", unanswered=table.mask) == table.path.read_bytes()
    frame, expected = table.frame.copy(), FRAME.copy()
    timestamp = FRAME["at"].iloc[0]
    frame.loc[1] = [2.2, "7", "M", 0.5, 1.75, pd.Timestamp("2024-02-01"), timestamp, True, "b"]
    expected.loc[30] = [2, 7, "M", 0.5, Decimal("1.75"), dt.date(2024, 2, 1), timestamp, True, "b"]
    for item in (frame, expected):
        item.insert(1, "new", [1.5, 2.5, 3.5])
    pd.testing.assert_frame_equal(pd.read_parquet(io.BytesIO(write_to_bytes(table, frame, "out.parquet"))), expected)


def test_nested_columns_are_locked(read_content):
    assert read_content(pd.DataFrame({"a": [[1], None], "b": [1, 2]}).to_parquet(), "in.parquet").locked["a"].all()


def test_corrupt_file_and_out_of_range_value_are_rejected(read_content, write_to_bytes):
    with pytest.raises(InputError, match="damaged"):
        read_content(FRAME.to_parquet()[:-20], "in.parquet")
    table = read_content(FRAME.to_parquet(), "in.parquet")
    with pytest.raises(InputError, match="'count' holds uint8"):
        write_to_bytes(table, table.frame.assign(count=300), "out.parquet")


def test_float32_is_formatted_with_shortest_repr(tmp_path):
    pq.write_table(pa.table({"share": pa.array([0.1, 0.7], pa.float32())}), tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet").written(0, "share") == "0.1"


def serialize_parquet(table, **options):
    pq.write_table(table, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def test_decimals_are_written_by_their_digits(read_content, write_to_bytes):
    cents = np.random.default_rng(0).integers(-(10**15), 10**15, 200)
    expected = [Decimal(int(value)).scaleb(-2) for value in cents]
    columns = {"wide": pa.nulls(200, pa.decimal128(38, 18)), "narrow": pa.nulls(200, pa.decimal128(4, 1))}
    table = read_content(serialize_parquet(pa.table(columns)), "in.parquet")
    output = pq.read_table(
        io.BytesIO(write_to_bytes(table, table.frame.assign(wide=cents / 100, narrow=2 / 3), "out.parquet"))
    )
    assert output.to_pydict() == {"wide": expected, "narrow": [Decimal("0.7")] * 200}
    with pytest.raises(InputError, match="'narrow' holds decimal128"):
        write_to_bytes(table, table.frame.assign(narrow=1e4), "out.parquet")


def test_only_an_unrounded_estimate_is_rounded_to_the_decimals_in_use(read_content, write_to_bytes):
    table = read_content(
        serialize_parquet(pa.table({"a": pa.array([Decimal("1.25"), None, None], pa.decimal128(38, 18))})), "in.parquet"
    )
    output = pq.read_table(
        io.BytesIO(write_to_bytes(table, pd.DataFrame({"a": [1.25, 200 / 3, 0.125]}), "out.parquet"))
    )
    assert output["a"].to_pylist() == [Decimal("1.25"), Decimal("66.67"), Decimal("0.125")]


def test_long_decimal_ids_keep_their_digits(read_content, write_to_bytes):
    table = read_content(
        serialize_parquet(pa.table({"id": pa.array([10**20 + 1, 7], pa.decimal128(38, 0))})), "in.parquet"
    )
    assert write_to_bytes(table, table.frame) == b"id\n100000000000000000001\n7\n"


def test_schema_metadata_lists_added_columns(read_content, write_to_bytes):
    spark_key = b"org.apache.spark.sql.parquet.row.metadata"
    field = {"name": "a", "type": "long", "nullable": True, "metadata": {"comment": "kept"}}
    schema_json = json.dumps({"type": "struct", "fields": [field]})
    metadata = {spark_key: schema_json, "parquet.avro.schema": schema_json, "owner": "sales"}
    table = read_content(serialize_parquet(pa.table({"a": [1, 2]}, metadata=metadata)), "in.parquet")
    data = write_to_bytes(table, table.frame.assign(b=[0.5, 1.5], c="x")[["b", "a", "c"]], "out.parquet")
    output = pq.read_metadata(io.BytesIO(data)).metadata
    fields = json.loads(output[spark_key])["fields"]
    assert [(item["name"], item["type"]) for item in fields] == [("b", "double"), ("a", "long"), ("c", "string")]
    assert (fields[1], output[b"owner"], b"parquet.avro.schema" in output) == (field, b"sales", False)


def test_pandas_reads_a_column_added_among_integer_labels(read_content, write_to_bytes):
    table = read_content(pd.DataFrame([[1, 2], [3, 4]], index=[7, 5]).to_parquet(), "in.parquet")
    output = pd.read_parquet(io.BytesIO(write_to_bytes(table, table.frame.assign(new=1.5), "out.parquet")))
    assert (list(output), list(output.index)) == (["0", "1", "new"], [7, 5])


def test_hadoop_lz4_is_written_back(read_content, write_to_bytes):
    # In the footer, the codec follows the column's name. 7 is LZ4_RAW and 5 is Hadoop's LZ4, both zigzag-encoded.
    data = serialize_parquet(pa.table({"count": [1, None]}), compression="lz4").replace(
        b"count\x15\x0e", b"count\x15\x0a"
    )
    table = read_content(data, "in.parquet")
    output = pq.ParquetFile(io.BytesIO(write_to_bytes(table, table.frame.fillna(2), "out.parquet")))
    assert output.metadata.row_group(0).column(0).compression == "SNAPPY"
    assert output.read().to_pydict() == {"count": [1, 2]}
