"""The encoded table, the cell encoder, the base class of all column codecs, and the codec for levels."""

import math
import reprlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pandas as pd

from itp.columns.series import Level, RawCell, RawColumn, to_level, to_number
from itp.errors import ErrorCode, InputError
from itp.stored import stored

Kind = Literal["number", "category", "ordinal", "date", "text", "id", "empty"]
MODELLED_KINDS = ("number", "category", "ordinal", "date")
TIME_STEPS = (86400.0, 3600.0, 60.0, 1.0, 0.001)
MIN_ON_GRID_FRACTION = 0.98
SAMPLE_SIZE = 1000
MAX_SIGNIFICANT_DIGITS = 9
MIN_ROUNDED_VALUES = 10  # distinct values that must show the rounding; each does so by chance one time in ten


class RowFeatures(Protocol):
    """Input-only features with one entry for each row of a table."""

    def __getitem__(self, rows: Any) -> "RowFeatures": ...


@dataclass
class EncodedTable:
    """A table of encoded cells. Each holds a value, is empty (known to have none), or is masked (unknown)."""

    values: np.ndarray  # (n_rows, n_columns) float64; NaN if empty or masked
    empty: np.ndarray  # (n_rows, n_columns) bool
    features: dict[str, RowFeatures] = field(default_factory=dict)  # by the name of their `FeatureGenerator`

    @property
    def masked(self) -> np.ndarray:
        return np.isnan(self.values) & ~self.empty

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "EncodedTable":
        features = {name: row_features[rows] for name, row_features in self.features.items()}
        return EncodedTable(self.values[rows], self.empty[rows], features)

    def copy(self) -> "EncodedTable":
        return EncodedTable(self.values.copy(), self.empty.copy(), self.features)

    def apply_mask(self, mask: np.ndarray) -> "EncodedTable":
        """Return a copy in which the cells selected by `mask` are also masked."""
        return EncodedTable(np.where(mask, np.nan, self.values), self.empty & ~mask, self.features)


def hash_rows(cells: EncodedTable) -> np.ndarray:
    """Return a uint64 hash of each row's values, (n_rows,)."""
    if not cells.values.shape[1]:  # which pandas 3.0 cannot hash
        return np.zeros(len(cells.values), np.uint64)
    return pd.util.hash_pandas_object(pd.DataFrame(cells.values + 0.0), index=False).to_numpy()


@stored("columns.column")
@dataclass(repr=False)
class Column:
    """One column of a fitted model, as listed in `TableModel.columns`.

    It is also the column's codec, which converts between cells and float64 values: a number is unchanged, a date is
    seconds since 1970, and a level is its index. Text, id and empty columns are not modelled and store no content.

    Attributes
    ----------
    name : str or int
        The column's name in the training table.
    kind : {"number", "category", "ordinal", "date", "text", "id", "empty"}
        The inferred or requested kind. Only the first four are predicted.
    levels : list
        For a category, its values by descending count; for an ordinal, in order. For other kinds it is empty.
    missing : list
        The missing-value codes, which mark a cell as unknown.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> table = pd.DataFrame({"city": ["Lyon", "Lyon", "Nice"] * 10, "price": [2.5, 3.0, 9.5] * 10})
    >>> itp.TableModel(effort="quick").fit(table).columns
    [Column('city', kind='category', levels=['Lyon', 'Nice']), Column('price', kind='number')]
    """

    name: str | int
    kind: Kind
    level_count: int = 0  # for a category or an ordinal, otherwise 0
    # Values are multiples of this: 1 for counts and levels, 0.01 for cents, 86400 for days; 0 if none.
    step: float = 0.0
    dtype: str = "float64"  # the pandas dtype at fit
    missing: list[Level] = field(default_factory=list)  # missing-value codes

    def __repr__(self) -> str:
        levels = f", levels={reprlib.repr(self.levels)}" if self.levels else ""
        return f"Column({self.name!r}, kind={self.kind!r}{levels})"

    @cached_property  # unlike `property`, it lets `CategoryColumn` override it with a field
    def levels(self) -> list[Level]:
        """The values of a category or an ordinal."""
        return []

    @cached_property
    def encoded_missing_codes(self) -> list[float]:
        """The missing-value codes, encoded, so that the code 0 also matches "$0.00"."""
        return []

    def find_placeholders(self, raw: RawColumn) -> np.ndarray:
        """Return the mask of cells that hold a placeholder for "no value". They are empty, but are never filled."""
        return np.zeros(len(raw), bool)

    def format_value(self, value: float) -> str:
        """Format an encoded value for display."""
        return f"{value:.10g}"

    def round_to_step(self, values: Any) -> Any:
        """Round an encoded value, or an array of them, to a multiple of `step`."""
        return round_to_step(values, self.step)

    def encode_one(self, value: Any) -> float:
        """Encode a Python value or typed text. Returns NaN if it cannot be parsed."""
        return to_number(value)

    def describe_unreadable(self, value: Any) -> str:
        """Return why `encode_one(value)` is NaN, as a predicate: "is not a date"."""
        return "is not one of the column's levels" if self.level_count else f"is not a {self.kind}"

    def decode_one(self, value: float) -> Any:
        """Decode one value to a Python object. Returns None for NaN."""
        return None if np.isnan(value) else float(value)

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Apply `decode_one` to each value, and return an object array."""
        return to_object_array([self.decode_one(value) for value in np.asarray(values, float).tolist()])

    def adapt_to_input(self, raw: RawColumn, observed: np.ndarray) -> "Column":
        """Return the codec for `raw`, whose notation and cell type may differ from those seen at fit."""
        return self

    def can_restore_numbers(self, raw: RawColumn) -> bool:
        """Return whether the column was numeric at fit, and the only texts in `raw` are markers such as "?"."""
        return False

    def encode(self, raw: RawColumn) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's encoded value (NaN if it has none) and the mask of blank cells, both (n_rows,)."""
        return raw.broadcast_to_rows([self.encode_one(value) for value in raw.distinct], np.nan), raw.blank

    def render_cells(self, values: np.ndarray, target: RawColumn) -> Any:
        """Convert encoded values to an array of cells of the same type and notation as `target`."""
        return self.decode(values)

    def get_fitted_dtype(self) -> Any:
        """Return the dtype in which the column is restored when it is absent."""
        return self.dtype


class EncodedColumn(NamedTuple):
    """The result of `encode_column`. All arrays are (n_rows,), and at most one mask is true in a row."""

    values: np.ndarray  # NaN where any mask is true
    empty: np.ndarray
    masked: np.ndarray
    unparsed: np.ndarray  # text among numbers, or an unseen level


def encode_column(codec: Column, raw: RawColumn, masked: np.ndarray) -> EncodedColumn:
    """Encode the cells of `raw`. Frames, single rows and the service all classify their cells through this function.

    `masked` selects the cells that are unknown whatever they hold. It includes those of `find_marked_cells`.
    """
    values, blank = codec.encode(raw)
    if codec.missing:
        masked = masked | np.isin(values, codec.encoded_missing_codes)
    is_ignored = masked | blank
    values[is_ignored] = np.nan
    return EncodedColumn(values, blank & ~masked, masked, np.isnan(values) & ~is_ignored)


def find_marked_cells(column: Column, raw: RawColumn) -> np.ndarray:
    """Return the mask of the cells that hold "?" or a missing-value code."""
    return raw.marked | raw.match_codes(column.missing) if column.missing else raw.marked


def encode_cell(column: Column, value: Any) -> EncodedColumn:
    """Encode one cell as in a frame of one row. Raises `InputError` for an unparsable number or date."""
    raw = RawCell(value)
    marked = find_marked_cells(column, raw)
    encoded = encode_column(column, raw, marked)
    if encoded.unparsed[0] and not column.level_count:
        # Inferring a notation is slow, and changes nothing for a cell that the fitted codec can parse.
        encoded = encode_column(column.adapt_to_input(raw, encoded.unparsed), raw, marked)
        if encoded.unparsed[0]:
            raise InputError(
                f"The value {value!r} in column {column.name!r} {column.describe_unreadable(value)}. "
                "Correct it, or omit the column.",
                code=ErrorCode.INVALID_VALUE,
                column=column.name,
            )
    return encoded


def to_object_array(items: list[Any]) -> np.ndarray:
    """Return a 1-D object array, even if the items are tuples."""
    return np.fromiter(items, dtype=object, count=len(items))


def normalize_level(level: Level) -> Level:
    """Normalize case, whitespace and type: "Lyon " becomes "lyon", "07" becomes 7, "TRUE" becomes True."""
    if not isinstance(level, str):
        return level
    text = level.strip().casefold()
    if text in ("true", "false"):
        return text == "true"
    number = to_number(text) if text[-1:].isdigit() else math.nan
    if not math.isfinite(number):
        return text
    return int(text) if text.lstrip("+-").isdecimal() and len(text) < 400 else number


@stored("columns.category_column")
@dataclass(repr=False)
class CategoryColumn(Column):
    """Encodes each level as its index in `levels`."""

    levels: list[Level] = field(default_factory=list)  # by descending count, or an ordinal's order
    categories: list[Level] = field(default_factory=list)  # of a pandas categorical dtype, in order
    ordered: bool = False  # whether that dtype was ordered

    @cached_property
    def _index_by_level(self) -> dict[Level, int]:
        return {level: index for index, level in enumerate(self.levels)}

    @cached_property
    def _index_by_normalized_level(self) -> dict[Level, int | None]:
        """Map each normalized level to its index, or to None if several levels share it."""
        indices: dict[Level, int | None] = {}
        for index, key in enumerate(map(normalize_level, self.levels)):
            indices[key] = None if key in indices else index
        return indices

    def find_level_index(self, value: Any, *, normalize_text: bool) -> int | None:
        """Return the index of `value` in `levels`, or None.

        A number or boolean always matches its text form. With `normalize_text`, two strings also match if they
        are equal after `normalize_level` and the match is unique.
        """
        level = to_level(value)
        exact_index = self._index_by_level.get(level)
        if exact_index is not None:
            return exact_index
        normalized_index = self._index_by_normalized_level.get(normalize_level(level))
        if normalized_index is None or normalize_text:
            return normalized_index
        return None if isinstance(level, str) and isinstance(self.levels[normalized_index], str) else normalized_index

    def encode_one(self, value: Any) -> float:
        index = None if value is None else self.find_level_index(value, normalize_text=True)
        return math.nan if index is None else float(index)

    def find_spelling_variants(self, raw: RawColumn) -> np.ndarray:
        """Return the mask of cells that match a level only after `normalize_level`, as "lyon " matches "Lyon"."""
        is_variant = [
            self.find_level_index(value, normalize_text=False) != self.find_level_index(value, normalize_text=True)
            for value in raw.distinct
        ]
        return raw.broadcast_to_rows(is_variant, False)

    def decode_one(self, value: float) -> Level | None:
        return None if math.isnan(value) else self.levels[min(max(round(value), 0), self.level_count - 1)]

    def decode(self, values: np.ndarray) -> np.ndarray:
        return self._take_levels(self.levels, values)

    def format_value(self, value: float) -> str:
        return "" if math.isnan(value) else str(self.decode_one(value))

    def render_cells(self, values: np.ndarray, target: RawColumn) -> np.ndarray:
        cells: list[Any] = list(self.levels)
        if isinstance(target.dtype, pd.StringDtype):
            cells = [str(level) for level in cells]
        elif target.dtype.kind in "iufb" and not target.blank.all():
            cells = [level if isinstance(normalize_level(level), str) else normalize_level(level) for level in cells]
        # Reuse the target's objects for levels that are stored as text, such as intervals.
        target_values = target.dtype.categories if isinstance(target.dtype, pd.CategoricalDtype) else target.distinct
        for cell in target_values:
            index = self.find_level_index(cell, normalize_text=False)
            if index is not None:
                cells[index] = cell
        return self._take_levels(cells, values)

    def get_fitted_dtype(self) -> Any:
        return pd.CategoricalDtype(self.categories, self.ordered) if self.categories else self.dtype

    def _take_levels(self, cells: list[Any], values: np.ndarray) -> np.ndarray:
        """Index `cells` by the rounded and clipped `values`. NaN gives None."""
        values = np.asarray(values, float)
        indices = np.where(np.isnan(values), -1, np.clip(np.rint(values), 0, self.level_count - 1))
        return to_object_array([*cells, None])[indices.astype(int)]


def round_to_step(values: Any, step: float) -> Any:
    """Round to multiples of `step`, as the same floats that parsing their text gives. A `step` of 0 changes nothing."""
    if not step:
        return values
    if step >= 1:
        return np.rint(np.divide(values, step)) * step + 0.0  # adding zero turns -0 into 0
    # Divide rather than multiply: 3 / 10 equals 0.3, but 3 * 0.1 does not.
    steps_per_unit = float(f"{1 / step:.14g}")
    return np.rint(np.multiply(values, steps_per_unit)) / steps_per_unit + 0.0


def round_exact_result(values: Any, step: float) -> Any:
    """As `round_to_step`, but keep a value that ends within four more decimals, such as 9.98 for a `step` of 0.1."""
    fine_step = min(step, 1) * 1e-4
    rounded, finer = round_to_step(values, step), round_to_step(values, fine_step)
    is_finer = (np.abs(finer - values) < 1e-3 * fine_step) & (np.abs(finer - rounded) > 1e-11 * np.abs(values))
    return np.where(is_finer, finer, rounded)


def infer_number_step(values: np.ndarray, precision: type = np.float64) -> float:
    """Return the largest power of ten that divides nearly all of the finite `values`, or 0."""
    distinct, weights = _weight_distinct_values(values)
    if not len(distinct):
        return 1.0
    max_exponent = int(np.floor(np.log10(distinct[-1])))
    median_exponent = int(np.floor(np.log10(distinct[len(distinct) // 2])))
    if len(distinct) < 4:  # two values such as 10 and 20 do not imply a step of 10
        max_exponent = min(max_exponent, 0)
    powers = range(min(max_exponent, median_exponent + 1), max(min(max_exponent, median_exponent) - 15, -300), -1)
    step = _find_largest_step([float(f"1e{power}") for power in powers], distinct, weights, precision)
    return step or float((distinct % 1 == 0).all())


def infer_time_step(seconds: np.ndarray) -> float:
    """Return the largest of `TIME_STEPS` that divides nearly all of `seconds`, or 0."""
    distinct, weights = _weight_distinct_values(seconds)
    return _find_largest_step(list(TIME_STEPS), distinct, weights, np.float64) if len(distinct) else TIME_STEPS[0]


def get_digit_steps(values: np.ndarray, digit_count: int) -> np.ndarray:
    """The value of the last of `digit_count` significant digits, for each of `values`. Zero counts as 1e-300."""
    exponents = np.floor(np.log10(np.clip(np.abs(values), 1e-300, 1e300)) + 1e-12)
    return 10.0 ** (exponents - digit_count + 1)


def infer_significant_digits(values: np.ndarray, step: float, precision: type = np.float64) -> tuple[int, float]:
    """The number of significant digits that finite `values` are rounded to (0 if none), and the step that remains.

    `step` is the result of `infer_number_step`. It becomes 0 if it only reflects the smallest values of the sample.
    """
    magnitudes = _weight_distinct_values(values)[0]
    magnitudes = magnitudes[np.diff(magnitudes, prepend=0) > 0]
    tolerance = max(2 * float(np.finfo(precision).eps), 1e-13) * magnitudes
    for digit_count in range(1, min(MAX_SIGNIFICANT_DIGITS, np.finfo(precision).precision - 1) + 1):
        steps = get_digit_steps(magnitudes, digit_count)
        is_rounded = np.abs(magnitudes - np.rint(magnitudes / steps) * steps) <= tolerance
        is_informative = steps > 2 * step  # elsewhere `step` alone explains the digits
        if is_informative.sum() < MIN_ROUNDED_VALUES:
            break
        if is_rounded[is_informative].mean() >= MIN_ON_GRID_FRACTION:
            truncated = magnitudes[steps < step / 2]
            on_step_count = (np.abs(truncated / step - np.rint(truncated / step).clip(1)) < 1e-4).sum()
            return digit_count, step if 2 * on_step_count >= len(truncated) else 0.0
    return 0, step


def _weight_distinct_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct nonzero magnitudes, at most `SAMPLE_SIZE`, and their weights.

    Zero is a multiple of every step, so it is dropped. The largest count is capped at the second largest.
    """
    distinct, counts = np.unique(np.abs(values[values != 0]), return_counts=True)
    if len(counts) > 1:
        counts = np.minimum(counts, np.partition(counts, -2)[-2])
    if len(distinct) > SAMPLE_SIZE:
        sample_indices = np.searchsorted(np.cumsum(counts), np.linspace(1, counts.sum(), SAMPLE_SIZE))
        return distinct[sample_indices], np.ones(SAMPLE_SIZE)
    return distinct, counts


def _find_largest_step(steps: list[float], distinct: np.ndarray, weights: np.ndarray, precision: type) -> float:
    """Return the first of the descending `steps` that divides `MIN_ON_GRID_FRACTION` of the weight, or 0."""
    if not steps:
        return 0.0
    grid = np.array(steps)[:, None]
    with np.errstate(over="ignore", invalid="ignore"):
        multiples = distinct / grid
        rounding_error = np.maximum(np.spacing(distinct.astype(precision)) / 2, 2 * np.spacing(distinct)) / grid
        nearest = np.rint(multiples)
        # Tolerate rounding error, but not real differences: 1e12 + 30 is not a multiple of 1e12.
        interquartile_range = distinct[3 * len(distinct) // 4] - distinct[len(distinct) // 4]
        tolerance = np.minimum(1e-9, 1e-4 * interquartile_range / grid)
        on_grid = (np.abs(multiples - nearest) <= np.maximum(rounding_error, tolerance)) & (nearest > 0)
    # Exclude steps near the floating-point resolution, which divide any value.
    is_valid_step = (on_grid @ weights >= MIN_ON_GRID_FRACTION * weights.sum()) & (
        rounding_error[:, len(distinct) // 2] < 0.25
    )
    return steps[int(is_valid_step.argmax())] if is_valid_step.any() else 0.0
