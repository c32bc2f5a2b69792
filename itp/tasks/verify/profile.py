"""The statistics of a reference table against which a batch is judged. They hold no rows, ids or texts."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from itp.stored import stored
from itp.tasks.verify.univariate import ObservedTable

MIN_TREND = 0.9  # rank correlation with the row order
MIN_CLUSTERING = 0.1  # Cohen's kappa of adjacent rows, beyond three standard errors
MAX_CONSTANT_BLOCK_CHANCE = 1e-4  # if the rows were in random order
BLOCK_COUNT, MIN_BLOCK_ROWS, MIN_DRIFT_BLOCK_ROWS = 8, 100, 25
MIN_SERIAL_CORRELATION = 0.1  # of the ranks of adjacent rows, beyond three standard errors
MIN_NEW_GROUP_SHARE = 0.1  # of a block's rows, whose level no earlier block has
MAX_FIXED_LEVELS = 20  # a longer list, such as one of customers, may grow over time
MAX_P_VALUE = 0.01  # that a batch which is as clean as the reference has so many findings
RATE_TOLERANCE = 1.5  # the model fits its own reference slightly better than new rows
CERTAIN_PROBABILITY = 0.95


@stored("tasks.reference_profile")
@dataclass
class ReferenceProfile:
    """The default instance stands for no reference, and for an older model file that lacks these statistics."""

    # By column name, the lowest and highest share of blanks in a block of consecutive rows.
    blank_ranges: dict[str | int, tuple[float, float]] = field(default_factory=dict)
    # The share of the last rows' cells that are unreadable, or hold a level that no earlier block has.
    unknown_shares: dict[str | int, float] = field(default_factory=dict)
    trending_names: list[str | int] = field(default_factory=list)  # columns that follow the row order
    clustered_names: list[str | int] = field(default_factory=list)  # columns whose equal values are adjacent
    grouping_names: list[str | int] = field(default_factory=list)  # clustered categories that keep gaining levels
    # By name of a number column that drifts along the rows, the range in which a later batch's median is expected.
    drift_ranges: dict[str | int, tuple[float, float]] = field(default_factory=dict)
    repeated_id_shares: dict[str | int, float] = field(default_factory=dict)
    unique_names: list[str | int] = field(default_factory=list)  # id and number columns that never repeat
    duplicate_share: float | None = None  # of the rows that equal an earlier one
    row_finding_rate: tuple[int, int] = (0, 0)  # flagged rows, and rows checked
    cell_finding_rate: tuple[int, int] = (0, 0)  # rows with a flagged cell, and rows checked

    def accepts_batch(
        self, row_count: int, column_kinds: Iterable[str], row_probabilities: np.ndarray, cell_probabilities: np.ndarray
    ) -> bool:
        """Whether a batch is as clean as the reference. `cell_probabilities` has the highest of each flagged row."""
        return not (
            any(kind != "extra" for kind in column_kinds)
            or _exceeds_rate(row_probabilities, row_count, *self.row_finding_rate)
            or _exceeds_rate(cell_probabilities, row_count, *self.cell_finding_rate)
        )


def _exceeds_rate(probabilities: np.ndarray, row_count: int, reference_count: int, reference_row_count: int) -> bool:
    """Test whether the findings with these `probabilities` are significantly more frequent than the reference's."""
    count = len(probabilities)
    if not count or not reference_row_count or (not reference_count and probabilities.max() >= CERTAIN_PROBABILITY):
        return count > 0
    # At equal rates, the batch's share of all findings is binomial.
    share = row_count / (row_count + reference_row_count / RATE_TOLERANCE)
    return bool(bdtrc(count - 1, count + reference_count, share) < MAX_P_VALUE)


def fit_column_statistics(observed: ObservedTable) -> ReferenceProfile:
    profile, aligned = ReferenceProfile(), observed.aligned
    for column in observed.schema.columns:
        blank = observed.get_raw_column(column).blank[observed.unmasked[column.name]]
        shares = [float(block.sum() / max(len(block), 1)) for block in _split_blocks(blank, MIN_BLOCK_ROWS)]
        profile.blank_ranges[column.name] = min(shares), max(shares)
    for j, column in enumerate(observed.schema.modelled):
        values = aligned.cells.values[:, j]
        values, unparsed_count = values[~np.isnan(values)], aligned.unparsed_mask[:, j].sum()
        earlier, last = np.split(values, [len(values) * 3 // 4])
        new_share = np.isin(last, earlier, invert=True).mean() if column.level_count > MAX_FIXED_LEVELS else 0
        profile.unknown_shares[column.name] = float(new_share + unparsed_count / max(unparsed_count + len(values), 1))
        chance = ((np.unique(values, return_counts=True)[1] / len(values)) ** 2).sum()
        if len(values) < 2 or chance == 1:
            profile.clustered_names.append(column.name)
            continue
        blocks, margin = _split_blocks(values, MIN_DRIFT_BLOCK_ROWS), 3 * len(values) ** -0.5
        kappa = (np.mean(values[1:] == values[:-1]) - chance) / (1 - chance)
        has_constant_block = any(
            not np.ptp(block) and np.mean(values == block[0]) ** len(block) < MAX_CONSTANT_BLOCK_CHANCE
            for block in blocks
        )
        if kappa > MIN_CLUSTERING + margin or has_constant_block:
            profile.clustered_names.append(column.name)
            if column.level_count and _gains_levels(blocks):
                profile.grouping_names.append(column.name)
        if column.level_count:
            continue
        ranks = pd.Series(values).rank().to_numpy() - (len(values) + 1) / 2
        if np.corrcoef(ranks, np.arange(len(values)))[0, 1] > MIN_TREND:
            profile.trending_names.append(column.name)
        if column.kind == "number" and ranks[1:] @ ranks[:-1] / (ranks @ ranks) > MIN_SERIAL_CORRELATION + margin:
            profile.drift_ranges[column.name] = _extrapolate_medians(blocks)
    return profile


def _split_blocks(values: np.ndarray, min_size: int) -> list[np.ndarray]:
    return np.array_split(values, int(np.clip(len(values) // min_size, 1, BLOCK_COUNT)))


def _gains_levels(blocks: list[np.ndarray]) -> bool:
    """Whether a block in the second half has many rows of levels that no earlier block has."""
    return any(
        np.isin(blocks[index], np.concatenate(blocks[:index]), invert=True).mean() > MIN_NEW_GROUP_SHARE
        for index in range(max(len(blocks) // 2, 1), len(blocks))
    )


def _extrapolate_medians(blocks: list[np.ndarray]) -> tuple[float, float]:
    """Return the range of the medians of `blocks`, widened on each side by as much as they have already drifted."""
    medians = [float(np.median(block)) for block in blocks]
    low, high = min(medians), max(medians)
    return (low * low / high, high * high / low) if low > 0 else (2 * low - high, 2 * high - low)
