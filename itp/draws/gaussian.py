"""The chains' starting values, from a multivariate normal model.

Gibbs sampling moves slowly where two closely related cells of a row are both missing, so they must start jointly.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import leaves_list, linkage

MAX_BLOCK_COLUMNS = 40
MAX_FIT_ROWS = 1500
EM_ITERATIONS = 15


@dataclass
class GaussianBlock:
    columns: np.ndarray
    mean: np.ndarray
    precision: np.ndarray

    def condition_rows(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield (rows, columns, means, covariances) of the NaN cells, for the rows with each number of them."""
        missing = np.isnan(values)
        gradients, counts = np.nan_to_num(values - self.mean) @ self.precision, missing.sum(1)
        for count in np.unique(counts[counts > 0]):
            rows = np.flatnonzero(counts == count)[:, None]
            columns = missing[rows[:, 0]].nonzero()[1].reshape(-1, count)
            covariances = np.linalg.inv(self.precision[columns[:, :, None], columns[:, None]])
            means = self.mean[columns] - (covariances @ gradients[rows, columns][..., None])[..., 0]
            yield rows, columns, means, covariances


def fit_gaussian_blocks(values: np.ndarray, rng: np.random.Generator) -> list[GaussianBlock]:
    """Fit standardized `values`, which hold NaN, by EM. A wide table is split into blocks of related columns."""
    values = values[rng.permutation(len(values))[:MAX_FIT_ROWS]]
    order, block_size = np.arange(values.shape[1]), int(np.clip(len(values) // 5, 1, MAX_BLOCK_COLUMNS))
    if len(order) > block_size:
        filled = np.nan_to_num(values)
        filled /= np.linalg.norm(filled, axis=0) + 1e-12
        order = leaves_list(linkage((1 - np.abs(filled.T @ filled))[np.triu_indices(len(order), 1)].clip(0), "average"))
    return [_fit_block(values[:, columns], columns) for columns in np.array_split(order, -(-len(order) // block_size))]


def _fit_block(values: np.ndarray, columns: np.ndarray) -> GaussianBlock:
    width = len(columns)
    block = GaussianBlock(columns, np.zeros(width), np.eye(width))
    for _ in range(EM_ITERATIONS):
        completed, scatter = values.copy(), 1e-4 * np.eye(width)
        for rows, indices, means, covariances in block.condition_rows(values):
            completed[rows, indices] = means
            cells = indices[:, :, None] * width + indices[:, None]
            scatter += np.bincount(cells.ravel(), covariances.ravel(), width**2).reshape(width, width)
        centered = completed - completed.mean(0)
        precision = np.linalg.inv((scatter + centered.T @ centered) / len(values))
        block = GaussianBlock(columns, completed.mean(0), (precision + precision.T) / 2)
    return block


def sample_gaussian_blocks(
    blocks: list[GaussianBlock], values: np.ndarray, chain_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (n_chains, n_rows, n_columns): `values` with the NaN cells of each row drawn jointly."""
    draws = np.tile(values, (chain_count, 1, 1))
    for block in blocks:
        for rows, columns, means, covariances in block.condition_rows(values[:, block.columns]):
            noise = np.linalg.cholesky(covariances) @ rng.standard_normal((*means.shape, chain_count))
            draws[:, rows, block.columns[columns]] = means + noise.transpose(2, 0, 1)
    return draws
