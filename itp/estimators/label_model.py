"""The model behind `Classifier` and `Regressor`: an engine that predicts the label as an always masked column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.config import ModelConfig, make_rng
from itp.engine.binning import CategoryBinning, fit_binning
from itp.engine.distribution import Distribution
from itp.engine.experts.base import Expert, FeatureBatch, add_features, compute_associations, select_top_columns
from itp.engine.experts.label_experts import fit_additive, fit_forest, fit_gaussian_process
from itp.engine.experts.network import NETWORK_EXPERT
from itp.engine.experts.text import TEXT_EXPERT, fit_text_generator
from itp.engine.masking import MaskSampler
from itp.engine.monitor import monitor_training
from itp.engine.predictor import Engine
from itp.engine.training import MIN_TRAINING_ROWS, EngineFit, fit_engine
from itp.engine.training_config import MIN_STEPS, SMALL_TABLE_ROWS, TrainingConfig, make_training_config
from itp.stored import stored
from itp.tasks.fitting import attach_generators
from itp.tasks.predict import map_row_chunks

MIN_INFORMATIVE_BLANKS = 20  # a column with fewer blanks in `fit` has its blanks masked
MAX_INPUT_COLUMNS = 200  # for the forest and logistic experts
SMALL_TABLE_FOLD_COUNTS = {"quick": 2, "normal": 5, "best": 10}
FOREST_TREE_COUNTS = {"quick": 30, "normal": 150, "best": 400}
EXPERT_SHARES = {"smooth": 2.0, "trees": 0.7, NETWORK_EXPERT: 0.5}  # default weights; any other expert has 1
DEFAULT_SHARE_ROWS = 500  # with this many rows, fitted and default weights count the same
SMALL_TABLE_STEP_FACTOR = 0.6  # the network adds little to the other experts on a small table
BLOCK_ROWS = 32  # batches are padded to a multiple, as matrix products round partial blocks differently


@stored("estimators.label_model")
@dataclass
class LabelModel:
    """An engine over the schema's modelled columns followed by the label. It stores no rows."""

    schema: Schema
    engine: Engine

    def predict_label(self, rows: InputFrame, summarize: Callable[[Distribution], np.ndarray]) -> np.ndarray:
        """Return `summarize` applied to each row's predictive distribution of the label."""
        label_index = len(self.engine.binnings) - 1
        aligned = self.schema.align_rows(rows)
        table = add_features(self.engine.generators, aligned, _append_label(aligned.cells, np.full(len(rows), np.nan)))
        table = table.apply_mask(
            table.empty & np.array([not binning.empty_fraction for binning in self.engine.binnings])
        )

        def process_chunk(chunk: np.ndarray) -> np.ndarray:
            padded = np.resize(chunk, -(-len(chunk) // BLOCK_ROWS) * BLOCK_ROWS)
            target_mask = np.tile(np.arange(label_index + 1) == label_index, (len(padded), 1))
            return summarize(self.engine.predict(table[padded], target_mask)[label_index])[: len(chunk)]

        return np.concatenate(
            map_row_chunks(process_chunk, np.arange(len(rows)), self.engine.binnings) or [np.zeros(0)]
        )


def fit_label_model(
    schema: Schema, rows: InputFrame, label: Column, values: np.ndarray, settings: ModelConfig
) -> LabelModel:
    """Fit a `LabelModel`. `values` holds the encoded label of each row."""
    return LabelModel(schema, _fit_label_engine(schema, rows, label, values, settings).engine)


def fit_label_model_in_folds(
    schema: Schema, rows: InputFrame, label: Column, values: np.ndarray, settings: ModelConfig, fold_of_row: np.ndarray
) -> tuple[LabelModel, list[LabelModel]]:
    """Return the ensemble of all fold models, and the fold models, each trained without its fold."""
    fit = _fit_label_engine(schema, rows, label, values, settings, fold_of_row)
    return LabelModel(schema, fit.engine), [LabelModel(schema, engine) for engine in fit.fold_engines]


def _fit_label_engine(
    schema: Schema,
    rows: InputFrame,
    label: Column,
    values: np.ndarray,
    settings: ModelConfig,
    fold_of_row: np.ndarray | None = None,
) -> EngineFit:
    aligned = schema.align_rows(rows)
    table = _append_label(aligned.cells, np.where(rows.totals, np.nan, values))
    table = table.apply_mask(table.empty & (table.empty.sum(0) < MIN_INFORMATIVE_BLANKS))
    columns, rng = [*schema.modelled, label], make_rng(settings.random_state)
    binnings = [fit_binning(column, table.values[:, j], table.empty[:, j]) for j, column in enumerate(columns)]
    if len(table) < MIN_TRAINING_ROWS:  # too few rows to hold any out, so repeat them
        table = table[np.arange(2 * MIN_TRAINING_ROWS) % len(table)]
    is_label = np.arange(len(columns)) == len(columns) - 1
    masking = MaskSampler(targets=is_label, targets_absent=True)
    config = replace(make_training_config(settings, table.values.shape, masking), neighbours=False)
    if isinstance(binnings[-1], CategoryBinning):
        binnings[-1].prior = binnings[-1].level_frequencies  # one bin per class, for any number of classes
        fold_count = None if fold_of_row is None else int(fold_of_row.max()) + 1
        config = _configure_for_classification(
            config, FeatureBatch(table, binnings).sample_rows(5000, rng), settings.effort, fold_count
        )
    if generator := fit_text_generator(schema, aligned, table, settings, is_label, columns):
        table, config = attach_generators({TEXT_EXPERT: generator}, aligned, table, config)
    with monitor_training(settings) as monitor:
        fit = fit_engine(table, columns, config, monitor, rng, binnings=binnings, fold_of_row=fold_of_row)
    if isinstance(binnings[-1], CategoryBinning):
        _shrink_expert_weights(fit.engine, len(table))
    return fit


def shrink_pool_weights(weights: np.ndarray, shares: Sequence[float], row_count: int) -> np.ndarray:
    """Move a pool's weights toward the proportions `shares`, as few rows cannot rank similar models.

    The sum of the weights, which is the temperature, and the last weight, that of the class priors, are unchanged.
    """
    defaults = np.append(weights[:-1].sum() * np.divide(shares, sum(shares)), weights[-1])
    return weights + (defaults - weights) * DEFAULT_SHARE_ROWS / (DEFAULT_SHARE_ROWS + row_count)


def _shrink_expert_weights(engine: Engine, row_count: int) -> None:
    """Update the pools in place, as the fold engines share them."""
    for combiners in engine.combiners.values():
        for pool in filter(None, (combiner.value_pool for combiner in combiners.values())):
            shares = [EXPERT_SHARES.get(name, 1.0) for name in pool.expert_names]
            pool.weights = shrink_pool_weights(pool.weights, shares, row_count)


def _configure_for_classification(
    config: TrainingConfig, sample: FeatureBatch, effort: str, fold_count: int | None
) -> TrainingConfig:
    """Replace the mixtures and rules, which add little for classes, with a forest and two smooth models."""
    label_index = len(sample.binnings) - 1
    inputs = select_top_columns(
        compute_associations(sample)[label_index], np.arange(label_index), MAX_INPUT_COLUMNS
    ).tolist()
    if len(sample) < SMALL_TABLE_ROWS:  # the combiner has one target column, so it needs every row held out
        config = replace(config, fold_count=SMALL_TABLE_FOLD_COUNTS[effort], validation_fraction=0.2)
        if schedule := config.schedule:
            steps = max(round(SMALL_TABLE_STEP_FACTOR * schedule.steps), MIN_STEPS)
            config = replace(config, schedule=replace(schedule, steps=steps))
    config = replace(config, fold_count=fold_count or config.fold_count)
    trees = max(FOREST_TREE_COUNTS[effort] // config.fold_count, 1)
    extra_experts: dict[str, Callable[..., Expert]] = {
        "forest": partial(fit_forest, column=label_index, inputs=inputs, tree_count=trees),
        "smooth": partial(fit_gaussian_process, column=label_index, inputs=inputs),
        "additive": partial(fit_additive, column=label_index, inputs=inputs),
    }
    return replace(config, mixtures={}, rules=False, extra_experts=extra_experts if inputs else {})


def _append_label(table: EncodedTable, values: np.ndarray) -> EncodedTable:
    return EncodedTable(
        np.column_stack([table.values, values]), np.column_stack([table.empty, np.zeros(len(table), bool)])
    )
