"""Read the snapshot of a database table or query in chunks."""

from collections.abc import Collection, Iterator
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING

import pyarrow as pa

from itp.files import limits
from itp.files.chunked.base import InMemoryReader, RawChunk, TableReader
from itp.files.chunked.parquet import ChunkedParquetReader, ParquetChunk, ParquetFragment
from itp.files.database.table import DatabaseSource, load_table
from itp.files.parquet import ParquetStorage
from itp.files.table import Table

if TYPE_CHECKING:
    from itp.files.database.snapshot import Snapshot


class ChunkedDatabaseReader(ChunkedParquetReader):
    """Yields one chunk for each batch of the snapshot."""

    def __init__(self, snapshot: "Snapshot", text_columns: Collection[str]) -> None:
        self.snapshot, self.read_all = snapshot, partial(load_table, snapshot, text_columns)
        fragment = ParquetFragment(
            BytesIO(), "", snapshot.schema, snapshot.row_count, snapshot.byte_count, ParquetStorage()
        )
        super().__init__(snapshot.origin, [fragment], text_columns)
        self.non_numeric_columns = set(self.non_numeric_columns) - set(snapshot.number_columns)

    def _iter_chunks(self, forced_text_columns: Collection[str]) -> Iterator[RawChunk]:
        row_offset = 0
        for rows in self.snapshot.iter_batches():
            source = DatabaseSource.from_snapshot(self.snapshot, rows, row_offset)
            yield ParquetChunk(source, row_offset, forced_text_columns)
            row_offset += len(rows)

    def parse_cells(self, cells: pa.Table) -> Table:
        return DatabaseSource.from_snapshot(self.snapshot, cells).to_table(self._text_columns)


def open_snapshot(snapshot: "Snapshot", text_columns: Collection[str]) -> TableReader:
    cell_count = snapshot.row_count * len(snapshot.schema)
    if cell_count > limits.IN_MEMORY_CELLS or snapshot.byte_count > limits.IN_MEMORY_BYTES:
        return ChunkedDatabaseReader(snapshot, text_columns)
    return InMemoryReader(load_table(snapshot, text_columns))
