"""The interfaces for reading a table in chunks, and a view of selected rows for reports."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from itp.errors import ErrorCode, InputError
from itp.files.export import check_sheet_size
from itp.files.table import Table
from itp.locations import Origin

FilePath = str | os.PathLike[str]
T = TypeVar("T")


class Chunk(ABC):
    """Consecutive rows and everything needed to parse them. It can be pickled and sent to a worker.

    Attributes
    ----------
    row_offset : int
        The index of its first row among the table's data rows.
    row_count : int
        The number of its data rows.
    file_name : str
        The relative path of its file if the table is a directory, else "".
    """

    row_offset: int
    row_count: int
    file_name: str = ""

    @abstractmethod
    def to_table(self) -> Table:
        """Parse the rows into a `Table`, with the notations of the whole file."""


class RawChunk(Chunk):
    """A chunk of a `ChunkedReader`, whose cells can also be read without parsing."""

    totals: np.ndarray  # (n_rows,) bool

    @abstractmethod
    def to_arrow(self) -> pa.Table:
        """Return the unparsed cells, which is much cheaper than `to_table`."""

    def _set_row_offset(self, table: Table) -> Table:
        table.row_offset = self.row_offset
        return table


class TableReader(ABC):
    """An open table that yields its rows in chunks. `open_table` creates it.

    Attributes
    ----------
    origin : Origin
        As in `Table`.
    row_count : int
        The number of data rows, which `len` also returns.
    head : Table
        The first chunk.
    """

    origin = Origin()
    is_directory = False
    row_count: int

    @property
    def path(self) -> Path | None:
        """The local file or directory. None for standard input and for a URL."""
        return self.origin.path

    def __len__(self) -> int:
        return self.row_count

    @abstractmethod
    def iter_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks in file order, from the start.

        Yields
        ------
        Chunk
            At least one row. Its `to_table` method parses the rows.

        Raises
        ------
        InputError
            If the file has changed since it was opened.
        """

    @cached_property
    def head(self) -> Table:
        """The first chunk, as a `Table`."""
        table = next(self.iter_chunks()).to_table()
        table.origin = self.origin
        return table

    def get_target_suffix(self, path: FilePath) -> str | None:
        """See `Table.get_target_suffix`."""
        return self.head.get_target_suffix(path)

    def adapt_to_outputs(self, output_paths: list[FilePath]) -> "TableReader":
        """Return a reader that can be written to `output_paths`. An xlsx output needs a single chunk."""
        return self


@dataclass
class InMemoryReader(TableReader, Chunk):
    """A file that was read into memory, and is its own single chunk."""

    loaded_table: Table

    def __post_init__(self) -> None:
        self.origin, self.row_count, self.row_offset = self.loaded_table.origin, len(self.loaded_table), 0

    def iter_chunks(self) -> Iterator[Chunk]:
        yield self

    def to_table(self) -> Table:
        return self.loaded_table


class ChunkedReader(TableReader):
    """A file that is read in several passes, and so must not change while it is open."""

    non_numeric_columns: Collection[str]  # columns that hold neither numbers nor dates
    uncompressed_bytes: int
    read_all: Callable[[], Table] | None = None  # None for a directory
    url_info: dict[str, Any] | None = None  # of the URL that was read, by which a later change is detected
    scan_runner: "Callable[[Callable[[ChunkedReader], Any], ChunkedReader], Any] | None" = None  # see `run_scan`

    def __init__(self, origin: Origin, files: list[Path]) -> None:
        self.origin = origin
        files = [*files, origin.path] if origin.path and origin.path.is_file() else files
        self._signatures = {file: _get_file_signature(file) for file in files}

    @abstractmethod
    def iter_chunks(self) -> Iterator[RawChunk]: ...

    @abstractmethod
    def parse_cells(self, cells: pa.Table) -> Table:
        """Parse any selection of rows from the chunks' `to_arrow` into a `Table`."""

    @abstractmethod
    def get_named_columns(self, cells: pa.Table) -> dict[str, pa.ChunkedArray]:
        """Return the columns of a chunk's `to_arrow`, keyed by the table's column names."""

    def adapt_to_outputs(self, output_paths: list[FilePath]) -> TableReader:
        if ".xlsx" not in map(self.get_target_suffix, output_paths):
            return self
        check_sheet_size(self.row_count, self.head.frame.shape[1])
        return InMemoryReader(self.read_all()) if self.read_all else self  # xlsx cannot be written in chunks

    def run_scan(self, scan: "Callable[[ChunkedReader], T]") -> T:
        """Return `scan(self)`, which reads all chunks. It must be picklable, as it may run on a cluster's worker."""
        return self.scan_runner(scan, self) if self.scan_runner else scan(self)

    def copy_for_worker(self) -> "ChunkedReader | None":
        """Return a small, picklable copy that works in any working directory, or None if the format has none."""
        return None

    def is_reachable(self) -> bool:
        """Return whether this process can read the files, and finds them as they were when the table was opened."""
        signatures = self._signatures.items()
        return all(os.access(file, os.R_OK) and _get_file_signature(file) == expected for file, expected in signatures)

    def split_partitions(self, row_count: int) -> "list[Partition]":
        """Return partitions of about `row_count` rows that cover all chunks in order, or [] if the format has none."""
        return []

    def check_unchanged(self, *files: Path) -> None:
        for file in files or self._signatures:
            if file in self._signatures and _get_file_signature(file) != self._signatures[file]:
                raise InputError(
                    f"{file} has changed while it was being read. Try again once it is complete.",
                    code=ErrorCode.UNREADABLE_FILE,
                )


@dataclass
class Partition:
    """Consecutive chunks of one file, which a worker can read itself if it shares the file's storage."""

    reader: ChunkedReader  # of that file alone
    file_offset: int  # the index of the file's first row in the table
    rows: range  # the partition has the chunks that start at these rows of the file

    def iter_chunks(self) -> Iterator[RawChunk]:
        # The file is read from its start, so that the chunks are the same as without partitions.
        for chunk in takewhile(lambda chunk: chunk.row_offset < self.rows.stop, self.reader.iter_chunks()):
            if chunk.row_offset in self.rows:
                chunk.row_offset += self.file_offset
                yield chunk


def _get_file_signature(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None


class TableExcerpt:
    """Provides the `address` and `written` methods of `Table` for selected rows. Its `frame` has no rows."""

    def __init__(self, file: TableReader, rows: Collection[int]) -> None:
        self.origin, self.frame, self._row_count = file.origin, file.head.frame.iloc[:0], file.row_count
        self._addresses: dict[int, str] = {}
        self._cells: dict[str, dict[int, str]] = {name: {} for name in self.frame.columns}
        row_indices = np.unique(np.array(list(rows), int))
        for chunk in file.iter_chunks() if len(row_indices) else ():
            start, stop = np.searchsorted(row_indices, [chunk.row_offset, chunk.row_offset + chunk.row_count])
            if len(chunk_rows := row_indices[start:stop]):
                table, local_indices = chunk.to_table(), chunk_rows - chunk.row_offset
                self._addresses.update(zip(chunk_rows.tolist(), table.get_addresses(local_indices), strict=True))
                for name, cells in self._cells.items():
                    cells.update(zip(chunk_rows.tolist(), table.get_cell_texts(local_indices, name), strict=True))

    def __len__(self) -> int:
        return self._row_count

    def address(self, row: int) -> str:
        return self._addresses[row]

    def written(self, row: int, column: str) -> str:
        return self._cells[column][row]
