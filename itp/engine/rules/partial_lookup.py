"""Look-ups that hold for some keys only, such as "sex is Male if relationship is Husband", and their search."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import rel_entr

from itp.columns.encoding import Column, EncodedTable
from itp.engine.rules.base import ValueGroups, format_support
from itp.engine.rules.constraint import Constraint, has_systematic_exceptions
from itp.engine.rules.emptiness import EmptyCondition
from itp.engine.rules.lookup import LookupEntries
from itp.stored import stored

_MIN_KEY_ROWS = 15
_MIN_COVERAGE = 0.04  # the share of rows that have one of the rule's keys
_MAX_NUMERIC_CLASSES = 12  # a number with more distinct values is a measurement, in which only 0 is a class
_MAX_TESTS = 1000  # column pairs
_MAX_KEYS = 32  # of one column
_PROBE_ROWS = 32  # of each key
_MAX_VALUE_FREQUENCY = 0.8  # a more frequent value goes with many keys by chance
_DOMINANT_FREQUENCY = 0.6
_MAX_ENTRY_EXCEPTION_RATE, _MAX_EXCEPTION_RATE = 0.04, 0.025
_MIN_BORDERLINE_AGREEMENT = 0.85
_MAX_EXCEPTION_RATIO = 0.1  # to the exceptions expected if the columns were independent
_MAX_SINGLE_VALUE_EXCEPTION_RATIO = 0.015
_MIN_ENTRY_EVIDENCE, _MIN_EVIDENCE = 6.0, 20.0  # nats; the second is net of the choice of the keys and the target
_MAX_LISTED_VALUES = 3
_MAX_RULES_PER_TARGET = 2


@stored("engine.partial_lookup_rule")
@dataclass(eq=False, repr=False)
class PartialLookupRule(Constraint):
    """`columns` is (target, key). A key that is not in `entries` allows any value."""

    entries: LookupEntries
    exempt_values: np.ndarray  # rare values of the target that occur as often under these keys as under others

    def find_violations(self, cells: EncodedTable) -> np.ndarray:
        return self._compare_values(*(cells.values[:, j] for j in self.columns))

    def compute_limits(self, cells: EncodedTable, j: int) -> np.ndarray | None:
        if j != self.columns[0] or len(self.exempt_values):
            return None
        return self.predict_target(cells)[:, None].repeat(2, 1)

    def find_forbidden_values(self, cells: EncodedTable, j: int, candidates: np.ndarray) -> np.ndarray:
        if j == self.columns[0]:
            return self._compare_values(candidates, cells.values[:, self.columns[1], None])
        return self._compare_values(cells.values[:, self.columns[0], None], candidates)

    def find_nearest_solution(self, cells: EncodedTable, j: int) -> np.ndarray:
        return self.predict_target(cells) if j == self.columns[0] else np.full(len(cells), np.nan)

    def predict_target(self, cells: EncodedTable) -> np.ndarray:
        """Return the value that each row's key requires, (n_rows,), or NaN."""
        return self.entries.look_up(cells.values[:, self.columns[1]])[0]

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        target, key = (columns[index] for index in self.columns)
        entry = self.entries[self.entries.keys == cells.values[row, self.columns[1]]]
        return (
            f"{key.name} {key.format_value(entry.keys[0])} goes with {target.name} "
            f"{target.format_value(entry.values[0])} in {format_support(entry.support_counts[0], entry.key_counts[0])}"
        )

    def _compare_values(self, targets: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return where `targets` contradict `keys`, which are broadcast against each other."""
        contradicts = np.abs(self.entries.look_up(keys)[0] - targets) > 0
        return contradicts & (targets[..., None] != self.exempt_values).all(-1)


def find_partial_lookups(
    cells: EncodedTable,
    columns: Sequence[Column],
    groups: Mapping[int, ValueGroups],
    is_deducible: Callable[[Sequence[int], int], bool],
    rng: np.random.Generator,
) -> list[PartialLookupRule]:
    """Find the partial look-ups, except where `is_deducible(keys, target)` says that an exact rule covers them."""
    targets = [j for j, group in groups.items() if columns[j].kind != "date" and group.counts.max() >= _MIN_KEY_ROWS]
    if len(targets) < 2:
        return []
    codes = np.column_stack([groups[j].codes for j in targets]).astype(np.int32)
    frequencies = np.concatenate([groups[j].counts / len(groups[j].rows) for j in targets])
    offsets = np.cumsum([0, *(len(groups[j].values) for j in targets[:-1])])
    min_evidence, found = _MIN_EVIDENCE + 2 * np.log(len(targets)), defaultdict(list)
    for key in targets:
        group = groups[key]
        keys = np.sort(np.argsort(-group.counts, kind="stable")[:_MAX_KEYS])
        is_class = _is_categorical(columns[key], group) | (group.values[keys] == 0)
        keys = keys[is_class & (group.counts[keys] >= _MIN_KEY_ROWS)]
        for index in _screen_targets(codes, group, keys, frequencies, offsets, rng)[: _MAX_TESTS // len(targets) + 2]:
            target = targets[index]
            if target != key and (tested := _test_pair((target, key), keys, columns, groups, min_evidence)):
                found[target].append(tested)
    rules: dict[tuple[int, ...], PartialLookupRule] = {}
    for target, candidates in sorted(found.items()):
        is_covered, rule_count = np.zeros(len(cells), bool), 0
        for _, rule in sorted(candidates, key=lambda candidate: -candidate[0]):
            applies = ~np.isnan(rule.predict_target(cells))
            is_contrapositive = rule.columns[::-1] in rules and all(len(groups[j].values) == 2 for j in rule.columns)
            if is_contrapositive or is_covered[applies].mean() > 0.5 or rule_count == _MAX_RULES_PER_TARGET:
                continue
            if has_systematic_exceptions(rule, cells, applies):
                continue
            is_covered |= applies
            if not (is_deducible([rule.columns[1]], target) or is_deducible([target], rule.columns[1])):
                rules[rule.columns], rule_count = rule, rule_count + 1
    return list(rules.values())


def _is_categorical(column: Column, group: ValueGroups) -> bool:
    return bool(column.level_count) or len(group.values) <= _MAX_NUMERIC_CLASSES


def _screen_targets(
    codes: np.ndarray,
    key: ValueGroups,
    keys: np.ndarray,
    frequencies: np.ndarray,
    offsets: np.ndarray,
    rng: np.random.Generator,
) -> list[int]:
    """Return the columns of `codes`, (n_rows, n_targets), that are nearly constant in sampled rows of one of `keys`.

    The most promising come first. The frequency of code `c` in column `t` is `frequencies[offsets[t] + c]`.
    """
    positions = rng.integers(key.counts[keys, None], size=(len(keys), _PROBE_ROWS))
    probes = codes[key.rows[key.starts[keys, None] + positions]]
    known_counts, scores = (probes >= 0).sum(1, dtype=np.int8), np.zeros(codes.shape[1])
    # The first rows may hold a gap or an exception, so both their lowest and their highest code are tried.
    for modes in (probes[:, :4].max(1), probes[:, 4:8].view(np.uint32).min(1).view(np.int32)):
        counts, frequency = (probes == modes[:, None]).sum(1, dtype=np.int8), frequencies[offsets + modes]
        is_constant = (modes >= 0) & (counts >= (1 - (1 - frequency).clip(0, 0.5) / 4) * known_counts)
        is_constant &= (frequency <= _MAX_VALUE_FREQUENCY) & (counts >= _PROBE_ROWS / 4)
        scores += (is_constant * (1 - frequency) / (1 + known_counts - counts)).sum(0)
    return np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)].tolist()


def _test_pair(
    pair: tuple[int, int],
    keys: np.ndarray,
    columns: Sequence[Column],
    groups: Mapping[int, ValueGroups],
    min_evidence: float,
) -> tuple[float, PartialLookupRule] | None:
    """Return the evidence and the rule for the (target, key) `pair`, among the key codes `keys`, or None."""
    target, key = groups[pair[0]], groups[pair[1]]
    is_known = (key.codes >= 0) & (target.codes >= 0)
    key_indices = np.full(len(key.values), len(keys))
    key_indices[keys], width = np.arange(len(keys)), len(target.values)
    table = np.bincount(
        key_indices[key.codes[is_known]] * width + target.codes[is_known], None, (len(keys) + 1) * width
    )
    table = table.reshape(-1, width)
    frequencies, table = table.sum(0) / table.sum(), table[:-1]
    modes, support, counts = table.argmax(1), table.max(1), table.sum(1)
    exceptions, expected = counts - support, counts * (1 - frequencies[modes])
    evidence = rel_entr(support, counts - expected) + rel_entr(exceptions, expected)
    is_informative = (evidence >= _MIN_ENTRY_EVIDENCE) & (frequencies[modes] <= _MAX_VALUE_FREQUENCY)
    is_entry = is_informative & (counts >= _MIN_KEY_ROWS) & (exceptions <= _MAX_EXCEPTION_RATIO * expected)
    is_entry &= exceptions <= _MAX_ENTRY_EXCEPTION_RATE * counts + 1
    # If other keys narrowly miss the criteria, the entries are only the extreme cases of a correlation.
    is_borderline = is_informative & ~is_entry & (support >= _MIN_BORDERLINE_AGREEMENT * counts)
    exception_count, tested_count = exceptions[is_entry].sum(), counts[is_entry].sum()
    total_evidence = (evidence[is_entry] - np.log(len(keys))).sum()
    if (
        total_evidence < min_evidence
        or tested_count < _MIN_COVERAGE * is_known.sum()
        or exception_count > _MAX_EXCEPTION_RATE * tested_count
        or 4 * is_borderline.sum() > is_entry.sum()
    ):
        return None
    # Any strong correlation has keys that nearly always give one value, so such a rule must be almost exact.
    if len(values := np.unique(modes[is_entry])) == 1:
        allowance = -1 if frequencies[values[0]] > _DOMINANT_FREQUENCY else 1
        if exception_count > _MAX_SINGLE_VALUE_EXCEPTION_RATIO * expected[is_entry].sum() + allowance:
            return None
    is_other = modes[is_entry, None] != np.arange(width)
    observed, independent = (table[is_entry] * is_other).sum(0), counts[is_entry] @ is_other * frequencies
    is_exempt = (observed > 2 * _MAX_EXCEPTION_RATIO * independent) & _is_categorical(columns[pair[0]], target)
    entries = LookupEntries(key.values[keys], target.values[modes], support, counts, support / counts.clip(1))[is_entry]
    text = _describe_entries(entries, columns[pair[0]], columns[pair[1]])
    support_count = int(tested_count - exception_count)
    return total_evidence, PartialLookupRule(
        pair, text, support_count, int(tested_count), entries, target.values[is_exempt]
    )


def _describe_entries(entries: LookupEntries, target: Column, key: Column) -> str:
    values = list(dict.fromkeys(entries.values[np.argsort(-entries.key_counts, kind="stable")].tolist()))
    if len(values) > _MAX_LISTED_VALUES:
        return f"{key.name} determines {target.name} if {EmptyCondition('in', entries.keys).format_condition(key)}"
    conditions = (EmptyCondition("in", entries.keys[entries.values == value]) for value in values)
    return f"{target.name} is " + ", and ".join(
        f"{target.format_value(value)} if {condition.format_condition(key)}"
        for value, condition in zip(values, conditions, strict=True)
    )
