"""The interface of a benchmark task, and itp's settings as method names such as `itp-normal-no-trees`."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from experiments.cli import EFFORTS
from experiments.results import Record

TrialFunction = Callable[[pd.DataFrame, str, float, int], Record]  # table, mechanism, rate, seed
EXPERTS = ("network", "mixtures", "trees", "neighbours", "rules")
METHOD_PREFIX = "itp-"
EFFORT_METHODS = [METHOD_PREFIX + effort for effort in EFFORTS]
ABLATION_METHODS = [f"{METHOD_PREFIX}normal", *(f"{METHOD_PREFIX}normal-no-{expert}" for expert in EXPERTS)]


@dataclass(frozen=True)
class BenchmarkTask:
    prepare_trial: Callable[[str], TrialFunction]  # takes a method name, and rejects an unknown one
    summarise_trials: Callable[[pd.DataFrame], list[str]]  # maps one mechanism's records to Markdown blocks
    default_methods: Callable[[], list[str]]
    default_mechanisms: tuple[str, ...]


@dataclass(frozen=True)
class Variant:
    effort: str
    without: tuple[str, ...]

    @classmethod
    def from_name(cls, name: str) -> "Variant | None":
        effort, *without = name.removeprefix(METHOD_PREFIX).split("-no-")
        valid = name.startswith(METHOD_PREFIX) and effort in EFFORTS and set(without) <= set(EXPERTS)
        return cls(effort, tuple(without)) if valid else None
