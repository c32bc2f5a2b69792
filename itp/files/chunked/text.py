"""What the chunked readers of CSV and JSON Lines share: chunks are byte ranges, parsed with file-wide formats."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa

from itp.files import ReaderOptions
from itp.files.chunked.base import ChunkedReader, RawChunk
from itp.files.chunked.sampling import TableSketch
from itp.files.csv import CsvSource
from itp.files.inputs import InputFile
from itp.files.jsonl import JsonlSource
from itp.files.layout import Layout
from itp.files.parsing import (
    ChunkCells,
    ColumnFormats,
    analyze_chunks,
    build_table,
    extract_data_cells,
    resolve_column_names,
)
from itp.files.source import Grid, Source
from itp.files.table import Table


@dataclass
class ChunkSpan:
    """A chunk's position in the file. Records are grid rows, so they include titles, empty rows and footers."""

    offset: int
    size: int
    line_offset: int
    record_offset: int = 0
    row_offset: int = 0
    row_count: int = 0


class ChunkParser(ABC):
    """The file-wide state that is needed to parse any chunk."""

    formats: ColumnFormats

    @abstractmethod
    def split_chunk(self, text: bytes, span: ChunkSpan) -> tuple[Source, Grid, Layout]: ...

    @abstractmethod
    def make_empty_source(self) -> CsvSource | JsonlSource:
        """Return the source of a table of sampled rows, which is never written."""

    def read_cells(self, text: bytes, span: ChunkSpan) -> dict[str, pa.Array]:
        return extract_data_cells(*self.split_chunk(text, span)[1:])


class TextChunk(RawChunk):
    def __init__(self, text: bytes, span: ChunkSpan, parser: ChunkParser, totals: np.ndarray) -> None:
        self._text, self._span, self._parser = text, span, parser
        self.row_offset, self.row_count, self.totals = span.row_offset, span.row_count, totals

    def to_arrow(self) -> pa.Table:
        return pa.table(self._parser.read_cells(self._text, self._span))

    def to_table(self) -> Table:
        source, grid, layout = self._parser.split_chunk(self._text, self._span)
        cells = ChunkCells(extract_data_cells(grid, layout))
        return self._set_row_offset(build_table(source, grid, layout, cells, self._parser.formats, self.totals))


class ChunkedTextReader(ChunkedReader):
    _parser: ChunkParser

    def __init__(self, file: InputFile) -> None:
        super().__init__(file.origin, [])
        self._text: Path | IO[bytes] = file.disk_path or file.content  # in UTF-8
        self._spans: list[ChunkSpan] = []

    def _infer_formats(
        self,
        chunks: Iterable[ChunkCells],
        names: list[str],
        options: ReaderOptions,
        delimiter: str | None,
        numeric_columns: set[str],
    ) -> dict[str, pa.Array]:
        """Set the total rows and each column's format for the whole file. Returns the cells that were sampled."""
        formats, samples, self._totals = analyze_chunks(
            chunks,
            self._read_chunk_cells,
            TableSketch(),
            options.parse_options,
            delimiter=delimiter,
            text_columns=resolve_column_names(names, options.text_columns),
            native_float_columns=numeric_columns,
        )
        parsed = ChunkCells(samples).parse_columns(formats.notations)
        for name, cells in samples.items():
            series, formats.formatters[name] = formats.build_series(
                name, cells, parsed.get(name), np.zeros(len(cells), bool)
            )
            if isinstance(series.dtype, pd.StringDtype):
                formats.text_columns.add(name)
        self._parser.formats, self.non_numeric_columns = formats, set(samples) - set(formats.notations)
        return samples

    def _read_span(self, span: ChunkSpan) -> bytes:
        self.check_unchanged()
        with self._text.open("rb") if isinstance(self._text, Path) else nullcontext(self._text) as file:
            file.seek(span.offset)
            return file.read(span.size)

    def _read_chunk_cells(self, chunk_index: int) -> ChunkCells:
        span = self._spans[chunk_index]
        return ChunkCells(self._parser.read_cells(self._read_span(span), span))

    def iter_chunks(self) -> Iterator[RawChunk]:
        for span in self._spans:
            totals = np.isin(span.row_offset + np.arange(span.row_count), self._totals)
            yield TextChunk(self._read_span(span), span, self._parser, totals)

    def get_named_columns(self, cells: pa.Table) -> dict[str, pa.ChunkedArray]:
        return dict(zip(cells.column_names, cells.columns, strict=True))

    def parse_cells(self, cells: pa.Table) -> Table:
        columns = {name: column.combine_chunks() for name, column in self.get_named_columns(cells).items()}
        layout = Layout(list(columns), list(range(len(columns))), np.arange(len(cells)), [], [])
        grid, source = Grid(list(columns.values())), self._parser.make_empty_source()
        source.grid = grid  # for `Table.get_cell_texts`
        return build_table(source, grid, layout, ChunkCells(columns), self._parser.formats, np.zeros(len(cells), bool))


def merge_empty_spans(spans: list[ChunkSpan]) -> list[ChunkSpan]:
    merged = spans[:1]
    for span in spans[1:]:
        if span.row_count and merged[-1].row_count:
            merged.append(span)
        else:
            merged[-1] = replace(
                merged[-1], size=merged[-1].size + span.size, row_count=merged[-1].row_count + span.row_count
            )
    return merged
