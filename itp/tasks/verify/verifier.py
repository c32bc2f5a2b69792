"""The fitted verifier: an engine for each held-out fold, the rules and their exceptions, and the univariate filter."""

from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import pandas as pd

from itp.columns.encoding import EncodedTable, hash_rows
from itp.config import ModelConfig, make_rng
from itp.engine.binning import Binning
from itp.engine.experts.base import add_features
from itp.engine.experts.text import TEXT_EXPERT, fit_text_generator, hash_row_texts
from itp.engine.masking import MAX_PASSES_PER_ROW, SINGLE_CELL, MaskSampler
from itp.engine.monitor import TrainingMonitor
from itp.engine.predictor import Engine
from itp.engine.rules import RuleSet, find_rules
from itp.engine.rules.base import smooth_frequency
from itp.engine.rules.lookup import LookupEntries, LookupRule
from itp.engine.training import EngineFit, fit_engine
from itp.engine.training_config import SMALL_TABLE_ROWS, TrainingConfig, get_max_training_rows, make_training_config
from itp.stored import stored
from itp.tasks.verify.exception_groups import find_exception_groups, get_entries, get_other_column
from itp.tasks.verify.profile import ReferenceProfile
from itp.tasks.verify.report import Finding
from itp.tasks.verify.univariate import FilteredTable, ObservedTable, UnivariateFilter

MIN_INVERTIBLE_SHARE = 0.8  # of a look-up's values that must identify their key, for it to count as one-to-one
# For a small table, which cannot hold out half of its rows, and for a larger one.
FOLD_COUNTS = {"quick": (3, 2), "normal": (4, 2), "best": (6, 4)}
SAVED_MODEL_FOLD_COUNTS = (3, 2)
MAX_NEIGHBOUR_ROWS = 5000
VALIDATION_CELLS = 800  # held-out cells of each column


def is_determined(rule: LookupRule, j: int) -> bool:
    """Whether the other column of `rule` determines column `j`, so that a new value of `j` would break the rule."""
    value_count = len(np.unique(rule.forward.values))
    return j == rule.columns[0] or len(rule.backward.keys) >= MIN_INVERTIBLE_SHARE * value_count


def compute_entry_agreement(rule: LookupRule, row_values: np.ndarray, j: int) -> float:
    """The share of training rows with this row's key that hold the look-up's value, leaving out one exception."""
    entries = get_entries(rule, j)
    entry = entries[entries.keys == row_values[get_other_column(rule, j)]]
    if rule.part or not len(entry.keys):
        return 1.0
    support, count = float(entry.support_counts[0]), float(entry.key_counts[0])
    # A few rows cannot rule out a second entity with the same key, such as two breweries of one name.
    return min(support / max(count - 1, 1), (support + 1) / (support + 2))


class RowComparer(Protocol):
    def find_errors(self, observed: ObservedTable) -> list[Finding]:
        """Return the cells that contradict the other rows of `observed`."""
        ...


@stored("tasks.verifier")
@dataclass
class Verifier:
    univariate_filter: UnivariateFilter
    engines: list[Engine]  # fitted without rules, so they still predict where a rule is violated
    rules: RuleSet
    gap_counts: np.ndarray  # (columns,) blanks that no rule explains
    row_count: int
    rates: np.ndarray | None = None  # (n_columns, n_kinds) error rates, once learned
    # (n_columns,) columns with the same number are masked together; None means one at a time.
    column_groups: np.ndarray | None = None
    exception_groups: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))  # see `find_exception_groups`
    context: RowComparer | None = None  # None if the training rows were independent
    profile: ReferenceProfile = field(default_factory=ReferenceProfile)
    masks_whole_groups: bool = True  # if False, an expert may mask a cell without the rest of its column group
    finds_frequent_errors: bool = False  # in the rows of each call, which are then chunks of the training file

    def assign_folds(self, cells: EncodedTable) -> np.ndarray:
        return _hash_to_folds(hash_rows(cells) + hash_row_texts(cells), len(self.engines))


def train_verifier(
    observed: ObservedTable,
    univariate_filter: UnivariateFilter,
    filtered: FilteredTable,
    config: ModelConfig,
    monitor: TrainingMonitor,
    keep_rows: bool,
) -> Verifier:
    """Train a verifier. With `keep_rows` it is never saved, so it may hold rows and texts."""
    cells, filtered_cells, columns = observed.aligned.cells, filtered.cells, observed.schema.modelled
    rng = make_rng(config.random_state)
    rules = RuleSet.make_empty(len(columns))
    if "rules" not in config.without:
        rules = _drop_singleton_entries(
            find_rules(
                filtered_cells[rng.permutation(len(filtered_cells))[: get_max_training_rows(len(columns))]],
                columns,
                rng,
            )
        )
    training_config = _make_verifier_config(filtered_cells.values.shape, config, keep_rows)
    fit = _fit_fold_engines(observed, univariate_filter, filtered_cells, config, training_config, monitor, rng)
    gaps = cells.empty.sum(0)
    for j in gaps.nonzero()[0].tolist():
        if (rule_prediction := rules.predict_column(filtered_cells[cells.empty[:, j]], j)) is not None:
            gaps[j] -= (rule_prediction.p_empty > 0.5).sum()
    groups = find_exception_groups(cells, filtered, [column.name for column in columns], rules)
    column_groups = _group_columns(fit.get_associations(), rules)
    return Verifier(
        univariate_filter,
        fit.fold_engines,
        rules,
        gaps,
        len(cells),
        column_groups=column_groups,
        exception_groups=groups,
        masks_whole_groups=False,
    )


def retrain_verifier(
    verifier: Verifier, observed: ObservedTable, cells: EncodedTable, config: ModelConfig, monitor: TrainingMonitor
) -> Verifier:
    """Return `verifier` with engines trained on `cells`, which are the filtered cells with the suspects masked."""
    row_count, column_count = cells.values.shape
    training_config = _make_verifier_config(cells.values.shape, config, keep_rows=True)
    # The neighbours need a search for every cell, and add little where the other experts have many rows.
    is_searchable = row_count <= MAX_NEIGHBOUR_ROWS and column_count <= MAX_PASSES_PER_ROW
    training_config = replace(
        training_config,
        fold_count=len(verifier.engines) + 1,  # other folds make the errors of the two passes less correlated
        neighbours=training_config.neighbours or (is_searchable and "neighbours" not in config.without),
    )
    rng, binnings = make_rng(config.random_state), verifier.engines[0].binnings
    fit = _fit_fold_engines(
        observed, verifier.univariate_filter, cells, config, training_config, monitor, rng, binnings
    )
    return replace(verifier, engines=fit.fold_engines)


def _fit_fold_engines(
    observed: ObservedTable,
    univariate_filter: UnivariateFilter,
    filtered_cells: EncodedTable,
    config: ModelConfig,
    training_config: TrainingConfig,
    monitor: TrainingMonitor,
    rng: np.random.Generator,
    binnings: list[Binning] | None = None,
) -> EngineFit:
    cells, columns = observed.aligned.cells, observed.schema.modelled
    is_category = np.array([column.kind == "category" for column in columns])
    if generator := fit_text_generator(observed.schema, observed.aligned, filtered_cells, config, is_category):
        training_config = replace(training_config, generators={TEXT_EXPERT: generator})
        filtered_cells = add_features(training_config.generators, observed.aligned, filtered_cells, training=True)
    hashes = hash_rows(cells) + hash_row_texts(filtered_cells)
    # Duplicates are spread over the folds; if one engine missed all copies, a frequent row would look anomalous.
    folds = np.where(
        pd.Series(hashes).duplicated(),
        rng.integers(training_config.fold_count, size=len(cells)),
        _hash_to_folds(hashes, training_config.fold_count),
    )
    engine_cells = univariate_filter.transform_cells(filtered_cells)
    engine_columns = univariate_filter.transform_columns(columns)
    return fit_engine(engine_cells, engine_columns, training_config, monitor, rng, binnings=binnings, fold_of_row=folds)


def _group_columns(associations: np.ndarray, rules: RuleSet) -> np.ndarray:
    """Group weakly associated columns, which can be masked at once. Masking one at a time is quadratic in the width."""
    if len(associations) <= MAX_PASSES_PER_ROW:
        return np.arange(len(associations))
    affinity = associations**4
    for rule in rules:
        affinity[np.ix_(rule.columns, rule.columns)] += 10
    column_groups, cost = np.zeros(len(affinity), int), np.zeros((MAX_PASSES_PER_ROW, len(affinity)))
    for j in np.argsort(-affinity.sum(1), kind="stable"):
        column_groups[j] = cost[:, j].argmin()
        cost[column_groups[j]] += affinity[j] + 1e-3
    return column_groups


def _hash_to_folds(hashes: np.ndarray, count: int) -> np.ndarray:
    return (hashes % np.uint64(count)).astype(int)


def _make_verifier_config(shape: tuple[int, ...], config: ModelConfig, keep_rows: bool) -> TrainingConfig:
    if config.effort == "best" and not keep_rows:  # every `TableModel.fit` trains a verifier, used or not
        config = replace(config, effort="normal")
    training_config = make_training_config(config, shape, MaskSampler(light_rate_range=(0.05, 0.3)))
    best = config.effort == "best"
    folds = (
        FOLD_COUNTS[config.effort][shape[0] >= SMALL_TABLE_ROWS]
        if keep_rows
        else SAVED_MODEL_FOLD_COUNTS[shape[0] >= SMALL_TABLE_ROWS]
    )
    return replace(
        training_config,
        scenarios=(SINGLE_CELL,),
        fold_count=folds,
        validation_size=VALIDATION_CELLS * min(shape[1], MAX_PASSES_PER_ROW),
        # These two add half or more to the time, and mostly improve the ranking only slightly.
        tree_rounds=training_config.tree_rounds // 4 * best,
        neighbours=training_config.neighbours and best,
        rules=False,
    )


def _drop_singleton_entries(rules: RuleSet) -> RuleSet:
    """Remove look-up entries with a support of one row, so that a row cannot confirm its own value."""

    def filter_entries(entries: LookupEntries, rule: LookupRule) -> LookupEntries:
        entries = entries[(entries.support_counts > 1) & (2 * entries.support_counts > entries.key_counts)]
        # The row being scored may be one of the exceptions, and must not weaken the entry.
        is_consistent = entries.key_counts - entries.support_counts <= 1 + 0.1 * entries.key_counts
        exception_rate = (1 - smooth_frequency(rule.support_count, rule.tested_count)) * (
            1 + 6 / (entries.support_counts - 1)
        )
        return replace(entries, confidence=np.maximum(entries.confidence, is_consistent * (1 - exception_rate)))

    kept = [
        replace(rule, forward=filter_entries(rule.forward, rule), backward=filter_entries(rule.backward, rule))
        if isinstance(rule, LookupRule)
        else rule
        for rule in rules
    ]
    return replace(rules, rules=kept)
