"""Read a table or a query from a database, and write its edits to a new table or back by key.

The rows are read once into a `Snapshot`, so that no transaction is open while a model is trained. This module tells
databases and their tables from files. Unlike the other modules of the package, it does not import SQLAlchemy.
"""

import os
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from itp.errors import ErrorCode, InputError
from itp.files.export import KNOWN_SUFFIXES
from itp.files.output import is_sqlite_file
from itp.locations import Location, is_database_url, split_suffixes, to_path

T = TypeVar("T")
# The output that stands for an update of the table that was read.
SOURCE_TABLE = "<source table>"


def is_database(source: Location) -> bool:
    """Return whether `source` is a database URL or a SQLite file."""
    path = to_path(source)
    return is_sqlite_file(path) if path else is_database_url(source)


def get_snapshot(table: object) -> Any:
    """Return the `Snapshot` of a `Table` or a `TableReader`, or None if its source is not a database."""
    return getattr(getattr(table, "loaded_table", table), "snapshot", None)


def is_table_name(output: Location) -> bool:
    """Return whether an output of a database source names a table: it has neither a directory nor a file extension."""
    if not isinstance(output, str) or output == "-" or {"/", os.sep} & set(output):
        return False
    _, suffix, compression_suffix = split_suffixes(output)
    return not compression_suffix and suffix.lower() not in KNOWN_SUFFIXES


def format_key(names: Collection[str], values: Collection[Any]) -> str:
    """Return a row's address, such as "store=3, day=2024-03-01"."""
    return ", ".join(f"{name}={'NULL' if value is None else value}" for name, value in zip(names, values, strict=True))


def number_table_names(name: str, numbers: Iterable[int]) -> list[str]:
    """Return name_1, name_2 and so on, or just `name` if there are no `numbers`."""
    return [f"{name}_{number}" for number in numbers] or [name]


def resolve_update(output: T, update: bool, option: str, source: object) -> T | str:
    """Return `SOURCE_TABLE` if `update` is set, else `output`, which is the value of the parameter `option`.

    `source` is a location, or a table that is already read or open.
    """
    if update and not (is_database(source) if isinstance(source, str | os.PathLike) else get_snapshot(source)):
        raise InputError(
            "update changes a database table. To replace a file, name it as the output.",
            code=ErrorCode.INVALID_OPTION,
            option="update",
        )
    if update and output is not None:
        raise InputError(
            f"update changes the table that is read, so it cannot be combined with {option}.",
            code=ErrorCode.INVALID_OPTION,
            option="update",
        )
    return SOURCE_TABLE if update else output
