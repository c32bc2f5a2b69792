"""The screen that lists the changes in a download."""

from itertools import islice

from nicegui import ui

from itp.app.page.screens import EMPTY_LABEL, Screen, add_box, add_button, add_heading, add_text, add_truncated_text
from itp.app.page.screens.files import confirm_action, send_file
from itp.app.page.state.export import list_changes, write_changes
from itp.files.table import get_source

MAX_LISTED_CHANGES = 100


class ChangesScreen(Screen):
    name = "Changes"

    def render(self) -> None:
        self._body = add_box("stack")

    def refresh(self) -> None:
        document, sheets = self.workspace.document, self.workspace.document.edited_sheets
        cell_count = sum(len(cells) for sheet in sheets for cells in sheet.edits.values())
        self._body.clear()
        with self._body:
            if not cell_count:
                with add_box("blank"):
                    ui.icon("difference")
                    add_text("No change yet", "title")
                    add_text(f"What you accept, edit or add is listed here. {self._describe_download()}", "muted")
                return
            with add_box("line"):
                state = "Not downloaded yet." if document.has_unsaved_changes else "All are downloaded."
                add_heading(
                    self.numbers.format_count(document.change_count, "change"), f"{state} {self._describe_download()}"
                )
                add_button("Discard all", self._discard_changes, "delete", "flat")
                add_button("Download this list", self._download_changes, "download")
            with add_box("card list changes"):
                with add_box("item head"):
                    for title in ("Where", "Column", "Old", "New", "How"):
                        add_text(title)
                for record in islice(list_changes(sheets, MAX_LISTED_CHANGES), MAX_LISTED_CHANGES):
                    with add_box("item"):
                        add_text(record.position, "muted")
                        add_truncated_text(record.column, "strong")
                        add_truncated_text(record.old or EMPTY_LABEL, "" if record.old else "muted")
                        add_truncated_text(record.new or EMPTY_LABEL, "chip changed")
                        add_text(record.how, "muted")
                if cell_count > MAX_LISTED_CHANGES:
                    unlisted = self.numbers.format_count(cell_count - MAX_LISTED_CHANGES, "more cell")
                    add_text(f"The downloaded list has {unlisted}.", "foot muted small")

    def _describe_download(self) -> str:
        """Return how else the download differs, as for an .ods workbook, whose copy has no formulas."""
        losses = [] if self.sheet.table is None else get_source(self.sheet.table).describe_losses(None)
        return " ".join(losses) or "The download differs from your file in nothing else."

    async def _download_changes(self) -> None:
        path = self.workspace.make_temp_path(".csv")
        if await self.page.run_action(lambda: write_changes(self.workspace.document.edited_sheets, path)):
            send_file(self.page, path, self.state.source.make_output_name("changes", ".csv"))

    async def _discard_changes(self) -> None:
        document = self.workspace.document
        message = f"This discards {self.numbers.format_count(document.change_count, 'change')}, and cannot be undone."
        if await confirm_action(self.page, f"Return to the original {document.source.name}?", message):
            await self.page.run_action(self.workspace.discard_changes)
