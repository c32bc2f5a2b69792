"""HTTP routes that the page calls directly: a range of grid rows, and suggestions for each keystroke.

A request names the sheet that it refers to, so a stale page gets a 409 and changes nothing.
"""

import threading
from concurrent.futures import CancelledError
from typing import Any, Literal

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from itp.app.page.state.forms import Draft, FieldSuggestions, FieldWarning, NewRowForm
from itp.app.page.state.grid import GridQuery
from itp.app.page.state.workspace import Workspace
from itp.engine.runtime import run_cancellable
from itp.errors import InputError

MAX_RESPONSE_ROWS = 500


class GridRequest(BaseModel):
    """A request for grid rows. Columns are given as indices into `GridModel.list_column_names`."""

    opened: int
    start: int = Field(ge=0)
    end: int = Field(ge=0)
    show: Literal["all", "proposed", "changed"] = "all"
    column: int | None = None
    filters: dict[int, str] = {}
    sort: int | Literal["confidence"] | None = None
    descending: bool = False
    listing: str | None = None

    def to_query(self, column_names: list[str]) -> GridQuery:
        names: dict[Any, str] = dict(enumerate(column_names))
        filters = tuple((names[index], text) for index, text in self.filters.items() if index in names)
        column, sort = names.get(self.column), names.get(self.sort)
        return GridQuery(self.show, column, filters, sort, self.sort == "confidence", self.descending, self.listing)


class DraftRequest(BaseModel):
    """The new-row form: each field's column name, its text and whether it is complete."""

    opened: int
    names: list[str]
    texts: list[str]
    done: list[bool]
    focus: int = -1  # no field
    sources: dict[str, list[str]] = {}  # see `Draft`

    def to_draft(self) -> Draft:
        done = {name for name, is_done in zip(self.names, self.done, strict=False) if is_done}
        texts, focus = dict(zip(self.names, self.texts, strict=False)), dict(enumerate(self.names)).get(self.focus)
        return Draft(texts, done, focus, self.sources)


def _serialize_suggestions(suggestions: FieldSuggestions) -> dict[str, Any]:
    choices = [{"text": choice.text, "note": choice.note, "fraction": choice.share} for choice in suggestions.choices]
    return {"choices": choices, "isPrefilled": suggestions.firm}


def _serialize_warning(warning: FieldWarning) -> dict[str, Any]:
    return {"reason": warning.reason, "repair": warning.repair, "isMinor": warning.mild}


def make_routes(workspace: Workspace) -> APIRouter:
    router = APIRouter(prefix="/api")
    interruptions: set[threading.Event] = set()  # one for each running verification that a keystroke may cancel

    def get_form(body: DraftRequest) -> NewRowForm:
        # By id, so that a row that is still on its way is added to its own sheet after a switch to another.
        form = next((item.new_row_form for item in workspace.document.states.values() if item.id == body.opened), None)
        if form is None or not set(body.names) <= set(form.sheet.names):
            raise HTTPException(409, "The table has changed since this was typed.")
        return form

    @router.post("/rows")
    def get_rows(body: GridRequest) -> dict[str, Any]:
        state = workspace.active
        if body.opened != state.id:
            raise HTTPException(409, "The table has changed since this grid was drawn.")
        end = min(body.end, body.start + MAX_RESPONSE_ROWS)
        return state.grid.get_rows(body.to_query(state.grid.list_column_names()), body.start, end)

    @router.post("/suggestions")
    def get_suggestions(body: DraftRequest) -> list[Any]:
        for interruption in list(interruptions):
            interruption.set()
        by_name = get_form(body).suggest_fields(body.to_draft())
        return [_serialize_suggestions(by_name[name]) if name in by_name else None for name in body.names]

    @router.post("/warnings")
    def get_warnings(body: DraftRequest, interruptible: bool = False) -> list[Any] | None:
        """Return None if a keystroke interrupted the verification, which would have delayed its suggestions."""
        interruption = threading.Event()
        if interruptible:
            interruptions.add(interruption)
        try:
            by_name = run_cancellable(lambda: get_form(body).verify_fields(body.to_draft()), interruption)
        except CancelledError:
            return None
        finally:
            interruptions.discard(interruption)
        return [_serialize_warning(by_name[name]) if name in by_name else None for name in body.names]

    @router.post("/add")
    def add_row(body: DraftRequest) -> str:
        form = get_form(body)
        try:
            return form.sheet.get_address(form.add_row(body.to_draft()))
        except InputError as error:
            raise HTTPException(422, str(error)) from None

    return router
