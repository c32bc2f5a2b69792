"""Out-of-fold scores of the cells being verified, and attribution of a row's inconsistency to its wrong cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from itp.columns.continuous import ContinuousColumn, NumberColumn
from itp.columns.encoding import Column, EncodedTable
from itp.engine.binning import CategoryBinning
from itp.engine.distribution import MAX_PROBABILITY_ENTRIES, BinnedLevelDistribution, Distribution
from itp.engine.experts.base import add_features
from itp.engine.experts.text import TextExpert
from itp.engine.predictor import Engine, list_experts
from itp.engine.runtime import run_parallel
from itp.tasks.predict import MAX_ROWS_PER_CHUNK, map_row_chunks
from itp.tasks.verify.error_kinds import LEARNED_RATE_COUNT
from itp.tasks.verify.likelihoods import ColumnErrorModel, PredictiveDistribution
from itp.tasks.verify.univariate import FilteredTable, ObservedTable
from itp.tasks.verify.verifier import Verifier

# (column index, query indices, their distributions). It is called concurrently, for disjoint queries.
QueryCallback = Callable[[int, np.ndarray, PredictiveDistribution], None]
MIN_RESCORE_ODDS = 0.3  # below this, a row's worst cell is assumed not to affect the others
MAX_ERRORS_PER_ROW = 4  # that are explained away in turn
PAIRWISE_WEIGHT = 0.7  # of the scores with two cells masked, against the single-cell scores
MAX_RESCORED_CELLS = 5  # in each round


@dataclass
class DisplayColumn(Column):
    """A number or date column that formats values in the notation of the verified rows, for use in reasons."""

    formatter: Callable[[float], str] = str

    def format_value(self, value: float) -> str:
        return self.formatter(value)


def make_display_column(column: Column, name: object, observed: ObservedTable) -> Column:
    if not isinstance(column, ContinuousColumn) or column.name not in observed.frame_indices:
        return column
    rows, raw = observed.rows, observed.get_raw_column(column)
    codec = column.adapt_to_input(raw, observed.unmasked[column.name] & ~raw.blank)

    def format_value(value: float) -> str:
        if rows.format_cell:
            return rows.format_cell(name, value if isinstance(column, NumberColumn) else column.decode_one(value))
        return codec.notation.format(value) if codec.notation else column.format_value(value)

    return DisplayColumn(column.name, column.kind, step=column.step, formatter=format_value)


class CellScorer:
    """Predicts the cells of `observed` outside `settled_mask` out of fold, and holds each column's error model."""

    def __init__(
        self, verifier: Verifier, observed: ObservedTable, filtered: FilteredTable, settled_mask: np.ndarray
    ) -> None:
        self.verifier, self.observed, aligned = verifier, observed, observed.aligned
        self.filtered_cells = add_features(verifier.engines[0].generators, aligned, filtered.cells)
        self.scored_mask = (~aligned.cells.masked | aligned.unparsed_mask) & ~settled_mask
        self.folds = verifier.assign_folds(replace(aligned.cells, features=self.filtered_cells.features))
        self.error_models = [ColumnErrorModel(j, observed, verifier, filtered) for j in range(len(aligned.names))]

    @cached_property
    def display_columns(self) -> list[Column]:
        columns = zip(self.observed.schema.modelled, self.observed.aligned.names, strict=True)
        return [make_display_column(column, name, self.observed) for column, name in columns]

    @cached_property
    def _binned_engines(self) -> list[Engine]:
        """The fold engines with one outcome for a column's rare levels, unless a text expert tells them apart."""
        engine = self.verifier.engines[0]
        text_experts = [expert for _, expert in list_experts(engine.context_stage) if isinstance(expert, TextExpert)]
        text_targets = {expert.target.column_index for expert in text_experts}
        binnings = [
            replace(binning, level_frequencies=binning.prior)
            if isinstance(binning, CategoryBinning)
            and binning.outcome_count > binning.bin_count
            and j not in text_targets
            else binning
            for j, binning in enumerate(engine.binnings)
        ]
        return [replace(engine, binnings=binnings) for engine in self.verifier.engines]

    def predict_cells(
        self,
        rows: np.ndarray,
        input_mask: np.ndarray,
        target_mask: np.ndarray,
        callback: QueryCallback,
        *,
        binned: bool = False,
    ) -> None:
        """Predict each target cell with the fold engine that did not train on its row.

        A query is one entry of `rows`. `input_mask` and `target_mask` are boolean, (len(rows), n_columns), and both are
        masked in the input. The results go to `callback`.
        With `binned`, a category may get a `BinnedLevelDistribution`.
        """
        verifier, engines = self.verifier, self._binned_engines if binned else self.verifier.engines

        def process_chunk(chunk: np.ndarray) -> None:
            for fold, engine in enumerate(engines):
                fold_queries = chunk[self.folds[rows[chunk]] == fold]
                if len(fold_queries):
                    cells = self.filtered_cells[rows[fold_queries]].apply_mask(
                        input_mask[fold_queries] | target_mask[fold_queries]
                    )
                    # Other masked cells are deduced by the rules where possible, which is safer than imputing them.
                    has_other_gaps = (cells.masked & ~target_mask[fold_queries]).any(1)
                    deduced = verifier.rules.deduce_cells(cells[has_other_gaps]).apply_mask(
                        target_mask[fold_queries][has_other_gaps]
                    )
                    cells.values[has_other_gaps], cells.empty[has_other_gaps] = deduced.values, deduced.empty
                    for j, distribution in engine.predict(
                        verifier.univariate_filter.transform_cells(cells), target_mask[fold_queries]
                    ).items():
                        is_target = target_mask[fold_queries, j]
                        callback(j, fold_queries[is_target], self._add_rules(distribution, cells, is_target, j))

        # Sorting by engine and column makes larger, faster batches.
        order = np.lexsort((target_mask.argmax(1), self.folds[rows]))
        map_row_chunks(process_chunk, order, engines[0].binnings, target_mask)

    def predict_all_cells(self, rows: np.ndarray, callback: QueryCallback) -> None:
        """Predict every scored cell of `rows` from the rest of its row. A query is one entry of `rows`."""
        engines = self._binned_engines
        verifier, cells, scored_mask = self.verifier, self.filtered_cells[rows], self.scored_mask[rows]
        labels = np.arange(scored_mask.shape[1]) if verifier.column_groups is None else verifier.column_groups
        groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        # What the rules deduce for a row's gaps depends on the masked cell, so such a row needs a query for each group.
        needs_queries = (verifier.rules.deduce_cells(cells).masked != cells.masked).any(1)
        needs_queries |= verifier.masks_whole_groups and len(groups) < len(labels)

        def process_chunk(chunk: np.ndarray) -> None:
            engine, chunk_cells = engines[self.folds[rows[chunk[0]]]], cells[chunk]
            transformed = verifier.univariate_filter.transform_cells(chunk_cells)
            for j, distribution in engine.iterate_leave_one_out(transformed, scored_mask[chunk], groups):
                is_target = scored_mask[chunk, j]
                callback(j, chunk[is_target], self._add_rules(distribution, chunk_cells, is_target, j))

        outcome_count = max(binning.outcome_count for binning in engines[0].binnings)
        max_rows = min(MAX_ROWS_PER_CHUNK, MAX_PROBABILITY_ENTRIES // max(outcome_count, 8 * len(labels)) + 1)
        by_fold = [np.flatnonzero(~needs_queries & (self.folds[rows] == fold)) for fold in range(len(engines))]
        chunks = [chunk for part in by_fold if len(part) for chunk in np.array_split(part, -(-len(part) // max_rows))]
        run_parallel([partial(process_chunk, chunk) for chunk in chunks])

        target_mask = scored_mask[needs_queries, None] & (labels == np.unique(labels)[:, None])
        indices, group_index = target_mask.any(2).nonzero()
        queries, target_mask = needs_queries.nonzero()[0][indices], target_mask[indices, group_index]
        self.predict_cells(
            rows[queries],
            np.zeros_like(target_mask),
            target_mask,
            lambda j, selected, predictive: callback(j, queries[selected], predictive),
            binned=True,
        )

    def _add_rules(
        self, distribution: Distribution, cells: EncodedTable, is_target: np.ndarray, j: int
    ) -> PredictiveDistribution:
        """Pair `distribution`, for column `j` in the rows `is_target` of `cells`, with the rules' prediction."""
        rules, binning, prediction = self.verifier.rules, self.verifier.engines[0].binnings[j], None
        if distribution.binning.outcome_count < binning.outcome_count:
            distribution = BinnedLevelDistribution(binning, distribution.p_empty, distribution.probs)
        if rules.involves_column(j):
            prediction = rules.predict_column(cells[is_target].apply_mask(np.arange(len(self.error_models)) == j), j)
        return PredictiveDistribution(distribution, prediction, self.verifier.univariate_filter.marginals.get(j))

    def predict_single_cells(
        self, rows: np.ndarray, columns: np.ndarray, input_mask: np.ndarray, callback: QueryCallback
    ) -> None:
        """As `predict_cells`, with one target column for each query."""
        self.predict_cells(rows, input_mask, columns[:, None] == np.arange(self.scored_mask.shape[1]), callback)


@dataclass
class CellScores:
    """Likelihood ratios of each cell of `rows`, given the rest of its row. Arrays are (n_rows, n_columns, ...)."""

    rows: np.ndarray
    p_correct: np.ndarray
    ratios: np.ndarray  # for each kind with a learned rate, then the sum of the other kinds

    def compute_odds(self, rates: np.ndarray) -> np.ndarray:
        return np.einsum("rjc,jc->rj", self.ratios, rates[:, : LEARNED_RATE_COUNT + 1])


def score_cells(scorer: CellScorer, rows: np.ndarray) -> CellScores:
    """Score every observed cell of `rows`, given the rest of its row."""
    scored_mask = scorer.scored_mask[rows]
    cell_scores = CellScores(
        rows, np.ones(scored_mask.shape), np.zeros((*scored_mask.shape, LEARNED_RATE_COUNT + 1), np.float32)
    )

    def callback(j: int, query_indices: np.ndarray, predictive: PredictiveDistribution) -> None:
        likelihoods = scorer.error_models[j].compute_likelihoods(rows[query_indices], predictive)
        cell_scores.p_correct[query_indices, j] = likelihoods.p_correct
        cell_scores.ratios[query_indices, j] = np.add.reduceat(likelihoods.ratios, np.arange(LEARNED_RATE_COUNT + 1), 1)

    scorer.predict_all_cells(rows, callback)
    return cell_scores


def attribute_errors(scorer: CellScorer, cell_scores: CellScores, rates: np.ndarray) -> np.ndarray:
    """Return the odds that each cell is wrong, (n_rows, n_columns)."""
    return _explain_away(
        scorer,
        cell_scores.rows,
        cell_scores.compute_odds(rates),
        cell_scores.p_correct,
        np.zeros(cell_scores.p_correct.shape, bool),
        rates,
    )


def _explain_away(
    scorer: CellScorer,
    rows: np.ndarray,
    odds: np.ndarray,
    p_correct: np.ndarray,
    input_mask: np.ndarray,
    rates: np.ndarray,
) -> np.ndarray:
    """Weigh "the row's worst cell is wrong" against "another is wrong instead", then recurse with it masked."""
    result = odds / np.maximum(1 + odds.sum(1, keepdims=True) - odds, 1)
    indices = (odds.max(1, initial=0) > MIN_RESCORE_ODDS).nonzero()[0]
    if not len(indices):
        return result
    if input_mask.sum(1).max() == MAX_ERRORS_PER_ROW:
        return odds
    rows, odds, p_correct, input_mask = rows[indices], odds[indices], p_correct[indices], input_mask[indices]
    row_range, top_column = np.arange(len(indices)), odds.argmax(1)
    is_top_column = top_column[:, None] == np.arange(odds.shape[1])
    others = ((-odds).argsort(1, kind="stable").argsort(1) <= MAX_RESCORED_CELLS) & (odds > 0) & ~is_top_column

    # One query with both cells masked scores each of them without the other.
    pair, other = others.nonzero()
    target_mask = is_top_column[pair] | (other[:, None] == np.arange(odds.shape[1]))
    odds_after, p_correct_after, top_p_correct_after = (
        np.where(is_top_column, 0, odds),
        p_correct.copy(),
        np.ones(odds.shape),
    )

    def callback(j: int, query_indices: np.ndarray, predictive: PredictiveDistribution) -> None:
        error_model, first = scorer.error_models[j], other[query_indices] != j
        if first.any():
            selected = query_indices[first]
            top_p_correct_after[pair[selected], other[selected]] = error_model.compute_p_correct(
                rows[pair[selected]], predictive[first]
            )
        if not first.all():
            selected = pair[query_indices[~first]]
            likelihoods = error_model.compute_likelihoods(rows[selected], predictive[~first])
            odds_after[selected, j], p_correct_after[selected, j] = likelihoods.ratios @ rates[j], likelihoods.p_correct

    scorer.predict_cells(rows[pair], input_mask[pair], target_mask, callback, binned=True)
    # The hypotheses are compared on plausible rows, as the experts' far tails are unreliable.
    top_odds, top_p_correct = odds[row_range, top_column, None], p_correct[row_range, top_column, None]
    swapped_odds = np.minimum(
        odds * (p_correct / p_correct_after) * np.minimum(top_p_correct_after / top_p_correct, 1e100), 1e100
    )
    swapped_odds = swapped_odds**PAIRWISE_WEIGHT * odds ** (1 - PAIRWISE_WEIGHT)
    alternative_odds = np.where(others, np.maximum(swapped_odds - odds_after, 0) / (1 + odds_after), 0)
    normalizer = 1 + alternative_odds.sum(1, keepdims=True)
    remaining_odds = _explain_away(scorer, rows, odds_after, p_correct_after, input_mask | is_top_column, rates)
    result[indices] = np.where(
        is_top_column,
        top_odds / normalizer,
        remaining_odds
        + alternative_odds * (1 + remaining_odds) / (top_odds + np.maximum(normalizer - alternative_odds, 1)),
    )
    return result
