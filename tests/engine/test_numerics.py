"""The engine's closed-form computations, compared with reference implementations."""

import numpy as np
import pytest
import torch
from scipy import stats

from itp.columns.encoding import Column, EncodedTable
from itp.engine.binning import fit_binning
from itp.engine.distribution import (
    compute_bin_masses,
    compute_interval_mass,
    compute_truncated_quantile,
    make_marginal_distribution,
)
from itp.engine.experts.base import FeatureBatch
from itp.engine.experts.mixtures import MixtureConfig, fit_mixture, split_column_blocks
from itp.engine.experts.neighbours import _find_smallest
from itp.engine.masking import FEW_MASKED, MANY_MASKED, NEXT_FIELD, MaskSampler, assign_scenarios, partition_cells
from itp.engine.monitor import TrainingMonitor
from itp.engine.networks import CellEmbedding
from itp.engine.predictor import apply_rules
from itp.engine.rules import find_rules


def test_student_t_matches_scipy_in_tails():
    low = np.array([-1e5, -30, -2, -0.5, 0.1, 8, 1e4])
    high, t = low + np.abs(low) * 0.9 + 1, stats.t(4)
    masses = np.where(low > 0, t.sf(low) - t.sf(high), t.cdf(high) - t.cdf(low))
    np.testing.assert_allclose(compute_interval_mass(low, high), masses, rtol=1e-6)
    inner = compute_truncated_quantile(low, high, np.full(7, 0.3))
    np.testing.assert_allclose(compute_interval_mass(low, inner), 0.3 * masses, rtol=1e-5)
    np.testing.assert_allclose(compute_bin_masses(low[None])[0], np.diff(t.cdf([-np.inf, *low, np.inf])), atol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_distribution_sums_to_one_with_monotonic_quantiles(seed):
    rng = np.random.default_rng(seed)
    values = (rng.lognormal(3, 0.7, 500) * (rng.random(500) > seed / 10)).round()
    binning = fit_binning(Column("x", "number", step=1), values, np.zeros(500, bool))
    support = np.arange(-5.0, 3000)
    assert make_marginal_distribution(binning, len(support)).compute_likelihood(support).sum() == pytest.approx(
        1, abs=0.01
    )
    quantiles = make_marginal_distribution(binning, 99).compute_quantile(np.arange(1, 100) / 100)
    assert (np.diff(quantiles) >= 0).all()
    assert quantiles[0] >= 0
    assert (values <= quantiles[89]).mean() == pytest.approx(0.9, abs=0.03)


def test_binning_scale_is_robust_to_outlier():
    values = np.append(np.random.default_rng(0).normal(50, 5, 300), 5e7)
    assert fit_binning(Column("x", "number"), values, np.zeros(301, bool)).scale == pytest.approx(5, rel=0.2)


@pytest.mark.parametrize(("width", "rate"), [(5, 0.3), (24, 0.5)])
def test_single_gaussian_conditional_mean_is_exact(width, rate):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(600, width)) @ (np.eye(width) + rng.random((width, width)) / 2)
    encoded = EncodedTable(values, np.zeros(values.shape, bool)).apply_mask(rng.random(values.shape) < rate)
    binnings = [fit_binning(Column(j, "number"), encoded.values[:, j], encoded.empty[:, j]) for j in range(width)]
    batch = FeatureBatch(encoded, binnings)
    [block] = split_column_blocks(batch.is_numeric, np.ones((width, width)))
    mixture = fit_mixture(batch, block, MixtureConfig(0, log_transform=False), TrainingMonitor(), rng)

    covariance, transformed = np.linalg.inv(mixture.precision[0]), mixture.encode_batch(batch)[0] - mixture.mean
    for index, row in enumerate(batch.target_rows[0][:40]):
        observed = batch.observed[row]
        mean = mixture.mean[0, 0] + covariance[0, observed] @ np.linalg.solve(
            covariance[observed][:, observed], transformed[row, observed]
        )
        expected = mean * mixture.transform.scale[0] + mixture.transform.center[0]
        assert mixture.predict_batch(batch)[0].mean[index] == pytest.approx(expected, abs=1e-3)


def test_fast_top_k_matches_torch_topk():
    scores = torch.from_numpy(np.random.default_rng(0).random((50, 2011)))
    assert torch.equal(_find_smallest(scores, 20).sort().values, scores.topk(20, largest=False).indices.sort().values)


def test_embedding_distinguishes_observed_empty_and_masked_cells():
    embedding = CellEmbedding(widths=[2, 1], lookups={1: 5}, size=8)
    torch.nn.init.normal_(embedding.level)
    features, levels = torch.arange(15.0).view(5, 3), torch.arange(5)[:, None]
    empty, masked = (torch.tensor([row in rows for row in range(5)])[:, None].expand(5, 2) for rows in ([1, 2], [3, 4]))
    tokens = embedding(features, levels, empty, masked)
    assert torch.equal(tokens[1], tokens[2])
    assert torch.equal(tokens[3], tokens[4])
    assert len(tokens.flatten(1).unique(dim=0)) == 3
    torch.testing.assert_close(embedding.embed_and_sum(features, levels, empty, masked), tokens.sum(1))


def test_sampled_masks_satisfy_constraints():
    rng = np.random.default_rng(0)
    assert set(MaskSampler(max_masked_cells=2).sample_masks(500, 6, rng)[0].sum(1)) == {1, 2}
    assert (np.diff(MaskSampler(prefix_fraction=1).sample_masks(500, 6, rng)[0].astype(int)) >= 0).all()
    assert (partition_cells(50, 7, 3, rng).sum(0) == 1).all()


def test_each_target_cell_is_assigned_one_scenario():
    masked = np.random.default_rng(0).random((500, 8)) < np.linspace(0, 1, 500)[:, None]
    masked[0] = np.arange(8) >= 3
    scenario_masks = assign_scenarios(masked, masked, (FEW_MASKED, MANY_MASKED, NEXT_FIELD))
    assert (sum(encoded.astype(int) for encoded in scenario_masks.values()) == masked).all()
    assert scenario_masks[NEXT_FIELD][0].nonzero()[0].tolist() == [3]


def test_interpolated_distribution_keeps_rule_value_from_one_side():
    rng = np.random.default_rng(0)
    price, amount = rng.uniform(1, 9, 400).round(2), rng.uniform(50, 150, 400)
    encoded = EncodedTable(np.column_stack([price, amount, (price * amount).round(2)]), np.zeros((400, 3), bool))
    columns = [Column("price", "number", step=0.01), Column("amount", "number"), Column("total", "number", step=0.01)]
    rules, binning = find_rules(encoded, columns, rng), fit_binning(columns[1], amount, encoded.empty[:, 1])
    wide, narrow = make_marginal_distribution(binning, 400), make_marginal_distribution(binning, 400)
    narrow.scale[:] = 1e-6  # narrower than the rounding tolerance, so the rule is not applied
    for distribution in (wide, narrow):
        apply_rules(distribution, rules, encoded, np.ones(400, bool), 1)
    assert wide.rule_weight.all()
    assert not narrow.rule_weight.any()
    np.testing.assert_allclose(narrow.mix_with(wide, 2 / 3).estimate_mean(), amount, rtol=1e-3)
