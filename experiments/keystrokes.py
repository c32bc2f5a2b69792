"""Count the keystrokes to type held-out rows with `suggest`, compared with completion by prefix and frequency.

With --page, count every key to type a table's last rows in `itp app`, compared with a spreadsheet.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd

import itp
from experiments.cli import format_markdown
from experiments.datasets import add_typing_options, fit_for_typing
from experiments.page_keystrokes import compare_keystrokes
from itp.columns.series import to_level

# Maps (previous cells, column, typed prefix, rejected suggestions) to the top suggestion as text. "" means empty, and
# None means no suggestion.
Completer = Callable[[dict[Any, Any], Any, str, list[str]], str | None]


def count_keystrokes(
    truth: str, get_top_suggestion: Callable[[str, list[str]], str | None], skip_rejected: bool
) -> int:
    """Return the number of letters typed before the top suggestion equals `truth`, or all if it never does.

    Rejecting a suggestion for an empty cell costs 1.
    """
    rejected: list[str] = []
    for typed_count in range(len(truth) or 1):
        if (suggestion := get_top_suggestion(truth[:typed_count], rejected)) == truth:
            return typed_count
        if skip_rejected and suggestion is not None:
            rejected.append(suggestion)
    return len(truth) or 1


def make_frequency_completer(training: pd.DataFrame) -> Completer:
    """Complete with the most frequent training value, including empty. Rejected values rank last, as in `suggest`."""
    ranked = {name: cells.map(_format_value).value_counts().index.tolist() for name, cells in training.items()}

    def complete_prefix(row: dict[Any, Any], name: Any, prefix: str, rejected: list[str]) -> str | None:
        folded_prefix = prefix.casefold()
        matches = (text for text in ranked[name] if text.casefold().startswith(folded_prefix))
        return min(matches, key=lambda text: text in rejected and text.casefold() != folded_prefix, default=None)

    return complete_prefix


def make_model_completer(model: itp.TableModel) -> Completer:
    def complete_prefix(row: dict[Any, Any], name: Any, prefix: str, rejected: list[str]) -> str | None:
        rejected_by_column = {name: [text or None for text in rejected]}
        suggestions = model.suggest(row, 1, {name: prefix}, rejected_by_column)[name]
        return _format_value(suggestions[0].value) if suggestions else None

    return complete_prefix


def type_rows(
    rows: pd.DataFrame, names: list[Any], completers: dict[str, Completer], skip_rejected: bool
) -> Iterator[dict[str, Any]]:
    """Yield, for each cell of the columns `names`, the keystroke count without completion and with each completer."""
    for row in rows.to_dict("records"):
        previous_cells: dict[Any, Any] = {}
        for name, value in row.items():
            if name in names:
                truth = _format_value(value)
                yield {"column": name, "no completion": len(truth)} | {
                    method: count_keystrokes(truth, partial(completer, previous_cells, name), skip_rejected)
                    for method, completer in completers.items()
                }
            previous_cells[name] = None if pd.isna(value) else value


def summarise_keystrokes(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the mean keystrokes per row. Each cell takes one more key, to accept or to leave the field."""
    table = cells.groupby("column", sort=False).mean()
    letter_counts, field_count = table.sum(), len(table)
    table.loc["all letters"], table.loc["all keys, including accept"] = letter_counts, letter_counts + field_count
    return table.assign(ratio=table["itp"] / table["frequency"])


def _format_value(value: Any) -> str:
    return "" if pd.isna(value) else str(to_level(value))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_typing_options(parser, default_rows=500)
    parser.add_argument("--page", action="store_true", help="type the last rows in file order, with the page's keys")


def run_command(options: argparse.Namespace) -> int:
    if options.page:
        print(format_markdown(compare_keystrokes(options), decimals=2))
        return 0
    model, training, held_out = fit_for_typing(options)
    names = [column.name for column in model.columns if column.kind in ("category", "ordinal")]
    if not names:
        raise itp.InputError(f"{options.table} has no column of categories.")
    completers = {"frequency": make_frequency_completer(training[names]), "itp": make_model_completer(model)}
    for skip_rejected, title in ((True, "rejected suggestions ranked last"), (False, "rejected suggestions kept")):
        cells = pd.DataFrame(type_rows(held_out, names, completers, skip_rejected))
        print(format_markdown(summarise_keystrokes(cells).rename_axis(title), decimals=2), end="\n\n")
    return 0
