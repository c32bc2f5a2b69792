"""Findings for the rows that violate a constraint or a two-key look-up, which the experts alone would accept."""

from typing import NamedTuple

import numpy as np

from itp.engine.rules import Rule
from itp.engine.rules.composite_lookup import CompositeLookupRule
from itp.engine.rules.constraint import Constraint
from itp.tasks.derive import REPAIR_SHARE
from itp.tasks.explain import format_cell
from itp.tasks.verify.error_kinds import FindingKind
from itp.tasks.verify.exception_groups import is_in_exception_group
from itp.tasks.verify.report import Finding
from itp.tasks.verify.scoring import CellScorer

VIOLATION_PROBABILITY = 0.97  # that one of the rule's cells is wrong
SUBJECT_PSEUDOCOUNT = 3.0  # prior errors in the rule's first column, against 1 in each other
EM_ITERATIONS = 4


class Violation(NamedTuple):
    rule: Rule
    is_decisive: bool  # the cell is flagged only because of this rule


def attribute_violations(scorer: CellScorer, probabilities: np.ndarray) -> dict[tuple[int, int], Violation]:
    """Return each violation by the (row, column) most likely to be wrong.

    Scales up `probabilities`, (n_rows, n_columns), in place, so that the cells of a violation share one error.
    """
    rules, values = scorer.verifier.rules, scorer.filtered_cells.values
    violations: dict[tuple[int, int], Violation] = {}
    tested: list[CompositeLookupRule | Constraint] = [rule for rule in rules if isinstance(rule, CompositeLookupRule)]
    tested += rules.constraints
    for rule in tested:
        rows, columns = np.flatnonzero(rule.find_violations(scorer.filtered_cells)), np.array(rule.columns)
        rows = rows[~is_in_exception_group(scorer.verifier.exception_groups, values[rows], columns[0])]
        current = probabilities[np.ix_(rows, columns)]
        is_decisive = current.max(1) < 0.5
        # The experts saw few such rows, so their scores are tempered.
        shares = _estimate_shares(np.sqrt(current + 1e-9))
        probabilities[np.ix_(rows[is_decisive], columns)] = VIOLATION_PROBABILITY * shares[is_decisive]
        weights = np.where(is_decisive[:, None], shares, current)
        for row, j, decisive in zip(rows.tolist(), columns[weights.argmax(1)].tolist(), is_decisive, strict=True):
            violations.setdefault((row, j), Violation(rule, bool(decisive)))
    return violations


def _estimate_shares(scores: np.ndarray) -> np.ndarray:
    """Normalize the experts' `scores`, (n_violations, n_rule_columns), with a prior over columns fitted by EM.

    The violations of one rule tend to have one cause, so the clear cases decide the ambiguous ones.
    """
    pseudocounts, shares = np.r_[SUBJECT_PSEUDOCOUNT, np.ones(scores.shape[1] - 1)], np.zeros(scores.shape)
    for _ in range(EM_ITERATIONS):
        weights = scores * (pseudocounts + shares.sum(0))
        shares = weights / weights.sum(1, keepdims=True)
    return shares


def explain_violations(
    scorer: CellScorer, findings: list[Finding], violations: dict[tuple[int, int], Violation]
) -> None:
    """Give, in place, each of `findings` that is in `violations` its rule as the reason, and a repair that obeys it."""
    indices = {name: j for j, name in enumerate(scorer.observed.aligned.names)}
    for finding in findings:
        row, j = finding.position, indices[finding.column]
        if (violation := violations.get((row, j))) is None:
            continue
        rule, cells, column = violation.rule, scorer.filtered_cells[[row]], scorer.observed.schema.modelled[j]
        evidence = rule.explain_cell(cells, 0, j, scorer.display_columns)
        if finding.kind == FindingKind.MISFIT or (violation.is_decisive and finding.kind != FindingKind.RULE):
            observed = format_cell(scorer.display_columns[j], cells.values[0, j])
            finding.kind, finding.reason = FindingKind.RULE.value, f"{finding.column} is {observed}, but {evidence}"
        elif finding.kind != FindingKind.RULE:
            finding.reason += f"; {evidence}"
        if violation.is_decisive:
            finding.repair_probability *= REPAIR_SHARE
        if finding.suggestion is not None:
            cells.values[0, j] = finding.encoded
        if np.any(rule.find_violations(cells)):
            value = float(column.round_to_step(rule.find_nearest_solution(cells, j))[0])
            finding.suggestion, finding.encoded = column.decode_one(value), value
            finding.repair_probability = 0.0 if np.isnan(value) else finding.probability / 2
