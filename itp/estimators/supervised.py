"""`Classifier` and `Regressor`, and the base classes of all supervised estimators."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted

from itp.columns.encoding import CategoryColumn, Column, infer_number_step
from itp.columns.frames import InputFrame
from itp.columns.redaction import export_column_settings
from itp.columns.schema import Schema
from itp.columns.series import Level, RawColumn, to_level
from itp.config import make_rng
from itp.errors import ErrorCode, InputError
from itp.estimators.base import TableEstimator, select_rows
from itp.estimators.label_model import LabelModel, fit_label_model, fit_label_model_in_folds
from itp.estimators.model_selection import encode_groups, split_inner_folds
from itp.serialization import read_model, write_model
from itp.stored import stored

MAX_CLASSES = 2000


class SupervisedEstimator(TableEstimator):
    reads_text = False  # whether free text is a feature

    def _validate_training_data(self, X: Any, y: Any) -> tuple[InputFrame, Schema, np.ndarray]:
        rows = self._validate_input(X, reset=True)
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None.",
                code=ErrorCode.INVALID_INPUT,
                option="y",
            )
        y = column_or_1d(np.asarray(y), warn=True)
        check_consistent_length(rows.frame, y)
        if rows.totals.any():  # total rows are not trained on, and "Total" must not become a class
            y = y[np.where(rows.totals, rows.totals.argmin(), np.arange(len(y)))]
        raw = RawColumn(pd.Series(y))
        if (blank := raw.blank | raw.marked).any():
            raise InputError(
                f"y is blank (NaN, '' or '?') at position {blank.argmax()}. Remove the rows that have no label.",
                code=ErrorCode.INVALID_VALUE,
                position=int(blank.argmax()),
                option="y",
            )
        return rows, self._detect_schema(rows, y).require_modelled(accept_text=self.reads_text), y


@stored("estimators.saved_classifier")
@dataclass
class SavedClassifier:
    """The contents of a classifier's model file."""

    model: LabelModel
    label: str
    classes: list[Level]
    dtype: str  # of `classes_`
    has_feature_names: bool
    settings: dict[str, Any]


class TableClassifier(ClassifierMixin, SupervisedEstimator):
    """Base class of itp's classifiers, with `classes_`, `label_`, `schema_`, `predict_proba` and `save`."""

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the classifier.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            The training rows: numbers, categories and dates, which may have gaps.
        y : array-like of shape (n_rows,)
            The class labels: strings, booleans, integers or dates. None may be blank.
        groups : array-like of shape (n_rows,), optional
            A group label per row, such as a patient id. Internal validation splits keep each group together.

        Returns
        -------
        Self
            The fitted estimator.

        Raises
        ------
        InputError
            If a parameter is invalid or the data cannot be used.
        """
        raise NotImplementedError

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            Rows with the columns given to `fit`, in the same order.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The probabilities, in the order of `classes_`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or the columns differ from those given to `fit`.
        """
        raise NotImplementedError

    def _to_saved(self) -> Any:
        """Return the serialisable dataclass that the model file contains."""
        raise NotImplementedError

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class of each row.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            Rows with the columns given to `fit`, in the same order.

        Returns
        -------
        ndarray of shape (n_rows,)
            Labels from `classes_`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or the columns differ from those given to `fit`.
        """
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]

    def save(self, path: str | Path) -> None:
        """Write a model file. It contains no training rows, and loading it executes no code.

        Parameters
        ----------
        path : str or Path
            The model file.

        Raises
        ------
        NotFittedError
            If `fit` has not been called.
        InputError
            If the file cannot be written, or the classifier contains a third-party estimator.
        """
        check_is_fitted(self)
        write_model(self._to_saved(), path)

    def _validate_classification_data(self, X: Any, y: Any) -> tuple[InputFrame, Schema, np.ndarray]:
        """Set `schema_`, `classes_` and `label_`; return the rows, the schema and each label's class index."""
        name = getattr(y, "name", None)
        rows, self.schema_, y = self._validate_training_data(X, y)
        self.classes_, codes = _encode_classes(y)
        self.label_ = "label" if name in (None, "") else str(name)
        return rows, self.schema_, codes

    def _validate_groups(self, groups: Any, rows: InputFrame) -> np.ndarray | None:
        """Encode `groups` as integers from 0; return None if no two rows share a group."""
        if groups is None:
            return None
        if np.shape(groups) != (len(rows),):
            raise InputError(
                f"groups must have one value for each of the {len(rows):,} rows, not {np.shape(groups)}.",
                code=ErrorCode.INVALID_OPTION,
                option="groups",
            )
        group_codes = encode_groups(pd.Series(np.asarray(groups)))
        return group_codes if group_codes.max() + 1 < len(rows) else None

    def _export_metadata(self) -> tuple[str, list[Level], str, bool]:
        """Return the arguments of `_restore_metadata` that follow the schema.

        Classes of a dtype that NumPy cannot parse from strings are stored with dtype object.
        """
        classes = [to_level(level.decode("latin-1") if isinstance(level, bytes) else level) for level in self.classes_]
        dtype = "object" if self.classes_.dtype.kind in "mS" else str(self.classes_.dtype)
        return self.label_, classes, dtype, hasattr(self, "feature_names_in_")

    def _restore_metadata(
        self, schema: Schema, label: str, classes: list[Level], dtype: str, has_feature_names: bool
    ) -> None:
        self.schema_, self.label_, self.classes_ = schema, label, np.array(classes, dtype)
        self.n_features_in_ = len(schema.columns)
        if has_feature_names:
            self.feature_names_in_ = np.array([column.name for column in schema.columns], object)


class Classifier(TableClassifier):
    """A scikit-learn classifier for tables of numbers, categories and dates that may have gaps.

    It needs no encoder, scaler or imputer before it, and stores no training rows.

    Parameters
    ----------
    effort : {"quick", "normal", "best"}, default="normal"
        The trade-off between fit time and accuracy.
    kinds : dict, optional
        Column kinds by column name, such as `{"zip": "category"}`. The other columns' kinds are inferred.
    missing : dict, optional
        The codes that mean "unknown" by column name, such as `{"age": [-1]}`.
    device : str, default="auto"
        The PyTorch device, such as "cpu" or "cuda".
    random_state : int, RandomState or None, default=0
        The seed. One seed gives one result on one machine.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    label_ : str
        The name of `y`, or "label" if it had none.
    schema_ : Schema
        The columns and their kinds.
    n_features_in_ : int
        The number of columns given to `fit`.
    feature_names_in_ : ndarray of shape (n_columns,)
        The column names, if all are strings.

    Examples
    --------
    >>> import itp
    >>> X = [[fever] for fever in (36.5, 36.8, 39.2, 39.6) * 8]
    >>> y = ["well", "well", "ill", "ill"] * 8
    >>> classifier = itp.Classifier(effort="quick").fit(X, y)
    >>> classifier.predict([[36.5], [39.6]]).tolist()
    ['well', 'ill']
    """

    reads_text = True

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        settings = self._make_settings()
        rows, schema, codes = self._validate_classification_data(X, y)
        groups, fit_args = (
            self._validate_groups(groups, rows),
            (schema, rows, self._make_label_column(), codes.astype(float), settings),
        )
        if (
            groups is not None
            and (folds := split_inner_folds(codes, groups, None, make_rng(settings.random_state))).max() >= 0
        ):
            self.model_ = fit_label_model_in_folds(*fit_args, folds)[0]
        else:
            self.model_ = fit_label_model(*fit_args)
        return self

    def fit_in_folds(self, X: Any, y: Any, fold_of_row: np.ndarray, groups: Any = None) -> np.ndarray:
        """Fit the classifier, and return out-of-fold probabilities.

        `fit` also cross-validates, to weight the experts, so this costs about the same.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            The training rows: numbers, categories and dates, which may have gaps.
        y : array-like of shape (n_rows,)
            The class labels: strings, booleans, integers or dates. None may be blank.
        fold_of_row : ndarray of shape (n_rows,)
            The fold of each row, numbered from 0, or -1 for a row that is never held out.
        groups : array-like of shape (n_rows,), optional
            Unused, because no other rows are held out. `fold_of_row` should keep each group together.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            Each row's probabilities from a model that was not trained on its fold. Rows of fold -1 get zeros.

        Raises
        ------
        InputError
            If a parameter is invalid or the data cannot be used.
        """
        settings = self._make_settings()
        rows, schema, codes = self._validate_classification_data(X, y)
        self.model_, models = fit_label_model_in_folds(
            schema, rows, self._make_label_column(), codes.astype(float), settings, fold_of_row
        )
        probs = np.zeros((len(rows), len(self.classes_)))
        for fold, model in enumerate(models):
            probs[fold_of_row == fold] = self._predict_model_proba(model, select_rows(rows, fold_of_row == fold))
        return probs

    def predict_proba(self, X: Any) -> np.ndarray:
        rows = self._validate_input(X, reset=False)
        return self._predict_model_proba(self.model_, rows)

    @property
    def n_rows_(self) -> int:
        """The number of training rows."""
        return self.model_.engine.binnings[-1].value_count

    def _to_saved(self) -> SavedClassifier:
        settings = {"effort": self.effort, "random_state": self._make_settings().random_state}
        return SavedClassifier(
            self.model_, *self._export_metadata(), settings | export_column_settings(self.schema_, self.kinds)
        )

    @classmethod
    def _from_saved(cls, saved: SavedClassifier) -> Self:
        classifier = cls(**saved.settings)
        classifier.model_ = saved.model
        classifier._restore_metadata(
            saved.model.schema, saved.label, saved.classes, saved.dtype, saved.has_feature_names
        )
        return classifier

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a `Classifier` from a model file.

        Parameters
        ----------
        path : str or Path
            The model file.

        Returns
        -------
        Classifier
            The fitted classifier.

        Raises
        ------
        InputError
            If the file is missing, damaged or holds another kind of model.
        """
        return cls._from_saved(read_model(path, SavedClassifier))

    def _make_label_column(self) -> Column:
        return CategoryColumn(self.label_, "category", len(self.classes_), step=1.0, levels=self._export_metadata()[1])

    def _predict_model_proba(self, model: LabelModel, rows: InputFrame) -> np.ndarray:
        probs = model.predict_label(rows, lambda distribution: distribution.probs).reshape(
            len(rows), len(self.classes_)
        )
        return probs / probs.sum(1, keepdims=True)


def _encode_classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes and each label's index among them."""
    if y.dtype.kind == "f" and not (np.isfinite(y) & (y == np.rint(y))).all():
        raise InputError(
            "Unknown label type: y is continuous. Use itp.Regressor, or pass the classes as text.",
            code=ErrorCode.INVALID_VALUE,
            option="y",
        )
    try:
        classes, codes = np.unique(y, return_inverse=True)
    except TypeError:
        raise InputError(
            "Unknown label type: y mixes text with other values. Pass all the classes as text.",
            code=ErrorCode.INVALID_VALUE,
            option="y",
        ) from None
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"y has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. Merge the rare ones.",
            code=ErrorCode.LIMIT_EXCEEDED,
            option="y",
        )
    return classes, codes


class Regressor(RegressorMixin, SupervisedEstimator):
    """A scikit-learn regressor for tables of numbers, categories and dates that may have gaps.

    It needs no encoder, scaler or imputer before it, and stores no training rows.

    Parameters
    ----------
    effort : {"quick", "normal", "best"}, default="normal"
        The trade-off between fit time and accuracy.
    kinds : dict, optional
        Column kinds by column name, such as `{"zip": "category"}`. The other columns' kinds are inferred.
    missing : dict, optional
        The codes that mean "unknown" by column name, such as `{"age": [-1]}`.
    device : str, default="auto"
        The PyTorch device, such as "cpu" or "cuda".
    random_state : int, RandomState or None, default=0
        The seed. One seed gives one result on one machine.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns given to `fit`.
    feature_names_in_ : ndarray of shape (n_columns,)
        The column names, if all are strings.

    Examples
    --------
    >>> import itp
    >>> X, y = [["small"], ["large"]] * 20, [10.0, 30.0] * 20
    >>> itp.Regressor(effort="quick").fit(X, y).predict([["large"]]).round(-1).tolist()
    [30.0]
    """

    reads_text = True

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the regressor.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            The training rows: numbers, categories and dates, which may have gaps.
        y : array-like of shape (n_rows,)
            The target values, which must be finite numbers.

        Returns
        -------
        Self
            The fitted estimator.

        Raises
        ------
        InputError
            If a parameter is invalid or the data cannot be used.
        """
        settings = self._make_settings()
        rows, schema, y = self._validate_training_data(X, y)
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        self.model_ = fit_label_model(
            schema, rows, Column("label", "number", step=infer_number_step(y, np.float64)), y, settings
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each row.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            Rows with the columns given to `fit`, in the same order.

        Returns
        -------
        ndarray of shape (n_rows,)
            The mean of each row's predictive distribution.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or the columns differ from those given to `fit`.
        """
        rows = self._validate_input(X, reset=False)
        return self.model_.predict_label(rows, lambda distribution: distribution.estimate_mean())


def compute_permutation_losses(
    classifier: TableClassifier,
    rows: pd.DataFrame,
    labels: np.ndarray,
    donors: pd.DataFrame,
    columns: Sequence[Any],
) -> np.ndarray:
    """Return (n_rows, n_columns): the increase in a row's log loss when one cell is replaced from `donors`."""
    rows, donors = rows.reset_index(drop=True), donors.reset_index(drop=True)
    variants = [rows]
    for name in columns:
        variants.append(rows.copy())
        variants[-1][name] = donors[name]
    probs = classifier.predict_proba(pd.concat(variants)).reshape(len(variants), len(rows), -1)
    losses = -np.log((probs * (labels[:, None] == classifier.classes_)).sum(2).clip(1e-15))
    return (losses[1:] - losses[0]).T
