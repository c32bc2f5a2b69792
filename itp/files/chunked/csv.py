"""Read a large CSV or TSV file in chunks.

The steps are those of a file in memory: `decode_csv`, `detect_layout`, `analyze_chunks` and `build_table`. This
module supplies the chunk boundaries, and bounded samples in place of the whole grid.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from itp.columns.notation import find_empty_texts
from itp.errors import ErrorCode, InputError
from itp.files import ReaderOptions, limits
from itp.files.chunked.text import ChunkedTextReader, ChunkParser, ChunkSpan, merge_empty_spans
from itp.files.csv import CsvSource, FieldFormat, infer_field_format, select_quoting_sample
from itp.files.csv.dialect import BLOCK_BYTES, Dialect, decode_csv
from itp.files.csv.fields import measure_complete_rows
from itp.files.inputs import InputFile
from itp.files.layout import (
    MAX_LEADING_COMMENTS,
    SCAN_ROWS,
    Layout,
    count_hash_rows,
    detect_layout,
    find_comment_rows,
    find_filled_rows,
    find_repeated_headers,
)
from itp.files.parsing import (
    ChunkCells,
    extract_data_cells,
)
from itp.files.source import Grid

_EDGE_ROWS = 2 * SCAN_ROWS + 10  # non-empty rows kept at each end; half may be repeated headers


def split_into_chunks(file: IO[bytes], dialect: Dialect) -> Iterator[tuple[ChunkSpan, bytes]]:
    """Yield each chunk's span and bytes. Chunks end at row boundaries."""
    file.seek(0)
    first_block = file.read(BLOCK_BYTES)
    scale = limits.get_chunk_scale(
        first_block.count(dialect.delimiter.encode()) // max(len(first_block.splitlines()), 1)
    )
    offset, line_offset, text = file.seek(len(dialect.preamble.encode())), 0, b""
    while block := file.read(max(scale * limits.CHUNK_BYTES, len(text))):
        text += block
        size, line_count = measure_complete_rows(text, dialect.syntax, line_offset + dialect.preamble_line_count)
        if size:
            yield ChunkSpan(offset, size, line_offset), text[:size]
        elif len(text) > limits.MAX_ROW_BYTES:
            line = line_offset + dialect.preamble_line_count + 1
            raise InputError(
                f'line {line} opens a quote (") that is not closed, or is longer than '
                f"the limit of {limits.MAX_ROW_BYTES:,} bytes. Correct that line.",
                code=ErrorCode.UNREADABLE_FILE,
            )
        offset, line_offset, text = offset + size, line_offset + line_count, text[size:]
    if text:
        yield ChunkSpan(offset, len(text), line_offset), text


@dataclass
class FileLayout:
    """The layout of a whole chunked CSV file. Row positions are record indices."""

    names: list[str]
    columns: list[int]
    column_count: int
    headers: dict[int, list[str]]  # the cells of each header row above the first data row
    header_width: int
    numeric_columns: Sequence[int]
    first_record: int
    last_record: int

    def get_chunk_layout(self, grid: Grid, record_offset: int) -> Layout:
        """Return the `Layout` of the chunk whose first record is at `record_offset`."""
        records, filled = record_offset + np.arange(len(grid)), find_filled_rows(grid.columns, len(grid))
        is_header = np.isin(records, list(self.headers))
        data_rows = np.flatnonzero(records > max(self.headers, default=-1))
        is_header[find_repeated_headers(grid, self.headers.values(), data_rows)] = True
        is_data = (
            (records >= self.first_record)
            & (records <= self.last_record)
            & ~is_header
            & (filled | (len(self.columns) == 1))
        )
        is_data[find_comment_rows(grid, data_rows, self.header_width, self.numeric_columns)] = False
        return Layout(self.names, self.columns, np.flatnonzero(is_data), np.flatnonzero(is_header).tolist(), [])


class _Record(NamedTuple):
    record_index: int
    address: str
    width: int
    cells: list[str]


class LayoutScanner:
    """Collects the records that determine the layout. Chunks must be added in file order."""

    def __init__(self, header: int | None) -> None:
        self.record_count = self._column_count = self._filled_row_count = 0
        self._header = header
        self._kept_records: dict[int, _Record] = {}
        self._last_records: deque[_Record] = deque(maxlen=_EDGE_ROWS)
        self._seen_columns: set[int] = set()  # columns with a value below the first rows

    def add_chunk(self, chunk: CsvSource) -> None:
        grid = chunk.grid
        is_filled, rows = find_filled_rows(grid.columns, len(grid)), np.arange(len(grid))
        up_to_header = self.record_count + rows < (self._header or 0)  # kept, to preserve the header's row number
        is_counted = is_filled & ~up_to_header
        if not self._filled_row_count and self.record_count < MAX_LEADING_COMMENTS:
            is_counted[rows[is_filled][: count_hash_rows(grid, rows[is_filled])]] = False
        # Comment lines must not stand in for the data row that first fills a column.
        is_comment = np.isin(rows, find_comment_rows(grid, rows, 0, ()))
        at_top = self._filled_row_count + is_counted.cumsum() - is_counted < _EDGE_ROWS
        kept = set(rows[up_to_header | (at_top & is_filled)].tolist())
        for column, cells in enumerate(grid.columns):
            if column not in self._seen_columns and (below := ~find_empty_texts(cells) & ~at_top & ~is_comment).any():
                self._seen_columns.add(column)
                kept.add(int(below.argmax()))
        self._kept_records |= {record.record_index: record for record in self._extract_records(chunk, sorted(kept))}
        self._last_records.extend(self._extract_records(chunk, rows[is_filled][-_EDGE_ROWS:].tolist()))
        self.record_count += len(grid)
        self._filled_row_count += int(is_counted.sum())
        self._column_count = max(self._column_count, len(grid.columns))

    def _extract_records(self, chunk: CsvSource, rows: list[int]) -> list[_Record]:
        widths = chunk.grid.widths
        assert widths is not None
        row_data = zip(
            rows, chunk.format_cell_addresses(np.array(rows, int), 0), chunk.grid.take_rows(rows).tolist(), strict=True
        )
        return [_Record(self.record_count + row, address, widths[row], cells) for row, address, cells in row_data]

    def build_layout(self) -> FileLayout:
        records: list[_Record] = []
        sampled_records = self._kept_records | {record.record_index: record for record in self._last_records}
        for record_index, record in sorted(sampled_records.items()):
            if records and records[-1].record_index < record_index - 1:
                # One empty row replaces each run of omitted records.
                records.append(_Record(records[-1].record_index + 1, "", 1, []))
            records.append(record)
        padded = [record.cells + [""] * (self._column_count - len(record.cells)) for record in records]
        columns = [pa.array(cells, pa.large_string()) for cells in zip(*padded, strict=True)]
        grid = Grid(columns, np.array([record.width for record in records]))
        layout = detect_layout(grid, lambda row: records[row].address, self._header)
        header_rows = [row for row in layout.header_rows if row < layout.rows[0]] or layout.header_rows[:1]
        headers = {records[row].record_index: padded[row] for row in header_rows}
        header_width = max(records[row].width for row in header_rows or layout.rows[:1])
        first, last = (records[row].record_index for row in layout.rows[[0, -1]])
        return FileLayout(
            layout.names, layout.columns, self._column_count, headers, header_width, layout.numeric_columns, first, last
        )


@dataclass
class _CsvParser(ChunkParser):
    dialect: Dialect
    file_layout: FileLayout
    field_formats: list[FieldFormat]

    def split_chunk(self, text: bytes, span: ChunkSpan) -> tuple[CsvSource, Grid, Layout]:
        source = CsvSource(text, self.dialect, span.line_offset, self.field_formats)
        return source, source.grid, self.file_layout.get_chunk_layout(source.grid, span.record_offset)

    def make_empty_source(self) -> CsvSource:
        return CsvSource(b"\n", self.dialect)


class ChunkedCsvReader(ChunkedTextReader):
    _parser: _CsvParser

    def __init__(self, file: InputFile, options: ReaderOptions, stack: ExitStack) -> None:
        super().__init__(file)
        text, dialect = decode_csv(
            file.content,
            lambda: stack.enter_context(TemporaryFile()),  # noqa: SIM115
            encoding=options.encoding,
            delimiter=options.delimiter,
            suffix=file.suffix,
        )
        scanner = LayoutScanner(options.header)
        for span, lines in split_into_chunks(text, dialect):
            self._spans.append(replace(span, record_offset=scanner.record_count))
            scanner.add_chunk(CsvSource(lines, dialect, span.line_offset))
        if text is not file.content:
            self._text = text
        self.uncompressed_bytes = text.tell()
        file_layout = scanner.build_layout()
        # The field formats are placeholders until the analysis, which only splits chunks, is complete.
        field_formats = [FieldFormat(False)] * file_layout.column_count
        self._parser = _CsvParser(dialect, file_layout, field_formats)
        quoted_flags: list[list[bool]] = [[] for _ in field_formats]
        chunks = self._scan_chunks(select_quoting_sample(scanner.record_count), quoted_flags)
        samples = self._infer_formats(chunks, file_layout.names, options, dialect.delimiter, set())
        self._infer_field_formats(samples, quoted_flags)

    def _scan_chunks(self, quoting_records: np.ndarray, quoted_flags: list[list[bool]]) -> Iterator[ChunkCells]:
        """Yield the cells of each span that has data rows, and merge the other spans into their neighbours.

        Also counts the rows, and appends the quoting of the `quoting_records` to each column's `quoted_flags`.
        """
        self.row_count = 0
        for span in self._spans:
            source, _, layout = self._parser.split_chunk(self._read_span(span), span)
            span.row_offset, span.row_count = self.row_count, len(layout.rows)
            self.row_count += span.row_count
            rows = quoting_records - span.record_offset
            if len(rows := rows[(rows >= 0) & (rows < len(source.grid))]):
                for column, column_flags in enumerate(quoted_flags):
                    column_flags += source.get_quoted_flags(rows, column)
            if span.row_count:
                yield ChunkCells(extract_data_cells(source.grid, layout))
        self._spans = merge_empty_spans(self._spans)

    def _infer_field_formats(self, samples: dict[str, pa.Array], quoted_flags: list[list[bool]]) -> None:
        """Set each column's quoting for the whole file, so that it does not vary by chunk."""
        parser, empty_array = self._parser, pa.array([], pa.large_string())
        named_columns = zip(parser.file_layout.columns, samples, strict=True)
        text_cells = {column: samples[name] for column, name in named_columns if name in parser.formats.text_columns}
        parser.field_formats = [
            infer_field_format(column_flags, text_cells.get(column, empty_array))
            for column, column_flags in enumerate(quoted_flags)
        ]
