"""The verification pipeline: filter, train, learn the error rates, attribute errors, and report."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.columns.series import RawColumn
from itp.config import ModelConfig
from itp.engine.monitor import TrainingMonitor, monitor_stage, monitor_training
from itp.engine.rules import RuleSet
from itp.tasks.verify.context import fit_context_checks
from itp.tasks.verify.error_kinds import MAX_UNFLAGGED_PROBABILITY, fit_error_rates
from itp.tasks.verify.findings import (
    OVERFLOW_PROBABILITY,
    build_cell_findings,
    build_string_rule_findings,
    build_text_finding,
    find_overflows,
)
from itp.tasks.verify.frequent import FrequentErrors, find_frequent_errors
from itp.tasks.verify.report import Finding, Report
from itp.tasks.verify.rule_violations import attribute_violations, explain_violations
from itp.tasks.verify.scoring import CellScorer, attribute_errors, score_cells
from itp.tasks.verify.spelling import Vocabulary
from itp.tasks.verify.text_errors import PLACEHOLDER_PATTERN, share_typo_rates
from itp.tasks.verify.univariate import FilteredTable, ObservedTable, UnivariateFilter, fit_univariate_filter
from itp.tasks.verify.verifier import Verifier, retrain_verifier, train_verifier

FLAG_THRESHOLD = 0.5
GROUP_FLAG_THRESHOLD = 0.95
TRAINING_FRACTION = 0.7  # of the progress bar
CHUNK_CELLS = 500_000  # scored at once
RATE_SAMPLE_CELLS = 20_000  # from which a saved model learns its error rates
MIN_MASKED_PROBABILITY = 0.3  # of a cell that the second pass does not train on
MIN_SECOND_PASS_SHARE = 0.03  # of the rows that must have such a cell; the experts tolerate fewer
SECOND_PASS_WEIGHT = 0.65  # in the average of the two passes' log odds


class CellOdds(NamedTuple):
    scorer: CellScorer
    odds: np.ndarray  # (n_rows, n_modelled_columns) that each cell is wrong
    rates: np.ndarray  # (n_modelled_columns, n_kinds)


def fit_verifier(
    observed: ObservedTable,
    config: ModelConfig,
    monitor: TrainingMonitor,
    *,
    keep_rows: bool,
    errors: FrequentErrors | None = None,
    rate_rows: np.ndarray | None = None,
    level_counts: dict[str, pd.Series] | None = None,
) -> tuple[Verifier, FilteredTable]:
    """Fit a verifier on `observed`. Also return `observed` as its univariate filter masks it.

    Without `keep_rows`, the verifier holds no rows, ids or free text, so it can be saved. Its error rates are fitted
    on the row indices `rate_rows`, or else on the rows of each report. If `observed` is a sample of a file,
    `level_counts` holds the level counts of the whole file, by column name. `errors` are those of `observed`, if
    they have already been found.
    """
    errors = errors or find_frequent_errors(observed)
    univariate_filter = fit_univariate_filter(errors.mask_table(observed), keep_texts=keep_rows)
    if level_counts is not None:
        _apply_file_level_counts(univariate_filter, observed, level_counts)
    filtered = univariate_filter.filter_table(observed, errors.input_mask)
    if not observed.schema.modelled:  # only texts and their string rules are checked
        verifier = Verifier(univariate_filter, [], RuleSet.make_empty(0), np.zeros(0), len(observed.rows))
        return replace(verifier, finds_frequent_errors=keep_rows), filtered
    verifier = train_verifier(observed, univariate_filter, filtered, config, monitor, keep_rows)
    verifier.finds_frequent_errors = keep_rows
    verifier.context = fit_context_checks(observed, config)
    if rate_rows is not None:
        cell_scores = score_cells(CellScorer(verifier, observed, filtered, errors.settled_mask), rate_rows)
        verifier = replace(verifier, rates=fit_error_rates(cell_scores.ratios))
    return verifier, filtered


def sample_rate_rows(observed: ObservedTable) -> np.ndarray:
    """Return the indices of the rows on which a saved model fits its error rates."""
    return _split_random_chunks(observed, RATE_SAMPLE_CELLS)[0]


def verify_rows(verifier: Verifier, schema: Schema, rows: InputFrame, mask: Any) -> Report:
    observed = ObservedTable.from_rows(schema, rows, schema.align_rows(rows, mask), mask)
    is_counted = verifier.finds_frequent_errors
    errors = find_frequent_errors(observed) if is_counted else FrequentErrors.from_suspects(observed, [])
    filtered = verifier.univariate_filter.filter_table(observed, errors.input_mask)
    cell_odds = _compute_cell_odds(verifier, observed, filtered, errors, TrainingMonitor())
    return _build_report(verifier, observed, filtered, errors, cell_odds)


def fit_and_verify(observed: ObservedTable, config: ModelConfig) -> Report:
    """Fit a verifier on `observed`, and verify the same rows out of sample.

    If many rows have a suspect cell, the engines are trained again without those cells, which blur what they learn.
    """
    errors = find_frequent_errors(observed)
    may_repeat = (
        config.effort != "quick" and not config.max_seconds and observed.aligned.cells.values.size <= CHUNK_CELLS
    )
    middle = 0.5 if may_repeat else 1.0  # of the progress bar
    with monitor_training(config) as monitor:
        with monitor_stage(monitor, 0, TRAINING_FRACTION * middle) as stage:
            verifier, filtered = fit_verifier(observed, config, stage, keep_rows=True, errors=errors)
        with monitor_stage(monitor, TRAINING_FRACTION * middle, middle) as stage:
            cell_odds = _compute_cell_odds(verifier, observed, filtered, errors, stage)
        with monitor_stage(monitor, middle, 1, logged=False) as stage:
            if may_repeat and cell_odds:
                cell_odds = _run_second_pass(cell_odds, filtered, errors, config, stage)
            return _build_report(verifier, observed, filtered, errors, cell_odds)


def _run_second_pass(
    first: CellOdds, filtered: FilteredTable, errors: FrequentErrors, config: ModelConfig, monitor: TrainingMonitor
) -> CellOdds:
    """Return the average of `first` and of engines trained without its suspects, or `first` if it has few."""
    observed = first.scorer.observed
    is_suspect = (_odds_to_probability(first.odds) > MIN_MASKED_PROBABILITY) & ~filtered.cells.masked
    if is_suspect.any(1).mean() < MIN_SECOND_PASS_SHARE:
        return first
    with monitor_stage(monitor, 0, TRAINING_FRACTION) as stage:
        verifier = retrain_verifier(
            first.scorer.verifier, observed, filtered.cells.apply_mask(is_suspect), config, stage
        )
    with monitor_stage(monitor, TRAINING_FRACTION, 1) as stage:
        second = _compute_cell_odds(verifier, observed, filtered, errors, stage)
    assert second
    return second._replace(odds=second.odds**SECOND_PASS_WEIGHT * first.odds ** (1 - SECOND_PASS_WEIGHT))


def _apply_file_level_counts(
    univariate_filter: UnivariateFilter, observed: ObservedTable, level_counts: dict[str, pd.Series]
) -> None:
    """Replace the sample's level counts with the whole file's, and refit the typo rates.

    In a sample, a rare but valid level would look like a typo of a similar, more frequent one.
    """
    columns = [c for c in observed.schema.modelled if c.kind == "category" and c.name in level_counts]
    columns = [column for column in columns if isinstance(observed.get_raw_column(column).dtype, pd.StringDtype)]
    for column in columns:
        counts = level_counts[str(column.name)]
        counts = counts[~RawColumn(counts.index.to_series()).match_codes(column.missing)]
        univariate_filter.text_models[column.name] = replace(
            univariate_filter.text_models[column.name],
            vocabulary=Vocabulary(counts.index.tolist(), counts.to_numpy()),
            placeholder_count=int(counts[[bool(PLACEHOLDER_PATTERN.fullmatch(text)) for text in counts.index]].sum()),
            text_count=int(counts.sum()),
        )
    share_typo_rates(list(univariate_filter.text_models.values()))
    for column in columns:
        text_model = univariate_filter.text_models[column.name]
        texts = text_model.score_texts(observed.get_raw_column(column), observed.unmasked[column.name])
        repeated_levels = text_model.vocabulary.texts[: (text_model.vocabulary.counts > 1).sum()]
        if set(repeated_levels) <= set(texts.texts):  # only if the sample contains every repeated level
            text_model.genuine_texts = []
            text_model.exempt_clustered_texts(texts, observed.aligned.cells.values)


def _split_random_chunks(observed: ObservedTable, cell_count: int) -> list[np.ndarray]:
    """Split the row indices into random chunks of about `cell_count` cells."""
    values = observed.aligned.cells.values
    rows = np.random.default_rng(0).permutation(len(values))
    return np.array_split(rows, max(min(-(-values.size // cell_count), len(rows)), 1))


def _compute_cell_odds(
    verifier: Verifier,
    observed: ObservedTable,
    filtered: FilteredTable,
    errors: FrequentErrors,
    monitor: TrainingMonitor,
) -> CellOdds | None:
    """Score the modelled cells. Returns None if the table has no modelled column."""
    if not observed.schema.modelled:
        return None
    scorer, rates = CellScorer(verifier, observed, filtered, errors.settled_mask), verifier.rates
    odds = np.zeros(scorer.scored_mask.shape)
    monitor.add_work(len(odds))
    for rows in _split_random_chunks(observed, CHUNK_CELLS):
        cell_scores = score_cells(scorer, rows)
        rates = fit_error_rates(cell_scores.ratios) if rates is None else rates
        odds[rows] = attribute_errors(scorer, cell_scores, rates)
        monitor.advance_progress(len(rows))
    assert rates is not None
    return CellOdds(scorer, odds, rates)


def _flag_modelled_cells(scorer: CellScorer, odds: np.ndarray, rates: np.ndarray) -> tuple[np.ndarray, list[Finding]]:
    """Return the error probabilities in the shape of the rows, and the findings of the modelled columns."""
    observed = scorer.observed
    probabilities, scores = _odds_to_probability(odds), np.zeros(observed.rows.frame.shape)
    violations = attribute_violations(scorer, probabilities)
    findings = build_cell_findings(scorer, probabilities, _flag_cells(probabilities), rates)
    explain_violations(scorer, findings, violations)
    for j, column in enumerate(observed.schema.modelled):
        if column.name in observed.frame_indices:
            scores[:, observed.frame_indices[column.name]] = probabilities[:, j]
    return scores, findings


def _build_report(
    verifier: Verifier,
    observed: ObservedTable,
    filtered: FilteredTable,
    errors: FrequentErrors,
    cell_odds: CellOdds | None,
) -> Report:
    scores, findings = np.zeros(observed.rows.frame.shape), list[Finding]()
    if cell_odds:
        scores, findings = _flag_modelled_cells(*cell_odds)
    for column in observed.passthrough_columns:
        if texts := filtered.texts.get(column.name):
            frame_index, text_model = (
                observed.frame_indices[column.name],
                verifier.univariate_filter.text_models[column.name],
            )
            scores[:, frame_index] = _odds_to_probability(texts.total_odds)
            name = observed.rows.frame.columns[frame_index]
            for row in np.flatnonzero(scores[:, frame_index] >= FLAG_THRESHOLD).tolist():
                if finding := build_text_finding(name, row, float(scores[row, frame_index]), texts, text_model):
                    findings.append(finding)
                else:
                    scores[row, frame_index] = MAX_UNFLAGGED_PROBABILITY
        elif column.kind == "empty":
            index = observed.frame_indices[column.name]
            overflows = find_overflows(observed, column)
            scores[[finding.position for finding in overflows], index] = OVERFLOW_PROBABILITY
            findings += overflows
    findings = _merge_findings(findings, errors.select_findings(findings), scores, observed.rows)
    if context := verifier.context:
        findings = _merge_findings(findings, context.find_errors(observed), scores, observed.rows)
    if observed.schema.string_rules:
        findings = _merge_findings(findings, build_string_rule_findings(observed, findings), scores, observed.rows)
    return Report(observed.rows, observed.aligned, scores, findings)


def _merge_findings(
    findings: list[Finding], new_findings: list[Finding], scores: np.ndarray, rows: InputFrame
) -> list[Finding]:
    """Keep one finding for each cell: the one with the likeliest repair. Raises `scores` in place."""
    by_cell = {(finding.position, finding.column): finding for finding in findings}
    indices = {name: index for index, name in enumerate(rows.frame.columns)}
    for finding in new_findings:
        cell, index = (finding.position, finding.column), (finding.position, indices[finding.column])
        scores[index] = max(scores[index], finding.probability)
        if finding.probability >= FLAG_THRESHOLD:
            best = max(finding, by_cell.get(cell, finding), key=lambda candidate: candidate.repair_probability)
            by_cell[cell] = replace(best, probability=float(scores[index]))
    return list(by_cell.values())


def _flag_cells(probabilities: np.ndarray) -> np.ndarray:
    """Flag cells above the threshold, and the likeliest of up to three cells of which one is surely wrong."""
    rest = np.where(probabilities >= FLAG_THRESHOLD, 0, probabilities)
    group_is_wrong = np.sort(rest, 1)[:, -3:].sum(1, keepdims=True) >= GROUP_FLAG_THRESHOLD
    return (probabilities >= FLAG_THRESHOLD) | (group_is_wrong & (rest.argmax(1)[:, None] == np.arange(rest.shape[1])))


def _odds_to_probability(odds: np.ndarray) -> np.ndarray:
    """Convert odds to probabilities, compressing extreme odds so that the worst cells do not tie at 1."""
    odds = np.where(odds > 100, 100 * (1 + np.log(np.maximum(odds, 100) / 100)), odds)
    return odds / (1 + odds)
