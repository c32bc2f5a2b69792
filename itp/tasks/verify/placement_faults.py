"""Detect values that are in the wrong column or the wrong row: swapped and misaligned columns."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from itp.columns.encoding import encode_column
from itp.tasks.verify.batch_scores import (
    MIN_EVIDENCE,
    Batch,
    ColumnFit,
    count_independent_rows,
    is_significantly_negative,
)
from itp.tasks.verify.report import ColumnFinding
from itp.tasks.verify.unit_faults import (
    CERTAIN,
    DOUBTFUL,
    MAX_CONTRADICTING_SHARE,
    MAX_GAIN,
    MIN_GAIN,
    PROBABLE,
)

MAX_SWAP_CANDIDATES = 8
MAX_SWAP_COLUMNS = 40  # that are compared with each other
MAX_DEPENDENCE = 0.3  # of the expected dependence on the other columns, that a misaligned column retains
MAX_LIFT_WITH_MASKED_COLUMNS = -1.0
MAX_SERIES_INDEPENDENCE = 0.25  # effective sample size per row of a smooth series
LAGS = (1, -1, 2, -2)

Hypothesis = tuple[float, list[ColumnFinding]]  # the log likelihood ratio against the unchanged batch


def _read_as(batch: Batch, j: int, k: int) -> np.ndarray:
    """Return the cells of column `k`, encoded as column `j`."""
    target, source = batch.columns[j], batch.columns[k]
    if type(target) is type(source) and not target.level_count:
        return batch.cells.values[:, k]
    raw, masked = batch.observed.aligned.get_raw_cells(source.name)
    return encode_column(target, raw, masked).values[batch.rows]


def is_readable_as(batch: Batch, j: int, k: int) -> bool:
    is_filled = ~batch.observed.get_raw_column(batch.columns[k]).blank[batch.rows]
    return bool((~np.isnan(_read_as(batch, j, k))).sum() >= max(0.8 * is_filled.sum(), 1))


def find_swaps(batch: Batch, fits: dict[int, ColumnFit]) -> Iterator[Hypothesis]:
    """Test the pairs of columns whose values suit each other's marginal distribution."""
    log_marginals = {j: batch.compute_log_marginal(j, fit.values).mean() for j, fit in fits.items()}
    indices = sorted(sorted(fits, key=lambda j: _rank_misfit(batch, j, fits[j]))[:MAX_SWAP_COLUMNS])
    candidates = []
    for j, k in combinations(indices, 2):
        if batch.columns[j].kind != batch.columns[k].kind:
            continue
        if batch.columns[j].level_count and not (is_readable_as(batch, j, k) and is_readable_as(batch, k, j)):
            continue
        swapped = {j: _read_as(batch, j, k), k: _read_as(batch, k, j)}
        if any(np.isnan(values).all() for values in swapped.values()):
            continue
        gain = sum(
            min(batch.compute_log_marginal(i, values[~np.isnan(values)]).mean() - log_marginals[i], MAX_GAIN)
            for i, values in swapped.items()
        )
        # The lifts bound what the swap can gain, as they do not become much higher than the model expects.
        deficit = sum(_compute_lift_deficit(fits[i]) for i in swapped)
        if gain + deficit > 2 * MIN_GAIN:
            candidates.append((gain + deficit, gain, swapped))
    for _, marginal_gain, swapped in sorted(candidates, key=lambda candidate: -candidate[0])[:MAX_SWAP_CANDIDATES]:
        (j, k), cells = swapped, batch.cells.copy()
        cells.values[:, j], cells.values[:, k] = swapped[j], swapped[k]
        cells.empty[:, [j, k]] = cells.empty[:, [k, j]]
        swapped_fits, gains = batch.fit_columns([[j], [k]], cells), np.zeros(len(batch.rows))
        for i in (j, k):
            gains[fits[i].rows] -= fits[i].log_lifts / 2
            gains[swapped_fits[i].rows] += swapped_fits[i].log_lifts / 2
        row_count = min(len(fits[j].rows), len(fits[k].rows))
        gain = gains.sum() + marginal_gain * row_count
        # The marginals alone could reflect a shifted population, so the rows must also fit no worse.
        is_better = is_significantly_negative(-gains) or (marginal_gain > 1 and gains.mean() > -MIN_GAIN)
        independent_count = count_independent_rows(gains, *([fits[j].values, fits[k].values] * bool(marginal_gain > 1)))
        is_consistent = not any(is_significantly_negative(fit.log_lifts) for fit in swapped_fits.values())
        if (
            is_better
            and (is_consistent or marginal_gain > 1)
            and gain / row_count > max(MIN_EVIDENCE / independent_count, MIN_GAIN)
        ):
            is_complete = np.mean(gains + marginal_gain < -2) <= MAX_CONTRADICTING_SHARE and is_consistent
            findings = describe_swap(batch, j, k, CERTAIN if is_complete and gain > row_count else DOUBTFUL)
            yield float(gain + (max(marginal_gain, 0) + MIN_GAIN) * row_count), findings


def _rank_misfit(batch: Batch, j: int, fit: ColumnFit) -> float:
    """Return a score that is low if the values are unusual for their rows or for their column."""
    typical = batch.compute_log_marginal(j, fit.compute_quantiles(0.5)).mean()
    return float(fit.log_lifts.mean() + batch.compute_log_marginal(j, fit.values).mean() - typical)


def _compute_lift_deficit(fit: ColumnFit) -> float:
    return max(float(fit.expected_log_lifts.mean() - fit.log_lifts.mean()), 0)


def describe_swap(batch: Batch, j: int, k: int, confidence: float) -> list[ColumnFinding]:
    labels, first, second = (batch.labels[j], batch.labels[k]), batch.columns[j], batch.columns[k]
    # A file's column of days would drop the times of day that the exchange moves into it.
    repair_probability = 0.0 if first.kind == second.kind == "date" and first.step != second.step else confidence
    reason = f"{labels[0]} and {labels[1]} are swapped: the values of each fit the other's column"
    return [
        ColumnFinding(label, "swapped", max(confidence, PROBABLE), reason, "exchange them", repair_probability, other)
        for label, other in (labels, labels[::-1])
    ]


def find_shift(batch: Batch, j: int, fit: ColumnFit) -> tuple[float, ColumnFinding] | None:
    """Test whether the values belong to a nearby row, from some row to the end."""
    if not is_significantly_negative(fit.log_lifts[len(fit.rows) * 3 // 4 :]):
        return None
    best = None
    for lag in LAGS:
        log_lifts = fit.compute_log_lifts(fit.values, np.clip(fit.rows - lag, 0, len(batch.rows) - 1))
        totals = (log_lifts - fit.log_lifts)[::-1].cumsum()[::-1]
        start = int(totals.argmax())
        if is_significantly_negative(-log_lifts[start:]) and (best is None or totals[start] > best[0]):
            best = float(totals[start]), lag, start
    if best is None:
        return None
    gain, lag, start = best
    share, distance = 1 - start / len(fit.rows), f"{abs(lag)} row{'s' * (abs(lag) > 1)}"
    extent = "each value" if share > 0.95 else f"in about the last {share:.0%} of the rows, each value"
    reason = f"{batch.labels[j]} is misaligned: {extent} fits {distance} {'above' if lag > 0 else 'below'} its own"
    repair = f"move those values {'up' if lag > 0 else 'down'} by {distance}"
    return gain, ColumnFinding(batch.labels[j], "misaligned", CERTAIN, reason, repair)


def find_misaligned(batch: Batch, fits: dict[int, ColumnFit]) -> Hypothesis | None:
    """Find a column whose values contradict their rows, and fit them no better than other rows."""
    # The engine is not calibrated for rows that lack a whole column, so it must then be contradicted more strongly.
    max_lift = MAX_LIFT_WITH_MASKED_COLUMNS * batch.cells.masked.all(0).any()
    suspects = [j for j, fit in fits.items() if fit.log_lifts.mean() < max_lift]
    suspects = [j for j in suspects if is_significantly_negative(fits[j].log_lifts) and _is_independent(fits[j])]
    suspects = [j for j in suspects if batch.columns[j].level_count or not _follows_row_order(batch, j, fits[j])]
    if not suspects:
        return None
    j, *others = sorted(suspects, key=lambda j: fits[j].log_lifts.sum())
    probability = CERTAIN
    # Of two columns that contradict each other, the correct one fits the remaining columns better.
    for k in others[:3]:
        pair = batch.fit_columns([[j, k]])
        margin = pair[k].log_lifts.sum() - pair[j].log_lifts.sum()
        j, probability = j if margin > 0 else k, probability if abs(margin) > 5 else 0.6
    reason = f"{batch.labels[j]} is misaligned: its values fit their own rows no better than other rows"
    repair = "restore its order; it may have been sorted or joined separately"
    return 0.0, [ColumnFinding(batch.labels[j], "misaligned", probability, reason, repair)]


def _follows_row_order(batch: Batch, j: int, fit: ColumnFit) -> bool:
    """Whether the values form a smooth but unsorted series, as they do in the reference or as their predictions do.

    Reordering a column would break or sort its series, so a poor fit then shows that the relation has drifted.
    """
    differences = np.diff(fit.values)
    is_sorted = differences.min() >= 0 or differences.max() <= 0
    is_drifting = batch.columns[j].name in batch.profile.drift_ranges
    count = count_independent_rows(fit.values) if is_drifting else fit.count_independent_values()
    return not is_sorted and count < MAX_SERIES_INDEPENDENCE * len(fit.rows)


def _is_independent(fit: ColumnFit) -> bool:
    other_rows = np.random.default_rng(0).permutation(fit.rows)
    observed = fit.log_lifts - fit.compute_log_lifts(fit.values, other_rows)
    expected = fit.expected_log_lifts - fit.compute_log_lifts(fit.draws, other_rows)
    is_evident = -fit.log_lifts.mean() * fit.count_independent_values() > MIN_EVIDENCE and np.ptp(fit.values) > 0
    return (
        bool(is_evident) and is_significantly_negative(-expected) and observed.mean() < MAX_DEPENDENCE * expected.mean()
    )
