"""`TableSampler`: the draws of a real table, with its structural blanks, its rules and the user's options."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from itp.api import add_key_lookups
from itp.columns.edits import ColumnEdits
from itp.columns.encoding import EncodedTable
from itp.columns.frames import InputFrame
from itp.columns.schema import AlignedTable, Schema
from itp.config import AUTO, ModelConfig, make_rng
from itp.draws.chains import Problem
from itp.draws.joint_model import BATCH_CELLS, JointModel, fit_joint_model
from itp.draws.options import DrawOptions, ResolvedOptions, estimate_plausible_range, resolve_options
from itp.draws.skip_patterns import find_closed_cells, fit_rules_and_blanks, list_follow_ups
from itp.engine.experts.series import (
    SERIES_GENERATOR,
    SeriesFeatureGenerator,
    fit_series_feature_generator,
    get_series_rows,
)
from itp.engine.monitor import monitor_training
from itp.engine.rules import RuleSet
from itp.engine.rules.composite_lookup import CompositeLookupRule
from itp.engine.rules.constraint import UniqueRule
from itp.engine.rules.emptiness import EmptyIfGreaterRule, EmptyIfRule
from itp.engine.rules.formula import FormulaRule
from itp.engine.rules.lookup import LookupRule
from itp.engine.runtime import limit_blas_threads
from itp.errors import ErrorCode, InputError
from itp.features.series_detection import fit_adjacency_test
from itp.tasks import fill, fitting
from itp.tasks.constraints import repair_violations
from itp.tasks.derive import derive_cells
from itp.tasks.fitting import FittedState
from itp.tasks.request import (
    BlankPolicy,
    Completion,
    FillRequest,
    add_derived_cells,
    make_fill_request,
)
from itp.tasks.uniqueness import enforce_uniqueness

MAX_SERIES_ERROR_RATIO = 0.85  # of adjacent to random rows' differences, below which the other rows must be used
MAX_RESIDUAL_ERROR_RATIO = 0.5  # the same for residuals, in a table without a time or id column
MAX_RESIDUAL_FIT_ROWS = 2000


@dataclass
class Draws:
    """The drawn cells of some rows."""

    sampler: "TableSampler"
    rows: InputFrame
    request: FillRequest
    values: np.ndarray  # (n_draws, n_target_cells) encoded, in row-major order; NaN for empty
    string_edits: dict[Any, ColumnEdits]  # the cells that string rules determine, by column label

    @property
    def state(self) -> FittedState:
        return self.sampler.state

    def get_column_values(self, j: int) -> np.ndarray:
        """Return (n_draws, n_target_rows) of modelled column `j`."""
        return self.values[:, self.request.target_mask.nonzero()[1] == j]

    def build_completion(self, draw_index: int, intervals: np.ndarray | None = None) -> Completion:
        """With `intervals` from `compute_intervals`, each cell also gets the share of draws that agree with it."""
        values = np.full(self.request.target_mask.shape, np.nan)
        values[self.request.target_mask] = self.values[draw_index]
        statistics = np.full((self.values.shape[1], 3), np.nan)
        if intervals is not None:
            statistics = np.column_stack([(self.values == self.values[draw_index]).mean(0), intervals])
        schema, predictions = self.state.schema, fill.CellPredictions(values, statistics)
        completion = fill.build_completion(schema, self.state.engine, self.rows, self.request, predictions)
        return add_derived_cells(completion, schema, self.string_edits)

    def compute_intervals(self) -> np.ndarray:
        """Return (n_target_cells, 2): the central 90% range of each number's or date's draws."""
        ordered, counts = np.sort(self.values, 0), (~np.isnan(self.values)).sum(0)
        ends = np.take_along_axis(ordered, np.stack([counts // 20, counts - 1 - counts // 20]), 0).T
        has_levels = np.array([column.level_count > 0 for column in self.state.schema.modelled], bool)
        return np.where(has_levels[self.request.target_mask.nonzero()[1], None], np.nan, ends)


@dataclass
class TableSampler:
    """Draws the gaps of rows, from a joint model or, for a series, from the engine of `state`."""

    state: FittedState  # beside a joint model, its engine has rules but no experts
    options: ResolvedOptions
    draw_count: int
    seed: int
    joint_model: JointModel | None = None
    plausible_ranges: np.ndarray | None = None  # (2, n_columns): the limits of a joint model's draws without `bounds`
    is_for_other_rows: bool = False
    keeps_skips: bool = True  # if False, a follow-up gets a value whatever its gate says

    def sample_rows(
        self, rows: InputFrame, mask: Any, blanks: BlankPolicy, only: Iterable[Any] | None, first_row: int = 0
    ) -> Draws:
        """Draw the gaps of rows that the fit has not seen. `first_row` is their offset in a chunked table."""
        request = self.make_request(self.state.schema.align_rows(rows, mask), blanks, only)
        request, string_edits = derive_cells(self.state.schema, rows, request, blanks, only)
        return Draws(self, rows, request, self.sample_request(request, first_row), string_edits)

    def select_draw(self, rng: np.random.Generator) -> "TableSampler":
        """Return a sampler of one draw, with a new seed and one of the parameter draws."""
        model, chains = self.joint_model, rng.integers(self.draw_count, size=1)
        model = model and replace(model, parameters=[parameters[chains] for parameters in model.parameters])
        return replace(self, draw_count=1, seed=int(rng.integers(2**63)), joint_model=model)

    def sample_request(self, request: FillRequest, first_row: int = 0) -> np.ndarray:
        """Return the (draw_count, n_target_cells) encoded draws of `request`."""
        rng = np.random.default_rng([self.seed, first_row])
        if not request.target_mask.any():
            return np.zeros((self.draw_count, 0))
        if self.joint_model is None:
            arguments = (request, self.draw_count, make_rng(self.seed), first_row)
            draws = fill.sample_cells(self.state.engine, self.state.schema.modelled, *arguments)
            values = np.stack([np.where(request.target_mask, draw.values, request.cells.values) for draw in draws])
            return self._finalize_values(request, request.target_mask, values, rng)
        problem = self._build_problem(request)
        with limit_blas_threads():
            values = self.joint_model.sample_rows(problem, np.arange(self.draw_count), rng)
        return self._finalize_values(request, problem.missing, values, rng)

    def make_request(self, aligned: AlignedTable, blanks: BlankPolicy, only: Iterable[Any] | None) -> FillRequest:
        state, keeps_skips = self.state, self.keeps_skips
        request = make_fill_request(
            state.schema, state.blank_classifier, aligned, blanks, keeps_skips, only, keeps_skips
        )
        return request.add_features(state.engine.generators)

    @property
    def _value_rules(self) -> RuleSet:
        """The rules between values. The chains handle emptiness themselves."""
        rules = self.state.engine.rules
        return replace(rules, rules=[rule for rule in rules if not isinstance(rule, EmptyIfRule | EmptyIfGreaterRule)])

    def _find_computed_columns(self, missing: np.ndarray) -> np.ndarray:
        """Return (n_columns,) bool: the columns that a formula or look-up recomputes from terms that are drawn too."""
        is_computed = np.zeros(missing.shape[1], bool)
        is_computed[[derived.index for derived in self.options.derived]] = True
        for rule in self._value_rules:
            j, *sources = rule.columns
            if isinstance(rule, FormulaRule | LookupRule | CompositeLookupRule) and not is_computed[sources].all():
                is_computed[j] |= (missing[:, j] & missing[:, sources].any(1)).any()
        return is_computed

    def _build_problem(self, request: FillRequest) -> Problem:
        rules, blank_classifier = self._value_rules, self.state.blank_classifier
        cells = request.cells.apply_mask(request.target_mask)
        if (series_rows := get_series_rows(cells)) is not None:
            cells = series_rows.insert_exact_values(cells)
        cells = rules.deduce_cells(cells)
        problem, missing = Problem(cells.values, cells.empty), cells.masked
        gap_columns = np.flatnonzero(missing.any(0)).tolist()
        problem.allowed_levels = {
            j: allowed
            for j in gap_columns
            if self.state.schema.modelled[j].kind == "category"
            and (allowed := rules.find_allowed_levels(cells, j)) is not None
        }
        is_hidden = missing & self._find_computed_columns(missing)
        is_checked = rules.constrained_columns | ~np.isnan(self.options.bounds).all(0)
        for derived in self.options.derived:
            is_checked[derived.sources] |= missing[~missing[:, derived.index]][:, derived.sources].any(0)
        problem.checked_columns = [j for j in gap_columns if is_checked[j] and not is_hidden[:, j].any()]
        problem.count_violations = partial(self._count_violations, rules, is_hidden)
        follow_ups = list_follow_ups(blank_classifier, len(missing.T))
        may_close = request.conditional | ~(request.target_mask & request.requires_value)
        conditional = missing & may_close & follow_ups.any(0)
        if conditional.any() or (missing & follow_ups.any(1)).any():
            problem.follow_ups = {j: np.flatnonzero(row).tolist() for j, row in enumerate(follow_ups) if row.any()}
            problem.conditional = conditional
            problem.find_closed = partial(find_closed_cells, blank_classifier, cells.empty, conditional)
        return problem

    def _count_violations(
        self, rules: RuleSet, is_hidden: np.ndarray, values: np.ndarray, rows: np.ndarray, j: int
    ) -> np.ndarray:
        """Count the violated constraints on column `j`. The `is_hidden` cells are recomputed later, so are ignored."""
        values = np.where(is_hidden[rows], np.nan, values)
        low, high = self.options.bounds[:, j]
        counts = (values[:, j] < low).astype(int) + (values[:, j] > high)
        values[:, j] = self.state.schema.modelled[j].round_to_step(values[:, j])
        is_column = np.broadcast_to(np.arange(values.shape[1]) == j, values.shape)
        counts += rules.count_violations(EncodedTable(values, np.zeros(values.shape, bool)), is_column)
        return counts + sum(derived.find_mismatches(values) for derived in self.options.derived if j in derived.sources)

    def _finalize_values(
        self, request: FillRequest, is_drawn: np.ndarray, values: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Bound, round and shift the `is_drawn` cells of `values`, apply the formulas, and return the target cells."""
        columns, options, rules = self.state.schema.modelled, self.options, self._value_rules
        is_computed, rows = self._find_computed_columns(is_drawn), request.target_mask.any(1)
        target_mask, is_drawn, results = request.target_mask[rows], is_drawn[rows], []
        if not rows.any():
            return np.zeros((len(values), 0))
        limits = options.bounds
        if self.plausible_ranges is not None:
            limits = np.where(np.isnan(limits), self.plausible_ranges, limits)
            limits = np.fmin(np.fmax(limits, options.bounds[0]), options.bounds[1])
        batch_size = max(BATCH_CELLS // is_drawn.size, 1)
        for start in range(0, len(values), batch_size):
            batch = values[start : start + batch_size, rows].reshape(-1, len(columns))
            drawn, targets = (np.tile(mask, (len(batch) // len(mask), 1)) for mask in (is_drawn, target_mask))
            drawn &= ~np.isnan(batch)
            for j in np.flatnonzero(drawn.any(0)).tolist():
                column, cells = columns[j], _clip_values(batch[drawn[:, j], j], limits[:, j])
                cells = _clip_values(column.round_to_step(cells), limits[:, j])  # an extreme may lie between steps
                if options.deltas[j]:  # the noise keeps the mean shift exact for a delta between two steps
                    noise = column.step * rng.uniform(-0.5, 0.5, len(cells))
                    cells = column.round_to_step(_clip_values(cells + options.deltas[j] + noise, options.bounds[:, j]))
                batch[drawn[:, j], j] = cells
            if len(rules) or rules.constraints:
                table = EncodedTable(batch, np.isnan(batch))
                deduced = rules.deduce_cells(table.apply_mask(drawn & is_computed & (options.deltas == 0))).values
                np.copyto(batch, deduced, where=drawn & ~np.isnan(deduced))
                repair_violations(self.state.engine, columns, table, drawn)
            batch[drawn] = _clip_values(batch, options.bounds)[drawn]
            for derived in options.derived:
                if (pending := targets[:, derived.index]).any():
                    batch[pending, derived.index] = derived.compute_values(batch[pending])
            results.append(batch[targets].reshape(-1, target_mask.sum()))
        draws = np.concatenate(results)
        for draw in draws if any(isinstance(rule, UniqueRule) for rule in rules.constraints) else ():
            drawn = np.full(request.target_mask.shape, np.nan)
            drawn[request.target_mask] = draw
            enforce_uniqueness(self.state.engine, columns, request, drawn, np.zeros((len(draw), 3)))
            draw[:] = drawn[request.target_mask]
        return draws


def _clip_values(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Clip `values` to `bounds`, (2, ...), in which NaN means unbounded."""
    return np.where(values < bounds[0], bounds[0], np.where(values > bounds[1], bounds[1], values))


def fit_sampler(
    rows: InputFrame,
    schema: Schema,
    aligned: AlignedTable,
    config: ModelConfig,
    draw_count: int,
    blanks: BlankPolicy,
    only: Iterable[Any] | None = None,
    options: DrawOptions | None = None,
    extra_targets: bool | np.ndarray = False,
    keeps_skips: bool = True,
) -> Draws:
    """Fit what the draws of `rows` need, and return those draws, which hold the sampler.

    `extra_targets`, boolean (n_columns,) or one value for all, adds columns in which later rows may have gaps.
    Without it, the sampler also holds the look-ups by id of these rows.
    """
    if not isinstance(draw_count, Integral) or draw_count < 1:
        message = f"n, the number of draws, must be at least 1, not {draw_count!r}."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="n")
    resolved, rng = resolve_options(options or DrawOptions(), schema, aligned), make_rng(config.random_state)
    state = fit_rules_and_blanks(schema, aligned, config, blanks, rng)
    sampler = TableSampler(
        state,
        resolved,
        draw_count,
        int(rng.integers(2**63)),
        is_for_other_rows=extra_targets is not False,
        keeps_skips=keeps_skips,
    )
    request = sampler.make_request(aligned, blanks, only)
    targets = request.target_mask.any(0) | extra_targets
    series = fit_series_feature_generator(schema, aligned, request.cells, config, targets) if targets.any() else None
    if is_series := series is not None and _needs_other_rows(series, schema, request, targets, config):
        if resolved.excluded.any():
            message = "exclude does not apply to an ordered table. Drop the columns, or set order to none."
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option="exclude")
        state = replace(state, engine=fitting.fit_general(schema, aligned, config).engine)
    elif series and series.rules:
        state.engine.generators = {SERIES_GENERATOR: replace(series, has_series=False)}
    sampler.state = state if sampler.is_for_other_rows else add_key_lookups(state, aligned)
    request, string_edits = derive_cells(schema, rows, sampler.make_request(aligned, blanks, only), blanks, only)
    if is_series or not targets.any():
        return Draws(sampler, rows, request, sampler.sample_request(request), string_edits)
    problem = sampler._build_problem(request)
    sampler.plausible_ranges = np.column_stack([*map(estimate_plausible_range, schema.modelled, problem.values.T)])
    closes = list_follow_ups(state.blank_classifier, len(targets))
    # A gate precedes its follow-ups, so that their emptiness adds no second route to its effect.
    stages = np.where(closes.any(1), closes.sum(0) - len(targets), 0)
    stages[sampler._find_computed_columns(problem.missing) | resolved.excluded.any(0)] = 1
    allowed = ~(resolved.excluded | resolved.excluded.T | closes)
    with limit_blas_threads(), monitor_training(config) as monitor:
        sampler.joint_model, values = fit_joint_model(
            problem,
            [column.level_count * (column.kind == "category") for column in schema.modelled],
            has_gaps=problem.missing.any(0) | extra_targets,
            stages=stages,
            allowed=allowed & ~np.eye(len(targets), dtype=bool),
            draw_count=draw_count,
            effort=config.effort,
            monitor=monitor,
            rng=rng,
        )
    values = sampler._finalize_values(request, problem.missing, values, rng)
    return Draws(sampler, rows, request, values, string_edits)


def _needs_other_rows(
    series: SeriesFeatureGenerator, schema: Schema, request: FillRequest, targets: np.ndarray, config: ModelConfig
) -> bool:
    """Return whether the series was requested, or adjacent rows resemble each other in the columns with gaps."""
    if not series.has_series or config.order != AUTO or config.entity not in (AUTO, None):
        return series.has_series
    if series.order_names or series.id_keys:
        return bool((series.adjacency.error_ratios[: len(targets)][targets] < MAX_SERIES_ERROR_RATIO).any())
    # A table that is merely sorted or grouped is no series, so only what a row's own cells cannot predict counts.
    level_counts = np.array([column.level_count * (column.kind == "category") for column in schema.modelled])
    values, keys = request.cells.values, series.series.keys
    residuals = values.copy()
    for j in set(np.flatnonzero(targets & (level_counts == 0)).tolist()) - set(keys.columns):
        residuals[:, j] = _compute_residuals(values, request.target_mask[:, j], j)
    ratios = fit_adjacency_test(residuals, level_counts, keys).error_ratios
    return bool(2 * (ratios[targets] < MAX_RESIDUAL_ERROR_RATIO).sum() > targets.sum())


def _compute_residuals(values: np.ndarray, is_gap: np.ndarray, j: int) -> np.ndarray:
    """Return (n_rows,): column `j` less its linear regression on the columns that most of its gaps' rows have."""
    is_input = (2 * np.isnan(values[is_gap]).sum(0) <= is_gap.sum()) & (np.arange(values.shape[1]) != j)
    inputs = np.ma.masked_invalid(values[:, is_input])
    design = np.column_stack([((inputs - inputs.mean(0)) / inputs.std(0)).filled(0), np.ones(len(values))])
    rows = np.flatnonzero(~np.isnan(values[:, j]))
    rows = rows[:: len(rows) // MAX_RESIDUAL_FIT_ROWS + 1]
    return values[:, j] - design @ np.linalg.lstsq(design[rows], values[rows, j])[0]
