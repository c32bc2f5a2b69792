"""Conflicts between the rows that share a key, and blanks that those rows fill.

The rows of one key value are either *constant* (one true value, of which each cell is a copy with some error rate) or
*free* (draws from a Dirichlet process, in which several values are legitimate). The share of constant groups, the
error rate and the concentration are fitted for each pair of columns, so a key that only often determines a column
flags few cells.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from rapidfuzz.distance import OSA
from rapidfuzz.process import extractOne
from scipy.special import expit, gammaln, logit, softmax

from itp.engine.rules.base import format_support
from itp.tasks.verify.error_kinds import MAX_UNCONFIRMED_SHARE, FindingKind
from itp.tasks.verify.frequent.sources import count_repeated_reports, find_source_column, weigh_reports
from itp.tasks.verify.frequent.table import (
    BLANK,
    SUSPECT,
    CodedColumn,
    Suspect,
    measure_association,
)
from itp.tasks.verify.frequent.votes import Votes
from itp.tasks.verify.spelling import is_unrelated_repair

MIN_REPEATED_KEYS, MIN_REPEATED_SHARE = 3, 0.2  # key values in several rows, and the share of the rows that they hold
MIN_PAIR_COUNT, MAX_PAIR_COUNT = 20, 500  # pairs of rows with the same key, from which agreement is estimated
MIN_AGREEMENT = 0.3  # beyond chance: what remains if 45% of the cells are wrong
MAX_KEYS_PER_COLUMN = 3
MAX_FIT_GROUPS = 1000
ERROR_RATES = np.array([0.002, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.4])
CONCENTRATIONS = np.array([1.5, 5.0, 30.0])
PRIOR_GROUP_COUNTS = np.array([0.5, *[0.05] * len(CONCENTRATIONS)])
EM_ITERATIONS = 30
MAX_INEXACT_ERROR_RATE = 0.08
RATE_PENALTY = 25.0  # the exponential prior of the error rate
MIN_CONSTANT_SHARE, MIN_EXACT_SHARE, MIN_NUMBER_SHARE = 0.3, 0.85, 0.93  # of the keys
# Among few values, groups are constant by chance, and frequent deviations fit a habit (a customer who usually pays by
# card) as well as they fit errors. Such a dependency must be exact, and its deviations rare.
MAX_CHANCE_AGREEMENT, MAX_HABIT_ERROR_RATE = 0.15, 0.04
MIN_NUMBER_AGREEMENT = 0.6  # for a whole number as the key, which may be a quantity and not a code
MAX_BLANK_SHARE, MAX_BLANK_ASSOCIATION = 0.5, 0.5
MIN_REPORT_COLUMNS = 2
MIN_PROBABILITY = 0.5
EVIDENCE_SMOOTHING = 5.0  # in rows
# In log odds. The key's own rows supply most of the evidence for their consensus, so it is discounted and capped.
EVIDENCE_DISCOUNT, MAX_EVIDENCE = 0.75, 0.25
MIN_DOMINANT_SHARE = 0.75  # of a free group's rows, from which a value that occurs once in it may be an error
MAX_MISSPELLING_COUNT, RESPELLING_SHARE = 3, 0.5


@dataclass
class Dependency:
    """The consensus of each key value on `target`. The arrays are (n_rows,)."""

    key: CodedColumn
    target: CodedColumn
    votes: Votes
    p_wrong: np.ndarray  # 0 for a cell that has no value
    p_consensus: np.ndarray  # that the row's group is constant, and that its likeliest value is the true one
    consensus: np.ndarray  # the index of that value in `votes`, or -1
    constant_share: float  # of the keys
    source: CodedColumn | None = None

    @property
    def is_exact(self) -> bool:
        return self.constant_share >= MIN_EXACT_SHARE


def find_conflicts(columns: list[CodedColumn]) -> Iterator[Suspect]:
    """Yield the cells that contradict their key's consensus, and the blank or suspect cells that it fills."""
    rows = _select_independent_rows(columns)
    agreements = _measure_agreements(columns, rows)
    dependencies = _fit_report_dependencies(columns, agreements)
    for target in columns if not dependencies else ():
        keys = sorted(
            (key for key in agreements if target in agreements[key]), key=lambda key: -agreements[key][target]
        )
        fitted = (_fit_dependency(key, target, rows) for key in keys[:MAX_KEYS_PER_COLUMN])
        dependencies += filter(None, fitted)
    for target in dict.fromkeys(dependency.target for dependency in dependencies):
        yield from _build_suspects(target, dependencies, columns)


def _select_independent_rows(columns: list[CodedColumn]) -> np.ndarray:
    """Return the rows without their duplicates, which agree on every column whether or not it has a key."""
    hashes = np.zeros(len(columns[0].codes), np.uint64)
    for column in columns:
        if column.column.kind != "id":
            hashes = hashes * np.uint64(1_000_003) ^ pd.util.hash_array(column.codes)
    is_first = ~pd.Series(hashes).duplicated().to_numpy()
    return np.flatnonzero(is_first | (is_first.mean() < 0.5))  # in a table of a few categories, repeats are natural


def _measure_agreements(columns: list[CodedColumn], rows: np.ndarray) -> dict[CodedColumn, dict[CodedColumn, float]]:
    """For each key, return the columns on which two rows with the same key agree beyond chance, with Cohen's kappa."""
    rows = np.random.default_rng(0).permutation(rows)
    codes = np.column_stack([column.codes[rows] for column in columns]).astype(np.int32)
    counts = [np.bincount(column[column >= 0]) for column in codes.T]
    chance = np.array([(count * (count - 1.0)).sum() / max(count.sum() * (count.sum() - 1.0), 1) for count in counts])
    agreements = {}
    for index, (key, count) in enumerate(zip(columns, counts, strict=True)):
        if key.numbers is not None and (key.column.kind != "number" or key.column.step < 1):
            continue  # a measurement does not name an entity
        if (count > 1).sum() < MIN_REPEATED_KEYS or count[count > 1].sum() < MIN_REPEATED_SHARE * len(rows):
            continue
        order = np.argsort(codes[:, index] if key.numbers is None else key.numbers[rows], kind="stable")
        order = order[codes[order, index] >= 0]
        is_same_key = np.diff(codes[order, index]) == 0
        agreement, pair_counts = _compare_rows(codes, order, is_same_key)
        baseline = chance
        if key.numbers is not None:  # a quantity's next value predicts nearly as well as the value itself
            baseline = np.maximum(chance, _compare_rows(codes, order, ~is_same_key)[0])
        kappa = (agreement - baseline) / (1.0001 - baseline)
        standard_error = np.sqrt(baseline / (1.0001 - baseline) / np.maximum(pair_counts, 1))
        min_agreement = MIN_AGREEMENT if key.numbers is None else MIN_NUMBER_AGREEMENT
        is_dependent = (kappa - 2 * standard_error >= min_agreement) & (pair_counts * (1 - baseline) >= MIN_PAIR_COUNT)
        is_dependent[index] = False
        agreements[key] = {columns[j]: float(kappa[j]) for j in np.flatnonzero(is_dependent).tolist()}
    return agreements


def _compare_rows(codes: np.ndarray, order: np.ndarray, is_selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compare the selected pairs of consecutive rows in `order`. Return each column's agreement and pair count."""
    starts = np.flatnonzero(is_selected)
    starts = starts[:: len(starts) // MAX_PAIR_COUNT + 1]
    first, second = codes[order[starts]], codes[order[starts + 1]]
    is_tested = (first >= 0) & (second >= 0)
    return ((first == second) & is_tested).sum(0) / np.maximum(is_tested.sum(0), 1), is_tested.sum(0)


def _fit_report_dependencies(
    columns: list[CodedColumn], agreements: dict[CodedColumn, dict[CodedColumn, float]]
) -> list[Dependency]:
    """Return the dependencies of a table in which several sources report on the same entities, or else none.

    In such a table, no column but the source and a row id varies freely within an entity. Each disagreement is
    therefore an error, even where most sources are wrong. An attribute can pass for the key, but it
    merges some entities or splits others, so the key has the fewest repeated reports, and then the fewest values.
    """
    varying = [column for column in columns if 1 < np.count_nonzero(column.count_codes()) < (column.codes >= 0).sum()]
    is_measured = any(
        column not in varying and column.column.kind != "id" and column.code_count > 1 for column in columns
    )
    candidates = []
    for key, targets in agreements.items() if not is_measured else ():
        others = [column for column in varying if column is not key and column not in targets]
        if len(targets) >= MIN_REPORT_COLUMNS and (source := find_source_column(key, others)):
            candidates.append((key, source))
    if not candidates:
        return []
    key, source = min(candidates, key=lambda pair: (count_repeated_reports(*pair), pair[0].code_count))
    all_votes = [Votes.from_codes(key.codes, target.codes) for target in agreements[key]]
    return [
        _build_dependency(key, target, votes, p_true, np.ones(votes.group_count), 1.0, source)
        for target, votes, p_true in zip(agreements[key], all_votes, weigh_reports(source, all_votes), strict=True)
    ]


def _fit_dependency(key: CodedColumn, target: CodedColumn, rows: np.ndarray) -> Dependency | None:
    independent = Votes.from_codes(key.codes[rows], target.codes[rows])
    groups = np.flatnonzero(independent.group_sizes > 1)
    sample = independent.select_groups(groups[:: len(groups) // MAX_FIT_GROUPS + 1])
    all_weights, fits = _fit_mixtures(sample)
    # Many deviations are errors only if nearly every key is constant. Otherwise they are the column's own variation.
    is_variation = (ERROR_RATES > MAX_INEXACT_ERROR_RATE) & (all_weights[:, 0] < MIN_EXACT_SHARE)
    fits = np.where(is_variation, -np.inf, fits - RATE_PENALTY * ERROR_RATES)
    error_rate, weights = ERROR_RATES[fits.argmax()], all_weights[fits.argmax()]
    counts = target.count_codes()
    is_diverse = ((counts / counts.sum()) ** 2).sum() <= MAX_CHANCE_AGREEMENT
    if error_rate > MAX_HABIT_ERROR_RATE and not is_diverse:
        return None
    if key.numbers is None:
        min_share = MIN_CONSTANT_SHARE if is_diverse else MIN_EXACT_SHARE
    else:  # two quantities that are often equal would pass for a key and its attribute
        min_share = MIN_CONSTANT_SHARE if is_diverse and target.numbers is None else MIN_NUMBER_SHARE
    if weights[0] < min_share:
        return None
    votes = Votes.from_codes(key.codes, target.codes)
    constant, p_true = _compute_constant_likelihoods(votes, error_rate)
    free = [_compute_free_likelihoods(votes, concentration) for concentration in CONCENTRATIONS]
    p_constant = softmax(np.array([constant, *free]) + np.log(weights)[:, None], 0)[0]
    dependency = _build_dependency(key, target, votes, p_true, p_constant, float(weights[0]))
    dependency.p_wrong += (1 - dependency.p_wrong) * _score_isolated_values(dependency, error_rate)
    return dependency


def _score_isolated_values(dependency: Dependency, error_rate: float) -> np.ndarray:
    """Return the probability that a cell is wrong if its group is free, (n_rows,).

    Errors also occur in a free group, and the larger it is, the rarer a legitimate new value becomes.
    """
    votes = dependency.votes
    sizes, supports = (
        np.append(votes.group_sizes, 1)[votes.row_groups],
        np.append(votes.counts, 0)[dependency.consensus],
    )
    is_isolated = (votes.count_row_votes() == 1) & (supports > 1) & (supports >= MIN_DOMINANT_SHARE * sizes)
    new_value_rate = CONCENTRATIONS[0] / (sizes - 1 + CONCENTRATIONS[0])
    return is_isolated * error_rate / (error_rate + new_value_rate)


def _fit_mixtures(votes: Votes) -> tuple[np.ndarray, np.ndarray]:
    """For each of `ERROR_RATES`, fit by EM the shares of constant groups and of each concentration.

    Returns the shares, (n_rates, 1 + n_concentrations), and the log likelihoods, (n_rates,).
    """
    free = [_compute_free_likelihoods(votes, concentration) for concentration in CONCENTRATIONS]
    logs = np.array([[_compute_constant_likelihoods(votes, rate)[0], *free] for rate in ERROR_RATES])
    offsets = logs.max(1, keepdims=True)
    likelihoods = np.exp(logs - offsets)
    weights = np.tile(PRIOR_GROUP_COUNTS / PRIOR_GROUP_COUNTS.sum(), (len(ERROR_RATES), 1))
    for _ in range(EM_ITERATIONS):
        totals = weights[:, None] @ likelihoods
        group_counts = weights * (likelihoods / totals).sum(2) + PRIOR_GROUP_COUNTS
        weights = group_counts / group_counts.sum(1, keepdims=True)
    return weights, (np.log(totals) + offsets).sum((1, 2))


def _compute_constant_likelihoods(votes: Votes, error_rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's log likelihood ratio against independent cells, and each value's probability of being true.

    A wrong cell is a draw from the column's marginal distribution.
    """
    log_weights = np.log(votes.frequencies) + votes.counts * np.log1p((1 / error_rate - 1) / votes.frequencies)
    log_totals, p_true = votes.normalize_weights(log_weights, 1 - votes.sum_by_group(votes.frequencies))
    return log_totals + votes.group_sizes * np.log(error_rate), p_true


def _compute_free_likelihoods(votes: Votes, concentration: float) -> np.ndarray:
    """Return each group's log likelihood ratio of a Dirichlet process against independent cells."""
    prior = concentration * votes.frequencies
    terms = gammaln(prior + votes.counts) - gammaln(prior) - votes.counts * np.log(votes.frequencies)
    return votes.sum_by_group(terms) + gammaln(concentration) - gammaln(concentration + votes.group_sizes)


def _build_dependency(
    key: CodedColumn,
    target: CodedColumn,
    votes: Votes,
    p_true: np.ndarray,
    p_constant: np.ndarray,
    constant_share: float,
    source: CodedColumn | None = None,
) -> Dependency:
    """`p_true` is given for each value of `votes`, and `p_constant` for each group."""
    consensus = np.append(votes.find_best_values(p_true), -1)[votes.row_groups]
    p_true, p_constant = np.append(p_true, 0), np.append(p_constant, 0)[votes.row_groups]
    deviates = (votes.row_values >= 0) & (votes.row_values != consensus)
    if not source:  # between two values with equal support, the prior alone must not decide
        deviates &= votes.count_row_votes() < np.append(votes.counts, 0)[consensus]
    p_wrong = deviates * p_constant * (1 - p_true[votes.row_values])
    return Dependency(key, target, votes, p_wrong, p_constant * p_true[consensus], consensus, constant_share, source)


def _weigh_conflicts(dependency: Dependency, dependencies: list[Dependency], columns: list[CodedColumn]) -> np.ndarray:
    """Return the probability that the target is wrong and not the key, (n_rows,)."""
    key, target = dependency.key, dependency.target
    if dependency.source:
        return dependency.p_wrong
    # The cell with more conflicts and fewer confirmations among its other dependencies is the wrong one.
    # A code and its description change together, so they count as one cell.
    exact = {(other.key, other.target) for other in dependencies if other.is_exact}
    twins = {
        other for each, other in exact if each is target and (other, target) in exact and (key, other) not in exact
    }
    balance = np.zeros(len(key.codes))
    for other in dependencies:
        pair = {other.key, other.target}
        if pair.isdisjoint(twins) and (sign := (target in pair) - (key in pair)):
            is_confirmed = (other.votes.row_values == other.consensus) & (other.votes.count_row_votes() > 1)
            balance += sign * (other.p_wrong - is_confirmed * other.p_consensus * (other.target is target or sign < 0))
    is_mutual = any(other.key is target and other.target is key for other in dependencies)
    p_wrong = dependency.p_wrong
    if not dependency.is_exact:
        others = [column for column in columns if column not in (key, target, *twins)]
        evidence = np.minimum(_measure_row_evidence(dependency, others) - EVIDENCE_DISCOUNT, MAX_EVIDENCE)
        p_wrong = expit(logit(p_wrong) + evidence)
    return p_wrong * expit(2 * balance + (0 if is_mutual else 3))


def _measure_row_evidence(dependency: Dependency, others: list[CodedColumn]) -> np.ndarray:
    """Return the log odds for the consensus against each cell, by the one of `others` that best predicts the target.

    A legitimate exception usually fits the rest of its row, and an error does not.
    """
    target, rows = dependency.target, np.flatnonzero(dependency.votes.row_values >= 0)
    own, consensus = target.codes[rows], dependency.votes.values[dependency.consensus[rows]]
    frequencies, evidence, max_gain = np.bincount(own) / len(own), np.zeros(len(target.codes)), 0.0
    for other in others:
        groups = other.bins[rows]
        pair_counts, sizes = pd.Series(groups * target.code_count + own).value_counts(), np.bincount(groups)[groups]
        own_lift, consensus_lift = (
            (pair_counts.reindex(groups * target.code_count + codes, fill_value=0).to_numpy() - (codes == own))
            / frequencies[codes]
            + EVIDENCE_SMOOTHING
            for codes in (own, consensus)
        )
        if (gain := float(np.log(own_lift / (sizes - 1 + EVIDENCE_SMOOTHING)).mean())) > max_gain:
            max_gain, evidence[rows] = gain, np.log(consensus_lift / own_lift)
    return evidence


def _build_suspects(
    target: CodedColumn, dependencies: list[Dependency], columns: list[CodedColumn]
) -> Iterator[Suspect]:
    own = [dependency for dependency in dependencies if dependency.target is target]
    is_blank, is_suspect = target.codes == BLANK, target.codes == SUSPECT
    fills_blanks = any(dependency.is_exact for dependency in own) and 0 < is_blank.mean() <= MAX_BLANK_SHARE
    if fills_blanks and not own[0].source:
        fills_blanks = measure_association(is_blank, columns, target) <= MAX_BLANK_ASSOCIATION
    is_gap = is_suspect | (is_blank & fills_blanks)
    probabilities = np.array(
        [
            np.where(is_gap, each.p_consensus * each.is_exact, _weigh_conflicts(each, dependencies, columns))
            for each in own
        ]
    )
    for row in np.flatnonzero(probabilities.max(0) > MIN_PROBABILITY).tolist():
        dependency = own[probabilities[:, row].argmax()]
        key, votes, index = dependency.key, dependency.votes, dependency.consensus[row]
        support, size = int(votes.counts[index]), int(votes.group_sizes[votes.groups[index]])
        value = target.get_value(votes.values[index])
        evidence = (
            f"{key.label} {key.format_value(key.get_value(key.codes[row]))} goes with "
            f"{target.format_value(value)} in {format_support(support, size)}"
        )
        if dependency.source and 2 * support <= size:
            evidence += f", which are the more reliable ones by {dependency.source.label}"
        reason = f"{target.describe_cell(row)}, but {evidence}"
        kind = FindingKind.BLANK if is_blank[row] else FindingKind.CONFLICT
        # Few rows cannot rule out a legitimate second value, however well the pair of columns agrees elsewhere.
        share = support / (size + is_gap[row]) * (1 if dependency.is_exact else dependency.constant_share)
        if not is_gap[row] and not dependency.source and (spelling := _find_usual_spelling(target, row, value)):
            value, share = spelling, RESPELLING_SHARE
            reason += f"; it looks like a typo of {target.format_value(value)}"
        may_be_exception = not (dependency.source or is_gap[row])
        share = min(share, MAX_UNCONFIRMED_SHARE) if may_be_exception else share
        suspect = target.build_suspect(row, kind, min(probabilities[:, row].max(), 0.99), reason, value, share)
        suspect.evidence, suspect.key, suspect.may_be_exception = evidence, key.label, may_be_exception
        yield suspect


def _find_usual_spelling(target: CodedColumn, row: int, consensus: object) -> str | None:
    """Return the frequent text of which the cell in `row` is a misspelling, if that is unrelated to `consensus`."""
    counts = target.count_codes()
    text = target.texts[target.codes[row]] if target.holds_texts else None
    if not text or counts[target.codes[row]] > MAX_MISSPELLING_COUNT:
        return None
    frequent = [target.texts[code] for code in np.flatnonzero(counts > 2 * counts[target.codes[row]]).tolist()]
    match = extractOne(text, frequent, scorer=OSA.normalized_similarity)
    return match[0] if match and is_unrelated_repair(text, match[0], str(consensus)) else None
