"""The search for a row's nearest training rows, and the expert that lets them vote.

Both hold training rows, so they are never saved.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from itp.engine.binning import NumericBinning
from itp.engine.experts.base import ExpertOutput, FeatureBatch
from itp.engine.experts.conditioning import gather_rows

MAX_REFERENCE_ROWS = 16_000
NEIGHBOUR_COUNT = 32
LEVEL_VECTOR_NORM = 0.8  # puts two levels just over one standard deviation apart
LEVEL_VECTOR_SIZE = 16  # a larger category embeds its levels as random sign vectors
SEARCH_BLOCK_ROWS, COMPARISON_BLOCK_ROWS = 128, 256  # keep the working tensors in the CPU cache
KERNEL_OFFSET, KERNEL_EXPONENT = 0.2, 8  # similarity = (distance + offset) ** -exponent
LOCAL_RIDGE = 0.002  # relative to each variance
PRIOR_VOTES = 0.3  # for the column's marginal distribution, in votes of the farthest neighbour


class Neighbourhoods(NamedTuple):
    """Query rows with their nearest reference rows."""

    points: Tensor  # (n_rows, n_dimensions)
    is_compared: Tensor  # (n_rows, n_dimensions): 1 for an observed cell, 0 for an imputed one
    nearest: Tensor  # (n_rows, n_neighbours) row indices into the reference

    def split_rows(self, row_count: int) -> list["Neighbourhoods"]:
        return [Neighbourhoods(*parts) for parts in zip(*(part.split(row_count) for part in self), strict=True)]


@dataclass(eq=False)
class NeighbourIndex:
    """Exact nearest-neighbour search among completed rows, by the Euclidean distance on a query's observed cells."""

    reference: FeatureBatch
    neighbour_count: int = NEIGHBOUR_COUNT
    # (n_columns, n_columns): for each imputed column of a query, the weight that it adds to each column's distance
    column_weights: Tensor | None = None

    @cached_property
    def _embedding(self) -> tuple[Tensor, Tensor]:
        """The points, and the (n_dimensions, n_columns) indicator of each dimension's column."""
        points, column_indices = _embed_rows(self.reference)
        return points, torch.from_numpy(column_indices[:, None] == np.arange(len(self.reference.binnings))).float()

    @cached_property
    def _keys(self) -> Tensor:
        points, by_column = self._embedding
        return torch.cat([points**2 @ by_column, points], 1).T.contiguous()

    @cached_property
    def can_vote(self) -> np.ndarray:
        """(n_columns, n_rows) bool. Only observed cells vote, so that a row does not predict its own gaps."""
        return np.ascontiguousarray((self.reference.observed & ~self.reference.imputed).T)

    @cached_property
    def values(self) -> np.ndarray:
        """(n_columns, n_rows) standardized numbers and level indices."""
        return np.ascontiguousarray(np.nan_to_num(self.reference.clipped).T)

    @property
    def dimension_count(self) -> int:
        return self._embedding[0].shape[1]

    def find_neighbours(self, batch: FeatureBatch, excluded_rows: np.ndarray | None = None) -> Neighbourhoods:
        """Search for each row of `batch`, except for its reference row index in `excluded_rows`, (n_rows,)."""
        if self in batch.search_results:
            return batch.search_results[self]
        points, column_indices = _embed_rows(batch)
        # Imputed cells would only find rows that confirm them.
        is_observed = torch.from_numpy(~batch.imputed).float()
        is_compared = is_observed[:, column_indices]
        weights = is_observed
        if self.column_weights is not None:  # the constant gives a complete row the mean weights
            weights = is_observed * ((1 - is_observed + 1e-3) @ self.column_weights)
        queries = torch.cat([weights, -2 * weights[:, column_indices] * points], 1)
        count, nearest = min(self.neighbour_count, len(self.reference) - (excluded_rows is not None)), []
        for start in range(0, len(batch), SEARCH_BLOCK_ROWS):
            scores = queries[start : start + SEARCH_BLOCK_ROWS] @ self._keys
            if excluded_rows is not None:
                scores[np.arange(len(scores)), excluded_rows[start : start + SEARCH_BLOCK_ROWS]] = torch.inf
            nearest.append(_find_smallest(scores, count))
        batch.search_results[self] = Neighbourhoods(points, is_compared, torch.cat(nearest))
        return batch.search_results[self]

    def compare_rows(self, rows: Neighbourhoods) -> tuple[Tensor, Tensor]:
        """Return each neighbour minus its query, (n_rows, n_neighbours, n_dimensions), and the distances by column.

        A column's distance is the root of its Euclidean distance. A sum of these favours rows that match in many
        cells, and tolerates one large difference.
        """
        points, by_column = self._embedding
        differences = gather_rows(points, rows.nearest).sub_(rows.points[:, None]).mul_(rows.is_compared[:, None])
        # torch's square root is ten times slower than numpy's on zeros, which are frequent here.
        if len(by_column) == by_column.shape[1]:
            distances = differences.abs().numpy()
        else:
            distances = np.sqrt((differences.square() @ by_column).numpy())
        return differences, torch.from_numpy(np.sqrt(distances, out=distances))

    @cached_property
    def _local_moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The numbers' dimension indices, and their covariances between nearby rows: with each other and `values`."""
        points, by_column = self._embedding
        dimensions = by_column.argmax(0)[self.reference.is_numeric]
        sample = self.reference[:: -(-len(self.reference) // COMPARISON_BLOCK_ROWS)]
        nearest = self.find_neighbours(sample).nearest
        first, second = nearest[:, 1:].flatten(), nearest[:, :-1].flatten()
        values = torch.from_numpy(self.values.T).float()
        differences = (points[first] - points[second])[:, dimensions]
        covariance = differences.T @ differences / len(first)
        covariance += torch.diag(LOCAL_RIDGE * covariance.diagonal() + 1e-4)
        return dimensions, covariance, differences.T @ (values[first] - values[second]) / len(first)

    def compute_local_slopes(self, rows: Neighbourhoods) -> Tensor:
        """Return (n_rows, n_columns, n_dimensions): each column's regression on the numbers that a row has."""
        dimensions, covariance, cross_covariance = self._local_moments
        is_compared = rows.is_compared[:, dimensions, None]
        matrices = covariance * is_compared * is_compared.mT + torch.diag_embed(1 - is_compared[..., 0])
        slopes = rows.points.new_zeros(len(rows.points), len(self.values), self.dimension_count)
        return slopes.index_copy_(2, dimensions, torch.linalg.solve(matrices, cross_covariance * is_compared).mT)

    def count_votes(self, j: int, nearest: np.ndarray, votes: np.ndarray, prior_votes: np.ndarray) -> np.ndarray:
        """Return the probabilities of column `j`'s bins. `nearest` and `votes` are (n_cells, n_neighbours)."""
        binning, cell_count = self.reference.binnings[j], len(nearest)
        flat_bins = self.reference.bin_indices[:, j][nearest] + binning.bin_count * np.arange(cell_count)[:, None]
        probs = np.bincount(flat_bins.ravel(), votes.ravel(), cell_count * binning.bin_count).reshape(cell_count, -1)
        return probs + prior_votes[:, None] * binning.prior


@dataclass
class NeighbourExpert:
    """Weighted vote of the nearest rows, with one narrow kernel for all columns. It finds near-duplicate rows."""

    index: NeighbourIndex

    def predict_batch(self, batch: FeatureBatch) -> dict[int, ExpertOutput]:
        index, neighbourhoods = self.index, self.index.find_neighbours(batch)
        blocks = neighbourhoods.split_rows(COMPARISON_BLOCK_ROWS)
        distance = torch.cat([index.compare_rows(block)[1].sum(2) for block in blocks])
        similarity, outputs = (distance.double().numpy() + KERNEL_OFFSET) ** -KERNEL_EXPONENT, {}
        for j, rows in batch.target_rows.items():
            nearest = neighbourhoods.nearest.numpy()[rows]
            votes, prior_votes = similarity[rows] * index.can_vote[j][nearest], PRIOR_VOTES * similarity[rows].min(1)
            total = votes.sum(1) + prior_votes
            votes, prior_votes = votes / total[:, None], prior_votes / total
            output = outputs[j] = ExpertOutput(index.count_votes(j, nearest, votes, prior_votes))
            if batch.is_numeric[j]:
                values = index.values[j][nearest]
                output.mean = (votes * values).sum(1)
                output.std = np.sqrt((votes * (values - output.mean[:, None]) ** 2).sum(1) + prior_votes + 1e-6)
        return outputs


def _embed_rows(batch: FeatureBatch) -> tuple[Tensor, np.ndarray]:
    """Return the rows as points, (n_rows, n_dimensions), and the column index of each dimension."""
    parts = []
    for j, binning in enumerate(batch.binnings):
        if isinstance(binning, NumericBinning):
            part = binning.blend_with_ranks(batch.clipped[:, j, None])
        elif binning.bin_count <= LEVEL_VECTOR_SIZE:
            part = LEVEL_VECTOR_NORM * np.eye(binning.bin_count)[batch.bin_indices[:, j]]
        else:
            signs = np.random.default_rng(j).choice([-1.0, 1.0], (binning.bin_count, LEVEL_VECTOR_SIZE))
            part = (signs * LEVEL_VECTOR_NORM / LEVEL_VECTOR_SIZE**0.5)[batch.bin_indices[:, j]]
        parts.append(np.where(batch.observed[:, j, None], part, 0))
        if binning.empty_fraction:
            parts[-1] = np.hstack([parts[-1], batch.cells.empty[:, j, None]])
    column_indices = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
    return torch.from_numpy(np.hstack(parts, dtype=np.float32)), column_indices


def _find_smallest(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` smallest scores in each row. Preselecting groups by minimum is faster."""
    groups = scores.shape[1] // 16
    if groups < 2 * count:
        return scores.topk(count, largest=False).indices
    best = scores[:, : 16 * groups].unflatten(1, (16, groups)).amin(1).topk(count, largest=False, sorted=False).indices
    candidates = (best[:, :, None] + groups * torch.arange(16)).flatten(1)
    candidates = torch.cat([candidates, torch.arange(16 * groups, scores.shape[1]).expand(len(scores), -1)], 1)
    return candidates.gather(1, scores.gather(1, candidates).topk(count, largest=False, sorted=False).indices)
