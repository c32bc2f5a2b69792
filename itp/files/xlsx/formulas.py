"""Resolve the cells that formulas read, to find cached results that are stale or were computed from a gap."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from html import unescape
from xml.etree import ElementTree

import numpy as np
from openpyxl.utils import column_index_from_string

from itp.files.cells import MASK_TEXT, match_text
from itp.files.limits import MAX_SHEET_COLUMNS, MAX_SHEET_ROWS, unescape_text
from itp.files.source import Grid
from itp.files.xlsx.parts import CellRange, SheetXml, XlsxArchive, compile_element_pattern, get_attribute

Reference = tuple[int, CellRange]  # an index into `XlsxArchive.sheets`, and a range on that sheet
ResolvedFormula = tuple[CellRange, list[Reference]]  # the cells that hold its result, and its precedents

_WHOLE_SHEET = CellRange(0, 0, MAX_SHEET_ROWS - 1, MAX_SHEET_COLUMNS - 1)
_COLUMN = r"\$?(?:[A-W][A-Z]{2}|X[A-E][A-Z]|XF[A-D]|[A-Z]{1,2})"  # up to XFD: YTD2024 is a name
_ROW = r"\$?\d{1,7}"
FORMULA_TOKEN = re.compile(
    rf""""[^"]*"
    | (?: (?P<sheet> '(?:[^']|'')+' | (?:\[\d+\])?[\w.]+(?::[\w.]+)? | \[\d+\] ) ! )?
      (?: (?P<range> {_COLUMN}{_ROW}(?::{_COLUMN}{_ROW})? | {_COLUMN}:{_COLUMN} | {_ROW}:{_ROW} ) (?![\w.(\[!])
        | (?P<table> [\w.\\]* ) \[ (?P<specifier> (?:'.|[^\[\]']|\[(?:'.|[^\]'])*\])* ) \]
        | (?P<name> [\w.\\]+ ) (?P<call> \( )? )
    | (?P<operator> : )""",
    re.VERBOSE | re.IGNORECASE,
)
_CORNER = re.compile(r"(?:(\$?)([A-Za-z]+))?(?:(\$?)(\d+))?")
_SPECIFIER_ITEM = re.compile(r"\[((?:'.|[^\]'])*)\]")
Cell = tuple[int, int, int]  # sheet index, row, column
_MAX_INDEXED_HEIGHT = 8  # a range of up to this many rows is indexed by row; taller ones are searched with numpy


@dataclass
class _ExcelTable:
    sheet_index: int
    cell_range: CellRange
    column_indices: dict[str, int]  # by case-folded column name


class ReferenceResolver:
    """Resolves A1 references, defined names and structured references. `parts` overrides the archive's table XML."""

    def __init__(self, archive: XlsxArchive, parts: Mapping[str, str] | None = None) -> None:
        self._sheet_indices = {entry.name.casefold(): index for index, entry in enumerate(archive.sheets)}
        workbook = ElementTree.fromstring(archive.read_part(archive.workbook_part))
        # localSheetId counts chart sheets too.
        scopes = [unescape_text(sheet.attrib["name"]).casefold() for sheet in workbook.iterfind("{*}sheets/{*}sheet")]
        scope_indices = {str(index): self._sheet_indices.get(name, -1) for index, name in enumerate(scopes)}
        self._defined_names = {
            (scope_indices.get(name.get("localSheetId", "")), name.attrib["name"].casefold()): name.text or ""
            for name in workbook.iterfind("{*}definedNames/{*}definedName")
        }
        self._tables: dict[str, _ExcelTable] = {}
        for sheet_index, entry in enumerate(archive.sheets):
            for part in archive.get_table_parts(entry.part):
                table = ElementTree.fromstring((parts or {}).get(part) or archive.read_part(part))
                cell_range = CellRange.parse(table.attrib["ref"])
                names = [
                    unescape_text(column_element.attrib["name"])
                    for column_element in table.iterfind("{*}tableColumns/*")
                ]
                indices = {name.casefold(): index for index, name in enumerate(names, cell_range.left)}
                self._tables[table.attrib["displayName"].casefold()] = _ExcelTable(sheet_index, cell_range, indices)

    def resolve_formulas(self, sheet_index: int, formulas: Iterable[tuple[int, int, str]]) -> Iterator[ResolvedFormula]:
        """Yield the result cells and the precedents of each (row, column, `<f>` element) of a sheet.

        The precedents are a superset where only evaluation could tell them, as for INDIRECT and OFFSET.
        """
        shared: dict[str | None, tuple[str, int, int]] = {}
        for row, column, formula in formulas:
            text, formula_type = unescape(re.sub("<[^>]*>", "", formula)), get_attribute(formula, "t")
            origin_row, origin_column = row, column
            if formula_type == "shared":  # only the first cell of the group has the text
                group = get_attribute(formula, "si")
                if text:
                    shared[group] = text, row, column
                text, origin_row, origin_column = shared.get(group, ("", row, column))
            results = CellRange(row, column, row, column)
            if formula_type in ("array", "dataTable") and (array_range := get_attribute(formula, "ref")):
                results = CellRange.parse(array_range)
            if formula_type == "dataTable":
                yield results, [(sheet_index, _WHOLE_SHEET)]
            else:
                offset = row - origin_row, column - origin_column
                yield results, self._resolve_text(text, sheet_index, (row, column), offset, ())

    def _resolve_text(
        self, text: str, sheet_index: int, cell: tuple[int, int], offset: tuple[int, int], open_names: tuple[str, ...]
    ) -> list[Reference]:
        """`offset` (rows, columns) moves the relative references. `open_names` are the names being expanded."""
        references: list[Reference] = []
        has_computed_range = False
        for token in FORMULA_TOKEN.finditer(text):
            sheet_indices = self._resolve_sheets(token["sheet"]) if token["sheet"] else [sheet_index]
            name = (token["name"] or "").casefold()
            if token["range"]:
                references += [(index, _parse_range(token["range"], offset)) for index in sheet_indices]
            elif token["specifier"] is not None:
                references += self._resolve_structured(token["table"], token["specifier"], sheet_index, cell)
            elif token["operator"] or (token["call"] and name == "offset"):
                has_computed_range = True
            elif token["call"] and name == "indirect":
                references += [(index, _WHOLE_SHEET) for index in self._sheet_indices.values()]
            elif name in self._tables and not token["call"]:
                references += self._resolve_structured(name, "", sheet_index, cell)
            elif name and name not in open_names:
                scope = sheet_indices[0] if sheet_indices else None
                if definition := self._defined_names.get((scope, name)) or self._defined_names.get((None, name)):
                    # The relative references of a defined name are stored as seen from A1.
                    references += self._resolve_text(definition, sheet_index, cell, cell, (*open_names, name))
        if has_computed_range:
            references += [(index, _WHOLE_SHEET) for index in {index for index, _ in references}]
        return references

    def _resolve_sheets(self, prefix: str) -> list[int]:
        """Return the sheets that `Data`, `'My data'` or `Jan:Dec` names; none for another workbook."""
        names = prefix[1:-1].replace("''", "'") if prefix.startswith("'") else prefix
        end_indices = [self._sheet_indices[name] for name in names.casefold().split(":") if name in self._sheet_indices]
        return list(range(min(end_indices), max(end_indices) + 1)) if end_indices else []

    def _resolve_structured(
        self, name: str, specifier: str, sheet_index: int, cell: tuple[int, int]
    ) -> list[Reference]:
        """Resolve `name[specifier]`. Without a name, the table is the one that holds the formula."""
        enclosing = (t for t in self._tables.values() if t.sheet_index == sheet_index and t.cell_range.contains(*cell))
        table = self._tables.get(name.casefold()) if name else next(enclosing, None)
        if table is None:
            return []
        items = [item.casefold() for item in _SPECIFIER_ITEM.findall(specifier) or [specifier.removeprefix("@")]]
        names = [re.sub("'(.)", r"\1", item) for item in items]
        cell_range = table.cell_range
        if columns := [table.column_indices[name] for name in names if name in table.column_indices]:
            cell_range = cell_range._replace(left=min(columns), right=max(columns))
        if "#this row" in items or specifier.startswith("@"):
            cell_range = cell_range._replace(top=cell[0], bottom=cell[0])
        return [(table.sheet_index, cell_range)]


def _parse_range(text: str, offset: tuple[int, int]) -> CellRange:
    """Parse `B2`, `$A1:C$3`, `A:C` or `1:3`. Relative parts move by `offset`, and wrap around the sheet's edges."""
    rows, columns = [], []
    for corner in text.split(":"):
        match = _CORNER.fullmatch(corner)
        assert match
        fixed_column, letters, fixed_row, digits = match.groups()
        if letters:
            columns.append(
                (column_index_from_string(letters) - 1 + (0 if fixed_column else offset[1])) % MAX_SHEET_COLUMNS
            )
        if digits:
            rows.append((int(digits) - 1 + (0 if fixed_row else offset[0])) % MAX_SHEET_ROWS)
    rows, columns = rows or [0, MAX_SHEET_ROWS - 1], columns or [0, MAX_SHEET_COLUMNS - 1]
    return CellRange(min(rows), min(columns), max(rows), max(columns))


def clear_stale_results(
    archive: XlsxArchive, parts: Mapping[str, str], changed_cells: Iterable[Cell]
) -> dict[str, str]:
    """Return the XML of each sheet that has transitive dependents of `changed_cells`, without their cached results.

    `parts` holds the XML of the parts that were already changed.
    """
    resolver = ReferenceResolver(archive, parts)
    sheets = [SheetXml(parts.get(entry.part) or archive.read_part(entry.part).decode()) for entry in archive.sheets]
    results: list[Reference] = []
    precedents: list[list[Reference]] = []
    for sheet_index, sheet in enumerate(sheets):
        for result_range, references in resolver.resolve_formulas(sheet_index, sheet.iter_formulas()):
            results.append((sheet_index, result_range))
            precedents.append(references)
    stale: dict[int, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for sheet_index, row, column in _find_dependents(results, precedents, changed_cells):
        stale[sheet_index][row].add(column)
    return {archive.sheets[index].part: _clear_cells(sheets[index], columns) for index, columns in stale.items()}


def _find_dependents(
    results: list[Reference], precedents: list[list[Reference]], changed: Iterable[Cell]
) -> list[Cell]:
    """Return the result cells of all formulas that read a changed cell, directly or through other formulas."""
    short_ranges: dict[tuple[int, int], list[tuple[CellRange, int]]] = defaultdict(list)
    tall_ranges: dict[Reference, list[int]] = defaultdict(list)
    for formula_index, references in enumerate(precedents):
        for sheet_index, cell_range in references:
            if cell_range.bottom - cell_range.top < _MAX_INDEXED_HEIGHT:
                for row in range(cell_range.top, cell_range.bottom + 1):
                    short_ranges[sheet_index, row].append((cell_range, formula_index))
            else:
                tall_ranges[sheet_index, cell_range].append(formula_index)
    tall_formulas = list(tall_ranges.values())
    bounds = np.array([(index, *cell_range) for index, cell_range in tall_ranges], np.int64).reshape(-1, 5)
    is_pending, is_stale = np.ones(len(bounds), bool), [False] * len(results)
    queue, dependents = list(changed), list[Cell]()

    def mark_stale(formula_index: int) -> None:
        if not is_stale[formula_index]:
            is_stale[formula_index] = True
            sheet_index, result_range = results[formula_index]
            cells = [(sheet_index, row, column) for row, column in result_range.list_cells()]
            queue.extend(cells)
            dependents.extend(cells)

    while queue:
        dirty_rows: dict[tuple[int, int], list[int]] = defaultdict(list)
        while queue:
            sheet_index, row, column = queue.pop()
            dirty_rows[sheet_index, column].append(row)
            for cell_range, formula_index in short_ranges.get((sheet_index, row), ()):
                if cell_range.contains(row, column):
                    mark_stale(formula_index)
        sheet_indices, tops, lefts, bottoms, rights = bounds.T
        for (sheet_index, column), rows in dirty_rows.items():
            hits = np.flatnonzero(is_pending & (sheet_indices == sheet_index) & (lefts <= column) & (column <= rights))
            sorted_rows = np.sort(rows)
            hits = hits[sorted_rows.searchsorted(tops[hits]) < sorted_rows.searchsorted(bottoms[hits], "right")]
            is_pending[hits] = False
            for hit in hits.tolist():
                for formula_index in tall_formulas[hit]:
                    mark_stale(formula_index)
    return dependents


def _clear_cells(sheet: SheetXml, columns_by_row: dict[int, set[int]]) -> str:
    """Remove the value of each cell, with its type (`t`) and value metadata (`vm`). The formula and style stay."""
    value_element, inline_element = (
        compile_element_pattern(sheet.prefix, "v"),
        compile_element_pattern(sheet.prefix, "is"),
    )

    def clear_cell(cell: str) -> str:
        start_tag, bracket, body = cell.partition(">")
        start_tag = re.sub(r"""\s(?:t|vm)\s*=\s*["'][^"']*["']""", "", start_tag)
        return start_tag + bracket + inline_element.sub("", value_element.sub("", body))

    def clear_row(row: int, cells: dict[int, str]) -> dict[int, str]:
        return cells | {column: clear_cell(cells[column]) for column in columns_by_row[row] & cells.keys()}

    return sheet.rewrite_rows(set(columns_by_row), clear_row)


def find_gap_dependent_formulas(
    formulas: Iterable[ResolvedFormula], sheet_index: int, grid: Grid
) -> dict[int, list[int]]:
    """Return, by column, the rows whose formula depends on a blank or "?" cell of the same row.

    The dependency may be direct or through other formulas.
    """
    inputs = dict(_iter_formula_inputs(formulas, sheet_index, grid))
    referenced_columns = {column for columns in inputs.values() for column in columns}
    blank = {column: match_text(grid.columns[column], "") for column in referenced_columns}
    marked = {column: match_text(grid.columns[column], MASK_TEXT) for column in referenced_columns}
    # In a mostly blank column, such as a discount, a blank is intentional.
    blank_surplus: Counter[int] = Counter()
    for (row, _), columns in inputs.items():
        blank_surplus.update({column: 1 if blank[column][row] else -1 for column in columns})
    gaps = {column: marked[column] | (blank[column] & (blank_surplus[column] <= 0)) for column in referenced_columns}
    rows_by_column: dict[int, list[int]] = defaultdict(list)
    while newly_dependent := [
        (row, column) for (row, column), columns in inputs.items() if any(gaps[c][row] for c in columns)
    ]:
        for row, column in newly_dependent:
            del inputs[row, column]
            rows_by_column[column].append(row)
            if column in gaps:
                gaps[column][row] = True
    return dict(rows_by_column)


def _iter_formula_inputs(
    formulas: Iterable[ResolvedFormula], sheet_index: int, grid: Grid
) -> Iterator[tuple[tuple[int, int], list[int]]]:
    """Yield each formula's (row, column), and the columns of that row that it references."""
    row_count, column_count = len(grid), len(grid.columns)
    for (row, column, _, _), references in formulas:
        if row < row_count:
            ranges = [
                cell_range
                for index, cell_range in references
                if index == sheet_index and cell_range.top == cell_range.bottom == row
            ]
            yield (
                (row, column),
                [c for cell_range in ranges for c in range(cell_range.left, min(cell_range.right + 1, column_count))],
            )
