"""How well each column of a batch fits the rest of its rows, according to a model of the reference.

The central quantity is a cell's log lift, log P(value | rest of row) / P(value). Its mean is a Kullback-Leibler
divergence, and so not negative, in any part of the population that is selected by that column or by the other
columns. It is negative if the values were produced independently of their rows.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.engine.binning import NumericBinning
from itp.engine.distribution import Distribution
from itp.tasks.verify.likelihoods import PredictiveDistribution
from itp.tasks.verify.numeric_errors import get_placeholders
from itp.tasks.verify.profile import ReferenceProfile
from itp.tasks.verify.scoring import make_display_column
from itp.tasks.verify.univariate import ObservedTable
from itp.tasks.verify.verifier import Verifier

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS = 200, 500, 20_000
SAMPLE_BLOCK_ROWS = 50
LIFT_FLOOR = 0.01  # bounds the influence of one wrong cell
MIN_EVIDENCE = 10.0  # log likelihood ratio of a fault, over all rows
MIN_NEW_PERIOD_ROWS, MIN_NEW_PERIOD_SHARE = 10, 0.2
YEAR_RANGE = (1900, 2100)


def sample_row_blocks(is_data_row: np.ndarray, column_count: int, max_size: int = MAX_SAMPLE_ROWS) -> np.ndarray:
    """Return the indices of evenly spaced blocks of consecutive rows, or of all rows of a short table."""
    rows = np.flatnonzero(is_data_row)
    size = int(np.clip(MAX_SAMPLE_CELLS // max(column_count, 1), MIN_SAMPLE_ROWS, max_size))
    if len(rows) <= size:
        return rows
    starts = np.linspace(0, len(rows) - SAMPLE_BLOCK_ROWS, size // SAMPLE_BLOCK_ROWS).astype(int)
    return rows[np.add.outer(starts, np.arange(SAMPLE_BLOCK_ROWS)).ravel()]


def count_independent_rows(*sequences: np.ndarray) -> float:
    """Return the effective sample size of the most autocorrelated of `sequences`. Adjacent rows may be alike."""
    counts = []
    for sequence in sequences:
        centered = sequence - sequence.mean()
        correlation = centered[1:] @ centered[:-1] / (centered @ centered + 1e-300)
        correlation = max(correlation - (1 - correlation) * len(sequence) ** -0.5, 0)  # less its standard error
        counts.append(max(len(sequence) * (1 - correlation) / (1 + correlation), min(len(sequence), 2)))
    return float(min(counts))


def is_significantly_negative(log_lifts: np.ndarray) -> bool:
    """Whether the mean of `log_lifts` is below zero by more than chance or a slight miscalibration explains."""
    if not len(log_lifts):
        return False
    count = count_independent_rows(log_lifts)
    return bool(-log_lifts.mean() > max(MIN_EVIDENCE / count, 0.1, 3 * log_lifts.std() / count**0.5))


class ColumnFit:
    """The predictions of one column for the rows of a batch."""

    def __init__(self, predictive: PredictiveDistribution, values: np.ndarray) -> None:
        self.predictive = predictive
        self.rows = np.flatnonzero(~np.isnan(values))
        self.values = values[self.rows]

    def compute_log_lifts(self, values: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the log lift of each of `values` in its row. `rows` defaults to those that have a value."""
        rows = self.rows if rows is None else rows
        lifts = self.predictive.compute_expert_probability(rows, values)
        lifts = lifts / np.maximum(self.predictive.compute_marginal_probability(values), 1e-300)
        return np.log(LIFT_FLOOR + (1 - LIFT_FLOOR) * np.nan_to_num(lifts, nan=1.0))

    @cached_property
    def log_lifts(self) -> np.ndarray:
        return self.compute_log_lifts(self.values)

    @cached_property
    def draws(self) -> np.ndarray:
        """A random value from the prediction of each row that has a value."""
        return self.compute_quantiles(np.random.default_rng(0).random(len(self.rows)))

    @cached_property
    def expected_log_lifts(self) -> np.ndarray:
        return self.compute_log_lifts(self.draws)

    def count_independent_values(self) -> float:
        """Return the effective sample size. It is low if both the values and their predictions change slowly."""
        return max(count_independent_rows(self.values), count_independent_rows(self.compute_quantiles(0.5)))

    def compute_quantiles(self, fractions: np.ndarray | float) -> np.ndarray:
        """Return a quantile of the prediction for each row that has a value."""
        quantiles, marginal = (
            self.predictive.distribution[self.rows].compute_quantile(fractions),
            self.predictive.marginal,
        )
        return marginal.invert_transform(quantiles) if marginal else quantiles


class Batch:
    """A sample of the verified rows. The cells that a known fault explains are masked in `cells`."""

    def __init__(self, verifier: Verifier, observed: ObservedTable, profile: ReferenceProfile) -> None:
        self.verifier, self.observed, self.columns = verifier, observed, observed.schema.modelled
        self.rows = sample_row_blocks(~observed.rows.totals, len(self.columns))
        self.cells = observed.aligned.cells[self.rows]
        self.labels, self.profile = observed.aligned.names, profile
        # A new period is expected, but the engine cannot extrapolate to it.
        is_new_period = np.zeros(self.cells.values.shape, bool)
        for j in self._list_period_columns():
            is_new_period[:, j] = self._find_new_period(j, self.cells.values[:, j])
        self.mask_cells(is_new_period)

    def find_new_period_cells(self) -> np.ndarray:
        """Return the mask, in the shape of all rows, of the dates and counters that continue beyond the reference.

        Many rows must do so, and a cell that is far from the others is not included, as it is probably mistyped.
        """
        cell_mask = np.zeros(self.observed.rows.frame.shape, bool)
        for j in self._list_period_columns():
            values = self.observed.aligned.cells.values[:, j]
            is_new = self._find_new_period(j, values)
            if is_new.sum() >= max(MIN_NEW_PERIOD_ROWS, MIN_NEW_PERIOD_SHARE * len(values)):
                low, high = np.quantile(values[is_new], [0.1, 0.9])
                is_near = (values >= 2 * low - high) & (values <= 2 * high - low)
                cell_mask[:, self.observed.frame_indices[self.columns[j].name]] = is_new & is_near
        return cell_mask

    def mask_cells(self, cell_mask: np.ndarray) -> None:
        self.cells = self.cells.apply_mask(cell_mask)

    def get_display_column(self, j: int) -> Column:
        return make_display_column(self.columns[j], self.labels[j], self.observed)

    def compute_log_marginal(self, j: int, values: np.ndarray) -> np.ndarray:
        """Return the log of the reference's smooth density of `values`, or of the frequency of their levels."""
        univariate_filter = self.verifier.univariate_filter
        if marginal := univariate_filter.marginals.get(j):
            return np.log(marginal.compute_smooth_mass(values) / marginal.get_steps(values))
        counts = univariate_filter.level_counts[j] + 0.5
        return np.log(counts / counts.sum())[values.astype(int)]

    def fit_columns(self, groups: Sequence[Sequence[int]], cells: EncodedTable | None = None) -> dict[int, ColumnFit]:
        """Predict each group of column indices from the columns outside it. No column is in two groups."""
        cells = self.cells if cells is None else cells
        row_count, column_count = cells.values.shape
        target_mask = np.array([np.isin(np.arange(column_count), group) for group in groups]).repeat(row_count, 0)
        queries = self._make_inputs(cells)[np.tile(np.arange(row_count), len(groups))].apply_mask(target_mask)
        return self._build_fits(self.verifier.engines[0].predict(queries, target_mask).items(), cells)

    def fit_all_columns(self) -> dict[int, ColumnFit]:
        """Predict each column from the others."""
        labels = np.arange(len(self.columns)) if self.verifier.column_groups is None else self.verifier.column_groups
        groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        inputs, target_mask = self._make_inputs(self.cells), np.ones(self.cells.values.shape, bool)
        return self._build_fits(self.verifier.engines[0].iterate_leave_one_out(inputs, target_mask, groups), self.cells)

    def _make_inputs(self, cells: EncodedTable) -> EncodedTable:
        """Mask the cells that the engine cannot have seen in training."""
        univariate_filter = self.verifier.univariate_filter
        low, high = np.array([self.get_range(j) for j in range(len(self.columns))]).T
        is_far = (cells.values < low - (high - low) / 4) | (cells.values > high + (high - low) / 4)
        return univariate_filter.transform_cells(
            cells.apply_mask(is_far | (cells.empty & univariate_filter.rarely_blank))
        )

    def _build_fits(
        self, distributions: Iterable[tuple[int, Distribution]], cells: EncodedTable
    ) -> dict[int, ColumnFit]:
        marginals = self.verifier.univariate_filter.marginals
        return {
            j: ColumnFit(PredictiveDistribution(distribution, None, marginals.get(j)), cells.values[:, j])
            for j, distribution in distributions
        }

    def get_range(self, j: int) -> tuple[float, float]:
        """Return the range of column `j` in the reference, without outliers."""
        binning = self.verifier.engines[0].binnings[j]
        if not isinstance(binning, NumericBinning):
            return -np.inf, np.inf
        ends = self.verifier.univariate_filter.marginals[j].invert_transform(np.array([binning.low, binning.high]))
        return ends[0], ends[1]

    def _is_year(self, j: int) -> bool:
        low, high = self.get_range(j)
        return self.columns[j].step == 1 and YEAR_RANGE[0] <= low <= high <= YEAR_RANGE[1]

    def _list_period_columns(self) -> list[int]:
        return [
            j
            for j, column in enumerate(self.columns)
            if column.kind == "date" or column.name in self.profile.trending_names or self._is_year(j)
        ]

    def _find_new_period(self, j: int, values: np.ndarray) -> np.ndarray:
        column, (low, high) = self.columns[j], self.get_range(j)
        is_outside = ((values < low) | (values > high)) & ~np.isin(values, list(get_placeholders(column)))
        return is_outside & (column.kind == "date" or np.abs(values - high) <= 2 * max(high - low, 10))
