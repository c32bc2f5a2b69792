"""The proposed values for gaps, marked cells and lost columns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from itp import api
from itp.app.page.state.proposals import CellProposals, is_parsable, match_columns
from itp.app.page.state.sheet import CellKey, Change, Sheet
from itp.columns.encoding import Column
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.config import ModelConfig
from itp.engine.experts.series import SERIES_GENERATOR
from itp.engine.scores import ColumnScore
from itp.errors import InputError
from itp.files import Table
from itp.files.cells import MASK_TEXT, is_blank
from itp.model import TableModel
from itp.reporting.formatting import format_error
from itp.reporting.pages import render_filled_series, write_page
from itp.tasks.request import Completion

# The report's title would be a temporary file name, and a plot as narrow as a phone is illegible.
_PLOT_STYLE = "<style>h1 { display: none } h2 { margin-top: 0 } .series { min-width: 700px }</style>"


class Proposal(NamedTuple):
    value: Any  # None for a blank
    origin: str  # filled or recovered
    probability: float  # of exactly `value`


@dataclass
class Recovery:
    """Predictions, from another table or model, for the columns that this table has lost."""

    column_order: list[str] = field(default_factory=list)  # the sheet's columns and the recovered ones
    cells: dict[str, dict[int, Proposal]] = field(default_factory=dict)
    quality: dict[str, str] = field(default_factory=dict)
    unpredictable: list[str] = field(default_factory=list)  # lost columns that cannot be recovered


class FillProposals(CellProposals[Proposal]):
    """Proposed values for gaps, marked cells and lost columns."""

    kind = "fill"

    def __init__(
        self, sheet: Sheet, model: TableModel | None, blanks: str = "auto", recovery: Recovery | None = None
    ) -> None:
        super().__init__(sheet, model)
        self.blanks, self.recovery = blanks, recovery or Recovery()

    def accept_cells(self, cells: Iterable[CellKey]) -> None:
        changes = {cell: Change(item.value, item.origin) for cell in cells if (item := self.get(cell))}
        self.sheet.accept_changes(f"filling {self.sheet.numbers.format_count(len(changes), 'cell')}", changes)

    def dismiss_cell(self, cell: CellKey) -> None:
        """Skip the proposal for `cell`. If the user requested it by typing "?", the overwritten value returns."""
        label = f"skipping {cell[1]}, {self.sheet.get_address(*cell)}"
        self.sheet.apply_changes(label, self.sheet.find_unmarked_state(cell), [(self.kind, cell)])

    def list_cells(self, only_column: str | None = None) -> list[CellKey]:
        return [(row, name) for name, rows in self.pending.items() if only_column in (None, name) for row in rows]

    def add_recovery(self, recovery: Recovery) -> None:
        self.sheet.add_columns(recovery.column_order)
        self.recovery.cells |= recovery.cells
        self.recovery.quality |= recovery.quality
        self._rebuild_pending()

    def describe_quality(self, name: str) -> str:
        if name in self.recovery.quality or self.model is None:
            return self.recovery.quality.get(name, "")
        column, state = self.columns[name], self.model.state
        if rule := next((rule for rule in state.schema.string_rules if rule.target == column.name), None):
            return f"follows a rule that holds in {self.sheet.numbers.localize_text(rule.support_text)}"
        return _format_quality(self.sheet, column, state.engine.scores.get(state.schema.modelled.index(column)))

    def explain_cell(self, cell: CellKey) -> str:
        """Return the explanation and the confidence of the proposal for `cell`."""
        (row, name), change = cell, self.get(cell)
        if change is None or self.model is None or change.origin != "filled":
            return self.describe_quality(name) if change else ""
        rows = self.sheet.build_model_input(np.array([row]), list(self.columns))
        observed = {
            column.name: value
            for (other, column), value, marked in zip(
                self.columns.items(), rows.frame.astype(object).iloc[0], rows.marked[0], strict=True
            )
            if not marked and row not in self._results.get(other, ()) and is_parsable(column, value)
        }
        explanation, converter = self.model.explain(observed, self.columns[name].name), self.sheet.get_converter(name)
        reason = self.sheet.numbers.localize_text(explanation.reason)
        if converter.format_value(converter.round_value(explanation.prediction)) == converter.format_value(
            change.value
        ):
            return f"{reason}."
        if self.columns[name] not in self.model.state.schema.modelled:
            return self.describe_quality(name)
        if explanation.prediction is None:
            suggestions = self.model.suggest(observed, 2)[explanation.column]
            ranges = [
                (suggestion.low, suggestion.high) for suggestion in suggestions if suggestion.low != suggestion.high
            ]
            range_text = (
                " to ".join(converter.format_value(converter.round_value(bound)) for bound in ranges[0])
                if ranges
                else ""
            )
            message = f"The likeliest value, if it has one{f' (90% range {range_text})' if range_text else ''}"
            return f"{message}. Rows like this one often leave {name} blank."
        return f"Chosen as a value that agrees with the row's other proposals. Taken alone, {reason}."

    @property
    def can_plot(self) -> bool:
        return self.sheet.table is not None and self.model is not None and self.model.series_keys is not None

    def write_plots(self, path: Path) -> None:
        """Write a page that plots each series with its predicted cells and their ranges, if there is such a series."""
        assert self.model is not None
        assert self.sheet.table is not None
        rows = self.sheet.mask_predictions(self.sheet.get_active_rows(), list(self.columns))
        edits = self.model.complete(rows, blanks=self.blanks).edits
        for name, column_edits in edits.columns.items():
            row_indices = rows.frame.index[column_edits.positions].tolist()
            is_kept = [(self.kind, (row, name)) not in self.sheet.dismissed for row in row_indices]
            edits.columns[name] = column_edits[np.array(is_kept, bool)]
        if lines := render_filled_series(self.model, rows, edits):
            write_page(self.sheet.table, "fill", [_PLOT_STYLE, *lines], str(path), "classify_report.css")

    @property
    def _is_series(self) -> bool:
        return self.model is not None and SERIES_GENERATOR in self.model.state.engine.generators

    def _list_stale_batches(self) -> list[np.ndarray]:
        """A series is predicted as a whole. Accepting a proposal is no new evidence, so it leaves the others."""
        if self._is_series:
            is_stale = self._sheet_version is None or self._sheet_version < self.sheet.evidence_version
            return [self.sheet.get_active_rows()] * is_stale
        batches = super()._list_stale_batches()
        return self._extend_batches(batches) if self.has_results and self._has_counter_gap(batches) else batches

    def _has_counter_gap(self, batches: list[np.ndarray]) -> bool:
        """Return whether one of these rows lacks an id that follows from the row above."""
        targets = [rule.target for rule in self.model.state.schema.sequence_rules] if self.model else []
        counters = (
            self.sheet.get_values(name, rows)
            for name, column in self.columns.items()
            if column.name in targets
            for rows in batches
        )
        return any((values.isna() | values.isin([MASK_TEXT])).any() for values in counters)

    def _predict_cells(self, row_indices: np.ndarray) -> Iterator[tuple[CellKey, Proposal]]:
        assert self.model is not None
        build_input = self.sheet.mask_predictions if self._is_series else self.sheet.build_model_input
        rows = build_input(row_indices, list(self.columns))
        return _iterate_proposals(self.sheet, rows, self.model.complete(rows, blanks=self.blanks), "filled")

    def _get_candidates(self) -> dict[str, dict[int, Proposal]]:
        return self._results | {
            name: self._results.get(name, {}) | cells for name, cells in self.recovery.cells.items()
        }


def recover_columns(sheet: Sheet, source: Table | TableModel, config: ModelConfig) -> Recovery:
    """Predict the lost columns from `source` for the file's rows, excluding added rows."""
    if isinstance(source, TableModel):
        schema = source.state.schema
    else:
        schema = Schema.infer_predictable(InputFrame.from_data(source), kinds=config.kinds, missing=config.missing)
    columns = match_columns(schema.columns, sheet.names)
    # A column without values is passed too, so that the result has the sheet's spelling of its name.
    common_names = [name for name in columns if name in sheet.names]
    if not any(name in sheet.frame.columns or sheet.edits[name] for name in common_names):
        raise InputError("That file has no column in common with this one. Choose an older copy of this table.")
    rows = sheet.build_model_input(sheet.get_active_rows()[: sheet.file_row_count], common_names)
    if isinstance(source, TableModel):
        completion = source.recover(rows)
    else:
        completion = api.fit_recovery_model(InputFrame.from_data(rows), source, config).recover(rows)
    recovery = Recovery()
    for outcome in completion.outcomes:
        name = str(outcome.column)
        if outcome.derived:
            recovery.quality[name] = "follows a rule"
        elif outcome.unpredictable or outcome.carried:
            recovery.unpredictable += [name] * (outcome.kind != "empty")
        else:
            recovery.quality[name] = _format_quality(sheet, columns[name], outcome.score, outcome.expected_error)
    for (row, name), proposal in _iterate_proposals(sheet, rows, completion, "recovered"):
        recovery.cells.setdefault(name, {})[row] = proposal
    recovery.column_order = [name for name in columns if name in sheet.names or name in recovery.cells]
    return recovery


def _iterate_proposals(
    sheet: Sheet, rows: InputFrame, completion: Completion, origin: str
) -> Iterator[tuple[CellKey, Proposal]]:
    for label, edits in completion.edits.columns.items():
        name, row_indices = str(label), rows.frame.index[edits.positions].tolist()
        converter = sheet.get_converter(name)
        probabilities = np.zeros(len(edits)) if edits.probabilities is None else np.nan_to_num(edits.probabilities)
        for row, value, probability in zip(row_indices, edits.values.tolist(), probabilities.tolist(), strict=True):
            # An empty prediction changes only a cell that holds a mark.
            if not is_blank(value) or (name in sheet.edits and sheet.get_text(row, name)):
                yield (row, name), Proposal(converter.round_value(value), origin, probability)


def _format_quality(
    sheet: Sheet, column: Column, score: ColumnScore | None, expected_error: float | None = None
) -> str:
    if score is None or not score.predictable:
        return "little better than a typical value"
    error = format_error(column, score.error if expected_error is None else expected_error, score.baseline)
    error = sheet.numbers.localize_text(error)
    return f"{error} on held-out rows" if expected_error is None else f"expect {error}"
