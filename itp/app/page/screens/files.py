"""Uploading, opening and downloading files, and restoring the unsaved work of earlier runs."""

import datetime as dt
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from nicegui import run, ui
from nicegui.events import UploadEventArguments

from itp.app.page.screens import (
    Page,
    Screen,
    add_box,
    add_button,
    add_input,
    add_select,
    add_text,
)
from itp.app.page.state.sheet_state import SheetState
from itp.app.page.state.source import FileSource, strip_cli_hints
from itp.app.server import MEGABYTE
from itp.errors import ErrorCode, InputError
from itp.files import Table
from itp.locations import split_suffixes

MULTIPART_OVERHEAD_BYTES = 2000
AUTO_DETECT_LABEL = "found from the file"
_READ_OPTION_CHOICES: dict[str, tuple[str, dict[Any, str]]] = {
    "decimal": ("Decimal mark", {".": "point: 1,234.5", ",": "comma: 1.234,5"}),
    "day_first": ("Dates", {True: "day first: 31/01/2025", False: "month first: 01/31/2025"}),
    "delimiter": ("Between cells", {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe"}),
}


class FilePicker:
    """A hidden upload element that passes each file to `on_file`."""

    def __init__(self, page: Page, on_file: Callable[[FileSource], Awaitable[None]], classes: str) -> None:
        self._page, self._on_file = page, on_file
        size_message = (
            f"That file is over the limit of {page.max_bytes / MEGABYTE:g} MB. Start itp app with the file's name."
        )
        self._upload = ui.upload(
            auto_upload=True,
            max_file_size=page.max_bytes - MULTIPART_OVERHEAD_BYTES,
            on_upload=self._receive_upload,
            on_rejected=lambda: page.notify_user(size_message, "negative"),
        ).classes(f"hidden {classes}")
        self._upload.on("failed", lambda: page.notify_user("The file could not be sent. Try again.", "negative"), [])

    def bind_trigger(self, element: ui.element) -> None:
        # Browsers open a file dialog only from within the click handler.
        element.on("click", js_handler=f"() => itp.selectFiles({self._upload.id})")

    async def _receive_upload(self, event: UploadEventArguments) -> None:
        name = event.file.name or "table.csv"
        path = self._page.workspace.make_temp_path(
            re.sub(r"[^.\w]", "", "".join(split_suffixes(name)[1:]), flags=re.ASCII)[:20]
        )
        await event.file.save(path)
        await self._on_file(FileSource(path, name))


class TableOpener(FilePicker):
    def __init__(self, page: Page) -> None:
        super().__init__(page, lambda source: open_file(page, source), "opener")


class WelcomeScreen(Screen):
    def __init__(self, page: Page, opener: TableOpener) -> None:
        super().__init__(page)
        self._opener = opener

    def render(self) -> None:
        demo = FileSource(Path(str(files("itp") / "data/orders.csv")), "orders.csv")
        with add_box("blank drop"):
            ui.icon("upload_file")
            add_text("Drop a CSV file, a workbook or a model here", "title")
            add_text("itp learns the table, then completes new rows, fills gaps and finds wrong cells.", "muted")
            with add_box("line"):
                self._opener.bind_trigger(add_button("Choose a file", None, "folder_open", "unelevated"))
                add_button("Try the demo table", lambda: open_table(self.page, demo))
            add_text(
                "Your own file is never changed: you download a copy with the changes that you accept.", "muted small"
            )


async def open_file(page: Page, source: FileSource) -> None:
    if source.is_model:
        await page.run_action(lambda: page.workspace.open_model(source.load_any_model()))
    else:
        await open_table(page, source)


async def open_table(page: Page, source: FileSource, prompt_options: bool = False) -> None:
    if opened := await read_source(page, source, prompt_options):
        await page.wait_for_actions()
        action = "Reading it differently" if prompt_options else f"Opening {source.name}"
        if await _confirm_discard(page, action, page.workspace.list_discarded(*opened)):
            await page.run_action(lambda: page.workspace.open_table(*opened))


async def read_reference(page: Page, source: FileSource, sheet_name: str | None) -> Table | None:
    """Read an older copy of the table. Of several sheets, use the one named `sheet_name`, or ask the user."""
    sheets = await run.io_bound(source.list_sheets)
    if len(sheets) > 1:
        match = await run.io_bound(source.find_sheet, sheet_name) or await _prompt_sheet(page, source, sheets)
        if match is None:
            return None
        source = source.select_sheet(match)
    opened = await read_source(page, source)
    return opened[1] if opened else None


async def _prompt_sheet(page: Page, source: FileSource, sheets: list[str]) -> str | None:
    with page.create_dialog() as dialog, add_box("card dialog"):
        add_text(f"Which sheet of {source.name} is the older copy of this table?", "title")
        with add_box("line wrap"):
            for name in sheets:
                add_button(name, partial(dialog.submit, name))
        with add_box("line end"):
            add_button("Cancel", dialog.close, variant="flat")
    return await dialog


async def read_source(page: Page, source: FileSource, prompt_options: bool = False) -> tuple[FileSource, Table] | None:
    """Read `source`, prompting for read options after each failure. Return None if the user cancels."""
    error: InputError | None = None
    while True:
        if prompt_options or error:
            if (options := await _prompt_read_options(page, source, error)) is None:
                return None
            source = replace(source, options=options)
        try:
            return source, await run.io_bound(source.read_table)
        except InputError as failure:
            error = failure


async def download_table(page: Page) -> bool:
    workspace, path = page.workspace, page.workspace.make_temp_path()
    if succeeded := await page.run_action(lambda: workspace.notices.extend(workspace.document.write_download(path))):
        send_file(page, path, workspace.document.download_name)
        states = workspace.document.states.values()
        counts = [
            (sum(len(state.fills) for state in states), "proposal", "accepted"),
            (sum(len(state.repairs.typed_texts) for state in states), "typed repair", "accepted"),
            (sum(state.draft_count for state in states), "half-typed row", "added"),
            (sum(len(state.grid.get_rejected_texts()) for state in states), "invalid cell", "corrected"),
        ]
        if omitted := [
            f"{page.workspace.sheet.numbers.format_count(count, noun)} that you have not {verb}"
            for count, noun, verb in counts
            if count
        ]:
            page.notify_user(f"Not in the download: {', and '.join(omitted)}.", "info")
    return succeeded


def send_file(page: Page, path: Path, name: str) -> None:
    with page.root:
        ui.download.file(path, name)


async def _prompt_read_options(page: Page, source: FileSource, error: InputError | None) -> dict[str, Any] | None:
    sheets, options = await run.io_bound(source.list_sheets), dict(source.options)
    choices = _READ_OPTION_CHOICES | {"sheet": ("Sheet", dict(zip(sheets, sheets, strict=True)))}
    with page.create_dialog() as dialog, add_box("card dialog"):
        if error and error.code == ErrorCode.AMBIGUOUS_NOTATION and (option := error.option or "") in choices:
            add_text("This file can be read in two ways", "title")
            add_text(strip_cli_hints(error))
            with add_box("line"):
                for value, label in choices[option][1].items():
                    add_button(label.capitalize(), lambda value=value: dialog.submit(options | {option: value}))
                add_box("grow")
                add_button("Cancel", dialog.close, variant="flat")
        else:
            add_text(f"How to read {source.name}", "title")
            if error:
                add_text(strip_cli_hints(error), "error")
            with add_box("form"):
                for option in ("sheet" if sheets else "delimiter", "decimal", "day_first"):
                    _add_option_select(options, option, *choices[option])
                header = ui.number("Row of the column names (0 for none)", value=options.get("header"), min=0)
                header.props(f'dense outlined stack-label placeholder="{AUTO_DETECT_LABEL}"')
                encoding = add_input(options.get("encoding", ""), "Encoding, such as cp1251", AUTO_DETECT_LABEL).props(
                    "stack-label"
                )
                encoding.visible = not sheets

            def submit_options() -> None:
                row = None if header.value is None else int(header.value)
                entered_options = options | {"header": row, "encoding": encoding.value.strip() or None}
                dialog.submit({name: value for name, value in entered_options.items() if value is not None})

            with add_box("line end"):
                add_button("Cancel", dialog.close, variant="flat")
                add_button("Read", submit_options, variant="unelevated")
    return await dialog


def _add_option_select(options: dict[str, Any], name: str, label: str, values: dict[Any, str]) -> None:
    current_value = options.get(name)
    values = (
        {None: AUTO_DETECT_LABEL}
        | values
        | ({} if current_value is None or current_value in values else {current_value: str(current_value)})
    )
    add_select(values, current_value, lambda event: options.update({name: event.value}), label).props("stack-label")


async def confirm_action(page: Page, title: str, message: str, can_download: bool = False) -> bool:
    """Ask whether to discard work. With `can_download`, the user may download the file first."""
    with page.create_dialog() as dialog, add_box("card dialog"):
        add_text(title, "title")
        add_text(message)
        with add_box("line end"):
            add_button("Keep working", dialog.close, variant="flat")
            add_button("Discard", lambda: dialog.submit("discard")).props("color=negative")
            if can_download:
                add_button("Download, then open", lambda: dialog.submit("download"), variant="unelevated")
    decision = await dialog
    return await download_table(page) if decision == "download" else decision == "discard"


async def _confirm_discard(page: Page, action: str, states: list[SheetState]) -> bool:
    """Return whether `action` may discard `states`. The user is asked only if they hold unsaved work."""
    change_count = sum(state.sheet.change_count for state in states if state.sheet.has_unsaved_changes)
    draft_count = sum(state.draft_count for state in states)
    if not change_count and not draft_count:
        return True
    counts = {"change": change_count, "half-typed row": draft_count}
    work = " and ".join(
        page.workspace.sheet.numbers.format_count(count, noun) for noun, count in counts.items() if count
    )
    document, table = page.workspace.document, states[0].sheet.table
    is_one_sheet = table is not None and len(states) < len(document.states)
    location = f"the sheet {table.sheet_name}" if table is not None and is_one_sheet else document.source.name
    message = f"{action} discards {work} in {location}."
    return await confirm_action(page, "You have work that is not downloaded", message, can_download=not draft_count)


class OfferList:
    """The unsaved work of earlier runs, each with buttons to restore and to discard it."""

    def __init__(self, page: Page) -> None:
        self._page, self._box = page, add_box("offers")
        self._directories: list[Path] = []

    def refresh(self) -> None:
        offers = self._page.workspace.offers.copy()
        if self._directories == list(offers):
            return
        self._directories = list(offers)
        self._box.clear()
        for directory, header in offers.items():
            with self._box, add_box("line").props("role=status"):
                modified = dt.datetime.fromtimestamp(header["modified"])
                add_text(f"Your work on {header['name']} from {modified:%Y-%m-%d %H:%M} can be restored.", "grow")
                add_button("Restore", partial(self._restore_work, directory, header["name"]), variant="unelevated")
                add_button("Delete", partial(self._delete_work, directory, header["name"]), variant="flat")

    async def _restore_work(self, directory: Path, name: str) -> None:
        page, workspace = self._page, self._page.workspace
        await page.wait_for_actions()
        if await _confirm_discard(page, f"Restoring {name}", list(workspace.document.states.values())):
            await page.run_action(lambda: workspace.restore_journal(directory))

    async def _delete_work(self, directory: Path, name: str) -> None:
        if await confirm_action(self._page, f"Delete your earlier work on {name}?", "This cannot be undone."):
            await self._page.run_action(lambda: self._page.workspace.discard_journal(directory))
