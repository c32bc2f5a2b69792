"""Bounded samples of a chunked file: cells for inferring each column's notation, and rows for training."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from itp.columns.date_notation import find_unambiguous_dates
from itp.columns.frames import InputFrame
from itp.columns.inference import infer_column
from itp.columns.notation import find_missing_tokens, get_string_buffers, match_pattern, strip_texts
from itp.columns.series import RawColumn
from itp.files import limits
from itp.files.cells import to_text_series
from itp.files.chunked.base import ChunkedReader
from itp.files.parquet import is_string_type
from itp.files.parsing import CellSampler, ChunkCells
from itp.files.table import Table

SKETCH_SAMPLE_SIZE = 10_000
MAX_PATTERNS = 150  # each for plain numbers and for the rest, so that invalid cells cannot displace numbers
MAX_UNAMBIGUOUS_DATES = 50
_DIGITS_TO_NINES = bytes.maketrans(b"012345678", b"999999999")
MAX_LEVELS, MAX_LEVEL_BYTES = 200_000, 20_000_000  # per column
MIN_ROWS_PER_LEVEL = 3  # a level that is seen only once looks like a typo
MIN_VALUES_PER_COLUMN = 30  # otherwise a sparse column could look empty
LEADING_ROWS = 50  # consecutive rows are needed to recognize a counter
MIN_DISTINCT_FRACTION = 0.15  # a column with fewer distinct values in the sample is neither an id nor free text
MAX_CELLS_PER_SAMPLE_ROW, MAX_VALUE_SAMPLE_BYTES = 5, 50_000_000  # that one column's `_ValueSample` holds


class ColumnSketch:
    """A bounded sample of a column's cells that gives the same notation as the whole column.

    It keeps a random sample, plus rare cells that affect inference: the first of each digit pattern (more
    decimals, a leading zero, text among booleans), the largest integer that may exceed 2**53, and dates that
    determine the day and month order. The result does not depend on the chunk boundaries.
    """

    def __init__(self) -> None:
        self._sample = pa.table({"row": pa.array([], pa.int64()), "cell": pa.array([], pa.large_string())})
        self._threshold = np.uint64(2**64 - 1)
        self._first_by_pattern: tuple[dict[str, tuple[int, str]], ...] = {}, {}
        self._largest_integer: dict[int, str] = {}
        self._unambiguous_dates: tuple[dict[int, str], dict[int, str]] = {}, {}
        self._blank_counts: Counter[str] = Counter()

    def add_cells(self, cells: pa.Array, row_indices: np.ndarray, row_hashes: np.ndarray) -> None:
        """Add one chunk's cells. `row_hashes` must be `hash_row_indices(row_indices)`."""
        if not len(cells):
            return
        patterns = _to_digit_patterns(cells).dictionary_encode()
        distinct_patterns, codes = patterns.dictionary, patterns.indices.to_numpy()
        is_blank = find_missing_tokens(distinct_patterns)
        self._blank_counts.update(
            dict(zip(distinct_patterns.filter(is_blank).to_pylist(), np.bincount(codes)[is_blank], strict=True))
        )
        sampled_indices = np.flatnonzero((row_hashes <= self._threshold) & ~is_blank[codes])
        self._update_sample(pa.table({"row": row_indices[sampled_indices], "cell": cells.take(sampled_indices)}))
        is_plain_number = match_pattern(distinct_patterns, r"^-?[09]*[.,]?9*$")
        for first_by_pattern, group_mask in zip(
            self._first_by_pattern, (is_plain_number, ~is_plain_number), strict=True
        ):
            for code in np.flatnonzero(group_mask & ~is_blank)[: 2 * MAX_PATTERNS].tolist():
                if (
                    len(first_by_pattern) < MAX_PATTERNS
                    and (pattern := distinct_patterns[code].as_py()) not in first_by_pattern
                ):
                    first = int((codes == code).argmax())
                    first_by_pattern[pattern] = int(row_indices[first]), cells[first].as_py()
        # 2**53 has 16 digits, so the pattern alone does not show whether such an integer exceeds it.
        if len(long_indices := np.flatnonzero(match_pattern(distinct_patterns, r"^-?9{16}$")[codes])):
            index = long_indices[np.abs(cells.take(long_indices).cast(pa.int64()).to_numpy()).argmax()]
            candidates = [*self._largest_integer.items(), (int(row_indices[index]), cells[index].as_py())]
            self._largest_integer = dict([max(candidates, key=lambda pair: abs(int(pair[1])))])
        date_indices = np.flatnonzero(
            match_pattern(distinct_patterns, r"^(?:[A-Za-z.,]+\s+)?[09]9?[-/.] ?99?[-/.] ?99")[codes]
        )
        for kept, is_unambiguous in zip(
            self._unambiguous_dates, find_unambiguous_dates(cells.take(date_indices)), strict=True
        ):
            new_indices = date_indices[is_unambiguous][: MAX_UNAMBIGUOUS_DATES - len(kept)]
            kept.update(zip(row_indices[new_indices].tolist(), cells.take(new_indices).to_pylist(), strict=True))

    def _update_sample(self, new_rows: pa.Table) -> None:
        self._sample = pa.concat_tables([self._sample, new_rows])
        if len(self._sample) > SKETCH_SAMPLE_SIZE:
            row_hashes = hash_row_indices(self._sample["row"].to_numpy())
            self._threshold = np.partition(row_hashes, SKETCH_SAMPLE_SIZE - 1)[SKETCH_SAMPLE_SIZE - 1]
            self._sample = self._sample.filter(row_hashes <= self._threshold)

    def to_array(self) -> pa.Array:
        """Return the kept cells in file order, then each distinct blank token by descending count."""
        cells = dict(zip(*self._sample.to_pydict().values(), strict=True))
        cells |= dict([*self._first_by_pattern[0].values(), *self._first_by_pattern[1].values()])
        cells |= self._largest_integer | self._unambiguous_dates[0] | self._unambiguous_dates[1]
        blanks = [blank for blank, _ in self._blank_counts.most_common()]
        return pa.array([cells[row] for row in sorted(cells)] + blanks, pa.large_string())


class TableSketch(CellSampler):
    """Keeps a `ColumnSketch` of each column, separately for the rows that have a total label."""

    def __init__(self) -> None:
        self._row_count = 0
        self._sketches: dict[str, tuple[ColumnSketch, ColumnSketch]] = defaultdict(
            lambda: (ColumnSketch(), ColumnSketch())
        )

    def add_chunk(self, cells: ChunkCells) -> None:
        for group, row_mask in enumerate((~cells.is_total_label, cells.is_total_label)):
            if len(rows := self._row_count + np.flatnonzero(row_mask)):
                row_hashes = hash_row_indices(rows)
                for name, texts in cells.texts.items():
                    selected = texts if len(rows) == len(texts) else texts.filter(row_mask)
                    self._sketches[name][group].add_cells(selected, rows, row_hashes)
        self._row_count += len(cells)

    def get_samples(self, *, skip_total_labels: bool) -> dict[str, pa.Array]:
        return {
            name: pa.concat_arrays([sketch.to_array() for sketch in sketches[: 1 if skip_total_labels else 2]])
            for name, sketches in self._sketches.items()
        }


def hash_row_indices(row_indices: np.ndarray) -> np.ndarray:
    """Return a pseudo-random uint64 for each row index. Sampling keeps the rows with the lowest."""
    return pd.util.hash_array(row_indices)


def _to_digit_patterns(cells: pa.Array) -> pa.Array:
    """Replace each digit with 9, except a leading zero."""
    offsets, codes = get_string_buffers(cells)
    patterns, starts = bytearray(codes).translate(_DIGITS_TO_NINES), offsets[:-1][np.diff(offsets) > 0]
    np.frombuffer(patterns, np.uint8)[starts[codes[starts] == ord("0")]] = ord("0")
    return pa.LargeStringArray.from_buffers(len(cells), pa.py_buffer(offsets), pa.py_buffer(patterns))


@dataclass
class TrainingSample:
    """A stratified random sample in file order, plus extra rows for rare levels and sparse columns."""

    table: Table
    is_uniform: np.ndarray  # (n_rows,) bool: drawn at random, not as extra rows
    level_counts: dict[str, pd.Series]  # by column, over the whole file
    columns_with_gaps: set[str]  # those that may have a blank or a "?" anywhere in the file


def draw_sample(file: ChunkedReader, category_columns: Collection[str] = ()) -> TrainingSample:
    """Draw the training sample. `category_columns` names numeric columns whose values count as levels."""
    scan = partial(_sample_cells, category_columns=category_columns)
    cells, is_uniform, level_counts, columns_with_gaps = file.run_scan(scan)
    table = file.parse_cells(cells)
    table.inferred_kinds = infer_kinds(file, table)
    return TrainingSample(table, is_uniform, level_counts, columns_with_gaps)


def _sample_cells(
    file: ChunkedReader, category_columns: Collection[str]
) -> tuple[pa.Table, np.ndarray, dict[str, pd.Series], set[str]]:
    """Return the fields of a `TrainingSample`, with the unparsed cells in place of its table."""
    names = list(file.head.frame.columns)
    size = min(file.row_count, limits.SAMPLE_ROWS, limits.SAMPLE_CELLS // len(names))
    size = max(min(size, limits.SAMPLE_BYTES * file.row_count // max(file.uncompressed_bytes, 1)), 1)
    # One random row from each of `size` equal strata, which is unbiased for sorted and periodic files.
    edges = np.arange(size + 1) * file.row_count // size
    uniform_rows = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    counters = {name: _LevelCounts() for name in names if name in file.non_numeric_columns or name in category_columns}
    parts, selected_rows, columns_with_gaps, reservoirs = (
        [],
        [],
        set[str](),
        {name: _SparseColumnReservoir() for name in names},
    )
    for chunk in file.iter_chunks():
        cells, rows = chunk.to_arrow(), chunk.row_offset + np.arange(chunk.row_count)
        if chunk.totals.any():
            cells, rows = cells.filter(~chunk.totals), rows[~chunk.totals]
        is_sampled = np.isin(rows, uniform_rows)
        parts.append(cells.filter(kept := is_sampled | (rows < LEADING_ROWS)))
        selected_rows.append(rows[kept])
        for name, column in file.get_named_columns(cells).items():
            if name not in columns_with_gaps or reservoirs[name].shortfall:
                if (gaps := _find_gaps(column)).any():
                    columns_with_gaps.add(name)
                reservoirs[name].add_rows(rows[~gaps], is_sampled[~gaps])
            if name in counters and not counters[name].add_cells(strip_texts(column), rows, is_sampled):
                del counters[name]
    counters = {name: counter for name, counter in counters.items() if counter.is_categorical}
    level_rows = np.unique(
        np.concatenate([uniform_rows[:0], *(counter.get_extra_rows() for counter in counters.values())])
    )
    sparse_column_rows = np.concatenate([reservoir.reserve_rows for reservoir in reservoirs.values()])
    candidate_rows = pd.unique(np.concatenate([sparse_column_rows, np.random.default_rng(0).permutation(level_rows)]))
    extra_rows = np.sort(candidate_rows[~np.isin(candidate_rows, np.concatenate(selected_rows))][:size])
    for chunk in file.iter_chunks() if len(extra_rows) else ():
        if len(
            rows := extra_rows[(extra_rows >= chunk.row_offset) & (extra_rows < chunk.row_offset + chunk.row_count)]
        ):
            parts.append(chunk.to_arrow().take(rows - chunk.row_offset))
            selected_rows.append(rows)
    rows = np.concatenate(selected_rows)
    cells = _concatenate_parts(parts).take(rows.argsort())
    levels = {name: counter.to_series() for name, counter in counters.items()}
    return cells, np.isin(np.sort(rows), uniform_rows), levels, columns_with_gaps


def read_data_rows(file: ChunkedReader) -> tuple[Table, np.ndarray]:
    """Return all rows of `file` except the total rows, and their indices in it."""
    parts, row_indices = [], []
    for chunk in file.iter_chunks():
        parts.append(chunk.to_arrow().filter(~chunk.totals))
        row_indices.append(chunk.row_offset + np.flatnonzero(~chunk.totals))
    cells = _concatenate_parts(parts).combine_chunks()
    parts.clear()
    return file.parse_cells(cells), np.concatenate(row_indices)


def _concatenate_parts(parts: list[pa.Table]) -> pa.Table:
    schema = pa.schema([field.with_nullable(True) for field in parts[0].schema])
    return pa.concat_tables([part.cast(schema) for part in parts])


def _find_gaps(column: pa.ChunkedArray) -> np.ndarray:
    return (
        find_missing_tokens(strip_texts(column))
        if is_string_type(column.type)
        else pc.is_null(column, nan_is_null=True).to_numpy()
    )


class _SparseColumnReservoir:
    """Reserves unsampled rows with a value in one column, while the uniform sample has too few."""

    def __init__(self) -> None:
        self.shortfall, self.reserve_rows = MIN_VALUES_PER_COLUMN, np.zeros(0, np.int64)

    def add_rows(self, rows: np.ndarray, is_sampled: np.ndarray) -> None:
        self.shortfall = max(self.shortfall - int(is_sampled.sum()), 0)
        reserve = np.concatenate([self.reserve_rows, rows[~is_sampled]]) if self.shortfall else rows[:0]
        self.reserve_rows = reserve[hash_row_indices(reserve).argsort()[: self.shortfall]]


class _LevelCounts:
    """Counts a column's levels in the file and in the uniform sample, and reserves rows for rare levels."""

    def __init__(self) -> None:
        self._levels = pa.array([], pa.large_string())
        self._counts = np.zeros((0, 2), np.int64)
        self._reserve = np.zeros((3, 0), np.int64)  # level code, row index, rank within the level

    def add_cells(self, cells: pa.Array, rows: np.ndarray, is_sampled: np.ndarray) -> bool:
        """Count one chunk's cells. Returns False once the levels exceed the limits."""
        encoded = pa.concat_arrays([self._levels, cells]).dictionary_encode()  # known levels keep their codes
        codes, size = encoded.indices.to_numpy()[len(self._levels) :], len(encoded.dictionary)
        self._levels, self._counts = encoded.dictionary, np.pad(self._counts, ((0, size - len(self._levels)), (0, 0)))
        self._counts += np.column_stack(
            [np.bincount(codes, minlength=size), np.bincount(codes[is_sampled], minlength=size)]
        )
        # Choose by hash, because taking each level's first rows would favour the start of the file.
        reserve = np.hstack([self._reserve[:2], [codes[~is_sampled], rows[~is_sampled]]])
        reserve = reserve[:, self._counts[reserve[0], 1] < MIN_ROWS_PER_LEVEL]
        reserve = reserve[:, np.lexsort((hash_row_indices(reserve[1]), reserve[0]))]
        ranks = np.arange(reserve.shape[1]) - np.searchsorted(reserve[0], reserve[0])
        self._reserve = np.vstack([reserve, ranks])[:, ranks < MIN_ROWS_PER_LEVEL]
        return size <= MAX_LEVELS and self._levels.nbytes <= MAX_LEVEL_BYTES

    @property
    def is_categorical(self) -> bool:
        """Return whether values repeat enough to be levels rather than ids or free text."""
        return 2 * len(self._levels) <= self._counts[self._levels.to_numpy(zero_copy_only=False) != "", 0].sum()

    def get_extra_rows(self) -> np.ndarray:
        """Return the rows that bring each repeated level up to `MIN_ROWS_PER_LEVEL` in the sample."""
        levels, rows, ranks = self._reserve
        in_file, in_sample = self._counts[levels].T
        return rows[(in_file > 1) & (in_sample + ranks < MIN_ROWS_PER_LEVEL)]

    def to_series(self) -> pd.Series:
        """Return each level's count in the file, in descending order."""
        counts = pd.Series(self._counts[:, 0]).groupby(to_text_series(self._levels), sort=False).sum()
        return counts.sort_values(ascending=False, kind="stable")


def infer_kinds(file: ChunkedReader, sample: Table) -> dict[str, str]:
    """Return the kind of each column whose kind in the whole `file` differs from that in its `sample`."""
    sample_kinds = dict(_find_near_unique_columns(sample)) if len(sample) < file.row_count else {}
    numeric_columns = {name for name in sample_kinds if sample.frame[name].dtype.kind in "iuf"}
    return file.run_scan(partial(_revise_kinds, sample_kinds, numeric_columns)) if sample_kinds else {}


def _revise_kinds(sample_kinds: dict[str, str], numeric_columns: set[str], file: ChunkedReader) -> dict[str, str]:
    value_samples = {name: _ValueSample() for name in sample_kinds}
    for chunk in file.iter_chunks():
        columns = file.get_named_columns(chunk.to_arrow().filter(~chunk.totals))
        for name in value_samples.keys() & columns.keys():
            value_samples[name].add_cells(columns[name])
    kinds: dict[str, str] = {}
    for name, value_sample in value_samples.items():
        sample_kind = sample_kinds[name]
        if not value_sample.chunks or (sample_kind != "number" and not value_sample.has_repeats()):
            continue
        raw = RawColumn(pa.chunked_array(value_sample.chunks).to_pandas(), is_parsed=True)
        kind = infer_column(name, raw, np.zeros(len(raw.series), bool), None, []).kind
        allowed_kinds = ("id", "number") if name in numeric_columns else ("id", "text", "category", "number")
        if kind != sample_kind and kind in allowed_kinds:
            kinds[name] = kind
    return kinds


def _find_near_unique_columns(sample: Table) -> Iterator[tuple[str, str]]:
    """Yield the name and kind of the id, text and near-unique integer columns."""
    rows = InputFrame.from_data(sample)
    for name, raw, is_masked in zip(sample.frame.columns, rows.raw_columns, sample.mask.to_numpy().T, strict=True):
        is_integer = raw.is_numeric and not np.nan_to_num(raw.numbers % 1).any()
        if not (is_integer or isinstance(raw.dtype, pd.StringDtype)):
            continue
        distinct_fraction = raw.series.nunique() / max(raw.series.count(), 1)
        if distinct_fraction >= MIN_DISTINCT_FRACTION:
            column = infer_column(name, raw, is_masked, None, [])
            if column.kind in ("id", "text") or (is_integer and distinct_fraction >= 0.9):
                yield name, column.kind


class _ValueSample:
    """Every occurrence of the values whose hash is below a threshold, so that repeat counts are unbiased."""

    def __init__(self) -> None:
        self.chunks: list[pa.Array] = []
        self._hashes: list[np.ndarray] = []
        self._threshold = np.uint64(2**64 - 1)

    def add_cells(self, column: pa.ChunkedArray) -> None:
        if is_string_type(column.type):
            cells = strip_texts(column)
            cells = cells.filter(~find_missing_tokens(cells))
        else:
            cells = column.filter(pc.invert(pc.is_null(column, nan_is_null=True))).combine_chunks()
        hashes = pd.util.hash_array(cells.to_numpy(zero_copy_only=False), categorize=False)
        self.chunks.append(cells.filter(hashes <= self._threshold))
        self._hashes.append(hashes[hashes <= self._threshold])
        max_cells = MAX_CELLS_PER_SAMPLE_ROW * limits.SAMPLE_ROWS
        while (
            sum(map(len, self.chunks)) > max_cells
            or sum(chunk.nbytes for chunk in self.chunks) > MAX_VALUE_SAMPLE_BYTES
        ):
            self._threshold //= np.uint64(2)
            hashes = np.concatenate(self._hashes)
            self.chunks = [pa.concat_arrays(self.chunks).filter(hashes <= self._threshold)]
            self._hashes = [hashes[hashes <= self._threshold]]

    def has_repeats(self) -> bool:
        return bool(pd.Index(np.concatenate(self._hashes)).has_duplicates)
