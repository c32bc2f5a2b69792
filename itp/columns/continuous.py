"""The base of the continuous codecs, and the codecs for numbers stored natively, as Python objects or as text."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from itp.columns.date_notation import infer_date_notation
from itp.columns.encoding import (
    MIN_ON_GRID_FRACTION,
    Column,
    get_digit_steps,
    infer_number_step,
    infer_significant_digits,
    round_exact_result,
    to_object_array,
)
from itp.columns.notation import (
    AmbiguousNotationError,
    Notation,
    Texts,
    drop_missing_tokens,
    may_have_digits,
    strip_texts,
)
from itp.columns.number_notation import infer_number_notation
from itp.columns.series import RawColumn, to_number
from itp.errors import ErrorCode, InputError
from itp.stored import stored

MAX_MAGNITUDE = 1e150  # larger values count as infinite, because their squares overflow
# A value at least this large, and this many times the next smaller one, is an overflow or a sentinel such as 9.99e37.
MIN_OVERFLOW_MAGNITUDE = 1e15
MIN_OVERFLOW_RATIO = 1e9
SECONDS_PER_DAY = 86400.0
# YYYYMM, YYYYWW and HHMM: the minimum and maximum of the value, then those of its last two digits.
PACKED_FORMATS = ((1800_01, 2199_12, 1, 12), (1800_01, 2199_53, 1, 53), (0, 24_00, 0, 59))
MAX_PACKED_P_VALUE = 1e-4  # that ordinary integers have such last digits


def infer_notation(
    texts: Texts, *, name: Hashable, decimal: str | None = None, day_first: bool | None = None
) -> Notation | None:
    """Return the notation of `texts`, or None if they are text or codes (00501, phone numbers, long ids).

    Up to a tenth of the cells may fail to parse. `decimal` and `day_first` resolve ambiguous columns, such as
    "1,234" or "01/02/2024". Without them, such a column raises `AmbiguousNotationError`, an `InputError`.
    """
    if decimal not in (None, ".", ","):
        raise InputError(
            f"The decimal mark must be '.' or ',', not {decimal!r}.", code=ErrorCode.INVALID_OPTION, option="decimal"
        )
    cells = strip_texts(texts)
    if not may_have_digits(cells) or not len(cells := drop_missing_tokens(cells)):
        return None
    return infer_number_notation(cells, name=name, decimal=decimal) or infer_date_notation(
        cells, name=name, day_first=day_first
    )


def infer_frame_notation(texts: np.ndarray, name: Hashable) -> Notation | None:
    """Call `infer_notation`, and reword an ambiguity error for a caller who has a frame rather than a file."""
    try:
        return infer_notation(texts, name=name)
    except AmbiguousNotationError as error:
        # The ambiguity may concern only a few unparsed cells, such as a full date among times of day.
        point_notation, comma_notation = (
            infer_notation(texts, name=name, decimal=mark, day_first=mark == ",") for mark in ".,"
        )
        if (
            point_notation
            and comma_notation
            and np.array_equal(point_notation.parse(texts), comma_notation.parse(texts), equal_nan=True)
        ):
            return point_notation
        if not point_notation and not comma_notation:
            return None
        cause = str(error).rpartition(". ")[0]
        raise InputError(
            f"{cause}. Convert the column first (pd.to_datetime(..., dayfirst=), pd.to_numeric), read the file with "
            f"itp.read_table(path, day_first=, decimal=), or pass kinds={{{name!r}: 'category'}}.",
            code=ErrorCode.AMBIGUOUS_NOTATION,
            column=error.column,
        ) from None


def infer_cell_type(values: list[Any], counts: np.ndarray) -> str:
    """Return the name of the most common type among `values`, weighted by `counts`."""
    type_counts: dict[type, int] = {}
    for value, count in zip(values, counts.tolist(), strict=True):
        type_counts[type(value)] = type_counts.get(type(value), 0) + count
    most_common_type = max(type_counts, key=type_counts.__getitem__)
    return "str" if issubclass(most_common_type, str) else most_common_type.__name__


@dataclass(repr=False)
class ContinuousColumn(Column):
    """Base codec for numbers, durations and dates, stored natively, as Python objects or as text."""

    notation: Notation | None = None  # the format of its text cells, if any
    cell_type: str = ""  # if the dtype does not imply it: "str", "Decimal", "date" ...
    max_magnitude: float = MAX_MAGNITUDE  # a value this large is treated like an infinity: it is not encoded

    def _encode_object(self, value: Any) -> float:
        """Encode one cell without using `notation`. Returns NaN on failure."""
        raise NotImplementedError

    def _encode_native(self, raw: RawColumn) -> np.ndarray | None:
        """Encode all cells at once if the dtype is native to this codec, else return None."""
        raise NotImplementedError

    def _to_object(self, value: float) -> Any:
        """Convert an encoded value to `cell_type`, when that is not "str"."""
        raise NotImplementedError

    def _to_text(self, value: float) -> str:
        return self.notation.format(value) if self.notation else self.format_value(value)

    def _to_cell(self, value: float) -> Any:
        if math.isnan(value):
            return None
        return self._to_text(value) if self.cell_type == "str" else self._to_object(value)

    def _encode_text(self, text: str) -> float:
        value = float(self.notation.parse([text])[0]) if self.notation else math.nan
        return self._encode_object(text) if math.isnan(value) else value

    def _encode_any(self, value: Any) -> float:
        return self._encode_text(value.strip()) if isinstance(value, str) else self._encode_object(value)

    @cached_property
    def encoded_missing_codes(self) -> list[float]:
        return [self._encode_any(code) for code in self.missing]

    def encode_one(self, value: Any) -> float:
        number = self._encode_any(value)
        return number if abs(number) < self.max_magnitude and number not in self.encoded_missing_codes else math.nan

    def describe_unreadable(self, value: Any) -> str:
        number = self._encode_any(value) if self.kind == "number" else math.nan
        if math.isinf(number) and "inf" in str(value).lower():
            return "is not finite"
        if abs(number) >= self.max_magnitude:
            return "is many orders of magnitude too large"
        return super().describe_unreadable(value)

    def encode(self, raw: RawColumn) -> tuple[np.ndarray, np.ndarray]:
        values, blank = self._encode_native(raw), raw.blank
        if values is None:
            notation = self.notation if any(raw.texts) else None
            parsed = notation.parse(raw.texts) if notation else np.full(len(raw.texts), np.nan)
            unparsed_indices = np.flatnonzero(np.isnan(parsed))
            parsed[unparsed_indices] = [
                self._encode_object(raw.texts[index] or raw.distinct[index]) for index in unparsed_indices.tolist()
            ]
            values = raw.broadcast_to_rows(parsed, np.nan)
            if any(raw.texts[index] and math.isnan(parsed[index]) for index in unparsed_indices.tolist()):
                blank = blank | raw.missing_tokens
        return np.where((np.abs(values) < self.max_magnitude) & ~blank, values, np.nan), blank

    def adapt_to_input(self, raw: RawColumn, observed: np.ndarray) -> "ContinuousColumn":
        if raw.is_native:
            return self
        if raw.is_parsed and raw.dtype == object:
            return replace(self, notation=None, cell_type="")
        observed = observed & ~raw.missing_tokens
        if not observed.any():
            return self if raw.dtype == object or self.can_restore_numbers(raw) else replace(self, cell_type="str")
        column = replace(self, cell_type=infer_cell_type(*raw.count_values(observed)))
        texts = raw.select_texts(observed)
        unparsed_count = self._count_unparsed(self.notation, texts)
        # Keep the fitted notation unless most cells fail to parse, so that a row's encoding does not depend on its
        # batch.
        if 2 * unparsed_count <= len(texts):
            return column
        inferred = infer_frame_notation(texts, self.name)
        is_better = inferred and inferred.kind == self.kind and self._count_unparsed(inferred, texts) < unparsed_count
        return replace(column, notation=inferred) if is_better else column

    @staticmethod
    def _count_unparsed(notation: Notation | None, texts: np.ndarray) -> int:
        return int(np.isnan(notation.parse(texts)).sum()) if notation and len(texts) else len(texts)

    def render_cells(self, values: np.ndarray, target: RawColumn) -> Any:
        return to_object_array([self._to_cell(value) for value in values.tolist()])


@stored("columns.number_column")
@dataclass(repr=False)
class NumberColumn(ContinuousColumn):
    is_integer: bool = False  # all values at fit were integers
    significant_digits: int = 0  # values are rounded to this many, as well as to `step`; 0 if they are not

    def fit_values(self, values: np.ndarray, precision: type) -> "NumberColumn":
        """A copy with the range and the rounding of finite `values`, which were stored as `precision`."""
        max_magnitude = _infer_max_magnitude(values)
        values = values[np.abs(values) < max_magnitude]
        digit_count, step = infer_significant_digits(values, infer_number_step(values, precision), precision)
        is_integer = bool((values == np.rint(values)).all())
        column = replace(
            self, step=step, is_integer=is_integer, significant_digits=digit_count, max_magnitude=max_magnitude
        )
        if is_integer and step == 1 and not digit_count and (remainder_range := _infer_remainder_range(values)):
            return PackedNumberColumn(**vars(column), remainder_range=remainder_range)
        return column

    def can_restore_numbers(self, raw: RawColumn) -> bool:
        if raw.is_native or self.cell_type == "str":
            return False
        return bool((raw.blank | raw.missing_tokens | raw.match_codes(self.missing)).all())

    def round_to_step(self, values: Any) -> Any:
        if not self.significant_digits:
            return super().round_to_step(values)
        steps = np.maximum(get_digit_steps(values, self.significant_digits), self.step)
        distinct, inverse = np.unique(np.rint(values / steps) * steps, return_inverse=True)
        # Powers of ten are inexact in binary, so only parsing gives the float that a file would hold.
        parsed = np.array([float(f"{value:.12e}") for value in distinct.tolist()])
        return parsed[inverse].reshape(np.shape(values)) + 0.0

    def format_value(self, value: float) -> str:
        if math.isnan(value):
            return ""
        return f"{value + 0.0:.{15 if self.step else 10}g}" if value == self.round_to_step(value) else f"{value:.10g}"

    def decode_one(self, value: float) -> int | float | None:
        if not math.isfinite(value):
            return None
        return int(value) if self.is_integer and not value % 1 else float(value)

    def render_cells(self, values: np.ndarray, target: RawColumn) -> Any:
        return values if target.is_numeric else super().render_cells(values, target)

    def _encode_object(self, value: Any) -> float:
        return float(value) if isinstance(value, bool | np.bool_) else to_number(value)

    def _encode_native(self, raw: RawColumn) -> np.ndarray | None:
        if not raw.is_numeric:
            return None
        if raw.is_float32:
            # 0.1 as a float32 is 0.10000000149, so recover the intended decimal value.
            rounded = self.round_to_step(raw.numbers)
            return np.where(rounded.astype(np.float32) == raw.numbers, rounded, raw.numbers)
        return raw.numbers

    def _to_text(self, value: float) -> str:
        return self.notation.format(value) if self.notation else repr(value).removesuffix(".0")

    def _to_object(self, value: float) -> Any:
        if self.cell_type == "Decimal":
            is_exact = self.step and value == round_exact_result(value, self.step)  # unlike a mean
            return Decimal(repr(float(value if is_exact else self.round_to_step(value))).removesuffix(".0"))
        return int(value) if self.is_integer and value.is_integer() and "float" not in self.cell_type else value


@stored("columns.packed_number_column")
@dataclass(repr=False)
class PackedNumberColumn(NumberColumn):
    """Integers such as YYYYMM or HHMM, whose last two digits lie in `remainder_range`."""

    remainder_range: tuple[int, int] = (0, 99)  # inclusive

    def round_to_step(self, values: Any) -> Any:
        low, high = self.remainder_range
        hundreds = 100 * np.rint((np.rint(values) - (low + high) / 2) / 100)
        return hundreds + np.clip(np.rint(values) - hundreds, low, high)


def _infer_remainder_range(values: np.ndarray) -> tuple[int, int] | None:
    """Return the range of the last two digits of integer `values` if they have one of `PACKED_FORMATS`."""
    distinct = np.unique(values)
    for minimum, maximum, low, high in PACKED_FORMATS:
        is_valid = (distinct >= minimum) & (distinct <= maximum) & (distinct % 100 >= low) & (distinct % 100 <= high)
        if is_valid.any() and is_valid.mean() >= MIN_ON_GRID_FRACTION:
            # Any small count has remainders in a narrow range, so the lowest hundred is no evidence.
            evidence_count = (distinct[is_valid] // 100 > distinct[is_valid][0] // 100).sum()
            if ((high - low + 1) / 100) ** evidence_count < MAX_PACKED_P_VALUE:
                return low, high
    return None


def _infer_max_magnitude(values: np.ndarray) -> float:
    """A bound far above the majority of `values`, which excludes those beyond a gap of `MIN_OVERFLOW_RATIO`."""
    magnitudes = np.abs(values[values != 0])
    if magnitudes.max(initial=0) >= MIN_OVERFLOW_MAGNITUDE:
        upper = np.sort(magnitudes)[(len(magnitudes) - 1) // 2 :]
        is_gap = upper[1:] >= np.maximum(upper[:-1] * MIN_OVERFLOW_RATIO, MIN_OVERFLOW_MAGNITUDE)
        magnitudes = upper[: is_gap.argmax() + 1] if is_gap.any() else upper
    return float(np.clip(magnitudes.max(initial=0) * MIN_OVERFLOW_RATIO, MIN_OVERFLOW_MAGNITUDE, MAX_MAGNITUDE))
