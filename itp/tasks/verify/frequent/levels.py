"""Corrupted cells in a column with a closed set of levels, and texts that were decoded with the wrong encoding."""

import contextlib
from collections.abc import Iterator

import numpy as np
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist

from itp.tasks.explain import quote_text
from itp.tasks.verify.error_kinds import MAX_UNCONFIRMED_SHARE, FindingKind
from itp.tasks.verify.frequent.table import SUSPECT, CodedColumn, Suspect

MIN_LEVEL_COUNT, MIN_LEVEL_COVERAGE = 5, 0.7  # the rows of an established level, and the share of cells in such levels
MAX_RARE_LEVEL_COUNT = 20
MAX_LEVELS, MAX_SINGLETONS = 300, 5000
MIN_SINGLETONS, MIN_EXCESS_SHARE = 8, 0.6
MIN_SIMILARITY, MIN_SIMILAR_SHARE = 0.4, 0.4
ENCODING_PROBABILITY = 0.98


def find_corrupted_levels(column: CodedColumn) -> Iterator[Suspect]:
    """Flag the values that occur once, if there are far more of them than the column's rare levels predict.

    Under Zipf's law, there are about as many levels with one row as three times those with 3 to 20 rows. A column
    with an "other, please specify" answer also exceeds that, so many of the values must resemble a level too.
    """
    counts, texts = column.count_codes(), [text or "" for text in column.texts]
    levels, singletons = np.flatnonzero(counts >= MIN_LEVEL_COUNT), np.flatnonzero(counts == 1)
    expected_count = 1 + 2 * ((counts >= 3) & (counts <= MAX_RARE_LEVEL_COUNT)).sum()
    probability = 1 - expected_count / max(len(singletons), 1)
    is_closed = counts[levels].sum() >= MIN_LEVEL_COVERAGE * counts.sum() and 0 < len(levels) <= MAX_LEVELS
    if not is_closed or not MIN_SINGLETONS <= len(singletons) <= MAX_SINGLETONS or probability < MIN_EXCESS_SHARE:
        return
    level_texts, rare_texts = ([texts[code] for code in codes.tolist()] for codes in (levels, singletons))
    # Comparing the sorted characters too finds a level whose letters were shuffled.
    similarity = np.maximum(
        cdist(rare_texts, level_texts, scorer=OSA.normalized_similarity),
        cdist(rare_texts, level_texts, scorer=OSA.normalized_similarity, processor=sorted, score_cutoff=1),
    )
    lengths, level_lengths = (np.array(list(map(len, each))) for each in (rare_texts, level_texts))
    similarity[np.abs(lengths[:, None] - level_lengths) > 1] = 0
    is_similar, is_number = similarity.max(1) >= MIN_SIMILARITY, np.mean([text[-1:].isdigit() for text in rare_texts])
    typo_count = (column.codes == SUSPECT).sum()
    if is_similar.sum() + typo_count < MIN_SIMILAR_SHARE * (len(singletons) + typo_count) or (
        is_number > 0.5 and len(levels) > MAX_RARE_LEVEL_COUNT / 2  # any two numbers resemble each other
    ):
        return
    weights = counts[levels] * 50.0 ** (similarity * np.minimum(level_lengths, 8) / 2)
    weights *= np.where(lengths[:, None] == level_lengths, 1, 0.1)
    for row in np.flatnonzero(column.find_rows(counts == 1)).tolist():
        index = singletons.searchsorted(column.codes[row])
        level = levels[weights[index].argmax()]
        reason = f"{column.describe_cell(row)}, one of {len(singletons):,} values that are none of the column's levels"
        reason += f"; it resembles {quote_text(texts[level])}" * bool(is_similar[index])
        share = min(weights[index].max() / weights[index].sum(), MAX_UNCONFIRMED_SHARE if is_similar[index] else 0.5)
        yield column.build_suspect(row, FindingKind.TYPO, probability, reason, column.get_value(level), share)


def find_encoding_errors(column: CodedColumn) -> Iterator[Suspect]:
    """Flag the UTF-8 texts that were decoded as Windows-1252. Real text is hardly ever valid in both."""
    repairs = {}
    for code, text in enumerate(column.texts):
        if text and not text.isascii():
            for encoding in ("cp1252", "latin-1"):
                with contextlib.suppress(UnicodeError):
                    repairs[code] = text.encode(encoding).decode()
    for row in np.flatnonzero(np.isin(column.codes, list(repairs))).tolist():
        repair = repairs[column.codes[row]]
        reason = f"{column.describe_cell(row)}, which is {quote_text(repair)} read with the wrong encoding"
        yield column.build_suspect(row, FindingKind.NOTATION, ENCODING_PROBABILITY, reason, repair, 1.0)
