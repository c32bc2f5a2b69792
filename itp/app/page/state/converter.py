"""Conversion between the text that a user types or sees and the values of one column."""

import csv
import datetime as dt
import io
import math
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

from itp.columns.date_notation import DateNotation
from itp.columns.notation import find_missing_tokens, strip_texts
from itp.columns.number_notation import NumberNotation
from itp.columns.series import is_number
from itp.errors import ErrorCode, InputError
from itp.files import Table
from itp.files.cells import MASK_TEXT, CellFormatter, is_blank

_AMBIGUOUS_NUMBER = re.compile(r"([-+]?[1-9][0-9]{0,2})([.,])([0-9]{3})")
MAX_INTEGER_DIGITS = 38  # longer digit strings are parsed as floats


@dataclass
class ColumnConverter:
    """Converts between text and one column's values. Type "any" parses a number only if it formats back exactly."""

    value_type: Literal["number", "date", "boolean", "text", "any"] = "any"
    formatter: CellFormatter = field(default_factory=CellFormatter)
    timezone: dt.tzinfo | None = None
    integers_only: bool = False  # the file cannot store a fraction in this column
    has_numeric_codes: bool = False  # numbers are labels: 007 is not 7, and 7b is valid
    is_verbatim: bool = False  # ids and free text: 1.10 is not 1.1 either

    @classmethod
    def from_table(cls, table: Table, name: str) -> "ColumnConverter":
        """Build the converter for the column `name`, which need not be in the file."""
        formatter = table.get_formatter(name)
        cells = table.frame[name].dropna() if name in table.frame else pd.Series()
        if cells.empty:
            return cls("any", formatter)
        example = next((cell for cell in cells.iloc[:1000] if not isinstance(cell, str)), "")
        if isinstance(example, dt.datetime):
            return cls("date", formatter, example.tzinfo)
        if is_number(example):
            return cls("number", formatter, integers_only=cells.dtype.kind == "i" and table.is_strictly_typed)
        return cls("text" if isinstance(example, str) else "boolean", formatter)

    def format_value(self, value: Any) -> str:
        return "" if is_blank(value) else self.formatter.without_rounding().format_value(value)

    def round_value(self, value: Any) -> Any:
        """Round a prediction to the column's precision."""
        if is_blank(value):
            return None
        if isinstance(value, float) and self.formatter.number.exponent:
            return float(self.formatter.number.parse([self.formatter.format_value(value)])[0])
        return self.formatter.round_value(value)

    def parse_text(self, text: str) -> Any:
        """Parse `text`, or raise `InputError`. A blank gives None, and "?" is returned unchanged."""
        text = unicodedata.normalize("NFC", text.strip())
        if not text or text == MASK_TEXT or self.value_type == "text":
            return text or None
        if self.value_type == "any" or self.is_verbatim:
            number = self._parse_number(text)
            return number if number is not None and self.format_value(number) == text else text
        if self.has_numeric_codes:
            number = None if re.match(r"0\d|\+", text) else self._parse_number(text)
            return text if number is None else number
        if self.value_type == "number":
            self._check_unambiguous_number(text)
        parsers = {"number": self._parse_number, "date": self._parse_date, "boolean": self._parse_boolean}
        value = parsers[self.value_type](text)
        if value is None and not find_missing_tokens(strip_texts([text]))[0]:
            raise InputError(f"{text!r} is not {self._describe_expected_input()}.", code=ErrorCode.INVALID_VALUE)
        return value

    def _check_unambiguous_number(self, text: str) -> None:
        """Reject a number like 12.125 whose separator the column does not use.

        Guessing whether it is a decimal mark could be wrong by a factor of 1000.
        """
        notation, match = self.formatter.number, _AMBIGUOUS_NUMBER.fullmatch(text)
        if match and match[2] not in (notation.decimal, notation.thousands):
            as_integer, as_decimal = match[1] + match[3], match[1] + notation.decimal + match[3]
            raise InputError(
                f"{text!r} could be {as_integer} or {as_decimal}. Type one of these.", code=ErrorCode.AMBIGUOUS_NOTATION
            )

    def _parse_number(self, text: str) -> int | float | None:
        if text.isascii() and text.isdecimal() and len(text) <= MAX_INTEGER_DIGITS:
            return int(text)
        # Fall back to plain notation: "1.5" is unambiguous even in a column with decimal commas.
        for notation in (self.formatter.number, NumberNotation()):
            if math.isfinite(number := float(notation.parse([text])[0])):
                if number.is_integer() and abs(number) <= 2**53:
                    return int(number)
                return None if self.integers_only else number
        return None

    def _parse_date(self, text: str) -> pd.Timestamp | None:
        notation = self.formatter.date
        if notation is None:
            try:
                timestamp = pd.Timestamp(dt.datetime.fromisoformat(text))
                return timestamp.tz_convert(self.timezone) if timestamp.tz else timestamp.tz_localize(self.timezone)
            except ValueError:
                return None
        seconds = _parse_seconds(notation, text)
        # Reject a time of day that the column's notation would drop.
        if math.isnan(seconds) or _parse_seconds(notation, notation.format(seconds)) != seconds:
            return None
        timestamp = pd.Timestamp(round(seconds * 1e6), unit="us")
        return timestamp.tz_localize("UTC").tz_convert(self.timezone) if self.timezone else timestamp

    def _parse_boolean(self, text: str) -> bool | None:
        return {"false": False, "true": True}.get(text.lower())

    def _describe_expected_input(self) -> str:
        if self.value_type == "date":
            return f"a date like {self.format_value(pd.Timestamp('2025-01-31'))}"
        if self.value_type == "boolean":
            return " or ".join(self.formatter.boolean_texts[::-1])
        return "a whole number" if self.integers_only else f"a number like {self.formatter.format_value(12.5)}"


def split_pasted_text(text: str) -> list[list[str]]:
    """Split cells copied from a spreadsheet into rows. A cell that holds a tab or a line break is quoted."""
    try:
        return [row or [""] for row in csv.reader(io.StringIO(text, newline=""), csv.excel_tab, strict=True)]
    except csv.Error:  # some programs leave a cell that starts with a quote unescaped
        return [line.split("\t") for line in text.splitlines()]


def _parse_seconds(notation: DateNotation, text: str) -> float:
    return float(notation.parse([text])[0])
