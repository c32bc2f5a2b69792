"""The values of a column, counted within the groups of rows that share a key."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Votes:
    """One entry for each distinct (key, value) pair, sorted by group. A group is a key with at least one value."""

    groups: np.ndarray
    values: np.ndarray  # the codes of the column
    counts: np.ndarray
    frequencies: (
        np.ndarray
    )  # of each value among the groups' values, so that a large group does not make its value common
    row_groups: np.ndarray  # (n_rows,) -1 if the row belongs to no group
    row_values: np.ndarray  # (n_rows,) the index of the row's entry, or -1

    @classmethod
    def from_codes(cls, keys: np.ndarray, codes: np.ndarray) -> "Votes":
        """`keys` and `codes` are (n_rows,), and negative where a cell has no value."""
        has_vote, code_count = (keys >= 0) & (codes >= 0), max(int(codes.max(initial=0)), 0) + 1
        pairs, entries, counts = np.unique(
            keys[has_vote] * code_count + codes[has_vote], return_inverse=True, return_counts=True
        )
        group_keys, groups = np.unique(pairs // code_count, return_inverse=True)
        row_values, group_by_key = np.full(len(keys), -1), np.full(max(int(keys.max(initial=0)), 0) + 2, -1)
        row_values[has_vote], group_by_key[group_keys] = entries, np.arange(len(group_keys))
        values, weights = pairs % code_count, counts / np.bincount(groups, counts)[groups]
        frequencies = (np.bincount(values, np.sqrt(weights)) / (np.sqrt(weights).sum() + 1))[values]
        return cls(groups, values, counts, frequencies, group_by_key[np.maximum(keys, -1)], row_values)

    @property
    def group_count(self) -> int:
        return int(self.groups[-1]) + 1 if len(self.groups) else 0

    @property
    def group_sizes(self) -> np.ndarray:
        return self.sum_by_group(self.counts)

    def sum_by_group(self, terms: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups, terms)

    def count_row_votes(self) -> np.ndarray:
        """Return the number of rows that share each row's key and value, (n_rows,)."""
        return np.append(self.counts, 0)[self.row_values]

    def select_groups(self, groups: np.ndarray) -> "Votes":
        """Return the entries of the ascending `groups`, without the rows."""
        kept = np.isin(self.groups, groups)
        renumbered, no_rows = groups.searchsorted(self.groups[kept]), np.zeros(0, int)
        return Votes(renumbered, self.values[kept], self.counts[kept], self.frequencies[kept], no_rows, no_rows)

    def find_best_values(self, weights: np.ndarray) -> np.ndarray:
        """Return the index of each group's entry with the largest weight."""
        return np.lexsort((-weights, self.groups))[self.groups.searchsorted(np.arange(self.group_count))]

    def normalize_weights(
        self, log_weights: np.ndarray, remainders: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of each group's total weight, and each entry's share of it.

        `remainders` is the weight, for each group, of the values that none of its rows holds.
        """
        offsets = np.zeros(self.group_count)
        np.maximum.at(offsets, self.groups, log_weights)
        weights = np.exp(log_weights - offsets[self.groups])
        totals = self.sum_by_group(weights) + remainders * np.exp(-offsets)
        return np.log(totals) + offsets, weights / totals[self.groups]
