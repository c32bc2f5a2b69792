"""`CellEdits`: the sparse set of cells that a task changes, from which frames, files and change lists derive."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.encoding import to_object_array
from itp.columns.series import RawColumn, make_blank_series, to_nullable_dtype

EDIT_FIELDS = ("position", "column", "value", "probability", "low", "high")


@dataclass(eq=False)
class ColumnEdits:
    """The edited cells of one column, by ascending row position. Each array has one entry per cell."""

    positions: np.ndarray
    values: pd.Series  # in the dtype that the column has after the edits; the index is unused
    probabilities: np.ndarray | None = None
    ranges: np.ndarray | None = None  # (n_cells, 2) encoded bounds of the 90% interval
    decode: Callable[[np.ndarray], np.ndarray] | None = None  # for `ranges`
    rewrites_text: bool = False  # whether a file's cell is written even if it keeps its value, to correct its notation

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, cell_mask: np.ndarray) -> "ColumnEdits":
        return replace(
            self,
            positions=self.positions[cell_mask],
            values=self.values.iloc[cell_mask],
            probabilities=None if self.probabilities is None else self.probabilities[cell_mask],
            ranges=None if self.ranges is None else self.ranges[cell_mask],
        )

    def clear_values(self) -> "ColumnEdits":
        """Return edits that make the same cells blank."""
        return ColumnEdits(self.positions, make_blank_series(self.values.dtype, self.values.index))

    def merge(self, other: "ColumnEdits") -> "ColumnEdits":
        """Return these edits together with `other`, which edits different cells of the same column."""
        parts = (self, other)
        dtype = self.values.dtype
        if other.values.dtype != dtype:
            dtype = other.values.dtype if other.values.dtype == to_nullable_dtype(dtype) else np.dtype(object)
        probabilities = [np.full(len(x), np.nan) if x.probabilities is None else x.probabilities for x in parts]
        ranges = [np.full((len(x), 2), np.nan) if x.ranges is None else x.ranges for x in parts]
        merged = ColumnEdits(
            np.concatenate([part.positions for part in parts]),
            pd.concat([part.values.astype(dtype) for part in parts]),
            np.concatenate(probabilities),
            np.concatenate(ranges),
            self.decode or other.decode,
        )
        return merged[np.argsort(merged.positions)]

    def decode_ranges(self) -> list[np.ndarray]:
        """Return the lower and the upper bounds as two object arrays, with None for a cell that has no interval."""
        if self.ranges is None or self.decode is None:
            return [np.full(len(self), None)] * 2
        return [self.decode(bound) for bound in self.ranges.T]

    def apply_to(self, series: pd.Series) -> pd.Series:
        """Return a copy of `series` with the edits applied, in the dtype of `values`."""
        raw, dtype = RawColumn(series), self.values.dtype
        if len(self) == len(series):
            array = self.values.array.copy()
        elif raw.dtype == dtype or pd.api.types.is_object_dtype(dtype):
            array = raw.series.array.copy() if raw.dtype == dtype else raw.series.astype(object).array
            array[self.positions] = self.values.array
        else:  # cast only the remaining values, because `dtype` may be unable to hold the replaced ones
            kept = np.setdiff1d(np.flatnonzero(~raw.blank), self.positions)
            parts = [raw.series.iloc[kept].astype(dtype).set_axis(kept)] if len(kept) else []
            array = pd.concat([*parts, self.values.set_axis(self.positions)]).reindex(range(len(series))).array
        edited = pd.Series(array, index=series.index, dtype=object if dtype == np.object_ else None, copy=False)
        is_sparse = isinstance(series.dtype, pd.SparseDtype) and edited.dtype == series.dtype.subtype
        return edited.astype(series.dtype) if is_sparse else edited

    def to_new_column(self, index: pd.Index) -> pd.Series:
        """Return a column with these values, and with blanks in the other rows of `index`."""
        return self.apply_to(make_blank_series(self.values.dtype, index))


@dataclass(eq=False, repr=False)
class CellEdits:
    """The cells that a task changes, stored by column in arrays. `len` gives the number of cells.

    `Completion.edits` and `Report.select_repairs` return one.

    Attributes
    ----------
    columns : dict
        The edits of each edited or added column, by name and in table order.
    column_names : list
        All columns of the edited table, in order.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> rows = pd.DataFrame({"city": ["Lyon", "Bern"] * 20, "country": ["FR", "CH"] * 20})
    >>> edits = itp.TableModel(effort="quick").fit(rows).complete([{"city": "Bern", "country": "?"}]).edits
    >>> edits.to_frame()[["position", "column", "value"]]
       position   column value
    0         0  country    CH
    """

    columns: dict[Any, ColumnEdits]
    column_names: list[Any]

    def __post_init__(self) -> None:
        self.columns = {name: self.columns[name] for name in self.column_names if name in self.columns}

    def __len__(self) -> int:
        return sum(map(len, self.columns.values()))

    def __repr__(self) -> str:
        return f"<CellEdits: {len(self):,} cells>"

    def __iter__(self) -> Iterator[tuple[int, Any, Any]]:
        """Yield (position, column name, value) for each cell, column by column."""
        for name, edits in self.columns.items():
            for position, value in zip(edits.positions.tolist(), edits.values.tolist(), strict=True):
                yield position, name, value

    def to_frame(self) -> pd.DataFrame:
        """Return one row per edited cell, in table order.

        Returns
        -------
        DataFrame
            `position` counts the rows from 0. `value` is None for a cell that is set to empty. `probability` is that
            of exactly `value`, at the column's resolution, given the row's known cells; for a follow-up question it
            is also given the answer to its gate. `low` and `high` bound the 90% interval of a number or date if the
            cell is not empty, and are None for categories and repairs.
        """
        frames = []
        for name, edits in self.columns.items():
            values = to_object_array(edits.values.tolist())
            values[edits.values.isna().to_numpy()] = None
            bounds = edits.decode_ranges()
            probabilities = np.full(len(edits), np.nan) if edits.probabilities is None else edits.probabilities
            fields = (edits.positions, to_object_array([name] * len(edits)), values, probabilities, *bounds)
            frames.append(pd.DataFrame(dict(zip(EDIT_FIELDS, fields, strict=True)), dtype=object))
        frame = pd.concat(frames) if frames else pd.DataFrame(columns=list(EDIT_FIELDS))
        frame = frame.astype({"position": np.int64, "probability": float})
        return frame.sort_values("position", kind="stable", ignore_index=True)

    def to_mask(self, row_count: int) -> np.ndarray:
        """Return the mask of the edited cells.

        Parameters
        ----------
        row_count : int
            The number of rows in the table.

        Returns
        -------
        ndarray of bool, shape (row_count, len(column_names))
            True for each edited cell.
        """
        mask = np.zeros((row_count, len(self.column_names)), bool)
        for index, name in enumerate(self.column_names):
            if name in self.columns:
                mask[self.columns[name].positions, index] = True
        return mask

    def apply_to(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return a copy of `frame` with the edits applied.

        Parameters
        ----------
        frame : DataFrame
            The rows from which the edits were computed.

        Returns
        -------
        DataFrame
            The edited rows, with the columns of `column_names`.
        """
        is_aligned = list(frame.columns) == self.column_names
        edited = frame.copy() if is_aligned else frame.reindex(columns=self.column_names)
        for index, name in enumerate(self.column_names):
            if (edits := self.columns.get(name)) is not None:
                is_new = not is_aligned and name not in frame.columns
                series: Any = edits.to_new_column(frame.index) if is_new else edits.apply_to(frame[name])
                edited.isetitem(index, series)
        return edited
