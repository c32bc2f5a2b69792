"""Read .xls, .xlsb and .ods workbooks, which cannot be edited, by copying the values of all sheets to xlsx."""

import datetime as dt
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from io import BytesIO
from typing import Any
from zipfile import ZipFile

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.worksheet.cell_range import CellRange
from python_calamine import CalamineWorkbook, CellError, PasswordError, SheetTypeEnum, SheetVisibleEnum

from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.files.compression import ZIP_MAGIC
from itp.files.xlsx import XlsxSource
from itp.files.xlsx.parts import check_unpacked_size

_MAX_TITLE_LENGTH = 31


class ConvertedWorkbookSource(XlsxSource):
    """One sheet of a workbook in `file_format`. Its `data` is the xlsx copy."""

    is_patchable = False

    def __init__(self, data: bytes, sheet: str | int | None, file_format: str) -> None:
        self._file_format = file_format
        super().__init__(
            convert_workbook(data, file_format), _to_sheet_title(sheet) if isinstance(sheet, str) else sheet
        )

    def describe_losses(self, target_suffix: str | None) -> list[str]:
        content = "only the table" if target_suffix else "the values of all its sheets, in .xlsx format"
        return [
            f"A copy of this .{self._file_format} workbook holds {content}. "
            "Formulas, formatting, comments, charts and macros stay only in the original."
        ]


def convert_workbook(data: bytes, file_format: str) -> bytes:
    """Return an xlsx workbook with the cell values, merged ranges and sheet visibility of the workbook `data`."""
    has_merged_ranges = file_format != "ods"  # calamine does not read those of OpenDocument
    sheets = _read_sheets(data, has_merged_ranges)
    if not sheets:
        raise InputError("it is empty.", code=ErrorCode.EMPTY_TABLE)
    workbook, file = Workbook(write_only=True), BytesIO()
    for name, is_visible, sheet in sheets:
        copy = workbook.create_sheet(_to_sheet_title(name))
        copy.sheet_state = "visible" if is_visible or not any(entry[1] for entry in sheets) else "hidden"
        for (top, left), (bottom, right) in sheet.merged_cell_ranges if has_merged_ranges else ():
            copy.merged_cells.add(CellRange(min_row=top + 1, min_col=left + 1, max_row=bottom + 1, max_col=right + 1))
        with closing(copy):
            for row in sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True):
                copy.append([None if value is None else _to_cell(copy, value) for value in row])
    workbook.save(file)
    return file.getvalue()


def _read_sheets(data: bytes, has_merged_ranges: bool) -> list[tuple[str, bool, Any]]:
    """Return the name, the visibility and the `CalamineSheet` of each worksheet."""
    sheets, cell_count = [], 0
    with _translate_errors():
        if data.startswith(ZIP_MAGIC):
            with ZipFile(BytesIO(data)) as archive:
                check_unpacked_size(archive)
                if archive.testzip():  # an entry that is larger than it declares fails its checksum
                    raise ValueError
        workbook = CalamineWorkbook.from_filelike(BytesIO(data))
        for entry in workbook.sheets_metadata:
            if entry.typ == SheetTypeEnum.WorkSheet:
                sheet = workbook.get_sheet_by_name(entry.name, load_merged_cells=has_merged_ranges)
                last_row, last_column = sheet.end or (0, 0)
                cell_count += (last_row + 1) * (last_column + 1)
                limits.check_converted_cells(cell_count)
                sheets.append((entry.name, entry.visible == SheetVisibleEnum.Visible, sheet))
    return sheets


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in calamine is not an `Exception`
        cause = "has a password. Save it without one"
        if not isinstance(error, PasswordError):
            cause = "is damaged, too large or password-protected, or is not a spreadsheet. Save it as .xlsx"
        raise InputError(f"the workbook {cause}.", code=ErrorCode.UNREADABLE_FILE) from error


def _to_sheet_title(name: str) -> str:
    """Return `name` within the limits of xlsx, which OpenDocument does not have."""
    return re.sub(r"[\\*?:/\[\]\x00-\x1f]", "_", name)[:_MAX_TITLE_LENGTH]


def _to_cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, CellError):
        return value.value
    if isinstance(value, dt.date) and value.year < 1900:
        return str(value)
    if not isinstance(value, str):
        return value
    cell = WriteOnlyCell(sheet, limits.escape_sheet_text(value))
    cell.data_type = "s"  # openpyxl treats text that starts with "=" as a formula
    return cell
