"""Find the cells in which a frame differs from its file, and convert them to edits in the file's notation."""

import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.edits import CellEdits, ColumnEdits
from itp.errors import ErrorCode, InputError
from itp.files.cells import MASK_TEXT, CellFormatter, to_python_values
from itp.files.export import ARROW_SUFFIXES, JSONL_SUFFIXES, serialize_frame
from itp.files.layout import Layout
from itp.files.source import ColumnEdit, NewColumn, NewRows, Source


@dataclass(eq=False, repr=False)
class TableEditor:
    """The parts of a `Table` that determine how its edits are written."""

    source: Source
    layout: Layout
    column_indices: dict[str, int]  # in the file, by name
    formatters: dict[str, CellFormatter]
    default_formatter: CellFormatter
    original_frame: pd.DataFrame
    original_mask: pd.DataFrame
    locked: pd.DataFrame
    totals: np.ndarray
    row_offset: int
    text_sources: dict[str, str]  # see `copy_texts_on_edit`

    def find_edits(self, frame: pd.DataFrame, unanswered: pd.DataFrame | None) -> CellEdits:
        """Implement `Table.find_edits`."""
        frame, marked = _align_with_original(frame, self.original_frame), self.original_mask
        keep_mark = marked & False
        if unanswered is not None and marked.any(axis=None):
            keep_mark = marked & unanswered.reindex_like(marked).eq(True) & frame[self.layout.names].isna()
        columns = {}
        for name, series in frame.items():
            edits = ColumnEdits(np.arange(len(frame)), series)
            if name in self.column_indices:
                edits = edits[~keep_mark[name].to_numpy()]
                if series.dtype == self.original_frame[name].dtype:  # another dtype changes every converted cell
                    edits = self._select_changes(name, edits)
            columns[name] = edits
        return CellEdits(columns, list(frame.columns))

    def serialize_edits(
        self, edits: CellEdits, target_suffix: str | None, highlight: bool, appended: pd.DataFrame | None
    ) -> tuple[bytes, list[str]]:
        """Implement `Table.serialize_edits`."""
        appended_rows = pd.DataFrame() if appended is None else _align_appended_rows(appended, edits.column_names)
        changes = self.select_file_changes(edits)
        if target_suffix:
            return self._convert_format(edits, changes, appended_rows, target_suffix, highlight), []
        source_edits = [self._build_source_edit(name, column) for name, column in changes.items() if len(column)]
        source_edits, new_columns = [edit for edit in source_edits if edit.rows], self._build_new_columns(edits)
        rows = self._build_new_rows(appended_rows, new_columns) if len(appended_rows) else None
        if not (source_edits or new_columns or rows):
            return self.source.data, []
        data = self.source.apply_edits(source_edits, new_columns, rows, highlight=highlight)
        return data, self.source.describe_new_rows(rows) if rows else []

    def _build_new_rows(self, appended_rows: pd.DataFrame, new_columns: list[NewColumn]) -> NewRows:
        def build_column_edit(name: Hashable, column: int, formatter: CellFormatter) -> ColumnEdit:
            return ColumnEdit(
                column,
                list(range(len(appended_rows))),
                formatter.round_series(appended_rows[name]),
                formatter.format_series(appended_rows[name]),
            )

        names = {str(name): name for name in appended_rows.columns}
        return NewRows(
            after_row=int(self.layout.rows[self._data_row_count - 1]),
            row_count=len(appended_rows),
            edits=[
                build_column_edit(name, column, self.formatters[name]) for name, column in self.column_indices.items()
            ],
            new_column_edits=[
                build_column_edit(names[new.name], new.column, self.default_formatter) for new in new_columns
            ],
            above_totals=self._data_row_count < len(self.totals),
            header={column: name for name, column in self.column_indices.items()},
        )

    def _get_cell_texts(self, positions: np.ndarray, name: str) -> list[str]:
        return self.source.get_cell_texts(self.layout.rows[positions], self.column_indices[name])

    @property
    def _data_row_count(self) -> int:
        """The number of rows above the trailing total rows."""
        return len(self.totals) - int(np.argmin(self.totals[::-1]))

    def select_file_changes(self, edits: CellEdits) -> dict[str, ColumnEdits]:
        names = [name for name in self.layout.names if name in edits.columns]
        return {name: self._select_changes(name, edits.columns[name]) for name in names}

    def _select_changes(self, name: str, edits: ColumnEdits) -> ColumnEdits:
        """Drop the edits of locked cells, and those that repeat the cell's value. An edit of "?" is a change."""
        is_unlocked = ~self.locked[name].to_numpy()[edits.positions]
        if source := self.text_sources.get(name):
            old_texts, new_texts = (
                np.array(self._get_cell_texts(edits.positions, each), object) for each in (name, source)
            )
            return edits[(old_texts != new_texts) & is_unlocked]
        old, new = self.original_frame[name].iloc[edits.positions], edits.values
        old_blank, new_blank = old.isna().to_numpy(), new.isna().to_numpy()
        differs = (old_blank != new_blank) | self.original_mask[name].to_numpy()[edits.positions]
        if (both_present := ~old_blank & ~new_blank).any():
            old, new = old[both_present].reset_index(drop=True), new[both_present].reset_index(drop=True)
            if old.dtype != new.dtype:
                old, new = old.astype(object), new.astype(object)
            differs[both_present] = (old != new).to_numpy(dtype=bool)
        return edits[(differs | edits.rewrites_text) & is_unlocked]

    def _build_source_edit(self, name: str, edits: ColumnEdits) -> ColumnEdit:
        """Convert `edits` to the file's row indices and notation."""
        if source := self.text_sources.get(name):
            rows, texts = self.layout.rows[edits.positions].tolist(), self._get_cell_texts(edits.positions, source)
            return ColumnEdit(self.column_indices[name], rows, to_python_values(edits.values), texts)
        formatter, old = self.formatters[name], self.original_frame[name].iloc[edits.positions]
        # Ignore differences below the notation's precision, such as those from a round trip through float32.
        is_parsed = old.notna().to_numpy(copy=True)
        is_parsed[is_parsed] = [not isinstance(cell, str) for cell in old[is_parsed]]
        if is_parsed.any() and not edits.rewrites_text:
            old_texts, new_texts = (formatter.format_series(cells[is_parsed]) for cells in (old, edits.values))
            differs = ~is_parsed
            differs[is_parsed] = list(map(operator.ne, old_texts, new_texts))
            edits = edits[differs]
        if edits.rewrites_text and (old.isna().to_numpy() & edits.values.isna().to_numpy()).any():
            formatter = replace(formatter, blank_text="")  # the edit removes the token that stands for a blank
        return ColumnEdit(
            self.column_indices[name],
            self.layout.rows[edits.positions].tolist(),
            formatter.round_series(edits.values),
            formatter.format_series(edits.values),
        )

    def _build_new_columns(self, edits: CellEdits) -> list[NewColumn]:
        new_columns, insert_index = [], self.layout.columns[0]
        for name in edits.column_names:
            if name in self.column_indices:
                insert_index = self.column_indices[name] + 1
                continue
            cells = edits.columns[name].to_new_column(self.original_frame.index)
            cells = cells.mask(self.totals) if self.totals.any() else cells
            values, texts = to_python_values(cells), self.default_formatter.format_series(cells)
            new_columns.append(
                NewColumn(insert_index, self.layout.rows.tolist(), values, texts, str(name), self.layout.header_rows)
            )
        return sorted(new_columns, key=lambda new: new.column)

    def _convert_format(
        self,
        edits: CellEdits,
        changes: dict[str, ColumnEdits],
        appended_rows: pd.DataFrame,
        suffix: str,
        highlight: bool,
    ) -> bytes:
        """Return the edited table as a new file in the format of `suffix`."""
        frame = edits.apply_to(self.original_frame)
        columns: dict[Hashable, pd.Series] = dict(frame.items())
        changed = pd.DataFrame(CellEdits(changes, self.layout.names).to_mask(len(frame)), columns=self.layout.names)
        for name in self.layout.names:
            locked = self.locked[name].to_numpy()
            still_marked = self.original_mask[name].to_numpy() & ~changed[name].to_numpy()
            if locked.any():
                columns[name] = frame[name].astype(object).mask(locked, self.original_frame[name]).infer_objects()
            is_text = isinstance(self.original_frame[name].dtype, pd.StringDtype)
            if still_marked.any() and suffix not in ARROW_SUFFIXES and (is_text or suffix not in JSONL_SUFFIXES):
                columns[name] = columns[name].astype(object).mask(still_marked, MASK_TEXT)
        output_frame, highlight_mask = pd.DataFrame(columns), changed.reindex(columns=frame.columns, fill_value=True)
        if len(appended_rows):
            end = self._data_row_count
            output_frame, highlight_mask = (
                pd.concat([old[:end], new, old[end:]], ignore_index=True).infer_objects()
                for old, new in ((output_frame, appended_rows), (highlight_mask, appended_rows.notna()))
            )
        return serialize_frame(
            output_frame, suffix, highlight=highlight_mask if highlight else None, header=not self.row_offset
        )


def _align_with_original(frame: pd.DataFrame, original: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` in the row order of `original`, with its spelling of the column names."""
    if len(frame) != len(original):
        raise InputError(f"The frame has {len(frame):,} rows, but the file has {len(original):,}.")
    frame = _match_column_names(frame, original.columns)
    for name in original.columns.difference(frame.columns, sort=False):
        raise InputError(f"The frame lacks the file's column {name!r}.", code=ErrorCode.UNKNOWN_COLUMN, column=name)
    reordered = frame.index.is_unique and frame.index.isin(original.index).all()
    return (frame.sort_index() if reordered else frame).reset_index(drop=True)


def _align_appended_rows(appended: pd.DataFrame, names: list[Any]) -> pd.DataFrame:
    """Return the non-empty rows of `appended`, with the columns `names`."""
    appended = _match_column_names(appended, names)
    for name in appended.columns.difference(names, sort=False):
        message = f"The new rows have a column {name!r}, which the table lacks."
        raise InputError(message, code=ErrorCode.UNKNOWN_COLUMN, column=name, option="appended")
    return appended.mask(appended.isin([""])).dropna(how="all").reindex(columns=names)


def _match_column_names(frame: pd.DataFrame, names: Iterable[Any]) -> pd.DataFrame:
    """Rename columns to their spelling in `names`. A model's names may differ from the file's in case."""
    by_folded_name = {str(name).casefold(): name for name in names}
    frame = frame.rename(columns=lambda name: by_folded_name.get(str(name).strip().casefold(), name))
    if not frame.columns.is_unique:
        raise InputError(f"The frame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    return frame
