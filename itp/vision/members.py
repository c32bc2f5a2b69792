"""The members of a stack: their validation, construction and out-of-fold fitting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from itp.columns.frames import InputFrame
from itp.errors import ErrorCode, InputError, check_choice
from itp.estimators import Classifier, Imputer
from itp.estimators.base import NumericEncoder, select_rows
from itp.estimators.forest import TreeClassifier
from itp.estimators.supervised import TableClassifier
from itp.vision.classifiers import Tab2VisualClassifier

BUILT_IN_MEMBERS = ("cnn", "masked", "trees")


@dataclass
class ExternalEstimator:
    """Adapts a third-party classifier. If `numeric_encoder` is None, it receives the frame unchanged."""

    estimator: Any
    numeric_encoder: NumericEncoder | None

    def fit(self, rows: InputFrame, codes: np.ndarray, groups: np.ndarray | None) -> Self:
        self.estimator, self.class_count = clone(self.estimator).fit(self._prepare_input(rows), codes), codes.max() + 1
        return self

    def predict_proba(self, rows: InputFrame) -> np.ndarray:
        return predict_probabilities(self.estimator, self._prepare_input(rows), self.class_count)

    def _prepare_input(self, rows: InputFrame) -> Any:
        if self.numeric_encoder is not None:
            return self.numeric_encoder(rows)
        return rows.frame if rows.void is None else rows.frame.mask(rows.void)


def predict_probabilities(estimator: Any, table: Any, class_count: int) -> np.ndarray:
    """Return `predict_proba`, or one-hot predictions if `estimator` has no such method."""
    if hasattr(estimator, "predict_proba"):
        return np.asarray(estimator.predict_proba(table), float)
    return (np.ravel(estimator.predict(table))[:, None] == np.arange(class_count)).astype(float)


def parse_members(members: Any) -> dict[str, Any]:
    """Validate `members`; return a dict from name to a built-in member's name or an estimator."""
    if not isinstance(members, list | tuple) or not members:
        raise InputError(
            f"members must be a list of names, estimators or (name, estimator) pairs, not {members!r}.",
            code=ErrorCode.INVALID_OPTION,
            option="members",
        )
    members_by_name: dict[str, Any] = {}
    for member in members:
        is_pair = isinstance(member, list | tuple) and len(member) == 2
        name, member = member if is_pair else (member if isinstance(member, str) else type(member).__name__, member)
        if isinstance(member, str):
            check_choice("members", member, BUILT_IN_MEMBERS)
        else:
            check_classifier(member, f"The member {name!r}", "members")
        if str(name) in members_by_name:
            raise InputError(
                f"Two members are named {name!r}. Give each once, or as a (name, estimator) pair.",
                code=ErrorCode.INVALID_OPTION,
                option="members",
            )
        members_by_name[str(name)] = member
    return members_by_name


def check_classifier(estimator: Any, description: str, option: str) -> None:
    is_estimator = not isinstance(estimator, type) and all(
        hasattr(estimator, method) for method in ("fit", "predict", "get_params")
    )
    if not is_estimator or (
        hasattr(estimator, "__sklearn_tags__") and get_tags(estimator).estimator_type == "regressor"
    ):
        raise InputError(
            f"{description} must be a scikit-learn classifier, such as SVC(), not {estimator!r}.",
            code=ErrorCode.INVALID_OPTION,
            option=option,
        )


def make_member(
    member: Any, settings: dict[str, Any], get_numeric_encoder: Callable[[], NumericEncoder]
) -> TableClassifier | ExternalEstimator:
    """Build an unfitted member from the stack's `settings`.

    A user-supplied itp classifier takes only `kinds` and `missing` from them.
    """
    if member == "cnn":  # keeps its default effort, which only affects imputation
        return Tab2VisualClassifier(**{name: value for name, value in settings.items() if name != "effort"})
    if isinstance(member, str):
        return Classifier(**settings) if member == "masked" else TreeClassifier(**settings)
    if isinstance(member, TableClassifier):
        schema_options = {
            name: {**(settings[name] or {}), **(getattr(member, name) or {})} for name in ("kinds", "missing")
        }
        return clone(member).set_params(**schema_options)
    return ExternalEstimator(member, None if _accepts_frames(member) else get_numeric_encoder())


def _accepts_frames(estimator: Any) -> bool:
    while isinstance(estimator, Pipeline):
        estimator = estimator[0]
    if isinstance(estimator, Imputer):  # its output may still contain strings
        return False
    accepts_strings = hasattr(estimator, "__sklearn_tags__") and get_tags(estimator).input_tags.string
    return accepts_strings or isinstance(estimator, ColumnTransformer)


def fit_member(
    member: Any, rows: InputFrame, codes: np.ndarray, fold_of_row: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """Fit `member` on all rows; return out-of-fold probabilities for the rows with `fold_of_row >= 0`."""
    is_held_out = fold_of_row >= 0
    if is_held_out.any() and hasattr(member, "fit_in_folds"):
        return member.fit_in_folds(rows, codes, fold_of_row, groups)[is_held_out]
    probs = np.zeros((len(rows), codes.max() + 1))
    for fold in range(fold_of_row.max() + 1):
        in_fold = fold_of_row == fold
        member.fit(select_rows(rows, ~in_fold), codes[~in_fold], None if groups is None else groups[~in_fold])
        probs[in_fold] = member.predict_proba(select_rows(rows, in_fold))
    member.fit(rows, codes, groups)
    return probs[is_held_out]
