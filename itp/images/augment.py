"""Tab2Visual's training augmentation: elastic distortion, then dilation and erosion."""

from functools import lru_cache

import numpy as np

from itp.errors import needs_extra

with needs_extra("vision"):
    import cv2

MAX_COPIES = 9  # the paper's augmentation levels A0 to A9
# Lengths in pixels at the paper's image size. They scale down with the image, or they would erase narrow bars.
REFERENCE_IMAGE_SIZE = 224
ALPHA_RANGE, SIGMA_RANGE, MAX_KERNEL_SHAPE = (40, 60), (3, 5), (2, 5)
MORPHOLOGY_PROBABILITY_RANGE = (0.6, 0.8)  # for dilation and for erosion
FIELD_COUNT, FIELD_PADDING = 8, 128


def augment(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one distorted copy of each image. `images` is uint8, (n_images, height, width, 3)."""
    image_count, height, width, _ = images.shape
    scale = min(max(height, width) / REFERENCE_IMAGE_SIZE, 1)
    fields, pixel_coordinates = _make_displacement_fields(height, width, scale)
    windows = rng.integers((FIELD_COUNT, FIELD_PADDING, FIELD_PADDING), size=(image_count, 3)).tolist()
    alphas = (rng.uniform(*ALPHA_RANGE, image_count) * rng.choice([-scale, scale], image_count)).tolist()
    applied = rng.random((image_count, 2)) < rng.uniform(*MORPHOLOGY_PROBABILITY_RANGE, (image_count, 2))
    kernel_shapes = 1 + rng.integers(
        np.ceil(np.multiply(MAX_KERNEL_SHAPE, scale)).astype(int), size=(image_count, 2, 2)
    )
    first_operations = rng.integers(2, size=len(images))
    copies = np.empty(images.shape, np.uint8)
    for index, (field, top, left) in enumerate(windows):
        source_coordinates = cv2.scaleAdd(
            fields[field, top : top + height, left : left + width], alphas[index], pixel_coordinates
        )
        image = cv2.remap(images[index], source_coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for operation in (first_operations[index], 1 - first_operations[index]):
            if applied[index, operation]:
                image = (cv2.dilate, cv2.erode)[operation](image, np.ones(kernel_shapes[index, operation], np.uint8))
        copies[index] = image
    return copies


@lru_cache(maxsize=4)
def _make_displacement_fields(height: int, width: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return smoothed random displacement fields and the (x, y) coordinates of every pixel.

    Smoothing dominates the cost, so the fields are cached and each image uses a random window of one.
    """
    noise = (
        np.random.default_rng(0).random((FIELD_COUNT, height + FIELD_PADDING, width + FIELD_PADDING, 2), np.float32) * 2
        - 1
    )
    sigmas = np.linspace(*SIGMA_RANGE, FIELD_COUNT) * scale
    # A smaller sigma leaves a larger amplitude; multiplying by `scale` compensates.
    fields = [cv2.GaussianBlur(field, (0, 0), sigma) * scale for field, sigma in zip(noise, sigmas, strict=True)]
    return np.stack(fields), np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
