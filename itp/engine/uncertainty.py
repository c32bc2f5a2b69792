"""Parameter uncertainty, without which multiple imputation gives confidence intervals that are too narrow.

A Bayesian linear model is fitted to the engine's residuals, on the scale of normal scores. Each sampled table
perturbs a column's distributions with one posterior draw. The posterior variance is large where training rows
were few. The posterior mean removes the shrinkage of point predictions, which would bias slopes toward 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtri

from itp.columns.encoding import EncodedTable
from itp.engine.distribution import Distribution
from itp.engine.experts.base import FeatureBatch, select_top_columns
from itp.engine.masking import partition_cells
from itp.engine.runtime import run_parallel
from itp.stored import stored

INPUT_COLUMN_COUNT = 6
MAX_PASSES = 4  # prediction passes that measure the residuals
MAX_RESIDUAL_ROWS = 5000  # the residuals of further rows count as 0

Predict = Callable[[EncodedTable, np.ndarray], dict[int, Distribution]]


@stored("engine.parameter_uncertainty")
@dataclass
class ParameterUncertainty:
    """Posterior of the linear residual model of one column, on the columns `inputs`."""

    inputs: np.ndarray
    posterior_mean: np.ndarray
    posterior_cholesky: np.ndarray  # Cholesky factor of the covariance
    row_count: int

    def sample_parameters(self, draw_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return coefficients, (draw_count, n_inputs + 1), and factors on the std, (draw_count,)."""
        std_factor = np.sqrt((self.row_count + 2) / rng.chisquare(self.row_count + 2, draw_count))
        return self.posterior_mean + rng.standard_normal(
            (draw_count, len(self.posterior_cholesky))
        ) @ self.posterior_cholesky.T * std_factor[:, None], std_factor


def build_design_matrix(batch: FeatureBatch, inputs: np.ndarray) -> np.ndarray:
    """Return (n_rows, n_inputs + 1): standardized numbers, centered "not the mode" indicators, and 1."""
    values = batch.clipped[:, inputs]
    mode_frequency = np.array([batch.binnings[j].prior[0] for j in inputs])
    values = np.where(batch.is_numeric[inputs], values, np.minimum(values, 1) - (1 - mode_frequency))
    return np.hstack([np.nan_to_num(values), np.ones((len(values), 1))])


def fit_uncertainties(
    table: FeatureBatch, association: np.ndarray, predict: Predict, rng: np.random.Generator
) -> dict[int, ParameterUncertainty]:
    """Fit the residual model of each column, on its most associated columns."""
    columns = np.arange(len(association))
    inputs = [select_top_columns(association[j], np.delete(columns, j), INPUT_COLUMN_COUNT) for j in columns]
    # Residuals are measured only for columns with gaps, as only those are imputed.
    has_gaps, rows = (~table.observed).mean(0) > 0.01, table.sample_rows(MAX_RESIDUAL_ROWS, rng)
    masks = np.zeros((min(MAX_PASSES, has_gaps.sum()), len(rows), len(columns)), bool)
    masks[:, :, has_gaps] = partition_cells(len(rows), has_gaps.sum(), len(masks), rng) if has_gaps.any() else False
    moments = run_parallel(
        [partial(_compute_residual_moments, rows, mask & rows.observed, inputs, predict) for mask in masks]
    )
    uncertainties = {}
    for j in columns.tolist():
        design_matrix = build_design_matrix(table, inputs[j])[table.observed[:, j]]
        covariance = np.linalg.inv(design_matrix.T @ design_matrix + np.eye(design_matrix.shape[1]))
        moment = sum((part[j] for part in moments if j in part), np.zeros(design_matrix.shape[1]))
        uncertainties[j] = ParameterUncertainty(
            inputs[j], covariance @ moment, np.linalg.cholesky(covariance), len(design_matrix)
        )
    return uncertainties


def _compute_residual_moments(
    table: FeatureBatch, mask: np.ndarray, inputs: list[np.ndarray], predict: Predict
) -> dict[int, np.ndarray]:
    """Return X'z by column index, for the design matrix X and the normal scores z of the cells in `mask`."""
    masked_batch, moments = FeatureBatch(table.cells.apply_mask(mask), table.binnings), {}
    for j, distribution in predict(masked_batch.cells, mask).items():
        scores = ndtri(distribution.compute_mid_cdf(table.cells.values[mask[:, j], j]).clip(1e-3, 1 - 1e-3))
        moments[j] = build_design_matrix(masked_batch, inputs[j])[mask[:, j]].T @ scores
    return moments
