"""Unique columns: finding them among ids, and keeping fills and suggestions from repeating their values."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from itp.columns.continuous import ContinuousColumn
from itp.columns.encoding import Column, EncodedTable
from itp.columns.schema import AlignedTable, Schema
from itp.engine.binning import NumericBinning
from itp.engine.predictor import Predictor
from itp.engine.rules.constraint import UniqueRule
from itp.features.history import HistoryIndex
from itp.stored import stored
from itp.tasks.request import FillRequest

MIN_ID_COUNT = 50  # fewer values may be distinct by chance
MAX_REPEAT_FRACTION = 0.002


@stored("tasks.unique_id_rule")
@dataclass(eq=False, repr=False)
class UniqueIdRule(UniqueRule):
    """The uniqueness of an id column, which is not modelled, so `columns` is empty."""

    target: str | int


def find_unique_ids(schema: Schema, aligned: AlignedTable) -> list[UniqueIdRule]:
    """Find the id columns without repeats. That of a counter is implied."""
    rules, counters = [], {rule.target for rule in schema.sequence_rules}
    for name in (column.name for column in schema.columns if column.kind == "id"):
        raw, masked = aligned.get_raw_cells(name)
        known = raw.series[~masked & ~raw.blank]
        count, distinct_count = len(known), known.nunique()
        if count >= MIN_ID_COUNT and count - distinct_count <= MAX_REPEAT_FRACTION * count:
            text = f"{name} is unique"
            rules.append(UniqueIdRule((), text, distinct_count, count, name, is_implied=name in counters))
    return rules


def get_unique_names(schema: Schema, engine: Predictor) -> set[str | int]:
    indices = (rule.columns[0] for rule in engine.rules.constraints if isinstance(rule, UniqueRule))
    return {*(rule.target for rule in schema.unique_rules), *(schema.modelled[j].name for j in indices)}


class UnusedValues:
    """Allocates the values of one numeric column that no cell holds. Values are counted in steps."""

    def __init__(self, step: float, used: np.ndarray, training_range: tuple[float, float] = (np.nan, np.nan)) -> None:
        self.step, self.training_range = step, training_range
        self.used = set(np.rint(used[~np.isnan(used)] / self.step).astype(int).tolist())
        # The unused value that is nearest to a used one is adjacent to some used value.
        self.frontier = sorted({index + side for index in self.used for side in (-1, 1)} - self.used)

    def allocate_nearest(self, value: float, low: float = np.nan, high: float = np.nan) -> float:
        """Return the unused value nearest to `value`, and mark it as used.

        It lies within the limits `low` and `high` (NaN for none) and within the training range, in that order of
        priority, if it can.
        """
        index = round(value / self.step)
        position = bisect_left(self.frontier, index)
        if index in self.used:
            start, end = self.training_range

            def rank_candidate(candidate: int) -> tuple[bool, bool, int]:
                below, above = (candidate + 0.5) * self.step, (candidate - 0.5) * self.step
                return below < low or above > high, below < start or above > end, abs(candidate - index)

            index = min(self.frontier[position - 1 : position + 1], key=rank_candidate)
            position = bisect_left(self.frontier, index)
        if self.frontier[position : position + 1] == [index]:
            del self.frontier[position]
        self.used.add(index)
        for neighbour in {index - 1, index + 1} - self.used:
            position = bisect_left(self.frontier, neighbour)
            if self.frontier[position : position + 1] != [neighbour]:
                self.frontier.insert(position, neighbour)
        return index * self.step


def enforce_uniqueness(
    engine: Predictor, columns: Sequence[Column], request: FillRequest, values: np.ndarray, statistics: np.ndarray
) -> None:
    """Move, in place, each filled value that repeats another in a unique column to the nearest unused value.

    `values` and `statistics` are those of `CellPredictions`. The most probable values are kept.
    """
    known, target_mask = request.cells, request.target_mask
    for j in (rule.columns[0] for rule in engine.rules.constraints if isinstance(rule, UniqueRule)):
        binning, is_filled = engine.binnings[j], target_mask[:, j] & ~np.isnan(values[:, j])
        if not (is_filled.any() and isinstance(binning, NumericBinning)):
            continue
        cells = EncodedTable(np.where(target_mask, values, known.values), known.empty, known.features)[is_filled]
        indices = np.flatnonzero(target_mask.nonzero()[1] == j)[is_filled[target_mask[:, j]]]
        limits, before = engine.rules.compute_limits(cells, j), cells.values[:, j].copy()
        unused = UnusedValues(binning.step, known.values[:, j], (binning.low, binning.high))
        is_column = np.broadcast_to(np.arange(len(columns)) == j, cells.values.shape)
        exact_rules = replace(engine.rules, constraints=[])
        violation_counts = exact_rules.count_violations(cells, is_column)
        for row in np.argsort(-statistics[indices, 0], kind="stable").tolist():
            cells.values[row, j] = unused.allocate_nearest(before[row], *(() if limits is None else limits[row]))
        cells.values[:, j] = after = columns[j].round_to_step(cells.values[:, j])
        # A value that a formula or a look-up determines is right even if it repeats.
        is_moved = exact_rules.count_violations(cells, is_column) <= violation_counts
        is_moved &= np.abs(after - before) > binning.step / 2
        values[np.flatnonzero(is_filled)[is_moved], j], moved = after[is_moved], indices[is_moved]
        statistics[moved, 1] = np.minimum(statistics[moved, 1], after[is_moved])
        statistics[moved, 2] = np.maximum(statistics[moved, 2], after[is_moved])


def drop_used_values(
    probabilities: dict[Any, float], history: HistoryIndex, index: int, *, propose_unused: bool
) -> dict[Any, float]:
    """Return `probabilities` without the values that column `index` of `history` holds.

    With `propose_unused`, the likeliest number or date is replaced by the nearest unused one if no other remains.
    """
    cells, column = history.cells[index], history.encoder.schema.columns[index]
    is_continuous = isinstance(column, ContinuousColumn)
    kept = {
        value: probability
        for value, probability in probabilities.items()
        if value is None or (value if is_continuous else history.encoder.encode_value(index, value)) not in cells
    }
    if is_continuous and propose_unused and probabilities and not kept:
        value, probability = max(probabilities.items(), key=lambda item: item[1])
        unused = UnusedValues(column.step, cells.real[cells.imag == 0])
        return {float(column.round_to_step(unused.allocate_nearest(value))): probability}
    return kept
