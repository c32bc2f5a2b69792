"""Infer, parse and format the notation of dates and times of day."""

import calendar
import contextlib
import math
import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa

from itp.columns.notation import (
    AmbiguousNotationError,
    Notation,
    Texts,
    cast_texts,
    get_string_buffers,
    is_mostly_parsed,
    match_pattern,
    sample_texts,
    strip_texts,
    take_bytes,
)
from itp.errors import ErrorCode
from itp.stored import stored

EPOCH = datetime(1970, 1, 1)
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTH_NUMBERS = {name[:size].lower(): number for number, name in enumerate(_MONTHS, 1) for size in (3, 4, 9)}

_TIME_OF_DAY = (
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?|(?=\s?[ap]\.?m))"
    r"(?:\s?(?P<half>[ap]\.?m\.?))?"
)
_TIME_SUFFIX = rf"(?:(?:T|,?\s+|\s+at\s+){_TIME_OF_DAY}(?:\s?(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?))?)?"
_WEEKDAY = r"(?:(?P<weekday>(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*)\.?,?\s+)?"
_MONTH_NAME, _DAY, _YEAR = (
    r"(?P<name>[a-z]{3,9})\.?",
    r"(?P<day>\d\d?)(?P<ordinal>st|nd|rd|th)?",
    r"(?P<year>\d{4}|\d\d)",
)
_DATE_PATTERNS = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"(?P<year>\d{{4}})(?P<gap>[-/.])(?P<month>\d\d?)(?P=gap)(?P<day>\d\d?){_TIME_SUFFIX}",
        rf"{_WEEKDAY}(?P<one>\d\d?)(?P<gap>[-/]|\. ?)(?P<two>\d\d?)(?P=gap)(?P<year>\d{{4}}){_TIME_SUFFIX}",
        rf"(?P<one>\d\d?)(?P<gap>[-/])(?P<two>\d\d?)(?P=gap)(?P<year>\d\d){_TIME_SUFFIX}",
        # Without padding, dots and a two-digit year would match version numbers.
        rf"(?P<one>\d\d)\.(?P<two>\d\d)\.(?P<year>\d\d){_TIME_SUFFIX}",
        rf"{_WEEKDAY}{_DAY}\.?[-/ ]?{_MONTH_NAME},?[-/ ]?{_YEAR}{_TIME_SUFFIX}",
        rf"{_WEEKDAY}{_MONTH_NAME}[-/ ]{_DAY},?[-/ ]{_YEAR}{_TIME_SUFFIX}",
        rf"(?P<year>\d{{4}})[-/ ]{_MONTH_NAME}[-/ ]{_DAY}{_TIME_SUFFIX}",
        rf"{_MONTH_NAME}[-/ ](?P<year>\d{{4}})",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
        _TIME_OF_DAY,
    )
]
_YEAR_FIRST = re.compile(
    rf"(?P<year>\d\d)(?P<gap>[-/.])(?P<month>\d\d?)(?P=gap)(?P<day>\d\d?){_TIME_SUFFIX}", re.IGNORECASE | re.ASCII
)
_POSIX_FIRST_YEAR = 1969
_PAST_NAME = re.compile(r"(?i)birth|born|(?<![a-z])d\.?o\.?b(?![a-z])|bday|geb(urt|oren)|naiss|naci|nasc|death|died")
_FUTURE_NAME = re.compile(r"(?i)exp(ir|ect)|matur|retire|until|forecast|project|(?<![a-z])(due|end|exp)(?![a-z])")
_ISO_LENGTHS = (10, 16, 19, 23, 26)  # to the day, minute, second, millisecond and microsecond
_ISO_PATTERN = r"^[12]\d{3}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?$"


@stored("columns.date_notation")
@dataclass(frozen=True)
class DateNotation(Notation):
    """A date or time format. A time of day parses to seconds since midnight, and a zoned time to UTC."""

    kind: ClassVar[Literal["number", "date"]] = "date"

    template: str = "<YYYY>-<MM>-<DD>"
    day_first: bool | None = None  # None if the column is not in a format like 01/02/2024
    offset: int | None = None  # the default zone, in seconds east of UTC
    first_year: int = _POSIX_FIRST_YEAR  # a two-digit year lies in the 100 years from this one

    @property
    def time_only(self) -> bool:
        return "<YY" not in self.template

    def parse(self, texts: Texts) -> np.ndarray:
        cells = strip_texts(texts)
        if self.template.startswith("<YYYY>-<MM>-<DD>"):
            offsets, data = get_string_buffers(cells)
            lengths = np.diff(offsets)
            # Arrow also accepts the year 0 and an hour without minutes, which these tests exclude.
            is_iso = np.isin(lengths, _ISO_LENGTHS) & (take_bytes(data, offsets[:-1]) != ord("0"))
            with contextlib.suppress(pa.ArrowInvalid):
                values = cast_texts(cells, is_iso, pa.timestamp("us")) / 1e6 - (self.offset or 0)
                if (remaining := ~is_iso & (lengths > 0)).any():
                    values[remaining] = self._parse_distinct(cells.filter(remaining))
                return values
        return self._parse_distinct(cells)

    def _parse_distinct(self, cells: pa.Array) -> np.ndarray:
        """Parse cells in any format, each distinct text once."""
        encoded = cells.dictionary_encode()
        distinct = encoded.dictionary
        values = np.full(len(distinct), np.nan)
        if not self.time_only:
            is_iso = match_pattern(distinct, _ISO_PATTERN)
            # One invalid date fails the whole cast. The slower path below then parses the cells.
            with contextlib.suppress(pa.ArrowInvalid):
                micros = distinct.filter(is_iso).cast(pa.timestamp("us")).cast(pa.int64()).to_numpy()
                values[is_iso] = micros / 1e6 - (self.offset or 0)
        remaining = np.isnan(values)
        values[remaining] = [self._parse_one(text) for text in distinct.filter(remaining).to_pylist()]
        return values[encoded.indices.to_numpy()]

    def _parse_one(self, text: str) -> float:
        match = _match_date(text, year_first=self.template.startswith("<YY>"))
        if not match or ("year" not in match.re.groupindex) != self.time_only:
            return math.nan
        offset = self.offset or 0
        if self.day_first is None and "one" in match.re.groupindex:
            # The column implies no order, so accept the cell only if it is unambiguous.
            candidates = {_to_epoch_seconds(match, order, offset, self.first_year) for order in (True, False)} - {
                math.nan
            }
            return candidates.pop() if len(candidates) == 1 else math.nan
        return _to_epoch_seconds(match, bool(self.day_first), offset, self.first_year)

    def format(self, value: float) -> str:
        if not math.isfinite(value):
            return ""
        timestamp = EPOCH + timedelta(seconds=float(value) + (self.offset or 0))
        return re.sub("<([^>]+)>", lambda field: _render_token(field[1], timestamp), self.template)


def infer_date_notation(cells: pa.Array, *, name: Hashable, day_first: bool | None) -> DateNotation | None:
    """Return the notation of the non-blank `cells`, or None if they are not dates or times."""
    sample = sample_texts(cells, 500).to_pylist()
    if not re.search("[0-9]", "".join(sample)):  # saves trying each pattern on each word
        return None
    year_first = _is_year_first(sample, day_first)
    date_matches = [
        match for text in sample if (match := _match_date(text, year_first=year_first)) and _is_valid_date(match)
    ]
    if not is_mostly_parsed(len(date_matches), len(sample)):
        return None
    order_dependent = [match for match in date_matches if "one" in match.re.groupindex]
    # A few such cells among dates in another format are errors, and must not make the column ambiguous.
    order = (
        None
        if is_mostly_parsed(len(date_matches) - len(order_dependent), len(date_matches))
        else _infer_day_first(cells, name, day_first)
    )
    unpadded = {
        field for match in date_matches for field, text in _extract_fields(match, order).items() if len(text) == 1
    }
    long_names = any(len(_extract_fields(match, order).get("name", "")) > 4 for match in date_matches)
    templates = Counter(_build_template(match, order, unpadded, long_names) for match in date_matches)
    template = templates.most_common(1)[0][0]
    zones = (_extract_fields(match, order).get("zone", "") for match in date_matches)
    zone = max((zone for zone in set(zones) if zone and template.endswith(zone)), key=len, default="")
    notation = DateNotation(
        template, order, _parse_utc_offset(zone) if zone else None, _choose_first_year(date_matches, name)
    )
    return notation if is_mostly_parsed(int((~np.isnan(notation.parse(sample))).sum()), len(sample)) else None


def _is_year_first(sample: list[str], day_first: bool | None) -> bool:
    """Whether dates such as 24-03-01 are YY-MM-DD: days vary more than years, and no day exceeds 31."""
    date_matches = [match for match in map(_YEAR_FIRST.fullmatch, sample) if match and _is_valid_date(match)]
    if not is_mostly_parsed(len(date_matches), len(sample)):
        return False
    years, months, days = ({int(match[group]) for match in date_matches} for group in ("year", "month", "day"))
    if 10 * sum(not 1 <= int(match["year"]) <= 31 for match in date_matches) > len(date_matches):
        return all(len(match["month"] + match["day"]) == 4 or match["gap"] != "." for match in date_matches)
    current_year = datetime.now().year % 100
    if day_first is not None or not 12 < max(years) <= current_year + 2:
        return False
    if any(match["gap"] == "." and len(match["month"] + match["day"]) < 4 for match in date_matches):
        return False  # version numbers
    if years <= {1, 15, 28, 29, 30, 31} and max(days) <= current_year:
        return False  # the same day of the month over many years
    span = max(years) - min(years) + 1
    is_monthly = days == {1} and len(months) >= 6 and span == len(years) <= 12
    return is_monthly or len(days) >= max(3, 2 * span)


def _choose_first_year(date_matches: list[re.Match[str]], name: Hashable) -> int:
    """Return the start of the century window for the two-digit years in `date_matches`.

    The window ends in the current year if the column's name implies the past, or if the years that POSIX puts in the
    future lie closer to its 1969 than to the present.
    """
    years = {int(year) for match in date_matches if len(year := match.groupdict().get("year") or "") == 2}
    if not years:
        return _POSIX_FIRST_YEAR
    current_year, pivot = datetime.now().year, _POSIX_FIRST_YEAR % 100
    future = sorted(year for year in years if current_year % 100 < year < pivot)
    if _FUTURE_NAME.search(str(name)):
        # Maturities that run from the 2060s into the 2070s stay in one century.
        return current_year - 30 if future and max(years) < 90 else _POSIX_FIRST_YEAR
    is_past = bool(_PAST_NAME.search(str(name)))
    if future and not is_past:
        gap_to_present = future[0] - max((year for year in years if year < future[0]), default=current_year % 100)
        gap_to_pivot = min((year for year in years if year >= pivot), default=pivot) - future[-1]
        is_past = gap_to_pivot < gap_to_present or (gap_to_pivot <= gap_to_present + 2 and max(years) >= 90)
    return current_year - 99 if is_past else _POSIX_FIRST_YEAR


def _match_date(text: str, *, year_first: bool = False) -> re.Match[str] | None:
    text = text.replace("\u202f", " ").replace("\u00a0", " ")
    if year_first and (match := _YEAR_FIRST.fullmatch(text)):
        return match
    return next(filter(None, (pattern.fullmatch(text) for pattern in _DATE_PATTERNS)), None) if len(text) < 60 else None


def _is_valid_date(match: re.Match[str]) -> bool:
    return any(not math.isnan(_to_epoch_seconds(match, order, 0)) for order in (True, False))


def find_unambiguous_dates(cells: pa.Array) -> list[np.ndarray]:
    """Return two masks: the cells that can only be day-first, and those that can only be month-first."""
    up_to_12, above_12, separator = "(?:0?[1-9]|1[0-2])", "(?:1[3-9]|2[0-9]|3[01])", "[-/.] ?"
    orders = ((above_12, up_to_12), (up_to_12, above_12))
    return [
        match_pattern(cells, rf"^(?:[A-Za-z.,]+\s+)?{first}{separator}{second}{separator}\d\d")
        for first, second in orders
    ]


def _infer_day_first(cells: pa.Array, name: Hashable, preferred: bool | None) -> bool:
    """Infer the order from all cells rather than a sample, because one value above 12 can decide it."""
    day_first_count, month_first_count = (int(mask.sum()) for mask in find_unambiguous_dates(cells))
    if preferred is not None and max(day_first_count, month_first_count) <= 0.1 * len(cells):
        return preferred
    if day_first_count > 4 * month_first_count or month_first_count > 4 * day_first_count:
        return day_first_count > month_first_count
    if preferred is not None:
        return preferred
    date_matches = (
        match for match in map(_match_date, cells.unique().to_pylist()) if match and "one" in match.re.groupindex
    )
    example = next((match[0] for match in date_matches if int(match["one"]) != int(match["two"])), None)
    if example is None or (not month_first_count and re.match(r"\d+\.", example)):
        return True  # dot-separated dates are conventionally day-first
    cause = f"dates such as {example!r} have the day first in some rows and the month first in others"
    raise AmbiguousNotationError(
        f"Column {name!r}: {cause if day_first_count else f'{example!r} could have the day or the month first'}. "
        "Say which with --day-first or --month-first (in Python, day_first=).",
        code=ErrorCode.AMBIGUOUS_NOTATION,
        column=name,
        option="day_first",
    )


def _get_group_names(day_first: bool | None) -> dict[str, str]:
    """Map the regex groups "one" and "two" to "day" and "month"."""
    return {"one": "day", "two": "month"} if day_first else {"one": "month", "two": "day"}


def _extract_fields(match: re.Match[str], day_first: bool | None) -> dict[str, str]:
    group_names = _get_group_names(day_first)
    return {group_names.get(group, group): text for group, text in match.groupdict().items() if text}


def _parse_utc_offset(zone: str) -> int:
    """Convert a zone such as "+02:00" or "Z" to seconds east of UTC."""
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    return (-1 if zone[0] == "-" else 1) * (int(digits[:2]) * 3600 + int(digits[2:]) * 60)


def _to_epoch_seconds(
    match: re.Match[str], day_first: bool, default_offset: int, first_year: int = _POSIX_FIRST_YEAR
) -> float:
    """Convert a match to seconds since 1970, or NaN for an invalid date."""
    fields = _extract_fields(match, day_first)
    year, hour = int(fields.get("year", 1970)), int(fields.get("hour", 0))
    if len(fields.get("year", "")) == 2:
        year = first_year + (year - first_year) % 100
    if "half" in fields:
        if hour > 12:
            return math.nan
        hour = hour % 12 + (12 if fields["half"][0] in "pP" else 0)
    month = _MONTH_NUMBERS.get(fields["name"].lower(), 0) if "name" in fields else int(fields.get("month", 1))
    try:
        timestamp = datetime(
            year, month, int(fields.get("day", 1)), hour, int(fields.get("minute", 0)), int(fields.get("second", 0))
        )
    except ValueError:
        return math.nan
    offset = _parse_utc_offset(fields["zone"]) if "zone" in fields else default_offset
    return calendar.timegm(timestamp.timetuple()) + float("0." + fields.get("fraction", "0")) - offset


def _build_template(match: re.Match[str], day_first: bool | None, unpadded: set[str], long_names: bool) -> str:
    """Return the matched text with each field replaced by a `<token>`."""
    fields = _extract_fields(match, day_first)
    month = "Month" if long_names else "Mon"
    hour = "h" if "half" in fields else "H"
    tokens = {
        "year": "Y" * len(fields.get("year", "")),
        "month": "M" if "month" in unpadded else "MM",
        "name": month.upper() if fields.get("name", "").isupper() else month,
        "day": "D" if "day" in unpadded else "DD",
        "ordinal": "th",
        "weekday": "Weekday" if len(fields.get("weekday", "")) > 5 else "Wkd",
        "hour": hour if "hour" in unpadded else hour * 2,
        "minute": "mm",
        "second": "ss",
        "fraction": "f" * len(fields.get("fraction", "")),
        "half": fields.get("half", "").replace("p", "a").replace("P", "A"),
    }
    text, group_names = match[0], _get_group_names(day_first)
    for group in sorted(match.re.groupindex, key=match.start, reverse=True):
        if match[group] and (token := tokens.get(group_names.get(group, group))):
            text = f"{text[: match.start(group)]}<{token}>{text[match.end(group) :]}"
    return text


def _render_token(token: str, timestamp: datetime) -> str:
    if token[0] == "f":
        return f"{timestamp.microsecond:06}".ljust(9, "0")[: len(token)]
    if token[0] in "aA":
        return token if timestamp.hour < 12 else token.replace("a", "p").replace("A", "P")
    month, weekday = _MONTHS[timestamp.month - 1], WEEKDAYS[timestamp.weekday()]
    words = {
        "Month": month,
        "MONTH": month.upper(),
        "Mon": month[:3],
        "MON": month[:3].upper(),
        "Weekday": weekday,
        "Wkd": weekday[:3],
        "th": "th" if 10 < timestamp.day < 14 else {1: "st", 2: "nd", 3: "rd"}.get(timestamp.day % 10, "th"),
    }
    numbers = {
        "Y": timestamp.year % 10 ** len(token),
        "M": timestamp.month,
        "D": timestamp.day,
        "H": timestamp.hour,
        "h": timestamp.hour % 12 or 12,
        "m": timestamp.minute,
        "s": timestamp.second,
    }
    return words.get(token) or str(numbers[token[0]]).zfill(len(token))
