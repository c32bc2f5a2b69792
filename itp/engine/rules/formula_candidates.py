"""Candidates for formulas, by robust forward selection among the columns' values or their logarithms.

A path is a target followed by its inputs. In each round, every path adds the feature that best explains its
residual. All paths of one length are fitted together, on a few hundred rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from itp.columns.encoding import Column
from itp.engine.rules.base import ValueGroups
from itp.engine.rules.formula import BoundedValue, FormulaFactor, FormulaTerm

ProductFeature = tuple[FormulaFactor, ...]  # a product
MAX_NOISE = 1e-5  # relative error of six significant digits
_FEW_VALUES = 11  # apart from the mode
_CANDIDATE_FEATURES = 40  # features that a path may choose from
_BRANCHES = 3
_MAX_PAIRS = 600
_FINAL_TERM_GAIN = 0.85  # a gain that suggests the last term of an exact relation
_BATCH_CELLS = 200_000


def make_loosest_factor(j: int, column: Column, group: ValueGroups) -> FormulaFactor:
    """Return column `j` as a factor, with the largest rounding error that it could have."""
    signed = bool(group.counts[group.values < 0].sum() > 0.01 * len(group.rows))
    typical = abs(group.values[len(group.values) // 2])
    digits_may_be_cut = column.kind != "date" and column.step <= min(0.5, typical * MAX_NOISE)
    noise = MAX_NOISE if digits_may_be_cut else 0.0
    # Columns with few distinct values, and dates, count as exact; otherwise any relation would fit.
    counts = np.sort(group.counts)[:-1]
    is_exact = column.step >= 3600 if column.kind == "date" else counts[-_FEW_VALUES:].sum() >= 0.95 * counts.sum()
    rounding = 0.0 if is_exact else float(column.step) / 2
    return FormulaFactor(j, signed=signed, rounding=rounding, noise=noise)


def make_rate_factors(factor: FormulaFactor, group: ValueGroups) -> Iterator[FormulaFactor]:
    """1 - rate and 1 + rate, for a column that looks like a discount or a tax."""
    common = group.values[group.counts >= max(0.01 * len(group.rows), 2)]
    if len(common) < 2 or common[0] < 0 or group.counts[np.isin(group.values, common)].sum() < 0.9 * len(group.rows):
        return
    if common[-1] < 1:
        scale = 1.0
    elif common[-1] < 100 and (common % 5 == 0).all():
        scale = 0.01
    else:
        return
    for sign in (-1, 1):
        yield FormulaFactor(factor.column, shift=1.0, scale=sign * scale, rounding=factor.rounding, noise=factor.noise)


@dataclass
class FeatureSpace:
    features: list[ProductFeature]
    logarithmic: bool
    sample: np.ndarray = field(repr=False)  # the rows that are searched

    def compute_feature(self, feature: int, values: np.ndarray) -> BoundedValue:
        """NaN where the feature is undefined, such as the logarithm of zero."""
        with np.errstate(all="ignore"):
            value, error = FormulaTerm(1.0, self.features[feature]).compute_value(values)
            if self.logarithmic:
                value, error = np.log(np.abs(value)), error / np.abs(value)
            error = error + 1e-15 * np.abs(value)
            return np.where(np.isfinite(error) & (np.abs(value) < 1e100), value, np.nan), error

    def get_columns(self, features: Sequence[int]) -> list[int]:
        return [factor.column for feature in features for factor in self.features[feature]]

    @cached_property
    def standardized(self) -> "StandardizedSample":
        computed = [self.compute_feature(feature, self.sample) for feature in range(len(self.features))]
        values, errors = (np.array(part) for part in zip(*computed, strict=True))
        observed = ~np.isnan(values)
        center = _compute_nan_median(values)
        informative = observed & (values != center[:, None])
        scale = 1.5 * _compute_nan_median(np.where(informative, np.abs(values - center[:, None]), np.nan))
        scale = np.where(scale > 0, scale, 1)
        values = np.where(observed, np.clip((values - center[:, None]) / scale[:, None], -1e4, 1e4), 0)
        return StandardizedSample(
            values, np.where(observed, errors / scale[:, None], 0), observed, informative, center, scale
        )


@dataclass
class StandardizedSample:
    """The sample of a `FeatureSpace`, robustly standardized, as (n_features, n_rows). Missing entries are 0."""

    values: np.ndarray
    errors: np.ndarray
    observed: np.ndarray
    informative: np.ndarray  # observed and not the median, which is the point mass if there is one
    center: np.ndarray
    scale: np.ndarray

    @cached_property
    def robust_weights(self) -> np.ndarray:
        """Weights that are low for outliers, so that one wrong cell cannot bias a fit."""
        return self.observed / (1 + (np.square(self.values) / 16) ** 2)


def _compute_nan_median(values: np.ndarray) -> np.ndarray:
    """Return the median of each row, ignoring NaN."""
    return np.sort(values, axis=1)[np.arange(len(values)), (~np.isnan(values)).sum(axis=1) // 2]


@dataclass
class RobustFits:
    coefficients: np.ndarray  # (problems, responses, inputs)
    residuals: np.ndarray  # (problems, responses, rows)
    weights: np.ndarray  # (problems, responses, rows): near 0 for rows that do not fit
    last_gain: np.ndarray  # (problems, responses): the share of the remaining variance that the last input explains


def fit_robustly(
    inputs: np.ndarray,
    responses: np.ndarray,
    prior: np.ndarray,
    informative: np.ndarray,
    start: np.ndarray,
    rounds: int,
) -> RobustFits:
    """Fit each response, (problems, responses, rows), on its inputs, (problems, inputs, rows), by IRLS.

    Rows are weighted by `prior`, which is 0 for gaps, and by `start` in the first round. Only `informative` rows
    set the residual scale, so that a point mass at zero cannot shrink it to 0.
    """
    problems, size, rows = inputs.shape
    tiny = 10 * np.finfo(inputs.dtype).eps
    products = (inputs[:, :, None] * inputs[:, None]).reshape(problems, size * size, rows).transpose(0, 2, 1)
    right_hand_sides = np.zeros((*responses.shape[:2], size, 2), inputs.dtype)
    right_hand_sides[..., -1, 1] = 1
    weights = start
    for remaining in reversed(range(rounds)):
        gram = (weights @ products).reshape(*responses.shape[:2], size, size)
        diagonal = np.einsum("...ii->...i", gram)
        diagonal += tiny * (diagonal + 1)
        right_hand_sides[..., 0] = (weights * responses) @ inputs.transpose(0, 2, 1)
        solution = np.linalg.solve(gram, right_hand_sides)
        residuals = responses - np.ascontiguousarray(solution[..., 0]) @ inputs
        squares = np.square(residuals)
        if remaining:
            counted = weights * informative
            scale = np.vecdot(counted, squares) / (counted.sum(axis=-1) + tiny) + tiny**2
            squares *= 0.2 / scale[..., None]
            squares += 1
            weights = prior / np.square(np.minimum(squares, 1e8, out=squares), out=squares)
    explained = np.square(solution[..., -1, 0]) / np.maximum(solution[..., -1, 1], tiny**2)
    # Adjust for the input count, as with few rows any input explains some variance.
    total = explained + np.vecdot(weights, squares) + tiny * rows
    gain = 1 - (1 - explained / total) * (1 + 2 / np.maximum(weights.sum(axis=-1) - size, 0.1))
    return RobustFits(solution[..., 0], residuals, weights, gain)


def compute_robust_correlation(standardized: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the pairwise-complete correlations between the rows of `standardized`, after clipping."""
    clipped, is_observed = np.clip(standardized, -3, 3).astype(np.float32), observed.astype(np.float32)
    count = np.maximum(is_observed @ is_observed.T, 1)
    sums = clipped @ is_observed.T
    variance = np.maximum(np.square(clipped) @ is_observed.T - sums**2 / count, 1e-3)
    return np.where(count >= 8, (clipped @ clipped.T - sums * sums.T / count) / np.sqrt(variance * variance.T), 0)


@dataclass
class Paths:
    features: np.ndarray  # (paths, length)
    slopes: np.ndarray  # (paths, length - 1), in the features' own units
    weights: np.ndarray  # (paths, rows)
    residuals: np.ndarray  # (paths, rows)
    relative_residual: np.ndarray  # (paths,): the typical residual, relative to the target's scale
    promising: np.ndarray  # (paths,): most rows fit to within rounding

    def __getitem__(self, keep: np.ndarray | slice) -> "Paths":
        return Paths(*(array[keep] for array in vars(self).values()))


def fit_paths(standardized: StandardizedSample, features: np.ndarray) -> Paths:
    target, inputs = features[:, 0], features[:, 1:]
    prior = standardized.robust_weights[features].prod(axis=1)[:, None]
    informative = standardized.informative[target] & standardized.observed[features].all(axis=1)
    fits = fit_robustly(
        _build_design_matrix(standardized.values, inputs),
        standardized.values[target, None],
        prior,
        informative[:, None],
        prior,
        8,
    )
    slopes, size, weights = fits.coefficients[:, 0, 1:], np.abs(fits.residuals[:, 0]), fits.weights[:, 0]
    tolerance = standardized.errors[target] + (np.abs(slopes)[:, None] @ standardized.errors[inputs])[:, 0]
    count = informative.sum(axis=1)
    rounded = ((size <= np.minimum(1.3 * tolerance + 1e-4, 0.25)) & informative).sum(axis=1)
    # A relation that is perfect in half the rows may only lack a term that is mostly zero.
    perfect = ((size <= 1e-3) & informative).sum(axis=1)
    promising = ((rounded >= 0.9 * 0.965 ** features.shape[1] * count) | (perfect >= 0.5 * count)) & (
        count >= 2 * features.shape[1] + 2
    )
    relative_residual = np.vecdot(weights, size) / (weights.sum(axis=1) + 1e-9)
    slopes = slopes * standardized.scale[target, None] / standardized.scale[inputs]
    return Paths(features, slopes, weights, fits.residuals[:, 0], relative_residual, promising)


class PathSearch:
    def __init__(self, space: FeatureSpace, test_paths: Callable[[FeatureSpace, Paths], np.ndarray]) -> None:
        """`test_paths` receives the paths of each length, and returns a mask of those that are finished."""
        self.space, self.test_paths = space, test_paths
        self.standardized = standardized = space.standardized
        self.values, self.robust_weights = (
            standardized.values.astype(np.float32),
            standardized.robust_weights.astype(np.float32),
        )
        self.informative = standardized.informative.astype(np.float32)
        columns = np.zeros((len(space.features), space.sample.shape[1]), np.float32)
        for feature in range(len(columns)):
            columns[feature, space.get_columns([feature])] = 1
        self.shares_column = columns @ columns.T > 0
        self.correlation = compute_robust_correlation(standardized.values, standardized.observed)
        self.neighbours = self._find_neighbours()
        self.fitted: list[Paths] = []

    def follow_best(self, targets: np.ndarray, max_inputs: int) -> None:
        gains = np.square(np.take_along_axis(self.correlation, self.neighbours, axis=1))[targets]
        self._extend_paths(*self._branch_paths(targets[:, None], gains, _BRANCHES, max_inputs), max_inputs)

    def try_triples(self, targets: np.ndarray) -> None:
        """Start from every pair of neighbours, for the short relations that a stronger correlation hides."""
        others = self.neighbours[targets, : max(_BRANCHES, _MAX_PAIRS // len(targets))]
        pairs = np.column_stack([np.repeat(targets, others.shape[1]), others.ravel()])
        pairs = pairs[~self.shares_column[pairs[:, 0], pairs[:, 1]]]
        pairs = pairs[np.unique(np.sort(pairs, axis=1), axis=0, return_index=True)[1]]
        self._extend_paths(pairs, np.ones(len(pairs), bool), 2)

    def _extend_paths(self, features: np.ndarray, extendable: np.ndarray, max_inputs: int) -> None:
        while len(features):
            paths = fit_paths(self.standardized, features)
            self.fitted.append(paths)
            paths = paths[extendable & ~self.test_paths(self.space, paths)]
            if not len(paths.features) or features.shape[1] > max_inputs:
                return
            size = max(1, _BATCH_CELLS // (self.neighbours.shape[1] * self.values.shape[1]))
            gains = [self._compute_gains(paths[start : start + size]) for start in range(0, len(paths.features), size)]
            features, extendable = self._branch_paths(paths.features, np.concatenate(gains), 1, max_inputs)

    def _find_neighbours(self) -> np.ndarray:
        """Return, for each target, the features with the highest correlation or partial correlation."""
        similarity = np.abs(self.correlation)
        if len(similarity) > _CANDIDATE_FEATURES:
            scales, axes = np.linalg.eigh(self.correlation)
            precision = (axes / (np.maximum(scales, 0) + 0.3)) @ axes.T
            partial = np.abs(precision) / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))
            similarity = np.maximum(*(measure.argsort(axis=1).argsort(axis=1) for measure in (similarity, partial)))
        return np.argsort(-similarity, axis=1, kind="stable")[:, :_CANDIDATE_FEATURES]

    def _compute_gains(self, paths: Paths) -> np.ndarray:
        """Each neighbour's squared partial correlation with the target, given the path's inputs."""
        candidates = self.neighbours[paths.features[:, 0]]
        prior = self.robust_weights[candidates] * np.sqrt(paths.weights[:, None], dtype=np.float32)
        design = _build_design_matrix(self.values, np.roll(paths.features, -1, axis=1))
        # The residual replaces the target, as it may be too small a part of it for float32.
        design[:, -1] = np.clip(paths.residuals / (paths.relative_residual[:, None] + 1e-9), -1e3, 1e3)
        return fit_robustly(design, self.values[candidates], prior, self.informative[candidates], prior, 3).last_gain

    def _branch_paths(
        self, features: np.ndarray, gains: np.ndarray, branch_count: int, max_inputs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the extended paths, and a mask of those that may be extended again."""
        candidates = self.neighbours[features[:, 0]]
        gains = np.where(self.shares_column[features[:, :, None], candidates[:, None]].any(axis=1), 0, gains)
        best = np.argsort(-gains, axis=1, kind="stable")[:, : _BRANCHES + 1]
        gains, candidates = np.take_along_axis(gains, best, axis=1), np.take_along_axis(candidates, best, axis=1)
        # Of the m terms still to come in an exact sum, the largest explains about 1/m of what is left, or more.
        min_gain = 0.6 / (max_inputs + 1 - features.shape[1]) - 1 / np.sqrt(self.values.shape[1]) / 2
        grows = (np.arange(gains.shape[1]) < branch_count) & (gains >= min_gain)
        longer: dict[tuple[int, ...], bool] = {}
        for path, rank in zip(*np.nonzero(grows | (gains >= _FINAL_TERM_GAIN)), strict=True):
            target, *inputs = features[path].tolist()
            key = (target, *sorted([*inputs, int(candidates[path, rank])]))
            longer[key] = longer.get(key, False) or grows[path, rank]
        return np.array(list(longer), int), np.array(list(longer.values()), bool)


def _build_design_matrix(values: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """(paths, 1 + inputs, rows), beginning with the constant."""
    design = np.ones((len(inputs), 1 + inputs.shape[1], values.shape[1]), values.dtype)
    design[:, 1:] = values[inputs]
    return design
