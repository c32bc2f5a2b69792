"""Formula rules: sums, products, powers and logarithms of columns, with rounding error bounds and their text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from itp.columns.continuous import SECONDS_PER_DAY
from itp.columns.encoding import Column, EncodedTable, round_exact_result, round_to_step
from itp.engine.rules.base import (
    CERTAIN_CONFIDENCE,
    Rule,
    RulePrediction,
    smooth_frequency,
)
from itp.stored import stored

BoundedValue = tuple[Any, Any]  # a value and its error bound: arrays, or plain floats where all rows share them
_MAX_EXACT_ERROR = 1e-10  # relative
_UNITS = ((7 * SECONDS_PER_DAY, "week"), (SECONDS_PER_DAY, "day"), (3600, "hour"), (60, "minute"), (1, "second"))


@stored("engine.formula_factor")
@dataclass(frozen=True)
class FormulaFactor:
    """(shift + scale x cell) ^ power, or its logarithm."""

    column: int
    power: float = 1.0
    log: bool = False
    shift: float = 0.0
    scale: float = 1.0
    signed: bool = False  # the column has negative values, so an even power is not invertible
    rounding: float = 0.0  # absolute error bound of a cell
    noise: float = 0.0  # additional relative error bound

    @property
    def is_plain(self) -> bool:
        return self.power == 1 and not self.log and not self.shift

    def get_rounding_error(self, observed: np.ndarray) -> Any:
        return self.rounding + self.noise * np.abs(observed) if self.noise else self.rounding

    def compute_value(self, values: np.ndarray) -> BoundedValue:
        base = values[:, self.column]
        error = self.get_rounding_error(base)
        if self.shift:
            base, error = self.shift + self.scale * base, abs(self.scale) * error
        if self.log:
            return np.log(base), -np.log1p(-error / base)
        return raise_bounded((base, error), self.power)

    def invert_value(self, result: BoundedValue) -> BoundedValue:
        """The cell that gives this result, before it is rounded."""
        if self.log:
            base = np.exp(result[0])
            error = base * np.expm1(result[1])
        elif self.power == 1:
            base, error = result
        elif self.power % 2 == 1:
            base, error = raise_bounded((np.abs(result[0]), result[1]), 1 / self.power)
            base = np.copysign(base, result[0])
        else:
            base, error = raise_bounded(
                (np.where(self.signed | (result[0] < 0), np.nan, result[0]), result[1]), 1 / self.power
            )
        return ((base - self.shift) / self.scale, error / abs(self.scale)) if self.shift else (base, error)


@stored("engine.formula_term")
@dataclass(frozen=True)
class FormulaTerm:
    coefficient: float
    factors: tuple[FormulaFactor, ...]

    def compute_value(self, values: np.ndarray, excluded_column: int = -1) -> BoundedValue:
        """The product of the coefficient and the factors, leaving out one column's."""
        value, error = self.coefficient, 0.0
        first = True
        for factor in self.factors:
            if factor.column != excluded_column:
                other, other_error = factor.compute_value(values)
                error = (
                    abs(value) * other_error if first else abs(value) * other_error + (abs(other) + other_error) * error
                )
                value, first = value * other, False
        return value, error


def raise_bounded(base: BoundedValue, power: float) -> BoundedValue:
    if power == 1:
        return base
    value, size = base[0] ** power, np.abs(base[0])
    low, high = np.maximum(size - base[1], 0) ** power, (size + base[1]) ** power
    return value, np.maximum(np.abs(low - np.abs(value)), np.abs(high - np.abs(value)))


def divide_bounded(numerator: BoundedValue, denominator: BoundedValue) -> BoundedValue:
    """The error is infinite or NaN where the divisor could be zero."""
    value = numerator[0] / denominator[0]
    if isinstance(denominator[0], float):
        return value, numerator[1] / abs(denominator[0])
    return value, (numerator[1] + np.abs(value) * denominator[1]) / np.maximum(
        np.abs(denominator[0]) - denominator[1], 0
    )


def format_solution(terms: Sequence[FormulaTerm], offset: float, j: int, columns: Sequence[Column]) -> str:
    """Return the expression that column `j` equals."""
    target_term, factor = next((term, factor) for term in terms for factor in term.factors if factor.column == j)
    rest = [
        FormulaTerm(-term.coefficient / target_term.coefficient, term.factors)
        for term in terms
        if term is not target_term
    ]
    divisors = [replace(other, power=-other.power) for other in target_term.factors if other is not factor]
    power = factor.power
    if len(rest) == 1 and not offset and not rest[0].factors[0].log and (power == 1 or rest[0].coefficient > 0):
        factors = [replace(other, power=other.power / power) for other in (*rest[0].factors, *divisors)]
        text, power = _format_sum([FormulaTerm(rest[0].coefficient ** (1 / power), tuple(factors))], 0, j, columns), 1
    else:
        text = _format_sum(rest, -offset / target_term.coefficient, j, columns)
        if divisors:
            text = _format_product(f"({text})", divisors, columns)
    if factor.log:
        return f"exp({text})"
    if power != 1:
        text = f"1 / ({text})" if power < 0 else text
        text = text if power == -1 else _format_power(f"({text})", 1 / abs(power))
    if factor.shift:
        text = f"1 - {_add_parentheses(text)}" if factor.scale < 0 else f"{text} - 1"
        text = text if abs(factor.scale) == 1 else f"{_format_number(1 / abs(factor.scale))} x ({text})"
    return text


def _format_sum(terms: Sequence[FormulaTerm], offset: float, j: int, columns: Sequence[Column]) -> str:
    is_date = columns[j].kind == "date"
    dates = [term for term in terms if columns[term.factors[0].column].kind == "date"]
    parts = []
    if not is_date and len(dates) == 2 and dates[0].coefficient == -dates[1].coefficient:
        start, end = (columns[term.factors[0].column].name for term in sorted(dates, key=lambda t: t.coefficient))
        if unit := _find_time_unit(1 / abs(dates[0].coefficient)):
            parts.append((False, f"{unit}s from {start} to {end}"))
            terms = [term for term in terms if term not in dates]
    for term in terms:
        size = abs(term.coefficient)
        if is_date and term not in dates and (unit := _find_time_unit(size)):
            text = f"{_format_product('', term.factors, columns)} (in {unit}s)"
        elif size < 1 and len(_format_number(1 / size)) + 1 < len(_format_number(size)):
            text = f"{_format_product('', term.factors, columns)} / {_format_number(1 / size)}"
        else:
            text = _format_product("" if _format_number(size) == "1" else _format_number(size), term.factors, columns)
        parts.append((term.coefficient < 0, text))
    if offset:
        parts.append((offset < 0, _format_duration(abs(offset)) if is_date else _format_number(abs(offset))))
    parts.sort(key=lambda part: part[0])
    signed = "".join((" - " if negative else " + ") + text for negative, text in parts)
    return ("-" if parts[0][0] else "") + signed[3:]


def _format_product(lead: str, factors: Sequence[FormulaFactor], columns: Sequence[Column]) -> str:
    numerator = [lead] if lead else []
    numerator += [_format_factor(factor, columns) for factor in factors if factor.power > 0]
    return " / ".join(
        [" x ".join(numerator) or "1", *(_format_factor(factor, columns) for factor in factors if factor.power < 0)]
    )


def _format_factor(factor: FormulaFactor, columns: Sequence[Column]) -> str:
    text = str(columns[factor.column].name)
    if factor.shift:
        fraction = text if abs(factor.scale) == 1 else f"{text} / {_format_number(1 / abs(factor.scale))}"
        text = f"(1 {'-' if factor.scale < 0 else '+'} {fraction})"
    return f"ln({text})" if factor.log else _format_power(text, abs(factor.power))


def _format_power(text: str, power: float) -> str:
    if _format_number(power) == "0.5":
        return f"sqrt{text}" if text.startswith("(") and text.endswith(")") else f"sqrt({text})"
    return text if _format_number(power) == "1" else f"{text}^{_format_number(power)}"


def _add_parentheses(text: str) -> str:
    return f"({text})" if " + " in text or " - " in text else text


def _find_time_unit(seconds: float) -> str | None:
    return next((name for length, name in _UNITS if abs(seconds / length - 1) < 1e-9), None)


def _format_duration(seconds: float) -> str:
    length, name = next((unit for unit in _UNITS[1:] if seconds % unit[0] == 0), _UNITS[-1])
    return f"{_format_number(seconds / length)} {name}{'' if seconds == length else 's'}"


def _format_number(value: float) -> str:
    return f"{value:.6g}" if abs(value) < 1e5 else f"{value:.0f}"


@stored("engine.formula_rule")
@dataclass(eq=False, repr=False)
class FormulaRule(Rule):
    """The terms and the offset add up to zero. A column occurs once, so any can be solved for in closed form."""

    terms: tuple[FormulaTerm, ...]
    offset: float
    steps: tuple[float, ...]  # of `columns`

    def predict_column(self, cells: EncodedTable, j: int) -> RulePrediction:
        step = self.steps[self.columns.index(j)]
        with np.errstate(all="ignore"):
            value, tolerance = self._solve_for_column(cells.values, j)
            value = value + 0 * tolerance  # an unbounded tolerance gives NaN
            tolerance = np.maximum(tolerance, 1e-300)  # 0 is reserved for a value that needs no rounding
            if step:
                nearest = round_to_step(value, step)
                distance = np.abs(nearest - value)
                is_unique = (distance <= tolerance + 1e-6 * step) & (distance + tolerance < step * (1 - 1e-6))
                value, tolerance = np.where(is_unique, nearest, value), np.where(is_unique, 0.0, tolerance)
                is_exact = ~is_unique & (tolerance <= _MAX_EXACT_ERROR * np.abs(value))
                if is_exact.any():
                    result = round_exact_result(value, step)
                    is_exact &= result != nearest
                    is_exact[is_exact] = self._allows_finer_result(cells.values[is_exact], j)
                    value, tolerance = np.where(is_exact, result, value), np.where(is_exact, 0.0, tolerance)
        return RulePrediction.from_values(value, smooth_frequency(self.support_count, self.tested_count), tolerance)

    def _allows_finer_result(self, values: np.ndarray, j: int) -> np.ndarray:
        """Return a mask of the rows in which column `j` may have more decimals than it had in training.

        The formula's result may. An operand may only if another cell has, or a sample could hold 2.5 items.
        """
        is_allowed = np.full(len(values), j == self.columns[0])
        for k, step in zip(self.columns, self.steps, strict=True):
            if k != j and step and not is_allowed.all():
                is_allowed |= round_exact_result(values[:, k], step) != round_to_step(values[:, k], step)
        return is_allowed

    def test_rows(self, values: np.ndarray, margin: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the rows that satisfy the formula within `margin` times the rounding, and testable rows."""
        residual, tolerance = self.compute_residuals(values)
        testable = np.isfinite(residual) & np.isfinite(tolerance)
        return testable & (np.abs(residual) <= margin * tolerance), testable

    def find_violations(self, cells: EncodedTable) -> np.ndarray:
        support, testable = self.test_rows(cells.values)
        return testable & ~support & (smooth_frequency(self.support_count, self.tested_count) >= CERTAIN_CONFIDENCE)

    def compute_residuals(self, values: np.ndarray) -> BoundedValue:
        """Return the sum of the terms and the offset, and its rounding tolerance; both (n_rows,)."""
        with np.errstate(all="ignore"):
            parts = [term.compute_value(values) for term in self.terms]
            residual = sum(value for value, _ in parts) + self.offset
            return residual, sum(error + 1e-14 * np.abs(value) for value, error in parts)

    def explain_cell(self, cells: EncodedTable, row: int, j: int, columns: Sequence[Column]) -> str:
        prediction = self.predict_column(cells[row : row + 1], j)
        if np.isnan(prediction.value[0]):
            return str(self)
        column, tolerance = columns[j], prediction.tolerance[0]
        formatted = column.format_value(float(prediction.round_values(partial(round_to_step, step=column.step))[0]))
        if column.kind != "date" and tolerance > max(column.step, 1e-4 * abs(prediction.value[0])):
            formatted += f", give or take {float(f'{tolerance:.2g}'):g}"
        return (
            f"{format_solution(self.terms, self.offset, j, columns)} is {formatted}; that holds in {self.support_text}"
        )

    def _solve_for_column(self, values: np.ndarray, j: int) -> BoundedValue:
        target_term, factor = self._term_by_column[j]
        rest, error = self.offset, 0.0
        for term in self.terms:
            if term is not target_term:
                value, value_error = term.compute_value(values)
                rest, error = rest + value, error + value_error
        cell, tolerance = factor.invert_value(
            divide_bounded((-rest, error), target_term.compute_value(values, excluded_column=j))
        )
        return cell, tolerance + factor.get_rounding_error(cell)

    @cached_property
    def _term_by_column(self) -> dict[int, tuple[FormulaTerm, FormulaFactor]]:
        return {factor.column: (term, factor) for term in self.terms for factor in term.factors}
