"""The piecewise-linear representation of one column: its segments, its regression features and its latent scales."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.special import ndtr, ndtri

MAX_DISCRETE_VALUES = 12  # a column with more distinct values is continuous, apart from its point masses
SEGMENT_COUNT = 12
MIN_POINT_MASS_FRACTION = 0.15
MIN_LOG_SKEWNESS = 0.5
MAX_INDICATORS = 100  # rarer levels share the intercept
MAX_INTERACTING_LEVELS = 8
MIN_LEVEL_COUNT = 3  # rows that a level needs for its own indicator
HINGE_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)


class TermKind(IntEnum):
    """The kinds of regression term, in the order in which they are admitted."""

    LINEAR = 0
    SQUARE = 1
    PRODUCT = 2
    HINGE = 3


@dataclass
class ColumnBasis:
    """Segments that cover a column's values. Each is an interval, or a single level or point mass.

    Every feature is linear within a segment, so a Gaussian likelihood stays Gaussian there.
    """

    ends: np.ndarray  # (2, n_segments): the lower and upper ends, on the scale of `to_scale`
    feature_ends: np.ndarray  # (2, n_segments, n_features)
    term_kinds: np.ndarray  # (n_features,) of `TermKind`
    interacts: np.ndarray  # (n_features,) bool: the factors of product terms
    is_nominal: bool = False
    frequencies: np.ndarray = field(default_factory=lambda: np.ones(1))  # (n_segments,) of a category's levels
    log_shift: float | None = None  # the scale is log(value + log_shift), or the value itself for None
    exact_values: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the point masses
    has_empty: bool = False  # the last feature then indicates an empty cell, whose other features are 0

    @cached_property
    def is_point(self) -> np.ndarray:
        """(n_segments,) bool: the segments that hold a single value."""
        return self.ends[0] == self.ends[1]

    def restore_exact_values(self, values: np.ndarray) -> np.ndarray:
        """Undo the rounding error that a logarithm adds to the `exact_values` among `values`."""
        for value in self.exact_values if self.log_shift is not None else ():
            values = np.where(np.abs(self.to_scale(values) - self.to_scale(value)) < 1e-12, value, values)
        return values

    def to_scale(self, values: np.ndarray) -> np.ndarray:
        return values if self.log_shift is None else np.log(np.maximum(values + self.log_shift, 1e-300))

    def from_scale(self, scaled: np.ndarray) -> np.ndarray:
        return scaled if self.log_shift is None else np.exp(np.minimum(scaled, 700)) - self.log_shift

    def locate_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each value's segment, and its fraction of that segment. The outer segments extrapolate."""
        (lows, highs), scaled = self.ends, self.to_scale(values)
        scaled = np.where(np.isnan(scaled), lows[0], scaled)
        segments = np.searchsorted((highs[:-1] + lows[1:]) / 2, scaled)
        return segments, (scaled - lows[segments]) / np.where(self.is_point, np.inf, highs - lows)[segments]

    def compute_features(self, values: np.ndarray, empty: np.ndarray) -> np.ndarray:
        """Return (n_chains, n_features, n_rows) for `values` and `empty` of shape (n_chains, n_rows)."""
        segments, fractions = self.locate_values(values)
        starts, stops = self.feature_ends
        features = starts.T.take(segments, 1)
        if not self.is_point.all():
            features += fractions * (stops - starts).T.take(segments, 1)
        if self.has_empty:
            features[:, empty] = 0
            features[-1] = empty
        return features.swapaxes(0, 1)

    def list_latent_scales(self, values: np.ndarray) -> list[np.ndarray]:
        """Return the candidate scales on which the errors may be Gaussian, each as (n_segments + 1,) edges.

        The first gives `values` a normal marginal distribution. A column without point masses also has the scale of
        `to_scale`, and then the raw scale if that differs.
        """
        counts = np.bincount(self.locate_values(values)[0], minlength=len(self.is_point)) + 0.5
        cumulative = np.concatenate([[0.5], 0.5 + counts.cumsum()]) / (counts.sum() + 1)
        scales = [ndtri(cumulative)]
        if not self.is_point.any():
            knots = np.append(self.ends[0], self.ends[1, -1])
            pairs = [(knots, self.to_scale(values)), (self.from_scale(knots), values)]
            for edges, scaled in pairs[: 1 if self.log_shift is None else 2]:
                scales.append((edges - scaled.mean()) / (scaled.std() or 1))
        return scales


def fit_basis(observed: np.ndarray, level_count: int, has_empty: bool) -> ColumnBasis:
    """Fit the basis of a column to its `observed` values. `level_count` is 0 unless it is an unordered category."""
    observed = observed if len(observed) else np.zeros(1)
    basis = _fit_nominal_basis(observed, level_count) if level_count > 2 else _fit_ordered_basis(observed)
    if has_empty:
        basis.feature_ends = np.pad(basis.feature_ends, ((0, 0), (0, 0), (0, 1)))
        basis.term_kinds = np.append(basis.term_kinds, TermKind.LINEAR)
        basis.interacts, basis.has_empty = np.append(basis.interacts, False), True
    return basis


def _fit_nominal_basis(observed: np.ndarray, level_count: int) -> ColumnBasis:
    levels, counts = np.unique(observed, return_counts=True)
    indicated = np.argsort(-counts, kind="stable")[1 : MAX_INDICATORS + 1]
    indicated = indicated[counts[indicated] >= MIN_LEVEL_COUNT]
    indicators = (np.arange(len(levels))[:, None] == indicated) - counts[indicated] / len(observed)
    return ColumnBasis(
        np.stack([levels, levels]),
        np.stack([indicators, indicators]),
        np.full(len(indicated), TermKind.LINEAR),
        np.full(len(indicated), level_count <= MAX_INTERACTING_LEVELS),
        is_nominal=True,
        frequencies=counts / len(observed),
    )


def _fit_ordered_basis(observed: np.ndarray) -> ColumnBasis:
    distinct, counts = np.unique(observed, return_counts=True)
    is_continuous = len(distinct) > MAX_DISCRETE_VALUES
    empty = np.zeros(0)
    basis = ColumnBasis(empty, empty, empty, empty, log_shift=_choose_log_shift(observed) if is_continuous else None)
    scaled = basis.to_scale(observed)
    is_point = (counts >= MIN_POINT_MASS_FRACTION * len(observed)) | (not is_continuous)
    ends = basis.ends = _split_segments(basis.to_scale(distinct), counts, is_point)
    basis.exact_values = distinct[is_point]
    center, spread = scaled.mean(), scaled.std() or 1
    standardized = (ends - center) / spread
    features = [(standardized, TermKind.LINEAR, True)]
    if basis.log_shift is not None:
        features.append(((basis.from_scale(ends) - observed.mean()) / observed.std(), TermKind.LINEAR, True))
    if is_continuous:
        features += [(ends == value, TermKind.LINEAR, False) for value in basis.to_scale(distinct[is_point])]
    if len(distinct) > 2:
        features.append(((standardized**2 - 1) / 2, TermKind.SQUARE, False))
        knots = np.unique(ends[0, np.searchsorted(ends[0], np.quantile(scaled, HINGE_QUANTILES), "right") - 1])
        for knot in knots[(knots > ends.min()) & (knots < ends.max())]:
            direction = 1 if knot >= center else -1
            features.append((np.maximum(direction * (ends - knot) / spread, 0), TermKind.HINGE, False))
    tables, term_kinds, interacts = zip(*features, strict=True)
    basis.feature_ends = np.stack(tables, axis=-1, dtype=float)
    basis.term_kinds, basis.interacts = np.array(term_kinds), np.array(interacts)
    return basis


def _choose_log_shift(observed: np.ndarray) -> float | None:
    """Return the shift of a logarithm that makes a non-negative, right-skewed column more symmetric, or None."""

    def compute_skewness(values: np.ndarray) -> float:
        return float((((values - values.mean()) / (values.std() or 1)) ** 3).mean())

    if observed.min() < 0:
        return None
    shift = 0.0 if observed.min() > 0 else float(np.quantile(observed[observed > 0], 0.05))
    skewness = compute_skewness(observed)
    return shift if skewness > max(MIN_LOG_SKEWNESS, abs(compute_skewness(np.log(observed + shift)))) else None


def _split_segments(distinct: np.ndarray, counts: np.ndarray, is_point: np.ndarray) -> np.ndarray:
    """Return (2, n_segments) ends. The knots are evenly spaced in normal scores, so they resolve the tails."""
    segments = [(value, value) for value in distinct[is_point]]
    for run in np.split(np.arange(len(distinct)), np.flatnonzero(is_point)):
        if not len(run := run[~is_point[run]]):
            continue
        cumulative = counts[run].cumsum()
        limit = -ndtri(1 / (cumulative[-1] + 1))
        segment_count = int(np.clip(cumulative[-1] // 8, 1, SEGMENT_COUNT))
        quantiles = ndtr(np.linspace(-1, 1, segment_count + 1)[1:-1] * min(limit, 3))
        knots = np.unique(distinct[run][[0, *np.searchsorted(cumulative, quantiles * cumulative[-1]), -1]])
        segments += pairwise(knots) if len(knots) > 1 else [(knots[0], knots[0])]
    return np.array(sorted(segments)).T
