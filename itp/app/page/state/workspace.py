"""All state of one run of the page: the open file, the background task, and the unsaved work of earlier runs.

It lives in the server, so it survives a reload.
"""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from itp.app.page.state.background import BackgroundTask, ProgressCallback
from itp.app.page.state.classify import ClassifyForm
from itp.app.page.state.document import Document
from itp.app.page.state.fills import Recovery, recover_columns
from itp.app.page.state.journal import Journal, Record, find_journals
from itp.app.page.state.sheet import Sheet
from itp.app.page.state.sheet_state import SheetState, select_column_settings
from itp.app.page.state.source import FileSource, strip_cli_hints
from itp.config import ModelConfig
from itp.errors import ErrorCode, InputError
from itp.estimators.supervised import TableClassifier
from itp.files import Table
from itp.files.database import get_snapshot
from itp.files.table import get_source
from itp.model import LocalTableModel, TableModel

CLOSE_TIMEOUT_SECONDS = 5
NO_FILE_NAME = "new-rows.csv"


class Workspace:
    """The page's state. It starts with `source` open, whose content is `table`, or else with no file.

    Journals are kept under `journal_root`, which defaults to a temporary directory.
    """

    document: Document
    screen: str
    offers: dict[Path, Record]  # the header of each journal that the user may restore, by directory

    def __init__(
        self,
        temp_directory: Path,
        config: ModelConfig,
        model: TableModel | None = None,
        classifier: TableClassifier | None = None,
        *,
        source: FileSource | None = None,
        table: Table | None = None,
        journal_root: Path | None = None,
    ) -> None:
        self.temp_directory = temp_directory  # for uploads and downloads
        self.journal_root = journal_root or self.make_temp_path()
        self.config = config  # `kinds` and `missing` are those of the command line
        self._saved_model, self._saved_classifier = model, classifier  # used for each table that is opened
        self.task: BackgroundTask | None = None
        self.notices: list[str] = []
        self._set_document(self._load_document(source or FileSource(None, NO_FILE_NAME), table))

    @property
    def active(self) -> SheetState:
        return self.document.active

    @property
    def sheet(self) -> Sheet:
        return self.active.sheet

    @property
    def is_busy(self) -> bool:
        return self.task is not None and self.task.is_running

    def make_temp_path(self, suffix: str = "") -> Path:
        """Return a new, unused path in `temp_directory`."""
        return Path(tempfile.mkdtemp(dir=self.temp_directory)) / f"file{suffix}"

    def list_discarded(self, source: FileSource, table: Table) -> list[SheetState]:
        """Return the states that `open_table` would discard."""
        states = self.document.states
        if not self._is_open(source):
            return list(states.values())
        state = states.get(table.sheet_name)
        return [state] if state and _drop_sheet(state.source.options) != _drop_sheet(source.options) else []

    def open_table(self, source: FileSource, table: Table) -> None:
        """Show `table`, which is another file or a sheet of the open one. Confirm `list_discarded` first."""
        if not self._is_open(source):
            self._replace_document(self._load_document(source, table))
        elif discarded := self.list_discarded(source, table):
            self.cancel_task()
            self._open_sheet(self.document, source, table, self._make_fit_config(discarded[0]))
        elif table.sheet_name in self.document.states:
            self.document.switch_sheet(table.sheet_name)
        else:
            self._open_sheet(self.document, source, table, self.config)

    def open_model(self, model: TableModel | TableClassifier) -> None:
        """Use a saved model or classifier, for the active sheet and for the tables that are opened later."""
        if isinstance(model, TableModel):
            if self.sheet.table is None and not self.document.has_unsaved_work:  # drops the last model's columns
                self._saved_model = None
                self.discard_changes()
            try:
                self.active.set_model(model)
            except InputError as error:
                raise InputError(f"That model does not fit this table. {error}", code=error.code) from error
            self.cancel_task()
            self._saved_model, self.screen = model, "New row"
            self.document.save_model(self.active)
        else:
            self.active.set_classify_form(ClassifyForm(model, self.sheet))
            self._saved_classifier, self.screen = model, "Classify"

    def restore_journal(self, directory: Path) -> None:
        """Replace the open file with the unsaved work in `directory`, which is one of `offers`."""
        self._replace_document(self._restore_document(directory))

    def discard_journal(self, directory: Path) -> None:
        self.offers.pop(directory, None)
        Journal.from_directory(directory).close(remove=True)

    def discard_changes(self) -> None:
        """Open the file again without its changes, and remove its journal."""
        state = self.active
        document = self._create_document(state.source, state.sheet.table)
        self._open_sheet(document, state.source, state.sheet.table, self._make_fit_config(state))
        self._replace_document(document)

    def override_column(self, name: str, kind: str | list[str] | None = None, missing: list[str] | None = None) -> None:
        """Override a column of the active sheet, and discard the models fitted without that."""
        state = self.active
        state.override_column(name, kind, missing)
        self.cancel_task()
        if state.classify_form and state.classify_form.classifier is not self._saved_classifier:
            state.set_classify_form(None)

    def set_effort(self, effort: str) -> None:
        self.config = replace(self.config, effort=effort)

    def fit_model(self) -> None:
        document, state = self.document, self.active

        def fit(progress: ProgressCallback) -> TableModel:
            model = LocalTableModel()
            model.config = replace(self._make_fit_config(state), progress=progress)
            return model.fit(state.sheet.build_training_input())

        def on_result(model: TableModel) -> None:
            state.set_model(model)
            self.screen = "Predictability" if self.screen == "Columns" and state is self.active else self.screen
            document.save_model(state)

        self.start_task("Learning the table", fit, on_result)

    def start_recovery(self, source: Table | TableModel) -> None:
        state, config = self.active, self.config

        def on_result(recovery: Recovery) -> None:
            if recovery.unpredictable:
                self.notices.append(f"Cannot be predicted, so left out: {', '.join(recovery.unpredictable)}.")
            elif not recovery.cells:
                self.notices.append("Nothing to recover: none of that file's columns is absent or wholly blank here.")
            state.add_recovery(recovery)

        if not isinstance(source, TableModel):
            # The settings from the command line may name columns that only the reference has.
            names = list(source.frame.columns)
            kinds = select_column_settings({**(config.kinds or {}), **state.kinds}, names)
            missing = select_column_settings({**(config.missing or {}), **state.missing}, names)
            config = replace(config, kinds=kinds, missing=missing)
        self.start_task(
            "Recovering columns",
            lambda progress: recover_columns(state.sheet, source, replace(config, progress=progress)),
            on_result,
        )

    def fit_classifier(self, label: str, method: str) -> None:
        state = self.active

        def fit(progress: ProgressCallback) -> ClassifyForm:
            return ClassifyForm.fit(state.sheet, label, method, self._make_fit_config(state))

        self.start_task(f"Learning to classify {label}", fit, state.set_classify_form)

    def start_task(
        self, label: str, job: Callable[[ProgressCallback], Any], on_result: Callable[[Any], None] = lambda _: None
    ) -> None:
        if self.task and self.task.is_running:
            raise InputError(
                f"{self.task.label} is still under way. Wait for it, or cancel it.", code=ErrorCode.LIMIT_EXCEEDED
            )
        self.task = BackgroundTask(label, job, on_result, self.notices.append)

    def cancel_task(self) -> None:
        if self.task:
            self.task.cancel()

    def close(self) -> None:
        """Stop the task, and remove the journal unless it holds work that is not downloaded."""
        self.cancel_task()
        if self.task:  # a thread that is inside torch at interpreter exit aborts the process
            self.task.wait(CLOSE_TIMEOUT_SECONDS)
        self.document.journal.close(remove=not self.document.has_unsaved_work)

    def _make_fit_config(self, state: SheetState) -> ModelConfig:
        return replace(self.config, kinds=state.kinds, missing=state.missing)

    def _is_open(self, source: FileSource) -> bool:
        return source.path is not None and source.path == self.document.source.path

    def _replace_document(self, document: Document) -> None:
        self.cancel_task()
        self.document.journal.close(remove=True)
        self._set_document(document)

    def _set_document(self, document: Document) -> None:
        state = document.active
        self.document = document
        self.screen = "New row" if state.model else "Classify" if state.classify_form else "Columns"
        # Whoever can open the page can restore an offer, so work from other directories is not offered.
        self.offers = {
            directory: header
            for directory, header in find_journals(self.journal_root).items()
            if header["working_directory"] == str(Path.cwd())
        }

    def _load_document(self, source: FileSource, table: Table | None) -> Document:
        """Return the document of `source`, with the unsaved work of an earlier run on the same content."""
        if table is not None and get_snapshot(table):  # a database changes, so its rows are edited as a Parquet file
            (path := self.make_temp_path(".parquet")).write_bytes(get_source(table).data)
            options = {name: value for name, value in source.options.items() if name == "text_columns"}
            source = FileSource(path, f"{source.options.get('table', 'table')}.parquet", options)
            table = source.read_table()
        document = self._create_document(source, table)
        for directory, header in find_journals(self.journal_root).items():
            if table is not None and header["identity"] == document.journal.header["identity"]:
                try:
                    return self._restore_document(directory)
                except InputError as error:
                    self.notices.append(str(error))
        self._open_sheet(document, source, table, self.config)
        return document

    def _create_document(self, source: FileSource, table: Table | None) -> Document:
        """Return a document that has no sheet yet, and reads from its own copy of `source`."""
        settings = (source.name, sorted(source.options.items()), self.config.kinds, self.config.missing)
        identity, path = hashlib.sha256(repr(settings).encode()), None
        if table is not None:
            data = source.path.read_bytes() if source.path and source.path.is_file() else get_source(table).data
            path = self.make_temp_path("".join((source.path or Path(source.name)).suffixes))
            path.write_bytes(data)
            identity.update(data)
        header = {"name": source.name, "identity": identity.hexdigest(), "working_directory": str(Path.cwd())}
        return Document(replace(source, path=path), Journal(self.journal_root, header, path))

    def _restore_document(self, directory: Path) -> Document:
        journal = Journal.from_directory(directory)
        document = Document(FileSource(journal.source_path, journal.header["name"]), journal)
        try:
            document.replay_journal(self.config)
        except InputError as error:
            journal.close(remove=False)
            raise InputError(f"The unsaved work in {directory} cannot be restored, and is kept. {error}") from error
        for state in document.states.values():
            self._use_saved_models(state)
        restored = document.active.sheet.numbers.format_count(document.change_count, "change")
        self.notices.append(f"Restored your work on {document.source.name} from an earlier run, with {restored}.")
        return document

    def _open_sheet(self, document: Document, source: FileSource, table: Table | None, config: ModelConfig) -> None:
        self._use_saved_models(document.open_sheet(source.options, table, config))

    def _use_saved_models(self, state: SheetState) -> None:
        if self._saved_model:
            try:
                state.set_model(self._saved_model)
            except InputError as error:
                self.notices.append(f"The saved model is not used for this table. {strip_cli_hints(error)}")
        if self._saved_classifier:
            state.set_classify_form(ClassifyForm(self._saved_classifier, state.sheet))


def _drop_sheet(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "sheet"}
