"""The `itp verify` command."""

from collections.abc import Iterable, Sized
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from itp.cli.options import (
    HighlightOption,
    JsonOption,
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
    resolve_lost_columns_in_file,
)
from itp.cli.outputs import OutputPaths, format_copy_name, format_output_name
from itp.errors import ErrorCode, InputError
from itp.reporting.formatting import format_count, format_probability, truncate_text
from itp.reporting.pages import MAX_REPORT_FINDINGS, write_verify_report
from itp.reporting.terminal import Reporter, print_json
from itp.streaming.findings import EMPTY_LABEL, LEVELS, ROW_KIND_TITLES, FileFinding, FindingStore

if TYPE_CHECKING:
    from itp.files.chunked import TableReader


def verify(
    data: StreamingDataArgument,
    read_options: ReadOptions,
    model_options: ModelOptions,
    output: Annotated[
        str | None, make_option("-o --output", "CSV", "Write every flagged cell; - for standard output.")
    ] = None,
    model: ModelPathOption = None,
    reference: Annotated[
        str | None, make_option("--reference", "OLD", "Learn from this correct table, instead of from DATA.")
    ] = None,
    reference_table: ReferenceTableOption = None,
    report: Annotated[str | None, make_option("--report", "HTML", "Write a web page with the cells marked.")] = None,
    repair: Annotated[
        str | None, make_option("--repair", "OUT", "Write the table with the confident repairs made.")
    ] = None,
    update: UpdateOption = False,
    confidence: Annotated[float, make_option("--confidence", "P", "How sure a repair must be, from 0 to 1.")] = 0.9,
    top: Annotated[int, make_option("--top", "N", "How many findings to print.", min=0)] = 20,
    only: Annotated[
        list[str] | None, make_option("--only", "A,B", "Report only these columns, or only cells, rows or columns.")
    ] = None,
    fail_on: Annotated[
        str, make_option("--fail-on", "WHAT", "auto, any, never, or a list of cells, rows and columns.")
    ] = "auto",
    as_json: JsonOption = False,
    lost: LostOption = None,
    highlight: HighlightOption = False,
    scheduler: SchedulerOption = None,
) -> int:
    """Find the wrong cells, rows and columns, say why, and propose repairs.

    Writes nothing unless asked. Exit status 1 if it has a finding or, with --model or --reference, if the table
    is less clean than the reference.
    """
    from itp.files.database import resolve_update

    repair, reference = resolve_update(repair, update, "--repair", data), reference or (reference_table and data)
    if not 0 <= confidence <= 1:
        raise InputError(
            f"--confidence must be a probability from 0 to 1, not {confidence:g}.",
            code=ErrorCode.INVALID_OPTION,
            option="confidence",
        )
    if highlight and not repair:
        raise InputError(
            "--highlight colours the repaired cells, so it needs --repair OUT.",
            code=ErrorCode.INVALID_OPTION,
            option="highlight",
        )
    failing_levels = _parse_fail_on(fail_on)
    if as_json and "-" in (output, report, repair):
        message = "--json writes to standard output, so no other output can be -. Name a file."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="json")
    outputs = OutputPaths(data, model, reference)
    outputs.register_frame_export("-o", output)
    outputs.register_file("--report", report)
    outputs.register_table_copy("--repair", repair, data)
    with connect_scheduler(scheduler) as cluster, open_input(data, read_options, model_options) as file:
        if repair:
            outputs.check_output_format(file, repair, highlight)
        loaded_model = model_options.load_model(model) if model else None
        names: list[Any] = list(file.head.frame.columns)
        settings, reference_rows = model_options.to_kwargs(), None
        if reference:
            from itp.streaming.fitting import load_training_rows

            with open_input(reference, read_options.replace_table(reference_table), model_options) as reference_file:
                reference_rows, config = load_training_rows(reference_file, model_options.to_config())
            names, settings = list(reference_rows.frame.columns), vars(config)
        if loaded_model:
            names = [column.name for column in loaded_model.columns]
        lost_columns = resolve_lost_columns_in_file(file, lost, names)
        from itp.streaming.verify import verify_file

        result = verify_file(
            file,
            output,
            model=loaded_model,
            reference=reference_rows,
            mask=lost_columns if model or reference else None,
            only=only and parse_column_names(only, list(dict.fromkeys([*file.head.frame.columns, *names, *LEVELS]))),
            repair=repair,
            confidence=confidence,
            highlight=highlight,
            scheduler=cluster,
            on_findings=partial(_write_report_from_file, file, report) if report else None,
            **settings,
        )
    findings, output_messages = result.findings, []
    counts = dict(zip(LEVELS, (len(result.column_findings), len(result.row_findings), len(findings)), strict=True))
    passed = result.passed if failing_levels is None else not any(counts[level] for level in failing_levels)
    if as_json:
        print_json(
            {
                "passed": passed,
                "rows": result.rows,
                "repairs": result.repairs,
                "column_findings": [finding._asdict() for finding in result.column_findings],
                "row_findings": [finding._asdict() for finding in result.row_findings],
                "findings": [finding._asdict() for finding in findings],
            }
        )
        return int(not passed)
    if output:
        output_messages.append(f"Wrote the cell findings to {format_output_name(output)}")
    if report:
        output_messages.append(f"Wrote the report to {format_output_name(report)}")
    if repair:
        repairs = format_count(result.repairs, "repair")
        output_messages.append(
            f"Wrote {repairs}, those at least {confidence:.0%} sure, to {format_copy_name(data, repair)}"
        )
    reporter = Reporter(output, report, repair)
    print_findings(reporter, file, findings, top)
    if (model or reference) and any(counts.values()):
        reporter.print_heading(
            "The table is as clean as the reference."
            if result.passed
            else "The table does not conform to the reference."
        )
    if findings and not output_messages:
        reporter.print_text()
        reporter.print_text(
            "To keep them: -o findings.csv, --report report.html, or --repair OUT for the sure repairs.", "dim"
        )
    elif output_messages:
        reporter.print_text()
        for line in output_messages:
            reporter.print_text(line, "bold")
    return int(not passed)


def _parse_fail_on(text: str) -> list[str] | None:
    """Return the levels at which any finding fails, or None to compare with the reference."""
    presets: dict[str, list[str] | None] = {"auto": None, "any": list(LEVELS), "never": []}
    levels = [level.strip() for level in text.split(",")]
    if text not in presets and not set(levels) <= set(LEVELS):
        message = f"--fail-on takes auto, any, never, or a list of cells, rows and columns, not {text!r}."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="fail_on")
    return presets.get(text, levels)


def print_findings(reporter: Reporter, table: Sized, records: Iterable[FileFinding], top: int) -> None:
    findings = FindingStore.from_iterable(records)
    _print_column_findings(reporter, findings)
    _print_row_findings(reporter, findings, top)
    if not findings:
        other = " other" * bool(findings.column_findings or findings.row_findings)
        reporter.print_text(f"No{other} cell looks wrong in {format_count(len(table), 'row')}.", "bold")
        return
    rows = f"{findings.row_count:,} of {format_count(len(table), 'row')}"
    reporter.print_text(f"Flagged {format_count(len(findings), 'cell')}, in {rows}.", "bold")
    displayed = findings.worst(top)
    cells = [
        (
            finding.position,
            truncate_text(finding.column, 24),
            truncate_text(finding.value, 28) or EMPTY_LABEL,
            truncate_text(finding.suggestion_text, 28),
            format_probability(finding.probability),
        )
        for finding in displayed
    ]
    if displayed:
        header = ("where", "column", "written", "suggestion", "wrong")
        reporter.print_table(
            header, cells, right_aligned=("wrong",), notes=[truncate_text(finding.reason, 300) for finding in displayed]
        )
    if len(findings) > top:
        reporter.print_text()
        reporter.print_text(f"{f'That is the worst {top:,}. ' if top else ''}All of them, by column and cause:")
        reporter.print_list([f"{column}: {kind} ({count:,})" for column, kind, count in findings.count_by_cause()], 2)


def _print_column_findings(reporter: Reporter, findings: FindingStore) -> None:
    if faults := findings.list_column_faults():
        reporter.print_text(f"Found {format_count(len(faults), 'column fault')}.", "bold")
        for fault in faults:
            reporter.print_text(f"{fault.reason}.", indent=2)
            reporter.print_text(fault.repair_text, "dim", indent=6)
        reporter.print_text()


def _print_row_findings(reporter: Reporter, findings: FindingStore, top: int) -> None:
    for kind, group in findings.group_row_findings().items():
        reporter.print_text(f"{ROW_KIND_TITLES[kind]}: {len(group):,}", "bold")
        for finding in group[:top]:
            other = f" ({finding.other_position})" if finding.other_position else ""
            reporter.print_text(f"{finding.position}: {truncate_text(finding.reason, 300)}{other}", indent=2)
        reporter.print_text()


def _write_report_from_file(file: "TableReader", path: str, findings: FindingStore) -> None:
    from itp.files.chunked.base import TableExcerpt

    excerpt = TableExcerpt(file, {finding.row for finding in findings.worst(MAX_REPORT_FINDINGS)})
    write_verify_report(excerpt, findings, path)
