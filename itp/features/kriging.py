"""The position of each row in its series, and interpolation between those rows by kriging."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from itp.columns.continuous import SECONDS_PER_DAY
from itp.stored import stored

SECONDS_PER_UNIT = {"day": SECONDS_PER_DAY, "hour": 3600.0, "minute": 60.0}
MIN_SORTED_SHARE = 0.98
# Length scales in time steps. Exponential kernels give rough paths, and Matern 5/2 kernels smooth ones.
ROUGH_SCALES = (1.0, 4.0, 16.0, 128.0, 4096.0, np.inf)
SMOOTH_SCALES = (1.0, 2.0, 4.0, 10.0, 30.0, 200.0)
CONTRAST_SPANS = (1, 2, 3, 5, 8, 14, 30)
CONTRAST_CELL_COUNT = 4000
MIN_NUGGET = 1e-9
PRIOR_SAMPLE_COUNT = 100


@stored("features.series_keys")
@dataclass(frozen=True)
class SeriesKeys:
    """The columns that order a table. Without `time_columns`, time is the row order within each entity.

    `time_units` has one entry per time column: "value" for a number or a date in epoch seconds, or a calendar
    part ("year", "quarter", "month", "day", "hour", "minute"). With "rank", time is the lexicographic rank.
    """

    time_columns: tuple[int, ...] = ()
    time_units: tuple[str, ...] = ()
    entity_column: int | None = None

    @property
    def columns(self) -> tuple[int, ...]:
        return self.time_columns if self.entity_column is None else (*self.time_columns, self.entity_column)


@dataclass
class SeriesIndex:
    """A position is an index into the sorted rows. All arrays are (n_rows,); all but `positions` are by position."""

    rows: np.ndarray
    positions: np.ndarray
    entities: np.ndarray  # consecutive codes from 0; a row with an unknown key is an entity of its own
    times: np.ndarray  # in units of `time_step`
    starts: np.ndarray  # the first position of the same entity
    stops: np.ndarray  # one past its last position
    time_step: float


@dataclass
class Neighbors:
    """The nearest observed cells of the same entity, (n_cells, 2 * width), in time order around the cell."""

    positions: np.ndarray  # the cell's own position where `is_valid` is False
    is_valid: np.ndarray
    lags: np.ndarray  # the neighbor's time minus the cell's

    def select_nearest(self, width: int) -> "Neighbors":
        middle = self.positions.shape[1] // 2
        inner = slice(middle - width, middle + width)
        return Neighbors(self.positions[:, inner], self.is_valid[:, inner], self.lags[:, inner])


def compute_times(values: np.ndarray, keys: SeriesKeys) -> np.ndarray:
    """Combine the time columns into one (n_rows,) axis, NaN where a part is missing."""
    if "rank" in keys.time_units:
        frame = pd.DataFrame(values[:, list(keys.time_columns)])
        return frame.groupby(list(frame.columns)).ngroup().to_numpy(float)
    parts = {unit: values[:, column] for column, unit in zip(keys.time_columns, keys.time_units, strict=True)}
    seconds = sum(
        (parts[unit] * size for unit, size in SECONDS_PER_UNIT.items() if unit in parts), np.zeros(len(values))
    )
    if "value" in parts:
        return parts["value"] + seconds
    # A table without a year is placed in 1972, a leap year, so that 29 February exists.
    months = 12 * (parts.get("year", 1972) - 1970) + parts.get("month", 3 * parts.get("quarter", 1)) - 1 + 0 * seconds
    if "day" not in parts:
        return months
    month_starts = np.nan_to_num(months).astype("datetime64[M]").astype("datetime64[s]").astype(float)
    return np.where(np.isnan(months), np.nan, month_starts + seconds)


def encode_entities(labels: np.ndarray) -> np.ndarray:
    """Return (n_rows,) codes. A missing label between two equal ones takes theirs if entities are contiguous."""
    column = pd.Series(labels)
    if column.hasnans:
        previous, following = column.ffill(), column.bfill()
        if (previous.diff().abs() > 0).sum() < 1.1 * column.nunique():
            column = previous.where((previous == following) | following.isna())
    return _isolate_rows(pd.factorize(column, sort=True)[0], column.isna().to_numpy())


def _isolate_rows(codes: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
    return np.where(row_mask, codes.max(initial=0) + row_mask.cumsum(), codes)


def _compute_bounds(sorted_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    is_first = np.diff(sorted_codes, prepend=-1) != 0
    edges = np.append(np.flatnonzero(is_first), len(sorted_codes))
    entities = is_first.cumsum() - 1
    return entities, edges[entities], edges[entities + 1]


def _impute_times(times: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Interpolate missing times from the row order, if `times` (grouped by `codes`) is sorted within entities."""
    known = np.flatnonzero(~np.isnan(times))
    steps = (np.diff(times[known]) / np.diff(known))[np.diff(codes[known]) == 0]
    if len(known) == len(times) or not len(steps):
        return times
    if max((steps >= 0).mean(), (steps <= 0).mean()) < MIN_SORTED_SHARE:
        return times
    ranks = np.arange(len(times))
    trend = np.median(steps) * ranks
    index = SeriesIndex(ranks, ranks, codes, ranks.astype(float), *_compute_bounds(codes)[1:], 1.0)
    return np.where(np.isnan(times), interpolate_leave_one_out(times - trend, index) + trend, times)


def build_series_index(values: np.ndarray, keys: SeriesKeys, time_step: float | None = None) -> SeriesIndex:
    """Sort the rows of `values` by entity and time. `time_step` defaults to the median positive time difference."""
    ranks = np.arange(len(values))
    codes = 0 * ranks if keys.entity_column is None else encode_entities(values[:, keys.entity_column])
    rows = np.argsort(codes, kind="stable")
    codes = codes[rows]
    if keys.time_columns:
        times = _impute_times(compute_times(values, keys)[rows], codes)
        codes, times = _isolate_rows(codes, np.isnan(times)), np.nan_to_num(times)
        order = np.lexsort((times, codes))
        rows, codes, times = rows[order], codes[order], times[order]
    entities, starts, stops = _compute_bounds(codes)
    if not keys.time_columns:
        times = (ranks - starts).astype(float)
    if time_step is None:
        steps = np.diff(times)[np.diff(entities) == 0]
        time_step = float(np.median(steps[steps > 0])) if (steps > 0).any() else 1.0
    positions = np.empty_like(rows)
    positions[rows] = ranks
    return SeriesIndex(rows, positions, entities, times / time_step, starts, stops, time_step)


def find_neighbors(
    index: SeriesIndex, observed: np.ndarray, positions: np.ndarray, width: int, gaps: np.ndarray | None = None
) -> Neighbors:
    """Find `width` neighbors on each side of `positions` among the sorted positions `observed`.

    `gaps`, (n_cells, 2), is the number of further rows before and after each cell to treat as missing.
    """
    first, last = (positions, positions) if gaps is None else (positions - gaps[:, 0], positions + gaps[:, 1])
    offsets = np.arange(width)
    # With another dtype, `searchsorted` would convert all of `observed` on each call.
    first, last = (ends.clip(-1, len(index.rows)).astype(observed.dtype) for ends in (first, last))
    before = np.searchsorted(observed, first)[:, None] - width + offsets
    after = np.searchsorted(observed, last, "right")[:, None] + offsets
    ranks, own = np.hstack([before, after]), positions[:, None]
    found = observed.take(ranks, mode="clip") if len(observed) else ranks
    is_valid = (ranks >= 0) & (ranks < len(observed)) & (found >= index.starts[own]) & (found < index.stops[own])
    found = np.where(is_valid, found, own)
    return Neighbors(found, is_valid, index.times[found] - index.times[own])


def interpolate_leave_one_out(column: np.ndarray, index: SeriesIndex) -> np.ndarray:
    """Interpolate each cell of a sorted column linearly from the others of its entity; NaN if there are none."""
    row_count = len(column)
    ranks, is_observed = np.arange(row_count), ~np.isnan(column)
    before = np.append(-1, np.maximum.accumulate(np.where(is_observed, ranks, -1)))[:-1]
    after = np.append(np.minimum.accumulate(np.where(is_observed, ranks, row_count)[::-1])[::-1], row_count)[1:]
    has_before, has_after = before >= index.starts, after < index.stops
    before, after = np.where(has_before, before, after), np.where(has_after, after, before)
    start, previous = index.times.take(before, mode="clip"), column.take(before, mode="clip")
    span = index.times.take(after, mode="clip") - start
    weight = np.divide(index.times - start, span, out=np.full(row_count, 0.5), where=span > 0)
    return np.where(has_before | has_after, previous + weight * (column.take(after, mode="clip") - previous), np.nan)


def estimate_times(values: np.ndarray, keys: SeriesKeys) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate each row's time from the other rows of its entity, in row order.

    Returns (n_rows, 2) means and standard deviations, and the (n_rows,) mask of the usable ones: none if the rows are
    not sorted by time.
    """
    index = build_series_index(values, SeriesKeys(entity_column=keys.entity_column))
    times = compute_times(values, keys)[index.rows]
    known, ranks = np.flatnonzero(~np.isnan(times)), np.arange(len(times))
    steps = (np.diff(times[known]) / np.diff(known))[np.diff(index.entities[known]) == 0]
    if not len(steps):
        return np.ones((len(times), 2)), np.zeros(len(times), bool)
    trend = steps.mean() * ranks
    means = interpolate_leave_one_out(times - trend, index) + trend
    neighbors = find_neighbors(index, known, ranks, 1)
    precisions = (neighbors.is_valid / np.maximum(np.abs(neighbors.lags), 1)).sum(1)
    stds = (steps.std() + 1e-3 * np.abs(steps).mean()) / np.sqrt(np.maximum(precisions, 1 / len(times)))
    is_usable = ~np.isnan(means) & (max((steps >= 0).mean(), (steps <= 0).mean()) >= MIN_SORTED_SHARE)
    estimates = np.column_stack([np.where(np.isnan(means), times[known].mean(), means), stds])
    return estimates[index.positions], is_usable[index.positions]


def _evaluate_kernel(kernel_index: int, distances: np.ndarray) -> np.ndarray:
    if kernel_index < len(ROUGH_SCALES):
        return np.exp(-distances / ROUGH_SCALES[kernel_index])
    scaled = distances / SMOOTH_SCALES[kernel_index - len(ROUGH_SCALES)]
    return (1 + scaled + scaled**2 / 3) * np.exp(-scaled)


@stored("features.covariance")
@dataclass
class Covariance:
    """The covariance of two cells of one entity, as a function of their distance in time steps."""

    nugget: float
    variances: np.ndarray  # one per kernel

    def evaluate(self, lags: np.ndarray) -> np.ndarray:
        """Return the covariance of distinct cells, which excludes the nugget."""
        distances = np.abs(lags)
        terms = (self.variances[k] * _evaluate_kernel(k, distances) for k in np.flatnonzero(self.variances).tolist())
        return sum(terms, np.zeros(lags.shape))

    def compute_weights(self, neighbors: Neighbors) -> tuple[np.ndarray, np.ndarray]:
        """Return simple-kriging weights, (n_cells, n_neighbors), and error variances, (n_cells,)."""
        width = neighbors.lags.shape[1]
        # Regular series repeat few lag patterns, so each distinct pattern is solved once.
        fingerprints = (np.where(neighbors.is_valid, neighbors.lags, np.pi) * np.exp(np.arange(width) / 1.7)).sum(1)
        _, first, inverse = np.unique(fingerprints, return_index=True, return_inverse=True)
        lags, is_valid = neighbors.lags[first], neighbors.is_valid[first]
        total = self.variances.sum() + self.nugget
        matrices = np.tile(total * np.eye(width), (len(first), 1, 1))
        i, k = np.triu_indices(width, 1)
        matrices[:, i, k] = matrices[:, k, i] = self.evaluate(lags[:, i] - lags[:, k]) * is_valid[:, i] * is_valid[:, k]
        targets = self.evaluate(lags) * is_valid
        weights = np.linalg.solve(matrices, targets[..., None])[..., 0]
        return weights[inverse], np.maximum(total - (weights * targets).sum(1), self.nugget)[inverse]


def fit_covariance(column: np.ndarray, index: SeriesIndex, rng: np.random.Generator) -> Covariance:
    """Fit the mixture to a sorted, standardized column by the composite likelihood of contrasts.

    The variance of a contrast (a value, a difference, or an interpolation error over some span) is linear in the
    mixture weights, so a few reweighted non-negative least-squares steps fit them, also under irregular spacing.
    """
    observed = np.flatnonzero(~np.isnan(column))
    cells = (
        observed if len(observed) <= CONTRAST_CELL_COUNT else rng.choice(observed, CONTRAST_CELL_COUNT, replace=False)
    )
    kernel_count = len(ROUGH_SCALES) + len(SMOOTH_SCALES)
    designs, squares, counts = [np.ones(kernel_count + 1)], [1.0], [len(cells) / 10]
    for span in CONTRAST_SPANS:
        neighbors = find_neighbors(index, observed, cells, 1, np.full((len(cells), 2), span - 1))
        distances = np.abs(neighbors.lags)
        share = (distances[:, 1] + 1e-9) / (distances.sum(1) + 2e-9)
        for is_usable, before in ((neighbors.is_valid.all(1), share), (neighbors.is_valid[:, 0], np.ones(len(cells)))):
            usable = np.flatnonzero(is_usable)
            weights = np.column_stack([before, 1 - before])[usable]
            errors = column[cells[usable]] - (weights * column[neighbors.positions[usable]]).sum(1)
            # Contrasts of similar extent are pooled, which bounds the cost and the influence of single outliers.
            groups = np.log2(1 + (weights * distances[usable]).sum(1)).round().astype(int)
            for group in np.flatnonzero(np.bincount(groups) >= 3):
                members = np.flatnonzero(groups == group)
                sample = members[:: -(-len(members) // 64)]
                designs.append(_compute_contrast_variances(weights[sample], distances[usable[sample]], kernel_count))
                squares.append(float(np.mean(errors[members] ** 2)))
                counts.append(len(members) / span)
    design, target = np.array(designs), np.array(squares) + MIN_NUGGET
    expected = np.maximum(target, 1e-3 * np.median(target))
    for _ in range(4):
        row_weights = np.sqrt(counts) / expected
        weighted = design * row_weights[:, None]
        norms = np.linalg.norm(weighted, axis=0)
        solution = nnls(weighted / norms, target * row_weights, maxiter=1000)[0] / norms
        expected = (expected + design @ solution) / 2
    return Covariance(float(solution[0] + MIN_NUGGET * (1 + solution.sum())), solution[1:])


def _compute_contrast_variances(weights: np.ndarray, distances: np.ndarray, kernel_count: int) -> np.ndarray:
    """Return the mean variance of `cell - weights @ (before, after)` under the nugget and under each kernel."""
    own = 1 + (weights**2).sum(1).mean()
    pair_distances = np.column_stack([distances, distances.sum(1)]).ravel()
    pair_weights = 2 * np.column_stack([-weights, weights.prod(1)]).ravel() / len(weights)
    return np.array([own, *(own + pair_weights @ _evaluate_kernel(k, pair_distances) for k in range(kernel_count))])


def condition_gaussian(covariance: np.ndarray, samples: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Impute the NaNs of zero-mean Gaussian `samples`, which all lie in the first `width` columns.

    Returns the completed samples and their (n_samples, width, width) conditional covariances.
    """
    precision = np.linalg.inv(covariance)[:width]
    is_missing = np.isnan(samples[:, :width])
    _, first, inverse = np.unique(is_missing @ (1 << np.arange(width)), return_index=True, return_inverse=True)
    blocks = is_missing[first, :, None] & is_missing[first, None, :]
    covariances = (np.linalg.inv(np.where(blocks, precision[:, :width], np.eye(width))) * blocks)[inverse]
    completed = np.where(np.isnan(samples), 0, samples)
    completed[:, :width] -= np.einsum("nij,nj->ni", covariances, completed @ precision.T)
    return completed, covariances


def fit_gaussian(samples: np.ndarray, width: int, ridge: float, prior: np.ndarray | None = None) -> np.ndarray:
    """Estimate the covariance of zero-mean `samples` by expectation maximization, shrunk toward `prior`."""
    prior_weight = 0 if prior is None else PRIOR_SAMPLE_COUNT
    covariance = prior = np.diag(np.nansum(samples**2, 0) / len(samples) + 1e-9) if prior is None else prior
    for _ in range(4 if len(samples) else 0):
        completed, covariances = condition_gaussian(covariance, samples, width)
        scatter = completed.T @ completed
        scatter[:width, :width] += covariances.sum(0)
        scatter += np.diag(ridge * scatter.diagonal() + 1e-9)
        covariance = (scatter + prior_weight * prior) / (len(samples) + prior_weight)
    return covariance
