import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import spearmanr

from itp import InputError
from itp.images import layouts, make_bar_drawing, make_palette
from itp.images.layouts import DRAWING_FACTORIES, fit_drawing

parametrize_encoders = pytest.mark.parametrize("name", DRAWING_FACTORIES)


def make_features(count, features, seed=0):
    return np.random.default_rng(seed).random((count, features), np.float32)


def make_correlated_features(group_count, group_size):
    """Return `group_count * group_size` shuffled features, correlated within groups, and each feature's group."""
    rng = np.random.default_rng(0)
    group = rng.permutation(np.arange(group_count).repeat(group_size))
    return 0.8 * rng.random((400, group_count))[:, group] + 0.2 * rng.random((400, len(group))), group


def test_bar_width_is_proportional_to_value():
    drawing = make_bar_drawing(3, size=(4, 20), rows=2)
    image = drawing.render_images([[0.5, 1, 0.25]])[0].astype(int)
    first, second, third = drawing.colours.astype(int)
    expected = np.full((4, 20, 3), 255.0)
    expected[:2, :5], expected[:2, 10:], expected[2:, :2], expected[2:, 2] = first, second, third, (third + 255) / 2
    np.testing.assert_allclose(image, expected, atol=0.5)


def test_narrow_slot_resolves_small_differences():
    values = np.linspace(0, 1, 200)
    images = make_bar_drawing(37).render_images(np.tile(values[:, None], 37))
    assert (np.diff(images[:, 0, :7].sum((1, 2), dtype=int)) < 0).all()


def test_bars_follow_order_and_keep_colours():
    drawing = make_bar_drawing(3, size=(1, 3), rows=1, order=[2, 0, 1])
    np.testing.assert_array_equal(drawing.render_images([[1, 0, 1]])[0, 0], [*make_palette(3)[[2, 0]], [255] * 3])
    np.testing.assert_array_equal(drawing.share(np.array([[[10, 20, 30]]])), [[20, 30, 10]])


def test_wide_table_uses_more_bar_rows_with_visible_slots():
    drawing = make_bar_drawing(2000)
    top, left, bottom, right = drawing.get_bounding_boxes().T
    assert (right - left).min() >= 4
    assert (bottom - top).min() >= 1
    assert len(np.unique(drawing.colours, axis=0)) == 2000
    assert drawing.colours.min(1).max() < 100


def test_bars_do_not_require_opencv():
    subprocess.run([sys.executable, "-c", "import sys; sys.modules['cv2'] = None; import itp.images"], check=True)


@parametrize_encoders
@pytest.mark.parametrize("count", [1, 2, 3, 7, 150])
def test_any_feature_count_is_drawn_and_attributed(name, count):
    features = make_features(40, count)
    drawing = fit_drawing(name, features, size=(40, 48))
    images = drawing.render_images(features)
    assert (images.shape, images.dtype, images.flags.c_contiguous) == ((40, 40, 48, 3), np.uint8, True)
    assert drawing.render_images(features[:0]).shape == (0, 40, 48, 3)
    for j, (top, left, bottom, right) in enumerate(drawing.get_bounding_boxes()):
        before, after = drawing.render_images(np.outer([0, 1], np.arange(count) == j))
        assert (before != after)[top:bottom, left:right].any()
    active_pixels = (
        drawing.render_images(np.vstack([features, np.eye(count)])) != drawing.render_images(features[:1] * 0)
    ).any((0, 3))
    np.testing.assert_allclose(drawing.share(active_pixels[None]).sum(), active_pixels.sum(), rtol=1e-4)


@parametrize_encoders
def test_attribution_maps_changed_pixels_to_feature(name):
    features = make_features(60, 6)
    drawing = fit_drawing(name, features)
    change = np.abs(drawing.render_images(np.eye(6)).astype(int) - drawing.render_images(np.zeros((1, 6)))).sum(3)
    attributions = drawing.share(change)
    np.testing.assert_allclose(attributions.diagonal(), attributions.max(1))
    assert (attributions.diagonal() > attributions.mean(1)).all()


@parametrize_encoders
def test_image_is_independent_of_batch(name):
    features = make_features(70, 90)
    drawing = fit_drawing(name, features)
    row_by_row = np.concatenate([drawing.render_images(row[None]) for row in features])
    np.testing.assert_array_equal(drawing.render_images(np.asfortranarray(features)), row_by_row)


@parametrize_encoders
def test_scaled_or_shifted_row_gives_different_image(name):
    row = make_features(1, 8)[0] / 3
    images = fit_drawing(name, make_features(50, 8)).render_images([row, 3 * row, row + 0.5])
    assert len({image.tobytes() for image in images}) == 3


@parametrize_encoders
def test_out_of_range_values_are_clipped(name):
    drawing = fit_drawing(name, make_features(50, 5))
    np.testing.assert_array_equal(
        drawing.render_images([[7, -2, np.inf, np.nan, -0.0]]), drawing.render_images([[1, 0, 1, 0, 0]])
    )


@parametrize_encoders
@pytest.mark.parametrize("training", [np.zeros((20, 5)), make_features(1, 5), make_features(20, 1).repeat(5, 1)])
def test_layout_handles_constant_or_identical_features(name, training):
    black, white = fit_drawing(name, training).render_images([[0] * 5, [1] * 5])
    assert (black != white).any()


def test_bie_encodes_float_bits():
    image = fit_drawing("bie", make_features(5, 2), size=(2, 32)).render_images([[0.15625, 1]])[0, :, :, 0]
    np.testing.assert_array_equal(np.packbits(image > 0).view(">f4"), [0.15625, 1])


def test_distance_matrix_holds_signed_differences():
    row = np.array([1, 0, 0.4])
    image = fit_drawing("distance", make_features(5, 3), size=3, reorder=False).render_images([row])[0, :, :, 0]
    expected = np.where(np.eye(3), row, (1 + row[:, None] - row) / 2)
    np.testing.assert_allclose(image, 255 * expected, atol=1.5)


def test_reordering_makes_correlated_features_adjacent():
    features, group = make_correlated_features(4, 3)
    assert (np.diff(group[fit_drawing("distance", features).cell_indices.argsort()]) != 0).sum() == 3


@pytest.mark.parametrize(
    ("name", "options"),
    [*(("deepinsight", {"placement": method}) for method in layouts.EMBEDDING_METHODS), ("tinto", {}), ("igtd", {})],
)
def test_correlated_features_are_placed_nearby(name, options):
    features, group = make_correlated_features(4, 4)
    positions = fit_drawing(name, features, **options).get_bounding_boxes()[:, :2]
    distances, same_group = np.linalg.norm(positions[:, None] - positions, axis=2), group[:, None] == group
    assert distances[same_group].mean() < 0.5 * distances[~same_group].mean()


def test_igtd_recovers_latent_grid():
    rng = np.random.default_rng(0)
    positions = np.column_stack(np.divmod(rng.permutation(25), 5))
    distances = np.linalg.norm(positions[:, None] - positions, axis=2)
    features = 0.5 + 0.1 * rng.multivariate_normal(np.zeros(25), np.exp(-distances / 3), 4000)
    actual_positions = fit_drawing("igtd", features, size=5).get_bounding_boxes()[:, :2]
    assert (
        spearmanr(
            distances.ravel(), np.linalg.norm(actual_positions[:, None] - actual_positions, axis=2).ravel()
        ).statistic
        > 0.98
    )


@pytest.mark.parametrize("name", ["deepinsight", "fotomics", "tinto"])
def test_colliding_features_are_averaged(name):
    image = fit_drawing(name, make_features(30, 3), size=1, grid=1).render_images([[0.2, 0.4, 0.9]])
    np.testing.assert_allclose(image, 127.5, atol=1)


@pytest.mark.parametrize("degrees", [10, 30, 75, 120, 200])
def test_points_are_rotated_to_minimum_bounding_rectangle(degrees):
    corners, angle = np.array([[0, 0], [4, 0], [4, 1], [0, 1], [2, 0.5]]), np.radians(degrees)
    rotated = corners @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
    np.testing.assert_allclose(np.ptp(layouts.align_to_axes(rotated), axis=0), [4, 1], atol=1e-4)


def test_tinto_applies_gaussian_blur():
    drawing = fit_drawing("tinto", make_features(30, 1), size=15, grid=15, blur=2)
    line = drawing.render_images([[1]])[0, 7, 7:, 0]
    np.testing.assert_allclose(line[:5], 255 * np.exp(-(np.arange(5) ** 2) / 8), atol=1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pie", {}, "encoder must be one of"),
        ("bars", {"size": 0}, "size must be an integer"),
        ("bars", {"size": (64, 10**6)}, "size must be an integer"),
        ("bars", {"size": 8, "rows": 1}, "more rows of bars"),
        ("bars", {"rows": 300}, "rows must be"),
        ("bars", {"order": [0] * 10}, "order must list each"),
        ("bie", {"size": 16}, "at least 32"),
        ("igtd", {"size": 3}, "a pixel for each"),
        ("tinto", {"blur": -1}, "blur must be"),
        ("deepinsight", {"grid": 100}, "grid must be"),
        ("deepinsight", {"placement": "umap"}, "placement must be one of"),
    ],
)
def test_invalid_options_are_rejected(name, options, message):
    with pytest.raises(InputError, match=message):
        fit_drawing(name, make_features(5, 10), **options)
