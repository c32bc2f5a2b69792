"""The `Source` of a CSV or TSV file, which reads its fields and edits them in place."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itp.columns.notation import match_pattern
from itp.files import limits
from itp.files.csv.columns import make_empty_column, parse_regular_text
from itp.files.csv.dialect import Dialect, decode_csv
from itp.files.csv.fields import FieldEditor, FieldIndex
from itp.files.export import escape_formula, find_formula_like_cells
from itp.files.source import ColumnEdit, Grid, NewColumn, NewRows, Source


@dataclass(frozen=True)
class FieldFormat:
    """A column's conventions for writing a new field."""

    quoted: bool
    formula_like_levels: Collection[str] = ()  # existing levels that start like a formula


class CsvSource(Source):
    """Whole lines of a CSV file, in UTF-8. A chunk of a larger file also takes `line_offset` and `field_formats`."""

    row_unit = "line"

    def __init__(
        self, text: bytes, dialect: Dialect, line_offset: int = 0, field_formats: list[FieldFormat] | None = None
    ) -> None:
        self.dialect, self.notes, self.suffixes = dialect, dialect.notes, dialect.suffixes
        self._is_first_chunk = not line_offset
        self._preamble = b"" if line_offset else dialect.preamble.encode()
        self._text, self._line_offset = text, line_offset + dialect.preamble_line_count
        self._field_formats = field_formats
        self._parsed_grid = parse_regular_text(text, dialect.syntax)
        widths = self._parsed_grid.widths if self._parsed_grid else self._fields.widths
        assert widths is not None
        self._column_count = len(field_formats) if field_formats else int(widths.max())
        limits.check_shape(len(widths), self._column_count)
        if not self._parsed_grid:
            self._check_fields()

    @classmethod
    def from_bytes(cls, data: bytes, *, encoding: str | None, delimiter: str | None, suffix: str) -> "CsvSource":
        """Return a whole file as a single chunk."""
        text, dialect = decode_csv(BytesIO(data), BytesIO, encoding=encoding, delimiter=delimiter, suffix=suffix)
        source = cls(text.read(), dialect)
        source.data = data
        return source

    def convert_to_utf8(self) -> "CsvSource":
        """Return the same lines in UTF-8, with the byte-order mark by which spreadsheet programs recognise it."""
        dialect = replace(self.dialect, codec="utf-8", preamble="\ufeff" + self.dialect.preamble.lstrip("\ufeff"))
        return CsvSource(self._text, dialect)

    @cached_property
    def data(self) -> bytes:  # type: ignore[override]
        return self.dialect.encode(self._preamble + self._text)

    @cached_property
    def _fields(self) -> FieldIndex:
        return FieldIndex(self._text, self.dialect.syntax, self._line_offset)

    @cached_property
    def grid(self) -> Grid:
        if not (grid := self._parsed_grid):
            return Grid([self._fields.read_column(column) for column in range(self._column_count)], self._fields.widths)
        padding = [make_empty_column(len(grid)) for _ in range(len(grid.columns), self._column_count)]
        return Grid(grid.columns + padding, grid.widths)

    def _check_fields(self) -> None:
        fields = self._fields
        # Spreadsheets export trailing empty fields, which are not columns.
        limits.check_used_columns(
            np.add.reduceat(np.diff(fields.separator_offsets) > 1, fields.first_field_indices, dtype=np.int32).max()
        )
        longest = int(np.diff(fields.separator_offsets).argmax())
        if fields.separator_offsets[longest + 1] - fields.separator_offsets[longest] - 1 > limits.MAX_CELL_BYTES:
            raise limits.make_cell_size_error(f"line {fields.get_line_number(fields.separator_offsets[longest] + 1)}")

    def format_cell_addresses(self, rows: np.ndarray, column: int) -> list[str]:
        return [
            f"line {line}"
            for line in self._fields.get_line_number(self._fields.get_byte_ranges(rows, column)[0]).tolist()
        ]

    def format_row_address(self, row: int) -> str:
        return self.format_cell_addresses(np.array([row]), 0)[0]

    def get_cell_texts(self, rows: np.ndarray, column: int) -> list[str]:
        return self.grid.columns[column].take(rows).to_pylist()

    def get_quoted_flags(self, rows: np.ndarray, column: int) -> list[bool]:
        """Return whether each of these cells is quoted, skipping those that are blank, "?" or "NA"."""
        cells = [
            cell.strip() for cell in self._fields.slice_text(*self._fields.get_byte_ranges(rows, column)).to_pylist()
        ]
        return [cell.startswith('"') for cell in cells if cell not in ("", "?", "NA")]

    def apply_edits(
        self, edits: list[ColumnEdit], new_columns: list[NewColumn], rows: NewRows | None, *, highlight: bool
    ) -> bytes:
        editor = FieldEditor(self._fields, self.dialect.delimiter)
        for edit in edits:
            editor.replace_fields(
                edit.rows, edit.column, self._format_fields(edit, self._get_field_format(edit.column))
            )
        default_format = FieldFormat(
            bool(new_columns) and all(self._get_field_format(column).quoted for column in range(self._column_count))
        )
        for new in new_columns:
            names = [new.name] * len(new.header_rows)
            edit_with_header = ColumnEdit(new.column, new.header_rows + new.rows, names + new.values, names + new.texts)
            editor.insert_fields(
                edit_with_header.rows, new.column, self._format_fields(edit_with_header, default_format)
            )
            if unit_rows := self._find_unit_rows(new):
                blanks = ColumnEdit(new.column, unit_rows, [None] * len(unit_rows), [""] * len(unit_rows))
                editor.insert_fields(unit_rows, new.column, self._format_fields(blanks, default_format))
        if rows:
            editor.append_to_row(rows.after_row, self._format_lines(rows, default_format))
        return self.dialect.encode(self._preamble + editor.to_bytes())

    def _find_unit_rows(self, new: NewColumn) -> list[int]:
        """Return the rows of units or descriptions below the header, which need an empty field to stay aligned."""
        if not self._is_first_chunk or not new.header_rows:
            return []
        rows = [row for row in range(new.header_rows[0], new.rows[0]) if row not in new.header_rows]
        lines = zip(rows, self.grid.take_rows(rows), strict=True)
        return [row for row, cells in lines if any(cells) and not cells[0].startswith("#")]

    def _get_field_format(self, column: int) -> FieldFormat:
        if self._field_formats:
            return self._field_formats[column]
        return infer_field_format(
            self.get_quoted_flags(select_quoting_sample(len(self.grid)), column), self.grid.columns[column]
        )

    def _format_fields(self, edit: ColumnEdit, field_format: FieldFormat) -> pa.Array:
        """Return the edit's texts as CSV fields, with formulas escaped and quotes added where needed."""
        strings = {text for value, text in zip(edit.values, edit.texts, strict=True) if isinstance(value, str)}
        escaped = {
            text: new
            for text in strings
            if (new := escape_formula(text, is_existing_level=text in field_format.formula_like_levels)) != text
        }
        texts = pa.array([escaped.get(text, text) for text in edit.texts] if escaped else edit.texts, pa.large_string())
        # A one-column file has no delimiter, so other programs will assume a comma.
        needs_quotes_pattern = rf'["\r\n\x{ord(self.dialect.delimiter):02x}{"," * (self._column_count == 1)}]'
        quoted = field_format.quoted | match_pattern(texts, needs_quotes_pattern)
        if self.dialect.syntax.aligned:  # an empty field would merge with the padding around it
            quoted |= match_pattern(texts, "^$")
        if self.dialect.syntax.backslash_escapes:
            inner = pc.replace_substring_regex(texts.filter(quoted), r'[\\"]', r"\\\0")
        else:
            inner = pc.replace_substring(texts.filter(quoted), '"', '""')
        quote, empty_separator = (pa.scalar(text, pa.large_string()) for text in ('"', ""))
        return pc.replace_with_mask(texts, quoted, pc.binary_join_element_wise(quote, inner, quote, empty_separator))

    def _format_lines(self, rows: NewRows, default_format: FieldFormat) -> bytes:
        """Return the new rows as bytes, each preceded by the file's line ending."""
        fields = self._fields
        columns = [[""] * rows.row_count] * max(fields.widths[rows.after_row], max(rows.header) + 1)
        for edit in rows.edits:
            columns[edit.column] = self._format_fields(edit, self._get_field_format(edit.column)).to_pylist()
        for new in reversed(rows.new_column_edits):
            columns.insert(new.column, self._format_fields(new, default_format).to_pylist())
        _, ends = fields.get_byte_ranges(np.array([max(rows.after_row - 1, 0)]), self._column_count)
        line_ending = re.compile(rb"\r\n?|\n").match(fields.text, ends[0])
        lines = (self.dialect.delimiter.join(line).encode() for line in zip(*columns, strict=True))
        return b"".join((line_ending[0] if line_ending else b"\n") + line for line in lines)


def select_quoting_sample(row_count: int) -> np.ndarray:
    """Return the indices of up to 49 evenly spaced rows, from which a column's quoting is inferred."""
    return np.linspace(0, row_count - 1, min(row_count, 50)).astype(int)[1:]


def infer_field_format(quoted_flags: list[bool], cells: pa.Array) -> FieldFormat:
    return FieldFormat(sum(quoted_flags) > 0.9 * len(quoted_flags), find_formula_like_cells(cells))
