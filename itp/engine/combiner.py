"""Combination of the experts' outputs for one column into its distribution, with weights fitted on validation cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from itp.engine.binning import Binning, CategoryBinning, NumericBinning
from itp.engine.distribution import Distribution, NumericDistribution, compute_bin_masses, make_marginal_distribution
from itp.engine.experts.base import ExpertOutput
from itp.engine.experts.series import SERIES_GENERATOR
from itp.stored import stored

PRIOR_STRENGTH = 12.0  # of the penalty toward the initial weights
# Standard deviations of normal priors: for the value shared by all columns, and for one column's deviation from it.
LOGIT_PRIOR_STDS = (0.7, 0.45)
STD_COEFFICIENT_PRIOR_STDS = (1.5, 0.6)
SHRINKAGE_PRIOR_STD = 0.15  # times the column's relative error, as an exact column needs no shrinkage
LINEAR_EXPERT = "line"  # name of the single-Gaussian expert, the only one that extrapolates
MAX_LINEAR_ERROR_RATIO = 1.1  # to the RMSE of the best expert
UNSEEN_INPUT_FACTOR = 1.5
SQRT_TWO_PI = (2 * np.pi) ** 0.5
STUDENT_QUANTILE_95, COVERAGE_PRIOR_CELLS = 2.132, 50
MAX_EXTRAPOLATION_STD = 0.2  # in units of the column's standard deviation
# A validation cell beyond the range refutes extrapolation if that adds this error, in the same units.
REFUTING_ERROR, MAX_REFUTING_CELLS, MAX_REFUTING_FRACTION = 0.5, 2, 0.1


def build_pool_terms(expert_probs: list[np.ndarray], prior: np.ndarray) -> np.ndarray:
    """Stack the logs of the experts' (n_cells, n_bins) probabilities and of `prior`, which comes last."""
    terms = np.empty((len(expert_probs) + 1, *expert_probs[0].shape), np.float32)
    terms[:-1], terms[-1] = expert_probs, prior
    # Smoothing keeps one expert's zero probability from excluding a bin.
    terms[:-1] += terms[:-1].sum(0) * np.float32(0.03 / len(expert_probs)) + terms[-1] * np.float32(1e-5)
    return np.log(terms, out=terms)


def apply_pool(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the normalized weighted product of `terms`, (n_cells, n_bins). The weights' sum is a temperature."""
    logits = np.einsum("t,tcb->cb", weights.astype(np.float32), terms)
    probs = np.exp(logits - logits.max(1, keepdims=True))
    return probs / probs.sum(1, keepdims=True)


def fit_pool_weights(terms: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit pool weights to the true bins `targets` by Newton's method, with a penalty toward a sum of 1."""
    expert_count, cell_indices = len(terms) - 1, np.arange(len(targets))
    observed = terms[:, cell_indices, targets]
    relative_likelihood = np.exp(3 * (observed[:-1].mean(1) - observed[:-1].mean(1).max()))
    initial = np.append(relative_likelihood / relative_likelihood.sum(), 0)
    penalty = PRIOR_STRENGTH * (np.diag([1.0] * expert_count + [0.0]) + 1)

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        probs = apply_pool(terms, weights)
        return -np.log(probs[cell_indices, targets] + 1e-30).sum() + (weights - initial) @ penalty @ (
            weights - initial
        ) / 2, probs

    weights = initial
    best_loss, probs = compute_loss(weights)
    for _ in range(6):
        weighted = terms * probs
        expected = weighted.sum(2)
        gradient = (expected - observed).sum(1) + penalty @ (weights - initial)
        hessian = (
            weighted.reshape(expert_count + 1, -1) @ terms.reshape(expert_count + 1, -1).T
            - expected @ expected.T
            + penalty
        )
        # Expert weights stay non-negative, as a negative one generalizes badly.
        free = np.append((weights[:-1] > 0) | (gradient[:-1] < 0), True)
        newton_step = np.zeros_like(weights)
        newton_step[free] = np.linalg.solve(hessian[np.ix_(free, free)], gradient[free])
        if gradient @ newton_step < 0.2:
            break
        for step_size in (1, 0.4, 0.1):
            candidate = weights - step_size * newton_step
            candidate[:-1] = np.maximum(candidate[:-1], 0)
            if (result := compute_loss(candidate))[0] < best_loss:
                weights, (best_loss, probs) = candidate, result
                break
    return weights


@stored("engine.mean_combiner")
@dataclass
class MeanCombiner:
    """Softmax-weighted average of the experts' means. An expert's weight rises where its std is relatively small."""

    expert_names: list[str]
    logits: np.ndarray  # (n_experts,)
    std_coefficients: np.ndarray  # (n_experts,) effect of an expert's log std on its logit
    shrinkage: float  # factor on the result; below 1 it shrinks toward the column's mean

    def __call__(self, outputs: dict[str, ExpertOutput]) -> tuple[np.ndarray, np.ndarray]:
        """Return the combined mean and the weighted std of the experts' means around it, each (n_cells,)."""
        means, weights = self.compute_weights(outputs)
        mean = (weights * means).sum(0)
        return self.shrinkage * mean, np.sqrt((weights * (means - mean) ** 2).sum(0))

    def compute_weights(self, outputs: dict[str, ExpertOutput]) -> tuple[np.ndarray, np.ndarray]:
        """Return the experts' means and their weights, each (n_experts, n_cells)."""
        means, log_spreads = _stack_outputs(outputs, self.expert_names)
        return means, _apply_softmax(self.logits[:, None] - self.std_coefficients[:, None] * log_spreads)


def _stack_outputs(outputs: dict[str, ExpertOutput], expert_names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and the centered log stds, each (n_experts, n_cells). A missing std counts as 0."""
    means = np.array([outputs[expert_name].mean for expert_name in expert_names], dtype=float)
    log_spreads = np.zeros_like(means)
    stds = {i: std for i, expert_name in enumerate(expert_names) if (std := outputs[expert_name].std) is not None}
    if stds:
        logs = np.log(np.array(list(stds.values())) + 1e-9)
        log_spreads[list(stds)] = logs - logs.sum(0) / len(logs)
    return means, log_spreads


def _apply_softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(0))
    return weights / weights.sum(0)


def _select_mean_experts(outputs: dict[str, ExpertOutput], targets: np.ndarray) -> list[str]:
    """Return the experts that predict a mean, without the single Gaussian unless it is among the best.

    Its std is nearly constant, so it would gain weight wherever the others are uncertain, as in a heavy tail.
    Beside a series expert that is intended, as the Gaussian may be the only other expert for a long gap.
    """
    errors = {
        name: np.square(output.mean - targets).mean() for name, output in outputs.items() if output.mean is not None
    }
    limit = np.inf if SERIES_GENERATOR in errors else MAX_LINEAR_ERROR_RATIO**2 * min(errors.values())
    return [name for name, error in errors.items() if name != LINEAR_EXPERT or error <= limit]


def fit_mean_combiners(
    validation_data: dict[int, tuple[dict[str, ExpertOutput], np.ndarray]],
) -> dict[int, MeanCombiner]:
    """Fit a combiner for each column of `validation_data`: (expert outputs, standardized targets) by column index.

    The columns are fitted jointly, as deviations from shared weights, which regularizes those with few cells.
    """
    if not validation_data:
        return {}
    names_by_column = [_select_mean_experts(outputs, values) for outputs, values in validation_data.values()]
    expert_names = list(dict.fromkeys(expert_name for names in names_by_column for expert_name in names))
    expert_indices = [[expert_names.index(expert_name) for expert_name in names] for names in names_by_column]
    targets = np.concatenate([values for _, values in validation_data.values()]).astype(np.float32)
    sizes = np.array([len(values) for _, values in validation_data.values()])
    starts = sizes.cumsum() - sizes
    means, log_spreads = np.zeros((2, len(expert_names), len(targets)), np.float32)
    absence_logits = np.full((len(expert_names), len(validation_data)), -60.0)
    effective_counts, shrinkage_stds = np.zeros((2, len(validation_data)))
    start_logits = np.zeros_like(absence_logits)
    for column, (outputs, values) in enumerate(validation_data.values()):
        cells = slice(starts[column], starts[column] + sizes[column])
        means[expert_indices[column], cells], log_spreads[expert_indices[column], cells] = stack = _stack_outputs(
            outputs, names_by_column[column]
        )
        squared_errors = (stack[0] - values) ** 2 + 1e-12
        errors = np.log(squared_errors.mean(1))
        start_logits[expert_indices[column], column] = -2 * (errors - errors.min())
        absence_logits[expert_indices[column], column] = 0
        best = squared_errors[errors.argmin()]
        # Heavy-tailed errors reduce the effective sample size.
        effective_counts[column] = min(sizes[column], 3 * best.sum() ** 2 / (best**2).sum())
        shrinkage_stds[column] = SHRINKAGE_PRIOR_STD * min(best.mean(), 1) ** 0.5
    base = absence_logits + start_logits
    # Scaling each parameter by its prior std makes the penalty a plain sum of squares.
    prior_stds = np.array(
        [
            [common] + [deviation] * len(validation_data)
            for common, deviation in (LOGIT_PRIOR_STDS, STD_COEFFICIENT_PRIOR_STDS)
        ]
    )[:, None]

    def unpack_parameters(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        terms = x[len(validation_data) + 1 :].reshape(2, len(expert_names), -1) * prior_stds
        logits, std_coefficients = terms[..., :1] + terms[..., 1:]
        return base + logits, 1 + std_coefficients, 1 + (x[0] + x[1 : len(validation_data) + 1]) * shrinkage_stds

    def compute_objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        logits, std_coefficients, shrinkage = (
            part.astype(np.float32).repeat(sizes, -1) for part in unpack_parameters(x)
        )
        weights = _apply_softmax(logits - std_coefficients * log_spreads)
        mean = (weights * means).sum(0)
        error = shrinkage * mean - targets
        squared_errors = np.add.reduceat(error**2, starts, dtype=float) + 1e-9
        error_gradient = error * (effective_counts / squared_errors).astype(np.float32).repeat(sizes)
        logit_gradient = weights * (means - mean) * (error_gradient * shrinkage)
        terms = np.add.reduceat(np.array([logit_gradient, -logit_gradient * log_spreads]), starts, 2)
        terms = np.concatenate([terms.sum(2, keepdims=True), terms], 2) * prior_stds
        shrinkage_gradient = np.add.reduceat(error_gradient * mean, starts) * shrinkage_stds
        return (effective_counts @ np.log(squared_errors) + x @ x) / 2, np.concatenate(
            [[shrinkage_gradient.sum()], shrinkage_gradient, terms.ravel()]
        ) + x

    start = np.zeros((len(validation_data) + 1) * (2 * len(expert_names) + 1))
    logits, std_coefficients, shrinkage = unpack_parameters(
        minimize(compute_objective, start, jac=True, method="L-BFGS-B", options={"maxiter": 12}).x
    )
    return {
        j: MeanCombiner(
            names_by_column[column],
            logits[expert_indices[column], column],
            std_coefficients[expert_indices[column], column],
            float(shrinkage[column]),
        )
        for column, j in enumerate(validation_data)
    }


@stored("engine.log_linear_pool")
@dataclass
class LogLinearPool:
    """Weights of a log-linear opinion pool: one for each expert, then any Student-t term, then the prior."""

    expert_names: list[str]
    weights: np.ndarray


@stored("engine.student_t_head")
@dataclass
class StudentTHead:
    """Student-t distribution of a number: the combined mean, with a scale that is log-linear in the experts' stds."""

    mean_combiner: MeanCombiner
    expert_names: list[str]  # the experts that report a std
    scale_coefficients: np.ndarray
    extrapolates: bool

    def build_scale_features(self, outputs: dict[str, ExpertOutput], disagreement: np.ndarray) -> np.ndarray:
        """Return (n_cells, n_experts + 2): the log of each expert's std, the log of their disagreement, and 1."""
        stds = np.array([*(outputs[expert_name].std for expert_name in self.expert_names), disagreement]) + 1e-7
        stds[-1] += 0.2 * stds.min(0)
        return np.vstack([np.log(stds), np.ones(len(disagreement))]).T

    def __call__(self, outputs: dict[str, ExpertOutput], binning: NumericBinning) -> tuple[np.ndarray, np.ndarray]:
        """Return the location and the scale, each (n_cells,), in standardized units."""
        mean, disagreement = self.mean_combiner(outputs)
        scale = np.exp(np.clip(self.build_scale_features(outputs, disagreement) @ self.scale_coefficients, -16, 2))
        low, high = binning.standardize(binning.low), binning.standardize(binning.high)
        mean = np.clip(mean, low, high)
        if SERIES_GENERATOR in self.expert_names:
            # A trend may leave the training range, which only the series expert can follow.
            trend = outputs[SERIES_GENERATOR].mean
            assert trend is not None
            trend = trend.clip(*binning.standardize(_get_trend_limits(binning)))
            mean = np.where((trend < low) | (trend > high), trend, mean)
        elif self.extrapolates:
            linear, std = outputs[LINEAR_EXPERT].mean, outputs[LINEAR_EXPERT].std
            assert linear is not None
            assert std is not None
            out_of_range = ((linear < low) | (linear > high)) & (
                (linear > binning.standardize(0.0)) | (binning.low < 0)
            )
            out_of_range &= std < MAX_EXTRAPOLATION_STD
            mean, scale = np.where(out_of_range, linear, mean), np.where(out_of_range, 0.8 * std, scale)
        return mean, scale


def _get_trend_limits(binning: NumericBinning) -> np.ndarray:
    """Return the lowest and highest value of a trend. It keeps the column's sign, and stops at a frequent extreme."""
    limits = [0 if binning.low >= 0 else -np.inf, 0 if binning.high <= 0 else np.inf]
    return np.where(np.isnan(binning.point_masses[[0, -1]]), limits, [binning.low, binning.high])


@stored("engine.combiner")
@dataclass
class Combiner:
    """Maps the experts' outputs for one column to its distribution.

    A part is None if no expert predicts it or no validation cell exists; the marginal distribution replaces it.
    """

    value_pool: LogLinearPool | None = None
    empty_pool: LogLinearPool | None = None
    student_head: StudentTHead | None = None
    # If positive, samples come from the single Gaussian, with its std times this factor. It is set where the combiner
    # is not clearly better, as the other experts' noise would bias the slopes that multiple imputation must preserve.
    gaussian_std_factor: float = 0.0

    def __call__(self, outputs: dict[str, ExpertOutput], binning: Binning, cell_count: int) -> Distribution:
        p_empty = np.full(cell_count, binning.empty_fraction)
        if self.empty_pool:
            p_empty = apply_pool(
                _build_empty_terms(outputs, self.empty_pool.expert_names, binning), self.empty_pool.weights
            )[:, 1]
        if self.value_pool is None:
            result = make_marginal_distribution(binning, cell_count)
            result.p_empty[:] = p_empty
            return result
        expert_probs = _collect_probs(outputs, self.value_pool.expert_names)
        if isinstance(binning, CategoryBinning):
            probs = apply_pool(build_pool_terms(expert_probs, binning.prior), self.value_pool.weights)
            for expert_name, weight in zip(self.value_pool.expert_names, self.value_pool.weights, strict=False):
                if (is_unseen := outputs[expert_name].has_unseen_input) is not None:
                    # The weights were fitted mostly on cells in which the other experts saw that input too.
                    share = is_unseen[:, None] * min(UNSEEN_INPUT_FACTOR * weight, 1)
                    probs = probs + share * (outputs[expert_name].probs - probs)
            rare_probs = (outputs[expert_name].rare_level_probs for expert_name in self.value_pool.expert_names)
            probs = binning.expand_to_levels(probs.astype(float), next((p for p in rare_probs if p is not None), None))
            return Distribution(binning, p_empty.astype(float), probs)
        assert isinstance(binning, NumericBinning)
        assert self.student_head
        mean, scale = self.student_head(outputs, binning)
        probs = apply_pool(
            build_pool_terms([*expert_probs, _compute_student_bin_probs(binning, mean, scale)], binning.prior),
            self.value_pool.weights,
        )
        mean, scale = mean * binning.scale + binning.center, scale * binning.scale
        lower_edge, upper_edge = np.full(cell_count, binning.edges[0]), np.full(cell_count, binning.edges[-1])
        has_series = SERIES_GENERATOR in self.student_head.expert_names
        if self.student_head.extrapolates or has_series:
            below, above = mean < binning.low, mean > binning.high
            if has_series:
                lowest, highest = _get_trend_limits(binning)
                lower_edge = np.minimum(lower_edge, np.maximum(mean - 20 * scale, lowest))
                upper_edge = np.maximum(upper_edge, np.minimum(mean + 20 * scale, highest))
            else:
                lowest = 0 if binning.low >= 0 else -np.inf
                lower_edge = np.where(below, np.maximum(mean - 20 * scale, lowest), lower_edge)
                upper_edge = np.where(above, mean + 20 * scale, upper_edge)
            probs[below | above] = _compute_student_bin_probs(
                binning, binning.standardize(mean), scale / binning.scale
            )[below | above]
        parts = (p_empty.astype(float), probs.astype(float), mean, scale, lower_edge, upper_edge)
        return NumericDistribution(binning, *parts, *np.zeros((4, cell_count)))

    def adapt_for_sampling(self, distribution: Distribution, outputs: dict[str, ExpertOutput]) -> Distribution:
        """Switch `distribution` to the single Gaussian if `gaussian_std_factor` is set."""
        linear = outputs.get(LINEAR_EXPERT, ExpertOutput())
        if (
            not self.gaussian_std_factor
            or linear.mean is None
            or linear.std is None
            or not isinstance(distribution, NumericDistribution)
        ):
            return distribution
        mean, scale = (
            distribution.binning.scale * part.astype(float)
            for part in (linear.mean, self.gaussian_std_factor * linear.std)
        )
        return replace(
            distribution, mean=mean + distribution.binning.center, scale=scale, is_gaussian=np.ones(len(distribution))
        )


def _collect_probs(outputs: dict[str, ExpertOutput], expert_names: list[str]) -> list[np.ndarray]:
    return [probs for expert_name in expert_names if (probs := outputs[expert_name].probs) is not None]


def _build_empty_terms(outputs: dict[str, ExpertOutput], expert_names: list[str], binning: Binning) -> np.ndarray:
    expert_probs = [
        np.stack([1 - p, p], 1) for expert_name in expert_names if (p := outputs[expert_name].p_empty) is not None
    ]
    return build_pool_terms(expert_probs, np.array([1 - binning.empty_fraction, binning.empty_fraction]) + 1e-6)


def _compute_student_bin_probs(binning: NumericBinning, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return compute_bin_masses(((binning.standardized_edges[1:-1] - mean[:, None]) / scale[:, None]).astype(np.float32))


def fit_empty_pool(outputs: dict[str, ExpertOutput], binning: Binning, empty: np.ndarray) -> LogLinearPool | None:
    """Fit the pool for the probability of empty. `empty` is boolean, (n_cells,)."""
    expert_names = [expert_name for expert_name, output in outputs.items() if output.p_empty is not None]
    return (
        LogLinearPool(
            expert_names, fit_pool_weights(_build_empty_terms(outputs, expert_names, binning), empty.astype(int))
        )
        if expert_names
        else None
    )


def fit_combiner(
    outputs: dict[str, ExpertOutput],
    binning: Binning,
    targets: np.ndarray,
    mean_combiner: MeanCombiner | None,
    for_sampling: bool,
) -> Combiner:
    """Fit the combiner of one column's non-empty values on validation `outputs` and their `targets`."""
    expert_names = [expert_name for expert_name, output in outputs.items() if output.probs is not None]
    expert_probs, head = _collect_probs(outputs, expert_names), None
    if isinstance(binning, NumericBinning):
        if mean_combiner is None:
            return Combiner()
        head = _fit_student_head(outputs, binning, targets, mean_combiner)
        expert_probs.append(_compute_student_bin_probs(binning, *head(outputs, binning)))
    if not expert_probs:
        return Combiner()
    combiner = Combiner(
        LogLinearPool(
            expert_names, fit_pool_weights(build_pool_terms(expert_probs, binning.prior), binning.find_bins(targets))
        ),
        None,
        head,
    )
    if for_sampling and isinstance(binning, NumericBinning) and not binning.is_discrete:
        combiner.gaussian_std_factor = _fit_gaussian_std_factor(
            combiner(outputs, binning, len(targets)), outputs.get(LINEAR_EXPERT, ExpertOutput()), targets
        )
    return combiner


def _fit_gaussian_std_factor(distribution: Distribution, linear: ExpertOutput, targets: np.ndarray) -> float:
    """Return the calibration factor of the single Gaussian's std, or 0 if `distribution` is clearly more likely."""
    if linear.mean is None or linear.std is None:
        return 0.0
    binning = distribution.binning
    errors = (binning.standardize(targets) - linear.mean) / linear.std
    factor = float(np.sqrt(np.mean(errors**2))) + 1e-9
    normal = (
        np.exp(-((errors / factor) ** 2) / 2) * binning.resolution / (linear.std * factor * binning.scale * SQRT_TWO_PI)
    )
    log_ratios = np.log((distribution.compute_likelihood(targets) + 0.01 * normal + 1e-300) / (normal + 1e-300)).clip(
        -5, 5
    )
    # The combiner was fitted on the same cells, which inflates its likelihood by a few nats.
    return factor if log_ratios.sum() < 3 + 2 * log_ratios.std() * len(log_ratios) ** 0.5 else 0.0


def _fit_student_head(
    outputs: dict[str, ExpertOutput], binning: NumericBinning, targets: np.ndarray, mean_combiner: MeanCombiner
) -> StudentTHead:
    """Fit the scale coefficients by Fisher scoring on the Student-t likelihood of the validation errors."""
    targets = binning.standardize(targets)
    mean, disagreement = mean_combiner(outputs)
    extrapolates = not binning.is_discrete and _is_reliable_extrapolator(
        outputs.get(LINEAR_EXPERT, ExpertOutput()), mean, targets, binning
    )
    head = StudentTHead(
        mean_combiner,
        [expert_name for expert_name, output in outputs.items() if output.std is not None],
        np.zeros(0),
        extrapolates,
    )
    features = head.build_scale_features(outputs, disagreement)
    squared_errors = (mean - targets) ** 2 + (binning.resolution / binning.scale) ** 2 / 50
    initial = np.append(np.full(features.shape[1] - 1, 0.8 / (features.shape[1] - 1)), 0)
    if SERIES_GENERATOR in head.expert_names:
        # Only this expert's std reflects the length of a gap, so it starts with its share of the mean.
        share = mean_combiner.compute_weights(outputs)[1][mean_combiner.expert_names.index(SERIES_GENERATOR)].mean()
        initial *= 1 - share
        initial[head.expert_names.index(SERIES_GENERATOR)] += share
    initial[-1] = np.median(np.log(squared_errors) / 2 - features @ initial) + 0.3
    penalty = np.diag([20.0] * (len(initial) - 1) + [1e-3])
    inverse_information = np.linalg.inv(features.T @ features * 1.3 + penalty)
    head.scale_coefficients = initial
    for _ in range(8):
        score = 4 - 20 / (4 + squared_errors * np.exp(-2 * np.clip(features @ head.scale_coefficients, -16, 2)))
        head.scale_coefficients = head.scale_coefficients + inverse_information @ (
            features.T @ score - penalty @ (head.scale_coefficients - initial)
        )
    if SERIES_GENERATOR in head.expert_names:
        # A series' errors have heavier or lighter tails than the Student-t, so the scale is set by the 90% interval.
        # Its ends are rounded to the column's step, which adds half a step on each side.
        errors = np.sqrt(squared_errors)
        errors = np.maximum(errors - binning.step / binning.scale / 2, 0.7 * errors)
        ratios = errors * np.exp(-np.clip(features @ head.scale_coefficients, -16, 2))
        trust = len(ratios) / (len(ratios) + COVERAGE_PRIOR_CELLS)
        head.scale_coefficients[-1] += trust * np.log(np.quantile(ratios, 0.9) / STUDENT_QUANTILE_95)
    return head


def _is_reliable_extrapolator(
    linear: ExpertOutput, mean: np.ndarray, targets: np.ndarray, binning: NumericBinning
) -> bool:
    """Return whether the linear expert's validation errors are small wherever its std is small.

    Where it leaves the training range it must also be no worse than the combined `mean`: a clock time wraps around.
    """
    if linear.mean is None or linear.std is None:
        return False
    is_precise = linear.std < MAX_EXTRAPOLATION_STD
    clipped = linear.mean.clip(binning.standardize(binning.low), binning.standardize(binning.high))
    added_errors = (np.abs(clipped - targets) - np.abs(mean - targets))[is_precise & (clipped != linear.mean)]
    if (added_errors > REFUTING_ERROR).sum() > max(MAX_REFUTING_CELLS, MAX_REFUTING_FRACTION * len(added_errors)):
        return False
    errors = np.abs(linear.mean - targets)[is_precise]
    return len(errors) >= 4 and bool(np.quantile(errors, 0.7) < MAX_EXTRAPOLATION_STD)
