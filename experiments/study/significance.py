"""Confidence intervals for means and for paired differences."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

CONFIDENCE = 0.95


def compute_margin(values: np.ndarray) -> float:
    """Return the half-width of Student's t interval for the mean of `values`, or NaN for a single value."""
    if len(values) < 2:
        return np.nan
    return stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5


def compare_paired(differences: np.ndarray, lower_is_better: bool) -> dict[str, Any]:
    """Return the mean of `differences` (second minus first), its margin, and which side is significantly better."""
    mean, margin = differences.mean(), compute_margin(differences)
    better = ("second" if (mean < 0) == lower_is_better else "first") if abs(mean) > margin else "neither"
    return {"difference": mean, "margin": margin, "better": better}


def format_mean_and_std(scores: pd.Series, decimals: int = 4) -> str:
    return f"{scores.mean():.{decimals}f}" + (f" ± {scores.std():.{decimals}f}" if len(scores) > 1 else "")
