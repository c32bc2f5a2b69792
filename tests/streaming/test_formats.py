"""Long files in other formats and at URLs give the copy that the same table gives in memory."""

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather

from itp.errors import InputError
from itp.files import inputs, limits, read_table, write_frame
from itp.files.chunked import open_table
from itp.files.chunked.writers import TableCopyWriter
from itp.files.inputs import read_content
from itp.files.remote import download_url

FRAME = pd.DataFrame({"size": ["S", "L", None] * 10, "price": np.where(np.arange(30) % 6, np.arange(30) + 0.5, np.nan)})


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    for name, value in {"IN_MEMORY_BYTES": 1, "CHUNK_BYTES": 100, "CHUNK_CELLS": 16}.items():
        monkeypatch.setattr(limits, name, value)
    yield
    fsspec.filesystem("memory").store.clear()


def fill_gaps(frame):
    return frame.fillna({"size": "M", "price": 1.5})


def write_filled_copy(source, output, before_commit=lambda: None):
    with open_table(source) as reader, TableCopyWriter(reader, output) as writer:
        for chunk in reader.iter_chunks():
            table = chunk.to_table()
            data, _ = table.serialize_edits(table.find_edits(fill_gaps(table.frame)), writer.part_suffix)
            writer.add_part(data, chunk.file_name)
        assert len(writer.parts) > 1
        before_commit()
        writer.commit_output()


@pytest.mark.parametrize(
    ("name", "output_name"),
    [
        ("a.csv.gz", "b.csv.zst"),
        ("a.jsonl.bz2", "b.jsonl.zip"),
        ("a.csv", "b.jsonl"),
        ("a.jsonl", "b.arrow"),
        ("a.arrows.gz", "b.arrows"),
        ("a.csv.zip", "b.parquet.gz"),
    ],
)
def test_chunked_copy_equals_copy_in_memory(name, output_name):
    source, output, expected = (f"memory://bucket/{part}" for part in (name, output_name, f"whole-{output_name}"))
    write_frame(FRAME, source)
    write_filled_copy(source, output)
    table = read_table(source)
    table.write(fill_gaps(table.frame), expected)
    pd.testing.assert_frame_equal(read_table(output).frame, fill_gaps(FRAME))
    if ".csv" in output_name or ".jsonl" in output_name:
        assert read_content(output) == read_content(expected)


def test_chunked_arrow_file_keeps_its_schema(tmp_path):
    arrow = pa.Table.from_pandas(FRAME.astype({"size": "category"}).assign(at=np.arange(30).astype("datetime64[s]")))
    feather.write_feather(arrow, path := tmp_path / "a.feather", chunksize=5)
    write_filled_copy(path, path)
    assert feather.read_table(path).schema.equals(arrow.schema, check_metadata=True)
    assert feather.read_table(path)["size"].to_pylist() == ["S", "L", "M"] * 10


def test_parquet_named_after_its_codec_is_not_compressed_again(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet.gz", compression="gzip")
    write_filled_copy(tmp_path / "a.parquet.gz", tmp_path / "b.parquet.gz")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "b.parquet.gz"), fill_gaps(FRAME))


def test_directory_at_url_is_copied_to_a_new_one():
    for year in (2023, 2024):
        write_frame(FRAME, f"memory://bucket/in/year={year}/part.parquet")
    write_filled_copy("memory://bucket/in/", "memory://bucket/out")
    pd.testing.assert_frame_equal(read_table("memory://bucket/out/year=2024/part.parquet").frame, fill_gaps(FRAME))
    with pytest.raises(InputError, match="Name a new directory"):
        write_filled_copy("memory://bucket/in", "memory://bucket/out")


def test_url_that_changed_is_not_replaced():
    write_frame(FRAME, url := "memory://bucket/a.csv")
    with pytest.raises(InputError, match="has changed"):
        write_filled_copy(url, url, lambda: write_frame(FRAME[:20], url))
    write_filled_copy(url, url)
    pd.testing.assert_frame_equal(read_table(url).frame, fill_gaps(FRAME[:20]))


def test_url_that_changed_during_its_download_is_not_replaced(monkeypatch):
    write_frame(FRAME, url := "memory://bucket/a.csv")
    newer_content = b"size,price\nS,1\n"

    def download_then_overwrite(location, destination):
        download_url(location, destination)
        fsspec.filesystem("memory").pipe(url, newer_content)

    monkeypatch.setattr(inputs, "download_url", download_then_overwrite)
    with pytest.raises(InputError, match="has changed"):
        write_filled_copy(url, url)
    assert fsspec.filesystem("memory").cat_file(url) == newer_content
