"""The input features of the masked network."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from itp.columns.encoding import Column
from itp.engine.binning import Binning, CategoryBinning, NumericBinning, compute_calendar_phases, find_calendar_periods
from itp.engine.experts.base import FeatureBatch
from itp.engine.networks import (
    NetworkInputs,
)
from itp.stored import stored

MAX_ONE_HOT = 256
MAX_LOOKUP = 8192
BARS_PER_CATEGORY = (4, 64)  # lower and upper limit; more categorical columns get fewer each
MAX_CATEGORY_BARS = 1024
FeatureSpec = tuple[int, float, float, float]  # source, start, length, offset


@stored("engine.network_input_encoder")
@dataclass
class NetworkInputEncoder:
    """Computes the network's input features from a batch.

    A feature is a linear segment, clip((source - start) / length, 0, 1), or an indicator, source == start, minus
    `offset`. A number gets segments between its quantiles, indicators for its point masses, and its soft-clipped
    value. A category gets an indicator for each level. A date also gets Fourier features of its calendar phases.
    """

    source: np.ndarray  # (n_features,) column index into `_compute_sources`
    start: np.ndarray
    length: np.ndarray  # 0 for an indicator, infinite for the unchanged source
    offset: np.ndarray
    widths: list[int]
    lookups: dict[int, int]
    periods: dict[int, list[str]]

    def _compute_sources(self, batch: FeatureBatch, standardized: np.ndarray) -> np.ndarray:
        """Return the `standardized` values, their soft-clipped copies and the calendar Fourier features, as rows."""
        sources = [standardized, _soft_clip(standardized)]
        for j, periods in self.periods.items():
            angles = 2 * np.pi * compute_calendar_phases(batch.cells.values[:, j], periods)
            sources += [np.sin(angles), np.cos(angles), np.sin(2 * angles), np.cos(2 * angles)]
        return np.hstack(sources, dtype=np.float32).T.copy()

    @cached_property
    def _tensors(self) -> list[torch.Tensor]:
        is_indicator, is_identity = self.length == 0, np.isinf(self.length)
        slope = 1 / np.where(is_indicator | is_identity, 1, self.length)
        low, high = np.where(is_identity, -np.inf, 0), np.where(is_identity, np.inf, 1)
        parts = (self.start, slope, low, high, self.offset)
        numbers = [torch.tensor(part[:, None], dtype=torch.float32) for part in parts]
        return [torch.tensor(self.source), torch.tensor(is_indicator.nonzero()[0]), *numbers]

    def encode_batch(self, batch: FeatureBatch, estimates: np.ndarray | None = None) -> NetworkInputs:
        """`estimates`, standardized and (n_rows, n_columns), replaces the values of the masked cells."""
        source, indicators, start, slope, low, high, offset = self._tensors
        masked = batch.cells.masked
        standardized = batch.standardized if estimates is None else np.where(masked, estimates, batch.standardized)
        # Features are the first axis here, as gathering whole rows is several times faster.
        sources = torch.from_numpy(self._compute_sources(batch, standardized)).nan_to_num_()
        features = sources.index_select(0, source).sub_(start)
        matches = features.index_select(0, indicators).eq_(0)
        features.mul_(slope).clamp_(low, high).index_copy_(0, indicators, matches).sub_(offset)
        levels = np.fmin(batch.cells.values[:, list(self.lookups)], np.array(list(self.lookups.values())) - 1)
        states = (torch.tensor(state) for state in (batch.cells.empty, masked))
        return NetworkInputs(features.T, torch.from_numpy(levels.astype(np.int64)), *states)


def make_input_encoder(
    columns: Sequence[Column], binnings: Sequence[Binning], segment_count: int
) -> NetworkInputEncoder:
    """Build the encoder. With `segment_count` 0, a number's only feature is its standardized value."""
    column_count = len(binnings)
    features: list[FeatureSpec] = []
    widths, lookups, periods = [], {}, {}
    next_fourier_index = 2 * column_count
    for j, (column, binning) in enumerate(zip(columns, binnings, strict=True)):
        column_features: list[FeatureSpec] = []
        if isinstance(binning, CategoryBinning):
            column_features += [
                (j, level, 0, fraction) for level, fraction in enumerate(binning.level_frequencies[:MAX_ONE_HOT])
            ]
            if len(binning.level_frequencies) > MAX_ONE_HOT:
                lookups[j] = min(len(binning.level_frequencies), MAX_LOOKUP)
        elif isinstance(binning, NumericBinning):
            column_features.append((column_count + j if segment_count else j, 0, np.inf, 0))
            if segment_count:
                column_features += [(j, *segment) for segment in _build_piecewise_features(binning, segment_count)]
            if segment_count and column.kind == "date":
                periods[j] = find_calendar_periods(binning)
                column_features += [
                    (next_fourier_index + fourier_index, 0, np.inf, 0) for fourier_index in range(4 * len(periods[j]))
                ]
                next_fourier_index += 4 * len(periods[j])
        features += column_features
        widths.append(len(column_features))
    return NetworkInputEncoder(*_to_arrays(features), widths, lookups, periods)


def make_bar_encoder(input_encoder: NetworkInputEncoder, binnings: Sequence[Binning]) -> NetworkInputEncoder:
    """Build the encoder of the "bars" body, whose features lie in [0, 1].

    There is one bar for each number, Fourier feature and frequent level. A category's rare levels share one bar,
    with a different length for each.
    """
    column_count, categories = len(binnings), sum(isinstance(binning, CategoryBinning) for binning in binnings)
    max_count = int(np.clip(MAX_CATEGORY_BARS // max(categories, 1), *BARS_PER_CATEGORY))
    bars: list[list[FeatureSpec]] = []
    next_fourier_index = 2 * column_count
    for j, binning in enumerate(binnings):
        column_features: list[FeatureSpec] = []
        if isinstance(binning, CategoryBinning):
            levels = len(binning.level_frequencies)
            column_features += [(j, level, 0, 0) for level in range(min(levels, max_count))]
            column_features += [(j, max_count - 1, levels - max_count, 0)] * (levels > max_count)
        elif isinstance(binning, NumericBinning):
            low, high = _soft_clip(binning.standardize(np.array([binning.low, binning.high])))
            fourier_count = 4 * len(input_encoder.periods.get(j, ()))
            column_features += [
                (column_count + j, low, high - low or 1, 0),
                *((next_fourier_index + fourier_index, -1, 2, 0) for fourier_index in range(fourier_count)),
            ]
            next_fourier_index += fourier_count
        bars.append(column_features)
    return NetworkInputEncoder(
        *_to_arrays([bar for column_features in bars for bar in column_features]),
        list(map(len, bars)),
        {},
        input_encoder.periods,
    )


def _to_arrays(features: list[FeatureSpec]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    source, start, length, offset = np.array(features, dtype=float).T.copy()
    return source.astype(np.int64), start, length, offset


def _soft_clip(standardized: np.ndarray) -> np.ndarray:
    return standardized / np.sqrt(1 + (standardized / 4) ** 2)


def _build_piecewise_features(binning: NumericBinning, segment_count: int) -> list[tuple[float, float, float]]:
    """Return (start, length, offset) of each segment and indicator of a numeric column."""
    knots = binning.means
    if not binning.is_discrete:
        chosen = np.unique(np.linspace(0, binning.bin_count - 1, segment_count + 1).round().astype(int))
        knots = np.unique(
            np.concatenate([binning.standardize(np.array([binning.low, binning.high])), knots[chosen[1:-1]]])
        )
    segments = [
        (start, length, binning.prior @ np.clip((binning.means - start) / length, 0, 1))
        for start, length in zip(knots[:-1], np.maximum(np.diff(knots), 1e-9), strict=True)
    ]
    is_point_mass = ~np.isnan(binning.point_masses) & (binning.bin_count > 2)
    return segments + [
        (point_mass, 0, fraction)
        for point_mass, fraction in zip(
            binning.standardize(binning.point_masses[is_point_mass]), binning.prior[is_point_mass], strict=True
        )
    ]
