"""Engine training: find the rules, select and train the experts, and fit the combiners on held-out rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.engine.binning import Binning, NumericBinning, find_calendar_periods, fit_binning
from itp.engine.combiner import MeanCombiner
from itp.engine.experts.attention import (
    ATTENTION_EXPERT,
    AttentionExpert,
    average_weights,
    make_attention_expert,
    train_attention,
)
from itp.engine.experts.base import ContextFit, Expert, FeatureBatch, compute_associations, select_top_columns
from itp.engine.experts.mixtures import (
    MAX_MIXTURE_ROWS,
    MixtureConfig,
    MixtureExpert,
    fit_mixture,
    split_column_blocks,
    update_mixture,
)
from itp.engine.experts.neighbours import MAX_REFERENCE_ROWS, NeighbourExpert, NeighbourIndex
from itp.engine.experts.network import NETWORK_EXPERT, Architecture, train_network
from itp.engine.experts.network_inputs import make_input_encoder
from itp.engine.experts.series import SERIES_GENERATOR, get_series_generator
from itp.engine.experts.trees import BoostedTreeExpert, is_suited_to_trees
from itp.engine.fold_model import (
    ExpertTrainer,
    FittedExpert,
    FoldModel,
    build_ensemble,
    compute_validation_scores,
    drop_single_row_entries,
    fit_combiners,
    fit_completion_combiners,
    fit_expert,
    list_split_tasks,
    stratify_scores,
)
from itp.engine.large_fill import find_dependent_columns, prune_experts
from itp.engine.masking import FEW_MASKED, MANY_MASKED, NEXT_FIELD
from itp.engine.monitor import TrainingMonitor
from itp.engine.predictor import Engine, Ensemble, complete_rows, list_experts
from itp.engine.rules import RuleSet, find_rules
from itp.engine.rules.rule_set import extend_lookups
from itp.engine.runtime import run_once, run_parallel, select_device
from itp.engine.scores import ColumnScore
from itp.engine.training_config import (
    LARGE_TABLE_CELLS,
    SMALL_TABLE_ROWS,
    WIDE_TABLE_COLUMNS,
    TrainingConfig,
    get_max_training_rows,
)
from itp.engine.uncertainty import fit_uncertainties

PIECEWISE_SEGMENTS = 12
SKIP_MIXTURE = MixtureConfig(0, log_transform=True, rounds=6)
MAX_SKIP_NUMBERS = 32  # with more numeric columns, the skip path would cost more than the network
TREE_INPUTS = (12, 40)  # lower and upper limit; wider tables get fewer
MIN_TREE_ROWS = 25
TREE_LEARNING_BUDGET = 8  # learning rate times rounds
MIN_TRAINING_ROWS = 6  # with fewer, only the marginal distributions are learned
NON_NETWORK_WORK = 0.3  # progress units of a fold model, apart from its network


@dataclass
class EngineFit:
    """The result of `fit_engine`."""

    engine: Engine  # trained on all rows, or the ensemble of `fold_engines`
    fold_engines: list[Engine]  # engine k is trained without fold k; empty without `fold_of_row`
    get_associations: Callable[[], np.ndarray]  # (n_columns, n_columns), computed at most once


def fit_engine(
    cells: EncodedTable,
    columns: Sequence[Column],
    config: TrainingConfig,
    monitor: TrainingMonitor,
    rng: np.random.Generator,
    *,
    binnings: list[Binning] | None = None,
    rules: RuleSet | None = None,
    fold_of_row: np.ndarray | None = None,
) -> EngineFit:
    """Train an engine on `cells`. Every task trains through this function.

    `config` comes from `make_training_config`. `binnings` and `rules` are fitted unless given. With `fold_of_row`,
    integer (n_rows,), one engine is trained without each fold, so that every row has an out-of-sample prediction.
    """
    trainer = _EngineTrainer(cells, columns, config, monitor, rng, binnings=binnings, rules=rules)
    fold_engines = [] if fold_of_row is None else trainer.fit_folds(fold_of_row)
    engine = trainer.fit_all_rows() if fold_of_row is None else _merge_engines(fold_engines)
    return EngineFit(engine, fold_engines, lambda: trainer.expert_factory.associations)


def _merge_engines(engines: list[Engine]) -> Engine:
    """Return one engine with the experts of all `engines`, which share their combiners."""
    second_stage = {
        scenario: _merge_ensembles([engine.second_stage[scenario] for engine in engines])
        for scenario in engines[0].second_stage
    }
    first_stage = _merge_ensembles([engine.first_stage for engine in engines])
    context_stage = _merge_ensembles([engine.context_stage for engine in engines])
    return replace(engines[0], first_stage=first_stage, second_stage=second_stage, context_stage=context_stage)


def _merge_ensembles(ensembles: list[Ensemble]) -> Ensemble:
    expert_names = dict.fromkeys(expert_name for ensemble in ensembles for expert_name in ensemble)
    return {
        expert_name: [expert for ensemble in ensembles for expert in ensemble.get(expert_name, [])]
        for expert_name in expert_names
    }


@dataclass
class ExpertFactory:
    """Yields (expert name, training function) pairs for the fold models and for the final refit."""

    table: FeatureBatch
    columns: Sequence[Column]
    config: TrainingConfig
    monitor: TrainingMonitor

    @cached_property
    def associations(self) -> np.ndarray:
        return compute_associations(self.table)

    def make_first_stage_trainers(self, fold_model: FoldModel) -> Iterator[ExpertTrainer]:
        """Yield the experts that read observed cells, slowest first, to balance the threads."""
        config, batch = self.config, self.table[~fold_model.validation_mask]
        if config.schedule:
            validation, name = self.table[fold_model.validation_mask], self.monitor.next_log_name(NETWORK_EXPERT)
            yield NETWORK_EXPERT, partial(self._train_network, batch, validation, name, fold_model.rng.spawn(1)[0])
        for block in split_column_blocks(batch.is_numeric, self.associations):
            for expert_name, mixture_config in reversed(config.mixtures.items()):
                if len(block.numbers) or mixture_config.density:
                    yield (
                        expert_name,
                        partial(fit_mixture, batch, block, mixture_config, self.monitor, fold_model.rng.spawn(1)[0]),
                    )
        for expert_name, fit in config.extra_experts.items():
            yield expert_name, partial(fit, batch, fold_model.rng.spawn(1)[0])

    def _train_network(
        self, batch: FeatureBatch, validation: FeatureBatch, name: str, rng: np.random.Generator
    ) -> Expert:
        config, binnings, skip = self.config, self.table.binnings, None
        assert config.schedule
        targets = batch.is_numeric & (True if config.mask_sampler.targets is None else config.mask_sampler.targets)
        if config.skip_path and targets.any() and batch.is_numeric.sum() <= MAX_SKIP_NUMBERS:
            (block,) = split_column_blocks(batch.is_numeric, self.associations)
            skip = fit_mixture(batch, block, SKIP_MIXTURE, self.monitor, rng)
        input_encoder = make_input_encoder(self.columns, binnings, PIECEWISE_SEGMENTS)
        architecture = Architecture.from_binnings(binnings, input_encoder, config.body, config.width, config.depth)
        return train_network(
            architecture.drop_numeric_bins(batch.is_numeric) if config.discrete_mask_sampler else architecture,
            batch,
            validation,
            mask_sampler=config.discrete_mask_sampler or config.mask_sampler,
            schedule=config.schedule,
            device=select_device(config.device),
            monitor=self.monitor,
            name=name,
            rng=rng,
            skip=skip,
        )

    def make_second_stage_trainers(
        self, fold_model: FoldModel, scenario: str, target_columns: Iterable[int]
    ) -> Iterator[ExpertTrainer]:
        """Yield the experts that read completed rows. MANY_MASKED has none, as its rows are mostly imputed."""
        if scenario == MANY_MASKED:
            return
        is_validation = fold_model.validation_mask[fold_model.second_stage_rows]
        batch, validation = fold_model.completed[~is_validation], fold_model.completed[is_validation]
        reference = batch.sample_rows(MAX_REFERENCE_ROWS, fold_model.rng) if self.config.neighbours else batch
        get_attention = None
        if steps := self.config.attention_steps:
            name, rng = self.monitor.next_log_name(ATTENTION_EXPERT), fold_model.rng.spawn(1)[0]
            train = partial(train_attention, reference, self.config.mask_sampler, steps, self.monitor, name, rng)
            yield ATTENTION_EXPERT, (get_attention := run_once(train))
        for j in target_columns if self.config.tree_rounds else ():
            if trees := self._configure_trees(j, scenario, int(fold_model.rng.integers(2**31))):
                yield "trees", partial(trees.fit, batch, validation, self.monitor)
        if self.config.neighbours:  # last, as it shares the attention's search results
            yield (
                "neighbours",
                lambda: NeighbourExpert(get_attention().index if get_attention else NeighbourIndex(reference)),
            )

    def _configure_trees(self, j: int, scenario: str, seed: int) -> BoostedTreeExpert | None:
        """Return the untrained tree expert for column `j`, or None if trees do not suit it."""
        binnings, mask_sampler, rounds = self.table.binnings, self.config.mask_sampler, self.config.tree_rounds
        usable = (
            np.arange(len(binnings)) < j
            if scenario == NEXT_FIELD
            else ~mask_sampler.find_unavailable_columns(j, len(binnings))
        )
        inputs = select_top_columns(
            self.associations[j], usable.nonzero()[0], int(np.clip(2400 / len(binnings), *TREE_INPUTS))
        ).tolist()
        if not inputs or not is_suited_to_trees(binnings[j]) or self.table.observed[:, j].sum() < MIN_TREE_ROWS:
            return None
        dates = {k: binnings[k] for k in inputs if self.columns[k].kind == "date"}
        periods = {
            k: find_calendar_periods(binning) for k, binning in dates.items() if isinstance(binning, NumericBinning)
        }
        # Observed inputs, unlike imputed ones, support a closer fit.
        round_factor = 2 if scenario == NEXT_FIELD or mask_sampler.targets_absent else 1
        learning_rate, is_coarse = min(TREE_LEARNING_BUDGET / rounds, 0.25), self.config.coarse_trees
        return BoostedTreeExpert(j, inputs, periods, rounds * round_factor, learning_rate, seed, is_coarse=is_coarse)

    def make_first_stage_refits(
        self, fold_models: list[FoldModel], rng: np.random.Generator
    ) -> Iterator[ExpertTrainer]:
        """Update each mixture with the validation rows. Networks are kept, as a refit would cost too much."""
        rows = self.table.sample_rows(MAX_MIXTURE_ROWS, rng)
        for expert_name, expert in (
            pair for fold_model in fold_models for pair in list_experts(fold_model.first_stage)
        ):
            if isinstance(expert, MixtureExpert) and self.config.refit_mixtures:
                yield expert_name, partial(update_mixture, expert, rows)
            else:
                yield expert_name, _keep_expert(expert)

    def make_second_stage_refits(
        self, fold_models: list[FoldModel], scenario: str, rng: np.random.Generator
    ) -> Iterator[ExpertTrainer]:
        """Rebuild the neighbour index on all rows, and refit the trees if the table is small."""
        completed = fold_models[0].completed
        experts = [expert for each in fold_models for _, expert in list_experts(each.second_stage[scenario])]
        if self.config.neighbours:
            index = NeighbourIndex(completed.sample_rows(MAX_REFERENCE_ROWS, rng))
            if fold_attention := [expert for expert in experts if isinstance(expert, AttentionExpert)]:
                attention = make_attention_expert(index.reference, average_weights(fold_attention))
                index = attention.index
                yield ATTENTION_EXPERT, _keep_expert(attention)
            if any(isinstance(expert, NeighbourExpert) for expert in experts):
                yield "neighbours", partial(NeighbourExpert, index)
        by_column: dict[int, list[BoostedTreeExpert]] = {}
        for expert in experts:
            if isinstance(expert, BoostedTreeExpert):
                by_column.setdefault(expert.column, []).append(expert)
        for fold_trees in by_column.values():
            if (
                len(completed) < SMALL_TABLE_ROWS
                and len(completed.binnings) <= WIDE_TABLE_COLUMNS
                and self.monitor.get_elapsed_fraction() < 0.8
            ):
                rounds = round(1.1 * np.mean([trees.rounds for trees in fold_trees]))
                yield "trees", partial(replace(fold_trees[0], rounds=rounds).fit, completed, None, self.monitor)
            else:
                yield from (("trees", _keep_expert(trees)) for trees in fold_trees)


def _keep_expert(expert: Expert) -> Callable[[], Expert]:
    return lambda: expert


class _EngineTrainer:
    """One training run. `fit_all_rows` returns one engine; `fit_folds` returns one for each held-out fold."""

    def __init__(
        self,
        cells: EncodedTable,
        columns: Sequence[Column],
        config: TrainingConfig,
        monitor: TrainingMonitor,
        rng: np.random.Generator,
        *,
        binnings: list[Binning] | None = None,
        rules: RuleSet | None = None,
    ) -> None:
        self.config, self.monitor, self.rng = config, monitor, rng
        self.binnings = binnings or [
            fit_binning(c, cells.values[:, j], cells.empty[:, j]) for j, c in enumerate(columns)
        ]
        self.row_indices = rng.permutation(np.flatnonzero((~cells.masked).any(1)))[
            : get_max_training_rows(len(columns))
        ]
        self.observed = cells[self.row_indices]
        if rules is None:
            rules = find_rules(self.observed, columns, rng) if config.rules else RuleSet.make_empty(len(columns))
            if len(cells) > get_max_training_rows(len(columns)):
                rules = extend_lookups(rules, cells)
            if (series := get_series_generator(config.generators)) and series.is_dominant:
                rules = series.drop_incidental_rules(rules, columns)
        self.rules = rules
        self.table = FeatureBatch(rules.deduce_cells(self.observed), self.binnings)
        self.is_large_fill = config.scenarios == (FEW_MASKED,) and self.observed.values.size > LARGE_TABLE_CELLS
        self.first_stage: Ensemble = {}  # after the refit on all rows
        self.context_stage: Ensemble = {}
        self.expert_factory = ExpertFactory(self.table, columns, config, monitor)

    def fit_all_rows(self) -> Engine:
        config, count = self.config, len(self.table)
        if count < MIN_TRAINING_ROWS or not config.fold_count:
            return Engine(self.binnings, self.rules)
        size = max(round(config.validation_fraction * count), 1)
        fold_models, engine = self._fit_fold_models(
            [(np.arange(count) - index * size) % count < size for index in range(config.fold_count)], refit=True
        )
        engine.scores = stratify_scores(engine, fold_models[0], self.observed, config.mask_sampler.targets)
        if self.is_large_fill and not config.generators:
            engine.dependent_columns = find_dependent_columns(engine, fold_models[0])
        refits = [
            self.expert_factory.make_second_stage_refits(fold_models, scenario, self.rng)
            for scenario in config.scenarios
        ]
        tasks = [[partial(fit_expert, trainer, []) for trainer in trainers] for trainers in refits]
        second_stage = dict(zip(config.scenarios, map(build_ensemble, _run_task_groups(tasks)), strict=True))
        engine = replace(engine, first_stage=self.first_stage, second_stage=second_stage)
        if config.fit_uncertainty:
            engine.uncertainties = fit_uncertainties(
                self.table, self.expert_factory.associations, engine.copy_for_sampling().predict, self.rng
            )
        return engine

    def fit_folds(self, fold_of_row: np.ndarray) -> list[Engine]:
        """Return one engine for each fold; engine k is trained without the rows where `fold_of_row` is k."""
        validation_masks = [fold_of_row[self.row_indices] == fold for fold in range(self.config.fold_count)]
        if any(not rows.any() or (~rows).sum() < MIN_TRAINING_ROWS for rows in validation_masks):
            return [Engine(self.binnings, self.rules)] * len(validation_masks)
        fold_models, engine = self._fit_fold_models(validation_masks)
        return [
            replace(
                engine,
                first_stage=fold_model.first_stage,
                second_stage=fold_model.second_stage,
                context_stage=fold_model.context_stage,
            )
            for fold_model in fold_models
        ]

    def _fit_fold_models(
        self, validation_masks: list[np.ndarray], *, refit: bool = False
    ) -> tuple[list[FoldModel], Engine]:
        """Train a fold model for each validation mask. Also return an engine that lacks only its experts.

        With `refit`, `self.first_stage` is also set, in parallel with the second stage.
        """
        config = self.config
        fold_models = [
            FoldModel(self.observed, self.table, rows, self.rules, config, self.rng.spawn(1)[0])
            for rows in validation_masks
        ]
        self.monitor.add_work(len(fold_models) * (bool(config.schedule) + NON_NETWORK_WORK))
        has_second_stage = bool(config.tree_rounds or config.neighbours)
        fits = [
            fold_model.make_first_stage_fits(
                self.expert_factory.make_first_stage_trainers(fold_model), has_second_stage
            )
            for fold_model in fold_models
        ]
        context_tasks = [
            partial(_fit_context_expert, name, train, fold_models)
            for name, generator in config.generators.items()
            for train in generator.make_training_tasks(self.table, validation_masks, self.rng.spawn(1)[0])
        ]
        context_fits = _run_task_groups([*map(list_split_tasks, fits), context_tasks])[-1]
        for index, (fold_model, fold_fits) in enumerate(zip(fold_models, fits, strict=True)):
            fold_model.set_first_stage([fit.collect_results() for fit in fold_fits], has_second_stage)
            for _, by_fold in context_fits:
                fold_model.add_context_expert(by_fold[index])
        self.context_stage = build_ensemble([final for final, _ in context_fits])
        refits = self.expert_factory.make_first_stage_refits(fold_models, self.rng) if refit else ()
        completion_combiners, jobs = {}, []
        if has_second_stage and self.monitor.get_elapsed_fraction() < 1:
            completion_combiners = fit_completion_combiners(fold_models, config.scenarios[0])
            jobs = list(self._make_second_stage_jobs(fold_models, completion_combiners))
        refitted, *second_stages = _run_task_groups(
            [[partial(fit_expert, trainer, []) for trainer in refits], *(tasks for tasks, _ in jobs)]
        )
        self.first_stage = build_ensemble(refitted)
        for (_, store_experts), fitted_experts in zip(jobs, second_stages, strict=True):
            store_experts(fitted_experts)
        self.monitor.advance_progress(len(fold_models) * NON_NETWORK_WORK)

        if not self.is_large_fill:
            return fold_models, self._fit_combiners(completion_combiners, fold_models)
        fold_models, engine = prune_experts(fold_models, partial(self._fit_combiners, completion_combiners))
        self.first_stage = {name: each for name, each in self.first_stage.items() if name in fold_models[0].first_stage}
        return fold_models, engine

    def _fit_combiners(self, completion_combiners: dict[int, MeanCombiner], fold_models: list[FoldModel]) -> Engine:
        """Fit combiners without the context experts and with each subset of them, as features may be unavailable."""
        config, names = self.config, tuple(sorted(self.context_stage))
        subsets = [subset for size in range(len(names) + 1) for subset in combinations(names, size)]
        tasks = [
            [
                partial(fit_combiners, fold_models, scenario, config.fit_uncertainty, subset)
                for scenario in config.scenarios
            ]
            for subset in subsets
        ]
        by_subset = {
            subset: dict(zip(config.scenarios, fitted, strict=True))
            for subset, fitted in zip(subsets, _run_task_groups(tasks), strict=True)
        }
        scenario, rules = config.scenarios[0], drop_single_row_entries(self.rules)

        def compute_scores(subset: tuple[str, ...]) -> dict[int, ColumnScore]:
            combiners = by_subset[()][scenario] | by_subset[subset][scenario]
            return compute_validation_scores(fold_models, scenario, combiners, rules)

        independent_names = tuple(name for name in names if name != SERIES_GENERATOR)
        return Engine(
            self.binnings,
            self.rules,
            completion_combiners=completion_combiners,
            scores=compute_scores(names),
            independent_scores={} if independent_names == names else compute_scores(independent_names),
            combiners=by_subset.pop(()),
            generators=config.generators,
            context_stage=self.context_stage,
            context_combiners=by_subset,
        )

    def _make_second_stage_jobs(
        self, fold_models: list[FoldModel], completion_combiners: dict[int, MeanCombiner]
    ) -> Iterator[tuple[list[Callable[[], FittedExpert]], Callable[[list[FittedExpert]], None]]]:
        """Complete the rows. Yield the training tasks of each fold and scenario, with a callback for their results."""
        for fold_model in fold_models:
            fold_model.completed = complete_rows(fold_model.gap_batch, fold_model.gap_outputs, completion_combiners)
            for scenario, validation_set in fold_model.validation_sets.items():
                completed = complete_rows(
                    validation_set.batch, validation_set.first_stage_outputs, completion_combiners
                )
                batch = FeatureBatch(completed.cells, self.binnings, validation_set.unresolved_mask, completed.imputed)
                target_columns = sorted({j for other in fold_models for j in other.validation_sets[scenario].outputs})
                trainers = self.expert_factory.make_second_stage_trainers(fold_model, scenario, target_columns)
                tasks: list[Callable[[], FittedExpert]] = [partial(fit_expert, each, [batch]) for each in trainers]
                yield tasks, partial(fold_model.set_second_stage, scenario, batch=batch)


def _fit_context_expert(
    name: str, train: Callable[[], ContextFit], fold_models: list[FoldModel]
) -> tuple[FittedExpert, list[FittedExpert]]:
    """Return the final expert, and each fold's expert with its outputs for that fold's validation sets."""
    fit = train()
    by_fold = [
        FittedExpert(name, expert, fold_model.predict_context(expert))
        for expert, fold_model in zip(fit.fold_experts, fold_models, strict=True)
    ]
    return FittedExpert(name, fit.expert, []), by_fold


def _run_task_groups(groups: Sequence[Sequence[Callable[[], Any]]]) -> list[list[Any]]:
    """Run all tasks in parallel, round-robin over `groups`, and return the results by group."""
    order = sorted((rank, index) for index, group in enumerate(groups) for rank in range(len(group)))
    results: list[list[Any]] = [[] for _ in groups]
    for (_, index), fitted_experts in zip(
        order, run_parallel([groups[index][rank] for rank, index in order]), strict=True
    ):
        results[index].append(fitted_experts)
    return results
