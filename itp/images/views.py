"""Test-time augmentation: 25 techniques, selected by name or by family.

A technique maps a uint8 batch of shape (n_images, height, width, 3) to one of the same shape. It samples its
parameters once and applies them to every image, so a view does not depend on the rest of the batch.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.random import Generator

from itp.errors import check_choice, needs_extra

with needs_extra("vision"):
    import cv2

Technique = Callable[[np.ndarray, Generator], np.ndarray]
INTENSITIES = np.arange(256)


def _map_images(images: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    transformed = np.empty(images.shape, np.uint8)
    for index, image in enumerate(images):
        transformed[index] = transform(image)
    return transformed


def _apply_lookup_table(images: np.ndarray, table: np.ndarray) -> np.ndarray:
    lookup_table = np.rint(table).clip(0, 255).astype(np.uint8)
    return _map_images(images, lambda image: cv2.LUT(image, lookup_table))


def _warp_affine(images: np.ndarray, linear: list[list[float]], translation: np.ndarray | float = 0) -> np.ndarray:
    """Sample each output pixel at `linear @ position + translation`.

    Positions are measured from the image centre, in fractions of the image size.
    """
    sides = np.array(images.shape[2:0:-1])
    matrix, centre = np.array(linear) * sides[:, None] / sides, (sides - 1) / 2
    affine = np.column_stack([matrix, centre - matrix @ centre + translation * sides])
    flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, sides.tolist()
    return _map_images(images, lambda image: cv2.warpAffine(image, affine, size, None, flags, cv2.BORDER_REPLICATE))


def _blend_images(images: np.ndarray, transform: Callable[[np.ndarray], np.ndarray], weight: float) -> np.ndarray:
    return _map_images(images, lambda image: cv2.addWeighted(image, 1 - weight, transform(image), weight, 0))


def _make_gaussian_blur(sigma: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda image: cv2.GaussianBlur(image, (0, 0), sigma)


def _sample_signed_uniform(rng: Generator, low: float, high: float) -> float:
    return rng.uniform(low, high) * rng.choice([-1, 1])


def flip(images: np.ndarray, rng: Generator) -> np.ndarray:
    axis = int(rng.integers(-1, 2))
    return _map_images(images, lambda image: cv2.flip(image, axis))


def rotate(images: np.ndarray, rng: Generator) -> np.ndarray:
    angle = np.radians(_sample_signed_uniform(rng, 3, 15))
    return _warp_affine(images, [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def quarter_turns(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _warp_affine(images, np.linalg.matrix_power([[0, -1], [1, 0]], int(rng.integers(1, 4))).tolist())


def transpose(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _warp_affine(images, [[0, 1], [1, 0]])


def shear(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _warp_affine(images, [[1, _sample_signed_uniform(rng, 0.05, 0.2)], [0, 1]])


def brightness(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _apply_lookup_table(images, INTENSITIES * (1 + _sample_signed_uniform(rng, 0.05, 0.2)))


def contrast(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _apply_lookup_table(images, 127.5 + (INTENSITIES - 127.5) * (1 + _sample_signed_uniform(rng, 0.05, 0.2)))


def gamma(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _apply_lookup_table(images, 255 * (INTENSITIES / 255) ** np.exp(_sample_signed_uniform(rng, 0.05, 0.25)))


def sharpen(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _blend_images(images, _make_gaussian_blur(1), -rng.uniform(0.3, 1))


def blur(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _map_images(images, _make_gaussian_blur(rng.uniform(0.5, 1.2)))


def noise(images: np.ndarray, rng: Generator) -> np.ndarray:
    pixel_noise = np.rint(rng.normal(0, rng.uniform(3, 10), images.shape[1:])).astype(np.int16)
    return _map_images(images, lambda image: cv2.add(image, pixel_noise, dtype=cv2.CV_8U))


def shift(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _warp_affine(images, [[1, 0], [0, 1]], np.array([_sample_signed_uniform(rng, 0.01, 0.06) for _ in "xy"]))


def cutout(images: np.ndarray, rng: Generator) -> np.ndarray:
    sides = np.array(images.shape[1:3])
    hole_shape = np.ceil(sides * rng.uniform(0.15, 0.3, 2)).astype(int)
    top, left = rng.integers(sides - hole_shape + 1)
    occluded = images.copy()
    # Grey, because black and white both encode values.
    occluded[:, top : top + hole_shape[0], left : left + hole_shape[1]] = 128
    return occluded


def crop(images: np.ndarray, rng: Generator) -> np.ndarray:
    crop_fraction = rng.uniform(0.75, 0.9)
    return _warp_affine(
        images, [[crop_fraction, 0], [0, crop_fraction]], rng.uniform(-0.5, 0.5, 2) * (1 - crop_fraction)
    )


def posterize(images: np.ndarray, rng: Generator) -> np.ndarray:
    step = 2 ** rng.integers(3, 6)
    return _apply_lookup_table(images, INTENSITIES // step * step)


def solarize(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _apply_lookup_table(images, np.where(rng.integers(128, 224) > INTENSITIES, INTENSITIES, 255 - INTENSITIES))


def channel_shuffle(images: np.ndarray, rng: Generator) -> np.ndarray:
    order = rng.choice([(0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)])
    return _map_images(images, lambda image: cv2.transform(image, np.eye(3)[order]))


def equalise(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _map_images(images, lambda image: cv2.merge([cv2.equalizeHist(channel) for channel in cv2.split(image)]))


def autocontrast(images: np.ndarray, rng: Generator) -> np.ndarray:
    def stretch_contrast(image: np.ndarray) -> np.ndarray:
        low, high = float(image.min()), float(image.max())
        return cv2.convertScaleAbs(image, None, 255 / (high - low), -255 * low / (high - low)) if high > low else image

    return _map_images(images, stretch_contrast)


def mixup_flipped(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _blend_images(images, lambda image: cv2.flip(image, 1), rng.uniform(0.05, 0.25))


def mixup_blurred(images: np.ndarray, rng: Generator) -> np.ndarray:
    return _blend_images(images, _make_gaussian_blur(2), rng.uniform(0.2, 0.5))


def _compose_techniques(*steps: Technique) -> Technique:
    def apply_steps(images: np.ndarray, rng: Generator) -> np.ndarray:
        for step in steps:
            images = step(images, rng)
        return images

    return apply_steps


def _index_by_name(*techniques: Technique) -> dict[str, Technique]:
    return {technique.__name__: technique for technique in techniques}


TECHNIQUES_BY_FAMILY = {
    "geometric": _index_by_name(flip, rotate, quarter_turns, transpose, shear),
    "photometric": _index_by_name(brightness, contrast, gamma, sharpen, blur),
    "structural": _index_by_name(noise, shift, cutout, crop) | {"aggressive": _compose_techniques(crop, cutout, noise)},
    "encoding": _index_by_name(posterize, solarize, channel_shuffle, equalise, autocontrast),
    "mixup": _index_by_name(mixup_flipped, mixup_blurred),
    "composite": {
        "light": _compose_techniques(brightness, contrast),
        "medium": _compose_techniques(shift, brightness, contrast, noise),
        "strong": _compose_techniques(rotate, shift, gamma, contrast, blur, noise),
    },
}

FAMILIES = {family: tuple(members) for family, members in TECHNIQUES_BY_FAMILY.items()}
TECHNIQUES = {name: technique for members in TECHNIQUES_BY_FAMILY.values() for name, technique in members.items()}


def resolve_techniques(selection: str | Iterable[str] | None) -> list[str]:
    """Expand technique names, family names and "all" into a list of unique technique names."""
    expansions = {"all": tuple(TECHNIQUES)} | FAMILIES | {name: (name,) for name in TECHNIQUES}
    names = (
        []
        if selection is None
        else list(selection)
        if isinstance(selection, Iterable) and not isinstance(selection, str)
        else [selection]
    )
    for name in names:
        check_choice("techniques", name, tuple(expansions))
    return list(dict.fromkeys(technique for name in names for technique in expansions[name]))


def generate_view(images: np.ndarray, technique: str, view_index: int = 0, seed: int = 0) -> np.ndarray:
    """Apply `technique` to `images`, with parameters determined only by its name, `view_index` and `seed`."""
    check_choice("techniques", technique, tuple(TECHNIQUES))
    rng = np.random.default_rng([seed, view_index, *technique.encode()])
    return TECHNIQUES[technique](np.ascontiguousarray(images), rng)


def views(
    images: np.ndarray, chosen: str | Iterable[str] | None, views_per_technique: int = 1, seed: int = 0
) -> Iterator[np.ndarray]:
    """Yield `images` unchanged, then `views_per_technique` views for each technique in `chosen`."""
    names = resolve_techniques(chosen)
    yield images
    yield from (
        generate_view(images, name, view_index, seed) for name in names for view_index in range(views_per_technique)
    )
