"""Out-of-fold predictions and feature importances of the classifiers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import itp
from itp.estimators.forest import TreeClassifier
from itp.estimators.supervised import compute_permutation_losses

CLASSIFIERS = [itp.Classifier(effort="quick"), TreeClassifier(effort="quick")]


@pytest.mark.parametrize("classifier", CLASSIFIERS, ids=lambda classifier: type(classifier).__name__)
def test_out_of_fold_predictions_exclude_own_fold(classifier):
    rng = np.random.default_rng(0)
    person = np.arange(300) % 60
    rows, labels = rng.normal(size=(60, 4))[person], rng.integers(0, 2, 60)[person]
    folds = person % 4 - 1
    probabilities = classifier.fit_in_folds(rows, labels, folds)
    assert not probabilities[folds < 0].any()
    assert roc_auc_score(labels[folds >= 0], probabilities[folds >= 0, 1]) < 0.7
    assert roc_auc_score(labels, classifier.fit_in_folds(rows, labels, np.arange(300) // 100)[:, 1]) > 0.9
    assert classifier.score(rows, labels) > 0.9


def test_tree_and_permutation_importances_rank_informative_column_first(people_with_gaps):
    rows = people_with_gaps.dropna(subset="team")
    X, y = rows.drop(columns="team"), rows["team"].to_numpy(str)
    trees = TreeClassifier(effort="quick").fit(X[:200], y[:200])
    importances = pd.Series(trees.feature_importances_, X.columns)
    assert (importances.idxmax(), importances["customer_id"], importances.sum()) == ("city", 0, pytest.approx(1))
    losses = compute_permutation_losses(trees, X[200:], y[200:], X[200:][::-1], ["height", "city", "note"]).mean(0)
    assert losses[1] > 0.3 > abs(losses[0]) > losses[2] == 0
