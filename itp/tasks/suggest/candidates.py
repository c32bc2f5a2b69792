"""The candidate values of one cell, from its predicted distribution and any typed prefix."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from itp.columns.encoding import Column
from itp.engine.distribution import Distribution, NumericDistribution
from itp.engine.scores import INTERVAL_QUANTILES
from itp.tasks.predict import compute_intervals
from itp.tasks.suggest.prefixes import PrefixMatcher

MIN_SUGGESTION_PROBABILITY = 1e-3  # for empty, and for the continuous part of a number
PREFIX_QUANTILES = (np.arange(200) + 0.5) / 200  # represent a number's continuous part under a prefix
MIN_INTERVAL_SAMPLES = 5


@dataclass(frozen=True)
class Suggestion:
    """One candidate value for a cell, as returned by `TableModel.suggest`.

    Attributes
    ----------
    value : object
        The suggested value, or None for an empty cell.
    probability : float
        For a level, a frequent number or None, the probability of that value. For any other number or date, the
        probability that the cell holds none of the column's frequent values. With `history`, it is always the
        probability of exactly this value.
    low, high : object
        The bounds of the 90% prediction interval. They are None for a category, an id, a text and an empty cell.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> table = pd.DataFrame({"city": ["Lyon", "Bonn"] * 20, "country": ["France", "Germany"] * 20})
    >>> model = itp.TableModel(effort="quick").fit(table)
    >>> best = model.suggest({"city": "Lyon"})["country"][0]
    >>> best.value, best.probability > 0.5
    ('France', True)
    """

    value: Any
    probability: float
    low: Any = None
    high: Any = None


class Candidates(NamedTuple):
    values: np.ndarray
    probabilities: np.ndarray  # conditional on the cell not being empty
    low: float = np.nan
    high: float = np.nan
    p_empty: float = 0.0
    median: float = np.nan  # the value that represents all values outside the point masses
    median_mass: float = 0.0  # the part of its probability that belongs to those values
    limits: tuple[float, ...] = ()  # the lowest and highest value that constraints allow, if they apply


def select_top(candidates: Candidates, column: Column, k: int, demoted: Collection[float | None]) -> list[Suggestion]:
    values, probabilities, low, high, p_empty, *_ = candidates
    decode = column.decode_one
    ranked = [(None in demoted, Suggestion(None, p_empty))] if p_empty >= MIN_SUGGESTION_PROBABILITY else []
    for index in (-probabilities).argsort(kind="stable")[: k + len(demoted)].tolist():
        value = float(values[index])
        bounds = () if math.isnan(low) else (decode(min(low, value)), decode(max(high, value)))
        ranked.append(
            (value in demoted, Suggestion(decode(value), float(probabilities[index]) * (1 - p_empty), *bounds))
        )
    return [suggestion for _, suggestion in sorted(ranked, key=lambda pair: (pair[0], -pair[1].probability))[:k]]


def _compute_interval(distribution: NumericDistribution, column: Column) -> list[float]:
    if distribution.rule_weight[0]:
        return [float(end[0]) for end in compute_intervals(distribution, column)]
    # Both ends in one pass.
    return column.round_to_step(distribution.compute_quantile(np.array(INTERVAL_QUANTILES))).tolist()


def list_candidates(distribution: Distribution, column: Column) -> Candidates:
    """Return all levels, or a rule's value, the point masses and the median of the remaining values."""
    p_empty = float(distribution.p_empty[0])
    if not isinstance(distribution, NumericDistribution):
        return Candidates(np.arange(distribution.probs.shape[1], dtype=float), distribution.probs[0], p_empty=p_empty)
    probabilities, remaining_mass = _get_point_masses(distribution, column)
    (low, high), median = _compute_interval(distribution, column), math.nan
    if distribution.rule_weight[0] < 0.5 and remaining_mass >= MIN_SUGGESTION_PROBABILITY:
        median = column.round_to_step(float(_drop_point_masses(distribution).estimate_likely()[0]))
        _add_probability(probabilities, median, remaining_mass)
    values, masses = np.array(list(probabilities)), np.array(list(probabilities.values()))
    if np.isnan(distribution.limits[0]).all() or column.level_count:
        return Candidates(values, masses, low, high, p_empty, median, remaining_mass)
    limits = tuple(np.where(np.isnan(distribution.limits[0]), (-np.inf, np.inf), distribution.limits[0]).tolist())
    if distribution.binning.is_discrete and not distribution.rule_weight[0]:  # it may have no value within `limits`
        values = np.where(masses == masses.max(), values.clip(*limits), values)
    is_kept = ((values >= limits[0]) & (values <= limits[1])) | (masses == masses.max())
    return Candidates(values[is_kept], masses[is_kept], low, high, p_empty, median, remaining_mass, limits)


def filter_by_prefix(distribution: Distribution, column: Column, prefix: PrefixMatcher) -> Candidates:
    """Return the candidates that match `prefix`, with renormalized probabilities."""
    if not column.level_count:
        assert isinstance(distribution, NumericDistribution)
        return _filter_continuous_by_prefix(distribution, column, prefix)
    levels = np.arange(column.level_count, dtype=float)
    levels = levels[prefix.match_values(levels)]
    probabilities = _normalize_weights(distribution.compute_likelihood(levels))
    if not isinstance(distribution, NumericDistribution) or not len(levels):
        return Candidates(levels, probabilities)
    low, high = _compute_weighted_interval(levels, probabilities)
    return Candidates(levels, probabilities, low, high)


def _filter_continuous_by_prefix(
    distribution: NumericDistribution, column: Column, prefix: PrefixMatcher
) -> Candidates:
    common, remaining_mass = _get_point_masses(distribution, column)
    probabilities = {value: common[value] for value in compress(common, prefix.match_values(np.array(list(common))))}
    plausible = column.round_to_step(
        (distribution if distribution.binning.is_discrete else _drop_point_masses(distribution)).compute_quantile(
            PREFIX_QUANTILES
        )
    )
    others = plausible[:0] if distribution.binning.is_discrete else plausible[prefix.match_values(plausible)]
    continuous_mass = remaining_mass * len(others) / len(PREFIX_QUANTILES)
    if len(others) < MIN_INTERVAL_SAMPLES and (len(others) or not probabilities):
        middle = float(np.median(others if len(others) else plausible))
        others = np.sort(np.append(others, prefix.propose_completions(plausible, middle)))
    if not probabilities and not len(others):
        return Candidates(others, others)
    weights = np.append(list(probabilities.values()), np.full(len(others), continuous_mass / max(len(others), 1)))
    low, high = _compute_weighted_interval(np.append(list(probabilities), others), _normalize_weights(weights))
    median = float(others[(len(others) - 1) // 2]) if len(others) else math.nan
    is_uncommon = median not in probabilities
    if len(others):
        _add_probability(probabilities, median, continuous_mass)
    values, masses = np.array(list(probabilities)), _normalize_weights(np.array(list(probabilities.values())))
    return Candidates(values, masses, low, high, 0.0, median, float(masses[values == median].sum()) * is_uncommon)


def _get_point_masses(distribution: NumericDistribution, column: Column) -> tuple[dict[float, float], float]:
    """Return the probability of each point mass and of a rule's value, and the remaining mass."""
    point_masses, rule_weight = distribution.binning.point_masses, float(distribution.rule_weight[0])
    common, probs = ~np.isnan(point_masses), distribution.probs[0] * (1 - rule_weight)
    probabilities = dict(zip(point_masses[common].tolist(), probs[common].tolist(), strict=True))
    if rule_weight:
        _add_probability(probabilities, distribution.round_estimates(distribution.rule_value, column)[0], rule_weight)
    return probabilities, float(probs[~common].sum())


def _drop_point_masses(distribution: NumericDistribution) -> NumericDistribution:
    return replace(
        distribution,
        probs=(distribution.probs + 1e-300) * np.isnan(distribution.binning.point_masses),
        rule_weight=np.zeros(1),
    )


def _add_probability(probabilities: dict[float, float], value: float, probability: float) -> None:
    probabilities[float(value)] = min(probabilities.get(value, 0) + probability, 1)


def _normalize_weights(weights: np.ndarray) -> np.ndarray:
    return (weights + 1e-300) / (weights + 1e-300).sum()


def _compute_weighted_interval(values: np.ndarray, probabilities: np.ndarray) -> list[float]:
    return np.quantile(values, INTERVAL_QUANTILES, weights=probabilities, method="inverted_cdf").tolist()
