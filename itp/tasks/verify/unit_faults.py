"""Detect a numeric column whose values are in another unit or scale than the reference's."""

from dataclasses import dataclass

import numpy as np

from itp.columns.continuous import NumberColumn
from itp.columns.encoding import infer_number_step
from itp.tasks.verify.batch_scores import (
    MIN_EVIDENCE,
    Batch,
    ColumnFit,
    count_independent_rows,
    is_significantly_negative,
)
from itp.tasks.verify.report import ColumnFinding

# (factor, the reference's unit, the batch's unit). Each also applies in reverse.
UNIT_FACTORS = (
    (1.609344, "miles", "kilometres"),
    (2.20462262, "kilograms", "pounds"),
    (2.54, "inches", "centimetres"),
    (3.2808399, "metres", "feet"),
    (3.78541178, "gallons", "litres"),
    (25.4, "inches", "millimetres"),
    (28.3495231, "ounces", "grams"),
    (60.0, "minutes", "seconds"),
    (3600.0, "hours", "seconds"),
)
MIN_LOG_FACTOR = 0.1
MAX_LOG_DISCREPANCY = 0.2  # between a known factor and the estimated one
FAR_GAIN = 3.0  # per row, from the marginal density alone: the values are outside the reference's range
MIN_GAIN, MIN_GAIN_OF_UNKNOWN_FACTOR = 0.15, 1.0  # log likelihood ratio per row
MAX_GAIN = 10.0  # per cell, as the far tails are unreliable
MAX_CONTRADICTING_SHARE = 0.02  # of the cells, above which a repair would damage rows that are correct
MAX_DRIFT_FACTOR = 3.0  # by which a column may drift away from what the other columns imply
MAX_KNOWN_SHARE_LOSS = 0.3  # of the values that recur in the reference, and no longer do after a conversion
CERTAIN, PROBABLE, DOUBTFUL = 0.99, 0.8, 0.5  # repair probabilities


@dataclass(frozen=True)
class Conversion:
    """The batch's value is `factor` x the true value + `offset`."""

    factor: float
    offset: float = 0.0
    description: str = ""  # of a known change of unit

    def restore_values(self, values: np.ndarray) -> np.ndarray:
        return (values - self.offset) / self.factor

    @property
    def is_decimal(self) -> bool:
        return not self.offset and np.log10(abs(self.factor)).round(9) % 1 == 0


def _list_conversions() -> list[Conversion]:
    conversions = [Conversion(-1.0), *(Conversion(10.0**power) for power in range(-9, 10) if power)]
    units = [(factor, 0.0, old, new) for factor, old, new in UNIT_FACTORS]
    for factor, offset, old, new in [*units, (1.8, 32.0, "Celsius", "Fahrenheit"), (1.0, 273.15, "Celsius", "kelvins")]:
        conversions.append(Conversion(factor, offset, f"{new} instead of {old}"))
        conversions.append(Conversion(1 / factor, -offset / factor, f"{old} instead of {new}"))
    return conversions


CONVERSIONS = _list_conversions()


def find_unit_fault(batch: Batch, j: int, fit: ColumnFit) -> tuple[float, ColumnFinding] | None:
    """Return the log likelihood ratio and the finding of the conversion that best explains column `j`, if any."""
    if not isinstance(batch.columns[j], NumberColumn) or len(np.unique(fit.values)) < 3:
        return None
    values, expected = fit.values, fit.compute_quantiles(0.5)
    is_nonzero = (values != 0) & (expected != 0)
    ratio = float(np.median(values[is_nonzero] / expected[is_nonzero])) if is_nonzero.any() else 1.0
    if not ratio:
        return None
    log_marginals = batch.compute_log_marginal(j, values)

    def compute_gains(conversion: Conversion) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's log likelihood ratio, and the part of it that the marginal density gives."""
        restored = conversion.restore_values(values)
        marginal_gains = batch.compute_log_marginal(j, restored) - log_marginals - np.log(abs(conversion.factor))
        marginal_gains = np.clip(marginal_gains, -MAX_GAIN, MAX_GAIN) * (restored != values)
        return marginal_gains + fit.compute_log_lifts(restored) - fit.log_lifts, marginal_gains

    def compute_known_share(conversion: Conversion) -> float:
        """Return the share of the restored values that recur in the reference, which the smooth density ignores."""
        restored = batch.columns[j].round_to_step(conversion.restore_values(values[values != 0]))
        return float((batch.verifier.univariate_filter.marginals[j].count_repeats(restored) > 0).mean())

    error = np.median(np.abs(values - expected)[values != 0])
    candidates = [
        conversion
        for conversion in CONVERSIONS
        if np.median(np.abs(conversion.restore_values(values) - expected)[values != 0]) < 1.2 * error
    ]
    gains = {conversion: compute_gains(conversion)[0].mean() for conversion in candidates}
    exact = [each for each in candidates if gains[each] > -MIN_GAIN and _is_on_converted_step(batch, j, values, each)]
    best = max(exact or candidates, key=lambda each: gains[each] + compute_known_share(each), default=None)
    is_known = True
    if not exact and ratio > 0 and abs(np.log(ratio)) > MIN_LOG_FACTOR:
        estimate = Conversion(float(f"{ratio:.3g}"))
        if best is None or compute_gains(estimate)[0].mean() > 1.1 * gains[best] + MIN_GAIN:
            best, is_known = estimate, False
    if best is None:
        return None
    cell_gains, marginal_gains = compute_gains(best)
    restored_lift = fit.compute_log_lifts(best.restore_values(values)).mean()
    # A shifted population explains part of the gain, unless the values contradict their rows.
    is_contradicted = is_significantly_negative(fit.log_lifts) and restored_lift > 0
    gain = cell_gains.mean() - (0 if is_contradicted else _compute_selection_gain(fit))
    min_gain = max(
        MIN_GAIN if is_known else MIN_GAIN_OF_UNKNOWN_FACTOR, MIN_EVIDENCE / count_independent_rows(cell_gains, values)
    )
    # Ordinary drift also gains from a conversion, but the restored values do not then fit as the model expects.
    is_restored = restored_lift > 0.5 * fit.expected_log_lifts.mean() - MIN_GAIN and (
        best.offset or abs(np.log(abs(ratio / best.factor))) < (0.7 if best.is_decimal else MAX_LOG_DISCREPANCY)
    )
    is_plausible = (is_restored and (marginal_gains.mean() > 0 or is_contradicted)) or marginal_gains.mean() > FAR_GAIN
    if not exact and (gain < min_gain or not is_plausible):
        return None
    is_evident = best.is_decimal and (marginal_gains.mean() > FAR_GAIN or _has_moved_digits(batch, j, values, best))
    if not (exact or is_evident) and (
        _is_within_drift(batch, j, values, ratio, best if is_known else None)
        or compute_known_share(Conversion(1.0)) > compute_known_share(best) + MAX_KNOWN_SHARE_LOSS
    ):
        return None
    confidence = CERTAIN if exact or (is_evident and is_known) else PROBABLE if is_known else DOUBTFUL
    if not exact and np.mean(cell_gains < -3) > MAX_CONTRADICTING_SHARE:
        confidence = DOUBTFUL
    finding = _describe_conversion(batch, j, best, is_known, values, expected)
    finding.repair_probability = confidence
    return float(cell_gains.sum() + marginal_gains.sum()) + bool(exact) * MAX_GAIN * len(values), finding


def _is_within_drift(batch: Batch, j: int, values: np.ndarray, ratio: float, known: Conversion | None) -> bool:
    """Whether the column drifts along the reference's rows, and more drift could explain `values`.

    `ratio` is that of the values to their predictions, and `known` is the known conversion that is close to it.
    """
    drift_range = batch.profile.drift_ranges.get(batch.columns[j].name)
    if drift_range is None or not 1 / MAX_DRIFT_FACTOR < ratio < MAX_DRIFT_FACTOR:
        return False
    # A factor that is no unit's, or that the digits refute, is less likely than drift to any value of the reference.
    is_implausible = known is None or _is_on_converted_step(batch, j, values, known) is False
    ranges = [drift_range, batch.get_range(j)] if is_implausible else [drift_range]
    return any(low <= np.median(values) <= high for low, high in ranges)


def _compute_selection_gain(fit: ColumnFit) -> float:
    """Return the most log likelihood per row that a selection of the reference's rows by this column could gain."""
    assert fit.predictive.marginal
    binning = fit.predictive.distribution.binning
    bins, counts = np.unique(
        binning.find_bins(fit.predictive.marginal.transform_values(fit.values)), return_counts=True
    )
    shares = counts / counts.sum()
    return float(shares @ np.log(shares / binning.prior[bins]))


def _has_moved_digits(batch: Batch, j: int, values: np.ndarray, conversion: Conversion) -> bool:
    """Whether the precision of `values` has changed by the same power of ten, or their sign."""
    step = batch.columns[j].step * conversion.factor
    return conversion.factor == -1 or bool(step and np.isclose(infer_number_step(values), step, atol=0))


def _is_on_converted_step(batch: Batch, j: int, values: np.ndarray, conversion: Conversion) -> bool | None:
    """Whether `values` are converted multiples of the reference's step. None if they could all be so by chance."""
    if conversion.is_decimal:
        return None
    values = np.unique(values[values != 0])
    steps = batch.verifier.univariate_filter.marginals[j].get_steps(conversion.restore_values(values))
    tolerance = infer_number_step(values) / 2 + 1e-9 * np.abs(values)
    chances = np.clip(2 * tolerance / (conversion.factor * steps), 0.02, 1)
    if -np.log(chances).sum() < 3 * MIN_EVIDENCE:
        return None
    # People round the factor, in either direction of the conversion.
    factors = {float(f"{conversion.factor**sign:.{n}g}") ** sign for n in range(2, 10) for sign in (1, -1)}
    for factor in factors:
        restored = Conversion(factor, conversion.offset).restore_values(values)
        is_off_step = np.abs(restored - np.rint(restored / steps) * steps) * factor > tolerance
        if is_off_step.mean() <= 0.05 * np.mean(1 - chances):
            return True
    return False


def _describe_conversion(
    batch: Batch, j: int, conversion: Conversion, is_known: bool, values: np.ndarray, expected: np.ndarray
) -> ColumnFinding:
    label, column, factor = batch.labels[j], batch.get_display_column(j), conversion.factor
    if conversion.offset:
        problem, repair = f"is in {conversion.description}", "convert it back"
    elif factor == -1:
        problem, repair = "has the wrong sign", "multiply it by -1"
    else:
        size = f"{max(factor, 1 / factor):,.{6 if conversion.description else 12 if is_known else 3}g}"
        problem = f"is {'' if is_known else 'about '}{size} times too {'large' if factor > 1 else 'small'}"
        problem += f", as with {conversion.description}" if conversion.description else ""
        repair = f"{'divide' if factor > 1 else 'multiply'} it by {size}"
    typical = np.flatnonzero(values != 0)
    observed, predicted = (np.quantile(part[typical], 0.5, method="nearest") for part in (values, expected))
    reason = (
        f"{label} {problem}: its median is {column.format_value(observed)}, and the rest of the rows imply "
        f"{batch.columns[j].format_value(batch.columns[j].round_to_step(predicted))}"
    )
    kind = "unit" if conversion.description else "scale"
    return ColumnFinding(label, kind, CERTAIN, reason, repair, convert=conversion.restore_values)
