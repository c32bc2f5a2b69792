"""The feature generator of an ordered table: its keys, its exact rules across rows, and the experts that read them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.encoding import MODELLED_KINDS, Column, EncodedTable, round_exact_result
from itp.columns.schema import AlignedTable, Schema
from itp.config import AUTO, ROW_ORDER, ModelConfig
from itp.engine.binning import NumericBinning
from itp.engine.experts.base import ContextFit, Expert, ExpertOutput, FeatureBatch, FeatureGenerator
from itp.engine.rules import RuleSet
from itp.engine.rules.base import Rule, RulePrediction
from itp.engine.rules.inequality import InequalityRule
from itp.engine.rules.lookup import LookupRule
from itp.errors import ErrorCode, InputError
from itp.features.kriging import SeriesKeys, estimate_times
from itp.features.series import (
    MIN_OBSERVED_COUNT,
    SeriesFeatures,
    SeriesGenerator,
    append_empty_indicators,
    draw_path_scores,
    fit_series_generator,
)
from itp.features.series_detection import AdjacencyTest, detect_series_keys, fit_adjacency_test, make_time_keys
from itp.features.series_experts import (
    CategorySeriesExpert,
    NumericSeriesExpert,
    fit_category_expert,
    fit_numeric_expert,
    predict_with_models,
)
from itp.features.series_rules import (
    DifferenceRule,
    apply_difference_rules,
    describe_difference_rule,
    find_difference_rules,
    find_group_labels,
)
from itp.stored import stored

SERIES_GENERATOR = "series"  # the name of the generator, of its features and of its experts
MAX_ID_CANDIDATES, MAX_DISTINCT_ID_FRACTION = 4, 0.6
MAX_DOMINANT_RATIO = 0.6  # of the difference between adjacent rows to that between random rows


@dataclass
class SeriesRows:
    """The series features of some rows."""

    view: SeriesFeatures
    # By column index: (n_rows,) values of the masked cells that a rule across rows determines, NaN elsewhere.
    exact_values: dict[int, np.ndarray]
    has_context: np.ndarray  # (n_rows, n_modelled_columns) whether another row of the same entity informs the cell
    time_estimates: np.ndarray  # (n_rows, 2) the mean and std of a single time column, from the adjacent rows

    def __getitem__(self, rows: Any) -> "SeriesRows":
        exact_values = {j: values[rows] for j, values in self.exact_values.items()}
        return SeriesRows(self.view[rows], exact_values, self.has_context[rows], self.time_estimates[rows])

    def get_exact_values(self, j: int) -> np.ndarray:
        return self.exact_values[j] if j in self.exact_values else np.full(len(self.view), np.nan)

    def insert_exact_values(self, cells: EncodedTable) -> EncodedTable:
        """Return a copy of `cells` with the masked cells that a rule across rows determines."""
        cells, masked = cells.copy(), cells.masked
        for j, values in self.exact_values.items():
            np.copyto(cells.values[:, j], values, where=masked[:, j])
        return cells

    def draw_paths(self, target_mask: np.ndarray, draw_count: int, seed: list[int]) -> dict[int, np.ndarray]:
        """Return (draw_count, n_rows) normal scores for each numeric target column, correlated within each gap."""
        rng, paths = np.random.default_rng(seed), {}
        for j, model in self.view.context.generator.columns.items():
            if model.covariance is not None and j < target_mask.shape[1] and (rows := target_mask[:, j]).any():
                paths[j] = np.zeros((draw_count, len(rows)), np.float32)
                paths[j][:, rows] = [draw_path_scores(self.view[rows], j, rng) for _ in range(draw_count)]
        return paths


def get_series_rows(cells: EncodedTable) -> SeriesRows | None:
    rows = cells.features.get(SERIES_GENERATOR)
    return rows if isinstance(rows, SeriesRows) else None


@stored("engine.series_rule")
@dataclass(eq=False, repr=False)
class SeriesRule(Rule):
    """A `DifferenceRule` as an item of `TableModel.rules`."""

    difference: DifferenceRule

    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        rows = get_series_rows(cells)
        values = np.full(len(cells), np.nan) if rows is None else rows.get_exact_values(j)
        return RulePrediction.from_values(values, self.support_count / self.tested_count)

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        return str(self)


@stored("engine.series_expert")
@dataclass
class SeriesExpert:
    """Predicts one column from the other rows, as the average of the models of each fold."""

    column: int
    value_models: list[NumericSeriesExpert | CategorySeriesExpert]
    empty_models: list[CategorySeriesExpert]
    is_time: bool = False

    def predict_batch(self, batch: FeatureBatch) -> dict[int, ExpertOutput]:
        if self.column not in batch.target_rows:
            return {}
        cells, binning, output = (
            batch.cells[batch.target_rows[self.column]],
            batch.binnings[self.column],
            ExpertOutput(),
        )
        rows = get_series_rows(cells)
        assert rows is not None
        generator, output.abstains = rows.view.context.generator, ~rows.has_context[:, self.column]
        id_count = len(generator.level_counts) - len(generator.indicators) - len(batch.binnings)
        values = np.hstack([cells.values, np.full((len(cells), id_count), np.nan)])
        indicated = [*generator.indicators.values()]
        values, _ = append_empty_indicators(values, cells.empty, generator.level_counts, indicated)
        predictions = predict_with_models(self.value_models, rows.view, values)
        if predictions or self.is_time:
            prediction: Any = rows.time_estimates.T if self.is_time else np.mean(predictions, 0)
            if isinstance(binning, NumericBinning) and generator.level_counts[self.column]:  # a two-valued number
                p_high, low, span = prediction[:, 1], generator.centers[self.column], generator.scales[self.column]
                prediction = low + span * p_high, span * np.sqrt(p_high * (1 - p_high) + 1e-6)
            if isinstance(binning, NumericBinning):
                output.mean, output.std = binning.standardize(prediction[0]), prediction[1] / binning.scale
            else:
                output.probs = np.add.reduceat(prediction, np.arange(binning.bin_count), 1)
                if binning.outcome_count > binning.bin_count:
                    output.rare_level_probs = prediction[:, binning.bin_count - 1 :] + 1e-30
        if self.empty_models:
            output.p_empty = np.mean(predict_with_models(self.empty_models, rows.view, values), 0)[:, 1]
        return {self.column: output}


@stored("engine.series_feature_generator")
@dataclass
class SeriesFeatureGenerator:
    """Its arrays have the modelled columns, then the `id_keys`, then an emptiness indicator for some columns."""

    series: SeriesGenerator
    has_series: bool  # if False, the table has only rules or group labels, in row order
    id_keys: list[str | int]  # the names of the keys that are pass-through columns
    order_names: list[str | int]  # empty for the row order
    entity_name: str | int | None
    rules: list[SeriesRule]
    label_columns: list[int]  # written only on the first row of each group
    steps: list[float]  # of the modelled columns
    adjacency: AdjacencyTest
    targets: list[int]  # the columns that get an expert
    use_trees: bool

    def get_keys(self) -> dict[str, Any] | None:
        """Return the `order` and `entity` settings that select this series, or None if the table is no series."""
        return {"order": self.order_names or ROW_ORDER, "entity": self.entity_name} if self.has_series else None

    @property
    def is_dominant(self) -> bool:
        """Whether adjacent rows predict the targets so well that the row-wise experts add little."""
        constants = [rule.columns[0] for rule in self.rules if rule.difference.is_constant]
        return bool(self.targets and self.adjacency.error_ratios[self.targets + constants].mean() < MAX_DOMINANT_RATIO)

    def drop_incidental_rules(self, rules: RuleSet, columns: Sequence[Column]) -> RuleSet:
        """Remove the inexact look-ups by a measurement, and the inexact inequalities between two measurements.

        They hold only because adjacent rows repeat each other, and a fill must follow a run of exceptions.
        """
        measurements = {j for j in self.series.columns if j < len(columns) and columns[j].kind == "number"}
        incidental: list[Rule] = [
            rule
            for rule in rules
            if isinstance(rule, LookupRule) and rule.columns[1] in measurements and rule.columns[0] in self.targets
        ]
        incidental += [
            rule
            for rule in rules.constraints
            if isinstance(rule, InequalityRule) and measurements.issuperset(rule.columns)
        ]
        dropped = [rule for rule in incidental if rule.support_count < rule.tested_count]
        constraints = [rule for rule in rules.constraints if rule not in dropped]
        return replace(rules, rules=[rule for rule in rules if rule not in dropped], constraints=constraints)

    def transform_table(self, aligned: AlignedTable, cells: EncodedTable, *, training: bool) -> SeriesRows | None:
        """Return None if no two rows share an entity, or if the row order is the only key and these rows lack it."""
        if len(cells) < 2:
            return None
        keys, column_count = self.series.keys, len(self.steps)
        values = _build_key_table(aligned, cells, self.id_keys, self.label_columns, keys.time_columns)
        entity, modelled = keys.entity_column, values[:, :column_count]
        if self.entity_name is not None and entity in range(column_count) and aligned.unparsed_mask[:, entity].any():
            is_new = aligned.unparsed_mask[:, entity]  # an entity that the training rows lacked
            values = values.copy()
            values[is_new, entity] = -1 - _encode_ids(aligned.read_texts(self.entity_name), False)[is_new]
        values = append_empty_indicators(values, cells.empty, np.zeros(0), [*self.series.indicators.values()])[0]
        view = self.series.transform(values, emulate_gaps=training)
        index = view.context.index
        if (index.stops - index.starts).max() < 2:
            return None
        if not (keys.time_columns or self.label_columns or self.adjacency.is_ordered(modelled, index)):
            return None
        rules, masked = [rule.difference for rule in self.rules], cells.masked
        deduced = apply_difference_rules(rules, modelled, cells.empty, index) if rules else modelled
        exact_values = {
            j: round_exact_result(np.where(masked[:, j], deduced[:, j], np.nan), self.steps[j])
            for j in np.flatnonzero((masked & ~np.isnan(deduced)).any(0)).tolist()
        }
        # An id's code is arbitrary, so it must not be an input.
        view.context.values[:, column_count : column_count + len(self.id_keys)] = np.nan
        is_known = ~masked[index.rows]
        known_counts = np.add.reduceat(is_known, np.unique(index.starts), dtype=np.int32)
        has_context = (known_counts[index.entities] > is_known)[index.positions]
        time_estimates = np.zeros((len(cells), 2))
        if keys.time_units == ("value",) and keys.time_columns[0] in self.targets:
            time_estimates, has_context[:, keys.time_columns[0]] = estimate_times(values, keys)
        return SeriesRows(view, exact_values, has_context, time_estimates)

    def make_training_tasks(
        self, table: FeatureBatch, validation_masks: list[np.ndarray], rng: np.random.Generator
    ) -> list[Callable[[], ContextFit]]:
        rows = get_series_rows(table.cells)
        assert rows is not None
        views, seed = [rows.view[~mask] for mask in validation_masks], int(rng.integers(2**30))
        return [partial(self._fit_column, views, j, seed + j) for j in self.targets]

    def _fit_column(self, views: list[SeriesFeatures], j: int, seed: int) -> ContextFit:
        def fit_models(column: int | None) -> list[list[Any]]:
            """Return a list of one model for each fold, or empty lists if some fold cannot train one."""
            if column not in self.series.columns or not all(view.count_observed(column) > 3 for view in views):
                return [[] for _ in views]
            fit = fit_category_expert if self.series.level_counts[column] else fit_numeric_expert
            return [[fit(view, column, self.use_trees, seed)] for view in views]

        indicator = next((column for column, source in self.series.indicators.items() if source == j), None)
        value_models, empty_models, is_time = fit_models(j), fit_models(indicator), j in self.series.keys.time_columns
        fold_experts: list[Expert] = [
            SeriesExpert(j, values, empties, is_time)
            for values, empties in zip(value_models, empty_models, strict=True)
        ]
        return ContextFit(SeriesExpert(j, [*chain(*value_models)], [*chain(*empty_models)], is_time), fold_experts)


def get_series_generator(generators: Mapping[str, FeatureGenerator]) -> SeriesFeatureGenerator | None:
    generator = generators.get(SERIES_GENERATOR)
    return generator if isinstance(generator, SeriesFeatureGenerator) else None


def _encode_ids(texts: np.ndarray, is_ordered: bool) -> np.ndarray:
    """Return (n_rows,) codes, NaN for a blank. With `is_ordered` they are ranks, in which "A9" precedes "A10"."""
    codes, distinct = pd.factorize(texts, sort=True)
    ranks = np.arange(len(distinct))
    if is_ordered:
        ranks = np.argsort(np.argsort([re.sub(r"\d+", lambda match: match[0].zfill(30), text) for text in distinct]))
    return np.append(np.where(distinct == "", np.nan, ranks), np.nan)[codes]


def _build_key_table(
    aligned: AlignedTable,
    cells: EncodedTable,
    id_keys: list[str | int],
    label_columns: list[int],
    time_columns: Sequence[int],
) -> np.ndarray:
    """Return a copy of `cells.values` with the group labels copied down, and the codes of `id_keys` appended."""
    codes = [
        _encode_ids(aligned.read_texts(name), j in time_columns)
        for j, name in enumerate(id_keys, cells.values.shape[1])
    ]
    values = np.column_stack([cells.values, *codes])
    for j in label_columns:
        # An unknown label starts a group too, so it is copied down as unknown.
        group_starts = np.maximum.accumulate(np.where(aligned.cells.empty[:, j], 0, np.arange(len(values))))
        values[:, j] = values[group_starts, j]
    return values


def find_label_columns(schema: Schema, cells: EncodedTable, config: ModelConfig) -> list[int]:
    """Return the modelled columns that are written only on the first row of each group."""
    kinds = [column.kind for column in schema.modelled]
    return [] if config.order is None else find_group_labels(cells.values, cells.empty, kinds)


def _resolve_key_columns(schema: Schema, config: ModelConfig) -> tuple[list[Column], Column | None]:
    """Return the columns that `config.order` and `config.entity` name."""
    names = () if config.order in (AUTO, ROW_ORDER) else config.order
    if not isinstance(names, tuple):
        is_list = isinstance(names, str) and all(column.name != names for column in schema.columns)
        names = names.split(",") if is_list else [names]
    order = [schema.get_column(name) for name in names]
    entity = None if config.entity in (AUTO, None) else schema.get_column(config.entity)
    for column in order:
        if column is entity or column.kind in ("category", "empty"):
            cause = (
                "is also the entity" if column is entity else f"has kind {column.kind!r}, whose values have no order"
            )
            raise InputError(
                f"order names the column {column.name!r}, which {cause}. Name a date, number or ordinal column; "
                "--kind (in Python, kinds=) sets a column's kind or the order of its levels.",
                code=ErrorCode.INVALID_OPTION,
                column=column.name,
                option="order",
            )
    return order, entity


def fit_series_feature_generator(
    schema: Schema, aligned: AlignedTable, cells: EncodedTable, config: ModelConfig, targets: np.ndarray
) -> SeriesFeatureGenerator | None:
    """Return the generator of a table that has an order or a rule across rows, else None."""
    if config.order is None:
        return None
    order, entity = _resolve_key_columns(schema, config)
    passthrough = [column for column in schema.columns if column.kind not in MODELLED_KINDS]
    id_columns = [column for column in passthrough if column is entity or column in order]
    if config.entity == AUTO:
        id_columns += [column for column in _find_repeated_ids(aligned, passthrough) if column not in id_columns]
    columns, column_count = schema.modelled + id_columns, len(schema.modelled)
    id_keys = [column.name for column in id_columns]
    time_columns, label_columns = [*map(columns.index, order)], find_label_columns(schema, aligned.cells, config)
    values = _build_key_table(aligned, cells, id_keys, label_columns, time_columns)
    level_counts = np.array([column.level_count * (column.kind == "category") for column in columns])
    level_counts[column_count:] = [(j not in time_columns) * len(values) for j in range(column_count, len(columns))]
    is_date = np.array([column.kind == "date" for column in columns])
    keys = detect_series_keys(
        values,
        level_counts,
        is_date,
        None if config.order == AUTO else make_time_keys(values, is_date, time_columns),
        None if entity is None else columns.index(entity),
        detect_entity=config.entity == AUTO,
    )
    has_gaps = np.isnan(values[:, :column_count]).any(0)
    # Without a series, the row order still determines the gaps of a counter.
    rule_columns = np.flatnonzero((keys is not None) | (has_gaps & targets)).tolist() * ("rules" not in config.without)
    has_series, keys = keys is not None, keys or SeriesKeys()
    empty = np.pad(cells.empty, ((0, 0), (0, len(id_keys))))
    differences = find_difference_rules(values, empty, level_counts, keys, rule_columns, find_balances=has_series)
    if not (has_series or differences or label_columns):
        return None

    kept = [j for j in range(len(columns)) if j < column_count or j in keys.columns]
    order_names = [columns[j].name for j in keys.time_columns]
    entity_name = None if keys.entity_column is None else columns[keys.entity_column].name
    keys = replace(
        keys,
        time_columns=tuple(map(kept.index, keys.time_columns)),
        entity_column=None if keys.entity_column is None else kept.index(keys.entity_column),
    )
    unmodelled = {*label_columns, *(rule.column for rule in differences if rule.is_constant), keys.entity_column}
    unmodelled |= set() if keys.time_units == ("value",) else set(keys.time_columns)
    expert_columns = [j for j in np.flatnonzero(targets & has_series).tolist() if j not in unmodelled]
    has_empty_cells = np.minimum(cells.empty.sum(0), (~np.isnan(cells.values)).sum(0)) >= MIN_OBSERVED_COUNT
    indicated = [j for j in expert_columns if has_empty_cells[j] and j not in keys.columns]
    for j in range(column_count):  # a flag switches between its values, as a category does
        level_counts[j] = level_counts[j] or 2 * (j not in keys.columns and pd.Series(values[:, j]).nunique() == 2)
    values, level_counts = append_empty_indicators(values[:, kept], cells.empty, level_counts[kept], indicated)
    series = fit_series_generator(values, level_counts, keys, config.random_state)
    series.indicators = dict(enumerate(indicated, len(kept)))
    rules = [
        SeriesRule(
            (rule.column, *(j for j, _ in rule.terms)),
            describe_difference_rule(rule, columns, order_names, entity_name),
            rule.support_count,
            rule.tested_count,
            rule,
        )
        for rule in differences
    ]
    return SeriesFeatureGenerator(
        series,
        has_series=has_series,
        id_keys=[id_keys[j - column_count] for j in kept[column_count:]],
        order_names=order_names,
        entity_name=entity_name,
        rules=rules,
        label_columns=label_columns,
        steps=[float(column.step) for column in schema.modelled],
        adjacency=fit_adjacency_test(values, level_counts[:column_count], keys),
        targets=[j for j in expert_columns if j in series.columns or j in keys.time_columns],
        use_trees=config.effort != "quick" and "trees" not in config.without,
    )


def detect_table_keys(schema: Schema, aligned: AlignedTable) -> dict[str, Any] | None:
    """Return the `order` and `entity` that a fit with default settings would find, without training an expert."""
    if not schema.modelled:
        return None
    no_targets = np.zeros(len(schema.modelled), bool)
    generator = fit_series_feature_generator(schema, aligned, aligned.cells, ModelConfig(without="rules"), no_targets)
    return generator.get_keys() if generator else None


def _find_repeated_ids(aligned: AlignedTable, passthrough: list[Column]) -> list[Column]:
    """Return the pass-through columns whose values repeat enough to identify entities, ids first."""
    max_count = MAX_DISTINCT_ID_FRACTION * len(aligned.cells)
    repeated = [column for column in passthrough if 1 < len(pd.unique(aligned.read_texts(column.name))) <= max_count]
    return sorted(repeated, key=lambda column: column.kind != "id")[:MAX_ID_CANDIDATES]
