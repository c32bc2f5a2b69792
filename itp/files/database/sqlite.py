"""SQLite, in which any column can hold any type of value, and a declared type is only a hint."""

import datetime as dt
import re
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from itp.columns.encoding import to_object_array
from itp.errors import ErrorCode, InputError
from itp.files.cells import MASK_TEXT
from itp.files.database import base
from itp.files.database.base import (
    TEXT_TYPE,
    ColumnDefinition,
    DatabaseColumn,
    StoredCells,
    WritableDatabase,
    quote_name,
    select_no_rows,
)

_VIEW_NAME = "itp_source_columns"
_TEXT_AFFINITY_PATTERN = re.compile(r"(?!.*INT).*(CHAR|CLOB|TEXT)", re.IGNORECASE)  # such a column stores no number
_NUMBER_PATTERN = re.compile(r"-?(?:0|[1-9][0-9]{0,18})(?P<fraction>(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)")
_PLAIN_TYPE_PATTERN = re.compile(r"\w*( (BIG )?(INT|PRECISION|CHARACTER|VARYING))?( ?\(\d+(, ?\d+)?\))?", re.IGNORECASE)


class _DeclaredType(sa.types.UserDefinedType[Any]):
    """A type with the spelling of an existing column's, which SQLAlchemy's reflection would normalize."""

    cache_ok = True

    def __init__(self, declaration: str) -> None:
        self.declaration = declaration

    def get_col_spec(self, **_: Any) -> str:
        return self.declaration


class SqliteDatabase(WritableDatabase):
    has_stable_row_order = True

    def __init__(self, path: Path, name: str) -> None:
        if not path.is_file():
            raise InputError("there is no such file.", code=ErrorCode.FILE_NOT_FOUND)
        # Unlike "ro", "rw" can roll back the journal of a killed writer. It also opens a read-only file.
        uri = f"{path.resolve().as_uri()}?mode=rw"
        super().__init__(
            sa.make_url("sqlite://"),
            name,
            creator=lambda: sqlite3.connect(uri, base.LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True),
        )

    def prepare_transaction(self, connection: sa.Connection, writes: bool) -> None:
        connection.exec_driver_sql("PRAGMA foreign_keys = ON")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    def describe_columns(self, connection: sa.Connection, relation: sa.FromClause) -> list[DatabaseColumn]:
        # The driver does not report the declared types of a result, but a view has them.
        connection.execute(sa.CreateView(select_no_rows(relation), _VIEW_NAME, temporary=True))
        rows = connection.execute(sa.text("SELECT name, type FROM pragma_table_info(:view)"), {"view": _VIEW_NAME})
        return [DatabaseColumn(name, _list_arrow_types(declared.upper()), declared) for name, declared in rows]

    def decode_cells(self, cells: StoredCells, column: DatabaseColumn, arrow_type: pa.DataType | None) -> pa.Array:
        if arrow_type == pa.bool_():
            if not set(cells) <= {0, 1, None}:
                raise ValueError(f"{column.name!r} has cells other than 0 and 1")
            return super().decode_cells(cells, column, pa.int64()).cast(arrow_type)
        if arrow_type == pa.timestamp("us"):
            texts = super().decode_cells(cells, column, TEXT_TYPE)
            column.longest_date_text = max([column.longest_date_text, *texts.drop_null().to_pylist()], key=len)
            return texts.cast(arrow_type)
        if arrow_type == TEXT_TYPE and not _TEXT_AFFINITY_PATTERN.match(column.declared_type):
            values = [cell for cell in cells if cell not in (None, "", MASK_TEXT)]
            numbers = [value for value in values if isinstance(value, int | float)]
            column.number_count += len(numbers)
            column.text_count += len(values) - len(numbers)
            column.has_long_integers |= any(isinstance(number, int) and abs(number) > 2**53 for number in numbers)
        return super().decode_cells(cells, column, arrow_type)

    def encode_cells(self, values: pa.Array, column: DatabaseColumn | None) -> StoredCells:
        if values.type == TEXT_TYPE and column and column.number_count > column.text_count:
            return to_object_array([text and _parse_number(text) for text in values.to_pylist()])
        if not pa.types.is_temporal(values.type):
            return to_object_array(values.to_pylist())
        example = column.longest_date_text if column else ""
        return to_object_array([value and _format_date(value, example) for value in values.to_pylist()])

    def can_update(self, connection: sa.Connection, table: sa.TableClause) -> bool:
        # Even with an INSTEAD OF trigger, SQLite reports no changed rows for a view.
        return table.name not in sa.inspect(connection).get_view_names(table.schema)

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
        columns = [
            sa.Column(quote_name(definition.name), self._get_column_type(definition), nullable=True)
            for definition in definitions
        ]
        sa.Table(
            table.name,
            sa.MetaData(),
            *columns,
            sa.PrimaryKeyConstraint(*primary_key),
            schema=table.schema,
            prefixes=["TEMPORARY"] * temporary,
        ).create(connection)

    def _get_column_type(self, definition: ColumnDefinition) -> sa.types.TypeEngine[Any]:
        if not isinstance(definition.type_source, DatabaseColumn):
            return definition.type_source
        declared = definition.type_source.declared_type
        if declared.upper() == "ANY":  # outside a STRICT table, it would convert text to numbers
            return _DeclaredType("")
        is_plain = _PLAIN_TYPE_PATTERN.fullmatch(declared)
        return _DeclaredType(
            declared if is_plain else self._engine.dialect.identifier_preparer.quote_identifier(declared)
        )

    def insert_batch(self, connection: sa.Connection, table: sa.TableClause, columns: list[StoredCells]) -> None:
        statement = sa.insert(table).compile(connection)  # positional parameters are several times as fast
        connection.exec_driver_sql(str(statement), list(zip(*columns, strict=True)))


def _list_arrow_types(declared_type: str) -> list[pa.DataType]:
    if "JSON" in declared_type:
        return []
    hinted = [pa.bool_()] * ("BOOL" in declared_type) + [pa.timestamp("us")] * declared_type.startswith(
        ("DATE", "TIME")
    )
    return [pa.null(), *hinted, pa.int64(), pa.float64(), TEXT_TYPE]


def _parse_number(text: str) -> int | float | str:
    """Return the number that `text` spells, or `text` itself if a number would lose a leading zero or a digit."""
    if not (match := _NUMBER_PATTERN.fullmatch(text)):
        return text
    return float(text) if match["fraction"] else int(text) if abs(int(text)) < 2**63 else text


def _format_date(value: dt.date, example: str) -> str:
    """Format `value` in ISO 8601 with the separator and resolution of `example`, as SQLite compares the text."""
    if not (example and isinstance(value, dt.datetime)):
        return str(value)
    return value.isoformat(example[10:11] or " ", "microseconds")[: len(example)]
