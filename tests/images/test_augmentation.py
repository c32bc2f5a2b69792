import numpy as np
import pytest

from itp import InputError
from itp.images import make_bar_drawing
from itp.images.augment import augment
from itp.images.views import FAMILIES, TECHNIQUES, generate_view, resolve_techniques, views

IMAGES = np.random.default_rng(0).integers(20, 230, (5, 24, 40, 3), np.uint8)


@pytest.mark.parametrize("size", [224, (32, 224), 64])
def test_augmentation_perturbs_bar_edges_and_preserves_values(size):
    values = np.random.default_rng(0).uniform(0.2, 0.8, (30, 4))
    drawing = make_bar_drawing(4, size)
    original = drawing.render_images(values)
    copies = augment(original, np.random.default_rng(0))
    np.testing.assert_array_equal(original, drawing.render_images(values))
    assert (copies[:, 0] != copies[:, -1]).any((1, 2)).all()
    decoded_values = drawing.share((255 - copies).sum(3)) / drawing.share(
        (255 - drawing.render_images(np.ones((1, 4)))).sum(3)
    )
    assert 0.002 < np.abs(decoded_values - values).mean() < 0.04
    assert np.abs(decoded_values - values).max() < 0.15


def test_augmentation_is_seeded_and_differs_per_copy():
    duplicates = IMAGES[:1].repeat(20, 0)
    first, again, other = (augment(duplicates, np.random.default_rng(seed)) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert len({image.tobytes() for image in [*first, *other]}) == 40


@pytest.mark.parametrize("technique", TECHNIQUES)
def test_view_is_deterministic_and_independent_of_batch(technique):
    before = IMAGES.copy()
    transformed = generate_view(IMAGES, technique)
    np.testing.assert_array_equal(IMAGES, before)
    assert (transformed.shape, transformed.dtype) == (IMAGES.shape, np.uint8)
    assert (transformed != IMAGES).any((1, 2, 3)).all()
    np.testing.assert_array_equal(generate_view(IMAGES[::-1], technique)[::-1], transformed)
    np.testing.assert_array_equal(generate_view(IMAGES[3:4], technique), transformed[3:4])
    assert generate_view(IMAGES[:0], technique).shape == (0, 24, 40, 3)
    assert generate_view(IMAGES[:, :1, :1], technique).shape == (5, 1, 1, 3)


def test_exact_techniques_match_numpy_equivalents():
    square = IMAGES[:, :, :24]
    np.testing.assert_array_equal(generate_view(square, "transpose"), square.transpose(0, 2, 1, 3))
    assert any((generate_view(square, "quarter_turns") == np.rot90(square, k, (1, 2))).all() for k in (1, 2, 3))
    assert any((generate_view(square, "flip") == np.flip(square, axes)).all() for axes in (1, 2, (1, 2)))
    np.testing.assert_array_equal(np.sort(generate_view(square, "channel_shuffle")), np.sort(square))
    assert (np.ptp(generate_view(square, "autocontrast"), axis=(1, 2, 3)) == 255).all()


def test_techniques_are_selected_by_name_or_family():
    assert (len(resolve_techniques("all")), len(FAMILIES)) == (25, 6)
    assert resolve_techniques(["flip", "mixup", "flip"]) == ["flip", "mixup_flipped", "mixup_blurred"]
    assert resolve_techniques(None) == []
    with pytest.raises(InputError, match="'rotate'"):
        resolve_techniques("rotation")


def test_views_start_with_original_and_are_distinct():
    transformed = list(views(IMAGES, "composite", views_per_technique=2))
    assert transformed[0] is IMAGES
    assert len({images.tobytes() for images in transformed}) == 7
