"""Count every key to type a table's last rows in file order, in the page's form and in a spreadsheet.

Each character, Tab, Enter, arrow key and chord counts as one key. The typist makes no typo, sees each suggestion at
once, and does not know what the next character would suggest.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pandas as pd

import itp

if TYPE_CHECKING:
    from itp.app.page.state.forms import FieldSuggestions, NewRowForm

PAGE, PAGE_WITHOUT_ARROWS = "page", "page, no arrow keys"
SPREADSHEET, SPREADSHEET_WITH_COPY = "spreadsheet", "spreadsheet with Ctrl+D"
ROW_END = "(add the row)"


def count_spreadsheet_keys(expected: str, cells_above: Sequence[str], is_text: bool) -> int:
    """Return the keys for one cell, with its Tab or Enter. Only a text is completed, to the nearest match above.

    That favours the spreadsheet: Excel waits for a unique match, and an unwanted completion costs no key here.
    """
    for length in range(1, len(expected) if is_text else 0):
        prefix = expected[:length].casefold()
        if next((text for text in reversed(cells_above) if text.casefold().startswith(prefix)), None) == expected:
            return length + 1
    return len(expected) + 1


def count_page_keys(expected: str, get_suggestions: Callable[[str], "FieldSuggestions"], use_arrows: bool) -> int:
    """Return the keys for one field, with its Tab or Enter.

    The typist selects a listed choice with the arrow keys as soon as that is shorter than typing the rest.
    """
    for length in range(len(expected)):
        suggestions = get_suggestions(expected[:length])
        if expected in (texts := [choice.text for choice in suggestions.choices]):
            arrow_count = texts.index(expected) + (not suggestions.firm)
            if arrow_count < (len(expected) - length if use_arrows else 1):
                return length + arrow_count + 1
    return len(expected) + 1


def type_last_rows(form: "NewRowForm", texts: pd.DataFrame, row_count: int) -> Iterator[dict[str, Any]]:
    """Add the last `row_count` rows of `texts` to `form`, and yield each field's key count by method."""
    from itp.app.page.state.forms import Draft

    cells_by_name = texts.to_dict("list")
    for row in range(len(texts) - row_count, len(texts)):
        done: dict[str, str] = {}
        for name, cells in cells_by_name.items():

            @cache
            def get_suggestions(typed: str, name: Any = name, done: dict[str, str] = done) -> "FieldSuggestions":
                return form.suggest_focused_field(Draft(done | {name: typed}, set(done), name))

            expected, is_text = cells[row], form.sheet.get_converter(str(name)).value_type not in ("number", "date")
            key_count = count_spreadsheet_keys(expected, cells[:row], is_text)
            yield {
                "column": name,
                SPREADSHEET: key_count,
                SPREADSHEET_WITH_COPY: min(key_count, 2) if expected == cells[row - 1] else key_count,
                PAGE: count_page_keys(expected, get_suggestions, True),
                PAGE_WITHOUT_ARROWS: count_page_keys(expected, get_suggestions, False),
            }
            done[str(name)] = expected
        form.add_row(Draft(done, set(done)))
        # In a spreadsheet, the Enter that ends the last cell also starts the next row.
        yield {"column": ROW_END, SPREADSHEET: 0, SPREADSHEET_WITH_COPY: 0, PAGE: 1, PAGE_WITHOUT_ARROWS: 1}


def compare_keystrokes(options: argparse.Namespace) -> pd.DataFrame:
    """Fit on the rows before the typed ones, and return the mean keys for each column and for a row, by method."""
    from itp.app.page.state.forms import NewRowForm
    from itp.app.page.state.sheet import Sheet

    table = itp.read_table(options.table)
    if options.typed_rows >= len(table):
        raise itp.InputError(f"--typed-rows must be less than the {len(table):,} rows of {options.table}.")
    rows = range(len(table))[-options.max_rows :]
    texts = pd.DataFrame({name: [table.written(row, name) for row in rows] for name in table.frame.columns})
    with TemporaryDirectory() as directory:
        texts.iloc[: -options.typed_rows].to_csv(path := Path(directory) / "table.csv", index=False)
        sheet = Sheet(itp.read_table(path))
        model = itp.TableModel(effort=options.effort, random_state=options.seed).fit(sheet.table)
        sheet.kinds = {str(column.name): column.kind for column in model.columns}
        return summarize_keys(pd.DataFrame(type_last_rows(NewRowForm(sheet, model), texts, options.typed_rows)))


def summarize_keys(cells: pd.DataFrame) -> pd.DataFrame:
    table = cells.groupby("column", sort=False).mean()
    table.loc["all keys"] = totals = table.sum()
    for baseline in (SPREADSHEET, SPREADSHEET_WITH_COPY):
        table.loc[f"ratio to {baseline}"] = totals / totals[baseline]
    return table
