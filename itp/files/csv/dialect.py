"""Detect the encoding and the dialect of a CSV file."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import IO

import chardetng_py

from itp.errors import ErrorCode, InputError
from itp.files.csv.delimiters import (
    count_fields,
    detect_backslash_escapes,
    detect_delimiter,
    is_aligned,
    is_space_separated,
    sample_head,
)
from itp.files.csv.fields import FieldSyntax

BLOCK_BYTES = 2**20
_NOT_TEXT_MESSAGE = "it is not a table in a known text encoding. If it is text, set --encoding."
_BYTE_ORDER_MARKS = {"\ufeff".encode(codec): codec for codec in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
# These WHATWG labels, which the detector returns, stand for a superset of the Python codec of the same name.
_WHATWG_CODECS = {"Shift_JIS": "cp932", "Big5": "cp950"}
_WORD_BYTES = bytes(range(0x40, 0x100))  # letters, and every byte of a multi-byte character
_SAMPLE_BLOCK_BYTES, _SAMPLE_BLOCK_COUNT = 2**14, 4
_DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe", " ": "space"}


def decode_csv(
    file: IO[bytes],
    create_copy: Callable[[], IO[bytes]],
    *,
    encoding: str | None,
    delimiter: str | None,
    suffix: str,
) -> tuple[IO[bytes], "Dialect"]:
    """Return the text as a UTF-8 file, positioned after the preamble, and its dialect.

    That is `file` itself, or a transcoded copy in the file that `create_copy` returns. Both are read in blocks.
    """

    encoding = detect_encoding(file) if encoding is None else encoding
    codec = resolve_codec(encoding, next(_iter_blocks(file)))
    utf8_file = file if codec == "utf-8" else create_copy()
    for text in _decode_blocks(file, encoding):
        if utf8_file is not file:
            utf8_file.write(text.encode())
    # Extend each block to a line end, or a quoted comma near the boundary would appear unquoted.
    texts = codecs.iterdecode((block + utf8_file.readline(BLOCK_BYTES) for block in _iter_blocks(utf8_file)), "utf-8")
    dialect = detect_dialect(next(texts), codec, delimiter, suffix, texts)
    utf8_file.seek(len(dialect.preamble.encode()))
    return utf8_file, dialect


def _iter_blocks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, BLOCK_BYTES), b"")


def resolve_codec(encoding: str, first_bytes: bytes) -> str:
    """Return the canonical codec for `encoding`, with the byte order that `first_bytes` indicates."""
    try:
        "".encode(encoding)  # unlike codecs.lookup, this rejects non-text codecs
    except LookupError as error:
        raise InputError(
            f"there is no encoding named {encoding!r}. Try utf-8, utf-16 or cp1252.",
            code=ErrorCode.INVALID_OPTION,
            option="encoding",
        ) from error
    codec = codecs.lookup(encoding).name.removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        codec += "-be" if first_bytes.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "-le"
    return codec


def _decode_blocks(file: IO[bytes], encoding: str) -> Iterator[str]:
    """Decode `file` incrementally. Raises `InputError` for invalid bytes or binary content."""
    decoder = None
    for block_index, block in enumerate(chain(_iter_blocks(file), [b""])):
        if decoder is None:
            codec = resolve_codec(encoding, block)
            decoder, first_text = codecs.getincrementaldecoder(codec)(), block[:10_000].decode(codec, "replace")
            if len(re.findall("[\x00-\x08\x0e-\x19]", first_text)) > max(2, 0.04 * len(first_text)):
                raise InputError(_NOT_TEXT_MESSAGE, code=ErrorCode.UNREADABLE_FILE, option="encoding")
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line_count = sum(earlier.count(b"\n") for earlier in islice(_iter_blocks(file), block_index))
            line = line_count + error.object.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"line {line} is not valid {encoding}. Set --encoding to the file's encoding.",
                code=ErrorCode.UNREADABLE_FILE,
                option="encoding",
            ) from error
        yield text


def detect_encoding(file: IO[bytes]) -> str:
    """Return the encoding that the file's byte-order mark declares, or else the one that chardetng detects."""
    file.seek(0)
    first_bytes = file.read(4)
    for mark, codec in _BYTE_ORDER_MARKS.items():
        if first_bytes.startswith(mark):
            return codec
    if all(map(bytes.isascii, _iter_blocks(file))):  # several times faster than looking for non-ASCII words
        return "utf-8"
    # Without a Western `tld`, the prices "£5" are read as the Windows-1250 "Ł5".
    label = chardetng_py.detect(_sample_words(file), allow_utf8=True, tld=b"uk")
    return _WHATWG_CODECS.get(label, label)


def _sample_words(file: IO[bytes]) -> bytes:
    """Return the first distinct non-ASCII words. A table repeats its values, and the detector counts each repeat."""
    blocks = islice((block for block in _read_word_blocks(file) if not block.isascii()), _SAMPLE_BLOCK_COUNT)
    words = dict.fromkeys(re.findall(rb"[\x40-\xff]+", b" ".join(blocks)))
    return b" ".join(word for word in words if not word.isascii()) + b" "


def _read_word_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the file in blocks that end between words, so that no character is split."""
    file.seek(0)
    remainder = b""
    while data := file.read(max(_SAMPLE_BLOCK_BYTES, len(remainder))):
        data = remainder + data
        block = data.rstrip(_WORD_BYTES)
        remainder = data[len(block) :]
        yield block
    yield remainder


def encode_text(text: str, codec: str) -> bytes:
    """Encode `text`. Where cp932 has two codes for one character, use the one that Windows writes."""
    if codec != "cp932":
        return text.encode(codec)
    codes = _build_windows_cp932_codes()
    return b"".join(codes.get(part) or part.encode(codec) for part in re.split(f"([{''.join(codes)}])", text))


@cache
def _build_windows_cp932_codes() -> dict[str, bytes]:
    """Map the characters that Python encodes in the NEC rows (0xED, 0xEE) to their IBM codes (0xFA to 0xFC)."""
    codes = [bytes([lead, trail]) for lead in b"\xfa\xfb\xfc" for trail in range(0x40, 0xFD)]
    characters = {code.decode("cp932", "replace"): code for code in codes}
    return {char: code for char, code in characters.items() if char.encode("cp932", "replace")[0] in b"\xed\xee"}


@dataclass(frozen=True)
class Dialect:
    """A CSV file's encoding and delimiter, and the file extensions that suit them."""

    codec: str
    preamble: str  # any byte-order mark and Excel "sep=" line
    syntax: FieldSyntax
    has_multiple_columns: bool
    suffixes: tuple[str, ...]

    @property
    def delimiter(self) -> str:
        return self.syntax.delimiter

    @property
    def preamble_line_count(self) -> int:
        return int("sep=" in self.preamble)

    @property
    def notes(self) -> list[str]:
        name = (
            _DELIMITER_NAMES.get(self.delimiter, self.delimiter) if self.has_multiple_columns else "none (one column)"
        )
        bom_note = ", with a byte-order mark" * self.preamble.startswith("\ufeff")
        return [f"Encoding: {self.codec}{bom_note}", f"Delimiter: {name}"]

    def encode(self, text: bytes) -> bytes:
        """Transcode UTF-8 `text` to the file's encoding."""
        try:
            return text if self.codec == "utf-8" else encode_text(text.decode(), self.codec)
        except UnicodeEncodeError as error:
            raise InputError(
                f"The file's encoding, {self.codec}, cannot represent {error.object[error.start : error.end]!r}. "
                "Save the input as UTF-8, or write an .xlsx or .parquet file.",
                code=ErrorCode.UNWRITABLE_OUTPUT,
            ) from error


def detect_dialect(
    text: str, codec: str, delimiter: str | None, suffix: str, remaining_blocks: Iterable[str]
) -> Dialect:
    """Detect the dialect from the first block `text` and the `remaining_blocks`."""
    preamble = re.match(r'\ufeff*(?:"?sep=(.)"?[^\w\r\n]*(?:\r\n?|\n))?', text)
    assert preamble
    text = text[preamble.end() :]
    if re.match(r'\s*(<(!doctype|html|table|\?xml)|\[?\s*\{\s*"|%PDF)', text[:200], re.IGNORECASE):
        raise InputError(
            "it contains HTML, XML, JSON or PDF, not a table. Save it as CSV, xlsx or Parquet.",
            code=ErrorCode.UNREADABLE_FILE,
        )
    if re.fullmatch(r'[\s,;|"]*', text):
        raise InputError("it is empty.", code=ErrorCode.EMPTY_TABLE)
    head = sample_head(text)
    detected_delimiter = _parse_delimiter(delimiter or preamble[1]) or (
        " " if is_space_separated(head, suffix) else detect_delimiter(head)
    )
    suffixes = (suffix, ".txt", *((".tsv", ".tab") if detected_delimiter == "\t" else (".csv",)))
    syntax = FieldSyntax(
        detected_delimiter or _find_unused_delimiter(text, remaining_blocks),
        field_count=count_fields(head, detected_delimiter) if detected_delimiter else 0,
        backslash_escapes=detect_backslash_escapes(chain([text], remaining_blocks), detected_delimiter or ","),
        aligned=detected_delimiter == " " and is_aligned(head),
    )
    return Dialect(codec, preamble[0], syntax, bool(detected_delimiter), suffixes)


def _find_unused_delimiter(text: str, remaining_blocks: Iterable[str]) -> str:
    """For a one-column file, return a delimiter that does not occur outside quotes."""
    candidates = ",;\t|"
    for parts in ([text], remaining_blocks):
        for part in parts:
            unquoted = re.sub('"[^"]*"', "", part)
            candidates = "".join(character for character in candidates if character not in unquoted)
    return candidates[:1] or ","


def _parse_delimiter(delimiter: str | None) -> str | None:
    names = {name: character for character, name in _DELIMITER_NAMES.items()} | {"\\t": "\t"}
    character = names.get(delimiter or "", delimiter)
    if character and (len(character) != 1 or not character.isascii() or character in '"\r\n'):
        raise InputError(
            f"the delimiter must be one ASCII character, or 'tab', not {delimiter!r}.",
            code=ErrorCode.INVALID_OPTION,
            option="delimiter",
        )
    return character
