"""The plots of a classifier study."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from experiments.study.classification.analysis import get_codes_and_probabilities
from experiments.study.classification.metrics import find_positive_class

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CALIBRATION_BIN_COUNT = 5  # quantile bins; equal-width bins could hold a single row of a small table
LINE_STYLES = ("-", "--", ":", "-.")


def plot_curves(results: pd.DataFrame) -> "Figure":
    """Plot ROC and calibration curves for one table. More than two classes are micro-averaged one-vs-rest."""
    from matplotlib.figure import Figure

    figure = Figure((8, 3.8), layout="constrained")
    roc, calibration = figure.subplots(1, 2)
    for model_index, (model, model_results) in enumerate(results.groupby("model", sort=False)):
        seeds = [get_codes_and_probabilities(result) for _, result in model_results.iterrows()]
        codes, probabilities = (np.concatenate(parts) for parts in zip(*seeds, strict=True))
        positive = find_positive_class(codes) if probabilities.shape[1] == 2 else None
        levels = np.arange(probabilities.shape[1]) if positive is None else np.array([positive])
        truth, predicted = (codes[:, None] == levels).ravel(), probabilities[:, levels].ravel().clip(0, 1)
        style = f"C{model_index % 10}{LINE_STYLES[model_index // 10 % len(LINE_STYLES)]}"
        roc.plot(*roc_curve(truth, predicted)[:2], style, label=model, linewidth=1.2)
        calibration.plot(
            *calibration_curve(truth, predicted, n_bins=CALIBRATION_BIN_COUNT, strategy="quantile")[::-1],
            style,
            marker=".",
            linewidth=1.2,
        )
    roc.set(xlabel="false positive rate", ylabel="true positive rate")
    calibration.set(xlabel="predicted probability", ylabel="fraction of positives")
    for axes in (roc, calibration):
        axes.plot([0, 1], [0, 1], color="silver", linewidth=1, zorder=0)
    figure.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    return figure


def plot_auc_changes(comparisons: pd.DataFrame) -> "Figure":
    """Plot the change in AUC by technique and model as a heat map. A dot marks a change beyond its margin."""
    from matplotlib.figure import Figure

    cells = (
        comparisons.groupby(["model", "technique"], sort=False)[["difference", "better"]].first().unstack(sort=False)
    )
    values = pd.DataFrame(cells["difference"], dtype=float)
    figure = Figure((2.5 + 0.3 * values.shape[1], 1.6 + 0.3 * len(values)), layout="constrained")
    axes, limit = figure.subplots(), max(np.nanmax(np.abs(values.to_numpy())), 0.01)
    image = axes.imshow(values, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    axes.plot(*np.nonzero(cells["better"].isin(["first", "second"]).to_numpy())[::-1], "k.")
    axes.set_xticks(range(values.shape[1]), values.columns, rotation=60, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(values)), values.index)
    figure.colorbar(image, label="change in AUC")
    return figure
