"""Parsing and formatting of the numbers, dates and times inside a cell."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, ROUND_HALF_EVEN, ROUND_HALF_UP, ROUND_UP, Decimal
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

from itp.columns.date_notation import WEEKDAYS

MAX_NUMBER_LENGTH = 26  # Decimal arithmetic rounds silently at 28 digits
ROUNDING_MODES = {
    "round": ROUND_HALF_UP,
    "round_half_even": ROUND_HALF_EVEN,
    "floor": ROUND_FLOOR,
    "ceil": ROUND_CEILING,
    "truncate": ROUND_DOWN,
    "round_away": ROUND_UP,
}
_NUMBER = re.compile(
    r"(?:(?<![\w-])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][+-]?\d\d?\b)?)"
)
_SWAP_SEPARATORS = str.maketrans(",.", ".,")


def parse_numbers(text: str, has_decimal_comma: bool = False) -> list[Decimal]:
    """Return the numbers in `text` in order. A hyphen directly after a word or number is not a sign."""
    text = text.translate(_SWAP_SEPARATORS) if has_decimal_comma else text
    numbers = [number.replace(",", "") for number in _NUMBER.findall(text)]
    return [] if any(len(number) > MAX_NUMBER_LENGTH for number in numbers) else list(map(Decimal, numbers))


class NumberTransform(NamedTuple):
    """Multiply by 10**`exponent`, round to a multiple of `step` (0: no rounding) with `mode`, then add `offset`."""

    exponent: int
    step: Decimal
    mode: str
    offset: Decimal

    def transform_number(self, number: Decimal) -> Decimal:
        number = number.scaleb(self.exponent)
        if self.step:
            number = (number / self.step).to_integral_value(ROUNDING_MODES[self.mode]) * self.step
        return number + self.offset


@cache
def list_number_transforms() -> dict[NumberTransform, float]:
    """Return the search cost, in bits, of each transform: scaling, rounding, and the bounds of a bin."""
    zero, one = Decimal(0), Decimal(1)
    modes = dict(zip(ROUNDING_MODES, (0.0, 3.0, 1.5, 1.5, 2.0, 3.0), strict=True))
    costs = {NumberTransform(0, zero, "", Decimal(offset)): 5.0 * abs(offset) for offset in (0, 1, -1)}
    for exponent in (-9, -6, -3, -2, -1, 1, 2, 3, 6):
        costs[NumberTransform(exponent, zero, "", zero)] = 3.0
        for digits, mode in product(range(4), ("round", "truncate")):
            costs[NumberTransform(exponent, one.scaleb(-digits), mode, zero)] = 5.0 + modes[mode]
    for power, mantissa, mode in product(range(-6, 7), ("1", "5", "2", "2.5"), modes):
        step = Decimal(format(Decimal(mantissa).scaleb(power), "f"))
        cost = 1.5 + {"1": 0, "5": 1.5}.get(mantissa, 2.5) + modes[mode]
        costs[NumberTransform(0, step, mode, zero)] = cost
        if mode in ("floor", "ceil") and -3 < power < 5:
            for offset in (step, step - 1, one) if step > 1 else (step,):
                costs[NumberTransform(0, step, mode, offset if mode == "floor" else -offset)] = cost + 2.5
    return costs


def format_number(number: Decimal, width: int, decimals: int, group_separator: str, decimal_separator: str) -> str:
    """Format with at least `width` integer digits and at least `decimals` fractional digits."""
    whole, _, fraction = format(abs(number), ",f").partition(".")
    whole = whole.replace(",", group_separator).zfill(width)
    fraction = fraction.rstrip("0").ljust(decimals, "0")
    return ("-" if number < 0 else "") + whole + (decimal_separator + fraction if fraction else "")


MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
DATE_ORDERS = ("mdy", "dmy", "ymd")
CENTURY_PIVOT = 50  # two-digit years below this are in the 2000s (RFC 5280)

_MONTH_NUMBERS = {name[:3].lower(): number for number, name in enumerate(MONTHS, 1)}
_MONTH = rf"(?<![a-z])(?P<m>{'|'.join([*MONTHS, 'sept', *_MONTH_NUMBERS])})(?![a-z])"
_DAY = r"(?<!\d)(?P<d>\d\d?)(?!\d)(?:st|nd|rd|th)?"
_YEAR = r"(?<!\d)(?P<y>\d{4})(?!\d)"
_ANY_YEAR = r"(?<!\d)(?P<y>\d{4}|\d\d)(?!\d)"
_SEPARATOR = r"(?:[-/.,_ '年月]{1,3}| of )"
_WEEKDAY = re.compile(rf"\b(?:{'|'.join(f'{name[:3]}(?:{name[3:]})?' for name in WEEKDAYS)})\b", re.I)
_TIME = re.compile(
    r"(?<![\d:])(\d\d?)(?=:\d\d|\s?[ap]\.?m\b)(?::(\d\d))?(?::(\d\d)(?:\.\d+)?)?(?:\s?([ap])\.?m\b)?", re.I
)
# In order of precedence. The groups a, b and c are the fields whose meaning depends on the date order.
_DATE_PATTERNS = [
    re.compile(pattern, re.I)
    for pattern in (
        rf"{_YEAR}{_SEPARATOR}?{_MONTH}{_SEPARATOR}?{_DAY}",
        rf"{_DAY}{_SEPARATOR}?{_MONTH}{_SEPARATOR}?{_ANY_YEAR}",
        rf"{_MONTH}{_SEPARATOR}?{_DAY}{_SEPARATOR}{_ANY_YEAR}",
        rf"{_YEAR}{_SEPARATOR}(?P<m>\d\d?){_SEPARATOR}{_DAY}",
        rf"(?<!\d)(?P<a>\d\d?){_SEPARATOR}(?P<b>\d\d?){_SEPARATOR}{_YEAR}",
        rf"(?<!\d)(?P<a>\d\d?){_SEPARATOR}(?P<b>\d\d?){_SEPARATOR}(?P<c>\d\d?)(?!\d)",
        r"(?<!\d)(?P<y>[12]\d{3})(?P<m>\d\d)(?P<d>\d\d)(?:\d{4}|\d{6})?(?!\d)",
        r"(?<!\d)(?P<a>\d\d?)(?P<b>\d\d)(?P<y>[12]\d{3})(?!\d)",
        r"(?<!\d)(?P<a>\d\d)(?P<b>\d\d)(?P<c>\d\d)(?!\d)",
        rf"{_YEAR}[- ]?W(?P<week>\d\d?)(?:-(?P<weekday>\d))?",
        rf"{_MONTH}{_SEPARATOR}?{_YEAR}",
        rf"{_YEAR}{_SEPARATOR}?{_MONTH}",
        rf"{_DAY}{_SEPARATOR}?{_MONTH}",
        rf"{_MONTH}{_SEPARATOR}?{_DAY}",
        _MONTH,
        rf"^\s*{_YEAR}[-/.](?P<m>\d\d?)\s*$",
        rf"^\s*{_YEAR}[-/. ](?P<ordinal>\d{{1,3}})\s*$",
        rf"^\s*(?P<m>\d\d?)[-/.]{_YEAR}\s*$",
        r"^\s*(?P<a>\d\d?)[-/](?P<b>\d\d?)\s*$",
        r"^\s*(?P<y>[12]\d{3})\s*$",
        r"^\s*(?P<m>\d\d?)\s*$",
    )
]


class ParsedDate(NamedTuple):
    """A date, the subset of "ymd" that the text specifies, and whether it was valid only in another date order."""

    value: date
    fields: str
    violates_order: bool


def _build_date(groups: dict[str, str], text: str) -> tuple[date, str]:
    """Return the date of the regex `groups` and its specified fields. Raises ValueError if there is no such date."""
    year = int(groups.get("y", 2000))
    if len(groups.get("y", "")) in (1, 2):
        year += 2000 if year < CENTURY_PIVOT else 1900
    if "week" in groups:
        name = _WEEKDAY.search(text)
        weekday = [day[:3] for day in WEEKDAYS].index(name[0][:3].title()) + 1 if name else groups["weekday"] or 0
        return date.fromisocalendar(year, int(groups["week"]), int(weekday)), "ymd"
    if "ordinal" in groups:
        value = date(year, 1, 1) + timedelta(int(groups["ordinal"]) - 1)
        if value.year != year:
            raise ValueError(f"day {groups['ordinal']} is not in year {year}")
        return value, "ymd"
    month = groups.get("m", "1")
    value = date(year, _MONTH_NUMBERS.get(month[:3].lower()) or int(month), int(groups.get("d", 1)))
    return value, "".join(field for field in "ymd" if field in groups)


def _generate_field_assignments(match: re.Match[str], order: str) -> Iterator[tuple[dict[str, str], bool]]:
    """Yield the groups of `match` with a, b and c renamed per date order, and whether that order is a fallback."""
    groups = match.groupdict()
    if "a" not in groups:
        yield groups, False
        return
    if order == "mdy" and "." in match[0]:  # no locale writes month.day.year
        order = "dmy"
    for candidate in dict.fromkeys((order, "mdy", "dmy")):
        names = candidate if "c" in groups else candidate.replace("y", "")
        yield groups | {name: groups[key] for name, key in zip(names, "abc", strict=False)}, candidate != order


def remove_time(text: str) -> str:
    return _TIME.sub(" ", text)


def parse_date(text: str, order: str) -> ParsedDate | None:
    """Find a complete or partial date in `text`. `order`, one of DATE_ORDERS, resolves all-numeric dates."""
    text = remove_time(text)
    for pattern in _DATE_PATTERNS:
        if match := pattern.search(text):
            for groups, violates_order in _generate_field_assignments(match, order):
                with suppress(ValueError, OverflowError):
                    return ParsedDate(*_build_date(groups, text), violates_order)
            if not match[0].isdigit():  # an invalid date must not be reparsed as a partial one
                return None
    return None


def parse_time(text: str) -> int | None:
    """Find a time of day in `text` and return it in seconds since midnight."""
    if not (match := _TIME.search(text)):
        return None
    hour, minute, second = (int(field or 0) for field in match.groups()[:3])
    if match[4] and hour <= 12:
        hour = hour % 12 + 12 * (match[4] in "pP")
    return hour * 3600 + minute * 60 + second if hour < 24 and minute < 60 and second < 60 else None


def _format_ordinal(number: int) -> str:
    return f"{number}{'th' if 10 < number < 14 else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


# Unicode date field symbol -> (required fields, formatter).
DATE_FORMATS: dict[str, tuple[str, Callable[[date], str]]] = {
    "yyyy": ("y", lambda value: f"{value.year:04}"),
    "yy": ("y", lambda value: f"{value.year % 100:02}"),
    "M": ("m", lambda value: str(value.month)),
    "MM": ("m", lambda value: f"{value.month:02}"),
    "MMM": ("m", lambda value: MONTHS[value.month - 1][:3]),
    "MMMM": ("m", lambda value: MONTHS[value.month - 1]),
    "Q": ("m", lambda value: str((value.month + 2) // 3)),
    "d": ("d", lambda value: str(value.day)),
    "dd": ("d", lambda value: f"{value.day:02}"),
    "do": ("d", lambda value: _format_ordinal(value.day)),
    "F": ("d", lambda value: str((value.day + 6) // 7)),
    "EEE": ("ymd", lambda value: WEEKDAYS[value.weekday()][:3]),
    "EEEE": ("ymd", lambda value: WEEKDAYS[value.weekday()]),
    "e": ("ymd", lambda value: str(value.isoweekday())),
    "D": ("ymd", lambda value: str(value.timetuple().tm_yday)),
    "DDD": ("ymd", lambda value: f"{value.timetuple().tm_yday:03}"),
    "w": ("ymd", lambda value: str(value.isocalendar().week)),
    "ww": ("ymd", lambda value: f"{value.isocalendar().week:02}"),
    "YYYY": ("ymd", lambda value: f"{value.isocalendar().year:04}"),
}


def format_date(parsed: ParsedDate | None, symbol: str) -> str:
    """Format one field of DATE_FORMATS, or return "" if `parsed` does not determine it."""
    required, formatter = DATE_FORMATS[symbol]
    return formatter(parsed.value) if parsed and required in parsed.fields else ""


@lru_cache(maxsize=256)
def _compile_time_pattern(pattern: str) -> str:
    return re.sub(r"([Hhmsa])(\1?)", lambda match: f"{{{match[1]}{':02' if match[2] else ''}}}", pattern)


def format_time(seconds: int, pattern: str) -> str:
    """Format seconds since midnight with the Unicode symbols H, h, m, s (doubled: zero-padded) and a (AM or PM)."""
    hour = seconds // 3600 % 24
    return _compile_time_pattern(pattern).format(
        H=hour, h=hour % 12 or 12, m=seconds // 60 % 60, s=seconds % 60, a="AM" if hour < 12 else "PM"
    )
