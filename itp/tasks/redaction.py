"""Remove from a fitted model the values that its redacted schema does not already exclude."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from itp.columns.encoding import CategoryColumn
from itp.columns.redaction import find_supported_values
from itp.columns.schema import AlignedTable, Schema
from itp.engine.predictor import Engine
from itp.engine.rules import Rule, RuleSet
from itp.engine.rules.composite_lookup import CompositeLookupRule
from itp.engine.rules.lookup import LookupEntries, LookupRule
from itp.engine.rules.partial_lookup import PartialLookupRule
from itp.tasks.blanks import BlankClassifier
from itp.tasks.verify.spelling import Vocabulary
from itp.tasks.verify.text_errors import TextErrorModel
from itp.tasks.verify.verifier import Verifier


class Redactor:
    """Removes the look-up entries, recurring numbers and spellings that only copies of one row support.

    Without this, a look-up that is keyed on a number would store the rows of a table with duplicates.
    """

    def __init__(self, schema: Schema, aligned: AlignedTable) -> None:
        self.schema, self.aligned = schema, aligned.require_exact_levels()
        self.get_supported_values: Callable[[int], np.ndarray] = cache(
            partial(find_supported_values, aligned.cells.values)
        )

    def redact_engine(self, engine: Engine) -> Engine:
        return replace(engine, rules=self._redact_rules(engine.rules))

    def redact_blank_classifier(self, classifier: BlankClassifier) -> BlankClassifier:
        return replace(classifier, rules=self._redact_rules(classifier.rules))

    def redact_verifier(self, verifier: Verifier) -> Verifier:
        univariate_filter = verifier.univariate_filter
        marginals, level_counts, text_models = (
            dict(univariate_filter.marginals),
            dict(univariate_filter.level_counts),
            dict(univariate_filter.text_models),
        )
        for column_index, column in enumerate(self.schema.modelled):
            if (density := marginals.get(column_index)) is not None:
                is_retained = np.isin(density.repeated_values, self.get_supported_values(column_index))
                marginals[column_index] = replace(
                    density,
                    repeated_values=density.repeated_values[is_retained],
                    repeat_counts=density.repeat_counts[is_retained],
                )
            elif isinstance(column, CategoryColumn):
                text_models[column.name] = _redact_text_model(text_models[column.name], column)
                # Each cell of a redacted level counts as an unnamed singleton, which sets the rate of new levels.
                singletons = np.ones(self.aligned.unparsed_mask[:, column_index].sum(), int)
                level_counts[column_index] = np.append(level_counts[column_index], singletons)
        univariate_filter = replace(
            univariate_filter, marginals=marginals, level_counts=level_counts, text_models=text_models
        )
        groups = verifier.exception_groups
        is_supported = np.array([value in self.get_supported_values(int(index)) for _, index, value in groups], bool)
        rules = self._redact_rules(verifier.rules)
        return replace(
            verifier, univariate_filter=univariate_filter, rules=rules, exception_groups=groups[is_supported]
        )

    def _redact_rules(self, rules: RuleSet) -> RuleSet:
        retained: list[Rule] = []
        for rule in rules:
            if isinstance(rule, LookupRule) and not rule.part:
                target_index, key_index = rule.columns
                forward = self._redact_entries(rule.forward, key_index)
                if len(forward.keys):
                    backward = self._redact_entries(rule.backward, target_index)
                    retained.append(replace(rule, forward=forward, backward=backward))
            elif self._is_supported(rule):
                retained.append(rule)
        return replace(rules, rules=retained, constraints=[*filter(self._is_supported, rules.constraints)])

    def _is_supported(self, rule: Rule) -> bool:
        """Whether `rule`, which is kept or removed whole, holds only supported keys."""
        keys: tuple[np.ndarray, ...] = ()
        if isinstance(rule, CompositeLookupRule):
            keys = rule.key_values
        elif isinstance(rule, PartialLookupRule):
            keys = (rule.entries.keys,)
        return all(
            self.schema.modelled[j].kind == "category" or np.isin(values, self.get_supported_values(j)).all()
            for j, values in zip(rule.columns[1:], keys, strict=False)
        )

    def _redact_entries(self, entries: LookupEntries, key_index: int) -> LookupEntries:
        if self.schema.modelled[key_index].kind == "category":  # the schema has only supported or exempt levels
            return entries
        return entries[np.isin(entries.keys, self.get_supported_values(key_index))]


def _redact_text_model(text_model: TextErrorModel, column: CategoryColumn) -> TextErrorModel:
    """`text_model` with only the texts, and the shapes with letters, of the levels that `column` has."""
    vocabulary = text_model.vocabulary
    is_level = np.array(
        [column.find_level_index(text, normalize_text=False) is not None for text in vocabulary.texts], bool
    )
    texts = [text for text, is_retained in zip(vocabulary.texts, is_level, strict=True) if is_retained]
    patterns = []
    for pattern in text_model.patterns:
        shapes = set(map(pattern.compute_shape, texts))
        if not pattern.keeps_letters:
            patterns.append(pattern)
        elif shapes.issuperset(pattern.shapes):
            rare = {shape: count for shape, count in pattern.rare_shapes.items() if shape in shapes}
            patterns.append(replace(pattern, rare_shapes=rare))
    genuine = [text for text in text_model.genuine_texts if text in texts]
    return replace(
        text_model, vocabulary=Vocabulary(texts, vocabulary.counts[is_level]), patterns=patterns, genuine_texts=genuine
    )
