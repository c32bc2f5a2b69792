import pandas as pd
import pytest

from itp.files import limits, read_table
from itp.files.chunked import open_table


@pytest.fixture
def read_content(tmp_path):
    """Return a function that saves text or bytes to a file and reads it with `read_table`."""

    def read_content(content, name="in.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return read_content


@pytest.fixture
def read_both(read_content, monkeypatch):
    """Read a text file in memory, and assert that small chunks give the same values and preserve its bytes."""

    def read_both(content, name="in.csv", **options):
        table = read_content(content, name, **options)
        with monkeypatch.context() as patch:
            patch.setattr(limits, "IN_MEMORY_BYTES", 1)
            patch.setattr(limits, "CHUNK_BYTES", max(table.path.stat().st_size // 5, 1))
            with open_table(table.path, **options) as file:
                chunks = [chunk.to_table() for chunk in file.iter_chunks()]
        actual = pd.concat([chunk.frame.astype(object) for chunk in chunks], ignore_index=True)
        expected = table.frame.astype(object)
        pd.testing.assert_frame_equal(actual.mask(actual.isna(), None), expected.mask(expected.isna(), None))
        assert (
            b"".join(chunk.serialize_edits(chunk.find_edits(chunk.frame, chunk.mask), None)[0] for chunk in chunks)
            == table.path.read_bytes()
        )
        return table

    return read_both


@pytest.fixture
def write_to_bytes(tmp_path):
    """Return a function that writes a table and returns the bytes of the output file."""

    def write_to_bytes(table, frame, name="out.csv", **options):
        table.write(frame, tmp_path / name, **options)
        return (tmp_path / name).read_bytes()

    return write_to_bytes
