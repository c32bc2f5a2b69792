"""The keys of a classifier study's file: their valid values, defaults and constraints."""

import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from experiments.cli import EFFORTS
from experiments.results import Record
from experiments.study.base import (
    MIN_ROWS,
    Study,
    ValueParser,
    make_choice_parser,
    make_int_parser,
    make_multi_choice_parser,
    parse_string,
)
from experiments.study.classification.baselines import BASELINES, import_factory
from experiments.study.classification.datasets import Dataset, load_dataset, split_by_domain
from experiments.study.classification.evaluation import COPY_COUNTS, ITP_MEMBERS, run_trial
from experiments.study.classification.trial import CNN_KEYS, LEAVE_ONE_OUT, TABLE_KEYS, Trial
from itp import InputError
from itp.errors import needs_extra
from synth.validation import match_choice

# The keys that apply to each method. The others are dropped, so that they do not multiply its trials.
KEYS_BY_METHOD: dict[str, tuple[str, ...]] = {
    "tab2visual": (*CNN_KEYS, "bars", "search", "techniques", "effort"),
    "image": (*CNN_KEYS, "encoders", "techniques", "effort"),
    "stack": (*(key for key in CNN_KEYS if key != "augment"), "bars", "members", "inner_folds", "effort"),
    "masked": ("effort",),
    **dict.fromkeys(BASELINES, ("search", "inner_folds")),
}
DEFAULTS: dict[str, Any] = {"section": "Classifiers", "method": "tab2visual", "seed": 0, "inner_folds": 3}
METHOD_DEFAULTS = {"image": {"encoders": "igtd"}, "stack": {"members": "trees+masked+A0"}}
DEFAULT_FOLD_COUNT, DEFAULT_TEST_ROWS = 5, 4000


def _check_installed(name: str) -> str:
    baseline = BASELINES.get(name)
    if baseline and baseline.module and not find_spec(baseline.module):
        raise ValueError(f"{name} is not installed. Run `pip install {baseline.package}`, or remove it from the study.")
    return name


def _parse_method(value: Any, key: str) -> str:
    if ":" not in parse_string(value, key):
        return _check_installed(match_choice(value, KEYS_BY_METHOD, key))
    try:
        model = import_factory(value)()
    except Exception as error:  # user code may raise anything
        raise ValueError(f"Cannot instantiate the classifier {value!r}: {error}") from error
    if not hasattr(model, "predict_proba"):
        raise ValueError(f"{value} has no predict_proba, and an AUC needs probabilities.")
    return value


def _parse_members(value: Any, key: str) -> str:
    names = make_multi_choice_parser([*ITP_MEMBERS, *BASELINES, *COPY_COUNTS])(value, key).split("+")
    if len(names) < 2:
        raise ValueError(f'A stack needs two members or more, as in {key} = "trees+A0".')
    return "+".join(map(_check_installed, names))


def _parse_folds(value: Any, key: str) -> int | str:
    return make_choice_parser([LEAVE_ONE_OUT])(value, key) if isinstance(value, str) else make_int_parser(2)(value, key)


def _parse_size(value: Any, key: str) -> str:
    if not (match := re.fullmatch(r"([1-9]\d*)(?: ?x ?([1-9]\d*))?", str(value))):
        raise ValueError(f'{key} must be pixels, as in 64 or "32x224" (height by width), not {value!r}.')
    return f"{match[1]}x{match[2] or match[1]}"


def _parse_backbone(value: Any, key: str) -> str:
    with needs_extra("vision"):
        import timm

    if "/" not in parse_string(value, key) and not timm.is_model(value):
        raise ValueError(
            f"timm has no backbone {value!r}. Give one of its names, or the path of a directory with a '/'."
        )
    return value


def _parse_encoders(value: Any, key: str) -> str:
    with needs_extra("vision"):
        from itp.images.layouts import DRAWING_FACTORIES

    return make_multi_choice_parser(DRAWING_FACTORIES)(value, key)


def _parse_techniques(value: Any, key: str) -> str:
    with needs_extra("vision"):
        from itp.images.views import TECHNIQUES, resolve_techniques

    selected = resolve_techniques([name.strip() for name in parse_string(value, key).split("+")])
    return "+".join(name for name in TECHNIQUES if name in selected)


PARSERS: dict[str, ValueParser] = {
    "section": parse_string,
    "table": parse_string,
    "rows": make_int_parser(MIN_ROWS),
    "folds": _parse_folds,
    "domain": parse_string,
    "trained_on": parse_string,
    "test_rows": make_int_parser(MIN_ROWS),
    "seed": make_int_parser(0),
    "method": _parse_method,
    "search": make_int_parser(0),
    "inner_folds": make_int_parser(2),
    "effort": make_choice_parser(EFFORTS),
    "backbone": _parse_backbone,
    "training": make_choice_parser(("frozen", "finetune", "scratch")),
    "pooling": make_choice_parser(("grid", "global")),
    "size": _parse_size,
    "augment": make_int_parser(0, len(COPY_COUNTS) - 1),
    "hidden": make_int_parser(1),
    "epochs": make_int_parser(1),
    "bars": make_int_parser(1),
    "encoders": _parse_encoders,
    "techniques": _parse_techniques,
    "members": _parse_members,
}


class ClassifierStudy(Study):
    parsers = PARSERS
    printed_metrics = ("auc", "f1", "seconds")

    def make_trial(self, settings: dict[str, Any]) -> Trial:
        if "table" not in settings:
            raise InputError('Name a table, as in table = "patients.csv:outcome".')
        if ("domain" in settings) != ("trained_on" in settings):
            raise InputError(
                'domain and trained_on must be set together, as in domain = "site" and trained_on = "Lyon+Paris".'
            )
        name = _get_dataset_name(settings["table"], settings.get("domain"))
        if name not in self.datasets:
            self.datasets[name] = load_dataset(self.data_directory, settings["table"], settings.get("domain"))
        dataset = self.datasets[name]
        settings = _select_applicable_settings(DEFAULTS | settings)
        return Trial(
            **settings | (_resolve_fold_sizes if dataset.domains is None else _resolve_shift_sizes)(settings, dataset)
        )

    def make_job(self, trial: Trial, device: str) -> Callable[[], Record]:
        return partial(run_trial, trial, self.datasets[_get_dataset_name(trial.table, trial.domain)], device)


def _get_dataset_name(table: str, domain: str | None) -> str:
    return f"{table} by {domain}" if domain else table


def _select_applicable_settings(settings: dict[str, Any]) -> dict[str, Any]:
    method = settings["method"]
    applicable_keys = {"section", "method", "seed", *TABLE_KEYS, *KEYS_BY_METHOD.get(method, ())}
    if not settings.get("search"):
        applicable_keys -= {"search"} if method == "stack" else {"search", "inner_folds"}
    elif "search" in applicable_keys and not find_spec("optuna"):
        raise InputError("search needs Optuna: install itp with its extra 'vision'.")
    if {"search", "training"} <= applicable_keys and settings.get("training", "frozen") != "frozen":
        raise InputError('search tunes the head of a frozen backbone, and needs training = "frozen".')
    if "backbone" in applicable_keys and not find_spec("timm"):
        raise InputError(f"{method} needs timm: install itp with its extra 'vision'.")
    return METHOD_DEFAULTS.get(method, {}) | {key: value for key, value in settings.items() if key in applicable_keys}


def _resolve_fold_sizes(settings: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    if "test_rows" in settings:
        raise InputError("test_rows requires domain. Without one, every row is tested once: set rows and folds.")
    rows, folds = min(settings.get("rows", np.inf), len(dataset.codes)), settings.get("folds", DEFAULT_FOLD_COUNT)
    if rows < (min_rows := max(MIN_ROWS, 0 if folds == LEAVE_ONE_OUT else 2 * folds)):
        raise InputError(f"{rows} rows of {settings['table']} are too few for {folds} folds, which need {min_rows}.")
    return {"rows": rows, "folds": folds}


def _resolve_shift_sizes(settings: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    if "folds" in settings:
        raise InputError(
            f"folds cannot be combined with the domains of {settings['table']}. Set rows, test_rows and seed."
        )
    training, in_domain, shifted = split_by_domain(dataset, settings.get("trained_on"))
    max_test_rows = min(len(shifted), len(training) // 2 if in_domain is None else len(in_domain))
    test_rows = min(settings.get("test_rows", DEFAULT_TEST_ROWS), max_test_rows)
    if test_rows < MIN_ROWS:
        raise InputError(
            f"{settings['table']} has {len(training)} rows to train on and {len(shifted)} in other domains: "
            f"too few to test on {MIN_ROWS} of each."
        )
    available_rows = len(training) - (test_rows if in_domain is None else 0)
    return {"rows": min(settings.get("rows", available_rows), available_rows), "test_rows": test_rows}
