"""Writing the edited file and the list of its changes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from itp.app.page.state.sheet import Sheet
from itp.errors import InputError
from itp.files import Table, write_frame
from itp.files.cells import MASK_TEXT
from itp.files.csv import CsvSource
from itp.files.table import get_source, replace_source
from itp.files.xlsx import XlsxSource


class ChangeRecord(NamedTuple):
    """One row of the change list."""

    position: str
    column: str
    old: str
    new: str
    how: str


def write_sheets(sheets: Sequence[Sheet], path: Path) -> list[str]:
    """Write one file with the edits of `sheets`, which all belong to it, and return notices for the user.

    A `path` with no suffix keeps the file's format.
    """
    notices: list[str] = []
    for index, sheet in enumerate(sheets):
        with sheet.lock:
            if (table := sheet.table) is None:
                write_frame(_build_added_frame(sheet, sheet.names), path)
                continue
            if index:  # keeps the rows as they were read, although edits of other sheets may have cleared formulas
                table = replace_source(table, XlsxSource(path.read_bytes(), table.sheet_name))
            notices += _write_with_encoding_fallback(sheet, table, path)
    return notices


def _write_with_encoding_fallback(sheet: Sheet, table: Table, path: Path) -> list[str]:
    try:
        return _write_table(sheet, table, path)
    except InputError as error:
        source, cause = get_source(table), error.__cause__
        if not (isinstance(source, CsvSource) and isinstance(cause, UnicodeEncodeError)):
            raise
        notice = (
            f"The download is encoded in UTF-8, because your file's encoding, {source.dialect.codec}, "
            f"cannot represent {cause.object[cause.start : cause.end]!r}."
        )
        return [notice, *_write_table(sheet, replace_source(table, source.convert_to_utf8()), path)]


def _write_table(sheet: Sheet, table: Table, path: Path) -> list[str]:
    names = sheet.get_output_names()
    added, row_indices = _build_added_frame(sheet, names), np.arange(sheet.file_row_count)
    frame = pd.DataFrame({name: sheet.get_values(name, row_indices) for name in names})
    unanswered = pd.DataFrame({name: sheet.get_unknown_mask(name, row_indices) for name in sheet.frame.columns})
    if table.is_strictly_typed:
        added, frame = added.mask(added.isin([MASK_TEXT])), frame.mask(frame.isin([MASK_TEXT]))
    return table.without_rounding().write(frame, path, unanswered=unanswered, appended=added)


def _build_added_frame(sheet: Sheet, names: list[str]) -> pd.DataFrame:
    rows = [[sheet.edits[name].get(row) for name in names] for row in sheet.get_added_rows()]
    return pd.DataFrame([[cell and cell.value for cell in row] for row in rows], columns=names, dtype=object)


def list_changes(sheets: Sequence[Sheet], limit: int | None = None) -> Iterator[ChangeRecord]:
    """Yield the first `limit` changes of each sheet, in file order and notation."""
    for sheet in sheets:
        prefix = f"{sheet.table.sheet_name}!" if sheet.table is not None and len(sheets) > 1 else ""
        names, edits = sheet.names, [sheet.edits[name].copy() for name in sheet.names]
        cells = sorted(
            (row, column_index, column_edits[row].origin)
            for column_index, column_edits in enumerate(edits)
            for row in sorted(column_edits)[:limit]
        )
        for row, column_index, origin in cells[:limit]:
            cell = (row, names[column_index])
            position = prefix + sheet.get_address(*cell)
            yield ChangeRecord(position, cell[1], sheet.get_original_text(*cell), sheet.get_text(*cell), origin)


def write_changes(sheets: Sequence[Sheet], path: Path) -> None:
    write_frame(pd.DataFrame(list_changes(sheets), columns=list(ChangeRecord._fields)), path)
