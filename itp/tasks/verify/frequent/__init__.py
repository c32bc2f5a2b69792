"""Errors that are too frequent for a model to see as exceptions. They are found by counting, before any training."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from itp.tasks.verify.error_kinds import FindingKind
from itp.tasks.verify.exception_groups import find_suspect_groups
from itp.tasks.verify.frequent.consensus import find_conflicts
from itp.tasks.verify.frequent.copies import find_copied_values
from itp.tasks.verify.frequent.keywords import find_keyword_conflicts
from itp.tasks.verify.frequent.levels import find_corrupted_levels, find_encoding_errors
from itp.tasks.verify.frequent.notations import find_notation_variants
from itp.tasks.verify.frequent.numbers import find_wrong_numbers
from itp.tasks.verify.frequent.placeholders import find_blank_spellings, find_lost_values, find_placeholders
from itp.tasks.verify.frequent.table import SUSPECT, Suspect, encode_columns
from itp.tasks.verify.frequent.words import find_typos
from itp.tasks.verify.report import Finding
from itp.tasks.verify.spelling import is_unrelated_repair
from itp.tasks.verify.univariate import ObservedTable

MIN_ROW_COUNT = 30

MIN_MASKED_SHARE, MAX_MASKED_SHARE = 0.02, 0.9  # of a column: the engines tolerate fewer suspects, and need some cells


@dataclass
class FrequentErrors:
    """The suspects of a table, and how the engines treat them. The masks are (n_rows, n_modelled_columns)."""

    suspects: list[Suspect]
    input_mask: np.ndarray  # hidden from the engines, in training and as evidence
    settled_mask: np.ndarray  # not scored by the engines, which learned that these cells do not occur
    masked_texts: dict[str | int, np.ndarray]  # by column name, (n_rows,): hidden from the vocabularies and patterns

    @classmethod
    def from_suspects(cls, observed: ObservedTable, suspects: list[Suspect]) -> "FrequentErrors":
        values, by_label = observed.aligned.cells.values, defaultdict(list)
        errors = cls(suspects, np.zeros(values.shape, bool), np.zeros(values.shape, bool), {})
        for suspect in suspects:
            by_label[suspect.column].append(suspect)
        for label, own in by_label.items():
            rows = np.array([suspect.position for suspect in own])
            if len(rows) < MIN_MASKED_SHARE * len(values):
                continue
            is_masked = np.isin(np.arange(len(values)), rows) & (len(rows) <= MAX_MASKED_SHARE * len(values))
            # Typos stay in the vocabularies, which learn from them how often and how the table is mistyped.
            is_convention = np.zeros(len(values), bool)
            is_convention[rows] = [suspect.kind in (FindingKind.PLACEHOLDER, FindingKind.NOTATION) for suspect in own]
            errors.masked_texts[observed.schema.get_column(label).name] = is_masked & is_convention
            if label in observed.aligned.names:
                j = observed.aligned.names.index(label)
                # The engines may find a better repair for a malformed value. Of a valid one they would be too sure.
                is_valid = np.isin(values[rows, j], values[~is_masked, j])
                is_settled = [
                    suspect.kind in (FindingKind.NOTATION, FindingKind.BLANK)
                    or (suspect.kind == FindingKind.CONFLICT and (valid or not suspect.may_be_exception))
                    for suspect, valid in zip(own, is_valid.tolist(), strict=True)
                ]
                errors.input_mask[:, j], errors.settled_mask[rows, j] = is_masked, is_settled
        return errors

    def mask_table(self, observed: ObservedTable) -> ObservedTable:
        """Return `observed` with the suspects masked."""
        aligned = replace(observed.aligned, cells=observed.aligned.cells.apply_mask(self.input_mask))
        unmasked = {name: observed.unmasked[name] & ~is_masked for name, is_masked in self.masked_texts.items()}
        return replace(observed, aligned=aligned, unmasked=observed.unmasked | unmasked)

    def select_findings(self, engine_findings: list[Finding]) -> list[Finding]:
        """Return the suspects, except the conflicts for which `engine_findings` name the cell or its key."""
        flagged = {(finding.position, finding.column) for finding in engine_findings}
        return [
            suspect
            for suspect in self.suspects
            if suspect.kind != FindingKind.CONFLICT
            or not suspect.may_be_exception
            or flagged.isdisjoint([(suspect.position, suspect.key), (suspect.position, suspect.column)])
        ]


def find_frequent_errors(observed: ObservedTable) -> FrequentErrors:
    return FrequentErrors.from_suspects(observed, _find_suspects(observed))


def _find_suspects(observed: ObservedTable) -> list[Suspect]:
    """Return at most one finding for each cell. Each detector runs without the cells that earlier ones suspect."""
    columns = encode_columns(observed) if len(observed.rows) >= MIN_ROW_COUNT else []
    if not columns:
        return []
    by_label = {column.label: column for column in columns}
    suspects: dict[Any, Any] = {}

    values = np.column_stack([np.where(column.codes >= 0, column.codes, np.nan) for column in columns])

    def add_suspects(found: Iterable[Suspect]) -> None:
        for suspect in list(found):
            earlier = suspects.setdefault((suspect.position, suspect.column), suspect)
            if earlier is not suspect:
                text = str(by_label[suspect.column].raw.series.array[suspect.position])
                suspects[suspect.position, suspect.column] = _merge_suspects(earlier, suspect, text)
            if suspect.kind != FindingKind.NOTATION:  # such a cell still holds its value
                by_label[suspect.column].codes[suspect.position] = SUSPECT

    add_suspects(find_blank_spellings(columns))
    add_suspects(find_placeholders(columns))
    for column in columns:
        add_suspects(find_notation_variants(column))
        if column.holds_texts:
            for find_errors in (find_encoding_errors, find_typos, find_corrupted_levels):
                add_suspects(find_errors(column))
        elif column.numbers is not None and column.column.kind == "number":
            add_suspects(find_wrong_numbers(column, columns))
    add_suspects(find_lost_values(columns))
    add_suspects([suspect for column in columns for suspect in find_copied_values(column, columns)])
    add_suspects(find_conflicts(columns))
    add_suspects(find_keyword_conflicts(columns))
    return _drop_exception_groups(list(suspects.values()), values, list(by_label))


def _drop_exception_groups(suspects: list[Suspect], values: np.ndarray, labels: list[Any]) -> list[Suspect]:
    """Remove the suspects whose rows form a group that deviates as a whole. `values` is (n_rows, len(labels))."""
    indices, is_exception = {label: j for j, label in enumerate(labels)}, np.zeros(values.shape, bool)
    masks: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(values), bool))
    for suspect in suspects:
        masks[indices[suspect.column]][suspect.position] = suspect.may_be_exception
    for j, shared, value in find_suspect_groups(values, masks).astype(int).tolist():
        is_exception[:, j] |= masks[j] & (values[:, shared] == value)
    return [suspect for suspect in suspects if not is_exception[suspect.position, indices[suspect.column]]]


def _merge_suspects(earlier: Suspect, later: Suspect, text: str) -> Suspect:
    """Keep the diagnosis of `earlier`, and take the repair of `later`, which has the evidence of other rows."""
    is_typo = earlier.kind == FindingKind.TYPO and earlier.suggestion is not None
    if not later.evidence or (is_typo and is_unrelated_repair(text, str(earlier.suggestion), str(later.suggestion))):
        return earlier
    return replace(
        earlier,
        probability=max(earlier.probability, later.probability),
        reason=f"{earlier.reason}; {later.evidence}",
        suggestion=later.suggestion,
        repair_probability=later.repair_probability,
        encoded=None,
        key=later.key,
    )
