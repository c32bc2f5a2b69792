"""Explanation of one prediction: the rule that decides it, or the cells that influence it most."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from itp.columns.encoding import Column, EncodedTable
from itp.columns.schema import Schema
from itp.engine.distribution import Distribution, NumericDistribution
from itp.engine.experts.text import add_text_features, list_text_sources, read_row_texts
from itp.engine.predictor import Predictor
from itp.engine.rules import RuleSet
from itp.tasks.derive import derive_row, parse_cell_text
from itp.tasks.predict import compute_intervals
from itp.tasks.request import select_columns

MIN_INFLUENCE = 0.05  # in total variation distance; weaker influences are not named
MAX_NAMED_INFLUENCES = 3
MAX_QUOTED_LENGTH = 60
MAX_TESTED_WORDS, MAX_NAMED_WORDS = 200, 3
MIN_WORD_EFFECT = 0.25  # relative to the word with the largest effect
_WORD_PATTERN = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3000-\u9fff.,;:!?()\[\]\"/_*-]+")  # kana and Han have no spaces


@dataclass(frozen=True)
class Influence:
    """The effect of one other cell of the row on a prediction, as listed in `Explanation.influences`.

    Attributes
    ----------
    column : str or int
        The name of the other cell's column.
    value : object
        The other cell's value, or None if it is empty.
    moves : float
        The total variation distance, from 0 to 1, between the predicted distributions with and without that cell.
    without : object
        The prediction when that cell is masked.
    words : list of str
        For free text or an unseen level, up to three of its words whose removal changes the prediction most.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> table = pd.DataFrame({"city": ["Lyon", "Bonn"] * 20, "country": ["France", "Germany"] * 20})
    >>> model = itp.TableModel(effort="quick").fit(table)
    >>> [influence] = model.explain({"city": "Lyon"}, "country").influences
    >>> influence.column, influence.value
    ('city', 'Lyon')
    """

    column: Any
    value: Any
    moves: float
    without: Any
    words: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Explanation:
    """The prediction for one cell and its causes, as returned by `TableModel.explain`. `str()` gives `reason`.

    Attributes
    ----------
    column : str or int
        The name of the explained column.
    prediction : object
        The likeliest value, or None for an empty cell.
    probability : float
        The probability of `prediction`, as in `TableModel.predict`.
    low, high : object
        The bounds of the 90% prediction interval. They are None for a category and for an empty cell.
    rule : str or None
        A description of the rule that determines the prediction, if there is one.
    influences : list of Influence
        The effect of each other known cell, largest first.
    reason : str
        The explanation as one sentence.

    Examples
    --------
    >>> import itp, pandas as pd
    >>> table = pd.DataFrame({"city": ["Lyon", "Bonn"] * 20, "country": ["France", "Germany"] * 20})
    >>> model = itp.TableModel(effort="quick").fit(table)
    >>> model.explain({"city": "Lyon"}, "country").prediction
    'France'
    """

    column: Any
    prediction: Any
    probability: float
    low: Any
    high: Any
    rule: str | None
    influences: list[Influence]
    reason: str

    def __str__(self) -> str:
        return self.reason


def _explain_derived_cell(schema: Schema, row: Mapping[Any, Any] | pd.Series, column: Column) -> Explanation | None:
    """Explain a cell by its column's string rule. Return None if there is none, or if the engine predicts the cell."""
    if (rule := next((rule for rule in schema.string_rules if rule.target == column.name), None)) is None:
        return None
    text, confidence = derive_row(schema, row, mask=column).get(column.name, ("", 0.0))
    if text and (value := parse_cell_text(column, text)) is not None:
        reason = f"{column.name} is {quote_text(text)}, because {rule.text}; that holds in {rule.support_text}"
        return Explanation(column.name, value, confidence, None, None, str(rule), [], reason)
    reason = f"{column.name} is unknown, because {rule.text} does not determine it for this row"
    return None if column in schema.modelled else Explanation(column.name, None, 0.0, None, None, None, [], reason)


def explain_cell(engine: Predictor, schema: Schema, row: Mapping[Any, Any] | pd.Series, name: Any) -> Explanation:
    """Explain the prediction of column `name`, ignoring the value that `row` holds there."""
    if explanation := _explain_derived_cell(schema, row, schema.get_column(name)):
        return explanation
    j, columns = int(select_columns(schema, [name]).argmax()), schema.modelled
    column = columns[j]
    cells = schema.encode_row(row, mask=column)[0]
    texts = read_row_texts(schema, row)
    sources = [
        source.name
        for source in list_text_sources(engine.generators, j)
        if texts.get(source.name) is not None and (source.column_index < 0 or cells.masked[0, source.column_index])
    ]
    others = (~cells.masked[0]).nonzero()[0]
    # The queries are the row itself, the row without each encoded cell, and the row without each other text.
    input_mask = np.eye(1 + len(others) + len(sources), len(others), -1) @ np.eye(len(columns))[others] > 0
    names = [columns[k].name for k in others] + sources
    query_texts = [texts] + [texts | {other_name: None} for other_name in names]
    distribution = _predict_queries(
        engine, cells[np.zeros(len(input_mask), int)].apply_mask(input_mask), query_texts, j
    )

    likely = distribution.round_estimates(distribution.estimate_likely(), column)
    values = np.where(distribution.p_empty > 0.5, np.nan, likely)
    probabilities = np.where(
        distribution.p_empty > 0.5,
        distribution.p_empty,
        (1 - distribution.p_empty) * distribution.compute_probability(likely),
    )
    distances = _compute_total_variation(distribution)
    order = np.argsort(-distances, kind="stable")
    other_values = [columns[k].decode_one(cells.values[0, k]) for k in others] + [texts[key] or None for key in sources]
    influences = [
        Influence(
            names[index],
            other_values[index],
            float(distances[index]),
            column.decode_one(values[index + 1]),
            _find_decisive_words(engine, cells, texts, names[index], j) if index >= len(others) else [],
        )
        for index in order.tolist()
    ]
    low, high = (float(end[0]) for end in compute_intervals(distribution, column))
    low, high = (np.nan, np.nan) if np.isnan(low + values[0]) else (min(low, values[0]), max(high, values[0]))
    rule = describe_rule_evidence(
        engine.rules, engine.rules.deduce_cells(cells).apply_mask(np.arange(len(columns)) == j), j, columns, values[0]
    )

    reason = f"{column.name} is predicted to be {format_cell(column, values[0])}"
    if rule:
        reason += f": {rule}"
    else:
        reason += (
            f" (90% range {column.format_value(low)} to {column.format_value(high)})"
            if low < high
            else f" ({probabilities[0]:.0%})"
        )
        phrases = []
        for index, influence in zip(
            order[distances[order] >= MIN_INFLUENCE], influences[:MAX_NAMED_INFLUENCES], strict=False
        ):
            masked_value = values[index + 1]
            is_unchanged = _is_same_level(column, values[0], masked_value)
            effect = f"{probabilities[index + 1]:.0%}" if is_unchanged else format_cell(column, masked_value)
            if index < len(others):
                evidence = f"being {format_cell(columns[others[index]], cells.values[0, others[index]])}"
            elif influence.words:
                evidence = f"containing {join_phrases(list(map(quote_text, influence.words)))}"
            else:
                evidence = f"being {quote_text(influence.value) if influence.value else 'blank'}"
            phrases.append(f"{influence.column} {evidence} (without it, {effect})")
        if phrases:
            reason += f", mostly because of {join_phrases(phrases)}"
        else:
            reason += "; no single other cell decides that" if names else ", with no other cell to go on"
    bounds = column.decode_one(low), column.decode_one(high)
    return Explanation(
        column.name, column.decode_one(values[0]), float(probabilities[0]), *bounds, rule, influences, reason
    )


def _predict_queries(
    engine: Predictor, cells: EncodedTable, texts: Sequence[Mapping[Any, str | None]], j: int
) -> Distribution:
    target_mask = np.tile(np.arange(cells.values.shape[1]) == j, (len(cells), 1))
    return engine.predict(add_text_features(engine.generators, cells, texts), target_mask)[j]


def _find_decisive_words(
    engine: Predictor, cells: EncodedTable, texts: dict[Any, str | None], name: Any, j: int
) -> list[str]:
    """Return the words of `texts[name]` whose removal most weakens the prediction of column `j`, or moves a number."""
    text = texts[name] or ""
    words = list(dict.fromkeys(_WORD_PATTERN.findall(text)))[:MAX_TESTED_WORDS]
    if len(words) <= 1:
        return words
    parts = re.split(f"({_WORD_PATTERN.pattern})", text)
    queries = [texts] + [texts | {name: "".join(part for part in parts if part != word)} for word in words]
    distribution = _predict_queries(engine, cells[np.zeros(len(queries), int)], queries, j)
    if isinstance(distribution, NumericDistribution):
        means = distribution.estimate_mean()
        effects = np.abs(means[1:] - means[0])
    else:
        log_odds = logit(distribution.probs[:, distribution.probs[0].argmax()].clip(1e-12, 1 - 1e-12))
        effects = log_odds[0] - log_odds[1:]
    order = np.argsort(-effects, kind="stable")[:MAX_NAMED_WORDS]
    return [words[index] for index in order if effects[index] > MIN_WORD_EFFECT * max(effects.max(), 0)]


def describe_rule_evidence(
    rules: RuleSet, cells: EncodedTable, j: int, columns: Sequence[Column], value: float
) -> str | None:
    """Describe the rule that gives `value` (NaN for empty) to column `j` of the single row `cells`, if any."""
    prediction = rules.predict_column(cells, j)
    if prediction is None or prediction.rule_index[0] < 0:
        return None
    if np.isnan(value):
        is_supported = prediction.p_empty[0] > 0.5
    else:
        near = abs(prediction.value[0] - value) <= prediction.tolerance[0] + columns[j].step / 2 + 1e-9 * abs(value)
        is_supported = near and prediction.confidence[0] > 0.5 and not prediction.p_empty[0] > 0.5
    return rules[prediction.rule_index[0]].explain_cell(cells, 0, j, columns) if is_supported else None


def format_cell(column: Column, value: float) -> str:
    if np.isnan(value):
        return "blank"
    return quote_text(column.format_value(value)) if column.level_count else column.format_value(value)


def quote_text(text: Any) -> str:
    text = " ".join(str(text).splitlines())
    return f'"{text}"' if len(text) <= MAX_QUOTED_LENGTH else f'"{text[: MAX_QUOTED_LENGTH - 3]}..."'


def join_phrases(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _is_same_level(column: Column, first: float, second: float) -> bool:
    return bool(np.isnan([first, second]).all() or (column.level_count and first == second))


def _compute_total_variation(distribution: Distribution) -> np.ndarray:
    """Return the total variation distance between the first distribution and each later one."""
    probs = distribution.probs
    if isinstance(distribution, NumericDistribution):
        probs = probs * (1 - distribution.rule_weight[:, None])
        same = (
            np.abs(distribution.rule_value - distribution.rule_value[0])
            <= distribution.rule_tolerance + distribution.rule_tolerance[0] + distribution.binning.resolution / 2
        )
        probs = np.column_stack([probs, distribution.rule_weight * same, distribution.rule_weight * ~same])
    probs = np.column_stack([probs * (1 - distribution.p_empty[:, None]), distribution.p_empty])
    return np.abs(probs[1:] - probs[0]).sum(1) / 2
