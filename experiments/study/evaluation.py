"""Runs one trial of a masked-cell study and returns its record."""

import time
from dataclasses import asdict

import numpy as np
import pandas as pd

import synth
from experiments.results import Record
from experiments.study.datasets import Dataset, compute_best_scores, get_recipe, split_dataset
from experiments.study.models import ColumnPredictor, fit_imputer, fit_lightgbm, fit_network, fit_table_model
from experiments.study.trial import Trial
from itp.engine.monitor import TrainingMonitor
from itp.engine.runtime import select_device


class _CurveRecorder(TrainingMonitor):
    def __init__(self) -> None:
        super().__init__()
        self.curves: dict[str, list[tuple[int, float]]] = {}

    def log_scalar(self, tag: str, value: float, step: int) -> None:
        self.curves.setdefault(tag, []).append((step, value))


def run_trial(trial: Trial, dataset: Dataset | None, device: str) -> Record:
    training, test = split_dataset(trial, dataset)
    monitor, started = _CurveRecorder(), time.perf_counter()
    if trial.method == "lightgbm":
        predictor, device = fit_lightgbm(trial, training), "cpu"
    elif ":" in trial.method:
        predictor, device = fit_imputer(trial, training), "cpu"
    elif trial.method == "tablemodel":
        predictor = fit_table_model(trial, training, device)
    else:
        predictor = fit_network(trial, training, device, monitor)
    record = _score_predictor(predictor, test, training.categories)
    record |= {"seconds": time.perf_counter() - started, "device": select_device(device).type}
    if dataset is None:
        best = compute_best_scores(get_recipe(trial), trial.test_rows)
        record |= {f"best_{name}": value for name, value in asdict(best).items()}
        record["times_best"] = record["nrmse"] / best.nrmse if best.nrmse else None
    return record | {"curves": monitor.curves}


def _score_predictor(predictor: ColumnPredictor, test: pd.DataFrame, categories: tuple[str, ...]) -> Record:
    """Mask each column in turn in all `test` rows, and score the predictions."""
    predictions = np.array([predictor(test, name) for name in test.columns])
    if not np.isfinite(predictions).all():
        raise ArithmeticError("Some predictions are not finite: the training diverged. Try a lower rate.")
    values, p_empty = (pd.DataFrame(part.T, test.index, test.columns) for part in predictions.swapaxes(0, 1))
    category_names = list(categories)
    # NRMSE divides by the standard deviation.
    numeric_names = [name for name in test.columns.drop(category_names) if test[name].nunique() > 1]
    record = {"empty_accuracy": synth.score(test, values, p_empty).empty_accuracy}
    if numeric_names:
        record["nrmse"] = synth.score(test[numeric_names], values[numeric_names], p_empty[numeric_names]).nrmse
    if category_names:
        record["level_accuracy"] = float(((values == test)[category_names].sum() / test[category_names].count()).mean())
    return record
