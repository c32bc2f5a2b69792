"""Keystroke counts, checked against a hand-computed example."""

import pandas as pd
import pytest

from experiments.keystrokes import make_frequency_completer, summarise_keystrokes, type_rows
from experiments.page_keystrokes import count_page_keys, count_spreadsheet_keys
from itp.app.page.state.forms import Choice, FieldSuggestions

TRAINING = pd.DataFrame({"city": ["Lyon East"] * 4 + ["Lyon West"] * 3 + ["Nice"] * 2 + [None]})
ENTERED_ROWS = pd.DataFrame({"city": ["Lyon East", "Lyon West", "Nice", None, "Oslo"]})


@pytest.mark.parametrize(("skip_rejected", "keystroke_counts"), [(False, [0, 6, 1, 1, 4]), (True, [0, 1, 1, 1, 4])])
def test_keystrokes_are_counted_until_top_suggestion_is_correct(skip_rejected, keystroke_counts):
    completers = {"frequency": make_frequency_completer(TRAINING), "itp": lambda *arguments: None}
    cells = pd.DataFrame(type_rows(ENTERED_ROWS, ["city"], completers, skip_rejected))
    assert (cells["frequency"].tolist(), cells["itp"].tolist()) == (keystroke_counts, [9, 9, 4, 1, 4])
    assert summarise_keystrokes(cells)["ratio"].tolist()[1:] == pytest.approx(
        [27 / sum(keystroke_counts), 32 / (sum(keystroke_counts) + 5)]
    )


def test_completer_receives_only_preceding_cells():
    received_rows = []
    rows = pd.DataFrame({"before": [None], "city": ["N"], "after": [1]})
    list(type_rows(rows, ["city"], {"itp": lambda row, *rest: received_rows.append(dict(row))}, True))
    assert received_rows == [{"before": None}]


def test_spreadsheet_completes_text_to_the_nearest_match():
    cells_above = ["Lyon", "Lille"]
    assert [count_spreadsheet_keys(text, cells_above, True) for text in ("Lille", "Lyon", "Oslo", "")] == [2, 3, 5, 1]
    assert count_spreadsheet_keys("120", ["120"], False) == 4


@pytest.mark.parametrize(
    ("is_prefilled", "use_arrows", "key_counts"),
    [
        (True, True, [1, 2, 5, 1]),
        (False, True, [2, 3, 5, 1]),
        (True, False, [1, 3, 5, 1]),
        (False, False, [6, 5, 5, 1]),
    ],
)
def test_page_keys_include_arrows_and_the_accepting_key(is_prefilled, use_arrows, key_counts):
    def get_suggestions(typed):
        choices = [Choice(text, "", 0) for text in ("Lille", "Lyon") if text.startswith(typed)]
        return FieldSuggestions(choices, is_prefilled and bool(choices))

    assert [count_page_keys(text, get_suggestions, use_arrows) for text in ("Lille", "Lyon", "Oslo", "")] == key_counts
