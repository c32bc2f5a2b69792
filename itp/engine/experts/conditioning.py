"""Closed-form conditioning of a Student-t mixture on the observed cells of each row.

A missing number is set to 0, and the Schur complement of its block of the precision matrix removes its effect.
Components are the last axis of every tensor, so that gathers copy contiguous runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csc_array
from torch import Tensor

DEGREES_OF_FREEDOM = 16.0
MAX_GROUP_ENTRIES = 2**19  # of one working tensor, to keep it in the CPU cache
GROUP_OVERHEAD = 2**19  # the fixed cost of one row group, in elementwise operations
MIN_SWEEP_MATRICES = 64  # LAPACK is faster on fewer matrices


class RowGroup(NamedTuple):
    """Rows with similar counts of missing numbers. The number index `n_numbers` pads them to one count."""

    rows: np.ndarray  # (n_rows,)
    values: Tensor  # (n_rows, n_numbers + 1): 0 where missing, then a constant 1
    level_indices: Tensor  # (n_rows, n_categories)
    observed_count: Tensor  # (n_rows, 1)
    missing_indices: Tensor  # (n_missing, n_rows)
    pattern: Tensor  # (n_rows,) index of the row's missingness pattern
    patterns: Tensor  # (n_missing, n_patterns) number indices
    entries: Tensor  # (n_missing, n_missing, n_patterns) row indices into `Conditioner.precision`

    @property
    def missing_cells(self) -> Tensor:
        """(n_missing * n_rows,) flat indices into `values`."""
        return (self.missing_indices + self.values.shape[1] * torch.arange(len(self.rows))).flatten()


def split_row_groups(numbers: np.ndarray, level_indices: np.ndarray, component_count: int) -> Iterator[RowGroup]:
    """Split rows into groups. `numbers` is (n_rows, n_numbers) with NaN for missing, and has at most 64 columns."""
    width, is_missing = numbers.shape[1], np.isnan(numbers)
    counts, keys = is_missing.sum(1), is_missing @ (np.uint64(1) << np.arange(width, dtype=np.uint64))
    order = np.lexsort((keys, counts))
    values = np.ones((len(numbers), width + 1))
    values[:, :-1] = np.where(is_missing, 0, numbers)
    for start, end, missing_count in _find_group_bounds(counts, width, component_count):
        rows = order[start:end]
        is_first = np.concatenate([[True], keys[rows[1:]] != keys[rows[:-1]]])
        pattern = is_first.cumsum() - 1
        patterns = np.sort(np.where(is_missing[rows[is_first]], np.arange(width), width), 1)[:, :missing_count].T.copy()
        entries = patterns[:, None] * (width + 1) + patterns
        # Padding forms an identity block: its diagonal refers to an extra entry of 1.
        entries[np.arange(missing_count), np.arange(missing_count)] += patterns == width
        parts = (values[rows], level_indices[rows], width - counts[rows, None], patterns.take(pattern, 1), pattern)
        yield RowGroup(rows, *map(torch.from_numpy, (*parts, patterns, entries)))


def _find_group_bounds(counts: np.ndarray, width: int, component_count: int) -> Iterator[tuple[int, int, int]]:
    """Yield (start, end, padded missing count) over the rows, sorted by `counts`."""
    sizes = np.bincount(counts)
    distinct = sizes.nonzero()[0].tolist()
    start = end = 0
    for count, next_count in zip(distinct, [*distinct[1:], None], strict=False):
        end += int(sizes[count])
        padding_cost = np.inf if next_count is None else (next_count + 2) ** 3 - (count + 2) ** 3
        if (end - start) * component_count * padding_cost > GROUP_OVERHEAD:
            step = max(MAX_GROUP_ENTRIES // (component_count * max(count * count, width + 1)), 1)
            yield from ((first, min(first + step, end), count) for first in range(start, end, step))
            start = end


@dataclass
class Posterior:
    """The per-component posterior of one row group. Each shape has a last axis of n_components."""

    group: RowGroup
    values: Tensor  # `group.values` in the working dtype
    gradient: Tensor  # (n_rows, n_numbers + 1): the precision matrix times `values` minus the mean
    mean: Tensor  # (n_missing, n_rows) of the missing numbers
    covariance: Tensor  # (n_missing, n_missing, n_patterns)
    distance: Tensor  # (n_rows,) squared Mahalanobis distance, plus the degrees of freedom
    freedom: Tensor  # (n_rows, 1) without the component axis: the conditional degrees of freedom
    log_factor: Tensor  # (n_rows,) the log joint density without the distance's term
    log_joint: Tensor  # (n_rows,)

    @property
    def variance_factor(self) -> Tensor:
        """(n_rows, n_components) Student-t factor on the covariance."""
        return self.distance / self.freedom


def compute_responsibility(log_joint: Tensor) -> Tensor:
    """Return the softmax over the last axis. The clamp avoids slow denormals."""
    weights = (log_joint - log_joint.amax(-1, keepdim=True)).clamp_(min=-30).exp_()
    return weights.div_(weights.sum(-1, keepdim=True))


class Conditioner:
    """A mixture's parameters, laid out for conditioning in `dtype`. The arguments are those of `MixtureExpert`."""

    def __init__(
        self, log_weight: np.ndarray, mean: np.ndarray, precision: np.ndarray, levels: np.ndarray, dtype: torch.dtype
    ) -> None:
        components, width = mean.shape
        entries = np.zeros(((width + 1) ** 2 + 1, components))
        entries[-1] = 1
        padded = entries[:-1].reshape(width + 1, width + 1, components)
        padded[:width, :width] = precision.T
        gradient_map, weighted_mean = padded.copy(), (precision @ mean[:, :, None])[:, :, 0].T
        gradient_map[width, :width] = -weighted_mean
        distance_map = np.vstack([-weighted_mean, (weighted_mean * mean.T).sum(0) + DEGREES_OF_FREEDOM])
        log_normalizer = log_weight + np.linalg.slogdet(precision)[1] / 2
        log_levels = np.vstack([np.log(levels).T, np.zeros(components)])  # the zero row is for missing cells
        self.precision, self.gradient_map, self.distance_map, self.log_normalizer, self.log_levels = (
            torch.from_numpy(part).to(dtype).contiguous()
            for part in (entries, gradient_map.reshape(width + 1, -1), distance_map, log_normalizer, log_levels)
        )

    def compute_posterior(self, group: RowGroup) -> Posterior:
        values, components = group.values.to(self.precision.dtype), len(self.log_normalizer)
        gradient = (values @ self.gradient_map).view(*values.shape, components)
        distance = (values @ self.distance_map)[:, None].baddbmm_(values[:, None], gradient)[:, 0]
        covariance, log_determinant = _invert_blocks(gather_rows(self.precision, group.entries))
        missing_gradient = gather_rows(gradient.flatten(0, 1), group.missing_cells.view_as(group.missing_indices))
        if covariance.shape[2] == 1:
            mean = torch.einsum("abk,bnk->ank", covariance[:, :, 0], missing_gradient).contiguous().neg_()
        else:
            mean = covariance.index_select(2, group.pattern).mul_(missing_gradient).sum(1).neg_()
        distance.add_(missing_gradient.mul_(mean).sum(0)).clamp_(min=DEGREES_OF_FREEDOM)
        freedom = group.observed_count.to(values.dtype) + DEGREES_OF_FREEDOM
        log_factor = torch.add(self.log_normalizer, log_determinant, alpha=-0.5).index_select(0, group.pattern)
        if group.level_indices.shape[1]:
            log_factor += torch.nn.functional.embedding_bag(group.level_indices, self.log_levels, mode="sum")
        log_joint = log_factor.addcmul(freedom, distance.log(), value=-0.5)
        return Posterior(group, values, gradient, mean, covariance, distance, freedom, log_factor, log_joint)

    def compute_leave_one_out(self, posterior: Posterior, numbers: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Condition each observed number with an index in `numbers` on the rest of its row, by rank-one updates.

        Returns the log joint density, mean, variance and Student-t variance factor, each (n_rows, len(numbers),
        n_components). The entries of missing numbers are meaningless.
        """
        group, size = posterior.group, posterior.values.shape[1]
        columns = self.precision[:-1].unflatten(0, (size, size)).index_select(1, numbers)
        gradient = posterior.gradient.index_select(1, numbers)
        cross = gather_rows(columns, group.patterns)
        solved = torch.zeros_like(cross)
        for k, indices in enumerate(group.missing_indices):
            gradient.addcmul_(columns.index_select(0, indices), posterior.mean[k, :, None])
            solved.addcmul_(posterior.covariance[:, k, :, None], cross[k])
        # The diagonal of the precision matrix of the observed numbers alone.
        diagonal = (self.precision[numbers * (size + 1)] - solved.mul_(cross).sum(0)).clamp_(min=1e-6)
        log_joint = diagonal.log().mul_(-0.5).index_select(0, group.pattern).add_(posterior.log_factor[:, None])
        variance = diagonal.reciprocal_().index_select(0, group.pattern)
        residual, freedom = gradient * variance, posterior.freedom[:, None] - 1
        distance = gradient.mul_(residual).neg_().add_(posterior.distance[:, None]).clamp_(min=DEGREES_OF_FREEDOM)
        log_joint.addcmul_(freedom, distance.log(), value=-0.5)
        return log_joint, residual.neg_().add_(posterior.values[:, numbers, None]), variance, distance.div_(freedom)


def compute_moment_sums(posterior: Posterior, responsibility: Tensor) -> Tensor:
    """Return the expected sums of products of the completed `values`, (n_numbers + 1, n_numbers + 1, n_components).

    Rows are weighted by `responsibility`, and down-weighted by their distance. Overwrites `posterior.gradient`.
    """
    group, values, mean = posterior.group, posterior.values, posterior.mean
    size, weight = values.shape[1], responsibility / posterior.variance_factor
    weighted_mean = mean * weight
    # A completed row is `values` plus `mean`. This half of its outer product, plus its transpose, lacks only mean².
    half = torch.mul(values[:, :, None] / 2, weight[:, None], out=posterior.gradient)
    half.flatten(0, 1).index_copy_(0, group.missing_cells, weighted_mean.flatten(0, 1))
    half[:, -1] = weight / 2  # padding has overwritten it
    sums = (values.T @ half.flatten(1)).view(size, size, -1)
    products = posterior.covariance.index_select(2, group.pattern).mul_(responsibility)
    products.addcmul_(weighted_mean[:, None], mean)
    missing_sums = sum_by_index(products.flatten(0, 2), group.entries[:, :, group.pattern].view(-1, 1), size**2 + 1)
    return sums + sums.transpose(0, 1) + missing_sums[:-1].view_as(sums)


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]`; `index_select` is faster than indexing."""
    return table.index_select(0, indices.flatten()).view(*indices.shape, *table.shape[1:])


def sum_by_index(terms: Tensor, indices: Tensor, count: int) -> Tensor:
    """Return `count` rows, and add each row of `terms` to those in its row of `indices`. `index_add` is far slower."""
    addends, starts = terms.numpy(), np.arange(len(indices) + 1) * indices.shape[1]
    incidence = (np.ones(indices.numel(), addends.dtype), indices.flatten().numpy(), starts)
    return torch.from_numpy(csc_array(incidence, shape=(count, len(indices))) @ addends)


def _invert_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the inverses and log-determinants of `blocks`, (size, size, n_patterns, n_components), overwriting it."""
    if blocks.shape[2] * blocks.shape[3] < MIN_SWEEP_MATRICES:
        matrices = blocks.permute(2, 3, 0, 1)
        inverse = torch.linalg.inv_ex(matrices).inverse.permute(2, 3, 0, 1).contiguous()
        return inverse, torch.linalg.slogdet(matrices).logabsdet
    # The batched sweep operator, as LAPACK's overhead dominates on tiny matrices.
    reciprocals = blocks.new_empty(blocks.shape[1:])
    for k, (row, column, reciprocal) in enumerate(zip(blocks, blocks.unbind(1), reciprocals, strict=True)):
        torch.reciprocal(row[k].clamp(min=1e-12), out=reciprocal)
        scaled = row * reciprocal
        blocks.addcmul_(row[:, None].clone(), scaled, value=-1)
        torch.neg(reciprocal, out=scaled[k])
        row.copy_(scaled)
        column.copy_(scaled)
    return blocks.neg_(), reciprocals.log_().sum(0).neg_()
