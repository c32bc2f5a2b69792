"""The greyscale grid drawings, the algorithms that assign features to grid cells, and `fit_drawing`.

A layout is fitted on `features`, a training matrix of shape (n_rows, n_features) with values in [0, 1].
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import cv2
import numpy as np

from itp.errors import ErrorCode, InputError, check_choice
from itp.images import (
    Drawing,
    ImageSize,
    assign_partitions,
    check_count,
    compute_cell_boxes,
    make_bar_drawing,
    parse_image_size,
    sum_by_cell,
)
from itp.stored import stored

FLOAT_BITS = 32
# Sums of bytes times multiples of this are exact in float32, so results do not depend on the batch size.
WEIGHT_QUANTUM = 2.0**-16
EMBEDDING_METHODS = ("pca", "kernel_pca", "tsne")
MAX_SAMPLE_ROWS = 5000
SWAP_BUDGET = 4e9  # IGTD runs at most SWAP_BUDGET / feature_count**2 steps
MAX_SWEEPS, INITIAL_ANGLE_COUNT = 30, 8
DEFAULT_IMAGE_SIZE = 64
MAX_GRID_SIZE = 256


@dataclass
class GridDrawing(Drawing):
    """A grid of greyscale cells, upsampled to the image size."""

    grid: tuple[int, int]
    cell_indices: np.ndarray  # (feature_count,) the cell of each feature

    def _compute_intensities(self, features: np.ndarray) -> np.ndarray:
        """Map (n_rows, feature_count) to uint8 cell intensities, (n_rows, *grid)."""
        raise NotImplementedError

    def _render_images(self, features: np.ndarray) -> np.ndarray:
        pixels = self._compute_intensities(features)
        if self.grid[1] != self.width:
            pixels = pixels.take(assign_partitions(self.width, self.grid[1]), axis=2)
        pixels = cv2.cvtColor(pixels.reshape(-1, self.width), cv2.COLOR_GRAY2RGB).reshape(*pixels.shape, 3)
        return (
            pixels if self.grid[0] == self.height else pixels.take(assign_partitions(self.height, self.grid[0]), axis=1)
        )


@stored("images.bit_drawing")
@dataclass
class BitDrawing(GridDrawing):
    """One grid row per feature, holding the bits of its float32 value, sign bit first.

    `cell_indices` are grid rows. Features that share a row are averaged.
    """

    @cached_property
    def _features_per_row(self) -> np.ndarray:
        return np.bincount(self.cell_indices)

    def _compute_intensities(self, features: np.ndarray) -> np.ndarray:
        bits = np.unpackbits(features.astype(">f4", order="C").view(np.uint8)).reshape(
            -1, self.feature_count, FLOAT_BITS
        )
        if self.grid[0] == self.feature_count:
            return np.multiply(bits, 255, out=bits)
        sums = np.add.reduceat(bits, self._features_per_row.cumsum() - self._features_per_row, axis=1, dtype=np.int32)
        return (sums * 255 // self._features_per_row[:, None]).astype(np.uint8)

    def share(self, maps: np.ndarray) -> np.ndarray:
        return (sum_by_cell(maps, self.grid).sum(2) / self._features_per_row)[:, self.cell_indices]

    def get_bounding_boxes(self) -> np.ndarray:
        return compute_cell_boxes(self, (self.grid[0], 1), self.cell_indices)


@stored("images.difference_drawing")
@dataclass
class DifferenceDrawing(GridDrawing):
    """Cell (i, j) is (1 + feature i - feature j) / 2.

    `cell_indices` are grid rows, and features that share a row are averaged. The diagonal holds the feature
    values, so that two inputs that differ by a constant give different images.
    """

    @cached_property
    def _weights(self) -> np.ndarray:
        return _normalize_weights(np.eye(self.grid[0], dtype=np.float32)[self.cell_indices])

    def _compute_intensities(self, features: np.ndarray) -> np.ndarray:
        values = _apply_weights(features, self._weights)
        halves = values >> 1
        intensities = (halves + 128)[:, :, None] - halves[:, None, :]
        intensities.reshape(len(intensities), -1)[:, :: self.grid[0] + 1] = values
        return intensities

    def share(self, maps: np.ndarray) -> np.ndarray:
        sums = sum_by_cell(maps, self.grid)
        return _distribute_to_features((sums.sum(1) + sums.sum(2)) / 2, self._weights)

    def get_bounding_boxes(self) -> np.ndarray:
        return compute_cell_boxes(self, self.grid, self.cell_indices * (self.grid[0] + 1))


@stored("images.pixel_drawing")
@dataclass
class PixelDrawing(GridDrawing):
    """Each feature sets one cell (a row-major index) and, with `blur`, its neighbours. Overlaps are averaged."""

    blur: float  # standard deviation of the Gaussian kernel, in cells

    @cached_property
    def _active_cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the cells with a non-zero weight, and the weights, (feature_count, n_active_cells)."""
        kernels = []
        for axis_length, centres in zip(self.grid, np.divmod(self.cell_indices, self.grid[1]), strict=True):
            z_scores = np.abs(centres[:, None] - np.arange(axis_length)) / max(self.blur, 1e-9)
            kernels.append(np.where(z_scores <= 3, np.exp(-(np.minimum(z_scores, 3) ** 2) / 2), 0).astype(np.float32))
        row_kernel, column_kernel = kernels
        grid_rows, grid_columns = (row_kernel.T @ column_kernel).nonzero()
        return grid_rows * self.grid[1] + grid_columns, _normalize_weights(
            row_kernel[:, grid_rows] * column_kernel[:, grid_columns]
        )

    def _compute_intensities(self, features: np.ndarray) -> np.ndarray:
        active_cells, weights = self._active_cells
        intensities = _apply_weights(features, weights)
        if len(active_cells) < self.grid[0] * self.grid[1]:
            active_intensities, intensities = (
                intensities,
                np.zeros((len(features), self.grid[0] * self.grid[1]), np.uint8),
            )
            intensities[:, active_cells] = active_intensities
        return intensities.reshape(-1, *self.grid)

    def share(self, maps: np.ndarray) -> np.ndarray:
        active_cells, weights = self._active_cells
        return _distribute_to_features(sum_by_cell(maps, self.grid)[:, *np.divmod(active_cells, self.grid[1])], weights)

    def get_bounding_boxes(self) -> np.ndarray:
        return compute_cell_boxes(self, self.grid, self.cell_indices)


def _normalize_weights(raw_weights: np.ndarray) -> np.ndarray:
    """Quantise (n_features, n_cells) weights, scaled so that each cell's weights sum to at most 1."""
    return np.floor(raw_weights / np.maximum(raw_weights.sum(0), 1) / WEIGHT_QUANTUM) * WEIGHT_QUANTUM


def _apply_weights(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the uint8 cell intensities `255 * features @ weights`."""
    sums = np.rint(features * 255) @ weights
    return np.rint(sums, out=sums).astype(np.uint8)


def _distribute_to_features(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Distribute (n_rows, n_cells) `sums` over the features in proportion to `weights`."""
    return sums @ (weights / np.maximum(weights.sum(0), WEIGHT_QUANTUM)).T


def compute_squared_distances(features: np.ndarray) -> np.ndarray:
    """Return the squared distances between standardised columns, (n_features, n_features).

    They range from 0 (correlation 1) to 4 (correlation -1).
    """
    sample = features[:: -(-len(features) // MAX_SAMPLE_ROWS)].astype(float)
    sample -= sample.mean(0)
    sample /= np.maximum(np.linalg.norm(sample, axis=0), 1e-9)
    gram = sample.T @ sample
    return np.maximum(gram.diagonal()[:, None] + gram.diagonal() - 2 * gram, 0)


def embed_features(features: np.ndarray, method: str, seed: int) -> np.ndarray:
    """Embed the features in 2D with one of `EMBEDDING_METHODS`; return (n_features, 2)."""
    check_choice("placement", method, EMBEDDING_METHODS)
    squared_distances = compute_squared_distances(features)
    if method == "kernel_pca":
        squared_distances = 2 - 2 * np.exp(-squared_distances / max(squared_distances.mean(), 1e-9))
    points = _compute_classical_mds(squared_distances)
    if method != "tsne" or len(points) < 4 or not points.any():  # three points embed exactly in 2D
        return points
    from sklearn.manifold import TSNE

    initial_points = points / points[:, 0].std() * 1e-4
    perplexity = min(30, (len(points) - 1) / 3)
    return TSNE(perplexity=perplexity, metric="precomputed", init=initial_points, random_state=seed).fit_transform(
        squared_distances**0.5
    )


def _compute_classical_mds(squared_distances: np.ndarray) -> np.ndarray:
    """Return the first two principal coordinates of points with the given `squared_distances`."""
    from scipy.linalg import eigh

    feature_count = len(squared_distances)
    gram = (
        squared_distances.mean(0) + squared_distances.mean(0)[:, None] - squared_distances.mean() - squared_distances
    ) / 2
    eigenvalues, eigenvectors = eigh(gram, subset_by_index=(max(feature_count - 2, 0), feature_count - 1))
    points = (eigenvectors * np.sqrt(np.where(eigenvalues > 1e-9, eigenvalues, 0)))[:, ::-1]
    points = points * np.sign(points[np.abs(points).argmax(0), np.arange(points.shape[1])])
    return np.pad(points, ((0, 0), (0, 2 - points.shape[1])))


def embed_by_fourier_transform(features: np.ndarray) -> np.ndarray:
    """Return the real and imaginary parts of the mean Fourier transform of the log1p rows, (n_features, 2)."""
    spectrum = np.fft.fft(np.log1p(features).mean(0, dtype=float))
    points = np.column_stack([spectrum.real, spectrum.imag])
    if len(points) < 4:
        return points
    # The zero-frequency term sums all features; unclipped, it would compress the other points into a corner.
    low, high = points[1:].min(0), points[1:].max(0)
    return points.clip(low - (high - low) / 4, high + (high - low) / 4)


def align_to_axes(points: np.ndarray) -> np.ndarray:
    """Rotate `points` so that their minimum-area bounding rectangle is axis-aligned."""
    corners = cv2.boxPoints(cv2.minAreaRect(points.astype(np.float32))).astype(float)
    x, y = max(np.diff(corners[:3], axis=0), key=lambda side: side @ side)
    return _rotate_points(points, np.arctan2(y, x))


def _rotate_points(points: np.ndarray, angle: float) -> np.ndarray:
    return points @ np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def snap_to_grid(points: np.ndarray, grid: tuple[int, int], margin: int = 0) -> np.ndarray:
    """Scale `points` to span `grid` less `margin` cells; return row-major cell indices, (n_features,)."""
    spans = np.ptp(points, axis=0)
    is_degenerate = spans <= 1e-5 * spans.max()
    unit_points = np.where(is_degenerate, 0.5, (points - points.min(0)) / np.where(is_degenerate, 1, spans))
    grid_columns, grid_rows = (
        (margin + np.rint(unit_points * (np.array(grid[::-1]) - 1 - 2 * margin))).astype(np.int64).T
    )
    return grid_rows * grid[1] + grid_columns


def rank_by_clustering(features: np.ndarray) -> np.ndarray:
    """Return each feature's rank in a hierarchical clustering order, which makes correlated features adjacent."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    feature_count = features.shape[1]
    if feature_count < 3:
        return np.arange(feature_count)
    condensed_distances = compute_squared_distances(features)[np.triu_indices(feature_count, 1)]
    return leaves_list(linkage(condensed_distances, "average", optimal_ordering=feature_count <= 300)).argsort()


def optimize_igtd_layout(features: np.ndarray, grid_column_count: int) -> np.ndarray:
    """Return IGTD's cell index for each feature, found by greedy swaps.

    The swaps minimise the difference between the ranks of cell distances and of feature distances.
    """
    feature_count, squared_distances = features.shape[1], compute_squared_distances(features)
    grid_rows, grid_columns = np.divmod(np.arange(feature_count), grid_column_count)
    cell_ranks = _rank_distances((grid_rows[:, None] - grid_rows) ** 2 + (grid_columns[:, None] - grid_columns) ** 2)
    # Swaps cannot rotate the layout, so it is initialised from the best rotation of the principal components.
    ranks, points = _rank_distances(squared_distances), _compute_classical_mds(squared_distances)
    initial_orders = (
        _sort_row_major(_rotate_points(points, angle), grid_column_count)
        for angle in np.arange(INITIAL_ANGLE_COUNT) * np.pi / INITIAL_ANGLE_COUNT
    )
    order = max(
        initial_orders, key=lambda initial_order: float(np.vdot(ranks[initial_order][:, initial_order], cell_ranks))
    )
    feature_ranks = ranks[np.ix_(order, order)]
    agreement, steps_without_gain = (feature_ranks * cell_ranks).sum(1), 0
    for step in range(min(MAX_SWEEPS * feature_count, int(SWAP_BUDGET / feature_count**2))):
        i = step % feature_count
        # For each j, how much swapping i and j raises the ranks' inner product, which lowers their squared error.
        gains = (
            feature_ranks @ cell_ranks[i]
            + cell_ranks @ feature_ranks[i]
            - agreement
            - agreement[i]
            + 2 * feature_ranks[i] * cell_ranks[i]
        )
        j = int(gains.argmax())
        steps_without_gain = steps_without_gain + 1 if gains[j] < 1e-9 else 0
        if steps_without_gain == feature_count:
            break
        if not steps_without_gain:
            agreement += (feature_ranks[i] - feature_ranks[j]) * (cell_ranks[j] - cell_ranks[i])
            order[[i, j]], feature_ranks[[i, j]] = order[[j, i]], feature_ranks[[j, i]]
            feature_ranks[:, [i, j]] = feature_ranks[:, [j, i]]
            agreement[[i, j]] = (feature_ranks[[i, j]] * cell_ranks[[i, j]]).sum(1)
    return order.argsort()


def _sort_row_major(points: np.ndarray, grid_column_count: int) -> np.ndarray:
    """Return the indices of `points` in row-major order, for grid rows of `grid_column_count` points."""
    return np.lexsort((points[:, 1], points[:, 0].argsort(kind="stable").argsort() // grid_column_count))


def _rank_distances(squared_distances: np.ndarray) -> np.ndarray:
    """Return the normalised rank of each pairwise distance. Ties get their mean rank; the diagonal is 0."""
    pairs = np.triu_indices(len(squared_distances), 1)
    _, inverse, tie_counts = np.unique(squared_distances[pairs], return_inverse=True, return_counts=True)
    ranks = np.zeros(squared_distances.shape)
    ranks[pairs] = (tie_counts.cumsum() - tie_counts / 2)[inverse] / max(len(inverse), 1)
    return ranks + ranks.T


def fit_bars_drawing(
    features: np.ndarray, seed: int, size: ImageSize = 224, rows: int | None = None, order: Sequence[int] | None = None
) -> Drawing:
    return make_bar_drawing(features.shape[1], size, rows, order)


def fit_bie_drawing(features: np.ndarray, seed: int, size: ImageSize = DEFAULT_IMAGE_SIZE) -> Drawing:
    (height, width), feature_count = parse_image_size(size), features.shape[1]
    if width < FLOAT_BITS:
        raise InputError(
            f"BIE draws {FLOAT_BITS} bits side by side, so it needs a size of at least {FLOAT_BITS}, not {width}.",
            code=ErrorCode.INVALID_OPTION,
            option="size",
        )
    grid_row_count = min(feature_count, height)
    return BitDrawing(
        height, width, feature_count, (grid_row_count, FLOAT_BITS), assign_partitions(feature_count, grid_row_count)
    )


def fit_distance_drawing(
    features: np.ndarray, seed: int, size: ImageSize = DEFAULT_IMAGE_SIZE, reorder: bool = True
) -> Drawing:
    (height, width), feature_count = parse_image_size(size), features.shape[1]
    grid_row_count, ranks = (
        min(feature_count, height, width),
        rank_by_clustering(features) if reorder else np.arange(feature_count),
    )
    return DifferenceDrawing(
        height,
        width,
        feature_count,
        (grid_row_count, grid_row_count),
        assign_partitions(feature_count, grid_row_count)[ranks],
    )


def fit_deepinsight_drawing(
    features: np.ndarray,
    seed: int,
    size: ImageSize = DEFAULT_IMAGE_SIZE,
    grid: int | None = None,
    placement: str = "pca",
) -> Drawing:
    return _make_scatter_drawing(align_to_axes(embed_features(features, placement, seed)), size, grid)


def fit_fotomics_drawing(
    features: np.ndarray, seed: int, size: ImageSize = DEFAULT_IMAGE_SIZE, grid: int | None = None
) -> Drawing:
    return _make_scatter_drawing(align_to_axes(embed_by_fourier_transform(features)), size, grid)


def fit_igtd_drawing(features: np.ndarray, seed: int, size: ImageSize = DEFAULT_IMAGE_SIZE) -> Drawing:
    (height, width), feature_count = parse_image_size(size), features.shape[1]
    if feature_count > height * width:
        raise InputError(
            f"IGTD needs a pixel for each of {feature_count:,} features. Pass a size larger than {height} x {width}.",
            code=ErrorCode.INVALID_OPTION,
            option="size",
        )
    grid_column_count = min(math.ceil((feature_count * width / height) ** 0.5), width, feature_count)
    return PixelDrawing(
        height,
        width,
        feature_count,
        (-(-feature_count // grid_column_count), grid_column_count),
        optimize_igtd_layout(features, grid_column_count),
        0.0,
    )


def fit_tinto_drawing(
    features: np.ndarray,
    seed: int,
    size: ImageSize = DEFAULT_IMAGE_SIZE,
    grid: int | None = None,
    placement: str = "pca",
    blur: float = 1.0,
) -> Drawing:
    if not isinstance(blur, Real) or not 0 <= blur <= MAX_GRID_SIZE:
        raise InputError(
            f"blur must be a number of grid cells from 0 to {MAX_GRID_SIZE}, not {blur!r}.",
            code=ErrorCode.INVALID_OPTION,
            option="blur",
        )
    return _make_scatter_drawing(embed_features(features, placement, seed), size, grid, float(blur))


def _make_scatter_drawing(points: np.ndarray, size: ImageSize, grid_size: int | None, blur: float = 0.0) -> Drawing:
    """Build a `PixelDrawing` from (n_features, 2) `points` on a square grid of `grid_size` cells per side."""
    height, width = parse_image_size(size)
    if grid_size is None:  # a power of two with about 12 cells per feature: few collisions, yet visible cells
        grid_size = int(np.clip(2 ** math.ceil(math.log2(12 * len(points)) / 2), 32 if blur else 16, 64))
    else:
        grid_size = check_count("grid", grid_size, 1, min(height, width, MAX_GRID_SIZE))
    grid = min(grid_size, height), min(grid_size, width)
    margin = min(math.ceil(2 * blur), min(grid) // 4)
    return PixelDrawing(height, width, len(points), grid, snap_to_grid(points, grid, margin), blur)


DRAWING_FACTORIES: dict[str, Callable[..., Drawing]] = {
    "bars": fit_bars_drawing,
    "bie": fit_bie_drawing,
    "distance": fit_distance_drawing,
    "deepinsight": fit_deepinsight_drawing,
    "fotomics": fit_fotomics_drawing,
    "igtd": fit_igtd_drawing,
    "tinto": fit_tinto_drawing,
}


def fit_drawing(name: str, features: np.ndarray, *, seed: int = 0, **options: Any) -> Drawing:
    """Fit the drawing of the encoder `name` on `features`, (n_rows, n_features) in [0, 1]."""
    check_choice("encoder", name, tuple(DRAWING_FACTORIES))
    features = np.nan_to_num(np.asarray(features, np.float32)).clip(0, 1)
    if features.ndim != 2 or not features.size:
        raise InputError(f"features must be a non-empty 2-D array, not one of shape {features.shape}.")
    return DRAWING_FACTORIES[name](features, seed, **options)
