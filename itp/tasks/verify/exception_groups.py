"""Groups of rows that deviate together. Errors are independent between rows, so these are true exceptions."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import bdtrc, pdtrc

from itp.columns.encoding import EncodedTable
from itp.engine.rules import RuleSet
from itp.engine.rules.formula import FormulaRule
from itp.engine.rules.lookup import LookupEntries, LookupRule
from itp.engine.rules.partial_lookup import PartialLookupRule
from itp.tasks.verify.univariate import FilteredTable

MIN_GROUP_SHARE = 0.7  # of a group's rows that must be suspect in one column
MAX_FALSE_POSITIVE_GROUPS = 0.01  # expected number of such groups for a pair of columns, if errors are independent
MIN_SECOND_VALUE_COUNT = 3


def find_exception_groups(
    cells: EncodedTable, filtered: FilteredTable, names: list[str | int], rules: RuleSet
) -> np.ndarray:
    """Find the groups, as `find_suspect_groups` returns them, that violate a rule or resemble a more frequent text."""
    suspects = {j: _find_suspect_rows(cells, filtered, names[j], rules, j) for j in range(len(names))}
    groups = [find_suspect_groups(cells.values, suspects), *_find_rule_exceptions(filtered.cells, rules)]
    return np.vstack(groups)


def is_in_exception_group(groups: np.ndarray, values: np.ndarray, j: int) -> np.ndarray:
    """Return which rows of `values`, (..., n_columns), belong to one of the `groups` of column `j`."""
    own_groups = groups[groups[:, 0] == j]
    return (values[..., own_groups[:, 1].astype(int)] == own_groups[:, 2]).any(-1)


def find_suspect_groups(values: np.ndarray, suspects: dict[int, np.ndarray]) -> np.ndarray:
    """Find groups of rows that share a value in one column and are nearly all suspect in another.

    `suspects` holds a (n_rows,) mask by column index. Returns (n_groups, 3): the index of the suspect column, the
    index of the shared column, and the shared value.
    """
    suspects = {j: is_suspect for j, is_suspect in suspects.items() if is_suspect.sum() > 1}
    if not suspects:
        return np.zeros((0, 3))
    codes, levels = zip(*(pd.factorize(column, use_na_sentinel=False) for column in values.T), strict=True)
    level_counts = np.array([len(column_levels) for column_levels in levels])
    group_ids = np.column_stack(codes) + level_counts.cumsum() - level_counts
    group_columns, group_values = np.arange(values.shape[1]).repeat(level_counts), np.concatenate(levels)
    group_sizes = np.bincount(group_ids.ravel())
    repeated_group_counts = np.bincount(group_columns, group_sizes > 1)
    groups = [np.zeros((0, 3))]
    for j, is_suspect in suspects.items():
        ids, counts = np.unique(group_ids[is_suspect], return_counts=True)
        keep = (counts > 1) & (counts >= MIN_GROUP_SHARE * group_sizes[ids]) & (group_columns[ids] != j)
        keep &= ~np.isnan(group_values[ids])
        ids, counts = ids[keep], counts[keep]
        p_values = bdtrc(counts - 1, group_sizes[ids], is_suspect.mean())
        ids = ids[p_values * repeated_group_counts[group_columns[ids]] < MAX_FALSE_POSITIVE_GROUPS]
        groups.append(np.column_stack([np.full(len(ids), j), group_columns[ids], group_values[ids]]))
    return np.vstack(groups)


def _find_suspect_rows(
    cells: EncodedTable, filtered: FilteredTable, name: str | int, rules: RuleSet, j: int
) -> np.ndarray:
    is_suspect = filtered.texts[name].total_odds > 1 if name in filtered.texts else np.zeros(len(cells), bool)
    for rule in get_lookups(rules, j):
        if not rule.part:
            expected, confidence = get_entries(rule, j).look_up(filtered.cells.values[:, get_other_column(rule, j)])
            is_suspect |= (confidence > 0.5) & (np.abs(expected - cells.values[:, j]) > 0)
    return is_suspect


def _find_rule_exceptions(cells: EncodedTable, rules: RuleSet) -> Iterator[np.ndarray]:
    """Yield the groups that are exceptions to one rule, such as the foreign purchases to `billed = amount`."""
    for rule in (*rules, *rules.constraints):
        if isinstance(rule, LookupRule) and not rule.part:
            yield _find_second_values(rule, cells.values)
            continue
        if isinstance(rule, FormulaRule):
            holds, applies = rule.test_rows(cells.values)
            violates = ~holds
        elif isinstance(rule, PartialLookupRule):
            applies, violates = ~np.isnan(rule.predict_target(cells)), rule.find_violations(cells)
        else:
            continue
        if violates[applies].sum() > 1:
            values = cells.values[applies]
            values[:, rule.columns] = np.nan  # a shared value in these columns may be the error itself
            shared = find_suspect_groups(values, {rule.columns[0]: violates[applies]})[:, 1:]
            yield from (np.insert(shared, 0, j, axis=1) for j in rule.columns)


def _find_second_values(rule: LookupRule, values: np.ndarray) -> np.ndarray:
    """Return a group for each key under which one other valid value recurs more often than errors would explain."""
    target, key = rule.columns
    expected, confidence = rule.forward.look_up(values[:, key])
    is_tested = (confidence > 0.5) & np.isin(values[:, target], rule.forward.values)
    tested = pd.DataFrame({"key": values[is_tested, key], "value": values[is_tested, target]})
    counts = tested[tested["value"] != expected[is_tested]].value_counts()
    deviation_count, value_counts = counts.sum(), counts.groupby("value").transform("sum")
    # Errors may favour one value, such as a default, so its share of the other keys' deviations counts too.
    shares = np.maximum(
        tested["value"].value_counts(normalize=True)[counts.index.get_level_values("value")].to_numpy(),
        (value_counts - counts) / (deviation_count - counts + 1),
    )
    keys = counts.index.get_level_values("key")
    means = deviation_count * shares * tested["key"].value_counts(normalize=True)[keys].to_numpy()
    false_positive_counts = pdtrc(counts - 1, means) / means * deviation_count
    keys = keys[(counts >= MIN_SECOND_VALUE_COUNT) & (false_positive_counts < MAX_FALSE_POSITIVE_GROUPS)]
    return np.column_stack([np.full(len(keys), target), np.full(len(keys), key), keys])


def get_lookups(rules: RuleSet, j: int) -> list[LookupRule]:
    return [rule for rule in rules if isinstance(rule, LookupRule) and j in rule.columns]


def get_other_column(rule: LookupRule, j: int) -> int:
    return rule.columns[j == rule.columns[0]]


def get_entries(rule: LookupRule, j: int) -> LookupEntries:
    return rule.forward if j == rule.columns[0] else rule.backward
