"""Read one pandas series for the codecs, and write values into it while preserving its dtype."""

from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from itp.columns.notation import find_missing_tokens, strip_texts

Level = str | bool | int | float
UNKNOWN_MARK = "?"
# For each result of `infer_dtype`, the dtype kinds that can hold such values.
_COMPATIBLE_DTYPE_KINDS = {
    "boolean": "b",
    "integer": "iuf",
    "floating": "iuf",
    "mixed-integer-float": "iuf",
    "datetime": "M",
    "date": "M",
    "timedelta": "m",
}
_CAST_ERRORS = (TypeError, ValueError, OverflowError, pa.ArrowException)


def is_number(value: object) -> bool:
    numeric = isinstance(value, int | float | Decimal | np.integer | np.floating)
    return numeric and not isinstance(value, bool | np.timedelta64)


def to_number(value: Any) -> float:
    """Convert a number or its plain text to a float. Anything else gives NaN."""
    try:
        return float(value) if isinstance(value, str) or is_number(value) else np.nan
    except (ValueError, OverflowError):
        return np.nan


def to_level(value: Any) -> Level:
    """Convert `value` to a type that a model file can store. Intervals, tuples and times become text."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not is_number(value) or isinstance(value, Decimal):
        return str(value)
    return int(value) if isinstance(value, int | np.integer) or value.is_integer() else float(str(value))


class RawColumn:
    """An unencoded column. Text and objects are processed once per distinct value, then broadcast to the rows."""

    def __init__(self, series: pd.Series, is_parsed: bool = False) -> None:
        self.is_parsed = is_parsed  # by a file reader, so text among numbers is invalid
        sparse = series.array if isinstance(series.array, pd.arrays.SparseArray) else None
        self.series = series if sparse is None else pd.Series(sparse.to_dense(), series.index, name=series.name)
        self.dtype: Any = self.series.dtype

    def __len__(self) -> int:
        return len(self.series)

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "iuf"

    @property
    def is_float32(self) -> bool:
        """Whether the cells are 32-bit floats."""
        return self.dtype.kind == "f" and self.dtype.itemsize == 4

    @property
    def is_native(self) -> bool:
        """Whether the dtype is numeric, datetime, timedelta or boolean."""
        return self.dtype.kind in "iufMmb"

    @cached_property
    def numbers(self) -> np.ndarray:
        return self.series.to_numpy(dtype=np.float64, na_value=np.nan)

    @cached_property
    def _factorized(self) -> tuple[np.ndarray, list[Any]]:
        try:
            codes, distinct = self.series.factorize()
        except (TypeError, NotImplementedError):  # lists and dicts are unhashable
            codes, distinct = self.series.astype(object).map(str, na_action="ignore").factorize()
        # Keep float32, so that 0.1 still prints as 0.1.
        return codes, list(np.asarray(distinct, dtype=np.float32 if self.is_float32 else object))

    @property
    def distinct(self) -> list[Any]:
        return self._factorized[1]

    def broadcast_to_rows(self, distinct_results: Any, null_result: Any) -> np.ndarray:
        """Map one result per distinct value to one per row. Null rows get `null_result`."""
        return np.append(np.asarray(distinct_results, dtype=type(null_result)), null_result)[self._factorized[0]]

    @cached_property
    def texts(self) -> list[str | None]:
        """Each distinct value with whitespace stripped, or None if it is not a string."""
        return [value.strip() if isinstance(value, str) else None for value in self.distinct]

    @cached_property
    def blank(self) -> np.ndarray:
        if self.is_native:
            return np.isnan(self.numbers) if self.is_numeric else self.series.isna().to_numpy()
        return self.broadcast_to_rows([text == "" for text in self.texts], True)

    @cached_property
    def marked(self) -> np.ndarray:
        if self.is_native or UNKNOWN_MARK not in self.texts:
            return np.zeros(len(self), bool)
        return self.broadcast_to_rows([text == UNKNOWN_MARK for text in self.texts], False)

    @cached_property
    def missing_tokens(self) -> np.ndarray:
        """The mask of text cells that stand for no value, such as "n/a" and "?"."""
        return self.broadcast_to_rows(find_missing_tokens(strip_texts([text or "0" for text in self.texts])), False)

    def match_codes(self, codes: list[Level]) -> np.ndarray:
        """Return the mask of cells that equal one of `codes`, as a number or as text."""
        if not codes:
            return np.zeros(len(self), bool)
        numbers = [number for number in map(to_number, codes) if not np.isnan(number)]
        if self.is_numeric:
            return np.isin(self.numbers, np.array(numbers, np.float32 if self.is_float32 else float))
        code_texts = {str(code).strip() for code in codes}
        is_match = [
            to_number(value) in numbers or str(value).strip().removesuffix(" 00:00:00") in code_texts
            for value in self.distinct
        ]
        return self.broadcast_to_rows(is_match, False)

    def count_values(self, row_mask: np.ndarray) -> tuple[list[Any], np.ndarray]:
        """Return the distinct values and their counts within `row_mask`, which must exclude blank cells."""
        counts = np.bincount(self._factorized[0][row_mask], minlength=len(self.distinct))
        present_indices = np.flatnonzero(counts)
        return [self.distinct[index] for index in present_indices.tolist()], counts[present_indices]

    def format_texts(self, masked: np.ndarray) -> np.ndarray:
        """Return each cell as text in an object array: "" if it is blank, and None where `masked` is true."""
        texts = np.array([*(str(to_level(value)).strip() for value in self.distinct), "", None], object)
        return texts[np.where(masked, -1, np.where(self.blank, -2, self._factorized[0]))]

    def select_texts(self, row_mask: np.ndarray) -> np.ndarray:
        """Return the non-empty text cells within `row_mask`, in row order."""
        row_mask = row_mask & self.broadcast_to_rows([bool(text) for text in self.texts], False)
        return np.array(self.texts, dtype=object)[self._factorized[0][row_mask]]


class RawCell(RawColumn):
    """A column of one Python object. It has no pandas series, which would take longer to build than to encode."""

    def __init__(self, value: Any) -> None:
        self.is_parsed, self.dtype = False, np.dtype(object)
        self._is_null = pd.isna(value) is True
        self._factorized = (np.array([-1]), []) if self._is_null else (np.array([0]), [value])

    def __len__(self) -> int:
        return 1

    def broadcast_to_rows(self, distinct_results: Any, null_result: Any) -> np.ndarray:
        return np.array([null_result] if self._is_null else distinct_results, type(null_result))


def to_nullable_dtype(dtype: Any) -> Any:
    """Return the closest dtype that can represent a missing value."""
    try:
        dtype = pd.api.types.pandas_dtype(dtype)
    except (TypeError, NotImplementedError):  # some dtypes cannot be rebuilt from their name
        return np.dtype(object)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iub":
        return np.dtype(object) if dtype.kind in "US" and isinstance(dtype, np.dtype) else dtype
    name = "boolean" if dtype.kind == "b" else f"{'UInt' if dtype.kind == 'u' else 'Int'}{8 * dtype.itemsize}"
    return pd.api.types.pandas_dtype(name)


def make_blank_series(dtype: Any, index: pd.Index) -> pd.Series:
    dtype = to_nullable_dtype(dtype)
    return pd.Series([None] * len(index) if pd.api.types.is_object_dtype(dtype) else None, index=index, dtype=dtype)


def restore_dtype_if_complete(series: pd.Series, dtype: Any) -> pd.Series:
    """Cast from the nullable version of `dtype` back to `dtype`, if the series has no missing value."""
    can_cast = series.dtype.kind in "iub" and series.dtype == to_nullable_dtype(dtype) and not series.hasnans
    return series.astype(dtype) if can_cast else series


def can_hold(series: pd.Series, cells: Any) -> bool:
    """Return whether the type of `cells` is compatible with the series' dtype."""
    if cells.dtype != object:
        return True
    inferred_type = pd.api.types.infer_dtype(cells, skipna=True)
    if pd.isna(cells).all() or series.dtype == object or isinstance(series.dtype, pd.CategoricalDtype):
        return True
    if inferred_type == "string":
        return pd.api.types.is_string_dtype(series.dtype) or isinstance(series.dtype, pd.PeriodDtype)
    if series.dtype.kind in "iu" and "float" in inferred_type and any(cell and cell % 1 for cell in cells):
        return False
    return series.dtype.kind in _COMPATIBLE_DTYPE_KINDS.get(inferred_type, "O")


def assign_cells(series: pd.Series, row_indices: np.ndarray, cells: Any) -> pd.Series:
    """Return a copy of `series` with `cells` at `row_indices`.

    A float array is rounded and clipped to the dtype. Objects are kept exact, with a cast to object if needed.
    """
    dtype = series.dtype
    blank = pd.isna(cells)
    if isinstance(dtype, pd.CategoricalDtype):
        existing_categories = set(dtype.categories)
        series = series.cat.add_categories(
            [cell for cell in dict.fromkeys(cells[~blank]) if cell not in existing_categories]
        )
    elif blank.any():
        series = series.astype(to_nullable_dtype(dtype))
    if series.dtype != object and can_hold(series, cells):
        try:
            array = series.array.copy()
            array[row_indices] = (
                _clip_to_dtype(cells, series.dtype) if cells.dtype == float else pd.array(cells, series.dtype)
            )
            return pd.Series(array, index=series.index, name=series.name, dtype=series.dtype, copy=False)
        except _CAST_ERRORS:
            pass
    return _assign_objects(series, row_indices, np.array(cells, dtype=object), blank)


def _clip_to_dtype(numbers: np.ndarray, dtype: Any) -> Any:
    """Cast floats to a numeric `dtype`, clipping to its range and rounding for integers."""
    numpy_dtype = np.dtype(getattr(dtype, "numpy_dtype", dtype))
    if numpy_dtype.kind == "f":
        max_value = float(np.finfo(numpy_dtype).max)
        return np.clip(numbers, -max_value, max_value).astype(numpy_dtype)
    limits = np.iinfo(numpy_dtype)
    upper_bound = limits.max if numpy_dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
    integers = np.clip(np.rint(np.nan_to_num(numbers)), float(limits.min), upper_bound).astype(numpy_dtype)
    return (
        integers if isinstance(dtype, np.dtype) else pd.arrays.IntegerArray(integers, np.isnan(numbers)).astype(dtype)
    )


def _assign_objects(series: pd.Series, row_indices: np.ndarray, cells: np.ndarray, blank: np.ndarray) -> pd.Series:
    array = series.to_numpy(dtype=object, copy=True)
    if blank.any():
        existing_nulls = array[pd.isna(array)]
        cells[blank] = existing_nulls[0] if len(existing_nulls) else None  # reuse the column's null: None, NaN or pd.NA
    array[row_indices] = cells
    return pd.Series(array, index=series.index, name=series.name, dtype=object, copy=False)
