"""Values that were copied into unrelated rows, in a column whose values otherwise identify their row."""

from collections.abc import Iterator

import numpy as np

from itp.tasks.verify.error_kinds import FindingKind
from itp.tasks.verify.frequent.table import CodedColumn, Suspect

MIN_CELL_COUNT, MIN_SINGLETON_SHARE = 100, 0.7
MIN_COPY_COUNT, MIN_COPIED_VALUES = 3, 2
# Repeats are natural if one value holds more of the cells than this, or if values that occur twice do.
MAX_COPY_SHARE, MAX_PAIR_SHARE = 0.05, 0.04
MIN_TEXT_LENGTH, MIN_TEXT_DIGITS = 10, 3
MAX_CHANCE_REPEATS = 0.002  # expected cells that hold a given number by chance
NEIGHBOUR_COUNT = 10  # on each side of a number, from which the local density is estimated
MAX_SHARED_FREQUENCY = 0.1  # of a value that shows two rows to be related
MAX_RELATED_SHARE = 0.5
COPY_PROBABILITY = 0.9


def find_copied_values(column: CodedColumn, columns: list[CodedColumn]) -> Iterator[Suspect]:
    """Flag the rows that share a value too specific to repeat by chance, and that have nothing else in common."""
    counts = column.count_codes()
    if counts.sum() < MIN_CELL_COUNT or (counts == 1).sum() < MIN_SINGLETON_SHARE * counts.sum():
        return
    if counts.max() > MAX_COPY_SHARE * counts.sum() or 2 * (counts == 2).sum() > MAX_PAIR_SHARE * counts.sum():
        return
    codes = np.flatnonzero(counts >= MIN_COPY_COUNT)
    codes = codes[_are_specific(column, codes)] if len(codes) else codes
    rows = np.flatnonzero(np.isin(column.codes, codes))
    if len(codes) < MIN_COPIED_VALUES:
        return
    is_related = np.zeros(len(rows), bool)
    for other in columns:
        other_counts = other.count_codes()
        is_informative = other.find_rows(other_counts <= MAX_SHARED_FREQUENCY * other_counts.sum())[rows]
        if other is not column and is_informative.any():
            pairs = column.codes[rows] * (other.code_count + 3) + other.codes[rows]
            _, inverse, pair_counts = np.unique(pairs, return_inverse=True, return_counts=True)
            is_related |= is_informative & (pair_counts[inverse] > np.maximum(0.6 * counts[column.codes[rows]], 2))
    # Where most repeats describe one entity, the column is a key, and the other repeats are plausible too.
    if is_related.mean() > MAX_RELATED_SHARE:
        return
    is_copied = np.bincount(column.codes[rows], is_related) == 0
    for row in rows[is_copied[column.codes[rows]]].tolist():
        count = counts[column.codes[row]]
        reason = (
            f"{column.describe_cell(row)}, as in {count - 1} unrelated rows, "
            f"though {(counts == 1).sum():,} of its {counts.sum():,} values are unique"
        )
        yield column.build_suspect(row, FindingKind.COPIED, COPY_PROBABILITY * (1 - 1 / count), reason)


def _are_specific(column: CodedColumn, codes: np.ndarray) -> np.ndarray:
    """Return which of `codes` hold a value that two independent rows would hardly share."""
    if column.holds_texts:
        texts = [column.texts[code] or "" for code in codes.tolist()]
        digit_counts = np.array([sum(map(str.isdigit, text)) for text in texts])
        is_code = np.mean([any(map(str.isdigit, text or "")) for text in column.texts[:200]]) > 0.9
        return (np.array(list(map(len, texts))) >= MIN_TEXT_LENGTH) & (digit_counts >= MIN_TEXT_DIGITS) & is_code
    if column.numbers is None or column.column.kind != "number":
        return np.zeros(len(codes), bool)
    values = np.array([column.column.encode_one(column.get_value(code)) for code in codes.tolist()])
    distinct = np.unique(column.numbers[column.codes >= 0])
    distinct = distinct[~np.isnan(distinct)]
    indices = distinct.searchsorted(values)
    low, high = np.maximum(indices - NEIGHBOUR_COUNT, 0), np.minimum(indices + NEIGHBOUR_COUNT, len(distinct) - 1)
    density = (high - low) / (distinct[high] - distinct[low])
    # A quotient of small numbers, such as 5.333333, is round too. The extremes may be the limits of a scale.
    multiples = values[:, None] * np.arange(1, 61)
    is_fraction = (np.abs(multiples - np.rint(multiples)) < 1e-4).any(1) & (values != np.rint(values))
    steps = np.array([_get_last_digit_step(value) for value in values.tolist()])
    return (density * steps < MAX_CHANCE_REPEATS) & ~is_fraction & (indices > 0) & (indices < len(distinct) - 1)


def _get_last_digit_step(value: float) -> float:
    """Return the place value of the last digit that is not 0: 100 for 9600, and 0.01 for 2.25."""
    mantissa, _, exponent = f"{abs(value):.12e}".partition("e")
    return 10.0 ** (int(exponent) - len(mantissa.rstrip("0")) + 2) if value and exponent else np.inf
