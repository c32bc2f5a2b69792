"""Detect the structures that explain blanks: gates, checkboxes, exclusive columns, events and footer rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import comb

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.columns.schema import AlignedTable
from itp.columns.series import RawColumn
from itp.engine.rules import RuleSet
from itp.engine.rules.base import smooth_frequency
from itp.engine.rules.emptiness import (
    EmptyIfGreaterRule,
    EmptyIfRule,
    compute_information_gain,
    evaluate_empty_condition,
    is_time_column,
)
from itp.stored import stored

TICK_MARKS = {"x", "\N{MULTIPLICATION SIGN}", "✓", "✔", "☑", "1", "y", "yes", "true", "checked", "selected"}
ZERO_LABELS = {"0", "0.0", "false"}
MAX_OPTION_CODE = 99
MAX_SUSPECTED_GATE_P_VALUE = 0.02  # for one column, after a Bonferroni correction
MAX_SEARCH_CELLS = 4_000_000
MAX_OVERLAP_FRACTION = 0.1  # of the sparser of two exclusive columns' values, in rows where both have one
MIN_PARTITION_COVERAGE = 0.5  # of a column's blanks, explained by the columns that it strictly excludes
MIN_EXCLUSIVE_EVIDENCE = 5.0  # nats, beyond the cost of choosing the pair
MIN_EVENT_EVIDENCE = 4.0  # nats
MIN_EXPECTED_VALUES = 3  # follow-up values expected where the gate is blank, before their absence is significant
_SEPARATOR = re.compile(r"[-_=*~#.+ \u2010-\u2015\u2500\u2501\u2550]{2,}")
_NOTE = re.compile(r"(?i)(?:(?:data )?sources?|(?:foot)?notes?|quelle|fuente|stand) ?:|[©*†]|end of ")


@stored("tasks.gate")
@dataclass
class Gate:
    """The columns whose values decide, by one "empty if" rule, whether the `target` column is empty."""

    target: int
    sources: tuple[int, ...]
    open_if_blank: tuple[int, ...]  # the sources whose blank behaves like a value that does not meet the condition
    open_evidence: tuple[float, ...]  # for each source, the log-likelihood ratio for that, in nats
    missing_together: bool | None  # the target is blank wherever a source is; None without enough such rows

    def find_unknown_rows(self, cells: EncodedTable) -> np.ndarray:
        """Return (rows,) bool: where the condition cannot be evaluated."""
        is_open = cells.empty[:, list(self.open_if_blank)].any(1)
        return np.isnan(cells.values[:, list(self.sources)]).any(1) & ~is_open


def find_gates(cells: EncodedTable, rules: RuleSet) -> list[Gate]:
    """Describe each "empty if" rule by how its target behaves in the rows where a source column is blank."""
    gates = []
    for rule in rules:
        if not isinstance(rule, EmptyIfRule | EmptyIfGreaterRule):
            continue
        target, *sources = rule.columns
        is_blank, has_value = cells.empty[:, target], ~np.isnan(cells.values[:, target])
        is_evaluable = ~np.isnan(cells.values[:, sources]).any(1) & (is_blank | has_value)
        is_open = is_evaluable & ~evaluate_empty_condition(rule, cells.values)
        overall_rate, open_rate = (
            smooth_frequency(is_blank[rows].sum(), rows.sum()) for rows in (is_evaluable, is_open)
        )
        # Each row's log-likelihood ratio: a blank source opens the gate, against it is missing at random.
        ratios = is_blank * np.log(open_rate / overall_rate) + has_value * np.log((1 - open_rate) / (1 - overall_rate))
        evidence = {j: ratios[cells.empty[:, j]].sum() for j in sources}
        source_blank = cells.empty[:, sources].any(1) & (is_blank | has_value)
        value_count, expected_count = has_value[source_blank].sum(), source_blank.sum() * (1 - overall_rate)
        is_testable = value_count > 0 or expected_count >= MIN_EXPECTED_VALUES
        gates.append(
            Gate(
                target,
                tuple(sources),
                tuple(j for j in sources if evidence[j] > 0),
                tuple(map(float, evidence.values())),
                bool(value_count < expected_count / 2) if is_testable else None,
            )
        )
    return gates


def find_suspected_gates(
    cells: EncodedTable, columns: Sequence[Column], is_gap: np.ndarray
) -> list[tuple[int, int, float]]:
    """List (target, source, value) where the target is always blank at that value, in too few rows to prove a rule.

    `is_gap`, of shape (rows, columns), marks the unexplained blanks. The values tried are levels and zeros.
    """
    conditions = [
        (source, float(value), rows)
        for source, column in enumerate(columns)
        for value in (range(column.level_count) if column.kind == "category" else [0])
        if (rows := cells.values[:, source] == value).sum() >= 3
    ]
    suspected_gates = []
    for target in np.flatnonzero(is_gap.sum(0) >= 3).tolist():
        has_value, blank_count = ~np.isnan(cells.values[:, target]), int(is_gap[:, target].sum())
        for source, value, rows in conditions:
            if not has_value[rows].any():
                count = int(is_gap[rows, target].sum())
                p_value = comb(blank_count, count) / comb(blank_count + int(has_value.sum()), count)
                if p_value * max(len(conditions), len(columns)) < MAX_SUSPECTED_GATE_P_VALUE:
                    suspected_gates.append((target, source, value))
    return suspected_gates


def find_checkbox_columns(cells: EncodedTable, columns: Sequence[Column]) -> list[int]:
    """Return the columns that have blanks and one distinct value, up to letter case and the choice of tick mark."""
    checkbox_columns: list[int] = []
    zero_columns: list[int] = []
    for j in np.flatnonzero(cells.empty.any(0)).tolist():
        values = cells.values[~np.isnan(cells.values[:, j]), j]
        # A checkbox holds a label or a small code. A constant rate or date is a measurement.
        if len(values) < 2 or columns[j].kind == "date" or float(values[0]) not in range(MAX_OPTION_CODE + 1):
            continue
        if values.min() < values.max() and (columns[j].kind != "category" or columns[j].level_count > len(TICK_MARKS)):
            continue
        labels = {str(label).strip().casefold() for label in columns[j].decode(np.unique(values))}
        labels = {label for label in labels if not _SEPARATOR.fullmatch(label)}
        if len(labels) == 1 or labels <= TICK_MARKS:
            (zero_columns if labels <= ZERO_LABELS else checkbox_columns).append(j)
    # A column of zeros is a measurement, unless 0 is the code of one option among others.
    has_option_codes = any(columns[j].kind == "number" for j in checkbox_columns)
    return sorted(checkbox_columns + zero_columns) if has_option_codes else checkbox_columns


def find_exclusive_columns(cells: EncodedTable) -> dict[int, list[int]]:
    """Map each column to those that (almost) never have a value in the same row, as debit and credit."""
    candidates = np.flatnonzero(cells.empty.any(0))
    if len(cells) * len(candidates) > MAX_SEARCH_CELLS:
        cells = cells[np.random.default_rng(0).permutation(len(cells))[: MAX_SEARCH_CELLS // len(candidates)]]
    has_value = (~np.isnan(cells.values[:, candidates])).astype(np.float32)
    is_blank = cells.empty[:, candidates].astype(np.float32)
    # Entry [j, k] counts column `j`'s values, or its blanks, in the rows where column k has a value.
    overlaps, blank_counts = (has_value.T @ has_value).astype(float), (is_blank.T @ has_value).astype(float)
    value_totals, blank_totals = has_value.sum(0, dtype=float)[:, None], is_blank.sum(0, dtype=float)[:, None]
    is_exclusive = (overlaps <= MAX_OVERLAP_FRACTION * np.minimum(value_totals, value_totals.T)) & (blank_counts > 0)
    # Two sparse columns seldom overlap by chance alone.
    is_exclusive &= overlaps <= 2 * MAX_OVERLAP_FRACTION * value_totals * value_totals.T / max(len(cells), 1)
    evidence = compute_information_gain(blank_counts, overlaps, blank_totals, value_totals)
    is_significant = is_exclusive & (evidence > MIN_EXCLUSIVE_EVIDENCE + 2 * np.log(max(len(candidates), 1)))
    is_disjoint = is_exclusive & (overlaps == 0)
    exclusive_columns = {}
    for index in np.flatnonzero(is_exclusive.any(1)).tolist():
        # A statement with one deposit gives no significant pair, but its columns still partition its rows.
        covered_count = is_blank[has_value[:, is_disjoint[index]].any(1), index].sum()
        is_partition = covered_count >= MIN_PARTITION_COVERAGE * blank_totals[index, 0]
        partners = is_significant[index] | (is_disjoint[index] & is_partition)
        if partners.any():
            exclusive_columns[int(candidates[index])] = candidates[partners].tolist()
    return exclusive_columns


def find_event_columns(
    cells: EncodedTable,
    columns: Sequence[Column],
    rules: RuleSet,
    gates: Sequence[Gate],
    exclusive_columns: dict[int, list[int]],
) -> list[int]:
    """Return the columns that hold the time of an event such as an exit, and are blank if it never occurred."""

    def is_time(j: int) -> bool:
        return is_time_column(columns[j], cells.values[:, j])

    # A time that is no date or year, such as a wave number, is an operand or has several thresholds.
    operands = {j for rule in rules if isinstance(rule, EmptyIfGreaterRule) for j in rule.columns[1:]}
    conditions = {(rule.columns[1], *rule.condition.values) for rule in rules if isinstance(rule, EmptyIfRule)}
    condition_counts = Counter(condition[0] for condition in conditions)
    event_columns = {
        j
        for gate in gates
        for j, evidence in zip(gate.sources, gate.open_evidence, strict=True)
        if (evidence > MIN_EVENT_EVIDENCE / 2 and is_time(j))
        or (
            evidence > MIN_EVENT_EVIDENCE and columns[j].kind == "number" and (j in operands or condition_counts[j] > 1)
        )
    }
    event_columns |= {j for j, partners in exclusive_columns.items() if is_time(j) and not all(map(is_time, partners))}
    return sorted(event_columns)


def find_footer_rows(aligned: AlignedTable, columns: Sequence[Column]) -> np.ndarray:
    """Return (rows,) bool: separator rows such as "-----", and rows that hold nothing but a note in their first cell.

    `columns` are the modelled columns. A note is recognised by its prefix, by being text in a column of numbers or
    dates, or by following a separator or another note at the end of the table.
    """
    is_measure = np.array([column.kind in ("number", "date") for column in columns])
    is_footer = np.zeros(len(aligned.frame), bool)
    rows = np.flatnonzero(np.isnan(aligned.cells.values[:, is_measure]).all(1))
    has_separator = np.zeros(len(is_footer), bool)
    for index in reversed(range(aligned.frame.shape[1])):
        if not len(rows):
            return is_footer
        raw = RawColumn(aligned.frame.iloc[rows, index])
        is_separator = _match_texts(raw, _SEPARATOR, full_match=True)
        has_separator[rows] |= is_separator
        if index:
            rows = rows[raw.blank | is_separator]
    is_note = _match_texts(raw, _NOTE, full_match=False)
    if is_measure[0] and aligned.names[0] == aligned.frame.columns[0]:
        is_note |= aligned.unparsed_mask[rows, 0]
    # Beside a label, "--" marks a missing value and is no separator.
    is_footer[rows] = is_note | is_separator | (raw.blank & has_separator[rows])
    trailing_rows = rows[rows == np.arange(len(is_footer) - len(rows), len(is_footer))]
    is_footer[trailing_rows] = np.logical_or.accumulate(is_footer[trailing_rows])
    return is_footer


def _match_texts(raw: RawColumn, pattern: re.Pattern[str], full_match: bool) -> np.ndarray:
    """Return (rows,) bool: the text cells that match `pattern`, in full or at their start."""
    match = pattern.fullmatch if full_match else pattern.match
    return raw.broadcast_to_rows([bool(text and match(text)) for text in raw.texts], False)
