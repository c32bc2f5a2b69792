"""The state of the form for entering a new row."""

import math
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from itp.app.page.state.proposals import is_parsable, match_columns
from itp.app.page.state.sheet import Sheet
from itp.columns.encoding import MODELLED_KINDS
from itp.columns.frames import InputFrame
from itp.errors import InputError
from itp.features.history import HistoryIndex
from itp.features.history_generators import WINDOW_ROW_COUNT
from itp.files.cells import MASK_TEXT
from itp.model import TableModel
from itp.reporting.formatting import format_probability
from itp.tasks.suggest import Suggester, Suggestion
from itp.tasks.verify.pipeline import verify_rows

MAX_CHOICES = 7
MAX_FILTERED_CANDIDATES = 60  # of a number or a date, among which a prefix selects the choices
MIN_PREFILL_PROBABILITY = 0.3  # less probable values are not prefilled
MIN_COMPLETION_PROBABILITY = 0.5  # to extend a partly typed id or text
MAX_PREFILL_RANGE_RATIO = 0.5  # of a number's range to its range with no field typed
MIN_LISTED_PROBABILITY = 0.005
MIN_NOTED_PROBABILITY = 0.05  # of an exact number or date; a less probable one is shown with its range
MIN_LEVEL_SIMILARITY = 0.8  # of a new level to the known one that is offered as its repair
MAX_BOUND_LENGTH = 12  # characters
_UNPARSABLE = object()


@dataclass
class Draft:
    """The text of each field of the new row. A field in `done` with no text is explicitly empty."""

    texts: dict[str, str] = field(default_factory=dict)
    done: set[str] = field(default_factory=set)
    focus: str | None = None
    # For each field that holds its prefilled suggestion: the fields that were complete when it was accepted.
    sources: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Choice:
    text: str  # "" for "leave empty"
    note: str  # the probability or the range
    share: float  # the length of its bar, in [0, 1]


@dataclass
class FieldSuggestions:
    choices: list[Choice]
    firm: bool  # whether the first choice is prefilled, for Tab to accept


@dataclass
class FieldWarning:
    reason: str
    repair: str | None = None
    mild: bool = False


class NewRowForm:
    """Suggestions and warnings for a row that is being typed."""

    def __init__(self, sheet: Sheet, model: TableModel) -> None:
        self.sheet, self.model = sheet, model
        self.columns = match_columns(model.columns, sheet.names)
        self.modelled = {name: column for name, column in self.columns.items() if column.kind in MODELLED_KINDS}
        binnings = model.state.engine.binnings
        self._point_masses = {
            name: getattr(binning, "point_masses", ()) for name, binning in zip(self.modelled, binnings, strict=True)
        }
        prior_suggestions = model.suggest({}, MAX_CHOICES)
        self._prior_widths = {
            name: max(self._get_range_width(name, candidate) for candidate in prior_suggestions[column.name])
            for name, column in self.modelled.items()
        }
        self._history: tuple[int, HistoryIndex | None] = (-1, None)  # with the sheet's version
        self._suggester = Suggester(model.state.engine, model.state.schema)
        self._parse_field = lru_cache(2 * len(self.columns))(self._parse_text)  # every key sends the whole row again

    @property
    def names(self) -> list[str]:
        """The form's fields. A column that the file lacks is included only once it has been recovered."""
        return self.sheet.get_output_names()

    def suggest_fields(self, draft: Draft) -> dict[str, FieldSuggestions]:
        """Return the choices for the focused field and the top choice for every other incomplete field.

        Once text is typed in the focused field, the others are conditioned on the value that Tab would accept.
        """
        focus, texts = draft.focus or "", {name: draft.texts.get(name, "") for name in draft.done}
        focused = {focus: self.suggest_focused_field(draft)} if focus in self.columns else {}
        if focused and focus not in draft.done and (typed := draft.texts.get(focus, "").strip()):
            texts[focus] = focused[focus].choices[0].text if focused[focus].firm else typed
        names = [name for name in self.columns if name != focus and name not in draft.done]
        suggestions = self._suggest_values(self._parse_fields(texts), names, MAX_CHOICES)
        return {name: self._make_field_suggestions(name, ranked[:1]) for name, ranked in suggestions.items()} | focused

    def suggest_focused_field(self, draft: Draft) -> FieldSuggestions:
        """Return the choices for the focused field, which must be a column of the model."""
        name = str(draft.focus)
        observed = self._parse_fields({other: draft.texts.get(other, "") for other in draft.done - {name}})
        typed = "" if name in draft.done else draft.texts.get(name, "").strip()
        if typed and self.columns[name].kind in ("number", "date"):
            # The model does not know the file's notation, so it cannot match the prefix of a number or a date.
            ranked = self._suggest_values(observed, [name], MAX_FILTERED_CANDIDATES).get(name, [])
            ranked = [item for item in ranked if _has_prefix(self._format_value(name, item.value), typed)]
        else:
            ranked = self._suggest_values(observed, [name], MAX_CHOICES, typed).get(name, [])
        return self._make_field_suggestions(name, ranked[:MAX_CHOICES], typed)

    def verify_fields(self, draft: Draft) -> dict[str, FieldWarning]:
        """Return warnings for the completed fields: unparsable text, unseen levels and the verifier's findings."""
        field_warnings, row = {}, {}
        for name in draft.done:
            text = draft.texts.get(name, "")
            try:
                value = self.sheet.get_converter(name).parse_text(text)
            except InputError as error:
                field_warnings[name] = FieldWarning(str(error))
                continue
            if column := self.columns.get(name):
                row[name] = value
                if column.level_count and value not in (None, "?") and math.isnan(column.encode_one(value)):
                    field_warnings[name] = self._warn_new_level(name, text)
        return field_warnings | self._find_improbable_fields(row, draft.sources)

    def add_row(self, draft: Draft) -> int:
        """Append the draft and return its row index. Unparsable text is kept as text, as in a spreadsheet."""
        values = {}
        for name, text in draft.texts.items():
            try:
                values[name] = self.sheet.get_converter(name).parse_text(text)
            except InputError:
                values[name] = text.strip()
        return self.sheet.add_row(values)

    def _warn_new_level(self, name: str, text: str) -> FieldWarning:
        """Return a minor warning whose repair is the level that `text` resembles, if there is one."""
        column = self.columns[name]
        levels = [self._format_value(name, column.decode_one(index)) for index in range(column.level_count)]
        matches = get_close_matches(text.strip(), levels, 1, MIN_LEVEL_SIMILARITY)
        return FieldWarning("This value is new to the column.", matches[0] if matches else None, mild=True)

    def _find_improbable_fields(self, row: dict[str, Any], sources: dict[str, list[str]]) -> dict[str, FieldWarning]:
        """Verify each value of `row` with the suggestions that were derived from it masked, as they are no evidence."""
        state = self.model.state
        if state.verifier is None or all(value is None for value in row.values()):
            return {}
        masks = {name: frozenset(other for other in row if name in sources.get(other, ())) for name in row}
        distinct_masks = list(dict.fromkeys(masks.values()))
        rows = InputFrame.from_data([row | dict.fromkeys(mask, MASK_TEXT) for mask in distinct_masks])
        report = verify_rows(state.verifier, state.schema, replace(rows, format_cell=self._format_value), None)
        field_warnings = {}
        for finding in report.findings.to_dict("records"):
            if distinct_masks[finding["position"]] == masks[name := finding["column"]]:
                repair = self._format_value(name, finding["suggestion"]) if finding["repair_probability"] else None
                reason = self.sheet.numbers.localize_text(finding["reason"], has_cell_values=True)
                field_warnings[name] = FieldWarning(f"{reason}.", repair)
        # A suggestion that follows from a flagged value is flagged only once that value is corrected.
        return {
            name: item
            for name, item in field_warnings.items()
            if field_warnings.keys().isdisjoint(sources.get(name, ()))
        }

    def _parse_fields(self, texts: dict[str, str]) -> dict[str, Any]:
        """Return the values of the fields whose text the model can read."""
        values = {name: self._parse_field(name, texts[name]) for name in texts.keys() & self.columns.keys()}
        return {name: value for name, value in values.items() if value is not _UNPARSABLE}

    def _parse_text(self, name: str, text: str) -> Any:
        try:
            value = self.sheet.get_converter(name).parse_text(text)
        except InputError:
            return _UNPARSABLE
        return value if is_parsable(self.columns[name], value) else _UNPARSABLE

    def _get_history(self) -> HistoryIndex | None:
        """Return the index of the file's last rows and the added rows, with their edits, or None without rows."""
        sheet = self.sheet
        with sheet.lock:
            if self._history[0] != sheet.version:
                row_indices = sheet.get_active_rows()[max(sheet.file_row_count - WINDOW_ROW_COUNT, 0) :]
                names = [name for name in self.columns if name in sheet.names]
                rows = sheet.build_model_input(row_indices, names) if len(row_indices) and names else None
                index = None if rows is None else self.model.state.history_cache.get_index(rows)
                self._history = (sheet.version, index)
            return self._history[1]

    def _suggest_values(
        self, observed: dict[str, Any], names: list[str], count: int, prefix: str = ""
    ) -> dict[str, list[Suggestion]]:
        """Return, for each of the fields `names`, up to `count` suggestions that start with `prefix`."""
        row = {self.columns[name].name: value for name, value in observed.items()}
        form_names = {self.columns[name].name: name for name in names}
        suggestions = self._suggester.suggest_values(
            row, count, dict.fromkeys(form_names, prefix), {}, self._get_history(), only=form_names
        )
        by_name = {form_names[name]: ranked for name, ranked in suggestions.items()}
        for name, ranked in by_name.items():
            # A rare blank can be likelier than any exact measurement, but the range is more useful.
            is_rare_blank = (
                len(ranked) > 1 and ranked[0].value is None and ranked[0].probability < MIN_PREFILL_PROBABILITY
            )
            if is_rare_blank and self._represents_range(name, ranked[1]):
                ranked[:2] = ranked[1], ranked[0]
        return by_name

    def _make_field_suggestions(self, name: str, suggestions: list[Suggestion], typed: str = "") -> FieldSuggestions:
        column = self.columns[name]
        if not typed:
            suggestions = suggestions[:1] + [
                candidate for candidate in suggestions[1:] if candidate.probability >= MIN_LISTED_PROBABILITY
            ]
            return FieldSuggestions(
                [self._make_choice(name, candidate) for candidate in suggestions],
                bool(suggestions) and self._should_prefill(name, suggestions[0]),
            )
        choices = [self._make_choice(name, candidate) for candidate in suggestions]
        choices = [candidate for candidate in choices if _has_prefix(candidate.text, typed)]
        observed = self._parse_fields({name: typed})
        text = typed
        if is_level := column.level_count and not math.isnan(level := column.encode_one(observed.get(name))):
            text = self._format_value(name, column.decode_one(level))
        # A fully typed value must not be completed to a longer, more probable one.
        exact = next((candidate for candidate in choices if candidate.text == text), None)
        if exact or is_level:
            choices = [exact or Choice(text, "", 0), *(candidate for candidate in choices if candidate is not exact)]
        if name not in self.modelled:
            is_probable = bool(choices) and choices[0].share >= MIN_COMPLETION_PROBABILITY
            return FieldSuggestions(choices, is_probable and not typed.isdecimal())
        # Likewise, a valid number such as 1 must not be completed to 12.
        return FieldSuggestions(choices, bool(choices) and not (column.kind == "number" and name in observed))

    def _make_choice(self, name: str, candidate: Suggestion) -> Choice:
        is_range = self._represents_range(name, candidate)
        note = self._format_range(name, candidate) if is_range else format_probability(candidate.probability)
        return Choice(
            self._format_value(name, candidate.value), note, 0 if is_range else round(candidate.probability, 3)
        )

    def _format_range(self, name: str, candidate: Suggestion) -> str:
        """Format the range of `candidate`, rounding bounds longer than `MAX_BOUND_LENGTH`."""
        texts = [self._format_value(name, bound) for bound in (candidate.low, candidate.high)]
        if isinstance(candidate.low, float) and max(map(len, texts)) > MAX_BOUND_LENGTH:
            digits = 2 - math.floor(math.log10(candidate.high - candidate.low))
            texts = [
                self._format_value(name, round(bound, max(digits, 0))) for bound in (candidate.low, candidate.high)
            ]
        return " to ".join(texts)

    def _should_prefill(self, name: str, best: Suggestion) -> bool:
        if not self._represents_range(name, best) and best.probability >= MIN_PREFILL_PROBABILITY:
            return True
        return (
            self._is_uncommon_value(name, best)
            and self._get_range_width(name, best) <= MAX_PREFILL_RANGE_RATIO * self._prior_widths[name]
        )

    def _represents_range(self, name: str, candidate: Suggestion) -> bool:
        """Return whether `candidate` is an estimate within a range, rather than a frequent or probable exact value."""
        is_exact = self._get_history() is not None and candidate.probability >= MIN_NOTED_PROBABILITY
        return not is_exact and self._is_uncommon_value(name, candidate)

    def _is_uncommon_value(self, name: str, candidate: Suggestion) -> bool:
        return (
            candidate.low != candidate.high
            and self.modelled[name].encode_one(candidate.value) not in self._point_masses[name]
        )

    def _get_range_width(self, name: str, candidate: Suggestion) -> float:
        encode = self.modelled[name].encode_one
        return 0 if candidate.low is None else encode(candidate.high) - encode(candidate.low)

    def _format_value(self, name: str, value: Any) -> str:
        converter = self.sheet.get_converter(name)
        return converter.format_value(converter.round_value(value))


def _has_prefix(text: str, prefix: str) -> bool:
    return text.casefold().startswith(prefix.casefold())
