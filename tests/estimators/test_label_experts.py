import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import softmax
from sklearn.gaussian_process.kernels import Matern
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from itp.columns.encoding import CategoryColumn, Column, EncodedTable
from itp.engine.binning import fit_binning
from itp.engine.experts import gaussian_process, label_experts
from itp.engine.experts.base import FeatureBatch
from itp.estimators.label_model import DEFAULT_SHARE_ROWS, shrink_pool_weights


def compute_test_auc(fit_expert, inputs, labels, **options):
    """Fit on the first 150 rows, and score the others."""
    (row_count, input_count), rng = inputs.shape, np.random.default_rng(0)
    table = EncodedTable(np.column_stack([inputs, labels]), np.zeros((row_count, input_count + 1), bool))
    columns = [Column("x", "number")] * input_count + [CategoryColumn("y", "category", 2, step=1.0, levels=[0, 1])]
    binnings = [fit_binning(column, table.values[:, j], table.empty[:, j]) for j, column in enumerate(columns)]
    batch = FeatureBatch(table, binnings, np.tile(np.arange(input_count + 1) == input_count, (row_count, 1)))
    expert = fit_expert(batch[:150], rng, column=input_count, inputs=list(range(input_count)), **options)
    return roc_auc_score(labels[150:], expert.predict_batch(batch[150:])[input_count].probs[:, 1])


def test_pilot_fits_reduce_the_noise_from_irrelevant_columns(monkeypatch):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1200, 25))
    labels = inputs[:, 0] + rng.normal(0, 0.7, 1200) > 0
    auc = compute_test_auc(label_experts.fit_additive, inputs, labels)
    monkeypatch.setattr(label_experts, "PILOT_COUNT", 0)
    assert auc > compute_test_auc(label_experts.fit_additive, inputs, labels) + 0.01


def test_gaussian_process_finds_interaction_among_irrelevant_columns():
    inputs = np.random.default_rng(0).normal(size=(600, 8))
    assert compute_test_auc(label_experts.fit_gaussian_process, inputs, inputs[:, 0] * inputs[:, 1] > 0) > 0.95


def test_forest_learns_oblique_boundary():
    inputs = np.random.default_rng(0).normal(size=(600, 15))
    assert compute_test_auc(label_experts.fit_forest, inputs, inputs.sum(1) > 0, tree_count=20) > 0.95


def test_marginal_likelihood_gradient_matches_finite_differences(monkeypatch):
    minimize, objectives, rng = gaussian_process.minimize, [], np.random.default_rng(0)

    def record_objective(objective, start, **options):
        objectives.append(objective)
        return minimize(objective, start, **options)

    monkeypatch.setattr(gaussian_process, "minimize", record_objective)
    gaussian_process.fit_kernel_prior(rng.normal(size=(30, 4)), np.array([0, 1, 1, 2]), np.arange(30) % 3)
    (objective,), point = objectives, rng.normal(0, 0.5, 7)
    np.testing.assert_allclose(objective(point)[1], approx_fprime(point, lambda x: objective(x)[0], 3e-3), atol=0.05)


def test_frequencies_approximate_matern_kernel():
    factors, amplitudes = gaussian_process.make_matern_frequencies(400)
    distances = np.linspace(0, 4, 20)[:, None]
    kernel = np.exp(-((distances * factors) ** 2) / 2) @ amplitudes**2
    np.testing.assert_allclose(kernel, Matern(nu=1.5)(distances, [[0]])[:, 0], atol=0.02)


def test_logistic_solver_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(2, 1, (300, 4))
    codes = (features[:, :3] + rng.gumbel(size=(300, 3))).argmax(1)
    weights = gaussian_process.solve_logistic(features, codes, np.bincount(codes) / 300, 100)
    expected = LogisticRegression().fit(features, codes).predict_proba(features)
    np.testing.assert_allclose(softmax(features @ weights[:-1] + weights[-1], axis=1), expected, atol=0.01)


def test_shrinking_keeps_temperature_and_prior_weight():
    weights = shrink_pool_weights(np.array([0.0, 1.2, -0.1]), [2, 1], DEFAULT_SHARE_ROWS)
    assert weights == pytest.approx([0.4, 0.8, -0.1])
