"""Diagnostics of multiple imputation: the patterns of the gaps, their predictors, and drawn against observed values."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from itp.draws.sampler import Draws

MAX_COMPARED_LEVELS = 12  # the most frequent; an ordinal with more is described as a number
QUANTILES = {"min": 0, "25%": 0.25, "50%": 0.5, "75%": 0.75, "max": 1}


def list_gap_columns(draws: Draws) -> list[int]:
    return np.flatnonzero(draws.request.target_mask.any(0)).tolist()


def tabulate_patterns(draws: Draws) -> pd.DataFrame:
    """Return the number of rows with each combination of gaps, most frequent first."""
    indices, aligned = list_gap_columns(draws), draws.request.aligned
    gaps = draws.request.target_mask[~draws.rows.totals][:, indices]
    patterns, counts = np.unique(gaps, axis=0, return_counts=True)
    frame = pd.DataFrame(patterns, columns=[aligned.names[j] for j in indices])
    frame.insert(len(indices), "rows", counts, allow_duplicates=True)
    return frame.iloc[np.argsort(-counts, kind="stable")].reset_index(drop=True)


def tabulate_gap_predictors(draws: Draws) -> pd.DataFrame:
    """Test each column's gaps against the observed values of each other column, by a chi-squared test."""
    request, columns, records = draws.request, draws.state.schema.modelled, []
    values, names = request.aligned.cells.values, request.aligned.names
    groups = [_group_values(values[:, k], column.kind == "category") for k, column in enumerate(columns)]
    for j in list_gap_columns(draws):
        gaps, is_asked = request.target_mask[:, j], request.target_mask[:, j] | ~np.isnan(values[:, j])
        for k, codes in enumerate(groups):
            rows = is_asked & (codes >= 0)
            counts, gap_counts = np.bincount(codes[rows]), np.bincount(codes[rows], gaps[rows])
            rates, counts = gap_counts[counts > 0] / counts[counts > 0], counts[counts > 0]
            if k == j or len(counts) < 2 or not 0 < (rate := gaps[rows].mean()) < 1:
                continue
            statistic = counts @ (rates - rate) ** 2 / (rate * (1 - rate))
            strength, p_value = (statistic / rows.sum()) ** 0.5, chdtrc(len(counts) - 1, statistic)
            records.append((j, names[j], names[k], strength, rates.min(), rates.max(), p_value))
    fields = ["index", "column", "predictor", "strength", "lowest_rate", "highest_rate", "p_value"]
    frame = pd.DataFrame(records, columns=fields).sort_values(["index", "p_value"], ignore_index=True)
    return frame.drop(columns="index")


def _group_values(values: np.ndarray, is_nominal: bool) -> np.ndarray:
    """Return (n_rows,) group codes, -1 for NaN: a category's levels with the rare ones pooled, or else quintiles."""
    has_value, codes = ~np.isnan(values), np.full(len(values), -1)
    distinct, inverse, counts = np.unique(values[has_value], return_inverse=True, return_counts=True)
    if is_nominal or len(distinct) <= 5:
        codes[has_value] = np.argsort(np.argsort(-counts))[inverse].clip(max=MAX_COMPARED_LEVELS)
    else:
        codes[has_value] = np.searchsorted(np.quantile(values[has_value], [0.2, 0.4, 0.6, 0.8]), values[has_value])
    return codes


def split_observed_and_drawn(draws: Draws, j: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the encoded observed values of column `j`, and its values in all draws."""
    observed, drawn = draws.request.aligned.cells.values[:, j], draws.get_column_values(j).ravel()
    return observed[~np.isnan(observed)], drawn[~np.isnan(drawn)]


def compare_values(draws: Draws) -> pd.DataFrame:
    """Return summary statistics of the observed and the drawn values of each column with gaps."""
    records: list[tuple[object, ...]] = []
    for j in list_gap_columns(draws):
        column, name = draws.state.schema.modelled[j], draws.request.aligned.names[j]
        parts = [pd.Series(part) for part in split_observed_and_drawn(draws, j)]
        records.append((name, "count", len(parts[0]), len(parts[1]) / len(draws.values)))
        if column.level_count:
            for level in sorted(parts[0].value_counts().index[:MAX_COMPARED_LEVELS]):
                records.append((name, f"share of {column.decode_one(level)}", *((x == level).mean() for x in parts)))
            continue
        statistics = {"mean": [part.mean() for part in parts]}
        if column.kind == "number":
            statistics["std"] = [part.std() for part in parts]
        statistics |= {label: [part.quantile(q) for part in parts] for label, q in QUANTILES.items()}
        for label, pair in statistics.items():
            records.append((name, label, *(column.decode(np.array(pair)) if column.kind == "date" else pair)))
    return pd.DataFrame(records, columns=["column", "statistic", "observed", "imputed"])
