"""Look-ups with two key columns, such as a price by product and size, and their search."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.engine.rules.base import Rule, RulePrediction, ValueGroups, format_support
from itp.engine.rules.lookup import LookupEntries, has_repeats, sample_row_pairs, tabulate_lookup
from itp.stored import stored

_MAX_KEY_COLUMNS = 32  # the search is quadratic in this count
_SCREENED_PAIRS, _MIN_SCREENED_PAIRS = 1000, 12
_MAX_CANDIDATES_PER_TARGET, _MAX_CANDIDATES = 3, 60
_MIN_ROWS_PER_KEY = 3  # with fewer, a key identifies the copies of a row
_MIN_AGREEMENT = 0.93
_MAX_SCREENED_DISAGREEMENT = 0.16  # either row of a pair may be an exception
_MIN_ERROR_RATIO = 8  # of the errors with either key alone to those with both
_MIN_SINGLE_KEY_ERROR_RATE = 0.1
# Frequent errors of a few hundredths of a standard deviation indicate a rounded formula and not a table.
_MAX_SMALL_ERROR_RATE, _MIN_ERROR_SIZE = 0.005, 0.1


@stored("engine.composite_lookup_rule")
@dataclass(eq=False, repr=False)
class CompositeLookupRule(Rule):
    """`columns` is (target, first key, second key). The keys of `entries` are flat indices into a grid of the two."""

    key_values: tuple[np.ndarray, ...]  # the grid's axes, ascending
    entries: LookupEntries

    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        if j != self.columns[0]:
            return RulePrediction.from_values(np.full(len(cells), np.nan), 0.0)
        return RulePrediction.from_values(*self.entries.look_up(self._extract_keys(cells)))

    def find_violations(self, cells: EncodedTable) -> np.ndarray:
        return np.abs(self.entries.look_up_certain(self._extract_keys(cells)) - cells.values[:, self.columns[0]]) > 0

    def find_forbidden_levels(self, cells: EncodedTable, j: int, level_count: int) -> np.ndarray:
        target, first, second = (
            np.arange(level_count, dtype=float)[None] if k == j else cells.values[:, k, None] for k in self.columns
        )
        return np.abs(self.entries.look_up_certain(self._combine_keys(first, second)) - target) > 0

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        entry = self.entries[self.entries.keys == self._extract_keys(cells[row : row + 1])]
        if not len(entry.keys):
            return str(self)
        target = columns[self.columns[0]]
        keys = " and ".join(
            f"{columns[k].name} {columns[k].format_value(cells.values[row, k])}" for k in self.columns[1:]
        )
        support = format_support(entry.support_counts[0], entry.key_counts[0])
        return f"{keys} go with {target.name} {target.format_value(entry.values[0])} in {support}"

    def _extract_keys(self, cells: EncodedTable) -> np.ndarray:
        return self._combine_keys(*(cells.values[:, k] for k in self.columns[1:]))

    def _combine_keys(self, *keys: np.ndarray) -> np.ndarray:
        """Return the flat grid index of the two `keys`, which are broadcast, or NaN where one is unknown."""
        combined = np.zeros(1)
        for axis, key in zip(self.key_values, keys, strict=True):
            indices = axis[:-1].searchsorted(key)
            combined = combined * len(axis) + np.where(axis[indices] == key, indices, np.nan)
        return combined


def find_composite_lookups(
    cells: EncodedTable,
    columns: Sequence[Column],
    groups: Mapping[int, ValueGroups],
    exact_rules: Sequence[Rule],
    is_deducible: Callable[[Sequence[int], int], bool],
    rng: np.random.Generator,
) -> list[CompositeLookupRule]:
    """Find at most one look-up for each target, unless `is_deducible(keys, target)` says that `exact_rules` give it."""
    targets = [j for j, group in groups.items() if has_repeats(group)]
    keys = [j for j in targets if 2 * _MIN_ROWS_PER_KEY * len(groups[j].values) <= len(groups[j].rows)]
    keys = sorted(keys, key=lambda j: columns[j].kind == "number")[:_MAX_KEY_COLUMNS]
    if len(keys) < 2 or len(targets) < 3:
        return []
    rules: dict[int, CompositeLookupRule] = {}
    for target, *pair in _screen_triples(cells.values[:, targets], targets, keys, groups, rng):
        is_covered = any({target, *pair} == set(rule.columns) for rule in [*exact_rules, *rules.values()])
        if target in rules or is_covered:
            continue
        rule = _test_triple(cells.values[:, target], target, sorted(pair), columns, groups)
        if rule and not is_deducible(pair, target):
            rules[target] = rule
    return list(rules.values())


def _screen_triples(
    values: np.ndarray, targets: list[int], keys: list[int], groups: Mapping[int, ValueGroups], rng: np.random.Generator
) -> list[tuple[int, int, int]]:
    """Return (target, key, key) where rows that share both keys agree on the target, and those that share one do not.

    `values` is (n_rows, len(targets)). The triples with the fewest key combinations come first.
    """
    key_indices, shape = [*map(targets.index, keys)], (len(keys), len(keys), len(targets))
    compared, differing = np.zeros((2, *shape), np.float32)
    for index, key in enumerate(keys):
        first_rows, second_rows = sample_row_pairs(groups[key], _SCREENED_PAIRS, rng)
        distances = np.abs(values[first_rows] - values[second_rows])
        shares_key = (distances[:, key_indices] == 0).T.astype(np.float32)
        compared[index], differing[index] = shares_key @ (distances >= 0), shares_key @ (distances > 0)
    compared, differing = (counts + counts.swapaxes(0, 1) for counts in (compared, differing))
    rates = differing / compared.clip(1)
    single_rates = np.minimum(rates.diagonal().T[:, None], rates.diagonal().T[None])
    is_candidate = (single_rates >= np.maximum(_MIN_SINGLE_KEY_ERROR_RATE, 4 * rates)) & (
        rates <= _MAX_SCREENED_DISAGREEMENT
    )
    is_candidate &= (compared * single_rates >= _MIN_SCREENED_PAIRS) & ~np.tri(len(keys), dtype=bool)[..., None]
    by_target = defaultdict(list)
    for first, second, target in np.argwhere(is_candidate).tolist():
        size = len(groups[keys[first]].values) * len(groups[keys[second]].values)
        by_target[target].append((size, (targets[target], keys[first], keys[second])))
    best = sorted(item for items in by_target.values() for item in sorted(items)[:_MAX_CANDIDATES_PER_TARGET])
    return [triple for _, triple in best[:_MAX_CANDIDATES]]


def _test_triple(
    values: np.ndarray, target: int, keys: list[int], columns: Sequence[Column], groups: Mapping[int, ValueGroups]
) -> CompositeLookupRule | None:
    """Return the rule by which the columns `keys` determine `values`, which are column `target`, or None."""
    first, second = (groups[j] for j in keys)
    is_known = (first.codes >= 0) & (second.codes >= 0)
    keys_by_row = np.where(is_known, first.codes * len(second.values) + second.codes, np.nan)
    counted = tabulate_lookup(ValueGroups.from_column(keys_by_row), groups[target])
    entries, error_rate = counted.entries, 1 - counted.support_count / max(counted.tested_count, 1)
    if not counted.is_rule or error_rate > 1 - _MIN_AGREEMENT or entries.key_counts.mean() < _MIN_ROWS_PER_KEY:
        return None
    misses = np.abs(entries.look_up(keys_by_row)[0] - values)
    is_rounded = columns[target].kind == "number" and error_rate > _MAX_SMALL_ERROR_RATE
    if is_rounded and np.median(misses[misses > 0]) < _MIN_ERROR_SIZE * np.nanstd(values):
        return None
    for key in (first, second):
        single = tabulate_lookup(key, groups[target])
        single_error_rate = 1 - single.support_count / single.tested_count
        if single_error_rate < max(_MIN_ERROR_RATIO * error_rate, _MIN_SINGLE_KEY_ERROR_RATE):
            return None
    # An entry from one row would let that row confirm its own value.
    entries = entries[(entries.support_counts > 1) & (2 * entries.support_counts > entries.key_counts)]
    # The grid keeps only the key values that an entry uses.
    (rows, row_indices), (cols, col_indices) = (
        np.unique(codes, return_inverse=True) for codes in np.divmod(entries.keys.astype(int), len(second.values))
    )
    entries.keys = (row_indices * len(cols) + col_indices).astype(float)
    key_values = first.values[rows], second.values[cols]
    text = f"{columns[keys[0]].name} and {columns[keys[1]].name} determine {columns[target].name}"
    return CompositeLookupRule((target, *keys), text, counted.support_count, counted.tested_count, key_values, entries)
