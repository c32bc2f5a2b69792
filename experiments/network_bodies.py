"""Compare the network's bodies by their error on the columns of held-out rows, alone and in the full model."""

import argparse
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd

import itp
from experiments.cli import add_effort_option, add_max_rows_option, add_seed_option, format_markdown, parse_positive_int
from experiments.datasets import is_number, read_sample, select_supported_columns
from itp.config import BODIES, EXPERTS

FOLD_COUNT = 5
EXCLUDED_EXPERTS = {"alone": [name for name in EXPERTS if name != "network"], "full": []}


def sum_errors(model: itp.TableModel, training: pd.DataFrame, held_out: pd.DataFrame) -> pd.DataFrame:
    """Return, per column, the summed errors of `model` and of the mean or mode, and the number of cells."""
    sums = {}
    for name, cells in held_out.items():
        rows, truth = held_out[cells.notna()], cells.dropna()
        predicted = model.fill(rows, [name], estimate="mean", blanks="keep", allow_empty=False)[name]
        if is_number(cells):
            error_sums = [((prediction - truth) ** 2).sum() for prediction in (predicted, training[name].mean())]
        else:
            error_sums = [
                (truth.astype(str) != prediction).sum()
                for prediction in (predicted.astype(str), training[name].mode()[0])
            ]
        sums[name] = [*error_sums, len(truth)]
    return pd.DataFrame(sums, ["model", "baseline", "cells"], dtype=float)


def evaluate_body(frame: pd.DataFrame, body: str, without: list[str], options: argparse.Namespace) -> dict[str, float]:
    fold_of_row = np.random.default_rng(options.seed).permutation(len(frame)) % FOLD_COUNT
    seconds, fold_errors = 0.0, []
    for fold in range(options.folds):
        training, start = frame[fold_of_row != fold], process_time()
        model = itp.TableModel(body=body, effort=options.effort, without=without, random_state=options.seed)
        model.fit(training)
        seconds += process_time() - start
        fold_errors.append(sum_errors(model, training, frame[fold_of_row == fold]))
    sums = pd.concat(fold_errors).groupby(level=0).sum()
    error_sums, baseline_sums = sums.loc[["model", "baseline"]].to_numpy()
    powers = [0.5 if is_number(frame[name]) else 1 for name in frame]
    metrics = {"error": float(np.mean((error_sums / np.maximum(baseline_sums, 1e-12)) ** powers))}
    if options.column:
        column_sums = sums[options.column]
        metrics[f"{options.column} accuracy"] = 1 - column_sums["model"] / column_sums["cells"]
    return metrics | {"fit, CPU s": seconds / options.folds}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path)
    parser.add_argument("--column", help="a categorical column whose accuracy is also reported")
    parser.add_argument("--bodies", nargs="+", choices=BODIES, default=BODIES)
    parser.add_argument("--models", nargs="+", choices=list(EXCLUDED_EXPERTS), default=list(EXCLUDED_EXPERTS))
    parser.add_argument(
        "--folds",
        type=parse_positive_int,
        choices=range(1, FOLD_COUNT + 1),
        default=FOLD_COUNT,
        help="the number of folds to evaluate (default: all 5)",
    )
    add_effort_option(parser)
    add_max_rows_option(parser)
    add_seed_option(parser)


def run_command(options: argparse.Namespace) -> int:
    frame = select_supported_columns(read_sample(options.table, options.max_rows, options.seed))
    if options.column and (options.column not in frame or is_number(frame[options.column])):
        raise itp.InputError(f"--column must name one of the table's categories, not {options.column!r}.")
    metrics = {
        f"{body}, {model}": evaluate_body(frame, body, EXCLUDED_EXPERTS[model], options)
        for model in options.models
        for body in options.bodies
    }
    print(format_markdown(pd.DataFrame(metrics).T.rename_axis("body")))
    return 0
