"""A table with the user's edits, each of which is journaled before it is applied and can be undone."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from itp.app.page.state.converter import ColumnConverter
from itp.app.page.state.journal import Record
from itp.app.page.state.numbers import NumberStyle
from itp.columns.encoding import to_object_array
from itp.columns.frames import InputFrame
from itp.columns.series import assign_cells
from itp.errors import ErrorCode, InputError
from itp.files import Table
from itp.files.cells import MASK_TEXT, is_blank

CellKey = tuple[int, str]  # (row index, column name)
Dismissal = tuple[str, CellKey]  # (proposal kind, cell)
TYPED, EDITED = "typed", "edited"
MANUAL_ORIGINS = (TYPED, EDITED, "corrected")
PREDICTED_ORIGINS = ("filled", "recovered")
LOCKED_CELL_DESCRIPTION = "a formula, a merged cell, a total or of a type that itp cannot write"


class Change(NamedTuple):
    value: Any  # None for a blank
    origin: str  # filled, recovered, repaired, corrected, edited or typed


@dataclass(eq=False)
class UndoStep:
    """An entry of the undo history, with the state that the step replaced."""

    label: str
    before: dict[CellKey, Change | None]  # the previous edit of each changed cell
    row_count: int
    toggled_dismissals: set[Dismissal]  # those that the step added or cleared


class Sheet:
    """A table and the edits that the user has accepted. The table itself is never modified.

    Rows from index `file_row_count` on were added by the user. If `table` is None, all rows are added rows.
    `write_record` receives each step before it takes effect, and `replay_record` repeats it.
    """

    def __init__(
        self,
        table: Table | None,
        names: Sequence[str] = (),
        write_record: Callable[[Record], None] = lambda record: None,
    ) -> None:
        self.table, self.write_record = table, write_record
        self.frame = pd.DataFrame() if table is None else table.frame
        self.names: list[str] = list(names or self.frame.columns)
        self.numbers = NumberStyle() if table is None else NumberStyle.from_table(table)
        self.file_row_count = self.row_count = len(self.frame)
        self.edits: dict[str, dict[int, Change]] = {name: {} for name in self.names}
        self.dismissed: set[Dismissal] = set()
        self.history: list[UndoStep] = []
        self.changed_rows: list[set[int]] = []  # per step and per undo, for incremental updates
        self.evidence_version = 0  # the last `version` that changed more than accepted predictions
        self.kinds: Mapping[str, str] = {}
        self.lock = threading.RLock()
        self._converters: dict[str, ColumnConverter] = {}
        self._downloaded_step: UndoStep | None = None

    @property
    def version(self) -> int:
        return len(self.changed_rows)

    @property
    def change_count(self) -> int:
        """The number of changes. An added row counts as one."""
        added = self.get_added_rows()
        cells = sum(len(cells) - sum(row in cells for row in added) for cells in list(self.edits.values()))
        return cells + len(added)

    @property
    def has_unsaved_changes(self) -> bool:
        return any(self.edits.values()) and self.get_last_change() is not self._downloaded_step

    def get_last_change(self) -> UndoStep | None:
        return next((step for step in reversed(self.history) if step.before), None)

    def mark_downloaded(self) -> None:
        self.write_record({"type": "download"})
        self._downloaded_step = self.get_last_change()

    def get_added_rows(self) -> list[int]:
        """Return the indices of the added rows that have not been removed."""
        columns = list(self.edits.values())
        return [row for row in range(self.file_row_count, self.row_count) if any(row in cells for cells in columns)]

    def get_active_rows(self) -> np.ndarray:
        return np.concatenate([np.arange(self.file_row_count), np.array(self.get_added_rows(), int)])

    def get_output_names(self) -> list[str]:
        """Return the columns of the download. One that the file lacks is included once it has a value."""
        return [name for name in self.names if self.table is None or name in self.frame or self.edits[name]]

    def get_insert_index(self) -> int:
        """Return the index of the file's row before which added rows stand: the first of any final total rows."""
        return self.file_row_count - (0 if self.table is None else int(np.argmin(self.table.totals[::-1])))

    def add_columns(self, names: Sequence[str]) -> None:
        """Insert each new column of `names` after its predecessor in `names`."""
        with self.lock:
            order, index = list(self.names), 0
            for name in names:
                if name not in order:
                    order.insert(index, name)
                index = order.index(name) + 1
            if order != self.names:
                self.write_record({"type": "add_columns", "names": list(names)})
                self.edits = {name: self.edits.get(name, {}) for name in order}
                self.names = order

    def get_converter(self, name: str) -> ColumnConverter:
        if name not in self._converters:
            self._converters[name] = (
                ColumnConverter() if self.table is None else ColumnConverter.from_table(self.table, name)
            )
        converter, kind = self._converters[name], self.kinds.get(name)
        if converter.value_type == "number" and kind in ("category", "id", "text"):
            return replace(converter, has_numeric_codes=True, is_verbatim=kind != "category")
        return converter

    def is_in_file(self, row: int, name: str) -> bool:
        return row < self.file_row_count and name in self.frame.columns

    def is_typed(self, row: int, name: str) -> bool:
        """Return whether the user has typed or pasted the cell's value."""
        return (change := self.edits[name].get(row)) is not None and change.origin in MANUAL_ORIGINS

    def get_original_text(self, row: int, name: str) -> str:
        """Return the cell's text in the file as it was opened."""
        return self.table.written(row, name) if self.table is not None and self.is_in_file(row, name) else ""

    def get_text(self, row: int, name: str) -> str:
        return self._format_change((row, name), self.edits[name].get(row))

    def get_address(self, row: int, name: str | None = None) -> str:
        if self.table is None or row >= self.file_row_count:
            return f"new row {row - self.file_row_count + 1}"
        return self.table.address(row, name if name in self.frame.columns else None)

    def get_locked_mask(self, name: str, row_indices: np.ndarray) -> np.ndarray:
        return _take_flags([] if self.table is None else self.table.locked.get(name, self.table.totals), row_indices)

    def is_locked(self, row: int, name: str) -> bool:
        return bool(self.get_locked_mask(name, np.array([row]))[0])

    def get_values(self, name: str, row_indices: np.ndarray, overrides: Mapping[int, Any] | None = None) -> pd.Series:
        """Return a column's values at `row_indices`, with `overrides` applied (by default, the accepted edits)."""
        series = (self.frame[name] if name in self.frame.columns else pd.Series(dtype=object)).reindex(row_indices)
        if overrides is None:
            edits = self.edits[name]
            overrides = {row: edits[row].value for row in (row_indices.tolist() if edits else ()) if row in edits}
        if not overrides:
            return series
        return assign_cells(
            series, series.index.get_indexer(pd.Index(overrides)), to_object_array(list(overrides.values()))
        )

    def get_unknown_mask(self, name: str, row_indices: np.ndarray) -> np.ndarray:
        """Return the mask of unedited cells that hold "?" or belong to a column that the file lacks."""
        if self.table is None:
            return np.zeros(len(row_indices), bool)
        marks = (
            _take_flags(self.table.mask[name], row_indices)
            if name in self.frame.columns
            else np.ones(len(row_indices), bool)
        )
        return marks & ~np.isin(row_indices, list(self.edits[name]))

    def build_model_input(self, row_indices: np.ndarray, names: Sequence[str]) -> InputFrame:
        """Return the given rows and columns, with edits applied, as input for a model."""
        with self.lock:
            frame = pd.DataFrame({name: self.get_values(name, row_indices) for name in names})
            unknown = np.column_stack([self.get_unknown_mask(name, row_indices) for name in names])
        if (table := self.table) is None:
            return replace(InputFrame.from_data(frame), unknown=unknown)
        locked = np.column_stack([self.get_locked_mask(name, row_indices) for name in names])
        void = np.column_stack([_take_flags(table.void.get(name, []), row_indices) for name in names])
        totals, format_cell = _take_flags(table.totals, row_indices), table.without_rounding().show
        rows = InputFrame(frame, frame, unknown, locked, totals, void=void, is_parsed=True)
        return replace(rows, format_cell=format_cell, get_formatter=table.get_formatter)

    def mask_predictions(self, row_indices: np.ndarray, names: Sequence[str]) -> InputFrame:
        """Return `build_model_input` with the accepted predictions masked, as they are no observations."""
        with self.lock:
            model_input = self.build_model_input(row_indices, names)
            predicted_rows = [
                [row for row, change in self.edits[name].items() if change.origin in PREDICTED_ORIGINS]
                for name in names
            ]
        is_predicted = np.column_stack([np.isin(row_indices, rows) for rows in predicted_rows])
        return replace(model_input, unknown=model_input.unknown | is_predicted)

    def build_training_input(self) -> InputFrame:
        with self.lock:
            return self.mask_predictions(self.get_active_rows(), list(self.frame.columns))

    def apply_changes(
        self, label: str, changes: Mapping[CellKey, Change | None], dismissals: Iterable[Dismissal] = ()
    ) -> None:
        """Apply `changes` and add `dismissals` as one undo step. A change of None restores the file's value.

        A dismissal concerns the cell as it was, so a change of the cell clears it.
        """
        with self.lock:
            cleared = {dismissal for dismissal in self.dismissed if dismissal[1] in changes}
            dismissals = set(dismissals) - (self.dismissed - cleared)
            if not changes and not dismissals:
                return
            cells = [[*cell, change] for cell, change in changes.items()]
            self.write_record({"type": "step", "label": label, "cells": cells, "dismissals": sorted(dismissals)})
            before = {(row, name): self.edits[name].get(row) for row, name in changes}
            self.history.append(step := UndoStep(label, before, self.row_count, cleared ^ dismissals))
            self.row_count = max(self.row_count, 1 + max((row for row, _ in changes), default=-1))
            self._set_cells(changes, step.toggled_dismissals)

    def accept_changes(self, label: str, changes: Mapping[CellKey, Change]) -> None:
        """Apply a model's `changes`. One that equals the file's value only removes the cell's edit."""

        def is_original(row: int, name: str, change: Change) -> bool:
            is_gap = change.origin in PREDICTED_ORIGINS and row not in self.edits[name]  # saves a slow comparison
            return not is_gap and self.matches_original(row, name, change.value)

        self.apply_changes(label, {cell: None if is_original(*cell, item) else item for cell, item in changes.items()})

    def undo_step(self) -> str | None:
        """Undo the last step and return its label, or None if the history is empty."""
        with self.lock:
            if not self.history:
                return None
            self.write_record({"type": "undo"})
            step = self.history.pop()
            self.row_count = step.row_count
            self._set_cells(step.before, step.toggled_dismissals)
        return step.label

    def replay_record(self, record: Record) -> None:
        match record["type"]:
            case "step":
                changes = {(row, name): change and Change(*change) for row, name, change in record["cells"]}
                dismissals = [(kind, (row, name)) for kind, (row, name) in record["dismissals"]]
                self.apply_changes(record["label"], changes, dismissals)
            case "undo":
                self.undo_step()
            case "download":
                self.mark_downloaded()
            case _:
                self.add_columns(record["names"])

    def edit_cell(self, row: int, name: str, text: str, origin: str | None = None) -> None:
        self.edit_cells(f"the edit of {name}, {self.get_address(row, name)}", {(row, name): text}, origin)

    def edit_cells(self, label: str, texts: Mapping[CellKey, str], origin: str | None = None) -> None:
        """Parse `texts` as if each were typed in its cell, and apply them as one step."""
        with self.lock:
            self._check_rows_exist([row for row, _ in texts])
            changes: dict[CellKey, Change | None] = {}
            for cell, text in texts.items():
                changes |= self._parse_edit(cell, text, origin)
            self.apply_changes(label, changes)

    def paste_cells(self, rows: Sequence[int], names: Sequence[str], texts: Sequence[Sequence[str]]) -> None:
        """Write the rows of `texts` over `rows` and `names` as one step, and add those that remain as new rows."""
        with self.lock:
            self._check_rows_exist(rows)
            added_count = len(texts) - len(rows)
            changes: dict[CellKey, Change | None] = {}
            targets = [*rows, *range(self.row_count, self.row_count + added_count)]
            for number, (row, row_texts) in enumerate(zip(targets, texts, strict=False), 1):
                if any(text.strip() for text in row_texts[len(names) :]):
                    message = f"Nothing was pasted: {len(row_texts)} cells do not fit into {len(names)} columns."
                    raise InputError(message, code=ErrorCode.INVALID_VALUE)
                for name, text in zip(names, row_texts, strict=False):
                    try:
                        changes |= self._parse_edit((row, name), text)
                    except InputError as error:
                        message = f"Nothing was pasted. In pasted row {number}, column {name}: {error}"
                        raise InputError(message, code=error.code, column=name) from error
            self.apply_changes(f"pasting {self.numbers.format_count(len(texts), 'row')}", changes)

    def add_row(self, values: Mapping[str, Any]) -> int:
        with self.lock:
            row = self.row_count
            cells = {(row, name): Change(value, TYPED) for name, value in values.items() if value is not None}
            if not cells:
                raise InputError("The row is empty. Type at least one cell.", code=ErrorCode.EMPTY_TABLE)
            self.apply_changes(f"adding {self.get_address(row)}", cells)
        return row

    def remove_rows(self, rows: Sequence[int]) -> None:
        """Remove added rows."""
        with self.lock:
            cells = [(row, name) for row in rows for name in self.names if row in self.edits[name]]
            description = self.get_address(rows[0]) if len(rows) == 1 else self.numbers.format_count(len(rows), "row")
            self.apply_changes(f"removing {description}", dict.fromkeys(cells))

    def remove_row(self, row: int) -> None:
        self.remove_rows([row])

    def find_unmarked_state(self, cell: CellKey) -> dict[CellKey, Change | None]:
        """Return the change that restores `cell` to its state before "?" was typed in it, if there is one."""
        if self.get_text(*cell) == MASK_TEXT:
            for step in reversed(self.history):
                if cell in step.before and self._format_change(cell, step.before[cell]) != MASK_TEXT:
                    return {cell: step.before[cell]}
        return {}

    def matches_original(self, row: int, name: str, value: Any) -> bool:
        """Return whether `value` equals the file's value, such as 7,5 for 7,50 or a blank for N/A.

        Such an edit would appear in the change list without changing the download.
        """
        if self.table is None or not self.is_in_file(row, name) or self.table.mask[name].iat[row]:
            return False
        original = self.frame[name].iat[row]
        return (
            value is None
            if is_blank(original)
            else self.get_converter(name).format_value(original) == self.get_converter(name).format_value(value)
        )

    def _check_rows_exist(self, rows: Sequence[int]) -> None:
        """Reject an edit from a grid that still shows a row whose addition was undone."""
        if any(row >= self.row_count for row in rows):
            raise InputError("That row no longer exists.", code=ErrorCode.INVALID_VALUE)

    def _parse_edit(self, cell: CellKey, text: str, origin: str | None = None) -> dict[CellKey, Change | None]:
        """Return the change that typing `text` in `cell` makes, or {} if it makes none."""
        (row, name), text = cell, text.strip()
        if text == self.get_text(row, name):
            is_new_request = text == MASK_TEXT and any(dismissed == cell for _, dismissed in self.dismissed)
            return {cell: self.edits[name].get(row)} if is_new_request else {}
        if self.is_locked(row, name):
            message = f"{self.get_address(row, name)} is {LOCKED_CELL_DESCRIPTION}, and is never changed."
            raise InputError(message, code=ErrorCode.INVALID_VALUE, column=name, position=row)
        value = self.get_converter(name).parse_text(text)
        if text == self.get_original_text(row, name) or self.matches_original(row, name, value):
            return {cell: None} if row in self.edits[name] else {}
        return {cell: Change(value, origin or (TYPED if row >= self.file_row_count else EDITED))}

    def _format_change(self, cell: CellKey, change: Change | None) -> str:
        if change is None:
            return self.get_original_text(*cell)
        return self.get_converter(cell[1]).format_value(change.value)

    def _set_cells(self, changes: Mapping[CellKey, Change | None], toggled_dismissals: set[Dismissal]) -> None:
        self.dismissed ^= toggled_dismissals
        for (row, name), change in changes.items():
            if _is_new_evidence(self.edits[name].get(row), change):
                self.evidence_version = self.version + 1
            if change is None:
                self.edits[name].pop(row, None)
            else:
                self.edits[name][row] = change
        self.changed_rows.append({row for row, _ in changes})


def _is_new_evidence(previous: Change | None, change: Change | None) -> bool:
    """Return False if the cell only goes from unknown to an accepted prediction, or back."""
    edits = [edit for edit in (previous, change) if edit and edit.value != MASK_TEXT]
    return not edits or any(edit.origin not in PREDICTED_ORIGINS for edit in edits)


def _take_flags(source_flags: Any, row_indices: np.ndarray) -> np.ndarray:
    """Return `source_flags[row_indices]`, with False for indices past the end."""
    source_flags, flags = np.asarray(source_flags, bool), np.zeros(len(row_indices), bool)
    flags[row_indices < len(source_flags)] = source_flags[row_indices[row_indices < len(source_flags)]]
    return flags
