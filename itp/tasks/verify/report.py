"""`Report`: the result of `verify`, and the repairs that it proposes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.display import render_notebook_html
from itp.columns.edits import CellEdits, ColumnEdits
from itp.columns.encoding import to_object_array
from itp.columns.frames import InputFrame
from itp.columns.schema import AlignedTable
from itp.columns.series import assign_cells
from itp.errors import ErrorCode, InputError
from itp.tasks.verify.profile import ReferenceProfile

DEFAULT_CONFIDENCE = 0.9
_ROW_DTYPES = {"position": "int64", "other_position": "Int64", "kind": "O", "probability": "float64", "reason": "O"}
_COLUMN_DTYPES = {"column": "O", "kind": "O", "probability": "float64", "reason": "O", "repair": "O"}
_COLUMN_DTYPES |= {"repair_probability": "float64", "other_column": "O"}


def check_confidence(confidence: object) -> None:
    if not (isinstance(confidence, Real) and 0 <= float(confidence) <= 1):
        message = f"confidence must be a probability from 0 to 1, not {confidence!r}."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="confidence")


@dataclass
class Finding:
    """One flagged cell."""

    position: int
    column: Any  # the label in the input
    probability: float
    kind: str
    reason: str
    suggestion: Any = None
    repair_probability: float = 0.0
    encoded: float | None = None  # the encoded suggestion; None for a text that the codec cannot encode


@dataclass
class RowFinding:
    """One row that repeats the earlier row `other_position`, or whose cells are in the wrong columns."""

    position: int
    other_position: int | None
    kind: str
    probability: float
    reason: str
    shift: tuple[int, int] | None = None  # the index of the first shifted column, and 1 for right or -1 for left


@dataclass
class ColumnFinding:
    """One fault of a whole column, relative to the reference. A swap has one finding for each of its columns."""

    column: Any  # the label in the input, or the model's name of an absent column
    kind: str
    probability: float
    reason: str
    repair: str  # an instruction
    repair_probability: float = 0.0  # 0 if the repair cannot be applied automatically
    other_column: Any = None
    convert: Callable[[np.ndarray], np.ndarray] | None = None  # restores the values of a changed unit or scale
    level_by_text: dict[str, float] = field(default_factory=dict)  # the encoded level of each recoded text
    default_value: float = np.nan  # encoded


@dataclass
class TableFindings:
    """The findings above the level of cells."""

    rows: list[RowFinding] = field(default_factory=list)
    columns: list[ColumnFinding] = field(default_factory=list)
    column_edits: dict[Any, ColumnEdits] = field(default_factory=dict)  # by label, for every column repair
    profile: ReferenceProfile = field(default_factory=ReferenceProfile)


class Report:
    """The result of `verify`: the faulty columns, rows and cells, and their repairs.

    Parameters
    ----------
    rows : InputFrame
        The verified rows.
    aligned : AlignedTable
        `rows`, aligned with the model's columns.
    scores : ndarray, shape (n_rows, n_columns)
        The error probabilities.
    findings : list of Finding
        The flagged cells, in any order.
    table_findings : TableFindings, optional
        The flagged rows and columns.

    Attributes
    ----------
    scores : DataFrame
        Each cell's probability of being wrong, in the shape of the rows.
    findings : DataFrame
        One row per flagged cell, by descending probability, with the columns `row` (the index label), `column`,
        `value`, `suggestion`, `probability`, `reason`, `position` (from 0), `kind` and `repair_probability`.
        A suggestion of None means that the cell should be blank, or, if `repair_probability` is 0, that there is none.
    row_findings : DataFrame
        One row per flagged row, by position, with the columns `position`, `other_position` (the earlier row that it
        repeats, or NA), `kind`, `probability`, `reason` and `row` (the index label). The kinds are "duplicate",
        "near_duplicate", "repeated_id" and "shifted".
    column_findings : DataFrame
        One row per column that does not conform to a model or reference, with the columns `column`, `kind`,
        `probability`, `reason`, `repair` (an instruction), `repair_probability` (0 if `repaired` cannot apply it) and
        `other_column`. Two swapped columns have one row each, with the same reason.
    passed : bool
        Whether the rows are as clean as the reference: no column is faulty, and rows and cells are not flagged
        significantly more often. Without a reference, whether there is no finding.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> rows = pd.DataFrame({"city": ["Lyon", "Bern"] * 100, "country": ["FR", "CH"] * 100})
    >>> rows.loc[3, "city"] = "Bren"
    >>> report = itp.verify(rows, effort="quick")
    >>> report.findings[["position", "suggestion"]].to_numpy().tolist()
    [[3, 'Bern']]
    """

    def __init__(
        self,
        rows: InputFrame,
        aligned: AlignedTable,
        scores: np.ndarray,
        findings: list[Finding],
        table_findings: TableFindings | None = None,
    ) -> None:
        frame = rows.frame
        self._rows, self._aligned = rows, aligned
        self._findings = findings = sorted(findings, key=lambda finding: (-finding.probability, finding.position))
        positions = _get_positions(findings)
        cells = {name: frame[name].array for name in {finding.column for finding in findings}}
        self.scores = pd.DataFrame(scores, index=frame.index, columns=frame.columns)
        self.findings = pd.DataFrame(
            {
                "row": frame.index[positions].to_flat_index(),
                "column": pd.Series([finding.column for finding in findings], dtype=object),
                "value": pd.Series(
                    to_object_array([cells[finding.column][finding.position] for finding in findings]), dtype=object
                ),
                "suggestion": pd.Series(to_object_array([finding.suggestion for finding in findings]), dtype=object),
                "probability": np.array([finding.probability for finding in findings], float),
                "reason": pd.Series([finding.reason for finding in findings], dtype=object),
                "position": positions,
                "kind": pd.Series([finding.kind for finding in findings], dtype=object),
                "repair_probability": np.array([finding.repair_probability for finding in findings], float),
            }
        )
        self._table_findings = table = table_findings or TableFindings()
        self.row_findings = _tabulate_findings(sorted(table.rows, key=lambda finding: finding.position), _ROW_DTYPES)
        self.row_findings["row"] = frame.index[self.row_findings["position"].to_numpy()].to_flat_index()
        self.column_findings = _tabulate_findings(table.columns, _COLUMN_DTYPES)
        self.passed = table.profile.accepts_batch(
            len(frame),
            [finding.kind for finding in table.columns],
            self.row_findings["probability"].to_numpy(),
            self.findings.drop_duplicates("position")["probability"].to_numpy(),
        )

    def __repr__(self) -> str:
        count, row_count = len(self.findings), len(self.scores)
        title = f"{count:,} flagged cell{'s' * (count != 1)} in {row_count:,} row{'s' * (row_count != 1)}"
        lines = [
            f"row {finding.row}: {finding.reason} ({finding.probability:.0%})"
            for finding in self.findings[:10].itertuples()
        ]
        row_lines = [f"row {finding.row}: {finding.reason}" for finding in self.row_findings[:10].itertuples()]
        title += f", and {len(self.row_findings):,} flagged as a whole" * bool(row_lines)
        column_lines = self.column_findings["reason"].unique()
        is_truncated = count > len(lines) or len(self.row_findings) > len(row_lines)
        return "\n".join([title, *column_lines, *row_lines, *lines, *["..."] * is_truncated])

    def _repr_html_(self) -> str:
        return render_notebook_html(self, self.column_findings, self.row_findings, self.findings)

    def repaired(self, confidence: float = DEFAULT_CONFIDENCE) -> Any:
        """Return the rows with the confident repairs applied. Locked cells are unchanged, and no row is removed.

        Parameters
        ----------
        confidence : float, default=0.9
            The minimum `repair_probability` of a repair.

        Returns
        -------
        DataFrame, ndarray or list
            A repaired copy of the rows, in the type of the input.

        Raises
        ------
        InputError
            If `confidence` is not between 0 and 1.
        """
        return self._rows.to_source_type(self.select_repairs(confidence).apply_to(self._rows.frame))

    def select_repairs(self, confidence: float = DEFAULT_CONFIDENCE) -> CellEdits:
        """Return the edits that `repaired` applies.

        Parameters
        ----------
        confidence : float, default=0.9
            The minimum `repair_probability` of a repair.

        Returns
        -------
        CellEdits
            The repairs of unlocked cells. Each one's probability is its `repair_probability`.

        Raises
        ------
        InputError
            If `confidence` is not between 0 and 1.
        """
        check_confidence(confidence)
        indices = {name: index for index, name in enumerate(self._rows.frame.columns)}
        repairs: dict[Any, list[Finding]] = defaultdict(list)
        for finding in self._findings:
            is_confident = finding.repair_probability > 0 and finding.repair_probability >= confidence
            if is_confident and not self._rows.locked[finding.position, indices[finding.column]]:
                repairs[finding.column].append(finding)
        columns = {name: self._build_column_edits(indices[name], findings) for name, findings in repairs.items()}
        for fault in self._table_findings.columns:
            if fault.repair_probability > 0 and fault.repair_probability >= confidence:
                edits, cell_edits = self._table_findings.column_edits[fault.column], columns.get(fault.column)
                columns[fault.column] = cell_edits.merge(edits) if cell_edits else edits
        return CellEdits(columns, list(indices))

    def _build_column_edits(self, frame_index: int, findings: list[Finding]) -> ColumnEdits:
        series = self._rows.raw_columns[frame_index].series
        if encoded := [finding for finding in findings if finding.encoded is not None]:
            j, values = self._aligned.names.index(findings[0].column), [finding.encoded for finding in encoded]
            series = self._aligned.render_column(j, _get_positions(encoded), np.array(values, float))
        if texts := [finding for finding in findings if finding.encoded is None]:
            suggestions = to_object_array([finding.suggestion for finding in texts])
            series = assign_cells(series, _get_positions(texts), suggestions)
        findings = sorted(findings, key=lambda finding: finding.position)
        positions, probabilities = _get_positions(findings), [finding.repair_probability for finding in findings]
        return ColumnEdits(positions, series.iloc[positions], np.array(probabilities), rewrites_text=True)


def extend_report(report: Report, table_findings: TableFindings, affected: np.ndarray) -> Report:
    """Add `table_findings` to a report of cells. `affected` masks the cells that its column findings explain."""
    scores, labels = report.scores.to_numpy(copy=True), list(report.scores.columns)
    for finding in table_findings.columns:
        if finding.kind != "absent":
            scores[affected[:, labels.index(finding.column)], labels.index(finding.column)] = finding.probability
    # Repairing single cells of a shifted row would overwrite values that are only in the wrong column.
    shifted = {finding.position for finding in table_findings.rows if finding.kind == "shifted"}
    findings = [
        finding
        for finding in report._findings
        if finding.position not in shifted and not affected[finding.position, labels.index(finding.column)]
    ]
    return Report(report._rows, report._aligned, scores, findings, table_findings)


def keep_only_rule_findings(report: Report, cell_mask: np.ndarray) -> Report:
    """Clear the scores and findings of the cells of `cell_mask`, which the engine cannot judge. Rules still apply."""
    if not cell_mask.any():
        return report
    scores, labels, findings = np.where(cell_mask, 0, report.scores), list(report.scores.columns), []
    for finding in report._findings:
        cell = finding.position, labels.index(finding.column)
        if finding.kind == "rule" or not cell_mask[cell]:
            findings.append(finding)
            scores[cell] = report.scores.iat[cell]
    return Report(report._rows, report._aligned, scores, findings)


def select_report_findings(report: Report, levels: Sequence[str], labels: Sequence[Any] | None) -> Report:
    """Keep the findings of these `levels` and columns. A swap is kept whole, as half of its repair would lose data."""
    table = report._table_findings
    cells = [each for each in report._findings if "cells" in levels and (labels is None or each.column in labels)]
    columns = [
        finding
        for finding in table.columns
        if "columns" in levels and (labels is None or finding.column in labels or finding.other_column in labels)
    ]
    table = replace(table, rows=table.rows if "rows" in levels else [], columns=columns)
    return Report(report._rows, report._aligned, report.scores.to_numpy(), cells, table)


def _get_positions(findings: list[Finding]) -> np.ndarray:
    return np.array([finding.position for finding in findings], np.int64)


def _tabulate_findings(findings: Sequence[RowFinding | ColumnFinding], dtypes: dict[str, str]) -> pd.DataFrame:
    columns = {name: to_object_array([getattr(finding, name) for finding in findings]) for name in dtypes}
    return pd.DataFrame(columns, dtype=object).astype(dtypes)
