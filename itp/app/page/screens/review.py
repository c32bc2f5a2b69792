"""The Review screen, on which the repairs of suspect columns, rows and cells are accepted, changed or dismissed."""

from collections import Counter
from functools import partial
from typing import Any

from nicegui import ui

from itp.app.page.screens import (
    EMPTY_LABEL,
    Screen,
    add_box,
    add_button,
    add_heading,
    add_input,
    add_meter,
    add_text,
    add_truncated_text,
    set_aria_label,
)
from itp.app.page.state.faults import Cause
from itp.app.page.state.repairs import MIN_REPAIR_PROBABILITY, Finding, RepairProposals
from itp.app.page.state.sheet import CellKey
from itp.reporting.formatting import format_probability, truncate_text

FINDINGS_PER_PAGE = 20
CONTEXT_CELLS = 30
KIND_LABELS = {"misfit": "does not fit its row", "rule": "breaks a rule", "not_blank": "should be blank"}


class ReviewScreen(Screen):
    name = "Review"
    progress_label = "Checking every cell"

    def get_proposals(self) -> RepairProposals:
        return self.state.repairs

    def render(self) -> None:
        self._repairs, self._step_count = self.state.repairs, len(self.sheet.history)
        # By what each shows. An unchanged item is not rendered again, so it keeps its focus and its caret.
        self._items: dict[Any, ui.element] = {}
        self._kind: str | None = None  # the cause to which the list is restricted
        self._cause_panel, self._empty_panel = add_box("card list causes"), add_box("stack")
        with add_box("stack") as self._list_panel:
            with add_box("line wrap"):
                self._title = add_heading(
                    "", "Worst first. Change a repair if you know better. In its box, Enter accepts and Esc dismisses."
                )
                self._accept_button = add_button("", lambda: self._accept_repairs(MIN_REPAIR_PROBABILITY), "done_all")
                self._accept_button.tooltip(
                    f"Those that are right with a probability of at least {MIN_REPAIR_PROBABILITY:.0%}, "
                    "except for the values that you typed"
                )
                self._accept_kind_button = add_button("", lambda: self._accept_repairs(0))
            self._kind_line = add_box("line wrap tight kinds")
            with add_box("card list findings"):
                with add_box("item head"):
                    for title in ("Cell", "Wrong", "Written", "Why", "Repair", ""):
                        add_text(title)
                self._list = add_box()
            self._pagination = ui.pagination(1, 1, value=1, on_change=self.refresh).props("max-pages=7")

    def refresh(self) -> None:
        repairs = self._repairs
        if self._items and repairs.is_stale and not self.workspace.is_busy:
            return  # an update follows at once
        kind_counts = Counter(finding.kind for _, finding in repairs.list_findings())
        self._kind = self._kind if self._kind in kind_counts else None
        findings, causes = repairs.list_findings(self._kind), repairs.list_causes()
        self._render_causes(causes)
        self._render_kinds(kind_counts)
        self._list_panel.visible, self._empty_panel.visible = bool(findings), not (findings or causes)
        self._empty_panel.clear()
        if self._empty_panel.visible:
            with self._empty_panel:
                self._render_empty_state()
        self._title.text = self.numbers.format_count(len(findings), "suspect cell")
        self._update_accept_button()
        page_count = max(-(-len(findings) // FINDINGS_PER_PAGE), 1)
        self._pagination.max, self._pagination.visible = page_count, page_count > 1
        self._pagination.value = page_number = min(self._pagination.value or 1, page_count)
        self._update_items(findings[(page_number - 1) * FINDINGS_PER_PAGE : page_number * FINDINGS_PER_PAGE])

    def _render_causes(self, causes: list[Cause]) -> None:
        self._cause_panel.clear()
        self._cause_panel.visible = bool(causes)
        for cause in causes:
            with self._cause_panel, add_box("item"):
                with add_box():
                    add_text(cause.title, "strong")
                    for detail in cause.details:
                        add_text(detail)
                with add_box("line tight end"):
                    if cause.repair:
                        add_button(
                            cause.repair_label, partial(self.page.run_action, cause.repair), variant="unelevated"
                        )
                    button = add_button("Dismiss", partial(self._dismiss_cause, cause), variant="flat")
                    set_aria_label(button, f"Dismiss {cause.title}")

    def _render_kinds(self, kind_counts: Counter[str]) -> None:
        self._kind_line.clear()
        with self._kind_line:
            for kind, count in [(None, kind_counts.total()), *kind_counts.most_common()]:
                label = "Every cause" if kind is None else KIND_LABELS.get(kind, kind.replace("_", " ")).capitalize()
                variant = "outline" if kind == self._kind else "flat"
                button = add_button(
                    f"{label}: {self.numbers.format_count(count)}",
                    partial(self._set_kind, kind),
                    variant=f"{variant} dense",
                )
                button.props["aria-pressed"] = str(kind == self._kind).lower()

    def _set_kind(self, kind: str | None) -> None:
        self._kind = kind
        self.refresh()

    def _update_accept_button(self) -> None:
        sure_count = len(self._repairs.list_repairable_cells(self._kind))
        kind_count = 0 if self._kind is None else len(self._repairs.list_repairable_cells(self._kind, 0))
        self._accept_button.text = f"Accept {self.numbers.format_count(sure_count, 'sure repair')}"
        self._accept_kind_button.text = f"Accept {self.numbers.format_count(kind_count, 'repair')} of this cause"
        self._accept_button.visible, self._accept_kind_button.visible = sure_count > 0, kind_count > sure_count

    def _update_items(self, findings: list[tuple[CellKey, Finding]]) -> None:
        keys = [(cell, finding, self._format_context(cell[0])) for cell, finding in findings]
        for key in self._items.keys() - set(keys):
            self._items.pop(key).delete()
        new_keys = [key for key in keys if key not in self._items]
        with self._list:
            self._items |= {key: self._render_finding(*key) for key in new_keys}
        for index, key in enumerate(keys):
            if self._list.default_slot.children[index] is not self._items[key]:
                self._items[key].move(target_index=index)
        is_undo, self._step_count = len(self.sheet.history) < self._step_count, len(self.sheet.history)
        restored_index = keys.index(new_keys[0]) if is_undo and new_keys else "null"
        self.page.root.client.run_javascript(f"itp.review.restoreFocus({restored_index})")

    def _format_context(self, row: int) -> str:
        texts = (self.sheet.get_text(row, name) for name in self.sheet.names[:CONTEXT_CELLS])
        return " · ".join(truncate_text(text, 40) for text in texts if text)

    def _render_empty_state(self) -> None:
        if self._repairs.model is None:
            self.render_fit_prompt("Then it checks every cell against the rest of its row.")
            return
        with add_box("blank"):
            ui.icon("task_alt" if self._repairs.has_results else "search")
            if self._repairs.has_results:
                add_text("No suspect cell is left" if self.sheet.history else "No cell looks wrong", "title")
                add_text("An error that leaves its row plausible cannot be found.", "muted")
            elif self.workspace.is_busy:
                add_text("Suspect cells will be listed here, worst first.", "muted")
            else:
                add_button("Check every cell", lambda: self.page.run_action(), variant="unelevated")

    def _render_finding(self, cell: CellKey, finding: Finding, context: str) -> ui.element:
        sheet, repairs, run_action = self.sheet, self._repairs, self.page.run_action
        is_locked, proposed_text = sheet.is_locked(*cell), repairs.format_repair(cell, finding)
        no_repair_note = "a locked cell" if is_locked else "no repair found: type one"
        note = f"{format_probability(finding.repair_probability)} sure" if finding.repair else no_repair_note

        def update_typed_text() -> None:
            repairs.set_typed_text(cell, repair_input.value)
            note_label.text = "typed by you" if cell in repairs.typed_texts else note

        async def resolve_finding() -> None:
            text = repair_input.value
            await run_action(lambda: repairs.resolve_finding(cell, text))

        async def dismiss_finding() -> None:
            await run_action(lambda: repairs.dismiss_cell(cell))

        with add_box("item") as item:
            with add_box():
                add_truncated_text(cell[1], "strong")
                add_text(sheet.get_address(*cell) + ", your entry" * sheet.is_typed(*cell), "muted small")
            with add_box():
                add_text(format_probability(finding.probability))
                add_meter(finding.probability, "thin red")
            add_truncated_text(sheet.get_text(*cell) or EMPTY_LABEL, "chip wrong")
            with add_box("reason"):
                add_text(f"{finding.reason}.")
                add_truncated_text(context, "muted small")
            with add_box():
                repair_input = add_input(repairs.typed_texts.get(cell, proposed_text), placeholder=EMPTY_LABEL)
                repair_input.props["data-initial"] = proposed_text  # while it is unchanged, Ctrl+Z undoes a step
                repair_input.on_value_change(update_typed_text).on_value_change(self._update_accept_button)
                repair_input.on("keydown.enter", resolve_finding, []).on("keydown.esc", dismiss_finding, [])
                set_aria_label(repair_input, f"Repair of {cell[1]}, {sheet.get_address(*cell)}")
                repair_input.set_enabled(not is_locked)
                note_label = add_text("", "muted small")
            with add_box("line tight actions"):
                add_button("Accept", resolve_finding, variant="unelevated").set_enabled(not is_locked)
                add_button("Dismiss", dismiss_finding, variant="flat")
        update_typed_text()
        return item

    async def _accept_repairs(self, min_probability: float) -> None:
        repairs, kind = self._repairs, self._kind
        await self.page.run_action(lambda: repairs.accept_cells(repairs.list_repairable_cells(kind, min_probability)))

    async def _dismiss_cause(self, cause: Cause) -> None:
        assert self._repairs.faults is not None
        await self.page.run_action(partial(self._repairs.faults.dismiss_cause, cause))
