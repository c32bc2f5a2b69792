"""Open a table of any length: scan the whole file once, then process it in chunks of bounded size."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from itp.errors import ErrorCode, InputError
from itp.files import (
    ReaderOptions,
    annotate_read_errors,
    check_no_database_options,
    detect_format,
    limits,
    parse_file,
    read_snapshot,
)
from itp.files.chunked.base import Chunk, ChunkedReader, InMemoryReader, TableReader
from itp.files.chunked.csv import ChunkedCsvReader
from itp.files.chunked.jsonl import ChunkedJsonlReader
from itp.files.inputs import FileFormat, InputFile, fetch_local_path, open_input
from itp.files.remote import get_url_info
from itp.files.table import Table
from itp.locations import Origin, is_url, is_web_url

__all__ = ["Chunk", "TableReader", "open_table"]


@contextmanager
def open_table(source: "str | os.PathLike[str] | Table | TableReader", **options: Any) -> Iterator[TableReader]:
    """Open a file, a URL, a database, "-" or a directory of Parquet files for `fill_file` and `verify_file`.

    A large file is scanned once to detect its layout and notations, and is then read in chunks, so that memory use
    does not depend on its length. A small file, a workbook, and a Stata or SPSS file are a single chunk. The file
    must not change while it is open.

    Parameters
    ----------
    source : str, path-like, Table or TableReader
        A path, an fsspec or database URL, "-" for standard input, or a table that is already read or open.
    **options
        The options of `read_table`. They are ignored if `source` is already read or open.

    Yields
    ------
    TableReader
        The open table, which is valid until the `with` block ends. `len` gives its row count, `head` its first
        chunk as a `Table`, and `iter_chunks` all chunks.

    Raises
    ------
    InputError
        As for `read_table`, or if the files of a directory have different schemas.

    Examples
    --------
    >>> import pathlib, tempfile, itp
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "prices.csv")
    ...     _ = path.write_text("item,price\\ntea,1.5\\ncake,3.0\\n")
    ...     with itp.open_table(path, decimal=".") as table:
    ...         print(len(table), list(table.head.frame.columns))
    2 ['item', 'price']
    """
    if isinstance(source, Table | TableReader):
        yield source if isinstance(source, TableReader) else InMemoryReader(source)
        return
    with ExitStack() as stack:
        with annotate_read_errors(source):
            file = _open_source(source, ReaderOptions(**options), stack)
        yield file


def _open_source(source: str | os.PathLike[str], options: ReaderOptions, stack: ExitStack) -> TableReader:
    if snapshot := read_snapshot(source, options):
        from itp.files.chunked.database import open_snapshot

        return open_snapshot(snapshot, options.text_columns)
    # This precedes the download, so that a change during it is detected too.
    url_info = get_url_info(source, for_writing=False) if is_url(source) and not is_web_url(source) else None
    path = fetch_local_path(source, stack)
    if path and path.is_dir():
        from itp.files.chunked.parquet import ParquetDirectoryReader

        check_no_database_options(options)
        if options.sheet is not None:
            raise InputError(
                "it is a directory, so it has no sheets. Omit --sheet.", code=ErrorCode.INVALID_OPTION, option="sheet"
            )
        return ParquetDirectoryReader(path, Origin.from_location(source), options.text_columns)
    file = open_input(source, path, stack, in_memory=False)
    file_format = detect_format(file, options)
    reader = _open_chunked_reader(file, file_format, options, stack)
    if file.disk_path:
        file.content.close()  # Windows cannot replace an open file
    if reader is None:
        return InMemoryReader(parse_file(file, file_format, options))
    reader.read_all, reader.url_info = lambda: parse_file(file, file_format, options), url_info
    return reader


def _open_chunked_reader(
    file: InputFile, file_format: FileFormat, options: ReaderOptions, stack: ExitStack
) -> ChunkedReader | None:
    """Return a chunked reader if the format has one and the file exceeds the in-memory limits, else None."""
    size = file.content.seek(0, os.SEEK_END)
    is_long = size > limits.IN_MEMORY_BYTES
    if is_long and file_format == "text":
        return ChunkedCsvReader(file, options, stack)
    if is_long and file_format == "jsonl":
        return ChunkedJsonlReader(file, options)
    if size and file_format in ("parquet", "ipc"):
        from itp.files.chunked.parquet import ChunkedParquetReader, IpcFragment, ParquetFragment

        fragment_type = ParquetFragment if file_format == "parquet" else IpcFragment
        fragment = fragment_type.from_file(file.disk_path or file.content)
        if fragment.row_count and (is_long or fragment.row_count * len(fragment.schema) > limits.IN_MEMORY_CELLS):
            return ChunkedParquetReader(file.origin, [fragment], options.text_columns)
    elif file.compression:
        limits.check_expansion(size, size, limits.MAX_UNPACKED_BYTES)
    return None
