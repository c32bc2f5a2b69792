"""The imputation task: blank some cells, fill them, and compare with the true values."""

from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

import itp
from experiments.bench.base import EFFORT_METHODS, EXPERTS, METHOD_PREFIX, BenchmarkTask, TrialFunction, Variant
from experiments.bench.baselines import Imputer, get_available_baselines, impute_mean_or_mode
from experiments.cli import format_markdown
from experiments.datasets import is_number
from experiments.results import Record
from synth import gaps


def prepare_trial(name: str) -> TrialFunction:
    variant, baselines = Variant.from_name(name), get_available_baselines()
    if variant is None and name not in baselines:
        raise itp.InputError(
            f"Unknown method {name!r}. Choose from {', '.join([*baselines, *EFFORT_METHODS])}; "
            f"itp's names may end in -no-EXPERT ({', '.join(EXPERTS)})."
        )
    return partial(_run_trial, partial(_fill_with_itp, variant) if variant else baselines[name])


def _fill_with_itp(variant: Variant, incomplete: pd.DataFrame, seed: int) -> pd.DataFrame:
    ablation: dict[str, Any] = {"without": variant.without} if variant.without else {}
    return itp.fill(incomplete, blanks="fill", estimate="mean", effort=variant.effort, random_state=seed, **ablation)


def _run_trial(impute: Imputer, truth: pd.DataFrame, mechanism: str, rate: float, seed: int) -> Record:
    gap_mask = gaps(truth, mechanism, rate, seed)
    incomplete = truth.mask(gap_mask)
    start = perf_counter()
    filled = impute(incomplete, seed)
    seconds = perf_counter() - start
    errors = compute_relative_errors(truth, filled, gap_mask)
    if not errors:
        raise itp.InputError("Too few cells were masked to compute an error. Increase --rate or --max-rows.")
    return {"error": float(np.mean(list(errors.values()))), "seconds": seconds, "by_column": errors}


def compute_relative_errors(truth: pd.DataFrame, filled: pd.DataFrame, gap_mask: pd.DataFrame) -> dict[str, float]:
    """Return each column's RMSE or error rate relative to its mean or mode, which also replaces unfilled cells."""
    baseline = impute_mean_or_mode(truth.mask(gap_mask), 0)
    errors = {}
    for name in truth.columns[gap_mask.any() & baseline.notna().all()]:
        expected, baseline_values, predictions = (
            frame.loc[gap_mask[name], name] for frame in (truth, baseline, filled)
        )
        if baseline_error := _compute_error(expected, baseline_values.to_numpy(object)):
            errors[name] = (
                _compute_error(expected, np.where(predictions.isna(), baseline_values, predictions.to_numpy(object)))
                / baseline_error
            )
    return errors


def _compute_error(expected: pd.Series, predictions: np.ndarray) -> float:
    if is_number(expected):
        return float(np.sqrt(np.mean((expected.to_numpy() - predictions.astype(float)) ** 2)))
    return float(np.mean(expected.to_numpy(object) != predictions))


def summarise_trials(trials: pd.DataFrame) -> list[str]:
    errors, seconds = (trials.pivot(index="table", columns="method", values=name) for name in ("error", "seconds"))
    itp_methods = [name for name in errors.columns if name.startswith(METHOD_PREFIX)]
    blocks = ["Error relative to the mean or mode (lower is better):", format_markdown(_append_geometric_mean(errors))]
    baseline_errors = errors.drop(columns=itp_methods).dropna(how="all")
    if itp_methods and not baseline_errors.empty:
        blocks += [
            "Against the best baseline on each table:",
            format_markdown(_compare_with_baselines(errors[itp_methods], baseline_errors)),
        ]
    return [*blocks, "Seconds:", format_markdown(_append_geometric_mean(seconds), decimals=2)]


def _compare_with_baselines(itp_errors: pd.DataFrame, baseline_errors: pd.DataFrame) -> pd.DataFrame:
    best_error, best_name = baseline_errors.min(axis=1), baseline_errors.idxmin(axis=1)
    rows = {}
    for method, errors in itp_errors.items():
        ratios = (errors / best_error).dropna()
        losses = ratios[ratios > 1].sort_values(ascending=False)
        rows[method] = {
            "ratio": _compute_geometric_mean(ratios),
            "worst": ratios.max(),
            "wins": f"{(ratios < 1).sum()} of {len(ratios)}",
            "where a baseline wins": ", ".join(
                f"{name} ({best_name.at[name]}, {losses.at[name]:.2f})" for name in losses.index
            ),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")


def _append_geometric_mean(by_table: pd.DataFrame) -> pd.DataFrame:
    """Append each method's geometric mean. It is NaN if a table is missing, as it would not be comparable."""
    extended = by_table.copy()
    extended.loc["**geometric mean**"] = by_table.apply(_compute_geometric_mean)
    return extended


def _compute_geometric_mean(values: pd.Series) -> float:
    return float(np.exp(values.clip(lower=1e-6).map(np.log).mean(skipna=False)))


TASK = BenchmarkTask(
    prepare_trial, summarise_trials, lambda: [*get_available_baselines(), *EFFORT_METHODS], ("MCAR", "MAR", "MNAR")
)
