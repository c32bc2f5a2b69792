"""A study of classifiers as Markdown tables and plots, section by section."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.cli import format_markdown
from experiments.results import Record
from experiments.study.classification import plots
from experiments.study.classification.analysis import (
    CONTRAST_COLUMNS,
    PER_ROW_COLUMNS,
    add_labels,
    compute_contrast,
    compute_contrasts,
    pair_aucs,
    tabulate_results,
)
from experiments.study.classification.evaluation import NO_TECHNIQUE
from experiments.study.significance import format_mean_and_std

METRIC_LABELS = {"auc": "AUC", "precision": "precision", "recall": "recall", "f1": "F1", "macro_f1": "macro F1"} | {
    "brier": "Brier",
    "fit_seconds": "fit, s",
    "answer_ms": "predict, ms per row",
}
INTRODUCTION = (
    "A difference in AUC comes with its 95% margin, and is bold where it exceeds it. Other cells with ± are the mean "
    "and standard deviation over seeds. Times are the CPU time of a trial's whole classifier."
)


def write_report(records: list[Record], output_directory: Path) -> list[str]:
    """Write the CSV files and the plots, and return the report's Markdown blocks."""
    results = tabulate_results(records)
    results.drop(columns=PER_ROW_COLUMNS).to_csv(output_directory / "trials.csv", index=False)
    blocks, contrast_rows = [INTRODUCTION], []
    for section_number, (title, section_results) in enumerate(results[results["failure"].isna()].groupby("section"), 1):
        section = add_labels(section_results)
        contrast_rows += compute_contrasts(section)
        for test, test_results in section.groupby("test"):
            stem = output_directory / re.sub(r"\W+", "_", f"{section_number} {title} {test}".lower())
            blocks += [
                f"## {title}, {test}",
                *_report_models(test_results[test_results["technique"] == NO_TECHNIQUE], stem),
            ]
            if test_results["technique"].nunique() > 1:
                blocks += _report_techniques(test_results, stem)
    pd.DataFrame(contrast_rows, columns=CONTRAST_COLUMNS).to_csv(output_directory / "contrasts.csv", index=False)
    return blocks


def _report_models(results: pd.DataFrame, stem: Path) -> list[str]:
    by_table = results.groupby(["model", "data"], sort=False)
    means = by_table[list(METRIC_LABELS)].mean()
    # A model that lacks a table gets no mean, which would be biased by that table's difficulty.
    complete = means.groupby("model")["auc"].transform("size") == results["data"].nunique()
    blocks = _summarise_models(results, means[complete]) if complete.any() else []
    for score in ("auc", "f1") if results["data"].nunique() > 1 or results["seed"].nunique() > 1 else ():
        table = by_table[score].agg(partial(format_mean_and_std, decimals=3)).unstack(sort=False)
        blocks += [f"### {METRIC_LABELS[score]} by table", format_markdown(table)]
    if results["data"].nunique() == 1 and results["folds"].notna().all():
        blocks += ["### ROC and calibration", _save_plot(plots.plot_curves, results, stem, "curves")]
    return blocks


def _summarise_models(results: pd.DataFrame, means: pd.DataFrame) -> list[str]:
    summary = means.groupby("model", sort=False).mean().rename(columns=METRIC_LABELS)
    best_model, aucs = summary["AUC"].idxmax(), pair_aucs(results, "model")
    comparisons = [compute_contrast(aucs, best_model, model) for model in summary.index]
    summary.insert(
        1,
        "against the best",
        ["" if comparison["second"] == best_model else _format_difference(comparison) for comparison in comparisons],
    )
    ranks = means["auc"].groupby("data").rank(ascending=False).groupby("model").mean()
    summary.insert(2, "mean rank", ranks.map("{:.1f}".format))
    return [
        f"Means over {', '.join(results['data'].unique())}. Margins are over {aucs.index.name}.",
        format_markdown(summary),
    ]


def _report_techniques(results: pd.DataFrame, stem: Path) -> list[str]:
    comparisons = []
    for model, model_results in results.groupby("model", sort=False):
        if model_results["technique"].nunique() > 1:
            aucs = pair_aucs(model_results, "technique")
            comparisons += [
                compute_contrast(aucs, NO_TECHNIQUE, name) | {"model": model}
                for name in aucs.columns.drop(NO_TECHNIQUE)
            ]
    changes = pd.DataFrame(comparisons).rename(columns={"second": "technique"})
    changes["cell"] = [_format_difference(comparison) for comparison in comparisons]
    changes["model"] = changes["model"].str.removeprefix("image: ")
    table = changes.groupby(["technique", "model"], sort=False)["cell"].first().unstack(sort=False)
    return [
        "### Change in AUC by technique",
        _save_plot(plots.plot_auc_changes, changes, stem, "techniques"),
        format_markdown(table),
    ]


def _format_difference(comparison: dict[str, Any]) -> str:
    text = f"{comparison['difference']:+.3f}" + (
        "" if pd.isna(comparison["margin"]) else f" ± {comparison['margin']:.3f}"
    )
    return text if comparison["better"] == "neither" else f"**{text}**"


def _save_plot(plot: Any, frame: pd.DataFrame, stem: Path, name: str) -> str:
    path = stem.with_name(f"{stem.name}_{name}.png")
    plot(frame).savefig(path, dpi=90, bbox_inches="tight")
    return f"![{name}]({path.name})"
