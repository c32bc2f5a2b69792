"""Classify each blank cell as a gap (a missing value, to be filled) or as intentionally empty.

The classifier's only inputs are the non-blank cells of the same row. It ignores other blanks and adjacent rows, because
values that are missing together would otherwise appear to be intentionally empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, partial
from typing import Any

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.engine.rules import RuleSet
from itp.engine.rules.blank_trends import BlankTrends
from itp.engine.runtime import run_parallel
from itp.features.boosting import load_booster
from itp.stored import stored
from itp.tasks.blank_patterns import (
    Gate,
    find_checkbox_columns,
    find_event_columns,
    find_exclusive_columns,
    find_gates,
    find_suspected_gates,
)

BLANK_POLICIES = ("auto", "fill", "keep")
MIN_EMPTY_PROBABILITY = 0.9
MIN_BLANKS_FOR_TREES = 20  # unexplained blanks that a column needs for a tree model
MAX_TREE_ROWS = 20_000
MAX_TREE_INPUTS = 40
MIN_RULE_PROBABILITY = 0.8  # the first wave of a panel may have only two rows that meet its condition
MIN_TRAINING_ROWS = 20  # with fewer, even an exact "empty if" rule seldom reaches significance
MAX_ROWS_FOR_SUSPECTED_GATES = 200  # in a longer table, a gate has enough rows to be found as a rule
MIN_VALUES_FOR_ONE_GAP = 12  # in a shorter table, a column's only blank is still a gap beside this many values
MAX_WRITTEN_FRACTION_EXPLAINED = 0.05  # of a mostly blank column's values, in rows that its trees predict to be empty
MIN_BOUNDARY_PROBABILITY = 0.7  # of being empty, by the trees; above it, a skip pattern has almost no values
MAX_VALUES_PER_EXPLAINED_BLANK = 0.05
MAX_GAP_RATE = 1 / 3  # of a mostly blank column, in the rows that its trees leave unexplained


class BlankStatus(IntEnum):
    NOT_BLANK = 0
    GAP = 1
    KEPT = 2  # by blanks="keep"
    EXPLAINED = 3  # by the row's written values
    MOSTLY_BLANK = 4  # the column is mostly blank, apart from its explained blanks
    UNTICKED = 5  # the column has one distinct value, as a checkbox has
    SHORT_TABLE = 6  # too few training rows to tell a gap from an intended blank
    AMBIGUOUS = 7  # the cell that would decide between a gap and an intended blank is unknown too
    FOOTER = 8  # the row is a separator or a note
    GROUP_LABEL = 9  # the column is written only on the first row of each group


@stored("tasks.emptiness_trees")
@dataclass
class EmptinessTrees:
    """Predicts one column's emptiness where no single condition does. Blank inputs are set to `medians`."""

    inputs: np.ndarray
    medians: np.ndarray
    model_text: str

    @cached_property
    def _booster(self) -> Any:
        return load_booster(self.model_text)

    def predict_p_empty(self, values: np.ndarray) -> np.ndarray:
        inputs = values[:, self.inputs]
        return self._booster.predict(np.where(np.isnan(inputs), self.medians, inputs), num_threads=1)


@stored("tasks.blank_classifier")
@dataclass
class BlankClassifier:
    rules: RuleSet
    mostly_blank: np.ndarray  # (columns,) bool
    trees: dict[int, EmptinessTrees]
    checkbox_columns: list[int] = field(default_factory=list)
    exclusive_columns: dict[int, list[int]] = field(default_factory=dict)  # a value in any of these explains a blank
    event_columns: list[int] = field(default_factory=list)  # a blank means "never", as in an exit year
    gates: list[Gate] = field(default_factory=list)
    short_columns: list[int] = field(default_factory=list)  # too few rows to tell a gap from an intended blank
    suspected_gates: list[tuple[int, int, float]] = field(default_factory=list)  # (target, source, value)
    label_columns: list[int] = field(default_factory=list)  # written only on the first row of each group

    def classify_blanks(self, cells: EncodedTable, policies: Sequence[str]) -> np.ndarray:
        """Return the `BlankStatus` of each cell, (n_rows, n_columns), under each column's policy."""
        statuses = np.zeros(cells.empty.shape, np.int8)
        for j in np.flatnonzero(cells.empty.any(0)).tolist():
            rows = cells.empty[:, j]
            if policies[j] == "auto":
                statuses[rows, j] = self._classify_blanks(cells[rows], j)
            else:
                statuses[rows, j] = BlankStatus.GAP if policies[j] == "fill" else BlankStatus.KEPT
        # In a row that has neither a debit nor a credit, either one may be the gap, and both must not be filled.
        unknown = cells.masked | (cells.empty & ~np.isin(statuses, (BlankStatus.EXPLAINED, BlankStatus.UNTICKED)))
        for j, partners in self.exclusive_columns.items():
            if policies[j] == "auto":
                statuses[(statuses[:, j] == BlankStatus.GAP) & unknown[:, partners].any(1), j] = BlankStatus.AMBIGUOUS
        return statuses

    def find_structural_blanks(self, values: np.ndarray, j: int) -> np.ndarray:
        """Return (rows,) bool: where a rule makes column `j` empty, given `values` of shape (rows, columns)."""
        prediction = self.rules.predict_column(EncodedTable(values, np.zeros(values.shape, bool)), j)
        return np.zeros(len(values), bool) if prediction is None else prediction.p_empty >= MIN_RULE_PROBABILITY

    def find_unknown_gates(self, cells: EncodedTable, j: int) -> np.ndarray:
        """Return (rows,) bool: where column `j` has "empty if" rules and none of them can be evaluated."""
        unknown = [gate.find_unknown_rows(cells) for gate in self.gates if gate.target == j]
        return np.all(unknown, axis=0) if unknown else np.zeros(len(cells), bool)

    def _classify_blanks(self, cells: EncodedTable, j: int) -> np.ndarray:
        """Return the `BlankStatus` of rows that are all blank in column `j`. The first matching reason applies."""
        reasons = {
            BlankStatus.GROUP_LABEL: j in self.label_columns,
            BlankStatus.EXPLAINED: self._is_explained(cells.values, j),
            BlankStatus.UNTICKED: j in self.checkbox_columns,
            BlankStatus.MOSTLY_BLANK: self.mostly_blank[j],
            BlankStatus.SHORT_TABLE: self._find_undecidable_blanks(cells, j),
            BlankStatus.AMBIGUOUS: self.find_unknown_gates(cells, j),
        }
        return np.select(
            [np.broadcast_to(rows, len(cells)) for rows in reasons.values()], list(reasons), BlankStatus.GAP
        )

    def _find_undecidable_blanks(self, cells: EncodedTable, j: int) -> np.ndarray:
        """Return (rows,) bool: where the training rows are too few to decide, and no rule gives column `j`'s value."""
        undecidable = np.full(len(cells), j in self.short_columns and all(gate.target != j for gate in self.gates))
        for target, source, value in self.suspected_gates:
            if target == j:
                undecidable |= cells.values[:, source] == value
        prediction = self.rules.predict_column(cells.apply_mask(cells.empty), j) if undecidable.any() else None
        return undecidable if prediction is None else undecidable & (prediction.confidence < MIN_EMPTY_PROBABILITY)

    def _is_explained(self, values: np.ndarray, j: int) -> np.ndarray:
        if j in self.event_columns:
            return np.ones(len(values), bool)
        explained = self.find_structural_blanks(values, j)
        explained |= ~np.isnan(values[:, self.exclusive_columns.get(j, [])]).all(1)
        return (
            explained | (self.trees[j].predict_p_empty(values) >= MIN_EMPTY_PROBABILITY)
            if j in self.trees
            else explained
        )


def fit_blank_classifier(
    cells: EncodedTable,
    columns: Sequence[Column],
    rules: RuleSet,
    policies: Sequence[str],
    rng: np.random.Generator,
    label_columns: Sequence[int] = (),
) -> BlankClassifier:
    blank_classifier = BlankClassifier(rules, np.zeros(len(columns), bool), {}, gates=find_gates(cells, rules))
    blank_classifier.label_columns = list(label_columns)
    if "auto" not in policies:
        return blank_classifier
    has_value = ~np.isnan(cells.values)
    blank_classifier.checkbox_columns = find_checkbox_columns(cells, columns)
    blank_classifier.exclusive_columns = find_exclusive_columns(cells)
    blank_classifier.event_columns = find_event_columns(
        cells, columns, rules, blank_classifier.gates, blank_classifier.exclusive_columns
    )
    for gate in blank_classifier.gates:
        gate.open_if_blank = tuple(
            j for j in gate.sources if j in gate.open_if_blank or j in blank_classifier.event_columns
        )
    is_gap = blank_classifier.classify_blanks(cells, ["auto"] * len(columns)) == BlankStatus.GAP
    unexplained = is_gap.sum(0)
    blank_classifier.mostly_blank = unexplained > has_value.sum(0)
    if (~cells.masked).any(1).sum() < MIN_TRAINING_ROWS:
        blank_classifier.short_columns = np.flatnonzero(
            (unexplained > 1) | (has_value.sum(0) < MIN_VALUES_FOR_ONE_GAP)
        ).tolist()
    # The remaining searches concern only the blanks that nothing else explains.
    cells = EncodedTable(cells.values, is_gap)
    if len(cells) <= MAX_ROWS_FOR_SUSPECTED_GATES:
        trends = BlankTrends(cells, columns)
        blank_classifier.suspected_gates = [
            (target, source, value)
            for target, source, value in find_suspected_gates(cells, columns, is_gap)
            if not trends.is_gradual(target, cells.values[:, source] == value, is_gap[:, target])
        ]
    unexplained_columns = [
        j for j, policy in enumerate(policies) if policy == "auto" and unexplained[j] >= MIN_BLANKS_FOR_TREES
    ]
    if unexplained_columns:
        is_usable = np.array(
            [column.kind != "date" and not _is_monotonic(cells.values[:, j]) for j, column in enumerate(columns)]
        )
        sample = cells[rng.permutation(len(cells))[:MAX_TREE_ROWS]]
        # Blanks are replaced by random values of their column, so that they carry no information.
        values = sample.values.copy()
        for column in values.T:
            observed = column[~np.isnan(column)]
            column[np.isnan(column)] = rng.choice(observed, len(column) - len(observed)) if len(observed) else 0
        # The shift of each column's mean among the rows that are blank in a target.
        standardized = (values - values.mean(0)) / (values.std(0) + 1e-300)
        mean_shifts = np.abs(sample.empty[:, unexplained_columns].T.astype(float) @ standardized) + 1
        tasks = zip(unexplained_columns, mean_shifts * is_usable, strict=True)
        fitted_trees = run_parallel(
            [partial(_fit_trees, sample, values, columns, mean_shift, j) for j, mean_shift in tasks]
        )
        trends = BlankTrends(sample, columns)
        blank_classifier.trees = {
            j: trees
            for j, trees in zip(unexplained_columns, fitted_trees, strict=True)
            if trees and _is_skip_pattern(trees, sample, j, trends)
        }
        blank_classifier.mostly_blank[list(blank_classifier.trees)] = False
    return blank_classifier


def _is_monotonic(values: np.ndarray) -> bool:
    """Return whether `values` is a counter or a clock, as opposed to a sorted group column."""
    steps = np.diff(values[~np.isnan(values)])
    return bool((steps != 0).sum() > 20 and min((steps > 0).sum(), (steps < 0).sum()) < 0.01 * (steps != 0).sum())


def _fit_trees(
    cells: EncodedTable, values: np.ndarray, columns: Sequence[Column], mean_shifts: np.ndarray, j: int
) -> EmptinessTrees | None:
    import lightgbm

    rows = cells.empty[:, j] | ~np.isnan(cells.values[:, j])
    inputs = np.setdiff1d(mean_shifts.nonzero()[0], [j])
    inputs = np.sort(inputs[np.argsort(-mean_shifts[inputs])[:MAX_TREE_INPUTS]])
    values, empty = values[np.ix_(rows, inputs)], cells.empty[rows, j]
    split_index = len(empty) // 4
    if not len(inputs) or min(empty[:split_index].sum(), (~empty[:split_index]).sum()) < 2:
        return None
    levels = [index for index, k in enumerate(inputs) if columns[k].kind == "category"]
    parameters = {
        "objective": "binary",
        "learning_rate": 0.3,
        "num_leaves": 8,
        "min_data_in_leaf": 10,
        "lambda_l2": 1.0,
    }
    parameters |= {"deterministic": True, "force_col_wise": True, "num_threads": 1, "verbose": -1}
    training = lightgbm.Dataset(
        values[split_index:], empty[split_index:], categorical_feature=levels, params=parameters
    )
    validation = training.create_valid(values[:split_index], empty[:split_index])
    booster = lightgbm.train(
        parameters, training, 100, [validation], callbacks=[lightgbm.early_stopping(4, verbose=False)]
    )
    certain = np.asarray(booster.predict(values[:split_index], num_threads=1)) >= MIN_EMPTY_PROBABILITY
    # The model is kept only if its confident predictions are correct on held-out rows.
    if (empty[:split_index][certain].sum() + 1) / (certain.sum() + 2) < MIN_EMPTY_PROBABILITY - 0.05:
        return None
    # In a mostly blank column, high precision is trivial, so the trees must also separate the two classes.
    if empty.mean() > 0.5 and (
        certain[~empty[:split_index]].mean() > MAX_WRITTEN_FRACTION_EXPLAINED
        or empty[:split_index][~certain].sum() > MAX_GAP_RATE * (~certain).sum()
    ):
        return None
    return EmptinessTrees(inputs, np.quantile(values, 0.5, 0, method="lower"), booster.model_to_string())


def _is_skip_pattern(trees: EmptinessTrees, cells: EncodedTable, j: int, trends: BlankTrends) -> bool:
    """Return whether the rows that `trees` predict to be empty in column `j` have almost no values, and start abruptly.

    Blanks that are merely probable given the row are missing at random.
    """
    region = trees.predict_p_empty(cells.values) >= MIN_EMPTY_PROBABILITY
    blank_rows, with_value = cells.values[region & cells.empty[:, j]], cells.values[~np.isnan(cells.values[:, j])]
    if not len(blank_rows):
        return False
    # The rows with a value also get the region's other blanks, in case the trees only recognize those.
    other_blanks = np.isnan(blank_rows[np.arange(len(with_value)) % len(blank_rows)])
    is_wrong = trees.predict_p_empty(np.where(other_blanks, np.nan, with_value)) >= MIN_BOUNDARY_PROBABILITY
    is_exact = is_wrong.sum() <= MAX_VALUES_PER_EXPLAINED_BLANK * len(blank_rows)
    return bool(is_exact and not trends.is_gradual(j, region, cells.empty[:, j]))
