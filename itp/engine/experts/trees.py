"""The tree expert: boosted trees for one column, which capture thresholds and integer codes in completed rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from itp.engine.binning import Binning, NumericBinning, compute_calendar_phases
from itp.engine.experts.base import ExpertOutput, FeatureBatch
from itp.engine.monitor import TrainingMonitor
from itp.features.boosting import dump_booster, load_booster
from itp.stored import stored

MAX_CLASSES = 8  # each class needs its own trees, and the network handles many classes better
MIN_PROJECTION_ROWS = 1000  # with fewer, the trees overfit the projections
MINOR_COMPONENT_COUNT, MAX_PROJECTED_CLASSES = 3, 3
MAX_PROJECTED_VALUE = 6.0  # standardized; limits the effect of an outlier on a projection


def is_suited_to_trees(binning: Binning) -> bool:
    return binning.bin_count > 1 and (isinstance(binning, NumericBinning) or binning.bin_count <= MAX_CLASSES)


@stored("engine.boosted_tree_expert")
@dataclass
class BoostedTreeExpert:
    column: int
    inputs: list[int]
    periods: dict[int, list[str]]  # calendar periods of the date inputs, by column index
    rounds: int
    learning_rate: float
    seed: int
    model_text: str = ""  # in LightGBM's text format
    projection: np.ndarray | None = None  # (n_numeric_inputs, n_features): linear combinations that are features too
    is_coarse: bool = False  # fewer leaves and bins, which suffice beside the attention over the neighbours

    @cached_property
    def _booster(self) -> Any:
        return load_booster(self.model_text)

    def _build_features(self, batch: FeatureBatch, rows: np.ndarray) -> np.ndarray:
        parts = [compute_calendar_phases(batch.cells.values[rows, j], periods) for j, periods in self.periods.items()]
        inputs = batch.standardized[np.ix_(rows, np.array(self.inputs, int))]
        if self.projection is not None:
            parts.append(self._select_numbers(batch, inputs) @ self.projection)
        return np.hstack([inputs, *parts], dtype=np.float32)

    def _select_numbers(self, batch: FeatureBatch, inputs: np.ndarray) -> np.ndarray:
        return np.nan_to_num(inputs[:, batch.is_numeric[self.inputs]].clip(-MAX_PROJECTED_VALUE, MAX_PROJECTED_VALUE))

    def _find_labelled_rows(self, batch: FeatureBatch) -> np.ndarray:
        return (batch.observed[:, self.column] & ~batch.imputed[:, self.column]).nonzero()[0]

    def _fit_projection(self, batch: FeatureBatch) -> np.ndarray | None:
        """Return the coefficients of a linear regression and the minor principal components, as columns.

        Trees split on one input at a time, so they need many splits for a sum, or for the gap between similar inputs.
        """
        rows = self._find_labelled_rows(batch)
        if len(rows) < MIN_PROJECTION_ROWS or batch.is_numeric[self.inputs].sum() < 2:
            return None
        numbers = self._select_numbers(batch, batch.standardized[np.ix_(rows, np.array(self.inputs, int))])
        targets = batch.clipped[rows, self.column, None]
        if not batch.is_numeric[self.column]:
            targets = targets == np.arange(min(batch.binnings[self.column].bin_count - 1, MAX_PROJECTED_CLASSES))
        numbers -= numbers.mean(0)
        gram = numbers.T @ numbers + np.eye(numbers.shape[1])
        components = np.linalg.eigh(gram).eigenvectors[:, :-1][:, :MINOR_COMPONENT_COUNT]
        return np.hstack([np.linalg.solve(gram, numbers.T @ targets), components])

    def predict_batch(self, batch: FeatureBatch) -> dict[int, ExpertOutput]:
        if self.column not in batch.target_rows:
            return {}
        predictions = self._booster.predict(self._build_features(batch, batch.target_rows[self.column]), num_threads=1)
        if batch.is_numeric[self.column]:
            return {self.column: ExpertOutput(mean=predictions)}
        return {
            self.column: ExpertOutput(
                predictions if predictions.ndim == 2 else np.stack([1 - predictions, predictions], 1)
            )
        }

    def fit(
        self, batch: FeatureBatch, validation: FeatureBatch | None, monitor: TrainingMonitor
    ) -> "BoostedTreeExpert":
        """Return a copy trained on the observed cells of `batch`, with early stopping on `validation`."""
        import lightgbm

        monitor.advance_progress(0)
        j = self.column
        # Past the time limit; the combiner will ignore these trees.
        rounds = self.rounds if monitor.get_elapsed_fraction() < 1 else 1
        binning, trees = batch.binnings[j], replace(self, projection=self._fit_projection(batch))
        max_leaves = np.clip(len(batch) // 600, 20, 40) if self.is_coarse else 40
        parameters: dict[str, Any] = {
            "learning_rate": self.learning_rate,
            "num_leaves": int(np.clip(len(batch) // 25, 4, max_leaves)),
            "min_data_in_leaf": int(np.clip(len(batch) // 40, 2, 8)),
            "feature_fraction": 0.7 if len(self.inputs) > 5 else 1.0,  # with few inputs, each tree needs all of them
            "lambda_l2": 2.0,
            "max_bin": 63 if self.is_coarse else 127,  # fewer merge the repeated values that identify a group of rows
            "min_data_per_group": 20,
            "seed": self.seed,
            "deterministic": True,
            "force_col_wise": True,
            "feature_pre_filter": False,
            "num_threads": 1,
            "verbose": -1,
        }
        if not batch.is_numeric[j]:
            classes = {
                "objective": "multiclass",
                "num_class": binning.bin_count,
                "num_leaves": min(parameters["num_leaves"], 16),
            }
            parameters |= classes if binning.bin_count > 2 else {"objective": "binary"}
        categorical_indices = [
            index for index, k in enumerate(self.inputs) if not batch.is_numeric[k] and batch.binnings[k].bin_count > 2
        ]

        def make_dataset(part: FeatureBatch, reference: Any = None) -> Any:
            rows = self._find_labelled_rows(part)
            features = trees._build_features(part, rows)
            return lightgbm.Dataset(
                features, part.clipped[rows, j], reference, categorical_feature=categorical_indices, params=parameters
            )

        callbacks: list[Any] = []
        training, validation_sets = make_dataset(batch), []
        if validation is not None and len(self._find_labelled_rows(validation)):
            validation_sets.append(make_dataset(validation, training))
            callbacks.append(lightgbm.early_stopping(max(5, self.rounds // 8), verbose=False))
        # Otherwise `train` also converts the model to text and back.
        booster = lightgbm.train(
            parameters, training, rounds, validation_sets, callbacks=callbacks, keep_training_booster=True
        )
        return replace(trees, rounds=booster.best_iteration or rounds, model_text=dump_booster(booster))
