"""`ModelConfig`: the settings of a fit. This module does not import torch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from itp.errors import ErrorCode, InputError, check_choice
from itp.stored import stored

BODIES = ("mlp", "resnet", "transformer", "bars")
EFFORTS = ("quick", "normal", "best")
EXPERTS = ("network", "mixtures", "trees", "neighbours", "rules", "text")
AUTO, ROW_ORDER = "auto", "rows"  # values of `order` that are not column names; AUTO also of `entity`


class ModelSettings(TypedDict, total=False):
    """The fields of `ModelConfig`, as the keyword arguments of public functions."""

    effort: str
    body: str
    random_state: int | None
    kinds: Mapping[Any, Any] | None
    missing: Mapping[Any, Any] | None
    order: Any
    entity: Any
    without: Collection[str]
    device: str
    max_seconds: float | None
    progress: bool | Callable[[float], None]
    log_dir: str | Path | None


@stored("config.model_config")
@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The settings that `itp.TableModel` documents. Each is validated on creation, except `device`.

    Only torch can list the devices, so `device` is validated when a model is created and when a fit starts.
    """

    effort: str = "normal"
    body: str = "resnet"
    random_state: int | None = 0
    kinds: Mapping[Any, Any] | None = None
    missing: Mapping[Any, Any] | None = None
    order: Any = AUTO  # AUTO, ROW_ORDER, None, a column name or a tuple of column names
    entity: Any = AUTO  # AUTO, None or a column name
    without: Collection[str] = ()
    device: str = "auto"
    max_seconds: float | None = None
    progress: bool | Callable[[float], None] = False
    log_dir: str | Path | None = None

    def __post_init__(self) -> None:
        check_choice("effort", self.effort, EFFORTS)
        check_choice("body", self.body, BODIES)
        object.__setattr__(self, "without", (self.without,) if isinstance(self.without, str) else tuple(self.without))
        for name in self.without:
            check_choice("without", name, EXPERTS)
        if self.max_seconds is not None and not (isinstance(self.max_seconds, Real) and self.max_seconds > 0):
            message = f"max_seconds must be a positive number, not {self.max_seconds!r}."
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option="max_seconds")
        _check_seed(self.random_state)
        self._normalize_keys()

    def _normalize_keys(self) -> None:
        for name in ("order", "entity"):
            value = getattr(self, name)
            is_list = name == "order" and isinstance(value, list | tuple) and len(value) > 0
            labels = list(value) if is_list else [value]
            if value is not None and not all(isinstance(label, str | Integral) for label in labels):
                expected = '"rows", a column name or a list of them' if name == "order" else "a column name"
                message = f'{name} must be "auto", None, {expected}, not {value!r}.'
                raise InputError(message, code=ErrorCode.INVALID_OPTION, option=name)
            labels = [int(label) if isinstance(label, Integral) else label and str(label) for label in labels]
            object.__setattr__(self, name, tuple(labels) if is_list else labels[0])
        if self.order is None and self.entity not in (AUTO, None):
            message = f'entity={self.entity!r} has no effect with order=None. Set order to "auto", "rows" or a column.'
            raise InputError(message, code=ErrorCode.INVALID_OPTION, option="entity")

    def get_portable_settings(self) -> dict[str, Any]:
        """Return the settings that determine a fit on any machine. Optional ones are omitted if unset."""
        required = {name: getattr(self, name) for name in ("body", "effort", "random_state", "without")}
        optional = {name: value for name in ("kinds", "missing", "max_seconds") if (value := getattr(self, name))}
        keys = {name: value for name in ("order", "entity") if (value := getattr(self, name)) != AUTO}
        return required | optional | keys


def make_rng(seed: int | None) -> np.random.Generator:
    _check_seed(seed)
    return np.random.default_rng(seed)


def _check_seed(seed: int | None) -> None:
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        message = f"random_state must be a non-negative integer or None, not {seed!r}."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="random_state")
