"""Error model of a numeric or date column: its leave-one-out marginal density, and common entry errors."""

from dataclasses import dataclass

import numpy as np

from itp.columns.continuous import MAX_MAGNITUDE, SECONDS_PER_DAY, NumberColumn
from itp.columns.encoding import Column, get_digit_steps
from itp.columns.temporal import MAX_SECONDS, MIN_SECONDS
from itp.stored import stored
from itp.tasks.verify.error_kinds import ErrorKind, RepairCandidates

TAIL_FRACTION = 0.025  # on each side
MAX_REPEATED_VALUES = 2000
MAX_TRAILING_ZEROS = 15
MIN_LOG_RANGE = 1e4  # ratio of the 99th to the 1st percentile of magnitudes, from which a column is on a log scale
MIN_LOG_DISTINCT = 20
UNROUNDED_DIGITS = 8  # the resolution of a log-scale column that is not rounded
NINES = [10.0**digits - 1 for digits in range(2, 10)]
NUMBER_PLACEHOLDERS = {0.0: 0.4, -1.0: 0.15, -9.0: 0.02} | {sign * n: 0.05 for n in NINES for sign in (1, -1)}
DATE_PLACEHOLDERS = {
    float(np.datetime64(day, "s").astype(int)): 0.2
    for day in ("1899-12-30", "1900-01-01", "1970-01-01", "2099-12-31", "9999-12-31")
}
UNIT_FACTORS = {2.54: "inches and centimetres", 2.2046: "pounds and kilograms", 1.609: "miles and kilometres"}
MAX_DIGIT_POSITIONS = 6  # from the left


@stored("tasks.marginal_density")
@dataclass
class MarginalDensity:
    """A heavy-tailed smooth density, plus point masses for repeated values. A value seen once is not stored."""

    step: float
    knots: np.ndarray  # quantiles of the bulk
    density: np.ndarray  # between them
    tails: np.ndarray  # (2, 3): below and above the bulk, a generalised Pareto's mass, scale and shape
    mass: float  # fraction of the cells that the density represents; frequent values are down-weighted
    roundness: np.ndarray  # likelihood ratio of each class of `classify_roundness`
    repeated_values: np.ndarray  # ascending
    repeat_counts: np.ndarray  # count of each, minus one
    cell_count: int
    concentration: float  # weight of the smooth density against those counts, in cells
    log_unit: float = 0.0  # if not 0, `knots`, `density` and `tails` describe arcsinh(value / log_unit)
    significant_digits: int = 0  # if not 0, the step grows with the value

    def get_steps(self, values: np.ndarray) -> np.ndarray | float:
        """The resolution at each of `values`; a scalar if it is the same for all."""
        if not self.significant_digits:
            return self.step
        return np.maximum(get_digit_steps(values, self.significant_digits), self.step)

    def is_on_step(self, values: np.ndarray) -> np.ndarray:
        return is_on_step(values, self.get_steps(values))

    def transform_values(self, values: np.ndarray) -> np.ndarray:
        """`values` on the scale that `knots` and the verifier's engines use."""
        if not self.log_unit:
            return values
        limit = 1e300 * min(self.log_unit, 1)  # keeps the quotient finite
        return np.arcsinh(np.clip(values, -limit, limit) / self.log_unit)

    def invert_transform(self, transformed: np.ndarray) -> np.ndarray:
        if not self.log_unit:
            return transformed
        limit = self.transform_values(np.array(MAX_MAGNITUDE))
        return np.sinh(np.clip(transformed, -limit, limit)) * self.log_unit

    def get_transformed_steps(self, values: np.ndarray) -> np.ndarray | float:
        """The width, after `transform_values`, of one step at each of `values`."""
        return self.get_steps(values) / (np.hypot(values, self.log_unit) if self.log_unit else 1)

    def compute_smooth_mass(self, values: np.ndarray) -> np.ndarray:
        """Return the smooth density's mass within one step around each value."""
        values, widths = self.transform_values(values), self.get_transformed_steps(values)
        density = self.density[self.knots[1:-1].searchsorted(values)]
        for beyond, (mass, scale, shape) in zip(
            (self.knots[0] - values, values - self.knots[-1]), self.tails, strict=True
        ):
            far = beyond > 0
            density[far] = mass / scale * (1 + shape * beyond[far] / scale) ** (-1 - 1 / shape)
        return np.maximum(density * widths, 1e-30)

    def compute_probability(self, values: np.ndarray) -> np.ndarray:
        """Return the probability of exactly each value."""
        repeat_counts = self.count_repeats(values)
        # A clearly frequent value, such as an exact 0, keeps its frequency even if few other values repeat.
        return np.maximum(
            (repeat_counts + self.concentration * self.compute_unseen_probability(values))
            / (self.cell_count + self.concentration),
            (repeat_counts - 3 - 2 * repeat_counts**0.5) / self.cell_count,
        )

    def compute_unseen_probability(self, values: np.ndarray) -> np.ndarray:
        """Return the probability of each value, given that no other cell holds it."""
        return self.compute_smooth_mass(values) * self.roundness[classify_roundness(values, self.get_steps(values))]

    def compute_outlier_probability(self, values: np.ndarray) -> np.ndarray:
        """Return the probability of each value under a log-uniform outlier distribution."""
        extent = self.knots[-1] - self.knots[0]
        values, widths = self.transform_values(values), self.get_transformed_steps(values)
        return widths / 15 / (np.abs(values - self.knots[len(self.knots) // 2]) + extent)

    def count_repeats(self, values: np.ndarray) -> np.ndarray:
        if not len(self.repeated_values):
            return np.zeros(len(values))
        tolerance = _compute_float_tolerance(values, self.get_steps(values))
        indices = self.repeated_values[:-1].searchsorted(values - tolerance)
        return self.repeat_counts[indices] * (np.abs(self.repeated_values[indices] - values) <= tolerance)

    def is_in_tail(self, values: np.ndarray) -> np.ndarray:
        values = self.transform_values(values)
        return (values < self.knots[0]) | (values > self.knots[-1])


def is_on_step(values: np.ndarray, step: np.ndarray | float) -> np.ndarray:
    return np.abs(values - np.rint(values / step) * step) <= _compute_float_tolerance(values, step)


def _compute_float_tolerance(values: np.ndarray, step: np.ndarray | float) -> np.ndarray:
    return 1e-5 * step + 1e-15 * np.abs(values)


def classify_roundness(values: np.ndarray, step: np.ndarray | float) -> np.ndarray:
    """Return 0 for a value off the step, else 1 plus the trailing zeros of value / step."""
    classes = is_on_step(values, step).astype(int)
    whole = np.rint(np.minimum(np.abs(values) / step, 1e18)).astype(np.int64)
    indices = np.flatnonzero(classes * whole)
    for zeros in range(1, MAX_TRAILING_ZEROS + 1):
        indices = indices[whole[indices] % 10**zeros == 0]
        if not len(indices):
            break
        classes[indices] += 1
    return classes


def get_placeholders(column: Column) -> dict[float, float]:
    """Return the values that commonly stand for "unknown", with their relative frequencies."""
    return {"number": NUMBER_PLACEHOLDERS, "date": DATE_PLACEHOLDERS}.get(column.kind, {})


def fit_marginal_density(column: Column, values: np.ndarray) -> MarginalDensity:
    values = values[~np.isnan(values)]
    values = (
        values[~np.isin(values, find_isolated_placeholders(values, list(get_placeholders(column))))]
        if len(values)
        else np.zeros(1)
    )
    distinct, counts = np.unique(values, return_counts=True)
    weights = np.minimum(counts, max(3, len(values) // 50))
    sample = np.repeat(distinct, weights)
    digit_count = column.significant_digits if isinstance(column, NumberColumn) else 0
    is_rounded = bool(column.step or digit_count)
    log_unit = _infer_log_unit(distinct, digit_count) if isinstance(column, NumberColumn) else 0.0
    if log_unit:
        log_unit = max(log_unit, column.step)  # below the step, the density of one step would exceed 1
        sample = np.arcsinh(sample / log_unit)
    spread = float(np.subtract(*np.quantile(sample, [0.9, 0.1]))) or abs(float(distinct[0])) or 1.0
    step = column.step or float(10 ** np.floor(np.log10(max(spread * 1e-7, abs(np.median(sample)) * 1e-12))))
    step = max(step, 4 * float(np.spacing(abs(np.median(sample)))))  # past 2^53, floats cannot take a step of 1
    value_step = step
    if log_unit:  # from here on, `step` is on the scale of `sample`
        digit_count = digit_count or (0 if is_rounded else UNROUNDED_DIGITS)
        value_step, step = column.step or log_unit * 10.0**-digit_count, spread * 1e-3

    tail = min(max(TAIL_FRACTION, 1.5 / len(sample)), 0.1)
    inner = np.linspace(0.1, 0.9, int(np.clip(len(sample) ** 0.5 / 2, 2, 25)))
    cuts = np.quantile(
        sample,
        [tail, *([0.05] * (len(sample) > 500)), *inner, *([0.95] * (len(sample) > 500)), 1 - tail],
        method="nearest",
    )
    knots = np.unique(np.append(cuts[:-1] - step / 2, cuts[-1] + step / 2))
    density = (np.histogram(sample, knots)[0] + 0.5) / np.diff(knots) / len(sample)
    tails = np.array([_fit_upper_tail(-sample, tail, step, spread), _fit_upper_tail(sample, tail, step, spread)])

    marginal = MarginalDensity(
        value_step,
        knots,
        density,
        tails,
        len(sample) / len(values),
        np.ones(MAX_TRAILING_ZEROS + 2),
        distinct[:0],
        counts[:0],
        len(values),
        1.0,
        log_unit,
        digit_count,
    )
    marginal.roundness = _fit_roundness(marginal, distinct, counts)
    if not is_rounded:
        marginal.roundness[0] = 1
    # Corruptions of a frequent value also repeat, and must not count as support for each other.
    far = marginal.compute_smooth_mass(distinct) * len(values) < 0.02 * counts
    is_supported = (counts > 1) & ~(marginal.is_in_tail(distinct) & far & (counts < 0.003 * len(values)))
    kept = np.sort(np.argsort(-counts * is_supported, kind="stable")[: min(MAX_REPEATED_VALUES, is_supported.sum())])
    marginal.repeated_values, marginal.repeat_counts = distinct[kept], counts[kept] - 1
    marginal.cell_count = (
        int(marginal.repeat_counts.sum() + len(kept)) if is_supported.sum() > MAX_REPEATED_VALUES else len(values)
    )
    concentrations = len(values) * np.logspace(-4, 2, 19)[:, None]
    probabilities = (
        marginal.count_repeats(distinct) + concentrations * marginal.compute_unseen_probability(distinct)
    ) / (marginal.cell_count + concentrations)
    marginal.concentration = max(float(concentrations[(np.log(probabilities) @ counts).argmax(), 0]), 1.0)
    return marginal


def _infer_log_unit(distinct: np.ndarray, digit_count: int) -> float:
    """The smallest magnitude, if the `distinct` values of a column require a log scale; otherwise 0."""
    magnitudes = np.abs(distinct[distinct != 0])
    if len(magnitudes) < MIN_LOG_DISTINCT:
        return 0.0
    low, high = np.quantile(magnitudes, [0.01, 0.99], method="nearest")
    if not digit_count:
        # Any continuous column with both signs has a few values near zero.
        is_signed = distinct[0] < 0 < distinct[-1]
        low = np.quantile(magnitudes, 0.05) if is_signed else low
        if high < MIN_LOG_RANGE * low:
            return 0.0
    return max(float(magnitudes.min()), 1e-300 * max(float(magnitudes.max()), 1))


def _fit_roundness(marginal: MarginalDensity, distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Fit the likelihood ratio of each roundness class, as many columns mix 12 with 12.3456."""
    multiples = np.zeros(MAX_TRAILING_ZEROS + 2)  # the smooth density's mass on multiples of 1, 10, 100 ... steps
    for zeros in range(MAX_TRAILING_ZEROS + 1):
        unit = marginal.step * 10.0**zeros
        first, last = np.floor(marginal.knots[0] / unit) - 3, np.ceil(marginal.knots[-1] / unit) + 3
        multiples[zeros] = 10.0**-zeros
        if zeros and last - first < 300 and not marginal.log_unit:
            near = first + np.arange(last - first + 1)
            multiples[zeros] = marginal.compute_smooth_mass(near[near != 0] * unit).sum()
    expected_fractions = np.maximum(-np.diff(multiples), 1e-30)
    # Frequent values are down-weighted, as they have point masses of their own.
    class_counts = np.bincount(
        classify_roundness(distinct, marginal.get_steps(distinct)), np.sqrt(counts), MAX_TRAILING_ZEROS + 2
    )
    lift = (
        np.maximum(class_counts[1:] - 1, 0)
        / np.maximum(expected_fractions, 1e-3 * 0.1 ** np.arange(MAX_TRAILING_ZEROS + 1))
        + 20
    ) / (class_counts.sum() + 20)
    return np.append(
        (0.05 * class_counts[0] + 0.01) / class_counts.sum(), lift
    )  # values off the step are mostly errors


def _fit_upper_tail(sample: np.ndarray, fraction: float, step: float, spread: float) -> tuple[float, float, float]:
    """Return (mass, scale, shape) of a generalized Pareto upper tail, estimated conservatively from quantiles."""
    far, middle, near = np.quantile(sample, [1 - fraction, 1 - 4 * fraction, max(1 - 16 * fraction, 0)])
    growth = (far - middle + step) / (middle - near + step)
    shape = float(np.clip(np.log(growth) / np.log(4) + 0.25, 0.25, 0.8))
    scale = max((far - middle) / np.log(4) * 4 ** (shape / 2), step, spread * (0.02 + 2 / len(sample)))
    return fraction, float(scale), shape


def find_isolated_placeholders(values: np.ndarray, candidates: list[float], max_share: float = 0.1) -> list[float]:
    """Return the `candidates` that hold at most `max_share` of `values` and lie far from the rest, as a height of 0."""
    suspect = np.isin(values, candidates)
    rest = values[~suspect]
    if not suspect.any() or len(rest) < 10:
        return []
    lowest, low, high, highest = np.quantile(rest, [0.005, 0.05, 0.95, 0.995])
    gap = max(high - low, np.ptp(rest) / 100) / 2
    found, counts = np.unique(values[suspect], return_counts=True)
    # In a long upper tail, 99999 is more likely a cap on large values than a code for none.
    extent = 3 * (highest - np.median(np.unique(rest)))
    is_isolated = (found < lowest - gap) | (found > highest + max(gap, extent))
    return found[is_isolated & (counts <= max_share * len(values)) & (len(np.unique(rest)) > 10 or found != 0)].tolist()


def invert_corruptions(
    column: Column, values: np.ndarray, step: np.ndarray | float, try_digits: np.ndarray
) -> RepairCandidates:
    """Return the candidates for `values`. A mistyped digit gives dozens, so it is tried only where `try_digits`."""
    if column.kind == "date":
        return _invert_date_errors(values)
    if not isinstance(column, NumberColumn):
        return RepairCandidates.concatenate_all([])
    steps = np.broadcast_to(step, values.shape)
    units = steps if column.significant_digits else np.minimum(steps, 1)
    candidates = RepairCandidates.concatenate_all(
        [
            *_invert_scale_errors(column, values, steps[:, None]),
            *_invert_digit_errors(values, units[:, None], try_digits),
        ]
    )
    return candidates[np.abs(candidates.values - values[candidates.cells]) > steps[candidates.cells] / 100]


def _invert_scale_errors(column: Column, values: np.ndarray, step: np.ndarray) -> list[RepairCandidates]:
    observed, all_rows = values[:, None], np.ones((len(values), 1), bool)
    whole = is_on_step(observed, step) | (not column.step)
    units = np.array([factor**power for factor in UNIT_FACTORS for power in (1, -1)])
    # A tenth of a number may have been rounded to the step, so it has ten candidates.
    rounded = observed * 10 + step * np.arange(-5, 5)
    return [
        RepairCandidates.from_mask(all_rows, observed / 10, ErrorKind.TENFOLD, 0.5),
        RepairCandidates.from_mask(all_rows, observed * 10, ErrorKind.TENFOLD, 0.25),
        RepairCandidates.from_mask(whole.repeat(10, 1) & bool(column.step), rounded, ErrorKind.TENFOLD, 0.25),
        RepairCandidates.from_mask(all_rows.repeat(4, 1), observed * [100, 1000, 0.01, 0.001], ErrorKind.SCALE, 0.25),
        RepairCandidates.from_mask(all_rows, -observed, ErrorKind.SIGN, 1.0),
        RepairCandidates.from_mask(
            whole.repeat(len(units), 1), column.round_to_step(observed * units), ErrorKind.UNIT, units / len(units)
        ),
    ]


def _invert_digit_errors(values: np.ndarray, unit: np.ndarray, try_digits: np.ndarray) -> list[RepairCandidates]:
    whole = np.rint(np.minimum(np.abs(values)[:, None] / unit, 1e15))
    point = np.rint(-np.log10(unit))  # position of the units digit
    first = np.floor(np.log10(np.maximum(whole, 0.5)))
    # One more position on the left: 105 with its first digits swapped is written 15.
    positions = np.maximum(first + 1, np.minimum(point - 1, first + 3)) - np.arange(MAX_DIGIT_POSITIONS + 1)
    digits, digit_values = whole // 10.0**positions % 10, np.where(values[:, None] < 0, -unit, unit) * 10.0**positions
    pairs = (positions[:, 1:] >= 0) & (positions[:, :-1] != point)
    swapped = values[:, None] + (digits[:, 1:] - digits[:, :-1]) * (digit_values[:, :-1] - digit_values[:, 1:])
    padded = positions[:, :-1] > np.maximum(first, point)
    # No number starts with a zero that could have been swapped inward.
    is_valid_swap = ~((positions[:, :-1] == first) & (first > point) & (digits[:, 1:] == 0))
    leading = pairs & ((pairs & ~padded).cumsum(1) <= 1)
    later = pairs & ~leading

    indices = try_digits.nonzero()[0]
    changed = (
        values[indices, None, None] + (np.arange(10) - digits[indices, 1:, None]) * digit_values[indices, 1:, None]
    )
    exists = np.broadcast_to(positions[indices, 1:, None] >= 0, changed.shape) & (
        np.abs(changed) > unit[indices, None] / 2
    )
    mistyped = RepairCandidates.from_mask(
        exists, changed, ErrorKind.DIGIT, 1 / 9 / np.maximum(first[indices, None] + 1, 1)
    )
    mistyped.cells = indices[mistyped.cells]
    return [
        RepairCandidates.from_mask(leading & is_valid_swap, swapped, ErrorKind.FIRST_DIGITS_SWAPPED, 1.0),
        RepairCandidates.from_mask(
            later, swapped, ErrorKind.DIGITS_SWAPPED, 1 / np.maximum(later.sum(1, keepdims=True), 1)
        ),
        mistyped,
    ]


def _invert_date_errors(seconds: np.ndarray) -> RepairCandidates:
    """Return the candidates for a swapped day and month, and for a wrong digit in the year."""
    days = (
        (np.clip(seconds, MIN_SECONDS, MAX_SECONDS) // SECONDS_PER_DAY)
        .astype(np.int64)
        .astype("datetime64[D]")[:, None]
    )
    months = days.astype("datetime64[M]")
    day, month = (days - months).astype(int), months.astype(int) % 12

    def to_seconds(in_month: np.ndarray, on_day: np.ndarray) -> np.ndarray:
        return (in_month.astype("datetime64[D]").astype(int) + on_day) * SECONDS_PER_DAY + seconds[
            :, None
        ] % SECONDS_PER_DAY

    years = np.array([sign * size for size in (1, 2, 3, 10, 20, 100, 200, 1000) for sign in (1, -1)])
    shifted_years = to_seconds(months + 12 * years, day)
    return RepairCandidates.concatenate_all(
        [
            RepairCandidates.from_mask(
                (day < 12) & (day != month), to_seconds(months - month + day, month), ErrorKind.DIGITS_SWAPPED, 1.0
            ),
            RepairCandidates.from_mask(
                np.ones(shifted_years.shape, bool),
                shifted_years,
                ErrorKind.DIGIT,
                np.where(np.abs(years) == 1, 0.2, 0.04),
            ),
        ]
    )
