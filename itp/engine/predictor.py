"""The fitted engine: runs its experts, and combines their outputs into the distribution of each masked cell."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from itp.columns.encoding import EncodedTable
from itp.engine.binning import Binning, NumericBinning
from itp.engine.combiner import Combiner, MeanCombiner
from itp.engine.distribution import Distribution, NumericDistribution, make_marginal_distribution
from itp.engine.experts.base import (
    Expert,
    ExpertOutput,
    FeatureBatch,
    FeatureGenerator,
    LeaveOneOutExpert,
    predict_masked_groups,
    select_columns,
)
from itp.engine.experts.network import NETWORK_EXPERT
from itp.engine.experts.series import get_series_rows
from itp.engine.masking import assign_scenarios
from itp.engine.rules import RuleSet
from itp.engine.rules.base import CERTAIN_CONFIDENCE
from itp.engine.rules.lookup import KeyLookupRule
from itp.engine.runtime import raise_if_cancelled
from itp.engine.scores import ColumnScore, LookupErrors
from itp.engine.uncertainty import ParameterUncertainty
from itp.stored import stored

Ensemble = dict[str, list[Expert]]  # by name; experts with one name split the columns, or are averaged
OutputsByColumn = dict[int, dict[str, ExpertOutput]]  # by column index and expert name
MEAN_EXPERT = "usual"  # name of the baseline that predicts the column's mean
RULE_VIOLATION_FACTOR = 1e-4  # on the probability of a level that would violate a rule


def list_experts(ensemble: Ensemble) -> list[tuple[str, Expert]]:
    return [(expert_name, expert) for expert_name, experts in ensemble.items() for expert in experts]


def predict_ensemble(ensemble: Ensemble, batch: FeatureBatch) -> OutputsByColumn:
    return collect_outputs(
        batch, ((expert_name, expert.predict_batch(batch)) for expert_name, expert in list_experts(ensemble))
    )


def collect_outputs(
    batch: FeatureBatch, named_outputs: Iterable[tuple[str, dict[int, ExpertOutput]]]
) -> OutputsByColumn:
    """Group (expert name, outputs) pairs by column, averaging experts of the same name."""
    grouped: dict[tuple[int, str], list[ExpertOutput]] = defaultdict(list)
    for expert_name, expert_outputs in named_outputs:
        for j, output in expert_outputs.items():
            grouped[j, expert_name].append(output)
    outputs: OutputsByColumn = {
        j: {MEAN_EXPERT: ExpertOutput(mean=np.zeros(len(rows)))} if batch.is_numeric[j] else {}
        for j, rows in batch.target_rows.items()
    }
    for (j, expert_name), group in grouped.items():
        outputs[j][expert_name] = ExpertOutput.merge_outputs(group, lambda parts: np.add.reduce(parts) / len(parts))
    return outputs


def select_outputs(outputs: OutputsByColumn, batch: FeatureBatch, target_mask: np.ndarray) -> OutputsByColumn:
    """Restrict `outputs` to `target_mask`, a subset of the target cells of `batch`."""
    selected = {}
    for j in np.flatnonzero(target_mask.any(0)).tolist():
        kept = target_mask[batch.target_rows[j], j]
        selected[j] = (
            dict(outputs[j])
            if kept.all()
            else {expert_name: output[kept] for expert_name, output in outputs[j].items()}
        )
    return selected


def concatenate_outputs(parts: Sequence[dict[str, ExpertOutput]]) -> dict[str, ExpertOutput]:
    """Concatenate one column's outputs from several ensembles, for the experts that all of them have."""
    expert_names = [expert_name for expert_name in parts[0] if all(expert_name in part for part in parts)]
    return {
        expert_name: ExpertOutput.merge_outputs([part[expert_name] for part in parts], np.concatenate)
        for expert_name in expert_names
    }


def complete_rows(batch: FeatureBatch, outputs: OutputsByColumn, combiners: dict[int, MeanCombiner]) -> FeatureBatch:
    """Return `batch` with each target cell set to the experts' point prediction."""
    cells = batch.cells.copy()
    for j, rows in batch.target_rows.items():
        binning, column_outputs = batch.binnings[j], outputs[j].values()
        if isinstance(binning, NumericBinning):
            means = [output.mean for output in column_outputs if output.mean is not None]
            mean = combiners[j](outputs[j])[0] if j in combiners else np.median(means, 0)
            cells.values[rows, j] = np.clip(mean * binning.scale + binning.center, binning.low, binning.high)
        else:
            # The network gets more weight, as only it is trained discriminatively.
            votes = [
                g.probs * (3 if expert_name == NETWORK_EXPERT else 1)
                for expert_name, g in outputs[j].items()
                if g.probs is not None
            ]
            cells.values[rows, j] = np.add.reduce(votes).argmax(1) if votes else 0
        for output in column_outputs:
            if output.p_empty is not None:
                cells.empty[rows, j] = output.p_empty > 0.5
    cells.values[cells.empty] = np.nan
    return FeatureBatch(cells, batch.binnings, batch.target_mask, batch.target_mask)


class Predictor(Protocol):
    """What the tasks need from a fitted engine."""

    binnings: list[Binning]
    rules: RuleSet
    scores: dict[int, ColumnScore]
    independent_scores: dict[int, ColumnScore]
    generators: dict[str, FeatureGenerator]
    dependent_columns: np.ndarray | None

    def predict(self, cells: EncodedTable, target_mask: np.ndarray) -> dict[int, Distribution]:
        """Return the distributions of the `target_mask` cells by column index, in row order. They must be masked."""
        ...


@stored("engine.engine")
@dataclass
class Engine:
    """Two stages of experts, a combiner for each scenario and column, and the exact rules."""

    binnings: list[Binning]
    rules: RuleSet
    first_stage: Ensemble = field(default_factory=dict)  # reads the observed cells
    completion_combiners: dict[int, MeanCombiner] = field(default_factory=dict)
    # By scenario; reads the rows that the first stage completed.
    second_stage: dict[str, Ensemble] = field(default_factory=dict)
    combiners: dict[str, dict[int, Combiner]] = field(default_factory=dict)  # by scenario and column index
    scores: dict[int, ColumnScore] = field(default_factory=dict)
    uncertainties: dict[int, ParameterUncertainty] = field(default_factory=dict)
    is_sampling: bool = False
    generators: dict[str, FeatureGenerator] = field(default_factory=dict)
    context_stage: Ensemble = field(default_factory=dict)  # by generator name; reads that generator's features
    # By the sorted names of the available features, scenario and column index. They replace `combiners`.
    context_combiners: dict[tuple[str, ...], dict[str, dict[int, Combiner]]] = field(default_factory=dict)
    independent_scores: dict[int, ColumnScore] = field(default_factory=dict)  # without the series experts, if any
    # (n_columns, n_columns) bool: the pairs that a likely row fills one after the other. None means all pairs.
    dependent_columns: np.ndarray | None = None

    def add_key_lookups(self, lookups: Sequence[KeyLookupRule]) -> "Engine":
        """Return a copy that applies `lookups`, with scores that account for them."""
        scores = dict(self.scores)
        for lookup in lookups:
            if score := scores.get(j := lookup.columns[0]):
                error_rate, previous = 1 - lookup.support_count / lookup.tested_count, score.lookup_errors
                error = error_rate if score.coverage is None else score.baseline * (2 * error_rate) ** 0.5
                scores[j] = replace(
                    score, lookup_errors=replace(previous or LookupErrors([], 0, score.error), known=error)
                )
        rules = replace(self.rules, rules=[*self.rules, *lookups])
        generators = self.generators | {lookup.hasher.feature_name: lookup.hasher for lookup in lookups}
        dependent_columns = None if lookups else self.dependent_columns
        return replace(self, rules=rules, scores=scores, generators=generators, dependent_columns=dependent_columns)

    def copy_for_sampling(self) -> "Engine":
        return replace(self, is_sampling=True, dependent_columns=None)

    def predict(self, cells: EncodedTable, target_mask: np.ndarray) -> dict[int, Distribution]:
        raise_if_cancelled()
        series_rows = get_series_rows(cells)
        if series_rows is not None:
            cells = series_rows.insert_exact_values(cells)
        deduced = self.rules.deduce_cells(cells)
        # A cell that a rule deduces to be empty still gets a value distribution, for callers that require a value.
        deduced = deduced.apply_mask(target_mask & deduced.empty)
        unresolved_mask = target_mask & deduced.masked
        distributions: dict[int, Distribution] = {}
        rows = unresolved_mask.any(1)
        if self.combiners and rows.any():
            query_mask = target_mask[rows]
            for j, row_mask, distribution in self._run_experts(
                deduced[rows], cells.masked[rows], unresolved_mask[rows]
            ):
                if len(distribution) == target_mask[:, j].sum():
                    distributions[j] = distribution
                    continue
                if j not in distributions:
                    distributions[j] = make_marginal_distribution(self.binnings[j], target_mask[:, j].sum())
                indices = rows[target_mask[:, j]].nonzero()[0]
                distributions[j][indices[row_mask[query_mask[:, j]]]] = distribution
        for j in np.flatnonzero(target_mask.any(0)).tolist():
            if j not in distributions:
                distributions[j] = make_marginal_distribution(self.binnings[j], target_mask[:, j].sum())
            apply_rules(distributions[j], self.rules, deduced, target_mask[:, j], j, strict=self.is_sampling)
            if series_rows is not None and j in series_rows.exact_values:
                distributions[j].set_exact_values(series_rows.exact_values[j][target_mask[:, j]])
        return distributions

    def iterate_leave_one_out(
        self, cells: EncodedTable, target_mask: np.ndarray, column_groups: Sequence[np.ndarray]
    ) -> Iterator[tuple[int, Distribution]]:
        """Predict each cell of `target_mask` from the rest of its row, and yield (column index, distribution).

        The cells need not be masked. An expert may mask all the column indices of one of `column_groups` at once.
        """
        if len(self.combiners) != 1 or len(self.rules) or any(self.second_stage.values()):
            for columns in column_groups:  # rules and completed rows differ between the masks
                mask = select_columns(target_mask, columns)
                yield from self.predict(cells.apply_mask(mask), mask).items()
            return
        batch, (scenario,) = FeatureBatch(cells, self.binnings, target_mask), self.combiners
        context_names = tuple(sorted(self.context_stage.keys() & cells.features.keys()))
        experts = list_experts(self.first_stage | {name: self.context_stage[name] for name in context_names})
        iterators = [
            expert.iterate_leave_one_out(batch, column_groups)
            if isinstance(expert, LeaveOneOutExpert)
            else predict_masked_groups(expert, batch, column_groups)
            for _, expert in experts
        ]
        for columns in column_groups:
            raise_if_cancelled()
            named_outputs = [(name, next(iterator)) for (name, _), iterator in zip(experts, iterators, strict=True)]
            group_batch = FeatureBatch(cells, self.binnings, select_columns(target_mask, columns))
            for j, outputs in collect_outputs(group_batch, named_outputs).items():
                yield j, self._combine_outputs(outputs, j, len(batch.target_rows[j]), scenario, context_names)

    def _run_experts(
        self, deduced: EncodedTable, masked: np.ndarray, target_mask: np.ndarray
    ) -> list[tuple[int, np.ndarray, Distribution]]:
        """Return (column index, row mask, distribution) for each scenario and column with target cells."""
        batch = FeatureBatch(deduced, self.binnings)
        first_outputs = predict_ensemble(self.first_stage, batch)
        context_names = tuple(sorted(self.context_stage.keys() & deduced.features.keys()))
        context_stage = {name: self.context_stage[name] for name in context_names}
        completed, distributions = None, []
        for scenario, query_mask in assign_scenarios(masked, target_mask, list(self.combiners)).items():
            outputs = select_outputs(first_outputs, batch, query_mask)
            if outputs and self.second_stage[scenario]:
                completed = completed or complete_rows(batch, first_outputs, self.completion_combiners)
                second_outputs = predict_ensemble(
                    self.second_stage[scenario],
                    FeatureBatch(completed.cells, self.binnings, query_mask, completed.imputed),
                )
                outputs = {j: outputs[j] | second_outputs[j] for j in outputs}
            if outputs and context_stage:
                context_outputs = predict_ensemble(context_stage, FeatureBatch(deduced, self.binnings, query_mask))
                outputs = {j: outputs[j] | context_outputs[j] for j in outputs}
            distributions += [
                (
                    j,
                    query_mask[:, j],
                    self._combine_outputs(outputs[j], j, query_mask[:, j].sum(), scenario, context_names),
                )
                for j in outputs
            ]
        return distributions

    def _combine_outputs(
        self, outputs: dict[str, ExpertOutput], j: int, cell_count: int, scenario: str, context_names: tuple[str, ...]
    ) -> Distribution:
        """Combine the `outputs` for column `j`. Where a context expert abstains, the combiner without it applies."""
        combiner = self.combiners[scenario].get(j, Combiner())
        if context_names:
            combiner = self.context_combiners[context_names][scenario].get(j, combiner)
        distribution = combiner(outputs, self.binnings[j], cell_count)
        if self.is_sampling:
            distribution = combiner.adapt_for_sampling(distribution, outputs)
        for name in context_names:
            if name in outputs and (abstains := outputs[name].abstains) is not None and (cells := abstains > 0).any():
                others = {other: output[cells] for other, output in outputs.items() if other != name}
                other_names = tuple(other for other in context_names if other != name)
                distribution[cells] = self._combine_outputs(others, j, cells.sum(), scenario, other_names)
        return distribution


def apply_rules(
    distribution: Distribution, rules: RuleSet, cells: EncodedTable, rows: np.ndarray, j: int, strict: bool = False
) -> None:
    """Update `distribution`, which covers column `j` of `rows`, with what the rules deduce.

    With `strict`, a near-certain rule becomes certain, so that a sample does not violate it.
    """
    if not (rules.involves_column(j) or rules.get_constraints(j)):
        return
    cells, violation_factor = cells[rows], RULE_VIOLATION_FACTOR**4 if strict else RULE_VIOLATION_FACTOR
    rules.apply_constraints(distribution, cells, j, violation_factor)
    if not rules.involves_column(j):
        return
    prediction = rules.predict_column(cells, j)
    assert prediction is not None
    if strict:
        prediction.confidence[prediction.confidence >= CERTAIN_CONFIDENCE] = 1
        prediction.p_empty[prediction.p_empty >= CERTAIN_CONFIDENCE] = 1
        prediction.p_empty[prediction.p_empty <= 1 - CERTAIN_CONFIDENCE] = 0
    distribution.p_empty = np.where(np.isnan(prediction.p_empty), distribution.p_empty, prediction.p_empty)
    solved = prediction.confidence > 0
    if isinstance(distribution, NumericDistribution):
        # The location is set even at weight 0, because `mix_with` averages the locations of two distributions.
        distribution.rule_value, distribution.rule_tolerance = (
            np.where(solved, prediction.value, distribution.rule_value),
            prediction.tolerance,
        )
        # A quotient of rounded numbers can be less precise than the experts' prediction.
        solved &= prediction.tolerance <= np.maximum(distribution.binning.resolution, distribution.scale)
        distribution.rule_weight = solved * prediction.confidence
        return
    if (allowed := rules.find_allowed_levels(cells, j)) is not None:
        distribution.probs *= np.where(allowed, 1, violation_factor)
    distribution.probs *= (1 - prediction.confidence[:, None]) / distribution.probs.sum(1, keepdims=True)
    distribution.probs[solved, prediction.value[solved].astype(int)] += prediction.confidence[solved]


@dataclass
class ReferenceEnsemble:
    """Weighted average of a model's engine and an engine fitted on reference rows for the current request."""

    base_engine: Engine
    reference_engine: Engine
    reference_weight: float

    def __post_init__(self) -> None:
        self.binnings, self.rules = self.base_engine.binnings, self.base_engine.rules
        self.generators = self.base_engine.generators
        self.scores = self.base_engine.scores | self.reference_engine.scores
        self.independent_scores = self.base_engine.independent_scores
        self.dependent_columns: np.ndarray | None = None

    def predict(self, cells: EncodedTable, target_mask: np.ndarray) -> dict[int, Distribution]:
        base, reference = (
            self.base_engine.predict(cells, target_mask),
            self.reference_engine.predict(cells, target_mask),
        )
        return {
            j: base[j].mix_with(reference[j], self.reference_weight if j in self.reference_engine.scores else 0)
            for j in base
        }
