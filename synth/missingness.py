"""Missingness mechanisms: none, at random (MCAR), dependent on other columns (MAR) or on the value (MNAR)."""

import numpy as np
import pandas as pd

from synth.validation import check_fraction, match_choice

MECHANISMS = ("NoNaN", "MCAR", "MAR", "MNAR")
# The change in log odds from the lowest rank to the highest, about 1.7 per standard deviation.
LOGISTIC_SLOPE = 6.0
COVARIATE_FRACTION = 0.3
COVARIATES_PER_COLUMN = 3
UNIFORM_RANKS = (np.arange(1000) + 0.5) / 1000


def compute_logistic_probability(rank: np.ndarray, rate: float, population: np.ndarray = UNIFORM_RANKS) -> np.ndarray:
    """Return a probability that is logistic in `rank`, in [0, 1], and has the mean `rate` over `population`."""

    def compute_probability(ranks: np.ndarray, offset: float) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh((LOGISTIC_SLOPE * ranks + offset) / 2)

    low, high = -50.0, 50.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if compute_probability(population, middle).mean() < rate else (low, middle)
    return compute_probability(rank, low)


def gaps(frame: pd.DataFrame, mechanism: str = "MCAR", rate: float = 0.2, seed: int = 0) -> pd.DataFrame:
    """Return a boolean frame of the cells to blank: about `rate` of the values in each affected column.

    Under MAR some columns get no gaps, because gaps may depend only on observed values.
    """
    mechanism = match_choice(mechanism, MECHANISMS, "mechanism")
    check_fraction(rate, "rate")
    rng = np.random.default_rng(seed)
    observed = frame.notna().to_numpy(dtype=bool)
    probability = np.full(frame.shape, 0.0 if mechanism == "NoNaN" else rate)
    if mechanism in ("MAR", "MNAR") and observed.any():
        ranks = np.column_stack([_rank_column(column, rng) for _, column in frame.items()])
        scores = _make_mar_scores(ranks, rng) if mechanism == "MAR" else dict(enumerate(ranks.T))
        probability[:] = 0
        for column_index, column_score in scores.items():
            if observed[:, column_index].any():
                probability[:, column_index] = compute_logistic_probability(
                    column_score, rate, column_score[observed[:, column_index]]
                )
    return pd.DataFrame(observed & (rng.random(frame.shape) < probability), index=frame.index, columns=frame.columns)


def _rank_column(column: pd.Series, rng: np.random.Generator) -> np.ndarray:
    """Return ranks in [0, 1], in a random direction. The levels of a category are ranked in a random order."""
    if column.dtype.kind not in "iufMm":
        codes, levels = pd.factorize(column)
        column = pd.Series(np.append(rng.permutation(len(levels)), np.nan)[codes])
    ranks = column.rank(pct=True, ascending=bool(rng.integers(2)))
    return ranks.to_numpy(dtype=float, na_value=0.5)


def _make_mar_scores(ranks: np.ndarray, rng: np.random.Generator) -> dict[int, np.ndarray]:
    """Return, by target column index, the ranks of a random linear combination of fully observed columns."""
    column_count = ranks.shape[1]
    if column_count < 2:
        raise ValueError("mechanism MAR requires at least two columns: a target and a fully observed covariate.")
    covariates, targets = np.split(rng.permutation(column_count), [max(1, round(COVARIATE_FRACTION * column_count))])
    scores = {}
    for column_index in targets:
        selected = rng.permutation(covariates)[:COVARIATES_PER_COLUMN]
        scores[int(column_index)] = (
            pd.Series(ranks[:, selected] @ rng.normal(size=len(selected))).rank(pct=True).to_numpy()
        )
    return scores
