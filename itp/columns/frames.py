"""Convert supported inputs (pandas, polars, arrays, dicts) and masks to pandas and back, and look up columns."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from itp.columns.series import RawColumn
from itp.errors import ErrorCode, InputError

MIN_NAME_SIMILARITY = 0.75  # the `difflib` ratio from which an unknown name is a misspelling of a known one


def to_pandas(data: Any) -> pd.DataFrame:
    if nw.dependencies.is_dask_dataframe(data):
        raise InputError("Only fill takes a Dask DataFrame. Call its compute() first.")
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise InputError("The frame is lazy. Call its collect() first.")
    if not isinstance(frame, nw.DataFrame):
        raise InputError(
            f"A {type(data).__name__} is not a table. Pass a pandas or polars frame, a 2-D array, a list of rows, "
            "or what itp.read_table(path) returns."
        )
    return frame.to_arrow().to_pandas(types_mapper=_map_nullable_dtype)


def from_pandas(frame: pd.DataFrame, source: Any, source_as_pandas: pd.DataFrame) -> Any:
    """Convert `frame` to the library of `source`. Columns equal to those of `source_as_pandas` are reused."""
    original = nw.from_native(source, eager_only=True)
    backend = original.implementation
    columns = []
    for name, series in frame.items():
        comparable = name in source_as_pandas.columns and len(series) == len(source_as_pandas)
        if comparable and series.equals(source_as_pandas[name]):
            columns.append(original[name])
            continue
        column = nw.from_arrow(pa.table({str(name): _to_arrow(series)}), backend=backend)[str(name)]
        if name in source_as_pandas.columns and not _has_changed_type(series, source_as_pandas[name]):
            column = _try_cast(column, original.schema[name])
        if comparable and column.dtype == original.schema[name] and column.dtype.is_float():
            # These libraries distinguish null from NaN and pandas does not, so keep the original.
            still_blank = series.isna().to_numpy() & source_as_pandas[name].isna().to_numpy()
            column = original[name].zip_with(nw.new_series("blank", still_blank, backend=backend), column)
        columns.append(column)
    # Not nw.from_dict, which turns an enum into a categorical.
    return columns[0].to_frame().with_columns(*columns[1:]).to_native()


def _has_changed_type(series: pd.Series, original: pd.Series) -> bool:
    """Return whether integers became floats, or a column of markers such as "?" became numbers."""
    if series.dtype.kind == "f" and original.dtype.kind in "iu":
        return True
    return series.dtype.kind in "iuf" and original.dtype.kind == "O" and pd.api.types.is_string_dtype(original.dropna())


def _map_nullable_dtype(arrow_type: pa.DataType) -> Any:
    """Map Arrow integers and booleans to nullable dtypes, because a cast to float would lose digits."""
    if pa.types.is_integer(arrow_type):
        return pd.api.types.pandas_dtype(str(arrow_type).replace("uint", "UInt").replace("int", "Int"))
    return pd.BooleanDtype() if pa.types.is_boolean(arrow_type) else None


def _to_arrow(series: pd.Series) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # mixed text and numbers
        return pa.array(series.map(str, na_action="ignore"), from_pandas=True)


def _try_cast(column: nw.Series, dtype: Any) -> nw.Series:
    """Cast `column` to `dtype` unless that fails or creates nulls, as when an enum lacks a level."""
    if dtype != nw.Unknown and column.dtype != dtype:
        with contextlib.suppress(nw.exceptions.NarwhalsError, NotImplementedError, ValueError):
            cast = (column.cast(nw.String) if column.dtype in (nw.Categorical, nw.Enum) else column).cast(dtype)
            return cast if cast.null_count() == column.null_count() else column
    return column


def to_column_name(label: Any) -> str | int:
    """Convert a column label to a str or an int, which a model file can store."""
    return int(label) if isinstance(label, int | np.integer) and not isinstance(label, bool) else str(label)


def to_name_list(names: Any) -> list[Any]:
    """Convert one column name, or a collection of them, to a list."""
    return [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)


def normalize_name(name: Any) -> str:
    return str(name).strip().casefold()


def find_closest_name(name: Any, names: Iterable[Any]) -> Any:
    """Return the item of `names` that is most similar to `name`."""
    by_normalized_name = {normalize_name(candidate): candidate for candidate in names}
    return by_normalized_name[get_close_matches(normalize_name(name), by_normalized_name, n=1, cutoff=0)[0]]


class ColumnLookup:
    """Looks up a column by its exact name, or else by a unique match that ignores case and surrounding whitespace."""

    def __init__(self, names: Sequence[Any]) -> None:
        self.names = [to_column_name(name) for name in names]
        self._index_by_name = {name: index for index, name in enumerate(self.names)}
        self._indices_by_normalized_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._indices_by_normalized_name.setdefault(normalize_name(name), []).append(index)

    def find_index(self, name: Any) -> int | None:
        """Return the index of `name`, or None if it is absent or ambiguous."""
        index = self._index_by_name.get(to_column_name(name))
        if index is not None:
            return index
        matching_indices = self._indices_by_normalized_name.get(normalize_name(name), [])
        return matching_indices[0] if len(matching_indices) == 1 else None

    def get_index(self, name: Any, option: str = "") -> int:
        """Return the index of `name`, or raise `InputError`. `option` names the argument in the message."""
        index = self.find_index(name)
        if index is not None:
            return index
        fields: dict[str, Any] = {"code": ErrorCode.UNKNOWN_COLUMN, "column": name, "option": option or None}
        option_hint = f" (named in {option})" if option else ""
        if matching_indices := self._indices_by_normalized_name.get(normalize_name(name)):
            choices = " or ".join(repr(self.names[index]) for index in matching_indices)
            raise InputError(f"{name!r}{option_hint} could be column {choices}. Spell it exactly.", **fields)
        raise InputError(
            f"There is no column {name!r}{option_hint}. Did you mean {find_closest_name(name, self.names)!r}?", **fields
        )

    def match_partial_row(self, labels: Sequence[Any]) -> list[int | None]:
        """Return, for each of `labels`, its index in `names`, or None for an extra column.

        Absent columns are normal in a partial row, so they do not show a rename as they do in a frame. An extra label
        raises `InputError` only if it resembles an absent name, or if no label matches.
        """
        indices = [self.find_index(label) for label in labels]
        for label in (label for label, index in zip(labels, indices, strict=True) if index is None):
            absent_names = [normalize_name(name) for index, name in enumerate(self.names) if index not in indices]
            is_misspelled = get_close_matches(normalize_name(label), absent_names, 1, MIN_NAME_SIMILARITY)
            if is_misspelled or len(absent_names) == len(self.names):
                self.get_index(label)
        return indices

    def match_labels(self, labels: Sequence[Any]) -> list[int | None]:
        """Return, for each name, the index of its match in `labels` or None. Exact matches take precedence."""
        label_indices: list[int | None] = [None] * len(self.names)
        for exact in (True, False):
            for label_index, label in enumerate(labels):
                index = self._index_by_name.get(to_column_name(label)) if exact else self.find_index(label)
                if index is not None and label_indices[index] is None:
                    label_indices[index] = label_index
        return label_indices


@dataclass
class InputFrame:
    """The caller's data as a pandas frame, with boolean masks of the frame's shape."""

    frame: pd.DataFrame
    source: Any  # the caller's original object
    unknown: np.ndarray  # a file's "?" marks, and keys that a dict lacks
    locked: np.ndarray  # cells that must not be written: formulas, merged cells
    totals: np.ndarray  # (n_rows,) bool: total rows
    has_column_names: bool = True  # False if columns are identified by position only
    void: np.ndarray | None = None  # formulas that read a gap: neither inputs nor targets
    is_parsed: bool = False  # see `RawColumn`
    inferred_kinds: Mapping[Any, Any] | None = None  # by column, from the whole table of which these rows are a sample
    format_cell: Callable[[Any, Any], str] | None = None  # (column name, value) in the notation of the rows' file
    get_formatter: Callable[[Any], Any] | None = None  # by column name, the `CellFormatter` of the rows' file

    @classmethod
    def from_data(cls, data: Any) -> "InputFrame":
        """Wrap a pandas or polars frame, a `Table`, a 2-D array, or a list of rows or dicts."""
        if isinstance(data, InputFrame):
            return data
        if _is_file_table(data):
            unknown, locked, totals = (np.asarray(mask, bool) for mask in (data.mask, data.locked, data.totals))
            void = np.asarray(data.void, bool) if hasattr(data, "void") else None
            kinds = getattr(data, "inferred_kinds", None)
            rows = cls(_check_unique_columns(data.frame), data, unknown, locked, totals, void=void, is_parsed=True)
            format_cell, get_formatter = getattr(data, "show", None), getattr(data, "get_formatter", None)
            return replace(rows, inferred_kinds=kinds, format_cell=format_cell, get_formatter=get_formatter)
        frame = _check_unique_columns(_to_frame(data))
        unknown, locked = np.zeros(frame.shape, bool), np.zeros(frame.shape, bool)
        if _is_records(data):
            unknown[:] = [[name not in record for name in frame.columns] for record in data]
        has_column_names = _is_records(data) or not isinstance(data, np.ndarray | list | tuple)
        return cls(frame, data, unknown, locked, np.zeros(len(frame), bool), has_column_names)

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def raw_columns(self) -> list[RawColumn]:
        return [RawColumn(series, self.is_parsed) for _, series in self.frame.items()]

    @cached_property
    def marked(self) -> np.ndarray:
        """The unknown cells, including each "?", so that a file gives the same result however it was read."""
        marked = self.unknown.copy(order="F")
        for column_index, raw in enumerate(self.raw_columns):
            marked[:, column_index] |= raw.marked
        return marked

    def to_source_type(self, frame: pd.DataFrame) -> Any:
        """Convert `frame` to the type of `source`."""
        source = self.source
        if isinstance(source, pd.DataFrame) or _is_file_table(source):
            return frame
        if isinstance(source, np.ndarray):
            return _to_array(frame, source.dtype)
        if isinstance(source, list | tuple):
            cells = frame.to_numpy(object).tolist()
            return [dict(zip(frame.columns, row, strict=True)) for row in cells] if self.has_column_names else cells
        return from_pandas(frame, source, self.frame)


def _is_file_table(data: Any) -> bool:
    # A DataFrame exposes its columns as attributes, which could be named "frame" and "totals".
    if isinstance(data, pd.DataFrame):
        return False
    return isinstance(getattr(data, "frame", None), pd.DataFrame) and hasattr(data, "totals")


def _is_records(data: Any) -> bool:
    return isinstance(data, list | tuple) and len(data) > 0 and all(isinstance(row, Mapping) for row in data)


def _to_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, np.ndarray):
        if data.ndim != 2:
            raise InputError(f"The array has shape {data.shape}, but a table needs two dimensions: rows and columns.")
        return pd.DataFrame(data, dtype=object if data.dtype.kind in "OU" else None)
    # Keep Python objects, because large integers would lose digits as floats.
    if _is_records(data):
        names = list(dict.fromkeys(name for record in data for name in record))
        return pd.DataFrame([[record.get(name) for name in names] for record in data], columns=names, dtype=object)
    if isinstance(data, list | tuple) and all(isinstance(row, list | tuple) or np.ndim(row) == 1 for row in data):
        for row_index, row in enumerate(data):
            if len(row) != len(data[0]):
                raise InputError(
                    f"Row {row_index} has {len(row)} cells and row 0 has {len(data[0])}. Pad it with None.",
                    code=ErrorCode.INVALID_INPUT,
                    position=row_index,
                )
        return pd.DataFrame([list(row) for row in data], dtype=object)
    return to_pandas(data)


def _check_unique_columns(frame: pd.DataFrame) -> pd.DataFrame:
    if not frame.columns.is_unique:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(
            f"Two columns are named {name!r}. Give each column its own name.", code=ErrorCode.INVALID_INPUT, column=name
        )
    return frame


def _to_array(frame: pd.DataFrame, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "U":
        return frame.fillna("").to_numpy(object).astype(str)
    if all(column_dtype == dtype for column_dtype in frame.dtypes):
        return frame.to_numpy(dtype, copy=True)
    if all(column_dtype.kind in "iufb" for column_dtype in frame.dtypes):
        return frame.to_numpy(np.float64, na_value=np.nan, copy=True)
    return frame.to_numpy(object, copy=True)


def parse_mask(
    mask: Any, rows: InputFrame, names: ColumnLookup, frame_indices: list[int | None]
) -> dict[int, np.ndarray]:
    """Return a boolean (n_rows,) mask for each column that `mask` covers, keyed by its index in `names`.

    `frame_indices` gives each name's index in `rows`, or None if the column is absent.
    """
    if mask is None:
        return {}
    if isinstance(mask, str | int | np.integer):
        mask = [mask]
    if _is_list_of_names(mask):
        return {names.get_index(name, "mask"): np.ones(len(rows), bool) for name in mask}
    try:
        mask_input = InputFrame.from_data(mask)
    except InputError:
        raise InputError(
            "mask must be a boolean frame or array, or a list of column names.",
            code=ErrorCode.INVALID_OPTION,
            option="mask",
        ) from None
    frame = _reindex_mask(mask_input.frame, rows.frame.index) if isinstance(mask, pd.DataFrame) else mask_input.frame
    if len(frame) != len(rows) or (
        not mask_input.has_column_names and frame.shape[1] not in (rows.frame.shape[1], len(frame_indices))
    ):
        raise InputError(
            f"The mask has shape {frame.shape}, but the rows have {rows.frame.shape}. Pass a mask of their shape.",
            code=ErrorCode.INVALID_OPTION,
            option="mask",
        )
    mask_array = _to_boolean_array(frame)
    if not mask_input.has_column_names or (not rows.has_column_names and frame.shape == rows.frame.shape):
        if frame.shape[1] != rows.frame.shape[1]:
            return dict(enumerate(mask_array.T))
        return {
            column_index: mask_array[:, frame_index]
            for column_index, frame_index in enumerate(frame_indices)
            if frame_index is not None
        }
    mask_indices = names.match_labels(list(frame.columns))
    for mask_index, label in enumerate(frame.columns):
        if mask_index not in mask_indices and label not in rows.frame.columns:
            names.get_index(label, "mask")
    return {
        column_index: mask_array[:, mask_index]
        for column_index, mask_index in enumerate(mask_indices)
        if mask_index is not None
    }


def _is_list_of_names(mask: Any) -> bool:
    if not isinstance(mask, list | tuple | set | pd.Index | np.ndarray) or getattr(mask, "ndim", 1) != 1:
        return False
    return all(isinstance(name, str | int | np.integer) and not isinstance(name, bool) for name in mask)


def _reindex_mask(mask: pd.DataFrame, index: pd.Index) -> pd.DataFrame:
    if mask.index.equals(index):
        return mask
    if mask.index.is_unique and (index.isin(mask.index).all() or mask.index.isin(index).all()):
        return mask.astype(object).reindex(index, fill_value=False)
    raise InputError(
        "The mask's index does not match the rows'. Give it their index, or pass mask.to_numpy().",
        code=ErrorCode.INVALID_OPTION,
        option="mask",
    )


def _to_boolean_array(mask: pd.DataFrame) -> np.ndarray:
    cells = mask.to_numpy()
    if cells.dtype == bool:
        return cells
    cells = np.where(pd.isna(cells), False, cells.astype(object))
    is_boolean = (cells == 0) | (cells == 1)
    if not is_boolean.all():
        row, column = np.argwhere(~is_boolean)[0]
        raise InputError(
            f"The mask holds {cells[row, column]!r} in column {mask.columns[column]!r}. Use True or False.",
            code=ErrorCode.INVALID_OPTION,
            option="mask",
        )
    return cells.astype(bool)
