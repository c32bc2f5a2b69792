"""Choice of a repair, and upper bounds on its confidence where the observed value may be rare but true."""

import re
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import OSA

from itp.columns.encoding import Column
from itp.engine.rules.base import Rule
from itp.engine.rules.emptiness import EmptyIfRule
from itp.engine.rules.formula import FormulaRule
from itp.engine.rules.lookup import LookupRule
from itp.tasks.verify.error_kinds import MAX_UNCONFIRMED_SHARE, MAX_UNFLAGGED_PROBABILITY, ErrorKind
from itp.tasks.verify.exception_groups import get_lookups, get_other_column, is_in_exception_group
from itp.tasks.verify.likelihoods import ColumnErrorModel, Likelihoods, PredictiveDistribution
from itp.tasks.verify.scoring import CellScorer
from itp.tasks.verify.spelling import is_unrelated_repair
from itp.tasks.verify.text_errors import LETTER_TO_DIGIT
from itp.tasks.verify.verifier import compute_entry_agreement, is_determined

MAX_CANDIDATES = 30
SHARED_CHARACTER_RATIO = 8.0  # likelihood ratio for each character shared with the observed text
_NUMBER = re.compile(r"[-+]?\d[\d.,]*\d|[-+]?\d")
AMBIGUOUS_PROBABILITY = 0.5  # of a cell that an error and a true exception explain equally well
MIN_RESPELLING_ODDS = 0.01
LOOKUP_ODDS = 100.0  # in favour of the value that a look-up determines
RECURRING_ODDS = 9.0  # from which a misspelling counts as explained without its row
MAX_SINGLETON_RATE = 0.1  # share of a column's cells with a value seen once, above which a new value is normal
# Errors in the format of the value, which a true exception cannot explain.
FORMAT_ERROR_KINDS = (
    ErrorKind.PLACEHOLDER,
    ErrorKind.NOT_BLANK,
    ErrorKind.BLANK,
    ErrorKind.VARIANT,
    ErrorKind.PATTERN,
    ErrorKind.TEXT_PLACEHOLDER,
    ErrorKind.UNREADABLE,
)
UNSPECIFIC_ERROR_KINDS = (ErrorKind.MISFIT, ErrorKind.OUTLIER, ErrorKind.BLANK)  # they imply no particular true value


@dataclass
class Repair:
    kind: ErrorKind
    value: float  # NaN for empty
    probability: float  # the probability of that value, if the cell is wrong


def list_likely_values(predictive: PredictiveDistribution, column: Column) -> np.ndarray:
    """Return the most likely values of each cell, (n_cells, n_candidates). The first is the rules' value, or NaN."""
    distribution = predictive.distribution
    likeliest = np.argsort(-distribution.probs, 1, kind="stable")[:, :MAX_CANDIDATES]
    values = np.column_stack(
        [
            distribution.estimate_likely(),
            distribution.binning.point_masses[likeliest] if predictive.marginal else likeliest,
        ]
    )
    values = predictive.marginal.invert_transform(values) if predictive.marginal else values
    rule_values = np.full(len(predictive), np.nan)
    if (prediction := predictive.rule_prediction) is not None:
        rule_values = prediction.round_values(column.round_to_step)
    return np.column_stack([rule_values, column.round_to_step(values)])


def select_repair(
    cell: int,
    predictive: PredictiveDistribution,
    likelihoods: Likelihoods,
    rates: np.ndarray,
    column: Column,
    likely: np.ndarray,
    text: str | None,
) -> Repair:
    """Return the most probable repair of one cell. `text` is its content if that could not be encoded."""
    by_kind = likelihoods.p_error[cell] * rates
    candidates = likelihoods.candidates[likelihoods.candidates.cells == cell]
    candidate_weights = candidates.weights * rates[candidates.kinds]
    unspecific_weight = max(by_kind.sum() - candidate_weights.sum() - by_kind[ErrorKind.NOT_BLANK], 0)
    embedded_numbers = _extract_number(text, column) if text and predictive.marginal else []
    is_rule_value = np.abs(candidates.values - likely[0]) <= 1e-12 * abs(likely[0])  # it may be finer than the step
    rounded = np.where(is_rule_value, likely[0], column.round_to_step(candidates.values))
    values = np.concatenate([likely, embedded_numbers, rounded])
    values, codes = np.unique(values[~np.isnan(values)], return_inverse=True)
    probabilities = predictive.compute_probability(np.full(len(values), cell), values)
    remaining_mass = max(1 - probabilities.sum(), 0)
    if text:
        probabilities = probabilities * [
            _compute_similarity(text, column.format_value(value)) + 1e4 * (value in embedded_numbers)
            for value in values.tolist()
        ]
    probabilities = probabilities / (probabilities.sum() + remaining_mass)
    weights = unspecific_weight * probabilities + np.bincount(
        codes[len(codes) - len(candidate_weights) :], candidate_weights, len(values)
    )
    best, total = int(weights.argmax()), by_kind.sum()
    if by_kind[ErrorKind.NOT_BLANK] > weights[best] and predictive.p_empty[cell] > 0.5:
        return Repair(ErrorKind.NOT_BLANK, np.nan, by_kind[ErrorKind.NOT_BLANK] / total)
    # The reported kind is the one that best explains this repair.
    supports_best = codes[len(codes) - len(candidate_weights) :] == best
    by_kind -= np.bincount(candidates.kinds, candidate_weights, len(by_kind))
    by_kind[ErrorKind.NOT_BLANK] = 0
    by_kind = np.maximum(by_kind, 0) * probabilities[best] + np.bincount(
        candidates.kinds[supports_best], candidate_weights[supports_best], len(by_kind)
    )
    return Repair(ErrorKind(by_kind.argmax()), float(values[best]), min(weights[best] / total, 1))


def prefer_respelling(repair: Repair, error_model: ColumnErrorModel, row: int) -> Repair:
    """Replace `repair` if it is an unrelated level, and the cell in `row` is probably a typo of another one."""
    texts, column = error_model.texts, error_model.column
    if texts is None or np.isnan(repair.value):
        return repair
    typos = texts.typos[texts.typos.cells == texts.codes[row]]
    if typos.weights.sum() < MIN_RESPELLING_ODDS:
        return repair
    best = typos.weights.argmax()
    level, text = error_model.level_by_text[int(typos.values[best])], texts.texts[texts.codes[row]]
    if np.isnan(level) or not is_unrelated_repair(text, column.format_value(level), column.format_value(repair.value)):
        return repair
    return Repair(ErrorKind(typos.kinds[best]), float(level), AMBIGUOUS_PROBABILITY)


def _compute_similarity(text: str, other: str) -> float:
    shared = max(len(text), len(other)) - OSA.distance(text.casefold(), other.casefold())
    return 1 + SHARED_CHARACTER_RATIO ** min(shared - len(other) / 2, 60) if shared else 1.0


def _extract_number(text: str, column: Column) -> list[float]:
    """Return the number in a text such as "about 12" or "1O5", unless a letter may hide a digit."""
    found = [column.encode_one(text.translate(LETTER_TO_DIGIT))] if any(map(str.isdigit, text)) else []
    runs = _NUMBER.findall(text)
    if len(runs) == 1 and column.kind == "number" and not re.search(r"[^\W\d]\d", text):
        found.append(column.encode_one(runs[0]))
    return [value for value in found if not np.isnan(value)][:1]


@dataclass
class RepairSupport:
    """The evidence for replacing one flagged cell."""

    kind: ErrorKind
    rule: Rule | None  # the rule that gives the replacement
    spelling_odds: float | None  # that the text is a misspelling of it, without the row; None unless a rare text
    row_odds: float  # the factor by which the row raises those odds
    max_share: float = 1.0  # of the replacement, given that the cell is wrong

    @property
    def is_explained(self) -> bool:
        """Whether the cell is recognisably an error without the rest of its row."""
        return self.kind in FORMAT_ERROR_KINDS or (self.spelling_odds or 0) >= RECURRING_ODDS


def compute_support(
    scorer: CellScorer, row: int, j: int, predictive: PredictiveDistribution, repair: Repair, has_rule: bool
) -> RepairSupport:
    """Return the evidence for `repair`. `predictive` covers only the cell in `row` and column `j`."""
    error_model, verifier = scorer.error_models[j], scorer.verifier
    rule = verifier.rules[predictive.rule_prediction.rule_index[0]] if has_rule and predictive.rule_prediction else None
    if repair.kind == ErrorKind.VARIANT and error_model.texts:
        text_model = verifier.univariate_filter.text_models[error_model.column.name]
        text, common = (
            error_model.texts.texts[error_model.texts.codes[row]],
            error_model.column.format_value(repair.value),
        )
        return RepairSupport(repair.kind, rule, None, 1.0, text_model.compute_spelling_share(text, common))
    is_rare_text = (
        error_model.texts
        and error_model.texts.codes[row] >= 0
        and (error_model.is_unseen[row] or repair.kind == ErrorKind.TYPO)
    )
    if not is_rare_text or repair.kind in FORMAT_ERROR_KINDS:
        return RepairSupport(repair.kind, rule, None, 1.0)
    assert error_model.texts
    text, text_model = (
        error_model.texts.texts[error_model.texts.codes[row]],
        verifier.univariate_filter.text_models[error_model.column.name],
    )
    spelling_odds = text_model.compute_typo_odds(text, error_model.column.format_value(repair.value))
    if isinstance(rule, LookupRule) and is_determined(rule, j):
        return RepairSupport(repair.kind, rule, spelling_odds, LOOKUP_ODDS)
    # Similar names often share attributes, so the row must both favour the replacement and rule out the other levels.
    value = np.array([repair.value])
    probability = float(predictive.compute_probability(np.zeros(1, int), value)[0])
    row_odds = min(
        probability / float(predictive.compute_marginal_probability(value)[0]), probability / max(1 - probability, 1e-6)
    )
    return RepairSupport(repair.kind, rule, spelling_odds, max(row_odds, 1.0))


def compute_limits(scorer: CellScorer, supports: dict[tuple[int, int], RepairSupport]) -> list[tuple[float, float]]:
    """For each (row, column) of `supports`, bounds on the probability that it is wrong and on its repair's share."""
    rows = np.array([row for row, _ in supports], int)
    is_new, singleton_rates = _find_new_values(scorer, rows)
    explained_cells = {cell for cell, support in supports.items() if support.is_explained}
    values, limits = scorer.observed.aligned.cells.values, []
    formula_limits, is_violated = _test_formulas(scorer, rows)
    for index, ((row, j), support) in enumerate(supports.items()):
        max_probability = 1.0
        if support.kind not in FORMAT_ERROR_KINDS:
            new_columns = [k for k in np.flatnonzero(is_new[index]).tolist() if (row, k) not in explained_cells]
            if is_in_exception_group(scorer.verifier.exception_groups, values[row], j):
                is_well_formed = support.rule is not None and support.spelling_odds is None
                max_probability = MAX_UNFLAGGED_PROBABILITY if is_well_formed else AMBIGUOUS_PROBABILITY
            else:
                max_probability = float(formula_limits[index, j])
                if not (is_violated[index, j] or isinstance(support.rule, FormulaRule)):  # a new entity obeys formulas
                    entity_limit = _compute_new_entity_limit(scorer, j, support, new_columns, singleton_rates)
                    max_probability = min(max_probability, entity_limit)
        limits.append((max_probability, _compute_max_share(scorer, row, j, support)))
    return limits


def _compute_max_share(scorer: CellScorer, row: int, j: int, support: RepairSupport) -> float:
    """Return an upper bound on the probability of the repair, given that the cell is wrong."""
    if support.spelling_odds is not None:
        return 1 - 1 / (1 + support.spelling_odds * support.row_odds)
    if isinstance(support.rule, LookupRule) and support.kind not in FORMAT_ERROR_KINDS:
        return compute_entry_agreement(support.rule, scorer.filtered_cells.values[row], j)
    # The experts' likeliest value is only a guess, and a blank on which a rule relies may be a gap itself.
    is_guess = support.rule is None or isinstance(support.rule, EmptyIfRule)
    return MAX_UNCONFIRMED_SHARE if is_guess and support.kind in UNSPECIFIC_ERROR_KINDS else support.max_share


def _test_formulas(scorer: CellScorer, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return bounds on the cells' error probabilities, and the terms of violated formulas; both (n_rows, n_columns).

    A bound is below 1 where a formula confirms several extreme cells. The filter masks such cells, so they were scored
    without the formula. Its result follows from the operands.
    """
    cells, is_masked = scorer.observed.aligned.cells[rows], scorer.filtered_cells[rows].masked
    limits, is_violated = np.ones(cells.values.shape), np.zeros(cells.values.shape, bool)
    for rule in scorer.verifier.rules:
        if isinstance(rule, FormulaRule):
            confirmed = np.flatnonzero(rule.test_rows(cells.values)[0] & (is_masked[:, rule.columns].sum(1) > 1))
            limits[np.ix_(confirmed, np.array(rule.columns))] = AMBIGUOUS_PROBABILITY
            limits[confirmed, rule.columns[0]] = MAX_UNFLAGGED_PROBABILITY
            is_violated[:, rule.columns] |= rule.find_violations(cells)[:, None]
    return limits, is_violated


def _find_new_values(scorer: CellScorer, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which cells of `rows` hold a level or look-up value that no other training row had, (n_rows, n_columns).

    Also returns the share of such cells in each column at fit, (n_columns,).
    """
    is_new, singleton_rates = np.zeros((len(rows), len(scorer.error_models)), bool), np.ones(len(scorer.error_models))
    lookup_columns = {j for rule in scorer.verifier.rules if isinstance(rule, LookupRule) for j in rule.columns}
    for j, error_model in enumerate(scorer.error_models):
        marginal, values = scorer.verifier.univariate_filter.marginals.get(j), error_model.values[rows]
        if marginal is None:
            is_new[:, j], singleton_rates[j] = error_model.is_unseen[rows], error_model.p_unseen
        elif j in lookup_columns:
            is_new[:, j] = ~np.isnan(values) & (marginal.count_repeats(np.nan_to_num(values)) == 0)
            singleton_rates[j] = 1 - (marginal.repeat_counts + 1).sum() / marginal.cell_count
    return is_new, singleton_rates


def _compute_new_entity_limit(
    scorer: CellScorer, j: int, support: RepairSupport, new_columns: list[int], singleton_rates: np.ndarray
) -> float:
    """Return a bound on the error probability, below 1 if the row's other new values suggest an unseen entity."""
    others = set(new_columns) - {j}
    # A slip that turns the rule's value into the cell's would be a coincidence for a new entity.
    is_slip = support.rule is not None and ErrorKind.TENFOLD <= support.kind <= ErrorKind.DIGITS_SWAPPED
    if not others or support.is_explained or is_slip:
        return 1.0
    lookups = get_lookups(scorer.verifier.rules, j)
    unexpected = {k for k in others if singleton_rates[k] < MAX_SINGLETON_RATE}
    if j in new_columns:
        linked = others & {get_other_column(rule, j) for rule in lookups}
        if linked & unexpected:  # a new code with a new description would take two errors
            return MAX_UNFLAGGED_PROBABILITY
        return AMBIGUOUS_PROBABILITY if unexpected or linked else 1.0
    keys = {get_other_column(rule, j) for rule in lookups if is_determined(rule, j)}
    is_new = support.kind in (ErrorKind.MISFIT, ErrorKind.RULE) and (len(unexpected) > 1 or unexpected & keys)
    return AMBIGUOUS_PROBABILITY if is_new else 1.0
