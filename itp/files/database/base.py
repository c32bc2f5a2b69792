"""`Database`: connections, transactions and errors, and reading through any SQLAlchemy driver."""

import datetime as dt
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from itp.columns.encoding import to_object_array
from itp.errors import ErrorCode, InputError, needs_extra
from itp.files import limits

with needs_extra("sql"):
    import sqlalchemy as sa

# One column of a batch as the database returns it, which it also accepts back without loss.
StoredCells: TypeAlias = np.ndarray | pa.Array

LOCK_TIMEOUT_SECONDS = 30
TEXT_TYPE = pa.large_string()
_FETCH_ROW_COUNT = 100
# In order of preference, with the Python types of the cells that each can hold.
_PYTHON_TYPES: dict[pa.DataType, set[type]] = {
    pa.null(): set(),
    pa.bool_(): {bool},
    pa.int64(): {int},
    pa.float64(): {int, float},
    pa.date32(): {dt.date},
    pa.timestamp("us"): {dt.datetime},
    TEXT_TYPE: {str, int, float, Decimal},
}


@dataclass
class DatabaseColumn:
    """A column of the rows that are read."""

    name: str
    # The types that can hold all cells read so far, by preference. With none, the cells are read as text and locked.
    arrow_types: list[pa.DataType]
    declared_type: str = ""  # SQLite only
    longest_date_text: str = ""  # SQLite only, which stores dates as text
    # SQLite only, where one "" or "?" makes a column of numbers text: the counts of its other cells, by stored type.
    number_count: int = 0
    text_count: int = 0
    has_long_integers: bool = False  # which a float would round

    @property
    def holds_only_numbers(self) -> bool:
        """Whether the column is read as text only because of its "" and "?" cells."""
        return (
            self.arrow_types == [TEXT_TYPE]
            and self.number_count > 0
            and not (self.text_count or self.has_long_integers)
        )


@dataclass
class ColumnDefinition:
    """A column of a table to create. It has the type of a column that was read, or else a SQLAlchemy type."""

    name: str
    type_source: DatabaseColumn | sa.types.TypeEngine[Any]


def quote_name(name: str) -> sa.quoted_name:
    """Mark an identifier to be quoted always, because SQLAlchemy's lists of reserved words are incomplete."""
    return sa.quoted_name(name, quote=True)


def build_table_clause(name: str, schema: str | None, column_names: Iterable[str] = ()) -> sa.TableClause:
    columns: list[sa.ColumnClause[Any]] = [sa.column(quote_name(column_name)) for column_name in column_names]
    return sa.table(quote_name(name), *columns, schema=schema and quote_name(schema))


def group_into_batches(blocks: Iterable[tuple[Any, int, int]], column_count: int) -> Iterator[list[Any]]:
    """Group blocks of rows, each given with its row count and its size in bytes, into lists of a chunk's size."""
    scale = limits.get_chunk_scale(column_count)
    max_row_count, max_size = scale * limits.CHUNK_CELLS // column_count, scale * 4 * limits.CHUNK_BYTES
    batch, batch_row_count, batch_size = [], 0, 0
    for block, row_count, size in blocks:
        batch.append(block)
        batch_row_count, batch_size = batch_row_count + row_count, batch_size + size
        if batch_row_count >= max_row_count or batch_size >= max_size:
            yield batch
            batch, batch_row_count, batch_size = [], 0, 0
    if batch:
        yield batch


class Database:
    """A database that can be read. `WritableDatabase` adds writing."""

    has_stable_row_order = False  # whether a table's rows keep their order without ORDER BY

    def __init__(self, url: sa.URL, name: str, **engine_options: Any) -> None:
        self.name = name  # for display, without credentials
        self._engine = sa.create_engine(url, poolclass=sa.NullPool, hide_parameters=True, **engine_options)
        self._write_connection: sa.Connection | None = None

    def __repr__(self) -> str:
        return f"<Database {self.name}>"

    @contextmanager
    def begin_read(self) -> Iterator[sa.Connection]:
        """Yield a connection whose transaction is rolled back."""
        with self._connect("{cause}", ErrorCode.UNREADABLE_FILE, writes=False) as connection:
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[sa.Connection]:
        """Yield a connection whose transaction is committed if the block succeeds. Nested blocks share it."""
        if self._write_connection:
            yield self._write_connection
            return
        template = "Cannot write to {name}: {cause} The database is unchanged."
        with self._connect(template, ErrorCode.UNWRITABLE_OUTPUT, writes=True) as connection:
            self._write_connection = connection
            try:
                yield connection
            finally:
                self._write_connection = None

    @contextmanager
    def _connect(self, message_template: str, code: ErrorCode, *, writes: bool) -> Iterator[sa.Connection]:
        driver_connection, is_committing = None, False
        try:
            with self._engine.connect() as connection:
                driver_connection = connection.connection.dbapi_connection
                connection.begin()
                self.prepare_transaction(connection, writes)
                try:
                    yield connection
                    if is_committing := writes:
                        connection.commit()
                except self._engine.dialect.loaded_dbapi.Error as error:  # from a call that bypasses SQLAlchemy
                    if self._engine.dialect.is_disconnect(error, driver_connection, None):
                        connection.invalidate()
                    raise sa.exc.DBAPIError(None, None, error, connection_invalidated=connection.invalidated) from None
        except sa.exc.DBAPIError as error:
            # The driver's first line has the cause. The rest, and SQLAlchemy's message, can quote statements and rows.
            cause = str(error.orig).strip().partition("\n")[0].rstrip(".") + "."
            if not (error.connection_invalidated and driver_connection):
                raise InputError(message_template.format(name=self.name, cause=cause), code=code) from None
            outcome = (
                "It was committing, so the database has either all changes or none."
                if is_committing
                else "The database is unchanged."
            )
            raise ConnectionError(f"The connection to {self.name} was lost: {cause} {outcome}") from None

    def prepare_transaction(self, connection: sa.Connection, writes: bool) -> None:
        """Apply the settings of a new transaction."""

    def describe_columns(self, connection: sa.Connection, relation: sa.FromClause) -> list[DatabaseColumn]:
        with connection.execute(select_no_rows(relation)) as result:
            return [DatabaseColumn(name, list(_PYTHON_TYPES)) for name in result.keys()]  # noqa: SIM118 (not a dict)

    def fetch_batches(
        self, connection: sa.Connection, statement: sa.Executable, column_count: int
    ) -> Iterator[list[StoredCells]]:
        """Yield the rows of `statement` in batches of bounded size, by column."""
        with connection.execute(statement, execution_options={"stream_results": True}) as result:
            blocks = (
                (rows, len(rows), len(rows) * sum(map(sys.getsizeof, rows[0])) // 4)
                for rows in result.partitions(_FETCH_ROW_COUNT)
            )
            for batch in group_into_batches(blocks, column_count):
                columns = zip(*(row for rows in batch for row in rows), strict=True)
                yield [to_object_array(list(cells)) for cells in columns]

    def decode_cells(self, cells: StoredCells, column: DatabaseColumn, arrow_type: pa.DataType | None) -> pa.Array:
        """Convert `cells` to `arrow_type`, or to text if it is None. Raises `ValueError` if a cell does not fit."""
        python_types = set(map(type, cells)) - {type(None)}
        if arrow_type is not None and not python_types <= _PYTHON_TYPES[arrow_type]:
            raise ValueError(f"{column.name!r} has cells that are not {arrow_type}")
        if arrow_type in (None, TEXT_TYPE) and python_types != {str}:
            return pa.array(map(_format_cell, cells), TEXT_TYPE)
        return pa.array(cells, arrow_type or TEXT_TYPE)


class WritableDatabase(Database, ABC):
    """A database whose transactions also cover the creation of a table."""

    @abstractmethod
    def encode_cells(self, values: pa.Array, column: DatabaseColumn | None) -> StoredCells:
        """Convert new values of `column`, or of an added column, to their stored form."""

    @abstractmethod
    def can_update(self, connection: sa.Connection, table: sa.TableClause) -> bool:
        """Return whether an UPDATE can change the rows of `table`, which may be a view, and count them."""

    @abstractmethod
    def create_table(
        self,
        connection: sa.Connection,
        table: sa.TableClause,
        definitions: Sequence[ColumnDefinition],
        source: sa.FromClause,
        *,
        primary_key: Sequence[str] = (),
        temporary: bool = False,
    ) -> None:
        """Create the empty `table`. `source` is the relation that was read."""

    @abstractmethod
    def insert_batch(self, connection: sa.Connection, table: sa.TableClause, columns: list[StoredCells]) -> None:
        """Insert the rows whose stored cells are `columns`, in the order of the columns of `table`."""


def select_no_rows(relation: sa.FromClause) -> sa.Select[Any]:
    return sa.select(sa.literal_column("*")).select_from(relation).where(sa.false())


def _format_cell(cell: Any) -> str | None:
    return None if cell is None else cell.hex() if isinstance(cell, bytes) else str(cell)
