"""Read tables from files in any supported format, and write back only the changed cells."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from tempfile import gettempdir
from typing import TYPE_CHECKING, Any

from itp.errors import ErrorCode, InputError
from itp.files.cells import ParseOptions
from itp.files.csv import CsvSource
from itp.files.database import is_database
from itp.files.export import write_frame
from itp.files.inputs import FileFormat, InputFile, fetch_local_path, open_input
from itp.files.jsonl import JsonlSource
from itp.files.layout import detect_layout
from itp.files.output import annotate_disk_errors, atomic_write
from itp.files.parsing import parse_grid
from itp.files.table import Table
from itp.locations import format_location

if TYPE_CHECKING:
    from itp.files.database.snapshot import Snapshot

__all__ = ["Table", "atomic_write", "read_table", "write_frame"]

WORKBOOK_FORMATS = ("xlsx", "xls", "xlsb", "ods")


@dataclass
class ReaderOptions:
    """The options of `read_table`."""

    sheet: str | int | None = None
    header: int | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    text_columns: Collection[str] = ()
    table: str | None = None
    query: str | None = None
    key: str | Sequence[str] | None = None

    @property
    def parse_options(self) -> ParseOptions:
        return ParseOptions(self.decimal, self.day_first)


def read_table(
    source: str | os.PathLike[str],
    *,
    sheet: str | int | None = None,
    header: int | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    text_columns: Collection[str] = (),
    table: str | None = None,
    query: str | None = None,
    key: str | Sequence[str] | None = None,
) -> Table:
    """Read a table from a file, a URL, a database or standard input.

    The formats are CSV, TSV, JSON Lines, xlsx, xls, xlsb, ods, Parquet, Arrow IPC, Stata and SPSS, each optionally
    compressed. The whole file is read into memory; see `open_table` for larger files. Titles, comments, units and
    footers are skipped. Each option overrides what is otherwise detected from the file.

    Parameters
    ----------
    source : str or path-like
        The file's path, an fsspec URL such as "s3://bucket/orders.csv.gz", or "-" for standard input. A database is a
        SQLite file, or a URL such as "postgresql://host/shop".
    sheet : str or int, optional
        A workbook's sheet, by name or by position from 1. The default is the first visible sheet that is not much
        smaller than the largest.
    header : int, optional
        The header's row number from 1, or 0 if there is no header.
    encoding : str, optional
        The Python codec of a text file, such as "cp1250".
    delimiter : str, optional
        One ASCII character, or "comma", "semicolon", "tab", "pipe" or "space".
    decimal : {".", ","}, optional
        The decimal mark of numbers that are stored as text.
    day_first : bool, optional
        Whether 01/02/2024 is 1 February rather than 2 January.
    text_columns : collection of str, default=()
        The columns to read as text, even if they look like numbers or dates.
    table : str, optional
        The database table or view, as "orders" or "schema.orders". The default is the database's only table.
    query : str, optional
        A SELECT statement to read instead of `table`.
    key : str or list of str, optional
        The columns that identify a database row, and are never changed. The default is the primary key.

    Returns
    -------
    Table
        The values in `frame`, what was detected in `notes`, and a `write` method that changes only edited cells.

    Raises
    ------
    InputError
        If the file is missing, unreadable, empty or too large, if an option is invalid, or if a number or date
        notation is ambiguous. In the last case, the message names the option to set.

    Examples
    --------
    >>> import pathlib, tempfile, itp
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "prices.csv")
    ...     _ = path.write_text("item;price\\ntea;1,50\\ncake;?\\n")
    ...     table = itp.read_table(path)
    >>> table.frame["price"].tolist()
    [1.5, nan]
    >>> table.mask["price"].tolist()
    [False, True]
    """
    options = ReaderOptions(sheet, header, encoding, delimiter, decimal, day_first, text_columns, table, query, key)
    with annotate_read_errors(source), ExitStack() as stack:
        if snapshot := read_snapshot(source, options):
            from itp.files.database.table import load_table

            return load_table(snapshot, text_columns)
        file = open_input(source, fetch_local_path(source, stack), stack, in_memory=True)
        return parse_file(file, detect_format(file, options), options)


def read_snapshot(source: str | os.PathLike[str], options: ReaderOptions) -> "Snapshot | None":
    """Return the rows that `options` select if `source` is a database, else None."""
    if not is_database(source):
        return None
    from itp.files.database.snapshot import Snapshot, open_database

    if options.sheet is not None:
        raise InputError("a database has no sheets. Use --table.", code=ErrorCode.INVALID_OPTION, option="sheet")
    return Snapshot(open_database(source), options.table, options.query, options.key)


def check_no_database_options(options: ReaderOptions) -> None:
    for option in ("table", "query", "key"):
        if getattr(options, option) is not None:
            raise InputError(f"it is not a database. Omit --{option}.", code=ErrorCode.INVALID_OPTION, option=option)


def detect_format(file: InputFile, options: ReaderOptions) -> FileFormat:
    check_no_database_options(options)
    file_format = file.detect_format()
    if options.sheet is not None and file_format not in WORKBOOK_FORMATS:
        raise InputError(
            "it is not a workbook, so it has no sheets. Omit --sheet.", code=ErrorCode.INVALID_OPTION, option="sheet"
        )
    return file_format


def parse_file(file: InputFile, file_format: FileFormat, options: ReaderOptions) -> Table:
    """Read all of `file` into a `Table`. The libraries of binary formats are slow to import, and are deferred."""
    data = file.read_bytes()
    if not data or data.isspace():
        raise InputError("it is empty.", code=ErrorCode.EMPTY_TABLE)
    if file_format in ("parquet", "ipc"):
        from itp.files.parquet import ParquetSource

        read_source = ParquetSource.from_bytes if file_format == "parquet" else ParquetSource.from_ipc_bytes
        table = read_source(data).to_table(options.text_columns)
    elif file_format == "jsonl":
        table = JsonlSource(data).to_table(options.parse_options, options.text_columns)
    elif file_format == "stata" or file_format == "spss":
        from itp.files.statistical import StatisticalSource

        source = StatisticalSource(data, file_format, options.encoding)
        table = source.to_table(options.parse_options, options.text_columns)
    else:
        table = _parse_free_form_file(data, file_format, file.suffix, options)
    table.origin, table.notes = file.origin, file.notes + table.notes
    return table


def _parse_free_form_file(data: bytes, file_format: FileFormat, suffix: str, options: ReaderOptions) -> Table:
    """Parse delimited text or a sheet, in which the header and the data rows must be found."""
    file: Any
    if file_format == "text":
        file = CsvSource.from_bytes(data, encoding=options.encoding, delimiter=options.delimiter, suffix=suffix)
    elif file_format == "xlsx":
        from itp.files.xlsx import XlsxSource

        file = XlsxSource(data, options.sheet)
    else:
        from itp.files.xlsx.conversion import ConvertedWorkbookSource

        file = ConvertedWorkbookSource(data, options.sheet, file_format)
    try:
        layout = detect_layout(file.grid, file.format_row_address, options.header)
    except InputError as error:
        if error.code == ErrorCode.EMPTY_TABLE and file.sheet_name is not None:
            error.args = (f"its sheet {file.sheet_name!r} {str(error).removeprefix('it ')}",)
        raise
    delimiter = file.dialect.delimiter if isinstance(file, CsvSource) else None
    return parse_grid(
        file, file.grid, layout, options.parse_options, delimiter=delimiter, text_columns=options.text_columns
    )


@contextmanager
def annotate_read_errors(source: str | os.PathLike[str]) -> Iterator[None]:
    """Prefix the message of any `InputError` with the name of `source`, and name a full temporary directory."""
    try:
        with annotate_disk_errors(f"a temporary copy of the input in {gettempdir()}"):
            yield
    except InputError as error:
        name = "standard input" if os.fspath(source) == "-" else format_location(source)
        error.args = (f"Cannot read {name}: {error}",)
        raise error from None
