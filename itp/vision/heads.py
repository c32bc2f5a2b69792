"""Classification heads on backbone features: a Gaussian process classifier, and an MLP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import Tensor, nn
from torch.nn import functional

from itp.engine.experts.gaussian_process import fit_kernel_prior, make_matern_frequencies, solve_logistic
from itp.engine.runtime import use_torch_seed
from itp.estimators.model_selection import split_inner_folds
from itp.stored import stored

FREQUENCY_COUNT = 1024
MAX_PROJECTION_ENTRIES = 2**23  # wide features get fewer frequencies, to limit the file size
MAX_BLOCK_ROWS, MAX_BLOCK_ENTRIES = 4000, 2**25  # of the backbone features in memory at once
# A longer table is sampled, to limit rows x head features (memory) and that times the classes (time).
MAX_EMBEDDING_ENTRIES, MAX_OPERATIONS = 2**27, 2**30
MAX_ITERATIONS = 60
CALIBRATION_FOLD_COUNT, MAX_CALIBRATION_ROWS = 4, 2000
PRIOR_STD_FACTORS = (1.0, 0.3, 0.1)  # the candidates for grouped rows, whose marginal likelihood rewards memorising


def fit_calibration(scores: np.ndarray, codes: np.ndarray, offsets: np.ndarray) -> tuple[float, np.ndarray]:
    """Fit `scale` and `biases` so that the logits `scale * scores + biases` minimise held-out log loss.

    `scores` is (n_rows, n_classes). Standard normal priors shrink log(scale) to 0 and `biases` to `offsets`.
    """
    one_hot = codes[:, None] == np.arange(len(offsets))

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = np.exp(parameters[0]) * scores
        log_probabilities = log_softmax(scaled + offsets + parameters[1:], axis=1)
        gradients = np.exp(log_probabilities) - one_hot
        return parameters @ parameters / 2 - log_probabilities[one_hot].sum(), parameters + np.append(
            (gradients * scaled).sum(), gradients.sum(0)
        )

    bounds = [(-5, 5)] + [(None, None)] * len(offsets)
    solution = minimize(
        compute_objective, np.zeros(1 + len(offsets)), jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-6
    ).x
    return float(np.exp(solution[0])), offsets + solution[1:]


@stored("vision.fourier_head")
@dataclass
class FourierHead:
    """The default head: a Gaussian process classifier on the backbone features, in a form that stores no rows."""

    centre: np.ndarray  # (n_cells, n_channels)
    scales: np.ndarray  # (n_cells,)
    signs: np.ndarray  # (n_cells * n_channels, n_frequencies) int8 random projection
    frequencies: np.ndarray  # (n_frequencies,)
    weights: np.ndarray  # (2 * n_frequencies, n_classes)
    biases: np.ndarray  # (n_classes,)
    linear_weights: np.ndarray | None = None  # (n_cells * n_channels, n_classes)

    @cached_property
    @torch.inference_mode(False)
    def _projection(self) -> Tensor:
        return torch.tensor(self.signs * self.frequencies)

    def compute_logits(self, features: Tensor) -> Tensor:
        """Map (n_rows, n_cells, n_channels) to (n_rows, n_classes); float64 makes batch rounding negligible."""
        points = (features.double() - torch.tensor(self.centre)) * torch.tensor(self.scales)[:, None]
        logits = _compute_fourier_features(points.flatten(1) @ self._projection) @ torch.tensor(self.weights)
        if self.linear_weights is not None:
            logits = logits + points.flatten(1) @ torch.tensor(self.linear_weights)
        return logits + torch.tensor(self.biases)


def fit_cell_scaling(unaugmented: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a centre and a scale per cell that roughly equalise the cells' variances, with a total of 1."""
    centre = unaugmented.mean(0, np.float64).astype(np.float32)
    deviations = np.sqrt(np.square(unaugmented - centre).sum(2).mean(0))
    scales = 1 / (deviations + 0.2 * deviations.mean() + 1e-6)
    return centre, scales / (np.linalg.norm(scales * deviations) or 1)


def fit_fourier_head(
    get_features: Callable[[np.ndarray], np.ndarray],
    row_indices: np.ndarray,
    codes: np.ndarray,
    class_count: int,
    rng: np.random.Generator,
    get_groups: Callable[[np.ndarray], np.ndarray | None] = lambda row_indices: None,
) -> FourierHead:
    """Fit a `FourierHead` on `row_indices`, which also index `codes` and are passed to `get_groups`.

    `get_features(row_indices)` returns (n_rows, n_copies, n_cells, n_channels).
    """
    _, copy_count, cell_count, channel_count = get_features(row_indices[:1]).shape
    linear_count = cell_count * channel_count
    frequency_count = min(FREQUENCY_COUNT, max(MAX_PROJECTION_ENTRIES // linear_count, 128))
    block_size = int(np.clip(MAX_BLOCK_ENTRIES // (copy_count * linear_count), 64, MAX_BLOCK_ROWS))
    max_entries = min(MAX_EMBEDDING_ENTRIES, MAX_OPERATIONS // min(class_count, 100))
    row_indices = rng.permutation(row_indices)[: max_entries // (linear_count + 2 * frequency_count)]
    codes, sample = codes[row_indices], get_features(row_indices[: min(block_size, MAX_CALIBRATION_ROWS)])
    class_priors = (np.bincount(codes, minlength=class_count) + 1e-3) / (len(codes) + 1e-3 * class_count)

    centre, scales = fit_cell_scaling(sample[:, 0])
    points = ((sample[:, 0] - centre) * scales[:, None]).reshape(len(sample), -1)
    kernel = fit_kernel_prior(points, np.arange(cell_count).repeat(channel_count), codes[: len(sample)])
    scales = scales * kernel.scales[::channel_count].astype(np.float32)
    signs = rng.integers(2, size=(linear_count, frequency_count), dtype=np.int8) * np.int8(2) - np.int8(1)
    frequencies, amplitudes = make_matern_frequencies(frequency_count)
    projection = torch.tensor(signs).float() * torch.tensor(frequencies).float()
    fourier_stds = np.tile(kernel.matern_std * amplitudes * frequency_count**0.5, 2)
    prior_stds = np.append(np.full(linear_count, kernel.linear_std), fourier_stds).astype(np.float32)

    def embed_block(block: np.ndarray) -> np.ndarray:
        """Return the linear and Fourier features, averaged over each row's copies (their kernel mean embedding)."""
        copies = torch.from_numpy((block - centre) * scales[:, None]).flatten(2)
        fourier_features = reduce(
            torch.add, (_compute_fourier_features(each @ projection) for each in copies.unbind(1))
        )
        return torch.cat([copies.sum(1), fourier_features], 1).numpy() * (prior_stds / block.shape[1])

    embedding = np.empty((len(codes), len(prior_stds)), np.float32)
    for start in range(0, len(codes), block_size):
        embedding[start : start + block_size] = embed_block(get_features(row_indices[start : start + block_size]))
    std_factor, logit_scale, offsets = 1.0, 1.0, np.zeros(class_count)
    groups = get_groups(row_indices[: len(sample)])
    if groups is not None or copy_count > 1:  # the prior assumes independent rows that resemble new ones
        std_factor, logit_scale, offsets = _calibrate_in_folds(
            embedding[: len(sample)], embed_block(sample[:, :1]), codes[: len(sample)], groups, class_priors, rng
        )
    embedding *= std_factor
    weights = logit_scale * solve_logistic(embedding, codes, class_priors, MAX_ITERATIONS)
    linear_weights, fourier_weights = np.split(weights[:-1] * std_factor * prior_stds[:, None], [linear_count])
    return FourierHead(centre, scales, signs, frequencies, fourier_weights, weights[-1] + offsets, linear_weights)


def _compute_fourier_features(angles: Tensor) -> Tensor:
    return torch.cat([angles.sin(), angles.cos()], -1).div_(angles.shape[-1] ** 0.5)


def _calibrate_in_folds(
    embedding: np.ndarray,
    unaugmented: np.ndarray,
    codes: np.ndarray,
    groups: np.ndarray | None,
    class_priors: np.ndarray,
    rng: np.random.Generator,
) -> tuple[float, float, np.ndarray]:
    """Return the factor for `embedding`, and the logits' scale and offsets, with the least out-of-fold log loss.

    The folds train on `embedding` and predict from `unaugmented`, both (n_rows, n_features).
    """
    fold_of_row = split_inner_folds(codes, groups, CALIBRATION_FOLD_COUNT, rng)
    is_held_out, log_priors, candidates = fold_of_row >= 0, np.log(class_priors), []
    for factor in PRIOR_STD_FACTORS[: 1 if groups is None else None]:
        scores = np.zeros((len(codes), len(class_priors)))
        for in_fold in fold_of_row == np.arange(fold_of_row.max() + 1)[:, None]:
            weights = solve_logistic(factor * embedding[~in_fold], codes[~in_fold], class_priors, MAX_ITERATIONS)
            scores[in_fold] = factor * unaugmented[in_fold] @ weights[:-1] + weights[-1] - log_priors
        scale, biases = fit_calibration(scores[is_held_out], codes[is_held_out], log_priors)
        loss = -log_softmax(scale * scores + biases, axis=1)[is_held_out, codes[is_held_out]].sum()
        candidates.append((loss, (factor, scale, biases - scale * log_priors)))
    return min(candidates, key=lambda candidate: candidate[0])[1]


class MLPModule(nn.Module):
    """The papers' trainable head: 0 to 3 hidden layers, each with batch normalisation and dropout."""

    centre: Tensor
    scales: Tensor

    def __init__(
        self,
        centre: np.ndarray,
        scales: np.ndarray,
        hidden_sizes: Sequence[int],
        class_count: int,
        dropout: float,
        seed: int,
    ) -> None:
        """`centre` is (n_cells, n_channels) and `scales` is (n_cells,)."""
        super().__init__()
        self.register_buffer("centre", torch.tensor(centre).float())
        self.register_buffer("scales", torch.tensor(scales).float())
        widths = [centre.size, *hidden_sizes]
        with use_torch_seed(seed):
            self.layers = nn.ModuleList(map(nn.Linear, widths, [*hidden_sizes, class_count]))
            self.norms = nn.ModuleList(map(nn.BatchNorm1d, hidden_sizes))
        self.dropout, self.generator = dropout, torch.Generator().manual_seed(seed)

    def forward(self, features: Tensor) -> Tensor:
        """Map (n_rows, n_cells, n_channels) features to (n_rows, n_classes) logits."""
        activations = ((features - self.centre) * self.scales[:, None]).flatten(1)
        for layer, norm in zip(self.layers, self.norms, strict=False):
            activations = self._apply_dropout(norm(layer(activations)).relu())
        return self.layers[-1](activations if self.norms else self._apply_dropout(activations))

    def _apply_dropout(self, activations: Tensor) -> Tensor:
        """Apply dropout with a private generator; `nn.Dropout` would consume the global random state."""
        if not self.training:
            return activations
        keep_mask = torch.rand(activations.shape, generator=self.generator, dtype=torch.float32) >= self.dropout
        return activations * keep_mask.to(activations.device) / (1 - self.dropout)


@stored("vision.mlp_head")
@dataclass
class MLPHead:
    """A trained MLP for inference. Batch normalisation and calibration are fused into its linear layers."""

    centre: np.ndarray  # (n_cells, n_channels)
    scales: np.ndarray  # (n_cells,)
    layers: list[tuple[np.ndarray, np.ndarray]]  # (weight, bias) per layer

    @classmethod
    def from_module(cls, module: MLPModule, scale: float, biases: np.ndarray) -> Self:
        """Convert `module`, calibrating its logits to `scale * logits + biases`."""
        module = module.cpu().eval()
        fuse: Any = nn.utils.fuse_linear_bn_eval
        fused: list[Any] = [*map(fuse, module.layers, module.norms), module.layers[-1]]
        layers = [(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in fused]
        layers[-1] = scale * layers[-1][0], scale * layers[-1][1] + biases
        return cls(module.centre.numpy(), module.scales.numpy(), layers)

    def compute_logits(self, features: Tensor) -> Tensor:
        """Map (n_rows, n_cells, n_channels) features to float64 (n_rows, n_classes) logits."""
        activations = ((features.double() - torch.tensor(self.centre)) * torch.tensor(self.scales)[:, None]).flatten(1)
        for depth, layer in enumerate(self.layers):
            weight, bias = (torch.tensor(part).double() for part in layer)
            activations = functional.linear(activations.relu() if depth else activations, weight, bias)
        return activations
