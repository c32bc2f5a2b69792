"""Insert empty rows above a sheet's total rows, and update every reference to the rows that move down."""

import re
from dataclasses import dataclass
from html import unescape
from xml.sax.saxutils import escape

from openpyxl.formula.translate import Translator

from itp.files.limits import MAX_SHEET_ROWS, unescape_text
from itp.files.xlsx.formulas import FORMULA_TOKEN
from itp.files.xlsx.parts import (
    SheetEntry,
    SheetXml,
    XlsxArchive,
    compile_element_pattern,
    format_cell_reference,
    get_attribute,
    get_namespace_prefix,
    set_attribute,
)

# These also refer to rows, in ways that are not updated here.
_UNSUPPORTED_PARTS = re.compile(r"(?i)(^|/)(charts|drawings|pivot|comments|threadedComments|vbaProject|queryTables)")
_UNSUPPORTED_MARKUP = re.compile(
    r"""<(?:\w+:)?(?:rowBreaks|scenarios|cellWatches|dataConsolidate)[\s>]|["']dataTable"""
)
_FORMULA_ELEMENT = re.compile(r"(<(?:\w+:)?(?:f|formula[12]?|definedName|\w+Formula)(?:\s[^>]*)?(?<!/)>)([^<]+)")
_RANGE_LIST = re.compile(r"""(\s(?:sqref|ref)=["']|:sqref>)([^"'<]+)""")
_LINK_TARGET = re.compile(r'(\slocation=")([^"]+)')
_ROW_NUMBER = re.compile(r"\d+")


def can_insert_rows(archive: XlsxArchive, entry: SheetEntry, last_row: int) -> bool:
    """Return whether `insert_rows` updates all references to `entry`. `last_row` is its last index afterwards."""
    if last_row >= MAX_SHEET_ROWS or any(map(_UNSUPPORTED_PARTS.search, archive.parts)):
        return False
    xmls = [archive.read_part(part).decode() for part in (archive.workbook_part, *(s.part for s in archive.sheets))]
    formulas = (unescape(match[2]) for xml in xmls for match in _FORMULA_ELEMENT.finditer(xml))
    spans_sheets = any(":" in (token["sheet"] or "") for text in formulas for token in FORMULA_TOKEN.finditer(text))
    return not spans_sheets and not _UNSUPPORTED_MARKUP.search(archive.read_part(entry.part).decode())


def insert_rows(archive: XlsxArchive, entry: SheetEntry, after_row: int, row_count: int) -> bytes:
    """Return the workbook with `row_count` empty rows below the index `after_row` of the sheet `entry`.

    In the rows that move, a range that ends at `after_row` is extended, so that the totals count the new rows.
    """
    shift, parts = _RowShift(entry.name.casefold(), after_row + 1, row_count), {}
    for sheet in archive.sheets:
        xml = archive.read_part(sheet.part).decode()
        is_own = sheet.part == entry.part
        if is_own or shift.move_formulas(xml, is_own=False) != xml or _has_shared_reference(xml):
            xml = _expand_shared_formulas(SheetXml(xml))
            parts[sheet.part] = shift.move_sheet(SheetXml(xml)) if is_own else shift.move_formulas(xml, is_own=False)
    for part in archive.get_table_parts(entry.part):
        parts[part] = shift.move_ranges(shift.move_formulas(archive.read_part(part).decode(), is_own=True))
    workbook_xml = archive.read_part(archive.workbook_part).decode()
    parts[archive.workbook_part] = shift.move_formulas(workbook_xml, is_own=False)
    sheet_tags = compile_element_pattern(get_namespace_prefix(workbook_xml), "sheet").finditer(workbook_xml)
    ids = {
        unescape_text(unescape(get_attribute(t[0], "name") or "")): get_attribute(t[0], "sheetId") for t in sheet_tags
    }
    for part in archive.parts:
        if part.lower().endswith("calcchain.xml"):
            parts[part] = shift.move_calculation_chain(archive.read_part(part).decode(), ids[entry.name])
    return archive.replace_parts(parts)


@dataclass
class _RowShift:
    """Moves the rows of one sheet that are below the row number `last_number`, which counts from 1."""

    sheet_name: str  # case-folded
    last_number: int
    row_count: int

    def move_sheet(self, sheet: SheetXml) -> str:
        fragments, offset = [], 0
        for row, match in sheet.iter_rows():
            is_moved, xml = row >= self.last_number, match[0]
            if is_moved:  # rebuilt first, because row and cell numbers are optional
                xml = sheet.serialize_row(match[1], row + self.row_count, sheet.parse_cells(match))
            fragments += [self.move_formulas(sheet.xml[offset : match.start()], is_own=True)]
            fragments += [self.move_formulas(xml, is_own=True, extends_ranges=is_moved)]
            offset = match.end()
        return self.move_ranges("".join([*fragments, self.move_formulas(sheet.xml[offset:], is_own=True)]))

    def move_ranges(self, xml: str) -> str:
        """Update the ranges of merged cells, rules, filters, links, array formulas and tables."""

        def move_list(match: re.Match[str]) -> str:
            return match[1] + " ".join(map(self._move_range, match[2].split()))

        return re.sub(r"<[^>]*:sqref>[^<]*|<[^>]*>", lambda tag: _RANGE_LIST.sub(move_list, tag[0]), xml)

    def move_formulas(self, xml: str, *, is_own: bool, extends_ranges: bool = False) -> str:
        """Update the formulas and link targets in `xml`. If `is_own`, a reference without a sheet name moves too."""

        def move_token(token: re.Match[str]) -> str:
            name = re.sub(r"^'|'$", "", token["sheet"] or "").replace("''", "'").casefold()
            if not token["range"] or not (name == self.sheet_name if name else is_own):
                return token[0]
            return token[0].removesuffix(token["range"]) + self._move_range(token["range"], extends_ranges)

        def move_text(match: re.Match[str]) -> str:
            moved = FORMULA_TOKEN.sub(move_token, text := unescape(match[2]))
            return match[0] if moved == text else match[1] + escape(moved, {'"': "&quot;"})

        xml = _FORMULA_ELEMENT.sub(move_text, xml)
        return re.sub(r"<(?:\w+:)?hyperlink\s[^>]*>", lambda tag: _LINK_TARGET.sub(move_text, tag[0]), xml)

    def move_calculation_chain(self, xml: str, sheet_id: str | None) -> str:
        """Excel reports a damaged file if the chain lists a cell that has no formula."""
        current_id = None

        def move_cell(tag: re.Match[str]) -> str:
            nonlocal current_id
            current_id = get_attribute(tag[0], "i") or current_id  # omitted if it repeats
            moved = set_attribute(tag[0], "r", self._move_range(get_attribute(tag[0], "r") or ""))
            return moved if current_id == sheet_id else tag[0]

        return compile_element_pattern(get_namespace_prefix(xml), "c").sub(move_cell, xml)

    def _move_range(self, text: str, is_extended: bool = False) -> str:
        def move_number(match: re.Match[str]) -> str:
            number, is_range_end = int(match[0]), ":" in text[: match.start()]
            is_moved = number > self.last_number or (is_extended and is_range_end and number == self.last_number)
            return str(min(number + self.row_count, MAX_SHEET_ROWS)) if is_moved else match[0]

        return _ROW_NUMBER.sub(move_number, text)


def _has_shared_reference(xml: str) -> bool:
    """Return whether a shared formula names a sheet. Its other cells may refer to moved rows if its text does not."""
    return any(get_attribute(match[1], "t") == "shared" and "!" in match[2] for match in _FORMULA_ELEMENT.finditer(xml))


def _expand_shared_formulas(sheet: SheetXml) -> str:
    """Give each cell of a shared formula its own text, because their references no longer differ by a fixed offset."""
    translators: dict[str | None, Translator] = {}
    expanded: dict[int, dict[int, tuple[str, str]]] = {}
    for row, column, formula in sheet.iter_formulas():
        if get_attribute(formula, "t") == "shared":
            group, cell = get_attribute(formula, "si"), format_cell_reference(row, column)
            if text := unescape(re.sub("<[^>]*>", "", formula)):  # only the first cell of the group has the text
                translators[group] = Translator(f"={text}", cell)
            text = escape(translators[group].translate_formula(cell).removeprefix("="))
            expanded.setdefault(row, {})[column] = formula, f"<{sheet.prefix}f>{text}</{sheet.prefix}f>"

    def expand_cells(row: int, cells: dict[int, str]) -> dict[int, str]:
        return cells | {column: cells[column].replace(*formulas) for column, formulas in expanded[row].items()}

    return sheet.rewrite_rows(set(expanded), expand_cells)
