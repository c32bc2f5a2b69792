"""Size limits of input files, chunks and samples, and the constraints on workbook cells."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from itp.errors import ErrorCode, InputError

MAX_COLUMNS = 16_384  # a spreadsheet's limit
MAX_CELLS = 250_000_000
MAX_CELL_BYTES = 1_000_000
MAX_UNPACKED_BYTES = 1_000_000_000
# A compressed file may expand to this size, and beyond it to this multiple of the compressed bytes that were read.
FREE_EXPANSION_BYTES, MAX_EXPANSION_RATIO = 100_000_000, 200
MAX_CONVERTED_CELLS = 20_000_000  # over all sheets of an .xls, .xlsb or .ods workbook
MAX_ROW_BYTES = 50_000_000  # in a chunked file

# Text files are limited by bytes. Parquet files are compressed, so they are also limited by cells.
IN_MEMORY_BYTES, IN_MEMORY_CELLS = 32_000_000, 5_000_000
CHUNK_BYTES, CHUNK_CELLS = 4_000_000, 800_000
SAMPLE_ROWS, SAMPLE_CELLS, SAMPLE_BYTES = 100_000, 10_000_000, 250_000_000
SERIES_CELLS, SERIES_BYTES = 25_000_000, 300_000_000  # up to which a long ordered file is predicted as one table
KEY_LOOKUP_CELLS = 50_000_000  # of the key and target columns that are read from all rows of a long file

_max_used_columns: ContextVar[int | None] = ContextVar("max_used_columns", default=None)

HIGHLIGHT_COLOUR = "FFFFF2A8"  # pale yellow, as ARGB
MAX_SHEET_ROWS, MAX_SHEET_COLUMNS = 1_048_576, 16_384
_MAX_SHEET_CELL_CHARACTERS = 32_767
_FORBIDDEN_CHARACTERS = "[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]"
# An underscore is itself escaped where the text would otherwise be read as an escape.
_NEEDS_ESCAPE_PATTERN = re.compile(f"{_FORBIDDEN_CHARACTERS}|_(?=x[0-9A-Fa-f]{{4}}(?:_|{_FORBIDDEN_CHARACTERS}))")
_ESCAPE_PATTERN = re.compile("_x([0-9A-Fa-f]{4})_")


@contextmanager
def limit_columns(max_columns: int | None) -> Iterator[None]:
    """Within the block, readers reject a table with more than `max_columns` non-empty columns before parsing it.

    `read_table` alone accepts wider tables than a model does, as its caller may select columns afterwards.
    """
    token = _max_used_columns.set(max_columns)
    try:
        yield
    finally:
        _max_used_columns.reset(token)


def get_max_used_columns() -> int:
    return _max_used_columns.get() or MAX_COLUMNS


def check_used_columns(column_count: int) -> None:
    """Raise `InputError` if `column_count` exceeds the limit that `limit_columns` set."""
    max_columns = _max_used_columns.get()
    if max_columns is not None and column_count > max_columns:
        raise InputError(
            f"it has {column_count:,} columns, and the limit is {max_columns:,}. Remove some columns.",
            code=ErrorCode.LIMIT_EXCEEDED,
        )


def get_chunk_scale(column_count: int) -> int:
    """Return the chunk size multiplier, 1 to 8. Wide tables get larger chunks, to amortize per-column costs."""
    return min(max(column_count // 50, 1), 8)


def check_shape(row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"it has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. Remove some columns.",
            code=ErrorCode.LIMIT_EXCEEDED,
        )
    if row_count * column_count > MAX_CELLS:
        raise InputError(
            f"it spans {row_count:,} x {column_count:,} cells, and the limit is {MAX_CELLS:,}. Split the file.",
            code=ErrorCode.LIMIT_EXCEEDED,
        )


def check_expansion(expanded_bytes: int, compressed_bytes: int, max_bytes: int | None) -> None:
    """Raise `InputError` if the part of a file that has been decompressed so far exceeds a limit."""
    if expanded_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION_RATIO * compressed_bytes):
        limit = f"{FREE_EXPANSION_BYTES / 1e6:,.0f} MB and {MAX_EXPANSION_RATIO} times its compressed size"
    elif max_bytes is not None and expanded_bytes > max_bytes:
        limit = f"{max_bytes / 1e6:,.0f} MB for a table in memory"
    else:
        return
    raise InputError(
        f"it expands beyond the limit of {limit}. If you trust the file, decompress it first.",
        code=ErrorCode.LIMIT_EXCEEDED,
    )


def check_converted_cells(cell_count: int) -> None:
    if cell_count > MAX_CONVERTED_CELLS:
        raise InputError(
            f"its sheets span more than the limit of {MAX_CONVERTED_CELLS:,} cells. Save the sheet as CSV.",
            code=ErrorCode.LIMIT_EXCEEDED,
        )


def make_cell_size_error(address: str) -> InputError:
    return InputError(
        f"a cell at {address} is longer than the limit of {MAX_CELL_BYTES:,} bytes. Shorten it.",
        code=ErrorCode.LIMIT_EXCEEDED,
    )


def escape_sheet_text(text: str) -> str:
    """Escape the characters that XML forbids as _xHHHH_. Raises `InputError` if `text` is too long for a cell."""
    text = _NEEDS_ESCAPE_PATTERN.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    if len(text) > _MAX_SHEET_CELL_CHARACTERS:
        raise InputError(
            f"A workbook's cell holds at most {_MAX_SHEET_CELL_CHARACTERS:,} characters; {text[:20]!r}... has more.",
            code=ErrorCode.LIMIT_EXCEEDED,
        )
    return text


def unescape_text(text: str) -> str:
    """Decode the _xHHHH_ escapes, each of which is one UTF-16 code unit."""
    if "_x" not in text:
        return text
    code_units = _ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), text)
    return code_units.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
