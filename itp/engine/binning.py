"""Discretization of a column into the bins over which all experts predict, and the calendar phases of dates."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from itp.columns.continuous import SECONDS_PER_DAY
from itp.columns.encoding import Column
from itp.stored import stored

MAX_BINS = 32
MAX_LEVEL_BINS = 255  # rarer levels share one additional bin
MIN_POINT_MASS_FREQUENCY = 0.04  # such a value gets its own bin, like 0 in a sparse column
OUTLIER_FENCE = 6.0  # values this many ranges outside the bulk do not affect the scale
CALENDAR_PERIODS = {"day": SECONDS_PER_DAY, "week": 7 * SECONDS_PER_DAY, "year": 365.2425 * SECONDS_PER_DAY}


@stored("engine.binning")
@dataclass
class Binning:
    """Bins of one column: the levels of a category, or the intervals and point masses of a number."""

    prior: np.ndarray  # (n_bins,) marginal probabilities
    empty_fraction: float
    value_count: int

    @property
    def bin_count(self) -> int:
        return len(self.prior)

    @property
    def outcome_count(self) -> int:
        """Number of probabilities in one cell's distribution."""
        return self.bin_count

    def find_bins(self, values: np.ndarray) -> np.ndarray:
        """Return the bin index of each value. NaN gets an arbitrary valid index."""
        raise NotImplementedError

    @property
    def baseline_error(self) -> float:
        """RMSE of predicting the mean, or error rate of predicting the mode."""
        raise NotImplementedError


@stored("engine.category_binning")
@dataclass
class CategoryBinning(Binning):
    level_frequencies: np.ndarray  # (n_levels,)

    @property
    def outcome_count(self) -> int:
        return len(self.level_frequencies)

    def find_bins(self, values: np.ndarray) -> np.ndarray:
        return np.fmin(values, self.bin_count - 1).astype(np.intp)

    @property
    def baseline_error(self) -> float:
        return 1 - float(self.level_frequencies.max())

    def expand_to_levels(self, probs: np.ndarray, rare_probs: np.ndarray | None = None) -> np.ndarray:
        """Map (n_rows, n_bins) to (n_rows, n_levels), dividing the rare levels' bin by `rare_probs` or by frequency."""
        if len(self.level_frequencies) == self.bin_count:
            return probs
        rare = self.level_frequencies[self.bin_count - 1 :] if rare_probs is None else rare_probs.astype(float)
        return np.hstack([probs[:, :-1], probs[:, -1:] * (rare / rare.sum(-1, keepdims=True))])


@stored("engine.numeric_binning")
@dataclass
class NumericBinning(Binning):
    edges: np.ndarray  # (n_bins + 1,) from the lowest to the highest value that may be sampled
    means: np.ndarray  # (n_bins,) standardized
    variances: np.ndarray  # (n_bins,) standardized; 0 for a point mass
    point_masses: np.ndarray  # (n_bins,) the bin's only value, or NaN for an interval
    center: float
    scale: float
    low: float  # the training range, without outliers
    high: float
    step: float

    def find_bins(self, values: np.ndarray) -> np.ndarray:
        return self.edges[1:-1].searchsorted(values)

    @property
    def baseline_error(self) -> float:
        return self.scale

    def standardize(self, values: Any) -> Any:
        return (values - self.center) / self.scale

    @cached_property
    def standardized_edges(self) -> np.ndarray:
        return self.standardize(self.edges)

    @property
    def bounds(self) -> tuple[float, float]:
        return _infer_bounds(self.low, self.high)

    @cached_property
    def resolution(self) -> float:
        """Values closer than this count as the same."""
        return self.step or max(self.scale * 1e-7, abs(self.center) * 1e-12)

    @cached_property
    def is_discrete(self) -> bool:
        return not np.isnan(self.point_masses).any()

    @cached_property
    def mid_ranks(self) -> np.ndarray:
        """(n_bins,) fraction of the values below the middle of each bin."""
        return self.prior.cumsum() - self.prior / 2

    def blend_with_ranks(self, standardized: np.ndarray) -> np.ndarray:
        """Average each standardized value with its scaled rank, which spreads out a skewed column."""
        return (standardized + (np.interp(standardized, self.means, self.mid_ranks) - 0.5) * 12**0.5) / 2

    def compute_moments(self, probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardized mean and std of each row of `probs`, (n_cells, n_bins)."""
        mean = probs @ self.means
        return mean, np.sqrt(np.maximum(probs @ (self.means**2 + self.variances) - mean**2, 1e-8))


def fit_binning(column: Column, values: np.ndarray, empty: np.ndarray) -> Binning:
    """Fit the binning of one column to its encoded `values` and its boolean `empty` mask."""
    values = values[~np.isnan(values)]
    empty_fraction = float(empty.sum() / max(empty.sum() + len(values), 1))
    if column.kind == "category":
        frequencies = _smooth_frequencies(np.bincount(values.astype(int), minlength=max(column.level_count, 1)))
        prior = np.bincount(np.minimum(np.arange(len(frequencies)), MAX_LEVEL_BINS), frequencies)
        return CategoryBinning(prior, empty_fraction, len(values), frequencies)
    return _fit_numeric_binning(values if len(values) else np.zeros(1), column.step, empty_fraction)


def _smooth_frequencies(counts: np.ndarray) -> np.ndarray:
    return (counts + 0.1) / (counts + 0.1).sum()


def _fit_numeric_binning(values: np.ndarray, step: float, empty_fraction: float) -> NumericBinning:
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > 20:
        trim = max(1, len(distinct) // 50)
        fence = OUTLIER_FENCE * (distinct[-1 - trim] - distinct[trim])
        is_inlier = (distinct >= distinct[trim] - fence) & (distinct <= distinct[-1 - trim] + fence)
        is_inlier |= counts > MIN_POINT_MASS_FREQUENCY * len(values)
        distinct, counts = distinct[is_inlier], counts[is_inlier]
    weights = counts / counts.sum()
    center = float(weights @ distinct)
    scale = max(float(np.sqrt(weights @ (distinct - center) ** 2)), 1e-150) if len(distinct) > 1 else 1.0
    standardized = (distinct - center) / scale

    starts = _find_bin_starts(counts)
    ends = np.append(starts[1:], len(distinct)) - 1
    mass = np.add.reduceat(weights, starts)
    means = np.add.reduceat(weights * standardized, starts) / mass
    variances = np.maximum(np.add.reduceat(weights * standardized**2, starts) / mass - means**2, 0)
    is_point_mass = (starts == ends) & ((counts[starts] > 2) | (len(starts) == len(distinct) <= counts.sum() / 2))
    is_point_mass |= len(distinct) == 1
    low, high = float(distinct[0]), float(distinct[-1])
    margin = (high - low) / 4
    first = low - (step / 2 if is_point_mass[0] else margin)
    last = high + (step / 2 if is_point_mass[-1] else margin)
    first, last = np.clip([first, last], *_infer_bounds(low, high))
    edges = np.concatenate([[first], (distinct[ends[:-1]] + distinct[starts[1:]]) / 2, [last]])
    point_masses = np.where(is_point_mass, distinct[starts], np.nan)
    prior = _smooth_frequencies(np.add.reduceat(counts, starts))
    return NumericBinning(
        prior, empty_fraction, len(values), edges, means, variances, point_masses, center, scale, low, high, step
    )


def _infer_bounds(low: float, high: float) -> tuple[float, float]:
    """Return limits for samples. They may exceed [`low`, `high`], but keep its sign and a cap of 1 or 100."""
    return low / 2 if low >= 0 else -np.inf, next((bound for bound in (0.0, 1.0, 100.0) if high <= bound), np.inf)


def _find_bin_starts(counts: np.ndarray) -> np.ndarray:
    """Return each bin's first index among the sorted distinct values, whose frequencies are `counts`.

    Bins have equal mass, except for finer tails and for frequent values, which become point masses.
    """
    total = counts.sum()
    if len(counts) < MAX_BINS and len(counts) <= total / 3:
        return np.arange(len(counts))
    frequent = np.flatnonzero(counts >= max(MIN_POINT_MASS_FREQUENCY * total, 5))
    frequent = frequent[np.argsort(-counts[frequent], kind="stable")[:6]]
    remaining_counts = counts.copy()
    remaining_counts[frequent] = 0
    interval_count = int(np.clip(np.sqrt(remaining_counts.sum()) / 1.5, 2, MAX_BINS - 5 - 2 * len(frequent)))
    cuts = np.linspace(0, 1, interval_count + 1)[1:-1]
    tails = np.array(
        [
            fraction / interval_count
            for fraction in (0.1, 0.35)
            if fraction / interval_count * remaining_counts.sum() >= 8
        ]
    )
    cut_indices = (
        np.searchsorted(np.cumsum(remaining_counts), np.concatenate([cuts, tails, 1 - tails]) * remaining_counts.sum())
        + 1
    )
    starts = np.unique(np.concatenate([[0], cut_indices, frequent, frequent + 1]))
    return starts[starts < len(counts)]


def find_calendar_periods(binning: NumericBinning) -> list[str]:
    """Return the periods (day, week, year) that a date column's step and range can resolve."""
    return [
        name
        for name, length in CALENDAR_PERIODS.items()
        if binning.step < length / 2 and binning.high - binning.low > length / 2
    ]


def compute_calendar_phases(seconds: np.ndarray, periods: list[str]) -> np.ndarray:
    """Return the phase of each timestamp in each period, (n_rows, n_periods), from 0 to 1."""
    return seconds[:, None] / np.array([CALENDAR_PERIODS[name] for name in periods]) % 1
