"""Write cells, rows and columns into a workbook's XML.

Saving through openpyxl would drop charts and cached formula results. Only `insertion` moves existing rows.
"""

import datetime as dt
import math
import posixpath
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from numbers import Real
from typing import Any
from xml.sax.saxutils import escape

import numpy as np
import pandas as pd
from openpyxl.utils import range_boundaries
from openpyxl.utils.datetime import to_excel

from itp.columns.date_notation import DateNotation
from itp.files.limits import escape_sheet_text
from itp.files.source import ColumnEdit, NewColumn, NewRows
from itp.files.xlsx.cells import DATE_FORMAT, DATETIME_FORMAT, GENERAL_FORMAT, TEXT_FORMAT, SheetValues, StyleSheet
from itp.files.xlsx.formulas import clear_stale_results
from itp.files.xlsx.parts import (
    CONTENT_TYPES_PART,
    RangeExtender,
    SheetEntry,
    SheetXml,
    XlsxArchive,
    compile_element_pattern,
    format_cell_reference,
    get_attribute,
    get_namespace_prefix,
    get_relationships_part,
    set_attribute,
)

_SHEET_CONTENT_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.worksheet+xml"
# These refer to cells by position, and would break if columns moved.
_POSITIONAL_ELEMENTS = ("mergeCell", "conditionalFormatting", "dataValidation", "hyperlink", "autoFilter", "extLst")
_CROSS_SHEET_REFERENCE = re.compile(rb'(?:formula[12]?>|\slocation=")[^<>]*!')  # in a rule or a hyperlink
_POSITIONAL_PARTS = re.compile("(^|/)(charts|drawings|tables|pivot|comments|threadedComments)")


def find_unused_sheet_name(archive: XlsxArchive) -> str:
    used_names = {entry.name.casefold() for entry in archive.sheets}
    return next(name for n in count(1) if (name := "New rows" + f" {n}" * (n > 1)).casefold() not in used_names)


def build_new_sheet_parts(archive: XlsxArchive, workbook_xml: str, rows_xml: str, prefix: str) -> dict[str, str]:
    """Return the new and changed parts that append a sheet containing `rows_xml`."""
    p, directory = prefix, posixpath.dirname(archive.workbook_part)
    targets = (f"worksheets/new{n}.xml" for n in count(1))
    target = next(candidate for candidate in targets if posixpath.join(directory, candidate) not in archive.parts)
    relationship_id, part, relationships = (
        posixpath.basename(target),
        posixpath.join(directory, target),
        archive.relationship_namespace,
    )
    sheet_id = 1 + max(map(int, re.findall(r"""sheetId=["'](\d+)""", workbook_xml)))
    sheet_name = find_unused_sheet_name(archive)
    sheet = f'sheet xmlns:r="{relationships}" name="{sheet_name}" sheetId="{sheet_id}" r:id="{relationship_id}"'
    relationships_part, content_types_part = get_relationships_part(archive.workbook_part), CONTENT_TYPES_PART
    namespace = f'xmlns{":" * bool(p)}{p[:-1]}="{archive.namespace}"'
    return {
        part: f"<{p}worksheet {namespace}><{p}sheetData>{rows_xml}</{p}sheetData></{p}worksheet>",
        archive.workbook_part: _append_child(workbook_xml, "sheets", sheet),
        relationships_part: _append_child(
            archive.read_part(relationships_part).decode(),
            "Relationships",
            f'Relationship Id="{relationship_id}" Type="{relationships}/worksheet" Target="{target}"',
        ),
        content_types_part: _append_child(
            archive.read_part(content_types_part).decode(),
            "Types",
            f'Override PartName="/{part}" ContentType="{_SHEET_CONTENT_TYPE}"',
        ),
    }


def _append_child(xml: str, parent: str, child: str) -> str:
    prefix = get_namespace_prefix(xml)
    return xml.replace(f"</{prefix}{parent}>", f"<{prefix}{child}/></{prefix}{parent}>", 1)


@dataclass
class _CellContent:
    value: Any
    number_format: str = GENERAL_FORMAT  # the most frequent one among the column's numbers and dates
    style: int = 0  # in a new row: the style that most of the column's cells have


class WorkbookEditor:
    """Accumulates edits to one sheet, and serializes the edited workbook."""

    def __init__(
        self, archive: XlsxArchive, entry: SheetEntry, sheet: SheetXml, contents: SheetValues, highlight: bool
    ) -> None:
        self._archive, self._entry, self._sheet, self._contents = archive, entry, sheet, contents
        self._part, self._epoch, self._highlight = entry.part, archive.epoch, highlight
        self._styles = StyleSheet(archive.read_styles())
        self._changes: dict[int, dict[int, _CellContent]] = defaultdict(dict)
        self._new_rows: dict[int, dict[int, _CellContent]] = defaultdict(dict)

    def add_edit(self, edit: ColumnEdit, cells: dict[int, tuple[str, Any]], *, in_new_rows: bool = False) -> None:
        """Record `edit`. `cells` maps each row of its column to the current (text, value)."""
        changes = self._new_rows if in_new_rows else self._changes
        native_cells = {row: cell for row, cell in cells.items() if not isinstance(cell[1], str)}
        numeric_text_count = sum(
            isinstance(value, str) and bool(re.search(r"\d", text)) for text, value in cells.values()
        )
        store_as_text = numeric_text_count > len(native_cells) + 1  # + 1 for the header
        cell_styles = self._contents.styles[edit.column]
        style_counts = Counter(cell_styles.get(row, 0) for row in native_cells or cells)
        format_counts: Counter[str] = Counter()
        for style, shift in style_counts.items():
            format_counts[self._styles.get_number_format(style)] += shift
        number_format = max(format_counts, key=format_counts.__getitem__, default=GENERAL_FORMAT)
        majority_style = next((style for style, shift in style_counts.items() if 2 * shift > style_counts.total()), 0)
        by_text = dict(native_cells.values())
        has_times = any(isinstance(value, dt.time) for value in by_text.values())
        for row, value, text in zip(edit.rows, edit.values, edit.texts, strict=True):
            if isinstance(value, str):
                value = by_text.get(text, _parse_time_of_day(text) if has_times else text)
            elif value is None or store_as_text:
                value = text or None
            changes[row][edit.column] = _CellContent(value, number_format, majority_style if in_new_rows else 0)

    def to_bytes(
        self, new_columns: list[NewColumn], rows: NewRows | None, *, separate_sheet: bool, column_count: int
    ) -> bytes:
        """Return the edited workbook. With `separate_sheet`, the new rows go on a new sheet."""
        inline_rows = None if separate_sheet else rows
        if inline_rows:
            first = inline_rows.after_row + 1
            self._changes |= {first + row: cells for row, cells in self._new_rows.items()}
            new_columns = [
                replace(
                    new, rows=[*new.rows, *(first + row for row in appended.rows)], values=new.values + appended.values
                )
                for new, appended in zip(new_columns, inline_rows.new_column_edits, strict=True)
            ]
        workbook_xml = self._archive.read_part(self._archive.workbook_part).decode()
        has_formulas = any(
            re.search(rb"<(\w+:)?f[\s/>]", self._archive.read_part(s.part)) for s in self._archive.sheets
        )
        keep_positions = has_formulas or self._has_positional_references(workbook_xml)
        insert_indices = [column_count if keep_positions else new.column for new in new_columns]
        shifts = [] if keep_positions else insert_indices  # the indices from which existing columns move right
        xml = self._build_sheet_xml(new_columns, insert_indices, shifts)
        if new_columns:
            xml = _shift_column_metadata(xml, self._sheet.prefix, insert_indices, shifts)
        parts = {self._part: xml}
        if inline_rows or (new_columns and keep_positions):
            extender = RangeExtender(
                inline_rows, new_columns if keep_positions else [], column_count, min(self._contents.values)
            )
            parts[self._part], workbook_xml = (
                extender.extend_sheet(xml),
                extender.extend_defined_names(workbook_xml, self._entry.name),
            )
            for table in self._archive.get_table_parts(self._part):
                parts[table] = extender.extend_table(self._archive.read_part(table).decode())
        if has_formulas:
            workbook_xml, sheet_index = _enable_recalculation(workbook_xml), self._archive.sheets.index(self._entry)
            changed = [(sheet_index, row, column) for row, cells in self._changes.items() for column in cells]
            changed += [
                (sheet_index, row, column) for column, new in enumerate(new_columns, column_count) for row in new.rows
            ]
            parts |= clear_stale_results(self._archive, parts, changed)
        parts[self._archive.workbook_part] = workbook_xml
        if rows and separate_sheet:
            parts |= build_new_sheet_parts(
                self._archive,
                workbook_xml,
                self._build_separate_sheet_rows(rows, new_columns, column_count),
                self._sheet.prefix,
            )
        if self._styles.is_modified and self._archive.styles_part:
            parts[self._archive.styles_part] = self._styles.to_xml()
        return self._archive.replace_parts(parts)

    def _has_positional_references(self, workbook_xml: str) -> bool:
        in_parts = any(map(_POSITIONAL_PARTS.search, self._archive.parts))
        other_sheets = (
            self._archive.read_part(entry.part) for entry in self._archive.sheets if entry is not self._entry
        )
        in_parts = in_parts or any(map(_CROSS_SHEET_REFERENCE.search, other_sheets))
        return (
            in_parts
            or self._sheet.has_element(*_POSITIONAL_ELEMENTS)
            or bool(re.search(r"<(\w+:)?definedName\s", workbook_xml))
        )

    def _get_default_style(self, row: int, column: int) -> int:
        """Return the style in which an absent cell is displayed: its row's, or else its column's."""
        if row in self._row_styles:
            return self._row_styles[row]
        return next((style for columns, style in self._column_styles if column in columns), 0)

    @cached_property
    def _row_styles(self) -> dict[int, int]:
        rows = self._sheet.iter_rows()
        return {
            row: _get_style_index(tag[1]) for row, tag in rows if get_attribute(tag[1], "customFormat") in ("1", "true")
        }

    @cached_property
    def _column_styles(self) -> list[tuple[range, int]]:
        tags = [tag[0] for tag in compile_element_pattern(self._sheet.prefix, "col").finditer(self._sheet.xml)]
        return [
            (
                range(int(get_attribute(tag, "min") or 1) - 1, int(get_attribute(tag, "max") or 1)),
                int(get_attribute(tag, "style") or 0),
            )
            for tag in tags
        ]

    def _apply_contents(
        self, cells: dict[int, str], contents: dict[int, _CellContent], row: int | None
    ) -> dict[int, str]:
        """`row` is None on a new sheet."""
        cells = dict(cells)
        for column, content in contents.items():
            if column in cells:
                style = _get_style_index(cells[column])
            else:
                style = content.style or (0 if row is None else self._get_default_style(row, column))
            cells[column] = self._build_cell_xml(content.value, style, content.number_format)
        return cells

    def _build_separate_sheet_rows(self, rows: NewRows, new_columns: list[NewColumn], column_count: int) -> str:
        header = rows.header | {column_count + n: new.name for n, new in enumerate(new_columns)}
        lines = [{column: _CellContent(name) for column, name in header.items()}]
        lines += [
            self._new_rows[row]
            | {column_count + n: _CellContent(new.values[row]) for n, new in enumerate(rows.new_column_edits)}
            for row in range(rows.row_count)
        ]
        return "".join(
            self._sheet.build_row(row, self._apply_contents({}, line, None)) for row, line in enumerate(lines)
        )

    def _build_sheet_xml(self, new_columns: list[NewColumn], insert_indices: list[int], shifts: list[int]) -> str:
        new_values = [dict(zip(new.rows, new.values, strict=True)) for new in new_columns]

        def transform_cells(row: int, cells: dict[int, str]) -> dict[int, str]:
            cells = self._apply_contents(cells, self._changes.get(row, {}), row)
            shifted_cells = {
                column + sum(insert_index <= column for insert_index in shifts): cell for column, cell in cells.items()
            }
            for shift, (new, insert_index, values) in enumerate(
                zip(new_columns, insert_indices, new_values, strict=True)
            ):
                if row in new.header_rows:
                    shifted_cells[insert_index + shift] = self._build_cell_xml(
                        new.name, _get_style_index(cells.get(insert_index - 1) or cells.get(insert_index))
                    )
                elif values.get(row) is not None:
                    shifted_cells[insert_index + shift] = self._build_cell_xml(values[row], 0)
            return shifted_cells

        rows = set(self._changes)
        if new_columns:
            rows |= {row for row, _ in self._sheet.iter_rows()} | set(new_columns[0].rows)
        return self._sheet.rewrite_rows(rows, transform_cells)

    def _build_cell_xml(self, value: Any, style: int, column_format: str = GENERAL_FORMAT) -> str:
        """Return a cell's XML, keeping its style. It takes the column's number format if it has none."""
        p, styles = self._sheet.prefix, self._styles
        number_format = styles.get_number_format(style)
        if isinstance(value, np.datetime64):
            value = pd.Timestamp(value)
        if value is None:
            type_attribute, body = "", ""
        elif isinstance(value, bool | np.bool_):
            type_attribute, body = ' t="b"', f"<{p}v>{int(value)}</{p}v>"
        elif (number := self._to_stored_number(value)) is not None:
            type_attribute, body = "", f"<{p}v>{number}</{p}v>"
            is_temporal = isinstance(value, dt.date | dt.time | dt.timedelta)
            if number_format in (GENERAL_FORMAT, TEXT_FORMAT) or styles.is_temporal(number_format) != is_temporal:
                number_format = column_format
            if number_format in (GENERAL_FORMAT, TEXT_FORMAT) and isinstance(value, dt.date):
                number_format = DATE_FORMAT if float(number).is_integer() else DATETIME_FORMAT
        else:
            text = escape(escape_sheet_text(str(value)))
            type_attribute, body = ' t="inlineStr"', f'<{p}is><{p}t xml:space="preserve">{text}</{p}t></{p}is>'
        style = styles.derive_style(style, number_format, self._highlight)
        return f'<{p}c r="" s="{style}"{type_attribute}>{body}</{p}c>'

    def _to_stored_number(self, value: Any) -> str | None:
        """Return the numeric text that a workbook stores for `value`, or None if it must be text."""
        if isinstance(value, dt.date | dt.time | dt.timedelta):
            is_out_of_range = getattr(value, "year", 9999) < max(self._epoch.year, 1900)
            if getattr(value, "tzinfo", None) or is_out_of_range or not self._styles.is_usable:
                return None
            value = to_excel(value, self._epoch)
        if not isinstance(value, Real) or not math.isfinite(value) or (isinstance(value, int) and abs(value) > 2**53):
            return None
        return repr(float(value)).removesuffix(".0")


def _get_style_index(cell: str | None) -> int:
    return int(get_attribute(cell or "", "s") or 0)


def _parse_time_of_day(text: str) -> dt.timedelta | str:
    seconds = DateNotation("<HH>:<mm>").parse([text])[0]
    return text if math.isnan(seconds) else dt.timedelta(seconds=seconds)


def _shift_column_metadata(xml: str, prefix: str, insert_indices: list[int], shifts: list[int]) -> str:
    """Update the sheet's declared dimension and column widths for the inserted columns."""

    def update_dimension(match: re.Match[str]) -> str:
        _, _, right, bottom = range_boundaries(get_attribute(match[0], "ref") or "A1")
        return set_attribute(
            match[0],
            "ref",
            "A1:"
            + format_cell_reference((bottom or 1) - 1, max(right or 1, *insert_indices) - 1 + len(insert_indices)),
        )

    def update_column_widths(match: re.Match[str]) -> str:
        tag = match[0]
        for name in ("min", "max"):
            column = int(get_attribute(tag, name) or 1)
            tag = set_attribute(tag, name, min(column + sum(insert_index < column for insert_index in shifts), 16_384))
        return tag

    return compile_element_pattern(prefix, "col").sub(
        update_column_widths, compile_element_pattern(prefix, "dimension").sub(update_dimension, xml, count=1)
    )


def _enable_recalculation(workbook_xml: str) -> str:
    """Request a recalculation on opening, because cached results may depend on the changed cells."""
    prefix = get_namespace_prefix(workbook_xml)
    calc_pattern = compile_element_pattern(prefix, "calcPr")
    if calc_pattern.search(workbook_xml):
        return calc_pattern.sub(lambda match: set_attribute(match[0], "fullCalcOnLoad", 1), workbook_xml, count=1)
    # The schema fixes the order of elements: calcPr follows the last of these.
    names = ("sheets", "functionGroups", "externalReferences", "definedNames")
    end = max(match.end() for name in names if (match := compile_element_pattern(prefix, name).search(workbook_xml)))
    return f'{workbook_xml[:end]}<{prefix}calcPr fullCalcOnLoad="1"/>{workbook_xml[end:]}'
