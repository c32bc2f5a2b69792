"""The options and the summary of `itp fill --draws`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from itp.cli.options import make_option, parse_column_names
from itp.errors import ErrorCode, InputError
from itp.reporting.formatting import truncate_text
from itp.reporting.terminal import Reporter

if TYPE_CHECKING:
    from itp.draws.sampler import Draws
    from itp.files.chunked import TableReader
    from itp.tasks.request import Outcome

_PANEL = "Multiple imputation"
DrawsOption = Annotated[int | None, make_option("--draws", "N", "Write N random completions, numbered.", _PANEL, min=1)]
BoundsOption = Annotated[
    list[str] | None,
    make_option("--bounds", "COL=LOW..HIGH", "Limit the draws. Default: near the data's range.", _PANEL),
]
DerivedOption = Annotated[
    list[str] | None, make_option("--derived", "COL=FORMULA", "Recompute a column, as in 'obese=bmi>=30'.", _PANEL)
]
ExcludeOption = Annotated[
    list[str] | None, make_option("--exclude", "COL=A,B", "Draw a column without these predictors.", _PANEL)
]
DeltaOption = Annotated[
    list[str] | None, make_option("--delta", "COL=NUMBER", "Shift the draws, for a sensitivity analysis.", _PANEL)
]
LongOption = Annotated[str | None, make_option("--long", "CSV", "Also stack the draws for mice's as.mids.", _PANEL)]


def parse_draw_options(
    bounds: list[str] | None,
    derived: list[str] | None,
    exclude: list[str] | None,
    delta: list[str] | None,
    names: Sequence[Any],
) -> dict[str, Any]:
    """Return the keyword arguments of `fill_file`. `names` are the table's columns."""

    def parse_range(text: str) -> tuple[str | None, str | None]:
        low, high = text.split("..")
        return low.strip() or None, high.strip() or None

    return {
        "bounds": _parse_items("bounds", bounds, "LOW..HIGH", parse_range),
        "derived": _parse_items("derived", derived, "FORMULA", str.strip),
        "exclude": _parse_items("exclude", exclude, "A,B", lambda text: parse_column_names([text], names)),
        "delta": _parse_items("delta", delta, "NUMBER", float),
    }


def _parse_items(option: str, items: list[str] | None, syntax: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    parsed = {}
    for item in items or []:
        try:
            name, text = item.split("=", 1)
            parsed[name.strip()] = parse(text)
        except InputError:
            raise
        except ValueError as error:
            message = f"--{option} takes COLUMN={syntax}, not {item!r}."
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option=option) from error
    return parsed


def check_long_output(path: str | None, file: "TableReader", fits_draws: bool) -> None:
    from itp.files.chunked.base import InMemoryReader

    if path and not (fits_draws and isinstance(file, InMemoryReader)):
        message = "--long needs --draws without --model, and a table that fits in memory."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="long")


def write_long_output(draws: "Draws", path: str) -> None:
    from itp.files.export import ARROW_SUFFIXES, JSONL_SUFFIXES, write_frame
    from itp.locations import get_suffix
    from itp.multiple_imputation.imputations import Imputations

    frame = Imputations(draws).to_long()
    if get_suffix(path) not in (".xlsx", *JSONL_SUFFIXES, *ARROW_SUFFIXES):
        # R's read.csv takes an empty text field for a level, and as.mids would then ignore its draws.
        for name in frame.select_dtypes(exclude="number").columns:
            frame[name] = frame[name].astype(str).mask(frame[name].isna(), "NA")
    write_frame(frame, path)


def print_draw_summary(reporter: Reporter, outcomes: list["Outcome"], draws: "Draws | None") -> None:
    """Print each column's number of drawn cells, and compare its `draws` with its observed values."""
    if draws:
        comparisons = _compare_columns(draws)
        rows = [(x.column, f"{x.filled:,}", *comparisons.get(x.column, ("", ""))) for x in outcomes]
        reporter.print_table(("column", "cells", "observed", "imputed"), rows, right_aligned=("cells",))
    else:
        reporter.print_list([f"{outcome.column} ({outcome.filled:,})" for outcome in outcomes], indent=2)
    note = "The counts are for the first draw. Draws are random values, so no held-out error applies to them."
    reporter.print_text(note, "dim", indent=2)


def _compare_columns(draws: "Draws") -> dict[Any, list[str]]:
    """Return, by column label, the observed and the drawn mean, or the shares of the most frequent level."""
    import numpy as np

    from itp.multiple_imputation.diagnostics import list_gap_columns, split_observed_and_drawn

    comparisons = {}
    for j in list_gap_columns(draws):
        column, parts = draws.state.schema.modelled[j], split_observed_and_drawn(draws, j)
        if not all(map(len, parts)):
            continue
        if column.level_count:
            level = np.bincount(parts[0].astype(int)).argmax().item()
            texts = [f"{(part == level).mean():.0%} {truncate_text(column.format_value(level), 20)}" for part in parts]
        else:
            means = [
                column.round_to_step(x.mean()) if column.kind == "date" else float(f"{x.mean():.4g}") for x in parts
            ]
            texts = [f"mean {column.format_value(mean)}" for mean in means]
        comparisons[draws.request.aligned.names[j]] = texts
    return comparisons
