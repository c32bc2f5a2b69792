"""The faulty columns and rows of a sheet, grouped by cause so that each group is repaired in one step."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from itp.app.page.state.sheet import CellKey, Change, Dismissal, Sheet
from itp.columns.frames import InputFrame
from itp.reporting.formatting import format_probability
from itp.streaming.findings import ROW_KIND_TITLES
from itp.tasks.verify.batch import BatchVerifier
from itp.tasks.verify.report import ColumnFinding, RowFinding

MAX_LISTED_ROWS = 10  # for each cause
NO_ROW, NO_COLUMN = -1, ""  # in the dismissal of a whole column or row


@dataclass
class Cause:
    """One column fault, or all flagged rows of one kind."""

    title: str
    details: list[str]
    dismissals: list[Dismissal]
    repair_label: str = ""
    repair: Callable[[], None] | None = None


class TableFaults:
    """The findings above the level of cells. The positions of `row_findings` are row indices of the sheet."""

    def __init__(self, sheet: Sheet, verifier: BatchVerifier) -> None:
        self.sheet, self.verifier = sheet, verifier
        self.column_findings: list[ColumnFinding] = []
        self.row_findings: list[RowFinding] = []

    def update_columns(self) -> None:
        findings = self.verifier.find_column_faults(self._build_input())
        # The page shows an absent column in Fill, and an extra one is only passed through.
        self.column_findings = [finding for finding in findings if finding.kind not in ("absent", "extra")]

    def update_rows(self) -> None:
        rows = self._build_input()
        findings, row_indices = self.verifier.find_row_faults(rows), rows.frame.index.tolist()
        for finding in findings:
            finding.position = row_indices[finding.position]
            finding.other_position = None if finding.other_position is None else row_indices[finding.other_position]
        self.row_findings = sorted(findings, key=lambda finding: finding.position)

    def drop_rows(self, changed_rows: set[int]) -> None:
        """Drop the row findings that may no longer hold, without searching the table again."""
        self.row_findings = [
            item for item in self.row_findings if changed_rows.isdisjoint((item.position, item.other_position))
        ]

    def list_pending_rows(self) -> list[RowFinding]:
        return [item for item in self.row_findings if _get_row_dismissal(item) not in self.sheet.dismissed]

    def list_causes(self) -> list[Cause]:
        by_reason: dict[str, list[ColumnFinding]] = defaultdict(list)
        by_kind: dict[str, list[RowFinding]] = defaultdict(list)
        for finding in self.column_findings:  # a swap has a finding for each of its columns
            if _get_column_dismissal(finding) not in self.sheet.dismissed:
                by_reason[finding.reason].append(finding)
        for row_finding in self.list_pending_rows():
            by_kind[row_finding.kind].append(row_finding)
        return [*map(self._describe_columns, by_reason.values()), *map(self._describe_rows, by_kind.values())]

    def dismiss_cause(self, cause: Cause) -> None:
        self.sheet.apply_changes(f"dismissing {cause.title!r}", {}, cause.dismissals)

    def _build_input(self) -> InputFrame:
        return self.sheet.build_model_input(self.sheet.get_active_rows(), self.sheet.names)

    def _localize_reason(self, reason: str) -> str:
        return self.sheet.numbers.localize_text(reason, has_cell_values=True)

    def _describe_columns(self, findings: list[ColumnFinding]) -> Cause:
        first, names = findings[0], " and ".join(str(finding.column) for finding in findings)
        confidence = f" ({format_probability(first.repair_probability)} sure)" * (first.repair_probability > 0)
        details = [
            f"{self._localize_reason(first.reason)}.",
            f"Repair: {self._localize_reason(first.repair)}{confidence}.",
        ]
        cause = Cause(f"Column{'s' * (len(findings) > 1)} {names}", details, list(map(_get_column_dismissal, findings)))
        if first.repair_probability:
            cause.repair_label, cause.repair = "Repair all its cells", partial(self._repair_columns, findings)
        return cause

    def _describe_rows(self, findings: list[RowFinding]) -> Cause:
        get_address = self.sheet.get_address
        details = [
            f"{get_address(item.position)}: {self._localize_reason(item.reason)}"
            + ("." if item.other_position is None else f" ({get_address(item.other_position)}).")
            for item in findings[:MAX_LISTED_ROWS]
        ]
        details += [f"And {self.sheet.numbers.format_count(len(findings) - len(details))} more."] * (
            len(findings) > len(details)
        )
        kind = findings[0].kind
        cause = Cause(
            f"{ROW_KIND_TITLES[kind]}: {self.sheet.numbers.format_count(len(findings))}",
            details,
            list(map(_get_row_dismissal, findings)),
        )
        added_rows = [item.position for item in findings if item.position >= self.sheet.file_row_count]
        if kind == "shifted" and (movable := [item for item in findings if self._unshift_texts(item)]):
            # A row with a typed value is moved only by a button that names it.
            untyped = [item for item in movable if not self._has_typed_cell(item.position)]
            label = (
                self.sheet.numbers.format_count(len(untyped), "row") if untyped else get_address(movable[0].position)
            )
            cause.repair_label, cause.repair = (
                f"Move {label} back",
                partial(self._repair_shifts, untyped or movable[:1]),
            )
        elif kind == "duplicate" and added_rows:
            cause.repair_label = f"Remove {self.sheet.numbers.format_count(len(added_rows), 'added row')}"
            cause.repair = partial(self.sheet.remove_rows, added_rows)
        return cause

    def _has_typed_cell(self, row: int) -> bool:
        return any(self.sheet.is_typed(row, name) for name in self.sheet.names)

    def _repair_columns(self, findings: list[ColumnFinding]) -> None:
        """Repair the cells of one fault, except in rows where the user has already changed one of its columns."""
        sheet, rows = self.sheet, self._build_input()
        edited_rows, row_indices = (
            set().union(*(sheet.edits[item.column] for item in findings)),
            rows.frame.index.tolist(),
        )
        changes = {
            (row_indices[position], name): Change(sheet.get_converter(name).round_value(value), "repaired")
            for position, name, value in self.verifier.build_column_repairs(rows, findings)
            if row_indices[position] not in edited_rows
        }
        sheet.accept_changes(f"repairing {self.sheet.numbers.format_count(len(changes), 'cell')}", changes)

    def _repair_shifts(self, findings: list[RowFinding]) -> None:
        # A finding that is gone has been repaired by an earlier click.
        texts = {
            cell: text
            for item in findings
            if item in self.row_findings
            for cell, text in self._unshift_texts(item).items()
        }
        self.sheet.edit_cells(f"moving {self.sheet.numbers.format_count(len(findings), 'row')} back", texts, "repaired")

    def _unshift_texts(self, finding: RowFinding) -> dict[CellKey, str]:
        """Return the texts of a shifted row in their own columns, or {} if that would overwrite a value."""
        assert finding.shift is not None
        start, step = finding.shift
        cells = [(finding.position, name) for name in self.sheet.names[start:]]
        texts = [self.sheet.get_text(*cell) for cell in cells]
        if texts[0 if step > 0 else -1] or any(self.sheet.is_locked(*cell) for cell in cells):
            return {}
        return dict(zip(cells, [*texts[step:], *texts[:step]], strict=True))


def _get_row_dismissal(finding: RowFinding) -> Dismissal:
    return finding.kind, (finding.position, NO_COLUMN)


def _get_column_dismissal(finding: ColumnFinding) -> Dismissal:
    return finding.kind, (NO_ROW, finding.column)
