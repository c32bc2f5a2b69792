"""Exact relations between consecutive rows: entity constants, counters, regular dates, cycles and running balances."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.encoding import Column
from itp.features.kriging import SECONDS_PER_UNIT, SeriesIndex, SeriesKeys, build_series_index
from itp.features.series_scales import Scale, propose_calendar_scales, propose_cycle
from itp.stored import stored

MIN_PAIR_COUNT = 10
MIN_AGREEMENT = 0.99
MAX_FIT_ROW_COUNT, SEARCH_PAIR_COUNT = 50_000, 48
MAX_TERM_CANDIDATES = 30
RELATIVE_TOLERANCE = 1e-11
POSITION_TOLERANCE = 0.01
MIN_APPLIED_AGREEMENT = 0.9  # in the table to which a rule is applied
MIN_LABEL_BLANK_FRACTION, MAX_LABEL_P_VALUE = 0.5, 0.01


@stored("features.difference_rule")
@dataclass
class DifferenceRule:
    """`x[i] - x[i - 1] = row_step + time_slope * elapsed_time + sum(sign * amount[i - lag])` within an entity.

    A rule without a step, a slope or terms says that the column is constant within each entity. With a
    `scale`, `x` is the position of the value on it.
    """

    column: int
    tolerance: float
    row_step: float = 0.0
    time_slope: float = 0.0  # per unit of the time axis
    terms: tuple[tuple[int, int], ...] = ()  # (amount column, sign)
    lag: int = 0  # 1 if the amount belongs to the earlier row, as in a ledger listed newest first
    support_count: int = 0
    tested_count: int = 0
    scale: Scale | None = None
    in_row_order: bool = False  # the rule holds between the rows as written, whatever their entity and time

    def encode(self, values: np.ndarray) -> np.ndarray:
        return self.scale.encode(values) if self.scale else values

    def decode(self, positions: np.ndarray) -> np.ndarray:
        return self.scale.decode(positions) if self.scale else positions

    def wrap_differences(self, differences: Any) -> Any:
        return self.scale.wrap_differences(differences) if self.scale else differences

    @property
    def is_constant(self) -> bool:
        return not (self.row_step or self.time_slope or self.terms)

    def compute_increments(self, amounts: np.ndarray, index: SeriesIndex) -> np.ndarray:
        """Return the expected `x[i] - x[i - 1]` for sorted rows, NaN at an entity's start or an unknown amount."""
        increments = self.row_step + self.time_slope * index.time_step * np.diff(index.times, prepend=0)
        for column, sign in self.terms:
            increments += sign * np.roll(amounts[:, column], self.lag)
        return np.where(index.starts == np.arange(len(increments)), np.nan, increments)

    def count_support(self, column: np.ndarray, amounts: np.ndarray, index: SeriesIndex) -> tuple[int, int]:
        """Return the numbers of satisfying and of testable pairs of consecutive known values in the sorted `column`."""
        segments, offsets = _compute_offsets(self.encode(column), self.compute_increments(amounts, index))
        known = ~np.isnan(offsets)
        errors = np.abs(self.wrap_differences(np.diff(offsets[known])))[np.diff(segments[known]) == 0]
        return int((errors <= self.tolerance).sum()), len(errors)


def _compute_offsets(column: np.ndarray, increments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each run of known `increments`, and `column` minus their cumulative sum within the run."""
    segments = np.isnan(increments).cumsum()
    return segments, column - pd.Series(np.nan_to_num(increments)).groupby(segments).cumsum().to_numpy()


def _format_amount(amount: float, is_date: bool) -> str:
    if not is_date:
        return f"{amount:.10g}"
    unit, size = next(((unit, size) for unit, size in SECONDS_PER_UNIT.items() if amount % size == 0), ("second", 1))
    return f"{amount / size:.10g} {unit}{'s' * (amount != size)}"


def describe_difference_rule(
    rule: DifferenceRule, columns: Sequence[Column], order_names: Sequence[object], entity: object
) -> str:
    """Describe `rule`, given the columns and the names of the keys."""
    column, scope = columns[rule.column], "" if entity is None or rule.in_row_order else f" within each {entity}"
    name = str(column.name)
    if rule.scale:
        return rule.scale.describe_step(name, rule.row_step, column.format_value) + scope
    if rule.is_constant:
        return f"{name} is constant{scope}"
    if rule.time_slope:
        return f"{name} changes in proportion to {', '.join(map(str, order_names)) or 'the row number'}{scope}"
    step = [(_format_amount(abs(rule.row_step), column.kind == "date"), rule.row_step)] if rule.row_step else []
    terms = step + [("previous " * rule.lag + str(columns[j].name), sign) for j, sign in rule.terms]
    increment = "".join((" + " if sign > 0 else " - ") + text for text, sign in terms)
    return f"{name} = previous {name}{increment}{scope}"


def _find_step_rule(
    column: np.ndarray, index: SeriesIndex, rule: DifferenceRule, is_number: bool, min_agreement: float
) -> DifferenceRule | None:
    """Test whether a sorted column is constant within entities, or linear in the row or in time."""
    observed = np.flatnonzero(~np.isnan(column))
    is_pair = np.diff(index.entities[observed]) == 0
    differences = np.diff(column[observed])[is_pair]
    if len(differences) < MIN_PAIR_COUNT:
        return None
    # Changes are counted per entity, because a column that changes rarely is not constant.
    entity_count = len(np.unique(index.entities[observed[1:][is_pair]]))
    if np.count_nonzero(differences) <= (1 - MIN_AGREEMENT) * entity_count:
        return rule if entity_count > 1 else None
    # A long cycle of numbers is a counter in nearly every row, so it is tested first.
    if (cycle_rule := _find_cycle_rule(column, index, rule.column, is_number, min_agreement)) or not is_number:
        return cycle_rule
    row_spans, time_spans = np.diff(observed)[is_pair], np.diff(index.times[observed])[is_pair] * index.time_step
    step, agreement = _fit_slope(differences, row_spans, rule.tolerance)
    candidates = [(agreement, replace(rule, row_step=step))]
    for scale in propose_calendar_scales(column[observed], step):
        step, agreement = _fit_slope(np.diff(scale.encode(column[observed]))[is_pair], row_spans, POSITION_TOLERANCE)
        candidates += [(agreement, DifferenceRule(rule.column, POSITION_TOLERANCE, step, scale=scale))] * (not step % 1)
    agreement, best = max(candidates, key=lambda candidate: candidate[0])
    if agreement >= min_agreement:
        return best
    slope, agreement = _fit_slope(differences, time_spans, rule.tolerance)
    return replace(rule, time_slope=slope) if agreement >= min_agreement else None


def _fit_slope(differences: np.ndarray, spans: np.ndarray, tolerance: float) -> tuple[float, float]:
    """Return the median of `differences / spans`, and the share of pairs that it fits, which is 0 for a slope of 0."""
    slope = float(np.quantile(differences[spans > 0] / spans[spans > 0], 0.5, method="lower")) if spans.any() else 0.0
    return slope, float((np.abs(differences - slope * spans) <= tolerance).mean()) * bool(slope)


def _find_cycle_rule(
    column: np.ndarray, index: SeriesIndex, j: int, is_number: bool, min_agreement: float
) -> DifferenceRule | None:
    """Test whether the sorted `column`, whose index is `j`, repeats a sequence of distinct values."""
    if (scale := propose_cycle(column, index.entities, is_number)) is None:
        return None
    rule = DifferenceRule(j, POSITION_TOLERANCE, 1.0, scale=scale)
    rule.support_count, rule.tested_count = rule.count_support(column, column[:, None], index)
    return rule if rule.support_count >= min_agreement * rule.tested_count else None


def _find_balance_rule(
    column: np.ndarray,
    amounts: np.ndarray,
    candidates: list[int],
    index: SeriesIndex,
    rule: DifferenceRule,
    min_agreement: float,
) -> DifferenceRule | None:
    """Search for one or two amount columns whose signed sum is the sorted column's difference."""
    differences = np.where(index.starts == np.arange(len(column)), np.nan, np.diff(column, prepend=np.nan))
    changes = np.flatnonzero(np.abs(differences) > rule.tolerance)
    if len(changes) < MIN_PAIR_COUNT or not candidates:
        return None
    sample = changes[:: -(-len(changes) // SEARCH_PAIR_COUNT)]
    signed = [(j, sign) for j in candidates for sign in (1, -1)]
    for lag in (0, 1):
        parts = amounts[sample - lag][:, [j for j, _ in signed]] * [sign for _, sign in signed]
        parts = np.column_stack([parts, np.zeros(len(sample))])
        pairs = np.array([*product(range(len(signed)), [len(signed)]), *combinations(range(len(signed)), 2)])
        errors = np.abs(parts[:, pairs[:, 0]] + parts[:, pairs[:, 1]] - differences[sample, None])
        best = pairs[((errors <= rule.tolerance).sum(0) - 3 * (errors > rule.tolerance).sum(0)).argmax()]
        rule.terms, rule.lag = tuple(signed[k] for k in best if k < len(signed)), lag
        errors = np.abs(differences - rule.compute_increments(amounts, index))
        is_exact = errors[~np.isnan(errors)] <= rule.tolerance
        if (errors[changes] <= rule.tolerance).sum() >= MIN_PAIR_COUNT and is_exact.mean() >= min_agreement:
            return rule
    return None


def find_difference_rules(
    values: np.ndarray,
    empty: np.ndarray,
    level_counts: np.ndarray,
    keys: SeriesKeys,
    columns: Collection[int] | None = None,
    find_balances: bool = True,
    min_agreement: float = MIN_AGREEMENT,
) -> list[DifferenceRule]:
    """Find at most one rule for each of `columns` (by default, all) of `values`. An `empty` amount counts as 0."""
    leading = values[:MAX_FIT_ROW_COUNT]
    rows = np.sort(build_series_index(values, keys).rows[:MAX_FIT_ROW_COUNT])
    index = build_series_index(values[rows], keys)
    values, empty = values[rows[index.rows]], empty[rows[index.rows]]
    amounts = np.where(empty, 0, values)
    numbers = [j for j in range(values.shape[1]) if not level_counts[j] and j not in keys.columns]
    rules = []
    for j, column in enumerate(values.T):
        if j == keys.entity_column or (columns is not None and j not in columns) or np.isnan(column).all():
            continue
        tolerance = RELATIVE_TOLERANCE * float(np.nanmax(np.abs(column)))
        rule = _find_step_rule(column, index, DifferenceRule(j, tolerance), not level_counts[j], min_agreement)
        if rule is None and find_balances and j in numbers:
            candidates = sorted((k for k in numbers if k != j), key=lambda k: abs(k - j))[:MAX_TERM_CANDIDATES]
            rule = _find_balance_rule(column, amounts, candidates, index, DifferenceRule(j, tolerance), min_agreement)
        if rule is not None and not (j in keys.time_columns and rule.time_slope):
            rule.support_count, rule.tested_count = rule.count_support(column, amounts, index)
            rules.append(rule)
    # The shifts of a day may be taken for entities, whose column has no rule within an entity.
    if (entity := keys.entity_column) is not None and columns is not None and entity in columns:
        row_order = build_series_index(leading, SeriesKeys())
        if rule := _find_cycle_rule(leading[:, entity], row_order, entity, not level_counts[entity], min_agreement):
            rules.append(replace(rule, in_row_order=True))
    return rules


def _extend_column(column: np.ndarray, increments: np.ndarray, rule: DifferenceRule) -> np.ndarray:
    """Carry known values forward and backward by `increments`; NaN where the two directions disagree."""
    segments, origins = _compute_offsets(np.zeros(len(column)), increments)
    offsets = pd.Series(rule.encode(column) + origins).groupby(segments)
    forward, backward = offsets.ffill().to_numpy(), offsets.bfill().to_numpy()
    extended = np.where(np.isnan(forward), backward, forward) - origins
    return np.where(np.abs(rule.wrap_differences(forward - backward)) > rule.tolerance, np.nan, rule.decode(extended))


def apply_difference_rules(
    rules: list[DifferenceRule], values: np.ndarray, empty: np.ndarray, index: SeriesIndex
) -> np.ndarray:
    """Return a copy of `values` in which the masked cells that `rules` determine are filled, amounts included.

    A rule is skipped if these rows contradict it. One that needs consecutive rows must also be confirmed by them.
    """
    if row_order_rules := [replace(rule, in_row_order=False) for rule in rules if rule.in_row_order]:
        values = apply_difference_rules(row_order_rules, values, empty, build_series_index(values, SeriesKeys()))
        rules = [rule for rule in rules if not rule.in_row_order]
    filled, empty = values[index.rows], empty[index.rows]
    filled[empty] = 0
    counts = [rule.count_support(values[index.rows, rule.column], filled, index) for rule in rules]
    rules = [
        rule
        for rule, (support_count, tested_count) in zip(rules, counts, strict=True)
        if support_count >= max(MIN_APPLIED_AGREEMENT * tested_count, bool(rule.row_step or rule.terms))
    ]
    for rule in rules + [rule for rule in rules if rule.terms]:  # a recovered amount can determine further balances
        column = filled[:, rule.column]
        known = np.where(empty[:, rule.column], np.nan, column)
        extended = _extend_column(known, rule.compute_increments(filled, index), rule)
        np.copyto(column, extended, where=np.isnan(column))
        differences = np.diff(np.where(empty[:, rule.column], np.nan, column), prepend=np.nan)
        for j, sign in rule.terms:
            is_missing = np.isnan(filled[:, j])
            filled[is_missing, j] = 0
            remainders = sign * (differences - rule.compute_increments(filled, index))
            filled[is_missing, j] = np.roll(remainders, -rule.lag)[is_missing]
    filled[empty] = np.nan
    return filled[index.positions]


def find_group_labels(values: np.ndarray, empty: np.ndarray, kinds: Sequence[str]) -> list[int]:
    """Return the category and date columns that are written only on the first row of each group of rows.

    Such a column starts with a value, is mostly `empty`, and never has the same value twice in succession.
    """
    labels = []
    for j in np.flatnonzero((empty.mean(0) >= MIN_LABEL_BLANK_FRACTION) & ~np.isnan(values[0])).tolist():
        rows = np.flatnonzero(~np.isnan(values[:, j]))
        steps, counts = np.diff(values[rows, j]), np.unique(values[rows, j], return_counts=True)[1]
        if not len(steps) or not steps.all():
            continue
        if kinds[j] == "date":  # rows must share a date if they outnumber the days
            days = steps / SECONDS_PER_UNIT["day"]
            is_label = not (days % 1).any() and np.mean(np.abs(days) < np.diff(rows)) > 0.5
        else:
            repeat_probability = counts @ (counts - 1) / (len(rows) * len(steps))
            p_value = (1 - repeat_probability) ** len(steps)
            is_label = kinds[j] != "number" and (counts.max() == 1 or p_value < MAX_LABEL_P_VALUE)
        labels += [j] * bool(is_label)
    return labels


def _split_ids(texts: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the prefix, the last digits and the suffix of each text, and those digits as a number or NaN."""
    parts = pd.Series(texts, dtype=object).str.extract(r"^(.*?)((?<![0-9])[0-9]{1,15})([^0-9]*)$")
    return parts, parts[1].astype(float).to_numpy()


def count_counter_steps(texts: np.ndarray, step: int | None = None) -> tuple[int, int, int]:
    """Return the step per row of ids such as "INV-0041" ("" if unknown), and its supporting and tested pair counts."""
    known = np.flatnonzero(texts != "")
    steps = np.diff(_split_ids(texts[known])[1]) / np.diff(known)
    if step is None:
        step = int(np.median(np.nan_to_num(steps))) if len(steps) else 0
    return step, int((steps == step).sum()), len(steps)


def extend_counter(texts: np.ndarray, step: int) -> np.ndarray:
    """Return the id of each row that the known ids before and after it agree on, and "" for the other rows."""
    parts, numbers = _split_ids(texts)
    numbers = _extend_column(numbers, np.full(len(texts), float(step)), DifferenceRule(0, 0.0))
    before, after = parts.ffill().bfill(), parts.bfill().ffill()
    rows = np.flatnonzero((texts == "") & (numbers >= 0) & (before[0] == after[0]) & (before[2] == after[2]))
    width, extended = parts[1].str.len().min(), np.full(len(texts), "", object)
    extended[rows] = [f"{before[0][row]}{numbers[row]:0{int(width)}.0f}{before[2][row]}" for row in rows.tolist()]
    return extended
