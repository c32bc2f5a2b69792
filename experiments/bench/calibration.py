"""The calibration task: coverage of 90% ranges and calibration of category probabilities on held-out rows."""

from functools import partial
from time import perf_counter

import numpy as np
import pandas as pd

import itp
from experiments.bench.base import EFFORT_METHODS, BenchmarkTask, TrialFunction, Variant
from experiments.cli import format_markdown
from experiments.datasets import is_number, split_train_test
from experiments.results import Record
from synth import gaps

# A range that ends on a frequent value over-covers, so only columns with few ties are scored.
MAX_TIED_FRACTION = 0.1
BIN_COUNT = 10


def prepare_trial(name: str) -> TrialFunction:
    variant = Variant.from_name(name)
    if variant is None or variant.without:
        raise itp.InputError(f"Unknown method {name!r} for calibration. Choose from {', '.join(EFFORT_METHODS)}.")
    return partial(_run_trial, variant.effort)


def _run_trial(effort: str, table: pd.DataFrame, mechanism: str, rate: float, seed: int) -> Record:
    training, held_out = split_train_test(table, seed)
    # Blanks are masked too, because "empty" is one of the outcomes that share the probability.
    mask = gaps(held_out, mechanism, rate, seed) | (held_out.isna() & gaps(held_out.isna(), "MCAR", rate, seed))
    start = perf_counter()
    predictions = itp.TableModel(effort=effort, random_state=seed).fit(training).predict(held_out, mask)
    return {"seconds": perf_counter() - start, **score_predictions(predictions, table)}


def score_predictions(predictions: pd.DataFrame, truth: pd.DataFrame) -> Record:
    """Score the frame that `TableModel.predict` returns."""
    covered, probabilities, is_correct = [], [], []
    for name, cells in predictions.groupby("column", observed=True):
        expected = truth[name].loc[cells["row"]].set_axis(cells.index)
        if not is_number(expected):
            probabilities += cells["probability"].tolist()
            is_correct += [_are_equal(*pair) for pair in zip(cells["value"], expected, strict=True)]
        elif truth[name].value_counts(normalize=True).max() <= MAX_TIED_FRACTION:
            covered += expected.between(cells["low"].astype(float), cells["high"].astype(float))[
                expected.notna()
            ].tolist()
    return {
        "coverage": float(np.mean(covered)) if covered else None,
        "ranges": len(covered),
        "calibration_error": compute_calibration_error(np.array(probabilities), np.array(is_correct))
        if probabilities
        else None,
        "probabilities": len(probabilities),
    }


def _are_equal(predicted: object, expected: object) -> bool:
    blank = pd.isna([predicted, expected])
    return bool(blank.all() if blank.any() else predicted == expected)


def compute_calibration_error(probabilities: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error over `BIN_COUNT` equal-width bins."""
    bins = np.minimum((probabilities * BIN_COUNT).astype(int), BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, probabilities - is_correct)).sum() / len(probabilities))


def summarise_trials(trials: pd.DataFrame) -> list[str]:
    blocks = []
    for metric, title in [
        ("coverage", "Coverage of 90% ranges, continuous columns:"),
        ("calibration_error", "Calibration error of the most probable category's probability:"),
        ("seconds", "Seconds:"),
    ]:
        by_table = trials.pivot(index="table", columns="method", values=metric).astype(float)
        by_table.loc["**mean**"] = by_table.mean()
        blocks += [title, format_markdown(by_table)]
    return blocks


TASK = BenchmarkTask(prepare_trial, summarise_trials, lambda: ["itp-normal"], ("MCAR",))
