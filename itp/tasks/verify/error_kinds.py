"""The kinds of error, their rates in a table, and repair candidates."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum

import numpy as np

TABLE_PRIOR = 2000  # cells: the weight of the prior rates against a table's own
COLUMN_PRIOR = 15.0  # errors: the weight of the table's rates against a column's own
MIN_MISFITS_PER_CORRUPTION = 2.0
MIN_RATE_FACTOR = 0.1  # of the prior rates: a long and clean table may still hold one error
MAX_RATE = 0.05
EM_ITERATIONS = 12
MAX_UNCONFIRMED_SHARE = 0.85  # of a repair that no independent evidence confirms; below the default confidence
MAX_UNFLAGGED_PROBABILITY = 0.49


class FindingKind(StrEnum):
    """The values of the `kind` column of `Report.findings`. They are part of the public API."""

    MISFIT = "misfit"
    RULE = "rule"
    DECIMAL = "decimal"
    SIGN = "sign"
    UNIT = "unit"
    SWAPPED_DIGITS = "swapped_digits"
    DIGIT = "digit"
    PLACEHOLDER = "placeholder"
    OUTLIER = "outlier"
    NOT_BLANK = "not_blank"
    BLANK = "blank"
    TYPO = "typo"
    VARIANT = "variant"
    PATTERN = "pattern"
    UNREADABLE = "unreadable"
    SPIKE = "spike"
    STUCK = "stuck"
    CONFLICT = "conflict"
    NOTATION = "notation"
    COPIED = "copied"


class ErrorKind(IntEnum):
    """The internal error mechanisms. A value is an index into the arrays of rates and likelihoods."""

    MISFIT = 0  # a value that fits the column but not the row
    RULE = 1
    TENFOLD = 2
    SCALE = 3  # by 100 or 1,000
    SIGN = 4
    UNIT = 5
    FIRST_DIGITS_SWAPPED = 6
    DIGITS_SWAPPED = 7
    DIGIT = 8
    PLACEHOLDER = 9
    OUTLIER = 10
    NOT_BLANK = 11
    # The remaining kinds are detected within the column, and have their own odds instead of a learned rate.
    BLANK = 12
    TYPO = 13
    VARIANT = 14
    PATTERN = 15
    TEXT_PLACEHOLDER = 16
    UNREADABLE = 17


LEARNED_RATE_COUNT = int(ErrorKind.BLANK)
FINDING_KINDS: dict[ErrorKind, str] = {
    ErrorKind.MISFIT: FindingKind.MISFIT.value,
    ErrorKind.RULE: FindingKind.RULE.value,
    ErrorKind.TENFOLD: FindingKind.DECIMAL.value,
    ErrorKind.SCALE: FindingKind.DECIMAL.value,
    ErrorKind.SIGN: FindingKind.SIGN.value,
    ErrorKind.UNIT: FindingKind.UNIT.value,
    ErrorKind.FIRST_DIGITS_SWAPPED: FindingKind.SWAPPED_DIGITS.value,
    ErrorKind.DIGITS_SWAPPED: FindingKind.SWAPPED_DIGITS.value,
    ErrorKind.DIGIT: FindingKind.DIGIT.value,
    ErrorKind.PLACEHOLDER: FindingKind.PLACEHOLDER.value,
    ErrorKind.OUTLIER: FindingKind.OUTLIER.value,
    ErrorKind.NOT_BLANK: FindingKind.NOT_BLANK.value,
    ErrorKind.BLANK: FindingKind.BLANK.value,
    ErrorKind.TYPO: FindingKind.TYPO.value,
    ErrorKind.VARIANT: FindingKind.VARIANT.value,
    ErrorKind.PATTERN: FindingKind.PATTERN.value,
    ErrorKind.TEXT_PLACEHOLDER: FindingKind.PLACEHOLDER.value,
    ErrorKind.UNREADABLE: FindingKind.UNREADABLE.value,
}
PRIOR_RATES = 1e-4 * np.array(
    [5, 5, 1, 0.5, 0.2, 0.3, 0.5, 0.5, 1, 1, 0.3, 2, *[1e4] * (len(ErrorKind) - LEARNED_RATE_COUNT)]
)


@dataclass
class RepairCandidates:
    """Possible true values of cells, as parallel arrays with any number of entries for each cell."""

    cells: np.ndarray
    values: np.ndarray
    kinds: np.ndarray
    weights: np.ndarray  # likelihood of the observed value, given this true value and kind

    @classmethod
    def from_mask(
        cls, keep: np.ndarray, values: np.ndarray, kind: ErrorKind, weights: np.ndarray | float
    ) -> "RepairCandidates":
        """Select the entries in `keep` from arrays with one row for each cell."""
        kept = keep.nonzero()
        return cls(kept[0], values[kept], np.full(len(kept[0]), kind), np.broadcast_to(weights, keep.shape)[kept])

    @classmethod
    def concatenate_all(cls, parts: list["RepairCandidates"]) -> "RepairCandidates":
        none = (np.zeros(0, int), np.zeros(0), np.zeros(0, int), np.zeros(0))
        return cls(*map(np.concatenate, zip(none, *(vars(part).values() for part in parts), strict=True)))

    def __getitem__(self, entries: np.ndarray) -> "RepairCandidates":
        return RepairCandidates(*(part[entries] for part in vars(self).values()))

    def broadcast_to_cells(self, codes: np.ndarray) -> "RepairCandidates":
        """Map candidates of distinct values to cells. `codes` is each cell's value index, or -1."""
        order = np.argsort(self.cells, kind="stable")
        starts, ends = (self.cells[order].searchsorted(codes, side) for side in ("left", "right"))
        counts = ends - starts
        result = self[order[np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)]]
        result.cells = np.repeat(np.arange(len(codes)), counts)
        return result


def compute_rarity_odds(count: np.ndarray | float, row_count: int) -> np.ndarray:
    """Return the odds that an anomaly seen `count` times is an error; a frequent one is a convention."""
    return np.minimum(((1 + 0.2 * row_count**0.5) / np.maximum(count, 1)) ** 3, 30)


def fit_error_rates(ratios: np.ndarray) -> np.ndarray:
    """Fit (n_columns, n_kinds) error rates to `CellScores.ratios` by EM, assuming at most one error in a row."""
    rates = np.tile(PRIOR_RATES, (ratios.shape[1], 1))
    # Columns in which a kind cannot occur do not count toward its table-wide rate.
    cells = (ratios.any(2).sum(0)[:, None] * ratios[..., :LEARNED_RATE_COUNT].any(0)).astype(float)
    for _ in range(EM_ITERATIONS):
        odds = np.einsum("rjc,jc->rj", ratios, rates[:, : LEARNED_RATE_COUNT + 1])
        fractions = 1 / (1 + odds.sum(1))
        errors = np.einsum("rjc,r->jc", ratios[..., :LEARNED_RATE_COUNT], fractions) * rates[:, :LEARNED_RATE_COUNT]
        table = (errors.sum(0) + TABLE_PRIOR * PRIOR_RATES[:LEARNED_RATE_COUNT]) / (cells.sum(0) + TABLE_PRIOR)
        table = np.maximum(table, MIN_RATE_FACTOR * PRIOR_RATES[:LEARNED_RATE_COUNT])
        # The engines absorb many misfits as noise, so their rate is tied to that of the easily detected corruptions.
        table[ErrorKind.MISFIT] = max(
            table[ErrorKind.MISFIT], MIN_MISFITS_PER_CORRUPTION * table[ErrorKind.TENFOLD : ErrorKind.PLACEHOLDER].sum()
        )
        rates[:, :LEARNED_RATE_COUNT] = np.minimum((errors + COLUMN_PRIOR) / (cells + COLUMN_PRIOR / table), MAX_RATE)
    return rates
