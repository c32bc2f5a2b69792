"""Series and panels from a linear-Gaussian state-space model, with the exact posterior of their missing cells."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from synth.validation import check_fraction, check_minimum, match_choice

LAYOUTS = ("entity", "time", "shuffled")
GAP_PATTERNS = ("cells", "runs", "rows")
RUN_LENGTH = 10
START_DATE = "2020-01-01"
MEAN_LEVEL = 100.0
SLOPE_PERSISTENCE = 0.95
DECIMALS = 4


@dataclass(frozen=True)
class SeriesRecipe:
    """A panel of daily values: level + season + noise, in which the level is a random walk with a drifting slope.

    Every scale is in units of the standard deviation of the level's daily innovation. Entities are independent,
    and share the season. `correlation` holds between any two columns' innovations and initial states.
    """

    length: int = 200  # time steps for each entity
    entities: int = 1
    width: int = 3  # value columns
    correlation: float = 0.7
    noise: float = 0.5  # the standard deviation of the observation noise
    trend: float = 0.5  # the stationary standard deviation of the slope
    season: float = 2.0  # the amplitude of the sinusoid
    period: int = 7
    entity_effect: float = 10.0  # the standard deviation of the initial level

    def __post_init__(self) -> None:
        for name, minimum in {"length": 2, "entities": 1, "width": 1, "period": 2}.items():
            check_minimum(getattr(self, name), minimum, name)
        for name in ("noise", "trend", "season"):
            check_minimum(getattr(self, name), 0, name)
        check_minimum(self.entity_effect, 0.001, "entity_effect")  # keeps the first observation's covariance regular
        check_fraction(self.correlation, "correlation")

    @property
    def value_columns(self) -> list[str]:
        return [f"y{index + 1}" for index in range(self.width)]

    @property
    def key_columns(self) -> list[str]:
        return ["entity", "date"] if self.entities > 1 else ["date"]

    def generate_table(self, layout: str = "entity", seed: int = 0) -> pd.DataFrame:
        """Return a complete table. A seed gives the same rows under every `layout`."""
        layout, rng = match_choice(layout, LAYOUTS, "layout"), np.random.default_rng(seed)
        transition, innovation_scales, initial_scales = self._get_state_model()
        shape = (self.length, self.entities, 2, self.width)
        states = rng.standard_normal(shape) @ np.linalg.cholesky(self._get_correlation_matrix()).T
        states[0] *= initial_scales[:, None]
        for step in range(1, self.length):
            states[step] = transition @ states[step - 1] + innovation_scales[:, None] * states[step]
        values = states[:, :, 0].swapaxes(0, 1) + self._compute_prior_mean()
        values += self.noise * rng.standard_normal(values.shape)
        index = pd.MultiIndex.from_product(
            [[f"E{number + 1:04d}" for number in range(self.entities)], pd.date_range(START_DATE, periods=self.length)],
            names=["entity", "date"],
        )
        table = pd.DataFrame(values.reshape(-1, self.width).round(DECIMALS), index, self.value_columns).reset_index()
        if layout == "time":
            table = table.sort_values("date", kind="stable")
        elif layout == "shuffled":
            table = table.iloc[rng.permutation(len(table))]
        return table[self.key_columns + self.value_columns].reset_index(drop=True)

    def generate_gaps(
        self, table: pd.DataFrame, pattern: str = "cells", rate: float = 0.2, seed: int = 0
    ) -> pd.DataFrame:
        """Return a boolean frame for `table.mask` that selects each value cell with probability `rate`.

        A seed selects the same cells under every layout, and never a key.
        """
        pattern = match_choice(pattern, GAP_PATTERNS, "pattern")
        check_fraction(rate, "rate")
        run_length = RUN_LENGTH if pattern == "runs" else 1
        shape = (self.entities, self.length + run_length - 1, 1 if pattern == "rows" else self.width)
        # A separate stream, so that the gaps are independent of a table with the same seed.
        is_run_start = np.random.default_rng([seed, 1]).random(shape) > (1 - rate) ** (1 / run_length)
        is_gap = np.lib.stride_tricks.sliding_window_view(is_run_start, run_length, axis=1).any(axis=-1)
        gaps = self._to_frame(np.broadcast_to(is_gap, (self.entities, self.length, self.width)), table)
        return gaps.reindex(columns=table.columns, fill_value=False)

    def compute_posterior(self, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the mean and standard deviation of each value cell, given all cells of `table` that are not NaN.

        No method has a lower expected squared error than this mean. An observed cell has a deviation of 0.
        """
        values = table[self.value_columns].to_numpy(float)[self._sort_rows(table)]
        values, prior_mean = values.reshape(self.entities, self.length, self.width), self._compute_prior_mean()
        levels, variances = np.stack([self._smooth_levels(series - prior_mean) for series in values], axis=1)
        is_gap = np.isnan(values)
        mean = np.where(is_gap, prior_mean + levels, values)
        std = np.sqrt(np.where(is_gap, variances + self.noise**2, 0))
        return self._to_frame(mean, table), self._to_frame(std, table)

    def _smooth_levels(self, deviations: np.ndarray) -> np.ndarray:
        """Return (2, length, width) the mean and variance of one entity's levels, by Kalman smoothing.

        The state is the levels followed by the slopes. The backward pass is that of Durbin and Koopman, which
        inverts no state covariance, so `noise` and `trend` may be 0.
        """
        transition, innovation_scales, initial_scales = self._get_state_model()
        transition, correlation = np.kron(transition, np.eye(self.width)), self._get_correlation_matrix()
        innovation_covariance = np.kron(np.diag(innovation_scales**2), correlation)
        mean, covariance = np.zeros(2 * self.width), np.kron(np.diag(initial_scales**2), correlation)
        identity, filter_steps = np.eye(2 * self.width), []
        for row in deviations:
            observed = np.flatnonzero(~np.isnan(row))
            design = identity[observed]
            weights = design.T @ np.linalg.inv(design @ covariance @ design.T + self.noise**2 * np.eye(len(observed)))
            score, information = weights @ (row[observed] - mean[observed]), weights @ design
            propagator = transition @ (identity - covariance @ information)
            filter_steps.append((mean, covariance, score, information, propagator))
            mean = transition @ (mean + covariance @ score)
            covariance = propagator @ covariance @ transition.T + innovation_covariance
            covariance = (covariance + covariance.T) / 2  # rounding errors would accumulate
        total_score, total_information, moments = np.zeros_like(mean), np.zeros_like(covariance), []
        for mean, covariance, score, information, propagator in reversed(filter_steps):
            total_score = score + propagator.T @ total_score
            total_information = information + propagator.T @ total_information @ propagator
            variance = np.diag(covariance - covariance @ total_information @ covariance)
            moments.append((mean + covariance @ total_score, variance))
        return np.array(moments[::-1]).swapaxes(0, 1)[..., : self.width]

    def _get_state_model(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the transition matrix of one column's (level, slope), and their innovation and initial deviations."""
        return (
            np.array([[1, 1], [0, SLOPE_PERSISTENCE]]),
            np.array([1, self.trend * (1 - SLOPE_PERSISTENCE**2) ** 0.5]),
            np.array([self.entity_effect, self.trend]),
        )

    def _get_correlation_matrix(self) -> np.ndarray:
        return np.where(np.eye(self.width, dtype=bool), 1.0, self.correlation)

    def _compute_prior_mean(self) -> np.ndarray:
        """Return (length, width) the expected values. Each column's season has its own phase."""
        phases = np.arange(self.length)[:, None] / self.period + np.arange(self.width) / self.width
        return MEAN_LEVEL + self.season * np.cos(2 * np.pi * phases)

    def _sort_rows(self, table: pd.DataFrame) -> np.ndarray:
        """Return the row positions of `table` in order of entity and date."""
        if list(table.columns) != self.key_columns + self.value_columns or len(table) != self.entities * self.length:
            raise ValueError(
                f"table must have the recipe's {self.entities * self.length} rows, "
                f"and its columns {', '.join(self.key_columns + self.value_columns)}."
            )
        return table.reset_index(drop=True).sort_values(self.key_columns).index.to_numpy()

    def _to_frame(self, cells: np.ndarray, table: pd.DataFrame) -> pd.DataFrame:
        """Return `cells`, (entities, length, width), in the row order of `table`."""
        rows = cells.reshape(-1, self.width)[np.argsort(self._sort_rows(table))]
        return pd.DataFrame(rows, table.index, self.value_columns)


def compute_rmse(errors: pd.DataFrame, gaps: pd.DataFrame) -> float:
    """Return the root mean square of the cells of `errors` that `gaps` selects."""
    selected = errors.to_numpy(float)[gaps[errors.columns].to_numpy()]
    if not len(selected):
        raise ValueError("No cell is a gap, so there is no error to measure. Increase rate or length.")
    return float(np.sqrt(np.mean(selected**2)))
