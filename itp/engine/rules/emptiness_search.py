"""The search for "empty if" rules: conditions on one column, the waves of a panel, and comparisons of two columns."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.engine.rules.base import Rule, ValueGroups
from itp.engine.rules.blank_trends import BlankTrends
from itp.engine.rules.emptiness import (
    EmptyCondition,
    EmptyIfGreaterRule,
    EmptyIfRule,
    compute_information_gain,
    evaluate_empty_condition,
    extract_years,
    is_time_column,
)

_PROBE_ROWS = 8  # rows tried at each end of a column; twice as many for each common value
_PROBED_VALUES = 64
_MIN_ROWS = 4
_MIN_ROWS_IF_MANY_EMPTY = 10  # among many blanks, a few may share a value by coincidence
_MIN_EMPTY_FRACTION = 0.97  # where the condition is met
_MAX_EMPTY_ELSEWHERE = 0.5
_MAX_EMPTY_FOR_CONVERSE = 0.03
_MIN_EVIDENCE = 7.0  # nats, net of the description length of the rule
_THRESHOLD_COST = 4.0  # nats: a random gap or two beside the zeros must not turn "is 0" into "is at most 105"
_EVENT_MARGIN = 4.0  # nats that rows with a blank source must add before the blank is read as "never"
_MAX_ALTERNATIVE_RULES = 3  # rules kept for the same blanks, in case one's condition is masked
MIN_WAVES = 2
MIN_WAVE_EVIDENCE = 3.0  # nats
MAX_OPERANDS = 32  # the search is quadratic in this count
MAX_SEARCH_ROWS = 3000
MAX_RULES_PER_TARGET = 2  # before an entry and after an exit


def find_empty_if_rules(
    cells: EncodedTable, columns: Sequence[Column], groups: Mapping[int, ValueGroups], blank_mask: np.ndarray
) -> list[EmptyIfRule]:
    """Find conditions on one column for the empty cells in `blank_mask`, of shape (rows, columns)."""
    targets = np.flatnonzero(blank_mask.sum(axis=0) >= _MIN_ROWS)
    if not len(targets):
        return []
    empty, filled = blank_mask[:, targets], ~np.isnan(cells.values[:, targets])
    min_evidence = _MIN_EVIDENCE + np.log(len(targets) * max(len(groups), 1))
    found: dict[int, list[tuple[float, int, EmptyCondition]]] = defaultdict(list)
    for source, group in groups.items():
        screened = np.flatnonzero(_screen_targets(group, empty, filled) & (targets != source))
        if not len(screened):
            continue
        blanks, values = (
            np.add.reduceat(state[:, screened][group.rows], group.starts, dtype=np.int32) for state in (empty, filled)
        )
        source_blank = cells.empty[:, source]
        unset_counts = np.array([state[np.ix_(source_blank, screened)].sum(axis=0) for state in (empty, filled)])
        for index, evidence, condition in _select_conditions(
            group, columns[source], blanks, values, unset_counts, min_evidence
        ):
            found[int(targets[screened[index]])].append((evidence, source, condition))

    rules = []
    for target, candidates in sorted(found.items()):
        explained = np.zeros(len(cells), bool)
        candidates.sort(key=lambda option: -option[0])
        for rank, (evidence, source, condition) in enumerate(candidates):
            met = condition.is_met(cells.values[:, source])
            if (rank < _MAX_ALTERNATIVE_RULES and evidence >= 0.75 * candidates[0][0]) or explained[met].mean() < 0.5:
                explained |= met
                rules.append(_build_rule(cells, columns, target, source, condition))
    return rules


def _screen_targets(group: ValueGroups, empty: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """Return a mask of the targets that are nearly always empty at a frequent or extreme value of `group`."""
    common = np.flatnonzero(group.counts >= _MIN_ROWS)
    common = common[np.argsort(-group.counts[common], kind="stable")[:_PROBED_VALUES]]
    end = min(_PROBE_ROWS, len(group.rows))
    starts = np.append(group.starts[common], [0, len(group.rows) - end])
    counts = np.append(group.counts[common], [end, end])
    rows = group.rows[starts[:, None] + np.arange(2 * _PROBE_ROWS) * counts[:, None] // (2 * _PROBE_ROWS)]
    blanks, values = empty[rows].sum(axis=1), filled[rows].sum(axis=1)
    return (blanks > 4 * values + _MIN_ROWS).any(axis=0)


def _follows_row_order(group: ValueGroups) -> bool:
    """Return whether the column is a counter or a batch label, which cannot explain an empty cell."""
    codes = group.codes[group.codes >= 0]
    if len(group.values) <= 2:
        return False
    steps = np.diff(codes)
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    in_runs = rises + falls < len(group.values) <= len(codes) / 2
    return bool(in_runs or abs(np.corrcoef(codes, np.arange(len(codes)))[0, 1]) > 0.95)


def _select_conditions(
    group: ValueGroups,
    column: Column,
    blanks: np.ndarray,
    values: np.ndarray,
    unset_counts: np.ndarray,
    min_evidence: float,
) -> list[tuple[int, float, EmptyCondition]]:
    """Return (target index, evidence, condition) for each target that this source column explains.

    `unset_counts`, of shape (2, targets), counts each target's blanks and values in the rows where the source is blank.
    """
    conditions = list(_find_best_conditions(group, column, blanks, values, np.zeros_like(unset_counts), min_evidence))
    evidence_by_target = {target: evidence for target, evidence, _ in conditions}
    if column.kind in ("number", "date") and unset_counts.any():
        # A blank exit year means "never": such rows support the rule as rows that do not meet its condition.
        event_conditions = {
            target: (target, evidence, condition)
            for target, evidence, condition in _find_best_conditions(
                group, column, blanks, values, unset_counts, min_evidence
            )
            if evidence > evidence_by_target.get(target, 0) + _EVENT_MARGIN
        }
        if event_conditions and (
            not _follows_row_order(group)
            or any(_is_blank_informative(blanks[:, j], values[:, j], unset_counts[:, j]) for j in event_conditions)
        ):
            return list(({found[0]: found for found in conditions} | event_conditions).values())
    return [] if column.kind == "date" or (conditions and _follows_row_order(group)) else conditions


def _is_blank_informative(blanks: np.ndarray, values: np.ndarray, unset_counts: np.ndarray) -> bool:
    """Whether one target's blank rate differs significantly between the rows with a blank and a written source."""
    totals = unset_counts + np.array([blanks.sum(), values.sum()])
    return bool(compute_information_gain(*unset_counts, *totals) > _EVENT_MARGIN)


def _find_best_conditions(
    group: ValueGroups,
    column: Column,
    blanks: np.ndarray,
    values: np.ndarray,
    unset_counts: np.ndarray,
    min_evidence: float,
) -> Iterator[tuple[int, float, EmptyCondition]]:
    """For each target that has one, its best condition. `blanks` and `values` count rows by (value, target)."""
    all_blanks, all_values = blanks.sum(axis=0) + unset_counts[0], values.sum(axis=0) + unset_counts[1]
    min_rows = np.clip(blanks.sum(axis=0) / 2, _MIN_ROWS, _MIN_ROWS_IF_MANY_EMPTY)
    best = np.full(blanks.shape[1], min_evidence)
    chosen: dict[int, EmptyCondition] = {}

    def find_improvements(
        inside_blanks: np.ndarray, inside_values: np.ndarray, cost: float
    ) -> Iterator[tuple[int, int]]:
        outside_blanks, outside_values = all_blanks - inside_blanks, all_values - inside_values
        other_blanks, other_values = outside_blanks - unset_counts[0], outside_values - unset_counts[1]
        valid = (inside_blanks >= np.maximum(_MIN_EMPTY_FRACTION * (inside_blanks + inside_values), min_rows)) & (
            other_blanks < _MAX_EMPTY_ELSEWHERE * (other_blanks + other_values)
        )
        # Otherwise two mutually exclusive columns look like a threshold just below the source's largest value.
        valid &= other_values > 2 * inside_values
        for target in np.flatnonzero(valid.any(axis=0)):
            candidates = np.flatnonzero(valid[:, target])
            inside_counts = inside_blanks[candidates, target], inside_values[candidates, target]
            evidence = compute_information_gain(*inside_counts, all_blanks[target], all_values[target]) - cost
            if evidence.max() > best[target] + 1e-6:
                best[target] = evidence.max()
                yield int(candidates[evidence.argmax()]), int(target)

    selection_cost = np.log(len(group.values))
    for index, target in find_improvements(blanks, values, selection_cost):
        chosen[target] = EmptyCondition("in", group.values[[index]])
    if column.kind != "category":
        for index, target in find_improvements(
            blanks.cumsum(axis=0), values.cumsum(axis=0), selection_cost + _THRESHOLD_COST
        ):
            chosen[target] = EmptyCondition("at most", group.values[[index]])
        for index, target in find_improvements(
            blanks[::-1].cumsum(axis=0), values[::-1].cumsum(axis=0), selection_cost + _THRESHOLD_COST
        ):
            chosen[target] = EmptyCondition("at least", group.values[[-1 - index]])
    if column.kind not in ("number", "date") or len(group.values) <= _PROBED_VALUES:
        members = (blanks >= 2) & (blanks >= 9 * values)
        inside = [(counts * members).sum(axis=0, keepdims=True) for counts in (blanks, values)]
        for _, target in find_improvements(
            inside[0], inside[1], np.log(2) * (group.counts >= 2).sum() + selection_cost
        ):
            chosen[target] = _make_set_condition(column, group.values, members[:, target])
    return ((target, float(best[target]), condition) for target, condition in chosen.items())


def _make_set_condition(column: Column, values: np.ndarray, is_member: np.ndarray) -> EmptyCondition:
    """Express a run of numbers at either end of the ascending `values` as a threshold, which covers unseen values."""
    member_count = int(is_member.sum())
    if column.kind == "number" and member_count > 1:
        if is_member[:member_count].all():
            return EmptyCondition("at most", values[[member_count - 1]])
        if is_member[-member_count:].all():
            return EmptyCondition("at least", values[[-member_count]])
    return EmptyCondition("in", values[is_member])


def _build_rule(
    cells: EncodedTable, columns: Sequence[Column], target: int, source: int, condition: EmptyCondition
) -> EmptyIfRule:
    observed, empty = cells.values[:, source], cells.empty[:, target]
    testable = ~np.isnan(observed) & (empty | ~np.isnan(cells.values[:, target]))
    met = condition.is_met(observed)
    inside, outside = testable & met, testable & ~met
    support, unmet_empty_count = int(empty[inside].sum()), int(empty[outside].sum())
    converse = bool(
        outside.any()
        and unmet_empty_count <= _MAX_EMPTY_FOR_CONVERSE * outside.sum()
        and unmet_empty_count <= 0.1 * support
    )
    text = f"{columns[target].name} is empty if {condition.format_condition(columns[source])}"
    return EmptyIfRule(
        (target, source),
        text + (", and at no other value" if converse else ""),
        support,
        int(inside.sum()),
        condition,
        unmet_empty_count,
        int(outside.sum()),
        converse,
        value_if_empty=_find_sole_value(observed[inside]) if converse else None,
        value_if_filled=_find_sole_value(observed[outside]),
    )


def _find_sole_value(observed: np.ndarray) -> float | None:
    """Return the only value in `observed`, ignoring rare typos, or None."""
    if not len(observed):
        return None
    group = ValueGroups.from_column(observed)
    rest = np.sort(group.counts)[:-1]
    return group.mode if rest.sum() <= 0.02 * len(observed) and rest.max(initial=0) <= 0.005 * len(observed) else None


def find_emptiness_rules(
    cells: EncodedTable, columns: Sequence[Column], groups: Mapping[int, ValueGroups]
) -> list[Rule]:
    """Run every search for "empty if" rules, each on the blanks that the earlier ones leave unexplained."""
    if not cells.empty.any():
        return []
    rules = find_empty_if_rules(cells, columns, groups, cells.empty)
    # A column can have two conditions, of which the second is exact only in the rows that the first leaves open.
    has_rule = np.isin(np.arange(len(columns)), [rule.columns[0] for rule in rules])
    rules += find_empty_if_rules(cells, columns, groups, _find_unexplained_blanks(cells, rules) & has_rule)
    rules += _find_dropout_rules(cells, columns, groups, _find_unexplained_blanks(cells, rules))
    unexplained, trends = _find_unexplained_blanks(cells, rules), BlankTrends(cells, columns)
    accepted: list[Rule] = []
    open_rows: dict[int, np.ndarray] = {}  # by target: where the accepted conditions are known to be false
    candidates: list[EmptyIfRule | EmptyIfGreaterRule] = [*rules, *_find_comparison_rules(cells, columns, unexplained)]
    for rule in candidates:
        target, *sources = rule.columns
        region, is_blank = evaluate_empty_condition(rule, cells.values), cells.empty[:, target]
        is_open = open_rows.get(target, True) & ~np.isnan(cells.values[:, sources]).any(1)
        # A further condition must hold without the blanks that an earlier one may explain.
        if target in open_rows and (blank_count := (region & is_open & is_blank).sum()) >= _MIN_ROWS:
            region = region & is_open
            if blank_count < _MIN_EMPTY_FRACTION * (blank_count + (~np.isnan(cells.values[region, target])).sum()):
                continue
        if not trends.is_gradual(target, region, unexplained[:, target] & is_open):
            accepted.append(rule)
            open_rows[target] = is_open & ~region
    return accepted


def _find_unexplained_blanks(cells: EncodedTable, rules: Sequence[EmptyIfRule]) -> np.ndarray:
    """Return (rows, columns) bool: the empty cells that meet the condition of none of the `rules`."""
    unexplained = cells.empty.copy()
    for rule in rules:
        unexplained[:, rule.columns[0]] &= ~evaluate_empty_condition(rule, cells.values)
    return unexplained


def _find_dropout_rules(
    cells: EncodedTable, columns: Sequence[Column], groups: Mapping[int, ValueGroups], unexplained: np.ndarray
) -> list[EmptyIfRule]:
    """Find the waves of a wide panel, each empty up to its own exit time.

    The waves' evidence is pooled, because the first ones have too few rows for a rule of their own.
    """
    targets = np.flatnonzero(cells.empty.any(0))
    if len(targets) < MIN_WAVES:
        return []
    has_value = ~np.isnan(cells.values[:, targets])
    blank_totals, value_totals = cells.empty[:, targets].sum(0), has_value.sum(0)
    rules = []
    for source, group in groups.items():
        if not is_time_column(columns[source], cells.values[:, source]):
            continue
        # A timestamp that sorts the rows, unlike an exit time, has distinct values.
        if group.counts.mean() < 2 and not cells.empty[:, source].any() and _follows_row_order(group):
            continue
        times = cells.values[:, source, None]
        first_times = np.fmin.reduce(np.where(has_value, times, np.inf))
        is_before = cells.empty[:, targets] & (times < first_times)
        blank_counts, thresholds = is_before.sum(0), np.where(is_before, times, -np.inf).max(0)
        evidence = compute_information_gain(blank_counts, np.zeros(len(targets)), blank_totals, value_totals)
        is_wave = (blank_counts >= 2) & (evidence > MIN_WAVE_EVIDENCE) & (blank_totals - blank_counts < value_totals)
        # Columns with the same threshold may have gone missing together, so they count once.
        wave_evidence = [evidence[is_wave & (thresholds == time)].max() for time in np.unique(thresholds[is_wave])]
        pooled_evidence = sum(wave_evidence) - len(wave_evidence) * np.log(len(targets))
        if len(wave_evidence) < MIN_WAVES or pooled_evidence < _MIN_EVIDENCE + np.log(len(groups)):
            continue
        for index in np.flatnonzero(is_wave & (is_before & unexplained[:, targets]).any(0)).tolist():
            condition = EmptyCondition("at most", thresholds[[index]])
            rules.append(_build_rule(cells, columns, int(targets[index]), source, condition))
    return rules


def _find_comparison_rules(
    cells: EncodedTable, columns: Sequence[Column], unexplained: np.ndarray
) -> list[EmptyIfGreaterRule]:
    """Search for comparisons that explain the `unexplained` blanks, a (rows, columns) mask that is updated in place."""
    targets = np.flatnonzero(unexplained.sum(0) >= _MIN_ROWS)
    operands = [j for j, column in enumerate(columns) if column.kind in ("number", "date")]
    if not len(targets) or len(operands) < 2:
        return []
    # In a wide table, dates and whole numbers are the likeliest operands.
    operands = sorted(operands, key=lambda j: (columns[j].kind != "date", columns[j].step < 1))[:MAX_OPERANDS]
    # A fixed stride could coincide with the period of a panel.
    sample = np.random.default_rng(0).permutation(len(cells))[:MAX_SEARCH_ROWS]
    candidates, outcomes = _list_comparisons(cells.values[sample], columns, operands)
    if not candidates:
        return []
    has_value = ~np.isnan(cells.values)
    min_evidence = _MIN_EVIDENCE + np.log(len(targets) * len(candidates))
    rules = []
    for _ in range(MAX_RULES_PER_TARGET):
        blank, written = (mask[np.ix_(sample, targets)].astype(np.float32) for mask in (unexplained, has_value))
        (blank_counts, other_blank_counts), (value_counts, other_value_counts) = outcomes @ blank, outcomes @ written
        evidence = compute_information_gain(blank_counts, value_counts, blank.sum(0), written.sum(0))
        evidence[blank_counts < np.maximum(_MIN_EMPTY_FRACTION * (blank_counts + value_counts), _MIN_ROWS)] = 0
        evidence[other_blank_counts >= _MAX_EMPTY_ELSEWHERE * (other_blank_counts + other_value_counts)] = 0
        evidence[(np.array([candidate[:2] for candidate in candidates])[:, :, None] == targets).any(1)] = 0
        is_found = evidence.max(0) > min_evidence
        targets = targets[is_found]
        for target, index in zip(targets.tolist(), evidence.argmax(0)[is_found].tolist(), strict=True):
            left, right, inclusive, as_years = candidates[index]
            relation = "is at least" if inclusive else "exceeds"
            left_name, right_name = (
                f"the year of {columns[j].name}" if as_year else columns[j].name
                for j, as_year in zip((left, right), as_years, strict=True)
            )
            text = f"{columns[target].name} is empty if {left_name} {relation} {right_name}"
            rule = EmptyIfGreaterRule((target, left, right), text, 0, 0, inclusive, as_years)
            is_met = rule.evaluate_condition(cells.values)
            rule.support_count = int(cells.empty[is_met, target].sum())
            rule.tested_count = rule.support_count + int(has_value[is_met, target].sum())
            unexplained[is_met, target] = False
            rules.append(rule)
    return rules


def _list_comparisons(
    values: np.ndarray, columns: Sequence[Column], operands: list[int]
) -> tuple[list[tuple[int, int, bool, tuple[bool, bool]]], np.ndarray]:
    """List each (left, right, inclusive, as_years) that has both outcomes, and a (2, comparisons, rows) array.

    The array marks the rows in which each comparison is true, and those in which it is false. NaN gives neither.
    """
    series = {j: np.ascontiguousarray(values[:, j]) for j in operands}
    date_years = {j: extract_years(series[j]) for j in operands if columns[j].kind == "date"}
    year_columns = {j for j in operands if j not in date_years and is_time_column(columns[j], series[j])}
    candidates, outcomes = [], []
    for left in operands:
        for right in operands:
            as_years = (left in date_years and right in year_columns, right in date_years and left in year_columns)
            if left == right or (columns[left].kind != columns[right].kind and not any(as_years)):
                continue
            left_values = date_years[left] if as_years[0] else series[left]
            right_values = date_years[right] if as_years[1] else series[right]
            greater, equal, less = left_values > right_values, left_values == right_values, left_values < right_values
            for inclusive in (False, True) if equal.any() else (False,):
                outcome = (greater | equal, less) if inclusive else (greater, less | equal)
                if min(map(np.count_nonzero, outcome)) >= _MIN_ROWS:
                    candidates.append((left, right, inclusive, as_years))
                    outcomes.append(outcome)
    return candidates, np.array(outcomes, np.float32).reshape(-1, 2, len(values)).swapaxes(0, 1)
