"""Features of a cell from the other rows of its series, computed on demand for the cells that are predicted."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from itp.features.kriging import (
    Covariance,
    Neighbors,
    SeriesIndex,
    SeriesKeys,
    build_series_index,
    find_neighbors,
    fit_covariance,
    interpolate_leave_one_out,
)
from itp.features.series_detection import detect_period
from itp.stored import stored

WINDOW_WIDTH, KRIGING_WIDTH = 12, 4  # observed neighbors on each side
MAX_RELATED_COLUMNS = 8
MIN_OBSERVED_COUNT = 10
MAX_FIT_ROW_COUNT = 50_000
GAP_DRAW_COUNT = 509
UNBOUNDED_GAP = 2**31
SEASONAL_MULTIPLES = ((1,), (2, 3), (7,))  # each group is averaged into one feature
HARMONIC_COUNT = 3
LOG_PREFERENCE = 1.05  # a tie goes to the logarithm, which makes products and ratios of columns linear
MAX_LOG_ERROR = 0.5
SHORT_GAP, LONG_GAP, ONE_SIDED, ISOLATED = range(4)


@stored("features.column_model")
@dataclass
class ColumnModel:
    """The fitted state of one target column. A category has no `covariance`."""

    related: list[int]  # the columns whose changes correlate most with this column's
    gaps: np.ndarray  # (GAP_DRAW_COUNT, 2) missing rows before and after a cell, distributed like the real gaps
    covariance: Covariance | None


@stored("features.series_generator")
@dataclass
class SeriesGenerator:
    """The fitted state from which `transform` computes the features of any table with the same columns."""

    keys: SeriesKeys
    time_step: float
    period: float | None
    level_counts: np.ndarray
    is_log: np.ndarray  # (n_columns,) columns that are modeled on a logarithmic scale
    centers: np.ndarray
    scales: np.ndarray
    columns: dict[int, ColumnModel]
    indicators: dict[int, int] = field(default_factory=dict)  # the source column of each emptiness indicator

    def standardize(self, values: np.ndarray, *, copy: bool = True) -> np.ndarray:
        """Map (n_rows, n_columns) values to model units. A value outside its column's domain becomes NaN."""
        standard = values.astype(float, copy=copy)
        for j in np.flatnonzero(self.is_log):
            standard[:, j] = np.log(np.where(values[:, j] > 0, values[:, j], np.nan))
        standard -= self.centers
        standard /= self.scales
        for j in np.flatnonzero(self.level_counts == 2):
            standard[(standard[:, j] != 0) & (standard[:, j] != 1), j] = np.nan
        return standard.clip(-1e9, 1e9, out=standard)

    def transform(self, values: np.ndarray, emulate_gaps: bool = False) -> "SeriesFeatures":
        """Return the row-aligned features of `values`, which holds every row that may serve as context.

        With `emulate_gaps`, an observed cell also loses neighbors as if it lay in one of the real gaps, which is
        what training and validation need. A missing cell always has its real neighbors.
        """
        index = build_series_index(values, self.keys, self.time_step)
        context = SeriesContext(self, index, self.standardize(values[index.rows], copy=False))
        return SeriesFeatures(context, index.positions, 0 if emulate_gaps else None)


class SeriesContext:
    """A whole table in series order and model units, with caches that all slices of its features share."""

    def __init__(self, generator: SeriesGenerator, index: SeriesIndex, values: np.ndarray) -> None:
        self.generator, self.index, self.values = generator, index, values
        self._observed: dict[int, np.ndarray] = {}
        self._cross_sections: dict[int, np.ndarray] = {}

    def clear_caches(self) -> None:
        self._observed, self._cross_sections = {}, {}
        for name in ("interpolated", "completed"):
            vars(self).pop(name, None)

    @cached_property
    def interpolated(self) -> np.ndarray:
        """(n_rows, n_columns) leave-one-out interpolation, 0 where an entity has no other value."""
        interpolated = np.empty(self.values.shape, np.float32)
        for j, column in enumerate(self.values.T):
            interpolated[:, j] = np.nan_to_num(interpolate_leave_one_out(np.ascontiguousarray(column), self.index))
        return interpolated

    @cached_property
    def completed(self) -> np.ndarray:
        return np.where(np.isnan(self.values), self.interpolated, self.values.astype(np.float32))

    @cached_property
    def time_axis(self) -> np.ndarray:
        """(n_rows,) times, offset by entity so that one binary search finds a time within an entity."""
        elapsed = self.index.times - self.index.times[self.index.starts]
        return elapsed + self.index.entities * (elapsed.max(initial=0) + 1)

    @cached_property
    def _time_codes(self) -> np.ndarray:
        return np.unique(self.index.times, return_inverse=True)[1]

    def get_observed(self, column: int) -> np.ndarray:
        if column not in self._observed:
            self._observed[column] = np.flatnonzero(~np.isnan(self.values[:, column])).astype(np.int32)
        return self._observed[column]

    def get_cross_section(self, column: int) -> np.ndarray:
        """Return (n_rows,) the other entities' mean deviation from their own means at the same time."""
        if column not in self._cross_sections:
            entities, times, values = self.index.entities, self._time_codes, self.completed[:, column].astype(float)
            deviations = values - (np.bincount(entities, values) / np.bincount(entities))[entities]
            pairs = ((np.diff(entities, prepend=-1) != 0) | (np.diff(times, prepend=-1) != 0)).cumsum()
            totals = np.bincount(times, deviations)[times] - np.bincount(pairs, deviations)[pairs]
            counts = np.bincount(times)[times] - np.bincount(pairs)[pairs]
            self._cross_sections[column] = np.where(counts > 0, totals / np.maximum(counts, 1), 0).astype(np.float32)
        return self._cross_sections[column]


@dataclass
class CellFeatures:
    """What other rows say about some cells of one column. The first axis of each array is the cell."""

    window: np.ndarray  # (n_cells, 2 * WINDOW_WIDTH) the neighbors' values, NaN where there is none
    lags: np.ndarray  # the same shape, in time steps
    gap_kinds: np.ndarray  # SHORT_GAP, LONG_GAP, ONE_SIDED or ISOLATED
    phases: np.ndarray  # (n_cells, 0 or 1) the position in the seasonal period, in [0, 1)
    related_adjacent: np.ndarray  # (n_cells, 2, n_related) the related columns at the two nearest neighbors
    seasonal_values: np.ndarray  # (n_cells, 0 or 2) the values one period before and after, or NaN


@dataclass
class NumericCellFeatures(CellFeatures):
    """A contrast is a covariate at the cell minus the cell's kriging weights applied to that covariate."""

    mean: np.ndarray  # the kriging estimate
    std: np.ndarray
    related_means: np.ndarray  # (n_cells, n_related) the kriging weights applied to the related columns
    contrasts: np.ndarray  # (n_cells, n_contrasts) of covariates that need no cell of the row itself


@dataclass
class SeriesFeatures:
    """A row-aligned view of a context. Indexing selects rows without copying the context."""

    context: SeriesContext
    positions: np.ndarray
    gap_seed: int | None  # None if gaps are not emulated

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: np.ndarray | slice) -> "SeriesFeatures":
        return replace(self, positions=self.positions[rows])

    def count_observed(self, column: int) -> int:
        return int((~np.isnan(self.context.values[self.positions, column])).sum())

    def find_neighbors(self, column: int, width: int) -> Neighbors:
        """Find the usable neighbors of this view's cells in `column`, outside any emulated gap."""
        context, gaps = self.context, None
        if self.gap_seed is not None:
            draws = (self.positions + 101 * column + 37 * self.gap_seed + self.positions**2 // 7) % GAP_DRAW_COUNT
            is_observed = ~np.isnan(context.values[self.positions, column])
            gaps = context.generator.columns[column].gaps[draws] * is_observed[:, None]
        return find_neighbors(context.index, context.get_observed(column), self.positions, width, gaps)

    def compute_cell_features(self, column: int) -> CellFeatures:
        """Compute the features of this view's cells in `column`. None depends on the cell's own value."""
        context, positions = self.context, self.positions
        generator, model = context.generator, context.generator.columns[column]
        window = self.find_neighbors(column, WINDOW_WIDTH)
        inner, adjacent = window.select_nearest(KRIGING_WIDTH), window.select_nearest(1)
        side_counts = adjacent.is_valid.sum(1)
        is_long = np.diff(adjacent.positions)[:, 0] > 3
        related = np.array(model.related, int)
        related_values = context.completed[inner.positions[..., None], related]
        related_adjacent = related_values[:, KRIGING_WIDTH - 1 : KRIGING_WIDTH + 1]
        times = context.index.times[positions, None]
        shifts = self._find_seasonal_shifts(inner)
        seasonal = [np.where(usable, context.values[positions + shift, column], np.nan) for shift, usable in shifts[0]]
        features = CellFeatures(
            window=np.where(window.is_valid, context.values[window.positions, column], np.nan),
            lags=np.where(window.is_valid, window.lags, np.nan),
            gap_kinds=np.select([side_counts == 0, side_counts == 1, is_long], [ISOLATED, ONE_SIDED, LONG_GAP]),
            phases=times / generator.period % 1 if generator.period else times[:, :0],
            related_adjacent=np.where(adjacent.is_valid[..., None], related_adjacent, np.nan),
            seasonal_values=np.column_stack([times[:, :0], *seasonal]),
        )
        if model.covariance is None:
            return features
        weights, variances = model.covariance.compute_weights(inner)
        inner_values = np.where(inner.is_valid, context.values[inner.positions, column], 0)
        mean = (weights * inner_values).sum(1)
        related_means = np.einsum("nk,nkr->nr", weights, related_values)
        # The kriging error of a covariate at the cell, with the stencil's last entry the cell itself.
        stencil = np.column_stack([inner.positions, positions])
        stencil_weights = np.column_stack([-weights, np.ones(len(positions))])
        window_counts = np.maximum(window.is_valid.sum(1), 1)
        contrasts = [
            context.interpolated[positions[:, None], related] - related_means,
            (np.nansum(features.window, 1) / window_counts - mean) * np.sqrt(variances),
            stencil_weights.sum(1),
        ]
        # Uniform weights suit the part of the column that the covariates leave unexplained, if that is white noise.
        uniform = inner.is_valid / np.maximum(inner.is_valid.sum(1, keepdims=True), 1) - weights
        if generator.keys.entity_column is not None:
            cross_section = context.get_cross_section(column)[stencil]
            contrasts += [(stencil_weights * cross_section).sum(1), (uniform * cross_section[:, :-1]).sum(1)]
        if generator.period:
            for group in shifts:
                total = sum(
                    usable * (stencil_weights * context.completed[stencil + shift[:, None], column]).sum(1)
                    for shift, usable in group
                )
                contrasts.append(total / np.maximum(sum(usable for _, usable in group), len(group) / 2))
            waves = np.exp(2j * np.pi * (context.index.times[stencil] / generator.period % 1))
            for harmonic in range(1, HARMONIC_COUNT + 1):
                contrast = (stencil_weights * waves**harmonic).sum(1)
                contrasts += [contrast.real, contrast.imag]
        contrasts += [(uniform * inner_values).sum(1), np.einsum("nk,nkr->nr", uniform, related_values)]
        return NumericCellFeatures(
            **vars(features),
            mean=mean,
            std=np.sqrt(variances),
            related_means=related_means,
            contrasts=np.column_stack(contrasts),
        )

    def _find_seasonal_shifts(self, neighbors: Neighbors) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        """For each group of SEASONAL_MULTIPLES, return (row offset, is_usable) pairs that reach the same phase.

        A shifted stencil must lie wholly beyond the cell's nearest neighbor, or it could read the cell or its gap.
        """
        context, positions, period = self.context, self.positions, self.context.generator.period
        if not period:
            return [[]]
        index, axis = context.index, context.time_axis
        first, last = neighbors.positions.min(1), neighbors.positions.max(1)
        first, last = np.minimum(first, positions), np.maximum(last, positions)
        adjacent = neighbors.select_nearest(1)
        groups = []
        for multiples in SEASONAL_MULTIPLES:
            group = []
            for side, (sign, edge) in enumerate(((-1, last), (1, first))):
                nearest = adjacent.positions[:, side]
                skipped = np.floor(np.abs(axis[nearest] - axis[edge]) / period - 1e-6).clip(0)
                for multiple in multiples:
                    target = axis[positions] + sign * (skipped + multiple) * period
                    found = np.searchsorted(axis, target - 0.5).clip(max=len(axis) - 1)
                    shift = found - positions
                    usable = adjacent.is_valid[:, side] & (np.abs(axis[found] - target) <= 0.5)
                    usable &= (first + shift >= index.starts[positions]) & (last + shift < index.stops[positions])
                    usable &= sign * (edge + shift - nearest) >= 0
                    group.append((shift * usable, usable))
            groups.append(group)
        return groups


def append_empty_indicators(
    values: np.ndarray, empty: np.ndarray, level_counts: np.ndarray, columns: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Append a two-level category for each of `columns`: 1 if empty, 0 if it has a value, NaN if masked.

    Returns the extended `values` and `level_counts`. A category expert on an indicator predicts emptiness.
    """
    indicators = np.where(empty[:, columns], 1.0, 0 * values[:, columns])
    return np.hstack([values, indicators]) if columns else values, np.append(level_counts, np.full(len(columns), 2))


def _draw_gaps(is_missing: np.ndarray, index: SeriesIndex, rng: np.random.Generator) -> np.ndarray:
    """Draw (GAP_DRAW_COUNT, 2) gap extents: mostly those of real missing cells, the rest generic and one-sided."""
    lengths = np.where(rng.random(GAP_DRAW_COUNT) < 0.5, 1, rng.geometric(0.15, GAP_DRAW_COUNT))
    is_start = is_missing & ~(np.append(False, is_missing[:-1]) & (np.arange(len(is_missing)) > index.starts))
    run_lengths = np.bincount(is_start.cumsum()[is_missing])[1:]
    if len(run_lengths):
        # The cap keeps one long outage from displacing all the short gaps.
        weights = np.minimum(run_lengths, 30)
        is_real = rng.random(GAP_DRAW_COUNT) < 0.9 * len(run_lengths) / (len(run_lengths) + 0.5)
        lengths = np.where(is_real, rng.choice(run_lengths, GAP_DRAW_COUNT, p=weights / weights.sum()), lengths)
    before = rng.integers(lengths)
    gaps = np.column_stack([before, lengths - 1 - before])
    gaps[: GAP_DRAW_COUNT // 25, 1] = UNBOUNDED_GAP
    gaps[: GAP_DRAW_COUNT // 100, 0] = UNBOUNDED_GAP
    return rng.permutation(gaps)


def _prefers_log(column: np.ndarray, index: SeriesIndex) -> bool:
    """Compare the Laplace likelihood of interpolation errors on the linear and the logarithmic scale."""
    if not np.nanmin(column) > 0:
        return False
    logs = np.log(column)
    errors, log_errors = (np.abs(x - interpolate_leave_one_out(x, index)) for x in (column, logs))
    # With large relative errors the mean depends on the tail of the log-normal, so the logarithm must win clearly.
    preference = LOG_PREFERENCE if np.nansum(log_errors**2) < MAX_LOG_ERROR**2 * np.sum(log_errors >= 0) else 0.8
    return bool(np.nansum(log_errors) * np.exp(np.nanmean(logs)) < preference * np.nansum(errors))


def _compute_correlations(columns: np.ndarray) -> np.ndarray:
    columns = np.nan_to_num(columns)
    limits = 4 * columns.std(0)
    columns = columns.clip(-limits, limits)
    columns = (columns - columns.mean(0)) / (columns.std(0) + 1e-9)
    return np.abs(columns.T @ columns) / len(columns)


def fit_series_generator(
    values: np.ndarray, level_counts: np.ndarray, keys: SeriesKeys, seed: int | None = 0
) -> SeriesGenerator:
    """Fit scales, covariances, related columns and gap distributions to (n_rows, n_columns) `values`.

    Key columns, constant columns and columns with fewer than MIN_OBSERVED_COUNT values get no model.
    """
    rng = np.random.default_rng(seed)
    index = build_series_index(values, keys)
    rows = index.rows
    if len(rows) > MAX_FIT_ROW_COUNT:
        block_size = MAX_FIT_ROW_COUNT // 25
        starts = np.linspace(0, len(rows) - block_size, 25).astype(int)
        rows = rows[(starts[:, None] + np.arange(block_size)).ravel()]
    values = values[np.sort(rows)]
    index = build_series_index(values, keys, index.time_step)
    values, column_count = values[index.rows], values.shape[1]
    is_log, centers, scales = np.zeros(column_count, bool), np.zeros(column_count), np.ones(column_count)
    targets = []
    for j, column in enumerate(values.T):
        known = column[~np.isnan(column)]
        if len(known) < MIN_OBSERVED_COUNT or known.min() == known.max():
            continue
        targets += [] if j in keys.columns else [j]
        if level_counts[j] == 2:
            centers[j], scales[j] = known.min(), np.ptp(known)
        elif not level_counts[j]:
            is_log[j] = j in targets and _prefers_log(column, index)
            known = np.log(known) if is_log[j] else known
            centers[j], scales[j] = known.mean(), known.std()
    generator = SeriesGenerator(keys, index.time_step, None, level_counts, is_log, centers, scales, {})
    context = SeriesContext(generator, index, generator.standardize(values))
    generator.period = detect_period(context.values[:, [j for j in targets if level_counts[j] <= 2]], index)
    innovations = context.values - context.interpolated
    relatedness = _compute_correlations(innovations) + 0.3 * _compute_correlations(context.completed)
    relatedness += 0.3 * _compute_correlations(np.abs(innovations))
    for j in targets:
        related = sorted((k for k in targets if k != j), key=lambda k: -relatedness[j, k])[:MAX_RELATED_COLUMNS]
        column = np.ascontiguousarray(context.values[:, j])
        covariance = None if level_counts[j] else fit_covariance(column, index, rng)
        generator.columns[j] = ColumnModel(related, _draw_gaps(np.isnan(column), index, rng), covariance)
    return generator


def draw_path_scores(features: SeriesFeatures, column: int, rng: np.random.Generator) -> np.ndarray:
    """Draw one standard normal score per row of `features`, for the missing cells of the numeric `column`.

    Within a run of missing cells, the scores form a Markov chain with the correlation that adjacent cells have
    given the run's observed neighbors. Using `ndtr(score)` as the quantile of each cell's predictive distribution
    leaves that distribution unchanged.
    """
    context, index = features.context, features.context.index
    covariance = context.generator.columns[column].covariance
    if covariance is None:
        raise ValueError(f"column {column} is a category; path scores are defined for numbers and dates")
    order = np.argsort(features.positions, kind="stable")
    positions, observed = features.positions[order], context.get_observed(column)
    neighbors = find_neighbors(index, observed, positions, KRIGING_WIDTH)
    weights, variances = covariance.compute_weights(neighbors)
    steps = np.diff(index.times[positions])
    # The cells of one run share their neighbors, so the posterior covariance is k(a, b) - w(a) @ k(neighbors, b).
    explained = (weights[:-1] * covariance.evaluate(neighbors.lags[1:])).sum(1)
    correlations = (covariance.evaluate(np.abs(steps)) - explained) / np.sqrt(variances[:-1] * variances[1:])
    is_same_run = (np.diff(np.searchsorted(observed, positions)) == 0) & (np.diff(index.entities[positions]) == 0)
    factors = np.append(0, np.where(is_same_run, correlations.clip(0, 1), 0))[: len(positions)]
    scores = rng.standard_normal(len(positions)) * np.sqrt(1 - factors**2)
    # A prefix scan evaluates score[i] += factor[i] * score[i - 1] in log2(run length) vectorized steps.
    shift = 1
    while factors.any():
        scores[shift:] += factors[shift:] * scores[:-shift]
        factors[shift:] = factors[shift:] * factors[:-shift]
        shift *= 2
    return scores[np.argsort(order)]
