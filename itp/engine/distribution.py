"""The engine's output: the distribution of one column's cells, including the probability of empty.

Numbers use Student's t with four degrees of freedom, which is robust and has a closed-form CDF and quantile.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri

from itp.columns.encoding import Column
from itp.engine.binning import Binning, CategoryBinning, NumericBinning

MAX_PROBABILITY_ENTRIES = 2**23  # the most probabilities that a task holds in memory at once


def compute_tail_mass(t: np.ndarray) -> np.ndarray:
    """Return P(T > |t|), accurately even far in the tail."""
    near = 4 / (4 + t * t)
    sine = np.sqrt(1 - near)
    return (near / (1 + sine)) ** 2 * (2 + sine) / 4


def compute_interval_mass(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    below, above = compute_tail_mass(low), compute_tail_mass(high)
    return np.where((low < 0) == (high < 0), np.abs(below - above), 1 - below - above)


def compute_bin_masses(edges: np.ndarray) -> np.ndarray:
    """Return (n_rows, n_bins) probabilities for the inner `edges`, (n_rows, n_bins - 1)."""
    signed = np.zeros((len(edges), edges.shape[1] + 2), edges.dtype)
    signed[:, 1:-1] = np.where(edges < 0, 1, -1) * compute_tail_mass(edges)
    masses = signed[:, 1:] - signed[:, :-1]
    masses[np.arange(len(edges)), (edges < 0).sum(1)] += 1
    return masses


def compute_truncated_quantile(low: np.ndarray, high: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Return quantile `q` of the distribution truncated to [`low`, `high`]."""
    mirrored = low > 0  # the lower tail is numerically more accurate
    start = np.where(mirrored, high, low)
    level = np.clip(
        compute_tail_mass(start) + np.where(mirrored, 1 - q, q) * compute_interval_mass(low, high), 1e-300, 1 - 1e-16
    )
    root = np.sqrt(4 * level * (1 - level))
    t = np.copysign(2 * np.sqrt(np.maximum(np.cos(np.arccos(root) / 3) / root - 1, 0)), level - 0.5)
    return np.clip(np.where(mirrored, -t, t), low, high)


@dataclass
class Distribution:
    """Distributions of a categorical column's cells. `probs` is conditional on the cell not being empty."""

    binning: Any
    p_empty: np.ndarray
    probs: np.ndarray  # (n_cells, n_levels)

    def __len__(self) -> int:
        return len(self.p_empty)

    def _get_arrays(self) -> dict[str, np.ndarray]:
        return {item.name: getattr(self, item.name) for item in fields(self)[1:]}

    def __getitem__(self, cells: Any) -> Self:
        return replace(self, **{name: array[cells] for name, array in self._get_arrays().items()})

    def __setitem__(self, cells: Any, other: Self) -> None:
        for name, array in self._get_arrays().items():
            array[cells] = getattr(other, name)

    def mix_with(self, other: Self, weight: float) -> Self:
        """Return the average of the parameters of `self` and `other`, with `weight` on `other`."""
        mixed = {
            name: array_value + weight * (getattr(other, name) - array_value)  # keeps equal values exact
            for name, array_value in self._get_arrays().items()
        }
        return replace(self, **mixed)

    def set_exact_values(self, values: np.ndarray) -> None:
        """Put all the probability, in place, on each of `values` that is not NaN."""
        is_exact = ~np.isnan(values)
        self.p_empty = np.where(is_exact, 0, self.p_empty)
        self.probs[is_exact] = values[is_exact, None] == np.arange(self.probs.shape[1])

    def estimate_likely(self) -> np.ndarray:
        """Return a value that can occur: the mode of a category or discrete number, else the median."""
        return self.probs.argmax(1).astype(float)

    def estimate_mean(self) -> np.ndarray:
        """Return the value that minimizes the expected error: the mean of a number, the mode of a category."""
        return self.estimate_likely()

    def round_estimates(self, values: np.ndarray, column: Column) -> np.ndarray:
        """Round `values`, (n_cells,), to the step of `column`. A rule's exact value keeps its further decimals."""
        return column.round_to_step(values)

    def compute_expected_error(self) -> np.ndarray:
        """Return the expected squared error (numbers) or error rate (categories) of `estimate_mean`."""
        return 1 - self.probs.max(1)

    def compute_probability(self, values: np.ndarray) -> np.ndarray:
        """Return the probability of each level or point mass; for other numbers, the total continuous mass."""
        return self.get_level_probs(np.arange(len(self)), values.astype(int))

    def get_level_probs(self, cells: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return the probability of each of `levels`, in the cell with the corresponding index in `cells`."""
        return self.probs[cells, levels]

    def compute_likelihood(self, values: np.ndarray) -> np.ndarray:
        """Return the probability of exactly `values`, at the column's resolution."""
        return self.compute_probability(values)

    def compute_quantile(self, q: np.ndarray | float) -> np.ndarray:
        return self._locate_quantile(q)[0].astype(float)

    def compute_mid_cdf(self, values: np.ndarray) -> np.ndarray:
        """Return P(X < value) + P(X = value) / 2, the inverse of `compute_quantile`."""
        return self._compute_mass_below(values.astype(int), 0.5)

    def _compute_mass_below(self, bins: np.ndarray, within: np.ndarray | float) -> np.ndarray:
        cells = np.arange(len(self))
        return self.probs.cumsum(1)[cells, bins] - (1 - within) * self.probs[cells, bins]

    def _locate_quantile(self, q: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Return the bin that contains quantile `q`, and the fraction of that bin's mass below it."""
        total, cells = self.probs.cumsum(1), np.arange(len(self))
        target = q * total[:, -1]
        bins = (total[:, :-1] <= target[:, None]).sum(1)
        return bins, np.clip(1 - (total[cells, bins] - target) / (self.probs[cells, bins] + 1e-300), 0, 1)


@dataclass
class BinnedLevelDistribution(Distribution):
    """A category whose `probs` cover its bins, not its many levels. It gives only the probability of a level."""

    def get_level_probs(self, cells: np.ndarray, levels: np.ndarray) -> np.ndarray:
        bins = self.binning.find_bins(levels)
        return self.probs[cells, bins] * self.binning.level_frequencies[levels] / self.binning.prior[bins]


@dataclass
class NumericDistribution(Distribution):
    """Distributions of a numeric column's cells.

    `probs` covers the bins. Within a bin the density is Student-t. A rule adds a point mass at `rule_value`.
    """

    binning: NumericBinning
    mean: np.ndarray  # location of the Student-t
    scale: np.ndarray
    lower_edge: np.ndarray  # outer edge of the first bin
    upper_edge: np.ndarray
    rule_value: np.ndarray
    rule_tolerance: np.ndarray  # half-width of the rule's interval
    rule_weight: np.ndarray  # probability of the rule's value
    is_gaussian: np.ndarray  # 1 where quantiles come from a normal: see `Combiner.gaussian_std_factor`
    # (n_cells, 2): the lowest and highest value that constraints allow the experts, or NaN. None means no limits.
    limits: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.limits is None:
            self.limits = np.full((len(self), 2), np.nan)

    def reset_location(self, cell_mask: np.ndarray, mean: np.ndarray, scale: float) -> None:
        """Replace, in place, the experts' part of the `cell_mask` cells by a Student-t at `mean`."""
        part = self[cell_mask]
        part.mean, part.scale = mean, np.full(len(mean), scale)
        part.lower_edge = np.minimum(part.lower_edge, mean - 20 * scale)
        part.upper_edge = np.maximum(part.upper_edge, mean + 20 * scale)
        part.probs = compute_bin_masses((self.binning.edges[1:-1] - mean[:, None]) / scale)
        self[cell_mask] = part

    def truncate(self, limits: np.ndarray) -> None:
        """Condition, in place, the experts' part on the values within `limits`, (n_cells, 2), NaN for no limit."""
        bins, point_masses = np.arange(self.binning.bin_count)[:, None], self.binning.point_masses[:, None]
        before = compute_interval_mass(*self._standardize_bin_edges(bins))
        self.limits = limits
        after = compute_interval_mass(*self._standardize_bin_edges(bins))
        is_allowed = np.abs(self._clip_to_limits(point_masses) - point_masses) < self.binning.resolution / 2
        probs = self.probs * np.where(np.isnan(point_masses), after / (before + 1e-300), is_allowed).T
        total = probs.sum(1, keepdims=True)
        # Where no bin overlaps the limits, every estimate is clipped to the nearest limit.
        self.probs = np.where(total > 0, probs / (total + 1e-300), self.probs)

    def _clip_to_limits(self, values: np.ndarray, margin: float = 0.0) -> np.ndarray:
        """Clip `values`, whose last axis is the cells, to `limits` widened by `margin`."""
        return np.fmin(np.fmax(values, self.limits[:, 0] - margin), self.limits[:, 1] + margin)

    def _standardize_edges(self, *edges: np.ndarray) -> list[np.ndarray]:
        """Return each of `edges` as (edge - mean) / scale, clipped to the values that round to within `limits`."""
        return [(self._clip_to_limits(edge, self.binning.resolution / 2) - self.mean) / self.scale for edge in edges]

    def _standardize_bin_edges(self, bins: np.ndarray) -> list[np.ndarray]:
        """Return the standardized lower and upper edge of each cell's bin."""
        return self._standardize_edges(
            np.where(bins == 0, self.lower_edge, self.binning.edges[bins]),
            np.where(bins == self.binning.bin_count - 1, self.upper_edge, self.binning.edges[bins + 1]),
        )

    def _compute_gaussian_range(self) -> np.ndarray:
        """Return the normal CDF at the two `limits`, (2, n_cells)."""
        return ndtr(self._standardize_edges(np.array(-np.inf), np.array(np.inf)))

    def _compute_expert_quantile(self, q: np.ndarray | float) -> np.ndarray:
        bins, within = self._locate_quantile(q)
        point_masses = self.binning.point_masses[bins]
        if self.binning.is_discrete:
            return self._clip_to_limits(point_masses)
        low, high = self._standardize_bin_edges(bins)
        continuous = self.mean + self.scale * compute_truncated_quantile(low, high, within)
        values = np.where(np.isnan(point_masses), continuous, point_masses)
        if self.is_gaussian.any():
            start, end = self._compute_gaussian_range()
            normal = self.mean + self.scale * ndtri(np.clip(start + q * (end - start), 1e-16, 1 - 1e-16))
            values = np.where(self.is_gaussian, np.clip(normal, *self.binning.bounds), values)
        return self._clip_to_limits(values)

    def compute_quantile(self, q: np.ndarray | float) -> np.ndarray:
        if not self.rule_weight.any():
            return self._compute_expert_quantile(q)
        expert_weight = np.maximum(1 - self.rule_weight, 1e-12)
        below = self._compute_expert_quantile(np.minimum(q / expert_weight, 1))
        above = self._compute_expert_quantile(np.maximum((q - self.rule_weight) / expert_weight, 0))
        return np.clip(self.rule_value, above, np.maximum(below, above))

    def compute_mid_cdf(self, values: np.ndarray) -> np.ndarray:
        bins = self.binning.find_bins(values)
        low, high = self._standardize_bin_edges(bins)
        continuous = compute_interval_mass(low, np.clip((values - self.mean) / self.scale, low, high))
        within = np.where(
            np.isnan(self.binning.point_masses[bins]), continuous / (compute_interval_mass(low, high) + 1e-300), 0.5
        )
        from_rule = np.where(self._matches_rule(values), 0.5, values > self.rule_value)
        start, end = self._compute_gaussian_range()
        normal = (ndtr(self._standardize_edges(values)[0]) - start) / (end - start + 1e-300)
        below = np.where(self.is_gaussian, normal, self._compute_mass_below(bins, within))
        return (1 - self.rule_weight) * below + self.rule_weight * from_rule

    def set_exact_values(self, values: np.ndarray) -> None:
        is_exact = ~np.isnan(values)
        self.p_empty, self.rule_tolerance = np.where(is_exact, 0, [self.p_empty, self.rule_tolerance])
        self.rule_value = np.where(is_exact, values, self.rule_value)
        self.rule_weight = np.where(is_exact, 1, self.rule_weight)

    def _clip_to_range(self, values: np.ndarray) -> np.ndarray:
        """Clip `values` to the training range, except on a side where the mean extrapolates."""
        low = np.where(self.mean < self.binning.low, self.lower_edge, self.binning.low)
        return np.clip(values, low, np.where(self.mean > self.binning.high, self.upper_edge, self.binning.high))

    def estimate_likely(self) -> np.ndarray:
        if self.binning.is_discrete:
            from_experts = self.binning.point_masses[self.probs.argmax(1)]
        else:
            from_experts = self._clip_to_range(self._compute_expert_quantile(0.5))
        return np.where(self.rule_weight > 0.5, self.rule_value, self._clip_to_limits(from_experts))

    def estimate_mean(self) -> np.ndarray:
        return np.where(self.rule_weight > 0.5, self.rule_value, self._clip_to_limits(self.mean))

    def round_estimates(self, values: np.ndarray, column: Column) -> np.ndarray:
        return np.where((values == self.rule_value) & (self.rule_tolerance == 0), values, column.round_to_step(values))

    def compute_expected_error(self) -> np.ndarray:
        centers = self.binning.means * self.binning.scale + self.binning.center
        within = np.minimum(self.probs @ self.binning.variances * self.binning.scale**2, 2 * self.scale**2)
        # If the scale is far below the bin width, it bounds the error better than the bin centers do.
        across = np.minimum((self.probs * (centers - self.mean[:, None]) ** 2).sum(1), 16 * self.scale**2)
        return (1 - self.rule_weight) * (within + across)

    def compute_probability(self, values: np.ndarray) -> np.ndarray:
        bins = self.binning.find_bins(values)
        continuous_mass = self.probs @ np.isnan(self.binning.point_masses)
        from_experts = np.where(
            self._is_point_mass(values, bins), self.probs[np.arange(len(self)), bins], continuous_mass
        )
        return np.minimum((1 - self.rule_weight) * from_experts + self.rule_weight * self._matches_rule(values), 1)

    def compute_likelihood(self, values: np.ndarray) -> np.ndarray:
        """As in `Distribution`; 0 between adjacent point masses and beyond the outer bins."""
        bins, half = self.binning.find_bins(values), self.binning.resolution / 2
        low, high = self._standardize_bin_edges(bins)
        start, end = (np.clip((values + side - self.mean) / self.scale, low, high) for side in (-half, half))
        continuous = compute_interval_mass(start, end) / (compute_interval_mass(low, high) + 1e-300)
        within = np.where(np.isnan(self.binning.point_masses[bins]), continuous, self._is_point_mass(values, bins))
        from_rule = self._matches_rule(values) * half / np.maximum(self.rule_tolerance, half)
        return (1 - self.rule_weight) * self.probs[np.arange(len(self)), bins] * within + self.rule_weight * from_rule

    def _is_point_mass(self, values: np.ndarray, bins: np.ndarray) -> np.ndarray:
        return np.abs(values - self.binning.point_masses[bins]) < self.binning.resolution / 2

    def _matches_rule(self, values: np.ndarray) -> np.ndarray:
        return np.abs(values - self.rule_value) <= self.rule_tolerance + self.binning.resolution / 2


def make_marginal_distribution(binning: Binning, cell_count: int) -> Distribution:
    """Return the column's unconditional distribution, repeated for `cell_count` cells."""
    p_empty = np.full(cell_count, binning.empty_fraction)
    if isinstance(binning, CategoryBinning):
        return Distribution(binning, p_empty, np.tile(binning.level_frequencies, (cell_count, 1)))
    assert isinstance(binning, NumericBinning)
    shape = np.array([binning.center, binning.scale, binning.edges[0], binning.edges[-1], 0, 0, 0, 0])[:, None].repeat(
        cell_count, 1
    )
    return NumericDistribution(binning, p_empty, np.tile(binning.prior, (cell_count, 1)), *shape)
