"""A table's rules: finding them, and applying them together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from itp.columns.encoding import Column, EncodedTable, round_to_step
from itp.engine.distribution import Distribution, NumericDistribution
from itp.engine.rules.base import CERTAIN_CONFIDENCE, PooledPrediction, Rule, ValueGroups, pool_predictions
from itp.engine.rules.composite_lookup import find_composite_lookups
from itp.engine.rules.constraint import Constraint, find_unique_columns
from itp.engine.rules.emptiness_search import find_emptiness_rules
from itp.engine.rules.formula_search import find_formulas
from itp.engine.rules.inequality import InequalityRule, find_inequalities
from itp.engine.rules.lookup import LookupRule, find_lookups, recount_lookup
from itp.engine.rules.partial_lookup import find_partial_lookups
from itp.stored import stored

_CHUNK_ROWS = 8192  # rows deduced at once: keeps the work in the cache
_MAX_RELATIVE_TOLERANCE = 0.002  # of a column's spread
_DEDUCTION_TEST_ROWS = 100


@stored("engine.rule_set")
@dataclass(eq=False)
class RuleSet:
    """A table's rules. Iteration and indexing cover `rules`, which predict cells, and not `constraints`."""

    rules: list[Rule]
    level_counts: list[int]  # this and the next three fields have one entry for each column
    steps: list[float]
    max_tolerances: list[float]  # the widest tolerance at which a rule resolves a cell
    mostly_empty: list[bool]  # whether empty cells outnumber values
    constraints: list[Constraint] = field(default_factory=list)

    @classmethod
    def make_empty(cls, column_count: int) -> "RuleSet":
        return cls([], [0] * column_count, [0.0] * column_count, [0.0] * column_count, [False] * column_count)

    def involves_column(self, j: int) -> bool:
        return bool(self._rules_by_column[j])

    def __iter__(self) -> Iterator[Rule]:
        return iter(self.rules)

    def __len__(self) -> int:
        return len(self.rules)

    def __getitem__(self, index: int) -> Rule:
        return self.rules[index]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.list_reported_rules())) or "no rules"

    def list_reported_rules(self) -> list[Rule]:
        return [*self.rules, *(constraint for constraint in self.constraints if not constraint.is_implied)]

    def get_constraints(self, j: int) -> list[Constraint]:
        return self._constraints_by_column[j]

    def apply_constraints(self, distribution: Distribution, cells: EncodedTable, j: int, factor: float) -> None:
        """Restrict, in place, the `distribution` of column `j` in `cells`. `factor` scales a forbidden level."""
        constraints = self.get_constraints(j)
        if isinstance(distribution, NumericDistribution):
            candidates = distribution.binning.point_masses
            if (limits := self.compute_limits(cells, j)) is not None:
                for rule in constraints:
                    if isinstance(rule, InequalityRule):
                        rule.recenter_distribution(distribution, cells, j)
                distribution.truncate(limits)
        else:
            candidates = np.arange(self.level_counts[j], dtype=float)
        for rule in constraints:
            if (forbidden := rule.find_forbidden_values(cells, j, candidates)) is not None and forbidden.any():
                probs = distribution.probs * np.where(forbidden, factor, 1)
                distribution.probs = probs / probs.sum(1, keepdims=True)

    def compute_limits(self, cells: EncodedTable, j: int) -> np.ndarray | None:
        """Return the lowest and highest value that the constraints allow in column `j`, (n_rows, 2), or None.

        A limit is NaN if there is none, or if the constraints contradict each other.
        """
        parts = [part for rule in self.get_constraints(j) if (part := rule.compute_limits(cells, j)) is not None]
        if not parts or np.isnan(limits := np.fmax.reduce(np.array(parts) * (1, -1)) * (1, -1)).all():
            return None
        limits = round_to_step(limits, self.steps[j])
        limits[limits[:, 0] > limits[:, 1]] = np.nan
        return limits

    def predict_column(self, cells: EncodedTable, j: int) -> PooledPrediction | None:
        """Return the pooled prediction of column `j` for each row, or None if no rule involves the column."""
        indices = self._rules_by_column[j]
        return (
            pool_predictions([self.rules[index].predict_column(cells, j) for index in indices], indices)
            if indices
            else None
        )

    def find_allowed_levels(self, cells: EncodedTable, j: int) -> np.ndarray | None:
        """Return an (n_rows, n_levels) mask of the levels that violate the fewest rules, or None if unconstrained."""
        if not self.level_counts[j]:
            return None
        violations = None
        for index in self._rules_by_column[j]:
            forbidden = self.rules[index].find_forbidden_levels(cells, j, self.level_counts[j])
            if forbidden is not None:
                violations = forbidden.astype(np.int16) if violations is None else violations + forbidden
        return None if violations is None else violations == violations.min(axis=1, keepdims=True)

    def count_violations(self, cells: EncodedTable, target_mask: np.ndarray) -> np.ndarray:
        """Return (n_rows,) counts of the violated rules that involve a cell of `target_mask` (n_rows, n_columns).

        A formula or a look-up counts for more than all the constraints together, so it prevails in a conflict.
        """
        counts, is_involved = np.zeros(len(cells), int), target_mask @ self._incidence > 0
        for index in np.flatnonzero(is_involved.any(0)).tolist():
            if (violations := self.rules[index].find_violations(cells)) is not None:
                counts += violations & is_involved[:, index]
        counts *= len(self.constraints) + 1
        is_target = np.asarray(target_mask.any(0))
        for rule in self.constraints:
            if is_target[columns := list(rule.columns)].any():
                counts += rule.find_violations(cells) & target_mask[:, columns].any(1)
        return counts

    @cached_property
    def constrained_columns(self) -> np.ndarray:
        """(n_columns,) bool: the columns whose values a formula, a look-up or a constraint restricts."""
        no_rows = EncodedTable(np.zeros((0, len(self.level_counts))), np.zeros((0, len(self.level_counts)), bool))
        rules = [rule for rule in (*self.rules, *self.constraints) if rule.find_violations(no_rows) is not None]
        return np.isin(np.arange(len(self.level_counts)), [j for rule in rules for j in rule.columns])

    def deduce_cells(self, cells: EncodedTable) -> EncodedTable:
        """Return a copy of `cells` with every masked cell that the rules resolve, directly or transitively."""
        if not self.rules:
            return cells
        cells = cells.copy()
        for start in range(0, len(cells), _CHUNK_ROWS):
            chunk = cells[start : start + _CHUNK_ROWS]
            masked = chunk.masked
            newly_known = ~masked
            while newly_known.any():
                newly_known = self._run_deduction_round(chunk, masked, newly_known)
                masked ^= newly_known
        return cells

    def _run_deduction_round(self, cells: EncodedTable, masked: np.ndarray, newly_known: np.ndarray) -> np.ndarray:
        """Apply, in place, each rule that lacks one cell and has a newly known one. Return the resolved mask."""
        resolved = np.zeros(masked.shape, bool)
        ready = (masked @ self._incidence == 1) & (newly_known @ self._incidence > 0)
        if not ready.any():
            return resolved
        target_mask = masked & (ready @ self._incidence.T > 0)
        results = []
        for j in target_mask.any(axis=0).nonzero()[0].tolist():
            rows = target_mask[:, j].nonzero()[0]
            subset = cells if len(rows) == len(cells) else cells[rows]
            indices = self._rules_by_column[j]
            if len(indices) > 1:
                usable = (masked[rows] @ self._incidence == 1).any(axis=0)
                indices = [index for index in indices if usable[index]]
            predictions = [self.rules[index].predict_column(subset, j) for index in indices]
            results.append(
                (j, rows, predictions[0] if len(predictions) == 1 else pool_predictions(predictions, indices))
            )
        # Assigning last keeps a row's result independent of the other rows' targets.
        for j, rows, prediction in results:
            empty = prediction.p_empty >= CERTAIN_CONFIDENCE
            known = (prediction.confidence >= CERTAIN_CONFIDENCE) & (prediction.tolerance <= self.max_tolerances[j])
            known &= prediction.p_empty < 0.5 if self.mostly_empty[j] else ~(prediction.p_empty > 0.5)
            rounded = prediction.round_values(partial(round_to_step, step=self.steps[j]))
            cells.values[rows, j] = np.where(known, rounded, np.nan)
            cells.empty[rows, j] = empty
            resolved[rows, j] = known | empty
        return resolved

    @cached_property
    def _rules_by_column(self) -> list[list[int]]:
        return [np.flatnonzero(rules).tolist() for rules in self._incidence]

    @cached_property
    def _constraints_by_column(self) -> list[list[Constraint]]:
        return [[rule for rule in self.constraints if j in rule.columns] for j in range(len(self.level_counts))]

    @cached_property
    def _incidence(self) -> np.ndarray:
        """(columns, rules), 1 or 0."""
        incidence = np.zeros((len(self.level_counts), len(self.rules)), np.float32)
        for index, rule in enumerate(self.rules):
            incidence[list(rule.columns), index] = 1
        return incidence


def find_rules(cells: EncodedTable, columns: Sequence[Column], rng: np.random.Generator) -> RuleSet:
    """The exact rules of a table that may have masked, empty and a few wrong cells."""
    groups = {}
    for j, column in enumerate(columns):
        if column.kind in ("number", "category", "ordinal", "date"):
            group = ValueGroups.from_column(cells.values[:, j])
            if len(group.values) > 1:
                groups[j] = group
    formulas = find_formulas(cells, columns, groups, rng)
    # A formula between two columns also covers the values that a look-up has never seen.
    computed = {frozenset(rule.columns) for rule in formulas}
    lookups = [rule for rule in find_lookups(cells, columns, groups, rng) if frozenset(rule.columns) not in computed]
    max_tolerances = [
        max(float(column.step), _MAX_RELATIVE_TOLERANCE * _compute_distinct_iqr(groups[j])) if j in groups else 0.0
        for j, column in enumerate(columns)
    ]
    level_counts, steps = [int(column.level_count) for column in columns], [float(column.step) for column in columns]
    mostly_empty = cells.empty.sum(axis=0) > (~np.isnan(cells.values)).sum(axis=0)
    exact = RuleSet([*formulas, *lookups], level_counts, steps, max_tolerances, mostly_empty.tolist())
    # These searches only screen with random rows, and do not advance the stream that training continues with.
    screening_rng = np.random.default_rng(0)
    sample = cells[screening_rng.permutation(len(cells))[:_DEDUCTION_TEST_ROWS]]
    is_deducible = partial(_is_deducible, exact, sample)
    composites = find_composite_lookups(cells, columns, groups, exact.rules, is_deducible, screening_rng)
    constraints = [
        *find_inequalities(cells, columns, groups, exact.rules, screening_rng),
        *find_partial_lookups(cells, columns, groups, is_deducible, screening_rng),
        *find_unique_columns(columns, groups),
    ]
    rules = [*exact.rules, *composites, *find_emptiness_rules(cells, columns, groups)]
    return replace(exact, rules=rules, constraints=constraints)


def _is_deducible(rules: RuleSet, cells: EncodedTable, sources: Sequence[int], target: int) -> bool:
    """Return whether `rules` deduce column `target` from the columns `sources` alone in most rows of `cells`."""
    cells = cells[~np.isnan(cells.values[:, sources]).any(1)]
    deduced = rules.deduce_cells(cells.apply_mask(~np.isin(np.arange(len(rules.steps)), sources)))
    return bool(2 * np.isnan(deduced.values[:, target]).sum() < len(cells))


def extend_lookups(rules: RuleSet, cells: EncodedTable) -> RuleSet:
    """Recount, on all of `cells`, the look-ups that were found on a sample, so that they have every key."""
    extended = [
        recount_lookup(rule, cells) if isinstance(rule, LookupRule) and not rule.part else rule for rule in rules
    ]
    return replace(rules, rules=extended)


def _compute_distinct_iqr(group: ValueGroups) -> float:
    """Return the interquartile range of the distinct values, which is robust to point masses and outliers."""
    count = len(group.values)
    return float(group.values[3 * count // 4] - group.values[count // 4])
