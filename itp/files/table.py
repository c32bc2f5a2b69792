"""`Table`: a frame linked to its source file, to which it writes back only the changed cells."""

import copy
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.display import render_notebook_html
from itp.columns.edits import CellEdits
from itp.errors import ErrorCode, InputError
from itp.files.cells import CellFormatter, is_blank
from itp.files.export import KNOWN_SUFFIXES, check_format
from itp.files.inputs import read_content
from itp.files.layout import Layout
from itp.files.output import is_same_file, make_changed_error, open_output
from itp.files.source import Source
from itp.files.table_editor import TableEditor
from itp.locations import Origin, format_location, get_suffix, to_path


class Table:
    """A table read by `read_table`, which can write its changes back to the file.

    `read_table` constructs it. Every function that takes rows also takes a `Table`.

    Parameters
    ----------
    frame, mask, locked, totals, notes, void
        See Attributes.
    source : Source
        The file's bytes, and the editor for its format.
    layout : Layout
        The indices of the header, data rows and columns in the file.
    formatters : dict of CellFormatter
        The notation of each column.
    default_formatter : CellFormatter
        The notation of added columns.

    Attributes
    ----------
    frame : DataFrame
        The parsed values.
    mask : DataFrame of bool
        The cells that hold "?".
    locked : DataFrame of bool
        The cells that are never changed: formulas, merged cells and total rows.
    totals : ndarray of bool, shape (n_rows,)
        The total rows.
    void : DataFrame of bool
        The results of formulas that read a gap.
    notes : list of str
        How the file was parsed.
    origin : Origin
        Its `location` is the source's path, its URL without credentials, or None for standard input.
    sheet_name : str or None
        The worksheet that was read. None unless the file is a workbook.
    row_unit : {"line", "row"}
        What the number in the `address` of a row counts.

    Examples
    --------
    >>> import itp, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "prices.csv")
    ...     _ = path.write_text("item;price\\ntea;2,50\\nrice;?\\n")
    ...     table = itp.read_table(path)
    ...     _ = table.write(table.frame.fillna({"price": 3}), path)
    ...     path.read_text().split()
    ['item;price', 'tea;2,50', 'rice;3,00']
    """

    def __init__(
        self,
        *,
        frame: pd.DataFrame,
        mask: pd.DataFrame,
        locked: pd.DataFrame,
        totals: np.ndarray,
        notes: list[str],
        source: Source,
        layout: Layout,
        formatters: dict[str, CellFormatter],
        default_formatter: CellFormatter,
        void: pd.DataFrame | None = None,
    ) -> None:
        self.void = mask & False if void is None else void
        self.frame, self.mask, self.locked, self.totals, self.notes = frame, mask, locked, totals, notes
        self.origin = Origin()
        self.sheet_name, self.row_unit = source.sheet_name, source.row_unit
        self.row_offset = 0  # nonzero for a later chunk of a file
        self.inferred_kinds: dict[str, str] = {}  # by column, from the long file of which this is a sample
        self._source, self._layout = source, layout
        self._formatters, self._default_formatter = formatters, default_formatter
        self._column_indices = dict(zip(layout.names, layout.columns, strict=True))
        # With copy-on-write, these keep their values if `frame` or `mask` is changed in place.
        self._original_frame, self._original_mask = frame.copy(deep=False), mask.copy(deep=False)
        self._text_sources: dict[str, str] = {}  # see `copy_texts_on_edit`
        self._saved_bytes = b""  # set once the input has been replaced

    def __repr__(self) -> str:
        return f"<Table {self.origin.location or '-'}: {len(self.frame):,} rows x {self.frame.shape[1]:,} columns>"

    def _repr_html_(self) -> str:
        return render_notebook_html(self, self.frame)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def path(self) -> Path | None:
        """The source file. None for standard input and for a URL."""
        return self.origin.path

    def address(self, row: int, column: str | None = None) -> str:
        """Return the address of a cell or row in the file.

        Parameters
        ----------
        row : int
            The position in `frame`, from 0.
        column : str, optional
            The column's name. Without it, the address of the row is returned.

        Returns
        -------
        str
            "line 14" in a text file, "C14" in a workbook, "row 14" in other formats.
        """
        return self.get_addresses([row], column)[0]

    def get_addresses(self, rows: Any, column: str | None = None) -> list[str]:
        """Return the `address` of `column` in each of the positions `rows`.

        Parameters
        ----------
        rows : array-like of int
            The positions in `frame`.
        column : str, optional
            The column's name. Without it, the addresses of the rows are returned.

        Returns
        -------
        list of str
            The addresses.
        """
        if column is None:
            return [self._source.format_row_address(row) for row in self._layout.rows[rows].tolist()]
        return self._source.format_cell_addresses(self._layout.rows[rows], self._column_indices[column])

    def written(self, row: int, column: str) -> str:
        """Return the cell's text in the file, without quotes and surrounding whitespace.

        Parameters
        ----------
        row : int
            The position in `frame`, from 0.
        column : str
            The column's name.

        Returns
        -------
        str
            The text.
        """
        return self.get_cell_texts([row], column)[0]

    def get_cell_texts(self, rows: Any, column: str) -> list[str]:
        """Return the `written` text of `column` in each of the positions `rows`.

        Parameters
        ----------
        rows : array-like of int
            The positions in `frame`.
        column : str
            The column's name.

        Returns
        -------
        list of str
            The texts.
        """
        return self._source.get_cell_texts(self._layout.rows[rows], self._column_indices[column])

    def get_formatter(self, column: str) -> CellFormatter:
        """Return the column's formatter, or the default one if the column is not in the file.

        Parameters
        ----------
        column : str
            The column's name.

        Returns
        -------
        CellFormatter
            The formatter.
        """
        return self._formatters.get(column, self._default_formatter)

    def without_rounding(self) -> "Table":
        """Return a shallow copy whose `write` keeps all decimals of each value.

        Returns
        -------
        Table
            The copy.
        """
        unrounded = copy.copy(self)
        unrounded._formatters = {name: formatter.without_rounding() for name, formatter in self._formatters.items()}
        return unrounded

    @property
    def is_strictly_typed(self) -> bool:
        """Whether the format enforces column types: no "?" among numbers, no fraction among integers."""
        return self._source.is_strictly_typed

    def show(self, column: str, value: Any) -> str:
        """Format a value in the notation of a column.

        Parameters
        ----------
        column : str
            The column's name.
        value : object
            The value to format.

        Returns
        -------
        str
            The text that `write` would write, or "" for a blank.
        """
        return "" if is_blank(value) else self.get_formatter(column).format_value(value)

    def format_values(self, column: str, values: pd.Series) -> list[str]:
        """Apply `show` to each of `values`.

        Parameters
        ----------
        column : str
            The column's name.
        values : Series
            The values to format.

        Returns
        -------
        list of str
            The texts.
        """
        return replace(self.get_formatter(column), blank_text="").format_series(values)

    def check_format(self, path: str | os.PathLike[str]) -> None:
        """Raise `InputError` if `write` does not support the extension of `path`.

        Parameters
        ----------
        path : str or path-like
            The output path, or "-" for standard output.
        """
        self.get_target_suffix(path)

    def get_target_suffix(self, path: str | os.PathLike[str]) -> str | None:
        """Return the extension to convert to when writing to `path`, or None to keep the source's format.

        Parameters
        ----------
        path : str or path-like
            The output path, or "-" for standard output.

        Returns
        -------
        str or None
            The extension, in lower case.
        """
        if os.fspath(path) == "-":
            return None if self.row_unit == "line" else ".csv"
        suffix, is_patchable = get_suffix(path), self._source.is_patchable
        if self._is_source_path(path):
            if is_patchable and self.origin.is_replaceable:
                return None
            raise InputError(
                f"Cannot replace {format_location(path)}: a copy would not hold all that it does. Name a new file.",
                code=ErrorCode.UNWRITABLE_OUTPUT,
            )
        # The input's own extension never converts, even if it misnames the content: other sheets would be lost.
        is_input_suffix = is_patchable and suffix == get_suffix(self.origin.location or "")
        if is_input_suffix or suffix in self._source.suffixes or suffix not in KNOWN_SUFFIXES:
            return None
        check_format(path)
        return suffix

    def write(
        self,
        frame: pd.DataFrame,
        path: str | os.PathLike[str] | None = None,
        *,
        highlight: bool = False,
        overwrite_input: bool = False,
        unanswered: pd.DataFrame | None = None,
        appended: pd.DataFrame | None = None,
    ) -> list[str]:
        """Save the file with the cells in which `frame` differs, and with any new columns of `frame`.

        Parameters
        ----------
        frame : DataFrame
            The edited rows. Locked cells are never changed.
        path : str or path-like, optional
            The output's path or URL. "-" is standard output. Another extension converts the table, and a further
            extension such as .gz compresses it. For a database, a name without an extension is a new table.
        highlight : bool, default=False
            Whether to colour the changed cells of a workbook.
        overwrite_input : bool, default=False
            Whether to replace the source file, or to update the database table by key, if `path` is not given.
        unanswered : DataFrame of bool, optional
            The "?" cells to keep if they are still blank. The others are erased.
        appended : DataFrame, optional
            Rows to add below the last data row.

        Returns
        -------
        list of str
            Messages for the user about the appended rows, and about what a format that cannot be edited loses.

        Raises
        ------
        InputError
            If `frame` lacks rows or columns of the file, `path` is not writable, or the source file is to be
            replaced and has changed since it was read.
        """
        if path is None:
            if not overwrite_input or self.path is None:
                message = "path is required. To replace the file that was read, pass overwrite_input=True."
                raise InputError(message, code=ErrorCode.INVALID_OPTION, option="path")
            path = self.path
        target_suffix = self.get_target_suffix(path)
        data, messages = self.serialize_edits(self.find_edits(frame, unanswered), target_suffix, highlight, appended)
        self.save_bytes(data, path)
        return messages + self._source.describe_losses(target_suffix)

    def find_edits(self, frame: pd.DataFrame, unanswered: pd.DataFrame | None = None) -> CellEdits:
        """Compare `frame` with the file's values, and return the edits that `write` applies.

        Parameters
        ----------
        frame : DataFrame
            The edited rows.
        unanswered : DataFrame of bool, optional
            The "?" cells to keep if they are still blank.

        Returns
        -------
        CellEdits
            The changed cells and the added columns.
        """
        return self._make_editor().find_edits(frame, unanswered)

    def count_changes(self, edits: CellEdits) -> int:
        """Return the number of `edits` that change a cell of the file.

        Parameters
        ----------
        edits : CellEdits
            The cells to change, and the columns to add.

        Returns
        -------
        int
            The number of unlocked cells whose value differs.
        """
        return sum(map(len, self._make_editor().select_file_changes(edits).values()))

    def serialize_edits(
        self, edits: CellEdits, target_suffix: str | None, highlight: bool = False, appended: pd.DataFrame | None = None
    ) -> tuple[bytes, list[str]]:
        """Return the file's bytes with `edits` applied, converted to `target_suffix` if given, and any messages.

        Parameters
        ----------
        edits : CellEdits
            The cells to change, and the columns to add.
        target_suffix : str or None
            The extension of the format to convert to, or None to keep the format.
        highlight : bool, default=False
            Whether to colour the changed cells of a workbook.
        appended : DataFrame, optional
            Rows to add below the last data row.

        Returns
        -------
        tuple of bytes and list of str
            The content, and the messages about appended rows.
        """
        return self._make_editor().serialize_edits(edits, target_suffix, highlight, appended)

    def save_bytes(self, data: bytes, path: str | os.PathLike[str]) -> None:
        """Write `data` atomically. Refuses to replace a source file that has changed since it was read.

        Parameters
        ----------
        data : bytes
            The content of the file.
        path : str or path-like
            The output path, or "-" for standard output.
        """
        replaces_input, expected_bytes = self._is_source_path(path), self._saved_bytes or self._source.data
        local_path = to_path(path)
        if replaces_input and (not local_path or local_path.is_file()) and read_content(path) != expected_bytes:
            raise make_changed_error(path)
        with open_output(path, self._source.suffixes[0] or ".csv", self.origin) as file:
            file.write(data)
        if replaces_input:
            self._saved_bytes = data

    def _is_source_path(self, path: str | os.PathLike[str]) -> bool:
        return self.origin.location is not None and is_same_file(path, self.origin.location)

    def _make_editor(self) -> TableEditor:
        return TableEditor(
            source=self._source,
            layout=self._layout,
            column_indices=self._column_indices,
            formatters=self._formatters,
            default_formatter=self._default_formatter,
            original_frame=self._original_frame,
            original_mask=self._original_mask,
            locked=self.locked,
            totals=self.totals,
            row_offset=self.row_offset,
            text_sources=self._text_sources,
        )


def copy_texts_on_edit(table: Table, text_sources: dict[str, str]) -> Table:
    """Return a shallow copy of `table` that writes each edit of a column with the text of its column in `text_sources`.

    Values that move between two columns of a row thereby keep their notation.
    """
    copied = copy.copy(table)
    copied._text_sources = text_sources
    return copied


def get_source(table: Table) -> Source:
    return table._source


def replace_source(table: Table, source: Source) -> Table:
    """Return a shallow copy of `table` that writes its edits into `source`, which has the same rows and columns."""
    replaced = copy.copy(table)
    replaced._source = source
    return replaced
