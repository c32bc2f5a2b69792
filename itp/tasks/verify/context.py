"""Checks of a cell against other rows: spikes, stuck values, running balances and the constants of a key."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.encoding import Column, round_exact_result
from itp.config import ModelConfig
from itp.engine.experts.series import SeriesFeatureGenerator, fit_series_feature_generator
from itp.engine.rules.base import ValueGroups, format_support
from itp.engine.rules.lookup import KeyHasher, find_key_dependents, find_key_pairs, tabulate_lookup
from itp.features.kriging import SeriesIndex, SeriesKeys, build_series_index, interpolate_leave_one_out
from itp.features.series_rules import MAX_FIT_ROW_COUNT, DifferenceRule, find_difference_rules
from itp.stored import stored
from itp.tasks.explain import format_cell
from itp.tasks.verify.error_kinds import FINDING_KINDS, PRIOR_RATES, ErrorKind, FindingKind
from itp.tasks.verify.findings import describe_corruption
from itp.tasks.verify.numeric_errors import invert_corruptions
from itp.tasks.verify.report import Finding
from itp.tasks.verify.univariate import ObservedTable

MIN_RULE_AGREEMENT = 0.9  # of consecutive rows; one wrong cell breaks two pairs
MAX_KEY_DEVIATION_RATE = 0.05
EXACT_PROBABILITY = 0.98
MIN_SERIES_LENGTH = 12
MAX_ROUGHNESS = 0.5  # a smooth column's interpolation error, relative to its deviation from the median
SCALE_WINDOW = 10  # cells on each side from which the local error scale is estimated
MIN_SPIKE_SCORE, SPIKE_TAIL_FACTOR = 6.0, 3.0  # in local scales, and relative to the column's 98th percentile
MIN_STUCK_LENGTH, STUCK_WINDOW, MAX_REPEAT_RATE, MAX_FALSE_POSITIVE_RUNS = 5, 30, 0.25, 1e-3
ESTIMATE_PROBABILITY = 0.3  # that an interpolated value is accepted as the repair; below any default confidence


@stored("tasks.context_checks")
@dataclass
class ContextChecks:
    """The structure across rows that the training table had. It holds no cells."""

    series: SeriesFeatureGenerator | None
    series_rules: list[DifferenceRule]
    row_order_rules: list[DifferenceRule]
    key_pairs: list[tuple[str | int, int]]  # the name of a key column, and a modelled column that it determines

    def find_errors(self, observed: ObservedTable) -> list[Finding]:
        return _find_context_errors(self, observed)


def fit_context_checks(observed: ObservedTable, config: ModelConfig) -> ContextChecks | None:
    """Return None if the rows of `observed` are independent."""
    if config.order is None:
        return None
    schema, aligned = observed.schema, observed.aligned
    series = fit_series_feature_generator(schema, aligned, aligned.cells, config, np.zeros(len(aligned.names), bool))
    checks = ContextChecks(series, [], [], [])
    if "rules" not in config.without:
        # Where both orders have a rule for a column, the one with fewer violations applies.
        best: dict[int, tuple[DifferenceRule, list[DifferenceRule]]] = {}
        for index, rules in _list_orders(checks, observed):
            for rule in _find_rules(observed, index):
                if rule.column not in best or _count_violations(rule) < _count_violations(best[rule.column][0]):
                    best[rule.column] = rule, rules
        for rule, rules in best.values():
            rules.append(rule)
        names = {observed.rows.frame.columns[index]: name for name, index in observed.frame_indices.items()}
        checks.key_pairs = [(names[hasher.label], j) for hasher, j in find_key_pairs(schema, aligned, ids_only=True)]
        if series and series.entity_name in [column.name for column in schema.modelled]:
            dependents = find_key_dependents(_hash_keys(observed, series.entity_name), aligned.cells)
            checks.key_pairs += [(series.entity_name, j) for j in dependents if j != series.series.keys.entity_column]
    return checks if any(vars(checks).values()) else None


def _find_context_errors(checks: ContextChecks, observed: ObservedTable) -> list[Finding]:
    """Return the cells that contradict the other rows of `observed`. An exact rule's finding precedes an estimate's."""
    findings: list[Finding] = []
    orders = _list_orders(checks, observed)
    for key_name, j in checks.key_pairs:
        findings += _check_key_constant(observed, key_name, j) if key_name in observed.frame_indices else ()
    for index, rules in orders:
        findings += (finding for rule in rules for finding in _check_difference_rule(observed, rule, index))
    if checks.series and len(orders) > 1:
        index, columns = orders[1][0], observed.schema.modelled
        exact = {rule.column for _, rules in orders for rule in rules} | {j for _, j in checks.key_pairs}
        numbers = [j for j in checks.series.series.columns if j < len(columns) and columns[j].kind == "number"]
        numbers = [j for j in numbers if j not in exact]
        findings += _check_spikes(observed, numbers, index)
        findings += _check_stuck_values(observed, numbers, index)
    return findings


def _list_orders(checks: ContextChecks, observed: ObservedTable) -> list[tuple[SeriesIndex, list[DifferenceRule]]]:
    """Return the row order and, if these rows form a series, its order, each with its rules. Total rows are omitted."""
    aligned, is_data = observed.aligned, ~observed.rows.totals
    indices = [build_series_index(aligned.cells.values, SeriesKeys())]
    if checks.series and (rows := checks.series.transform_table(aligned, aligned.cells, training=False)):
        indices.append(rows.view.context.index)
    indices = [_select_positions(index, np.flatnonzero(is_data[index.rows])) for index in indices]
    return list(zip(indices, (checks.row_order_rules, checks.series_rules), strict=False))


def _select_positions(index: SeriesIndex, kept: np.ndarray) -> SeriesIndex:
    starts, stops = kept.searchsorted(index.starts[kept]), kept.searchsorted(index.stops[kept])
    return SeriesIndex(index.rows[kept], kept, index.entities[kept], index.times[kept], starts, stops, index.time_step)


def _find_rules(observed: ObservedTable, index: SeriesIndex) -> list[DifferenceRule]:
    """Find the running balances and counters in the order of `index`, tolerating wrong cells."""
    cells, columns = observed.aligned.cells[index.rows[:MAX_FIT_ROW_COUNT]], observed.schema.modelled
    values = np.column_stack([cells.values, index.entities[: len(cells)]])
    level_counts, keys = np.array([column.level_count for column in columns] + [1]), SeriesKeys((), (), len(columns))
    empty = np.pad(cells.empty, ((0, 0), (0, 1)))
    rules = find_difference_rules(values, empty, level_counts, keys, min_agreement=MIN_RULE_AGREEMENT)
    # A mostly constant column satisfies any rule in most rows, so its changes must outnumber the violations by far.
    change_counts = (np.abs(np.diff(cells.values, axis=0)) > 0).sum(0)
    return [
        rule
        for rule in rules
        if (rule.terms or rule.row_step) and 5 * _count_violations(rule) < change_counts[rule.column]
    ]


def _count_violations(rule: DifferenceRule) -> int:
    return rule.tested_count - rule.support_count


def _hash_keys(observed: ObservedTable, key_name: str | int) -> np.ndarray:
    keys = KeyHasher(observed.rows.frame.columns[observed.frame_indices[key_name]]).hash_keys(observed.aligned)
    return np.where(observed.unmasked[key_name], keys, np.nan)


@dataclass
class _ColumnView:
    """One modelled column, in some order of the rows."""

    name: Any
    column: Column
    rows: np.ndarray
    values: np.ndarray

    @classmethod
    def from_table(cls, observed: ObservedTable, j: int, rows: np.ndarray) -> "_ColumnView":
        aligned = observed.aligned
        return cls(aligned.names[j], observed.schema.modelled[j], rows, aligned.cells.values[rows, j])

    def build_finding(
        self, position: int, kind: str, evidence: str, probability: float, repair: float, repair_share: float
    ) -> Finding:
        reason = f"{self.name} is {format_cell(self.column, self.values[position])}, but {evidence}"
        is_exact = kind == FindingKind.RULE
        repair = float(round_exact_result(repair, self.column.step) if is_exact else self.column.round_to_step(repair))
        finding = Finding(int(self.rows[position]), self.name, float(probability), kind, reason)
        if repair == self.values[position]:
            return finding
        suggestion, repair_probability = self.column.decode_one(repair), float(probability * repair_share)
        return replace(finding, suggestion=suggestion, repair_probability=repair_probability, encoded=repair)

    def find_corruption(self, position: int, expected: float, scale: float) -> tuple[ErrorKind, float, float] | None:
        """Return the likeliest corruption of a value within 3 `scale` of `expected`: kind, value and its share."""
        value = self.values[position : position + 1]
        step = self.column.step or 10 ** np.floor(np.log10(abs(value[0]) or 1) - 6)
        candidates = invert_corruptions(self.column, value, step, np.zeros(1, bool))
        candidates = candidates[np.abs(candidates.values - expected) <= 3 * scale]
        if not len(candidates.values):
            return None
        weights = (
            candidates.weights * PRIOR_RATES[candidates.kinds] / (1 + ((candidates.values - expected) / scale) ** 2)
        )
        best = weights.argmax()
        share = weights[candidates.values == candidates.values[best]].sum() / weights.sum()
        return ErrorKind(candidates.kinds[best]), float(candidates.values[best]), float(share)


def _check_key_constant(observed: ObservedTable, key_name: str | int, j: int) -> Iterator[Finding]:
    """Flag the isolated cells of column `j` that differ from the majority of the rows with the same key."""
    raw = observed.get_raw_column(observed.schema.get_column(key_name))
    values = observed.aligned.cells.values[:, j]
    keys = np.where(np.isnan(values), np.nan, _hash_keys(observed, key_name))
    if np.isnan(keys).all():
        return
    entries = tabulate_lookup(ValueGroups.from_column(keys), ValueGroups.from_column(values)).entries
    entries = entries[(entries.support_counts > 1) & (2 * entries.support_counts > entries.key_counts)]
    rows = np.flatnonzero(np.isin(keys, entries.keys))
    view = _ColumnView.from_table(observed, j, rows[np.argsort(keys[rows], kind="stable")])
    entries = entries[entries.keys.searchsorted(keys[view.rows])]
    deviates = view.values != entries.values
    if deviates.sum() > max(MAX_KEY_DEVIATION_RATE * len(rows), 1):
        return
    # A value that persists over consecutive rows is a real change, and makes the isolated ones less suspect.
    repeats = (np.diff(view.values, prepend=np.nan) == 0) & (np.diff(entries.keys, prepend=np.nan) == 0)
    persists = deviates & (repeats | np.roll(repeats, -1))
    isolated = np.flatnonzero(deviates & ~persists)
    probability = EXACT_PROBABILITY * len(isolated) / max(len(isolated) + 2 * persists.sum(), 1)
    for position in isolated.tolist():
        expected, support = entries.values[position], entries.support_counts[position]
        evidence = (
            f"{key_name} {raw.series.iloc[view.rows[position]]} goes with {view.column.format_value(expected)} "
            f"in {format_support(support, entries.key_counts[position])}"
        )
        # Two or three rows cannot rule out a true change of the attribute, so they give no default repair.
        yield view.build_finding(position, FindingKind.RULE.value, evidence, probability, expected, 1 - 1 / support**2)


def _check_difference_rule(observed: ObservedTable, rule: DifferenceRule, index: SeriesIndex) -> Iterator[Finding]:
    """Flag one cell for each break of a running balance, a counter, a regular date or a cycle."""
    cells, view = observed.aligned.cells, _ColumnView.from_table(observed, rule.column, index.rows)
    amounts = np.where(cells.empty, 0, cells.values)[index.rows]
    positions = rule.encode(view.values)
    residuals = rule.wrap_differences(np.diff(positions, prepend=np.nan) - rule.compute_increments(amounts, index))
    tolerance = rule.tolerance if rule.scale else max(rule.tolerance, view.column.step / 100)
    is_broken, is_exact = np.abs(residuals) > tolerance, np.abs(residuals) <= tolerance
    if is_broken.sum() > max(2 * (1 - MIN_RULE_AGREEMENT) * (is_broken | is_exact).sum(), min(2, is_exact.sum())):
        return  # these rows are a selection, or are in another order
    support = f"that holds in {format_support(is_exact.sum(), (is_broken | is_exact).sum())}"
    terms = [(_ColumnView.from_table(observed, j, index.rows), sign) for j, sign in rule.terms]
    formula = "".join(f" {'+' if sign > 0 else '-'} {term.name}" for term, sign in terms) or " plus the usual step"
    source = f"the previous {view.name}{formula}" + " of that row" * rule.lag
    if rule.scale:
        source = f"{rule.scale.describe_step(view.name, rule.row_step, view.column.format_value)}, so this row's value"
    residuals, kind = np.append(residuals, np.nan), FindingKind.RULE.value
    # A wrong balance breaks two consecutive differences by opposite amounts; a wrong amount breaks one.
    is_reversed = is_broken & (np.abs(rule.wrap_differences(residuals[:-1] + residuals[1:])) <= tolerance)
    expected_values = rule.decode(positions - residuals[:-1])
    is_reversed &= ~np.isnan(expected_values)
    for position in np.flatnonzero(is_broken & ~np.roll(is_reversed, 1)).tolist():
        residual, expected = residuals[position], expected_values[position]
        if is_reversed[position]:
            evidence = f"{source} is {view.column.format_value(expected)}; {support}"
            yield view.build_finding(position, kind, evidence, EXACT_PROBABILITY, expected, 1)
        # A counter may skip values, and a balance may restart from zero.
        if is_reversed[position] or not terms or abs(residual + view.values[position - 1]) <= tolerance:
            continue
        row = position - rule.lag
        term, sign = max(terms, key=lambda pair: abs(np.nan_to_num(pair[0].values[row])))
        suspects = [(term, row, np.nan_to_num(term.values[row]) + sign * residual)]
        # A balance that only one difference tests may be the wrong cell too.
        suspects += [(view, position, expected)] * bool(np.isnan(residuals[position + 1]))
        suspects += [(view, position - 1, view.values[position - 1] + residual)] * bool(
            np.isnan(residuals[position - 1])
        )
        typed = [
            (each, at, repair)
            for each, at, repair in suspects
            if not np.isnan(each.values[at]) and each.find_corruption(at, repair, tolerance)
        ]
        suspect, at, repair = (typed or suspects[::-1])[0]
        change = view.column.format_value(view.values[position] - view.values[position - 1])
        evidence = (
            f"{view.name} changes by {change}, and equals {source} only if this cell is "
            f"{suspect.column.format_value(float(round_exact_result(repair, suspect.column.step)))}; {support}"
        )
        # Without a typing error to explain the break, a row may be missing instead.
        yield suspect.build_finding(
            at, kind, evidence, EXACT_PROBABILITY if typed else 0.8, repair, 1 if typed else 0.7
        )


def _select_observed(view: _ColumnView, index: SeriesIndex) -> tuple[_ColumnView, SeriesIndex]:
    """Return `view` and `index` restricted to the cells that hold a value."""
    kept = np.flatnonzero(~np.isnan(view.values))
    return replace(view, rows=view.rows[kept], values=view.values[kept]), _select_positions(index, kept)


def _score_spikes(view: _ColumnView, index: SeriesIndex) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return each cell's interpolation error relative to the column's threshold, with the interpolation and its scale.

    The score is 0 unless the series returns to its course in the next cell. Returns None for a rough column.
    """
    values, positions = view.values, np.arange(len(view.values))
    low, high = np.quantile(values, [0.02, 0.98])
    is_log = 0 < 20 * low < high
    series = np.log(np.maximum(values, low / 1000)) if is_log else values
    expected = interpolate_leave_one_out(series, index)
    is_inner = (positions > index.starts) & (positions < index.stops - 1)
    errors = np.where(is_inner, np.abs(series - expected), np.nan)
    if is_inner.sum() < MIN_SERIES_LENGTH - 2:
        return None
    typical = np.nanquantile(errors, 0.7)
    if not typical < MAX_ROUGHNESS * np.quantile(np.abs(series - np.median(series)), 0.7):
        return None
    changes = np.abs(np.diff(series))
    # In a column that rests most of the time, the typical error is 0, but a typical change is not.
    floor = max(typical, 0 if is_log else view.column.step, (changes == 0).mean() * np.median(changes[changes > 0]))
    distances = np.minimum(np.diff(index.times, prepend=0), np.diff(index.times, append=0))
    # The score is at most errors / floor, so only the upper tail needs a local scale.
    tail = np.flatnonzero(errors > 2 * floor)
    offsets = np.arange(2, SCALE_WINDOW + 2)  # a spike also raises the errors of the adjacent cells
    window = tail[:, None] + np.concatenate([-offsets, offsets])
    is_valid = (window > index.starts[tail, None]) & (window < index.stops[tail, None] - 1)
    local = np.sort(np.where(is_valid, errors.take(window, mode="clip"), np.inf), 1)
    scales = np.full(len(values), floor)
    scales[tail] = np.maximum(local[np.arange(len(tail)), (0.8 * is_valid.sum(1)).astype(int)], floor)
    scales *= np.sqrt(distances.clip(1))
    scores = np.nan_to_num(errors / scales)
    before, after = np.roll(series, 1), np.roll(series, -1)
    is_peak = (errors >= np.nan_to_num(np.roll(errors, 1))) & (errors >= np.nan_to_num(np.roll(errors, -1)))
    is_spike = is_peak & (np.abs(after - before) < errors / 2 + 2 * np.median(changes))
    scores *= is_spike / max(MIN_SPIKE_SCORE, SPIKE_TAIL_FACTOR * np.quantile(scores[is_inner], 0.98, method="lower"))
    return (scores, np.exp(expected), scales * np.exp(expected)) if is_log else (scores, expected, scales)


def _check_spikes(observed: ObservedTable, columns: list[int], index: SeriesIndex) -> Iterator[Finding]:
    candidates, jump_counts = [], np.zeros(len(observed.rows), int)
    for j in columns:
        view, subset = _select_observed(_ColumnView.from_table(observed, j, index.rows), index)
        if len(view.rows) and (scored := _score_spikes(view, subset)):
            scores, expected, scales = scored
            jump_counts[view.rows] += scores > 0.5
            for position in np.flatnonzero(scores > 1).tolist():
                excerpt = slice(position - 1, position + 2)
                neighbours = replace(view, rows=view.rows[excerpt].copy(), values=view.values[excerpt].copy())
                candidates.append((neighbours, scores[position], expected[position], scales[position]))
    for view, score, expected, scale in candidates:
        # A jump in several columns at once is more likely a real event.
        odds = min(score, 4) ** 4 / 30 ** min(jump_counts[view.rows[1]] - 1, 1)
        value, (before, _, after) = view.values[1], map(view.column.format_value, view.values)
        evidence = f"the series has {before} before it and {after} after it"
        kind, repair, share = FindingKind.SPIKE.value, expected, ESTIMATE_PROBABILITY
        if corruption := view.find_corruption(1, expected, scale):
            error_kind, repair, share = corruption
            kind = FINDING_KINDS[error_kind]
            evidence += f"; {describe_corruption(error_kind, view.column, value, repair)}"
            # A candidate can also lie near the series by chance, the more so if the spike is small.
            share *= 1 - min(10 * scale / abs(value - expected), 0.7)
        yield view.build_finding(1, kind, evidence, odds / (1 + odds), repair, share)


def _check_stuck_values(observed: ObservedTable, columns: list[int], index: SeriesIndex) -> Iterator[Finding]:
    """Flag every repeat of a stuck value, but only the first where three or more columns are stuck together."""
    views = (_select_observed(_ColumnView.from_table(observed, j, index.rows), index) for j in columns)
    runs = [run for view, subset in views for run in _find_stuck_runs(view, subset)]
    column_counts = Counter(finding.position for run in runs for finding in run)
    for run in runs:
        yield from run[:1] if column_counts[run[len(run) // 2].position] > 2 else run


def _find_stuck_runs(view: _ColumnView, index: SeriesIndex) -> Iterator[list[Finding]]:
    """Yield the findings of each run of one value that is far too long for a column that keeps changing."""
    values, is_first = view.values, index.starts == np.arange(len(view.values))
    repeats = (np.diff(values, prepend=np.nan) == 0) & ~is_first
    starts = np.flatnonzero(~repeats)
    lengths = np.diff(starts, append=len(values))
    if len(starts) < MIN_SERIES_LENGTH:
        return
    is_long = lengths >= max(MIN_STUCK_LENGTH, 3 * np.quantile(lengths, 0.98, method="lower"))
    # A value that recurs in runs is a resting level or a limit of the instrument, as are zero and the extremes.
    run_counts = pd.Series(values[starts[lengths > 2]]).value_counts()
    is_long &= ~np.isin(values[starts], [0, values.min(), values.max(), *run_counts.index[run_counts > 2]])
    for start, length in zip(starts[is_long].tolist(), lengths[is_long].tolist(), strict=True):
        stop = start + length
        nearby = np.r_[
            max(start - STUCK_WINDOW, index.starts[start] + 1) : start,
            stop : min(stop + STUCK_WINDOW, index.stops[start]),
        ]
        repeat_rate = (repeats[nearby].sum() + 1) / (len(nearby) + 2)
        if (
            repeat_rate > MAX_REPEAT_RATE
            or len(values) * repeat_rate ** (length - 1) > MAX_FALSE_POSITIVE_RUNS * length
        ):
            continue
        ends = [start, stop] if stop < index.stops[start] else [start]
        estimates = np.interp(index.times[start:stop], index.times[ends], values[ends])
        evidence = (
            f"it is stuck at that value for {length:,} consecutive rows; "
            f"it changes in {format_support((~repeats[nearby]).sum(), len(nearby))} nearby"
        )
        yield [
            view.build_finding(
                start + offset, FindingKind.STUCK.value, evidence, 0.9, estimates[offset], ESTIMATE_PROBABILITY
            )
            for offset in range(1, length)
        ]
