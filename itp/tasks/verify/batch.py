"""Verification at all three levels: first the columns, then the cells that they do not explain, and the rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.edits import CellEdits, ColumnEdits
from itp.columns.frames import ColumnLookup, InputFrame, parse_mask
from itp.columns.schema import Schema
from itp.columns.series import RawColumn, assign_cells
from itp.config import ModelConfig
from itp.engine.monitor import TrainingMonitor
from itp.tasks.verify.batch_scores import Batch, sample_row_blocks
from itp.tasks.verify.column_faults import find_column_faults, select_affected_cells
from itp.tasks.verify.pipeline import fit_and_verify as fit_and_verify_cells
from itp.tasks.verify.pipeline import fit_verifier, sample_rate_rows, verify_rows
from itp.tasks.verify.profile import ReferenceProfile, fit_column_statistics
from itp.tasks.verify.report import (
    ColumnFinding,
    Report,
    RowFinding,
    TableFindings,
    extend_report,
    keep_only_rule_findings,
)
from itp.tasks.verify.row_faults import RowComparison, RowKeys, find_repeated_rows, measure_repeats, merge_row_findings
from itp.tasks.verify.shifted_rows import find_shifted_rows
from itp.tasks.verify.univariate import ObservedTable
from itp.tasks.verify.verifier import Verifier

PROFILE_SAMPLE_ROWS = 1000


@dataclass
class BatchVerifier:
    """Verifies rows with a fitted verifier."""

    verifier: Verifier
    schema: Schema
    mask: Any = None
    has_reference: bool = True  # False if `verifier` was fitted on a sample of the verified file

    def verify_table(self, rows: InputFrame) -> Report:
        observed = self._observe_rows(rows)
        return self._verify_observed(observed, self._find_column_faults(observed), is_chunk=False)[0]

    def find_column_faults(self, rows: InputFrame) -> list[ColumnFinding]:
        return self._find_column_faults(self._observe_rows(rows))

    def find_row_faults(self, rows: InputFrame) -> list[RowFinding]:
        return find_row_faults(self._observe_rows(rows), self.verifier.profile)[0]

    def build_column_repairs(self, rows: InputFrame, findings: list[ColumnFinding]) -> CellEdits:
        """Return the edits that repair `findings`, each of which has a `repair_probability`."""
        observed = self._observe_rows(rows)
        affected = select_affected_cells(findings, observed)
        columns = {finding.column: _build_column_edits(finding, observed, affected) for finding in findings}
        return CellEdits(columns, list(rows.frame.columns))

    def verify_chunk(self, rows: InputFrame, column_findings: list[ColumnFinding]) -> tuple[Report, RowKeys]:
        """Verify a part of a table whose column faults are known. Exact repeats are left to `find_repeated_rows`."""
        return self._verify_observed(self._observe_rows(rows), column_findings, is_chunk=True)

    def _observe_rows(self, rows: InputFrame) -> ObservedTable:
        return ObservedTable.from_rows(self.schema, rows, self.schema.align_rows(rows, self.mask), self.mask)

    def _find_column_faults(self, observed: ObservedTable) -> list[ColumnFinding]:
        if not self.has_reference:
            return []
        findings = find_column_faults(self.verifier, self.verifier.profile, observed)
        names = [column.name for column in self.schema.columns]
        masks = parse_mask(self.mask, observed.rows, ColumnLookup(names), [*map(observed.frame_indices.get, names)])
        masked_names = [names[index] for index in masks]
        return [finding for finding in findings if finding.kind != "absent" or finding.column not in masked_names]

    def _verify_observed(
        self, observed: ObservedTable, column_findings: list[ColumnFinding], *, is_chunk: bool
    ) -> tuple[Report, RowKeys]:
        profile, rows = self.verifier.profile, observed.rows
        affected = select_affected_cells(column_findings, observed)
        masked_rows = replace(rows, unknown=rows.unknown | affected) if affected.any() else rows
        report = verify_rows(self.verifier, self.schema, masked_rows, self.mask)
        if self.has_reference and self.verifier.engines:
            report = keep_only_rule_findings(report, Batch(self.verifier, observed, profile).find_new_period_cells())
        row_findings, keys = find_row_faults(observed, profile, is_chunk=is_chunk)
        repairs = [finding for finding in column_findings if finding.repair_probability]
        column_edits = {finding.column: _build_column_edits(finding, observed, affected) for finding in repairs}
        return extend_report(
            report, TableFindings(row_findings, column_findings, column_edits, profile), affected
        ), keys


def fit_and_verify(observed: ObservedTable, config: ModelConfig) -> Report:
    """Verify the cells and rows of a table that has no reference."""
    report = fit_and_verify_cells(observed, config)
    row_findings, _ = find_row_faults(observed, ReferenceProfile())
    return extend_report(report, TableFindings(row_findings), np.zeros(observed.rows.frame.shape, bool))


def fit_reference_verifier(observed: ObservedTable, config: ModelConfig, monitor: TrainingMonitor) -> Verifier:
    """Fit a verifier for other rows than `observed`, with a profile of `observed`. It holds no rows."""
    verifier, _ = fit_verifier(observed, config, monitor, keep_rows=False, rate_rows=sample_rate_rows(observed))
    return replace(verifier, profile=_fit_reference_profile(verifier, observed))


def _fit_reference_profile(verifier: Verifier, observed: ObservedTable) -> ReferenceProfile:
    """Describe the reference `observed`, and count the findings that `verifier` has in a sample of it."""
    profile, rows = fit_column_statistics(observed), observed.rows
    row_findings, keys = find_row_faults(observed, profile)
    profile.duplicate_share, profile.repeated_id_shares = measure_repeats(keys)
    profile.unique_names = keys.unique_names
    profile.row_finding_rate = len(row_findings), len(rows)
    positions = sample_row_blocks(~rows.totals, len(observed.schema.modelled), PROFILE_SAMPLE_ROWS)
    masked = ~np.column_stack([observed.unmasked[column.name][positions] for column in observed.schema.columns])
    frame = rows.frame.iloc[positions]
    sample = replace(
        rows,
        frame=frame,
        source=frame,
        unknown=masked,
        locked=rows.locked[positions],
        totals=rows.totals[positions],
        void=None if rows.void is None else rows.void[positions],
    )
    findings = verify_rows(verifier, observed.schema, sample, None).findings
    profile.cell_finding_rate = int(findings["position"].nunique()), len(positions)
    return profile


def find_row_faults(
    observed: ObservedTable, profile: ReferenceProfile, *, is_chunk: bool = False
) -> tuple[list[RowFinding], RowKeys]:
    comparison = RowComparison(observed)
    keys, findings = comparison.get_keys(profile), comparison.find_near_duplicates()
    findings += find_shifted_rows(observed) + ([] if is_chunk else find_repeated_rows(keys, profile))
    return merge_row_findings(findings), keys


def _build_column_edits(finding: ColumnFinding, observed: ObservedTable, affected: np.ndarray) -> ColumnEdits:
    rows, aligned, labels = observed.rows, observed.aligned, list(observed.rows.frame.columns)
    index, j = labels.index(finding.column), aligned.names.index(finding.column)
    column, is_edited = observed.schema.modelled[j], affected[:, index] & ~rows.locked[:, index]
    if finding.kind == "swapped":
        other_index = labels.index(finding.other_column)
        positions = np.flatnonzero(is_edited & ~rows.locked[:, other_index])
        series = rows.raw_columns[other_index].series
        if len(positions) < len(rows) and series.dtype != rows.raw_columns[index].dtype:
            series = series.astype(object)
    else:
        if finding.convert:
            values = column.round_to_step(finding.convert(aligned.cells.values[:, j]))
        else:
            values = pd.Series(aligned.read_texts(column.name)).map(finding.level_by_text).to_numpy(float)
        positions = np.flatnonzero(is_edited & ~np.isnan(values))
        # The column's own notation and dtype describe the faulty values, and may be too coarse for the repaired ones.
        raw = rows.raw_columns[index]
        if finding.convert and raw.dtype.kind in "iu":
            raw = RawColumn(raw.series.astype("int64" if column.step >= 1 and not raw.blank.any() else "float64"))
        series = assign_cells(raw.series, positions, column.render_cells(values[positions], raw))
    return ColumnEdits(positions, series.iloc[positions], np.full(len(positions), finding.repair_probability))
