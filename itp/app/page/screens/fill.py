"""The Fill screen: the grid, in which cells are edited and proposed values are accepted or skipped."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from nicegui import run, ui

from itp.app.page.routes import GridRequest
from itp.app.page.screens import (
    EMPTY_LABEL,
    Screen,
    add_box,
    add_button,
    add_select,
    add_text,
    add_truncated_text,
    set_aria_label,
)
from itp.app.page.screens.files import FilePicker, read_reference
from itp.app.page.state.fills import FillProposals
from itp.app.page.state.grid import CHANGED, LOCKED, PROPOSED, REJECTED, GridQuery
from itp.app.page.state.sheet import CellKey
from itp.app.page.state.sheet_state import SheetState
from itp.app.page.state.source import FileSource

ROW_FILTER_LABELS = {"all": "All rows", "proposed": "With proposals", "changed": "Changed"}
BLANK_POLICY_LABELS = {"auto": "Fill real gaps", "fill": "Fill every blank", "keep": "Fill only ? cells"}
BLOCK_CELLS = 3000  # per request
WIDTH_SAMPLE_ROWS = 20
MAX_LISTED_COLUMNS = 100
DEFAULT_THRESHOLD_PERCENT = 90


class FillScreen(Screen):
    name = "Fill"
    progress_label = "Looking for gaps"
    _grid: ui.aggrid
    _column_layout: tuple[list[str], bool]

    @classmethod
    def get_render_key(cls, state: SheetState) -> Hashable:
        return state.id  # the grid holds the open editor, the filters, the sort and the scroll position

    @property
    def _fills(self) -> FillProposals:
        return self.state.fills

    @property
    def _names(self) -> list[str]:
        return self.state.grid.list_column_names()

    def get_proposals(self) -> FillProposals:
        return self._fills

    def render(self) -> None:
        self._controls_epoch: int | None = None
        self._sidebar_key: Any = None  # what the sidebar shows
        self._selected_cell: CellKey | None = None
        self._filter_column: str | None = None  # the column whose proposals are shown
        self._query = GridQuery()  # of the rows that the grid shows
        with add_box("line wrap"):
            self._filter_toggle = (
                ui.toggle(ROW_FILTER_LABELS, value="all").props("no-caps unelevated dense").classes("row-filter")
            )
            self._filter_toggle.on("update:model-value", lambda: self._set_row_filter(self._filter_toggle.value), [])
            self._count_label = add_text("", "muted grow")
            self._model_controls = add_box("contents")
            add_button("Add rows", self._prompt_rows, "content_paste", "flat")
            if self.sheet.table is not None:
                recover_button = add_button("Recover a lost column", None, "restore")
                recover_button.props["title"] = (
                    "Choose an older file that still has the column, or a model saved from one"
                )
                FilePicker(self.page, self._recover_columns, "reference").bind_trigger(recover_button)
        with add_box("split fills"):
            with add_box("stack"):
                self._render_grid()
                self._details_panel = add_box("card line details")
            with add_box("card list side proposals"):
                with add_box("pad stack"):
                    self._summary_panel = add_box("stack")
                    self._render_threshold()
                self._column_list = add_box()

    def refresh(self) -> None:
        if self._controls_epoch != self.state.epoch:
            self._controls_epoch = self.state.epoch
            self._render_model_controls()
        names, has_confidence = self._get_column_layout()
        # The confidence column stays while a new model's proposals are computed, as the rows may be sorted by it.
        if self._column_layout != (layout := (names, has_confidence or self._column_layout[1])):
            self._column_layout = layout
            self._grid.run_grid_method("setGridOption", "columnDefs", self._define_columns())
        self._grid.run_grid_method("refreshInfiniteCache")
        self._render_sidebar()
        self._render_details()

    def _render_model_controls(self) -> None:
        self._model_controls.clear()
        with self._model_controls:
            if self.state.model:
                add_select(BLANK_POLICY_LABELS, self._fills.blanks, self._set_blank_policy, "Blanks").classes("narrow")
            if self._fills.can_plot:
                add_button("Plot", self._show_plots, "show_chart", "flat")

    def _get_column_layout(self) -> tuple[list[str], bool]:
        """Return the column names, and whether there is a confidence column to sort by."""
        fills = self._fills
        return self.sheet.names, bool(fills.recovery.cells or (fills.model and fills.has_results))

    def _define_columns(self) -> list[dict[str, Any]]:
        sheet, rows = self.sheet, range(min(self.sheet.row_count, WIDTH_SAMPLE_ROWS))
        names, has_confidence = self._column_layout
        column_ids = {name: str(index) for index, name in enumerate(self._names)}
        columns: list[dict[str, Any]] = [
            {
                "field": "name",
                "headerName": "row" if sheet.table is None else sheet.table.row_unit,
                "initialWidth": 24 + 8 * max(len(str(sheet.row_count)), 4),
                "pinned": "left",
                "cellClass": "row-name",
            }
        ]
        for name in names:
            max_length = max([len(name) + 1, *(len(sheet.get_text(row, name)) for row in rows)])
            numeric = "number" if sheet.get_converter(name).value_type == "number" else None
            style = {"initialWidth": min(max(22 + 7 * max_length, 80), 260), "cellClass": numeric}
            columns.append({"colId": column_ids[name], "headerName": name, "type": "data"} | style)
        if has_confidence:
            confidence = {"field": "confidence", "headerName": "Sure"}
            style = {"initialWidth": 72, "pinned": "left", "cellClass": "confidence"}
            columns.append(confidence | style | {"sortable": True, "sortingOrder": ["desc", "asc", None]})
        return columns

    def _render_grid(self) -> None:
        self._column_layout = self._get_column_layout()
        columns = self._define_columns()
        states = {"proposed": PROPOSED, "changed": CHANGED, "locked": LOCKED, "rejected": REJECTED}
        data_column_type = {
            ":valueGetter": "itp.grid.getValue",
            ":valueSetter": "itp.grid.requestEdit",
            ":valueFormatter": "itp.grid.getText",
            ":editable": f"cell => cell.data && itp.grid.getState(cell) !== '{LOCKED}'",
            ":suppressKeyboardEvent": "itp.grid.handleKey",
            "cellClassRules": {
                f":{name}": f"cell => itp.grid.getState(cell) === '{key}'" for name, key in states.items()
            },
            ":cellEditorSelector": "itp.grid.selectEditor",
            "sortable": True,
            "filter": "agTextColumnFilter",
            "filterParams": {"filterOptions": ["contains"], "maxNumConditions": 1, "debounceMs": 100},
            "floatingFilter": True,
            "floatingFilterComponentParams": {"filterPlaceholder": "filter"},
            "suppressFloatingFilterButton": True,
            "suppressHeaderFilterButton": True,
        }
        options = {
            "columnDefs": columns,
            "columnTypes": {"data": data_column_type},
            "defaultColDef": {"sortable": False, "suppressMovable": True, "cellDataType": False},
            "rowModelType": "infinite",
            ":datasource": "itp.grid.datasource",
            "cacheBlockSize": min(max(BLOCK_CELLS // len(columns), 25), 200),
            "maxBlocksInCache": 6,
            "rowHeight": 28,
            "headerHeight": 32,
            "suppressMultiSort": True,
            "animateRows": False,
            "enterNavigatesVerticallyAfterEdit": True,
            "stopEditingWhenCellsLoseFocus": True,
            ":onCellFocused": "itp.grid.handleFocus",
        }
        self._grid = grid = ui.aggrid(options, auto_size_columns=False).classes("grid")
        grid.options["context"] = {"id": grid.id, "opened": self.state.id, "show": "all", "column": None} | states
        grid.on("listed", lambda event: self._update_listing(*event.args))
        grid.on("selected", lambda event: self._select_cell(self._make_cell_key(*event.args)))
        grid.on("accept", lambda event: self._accept_cells([self._make_cell_key(*event.args)]))
        grid.on("skip", lambda event: self._dismiss_cell(self._make_cell_key(*event.args)))
        grid.on("discard", lambda event: self._discard_text(self._make_cell_key(*event.args)))
        grid.on("dropped", lambda event: self._report_dropped_keys(event.args))
        grid.on("edit", lambda event: self._edit_cell(*event.args))
        grid.on("pasted", lambda event: self._paste_text(*event.args))

    def _render_threshold(self) -> None:
        with add_box("line tight") as self._threshold_line:
            self._threshold = ui.number(
                "At least", value=DEFAULT_THRESHOLD_PERCENT, min=0, max=100, suffix="% sure", step=5
            )
            self._threshold.props("dense outlined").classes("grow").on_value_change(self._update_threshold_button)
            self._threshold_button = add_button("", lambda: self._accept_cells(self._list_confident_cells()))

    def _render_sidebar(self) -> None:
        """Show the proposals of the rows that pass the filters. No button accepts a hidden one."""
        fills, cells = self._fills, self.state.grid.list_proposed_cells(self._query)
        hidden_count, counts = len(fills) - len(cells), Counter(name for _, name in cells)
        self._threshold_line.visible = bool(cells)
        self._update_threshold_button()
        key = (self.state.epoch, counts, hidden_count, list(fills.pending), fills.has_results, self.workspace.is_busy)
        if key == self._sidebar_key:
            return  # a click on a button that is being replaced would be lost
        self._sidebar_key = key
        self._summary_panel.clear()
        with self._summary_panel:
            if len(fills):
                add_text(
                    self.numbers.format_count(len(cells), "proposal") + " in these rows" * (hidden_count > 0), "title"
                )
                if hidden_count > 0:
                    add_text(
                        f"{self.numbers.format_count(hidden_count)} more in rows that the filter hides.", "muted small"
                    )
                label = f"Accept these {self.numbers.format_count(len(cells))}" if hidden_count > 0 else "Accept all"
                add_button(label, lambda: self._accept_shown_cells(), "done_all", "unelevated").visible = bool(cells)
            elif fills.model is None:
                add_text("No proposals yet", "title")
                add_text("Once itp has learned the table, it proposes a value for each gap.", "muted")
                self.add_fit_button()
            elif fills.has_results:
                add_text("Nothing to fill", "title")
                add_text("Type ? in a cell to have it predicted.", "muted")
            elif not self.workspace.is_busy:
                add_button("Look for gaps", lambda: self.page.run_action(), "search", "unelevated")
            if fills.model and fills.has_results and fills.blanks == "auto":
                add_text("A blank stays if it may be intended, as an unticked box is.", "muted small")
        self._column_list.clear()
        for name in list(fills.pending)[:MAX_LISTED_COLUMNS]:
            with self._column_list, add_box("item"):
                with add_box("link").on("click", lambda name=name: self._set_row_filter("proposed", name)):
                    add_truncated_text(name, "strong")
                    add_text(fills.describe_quality(name), "muted small")
                button = add_button(
                    f"Accept {self.numbers.format_count(counts[name])}",
                    partial(self._accept_shown_cells, name),
                    variant="flat",
                )
                set_aria_label(button.props("dense"), f"Accept {name}").set_enabled(counts[name] > 0)

    def _list_confident_cells(self) -> list[CellKey]:
        percent = self._threshold.value
        return [] if percent is None else self.state.grid.list_proposed_cells(self._query, percent / 100)

    def _update_threshold_button(self) -> None:
        count = len(self._list_confident_cells())
        self._threshold_button.text, self._threshold_button.enabled = (
            f"Accept {self.numbers.format_count(count)}",
            count > 0,
        )

    def _render_details(self, reason: str = "") -> None:
        cell = self._selected_cell if self._selected_cell and self._selected_cell[0] < self.sheet.row_count else None
        self._details_panel.clear()
        with self._details_panel:
            if cell and cell in self.state.grid.get_rejected_texts():
                add_truncated_text(self.sheet.get_text(*cell) or EMPTY_LABEL, "chip")
                add_text("The cell still has this value. Enter corrects your text, and Esc discards it.", "grow muted")
            elif cell and (proposal := self._fills.get(cell)):
                add_truncated_text(
                    self.sheet.get_converter(cell[1]).format_value(proposal.value) or EMPTY_LABEL, "chip proposed"
                )
                add_text(reason, "grow small clamp").props["title"] = reason
                add_button("Accept", lambda: self._accept_cells([cell]), "done", "unelevated")
                add_button("Skip", lambda: self._dismiss_cell(cell), variant="flat")
            elif cell and (change := self.sheet.edits[cell[1]].get(cell[0])):
                add_truncated_text(self.sheet.get_text(*cell) or EMPTY_LABEL, "chip changed")
                add_truncated_text(
                    f"{change.origin.capitalize()}. The file has: {self.sheet.get_original_text(*cell) or EMPTY_LABEL}",
                    "grow muted",
                )
            else:
                add_text("proposed", "chip proposed")
                add_text("accepted", "chip changed")
                key_help = "Click a proposal for its reason; Space accepts it, Delete skips it. Type or paste to edit."
                add_text(f"{key_help} Filter with text, =exact or >5.", "grow muted small")

    def _make_cell_key(self, row: int, column: int | str) -> CellKey:
        return row, self._names[int(column)]

    def _set_row_filter(self, row_filter: str, name: str | None = None) -> None:
        self._filter_toggle.value, self._filter_column = row_filter, name
        column = "null" if name is None else self._names.index(name)
        self.page.root.client.run_javascript(f"itp.grid.setRowFilter({self._grid.id}, '{row_filter}', {column})")

    def _update_listing(self, request: dict[str, Any], row_count: int) -> None:
        if self._query != (query := GridRequest(**request).to_query(self._names)):
            self._query = query
            self._render_sidebar()
        self._count_label.text = self.numbers.format_count(row_count, "row") + (
            "" if self._filter_column is None else f" with a proposal for {self._filter_column}"
        )

    async def _select_cell(self, cell: CellKey) -> None:
        self._selected_cell = cell
        reason = await run.io_bound(self._fills.explain_cell, cell)
        if self._selected_cell == cell and not self._details_panel.is_deleted:
            self._render_details(reason)

    async def _accept_cells(self, cells: list[CellKey]) -> None:
        await self.page.run_action(lambda: self._fills.accept_cells(cells))
        if self._filter_column is not None and self._filter_column not in self._fills.pending:
            self._set_row_filter("proposed" if len(self._fills) else "all")

    async def _accept_shown_cells(self, only_column: str | None = None) -> None:
        cells = self.state.grid.list_proposed_cells(self._query)
        await self._accept_cells([cell for cell in cells if only_column in (None, cell[1])])

    async def _dismiss_cell(self, cell: CellKey) -> None:
        await self.page.run_action(lambda: self._fills.dismiss_cell(cell))

    async def _edit_cell(self, row: int, column: int, text: str) -> None:
        await self._run_cell_action(lambda: self.state.grid.edit_cell(self._make_cell_key(row, column), text))

    async def _discard_text(self, cell: CellKey) -> None:
        await self._run_cell_action(lambda: self.state.grid.discard_rejected_text(cell))

    async def _run_cell_action(self, action: Callable[[], None]) -> None:
        """Run `action`, and also refresh if only the rejected texts change, which the sheet's version ignores."""
        rejected_texts = self.state.grid.get_rejected_texts()
        await self.page.run_action(action)
        if (rejected_texts or self.state.grid.get_rejected_texts()) and not self._grid.is_deleted:
            self.refresh()

    def _report_dropped_keys(self, text: str) -> None:
        self.page.notify_user(f"{text!r} was not entered, because its row had not loaded.", "warning")

    async def _paste_text(self, start: int, column: int, text: str) -> None:
        query, name = self._query, self._names[column]
        await self._run_paste(lambda: self.state.grid.paste_text(query, start, name, text))

    async def _prompt_rows(self) -> None:
        async def append_rows() -> None:
            if await self._run_paste(lambda: self.state.grid.append_text(textarea.value)):
                dialog.close()

        with self.page.create_dialog() as dialog, add_box("card dialog"):
            add_text("Add rows", "title")
            add_text(
                "Copy rows in a spreadsheet, with the columns in this table's order, and paste them here.", "muted"
            )
            textarea = set_aria_label(ui.textarea().props("outlined dense rows=8 autofocus wrap=off"), "Pasted rows")
            with add_box("line end"):
                add_button("Cancel", dialog.close, variant="flat")
                add_button("Add", append_rows, variant="unelevated")
        dialog.open()

    async def _run_paste(self, paste: Callable[[], None]) -> bool:
        await self.page.wait_for_actions()
        row_count = len(self.sheet.get_added_rows())
        succeeded = await self.page.run_action(paste)
        if (added_count := len(self.sheet.get_added_rows()) - row_count) > 0:
            self.page.notify_user(f"Added {self.numbers.format_count(added_count, 'row')} at the end of the table.")
        return succeeded

    async def _show_plots(self) -> None:
        path = self.workspace.make_temp_path(".html")
        if not await self.page.run_action(lambda: self._fills.write_plots(path)):
            return
        if not path.exists():
            self.page.notify_user("No series has a predicted number. Type ? in a cell to have it predicted.")
            return
        with self.page.create_dialog() as dialog, add_box("card dialog plots"):
            # The sandbox keeps the markup, which holds escaped text from the file, apart from the page.
            ui.element("iframe").props.update(sandbox="", title="Plots", srcdoc=path.read_text("utf-8"))
            with add_box("line end"):
                add_button("Close", dialog.close, variant="flat")
        dialog.open()

    async def _set_blank_policy(self, event: Any) -> None:
        await self.page.run_action(lambda: self.state.set_blank_policy(event.value))

    async def _recover_columns(self, source: FileSource) -> None:
        assert self.sheet.table is not None
        if source.is_model:
            await self.page.run_action(lambda: self.workspace.start_recovery(source.load_model()))
        elif (reference := await read_reference(self.page, source, self.sheet.table.sheet_name)) is not None:
            await self.page.run_action(lambda: self.workspace.start_recovery(reference))
