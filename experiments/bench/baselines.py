"""Baseline imputers. Each takes a frame with gaps and a seed, and returns the filled frame."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from importlib import import_module

import lightgbm
import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from experiments.datasets import is_number

Imputer = Callable[[pd.DataFrame, int], pd.DataFrame]
FOREST_TREES = 100
FOREST_PASSES = 5
ONE_HOT_LEVELS = 12
MAX_BOOSTING_ROUNDS = 600
MIN_BOOSTING_ROWS = 20


def get_thread_count() -> int:
    """Return the number of OpenMP threads that itp and LightGBM get, so that the forests use the same."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(os.environ.get("OMP_NUM_THREADS") or cores)


@dataclass
class _NumericTable:
    cells: np.ndarray  # numbers, or level codes by descending frequency; NaN for gaps
    categorical: np.ndarray

    @property
    def gap_mask(self) -> np.ndarray:
        return np.isnan(self.cells)

    @property
    def targets(self) -> list[int]:
        """The indices of the columns with gaps, by ascending gap count."""
        counts = self.gap_mask.sum(axis=0)
        return [int(column_index) for column_index in np.argsort(counts, kind="stable") if counts[column_index]]

    def fill_mean_or_mode(self) -> np.ndarray:
        return np.where(self.gap_mask, np.where(self.categorical, 0, np.nanmean(self.cells, axis=0)), self.cells)


def _adapt_to_frames(impute: Callable[[_NumericTable, int], np.ndarray]) -> Imputer:
    @wraps(impute)
    def impute_frame(incomplete: pd.DataFrame, seed: int) -> pd.DataFrame:
        usable = incomplete.dropna(axis=1, how="all")
        levels = {
            name: cells.astype(object).value_counts().index for name, cells in usable.items() if not is_number(cells)
        }
        cells = np.column_stack(
            [
                np.where(cells.isna(), np.nan, levels[name].get_indexer(pd.Index(cells))) if name in levels else cells
                for name, cells in usable.items()
            ]
        )
        predictions = impute(_NumericTable(cells, usable.columns.isin(list(levels))), seed)
        filled = incomplete.copy()
        for name, values in zip(usable, predictions.T, strict=True):
            filled[name] = levels[name].to_numpy()[values.astype(int)] if name in levels else values
        return filled

    return impute_frame


@_adapt_to_frames
def impute_mean_or_mode(table: _NumericTable, seed: int) -> np.ndarray:
    return table.fill_mean_or_mode()


@_adapt_to_frames
def impute_missforest(table: _NumericTable, seed: int) -> np.ndarray:
    """Stekhoven and Bühlmann's method: one forest per column, iterated until the change stops decreasing."""
    filled, gap_mask, last_change = table.fill_mean_or_mode(), table.gap_mask, np.inf
    scale = np.maximum(filled.std(axis=0), np.finfo(float).eps)
    for _ in range(FOREST_PASSES):
        previous = filled.copy()
        for column_index in table.targets:
            inputs = _append_one_hot(
                np.delete(filled, column_index, axis=1), np.delete(table.categorical, column_index)
            )
            forest_class = RandomForestClassifier if table.categorical[column_index] else RandomForestRegressor
            forest = forest_class(FOREST_TREES, max_features=1 / 3 if inputs.shape[1] > 6 else 0.7, random_state=seed)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The number of unique classes")
                forest.set_params(n_jobs=get_thread_count()).fit(
                    inputs[~gap_mask[:, column_index]], filled[~gap_mask[:, column_index], column_index]
                )
            filled[gap_mask[:, column_index], column_index] = forest.predict(inputs[gap_mask[:, column_index]])
        change = np.where(table.categorical, filled != previous, ((filled - previous) / scale) ** 2).sum()
        if change >= last_change:
            return previous
        last_change = change
    return filled


def _append_one_hot(inputs: np.ndarray, categorical: np.ndarray) -> np.ndarray:
    """Append indicators for the frequent levels, because these forests treat level codes as ordered."""
    indicators = [codes[:, None] == np.arange(min(ONE_HOT_LEVELS, codes.max() + 1)) for codes in inputs.T[categorical]]
    return np.hstack([inputs, *(block for block in indicators if block.shape[1] > 2)])


@_adapt_to_frames
def impute_lightgbm(table: _NumericTable, seed: int) -> np.ndarray:
    """Fit one LightGBM model per column, with its native handling of gaps in the other columns."""
    filled, gap_mask = table.fill_mean_or_mode(), table.gap_mask
    for column_index in table.targets:
        inputs, observed = np.delete(table.cells, column_index, axis=1), ~gap_mask[:, column_index]
        target = table.cells[observed, column_index]
        if len(target) < MIN_BOOSTING_ROWS or np.ptp(target) == 0:
            continue
        class_count = int(target.max()) + 1 if table.categorical[column_index] else 0
        model = train_booster(inputs[observed], target, np.delete(table.categorical, column_index), class_count, seed)
        predictions = np.asarray(model.predict(inputs[~observed]))
        filled[~observed, column_index] = predictions.argmax(axis=1) if class_count else predictions
    return filled


def train_booster(
    inputs: np.ndarray,
    target: np.ndarray,
    categorical: np.ndarray,
    class_count: int,
    seed: int,
    threads: int | None = None,
) -> lightgbm.Booster:
    """Select the number of rounds by early stopping, then train that many on all rows."""
    min_leaf_size = int(np.clip(len(target) // 50, 3, 10))
    settings = {
        "learning_rate": 0.07,
        "feature_fraction": 0.8,
        "min_data_in_leaf": min_leaf_size,
        "min_data_per_group": min_leaf_size,
        "cat_smooth": 2.0,  # the default of 10 ignores rare levels, which look-ups need
        "lambda_l2": 1.0,  # otherwise rare classes make multiclass training diverge
        "force_col_wise": True,
        "num_threads": threads or get_thread_count(),
        "seed": seed,
        "verbose": -1,
        **({"objective": "multiclass", "num_class": class_count} if class_count else {"objective": "regression"}),
    }
    dataset = lightgbm.Dataset(
        inputs, target, categorical_feature=np.flatnonzero(categorical).tolist(), params=settings
    )
    validation_rows, training_rows = np.split(np.random.default_rng(seed).permutation(len(target)), [len(target) // 6])
    pilot = lightgbm.train(
        settings,
        dataset.subset(training_rows.tolist()),
        MAX_BOOSTING_ROUNDS,
        valid_sets=[dataset.subset(validation_rows.tolist())],
        callbacks=[lightgbm.early_stopping(20, verbose=False)],
    )
    return lightgbm.train(settings, dataset, pilot.best_iteration)


@_adapt_to_frames
def impute_hyperimpute(table: _NumericTable, seed: int) -> np.ndarray:
    plugin = import_module("hyperimpute.plugins.imputers").Imputers().get("hyperimpute", random_state=seed)
    filled = plugin.fit_transform(pd.DataFrame(table.cells)).to_numpy(dtype=float)
    # It treats the codes of a high-cardinality column as a regression target.
    return np.where(table.categorical, np.clip(filled.round(), 0, np.nanmax(table.cells, axis=0)), filled)


def get_available_baselines() -> dict[str, Imputer]:
    baselines = {"mean": impute_mean_or_mode, "lightgbm": impute_lightgbm, "missforest": impute_missforest}
    try:
        import_module("hyperimpute.plugins.imputers")
    except ImportError:
        return baselines
    return {**baselines, "hyperimpute": impute_hyperimpute}
