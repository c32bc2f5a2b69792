"""The table as the frequent-error detectors read it: every column as integer codes, whatever its kind."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import xlogy

from itp.columns.encoding import Column
from itp.columns.series import RawColumn, to_level
from itp.tasks.verify.error_kinds import FindingKind
from itp.tasks.verify.findings import quote_exactly
from itp.tasks.verify.report import Finding
from itp.tasks.verify.univariate import ObservedTable

BLANK, MASKED, SUSPECT = -1, -2, -3  # the codes of cells without a usable value
NUMBER_BIN_COUNT = 16
MAX_ASSOCIATION_ROWS = 600  # selected rows, and as many others


@dataclass
class Suspect(Finding):
    """A finding of a frequent-error detector."""

    evidence: str = ""  # the part of `reason` that cites other rows
    key: Any = None  # the label of the column whose cell in the same row is assumed to be correct
    may_be_exception: bool = False  # whether the value is well formed, and only other rows speak against it


class CodedColumn:
    """One column of `observed`. `codes` is (n_rows,): an index into `values`, or BLANK, MASKED or SUSPECT."""

    def __init__(self, observed: ObservedTable, column: Column, modelled_index: int | None) -> None:
        self.rows, self.column, self.modelled_index = observed.rows, column, modelled_index
        self.label = observed.rows.frame.columns[observed.frame_indices[column.name]]
        self.raw: RawColumn = observed.get_raw_column(column)
        codes = self.raw.series.factorize()[0] if self.raw.is_native else self._factorize_objects()
        is_blank, unmasked = self.raw.blank, observed.unmasked[column.name]
        self.numbers: np.ndarray | None = None  # the encoded cells of a number or date column
        if modelled_index is not None:
            is_blank = observed.aligned.cells.empty[:, modelled_index]
            unmasked = unmasked & (
                ~observed.aligned.cells.masked[:, modelled_index] | observed.aligned.unparsed_mask[:, modelled_index]
            )
            if not column.level_count:
                self.numbers = observed.aligned.cells.values[:, modelled_index]
        self.codes = np.where(unmasked, np.where(is_blank, BLANK, codes), MASKED)
        self.code_count = int(codes.max(initial=-1)) + 1
        self._first_rows = np.zeros(self.code_count + 1, int)
        self._first_rows[codes[::-1]] = np.arange(len(codes))[::-1]

    def _factorize_objects(self) -> np.ndarray:
        return self.raw.broadcast_to_rows(np.arange(len(self.raw.distinct)), BLANK)

    @property
    def holds_texts(self) -> bool:
        return self.numbers is None and not self.raw.is_native

    @property
    def texts(self) -> list[str | None]:
        """The stripped text of each code, or None if it is not a string. Requires `holds_texts`."""
        return self.raw.texts

    def count_codes(self) -> np.ndarray:
        return np.bincount(self.codes[self.codes >= 0], minlength=self.code_count)

    def find_rows(self, is_selected: Any) -> np.ndarray:
        """Return the (n_rows,) mask of the cells whose code is selected in `is_selected`, (code_count,)."""
        return np.append(np.asarray(is_selected, bool), [False] * -SUSPECT)[self.codes]

    def get_value(self, code: int) -> Any:
        value = self.raw.series.array[self._first_rows[code]]
        return value.item() if isinstance(value, np.number | np.bool_) else value

    def get_written_texts(self, rows: np.ndarray) -> list[str]:
        """Return the text of each of `rows` in the file, or in the frame if it has no file; "" for a null."""
        if self.rows.is_parsed and hasattr(self.rows.source, "get_cell_texts"):
            return self.rows.source.get_cell_texts(rows, self.label)
        if self.raw.is_native:
            return [""] * len(rows)
        return [value.strip() if isinstance(value, str) else "" for value in self.raw.series.array[rows]]

    def format_value(self, value: Any) -> str:
        """Format a cell for a reason, in the notation of the file."""
        if isinstance(value, str):
            return quote_exactly(value)
        if self.rows.format_cell:
            return self.rows.format_cell(self.label, value)
        if self.numbers is not None:
            return self.column.format_value(self.column.encode_one(value))
        return str(to_level(value))

    def describe_cell(self, row: int) -> str:
        """Return the start of a reason, such as 'city is "Lyon"'."""
        is_blank = self.raw.blank[row]
        return f"{self.label} is {'blank' if is_blank else self.format_value(self.raw.series.array[row])}"

    def build_suspect(
        self, row: int, kind: FindingKind, probability: float, reason: str, repair: Any = None, share: float = 0.0
    ) -> Suspect:
        """`share` is the probability of `repair` given that the cell is wrong; 0 if there is no suggestion."""
        return Suspect(int(row), self.label, float(probability), kind.value, reason, repair, float(probability * share))

    @cached_property
    def bins(self) -> np.ndarray:
        """(n_rows,) non-negative group indices: the codes, or quantile bins of numbers with many values."""
        if self.numbers is None or self.code_count <= NUMBER_BIN_COUNT:
            return self.codes - SUSPECT
        is_number = ~np.isnan(self.numbers)
        if not is_number.any():
            return np.zeros(len(self.codes), int)
        edges = np.quantile(self.numbers[is_number], np.linspace(0, 1, NUMBER_BIN_COUNT + 1)[1:-1])
        return np.where(is_number, edges.searchsorted(self.numbers), NUMBER_BIN_COUNT)


def encode_columns(observed: ObservedTable) -> list[CodedColumn]:
    indices = {column.name: j for j, column in enumerate(observed.schema.modelled)}
    return [
        CodedColumn(observed, column, indices.get(column.name))
        for column in observed.schema.columns
        if column.name in observed.frame_indices and column.kind != "empty"
    ]


def measure_association(is_selected: np.ndarray, columns: list[CodedColumn], *excluded: CodedColumn) -> float:
    """Return the largest share of the entropy of `is_selected`, (n_rows,), that one of `columns` explains.

    Errors strike rows at random and give about 0. A convention or a subpopulation follows another column.
    """
    rng = np.random.default_rng(0)
    classes = (np.flatnonzero(is_selected), np.flatnonzero(~is_selected & (excluded[0].codes != MASKED)))
    selected, others = (rng.permutation(rows)[:MAX_ASSOCIATION_ROWS] for rows in classes)
    if not len(selected) or not len(others):
        return 1.0
    rows = np.concatenate([selected, others])
    labels, rate = is_selected[rows], len(selected) / len(rows)
    min_loss = entropy = -float(xlogy(rate, rate) + xlogy(1 - rate, 1 - rate))
    for column in columns:
        if column not in excluded:
            groups = pd.factorize(column.bins[rows])[0]
            # Each row is predicted from the other rows of its group, so that small groups explain nothing.
            predicted = (np.bincount(groups, labels)[groups] - labels + rate) / np.bincount(groups)[groups]
            min_loss = min(min_loss, -float(np.log(np.where(labels, predicted, 1 - predicted)).mean()))
    return 1 - min_loss / entropy
