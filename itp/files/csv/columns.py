"""Split regular CSV text into columns with Arrow's parser, which is several times faster than `FieldIndex`.

`FieldIndex` defines what the cells are. This module takes only the text on which the two agree.
"""

import codecs
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyarrow import csv

from itp.columns.notation import get_string_buffers, strip_texts
from itp.files import limits
from itp.files.cells import map_columns
from itp.files.csv.fields import QUOTE, FieldIndex, FieldSyntax, QuoteSummary, scan_standard_quotes
from itp.files.source import Grid

MIN_TEXT_BYTES = 100_000  # below this, `FieldIndex` is as fast
_MAX_RAGGED_ROWS = 200  # titles, comments and footers, for each of which Arrow calls Python


def parse_regular_text(text: bytes, syntax: FieldSyntax) -> Grid | None:
    """Return the cells, or None unless quotes are standard, nearly all rows are equally wide, and limits are far."""
    width = syntax.field_count
    if (
        len(text) < MIN_TEXT_BYTES
        or not 1 < width <= limits.get_max_used_columns()
        or syntax.aligned
        or syntax.backslash_escapes
        or text.startswith(codecs.BOM_UTF8)  # Arrow would drop it
    ):
        return None
    quotes = scan_standard_quotes(text, syntax, is_complete=True) if QUOTE in text else QuoteSummary(True, False)
    if quotes is None or not quotes.is_balanced:
        return None
    try:
        table, ragged_rows = _read_rows(text, syntax, quotes.encloses_line_end)
    except pa.ArrowInvalid:
        return None
    columns, widths = table.columns, np.full(len(table), width)
    del table
    if ragged_rows:
        ragged = FieldIndex("\n".join(ragged_rows.values()).encode(), syntax)
        if len(ragged.widths) != len(ragged_rows):
            return None
        indices = np.array(list(ragged_rows)) - np.arange(len(ragged_rows))  # among the regular rows
        limits.check_shape(len(widths), int(ragged.widths.max()))
        columns = [cells.cast(pa.large_string()) for cells in columns]
        columns += [pa.chunked_array([make_empty_column(len(widths))])] * (int(ragged.widths.max()) - width)
        columns = [_insert_cells(cells, indices, ragged.read_column(column)) for column, cells in enumerate(columns)]
        widths = np.insert(widths, indices, ragged.widths)

    def strip_column(column: int) -> pa.Array | None:
        cells, columns[column] = columns[column].combine_chunks(), None  # the memory is reused for the next column
        cells = cells.cast(pa.large_string())
        return None if _may_exceed_cell_limit(cells) else strip_texts(cells)

    stripped = list(map_columns(strip_column, range(len(columns)), len(widths)).values())
    return None if any(cells is None for cells in stripped) else Grid(stripped, widths)


def _read_rows(text: bytes, syntax: FieldSyntax, has_multiline_cells: bool) -> tuple[pa.Table, dict[int, str]]:
    """Return the rows that have the usual number of fields, and the text of each other row by its index."""
    names, ragged_rows = list(map(str, range(syntax.field_count))), {}
    string_type = pa.string() if len(text) < 2**31 - 1 else pa.large_string()  # the first is a fifth faster

    def set_row_aside(row: csv.InvalidRow) -> str:
        ragged_rows[row.number - 1] = row.text
        is_small = row.actual_columns <= limits.get_max_used_columns() and 4 * len(row.text) < limits.MAX_CELL_BYTES
        return "skip" if is_small and len(ragged_rows) <= _MAX_RAGGED_ROWS else "error"

    def read_csv(use_threads: bool) -> pa.Table:
        return csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(use_threads=use_threads, column_names=names),
            csv.ParseOptions(
                delimiter=syntax.delimiter,
                newlines_in_values=has_multiline_cells,
                ignore_empty_lines=False,
                invalid_row_handler=None if use_threads else set_row_aside,  # with threads, rows have no numbers
            ),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, string_type)),
        )

    if len(text) > limits.IN_MEMORY_BYTES and not has_multiline_cells:  # those need a further pass to find row ends
        with suppress(pa.ArrowInvalid):
            return read_csv(use_threads=True), {}
    return read_csv(use_threads=False), ragged_rows


def _may_exceed_cell_limit(cells: pa.Array) -> bool:
    max_length = (limits.MAX_CELL_BYTES - 3) // 2  # in the file, a cell of quotes is twice as long
    offsets = get_string_buffers(cells)[0]
    return all(np.diff(offsets[::step], append=offsets[-1]).max() > max_length for step in (256, 1))  # cheap test first


def make_empty_column(row_count: int) -> pa.Array:
    return pa.repeat(pa.scalar("", pa.large_string()), row_count)


def _insert_cells(cells: pa.ChunkedArray, indices: np.ndarray, inserted: pa.Array) -> pa.ChunkedArray:
    """The equivalent of `np.insert`, for ascending `indices`."""
    chunks = []
    for position, (start, stop) in enumerate(pairwise([0, *indices.tolist(), len(cells)])):
        chunks += [*cells[start:stop].chunks, inserted[position : position + 1]]
    return pa.chunked_array(chunks)
