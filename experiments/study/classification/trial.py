"""One trial of a study of classifiers: a model on a table, over all its folds."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any

from experiments.study.base import BaseTrial

LEAVE_ONE_OUT = "leave-one-out"

TABLE_KEYS = ("table", "domain", "trained_on", "rows", "test_rows", "folds")
CNN_KEYS = ("backbone", "training", "pooling", "size", "augment", "hidden", "epochs")
MODEL_KEYS = ("method", "encoders", "members", *CNN_KEYS, "bars", "search", "inner_folds", "effort")
INTEGER_KEYS = ("rows", "test_rows", "augment", "hidden", "epochs", "bars", "search", "inner_folds")


@dataclass(frozen=True)
class Trial(BaseTrial):
    """A setting is None if it does not apply or if itp's default is used."""

    section: str  # the report compares the trials of one section
    table: str
    rows: int
    folds: int | str | None = None  # None under domain shift
    domain: str | None = None
    trained_on: str | None = None
    test_rows: int | None = None
    search: int | None = None
    inner_folds: int | None = None
    effort: str | None = None
    backbone: str | None = None
    training: str | None = None
    pooling: str | None = None
    size: str | None = None
    augment: int | None = None
    hidden: int | None = None  # the width of the head's one hidden layer
    epochs: int | None = None
    bars: int | None = None
    encoders: str | None = None
    techniques: str | None = None
    members: str | None = None

    @property
    def key(self) -> tuple[str, ...]:
        return re.sub(r"\W", "_", self.method), self.digest

    def __str__(self) -> str:
        return f"{get_table_name(self.table)}, {format_settings(asdict(self), MODEL_KEYS)}, seed {self.seed}"


def get_table_name(table: str) -> str:
    return PurePath(table.partition(":")[0]).stem


def format_settings(settings: Mapping[str, Any], keys: tuple[str, ...]) -> str:
    """Return a short label of those `keys` that are not None in `settings`."""

    def format_setting(key: str, value: Any) -> str:
        if key == "augment":
            return f"A{value}"
        if key == "search":
            return f"tuned in {value} trials"
        if key == "table":
            return get_table_name(value)
        return value if isinstance(value, str) else f"{key.replace('_', ' ')} {value}"

    return ", ".join(format_setting(key, settings[key]) for key in keys if settings[key] is not None)
