"""The interface of a rule, its predictions and their pooling, and the value groups that rule searches read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from itp.columns.continuous import SECONDS_PER_DAY
from itp.columns.date_notation import WEEKDAYS
from itp.columns.encoding import Column, EncodedTable

CERTAIN_CONFIDENCE = 0.95 - 1e-9  # at which a rule may resolve a cell or exclude a level
_MAX_CONFIDENCE = 1 - 1e-9
CALENDAR_PARTS = ("year", "month", "day of the month", "weekday", "hour", "day")
# For each part, a shift in seconds that skips none of its values.
PART_STEPS = dict.fromkeys(CALENDAR_PARTS, SECONDS_PER_DAY) | {
    "year": 365 * SECONDS_PER_DAY,
    "month": 14 * SECONDS_PER_DAY,
    "hour": 3600,
}


@dataclass
class RulePrediction:
    """A rule's prediction of one column, with one entry for each row. `value` applies if the cell is not empty."""

    value: np.ndarray  # NaN where not determined
    tolerance: np.ndarray  # the cell lies within this distance of the value; 0 where exact or not determined
    confidence: np.ndarray  # that the value is right; 0 where not determined
    p_empty: np.ndarray  # NaN where the rule does not predict emptiness

    @staticmethod
    def from_values(
        value: np.ndarray, confidence: np.ndarray | float, tolerance: np.ndarray | float = 0.0
    ) -> "RulePrediction":
        """Return a prediction of values that does not predict emptiness."""
        known = np.isfinite(value)
        return RulePrediction(
            np.where(known, value, np.nan),
            np.where(known, tolerance, 0.0),
            known * confidence,
            np.full(len(value), np.nan),
        )

    def round_values(self, round_array: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return `round_array(value)`, except where `value` is exact, as 4.99 x 2 is among multiples of 0.1."""
        return np.where(self.tolerance == 0, self.value, round_array(self.value))


@dataclass
class PooledPrediction(RulePrediction):
    rule_index: np.ndarray  # the rule behind the value, or else behind p_empty; -1 for none


def pool_predictions(predictions: Sequence[RulePrediction], indices: Sequence[int]) -> PooledPrediction:
    """Return the value with the most support, and the most certain `p_empty`. `indices` identifies the rules."""
    rows = np.arange(len(predictions[0].value))
    value = np.array([prediction.value for prediction in predictions])
    tolerance = np.array([prediction.tolerance for prediction in predictions])
    confidence = np.array([prediction.confidence for prediction in predictions])
    p_empty = np.array([prediction.p_empty for prediction in predictions])

    def is_supported(voter: int, other_value: np.ndarray, other_tolerance: np.ndarray) -> np.ndarray:
        # A wide tolerance earns no extra support, or it would collect the votes of two conflicting values.
        radius = tolerance[voter] + np.minimum(tolerance[voter], other_tolerance) + 1e-12 * np.abs(value[voter])
        return np.abs(other_value - value[voter]) <= radius

    voters = np.flatnonzero(confidence.any(axis=1)).tolist()
    votes = np.zeros_like(value)
    for voter in voters:
        votes += is_supported(voter, value, tolerance) * confidence[voter]
    leading = (votes >= votes.max(axis=0) - 1e-9) & (confidence > 0)
    winner = np.where(leading, tolerance - 1e-300 * confidence, np.inf).argmin(axis=0)
    best_value, best_tolerance = value[winner, rows], tolerance[winner, rows]

    # Rules share inputs and fail together, so all but the strongest on each side count for half.
    total, strongest = np.zeros((2, 2, len(rows)))
    for voter in voters:
        agrees = np.abs(best_value - value[voter]) <= tolerance[voter] + best_tolerance + 1e-12 * np.abs(best_value)
        evidence = -np.log1p(-confidence[voter]) * np.array([agrees, ~agrees])
        total += evidence
        strongest = np.maximum(strongest, evidence)
    odds_for, odds_against = np.expm1(np.minimum((total + strongest) / 2, 200))
    best_confidence = np.minimum(odds_for / (odds_for + odds_against + 1), _MAX_CONFIDENCE)

    most_certain = np.where(np.isnan(p_empty), -1, np.abs(p_empty - 0.5) + (p_empty > 0.5)).argmax(axis=0)
    best_p_empty = p_empty[most_certain, rows]
    rule_indices = np.asarray(indices)
    rule = np.where(np.isnan(best_p_empty), -1, rule_indices[most_certain])
    rule = np.where(np.isnan(best_value) | (best_p_empty > 0.5), rule, rule_indices[winner])
    return PooledPrediction(best_value, best_tolerance, best_confidence, best_p_empty, rule)


@dataclass(eq=False)
class Rule(ABC):
    """A relation between columns that holds in nearly every training row: an item of `TableModel.rules`.

    It is a formula, a look-up, an inequality, a unique column, an emptiness condition, a string rule or a relation
    between consecutive rows. ``str(rule)`` describes it and its support.
    Its methods take encoded cells, and are internal.

    Attributes
    ----------
    column_names : tuple
        The names of the rule's columns. The subject of `text` is first.
    columns : tuple of int
        The internal indices of those of its columns that the engine models.
    text : str
        The relation in words or as a formula.
    support_count : int
        The number of training rows that satisfy the rule.
    tested_count : int
        The number of training rows on which it could be tested.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> rows = pd.DataFrame({"city": ["Lyon", "Nice", "Rome", "Pisa"] * 25})
    >>> rows["country"] = ["France", "France", "Italy", "Italy"] * 25
    >>> [rule] = itp.TableModel(effort="quick").fit(rows).rules
    >>> rule.column_names, rule.support_count, rule.tested_count
    (('country', 'city'), 100, 100)
    """

    columns: tuple[int, ...]
    text: str
    support_count: int
    tested_count: int

    def __post_init__(self) -> None:
        self.column_names: tuple[str | int, ...] = ()  # not stored: `TableModel.rules` sets it

    def __str__(self) -> str:
        return f"{self.text}; holds in {self.support_text}"

    def __repr__(self) -> str:
        return f"<{self}>"

    @property
    def support_text(self) -> str:
        """`support_count` and `tested_count` as a phrase."""
        return format_support(self.support_count, self.tested_count)

    @abstractmethod
    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        """Predict a column from the other cells of each row.

        Parameters
        ----------
        cells : EncodedTable
            The encoded rows.
        j : int
            The column index, one of `Rule.columns`.

        Returns
        -------
        RulePrediction
            The prediction for each row.
        """

    @abstractmethod
    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        """Describe the evidence for this rule's prediction of one cell.

        Parameters
        ----------
        cells : EncodedTable
            The encoded rows.
        row : int
            The row index.
        j : int
            The column index, one of `Rule.columns`.
        columns : sequence of Column
            The modelled columns.

        Returns
        -------
        str
            The description.
        """

    def find_violations(self, cells: EncodedTable) -> np.ndarray | None:
        """Find the rows whose values contradict the rule.

        Parameters
        ----------
        cells : EncodedTable
            The encoded rows.

        Returns
        -------
        ndarray of bool, shape (n_rows,), or None
            None if the rule constrains no values.
        """
        return None

    def find_nearest_solution(self, cells: EncodedTable, j: int) -> np.ndarray:
        """Find the values of a column that satisfy the rule and are nearest to the current ones.

        Parameters
        ----------
        cells : EncodedTable
            The encoded rows.
        j : int
            The column index, one of `Rule.columns`.

        Returns
        -------
        ndarray of shape (n_rows,)
            NaN where there is no solution.
        """
        return self.predict_column(cells, j).value

    def find_forbidden_levels(self, cells: EncodedTable, j: int, level_count: int) -> np.ndarray | None:
        """Find the levels of a column that would violate the rule.

        Parameters
        ----------
        cells : EncodedTable
            The encoded rows.
        j : int
            The column index, one of `Rule.columns`.
        level_count : int
            The number of levels of the column.

        Returns
        -------
        ndarray of bool, shape (n_rows, level_count), or None
            None if the rule forbids no levels.
        """
        return None


def format_support(support: int, tested: int) -> str:
    return f"{support:,} of {tested:,} rows"


def smooth_frequency(support: float, tested: float) -> float:
    """Return `support / tested`, smoothed so that it is never 0 or 1."""
    return (support + 0.5) / (tested + 1)


@dataclass
class ValueGroups:
    """The rows of one column, grouped by value."""

    rows: np.ndarray  # the rows that hold a value, in order of value
    starts: np.ndarray  # where each group begins in `rows`
    values: np.ndarray  # each group's value, ascending
    counts: np.ndarray
    row_count: int  # of the column

    @staticmethod
    def from_column(column: np.ndarray) -> "ValueGroups":
        rows = np.flatnonzero(~np.isnan(column))
        rows = rows[np.argsort(column[rows])]
        ordered = column[rows]
        starts = np.flatnonzero(np.diff(ordered, prepend=-np.inf))
        return ValueGroups(rows, starts, ordered[starts], np.diff(starts, append=len(rows)), len(column))

    @cached_property
    def codes(self) -> np.ndarray:
        """Each row's group; -1 where it holds no value."""
        codes = np.full(self.row_count, -1)
        codes[self.rows] = np.repeat(np.arange(len(self.values)), self.counts)
        return codes

    @property
    def mode(self) -> float:
        return float(self.values[self.counts.argmax()])


def extract_calendar_part(seconds: np.ndarray, part: str) -> np.ndarray:
    """Return `part`, one of CALENDAR_PARTS, of timestamps in seconds since 1970."""
    days = np.floor(seconds / SECONDS_PER_DAY)
    if part == "day":
        return days
    if part == "hour":
        return np.floor(seconds / 3600) - 24 * days
    if part == "weekday":
        return (days + 3) % 7  # 1970 began on a Thursday
    known = np.abs(days) < 1e12
    dates = np.where(known, days, 0).astype(np.int64).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    if part == "day of the month":
        number = (dates - months).astype(np.int64) + 1
    else:
        number = months.astype(np.int64) % 12 + 1 if part == "month" else months.astype(np.int64) // 12 + 1970
    return np.where(known, number, np.nan)


def format_calendar_part(value: float, part: str) -> str:
    if part == "day":
        return str(np.datetime64(int(value), "D"))
    return WEEKDAYS[int(value)] if part == "weekday" else str(int(value))
