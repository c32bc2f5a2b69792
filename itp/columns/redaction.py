"""Detect personal data and remove it from a schema, so that a model which is fitted with it can be saved."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from itp.columns.encoding import CategoryColumn, Column, Kind
from itp.columns.identifiers import get_min_digits_for_name, has_quantity_name, split_name_words
from itp.columns.inference import LOW_CARDINALITY, OpenCategoryColumn
from itp.columns.schema import Schema
from itp.columns.series import to_level
from itp.stored import stored

MIN_RETAINED_CELL_FRACTION = 0.4  # a category that retains less is redacted as a whole
COMMON_FRACTION = 0.05
# A row of so few values recurs by chance, as ("no", blank) does for a question and its follow-up.
MAX_NARROW_ROW_VALUES = 3
MIN_COMMON_ROW_COPIES, DOMINANT_FRACTION = 10, 0.2
COLUMN_BLOCK_SIZE = 16
MIN_IDENTIFIER_DIGITS, MAX_IDENTIFIER_DIGITS = 9, 19  # from a national id to the longest card number
SENTENCE_WORD_COUNT, PARAGRAPH_WORD_COUNT = 5, 15
_FREE_TEXT_WORD = re.compile(r"(note|comment|remark|memo|message|feedback|narrative|address|street|freetext)s?")

_IDENTIFIER_TEXT = re.compile(
    r"[\w.+-]@[\w-]+\.\w"  # e-mail address
    r"|(?:\d[ ().\-/]{0,3}){8}\d"  # nine or more digits, grouped in any way
    r"|\+\d(?:[ ().\-]{0,2}\d){6}|^\d{3}-\d{4}$"  # short phone numbers
    r"|\b[A-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]\b|\b\d{8}-?[A-Z]\b"  # British and Spanish national ids
    r"|\b[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){3}"  # IBAN
)
# Dates, ranges such as "10000-19999" and decimals also have many digits.
_NON_IDENTIFIER_DIGITS = re.compile(
    r"(?<![\d./-])(?:(?:19|20)\d\d[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:19|20)\d\d"
    r"|\d[\d .]*(?:00|01) ?- ?\d[\d .]*(?:00|99)|\d+\.\d+)(?![\d.])"
)
_CJK_SENTENCE = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff\u3001\uff0c]{15}")


@stored("columns.redacted_column")
@dataclass(repr=False)
class RedactedColumn(Column):
    """A column of kind "id" or "text" that would be modelled if it held no personal data."""


class InferredKind(str):
    """A value of `kinds` that itp chose. Unlike a user's, it does not exempt the column from redaction."""


def get_explicit_kinds(schema: Schema, kinds: Mapping[Any, Any] | None) -> dict[str | int, Any]:
    """The entries of `kinds` that the user gave, by schema column name, in types that a model file can hold."""
    return {
        schema.get_column(name).name: str(kind) if isinstance(kind, str) else [to_level(level) for level in kind]
        for name, kind in (kinds or {}).items()
        if kind is not None and not isinstance(kind, InferredKind)
    }


def export_column_settings(schema: Schema, kinds: Mapping[Any, Any] | None) -> dict[str, Any]:
    """The `kinds` and `missing` settings of a fit, for its model file. Those that are empty are omitted."""
    missing = {column.name: list(column.missing) for column in schema.columns if column.missing}
    settings: dict[str, Any] = {"kinds": get_explicit_kinds(schema, kinds), "missing": missing}
    return {name: value for name, value in settings.items() if value}


def redact_schema(schema: Schema, values: np.ndarray, kinds: Mapping[Any, Any] | None) -> Schema:
    """`schema` without identifier columns, free text, and levels that only copies of one row support.

    `values` is (n_rows, n_modelled_columns), encoded by `schema`; a label may follow as a further column.
    Columns that the user listed in `kinds` are unchanged.
    """
    exempt_names = get_explicit_kinds(schema, kinds)
    redacted = {
        column.name: _redact_column(column, values, column_index)
        for column_index, column in enumerate(schema.modelled)
        if column.name not in exempt_names
    }
    return Schema([redacted.get(column.name, column) for column in schema.columns], is_redacted=True)


def find_supported_values(values: np.ndarray, column_index: int) -> np.ndarray:
    """The sorted distinct values of one column of `values` (n_rows, n_columns) that two different rows hold.

    Rows differ if some column has a different value in each, so a copy with other gaps is still a copy.
    A row that makes up a large fraction of the table is a common combination, not a record, and supports its values.
    """
    row_indices = np.flatnonzero(~np.isnan(values[:, column_index]))
    row_indices = row_indices[values[row_indices, column_index].argsort()]
    distinct, counts = np.unique(values[row_indices, column_index], return_counts=True)
    is_supported, value_counts = np.zeros(len(distinct), bool), np.zeros(len(distinct), int)
    for start in range(0, values.shape[1], COLUMN_BLOCK_SIZE):
        is_pending = ~is_supported & (counts > 1)
        if not is_pending.any():
            break
        block = values[row_indices[is_pending.repeat(counts)], start : start + COLUMN_BLOCK_SIZE]
        offsets = counts[is_pending].cumsum() - counts[is_pending]
        minimum, maximum = np.fmin.reduceat(block, offsets), np.fmax.reduceat(block, offsets)
        is_supported[is_pending] = (minimum < maximum).any(1)
        value_counts[is_pending] += (~np.isnan(minimum)).sum(1)
    fractions, is_narrow = counts / max(len(row_indices), 1), value_counts <= MAX_NARROW_ROW_VALUES
    is_supported |= (counts >= MIN_COMMON_ROW_COPIES) & (
        fractions >= np.where(is_narrow, COMMON_FRACTION, DOMINANT_FRACTION)
    )
    is_supported |= (counts > 1) & is_narrow & (fractions >= DOMINANT_FRACTION)
    return distinct[is_supported]


def _redact_column(column: Column, values: np.ndarray, column_index: int) -> Column:
    column_values = values[:, column_index]
    column_values = column_values[~np.isnan(column_values)]
    if not isinstance(column, CategoryColumn):
        is_identifier = column.kind == "number" and is_identifier_number_column(column.name, np.unique(column_values))
        return _make_redacted_column(column, "id") if is_identifier else column
    texts = [str(level) for level in column.levels]
    if is_identifier_text_column(column.name, texts):
        return _make_redacted_column(column, "id")
    if is_free_text_column(column.name, texts):
        return _make_redacted_column(column, "text")
    if isinstance(column, OpenCategoryColumn):  # without its levels of one row, it would be overconfident
        return Column(column.name, "text", dtype=column.dtype, missing=column.missing)
    if column.kind == "ordinal":  # its levels are a declared scale, which does not come from the rows
        return column
    counts = np.bincount(column_values.astype(int), minlength=column.level_count)
    is_common = counts >= COMMON_FRACTION * counts.sum()
    retained_indices = [
        index
        for index in find_supported_values(values, column_index).astype(int).tolist()
        if not contains_identifier(texts[index]) and (is_common[index] or not is_paragraph(texts[index]))
    ]
    if not retained_indices or counts[retained_indices].sum() < MIN_RETAINED_CELL_FRACTION * counts.sum():
        return _make_redacted_column(column, "text")
    levels = [column.levels[index] for index in retained_indices]
    # A pandas dtype also lists categories that no row holds, such as those of rows that were filtered out.
    categories = list(filter(set(levels).__contains__, column.categories))
    return replace(column, level_count=len(levels), levels=levels, categories=categories)


def _make_redacted_column(column: Column, kind: Kind) -> RedactedColumn:
    return RedactedColumn(column.name, kind, dtype=column.dtype, missing=column.missing)


def contains_identifier(text: str) -> bool:
    """Whether `text` contains an e-mail address, or a phone, national id, card or account number."""
    return bool(_IDENTIFIER_TEXT.search(text) and _IDENTIFIER_TEXT.search(_NON_IDENTIFIER_DIGITS.sub("_", text)))


def remove_identifiers(text: str) -> str:
    """If `text` contains an identifier, return it without the words that have a digit or an "@"."""
    return " ".join(w for w in text.split() if not re.search(r"[\d@]", w)) if contains_identifier(text) else text


def is_identifier_text_column(name: object, texts: Sequence[str]) -> bool:
    """Whether the distinct `texts` of column `name` are personal identifiers."""
    min_digits = get_min_digits_for_name(name)
    matches = sum(
        contains_identifier(text) or bool(min_digits and ("@" in text or sum(map(str.isdigit, text)) >= min_digits))
        for text in texts
    )
    return 2 * matches >= len(texts) and not has_quantity_name(name)


def is_identifier_number_column(name: object, values: np.ndarray) -> bool:
    """Whether the distinct finite `values` of column `name` are personal identifiers."""
    if not len(values) or has_quantity_name(name) or np.mean((values == np.rint(values)) & (values >= 0)) < 0.9:
        return False
    digit_counts = np.log10(np.maximum(values, 1)).astype(int) + 1
    typical_digit_count = int(np.median(digit_counts))
    if 0 < get_min_digits_for_name(name) <= typical_digit_count:
        return True
    # Unlike a quantity, an identifier has a fixed length (less its leading zeros) and is not rounded.
    return bool(
        len(values) >= 3
        and MIN_IDENTIFIER_DIGITS <= typical_digit_count <= MAX_IDENTIFIER_DIGITS
        and (np.mean(digit_counts == typical_digit_count) >= 0.75 or typical_digit_count in (15, 16))
        and np.mean(digit_counts > typical_digit_count + (typical_digit_count == 15)) <= 0.02
        and (typical_digit_count > 15 or np.mean(values % 100 == 0) < 0.5)
        and not _are_timestamps(values, typical_digit_count)
    )


def is_free_text_column(name: object, texts: Sequence[str]) -> bool:
    """Whether the distinct `texts` of column `name` are prose. A short list of long labels is not."""
    has_many_levels = len(texts) > LOW_CARDINALITY
    if any(map(_FREE_TEXT_WORD.fullmatch, split_name_words(name)[-1:])):
        return has_many_levels or 2 * sum(len(text.split()) >= 3 for text in texts) >= len(texts)
    return has_many_levels and 2 * sum(map(_is_sentence, texts)) >= len(texts)


def is_paragraph(text: str) -> bool:
    """Whether `text` has too many words to be a label."""
    return len(text.split()) >= PARAGRAPH_WORD_COUNT


def _is_sentence(text: str) -> bool:
    """Product and place names can be as long as a sentence, but most of their words are capitalised."""
    words = text.split()
    is_lowercase_prose = len(words) >= SENTENCE_WORD_COUNT and sum(word[0].islower() for word in words) >= 3
    return is_lowercase_prose or len(words) >= 2 * SENTENCE_WORD_COUNT or bool(_CJK_SENTENCE.search(text))


def _are_timestamps(values: np.ndarray, digit_count: int) -> bool:
    """Whether `values` are Unix times from 2001 to 2033 in any unit, or YYYYMMDDhhmm[ss]."""
    leading = values / 10.0 ** (digit_count - 1)
    is_unix_time = digit_count in (10, 13, 16, 19) and np.all((leading >= 1) & (leading < 2))
    return bool(is_unix_time or (digit_count in (10, 12, 14) and np.all((leading >= 1.9) & (leading < 2.1))))
