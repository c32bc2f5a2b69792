"""A random forest that is stored as plain arrays, for the stack and for feature importances."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from itp.columns.series import Level
from itp.config import make_rng
from itp.engine.experts.label_experts import MAX_LEAF_ENTRIES, ForestExpert, flatten_trees
from itp.engine.runtime import run_parallel
from itp.estimators.base import NumericEncoder
from itp.estimators.supervised import TableClassifier
from itp.stored import stored
from itp.tasks.predict import MAX_ROWS_PER_CHUNK

TREE_COUNTS = {"quick": 60, "normal": 300, "best": 800}
MAX_BOOTSTRAP_ROWS = 5000  # per tree; bounds the fit time and the file size


@stored("estimators.saved_trees")
@dataclass
class SavedTrees:
    numeric_encoder: NumericEncoder
    forest: ForestExpert
    importances: np.ndarray  # (n_columns,) in schema order
    label: str
    classes: list[Level]
    dtype: str
    has_feature_names: bool


class TreeClassifier(TableClassifier):
    """The stack member "trees". `feature_importances_` is each column's normalised decrease in Gini impurity.

    The parameters are those of `itp.Classifier`.
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        self.fit_in_folds(X, y, None)
        return self

    def fit_in_folds(self, X: Any, y: Any, fold_of_row: np.ndarray | None, groups: Any = None) -> np.ndarray:
        """See `Classifier.fit_in_folds`. Each tree is trained without one fold and predicts that fold."""
        rng = make_rng(self._make_settings().random_state)
        rows, schema, codes = self._validate_classification_data(X, y)
        self.numbers_ = NumericEncoder.fit(schema, rows)
        matrix, probs = self.numbers_(rows), np.zeros((len(rows), len(self.classes_)))
        folds = [rows.totals] if fold_of_row is None else [fold_of_row == k for k in range(fold_of_row.max() + 1)]
        trees, trees_per_fold = [], max(TREE_COUNTS[self.effort] // len(folds), 10)
        for is_held_out in folds:
            is_training = ~is_held_out & ~rows.totals
            fold_trees = fit_trees(matrix[is_training], codes[is_training], len(self.classes_), trees_per_fold, 2, rng)
            probs[is_held_out] = predict_forest_proba(pack_forest(fold_trees), matrix[is_held_out])
            trees += fold_trees
        self.forest_ = pack_forest(trees)
        gains = self.numbers_.sum_by_column(np.sum([tree.compute_feature_importances(False) for tree in trees], axis=0))
        self.feature_importances_ = gains / (gains.sum() or 1)
        return probs

    def predict_proba(self, X: Any) -> np.ndarray:
        rows = self._validate_input(X, reset=False)
        return predict_forest_proba(self.forest_, self.numbers_(rows))

    def _to_saved(self) -> SavedTrees:
        return SavedTrees(self.numbers_, self.forest_, self.feature_importances_, *self._export_metadata())

    @classmethod
    def _from_saved(cls, saved: SavedTrees) -> Self:
        classifier = cls()
        classifier.numbers_, classifier.forest_, classifier.feature_importances_ = (
            saved.numeric_encoder,
            saved.forest,
            saved.importances,
        )
        classifier._restore_metadata(
            saved.numeric_encoder.schema, saved.label, saved.classes, saved.dtype, saved.has_feature_names
        )
        return classifier


def fit_trees(
    matrix: np.ndarray,
    codes: np.ndarray,
    class_count: int,
    tree_count: int,
    min_leaf_size: int,
    rng: np.random.Generator,
) -> list[Any]:
    """Fit `tree_count` trees on bootstrap samples, with at least `min_leaf_size` distinct rows per leaf."""
    matrix, sample_size = matrix.astype(np.float32), min(len(matrix), MAX_BOOTSTRAP_ROWS)
    min_leaf_size = max(min_leaf_size, sample_size * class_count // (2 * MAX_LEAF_ENTRIES))

    def fit_tree(seed: int) -> Any:
        rows, sample_weights = np.unique(make_rng(seed).integers(len(matrix), size=sample_size), return_counts=True)
        tree = DecisionTreeRegressor(min_samples_leaf=min_leaf_size, max_features="sqrt", random_state=seed)
        # Squared error on one-hot targets equals the Gini criterion.
        return tree.fit(
            matrix[rows], codes[rows, None] == np.arange(class_count), sample_weights, check_input=False
        ).tree_

    return run_parallel([partial(fit_tree, seed) for seed in rng.integers(2**31, size=tree_count).tolist()])


def pack_forest(trees: list[Any]) -> ForestExpert:
    """Pack `trees` into a `ForestExpert` that predicts from a plain matrix, so it has no target or input columns."""
    return ForestExpert(-1, [], *flatten_trees(trees))


def predict_forest_proba(forest: ForestExpert, matrix: np.ndarray) -> np.ndarray:
    tasks = [
        partial(forest.predict_proba, matrix[start : start + MAX_ROWS_PER_CHUNK])
        for start in range(0, len(matrix), MAX_ROWS_PER_CHUNK)
    ]
    return np.vstack(run_parallel(tasks) or [np.zeros((0, forest.leaves.shape[1]))])
