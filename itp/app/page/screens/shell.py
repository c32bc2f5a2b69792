"""The header, the tabs and the progress bar around every screen."""

from pathlib import Path
from typing import Any

from nicegui import ui

from itp.app.page.screens import Page, Screen, add_box, add_button, add_text, set_aria_label
from itp.app.page.screens.changes import ChangesScreen
from itp.app.page.screens.columns import ColumnsScreen, PredictabilityScreen
from itp.app.page.screens.files import OfferList, TableOpener, WelcomeScreen, download_table
from itp.app.page.screens.fill import FillScreen
from itp.app.page.screens.forms import ClassifyScreen, NewRowScreen
from itp.app.page.screens.review import ReviewScreen
from itp.app.page.state.workspace import Workspace

ASSET_DIRECTORY = Path(__file__).parent
SCREENS: dict[str, type[Screen]] = {
    screen.name: screen
    for screen in (
        ColumnsScreen,
        PredictabilityScreen,
        NewRowScreen,
        FillScreen,
        ReviewScreen,
        ClassifyScreen,
        ChangesScreen,
    )
}
POLL_INTERVAL_SECONDS = 0.2  # for changes made by background tasks and other tabs


def add_assets() -> None:
    ui.add_css(ASSET_DIRECTORY / "page.css")
    ui.add_head_html(f"<script>{(ASSET_DIRECTORY / 'page.js').read_text('utf-8')}</script>")
    ui.colors(primary="#2457c5", negative="#b42318", warning="#f0b429")


class Shell(Page):
    def __init__(self, workspace: Workspace, max_bytes: int, tab_id: str) -> None:
        super().__init__(workspace, max_bytes, tab_id)
        self._refreshed_key: Any = None
        self._epoch: int | None = None  # at the last sync
        with self.root:
            self._opener = TableOpener(self)
            self._render_header()
            self._offers = OfferList(self)
            self._body = add_box("body")
            self._render_progress()
            ui.on("undo", self._undo_step)
            ui.on("typing", lambda event: self._set_typing(event.args))
            ui.timer(POLL_INTERVAL_SECONDS, self._poll_workspace)
        self.sync_view()

    def sync_view(self) -> None:
        workspace, state = self.workspace, self.workspace.active
        while workspace.notices and self.root.client.has_socket_connection:
            self.notify_user(workspace.notices.pop(0), "warning")
        self._update_progress()
        self._offers.refresh()
        if self._epoch != state.epoch:
            self._epoch, self._refreshed_key, self._update_pending = state.epoch, None, True
        rendered_key = (workspace.screen, SCREENS[workspace.screen].get_render_key(state))
        # The result of a background task must not replace a text box while the user types in it.
        is_deferred = self._is_typing and self.screen is not None and self.screen.state is state
        if self._rendered_key != rendered_key and not is_deferred:
            self._rendered_key, self._refreshed_key, self._update_pending = rendered_key, None, True
            self._is_typing = False
            has_content = workspace.sheet.names or (state.classify_form and workspace.screen == ClassifyScreen.name)
            self.screen = SCREENS[workspace.screen](self) if has_content else WelcomeScreen(self, self._opener)
            self._tabs.value = workspace.screen
            self._body.clear()
            with self._body:
                self.screen.render()
        refreshed_key = (
            workspace.sheet.version,
            state.fills.version,
            state.repairs.version,
            workspace.document.has_unsaved_changes,
            workspace.is_busy,
        )
        if self._refreshed_key != refreshed_key and self.screen:
            self._refreshed_key = refreshed_key
            self._update_header()
            self.screen.refresh()

    async def _poll_workspace(self) -> None:
        self.sync_view()
        if self._update_pending and not self.workspace.is_busy:
            self._update_pending = False
            await self.run_action()

    def _set_typing(self, is_typing: bool) -> None:
        self._is_typing = is_typing

    def _render_header(self) -> None:
        with ui.element("header").classes("top"):
            add_text("itp", "brand")
            with add_box("file"):
                self._name_label, self._size_label = (
                    add_text("", "truncated strong"),
                    add_text("", "truncated muted small"),
                )
            self._tabs = ui.tabs(value=None).props("no-caps dense inline-label active-color=primary align=left")
            with self._tabs.classes("grow"):
                self._badges = {}
                for name in SCREENS:
                    with ui.tab(name):
                        self._badges[name] = add_text("", "badge")
            self._tabs.on("update:model-value", lambda event: self._switch_screen(event.args))
            self._undo_button = set_aria_label(add_button("", self._undo_step, "undo", "flat round dense"), "Undo")
            self._opener.bind_trigger(add_button("Open", None, "folder_open", "flat"))
            self._download_button = add_button("Download", lambda: download_table(self), "download", "unelevated")

    def _update_header(self) -> None:
        document, state, sheet = self.workspace.document, self.workspace.active, self.workspace.sheet
        self._name_label.text = document.source.name if sheet.names else ""
        row_count = sheet.file_row_count + len(sheet.get_added_rows())
        size = (
            f"{sheet.numbers.format_count(row_count, 'row')}, {sheet.numbers.format_count(len(sheet.names), 'column')}"
        )
        self._size_label.text = size if sheet.names else ""
        self._tabs.style(f"visibility: {'visible' if sheet.names or state.classify_form else 'hidden'}")
        for screen, badge_count in (
            (FillScreen, len(state.fills)),
            (ReviewScreen, len(state.repairs) + len(state.repairs.list_causes())),
            (ChangesScreen, document.change_count),
        ):
            self._badges[screen.name].text = sheet.numbers.format_count(badge_count) if badge_count else ""
        self._badges[ChangesScreen.name].classes(replace="badge unsaved" if document.has_unsaved_changes else "badge")
        self._undo_button.enabled = bool(sheet.history)
        self._undo_button.props["title"] = f"Undo {sheet.history[-1].label} (Ctrl+Z)" if sheet.history else ""
        self._undo_button.visible = self._download_button.visible = bool(sheet.names)

    def _render_progress(self) -> None:
        with add_box("progress").props("role=status") as self._progress:
            self._task_label = add_text("", "truncated")
            self._progress_bar = ui.linear_progress(show_value=False, size="8px").props("rounded")
            add_button("Cancel", self._cancel_task, variant="flat")

    def _update_progress(self) -> None:
        task = self.workspace.task
        self._progress.visible = self.workspace.is_busy
        if task and task.is_running:
            self._task_label.text = task.label + ("" if task.fraction_done is None else f": {task.fraction_done:.0%}")
            self._progress_bar.value = round(task.fraction_done or 0, 2)
            if self._progress_bar.props.get("indeterminate") != (not task.fraction_done):
                self._progress_bar.props["indeterminate"] = not task.fraction_done

    def _cancel_task(self) -> None:
        self.workspace.cancel_task()
        self._update_pending = False
        self.sync_view()

    async def _switch_screen(self, name: str) -> None:
        if name in SCREENS:
            self.workspace.screen, self._is_typing = name, False
            self.sync_view()
            await self._poll_workspace()

    async def _undo_step(self) -> None:
        undone: list[str | None] = []
        if await self.run_action(lambda: undone.append(self.workspace.sheet.undo_step())):
            self.notify_user(f"Undid {undone[0]}." if undone[0] else "Nothing to undo.")
