"""Held-out accuracy of a column's predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from itp.engine.binning import Binning, NumericBinning
from itp.engine.distribution import Distribution, NumericDistribution
from itp.stored import stored

MIN_SKILL = 0.03
MIN_Z_SCORE = 2.7  # strict, as the better of two tests counts and the combiner saw the same cells
TRIMMED_FRACTION = 0.005
INTERVAL_QUANTILES = (0.05, 0.95)  # of `low` and `high`


@stored("engine.lookup_errors")
@dataclass
class LookupErrors:
    """`ColumnScore.error` in the rows whose key a look-up has, and in the others."""

    keys: list[int]  # the indices of the key columns
    known: float
    unknown: float


@stored("engine.column_score")
@dataclass
class ColumnScore:
    cells: int
    error: float  # RMSE for numbers, error rate for categories
    baseline: float  # the error of predicting the mean or the mode
    coverage: float | None  # of the 90% intervals
    predictable: bool  # significantly better than the baseline
    lookup_errors: LookupErrors | None = None

    @property
    def skill(self) -> float:
        return 1 - self.error / self.baseline if self.baseline else float(self.error == 0)

    def mix_errors(self, errors: Sequence[float], weights: Sequence[float]) -> "ColumnScore":
        """Return a copy with the error of a mixture of groups of cells, given each group's error and size."""
        power = 1 if self.coverage is None else 2  # a number's error is a root mean square
        error = float(np.average(np.power(errors, power), weights=weights) ** (1 / power))
        return replace(self, error=error, predictable=error == 0 or error < (1 - MIN_SKILL) * self.baseline)


def compute_cell_metrics(distribution: Distribution, targets: np.ndarray) -> np.ndarray:
    """Return (4, n_cells): loss, baseline loss, a robust gain over the baseline, and interval coverage."""
    binning = distribution.binning
    if isinstance(distribution, NumericDistribution):
        errors, baseline_errors = (
            np.abs(distribution.estimate_mean() - targets) / binning.scale,
            np.abs(binning.standardize(targets)),
        )
        tolerance = np.maximum(distribution.rule_tolerance, binning.resolution / 2)
        low, high = (distribution.compute_quantile(q) for q in INTERVAL_QUANTILES)
        # The gain uses absolute errors, as one outlier would dominate squared ones.
        return np.array(
            [
                errors**2,
                baseline_errors**2,
                baseline_errors - errors,
                (low - tolerance <= targets) & (targets <= high + tolerance),
            ]
        )
    # Log probabilities detect a gain on fewer cells than accuracy does.
    gains = np.log(distribution.compute_probability(targets) + 1e-3) - np.log(
        binning.level_frequencies[targets.astype(int)] + 1e-3
    )
    return np.array(
        [
            distribution.estimate_likely() != targets,
            binning.level_frequencies.argmax() != targets,
            gains,
            np.zeros(len(targets)),
        ]
    )


def aggregate_metrics(binning: Binning, metrics: np.ndarray) -> ColumnScore:
    losses, baseline_errors, gains, covered = metrics
    error, baseline, coverage = float(losses.mean()), float(baseline_errors.mean()), None
    if isinstance(binning, NumericBinning):
        error, baseline, coverage = error**0.5 * binning.scale, baseline**0.5 * binning.scale, float(covered.mean())
    is_significant = max(_compute_z_score(gains), _compute_z_score(baseline_errors - losses)) > MIN_Z_SCORE
    has_skill = error < (1 - MIN_SKILL) * baseline or (
        coverage is not None and _has_trimmed_skill(losses, baseline_errors)
    )
    return ColumnScore(len(losses), error, baseline, coverage, error == 0 or (is_significant and has_skill))


def _has_trimmed_skill(losses: np.ndarray, baseline_losses: np.ndarray) -> bool:
    """Compare squared errors without the largest, as one mistyped value can dominate the sums of both."""
    kept = np.maximum(losses, baseline_losses).argsort()[: -math.ceil(TRIMMED_FRACTION * len(losses))]
    return bool(losses[kept].sum() < (1 - MIN_SKILL) ** 2 * baseline_losses[kept].sum())


def _compute_z_score(gains: np.ndarray) -> float:
    gains = gains / (np.abs(gains).max() + 1e-300)  # squaring an outlier would overflow
    return float(gains.mean() * len(gains) ** 0.5 / (gains.std() + 1e-300))
