"""Rules that a column is empty where another meets a condition, or after an event such as an exit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.engine.rules.base import Rule, RulePrediction, format_support, smooth_frequency
from itp.stored import stored


@stored("engine.empty_condition")
@dataclass(eq=False)
class EmptyCondition:
    relation: str  # "in", "at most" or "at least"
    values: np.ndarray  # the set, or the one threshold

    def is_met(self, observed: np.ndarray) -> np.ndarray:
        if self.relation == "at most":
            return observed <= self.values[0]
        if self.relation == "at least":
            return observed >= self.values[0]
        return observed == self.values[0] if len(self.values) == 1 else np.isin(observed, self.values)

    def format_condition(self, column: Column) -> str:
        formatted = [column.format_value(value) for value in self.values[:6]]
        if self.relation != "in":
            return f"{column.name} is {self.relation} {formatted[0]}"
        if len(self.values) > 6:
            formatted[5] = f"one of {len(self.values) - 5} others"
        return f"{column.name} is " + " or ".join(filter(None, [", ".join(formatted[:-1]), formatted[-1]]))


@stored("engine.empty_if_rule")
@dataclass(eq=False, repr=False)
class EmptyIfRule(Rule):
    """`columns` is (the empty column, the condition's column). `tested_count` rows meet the condition."""

    condition: EmptyCondition
    unmet_empty_count: int  # empty training rows that do not meet the condition
    unmet_count: int  # all training rows that do not meet it
    has_converse: bool  # the column holds a value wherever the condition is not met
    value_if_empty: float | None  # the one value that an empty cell implies for the condition's column
    value_if_filled: float | None  # the one value that a filled cell implies

    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        target, source = self.columns
        value, p_empty = np.full((2, len(cells)), np.nan)
        confidence = np.zeros(len(cells))
        if j == target:
            observed = cells.values[:, source]
            if self.has_converse:
                p_empty[~np.isnan(observed)] = smooth_frequency(self.unmet_empty_count, self.unmet_count)
            p_empty[self.condition.is_met(observed)] = smooth_frequency(self.support_count, self.tested_count)
        else:
            for is_empty, implied in ((True, self.value_if_empty), (False, self.value_if_filled)):
                if implied is not None:
                    rows = cells.empty[:, target] if is_empty else ~np.isnan(cells.values[:, target])
                    value[rows], confidence[rows] = implied, smooth_frequency(*self._count_reverse_support(is_empty))
        return RulePrediction(value, np.zeros(len(cells)), confidence, p_empty)

    def find_forbidden_levels(self, cells: EncodedTable, j: int, level_count: int) -> np.ndarray | None:
        target = self.columns[0]
        if j == target:
            return None
        met = self.condition.is_met(np.arange(level_count))
        forbidden = ~np.isnan(cells.values[:, target, None]) & met
        return forbidden | (cells.empty[:, target, None] & ~met) if self.has_converse else forbidden

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        target, source = self.columns
        name, condition = columns[target].name, self.condition.format_condition(columns[source])
        if j == source:
            if cells.empty[row, target]:
                return f"{name} is empty, and then {condition} in {format_support(*self._count_reverse_support(True))}"
            return f"{name} has a value, but is empty in {self.support_text} where {condition}"
        if self.condition.is_met(cells.values[row : row + 1, source])[0]:
            return f"{condition}, and then {name} is empty in {self.support_text}"
        support = format_support(self.unmet_count - self.unmet_empty_count, self.unmet_count)
        return f"{name} has a value unless {condition}, in {support}"

    def _count_reverse_support(self, is_empty: bool) -> tuple[int, int]:
        """Return (rows on the expected side of the condition, all rows) among the empty or filled rows."""
        if is_empty:
            return self.support_count, self.support_count + self.unmet_empty_count
        filled = self.unmet_count - self.unmet_empty_count
        return filled, filled + self.tested_count - self.support_count


@stored("engine.empty_if_greater_rule")
@dataclass(eq=False, repr=False)
class EmptyIfGreaterRule(Rule):
    """`columns` is (target, left, right): the target is empty where left > right, as in year > exit_year."""

    inclusive: bool  # the comparison is >=
    as_years: tuple[bool, ...]  # for left and right: a date that is compared by its calendar year

    def evaluate_condition(self, values: np.ndarray) -> np.ndarray:
        """Return (rows,) bool for `values` of shape (rows, columns); False where an operand is NaN."""
        left, right = (
            extract_years(values[:, j]) if as_year else values[:, j]
            for j, as_year in zip(self.columns[1:], self.as_years, strict=True)
        )
        return left >= right if self.inclusive else left > right

    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        prediction = RulePrediction.from_values(np.full(len(cells), np.nan), 0.0)
        if j == self.columns[0]:
            prediction.p_empty[self.evaluate_condition(cells.values)] = smooth_frequency(
                self.support_count, self.tested_count
            )
        return prediction

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        return f"{self.text}, in {self.support_text}"


def extract_years(seconds: np.ndarray) -> np.ndarray:
    """Convert seconds since 1970 to calendar years; NaN stays NaN."""
    years = np.nan_to_num(seconds).astype("datetime64[s]").astype("datetime64[Y]").astype(float) + 1970
    return np.where(np.isnan(seconds), np.nan, years)


def is_time_column(column: Column, values: np.ndarray) -> bool:
    """Whether `values`, of shape (rows,), are dates, or whole numbers of which most are plausible calendar years."""
    if column.kind == "date":
        return True
    observed = values[~np.isnan(values)]
    return column.kind == "number" and column.step >= 1 and 2 * (abs(observed - 2000) <= 100).sum() > len(observed)


def evaluate_empty_condition(rule: EmptyIfRule | EmptyIfGreaterRule, values: np.ndarray) -> np.ndarray:
    """Return (rows,) bool: the rows of `values`, of shape (rows, columns), in which `rule` makes its target empty."""
    if isinstance(rule, EmptyIfRule):
        return rule.condition.is_met(values[:, rule.columns[1]])
    return rule.evaluate_condition(values)


def compute_information_gain(
    blank_count: np.ndarray, value_count: np.ndarray, blank_total: np.ndarray, value_total: np.ndarray
) -> np.ndarray:
    """Compute the log-likelihood ratio, in nats, for a separate blank rate in a subset of the rows."""
    rest = _compute_code_length(blank_total - blank_count, value_total - value_count)
    return _compute_code_length(blank_total, value_total) - _compute_code_length(blank_count, value_count) - rest


def _compute_code_length(blanks: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the code length, in nats, of which of these rows are empty."""
    total = np.maximum(blanks + values, 1)
    return -blanks * np.log(np.maximum(blanks, 1) / total) - values * np.log(np.maximum(values, 1) / total)
