"""Everything that belongs to one sheet: its edits, column settings, model, proposals and half-typed rows."""

import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from itp.app.page.state.classify import ClassifyForm
from itp.app.page.state.fills import FillProposals, Proposal, Recovery
from itp.app.page.state.forms import Draft, NewRowForm
from itp.app.page.state.grid import GridModel
from itp.app.page.state.journal import Record
from itp.app.page.state.proposals import match_columns
from itp.app.page.state.recovered import summarize_recovered_column
from itp.app.page.state.repairs import RepairProposals
from itp.app.page.state.sheet import Sheet
from itp.app.page.state.source import FileSource
from itp.columns.frames import ColumnLookup, InputFrame
from itp.columns.schema import Schema
from itp.columns.series import is_number
from itp.config import ModelConfig
from itp.errors import ErrorCode, InputError
from itp.model import LocalTableModel, TableModel
from itp.reporting.formatting import summarize_column


def _make_id() -> int:
    """Return an id that a page from before a restart does not share. JavaScript numbers hold 53 bits."""
    return secrets.randbits(52)


class SheetState:
    """The state of one sheet. `epoch` changes with its columns or its model.

    `kinds` and `missing` are the user's overrides, and start as those of `config`.
    """

    epoch: int
    column_summaries: list[dict[str, Any]]  # how each column was parsed
    model: TableModel | None
    new_row_form: NewRowForm | None

    def __init__(self, source: FileSource, sheet: Sheet, config: ModelConfig) -> None:
        self.source, self.sheet, self.id = source, sheet, _make_id()
        self.kinds = select_column_settings(config.kinds, sheet.names)
        self.missing = select_column_settings(config.missing, sheet.names)
        self.drafts: dict[str, Draft] = {}  # by browser tab
        self.classify_form: ClassifyForm | None = None
        self.fills, self.repairs = FillProposals(sheet, None), RepairProposals(sheet, None)
        self.grid = GridModel(self.fills)
        self.set_model(None)

    @property
    def draft_count(self) -> int:
        return sum(any(text.strip() for text in draft.texts.values()) for draft in self.drafts.values())

    @property
    def has_unsaved_work(self) -> bool:
        return self.sheet.has_unsaved_changes or self.draft_count > 0

    def claim_draft(self, tab_id: str, open_tab_ids: Collection[str | None]) -> Draft:
        """Return the half-typed row of a browser tab. A tab without one takes over that of a closed tab."""
        closed_tab_ids = [other for other in self.drafts if other not in open_tab_ids]
        if tab_id not in self.drafts and closed_tab_ids:
            self.drafts[tab_id] = self.drafts.pop(closed_tab_ids[-1])
        return self.drafts.get(tab_id, Draft())

    def list_column_summaries(self) -> list[dict[str, Any]]:
        """Return `column_summaries` with those of the recovered columns, in the sheet's order."""
        summaries = {summary["name"]: summary for summary in self.column_summaries}
        summaries |= {name: summarize_recovered_column(self.fills, name) for name in self.fills.recovery.cells}
        return [summaries[name] for name in self.sheet.names if name in summaries]

    def override_column(self, name: str, kind: str | list[str] | None = None, missing: list[str] | None = None) -> None:
        """Override a column's kind or its missing-value codes, and discard the model fitted without that."""
        kinds = self.kinds | ({} if kind is None else {name: kind})
        codes = self.missing | (
            {} if missing is None else {name: [self._parse_missing_code(name, text) for text in missing]}
        )
        self._set_overrides(kinds, codes)

    def set_model(self, model: TableModel | None) -> None:
        """Use `model`. Raises `InputError` if it is a saved model whose columns do not match the table."""
        is_saved = model is not None and not isinstance(model, LocalTableModel)
        if model and is_saved:
            self.column_summaries = self._summarize_columns(model.state.schema)
            # A later fit starts from the settings of the saved one.
            self.kinds = select_column_settings(model.config.kinds, self.sheet.frame.columns) | self.kinds
            self.missing = select_column_settings(model.config.missing, self.sheet.frame.columns) | self.missing
        else:
            self.column_summaries = self._summarize_columns(self._infer_schema(self.kinds, self.missing))
        self._apply_model(model)

    def set_blank_policy(self, blanks: str) -> None:
        self.sheet.write_record({"type": "blanks", "policy": blanks})
        self._create_fills(blanks)

    def add_recovery(self, recovery: Recovery) -> None:
        cells = [[name, list(proposals.items())] for name, proposals in recovery.cells.items()]
        record = {"type": "recovery", "order": recovery.column_order, "cells": cells}
        self.sheet.write_record(record | {"quality": list(recovery.quality.items())})
        self.fills.add_recovery(recovery)
        self.epoch = _make_id()

    def set_classify_form(self, form: ClassifyForm | None) -> None:
        if form and self.classify_form:
            form.copy_case(self.classify_form)
        self.classify_form, self.epoch = form, _make_id()

    def replay_record(self, record: Record) -> None:
        match record["type"]:
            case "overrides":
                self._set_overrides(record["kinds"], record["missing"])
            case "blanks":
                self.set_blank_policy(record["policy"])
            case "recovery":
                cells = {name: {row: Proposal(*item) for row, item in items} for name, items in record["cells"]}
                self.add_recovery(Recovery(record["order"], cells, dict(record["quality"])))
            case _:
                self.sheet.replay_record(record)

    def _set_overrides(self, kinds: dict[str, Any], missing: dict[str, Any]) -> None:
        summaries = self._summarize_columns(self._infer_schema(kinds, missing))
        self.sheet.write_record({"type": "overrides", "kinds": kinds, "missing": missing})
        self.kinds, self.missing, self.column_summaries = kinds, missing, summaries
        self._apply_model(None)

    def _apply_model(self, model: TableModel | None) -> None:
        if model:
            self.sheet.add_columns(list(match_columns(model.columns, self.sheet.names)))
        self.sheet.kinds = {summary["name"]: summary["kind"] for summary in self.column_summaries}
        self.model, self.new_row_form = model, NewRowForm(self.sheet, model) if model else None
        self.repairs = RepairProposals(self.sheet, model, self.repairs.typed_texts)
        self._create_fills(self.fills.blanks)

    def _create_fills(self, blanks: str) -> None:
        self.fills = FillProposals(self.sheet, self.model, blanks, self.fills.recovery)
        self.grid.fills, self.epoch = self.fills, _make_id()

    def _infer_schema(self, kinds: dict[str, Any], missing: dict[str, Any]) -> Schema:
        if self.sheet.table is None:
            return Schema([])
        return Schema.infer_columns(InputFrame.from_data(self.sheet.table), kinds=kinds, missing=missing)

    def _summarize_columns(self, schema: Schema) -> list[dict[str, Any]]:
        """Summarize each column of the file as `schema` reads it, or as it is detected if `schema` lacks it."""
        if (table := self.sheet.table) is None:
            return []
        names = list(table.frame.columns)
        columns = {name: column for name, column in match_columns(schema.columns, names).items() if name in names}
        if not columns:
            raise InputError("They have no column in common.", code=ErrorCode.UNKNOWN_COLUMN)
        aligned = schema.align_rows(InputFrame.from_data(table))
        summaries = {
            name: summarize_column(table, replace(column, name=name), aligned) for name, column in columns.items()
        }
        if len(columns) < len(names):
            detected = self._summarize_columns(self._infer_schema(self.kinds, self.missing))
            summaries = {summary["name"]: summary for summary in detected} | summaries
        return [summaries[name] for name in names]

    def _parse_missing_code(self, name: str, text: str) -> Any:
        """Parse a missing-value code in the file's notation, which the model does not know."""
        with suppress(InputError):
            if is_number(value := self.sheet.get_converter(name).parse_text(text)):
                return value
        return text


def select_column_settings(settings: Any, names: Collection[str]) -> dict[str, Any]:
    """Return the entries of `settings` whose keys match `names`, under their spelling in `names`."""
    lookup = ColumnLookup(list(names))
    return {
        str(lookup.names[index]): value
        for name, value in (settings or {}).items()
        if (index := lookup.find_index(name)) is not None
    }
