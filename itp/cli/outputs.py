"""Choose and validate a command's output paths before the slow work starts."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from itp.errors import ErrorCode, InputError
from itp.locations import (
    format_location,
    get_file_name,
    get_suffix,
    is_database_url,
    is_url,
    is_web_url,
    split_query,
    split_suffixes,
    to_path,
)

if TYPE_CHECKING:
    from itp.files import Table
    from itp.files.chunked import TableReader


class OutputPaths:
    """Prevents a command from overwriting its inputs, or from writing two outputs to one path."""

    def __init__(self, *inputs: str | None) -> None:
        self._inputs = [path for path in inputs if path is not None]
        if self._inputs.count("-") > 1:
            raise InputError("Only one file can come from standard input.", code=ErrorCode.INVALID_OPTION)
        self._option_by_path: dict[str, str] = {}

    def register_file(self, option_name: str, path: str | None, *, may_replace: str | None = None) -> None:
        """Register a writable output file. `may_replace` is the one input that it may overwrite."""
        if path is not None:
            if path != "-":
                from itp.files.output import check_writable

                check_writable(path)
            self._register_distinct_path(option_name, path, may_replace)

    def register_table_copy(self, option_name: str, path: str | None, data: str, *, may_replace: bool = True) -> None:
        """Register an edited copy of `data`. A directory's copy is checked later, once its files are known."""
        if path is not None and not is_database_table(data, path):
            may_be_directory = is_url(data) or bool((data_path := to_path(data)) and data_path.is_dir())
            register = self._register_distinct_path if may_be_directory else self.register_file
            register(option_name, path, may_replace=data if may_replace else None)

    def _register_distinct_path(self, option_name: str, path: str, may_replace: str | None) -> None:
        from itp.files.output import check_outside, is_inside, is_same_file

        for other, other_option in self._option_by_path.items():
            if is_same_file(path, other):
                raise InputError(
                    f"{other_option} and {option_name} would both write to {format_output_name(path)}. "
                    "Give each its own path.",
                    code=ErrorCode.UNWRITABLE_OUTPUT,
                )
            if is_inside(path, other) or is_inside(other, path):
                raise InputError(
                    f"{other_option} and {option_name} name a directory and a path inside it. Use separate paths.",
                    code=ErrorCode.UNWRITABLE_OUTPUT,
                )
        self._option_by_path[path] = option_name
        protected_inputs = list(self._inputs)
        if may_replace in protected_inputs:
            protected_inputs.remove(may_replace)
        if path != "-" and any(is_same_file(path, other) for other in protected_inputs):
            raise InputError(
                f"{option_name} would replace {format_location(path)}, which this command reads. Name another file.",
                code=ErrorCode.UNWRITABLE_OUTPUT,
            )
        for directory in self._inputs:
            check_outside(path, directory)

    def register_frame_export(self, option_name: str, path: str | None) -> None:
        """Register a new table, and check that its extension is a supported format."""
        self.register_file(option_name, path)
        if path is not None:
            from itp.files.export import check_format

            check_format(path)

    @staticmethod
    def check_output_format(table: "Table | TableReader", path: str, highlight: bool) -> None:
        """Check that `table` can be written in the format of `path`, and that it supports `highlight`.

        Prints what the copy will lack, if the input's format cannot be edited.
        """
        from itp.files.table import Table, get_source
        from itp.reporting.terminal import Reporter

        target_suffix = table.get_target_suffix(path)
        for message in get_source(table if isinstance(table, Table) else table.head).describe_losses(target_suffix):
            Reporter(path).print_text(message, "yellow")
        if highlight and get_suffix(path) not in (".xlsx", ".xlsm"):
            raise InputError(
                f"--highlight needs a workbook, but the output is {format_output_name(path)}. Name an .xlsx file.",
                code=ErrorCode.INVALID_OPTION,
                option="highlight",
            )


def check_writable_directory(path: str) -> None:
    """Raise `InputError` unless the directory is writable or can be created."""
    if "://" in path:
        raise InputError(
            f"Cannot write in {format_location(path)}: name a local directory.", code=ErrorCode.UNWRITABLE_OUTPUT
        )
    directory = Path(path).expanduser().absolute()
    existing_ancestor = next(ancestor for ancestor in (directory, *directory.parents) if path_exists(str(ancestor)))
    if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK | os.X_OK):
        cause = "read-only" if existing_ancestor.is_dir() else "not a directory"
        raise InputError(f"Cannot write in {path}: {existing_ancestor} is {cause}.", code=ErrorCode.UNWRITABLE_OUTPUT)


def make_sibling_path(source: str, label: str = "", suffix: str | None = None, numbers: Iterable[int] = ()) -> str:
    """Return an unused path next to `source`: data.filled.csv, then data.filled-2.csv.

    An earlier result is never replaced, because it may have been edited. With `numbers`, all paths from
    `make_numbered_paths` must be unused.
    """
    if source == "-":
        return "-"
    if is_web_url(source) or is_database_url(source):  # it holds no files, so the output goes to the working directory
        name = get_file_name(source) or "table"
    elif is_url(source):
        name = split_query(source)[0].rstrip("/")
    else:
        path = to_path(source) if "://" in source else Path(source)
        assert path
        name = str(path.resolve() if path.name in ("", "..") else path)  # a directory such as "."
    stem, format_suffix, compression_suffix = split_suffixes(name)
    if suffix is None:
        suffix = ".xlsx" if _is_converted_workbook(source) else format_suffix + compression_suffix
    prefix, numbers = ".".join(filter(None, (stem, label))), list(numbers)
    names = (f"{prefix}{f'-{n}' if n > 1 else ''}{suffix}" for n in count(1))
    return next(name for name in names if not any(map(path_exists, make_numbered_paths(name, numbers) or [name])))


def _is_converted_workbook(source: str) -> bool:
    """Return whether `source` is an .xls, .xlsb or .ods workbook. Many programs name their text exports .xls."""
    if get_suffix(source) not in (".xls", ".xlsb", ".ods"):
        return False
    if not ((path := to_path(source)) and path.is_file()):
        return True
    from itp.files import annotate_read_errors
    from itp.files.inputs import open_input

    with annotate_read_errors(source), ExitStack() as stack:
        return open_input(source, path, stack, in_memory=False).detect_format() != "text"


def make_numbered_paths(name: str, numbers: Iterable[int]) -> list[str]:
    """Insert each number before the extension: data.1.csv, data.2.csv."""
    prefix, suffix, compression_suffix = split_suffixes(name.rstrip("/"))
    if suffix == ".draw":  # the label of a path that has no extension
        prefix, suffix = prefix + suffix, ""
    return [f"{prefix}.{number}{suffix}{compression_suffix}" for number in numbers]


def is_database_table(data: str, output: str) -> bool:
    """Return whether `output`, for an edited copy of `data`, is a table in the database `data`."""
    from itp.files.database import is_database, is_table_name

    return is_table_name(output) and is_database(data)


def format_copy_name(data: str, output: str) -> str:
    """Return the name of an edited copy of `data` for a summary."""
    from itp.files.database import SOURCE_TABLE

    if not is_database_table(data, output):
        return format_output_name(output)
    return f"{'the source table' if output == SOURCE_TABLE else f'the new table {output}'} in {format_location(data)}"


def format_output_name(path: str) -> str:
    return "standard output" if path == "-" else format_location(path)


def path_exists(path: str) -> bool:
    if is_url(path):
        from itp.files.remote import get_url_info

        return get_url_info(path) is not None
    return os.path.lexists(to_path(path) or path)
