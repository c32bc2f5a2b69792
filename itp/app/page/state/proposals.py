"""The base class of a model's proposals for a sheet, which are updated incrementally as its cells change."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from itp.app.page.state.background import ProgressCallback
from itp.app.page.state.sheet import TYPED, CellKey, Sheet
from itp.columns.encoding import Column
from itp.columns.frames import ColumnLookup
from itp.files.cells import MASK_TEXT, is_blank
from itp.model import TableModel

BATCH_CELLS = 40_000  # between progress reports
T = TypeVar("T")


def match_columns(columns: Sequence[Column], names: Sequence[str]) -> dict[str, Column]:
    """Key a model's `columns` by the matching sheet `names`. An unmatched column keeps its own name."""
    indices = ColumnLookup([column.name for column in columns]).match_labels(names)
    return {
        str(column.name) if index is None else names[index]: column
        for column, index in zip(columns, indices, strict=True)
    }


def is_parsable(column: Column, value: Any) -> bool:
    """Return whether the model's `suggest` and `explain` accept `value` for `column`."""
    if is_blank(value) or column.kind not in ("number", "date"):
        return True
    return not is_blank(column.encode_one(value)) or str(value) in map(str, column.missing)


class CellProposals(ABC, Generic[T]):
    """A model's proposals for the cells of a sheet. By default, only changed rows are recomputed."""

    kind: ClassVar[str]
    unreviewed_origins: ClassVar[tuple[str, ...]] = (TYPED,)  # cells changed in these ways still get proposals

    def __init__(self, sheet: Sheet, model: TableModel | None) -> None:
        self.sheet, self.model = sheet, model
        self.columns = match_columns(model.columns, sheet.names) if model else {}
        self.pending: dict[str, dict[int, T]] = {}  # by column and row; neither accepted nor dismissed
        self.version = 0
        self._results: dict[str, dict[int, T]] = {}
        self._sheet_version: int | None = None  # at the last update
        self._update_lock = threading.Lock()

    def __len__(self) -> int:
        return sum(map(len, self.pending.values()))

    @property
    def has_results(self) -> bool:
        return self._sheet_version is not None

    @property
    def is_stale(self) -> bool:
        return self._sheet_version != self.sheet.version

    @property
    def stale_cell_count(self) -> int:
        """The number of cells that `update` must pass to the model."""
        return sum(map(len, self._list_stale_batches())) * len(self.columns)

    def update(self, progress: ProgressCallback = lambda fraction: None) -> None:
        with self._update_lock:
            with self.sheet.lock:
                version, active_rows = self.sheet.version, self.sheet.get_active_rows()
                batches = self._list_stale_batches() if self.model and len(active_rows) else []
            self._update_table_results()
            is_current = np.zeros(max(self.sheet.row_count, active_rows.max(initial=0) + 1), bool)
            is_current[active_rows] = True
            for rows in batches:
                is_current[rows] = False
            results = {
                name: {row: proposal for row, proposal in cells.items() if row < len(is_current) and is_current[row]}
                for name, cells in self._results.items()
            }
            for index, rows in enumerate(batches):
                progress(index / len(batches))
                for (row, name), proposal in self._predict_cells(rows):
                    results.setdefault(name, {})[row] = proposal
            self._results, self._sheet_version = results, version
            self._rebuild_pending()

    def get(self, cell: CellKey) -> T | None:
        return self.pending.get(cell[1], {}).get(cell[0]) if self._is_pending(*cell) else None

    @abstractmethod
    def _predict_cells(self, row_indices: np.ndarray) -> Iterator[tuple[CellKey, T]]:
        """Yield each cell of these rows that has a proposal, with that proposal."""

    def _list_stale_batches(self) -> list[np.ndarray]:
        """Return the indices of the rows to predict again, with one array for each call of the model."""
        rows = self.sheet.get_active_rows()
        return self._split_rows(rows[np.isin(rows, list(self._get_changed_rows()))] if self.has_results else rows)

    def _extend_batches(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        """Return the batches of a first update that hold a row of `batches`, so that each row has its neighbours."""
        stale_rows = np.concatenate([np.zeros(0, int), *batches])
        return [rows for rows in self._split_rows(self.sheet.get_active_rows()) if np.isin(rows, stale_rows).any()]

    def _get_changed_rows(self) -> set[int]:
        """Return the indices of the rows that have changed since the last update."""
        return set().union(*self.sheet.changed_rows[self._sheet_version :])

    def _update_table_results(self) -> None:
        """Update what depends on all rows, before the batches are predicted."""

    def _split_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        batch_size = max(BATCH_CELLS // max(len(self.columns), 1), 1)
        return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]

    def _get_candidates(self) -> dict[str, dict[int, T]]:
        return self._results

    def _is_pending(self, row: int, name: str) -> bool:
        """Return whether the cell exists and the user has neither resolved nor dismissed it."""
        change = self.sheet.edits[name].get(row)
        is_unreviewed = change is None or change.origin in self.unreviewed_origins or change.value == MASK_TEXT
        return is_unreviewed and row < self.sheet.row_count and (self.kind, (row, name)) not in self.sheet.dismissed

    def _rebuild_pending(self) -> None:
        candidates = self._get_candidates()
        pending = {
            name: {row: proposal for row, proposal in candidates[name].items() if self._is_pending(row, name)}
            for name in self.sheet.names
            if name in candidates
        }
        self.pending = {name: cells for name, cells in pending.items() if cells}
        self.version += 1
