"""The meta-learners of a stack, which combine its members' probabilities."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.special import softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

from itp.engine.combiner import build_pool_terms, fit_pool_weights
from itp.engine.experts.label_experts import ForestExpert
from itp.estimators.forest import fit_trees, pack_forest, predict_forest_proba
from itp.estimators.label_model import shrink_pool_weights
from itp.stored import stored
from itp.vision.members import predict_probabilities

META_LEARNERS = ("weights", "logistic", "forest")
FOREST_TREE_COUNT = 300
LEAF_FRACTION, LEAF_SIZE_RANGE = 1 / 15, (3, 50)  # smaller leaves overfit the members' probabilities
TIE_BREAK_WEIGHT = 1e-3  # weight of the mean probability in a hard vote


class MetaLearner(Protocol):
    """Combines member probabilities, (n_members, n_rows, n_classes), into (n_rows, n_classes)."""

    def __call__(self, member_probs: np.ndarray) -> np.ndarray: ...


@stored("vision.voting_meta_learner")
@dataclass
class VotingMetaLearner:
    hard: bool

    def __call__(self, member_probs: np.ndarray) -> np.ndarray:
        if not self.hard:
            return member_probs.mean(0)
        votes = member_probs.argmax(2)[..., None] == np.arange(member_probs.shape[2])
        return (1 - TIE_BREAK_WEIGHT) * votes.mean(0) + TIE_BREAK_WEIGHT * member_probs.mean(0)


@stored("vision.log_linear_meta_learner")
@dataclass
class LogLinearMetaLearner:
    """A log-linear pool of the members' probabilities, as the engine uses for its experts."""

    weights: np.ndarray  # (n_members + 1,) the last weight is that of the class priors
    class_priors: np.ndarray  # (n_classes,)

    def __call__(self, member_probs: np.ndarray) -> np.ndarray:
        return softmax(np.tensordot(self.weights, _compute_log_terms(member_probs, self.class_priors), 1), axis=1)


@stored("vision.logistic_meta_learner")
@dataclass
class LogisticMetaLearner:
    """Logistic regression on the members' log probabilities."""

    coefficients: np.ndarray  # (n_members * n_classes, n_seen_classes)
    intercepts: np.ndarray
    class_priors: np.ndarray  # (n_classes,)
    seen_classes: np.ndarray  # the classes present in the held-out rows

    def __call__(self, member_probs: np.ndarray) -> np.ndarray:
        logits = (
            np.hstack(list(_compute_log_terms(member_probs, self.class_priors)[:-1])) @ self.coefficients
            + self.intercepts
        )
        return _expand_to_all_classes(softmax(logits, axis=1), self.seen_classes, member_probs)


@stored("vision.forest_meta_learner")
@dataclass
class ForestMetaLearner:
    forest: ForestExpert
    seen_classes: np.ndarray

    def __call__(self, member_probs: np.ndarray) -> np.ndarray:
        return _expand_to_all_classes(
            predict_forest_proba(self.forest, np.hstack(list(member_probs))), self.seen_classes, member_probs
        )


@dataclass
class ExternalMetaLearner:
    """A user-supplied estimator on the concatenated member probabilities."""

    estimator: Any
    seen_classes: np.ndarray

    def __call__(self, member_probs: np.ndarray) -> np.ndarray:
        probs = predict_probabilities(self.estimator, np.hstack(list(member_probs)), len(self.seen_classes))
        return _expand_to_all_classes(probs, self.seen_classes, member_probs)


def fit_meta_learner(
    final_estimator: Any,
    member_probs: np.ndarray,
    codes: np.ndarray,
    class_priors: np.ndarray,
    shares: list[float],
    rng: np.random.Generator,
) -> MetaLearner:
    """Fit a meta-learner on out-of-fold `member_probs` with the true classes `codes`.

    `final_estimator` is one of `META_LEARNERS` or a classifier. `shares` are the members' default weights.
    """
    if final_estimator == "weights":
        weights = fit_pool_weights(_compute_log_terms(member_probs, class_priors), codes)
        if max(shares) > min(shares):  # equal shares carry no knowledge, and would restore a useless member
            weights = shrink_pool_weights(weights, shares, len(codes))
        return LogLinearMetaLearner(weights, class_priors)
    seen_classes, codes = np.unique(codes, return_inverse=True)
    if final_estimator == "logistic":
        model = LogisticRegression(C=0.1, max_iter=2000).fit(
            np.hstack(list(_compute_log_terms(member_probs, class_priors)[:-1])), codes
        )
        logit_mask = np.array([0.0, 1.0]) if len(seen_classes) == 2 else 1.0  # a binary fit has only one logit
        return LogisticMetaLearner(
            model.coef_.T * logit_mask, model.intercept_ * logit_mask, class_priors, seen_classes
        )
    meta_features = np.hstack(list(member_probs))
    if final_estimator == "forest":
        min_leaf_size = int(np.clip(min(LEAF_FRACTION * len(codes), np.bincount(codes).min() / 3), *LEAF_SIZE_RANGE))
        return ForestMetaLearner(
            pack_forest(fit_trees(meta_features, codes, len(seen_classes), FOREST_TREE_COUNT, min_leaf_size, rng)),
            seen_classes,
        )
    return ExternalMetaLearner(clone(final_estimator).fit(meta_features, codes), seen_classes)


def compute_member_weights(meta_learner: MetaLearner, member_probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return member weights that sum to 1: the pool's weights, equal votes, or else permutation importances."""
    weights = np.ones(len(member_probs))
    if isinstance(meta_learner, LogLinearMetaLearner):
        weights = meta_learner.weights[:-1]
    elif not isinstance(meta_learner, VotingMetaLearner):
        baseline_probs, order = meta_learner(member_probs), rng.permutation(member_probs.shape[1])
        for member in range(len(member_probs)):
            shuffled = member_probs.copy()
            shuffled[member] = member_probs[member, order]
            weights[member] = np.abs(meta_learner(shuffled) - baseline_probs).mean()
    return weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))


def _compute_log_terms(member_probs: np.ndarray, class_priors: np.ndarray) -> np.ndarray:
    return build_pool_terms(list(member_probs), class_priors).astype(float)


def _expand_to_all_classes(probs: np.ndarray, seen_classes: np.ndarray, member_probs: np.ndarray) -> np.ndarray:
    """Expand `probs` over `seen_classes` to all classes. The others keep the members' mean probability."""
    full_probs = member_probs.mean(0)
    full_probs[:, seen_classes] = probs * full_probs[:, seen_classes].sum(1, keepdims=True)
    return full_probs
