"""One open file: the state of each of its sheets, its download, and the journal that restores both."""

import secrets
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from itp.app.page.state.export import write_sheets
from itp.app.page.state.forms import Draft
from itp.app.page.state.journal import Journal, Record, sync_directory
from itp.app.page.state.sheet import Sheet
from itp.app.page.state.sheet_state import SheetState
from itp.app.page.state.source import FileSource
from itp.config import ModelConfig
from itp.errors import InputError
from itp.files import Table
from itp.files.table import get_source
from itp.locations import get_suffix
from itp.model import LocalTableModel, build_local_model, build_model
from itp.serialization import read_model, write_model
from itp.tasks.fitting import FittedState


class Document:
    """The sheets of one file that the user has opened, by name. `active` is the one that the page shows.

    `source` is a private copy of the file, so later changes to the original have no effect.
    """

    active: SheetState

    def __init__(self, source: FileSource, journal: Journal) -> None:
        self.source, self.journal = source, journal
        self.states: dict[str | None, SheetState] = {}
        self._is_replaying = False

    @property
    def edited_sheets(self) -> list[Sheet]:
        return [state.sheet for state in self.states.values() if any(state.sheet.edits.values())]

    @property
    def change_count(self) -> int:
        return sum(sheet.change_count for sheet in self.edited_sheets)

    @property
    def has_unsaved_changes(self) -> bool:
        return any(sheet.has_unsaved_changes for sheet in self.edited_sheets)

    @property
    def has_unsaved_work(self) -> bool:
        return any(state.has_unsaved_work for state in self.states.values())

    @property
    def download_name(self) -> str:
        if (table := self.active.sheet.table) is None:
            return self.source.name
        source = get_source(table)
        keeps_suffix = source.is_patchable and get_suffix(self.source.name)  # an .xls workbook is converted to .xlsx
        return self.source.make_output_name("edited", None if keeps_suffix else source.suffixes[0] or ".csv")

    def open_sheet(self, options: dict[str, Any], table: Table | None, config: ModelConfig) -> SheetState:
        """Activate a new state for `table`, which was read with `options`. It replaces any state of that sheet."""
        sheet_name = None if table is None else table.sheet_name

        def write_record(record: Record) -> None:
            if self.states.get(sheet_name) is not state:
                raise InputError("That sheet has been read again since.")
            self._write_record(record | {"sheet": sheet_name})

        state = SheetState(replace(self.source, options=options), Sheet(table, (), write_record), config)
        settings = {"kinds": state.kinds, "missing": state.missing}
        record = {"type": "open", "sheet": sheet_name, "options": options, "settings": settings}
        self._write_record(record | {"layout": _describe_layout(state.sheet)})
        self.states[sheet_name] = self.active = state
        self._write_drafts()
        return state

    def switch_sheet(self, sheet_name: str | None) -> None:
        self._write_record({"type": "switch", "sheet": sheet_name})
        self.active = self.states[sheet_name]

    def save_draft(self, state: SheetState, tab_id: str, draft: Draft) -> None:
        if any(draft.texts.values()):
            state.drafts[tab_id] = draft
        else:
            state.drafts.pop(tab_id, None)
        self._write_drafts()

    def save_model(self, state: SheetState) -> None:
        """Add the model of `state` to the journal, so that a restart need not fit or open it again."""
        assert state.model is not None
        with self.journal.use_directory() as directory:
            write_model(state.model.state, path := directory / f"model-{secrets.token_hex(4)}.itp")
            sync_directory(directory)
        state.sheet.write_record(
            {"type": "model", "file": path.name, "is_local": isinstance(state.model, LocalTableModel)}
        )

    def write_download(self, path: Path) -> list[str]:
        """Write the file with the edits of all sheets, mark them as downloaded, and return notices for the user."""
        with ExitStack() as locks:
            for state in self.states.values():
                locks.enter_context(state.sheet.lock)
            notices = write_sheets(self.edited_sheets or [self.active.sheet], path)
            for sheet in self.edited_sheets:
                try:
                    sheet.mark_downloaded()
                except InputError:  # a journal that cannot be written must not prevent the download
                    break
        return notices

    def replay_journal(self, config: ModelConfig) -> None:
        """Restore the states from the journal. Raises `InputError` if it is damaged."""
        self._is_replaying = True
        model_records = {}  # only the last model of each sheet is loaded
        for record in self.journal.read_records():
            sheet_name = record["sheet"]
            if record["type"] in ("open", "overrides", "model"):
                model_records[sheet_name] = record
            if record["type"] == "open":
                self._replay_open(record, config)
            elif record["type"] == "switch":
                self.switch_sheet(sheet_name)
            elif record["type"] != "model":
                self.states[sheet_name].replay_record(record)
        for sheet_name, record in model_records.items():
            if record["type"] == "model":
                self._replay_model(self.states[sheet_name], record)
        for item in self.journal.read_drafts():
            draft = Draft(item["texts"], set(item["done"]), item["focus"], item["sources"])
            self.states[item["sheet"]].drafts[item["tab"]] = draft
        self._is_replaying = False

    def _replay_open(self, record: Record, config: ModelConfig) -> None:
        source = replace(self.source, options=record["options"])
        table = source.read_table() if source.path else None
        state = self.open_sheet(source.options, table, replace(config, **record["settings"]))
        if _describe_layout(state.sheet) != record["layout"]:
            raise InputError("This version of itp reads the file differently from the version that edited it.")

    def _replay_model(self, state: SheetState, record: Record) -> None:
        assert self.journal.directory is not None
        fitted = read_model(self.journal.directory / record["file"], FittedState)
        is_local = record["is_local"]
        state.set_model(
            build_local_model(fitted, state.sheet.build_training_input()) if is_local else build_model(fitted)
        )

    def _write_record(self, record: Record) -> None:
        if not self._is_replaying:
            self.journal.append_record(record)

    def _write_drafts(self) -> None:
        if not self._is_replaying:
            self.journal.write_drafts(
                [
                    {"sheet": name, "tab": tab_id, **asdict(draft), "done": list(draft.done)}
                    for name, state in self.states.items()
                    for tab_id, draft in list(state.drafts.items())
                ]
            )


def _describe_layout(sheet: Sheet) -> list[Any]:
    """Return what the row indices and column names of the records depend on."""
    return [sheet.file_row_count, sheet.get_address(0), *sheet.frame.columns]
