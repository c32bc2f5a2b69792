"""Hashed features of texts (words, word pairs, character n-grams, numbers), and sparse tables indexed by them."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from zlib import crc32

import numpy as np
from scipy import sparse

from itp.stored import stored

KEY, TOKEN, NGRAM = range(3)  # indices into `HashedTexts.blocks`
MAX_TEXT_LENGTH = 2000  # code points; the remainder of a longer text is ignored
MAX_NUMBERS = 8
CHUNK_LENGTH = 2**16  # code points per batch, so that the working arrays stay in the CPU cache

_SEPARATOR, _LETTER, _DIGIT, _SYMBOL = range(4)
# Scripts written without spaces: Thai and Lao, Myanmar, Khmer, kana, Han. Each character is a word.
_UNSPACED_RANGES = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF))
_NUMBER_PATTERN = re.compile(r"(\d{1,18}(?:,\d{3}(?!\d)){0,5})(?:[.,](\d+))?")
_EMPTY_PLACEHOLDER = "\uffff"  # a noncharacter, tokenized as a symbol
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _select_csr_rows(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `indptr` of the selected `rows`, and the indices of their entries."""
    starts, selected = indptr[rows], np.zeros(len(rows) + 1, np.int64)
    sizes = indptr[rows + 1] - starts
    sizes.cumsum(out=selected[1:])
    return selected, (starts - selected[:-1]).repeat(sizes) + np.arange(selected[-1])


@dataclass
class FeatureSets:
    """One set of hashes per text in CSR layout: text `i` has `hashes[indptr[i] : indptr[i + 1]]`, ascending."""

    indptr: np.ndarray
    hashes: np.ndarray  # uint32

    def take(self, text_indices: np.ndarray) -> "FeatureSets":
        indptr, entries = _select_csr_rows(self.indptr, text_indices)
        return FeatureSets(indptr, self.hashes[entries])

    def select(self, mask: np.ndarray) -> "FeatureSets":
        """Keep the entries of `hashes` where `mask` is true."""
        kept = np.flatnonzero(mask)
        return FeatureSets(np.searchsorted(kept, self.indptr), self.hashes[kept])


@dataclass
class HashedTexts:
    """The features of one text column. They are stored once per distinct text, so slicing rows copies no features."""

    codes: np.ndarray  # (n_rows,) index of each row's distinct text; 0 is an unknown text, which has no features
    blocks: list[FeatureSets]  # KEY: the whole text. TOKEN: words (even hashes), word pairs (odd). NGRAM: 3, 4-grams
    numbers: np.ndarray  # (n_distinct, MAX_NUMBERS) in reading order, padded with NaN
    number_contexts: np.ndarray  # (n_distinct, MAX_NUMBERS, 2) hashes of the characters before and after each number

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row_indices: np.ndarray | slice) -> "HashedTexts":
        return replace(self, codes=self.codes[row_indices])

    def apply_mask(self, row_mask: np.ndarray) -> "HashedTexts":
        """Mark the text of the rows in the boolean `row_mask` as unknown."""
        return replace(self, codes=np.where(row_mask, 0, self.codes))

    def get_features(self, block: int) -> FeatureSets:
        """Return the row-aligned feature sets of `block` (KEY, TOKEN or NGRAM)."""
        return self.blocks[block].take(self.codes)


def hash_texts(texts: Iterable[object]) -> HashedTexts:
    """Featurize a column of texts. An element that is not a `str` is unknown (masked) and has no features.

    An empty string has features of its own, since an empty cell can be informative.
    Case, Latin diacritics and character width affect no hash; punctuation affects only n-grams and the format hash.
    """
    code_by_text: dict[str, int] = {}
    codes = [code_by_text.setdefault(text, len(code_by_text) + 1) if isinstance(text, str) else 0 for text in texts]
    distinct = ["", *(_normalize_text(text) or _EMPTY_PLACEHOLDER for text in code_by_text)]
    chunk_indices = np.cumsum([len(text) + 1 for text in distinct]) // CHUNK_LENGTH
    stops = [*(np.flatnonzero(np.diff(chunk_indices)) + 1), len(distinct)]
    sizes: list[list[np.ndarray]] = [[np.zeros(1, np.int64)] for _ in range(3)]
    hashes: list[list[np.ndarray]] = [[] for _ in range(3)]
    for start, stop in zip([0, *stops], stops, strict=False):
        tokens = _tokenize(distinct[start:stop])
        for block, (word_indices, values) in enumerate(_hash_tokens(tokens)):
            packed = np.sort(tokens.text_indices[word_indices].astype(np.uint64) << np.uint64(32) | values)
            packed = np.concatenate([packed[:1], packed[1:][packed[1:] != packed[:-1]]])
            sizes[block].append(np.bincount((packed >> np.uint64(32)).astype(np.intp), minlength=stop - start))
            hashes[block].append(packed.astype(np.uint32))
    blocks = [FeatureSets(np.cumsum(np.concatenate(s)), np.concatenate(h)) for s, h in zip(sizes, hashes, strict=True)]
    return HashedTexts(np.array(codes, np.int32), blocks, *_parse_numbers(distinct))


@dataclass
class _Tokens:
    code_points: np.ndarray  # the concatenated texts, folded, with 0 for white space
    starts: np.ndarray  # (n_words,) offsets into `code_points`
    stops: np.ndarray
    text_indices: np.ndarray  # (n_words,)
    is_number: np.ndarray  # (n_words,)


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text[:MAX_TEXT_LENGTH]).casefold().strip()


@cache
def _build_character_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the character class and the folded code point of each code point in the Basic Multilingual Plane."""
    class_by_category = {"Nd": _DIGIT, "So": _SYMBOL, "Sc": _SYMBOL}
    class_by_category |= dict.fromkeys(("Lu", "Ll", "Lt", "Lm", "Lo", "Mn", "Mc", "Nl", "No"), _LETTER)
    categories = map(unicodedata.category, map(chr, range(0x10000)))
    classes = np.array([class_by_category.get(category, _SEPARATOR) for category in categories], np.uint8)
    for first, last in _UNSPACED_RANGES:
        script = classes[first : last + 1]
        script[script == _LETTER] = _SYMBOL
    classes[[ord("+"), ord("#"), ord("%"), 0xFFFF]] = _SYMBOL  # 0xFFFF stands for the supplementary planes
    folded = np.arange(0x10000, dtype=np.uint32)
    for code_point in (*range(0xC0, 0x250), *range(0x1E00, 0x1F00)):
        folded[code_point] = ord(unicodedata.normalize("NFD", chr(code_point))[0])
    for code_point in np.flatnonzero(classes == _DIGIT):
        folded[code_point] = ord("0") + unicodedata.digit(chr(code_point))
    folded[: ord(" ") + 1] = 0  # NFKC has mapped the other spaces to U+0020
    return classes, folded


def _tokenize(texts: list[str]) -> _Tokens:
    """Split `texts` into runs of letters, runs of digits and single symbols."""
    class_table, fold_table = _build_character_tables()
    raw = np.frombuffer(f" {' '.join(texts)}   ".encode("utf-32-le", "surrogatepass"), np.uint32)
    classes = class_table.take(raw, mode="clip")
    code_points = np.where(raw > 0xFFFF, raw, fold_table.take(raw, mode="clip"))
    boundaries = np.flatnonzero((classes[1:] != classes[:-1]) | (classes[1:] == _SYMBOL)) + 1
    is_word = classes[boundaries[:-1]] != _SEPARATOR
    starts, stops = boundaries[:-1][is_word], boundaries[1:][is_word]
    text_indices = np.searchsorted(np.cumsum([len(text) + 1 for text in texts]), starts)
    return _Tokens(code_points, starts, stops, text_indices, classes[starts] == _DIGIT)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> np.uint64(31))) * _MULTIPLIER
    return (values ^ (values >> np.uint64(29))) * _MULTIPLIER


def _truncate_hashes(values: np.ndarray) -> np.ndarray:
    return (_mix_bits(values) >> np.uint64(32)).astype(np.uint32)


def _hash_runs(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return one order-sensitive 64-bit hash for each run of `values`; run `i` begins at `offsets[i]`."""
    positions = np.arange(len(values)) - np.repeat(offsets, np.diff(offsets, append=len(values)))
    return np.add.reduceat(_mix_bits(values + (positions.astype(np.uint64) << np.uint64(21))), offsets)


def _hash_tokens(tokens: _Tokens) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each block, the word index and the uint32 hash of every feature occurrence."""
    code_points = tokens.code_points.astype(np.uint64)
    lengths = tokens.stops - tokens.starts
    offsets = np.cumsum(lengths) - lengths
    positions = np.repeat(tokens.starts - offsets, lengths) + np.arange(lengths.sum())
    words = _hash_runs(code_points[positions], offsets)
    word_indices = np.arange(len(words))
    first = np.flatnonzero(np.diff(tokens.text_indices, prepend=-1))
    last = np.flatnonzero(np.diff(tokens.text_indices, append=-1))

    # Pairs include (start of text, word) and (word, end of text). A number also emits its length and leading digit.
    previous = np.roll(words, 1)
    previous[first] = 1
    numbers = np.flatnonzero(tokens.is_number)
    magnitudes = lengths[numbers].astype(np.uint64) << np.uint64(8) | code_points[tokens.starts[numbers]]
    # The format of a text, such as 9-9/a, is the class of each word and the punctuation that follows it.
    is_adjacent = tokens.stops == np.roll(tokens.starts, -1)
    formats = _hash_runs(code_points[tokens.stops] * ~is_adjacent * np.uint64(2) + tokens.is_number, first)
    pairs = np.concatenate([_mix_bits(previous) + words, _mix_bits(words[last]), magnitudes, formats])
    token_hashes = np.concatenate([_truncate_hashes(words) & ~np.uint32(1), _truncate_hashes(pairs) | np.uint32(1)])

    # The second character of an n-gram belongs to a word, and only its first and last may be white space.
    character_words = np.repeat(word_indices, lengths)
    shift = np.uint64(21)
    trigrams = (code_points[positions - 1] << shift | code_points[positions]) << shift | code_points[positions + 1]
    has_next = np.flatnonzero(code_points[positions + 1])
    fourgrams = trigrams[has_next] * _MULTIPLIER + code_points[positions[has_next] + 2]
    ngram_hashes = _truncate_hashes(np.concatenate([trigrams, fourgrams]))
    return [
        (first, _truncate_hashes(_hash_runs(words, first))),
        (np.concatenate([word_indices, word_indices, last, numbers, first]), token_hashes),
        (np.concatenate([character_words, character_words[has_next]]), ngram_hashes),
    ]


def _parse_numbers(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Parse the first MAX_NUMBERS numbers of each text. A comma before exactly three digits separates thousands."""
    numbers = np.full((len(texts), MAX_NUMBERS), np.nan)
    contexts = np.zeros((len(texts), MAX_NUMBERS, 2), np.uint32)
    for text_index, text in enumerate(texts):
        for slot, match in enumerate(islice(_NUMBER_PATTERN.finditer(text), MAX_NUMBERS)):
            start, stop = match.span()
            before, after = text[max(start - 3, 0) : start], text[stop : stop + 3]
            sign = "-" if before.endswith(("-", "\N{MINUS SIGN}")) and not before[-2:-1].isalnum() else ""
            numbers[text_index, slot] = float(f"{sign}{match[1].replace(',', '')}.{match[2] or 0}")
            contexts[text_index, slot, 0] = crc32(before.encode("utf-8", "replace"), 1)
            contexts[text_index, slot, 1] = crc32(after.encode("utf-8", "replace"), 2)
    return numbers, contexts


@dataclass(frozen=True)
class StorageLimits:
    """Limits on the fitted state for one target. The defaults suit a model that may be saved."""

    min_support: int = 2  # a feature that occurs in fewer training rows is dropped
    max_features: int = 150_000  # vocabulary of the linear model, over all sources
    max_weights: int = 250_000  # nonzero weights of the linear model
    max_counts: int = 100_000  # entries of the token tables, and of the key tables, over all sources


SAVED_LIMITS = StorageLimits()
IN_MEMORY_LIMITS = StorageLimits(min_support=1, max_features=600_000, max_weights=1_000_000, max_counts=2_000_000)


@stored("features.sparse_matrix")
@dataclass
class SparseMatrix:
    """A float32 CSR matrix as plain arrays."""

    values: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    column_count: int

    @staticmethod
    def from_csr(matrix: sparse.csr_array) -> "SparseMatrix":
        indices, indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
        return SparseMatrix(matrix.data.astype(np.float32), indices, indptr, int(matrix.shape[1]))

    def to_csr(self) -> sparse.csr_array:
        shape = (len(self.indptr) - 1, self.column_count)
        return sparse.csr_array((self.values, self.indices, self.indptr), shape=shape)

    def sum_weighted_rows(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted sum of `rows` as (1, column_count), skipping -1.

        This serves a single text on each keystroke, where scipy's constructors would take most of the time.
        """
        rows, weights = rows[rows >= 0], weights[rows >= 0]
        if not len(rows):
            return np.zeros((1, self.column_count), np.float32)
        indptr, entries = _select_csr_rows(self.indptr, rows)
        products = self.values[entries] * weights.repeat(indptr[1:] - indptr[:-1])
        return np.bincount(self.indices[entries], products, self.column_count).astype(np.float32)[None]


@stored("features.feature_table")
@dataclass
class FeatureTable:
    """One sparse row of values for each hash."""

    hashes: np.ndarray  # ascending
    rows: SparseMatrix

    @staticmethod
    def from_csr(hashes: np.ndarray, matrix: sparse.csr_array) -> "FeatureTable":
        """Build the table from the nonzero rows of `matrix`, (len(hashes), n_columns)."""
        matrix.eliminate_zeros()
        kept = np.flatnonzero(np.diff(matrix.indptr))
        return FeatureTable(hashes[kept], SparseMatrix.from_csr(matrix[kept]))

    def sum_rows(self, features: FeatureSets) -> sparse.csr_array | np.ndarray:
        """Return the sum of the rows of each text's features, (n_texts, n_columns). It is dense for one text."""
        if len(features.indptr) == 2:
            rows = find_hashes(self.hashes, features.hashes)
            return self.rows.sum_weighted_rows(rows, np.ones(len(rows), np.float32))
        return build_indicators(features, self.hashes) @ self.rows.to_csr()


def find_hashes(vocabulary: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the index of each of `hashes` in the ascending `vocabulary`, or -1 where it is absent."""
    if not len(vocabulary) or not hashes.size:
        return np.full(hashes.shape, -1)
    indices = vocabulary.searchsorted(hashes)
    return np.where(vocabulary.take(indices, mode="clip") == hashes, indices, -1)


def build_csr(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, column_count: int) -> sparse.csr_array:
    """Build a float32 CSR matrix without the entries whose column index is -1."""
    kept = np.flatnonzero(indices >= 0)
    arrays = values[kept].astype(np.float32), indices[kept].astype(np.int32), kept.searchsorted(indptr).astype(np.int32)
    return sparse.csr_array(arrays, shape=(len(indptr) - 1, column_count))


def build_indicators(features: FeatureSets, vocabulary: np.ndarray) -> sparse.csr_array:
    """Return the binary matrix (n_texts, len(vocabulary)) of the features that each text has."""
    indices = find_hashes(vocabulary, features.hashes)
    return build_csr(features.indptr, indices, np.ones(len(indices), np.float32), len(vocabulary))


def encode_one_hot(labels: np.ndarray, level_count: int) -> sparse.csr_array:
    """Return the indicator matrix (len(labels), level_count); the row of the label -1 is zero."""
    return build_csr(np.arange(len(labels) + 1), labels, np.ones(len(labels), np.float32), level_count)


def select_largest(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return a mask of at most `max_count` of the largest positive `values`; ties at the threshold are dropped."""
    if values.size <= max_count:
        return values > 0
    return values > max(np.partition(values, -max_count - 1, axis=None)[-max_count - 1], 0)
