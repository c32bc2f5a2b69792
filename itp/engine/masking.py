"""Masks for training and validation, which imitate the masks that the engine will be asked to predict."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FEW_MASKED = "gaps"  # Prediction scenarios. Each has its own combiners, as the experts' accuracy differs between them.
MANY_MASKED = "many"
NEXT_FIELD = "next"  # the first field after those typed
SINGLE_CELL = "one"  # one cell of a nearly complete row
MAX_PASSES_PER_ROW = 20  # a wider row has several cells masked in each pass
MAX_FEW_MASKED_FRACTION = 0.3  # of the row's other cells


@dataclass(frozen=True)
class MaskSampler:
    """Samples one mask for each row: heavy, prefix, or otherwise a light random mask."""

    light_rate_range: tuple[float, float] = (0.05, 0.4)  # range of the masking rate of a light mask
    heavy_fraction: float = 0.0  # fraction of rows with a uniform masking rate in [0, 1]
    prefix_fraction: float = 0.0  # fraction of rows observed only up to some column
    co_missing: np.ndarray | None = None  # (n_columns, n_columns) bool: if column i is missing, j usually is too
    targets: np.ndarray | None = None  # (n_columns,) bool: the only columns to be predicted
    targets_absent: bool = False  # whether every row lacks all targets at prediction time
    max_masked_cells: int | None = None  # if set, overrides the rest: mask 1 to this many cells in each row

    def sample_masks(
        self, row_count: int, column_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a boolean mask and the loss weight of each cell, both (row_count, column_count)."""
        noise = rng.random((row_count, column_count), dtype=np.float32)
        if self.max_masked_cells is not None:
            input_mask = noise.argsort(1).argsort(1) < rng.integers(1, self.max_masked_cells + 1, (row_count, 1))
            return input_mask, input_mask.astype(np.float32)
        kind = rng.random(row_count)
        is_heavy, is_prefix = kind < self.heavy_fraction, kind > 1 - self.prefix_fraction
        input_mask = (
            noise < np.where(is_heavy, rng.random(row_count), rng.uniform(*self.light_rate_range, row_count))[:, None]
        )
        input_mask[np.arange(row_count), noise.argmin(1)] = True
        input_mask[: row_count // 2] |= self.find_co_missing(input_mask[: row_count // 2])
        weight = np.ones((row_count, column_count), np.float32)
        weight[is_heavy] = 0.5  # heavy rows would otherwise dominate the loss
        if self.prefix_fraction:
            column_offset = np.arange(column_count) - rng.integers(0, column_count, (is_prefix.sum(), 1))
            input_mask[is_prefix] = column_offset >= 0
            weight[is_prefix] = np.where(column_offset == 0, 2.0, 0.25)  # the next field matters most
        if self.targets is not None:
            # The other columns keep a small weight, as an auxiliary task.
            weight[:, ~self.targets] = 0.3
            if self.targets_absent:
                input_mask[kind < 0.4] = False
                input_mask[kind < 0.8] |= self.targets
            else:
                input_mask[np.arange(row_count), rng.choice(self.targets.nonzero()[0], row_count)] = True
        return input_mask, input_mask * weight

    def find_co_missing(self, input_mask: np.ndarray) -> np.ndarray:
        """Return the cells that are usually missing together with those of `input_mask`."""
        if self.co_missing is None:
            return np.zeros_like(input_mask)
        return input_mask.astype(np.float32) @ self.co_missing > 0

    def find_unavailable_columns(self, j: int, column_count: int) -> np.ndarray:
        """Return a (column_count,) mask of the columns that are likely missing when column `j` is predicted."""
        unknown = np.arange(column_count) == j
        if self.co_missing is not None:
            unknown |= self.co_missing[j]
        return unknown | self.targets if self.targets_absent and self.targets is not None else unknown


GENERAL_MASK_SAMPLER = MaskSampler(heavy_fraction=0.2, prefix_fraction=0.3)


def fit_mask_sampler(masked: np.ndarray, targets: np.ndarray | None = None) -> MaskSampler:
    """Return a sampler that masks together the columns that are missing together in `masked`."""
    gaps = masked[:: -(-len(masked) // 20_000)].astype(np.float32)
    joint_counts = gaps.T @ gaps
    counts = joint_counts.diagonal()
    co_missing = (
        (joint_counts > 0.6 * counts[:, None])
        & (joint_counts >= 5)
        & (joint_counts > 1.2 * np.outer(counts, counts) / len(gaps))
    )
    np.fill_diagonal(co_missing, False)
    return MaskSampler(
        co_missing=co_missing if co_missing.any() else None, targets=None if np.all(targets) else targets
    )


def partition_cells(row_count: int, column_count: int, pass_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (pass_count, row_count, column_count) random masks that cover each cell exactly once."""
    pass_index = rng.permuted(np.tile(np.arange(column_count) % pass_count, (row_count, 1)), axis=1)
    return pass_index == np.arange(pass_count)[:, None, None]


def assign_scenarios(masked: np.ndarray, target_mask: np.ndarray, scenarios: Sequence[str]) -> dict[str, np.ndarray]:
    """Split `target_mask` into one mask for each of `scenarios`, by the pattern of `masked` in each row."""
    if len(scenarios) == 1:
        return {scenarios[0]: target_mask}
    column_count = masked.shape[1]
    masked_count = masked.sum(1, keepdims=True)
    trailing_count = np.logical_and.accumulate(masked[:, ::-1], 1).sum(1, keepdims=True)
    is_next_field = (
        (np.arange(column_count) == column_count - trailing_count)
        & (trailing_count > 1)
        & (masked_count - trailing_count <= MAX_FEW_MASKED_FRACTION * (column_count - trailing_count))
    )
    has_few_masked = masked_count - 1 <= MAX_FEW_MASKED_FRACTION * (column_count - 1)
    return {
        FEW_MASKED: target_mask & ~is_next_field & has_few_masked,
        MANY_MASKED: target_mask & ~is_next_field & ~has_few_masked,
        NEXT_FIELD: target_mask & is_next_field,
    }


class ValidationMasks(NamedTuple):
    """Masks for held-out rows. A row may appear in several entries."""

    row_indices: np.ndarray
    input_mask: np.ndarray  # (n_entries, n_columns)
    score_mask: np.ndarray  # (n_entries, n_columns)
    reported_row_count: int  # leading entries that count toward the scores; the rest only train the combiners


def make_validation_masks(
    scenario: str, row_count: int, column_count: int, mask_sampler: MaskSampler, budget: int, rng: np.random.Generator
) -> ValidationMasks:
    """Return about `budget` masked entries of `scenario`, over `row_count` held-out rows."""
    if scenario == NEXT_FIELD:
        selected = rng.permutation(row_count * column_count)[:budget]
        column_offset = np.arange(column_count) - (selected % column_count)[:, None]
        return ValidationMasks(selected // column_count, column_offset >= 0, column_offset == 0, 0)
    if scenario == SINGLE_CELL:
        pass_count = min(column_count, MAX_PASSES_PER_ROW)
        selected = rng.permutation(row_count)[: -(-budget // pass_count)]
        score_mask = partition_cells(len(selected), column_count, pass_count, rng).reshape(-1, column_count)
        # Calibration on complete rows alone is overconfident once a second cell is masked.
        random_mask = rng.random(score_mask.shape) < MAX_FEW_MASKED_FRACTION * rng.random((len(score_mask), 1)) ** 2
        return ValidationMasks(np.tile(selected, pass_count), score_mask | random_mask, score_mask, len(score_mask))
    if scenario == MANY_MASKED:
        selected = np.arange(min(4 * row_count, budget // 2)) % row_count
        input_mask = MaskSampler(light_rate_range=(MAX_FEW_MASKED_FRACTION, 1.0), prefix_fraction=0.4).sample_masks(
            len(selected), column_count, rng
        )[0]
        return ValidationMasks(selected, input_mask, input_mask, 0)
    targets = np.ones(column_count, bool) if mask_sampler.targets is None else mask_sampler.targets
    pass_count = 1 if mask_sampler.targets_absent else min(max(budget // row_count, 3), targets.sum())
    score_mask = np.zeros((pass_count * row_count, column_count), bool)
    score_mask[:, targets] = partition_cells(row_count, targets.sum(), pass_count, rng).reshape(len(score_mask), -1)
    if mask_sampler.heavy_fraction:  # future gaps may include a cell's best predictor
        score_mask = np.vstack([score_mask, rng.random((2 * row_count, column_count)) < MAX_FEW_MASKED_FRACTION])
    return ValidationMasks(
        np.arange(len(score_mask)) % row_count,
        score_mask | mask_sampler.find_co_missing(score_mask),
        score_mask,
        pass_count * row_count,
    )
