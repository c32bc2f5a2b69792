"""A study that fills gaps in synthetic series and panels, and compares each method with the exact posterior."""

import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from statistics import NormalDist
from typing import Any

import pandas as pd

import synth
from experiments.cli import EFFORTS, format_markdown
from experiments.results import Record
from experiments.study.base import (
    BaseTrial,
    Study,
    ValueParser,
    make_choice_parser,
    make_float_parser,
    make_int_parser,
)
from experiments.study.significance import format_mean_and_std
from itp.api import fit_fill_model
from itp.config import ModelConfig
from synth.validation import check_fraction

METHODS = ("itp", "itp-unordered", "interpolation")
RECIPE_KEYS = tuple(field.name for field in fields(synth.SeriesRecipe))
TABLE_KEYS = (*RECIPE_KEYS, "layout", "gaps", "rate")
METRIC_LABELS = {
    "times_best": "RMSE divided by the best possible",
    "coverage": "Coverage of the 90% intervals",
    "width_times_best": "Width of the 90% intervals, divided by that of the exact intervals",
    "seconds": "Seconds",
}
NORMAL_INTERVAL_WIDTH = 2 * NormalDist().inv_cdf(0.95)
DEFAULTS: dict[str, Any] = {"method": "itp", "seed": 0}
PARSERS: dict[str, ValueParser] = {
    **dict.fromkeys(("length", "entities", "width", "period"), make_int_parser(1)),
    **dict.fromkeys(("correlation", "noise", "trend", "season", "entity_effect"), make_float_parser(zero_allowed=True)),
    "layout": make_choice_parser(synth.LAYOUTS),
    "gaps": make_choice_parser(synth.GAP_PATTERNS),
    "rate": make_float_parser(zero_allowed=False),
    "method": make_choice_parser(METHODS),
    "effort": make_choice_parser(EFFORTS),
    "seed": make_int_parser(0),
}


@dataclass(frozen=True)
class SeriesTrial(synth.SeriesRecipe, BaseTrial):
    """A recipe, the gaps in its table, and the method that fills them."""

    layout: str = "entity"
    gaps: str = "cells"
    rate: float = 0.2
    effort: str | None = "normal"  # None for interpolation

    @property
    def key(self) -> tuple[str, ...]:
        return self.method, self.gaps, self.digest

    def __str__(self) -> str:
        return f"{self.entities} x {self.length} rows, {self.layout}, {self.gaps}, {self.method}, seed {self.seed}"


class SeriesStudy(Study):
    parsers = PARSERS
    printed_metrics = ("rmse", "best_rmse", "coverage")

    def make_trial(self, settings: dict[str, Any]) -> SeriesTrial:
        overrides: dict[str, Any] = {"effort": None} if settings.get("method") == "interpolation" else {}
        trial = SeriesTrial(**DEFAULTS | settings | overrides)
        check_fraction(trial.rate, "rate")
        return trial

    def make_job(self, trial: SeriesTrial, device: str) -> Callable[[], Record]:
        return partial(run_trial, trial, device)


def run_trial(trial: SeriesTrial, device: str) -> Record:
    table = trial.generate_table(trial.layout, trial.seed)
    gaps = trial.generate_gaps(table, trial.gaps, trial.rate, trial.seed)
    incomplete, truth = table.mask(gaps), table[trial.value_columns]
    best_mean, best_std = trial.compute_posterior(incomplete)
    record: Record = {"best_rmse": synth.compute_rmse(best_mean - truth, gaps)}
    start_time = time.perf_counter()
    if trial.method == "interpolation":
        filled = interpolate_gaps(trial, incomplete)
    else:
        order = "auto" if trial.method == "itp" else None
        config = ModelConfig(effort=str(trial.effort), random_state=trial.seed, order=order, device=device)
        completion = fit_fill_model(incomplete, config, blanks="fill").complete(
            incomplete, blanks="fill", estimate="mean"
        )
        filled = completion.frame[trial.value_columns]
        record |= _score_intervals(completion.edits.to_frame(), truth, best_std)
    record |= {"seconds": time.perf_counter() - start_time, "rmse": synth.compute_rmse(filled - truth, gaps)}
    return record | {"times_best": record["rmse"] / record["best_rmse"]}


def interpolate_gaps(recipe: synth.SeriesRecipe, table: pd.DataFrame) -> pd.DataFrame:
    """Interpolate linearly within each entity, given the keys. A series without values gets the column's mean."""
    values = table.sort_values("date")[recipe.value_columns]
    by_entity = values.groupby(table.get("entity", pd.Series(0, table.index)))
    filled = by_entity.transform(lambda series: series.interpolate(limit_direction="both"))
    return filled.fillna(values.mean()).reindex(table.index)


def _score_intervals(edits: pd.DataFrame, truth: pd.DataFrame, best_std: pd.DataFrame) -> Record:
    cells = edits["position"].to_numpy(), truth.columns.get_indexer(pd.Index(edits["column"]))
    low, high, true_values = edits["low"].to_numpy(float), edits["high"].to_numpy(float), truth.to_numpy()[cells]
    return {
        "coverage": float(((low <= true_values) & (true_values <= high)).mean()),
        "width_times_best": float((high - low).mean() / (NORMAL_INTERVAL_WIDTH * best_std.to_numpy()[cells].mean())),
    }


def write_report(records: list[Record], output_directory: Path) -> list[str]:
    """Write trials.csv, and return Markdown blocks with a row for each table and a column for each method."""
    key_columns = [*TABLE_KEYS, "method", "effort", "seed"]
    trials = pd.DataFrame(records).reindex(columns=[*key_columns, "rmse", "best_rmse", *METRIC_LABELS, "failure"])
    trials = trials.sort_values(key_columns)
    trials.to_csv(output_directory / "trials.csv", index=False)
    label_keys = [key for key in TABLE_KEYS if key == "gaps" or trials[key].nunique() > 1]
    trials["table"] = [", ".join(f"{key} {row[key]}" for key in label_keys) for row in trials.to_dict("records")]
    if trials["effort"].nunique() > 1:
        trials["method"] += (", " + trials["effort"]).fillna("")
    blocks = ["Cells are the mean ± standard deviation over seeds."]
    for metric, label in METRIC_LABELS.items():
        if len(scored := trials[trials[metric].notna()]):
            scores = scored.groupby(["table", "method"])[metric].agg(partial(format_mean_and_std, decimals=2))
            blocks += [f"## {label}", format_markdown(scores.unstack().reindex(scored["table"].unique()))]
    return blocks
