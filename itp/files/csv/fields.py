"""Index the byte range of each field in delimited text, to read columns in bulk and edit fields in place."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itp.columns.notation import strip_texts
from itp.errors import ErrorCode, InputError

QUOTE, LF, CR = b'"\n\r'
_LOOKAHEAD_LINES = 5
_CACHE_BLOCK_BYTES = 2**18  # temporary arrays of such a block fit in the CPU cache
_LINE = re.compile(rb"([^\r\n]+)[\r\n]*")
_NUMERIC = re.compile(rb'[ "]*[-+$]?\d[-\d.,:/% ]*"?')
_IS_SPACE = np.isin(np.arange(256), list(b" \t\n\r\v\f"))
_EMPTY_BINARY = pa.scalar(b"", pa.large_binary())


@dataclass(frozen=True)
class FieldSyntax:
    """The rules by which a file's lines split into fields."""

    delimiter: str
    field_count: int = 0  # of a typical line; 0 if the file has one column
    backslash_escapes: bool = False  # a quote inside a quoted field is \" instead of ""
    aligned: bool = False  # a run of spaces is one delimiter


def find_line_ends(text: bytes) -> np.ndarray:
    """Return the mask, (len(text),), of bytes that end a line. That of a CRLF is the LF."""
    codes = np.frombuffer(text, np.uint8)
    ends = codes == LF
    if b"\r" in text:
        ends |= (codes == CR) & ~np.append(ends[1:], False)
    return ends


def _make_unclosed_quote_error(line: int) -> InputError:
    return InputError(
        f'line {line} opens a quote (") that is not closed. Correct that line.', code=ErrorCode.UNREADABLE_FILE
    )


class QuoteSummary(NamedTuple):
    is_balanced: bool
    encloses_line_end: bool


def scan_standard_quotes(text: bytes, syntax: FieldSyntax, *, is_complete: bool) -> QuoteSummary | None:
    """Describe the quotes, or return None unless each opens a field, closes one or is doubled, as in RFC 4180."""
    codes, is_open, encloses_line_end = np.frombuffer(text, np.uint8), False, False
    for start in range(0, len(codes), _CACHE_BLOCK_BYTES):
        size = min(_CACHE_BLOCK_BYTES, len(text) - start)
        # The block with one byte on each side. The ends of the text count as line ends.
        padded = np.frombuffer(b"\n" * (not start) + text[max(start - 1, 0) : start + size + 1] + b"\n", np.uint8)
        is_quote, is_line_end = padded == QUOTE, (padded == LF) | (padded == CR)
        is_content = ~(is_quote | is_line_end | (padded == ord(syntax.delimiter)))
        quotes, follows_content, precedes_content, line_ends = (
            _pack_bits(mask[:size]) for mask in (is_quote[1:], is_content, is_content[2:], is_line_end[1:])
        )
        inside = _accumulate_parity(quotes, is_open)  # includes an opening quote, but not a closing one
        if (quotes & (inside & follows_content | ~inside & precedes_content)).any():
            return None
        is_open, encloses_line_end = bool(inside[-1] >> 63), encloses_line_end or bool((inside & line_ends).any())
    spans = _find_wide_spans(text, np.flatnonzero(codes == QUOTE), syntax) if encloses_line_end else ()
    if any(_is_lone_quote(text, start, stop, syntax, is_complete) for start, stop in spans):
        return None
    return QuoteSummary(not is_open, encloses_line_end)


def _pack_bits(mask: np.ndarray) -> np.ndarray:
    """Return `mask` as 64-bit words, lowest bit first, padded with zeros."""
    packed = np.packbits(mask, bitorder="little")
    return np.concatenate([packed, np.zeros(-len(packed) % 8, np.uint8)]).view("<u8")


def _accumulate_parity(words: np.ndarray, initial: bool) -> np.ndarray:
    """Return the running exclusive or of `initial` and the bits of `words`."""
    for shift in (1, 2, 4, 8, 16, 32):
        words = words ^ (words << shift)
    last_bits = words >> 63
    return words ^ -(np.bitwise_xor.accumulate(last_bits) ^ last_bits ^ initial)  # -1 has every bit set


def find_quote_edges(text: bytes, syntax: FieldSyntax, line_offset: int, *, is_complete: bool) -> np.ndarray:
    """Return the offsets at which quoted fields open and close, alternately. The last may stay open.

    If `is_complete` is false, more lines follow, and a quote whose role depends on them stays open.
    """
    if syntax.backslash_escapes:
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    delimiter = syntax.delimiter.encode()
    if scan_standard_quotes(text, syntax, is_complete=is_complete) is not None:
        return np.flatnonzero(np.frombuffer(text, np.uint8) == QUOTE)
    # Some quotes are plain characters (a 5" nail), so only one at the start of a field opens a quoted field.
    boundary, padding = re.escape(delimiter) + rb"\r\n", b"" if delimiter == b" " else b" *"
    field = re.compile(rb'(?<![^%s])%s("(?:[^"]++|"")*+)(?:(")%s([^%s])?)?' % (boundary, padding, padding, boundary))
    edges: list[int] = []
    offset = 0
    while found := field.search(text, offset):
        offset = found.end()
        if LF in found[1] or CR in found[1]:
            is_lone = _is_lone_quote(text, found.start(1), found.end(1), syntax, is_complete)
            if is_lone:
                offset = found.start(1) + 1
                continue
            if found[3] and is_lone is not None:
                raise _make_unclosed_quote_error(line_offset + 1 + int(find_line_ends(text)[: found.start()].sum()))
            if is_lone is None:
                return np.array([*edges, found.start(1)], dtype=np.int64)
        edges += [found.start(1), found.start(2)] if found[2] else [found.start(1)]
    return np.array(edges, dtype=np.int64)


def _find_wide_spans(text: bytes, quotes: np.ndarray, syntax: FieldSyntax) -> list[tuple[int, int]]:
    """Return the (start, stop) of each pair of `quotes` that stays open or holds a line end and a row's delimiters."""
    codes = np.frombuffer(text, np.uint8)
    following = np.searchsorted(quotes, np.flatnonzero(codes == (LF if LF in text else CR)))
    opening = np.unique(following[following % 2 == 1]) - 1
    spans = zip(quotes[opening].tolist(), np.append(quotes, len(text))[opening + 1].tolist(), strict=True)
    delimiter, minimum = syntax.delimiter.encode(), syntax.field_count - 1
    # Prose on the opening line rules out a lone quote, and is far cheaper to test than `_is_lone_quote`.
    prose = re.compile(rb"[^\r\n]*?" + re.escape(delimiter) + b" ")
    wide = (
        (start, stop) for start, stop in spans if stop == len(text) or text.count(delimiter, start, stop) >= minimum
    )
    return [(start, stop) for start, stop in wide if delimiter == b"\t" or not prose.match(text, start, stop)]


def _is_lone_quote(text: bytes, start: int, stop: int, syntax: FieldSyntax, is_complete: bool) -> bool | None:
    """Return whether the quote at `start` is a plain character, because the lines up to `stop` are complete rows.

    Returns None if that depends on lines that follow `text`.
    """
    if syntax.field_count < 2 or syntax.delimiter == " ":
        return False
    delimiter = syntax.delimiter.encode()
    line_start = text.rfind(b"\n", 0, start) + 1
    line_start = max(line_start, text.rfind(b"\r", line_start, start) + 1)
    lines = [line for line in islice(_LINE.finditer(text, line_start), _LOOKAHEAD_LINES) if line.start() <= stop]
    quoted = rb'(?<![^%s])"(?:[^"]|"")*"(?![^%s])' % ((re.escape(delimiter),) * 2)
    contents = [re.sub(quoted, lambda found: found[0].replace(delimiter, b"_"), line[1]) for line in lines]
    rows = [content.split(delimiter) for content in contents]
    if any(len(row) != syntax.field_count for row in rows):
        return False
    if delimiter != b"\t" and any(delimiter + b" " in content for content in contents):
        return False  # prose, such as an address of several lines
    # +1 for a numeric field, -1 for text and 0 for a blank, (n_lines, field_count)
    kinds = np.array([[1 if _NUMERIC.fullmatch(cell) else -bool(cell.strip()) for cell in row] for row in rows])
    matches, conflicts = ((kinds[1:] == 1) & (kinds[0] == 1)).sum(1), (kinds[1:] * kinds[0] < 0).sum(1)
    if (conflicts > matches).any():
        return False
    if len(lines) < _LOOKAHEAD_LINES and stop == len(text):
        # An open quote on an unterminated last line is the sign of a truncated file.
        return (len(lines) > 1 or text[-1] in (LF, CR)) if is_complete else None
    return len(lines) == _LOOKAHEAD_LINES or bool(matches.all()) or (delimiter == b"\t" and not (kinds == 1).any())


class FieldIndex:
    """The byte ranges of the fields in UTF-8 text. A line's last field includes the CR of a CRLF."""

    def __init__(self, text: bytes, syntax: FieldSyntax, line_offset: int = 0) -> None:
        self.text, self._line_offset, self._syntax, delimiter = text, line_offset, syntax, syntax.delimiter
        self._bytes = np.frombuffer(text, np.uint8)
        separators = _find_space_runs(self._bytes) if syntax.aligned else self._bytes == ord(delimiter)
        separator_offsets = np.flatnonzero(find_line_ends(text) | separators)
        self._has_quotes = b'"' in text
        if self._has_quotes:
            quote_offsets = find_quote_edges(text, syntax, line_offset, is_complete=True)
            if len(quote_offsets) % 2:
                raise _make_unclosed_quote_error(self.get_line_number(quote_offsets[-1]))
            is_quoted = np.zeros(len(text), bool)
            is_quoted[quote_offsets] = True
            np.logical_xor.accumulate(is_quoted, out=is_quoted)
            separator_offsets = separator_offsets[~is_quoted[separator_offsets]]
        closes_record = self._bytes[separator_offsets] != ord(delimiter)
        if not len(separator_offsets) or separator_offsets[-1] < len(text) - 1 or not closes_record[-1]:
            separator_offsets, closes_record = np.append(separator_offsets, len(text)), np.append(closes_record, True)
        self.separator_offsets = np.concatenate([[-1], separator_offsets])  # field i is between offsets i and i + 1
        bounds = np.concatenate([[0], np.flatnonzero(closes_record) + 1])
        self.first_field_indices, self.widths = bounds[:-1], np.diff(bounds)

    @cached_property
    def _line_end_positions(self) -> np.ndarray:
        return np.flatnonzero(find_line_ends(self.text))

    def get_line_number(self, offset: Any) -> Any:
        """Return the line number, from 1, of a byte offset or of each in an array."""
        return np.searchsorted(self._line_end_positions, offset) + 1 + self._line_offset

    def get_byte_ranges(self, rows: np.ndarray, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the fields' start and end offsets, excluding line endings.

        A field that a short row lacks has an empty range at the end of the row.
        """
        index = self.first_field_indices[rows] + np.minimum(column, self.widths[rows] - 1)
        starts, ends = self.separator_offsets[index] + 1, self.separator_offsets[index + 1]
        ends = ends - ((ends > starts) & (self._bytes[ends - 1] == CR))
        return np.where(column < self.widths[rows], starts, ends), ends

    def slice_text(self, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
        """Return these byte ranges as strings. They must be ascending and must not overlap."""
        offsets = np.append(np.column_stack([starts, ends]), len(self.text))
        # The ranges and the bytes between them form one zero-copy Arrow array over the text.
        slices = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(self.text))
        return pc.take(slices, np.arange(0, len(slices), 2), boundscheck=False)

    @cached_property
    def _offsets_by_column(self) -> np.ndarray | None:
        """The separator offsets as (n_columns + 1, n_rows), or None if the rows differ in width.

        One transposition is faster than a gather per column.
        """
        width = self.widths[0]
        if (self.widths != width).any():
            return None
        return np.vstack([self.separator_offsets[:-1:width], self.separator_offsets[1:].reshape(-1, width).T])

    def read_column(self, column: int) -> pa.Array:
        """Return the column's cells, unquoted and stripped of whitespace."""
        if self._offsets_by_column is not None and column < self.widths[0]:
            starts, ends = self._offsets_by_column[column] + 1, self._offsets_by_column[column + 1]
        else:
            starts, ends = self.get_byte_ranges(np.arange(len(self.widths)), column)
        cells = strip_texts(self.slice_text(starts, ends))
        if not self._has_quotes or not pc.any(quoted := pc.starts_with(cells, '"')).as_py():
            return cells
        inner = pc.utf8_slice_codeunits(cells, 1, -1)
        if self._syntax.backslash_escapes:
            inner = pc.replace_substring_regex(inner, r'\\([\\"])|"(")', r"\1\2")
        else:
            inner = pc.replace_substring(inner, '""', '"')
        closed = pc.and_(pc.ends_with(cells, '"'), pc.not_equal(cells, '"'))
        return pc.if_else(pc.and_(quoted, closed), pc.utf8_trim_whitespace(inner), cells)


def _find_space_runs(byte_values: np.ndarray) -> np.ndarray:
    """Return the mask of the first space of each run that lies between two fields of a line."""
    changes = np.flatnonzero(np.diff(byte_values == ord(" "), prepend=False, append=False))
    starts, stops, padded = changes[::2], changes[1::2], np.append(byte_values, np.uint8(LF))
    mask = np.zeros(len(byte_values), bool)
    mask[starts] = ~np.isin(padded[starts - 1], [LF, CR]) & ~np.isin(padded[stops], [LF, CR])
    return mask


def measure_complete_rows(text: bytes, syntax: FieldSyntax, line_offset: int) -> tuple[int, int]:
    """Return the size, in bytes and in lines, of the complete rows at the start of a truncated `text`."""
    # A trailing CR may be the first half of a CRLF.
    ends = np.flatnonzero(find_line_ends(text)[: len(text) - text.endswith(b"\r")])
    row_end_indices = np.arange(len(ends))
    if len(ends) and b'"' in text:
        quote_offsets = find_quote_edges(text[: ends[-1] + 1], syntax, line_offset, is_complete=False)
        row_end_indices = row_end_indices[np.searchsorted(quote_offsets, ends) % 2 == 0]
    return (int(ends[row_end_indices[-1]]) + 1, int(row_end_indices[-1]) + 1) if len(row_end_indices) else (0, 0)


class FieldEditor:
    """Accumulates edits to the fields of a `FieldIndex`, and applies them in one pass."""

    def __init__(self, fields: FieldIndex, delimiter: str) -> None:
        self._fields, self._delimiter = fields, delimiter.encode()
        # One column per change: row, sort key within the row, required row width, start offset, end offset.
        self._changes: list[np.ndarray] = [np.zeros((5, 0), np.int64)]
        self._texts: list[pa.Array] = [pa.array([], pa.large_binary())]

    def replace_fields(self, rows: Sequence[int], column: int, texts: pa.Array) -> None:
        text, texts = self._fields.text, texts.cast(pa.large_binary())
        starts, ends = self._fields.get_byte_ranges(np.array(rows), column)
        padded = ends > starts
        padded[padded] = _IS_SPACE[np.frombuffer(text, np.uint8)[[starts[padded], ends[padded] - 1]]].any(0)
        if padded.any():
            cells = zip(starts[padded].tolist(), ends[padded].tolist(), texts.filter(padded).to_pylist(), strict=True)
            padded_fields = [_copy_padding(text[start:end], new) for start, end, new in cells]
            texts = pc.replace_with_mask(texts, padded, pa.array(padded_fields, pa.large_binary()))
        self._record_changes(rows, 2 * column + 1, column + 1, starts, ends, texts)

    def insert_fields(self, rows: Sequence[int], column: int, texts: pa.Array) -> None:
        """Insert new fields before those of `column`."""
        starts, ends = self._fields.get_byte_ranges(np.array(rows), max(column - 1, 0))
        parts = [pa.scalar(self._delimiter, pa.large_binary()), texts.cast(pa.large_binary())]
        texts, offsets = (
            pc.binary_join_element_wise(*(parts if column else parts[::-1]), _EMPTY_BINARY),
            ends if column else starts,
        )
        self._record_changes(rows, 2 * column, column, offsets, offsets, texts)

    def append_to_row(self, row: int, text: bytes) -> None:
        """Insert `text` at the end of `row`, before its line ending."""
        _, end = self._fields.get_byte_ranges(np.array([row]), self._fields.widths[row])
        self._record_changes([row], 2**31, 0, end, end, pa.array([text], pa.large_binary()))

    def _record_changes(
        self,
        rows: Sequence[int],
        sort_key: int,
        required_width: int,
        starts: np.ndarray,
        ends: np.ndarray,
        texts: pa.Array,
    ) -> None:
        self._changes.append(np.array(np.broadcast_arrays(rows, sort_key, required_width, starts, ends)))
        self._texts.append(texts)

    def to_bytes(self) -> bytes:
        changes, text = np.hstack(self._changes), self._fields.text
        if not changes.size:
            return text
        order = np.argsort(changes[0] * 2**32 + changes[1], kind="stable")
        rows, _, required_width, starts, ends = changes[:, order]
        # Pad a short row with empty fields first.
        previous_width = np.where(rows == np.append(-1, rows[:-1]), np.roll(required_width, 1), 0)
        missing_count = np.maximum(required_width - np.maximum(self._fields.widths[rows], previous_width), 0)
        padding = pc.binary_repeat(pa.scalar(self._delimiter, pa.large_binary()), missing_count)
        unchanged = self._fields.slice_text(np.append(0, ends[:-1]), starts).view(pa.large_binary())
        joined = pc.binary_join_element_wise(
            unchanged, padding, pa.concat_arrays(self._texts).take(order), _EMPTY_BINARY
        )
        return b"".join([joined.buffers()[2][: joined.total_values_length], text[ends[-1] :]])


def _copy_padding(old: bytes, new: bytes) -> bytes:
    """Return `new` with the surrounding whitespace of `old`, unless only `new` is quoted."""
    stripped_field = old.strip()
    if new.startswith(b'"') and not stripped_field.startswith(b'"'):
        return new
    return old.replace(stripped_field, new, 1) if stripped_field else old + new
