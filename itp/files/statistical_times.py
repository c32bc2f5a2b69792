"""The dates, periods and times of Stata and SPSS, which are stored as numbers and identified by a display format."""

import datetime as dt
import re
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from itp.columns.continuous import SECONDS_PER_DAY

_STATA_EPOCH, _SPSS_EPOCH = np.datetime64("1960-01-01", "ms"), np.datetime64("1582-10-14", "ms")
_DAY_MILLISECONDS = 1000 * SECONDS_PER_DAY
_MAX_MILLISECONDS = 4e14  # beyond the year 9999 from either epoch
_YEAR_MILLISECONDS = 365.2425 * _DAY_MILLISECONDS
_WEEKS_PER_YEAR = 52  # in Stata, whose last week of a year has 8 or 9 days
_TIME_PATTERN = re.compile(r"(-?)(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_STATA_TIME_FORMAT = r"%-?t[cC](?:[Hh]{2}|MM|SS|\.s+|[aA]\.?[mM]\.?|[:_!])+$"


class TimeScale(Protocol):
    @property
    def unit_milliseconds(self) -> float:
        """The mean length of one stored unit."""

    def format_numbers(self, numbers: np.ndarray) -> pd.Series:
        """Return the text of each of the stored `numbers`, which are finite."""

    def to_number(self, value: Any) -> float | None:
        """Return the number that stores a cell's `value`, or None if it is not a value of this scale."""


@dataclass
class _DateScale:
    epoch: np.datetime64
    unit_milliseconds: float

    def format_numbers(self, numbers: np.ndarray) -> pd.Series:
        return pd.Series(self.epoch + np.round(numbers * self.unit_milliseconds).astype("timedelta64[ms]")).astype(str)

    def to_number(self, value: Any) -> float | None:
        if not isinstance(value, dt.date):
            return None
        return float((np.datetime64(value, "ms") - self.epoch).astype(float) / self.unit_milliseconds)


@dataclass
class _PeriodScale:
    """Weeks, months, quarters or half-years since 1960. A cell holds the first day of its period."""

    periods_per_year: int

    @property
    def unit_milliseconds(self) -> float:
        return _YEAR_MILLISECONDS / self.periods_per_year

    def format_numbers(self, numbers: np.ndarray) -> pd.Series:
        return pd.Series(self._compute_first_days(numbers).astype(str))

    def to_number(self, value: Any) -> float | None:
        """Return the period that starts nearest to `value`, as a predicted date can precede a start by a day."""
        if (estimate := _DateScale(_STATA_EPOCH, self.unit_milliseconds).to_number(value)) is None:
            return None
        candidates = round(estimate) + np.arange(-1, 2)
        return float(candidates[np.abs(self._compute_first_days(candidates) - np.datetime64(value, "D")).argmin()])

    def _compute_first_days(self, numbers: np.ndarray) -> np.ndarray:
        year_offsets, indices = np.divmod(np.floor(numbers).astype(np.int64), self.periods_per_year)
        januaries = _STATA_EPOCH.astype("datetime64[M]") + (12 * year_offsets).astype("timedelta64[M]")
        if self.periods_per_year == _WEEKS_PER_YEAR:
            return januaries.astype("datetime64[D]") + indices.astype("timedelta64[W]")
        return (januaries + (12 // self.periods_per_year * indices).astype("timedelta64[M]")).astype("datetime64[D]")


@dataclass
class _ClockScale:
    """Times of day and durations, written as HH:MM:SS."""

    unit_milliseconds: float

    def format_numbers(self, numbers: np.ndarray) -> pd.Series:
        milliseconds = np.round(numbers * self.unit_milliseconds).astype(np.int64)
        seconds_format = "06.3f" if (milliseconds % 1000).any() else "02.0f"

        def format_time(count: int) -> str:
            minutes, remainder = divmod(abs(count), 60_000)
            return f"{'-' * (count < 0)}{minutes // 60:02}:{minutes % 60:02}:{remainder / 1000:{seconds_format}}"

        return pd.Series(map(format_time, milliseconds.tolist()), dtype=object)

    def to_number(self, value: Any) -> float | None:
        if not (match := _TIME_PATTERN.fullmatch(str(value))):
            return None
        seconds = 3600 * int(match[2]) + 60 * int(match[3]) + float(match[4] or 0)
        return (-seconds if match[1] else seconds) * (1000 / self.unit_milliseconds)


_SCALES_BY_FORMAT: dict[str, TimeScale] = {
    r"%-?t?d": _DateScale(_STATA_EPOCH, _DAY_MILLISECONDS),
    r"%-?t[cC]": _DateScale(_STATA_EPOCH, 1),
    r"%-?tw": _PeriodScale(_WEEKS_PER_YEAR),
    r"%-?tm": _PeriodScale(12),
    r"%-?tq": _PeriodScale(4),
    r"%-?th": _PeriodScale(2),
    r"[AEJS]?DATE|YMDHMS|MOYR|QYR|WKYR": _DateScale(_SPSS_EPOCH, 1000),
    r"[DM]?TIME": _ClockScale(1000),
}


def select_time_scale(display_format: str, values: pd.Series) -> TimeScale | None:
    """Return the scale of a variable with these non-missing `values`, or None if they are plain numbers."""
    scale = next((scale for pattern, scale in _SCALES_BY_FORMAT.items() if re.match(pattern, display_format)), None)
    if scale is None:
        return None
    milliseconds = values.to_numpy(float) * scale.unit_milliseconds
    # Stata's format can also hide the date of a timestamp, which must be kept.
    if re.match(_STATA_TIME_FORMAT, display_format) and (milliseconds // _DAY_MILLISECONDS == 0).all():
        return _ClockScale(1)
    return scale if (np.abs(milliseconds) < _MAX_MILLISECONDS).all() else None
