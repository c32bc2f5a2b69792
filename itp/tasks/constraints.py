"""Corrections that make the filled cells of a row satisfy the table's rules and bounds jointly."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.engine.binning import NumericBinning
from itp.engine.distribution import Distribution, NumericDistribution
from itp.engine.predictor import Predictor, apply_rules
from itp.engine.rules.formula import FormulaRule
from itp.engine.rules.lookup import LookupRule

CANDIDATE_QUANTILES = (np.arange(32) + 0.5) / 32  # tried in place of a value that violates a bound
EXTREME_VALUE_WEIGHT = 1e-6  # of the column's minimum and maximum, where a quantile has 1
MAX_COARSE_STEPS = 16  # a column whose standard deviation spans fewer steps cannot absorb a formula's residual
MIN_PROBABILITY = 0.05  # relative to the likeliest level's; it excludes the levels that a rule forbids


def enforce_constraints(
    engine: Predictor,
    columns: Sequence[Column],
    cells: EncodedTable,
    pending: np.ndarray,
    distributions: Mapping[int, tuple[np.ndarray, Distribution]],
    pick_quantiles: Callable[[int], np.ndarray],
) -> None:
    """Replace, in place, the values that force a `pending` cell out of its bounds through a rule.

    For example, one part cannot be 25 if the total is 20. `distributions` holds the rows and distributions of the
    cells just filled. `pick_quantiles(n)` selects among the feasible candidates.
    """
    violating = _violates_bounds(engine, cells, pending)
    for j, (rows, distribution) in distributions.items():
        retry_mask = violating[rows] & ~cells.empty[rows, j]
        if not retry_mask.any():
            continue
        rows, distribution = rows[retry_mask], distribution[retry_mask]
        candidates, weights = (
            np.column_stack([distribution.compute_quantile(q) for q in CANDIDATE_QUANTILES]),
            np.ones(len(CANDIDATE_QUANTILES)),
        )
        if isinstance(binning := engine.binnings[j], NumericBinning):
            candidates = np.pad(candidates, ((0, 0), (1, 1)), constant_values=((0, 0), (binning.low, binning.high)))
            weights = np.pad(weights, 1, constant_values=EXTREME_VALUE_WEIGHT)
        candidates, repeated = columns[j].round_to_step(candidates), rows.repeat(len(weights))
        trial_cells = cells[repeated]
        trial_cells.values[:, j] = candidates.ravel()
        is_column = np.broadcast_to(np.arange(len(columns)) == j, trial_cells.values.shape)
        # A candidate can also contradict a known cell, as a date does its year.
        violations = engine.rules.count_violations(trial_cells, is_column).reshape(candidates.shape)
        is_feasible = ~_violates_bounds(engine, trial_cells, pending[repeated]).reshape(candidates.shape)
        is_feasible &= violations == np.where(is_feasible, violations, np.inf).min(1, keepdims=True)
        mass = (weights * is_feasible).cumsum(1)
        selected_values = (mass > pick_quantiles(len(rows))[:, None] * mass[:, -1:]).argmax(1)
        possible = mass[:, -1] > 0
        cells.values[rows[possible], j] = candidates[possible, selected_values[possible]]


def _violates_bounds(engine: Predictor, cells: EncodedTable, pending: np.ndarray) -> np.ndarray:
    """Return a mask of the rows in which the rules deduce a `pending` value outside its column's bounds."""
    bounds = np.array(
        [binning.bounds if isinstance(binning, NumericBinning) else (-np.inf, np.inf) for binning in engine.binnings]
    )
    rows, violating = pending.any(1), np.zeros(len(cells), bool)
    known = engine.rules.deduce_cells(cells[rows])
    violating[rows] = (pending[rows] & ((known.values < bounds[:, 0]) | (known.values > bounds[:, 1]))).any(1)
    # A derived cell may also fall between two steps: a total of 10.00 has no unit price for a quantity of 3.
    violating[rows] |= engine.rules.count_violations(known, pending[rows]) > 0
    return violating


def repair_violations(
    engine: Predictor, columns: Sequence[Column], cells: EncodedTable, target_mask: np.ndarray
) -> None:
    """Move cells of `target_mask` (n_rows, n_columns), in place, to values that violate fewer rules."""
    rules = engine.rules
    rows = np.flatnonzero(rules.count_violations(cells, target_mask))
    if not len(rows):
        return
    subset, target_mask = cells[rows], target_mask[rows]
    # High-resolution columns go first, as they can absorb a residual with the smallest change.
    for j in sorted(np.flatnonzero(target_mask.any(0)).tolist(), key=lambda j: -_count_steps(engine, j)):
        binning, is_column = engine.binnings[j], np.arange(len(columns)) == j
        violations = rules.count_violations(subset, target_mask & is_column)
        indices = np.flatnonzero(violations)
        if not len(indices):
            continue
        low, high = binning.bounds if isinstance(binning, NumericBinning) else (0, np.inf)
        trial, violations = subset[indices], violations[indices]
        # Each candidate starts from the last, twice over, so that a date can match both its weekday and its month.
        column_rules = [rule for rule in (*rules, *rules.constraints) if j in rule.columns]
        for rule in column_rules * (2 if columns[j].kind == "date" else 1):
            candidates = columns[j].round_to_step(rule.find_nearest_solution(trial, j))
            trial.values[:, j] = candidates = np.where(np.isnan(candidates), trial.values[:, j], candidates)
            remaining = rules.count_violations(trial, np.broadcast_to(is_column, trial.values.shape))
            improves = (remaining < violations) & (candidates >= low) & (candidates <= high)
            subset.values[indices[improves], j], violations[improves] = candidates[improves], remaining[improves]
    cells.values[rows] = subset.values


def reconcile_means(
    engine: Predictor,
    columns: Sequence[Column],
    cells: EncodedTable,
    target_mask: np.ndarray,
    predictions: Mapping[int, Distribution],
) -> None:
    """Where the means in `cells` violate a rule, keep some and derive the others from them, in place.

    `target_mask` (n_rows, n_columns) marks the means, and `predictions` holds their distributions by column.
    """
    rules = engine.rules
    constrained = target_mask & rules.constrained_columns & ~cells.empty
    if not constrained.any():
        return
    snapped = cells.copy()  # an integer dtype or a file's notation rounds the means later
    for j in np.flatnonzero(constrained.any(0)).tolist():
        snapped.values[constrained[:, j], j] = columns[j].round_to_step(cells.values[constrained[:, j], j])
    rows = np.flatnonzero(rules.count_violations(cells, constrained) + rules.count_violations(snapped, constrained))
    if not len(rows):
        return
    prediction_indices, pending = (target_mask.cumsum(0) - 1)[rows], constrained[rows]
    priority = np.zeros(pending.shape)
    for j in np.flatnonzero(pending.any(0)).tolist():
        indices = np.flatnonzero(pending[:, j])
        prediction = predictions[j][prediction_indices[indices, j]]
        priority[indices, j] = _compute_priority(engine, cells[rows[indices]], j, prediction)
    subset = cells[rows].apply_mask(pending)
    while True:
        known = rules.deduce_cells(subset)
        derived = pending & ~np.isnan(known.values)
        subset.values[derived] = known.values[derived]
        pending &= ~derived
        if not pending.any():
            break
        chosen = pending & (np.arange(len(columns)) == np.where(pending, priority, -np.inf).argmax(1)[:, None])
        committed = {}
        for j in np.flatnonzero(chosen.any(0)).tolist():
            indices = np.flatnonzero(chosen[:, j])
            prediction = predictions[j][prediction_indices[indices, j]]
            apply_rules(prediction, rules, known, indices, j)
            values = columns[j].round_to_step(prediction.estimate_mean())
            if not isinstance(prediction, NumericDistribution):
                losses = _compute_lookup_losses(engine, j, cells.values[rows[indices]], pending[indices])
                values = np.where(
                    prediction.probs > MIN_PROBABILITY * prediction.probs.max(1, keepdims=True),
                    losses - prediction.probs,
                    np.inf,
                ).argmin(1)
            subset.values[indices, j], committed[j] = values, (indices, prediction)
        pending &= ~chosen
        enforce_constraints(engine, columns, subset, pending, committed, lambda count: np.full(count, 0.5))
    repair_violations(engine, columns, subset, constrained[rows])
    cells.values[rows] = subset.values


def _compute_lookup_losses(engine: Predictor, j: int, means: np.ndarray, pending: np.ndarray) -> np.ndarray:
    """Return (n_rows, n_levels): the standardized squared error that each level of `j` adds to pending numbers."""
    levels = np.arange(engine.rules.level_counts[j], dtype=float)
    losses = np.zeros((len(means), len(levels)))
    for rule in engine.rules:
        if isinstance(rule, LookupRule) and j in rule.columns:
            other, entries = (
                (rule.columns[0], rule.forward) if j == rule.columns[1] else (rule.columns[1], rule.backward)
            )
            if isinstance(binning := engine.binnings[other], NumericBinning):
                distances = (entries.look_up_certain(levels) - means[:, other, None]) / binning.scale
                losses += np.nan_to_num(np.square(distances)) * pending[:, other, None]
    return losses


def _compute_priority(engine: Predictor, cells: EncodedTable, j: int, prediction: Distribution) -> np.ndarray:
    """Return (n_rows,) priorities for column `j`: the highest in a row keeps its mean, and the lowest is derived."""
    if not isinstance(prediction, NumericDistribution):
        return 3 + prediction.probs.max(1)
    rule_prediction = engine.rules.predict_column(cells, j)
    if rule_prediction is None:  # only a constraint restricts the cell, so it yields to the others
        return np.zeros(len(cells))
    # Deriving the cell would move it by this many standard deviations.
    shift = np.nan_to_num(np.abs(rule_prediction.value - cells.values[:, j]) / prediction.binning.scale, nan=1.0)
    # The mean of a key need not be a key, so a formula derives it if it can: a decimal year from year and month.
    is_key = any(isinstance(rule, LookupRule) and rule.columns[1] == j for rule in engine.rules) and not any(
        isinstance(rule, FormulaRule) and j in rule.columns for rule in engine.rules
    )
    return (2 if is_key else _count_steps(engine, j) < MAX_COARSE_STEPS) + shift / (1 + shift)


def _count_steps(engine: Predictor, j: int) -> float:
    """Return the standard deviation of column `j` in units of its resolution; 0 for a category."""
    binning = engine.binnings[j]
    return binning.scale / binning.resolution if isinstance(binning, NumericBinning) else 0.0
