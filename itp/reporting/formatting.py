"""Text for scores, counts and column summaries. `itp --help` imports this module, so numpy is imported lazily."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from itp.columns.encoding import Column
    from itp.columns.schema import AlignedTable
    from itp.engine.scores import ColumnScore
    from itp.files import Table

EXAMPLE_COUNT = 3
_TIME_UNITS = (("years", 31_557_600), ("days", 86_400), ("hours", 3_600), ("minutes", 60))


def format_score(column: "Column", score: "ColumnScore | None") -> tuple[str, str]:
    """Return the column's error and its baseline error, as text."""
    if score is None:
        return "unmeasured", ""
    return format_error(column, score.error, score.baseline), format_error(column, score.baseline)


def format_error(column: "Column", error: float, baseline: float = 0) -> str:
    from itp.columns.temporal import DurationColumn

    if column.level_count or column.kind in ("id", "text"):  # a redacted column is predicted only from a reference
        return f"{format_percent(error)} wrong"
    if error <= max(column.step / 1000, baseline * 1e-9):  # no more than floating-point noise
        return "±0"
    if column.kind != "date" and not isinstance(column, DurationColumn):
        return f"±{_format_significant(error)}"
    # Dates without a time of day stay in days, however small the error.
    units = (span for span in _TIME_UNITS if error >= 2 * span[1] or column.step >= span[1])
    unit, seconds = next(units, ("seconds", 1))
    return f"±{_format_significant(error / seconds)} {unit}"


def format_percent(fraction: float) -> str:
    """Format `fraction`; "0%" and "100%" appear only for exactly 0 and 1."""
    return "<1%" if 0 < fraction < 0.005 else ">99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"


def format_probability(probability: float) -> str:
    """Format `probability`, never as "100%"."""
    return format_percent(min(probability, 0.999))


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def summarize_column(table: "Table", column: "Column", aligned: "AlignedTable") -> dict[str, Any]:
    """Summarize how `column` was parsed. The keys are those of `itp inspect --json`."""
    import numpy as np

    name = str(column.name)
    cells, marked = table.frame[name], table.mask[name].to_numpy()
    unparsed, extra = np.zeros(len(table), bool), {}
    if name in aligned.names:
        j = aligned.names.index(name)
        marked, unparsed, values = aligned.target_mask[:, j], aligned.unparsed_mask[:, j], aligned.cells.values[:, j]
        if column.kind != "category" and not np.isnan(values).all():
            ends = {"least": np.nanargmin(values), "most": np.nanargmax(values)}
            extra = {key: table.written(int(row), name) for key, row in ends.items()}
        if unparsed.any():
            row = int(unparsed.argmax())
            extra["first_unread"] = f"{table.address(row, name)}: {truncate_text(table.written(row, name), 40)}"
    observed = ~marked & ~table.totals
    value_counts = cells[observed & ~unparsed].value_counts()
    return {
        "name": name,
        "kind": column.kind,
        "blank": int((cells.isna() & observed).sum()),
        "marked": int(marked.sum()),
        "unread": int(unparsed.sum()),
        "distinct": len(value_counts),
        "examples": [
            table.written(int(cells.isin([each]).argmax()), name) for each in value_counts.index[:EXAMPLE_COUNT]
        ],
    } | extra


def format_value_summary(summary: dict[str, Any]) -> str:
    if "least" in summary:
        return summary["least"] if summary["distinct"] == 1 else f"{summary['least']} to {summary['most']}"
    remaining_width = 36
    examples: list[str] = []
    for example in summary["examples"]:
        if not examples or len(example) <= remaining_width:
            examples.append(truncate_text(example, remaining_width))
            remaining_width -= len(example) + 3
    rest = summary["distinct"] - len(examples)
    return " | ".join(examples) + (f" and {rest:,} more" if rest else "")


def _format_significant(number: float) -> str:
    return f"{number:,.0f}" if 99.95 <= number < 1e12 else f"{number:.{3 if number >= 1 else 2}g}"
