"""`StackedClassifier`, which combines several classifiers by voting or by out-of-fold stacking."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from itp.columns.frames import InputFrame
from itp.columns.redaction import export_column_settings
from itp.columns.schema import Schema
from itp.columns.series import Level
from itp.config import make_rng
from itp.errors import ErrorCode, InputError, check_choice
from itp.estimators import Classifier
from itp.estimators.base import NumericEncoder, select_rows
from itp.estimators.forest import SavedTrees, TreeClassifier
from itp.estimators.model_selection import resolve_kinds, split_inner_folds
from itp.estimators.supervised import SavedClassifier, TableClassifier
from itp.serialization import read_model
from itp.stored import stored
from itp.vision.classifiers import SavedImageClassifier, VisualClassifier
from itp.vision.members import (
    BUILT_IN_MEMBERS,
    ExternalEstimator,
    check_classifier,
    fit_member,
    make_member,
    parse_members,
)
from itp.vision.meta_learners import (
    META_LEARNERS,
    ExternalMetaLearner,
    MetaLearner,
    VotingMetaLearner,
    compute_member_weights,
    fit_meta_learner,
)

# The loader for each type of saved member.
MEMBER_LOADERS: dict[type, Callable[[Any], TableClassifier]] = {
    SavedClassifier: Classifier._from_saved,
    SavedImageClassifier: VisualClassifier._from_saved,
    SavedTrees: TreeClassifier._from_saved,
}
COMBINE_MODES = ("stack", "soft", "hard")
MASKED_SHARE = 6.0  # the default weight of an `itp.Classifier`, which is an ensemble itself; other members have 1


@stored("vision.saved_stack")
@dataclass
class SavedStack:
    """The contents of a stack's model file."""

    members: dict[str, Any]  # each member's saved form, by name
    meta_learner: Any
    weights: np.ndarray  # (n_members,)
    row_count: int  # training rows
    settings: dict[str, Any]
    schema: Schema
    label: str
    classes: list[Level]
    dtype: str
    has_feature_names: bool


@dataclass(kw_only=True, repr=False, eq=False)
class StackedClassifier(TableClassifier):
    """A scikit-learn classifier that combines several classifiers by stacking or voting.

    Parameters
    ----------
    members : sequence, default=("cnn", "masked", "trees")
        Built-in names, scikit-learn classifiers, or (name, classifier) pairs. "cnn" is `Tab2VisualClassifier`,
        "masked" is `itp.Classifier` and "trees" is a random forest. A member that needs numeric input gets the
        table encoded as numbers.
    combine : {"stack", "soft", "hard"}, default="stack"
        "stack" fits a meta-learner on out-of-fold probabilities, "soft" averages them and "hard" counts votes.
        With "hard", `predict_proba` returns the vote fractions.
    final_estimator : {"weights", "logistic", "forest"} or classifier, default="weights"
        The meta-learner for `combine="stack"`. "weights" is a log-linear pool with one weight per member.
    folds : int, optional
        The number of folds. The default is 5, or from 2,500 rows the fewest that hold out 1,000 rows, each
        being at most a tenth of the table.
    effort, kinds, missing, device, random_state : optional
        As in `itp.Classifier`.

    Attributes
    ----------
    members_ : dict
        The fitted members by name. A third-party one is in `members_[name].estimator`.
    weights_ : Series
        The weight of each member by name. They sum to 1.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    label_ : str
        The name of `y`, or "label" if it had none.
    n_rows_ : int
        The number of training rows.
    schema_ : Schema
        The columns and their kinds.
    n_features_in_ : int
        The number of columns given to `fit`.
    feature_names_in_ : ndarray of shape (n_columns,)
        The column names, if all are strings.

    Examples
    --------
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from itp.vision import StackedClassifier
    >>> X = [[fever] for fever in (36.5, 36.8, 39.2, 39.6) * 8]
    >>> y = ["well", "well", "ill", "ill"] * 8
    >>> stack = StackedClassifier(["trees", ("bayes", GaussianNB())], effort="quick").fit(X, y)
    >>> stack.predict([[36.5], [39.6]]).tolist()
    ['well', 'ill']
    >>> stack.recombined("soft").weights_.to_dict()
    {'trees': 0.5, 'bayes': 0.5}
    """

    members: Sequence[Any] = field(default=BUILT_IN_MEMBERS, kw_only=False)
    combine: str = "stack"
    final_estimator: Any = "weights"
    folds: int | None = None

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        self._check_params()
        member_specs, seed = parse_members(self.members), self._make_settings().random_state
        rows, schema, codes = self._validate_classification_data(X, y)
        groups = self._validate_groups(groups, rows)
        # Resolved once, so that every member and fold infers the same column kinds.
        schema_options = {
            "kinds": resolve_kinds(schema, self._get_schema_options(rows)["kinds"]),
            "missing": self.missing,
        }
        settings = {**schema_options, "effort": self.effort, "device": self.device, "random_state": seed}
        keep_mask = ~rows.totals
        rows, codes, groups = (
            select_rows(rows, keep_mask),
            codes[keep_mask],
            None if groups is None else groups[keep_mask],
        )

        fold_of_row = np.full(len(rows), -1)
        if self.combine == "stack":
            fold_of_row = split_inner_folds(codes, groups, self.folds, make_rng(seed))
        get_numeric_encoder = cache(lambda: NumericEncoder.fit(schema, rows))
        # itp classifiers, and an `ExternalEstimator` around each other member
        self.members_: dict[str, Any] = {
            name: make_member(member, settings, get_numeric_encoder) for name, member in member_specs.items()
        }
        member_probs = np.array(
            [fit_member(member, rows, codes, fold_of_row, groups) for member in self.members_.values()]
        )
        self.n_rows_, self._class_priors = len(rows), np.bincount(codes) / len(rows)
        self._held_out = (member_probs, codes[fold_of_row >= 0]) if self.combine == "stack" else None
        return self._fit_combination()

    def recombined(self, combine: str = "stack", final_estimator: Any = "weights") -> Self:
        """Return a copy that combines the same members differently, without refitting them.

        Parameters
        ----------
        combine : {"stack", "soft", "hard"}, default="stack"
            "stack" fits a meta-learner on out-of-fold probabilities, "soft" averages them and "hard" counts votes.
            With "hard", `predict_proba` returns the vote fractions.
        final_estimator : {"weights", "logistic", "forest"} or classifier, default="weights"
            The meta-learner for `combine="stack"`. "weights" is a log-linear pool with one weight per member.

        Returns
        -------
        StackedClassifier
            A fitted classifier that shares its members with this one.

        Raises
        ------
        InputError
            If `combine` is "stack" and this classifier was loaded from a file or fitted as a vote.
        """
        check_is_fitted(self)
        other = copy(self).set_params(combine=combine, final_estimator=final_estimator)
        other._check_params()
        if combine == "stack" and self._held_out is None:
            raise InputError(
                "combine='stack' needs out-of-fold probabilities, which a vote or a loaded stack does not have. "
                "Refit with combine='stack'.",
                code=ErrorCode.INVALID_OPTION,
                option="combine",
            )
        return other._fit_combination()

    def member_proba(self, X: Any) -> dict[str, np.ndarray]:
        """Predict the probability of each class with each member.

        Parameters
        ----------
        X : DataFrame, Table or array-like of shape (n_rows, n_columns)
            Rows with the columns given to `fit`, in the same order.

        Returns
        -------
        dict of str to ndarray of shape (n_rows, n_classes)
            The probabilities by member name, in the order of `classes_`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or the columns differ from those given to `fit`.
        """
        rows = self._validate_member_input(X)
        empty_probs = np.zeros((0, len(self.classes_)))
        return {
            name: member.predict_proba(rows) if len(rows) else empty_probs for name, member in self.members_.items()
        }

    def predict_proba(self, X: Any) -> np.ndarray:
        member_probs = np.array(list(self.member_proba(X).values()))
        return self.final_(member_probs) if member_probs.size else member_probs[0]

    @property
    def feature_importances_(self) -> np.ndarray:
        """The impurity-based importance of each column, from the member "trees"."""
        for member in self.members_.values():
            if isinstance(member, TreeClassifier):
                return member.feature_importances_
        raise AttributeError("feature_importances_ are those of the member 'trees', which is not in members.")

    def _to_saved(self) -> SavedStack:
        external_parts = [
            f"the member {name!r}" for name, member in self.members_.items() if isinstance(member, ExternalEstimator)
        ]
        if external_parts := external_parts + ["its final estimator"] * isinstance(self.final_, ExternalMetaLearner):
            raise InputError(
                f"The stack cannot be saved: {external_parts[0]} is a third-party estimator, and a model file "
                "contains no code. Use only built-in members and meta-learners, or serialise the stack with pickle.",
                code=ErrorCode.UNWRITABLE_OUTPUT,
            )
        members = {name: member._to_saved() for name, member in self.members_.items()}
        settings = {"combine": self.combine, "folds": self.folds, "effort": self.effort}
        settings |= {"random_state": self._make_settings().random_state} | export_column_settings(
            self.schema_, self.kinds
        )
        if self.combine == "stack":
            settings["final_estimator"] = self.final_estimator if isinstance(self.final_estimator, str) else "weights"
        weights = self.weights_.to_numpy()
        return SavedStack(members, self.final_, weights, self.n_rows_, settings, self.schema_, *self._export_metadata())

    @classmethod
    def _from_saved(cls, saved: SavedStack) -> Self:
        loaders = MEMBER_LOADERS | {SavedStack: cls._from_saved}
        members = {name: loaders[type(member)](member) for name, member in saved.members.items()}
        stack = cls(list(members.items()), **saved.settings)
        stack.members_, stack.final_, stack.n_rows_, stack._held_out = (
            members,
            saved.meta_learner,
            saved.row_count,
            None,
        )
        stack.weights_ = pd.Series(saved.weights, list(members))
        stack._restore_metadata(saved.schema, saved.label, saved.classes, saved.dtype, saved.has_feature_names)
        return stack

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a `StackedClassifier` from a model file.

        Parameters
        ----------
        path : str or Path
            The model file.

        Returns
        -------
        StackedClassifier
            The fitted classifier.

        Raises
        ------
        InputError
            If the file is missing, damaged or holds another kind of model.
        """
        return cls._from_saved(read_model(path, SavedStack))

    def _check_params(self) -> None:
        check_choice("combine", self.combine, COMBINE_MODES)
        if isinstance(self.final_estimator, str):
            check_choice("final_estimator", self.final_estimator, META_LEARNERS)
        else:
            check_classifier(self.final_estimator, "final_estimator", "final_estimator")
        if self.folds is not None and not (isinstance(self.folds, Integral) and self.folds >= 2):
            raise InputError(
                f"folds must be an integer of at least 2, or None, not {self.folds!r}.",
                code=ErrorCode.INVALID_OPTION,
                option="folds",
            )

    def _validate_member_input(self, X: Any) -> InputFrame:
        """Validate `X` and apply the fitted column names, so that members do not repeat a mismatch warning."""
        rows = self._validate_input(X, reset=False)
        return replace(rows, frame=rows.frame.set_axis([column.name for column in self.schema_.columns], axis=1))

    def _fit_combination(self) -> Self:
        rng = make_rng(self._make_settings().random_state)
        member_probs, codes = self._held_out or (np.zeros((len(self.members_), 0, 0)), np.zeros(0))
        self.final_: MetaLearner = VotingMetaLearner(hard=self.combine == "hard")
        if self.combine == "stack" and len(codes):  # without held-out rows, keep the soft vote
            shares = [MASKED_SHARE if isinstance(member, Classifier) else 1.0 for member in self.members_.values()]
            self.final_ = fit_meta_learner(self.final_estimator, member_probs, codes, self._class_priors, shares, rng)
        self.weights_ = pd.Series(compute_member_weights(self.final_, member_probs, rng), list(self.members_))
        return self
