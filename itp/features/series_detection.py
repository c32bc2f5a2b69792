"""Detection of a table's entity and time columns, and of its seasonal period, by leave-one-out error."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import fft

from itp.features.kriging import MIN_SORTED_SHARE, SeriesIndex, SeriesKeys, build_series_index, compute_times
from itp.stored import stored

MIN_ROW_COUNT = 20
BLOCK_COUNT, BLOCK_ROW_COUNT = 4, 5000  # a longer table is sampled in contiguous blocks
PROBE_ROW_COUNT, MAX_PROBE_COLUMNS, MAX_KEY_CANDIDATES = 1000, 24, 12
MIN_OBSERVED_SHARE = 0.9  # of a key whose missing cells cannot be recovered from the row order
MIN_Z_SCORE, MIN_RELATIVE_GAIN = 4.5, 0.1
MIN_AUTOCORRELATION, MIN_AUTOCORRELATION_Z_SCORE = 0.5, 3.0
# Similar losses go to a time column without repeats over the row order, and to one series over a panel.
TIME_COLUMN_FACTOR, TIE_PENALTY, ENTITY_FACTOR = 0.95, 0.2, 1.03
MAX_PERIOD = 400
MAX_PART_DISTANCE = 3  # columns between consecutive calendar parts
# unit: (smallest value, lower bound of the largest value, largest value, units that can follow)
CALENDAR_PARTS = {
    "year": (1700, 1700, 2200, ("month", "quarter")),
    "quarter": (1, 4, 4, ()),
    "month": (1, 1, 12, ("day",)),
    "day": (1, 28, 31, ("hour",)),
    "hour": (0, 13, 24, ("minute",)),
    "minute": (0, 30, 59, ()),
}


@dataclass
class _Axis:
    """A candidate key: one column, or several calendar parts."""

    keys: SeriesKeys
    values: np.ndarray
    codes: np.ndarray  # -1 where missing
    counts: np.ndarray  # rows per distinct value
    is_calendar: bool
    is_regular: bool  # most distinct values are equally spaced

    @property
    def observed_share(self) -> float:
        return float(self.counts.sum() / len(self.codes))


def _make_axis(values: np.ndarray, keys: SeriesKeys, is_calendar: bool) -> _Axis:
    times = compute_times(values, keys)
    codes, distinct = pd.factorize(times)
    steps = np.diff(np.sort(distinct))
    is_regular = len(steps) > 1 and (np.abs(steps / np.median(steps) - 1) < 0.05).mean() > 0.8
    return _Axis(keys, times, codes, np.bincount(codes[codes >= 0]), is_calendar, bool(is_regular))


def _matches_calendar_part(axis: _Axis, unit: str) -> bool:
    """Test the range of an integer column; unlike counts and ratings, the parts of a year are about uniform."""
    smallest, lower_bound, largest, _ = CALENDAR_PARTS[unit]
    is_uniform = unit == "year" or axis.counts.max() <= 3 * axis.counts.mean()
    return bool(is_uniform and np.nanmin(axis.values) >= smallest and lower_bound <= np.nanmax(axis.values) <= largest)


def _find_calendar_keys(integer_axes: dict[int, _Axis], date_columns: list[int]) -> list[SeriesKeys]:
    """Chain nearby columns that fit year, month, day, hour and minute; a date can be followed by an hour."""
    matches = {
        unit: [column for column, axis in integer_axes.items() if _matches_calendar_part(axis, unit)]
        for unit in CALENDAR_PARTS
    }
    chains: list[tuple[tuple[int, ...], tuple[str, ...]]] = [((column,), ("value",)) for column in date_columns[:3]]
    chains += [((column,), (unit,)) for unit in ("year", "month", "day") for column in matches[unit][:2]]
    for columns, units in chains:  # grows while it is iterated
        for unit in ("hour",) if units[-1] == "value" else CALENDAR_PARTS[units[-1]][3]:
            distances = {column: abs(column - columns[-1] - 0.1) for column in matches[unit] if column not in columns}
            if distances and (units[-1] == "value" or min(distances.values()) < MAX_PART_DISTANCE):
                chains.append(((*columns, min(distances, key=distances.__getitem__)), (*units, unit)))
    return [
        SeriesKeys(columns, units)
        for columns, units in chains
        if (len(columns) > 1 or units == ("value",))
        # Without a day to confirm it, a month must be seen in full.
        and (units[-1] != "month" or len(integer_axes[columns[-1]].counts) == 12)
    ]


def make_time_keys(values: np.ndarray, is_date: np.ndarray, columns: list[int]) -> SeriesKeys:
    """Return the keys of the time `columns` that the user named: calendar parts if they fit, else a sort key."""
    if len(columns) < 2:
        return SeriesKeys(tuple(columns), ("value",) * len(columns))
    axes = {j: _make_axis(values, SeriesKeys((j,), ("value",)), False) for j in columns if not is_date[j]}
    integer_axes = {j: axis for j, axis in axes.items() if len(axis.counts) and not (axis.values % 1 > 0).any()}
    calendars = _find_calendar_keys(integer_axes, [j for j in columns if is_date[j]])
    ranked = SeriesKeys(tuple(columns), ("rank",) * len(columns))
    return next((keys for keys in calendars if keys.time_columns == ranked.time_columns), ranked)


def _is_sorted(times: np.ndarray, codes: np.ndarray, strict: bool) -> bool:
    """Test whether `times`, grouped by the sorted `codes`, is monotonic within the groups."""
    known = ~np.isnan(times)
    steps = np.diff(times[known])[np.diff(codes[known]) == 0]
    ties = 0 if strict else (steps == 0).sum()
    return bool(max((steps > 0).sum(), (steps < 0).sum()) + ties >= MIN_SORTED_SHARE * max(len(steps), 1))


def _is_panel_key(entity: _Axis, time: _Axis, min_expected_count: int) -> bool:
    """Test whether (entity, time) pairs are unique although independent columns would often collide."""
    row_count = len(time.codes)
    if len(entity.counts) * len(time.counts) < 0.8 * row_count or len(time.counts) > 0.7 * row_count:
        return False
    expected_count = (entity.counts @ (entity.counts - 1)) * float(time.counts @ (time.counts - 1)) / row_count**2 / 2
    if expected_count < min_expected_count:
        return False
    pairs = np.sort((entity.codes * len(time.counts) + time.codes)[(entity.codes >= 0) & (time.codes >= 0)])
    return bool((np.diff(pairs) == 0).sum() <= 0.03 * min(expected_count, row_count))


class _OrderScorer:
    """Compares cells with other rows of an ordering, in ranks so that outliers do not decide."""

    def __init__(self, values: np.ndarray, level_counts: np.ndarray, columns: list[int], max_lag: int) -> None:
        self.columns = np.array(columns)
        self.is_category = level_counts[columns] > 0
        ranks = pd.DataFrame(values[:, columns]).rank(pct=True).to_numpy()
        self.values = np.where(self.is_category, values[:, columns], ranks)
        rng = np.random.default_rng(0)
        self.probes = rng.permutation(len(values))[:PROBE_ROW_COUNT]
        self.random_rows = rng.integers(len(values), size=len(self.probes))
        self.far_lags = rng.integers(3, max_lag, len(self.probes), endpoint=True)
        self.random_errors = self._compute_errors(self.probes, self.random_rows)

    def _compute_errors(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        differences = np.abs(self.values[rows] - self.values[other_rows])
        return np.where(self.is_category, np.sign(differences), differences)

    def compute_losses(self, index: SeriesIndex) -> np.ndarray:
        """Return each column's error of copying an adjacent row, relative to copying a random row."""
        positions = index.positions[self.probes]
        # Every row has a predecessor or a successor in its entity, so that short entities are not penalized.
        adjacent = np.where(positions > index.starts[positions], positions - 1, positions + 1)
        rows = np.where(adjacent < index.stops[positions], index.rows.take(adjacent, mode="clip"), self.random_rows)
        return _average_known(self._compute_errors(self.probes, rows)) / _average_known(self.random_errors)

    def has_gain(self, index: SeriesIndex, keys: SeriesKeys, blocks: np.ndarray, is_panel: bool) -> bool:
        """Test whether the next row predicts some column significantly better than a control row does.

        The control is a few rows further on in the same one of `blocks` (runs of a sorted label), which is as good
        as the next row in a table that is merely sorted. A panel's control is a random row.
        """
        positions = index.positions[self.probes]
        far = positions + (1 if is_panel else self.far_lags)
        near_rows, far_rows = index.rows.take(positions + 1, mode="clip"), index.rows.take(far, mode="clip")
        is_usable = (far < index.stops[positions]) & (is_panel | (blocks[far_rows] == blocks[self.probes]))
        near_errors = self._compute_errors(self.probes, near_rows)[is_usable]
        controls = [self.random_errors if is_panel else self._compute_errors(self.probes, far_rows)]
        if not is_panel and keys.entity_column is not None and np.mean(near_rows == self.probes + 1) < 0.7:
            # Rows of an interleaved entity are far apart in a sorted label, so they must beat the file's next row too.
            controls.append(self._compute_errors(self.probes, (self.probes + 1) % len(self.values)))
        is_significant = ~np.isin(self.columns, keys.columns)
        min_z_score = min(MIN_Z_SCORE, 0.5 * len(self.probes) ** 0.5)
        for control in controls:
            gains = control[is_usable] - near_errors
            totals, gains = np.where(np.isnan(gains), 0, control[is_usable]).sum(0), np.nan_to_num(gains)
            is_significant &= gains.sum(0) > min_z_score * np.sqrt((gains**2).sum(0) + 1e-12)
            is_significant &= gains.sum(0) > MIN_RELATIVE_GAIN * totals
        return bool(is_significant.any())


def _average_known(errors: np.ndarray) -> np.ndarray:
    return (np.nansum(errors, 0) + 1e-9) / ((~np.isnan(errors)).sum(0) + 1e-9)


def _list_candidates(entity: _Axis | None, times: list[_Axis], row_count: int) -> list[tuple[SeriesKeys, bool]]:
    """Return the keys to score for one entity column, each with whether it identifies the rows of a panel."""
    entity_column = None if entity is None else entity.keys.time_columns[0]
    codes = np.zeros(row_count, int) if entity is None else entity.codes
    rows = np.argsort(codes.astype(np.int16), kind="stable")[: PROBE_ROW_COUNT * 2]
    candidates, has_numeric_time = [(SeriesKeys(entity_column=entity_column), False)], False
    for time in times:
        if entity_column in time.keys.time_columns or (has_numeric_time and not time.is_calendar):
            continue
        is_complete = time.observed_share >= MIN_OBSERVED_SHARE
        is_sorted = _is_sorted(time.values[rows], codes[rows], strict=not time.is_calendar)
        is_grid = is_complete and (time.is_calendar or time.is_regular)
        # A column that is neither sorted nor a grid needs stronger evidence that it is a key.
        min_collision_count = 8 if is_sorted or is_grid else 20
        is_panel = (
            entity is not None and (is_sorted or is_complete) and _is_panel_key(entity, time, min_collision_count)
        )
        if is_sorted or is_panel or (is_grid and (time.is_calendar or time.counts.max() == 1)):
            candidates.append((SeriesKeys(time.keys.time_columns, time.keys.time_units, entity_column), is_panel))
            has_numeric_time |= not time.is_calendar
    return candidates


def detect_series_keys(
    values: np.ndarray,
    level_counts: np.ndarray,
    is_date: np.ndarray,
    order: SeriesKeys | None = None,
    entity: int | None = None,
    detect_entity: bool = True,
) -> SeriesKeys | None:
    """Find the entity and time columns under which adjacent rows predict each other best.

    Parameters
    ----------
    values : ndarray of shape (n_rows, n_columns)
        Numbers, epoch seconds or level indices, NaN where unknown. Identifiers are passed as level indices.
    level_counts : ndarray of shape (n_columns,)
        The number of levels of each category or identifier column, 0 for numbers and dates.
    is_date : ndarray of shape (n_columns,)
        True for date columns.
    order : SeriesKeys, optional
        The time keys that the user chose. With `order` or `entity`, the result is never None.
    entity : int, optional
        The entity column that the user chose.
    detect_entity : bool, default=True
        Whether to search for an entity column if `entity` is None.

    Returns
    -------
    SeriesKeys or None
        None if no ordering predicts any column significantly.
    """
    explicit = None if order is None and entity is None else replace(order or SeriesKeys(), entity_column=entity)
    if len(values) < MIN_ROW_COUNT or (order is not None and entity is not None):
        return explicit
    if len(values) > BLOCK_COUNT * BLOCK_ROW_COUNT:
        starts = np.linspace(0, len(values) - BLOCK_ROW_COUNT, BLOCK_COUNT).astype(int)
        values = values[(starts[:, None] + np.arange(BLOCK_ROW_COUNT)).ravel()]
    row_count = len(values)
    axes = {j: _make_axis(values, SeriesKeys((j,), ("value",)), False) for j in range(values.shape[1])}
    varying = [j for j, axis in axes.items() if len(axis.counts) > 1]
    discrete = [j for j in varying if not is_date[j] and not (axes[j].values % 1 > 0).any()]
    numbers = [j for j in varying if not level_counts[j] and not is_date[j]]

    integer_axes = {j: axes[j] for j in numbers if j in discrete}
    calendars = _find_calendar_keys(integer_axes, [j for j in varying if is_date[j]])
    numeric_times = [axes[j] for j in numbers if (j in discrete or axes[j].is_regular) and len(axes[j].counts) > 2]
    numeric_times.sort(key=lambda axis: (-axis.observed_share, not axis.is_regular, len(axis.counts)))
    times = [_make_axis(values, keys, True) for keys in calendars] + numeric_times[:MAX_KEY_CANDIDATES]
    entity_columns = [j for j in discrete if len(axes[j].counts) <= 0.6 * row_count and axes[j].observed_share > 0.5]
    entity_columns = [j for j in entity_columns if detect_entity and not (order and j in order.time_columns)]
    entity_columns.sort(key=lambda j: (axes[j].observed_share < 1, not level_counts[j], j))
    entities = [None, *(axes[j] for j in entity_columns[:MAX_KEY_CANDIDATES])] if entity is None else [axes[entity]]
    if order is not None:
        candidates = [
            (replace(order, entity_column=axis.keys.time_columns[0] if axis else None), False) for axis in entities
        ]
    else:
        candidates = [candidate for axis in entities for candidate in _list_candidates(axis, times, row_count)]

    # A month is no entity if it is a part of the same calendar as the day.
    parts = [set(keys.time_columns) for keys in calendars if explicit is None]
    candidates = [
        (keys, is_panel)
        for keys, is_panel in candidates
        if keys.entity_column is None or not any(set(keys.columns) <= columns for columns in parts)
    ]

    # Sorted columns, dates and time keys follow any order that they define, which is no evidence of a series.
    sorted_columns = [j for j in varying if _is_sorted(values[:, j], np.zeros(row_count), strict=False)]
    contiguous = [j for j in discrete if _count_changes(values[:, j]).max() < len(axes[j].counts)]
    excluded = {*sorted_columns, *contiguous, *np.flatnonzero(is_date)}
    excluded |= {j for keys, _ in candidates for j in keys.time_columns}
    if explicit is None and any(_is_sorted_measurement(axes[j]) for j in sorted_columns if j in numbers):
        # The row order is that of a measurement, so it cannot be the time of an interleaved entity.
        candidates = [
            (keys, is_panel)
            for keys, is_panel in candidates
            if keys.time_columns or keys.entity_column in (None, *contiguous)
        ]
    probe_columns = [j for j in varying if j not in excluded]
    is_sorted_table = bool(sorted_columns or contiguous)
    fallback = explicit or _detect_single_series([axes[j] for j in numbers], times, is_sorted_table)
    if not probe_columns:
        return fallback
    # Control rows must be close enough that a sorted label has hardly changed.
    has_sorted_label = any(j in numbers and not axes[j].is_regular for j in sorted_columns)
    max_lag = 4 if has_sorted_label else int(np.clip(row_count // 25, 6, 32))
    scorer = _OrderScorer(values, level_counts, probe_columns[:: -(-len(probe_columns) // MAX_PROBE_COLUMNS)], max_lag)
    labels = [j for j in contiguous if len(axes[j].counts) <= row_count / 10]
    blocks = sum((_count_changes(values[:, j]) for j in labels), np.zeros(row_count, int))
    row_order_losses = scorer.compute_losses(build_series_index(values, SeriesKeys()))
    best_keys, best_loss = explicit, np.inf
    for keys, is_panel in candidates:
        index = build_series_index(values, keys)
        loss = np.where(np.isin(scorer.columns, keys.columns), row_order_losses, scorer.compute_losses(index)).mean()
        tie_share = ((np.diff(index.times) == 0) & (np.diff(index.entities) == 0)).mean()
        loss *= TIME_COLUMN_FACTOR + TIE_PENALTY * tie_share if keys.time_columns else 1
        loss *= 1.01 if keys.time_units[:1] in (("month",), ("day",)) else 1  # these repeat in later years
        loss *= ENTITY_FACTOR if keys.entity_column is not None and not is_panel else 1
        if loss < best_loss and (explicit is not None or scorer.has_gain(index, keys, blocks, is_panel)):
            best_keys, best_loss = keys, loss
    return best_keys or fallback


def _detect_single_series(numbers: list[_Axis], times: list[_Axis], is_sorted_table: bool) -> SeriesKeys | None:
    """Detect a short or monotonic series by autocorrelation, where no sorted label can be the cause of that.

    `_OrderScorer.has_gain` misses such a series, because it cannot tell a trend from a sorted label.
    """
    clock = next((axis for axis in times if _is_clock(axis)), None)
    if clock is None and is_sorted_table:
        return None
    for axis in numbers[:MAX_PROBE_COLUMNS]:
        ranks = pd.Series(axis.values).dropna().rank().to_numpy()
        is_counter = axis.is_regular and _is_sorted(ranks, np.zeros(len(ranks)), strict=True)
        deviations = ranks - ranks.mean()
        autocorrelation = deviations[1:] @ deviations[:-1] / (deviations @ deviations)
        if not is_counter and autocorrelation > max(
            MIN_AUTOCORRELATION, MIN_AUTOCORRELATION_Z_SCORE / len(ranks) ** 0.5
        ):
            return clock.keys if clock else SeriesKeys()
    return None


def _is_clock(axis: _Axis) -> bool:
    """Test whether `axis` is a date or a year by which the rows are sorted, with one row for each value."""
    is_time = axis.is_calendar or (axis.is_regular and _matches_calendar_part(axis, "year"))
    return is_time and _is_sorted(axis.values, np.zeros(len(axis.values)), strict=True)


def _is_sorted_measurement(axis: _Axis) -> bool:
    """Tell a sorted measurement from a clock, whose values are spread about evenly over their range."""
    known = np.sort(axis.values[axis.codes >= 0])
    deviations = (known - known[0]) / (known[-1] - known[0]) - np.linspace(0, 1, len(known))
    return bool(len(axis.counts) > 20 and np.abs(deviations).max() > 0.12)


def _count_changes(column: np.ndarray) -> np.ndarray:
    """Return the cumulative number of changes between consecutive known values, (n_rows,)."""
    known = np.flatnonzero(~np.isnan(column))
    changes = np.zeros(len(column), int)
    changes[known[1:]] = np.diff(column[known]) != 0
    return changes.cumsum()


@stored("features.adjacency_test")
@dataclass
class AdjacencyTest:
    """Tests whether adjacent rows resemble each other as they did in training. Each array is (n_columns,)."""

    tolerances: np.ndarray  # two cells match if they differ by at most this
    adjacent_rates: np.ndarray  # the match rate of adjacent rows
    random_rates: np.ndarray  # the match rate of random rows
    error_ratios: np.ndarray  # the mean difference of adjacent rows over that of random rows

    def is_ordered(self, values: np.ndarray, index: SeriesIndex) -> bool:
        """Compare the likelihood of the matches in `values` under the training order and under a random order."""
        differences = _compute_adjacent_differences(values, index)
        matches, mismatches = (differences <= self.tolerances).sum(0), (differences > self.tolerances).sum(0)
        evidence = matches @ np.log(self.adjacent_rates / self.random_rates)
        return bool(evidence + mismatches @ np.log((1 - self.adjacent_rates) / (1 - self.random_rates)) > 0)


def _compute_adjacent_differences(values: np.ndarray, index: SeriesIndex) -> np.ndarray:
    positions = np.flatnonzero(np.diff(index.entities) == 0)
    positions = positions[:: max(len(positions) // BLOCK_ROW_COUNT, 1)]
    return np.abs(values[index.rows[positions + 1]] - values[index.rows[positions]])


def fit_adjacency_test(values: np.ndarray, level_counts: np.ndarray, keys: SeriesKeys) -> AdjacencyTest:
    """Fit to the leading `len(level_counts)` columns of `values`. A key column gives no evidence."""
    index, values = build_series_index(values, keys), values[:, : len(level_counts)]
    adjacent = _compute_adjacent_differences(values, index)
    first, second = np.random.default_rng(0).integers(len(values), size=(2, BLOCK_ROW_COUNT))
    random = np.abs(values[first] - values[second])
    tolerances = np.where(level_counts, 0, pd.DataFrame(adjacent).quantile(0.8).fillna(0)) * (1 + 1e-9)
    is_key = np.isin(np.arange(len(level_counts)), keys.columns)
    rates, errors = [], []
    for differences in (adjacent, random):
        rate = ((differences <= tolerances).sum(0) + 0.5) / ((~np.isnan(differences)).sum(0) + 1)
        rates.append(np.where(is_key, 0.5, rate.clip(0.01, 0.99)))
        errors.append(_average_known(np.where(level_counts, np.sign(differences), differences)))
    return AdjacencyTest(tolerances, rates[0], rates[1], errors[0] / errors[1])


def detect_period(columns: np.ndarray, index: SeriesIndex) -> float | None:
    """Return the seasonal period in time steps, from the autocorrelation of the sorted `columns`' differences."""
    row_count = min(len(columns), BLOCK_COUNT * BLOCK_ROW_COUNT)
    max_lag = int(min(MAX_PERIOD, np.median(index.stops - index.starts) / 2.5))
    if max_lag < 5 or not columns.shape[1]:
        return None
    differences = (
        np.nan_to_num(np.diff(columns[:row_count], axis=0)) * (np.diff(index.entities[:row_count]) == 0)[:, None]
    )
    limits = 3 * differences.std(0)
    differences = differences.clip(-limits, limits)
    spectrum = np.abs(fft.rfft(differences - differences.mean(0), fft.next_fast_len(row_count + max_lag), axis=0)) ** 2
    covariances = fft.irfft(spectrum, fft.next_fast_len(row_count + max_lag), axis=0)[: max_lag + 1]
    correlations = covariances / (covariances[0] + 1e-12)
    # A peak must rise above the mean of the shorter lags, which a smooth trend does not.
    lags = np.arange(3, max_lag + 1)
    peaks = np.minimum(correlations[3:], correlations[3:] - correlations[1:].cumsum(0)[1:-1] / (lags[:, None] - 1))
    scores = (np.maximum(peaks - 3 / row_count**0.5, 0) ** 2).sum(1) ** 0.5
    if scores.max() < 0.05:
        return None
    best_lag = lags[scores.argmax()]
    lag = lags[(best_lag % lags == 0) & (scores >= 0.6 * scores.max())][0]
    spans = (index.times[lag:] - index.times[:-lag])[index.entities[lag:] == index.entities[:-lag]]
    typical = np.quantile(spans, 0.5, method="lower")
    return float(spans[np.abs(spans - typical) <= 0.01 * typical].mean()) or None
