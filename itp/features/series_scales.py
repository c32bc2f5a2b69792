"""Scales on which a regular column is a counter: calendar months, business days, and positions in a cycle."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.continuous import SECONDS_PER_DAY
from itp.stored import stored

OFF_SCALE = 0.37  # added to the position of a value that is not on the scale, so that it matches no step
MAX_TIMESTAMP = 1e12
MAX_LEVEL_PERIOD, MAX_NUMBER_PERIOD = 31, 366
MIN_CYCLE_COUNT = 2
MIN_CYCLE_EVIDENCE = 12.0  # nats, from the rows after the first cycle
CYCLE_SEARCH_ROWS = 2000
MAX_LISTED_VALUES = 7


def convert_seconds_to_months(seconds: np.ndarray) -> np.ndarray:
    return np.floor(seconds).astype(np.int64).astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)


def convert_months_to_seconds(months: np.ndarray, offset: float) -> np.ndarray:
    """Return the time `offset` seconds into each month since 1970, moved to the last day if the month is shorter."""
    start, end = ((months + shift).astype("datetime64[M]").astype("datetime64[s]").astype(float) for shift in (0, 1))
    days, time_of_day = divmod(offset, SECONDS_PER_DAY)
    return np.minimum(start + days * SECONDS_PER_DAY, end - SECONDS_PER_DAY) + time_of_day


class Scale(ABC):
    """A mapping between the values of a column and integer positions. NaN maps to NaN."""

    @abstractmethod
    def find_positions(self, values: np.ndarray) -> np.ndarray:
        """Return an integer for each finite value, which is its position if the value is on the scale."""

    @abstractmethod
    def compute_values(self, positions: np.ndarray) -> np.ndarray:
        """Return the values at the integer `positions`."""

    @abstractmethod
    def describe_step(self, name: str, step: float, format_value: Callable[[float], str]) -> str:
        """Describe the column `name`, which advances by `step` positions in each row."""

    def encode(self, values: np.ndarray) -> np.ndarray:
        is_valid = np.abs(values) < MAX_TIMESTAMP
        positions = self.find_positions(np.where(is_valid, values, 0))
        return np.where(is_valid, positions + OFF_SCALE * (self.compute_values(positions) != values), np.nan)

    def decode(self, positions: np.ndarray) -> np.ndarray:
        is_valid = np.abs(positions - np.rint(positions)) < OFF_SCALE / 2
        return np.where(is_valid, self.compute_values(np.rint(np.where(is_valid, positions, 0)).astype(int)), np.nan)

    def wrap_differences(self, differences: Any) -> Any:
        """Return the smallest differences between positions that are equivalent to `differences`."""
        return differences


def _describe_interval(name: str, count: float, unit: str) -> str:
    return f"{name} = previous {name} {'+' if count > 0 else '-'} {abs(count):g} {unit}{'s' * (abs(count) != 1)}"


@stored("features.month_scale")
@dataclass
class MonthScale(Scale):
    offset: float  # seconds into the month; from the 31st day, it is the last day of every month

    def find_positions(self, values: np.ndarray) -> np.ndarray:
        return convert_seconds_to_months(values)

    def compute_values(self, positions: np.ndarray) -> np.ndarray:
        return convert_months_to_seconds(positions, self.offset)

    def describe_step(self, name: str, step: float, format_value: Callable[[float], str]) -> str:
        text = _describe_interval(name, step, "month") if step % 12 else _describe_interval(name, step / 12, "year")
        return text + " (month end)" * (self.offset >= 30 * SECONDS_PER_DAY)


@stored("features.business_day_scale")
@dataclass
class BusinessDayScale(Scale):
    """Counts Mondays to Fridays from Monday 29 December 1969, three days before the epoch."""

    time_of_day: float

    def find_positions(self, values: np.ndarray) -> np.ndarray:
        weeks, weekdays = np.divmod((values // SECONDS_PER_DAY).astype(int) + 3, 7)
        return 5 * weeks + weekdays.clip(max=4)

    def compute_values(self, positions: np.ndarray) -> np.ndarray:
        return (positions // 5 * 7 + positions % 5 - 3) * SECONDS_PER_DAY + self.time_of_day

    def describe_step(self, name: str, step: float, format_value: Callable[[float], str]) -> str:
        return _describe_interval(name, step, "business day")


@stored("features.cycle_scale")
@dataclass
class CycleScale(Scale):
    values: np.ndarray  # distinct, in the order of the cycle

    def find_positions(self, values: np.ndarray) -> np.ndarray:
        return pd.Index(self.values).get_indexer(pd.Index(values))

    def compute_values(self, positions: np.ndarray) -> np.ndarray:
        return self.values[positions % len(self.values)]

    def wrap_differences(self, differences: Any) -> Any:
        return differences - len(self.values) * np.rint(differences / len(self.values))

    def describe_step(self, name: str, step: float, format_value: Callable[[float], str]) -> str:
        texts = [format_value(value) for value in self.values.tolist()]
        listed = texts if len(texts) <= MAX_LISTED_VALUES else [*texts[:3], "...", texts[-1]]
        return f"{name} cycles through {', '.join(listed)}"


def _find_mode(values: np.ndarray) -> float:
    distinct, counts = np.unique(values, return_counts=True)
    return float(distinct[counts.argmax()])


def propose_calendar_scales(seconds: np.ndarray, seconds_per_row: float) -> Iterator[Scale]:
    """Yield the scales that may fit the known dates `seconds`, whose median step is `seconds_per_row`."""
    days = abs(seconds_per_row) / SECONDS_PER_DAY
    if days < 1 or np.abs(seconds).max() >= MAX_TIMESTAMP:
        return
    time_of_day = _find_mode(seconds % SECONDS_PER_DAY)
    if days < 3:
        yield BusinessDayScale(time_of_day)
    elif days >= 28:
        yield MonthScale(_find_mode(seconds - convert_months_to_seconds(convert_seconds_to_months(seconds), 0)))
        yield MonthScale(30 * SECONDS_PER_DAY + time_of_day)


def propose_cycle(column: np.ndarray, entities: np.ndarray, is_number: bool) -> CycleScale | None:
    """Return the cycle that the most frequent successor of each value forms in a sorted `column`, or None.

    Numbers must be evenly spaced, and ascend or descend if there are more than `MAX_LEVEL_PERIOD`, so that a model
    cannot store a column of a table that was pasted several times.
    """
    column, entities = column[:CYCLE_SEARCH_ROWS], entities[:CYCLE_SEARCH_ROWS]
    steps = np.diff(column)[np.diff(entities) == 0]
    if (steps == 0).sum() >= 0.05 * (~np.isnan(steps)).sum():
        return None
    codes, values = pd.factorize(column)
    is_pair = (np.diff(entities) == 0) & (codes[:-1] >= 0) & (codes[1:] >= 0)
    if len(values) > min(2 * MAX_NUMBER_PERIOD, len(column) / MIN_CYCLE_COUNT):
        return None
    transitions = np.bincount(codes[:-1][is_pair] * len(values) + codes[1:][is_pair], minlength=len(values) ** 2)
    transitions = transitions.reshape(len(values), -1)
    if transitions.max(1).sum() < 0.8 * is_pair.sum():
        return None
    successors, cycle = transitions.argmax(1), [int(transitions.sum(1).argmax())]
    while (successor := int(successors[cycle[-1]])) not in cycle:
        cycle.append(successor)
    period, spacings = len(cycle), np.diff(np.sort(values[cycle]))
    ascent_count = (values[cycle] > np.roll(values[cycle], 1)).sum()
    is_counter = is_number and ascent_count in (1, period - 1)
    if (
        not 1 < period <= (MAX_NUMBER_PERIOD if is_counter else MAX_LEVEL_PERIOD)
        or (is_pair.sum() - period) * np.log(period) < MIN_CYCLE_EVIDENCE
        or successor != cycle[0]
        or not transitions[cycle].any(1).all()
        or (is_number and not np.allclose(spacings, spacings[0]))
    ):
        return None
    # The text starts with the lowest number, or with the level that occurs first.
    return CycleScale(np.roll(values[cycle], -np.argmin(values[cycle] if is_number else cycle)))
