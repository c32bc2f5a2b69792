"""Encode the last rows of a table, whatever their value types, and generate candidate values from them.

A cell is a complex number. The real part is what a series can increment: a number, a date in seconds or months, or
the last digits of a code. The imaginary part identifies the template, which holds the remainder of the value.
"""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.continuous import ContinuousColumn
from itp.columns.encoding import (
    Column,
    encode_cell,
    encode_column,
    find_marked_cells,
    normalize_level,
    to_object_array,
)
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.columns.series import UNKNOWN_MARK, Level, RawCell, RawColumn, is_number, to_level
from itp.errors import InputError
from itp.features.series_scales import convert_months_to_seconds, convert_seconds_to_months

WINDOW_ROW_COUNT = 2000
MAX_EXACT_INTEGER = 10**13  # hash_cells keeps 44 bits of the mantissa
ROTATION_ROW_COUNT = MONTHLY_TEST_ROW_COUNT = 50
BLANK, UNKNOWN = 1j, 2j  # a greater imaginary part is a template's hash, and a negative one is a monthly offset
CODE_PATTERN = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)
MAX_CODE_LENGTH = 40
FLOAT32_DTYPES = {np.dtype(np.float32), pd.Float32Dtype()}

# Context features of a cell. Those before PREVIOUS read the cell itself, so they require it to be typed.
VALUE, CHANGED, STEP, PREVIOUS, PREVIOUS_STEP, RUN_LENGTH = range(6)

# Fields of a generator. Its context is two (feature, column) pairs; PLUS and MINUS are typed operand columns.
TARGET, MODE, FEATURE_A, COLUMN_A, FEATURE_B, COLUMN_B, PLUS, MINUS = range(8)
# Modes: the matched value, or the matched offset from the value above, from the key's last value, or from PLUS.
# ROTATION has no context: it proposes the least recently used of the recent values, as in a duty roster.
COPY, ROTATION, ROW_OFFSET, KEY_OFFSET, COLUMN_OFFSET = range(5)
UNUSED = -1  # the zero column of a Window
NO_CONTEXT = (VALUE, UNUSED)


class CellEncoder:
    """Converts between a schema's values and cells. Its caches never change a result, so threads can share it."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._cells_by_value: list[dict[Any, complex]] = [{} for _ in schema.columns]
        self._templates: dict[float, tuple[Any, ...]] = {}
        self._last_window: tuple[pd.DataFrame, np.ndarray] | None = None
        self.memo_size = 0  # in values, where a long text counts once per thousand characters

    def encode_rows(self, rows: InputFrame | Sequence[Mapping[Any, Any]], stop: int) -> np.ndarray:
        """Return the (n_columns, n_rows) cells of the window that ends before row `stop`, without total rows."""
        window = slice(max(stop - WINDOW_ROW_COUNT, 0), stop)
        column_count = len(self.schema.columns)
        if not isinstance(rows, InputFrame):
            # A frame of dicts would take longer to build than all the rest of a suggestion.
            records = rows[window]
            cells = np.full((column_count, len(records)), UNKNOWN)
            for index, label in self._match_labels(list(set().union(*records))).items():
                values = to_object_array([record.get(label, UNKNOWN_MARK) for record in records])
                cells[index] = self._encode_series(index, pd.Series(values, dtype=object, copy=False))
            return cells
        frame, unknown = rows.frame.iloc[window], rows.unknown[window]
        if not rows.has_column_names:
            if frame.shape[1] != column_count:
                message = f"Rows without column names must have all {column_count} columns, not {frame.shape[1]}."
                raise InputError(message, option="history")
            frame = frame.set_axis([column.name for column in self.schema.columns], axis=1)
        labels = self._match_labels(frame.columns.tolist())
        cells = self._encode_frame(frame, labels).copy()
        for index, label in labels.items() if unknown.any() else ():
            cells[index, unknown[:, frame.columns.get_loc(label)]] = UNKNOWN
        return cells[:, ~rows.totals[window]] if rows.totals.any() else cells

    def encode_row(self, row: Mapping[Any, Any]) -> np.ndarray:
        """Return the (n_columns,) cells of a partial row. An absent column is `UNKNOWN`."""
        cells = np.full(len(self.schema.columns), UNKNOWN)
        for index, label in self._match_labels([label for label, _ in row.items()]).items():
            cells[index] = self.encode_value(index, row[label])
        return cells

    def encode_value(self, index: int, value: Any) -> complex:
        """Encode one raw value of column `index`."""
        if pd.isna(value) is True:
            return BLANK
        return self._encode_distinct(index, [str(value) if pd.api.types.is_list_like(value) else value])[0]

    def decode_cell(self, cell: complex) -> Level | None:
        """Return a level, a text, or the encoded value of a number or date. `BLANK` gives None."""
        if not cell.imag:
            return int(cell.real) if cell.real.is_integer() and abs(cell.real) < MAX_EXACT_INTEGER else cell.real
        if cell.imag < 0:
            return float(convert_months_to_seconds(np.array(round(cell.real)), -1 - cell.imag))
        if cell.imag == BLANK.imag:
            return None
        number, (kind, *fields) = round(cell.real), self._templates[cell.imag]
        if kind == "code":
            return f"{fields[0]}{max(number, 0):0{fields[1]}d}{fields[2]}"
        return fields[0] * 10**9 + number if kind == "integer" else fields[0]

    def _match_labels(self, labels: list[Any]) -> dict[int, Any]:
        """Return the label of each schema column that `labels` has, by column index."""
        indices = {column.name: index for index, column in enumerate(self.schema.columns)}
        matches = zip(self.schema.match_partial_row(labels), labels, strict=True)
        return {indices[column.name]: label for column, label in matches if column is not None}

    def _encode_frame(self, frame: pd.DataFrame, labels: Mapping[int, Any]) -> np.ndarray:
        """Encode the columns `labels` of `frame`. The last call's cells are reused if at most one row was appended."""
        last_frame, cells = self._last_window or (None, np.zeros(0))
        overlap = len(frame) - 1
        if last_frame is not None and frame.equals(last_frame):
            return cells
        if last_frame is not None and overlap > 0 and frame.iloc[:-1].equals(last_frame.iloc[-overlap:]):
            cells = np.column_stack([cells[:, -overlap:], np.full(len(cells), UNKNOWN)])
            values = dict(zip(frame.columns, frame.iloc[-1:].to_numpy(object)[0], strict=True))
            dtypes = frame.dtypes.to_dict()
            for index, label in labels.items():
                if dtypes[label] in FLOAT32_DTYPES:  # its rounding depends on the dtype
                    cells[index] = self._encode_series(index, frame[label])
                else:
                    cells[index, -1] = self.encode_value(index, values[label])
        else:
            cells = np.full((len(self.schema.columns), len(frame)), UNKNOWN)
            for index, label in labels.items():
                cells[index] = self._encode_series(index, frame[label])
        self._last_window = (frame.copy(), cells)
        return cells

    def _encode_series(self, index: int, series: pd.Series) -> np.ndarray:
        column, raw = self.schema.columns[index], RawColumn(series)
        if isinstance(column, ContinuousColumn) and raw.is_native:
            return _encode_continuous(column, raw)
        return raw.broadcast_to_rows(self._encode_distinct(index, raw.distinct), BLANK)

    def _encode_distinct(self, index: int, values: list[Any]) -> list[complex]:
        column, memo = self.schema.columns[index], self._cells_by_value[index]
        keys = list(zip(map(type, values), values, strict=True))  # so that True and 1 have separate entries
        if new_keys := [key for key in keys if key not in memo]:
            new_values = [value for _, value in new_keys]
            is_single = len(new_values) == 1
            raw = RawCell(*new_values) if is_single else RawColumn(pd.Series(to_object_array(new_values), dtype=object))
            if isinstance(column, ContinuousColumn):
                cells = _encode_continuous(column, raw)
            else:
                cells = np.array([self._encode_level(_normalize_value(column, value)) for value in new_values])
                cells = np.where(find_marked_cells(column, raw), UNKNOWN, np.where(raw.blank, BLANK, cells))
            self.memo_size += (
                len(new_values) + sum(len(value) for value in new_values if isinstance(value, str)) // 1000
            )
            memo.update(zip(new_keys, cells.tolist(), strict=True))
        return list(map(memo.__getitem__, keys))

    def _encode_level(self, level: Any) -> complex:
        template: tuple[Any, ...]
        if is_number(level) and abs(level) < MAX_EXACT_INTEGER:
            return complex(level)
        if isinstance(level, str) and len(level) <= MAX_CODE_LENGTH and (match := CODE_PATTERN.fullmatch(level)):
            number, template = int(match[2]), ("code", match[1], len(match[2]), match[3])
        elif type(level) is int:
            number, template = level % 10**9, ("integer", level // 10**9)
        else:
            number, template = 0, ("literal", level)
        tag = int.from_bytes(hashlib.blake2b(repr(template).encode(), digest_size=6).digest(), "little") + 3.0
        self._templates[tag] = template
        return complex(number, tag)


def _normalize_value(column: Column, value: Any) -> Any:
    """Return the fitted level that `value` matches, or else `value` in the column's type, so that "12" equals 12."""
    if column.level_count and not math.isnan(level_index := column.encode_one(value)):
        return column.decode_one(level_index)
    level = to_level(value)
    if column.dtype.lower().startswith(("int", "uint", "float")) and is_number(number := normalize_level(level)):
        return number
    return str(level).strip() if isinstance(level, str) or column.dtype.startswith("str") else level


def _encode_continuous(column: Column, raw: RawColumn) -> np.ndarray:
    """Return the (n_rows,) cells of a number or date column. An unparsable cell is `UNKNOWN`."""
    values, empty, _, unparsed = encode_column(column, raw, find_marked_cells(column, raw))
    distinct_indices = raw.broadcast_to_rows(range(len(raw.distinct)), -1) if unparsed.any() else unparsed
    for row_index in np.flatnonzero(unparsed).tolist():
        with suppress(InputError):
            values[row_index] = encode_cell(column, raw.distinct[distinct_indices[row_index]]).values[0]
    return np.where(np.isnan(values), np.where(empty, BLANK, UNKNOWN), values)


def find_monthly_offset(dates: np.ndarray) -> float | None:
    """Return the seconds into the month at which the last of the cells `dates` all fall, or None if they do not."""
    seconds = np.unique(dates.real[dates.imag == 0][-MONTHLY_TEST_ROW_COUNT:])
    if len(seconds) < 2:
        return None
    months = convert_seconds_to_months(seconds)
    offset = float((seconds - convert_months_to_seconds(months, 0)).max())
    return offset if np.array_equal(convert_months_to_seconds(months, offset), seconds) else None


def encode_months(cells: np.ndarray, monthly_offsets: Mapping[int, float]) -> np.ndarray:
    """Return `cells` (n_columns, ...) with the dates that fall at their column's monthly offset counted in months."""
    cells = cells.copy()
    for index, offset in monthly_offsets.items():
        months = convert_seconds_to_months(cells[index].real)
        is_regular = convert_months_to_seconds(months, offset) == cells[index]
        cells[index] = np.where(is_regular, months - 1j * (offset + 1), cells[index])
    return cells


def hash_cells(cells: np.ndarray) -> np.ndarray:
    """Return uint64 hashes, shaped as `cells`, that ignore the floating-point error of a few additions."""
    bits = (np.rint(cells.real * 1e9) + 0.0).view(np.uint64)
    return mix_bits((bits + np.uint64(128) >> np.uint64(8)) ^ (cells.imag.astype(np.int64).view(np.uint64) << 13))


def mix_bits(bits: np.ndarray) -> np.ndarray:
    """Apply a bijection of uint64 after which sums of hashes rarely collide."""
    bits = (bits ^ bits >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return bits ^ bits >> np.uint64(29)


def compute_typed_features(cells: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Return the hashes of VALUE, CHANGED and STEP, shape (3, *cells.shape)."""
    return hash_cells(np.stack([cells, cells != previous, cells - previous]))


@dataclass
class Window:
    """Encoded rows. The extra last column is zero, for unused operands; the extra last row is the new row."""

    cells: np.ndarray  # (n_columns + 1, n_rows + 1) complex
    features: np.ndarray  # (6, n_columns + 1, n_rows + 1) uint64
    monthly_offsets: dict[int, float]  # by column index: see `find_monthly_offset`

    @classmethod
    def from_cells(cls, rows: np.ndarray, columns: Sequence[Column]) -> "Window":
        """Pad the (n_columns, n_rows) cells `rows` of `columns`, and compute their context features."""
        dates = (index for index, column in enumerate(columns) if column.kind == "date")
        offsets = {index: offset for index in dates if (offset := find_monthly_offset(rows[index])) is not None}
        cells = np.zeros((rows.shape[0] + 1, rows.shape[1] + 1), complex)
        cells[:-1, :-1] = encode_months(rows, offsets)
        typed = compute_typed_features(cells, np.roll(cells, 1, axis=1))
        positions = np.arange(cells.shape[1])
        run_starts = np.maximum.accumulate(np.where(typed[CHANGED] != 0, positions, 0), axis=1)
        lagged = np.stack([typed[VALUE], typed[STEP], mix_bits((positions - run_starts).astype(np.uint64))])
        return cls(cells, np.concatenate([typed, np.roll(lagged, 1, axis=2)]), offsets)


def hash_contexts(generators: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return (n_generators, ...) context hashes from `features` of shape (6, n_columns + 1, ...)."""
    first, second = (features[generators[:, field], generators[:, field + 1]] for field in (FEATURE_A, FEATURE_B))
    return (first * np.uint64(0x2545F4914F6CDD1D) + second).astype(np.uint32)


def get_required_columns(generators: np.ndarray) -> np.ndarray:
    """Return (n_generators, 4) columns that must be typed, padded with UNUSED."""
    keys = np.where(generators[:, [FEATURE_A, FEATURE_B]] < PREVIOUS, generators[:, [COLUMN_A, COLUMN_B]], UNUSED)
    return np.hstack([keys, generators[:, PLUS:]])


def find_matches(generators: np.ndarray, window: Window, rows: np.ndarray, count: int) -> np.ndarray:
    """Return (count, n_generators, n_rows) indices of earlier rows with equal context, latest first, or -1."""
    _, first, inverse = np.unique(generators[:, FEATURE_A:PLUS], axis=0, return_index=True, return_inverse=True)
    hashes = hash_contexts(generators[first], window.features)
    packed = np.sort(hashes.astype(np.int64) << 16 | np.arange(hashes.shape[1]), axis=1)
    order, keys = packed & 0xFFFF, packed >> 16
    links = np.full(hashes.shape, -1)
    np.put_along_axis(links, order[:, 1:], np.where(keys[:, 1:] == keys[:, :-1], order[:, :-1], -1), axis=1)
    links[:, -1] = -1  # index -1 reads the last entry, which must end the chain
    matches = [rows[None]]
    for _ in range(count):
        matches.append(links[inverse.reshape(-1, 1), matches[-1]])
    stacked = np.stack(matches[1:])
    for index in np.flatnonzero(generators[:, MODE] == ROTATION):
        stacked[:, index] = find_least_recent(window.features[VALUE, generators[index, TARGET]], rows, count)
    return stacked


def find_least_recent(hashes: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Return (count, n_rows) indices of the last use of each recent value in `hashes`, oldest first, or -1."""
    order, next_rows = np.argsort(hashes, kind="stable"), np.full(len(hashes), len(hashes))
    next_rows[order[:-1]] = np.where(hashes[order[1:]] == hashes[order[:-1]], order[1:], len(hashes))
    recent = rows + np.arange(-ROTATION_ROW_COUNT, 0)[:, None]
    is_last_use = (recent >= 0) & (next_rows[np.maximum(recent, 0)] >= rows)
    ranks = np.argsort(~is_last_use, axis=0, kind="stable")[:count]
    return np.take_along_axis(np.where(is_last_use, recent, -1), ranks, axis=0)


def propose_cells(
    generators: np.ndarray, cells: np.ndarray, above: np.ndarray, current: np.ndarray, matches: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the proposed cells and their validity, both shaped as `matches`.

    `above` and `current` are (n_columns + 1, n_rows): the row before each query row, and its typed cells.
    """
    proposed, is_valid = cells[generators[:, TARGET, None], matches], matches >= 0
    for mode in set(generators[:, MODE].tolist()) - {COPY, ROTATION}:
        selected = np.flatnonzero(generators[:, MODE] == mode)
        target, plus, minus = generators[selected][:, [TARGET, PLUS, MINUS]].T
        indices, matched = matches[:, selected], proposed[:, selected]
        if mode == KEY_OFFSET:
            base, offset = matched[0], matched - np.roll(matched, -1, axis=0)
            offset[-1] = offset[np.roll(indices, -1, axis=0) < 0] = BLANK
        elif mode == COLUMN_OFFSET:
            base, offset = current[plus], matched - cells[plus[:, None], indices]
        else:
            base, offset = above[target], matched - cells[target[:, None], np.maximum(indices - 1, 0)]
            offset[indices == 0] = BLANK
            if (plus != minus).any():
                base += current[plus].real - current[minus].real
                offset -= cells.real[plus[:, None], indices] - cells.real[minus[:, None], indices]
        proposed[:, selected] = base + offset.real
        is_valid[:, selected] &= (offset.imag == 0) & ((offset.real == 0) | (base.imag == matched.imag))
    return proposed, is_valid & (proposed.imag != UNKNOWN.imag)
