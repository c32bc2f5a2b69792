"""Compressed files and URLs."""

import gzip
import threading
import traceback
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from io import BytesIO

import fsspec
import pandas as pd
import pyarrow as pa
import pytest

from itp.cli.outputs import make_sibling_path
from itp.errors import InputError
from itp.files import limits, read_table
from itp.files.chunked import open_table
from itp.files.output import check_writable, is_same_file
from itp.files.remote import upload_path
from itp.locations import format_location

TEXT = b"# Prices\r\nitem;price\r\ntea;2,50\r\nrice;?\r\n"
FILLED = TEXT.replace(b"?", b"3,00")


def write_filled(table, path):
    table.write(table.frame.fillna({"price": 3}), path)


def make_zip(members):
    with zipfile.ZipFile(file := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.fixture
def bucket(tmp_path):
    """Return the URL of an empty directory in fsspec's in-memory file system."""
    yield f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").store.clear()


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".xz", ".zip"])
def test_compressed_text_is_patched(read_content, tmp_path, monkeypatch, suffix):
    path, plain = tmp_path / f"in.csv{suffix}", read_content(TEXT)
    plain.write(plain.frame, path, unanswered=plain.mask)
    table = read_table(path)
    pd.testing.assert_frame_equal(table.frame, plain.frame)
    write_filled(table, output := make_sibling_path(str(path), "filled"))
    assert output.endswith(f"in.filled.csv{suffix}")
    with pa.input_stream(output) if suffix == ".zst" else fsspec.open(output, compression="infer") as file:
        assert file.read() == FILLED
    with pytest.raises(InputError, match="damaged or truncated"):
        read_content(path.read_bytes()[:-9], f"cut.csv{suffix}")
    monkeypatch.setattr(limits, "IN_MEMORY_BYTES", 1)
    with open_table(path) as reader:
        pd.testing.assert_frame_equal(reader.head.frame, plain.frame)


def test_compressed_input_is_replaced_only_if_unchanged(read_content):
    table = read_content(gzip.compress(TEXT[:20]) + gzip.compress(TEXT[20:]), "in.csv.gz")
    write_filled(table, table.path)
    assert gzip.decompress(table.path.read_bytes()) == FILLED
    table.path.write_bytes(gzip.compress(TEXT + b"cake;1,00\r\n"))
    with pytest.raises(InputError, match="has changed"):
        write_filled(table, table.path)


def test_zip_archive_needs_one_table_and_is_never_replaced(read_content, tmp_path):
    table = read_content(make_zip({"README.txt": "Hi", "d/a.csv": TEXT, "__MACOSX/d/._a.csv": "x"}), "in.zip")
    write_filled(table, tmp_path / "out.zip")
    assert zipfile.Path(tmp_path / "out.zip", "out.csv").read_bytes() == FILLED
    with pytest.raises(InputError, match="Cannot replace"):
        write_filled(table, table.path)
    with pytest.raises(InputError, match=r"holds 2 files: a\.csv, b\.csv"):
        read_content(make_zip({"a.csv": TEXT, "b.csv": TEXT}), "two.zip")


def test_expansion_beyond_the_limit_is_refused_before_the_end(read_content, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1_500_000)
    zeros = bytes(4_000_000)
    # The gzip and zstd files are truncated, which only a reader that reached their end would report.
    for content in (gzip.compress(zeros)[:-9], pa.compress(zeros, "zstd", True)[:-3], make_zip({"a.csv": zeros})):
        with pytest.raises(InputError, match="200 times its compressed size") as error:
            read_content(content)
        assert error.value.code == "limit_exceeded"


def test_url_is_read_and_written(bucket, tmp_path):
    filesystem, url = fsspec.filesystem("memory"), f"{bucket}/in.csv.gz"
    filesystem.pipe(url, gzip.compress(TEXT))
    table = read_table(url)
    for expected_name in ("in.filled.csv.gz", "in.filled-2.csv.gz"):
        write_filled(table, make_sibling_path(url, "filled"))
        assert gzip.decompress(filesystem.cat(f"{bucket}/{expected_name}")) == FILLED
    write_filled(table, f"file://{tmp_path}/out.csv")
    assert read_table(f"file://{tmp_path}/out.csv").path.read_bytes() == FILLED
    filesystem.pipe(url, gzip.compress(FILLED))
    with pytest.raises(InputError, match="has changed"):
        write_filled(table, url)


def test_question_mark_in_a_key_is_part_of_its_name(bucket):
    filesystem, url = fsspec.filesystem("memory"), f"{bucket}/what?.csv"
    filesystem.pipe(url, TEXT)
    write_filled(read_table(url), make_sibling_path(url, "filled"))
    assert filesystem.cat_file(f"{bucket}/what?.filled.csv") == FILLED


def test_web_address_is_read_without_revealing_credentials(tmp_path):
    pytest.importorskip("aiohttp")
    (tmp_path / "in.csv").write_bytes(TEXT)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}/in.csv?token=hunter2"
        table = read_table(url)
        assert (len(table), make_sibling_path(url, "filled")) == (2, "in.filled.csv")
        assert "hunter2" not in repr(table)
        for action, message in (
            (partial(read_table, url.replace("in.csv", "other.csv")), "no such file"),
            (partial(read_table, url.replace("http", "nothing")), "nothing:// is not a known protocol"),
            (partial(write_filled, table, url.replace("in.csv", "out.csv")), "read-only"),
        ):
            with pytest.raises(InputError, match=message) as error:
                action()
            assert "hunter2" not in "".join(traceback.format_exception(error.value))
        server.shutdown()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://key:se/cr@et@bucket/a.csv", "s3://bucket/a.csv"),
        ("https://token@host:8080/a.csv?user=a@b&signature=secret", "https://host:8080/a.csv"),
        ("ftp://me:se?cret@host/a.csv", "ftp://..."),
        ("s3://bucket/a@b.csv", "s3://bucket/a@b.csv"),
        ("s3://bucket/what?/year=2024/why?.csv?versionId=secret", "s3://bucket/what?/year=2024/why?.csv"),
        ("simplecache::https://host/a.csv?secret", "simplecache::https://host/a.csv"),
        ("what?.csv", "what?.csv"),
        ("C:\\data\\a@b.csv", "C:\\data\\a@b.csv"),
        ("postgresql:/me:secret@host/shop", "postgresql:...@host/shop"),
        ("me:secret@host/shop", "me:...@host/shop"),
        ("host=db password='se cret' user=me", "host=db password=... user=me"),
        ("Server=db;Uid=me;Pwd=secret", "Server=db;Uid=me;Pwd=..."),
    ],
)
def test_format_location_removes_credentials(url, expected):
    assert format_location(url) == expected


@pytest.mark.parametrize("url", ["s3a://shop/a.csv", "S3://shop/a.csv", "simplecache::s3://shop/a.csv"])
def test_aliases_of_a_protocol_name_the_same_file(url):
    assert is_same_file(url, "s3://shop/a.csv")
    assert not is_same_file(url, "s3://shop/A.csv")
    assert not is_same_file(url, "gs://shop/a.csv")


class ObjectStore(fsspec.AbstractFileSystem):
    """Like s3fs, it has relative paths, and `makedirs` creates a bucket."""

    protocol, buckets = "objects", frozenset({"shop"})

    def info(self, path, **options):
        if path not in self.buckets:
            raise FileNotFoundError(path)
        return {"name": path, "type": "directory"}

    def makedirs(self, path, exist_ok=False):
        self.buckets |= {path.partition("/")[0]}

    def put_file(self, source, path):
        self.info(path.partition("/")[0])


def test_missing_bucket_is_reported_early_and_never_created(tmp_path):
    fsspec.register_implementation("objects", ObjectStore, clobber=True)
    (tmp_path / "part.parquet").touch()
    check_writable("objects://shop/new/a.csv")
    upload_path(tmp_path, "objects://shop/events")
    with pytest.raises(InputError, match="bucket or directory does not exist"):
        check_writable("objects://shpo/a.csv")
    with pytest.raises(InputError, match="bucket or directory does not exist"):
        upload_path(tmp_path, "objects://shpo/events")
