"""The per-column screens: each column's inferred kind, with overrides, and its predictability and rules."""

from typing import Any

from nicegui import run, ui

from itp.app.page.screens import (
    Screen,
    add_box,
    add_button,
    add_heading,
    add_input,
    add_meter,
    add_select,
    add_text,
    add_truncated_text,
    set_aria_label,
)
from itp.app.page.screens.files import open_table, send_file
from itp.app.page.state.source import strip_cli_hints
from itp.model import TableModel
from itp.reporting.formatting import format_percent, format_score, format_value_summary

KIND_LABELS = {
    "number": "Number",
    "category": "Category",
    "ordinal": "Ordered category",
    "date": "Date",
    "text": "Free text (not predicted)",
    "id": "Id (not predicted)",
}
EFFORT_LABELS = {"quick": "Quick", "normal": "Normal", "best": "Best, but slow"}
GAP_LABELS = {"proposed": "to accept", "blank": "blank", "marked": "unknown", "unread": "unreadable"}
COLUMNS_PER_PAGE = 50
MAX_ORDINAL_LEVELS = 100
MAX_LISTED_RULES = 200


class ColumnsScreen(Screen):
    name = "Columns"

    def render(self) -> None:
        workspace = self.workspace
        if self.sheet.table is None:
            with add_box("blank"):
                add_text("No file is open", "title")
                add_text("The saved model completes new rows. Open a file to fill or review it.", "muted")
            return
        with add_box("line"):
            add_heading("How each column was read", "Correct what is wrong, then let itp learn the table.")
            if len(sheets := self.state.source.list_sheets()) > 1:
                add_select(sheets, self.sheet.table.sheet_name, self._open_sheet, "Sheet").classes("narrow")
            if self.state.source.path:
                add_button(
                    "Read it differently",
                    lambda: open_table(self.page, self.state.source, prompt_options=True),
                    "tune",
                    "flat",
                )
            add_select(
                EFFORT_LABELS, workspace.config.effort, lambda event: workspace.set_effort(event.value), "Effort"
            ).classes("narrow")
            self.add_fit_button("Learn again" if self.state.model else "Learn the table")
        if notes := self.sheet.table.notes:
            with add_box("notes"):
                for note in notes:
                    add_text(strip_cli_hints(note))
        self._list = add_box("card list columns")
        self._summaries = self.state.list_column_summaries()
        page_count = -(-len(self._summaries) // COLUMNS_PER_PAGE)
        self._render_list(current_page := min(self.page.columns_page, page_count))
        if page_count > 1:
            ui.pagination(1, page_count, value=current_page, on_change=lambda e: self._render_list(e.value)).props(
                "max-pages=12"
            )

    def _render_list(self, page: int) -> None:
        self.page.columns_page = page
        self._list.clear()
        with self._list:
            with add_box("item head"):
                for title in ("Column", "Kind", "Values", "Gaps", "Codes that mean unknown"):
                    add_text(title)
            for summary in self._summaries[(page - 1) * COLUMNS_PER_PAGE : page * COLUMNS_PER_PAGE]:
                self._render_column(summary)

    def _render_column(self, summary: dict[str, Any]) -> None:
        name, kind = summary["name"], summary["kind"]
        missing_codes = self.state.missing.get(name, [])
        codes = "; ".join(
            map(
                self.sheet.get_converter(name).format_value,
                missing_codes if isinstance(missing_codes, list) else [missing_codes],
            )
        )
        with add_box("item"):
            add_truncated_text(name, "strong")
            kinds = KIND_LABELS | ({} if kind in KIND_LABELS else {kind: "No values"})
            select = set_aria_label(add_select(kinds, kind), f"Kind of {name}")
            select.on_value_change(lambda event: self._set_kind(select, name, kind))
            order = self.state.kinds.get(name)
            add_truncated_text(
                " < ".join(map(str, order)) if isinstance(order, list) else format_value_summary(summary)
            )
            add_truncated_text(
                ", ".join(
                    f"{self.numbers.format_count(summary[key])} {word}"
                    for key, word in GAP_LABELS.items()
                    if summary.get(key)
                ),
                "muted",
            )
            if name in self.state.fills.recovery.cells:
                select.disable()
                add_text("Recovered column", "muted")
                return
            codes_input = set_aria_label(add_input(codes, placeholder="such as 0; -99"), f"Codes for unknown in {name}")
            codes_input.on("change", lambda: self._set_codes(name, codes_input.value), [])

    async def _set_kind(self, select: ui.select, name: str, previous_kind: str) -> None:
        if select.value == previous_kind:
            return
        kind = await self._prompt_level_order(name) if select.value == "ordinal" else select.value
        if kind is None or not await self.page.run_action(lambda: self.workspace.override_column(name, kind)):
            select.value = previous_kind

    async def _set_codes(self, name: str, codes: str) -> None:
        missing = [code.strip() for code in codes.split(";") if code.strip()]
        await self.page.run_action(lambda: self.workspace.override_column(name, missing=missing))

    async def _prompt_level_order(self, name: str) -> list[str] | str | None:
        cells = self.sheet.frame[name]
        if cells.dtype.kind in "iuf":
            return "ordinal"
        levels = [str(level) for level in await run.io_bound(lambda: cells.dropna().unique())]
        if len(levels) > MAX_ORDINAL_LEVELS:
            self.page.notify_user(
                f"{name} has {self.numbers.format_count(len(levels), 'value')}: too many to put in order.", "negative"
            )
            return None
        with self.page.create_dialog() as dialog, add_box("card dialog"):
            add_text(f"The order of {name}", "title")
            add_text("One value on each line, from the lowest to the highest.", "muted")
            textarea = set_aria_label(
                ui.textarea(value="\n".join(sorted(levels))).props("outlined dense rows=10"), "Order"
            )
            with add_box("line end"):
                add_button("Cancel", dialog.close, variant="flat")
                add_button("Use this order", lambda: dialog.submit(textarea.value), variant="unelevated")
        result = await dialog
        return None if result is None else [line.strip() for line in result.splitlines() if line.strip()]

    async def _open_sheet(self, event: Any) -> None:
        if event.value in self.workspace.document.states:
            await self.page.run_action(lambda: self.workspace.document.switch_sheet(event.value))
        else:
            await open_table(self.page, self.state.source.select_sheet(event.value))
        if self.state is self.workspace.active:  # not opened, so reset the selector to the current sheet
            self.page.force_render()


class PredictabilityScreen(Screen):
    name = "Predictability"

    def render(self) -> None:
        if (model := self.state.model) is None:
            self._render_recovered_columns()
            self.render_fit_prompt("Then you see how well each column follows from the others, and which rules hold.")
            return
        with add_box("line"):
            row_count = self.numbers.format_count(model.state.row_count)
            subtitle = f"From the rest of its row, on rows held out from the {row_count} that were learned."
            add_heading("How well each column can be predicted", subtitle)
            add_button("Save the model", lambda: self._download_model(model), "save_alt")
        with add_box("split wide-side"):
            with add_box("stack"):
                self._render_recovered_columns()
                self._render_skills(model)
            self._render_rules(model)

    def _render_recovered_columns(self) -> None:
        """List them with the error from their reference, as a score on their own predictions would be too good."""
        if not (quality := self.state.fills.recovery.quality):
            return
        with add_box("card list rules recovered"):
            with add_box("item head"):
                add_text("Recovered column")
                add_text("As learned from the older file")
            for name, text in quality.items():
                with add_box("item"):
                    add_truncated_text(name, "strong")
                    add_text(text)

    def _render_skills(self, model: TableModel) -> None:
        modelled, scores = model.state.schema.modelled, model.state.engine.scores
        ranked = sorted(range(len(modelled)), key=lambda j: -scores[j].skill if j in scores else 1)
        with add_box("card list scores"):
            with add_box("item head"):
                for title in ("Column", "Share of a blind guess's error that is removed", "", "Error", "Blind guess"):
                    add_text(title)
            for j in ranked:
                score = scores.get(j)
                skill, predictable = max(score.skill, 0) if score else 0, score is not None and score.predictable
                with add_box("item"):
                    add_truncated_text(modelled[j].name, "strong")
                    add_meter(skill, "ruled" if predictable else "ruled low-contrast")
                    add_text(format_percent(skill) if predictable else "none", "" if predictable else "muted")
                    for figure, classes in zip(format_score(modelled[j], score), ("", "muted"), strict=True):
                        add_truncated_text(self.numbers.localize_text(figure), classes)
            predicted = {column.name for column in modelled} | {rule.target for rule in model.state.schema.string_rules}
            predicted |= set(self.state.fills.recovery.quality)
            unmodelled_names = ", ".join(str(column.name) for column in model.columns if column.name not in predicted)
            note = "A blind guess is the mean, or the commonest value. ± is root mean square."
            add_text(note + (f" Never predicted: {unmodelled_names}." if unmodelled_names else ""), "foot muted small")

    def _render_rules(self, model: TableModel) -> None:
        with add_box("card list rules"):
            with add_box("item head"):
                add_text(
                    f"{self.numbers.format_count(len(model.rules), 'rule')} found"
                    if model.rules
                    else "No exact rule was found"
                )
                add_text("Holds in" if model.rules else "")
            for rule in model.rules[:MAX_LISTED_RULES]:
                with add_box("item"):
                    add_text(self.numbers.localize_text(rule.text))
                    add_text(self.numbers.localize_text(rule.support_text), "muted")

    async def _download_model(self, model: TableModel) -> None:
        path = self.workspace.make_temp_path(".itp")
        if await self.page.run_action(lambda: model.save(path)):
            send_file(self.page, path, self.state.source.make_output_name("", ".itp"))
