"""Find the columns of a batch that do not conform to the reference, and name the cause of each.

Faults that the cells themselves show are found first. The others are hypotheses about how a column was changed. The
one with the highest likelihood is accepted and its cells are masked, so that it does not also implicate the columns
that depend on it. That is repeated until no hypothesis remains.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtrc

from itp.tasks.explain import format_cell, join_phrases, quote_text
from itp.tasks.verify.batch_scores import (
    MIN_EVIDENCE,
    Batch,
    ColumnFit,
    is_significantly_negative,
)
from itp.tasks.verify.placement_faults import (
    Hypothesis,
    describe_swap,
    find_misaligned,
    find_shift,
    find_swaps,
    is_readable_as,
)
from itp.tasks.verify.profile import ReferenceProfile
from itp.tasks.verify.report import ColumnFinding
from itp.tasks.verify.unit_faults import (
    CERTAIN,
    DOUBTFUL,
    MIN_GAIN,
    PROBABLE,
    find_unit_fault,
)
from itp.tasks.verify.univariate import ObservedTable
from itp.tasks.verify.verifier import Verifier

MIN_BATCH_ROWS, MIN_AFFECTED_CELLS = 20, 10  # fewer are reported as cells
MIN_EXCESS_SHARE = 0.1  # of the rows, by which blanks, unknown texts or one value must exceed their expected share
MAX_P_VALUE = 1e-6
MAX_ROUNDS = 12
MAX_RECODED_LEVELS = 300
MAX_SPIKE_LIFT = 0.7  # a value that suits its rows better, such as a flat fare, is no default
MAX_LISTED_LEVELS = 4


def find_column_faults(verifier: Verifier, profile: ReferenceProfile, observed: ObservedTable) -> list[ColumnFinding]:
    extra_labels = observed.rows.frame.columns.delete(list(observed.frame_indices.values()))
    findings = list(describe_absent_and_extra(observed.aligned.absent_columns, extra_labels))
    findings += _find_blank_texts(profile, observed)
    if not verifier.engines or (~observed.rows.totals).sum() < MIN_BATCH_ROWS:
        return findings
    batch = Batch(verifier, observed, profile)

    def accept(accepted: list[ColumnFinding]) -> None:
        findings.extend(accepted)
        affected = select_affected_cells(accepted, observed)[batch.rows]
        batch.mask_cells(affected[:, [observed.frame_indices.get(column.name, 0) for column in batch.columns]])

    def get_pending() -> list[int]:
        reported = {finding.column for finding in findings}
        return [j for j, label in enumerate(batch.labels) if label not in reported]

    unparsed = [j for j in get_pending() if _has_excess_unparsed(batch, j)]
    for j, k in combinations(unparsed, 2):
        if {j, k} <= set(get_pending()) and all(is_readable_as(batch, *pair) for pair in ((j, k), (k, j))):
            accept(describe_swap(batch, j, k, CERTAIN))
    for j in sorted(set(unparsed) & set(get_pending())):
        finding = _describe_unparsed(batch, j)
        # The reference shows that later rows belong to new groups, such as the next city of a table sorted by city.
        if batch.columns[j].name not in profile.grouping_names or finding.repair_probability > DOUBTFUL:
            accept([finding])
    accept(list(_find_changed_blanks(batch, get_pending())))
    for _ in range(MAX_ROUNDS):
        fits = batch.fit_all_columns()
        fits = {j: fits[j] for j in get_pending() if j in fits and len(fits[j].rows) >= MIN_BATCH_ROWS}
        if not (hypothesis := _select_hypothesis(batch, fits)):
            break
        accept(hypothesis[1])
    return _refit_conversions(batch, findings)


def select_affected_cells(findings: list[ColumnFinding], observed: ObservedTable) -> np.ndarray:
    """Return the mask of the cells that `findings` explain, in the shape of the rows."""
    rows, aligned = observed.rows, observed.aligned
    affected = np.zeros(rows.frame.shape, bool)
    for finding in findings:
        if finding.kind in ("absent", "extra", "fewer_blanks"):
            continue
        index = list(rows.frame.columns).index(finding.column)
        if finding.kind == "blanks":
            affected[:, index] = rows.raw_columns[index].blank
            continue
        j = aligned.names.index(finding.column)
        if finding.kind == "default":
            affected[:, index] = aligned.cells.values[:, j] == finding.default_value
        elif finding.kind in ("recoded", "new_levels", "unreadable"):
            texts = pd.Series(aligned.read_texts(observed.schema.modelled[j].name))
            affected[:, index] = aligned.unparsed_mask[:, j] | texts.isin(list(finding.level_by_text))
        else:
            affected[:, index] = True
    return affected & ~rows.totals[:, None]


def describe_absent_and_extra(
    absent_names: Iterable[object], extra_labels: Iterable[object]
) -> Iterator[ColumnFinding]:
    for name in absent_names:
        yield ColumnFinding(name, "absent", 1.0, f"the column {name} is absent", "restore it, or use recover")
    for label in extra_labels:
        reason = f"the column {label} is not in the reference, so it was not checked"
        yield ColumnFinding(label, "extra", 1.0, reason, "remove it, or fit a model that has it")


def _is_excess(count: int, row_count: int, expected_share: float) -> bool:
    """Whether `count` of `row_count` is substantially and significantly more than `expected_share`."""
    return bool(
        count >= MIN_AFFECTED_CELLS
        and count / row_count >= expected_share + MIN_EXCESS_SHARE * min(1, 0.5 + 10 * expected_share)
        and bdtrc(count - 1, row_count, min(expected_share + 0.005, 1)) < MAX_P_VALUE
    )


def _describe_blanks(label: object, share: float, expected_share: float) -> ColumnFinding:
    extent = "entirely blank" if share == 1 else f"blank in {share:.0%} of the rows"
    reason = f"{label} is {extent}, against {expected_share:.0%} of such rows in the reference"
    if share > expected_share:
        return ColumnFinding(label, "blanks", CERTAIN, reason, "restore the values, or use fill")
    return ColumnFinding(label, "fewer_blanks", PROBABLE, reason, "check whether its blanks were filled")


def _find_blank_texts(profile: ReferenceProfile, observed: ObservedTable) -> Iterator[ColumnFinding]:
    """No model explains the blanks of an id or a text, so only a column that was nearly complete is tested."""
    for column in observed.passthrough_columns:
        expected, is_checked = profile.blank_ranges.get(column.name, (0, 1))[1], observed.unmasked[column.name]
        count = int((observed.get_raw_column(column).blank & is_checked).sum())
        if expected < MIN_EXCESS_SHARE and _is_excess(count, int(is_checked.sum()), 3 * expected):
            label = observed.rows.frame.columns[observed.frame_indices[column.name]]
            yield _describe_blanks(label, count / is_checked.sum(), expected)


def _find_changed_blanks(batch: Batch, indices: list[int]) -> Iterator[ColumnFinding]:
    """Test the share of blanks against both the reference's and the one that the other columns predict."""
    is_known, empty = ~batch.cells.masked, batch.cells.empty

    def is_changed(j: int, expected: float) -> int:
        count, row_count = int(empty[:, j].sum()), int(is_known[:, j].sum())
        is_lower = count < 0.2 * expected * row_count and _is_excess(row_count - count, row_count, 1 - expected)
        return _is_excess(count, row_count, expected + 0.2 * expected * (1 - expected)) - is_lower

    changed = {}
    for j in indices:
        share = batch.verifier.engines[0].binnings[j].empty_fraction
        low, high = batch.profile.blank_ranges.get(batch.columns[j].name, (share, share))
        if (direction := is_changed(j, low)) and direction == is_changed(j, high):
            changed[j] = direction
    for j, fit in (batch.fit_columns([list(changed)]) if changed else {}).items():
        expected = float(fit.predictive.p_empty[is_known[:, j]].mean())
        if is_changed(j, expected) == changed[j]:
            yield _describe_blanks(batch.labels[j], float(empty[is_known[:, j], j].mean()), expected)


def _has_excess_unparsed(batch: Batch, j: int) -> bool:
    is_unparsed, column = batch.observed.aligned.unparsed_mask[batch.rows, j], batch.columns[j]
    row_count, count = int((is_unparsed | ~np.isnan(batch.cells.values[:, j])).sum()), int(is_unparsed.sum())
    if count < MIN_AFFECTED_CELLS:
        return False
    counts = batch.verifier.univariate_filter.level_counts.get(j, np.zeros(1))
    expected = max(batch.profile.unknown_shares.get(column.name, 0.0), (counts == 1).sum() / max(counts.sum(), 1))
    # Scattered typos and placeholders are findings of their cells, each with its own repair.
    text_counts = pd.Series(batch.observed.aligned.read_texts(column.name)[batch.rows][is_unparsed]).value_counts()
    if 2 * count < row_count:
        count = int(text_counts[text_counts >= MIN_AFFECTED_CELLS].sum()) if column.level_count else 0
    return _is_excess(count, row_count, min(3 * expected, (1 + expected) / 2))


def _describe_unparsed(batch: Batch, j: int) -> ColumnFinding:
    column, label = batch.columns[j], batch.labels[j]
    is_unparsed = batch.observed.aligned.unparsed_mask[batch.rows, j]
    texts = np.where(is_unparsed, batch.observed.aligned.read_texts(column.name)[batch.rows], np.array(None))
    counts, share = pd.Series(texts).value_counts(), f"{is_unparsed.mean():.0%} of the rows"
    if not column.level_count:
        reason = f"{label} is not a {column.kind} in {share}, as in {quote_text(counts.index[0])}"
        return ColumnFinding(label, "unreadable", CERTAIN, reason, "write it in the reference's notation")
    spelled = {text: column.encode_one(text) for text in counts.index}
    if not np.isnan(list(spelled.values())).any():
        return _describe_recoding(batch, j, spelled, CERTAIN)
    fit = batch.fit_columns([[j]])[j]
    vanished = np.setdiff1d(np.arange(column.level_count), fit.values)[:MAX_RECODED_LEVELS]
    frequent = counts.index[counts >= 0.02 * counts.iloc[0]]
    if len(frequent) <= len(vanished) and (len(frequent) > 1 or len(fit.rows) >= MIN_AFFECTED_CELLS):
        texts = np.where(pd.Series(texts).isin(frequent), texts, np.array(None))
        mapping, log_lifts, probabilities = _match_levels(fit, texts, vanished)
        # After a recoding, the new texts account for the frequent levels that have disappeared.
        mapped_share, vanished_share = (
            fit.predictive.compute_marginal_probability(np.array(levels, float)).sum()
            for levels in (list(mapping.values()), vanished)
        )
        is_complete = mapped_share > max(0.8 * vanished_share, 0.4 * is_unparsed.mean())
        if is_complete and not is_significantly_negative(log_lifts):
            is_clear = probabilities.min() > 0.7 and log_lifts.sum() > max(MIN_EVIDENCE, 0.05 * len(log_lifts))
            return _describe_recoding(batch, j, mapping, 0.95 if is_clear else DOUBTFUL)
    reason = f"{label} has levels that the reference lacks in {share}: {_list_items([*map(quote_text, counts.index)])}"
    return ColumnFinding(label, "new_levels", CERTAIN, reason, "correct them, or fit a model that has them")


def _match_levels(
    fit: ColumnFit, texts: np.ndarray, levels: np.ndarray
) -> tuple[dict[str, float], np.ndarray, np.ndarray]:
    """Assign one of `levels` to each distinct text, by maximum likelihood. `texts` is None in the rows to ignore.

    Also returns each row's log lift after the assignment, and each text's mean probability of its level.
    """
    rows = np.flatnonzero(pd.notna(texts))
    codes, distinct = pd.factorize(texts[rows])
    log_lifts = fit.compute_log_lifts(np.tile(levels, len(rows)).astype(float), rows.repeat(len(levels)))
    log_lifts = log_lifts.reshape(len(rows), len(levels))
    log_probabilities = log_lifts + np.log(fit.predictive.compute_marginal_probability(levels.astype(float)))
    _, assigned = linear_sum_assignment(pd.DataFrame(log_probabilities).groupby(codes).sum(), maximize=True)
    cells = np.arange(len(rows)), assigned[codes]
    probabilities = np.bincount(codes, np.exp(log_probabilities[cells])) / np.bincount(codes)
    return dict(zip(distinct, levels[assigned].astype(float).tolist(), strict=True)), log_lifts[cells], probabilities


def _describe_recoding(batch: Batch, j: int, mapping: dict[str, float], confidence: float) -> ColumnFinding:
    pairs = [(quote_text(text), format_cell(batch.columns[j], level)) for text, level in mapping.items()]
    verb = "stands for" if confidence > DOUBTFUL else "may stand for"
    reason = f"{batch.labels[j]} is recoded: {_list_items([f'{new} {verb} {old}' for new, old in pairs])}"
    repair = f"replace {_list_items([f'{new} with {old}' for new, old in pairs])}"
    return ColumnFinding(batch.labels[j], "recoded", CERTAIN, reason, repair, confidence, level_by_text=mapping)


def _list_items(items: list[str]) -> str:
    rest = len(items) - MAX_LISTED_LEVELS
    return join_phrases([*items[:MAX_LISTED_LEVELS], *[f"{rest:,} more"] * (rest > 0)])


def _select_hypothesis(batch: Batch, fits: dict[int, ColumnFit]) -> Hypothesis | None:
    """A wrong column also makes its dependants look misaligned, so misalignment is tested last."""
    # A column that groups the rows, such as a month, has too few runs in a batch to show that it is misplaced.
    varying = {
        j: fit
        for j, fit in fits.items()
        if batch.columns[j].name not in batch.profile.clustered_names or np.diff(fit.values).astype(bool).mean() > 0.1
    }
    hypotheses = list(find_swaps(batch, varying))
    swapped = {finding.column for _, findings in hypotheses for finding in findings}
    for j, fit in fits.items():
        for test in (find_unit_fault, _find_exchanged_levels, find_shift):
            if result := test(batch, j, fit):
                hypotheses.append((result[0], [result[1]]))
        is_clustered = batch.columns[j].name in batch.profile.clustered_names
        # The other column's most frequent value would look like a default.
        if batch.labels[j] not in swapped and (result := _find_default(batch, j, fit, is_clustered)):
            hypotheses.append((result[0], [result[1]]))
    return max(hypotheses, key=lambda hypothesis: hypothesis[0]) if hypotheses else find_misaligned(batch, varying)


def _refit_conversions(batch: Batch, findings: list[ColumnFinding]) -> list[ColumnFinding]:
    """Estimate each factor again, as the faults that were found after it may have biased its predictions."""
    for index, finding in enumerate(findings[:-1]):
        if finding.convert:
            j = batch.labels.index(finding.column)
            fit = ColumnFit(batch.fit_columns([[j]])[j].predictive, batch.observed.aligned.cells.values[batch.rows, j])
            result = find_unit_fault(batch, j, fit)
            findings[index] = result[1] if result else replace(finding, repair_probability=DOUBTFUL)
    return findings


def _find_exchanged_levels(batch: Batch, j: int, fit: ColumnFit) -> tuple[float, ColumnFinding] | None:
    column = batch.columns[j]
    if not (1 < len(np.unique(fit.values)) <= column.level_count <= 20 and is_significantly_negative(fit.log_lifts)):
        return None
    texts = np.full(len(batch.rows), None)
    texts[fit.rows] = batch.observed.aligned.read_texts(column.name)[batch.rows[fit.rows]]
    if len(set(texts[fit.rows])) > column.level_count:
        return None
    mapping, log_lifts, probabilities = _match_levels(fit, texts, np.arange(column.level_count))
    # A prediction that is biased in every row would also favour an exchange, but not in one row more than in another.
    levels = pd.Series(texts[fit.rows]).map(mapping).to_numpy()
    contrasts = log_lifts - fit.compute_log_lifts(levels, np.random.default_rng(0).permutation(fit.rows))
    if not (is_significantly_negative(-log_lifts) and is_significantly_negative(-contrasts)):
        return None
    mapping = {text: level for text, level in mapping.items() if column.encode_one(text) != level}
    finding = _describe_recoding(batch, j, mapping, PROBABLE if probabilities.min() > 0.7 else DOUBTFUL)
    return float(log_lifts.sum() - fit.log_lifts.sum()), finding


def _find_default(batch: Batch, j: int, fit: ColumnFit, is_clustered: bool) -> tuple[float, ColumnFinding] | None:
    """Test whether the most frequent value replaced real ones. In a selection, it would suit its rows."""
    distinct, counts = np.unique(fit.values, return_counts=True)
    shares = fit.predictive.compute_marginal_probability(distinct)
    excess_shares = counts / counts.sum() - shares
    index = int(excess_shares.argmax())
    # In a narrow part of the population several values gain, and in a new period the grouping column changes.
    is_period = is_clustered and (batch.columns[j].kind != "category" or shares[index] < 0.05) and len(distinct) < 4
    is_period |= batch.columns[j].name in batch.profile.grouping_names
    is_ceiling = distinct[index] == batch.get_range(j)[1] and shares[index] > 0.01 and len(distinct) > 10
    if is_period or is_ceiling or (excess_shares > excess_shares[index] / 4).sum() > 1:
        return None
    value, count, row_count = distinct[index], int(counts[index]), len(fit.rows)
    probabilities = np.exp(fit.compute_log_lifts(np.full(row_count, value))) * shares[index]
    probabilities, is_value = np.clip(probabilities, 1e-6, 1), fit.values == value
    expected = float(probabilities.mean())
    if not _is_excess(count, row_count, max(expected, shares[index])) and (
        count < row_count or bdtrc(count - 1, row_count, max(expected, shares[index])) > MAX_P_VALUE
    ):
        return None
    # Batches are seldom selected by the exact value of a measurement, unless the reference is grouped by it.
    is_measured = batch.columns[j].kind == "number" and not is_clustered
    is_spike = shares[index] < 0.1 and count > 5 * expected * row_count and len(distinct) > 10
    max_lift = MAX_SPIKE_LIFT if is_spike else MIN_GAIN
    is_spike = is_measured and (is_spike or count == row_count) and fit.log_lifts[is_value].mean() < max_lift
    if not (is_spike or is_significantly_negative(fit.log_lifts[is_value])):
        return None
    rate = min((count / row_count - expected) / max(1 - expected, 1e-9), 1 - 1e-9)
    gain = np.log(1 - rate + rate * is_value / probabilities).sum()
    extent = "every row" if count == len(batch.rows) else f"{count / len(batch.rows):.0%} of the rows"
    reason = (
        f"{batch.labels[j]} is {format_cell(batch.get_display_column(j), value)} in {extent}, against {expected:.0%} "
        "of such rows in the reference; a default may have replaced the real values"
    )
    probability = CERTAIN if is_significantly_negative(fit.log_lifts[is_value]) else PROBABLE
    repair = "restore the values, or mark this one as missing and use fill"
    return float(gain), ColumnFinding(batch.labels[j], "default", probability, reason, repair, default_value=value)
