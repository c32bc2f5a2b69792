"""Fill, recover and sample with a fitted state, and the additional fits that `reference` rows allow."""

from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.encoding import EncodedTable, hash_rows
from itp.columns.frames import ColumnLookup, InputFrame, to_name_list
from itp.columns.redaction import RedactedColumn
from itp.columns.schema import Schema
from itp.config import ModelConfig, make_rng
from itp.engine.monitor import monitor_training
from itp.engine.predictor import Predictor, ReferenceEnsemble
from itp.engine.training import fit_engine
from itp.errors import ErrorCode, InputError, check_choice
from itp.tasks import fill
from itp.tasks.derive import derive_cells, find_lost_passthrough_columns
from itp.tasks.fitting import FittedState, attach_generators, fit_for_recovery, make_recovery_config
from itp.tasks.request import (
    BlankPolicy,
    Completion,
    FillRequest,
    add_derived_cells,
    make_fill_request,
    merge_completions,
)
from itp.tasks.uniqueness import enforce_uniqueness

REFERENCE_ROW_WEIGHT = 2.0  # of a reference row, relative to a training row of the general model


def complete_table(
    state: FittedState,
    config: ModelConfig,
    rows: InputFrame,
    mask: Any,
    blanks: BlankPolicy,
    estimate: str,
    allow_empty: bool,
    reference: Any = None,
    only: Iterable[Any] | None = None,
) -> Completion:
    """Implement `TableModel.complete`. `config` applies to the fits on `reference`."""
    check_choice("estimate", estimate, fill.ESTIMATES)
    schema, only = state.schema, None if only is None else to_name_list(only)
    if fitted := _fit_redacted_columns(schema, config, rows, mask, reference, only):
        reference_state, names = fitted
        derived_names = [rule.target for rule in schema.string_rules]
        other_names = [
            column.name
            for column in (schema.columns if only is None else map(schema.get_column, only))
            if column in schema.modelled or column.name in derived_names
        ]
        arguments = (config, rows, mask, blanks, estimate, allow_empty)
        base = complete_table(state, *arguments, reference, other_names)
        return _merge_completions(schema, rows, base, complete_table(reference_state, *arguments, None, names), names)
    request = make_request(state, rows, mask, blanks, allow_empty, only)
    request, derived = derive_cells(schema, rows, request, blanks, only)
    engine = _select_engine(state, config, rows, mask, request, reference)
    predictions = fill.fill_cells(engine, schema.modelled, request, estimate)
    if config.order is not None:  # otherwise each row's result is independent of the other rows
        enforce_uniqueness(engine, schema.modelled, request, *predictions)
    return add_derived_cells(fill.build_completion(schema, engine, rows, request, predictions), schema, derived)


def recover_table(
    state: FittedState, config: ModelConfig, rows: InputFrame, estimate: str, reference: Any, lost: Iterable[Any]
) -> Completion:
    """Implement `TableModel.recover`. `config` applies to the fits on `reference`."""
    check_choice("estimate", estimate, fill.ESTIMATES)
    schema, lost = state.schema, to_name_list(lost)
    names = fill.find_lost_columns(schema, rows, lost)
    request = make_request(state, rows, [*names, *lost], "auto", True, names)
    engine = _select_engine(state, config, rows, names, request, reference)
    _, derived = derive_cells(schema, rows, request, "auto", find_lost_passthrough_columns(schema, request.aligned))
    base = add_derived_cells(fill.recover_columns(schema, engine, rows, request, estimate), schema, derived)
    if fitted := _fit_redacted_columns(schema, config, rows, lost, reference, None):
        reference_state, redacted_names = fitted
        overlay = recover_table(reference_state, config, rows, estimate, None, lost)
        return _merge_completions(schema, rows, base, overlay, redacted_names)
    return base


def sample_completions(
    state: FittedState,
    data: Any,
    mask: Any = None,
    blanks: BlankPolicy = "auto",
    n: int = 5,
    random_state: int | None = 0,
    only: Iterable[Any] | None = None,
    first_row: int = 0,
) -> list[Completion]:
    """Draw `n` completions. `first_row` is the row offset of `data` in a table that is sampled in chunks."""
    if not isinstance(n, Integral) or n < 1:
        message = f"n, the number of draws, must be at least 1, not {n!r}."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="n")
    rows, schema, engine = InputFrame.from_data(data), state.schema, state.engine
    aligned = schema.align_rows(rows, mask)
    request = make_fill_request(schema, state.blank_classifier, aligned, blanks, True, only, for_draws=True)
    request = request.add_features(engine.generators)
    request, derived = derive_cells(schema, rows, request, blanks, None if only is None else to_name_list(only))
    draws = fill.sample_cells(engine, schema.modelled, request, n, make_rng(random_state), first_row)
    for predictions in draws:
        enforce_uniqueness(engine, schema.modelled, request, *predictions)
    return [
        add_derived_cells(fill.build_completion(schema, engine, rows, request, predictions), schema, derived)
        for predictions in draws
    ]


def make_request(
    state: FittedState,
    rows: InputFrame,
    mask: Any,
    blanks: BlankPolicy,
    allow_empty: bool = True,
    only: Iterable[Any] | None = None,
) -> FillRequest:
    aligned = state.schema.align_rows(rows, mask)
    request = make_fill_request(state.schema, state.blank_classifier, aligned, blanks, allow_empty, only)
    return request.add_features(state.engine.generators)


def _select_engine(
    state: FittedState, config: ModelConfig, rows: InputFrame, mask: Any, request: FillRequest, reference: Any
) -> Predictor:
    """Return the engine of `state`, averaged with one that is fitted on `reference` if that is given."""
    schema, engine = state.schema, state.engine
    if reference is None or not request.target_mask.any():
        return engine
    # Lost columns come from the arguments, not from the cells, so that no row's result depends on the other rows.
    names = [mask] if isinstance(mask, str) else mask if isinstance(mask, list | tuple) else []
    lost = {*request.aligned.absent_columns, *(schema.get_column(name).name for name in names if np.ndim(name) == 0)}
    aligned = schema.align_rows(InputFrame.from_data(reference))
    cells = aligned.cells
    if not request.aligned.absent_columns:
        cells = _mask_own_targets(cells, schema.align_rows(rows).cells, request.target_mask)
    training = make_recovery_config(config, cells, np.array([column.name in lost for column in schema.modelled]))
    cells, training = attach_generators(engine.generators, aligned, cells, training)
    rng = make_rng(config.random_state).spawn(1)[0]
    with monitor_training(config) as monitor:
        fit = fit_engine(cells, schema.modelled, training, monitor, rng, binnings=engine.binnings, rules=engine.rules)
    weight = REFERENCE_ROW_WEIGHT * len(cells)
    return ReferenceEnsemble(engine, fit.engine, weight / (weight + state.row_count))


def _fit_redacted_columns(
    schema: Schema, config: ModelConfig, rows: InputFrame, mask: Any, reference: Any, only: list[Any] | None
) -> tuple[FittedState, list[str | int]] | None:
    """Return a temporary fit of `reference`, and the names of the redacted columns with gaps that it predicts.

    Return None if there is no `reference` or no such column.
    """
    columns = schema.columns if only is None else [schema.get_column(name) for name in only]
    names = [column.name for column in columns if isinstance(column, RedactedColumn)]
    if reference is None or not names:
        return None
    aligned = schema.align_rows(rows, mask)
    gap_counts = {schema.get_column(name).name: count for name, count in aligned.passthrough_gap_counts.items()}
    if not any(gap_counts[name] for name in names):
        return None
    reference = InputFrame.from_data(reference)
    redacted_names = [column.name for column in schema.columns if isinstance(column, RedactedColumn)]
    full_schema = schema.redetect(reference, redacted_names)
    names = [column.name for column in full_schema.modelled if column.name in names and gap_counts[column.name]]
    if not names:
        return None
    training, aligned = full_schema.align_rows(reference), full_schema.align_rows(rows, mask)
    if not aligned.absent_columns:
        cells = _mask_own_targets(training.cells, full_schema.align_rows(rows).cells, aligned.target_mask)
        training = replace(training, cells=cells)
    targets = np.array([column.name in names for column in full_schema.modelled])
    return fit_for_recovery(full_schema, training, config, targets), names


def _mask_own_targets(reference: EncodedTable, unmasked: EncodedTable, target_mask: np.ndarray) -> EncodedTable:
    """Mask the target cells in the copies that `reference` holds of the rows being filled."""
    targets_by_hash = pd.DataFrame(target_mask, index=hash_rows(unmasked)).groupby(level=0).any()
    return reference.apply_mask(targets_by_hash.reindex(hash_rows(reference), fill_value=False).to_numpy(bool))


def _merge_completions(
    schema: Schema, rows: InputFrame, base: Completion, overlay: Completion, names: list[str | int]
) -> Completion:
    """Return `base` with the schema columns `names` taken from `overlay`."""
    labels = base.edits.column_names
    indices = [
        ColumnLookup(labels).get_index(name) if rows.has_column_names else schema.columns.index(schema.get_column(name))
        for name in names
    ]
    return merge_completions(base, overlay, [labels[index] for index in indices])
