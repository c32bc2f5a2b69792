"""The string rule language: expressions, their evaluation on columns, and their printed form.

The empty string stands for a missing cell and for an expression that does not apply to a row.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from itp.engine.rules import string_formats
from itp.stored import stored

MIN_VOTE_SHARE = 0.65
# A program that does not apply to a row is weak evidence against the programs that do.
ABSTENTION_WEIGHT = 0.15
CHUNK_ROW_COUNT = 100_000

TOKEN_PATTERNS = {
    "word": r"[^\W_]+",
    "letters": r"[^\W\d_]+",
    "digits": r"\d+",
    "number": r"\d+(?:\.\d+)?",
    "token": r"\S+",
    "space": r"\s+",
    "uppercase": r"[A-ZÀ-ÖØ-ÞΑ-ΩА-Я]+",
    "lowercase": r"[a-zß-öø-ÿα-ωа-я]+",
    "capitalized": r"[A-ZÀ-ÖØ-ÞΑ-ΩА-Я][^\W\d_A-Z]+",
    "punctuation": r"[^\w\s]",
    "separator": r"[,;:|()\[\]]",
}
CASES: dict[str, Callable[[str], str]] = {
    "": str,
    "lower": str.lower,
    "upper": str.upper,
    "title": str.title,
    "capitalize": str.capitalize,
}
FILTERS: dict[str, Callable[[str], str]] = {
    "": str,
    "unaccent": lambda text: normalize("NFC", re.sub("[\u0300-\u036f]", "", normalize("NFD", text))),
    "keep_digits": lambda text: re.sub(r"\D", "", text),
    "keep_letters": lambda text: re.sub(r"[\W\d_]", "", text),
    "keep_alphanumeric": lambda text: re.sub(r"[\W_]", "", text),
    "keep_uppercase": lambda text: "".join(filter(str.isupper, text)),
    "initials": lambda text: "".join(word[0] for word in re.findall(r"[^\W_]+", text)),
    "normalize_spaces": lambda text: " ".join(text.split()),
    "slug": lambda text: "-".join(re.findall(r"[^\W_]+", text)),
}


def check_pattern(pattern: str) -> None:
    """Raise ValueError for a regex that the search cannot produce, as one from a model file could backtrack forever."""
    operators = re.sub(r"\(\?<?!\\d\)|\\.|\{\d+\}", "", pattern, flags=re.DOTALL)
    is_simple = not re.search(r"[(|?{]", operators) and len(re.findall(r"[+*]", operators)) <= 2
    if not is_simple and pattern not in TOKEN_PATTERNS.values():
        raise ValueError(f"The pattern {pattern!r} is not part of the string rule language.")


def convert_to_texts(column: pd.Series) -> np.ndarray:
    """Return an object array of str, with "" for missing cells."""
    return column.astype("string").to_numpy(object, na_value="")


def _quote_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _format_call(function: str, *arguments: object) -> str:
    return f"{function}({', '.join(map(str, arguments))})" if function else str(arguments[0])


def _format_token(pattern: str) -> str:
    names = {value: name for name, value in TOKEN_PATTERNS.items()}
    literal = re.sub(r"\\(\W)", r"\1", pattern)
    return names.get(pattern) or (_quote_text(literal) if re.escape(literal) == pattern else f"/{pattern}/")


@stored("strings.position")
@dataclass(frozen=True)
class Position:
    """The start or end of match number `index` (negative: from the end) of the regex `pattern`, plus `offset`.

    An empty `pattern` matches the whole text. If `is_relative`, the match is the first one after the start of the
    substring, and an empty `pattern` matches at that start.
    """

    pattern: str = ""
    index: int = 0
    is_end: bool = False
    offset: int = 0
    is_relative: bool = False

    def locate_all(self, texts: Sequence[str], starts: Sequence[int] = ()) -> list[int]:
        """Return the character index in each text, negative where there is none."""
        side, index, offset = int(self.is_end), self.index, self.offset
        if not self.pattern:
            return [base + offset for base in (starts if self.is_relative else (side * len(text) for text in texts))]
        regex = re.compile(self.pattern)
        if self.is_relative:
            matches = (regex.search(text, start + 1 - side) for text, start in zip(texts, starts, strict=True))
        elif index == 0:
            matches = (regex.search(text) for text in texts)
        else:
            count = index + 1 if index > 0 else -index
            matches = (found[index] if len(found := [*regex.finditer(text)]) >= count else None for text in texts)
        return [match.span()[side] + offset if match else -1 for match in matches]

    def format_source(self) -> str:
        if not self.pattern:
            return f"+{self.offset}" if self.is_relative else str(self.offset or "")
        token = _format_token(self.pattern)
        match = f"next({token})" if self.is_relative else f"{token}[{self.index}]"
        return f"{match}.{'end' if self.is_end else 'start'}{f'{self.offset:+}' if self.offset else ''}"


@stored("strings.substring")
@dataclass(frozen=True)
class Substring:
    """A slice of a column after FILTERS[`filter_name`] and an (old, new) `replacement`, converted by CASES[`case`]."""

    column: str
    start: Position = Position()
    end: Position = Position(is_end=True)
    case: str = ""
    filter_name: str = ""
    replacement: tuple[str, ...] = ()

    def evaluate_texts(self, texts: Sequence[str]) -> list[str]:
        if self.filter_name:
            texts = list(map(FILTERS[self.filter_name], texts))
        if self.replacement:
            texts = [text.replace(self.replacement[0], self.replacement[1]) for text in texts]
        if (self.start, self.end) != (Substring.start, Substring.end):
            starts = self.start.locate_all(texts)
            spans = zip(texts, starts, self.end.locate_all(texts, starts), strict=True)
            texts = [text[start:end] if 0 <= start < end else "" for text, start, end in spans]
        return list(map(CASES[self.case], texts))

    def format_source(self) -> str:
        source, start, end = _format_call(self.filter_name, self.column), self.start, self.end
        if self.replacement:
            source = _format_call("replace", source, *map(_quote_text, self.replacement))
        if (
            start.pattern
            and start == Position(end.pattern, end.index)
            and end == Position(end.pattern, end.index, True)
        ):
            source += f".{_format_token(start.pattern)}[{start.index}]"
        elif (start, end) != (Substring.start, Substring.end):
            source += f"[{start.format_source()}:{end.format_source()}]"
        return _format_call(self.case, source)


@stored("strings.number_field")
@dataclass(frozen=True)
class NumberField:
    """Number `index` of a cell, after a `formats.NumberTransform`, written by `formats.format_number`."""

    column: str
    index: int
    has_decimal_comma: bool
    exponent: int
    step: str
    mode: str
    offset: str
    width: int
    decimals: int
    group_separator: str
    decimal_separator: str

    def evaluate_texts(self, texts: Sequence[str]) -> list[str]:
        transform = string_formats.NumberTransform(self.exponent, Decimal(self.step), self.mode, Decimal(self.offset))
        style = self.width, self.decimals, self.group_separator, self.decimal_separator
        return [
            string_formats.format_number(transform.transform_number(numbers[self.index]), *style)
            if -len(numbers) <= self.index < len(numbers)
            else ""
            for numbers in (string_formats.parse_numbers(text, self.has_decimal_comma) for text in texts)
        ]

    def format_source(self) -> str:
        source = f"{self.column}.number[{self.index}]" + (f" * 1e{self.exponent}" if self.exponent else "")
        source = _format_call(self.mode, source, self.step) + (f" + {self.offset}" if Decimal(self.offset) else "")
        pattern = f"#{self.group_separator}##" * bool(self.group_separator) + "0" * self.width
        if self.decimals or self.decimal_separator != ".":
            pattern += self.decimal_separator + ("0" * self.decimals or "#")
        return _format_call("format", source, _quote_text(pattern))


@stored("strings.date_field")
@dataclass(frozen=True)
class DateField:
    """The field `symbol` (a key of `formats.DATE_FORMATS`) of the date in a cell, parsed with the date `order`."""

    column: str
    order: str
    symbol: str
    case: str = ""

    def format_source(self) -> str:
        return _format_call(self.case, _format_call(f"date_{self.order}", self.column, _quote_text(self.symbol)))


@stored("strings.time_field")
@dataclass(frozen=True)
class TimeField:
    """The time in a cell, written with `pattern`.

    If `step` is not 0, the time is `floor(time + shift, step) + offset`, with all three in minutes.
    """

    column: str
    pattern: str
    case: str = ""
    step: int = 0
    shift: int = 0
    offset: int = 0

    def evaluate_texts(self, texts: Sequence[str]) -> list[str]:
        return [
            "" if seconds is None else self.format_seconds(seconds) for seconds in map(string_formats.parse_time, texts)
        ]

    def format_seconds(self, seconds: int) -> str:
        if self.step:
            seconds = 60 * ((seconds // 60 + self.shift) // self.step * self.step + self.offset)
        return CASES[self.case](string_formats.format_time(seconds, self.pattern))

    def format_source(self) -> str:
        shift, offset = (f" {minutes:+} min" if minutes else "" for minutes in (self.shift, self.offset))
        source = f"floor({self.column}{shift}, {self.step} min){offset}" if self.step else self.column
        return _format_call(self.case, _format_call("time", source, _quote_text(self.pattern)))


@stored("strings.padding")
@dataclass(frozen=True)
class Padding:
    """Pads the whole output of a program to `width` with `fill`, on the left if `is_left`."""

    width: int
    fill: str
    is_left: bool


Field = Substring | NumberField | DateField | TimeField
Expression = str | Field | Padding
Program = tuple[Expression, ...]


@stored("strings.condition")
@dataclass(frozen=True)
class Condition:
    """Whether the regex `pattern` matches at least `count` times in a cell, inverted if `is_negated`."""

    column: str
    pattern: str
    count: int
    is_negated: bool

    def format_source(self) -> str:
        return f"count({self.column}, {_format_token(self.pattern)}) {'<' if self.is_negated else '>='} {self.count}"


def format_program(program: Program) -> str:
    """Return the source text of `program`."""
    parts = [part for part in program if not isinstance(part, Padding)]
    source = " + ".join(_quote_text(part) if isinstance(part, str) else part.format_source() for part in parts)
    for part in program:
        if isinstance(part, Padding):
            source = _format_call(
                "pad_left" if part.is_left else "pad_right", source, part.width, _quote_text(part.fill)
            )
    return source


class Evaluator:
    """Evaluates programs on fixed rows. Each field is computed once per distinct cell of its column."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self.columns = columns
        self.row_count = len(next(iter(columns.values())))
        self._cache: dict[object, Any] = {}

    @cached_property
    def _factorized(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {name: pd.factorize(texts) for name, texts in self.columns.items()}

    def parse_dates(self, column: str, order: str) -> tuple[np.ndarray, list[string_formats.ParsedDate | None]]:
        """Return each row's index into the dates of `column`, and those dates. Timestamps of one day share a date."""
        if (column, order) not in self._cache:
            codes, texts = self._factorized[column]
            day_codes, days = pd.factorize(np.array(list(map(string_formats.remove_time, texts)), object))
            self._cache[column, order] = day_codes[codes], [string_formats.parse_date(text, order) for text in days]
        return self._cache[column, order]

    def evaluate_field(self, field: Field) -> np.ndarray:
        """Return the value of `field` in each row, as an object array."""
        if field not in self._cache:
            codes, texts = self._factorized[field.column]
            if isinstance(field, DateField):
                codes, dates = self.parse_dates(field.column, field.order)
                values = [CASES[field.case](string_formats.format_date(parsed, field.symbol)) for parsed in dates]
            else:
                values = field.evaluate_texts(texts.tolist())
            self._cache[field] = np.array(values, object)[codes]
        return self._cache[field]

    def evaluate_program(self, program: Program) -> np.ndarray:
        """Return the output of `program` in each row, "" where one of its fields does not apply."""
        outputs, is_valid = np.full(self.row_count, "", object), np.ones(self.row_count, bool)
        for part in program:
            if isinstance(part, str):
                outputs += np.array(part, object)
            elif not isinstance(part, Padding):
                values = self.evaluate_field(part)
                outputs += values
                is_valid &= values != ""
        for part in program:
            if isinstance(part, Padding):
                pad = str.rjust if part.is_left else str.ljust
                outputs[:] = [pad(output, part.width, part.fill) for output in outputs]
        outputs[~is_valid] = ""
        return outputs

    def count_matches(self, column: str, pattern: str) -> np.ndarray:
        """Return the number of matches of the regex `pattern` in each cell of `column`."""
        codes, texts = self._factorized[column]
        return np.array([len(matches) for matches in map(re.compile(pattern).findall, texts)])[codes]

    def evaluate_condition(self, condition: Condition) -> np.ndarray:
        return (self.count_matches(condition.column, condition.pattern) >= condition.count) != condition.is_negated


@stored("strings.branch")
@dataclass
class Branch:
    """Alternative programs, best first, for the rows that satisfy a condition and that no earlier branch resolved.

    `weights` sum to 1. `conditions` are equally weighted alternatives; without any, the branch takes every row.
    """

    programs: list[Program]
    weights: list[float]
    conditions: list[Condition]


def vote_on_outputs(branches: Sequence[Branch], evaluator: Evaluator) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's output with the largest weight ("" below MIN_VOTE_SHARE) and its share of the weight."""
    outputs, weights, unresolved = [], [], np.ones(evaluator.row_count)
    for branch in branches:
        satisfied = [evaluator.evaluate_condition(condition) for condition in branch.conditions]
        branch_weight = unresolved * (np.mean(satisfied, axis=0) if satisfied else 1.0)
        rejected = unresolved - branch_weight
        for program, weight in zip(branch.programs, branch.weights, strict=True):
            outputs.append(evaluator.evaluate_program(program))
            weights.append(weight * branch_weight * (outputs[-1] != ""))
            unresolved = unresolved - weights[-1]
    votes = np.array(weights)
    for first in range(len(outputs)):
        for second in range(first):
            is_equal = outputs[first] == outputs[second]
            votes[first] += weights[second] * is_equal
            votes[second] += weights[first] * is_equal
    shares = votes.max(axis=0) / (1 - (unresolved - rejected) * (1 - ABSTENTION_WEIGHT))
    winners = np.array(outputs)[votes.argmax(axis=0), np.arange(evaluator.row_count)]
    has_input = np.any([texts != "" for texts in evaluator.columns.values()], axis=0)
    return np.where(has_input & (shares >= MIN_VOTE_SHARE), winners, ""), shares


class StringPrediction(NamedTuple):
    """Per row, the value (None where the rule abstains) and the estimated probability that it is correct (or 0)."""

    values: np.ndarray
    confidence: np.ndarray


@stored("strings.string_rule")
@dataclass
class StringRule:
    """A rule that computes the column `target` from the columns `sources`.

    `match_count` and `violation_count` are the numbers of distinct validation examples that it reproduces and
    contradicts.
    """

    target: str
    sources: list[str]
    branches: list[Branch]
    match_count: int
    violation_count: int

    def __post_init__(self) -> None:
        for branch in self.branches:
            substrings = [part for program in branch.programs for part in program if isinstance(part, Substring)]
            positions = [position for part in substrings for position in (part.start, part.end)]
            for pattern in [item.pattern for item in positions] + [item.pattern for item in branch.conditions]:
                check_pattern(pattern)

    def predict_values(self, table: pd.DataFrame) -> StringPrediction:
        """Apply the rule to each row of `table`, which must contain the columns `sources`."""
        values, shares = np.full(len(table), None, object), np.zeros(len(table))
        for start in range(0, len(table), CHUNK_ROW_COUNT):
            rows = slice(start, start + CHUNK_ROW_COUNT)
            evaluator = Evaluator({name: convert_to_texts(table[name].iloc[rows]) for name in self.sources})
            values[rows], shares[rows] = vote_on_outputs(self.branches, evaluator)
        is_blank = values == ""
        values[is_blank] = None
        precision = (self.match_count + 0.7) / (self.match_count + self.violation_count + 1)  # Beta(0.7, 0.3) prior
        return StringPrediction(values, np.where(is_blank, 0.0, np.minimum(shares, 1.0) * precision))

    def find_violations(self, table: pd.DataFrame) -> tuple[np.ndarray, StringPrediction]:
        """Return the positions of the rows whose non-empty target differs from the rule, and the predictions there."""
        values, confidence = self.predict_values(table)
        actual = convert_to_texts(table[self.target])
        rows = np.flatnonzero((confidence > 0) & (actual != "") & (actual != values))
        return rows, StringPrediction(values[rows], confidence[rows])

    def __str__(self) -> str:
        sources = [
            format_program(branch.programs[0])
            + "".join(f" if {item.format_source()}" for item in branch.conditions[:1])
            for branch in self.branches
        ]
        return f"{self.target} = {' else '.join(sources)}"
