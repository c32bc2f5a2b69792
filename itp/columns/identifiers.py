"""Recognise row identifiers and account numbers from a column's name and values."""

import re

import numpy as np

_ID_WORDS = {"id", "ids", "pid", "uid", "uuid", "guid", "identifier", "sku", "isbn", "ssn", "rowid", "pk"}
_ID_NAMES = {"index", "idx", "row", "#", "serial"}
_ID_SUFFIXES = {"no", "nr", "num", "number", "code", "key", "ref", "serial", "phone"}
_COMPOUND_ID_PATTERN = re.compile(
    r"(account|case|client|customer|cust|emp|employee|item|order|passenger|patient|person|product|record|sample"
    r"|session|student|subject|transaction|user)id"
)
_MEASUREMENT_PATTERN = re.compile(
    r"(year|yr|month|week|day|hour|minute|second|time|timestamp|date|age|rank|price|cost|amount|total|count|score"
    r"|size|area|length|width|height|weight|depth|distance|dose|temperature|quantity|qty)s?"
)
MIN_DIGITS_IF_NAMED, MIN_DIGITS_IF_NUMBERED = 6, 4  # for names such as "phone", and such as "card number"
MIN_UNNAMED_ACCOUNT_COUNT = 50  # values, where only their fixed length marks them as account numbers

_IDENTIFIER_WORD = re.compile(
    r"(tele|cell|home|work|mobile)?phone|tel|telefone?|tel[eé]fono|téléphone|mobile?|cell|fax|msisdn|whatsapp|contact"
    r"|e?mail|ssn|ssid|sin|nino?|nir|nhs|mrn|i?tin|ein|bsn|cpf|dni|nif|pesel|aadhaa?r|passport|licen[cs]e"
    r"|(socialsecurity|national|tax|nationalinsurance)(id|no|number)|socialsecurity"
    r"|iban|bban|(bank)?(account|acct?)|konto|(credit|debit)?card|cc|pan"
)
_ACCOUNT_WORD = re.compile(
    r"account|acct?|customer|client|member|policy|contract|invoice|ticket|reference|serial|compte|cuenta"
    r"|\w*nummer|\w+nr|(cust|customer|client|emp|employee|member|policy|invoice|order)(no|num|number)"
)
_NUMBER_SUFFIX = re.compile(r"(number|num|nbr|nr|no|id|#|last|digits)$")
_QUANTITY_WORD = re.compile(
    r"(balance|limit|revenue|sale|income|salary|value|cap|population|gdp|byte|volume|asset|debt|budget|spend|bill|fee"
    r"|view|user|payment|ean|upc|gtin|barcode|isbn|sku)s?"
)


def is_id_number(name: object, values: np.ndarray, row_count: int) -> bool:
    """Return whether the finite `values`, from a column of `row_count` rows, are row identifiers."""
    if len(values) < 3 or not (values == np.rint(values)).all():
        return False
    distinct = np.unique(values)
    if len(distinct) < 0.9 * len(values) or distinct[0] < 0:
        return False
    words = split_name_words(name)
    if _has_id_word(words) or (words and words[-1] in _ID_SUFFIXES and len(values) >= 30):
        return True
    if any(map(_MEASUREMENT_PATTERN.fullmatch, words)) or (distinct[0] >= 1500 and distinct[-1] <= 2200):
        return False
    duplicate_count = len(values) - len(distinct)
    if not duplicate_count and len(values) >= 10 and distinct[0] <= 1 and distinct[-1] <= row_count:
        return True
    # Random measurements give about one duplicate per two consecutive pairs. A counter gives none.
    consecutive_count = int((np.diff(distinct) == 1).sum())
    return consecutive_count >= 24 and duplicate_count <= 0.05 * consecutive_count


def is_id_text(name: object, texts: list[str], counts: np.ndarray) -> bool:
    """Return whether near-unique `texts` are codes rather than names or prose."""
    if len(texts) < 0.9 * counts.sum():
        return False
    words = split_name_words(name)
    if _has_id_word(words) or (words and words[-1] in _ID_SUFFIXES):
        return True
    sample = texts[:: len(texts) // 200 + 1]
    code_count = sum(bool(re.fullmatch(r"(?=.*\d)[\w./:#+-]{1,40}", text.strip())) for text in sample)
    return code_count >= 0.9 * len(sample)


def is_id_name(name: object) -> bool:
    return _has_id_word(split_name_words(name))


def split_name_words(name: object) -> list[str]:
    """Split a column name into lowercase words at non-letters and camel-case boundaries."""
    return re.findall(r"[^\W\d_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).casefold())


def _has_id_word(words: list[str]) -> bool:
    if not words:
        return False
    joined = "".join(words)
    return bool({words[0], words[-1]} & _ID_WORDS or joined in _ID_NAMES or _COMPOUND_ID_PATTERN.fullmatch(joined))


def is_account_number_column(name: object, values: np.ndarray) -> bool:
    """Whether the finite `values` of column `name` are near-unique account numbers, which cannot be predicted."""
    if len(values) < 3 or values.min() < 0 or (values != np.rint(values)).any() or has_quantity_name(name):
        return False
    digit_count = len(f"{values.max():.0f}")
    if digit_count < MIN_DIGITS_IF_NUMBERED or len(np.unique(values)) < 0.9 * len(values):
        return False
    if np.mean(values % 10 == 0) > 0.5 + 1 / len(values):  # rounded amounts
        return False
    lower_bound = 10.0 ** (digit_count - 1)
    has_fixed_length = values.min() >= lower_bound
    if 0 < get_min_digits_for_name(name) <= digit_count:
        return True
    if has_fixed_length and any(map(_ACCOUNT_WORD.fullmatch, split_name_words(name)[-1:])):
        return True
    # A quantity that fills a whole decade also has values outside it.
    has_enough_evidence = len(values) >= MIN_UNNAMED_ACCOUNT_COUNT and digit_count > MIN_DIGITS_IF_NAMED
    return bool(has_fixed_length and has_enough_evidence and np.ptp(values) > 8 * lower_bound)


def get_min_digits_for_name(name: object) -> int:
    """The digit count from which a value of column `name` is an identifier; 0 if `name` suggests none."""
    words = split_name_words(name)
    joined = "".join(words)
    stems = {*words, joined, *(_NUMBER_SUFFIX.sub("", word) for word in (*words, joined))}
    if not any(map(_IDENTIFIER_WORD.fullmatch, stems)):
        return 0
    return MIN_DIGITS_IF_NUMBERED if _NUMBER_SUFFIX.search(joined) else MIN_DIGITS_IF_NAMED


def has_quantity_name(name: object) -> bool:
    """Whether the last word of `name` is a quantity ("account_balance") or a product code."""
    return any(
        _MEASUREMENT_PATTERN.fullmatch(word) or _QUANTITY_WORD.fullmatch(word) for word in split_name_words(name)[-1:]
    )
