"""The cross-validation of `itp classify`, and its summary in the terminal."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from rich.console import Console
from rich.progress import Progress

from itp.errors import ErrorCode, InputError
from itp.estimators import model_selection
from itp.estimators.model_selection import LabelledDataset
from itp.estimators.supervised import TableClassifier
from itp.reporting.formatting import format_count, truncate_text
from itp.reporting.terminal import Reporter

MAX_CLASSES_PRINTED = 30


@dataclass
class CrossValidationResult:
    probabilities: np.ndarray  # (n_rows, n_classes), out of fold
    metrics: model_selection.ClassificationMetrics
    auc_interval: tuple[float, float]  # 95% confidence interval
    split_description: str
    warning: str  # empty unless all rows of some class are in one fold


def run_cross_validation(
    classifier: TableClassifier,
    examples: LabelledDataset,
    fold_count: int | None,
    on_fold: Callable[[TableClassifier, np.ndarray], None] | None,
) -> CrossValidationResult:
    """Compute out-of-fold probabilities and their metrics.

    If `fold_count` is None, each row or group is its own fold. `on_fold(classifier, test_mask)` runs per fold.
    """
    codes, groups, rng = examples.codes, examples.groups, np.random.default_rng(classifier.random_state)
    unit, unit_count = ("row", len(codes)) if groups is None else ("group", int(groups.max()) + 1)
    if unit_count < (fold_count or 2):
        raise InputError(
            f"Too few to cross-validate: {format_count(unit_count, unit)} for {fold_count or 2} folds. Set --folds.",
            code=ErrorCode.INVALID_OPTION,
            option="folds",
        )
    fold_indices = model_selection.split_stratified_folds(codes, groups, fold_count or unit_count, rng)
    console, total = Console(stderr=True), len(np.unique(fold_indices))
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress_bar:
        advance_progress = partial(progress_bar.advance, progress_bar.add_task("Cross-validating", total=total))
        probabilities = model_selection.predict_out_of_fold(
            classifier, examples.frame, codes, fold_indices, advance_progress, groups, on_fold
        )
    split_description = f"{total} folds" + (f" of {unit_count:,} groups" if groups is not None else "")
    metrics, interval = (
        model_selection.compute_metrics(codes, probabilities),
        model_selection.compute_auc_interval(codes, probabilities, groups, rng),
    )
    split_description = split_description if fold_count else f"leaving out each {unit}"
    return CrossValidationResult(
        probabilities, metrics, interval, split_description, _format_rare_class_warning(examples, fold_indices)
    )


def _format_rare_class_warning(examples: LabelledDataset, fold_indices: np.ndarray) -> str:
    single_fold_classes = examples.classes[
        model_selection.find_single_fold_classes(examples.codes, fold_indices)
    ].tolist()
    if not single_fold_classes:
        return ""
    class_description = f"the class {truncate_text(str(single_fold_classes[0]), 40)}" + (
        f" and of {len(single_fold_classes) - 1:,} more" if single_fold_classes[1:] else ""
    )
    return (
        f"All rows of {class_description} lay in one fold, whose classifier had thus never seen that class. "
        "This worsens the AUC and the log loss. Merge or leave out classes so rare."
    )


def print_cross_validation(reporter: Reporter, examples: LabelledDataset, cv_result: CrossValidationResult) -> None:
    metrics, baseline_metrics, (low, high) = (
        cv_result.metrics,
        model_selection.compute_baseline_metrics(examples.codes),
        cv_result.auc_interval,
    )
    reporter.print_heading(f"On held-out rows ({cv_result.split_description})")
    lines = [
        ("AUC", f"{metrics.auc:.3f}", f"{baseline_metrics.auc:.3f}", f"{low:.3f} to {high:.3f}"),
        ("accuracy", f"{metrics.accuracy:.1%}", f"{baseline_metrics.accuracy:.1%}", ""),
        ("balanced accuracy", f"{metrics.balanced_accuracy:.1%}", f"{baseline_metrics.balanced_accuracy:.1%}", ""),
        ("log loss", f"{metrics.log_loss:.3f}", f"{baseline_metrics.log_loss:.3f}", ""),
    ]
    reporter.print_table(("", "itp", "baseline", "95% interval"), lines, right_aligned=("itp", "baseline"))
    reporter.print_text("The baseline always answers the commonest class.", "dim", indent=2)
    if cv_result.warning:
        reporter.print_text(cv_result.warning, indent=2)
    reporter.print_text()
    _print_class_metrics(reporter, examples, metrics.recall, metrics.precision)


def _print_class_metrics(
    reporter: Reporter, examples: LabelledDataset, recall: np.ndarray, precision: np.ndarray
) -> None:
    class_counts, header = np.bincount(examples.codes), ("class", "rows", "recall", "precision")
    lines = [
        (
            examples.classes[class_index],
            f"{class_counts[class_index]:,}",
            f"{recall[class_index]:.1%}",
            "" if np.isnan(precision[class_index]) else f"{precision[class_index]:.1%}",
        )
        for class_index in np.argsort(-class_counts, kind="stable")[:MAX_CLASSES_PRINTED]
    ]
    reporter.print_table(header, lines, right_aligned=header[1:])
    if len(class_counts) > len(lines):
        reporter.print_text(f"and {len(class_counts) - len(lines):,} more", "dim", indent=2)
