"""Infer the notation of a column's cell texts, and convert between those texts and pandas values."""

import datetime as dt
import math
import re
import unicodedata
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from itp.columns.continuous import infer_notation
from itp.columns.date_notation import DateNotation
from itp.columns.encoding import to_object_array
from itp.columns.notation import (
    AmbiguousNotationError,
    Notation,
    find_empty_texts,
    find_missing_tokens,
    get_string_buffers,
    get_text_bytes,
    keep_texts,
    match_pattern,
    take_bytes,
)
from itp.columns.number_notation import NumberNotation
from itp.errors import ErrorCode

K = TypeVar("K")
T = TypeVar("T")
MASK_TEXT = "?"
_MIN_THREADED_ROWS = 100_000  # in shorter columns, most time is spent in Python, which threads do not share
_NULL_TOKENS = {"NA", "NaN", "nan", "NULL", "null", "\\N", "<NA>", "#N/A"}
_REGION_NAME = re.compile(r"(?i)countr|nation|contin|region|market|origin|geo|iso|land|pays|pa[ií]s|code|^cc$")


@dataclass
class CellFormatter:
    """Formats values in one column's notation for numbers, dates, booleans and blanks."""

    number: NumberNotation = field(default_factory=NumberNotation)
    date: DateNotation | None = None  # None: ISO 8601
    boolean_texts: tuple[str, str] = ("False", "True")
    blank_text: str = ""

    def format_value(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if is_blank(value):
            return self.blank_text
        if isinstance(value, bool | np.bool_):
            return self.boolean_texts[bool(value)]
        if isinstance(value, Integral) and abs(int(value)) > 2**53:
            return str(value)
        if isinstance(value, Real):
            return self.number.format(float(str(value)) if isinstance(value, np.float32) else float(value))
        if isinstance(value, dt.date | np.datetime64):
            return self._format_timestamp(pd.Timestamp(value))
        return str(value)

    def format_series(self, series: pd.Series) -> list[str]:
        """Apply `format_value` to each value."""
        if series.dtype == object:
            return [self.format_value(value) for value in series]
        codes, distinct = series.factorize()
        if series.dtype == np.float64:
            texts = self.number.format_all(np.asarray(distinct))
        else:
            texts = [self.format_value(value) for value in to_python_values(pd.Series(distinct))]
        return np.array([*texts, self.blank_text], dtype=object)[codes].tolist()

    def parse_texts(self, texts: np.ndarray) -> np.ndarray:
        """Return the numbers, or the seconds of the dates, that `texts` denote in this notation. NaN for the rest."""
        return (self.date or self.number).parse(texts)

    def round_series(self, series: pd.Series) -> list[Any]:
        """Return Python values, rounded to the column's number of decimals or to its date resolution."""
        if series.dtype == object:
            return [self.round_value(value) for value in to_python_values(series)]
        codes, distinct = series.factorize()
        return to_object_array([*map(self.round_value, to_python_values(pd.Series(distinct))), None])[codes].tolist()

    def round_value(self, value: Any) -> Any:
        if isinstance(value, float) and self.number.max_decimals is not None and not self.number.exponent:
            return round(value, self.number.max_decimals)
        if isinstance(value, dt.datetime) and self.date and "<h" not in self.date.template.lower():
            return pd.Timestamp(value).normalize()
        return value

    def without_rounding(self) -> "CellFormatter":
        """Return a formatter that keeps all decimals, so that an entered 2.75 is not written as 2.8."""
        if self.number.max_decimals is None:
            return self
        return replace(self, number=replace(self.number, max_decimals=None))

    def _format_timestamp(self, timestamp: pd.Timestamp) -> str:
        if self.date is None:
            return str(timestamp).removesuffix(" 00:00:00")
        return self.date.format(timestamp.timestamp() - (0 if timestamp.tz else self.date.offset or 0))


def to_python_values(series: pd.Series) -> list[Any]:
    """Return the values as Python objects, with None for a blank."""
    if series.dtype == np.float32:
        series = series.astype(str).astype(float)  # 0.1 rather than 0.10000000149
    values = to_object_array(series.tolist())
    values[series.isna().to_numpy()] = None
    return values.tolist()


def is_blank(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, np.datetime64) and np.isnat(value))


def map_columns(function: Callable[[K], T], keys: Collection[K], row_count: int) -> dict[K, T]:
    """Return `function(key)` for each column's key. Long columns are processed in Arrow's number of threads."""
    if row_count < _MIN_THREADED_ROWS:
        return {key: function(key) for key in keys}
    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        return dict(zip(keys, executor.map(function, keys), strict=True))


def match_text(cells: pa.Array, text: str) -> np.ndarray:
    if not text:
        return find_empty_texts(cells)
    if not (get_text_bytes(cells) == text.encode()[0]).any():  # far cheaper than comparing each cell
        return np.zeros(len(cells), bool)
    return pc.equal(cells, text).to_numpy(zero_copy_only=False)


def to_text_series(cells: pa.Array) -> pd.Series:
    """Return a string series in NFC form, so that equal levels match. Empty and "?" cells become missing."""
    if get_text_bytes(cells).view(np.int8).min(initial=1) <= 0:  # NUL, or a character that is not ASCII
        encoded = cells.dictionary_encode()
        levels = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
        cells = pc.utf8_trim(pa.array(levels, pa.large_string()), "\0\u200b\ufeff").take(encoded.indices)
    return keep_texts(cells, ~(match_text(cells, "") | match_text(cells, MASK_TEXT))).to_pandas()


def parse_text_column(cells: pa.Array, default_formatter: CellFormatter) -> tuple[pd.Series, CellFormatter]:
    """Return the series and formatter of a column without a notation: all blank, boolean, or text."""
    blank = match_text(cells, "") | match_text(cells, MASK_TEXT)
    if blank.all():
        return pd.Series(np.full(len(cells), np.nan)), default_formatter
    if cells[int(blank.argmin())].as_py().lower() not in ("true", "false"):
        return to_text_series(cells), default_formatter
    is_true, is_false = match_pattern(cells, "(?i)^true$"), match_pattern(cells, "(?i)^false$")
    if not (is_true | is_false | blank).all():
        return to_text_series(cells), default_formatter
    example = cells[int(blank.argmin())].as_py()
    apply_case = str.upper if example.isupper() else str.lower if example.islower() else str.title
    series = pd.Series(is_true).astype(object).mask(blank) if blank.any() else pd.Series(is_true)
    return series, replace(default_formatter, boolean_texts=(apply_case("false"), apply_case("true")))


def parse_value_column(
    cells: pa.Array, notation: Notation, parsed: np.ndarray, totals: np.ndarray, default_formatter: CellFormatter
) -> tuple[pd.Series, CellFormatter]:
    """Return the series and formatter of a number or date column.

    Cells that do not parse are kept as text, except in total rows, where they become blank.
    """
    unparsed = np.flatnonzero(np.isnan(parsed))
    unparsed_texts = cells.take(unparsed)
    blank = find_missing_tokens(unparsed_texts)
    formatter = replace(
        default_formatter,
        blank_text=_find_most_common_blank(unparsed_texts.filter(blank & ~match_text(unparsed_texts, MASK_TEXT))),
    )
    invalid_indices = unparsed[~blank & ~totals[unparsed]]
    if isinstance(notation, DateNotation):
        series, formatter = _to_datetime_series(parsed, notation), replace(formatter, date=notation)
    else:
        assert isinstance(notation, NumberNotation)
        series, formatter = pd.Series(parsed, copy=False), replace(formatter, number=notation)
        if not len(unparsed) and _are_integers(parsed, notation):
            series = series.astype(np.int64)
        elif len(invalid_indices) and _are_integers(np.delete(parsed, unparsed), notation):
            series = series.astype("Int64").astype(object).mask(np.isnan(parsed))
    if len(invalid_indices):
        series = series.astype(object)
        series.iloc[invalid_indices] = cells.take(invalid_indices).to_pylist()
    return series, formatter


def _are_integers(values: np.ndarray, notation: NumberNotation) -> bool:
    return notation.max_decimals == 0 and bool(np.all((np.abs(values) <= 2**53) & (values == np.round(values))))


def find_null_tokens(columns: dict[str, pa.Array], numeric: Collection[str]) -> dict[str, str]:
    """Map each text column to the token, such as R's NA, that it shares with the blanks of the `numeric` columns."""
    found = {name: _list_null_tokens(cells) for name, cells in columns.items() if name not in numeric}
    if not any(found.values()):
        return {}
    used = {
        _find_most_common_blank(cells.filter(find_missing_tokens(cells) & ~match_text(cells, MASK_TEXT)))
        for cells in map(columns.__getitem__, numeric)
    }
    shared = {name: min(tokens & used) for name, tokens in found.items() if tokens & used}
    return {
        name: token for name, token in shared.items() if token != "NA" or not _has_region_codes(name, columns[name])
    }


def _list_null_tokens(cells: pa.Array) -> set[str]:
    offsets, data = get_string_buffers(cells)
    first_bytes = take_bytes(data, offsets[:-1])
    has_token_prefix = np.any([first_bytes == code for code in {ord(token[0]) for token in _NULL_TOKENS}], axis=0)
    candidates = cells.take(np.flatnonzero(has_token_prefix))
    return set(candidates.filter(pc.is_in(candidates, pa.array(_NULL_TOKENS))).unique().to_pylist())


def _has_region_codes(name: str, cells: pa.Array) -> bool:
    """Return whether NA is Namibia or North America among other two-letter codes."""
    levels = cells.filter(~find_missing_tokens(cells)).unique()
    if not len(levels) or match_pattern(levels, "^[A-Z]{2}$").mean() < 0.9 or re.search("(?i)state|prov", name):
        return False
    return len(levels) >= 4 or bool(_REGION_NAME.search(name))


def _to_datetime_series(seconds: np.ndarray, notation: DateNotation) -> pd.Series:
    series = pd.Series(np.round(seconds * 1e6).astype("datetime64[us]"))
    if notation.offset is None:
        return series
    return series.dt.tz_localize("UTC").dt.tz_convert(dt.timezone(dt.timedelta(seconds=notation.offset)))


def _find_most_common_blank(blanks: pa.Array) -> str:
    counts = blanks.value_counts()
    return str(counts.field("values")[int(np.argmax(counts.field("counts")))].as_py()) if len(counts) else ""


@dataclass
class ParseOptions:
    """The decimal mark and the date order, as specified by the user or inferred from the file."""

    decimal: str | None = None
    day_first: bool | None = None


def infer_notations(
    columns: dict[str, pa.Array], parse_options: ParseOptions, *, delimiter: str | None, native_float_columns: set[str]
) -> tuple[dict[str, Notation | None], ParseOptions]:
    """Return each column's notation, and the file-wide options that they imply.

    `native_float_columns` are stored as floats in a workbook, so their decimal mark is always a point.
    """

    def infer_column_notation(name: str, options: ParseOptions) -> Notation | None:
        decimal = "." if name in native_float_columns else options.decimal
        return infer_notation(columns[name], name=name, decimal=decimal, day_first=options.day_first)

    notations: dict[str, Notation | None] = {}

    def add_notation(name: str) -> None:
        with suppress(AmbiguousNotationError):
            notations[name] = infer_column_notation(name, parse_options)

    map_columns(add_notation, columns, max(map(len, columns.values()), default=0))
    inferred_options = _infer_parse_options(
        [notation for name, notation in notations.items() if name not in native_float_columns], parse_options
    )
    # Files that use decimal commas are not comma-delimited.
    resolved_options = ParseOptions(
        inferred_options.decimal or ("." if delimiter == "," else None), inferred_options.day_first
    )
    for name in columns:
        notation = notations.get(name)
        if name not in notations or (
            parse_options.decimal is None and resolved_options.decimal == "," and _depends_on_decimal_mark(notation)
        ):
            notations[name] = infer_column_notation(name, resolved_options)
        elif resolved_options.decimal is None and delimiter == ";" and _depends_on_decimal_mark(notation):
            _check_unambiguous(name, columns[name], notation, infer_column_notation(name, ParseOptions(",")))
    return notations, inferred_options


def _depends_on_decimal_mark(notation: Notation | None) -> bool:
    """Return whether the column could parse to other values with a decimal comma."""
    if not isinstance(notation, NumberNotation) or notation.decimal == ",":
        return False
    return notation.max_decimals == 3 or (notation.max_decimals == 0 and notation.thousands == ",")


def _check_unambiguous(
    name: str, cells: pa.Array, point_notation: Notation | None, comma_notation: Notation | None
) -> None:
    if point_notation is None or comma_notation is None:
        return
    first, second = point_notation.parse(cells), comma_notation.parse(cells)
    for row in np.flatnonzero(np.abs(first - second) > 0)[:1]:
        raise AmbiguousNotationError(
            f"Column {name!r}: {cells[row].as_py()!r} could be {first[row]:.10g} or {second[row]:.10g}. "
            "Set the decimal mark with --decimal . or --decimal , (in Python, decimal=).",
            code=ErrorCode.AMBIGUOUS_NOTATION,
            column=name,
            option="decimal",
        )


def _infer_parse_options(notations: list[Notation | None], parse_options: ParseOptions) -> ParseOptions:
    decimal_marks = {
        n.decimal
        for n in notations
        if isinstance(n, NumberNotation)
        and n.max_decimals != 0
        and not (_depends_on_decimal_mark(n) and not n.thousands)
    }
    orders = {n.day_first for n in notations if isinstance(n, DateNotation) and n.day_first is not None}
    return ParseOptions(
        parse_options.decimal or (decimal_marks.pop() if len(decimal_marks) == 1 else None),
        parse_options.day_first if parse_options.day_first is not None or len(orders) != 1 else orders.pop(),
    )


def unify_decimal_commas(cells: pa.Array, is_native: np.ndarray, name: str, decimal: str | None) -> pa.Array | None:
    """If a workbook column mixes numbers with text like "12,5", return all cells with decimal commas."""
    if is_native.all() or not pc.any(pc.match_substring(cells, ",")).as_py():
        return None
    try:
        notation = infer_notation(cells.filter(~is_native), name=name, decimal=decimal)
    except AmbiguousNotationError:
        return None
    if not isinstance(notation, NumberNotation) or notation.decimal != ",":
        return None
    return pc.if_else(is_native, pc.replace_substring(cells, ".", ","), cells)
