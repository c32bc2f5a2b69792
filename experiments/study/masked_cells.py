"""The keys of a masked-cell study's file: their valid values, defaults and constraints."""

from collections.abc import Callable
from functools import partial
from typing import Any

import synth
from experiments.cli import EFFORTS
from experiments.datasets import TRAINING_FRACTION
from experiments.results import Record
from experiments.study.base import (
    MIN_ROWS,
    Study,
    ValueParser,
    make_choice_parser,
    make_float_parser,
    make_int_parser,
    make_multi_choice_parser,
    parse_string,
)
from experiments.study.datasets import check_recipe, get_recipe, load_dataset
from experiments.study.evaluation import run_trial
from experiments.study.models import load_imputer
from experiments.study.trial import BASELINES, NETWORK_KEYS, NETWORKS, NO_EXPERTS, OPTIONAL_DEFAULTS, RECIPE_KEYS, Trial
from itp import InputError
from itp.config import BODIES, EXPERTS
from synth.relations import find_relation

OTHER_EXPERTS = [name for name in EXPERTS if name != "network"]
DEFAULTS: dict[str, Any] = {"method": "paper", "seed": 0}
RECIPE_DEFAULTS: dict[str, Any] = {"relation": "linear", "mechanism": "NoNaN", "noise": 0.05, "columns": 3}
RECIPE_DEFAULTS |= {key: value for key, value in OPTIONAL_DEFAULTS.items() if key in RECIPE_KEYS}
SIZE_DEFAULTS: dict[str, Any] = {"rows": 1000, "test_rows": 4000}
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "paper": {"body": "resnet", "experts": NO_EXPERTS, "masks": 1, "embedding": 32, "steps": 2000, "rate": 0.003},
    "default": {"body": "resnet", "experts": NO_EXPERTS},
    "tablemodel": {"effort": OPTIONAL_DEFAULTS["effort"]},
}


def _parse_relation(value: Any, key: str) -> str:
    relation = find_relation(parse_string(value, key))
    return relation if isinstance(relation, str) else value


def _parse_method(value: Any, key: str) -> str:
    if ":" not in parse_string(value, key):
        return make_choice_parser([*NETWORKS, *BASELINES])(value, key)
    load_imputer(value)
    return value


def _parse_boolean(value: Any, key: str) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false, not {value!r}.")
    return value


def _parse_missing_rate(value: Any, key: str) -> float:
    if type(value) is not float or not 0 < value < 1:
        raise ValueError(f"{key} must be a number between 0 and 1, not {value!r}.")
    return value


def _parse_experts(value: Any, key: str) -> str:
    return make_multi_choice_parser([NO_EXPERTS, *OTHER_EXPERTS])(value, key).removeprefix(f"{NO_EXPERTS}+")


PARSERS: dict[str, ValueParser] = {
    "csv": parse_string,
    "relation": _parse_relation,
    "mechanism": make_choice_parser(synth.MECHANISMS),
    "noise": make_float_parser(zero_allowed=True),
    "columns": make_int_parser(2),
    "rows": make_int_parser(MIN_ROWS),
    "test_rows": make_int_parser(MIN_ROWS),
    "missing_rate": _parse_missing_rate,
    "sharp": _parse_boolean,
    "method": _parse_method,
    "effort": make_choice_parser(EFFORTS),
    "body": make_choice_parser(BODIES),
    "masks": make_int_parser(1),
    "embedding": make_int_parser(1),
    "steps": make_int_parser(1),
    "rate": make_float_parser(zero_allowed=False),
    "experts": _parse_experts,
    "seed": make_int_parser(0),
}


class MaskedCellStudy(Study):
    parsers = PARSERS
    printed_metrics = ("nrmse", "best_nrmse", "empty_accuracy", "level_accuracy")

    def make_trial(self, settings: dict[str, Any]) -> Trial:
        settings = DEFAULTS | settings
        if settings["method"] not in NETWORKS:  # so that network settings do not multiply a baseline's trials
            settings = {key: value for key, value in settings.items() if key not in NETWORK_KEYS}
        if settings["method"] != "tablemodel":
            settings.pop("effort", None)
        settings = METHOD_DEFAULTS.get(settings["method"], {}) | settings
        if "csv" in settings:
            if conflicts := [key for key in RECIPE_KEYS if key in settings]:
                raise InputError(f"{conflicts[0]} describes a synthetic table, and cannot be combined with csv.")
            if settings["csv"] not in self.datasets:
                self.datasets[settings["csv"]] = load_dataset(self.data_directory / settings["csv"])
            row_count, column_count = self.datasets[settings["csv"]].frame.shape
            trial = Trial(**settings | _resolve_split_sizes(settings, row_count))
        else:
            trial = Trial(**RECIPE_DEFAULTS | SIZE_DEFAULTS | settings)
            column_count = check_recipe(get_recipe(trial)).width
        if trial.masks and trial.masks >= column_count:
            raise InputError(f"masks must leave one cell observed: at most {column_count - 1} here, not {trial.masks}.")
        return trial

    def make_job(self, trial: Trial, device: str) -> Callable[[], Record]:
        return partial(run_trial, trial, self.datasets.get(trial.csv or ""), device)


def _resolve_split_sizes(settings: dict[str, Any], row_count: int) -> dict[str, Any]:
    test_rows = settings.get(
        "test_rows", min(row_count - int(TRAINING_FRACTION * row_count), SIZE_DEFAULTS["test_rows"])
    )
    rows = settings.get("rows", max(row_count - test_rows, MIN_ROWS))
    if rows + test_rows > row_count:
        raise InputError(
            f"{settings['csv']} has {row_count} rows: too few for rows = {rows} and test_rows = {test_rows}."
        )
    return {"rows": rows, "test_rows": test_rows}
