"""The HTML report of `itp classify`."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from itp.cli.classify_diagnostics import FoldDiagnostics
from itp.cli.classify_validation import CrossValidationResult
from itp.estimators.model_selection import (
    ClassificationMetrics,
    LabelledDataset,
    compute_baseline_metrics,
    compute_metrics,
)
from itp.reporting.formatting import format_count, truncate_text
from itp.reporting.pages import (
    COLOUR_COUNT,
    Curve,
    escape_html,
    render_bar_chart,
    render_line_chart,
    render_table,
    write_page,
)

if TYPE_CHECKING:
    from itp.files import Table

MAX_LISTED_IMPORTANCES = 20
MAX_CLASSES_IN_REPORT, MAX_CONFUSION_CLASSES = 100, 26


def write_classify_report(
    table: "Table",
    examples: LabelledDataset,
    method: str,
    cv_result: CrossValidationResult,
    diagnostics: FoldDiagnostics,
    path: str,
) -> None:
    classes_by_frequency = np.argsort(-np.bincount(examples.codes), kind="stable")
    dataset_size = (
        f"{format_count(len(examples.codes), 'row')} and {format_count(len(examples.schema.modelled), 'column')}"
    )
    body = [
        f"<p>Predicting <b>{escape_html(examples.labels.name)}</b> ({len(classes_by_frequency):,} classes) "
        f"with {method}, from {dataset_size}.<br>"
        f"Each row was predicted by a classifier that had not seen it ({cv_result.split_description}).</p>",
        *_render_summary(cv_result, compute_baseline_metrics(examples.codes)),
        *_render_class_table(examples, cv_result.metrics, classes_by_frequency),
        *_render_curves(examples, cv_result, classes_by_frequency),
        *_render_confusion_matrix(examples, cv_result.probabilities.argmax(1), classes_by_frequency),
        *_render_member_table(examples, cv_result, diagnostics),
        *_render_importances(diagnostics),
    ]
    write_page(table, "classify", body, path, "classify_report.css")


def _render_summary(cv_result: CrossValidationResult, baseline_metrics: ClassificationMetrics) -> list[str]:
    metrics, baseline_texts = (_format_metrics(metric_set) for metric_set in (cv_result.metrics, baseline_metrics))
    tiles = [
        f"<div><dt>{name}</dt><dd><b>{metrics[name]}</b><small>baseline {baseline_texts[name]}</small></dd></div>"
        for name in metrics
    ]
    return [
        "<h2>Summary</h2>",
        '<dl class="tiles">',
        *tiles,
        "</dl>",
        f'<p class="note">The AUC\'s 95% interval is '
        f"{cv_result.auc_interval[0]:.3f} to {cv_result.auc_interval[1]:.3f}. "
        "AUC, precision, recall and F1 are means over the classes. For the Brier score and log loss, lower is better. "
        f"The baseline always answers the commonest class. {escape_html(cv_result.warning, 400)}</p>",
    ]


def _format_metrics(metrics: ClassificationMetrics) -> dict[str, str]:
    return {
        "AUC": f"{metrics.auc:.3f}",
        "Accuracy": f"{metrics.accuracy:.1%}",
        "Precision": f"{np.nan_to_num(metrics.precision).mean():.1%}",
        "Recall": f"{metrics.balanced_accuracy:.1%}",
        "F1": f"{metrics.f1.mean():.3f}",
        "Brier score": f"{metrics.brier:.3f}",
        "Log loss": f"{metrics.log_loss:.3f}",
    }


def _render_class_table(
    examples: LabelledDataset, metrics: ClassificationMetrics, classes_by_frequency: np.ndarray
) -> list[str]:
    class_counts = np.bincount(examples.codes)
    rows = [
        _render_row(
            examples.classes[class_index],
            f"{class_counts[class_index]:,}",
            "never answered" if np.isnan(metrics.precision[class_index]) else f"{metrics.precision[class_index]:.1%}",
            f"{metrics.recall[class_index]:.1%}",
            *(f"{scores[class_index]:.3f}" for scores in (metrics.f1, metrics.class_aucs, metrics.class_brier_scores)),
        )
        for class_index in np.sort(classes_by_frequency[:MAX_CLASSES_IN_REPORT])
    ]
    return [
        "<h2>By class</h2>",
        *render_table("figures", ("Class", "Rows", "Precision", "Recall", "F1", "AUC", "Brier score"), rows),
        '<p class="note">Precision: of the rows given this class, the share that have it. Recall: of the rows that '
        f"have it, the share that were given it."
        f"{_format_truncation_note(MAX_CLASSES_IN_REPORT, classes_by_frequency)}</p>",
    ]


def _render_curves(
    examples: LabelledDataset, cv_result: CrossValidationResult, classes_by_frequency: np.ndarray
) -> list[str]:
    rocs, calibrations = [], []
    # If binary, one curve suffices.
    for class_index in (
        classes_by_frequency[1:] if len(classes_by_frequency) == 2 else np.sort(classes_by_frequency[:COLOUR_COUNT])
    ):
        name, is_positive, probabilities = (
            truncate_text(str(examples.classes[class_index]), 30),
            examples.codes == class_index,
            cv_result.probabilities[:, class_index],
        )
        name = f"{truncate_text(str(examples.labels.name), 30)} = {name}" if len(classes_by_frequency) == 2 else name
        rocs.append(
            Curve(
                f"{name} (AUC {cv_result.metrics.class_aucs[class_index]:.3f})",
                *roc_curve(is_positive, probabilities)[:2],
            )
        )
        calibrations.append(Curve(name, *compute_calibration_curve(is_positive, probabilities)))
    truncation_note = _format_truncation_note(COLOUR_COUNT, classes_by_frequency)
    roc_caption = (
        f"Each class against the rest. The nearer the top left the better; the diagonal is chance.{truncation_note}"
    )
    calibration_caption = (
        "Each dot is a bin of rows with similar probabilities. "
        f"On the diagonal, 70% means 7 times in 10.{truncation_note}"
    )
    return [
        '<h2>Curves</h2><div class="panels">',
        *render_line_chart("ROC", roc_caption, ("False positive rate", "True positive rate (recall)"), rocs),
        *render_line_chart(
            "Calibration",
            calibration_caption,
            ("Predicted probability", "Observed share"),
            calibrations,
            show_markers=True,
        ),
        "</div>",
    ]


def compute_calibration_curve(is_positive: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean predicted probability and the observed frequency in each bin.

    Bins are 0.1 wide, and adjacent ones are merged until each has enough rows.
    """
    fine_bins, min_bin_size = (probabilities * 10).astype(int).clip(0, 9), min(20, max(len(is_positive) // 8, 1))
    merged_bin_indices, bin_index, bin_size = np.zeros(10, int), 0, 0
    for fine_bin, row_count in enumerate(np.bincount(fine_bins, minlength=10)):
        if bin_size >= min_bin_size and (fine_bins >= fine_bin).sum() >= min_bin_size:
            bin_index, bin_size = bin_index + 1, 0
        merged_bin_indices[fine_bin], bin_size = bin_index, bin_size + row_count
    bin_indices = merged_bin_indices[fine_bins]
    return np.bincount(bin_indices, probabilities) / np.bincount(bin_indices), np.bincount(
        bin_indices, is_positive
    ) / np.bincount(bin_indices)


def _render_confusion_matrix(
    examples: LabelledDataset, predicted_codes: np.ndarray, classes_by_frequency: np.ndarray
) -> list[str]:
    displayed_classes = np.sort(classes_by_frequency[:MAX_CONFUSION_CLASSES])
    names = [str(level) for level in examples.classes[displayed_classes]] + ["(others)"] * (
        len(classes_by_frequency) > len(displayed_classes)
    )
    matrix_indices = np.full(len(classes_by_frequency), len(displayed_classes))
    matrix_indices[displayed_classes] = np.arange(len(displayed_classes))
    confusion_counts = np.zeros((len(names), len(names)), int)
    np.add.at(confusion_counts, (matrix_indices[examples.codes], matrix_indices[predicted_codes]), 1)
    rows = []
    for true_index, (name, row_counts) in enumerate(zip(names, confusion_counts, strict=True)):
        cells = []
        for predicted_index, cell_count in enumerate(row_counts):
            css_class = "right" if predicted_index == true_index else "wrong" if cell_count else "none"
            cells.append(
                f'<td class="{css_class}" style="--share:{cell_count / row_counts.sum():.2f}">{cell_count:,}</td>'
            )
        rows.append(f"<tr><th>{escape_html(name, 40)}</th>{''.join(cells)}</tr>")
    return [
        "<h2>Confusion matrix</h2>",
        *render_table(
            "confusion", ("True \u2193 Predicted \u2192", *(truncate_text(name, 20) for name in names)), rows
        ),
        f'<p class="note">Counts of rows, shaded by their share of the true class.'
        f"{_format_truncation_note(MAX_CONFUSION_CLASSES, classes_by_frequency)}</p>",
    ]


def _render_member_table(
    examples: LabelledDataset, cv_result: CrossValidationResult, diagnostics: FoldDiagnostics
) -> list[str]:
    if not diagnostics.member_probabilities:
        return []
    weights = pd.concat(diagnostics.member_weights, axis=1).mean(axis=1)
    member_results = [
        (name, weights[name], compute_metrics(examples.codes, probabilities))
        for name, probabilities in diagnostics.member_probabilities.items()
    ]
    rows = [
        _render_row(
            name, f"{weight:.0%}", *(_format_metrics(metrics)[key] for key in ("AUC", "Accuracy", "F1", "Brier score"))
        )
        for name, weight, metrics in (*member_results, ("together", 1.0, cv_result.metrics))
    ]
    return [
        "<h2>Members</h2>",
        *render_table("figures", ("Member", "Weight", "AUC", "Accuracy", "F1", "Brier score"), rows),
        '<p class="note">Each member alone, on the same held-out rows. A weight is its mean over the folds.</p>',
    ]


def _render_importances(diagnostics: FoldDiagnostics) -> list[str]:
    figure_lines = []
    if (losses := diagnostics.get_permutation_importances()) is not None:
        caption = "The rise in log loss when a held-out row gets another row's value in this column."
        figure_lines += render_bar_chart("Shuffling a column", caption, _select_top_importances(losses), "z.3f")
    if (attributions := diagnostics.get_attribution_importances()) is not None:
        caption = "Each column's share of the gradient attributions on the images of held-out rows."
        figure_lines += render_bar_chart(
            "The CNN's attributions", caption, _select_top_importances(attributions), ".1%"
        )
    caption = "Each column's share of the fall in impurity, in a random forest on all rows. Many values inflate it."
    figure_lines += render_bar_chart(
        "Tree importances", caption, _select_top_importances(diagnostics.tree_importances), ".1%"
    )
    truncation_note = f" The largest {MAX_LISTED_IMPORTANCES} of {len(diagnostics.tree_importances):,} are shown." * (
        len(diagnostics.tree_importances) > MAX_LISTED_IMPORTANCES
    )
    return [
        "<h2>Importances</h2>",
        f'<p class="note">What the classifier leans on, not what causes the class. Columns that say the same thing '
        f"share the credit.{truncation_note}</p>",
        '<div class="panels">',
        *figure_lines,
        '</div><div class="pictures">',
        *(line for figure in diagnostics.attribution_figures.values() for line in figure),
        "</div>",
    ]


def _select_top_importances(importances: pd.Series) -> dict[str, float]:
    return {str(name): importance for name, importance in importances.nlargest(MAX_LISTED_IMPORTANCES).items()}


def _render_row(name: object, *cells: str) -> str:
    return f"<tr><th>{escape_html(name, 60)}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _format_truncation_note(limit: int, classes: np.ndarray) -> str:
    return f" The commonest {limit} of {len(classes):,} classes are shown." if len(classes) > limit else ""
