"""Server-side filtering, sorting and paging of the grid, so that the browser receives only visible rows."""

import operator
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from itp.app.page.state.converter import split_pasted_text
from itp.app.page.state.fills import FillProposals
from itp.app.page.state.sheet import CellKey, Change
from itp.errors import InputError
from itp.reporting.formatting import format_probability, truncate_text

MAX_CELL_LENGTH = 2000  # longer text is truncated and read-only in the grid
MAX_CACHED_ORDERS = 16  # one for each recent query of any browser tab
PLAIN, PROPOSED, CHANGED, LOCKED, REJECTED = "-pclr"
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class GridQuery:
    row_filter: str = "all"  # "all", or rows with "proposed" or "changed" cells
    column: str | None = None  # restricts `row_filter` to this column
    filters: tuple[tuple[str, str], ...] = ()  # (column, substring or "=text" or ">5")
    sort: str | None = None
    by_confidence: bool = False  # sort by each row's least probable proposal, instead of by `sort`
    descending: bool = False
    snapshot_id: str | None = None  # while it is unchanged, edits neither reorder nor hide rows


class GridModel:
    """The grid of one sheet. It outlives each model, whose proposals are assigned to `fills`."""

    def __init__(self, fills: FillProposals) -> None:
        self.fills, self.sheet = fills, fills.sheet
        self._column_names: list[str] = []
        self._rejected: dict[CellKey, tuple[str, Change | None]] = {}  # with the cell's edit at that time
        self._text_cache: dict[str, tuple[np.ndarray, pd.Series]] = {}
        self._order_cache: dict[Any, tuple[np.ndarray, set[int]]] = {}  # with the added rows at that time

    def list_column_names(self) -> list[str]:
        """Return the column names, indexed by column id. Inserting a recovered column changes no other id."""
        with self.sheet.lock:
            self._column_names = list(dict.fromkeys([*self._column_names, *self.sheet.names]))
            return self._column_names

    def get_rows(self, query: GridQuery, start: int, end: int) -> dict[str, Any]:
        """Return the rows from `start` to `end`: each one's index, label, texts, state letters and confidence."""
        with self.sheet.lock:
            order = self.get_row_order(query)
            rows = order[start:end].tolist()
            columns = [self._format_cells(name, rows) for name in self.list_column_names()]
            records = [
                {
                    "row": row,
                    "name": self.sheet.get_address(row).replace("row ", "").removeprefix("line "),
                    "texts": [column[index][0] for column in columns],
                    "states": "".join(column[index][1] for column in columns),
                    "confidence": self._format_confidence(row),
                }
                for index, row in enumerate(rows)
            ]
        return {"rows": records, "total": len(order)}

    def get_row_order(self, query: GridQuery) -> np.ndarray:
        """Return the filtered and sorted row indices, cached per snapshot.

        If rows moved while the user typed down a column, the next value would go into the wrong row. Within a
        snapshot, a new row is therefore appended, whatever the filter and the sort. Only an empty result is recomputed.
        """
        sheet, fills = self.sheet, self.fills
        with sheet.lock:
            key = (query, (sheet.version, fills, fills.version) if query.snapshot_id is None else None)
            added_rows = set(sheet.get_added_rows())
            if key in self._order_cache and len(self._order_cache[key][0]):
                order, earlier_rows = self._order_cache.pop(key)
                if added_rows != earlier_rows:
                    order = order[~np.isin(order, list(earlier_rows - added_rows))]
                    order = np.append(order, np.array(sorted(added_rows - earlier_rows), int))
                    order = order if query.sort or query.by_confidence else self._restore_file_order(order)
            else:
                order = self._sort_rows(query, self._restore_file_order(self._filter_rows(query)))
            self._order_cache = dict([*self._order_cache.items(), (key, (order, added_rows))][-MAX_CACHED_ORDERS:])
        return order

    def list_proposed_cells(self, query: GridQuery, min_probability: float = 0) -> list[CellKey]:
        """Return the cells whose proposal has at least `min_probability`, in the rows that `query` shows."""
        with self.sheet.lock:
            is_shown = np.zeros(self.sheet.row_count, bool)
            is_shown[self.get_row_order(query)] = True
        return [
            (row, name)
            for name, proposals in self.fills.pending.items()
            for row, proposal in proposals.items()
            if proposal.probability >= min_probability and row < len(is_shown) and is_shown[row]
        ]

    def edit_cell(self, cell: CellKey, text: str) -> None:
        """Apply typed `text`. If it raises `InputError`, the grid shows it until it is corrected or discarded."""
        with self.sheet.lock:
            self.discard_rejected_text(cell)
            try:
                self.sheet.edit_cell(*cell, text)
            except InputError:
                self._rejected[cell] = text, self.sheet.edits[cell[1]].get(cell[0])
                raise

    def discard_rejected_text(self, cell: CellKey) -> None:
        with self.sheet.lock:
            self._rejected.pop(cell, None)

    def get_rejected_texts(self) -> dict[CellKey, str]:
        """Return the rejected texts of the cells that have not changed since."""
        with self.sheet.lock:
            self._rejected = {
                (row, name): (text, change)
                for (row, name), (text, change) in self._rejected.items()
                if row < self.sheet.row_count and self.sheet.edits[name].get(row) is change
            }
            return {cell: text for cell, (text, _) in self._rejected.items()}

    def paste_text(self, query: GridQuery, start: int, name: str, text: str) -> None:
        """Paste `text` with its first cell in the column `name` of the row that `query` shows at `start`."""
        texts, names = split_pasted_text(text), self.sheet.names
        rows = self.get_row_order(query)[start : start + len(texts)]
        self.sheet.paste_cells(rows[~self._find_final_totals(rows)].tolist(), names[names.index(name) :], texts)

    def append_text(self, text: str) -> None:
        """Add the pasted rows of `text` as new rows, except for a first row that repeats the header."""
        texts, names = split_pasted_text(text.strip("\r\n")), self.sheet.get_output_names()
        has_header = bool(texts) and [cell.strip() for cell in texts[0]] == names
        self.sheet.paste_cells([], names, texts[has_header:])

    def _find_final_totals(self, rows: np.ndarray) -> np.ndarray:
        return (rows >= self.sheet.get_insert_index()) & (rows < self.sheet.file_row_count)

    def _restore_file_order(self, rows: np.ndarray) -> np.ndarray:
        """Sort `rows` as in the download, where added rows stand above the final total rows."""
        rows = np.sort(rows)
        is_total = self._find_final_totals(rows)
        return np.concatenate([rows[~is_total], rows[is_total]])

    def _format_confidence(self, row: int) -> str:
        probabilities = [item.probability for name in self.fills.pending if (item := self.fills.get((row, name)))]
        return format_probability(min(probabilities)) if probabilities else ""

    def _get_confidences(self) -> pd.Series:
        """Return the probability of each row's least probable proposal, or NaN if it has none."""
        confidences = np.full(self.sheet.row_count, np.nan)
        for proposals in self.fills.pending.values():
            rows = [row for row in proposals if row < len(confidences)]
            confidences[rows] = np.fmin(confidences[rows], [proposals[row].probability for row in rows])
        return pd.Series(confidences)

    def _format_cells(self, name: str, rows: list[int]) -> list[tuple[str, str]]:
        sheet, converter, cells = self.sheet, self.sheet.get_converter(name), []
        rejected_texts = self.get_rejected_texts()
        for row, locked in zip(rows, sheet.get_locked_mask(name, np.array(rows, int)).tolist(), strict=True):
            if (row, name) in rejected_texts and not locked:
                cells.append((rejected_texts[row, name], REJECTED))
            elif proposal := self.fills.get((row, name)):
                cells.append((converter.format_value(proposal.value), PROPOSED))
            elif len(text := sheet.get_text(row, name)) > MAX_CELL_LENGTH or locked:
                cells.append((truncate_text(text, MAX_CELL_LENGTH), LOCKED))
            else:
                cells.append((text, CHANGED if row in sheet.edits[name] else PLAIN))
        return cells

    def _filter_rows(self, query: GridQuery) -> np.ndarray:
        keep_mask = np.zeros(self.sheet.row_count, bool)
        if query.row_filter == "all":
            keep_mask[self.sheet.get_active_rows()] = True
        else:
            for name, cells in (self.fills.pending if query.row_filter == "proposed" else self.sheet.edits).items():
                if query.column in (None, name):
                    keep_mask[[row for row in cells if row < len(keep_mask)]] = True
        for name, filter_text in query.filters:
            keep_mask &= self._match_filter(name, filter_text.strip())
        return np.flatnonzero(keep_mask)

    def _match_filter(self, name: str, filter_text: str) -> np.ndarray:
        converter = self.sheet.get_converter(name)
        if (comparison := re.fullmatch(r"([<>]=?)\s*(.*)", filter_text)) and converter.value_type in ("number", "date"):
            try:
                limit = converter.parse_text(comparison[2])
            except InputError:
                limit = None
            if limit is None or isinstance(limit, str):  # the bound is still being typed
                return np.ones(self.sheet.row_count, bool)
            return _COMPARISONS[comparison[1]](self._get_sort_keys(name), limit).fillna(False).to_numpy(bool)

        def match_texts(texts: pd.Series) -> np.ndarray:
            contains = texts.str.contains(filter_text.lower(), regex=False)
            return (
                contains | (texts == filter_text[1:].strip().lower()) if filter_text.startswith("=") else contains
            ).to_numpy(bool)

        codes, texts = self._factorize_texts(name)
        matches = np.append(
            match_texts(texts)[codes], np.repeat(match_texts(texts[-1:]), self.sheet.row_count - len(codes))
        )
        if overrides := self._get_overrides(name):
            matches[list(overrides)] = match_texts(
                pd.Series([converter.format_value(value).lower() for value in overrides.values()], dtype="str")
            )
        return matches

    def _factorize_texts(self, name: str) -> tuple[np.ndarray, pd.Series]:
        """Return each row's code and the distinct lower-case texts, which end with "?" and ""."""
        if name not in self._text_cache:
            row_indices = np.arange(self.sheet.file_row_count)
            codes = self.sheet.frame[name].factorize()[0] if name in self.sheet.frame else np.full(len(row_indices), -1)
            distinct, first_rows = np.unique(codes, return_index=True)
            texts = [self.sheet.get_original_text(row, name).lower() for row in first_rows[distinct >= 0].tolist()]
            if self.sheet.table is not None and name in self.sheet.frame:
                codes = np.where(self.sheet.table.mask[name], -2, codes)
            self._text_cache[name] = codes, pd.Series([*texts, "?", ""], dtype="str")
        return self._text_cache[name]

    def _get_overrides(self, name: str) -> dict[int, Any]:
        """Return the edited and proposed values that replace the file's, by row index."""
        cells = self.sheet.edits[name] | self.fills.pending.get(name, {})
        return {row: change.value for row, change in cells.items() if row < self.sheet.row_count}

    def _get_sort_keys(self, name: str) -> pd.Series:
        """Return the displayed values of a column in a single comparable dtype."""
        values, converter = (
            self.sheet.get_values(name, np.arange(self.sheet.row_count), self._get_overrides(name)),
            self.sheet.get_converter(name),
        )
        if values.dtype != object:
            return values
        if converter.value_type == "date":
            return pd.to_datetime(
                values.mask(values.map(lambda value: isinstance(value, str))), utc=converter.timezone is not None
            )
        numbers = pd.to_numeric(values, errors="coerce")
        return (
            numbers if converter.value_type == "number" or numbers.count() == values.count() else values.astype("str")
        )

    def _sort_rows(self, query: GridQuery, rows: np.ndarray) -> np.ndarray:
        if query.sort is None and not query.by_confidence:
            return rows
        keys = (self._get_confidences() if query.sort is None else self._get_sort_keys(query.sort)).iloc[rows]
        keys = keys.str.lower() if isinstance(keys.dtype, pd.StringDtype) else keys
        return keys.sort_values(ascending=not query.descending, kind="stable").index.to_numpy()
