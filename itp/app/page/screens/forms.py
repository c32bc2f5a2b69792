"""The single-row screens: entering a new row, whose keystrokes row_form.js handles, and classifying a case."""

import random
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from nicegui import app, run, ui

from itp.app.page.routes import DraftRequest
from itp.app.page.screens import (
    EMPTY_LABEL,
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
from itp.app.page.state.classify import CasePrediction, ClassifyForm, get_available_methods
from itp.app.page.state.forms import NewRowForm
from itp.app.page.state.sheet_state import SheetState
from itp.errors import InputError
from itp.reporting.formatting import format_probability

RECENT_ROW_COUNT = 5
MAX_LABEL_CLASSES = 50  # for a column to be offered as the label
MAX_LISTED_CLASSES, MAX_LISTED_CONTRIBUTIONS, MAX_AUTOCOMPLETE_LEVELS = 6, 6, 200
MAX_LEGEND_ENTRIES = 30
MIN_DISPLAYED_VALUE = 0.005
MIN_PLOT_SCALE = 0.25  # so that small contributions look small


class RowForm(ui.element, component="row_form.js", dependencies=["row_form_view.js"]):
    def __init__(self, form: NewRowForm, sheet_id: int, initial_state: dict[str, Any]) -> None:
        super().__init__()
        fields = [{"name": name, "predicted": name in form.columns} for name in form.names]
        self.props.update(fields=fields, opened=sheet_id, start=initial_state, version=form.sheet.version)


class NewRowScreen(Screen):
    name = "New row"
    _added_list: ui.element | None = None

    @classmethod
    def get_render_key(cls, state: SheetState) -> Hashable:
        form = state.new_row_form  # requests reach the current model, so a refit with the same fields keeps the form
        return state.id, form and (tuple(form.names), tuple(form.columns))

    def render(self) -> None:
        if (form := self.state.new_row_form) is None:
            self.render_fit_prompt("Then every field of a new row is suggested as you type.")
            return
        draft, names = self.state.claim_draft(self.page.tab_id, [client.tab_id for client in app.clients()]), form.names
        initial_state = {
            "texts": [draft.texts.get(name, "") for name in names],
            "done": [name in draft.done for name in names],
            "sources": [draft.sources.get(name) for name in names],
            "focus": names.index(draft.focus) if draft.focus in names else 0,
        }

        def save_draft(event: Any) -> None:
            document = self.workspace.document
            if self.state in document.states.values():
                with suppress(InputError):  # if the journal cannot be written, adding the row reports it
                    document.save_draft(self.state, self.page.tab_id, DraftRequest(**event.args).to_draft())

        self._row_form = RowForm(form, self.state.id, initial_state)
        with self._row_form.on("draft", save_draft).on("added", self.page.sync_view, []):
            self._added_list = add_box("card list added")

    def refresh(self) -> None:
        if self._added_list is None:
            return
        sheet, rows = self.sheet, self.sheet.get_added_rows()
        self._row_form.props["version"] = sheet.version
        self._added_list.clear()
        self._added_list.visible = bool(rows)
        with self._added_list:
            with add_box("item head"):
                add_text(f"{self.numbers.format_count(len(rows), 'row')} added. To edit one, use the grid under Fill.")
            for row in rows[: -RECENT_ROW_COUNT - 1 : -1]:
                with add_box("item"):
                    add_text(sheet.get_address(row), "muted")
                    add_truncated_text(" · ".join(filter(None, (sheet.get_text(row, name) for name in sheet.names))))
                    remove_button = add_button(
                        "", lambda row=row: self._remove_row(row), "close", "flat round dense size=sm"
                    )
                    set_aria_label(remove_button, f"Remove {sheet.get_address(row)}")

    async def _remove_row(self, row: int) -> None:
        await self.page.run_action(lambda: self.sheet.remove_row(row))


class ClassifyScreen(Screen):
    name = "Classify"

    def render(self) -> None:
        form = self.state.classify_form
        self._request_id = 0
        with add_box("line"):
            title = f"Predict {form.classifier.label_} for one case" if form else "Classify a case"
            add_heading(title, "Change any field. A question mark means unknown." if form else "")
            self._render_label_selector(form)
        if form is None:
            with add_box("blank"):
                ui.icon("category")
                add_text("Choose the column that holds each row's class", "title")
                add_text("itp learns it from the other columns. Then enter a case, and see its class and why.", "muted")
            return
        with add_box("split wide-side"):
            with add_box("stack"):
                with add_box("card pad form case"):
                    self._fields = {name: self._render_field(form, name) for name in form.columns}
                    if self.sheet.row_count:
                        add_button("Take a random row", lambda: self._load_random_row(form), "shuffle", "flat")
                self._image_panel = add_box("card pad stack")
            self._result_panel = add_box("stack sticky")
        ui.timer(0, lambda: self._update_prediction(form), once=True)

    def _render_label_selector(self, form: ClassifyForm | None) -> None:
        summaries, accepted_names = self.state.list_column_summaries(), self.sheet.get_output_names()
        summaries = [item for item in summaries if item["name"] in accepted_names]
        candidates = [item for item in summaries if item["kind"] in ("category", "ordinal", "number")]
        candidates = [item for item in candidates if 2 <= item["distinct"] <= MAX_LABEL_CLASSES]
        labels = [item["name"] for item in candidates]
        if not labels:
            return
        # A label column usually has no blanks, is the first or last column, and has few classes.
        outer_columns = (summaries[0], summaries[-1])
        default_label = min(
            reversed(candidates), key=lambda item: (item["blank"] > 0, item not in outer_columns, item["distinct"])
        )["name"]
        current_label = form.classifier.label_ if form else None
        label = add_select(labels, current_label if current_label in labels else default_label, label="Label").classes(
            "narrow"
        )
        current_method = form.method if form and form.method in get_available_methods() else "table"
        method = add_select(get_available_methods(), current_method, label="Method").classes("narrow")
        method.visible = len(get_available_methods()) > 1

        async def fit_classifier() -> None:
            await self.page.run_action(lambda: self.workspace.fit_classifier(label.value, method.value))

        add_button("Learn to classify", fit_classifier, "school", "outline" if form else "unelevated")

    def _render_field(self, form: ClassifyForm, name: str) -> ui.input:
        column = form.columns[name]

        async def on_change(event: Any) -> None:
            if form.texts[name] != event.value:
                form.texts[name] = event.value
                await self._update_prediction(form)

        field_input = add_input(form.texts[name], name).props("stack-label debounce=150 hide-bottom-space")
        field_input.set_autocomplete(
            [column.format_value(level) for level in range(min(column.level_count, MAX_AUTOCOMPLETE_LEVELS))]
        )
        field_input.validation = lambda _: None
        return field_input.on_value_change(on_change)

    async def _load_random_row(self, form: ClassifyForm) -> None:
        form.load_row(random.choice(self.sheet.get_active_rows()))
        for name, field_input in self._fields.items():
            field_input.value = form.texts[name]
        await self._update_prediction(form)

    async def _update_prediction(self, form: ClassifyForm) -> None:
        self._request_id = request_id = self._request_id + 1
        prediction = await run.io_bound(form.predict_case)
        if request_id != self._request_id or self._result_panel.is_deleted:
            return
        for name, field_input in self._fields.items():
            field_input.error = form.get_field_error(name) or form.get_range_warning(name)
        self._result_panel.clear()
        with self._result_panel:
            self._render_probabilities(prediction, form)
            self._render_contributions(prediction, form.classifier.label_)
        self._image_panel.clear()
        with self._image_panel:
            self._render_bars(prediction)

    def _render_probabilities(self, prediction: CasePrediction, form: ClassifyForm) -> None:
        with add_box("card pad plot probabilities"):
            add_text(f"Probabilities ({form.method_label})", "caption")
            for rank, (name, probability) in enumerate(prediction.probabilities[:MAX_LISTED_CLASSES]):
                add_truncated_text(name, "" if rank else "strong")
                add_meter(probability, "low-contrast" if rank else "")
                add_text(format_probability(probability), "" if rank else "strong")
            add_text(form.quality_text, "foot muted small")

    def _render_contributions(self, prediction: CasePrediction, label: object) -> None:
        contributions = [
            item
            for item in prediction.contributions[:MAX_LISTED_CONTRIBUTIONS]
            if abs(item.contribution) >= MIN_DISPLAYED_VALUE
        ]
        unit_text = (
            "log odds, from its part of the image"
            if prediction.is_image_attribution
            else "points of probability lost without it"
        )
        scale = max(abs(prediction.contributions[0].contribution), MIN_PLOT_SCALE)
        with add_box("card pad plot drivers"):
            add_text(f"What speaks for and against {label} = {prediction.probabilities[0][0]}", "caption")
            for item in contributions:
                add_truncated_text(f"{item.column}: {item.text or EMPTY_LABEL}")
                with add_box("both-ways"):
                    add_meter(-item.contribution / scale, "red against")
                    add_meter(item.contribution / scale)
                add_text(
                    f"{item.contribution:+.2f}"
                    if prediction.is_image_attribution
                    else f"{100 * item.contribution:+.0f}"
                )
            add_text(
                f"For each cell, the {unit_text}." if contributions else "No single cell decides this.",
                "foot muted small",
            )

    def _render_bars(self, prediction: CasePrediction) -> None:
        with add_box("line"):
            add_text("Its bar image", "caption")
            add_text("Each feature has a slot, filled as far as its value.", "muted small")
        if not prediction.bars:
            add_text("The bars are scaled to the table's rows, so start itp app with the table too.", "muted")
            return
        with set_aria_label(add_box("bars").props("role=img"), "The case as bars"):
            for bar in prediction.bars:
                with add_box() as slot:
                    add_box().style(f"width: {bar.value:.1%}; background: {bar.colour}")
                slot.props["title"] = f"{bar.feature}: {self.numbers.localize_text(f'{bar.value:.2f}')}"
        with add_box("legend small"):
            for bar in [bar for bar in prediction.bars if bar.value >= MIN_DISPLAYED_VALUE][:MAX_LEGEND_ENTRIES]:
                add_truncated_text(bar.feature).style(f"border-color: {bar.colour}")
