"""`itp fill` and `itp recover`: write a copy of a table with its gaps or its lost columns predicted."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from itp.cli.draws import (
    BoundsOption,
    DeltaOption,
    DerivedOption,
    DrawsOption,
    ExcludeOption,
    LongOption,
    check_long_output,
    parse_draw_options,
    print_draw_summary,
    write_long_output,
)
from itp.cli.options import (
    DataArgument,
    EstimateOption,
    HighlightOption,
    LostOption,
    ModelOptions,
    ModelPathOption,
    ReadOptions,
    ReferenceTableOption,
    SchedulerOption,
    StreamingDataArgument,
    UpdateOption,
    connect_scheduler,
    make_option,
    open_input,
    parse_column_names,
    resolve_lost_columns,
    resolve_lost_columns_in_file,
)
from itp.cli.outputs import OutputPaths, format_copy_name, format_output_name, is_database_table, make_numbered_paths
from itp.errors import ErrorCode, InputError, check_choice
from itp.reporting import pages, terminal
from itp.reporting.formatting import format_count, format_error, format_score
from itp.reporting.terminal import Reporter

if TYPE_CHECKING:
    from itp.columns.edits import CellEdits
    from itp.columns.frames import InputFrame
    from itp.columns.schema import Schema
    from itp.files import Table
    from itp.files.chunked import TableReader
    from itp.model import TableModel
    from itp.streaming.fill import FillSummary
    from itp.tasks.request import BlankPolicy, Completion, Outcome

_FILL_HINT = "--blanks COLUMN=fill fills them"
# For each count in a column's outcome: why those cells were not filled, and the option that changes it.
_UNFILLED_REASONS = {
    "explained": f"The rest of the row says that they are meant to be empty ({_FILL_HINT}):",
    "mostly_blank": f"The column is mostly blank, so a blank may well mean none ({_FILL_HINT}):",
    "unticked": f"The column holds only one value, so a blank may well be an unticked box ({_FILL_HINT}):",
    "short_table": f"The table is too short to tell a gap from an intended blank ({_FILL_HINT}):",
    "ambiguous": f"Whether they are gaps depends on another cell of the row, which is unknown too ({_FILL_HINT}):",
    "footer": "Their rows are separators or notes, and hold no data:",
    "group_label": "The label is written only on the first row of its group (--blanks COLUMN=fill copies it down):",
    "carried": "Ids and free text are never invented (--kind COLUMN=category has them predicted):",
    "valueless": "The column has no usable value to learn from (itp recover restores it from other rows):",
    "answered_empty": "They were asked for, and the likeliest answer is empty:",
    "withheld": "Their answers are less probable than --min-confidence:",
    "kept": "--blanks keep asks for that:",
    "skipped": "They are left out by --only, or are formulas or merged cells:",
}


def fill(
    data: StreamingDataArgument,
    read_options: ReadOptions,
    model_options: ModelOptions,
    output: Annotated[
        str | None,
        make_option("-o --output", "OUT", "Default: data.filled.csv, or the table data_filled; - for standard output."),
    ] = None,
    update: UpdateOption = False,
    model: ModelPathOption = None,
    blanks: Annotated[
        list[str] | None,
        make_option("--blanks", "POLICY", "auto (the default) fills only real gaps; fill; keep. Or COLUMN=POLICY."),
    ] = None,
    only: Annotated[list[str] | None, make_option("--only", "A,B", "Fill these columns alone.")] = None,
    estimate: EstimateOption = "likely",
    min_confidence: Annotated[
        float, make_option("--min-confidence", "P", "Fill only cells whose answer has this probability.", min=0, max=1)
    ] = 0.0,
    draws: DrawsOption = None,
    bounds: BoundsOption = None,
    derived: DerivedOption = None,
    exclude: ExcludeOption = None,
    delta: DeltaOption = None,
    long: LongOption = None,
    changes: Annotated[
        str | None, make_option("--changes", "CSV", "List each change, with its probability and range.")
    ] = None,
    report: Annotated[
        str | None, make_option("--report", "HTML", "Write a web page with the summary and a plot of each series.")
    ] = None,
    lost: LostOption = None,
    highlight: HighlightOption = False,
    scheduler: SchedulerOption = None,
) -> None:
    """Fill the gaps, and the cells marked with a question mark."""
    if draws and (estimate != "likely" or min_confidence or update):
        raise InputError(
            "--draws gives random values, so it cannot be combined with --estimate, --min-confidence or --update.",
            code=ErrorCode.INVALID_OPTION,
            option="draws",
        )
    outputs, paths = (
        OutputPaths(data, model),
        _resolve_output_paths(data, read_options, output, update, "filled", draws),
    )
    for path in paths:
        outputs.register_table_copy("-o", path, data, may_replace=path == output)
    outputs.register_frame_export("--changes", changes)
    outputs.register_frame_export("--long", long)
    outputs.register_file("--report", report)
    with connect_scheduler(scheduler) as cluster, open_input(data, read_options, model_options) as file:
        outputs.check_output_format(file, paths[0], highlight)
        check_long_output(long, file, bool(draws and not model))
        loaded_model = model_options.load_model(model) if model else None
        names = [column.name for column in loaded_model.columns] if loaded_model else list(file.head.frame.columns)
        blank_policy = _parse_blank_policy(blanks or [], names)
        selected_columns = parse_column_names(only, names)
        lost_columns = resolve_lost_columns_in_file(file, lost, names)
        from itp.streaming.fill import fill_file

        summary = fill_file(
            file,
            paths if draws else paths[0],
            model=loaded_model,
            mask=lost_columns,
            blanks=blank_policy,
            estimate=estimate,
            only=selected_columns or None,
            min_confidence=min_confidence,
            **parse_draw_options(bounds, derived, exclude, delta, names),
            changes=changes,
            highlight=highlight,
            scheduler=cluster,
            on_filled=partial(_write_extra_outputs, file, report, long, bool(draws)) if report or long else None,
            **model_options.to_kwargs(),
        )
    reporter = Reporter(*paths, changes, report, long)
    _print_fill_summary(reporter, summary, for_draws=bool(draws))
    print_unfilled_cells(reporter, summary.outcomes)
    output_description = (
        format_copy_name(data, paths[0]) if len(paths) == 1 else f"{len(paths)} draws, {paths[0]} to {paths[-1]}"
    )
    reporter.print_heading(
        f"Wrote {output_description}"
        + (f", and the list of changes to {format_output_name(changes)}" if changes else "")
    )
    if long:
        reporter.print_text(f"Wrote all draws in the long layout to {format_output_name(long)}", "bold")
    if report:
        reporter.print_text(f"Wrote the report to {format_output_name(report)}", "bold")


def _write_extra_outputs(
    file: "TableReader",
    report: str | None,
    long: str | None,
    for_draws: bool,
    summary: "FillSummary",
    filled_rows: "tuple[InputFrame, CellEdits] | None",
) -> None:
    from itp.multiple_imputation.report import render_diagnostics

    if long and summary.draws:
        write_long_output(summary.draws, long)
    if not report:
        return
    reporter = pages.HtmlReporter()
    _print_fill_summary(reporter, summary, for_draws)
    print_unfilled_cells(reporter, summary.outcomes)
    plots = pages.render_filled_series(summary.model, *filled_rows) if filled_rows else []
    if summary.draws:
        reporter.lines += render_diagnostics(summary.draws)
    pages.write_page(file, "fill", reporter.lines + plots, report, "classify_report.css")


def print_fill_result(reporter: Reporter, model: "TableModel", result: "Completion") -> None:
    from itp.streaming.fill import summarize_completion

    _print_fill_summary(reporter, summarize_completion(model, result))


def _print_fill_summary(reporter: Reporter, summary: "FillSummary", for_draws: bool = False) -> None:
    outcomes = [outcome for outcome in summary.outcomes if outcome.filled]
    if not outcomes:
        reporter.print_text(
            "Filled no cells." if summary.outcomes else "Nothing to fill: no cell is blank or marked with ?.", "bold"
        )
        _print_confident_share(reporter, summary)
        return
    cells = format_count(sum(outcome.filled for outcome in outcomes), "cell")
    reporter.print_text(
        f"{'Imputed' if for_draws else 'Filled'} {cells} in {format_count(len(outcomes), 'column')}.", "bold"
    )
    terminal.print_series_keys(reporter, summary.model.series_keys)
    if for_draws:
        print_draw_summary(reporter, outcomes, summary.draws)
        return
    schema, engine = summary.model.state.schema, summary.model.state.engine
    rows = [(outcome.column, f"{outcome.filled:,}", *_format_outcome_score(schema, outcome)) for outcome in outcomes]
    reporter.print_table(
        ("column", "filled", *terminal.SCORE_HEADER), rows, right_aligned=("filled", *terminal.SCORE_HEADER)
    )
    if any(outcome.score for outcome in outcomes) or not any(outcome.derived for outcome in outcomes):
        terminal.print_score_legend(reporter)
    _print_string_rules(reporter, schema, outcomes)
    _print_confident_share(reporter, summary)
    if summary.mostly_filled_row_count and any(outcome.filled > outcome.derived for outcome in outcomes):
        row_count = format_count(summary.mostly_filled_row_count, "row")
        reporter.print_text(
            f"In {row_count} most cells were filled. Expect errors nearer the baseline there.", indent=2
        )
    # A column whose score does not apply to these cells may still be predictable.
    model_scores = {schema.modelled[j].name: score for j, score in engine.scores.items()}
    scores = [
        (outcome.column, outcome.score or model_scores.get(schema.get_column(outcome.column).name))
        for outcome in outcomes
        if outcome.filled > outcome.derived
    ]
    advice = "Those fills are little more than a typical value; --blanks COLUMN=keep leaves the blanks."
    terminal.warn_unpredictable_columns(reporter, scores, advice)


def _print_confident_share(reporter: Reporter, summary: "FillSummary") -> None:
    if not summary.confidence_histogram.any():
        return
    threshold, share = summary.find_threshold(0.95)
    option = f" (--min-confidence {threshold:g})" if 0 < share < 1 else ""
    reporter.print_text(f"An estimated {share:.0%} of the cells can be filled at 95% precision{option}.", indent=2)


def _format_outcome_score(schema: "Schema", outcome: "Outcome") -> tuple[str, str]:
    if outcome.derived >= outcome.filled > 0:
        return "by a rule", ""
    return format_score(schema.get_column(outcome.column), outcome.score)


def _print_string_rules(reporter: Reporter, schema: "Schema", outcomes: list["Outcome"]) -> None:
    names = [schema.get_column(outcome.column).name for outcome in outcomes if outcome.derived]
    for rule in schema.string_rules:
        if rule.target in names:
            reporter.print_text(f"{rule}.", indent=2)


def print_unfilled_cells(reporter: Reporter, outcomes: list["Outcome"]) -> None:
    unfilled_counts: dict[str, dict[Any, int]] = {reason: {} for reason in _UNFILLED_REASONS}
    for outcome in outcomes:
        for reason, cell_count in vars(outcome).items():
            if reason in unfilled_counts and cell_count:
                unfilled_counts["valueless" if outcome.kind == "empty" else reason][outcome.column] = cell_count
    if total := sum(sum(columns.values()) for columns in unfilled_counts.values()):
        reporter.print_heading(f"Left {format_count(total, 'cell')} empty.")
    for reason, columns in unfilled_counts.items():
        if columns:
            reporter.print_text(_UNFILLED_REASONS[reason], indent=2)
            reporter.print_list([f"{name} ({cell_count:,})" for name, cell_count in columns.items()], indent=6)


def _resolve_output_paths(
    data: str, read_options: ReadOptions, output: str | None, update: bool, label: str, draws: int | None = None
) -> list[str]:
    from itp.files.database import number_table_names, resolve_update

    numbers = range(1, draws + 1) if draws and draws > 1 else range(0)
    output = resolve_update(output, update, "--output", data)
    if (output or data) == "-" and numbers:
        raise InputError(
            f"--draws {draws} writes {draws} files, so it needs a file name after -o.",
            code=ErrorCode.INVALID_OPTION,
            option="draws",
        )
    if not output:
        return read_options.make_output_names(data, "draw" if draws else label, numbers)
    if is_database_table(data, output):
        return number_table_names(output, numbers)
    return make_numbered_paths(output, numbers) or [output]


def _parse_blank_policy(arguments: list[str], names: Iterable[Any]) -> "BlankPolicy":
    """Parse the `--blanks` arguments to one policy, or to a dict with a policy for each of `names`."""
    from itp.tasks.blanks import BLANK_POLICIES

    default, by_column = "auto", {}
    for column, separator, policy in (item.rpartition("=") for item in arguments):
        check_choice("--blanks", policy, BLANK_POLICIES)
        if separator:
            by_column[column] = policy
        else:
            default = policy
    return dict.fromkeys(names, default) | by_column if by_column else default


def recover(
    data: DataArgument,
    read_options: ReadOptions,
    model_options: ModelOptions,
    output: Annotated[
        str | None,
        make_option(
            "-o --output", "OUT", "Default: data.recovered.csv, or the table data_recovered; - for standard output."
        ),
    ] = None,
    update: UpdateOption = False,
    model: ModelPathOption = None,
    reference: Annotated[
        str | None, make_option("--reference", "OLD", "A table whose rows still have the columns.")
    ] = None,
    reference_sheet: Annotated[str | None, make_option("--reference-sheet", "NAME", "As --sheet, for OLD.")] = None,
    reference_table: ReferenceTableOption = None,
    lost: LostOption = None,
    estimate: EstimateOption = "likely",
    highlight: HighlightOption = False,
) -> int:
    """Restore absent or wholly blank columns.

    Changes nothing else. Needs --model, --reference or both.
    Exit status 1 if it leaves a column that it cannot predict.
    """
    reference = reference or (reference_table and data)
    if not model and not reference:
        raise InputError(
            "recover needs --reference OLD (a table that has the lost columns) or --model M.",
            code=ErrorCode.INVALID_OPTION,
            option="reference",
        )
    outputs = OutputPaths(data, model, reference)
    [output] = _resolve_output_paths(data, read_options, output, update, "recovered")
    outputs.register_table_copy("-o", output, data)
    table = read_options.read_table(data)
    outputs.check_output_format(table, output, highlight)
    table.check_format(output)
    reference_options = replace(read_options.replace_table(reference_table), sheet=reference_sheet)
    reference_rows = _read_reference_rows(reference, reference_options, model_options) if reference else None

    if model:
        loaded_model = model_options.load_model(model)
        schema = loaded_model.state.schema
    else:
        assert reference_rows is not None
        schema = model_options.infer_schema(reference_rows)
    absent = resolve_lost_columns(lost, table, [column.name for column in schema.columns])
    if model:
        result = loaded_model.recover(table, estimate, reference_rows, absent)
    else:
        from itp import api

        result = api.recover(table, reference_rows, estimate, absent, **model_options.to_kwargs())

    from itp.streaming.fill import write_edits

    write_edits(table, result.edits, output, highlight)
    reporter = Reporter(output)
    # Skip columns that had no values in the training data either.
    outcomes = [outcome for outcome in result.outcomes if outcome.kind != "empty"]
    unrestored = [outcome for outcome in outcomes if outcome.unpredictable or (outcome.carried and not outcome.filled)]
    if not outcomes:
        reporter.print_text(
            "Nothing to restore: no column is absent or wholly blank. For single gaps, use itp fill.", "bold"
        )
    else:
        _print_restored_columns(reporter, schema, [outcome for outcome in outcomes if outcome not in unrestored])
    if unrestored:
        reporter.print_heading(f"Left {format_count(len(unrestored), 'column')} blank.")
        for outcome in unrestored:
            reporter.print_text(f"{outcome.column}: {_explain_unrestored_column(schema, outcome)}.", "yellow", indent=2)
    reporter.print_heading(f"Wrote {format_copy_name(data, output)}")
    return int(bool(unrestored))


def _read_reference_rows(
    reference: str, read_options: ReadOptions, model_options: ModelOptions
) -> "Table | InputFrame":
    with open_input(reference, read_options, model_options) as file:
        from itp.streaming.fitting import load_training_rows

        return load_training_rows(file, model_options.to_config())[0]


def _print_restored_columns(reporter: Reporter, schema: "Schema", restored: list["Outcome"]) -> None:
    reporter.print_text(f"Restored {format_count(len(restored), 'column')}.", "bold")
    if not restored:
        return
    header = ("column", "filled", "held-out error", "baseline", "expected here")
    rows = []
    for outcome in restored:
        column, score, expected = schema.get_column(outcome.column), outcome.score, outcome.expected_error
        expected_error_text = format_error(column, expected, score.baseline) if score and expected is not None else ""
        rows.append(
            (outcome.column, f"{outcome.filled:,}", *_format_outcome_score(schema, outcome), expected_error_text)
        )
    reporter.print_table(header, rows, right_aligned=header[1:])
    _print_string_rules(reporter, schema, restored)
    terminal.print_score_legend(
        reporter, "Expected here: the model's estimate for these rows, from what they still have."
    )
    if empty_counts := [f"{item.column} ({item.answered_empty:,})" for item in restored if item.answered_empty]:
        reporter.print_text("The likeliest answer for some cells is empty:", indent=2)
        reporter.print_list(empty_counts, indent=6)


def _explain_unrestored_column(schema: "Schema", outcome: "Outcome") -> str:
    if outcome.carried:
        return "ids and free text are never invented"
    if outcome.score is None or outcome.expected_error is None:
        return "it had too few values to learn from"
    column = schema.get_column(outcome.column)
    error, baseline = format_score(column, outcome.score)
    baseline_text = f"{baseline} for always answering the {'commonest value' if column.level_count else 'mean'}"
    if not outcome.score.predictable:
        return f"it cannot be predicted (held-out error {error}, against {baseline_text})"
    expected = format_error(column, outcome.expected_error)
    return (
        f"it cannot be predicted from what these rows still have (expected error {expected}, against {baseline_text})"
    )
