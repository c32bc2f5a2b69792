"""The interface of a constraint, which is a rule that excludes values, and uniqueness, which is its simplest kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import bdtrc

from itp.columns.encoding import Column, EncodedTable
from itp.engine.rules.base import Rule, RulePrediction, ValueGroups
from itp.stored import stored

_MIN_SHARED_FRACTION, _MAX_SYSTEMATIC_P_VALUE = 0.8, 1e-3
_MIN_ADJACENT_PAIRS = 30  # of values one step apart; independent values would have half as many ties
_MAX_TIE_RATIO = 0.02  # of ties to those pairs


@dataclass(eq=False, repr=False)
class Constraint(Rule):
    """A rule that restricts the experts' distribution of a cell, but never deduces the cell."""

    is_implied: bool = field(default=False, kw_only=True)  # by other rules, so it is enforced but not listed

    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        return RulePrediction.from_values(np.full(len(cells), np.nan), 0.0)

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        return str(self)

    def find_violations(self, cells: EncodedTable) -> np.ndarray:
        return np.zeros(len(cells), bool)

    def find_nearest_solution(self, cells: EncodedTable, j: int) -> np.ndarray:
        limits = self.compute_limits(cells, j)
        return (
            cells.values[:, j] if limits is None else np.fmin(np.fmax(cells.values[:, j], limits[:, 0]), limits[:, 1])
        )

    def compute_limits(self, cells: EncodedTable, j: int) -> np.ndarray | None:
        """Return the lowest and highest allowed value of column `j`, (n_rows, 2), NaN where there is no limit."""
        return None

    def find_forbidden_values(self, cells: EncodedTable, j: int, candidates: np.ndarray) -> np.ndarray | None:
        """Return an (n_rows, n_candidates) mask of the `candidates` for column `j` that would violate the rule."""
        return None


def has_systematic_exceptions(rule: Constraint, cells: EncodedTable, applies: np.ndarray) -> bool:
    """Return whether nearly all violations share a value that is rare in the rows where the rule `applies`.

    Errors are independent of the other columns, so such violations are true exceptions, as holidays are.
    """
    exceptions = cells.values[rule.find_violations(cells)]
    if len(exceptions) < 2:
        return False
    medians = np.sort(exceptions, 0)[len(exceptions) // 2]
    counts = (exceptions == medians).sum(0)
    shared = np.setdiff1d(np.flatnonzero(counts >= _MIN_SHARED_FRACTION * len(exceptions)), rule.columns)
    frequencies = (cells.values[:, shared][applies] == medians[shared]).mean(0)
    p_values = bdtrc(counts[shared] - 1, len(exceptions), frequencies)
    return bool((p_values * len(medians) < _MAX_SYSTEMATIC_P_VALUE).any())


@stored("engine.unique_rule")
@dataclass(eq=False, repr=False)
class UniqueRule(Constraint):
    """No value of `columns[0]` repeats. The rule holds no values: a task compares the rows that it receives."""


def is_dense_and_unique(distinct_values: np.ndarray, count: int, step: float) -> bool:
    """Whether `count` values hardly repeat, though independent ones would. `distinct_values` is ascending."""
    adjacent_count = np.count_nonzero(np.diff(distinct_values) < 1.5 * step)
    tie_count = count - len(distinct_values)
    return bool(adjacent_count >= _MIN_ADJACENT_PAIRS and tie_count <= _MAX_TIE_RATIO * adjacent_count)


def find_unique_columns(columns: Sequence[Column], groups: Mapping[int, ValueGroups]) -> list[UniqueRule]:
    """Find the columns without repeats, among those so dense that independent values would often repeat."""
    return [
        UniqueRule((j,), f"{columns[j].name} is unique", len(group.values), len(group.rows))
        for j, group in groups.items()
        if columns[j].kind != "category" and is_dense_and_unique(group.values, len(group.rows), columns[j].step)
    ]
