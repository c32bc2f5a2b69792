"""Reading and writing a file in small chunks gives the same result as in memory."""

import io
import re
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from itp import InputError, read_table
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.files import limits, write_frame
from itp.files.chunked import open_table, sampling
from itp.files.chunked.base import ChunkedReader
from itp.files.chunked.sampling import draw_sample
from itp.files.chunked.writers import TableCopyWriter


@pytest.fixture
def set_chunk_bytes(monkeypatch):
    def set_size(size):
        for name, value in {"IN_MEMORY_BYTES": 1, "CHUNK_BYTES": size, "CHUNK_CELLS": max(size // 8, 1)}.items():
            monkeypatch.setattr(limits, name, value)

    return set_size


def make_messy_csv(rng):
    """Generate CSV bytes with a random dialect, encoding, titles, total rows and irregular cells."""

    def sample_flag(probability=0.3):
        return rng.random() < probability

    rows, delimiter, line_terminator = (
        int(rng.choice([3, 12, 40, 300])),
        rng.choice(list(",;\t")),
        rng.choice(["\n", "\r\n", "\r"]),
    )
    amounts = rng.integers(1, 900, rows)
    columns = {
        "name": rng.choice(["Lyon", "Nice", "-x", '5" nail', 'say "hi"', "two\nlines", "a,b;c", "été"], rows).tolist(),
        "count": [str(amount) for amount in amounts],
        "price": [f"{value:.2f}".replace(".", "," if delimiter == ";" else ".") for value in rng.normal(0, 50, rows)],
        "day": [f"{rng.integers(1, 13):02}/{rng.integers(1, 13):02}/2024" for _ in range(rows - 1)] + ["13/01/2024"],
        "paid": rng.choice(["TRUE", "FALSE"], rows).tolist(),
    }
    for cells in columns.values():
        for row in np.flatnonzero(rng.random(rows - 1) < rng.choice([0, 0.1])):
            cells[row] = rng.choice(["", "", "", "?", " "])
    for name, outlier in [("count", "about 5"), ("count", "n/a"), ("paid", "maybe"), ("price", "7")]:
        if sample_flag(0.2):
            columns[name][rng.integers(rows)] = outlier
    names = [name for name in columns if sample_flag(0.8)] or ["count"]
    quote_all = sample_flag(0.2)

    def format_line(cells):
        needs_quotes = [quote_all or cell.startswith("say") or bool(set(cell) & set(",;\n")) for cell in cells]
        return delimiter.join(
            '"' + c.replace('"', '""') + '"' if q else c for c, q in zip(cells, needs_quotes, strict=True)
        )

    lines = [
        format_line(row[: len(row) - (len(row) > 2 and sample_flag(0.03))])
        for row in zip(*map(columns.get, names), strict=True)
    ]
    if names[:2] == ["name", "count"]:
        counts = [int(cell) if cell.isdigit() else 0 for cell in columns["count"]]
        if sample_flag():
            lines.insert(rows // 2, format_line(["North total", str(sum(counts[: rows // 2]))]))
        if sample_flag(0.5):
            lines.append(format_line([rng.choice(["Total", "", "Average"]), str(sum(counts))]))
    for extra in ("", format_line(names), delimiter * (len(names) - 1)):
        if sample_flag():
            lines.insert(rng.integers(1, len(lines)), extra)
    lines = (
        ["Sales report", ""] * sample_flag() + [format_line(names), *lines] + ["", "Source: the till"] * sample_flag()
    )
    text = (
        f"sep={delimiter}{line_terminator}" * sample_flag(0.1)
        + line_terminator.join(lines)
        + line_terminator * int(rng.integers(3))
    )
    return text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "cp1252", "utf-16"]))


def apply_fills(table, fills):
    frame = table.frame.astype(object)
    frame = frame.mask(frame.isna(), pd.DataFrame(fills, frame.index))
    frame.insert(1, "new, one", "=x")
    return frame


def assert_matches_in_memory(path, output_path, **options):
    in_memory = read_table(path, **options)
    fills = {name: next(iter(column.dropna()), None) for name, column in in_memory.frame.items()}
    in_memory.write(apply_fills(in_memory, fills), output_path.with_stem("whole"))
    with open_table(path, **options) as file, TableCopyWriter(file, output_path) as writer:
        assert isinstance(file, ChunkedReader)
        tables = [chunk.to_table() for chunk in file.iter_chunks()]
        for table in tables:
            writer.add_part(table.serialize_edits(table.find_edits(apply_fills(table, fills)), writer.part_suffix)[0])
        writer.commit_output()
    for part in ("frame", "mask", "locked"):
        joined = pd.concat([getattr(table, part).astype(object) for table in tables], ignore_index=True)
        expected = getattr(in_memory, part).astype(object)
        pd.testing.assert_frame_equal(joined.mask(joined.isna(), None), expected.mask(expected.isna(), None))
    last = in_memory.frame.columns[-1]
    addresses = [address for table in tables for address in table.get_addresses(np.arange(len(table)), last)]
    assert addresses == in_memory.get_addresses(np.arange(len(in_memory)), last)
    if output_path.suffix == ".parquet":
        assert pq.read_table(output_path).to_pydict() == pq.read_table(output_path.with_stem("whole")).to_pydict()
    else:
        assert output_path.read_bytes() == output_path.with_stem("whole").read_bytes()


@pytest.mark.parametrize("seed", range(25))
def test_chunked_read_and_write_match_in_memory(seed, set_chunk_bytes, tmp_path):
    rng = np.random.default_rng(seed)
    (path := tmp_path / "in.csv").write_bytes(data := make_messy_csv(rng))
    set_chunk_bytes(len(data) // int(rng.integers(2, 14)) + 1)
    try:
        read_table(path)
    except InputError as error:
        with pytest.raises(InputError, match=re.escape(str(error))), open_table(path):
            pass
    else:
        assert_matches_in_memory(path, tmp_path / "out.csv")


@pytest.mark.parametrize(
    ("text", "header"),
    [
        ("\n\nSales,\n,\n,\na,b\n1,\n3,4\n" + ",\n" * 300, None),
        ("\n\nSales,\n,\n,\na,b\n1,\n3,4\n", 6),
        ("\n\nprice\n\n\n\n1\n\n\n2\n3\n", None),
    ],
)
def test_consecutive_empty_rows_match_in_memory(text, header, set_chunk_bytes, tmp_path):
    set_chunk_bytes(10 + len(text) // 10)
    (tmp_path / "in.csv").write_text(text)
    assert_matches_in_memory(tmp_path / "in.csv", tmp_path / "out.csv", header=header)


def test_chunk_boundary_may_fall_on_any_byte(set_chunk_bytes, tmp_path):
    (path := tmp_path / "in.csv").write_bytes(b'a,b\r\n"x\r\n""y",1\r\n5" nail,\r\n"z\n",3\r\n,4\r\nw,5')
    for size in range(1, 12):
        set_chunk_bytes(size)
        assert_matches_in_memory(path, tmp_path / "out.csv")


@pytest.mark.parametrize(
    ("common_value", "late_value"),
    [
        ("1.5", "2.125"),
        ("01/02/2024", "13/02/2024"),
        ("7", "12345678901234567890"),
        ("1234567890123456", "9234567890123457"),
        ("12345", "00501"),
        ("true", "maybe"),
        ("a", "été"),
        ("", "4"),
    ],
)
def test_late_cell_determines_column_format(common_value, late_value, set_chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SKETCH_SAMPLE_SIZE", 30)
    monkeypatch.setattr("itp.files.csv.dialect.BLOCK_BYTES", 500)
    set_chunk_bytes(1500)
    cells = [""] * 2 + [common_value] * 400 + [late_value] + [common_value] * 200
    (path := tmp_path / "in.csv").write_text("k,v\n" + "".join(f"k{n},{c}\n" for n, c in enumerate(cells)), "cp1252")
    assert_matches_in_memory(path, tmp_path / "out.csv")


@pytest.mark.parametrize(("line", "message"), [("1,2,3", "line 302 has 3 cells"), ('"1,2,3', "line 302 opens a quote")])
def test_parse_error_in_late_chunk_names_line(line, message, set_chunk_bytes, tmp_path):
    set_chunk_bytes(200)
    (tmp_path / "in.csv").write_text("a,b\n" + "1,2\n" * 300 + line + "\n" + "1,2\n" * 300)
    with pytest.raises(InputError, match=f"Cannot read .*{message}"), open_table(tmp_path / "in.csv"):
        pass


@pytest.mark.parametrize("suffix", [".parquet", ".tsv"])
def test_late_text_or_fraction_determines_converted_dtype(suffix, set_chunk_bytes, tmp_path):
    set_chunk_bytes(60)
    (tmp_path / "in.csv").write_text("a,b,c\n" + "1,2,\n" * 30 + "1.5,odd,true\n")
    assert_matches_in_memory(tmp_path / "in.csv", tmp_path / f"out{suffix}")


def test_chunked_parquet_keeps_types(set_chunk_bytes, tmp_path):
    set_chunk_bytes(200)
    columns = {
        "id": [2**60, *range(18), None],
        "size": pa.array(["s"] * 10 + [None, "l"] * 5).dictionary_encode(),
        "small": pa.array([None] * 10 + [0.1] * 10, pa.float32()),
        "tags": [[n] for n in range(20)],
        "view": pa.array(["a", None] * 10, pa.string_view()),
    }
    pq.write_table(pa.table(columns, metadata={"owner": "me"}), tmp_path / "in.parquet", compression="zstd")
    assert_matches_in_memory(tmp_path / "in.parquet", tmp_path / "out.parquet")
    with open_table(tmp_path / "in.parquet") as file:
        assert draw_sample(file).table.written(2, "view") == "a"
    output_file = pq.ParquetFile(io.BytesIO((tmp_path / "out.parquet").read_bytes()))
    assert output_file.schema_arrow.equals(pq.read_schema(tmp_path / "whole.parquet"), check_metadata=True)
    assert output_file.schema_arrow.field("view").type == pa.string_view()
    assert output_file.metadata.row_group(0).column(0).compression == "ZSTD"


@pytest.mark.parametrize(
    ("unit", "outlier"), [("us", "9999-12-31"), ("us", "0001-01-01"), ("ns", "2024-01-01 00:00:00.000000001")]
)
def test_int96_timestamps_are_preserved(unit, outlier, set_chunk_bytes, tmp_path):
    set_chunk_bytes(100)
    times = pa.array(np.array(["1950-01-01 03:00"] * 19 + [outlier], f"datetime64[{unit}]"))
    table = pa.table({"n": [1.0, None] * 10, "until": times})
    pq.write_table(table, tmp_path / "in.parquet", flavor="spark", store_schema=False)
    assert_matches_in_memory(tmp_path / "in.parquet", tmp_path / "out.parquet")
    for name in ("whole", "out"):
        with pq.ParquetFile(tmp_path / f"{name}.parquet", coerce_int96_timestamp_unit=unit) as output_file:
            assert (output_file.schema[2].physical_type, output_file.read()["until"]) == ("INT96", table["until"])


def test_many_unparsable_patterns_do_not_hide_late_decimal(set_chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SKETCH_SAMPLE_SIZE", 100)
    monkeypatch.setattr(sampling, "MAX_PATTERNS", 3)
    set_chunk_bytes(1500)
    cells = ["1.5"] * 70 + ["a", "b", "c"] + ["1.5"] * 900 + ["2.125", "1.5"]
    (tmp_path / "in.csv").write_text("k,v\n" + "".join(f"k,{cell}\n" for cell in cells))
    with open_table(tmp_path / "in.csv") as file:
        assert file.head.show("v", 1 / 3) == "0.333"


def test_sample_is_uniform_covers_recurring_levels_and_ignores_chunk_size(set_chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 100)
    town = ["a"] * 1000 + ["rare"] * 4 + ["once"] + ["b"] * 995
    text = pd.DataFrame({"n": range(2000), "town": town}).to_csv(index=False)
    samples = []
    for size in (1000, 7000):
        set_chunk_bytes(size)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        with open_table("-") as file:
            samples.append(draw_sample(file))
    frame = samples[0].table.frame
    pd.testing.assert_frame_equal(frame, samples[1].table.frame)
    assert (frame.n[samples[0].is_uniform] // 20).tolist() == list(range(100))
    assert (frame.town == "rare").sum() == 3
    assert Schema.infer_columns(InputFrame.from_data(samples[0].table)).columns[0].kind == "id"
    assert samples[0].level_counts["town"].to_dict() == {"a": 1000, "b": 995, "rare": 4, "once": 1}


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_sample_covers_sparse_columns_and_rare_booleans(name, set_chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 20)
    set_chunk_bytes(4000)
    frame = pd.DataFrame({"n": range(2000), "fee": np.nan, "late": False})
    frame.loc[[700, 1301, 1902], "fee"], frame.loc[[801, 1402], "late"] = 2.5, True
    write_frame(frame, tmp_path / name)
    with open_table(tmp_path / name) as file:
        sample = draw_sample(file).table.frame
    assert (sample.fee.count(), sample.late.sum()) == (3, 2)


def test_input_modified_during_write_is_not_overwritten(set_chunk_bytes, tmp_path, monkeypatch):
    set_chunk_bytes(20)
    (path := tmp_path / "in.csv").write_text("a,b\n" + "1,2\n" * 30)
    with open_table(path) as file, TableCopyWriter(file, path) as writer:
        monkeypatch.setattr(writer, "join_parts", lambda *_: path.write_text("newer"))
        with pytest.raises(InputError, match="has changed"):
            writer.commit_output()
    assert path.read_text() == "newer"


def test_input_modified_during_read_is_rejected(set_chunk_bytes, tmp_path):
    set_chunk_bytes(20)
    (path := tmp_path / "in.csv").write_text("a,b\n" + "1,2\n" * 30)
    with open_table(path) as file:
        path.write_text("a,b\n" + "3,4\n" * 31)
        with pytest.raises(InputError, match="has changed"):
            list(file.iter_chunks())
