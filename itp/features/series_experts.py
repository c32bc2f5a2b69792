"""Predictors of one column from its series features, trained on gaps that imitate the real ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from itp.features.boosting import load_booster
from itp.features.kriging import condition_gaussian, fit_gaussian
from itp.features.series import ISOLATED, KRIGING_WIDTH, WINDOW_WIDTH, CellFeatures, NumericCellFeatures, SeriesFeatures
from itp.stored import stored

MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT, MAX_DRAWS_PER_CELL = 6000, 12_000, 4  # the fit time is linear in the samples
MAX_TREE_CLASSES, MAX_TREE_ROUNDS, MIN_TREE_CELL_COUNT = 8, 120, 100
VALIDATION_BLOCK_SIZE, VALIDATION_INTERVAL = 12, 6
TREE_PARAMETERS: dict[str, Any] = {
    "learning_rate": 0.06,
    "num_leaves": 16,
    "min_data_in_leaf": 15,
    "feature_fraction": 0.3,
    "lambda_l2": 10.0,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}
MAX_CANDIDATE_COUNT = 100_000  # training cells times levels
GAP_KIND_COUNT = ISOLATED + 1
SHORT_SERIES_CELL_COUNT = 30  # with this many cells, the regression on the contrasts is shrunk by half
MAX_CONTRAST = 12.0  # in standard deviations
Z_90 = 1.6448536269514722
BEFORE, AFTER = WINDOW_WIDTH - 1, WINDOW_WIDTH  # the nearest neighbors in `CellFeatures.window`


@dataclass
class TrainingSet:
    cells: CellFeatures
    rows: np.ndarray  # (n_samples, n_columns) in model units, without the target
    masked_rows: np.ndarray  # the same, with further cells masked as in the rows that have real gaps
    targets: np.ndarray
    is_validation: np.ndarray
    cell_count: int


def draw_training_set(features: SeriesFeatures, column: int, max_count: int, rng: np.random.Generator) -> TrainingSet:
    """Sample the view's observed cells in emulated gaps; a small table gives each cell several gaps."""
    values = features.context.values
    is_missing = np.isnan(values[features.positions, column])
    cells = rng.permutation(features.positions[~is_missing])[:max_count]
    if not len(cells):
        raise ValueError(f"column {column} has no observed cell in the {len(features)} training rows")
    draw_count = int(np.clip(round(min(MIN_SAMPLE_COUNT, max_count) / len(cells)), 1, MAX_DRAWS_PER_CELL))
    draws = [
        replace(features, positions=cells, gap_seed=seed + 1).compute_cell_features(column)
        for seed in range(draw_count)
    ]
    merged = {name: np.concatenate([vars(draw)[name] for draw in draws]) for name in vars(draws[0])}
    positions = np.tile(cells, draw_count)
    rows = values[positions]
    targets = rows[:, column].copy()
    rows[:, [column, features.context.generator.indicators.get(column, column)]] = np.nan
    kinds = rng.random((len(rows), 1))
    mask = kinds < 0.05
    if is_missing.any():
        mask = mask | (kinds > 0.7) & np.isnan(values[rng.choice(features.positions[is_missing], len(rows))])
    mask = mask & ~np.isin(np.arange(rows.shape[1]), features.context.generator.keys.columns)
    # Validation cells come in blocks, because adjacent cells are each other's features.
    is_validation = positions // VALIDATION_BLOCK_SIZE % VALIDATION_INTERVAL == 1
    return TrainingSet(type(draws[0])(**merged), rows, np.where(mask, np.nan, rows), targets, is_validation, len(cells))


@stored("features.boosted_correction")
@dataclass
class BoostedCorrection:
    """LightGBM trees that add to the scores of a linear model."""

    text: str

    @cached_property
    def _booster(self) -> Any:
        return load_booster(self.text)

    def predict_scores(self, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(self._booster.predict(inputs, raw_score=True, num_threads=1))


def fit_correction(
    inputs: np.ndarray,
    targets: np.ndarray,
    scores: np.ndarray,
    training: TrainingSet,
    level_counts: np.ndarray,
    seed: int,
) -> BoostedCorrection | None:
    """Boost from `scores`, (n_samples,) for numbers or (n_samples, n_levels). `inputs` starts with the row."""
    import lightgbm

    is_validation = training.is_validation
    if training.cell_count < MIN_TREE_CELL_COUNT or not 0 < is_validation.mean() < 0.5:
        return None
    parameters = TREE_PARAMETERS | {"seed": seed}
    weights = np.ones(len(targets))
    if isinstance(training.cells, NumericCellFeatures):
        # Targets are in kriging standard deviations; the weights restore the larger squared errors of long gaps.
        weights = np.minimum(training.cells.std / np.median(training.cells.std), 3) ** 2
        weights /= weights.mean()
    else:
        parameters |= {"objective": "multiclass", "num_class": scores.shape[1], "num_leaves": 8, "learning_rate": 0.1}
    categories = np.flatnonzero((level_counts > 2) & (level_counts <= 32)).tolist()
    train, validation = (
        lightgbm.Dataset(
            inputs[part], targets[part], weight=weights[part], init_score=scores[part], categorical_feature=categories
        )
        for part in (~is_validation, is_validation)
    )
    callbacks: list[Any] = [lightgbm.early_stopping(12, verbose=False)]
    booster = lightgbm.train(parameters, train, MAX_TREE_ROUNDS, [validation], callbacks=callbacks)
    return BoostedCorrection(booster.model_to_string()) if booster.best_iteration > 1 else None


@stored("features.numeric_series_expert")
@dataclass
class NumericSeriesExpert:
    """Co-kriging of one numeric or date column, with a boosted correction and a calibrated standard deviation.

    The cell's kriging error is jointly Gaussian with the errors that the same weights make on related columns, so
    it is conditioned in closed form on whichever of those the row has.
    """

    column: int
    covariances: np.ndarray  # (GAP_KIND_COUNT, n, n) of the target's error and the contrasts
    bounds: tuple[float, float]  # the range of the training targets, in model units
    correction: BoostedCorrection | None
    scale_coefficients: np.ndarray  # of the log-linear model of the absolute error
    std_factors: np.ndarray  # (GAP_KIND_COUNT,) such that mean +- 1.645 std covers 90% of held-out cells

    def predict(self, features: SeriesFeatures, cells: CellFeatures, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation, in the column's units, for each row of `features`."""
        assert isinstance(cells, NumericCellFeatures)
        inputs, scale_inputs, scores = self._compute_inputs(features, cells, rows)
        mean, std = self._compute_moments(features, cells, inputs, scale_inputs, scores)
        return mean, std * self.std_factors[cells.gap_kinds]

    def _stack_contrasts(self, features: SeriesFeatures, cells: NumericCellFeatures, rows: np.ndarray) -> np.ndarray:
        """Return the target's error, the related columns' contrasts and the others, in kriging standard deviations."""
        related = features.context.generator.columns[self.column].related
        errors = [rows[:, self.column] - cells.mean, rows[:, related] - cells.related_means, cells.contrasts]
        return np.column_stack(errors) / cells.std[:, None]

    def _compute_inputs(
        self, features: SeriesFeatures, cells: NumericCellFeatures, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the inputs of the trees, those of the scale model, and the co-kriging correction."""
        contrasts, width = self._stack_contrasts(features, cells, rows), cells.related_means.shape[1] + 1
        scores, variances = np.zeros((2, len(rows)))
        for kind in np.unique(cells.gap_kinds):
            selected = cells.gap_kinds == kind
            # An outlier in another column must not carry over in proportion.
            limits = MAX_CONTRAST * np.sqrt(self.covariances[kind].diagonal())
            clipped = contrasts[selected].clip(-limits, limits)
            completed, covariances = condition_gaussian(self.covariances[kind], clipped, width)
            scores[selected], variances[selected] = completed[:, 0], covariances[:, 0, 0]
        mean = cells.mean + scores * cells.std
        deviations = (cells.window[:, BEFORE - 2 : AFTER + 3] - mean[:, None]) / cells.std[:, None]
        steps = np.abs(np.diff(cells.window)) / np.sqrt(np.maximum(np.diff(cells.lags), 1))
        unit = np.sqrt(self.covariances[0, 0, 0]) * _compute_unit_std(features, self.column)
        volatilities = [
            _average_known(part / unit) for part in (steps, steps[:, BEFORE - 2 : AFTER + 2], steps[:, [BEFORE]])
        ]
        surprises = np.abs(contrasts[:, 1:width]) / np.sqrt(self.covariances[0].diagonal()[1:width])
        magnitudes = np.log(0.05 + np.column_stack([*volatilities, _average_known(surprises), np.abs(scores)]))
        scale_inputs = np.column_stack(
            [np.ones(len(rows)), np.log(variances + 1e-9), np.log(cells.std), magnitudes, mean.clip(-3, 3)]
        )
        changes = (
            rows[:, None, features.context.generator.columns[self.column].related[:3]] - cells.related_adjacent[..., :3]
        )
        inputs = [
            rows,
            scores,
            scale_inputs[:, 1:],
            deviations,
            cells.window[:, [BEFORE, AFTER]],
            cells.lags[:, [BEFORE, AFTER]],
        ]
        inputs += [
            contrasts[:, 1:width],
            contrasts[:, 2 * width - 1 : 2 * width + 5],
            changes.reshape(len(rows), -1),
            cells.phases,
        ]
        for near, far in ((BEFORE, BEFORE - 1), (AFTER, AFTER + 1)):  # a ramp that restarts follows one side only
            slopes = (cells.window[:, near] - cells.window[:, far]) / np.maximum(
                np.abs(cells.lags[:, near] - cells.lags[:, far]), 0.1
            )
            inputs.append((cells.window[:, near] + slopes * np.abs(cells.lags[:, near]) - mean) / cells.std)
        return np.column_stack(inputs).astype(np.float32), scale_inputs, scores

    def _compute_moments(
        self,
        features: SeriesFeatures,
        cells: NumericCellFeatures,
        inputs: np.ndarray,
        scale_inputs: np.ndarray,
        scores: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        generator, j = features.context.generator, self.column
        scores = scores if self.correction is None else scores + self.correction.predict_scores(inputs)
        # A trend may leave the training range, but only as far as the neighbors make plausible.
        low, high = (
            np.minimum(self.bounds[0], cells.mean - 4 * cells.std),
            np.maximum(self.bounds[1], cells.mean + 4 * cells.std),
        )
        mean = generator.centers[j] + generator.scales[j] * (cells.mean + scores * cells.std).clip(low, high)
        std = generator.scales[j] * cells.std * np.exp((scale_inputs @ self.scale_coefficients).clip(-20, 5))
        if generator.is_log[j]:
            mean = np.exp((mean + np.minimum(std, 1) ** 2 * np.pi / 4).clip(max=700))
            std = std * mean
        return mean, std


def _compute_unit_std(features: SeriesFeatures, column: int) -> float:
    """Return the standard deviation of the difference of two cells that are one time step apart."""
    covariance = features.context.generator.columns[column].covariance
    assert covariance is not None
    return float(np.sqrt(covariance.nugget - np.diff(covariance.evaluate(np.arange(2.0)))[0]))


def _average_known(ratios: np.ndarray) -> np.ndarray:
    """Average each row's known ratios, with a weak prior of 1."""
    return (np.nansum(ratios, 1) + 0.1) / ((~np.isnan(ratios)).sum(1) + 0.1)


def _fit_scale_model(inputs: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Fit `E|error| = exp(inputs @ coefficients)` by Fisher scoring; the first input is the intercept."""
    errors = np.abs(errors) + 0.01 * np.abs(errors).mean() + 1e-9
    coefficients = np.zeros(inputs.shape[1])
    coefficients[0] = np.log(errors.mean())
    penalty = np.diag([0.0] + [10.0] * (inputs.shape[1] - 1))
    information = inputs.T @ inputs + penalty
    for _ in range(12):
        residuals = np.minimum(errors / np.exp(inputs @ coefficients), 10) - 1
        coefficients += 0.7 * np.linalg.solve(information, inputs.T @ residuals - penalty @ coefficients)
    return coefficients


def fit_numeric_expert(
    features: SeriesFeatures, column: int, use_trees: bool = True, seed: int = 0
) -> NumericSeriesExpert:
    """Fit to the observed cells of `column` in the rows of `features`; other rows serve only as context."""
    generator = features.context.generator
    training = draw_training_set(features, column, MAX_SAMPLE_COUNT, np.random.default_rng(seed))
    cells = training.cells
    assert isinstance(cells, NumericCellFeatures)
    bounds = float(training.targets.min()), float(training.targets.max())
    expert = NumericSeriesExpert(column, np.empty(0), bounds, None, np.empty(0), np.ones(GAP_KIND_COUNT))
    contrasts, width = expert._stack_contrasts(features, cells, training.rows), cells.related_means.shape[1] + 1
    errors = contrasts[:, 0] = (training.targets - cells.mean) / cells.std
    # Outlying samples are scaled down, so that a few spikes do not determine the regression.
    norms = _average_known(contrasts**2 / (_average_known(contrasts.T**2) + 1e-12))
    contrasts /= np.sqrt(np.maximum(norms / 2, 1))[:, None]
    ridge = 4 / training.cell_count + (SHORT_SERIES_CELL_COUNT / training.cell_count) ** 2
    pooled = fit_gaussian(contrasts, width, ridge)
    kinds = [cells.gap_kinds == kind for kind in range(GAP_KIND_COUNT)]
    expert.covariances = np.array([fit_gaussian(contrasts[selected], width, ridge, pooled) for selected in kinds])
    inputs, scale_inputs, scores = expert._compute_inputs(features, cells, training.masked_rows)
    if use_trees:
        expert.correction = fit_correction(inputs, errors, scores, training, generator.level_counts, seed)
    expert.scale_coefficients = _fit_scale_model(scale_inputs, errors - scores)

    mean, std = expert._compute_moments(features, cells, inputs, scale_inputs, scores)
    actual = generator.centers[column] + generator.scales[column] * training.targets
    ratios = np.abs((np.exp(actual) if generator.is_log[column] else actual) - mean) / std
    is_held_out = training.is_validation | (expert.correction is None)
    overall = np.quantile(ratios[is_held_out], 0.9)
    for kind, selected in enumerate(kinds):
        own = ratios[selected & is_held_out]
        quantile = np.quantile(own, 0.9) if len(own) else overall
        expert.std_factors[kind] = max(overall + (quantile - overall) * len(own) / (len(own) + 50), 1e-6) / Z_90
    return expert


@stored("features.category_series_expert")
@dataclass
class CategorySeriesExpert:
    """A conditional logit over the levels of one category, from its neighbors' levels, with a boosted correction."""

    column: int
    log_prior: np.ndarray  # (n_levels,)
    log_lifts: np.ndarray | None  # (n_levels, n_levels) of a transition to another level; None for many levels
    coefficients: np.ndarray
    correction: BoostedCorrection | None

    def predict(self, features: SeriesFeatures, cells: CellFeatures, rows: np.ndarray) -> np.ndarray:
        """Return (len(features), n_levels) probabilities."""
        changes = self._compute_changes(features, cells, rows)
        scores = self._compute_design(cells, changes) @ self.coefficients
        if self.correction is not None:
            scores = scores + self.correction.predict_scores(self._compute_inputs(cells, rows, changes, scores))
        return softmax(scores, 1)

    def _compute_changes(self, features: SeriesFeatures, cells: CellFeatures, rows: np.ndarray) -> np.ndarray:
        """Return (n_cells, 2, n_related) differences between the row and its two nearest neighbors."""
        generator = features.context.generator
        related = generator.columns[self.column].related
        changes = rows[:, None, related] - cells.related_adjacent
        return np.where(generator.level_counts[related] > 2, np.sign(np.abs(changes)), changes)

    def _compute_design(self, cells: CellFeatures, changes: np.ndarray) -> np.ndarray:
        """Return (n_cells, n_levels, n_terms) evidence for each level."""
        cell_count, level_count = len(cells.window), len(self.log_prior)

        def sum_votes(levels: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
            is_known = levels < level_count
            indices = (np.arange(cell_count)[:, None] * level_count + levels)[is_known].astype(int)
            votes = np.bincount(indices, np.broadcast_to(weights, levels.shape)[is_known], cell_count * level_count)
            return votes.reshape(cell_count, level_count)

        distances, prior = np.abs(cells.lags), np.exp(self.log_prior)
        before, after = (sum_votes(cells.window[:, [side]]) for side in (BEFORE, AFTER))
        closeness = np.nan_to_num(1 / np.maximum(distances[:, [BEFORE, AFTER]], 1))
        inner = slice(WINDOW_WIDTH - KRIGING_WIDTH, WINDOW_WIDTH + KRIGING_WIDTH)
        counts = sum_votes(cells.window)
        terms = [self.log_prior + 0 * before, before, after, before * after, sum_votes(cells.seasonal_values)]
        terms += [
            before * closeness[:, :1] ** 0.5,
            after * closeness[:, 1:] ** 0.5,
            before * closeness[:, :1] + after * closeness[:, 1:],
        ]
        terms += [sum_votes(cells.window[:, inner], 1 / (1 + distances[:, inner])), np.log(counts + prior), counts > 0]
        terms.append(counts == np.maximum(counts.sum(1, keepdims=True), 1))
        if self.log_lifts is not None:
            terms += [before @ self.log_lifts * closeness[:, :1], after @ self.log_lifts.T * closeness[:, 1:]]
        # A neighbor counts for less if the rest of its row differs from this row.
        differences = np.nan_to_num(np.minimum(np.abs(changes[..., :4]), 1))
        terms += [before * side[:, :1] + after * side[:, 1:] for side in differences.transpose(2, 0, 1)]
        return np.stack(terms, 2, dtype=np.float32)

    def _compute_inputs(
        self, cells: CellFeatures, rows: np.ndarray, changes: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        adjacent = [cells.window[:, [BEFORE, AFTER]], cells.lags[:, [BEFORE, AFTER]], changes.reshape(len(rows), -1)]
        return np.column_stack([rows, log_softmax(scores, 1), *adjacent, cells.phases]).astype(np.float32)


def fit_category_expert(
    features: SeriesFeatures, column: int, use_trees: bool = True, seed: int = 0
) -> CategorySeriesExpert:
    """Fit to the observed cells of `column` in the rows of `features`; other rows serve only as context."""
    level_counts = features.context.generator.level_counts
    level_count = int(level_counts[column])
    max_count = int(np.clip(MAX_CANDIDATE_COUNT // level_count, 200, MAX_SAMPLE_COUNT))
    training = draw_training_set(features, column, max_count, np.random.default_rng(seed))
    cells, targets = training.cells, training.targets.astype(int)
    prior = np.bincount(targets, minlength=level_count) + len(targets) / level_count / 10
    prior /= prior.sum()
    expert = CategorySeriesExpert(column, np.log(prior), None, np.empty(0), None)
    if 2 < level_count <= 32:
        previous = cells.window[: training.cell_count, BEFORE]
        is_change = (previous >= 0) & (previous != targets[: training.cell_count])
        counts = np.zeros((level_count, level_count))
        np.add.at(counts, (previous[is_change].astype(int), targets[: training.cell_count][is_change]), 1)
        expected = np.outer(counts.sum(1), counts.sum(0)) / max(counts.sum(), 1)
        expert.log_lifts = np.log((counts + 5) / (expected + 5)) * (1 - np.eye(level_count))
    changes = expert._compute_changes(features, cells, training.masked_rows)
    design, samples = expert._compute_design(cells, changes), np.arange(len(targets))
    flat_design, penalty = design.reshape(-1, design.shape[2]), 0.3 * len(targets) / training.cell_count

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax((flat_design @ coefficients.astype(np.float32)).reshape(design.shape[:2]), 1)
        residuals = np.exp(log_probabilities)
        residuals[samples, targets] -= 1
        loss = penalty * coefficients @ coefficients / 2 - log_probabilities[samples, targets].sum(dtype=float)
        return loss, residuals.ravel() @ flat_design + penalty * coefficients

    start = np.zeros(design.shape[2])
    expert.coefficients = minimize(compute_loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 30}).x
    if use_trees and level_count <= MAX_TREE_CLASSES:
        scores = design @ expert.coefficients
        inputs = expert._compute_inputs(cells, training.masked_rows, changes, scores)
        expert.correction = fit_correction(inputs, targets, scores, training, level_counts, seed)
    return expert


def predict_with_models(
    models: Sequence[NumericSeriesExpert | CategorySeriesExpert], features: SeriesFeatures, values: np.ndarray
) -> list[Any]:
    """Return the prediction of each of `models`, which share one column and therefore its cell features.

    `values`, (len(features), n_columns), is NaN where a cell is masked. Its target column is ignored.
    """
    if not models:
        return []
    rows, column = features.context.generator.standardize(values), models[0].column
    rows[:, column] = np.nan
    cells = features.compute_cell_features(column)
    return [model.predict(features, cells, rows) for model in models]
