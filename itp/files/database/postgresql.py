"""PostgreSQL. Rows travel through COPY in the server's text form, which every type restores without loss."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from itp.files.database import base
from itp.files.database.base import (
    TEXT_TYPE,
    ColumnDefinition,
    DatabaseColumn,
    StoredCells,
    WritableDatabase,
    group_into_batches,
    quote_name,
    select_no_rows,
)

# The keepalive settings detect a silently dropped connection within two minutes.
_DEFAULT_CONNECTION_OPTIONS = {
    "connect_timeout": "10",
    "keepalives_idle": "60",
    "keepalives_interval": "10",
    "keepalives_count": "6",
}
_MAX_DECIMAL_PRECISION = 38  # of decimal128
_ARROW_TYPES = {
    **{name: [pa.int64()] for name in ("int2", "int4", "int8")},
    **{name: [pa.float64()] for name in ("float4", "float8")},
    "numeric": [pa.int64(), pa.decimal128(_MAX_DECIMAL_PRECISION, 0), pa.float64()],
    "bool": [pa.bool_()],
    "date": [pa.date32()],
    "timestamp": [pa.timestamp("us")],
    "timestamptz": [pa.timestamp("us", "UTC")],
    "uuid": [],
}
_EDITABLE_CATEGORIES = "SEND"  # of pg_type: strings, enums, numbers, and dates and times
_UPDATE_EVENT_BIT = 4  # in the result of pg_relation_is_updatable
# The driver does not interpolate a COPY statement, so a "%" in it must not be doubled.
_COPY_DIALECT = postgresql.dialect(paramstyle="named")


class PostgresqlDatabase(WritableDatabase):
    def __init__(self, url: sa.URL, name: str) -> None:
        options = {**_DEFAULT_CONNECTION_OPTIONS, **url.query, "client_encoding": "utf8"}
        super().__init__(url.set(drivername="postgresql+psycopg", query=options), name, use_native_hstore=False)

    def prepare_transaction(self, connection: sa.Connection, writes: bool) -> None:
        settings = {
            "transaction_read_only": "on",
            "lock_timeout": f"{1000 * base.LOCK_TIMEOUT_SECONDS:.0f}",
            "DateStyle": "ISO",
            "extra_float_digits": "3",  # with less than 1, floats are rounded
        }
        if writes:
            del settings["transaction_read_only"]
        connection.execute(sa.select(*(sa.func.set_config(name, value, True) for name, value in settings.items())))

    def describe_columns(self, connection: sa.Connection, relation: sa.FromClause) -> list[DatabaseColumn]:
        with connection.execute(select_no_rows(relation)) as result:
            fields: list[Any] = list(result.cursor.description or ())
        rows = connection.execute(
            sa.text(
                "SELECT oid, typname, CAST(typcategory AS text) FROM pg_type WHERE oid = ANY(CAST(:oids AS oid[]))"
            ),
            {"oids": [field.type_code for field in fields]},
        )
        types = {oid: (name, category) for oid, name, category in rows}
        return [DatabaseColumn(field.name, _list_arrow_types(field, *types[field.type_code])) for field in fields]

    def fetch_batches(
        self, connection: sa.Connection, statement: Any, column_count: int
    ) -> Iterator[list[StoredCells]]:
        sql = f"COPY ({statement.compile(dialect=_COPY_DIALECT)}) TO STDOUT (FORMAT csv, FORCE_QUOTE *)"
        with connection.connection.cursor() as cursor, cursor.copy(sql) as copy:  # type: ignore[attr-defined]
            # The protocol sends each row as one message.
            for rows in group_into_batches(((row, 1, len(row)) for row in copy), column_count):
                yield _parse_csv(b"".join(rows), column_count)

    def decode_cells(self, cells: StoredCells, column: DatabaseColumn, arrow_type: pa.DataType | None) -> pa.Array:
        if arrow_type == pa.bool_():
            return pc.equal(cells, "t")
        return cells.cast(arrow_type or TEXT_TYPE)  # type: ignore[union-attr]

    def encode_cells(self, values: pa.Array, column: DatabaseColumn | None) -> StoredCells:
        return values.cast(TEXT_TYPE)

    def can_update(self, connection: sa.Connection, table: sa.TableClause) -> bool:
        relation = sa.cast(_COPY_DIALECT.identifier_preparer.format_table(table), postgresql.REGCLASS)
        events = sa.func.pg_relation_is_updatable(relation, True)
        mask, is_granted = connection.execute(
            sa.select(events, sa.func.has_any_column_privilege(relation, "UPDATE"))
        ).one()
        return bool(mask & _UPDATE_EVENT_BIT and is_granted)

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
        # CREATE TABLE AS copies every type, also one that SQLAlchemy does not know.
        expressions = [
            (
                source.c[definition.type_source.name]
                if isinstance(definition.type_source, DatabaseColumn)
                else sa.cast(sa.null(), definition.type_source)
            ).label(quote_name(definition.name))
            for definition in definitions
        ]
        statement = sa.select(*expressions).where(sa.false()).into(table.name, schema=table.schema, temporary=temporary)
        connection.execute(statement)
        if primary_key:
            statement.table.append_constraint(constraint := sa.PrimaryKeyConstraint(*primary_key))
            connection.execute(sa.schema.AddConstraint(constraint))

    def insert_batch(self, connection: sa.Connection, table: sa.TableClause, columns: list[StoredCells]) -> None:
        # Arrow quotes every string and leaves a null empty, which is how COPY tells them apart.
        rows = pa.table(columns, names=[str(index) for index in range(len(columns))])
        arrow_csv.write_csv(rows, data := BytesIO(), arrow_csv.WriteOptions(include_header=False))
        sql = f"COPY {_COPY_DIALECT.identifier_preparer.format_table(table)} FROM STDIN (FORMAT csv)"
        with connection.connection.cursor() as cursor, cursor.copy(sql) as copy:  # type: ignore[attr-defined]
            copy.write(data.getvalue())


def _list_arrow_types(field: Any, type_name: str, category: str) -> list[pa.DataType]:
    """Return the types for a result's `field`. Text is the last, for values such as the date "infinity"."""
    if type_name == "numeric" and field.precision and 0 <= field.scale <= field.precision <= _MAX_DECIMAL_PRECISION:
        return [pa.decimal128(field.precision, field.scale), pa.float64(), TEXT_TYPE]
    is_editable = type_name in _ARROW_TYPES or category in _EDITABLE_CATEGORIES
    return [*_ARROW_TYPES.get(type_name, []), TEXT_TYPE] if is_editable else []


def _parse_csv(data: bytes, column_count: int) -> list[StoredCells]:
    names = [str(index) for index in range(column_count)]
    rows = arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(column_names=names, block_size=len(data) + 1),
        arrow_csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, TEXT_TYPE),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return [cells.combine_chunks() for cells in rows.columns]
