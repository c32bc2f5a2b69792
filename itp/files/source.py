"""The format-independent interface between a `Table` and its source file."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itp.files import limits


@dataclass
class ColumnEdit:
    """New contents for some cells of one column. Indices start at 0 and refer to the file, not to the frame."""

    column: int
    rows: list[int]
    values: list[Any]  # None for a blank
    texts: list[str]  # the same values in the column's notation


@dataclass
class NewColumn(ColumnEdit):
    """A column to insert before the file's `column`."""

    name: str
    header_rows: list[int]


@dataclass
class NewRows:
    """Rows to insert after the file's row `after_row`. Row indices in their edits are relative to the first."""

    after_row: int
    row_count: int
    edits: list[ColumnEdit]
    new_column_edits: list[ColumnEdit]  # their cells in each new column
    above_totals: bool
    header: dict[int, str]  # each column's name

    def merge_into(
        self, edits: list[ColumnEdit], new_columns: list[NewColumn], first_row: int
    ) -> tuple[list[ColumnEdit], list[NewColumn]]:
        """Extend `edits` and `new_columns` over these rows, which end the file from `first_row` on."""
        return (
            [*edits, *(replace(edit, rows=[first_row + row for row in edit.rows]) for edit in self.edits)],
            [
                replace(new, values=new.values + appended.values, texts=new.texts + appended.texts)
                for new, appended in zip(new_columns, self.new_column_edits, strict=True)
            ],
        )


@dataclass
class Grid:
    """Every cell of a file as stripped text, including titles and footers."""

    columns: list[pa.Array]
    widths: np.ndarray | None = None  # the field count of each line of a text file
    native_masks: dict[int, np.ndarray] = field(default_factory=dict)  # by column: a workbook's non-text cells
    locked: dict[int, list[int]] = field(default_factory=dict)  # by column: the rows of formula and merged cells
    void: dict[int, list[int]] = field(default_factory=dict)  # by column: the rows of formulas that read a gap
    sum_rows: set[int] = field(default_factory=set)  # rows with a formula that sums its own column

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def take_rows(self, rows: Any) -> np.ndarray:
        """Return these rows as an object array of str, (len(rows), n_columns)."""
        indices = pa.array(rows, pa.int64())
        return np.array([column.take(indices).to_pylist() for column in self.columns], dtype=object).T


class Source(ABC):
    """A file's bytes, with methods to address, read and edit its cells."""

    data: bytes
    notes: list[str]
    suffixes: tuple[str, ...]  # the extensions under which these bytes may be saved
    row_unit = "row"  # what the number in a row's address counts
    sheet_name: str | None = None
    is_patchable = True  # False if `apply_edits` builds a new file, which lacks what `describe_losses` names
    is_strictly_typed = False  # whether the format enforces column types

    def check_cell_sizes(self, cells: pa.Array) -> None:
        """Raise `InputError` if one of a column's `cells` exceeds the size limit."""
        if (lengths := pc.binary_length(cells).to_numpy()).max(initial=0) > limits.MAX_CELL_BYTES:
            raise limits.make_cell_size_error(self.format_row_address(int(lengths.argmax())))

    def format_cell_addresses(self, rows: np.ndarray, column: int) -> list[str]:
        """Return the user-facing address of each cell, such as "line 14" or "C14"."""
        return list(map(self.format_row_address, rows.tolist()))

    @abstractmethod
    def format_row_address(self, row: int) -> str:
        """Return the user-facing address of the row."""

    @abstractmethod
    def get_cell_texts(self, rows: np.ndarray, column: int) -> list[str]:
        """Return the text of each cell as stored in the file."""

    @abstractmethod
    def apply_edits(
        self, edits: list[ColumnEdit], new_columns: list[NewColumn], rows: NewRows | None, *, highlight: bool
    ) -> bytes:
        """Return the bytes of the whole file with these changes applied."""

    def describe_new_rows(self, rows: NewRows) -> list[str]:
        """Return messages for the user about where and how these rows are saved."""
        return ["The new rows stand above the totals, which do not count them yet."] * rows.above_totals

    def describe_losses(self, target_suffix: str | None) -> list[str]:
        """Return messages about what a copy lacks, if it is converted to `target_suffix` or keeps the format."""
        return []
