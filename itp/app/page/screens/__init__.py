"""The NiceGUI screens: their `Page` and `Screen` base classes, and the shared widgets, which page.css styles.

To prevent injection, file content goes only into labels and values, never into markup.
"""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from nicegui import run, ui

from itp.app.page.state.proposals import CellProposals
from itp.app.page.state.sheet_state import SheetState
from itp.app.page.state.source import strip_cli_hints
from itp.app.page.state.workspace import Workspace
from itp.errors import InputError

EMPTY_LABEL = "(empty)"
MAX_FOREGROUND_CELLS = 2000  # larger updates run as a background task with a progress bar


def add_box(classes: str = "") -> ui.element:
    return ui.element("div").classes(classes)


def add_text(content: object, classes: str = "") -> ui.label:
    return ui.label(str(content)).classes(classes)


def add_truncated_text(content: object, classes: str = "") -> ui.label:
    """Add a single-line label, with the full text as its tooltip."""
    label = add_text(content, f"truncated {classes}")
    label.props["title"] = str(content)
    return label


def add_heading(title: str, subtitle: str = "") -> ui.label:
    with add_box("grow heading"):
        label = add_text(title, "title").props("role=heading aria-level=2")
        if subtitle:
            add_text(subtitle, "muted")
    return label


def add_button(label: str, on_click: Any = None, icon: str | None = None, variant: str = "outline") -> ui.button:
    """Add a button. `variant` is "unelevated" for the primary action, "outline" or "flat"."""
    return ui.button(label, on_click=on_click, icon=icon).props(f"no-caps no-wrap {variant}")


def set_aria_label(element: Any, name: str) -> Any:
    """Set the accessible name of `element`, and return the element."""
    element.props["aria-label"] = name
    return element


def add_select(options: Any, value: Any, on_change: Any = None, label: str | None = None) -> ui.select:
    return ui.select(options, value=value, label=label, on_change=on_change).props("dense outlined options-dense")


def add_input(value: str = "", label: str | None = None, placeholder: str | None = None) -> ui.input:
    return ui.input(label, value=value, placeholder=placeholder).props("dense outlined autocomplete=off")


def add_meter(fraction: float, classes: str = "") -> None:
    with add_box(f"meter {classes}"):
        add_box().style(f"width: {min(max(fraction, 0), 1):.1%}")


def show_notification(message: str, kind: Any = None) -> None:
    """Show a notification. One with a `kind` has a close button and a longer timeout."""
    ui.notify(
        message,
        type=kind,
        multi_line=len(message) > 90,
        close_button="OK" if kind else False,
        timeout=15_000 if kind else 3000,
    )


class Page:
    """One browser tab's view of the workspace."""

    def __init__(self, workspace: Workspace, max_bytes: int, tab_id: str) -> None:
        self.workspace, self.max_bytes, self.tab_id = workspace, max_bytes, tab_id
        self.screen: Screen | None = None
        self.columns_page = 1  # kept here, as each override re-renders the screen
        # The parent of dialogs and notifications, because the button that opens one may be deleted first.
        self.root = add_box("page")
        self._rendered_key: Any = None  # the (screen name, render key) last rendered
        self._is_typing = False  # whether the focused text box of the screen has unconfirmed text
        self._update_pending = False  # update the screen's proposals once no task is running
        self._action_lock = asyncio.Lock()

    def sync_view(self) -> None:
        """Render whatever has changed in the workspace."""
        raise NotImplementedError

    def force_render(self) -> None:
        self._rendered_key, self._is_typing = None, False
        self.sync_view()

    async def run_action(self, action: Callable[[], Any] = lambda: None) -> bool:
        """Run `action` on a worker thread after earlier actions, then sync. Return False on an `InputError`."""
        async with self._action_lock:
            try:
                await run.io_bound(action)
                await self._update_proposals()
            except InputError as error:
                self.notify_user(strip_cli_hints(error), "negative")
                return False
            except Exception as error:
                self.notify_user(f"That failed: {error!r}. Your changes are kept.", "negative")
                raise
            finally:
                self.sync_view()
        return True

    async def wait_for_actions(self) -> None:
        """Return once the actions that were requested earlier have finished."""
        async with self._action_lock:
            pass

    def notify_user(self, message: str, kind: str | None = None) -> None:
        with self.root:
            show_notification(message, kind)

    def create_dialog(self) -> ui.dialog:
        with self.root:
            dialog = ui.dialog()
        return dialog.on("hide", dialog.delete)

    async def _update_proposals(self) -> None:
        self.sync_view()
        screen = self.screen
        proposals = screen.get_proposals() if screen else None
        self._update_pending = self.workspace.is_busy
        if screen is None or proposals is None or not proposals.is_stale:
            return
        if proposals.stale_cell_count <= MAX_FOREGROUND_CELLS:
            await run.io_bound(proposals.update)
        elif not self._update_pending:
            self.workspace.start_task(screen.progress_label, proposals.update)


class Screen:
    """`render` runs once per render key; `refresh` runs after it and after every change."""

    name: ClassVar[str]
    progress_label: ClassVar[str] = ""  # shown while the proposals are updated

    def __init__(self, page: Page) -> None:
        self.page, self.workspace = page, page.workspace
        self.state, self.sheet = page.workspace.active, page.workspace.sheet
        self.numbers = self.sheet.numbers

    @classmethod
    def get_render_key(cls, state: SheetState) -> Hashable:
        """Return a value that changes when `refresh` does not suffice. Rendering resets the browser's input state."""
        return state.epoch

    def render(self) -> None:
        raise NotImplementedError

    def refresh(self) -> None:
        pass

    def get_proposals(self) -> CellProposals | None:
        return None

    def add_fit_button(self, label: str = "Learn the table") -> ui.button:
        return add_button(label, lambda: self.page.run_action(self.workspace.fit_model), "school", "unelevated")

    def render_fit_prompt(self, description: str) -> None:
        with add_box("blank"):
            ui.icon("school")
            add_text("First, itp has to learn this table", "title")
            add_text(description, "muted")
            self.add_fit_button()
