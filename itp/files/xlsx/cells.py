"""The styles and the values of a sheet's cells, in transitional or strict OOXML.

openpyxl's reader finds no cells in strict OOXML, corrupts the `_x005F_` escape and misses locale date formats.
"""

import datetime as dt
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import unescape
from io import BytesIO
from typing import Any
from xml.etree.ElementTree import Element, iterparse

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import from_excel, from_ISO8601, to_excel

from itp.files import limits
from itp.files.limits import HIGHLIGHT_COLOUR, unescape_text
from itp.files.xlsx.parts import (
    CellRange,
    XlsxArchive,
    compile_element_pattern,
    get_attribute,
    get_namespace_prefix,
    set_attribute,
)

GENERAL_FORMAT, DATE_FORMAT, DATETIME_FORMAT, TEXT_FORMAT = "0", "14", "22", "49"  # built-in number format ids
# ECMA-376 part 1, 18.8.30: the built-in date and time formats of the Chinese, Japanese, Korean and Thai locales.
# Their codes differ by locale, so one date code stands for all; 79 is an elapsed time.
_LOCALE_FORMATS = dict.fromkeys([*range(27, 37), *range(50, 59), *range(71, 82)], "yyyy-mm-dd") | {79: "[h]:mm:ss"}
ColumnValues = dict[int, dict[int, Any]]  # by column index, then by row index


class StyleSheet:
    """A workbook's styles part. A style is an index into its list of cell formats."""

    def __init__(self, xml: str) -> None:
        self._xml, self._prefix = xml, get_namespace_prefix(xml)
        self._formats, self._fills = self._find_children("cellXfs", "xf"), self._find_children("fills", "fill")
        # LibreOffice defines the General format under a custom id.
        custom_formats = self._find_children("numFmts", "numFmt")
        self._general_format_ids = {
            get_attribute(f, "numFmtId")
            for f in custom_formats
            if (get_attribute(f, "formatCode") or "").lower() == "general"
        }
        self._codes = {str(format_id): code for format_id, code in (BUILTIN_FORMATS | _LOCALE_FORMATS).items()}
        self._codes |= {
            get_attribute(f, "numFmtId") or "": unescape(get_attribute(f, "formatCode") or "") for f in custom_formats
        }
        self._derived: dict[tuple[int, str, bool], int] = {}
        self.is_modified = False

    @property
    def is_usable(self) -> bool:
        return bool(self._formats and self._fills)

    def _find_children(self, parent: str, child: str) -> list[str]:
        match = compile_element_pattern(self._prefix, parent).search(self._xml)
        return (
            [item[0] for item in compile_element_pattern(self._prefix, child).finditer(match[2] or "")] if match else []
        )

    def get_number_format(self, style: int) -> str:
        format_id = get_attribute(self._formats[style], "numFmtId") if style < len(self._formats) else None
        return GENERAL_FORMAT if not format_id or format_id in self._general_format_ids else format_id

    def is_temporal(self, number_format: str) -> bool:
        """Return whether the format with this id shows a date, a time or a duration."""
        return is_date_format(self._codes.get(number_format, ""))

    def find_temporal_styles(self) -> dict[int, bool]:
        """Map each style with a temporal number format to whether it is a duration, such as `[h]:mm`."""
        return {
            style: is_timedelta_format(self._codes[number_format])
            for style in range(len(self._formats))
            if self.is_temporal(number_format := self.get_number_format(style))
        }

    def derive_style(self, style: int, number_format: str, highlight: bool) -> int:
        """Return a style equal to `style` but with `number_format`, and a fill if `highlight` is true."""
        if not self.is_usable or (not highlight and number_format == self.get_number_format(style)):
            return style
        key = (style, number_format, highlight)
        if key not in self._derived:
            format_xml = self._formats[style if style < len(self._formats) else 0]
            format_xml = set_attribute(set_attribute(format_xml, "numFmtId", number_format), "applyNumberFormat", 1)
            if highlight:
                p = self._prefix
                pattern = f'<{p}patternFill patternType="solid"><{p}fgColor rgb="{HIGHLIGHT_COLOUR}"/></{p}patternFill>'
                fill = f"<{p}fill>{pattern}</{p}fill>"
                format_xml = set_attribute(
                    set_attribute(format_xml, "fillId", _find_or_append(self._fills, fill)), "applyFill", 1
                )
            self._derived[key], self.is_modified = _find_or_append(self._formats, format_xml), True
        return self._derived[key]

    def to_xml(self) -> str:
        return self._replace_children(self._replace_children(self._xml, "cellXfs", self._formats), "fills", self._fills)

    def _replace_children(self, xml: str, parent: str, children: list[str]) -> str:
        def build_replacement(match: re.Match[str]) -> str:
            start_tag = set_attribute(match[1] + ">", "count", len(children))
            return f"{start_tag}{''.join(children)}</{self._prefix}{parent}>"

        return compile_element_pattern(self._prefix, parent).sub(build_replacement, xml, count=1)


def _find_or_append(items: list[str], item: str) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)


@dataclass
class SheetValues:
    """The non-blank cells of a sheet. A formula cell has its cached result."""

    values: ColumnValues = field(default_factory=lambda: defaultdict(dict))
    styles: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))  # other than style 0
    empty_strings: set[tuple[int, int]] = field(default_factory=set)  # (row, column), such as the result of =""


def read_sheet_values(archive: XlsxArchive, part: str) -> SheetValues:
    """Parse the worksheet `part`. A number in a date or time format becomes a datetime, time or timedelta."""
    namespace = f"{{{archive.namespace}}}"
    value_tag, inline_tag, cell_tag = (namespace + name for name in ("v", "is", "c"))
    shared_strings = [
        _read_text(item, namespace) for item in _iterate_elements(archive, archive.strings_part, namespace + "si")
    ]
    temporal_styles = StyleSheet(archive.read_styles()).find_temporal_styles()
    sheet, row = SheetValues(), -1
    for row_element in _iterate_elements(archive, part, namespace + "row"):
        row, column = int(row_element.get("r") or row + 2) - 1, -1
        limits.check_shape(row, max(1, len(sheet.values)))
        limits.check_used_columns(len(sheet.values))
        for cell in row_element.iter(cell_tag):
            address, cell_type, style = cell.get("r"), cell.get("t", "n"), int(cell.get("s") or 0)
            column = column_index_from_string(address.rstrip("0123456789")) - 1 if address else column + 1
            text = cell.findtext(value_tag)
            value: Any
            if cell_type == "inlineStr" and (inline := cell.find(inline_tag)) is not None:
                value = _read_text(inline, namespace)
            elif not text:
                if text is not None and cell_type == "str":
                    sheet.empty_strings.add((row, column))
                continue
            elif cell_type == "n":
                value = int(text) if text.lstrip("-").isdecimal() else float(text)
                if style in temporal_styles:
                    value = _convert_serial_date(value, archive.epoch, temporal_styles[style])
            elif cell_type == "s":
                value = shared_strings[int(text)]
            elif cell_type == "b":
                value = text in ("1", "true")
            else:
                value = _parse_iso_date(text) if cell_type == "d" else unescape_text(text)
            sheet.values[column][row] = value
            if style:
                sheet.styles[column][row] = style
    sheet.values = dict(sheet.values)
    return sheet


def _iterate_elements(archive: XlsxArchive, part: str | None, tag: str) -> Iterator[Element]:
    for _, element in iterparse(BytesIO(archive.read_part(part))) if part else ():
        if element.tag == tag:
            yield element
            element.clear()


def _read_text(item: Element, namespace: str) -> str:
    """Concatenate a string's plain text and rich-text runs, without its phonetic runs (`rPh`)."""
    runs = [item, *item.findall(namespace + "r")]
    return "".join(unescape_text(run.findtext(namespace + "t") or "") for run in runs)


def _convert_serial_date(serial: float, epoch: dt.datetime, is_duration: bool) -> Any:
    try:
        return from_excel(serial, epoch, timedelta=is_duration)
    except (OverflowError, ValueError):
        return "#VALUE!"


def _parse_iso_date(text: str) -> Any:
    if text.startswith("P"):
        return from_ISO8601(text)
    value = dt.time.fromisoformat(text) if ":" in text[:4] else dt.datetime.fromisoformat(text)
    # Excel writes 09:30 as 09:29:59.9999999. The round trip through a serial number rounds to milliseconds.
    return from_excel(to_excel(value.replace(tzinfo=None)))


def find_merged_copies(values: ColumnValues, merged_ranges: list[CellRange]) -> dict[tuple[int, int], tuple[int, int]]:
    """Map each covered (row, column) that takes the value of a merged range to the range's top-left cell.

    The value is copied down into rows that hold other values, and across only as a group header. A merged title,
    footer or note therefore stays one cell, and merges that only widen a column or heighten a row add none.
    """
    if not merged_ranges or not values:
        return {}
    used_rows = {row for cells in values.values() for row in cells}
    last_row = max(used_rows)
    anchors = {(merged.top, merged.left) for merged in merged_ranges}
    copies = {}
    for merged in merged_ranges:
        if merged.top not in values.get(merged.left, ()):
            continue
        rows = [row for row in range(merged.top, min(merged.bottom, last_row) + 1) if row in used_rows]
        for column in {merged.left, *_find_grouped_columns(values, merged, anchors)}:
            filled_rows = values.get(column, ())
            copies.update({(row, column): (merged.top, merged.left) for row in rows if row not in filled_rows})
    return copies


def _find_grouped_columns(values: ColumnValues, merged: CellRange, anchors: set[tuple[int, int]]) -> list[int]:
    """Return the columns that `merged` is a group header of: none if it is a title, or part of a data row."""
    if merged.left == merged.right:
        return []
    columns_below = [column for column, cells in values.items() if merged.bottom + 1 in cells]
    grouped = [column for column in columns_below if merged.left <= column <= merged.right]
    if len(grouped) < 2:
        return []
    is_alone = sum(merged.top in cells for cells in values.values()) == 1
    is_title = is_alone and merged.left <= min(columns_below)
    is_among_data = any(
        not isinstance(cells.get(row, ""), str) and (row, column) not in anchors
        for column, cells in values.items()
        for row in (merged.top - 1, merged.top)
    )
    return [] if is_title or is_among_data else grouped
