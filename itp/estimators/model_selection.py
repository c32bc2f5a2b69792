"""Cross-validation of a classifier: the labelled dataset, its folds, and the metrics on held-out rows."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from math import ceil
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import StratifiedGroupKFold

from itp.columns.encoding import MODELLED_KINDS
from itp.columns.frames import ColumnLookup, InputFrame
from itp.columns.inference import OpenCategoryColumn
from itp.columns.redaction import InferredKind, RedactedColumn
from itp.columns.schema import Schema
from itp.columns.series import UNKNOWN_MARK, Level, RawColumn, to_level
from itp.engine.training_config import SMALL_TABLE_ROWS
from itp.errors import ErrorCode, InputError
from itp.files import Table

ClassifierT = TypeVar("ClassifierT", bound=BaseEstimator)

BOOTSTRAP_RESAMPLES = 1000
DEFAULT_FOLD_COUNT = 5
TARGET_HELD_OUT_ROWS, MAX_FOLD_ROWS = 1000, 1500  # for long tables
MIN_HELD_OUT_ROWS, MIN_TRAINING_ROWS = 20, 10  # over all folds; outside any one fold


@dataclass
class LabelledDataset:
    """The labelled rows of a table."""

    frame: pd.DataFrame  # without the label and group columns; "?" marks are kept
    schema: Schema
    kinds: dict[Any, Any]  # passed to the classifier, so that every fold uses the same kinds
    missing: dict[Any, Any]
    labels: pd.Series
    classes: np.ndarray
    codes: np.ndarray  # each label's index in `classes`
    groups: np.ndarray | None  # numbered from 0
    unlabelled_count: int


def make_labelled_dataset(
    table: Table, label: str, group: str | None, kinds: Mapping[Any, Any] | None, missing: Mapping[Any, Any] | None
) -> LabelledDataset:
    """Split `table` into features, labels and groups, dropping unlabelled rows and total rows."""
    names = ColumnLookup(list(table.frame.columns))

    def resolve_column(name: str, option: str) -> Any:
        return table.frame.columns[names.get_index(name, option)]

    label, group = resolve_column(label, "--label"), group and resolve_column(group, "--group")
    if label == group:
        raise InputError(
            "--group and --label name the same column. Pass a column that related rows share, such as a patient id.",
            code=ErrorCode.INVALID_OPTION,
            option="group",
        )
    kinds = {resolve_column(name, "--kind"): kind for name, kind in (kinds or {}).items()}
    missing = {resolve_column(name, "--missing"): codes for name, codes in (missing or {}).items()}
    levels = extract_label_levels(table, label, missing.get(label, []))
    keep_mask = levels.notna().to_numpy() & ~table.totals
    labels = _validate_labels(levels[keep_mask], label in kinds)
    classes, codes = np.unique(labels, return_inverse=True)

    frame = table.frame[keep_mask].drop(columns=[label, group] if group else label)
    for name in frame.columns:  # written as a blank, a masked cell would be read as empty
        if (marked := (table.mask[name] | table.void[name]).to_numpy()[keep_mask]).any():
            frame[name] = frame[name].astype(object).mask(marked, UNKNOWN_MARK)
    kinds, missing = (
        {name: options[name] for name in options if name in frame.columns} for options in (kinds, missing)
    )
    schema = Schema.infer_columns(InputFrame.from_data(frame), kinds=kinds, missing=missing)
    schema.require_modelled(accept_text=True)
    # Id columns stay ids: in a file sorted by label, a row counter would leak the label.
    kinds = resolve_kinds(schema, kinds)
    groups = encode_groups(table.frame[group][keep_mask]) if group else None
    unlabelled_count = int((~keep_mask & ~table.totals).sum())
    return LabelledDataset(frame, schema, kinds, missing, labels, classes, codes, groups, unlabelled_count)


def resolve_kinds(schema: Schema, kinds: dict[Any, Any]) -> dict[Any, Any]:
    """Return `kinds` plus the inferred id, text and category kinds, which a subset of rows might not reproduce."""
    overrides: dict[type, str] = {RedactedColumn: "id", OpenCategoryColumn: "text"}  # an id is not read as text
    inferred_kinds = {
        column.name: InferredKind(overrides.get(type(column), column.kind))
        for column in schema.columns
        if column.kind in ("id", "text", "category")
    }
    return inferred_kinds | {schema.get_column(name).name: kind for name, kind in kinds.items()}


def extract_label_levels(table: Table, label: Any, missing: list[Level]) -> pd.Series:
    """Return each row's label, or None if it is blank, "?" or in `missing`. Dates become ISO strings."""
    raw = RawColumn(table.frame[label])
    unknown = raw.blank | raw.match_codes(missing) | (table.mask[label] | table.void[label]).to_numpy()
    cells = (str(cell).removesuffix(" 00:00:00") if isinstance(cell, date) else cell for cell in raw.series)
    levels = [None if is_unknown else to_level(cell) for cell, is_unknown in zip(cells, unknown, strict=True)]
    return pd.Series(levels, dtype=object, name=label)


def _validate_labels(cells: pd.Series, is_kind_explicit: bool) -> pd.Series:
    """Check that `cells` look like classes. Integers and booleans are kept; other labels become strings."""
    levels = cells.tolist()
    class_count = len(set(levels))
    if class_count < 2:
        description = "one class" if class_count else "no value"
        raise InputError(
            f"The column {cells.name!r} has {description}, and a classifier needs two classes. Check --label.",
            code=ErrorCode.INVALID_VALUE,
            column=cells.name,
            option="label",
        )
    has_floats = any(isinstance(level, float) for level in levels)
    if not is_kind_explicit and class_count > 20 and (has_floats or 2 * class_count > len(levels)):
        raise InputError(
            f"The column {cells.name!r} has {class_count:,} values in {len(levels):,} rows, too many for class labels. "
            f"To predict numbers, use itp fill. If they are classes, add --kind '{cells.name}=category'.",
            code=ErrorCode.INVALID_VALUE,
            column=cells.name,
            option="kinds",
        )
    all_integers = all(isinstance(level, int) for level in levels)
    return pd.Series(levels if all_integers else list(map(str, levels)), name=cells.name)


def select_features(schema: Schema, table: Table) -> InputFrame:
    """Return the columns of `table` that `schema` defines, with the schema's order and names."""
    names = [column.name for column in schema.columns]
    is_positional = names == list(range(table.frame.shape[1]))
    source_indices = (
        list(range(len(names))) if is_positional else ColumnLookup(names).match_labels(list(table.frame.columns))
    )
    columns, unknown = {}, np.zeros((len(table), len(names)), bool)
    marked = table.mask.to_numpy(bool) | table.void.to_numpy(bool)
    for index, (column, source_index) in enumerate(zip(schema.columns, source_indices, strict=True)):
        if source_index is None and column.kind in MODELLED_KINDS:
            raise InputError(
                f"The rows to predict lack the column {column.name!r}. Add it; it may be blank where it is unknown.",
                code=ErrorCode.UNKNOWN_COLUMN,
                column=column.name,
            )
        columns[column.name] = np.nan if source_index is None else table.frame.iloc[:, source_index]
        unknown[:, index] = source_index is None or marked[:, source_index]
    return replace(InputFrame.from_data(pd.DataFrame(columns)), unknown=unknown, is_parsed=True)


def encode_groups(cells: pd.Series) -> np.ndarray:
    """Encode groups as integers from 0. Each row with a missing group gets a group of its own."""
    groups = cells.factorize()[0]
    return np.where(groups < 0, groups.max() + (groups < 0).cumsum(), groups)


def split_stratified_folds(
    codes: np.ndarray, groups: np.ndarray | None, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return each row's fold, stratified by class as far as keeping each group in one fold allows."""
    fold_of_row = np.zeros(len(codes), int)
    if groups is None:
        order = rng.permutation(len(codes))
        fold_of_row[order[codes[order].argsort(kind="stable")]] = np.arange(len(codes)) % fold_count
    elif fold_count == groups.max() + 1 or fold_count > np.bincount(codes).max():
        fold_of_row = rng.permutation(groups.max() + 1)[groups] % fold_count
    else:
        splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=int(rng.integers(2**31)))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # a class has fewer rows than folds
            for fold, (_, held_out) in enumerate(splitter.split(codes, codes, groups)):
                fold_of_row[held_out] = fold
    return fold_of_row


def find_single_fold_classes(codes: np.ndarray, fold_of_row: np.ndarray) -> np.ndarray:
    """Return a boolean (n_classes,) mask of the classes whose rows all lie in one fold."""
    return np.bincount(np.unique(np.stack([codes, fold_of_row]), axis=1)[0]) == 1


def split_inner_folds(
    codes: np.ndarray, groups: np.ndarray | None, fold_count: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Return each row's fold, or -1 if it is never held out. Every training split contains every class.

    Each fold costs a fit, so with `fold_count=None` a long table holds out only `TARGET_HELD_OUT_ROWS`.
    A very small table holds out none.
    """
    partition_count = used_fold_count = fold_count or DEFAULT_FOLD_COUNT
    if fold_count is None and len(codes) >= SMALL_TABLE_ROWS:
        partition_count = max(10, len(codes) // MAX_FOLD_ROWS)
        used_fold_count = ceil(TARGET_HELD_OUT_ROWS * partition_count / len(codes))
    group_codes = np.arange(len(codes)) if groups is None else np.unique(groups, return_inverse=True)[1]
    fold_of_row = split_stratified_folds(
        codes, None if groups is None else group_codes, min(partition_count, group_codes.max() + 1), rng
    )
    is_training_only = np.isin(group_codes, group_codes[find_single_fold_classes(codes, fold_of_row)[codes]])
    is_training_only |= (len(codes) - np.bincount(fold_of_row) < MIN_TRAINING_ROWS)[fold_of_row]
    used_folds = np.unique(fold_of_row[~is_training_only])[:used_fold_count]
    is_held_out = ~is_training_only & np.isin(fold_of_row, used_folds)
    if is_held_out.sum() < MIN_HELD_OUT_ROWS or len(np.unique(codes[is_held_out])) < 2:
        return np.full(len(codes), -1)
    return np.where(is_held_out, used_folds.searchsorted(fold_of_row), -1)


def predict_out_of_fold(
    classifier: ClassifierT,
    frame: pd.DataFrame,
    codes: np.ndarray,
    fold_of_row: np.ndarray,
    on_fold_end: Callable[[], None],
    groups: np.ndarray | None = None,
    inspect_fold: Callable[[ClassifierT, np.ndarray], None] | None = None,
) -> np.ndarray:
    """Return (n_rows, n_classes) probabilities, each row's from a classifier fitted on the other folds.

    `inspect_fold` receives each fitted classifier and the boolean (n_rows,) mask of its held-out rows.
    """
    probs = np.zeros((len(codes), codes.max() + 1))
    for fold in np.unique(fold_of_row):
        held_out = fold_of_row == fold
        fitted = clone(classifier).fit(
            frame[~held_out], codes[~held_out], None if groups is None else groups[~held_out]
        )
        probs[np.ix_(held_out, fitted.classes_)] = fitted.predict_proba(frame[held_out])
        if inspect_fold:
            inspect_fold(fitted, held_out)
        on_fold_end()
    return probs


@dataclass
class ClassificationMetrics:
    auc: float  # macro average, one-vs-rest
    accuracy: float
    balanced_accuracy: float
    log_loss: float
    recall: np.ndarray  # (n_classes,)
    precision: np.ndarray  # (n_classes,) NaN for a class that is never predicted
    f1: np.ndarray  # (n_classes,)
    class_aucs: np.ndarray  # (n_classes,)
    class_brier_scores: np.ndarray  # (n_classes,)

    @property
    def brier(self) -> float:
        """The Brier score summed over classes. With two classes the terms are equal, and only one is counted."""
        return float(self.class_brier_scores[0] if len(self.class_brier_scores) == 2 else self.class_brier_scores.sum())


def compute_metrics(codes: np.ndarray, probs: np.ndarray) -> ClassificationMetrics:
    predictions, class_count = probs.argmax(1), probs.shape[1]
    true_positives, predicted_counts = (
        np.bincount(codes[predictions == codes], minlength=class_count),
        np.bincount(predictions, minlength=class_count),
    )
    recall, precision = (
        true_positives / np.bincount(codes),
        true_positives / np.where(predicted_counts, predicted_counts, np.nan),
    )
    loss = -np.log(probs[np.arange(len(codes)), codes].clip(1e-15)).mean()
    aucs, f1 = (
        _make_weighted_auc(codes, probs)(np.ones(len(codes))),
        2 * true_positives / (np.bincount(codes) + predicted_counts),
    )
    brier_scores = ((probs - (codes[:, None] == np.arange(class_count))) ** 2).mean(0)
    return ClassificationMetrics(
        aucs.mean(), true_positives.sum() / len(codes), recall.mean(), loss, recall, precision, f1, aucs, brier_scores
    )


def compute_baseline_metrics(codes: np.ndarray) -> ClassificationMetrics:
    """Return the metrics of always predicting the class priors."""
    return compute_metrics(codes, np.tile(np.bincount(codes) / len(codes), (len(codes), 1)))


def compute_auc_interval(
    codes: np.ndarray, probs: np.ndarray, groups: np.ndarray | None, rng: np.random.Generator
) -> tuple[float, float]:
    """Return a 95% interval of the AUC by the Bayesian bootstrap, with one weight per group.

    Unlike the ordinary bootstrap, it cannot drop a class from a resample.
    """
    group_codes, compute_aucs = np.arange(len(codes)) if groups is None else groups, _make_weighted_auc(codes, probs)
    low, high = np.quantile(
        [
            compute_aucs(rng.exponential(size=group_codes.max() + 1)[group_codes]).mean()
            for _ in range(BOOTSTRAP_RESAMPLES)
        ],
        [0.025, 0.975],
    )
    return float(low), float(high)


def _make_weighted_auc(codes: np.ndarray, probs: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from row weights to per-class AUCs. It sorts only once, so resampling is cheap."""
    ranks = [np.unique(column, return_inverse=True)[1] for column in probs.T]

    def compute_aucs(weights: np.ndarray) -> np.ndarray:
        class_aucs = np.zeros(len(ranks))
        for level, rank in enumerate(ranks):
            positives, negatives = (
                np.bincount(rank, weights * class_mask) for class_mask in (codes == level, codes != level)
            )
            class_aucs[level] = positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum())
        return class_aucs

    return compute_aucs
