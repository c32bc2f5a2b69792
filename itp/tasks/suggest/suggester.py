"""Suggestions for the untyped cells of one row. This runs on every keystroke, so it builds no data frames."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np

from itp.columns.encoding import Column, EncodedTable
from itp.columns.frames import to_name_list
from itp.columns.schema import Schema
from itp.engine.distribution import Distribution
from itp.engine.experts.text import TEXT_EXPERT, TextGenerator, add_text_features, read_row_texts
from itp.engine.predictor import Predictor
from itp.engine.rules.formula import FormulaRule
from itp.errors import ErrorCode, InputError
from itp.features.history import HistoryIndex
from itp.tasks.derive import derive_row, parse_cell_text
from itp.tasks.suggest.candidates import Candidates, Suggestion, filter_by_prefix, list_candidates, select_top
from itp.tasks.suggest.history import MIN_CERTAIN_PROBABILITY, suggest_with_history
from itp.tasks.suggest.prefixes import PrefixMatcher
from itp.tasks.uniqueness import get_unique_names

MAX_CACHED_PREDICTIONS = 8


class Suggester:
    """Suggests values with one model. It keeps the engine's latest predictions, and a copy or a pickle keeps none.

    A prefix filters a prediction, and changes it only in a column whose text the engine reads.
    """

    def __init__(self, engine: Predictor, schema: Schema) -> None:
        self.engine, self.schema = engine, schema
        generator = engine.generators.get(TEXT_EXPERT)
        self._source_names = (
            [source.name for source in generator.sources] if isinstance(generator, TextGenerator) else []
        )
        self._predict_row = lru_cache(MAX_CACHED_PREDICTIONS)(self._run_engine)

    def __reduce__(self) -> tuple[Any, ...]:
        return Suggester, (self.engine, self.schema)

    def suggest_values(
        self,
        row: Mapping[Any, Any],
        k: int,
        prefix: Mapping[Any, str],
        passed: Mapping[Any, Any],
        history: HistoryIndex | None = None,
        only: Collection[Any] | None = None,
    ) -> dict[Any, list[Suggestion]]:
        """Return the `k` best suggestions for each column that `row` lacks or masks. See `TableModel.suggest`.

        `only` restricts the result to the columns of these names.
        """
        _check_options(k, prefix, passed)
        engine, schema = self.engine, self.schema
        names = {column.name for column in schema.columns} if only is None else set(only)
        prefixes = {schema.get_column(name).name: str(text) for name, text in prefix.items() if text is not None}
        prefixes = {name: text for name, text in prefixes.items() if text.strip()}
        passed = {schema.get_column(name).name: to_name_list(values) for name, values in passed.items()}
        prediction = self._predict_row(*self._encode_row(row, prefixes))
        candidates_by_name = {
            name: prediction.list_candidates(j, prefixes.get(name, ""))
            for j in sorted(prediction.distributions)
            if (name := schema.modelled[j].name) in names
        }
        if history is not None:
            formula_indices = {j for rule in engine.rules if isinstance(rule, FormulaRule) for j in rule.columns}
            derived_names = {
                schema.modelled[j].name
                for j in formula_indices & prediction.distributions.keys()
                if getattr(prediction.distributions[j], "rule_weight", [0])[0] >= MIN_CERTAIN_PROBABILITY
            }
            unique_names = get_unique_names(schema, engine)
            suggestions = suggest_with_history(
                history, row, names, candidates_by_name, derived_names, unique_names, k, prefixes, passed
            )
        else:
            suggestions = {}
            for name, candidates in candidates_by_name.items():
                column, values = schema.get_column(name), passed.get(name)
                demoted = _encode_passed_values(column, values, prefixes.get(name, "")) if values else ()
                suggestions[name] = select_top(candidates, column, k, demoted)
        for name, (text, confidence) in derive_row(schema, row).items():
            value, typed = parse_cell_text(schema.get_column(name), text), prefixes.get(name, "").lstrip().casefold()
            if name in names and value is not None and text.casefold().startswith(typed):
                is_passed = value in passed.get(name, ()) and text.casefold() != typed
                suggestions[name] = _insert_derived_value(suggestions.get(name, []), value, confidence, is_passed)[:k]
        return {column.name: suggestions[column.name] for column in schema.columns if column.name in suggestions}

    def _encode_row(self, row: Mapping[Any, Any], prefixes: Mapping[Any, str]) -> tuple[bytes, tuple[str | None, ...]]:
        """Return all that the engine reads of `row`, as the hashable arguments of `_run_engine`."""
        cells, target_mask = self.schema.encode_row(row)
        texts = read_row_texts(self.schema, row) if self._source_names else {}
        texts |= {name: text for name, text in prefixes.items() if not texts.get(name)}
        return np.stack([cells.values, cells.empty, target_mask]).tobytes(), tuple(map(texts.get, self._source_names))

    def _run_engine(self, encoded_row: bytes, texts: tuple[str | None, ...]) -> "_RowPrediction":
        values, empty, target_mask = np.frombuffer(encoded_row).reshape(3, 1, len(self.schema.modelled))
        cells = EncodedTable(values.copy(), empty > 0)
        cells = add_text_features(self.engine.generators, cells, [dict(zip(self._source_names, texts, strict=True))])
        return _RowPrediction(self.schema.modelled, self.engine.predict(cells, target_mask > 0))


@dataclass
class _RowPrediction:
    columns: Sequence[Column]
    distributions: dict[int, Distribution]  # by column index
    _candidates: dict[int, Candidates] = field(default_factory=dict)  # those without a prefix, once listed

    def list_candidates(self, j: int, prefix_text: str) -> Candidates:
        distribution, column = self.distributions[j], self.columns[j]
        if prefix_text:
            return filter_by_prefix(distribution, column, PrefixMatcher(column, prefix_text))
        if j not in self._candidates:
            self._candidates[j] = list_candidates(distribution, column)
        return self._candidates[j]


def _check_options(k: Any, prefix: Any, passed: Any) -> None:
    if not isinstance(k, Integral) or k < 1:
        raise InputError(
            f"k must be a whole number of at least 1, not {k!r}.", code=ErrorCode.INVALID_OPTION, option="k"
        )
    for option, given in (("prefix", prefix), ("passed", passed)):
        if not hasattr(given, "items"):
            raise InputError(
                f"{option} must be a dict by column name, not {given!r}.", code=ErrorCode.INVALID_OPTION, option=option
            )


def _insert_derived_value(ranked: list[Suggestion], value: Any, confidence: float, is_passed: bool) -> list[Suggestion]:
    """Mix a string rule's `value`, with the weight `confidence`, into the engine's suggestions."""
    scaled = [replace(item, probability=item.probability * (1 - confidence)) for item in ranked]
    others = [item for item in scaled if item.value != value]
    derived = Suggestion(value, confidence + sum(item.probability for item in scaled if item.value == value))
    return [*others, derived] if is_passed else [derived, *others]


def _encode_passed_values(column: Column, values: list[Any], prefix_text: str) -> set[float | None]:
    """Encode the `passed` values (None for empty), except one that is typed out in full."""
    return {None if value is None else column.encode_one(value) for value in values} - {column.encode_one(prefix_text)}
