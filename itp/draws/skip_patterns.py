"""Structural blanks: finding them without experts, and following them through drawn gates."""

import numpy as np

from itp.columns.encoding import EncodedTable
from itp.columns.schema import AlignedTable, Schema
from itp.config import ModelConfig
from itp.engine.binning import fit_binning
from itp.engine.experts.series import find_label_columns
from itp.engine.predictor import Engine
from itp.engine.rules import RuleSet, find_rules
from itp.tasks.blanks import BlankClassifier, fit_blank_classifier
from itp.tasks.fitting import FittedState
from itp.tasks.request import BlankPolicy, resolve_blank_policies


def list_follow_ups(blank_classifier: BlankClassifier, column_count: int) -> np.ndarray:
    """Return (n_columns, n_columns) bool: [j, k] if column j can close column k, directly or through other gates."""
    closes = np.zeros((column_count, column_count), bool)
    for gate in blank_classifier.gates:
        closes[list(gate.sources), gate.target] = True
    for j in np.flatnonzero(closes.any(0) & closes.any(1)):
        closes |= closes[:, j, None] & closes[j]
    np.fill_diagonal(closes, False)
    return closes


def find_closed_cells(
    blank_classifier: BlankClassifier, empty: np.ndarray, conditional: np.ndarray, values: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return where the gates in `values`, (len(rows), n_columns), imply that a cell is empty."""
    cells, closed = EncodedTable(values.copy(), empty[rows]), np.zeros(values.shape, bool)
    targets = {gate.target for gate in blank_classifier.gates}
    is_nested = any(targets.intersection(gate.sources) for gate in blank_classifier.gates)
    while True:
        for j in targets:  # a gate that is itself empty closes its follow-ups
            closed[:, j] = blank_classifier.find_structural_blanks(cells.values, j)
            closed[:, j] |= blank_classifier.find_unknown_gates(cells, j)
        newly_empty = closed & conditional[rows] & ~cells.empty
        if not (is_nested and newly_empty.any()):
            return closed
        cells.values[newly_empty], cells.empty[newly_empty] = np.nan, True


def fit_rules_and_blanks(
    schema: Schema, aligned: AlignedTable, config: ModelConfig, blanks: BlankPolicy, rng: np.random.Generator
) -> FittedState:
    """Return a state whose engine has rules, but no experts."""
    cells, columns = aligned.cells, schema.modelled
    has_rules = columns and "rules" not in config.without
    rules = find_rules(cells, columns, rng) if has_rules else RuleSet.make_empty(len(columns))
    policies, labels = resolve_blank_policies(schema, blanks), find_label_columns(schema, cells, config)
    blank_classifier = fit_blank_classifier(cells, columns, rules, policies, rng, labels)
    binnings = [fit_binning(column, cells.values[:, j], cells.empty[:, j]) for j, column in enumerate(columns)]
    return FittedState(schema, Engine(binnings, rules), blank_classifier, len(cells), config)
