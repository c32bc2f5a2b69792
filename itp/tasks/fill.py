"""Filling and recovery: the means, a likely row, or joint samples for the target cells. NaN stands for empty."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from itp.columns.continuous import NumberColumn
from itp.columns.edits import CellEdits, ColumnEdits
from itp.columns.encoding import Column, EncodedTable
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.engine.binning import Binning, NumericBinning
from itp.engine.distribution import Distribution, NumericDistribution, make_marginal_distribution
from itp.engine.experts.base import FeatureBatch
from itp.engine.experts.series import get_series_rows
from itp.engine.fold_model import reweight_scores
from itp.engine.predictor import Engine, Predictor, apply_rules
from itp.engine.scores import ColumnScore
from itp.engine.uncertainty import build_design_matrix
from itp.tasks.constraints import enforce_constraints, reconcile_means, repair_violations
from itp.tasks.predict import compute_expected_errors, compute_intervals, is_recoverable, map_row_chunks
from itp.tasks.request import Completion, FillRequest, exclude_closed_follow_ups, fill_gates_first, summarize_outcomes

ESTIMATES = ("likely", "mean")
LIKELY_PASSES = 4  # a row with more gaps than passes fills several in each
DRAW_PASSES = 24
MAX_MASKED_FOLLOW_UP_FRACTION = 0.1  # of a gate's filled cells, up to which its held-out score is reported

# (column index, distributions, current rows, row indices) -> (values, mask of the cells to leave empty)
ValueChooser = Callable[[int, Distribution, FeatureBatch, np.ndarray], tuple[np.ndarray, np.ndarray]]


class CellPredictions(NamedTuple):
    """The encoded predictions for the target cells of a `FillRequest`."""

    values: np.ndarray  # (n_rows, n_columns); valid at the target cells
    statistics: np.ndarray  # (n_target_cells, 3) in row-major order: probability, low, high


# (request, row indices, statistics to set in place) -> values, both with (len(rows), n_columns) leading dimensions
RowFiller = Callable[[FillRequest, np.ndarray, np.ndarray], np.ndarray]


def fill_cells(engine: Predictor, columns: Sequence[Column], request: FillRequest, estimate: str) -> CellPredictions:
    """Return point estimates of the target cells of `request`."""
    values = np.full(request.target_mask.shape, np.nan)
    fill_rows: RowFiller = partial(_fill_means, engine, columns)
    if estimate == "likely":
        fill_rows = partial(
            _fill_iteratively,
            engine,
            columns,
            pass_count=LIKELY_PASSES,
            choose=_choose_likely,
            pick_quantiles=lambda cell_count: np.full(cell_count, 0.5),
        )

    def process_chunk(rows: np.ndarray) -> np.ndarray:
        values[rows], statistics = _predict_rows(request, rows, fill_rows)
        return statistics

    target_rows = np.flatnonzero(request.target_mask.any(1))
    statistics = map_row_chunks(process_chunk, target_rows, engine.binnings, request.target_mask)
    if series_rows := get_series_rows(request.cells):
        series_rows.view.context.clear_caches()  # they are twice the size of the table
    return CellPredictions(values, np.concatenate([np.empty((0, 3)), *statistics]))


def _predict_rows(request: FillRequest, rows: np.ndarray, fill_rows: RowFiller) -> CellPredictions:
    statistics = np.full((len(rows), request.target_mask.shape[1], 3), np.nan)
    values = fill_gates_first(request, rows, lambda stage, indices: fill_rows(stage, indices, statistics))
    return CellPredictions(values, statistics[request.target_mask[rows]])


def _record_statistics(
    statistics: np.ndarray,
    columns: Sequence[Column],
    cells: EncodedTable,
    requires_value: np.ndarray,
    cell_mask: np.ndarray,
    distributions: Mapping[int, Distribution],
) -> None:
    """Set, in place, the probability and the 90% interval of the `cell_mask` cells, whose `distributions` are given."""
    for j, distribution in distributions.items():
        indices = cell_mask[:, j].nonzero()[0]
        values = distribution.round_estimates(np.nan_to_num(cells.values[indices, j]), columns[j])
        p_empty = np.where(requires_value[indices, j], 0, distribution.p_empty)
        p_value = (1 - p_empty) * distribution.compute_likelihood(values)
        statistics[indices, j, 0] = np.where(cells.empty[indices, j], p_empty, p_value).clip(0, 1)
        statistics[indices, j, 1], statistics[indices, j, 2] = compute_intervals(distribution, columns[j])


def _predict_from_rules(engine: Predictor, deduced: EncodedTable, cell_mask: np.ndarray) -> dict[int, Distribution]:
    """Return the distributions of the `cell_mask` cells, which the rules resolve without the experts."""
    distributions, cells = {}, deduced.apply_mask(cell_mask & deduced.empty)
    for j in np.flatnonzero(cell_mask.any(0)).tolist():
        distributions[j] = make_marginal_distribution(engine.binnings[j], cell_mask[:, j].sum())
        apply_rules(distributions[j], engine.rules, cells, cell_mask[:, j], j)
    return distributions


def _fill_means(
    engine: Predictor, columns: Sequence[Column], request: FillRequest, rows: np.ndarray, statistics: np.ndarray
) -> np.ndarray:
    cells, target_mask, may_be_empty = request.cells[rows], request.target_mask[rows], ~request.requires_value[rows]
    distributions = engine.predict(cells, target_mask)
    for j, distribution in distributions.items():
        best = distribution.estimate_mean()
        if isinstance(distribution, NumericDistribution):
            best = np.where(distribution.rule_weight > 0.5, distribution.round_estimates(best, columns[j]), best)
        cells.values[target_mask[:, j], j] = best
    # Emptiness is decided last, given the other values, so that "never moved" gets no age at the move.
    for j, distribution in distributions.items():
        indices, p_empty = target_mask[:, j].nonzero()[0], distribution.p_empty
        if p_empty.any() and engine.rules.involves_column(j):
            prediction = engine.rules.predict_column(cells[indices].apply_mask(np.arange(len(columns)) == j), j)
            p_empty = (
                p_empty if prediction is None else np.where(np.isnan(prediction.p_empty), p_empty, prediction.p_empty)
            )
        empty = indices[(p_empty > 0.5) & may_be_empty[indices, j]]
        cells.values[empty, j], cells.empty[empty, j] = np.nan, True
    reconcile_means(engine, columns, cells, target_mask, distributions)
    _record_statistics(statistics, columns, cells, ~may_be_empty, target_mask, distributions)
    return cells.values


def _choose_likely(
    j: int, distribution: Distribution, batch: FeatureBatch, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return distribution.estimate_likely(), distribution.p_empty > 0.5


def sample_cells(
    engine: Engine,
    columns: Sequence[Column],
    request: FillRequest,
    draw_count: int,
    rng: np.random.Generator,
    first_row: int,
) -> list[CellPredictions]:
    """Return `draw_count` joint samples of the target cells of `request`.

    Chunks of one table share `rng`, and so the parameter draws. `first_row` gives each its own noise.
    """
    values = np.full((draw_count, *request.target_mask.shape), np.nan)
    perturbations = {
        j: uncertainty.sample_parameters(draw_count, rng) for j, uncertainty in engine.uncertainties.items()
    }
    target_rows, seed = np.flatnonzero(request.target_mask.any(1)), int(rng.integers(2**63))
    series_rows = get_series_rows(request.cells)
    paths = series_rows.draw_paths(request.target_mask, draw_count, [seed, first_row]) if series_rows else {}

    def process_chunk(stacked: np.ndarray) -> np.ndarray:
        draw_index, rows = stacked // len(target_rows), target_rows[stacked % len(target_rows)]
        chunk_rng = np.random.default_rng([seed, stacked[0], first_row])

        def choose_sample(
            j: int, distribution: Distribution, batch: FeatureBatch, indices: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            normal = chunk_rng.standard_normal(len(indices))
            if j in paths:
                normal = paths[j][draw_index[indices], rows[indices]]
            if j in perturbations:
                slopes, std_factor = (part[draw_index[indices]] for part in perturbations[j])
                normal = normal * std_factor + (
                    build_design_matrix(batch, engine.uncertainties[j].inputs)[indices] * slopes
                ).sum(1)
            samples = distribution.compute_quantile(ndtr(normal).clip(1e-9, 1 - 1e-9))
            return samples, chunk_rng.random(len(indices)) < distribution.p_empty

        fill_rows = partial(
            _fill_iteratively,
            engine.copy_for_sampling(),
            columns,
            pass_count=DRAW_PASSES,
            choose=choose_sample,
            pick_quantiles=chunk_rng.random,
        )
        values[draw_index, rows], statistics = _predict_rows(request, rows, fill_rows)
        return statistics

    statistics = map_row_chunks(process_chunk, np.arange(draw_count * len(target_rows)), engine.binnings)
    return list(map(CellPredictions, values, np.split(np.concatenate([np.empty((0, 3)), *statistics]), draw_count)))


def _fill_iteratively(
    engine: Predictor,
    columns: Sequence[Column],
    request: FillRequest,
    rows: np.ndarray,
    statistics: np.ndarray,
    pass_count: int,
    choose: ValueChooser,
    pick_quantiles: Callable[[int], np.ndarray],
) -> np.ndarray:
    """Fill each row's most confident cell first and condition the others on it, so that they satisfy the rules."""
    cells, pending, requires_value = request.cells[rows], request.target_mask[rows], request.requires_value[rows]
    quota = -(-pending.sum(1, keepdims=True) // pass_count)
    has_rules = np.array([engine.rules.involves_column(j) for j in range(len(columns))])
    # Coarse columns go first: any count and price give a total, but few totals and prices give a whole count.
    resolution_bits = np.array([_compute_resolution_bits(binning) for binning in engine.binnings])
    has_significant_digits = [isinstance(column, NumberColumn) and column.significant_digits > 0 for column in columns]
    # The first pass's distributions depend on known cells only, so they describe the final values without bias.
    first_pass: list[tuple[np.ndarray, dict[int, Distribution]]] = []
    for pass_index in count():
        deduced = engine.rules.deduce_cells(cells)
        resolved = pending & ~deduced.masked & ~(deduced.empty & requires_value)
        if not pass_index and resolved.any():
            first_pass.append((resolved, _predict_from_rules(engine, deduced, resolved)))
        _copy_cells(cells, resolved, deduced)
        for j in np.flatnonzero(resolved.any(0) & has_significant_digits).tolist():  # rules round to `step` only
            cells.values[resolved[:, j], j] = columns[j].round_to_step(cells.values[resolved[:, j], j])
        pending &= ~resolved
        if not pending.any():
            break
        batch, proposed = FeatureBatch(deduced, engine.binnings), cells.copy()
        confidence = np.full(pending.shape, -np.inf)
        distributions = engine.predict(cells, pending)
        if not pass_index:
            first_pass.append((pending.copy(), distributions))
        for j, distribution in distributions.items():
            indices = pending[:, j].nonzero()[0]
            value, empty = choose(j, distribution, batch, indices)
            empty &= ~requires_value[indices, j]
            proposed.values[indices, j], proposed.empty[indices, j] = (
                np.where(empty, np.nan, distribution.round_estimates(value, columns[j])),
                empty,
            )
            # A cell that must hold a value goes first, or another cell's value could imply that it is empty.
            confidence[indices, j] = _compute_confidence(distribution) + 100 * (
                requires_value[indices, j] & (distribution.p_empty > 0.05) & has_rules[j]
            )
        # Only one cell under a rule is filled in each pass, as two could violate it.
        rule_priority = np.where(has_rules, confidence - resolution_bits, -np.inf)
        confidence[has_rules & (np.arange(len(columns)) != rule_priority.argmax(1)[:, None])] = -np.inf
        independent = _find_independent_cells(pending, engine.dependent_columns)
        confidence[independent] = -np.inf
        chosen = np.isfinite(confidence) & ((-confidence).argsort(1, kind="stable").argsort(1) < quota) | independent
        _copy_cells(cells, chosen, proposed)
        constrained = {
            j: (chosen[:, j].nonzero()[0], distribution[chosen[pending[:, j], j]])
            for j, distribution in distributions.items()
            if has_rules[j]
        }
        pending &= ~chosen
        if constrained:
            enforce_constraints(engine, columns, cells, pending & has_rules, constrained, pick_quantiles)
    repair_violations(engine, columns, cells, request.target_mask[rows])
    for cell_mask, distributions in first_pass:
        _record_statistics(statistics, columns, cells, requires_value, cell_mask, distributions)
    return cells.values


def _find_independent_cells(pending: np.ndarray, dependent_columns: np.ndarray | None) -> np.ndarray:
    """Return the `pending` cells whose column depends on no other pending cell of their row."""
    if dependent_columns is None:
        return np.zeros_like(pending)
    return pending & (pending.astype(np.float32) @ dependent_columns == 0)


def _compute_resolution_bits(binning: Binning) -> float:
    return (
        max(np.log2(binning.scale / binning.resolution), 0)
        if isinstance(binning, NumericBinning) and not binning.is_discrete
        else 0
    )


def _compute_confidence(distribution: Distribution) -> np.ndarray:
    error = distribution.compute_expected_error() / (
        distribution.binning.scale**2 if isinstance(distribution, NumericDistribution) else 1
    )
    return np.maximum(distribution.p_empty, (1 - distribution.p_empty) / (1 + error))


def _copy_cells(cells: EncodedTable, where: np.ndarray, source: EncodedTable) -> None:
    cells.values[where], cells.empty[where] = source.values[where], source.empty[where]


def build_completion(
    schema: Schema, engine: Predictor, rows: InputFrame, request: FillRequest, predictions: CellPredictions
) -> Completion:
    """Convert encoded `predictions` to edits in the cell types of `rows`, and summarize each column."""
    values, aligned = predictions.values, request.aligned
    target_rows, target_columns = request.target_mask.nonzero()
    request = exclude_closed_follow_ups(request, values)
    is_target, columns = request.target_mask[target_rows, target_columns], {}
    if aligned.absent_columns:  # they are added even if none of their cells is filled
        for name in aligned.frame.columns.difference(rows.frame.columns, sort=False):
            columns[name] = ColumnEdits(np.arange(0), aligned.frame[name].iloc[:0])
    for j in np.flatnonzero(request.target_mask.any(0)).tolist():
        indices = np.flatnonzero(is_target & (target_columns == j))
        positions, statistics = target_rows[indices], predictions.statistics[indices]
        cells = aligned.render_column(j, positions, values[positions, j]).iloc[positions]
        columns[aligned.names[j]] = ColumnEdits(
            positions, cells, statistics[:, 0], statistics[:, 1:], schema.modelled[j].decode
        )
    outcomes = summarize_outcomes(schema, request, values, _select_scores(engine, request, values))
    return Completion(CellEdits(columns, list(aligned.frame.columns)), outcomes, rows, aligned)


def _select_scores(engine: Predictor, request: FillRequest, values: np.ndarray) -> dict[int, ColumnScore]:
    """Return the held-out scores that apply to the filled cells, by column index."""
    if request.for_draws:  # the scores measure point estimates, whose errors are smaller
        return {}
    is_filled = request.target_mask & ~np.isnan(values)
    scores = reweight_scores(engine.scores, engine.rules, request.cells, is_filled)
    series_rows = get_series_rows(request.cells)
    for j in scores.keys() & np.flatnonzero(is_filled.any(0)).tolist():
        independent, rows = engine.independent_scores.get(j), is_filled[:, j]
        if series_rows is None:
            scores[j] = independent or scores[j]
            continue
        is_exact = ~np.isnan(series_rows.get_exact_values(j)[rows])
        counts = [is_exact.sum(), (~is_exact & ~series_rows.has_context[rows, j]).sum()]
        if any(counts):
            errors = [0, (independent or scores[j]).error, scores[j].error]
            scores[j] = scores[j].mix_errors(errors, [*counts, rows.sum() - sum(counts)])
    # Held-out rows show a gate's follow-up, which reveals the gate. That score is too low if the follow-up is masked.
    for gate in request.blank_classifier.gates:
        is_masked = request.follow_ups[:, gate.target] & ~request.cells.empty[:, gate.target]
        for j in gate.sources:
            if (is_filled[:, j] & is_masked).sum() > MAX_MASKED_FOLLOW_UP_FRACTION * is_filled[:, j].sum():
                scores.pop(j, None)
    return scores


def find_lost_columns(schema: Schema, rows: InputFrame, declared_lost: Iterable[Any] = ()) -> list[Any]:
    """Return the names of the modelled columns that `rows` lacks, or that hold no value."""
    aligned = schema.align_rows(rows, list(declared_lost))
    lost = ~(~np.isnan(aligned.cells.values) | aligned.unparsed_mask).any(0)
    return [column.name for column, is_lost in zip(schema.modelled, lost, strict=True) if is_lost]


def recover_columns(
    schema: Schema, engine: Predictor, rows: InputFrame, request: FillRequest, estimate: str
) -> Completion:
    """Fill the target columns of `request`, except those that the remaining columns cannot predict."""
    errors = compute_expected_errors(engine, request)
    unpredictable = [j for j, error in errors.items() if not is_recoverable(engine, j, error)]
    predictable_request = replace(
        request, target_mask=request.target_mask & ~np.isin(np.arange(len(schema.modelled)), unpredictable)
    )
    result = build_completion(
        schema,
        engine,
        rows,
        predictable_request,
        fill_cells(engine, schema.modelled, predictable_request, estimate),
    )
    indices = {request.aligned.names[j]: j for j in errors}
    data_row_count = len(rows) - rows.totals.sum()
    result.outcomes = [
        outcome for outcome in result.outcomes if outcome.column in indices or outcome.carried == data_row_count
    ]
    for outcome in result.outcomes:
        j = indices.get(outcome.column)
        outcome.expected_error = None if j is None else errors[j]
        if j in unpredictable:
            outcome.unpredictable, outcome.skipped = outcome.skipped, 0
    return result
