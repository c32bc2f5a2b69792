"""Write a study's results into its directory, as CSV files, Markdown tables and plots."""

import argparse
from pathlib import Path

import pandas as pd

from experiments.cli import format_markdown
from experiments.results import ResultStore
from experiments.study import series as series_study
from experiments.study.analysis import (
    METRIC_LABELS,
    SETTING_KEYS,
    compute_contrasts,
    select_series,
    tabulate_models,
    tabulate_series,
)
from experiments.study.classification import report
from experiments.study.plots import plot_series
from experiments.study.trial import OPTIONAL_DEFAULTS
from itp import InputError

AXIS_LABELS = {"rows": "training rows", "embedding": "embedding size"}
INTEGER_KEYS = ("columns", "masks", "embedding", "steps")  # pandas would make them float where one is None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR")


def run_command(options: argparse.Namespace) -> int:
    output_directory: Path = options.directory
    records = ResultStore(output_directory).read_records()
    if records and "section" in records[0]:
        blocks = report.write_report(records, output_directory)
    elif records and "layout" in records[0]:
        blocks = series_study.write_report(records, output_directory)
    else:
        blocks = _write_report(read_trials(output_directory), output_directory)
    failures = pd.Series([record["failure"] for record in records if "failure" in record], name="failure")
    blocks = ["# Study report", f"{len(records) - len(failures)} trials finished and {len(failures)} failed.", *blocks]
    if len(failures):
        blocks += ["## Failures", format_markdown(failures.value_counts().to_frame("trials"))]
    (output_directory / "report.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    print(f"Wrote {output_directory / 'report.md'}, with its CSV files and any plots in the same directory.")
    return 0


def _write_report(trials: pd.DataFrame, output_directory: Path) -> list[str]:
    trials.to_csv(output_directory / "trials.csv", index=False)
    succeeded = trials[trials["failure"].isna()]
    contrasts = compute_contrasts(succeeded)
    contrasts.to_csv(output_directory / "contrasts.csv", index=False)
    blocks = ["Cells are the mean ± standard deviation over seeds.", "## Scores and times"]
    for title, table in tabulate_models(succeeded):
        blocks += [f"### {title}", format_markdown(table)]
    if len(pairs := contrasts[contrasts["axis"] == "method"]):
        wins = pd.crosstab([pairs["measure"], pairs["first"], pairs["second"]], pairs["better"])
        wins = wins.reindex(columns=["first", "second", "neither"], fill_value=0).add_suffix(" is better")
        blocks += [
            "## Methods compared",
            "Each cell counts tables, by a 95% interval for the difference paired by seed.",
            format_markdown(wins.reset_index().set_index("measure")),
        ]
    for axis in AXIS_LABELS:
        if succeeded[axis].nunique() > 1:
            blocks += _report_axis(succeeded, axis, output_directory)
    return blocks


def read_trials(output_directory: Path) -> pd.DataFrame:
    """Return one row per trial, with its settings and its scores or failure."""
    trials, key_columns = pd.DataFrame(ResultStore(output_directory).read_records()), [*SETTING_KEYS, "seed"]
    if not set(key_columns) <= {*trials.columns, *OPTIONAL_DEFAULTS}:
        raise InputError(f"{output_directory} contains no trials. Pass the --out directory of `run`.")
    scores = sorted(set(trials.columns) - {*key_columns, "curves", "traceback", "failure"})
    trials = trials.reindex(columns=[*key_columns, *scores, "failure"]).astype(dict.fromkeys(INTEGER_KEYS, "Int64"))
    for key, default in OPTIONAL_DEFAULTS.items():  # a record may lack them
        applies = trials["method"] == "tablemodel" if key == "effort" else trials["csv"].isna()
        trials[key] = trials[key].astype(object).mask(applies & trials[key].isna(), default).infer_objects()
    return trials.sort_values(key_columns, ignore_index=True)


def _report_axis(trials: pd.DataFrame, axis: str, output_directory: Path) -> list[str]:
    blocks = []
    for metric, name in METRIC_LABELS.items():
        if metric not in trials or not (trials[metric].notna() & trials[axis].notna()).any():
            continue
        series, plot_name = select_series(trials[trials[metric].notna()], axis), f"{metric}_by_{axis}.png"
        plot_series(series, axis, AXIS_LABELS[axis], metric, output_directory / plot_name)
        blocks += [f"## {name} by {AXIS_LABELS[axis]}", f"![{name} by {AXIS_LABELS[axis]}]({plot_name})"]
        for title, table in series.groupby("table", sort=False):
            blocks += [f"### {title}", format_markdown(tabulate_series(table, axis, metric))]
    return blocks
