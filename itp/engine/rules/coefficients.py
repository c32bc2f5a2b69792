"""Refinement of an approximate linear relation into an exact one, with the simplest coefficients that fit."""

import math
from dataclasses import dataclass

import numpy as np

from itp.engine.rules.formula_candidates import FeatureSpace

_NON_ROUND_COST = 9.0  # description length of an arbitrary coefficient; a round one costs about its digit count
_MAX_REFINE_ROWS = 1500


@dataclass
class LinearRelation:
    """features[0] = slopes . features[1:] + offset"""

    features: list[int]
    slopes: np.ndarray
    offset: float = 0.0
    cost: float = 0.0
    is_round: bool = False


def refine_relation(
    space: FeatureSpace, relation: LinearRelation, values: np.ndarray, sparse_features: list[int]
) -> LinearRelation | None:
    """Refit `relation` on more rows, adding any of `sparse_features` (mostly zero) that explains its exceptions."""
    while True:
        table, tolerance, rows = _gather_features(space, relation, values)
        inliers = _fit_inliers(table, tolerance, relation)
        if inliers is None:
            return None
        residual = table[0] - relation.slopes @ table[1:] - relation.offset
        used = space.get_columns(relation.features)
        candidates = [feature for feature in sparse_features if space.features[feature][0].column not in used]
        extra = _find_missing_term(space, candidates, values, rows, residual, tolerance, inliers)
        if extra is None:
            break
        relation = LinearRelation([*relation.features, extra[0]], np.append(relation.slopes, extra[1]))
    if inliers.mean() < 0.6:
        return None
    table, tolerance = table[:, inliers], tolerance[inliers]
    simplest = _round_coefficients(space, relation.features, table, tolerance)
    if simplest is None:
        return None
    # Any column may be the computed one, so choose the variant with the simplest coefficients.
    kept = sorted(simplest.features, reverse=True)
    table = table[[relation.features.index(feature) for feature in kept]]
    variants = []
    for index, feature in enumerate(kept):
        order = [index, *(other for other in reversed(range(len(kept))) if other != index)]
        if feature == simplest.features[0]:
            variants.append(simplest)
        elif len(space.features[feature]) == 1 and not space.features[feature][0].shift:
            variant = _round_coefficients(space, [kept[other] for other in order], table[order], tolerance)
            if variant and len(variant.features) == len(kept):
                variants.append(variant)
    return min(variants, key=lambda variant: variant.cost)


def _gather_features(
    space: FeatureSpace, relation: LinearRelation, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features, (n_features, n_rows), the rounding tolerance and the indices of the complete rows."""
    table, errors = map(
        np.array, zip(*(space.compute_feature(feature, values) for feature in relation.features), strict=True)
    )
    rows = np.flatnonzero(~np.isnan(table).any(axis=0))[:_MAX_REFINE_ROWS]
    tolerance = np.append(1, np.abs(relation.slopes)) @ errors[:, rows]
    return table[:, rows], tolerance + 1e-6 * space.standardized.scale[relation.features[0]], rows


def _fit_inliers(table: np.ndarray, tolerance: np.ndarray, relation: LinearRelation) -> np.ndarray | None:
    """Refit `relation` in place on its inliers, and return their mask, or None if it does not fit."""
    if table.shape[1] < 2 * len(table) + 2:
        return None
    informative = table[0] != _select_quantile(table[0])
    relation.offset = _select_quantile(table[0] - relation.slopes @ table[1:])
    inliers = np.zeros(len(tolerance), bool)
    for _ in range(4):
        size = np.abs(table[0] - relation.slopes @ table[1:] - relation.offset) / tolerance
        # Half of the rows may be exact while the rest were rounded.
        upper_quantile = _select_quantile(size[informative], 0.8)
        previous, inliers = (
            inliers,
            size <= max(5 * _select_quantile(size[informative]), 3 * upper_quantile * (upper_quantile <= 1)) + 1e-4,
        )
        if (previous == inliers).all():
            break
        if inliers.sum() < len(table) + 3:
            return None
        fit = _LeastSquares(table[:, inliers], tolerance[inliers])
        relation.slopes, relation.offset = fit.mean[:-1], float(fit.mean[-1])
    return inliers if _select_quantile(size[informative]) <= 1 else None


def _find_missing_term(
    space: FeatureSpace,
    candidates: list[int],
    values: np.ndarray,
    rows: np.ndarray,
    residual: np.ndarray,
    tolerance: np.ndarray,
    inliers: np.ndarray,
) -> tuple[int, float] | None:
    """Return a feature, and its slope, that is zero on `inliers` and explains the residual elsewhere."""
    best, best_count = None, 2
    if not candidates or inliers.all():
        return None
    amounts = np.nan_to_num(values[rows[:, None], space.get_columns(candidates)])
    present = amounts != 0
    for index in np.flatnonzero(present[~inliers].sum(axis=0) > np.maximum(present[inliers].sum(axis=0), 2)):
        amount, error = amounts[present[:, index], index], residual[present[:, index]]
        slope = _select_quantile(error / amount)
        count = (np.abs(error - slope * amount) <= tolerance[present[:, index]]).sum()
        if count > max(best_count, len(amount) / 3):
            best, best_count = (candidates[index], slope), count
    return best


class _LeastSquares:
    """Weighted regression of `table[0]` on `table[1:]`: the slopes, then the intercept, with their covariance."""

    def __init__(self, table: np.ndarray, tolerance: np.ndarray) -> None:
        weights = tolerance.min() / tolerance
        center = table @ weights**2 / (weights @ weights)
        centred = (table - center[:, None]) * weights
        lengths = np.sqrt(np.vecdot(centred, centred)[1:]) + 1e-100
        inputs = centred[1:] / lengths[:, None]
        inverse = np.linalg.inv(inputs @ inputs.T + 1e-14 * np.eye(len(inputs)))
        slopes = inverse @ (inputs @ centred[0])
        residual = centred[0] - slopes @ inputs
        variance = residual @ residual / (len(weights) - len(table))
        variance += 1e-22 * (centred[0] @ centred[0]) + (1e-14 * center[0]) ** 2
        slopes = slopes / lengths
        uncentre = np.vstack([np.diag(1 / lengths), -center[1:] / lengths])
        self.mean = np.append(slopes, center[0] - slopes @ center[1:])
        self.covariance = variance * uncentre @ inverse @ uncentre.T
        self.covariance[-1, -1] += variance / (weights @ weights)

    def get_standard_error(self, index: int) -> float:
        return math.sqrt(max(self.covariance[index, index], 0))

    def fix_coefficient(self, index: int, value: float) -> None:
        """Condition the estimate on coefficient `index` being `value`."""
        if self.covariance[index, index] > 0:
            response = self.covariance[index] / self.covariance[index, index]
            self.mean += response * (value - self.mean[index])
            self.covariance -= np.outer(response, self.covariance[index])
        self.mean[index] = value


def _round_coefficients(
    space: FeatureSpace, features: list[int], table: np.ndarray, tolerance: np.ndarray
) -> LinearRelation | None:
    """Return the fit with each coefficient in its simplest form, without features whose slope may be zero."""
    fit = _LeastSquares(table, tolerance)
    offset = len(features) - 1
    # Rounded inputs bias a slope slightly, at any row count.
    bias = min(4 * fit.covariance[0, 0] * len(tolerance) / (fit.mean[0] ** 2 + 1e-300), 0.01)
    costs = []
    undecided = list(range(offset))
    while undecided:
        forms = [
            (
                *_find_simplest_number(
                    fit.mean[index], 4 * fit.get_standard_error(index) + bias * abs(fit.mean[index]), space.logarithmic
                ),
                index,
            )
            for index in undecided
        ]
        cost, value, index = min(forms)
        if cost < _NON_ROUND_COST:
            fit.fix_coefficient(index, value)
        costs.append(cost + 0.3 * (value < 0))
        undecided.remove(index)
    slopes = fit.mean[:offset]
    rest = table[0] - slopes @ table[1:]
    weights = (tolerance.min() / tolerance) ** 2
    intercept = float(rest @ weights / weights.sum())
    margin = 4 * math.sqrt(np.square(rest - intercept) @ weights / weights.sum() / len(rest))
    margin += 1e-13 * (np.append(1, np.abs(slopes)) @ np.abs(table).mean(axis=1))
    if space.logarithmic:
        if abs(intercept) > 200:
            return None
        cost, intercept = _find_simplest_number(math.exp(intercept), math.exp(intercept) * margin)
        cost -= 1
    else:
        cost, intercept = _find_simplest_number(intercept, margin)
    if not slopes.any():
        return None
    kept = [features[0], *(feature for feature, slope in zip(features[1:], slopes, strict=True) if slope)]
    return LinearRelation(
        kept, slopes[slopes != 0], intercept, sum(costs) + cost, max(*costs, cost + 1) < _NON_ROUND_COST
    )


def _find_simplest_number(value: float, tolerance: float, is_power: bool = False) -> tuple[float, float]:
    """Return the cost and the value of the simplest number within `tolerance` of `value`."""
    value = float(value)
    # Rounding errors are correlated where values repeat, so the simplest numbers get a looser tolerance.
    loose_tolerance = max(tolerance, min(4 * tolerance, 1e-3))
    if abs(value) <= loose_tolerance:
        return 0.0, 0.0
    if abs(abs(value) - 1) <= loose_tolerance:
        return 1.0, math.copysign(1, value)
    for denominator in (1, 2, 3, 4) if is_power else (1,):
        if abs(value) < 10 and abs(round(value * denominator) / denominator - value) <= loose_tolerance:
            return 1.1 + 0.3 * denominator, round(value * denominator) / denominator
    for digits in range(1, 7):
        # Every value is near some short number, so one counts only if the fit is more precise than its last digit.
        if (digits > 1 or is_power) and tolerance > abs(value) * 10.0**-digits / (10 if is_power else 1):
            break
        direct, inverse = float(f"{value:.{digits}g}"), 1 / float(f"{1 / value:.{digits}g}")
        if abs(direct - value) <= tolerance:
            return digits + 0.4 + 0.2 * (abs(value) < 1), direct
        if abs(inverse - value) <= tolerance:
            return digits + 1.0, inverse
        if digits == 1 and abs(value) < 10 and abs(round(value * 9) / 9 - value) <= tolerance < 0.01:
            return 3.0, round(value * 9) / 9
    return _NON_ROUND_COST, value


def _select_quantile(values: np.ndarray, fraction: float = 0.5) -> float:
    index = int(fraction * len(values))
    return float(np.partition(values, index)[index]) if len(values) else 0.0
