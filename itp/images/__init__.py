"""Arrays to images: the `Drawing` base class, its grid geometry and Tab2Visual's bar drawing.

`layouts` has the six grid drawings, `augment` the training augmentation, and `views` the test-time views.
"""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from itp.errors import ErrorCode, InputError
from itp.stored import stored

ImageSize = int | tuple[int, int]  # the side of a square, or (height, width)
MAX_IMAGE_SIZE = 2048
MIN_SLOT_WIDTH = 4  # pixels; the bars wrap onto more rows to keep this width
BLOCK_SIZE = 2**15  # floats per block, to fit in the CPU cache


@dataclass
class Drawing:
    """A fitted mapping from feature vectors in [0, 1] to images. Each image depends only on its own row."""

    height: int
    width: int
    feature_count: int

    def render_images(self, features: np.ndarray) -> np.ndarray:
        """Map (n_rows, feature_count) to uint8 RGB (n_rows, height, width, 3). Clips to [0, 1]; NaN becomes 0."""
        features = np.asarray(features, np.float32)
        if features.ndim != 2 or features.shape[1] != self.feature_count:
            raise InputError(
                f"The drawing takes rows of {self.feature_count} features, not an array of shape {features.shape}."
            )
        if not len(features):
            return np.zeros((0, self.height, self.width, 3), np.uint8)
        return self._render_images(np.where(features > 0, np.minimum(features, 1), np.float32(0)))

    def share(self, maps: np.ndarray) -> np.ndarray:
        """Distribute (n_rows, height, width) pixel values over the features; return (n_rows, feature_count)."""
        raise NotImplementedError

    def get_bounding_boxes(self) -> np.ndarray:
        """Return each feature's (top, left, bottom, right), (feature_count, 4). Bottom and right are exclusive."""
        raise NotImplementedError

    def _render_images(self, features: np.ndarray) -> np.ndarray:
        raise NotImplementedError


def check_count(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Return `value` as an int. Raise `InputError` unless it is an integer in [minimum, maximum]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InputError(
            f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}.",
            code=ErrorCode.INVALID_OPTION,
            option=name,
        )
    return int(value)


def parse_image_size(size: ImageSize) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return check_count("size", sides[0], 1, MAX_IMAGE_SIZE), check_count("size", sides[1], 1, MAX_IMAGE_SIZE)


def assign_partitions(item_count: int, partition_count: int) -> np.ndarray:
    """Split `item_count` items into contiguous, near-equal partitions; return each item's partition index."""
    return np.arange(item_count) * partition_count // item_count


def compute_partition_edges(item_count: int, partition_count: int) -> np.ndarray:
    """Return the `partition_count + 1` boundaries of the partitions of `assign_partitions`."""
    return assign_partitions(item_count, partition_count).searchsorted(np.arange(partition_count + 1))


def compute_cell_boxes(drawing: Drawing, grid: tuple[int, int], cell_indices: np.ndarray) -> np.ndarray:
    """Return the pixel bounding boxes of the row-major `cell_indices` of a `grid` that covers the image."""
    row_edges, column_edges = (
        compute_partition_edges(drawing.height, grid[0]),
        compute_partition_edges(drawing.width, grid[1]),
    )
    grid_rows, grid_columns = np.divmod(cell_indices, grid[1])
    return np.column_stack(
        [row_edges[grid_rows], column_edges[grid_columns], row_edges[grid_rows + 1], column_edges[grid_columns + 1]]
    )


def sum_by_cell(maps: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Sum (n_rows, height, width) pixel values within each grid cell; return (n_rows, *grid)."""
    row_sums = np.add.reduceat(np.asarray(maps, float), compute_partition_edges(maps.shape[1], grid[0])[:-1], axis=1)
    return np.add.reduceat(row_sums, compute_partition_edges(maps.shape[2], grid[1])[:-1], axis=2)


class Scanlines(NamedTuple):
    """One scanline per row of bars. Each array has shape (bar_row_count, width)."""

    feature_index: np.ndarray  # the feature whose slot contains the pixel
    slot_width: np.ndarray  # 0 for an unused slot
    offset: np.ndarray  # from the slot's left edge; coverage = clip(value * slot_width - offset, 0, 1)


@stored("images.bar_drawing")
@dataclass
class BarDrawing(Drawing):
    """Tab2Visual's image: each feature is a bar of its own colour, in a slot of integer width.

    The last pixel of a bar is anti-aliased, so a narrow slot still represents a continuous value.
    """

    bar_row_count: int
    order: np.ndarray  # (feature_count,) feature indices in row-major slot order
    colours: np.ndarray  # (feature_count, 3) uint8, indexed by feature

    @property
    def grid(self) -> tuple[int, int]:
        return self.bar_row_count, -(-self.feature_count // self.bar_row_count)

    @cached_property
    def scanlines(self) -> Scanlines:
        slots_per_row = self.grid[1]
        slot_columns, edges = (
            assign_partitions(self.width, slots_per_row),
            compute_partition_edges(self.width, slots_per_row),
        )
        slot = np.arange(self.bar_row_count)[:, None] * slots_per_row + slot_columns
        slot_width = np.diff(edges)[slot_columns] * (slot < self.feature_count)
        offset = np.tile(np.arange(self.width) - edges[slot_columns], (self.bar_row_count, 1))
        return Scanlines(
            self.order[np.minimum(slot, self.feature_count - 1)],
            slot_width.astype(np.float32),
            offset.astype(np.float32),
        )

    @cached_property
    def _channel_scanlines(self) -> tuple[np.ndarray, ...]:
        """The scanline arrays repeated per colour channel, followed by each channel's difference from white.

        They are flat because NumPy is slow along an axis of length 3.
        """
        colour_delta = 255 - self.colours[self.scanlines.feature_index].astype(np.float32)
        return *(part.repeat(3) for part in self.scanlines), colour_delta.ravel()

    def _render_images(self, features: np.ndarray) -> np.ndarray:
        feature_index, slot_width, offset, colour_delta = self._channel_scanlines
        pixel_rows, batch_size = (
            np.empty((len(features), len(feature_index)), np.uint8),
            max(BLOCK_SIZE // len(feature_index), 1),
        )
        for start in range(0, len(features), batch_size):
            coverage = features[start : start + batch_size].take(feature_index, axis=1)
            coverage *= slot_width
            coverage -= offset
            coverage.clip(0, 1, out=coverage)
            coverage *= colour_delta
            pixel_rows[start : start + batch_size] = np.subtract(255.5, coverage, out=coverage)
        return pixel_rows.reshape(-1, self.bar_row_count, self.width, 3).take(
            assign_partitions(self.height, self.bar_row_count), axis=1
        )

    def share(self, maps: np.ndarray) -> np.ndarray:
        return sum_by_cell(maps, self.grid).reshape(len(maps), self.bar_row_count * self.grid[1])[
            :, self.order.argsort()
        ]

    def get_bounding_boxes(self) -> np.ndarray:
        return compute_cell_boxes(self, self.grid, self.order.argsort())


def make_bar_drawing(
    feature_count: int, size: ImageSize = 224, rows: int | None = None, order: Sequence[int] | None = None
) -> BarDrawing:
    """Build a `BarDrawing`. `rows=None` uses the fewest rows that keep slots `MIN_SLOT_WIDTH` pixels wide."""
    height, width = parse_image_size(size)
    if rows is None:
        rows = min(-(-feature_count // max(width // MIN_SLOT_WIDTH, 1)), height)
    rows = check_count("rows", rows, 1, height)
    if feature_count > rows * width:
        raise InputError(
            f"{feature_count:,} features do not fit in {rows} x {width} slots of one pixel. "
            "Use more rows of bars, a larger size or fewer columns.",
            code=ErrorCode.INVALID_OPTION,
            option="size",
        )
    feature_order = np.arange(feature_count) if order is None else np.asarray(order)
    if feature_order.dtype.kind not in "iu" or not np.array_equal(np.sort(feature_order), np.arange(feature_count)):
        raise InputError(
            f"order must list each of the features 0 to {feature_count - 1} once.",
            code=ErrorCode.INVALID_OPTION,
            option="order",
        )
    return BarDrawing(height, width, feature_count, rows, feature_order.astype(np.int64), make_palette(feature_count))


def make_palette(feature_count: int) -> np.ndarray:
    """Return (feature_count, 3) uint8 colours. Irrational steps separate adjacent hues; none is near white."""
    offsets = np.arange(feature_count)[:, None] * np.array([(5**0.5 - 1) / 2, 2**0.5 - 1, 3**0.5 - 1]) % 1
    colours = [
        colorsys.hsv_to_rgb((0.6 + hue) % 1, 1 - 0.35 * desaturation, 0.9 - 0.4 * darkening)
        for hue, desaturation, darkening in offsets
    ]
    return np.rint(np.array(colours) * 255).astype(np.uint8)
