import numpy as np
import pytest
from sklearn import metrics

from itp.estimators.model_selection import compute_auc_interval, compute_metrics, split_stratified_folds


def test_metrics_match_sklearn():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 3, 200)
    probabilities = rng.integers(1, 4, (200, 3)) + np.eye(3)[codes]  # with many ties
    probabilities /= probabilities.sum(1, keepdims=True)
    actual = compute_metrics(codes, probabilities)
    assert actual.auc == pytest.approx(metrics.roc_auc_score(codes, probabilities, multi_class="ovr"))
    assert actual.log_loss == pytest.approx(metrics.log_loss(codes, probabilities))
    assert actual.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(codes, probabilities.argmax(1)))
    assert actual.precision == pytest.approx(metrics.precision_score(codes, probabilities.argmax(1), average=None))


def test_duplicates_within_group_do_not_narrow_auc_interval():
    rng = np.random.default_rng(0)
    codes = np.arange(80) % 2
    probability = 1 / (1 + np.exp(-codes - rng.normal(size=80)))
    probabilities, groups = np.column_stack([1 - probability, probability]), np.arange(80).repeat(9)
    interval = compute_auc_interval(codes, probabilities, None, rng)
    assert interval[0] < compute_metrics(codes, probabilities).auc < interval[1]
    assert compute_auc_interval(codes[groups], probabilities[groups], groups, rng) == pytest.approx(interval, abs=0.025)
    assert np.ptp(compute_auc_interval(codes[groups], probabilities[groups], None, rng)) < np.ptp(interval) / 2


def test_folds_are_stratified():
    codes = np.repeat([0, 1, 2], [50, 10, 2])
    folds = split_stratified_folds(codes, None, 5, np.random.default_rng(0))
    assert np.bincount(folds[codes == 1]).tolist() == [2] * 5
    assert len(set(folds[codes == 2])) == 2


@pytest.mark.parametrize("fold_count", [4, 12])
def test_folds_do_not_split_groups(fold_count):
    groups = np.arange(60) % 12
    folds = split_stratified_folds((np.arange(60) > 2).astype(int), groups, fold_count, np.random.default_rng(0))
    assert len(set(folds)) == fold_count
    assert len(set(zip(groups, folds, strict=True))) == 12


@pytest.mark.parametrize("class_count", [2, 4])
def test_f1_and_brier_match_sklearn(class_count):
    rng = np.random.default_rng(class_count)
    codes, probabilities = rng.integers(class_count, size=90), rng.dirichlet(np.ones(class_count), 90)
    actual = compute_metrics(codes, probabilities)
    assert actual.f1 == pytest.approx(metrics.f1_score(codes, probabilities.argmax(1), average=None))
    class_scores = [metrics.brier_score_loss(codes == code, probabilities[:, code]) for code in range(class_count)]
    assert actual.brier == pytest.approx(class_scores[1] if class_count == 2 else sum(class_scores))
