"""Counts, scores and the numbers within sentences, in the decimal mark and the digit grouping of the open file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from itp.files import Table
from itp.reporting.formatting import format_count

LEVEL_SAMPLE_ROWS, MAX_VERBATIM_LEVELS = 1000, 50  # of each text column
# The lookarounds exclude the parts of dates, times and codes.
_PLAIN_NUMBER = r"(?<![\w.,:])(?:\d{1,3}(?:,\d{3})+|\d+\.\d+(?:e[-+]\d+)?)(?![.,]?\w)"
_COUNT_SUFFIX = re.compile(r" (of|more|other|consecutive|scattered|rows|cells|values)\b")
_DOT_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}\.\d{3}")


@dataclass(frozen=True)
class NumberStyle:
    """Rewrites numbers in plain notation, such as 1,234 and 0.5. Quoted text and `verbatim_texts` are kept."""

    decimal: str = "."
    thousands: str = ","
    verbatim_texts: Sequence[str] = ()  # column names and levels, such as "PM 2.5"

    @classmethod
    def from_table(cls, table: Table) -> "NumberStyle":
        names = list(table.frame.columns)
        notations = [table.get_formatter(name).number for name in names]
        decimal = "," if any(notation.decimal == "," for notation in notations) else "."
        separators = (notation.thousands for notation in notations if notation.decimal == decimal)
        thousands = next(filter(None, separators), "," if decimal == "." else "")
        if (decimal, thousands) == (".", ","):
            return cls()
        sample = table.frame[:LEVEL_SAMPLE_ROWS]
        text_columns = (cells for _, cells in sample.items() if isinstance(cells.dtype, pd.StringDtype))
        levels = (level for cells in text_columns for level in cells.value_counts().index[:MAX_VERBATIM_LEVELS])
        return cls(decimal, thousands, [text for text in (*names, *levels) if re.search(r"\d[.,]\d", text)])

    def format_count(self, count: int, noun: str | None = None) -> str:
        return self.localize_text(f"{count:,}" if noun is None else format_count(count, noun))

    def localize_text(self, text: str, *, has_cell_values: bool = False) -> str:
        """With `has_cell_values`, `text` also holds values in the file's notation, as a verifier's reason does."""

        def localize_match(match: re.Match[str]) -> str:
            if not (number := match["number"]) or (has_cell_values and self._may_be_cell_value(match)):
                return match[0]
            return number.translate({ord("."): self.decimal, ord(","): self.thousands})

        if (self.decimal, self.thousands) == (".", ","):
            return text
        verbatim = (rf"(?<![\d.,]){re.escape(each)}(?!\d)" for each in self.verbatim_texts)
        return re.sub("|".join(['"[^"]*"', *verbatim, f"(?P<number>{_PLAIN_NUMBER})"]), localize_match, text)

    def _may_be_cell_value(self, match: re.Match[str]) -> bool:
        if "," in match[0]:
            return not _COUNT_SUFFIX.match(match.string, match.end())
        return self.thousands == "." and bool(_DOT_GROUPED_NUMBER.fullmatch(match[0]))
