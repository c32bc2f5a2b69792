"""The flagged cells, each with its repair and its reason."""

import unicodedata
from typing import Any

import numpy as np

from itp.columns.continuous import MAX_MAGNITUDE
from itp.columns.encoding import Column
from itp.columns.series import to_number
from itp.engine.rules.emptiness import EmptyIfRule
from itp.tasks.derive import REPAIR_SHARE, find_violations, parse_cell_text
from itp.tasks.explain import describe_rule_evidence, format_cell, quote_text
from itp.tasks.verify.error_kinds import FINDING_KINDS, MAX_UNFLAGGED_PROBABILITY, ErrorKind
from itp.tasks.verify.likelihoods import PredictiveDistribution
from itp.tasks.verify.numeric_errors import UNIT_FACTORS
from itp.tasks.verify.repairs import (
    Repair,
    RepairSupport,
    compute_limits,
    compute_support,
    list_likely_values,
    prefer_respelling,
    select_repair,
)
from itp.tasks.verify.report import Finding
from itp.tasks.verify.scoring import CellScorer
from itp.tasks.verify.text_errors import TEXT_ERROR_KINDS, CodePattern, TextErrorModel, TextScores
from itp.tasks.verify.univariate import ObservedTable

MIN_REPAIR_PROBABILITY = 1e-6  # 0 means that there is no suggestion
PATTERN_REPAIR_PROBABILITY = 0.9  # for a code restored to its pattern
BLANK_EVIDENCE_WEIGHT = 0.5  # gaps are correlated, so the blank may be the error
OVERFLOW_PROBABILITY = 0.99
MIN_TYPO_REPAIR_SHARE = 0.05  # below it, two free texts are different names that happen to be similar
MIN_NAMED_PROBABILITY = 0.9  # for the reason of a typo to name another level than its repair
MAX_CONFLICT_QUERIES = 20_000
MIN_CONFLICT_RATIO = 3.0  # by which a conflicting cell lowers the observed value's probability


def describe_expectation(column: Column, likely: float, probability: float, low: float, high: float) -> str:
    """Describe the experts' prediction."""
    if np.isnan(likely):
        return f"rows like this one leave it blank ({_format_probability(probability)})"
    if np.isnan(low):
        return f"rows like this one have {format_cell(column, likely)} ({_format_probability(probability)})"
    if column.kind == "number" and high > low:
        low, high = (_round_end(end, high - low) for end in (low, high))
    span = format_cell(column, low) + (f" to {format_cell(column, high)}" if high > low else "")
    return f"nine in ten rows like this one have {span}"


def _round_end(end: float, width: float) -> float:
    """Round the end of a range to three digits of its `width`, but keep two digits of an end that is near zero."""
    return round(float(end), 2 - int(np.floor(np.log10(min(width, 10 * abs(end) or width)))))


def describe_corruption(kind: ErrorKind, column: Column, observed: float, true_value: float) -> str | None:
    """Describe how `true_value` may have become `observed`."""
    value, ratio = column.format_value(true_value), observed / true_value if true_value else 0
    if kind in (ErrorKind.TENFOLD, ErrorKind.SCALE):
        return f"it may be {value} with the decimal point slipped"
    if kind == ErrorKind.SIGN:
        return f"it may be {value} with the wrong sign"
    if kind == ErrorKind.UNIT:
        factor = min(UNIT_FACTORS, key=lambda factor: abs(factor - max(abs(ratio), 1 / (abs(ratio) or 1))))
        return f"it may be {value} in another unit ({UNIT_FACTORS[factor]})"
    if kind in (ErrorKind.FIRST_DIGITS_SWAPPED, ErrorKind.DIGITS_SWAPPED):
        return f"it may be {value} with {'day and month' if column.kind == 'date' else 'two digits'} swapped"
    if kind == ErrorKind.DIGIT:
        return f"it may be {value} with one digit mistyped"
    return "it looks like a placeholder" if kind == ErrorKind.PLACEHOLDER else None


def describe_text_error(kind: ErrorKind, text: str, common: str, text_model: TextErrorModel) -> str:
    """Describe an error within `text`. `common` is the text that it may be a misspelling of."""
    if kind == ErrorKind.TEXT_PLACEHOLDER:
        return "is a placeholder rather than a value"
    if kind == ErrorKind.PATTERN:
        return _describe_pattern(text_model.find_violated_pattern(text))
    relation = "another spelling" if kind == ErrorKind.VARIANT else "a typo"
    text_count, common_count = text_model.counts.get(text, 0), text_model.counts.get(common, 0)
    return (
        f"looks like {relation} of {quote_text(common)} ({_format_rows(common_count)}, against {text_count or 'none'})"
    )


def _describe_pattern(pattern: CodePattern) -> str:
    has_letter_classes = not pattern.keeps_letters and any(map(str.isalpha, "".join(pattern.shapes)))
    legend = "9 stands for digits" + ", A for capitals, a for small letters" * has_letter_classes
    shapes = " or ".join(map(quote_text, pattern.shapes))
    return (
        f"breaks the pattern {shapes} of {pattern.support_count:,} of {_format_rows(pattern.tested_count)} ({legend})"
    )


def describe_blank(gaps: int, rows: int) -> str:
    return f"which no rule explains, and that happens in {gaps:,} of {_format_rows(rows)}"


def quote_exactly(text: str) -> str:
    """Quote `text` with its invisible and combining characters escaped, so that it differs from its usual spelling."""
    is_composed = unicodedata.is_normalized("NFC", text)
    return quote_text(
        "".join(each if each.isprintable() and (is_composed or each.isascii()) else ascii(each)[1:-1] for each in text)
    )


def _format_rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _format_probability(fraction: float) -> str:
    return "over 99%" if fraction > 0.99 else f"{fraction:.0%}"


def build_cell_findings(
    scorer: CellScorer, scores: np.ndarray, flagged: np.ndarray, rates: np.ndarray
) -> list[Finding]:
    """Return a finding for each flagged cell, which is predicted again without the other flagged cells of its row.

    Lowers `scores`, (n_rows, n_columns), in place where a flagged cell may be a true exception.
    """
    rows, columns = flagged.nonzero()
    findings: dict[int, Finding] = {}
    expert_findings: dict[int, float] = {}  # findings that no rule supports, with their p_correct
    supports: dict[int, RepairSupport] = {}

    def callback(j: int, query_indices: np.ndarray, predictive: PredictiveDistribution) -> None:
        error_model, indices = scorer.error_models[j], rows[query_indices]
        column, name = error_model.column, scorer.observed.aligned.names[j]
        likelihoods, likely = (
            error_model.compute_likelihoods(indices, predictive),
            list_likely_values(predictive, column),
        )
        intervals, probabilities = (
            predictive.compute_intervals(column),
            predictive.distribution.compute_probability(likely[:, 1]),
        )
        observed = scorer.observed.get_raw_column(column).series.array
        for cell, (query, row) in enumerate(zip(query_indices.tolist(), indices.tolist(), strict=True)):
            text = str(observed[row]) if error_model.is_unseen[row] else None
            best = select_repair(cell, predictive, likelihoods, rates[j], column, likely[cell], text)
            best = prefer_respelling(best, error_model, row)
            if best.value == error_model.values[row]:  # no other value fits the row better
                scores[row, j] = min(scores[row, j], MAX_UNFLAGGED_PROBABILITY)
                continue
            cells = scorer.filtered_cells[[row]].apply_mask(flagged[[row]])
            rule = describe_rule_evidence(scorer.verifier.rules, cells, j, scorer.display_columns, best.value)
            probability = float(scores[row, j])
            if not rule and text and error_model.texts and best.probability < PATTERN_REPAIR_PROBABILITY:
                text_model = scorer.verifier.univariate_filter.text_models[column.name]
                column_finding = build_text_finding(name, row, probability, error_model.texts, text_model, typos=False)
                if (
                    column_finding
                    and column_finding.kind == FINDING_KINDS[ErrorKind.PATTERN]
                    and column_finding.suggestion
                ):
                    findings[query], supports[query] = column_finding, RepairSupport(ErrorKind.PATTERN, None, None, 1.0)
                    continue
            if best.kind in (ErrorKind.MISFIT, ErrorKind.RULE) or (rule and best.kind == ErrorKind.OUTLIER):
                best.kind = ErrorKind.RULE if rule else ErrorKind.MISFIT
            supports[query] = compute_support(scorer, row, j, predictive[np.array([cell])], best, bool(rule))
            expected_value, expected_probability = likely[cell, 1], probabilities[cell]
            if np.isnan(best.value):
                expected_value, expected_probability = np.nan, predictive.p_empty[cell]
            elif column.level_count and expected_value == error_model.values[row]:
                expected_value = best.value
                expected_probability = predictive.compute_probability(np.array([cell]), np.array([best.value]))[0]
            expected = rule or describe_expectation(
                scorer.display_columns[j], expected_value, expected_probability, *intervals[cell]
            )
            is_guess = not rule and expected_value != best.value and expected_probability < MIN_NAMED_PROBABILITY
            expected = "" if is_guess and best.kind in (ErrorKind.TYPO, ErrorKind.VARIANT) else expected
            findings[query] = finding = Finding(
                row, name, probability, FINDING_KINDS[best.kind], _build_reason(scorer, row, j, text, best, expected)
            )
            finding.suggestion, finding.encoded = column.decode_one(best.value), best.value
            fraction = float(best.probability) * (BLANK_EVIDENCE_WEIGHT if _conflicts_with_blank(scorer, row, j) else 1)
            finding.repair_probability = max(probability * fraction, MIN_REPAIR_PROBABILITY)
            if not rule and best.kind < ErrorKind.BLANK:
                expert_findings[query] = likelihoods.p_correct[cell]

    scorer.predict_single_cells(rows, columns, flagged[rows], callback)
    ranked_queries = sorted(expert_findings, key=lambda query: (-findings[query].probability, query))
    query_indices = np.array(ranked_queries[: MAX_CONFLICT_QUERIES // flagged.shape[1]], int)
    conflicts = _describe_conflicts(
        scorer,
        rows[query_indices],
        columns[query_indices],
        flagged,
        np.array([expert_findings[indices] for indices in query_indices.tolist()]),
    )
    for query, conflict in zip(query_indices.tolist(), conflicts, strict=True):
        findings[query].reason += conflict
    limits = compute_limits(scorer, {(int(rows[index]), int(columns[index])): supports[index] for index in findings})
    for (query, finding), (max_probability, max_share) in zip(findings.items(), limits, strict=True):
        if max_probability < 1:
            finding.reason += "; the rest of the row suggests that it may be a true exception"
        scores[rows[query], columns[query]] = finding.probability = min(finding.probability, max_probability)
        finding.repair_probability = min(finding.repair_probability, finding.probability * max_share)
    excepted = {query for query, limit in zip(findings, limits, strict=True) if limit[0] <= MAX_UNFLAGGED_PROBABILITY}
    return [findings[query] for query in sorted(findings.keys() - excepted)]


def _conflicts_with_blank(scorer: CellScorer, row: int, j: int) -> bool:
    """Return whether the row has a blank that another value in column `j` would explain."""
    cells = scorer.observed.aligned.cells
    value = cells.values[row : row + 1, j]
    return not np.isnan(value[0]) and any(
        isinstance(rule, EmptyIfRule)
        and rule.columns[1] == j
        and cells.empty[row, rule.columns[0]]
        and not rule.condition.is_met(value)[0]
        for rule in scorer.verifier.rules
    )


def _describe_conflicts(
    scorer: CellScorer, rows: np.ndarray, columns: np.ndarray, flagged: np.ndarray, p_correct: np.ndarray
) -> list[str]:
    """Return, for each cell, a phrase that names the cell of its row that conflicts with it most, or ""."""
    cell_indices, other_columns = (~scorer.filtered_cells.masked[rows] & ~flagged[rows]).nonzero()
    ratios = np.zeros((len(rows), flagged.shape[1]))

    def callback(j: int, query_indices: np.ndarray, predictive: PredictiveDistribution) -> None:
        ratios[cell_indices[query_indices], other_columns[query_indices]] = (
            scorer.error_models[j].compute_p_correct(rows[cell_indices[query_indices]], predictive)
            / p_correct[cell_indices[query_indices]]
        )

    scorer.predict_single_cells(
        rows[cell_indices],
        columns[cell_indices],
        flagged[rows[cell_indices]] | np.eye(flagged.shape[1], dtype=bool)[other_columns],
        callback,
    )
    names, modelled, values = scorer.observed.aligned.names, scorer.display_columns, scorer.filtered_cells.values
    return [
        f"; it fits worst with {names[k]} being {format_cell(modelled[k], values[row, k])}"
        if max_ratio >= MIN_CONFLICT_RATIO
        else ""
        for row, k, max_ratio in zip(rows, ratios.argmax(1), ratios.max(1), strict=True)
    ]


def _build_reason(scorer: CellScorer, row: int, j: int, text: str | None, best: Repair, expected: str) -> str:
    error_model, verifier = scorer.error_models[j], scorer.verifier
    column, value, kind = scorer.display_columns[j], error_model.values[row], best.kind
    start = (
        f"{scorer.observed.aligned.names[j]} is {format_cell(column, value) if text is None else quote_exactly(text)}"
    )
    if kind == ErrorKind.BLANK:
        return f"{start}, {describe_blank(int(verifier.gap_counts[j]), verifier.row_count)}; {expected}"
    if kind == ErrorKind.UNREADABLE:
        return f"{start}, which {error_model.column.describe_unreadable(text)}; {expected}"
    if kind in (ErrorKind.TYPO, ErrorKind.VARIANT, *TEXT_ERROR_KINDS):
        text_model = verifier.univariate_filter.text_models[column.name]
        problem = describe_text_error(
            kind, text or column.format_value(value), column.format_value(best.value), text_model
        )
        return f"{start}, which {problem}" + (f"; {expected}" if expected else "")
    mechanism = describe_corruption(kind, column, value, best.value)
    return f"{start}, but {expected}" + (f"; {mechanism}" if mechanism else "")


def build_text_finding(
    name: Any, row: int, probability: float, texts: TextScores, text_model: TextErrorModel, typos: bool = True
) -> Finding | None:
    """Return a finding from the column's texts alone, the only evidence for an id or free text."""
    code = texts.codes[row]
    text, candidates = texts.texts[code], texts.typos[(texts.typos.cells == code) & typos]
    kind, suggestion, fraction = TEXT_ERROR_KINDS[int(texts.odds[code].argmax())], None, 0.0
    if candidates.weights.sum() > min(texts.odds[code].max(), 1):
        best = candidates.weights.argmax()
        kind, suggestion = ErrorKind(candidates.kinds[best]), text_model.vocabulary.texts[int(candidates.values[best])]
        fraction = float(candidates.weights[best] / candidates.weights.sum())
        if kind == ErrorKind.TYPO:
            fraction = min(fraction, 1 - 1 / (1 + text_model.compute_typo_odds(text, suggestion)))
            if fraction < MIN_TYPO_REPAIR_SHARE and texts.odds[code].max() < 1:
                return None
    elif not texts.odds[code].any():
        return None
    elif kind == ErrorKind.TEXT_PLACEHOLDER:
        fraction = 0.5  # the cell may have had a real value
    elif suggestion := text_model.repair_text(text):
        fraction = PATTERN_REPAIR_PROBABILITY
    reason = f"{name} is {quote_exactly(text)}, which {describe_text_error(kind, text, suggestion or '', text_model)}"
    return Finding(row, name, probability, FINDING_KINDS[kind], reason, suggestion, probability * fraction)


def build_string_rule_findings(observed: ObservedTable, other_findings: list[Finding]) -> list[Finding]:
    """Return the findings of the cells that violate a string rule, unless one of `other_findings` explains that."""
    schema, findings = observed.schema, []
    flagged = {(finding.position, schema.get_column(finding.column).name) for finding in other_findings}
    for position, rule, text, expected, probability in find_violations(schema, observed.aligned, flagged):
        column, label = schema.get_column(rule.target), observed.rows.frame.columns[observed.frame_indices[rule.target]]
        reason = f"{label} is {quote_exactly(text)}, but {rule.text} gives {quote_text(expected)}"
        finding = Finding(
            position, label, probability, FINDING_KINDS[ErrorKind.RULE], f"{reason}; that holds in {rule.support_text}"
        )
        if (suggestion := parse_cell_text(column, expected)) is not None:
            finding.suggestion, finding.repair_probability = suggestion, REPAIR_SHARE * probability
            if column.kind in ("number", "date") and not isinstance(suggestion, str):
                finding.encoded = column.encode_one(suggestion)
        findings.append(finding)
    return findings


def find_overflows(observed: ObservedTable, column: Column) -> list[Finding]:
    """Return findings for the infinite and overflowing numbers of a column that had no usable value at fit."""
    raw, name = observed.get_raw_column(column), observed.rows.frame.columns[observed.frame_indices[column.name]]
    values = raw.broadcast_to_rows([to_number(value) for value in raw.distinct], np.nan)
    findings = []
    for row in np.flatnonzero((np.abs(values) >= MAX_MAGNITUDE) & observed.unmasked[column.name]).tolist():
        problem = (
            "is not finite" if np.isinf(values[row]) else f"is too large to model (the limit is {MAX_MAGNITUDE:g})"
        )
        reason = f"{name} is {values[row]:g}, which {problem}"
        findings.append(Finding(row, name, OVERFLOW_PROBABILITY, FINDING_KINDS[ErrorKind.UNREADABLE], reason))
    return findings
