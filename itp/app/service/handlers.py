"""Request handlers: parse JSON rows, call the Python API and serialise the result. They run no HTTP or threads."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import date, datetime, time
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from itp.app.service import schemas
from itp.app.service.schemas import RequestError, Value, attribute_errors_to
from itp.columns.continuous import MAX_MAGNITUDE, SECONDS_PER_DAY
from itp.columns.encoding import MODELLED_KINDS, Column, encode_cell, encode_column, find_marked_cells, to_object_array
from itp.columns.frames import InputFrame, normalize_name
from itp.columns.schema import Schema
from itp.columns.series import UNKNOWN_MARK, RawColumn, to_level
from itp.engine.binning import NumericBinning
from itp.engine.distribution import NumericDistribution
from itp.engine.experts.base import add_features
from itp.errors import ErrorCode, InputError
from itp.features.history_generators import WINDOW_ROW_COUNT
from itp.model import TableModel
from itp.tasks.predict import map_row_chunks
from itp.tasks.request import Outcome, select_columns
from itp.tasks.verify.column_faults import describe_absent_and_extra

if TYPE_CHECKING:
    from itp.estimators.supervised import TableClassifier

MAX_TEXT_LENGTH = 2000  # characters in a name or a modelled cell
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
RowValues = dict[Any, Value]  # keyed by the schema's column names
Json = dict[str, Any]


class RowParser:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._columns_by_name = {str(column.name): column for column in schema.columns}

    def find_column(self, name: str, field: str) -> Column:
        if name in self._columns_by_name:
            return self._columns_by_name[name]
        with attribute_errors_to(field):
            return self.schema.get_column(name[:MAX_TEXT_LENGTH])

    def resolve_names(self, names: Iterable[str], field: str) -> list[Any]:
        return [self.find_column(name, field).name for name in dict.fromkeys(names)]

    def parse_row(self, row: Mapping[str, Any], field: str) -> RowValues:
        """Return the validated cells of `row` by schema column name. Extra columns keep their own names."""
        if row.keys() <= self._columns_by_name.keys():
            return self.parse_cells(row, field)
        try:
            columns = self.schema.match_partial_row([name[:MAX_TEXT_LENGTH] for name in row])
        except InputError as error:
            raise RequestError(f"{field}.{error.column}", str(error), code=error.code) from error
        extra_cells = {name: row[name] for name, column in zip(row, columns, strict=True) if column is None}
        for name, value in extra_cells.items():
            if message := _check_cell(Column(name, "text"), name) or _check_cell(Column(name, "text"), value):
                raise RequestError(f"{field}.{name}", message)
        return self.parse_cells({name: row[name] for name in row if name not in extra_cells}, field) | extra_cells

    def parse_cells(self, row: Mapping[str, Any], field: str) -> RowValues:
        """Return the validated cells of `row` by schema column name. An unknown name is an error."""
        cells = {}
        for name, value in row.items():
            column = self._columns_by_name.get(name) or self.find_column(name, f"{field}.{name}")
            if column.name in cells:
                raise RequestError(f"{field}.{name}", f"The column {column.name!r} is given twice.")
            if message := _check_cell(column, value):
                raise RequestError(f"{field}.{name}", message)
            cells[column.name] = value
        return cells

    def build_frame(self, rows: Sequence[RowValues], field: str, *, strict: bool = True) -> pd.DataFrame:
        """Return a frame with all of the schema's columns, and text parsed into values.

        Each cell is parsed on its own, so a row does not depend on the others in the request. `field` is the path
        for error messages, with `{}` for the row index. `strict` rejects unparsable numbers and dates.
        """
        columns = {}
        for column in self.schema.columns:
            cells = to_object_array([row.get(column.name, UNKNOWN_MARK) for row in rows])
            if column.kind in MODELLED_KINDS:
                raw = RawColumn(pd.Series(cells, dtype=object))
                encoded = encode_column(column, raw, find_marked_cells(column, raw))
                for index in np.flatnonzero(encoded.unparsed).tolist() if strict else ():
                    with attribute_errors_to(f"{field.format(index)}.{column.name}"):
                        encoded.values[index] = encode_cell(column, cells[index]).values[0]
                is_parsed = ~np.isnan(encoded.values)
                values = encoded.values[is_parsed]
                cells[is_parsed] = values if column.kind == "number" else column.decode(values)
            columns[column.name] = pd.Series(cells, dtype=object)
        return pd.DataFrame(columns)


def is_blank(value: Value) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def drop_blank_fields(cells: RowValues, empty: Collection[Any]) -> RowValues:
    """Drop the blank cells, which makes them unknown, except in the columns `empty`, where they become None."""
    return dict.fromkeys(empty) | {name: value for name, value in cells.items() if not is_blank(value)}


def serialize_value(column: Column, value: Any) -> Value:
    """Convert a predicted value to JSON. A duration becomes a number of seconds."""
    if pd.isna(value):
        return None
    if column.kind == "number" and math.isfinite(number := column.encode_one(value)):
        return int(number) if getattr(column, "is_integer", False) and number.is_integer() else number
    if isinstance(value, datetime) and column.step == SECONDS_PER_DAY and value.time() == time():
        return value.date().isoformat()
    return value.isoformat() if isinstance(value, date | time) else to_level(value)


def _check_cell(column: Column, value: Any) -> str | None:
    """Return the error message for an invalid JSON cell, or None."""
    if isinstance(value, str):
        if len(value) > MAX_TEXT_LENGTH and column.kind in MODELLED_KINDS:
            return f"The text has {len(value):,} characters, and the limit is {MAX_TEXT_LENGTH:,}."
        return (
            "The text holds half of a surrogate pair, which is not a valid character."
            if _SURROGATE_PATTERN.search(value)
            else None
        )
    if isinstance(value, bool):
        return f"This column holds a {column.kind}, not true or false." if column.kind in ("number", "date") else None
    if isinstance(value, int | float):
        return (
            None
            if abs(value) < MAX_MAGNITUDE
            else f"A number must be finite, and below {MAX_MAGNITUDE:g}. A blank is null."
        )
    return (
        None if value is None else "A cell must be a string, a number, true, false or null, not an array or an object."
    )


def predict_column_proba(model: TableModel, rows: pd.DataFrame, label: Column) -> tuple[list[Value], np.ndarray]:
    """Return the classes of the column `label` and their (n_rows, n_classes) probabilities.

    `label` must be masked in `rows`. If the column can be empty, None is the last class.
    """
    schema, engine = model.state.schema, model.state.engine
    if label.kind not in MODELLED_KINDS:
        raise InputError(
            f"The column {label.name!r} is of the kind {label.kind}, which is never predicted.",
            code=ErrorCode.UNPREDICTABLE_COLUMN,
            column=label.name,
        )
    j = schema.modelled.index(label)
    binning, levels = engine.binnings[j], np.arange(label.level_count, dtype=float)
    if isinstance(binning, NumericBinning) and not label.level_count:
        if not binning.is_discrete:
            raise InputError(
                f"The column {label.name!r} has too many values for classes. Use /fill or /suggest.",
                code=ErrorCode.UNPREDICTABLE_COLUMN,
                column=label.name,
            )
        levels = binning.point_masses
    aligned = schema.align_rows(InputFrame.from_data(rows))
    table = add_features(engine.generators, aligned, aligned.cells)

    def process_chunk(chunk: np.ndarray) -> np.ndarray:
        target_mask = np.tile(np.arange(len(engine.binnings)) == j, (len(chunk), 1))
        distribution = engine.predict(table[chunk], target_mask)[j]
        probs = distribution.probs
        if isinstance(distribution, NumericDistribution):
            probs = (
                np.column_stack([distribution.compute_likelihood(np.full(len(chunk), level)) for level in levels])
                + 1e-300
            )
        probs = probs / probs.sum(1, keepdims=True)
        return (
            np.column_stack([probs * (1 - distribution.p_empty[:, None]), distribution.p_empty])
            if binning.empty_fraction
            else probs
        )

    classes = [serialize_value(label, value) for value in label.decode(levels)] + [None] * bool(binning.empty_fraction)
    return classes, np.concatenate(map_row_chunks(process_chunk, np.arange(len(rows)), engine.binnings))


class RequestHandler:
    def __init__(self, model: "TableModel | TableClassifier", max_rows: int) -> None:
        self.model, self.max_rows = model, max_rows
        self.schema = model.state.schema if isinstance(model, TableModel) else model.schema_
        self.parser = RowParser(self.schema)

    @property
    def table_model(self) -> TableModel:
        if not isinstance(self.model, TableModel):
            remedy = "For this job, serve a model saved by itp fit."
            raise RequestError("path", f"This server holds a classifier, which answers /classify only. {remedy}", 409)
        return self.model

    def describe_model(self) -> Json:
        columns = [
            {"name": str(column.name), "kind": column.kind, "levels": column.levels or None}
            for column in self.schema.columns
        ]
        description = {"model": "table", "columns": columns, "label": None, "classes": None, "max_rows": self.max_rows}
        if isinstance(self.model, TableModel):
            return description
        return description | {
            "model": "classifier",
            "label": self.model.label_,
            "classes": _serialize_classes(self.model.classes_),
        }

    def warm_up(self) -> None:
        """Trigger the lazy initialisation of networks and trees, so that no request waits for it."""
        if isinstance(self.model, TableModel):
            self.model.complete(self.parser.build_frame([{}], "row"))
        else:
            self.model.predict_proba(self.parser.build_frame([{}], "row"))
        import_module("lightgbm")

    def handle_suggest(self, body: schemas.SuggestBody) -> Json:
        model, parser = self.table_model, self.parser
        row = drop_blank_fields(parser.parse_row(body.row.root, "row"), parser.resolve_names(body.empty, "empty"))
        prefix: dict[Any, Any] = parser.parse_cells(body.prefix, "prefix")
        # A form may include the field being typed in `row` as well as in `prefix`.
        names = (column.name for column in self.schema.columns if is_blank(prefix.get(column.name)))
        row = {name: row[name] for name in names if name in row}
        passed = {
            parser.find_column(name, f"passed.{name}").name: [
                cell for value in values for cell in parser.parse_cells({name: value}, "passed").values()
            ]
            for name, values in body.passed.items()
        }
        history = self._parse_history(body.history)
        try:
            suggestions_by_column = model.suggest(row, body.k, prefix, passed, history)
        except InputError as error:
            if error.column in row:
                raise RequestError(f"row.{error.column}", str(error), code=error.code) from error
            raise
        response = {}
        for name, suggestions in suggestions_by_column.items():
            column = self.schema.get_column(name)
            response[str(name)] = [
                {
                    "value": serialize_value(column, suggestion.value),
                    "probability": suggestion.probability,
                    "low": serialize_value(column, suggestion.low),
                    "high": serialize_value(column, suggestion.high),
                }
                for suggestion in suggestions
            ]
        return response

    def handle_fill(self, body: schemas.FillBody) -> Json:
        model, parser, columns = self.table_model, self.parser, self.schema.columns
        rows, field = self._parse_rows(body)
        mask, blanks, only = parser.resolve_names(body.mask, "mask"), body.blanks, body.only
        if isinstance(blanks, dict):
            blanks = {parser.find_column(name, "blanks").name: policy for name, policy in blanks.items()}  # type: ignore[misc]
        with attribute_errors_to("only"):
            select_columns(self.schema, only := only and parser.resolve_names(only, "only"))
        frame = parser.build_frame([row | dict.fromkeys(mask, UNKNOWN_MARK) for row in rows], field)
        completion = model.complete(
            frame, None, blanks, body.estimate, body.allow_empty, only=only, min_confidence=body.min_confidence
        )
        blank_row = dict.fromkeys(str(column.name) for column in columns)
        output_rows = [blank_row | {str(name): value for name, value in row.items()} for row in rows]
        filled = []
        for index, label, cell in sorted(completion.edits, key=lambda edit: edit[0]):
            name, value = str(label), serialize_value(self.schema.get_column(label), cell)
            output_rows[index][name] = value
            filled.append({"row": index, "column": name, "value": value})
        unfilled = [
            {"column": str(outcome.column), "cells": cells, "reason": reason}
            for outcome in completion.outcomes
            for reason, cells in _count_unfilled_cells(outcome).items()
            if cells
        ]
        return {"rows": output_rows, "filled": filled, "left": unfilled}

    def handle_verify(self, body: schemas.VerifyBody) -> Json:
        model, (rows, field) = self.table_model, self._parse_rows(body)
        masked_names, names = self.parser.resolve_names(body.mask, "mask"), [each.name for each in self.schema.columns]
        report = model.verify(self.parser.build_frame(rows, field, strict=False), masked_names)
        # The frame has exactly the model's columns, so only the request shows which are absent or extra.
        keys = dict.fromkeys(name for row in rows for name in row)
        absent_names = [name for name in names if name not in keys and name not in masked_names]
        mismatches = describe_absent_and_extra(absent_names, [key for key in keys if key not in names])
        records = [{key: getattr(finding, str(key)) for key in report.column_findings} for finding in mismatches]
        findings = [
            {
                "row": finding["position"],
                "column": str(finding["column"]),
                "value": rows[finding["position"]].get(finding["column"]),
                "suggestion": serialize_value(self.schema.get_column(finding["column"]), finding["suggestion"]),
            }
            | {key: finding[key] for key in ("probability", "kind", "reason", "repair_probability")}
            for finding in report.findings.to_dict("records")
        ]
        row_findings = report.row_findings.drop(columns="row").rename(
            columns={"position": "row", "other_position": "other_row"}
        )
        column_findings = [
            finding | {name: str(finding[name]) for name in ("column", "other_column") if finding[name] is not None}
            for finding in records + report.column_findings.to_dict("records")
        ]
        return {
            "findings": findings,
            "row_findings": row_findings.to_dict("records"),
            "column_findings": column_findings,
            "passed": report.passed and not absent_names,
        }

    def handle_classify(self, body: schemas.ClassifyBody) -> Json:
        model, parser, label = self.model, self.parser, body.label
        empty = parser.resolve_names(body.empty, "empty")
        if isinstance(model, TableModel):
            if label is None:
                raise RequestError("label", "This is a model of a whole table, so name the column to predict.")
            column, (rows, field) = parser.find_column(label, "label"), self._parse_rows(body)
            frame = parser.build_frame(
                [drop_blank_fields(row, empty) | {column.name: UNKNOWN_MARK} for row in rows], field
            )
            with attribute_errors_to("label"):
                label, (classes, probs) = str(column.name), predict_column_proba(model, frame, column)
        else:
            if label is not None and normalize_name(label) != normalize_name(model.label_):
                raise RequestError("label", f"This classifier predicts {model.label_!r} only. Leave the label out.")
            rows, field = self._parse_rows(body, ignored_column=model.label_)
            label, classes = model.label_, _serialize_classes(model.classes_)
            probs = model.predict_proba(parser.build_frame([drop_blank_fields(row, empty) for row in rows], field))
        order = np.argsort(-probs, axis=1, kind="stable")[:, : body.k]
        ranked = [
            [
                {"value": classes[index], "probability": probability}
                for index, probability in zip(class_indices, probabilities, strict=True)
            ]
            for class_indices, probabilities in zip(
                order.tolist(), np.take_along_axis(probs, order, 1).tolist(), strict=True
            )
        ]
        return {"label": label, "predictions": [ranking[0] | {"classes": ranking} for ranking in ranked]}

    def _parse_history(self, rows: Any) -> list[RowValues]:
        """Return the rows of `history` that `suggest` uses, parsed."""
        if rows is None:
            return []
        if not isinstance(rows, list):
            raise RequestError("history", "Give a list of rows, oldest first.")
        parsed = []
        for index in range(len(rows))[-WINDOW_ROW_COUNT:]:
            if not isinstance(rows[index], dict):
                raise RequestError(f"history[{index}]", "A row must be an object of cells by column name.")
            parsed.append(self.parser.parse_row(rows[index], f"history[{index}]"))
        return parsed

    def _parse_rows(self, body: schemas.RowsBody, ignored_column: str | None = None) -> tuple[list[RowValues], str]:
        """Return the parsed rows, and the format string of a row's field path in error messages.

        `ignored_column` is a classifier's label, which is dropped from the rows.
        """
        rows: Any = body.rows if body.row is None else [body.row.root]
        field = "rows[{}]" if body.row is None else "row"
        if not isinstance(rows, list) or not rows or (body.row is not None and body.rows is not None):
            raise RequestError("rows", "Give either rows, as a list of at least one, or a single row.")
        if len(rows) > self.max_rows:
            remedy = "Send them in batches, or raise --max-rows."
            raise RequestError(
                "rows", f"There are {len(rows):,} rows, and the limit is {self.max_rows:,}. {remedy}", 413
            )
        for index, row in enumerate(rows):
            if not isinstance(row, dict):
                raise RequestError(field.format(index), "A row must be an object of cells by column name.")
        if ignored_column is not None and all(
            normalize_name(column.name) != normalize_name(ignored_column) for column in self.schema.columns
        ):
            rows = [
                {name: value for name, value in row.items() if normalize_name(name) != normalize_name(ignored_column)}
                for row in rows
            ]
        return [self.parser.parse_row(row, field.format(index)) for index, row in enumerate(rows)], field


def _count_unfilled_cells(outcome: Outcome) -> dict[str, int]:
    """Return the cell count for each value of `UnfilledCells.reason`."""
    return {
        "explained": outcome.explained,
        "mostly_blank": outcome.mostly_blank,
        "unticked": outcome.unticked,
        "short_table": outcome.short_table,
        "ambiguous": outcome.ambiguous,
        "footer": outcome.footer,
        "group_label": outcome.group_label,
        "kept": outcome.kept,
        "skipped": outcome.skipped,
        "carried": outcome.carried,
        "withheld": outcome.withheld,
    }


def _serialize_classes(classes: np.ndarray) -> list[schemas.Value]:
    return [to_level(level) for level in classes]
