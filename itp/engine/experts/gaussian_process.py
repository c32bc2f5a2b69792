"""Gaussian process classification that stores no rows: logistic regression on random Fourier features."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

MAX_TUNING_ROWS, MAX_TUNING_EVALUATIONS = 500, 12  # each evaluation inverts the kernel matrix
# Means of the unit-variance normal priors on the logs of the Matérn variance, the linear variance, the noise variance
# and the inverse squared length scale. The log relevance of an input has mean 0.
LOG_PRIOR_MEANS = (0.0, -1.5, -0.5, -1.0)
MIN_NOISE_VARIANCE = 0.01
LOGIT_VARIANCE_FACTOR = 1.5  # the logits' prior variance, relative to the regression's signal-to-noise ratio


@dataclass
class KernelPrior:
    """The prior of each class's logit: a linear kernel plus a Matérn 3/2 kernel, on features times `scales`."""

    scales: np.ndarray  # (n_features,) inverse length scales
    linear_std: float
    matern_std: float


def fit_kernel_prior(features: np.ndarray, input_of_feature: np.ndarray, codes: np.ndarray) -> KernelPrior:
    """Maximize the marginal likelihood of a Gaussian process regression on the one-hot classes `codes`.

    `features` is (n_rows, n_features), in random row order. Features with the same `input_of_feature` share one length
    scale (automatic relevance determination).
    """
    features, codes = features[:MAX_TUNING_ROWS], codes[:MAX_TUNING_ROWS]
    total_std = np.sqrt(features.var(0).sum()) + 1e-3
    points = torch.tensor((features - features.mean(0)) / total_std, dtype=torch.float32)
    targets = torch.tensor(codes[:, None] == np.unique(codes), dtype=torch.float32)
    output_count = max(targets.shape[1] - 1, 1)
    targets -= targets.mean(0)
    targets /= (targets.square().sum(1).mean() / output_count).sqrt() + 1e-9
    prior_means = np.pad(LOG_PRIOR_MEANS, (0, input_of_feature.max() + 1))

    def unpack_parameters(deviations: np.ndarray) -> tuple[list[float], np.ndarray]:
        parameters = np.exp(prior_means + deviations)
        return parameters[:4].tolist(), np.sqrt(parameters[4:])[input_of_feature]

    def compute_objective(deviations: np.ndarray) -> tuple[float, np.ndarray]:
        (matern_variance, linear_variance, noise_variance, precision), scales = unpack_parameters(deviations)
        scaled = points * torch.tensor(scales, dtype=torch.float32)
        gram = scaled @ scaled.T
        distances = (gram.diagonal() + gram.diagonal()[:, None] - 2 * gram).clamp_(min=0).mul_(3 * precision).sqrt_()
        decay = distances.neg().exp_().mul_(matern_variance)
        matern = decay.addcmul(decay, distances)
        kernel = matern.add(gram, alpha=linear_variance)
        kernel.diagonal().add_(noise_variance + MIN_NOISE_VARIANCE + 1e-6 * kernel.trace())  # definite in float32
        factor = torch.linalg.cholesky(kernel)
        inverse = torch.cholesky_inverse(factor)
        solution = inverse @ targets
        kernel_gradient = torch.addmm(inverse, solution, solution.T, beta=output_count / 2, alpha=-0.5)
        distance_gradient = (kernel_gradient * decay).mul_(-1.5 * precision)  # for the squared distances of `scaled`
        gram_gradient = (linear_variance * kernel_gradient).sub_(distance_gradient, alpha=2)
        gram_gradient.diagonal().add_(2 * distance_gradient.sum(1))
        relevance_gradient = np.bincount(input_of_feature, ((gram_gradient @ scaled) * scaled).sum(0).numpy())
        linear_gradient = linear_variance * float((kernel_gradient * gram).sum())
        gradient = [
            float((kernel_gradient * matern).sum()),
            linear_gradient,
            noise_variance * float(kernel_gradient.trace()),
            relevance_gradient.sum() - linear_gradient,
            *relevance_gradient,
        ]
        loss = float((solution * targets).sum() / 2 + output_count * factor.diagonal().log().sum())
        return loss + deviations @ deviations / 2, gradient + deviations

    start, options = np.zeros(len(prior_means)), {"maxfun": MAX_TUNING_EVALUATIONS}
    (matern_variance, linear_variance, noise_variance, precision), scales = unpack_parameters(
        minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=options).x
    )
    logit_variance = LOGIT_VARIANCE_FACTOR / (noise_variance + MIN_NOISE_VARIANCE)
    return KernelPrior(
        scales * precision**0.5 / total_std,
        (logit_variance * linear_variance / precision) ** 0.5,
        (logit_variance * matern_variance) ** 0.5,
    )


def make_matern_frequencies(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` factors for standard normal frequencies, and the amplitudes of their sines and cosines.

    The Matérn 3/2 kernel is a mixture of Gaussian kernels. Its high frequencies need more features than their share
    of the variance, so the factors are spaced geometrically and weighted by their density.
    """
    factors = np.geomspace(0.45, 6, count)
    densities = factors**-3 * np.exp(-1.5 / factors**2)
    return factors, np.sqrt(densities / densities.sum())


def solve_logistic(features: np.ndarray, codes: np.ndarray, prior: np.ndarray, max_iterations: int) -> np.ndarray:
    """Return the (n_features + 1, n_classes) weights, intercept last, that are most probable under a normal prior.

    `prior` holds the class frequencies. Matrix products use the dtype of `features`.
    """
    center, targets = features.mean(0), codes[:, None] == np.arange(len(prior))

    def compute_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(-1, len(prior))
        logits = features @ weights[:-1].astype(features.dtype) + (weights[-1] - center @ weights[:-1])
        log_probs = log_softmax(logits + np.log(prior), axis=1)
        residuals = np.exp(log_probs) - targets
        gradient = (residuals.T.astype(features.dtype) @ features).T - np.outer(center, residuals.sum(0))
        return flat @ flat / 2 - log_probs[targets].sum(), flat + np.append(gradient, residuals.sum(0))

    start, options = np.zeros((features.shape[1] + 1) * len(prior)), {"maxiter": max_iterations, "ftol": 1e-6}
    weights = minimize(compute_objective, start, jac=True, method="L-BFGS-B", options=options).x.reshape(-1, len(prior))
    weights[-1] += np.log(prior) - center @ weights[:-1]
    return weights
