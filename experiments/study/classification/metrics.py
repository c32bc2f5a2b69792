"""Metrics of a classifier's probabilities."""

import numpy as np
from scipy.stats import rankdata
from sklearn.metrics import precision_recall_fscore_support


def compute_auc(codes: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the one-vs-rest AUC, averaged over the classes that occur."""
    return float(compute_row_aucs(codes, probabilities).mean())


def compute_row_aucs(codes: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return each row's contribution to the AUC. Their mean is the AUC, and their standard error is DeLong's."""
    present = np.unique(codes)
    if len(present) < 2:
        raise ValueError("The test rows have one class, and an AUC needs two. Test on more rows.")
    contributions = np.zeros((len(present), len(codes)))
    for contribution, level in zip(contributions, present, strict=True):
        is_positive, ranks = codes == level, rankdata(probabilities[:, level])
        # DeLong's placement value: the fraction of the opposite class that this row is ranked correctly against.
        contribution[is_positive] = (ranks[is_positive] - rankdata(ranks[is_positive])) / (~is_positive).sum()
        contribution[~is_positive] = 1 - (ranks[~is_positive] - rankdata(ranks[~is_positive])) / is_positive.sum()
        area = contribution[is_positive].mean()
        contribution[:] = area + (contribution - area) / np.where(
            is_positive, is_positive.mean(), 1 - is_positive.mean()
        )
    return contributions.mean(0)


def compute_scores(codes: np.ndarray, probabilities: np.ndarray, positive: int | None) -> dict[str, float]:
    """Return the metrics. Precision, recall and F1 are those of `positive`, or macro averages if it is None."""
    present = np.unique(codes)
    by_class = precision_recall_fscore_support(codes, probabilities.argmax(1), labels=present, zero_division=0)[:3]
    class_selector = slice(None) if positive is None else present == positive
    squared_errors = (probabilities - np.eye(probabilities.shape[1])[codes]) ** 2
    return {
        "auc": compute_auc(codes, probabilities),
        **{
            name: float(values[class_selector].mean())
            for name, values in zip(("precision", "recall", "f1"), by_class, strict=True)
        },
        "macro_f1": float(by_class[2].mean()),
        "brier": float(squared_errors.sum(1).mean() if positive is None else squared_errors[:, positive].mean()),
    }


def find_positive_class(codes: np.ndarray) -> int | None:
    """Return the rarer of two classes (the second on a tie), or None unless there are exactly two."""
    counts = np.bincount(codes)
    return int(counts[1] <= counts[0]) if len(counts) == 2 else None
