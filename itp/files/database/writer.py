"""Write the edited rows of a `Snapshot` to a new table, or update the source table by key."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from itp.errors import ErrorCode, InputError
from itp.files.database import SOURCE_TABLE, format_key
from itp.files.database.base import (
    TEXT_TYPE,
    ColumnDefinition,
    StoredCells,
    WritableDatabase,
    build_table_clause,
)
from itp.files.database.snapshot import Snapshot

_STAGING_TABLE = "itp_staged_edits"
# Yields the edited rows from the start, in tables that each consist of whole batches of the snapshot.
EditedRows = Callable[[], Iterable[pa.Table]]


def open_writer(snapshot: Snapshot, name: str) -> "NewTableWriter | KeyedUpdateWriter":
    """Return the writer for the new table `name`, or for `SOURCE_TABLE`, after checking that it can be written."""
    writer = KeyedUpdateWriter(snapshot) if name == SOURCE_TABLE else NewTableWriter(snapshot, name)
    with snapshot.database.begin_write() as connection, connection.begin_nested() as savepoint:
        writer.check_output(connection)
        savepoint.rollback()
    return writer


class _SnapshotWriter:
    def __init__(self, snapshot: Snapshot) -> None:
        if not isinstance(snapshot.database, WritableDatabase):
            _raise_unwritable("itp writes only to SQLite and PostgreSQL databases. Name a file as the output.")
        self.snapshot, self.database = snapshot, snapshot.database
        self._columns = {column.name: column for column in snapshot.columns}

    def _iter_batches(self, edited_rows: EditedRows) -> Iterator[tuple[dict[str, StoredCells], pa.Table, pa.Table]]:
        """Yield each batch three times: as stored, by column name, and as Arrow values before and after the edits."""
        batches = zip(self.snapshot.iter_stored_batches(), self.snapshot.iter_batches(), strict=True)
        for edited in edited_rows():
            while len(edited):
                stored, original = next(batches)
                yield dict(zip(self._columns, stored, strict=True)), original, edited[: len(original)]
                edited = edited[len(original) :]

    def _apply_edits(self, name: str, cells: StoredCells, values: pa.ChunkedArray, is_edited: np.ndarray) -> Any:
        """Return the stored `cells` of the column `name`, with its edited `values` where `is_edited` is set."""
        if not is_edited.any():
            return cells
        new_cells = self.database.encode_cells(values.filter(is_edited).combine_chunks(), self._columns[name])
        if not isinstance(cells, np.ndarray):
            return pc.replace_with_mask(cells, pa.array(is_edited), new_cells)
        cells = cells.copy()
        cells[is_edited] = new_cells
        return cells


class NewTableWriter(_SnapshotWriter):
    """Creates a table with the column types and the primary key of the source."""

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        super().__init__(snapshot)
        schema, separator, table_name = name.partition(".")
        source_schema = None if snapshot.table is None else snapshot.table.schema
        self._name, self._schema = (table_name, schema) if separator else (name, source_schema)

    def check_output(self, connection: sa.Connection) -> None:
        """Raise `InputError` unless the table can be created. The caller rolls back its creation."""
        self._create_table(connection, self.snapshot.schema)

    def write_rows(self, connection: sa.Connection, schema: pa.Schema, edited_rows: EditedRows) -> None:
        for index, field in enumerate(schema):
            if field.name not in self._columns and _holds_only_dates(field, edited_rows):
                schema = schema.set(index, field.with_type(pa.date32()))
        table = self._create_table(connection, schema)
        for stored, original, edited in self._iter_batches(edited_rows):
            columns = [
                self._apply_edits(name, stored[name], values, _find_edited_cells(original[name], values))
                if name in stored
                else self.database.encode_cells(values.combine_chunks().cast(schema.field(name).type), None)
                for name, values in zip(edited.column_names, edited.columns, strict=True)
            ]
            self.database.insert_batch(connection, table, columns)

    def _create_table(self, connection: sa.Connection, schema: pa.Schema) -> sa.TableClause:
        inspector, max_length = sa.inspect(connection), connection.dialect.max_identifier_length
        if not 0 < len(self._name.encode()) <= max_length:  # PostgreSQL would truncate it
            _raise_unwritable(f"The table name {self._name!r} must have 1 to {max_length} bytes. Name another.")
        if self._schema is not None and self._schema not in inspector.get_schema_names():
            _raise_unwritable(
                f"{self.database.name} has no schema {self._schema!r}. "
                "Name a table, or a file with an extension such as .csv."
            )
        if inspector.has_table(self._name, self._schema):
            _raise_unwritable(
                f"The table {self._name!r} already exists in {self.database.name}, and is never replaced. "
                "Name a new table, or pass --update to change the source table by key."
            )
        table = build_table_clause(self._name, self._schema, schema.names)
        definitions = [
            ColumnDefinition(field.name, self._columns.get(field.name) or _to_sql_type(field.type)) for field in schema
        ]
        self.database.create_table(
            connection, table, definitions, self.snapshot.relation, primary_key=self.snapshot.primary_key
        )
        return table


class KeyedUpdateWriter(_SnapshotWriter):
    """Loads the edits into a temporary table, and applies them with one UPDATE.

    A single statement needs no index on the key, and checks constraints only on the final rows.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot)
        if snapshot.table is None:
            _raise_unwritable("The rows of a query cannot be updated. Give --table, or write a new table.", "update")
        if not snapshot.key:
            _raise_unwritable(
                f"{snapshot.name} has no primary key. Name the columns that identify a row with --key.", "key"
            )
        self._table = snapshot.table
        self._key_columns = [self._table.c[name] for name in snapshot.key]

    def check_output(self, connection: sa.Connection) -> None:
        """Raise `InputError` unless the table can be updated and the key identifies each row."""
        if not self.database.can_update(connection, self._table):
            _raise_unwritable(
                f"{self.snapshot.name} is a view that cannot be updated, or you lack the privilege to update it. "
                "Write a new table instead.",
                "update",
            )
        is_invalid = sa.or_(sa.func.count() > 1, *(column.is_(None) for column in self._key_columns))
        statement = sa.select(*self._key_columns).group_by(*self._key_columns).having(is_invalid).limit(1)
        if key_values := connection.execute(statement).first():
            _raise_unwritable(
                f"The key of {self.snapshot.name} must be unique and never NULL, which fails at "
                f"{format_key(self.snapshot.key, key_values)}. Name other columns with --key.",
                "key",
            )

    def write_rows(self, connection: sa.Connection, schema: pa.Schema, edited_rows: EditedRows) -> None:
        for name in set(schema.names) - set(self._columns):
            _raise_unwritable(f"An update cannot add the column {name!r}. Write a new table instead.", "update")
        edited_names = {
            name
            for _, original, edited in self._iter_batches(edited_rows)
            for name in self._columns
            if _find_edited_cells(original[name], edited[name]).any()
        }
        if not (names := [name for name in self._columns if name in edited_names]):
            return
        self.check_output(connection)
        staged, row_count = self._stage_edits(connection, names, edited_rows)
        staged_key = [staged.c[f"key_{index}"] for index in range(len(self._key_columns))]
        conditions, assignments = [column == key for column, key in zip(self._key_columns, staged_key, strict=True)], {}
        for index, name in enumerate(names):
            column, is_edited = self._table.c[name], sa.func.substr(staged.c.flags, index + 1, 1) == "1"
            conditions.append(~is_edited | column.is_not_distinct_from(staged.c[f"old_{index}"]))
            assignments[column] = sa.case((is_edited, staged.c[f"new_{index}"]), else_=column)
        # OR ABORT overrides a constraint's ON CONFLICT REPLACE, which would delete other rows.
        update = sa.update(self._table).prefix_with("OR ABORT", dialect="sqlite").where(*conditions).values(assignments)
        with connection.begin_nested() as savepoint:
            if connection.execute(update).rowcount == row_count:
                return
            savepoint.rollback()
        unmatched = sa.select(*staged_key).outerjoin_from(staged, self._table, sa.and_(*conditions))
        key_values = connection.execute(unmatched.where(self._key_columns[0].is_(None)).limit(1)).first()
        _raise_unwritable(
            f"Cannot update {self.snapshot.name}: "
            + (
                f"the row {format_key(self.snapshot.key, key_values)} was changed or deleted after it was read."
                if key_values
                else "a trigger, a policy or a concurrent transaction changed which rows the update reaches."
            )
            + " The database is unchanged."
        )

    def _stage_edits(
        self, connection: sa.Connection, names: list[str], edited_rows: EditedRows
    ) -> tuple[sa.TableClause, int]:
        """Create the staging table for the edited columns `names`. Return it and its row count.

        Each edited row has its key, its old and new cells, and a "1" or "0" in `flags` for each of `names`.
        """
        definitions = [ColumnDefinition("flags", sa.Text())] + [
            ColumnDefinition(f"{prefix}_{index}", self._columns[name])
            for prefix, group in (("key", self.snapshot.key), ("old", names), ("new", names))
            for index, name in enumerate(group)
        ]
        staged, row_count = build_table_clause(_STAGING_TABLE, None, (each.name for each in definitions)), 0
        self.database.create_table(connection, staged, definitions, self._table, temporary=True)
        for stored, original, edited in self._iter_batches(edited_rows):
            is_edited = np.column_stack([_find_edited_cells(original[name], edited[name]) for name in names])
            if not len(rows := np.flatnonzero(is_edited.any(axis=1))):
                continue
            flags = pa.array(np.where(is_edited[rows], b"1", b"0").view(f"S{len(names)}").ravel()).cast(TEXT_TYPE)
            columns = [stored[name] for name in (*self.snapshot.key, *names)] + [
                self._apply_edits(name, stored[name], edited[name], mask)
                for name, mask in zip(names, is_edited.T, strict=True)
            ]
            self.database.insert_batch(
                connection, staged, [self.database.encode_cells(flags, None), *(cells.take(rows) for cells in columns)]
            )
            row_count += len(rows)
        return staged, row_count


def _find_edited_cells(old: pa.ChunkedArray, new: pa.ChunkedArray) -> np.ndarray:
    if old.type == pa.null():
        return pc.is_valid(new).to_numpy()
    is_equal = pc.equal(old, new)
    if pa.types.is_floating(old.type):
        is_equal = pc.or_(is_equal, pc.and_(pc.is_nan(old), pc.is_nan(new)))
    return ~pc.coalesce(is_equal, pc.and_(pc.is_null(old), pc.is_null(new))).to_numpy()


def _holds_only_dates(field: pa.Field, edited_rows: EditedRows) -> bool:
    """Return whether `field` has local timestamps that are all midnights, which is how pandas holds dates."""
    if not pa.types.is_timestamp(field.type) or field.type.tz:
        return False
    return all(pc.floor_temporal(rows[field.name], unit="day").equals(rows[field.name]) for rows in edited_rows())


def _to_sql_type(arrow_type: pa.DataType) -> sa.types.TypeEngine[Any]:
    if pa.types.is_timestamp(arrow_type):
        return sa.DateTime(timezone=arrow_type.tz is not None)
    sql_types: dict[pa.DataType, sa.types.TypeEngine[Any]] = {
        pa.bool_(): sa.Boolean(),
        pa.int64(): sa.BigInteger(),
        pa.float64(): sa.Double(),
        pa.date32(): sa.Date(),
    }
    return sql_types.get(arrow_type, sa.Text())


def _raise_unwritable(message: str, option: str | None = None) -> NoReturn:
    raise InputError(message, code=ErrorCode.UNWRITABLE_OUTPUT, option=option)
