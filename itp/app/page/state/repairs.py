"""The cells that the verifier flags, and their repairs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from itp.app.page.state.faults import Cause, TableFaults
from itp.app.page.state.proposals import BATCH_CELLS, CellProposals
from itp.app.page.state.sheet import EDITED, TYPED, CellKey, Change, Sheet
from itp.model import TableModel, get_batch_verifier
from itp.tasks.verify.report import DEFAULT_CONFIDENCE

MIN_REPAIR_PROBABILITY = DEFAULT_CONFIDENCE


class Finding(NamedTuple):
    probability: float
    reason: str
    repair: Change | None
    repair_probability: float
    kind: str


class RepairProposals(CellProposals[Finding]):
    """The cells that the verifier flags, with their repairs."""

    kind = "review"
    unreviewed_origins = (TYPED, EDITED)  # manual edits can be wrong too

    def __init__(self, sheet: Sheet, model: TableModel | None, typed_texts: dict[CellKey, str] | None = None) -> None:
        super().__init__(sheet, model)
        # Repairs that the user has changed and not yet accepted. Shared with the proposals of earlier models.
        self.typed_texts = {} if typed_texts is None else typed_texts
        self.faults = TableFaults(sheet, get_batch_verifier(model.state, None)) if model else None

    def list_causes(self) -> list[Cause]:
        return self.faults.list_causes() if self.faults else []

    def format_repair(self, cell: CellKey, finding: Finding) -> str:
        """Return the text of the proposed repair, or the cell's own text if there is none."""
        if finding.repair is None:
            return self.sheet.get_text(*cell)
        return self.sheet.get_converter(cell[1]).format_value(finding.repair.value)

    def set_typed_text(self, cell: CellKey, text: str) -> None:
        if (finding := self.get(cell)) and text.strip() != self.format_repair(cell, finding):
            self.typed_texts[cell] = text
        else:
            self.typed_texts.pop(cell, None)

    def list_findings(self, only_kind: str | None = None) -> list[tuple[CellKey, Finding]]:
        """Return the pending findings, or those of `only_kind`, by descending error probability."""
        findings = [
            ((row, name), item)
            for name, cells in self.pending.items()
            for row, item in cells.items()
            if only_kind in (None, item.kind) and self._is_pending(row, name)
        ]
        return sorted(findings, key=lambda pair: (-pair[1].probability, pair[0]))

    def list_repairable_cells(
        self, only_kind: str | None = None, min_probability: float = MIN_REPAIR_PROBABILITY
    ) -> list[CellKey]:
        """Return the cells with a repair of at least `min_probability` that may be accepted in bulk.

        A value or a repair that the user has typed changes only when its own finding is accepted.
        """
        return [
            cell
            for cell, item in self.list_findings(only_kind)
            if item.repair
            and item.repair_probability >= min_probability
            and not (cell in self.typed_texts or self.sheet.is_typed(*cell))
        ]

    def accept_cells(self, cells: Iterable[CellKey]) -> None:
        repairs = {cell: item.repair for cell in cells if (item := self.get(cell)) and item.repair}
        self.sheet.accept_changes(f"repairing {self.sheet.numbers.format_count(len(repairs), 'cell')}", repairs)

    def dismiss_cell(self, cell: CellKey) -> None:
        self.sheet.apply_changes(f"dismissing {cell[1]}, {self.sheet.get_address(*cell)}", {}, [(self.kind, cell)])
        self.typed_texts.pop(cell, None)

    def resolve_finding(self, cell: CellKey, text: str) -> None:
        """Accept the repair if `text` equals it, dismiss if `text` is the current value, or else edit the cell."""
        finding, text = self.get(cell), text.strip()
        if finding is None:  # a repeated key press before the list was rendered again
            return
        if finding.repair and text == self.format_repair(cell, finding):
            self.accept_cells([cell])
        elif text == self.sheet.get_text(*cell):
            self.dismiss_cell(cell)
        else:
            self.sheet.edit_cell(*cell, text, "corrected")
        self.typed_texts.pop(cell, None)

    def _update_table_results(self) -> None:
        """Columns are searched again only after a step of several rows, and so are the rows of a large table."""
        if self.faults is None:
            return
        changed_rows, active_count = self._get_changed_rows(), len(self.sheet.get_active_rows())
        is_large_step = not self.has_results or len(changed_rows) > 1
        self.faults.drop_rows(changed_rows)
        if active_count and is_large_step:
            self.faults.update_columns()
        if active_count and (is_large_step or (changed_rows and active_count * len(self.columns) <= BATCH_CELLS)):
            self.faults.update_rows()

    def _get_candidates(self) -> dict[str, dict[int, Finding]]:
        """Omit the shifted rows, where a repair of one cell would overwrite a value that is only misplaced."""
        shifted_rows = {item.position for item in self.faults.list_pending_rows() if item.shift} if self.faults else ()
        return {
            name: {row: finding for row, finding in findings.items() if row not in shifted_rows}
            for name, findings in self._results.items()
        }

    def _rebuild_pending(self) -> None:
        super()._rebuild_pending()
        for cell in list(self.typed_texts):
            if not self.get(cell):
                self.typed_texts.pop(cell, None)

    def _list_stale_batches(self) -> list[np.ndarray]:
        """If the verifier compares rows, a changed row is verified again together with the rows around it."""
        batches, verifier = super()._list_stale_batches(), self.model and self.model.state.verifier
        return self._extend_batches(batches) if verifier and verifier.context else batches

    def _predict_cells(self, row_indices: np.ndarray) -> Iterator[tuple[CellKey, Finding]]:
        assert self.faults is not None
        rows = self.sheet.build_model_input(row_indices, list(self.columns))
        report, _ = self.faults.verifier.verify_chunk(rows, self.faults.column_findings)
        repairs = {
            (position, name): Change(self.sheet.get_converter(name).round_value(value), "repaired")
            for position, name, value in report.select_repairs(confidence=0)
        }
        for record in report.findings.to_dict("records"):
            repair = repairs.get((record["position"], record["column"]))
            reason = self.sheet.numbers.localize_text(record["reason"], has_cell_values=True)
            finding = Finding(record["probability"], reason, repair, record["repair_probability"], record["kind"])
            yield (int(record["row"]), record["column"]), finding
