"""Connect to a database, and copy the rows of a table or a query to a temporary file with one statement."""

import pickle
import re
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import count
from os import SEEK_END, fspath
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import pyarrow as pa

from itp.columns.frames import ColumnLookup, to_name_list
from itp.errors import ErrorCode, InputError, needs_extra
from itp.files import limits
from itp.files.database import number_table_names
from itp.locations import Location, Origin, format_location, is_url, to_path

with needs_extra("sql"):
    import sqlalchemy as sa

    from itp.files.database.base import TEXT_TYPE, Database, DatabaseColumn, StoredCells, build_table_clause, quote_name
    from itp.files.database.sqlite import SqliteDatabase

_MAX_LISTED_TABLES = 20
# With such an "@", the URL parser would take a part of the password for the host, which errors quote.
_AMBIGUOUS_URL_PATTERN = re.compile(r"://[^/:]*:.*[@?].*@", re.DOTALL)


def open_database(source: Location) -> Database:
    """Return the database of a URL or a SQLite file, without connecting to it."""
    name = format_location(source)
    if not is_url(source):
        return SqliteDatabase(to_path(source) or Path(), name)
    url = _parse_url(fspath(source))
    if url.get_backend_name() == "sqlite":
        return SqliteDatabase(Path(url.database or "").expanduser(), name)
    try:
        if url.get_backend_name() not in ("postgresql", "postgres"):
            return Database(url, name)
        with needs_extra("sql"):
            from itp.files.database.postgresql import PostgresqlDatabase

            return PostgresqlDatabase(url, name)
    except (ModuleNotFoundError, sa.exc.NoSuchModuleError) as error:
        raise InputError(f"its driver is not installed: {error}.", code=ErrorCode.MISSING_EXTRA) from None
    except sa.exc.ArgumentError:
        message = "the URL's query string has an invalid host or port."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="source") from None


def _parse_url(text: str) -> sa.URL:
    scheme, separator, rest = text.partition("://")
    try:
        if not _AMBIGUOUS_URL_PATTERN.search(text):
            return sa.make_url(scheme.lower() + separator + rest)
    except sa.exc.ArgumentError:
        pass  # its message can quote the password
    raise InputError(
        "the URL is not of the form DIALECT://USER:PASSWORD@HOST:PORT/DATABASE. "
        "In a password, write @ as %40 and ? as %3F.",
        code=ErrorCode.INVALID_OPTION,
        option="source",
    )


def find_table(connection: sa.Connection, name: str | None) -> sa.TableClause:
    """Return the table or view `name`, which may be "schema.table". None selects the database's only table."""
    inspector = sa.inspect(connection)
    names = inspector.get_table_names()
    if name is None and len(names) == 1:
        return build_table_clause(names[0], None)
    if name is not None:
        schema, _, unqualified_name = name.partition(".")
        if inspector.has_table(name):
            return _build_stored_table_clause(inspector, name, None)
        if schema in inspector.get_schema_names() and inspector.has_table(unqualified_name, schema):
            return _build_stored_table_clause(inspector, unqualified_name, schema)
    cause = "name the table to read with --table, or give --query" if name is None else f"it has no table {name!r}"
    listing = ", ".join(map(repr, sorted(names)[:_MAX_LISTED_TABLES])) + ", ..." * (len(names) > _MAX_LISTED_TABLES)
    raise InputError(
        f"{cause}. " + (f"Its tables are {listing}." if names else "Its default schema has no tables."),
        code=ErrorCode.INVALID_OPTION,
        option="table",
    )


def _build_stored_table_clause(inspector: sa.Inspector, name: str, schema: str | None) -> sa.TableClause:
    """Return the existing table `name` in its stored spelling. SQLite ignores case, but its reflection does not."""
    names = [*inspector.get_table_names(schema), *inspector.get_view_names(schema)]
    matches = (stored for stored in names if stored.encode().lower() == name.encode().lower())
    is_case_sensitive = inspector.dialect.name != "sqlite"
    return build_table_clause(name if is_case_sensitive else next(matches, name), schema)


def make_table_names(
    database: Database, source_table: str | None, query: str | None, label: str, numbers: Sequence[int]
) -> list[str]:
    """Return unused names such as orders_filled or orders_filled_2, with one for each of `numbers` if there are any."""
    with database.begin_read() as connection:
        table = find_table(connection, source_table) if query is None else build_table_clause("query", None)
        # A dot or a slash would turn the name into that of a schema or a file.
        prefix, inspector = re.sub(r"[./\\]", "_", f"{table.name}_{label}"), sa.inspect(connection)
        candidates = (number_table_names(prefix + f"_{n}" * (n > 1), numbers) for n in count(1))
        return next(names for names in candidates if not any(inspector.has_table(name, table.schema) for name in names))


class Snapshot:
    """The rows of a table or a query at one instant. Each batch is kept both as stored and as Arrow values."""

    def __init__(
        self, database: Database, table: str | None, query: str | None, key: str | Sequence[str] | None
    ) -> None:
        if table is not None and query is not None:
            raise InputError("give either --table or --query, not both.", code=ErrorCode.INVALID_OPTION, option="query")
        self.database, self.row_count, self.byte_count = database, 0, 0
        self.origin = Origin(database.name, is_replaceable=False)
        self.table: sa.TableClause | None = None  # None for a query
        self.primary_key: list[str] = []
        self._generated_columns: list[str] = []
        self._file = SpooledTemporaryFile(limits.IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with database.begin_read() as connection:
            statement = (
                self._describe_table(connection, table) if query is None else self._describe_query(connection, query)
            )
            names = ColumnLookup([column.name for column in self.columns])
            key_names = self.primary_key if key is None else to_name_list(key)
            self.key = list(dict.fromkeys(self.columns[names.get_index(name, "key")].name for name in key_names))
            if query is None and not database.has_stable_row_order:
                statement = statement.order_by(*(self.relation.c[name] for name in self.key))
            with closing(database.fetch_batches(connection, statement, len(self.columns))) as batches:  # type: ignore[type-var]
                self._stored_offsets = [self._add_stored_batch(batch) for batch in batches]
        if not self.row_count:
            raise InputError(f"{'the query' if query else 'the table'} has no rows.", code=ErrorCode.EMPTY_TABLE)
        self.schema = pa.schema([(column.name, (*column.arrow_types, TEXT_TYPE)[0]) for column in self.columns])
        self._offsets = [self._add_decoded_batch(batch) for batch in self.iter_stored_batches()]

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as None, so that a pickled `Table` holds no credentials."""
        return type(None), ()

    @property
    def name(self) -> str:
        """The source's name for display."""
        return f"{self.table.fullname if self.table is not None else 'a query'} in {self.database.name}"

    @property
    def locked_columns(self) -> list[str]:
        """The keys, the generated columns, and the columns of types that itp does not edit."""
        opaque_columns = [column.name for column in self.columns if not column.arrow_types]
        return [*self.key, *self.primary_key, *self._generated_columns, *opaque_columns]

    @property
    def number_columns(self) -> list[str]:
        """The columns that are decoded as text, but hold only numbers, "" and "?"."""
        return [column.name for column in self.columns if column.holds_only_numbers]

    def iter_batches(self) -> Iterator[pa.Table]:
        return map(self._load_batch, self._offsets)

    def iter_stored_batches(self) -> Iterator[list[StoredCells]]:
        return map(self._load_batch, self._stored_offsets)

    def _describe_table(self, connection: sa.Connection, name: str | None) -> Any:
        table, inspector = find_table(connection, name), sa.inspect(connection)
        self._describe_columns(connection, table)
        with warnings.catch_warnings(action="ignore", category=sa.exc.SAWarning):  # about types that it does not know
            reflected_columns = inspector.get_columns(table.name, table.schema)
            self.primary_key = inspector.get_pk_constraint(table.name, table.schema)["constrained_columns"]
        self._generated_columns = [column["name"] for column in reflected_columns if "computed" in column]
        self.table = build_table_clause(table.name, table.schema, (column.name for column in self.columns))
        self.relation: sa.FromClause = self.table
        return sa.select(self.table)

    def _describe_query(self, connection: sa.Connection, query: str) -> Any:
        # SQLAlchemy reads a colon as a parameter. The line break ends a trailing comment.
        statement = sa.text(query.rstrip("; \t\r\n").replace(":", r"\:") + "\n")
        self._describe_columns(connection, statement.columns().subquery())
        self.relation = statement.columns(*(sa.column(quote_name(column.name)) for column in self.columns)).subquery()
        return statement

    def _describe_columns(self, connection: sa.Connection, relation: sa.FromClause) -> None:
        self.columns = self.database.describe_columns(connection, relation)
        names = [column.name for column in self.columns]
        if not names:
            raise InputError("the table has no columns.", code=ErrorCode.EMPTY_TABLE)
        limits.check_used_columns(len(names))
        if len(set(names)) < len(names):
            name = max(names, key=names.count)
            raise InputError(
                f"the query has two columns named {name!r}. Rename one with AS.",
                code=ErrorCode.INVALID_OPTION,
                column=name,
                option="query",
            )

    def _add_stored_batch(self, batch: list[StoredCells]) -> int:
        self.row_count += len(batch[0])
        for cells, column in zip(batch, self.columns, strict=True):
            remaining: list[pa.DataType] = []
            for arrow_type in column.arrow_types:
                # Text can hold whatever another type can, and is the slowest to convert to.
                if (remaining and arrow_type == TEXT_TYPE) or self._can_decode(cells, column, arrow_type):
                    remaining.append(arrow_type)
            column.arrow_types = remaining
        return self._save_batch(batch)

    def _can_decode(self, cells: StoredCells, column: DatabaseColumn, arrow_type: pa.DataType) -> bool:
        try:
            self.database.decode_cells(cells, column, arrow_type)
        except (ValueError, OverflowError):
            return False
        return True

    def _add_decoded_batch(self, batch: list[StoredCells]) -> int:
        arrays = [
            self.database.decode_cells(cells, column, next(iter(column.arrow_types), None))
            for cells, column in zip(batch, self.columns, strict=True)
        ]
        rows = pa.table(arrays, schema=self.schema)
        self.byte_count += rows.nbytes
        return self._save_batch(rows)

    def _save_batch(self, batch: Any) -> int:
        """Append `batch` to the temporary file, and return its offset."""
        offset = self._file.seek(0, SEEK_END)
        pickle.dump(batch, self._file, pickle.HIGHEST_PROTOCOL)
        return offset

    def _load_batch(self, offset: int) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file)
