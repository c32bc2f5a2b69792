"""Inject realistic errors into a clean table and list them, including violations of the table's exact rules."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from synth import corruptions
from synth.corruptions import Rng, choose_random
from synth.validation import check_fraction, match_choice

MIN_ROWS_PER_LEVEL = 5
MAX_SEARCHED_COLUMNS = 30
SAMPLE_ROWS = 200
MAX_ATTEMPTS_PER_ERROR = 200


def find_rule_columns(frame: pd.DataFrame) -> set[int]:
    """Return the positions of the columns that are a look-up, sum, product or date offset of other columns."""
    codes = _encode_levels(frame)
    rule_columns = {
        index
        for index, values in codes.items()
        for key_index, key in codes.items()
        if key_index != index and len(np.unique(key * (values.max() + 1) + values)) == key.max() + 1
    }
    sample = frame.head(SAMPLE_ROWS)
    numbers = {
        index: column.to_numpy(float, na_value=np.nan)
        for index, column in _select_varying_columns(sample, "iuf").items()
    }
    for left, right in combinations(numbers, 2):
        for result in (numbers[left] + numbers[right], numbers[left] * numbers[right]):
            rule_columns |= {index for index in numbers.keys() - {left, right} if _are_close(numbers[index], result)}
    dates = _select_varying_columns(sample, "M")
    for earlier, later in combinations(dates, 2):
        if dates[earlier].dtype == dates[later].dtype and (dates[later] - dates[earlier]).nunique() == 1:
            rule_columns.add(later)
    return rule_columns


def find_blank_rule_columns(frame: pd.DataFrame) -> set[int]:
    """Return the positions of the columns whose blanks are determined by another column's level."""
    codes, blank = _encode_levels(frame), frame.isna().to_numpy(dtype=bool)
    return {
        int(index)
        for index in np.flatnonzero(blank.any(axis=0) & ~blank.all(axis=0))
        for key_index, key in codes.items()
        if key_index != index and not np.intersect1d(key[blank[:, index]], key[~blank[:, index]]).size
    }


def _encode_levels(frame: pd.DataFrame) -> dict[int, np.ndarray]:
    """Return level codes by column position, for columns whose values repeat enough to support a rule."""
    codes = (pd.factorize(column, use_na_sentinel=False)[0] for _, column in frame.items())
    repeated = [
        (index, code) for index, code in enumerate(codes) if 0 < code.max(initial=0) < len(frame) / MIN_ROWS_PER_LEVEL
    ]
    return dict(repeated[:MAX_SEARCHED_COLUMNS])


def _select_varying_columns(frame: pd.DataFrame, dtype_kinds: str) -> dict[int, pd.Series]:
    columns = [(index, column) for index, (_, column) in enumerate(frame.items()) if column.dtype.kind in dtype_kinds]
    return dict([(index, column) for index, column in columns if column.nunique() > 2][:MAX_SEARCHED_COLUMNS])


def _are_close(observed: np.ndarray, computed: np.ndarray) -> bool:
    both_finite = np.isfinite(observed) & np.isfinite(computed)
    return bool(
        both_finite.sum() >= MIN_ROWS_PER_LEVEL
        and np.allclose(observed[both_finite], computed[both_finite], rtol=1e-4, atol=0)
    )


@dataclass
class _Column:
    position: int
    series: pd.Series
    has_rule: bool
    is_blank_by_rule: bool

    @cached_property
    def cells(self) -> list[Any]:
        return self.series.tolist()

    @cached_property
    def blank_mask(self) -> np.ndarray:
        return self.series.isna().to_numpy()

    @cached_property
    def values(self) -> list[Any]:
        return self.series.dropna().tolist()

    @cached_property
    def is_number(self) -> bool:
        return self.series.dtype.kind in "iuf"

    @cached_property
    def is_date(self) -> bool:
        return self.series.dtype.kind == "M"

    @cached_property
    def is_text(self) -> bool:
        return all(isinstance(value, str) for value in self.values)

    @cached_property
    def is_code(self) -> bool:
        """Whether the column is text with digits, with at least 90% of its values in one pattern."""
        if not self.is_text:
            return False
        pattern_counts = Counter(re.sub(r"\d", "9", re.sub(r"[^\W\d]", "a", value)) for value in self.values)
        pattern, count = pattern_counts.most_common(1)[0]
        return "9" in pattern and count >= 0.9 * len(self.values)


@dataclass(frozen=True)
class _ErrorKind:
    applies_to: Callable[[_Column], bool]
    corrupt: Callable[[Any, _Column, Rng], Any]
    targets_blanks: bool = False


def _adapt_corruption(corrupt: Callable[[Any, Rng], Any]) -> Callable[[Any, _Column, Rng], Any]:
    return lambda value, _column, rng: corrupt(value, rng)


def _sample_column_value(_value: Any, column: _Column, rng: Rng) -> Any:
    return choose_random(column.values, rng)


def _break_rule(value: Any, column: _Column, rng: Rng) -> Any:
    return (
        corruptions.perturb_value(value, rng)
        if column.is_number or column.is_date
        else _sample_column_value(value, column, rng)
    )


_ERROR_KINDS_BY_NAME = {
    "wrong_row": _ErrorKind(lambda column: True, _sample_column_value),
    "decimal": _ErrorKind(lambda column: column.is_number, _adapt_corruption(corruptions.shift_decimal_point)),
    "unit": _ErrorKind(lambda column: column.is_number, _adapt_corruption(corruptions.change_unit)),
    "swapped_digits": _ErrorKind(
        lambda column: column.is_number or column.is_date or column.is_code, _adapt_corruption(corruptions.swap_digits)
    ),
    "typo": _ErrorKind(lambda column: column.is_text and not column.is_code, _adapt_corruption(corruptions.add_typo)),
    "variant": _ErrorKind(
        lambda column: column.is_text and not column.is_code, _adapt_corruption(corruptions.vary_spelling)
    ),
    "pattern": _ErrorKind(lambda column: column.is_code, _adapt_corruption(corruptions.break_pattern)),
    "placeholder": _ErrorKind(
        lambda column: column.is_number or column.is_date or column.is_text,
        _adapt_corruption(corruptions.choose_placeholder),
    ),
    "text_in_number": _ErrorKind(lambda column: column.is_number, _adapt_corruption(corruptions.add_text)),
    "rule": _ErrorKind(lambda column: column.has_rule, _break_rule),
    # In a column with unexplained blanks, an added or removed blank would be undetectable.
    "blank": _ErrorKind(lambda column: column.is_blank_by_rule or not column.blank_mask.any(), lambda *_: None),
    "not_blank": _ErrorKind(lambda column: column.is_blank_by_rule, _sample_column_value, targets_blanks=True),
}
ERROR_KINDS = tuple(_ERROR_KINDS_BY_NAME)


def plant_errors(
    frame: pd.DataFrame,
    rate: float = 0.01,
    seed: int = 0,
    kinds: Iterable[str] = ERROR_KINDS,
    columns: Iterable[Hashable] | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Corrupt `rate` of the cells (of `columns`, if given), sampling uniformly from the applicable `kinds`.

    Returns the corrupted table and a frame with one row per error: row (index label), column, kind, true_value.
    """
    check_fraction(rate, "rate")
    names = [match_choice(kind, ERROR_KINDS, "kind of error") for kind in kinds]
    target_columns = _make_target_columns(frame, columns)
    columns_by_kind = {
        name: [column for column in target_columns if _ERROR_KINDS_BY_NAME[name].applies_to(column)] for name in names
    }
    count = round(rate * len(frame) * len(target_columns))
    injected = _sample_errors(
        {name: applicable for name, applicable in columns_by_kind.items() if applicable},
        count,
        np.random.default_rng(seed),
    )
    dirty = frame.copy()
    for column in target_columns:
        corrupted = {
            row: value for (row, column_index), (_, value) in injected.items() if column_index == column.position
        }
        if corrupted:
            cells = [corrupted.get(row, cell) for row, cell in enumerate(column.cells)]
            dirty.isetitem(column.position, _restore_dtype(column.series, cells).array)
    records = [
        (frame.index[row], frame.columns[column_index], kind, frame.iat[row, column_index])
        for (row, column_index), (kind, _) in sorted(injected.items())
    ]
    errors = pd.DataFrame(records, columns=["row", "column", "kind", "true_value"], dtype=object)
    return dirty, errors.assign(row=errors["row"].infer_objects())


def _make_target_columns(frame: pd.DataFrame, names: Iterable[Hashable] | None) -> list[_Column]:
    selected_names = list(frame.columns if names is None else names)
    if absent := [name for name in selected_names if name not in frame.columns]:
        raise ValueError(f"The table has no column {absent[0]!r}.")
    rule_columns, blank_rule_columns = find_rule_columns(frame), find_blank_rule_columns(frame)
    return [
        _Column(column_index, series, column_index in rule_columns, column_index in blank_rule_columns)
        for column_index, (name, series) in enumerate(frame.items())
        if name in selected_names and series.notna().any()
    ]


def _sample_errors(
    columns_by_kind: dict[str, list[_Column]], count: int, rng: Rng
) -> dict[tuple[int, int], tuple[str, Any]]:
    """Return {(row, column position): (kind, corrupted value)}. A kind that finds no eligible cell is dropped."""
    injected: dict[tuple[int, int], tuple[str, Any]] = {}
    while len(injected) < count:
        if not columns_by_kind:
            raise ValueError(f"kinds apply to only {len(injected)} of the {count} cells that rate requires.")
        name = choose_random(list(columns_by_kind), rng)
        kind = _ERROR_KINDS_BY_NAME[name]
        for _ in range(MAX_ATTEMPTS_PER_ERROR):
            column = choose_random(columns_by_kind[name], rng)
            row = int(rng.integers(len(column.cells)))
            if (row, column.position) in injected or column.blank_mask[row] != kind.targets_blanks:
                continue
            value = kind.corrupt(column.cells[row], column, rng)
            if kind.targets_blanks or value != column.cells[row]:
                injected[row, column.position] = name, value
                break
        else:
            del columns_by_kind[name]
    return injected


def _restore_dtype(original: pd.Series, cells: list[Any]) -> pd.Series:
    """Return `cells` in the dtype of `original` if the conversion is lossless, or else in the inferred dtype."""
    column = pd.Series([None if pd.isna(cell) else cell for cell in cells])
    if isinstance(original.dtype, pd.CategoricalDtype):
        return column.astype("category")
    try:
        converted = column.astype(original.dtype)
    except (TypeError, ValueError, OverflowError):
        return column
    is_lossless = converted.isna().equals(column.isna()) and converted.dropna().tolist() == column.dropna().tolist()
    return converted if is_lossless else column
