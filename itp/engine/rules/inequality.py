"""Inequalities between two numbers or two dates, and their search.

The search compares all column pairs on a few rows, then tests the most promising pairs on all rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc

from itp.columns.encoding import Column, EncodedTable
from itp.engine.distribution import NumericDistribution
from itp.engine.rules.base import Rule, ValueGroups
from itp.engine.rules.constraint import Constraint, has_systematic_exceptions
from itp.stored import stored

_SCREENED_COMPARISONS = 2**21  # rows times column pairs, within the limits below
_MIN_SCREENED_ROWS, _MAX_SCREENED_ROWS = 96, 2000
_MAX_CANDIDATES = 200
_MAX_VIOLATION_RATE = 0.03
_MIN_SHUFFLED_RATE = 0.1  # of violations between different rows; below it, the columns' ranges barely overlap
_MAX_VIOLATION_RATIO = 0.1  # to the violations between different rows
_MIN_EVIDENCE = 12.0  # nats, net of the choice of the pair
_MIN_BOUNDARY_RATIO = 25  # of the rows just inside the boundary to those just outside it
_SMALL_VIOLATION_QUANTILE = 0.2  # of the violations between different rows
_MAX_SMALL_VIOLATION_RATE, _MAX_SMALL_VIOLATION_P_VALUE = 0.002, 0.01
_MAX_SCALES = 2.0  # by which the experts' location may violate the rule and still be truncated
_MIN_WRAPPED_ROWS, _WRAP_QUANTILE = 5, 0.1
_MIN_STRICT_ROWS = 12  # at one step from the boundary, for the absence of ties to be informative


@stored("engine.inequality_rule")
@dataclass(eq=False, repr=False)
class InequalityRule(Constraint):
    """`columns` is (greater, lesser), and greater >= lesser + `margin`."""

    margin: float  # one step if the inequality is strict, else 0
    steps: tuple[float, ...]  # of `columns`
    offset: tuple[float, ...]  # for dates, the median and the scale of greater - lesser; for numbers, empty

    def find_violations(self, cells: EncodedTable) -> np.ndarray:
        greater, lesser = (cells.values[:, j] for j in self.columns)
        return greater <= lesser if self.margin else greater < lesser

    def compute_limits(self, cells: EncodedTable, j: int) -> np.ndarray:
        side = self.columns.index(j)
        sign, step = 1 - 2 * side, self.steps[side]
        limit = sign * cells.values[:, self.columns[1 - side]] + self.margin
        limits = np.full((len(cells), 2), np.nan)
        # A limit between two steps moves inward, so that rounding a value cannot cross it.
        limits[:, side] = sign * (np.ceil(limit / step - 1e-6) * step if step else limit)
        return limits

    def recenter_distribution(self, distribution: NumericDistribution, cells: EncodedTable, j: int) -> None:
        """Where the experts' date lies far on the wrong side, replace it, in place, by the usual offset.

        The experts do not extrapolate far beyond the training period, whereas the offset between two dates does.
        """
        side = self.columns.index(j)
        sign, other = 1 - 2 * side, cells.values[:, self.columns[1 - side]]
        if self.offset and (is_far := sign * (other - distribution.mean) > _MAX_SCALES * distribution.scale).any():
            distribution.reset_location(is_far, other[is_far] + sign * self.offset[0], self.offset[1])

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        other = self.columns[j == self.columns[0]]
        value = columns[other].format_value(cells.values[row, other])
        return f"{columns[other].name} is {value}, and {self.text} in {self.support_text}"


def find_inequalities(
    cells: EncodedTable,
    columns: Sequence[Column],
    groups: Mapping[int, ValueGroups],
    exact_rules: Sequence[Rule],
    rng: np.random.Generator,
) -> list[InequalityRule]:
    """Find the inequalities, and mark those that other inequalities or one of `exact_rules` imply."""
    order, rules = rng.permutation(len(cells)), []
    for kind in ("date", "number"):
        operands = [j for j, group in groups.items() if columns[j].kind == kind and len(group.values) > 2]
        for pair in _screen_pairs(cells.values, operands, order):
            greater, lesser = (cells.values[order, j] for j in pair)
            rule = _test_pair(greater, lesser, pair, columns, _MIN_EVIDENCE + 2 * np.log(len(operands)))
            if rule and not has_systematic_exceptions(rule, cells, np.ones(len(cells), bool)):
                rules.append(rule)
    is_greater = np.zeros((len(columns), len(columns)), bool)
    for rule in rules:
        is_greater[rule.columns] = True
    exact_columns = [set(rule.columns) for rule in exact_rules]
    for rule in rules:
        has_intermediate = (is_greater[rule.columns[0]] & is_greater[:, rule.columns[1]]).any()
        rule.is_implied = bool(has_intermediate) or any(map(set(rule.columns).issubset, exact_columns))
    return sorted(rules, key=lambda rule: rule.columns)


def _screen_pairs(values: np.ndarray, operands: list[int], order: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the (greater, lesser) pairs of `operands` whose order holds within rows far more often than across rows."""
    if len(operands) < 2:
        return
    row_count = np.clip(_SCREENED_COMPARISONS // len(operands) ** 2, _MIN_SCREENED_ROWS, _MAX_SCREENED_ROWS)
    sample = values[order[:row_count]][:, operands]
    violations, shuffled = (
        (sample[:, :, None] < other[:, None]).sum(0, dtype=np.int16) for other in (sample, np.roll(sample, 1, 0))
    )
    is_known = (~np.isnan(sample)).astype(np.float32)
    compared = is_known.T @ is_known
    is_candidate = (violations <= 2 * _MAX_VIOLATION_RATE * compared + 1) & (2 * violations < violations.T)
    is_candidate &= shuffled >= np.maximum(_MIN_SHUFFLED_RATE / 2 * compared, 4 * violations + 3)
    pairs = np.argwhere(is_candidate)
    ranks = np.argsort((4 * violations - shuffled)[is_candidate], kind="stable")
    for greater, lesser in pairs[ranks[:_MAX_CANDIDATES]].tolist():
        yield operands[greater], operands[lesser]


def _test_pair(
    greater: np.ndarray, lesser: np.ndarray, pair: tuple[int, int], columns: Sequence[Column], min_evidence: float
) -> InequalityRule | None:
    """Return the rule `greater >= lesser` for two (n_rows,) columns in random row order, or None if it is rejected."""
    is_known = ~np.isnan(greater - lesser)
    greater, lesser = greater[is_known], lesser[is_known]
    differences, steps = greater - lesser, tuple(float(columns[j].step) for j in pair)
    step, tie_count = min(steps), np.count_nonzero(differences == 0)
    adjacent_count = np.count_nonzero((differences > 0) & (differences < 1.5 * step))
    is_strict = int(adjacent_count) >= max(_MIN_BOUNDARY_RATIO * int(tie_count), _MIN_STRICT_ROWS)
    is_strict |= bool(step and not tie_count and columns[pair[0]].kind == "date")
    margin = step * is_strict
    # Signed distances from the boundary, which lies midway between the last allowed and the first forbidden step.
    distances = differences - margin + step / 2
    inside, outside = distances[distances >= 0], -distances[distances < 0]
    # Shared zeros do not make two columns comparable: a duration exceeds a count only because both are 0 together.
    shuffled = (np.roll(lesser, 1) - greater)[greater != 0]
    shuffled = shuffled[shuffled > 0]
    shuffled_count = len(shuffled)
    if (
        len(outside) > min(_MAX_VIOLATION_RATE * len(distances), _MAX_VIOLATION_RATIO * shuffled_count)
        or shuffled_count < max(_MIN_SHUFFLED_RATE * len(distances), min_evidence + 3 * len(outside))
        or np.count_nonzero(differences > 0) < 10 * len(outside)
        or not _has_sharp_boundary(inside, outside)
        or _wraps_around(greater, lesser, distances < 0)
    ):
        return None
    # Two dates have a natural order, but small violations between two numbers suggest a tendency and not a rule.
    if columns[pair[0]].kind == "number" and len(outside) > _MAX_SMALL_VIOLATION_RATE * len(distances):
        small_count = np.count_nonzero(outside < np.quantile(shuffled, _SMALL_VIOLATION_QUANTILE))
        p_value = bdtrc(small_count - 1, len(outside), _SMALL_VIOLATION_QUANTILE)
        if 2 * small_count > len(outside) and p_value < _MAX_SMALL_VIOLATION_P_VALUE:
            return None
    text = f"{columns[pair[0]].name} {'>' if is_strict else '>='} {columns[pair[1]].name}"
    low, median, high = np.quantile(differences, [0.05, 0.5, 0.95]).tolist()
    offset = (median, max((high - low) / 4, step, 1.0)) if columns[pair[0]].kind == "date" else ()
    return InequalityRule(pair, text, len(inside), len(distances), margin, steps, offset)


def _wraps_around(greater: np.ndarray, lesser: np.ndarray, is_violation: np.ndarray) -> bool:
    """Return whether the violations pair the highest `lesser` with the lowest `greater`, as times past midnight do.

    A wrong cell can be extreme too, but the other cell of its row is then ordinary.
    """
    return bool(
        is_violation.sum() >= _MIN_WRAPPED_ROWS
        and np.median(lesser[is_violation]) > np.quantile(lesser, 1 - _WRAP_QUANTILE)
        and np.median(greater[is_violation]) < np.quantile(greater, _WRAP_QUANTILE)
    )


def _has_sharp_boundary(inside: np.ndarray, outside: np.ndarray) -> bool:
    """Return whether the density drops at the boundary, given the rows' distances from it on each side.

    Wrong cells land at any distance, whereas the tail of a mere correlation ends just outside the boundary.
    """
    if not len(outside):
        return True
    width = np.sort(inside)[4 * len(outside) - 1] * (1 + 1e-9)
    near_count = np.count_nonzero(outside <= width)
    return bool(2 * near_count <= len(outside) or _MIN_BOUNDARY_RATIO * near_count <= (inside <= width).sum())
