"""The models of a masked-cell study: itp's network, with the `paper` preset or its defaults, and the baselines."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone

import itp
from experiments.bench.baselines import MIN_BOOSTING_ROWS, impute_missforest, train_booster
from experiments.study.datasets import Dataset
from experiments.study.trial import NO_EXPERTS, Trial
from itp.columns.encoding import Column, EncodedTable
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.config import EXPERTS, ModelConfig
from itp.engine.binning import Binning, NumericBinning, fit_binning
from itp.engine.experts.base import FeatureBatch
from itp.engine.experts.network import (
    NETWORK_EXPERT,
    VALIDATION_CHECKS,
    Architecture,
    NetworkExpert,
    NetworkSchedule,
    train_network,
)
from itp.engine.experts.network_inputs import make_input_encoder
from itp.engine.masking import FEW_MASKED, GENERAL_MASK_SAMPLER, MANY_MASKED, NEXT_FIELD, MaskSampler
from itp.engine.monitor import TrainingMonitor
from itp.engine.predictor import Engine
from itp.engine.runtime import select_device
from itp.engine.training import PIECEWISE_SEGMENTS, fit_engine
from itp.engine.training_config import TrainingConfig, make_training_config

# Maps (test rows, masked column) to each cell's predicted non-empty value and its probability of being empty.
ColumnPredictor = Callable[[pd.DataFrame, str], tuple[np.ndarray, np.ndarray]]
PAPER_WIDTH, PAPER_DEPTH, PAPER_VALIDATION_FRACTION = 128, 2, 0.1
# The trial sets the steps and the learning rate. Training runs to the end and restores the best checkpoint, because
# early stopping would trigger on noise while the learning rate is high.
PAPER_SCHEDULE = NetworkSchedule(
    steps=0, batch_size=256, learning_rate=0.0, weight_decay=0.01, muon=False, patience=VALIDATION_CHECKS
)


def fit_table_model(trial: Trial, training: Dataset, device: str) -> ColumnPredictor:
    model = itp.TableModel(effort=str(trial.effort), kinds=training.kinds, random_state=trial.seed, device=device)
    model.fit(training.frame)

    def predict_column(test: pd.DataFrame, name: str) -> tuple[np.ndarray, np.ndarray]:
        filled = model.fill(test, [name], blanks="keep", estimate="mean", allow_empty=False)
        return filled[name].to_numpy(float), model.predict(test, [name])["p_empty"].to_numpy()

    return predict_column


class MissForest(BaseEstimator):
    """The benchmarks' MissForest as an imputer. It has no inductive form, so `transform` includes the training rows."""

    def __init__(self, random_state: int | None = None) -> None:
        self.random_state = random_state

    def fit(self, frame: pd.DataFrame) -> Self:
        self.frame_ = frame
        return self

    def transform(self, frame: pd.DataFrame) -> pd.DataFrame:
        combined = pd.concat([self.frame_, frame], ignore_index=True)
        return impute_missforest(combined, self.random_state or 0)[len(self.frame_) :]


def load_imputer(method: str) -> Any:
    """Return an unfitted imputer from MODULE:NAME, which is an imputer, or a class or function that makes one."""
    import_module("sklearn.experimental.enable_iterative_imputer")  # or sklearn.impute:IterativeImputer is absent
    module, _, name = method.partition(":")
    try:
        source = getattr(import_module(module), name)
        imputer = clone(source, safe=False) if hasattr(source, "fit") and not isinstance(source, type) else source()
    except Exception as error:  # user code may raise anything
        raise ValueError(f"Cannot load the method {method!r}: {error}.") from error
    if not (hasattr(imputer, "fit") and hasattr(imputer, "transform")):
        raise ValueError(f"The method {method!r} must have fit and transform, as a scikit-learn imputer has.")
    return imputer


def fit_imputer(trial: Trial, training: Dataset) -> ColumnPredictor:
    """Fit the user's imputer. It has no notion of empty, so it predicts each column's training share of empty cells."""
    imputer, frame = load_imputer(trial.method), training.frame
    parameters = imputer.get_params() if hasattr(imputer, "get_params") else {}
    if seed_names := [name for name, value in parameters.items() if name.endswith("random_state") and value is None]:
        imputer.set_params(**dict.fromkeys(seed_names, trial.seed))
    imputer.fit(frame.copy())

    def predict_column(test: pd.DataFrame, name: str) -> tuple[np.ndarray, np.ndarray]:
        filled = np.asarray(imputer.transform(test.assign(**{name: np.nan})), float)
        if filled.ndim != 2 or len(filled) != len(test) or filled.shape[1] < test.shape[1]:
            raise ValueError(f"transform must return the shape {test.shape}, not {filled.shape}.")
        values = filled[:, list(test.columns).index(name)]
        if np.isnan(values).any():
            raise ValueError(f"transform left NaN in column {name!r}.")
        if name in training.categories:
            values = values.round().clip(0, frame[name].max())
        return values, np.full(len(test), frame[name].isna().mean())

    return predict_column


def fit_lightgbm(trial: Trial, training: Dataset) -> ColumnPredictor:
    """Return a predictor that trains, on demand, one model for a column's values and one for its emptiness."""

    def predict_column(test: pd.DataFrame, name: str) -> tuple[np.ndarray, np.ndarray]:
        others = training.frame.columns.drop(name)
        inputs, test_inputs = training.frame[others].to_numpy(), test[others].to_numpy()
        target, empty = training.frame[name].to_numpy(), training.frame[name].isna().to_numpy()

        def fit_and_predict(inputs: np.ndarray, target: np.ndarray, class_count: int) -> np.ndarray:
            if len(target) < MIN_BOOSTING_ROWS or np.ptp(target) == 0:
                prior = (
                    np.bincount(target.astype(int), minlength=class_count) / len(target)
                    if class_count
                    else target.mean()
                )
                return np.broadcast_to(prior, (len(test_inputs), *np.shape(prior)))
            model = train_booster(inputs, target, others.isin(training.categories), class_count, trial.seed, threads=1)
            return np.asarray(model.predict(test_inputs, num_threads=1))

        class_count = int(np.nanmax(target)) + 1 if name in training.categories else 0
        values = fit_and_predict(inputs[~empty], target[~empty], class_count)
        return values.argmax(1).astype(float) if class_count else values, fit_and_predict(
            inputs, empty.astype(float), 2
        )[:, 1]

    return predict_column


def fit_network(trial: Trial, training: Dataset, device: str, monitor: TrainingMonitor) -> ColumnPredictor:
    rows, rng = InputFrame.from_data(training.frame), np.random.default_rng(trial.seed)
    schema = Schema.infer_predictable(rows, kinds=training.kinds)
    columns, table = schema.modelled, schema.align_rows(rows).cells
    config = _make_config(trial, table, device)
    train = partial(_train_expert, trial, config, columns, monitor)
    if trial.experts == NO_EXPERTS:
        binnings = [fit_binning(column, table.values[:, j], table.empty[:, j]) for j, column in enumerate(columns)]
        predict = partial(_predict_with_network, train(FeatureBatch(table, binnings), rng), binnings)
    else:
        ensemble_config = replace(
            config, scenarios=(FEW_MASKED,), schedule=None, fit_uncertainty=False, extra_experts={NETWORK_EXPERT: train}
        )
        predict = partial(_predict_with_engine, fit_engine(table, columns, ensemble_config, monitor, rng).engine)

    def predict_column(test: pd.DataFrame, name: str) -> tuple[np.ndarray, np.ndarray]:
        j = [column.name for column in columns].index(name)
        values, p_empty = predict(schema.align_rows(InputFrame.from_data(test), [name]).cells, j)
        return np.asarray(columns[j].decode(values), float) if name in training.categories else values, p_empty

    return predict_column


def _make_config(trial: Trial, table: EncodedTable, device: str) -> TrainingConfig:
    without = set(EXPERTS) - {NETWORK_EXPERT, *str(trial.experts).split("+")}
    config = make_training_config(
        ModelConfig(body=str(trial.body), without=without, device=device),
        table.values.shape,
        MaskSampler(max_masked_cells=trial.masks) if trial.masks else GENERAL_MASK_SAMPLER,
        (FEW_MASKED, MANY_MASKED, NEXT_FIELD),
    )
    if trial.method == "paper":
        return replace(
            config,
            width=PAPER_WIDTH,
            depth=PAPER_DEPTH,
            validation_fraction=PAPER_VALIDATION_FRACTION,
            schedule=PAPER_SCHEDULE,
        )
    return config


def _train_expert(
    trial: Trial,
    config: TrainingConfig,
    columns: Sequence[Column],
    monitor: TrainingMonitor,
    batch: FeatureBatch,
    rng: np.random.Generator,
) -> NetworkExpert:
    assert config.schedule
    is_paper_preset = trial.method == "paper"
    featurizer = make_input_encoder(columns, batch.binnings, 0 if is_paper_preset else PIECEWISE_SEGMENTS)
    architecture = Architecture.from_binnings(batch.binnings, featurizer, config.body, config.width, config.depth)
    is_validation = rng.permutation(len(batch)) < config.validation_fraction * len(batch)
    return train_network(
        replace(architecture, token_length=trial.embedding, binned=not is_paper_preset),
        batch[~is_validation],
        batch[is_validation],
        mask_sampler=config.mask_sampler,
        schedule=replace(
            config.schedule,
            steps=trial.steps or config.schedule.steps,
            learning_rate=trial.rate or config.schedule.learning_rate,
        ),
        device=select_device(config.device),
        monitor=monitor,
        name=monitor.next_log_name(NETWORK_EXPERT),
        rng=rng,
    )


def _predict_with_network(
    network: NetworkExpert, binnings: Sequence[Binning], table: EncodedTable, j: int
) -> tuple[np.ndarray, np.ndarray]:
    output, binning = network.predict_batch(FeatureBatch(table, binnings))[j], binnings[j]
    p_empty = np.zeros(len(table)) if output.p_empty is None else output.p_empty
    if isinstance(binning, NumericBinning):
        return binning.center + binning.scale * np.asarray(output.mean, float), p_empty
    return np.asarray(output.probs).argmax(1).astype(float), p_empty


def _predict_with_engine(engine: Engine, table: EncodedTable, j: int) -> tuple[np.ndarray, np.ndarray]:
    distribution = engine.predict(table, table.masked & (np.arange(len(engine.binnings)) == j))[j]
    return distribution.estimate_mean(), distribution.p_empty
