"""The `itp demo` command."""

from importlib.resources import as_file, files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from itp.cli.fill import print_fill_result, print_unfilled_cells
from itp.cli.options import make_option
from itp.cli.outputs import check_writable_directory, path_exists
from itp.cli.suggest import print_suggestions
from itp.cli.verify import print_findings
from itp.errors import InputError
from itp.reporting.formatting import format_count
from itp.reporting.pages import write_verify_report
from itp.reporting.terminal import Reporter
from itp.streaming.findings import to_file_findings

if TYPE_CHECKING:
    from itp.files import Table

OUTPUT_FILES = ("orders.csv", "orders.itp", "orders.filled.csv", "orders.report.html")
PREVIEW_COLUMNS = ("order_date", "city", "product", "unit_price", "quantity", "total", "shipping")
EXAMPLE_RULE_COLUMNS = ({"total", "unit_price", "quantity"}, {"city", "region"}, {"returned", "return_reason"})
PARTIAL_ROW = {"city": "Lyon", "product": "Desk", "quantity": "2"}
SUGGESTED_COLUMNS = ("region", "unit_price", "total", "weight_kg", "shipping", "payment")


def demo(
    output_directory: Annotated[
        str | None, make_option("-o --output", "FOLDER", "Keep the table, the model and the results there.")
    ] = None,
) -> None:
    """Fit, fill, verify and suggest on a built-in table of orders."""
    paths = _resolve_output_paths(output_directory) if output_directory else []
    from itp.files import read_table

    with as_file(files("itp") / "data" / "orders.csv") as source:
        table = read_table(source)
    reporter = Reporter()
    _print_preview(reporter, table)

    _print_command(reporter, "itp fit orders.csv --effort quick")
    from itp.model import TableModel
    from itp.streaming.fill import list_changes, write_edits

    model = TableModel(effort="quick", progress=True).fit(table)
    reporter.print_text(
        f"Learned the table, and found {format_count(len(model.rules), 'rule')} in it, among them:", "bold"
    )
    for rule in model.rules:
        if {model.state.schema.modelled[column_index].name for column_index in rule.columns} in EXAMPLE_RULE_COLUMNS:
            reporter.print_text(str(rule), indent=2)

    _print_command(reporter, "itp fill orders.csv --model orders.itp")
    fill_result = model.complete(table)
    print_fill_result(reporter, model, fill_result)
    examples = list_changes(table, fill_result.edits).drop_duplicates("column")[:2].itertuples()
    reporter.print_text(
        f"For example, {' and '.join(f'{change.position} got {change.column} {change.new}' for change in examples)}.",
        indent=2,
    )
    print_unfilled_cells(reporter, fill_result.outcomes)

    _print_command(reporter, "itp verify orders.csv --model orders.itp")
    findings = to_file_findings(table, model.verify(table).findings)
    print_findings(reporter, table, findings, top=8)

    _print_command(
        reporter, "itp suggest orders.itp " + " ".join(f"{name}={value}" for name, value in PARTIAL_ROW.items())
    )
    suggestions = model.suggest(PARTIAL_ROW)
    print_suggestions(reporter, model, {name: suggestions[name] for name in SUGGESTED_COLUMNS})

    if paths:
        Path(paths[0]).parent.mkdir(parents=True, exist_ok=True)
        table.write(table.frame, paths[0], unanswered=table.mask)
        model.save(paths[1])
        write_edits(table, fill_result.edits, paths[2])
        write_verify_report(table, findings, paths[3])
    reporter.print_heading("Now try a file of yours: itp inspect FILE, itp fill FILE, itp verify FILE")
    reporter.print_text(
        f"Wrote {', '.join(paths)}" if paths else "Nothing was written; itp demo -o FOLDER keeps these files."
    )


def _resolve_output_paths(output_directory: str) -> list[str]:
    paths = [str(Path(output_directory).expanduser() / name) for name in OUTPUT_FILES]
    if existing_path := next(filter(path_exists, paths), None):
        raise InputError(f"{existing_path} is already there. Name another folder.")
    check_writable_directory(output_directory)
    return paths


def _print_preview(reporter: Reporter, table: "Table") -> None:
    shape = f"{format_count(len(table), 'order')} in {format_count(table.frame.shape[1], 'column')}"
    reporter.print_text(f"orders.csv has {shape}, with some gaps and a few wrong cells. A corner:", "bold")
    reporter.print_table(PREVIEW_COLUMNS, [[table.written(row, name) for name in PREVIEW_COLUMNS] for row in range(3)])


def _print_command(reporter: Reporter, command: str) -> None:
    reporter.print_text()
    reporter.print_text(f"$ {command}", "bold cyan")
