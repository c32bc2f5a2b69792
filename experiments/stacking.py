"""Compare a stack's members and each method of combining them, on the same held-out rows."""

import argparse
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd

from experiments.cli import add_effort_option, add_max_rows_option, add_seed_option, format_markdown, parse_positive_int
from experiments.datasets import read_sample
from itp import InputError
from itp.estimators.model_selection import compute_metrics, split_stratified_folds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tables", nargs="+", metavar="CSV:LABEL", help="a file and its label column")
    parser.add_argument(
        "--folds", type=parse_positive_int, default=5, help="the number of cross-validation folds (default: 5)"
    )
    add_effort_option(parser)
    add_max_rows_option(parser)
    add_seed_option(parser)


def run_command(options: argparse.Namespace) -> int:
    scores, fit_seconds = {}, {}
    for path, _, label in (table.rpartition(":") for table in options.tables):
        frame, name = read_sample(Path(path), options.max_rows, options.seed), Path(path).stem
        if label not in frame:
            raise InputError(f"There is no column {label!r} in {path}. Give each table as CSV:LABEL.")
        frame = frame.dropna(subset=label)
        codes = pd.factorize(frame.pop(label), sort=True)[0]
        scores[name], fit_seconds[name] = _evaluate_combinations(frame, codes, options)
    aucs = pd.DataFrame({name: metrics["auc"] for name, metrics in scores.items()})
    aucs["mean AUC"] = aucs.mean(axis=1)
    aucs["mean log loss"] = sum(metrics["log_loss"] for metrics in scores.values()) / len(scores)
    print(format_markdown(aucs.rename_axis("AUC")))
    print("\nSeconds for one fit:", ", ".join(f"{name} {seconds:.1f}" for name, seconds in fit_seconds.items()))
    return 0


def _evaluate_combinations(
    frame: pd.DataFrame, codes: np.ndarray, options: argparse.Namespace
) -> tuple[pd.DataFrame, float]:
    """Return the AUC and log loss of each member and combination, and the median fit time in seconds."""
    from itp.vision.meta_learners import META_LEARNERS
    from itp.vision.stack import StackedClassifier

    fold_of_row = split_stratified_folds(codes, None, options.folds, np.random.default_rng(options.seed))
    probs: dict[str, np.ndarray] = {}
    seconds = []
    for held_out in (fold_of_row == fold for fold in np.unique(fold_of_row)):
        start = perf_counter()
        stack = StackedClassifier(effort=options.effort, random_state=options.seed).fit(
            frame[~held_out], codes[~held_out]
        )
        seconds.append(perf_counter() - start)
        member_probs = stack.member_proba(frame[held_out])
        combinations = {f"{vote} vote": stack.recombined(vote) for vote in ("hard", "soft")}
        combinations |= {
            f"stack, {meta_learner}": stack.recombined("stack", meta_learner) for meta_learner in META_LEARNERS
        }
        stacked_probs = np.array(list(member_probs.values()))
        for name, model_probs in (
            member_probs | {name: combination.final_(stacked_probs) for name, combination in combinations.items()}
        ).items():
            probs.setdefault(name, np.zeros((len(codes), codes.max() + 1)))[np.ix_(held_out, stack.classes_)] = (
                model_probs
            )
    metrics = {name: vars(compute_metrics(codes, model_probs)) for name, model_probs in probs.items()}
    return pd.DataFrame(metrics).T[["auc", "log_loss"]].astype(float), float(np.median(seconds))
