"""Likelihood of a column's observed cells if they are correct, and under each kind of error."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from itp.columns.encoding import Column
from itp.engine.distribution import Distribution, NumericDistribution
from itp.engine.rules import PooledPrediction
from itp.engine.rules.formula import FormulaRule
from itp.engine.scores import INTERVAL_QUANTILES
from itp.tasks.predict import compute_intervals
from itp.tasks.verify.error_kinds import ErrorKind, RepairCandidates, compute_rarity_odds
from itp.tasks.verify.numeric_errors import MarginalDensity, get_placeholders, invert_corruptions
from itp.tasks.verify.text_errors import TEXT_ERROR_KINDS
from itp.tasks.verify.univariate import FilteredTable, ObservedTable
from itp.tasks.verify.verifier import Verifier

MARGINAL_WEIGHT = 1e-4  # mixed into every prediction, as a floor
BIN_ONLY_WEIGHT = 0.2  # weight of a prediction that uses only the experts' bin
NEAR_MISS_WEIGHT = 0.01  # the weight of values just beyond a formula's rounding
MAX_RULE_DISAGREEMENT = 0.9
TRUE_EXCEPTION_RATE = 0.05  # among the rows that violate a near-exact rule; the rest are errors
UNREADABLE_ODDS = 200.0
MAX_HEAPING_RATIO = 100.0
MIN_PROBABILITY = 1e-200


@dataclass
class PredictiveDistribution:
    """Distributions of one column's cells, given that they are not empty.

    The methods take `cells`, indices that may repeat, and one value for each.
    """

    distribution: Distribution  # for a number, on the scale of `marginal.transform_values`
    rule_prediction: PooledPrediction | None
    marginal: MarginalDensity | None  # None for a category

    def __len__(self) -> int:
        return len(self.distribution)

    def __getitem__(self, cells: np.ndarray) -> "PredictiveDistribution":
        rule_prediction = self.rule_prediction and PooledPrediction(
            *(part[cells] for part in vars(self.rule_prediction).values())
        )
        return PredictiveDistribution(self.distribution[cells], rule_prediction, self.marginal)

    @cached_property
    def p_empty(self) -> np.ndarray:
        p_empty = np.clip(self.distribution.p_empty, 0, 1 - MARGINAL_WEIGHT)
        if self.rule_prediction is None:
            return p_empty
        rule_p_empty = self.rule_prediction.p_empty
        # A rule reads one other cell. If the whole row contradicts it, the row is a true exception.
        use_experts = np.isnan(rule_p_empty) | (np.abs(rule_p_empty - p_empty) > MAX_RULE_DISAGREEMENT)
        return np.where(
            use_experts,
            p_empty,
            np.where(
                rule_p_empty > 0.5,
                1 - _compute_exception_probability(rule_p_empty),
                _compute_exception_probability(1 - rule_p_empty),
            ),
        )

    @cached_property
    def p_rule_exception(self) -> np.ndarray:
        """Probability that the rules' value does not apply; 1 where they give none."""
        return (
            np.ones(len(self))
            if self.rule_prediction is None
            else _compute_exception_probability(self.rule_prediction.confidence)
        )

    def compute_probability(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        p_experts = self.compute_expert_probability(cells, values)
        if self.rule_prediction is None:
            return p_experts
        # The experts have learned the rule too, so the two exception probabilities are not independent.
        excepted = np.minimum(
            p_experts, self.p_rule_exception[cells] * np.maximum(p_experts, self.compute_marginal_probability(values))
        )
        return excepted + self.compute_rule_probability(cells, values)

    def compute_intervals(self, column: Column) -> np.ndarray:
        """Return each cell's 90% interval, (n_cells, 2); NaN for a category."""
        if self.marginal and self.marginal.log_unit:
            intervals = np.column_stack(
                [self.distribution.compute_quantile(fraction) for fraction in INTERVAL_QUANTILES]
            )
            return column.round_to_step(self.marginal.invert_transform(intervals))
        return np.column_stack(compute_intervals(self.distribution, column))

    def compute_marginal_probability(self, values: np.ndarray) -> np.ndarray:
        """Return the marginal probability of each value."""
        return (
            self.marginal.compute_probability(values)
            if self.marginal
            else self.distribution.binning.level_frequencies[values.astype(int)]
        )

    def compute_rule_probability(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the part of the probability that comes from the rules."""
        if self.rule_prediction is None:
            return np.zeros(len(cells))
        half_step, tolerance = (
            self.marginal.get_steps(values) / 2 if self.marginal else 0.5,
            self.rule_prediction.tolerance[cells],
        )
        residual = np.abs(values - self.rule_prediction.value[cells])
        # A formula on rounded terms may be slightly off, so a near miss keeps some probability.
        match_weight = np.where(
            residual <= tolerance + half_step * (1 + 1e-6), 1, NEAR_MISS_WEIGHT * (residual <= 4 * tolerance)
        )
        if self.marginal:
            # If the rule's exact value lies between two steps, it is the expected one, and not its rounding.
            is_finer = (tolerance == 0) & ~self.marginal.is_on_step(np.nan_to_num(self.rule_prediction.value[cells]))
            is_expected = np.where(is_finer, residual <= 1e-6 * half_step, self.marginal.is_on_step(values))
            match_weight = match_weight * np.where(is_expected, 1, max(self.marginal.roundness[0], NEAR_MISS_WEIGHT))
        return match_weight * (1 - self.p_rule_exception[cells]) * half_step / np.maximum(tolerance, half_step)

    def compute_expert_probability(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the probability according to the experts alone."""
        distribution, marginal, p_marginal = self.distribution, self.marginal, self.compute_marginal_probability(values)
        if marginal is None:
            return distribution.get_level_probs(cells, values.astype(int)) + MARGINAL_WEIGHT * p_marginal
        assert isinstance(distribution, NumericDistribution)
        binning = distribution.binning
        transformed = marginal.transform_values(values)
        bins = binning.find_bins(transformed)
        in_bin = distribution.probs[cells, bins]
        coarse = in_bin / binning.prior[bins] * p_marginal
        is_in_interval = (
            np.isnan(binning.point_masses[bins])
            & (transformed >= distribution.lower_edge[cells])
            & (transformed <= distribution.upper_edge[cells])
        )
        indices = is_in_interval.nonzero()[0]
        if len(indices):
            # With a probability of 1 for every bin, the likelihood is the value's share of its own bin.
            shape = replace(distribution, probs=distribution.p_empty)[cells[indices]]
            shape.probs = np.broadcast_to(1.0, (len(indices), binning.bin_count))
            within = (
                shape.compute_likelihood(transformed[indices])
                * marginal.get_transformed_steps(values[indices])
                / binning.resolution
            )
            heaping = p_marginal[indices] / (marginal.compute_smooth_mass(values[indices]) * marginal.mass)
            coarse[indices] = (
                BIN_ONLY_WEIGHT * coarse[indices] + (1 - BIN_ONLY_WEIGHT) * in_bin[indices] * within * heaping
            )
        return np.minimum(coarse + MARGINAL_WEIGHT * p_marginal, 1)


def _compute_exception_probability(confidence: np.ndarray) -> np.ndarray:
    violation_rate = 1 - confidence
    return np.clip(violation_rate * (TRUE_EXCEPTION_RATE + (1 - TRUE_EXCEPTION_RATE) * violation_rate**1.5), 1e-7, 1)


@dataclass
class Likelihoods:
    p_correct: np.ndarray  # (cells,)
    p_error: np.ndarray  # (n_cells, n_kinds), before the error rates
    candidates: RepairCandidates  # the part of `p_error` that implies a specific true value

    @property
    def ratios(self) -> np.ndarray:
        return np.minimum(self.p_error / self.p_correct[:, None], 1e30)


class ColumnErrorModel:
    """Error model of one modelled column. In each method, `predictive` covers exactly `rows`."""

    def __init__(self, j: int, observed: ObservedTable, verifier: Verifier, filtered: FilteredTable) -> None:
        univariate_filter, gaps, rows = verifier.univariate_filter, int(verifier.gap_counts[j]), verifier.row_count
        self.has_formula = any(isinstance(rule, FormulaRule) and j in rule.columns for rule in verifier.rules)
        self.column: Column = observed.schema.modelled[j]
        cells = observed.aligned.cells
        self.values, self.empty, self.unparsed = (
            cells.values[:, j],
            cells.empty[:, j],
            observed.aligned.unparsed_mask[:, j],
        )
        self.texts = filtered.texts.get(self.column.name)
        self.gap_fraction, self.gap_odds = max(gaps, 1) / max(rows, 1), float(compute_rarity_odds(gaps, rows))
        self.is_unseen = self.unparsed
        self.p_unseen = 1.0
        if j in univariate_filter.level_counts:
            counts = univariate_filter.level_counts[j]
            self.is_unseen = self.unparsed | (~np.isnan(self.values) & np.isnan(filtered.cells.values[:, j]))
            self.p_unseen = max((counts == 1).sum(), 1) / (counts.sum() + 1)
            common = univariate_filter.text_models[self.column.name].vocabulary.texts
            self.level_by_text = np.array([self.column.encode_one(text) for text in common])

    def compute_p_correct(self, rows: np.ndarray, predictive: PredictiveDistribution) -> np.ndarray:
        known = (~np.isnan(self.values[rows]) & ~self.is_unseen[rows]).nonzero()[0]
        # A value that the engines never saw is equally likely in every row, unless a rule applies.
        probability = self.p_unseen * predictive.p_rule_exception
        probability[known] = predictive.compute_probability(known, self.values[rows[known]])
        probability = np.where(
            self.empty[rows], np.maximum(predictive.p_empty, self.gap_fraction), (1 - predictive.p_empty) * probability
        )
        return np.maximum(probability, MIN_PROBABILITY)

    def compute_likelihoods(self, rows: np.ndarray, predictive: PredictiveDistribution) -> Likelihoods:
        p_correct, p_error = self.compute_p_correct(rows, predictive), np.zeros((len(rows), len(ErrorKind)))
        values, empty, is_unseen = self.values[rows], self.empty[rows], self.is_unseen[rows]
        known = (~empty & ~is_unseen).nonzero()[0]
        p_marginal, p_experts = np.tile(self.p_unseen * is_unseen, (2, 1))
        p_marginal[known] = predictive.compute_marginal_probability(values[known])
        p_error[:, ErrorKind.MISFIT] = p_marginal
        p_error[:, ErrorKind.BLANK] = empty * self.gap_odds * self.gap_fraction
        if self.has_formula:  # unlike other errors, a miscalculation lies near the true value
            violating = known[
                (predictive.p_rule_exception[known] < 0.5)
                & (predictive.compute_rule_probability(known, values[known]) == 0)
            ]
            p_experts[violating] = predictive.compute_expert_probability(violating, values[violating])
            p_error[:, ErrorKind.RULE] = p_experts * (predictive.p_rule_exception < 0.5)
        if predictive.marginal:
            candidates = self._score_numbers(known, values[known], predictive, p_correct, p_error)
            p_error[is_unseen, ErrorKind.UNREADABLE] = UNREADABLE_ODDS
        else:
            candidates = self._score_texts(rows, predictive, p_marginal, p_error)
            p_error[is_unseen, ErrorKind.OUTLIER] = 1
        p_error += np.bincount(
            candidates.cells * len(ErrorKind) + candidates.kinds, candidates.weights, p_error.size
        ).reshape(p_error.shape)
        filled = 1 - predictive.p_empty
        p_error *= filled[:, None]
        candidates.weights = candidates.weights * filled[candidates.cells]
        p_error[:, ErrorKind.NOT_BLANK] = predictive.p_empty * p_marginal
        return Likelihoods(p_correct, p_error, candidates)

    def _score_numbers(
        self,
        known: np.ndarray,
        values: np.ndarray,
        predictive: PredictiveDistribution,
        p_correct: np.ndarray,
        p_error: np.ndarray,
    ) -> RepairCandidates:
        marginal = predictive.marginal
        assert marginal
        p_error[known, ErrorKind.OUTLIER] = marginal.compute_outlier_probability(values)
        for value, fraction in get_placeholders(self.column).items():
            p_error[known[values == value], ErrorKind.PLACEHOLDER] = fraction
        is_improbable = p_correct[known] < 0.3 * np.maximum(
            p_error[known, ErrorKind.MISFIT], p_error[known, ErrorKind.OUTLIER]
        )
        distinct, codes = np.unique(values, return_inverse=True)
        try_digits = np.bincount(codes, is_improbable, len(distinct)) > 0
        candidates = invert_corruptions(self.column, distinct, marginal.get_steps(distinct), try_digits)
        # Most candidates lie where the column has almost no density, and are dropped early.
        p_marginal = marginal.compute_probability(distinct)
        gain = marginal.compute_probability(candidates.values) / p_marginal[candidates.cells]
        is_plausible = candidates.weights * gain > 0.003
        candidates, gain = candidates[is_plausible], gain[is_plausible]
        # The gain from a round or repeated candidate is capped: 0.0333 is as natural a value as 0.333.
        heaping = (
            gain
            * marginal.compute_smooth_mass(distinct)[candidates.cells]
            / marginal.compute_smooth_mass(candidates.values)
        )
        restores_step = marginal.is_on_step(candidates.values) & ~marginal.is_on_step(distinct)[candidates.cells]
        limit = np.where(restores_step, np.inf, MAX_HEAPING_RATIO)
        candidates.weights = candidates.weights / np.maximum(heaping / limit, 1)
        digit = candidates.kinds == ErrorKind.DIGIT
        candidates = RepairCandidates.concatenate_all(
            [
                candidates[~digit].broadcast_to_cells(codes),
                candidates[digit].broadcast_to_cells(np.where(is_improbable, codes, -1)),
            ]
        )
        candidates.cells = known[candidates.cells]
        candidates.weights = candidates.weights * predictive.compute_probability(candidates.cells, candidates.values)
        return candidates

    def _score_texts(
        self, rows: np.ndarray, predictive: PredictiveDistribution, p_marginal: np.ndarray, p_error: np.ndarray
    ) -> RepairCandidates:
        if self.texts is None:
            return RepairCandidates.concatenate_all([])
        codes = self.texts.codes[rows]
        p_error[:, TEXT_ERROR_KINDS] = self.texts.odds[codes] * p_marginal[:, None]
        candidates = self.texts.typos.broadcast_to_cells(codes)
        candidates.values = self.level_by_text[candidates.values.astype(int)]
        candidates = candidates[~np.isnan(candidates.values)]
        # The typo odds assume an average row, so they are scaled by how well this row fits the candidate.
        lift = predictive.compute_probability(
            candidates.cells, candidates.values
        ) / predictive.compute_marginal_probability(candidates.values)
        candidates.weights = candidates.weights * p_marginal[candidates.cells] * lift
        return candidates
