import numpy as np
import pandas as pd
import pytest

import synth
from synth.__main__ import main
from synth.series import RUN_LENGTH, SLOPE_PERSISTENCE


def compute_joint_covariance(recipe):
    """The covariance of one entity's cells in row-major order, from the model's closed form."""
    steps = np.arange(recipe.length)
    slopes = recipe.trend**2 * SLOPE_PERSISTENCE ** abs(steps[:, None] - steps)
    cumulative_sum = np.tri(recipe.length, k=-1)
    levels = recipe.entity_effect**2 + np.minimum.outer(steps, steps) + cumulative_sum @ slopes @ cumulative_sum.T
    columns = recipe.correlation + (1 - recipe.correlation) * np.eye(recipe.width)
    return np.kron(levels, columns) + recipe.noise**2 * np.eye(recipe.length * recipe.width)


@pytest.mark.parametrize("pattern", synth.GAP_PATTERNS)
@pytest.mark.parametrize("settings", [{}, {"noise": 0, "trend": 0}, {"width": 1}])
def test_posterior_equals_direct_gaussian_conditioning(pattern, settings):
    recipe = synth.SeriesRecipe(length=40, season=0, **settings)
    table = recipe.generate_table()
    gaps = recipe.generate_gaps(table, pattern, rate=0.5)
    mean, std = recipe.compute_posterior(table.mask(gaps))

    covariance, is_gap = compute_joint_covariance(recipe), gaps[recipe.value_columns].to_numpy().ravel()
    values, cross_covariance = table[recipe.value_columns].to_numpy().ravel(), covariance[~is_gap][:, is_gap]
    weights = np.linalg.solve(covariance[~is_gap][:, ~is_gap], cross_covariance)
    assert 0 < is_gap.mean() < 1
    assert mean.to_numpy().ravel()[is_gap] == pytest.approx(100 + (values[~is_gap] - 100) @ weights)
    expected_variance = np.diag(covariance)[is_gap] - (weights * cross_covariance).sum(axis=0)
    assert std.to_numpy().ravel()[is_gap] ** 2 == pytest.approx(expected_variance)


@pytest.mark.parametrize("pattern", synth.GAP_PATTERNS)
def test_generated_values_follow_the_posterior(pattern):
    recipe = synth.SeriesRecipe(length=100, entities=30)
    table = recipe.generate_table("shuffled")
    gaps = recipe.generate_gaps(table, pattern)
    mean, std = recipe.compute_posterior(table.mask(gaps))
    assert synth.compute_rmse((table[recipe.value_columns] - mean) / std, gaps) == pytest.approx(1, abs=0.08)
    assert gaps[recipe.value_columns].to_numpy().mean() == pytest.approx(0.2, abs=0.03)
    assert not gaps[recipe.key_columns].to_numpy().any()


def test_layout_changes_only_the_row_order():
    recipe = synth.SeriesRecipe(length=20, entities=3)
    tables = {layout: recipe.generate_table(layout, seed=1) for layout in synth.LAYOUTS}
    tables = {layout: table.mask(recipe.generate_gaps(table, seed=1)) for layout, table in tables.items()}
    assert [table["date"].is_monotonic_increasing for table in tables.values()] == [False, True, False]
    assert [table["entity"].is_monotonic_increasing for table in tables.values()] == [True, False, False]
    for table in tables.values():
        pd.testing.assert_frame_equal(table.sort_values(recipe.key_columns, ignore_index=True), tables["entity"])


def test_gap_patterns_give_runs_and_whole_rows():
    recipe = synth.SeriesRecipe(length=500)
    table = recipe.generate_table()
    assert set(recipe.generate_gaps(table, "rows").sum(axis=1)) == {0, recipe.width}
    boundaries = np.flatnonzero(np.diff(recipe.generate_gaps(table, "runs")["y1"], prepend=False, append=False))
    assert np.diff(boundaries)[::2][1:-1].min() == RUN_LENGTH  # the ends of the series may truncate a run


@pytest.mark.parametrize("settings", [{"length": 1}, {"correlation": 1}, {"noise": -1}, {"entities": 0}])
def test_invalid_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        synth.SeriesRecipe(**settings)


def test_command_writes_table_truth_and_best_error(tmp_path, capsys):
    output_path, truth_path = tmp_path / "panel.csv", tmp_path / "truth.csv"
    main(["series", "--length=30", "--entities=2", "--best", f"--truth={truth_path}", f"--out={output_path}"])
    table, truth = pd.read_csv(output_path), pd.read_csv(truth_path)
    assert table.shape == (60, 5)
    assert table.isna().to_numpy().any()
    pd.testing.assert_frame_equal(table.fillna(truth), truth)
    assert "Best possible: RMSE" in capsys.readouterr().err
