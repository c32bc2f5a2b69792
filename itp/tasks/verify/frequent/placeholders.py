"""Placeholders that fill much of a column: texts such as N/A or ***, and numbers such as 999."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from itp.tasks.explain import quote_text
from itp.tasks.verify.error_kinds import MAX_UNCONFIRMED_SHARE, FindingKind
from itp.tasks.verify.frequent.table import (
    BLANK,
    SUSPECT,
    CodedColumn,
    Suspect,
    measure_association,
)
from itp.tasks.verify.numeric_errors import find_isolated_placeholders, get_placeholders

# Words such as "unknown" and "none" are not listed: where they are frequent, they are answers.
_TOKEN = re.compile(r"(?i)#?n[./]? ?a\.?|<na>|nan|\(?null\)?|\\n|undefined|[*?_.-]{2,}|x{3,}|#[a-z/0]+[!?]")
_GENERIC_ANSWER = re.compile(r"(?i)(oth|unknown|no\b|not |none|yes|all|true|false|missing|misc|various).*|n\W?a|.{1,3}")
_PLAIN_NUMBER = re.compile(r"-?\d+")
MIN_PLACEHOLDER_COUNT, MIN_FOREIGN_COUNT, MAX_FOREIGN_TEXTS = 3, 10, 3
MAX_FOREIGN_SHARE, MAX_FOREIGN_ASSOCIATION = 0.05, 0.1
MAX_ZERO_SHARE = 0.1  # more zeros than this mean "none"
MIN_CORRUPTED_SHARE, LOST_PROBABILITY = 0.015, 0.6
MAX_PLACEHOLDER_SHARE = 0.45  # of a column; above it, the placeholder is the column's convention
MAX_ASSOCIATION = 0.5  # above it, another column says where the value does not apply
PLACEHOLDER_PROBABILITY, BLANK_SPELLING_PROBABILITY = 0.9, 0.7
BLANK_REPAIR_SHARE = 0.5  # the cell may have had a real value


def find_placeholders(columns: list[CodedColumn]) -> Iterator[Suspect]:
    foreign_texts = _find_foreign_texts(columns)
    for column in columns:
        candidates = []  # masks of rows, each with the association above which it is a convention
        if column.holds_texts:
            candidates.append((_match_text_placeholders(column), MAX_ASSOCIATION))
            candidates += [(column.codes == code, MAX_FOREIGN_ASSOCIATION) for code in foreign_texts[column]]
        elif column.numbers is not None:
            candidates.append((_match_number_placeholders(column.numbers, column), MAX_ASSOCIATION))
        for is_placeholder, max_association in candidates:
            count = int(is_placeholder.sum())
            if count < MIN_PLACEHOLDER_COUNT or measure_association(is_placeholder, columns, column) > max_association:
                continue
            repair = _choose_repair(column)
            for row in np.flatnonzero(is_placeholder).tolist():
                reason = f"{column.describe_cell(row)}, which looks like a placeholder ({count:,} rows)"
                yield column.build_suspect(row, FindingKind.PLACEHOLDER, PLACEHOLDER_PROBABILITY, reason, *repair)


def _choose_repair(column: CodedColumn) -> tuple[object, float]:
    """Return the value that most of the column holds with its share, or else a blank."""
    counts = column.count_codes()
    share = min(counts.max(initial=0) / max(counts.sum(), 1), MAX_UNCONFIRMED_SHARE)
    return (column.get_value(int(counts.argmax())), share) if share > BLANK_REPAIR_SHARE else (None, BLANK_REPAIR_SHARE)


def _match_number_placeholders(numbers: np.ndarray, column: CodedColumn) -> np.ndarray:
    values = numbers[~np.isnan(numbers)]
    found = find_isolated_placeholders(values, list(get_placeholders(column.column)), MAX_PLACEHOLDER_SHARE)
    return np.isin(numbers, [value for value in found if value or (values == 0).mean() <= MAX_ZERO_SHARE])


def _find_foreign_texts(columns: list[CodedColumn]) -> dict[CodedColumn, list[int]]:
    """Return the codes of the repeated texts that do not belong to their column.

    Those are a number among words, and a text that also recurs among numbers, or in columns with which this one
    shares little else: one is enough for a set of levels, and free text needs two.
    """
    repeated: dict[CodedColumn, dict[str, int]] = {}
    owners = defaultdict(list)
    for column in columns:
        if not column.raw.is_native:
            counts = column.count_codes()
            is_text = np.isnan(column.numbers) if column.numbers is not None else column.codes >= 0
            codes = np.intersect1d(column.codes[is_text], np.flatnonzero(counts >= MIN_FOREIGN_COUNT)).tolist()
            repeated[column] = {text: code for code in codes if (text := column.texts[code])}
            for text in repeated[column]:
                owners[text].append(column)
    foreign_texts = defaultdict(list)
    for column in filter(lambda column: column.holds_texts, repeated):
        counts, own = column.count_codes(), repeated[column]
        has_digit = [any(map(str.isdigit, text or "")) for text in column.texts]
        word_count = sum(counts[code] for code, text in enumerate(column.texts) if any(map(str.isalpha, text or "")))
        is_closed = counts[counts >= MIN_FOREIGN_COUNT].sum() > counts.sum() / 2
        overlaps: Counter[CodedColumn] = Counter()
        for text, code in own.items():
            for other in owners[text]:
                overlaps[other] += counts[code]
        for text, code in own.items():
            if counts[code] > MAX_FOREIGN_SHARE * counts.sum():
                continue
            others = [other for other in owners[text] if overlaps[other] <= 2 * MAX_FOREIGN_SHARE * counts.sum()]
            others = [other for other in others if other is not column]
            is_shared = len(others) > (not is_closed) or any(other.numbers is not None for other in others)
            is_shared &= not _GENERIC_ANSWER.fullmatch(text)
            is_number = _PLAIN_NUMBER.fullmatch(text) and word_count >= (1 - 2 * MAX_FOREIGN_SHARE) * counts.sum()
            if is_shared or (is_number and counts[has_digit].sum() <= 3 * MAX_FOREIGN_SHARE * counts.sum()):
                foreign_texts[column].append(code)
    return defaultdict(list, {key: codes for key, codes in foreign_texts.items() if len(codes) <= MAX_FOREIGN_TEXTS})


def _match_text_placeholders(column: CodedColumn) -> np.ndarray:
    counts, texts = column.count_codes(), [text or "" for text in column.texts]
    is_token = np.array([len(text) < 12 and bool(_TOKEN.fullmatch(text)) for text in texts], bool)
    if is_token.any():
        others = [text for text, count, token in zip(texts, counts, is_token, strict=True) if count and not token]
        # Among codes of two or three letters, NA is Namibia or sodium. Among other symbols, *** is a rating.
        if sum(2 <= len(text) <= 3 and text.isalpha() for text in others) > len(others) / 2:
            is_token &= np.array([not text.isalpha() or text.lower() == "null" for text in texts])
        if "*" in others or counts[is_token].sum() > MAX_PLACEHOLDER_SHARE * counts.sum():
            is_token[:] = False
    return column.find_rows(is_token)


def find_blank_spellings(columns: list[CodedColumn]) -> Iterator[Suspect]:
    """Flag the tokens that stand for a blank among numbers or dates, in a table that mostly leaves such cells empty."""
    rows = {column: np.flatnonzero(column.codes == BLANK) for column in columns}
    texts = {column: column.get_written_texts(rows[column]) for column in columns if len(rows[column])}
    column_counts = Counter(text for written in texts.values() for text in set(written))
    for column, written in texts.items():
        for row, text in zip(rows[column].tolist(), written, strict=True):
            if text and column_counts[text] <= column_counts[""] and column.numbers is not None:
                reason = f"{column.label} is {quote_text(text)}, but the table leaves other cells without a value empty"
                yield column.build_suspect(
                    row, FindingKind.PLACEHOLDER, BLANK_SPELLING_PROBABILITY, reason, None, BLANK_REPAIR_SHARE
                )


def find_lost_values(columns: list[CodedColumn]) -> Iterator[Suspect]:
    """Flag the blanks of a column that is often corrupted in other ways, if they too strike rows at random."""
    for column in columns:
        is_blank, corrupted_count = column.codes == BLANK, int((column.codes == SUSPECT).sum())
        if column.numbers is not None:
            corrupted_count += int((np.isnan(column.numbers) & (column.codes >= 0)).sum())
        count = int(is_blank.sum())
        is_comparable = 0 < count <= 2 * corrupted_count and corrupted_count >= MIN_CORRUPTED_SHARE * len(is_blank)
        if is_comparable and measure_association(is_blank, columns, column) <= MAX_FOREIGN_ASSOCIATION:
            reason = (
                f"{column.label} is blank, as in {count - 1:,} other rows that nothing explains, "
                f"and {corrupted_count:,} more of its cells are corrupted"
            )
            value, share = _choose_repair(column)
            for row in np.flatnonzero(is_blank).tolist():
                yield column.build_suspect(
                    row, FindingKind.BLANK, LOST_PROBABILITY, reason, value, share * (value is not None)
                )
