"""Detect the delimiter and the quote escapes of delimited text from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from io import StringIO
from itertools import islice

from itp.columns.continuous import infer_notation
from itp.columns.date_notation import DateNotation
from itp.columns.notation import AmbiguousNotationError
from itp.errors import ErrorCode, InputError

_NUMERIC_PATTERN = re.compile(r"[-+($€£.]*\d[-\d.:/ %)$€£]*([eE][-+]\d+)?$")


def detect_backslash_escapes(parts: Iterable[str], delimiter: str) -> bool:
    """Return whether more lines parse with backslash escapes than with doubled quotes (as "C:\\temp\\" does)."""
    lines = (line for part in parts if "\\" in part and '\\"' in part for line in part.splitlines() if '\\"' in line)
    sample, mark = list(islice(lines, 200)), re.escape(delimiter)
    if not sample:
        return False

    def count_valid_lines(content: str) -> int:
        field = rf'(?> *"(?:{content})*+"[ ]*?(?={mark}|$)|[^"{mark}]*)'
        return sum(bool(re.fullmatch(rf"{field}(?:{mark}{field})*+", line)) for line in sample)

    return count_valid_lines(r'[^"\\]|\\.') > count_valid_lines('[^"]|""')


def sample_head(text: str) -> str:
    """Return the first lines of `text` without "#" comment lines, unless nearly all lines start with "#"."""
    head = text[:200_000]
    if "#" not in head:
        return head
    uncommented = re.sub(r"(?m)^#(?![,;|\t]| of ).*\n", "", head)
    return uncommented if uncommented.count("\n") > 2 else head


def count_fields(head: str, delimiter: str) -> int:
    """Return the most common field count among the lines that `delimiter` splits, or 0 if it splits too few."""
    return _score_delimiter(head, delimiter)[2]


def is_space_separated(head: str, suffix: str) -> bool:
    """Return whether spaces separate columns, rather than the words of one column ("Ann Lee", "12 kg", "Jan 2024")."""
    # A title ends at an empty line, which a header of words follows.
    start = re.sub(r"\A(?:[^\r\n]+\r?\n){1,3}\s*\n(?= *[^\W\d]\w*(?: +[^\W\d]\S*)+ *\r?\n)", "", head[:20_000])
    lines = [line.strip() for line in start.splitlines()[:100] if line.strip()]
    lines = lines[:-1] if len(head) > 20_000 else lines
    if len(lines) < 3 or any(re.search(r"[;\t|]|(?<!\d),|,(?!\d)", re.sub('"[^"]*"', "", line)) for line in lines):
        return False
    rows = [re.findall(r'"(?:[^"]|"")*"|\S+', line) for line in lines]
    width = max(map(len, rows))
    complete = [row for row in rows[1:] if len(row) == width]
    is_quoted = all(cell.startswith('"') for cell in rows[0])
    has_row_names = is_quoted and len(rows[0]) == width - 1 > 1  # R's write.table leaves their column unnamed
    if width < 2 or len(rows[0]) + has_row_names < width or len(complete) < 0.6 * (len(rows) - 1):
        return False
    numeric = [
        2 * sum(bool(_NUMERIC_PATTERN.match(cell.replace(",", "."))) for cell in column) > len(column)
        for column in zip(*complete, strict=True)
    ]
    if sum(numeric) < (0 if is_quoted else 2 if suffix in (".csv", ".tsv") and width == 2 else 1):
        return False
    try:
        notation = infer_notation(lines[1:], name="", decimal=None, day_first=True)
    except AmbiguousNotationError:
        return False
    if notation is None:
        return True
    if isinstance(notation, DateNotation) or not all(numeric) or len(complete) < len(rows) - 1:
        return False
    if suffix in (".csv", ".tsv"):
        raise InputError(
            f"{lines[1]!r} could be one number or {width} columns. "
            "Pass --delimiter space or --delimiter comma (in Python, delimiter=).",
            code=ErrorCode.AMBIGUOUS_NOTATION,
            option="delimiter",
        )
    return True


def is_aligned(head: str) -> bool:
    """Return whether runs of spaces pad the columns. If not, two spaces in a row enclose an empty field."""
    lines = [re.sub('"[^"]*"', "_", line) for line in head.splitlines()[:100] if line.strip()]
    return len({line.count(" ") for line in lines[:-1] or lines}) > 1 or any(line[:2] == "  " for line in lines[:1])


def detect_delimiter(head: str) -> str | None:
    """Return the delimiter that splits the first lines most consistently, or None for one column."""
    if re.fullmatch(
        r"[^,;\t|\n]+\n(\s*(-?[$€£]?[\d.]+(,\d+)?(\.\d+)? ?[$€£%]?|\?)\s*?\n)+",
        "\n".join(head.splitlines()[:50]) + "\n",
    ):
        return None  # one column of numbers, perhaps with decimal commas
    scores = {delimiter: _score_delimiter(head, delimiter) for delimiter in "\t;|,"}
    best = max(scores, key=lambda delimiter: scores[delimiter])
    return best if scores[best][0] > 0 and not (best == "," and _is_single_column_with_commas(head)) else None


def _is_single_column_with_commas(head: str) -> bool:
    """Return whether a first line without a comma heads one column of cells like "Smith, John".

    The alternative is that the line is a title above several columns.
    """
    lines = head.strip().splitlines()[:300]
    split = [line for line in lines if "," in line]
    if "," in lines[0] or not lines[1].strip() or any(re.search(r'" *,|, *"', line) for line in split):
        return False
    names, *rows = ([cell.strip() for cell in line.split(",")] for line in split)
    if not rows or not all(names):
        return False
    column_cells = [
        [row[column_index] for row in rows if column_index < len(row) and row[column_index]]
        for column_index in range(len(names))
    ]
    for name, cells in zip(names, column_cells, strict=True):
        if not _NUMERIC_PATTERN.match(name) and 2 * sum(bool(_NUMERIC_PATTERN.match(cell)) for cell in cells) > len(
            cells
        ):
            return False  # text above numbers is a header
    if all(all(map(_NUMERIC_PATTERN.match, cells)) for cells in column_cells[1:]):
        return False
    has_prose_commas = not any(re.search(r",(?! \S)", line) for line in split)
    return has_prose_commas or (len(names) == 2 and names not in rows and names[1] in column_cells[1])


def _score_delimiter(head: str, delimiter: str) -> tuple[float, float, int]:
    """Return a sort key: the fraction of lines that fit the header, the modal width's fraction, and that width."""
    widths: list[int] = []
    # With the wrong delimiter, an unclosed quote can exceed the csv module's field size limit.
    with suppress(csv.Error):
        reader = csv.reader(StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True)
        widths.extend(len(row) for row in islice(reader, 300) if any(cell.strip() for cell in row))
    split = [width for width in widths if width > 1]
    if not split or (widths[0] == 1 and len(split) < 0.3 * len(widths)):
        return 0, 0, 0
    modal_width, count = Counter(split).most_common(1)[0]
    header = next(row for row, width in enumerate(widths) if width >= modal_width)
    consistent_count = sum(1 < width <= widths[header] for width in widths[header:])
    return consistent_count / len(widths), count / len(widths), modal_width
