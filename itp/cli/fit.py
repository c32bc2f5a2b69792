"""`itp fit` and `itp inspect`: create a model file, and describe a model or a table."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from itp.cli.classify import print_classifier_summary
from itp.cli.options import (
    ColumnOptions,
    JsonOption,
    ModelOptions,
    ReadOptions,
    StreamingDataArgument,
    make_option,
    open_input,
)
from itp.cli.outputs import OutputPaths, format_output_name, make_sibling_path
from itp.errors import InputError
from itp.reporting import terminal
from itp.reporting.formatting import format_count, format_score
from itp.reporting.terminal import Reporter, print_json

if TYPE_CHECKING:
    from itp.model import TableModel

MAX_RULES_PRINTED = 10
if TYPE_CHECKING:
    from itp.files import Table

_COUNT_HEADINGS = {"blank": "blank", "marked": "marked", "unread": "unreadable"}  # keyed by JSON key


def fit(
    data: StreamingDataArgument,
    read_options: ReadOptions,
    model_options: ModelOptions,
    output: Annotated[
        str | None, make_option("-o --output", "M", "The model file. Default: beside DATA, as .itp.")
    ] = None,
) -> None:
    """Learn a table, and save a model for other rows."""
    if data == "-" and output is None:
        raise InputError("Name the model file with -o.")
    output = output or make_sibling_path(data, suffix=".itp")
    OutputPaths(data).register_file("-o", output)
    with open_input(data, read_options, model_options) as file:
        from itp.streaming.fitting import load_training_rows

        table, config = load_training_rows(file, model_options.to_config())
    from itp.model import TableModel

    model = TableModel(**vars(config)).fit(table)
    model.save(output)
    reporter = Reporter(output)
    sample_note = f"a sample of {len(table):,} from " * (len(table) < len(file))
    reporter.print_text(
        f"Learned {sample_note}{format_count(len(file), 'row')} and {format_count(len(model.columns), 'column')}.",
        "bold",
    )
    print_column_scores(reporter, model)
    print_rules(reporter, model, MAX_RULES_PRINTED)
    describe_stored_values(reporter, model)
    reporter.print_heading(f"Wrote {format_output_name(output)}")


def describe_stored_values(reporter: Reporter, model: "TableModel") -> None:
    """List the columns whose values the model file stores, and those that were redacted."""
    from itp.columns.redaction import RedactedColumn

    modelled = model.state.schema.modelled
    groups = {
        "Levels:": [f"{column.name} ({column.level_count:,})" for column in modelled if column.level_count],
        "Ranges, quantiles and recurring values:": [str(column.name) for column in modelled if not column.level_count],
    }
    reporter.print_heading("The model stores values of these columns.")
    for title, names in groups.items():
        if names:
            reporter.print_text(title, indent=2)
            reporter.print_list(names, indent=6)
    if redacted := [str(column.name) for column in model.columns if isinstance(column, RedactedColumn)]:
        reporter.print_text(
            "Not stored, as they may hold personal data (a column named with --kind is stored):", indent=2
        )
        reporter.print_list(redacted, indent=6)


def print_column_scores(reporter: Reporter, model: "TableModel") -> None:
    terminal.print_series_keys(reporter, model.series_keys)
    modelled = model.state.schema.modelled
    scores = [(column, model.state.engine.scores.get(column_index)) for column_index, column in enumerate(modelled)]
    rows = [(column.name, column.kind, *format_score(column, score)) for column, score in scores]
    reporter.print_table(("column", "kind", *terminal.SCORE_HEADER), rows, right_aligned=terminal.SCORE_HEADER)
    terminal.print_score_legend(reporter)
    terminal.warn_unpredictable_columns(reporter, [(column.name, score) for column, score in scores])
    predicted = {column.name for column in modelled} | {rule.target for rule in model.state.schema.string_rules}
    if passthrough_columns := [f"{item.name} ({item.kind})" for item in model.columns if item.name not in predicted]:
        reporter.print_text()
        reporter.print_text(f"Carried through, and never predicted: {', '.join(passthrough_columns)}.")


def print_rules(reporter: Reporter, model: "TableModel", limit: int | None = None) -> None:
    if not (rules := model.rules):
        return
    reporter.print_heading(f"Found {format_count(len(rules), 'rule')}.")
    reporter.print_table(
        ("rule", "holds in"), [(rule.text, rule.support_text) for rule in rules[:limit]], right_aligned=("holds in",)
    )
    if limit is not None and len(rules) > limit:
        reporter.print_text(f"and {len(rules) - limit} more, which itp inspect lists for a saved model.", indent=2)


def inspect(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A table, or a model saved by itp fit or classify.")],
    read_options: ReadOptions,
    column_options: ColumnOptions,
    as_json: JsonOption = False,
) -> None:
    """Show how a table is understood, or what a model has learned."""
    if not _is_model_file(Path(file).expanduser()):
        _inspect_table(read_options.read_table(file, column_options), column_options, as_json)
    elif (read_options, column_options) == (ReadOptions(), ColumnOptions()):
        _inspect_model(file, as_json)
    else:
        raise InputError(f"{file} is a model, so it takes no option but --json.")


def _is_model_file(path: Path) -> bool:
    try:
        if path.suffix.lower() == ".itp" or not path.is_file():
            return path.suffix.lower() == ".itp"
        with path.open("rb") as file:
            return file.read(10)[4:] == b'\0\0\0\0{"'  # safetensors: 8-byte header length, then JSON
    except OSError:
        return False  # the table reader reports the error


def _inspect_model(path: str, as_json: bool) -> None:
    from itp.estimators.loading import load_any_model
    from itp.model import TableModel

    model = load_any_model(path)
    if not isinstance(model, TableModel):
        print_classifier_summary(path, model, as_json)
        return
    state = model.state
    if as_json:
        scores = model.evaluate().astype(object)
        scores = scores.where(scores.notna(), None)
        columns = [
            {"name": column.name, "kind": column.kind}
            | scores.to_dict("index").get(column.name, {"predictable": False})
            for column in model.columns
        ]
        rules = [{"rule": rule.text, "held": rule.support_count, "checked": rule.tested_count} for rule in model.rules]
        print_json(
            {
                "rows": state.row_count,
                "columns": columns,
                "rules": rules,
                "series": model.series_keys,
                "settings": state.config.get_portable_settings(),
            }
        )
        return
    reporter = Reporter()
    shape = f"{format_count(len(model.columns), 'column')}, learned from {format_count(state.row_count, 'row')}"
    reporter.print_text(f"A model of {shape} with effort {model.effort} and body {model.body}.", "bold")
    print_column_scores(reporter, model)
    print_rules(reporter, model)


def _inspect_table(table: "Table", column_options: ColumnOptions, as_json: bool) -> None:
    from itp.columns.frames import InputFrame
    from itp.engine.experts.series import detect_table_keys
    from itp.reporting.formatting import format_value_summary, summarize_column

    schema = column_options.infer_schema(table)
    aligned = schema.align_rows(InputFrame.from_data(table))
    columns = [summarize_column(table, column, aligned) for column in schema.columns]
    series_keys = detect_table_keys(schema, aligned)
    if as_json:
        print_json({"rows": len(table), "columns": columns, "notes": table.notes, "series": series_keys})
        return
    reporter = Reporter()
    reporter.print_text(f"{format_count(len(table), 'row')}, {format_count(len(columns), 'column')}", "bold")
    for note in table.notes:
        reporter.print_text(note, indent=2)
    terminal.print_series_keys(reporter, series_keys)
    reporter.print_text()
    counts = {
        key: heading
        for key, heading in _COUNT_HEADINGS.items()
        if any(column_summary[key] for column_summary in columns)
    }
    rows = [
        (
            column_summary["name"],
            column_summary["kind"],
            *(f"{column_summary[key]:,}" if column_summary[key] else "" for key in counts),
            format_value_summary(column_summary),
        )
        for column_summary in columns
    ]
    reporter.print_table(("column", "kind", *counts.values(), "values"), rows, right_aligned=counts.values())
    reporter.print_text()
    if unparsed_examples := [
        f"{column_summary['name']} ({column_summary['first_unread']})"
        for column_summary in columns
        if column_summary["unread"]
    ]:
        reporter.print_text("Unreadable cells stay as they are, and inform nothing. The first in each column:")
        reporter.print_list(unparsed_examples, indent=2)
    if not schema.modelled:
        reporter.print_text(
            "No column holds numbers, categories or dates, so there is nothing to learn from.", "yellow"
        )
    reporter.print_text(
        "To correct a kind, use --kind COLUMN=KIND. For a code that means unknown, use --missing COLUMN=0.", "dim"
    )
