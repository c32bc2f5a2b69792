"""Plots with one panel per table, one line per model and a line for the best possible score."""

from pathlib import Path
from typing import Any

import pandas as pd

from experiments.study.analysis import BEST_LABEL, METRIC_LABELS, get_best_score

PANELS_PER_ROW = 3
PANEL_INCHES = (3.6, 2.7)
MARKERS = "osD^v"


def plot_series(trials: pd.DataFrame, axis: str, axis_name: str, metric: str, path: Path) -> None:
    """Plot `trials`, the output of `select_series`, to `path`. Error bars are one standard deviation over seeds."""
    from matplotlib.figure import Figure

    tables, models = list(trials.groupby("table", sort=False)), list(trials["model"].unique())
    column_count = 2 if len(tables) == 4 else min(len(tables), PANELS_PER_ROW)
    row_count, legend_lines = -(-len(tables) // column_count), -(-(len(models) + 1) // column_count)
    size = (PANEL_INCHES[0] * column_count, PANEL_INCHES[1] * row_count + 0.2 * legend_lines)
    figure = Figure(size, layout="constrained")
    handles: dict[str, Any] = {}
    for panel_index, (title, table) in enumerate(tables):
        ticks = sorted(table[axis].unique())
        panel = figure.add_subplot(
            row_count, column_count, panel_index + 1, xscale="log", xlim=(ticks[0] / 1.3, ticks[-1] * 1.3)
        )
        for model, line in table.groupby("model", sort=False):
            scores, model_index = line.groupby(axis)[metric].agg(["mean", "std"]), models.index(model)
            style = f"C{model_index % 10}{MARKERS[(model_index + model_index // 10) % len(MARKERS)]}-"
            points = scores.index.to_numpy(float), scores["mean"], scores["std"].fillna(0)
            handles[str(model)] = panel.errorbar(*points, fmt=style, markersize=4, capsize=2, linewidth=1.2)
        if (best := get_best_score(table, metric)) is not None:
            handles[BEST_LABEL] = panel.axhline(best, color="black", linestyle="--", linewidth=1)
        panel.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        panel.minorticks_off()
        panel.set_title(str(title), fontsize=10)
        panel.set(xlabel=axis_name, ylabel="" if panel_index % column_count else METRIC_LABELS[metric])
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=column_count, frameon=False)
    figure.savefig(path, dpi=90, bbox_inches="tight")
