"""Parse cell texts into a `Table`.

`analyze_chunks` infers the column formats and the total rows of a whole table, and `build_table` applies them to
one chunk. A table in memory is a single chunk (`parse_grid`).
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from itp.columns.date_notation import DateNotation
from itp.columns.notation import Notation, find_empty_texts, get_text_bytes, match_pattern
from itp.columns.number_notation import NumberNotation
from itp.errors import ErrorCode, InputError
from itp.files.cells import (
    MASK_TEXT,
    CellFormatter,
    ParseOptions,
    find_null_tokens,
    infer_notations,
    map_columns,
    match_text,
    parse_text_column,
    parse_value_column,
    to_text_series,
    unify_decimal_commas,
)
from itp.files.layout import Layout
from itp.files.source import Grid, Source
from itp.files.table import Table

_TOTAL_WORDS = r"(?:(?:grand|sub)[- ]?)?totals?|sum|summe|gesamt|gesamtsumme|insgesamt|totale|totaal|итого|合計|合计"
_AVERAGE_WORDS = r"average|avg|mean|median"
_MAX_SEPARATE_COLUMNS = 50  # a wider frame is copied into blocks, or pandas would warn that it is fragmented
_MAX_TRAILING_TOTALS = 4  # trailing rows that count as totals by their label alone


class ChunkCells:
    """The cell texts of a chunk's data rows, by column name. Labels and parsed values are computed once."""

    def __init__(self, texts: dict[str, pa.Array]) -> None:
        self.texts = texts
        self._values: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(next(iter(self.texts.values())))

    @cached_property
    def _labels(self) -> list[tuple[np.ndarray, pa.DictionaryArray]]:
        """(rows, cells) for each of the first four columns, in the rows whose earlier cells are empty.

        A row's label is its first non-empty cell. A column without letters is omitted, as it names no total.
        """
        labels, rows = [], np.arange(len(self))
        for column in list(self.texts.values())[:4]:
            cells = column if len(rows) == len(column) else column.take(rows)
            if get_text_bytes(cells).max(initial=0) >= ord("A"):
                labels.append((rows, cells.dictionary_encode()))
            rows = rows[find_empty_texts(cells)]
        return labels

    @cached_property
    def mentions_total(self) -> np.ndarray:
        """The mask of rows whose label mentions a total, as "North total" does."""
        return self._match_labels(rf"(?i)^(?:{_TOTAL_WORDS})(?:$|[ :(])| (?:{_TOTAL_WORDS}):?$")

    @cached_property
    def is_total_label(self) -> np.ndarray:
        """The mask of rows whose whole label is a word such as "Total" or "Average"."""
        return self._match_labels(rf"(?i)^(?:{_TOTAL_WORDS}|{_AVERAGE_WORDS}) ?:?$")

    def _match_labels(self, pattern: str) -> np.ndarray:
        matches = np.zeros(len(self), bool)
        for rows, cells in self._labels:
            if (is_match := match_pattern(cells.dictionary, pattern)).any():
                matches[rows] |= is_match[cells.indices.to_numpy()]
        return matches

    def parse_columns(self, notations: dict[str, Notation]) -> dict[str, np.ndarray]:
        """Return the values of the columns in `notations`. A column's notation must not change between calls."""
        unparsed = [name for name in notations if name not in self._values]
        self._values |= map_columns(lambda name: notations[name].parse(self.texts[name]), unparsed, len(self))
        return {name: self._values[name] for name in notations}


class CellSampler:
    """Collects the cells from which notations are inferred. This class keeps every cell of a single chunk."""

    def add_chunk(self, cells: ChunkCells) -> None:
        self._cells = cells

    def get_samples(self, *, skip_total_labels: bool) -> dict[str, pa.Array]:
        cells = self._cells
        return {n: c.filter(~cells.is_total_label) if skip_total_labels else c for n, c in cells.texts.items()}


class _TotalRowScanner:
    """Finds the total rows. Chunks must be added in file order.

    A label suffices at the end of the table. Elsewhere the numbers must add up, since "Total" can be a name.
    """

    def __init__(self) -> None:
        self.total_label_count = self.row_count = 0
        self._row_offsets: list[int] = []
        self._chunk_mentions_total: list[bool] = []
        self._trailing_labels = np.zeros(0, bool)
        self._last_row_unlabelled = False

    def add_chunk(self, cells: ChunkCells) -> None:
        self._row_offsets.append(self.row_count)
        self.row_count += len(cells)
        self.total_label_count += int(cells.is_total_label.sum())
        self._chunk_mentions_total.append(bool(cells.mentions_total.any()))
        self._trailing_labels = np.append(self._trailing_labels, cells.is_total_label)[-_MAX_TRAILING_TOTALS - 1 :]
        self._last_row_unlabelled = self.row_count > 3 and not next(iter(cells.texts.values()))[-1].as_py()

    def find_total_rows(self, read_chunk: Callable[[int], ChunkCells], notations: dict[str, Notation]) -> np.ndarray:
        """Return the total rows' indices, ascending. Chunks are read again only if a row may be a sum."""
        notations = {name: notation for name, notation in notations.items() if notation.kind == "number"}
        sum_rows, labelled_count = [np.zeros(0, int)], 0
        if not notations:
            return sum_rows[0]
        for row_offset, totals, is_total_label in self._iter_sum_rows(read_chunk, notations):
            sum_rows.append(row_offset + np.flatnonzero(totals))
            labelled_count += int((totals & is_total_label).sum())
        rows, labels = np.concatenate(sum_rows), self._trailing_labels
        trailing_rows = np.arange(self.row_count - len(labels), self.row_count)
        label_rows = trailing_rows[len(labels) - int(np.argmin(labels[::-1])) :]
        # A label that data rows also have, such as the grade "Average", is a level.
        is_level = self.total_label_count - labelled_count > len(np.setdiff1d(label_rows, rows))
        return rows if is_level else np.union1d(rows, label_rows)

    def _iter_sum_rows(
        self, read_chunk: Callable[[int], ChunkCells], notations: dict[str, Notation]
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield (row_offset, is_sum, is_total_label) for each chunk that may contain a sum row."""
        if not self._last_row_unlabelled and not any(self._chunk_mentions_total):
            return
        chunk_sums = [
            [
                values[np.isfinite(values) & ~cells.mentions_total].sum()
                for values in cells.parse_columns(notations).values()
            ]
            for cells in map(read_chunk, range(len(self._row_offsets)))
        ]
        sums = _RunningSums(np.sum(chunk_sums, axis=0))
        for index, row_offset in enumerate(self._row_offsets):
            ends_unlabelled = self._last_row_unlabelled and index == len(chunk_sums) - 1
            if self._chunk_mentions_total[index] or ends_unlabelled:
                cells = read_chunk(index)
                numbers = list(cells.parse_columns(notations).values())
                yield (
                    row_offset,
                    sums.find_sum_rows(numbers, cells.mentions_total, ends_unlabelled),
                    cells.is_total_label,
                )
            else:
                sums.skip_rows(np.array(chunk_sums[index]))


class _RunningSums:
    """Running column sums over consecutive chunks. `grand_sums` sums all rows that mention no total."""

    def __init__(self, grand_sums: np.ndarray) -> None:
        self._grand_sums = grand_sums
        self._cumulative_sums = self._sums_at_last_total = np.zeros(len(grand_sums))

    def skip_rows(self, column_sums: np.ndarray) -> None:
        """Advance past rows that mention no total, given their `column_sums`."""
        self._cumulative_sums = self._cumulative_sums + column_sums

    def find_sum_rows(
        self, numbers: list[np.ndarray], mentions_total: np.ndarray, last_row_unlabelled: bool
    ) -> np.ndarray:
        """Return which of the next rows equal the sum of the rows since the last total, above, or below."""
        totals, candidates = np.zeros(len(mentions_total), bool), mentions_total.copy()
        candidates[-1] |= last_row_unlabelled
        values = np.column_stack(numbers)
        values[~np.isfinite(values)] = 0
        running = np.cumsum(np.vstack([self._cumulative_sums, np.where(mentions_total[:, None], 0, values)]), axis=0)
        for row in np.flatnonzero(candidates).tolist():
            nonzero = values[row] != 0
            sums = np.array(
                [running[row] - self._sums_at_last_total, running[row], self._grand_sums - running[row + 1]]
            )
            is_close = np.isclose(
                sums[:, nonzero], values[row, nonzero], rtol=1e-3 if mentions_total[row] else 1e-9, atol=0
            )
            if nonzero.any() and is_close.mean(axis=1).max() >= (0.5 if mentions_total[row] else 1):
                totals[row], self._sums_at_last_total = True, running[row + 1]
        self._cumulative_sums = running[-1]
        return totals


@dataclass
class ColumnFormats:
    """The notation and the formatter of each column."""

    notations: dict[str, Notation]  # for number and date columns
    text_columns: set[str]  # read as text regardless of their content
    default_formatter: CellFormatter
    formatters: dict[str, CellFormatter] = field(default_factory=dict)  # file-wide; if set, they override a chunk's own
    null_tokens: dict[str, str] = field(default_factory=dict)  # by text column: the word that stands for a blank

    def build_series(
        self, name: str, cells: pa.Array, parsed: np.ndarray | None, totals: np.ndarray
    ) -> tuple[pd.Series, CellFormatter]:
        """Return one column's series and formatter. `parsed` is None unless it holds numbers or dates."""
        if parsed is not None:
            return parse_value_column(cells, self.notations[name], parsed, totals, self.default_formatter)
        formatter = self.default_formatter
        if token := self.null_tokens.get(name):
            cells, formatter = pc.if_else(match_text(cells, token), "", cells), replace(formatter, blank_text=token)
        return (to_text_series(cells), formatter) if name in self.text_columns else parse_text_column(cells, formatter)


def analyze_chunks(
    chunks: Iterable[ChunkCells],
    read_chunk: Callable[[int], ChunkCells],
    sampler: CellSampler,
    parse_options: ParseOptions,
    *,
    delimiter: str | None,
    text_columns: set[str],
    native_float_columns: set[str],
) -> tuple[ColumnFormats, dict[str, pa.Array], np.ndarray]:
    """Return a table's column formats, the cells that they were inferred from, and the indices of its total rows.

    `chunks` is iterated once, and none may be empty. Afterwards, `read_chunk` must return the chunk at an index.
    """
    scanner = _TotalRowScanner()
    for cells in chunks:
        scanner.add_chunk(cells)
        sampler.add_chunk(cells)
    # Total rows often have another notation, but a label on half of the rows is a level.
    samples = sampler.get_samples(skip_total_labels=0 < scanner.total_label_count < scanner.row_count / 2)
    columns = {name: texts for name, texts in samples.items() if name not in text_columns}
    inferred, options = infer_notations(
        columns, parse_options, delimiter=delimiter, native_float_columns=native_float_columns
    )
    notations = {name: notation for name in columns if (notation := inferred[name]) and not _is_time_of_day(notation)}
    formatter = CellFormatter(NumberNotation(decimal=options.decimal or "."))
    formats = ColumnFormats(notations, text_columns, formatter, null_tokens=find_null_tokens(columns, notations))
    return formats, samples, scanner.find_total_rows(read_chunk, notations)


def parse_grid(
    source: Source,
    grid: Grid,
    layout: Layout,
    parse_options: ParseOptions,
    *,
    delimiter: str | None,
    text_columns: Collection[str],
    numeric_columns: Collection[str] = (),
) -> Table:
    """Analyze `grid` as a single chunk, and build its `Table` with notes on how it was read.

    The file stores the `numeric_columns` as numbers, so their decimal mark is a point.
    """
    texts, text_columns = extract_data_cells(grid, layout), resolve_column_names(layout.names, text_columns)
    native_float_columns = set(numeric_columns)
    for name, column in zip(layout.names, layout.columns, strict=True):
        if name in text_columns or column not in grid.native_masks:
            continue
        if (is_native := grid.native_masks[column][layout.rows]).any():
            if (with_commas := unify_decimal_commas(texts[name], is_native, name, parse_options.decimal)) is not None:
                texts[name] = with_commas
            elif match_pattern(texts[name].filter(is_native), r"\.").any():
                native_float_columns.add(name)
    cells = ChunkCells(texts)
    formats, _, total_rows = analyze_chunks(
        [cells],
        lambda _: cells,
        CellSampler(),
        parse_options,
        delimiter=delimiter,
        text_columns=text_columns,
        native_float_columns=native_float_columns,
    )
    totals = np.isin(layout.rows, list(grid.sum_rows))
    totals[total_rows] = True
    table = build_table(source, grid, layout, cells, formats, totals)
    for name, values in cells.parse_columns(formats.notations).items():
        table.notes += _describe_notation(name, formats.notations[name], table.frame[name], values)
    table.notes += [
        f"Column {name!r}: {token} is blank, as among the numbers" for name, token in formats.null_tokens.items()
    ]
    if totals.any():
        addresses = ", ".join(map(source.format_row_address, layout.rows[totals][:5]))
        table.notes.append(f"Total rows, never changed or learned from: {addresses}{', ...' * bool(totals.sum() > 5)}")
    return table


def extract_data_cells(grid: Grid, layout: Layout) -> dict[str, pa.Array]:
    """Return the cell texts of the data rows, by column name."""
    return {
        name: _take_rows(grid.columns[column_index], layout.rows)
        for name, column_index in zip(layout.names, layout.columns, strict=True)
    }


def build_table(
    source: Source, grid: Grid, layout: Layout, cells: ChunkCells, formats: ColumnFormats, totals: np.ndarray
) -> Table:
    """Build the `Table` of one chunk. `totals` is the mask of its total rows."""
    parsed = cells.parse_columns(formats.notations)
    series_and_formatters = map_columns(
        lambda name: formats.build_series(name, cells.texts[name], parsed.get(name), totals), cells.texts, len(cells)
    )

    def to_mask_frame(rows_by_column: dict[int, list[int]], full_rows: np.ndarray) -> pd.DataFrame:
        mask = np.zeros((len(layout.columns), len(totals)), bool)
        mask[:, full_rows] = True
        for column_mask, column in zip(mask, layout.columns, strict=True):
            if column in rows_by_column:
                column_mask |= np.isin(layout.rows, rows_by_column[column])
        return pd.DataFrame(mask.T, columns=layout.names, copy=False)

    is_wide = len(layout.names) > _MAX_SEPARATE_COLUMNS
    return Table(
        frame=pd.DataFrame(
            {name: series for name, (series, _) in series_and_formatters.items()},
            copy=is_wide,
        ),
        mask=pd.DataFrame({name: match_text(column, MASK_TEXT) for name, column in cells.texts.items()}, copy=is_wide),
        locked=to_mask_frame(grid.locked, np.flatnonzero(totals)),
        totals=totals,
        notes=[*source.notes, *layout.notes],
        source=source,
        layout=layout,
        formatters=formats.formatters or {name: formatter for name, (_, formatter) in series_and_formatters.items()},
        default_formatter=formats.default_formatter,
        void=to_mask_frame(grid.void, np.zeros(0, int)),
    )


def resolve_column_names(names: list[str], requested_names: Collection[str]) -> set[str]:
    """Return the `names` that match `requested_names`, ignoring case and surrounding whitespace."""
    by_folded_name = {name.casefold(): name for name in names}
    requested_names = [requested_names] if isinstance(requested_names, str) else [str(name) for name in requested_names]
    for name in requested_names:
        if name.strip().casefold() not in by_folded_name:
            raise InputError(
                f"it has no column {name!r}. Its columns are {', '.join(names[:20])}{'...' * (len(names) > 20)}.",
                code=ErrorCode.UNKNOWN_COLUMN,
                column=name,
                option="text_columns",
            )
    return {by_folded_name[name.strip().casefold()] for name in requested_names}


def _take_rows(column: pa.Array, rows: np.ndarray) -> pa.Array:
    is_contiguous = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
    return column.slice(rows[0], len(rows)) if is_contiguous else column.take(rows)


def _is_time_of_day(notation: Notation) -> bool:
    return isinstance(notation, DateNotation) and notation.time_only


def _describe_notation(name: str, notation: Notation, series: pd.Series, parsed: np.ndarray) -> list[str]:
    """Return notes on a column's notation, if it is not plain, and on its unparsed cells."""
    notes = []
    if isinstance(notation, DateNotation):
        notes.append(f"Column {name!r}: dates written {notation.template.replace('<', '').replace('>', '')}")
    elif isinstance(notation, NumberNotation) and (notation.decimal == "," or notation.thousands or notation.symbol):
        largest = np.nanmax(parsed)
        notes.append(f"Column {name!r}: numbers such as {notation.format(largest)}, read as {largest:.15g}")
    elif re.search(r"(?i)(\b|_)date(\b|_)", name) and 20_000 < np.nanmin(parsed) <= np.nanmax(parsed) < 80_000:
        notes.append(f"Column {name!r}: read as numbers, though they look like a spreadsheet's day counts")
    if series.dtype == object and (unparsed_texts := [value for value in series if isinstance(value, str)]):
        notes.append(
            f"Column {name!r}: {len(unparsed_texts):,} of its cells are not {notation.kind}s, "
            f"such as {unparsed_texts[0][:40]!r}"
        )
    return notes
