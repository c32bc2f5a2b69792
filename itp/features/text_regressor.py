"""Predict a numeric target from text columns.

A ridge model, the mean target of identical texts and the numbers inside the text are stacked linearly on out-of-fold
predictions. A conditional logit gives the probability that the target equals one of those numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse
from sklearn.linear_model import GammaRegressor, Ridge

from itp.features.text_hashing import (
    KEY,
    MAX_NUMBERS,
    SAVED_LIMITS,
    HashedTexts,
    StorageLimits,
    find_hashes,
    select_largest,
)
from itp.features.text_linear import (
    LinearModel,
    cross_fit_choice,
    find_masked_rows,
    fit_linear_models,
    iterate_batches,
    predict_choice,
    resolve_folds,
    sample_validation_rows,
)
from itp.stored import stored

RIDGE_PENALTY = 0.3
STACK_PENALTY = 3.0
COPY_PENALTY = 0.1
MIN_COPY_SHARE = 0.05  # of the rows whose target occurs in the text; below it, copying is not modelled


@stored("features.group_means")
@dataclass
class GroupMeans:
    """The count and the mean of a value for each hash."""

    hashes: np.ndarray  # ascending
    counts: np.ndarray  # (len(hashes) + 1,); the last entry, 0, applies to every other hash
    means: np.ndarray

    def get_statistics(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = find_hashes(self.hashes, hashes)
        return self.counts[indices], self.means[indices]


@dataclass
class NumberPrediction:
    """The moments of the predictive distribution, and its heaviest point mass. Each array is (n_rows,)."""

    mean: np.ndarray
    std: np.ndarray
    copied_value: np.ndarray  # the number in the text that most probably is the target; NaN if there is none
    copy_probability: np.ndarray


@stored("features.text_regressor")
@dataclass
class TextRegressor:
    """The fitted state for one numeric target. It holds hashes and numbers only."""

    center: float
    scale: float
    low: float  # the range of the standardized target
    high: float
    linear: LinearModel
    keys: list[GroupMeans]  # per source: the standardized target by whole text
    contexts: list[GroupMeans]  # per source: whether a number equals the target, by its adjacent characters
    number_ranges: np.ndarray  # (3, n_number_features): 1st, 50th and 99th percentile
    mean_coefficients: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the intercept is last
    std_coefficients: np.ndarray = field(default_factory=lambda: np.zeros(0))
    copy_coefficients: np.ndarray | None = None

    def predict(self, sources: Sequence[HashedTexts]) -> NumberPrediction:
        """Predict the rows of `sources`, which are the training columns in the training order."""
        return _predict_numbers(self, sources)


def fit_text_regressor(
    sources: Sequence[HashedTexts],
    targets: np.ndarray,
    source_weights: np.ndarray | None = None,
    validation_masks: np.ndarray | None = None,
    limits: StorageLimits = SAVED_LIMITS,
) -> list[TextRegressor]:
    """Fit a regressor of the finite `targets` on the row-aligned `sources`.

    Returns one model for each training mask of `resolve_folds`, so the last one is that of all rows.
    `source_weights` are the positive relative weights of the sources in the ridge model, such as `screen_text` gains.
    """
    folds, train_masks = resolve_folds(len(targets), validation_masks)
    center, scale = float(targets.mean()), float(targets.std()) or 1.0
    standard = (targets - center) / scale
    weights = np.ones(len(sources)) if source_weights is None else source_weights
    outputs = sparse.csr_array(standard[:, None].astype(np.float32))
    linear = fit_linear_models(sources, weights, outputs, train_masks, RIDGE_PENALTY, limits)
    number_ranges = np.column_stack(
        [
            np.percentile(column[~np.isnan(column)], [1, 50, 99]) if (~np.isnan(column)).sum() >= 20 else np.zeros(3)
            for column in _extract_number_features(sources).T
        ]
    )
    bounds, max_count = (float(standard.min()), float(standard.max())), limits.max_counts // len(sources)
    models = []
    for train_mask, linear_model in zip(train_masks, linear, strict=True):
        keys, contexts = [], []
        for source in sources:
            train = source[train_mask]
            key_sets, numbers = train.get_features(KEY), train.numbers[train.codes]
            key_targets = standard[train_mask][np.diff(key_sets.indptr) > 0]
            keys.append(_fit_group_means(key_sets.hashes, key_targets, limits.min_support, max_count))
            is_copy = (numbers == targets[train_mask, None])[~np.isnan(numbers)].repeat(2)
            context_hashes = train.number_contexts[train.codes][~np.isnan(numbers)].ravel()
            contexts.append(_fit_group_means(context_hashes, is_copy, 3, max_count // 10))
        models.append(TextRegressor(center, scale, *bounds, linear_model, keys, contexts, number_ranges))
    rows, validation = sample_validation_rows(sources)
    _fit_second_stage(models, validation, targets[rows], folds[rows], train_masks[:, rows])
    return models


def _predict_numbers(model: TextRegressor, sources: Sequence[HashedTexts]) -> NumberPrediction:
    """A row whose sources are all masked gets the mean and std of the training targets."""
    result = np.tile([[model.center], [model.scale], [np.nan], [0.0]], len(sources[0]))
    for _, rows, batch in iterate_batches(sources, -find_masked_rows(sources).astype(int)):
        mean_features, std_features = _build_stack_features(model, batch)
        standard = np.clip(
            mean_features @ model.mean_coefficients[:-1] + model.mean_coefficients[-1], model.low, model.high
        )
        mean = model.center + model.scale * standard
        std = model.scale * np.exp((std_features @ model.std_coefficients[:-1] + model.std_coefficients[-1]) / 2)
        result[:2, rows] = mean, std
        if model.copy_coefficients is not None:
            numbers, features, is_valid = _build_copy_candidates(model, batch, standard)
            probs = predict_choice(features, is_valid, model.copy_coefficients).astype(float)
            # Clipped, so that a huge number with a negligible probability cannot move the moments.
            values = np.column_stack([np.nan_to_num(numbers), mean])
            margin = model.high - model.low
            values = values.clip(*(model.center + model.scale * np.array([model.low - margin, model.high + margin])))
            mixture_mean = (probs * values).sum(1) / probs.sum(1)
            variance = (probs * (values - mixture_mean[:, None]) ** 2).sum(1) + probs[:, -1] * std**2
            best = numbers[np.arange(len(rows)), probs[:, :-1].argmax(1)]
            best_probability = (probs[:, :-1] * (numbers == best[:, None])).sum(1)
            result[:, rows] = mixture_mean, np.sqrt(variance) + 1e-6 * model.scale, best, best_probability
    return NumberPrediction(*result)


def _fit_group_means(hashes: np.ndarray, values: np.ndarray, min_support: int, max_count: int) -> GroupMeans:
    distinct, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    means = np.bincount(inverse, values, len(distinct)) / counts
    is_kept = select_largest(counts * (counts >= min_support), max_count)
    return GroupMeans(distinct[is_kept], *(np.append(a[is_kept], 0).astype(np.float32) for a in (counts, means)))


def _fit_second_stage(
    models: list[TextRegressor],
    sources: Sequence[HashedTexts],
    targets: np.ndarray,
    folds: np.ndarray,
    train_masks: np.ndarray,
) -> None:
    """Set the mean, std and copy coefficients of `models` from the out-of-fold features of `sources`."""
    final, batches = models[-1], list(iterate_batches(sources, folds))
    order = np.concatenate([rows for _, rows, _ in batches])
    stack_features = [_build_stack_features(models[fold], batch) for fold, _, batch in batches]
    mean_features, std_features = map(np.concatenate, zip(*stack_features, strict=True))
    standard = (targets[order] - final.center) / final.scale
    train_masks = train_masks[:, order]
    means = np.zeros(len(targets))
    for model, mask in zip(models, train_masks, strict=True):
        stack = Ridge(STACK_PENALTY).fit(mean_features[mask], standard[mask])
        model.mean_coefficients = np.append(stack.coef_, stack.intercept_)
        if not mask.all():
            means[order[~mask]] = stack.predict(mean_features[~mask]).clip(final.low, final.high)
    squared_errors = (standard - means[order]) ** 2 + 1e-6
    variance = GammaRegressor(alpha=0.02 + 20 / len(targets)).fit(std_features, squared_errors)
    for model in models:
        model.std_coefficients = np.append(variance.coef_, variance.intercept_)

    if compute_copy_share(sources, targets) >= MIN_COPY_SHARE:
        candidates = [_build_copy_candidates(models[fold], batch, means[rows]) for fold, rows, batch in batches]
        numbers, features, is_valid = map(np.concatenate, zip(*candidates, strict=True))
        choices = np.column_stack([numbers == targets[order, None], np.ones(len(order), bool)]).argmax(1)
        fitted = cross_fit_choice(features, is_valid, choices, COPY_PENALTY, train_masks)
        for model, coefficients in zip(models, fitted, strict=True):
            model.copy_coefficients = coefficients


def compute_copy_share(sources: Sequence[HashedTexts], targets: np.ndarray) -> float:
    """Return the share of rows whose target is one of the numbers in their texts."""
    return float((np.hstack([source.numbers[source.codes] for source in sources]) == targets[:, None]).any(1).mean())


def _extract_number_features(sources: Sequence[HashedTexts]) -> np.ndarray:
    """Return the first, the last and the largest number of each source, (n_rows, 3 * n_sources), or NaN."""
    columns = []
    for source in sources:
        numbers = source.numbers[source.codes]
        last = numbers[np.arange(len(numbers)), (~np.isnan(numbers)).sum(1) - 1]
        columns += [numbers[:, 0], last, np.fmax.reduce(numbers, axis=1)]
    return np.column_stack(columns)


def _build_stack_features(model: TextRegressor, sources: Sequence[HashedTexts]) -> tuple[np.ndarray, np.ndarray]:
    """Return the features of the mean and those of the log variance, each (n_rows, n_features)."""
    linear = model.linear.predict(sources)[:, 0].clip(model.low, model.high)
    low, median, high = model.number_ranges
    numbers = np.nan_to_num((_extract_number_features(sources).clip(low, high) - median) / (high - low + 1e-12))
    mean_columns, std_columns = (
        [3 * linear, *numbers.T, *(numbers**2).T, *(numbers.T * np.tanh(linear))],
        [np.tanh(linear / 2)],
    )
    for source, keys in zip(sources, model.keys, strict=True):
        key_sets = source.get_features(KEY)
        has_key = np.diff(key_sets.indptr) > 0
        counts, means = np.zeros((2, len(source)))
        counts[has_key], means[has_key] = keys.get_statistics(key_sets.hashes)
        difference = 3 * (means - linear) * (counts > 0)
        mean_columns += [difference, difference / (counts + 1), ~has_key, ~has_key * linear]
        std_columns += [counts / (counts + 1), np.tanh(np.abs(difference)), 5 * ~has_key]
    return np.column_stack(mean_columns), np.column_stack(std_columns)


def _build_copy_candidates(
    model: TextRegressor, sources: Sequence[HashedTexts], standard_mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the numbers (n_rows, C), their features (n_rows, C + 1, n_features) and their validity.

    The last candidate stands for a target that is none of the numbers.
    """
    numbers = np.hstack([source.numbers[source.codes] for source in sources])
    standard = np.nan_to_num((numbers - model.center) / model.scale)
    log_odds = []
    for source, contexts in zip(sources, model.contexts, strict=True):
        counts, rates = contexts.get_statistics(source.number_contexts[source.codes])
        log_odds.append(np.log((counts * rates + 1) / (counts * (1 - rates) + 1)))
    slots = np.arange(numbers.shape[1])
    columns = [
        np.log1p(np.abs(standard - standard_mean[:, None])),
        np.log1p(np.maximum(np.maximum(model.low - standard, standard - model.high), 0)),
        (standard >= model.low) & (standard <= model.high),
        numbers == np.round(numbers),
        slots % MAX_NUMBERS == 0,
        *np.hstack(log_odds).transpose(2, 0, 1),
        *(slots // MAX_NUMBERS == index for index in range(len(sources))),
    ]
    features = np.zeros((len(numbers), len(slots) + 1, len(columns)), np.float32)
    features[:, :-1] = np.stack(np.broadcast_arrays(*columns), axis=2)
    return numbers, features, np.column_stack([~np.isnan(numbers), np.ones(len(numbers), bool)])
