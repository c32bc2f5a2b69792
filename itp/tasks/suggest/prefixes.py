"""Matching and completing the text that is typed in a field."""

import math
from dataclasses import dataclass
from functools import cached_property
from string import digits

import numpy as np

from itp.columns.continuous import SECONDS_PER_DAY, NumberColumn
from itp.columns.encoding import Column
from itp.columns.number_notation import NumberNotation

MAX_FLOAT_DIGITS = 15
MAX_PREFIX_LENGTH = 60  # no number or date is written longer


@dataclass
class PrefixMatcher:
    """Matches values against the text typed in one field, ignoring case. A number may omit its column's notation."""

    column: Column
    text: str

    def __post_init__(self) -> None:
        self.text = self.text.lstrip().casefold()

    def match_values(self, values: np.ndarray) -> np.ndarray:
        return np.array([self.matches_value(value) for value in values.tolist()], bool)

    def matches_value(self, value: float) -> bool:
        formatted = self.column.format_value(value).casefold()
        if not isinstance(self.column, NumberColumn):
            return formatted.startswith(self.text)
        # 68 can be typed as 68.00.
        return (formatted + "." * ("." not in formatted) + "0" * len(self._plain_text)).startswith(self._plain_text)

    @cached_property
    def _plain_text(self) -> str:
        """The prefix in the notation of `format_value`: "$1,20" is "120", and ",5" is "0.5" with a decimal comma."""
        notation, text = getattr(self.column, "notation", None), self.text
        if isinstance(notation, NumberNotation):
            text = text.replace(notation.symbol.casefold(), "").replace(notation.thousands, "").replace(" ", "")
            text = text.replace(notation.decimal, ".")
        text = text.rstrip().removeprefix("+")
        sign, magnitude = "-" * text.startswith("-"), text.removeprefix("-")
        return sign + "0" * magnitude.startswith(".") + magnitude

    def propose_completions(self, plausible: np.ndarray, median: float) -> np.ndarray:
        """Return matching values near `median`, modelled on the sorted values `plausible`."""
        if len(self.text) > MAX_PREFIX_LENGTH:
            return np.zeros(0)
        return (
            self._complete_number(median)
            if isinstance(self.column, NumberColumn)
            else self._complete_date(plausible, median)
        )

    def _complete_number(self, median: float) -> np.ndarray:
        """Return the lowest, middle and highest match of one magnitude: "12" near 1500 gives 1200 to 1299."""
        integer_part, point, decimals = self._plain_text.partition(".")
        if integer_part == "-":
            integer_part = "-1"
        if not (integer_part.removeprefix("-") + decimals).isdecimal():
            return np.zeros(0)
        start = float(f"{integer_part}.{decimals}")
        can_grow = start and not point
        power = min(range(MAX_FLOAT_DIGITS if can_grow else 1), key=lambda power: abs(start * 10**power - median))
        width = 10.0 ** (power - len(decimals))
        span = math.copysign(max(width - (self.column.step or width / 1000), 0), start)
        values = start * 10**power + span * np.array([0, 0.5, 1])
        # What is typed may be finer than the column's step.
        values = np.append(self.column.round_to_step(values), start * 10**power)
        return np.unique(values[self.match_values(values)])

    def _complete_date(self, plausible: np.ndarray, median: float) -> np.ndarray:
        """Return dates that start with the prefix and end like one of `plausible`."""
        column, length = self.column, len(self.text)
        templates = plausible[:: len(plausible) // 5 + 1].tolist()
        if column.kind == "date":  # so that every month name has a template
            templates += [median + days * SECONDS_PER_DAY for days in range(-165, 180, 30)]
        formatted = dict.fromkeys(column.format_value(value) for value in templates)
        # The next digit is free, as 2025-1 cannot end like 2025-03. A day or an hour may be a digit longer or shorter.
        attempts = (
            [self.text + text[length:] for text in formatted],
            [self.text + digit + text[length + 1 :] for text in formatted for digit in digits[:2]],
            [self.text + text[length + shift :] for text in formatted for shift in (-1, 1)],
            [self.text],
        )
        for texts in attempts:
            values = np.array([column.encode_one(text.upper()) for text in dict.fromkeys(texts)])
            values = values[np.isfinite(values)]
            if len(values := values[self.match_values(values)]):
                break
        return np.unique(values)
