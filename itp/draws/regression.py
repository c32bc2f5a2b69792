"""Posterior draws of Gaussian and interval-censored regressions, for several chains at once."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import log_ndtr, ndtri_exp

PRIOR_VARIANCE = 9.0  # of a coefficient; responses and features are standardized
MIN_ERROR_STD = 1e-4
POINT_WIDTH = 1e-4  # an exact response in a censored regression is an interval of this width
INITIAL_NEWTON_STEPS = 7
MAX_ERFC_INPUT = 25.0  # erfc underflows from about 26.5
UNBOUNDED = 1e4  # a finite stand-in for an infinite end of a latent interval


@dataclass
class Parameters:
    """One posterior draw of a regression for each chain."""

    coefficients: np.ndarray  # (n_chains, n_terms)
    error_std: np.ndarray  # (n_chains,)
    mode: np.ndarray  # (n_chains, n_terms + 1) of a censored regression: (coefficients, 1) / error_std

    def __getitem__(self, chains: np.ndarray) -> "Parameters":
        return Parameters(self.coefficients[chains], self.error_std[chains], self.mode[chains])


def compute_log_mass(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """Return the log probability that a standard normal variable lies between `lows` and `highs`."""
    near, far = np.maximum(lows, -highs), np.maximum(highs, -lows)
    # torch's erfc is vectorized, and several times faster than scipy's log_ndtr.
    near_tail, far_tail = (torch.from_numpy(end * 0.5**0.5).clamp_(max=MAX_ERFC_INPUT).erfc_() for end in (near, far))
    log_mass = np.log(np.maximum((near_tail.numpy() - far_tail.numpy()) / 2, 1e-300))
    if (may_underflow := near > MAX_ERFC_INPUT).any():
        log_low, log_high = log_ndtr(-far[may_underflow]), log_ndtr(-near[may_underflow])
        log_mass[may_underflow] = log_high + np.log(np.maximum(-np.expm1(log_low - log_high), 1e-300))
    return log_mass


def sample_truncated_normal(lows: np.ndarray, highs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw standard normal variables that are truncated to lie between `lows` and `highs`."""
    # Each interval is reflected into the lower tail, where the log CDF is precise.
    log_low, log_high = log_ndtr(np.minimum(lows, -highs)), log_ndtr(np.minimum(highs, -lows))
    draws = ndtri_exp(log_high + np.log1p(rng.random(log_low.shape) * np.expm1(log_low - log_high)))
    return np.where(lows > -highs, -draws, draws).clip(lows, highs)


def _sample_normal(precision: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw (n_chains, n) centered normal vectors from their (n_chains, n, n) precision matrices."""
    noise = rng.standard_normal((*precision.shape[:2], 1))
    return np.linalg.solve(np.linalg.cholesky(precision).swapaxes(1, 2), noise)[..., 0]


def sample_gaussian_regression(
    design: np.ndarray, responses: np.ndarray, active: np.ndarray, previous: Parameters | None, rng: np.random.Generator
) -> Parameters:
    """Draw from the posterior given `design`, (n_chains, n_terms, n_rows), on the `active` rows of each chain."""
    if not active.all():
        design, responses = design * active[:, None], responses * active
    variances = np.full(len(design), 0.01) if previous is None else previous.error_std**2
    gram = design @ design.swapaxes(1, 2)
    ridge = variances / PRIOR_VARIANCE + 1e-13 * np.trace(gram, axis1=1, axis2=2)
    gram += ridge[:, None, None] * np.eye(design.shape[1])
    means = np.linalg.solve(gram, design @ responses[..., None])[..., 0]
    squared_errors = np.square(responses - (means[:, None] @ design)[:, 0]).sum(1)
    error_std = np.sqrt(squared_errors / rng.chisquare(np.maximum(active.sum(1) - design.shape[1], 2)))
    error_std = np.maximum(error_std, MIN_ERROR_STD)
    return Parameters(means + error_std[:, None] * _sample_normal(gram, rng), error_std, means)


def sample_censored_regression(
    design: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    active: np.ndarray,
    is_binary: bool,
    previous: Parameters | None,
    rng: np.random.Generator,
) -> Parameters:
    """Draw from the Laplace approximation of a regression whose responses lie between `lows` and `highs`.

    The log-likelihood is concave in (coefficients, 1) / error_std, so one Newton step from the previous mode tracks
    the changing imputations. A binary response does not identify `error_std`, which then stays at 1.
    """
    chain_count, term_count, _ = design.shape
    prior_mean = np.append(np.zeros(term_count), 1)
    prior_precision = np.append(np.full(term_count, 1 / PRIOR_VARIANCE), 1e12 if is_binary else 1 / PRIOR_VARIANCE)
    mode = np.tile(prior_mean, (chain_count, 1)) if previous is None else previous.mode
    highs = np.maximum(highs, lows + POINT_WIDTH)
    for _ in range(INITIAL_NEWTON_STEPS if previous is None else 1):
        means = (mode[:, None, :-1] @ design)[:, 0]
        lower, upper = mode[:, -1:] * lows - means, mode[:, -1:] * highs - means
        log_mass = compute_log_mass(lower, upper) + np.log(2 * np.pi) / 2
        at_lower, at_upper = (active * np.exp(-(end**2) / 2 - log_mass) for end in (lower, upper))
        mean_score, scale_score = at_lower - at_upper, highs * at_upper - lows * at_lower
        lower_term, upper_term = lower * at_lower, upper * at_upper
        weights = (mean_score**2 - lower_term + upper_term).clip(0, 1)
        cross_weights = mean_score * scale_score + lows * lower_term - highs * upper_term
        precision = np.zeros((chain_count, term_count + 1, term_count + 1))
        precision[:, :-1, :-1] = (design * weights[:, None]) @ design.swapaxes(1, 2)
        precision[:, -1, :-1] = precision[:, :-1, -1] = (design @ cross_weights[..., None])[..., 0]
        precision[:, -1, -1] = (scale_score**2 - lows**2 * lower_term + highs**2 * upper_term).sum(1)
        # The relative term absorbs the rounding errors of the narrow intervals.
        precision += (prior_precision + 1e-6 * precision.diagonal(0, 1, 2))[:, None] * np.eye(term_count + 1)
        score = np.column_stack([(design @ mean_score[..., None])[..., 0], scale_score.sum(1)])
        step = np.linalg.solve(precision, (score - prior_precision * (mode - prior_mean))[..., None])[..., 0]
        mode = mode + _limit_step(step, mode)
    draw = mode + _limit_step(_sample_normal(precision, rng), mode)
    return Parameters(draw[:, :-1] / draw[:, -1:], 1 / draw[:, -1], mode)


def _limit_step(step: np.ndarray, mode: np.ndarray) -> np.ndarray:
    """Shorten each step so that it at most halves the last parameter, which must stay positive."""
    return step / np.maximum(-2 * step[:, -1:] / mode[:, -1:], 1)
