"""The user's constraints on the draws: bounds, derived columns, excluded predictors and shifts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from itp.columns.encoding import Column
from itp.columns.frames import to_name_list
from itp.columns.schema import AlignedTable, Schema
from itp.columns.series import RawColumn
from itp.errors import ErrorCode, InputError

Formula = str | Callable[[pd.DataFrame], Any]
MAX_PROBE_ROWS = 2000
MAX_MISMATCH_FRACTION = 0.1  # of the complete rows, above which a derived column's formula is rejected
RELATIVE_TOLERANCE = 0.01  # of a derived number's standard deviation
TAIL_FRACTION, MIN_TAIL_COUNT = 0.05, 5  # of the observed values, at each end
MIN_TAIL_SPACING_RATIO = 5  # to the central half's spacing; it is 1 for uniform values and about 9 for 300 normal ones
NATURAL_LIMITS = (-1, 0, 1, 100)  # of correlations, amounts, probabilities and percentages


@dataclass(frozen=True, kw_only=True)
class DrawOptions:
    """The options that `impute_multiple` documents, each by column name."""

    bounds: Mapping[Any, tuple[Any, Any]] | None = None
    derived: Mapping[Any, Formula] | None = None
    exclude: Mapping[Any, Any] | None = None
    delta: Mapping[Any, float] | None = None

    def __post_init__(self) -> None:
        for option, value in vars(self).items():
            if value is not None and not isinstance(value, Mapping):
                _reject_option(option, f"{option} must be a dict by column name, not {value!r}.")

    def list_given(self) -> list[str]:
        return [option for option, value in vars(self).items() if value]


@dataclass
class DerivedColumn:
    """A column that a formula computes from other columns."""

    index: int
    formula: Formula
    columns: list[Column]  # the modelled columns
    sources: list[int]
    tolerance: float

    def compute_values(self, values: np.ndarray) -> np.ndarray:
        """Return (n_rows,) encoded values from the encoded rows `values`, (n_rows, n_columns)."""
        column, sources = self.columns[self.index], {self.columns[k].name: k for k in self.sources}
        frame = pd.DataFrame({name: _decode_values(self.columns[k], values[:, k]) for name, k in sources.items()})
        try:
            with np.errstate(all="ignore"):
                result = self.formula(frame) if callable(self.formula) else frame.eval(self.formula, engine="python")
            series = pd.Series(result, index=frame.index)
        except Exception as error:  # the formula is the user's code
            _reject_option("derived", f"The formula of column {column.name!r} failed: {error}.", column)
        if column.kind == "number" and series.dtype.kind in "biuf":
            encoded = series.to_numpy(float, na_value=np.nan)
            return column.round_to_step(np.where(np.isfinite(encoded), encoded, np.nan))
        return column.encode(RawColumn(series))[0]

    def find_mismatches(self, values: np.ndarray) -> np.ndarray:
        """Return (n_rows,) bool: where the column has a value that the formula contradicts."""
        difference = np.abs(self.compute_values(values) - values[:, self.index])
        return ~np.isnan(values[:, [self.index, *self.sources]]).any(1) & ~(difference <= self.tolerance)


@dataclass
class ResolvedOptions:
    """`DrawOptions` by modelled column index, in encoded values."""

    given: DrawOptions
    bounds: np.ndarray  # (2, n_columns), NaN where not given
    deltas: np.ndarray  # (n_columns,)
    excluded: np.ndarray  # (n_columns, n_columns) bool: [j, k] if column k must not inform the draws of column j
    derived: list[DerivedColumn] = field(default_factory=list)


def resolve_options(options: DrawOptions, schema: Schema, aligned: AlignedTable) -> ResolvedOptions:
    """Validate `options` against the table. Raises `InputError`."""
    count = len(schema.modelled)
    resolved = ResolvedOptions(options, np.full((2, count), np.nan), np.zeros(count), np.zeros((count, count), bool))

    def list_items(option: str, kinds: tuple[str, ...]) -> list[tuple[int, Column, Any]]:
        items = [(schema.get_column(name), value) for name, value in (getattr(options, option) or {}).items()]
        for column, _ in items:
            if column.kind not in kinds:
                message = f"{option} applies to the kinds {', '.join(kinds)}, and {column.name!r} is {column.kind}."
                _reject_option(option, f"{message} --kind (in Python, kinds=) sets a column's kind.", column)
        return [(schema.modelled.index(column), column, value) for column, value in items]

    for j, column, pair in list_items("bounds", ("number", "date", "ordinal")):
        resolved.bounds[:, j] = _encode_bounds(column, pair)
    for j, column, delta in list_items("delta", ("number",)):
        if not isinstance(delta, Real) or not np.isfinite(float(delta)):
            _reject_option("delta", f"The delta of column {column.name!r} must be a number, not {delta!r}.", column)
        resolved.deltas[j] = delta
    all_kinds = ("number", "category", "ordinal", "date")
    for j, _, names in list_items("exclude", all_kinds):
        predictors = [schema.get_column(name) for name in to_name_list(names)]
        resolved.excluded[j] = [k != j and column in predictors for k, column in enumerate(schema.modelled)]
    for j, column, formula in list_items("derived", all_kinds):
        if resolved.deltas[j]:
            _reject_option("delta", f"Column {column.name!r} is derived, so give its terms a delta instead.", column)
        resolved.derived.append(_fit_derived_column(j, formula, schema.modelled, aligned.cells.values))
    return resolved


def _encode_bounds(column: Column, pair: Any) -> np.ndarray:
    """Return the encoded (low, high), NaN for None, each moved inward to a multiple of the column's step."""
    if isinstance(pair, list | tuple) and len(pair) == 2:
        bounds = np.array(
            [
                end if isinstance(end, Real) and column.kind == "number" else column.encode_one(end)
                for end in pair
                if end is not None
            ]
        )
        if not np.isnan(bounds).any():
            encoded = np.full(2, np.nan)
            encoded[[end is not None for end in pair]] = bounds
            if column.step:
                low, high = np.round(encoded / column.step, 6)
                encoded = np.array([np.ceil(low), np.floor(high)]) * column.step
            if not encoded[0] > encoded[1]:
                return encoded
    message = f"The bounds of column {column.name!r} must be (low, high) in its own values, not {pair!r}."
    _reject_option("bounds", message, column)


def _fit_derived_column(j: int, formula: Formula, columns: list[Column], values: np.ndarray) -> DerivedColumn:
    """Find the formula's terms by shuffling each column, and check it against the rows that have all of them."""
    rng, column = np.random.default_rng(0), columns[j]
    has_values = ~np.isnan(values).all(0)
    tolerance = 0.0
    if not column.level_count and len(distinct := np.unique(values[~np.isnan(values[:, j]), j])) > 2:
        is_coarse = len(distinct) * RELATIVE_TOLERANCE < 0.2  # a count or a class, in which one step is a mismatch
        tolerance = max(RELATIVE_TOLERANCE * float(np.nanstd(values[:, j])), 1.5 * column.step * (not is_coarse))
    others = [k for k in np.flatnonzero(has_values).tolist() if k != j]
    derived = DerivedColumn(j, formula, columns, others, tolerance)
    probes = np.full((2, MAX_PROBE_ROWS, len(columns)), np.nan)
    for k in others:
        probes[..., k] = rng.choice(values[~np.isnan(values[:, k]), k], probes.shape[:2])
    expected = derived.compute_values(probes[0])
    derived.sources = [
        k
        for k in others
        if not np.array_equal(
            expected, derived.compute_values(np.where(np.arange(len(columns)) == k, *probes[::-1])), equal_nan=True
        )
    ] or others
    tested_count = (~np.isnan(values[:, [j, *derived.sources]])).all(1).sum()
    if (mismatch_count := derived.find_mismatches(values).sum()) > MAX_MISMATCH_FRACTION * tested_count:
        message = f"The formula of column {column.name!r} contradicts its value in {mismatch_count:,} of "
        _reject_option("derived", f"{message}{tested_count:,} complete rows. It must give the same values.", column)
    return derived


def _decode_values(column: Column, values: np.ndarray) -> pd.Series:
    is_plain_number = column.kind == "number" and not column.dtype.startswith("timedelta")
    return pd.Series(values) if is_plain_number else pd.Series(column.decode(values)).infer_objects()


def _reject_option(option: str, message: str, column: Column | None = None) -> NoReturn:
    raise InputError(message, code=ErrorCode.INVALID_OPTION, column=column and column.name, option=option)


def estimate_plausible_range(column: Column, values: np.ndarray) -> np.ndarray:
    """Return the default (low, high) bounds of the draws of `column`, from its encoded `values`, which hold NaN.

    Where gaps depend on an outcome, the most extreme values are often missing, and clipping their draws to the observed
    range exaggerates slopes and curves. So a sparse tail is extended by its own width. A dense tail or a repeated
    extreme indicates a real limit, such as a minimum age, and is not extended.
    """
    ordered = np.sort(values[~np.isnan(values)])
    if not len(ordered):
        return np.zeros(2)
    extremes, tail_count = ordered[[0, -1]], max(int(TAIL_FRACTION * len(ordered)), MIN_TAIL_COUNT)
    if column.kind != "number" or len(ordered) < 4 * tail_count:
        return extremes
    widths = extremes - ordered[[tail_count, -1 - tail_count]]
    central_spacing = np.ptp(np.quantile(ordered, [0.25, 0.75])) / (len(ordered) / 2)
    is_sparse = np.abs(widths) / tail_count > MIN_TAIL_SPACING_RATIO * central_spacing
    is_sparse &= extremes != ordered[[1, -2]]
    low = max((limit for limit in NATURAL_LIMITS if limit <= extremes[0]), default=-np.inf)
    high = min((limit for limit in NATURAL_LIMITS if limit >= extremes[1]), default=np.inf)
    # Stop short of a natural limit, where a logarithm or a logit would be infinite.
    extended = column.round_to_step((extremes + widths).clip(*(extremes + np.array([low, high])) / 2))
    return np.where(is_sparse & (low < extended) & (extended < high), extended, extremes)
