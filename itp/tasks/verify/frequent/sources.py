"""Truth discovery: the reliability of the sources that report on the same entities (Dong et al., VLDB 2009)."""

import numpy as np
import pandas as pd

from itp.tasks.verify.frequent.table import BLANK, CodedColumn
from itp.tasks.verify.frequent.votes import Votes

MIN_SOURCES, MAX_SOURCES = 3, 300
MAX_REPEATED_SHARE = 0.05  # of the rows: a source reports on an entity once
MIN_COPY_AGREEMENT, MIN_COPY_CELLS = 0.97, 20
MAX_COMPARED_GROUPS = 300
PRIOR_ACCURACY, PRIOR_CELLS = 0.8, 5.0
WRONG_VALUE_COUNT = 10  # the number of distinct wrong values among which an error chooses
EM_ITERATIONS = 10


def find_source_column(key: CodedColumn, free_columns: list[CodedColumn]) -> CodedColumn | None:
    """Return the only one of `free_columns`, if it names the sources of the rows of each `key`.

    A number or a date is not a source: it would make the table a panel, whose values may change.
    """
    if len(free_columns) != 1 or not (source := free_columns[0]).holds_texts:
        return None
    counts = source.count_codes()
    names = [text or "" for text, count in zip(source.texts, counts, strict=True) if count]
    is_numbered = len({"".join(filter(str.isalpha, name)) for name in names}) < len(names) / 2
    is_unique = count_repeated_reports(key, source) <= MAX_REPEATED_SHARE * len(key.codes)
    is_source = MIN_SOURCES <= len(names) <= MAX_SOURCES and is_unique
    return source if is_source and not is_numbered else None


def count_repeated_reports(key: CodedColumn, source: CodedColumn) -> int:
    return int(pd.DataFrame({"key": key.codes, "source": source.codes}).duplicated().sum())


def weigh_reports(source: CodedColumn, all_votes: list[Votes]) -> list[np.ndarray]:
    """Return, for each column's votes, the probability that each entry is the true value of its group.

    A source's vote is the log odds of its accuracy, divided among the sources that copy one another.
    """
    sources = pd.factorize(np.maximum(source.codes, BLANK))[0]
    independence = 1 / _count_copies(sources, all_votes)
    accuracy = np.full(len(independence), PRIOR_ACCURACY)
    voters = [np.flatnonzero(votes.row_values >= 0) for votes in all_votes]
    for _ in range(EM_ITERATIONS):
        weights = independence * np.log(WRONG_VALUE_COUNT * accuracy / (1 - accuracy))
        probabilities = []
        correct, tested = np.full(len(accuracy), PRIOR_ACCURACY * PRIOR_CELLS), np.full(len(accuracy), PRIOR_CELLS)
        for votes, rows in zip(all_votes, voters, strict=True):
            entries = votes.row_values[rows]
            probabilities.append(votes.normalize_weights(np.bincount(entries, weights[sources[rows]]), 0.0)[1])
            correct += np.bincount(sources[rows], probabilities[-1][entries], len(accuracy))
            tested += np.bincount(sources[rows], minlength=len(accuracy))
        accuracy = correct / tested
    return probabilities


def _count_copies(sources: np.ndarray, all_votes: list[Votes]) -> np.ndarray:
    """Return, for each source, the number of sources whose reports are nearly identical to its own, itself included."""
    tables = []
    for votes in all_votes:
        rows = np.flatnonzero((votes.row_values >= 0) & (votes.row_groups < MAX_COMPARED_GROUPS))
        tables.append(np.full((sources.max() + 1, MAX_COMPARED_GROUPS), -1))
        tables[-1][sources[rows], votes.row_groups[rows]] = votes.row_values[rows]
    reports, copy_counts = np.hstack(tables), []
    for own in reports:
        either = ((reports >= 0) | (own >= 0)).sum(1)
        is_copy = ((reports == own) & (own >= 0)).sum(1) >= np.maximum(MIN_COPY_AGREEMENT * either, MIN_COPY_CELLS)
        copy_counts.append(max(is_copy.sum(), 1))
    return np.array(copy_counts)
