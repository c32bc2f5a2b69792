"""Marginal predictions of the target cells, computed in parallel chunks, and each column's accuracy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from itp.columns.encoding import Column, to_object_array
from itp.engine.binning import Binning, NumericBinning
from itp.engine.distribution import MAX_PROBABILITY_ENTRIES, Distribution, NumericDistribution
from itp.engine.predictor import Predictor
from itp.engine.runtime import run_parallel
from itp.engine.scores import INTERVAL_QUANTILES, MIN_SKILL, ColumnScore
from itp.tasks.request import FillRequest

T = TypeVar("T")
MAX_ROWS_PER_CHUNK = 4096
MIN_PARALLEL_ROWS = 200  # fewer rows do not justify a second thread


def map_row_chunks(
    process_chunk: Callable[[np.ndarray], T],
    rows: np.ndarray,
    binnings: Sequence[Binning],
    target_mask: np.ndarray | None = None,
) -> list[T]:
    """Call `process_chunk` in parallel on consecutive chunks of the row indices `rows`.

    With `target_mask`, a column with many levels counts toward the memory limit only in rows that predict it.
    """
    if not len(rows):
        return []
    entries = np.full(len(rows), sum(binning.bin_count for binning in binnings))
    for j, binning in enumerate(binnings):
        if binning.outcome_count > binning.bin_count:
            entries += binning.outcome_count * (True if target_mask is None else target_mask[rows, j])
    ends = np.maximum(entries, MAX_PROBABILITY_ENTRIES // MAX_ROWS_PER_CHUNK).cumsum()
    count = -(-ends[-1] // MAX_PROBABILITY_ENTRIES)
    count += count % 2 if len(rows) > MIN_PARALLEL_ROWS else 0
    chunks = np.split(rows, ends.searchsorted(ends[-1] * np.arange(1, count) / count, "right"))
    return run_parallel([partial(process_chunk, chunk) for chunk in chunks if len(chunk)])


def compute_intervals(distribution: Distribution, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Return the 90% interval, given that the cell is not empty. NaN for a category."""
    if not isinstance(distribution, NumericDistribution):
        return np.full(len(distribution), np.nan), np.full(len(distribution), np.nan)
    # A rule on rounded terms leaves the last digit uncertain.
    tolerance = np.where(
        (distribution.rule_weight > 0.5) & (distribution.rule_tolerance >= distribution.binning.step),
        distribution.rule_tolerance,
        0,
    )
    low, high = (distribution.compute_quantile(fraction) for fraction in INTERVAL_QUANTILES)
    return distribution.round_estimates(low - tolerance, column), distribution.round_estimates(high + tolerance, column)


def predict_cells(engine: Predictor, columns: Sequence[Column], request: FillRequest) -> pd.DataFrame:
    rows, column_indices = request.target_mask.nonzero()
    output_indices = np.zeros(request.target_mask.shape, np.intp)
    output_indices[rows, column_indices] = np.arange(len(rows))
    decoded, probabilities = np.full((3, len(rows)), None), np.zeros((2, len(rows)))

    def process_chunk(chunk: np.ndarray) -> None:
        for j, distribution in engine.predict(request.cells[chunk], request.target_mask[chunk]).items():
            indices, column = output_indices[chunk[request.target_mask[chunk, j]], j], columns[j]
            value, empty = (
                distribution.round_estimates(distribution.estimate_likely(), column),
                distribution.p_empty > 0.5,
            )
            low, high = compute_intervals(distribution, column)
            parts = (np.where(empty, np.nan, value), np.minimum(low, value), np.maximum(high, value))
            decoded[:, indices] = [column.decode(part) for part in parts]
            probabilities[:, indices] = (
                distribution.p_empty,
                np.where(
                    empty, distribution.p_empty, (1 - distribution.p_empty) * distribution.compute_probability(value)
                ),
            )

    map_row_chunks(process_chunk, np.flatnonzero(request.target_mask.any(1)), engine.binnings, request.target_mask)
    frame = pd.DataFrame(
        {
            "row": request.aligned.frame.index[rows].to_flat_index(),
            "column": to_object_array(request.aligned.names)[column_indices],
        }
    )
    for name, cells in zip(("value", "low", "high"), decoded, strict=True):
        frame[name] = pd.Series(cells, dtype=object).infer_objects()
    return frame.assign(p_empty=probabilities[0], probability=probabilities[1])


def tabulate_scores(columns: Sequence[Column], scores: dict[int, ColumnScore]) -> pd.DataFrame:
    rows = []
    for j, column in enumerate(columns):
        row: dict[str, Any] = {"column": column.name, "kind": column.kind, "cells": 0, "predictable": False}
        if score := scores.get(j):
            row |= vars(score) | {"skill": score.skill}
        rows.append(row)
    frame = pd.DataFrame(
        rows, columns=["column", "kind", "cells", "error", "baseline", "skill", "coverage", "predictable"]
    )
    return frame.astype({"coverage": float}).set_index("column")


def compute_expected_errors(engine: Predictor, request: FillRequest) -> dict[int, float]:
    """Return the error that the distributions expect on the rows of `request`, by column index."""

    def process_chunk(chunk: np.ndarray) -> dict[int, float]:
        distributions = engine.predict(request.cells[chunk], request.target_mask[chunk])
        return {j: float(distribution.compute_expected_error().sum()) for j, distribution in distributions.items()}

    parts = map_row_chunks(
        process_chunk, np.flatnonzero(request.target_mask.any(1)), engine.binnings, request.target_mask
    )
    errors = {}
    for j in np.flatnonzero(request.target_mask.any(0)).tolist():
        mean = sum(part.get(j, 0) for part in parts) / request.target_mask[:, j].sum()
        errors[j] = float(mean**0.5 if isinstance(engine.binnings[j], NumericBinning) else mean)
    return errors


def is_recoverable(engine: Predictor, j: int, expected_error: float) -> bool:
    """Return whether column `j` is predictable, both on held-out rows and from the columns that remain."""
    binning, score = engine.binnings[j], engine.scores.get(j)
    if score is None or not score.predictable:
        return False
    return score.baseline == 0 or expected_error < (1 - 2 * MIN_SKILL) * binning.baseline_error
