"""Tell a skip pattern from gaps that are missing at random.

Where the rate of gaps rises with another column, a whole tail or level can be blank by chance. Only a skip pattern
starts abruptly: the trend of the other rows' blanks does not predict it.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import expit, ndtri

from itp.columns.encoding import Column, EncodedTable

MAX_SAMPLE_CELLS, MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 200_000, 500, 5000
MAX_TREND_FEATURES = 8
MAX_TREND_LEVELS = 12  # of a category, the most frequent
MIN_TREND_BLANKS = 5
MIN_TREND_Z = 3.0
INTERCEPT_STD = 10.0  # of its prior
# A region of blanks is a skip pattern if the trend predicts this many values in it, plus so many for each actual one.
MIN_EXPECTED_VALUES, EXPECTED_PER_ACTUAL_VALUE = 15, 15
MAX_VALUE_RATE_RATIO = 0.6  # of the region's predicted rate to the other rows' rate; above it, the trend is irrelevant


def fit_logistic_regression(inputs: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Return the (n_inputs,) coefficients for `inputs`, (n_inputs, n_rows), under a standard normal prior."""
    coefficients = np.zeros(len(inputs))
    for _ in range(6):
        rates = expit(coefficients @ inputs)
        information = (inputs * (rates * (1 - rates))) @ inputs.T + np.eye(len(inputs))
        coefficients += np.linalg.solve(information, inputs @ (outcomes - rates) - coefficients)
    return coefficients


class BlankTrends:
    """Logistic regressions of a column's blanks on the values of the other columns."""

    def __init__(self, cells: EncodedTable, columns: Sequence[Column]) -> None:
        self.values, self.empty, self.columns = cells.values, cells.empty, columns
        self.sample_size = int(np.clip(MAX_SAMPLE_CELLS // max(len(columns), 1), MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS))

    def is_gradual(self, j: int, region: np.ndarray, is_gap: np.ndarray) -> bool:
        """Return whether column `j`'s gaps outside `region` predict its blanks inside. Both masks are (n_rows,).

        The trend is fitted on the rows outside `region` that have a value or are in `is_gap`.
        """
        has_value = ~np.isnan(self.values[:, j])
        rows = np.flatnonzero(region & (has_value | self.empty[:, j]))
        is_used = ((has_value | is_gap) & ~region)[self._sample_rows]
        outcomes = is_gap[self._sample_rows][is_used].astype(float)
        if not len(rows) or not MIN_TREND_BLANKS <= outcomes.sum() < len(outcomes):
            return False
        sources, features = self._sample_features
        features = features[:, is_used]
        is_known = ~np.isnan(features)
        # An unknown input gets the mean, because cells that are missing together say nothing about each other.
        centers = np.nansum(features, 1, keepdims=True) / np.maximum(is_known.sum(1, keepdims=True), 1)
        features = np.where(is_known, features - centers, 0)
        scores = np.abs(features @ outcomes) / (np.linalg.norm(features, axis=1) * outcomes.std() + 1e-9)
        scores[sources == j] = 0
        selected = np.argsort(-scores)[: min(MAX_TREND_FEATURES, (scores > MIN_TREND_Z).sum())]
        if not len(selected):
            return False
        features = features[selected]
        coefficients = fit_logistic_regression(np.vstack([features, np.full(len(outcomes), INTERCEPT_STD)]), outcomes)
        inside = self._compute_features(rows[:: len(rows) // MIN_SAMPLE_ROWS + 1])[1][selected] - centers[selected]
        # Without the limits, even a weak trend would predict blanks far beyond a threshold.
        inside = np.nan_to_num(inside).clip(features.min(1, keepdims=True), features.max(1, keepdims=True))
        value_rate = expit(-coefficients[:-1] @ inside - INTERCEPT_STD * coefficients[-1]).mean()
        return bool(
            value_rate < MAX_VALUE_RATE_RATIO * (1 - outcomes.mean())
            and value_rate * len(rows) < MIN_EXPECTED_VALUES + EXPECTED_PER_ACTUAL_VALUE * has_value[rows].sum()
        )

    @cached_property
    def _sample_rows(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(len(self.values))[: self.sample_size]

    @cached_property
    def _sample_features(self) -> tuple[np.ndarray, np.ndarray]:
        return self._compute_features(self._sample_rows)

    @cached_property
    def _references(self) -> list[np.ndarray]:
        """For each column: the sample's frequent levels if it is a category, or else its sorted values."""
        references = []
        for column, values in zip(self.columns, self.values[self._sample_rows].T, strict=True):
            reference = np.sort(values[~np.isnan(values)])
            if column.kind == "category":
                levels, counts = np.unique(reference, return_counts=True)
                reference = levels[np.argsort(-counts)[: MAX_TREND_LEVELS if len(levels) > 2 else 1]]
            references.append(reference)
        return references

    def _compute_features(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's column, and (n_features, len(rows)) indicators, normal scores and their magnitudes."""
        parts = []
        for column, reference, values in zip(self.columns, self._references, self.values[rows].T, strict=True):
            if column.kind == "category":
                part = 2.0 * (values == reference[:, None])
            else:
                ranks = (np.searchsorted(reference, values) + np.searchsorted(reference, values, "right") + 1) / 2
                scores = ndtri(ranks / (len(reference) + 1))
                part = np.stack([scores, np.abs(scores)])
            parts.append(np.where(np.isnan(values), np.nan, part))
        return np.arange(len(parts)).repeat([len(part) for part in parts]), np.concatenate(parts)
