"""The `Source` for one sheet of an xlsx workbook."""

import datetime as dt
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.files.limits import MAX_SHEET_COLUMNS, MAX_SHEET_ROWS
from itp.files.source import ColumnEdit, Grid, NewColumn, NewRows, Source
from itp.files.xlsx.cells import find_merged_copies, read_sheet_values
from itp.files.xlsx.formulas import ReferenceResolver, find_gap_dependent_formulas
from itp.files.xlsx.insertion import can_insert_rows, insert_rows
from itp.files.xlsx.parts import (
    CellRange,
    SheetEntry,
    SheetXml,
    XlsxArchive,
    format_cell_reference,
    get_attribute,
    is_column_aggregate,
    iter_range_columns,
)
from itp.files.xlsx.writer import WorkbookEditor, find_unused_sheet_name


class XlsxSource(Source):
    def __init__(self, data: bytes, sheet: str | int | None) -> None:
        self.data = data
        try:
            self._archive = XlsxArchive(data)
            self._entry = _select_sheet(self._archive, sheet)
            self._sheet = SheetXml(self._archive.read_part(self._entry.part).decode())
            self._contents = read_sheet_values(self._archive, self._entry.part)
            self._values = self._contents.values
            self._merged_ranges = list(filter(None, self._sheet.get_merged_ranges()))
            self._merged_cell_anchors = find_merged_copies(
                self._values, list(map(CellRange.parse, self._merged_ranges))
            )
            self.grid = self._build_grid()
            uncached_count = self._lock_cells()
        except (InputError, MemoryError):
            raise
        except Exception as error:  # zipfile, zlib and expat raise unrelated exception types
            raise InputError(
                "the workbook is damaged, or is not an .xlsx file. Open it and save it again.",
                code=ErrorCode.UNREADABLE_FILE,
            ) from error
        self.suffixes = (".xlsm",) if self._archive.has_macros else (".xlsx",)
        self.sheet_name = self._entry.name
        other_sheets = ", ".join(repr(entry.name) for entry in self._archive.sheets if entry is not self._entry)
        self.notes = [
            f"Sheet: {self.sheet_name!r}" + (f" (--sheet picks another: {other_sheets})" if other_sheets else "")
        ]
        if uncached_count:
            self.notes.append(f"{uncached_count:,} formula cells have no stored result, and read as blank")

    def _build_grid(self) -> Grid:
        row_count = 1 + max((max(cells) for cells in self._values.values()), default=-1)
        column_count = 1 + max(self._values, default=-1)
        limits.check_shape(row_count, column_count)
        grid = Grid([pa.repeat(pa.scalar("", pa.large_string()), row_count)] * column_count)
        values = (
            {column: dict(cells) for column, cells in self._values.items()}
            if self._merged_cell_anchors
            else self._values
        )
        for (row, column), (anchor_row, anchor_column) in self._merged_cell_anchors.items():
            values[column][row] = values[anchor_column][anchor_row]
        for column, cells in values.items():
            has_time_of_day = any(
                isinstance(value, dt.datetime) and value.time() != dt.time() for value in cells.values()
            )
            texts, is_native = [""] * row_count, np.zeros(row_count, bool)
            for row, value in cells.items():
                texts[row], is_native[row] = _format_cell(value, has_time_of_day), not isinstance(value, str)
                if len(texts[row]) > limits.MAX_CELL_BYTES:
                    raise limits.make_cell_size_error(format_cell_reference(row, column))
            grid.columns[column], grid.native_masks[column] = pa.array(texts, pa.large_string()), is_native
        return grid

    def _lock_cells(self) -> int:
        """Mark formula and merged cells in the grid, and count the formulas without a cached result."""
        grid, cell_ranges, uncached_count = self.grid, list(self._merged_ranges), 0
        formulas = list(self._sheet.iter_formulas())
        self._formula_width = 1 + max((column for _, column, _ in formulas), default=-1)
        if formulas and len(grid):
            sheet_index = self._archive.sheets.index(self._entry)
            resolved = ReferenceResolver(self._archive).resolve_formulas(sheet_index, formulas)
            grid.void = find_gap_dependent_formulas(resolved, sheet_index, grid)
        for row, column, formula in formulas:
            grid.locked.setdefault(column, []).append(row)
            if row not in self._values.get(column, ()) and (row, column) not in self._contents.empty_strings:
                uncached_count += 1
                grid.void.setdefault(column, []).append(row)  # its value is unknown, not empty
            if get_attribute(formula, "t") in ("array", "dataTable"):
                # Only the range's first cell stores the formula.
                cell_ranges.append(get_attribute(formula, "ref") or "")
            if is_column_aggregate(formula, row, column):
                grid.sum_rows.add(row)
        for cell_range in filter(None, cell_ranges):
            for column, rows in iter_range_columns(cell_range, len(grid), len(grid.columns)):
                grid.locked.setdefault(column, []).extend(rows)
        void_cells = {(row, column) for column, rows in grid.void.items() for row in rows}
        for (row, column), anchor in self._merged_cell_anchors.items():
            if anchor in void_cells:
                grid.void.setdefault(column, []).append(row)
        return uncached_count

    def format_cell_addresses(self, rows: np.ndarray, column: int) -> list[str]:
        return [format_cell_reference(row, column) for row in rows.tolist()]

    def format_row_address(self, row: int) -> str:
        return f"row {row + 1}"

    def get_cell_texts(self, rows: np.ndarray, column: int) -> list[str]:
        return self.grid.columns[column].take(rows).to_pylist()

    def apply_edits(
        self, edits: list[ColumnEdit], new_columns: list[NewColumn], rows: NewRows | None, *, highlight: bool
    ) -> bytes:
        if not (rows and self._can_insert_above_totals(rows)):
            is_separate = bool(rows and not self._can_append_in_place(rows))
            return self._write_edits(edits, new_columns, rows, highlight=highlight, separate_sheet=is_separate)
        data = insert_rows(self._archive, self._entry, rows.after_row, rows.row_count)
        # Total rows are locked, so only a new column has cells in the rows that have moved.
        new_columns = [
            replace(new, rows=[row + rows.row_count * (row > rows.after_row) for row in new.rows])
            for new in new_columns
        ]
        return XlsxSource(data, self.sheet_name)._write_edits(edits, new_columns, rows, highlight=highlight)

    def _write_edits(
        self,
        edits: list[ColumnEdit],
        new_columns: list[NewColumn],
        rows: NewRows | None,
        *,
        highlight: bool,
        separate_sheet: bool = False,
    ) -> bytes:
        writer = WorkbookEditor(self._archive, self._entry, self._sheet, self._contents, highlight)
        for edit in edits:
            writer.add_edit(edit, self._get_column_cells(edit.column))
        for edit in rows.edits if rows else ():
            writer.add_edit(edit, self._get_column_cells(edit.column), in_new_rows=True)
        # Formulas without a cached result, and cells merged to the right, occupy columns that are not in the grid.
        new_column_rows = {row for new in new_columns[:1] for row in (*new.header_rows, *new.rows)}
        merged_widths = [
            merged.right + 1 for merged in map(CellRange.parse, self._merged_ranges) if merged.top in new_column_rows
        ]
        width = max(len(self.grid.columns), self._formula_width, *merged_widths)
        return writer.to_bytes(new_columns, rows, separate_sheet=separate_sheet, column_count=width)

    def describe_new_rows(self, rows: NewRows) -> list[str]:
        is_inserted = self._can_insert_above_totals(rows)
        if not is_inserted and not self._can_append_in_place(rows):
            return [
                f"The new rows are on the sheet {find_unused_sheet_name(self._archive)!r}, "
                "as the rows below the table are in use. Insert them into the table in your spreadsheet, "
                "which adjusts the formulas."
            ]
        formula_columns = {column for row, column, _ in self._sheet.iter_formulas() if row == rows.after_row}
        names = ", ".join(repr(name) for column, name in rows.header.items() if column in formula_columns)
        totals_note = "The new rows stand above the totals. A total's formula counts them, but a typed total does not."
        formula_note = f"The new rows have no formulas. Fill them down in your spreadsheet: {names}."
        return [totals_note] * is_inserted + [formula_note] * bool(names)

    def _get_column_cells(self, column: int) -> dict[int, tuple[str, Any]]:
        if column not in self._values:
            return {}
        texts = self.grid.columns[column].to_pylist()
        return {row: (texts[row], value) for row, value in self._values[column].items()}

    def _can_insert_above_totals(self, rows: NewRows) -> bool:
        if not rows.above_totals:
            return False
        last_row = max(row for row, _ in self._sheet.iter_rows()) + rows.row_count
        splits_merged_cell = any(
            merged.top <= rows.after_row < merged.bottom for merged in map(CellRange.parse, self._merged_ranges)
        )
        return not splits_merged_cell and can_insert_rows(self._archive, self._entry, last_row)

    def _can_append_in_place(self, rows: NewRows) -> bool:
        # Require one extra empty row, or a note below would be read as data.
        required_rows = range(rows.after_row + 1, rows.after_row + rows.row_count + 2)
        used_rows = {row for cells in self._values.values() for row in cells}
        used_rows |= {row for row, _, _ in self._sheet.iter_formulas()}
        used_rows |= {
            row
            for cell_range in self._merged_ranges
            for _, merged_rows in iter_range_columns(cell_range, required_rows.stop, MAX_SHEET_COLUMNS)
            for row in merged_rows
        }
        return not rows.above_totals and used_rows.isdisjoint(required_rows) and required_rows[-1] <= MAX_SHEET_ROWS


def _select_sheet(archive: XlsxArchive, requested_sheet: str | int | None) -> SheetEntry:
    sheets = archive.sheets
    if requested_sheet is None:
        # Choose the first sheet that is not much smaller than the largest, to skip cover and note sheets.
        visible_sheets = [entry for entry in sheets if entry.visible] or sheets
        if len(visible_sheets) == 1:
            return visible_sheets[0]
        sizes = [(xml := archive.read_part(entry.part)).count(b"v>") + xml.count(b"is>") for entry in visible_sheets]
        return next(
            entry for entry, size in zip(visible_sheets, sizes, strict=True) if size >= min(max(sizes) / 3, 400)
        )
    for entry in sheets:
        if isinstance(requested_sheet, str) and entry.name.strip().casefold() == requested_sheet.strip().casefold():
            return entry
    if str(requested_sheet).isdecimal() and 1 <= int(requested_sheet) <= len(sheets):
        return sheets[int(requested_sheet) - 1]
    raise InputError(
        f"it has no sheet {requested_sheet!r}. Its sheets are {', '.join(repr(entry.name) for entry in sheets)}.",
        code=ErrorCode.INVALID_OPTION,
        option="sheet",
    )


def _format_cell(value: Any, has_time_of_day: bool) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # a spreadsheet's precision
    if isinstance(value, dt.datetime) and not has_time_of_day:
        return value.date().isoformat()
    if isinstance(value, dt.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)
