"""`DatabaseTable`: rows of a database, which are edited like those of a Parquet file."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.files.database import SOURCE_TABLE, format_key, is_table_name
from itp.files.export import KNOWN_SUFFIXES, PARQUET_SUFFIXES, check_format
from itp.files.parquet import ParquetSource, ParquetStorage
from itp.files.table import Table
from itp.locations import format_location, get_suffix

if TYPE_CHECKING:
    from itp.files.database.snapshot import Snapshot


class DatabaseTable(Table):
    """A table whose output can also be a new table in its database, or an update by key."""

    snapshot: "Snapshot | None" = None  # None for a chunk, and after unpickling

    def get_target_suffix(self, path: str | os.PathLike[str]) -> str | None:
        suffix = ".csv" if os.fspath(path) == "-" else get_suffix(path)
        if is_table_name(path) or suffix in PARQUET_SUFFIXES:
            return None
        if suffix not in KNOWN_SUFFIXES:
            raise InputError(
                f"Cannot write {format_location(path)}: name a new table in the database that is read, "
                "or a file with an extension such as .csv or .parquet.",
                code=ErrorCode.UNWRITABLE_OUTPUT,
            )
        check_format(path)
        return suffix

    def check_format(self, path: str | os.PathLike[str]) -> None:
        super().check_format(path)
        if is_table_name(path):
            self._open_writer(str(path))

    def write(
        self,
        frame: pd.DataFrame,
        path: str | os.PathLike[str] | None = None,
        *,
        overwrite_input: bool = False,
        **options: Any,
    ) -> list[str]:
        return super().write(frame, SOURCE_TABLE if path is None and overwrite_input else path, **options)

    def save_bytes(self, data: bytes, path: str | os.PathLike[str]) -> None:
        if not is_table_name(path):
            super().save_bytes(data, path)
            return
        edited, writer = ParquetSource.from_bytes(data).arrow, self._open_writer(str(path))
        if len(edited) != len(self):
            message = "appended rows cannot be written to a database. Write a file instead."
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option="appended")
        with writer.database.begin_write() as connection:
            writer.write_rows(connection, edited.schema, lambda: [edited])

    def _open_writer(self, name: str) -> Any:
        if self.snapshot is None:
            message = "A chunk or an unpickled table cannot be written to a database. Use read_table or fill_file."
            raise InputError(message, code=ErrorCode.UNWRITABLE_OUTPUT)
        from itp.files.database.writer import open_writer

        return open_writer(self.snapshot, name)


@dataclass
class DatabaseSource(ParquetSource):
    """Rows of a snapshot. It has no connection and no credentials, so it can be sent to a worker."""

    key: Collection[str] = ()
    table_type = DatabaseTable

    @classmethod
    def from_snapshot(cls, snapshot: "Snapshot", rows: pa.Table, row_offset: int = 0) -> "DatabaseSource":
        return cls(
            rows,
            ParquetStorage(),
            row_offset,
            locked_columns=tuple(snapshot.locked_columns),
            number_columns=tuple(snapshot.number_columns),
            key=snapshot.key,
        )

    def format_cell_addresses(self, rows: np.ndarray, column: int) -> list[str]:
        if not self.key:
            return [ParquetSource.format_row_address(self, row) for row in rows.tolist()]
        texts = (self.get_cell_texts(rows, self.arrow.schema.get_field_index(name)) for name in self.key)
        return [format_key(self.key, values) for values in zip(*texts, strict=True)]

    def format_row_address(self, row: int) -> str:
        return self.format_cell_addresses(np.array([row]), 0)[0]


def load_table(snapshot: "Snapshot", text_columns: Collection[str]) -> Table:
    """Return all rows of `snapshot` in memory."""
    limits.check_shape(snapshot.row_count, len(snapshot.schema))
    table = DatabaseSource.from_snapshot(snapshot, pa.concat_tables(snapshot.iter_batches())).to_table(text_columns)
    assert isinstance(table, DatabaseTable)
    table.snapshot, table.origin = snapshot, snapshot.origin
    return table
