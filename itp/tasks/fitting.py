"""Fitting a table: for arbitrary masks, or for one known request. Each fit returns a `FittedState`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from itp.columns.encoding import EncodedTable
from itp.columns.frames import ColumnLookup, InputFrame, parse_mask
from itp.columns.redaction import export_column_settings, redact_schema
from itp.columns.schema import AlignedTable, Schema
from itp.config import ModelConfig, make_rng
from itp.engine.experts.base import FeatureGenerator, add_features
from itp.engine.experts.series import (
    SERIES_GENERATOR,
    find_label_columns,
    fit_series_feature_generator,
    get_series_generator,
)
from itp.engine.experts.text import TEXT_EXPERT, TextGenerator, fit_text_generator
from itp.engine.masking import FEW_MASKED, GENERAL_MASK_SAMPLER, MANY_MASKED, NEXT_FIELD, MaskSampler, fit_mask_sampler
from itp.engine.monitor import TrainingMonitor, monitor_stage, monitor_training
from itp.engine.predictor import Engine
from itp.engine.rules import RuleSet, find_rules
from itp.engine.scores import TRIMMED_FRACTION
from itp.engine.training import fit_engine
from itp.engine.training_config import (
    TrainingConfig,
    add_attention,
    make_training_config,
    rebalance_for_numbers,
    reduce_for_series,
    reduce_for_text,
)
from itp.features.history import HistoryCache, HistoryModel, fit_history
from itp.features.history_generators import CellEncoder
from itp.stored import stored
from itp.tasks.blanks import BlankClassifier, fit_blank_classifier
from itp.tasks.derive import learn_derivations, learn_sequence_rules
from itp.tasks.redaction import Redactor
from itp.tasks.request import BlankPolicy, make_fill_request, resolve_blank_policies
from itp.tasks.suggest import Suggester
from itp.tasks.uniqueness import find_unique_ids
from itp.tasks.verify import BatchVerifier, ObservedTable, Verifier, fit_reference_verifier

VERIFIER_FIT_FRACTION = 0.3  # of a fit's time limit and progress bar
MIN_ISOLATION_GAP = 2.0  # in ranges of the column without its extremes
MIN_ISOLATION_ROWS = 20


@stored("tasks.fitted_state")
@dataclass
class FittedState:
    """The content of a model file."""

    schema: Schema
    engine: Engine
    blank_classifier: BlankClassifier
    row_count: int
    config: ModelConfig  # the portable settings of the fit
    verifier: Verifier | None = None  # None for a single-task fit
    history_model: HistoryModel | None = None  # if None, one is fitted on each history

    @cached_property
    def history_cache(self) -> HistoryCache:
        return HistoryCache(self.schema, self.history_model, self.row_count)

    @cached_property
    def suggester(self) -> Suggester:
        return Suggester(self.engine, self.schema)


def encode_training_data(
    data: Any, mask: Any, config: ModelConfig, redact: bool = False
) -> tuple[Schema, AlignedTable]:
    """Infer the schema with its string rules, and encode the rows. With `redact`, it holds no personal data."""
    rows = InputFrame.from_data(data)
    schema = Schema.infer_columns(rows, mask=mask, kinds=config.kinds, missing=config.missing)
    aligned = schema.align_rows(rows, mask)
    if redact:
        redacted = redact_schema(schema, aligned.cells.values, config.kinds)
        schema, aligned = redacted, aligned if redacted.columns == schema.columns else redacted.align_rows(rows, mask)
    if "rules" not in config.without:
        schema = replace(schema, string_rules=learn_derivations(schema, aligned))
        if config.order is not None:
            schema = replace(schema, sequence_rules=learn_sequence_rules(schema, aligned))
            schema = replace(schema, unique_rules=find_unique_ids(schema, aligned))
    return schema.require_modelled(), aligned


def fit_generators(
    schema: Schema, aligned: AlignedTable, cells: EncodedTable, config: ModelConfig, targets: np.ndarray
) -> dict[str, FeatureGenerator]:
    """Fit the feature generators that apply to a table, by name.

    `cells` is `aligned.cells` with its gaps masked. `targets`, boolean (n_columns,), selects the predicted columns.
    """
    fitted: dict[str, FeatureGenerator | None] = {}
    fitted[SERIES_GENERATOR] = fit_series_feature_generator(schema, aligned, cells, config, targets)
    fitted[TEXT_EXPERT] = fit_text_generator(schema, aligned, cells, config, targets)
    return {name: generator for name, generator in fitted.items() if generator is not None}


def attach_generators(
    generators: dict[str, FeatureGenerator], aligned: AlignedTable, cells: EncodedTable, training: TrainingConfig
) -> tuple[EncodedTable, TrainingConfig]:
    """Return `cells` with their training features, and `training` with the `generators` that could compute them."""
    cells = add_features(generators, aligned, cells, training=True)
    return cells, replace(training, generators={name: generators[name] for name in cells.features})


def fit_all_tasks(rows: InputFrame, mask: Any, config: ModelConfig, *, redact: bool) -> FittedState:
    """Fit the general engine and the verifier. With `redact`, the result holds no personal data."""
    schema, aligned = encode_training_data(rows, mask, config, redact)
    with monitor_training(config) as monitor:
        with monitor_stage(monitor, 0, 1 - VERIFIER_FIT_FRACTION) as stage:
            state = _fit_general_state(schema, aligned, config, stage)
        with monitor_stage(monitor, 1 - VERIFIER_FIT_FRACTION, 1, logged=False) as stage:
            observed = ObservedTable.from_rows(schema, rows, aligned, mask)
            verifier = fit_reference_verifier(observed, config, stage)
    state = replace(state, verifier=verifier, history_model=_fit_history_model(schema, rows, mask))
    return redact_state(state, aligned) if redact else state


def fit_batch_verifier(reference: Any, mask: Any, config: ModelConfig) -> BatchVerifier:
    """Fit only a verifier on `reference`. `mask` applies to the rows that it will verify."""
    rows = InputFrame.from_data(reference)
    schema, aligned = encode_training_data(rows, None, config)
    with monitor_training(config) as monitor:
        verifier = fit_reference_verifier(ObservedTable.from_rows(schema, rows, aligned, None), config, monitor)
    return BatchVerifier(verifier, schema, mask)


def _fit_history_model(schema: Schema, rows: InputFrame, mask: Any) -> HistoryModel | None:
    """Fit on the last of `rows`. Return None if they are a sample of a long file, and therefore not consecutive."""
    if rows.inferred_kinds:
        return None
    unknown, indices = rows.unknown.copy(), range(len(schema.columns))
    for index, column_mask in parse_mask(mask, rows, ColumnLookup(list(rows.frame.columns)), [*indices]).items():
        unknown[:, index] |= column_mask
    return fit_history(CellEncoder(schema).encode_rows(replace(rows, unknown=unknown), len(rows)), schema.columns)


def redact_state(state: FittedState, aligned: AlignedTable) -> FittedState:
    """Return `state` without the values that only copies of one row of its training table `aligned` support."""
    redactor = Redactor(state.schema, aligned)
    return replace(
        state,
        engine=redactor.redact_engine(state.engine),
        blank_classifier=redactor.redact_blank_classifier(state.blank_classifier),
        verifier=state.verifier and redactor.redact_verifier(state.verifier),
    )


def fit_general(schema: Schema, aligned: AlignedTable, config: ModelConfig) -> FittedState:
    """Fit for arbitrary masks, without a verifier."""
    with monitor_training(config) as monitor:
        return _fit_general_state(schema, aligned, config, monitor)


def fit_for_fill(
    schema: Schema,
    aligned: AlignedTable,
    config: ModelConfig,
    blanks: BlankPolicy = "auto",
    only: Iterable[Any] | None = None,
    extra_targets: bool | np.ndarray = False,
) -> FittedState:
    """Fit for the gaps of these rows, which are masked in training. The result may hold rows.

    `extra_targets`, boolean (n_columns,) or one value for all, adds columns in which later rows may have gaps.
    """
    if not schema.modelled:
        return _make_state_without_engine(schema, aligned, config)
    with monitor_training(config) as monitor:
        cells, rng, policies = aligned.cells, make_rng(config.random_state), resolve_blank_policies(schema, blanks)
        needs_rules = "auto" in policies and cells.empty.any() and "rules" not in config.without
        rules = find_rules(cells, schema.modelled, rng) if needs_rules else RuleSet.make_empty(len(policies))
        labels = find_label_columns(schema, cells, config)
        blank_classifier = fit_blank_classifier(cells, schema.modelled, rules, policies, rng, labels)
        request = make_fill_request(schema, blank_classifier, aligned, blanks, True, only)
        targets = np.logical_or(request.target_mask.any(0), extra_targets)
        training = make_training_config(config, cells.values.shape, fit_mask_sampler(request.cells.masked, targets))
        if not targets.any():
            training = replace(training, fold_count=0)
        engine = _fit_engine_with_generators(schema, aligned, request.cells, config, training, monitor, rng)
    return FittedState(schema, engine, blank_classifier, len(cells), _make_stored_config(config, schema))


def fit_for_recovery(schema: Schema, aligned: AlignedTable, config: ModelConfig, lost: np.ndarray) -> FittedState:
    """Fit for other rows that lack the columns in the boolean mask `lost`. The result may hold rows."""
    if not schema.modelled:
        return _make_state_without_engine(schema, aligned, config)
    aligned = replace(aligned, cells=aligned.cells.apply_mask(_find_isolated_numbers(schema, aligned.cells)))
    with monitor_training(config) as monitor:
        return _fit_state(schema, aligned, config, make_recovery_config(config, aligned.cells, lost), monitor)


def _find_isolated_numbers(schema: Schema, cells: EncodedTable) -> np.ndarray:
    """Return the mask of the few numbers that lie far from all others of their column, as a slipped digit does."""
    mask = np.zeros(cells.values.shape, bool)
    for j, column in enumerate(schema.modelled):
        values = np.sort(cells.values[~np.isnan(cells.values[:, j]), j])
        if column.kind != "number" or len(values) < MIN_ISOLATION_ROWS:
            continue
        count = math.ceil(TRIMMED_FRACTION * len(values))
        if min_gap := MIN_ISOLATION_GAP * (values[-1 - count] - values[count]):
            gaps = np.flatnonzero(np.diff(values) > min_gap)
            low = values[gaps[gaps < count].max(initial=-1) + 1]
            high = values[gaps[gaps >= count].min(initial=len(values) - 1)]
            mask[:, j] = (cells.values[:, j] < low) | (cells.values[:, j] > high)
    return mask


def make_recovery_config(config: ModelConfig, cells: EncodedTable, lost: np.ndarray) -> TrainingConfig:
    mask_sampler = MaskSampler(targets=lost, targets_absent=True) if lost.any() else MaskSampler()
    return make_training_config(config, cells.values.shape, mask_sampler)


def _fit_general_state(
    schema: Schema, aligned: AlignedTable, config: ModelConfig, monitor: TrainingMonitor
) -> FittedState:
    if not schema.modelled:
        return _make_state_without_engine(schema, aligned, config)
    scenarios = (FEW_MASKED, MANY_MASKED, NEXT_FIELD)
    training = make_training_config(config, aligned.cells.values.shape, GENERAL_MASK_SAMPLER, scenarios)
    # This engine may be saved, and the neighbour expert holds rows.
    return _fit_state(schema, aligned, config, replace(training, neighbours=False), monitor)


def _make_state_without_engine(schema: Schema, aligned: AlignedTable, config: ModelConfig) -> FittedState:
    """Return the state of a table that has string rules, but no modelled column."""
    engine, cells = Engine([], RuleSet.make_empty(0)), aligned.cells
    blank_classifier = fit_blank_classifier(cells, [], engine.rules, [], make_rng(config.random_state))
    return FittedState(schema, engine, blank_classifier, len(cells), _make_stored_config(config, schema))


def _fit_state(
    schema: Schema, aligned: AlignedTable, config: ModelConfig, training: TrainingConfig, monitor: TrainingMonitor
) -> FittedState:
    cells, rng, policies = aligned.cells, make_rng(config.random_state), resolve_blank_policies(schema, "auto")
    engine = _fit_engine_with_generators(schema, aligned, cells, config, training, monitor, rng)
    labels = find_label_columns(schema, cells, config)
    blank_classifier = fit_blank_classifier(cells, schema.modelled, engine.rules, policies, rng, labels)
    return FittedState(schema, engine, blank_classifier, len(cells), _make_stored_config(config, schema))


def _fit_engine_with_generators(
    schema: Schema,
    aligned: AlignedTable,
    cells: EncodedTable,
    config: ModelConfig,
    training: TrainingConfig,
    monitor: TrainingMonitor,
    rng: np.random.Generator,
) -> Engine:
    targets = training.mask_sampler.targets
    targets = np.ones(len(schema.modelled), bool) if targets is None else targets
    if training.mask_sampler.targets_absent:  # no other row has a lost column
        config = replace(config, order=None, entity=None)
    generators = fit_generators(schema, aligned, cells, config, targets) if training.fold_count else {}
    cells, training = attach_generators(generators, aligned, cells, training)
    series = get_series_generator(training.generators)
    training = add_attention(training, config.effort, cells.values.shape)
    # A general model also answers single rows, so it keeps the full row-wise budget.
    if len(training.scenarios) == 1 and config.effort != "best":
        text = training.generators.get(TEXT_EXPERT)
        if series and series.is_dominant:
            training = reduce_for_series(training)
        elif isinstance(text, TextGenerator) and text.covers_targets(targets, cells):
            training = reduce_for_text(training)
        else:
            is_category = np.array([column.kind == "category" for column in schema.modelled])
            training = rebalance_for_numbers(training, cells, is_category)
    return fit_engine(cells, schema.modelled, training, monitor, rng).engine


def _make_stored_config(config: ModelConfig, schema: Schema) -> ModelConfig:
    """Return the portable settings of `config`, in types that a model file can hold."""
    settings = export_column_settings(schema, config.kinds)
    max_seconds = config.max_seconds and float(config.max_seconds)
    config = replace(config, kinds=settings.get("kinds"), missing=settings.get("missing"), max_seconds=max_seconds)
    return ModelConfig(**config.get_portable_settings())
