"""Numbers of which many are wrong: values in a second unit, and outliers that are scattered around a narrow bulk."""

from collections.abc import Iterator

import numpy as np

from itp.tasks.verify.error_kinds import MAX_UNCONFIRMED_SHARE, FindingKind
from itp.tasks.verify.frequent.table import CodedColumn, Suspect, measure_association
from itp.tasks.verify.numeric_errors import UNIT_FACTORS

MIN_DISTINCT_COUNT, MIN_ERROR_COUNT, MIN_ERROR_SHARE, MAX_ERROR_SHARE = 15, 5, 0.01, 0.45
MAD_TO_SIGMA = 1.4826
NEAR_SCORE, FAR_SCORE = 3.0, 6.0  # in robust standard deviations
MAX_NEAR_RATIO = 0.5  # of cells between those scores to cells beyond them; a Cauchy tail has 1
MIN_SCATTER = 2.0  # the spread of the outliers, relative to that of the bulk
MIN_UNIT_CELLS, MIN_UNIT_SEPARATION, MAX_UNIT_SPREAD_RATIO = 60, 5.0, 1.6
SCALE_FACTORS = {10.0: "a factor of 10", 100.0: "a factor of 100", 1000.0: "a factor of 1,000", **UNIT_FACTORS}
MAX_ASSOCIATION = 0.25
PROBABILITY = 0.95


def find_wrong_numbers(column: CodedColumn, columns: list[CodedColumn]) -> Iterator[Suspect]:
    """Yield the cells of a number column that lie apart from its bulk, unless another column explains which do."""
    assert column.numbers is not None
    numbers = np.where(column.codes >= 0, column.numbers, np.nan)
    if column.code_count >= MIN_DISTINCT_COUNT and np.count_nonzero(np.nan_to_num(numbers)) >= 2 * MIN_DISTINCT_COUNT:
        yield from list(_find_outliers(column, numbers, columns)) or _find_second_unit(column, numbers, columns)


def _is_error_set(is_wrong: np.ndarray, cell_count: int, column: CodedColumn, columns: list[CodedColumn]) -> bool:
    is_plausible = max(MIN_ERROR_COUNT, MIN_ERROR_SHARE * cell_count) <= is_wrong.sum() <= MAX_ERROR_SHARE * cell_count
    return bool(is_plausible) and measure_association(is_wrong, columns, column) <= MAX_ASSOCIATION


def _estimate_spread(values: np.ndarray) -> float:
    return MAD_TO_SIGMA * float(np.median(np.abs(values - np.median(values))))


def _find_second_unit(column: CodedColumn, numbers: np.ndarray, columns: list[CodedColumn]) -> Iterator[Suspect]:
    """Flag the smaller of two clusters that have the same shape on a log scale, and lie a unit's factor apart."""
    logs = np.log(np.where(numbers > 0, numbers, np.nan))
    ordered = np.sort(logs[numbers > 0])
    if len(ordered) < MIN_UNIT_CELLS or (numbers < 0).any():
        return
    sizes = np.arange(1, len(ordered))
    # Otsu's threshold maximizes the variance between the two clusters.
    split = int((np.cumsum(ordered - ordered.mean())[:-1] ** 2 / (sizes * sizes[::-1])).argmax()) + 1
    minority, majority = sorted((ordered[:split], ordered[split:]), key=len)
    spread, shift = float(majority.std()), float(np.median(minority) - np.median(majority))
    if not 0 < MIN_UNIT_SEPARATION * spread < abs(shift) or len(np.unique(minority)) < MIN_ERROR_COUNT:
        return
    factor = min(SCALE_FACTORS, key=lambda factor: abs(np.log(factor) - abs(shift)))
    tolerance = spread * (0.2 + 3 / len(minority) ** 0.5)
    is_same_shape = abs(np.log(minority.std() / spread)) < np.log(MAX_UNIT_SPREAD_RATIO) + 2 / len(minority) ** 0.5
    is_wrong = (logs >= minority[0]) & (logs <= minority[-1])
    if abs(np.log(factor) - abs(shift)) > tolerance or not is_same_shape:
        return
    if _is_error_set(is_wrong, len(ordered), column, columns):
        kind = FindingKind.UNIT if factor in UNIT_FACTORS else FindingKind.DECIMAL
        for row in np.flatnonzero(is_wrong).tolist():
            encoded = float(column.column.round_to_step(numbers[row] / factor ** np.sign(shift)))
            value = column.column.decode_one(encoded)
            reason = (
                f"{column.describe_cell(row)}, one of {len(minority):,} cells that seem to be in another unit "
                f"({SCALE_FACTORS[factor]}); it may be {column.format_value(value)}"
            )
            suspect = column.build_suspect(row, kind, PROBABILITY, reason, value, MAX_UNCONFIRMED_SHARE)
            suspect.encoded = encoded
            yield suspect


def _find_outliers(column: CodedColumn, numbers: np.ndarray, columns: list[CodedColumn]) -> Iterator[Suspect]:
    """Flag the far values of a column whose density drops sharply and then stays flat, which no heavy tail does."""
    has_value = np.nan_to_num(numbers) != 0  # 0 often means "none", however far the other values are
    # On this scale a skewed column has a short tail, and a column far from 0 keeps its shape.
    scaled = np.arcsinh(numbers / np.median(np.abs(numbers[has_value])))
    distinct, counts = np.unique(scaled[has_value], return_counts=True)
    sample = np.repeat(distinct, np.minimum(counts, max(has_value.sum() // 20, 1)))
    if not (spread := _estimate_spread(sample)):
        return
    scores = np.where(has_value, np.abs(scaled - np.median(sample)) / spread, 0)
    is_far, is_near = scores > FAR_SCORE, (scores > NEAR_SCORE) & (scores <= FAR_SCORE)
    far_values = np.unique(scaled[is_far])
    is_scattered = len(far_values) > is_far.sum() / 2 and _estimate_spread(far_values) > MIN_SCATTER * spread
    if not is_scattered or is_near.sum() > MAX_NEAR_RATIO * is_far.sum():
        return
    if _is_error_set(is_far, int(has_value.sum()), column, columns):
        bulk = np.quantile(numbers[has_value & ~is_far], [0.05, 0.95], method="nearest")
        low, high = (column.format_value(column.column.decode_one(end)) for end in bulk)
        for row in np.flatnonzero(is_far).tolist():
            reason = (
                f"{column.describe_cell(row)}, one of {is_far.sum():,} scattered values far from the rest, "
                f"of which nine in ten are {low} to {high}"
            )
            yield column.build_suspect(row, FindingKind.OUTLIER, PROBABILITY, reason)
