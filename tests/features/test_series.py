from types import SimpleNamespace

import numpy as np
import pytest

from itp.features.kriging import SeriesKeys, interpolate_leave_one_out
from itp.features.series import append_empty_indicators, draw_path_scores, fit_series_generator
from itp.features.series_experts import Z_90, fit_category_expert, fit_numeric_expert, predict_with_models

WALK, COMPANION, SEASONAL, STATE = 2, 3, 4, 5


def predict_with_model(model, features, values):
    return predict_with_models([model], features, values)[0]


@pytest.fixture(scope="module")
def panel():
    """Four interleaved entities with two correlated walks, a seasonal column and a persistent category."""
    rng = np.random.default_rng(0)
    times, entities = np.repeat(np.arange(500), 4), np.tile(np.arange(4), 500)
    walk, noise = rng.normal(size=(2, 500, 4)).cumsum(1).reshape(2, -1)
    seasonal = 3 * rng.normal(size=12)[times % 12] + rng.normal(size=2000)
    states = (rng.random((500, 4)) < 0.05).cumsum(0).ravel() % 3
    expected = np.column_stack([entities, times, walk, walk + 0.3 * noise, seasonal, states])
    mask = rng.random(expected.shape) < 0.08
    is_run = (times % 50 >= 20) & (times % 50 < 28)
    mask[is_run, WALK] = True
    mask[:, :WALK] = False
    values = np.where(mask, np.nan, expected)
    generator = fit_series_generator(values, np.array([4, 0, 0, 0, 0, 3]), SeriesKeys((1,), ("value",), 0))
    features = generator.transform(values)
    expert = fit_numeric_expert(features, WALK)
    return SimpleNamespace(
        expected=expected,
        values=values,
        mask=mask,
        is_run=is_run,
        generator=generator,
        features=features,
        expert=expert,
    )


@pytest.mark.parametrize("emulate_gaps", [False, True])
@pytest.mark.parametrize("column", [WALK, SEASONAL, STATE])
def test_features_do_not_depend_on_the_cell_itself(panel, column, emulate_gaps):
    for row in np.flatnonzero(~panel.mask[:, column])[::150]:
        changed = panel.values.copy()
        changed[row, column] = (changed[row, column] + 1) % 3
        expected, actual = (
            vars(panel.generator.transform(values, emulate_gaps)[[row]].compute_cell_features(column))
            for values in (panel.values, changed)
        )
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], atol=1e-6, err_msg=name)


def test_related_column_beats_interpolation_and_ranges_cover(panel):
    rows = np.flatnonzero(panel.mask[:, WALK])
    mean, std = predict_with_model(panel.expert, panel.features[rows], panel.values[rows])
    index, expected = panel.features.context.index, panel.expected[rows, WALK]
    interpolated = interpolate_leave_one_out(panel.values[index.rows, WALK], index)[index.positions[rows]]
    assert np.std(mean - expected) < 0.6 * np.std(interpolated - expected)
    for selected in (panel.is_run[rows], ~panel.is_run[rows]):
        assert 0.83 < np.mean(np.abs(mean - expected)[selected] < Z_90 * std[selected]) < 0.97


def test_range_widens_past_the_end_of_a_series(panel):
    future = np.full((20, 6), np.nan)
    future[:, 0], future[:, 1] = 0, np.arange(500, 520)
    _, std = predict_with_model(
        panel.expert, panel.generator.transform(np.vstack([panel.values, future]))[-20:], future
    )
    assert std[-1] > 2 * std[0]


def test_seasonal_column_reaches_the_noise_level(panel):
    rows = np.flatnonzero(panel.mask[:, SEASONAL])
    expert = fit_numeric_expert(panel.features, SEASONAL, use_trees=False)
    mean, _ = predict_with_model(expert, panel.features[rows], panel.values[rows])
    assert np.std(mean - panel.expected[rows, SEASONAL]) < 1.3


def test_category_follows_its_neighbors(panel):
    rows = np.flatnonzero(panel.mask[:, STATE])
    probabilities = predict_with_model(
        fit_category_expert(panel.features, STATE), panel.features[rows], panel.values[rows]
    )
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert np.mean(probabilities.argmax(1) == panel.expected[rows, STATE]) > 0.9


def test_row_without_history_gets_a_wide_finite_prediction(panel):
    row = np.full((1, 6), np.nan)
    mean, std = predict_with_model(panel.expert, panel.generator.transform(row), row)
    assert np.isfinite(mean).all()
    assert std[0] > 0.2 * np.nanstd(panel.values[:, WALK])


def test_path_scores_are_standard_and_correlated_within_runs(panel):
    rng, rows = np.random.default_rng(0), np.flatnonzero(panel.is_run)
    scores = np.array([draw_path_scores(panel.features[rows], WALK, rng) for _ in range(10)]).reshape(-1, 8, 4)
    assert scores.std() == pytest.approx(1, abs=0.1)
    assert np.mean(scores[:, 3] * scores[:, 4]) == pytest.approx(0.8, abs=0.2)
    assert abs(np.mean(scores[:, :, 0] * scores[:, :, 1])) < 0.2


def test_emptiness_is_predicted_from_adjacent_rows():
    empty = (np.arange(240) // 30 % 2 == 1)[:, None]
    values = np.where(empty, np.nan, np.random.default_rng(0).normal(size=(240, 1)))
    rows = np.array([15, 45])
    values[rows], empty[rows] = np.nan, False
    values, level_counts = append_empty_indicators(values, empty, np.zeros(1, int), [0])
    features = fit_series_generator(values, level_counts, SeriesKeys()).transform(values)
    probabilities = predict_with_model(fit_category_expert(features, 1, use_trees=False), features[rows], values[rows])
    assert probabilities.argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize("row_count", [12, 200])
def test_single_smooth_column_is_interpolated(row_count):
    expected = np.exp(np.sin(np.arange(row_count) / 6))[:, None]
    values = expected.copy()
    values[5] = np.nan
    features = fit_series_generator(values, np.zeros(1, int), SeriesKeys()).transform(values)
    mean, _ = predict_with_model(fit_numeric_expert(features, 0), features[[5]], values[[5]])
    assert mean == pytest.approx(expected[5], abs=0.02)


def test_outlier_in_a_related_column_has_a_bounded_effect(panel):
    rows = np.flatnonzero(panel.mask[:, WALK] & ~panel.is_run)
    values = panel.values[rows]
    values[:, COMPANION] = 1e6
    mean, _ = predict_with_model(panel.expert, panel.features[rows], values)
    assert np.abs(mean - panel.expected[rows, WALK]).max() < 30
