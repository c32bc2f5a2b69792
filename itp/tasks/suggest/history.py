"""Mixing the candidates that the row predicts with those that the rows above it predict."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from itp.columns.continuous import ContinuousColumn
from itp.columns.encoding import Column
from itp.engine.scores import INTERVAL_QUANTILES
from itp.features.history import HistoryIndex
from itp.features.history_generators import UNKNOWN
from itp.tasks.suggest.candidates import MIN_SUGGESTION_PROBABILITY, Candidates, Suggestion
from itp.tasks.suggest.prefixes import PrefixMatcher
from itp.tasks.uniqueness import drop_used_values

ORDERED_HISTORY_WEIGHT, UNORDERED_HISTORY_WEIGHT = 0.75, 0.05  # prior weights against the row-wise prediction
EXTRA_MIXED_CANDIDATES = 4  # beyond `k`, from each of the two sources
PEAK_DENSITY_FACTOR = 2.0  # a distribution's density at its median, times the width of its 90% interval
MIN_CERTAIN_PROBABILITY = 0.9
MIN_OUTLIER_PROBABILITY = 0.2  # for a value from an unordered history that lies outside the 90% interval
MIN_DATE_ORDER_ROWS, DATE_ORDER_QUANTILES = 10, (0.02, 0.98)
MAX_DATE_DISTANCE_RATIO = 3  # to the longest usual distance between two date columns


def suggest_with_history(
    history: HistoryIndex,
    row: Mapping[Any, Any],
    names: Collection[Any],
    candidates_by_name: Mapping[Any, Candidates],
    derived_names: Collection[Any],
    unique_names: Collection[Any],
    k: int,
    prefixes: Mapping[Any, str],
    passed: Mapping[Any, list[Any]],
) -> dict[Any, list[Suggestion]]:
    """Mix the row-wise candidates of the columns `names` with those of `history`, except in `derived_names`."""
    encoder, suggestions = history.encoder, {}
    typed, columns = encoder.encode_row(row), encoder.schema.columns
    count = k + EXTRA_MIXED_CANDIDATES + max(map(len, passed.values()), default=0)
    counts = {
        index: None if columns[index].name in prefixes else count
        for index in np.flatnonzero(typed == UNKNOWN).tolist()
        if columns[index].name in names
    }
    for index, from_history in history.predict_values(typed, counts).items():
        column, is_ordered = columns[index], history.model.is_ordered[index]
        candidates = candidates_by_name.get(column.name, Candidates(np.zeros(0), np.zeros(0)))
        row_wise, low, high = _list_exact_values(candidates, column, count), candidates.low, candidates.high
        if prefix_text := prefixes.get(column.name, ""):
            from_history = _filter_history_by_prefix(history, index, from_history, PrefixMatcher(column, prefix_text))
        elif column.kind == "date":
            earliest, latest, low, high = _bound_date(history, typed, index, low, high)
            row_wise, from_history = (
                {value: mass for value, mass in source.items() if value is None or earliest <= value <= latest}
                for source in (row_wise, from_history)
            )
        elif column.kind == "number" and not is_ordered:
            from_history = {
                value: mass
                for value, mass in from_history.items()
                if value is None or low <= value <= high or mass >= MIN_OUTLIER_PROBABILITY
            }
        if candidates.limits and not prefix_text:
            lowest, highest = candidates.limits
            from_history = {
                value: mass for value, mass in from_history.items() if value is None or lowest <= value <= highest
            }
            low, high = np.clip([low, high], lowest, highest).tolist()
        weight = ORDERED_HISTORY_WEIGHT if is_ordered else UNORDERED_HISTORY_WEIGHT
        mixed = _mix_predictions(column, from_history, row_wise, 0 if column.name in derived_names else weight)
        if column.name in unique_names:
            mixed = drop_used_values(mixed, history, index, propose_unused=not prefix_text)
        passed_cells = {encoder.encode_value(index, value) for value in passed.get(column.name, ())}
        if passed_cells and prefix_text:
            passed_cells.discard(encoder.encode_value(index, prefix_text))
        demoted = set(map(encoder.decode_cell, passed_cells - {UNKNOWN}))
        ranked = sorted(mixed.items(), key=lambda pair: (pair[0] in demoted, -pair[1]))[:k]
        if ranked and ranked[0][1] >= MIN_CERTAIN_PROBABILITY and ranked[0][0] not in (None, candidates.median):
            is_new_prediction = isinstance(column, ContinuousColumn) and column.name not in derived_names
            low, high = (ranked[0][0],) * 2 if is_new_prediction else (low, high)
        suggestions[column.name] = [_make_suggestion(column, *pair, low, high) for pair in ranked]
    return suggestions


def _list_exact_values(candidates: Candidates, column: Column, count: int) -> dict[Any, float]:
    """Return the probability of each of the `count` likeliest exact values, as levels or encoded numbers."""
    values, probabilities = candidates.values, candidates.probabilities
    if candidates.median_mass and (width := candidates.high - candidates.low):
        exact_fraction = min(PEAK_DENSITY_FACTOR * (column.step or width * 1e-6) / width, 1)
        probabilities = probabilities - (values == candidates.median) * candidates.median_mass * (1 - exact_fraction)
    order = (-probabilities).argsort(kind="stable")[:count]
    keys = column.decode(values[order]) if column.level_count else values[order]
    exact = dict(zip(keys.tolist(), (probabilities[order] * (1 - candidates.p_empty)).tolist(), strict=True))
    return exact | {None: candidates.p_empty} if candidates.p_empty >= MIN_SUGGESTION_PROBABILITY else exact


def _filter_history_by_prefix(
    history: HistoryIndex, index: int, prediction: dict[Any, float], prefix: PrefixMatcher
) -> dict[Any, float]:
    if not isinstance(prefix.column, ContinuousColumn):
        return history.filter_values(
            index, prediction, lambda value: value is not None and str(value).casefold().startswith(prefix.text)
        )
    # Formatting every number of the window would be slow, and the row-wise candidates complete any prefix.
    matches = {value: mass for value, mass in prediction.items() if value is not None and prefix.matches_value(value)}
    total = 1 - sum(prediction.values()) + sum(matches.values())
    return {value: mass / total for value, mass in matches.items() if total > 0}


def _bound_date(
    history: HistoryIndex, typed: np.ndarray, index: int, low: float, high: float
) -> tuple[float, float, float, float]:
    """Return the earliest and latest plausible date of column `index`, and its 90% interval.

    A date keeps its order with each typed date that nearly always precedes it, or follows it, in `history`. If the
    interval from `low` to `high` exceeds those limits, the differences in `history` replace it.
    """
    earliest, latest = -math.inf, math.inf
    for other, column in enumerate(history.encoder.schema.columns):
        if column.kind != "date" or typed[other].imag:
            continue
        pairs = history.cells[[index, other]]
        differences = np.subtract(*pairs.real[:, ~pairs.imag.any(axis=0)])
        if len(differences) < MIN_DATE_ORDER_ROWS:
            continue
        shortest, longest = np.quantile(differences, DATE_ORDER_QUANTILES, method="nearest")
        if shortest < 0 < longest:
            continue
        earliest = max(earliest, typed[other].real + MAX_DATE_DISTANCE_RATIO * min(shortest, 0))
        latest = min(latest, typed[other].real + MAX_DATE_DISTANCE_RATIO * max(longest, 0))
        if low < earliest or high > latest:
            interval = typed[other].real + np.quantile(differences, INTERVAL_QUANTILES, method="nearest")
            low, high = np.maximum(np.minimum(interval, latest), earliest).tolist()
    # Typed dates that contradict each other leave no range between the limits.
    return earliest, latest if latest >= earliest else math.inf, low, high


def _mix_predictions(
    column: Column, history: dict[Any, float], row_wise: dict[Any, float], weight: float
) -> dict[Any, float]:
    """Average two distributions, with prior `weight` for `history`, scaled by each one's squared top probability.

    A level that the model never saw keeps its probability in `history`, as `row_wise` cannot assess it.
    """
    history_weight = weight * max(history.values(), default=0) ** 2
    total = history_weight + (1 - weight) * max(row_wise.values(), default=0) ** 2
    share = history_weight / total if total else 0.0
    new_levels = {
        value: mass
        for value, mass in history.items()
        if column.level_count and value is not None and value not in row_wise and math.isnan(column.encode_one(value))
    }
    mixed = {value: share * mass for value, mass in history.items() if share}
    row_wise_share = (1 - share) * (1 - sum(new_levels.values()))
    for value, mass in row_wise.items():
        mixed[value] = mixed.get(value, 0) + row_wise_share * mass
    return mixed | new_levels


def _make_suggestion(column: Column, value: Any, probability: float, low: float, high: float) -> Suggestion:
    """Decode a level, a text or an encoded number, and extend the interval from `low` to `high` to contain it."""
    probability = min(max(probability, 0.0), 1.0)
    if value is None or math.isnan(low):
        is_encoded = value is not None and isinstance(column, ContinuousColumn)
        return Suggestion(column.decode_one(value) if is_encoded else value, probability)
    if column.level_count:
        if math.isnan(level_index := column.encode_one(value)):
            return Suggestion(value, probability)
        value = level_index
    value, low, high = map(column.decode_one, (float(value), min(low, value), max(high, value)))
    return Suggestion(value, probability, low, high)
