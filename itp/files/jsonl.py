"""The `Source` of a JSON Lines file, which has one object on each line. An edit replaces only the edited value."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from itp.columns.notation import strip_texts
from itp.errors import ErrorCode, InputError
from itp.files import limits
from itp.files.cells import MASK_TEXT, ParseOptions
from itp.files.export import JSONL_SUFFIXES, format_json_value
from itp.files.layout import Layout, deduplicate_names
from itp.files.parsing import parse_grid
from itp.files.source import ColumnEdit, Grid, NewColumn, NewRows, Source
from itp.files.table import Table

# Numbers are kept as bytes, which preserves their digits and distinguishes them from strings.
_DECODER = json.JSONDecoder(parse_float=str.encode, parse_int=str.encode, parse_constant=str.encode)
_LITERAL_PATTERN = re.compile(r"true|false|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_SEPARATOR_PATTERN = re.compile(r"[\s,:]*")
_PADDING = " \t\r\ufeff"


@dataclass
class JsonSchema:
    """The keys of a file's objects, in order of first use, and how their values are stored."""

    literal_surplus: Counter[str] = field(default_factory=Counter)  # by key: numbers and booleans, minus strings
    nested_keys: set[str] = field(default_factory=set)  # those that hold an array or an object in any row

    def add_schema(self, other: "JsonSchema") -> None:
        self.literal_surplus.update(other.literal_surplus)
        self.nested_keys |= other.nested_keys
        limits.check_shape(1, len(self.literal_surplus))

    def check_not_empty(self) -> None:
        if not self.literal_surplus:
            raise InputError("it is empty.", code=ErrorCode.EMPTY_TABLE)

    def build_layout(self, row_count: int) -> Layout:
        notes: list[str] = []
        labels = [key.strip() or f"Unnamed: {index}" for index, key in enumerate(self.literal_surplus)]
        return Layout(deduplicate_names(labels, notes), list(range(len(labels))), np.arange(row_count), [], notes)

    def list_literal_columns(self) -> set[str]:
        """Return the names of the columns of JSON numbers and booleans."""
        surpluses = zip(self.build_layout(0).names, self.literal_surplus.values(), strict=True)
        return {name for name, surplus in surpluses if surplus > 0}


class JsonlSource(Source):
    """Whole lines of a JSON Lines file. A chunk of a larger file also takes `line_offset` and the file's `schema`."""

    row_unit = "line"
    suffixes = (*JSONL_SUFFIXES, ".json")

    def __init__(self, data: bytes, line_offset: int = 0, schema: JsonSchema | None = None) -> None:
        self.data, self.notes, self._line_offset = data, ["Format: JSON Lines"], line_offset
        self._is_whole_file = schema is None
        try:
            self._lines = data.decode().split("\n")
        except UnicodeDecodeError as error:
            line_index = data.count(b"\n", 0, error.start)
            raise self._make_line_error(line_index, "is not valid UTF-8. Save the file as UTF-8") from error
        self._line_indices = [index for index, line in enumerate(self._lines) if line.strip(_PADDING)]
        self.row_count = len(self._line_indices)
        records = list(map(self._parse_line, self._line_indices))
        keys = schema.literal_surplus if schema else dict.fromkeys(key for record in records for key in record)
        limits.check_shape(len(records), len(keys))
        limits.check_used_columns(len(keys))
        self.schema = JsonSchema()
        self.grid = Grid([self._read_column(key, [record.get(key) for record in records]) for key in keys])
        self.schema = schema or self.schema
        all_rows = list(range(len(records)))
        self.grid.locked = {column: all_rows for column, key in enumerate(keys) if key in self.schema.nested_keys}

    def _make_line_error(self, line_index: int, cause: str) -> InputError:
        return InputError(f"line {self._line_offset + line_index + 1} {cause}.", code=ErrorCode.UNREADABLE_FILE)

    def _parse_line(self, line_index: int) -> dict[str, Any]:
        try:
            record = _DECODER.decode(self._lines[line_index].lstrip(_PADDING))
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            cause = 'is not one complete JSON object. JSON Lines has an object such as {"a": 1} on each line'
            raise self._make_line_error(line_index, cause)
        return record

    def _read_column(self, key: str, values: list[Any]) -> pa.Array:
        """Return the texts of the key's `values`, and record their types in `schema`."""
        type_counts = Counter(map(type, values))
        if type_counts[list] or type_counts[dict]:
            self.schema.nested_keys.add(key)
        if type_counts.keys() - {str, bytes, type(None)}:
            values = [
                json.dumps(value, ensure_ascii=False, default=json.loads)
                if isinstance(value, bool | list | dict)
                else value
                for value in values
            ]
        try:
            cells = strip_texts(pa.array(values, pa.large_string()))
        except UnicodeEncodeError as error:
            message = f"the key {key!r} has a string with an unpaired surrogate escape. Correct that string."
            raise InputError(message, code=ErrorCode.UNREADABLE_FILE) from error
        self.check_cell_sizes(cells)
        string_count = type_counts[str] and type_counts[str] - values.count(MASK_TEXT) - values.count("")
        self.schema.literal_surplus[key] = type_counts[bytes] + type_counts[bool] - string_count
        return cells

    def to_table(self, parse_options: ParseOptions, text_columns: Collection[str]) -> Table:
        self.schema.check_not_empty()
        if self.schema.nested_keys == set(self.schema.literal_surplus) and self._is_whole_file and self.row_count == 1:
            cause = "is a JSON document, not a row. Save the table as JSON Lines, with one object for each row"
            raise self._make_line_error(self._line_indices[0], cause)
        layout, numeric_columns = self.schema.build_layout(len(self.grid)), self.schema.list_literal_columns()
        return parse_grid(
            self,
            self.grid,
            layout,
            parse_options,
            delimiter=None,
            text_columns=text_columns,
            numeric_columns=numeric_columns,
        )

    def format_row_address(self, row: int) -> str:
        return f"line {self._line_offset + self._line_indices[row] + 1}"

    def get_cell_texts(self, rows: np.ndarray, column: int) -> list[str]:
        return self.grid.columns[column].take(rows).to_pylist()

    def apply_edits(
        self, edits: list[ColumnEdit], new_columns: list[NewColumn], rows: NewRows | None, *, highlight: bool
    ) -> bytes:
        keys, lines = list(self.schema.literal_surplus), self._lines.copy()
        keyed_edits = [*((keys[edit.column], edit) for edit in edits), *((new.name, new) for new in new_columns)]
        literal_keys = {key for key in keys if self.schema.literal_surplus[key] > 0}
        literal_keys |= {new.name for new in new_columns if any(isinstance(value, Real) for value in new.values)}
        for row, members in self._group_by_row(keyed_edits, literal_keys).items():
            lines[self._line_indices[row]] = _set_members(lines[self._line_indices[row]], members)
        if rows:
            keyed_edits = [(keys[edit.column], edit) for edit in rows.edits]
            keyed_edits += zip((new.name for new in new_columns), rows.new_column_edits, strict=True)
            index = self._line_indices[rows.after_row] + 1
            template = "{}" + "\r" * lines[self._line_indices[0]].endswith("\r")
            new_rows = self._group_by_row(keyed_edits, literal_keys).values()
            lines[index:index] = [_set_members(template, row) for row in new_rows]
        return "\n".join(lines).encode()

    def _group_by_row(
        self, keyed_edits: Iterable[tuple[str, ColumnEdit]], literal_keys: set[str]
    ) -> dict[int, dict[str, str]]:
        """Return the JSON text of each new value, by row and key. In `literal_keys`, "?" becomes null."""
        members: dict[int, dict[str, str]] = {}
        for key, edit in keyed_edits:
            surplus = self.schema.literal_surplus[key]
            for row, cell, text in zip(edit.rows, edit.values, edit.texts, strict=True):
                value = None if key in literal_keys and text == MASK_TEXT else cell
                # A value is stored as the others of its key are: 2.50 among numbers, and "2,50 €" among strings.
                is_literal = value is not None and surplus > 0 and _LITERAL_PATTERN.fullmatch(text)
                stored_value = text if value is not None and surplus < 0 else value
                members.setdefault(row, {})[key] = text if is_literal else format_json_value(stored_value)
        return members


def _set_members(line: str, members: dict[str, str]) -> str:
    """Return the object on `line` with these JSON texts as the values of its keys. Absent keys are appended."""

    def skip_separator(offset: int) -> int:
        return _SEPARATOR_PATTERN.match(line, offset).end()  # type: ignore[union-attr]

    spans, end, colon = {}, line.index("{") + 1, ": "
    while line[start := skip_separator(end)] != "}":
        key, key_end = _DECODER.raw_decode(line, start)
        start = skip_separator(key_end)
        end, colon = _DECODER.raw_decode(line, start)[1], line[key_end:start]
        spans[key] = start, end
    comma = "," + " " * colon.endswith(" ")
    added = [format_json_value(key) + colon + text for key, text in members.items() if key not in spans]
    line = line[:end] + comma.join([""] * bool(spans) + added) + line[end:]
    for (start, end), text in sorted(((spans[key], members[key]) for key in members if key in spans), reverse=True):
        line = line[:start] + text + line[end:]
    return line
