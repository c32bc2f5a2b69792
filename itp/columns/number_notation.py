"""Infer, parse and format the notation of numbers: decimal marks, thousands separators, currencies and units."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itp.columns.notation import (
    AmbiguousNotationError,
    Notation,
    Texts,
    cast_texts,
    ends_in_digit,
    find_empty_texts,
    get_string_buffers,
    get_text_bytes,
    is_mostly_parsed,
    match_pattern,
    sample_texts,
    strip_texts,
    take_bytes,
)
from itp.errors import ErrorCode
from itp.stored import stored

_SPACES = " \u00a0\u202f\u2009"
_MINUS = "-\u2212\u2013"  # hyphen, minus sign, en dash
_GROUP_SEPARATORS = "'\u2019" + _SPACES  # thousands separators other than "." and ","
_OPTIONAL_SPACES = f"[{_SPACES}]*"
_SYMBOL = (
    r"(?:US|AU|CA|NZ|HK|[ACRS])?\$|[€£¥￥₹₩₽₺₪₫₴₦₱฿¢%‰]|zł|Kč|kr\.?|Rs\.?|Fr\."
    r"|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR"
)
_UNIT = r"km/h|m/s|mph|kWh|kW|kcal|mmHg|min|lbs|lb|oz|ft|m²|m2|[kmµ]?g|m[lL]|[kcm]m|m|°[CF]?"
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # full-width forms to ASCII
_FLOAT_PATTERN = r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$|^[-+]?(?i:inf|infinity)$"
_SYMBOL_OR_UNIT, _NEGATIVE = re.compile(f"{_SYMBOL}|{_UNIT}"), re.compile(f"[{_MINUS}(]")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_CODE_NAME = re.compile(
    r"(?i)code|icd|diagnos|version|release|section|chapter|clause|paragraph|question|(?<![a-z])(dx|diag|wbs|id)(?![a-z])"
)
_MEASURE_NAME = re.compile(r"(?i)price|cost|amount|total|rat(e|ing|io)|score|weight|height|length|size|dose|value|fee")
_NUMBER_PATTERN = re.compile(
    rf"(?P<before>[{_MINUS}+(]?(?:(?:{_SYMBOL}){_OPTIONAL_SPACES})?[{_MINUS}+(]?)"
    rf"(?P<digits>[.,]?[0-9](?:[0-9.,{_GROUP_SEPARATORS}]*[0-9])?\.?)(?P<exponent>[eE][-+]?[0-9]+)?"
    rf"(?P<after>[-)]?(?:{_OPTIONAL_SPACES}(?:{_SYMBOL}|{_UNIT}))?[-)]?)"
)


def _build_digits_pattern(decimal: str) -> str:
    """Return a regex for digits with this decimal mark, in groups of three or in Indian grouping."""
    mark, other = (r"\.", ",") if decimal == "." else (",", r"\.")
    group = f"[{other}{_GROUP_SEPARATORS}]"
    integer_part = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})"
    return rf"(?:{integer_part}(?:{mark}[0-9]*)?|{mark}[0-9]+)"


_DIGIT_PATTERNS = {decimal: re.compile(_build_digits_pattern(decimal)) for decimal in ".,"}


@stored("columns.number_notation")
@dataclass(frozen=True)
class NumberNotation(Notation):
    """A number format. A percentage is not rescaled: "12.5%" parses to 12.5."""

    kind: ClassVar[Literal["number", "date"]] = "number"

    decimal: str = "."
    thousands: str = ""
    symbol: str = ""  # the one currency sign, percent sign or unit allowed
    positive: str = "{}"  # template around the digits, such as "${}" or "+{}%"
    negative: str = "-{}"
    min_decimals: int = 0
    max_decimals: int | None = None  # None: as many as the value needs
    leading_zero: bool = True  # 0.17 rather than .17
    exponent: str = ""  # "e" or "E" where the column is in scientific notation
    # Where `max_decimals` is None, magnitudes outside this range are written with `mixed_exponent`, as "%g" does.
    positional_range: tuple[float, float] = (1e-7, 1e16)
    mixed_exponent: str = "e"
    min_significant_digits: int = 0  # trailing zeros pad a value to this many: 0.500 beside 0.0123

    def parse(self, texts: Texts) -> np.ndarray:
        cells = strip_texts(texts)
        values, plain = None, np.zeros(len(cells), bool)
        if self.decimal == "." and not self.symbol and not self.thousands:
            # One invalid cell fails the whole cast. The slower path below then parses the column.
            with contextlib.suppress(pa.ArrowInvalid):
                candidates = ends_in_digit(cells)
                values, plain = cast_texts(cells, candidates, pa.float64()), candidates
        values = np.full(len(cells), np.nan) if values is None else values
        if (formatted := ~plain & ~find_empty_texts(cells)).any():
            values[formatted] = self._parse_formatted(cells.filter(formatted))
        return values

    def _parse_formatted(self, cells: pa.Array) -> np.ndarray:
        """Parse cells that may have symbols, group separators, parentheses or full-width digits."""
        encoded = cells.dictionary_encode()
        texts = encoded.dictionary
        if match_pattern(texts, r"[\x{FF01}-\x{FF5E}]").any():
            texts = pa.array([text.translate(_FULL_WIDTH) for text in texts.to_pylist()])
        if self.symbol:
            symbol = re.escape(self.symbol)
            texts = pc.replace_substring_regex(
                texts, f"^([{_MINUS}+(]?){symbol}{_OPTIONAL_SPACES}|{_OPTIONAL_SPACES}{symbol}([-)]?)$", r"\1\2"
            )
        digits = _build_digits_pattern(self.decimal) + r"(?:[eE][-+]?\d+)?"
        valid = match_pattern(texts, rf"^(?:[{_MINUS}+]?{digits}|\({digits}\)|{digits}-|[-+]?(?i:inf|infinity))$")
        texts = texts.filter(valid)
        sign = np.where(match_pattern(texts, rf"^[{_MINUS}(]|-$"), -1.0, 1.0)
        grouping = "," if self.decimal == "." else "."
        texts = pc.replace_substring_regex(texts, f"^[{_MINUS}+(]|[-)]$|[{grouping}{_GROUP_SEPARATORS}]", "")
        texts = pc.replace_substring(texts, ",", ".")
        is_float = match_pattern(texts, _FLOAT_PATTERN)
        values = np.full(len(valid), np.nan)
        values[np.flatnonzero(valid)[is_float]] = sign[is_float] * texts.filter(is_float).cast(pa.float64()).to_numpy()
        return values[encoded.indices.to_numpy()]

    def format(self, value: float) -> str:
        if not math.isfinite(value):
            return "" if math.isnan(value) else str(float(value))
        digits = self._format_digits(abs(float(value)))
        if not digits.strip("0.,"):
            return self.positive.replace("+", "").replace("{}", digits)
        return (self.negative if value < 0 else self.positive).replace("{}", digits)

    def format_all(self, values: np.ndarray) -> list[str]:
        """Apply `format` to each value, vectorized for values that need no rounding or grouping."""
        digits = pa.array(np.abs(values)).cast(pa.string())
        groups = pc.extract_regex(digits, r"^(?P<whole>\d+)\.?(?P<fraction>\d*)$")
        integer_part, fraction = groups.field("whole"), pc.utf8_rpad(groups.field("fraction"), self.min_decimals, "0")
        decimals = pc.binary_length(fraction).to_numpy()
        fast_path = groups.is_valid().to_numpy(zero_copy_only=False) & (values != 0) & (not self.exponent)
        fast_path &= (np.abs(values) < (1000 if self.thousands else 1e15)) & (np.abs(values) >= 1 - self.leading_zero)
        fast_path &= decimals <= (np.inf if self.max_decimals is None else self.max_decimals)
        fast_path &= (np.abs(values) >= self.positional_range[0]) & (np.abs(values) < self.positional_range[1])
        fast_path &= not self.min_significant_digits
        digits = pc.if_else(
            decimals > 0, pc.binary_join_element_wise(integer_part, fraction, self.decimal), integer_part
        )
        # Use the digits as the separator that joins a template's prefix and suffix.
        signed = (
            pc.binary_join_element_wise(*template.split("{}"), digits) for template in (self.negative, self.positive)
        )
        texts = pc.if_else(values < 0, *signed).to_numpy(zero_copy_only=False)
        texts[~fast_path] = [self.format(value) for value in values[~fast_path].tolist()]
        return texts.tolist()

    def _format_digits(self, magnitude: float) -> str:
        low, high = self.positional_range
        if self.exponent or (self.max_decimals is None and magnitude and not low <= magnitude < high):
            min_decimals = self.min_decimals if self.exponent else max(self.min_significant_digits - 1, 0)
            text = np.format_float_scientific(magnitude, self.max_decimals, min_digits=min_decimals, trim="k")
            return text.replace(".e", "e").replace(".", self.decimal).replace("e", self.exponent or self.mixed_exponent)
        integer_part, _, fraction = np.format_float_positional(magnitude, self.max_decimals).partition(".")
        fraction = fraction.rstrip("0").ljust(self.min_decimals, "0")
        if magnitude:
            fraction += "0" * (self.min_significant_digits - len((integer_part + fraction).lstrip("0")))
        if self.thousands:
            integer_part = f"{int(integer_part):,}".replace(",", self.thousands)
        if integer_part == "0" and fraction and not self.leading_zero:
            integer_part = ""
        return integer_part + self.decimal + fraction if fraction else integer_part


def infer_number_notation(cells: pa.Array, *, name: Hashable, decimal: str | None) -> NumberNotation | None:
    """Return the notation of the non-blank `cells`, or None if they are not numbers."""
    sample = [text if text.isascii() else text.translate(_FULL_WIDTH) for text in sample_texts(cells, 1000).to_pylist()]
    sample = [text for text in sample if text.lower().lstrip("+-") not in ("inf", "infinity")]
    number_matches = [match for match in map(_NUMBER_PATTERN.fullmatch, sample) if match]
    if not is_mostly_parsed(len(number_matches), len(sample)):
        return None
    symbol = _find_most_common(
        (
            sign
            for match in number_matches
            if match["before"] or match["after"]
            for sign in _SYMBOL_OR_UNIT.findall(match[0])
        ),
        "",
    )
    mark = _infer_decimal_mark([match["digits"] for match in number_matches], symbol, name, decimal)
    notation = _build_notation(
        [match for match in number_matches if _DIGIT_PATTERNS[mark].fullmatch(match["digits"])], mark, symbol
    )
    parsed = ~np.isnan(notation.parse(sample))
    if (
        not is_mostly_parsed(int(parsed.sum()), len(sample))
        or _is_categorical(sample, parsed)
        or _is_code_column(cells)
    ):
        return None
    if notation.min_decimals != notation.max_decimals and not symbol and _are_dotted_codes(cells, sample, name):
        return None
    return notation if len(cells) == len(sample) else _extend_max_decimals(notation, cells)


def _extend_max_decimals(notation: NumberNotation, cells: pa.Array) -> NumberNotation:
    """Raise `max_decimals` to the maximum over all `cells`, which a sample can miss."""
    mark = ord(notation.decimal)
    if notation.max_decimals is None or notation.exponent or not (get_text_bytes(cells) == mark).any():
        return notation
    offsets, data = get_string_buffers(cells)
    # A cell cannot have more decimals if its mark is at the usual offset, or one byte later.
    indices = np.flatnonzero(take_bytes(data, offsets[1:] - (notation.max_decimals + 1)) != mark)
    if notation.max_decimals > 1:  # the last byte may be the point of "kr."
        indices = indices[take_bytes(data, offsets[indices + 1] - notation.max_decimals) != mark]
    cells = cells.take(indices[offsets[indices + 1] - offsets[indices] > notation.max_decimals + 1])
    mark_indices = pc.find_substring(cells, notation.decimal).to_numpy()
    longer = (mark_indices >= 0) & (pc.binary_length(cells).to_numpy() - mark_indices - 1 > notation.max_decimals)
    if not longer.any():
        return notation
    texts = cells.filter(longer).unique()
    fractions = pc.extract_regex(texts.filter(~np.isnan(notation.parse(texts))), rf"\{notation.decimal}(?P<f>\d*)")
    max_decimals = pc.max(pc.binary_length(fractions.field("f"))).as_py() or 0
    return replace(notation, max_decimals=max(notation.max_decimals, max_decimals))


def _infer_decimal_mark(numbers: list[str], symbol: str, name: Hashable, preferred: str | None) -> str:
    point_count, comma_count = (len(list(filter(_DIGIT_PATTERNS[mark].fullmatch, numbers))) for mark in ".,")
    # One typo such as "1,5" in a long column of integers must not imply a decimal comma.
    if point_count > comma_count or comma_count - point_count > len(numbers) // 200:
        return "." if point_count > comma_count else ","
    ambiguous = list(filter(_AMBIGUOUS_NUMBER.fullmatch, numbers))
    if not ambiguous:
        return preferred if preferred and point_count == comma_count else "."
    if preferred:
        return preferred
    # A comma before exactly three digits is a thousands separator if there are also integers or one of these
    # currencies.
    if "." in ambiguous[0] or len(ambiguous) < len(numbers) or symbol in ("$", "£", "¥", "₹"):
        return "."
    raise AmbiguousNotationError(
        f"Column {name!r}: {ambiguous[0]!r} could be {ambiguous[0].replace(',', '')} "
        f"or {ambiguous[0].replace(',', '.')}. "
        "Name the decimal mark with --decimal . or --decimal , (in Python, decimal=).",
        code=ErrorCode.AMBIGUOUS_NOTATION,
        column=name,
        option="decimal",
    )


def _build_notation(number_matches: list[re.Match[str]], mark: str, symbol: str) -> NumberNotation:
    """Build a notation from the most common formatting among `number_matches`."""
    split = [match["digits"].partition(mark) for match in number_matches]
    decimal_counts = [len(fraction) for _, _, fraction in split] or [0]
    modal_decimals = _find_most_common(map(str, decimal_counts), "0")
    fixed = decimal_counts.count(int(modal_decimals)) >= 0.95 * len(decimal_counts) and int(modal_decimals) > 0
    group_separators = [integer_part.lstrip("0123456789")[:1] for integer_part, _, _ in split if len(integer_part) > 3]
    zero_prefixes = [integer_part for integer_part, _, fraction in split if fraction and integer_part in ("", "0")]
    templates = [(match["before"] + "{}" + match["after"], match["digits"]) for match in number_matches]
    negative_templates = set(filter(_NEGATIVE.search, {template for template, _ in templates}))
    negatives = [template for template, _ in templates if template in negative_templates]
    has_mixed_exponents = 0 < sum(bool(match["exponent"]) for match in number_matches) < len(number_matches)
    positive = _find_most_common(
        (template for template, digits in templates if template not in negative_templates and digits.strip("0.,")), ""
    )
    positive = positive or re.sub(f"[{_MINUS}()]", "", _find_most_common((template for template, _ in templates), "{}"))
    notation = NumberNotation(
        decimal=mark,
        thousands=_find_most_common(group_separators, ""),
        symbol=symbol,
        positive=positive,
        negative=_find_most_common(negatives, "-" + positive.replace("+", "")),
        min_decimals=int(modal_decimals) if fixed else min(*decimal_counts, 2),
        max_decimals=None if has_mixed_exponents else max(decimal_counts),
        leading_zero=_find_most_common(zero_prefixes, "0") == "0",
        exponent=_find_most_common(((match["exponent"] or "")[:1] for match in number_matches), ""),
        min_significant_digits=0 if fixed and not has_mixed_exponents else _infer_padded_digits(split),
    )
    return _fit_positional_range(notation, number_matches) if has_mixed_exponents else notation


def _infer_padded_digits(split: list[tuple[str, str, str]]) -> int:
    """The number of significant digits that trailing zeros pad the (whole, mark, fraction) cells to; 0 if none do."""
    digits = [(integer_part + fraction).lstrip("0") for integer_part, _, fraction in split if fraction]
    lengths = {len(text) for text in digits if text}
    is_padded = len(lengths) == 1 and sum(text.endswith("0") for text in digits) > 1
    return lengths.pop() if is_padded and all(map(str.isdigit, filter(None, digits))) else 0


def _fit_positional_range(notation: NumberNotation, number_matches: list[re.Match[str]]) -> NumberNotation:
    """Return `notation` with the range of magnitudes in which `number_matches` have no exponent."""
    exponents = [match["exponent"] for match in number_matches if match["exponent"]]
    powers = np.clip([float(exponent[1:]) for exponent in exponents], -300, 300)
    positional = notation.parse([match["digits"] for match in number_matches if not match["exponent"]])
    seen = np.floor(np.log10(positional[(positional > 0) & np.isfinite(positional)]))
    low = min(powers[powers < 0].max(initial=-8) + 1, seen.min(initial=0))
    high = max(powers[powers > 0].min(initial=16), seen.max(initial=0) + 1)
    return replace(
        notation,
        exponent="",
        mixed_exponent=_find_most_common((exponent[0] for exponent in exponents), "e"),
        positional_range=(float(f"1e{low:.0f}"), float(f"1e{min(high, 300):.0f}")),
    )


def _is_categorical(sample: list[str], parsed: np.ndarray) -> bool:
    """Return whether a few distinct numbers occur with a recurring non-number, as in 1, 2, 3, "4+"."""
    words = Counter(text for text, number in zip(sample, parsed, strict=True) if not number)
    return max(words.values(), default=0) >= max(5, 0.02 * len(sample)) and len(set(sample)) - len(words) <= 12


def _is_code_column(cells: pa.Array) -> bool:
    """Return whether parsing would lose information, as for postcodes, phone numbers and long ids."""
    offsets, data = get_string_buffers(cells)
    lengths = np.subtract(offsets[1:], offsets[:-1], out=np.empty(len(cells), np.int32), casting="unsafe")
    first_bytes = take_bytes(data, offsets[:-1])
    has_code_prefix = (first_bytes == ord("0")) | (first_bytes == ord("+"))
    indices = np.flatnonzero((has_code_prefix & (lengths > 1)) | (lengths > 15))
    if not len(indices := indices[take_bytes(data[1:], offsets[indices]) != ord(".")]):
        return False
    candidates = cells.take(indices)
    candidates = candidates.filter(pc.invert(pc.match_substring(candidates, ".")))
    long_integers = candidates.filter(match_pattern(candidates, r"^-?[1-9]\d{15,}$")).unique().to_pylist()
    if any(len(text) > 18 or abs(int(text)) > 2**53 for text in long_integers):
        return True
    padded = candidates.filter(match_pattern(candidates, r"^(?:0[\d ]*\d|\+\d[\d ]{8,})$"))
    if not len(padded):
        return False
    same_width = pc.mean(pc.equal(pc.utf8_length(cells), len(padded[0].as_py()))).as_py()
    return len(padded) > 0.02 * len(cells) or same_width > 0.9


def _are_dotted_codes(cells: pa.Array, sample: list[str], name: Hashable) -> bool:
    """Whether trailing zeros distinguish values, as in the diagnoses 250.0 and 250.00 or the sections 1.1 and 1.10.

    Measurements are sometimes written both ways too, so the name or the pattern of the zeros must show a code.
    """
    if _MEASURE_NAME.search(str(name)):
        return False
    has_code_name = bool(_CODE_NAME.search(str(name)))
    texts = cells.unique().to_pylist() if has_code_name else sample
    padded = {text for text in texts if text[-1] == "0" and re.fullmatch(r"\d+\.\d+0", text)}
    counts = Counter(texts) if padded else Counter()
    pairs = [(text[:-1], text) for text in padded if text[:-1] in counts]
    if has_code_name:
        # In 1.9, 1.10, 1.11 the zero matters even without a 1.1.
        return bool(pairs) or any(text.endswith(".10") and text[:-2] + "9" in counts for text in padded)
    if not pairs:
        return False
    # Outline numbering counts 1.9, 1.10, 1.11, and has neither 1.05 nor a 1.20 without a 1.19.
    numbered = [text.split(".") for text in padded]
    if not any(re.search(r"\.0\d", text) for text in counts) and all(
        sum(f"{major}.{int(minor) - step}" in counts for step in range(1, 10)) >= 8 for major, minor in numbered
    ):
        return len(sample) < 3 * len(counts) or min(counts[long] / counts[short] for short, long in pairs) > 0.2
    # Inconsistent padding would affect all values alike; here it recurs in a few, and never in the other frequent ones.
    paired = {text for pair in pairs for text in pair}
    padded_fraction = sum(counts[long] for _, long in pairs) / sum(counts[text] for text in paired)
    others = [count for text, count in counts.items() if text not in paired and re.fullmatch(r"\d+\.\d", text)]
    is_recurring = len(sample) >= 3 * len(counts) and min(counts[text] for text in paired) >= 3
    return (
        is_recurring
        and len(others) >= 2 * len(pairs)
        and padded_fraction > 0.2
        and (1 - padded_fraction) ** sum(others) < 1e-3
    )


def _find_most_common(items: Iterable[str], default: str) -> str:
    counts = Counter(items)
    return counts.most_common(1)[0][0] if counts else default
