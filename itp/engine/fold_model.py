"""Fold models, each trained without its validation rows, and the combiners and scores fitted on those rows."""

from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np

from itp.columns.encoding import EncodedTable
from itp.engine.binning import Binning, NumericBinning
from itp.engine.combiner import (
    Combiner,
    LogLinearPool,
    MeanCombiner,
    StudentTHead,
    fit_combiner,
    fit_empty_pool,
    fit_mean_combiners,
)
from itp.engine.distribution import MAX_PROBABILITY_ENTRIES, make_marginal_distribution
from itp.engine.experts.base import Expert, ExpertOutput, FeatureBatch
from itp.engine.experts.text import TEXT_EXPERT, TextExpert
from itp.engine.masking import make_validation_masks
from itp.engine.predictor import (
    Engine,
    Ensemble,
    OutputsByColumn,
    apply_rules,
    collect_outputs,
    concatenate_outputs,
    select_outputs,
)
from itp.engine.rules import RuleSet
from itp.engine.rules.lookup import KeyLookupRule, LookupRule
from itp.engine.runtime import run_once
from itp.engine.scores import ColumnScore, LookupErrors, aggregate_metrics, compute_cell_metrics
from itp.engine.training_config import TrainingConfig

T = TypeVar("T")
ExpertTrainer = tuple[str, Callable[[], Expert]]  # the expert's name and its training function
MIN_VALIDATION_CELLS, MIN_TEXT_VALIDATION_CELLS = 4, 12
UNCALIBRATED_WEIGHT = 0.7
MAX_SECOND_STAGE_ROWS = 25_000  # apart from the validation rows

ValidationData = tuple[dict[str, ExpertOutput], np.ndarray]  # one column's expert outputs and targets (NaN is empty)
MAX_ROWS = 500  # held-out rows for each column
MIN_ROWS = 10
# A look-up is sparse, and is stratified, below this row count per key or above this rate of unknown keys.
MIN_MEAN_SUPPORT, MAX_UNKNOWN_KEY_FRACTION = 5, 0.05


@dataclass
class ValidationSet:
    """Held-out rows, masked as in one scenario, with the experts' outputs for them."""

    targets: EncodedTable
    score_mask: np.ndarray  # the cells to predict, including those that rules resolve
    reported_row_count: int  # only these leading rows count toward the reported scores
    batch: FeatureBatch  # the experts' input
    first_stage_outputs: OutputsByColumn = field(default_factory=dict)  # for all masked cells
    outputs: OutputsByColumn = field(default_factory=dict)  # of both stages, for `unresolved_mask`
    context_outputs: OutputsByColumn = field(default_factory=dict)  # of the context stage, for the same cells

    @property
    def unresolved_mask(self) -> np.ndarray:
        return self.score_mask & self.batch.target_mask


@dataclass
class FittedExpert:
    """A trained expert, with its outputs for each batch passed to `fit_expert`."""

    name: str
    expert: Expert
    outputs: list[dict[int, ExpertOutput]]


def fit_expert(trainer: ExpertTrainer, batches: list[FeatureBatch]) -> FittedExpert:
    """Train one expert, and predict each of `batches` with it."""
    expert_name, train = trainer
    expert = train()
    return FittedExpert(expert_name, expert, [_predict_in_chunks(expert, batch) for batch in batches])


def _predict_in_chunks(expert: Expert, batch: FeatureBatch) -> dict[int, ExpertOutput]:
    return _concatenate_chunks([expert.predict_batch(chunk) for chunk in batch.chunks if chunk.target_rows])


def _concatenate_chunks(parts: list[dict[int, ExpertOutput]]) -> dict[int, ExpertOutput]:
    column_indices = sorted({j for part in parts for j in part})
    return {
        j: ExpertOutput.merge_outputs([part[j] for part in parts if j in part], np.concatenate) for j in column_indices
    }


class SplitFit:
    """Does the work of `fit_expert` in separate tasks, so that idle threads share the predictions of a slow expert."""

    def __init__(self, trainer: ExpertTrainer, batches: list[FeatureBatch]) -> None:
        self.name, self.train = trainer[0], run_once(trainer[1])
        self.predictions = [
            [run_once(partial(self._predict_chunk, chunk)) for chunk in batch.chunks if chunk.target_rows]
            for batch in batches
        ]

    def _predict_chunk(self, chunk: FeatureBatch) -> dict[int, ExpertOutput]:
        return self.train().predict_batch(chunk)

    def collect_results(self) -> FittedExpert:
        outputs = [_concatenate_chunks([predict() for predict in tasks]) for tasks in self.predictions]
        return FittedExpert(self.name, self.train(), outputs)


def list_split_tasks(fits: list[SplitFit]) -> list[Callable[[], object]]:
    """Return the tasks of `fits`, which are sorted slowest first, in an order in which few wait for a training."""
    predictions = [predict for fit in reversed(fits) for tasks in fit.predictions for predict in tasks]
    return [*(fit.train for fit in fits), *predictions]


def build_ensemble(fitted_experts: list[FittedExpert]) -> Ensemble:
    ensemble: Ensemble = {}
    for fitted in fitted_experts:
        ensemble.setdefault(fitted.name, []).append(fitted.expert)
    return ensemble


def collect_batch_outputs(fitted_experts: list[FittedExpert], index: int, batch: FeatureBatch) -> OutputsByColumn:
    return collect_outputs(batch, ((fitted.name, fitted.outputs[index]) for fitted in fitted_experts))


def _drop_expert(by_expert: dict[str, T], expert_name: str) -> dict[str, T]:
    return {name: value for name, value in by_expert.items() if name != expert_name}


class FoldModel:
    """The experts trained on one split, with a validation set for each scenario."""

    def __init__(
        self,
        observed: EncodedTable,
        table: FeatureBatch,
        validation_mask: np.ndarray,
        rules: RuleSet,
        config: TrainingConfig,
        rng: np.random.Generator,
    ) -> None:
        """`table` is the shuffled `observed` plus the cells that rules deduce. `validation_mask` is (n_rows,) bool."""
        self.table, self.validation_mask, self.rng = table, validation_mask, rng
        self.first_stage: Ensemble = {}
        self.second_stage: dict[str, Ensemble] = {scenario: {} for scenario in config.scenarios}
        self.context_stage: Ensemble = {}
        self.second_stage_rows = validation_mask | ((~validation_mask).cumsum() <= MAX_SECOND_STAGE_ROWS)
        self.gap_batch = table if self.second_stage_rows.all() else table[self.second_stage_rows]
        self.completed = self.gap_batch
        self.validation_sets: dict[str, ValidationSet] = {}
        for scenario in config.scenarios:
            shape = (int(validation_mask.sum()), len(table.binnings))
            rows, input_mask, score_mask, reported_row_count = make_validation_masks(
                scenario, *shape, config.mask_sampler, config.validation_size // config.fold_count, rng
            )
            targets = observed[validation_mask.nonzero()[0][rows]]
            score_mask = score_mask & ~targets.masked
            has_targets = score_mask.any(1)
            masked_batch = FeatureBatch(rules.deduce_cells(targets.apply_mask(input_mask)[has_targets]), table.binnings)
            self.validation_sets[scenario] = ValidationSet(
                targets[has_targets], score_mask[has_targets], int(has_targets[:reported_row_count].sum()), masked_batch
            )
        self.gap_outputs: OutputsByColumn = {}

    def make_first_stage_fits(self, trainers: Iterable[ExpertTrainer], predict_gaps: bool) -> list[SplitFit]:
        batches = [validation_set.batch for validation_set in self.validation_sets.values()] + (
            [self.gap_batch] if predict_gaps else []
        )
        return [SplitFit(trainer, batches) for trainer in trainers]

    def set_first_stage(self, fitted_experts: list[FittedExpert], predict_gaps: bool) -> None:
        self.first_stage = build_ensemble(fitted_experts)
        for index, validation_set in enumerate(self.validation_sets.values()):
            validation_set.first_stage_outputs = collect_batch_outputs(fitted_experts, index, validation_set.batch)
            validation_set.outputs = select_outputs(
                validation_set.first_stage_outputs, validation_set.batch, validation_set.unresolved_mask
            )
        if predict_gaps:
            self.gap_outputs = collect_batch_outputs(fitted_experts, -1, self.gap_batch)

    def predict_context(self, expert: Expert) -> list[dict[int, ExpertOutput]]:
        """Return the outputs of a context expert for the unresolved cells of each validation set."""
        return [
            _predict_in_chunks(expert, FeatureBatch(each.batch.cells, each.batch.binnings, each.unresolved_mask))
            for each in self.validation_sets.values()
        ]

    def add_context_expert(self, fitted: FittedExpert) -> None:
        self.context_stage.setdefault(fitted.name, []).append(fitted.expert)
        for validation_set, outputs in zip(self.validation_sets.values(), fitted.outputs, strict=True):
            for j, output in outputs.items():
                validation_set.context_outputs.setdefault(j, {})[fitted.name] = output

    def copy_without_expert(self, expert_name: str) -> "FoldModel":
        """Return a shallow copy that lacks the expert `expert_name` and its outputs."""

        def drop_outputs(outputs: OutputsByColumn) -> OutputsByColumn:
            return {j: _drop_expert(column_outputs, expert_name) for j, column_outputs in outputs.items()}

        reduced = copy(self)
        reduced.first_stage = _drop_expert(self.first_stage, expert_name)
        reduced.second_stage = {
            scenario: _drop_expert(ensemble, expert_name) for scenario, ensemble in self.second_stage.items()
        }
        reduced.validation_sets = {
            scenario: replace(
                validation_set,
                outputs=drop_outputs(validation_set.outputs),
            )
            for scenario, validation_set in self.validation_sets.items()
        }
        return reduced

    def set_second_stage(self, scenario: str, fitted_experts: list[FittedExpert], batch: FeatureBatch) -> None:
        self.second_stage[scenario] = build_ensemble(fitted_experts)
        for j, second_outputs in collect_batch_outputs(fitted_experts, 0, batch).items():
            self.validation_sets[scenario].outputs[j] |= second_outputs


def _collect_validation_data(
    fold_models: list[FoldModel], scenario: str, context_names: Collection[str] = ()
) -> dict[int, ValidationData]:
    """Return each column's validation outputs, including those of the context experts in `context_names`."""
    validation_sets = [fold_model.validation_sets[scenario] for fold_model in fold_models]
    validation_data = {}
    for j in sorted({j for validation_set in validation_sets for j in validation_set.outputs}):
        relevant = [validation_set for validation_set in validation_sets if j in validation_set.outputs]
        targets = np.concatenate(
            [r.targets.values[r.score_mask[:, j] & r.batch.target_mask[:, j], j] for r in relevant]
        )
        outputs = [
            each.outputs[j]
            | {name: out for name, out in each.context_outputs.get(j, {}).items() if name in context_names}
            for each in relevant
        ]
        validation_data[j] = concatenate_outputs(outputs), targets
    return validation_data


def _drop_empty_targets(validation_data: dict[int, ValidationData]) -> dict[int, ValidationData]:
    kept = {j: ~np.isnan(targets) for j, (_, targets) in validation_data.items()}
    return {
        j: ({expert_name: output[kept[j]] for expert_name, output in outputs.items()}, targets[kept[j]])
        for j, (outputs, targets) in validation_data.items()
        if kept[j].sum() >= MIN_VALIDATION_CELLS
    }


def _fit_numeric_combiners(
    fold_models: list[FoldModel], validation_data: dict[int, ValidationData]
) -> dict[int, MeanCombiner]:
    table, numbers = fold_models[0].table, {}
    for j, (outputs, targets) in validation_data.items():
        if isinstance(binning := table.binnings[j], NumericBinning):
            numbers[j] = outputs, binning.standardize(np.clip(targets, binning.low, binning.high))
    return fit_mean_combiners(numbers)


def fit_completion_combiners(fold_models: list[FoldModel], scenario: str) -> dict[int, MeanCombiner]:
    """Fit the mean combiners that complete rows for the second-stage experts."""
    return _fit_numeric_combiners(fold_models, _drop_empty_targets(_collect_validation_data(fold_models, scenario)))


def fit_combiners(
    fold_models: list[FoldModel], scenario: str, for_sampling: bool, context_names: Collection[str] = ()
) -> dict[int, Combiner]:
    """Fit a combiner for each column that has validation cells in `scenario`.

    With `context_names`, those context experts join, and only the columns that one of them predicts are fitted.
    """
    binnings = fold_models[0].table.binnings
    validation_data = _collect_validation_data(fold_models, scenario, context_names)
    if context_names:
        validation_data = {
            j: _drop_abstentions(*data) for j, data in validation_data.items() if data[0].keys() & set(context_names)
        }
    non_empty = _drop_empty_targets(validation_data)
    means = _fit_numeric_combiners(fold_models, non_empty)
    combiners = {}
    for j, (outputs, targets) in validation_data.items():
        combiners[j] = (
            fit_combiner(non_empty[j][0], binnings[j], non_empty[j][1], means.get(j), for_sampling)
            if j in non_empty
            else Combiner()
        )
        if len(targets):
            combiners[j].empty_pool = fit_empty_pool(outputs, binnings[j], np.isnan(targets))
    # A look-up can resolve every validation cell, and still leave the rows with an unseen key to the text expert.
    for expert in fold_models[0].context_stage[TEXT_EXPERT] if TEXT_EXPERT in context_names else ():
        assert isinstance(expert, TextExpert)
        j = expert.target.column_index
        if expert.model is not None and (j not in non_empty or len(non_empty[j][1]) < MIN_TEXT_VALIDATION_CELLS):
            combiners[j] = _make_single_expert_combiner(TEXT_EXPERT, binnings[j])
    return combiners


def _drop_abstentions(outputs: dict[str, ExpertOutput], targets: np.ndarray) -> ValidationData:
    """Remove the cells on which an expert abstains, as another combiner predicts them."""
    masks = [output.abstains for output in outputs.values() if output.abstains is not None]
    if not masks:
        return outputs, targets
    kept = ~np.any(masks, axis=0)
    return {expert_name: output[kept] for expert_name, output in outputs.items()}, targets[kept]


def _make_single_expert_combiner(expert_name: str, binning: Binning) -> Combiner:
    """Return a combiner that follows one expert, with less confidence, as no validation cell has calibrated it."""
    if not isinstance(binning, NumericBinning):
        return Combiner(LogLinearPool([expert_name], np.array([UNCALIBRATED_WEIGHT, 1 - UNCALIBRATED_WEIGHT])))
    mean_combiner = MeanCombiner([expert_name], np.zeros(1), np.zeros(1), 1.0)
    head = StudentTHead(mean_combiner, [expert_name], np.array([1, 0, -np.log(UNCALIBRATED_WEIGHT)]), False)
    return Combiner(LogLinearPool([], np.array([1.0, 0.0])), None, head)


def compute_validation_scores(
    fold_models: list[FoldModel], scenario: str, combiners: dict[int, Combiner], rules: RuleSet
) -> dict[int, ColumnScore]:
    """Score each column's final distribution, rules included, on the validation cells of `scenario`."""
    validation_sets = [fold_model.validation_sets[scenario] for fold_model in fold_models]
    targets = np.vstack([validation_set.targets.values for validation_set in validation_sets])
    score_mask = np.vstack([validation_set.score_mask for validation_set in validation_sets])
    is_reported = np.concatenate(
        [
            np.arange(len(validation_set.score_mask)) < validation_set.reported_row_count
            for validation_set in validation_sets
        ]
    )
    inputs = [validation_set.batch.cells for validation_set in validation_sets]
    masked_table = EncodedTable(
        np.vstack([cells.values for cells in inputs]), np.vstack([cells.empty for cells in inputs])
    )
    validation_data = _collect_validation_data(fold_models, scenario, fold_models[0].context_stage)
    masked, scores = masked_table.masked, {}
    for j, binning in enumerate(fold_models[0].table.binnings):
        scored_rows = np.flatnonzero(score_mask[:, j] & is_reported & ~np.isnan(targets[:, j]))
        if len(scored_rows) < MIN_VALIDATION_CELLS:
            continue
        output_indices, metrics = (score_mask[:, j] & masked[:, j]).cumsum() - 1, []
        for rows in np.array_split(
            scored_rows, -(-len(scored_rows) * binning.outcome_count // MAX_PROBABILITY_ENTRIES)
        ):
            distribution, is_masked = make_marginal_distribution(binning, len(rows)), masked[rows, j]
            if is_masked.any():
                outputs = {
                    expert_name: output[output_indices[rows[is_masked]]]
                    for expert_name, output in validation_data[j][0].items()
                }
                distribution[is_masked] = combiners[j](outputs, binning, is_masked.sum())
            apply_rules(distribution, rules, masked_table, rows, j)
            metrics.append(compute_cell_metrics(distribution, targets[rows, j]))
        scores[j] = aggregate_metrics(binning, np.hstack(metrics))
    return scores


def drop_single_row_entries(rules: RuleSet) -> RuleSet:
    """Remove the look-up entries with a support of one row, so that a held-out row cannot confirm its own value."""
    pruned = [
        replace(
            rule,
            forward=rule.forward[rule.forward.support_counts > 1],
            backward=rule.backward[rule.backward.support_counts > 1],
        )
        if isinstance(rule, LookupRule)
        else rule
        for rule in rules
    ]
    return replace(rules, rules=pruned)


def stratify_scores(
    engine: Engine, fold_model: FoldModel, cells: EncodedTable, targets: np.ndarray | None
) -> dict[int, ColumnScore]:
    """Return `engine.scores` with `lookup_errors` measured on the rows of `cells` that `fold_model` held out.

    `targets` is (n_columns,) bool, the columns that will be filled, or None for all.
    """
    rules, scores = drop_single_row_entries(engine.rules), dict(engine.scores)
    held_out_engine = replace(
        engine, rules=rules, first_stage=fold_model.first_stage, second_stage=fold_model.second_stage
    )
    for j in scores if targets is None else np.intersect1d(list(scores), np.flatnonzero(targets)).tolist():
        keys = sorted({rule.columns[1] for rule in _select_lookups(engine.rules, j) if _is_sparse(rule, cells)})
        if not keys:
            continue
        true_values = cells[np.flatnonzero(fold_model.validation_mask & ~np.isnan(cells.values[:, j]))[:MAX_ROWS]]
        looked_up, expected = _look_up(_select_lookups(rules, j, keys), true_values, j), true_values.values[:, j]
        is_known = ~np.isnan(looked_up)
        if len(true_values) < MIN_ROWS or not is_known.any():
            continue
        column_indices = np.broadcast_to(np.arange(len(engine.binnings)), true_values.values.shape)
        prediction = held_out_engine.predict(
            true_values.apply_mask(np.isin(column_indices, [j, *keys])), column_indices == j
        )[j]
        known_error = _compute_error(engine.binnings[j], looked_up[is_known], expected[is_known])
        unknown_error = _compute_error(engine.binnings[j], prediction.estimate_mean(), expected)
        scores[j] = replace(scores[j], lookup_errors=LookupErrors(keys, known_error, unknown_error))
    return scores


def reweight_scores(
    scores: dict[int, ColumnScore], rules: RuleSet, cells: EncodedTable, filled_mask: np.ndarray
) -> dict[int, ColumnScore]:
    """Return `scores` for the cells of `filled_mask` (n_rows, n_columns), by the fraction whose key is known."""
    scores = dict(scores)
    for j, score in scores.items():
        if (errors := score.lookup_errors) and filled_mask[:, j].any():
            key_lookups = [rule for rule in rules if isinstance(rule, KeyLookupRule) and j in rule.columns]
            looked_up = _look_up(
                [*_select_lookups(rules, j, errors.keys), *key_lookups], rules.deduce_cells(cells[filled_mask[:, j]]), j
            )
            fraction = float(np.isnan(looked_up).mean())
            scores[j] = score.mix_errors([errors.known, errors.unknown], [1 - fraction, fraction])
    return scores


def _select_lookups(rules: RuleSet, j: int, keys: Sequence[int] | None = None) -> list[LookupRule]:
    lookups = [rule for rule in rules if isinstance(rule, LookupRule) and rule.columns[0] == j]
    return [rule for rule in lookups if keys is None or rule.columns[1] in keys]


def _is_sparse(rule: LookupRule, cells: EncodedTable) -> bool:
    target, key = rule.columns
    if rule.forward.key_counts.sum() < MIN_MEAN_SUPPORT * len(rule.forward.key_counts):
        return True
    gaps = cells[np.isnan(cells.values[:, target]) & ~cells.empty[:, target] & ~np.isnan(cells.values[:, key])]
    return bool(np.isnan(rule.predict_column(gaps, target).value).sum() > MAX_UNKNOWN_KEY_FRACTION * len(gaps))


def _look_up(lookups: Iterable[LookupRule | KeyLookupRule], cells: EncodedTable, j: int) -> np.ndarray:
    """Return (n_rows,) values of column `j` from any of `lookups` that has the row's key; otherwise NaN."""
    values = np.full(len(cells), np.nan)
    for rule in lookups:
        values = np.where(np.isnan(values), rule.predict_column(cells, j).value, values)
    return values


def _compute_error(binning: Binning, predicted: np.ndarray, expected: np.ndarray) -> float:
    if isinstance(binning, NumericBinning):
        return float(np.sqrt(np.square((predicted - expected) / binning.scale).mean()) * binning.scale)
    return float((predicted != expected).mean())
