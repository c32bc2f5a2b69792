"""The parts of an xlsx file: its zip archive, each sheet's XML, and the cell ranges of its filters and tables.

The XML is edited as text, because an XML library would rewrite namespaces that Excel depends on.
"""

import datetime as dt
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from html import escape, unescape
from io import BytesIO
from itertools import product
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries

from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.files.limits import MAX_SHEET_COLUMNS, MAX_SHEET_ROWS, escape_sheet_text, unescape_text
from itp.files.source import NewColumn, NewRows

CONTENT_TYPES_PART = "[Content_Types].xml"
_TRANSITIONAL_RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_STRICT_RELATIONSHIPS = "http://purl.oclc.org/ooxml/officeDocument/relationships"
_AGGREGATE_PATTERN = re.compile(
    r"(?:SUM|SUBTOTAL|AVERAGE)\((?:\d+,)?(?:\$?([A-Z]+)\$?(\d+):\$?\1\$?(\d+)|\w*\[[^@#\[\]]+\])\)"
)
_FILTER_TAG = re.compile(r"<(?:\w+:)?autoFilter\s[^>]*>")
_RULE_TAG = re.compile(r"<(?:\w+:)?(?:conditionalFormatting|dataValidation)\s[^>]*>")
# Rules that Excel 2007 lacks are stored in <extLst>, with their ranges in a child element.
_EXTENSION_RULE = re.compile(r"<(\w+:(?:conditionalFormatting|dataValidation))[\s>].*?</\1>", re.DOTALL)
_EXTENSION_RANGES = re.compile(r"(?<=:sqref>)[^<]+(?=</)")
_BUILT_IN_NAMES = ("_xlnm._FilterDatabase", "_xlnm.Print_Area")
_ABSOLUTE_RANGE = re.compile(r"(.+)!(\$[A-Z]+\$\d+:\$[A-Z]+\$\d+)")


@dataclass
class SheetEntry:
    name: str
    part: str
    visible: bool


def check_unpacked_size(archive: ZipFile) -> None:
    # zipfile never unpacks more than an entry declares, so the declared sizes can be trusted.
    size = sum(entry.file_size for entry in archive.infolist())
    if size > limits.MAX_UNPACKED_BYTES:
        raise InputError(
            f"it unpacks to {size / 1e6:,.0f} MB, and the limit is {limits.MAX_UNPACKED_BYTES / 1e6:,.0f} MB. "
            "Save the sheet as CSV.",
            code=ErrorCode.LIMIT_EXCEEDED,
        )


class XlsxArchive:
    def __init__(self, data: bytes) -> None:
        self._archive = ZipFile(BytesIO(data))
        check_unpacked_size(self._archive)
        self.parts = self._archive.namelist()
        self._parts_by_key = {_normalize_part_name(part): part for part in self.parts}
        roots = self._read_relationships("")
        self.workbook_part = next(
            (part for relationship_type, part in roots.values() if relationship_type == "officeDocument"), ""
        )
        content_type = self._find_content_type(self.workbook_part) if self.workbook_part else ""
        workbook = ElementTree.fromstring(self.read_part(self.workbook_part)) if content_type.endswith("xml") else None
        if workbook is None or not workbook.tag.endswith("}workbook"):
            raise InputError(
                "it is a zip archive, but not an .xlsx workbook. Unpack it, or save it as .xlsx or CSV.",
                code=ErrorCode.UNREADABLE_FILE,
            )
        self.has_macros = "macroEnabled" in content_type
        self.namespace = workbook.tag[1:].partition("}")[0]
        is_strict = self.namespace.startswith("http://purl.oclc.org/")
        self.relationship_namespace = _STRICT_RELATIONSHIPS if is_strict else _TRANSITIONAL_RELATIONSHIPS
        is_1904 = any(settings.get("date1904") in ("1", "true") for settings in workbook.iterfind("{*}workbookPr"))
        self.epoch = dt.datetime(1904, 1, 1) if is_1904 else dt.datetime(1899, 12, 30)
        related = self._read_relationships(self.workbook_part)
        self.strings_part = next(
            (part for relationship_type, part in related.values() if relationship_type == "sharedStrings"), None
        )
        self.styles_part = next(
            (part for relationship_type, part in related.values() if relationship_type == "styles"), None
        )
        self.sheets = []
        for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
            relationship_type, part = related.get(
                next((v for key, v in sheet.items() if key.endswith("}id")), ""), ("", "")
            )
            if relationship_type == "worksheet":
                name = unescape_text(sheet.attrib["name"])
                self.sheets.append(SheetEntry(name, part, sheet.get("state", "visible") == "visible"))

    def read_part(self, part: str) -> bytes:
        return self._archive.read(part)

    def read_styles(self) -> str:
        return self.read_part(self.styles_part).decode() if self.styles_part else ""

    def _find_content_type(self, part: str) -> str:
        """Return the part's own content type, or else the default for its extension."""
        types = ElementTree.fromstring(self.read_part(CONTENT_TYPES_PART))
        key = _normalize_part_name(part)
        entries = [entry for entry in types if _normalize_part_name(entry.get("PartName", "")) == key]
        entries += [entry for entry in types if entry.get("Extension", "").lower() == key.rpartition(".")[2]]
        return entries[0].attrib["ContentType"] if entries else ""

    def get_table_parts(self, sheet: str) -> list[str]:
        """Return the names of the parts that define the sheet's Excel tables."""
        return [
            part for relationship_type, part in self._read_relationships(sheet).values() if relationship_type == "table"
        ]

    def _read_relationships(self, part: str) -> dict[str, tuple[str, str]]:
        """Return the (type, part name) of each relationship of `part`, by relationship id."""
        if get_relationships_part(part) not in self.parts:
            return {}
        directory, relationships = (
            posixpath.dirname(part),
            ElementTree.fromstring(self.read_part(get_relationships_part(part))),
        )
        related = {}
        for relationship in relationships:
            relationship_type = posixpath.basename(relationship.attrib["Type"])
            key = _normalize_part_name(posixpath.join(directory, relationship.attrib["Target"]))
            # Some writers declare a part, such as the shared strings, that they leave out. A missing sheet is damage.
            if key in self._parts_by_key or relationship_type == "worksheet":
                related[relationship.attrib["Id"]] = relationship_type, self._parts_by_key.get(key, key)
        return related

    def replace_parts(self, replacements: dict[str, str]) -> bytes:
        """Return the archive's bytes with these parts replaced or added, and all others unchanged."""
        buffer = BytesIO()
        with ZipFile(buffer, "w") as archive:
            for entry in self._archive.infolist():
                data = (
                    replacements[entry.filename].encode()
                    if entry.filename in replacements
                    else self.read_part(entry.filename)
                )
                archive.writestr(ZipInfo(entry.filename, entry.date_time), data, ZIP_DEFLATED)
            for name in sorted(replacements.keys() - self.parts):
                archive.writestr(ZipInfo(name), replacements[name].encode(), ZIP_DEFLATED)
        return buffer.getvalue()


def _normalize_part_name(name: str) -> str:
    """Part names are URI paths, and are compared without regard to case."""
    return posixpath.normpath(unquote(name)).lstrip("/").lower()


def get_relationships_part(part: str) -> str:
    directory, name = posixpath.split(part)
    return posixpath.join(directory, "_rels", f"{name}.rels")


@cache
def _compile_attribute_pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf"""[^>]*?\s{name}\s*=\s*(["'])(.*?)\1""")


def get_attribute(tag: str, name: str) -> str | None:
    """Return an attribute of the start tag at the beginning of `tag`, or None."""
    match = _compile_attribute_pattern(name).match(tag)
    return match[2] if match else None


def set_attribute(tag: str, name: str, value: object) -> str:
    """Return `tag` with the attribute added or replaced."""
    if match := _compile_attribute_pattern(name).match(tag):
        return f"{tag[: match.start(2)]}{value}{tag[match.end(2) :]}"
    return re.sub(r"\s*(/?>)", lambda end: f' {name}="{value}"{end[1]}', tag, count=1)


def compile_element_pattern(prefix: str, name: str) -> re.Pattern[str]:
    """Return a pattern for a whole element. Group 1 is the start tag without ">", and group 2 is the content."""
    return re.compile(rf"(<{prefix}{name}(?=[\s/>])[^>]*?)(?:/>|>(.*?)</{prefix}{name}>)", re.DOTALL)


def get_namespace_prefix(xml: str) -> str:
    root = re.search(r"<(\w+:)?\w+[\s>]", xml)
    return (root[1] or "") if root else ""


def format_cell_reference(row: int, column: int) -> str:
    return f"{get_column_letter(column + 1)}{row + 1}"


class CellRange(NamedTuple):
    """A rectangle of cells. The indices count from 0 and are inclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def parse(cls, text: str) -> "CellRange":
        """Parse `B2`, `A1:C3`, `A:C` or `1:3`."""
        left, top, right, bottom = range_boundaries(text)
        return cls((top or 1) - 1, (left or 1) - 1, (bottom or MAX_SHEET_ROWS) - 1, (right or MAX_SHEET_COLUMNS) - 1)

    def format(self) -> str:
        return f"{format_cell_reference(self.top, self.left)}:{format_cell_reference(self.bottom, self.right)}"

    def contains(self, row: int, column: int) -> bool:
        return self.top <= row <= self.bottom and self.left <= column <= self.right

    def list_cells(self) -> list[tuple[int, int]]:
        return list(product(range(self.top, self.bottom + 1), range(self.left, self.right + 1)))


class SheetXml:
    """The XML text of one worksheet. Row and column indices start at 0."""

    def __init__(self, xml: str) -> None:
        self.xml, self.prefix = xml, get_namespace_prefix(xml)
        self._row_pattern, self._cell_pattern = (
            compile_element_pattern(self.prefix, "row"),
            compile_element_pattern(self.prefix, "c"),
        )

    def has_element(self, *names: str) -> bool:
        return bool(re.search(rf"<(?:\w+:)?(?:{'|'.join(names)})[\s/>]", self.xml))

    def iter_rows(self) -> Iterator[tuple[int, re.Match[str]]]:
        row = -1
        for match in self._row_pattern.finditer(self.xml):
            row = int(get_attribute(match[1], "r") or row + 2) - 1  # "r" is optional for consecutive rows
            yield row, match

    def parse_cells(self, row: re.Match[str]) -> dict[int, str]:
        cells, column = {}, -1
        for match in self._cell_pattern.finditer(row[2] or ""):
            cell_reference = get_attribute(match[1], "r")
            column = column_index_from_string(cell_reference.rstrip("0123456789")) - 1 if cell_reference else column + 1
            cells[column] = match[0]
        return cells

    def iter_formulas(self) -> Iterator[tuple[int, int, str]]:
        """Yield the row, the column and the XML element of each formula."""
        formula = compile_element_pattern(self.prefix, "f")
        for row, match in self.iter_rows() if self.has_element("f") else ():
            if formula.search(match[0]):
                yield from (
                    (row, c, f[0]) for c, cell in self.parse_cells(match).items() if (f := formula.search(cell))
                )

    def get_merged_ranges(self) -> list[str]:
        return [
            get_attribute(match[1], "ref") or ""
            for match in compile_element_pattern(self.prefix, "mergeCell").finditer(self.xml)
        ]

    def rewrite_rows(self, rows: set[int], transform_cells: Callable[[int, dict[int, str]], dict[int, str]]) -> str:
        """Return the XML with `transform_cells(row, cells)` applied to `rows`. Absent rows are created."""
        fragments, offset, pending_rows = [], 0, sorted(rows, reverse=True)
        for row, match in self.iter_rows():
            fragments.append(self.xml[offset : match.start()])
            offset = match.end()
            while pending_rows and pending_rows[-1] <= row:
                if (pending_row := pending_rows.pop()) < row:
                    fragments.append(self.build_row(pending_row, transform_cells(pending_row, {})))
            fragments.append(
                self.serialize_row(match[1], row, transform_cells(row, self.parse_cells(match)))
                if row in rows
                else match[0]
            )
        fragments += [
            self.build_row(pending_row, transform_cells(pending_row, {})) for pending_row in reversed(pending_rows)
        ]
        return "".join([*fragments, self.xml[offset:]])

    def build_row(self, row: int, cells: dict[int, str]) -> str:
        return self.serialize_row(f"<{self.prefix}row", row, cells)

    def serialize_row(self, start_tag: str, row: int, cells: dict[int, str]) -> str:
        # "spans" is an optional hint of the row's extent, which may now be wrong.
        start_tag = set_attribute(re.sub(r'\sspans="[^"]*"', "", start_tag) + ">", "r", row + 1)
        body = "".join(
            set_attribute(cells[column], "r", format_cell_reference(row, column)) for column in sorted(cells)
        )
        return f"{start_tag}{body}</{self.prefix}row>"


def iter_range_columns(cell_range: str, row_count: int, column_count: int) -> Iterator[tuple[int, range]]:
    """Yield each column of a range such as "A1:C3" with its rows, clipped to the given shape."""
    top, left, bottom, right = CellRange.parse(cell_range)
    for column in range(left, min(right + 1, column_count)):
        yield column, range(top, min(bottom + 1, row_count))


def is_column_aggregate(formula: str, row: int, column: int) -> bool:
    """Return whether the formula is only a sum or mean of cells above it, as in a total row."""
    match = _AGGREGATE_PATTERN.fullmatch(re.sub("<[^>]*>", "", formula))
    if not match or not match[1]:
        return bool(match) and "SUBTOTAL" in formula
    return match[1] == get_column_letter(column + 1) and int(match[2]) < int(match[3]) <= row


@dataclass
class RangeExtender:
    """Extends ranges over the rows appended below a table, and the columns appended from `column_count` on."""

    rows: NewRows | None
    columns: list[NewColumn]
    column_count: int
    first_column: int

    def extend_sheet(self, xml: str) -> str:
        """Return the worksheet XML with its filter, validations and conditional formats extended."""
        end = xml.rfind("sheetData")  # all of them follow the cells
        extent = compile_element_pattern(get_namespace_prefix(xml), "dimension")
        head = extent.sub(lambda tag: _update_range(tag[0], self._extend_down), xml[:end], count=1)
        tail = _FILTER_TAG.sub(lambda tag: _update_range(tag[0], self._extend_filter), xml[end:])
        tail = _RULE_TAG.sub(self._extend_rule_tag, tail)
        tail = _EXTENSION_RULE.sub(
            lambda rule: _EXTENSION_RANGES.sub(lambda ranges: self._extend_rule_ranges(ranges[0]), rule[0]), tail
        )
        return head + tail

    def extend_table(self, xml: str) -> str:
        """Return the XML of an Excel table with the new rows, and with the new columns if it can take them."""
        prefix = get_namespace_prefix(xml)
        table, columns = (
            compile_element_pattern(prefix, "table").search(xml),
            compile_element_pattern(prefix, "tableColumns").search(xml),
        )
        if not table or not columns:
            return xml
        cell_range = CellRange.parse(get_attribute(table[0], "ref") or "A1")
        tags = [tag[0] for tag in compile_element_pattern(prefix, "tableColumn").finditer(xml)]
        names = {unescape_text(unescape(get_attribute(tag, "name") or "")).casefold() for tag in tags}
        # Excel reports a damaged file unless each column has a unique name, which its header cell repeats.
        takes_columns = (
            bool(self.columns)
            and cell_range.right == self.column_count - 1
            and get_attribute(table[0], "headerRowCount") != "0"
            and get_attribute(table[0], "tableType") in (None, "worksheet")
            and all(cell_range.top in new.header_rows and new.name.casefold() not in names for new in self.columns)
        )
        if takes_columns:
            first_id = 1 + max(int(get_attribute(tag, "id") or 0) for tag in tags)
            children = "".join(
                f'<{prefix}tableColumn id="{column_id}" name="{_escape_column_name(new.name)}"/>'
                for column_id, new in enumerate(self.columns, first_id)
            )
            start_tag = set_attribute(columns[1] + ">", "count", len(tags) + len(self.columns))
            xml = xml.replace(columns[0], f"{start_tag}{columns[2]}{children}</{prefix}tableColumns>")

        def extend_range(old: CellRange) -> CellRange:
            return self._extend_down(old)._replace(right=old.right + takes_columns * len(self.columns))

        return re.sub(rf"<{prefix}(?:table|autoFilter)\s[^>]*>", lambda tag: _update_range(tag[0], extend_range), xml)

    def extend_defined_names(self, workbook_xml: str, sheet_name: str) -> str:
        """Return the workbook XML with the sheet's hidden filter range and its print area extended."""

        def extend_name(name: re.Match[str]) -> str:
            target = _ABSOLUTE_RANGE.fullmatch(name[2] or "")
            if not target or get_attribute(name[0], "name") not in _BUILT_IN_NAMES:
                return name[0]
            if unescape(target[1]) not in (sheet_name, "'" + sheet_name.replace("'", "''") + "'"):
                return name[0]
            extended = self._extend_filter(CellRange.parse(target[2])).format()
            return name[0].replace(target[2], re.sub(r"([A-Z]+)(\d+)", r"$\1$\2", extended))

        return compile_element_pattern(get_namespace_prefix(workbook_xml), "definedName").sub(extend_name, workbook_xml)

    def _extend_down(self, cell_range: CellRange) -> CellRange:
        """Extend a range that covers the last row of data over the new rows."""
        rows = self.rows
        if rows and cell_range.top <= rows.after_row <= cell_range.bottom < rows.after_row + rows.row_count:
            return cell_range._replace(bottom=rows.after_row + rows.row_count)
        return cell_range

    def _overlaps_table(self, cell_range: CellRange) -> bool:
        new = self.columns[0]
        return cell_range.top <= new.rows[-1] and cell_range.bottom >= min(new.header_rows or new.rows)

    def _extend_filter(self, cell_range: CellRange) -> CellRange:
        """Sorting by a filter that left out a column would separate that column's values from their rows."""
        cell_range = self._extend_down(cell_range)
        if self.columns and self._overlaps_table(cell_range) and cell_range.right >= self.column_count - 1:
            return cell_range._replace(right=max(cell_range.right, self.column_count + len(self.columns) - 1))
        return cell_range

    def _extend_rule_tag(self, tag: re.Match[str]) -> str:
        ranges = get_attribute(tag[0], "sqref")
        return set_attribute(tag[0], "sqref", self._extend_rule_ranges(ranges)) if ranges else tag[0]

    def _extend_rule_ranges(self, ranges: str) -> str:
        """A rule covers a new column if it spans whole rows of the table, or the columns on both sides of its index."""
        texts = []
        for text in ranges.split():
            old = CellRange.parse(text)
            extended, separate = self._extend_down(old), []
            spans_rows = old.left <= self.first_column < old.right == self.column_count - 1
            for index, new in enumerate(self.columns, self.column_count):
                if (
                    index > old.right
                    and self._overlaps_table(old)
                    and (spans_rows or old.left < new.column <= old.right)
                ):
                    if index == extended.right + 1:
                        extended = extended._replace(right=index)
                    else:
                        separate.append(extended._replace(left=index, right=index).format())
            texts += [text if extended == old else extended.format(), *separate]
        return " ".join(texts)


def _update_range(tag: str, update: Callable[[CellRange], CellRange]) -> str:
    old = CellRange.parse(get_attribute(tag, "ref") or "A1")
    return tag if (new := update(old)) == old else set_attribute(tag, "ref", new.format())


def _escape_column_name(name: str) -> str:
    return escape(escape_sheet_text(name).replace("\n", "_x000a_").replace("\t", "_x0009_"))
