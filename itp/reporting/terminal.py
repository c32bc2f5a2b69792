"""Terminal output. Text from a file is printed literally, never interpreted as markup or as control codes."""

import json
import os
import re
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from itp.engine.scores import ColumnScore

MAX_LINE_WIDTH = 100  # for prose, and the default for files and pipes
COLUMN_SPACING, MIN_COLUMN_WIDTH = 2, 8  # in tables
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
SCORE_HEADER = ("error", "baseline")


def escape_control_characters(text: object) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2, default=lambda item: item.item() if hasattr(item, "item") else str(item)))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with status 1


class Reporter:
    """Prints to standard output, or to standard error if one of the command's `outputs` is "-"."""

    def __init__(self, *outputs: str | None) -> None:
        self._console = _Console(file=sys.stderr if "-" in outputs else sys.stdout, highlight=False)
        if not self._console.is_terminal and "COLUMNS" not in os.environ:
            self._console.width = MAX_LINE_WIDTH
        self._width = min(self._console.width, MAX_LINE_WIDTH)

    def print_text(self, text: str = "", style: str = "", indent: int = 0) -> None:
        """Print `text`, wrapping only between words so that paths and options can be copied."""
        lines = textwrap.wrap(
            escape_control_characters(text),
            self._width,
            initial_indent=" " * indent,
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        self._console.print(self._make_text(*lines, style=style), soft_wrap=True)

    def print_list(self, items: Sequence[str], indent: int) -> None:
        """Print a comma-separated list, wrapping only between items."""
        lines = [" " * indent]
        for item in [f"{item}," for item in items[:-1]] + list(items[-1:]):
            if lines[-1].strip() and len(lines[-1] + item) > self._width:
                lines.append(" " * indent)
            lines[-1] += item + " "
        self._console.print(self._make_text(*map(str.rstrip, lines)), soft_wrap=True)

    def print_heading(self, text: str) -> None:
        self.print_text()
        self.print_text(text, "bold")

    def print_table(
        self,
        header: Sequence[str],
        rows: Iterable[Sequence[object]],
        right_aligned: Collection[str] = (),
        notes: Sequence[str] = (),
    ) -> None:
        """Print a table. `right_aligned` names columns, and `notes` has one line to print under each row."""
        lines = [[self._make_text(cell) for cell in row] for row in (header, *rows)]
        widths = [max(line[column_index].cell_len for line in lines) for column_index in range(len(header))]
        # Shrink the widest columns until the table fits. Their cells wrap.
        while sum(widths) + COLUMN_SPACING * len(widths) > self._console.width and max(widths) > MIN_COLUMN_WIDTH:
            widths[widths.index(max(widths))] -= 1
        for row_index, line in enumerate(lines):
            cells = [cell.wrap(self._console, max(width, 1)) for cell, width in zip(line, widths, strict=True)]
            for parts in zip_longest(*cells, fillvalue=Text()):
                joined = Text(style="" if row_index else "dim")
                for part, width, name in zip(parts, widths, header, strict=True):
                    part = part.copy()
                    part.align("right" if name in right_aligned else "left", width)
                    joined.append(" " * COLUMN_SPACING).append(part)
                joined.rstrip()
                self._console.print(joined, soft_wrap=True)
            if notes and row_index:
                self.print_text(notes[row_index - 1], "dim", indent=3 * COLUMN_SPACING)

    def _make_text(self, *lines: object, style: str = "") -> Text:
        """Return the lines escaped, with characters that the console cannot encode replaced."""
        encoding = self._console.encoding
        return Text(
            "\n".join(map(escape_control_characters, lines)).encode(encoding, "replace").decode(encoding), style
        )


def print_score_legend(reporter: Reporter, extra_text: str = "") -> None:
    reporter.print_text(
        f"Measured on held-out cells (± is root mean square). Baseline: the mean or commonest value. {extra_text}",
        "dim",
        indent=2,
    )


def warn_unpredictable_columns(
    reporter: Reporter, scores: Iterable[tuple[object, "ColumnScore | None"]], advice: str = ""
) -> None:
    names = [str(name) for name, score in scores if score is None or not score.predictable]
    if names:
        reporter.print_text()
        reporter.print_text(
            f"Cannot be predicted (no clear gain on the baseline): {', '.join(names)}. {advice}", "yellow"
        )


def print_series_keys(reporter: Reporter, keys: dict[str, Any] | None) -> None:
    """Describe `keys`, which is `TableModel.series_keys`."""
    if keys is None:
        return
    order = "in row order" if isinstance(keys["order"], str) else f"ordered by {', '.join(map(str, keys['order']))}"
    series = "a series" if keys["entity"] is None else f"one series for each {keys['entity']},"
    reporter.print_text(f"Found {series} {order}. --order and --entity override this.", indent=2)
