"""Attention over a row's nearest training rows, trained on masked cells like the network.

Each target column learns which columns make two rows similar, and how a neighbour's value must change for the
differences that remain. The expert holds training rows, so it is never saved.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from itp.engine.experts.base import ExpertOutput, FeatureBatch
from itp.engine.experts.neighbours import (
    COMPARISON_BLOCK_ROWS,
    KERNEL_EXPONENT,
    KERNEL_OFFSET,
    PRIOR_VOTES,
    Neighbourhoods,
    NeighbourIndex,
)
from itp.engine.masking import MaskSampler
from itp.engine.monitor import TrainingMonitor
from itp.engine.networks import MuonAdamW

ATTENTION_EXPERT = "attention"
ATTENDED_ROW_COUNT = 48
BATCH_SIZE_RANGE = (128, 256)
BATCHES_PER_SEARCH, STEPS_PER_BATCH = 6, 2  # a batch is reused, as its search costs as much as a step
MASK_RATE_RANGE = (0.05, 0.25)
LEARNING_RATE, MOMENTUM = 0.35, 0.7
SLOPE_SCALE = 0.3  # slopes need smaller steps than the logarithms do
MAX_LOCAL_SLOPE_NUMBERS = 30  # each row solves a linear system of this size
MIN_LOG_SIMILARITY = -30  # relative to the nearest row; avoids slow denormals
LIKELIHOOD_WEIGHT = 0.3
PENALTY, MAX_PENALTY_ROWS = 2.0, 2500  # the penalty on the weights falls with the rows, up to this count


class AttentionWeights(NamedTuple):
    """With all weights at 0, the votes equal those of `NeighbourExpert`."""

    log_metric: Tensor  # (n_columns, n_columns): for each target, the weight of each column's distance
    shared_log_metric: Tensor  # (n_columns,) added for every target
    slopes: Tensor  # (n_columns, n_dimensions): for each target, its change with the differences
    local_slope_shares: Tensor  # (n_columns, 1): from -1 to ignore a row's local slopes, to 1 to follow them
    # (5, n_columns): log factors on the kernel's exponent and offset, the prior, the variance and its floor
    log_factors: Tensor
    shared_log_exponent: Tensor  # (1,)


class Attended(NamedTuple):
    """The attention of some cells. The tensors are (n_cells, n_neighbours), and (n_cells,) from `prior_votes` on."""

    nearest: Tensor
    values: Tensor
    votes: Tensor
    prior_votes: Tensor
    mean: Tensor
    variance: Tensor


@dataclass
class AttentionExpert:
    index: NeighbourIndex
    weights: AttentionWeights

    def attend_cells(self, block: Neighbourhoods, rows: Tensor, columns: Tensor) -> Attended:
        """Attend for the cells at the indices `rows` and `columns` of `block`."""
        weights, index = self.weights, self.index
        differences, distances = index.compare_rows(block)
        cells = rows * len(weights.slopes) + columns

        exponent, offset, prior_factor, variance_factor, floor = weights.log_factors.exp().index_select(1, columns)
        metric = (weights.log_metric + weights.shared_log_metric).exp()
        distance = (distances @ metric.T).mT.flatten(0, 1).index_select(0, cells)
        exponent = exponent * (-KERNEL_EXPONENT * weights.shared_log_exponent.exp())
        logits = (distance + KERNEL_OFFSET * offset[:, None]).log() * exponent[:, None]
        similarity = (logits - logits.detach().amax(1, keepdim=True)).clamp(min=MIN_LOG_SIMILARITY).exp()

        nearest = block.nearest[rows]
        entries = (nearest + len(index.reference) * columns[:, None]).numpy()
        values = torch.from_numpy(index.values.take(entries)).float()
        votes = similarity * torch.from_numpy(index.can_vote.take(entries)).float()
        prior_votes = PRIOR_VOTES * prior_factor * similarity.detach().amin(1)
        total = votes.sum(1) + prior_votes
        votes, prior_votes = votes / total[:, None], prior_votes / total

        slopes = SLOPE_SCALE * weights.slopes
        if index.reference.is_numeric.sum() <= MAX_LOCAL_SLOPE_NUMBERS:
            slopes = slopes + (1 + weights.local_slope_shares) / 2 * index.compute_local_slopes(block)
        corrected = values - (slopes @ differences.mT).flatten(0, 1).index_select(0, cells)
        mean = (votes * corrected).sum(1)
        variance = (votes * (corrected - mean[:, None]).square()).sum(1) + prior_votes
        return Attended(nearest, values, votes, prior_votes, mean, variance * variance_factor + 1e-3 * floor)

    @torch.inference_mode()
    def predict_batch(self, batch: FeatureBatch) -> dict[int, ExpertOutput]:
        blocks = self.index.find_neighbours(batch).split_rows(COMPARISON_BLOCK_ROWS)
        masks = torch.tensor(batch.target_mask).split(COMPARISON_BLOCK_ROWS)
        parts = [self.attend_cells(block, *mask.nonzero().T) for block, mask in zip(blocks, masks, strict=True)]
        nearest, _, votes, prior_votes, mean, variance = (torch.cat(part).numpy() for part in zip(*parts, strict=True))
        columns, outputs = batch.target_mask.nonzero()[1], {}
        for j in batch.target_rows:
            cells = np.flatnonzero(columns == j)
            outputs[j] = ExpertOutput(self.index.count_votes(j, nearest[cells], votes[cells], prior_votes[cells]))
            if batch.is_numeric[j]:
                outputs[j].mean, outputs[j].std = mean[cells], np.sqrt(variance[cells])
        return outputs

    def compute_loss(self, block: Neighbourhoods, targets: Tensor) -> Tensor:
        """Return the mean loss of the cells of `targets`, (n_rows, n_columns), that are not NaN."""
        rows, columns = (~targets.isnan()).nonzero().T
        attended, expected = self.attend_cells(block, rows, columns), targets[rows, columns]
        is_numeric = torch.from_numpy(self.index.reference.is_numeric)[columns]
        hits = (attended.votes * (attended.values == expected[:, None])).sum(1) + 0.2 * attended.prior_votes
        squares = (attended.mean - expected).square()
        student_loss = attended.variance.log() / 2 + 2.5 * torch.log1p(squares / attended.variance / 2)
        total = torch.where(is_numeric, LIKELIHOOD_WEIGHT * student_loss, -(hits + 0.01).log()).sum()
        # The RMSE of each column keeps its gradient large even when the column is predicted well.
        counts = torch.bincount(columns[is_numeric], minlength=targets.shape[1])
        sums = torch.zeros(len(counts), dtype=squares.dtype).index_add(0, columns, squares * is_numeric)
        total = total + 2 * (counts * (sums / (counts + 1e-3) + 1e-4).sqrt()).sum()
        return total / max(len(rows), 1)


def train_attention(
    reference: FeatureBatch,
    mask_sampler: MaskSampler,
    step_count: int,
    monitor: TrainingMonitor,
    name: str,
    rng: np.random.Generator,
) -> AttentionExpert:
    """Train on masked rows of `reference`, each of which attends to the other rows."""
    count, dimension_count = len(reference.binnings), NeighbourIndex(reference).dimension_count
    shapes = [(count, count), (count,), (count, dimension_count), (count, 1), (5, count), (1,)]
    weights = AttentionWeights(*(torch.nn.Parameter(torch.zeros(shape, dtype=torch.float32)) for shape in shapes))
    optimizer = MuonAdamW([], weights, torch.float32, MOMENTUM)
    mask_sampler = replace(mask_sampler, light_rate_range=MASK_RATE_RANGE)
    penalty = PENALTY / min(len(reference), MAX_PENALTY_ROWS) / count
    batches: list[tuple[Neighbourhoods, Tensor]] = []
    for step in range(step_count):
        monitor.advance_progress(0)
        if monitor.get_elapsed_fraction() >= 1:
            break
        if not batches:
            expert = make_attention_expert(reference, weights)
            batches = _sample_batches(expert.index, mask_sampler, rng) * STEPS_PER_BATCH
        size = sum(weight.square().sum() for weight in (weights.log_metric, weights.slopes, weights.local_slope_shares))
        loss = expert.compute_loss(*batches.pop()) + penalty * size
        monitor.log_scalar(f"{name}/training loss", loss.item(), step)
        optimizer.step(loss, learning_rate=LEARNING_RATE * (1 - step / step_count), weight_decay=0)
    return make_attention_expert(reference, AttentionWeights(*(weight.detach() for weight in weights)))


def _sample_batches(
    index: NeighbourIndex, mask_sampler: MaskSampler, rng: np.random.Generator
) -> list[tuple[Neighbourhoods, Tensor]]:
    """Return batches of masked reference rows, each with the true values of its cells to score, or NaN."""
    reference = index.reference
    batch_size = int(np.clip(len(reference) // 8, *BATCH_SIZE_RANGE))
    rows = rng.integers(len(reference), size=BATCHES_PER_SEARCH * batch_size)
    mask, _ = mask_sampler.sample_masks(len(rows), len(reference.binnings), rng)
    queries = FeatureBatch(reference.cells[rows], reference.binnings, mask, reference.imputed[rows] | mask)
    is_scored = mask & index.can_vote.T[rows] & (True if mask_sampler.targets is None else mask_sampler.targets)
    targets = torch.from_numpy(np.where(is_scored, reference.clipped[rows], np.nan)).float()
    blocks = index.find_neighbours(queries, rows).split_rows(batch_size)
    return list(zip(blocks, targets.split(batch_size), strict=True))


def make_attention_expert(reference: FeatureBatch, weights: AttentionWeights) -> AttentionExpert:
    """Return an expert whose search of `reference` also follows the metric of `weights`."""
    metric = (2 * (weights.log_metric + weights.shared_log_metric).detach()).softmax(1)
    return AttentionExpert(NeighbourIndex(reference, ATTENDED_ROW_COUNT, metric), weights)


def average_weights(experts: Sequence[AttentionExpert]) -> AttentionWeights:
    by_field = zip(*(expert.weights for expert in experts), strict=True)
    return AttentionWeights(*(torch.stack(tensors).mean(0) for tensors in by_field))
