"""A category that contradicts the words of its row's free text, in a table too small for the engines to be sure."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse

from itp.engine.rules.base import format_support
from itp.engine.training_config import SMALL_TABLE_ROWS
from itp.tasks.explain import quote_text
from itp.tasks.verify.error_kinds import MAX_UNCONFIRMED_SHARE, FindingKind
from itp.tasks.verify.frequent.table import CodedColumn, Suspect

MAX_TEXT_COLUMNS, MAX_LEVELS, MAX_WORDS_PER_TEXT = 8, 100, 30
MIN_WORD_ROWS, MIN_WORD_PURITY, MAX_CHANCE = 4, 0.85, 0.02  # of a keyword, among the other rows
MIN_COVERAGE, MIN_AGREEMENT = 0.5, 0.94  # the share of rows with keywords, and of those in which they are right
MAX_MAJORITY_SHARE = 0.7
_WORD = re.compile(r"[^\W\d_]{2,}")


def find_keyword_conflicts(columns: list[CodedColumn]) -> Iterator[Suspect]:
    """Flag the levels that the keywords of their row rule out, where keywords nearly always give the level."""
    targets = [column for column in columns if column.column.kind == "category" and column.code_count <= MAX_LEVELS]
    sources = [column for column in columns if column.column.kind == "text" and column.holds_texts]
    if not targets or len(columns[0].codes) >= SMALL_TABLE_ROWS:
        return
    for source in sources[:MAX_TEXT_COLUMNS]:
        by_code = [list(dict.fromkeys(_WORD.findall((text or "").casefold()))) for text in source.texts]
        words = pd.Series([by_code[code][:MAX_WORDS_PER_TEXT] if code >= 0 else [] for code in source.codes.tolist()])
        occurrences = words.explode().dropna()
        for target in targets:
            yield from _compare_keywords(source, target, occurrences[target.codes[occurrences.index] >= 0])


def _compare_keywords(source: CodedColumn, target: CodedColumn, occurrences: pd.Series) -> Iterator[Suspect]:
    """`occurrences` holds one word for each entry, indexed by its row."""
    level_counts = target.count_codes()
    if not len(occurrences) or level_counts.max() > MAX_MAJORITY_SHARE * level_counts.sum():
        return
    rows, (word_codes, words) = occurrences.index.to_numpy(), pd.factorize(occurrences)
    levels = target.codes[rows]
    counts = sparse.coo_array((np.ones(len(rows)), (word_codes, levels)), (len(words), target.code_count)).toarray()
    # Each row is left out of its words' counts, so that it cannot confirm its own level.
    predicted = counts.argmax(1)[word_codes]
    support, tested = counts.max(1)[word_codes] - (predicted == levels), counts.sum(1)[word_codes] - 1
    is_keyword = (support >= MIN_WORD_ROWS) & (support >= MIN_WORD_PURITY * tested)
    is_keyword &= (level_counts[predicted] / level_counts.sum()) ** support <= MAX_CHANCE
    covered, confirmed = np.unique(rows[is_keyword]), np.unique(rows[is_keyword & (predicted == levels)])
    if len(covered) < MIN_COVERAGE * level_counts.sum() or len(confirmed) < MIN_AGREEMENT * len(covered):
        return
    # A text with any word that the row's level has had before may be of that level.
    is_familiar = (counts[word_codes, levels] - 1 >= 0.5 * tested) & (tested > 0)
    for row in np.setdiff1d(covered, np.union1d(confirmed, rows[is_familiar])).tolist():
        entries = np.flatnonzero(is_keyword & (rows == row))
        best = entries[support[entries].argmax()]
        value = target.get_value(predicted[best])
        rows_text = format_support(int(support[best]), int(tested[best]) + 1)
        reason = (
            f"{target.describe_cell(row)}, but {source.label} has the word {quote_text(words[word_codes[best]])}, "
            f"which goes with {target.format_value(value)} in {rows_text}"
        )
        probability = len(confirmed) / len(covered) * support[best] / (tested[best] + 2)
        suspect = target.build_suspect(row, FindingKind.CONFLICT, probability, reason, value, MAX_UNCONFIRMED_SHARE)
        suspect.key, suspect.may_be_exception = source.label, True
        yield suspect
