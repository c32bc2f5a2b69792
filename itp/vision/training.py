"""Training an image network: its options, its dataset, gradient descent and the hyperparameter search."""

import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from itp.engine.runtime import raise_if_cancelled, select_training_dtype, use_deterministic_cudnn
from itp.errors import ErrorCode, InputError, check_choice, needs_extra
from itp.estimators.model_selection import split_inner_folds, split_stratified_folds
from itp.images import Drawing, check_count
from itp.images.augment import MAX_COPIES, augment
from itp.images.views import views
from itp.stored import stored
from itp.vision.backbones import ExtractorModule, FeatureExtractor, export_weights
from itp.vision.heads import FourierHead, MLPHead, MLPModule, fit_calibration, fit_cell_scaling, fit_fourier_head

TRAINING_MODES = ("frozen", "finetune", "scratch")
POOLING_MODES = ("auto", "grid", "global")
MAX_HIDDEN_LAYERS, MAX_LAYER_WIDTH = 3, 8192
FROZEN_WEIGHT_DECAY = 1.0  # the default weight decay for a head on a frozen backbone
SEARCH_FOLD_COUNT = 3
MAX_SEARCH_ROWS = 5000
SEARCH_LAYER_WIDTHS = (32, 64, 128, 256, 512)
CHUNK_BYTES = 2**25  # of images rendered at once
MAX_CACHED_BYTES = 2**29  # of features kept during a fit; larger sets are recomputed on demand
MIN_GROUPS = 3
VALIDATION_FRACTION, MAX_VALIDATION_ROWS = 0.15, 2000  # used to select the epoch and to calibrate
MIN_ROWS_TO_VALIDATE = 40
SCALING_SAMPLE_ROWS = 500
BatchLoader = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (row indices, copy indices); copy 0 is the original
Head = FourierHead | MLPHead


@dataclass(kw_only=True)
class ImageTrainingConfig:
    """The validated training options. Each field has the name of a `VisualClassifier` parameter."""

    backbone: str | Path
    training: str
    pooling: str
    augment: int
    hidden: Sequence[int]
    dropout: float
    weight_decay: float
    learning_rate: float
    epochs: int
    batch_size: int
    search: int

    def __post_init__(self) -> None:
        if not isinstance(self.backbone, str | Path) or not str(self.backbone).strip():
            raise InputError(
                f"backbone must be the name of a timm model or a directory, not {self.backbone!r}.",
                code=ErrorCode.INVALID_OPTION,
                option="backbone",
            )
        check_choice("training", self.training, TRAINING_MODES)
        check_choice("pooling", self.pooling, POOLING_MODES)
        self.augment, self.hidden = _parse_copy_count(self.augment), _parse_hidden_sizes(self.hidden)
        if self.weight_decay is None:
            self.weight_decay = FROZEN_WEIGHT_DECAY if self.is_frozen else 0.0
        _check_range("dropout", self.dropout, 1)
        _check_range("weight_decay", self.weight_decay, 100)
        if not (isinstance(self.learning_rate, Real) and 0 < self.learning_rate <= 1):
            raise InputError(
                f"learning_rate must be a number above 0 and at most 1, not {self.learning_rate!r}.",
                code=ErrorCode.INVALID_OPTION,
                option="learning_rate",
            )
        self.epochs = check_count("epochs", self.epochs, 1, 10**5)
        self.batch_size = check_count("batch_size", self.batch_size, 2, 2**16)
        self.search = check_count("search", self.search, 0, 10**4)
        if self.search and not self.is_frozen:
            raise InputError(
                "search tunes the head of a frozen backbone. Pass training='frozen', or search=0.",
                code=ErrorCode.INVALID_OPTION,
                option="search",
            )

    @property
    def is_frozen(self) -> bool:
        return self.training == "frozen"


def _parse_copy_count(augment: Any) -> int:
    match = isinstance(augment, str) and re.fullmatch("[Aa][0-9]", augment)
    return check_count("augment", int(augment[1]) if match else augment, 0, MAX_COPIES)


def _parse_hidden_sizes(hidden: Any) -> tuple[int, ...]:
    widths = (hidden,) if isinstance(hidden, Integral) else hidden
    if not isinstance(widths, tuple | list) or len(widths) > MAX_HIDDEN_LAYERS:
        raise InputError(
            f"hidden must list the widths of 0 to {MAX_HIDDEN_LAYERS} layers, such as (256, 64), not {hidden!r}.",
            code=ErrorCode.INVALID_OPTION,
            option="hidden",
        )
    return tuple(check_count("hidden", width, 1, MAX_LAYER_WIDTH) for width in widths)


def _check_range(name: str, value: Any, limit: float) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < limit):
        raise InputError(
            f"{name} must be a number in the range [0, {limit}), not {value!r}.",
            code=ErrorCode.INVALID_OPTION,
            option=name,
        )


def split_into_chunks(row_indices: np.ndarray, drawing: Drawing) -> list[np.ndarray]:
    """Split `row_indices` into chunks whose images fit in `CHUNK_BYTES`."""
    chunk_size = int(np.clip(CHUNK_BYTES // (drawing.height * drawing.width * 3), 1, 2048))
    return [row_indices[start : start + chunk_size] for start in range(0, len(row_indices), chunk_size)]


@dataclass
class ImageDataset:
    """The training images and backbone features of one network, computed on demand.

    All access is by row index, so augmented copies always stay in the fold of their source row.
    """

    drawing: Drawing
    extractor: FeatureExtractor
    channel_count: int
    matrix: np.ndarray  # (n_rows, n_features) in [0, 1]
    groups: np.ndarray | None  # (n_rows,) rows of one group are held out together
    copy_count: int
    device: torch.device
    rng: np.random.Generator

    @property
    def feature_shape(self) -> tuple[int, int, int]:
        """The shape of one row's features: (1 + copy_count, n_cells, channel_count)."""
        return 1 + self.copy_count, self.extractor.pool_grid[0] * self.extractor.pool_grid[1], self.channel_count

    def get_groups(self, row_indices: np.ndarray) -> np.ndarray | None:
        """Return the groups of `row_indices`, renumbered from 0, or None if there are fewer than `MIN_GROUPS`."""
        if self.groups is None:
            return None
        distinct, groups = np.unique(self.groups[row_indices], return_inverse=True)
        return groups if len(distinct) >= MIN_GROUPS else None

    def render_images(self, row_indices: np.ndarray, augment_mask: np.ndarray) -> np.ndarray:
        """Render `row_indices`, and augment those where the boolean `augment_mask` is true."""
        images = self.drawing.render_images(self.matrix[row_indices])
        if augment_mask.any():
            images[augment_mask] = augment(images[augment_mask], self.rng)
        return images

    def get_features(self, row_indices: np.ndarray) -> np.ndarray:
        """Return frozen-backbone features, (len(row_indices), *feature_shape). Copy 0 is the original image."""
        fits_in_memory = len(self.matrix) * np.prod(self.feature_shape) * 4 <= MAX_CACHED_BYTES
        return self._all_features[row_indices] if fits_in_memory else self._extract_features(row_indices)

    @cached_property
    def _all_features(self) -> np.ndarray:
        return self._extract_features(np.arange(len(self.matrix)))

    def _extract_features(self, row_indices: np.ndarray) -> np.ndarray:
        features = np.empty((len(row_indices), *self.feature_shape), np.float32)
        for chunk in split_into_chunks(np.arange(len(row_indices)), self.drawing):
            images = self.drawing.render_images(self.matrix[row_indices[chunk]])
            features[chunk, 0] = self.extractor.extract_features_cached(images, self.device)
            for copy_index in range(1, 1 + self.copy_count):
                features[chunk, copy_index] = self.extractor.extract_features(augment(images, self.rng), self.device)
        return features


def fit_mlp_head(
    dataset: ImageDataset,
    row_indices: np.ndarray,
    codes: np.ndarray,
    class_count: int,
    config: ImageTrainingConfig,
    rng: np.random.Generator,
) -> MLPHead:
    """Train an MLP head on the features of a frozen backbone."""
    centre, scales = fit_cell_scaling(dataset.get_features(rng.permutation(row_indices)[:SCALING_SAMPLE_ROWS])[:, 0])
    head = MLPModule(
        centre, scales * centre.size**0.5, config.hidden, class_count, config.dropout, int(rng.integers(2**31))
    )

    def load_batch(batch_rows: np.ndarray, copy_indices: np.ndarray) -> np.ndarray:
        return dataset.get_features(batch_rows)[np.arange(len(batch_rows)), copy_indices]

    # A module this small gains nothing from an accelerator or from reduced precision.
    split = _split_validation(row_indices, codes, dataset.get_groups(row_indices), rng)
    calibration = _train_module(
        head, load_batch, *split, codes, class_count, config, rng, torch.device("cpu"), torch.float32
    )
    return MLPHead.from_module(head, *calibration)


def fit_end_to_end(
    dataset: ImageDataset,
    row_indices: np.ndarray,
    codes: np.ndarray,
    class_count: int,
    config: ImageTrainingConfig,
    rng: np.random.Generator,
) -> tuple[FeatureExtractor, MLPHead]:
    """Train the backbone and the head together. Augmented copies are resampled in each epoch."""
    extractor, device, (_, cell_count, channel_count) = dataset.extractor, dataset.device, dataset.feature_shape
    model = extractor.backbone.build_module().to(memory_format=torch.channels_last)
    seed = int(rng.integers(2**31))
    head = MLPModule(
        np.zeros((cell_count, channel_count)),
        np.full(cell_count, cell_count**-0.5),
        config.hidden,
        class_count,
        config.dropout,
        seed,
    )
    module = nn.Sequential(ExtractorModule(extractor, model), head).to(device)

    def load_batch(batch_rows: np.ndarray, copy_indices: np.ndarray) -> np.ndarray:
        return dataset.render_images(batch_rows, copy_indices > 0)

    # On a CPU, EfficientNet trains at half the speed in bfloat16.
    dtype = torch.float32 if device.type == "cpu" else select_training_dtype(device)
    split = _split_validation(row_indices, codes, dataset.get_groups(row_indices), rng)
    with use_deterministic_cudnn(device):
        calibration = _train_module(module, load_batch, *split, codes, class_count, config, rng, device, dtype)
    trained = replace(extractor.backbone, weights=export_weights(model))
    return replace(extractor, backbone=trained), MLPHead.from_module(head, *calibration)


def _train_module(
    module: nn.Module,
    load_batch: BatchLoader,
    row_indices: np.ndarray,
    validation_rows: np.ndarray,
    codes: np.ndarray,
    class_count: int,
    config: ImageTrainingConfig,
    rng: np.random.Generator,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[float, np.ndarray]:
    """Train `module` with AdamW, restore its best validation epoch, and return its calibration (scale, biases)."""
    optimizer = torch.optim.AdamW(
        module.parameters(), config.learning_rate, weight_decay=config.weight_decay, fused=True
    )
    labels = torch.tensor(codes, dtype=torch.int64)

    def compute_logits(batch_rows: np.ndarray, copy_indices: np.ndarray) -> Tensor:
        return module(torch.from_numpy(load_batch(batch_rows, copy_indices)).to(device))

    def split_batches(indices: np.ndarray) -> list[np.ndarray]:
        """Split `indices` into batches of at least 2, which batch normalisation requires."""
        return np.array_split(indices, max(min(-(-len(indices) // config.batch_size), len(indices) // 2), 1))

    best_loss, best_checkpoint = np.inf, None
    for _ in range(config.epochs):
        module.train()
        for batch in split_batches(rng.permutation(max(len(row_indices) * (1 + config.augment), 2))):
            raise_if_cancelled()
            batch_rows = row_indices[batch % len(row_indices)]
            with torch.enable_grad():
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    logits = compute_logits(batch_rows, batch // len(row_indices) % (1 + config.augment))
                functional.cross_entropy(logits.float(), labels[batch_rows].to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
        if len(validation_rows):
            module.eval()
            with torch.no_grad():
                scores = (
                    torch.cat(
                        [
                            compute_logits(batch_rows, np.zeros_like(batch_rows))
                            for batch_rows in split_batches(validation_rows)
                        ]
                    )
                    .cpu()
                    .double()
                )
            if (loss := float(functional.cross_entropy(scores, labels[validation_rows]))) < best_loss:
                best_loss, best_checkpoint = loss, (deepcopy(module.state_dict()), scores.numpy())
    if best_checkpoint:
        module.load_state_dict(best_checkpoint[0])
    if (len(validation_rows) and not best_checkpoint) or not all(
        weight.isfinite().all() for weight in module.parameters()
    ):
        raise InputError(
            f"Training diverged at a learning_rate of {config.learning_rate}. Pass a smaller one.",
            code=ErrorCode.INVALID_OPTION,
            option="learning_rate",
        )
    return (
        fit_calibration(best_checkpoint[1], codes[validation_rows], np.zeros(class_count))
        if best_checkpoint
        else (1.0, np.zeros(class_count))
    )


def _split_validation(
    row_indices: np.ndarray, codes: np.ndarray, groups: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return stratified (training, validation) row indices. Every class keeps at least one training row."""
    stride = max(round(1 / VALIDATION_FRACTION), len(row_indices) // MAX_VALIDATION_ROWS)
    if groups is not None and len(row_indices) >= MIN_ROWS_TO_VALIDATE:
        is_validation = split_inner_folds(codes[row_indices], groups, stride, rng) == 0
        return row_indices[~is_validation], row_indices[is_validation]
    row_indices = rng.permutation(row_indices)
    row_indices = row_indices[np.argsort(codes[row_indices], kind="stable")]
    is_validation = (
        (np.arange(len(row_indices)) % stride == 0)
        & (np.diff(codes[row_indices], prepend=-1) == 0)
        & (len(row_indices) >= MIN_ROWS_TO_VALIDATE)
    )
    return row_indices[~is_validation], row_indices[is_validation]


@stored("vision.image_network")
@dataclass
class ImageNetwork:
    """A fitted pipeline of a drawing, a feature extractor and a classification head."""

    drawing: Drawing
    extractor: FeatureExtractor
    head: Head
    mean_features: np.ndarray  # (n_features,) the mean training row, which is the attribution baseline

    def predict_proba(self, matrix: np.ndarray, techniques: Sequence[str], device: torch.device) -> np.ndarray:
        """Map (n_rows, n_features) to (n_rows, n_classes), averaged over the original image and its views."""
        chunk_probabilities = []
        for row_indices in split_into_chunks(np.arange(len(matrix)), self.drawing):
            image_views = views(self.drawing.render_images(matrix[row_indices]), techniques)
            chunk_probabilities.append(
                np.mean(
                    [
                        predict_head_proba(self.head, self.extractor.extract_features_cached(images, device))
                        for images in image_views
                    ],
                    axis=0,
                )
            )
        return np.concatenate(chunk_probabilities)


def predict_head_proba(head: Head, features: np.ndarray) -> np.ndarray:
    """Map (n_rows, n_cells, n_channels) features to (n_rows, n_classes) probabilities."""
    return head.compute_logits(torch.from_numpy(features)).softmax(1).numpy()


def fit_head(
    dataset: ImageDataset,
    row_indices: np.ndarray,
    codes: np.ndarray,
    class_count: int,
    config: ImageTrainingConfig,
    rng: np.random.Generator,
) -> Head:
    """Fit a head on a frozen backbone. Only the labels of `row_indices` are read."""
    if config.hidden:
        return fit_mlp_head(dataset, row_indices, codes, class_count, config, rng)
    return fit_fourier_head(dataset.get_features, row_indices, codes, class_count, rng, dataset.get_groups)


def fit_network(
    dataset: ImageDataset,
    row_indices: np.ndarray,
    codes: np.ndarray,
    class_count: int,
    config: ImageTrainingConfig,
    rng: np.random.Generator,
) -> ImageNetwork:
    if config.is_frozen:
        extractor, head = dataset.extractor, fit_head(dataset, row_indices, codes, class_count, config, rng)
    else:
        extractor, head = fit_end_to_end(dataset, row_indices, codes, class_count, config, rng)
    return ImageNetwork(dataset.drawing, extractor, head, dataset.matrix.mean(0, np.float64))


def search_head(
    datasets: Sequence[ImageDataset],
    row_indices: np.ndarray,
    codes: np.ndarray,
    class_count: int,
    config: ImageTrainingConfig,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Return the head parameters with the least out-of-fold log loss. The first trial uses those of `config`."""
    row_indices = rng.permutation(row_indices)[:MAX_SEARCH_ROWS]
    initial_params = {name: getattr(config, name) for name in ("hidden", "dropout", "weight_decay", "learning_rate")}
    if np.bincount(codes[row_indices]).max() < SEARCH_FOLD_COUNT:
        return initial_params
    fold_of_row, seed = (
        split_stratified_folds(codes[row_indices], datasets[0].get_groups(row_indices), SEARCH_FOLD_COUNT, rng),
        int(rng.integers(2**31)),
    )
    evaluated: dict[str, tuple[float, dict[str, Any]]] = {}

    def compute_loss(params: dict[str, Any]) -> float:
        if repr(params) not in evaluated:
            true_class_probs = np.zeros(len(codes))
            for dataset in datasets:
                for fold in np.unique(fold_of_row):
                    fit_args = row_indices[fold_of_row != fold], codes, class_count, replace(config, **params)
                    head = fit_head(dataset, *fit_args, np.random.default_rng(seed))
                    for held_out in split_into_chunks(row_indices[fold_of_row == fold], dataset.drawing):
                        true_class_probs[held_out] += predict_head_proba(head, dataset.get_features(held_out)[:, 0])[
                            np.arange(len(held_out)), codes[held_out]
                        ]
            evaluated[repr(params)] = (
                float(-np.log((true_class_probs[row_indices] / len(datasets)).clip(1e-15)).mean()),
                params,
            )
        return evaluated[repr(params)][0]

    compute_loss(initial_params)
    _run_study(lambda trial: compute_loss(initial_params | _suggest_params(trial)), config.search - 1, seed)
    return min(evaluated.values(), key=lambda pair: pair[0])[1]


def _suggest_params(trial: Any) -> dict[str, Any]:
    if not (layer_count := trial.suggest_int("layers", 0, MAX_HIDDEN_LAYERS)):
        return {"hidden": ()}  # the Gaussian process tunes itself
    return {
        "hidden": tuple(
            trial.suggest_categorical(f"width {layer}", SEARCH_LAYER_WIDTHS) for layer in range(layer_count)
        ),
        "dropout": trial.suggest_float("dropout", 0, 0.7),
        "weight_decay": trial.suggest_float("weight_decay", 0.01, 10, log=True),
        "learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
    }


def _run_study(objective: Callable[[Any], float], trial_count: int, seed: int) -> None:
    """Minimise `objective` with Optuna, without its log line for each trial."""
    with needs_extra("vision"):
        import optuna  # slow to import, and only a search needs it

    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)).optimize(objective, n_trials=trial_count)
    finally:
        optuna.logging.set_verbosity(level)
