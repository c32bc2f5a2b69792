"""Attributions of an image classifier: integrated gradients, with the image of the mean row as the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import gaussian_filter

from itp.engine.runtime import limit_device_threads, run_parallel, use_deterministic_cudnn
from itp.errors import ErrorCode, InputError
from itp.images import assign_partitions
from itp.vision.preprocessor import Preprocessor
from itp.vision.training import ImageNetwork

INTEGRATION_STEPS = 32  # along the path from the baseline
MAX_BATCH_SIZE = 8  # images; a backward pass stores every activation
MAX_OUTPUT_BYTES = 2**31  # of the returned images and maps
POSITIVE_COLOUR, NEGATIVE_COLOUR = (215, 25, 28), (33, 102, 172)
OVERLAY_BLUR_SIGMA = 1.5  # pixels; the sign of a raw map alternates between adjacent pixels
BACKGROUND_OPACITY = 0.3  # of the image under the attribution map


@dataclass
class Attributions:
    """The pixel and column attributions that an image classifier's `attributions` method returns.

    A row's attributions sum to approximately its log odds of the target class minus those of the mean training row.

    Attributes
    ----------
    images : ndarray of shape (n_rows, n_encoders, height, width, 3)
        The images of the rows, with dtype uint8.
    maps : ndarray of shape (n_rows, n_encoders, height, width)
        The attribution of each pixel. Positive values favour the target class.
    columns : DataFrame of shape (n_rows, n_columns)
        The maps summed per column and averaged over the encoders.
    targets : ndarray of shape (n_rows,)
        The class explained for each row.

    Examples
    --------
    >>> from itp.vision import Tab2VisualClassifier
    >>> X = [[fever] for fever in (36.5, 36.8, 39.2, 39.6) * 8]
    >>> y = ["well", "well", "ill", "ill"] * 8
    >>> attributions = Tab2VisualClassifier(backbone="resnet18.a1_in1k").fit(X, y).attributions([[39.6]])
    >>> attributions.targets.tolist(), attributions.columns.shape
    (['ill'], (1, 1))
    """

    images: np.ndarray
    maps: np.ndarray
    columns: pd.DataFrame
    targets: np.ndarray

    @property
    def importances(self) -> pd.Series:
        """Each column's fraction of the total absolute attribution."""
        magnitudes = self.columns.abs().sum()
        return magnitudes / (magnitudes.sum() or 1)

    def overlay(self, row: int, encoder: int = 0) -> np.ndarray:
        """Draw one row's attribution map over its image.

        Parameters
        ----------
        row : int
            The position of the row, from 0.
        encoder : int, default=0
            The position of the encoder, from 0.

        Returns
        -------
        ndarray of shape (height, width, 3)
            An RGB image with dtype uint8. Red favours the target class, and blue opposes it.
        """
        return render_overlay(self.images[row, encoder], self.maps[row, encoder])


def render_overlay(image: np.ndarray, attribution: np.ndarray) -> np.ndarray:
    """Draw `attribution` (red positive, blue negative) over a faded `image`; return uint8 (height, width, 3)."""
    grey = 255 - BACKGROUND_OPACITY * (255 - image.mean(2, keepdims=True))
    attribution = gaussian_filter(attribution, OVERLAY_BLUR_SIGMA)
    alpha = np.sqrt(np.abs(attribution) / (np.abs(attribution).max() or 1))[..., None]
    return np.rint(
        grey + alpha * (np.where(attribution[..., None] > 0, POSITIVE_COLOUR, NEGATIVE_COLOUR) - grey)
    ).astype(np.uint8)


def check_output_size(networks: Sequence[ImageNetwork], row_count: int) -> tuple[int, int]:
    """Return the largest (height, width) among `networks`, to which smaller images are upsampled.

    Raises `InputError` if the output for `row_count` rows would exceed `MAX_OUTPUT_BYTES`.
    """
    height, width = np.max([(network.drawing.height, network.drawing.width) for network in networks], axis=0).tolist()
    if row_count > (max_rows := MAX_OUTPUT_BYTES // (7 * height * width * len(networks))):
        raise InputError(
            f"Attributions at this image size take at most {max_rows:,} rows at once, not {row_count:,}.",
            code=ErrorCode.LIMIT_EXCEEDED,
        )
    return height, width


def compute_attributions(
    networks: Sequence[ImageNetwork],
    features: Preprocessor,
    matrix: np.ndarray,
    codes: np.ndarray,
    device: torch.device,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the images, the attribution maps for the classes `codes`, and (n_rows, n_modelled_columns) sums."""
    height, width = check_output_size(networks, len(matrix))
    images = np.empty((len(matrix), len(networks), height, width, 3), np.uint8)
    maps, sums = np.empty(images.shape[:-1], np.float32), np.zeros(matrix.shape)

    def process_batch(network_index: int, batch: slice) -> None:
        drawing = networks[network_index].drawing
        source_rows, source_columns = (
            assign_partitions(height, drawing.height)[:, None],
            assign_partitions(width, drawing.width),
        )
        repeats = np.bincount(source_rows[:, 0])[source_rows] * np.bincount(source_columns)[source_columns]
        batch_images = drawing.render_images(matrix[batch])
        attribution = _integrate_gradients(networks[network_index], batch_images, codes[batch], device)
        images[batch, network_index], maps[batch, network_index] = (
            batch_images[:, source_rows, source_columns],
            attribution[:, source_rows, source_columns] / repeats,
        )
        sums[batch] += drawing.share(attribution) / len(networks)

    for network_index, network in enumerate(networks):
        batch_size = min(
            network.extractor.get_batch_size(network.drawing.height, network.drawing.width, device), MAX_BATCH_SIZE
        )
        batches = [slice(start, start + batch_size) for start in range(0, len(matrix), batch_size)]
        with limit_device_threads(device), use_deterministic_cudnn(device):
            run_parallel([partial(process_batch, network_index, batch) for batch in batches])
    return images, maps, features.by_column(sums)


@torch.enable_grad()
def _integrate_gradients(
    network: ImageNetwork, images: np.ndarray, codes: np.ndarray, device: torch.device
) -> np.ndarray:
    """Return the (n_rows, height, width) attributions of the log odds of `codes`, summed over channels."""
    net = network.extractor.build_frozen_module(device)
    baseline = torch.tensor(network.drawing.render_images(network.mean_features[None]), device=device).float()
    delta = torch.tensor(images, device=device) - baseline
    gradient_sum, class_indices = torch.zeros_like(delta), torch.tensor(codes, dtype=torch.int64)[:, None]
    for step in range(INTEGRATION_STEPS):
        pixels = (baseline + (step + 0.5) / INTEGRATION_STEPS * delta).requires_grad_()
        logits = network.head.compute_logits(net(pixels).cpu())
        log_odds = logits.gather(1, class_indices)[:, 0] - logits.scatter(1, class_indices, -1e30).logsumexp(1)
        gradient_sum += torch.autograd.grad(log_odds.sum(), pixels)[0]
    return (gradient_sum * delta).sum(3).cpu().numpy() / INTEGRATION_STEPS
