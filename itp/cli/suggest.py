"""The `itp suggest` command."""

import math
from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, Annotated, Any

import typer

from itp.cli.options import JsonOption, ReadOptions, make_option
from itp.errors import ErrorCode, InputError
from itp.reporting.formatting import format_probability, truncate_text
from itp.reporting.terminal import Reporter, print_json

if TYPE_CHECKING:
    from itp.columns.encoding import Column
    from itp.files import Table
    from itp.model import TableModel
    from itp.tasks.suggest import Suggestion

MIN_DISPLAY_PROBABILITY = 0.005  # for all but the first suggestion


def suggest(
    model: Annotated[str, typer.Argument(metavar="M", help="A model saved by itp fit.")],
    cells: Annotated[
        list[str] | None,
        typer.Argument(metavar="COLUMN=VALUE...", help="What is known of the row. COLUMN= says that a cell is empty."),
    ] = None,
    top: Annotated[int, make_option("-k --top", "N", "How many values for each column.", min=1)] = 3,
    prefix: Annotated[
        list[str] | None, make_option("--prefix", "COLUMN=TEXT", "Only values that start so, such as product=De.")
    ] = None,
    history: Annotated[str | None, make_option("--history", "FILE", "The rows above this one, oldest first.")] = None,
    as_json: JsonOption = False,
    *,
    read_options: ReadOptions,
) -> None:
    """Suggest the likeliest values for the rest of a row."""
    from itp.model import load

    loaded_model = load(model)
    row = _parse_assignments(cells or [], loaded_model)
    if history is None and read_options != ReadOptions():
        raise InputError("The options for reading a file need --history FILE.", code=ErrorCode.INVALID_OPTION)
    table = None if history is None else read_options.read_table(history)
    prefixes = _parse_assignments(prefix or [], loaded_model)
    suggestions_by_column = loaded_model.suggest(_parse_dates(row, table), top, prefixes, history=table)
    reporter = Reporter("-" if as_json else None)
    _warn_ignored_values(reporter, loaded_model, row, table)
    if as_json:
        print_json(
            {name: list(map(_serialize_suggestion, suggestions)) for name, suggestions in suggestions_by_column.items()}
        )
    elif suggestions_by_column:
        print_suggestions(reporter, loaded_model, suggestions_by_column, table)
    else:
        reporter.print_text("Nothing to suggest: every column that can be predicted is given.")


def _serialize_suggestion(suggestion: "Suggestion") -> dict[str, Any]:
    return {
        "value": suggestion.value,
        "probability": suggestion.probability,
        "low": suggestion.low,
        "high": suggestion.high,
    }


def print_suggestions(
    reporter: Reporter,
    model: "TableModel",
    suggestions_by_column: Mapping[Any, list["Suggestion"]],
    history: "Table | None" = None,
) -> None:
    schema, rows = model.state.schema, []
    binnings = {
        column.name: binning for column, binning in zip(schema.modelled, model.state.engine.binnings, strict=True)
    }
    has_history = history is not None and len(history.frame) > 0
    for name, suggestions in suggestions_by_column.items():
        column, point_masses = schema.get_column(name), getattr(binnings.get(name), "point_masses", ())
        displayed = suggestions[:1] + [
            other for other in suggestions[1:] if other.probability >= MIN_DISPLAY_PROBABILITY
        ]
        texts, interval_text = [], ""
        for suggestion in displayed:
            value, low, high = (
                _format_value(column, item, history) for item in (suggestion.value, suggestion.low, suggestion.high)
            )
            probability_text = f" ({format_probability(suggestion.probability)})"
            if has_history or suggestion.low == suggestion.high or column.encode_one(suggestion.value) in point_masses:
                texts.append(value + probability_text)
            else:  # the probability is that of all values outside the point masses
                texts.append(
                    f"about {value}{probability_text * (suggestion.probability < 1 - MIN_DISPLAY_PROBABILITY)}"
                )
            if suggestion.low != suggestion.high:
                interval_text = interval_text or f"{low} to {high}"
        rows.append((name, ", ".join(texts) or "nothing fits", interval_text))
    header = ("column", "likeliest", "90% range")[: 3 if any(row[2] for row in rows) else 2]
    reporter.print_table(header, [row[: len(header)] for row in rows])


def _format_value(column: "Column", value: Any, history: "Table | None") -> str:
    """Format a suggested value. A date gets the notation of the file `history`."""
    if value is None:
        return "empty"
    if isinstance(value, date) and history is not None and column.name in history.frame:
        return history.show(str(column.name), value)
    is_encodable = column.kind not in ("id", "text", "empty") and not math.isnan(encoded := column.encode_one(value))
    return truncate_text(column.format_value(encoded) if is_encodable else str(value), 40)


def _parse_dates(row: Mapping[Any, str], history: "Table | None") -> dict[Any, Any]:
    """Return `row` with the dates that are typed in the notation of the file `history` parsed."""
    import pandas as pd

    parsed: dict[Any, Any] = dict(row)
    for name, text in row.items():
        if (
            history is not None
            and name in history.frame
            and history.frame[name].dtype.kind == "M"
            and (notation := history.get_formatter(name).date)
        ):
            seconds, timezone = notation.parse([text.strip()])[0], getattr(history.frame[name].dtype, "tz", None)
            if not math.isnan(seconds):
                timestamp = pd.Timestamp(round(seconds * 1e6), unit="us")
                parsed[name] = timestamp.tz_localize("UTC").tz_convert(timezone) if timezone else timestamp
    return parsed


def _parse_assignments(items: list[str], model: "TableModel") -> dict[Any, str]:
    """Parse COLUMN=VALUE arguments to a dict keyed by the model's column names."""
    from itp.columns.frames import ColumnLookup

    names, row = ColumnLookup([column.name for column in model.columns]), {}
    for item in items:
        separator_indices = [index for index, character in enumerate(item) if character == "="]
        if not separator_indices:
            raise InputError(
                f"Write each cell as COLUMN=VALUE, in quotes if it has spaces, not {item!r}.",
                code=ErrorCode.INVALID_OPTION,
            )
        # Both the name and the value may contain an equals sign.
        index = next(
            (index for index in separator_indices if names.find_index(item[:index]) is not None), separator_indices[0]
        )
        row[names.names[names.get_index(item[:index])]] = item[index + 1 :]
    return row


def _warn_ignored_values(
    reporter: Reporter, model: "TableModel", row: Mapping[Any, str], history: "Table | None"
) -> None:
    from itp.columns.frames import find_closest_name
    from itp.engine.experts.text import list_text_sources

    schema, text_names = model.state.schema, {each.name for each in list_text_sources(model.state.engine.generators)}
    for name, value in row.items():
        column = schema.get_column(name)
        if column.name in text_names:
            continue
        if (
            history is not None
            and name in history.frame
            and (column not in schema.modelled or history.frame[name].astype(str).eq(value.strip()).any())
        ):
            continue
        if any(column.name in rule.sources for rule in schema.string_rules):
            continue
        if column not in schema.modelled:
            reporter.print_text(f"{name} is not used: it is of the kind {column.kind}.", "yellow")
        elif (
            column.level_count
            and value.strip() not in ("", "?", *column.missing)
            and math.isnan(column.encode_one(value))
        ):
            nearest = find_closest_name(value, map(column.format_value, range(column.level_count)))
            reporter.print_text(
                f"{name} is not used: the model never saw {value!r}. The nearest is {nearest!r}.", "yellow"
            )
