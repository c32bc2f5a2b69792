"""Codecs for durations and dates, which are encoded as seconds."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.continuous import SECONDS_PER_DAY, ContinuousColumn
from itp.columns.date_notation import EPOCH
from itp.columns.series import RawColumn, to_number
from itp.stored import stored

MIN_SECONDS, MAX_SECONDS = (
    (timestamp - EPOCH).total_seconds() for timestamp in (datetime(1, 1, 2), datetime(9999, 12, 31))
)
DATE_PLACEHOLDERS = (0, 9999_12_31)  # "no date" in a YYYYMMDD column


@stored("columns.duration_column")
@dataclass(repr=False)
class DurationColumn(ContinuousColumn):
    """Encodes a duration as seconds."""

    def format_value(self, value: float) -> str:
        return "" if math.isnan(value) else str(self._to_object(value))

    def decode_one(self, value: float) -> Any:
        return self._to_cell(float(value))

    def render_cells(self, values: np.ndarray, target: RawColumn) -> Any:
        if target.dtype.kind == "m":
            return seconds_to_time_array(values, "timedelta64", target.series.dt.unit)
        return values if target.is_numeric and not target.blank.all() else super().render_cells(values, target)

    def _encode_object(self, value: Any) -> float:
        if isinstance(value, timedelta):
            return value.total_seconds()
        if not isinstance(value, str | np.timedelta64) or not math.isnan(to_number(value)):
            return to_number(value)
        try:
            return pd.Timedelta(value) / pd.Timedelta(seconds=1)
        except (ValueError, OverflowError):
            return math.nan

    def _encode_native(self, raw: RawColumn) -> np.ndarray | None:
        if raw.dtype.kind != "m":
            return None
        return pd.TimedeltaIndex(raw.series).to_numpy() / np.timedelta64(1, "s")

    def _to_object(self, value: float) -> Any:
        return timedelta(seconds=value) if self.cell_type == "timedelta" else pd.Timedelta(timedelta(seconds=value))


def seconds_to_time_array(seconds: np.ndarray, dtype_name: str, unit: str) -> np.ndarray:
    """Convert seconds to a "datetime64" or "timedelta64" array, rounded to `unit` and clipped to its range."""
    # A float64 resolves a date to about a microsecond, so finer digits would be noise.
    rounding_unit = "us" if unit == "ns" and dtype_name == "datetime64" else unit
    per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
    limit = 9.2e18 / per_second[unit]
    ticks = np.rint(np.clip(np.nan_to_num(seconds), -limit, limit) * per_second[rounding_unit]).astype(np.int64)
    ticks[np.isnan(seconds)] = np.iinfo(np.int64).min
    return ticks.view(f"{dtype_name}[{rounding_unit}]").astype(f"{dtype_name}[{unit}]")


def get_timezone_name(timezone: tzinfo | None) -> str:
    """Return a time zone name that pandas can parse: "" for None, and "UTC" for a zone without such a name."""
    try:
        return "" if timezone is None else str(pd.DatetimeTZDtype(tz=str(timezone)).tz)
    except (KeyError, ValueError, TypeError):
        return "UTC"


@stored("columns.date_column")
@dataclass(repr=False)
class DateColumn(ContinuousColumn):
    """Encodes a date as seconds since 1970 (UTC if it has a time zone), and a time as seconds since midnight."""

    timezone: str = ""
    is_local_date: bool = False  # all values are local midnights, encoded as calendar days

    @cached_property
    def _tzinfo(self) -> tzinfo | None:
        return pd.DatetimeTZDtype(tz=self.timezone).tz if self.timezone else None

    def format_value(self, value: float) -> str:
        if math.isnan(value):
            return ""
        if self.notation:
            return self._to_text(value)
        timestamp = self._to_datetime(value)
        if self.cell_type == "time":
            return timestamp.time().isoformat()
        return (
            timestamp.date().isoformat()
            if self.step == SECONDS_PER_DAY and value % SECONDS_PER_DAY == 0
            else timestamp.isoformat(" ")
        )

    def decode_one(self, value: float) -> Any:
        return self._to_cell(float(value))

    def render_cells(self, values: np.ndarray, target: RawColumn) -> Any:
        if target.dtype.kind != "M":
            return super().render_cells(values, target)
        if _is_arrow_date(target):
            values = np.rint(values / SECONDS_PER_DAY) * SECONDS_PER_DAY
        unit, timezone = ("s", None) if _is_arrow_date(target) else (target.series.dt.unit, target.series.dt.tz)
        timestamps = pd.DatetimeIndex(
            seconds_to_time_array(np.clip(values, MIN_SECONDS, MAX_SECONDS), "datetime64", unit)
        )
        if self._encodes_utc:
            timestamps = timestamps.tz_localize(UTC).tz_convert(timezone or self._tzinfo)
            return (timestamps if timezone else timestamps.tz_localize(None)).array
        return _localize_timestamps(timestamps, timezone).array

    @property
    def _encodes_utc(self) -> bool:
        return bool(self.timezone) and not self.is_local_date

    def _to_datetime(self, value: float) -> datetime:
        """Convert encoded seconds, clipped to the supported range, to a datetime in the column's time zone."""
        timestamp = EPOCH + timedelta(seconds=min(max(float(value), MIN_SECONDS), MAX_SECONDS))
        if self._encodes_utc:
            return timestamp.replace(tzinfo=UTC).astimezone(self._tzinfo)
        return timestamp.replace(tzinfo=self._tzinfo)

    def _to_text(self, value: float) -> str:
        # Round first, because a template without a time of day would truncate it.
        return super()._to_text(min(max(float(self.round_to_step(value)), MIN_SECONDS), MAX_SECONDS))

    def _to_object(self, value: float) -> Any:
        if self.cell_type == "date":
            return self._to_datetime(round(value / SECONDS_PER_DAY) * SECONDS_PER_DAY).date()
        timestamp = self._to_datetime(value)
        if self.cell_type == "time":
            return timestamp.time()
        return timestamp if self.cell_type == "datetime" else pd.Timestamp(timestamp)

    def _encode_object(self, value: Any) -> float:
        if isinstance(value, str):
            try:
                value = (time if self.cell_type == "time" else datetime).fromisoformat(value)
            except ValueError:
                return math.nan
        if isinstance(value, np.datetime64):
            value = value.astype("datetime64[us]").item()
        if isinstance(value, time):
            value = datetime.combine(EPOCH, value)
        if not isinstance(value, date) or value is pd.NaT:
            return math.nan
        timestamp = value if isinstance(value, datetime) else datetime.combine(value, time())
        if self._encodes_utc:
            return (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=self._tzinfo)).timestamp()
        if timestamp.tzinfo and self.timezone:
            timestamp = timestamp.astimezone(self._tzinfo)
        return timestamp.replace(tzinfo=UTC).timestamp()

    def _encode_native(self, raw: RawColumn) -> np.ndarray | None:
        if raw.dtype.kind != "M":
            return None
        timestamps = pd.DatetimeIndex(raw.series.astype("datetime64[s]") if _is_arrow_date(raw) else raw.series)
        if self._encodes_utc:
            timestamps = (timestamps if timestamps.tz else _localize_timestamps(timestamps, self._tzinfo)).tz_convert(
                UTC
            )
        elif timestamps.tz and self.timezone:
            timestamps = timestamps.tz_convert(self._tzinfo)
        ticks = timestamps.tz_localize(None).to_numpy()
        whole_seconds = ticks.astype("datetime64[s]")
        return whole_seconds.astype(np.int64) + (ticks - whole_seconds) / np.timedelta64(1, "s")


@stored("columns.compact_date_column")
@dataclass(repr=False)
class CompactDateColumn(DateColumn):
    """Dates written YYYYMMDD, as integers or text. A cell that holds one of `DATE_PLACEHOLDERS` is empty."""

    placeholder: int | None = None  # written for a cell predicted as empty, if the training table had one

    def find_placeholders(self, raw: RawColumn) -> np.ndarray:
        return raw.match_codes(list(DATE_PLACEHOLDERS))

    def encode(self, raw: RawColumn) -> tuple[np.ndarray, np.ndarray]:
        values, blank = super().encode(raw)
        return values, blank | self.find_placeholders(raw)

    def format_value(self, value: float) -> str:
        return "" if math.isnan(value) else str(self._to_object(value))

    def render_cells(self, values: np.ndarray, target: RawColumn) -> Any:
        cells = format_compact_dates(values) if target.is_numeric else super().render_cells(values, target)
        if self.placeholder is not None and target.dtype.kind != "M":
            is_text = self.cell_type == "str" and not target.is_numeric
            cells[np.isnan(values)] = str(self.placeholder) if is_text else self.placeholder
        return cells

    def _to_text(self, value: float) -> str:
        return self.notation.format(value) if self.notation else self.format_value(value)

    def _to_object(self, value: float) -> Any:
        if self.cell_type in ("date", "datetime", "Timestamp"):
            return super()._to_object(value)
        return int(format_compact_dates(np.array([value]))[0])

    def _encode_object(self, value: Any) -> float:
        number = to_number(value)
        return (
            super()._encode_object(value) if math.isnan(number) else float(parse_compact_dates(np.array([number]))[0])
        )

    def _encode_native(self, raw: RawColumn) -> np.ndarray | None:
        return parse_compact_dates(raw.numbers) if raw.is_numeric else super()._encode_native(raw)


def parse_compact_dates(numbers: np.ndarray) -> np.ndarray:
    """Convert YYYYMMDD numbers, (n,), to seconds since 1970, with NaN for those that are not calendar dates."""
    digits = np.where((numbers >= 1e7) & (numbers < 1e8), numbers, 0).astype(np.int64)
    months = ((digits // 10_000 - 1970) * 12 + digits // 100 % 100 - 1).astype("datetime64[M]")
    seconds = (months.astype("datetime64[D]").astype(np.int64) + digits % 100 - 1) * SECONDS_PER_DAY
    is_valid = format_compact_dates(seconds) == numbers  # February 31 is formatted as March 3
    return np.where(is_valid & ~np.isin(numbers, DATE_PLACEHOLDERS), seconds, np.nan)


def format_compact_dates(seconds: np.ndarray) -> np.ndarray:
    """Convert seconds since 1970, (n,), to the YYYYMMDD number of the nearest day, keeping NaN."""
    days = (
        np.rint(np.clip(np.nan_to_num(seconds), MIN_SECONDS, MAX_SECONDS) / SECONDS_PER_DAY)
        .astype(np.int64)
        .astype("datetime64[D]")
    )
    months = days.astype("datetime64[M]")
    years, month_indices = np.divmod(months.astype(np.int64), 12)
    numbers = (years + 1970) * 10_000 + (month_indices + 1) * 100 + (days - months).astype(np.int64) + 1
    return np.where(np.isnan(seconds), np.nan, numbers)


def _is_arrow_date(raw: RawColumn) -> bool:
    """Return whether the dtype is an Arrow date type, which has no time of day."""
    return str(raw.dtype).startswith(("date32", "date64"))


def _localize_timestamps(timestamps: pd.DatetimeIndex, timezone: tzinfo | None) -> pd.DatetimeIndex:
    """Attach `timezone`. Ambiguous times are taken as daylight saving time, and nonexistent ones shift forward."""
    return timestamps.tz_localize(timezone, ambiguous=np.ones(len(timestamps), bool), nonexistent="shift_forward")
