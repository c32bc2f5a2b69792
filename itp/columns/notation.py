"""The `Notation` interface, missing-value tokens, and Arrow string helpers for parsing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itp.errors import InputError

# A list, a NumPy array, a pandas series or an Arrow array of str. None and NaN count as "".
Texts: TypeAlias = Sequence[str] | Any

MAX_UNPARSED_FRACTION = 0.1
_MISSING_TOKEN_PATTERN = (
    r"(?i)^(|[-\x{2013}\x{2014}\x{2212}*._?]+"
    r"|#?n[./]? ?a\.?|<na>|nan|nat|null|\(null\)|\\n|none|nil|missing|unknown|\(blank\)"
    r"|n[./]d\.?|not available|not applicable|no data|[$€£] ?-+|-+ ?[$€£])$"
)


class AmbiguousNotationError(InputError):
    """Two notations parse the column equally well, and give different values."""


class Notation(ABC):
    """The text format of a column's numbers or dates."""

    kind: ClassVar[Literal["number", "date"]]

    @abstractmethod
    def parse(self, texts: Texts) -> np.ndarray:
        """Parse each text to a float64 (seconds since 1970 for a date), or NaN on failure."""

    @abstractmethod
    def format(self, value: float) -> str:
        """Format `value` in this notation. NaN gives ""."""

    def is_blank(self, texts: Texts) -> np.ndarray:
        """Return the mask of texts that mean "no value" in a number or date column."""
        return find_missing_tokens(strip_texts(texts))


def strip_texts(texts: Texts) -> pa.Array:
    """Return `texts` as one Arrow array, with whitespace trimmed and nulls replaced by ""."""
    array = texts if isinstance(texts, pa.Array | pa.ChunkedArray) else pa.array(texts, from_pandas=True)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    array = array.cast(pa.large_string()).fill_null("")
    # As int8, all whitespace is at most 32, because the bytes of non-ASCII characters are negative.
    return array if get_text_bytes(array).view(np.int8).min(initial=127) > 32 else pc.utf8_trim_whitespace(array)


def match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return the mask of texts that contain a match of the regular expression `pattern`."""
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def find_missing_tokens(texts: pa.Array) -> np.ndarray:
    """Return the mask of stripped `texts` that are empty or a missing-value token such as "n/a"."""
    blank = find_empty_texts(texts)
    if (candidates := ~(blank | _match_last_digit(texts))).any():
        words = texts.filter(candidates).dictionary_encode()
        blank[candidates] = match_pattern(words.dictionary, _MISSING_TOKEN_PATTERN)[words.indices.to_numpy()]
    return blank


def drop_missing_tokens(texts: pa.Array) -> pa.Array:
    """Return the stripped `texts` that are not `find_missing_tokens`."""
    if not (is_missing := find_missing_tokens(texts)).any():
        return texts
    offsets, data = get_string_buffers(texts)
    missing_indices = np.flatnonzero(is_missing)
    if (offsets[missing_indices + 1] > offsets[missing_indices]).any():
        return texts.filter(~is_missing)
    offsets = offsets[np.append(True, ~is_missing)]  # empty texts occupy no data, so the data need not be copied
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def find_empty_texts(texts: pa.Array) -> np.ndarray:
    offsets = get_string_buffers(texts)[0]
    return offsets[1:] == offsets[:-1]


def ends_in_digit(texts: pa.Array) -> np.ndarray:
    """Return the mask of texts that end in an ASCII digit: a fast filter before a regular expression."""
    return _match_last_digit(texts) & ~find_empty_texts(texts)


def _match_last_digit(texts: pa.Array) -> np.ndarray:
    """`ends_in_digit`, with an arbitrary result for an empty text."""
    offsets, data = get_string_buffers(texts)
    codes = data[offsets[0] : offsets[-1]]
    if codes.min(initial=255) >= ord("0") and codes.max(initial=0) <= ord("9"):
        return np.ones(len(texts), bool)
    return take_bytes(data, offsets[1:] - 1) - np.uint8(ord("0")) < 10


def may_have_digits(texts: pa.Array) -> bool:
    """Return False if all texts are ASCII without a digit. Other characters may be full-width digits."""
    codes = get_text_bytes(texts)
    parts = codes[:1000], codes[1000:]  # the first part settles a column of numbers
    return any((part - np.uint8(ord("0")) < 10).any() or part.max(initial=0) > 127 for part in parts)


def keep_texts(texts: pa.Array, is_kept: np.ndarray) -> pa.Array:
    """Return `texts` with nulls in place of the others, without copying them."""
    buffers = (*get_string_buffers(texts), np.packbits(is_kept, bitorder="little"))
    return pa.LargeStringArray.from_buffers(len(texts), *map(pa.py_buffer, buffers))


def take_bytes(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return `data[offsets]`, with an arbitrary byte for an offset that is out of range."""
    return data.take(offsets, mode="clip") if len(data) else np.zeros(len(offsets), np.uint8)


def get_text_bytes(texts: pa.Array) -> np.ndarray:
    """Return the UTF-8 bytes of all texts, concatenated."""
    offsets, data = get_string_buffers(texts)
    return data[offsets[0] : offsets[-1]]


def get_string_buffers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and the UTF-8 data. Text i is `data[offsets[i] : offsets[i + 1]]`."""
    texts = texts.cast(pa.large_string())
    _, offsets, data = texts.buffers()
    return np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset), np.frombuffer(data or b"", np.uint8)


def cast_texts(texts: pa.Array, is_selected: np.ndarray, arrow_type: pa.DataType) -> np.ndarray:
    """Cast the selected texts to float64 or to a timestamp's count, and give NaN for the others.

    Raises `ArrowInvalid` if one selected text is invalid.
    """
    parsed = keep_texts(texts, is_selected).cast(arrow_type)
    dtype = np.float64 if arrow_type == pa.float64() else np.int64
    values = np.frombuffer(parsed.buffers()[1] or bytearray(), dtype, len(texts)).astype(np.float64, copy=False)
    values[~is_selected] = np.nan
    return values


def sample_texts(texts: pa.Array, size: int) -> pa.Array:
    """Return a deterministic random sample of at most `size` texts, in their original order."""
    if len(texts) <= size:
        return texts
    # A fixed stride could miss values in a periodic column.
    return texts.take(np.sort(np.random.default_rng(0).choice(len(texts), size, replace=False)))


def is_mostly_parsed(parsed_count: int, total_count: int) -> bool:
    """Return whether the unparsed cells are few enough to be errors. One is allowed among five or more."""
    return parsed_count > 0 and total_count - parsed_count <= max(
        MAX_UNPARSED_FRACTION * total_count, 1 if total_count >= 5 else 0
    )
