"""Additional experts for the label of a classifier: extremely randomized trees and logistic regression."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from sklearn.linear_model import Ridge
from sklearn.tree import ExtraTreeRegressor

from itp.engine.binning import NumericBinning
from itp.engine.experts.base import ExpertOutput, FeatureBatch
from itp.engine.experts.gaussian_process import fit_kernel_prior, make_matern_frequencies, solve_logistic
from itp.stored import stored

MAX_ONE_HOT_LEVELS = 64  # rarer levels get no feature
ADDITIVE_SEGMENTS = 6
MAX_FOREST_ROWS = 25_000
MAX_LEAF_ENTRIES = 20_000  # about leaves x classes in one tree; bounds the model file's size
MAX_PROJECTION_ROWS, MAX_PROJECTED_CLASSES = 2000, 8
PROJECTION_PENALTY = 2.0  # times the total variance of the features
FREQUENCY_COUNT = 400
MAX_LOGISTIC_OPERATIONS = 3e8  # rows x features x classes; a longer table is sampled
# Saved weights depend on these factors. The first is also the prior standard deviation of an additive weight.
ADDITIVE_FEATURE_SCALE, LINEAR_FEATURE_SCALE, FOURIER_FEATURE_SCALE = 0.32, 0.25, 2 / 200**0.5
PILOT_COUNT, PILOT_ROWS = 2, 500
PILOT_ITERATIONS, MAX_ITERATIONS = 12, 60
MIN_RELEVANCE = 0.1  # as a fraction of the mean relevance


def build_dense_features(batch: FeatureBatch, inputs: list[int], piecewise: bool = False) -> np.ndarray:
    """Return centered features, (n_rows, n_features), of the columns `inputs`. Masked cells are 0.

    With `piecewise`, each number is expanded into linear segments.
    """
    parts = []
    for j in inputs:
        binning = batch.binnings[j]
        if isinstance(binning, NumericBinning):
            values = batch.clipped[:, j, None].clip(-5, 5)
            part = binning.blend_with_ranks(values)
            if piecewise:
                ranks, starts = (
                    np.interp(batch.clipped[:, j, None], binning.means, binning.mid_ranks),
                    np.arange(ADDITIVE_SEGMENTS),
                )
                part = np.hstack(
                    [values, (ADDITIVE_SEGMENTS * ranks - starts).clip(0, 1) - 1 + (starts + 0.5) / ADDITIVE_SEGMENTS]
                )
        else:
            levels = np.argsort(-binning.prior, kind="stable")[:MAX_ONE_HOT_LEVELS]
            part = (batch.bin_indices[:, j, None] == levels) - binning.prior[levels]
        parts.append(np.where(batch.observed[:, j, None], part, 0))
        if binning.empty_fraction:
            is_empty = batch.cells.empty[:, j, None]
            parts.append((is_empty - binning.empty_fraction) * (is_empty | batch.observed[:, j, None]))
    return np.hstack(parts)


@stored("engine.forest_expert")
@dataclass
class ForestExpert:
    """Extremely randomized trees for one categorical column, as flat arrays. A negative child is the leaf ~child."""

    column: int
    inputs: list[int]
    roots: np.ndarray  # (n_trees,)
    split_features: np.ndarray  # (n_splits,)
    thresholds: np.ndarray  # (n_splits,)
    children: np.ndarray  # (n_splits, 2)
    leaves: np.ndarray  # (n_leaves, n_classes) class frequencies
    projection: np.ndarray | None = None  # (n_dense_features, n_scores): linear class scores that are features too

    def predict_batch(self, batch: FeatureBatch) -> dict[int, ExpertOutput]:
        if self.column not in batch.target_rows:
            return {}
        return {
            self.column: ExpertOutput(
                self.predict_proba(build_dense_features(batch[batch.target_rows[self.column]], self.inputs))
            )
        }

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        """Map `features`, (n_rows, n_features), to class probabilities, (n_rows, n_classes)."""
        features = _append_projection(features, self.projection)
        nodes = np.repeat(self.roots, len(features))
        active = (nodes >= 0).nonzero()[0]
        while len(active):
            split_nodes = nodes[active]
            right = features[active % len(features), self.split_features[split_nodes]] > self.thresholds[split_nodes]
            nodes[active] = self.children[split_nodes, right.astype(np.intp)]
            active = active[nodes[active] >= 0]
        total = np.zeros((len(features), self.leaves.shape[1]))
        for leaf_nodes in nodes.reshape(len(self.roots), -1):
            total += self.leaves[~leaf_nodes]
        return total / total.sum(1, keepdims=True)


def fit_forest(
    batch: FeatureBatch, rng: np.random.Generator, *, column: int, inputs: list[int], tree_count: int
) -> ForestExpert:
    batch, classes = (
        batch[batch.observed[:, column]].sample_rows(MAX_FOREST_ROWS, rng),
        batch.binnings[column].bin_count,
    )
    dense = build_dense_features(batch, inputs)
    # Squared error on one-hot targets equals the Gini criterion, and keeps an output for absent classes.
    targets = np.eye(classes)[batch.bin_indices[:, column]]
    projection = _fit_projection(dense[:MAX_PROJECTION_ROWS], targets[:MAX_PROJECTION_ROWS])
    features = _append_projection(dense, projection)
    min_leaf_size = max(2, len(batch) * classes // (2 * MAX_LEAF_ENTRIES))
    seeds = rng.integers(2**31, size=tree_count).tolist()
    regressors = (
        ExtraTreeRegressor(min_samples_leaf=min_leaf_size, max_features=0.6, random_state=seed) for seed in seeds
    )
    trees = (tree.fit(features, targets, check_input=False).tree_ for tree in regressors)
    return replace(ForestExpert(column, inputs, *flatten_trees(trees)), projection=projection)


def _fit_projection(dense: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return ridge coefficients, (n_features, n_scores), for the most frequent classes, which allow oblique splits."""
    classes = np.argsort(-targets.sum(0), kind="stable")[: np.clip(targets.shape[1] - 1, 1, MAX_PROJECTED_CLASSES)]
    ridge = Ridge(PROJECTION_PENALTY * dense.var(0).sum() + 1e-6).fit(dense, targets[:, classes])
    return np.atleast_2d(ridge.coef_).T


def _append_projection(features: np.ndarray, projection: np.ndarray | None) -> np.ndarray:
    return np.hstack([features] if projection is None else [features, features @ projection], dtype=np.float32)


def flatten_trees(trees: Iterable[Any]) -> list[np.ndarray]:
    """Return the arrays of a `ForestExpert`, from the `tree_` of multi-output scikit-learn regressors."""
    parts, split_offset, leaf_offset = [], 0, 0
    for tree in trees:
        split_nodes = tree.children_left >= 0
        indices = np.where(
            split_nodes, split_offset + split_nodes.cumsum() - 1, -leaf_offset - (~split_nodes).cumsum()
        ).astype(np.int32)
        children = indices[np.stack([tree.children_left, tree.children_right], 1)[split_nodes]]
        split_features, thresholds = (
            tree.feature[split_nodes].astype(np.int32),
            tree.threshold[split_nodes].astype(np.float32),
        )
        parts.append(
            (indices[:1], split_features, thresholds, children, tree.value[~split_nodes, :, 0].astype(np.float16))
        )
        split_offset, leaf_offset = split_offset + split_nodes.sum(), leaf_offset + (~split_nodes).sum()
    return [np.concatenate(part) for part in zip(*parts, strict=True)]


@stored("engine.logistic_expert")
@dataclass
class LogisticExpert:
    """Penalized logistic regression for one categorical column.

    It is additive if `frequencies` is None. Otherwise random Fourier features approximate a Gaussian process.
    """

    column: int
    inputs: list[int]
    frequencies: np.ndarray | None  # (n_dense_features, n_frequencies)
    weights: np.ndarray  # (n_features + 1, n_classes); the intercept is last

    def build_features(self, batch: FeatureBatch) -> np.ndarray:
        if self.frequencies is None:
            return ADDITIVE_FEATURE_SCALE * build_dense_features(batch, self.inputs, piecewise=True)
        dense = build_dense_features(batch, self.inputs)
        angles = torch.from_numpy(dense @ self.frequencies)  # torch's sine is several times faster than NumPy's
        fourier_features = torch.cat([angles.sin(), angles.cos()], 1).mul_(FOURIER_FEATURE_SCALE)
        return np.hstack([LINEAR_FEATURE_SCALE * dense, fourier_features.numpy()])

    def predict_batch(self, batch: FeatureBatch) -> dict[int, ExpertOutput]:
        if self.column not in batch.target_rows:
            return {}
        logits = self.build_features(batch[batch.target_rows[self.column]]) @ self.weights[:-1] + self.weights[-1]
        return {self.column: ExpertOutput(softmax(logits, axis=1))}


def fit_gaussian_process(
    batch: FeatureBatch, rng: np.random.Generator, *, column: int, inputs: list[int]
) -> LogisticExpert:
    """Fit a `LogisticExpert` with a kernel, whose variances and length scales maximize the marginal likelihood."""
    batch, input_of_feature = _sample_training_rows(batch, rng, column, inputs, piecewise=False)
    dense, codes = build_dense_features(batch, inputs), batch.bin_indices[:, column]
    kernel = fit_kernel_prior(dense, input_of_feature, codes)
    factors, amplitudes = make_matern_frequencies(FREQUENCY_COUNT)
    frequencies = rng.standard_normal((dense.shape[1], FREQUENCY_COUNT)) * factors * kernel.scales[:, None]
    expert = LogisticExpert(column, inputs, frequencies, np.zeros(0))
    prior_stds = np.append(
        kernel.linear_std * kernel.scales / LINEAR_FEATURE_SCALE,
        np.tile(kernel.matern_std * amplitudes / FOURIER_FEATURE_SCALE, 2),
    )
    expert.weights = _fit_weights(expert.build_features(batch), batch, column, prior_stds, MAX_ITERATIONS)
    return expert


def fit_additive(batch: FeatureBatch, rng: np.random.Generator, *, column: int, inputs: list[int]) -> LogisticExpert:
    """Fit an additive `LogisticExpert`. Pilot fits scale each input by its relevance, which reduces noise."""
    batch, input_of_feature = _sample_training_rows(batch, rng, column, inputs, piecewise=True)
    expert, pilot_rows = LogisticExpert(column, inputs, None, np.zeros(0)), batch[:PILOT_ROWS]
    features = expert.build_features(batch)
    variances, prior_stds = features[:PILOT_ROWS].var(0) + 1e-9, np.ones(features.shape[1])
    for _ in range(PILOT_COUNT):
        weights = _fit_weights(features[:PILOT_ROWS], pilot_rows, column, prior_stds, PILOT_ITERATIONS)
        squared_weights = np.square(weights[:-1]) @ batch.binnings[column].prior
        saliency = np.sqrt(np.bincount(input_of_feature, squared_weights * variances))
        relevance = (MIN_RELEVANCE + (1 - MIN_RELEVANCE) * saliency / (saliency.mean() + 1e-12))[input_of_feature]
        prior_stds = np.sqrt(relevance / np.average(relevance, weights=variances))
    expert.weights = _fit_weights(features, batch, column, prior_stds, MAX_ITERATIONS)
    return expert


def _sample_training_rows(
    batch: FeatureBatch, rng: np.random.Generator, column: int, inputs: list[int], piecewise: bool
) -> tuple[FeatureBatch, np.ndarray]:
    """Return shuffled labelled rows within `MAX_LOGISTIC_OPERATIONS`, and each dense feature's index in `inputs`."""
    feature_counts = [build_dense_features(batch[:1], [j], piecewise).shape[1] for j in inputs]
    feature_count = sum(feature_counts) + (0 if piecewise else 2 * FREQUENCY_COUNT)
    max_rows = int(MAX_LOGISTIC_OPERATIONS / batch.binnings[column].bin_count / (feature_count + 1000))
    rows = rng.permutation(np.flatnonzero(batch.observed[:, column]))[:max_rows]
    return batch[rows], np.repeat(np.arange(len(inputs)), feature_counts)


def _fit_weights(
    features: np.ndarray, batch: FeatureBatch, column: int, prior_stds: np.ndarray, max_iterations: int
) -> np.ndarray:
    """Return the weights of `features`, intercept last, under normal priors with the deviations `prior_stds`."""
    scaled = np.multiply(features, prior_stds, dtype=np.float32)
    weights = solve_logistic(scaled, batch.bin_indices[:, column], batch.binnings[column].prior, max_iterations)
    weights[:-1] *= prior_stds[:, None]
    return weights
