"""The base classes of studies and trials, and the parsers for the values in a study file."""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

from experiments.results import Record
from itp import InputError
from synth.validation import match_choice

ValueParser = Callable[[Any, str], Any]  # maps (value, key) to the canonical value; raises ValueError
MIN_ROWS = 20


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class BaseTrial(ABC):
    """The settings of one trial, which is one point of a study's grid."""

    method: str
    seed: int

    @property
    def digest(self) -> str:
        return compute_digest(json.dumps(asdict(self), sort_keys=True))

    @property
    @abstractmethod
    def key(self) -> tuple[str, ...]:
        """The name of the trial's file. It depends on every setting, so an edited study reuses unchanged trials."""


class Study(ABC):
    parsers: ClassVar[Mapping[str, ValueParser]]  # by the keys that the study file may have
    printed_metrics: ClassVar[tuple[str, ...]]  # for each finished trial

    def __init__(self, data_directory: Path) -> None:
        self.data_directory = data_directory
        self.trials: list[BaseTrial] = []
        self.datasets: dict[str, Any] = {}  # by their name in the study file; each has a `digest`

    @abstractmethod
    def make_trial(self, settings: dict[str, Any]) -> BaseTrial:
        """Build a trial from the file's `settings`, loading its table if needed. Raise `ValueError` if invalid."""

    @abstractmethod
    def make_job(self, trial: Any, device: str) -> Callable[[], Record]:
        """Return a function that runs `trial`. It accesses no files, so workers need no shared disk."""


def make_choice_parser(options: Collection[str]) -> ValueParser:
    return lambda value, key: match_choice(value, options, key)


def make_multi_choice_parser(options: Collection[str]) -> ValueParser:
    """Return a parser for names joined by `+`, which sorts them into the order of `options`."""

    def parse_value(value: Any, key: str) -> str:
        names = {match_choice(name.strip(), options, key) for name in parse_string(value, key).split("+")}
        return "+".join(name for name in options if name in names)

    return parse_value


def make_int_parser(minimum: int, maximum: float = math.inf) -> ValueParser:
    def parse_value(value: Any, key: str) -> int:
        if type(value) is not int or not minimum <= value <= maximum:
            limit = f" to {maximum}" if maximum < math.inf else ""
            raise ValueError(f"{key} must be an integer from {minimum}{limit}, not {value!r}.")
        return value

    return parse_value


def make_float_parser(zero_allowed: bool) -> ValueParser:
    def parse_value(value: Any, key: str) -> float:
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or zero_allowed):
            raise ValueError(f"{key} must be a number {'from' if zero_allowed else 'above'} 0, not {value!r}.")
        return float(value)

    return parse_value


def parse_string(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} must be a quoted string, not {value!r}.")
    return value


def parse_axes(section: dict[str, Any], parsers: Mapping[str, ValueParser]) -> dict[str, list[Any]]:
    """Return each key's validated values as a list. A single value becomes a list of one."""
    axes = {}
    for key, raw_value in section.items():
        if key not in parsers:
            close_matches = get_close_matches(key.lower(), [*parsers, "grid"], 1)
            hint = f"Did you mean {close_matches[0]!r}?" if close_matches else f"The keys are {', '.join(parsers)}."
            raise InputError(f"Unknown key {key!r}. {hint}")
        if raw_value == []:
            raise InputError(f"{key} is an empty list. Give it a value, or leave it out.")
        axes[key] = [parsers[key](value, key) for value in (raw_value if isinstance(raw_value, list) else [raw_value])]
    return axes
