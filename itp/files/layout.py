"""Locate the table in a grid of cells: its header and data rows, and any titles, units and footers."""

import codecs
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from itp.columns.notation import (
    find_empty_texts,
    find_missing_tokens,
    get_string_buffers,
    get_text_bytes,
    match_pattern,
    take_bytes,
)
from itp.errors import ErrorCode, InputError
from itp.files.source import Grid

SCAN_ROWS = 60  # rows examined at the top and at the bottom
_NUMERIC_PATTERN = r"^[-+\x{2212}($€£ ]*[.,]?\d[\d.,:/'\x{2019} \x{a0}\x{202f}TZ+-]*([eE][-+]?\d+)?[ )%$€£]*$"
_FOOTNOTE_PATTERN = re.compile(
    r"(?i)(sources?|notes?|quelle|fuente) ?:|[*†#]+ |©|```|\(?\d+ rows?\b|\x1a$|(generated|exported) |[-=_]{5,}$"
)
MAX_HEADER_ROWS = 3
MAX_LEADING_COMMENTS = 5000
_PERIOD = r"^(?:(?:19|20)\d\d(?:[-/]\d{1,4}){0,2}|(?:\d\d?[./]){1,2}(?:19|20)\d\d)$"  # a year or a date
_PROSE_COMMENT = re.compile(r"#+ +(?!of\b|\d+$)|##")  # "# of rooms" and "# 12" are cell values


@dataclass
class Layout:
    """The position of a table within a `Grid`."""

    names: list[str]
    columns: list[int]  # the grid's column for each name
    rows: np.ndarray  # the grid's rows that hold data
    header_rows: list[int]
    notes: list[str]
    numeric_columns: Sequence[int] = ()  # an input of `find_comment_rows`


class _RowBlock:
    """A few rows of a grid, with (n_rows, n_columns) masks of the filled, numeric and text cells."""

    def __init__(self, grid: Grid, rows: np.ndarray) -> None:
        self.rows = rows
        self.texts = grid.take_rows(rows)
        flat = pa.array(self.texts.ravel(), pa.string())
        self.is_filled = self.texts != ""
        self.is_numeric = match_pattern(flat, _NUMERIC_PATTERN).reshape(self.texts.shape)
        self.is_text = ~self.is_numeric & ~find_missing_tokens(flat).reshape(self.texts.shape)

    def find_numeric_columns(self, start: int) -> np.ndarray:
        """Return the mask of columns that are mostly numeric from row `start` on."""
        return self.is_numeric[start:].sum(0) > 2 * self.is_text[start:].sum(0)


def detect_layout(grid: Grid, format_row_address: Callable[[int], str], header: int | None) -> Layout:
    """Detect the header and the data rows. `header` is a row number from 1, 0 for none, or None to detect it."""
    rows = np.flatnonzero(find_filled_rows(grid.columns, len(grid)))
    if not len(rows):
        raise InputError("it is empty.", code=ErrorCode.EMPTY_TABLE)
    comment_count = 0 if header else _count_leading_comments(grid, rows)
    comments, rows = rows[:comment_count], rows[comment_count:]
    candidates = rows[:SCAN_ROWS]
    if not header and grid.widths is not None:  # a comment further down must not be taken for a better header
        modal_width = int(np.bincount(grid.widths[candidates]).argmax())
        candidates = np.setdiff1d(candidates, find_comment_rows(grid, candidates[1:], modal_width, [0]))
    top_block = _RowBlock(grid, candidates)
    if header and header - 1 not in rows:
        raise InputError(
            f"row {header} is empty, so it cannot be the header. Check --header.",
            code=ErrorCode.INVALID_OPTION,
            option="header",
        )
    if header is None:
        start, stop, data_start = _find_header(top_block)
    else:
        candidates, start = rows, int(np.searchsorted(rows, header - 1))
        stop = data_start = start + bool(header)
    has_no_header, header_rows = start == stop, candidates[start:stop].tolist()
    data_rows = rows if has_no_header else rows[rows > candidates[data_start - 1]]
    if not len(data_rows):
        raise InputError("it has a header but no rows.", code=ErrorCode.EMPTY_TABLE)
    if stop - start > 1:
        labels = _join_header_rows(top_block.texts[start:stop], top_block.is_filled[start:].any(0))
    else:
        labels = [""] * len(grid.columns) if has_no_header else _read_header_labels(grid, candidates, start)
    numeric_columns = np.flatnonzero(top_block.find_numeric_columns(data_start)).tolist()
    width = int(grid.widths[header_rows or data_rows[:1]].max()) if grid.widths is not None else 0
    repeats = find_repeated_headers(grid, grid.take_rows(header_rows), data_rows)
    inner_comments = find_comment_rows(grid, data_rows, width, numeric_columns)
    skipped = {
        "as comments": np.concatenate([comments, inner_comments]),
        "above the header": rows[rows < candidates[start]],
        "as units or descriptions": candidates[stop:data_start],
        "as a repeated header": repeats,
    }
    data_rows = data_rows[~np.isin(data_rows, np.concatenate([inner_comments, repeats]))]
    footer_row_count = _count_footer_rows(grid, data_rows[-SCAN_ROWS:], rows) if len(data_rows) > 1 else 0
    data_rows, skipped["as a footer"] = np.split(data_rows, [len(data_rows) - footer_row_count])
    if not len(data_rows):
        raise InputError("it has a header but no rows.", code=ErrorCode.EMPTY_TABLE)
    columns = [
        column
        for column, label in enumerate(labels)
        if label or not find_empty_texts(grid.columns[column])[data_rows].all()
    ]
    if grid.widths is not None and not has_no_header:
        widest_row = header_rows[int(grid.widths[header_rows].argmax())]
        _check_widths(grid.widths, grid.columns, widest_row, data_rows, format_row_address)
    if len(columns) == 1:
        # In a one-column table, an empty row is the only way to write a blank cell.
        data_rows = np.setdiff1d(
            np.arange((header_rows or data_rows)[0], data_rows[-1] + 1), np.setdiff1d(rows, data_rows)
        )
    notes = [
        f"Skipped {reason}: {_format_row_list(skipped_rows, format_row_address)}"
        for reason, skipped_rows in skipped.items()
        if len(skipped_rows)
    ]
    if len(header_rows) > 1:
        notes.append(
            f"Column names joined from header rows: {_format_row_list(candidates[start:stop], format_row_address)}"
        )
    if has_no_header:
        notes.append(
            f"No header: {format_row_address(data_rows[0])} is data (--header {data_rows[0] + 1} makes it the header)"
        )
    names = [labels[c] or (f"column {n + 1}" if has_no_header else f"Unnamed: {n}") for n, c in enumerate(columns)]
    header_rows += repeats.tolist()
    return Layout(deduplicate_names(names, notes), columns, data_rows, header_rows, notes, numeric_columns)


def find_filled_rows(columns: list[pa.Array], row_count: int) -> np.ndarray:
    """Return the mask of rows that have a non-empty cell."""
    is_empty = np.ones(row_count, bool)
    for column in columns:
        is_empty &= find_empty_texts(column)
        if not is_empty.any():
            break
    return ~is_empty


def count_hash_rows(grid: Grid, rows: np.ndarray) -> int:
    """Count the consecutive `rows`, from the first, that start with "#"."""
    starts = pc.starts_with(grid.columns[0].take(rows[:MAX_LEADING_COMMENTS]), "#").to_numpy(zero_copy_only=False)
    return int(np.append(starts, False).argmin())


def _count_leading_comments(grid: Grid, rows: np.ndarray) -> int:
    """Count the "#" comment lines at the top. A header such as "#id,name" or "# x,y" is not a comment."""
    count = count_hash_rows(grid, rows)
    if count in (0, len(rows)):
        return 0
    below = _RowBlock(grid, rows[count : count + SCAN_ROWS])
    numeric, width = below.find_numeric_columns(1), below.is_filled.sum(1).max()
    if numeric.any() and below.is_text[0, numeric].all() and below.is_filled[0].sum() >= max(width - 1, min(width, 2)):
        return count
    data_follows = (
        below.is_numeric[0, numeric].any() or (below.texts[1:] == below.texts[0])[:, below.is_filled[0]].any()
    )
    for index, cells in enumerate(grid.take_rows(rows[:count])):
        is_wide = 2 * (cells != "").sum() > width
        if (
            grid.widths is not None
            and cells[0] == "#"
            and grid.widths[rows[index]] > np.median(grid.widths[below.rows])
        ):
            continue  # in a space-separated file, "#" is a field that would shift the names
        if is_wide and (not _PROSE_COMMENT.match(cells[0]) or (index == count - 1 and data_follows)):
            return index
    return count


def find_comment_rows(grid: Grid, rows: np.ndarray, width: int, numeric_columns: Sequence[int]) -> np.ndarray:
    """Return the `rows` of a text file that are "#" comment lines, given the header's field count `width`.

    Values such as "#12" and "#FF0000" are data. So is a line of `width` fields, unless it lacks the numbers that
    `numeric_columns` should hold.
    """
    if grid.widths is None or not (get_text_bytes(grid.columns[0]) == ord("#")).any():
        return rows[:0]
    rows = rows[pc.starts_with(grid.columns[0], "#").to_numpy(zero_copy_only=False)[rows]]
    texts, widths = grid.columns[0].take(rows).to_pylist(), grid.widths[rows]
    is_prose = np.array([bool(_PROSE_COMMENT.match(text)) for text in texts], bool)
    is_bare = np.array([text == "#" for text in texts], bool)  # as "# note" is split in a space-separated file
    lacks_numbers = np.full(len(rows), bool(numeric_columns))
    for column in numeric_columns if 0 not in numeric_columns else ():
        lacks_numbers &= ~match_pattern(grid.columns[column].take(rows), rf"{_NUMERIC_PATTERN}|^\?$")
    is_ragged = widths != width
    return rows[(is_ragged & ((widths == 1) | is_prose | is_bare)) | (is_prose & lacks_numbers)]


def _find_header(top_block: _RowBlock) -> tuple[int, int, int]:
    """Return (start, stop, data_start), as indices into `top_block`.

    Rows start:stop name the columns, and stop:data_start describe them. start equals stop if there is no header.
    """
    for index in range(2, min(len(top_block.rows), 6)):
        # Qualtrics writes the names, the question texts, and then one JSON object per column.
        if 2 * sum(text.startswith(('{"ImportId"', "{'ImportId'")) for text in top_block.texts[index]) > len(
            top_block.texts[0]
        ):
            return index - 2, index - 1, index + 1
    start = _find_header_index(top_block)
    stop = start + 1
    while stop - start < MAX_HEADER_ROWS and _is_subheader(top_block, start, stop):
        stop += 1
    if stop == 1 and _starts_with_data(top_block):
        return 0, 0, 0
    while stop - start < MAX_HEADER_ROWS and _is_group_header(top_block, start, stop):
        start -= 1
    if stop - start > 1 and _is_index_name_row(top_block, start, stop):
        return start, stop + 1, stop + 1
    return start, stop, stop + _is_units_row(top_block, stop)


def _join_header_rows(texts: np.ndarray, used: np.ndarray) -> list[str]:
    """Name each column "group - name" from the header cells `texts`, (n_header_rows, n_columns).

    A group label extends right over blank cells, until a label in a higher row or an unused column ends it.
    """
    labels, groups = [], [""] * len(texts)
    for cells, is_used in zip(texts.T.tolist(), used, strict=True):
        levels = [level for level, cell in enumerate(cells) if cell]
        if not levels or len(set(cells)) == 1:  # unnamed, or one name that spans all header rows
            labels.append(cells[0])
            groups = groups if is_used else [""] * len(texts)
            continue
        groups = groups[: levels[0]] + cells[levels[0] :]
        labels.append(" - ".join(dict.fromkeys(filter(None, groups))))
        if len(levels) == 1 and not cells[-1]:  # a label with nothing below it names one column, not a group
            groups[levels[0]] = ""
    return [unicodedata.normalize("NFC", label) for label in labels]


def _find_ambiguous_columns(top_block: _RowBlock, start: int, stop: int) -> np.ndarray:
    """Return the mask, (n_columns,), of used columns whose name from rows start:stop is blank or repeated."""
    used = top_block.is_filled[start:].any(0)
    labels = _join_header_rows(top_block.texts[start:stop], used)
    counts = Counter(labels)
    return used & np.array([not label or counts[label] > 1 for label in labels])


def _is_subheader(top_block: _RowBlock, start: int, index: int) -> bool:
    """Return whether row `index` continues the header in rows start:index, instead of being the first data row."""
    if index + 2 >= len(top_block.rows) or top_block.rows[index] - top_block.rows[index - 1] > 1:
        return False
    cells, filled, below = top_block.texts[index], top_block.is_filled[index], top_block.texts[index + 1 :]
    if (cells == top_block.texts[index - 1]).all():
        return False
    numeric, is_unseen = top_block.find_numeric_columns(index + 1), filled & ~(below == cells).any(0)
    first_column = int(top_block.is_filled[index + 1 :].any(0).argmax())
    # The label column is blank or merged with the cell above, though the data rows always fill it.
    lacks_label = (
        cells[first_column] in ("", top_block.texts[index - 1, first_column])
        and top_block.is_filled[index + 2 :, first_column].all()
    )
    if lacks_label and np.isin(cells[is_unseen], ["Response", "Open-Ended Response"]).any():  # SurveyMonkey
        return True
    periods = top_block.is_numeric[index]  # the only numbers that a header may hold are years and dates
    if periods.any():
        if not match_pattern(pa.array(cells[periods], pa.string()), _PERIOD).all():
            return False
        periods_below = match_pattern(pa.array(below[:, periods].ravel(), pa.string()), _PERIOD)
        if periods_below.sum() > 0.2 * top_block.is_filled[index + 1 :, periods].sum():
            return False
    if lacks_label and periods.any() and (periods.sum() > 1 or not top_block.is_filled[index - 1, first_column]):
        return True
    ambiguous = _find_ambiguous_columns(top_block, start, index)
    ambiguous[first_column] &= top_block.is_filled[start:index, first_column].any()
    if not (ambiguous & filled).any() or (ambiguous & ~filled).sum() > (ambiguous & filled).sum():
        return False
    if ((top_block.is_text[index] | periods) & numeric).sum() > (0 if lacks_label else 1):
        return True
    # Without numeric columns, the evidence is a label that a categorical column lacks, or that a checkbox repeats.
    level_counts = np.array([len(set(column) - {""}) for column in below.T])
    categorical = (level_counts > 0) & (3 * level_counts <= top_block.is_filled[index + 1 :].sum(0))
    checkboxes = filled & ~is_unseen & (level_counts == 1) & ~top_block.is_filled[index + 1 :].all(0)
    if (filled & ~is_unseen & ~checkboxes).any():
        return False
    return bool(((is_unseen & categorical) | checkboxes).sum() > (1 if lacks_label else 2))


def _is_group_header(top_block: _RowBlock, start: int, stop: int) -> bool:
    """Return whether the row above the header in rows start:stop has group labels that the column names need."""
    if not start or top_block.rows[start] - top_block.rows[start - 1] > 1:
        return False
    cells, filled = top_block.texts[start - 1], top_block.is_filled[start - 1]
    first_column = int(top_block.is_filled[start:].any(0).argmax())
    if (len(set(cells[filled])) == 1 and filled[: first_column + 1].any()) or cells[first_column].endswith(":"):
        return False  # a title, or a "key: value" line
    if (filled & (cells == top_block.texts[start])).any() and len(set(cells[filled])) < filled.sum():
        return True  # merged cells, both across and down
    # The middle row of three may resolve nothing without the row above it.
    candidate_starts = (start, start - 1, max(start - 2, stop - MAX_HEADER_ROWS, 0))
    before, *after = (_find_ambiguous_columns(top_block, first, stop).sum() for first in candidate_starts)
    return bool(min(after) < before)


def _is_index_name_row(top_block: _RowBlock, start: int, index: int) -> bool:
    """Return whether row `index` holds only the index name, which pandas writes below multi-level column names."""
    if (
        index + 1 >= len(top_block.rows)
        or top_block.is_filled[start:index, 0].any()
        or not top_block.is_filled[start:index, 1:].all()
    ):
        return False
    return bool(top_block.is_text[index, 0] and not top_block.is_filled[index, 1:].any())


def _find_header_index(top_block: _RowBlock) -> int:
    counts = top_block.is_filled.sum(1)
    max_width = np.sort(counts)[-2 if len(counts) > 3 else -1]  # the widest row may be malformed
    for row in range(len(counts) - 2):
        if counts[row] > 1 and (
            top_block.is_numeric[row].any() or counts[row] < 3 or len(set(top_block.texts[row]) - {""}) > 1
        ):
            break
        counts[row] = 1  # a title, which may be merged across the table
    first_column = int(top_block.is_filled.any(0).argmax())
    row_index = 0
    # Exports often leave the header cell above the row labels blank.
    while (
        counts[row_index] + (not top_block.is_filled[row_index, first_column] and counts[row_index] == max_width - 1)
        <= max_width / 2
    ):
        row_index += 1
    for later in range(row_index + 1, min(row_index + 12, len(counts) - 1)):
        if _is_better_header(top_block, row_index, later):
            return later
        if counts[later] > counts[row_index]:
            break
    return row_index


def _is_better_header(top_block: _RowBlock, first: int, later: int) -> bool:
    """Return whether `later` is the real header, and `first` only export metadata or group names."""
    names, later_names = (top_block.texts[row][top_block.is_filled[row]].tolist() for row in (first, later))
    if top_block.is_numeric[later].any() or later_names == names:
        return False
    follows_empty_row = top_block.rows[later] - top_block.rows[later - 1] > 1
    numeric_columns = top_block.find_numeric_columns(later + 1)
    is_above_numbers = top_block.is_text[later, numeric_columns].any()
    if (
        follows_empty_row
        and is_above_numbers
        and top_block.is_text[later, numeric_columns].all()
        and len(top_block.rows) > 2 * later + 1
    ):
        return True
    if len(set(later_names)) <= len(set(names)):
        return False
    if len(later_names) > len(names):
        return bool(
            is_above_numbers
            or (follows_empty_row and top_block.is_filled[later, : len(names)].all() and len(names) <= 2)
        )
    return bool(is_above_numbers and later == first + 1)


def _starts_with_data(top_block: _RowBlock) -> bool:
    """Return whether the first row is data. Numbers above numbers are, unless they form a sequence."""
    columns = top_block.find_numeric_columns(1)
    if not columns.any() or top_block.is_text[0, columns].any() or not top_block.is_numeric[0, columns].any():
        return False
    first = top_block.texts[0]
    if (top_block.is_text[0] & (top_block.texts[1:] == first).any(0)).any():
        return not (top_block.texts[1:] == first).all(1).any()
    numeric_texts = first[top_block.is_numeric[0]].tolist()
    if len(numeric_texts) < 3 and not all(re.fullmatch(r"(19|20)\d\d([-/]\d+)*|[01]", text) for text in numeric_texts):
        return True
    if not all(re.fullmatch(r"\d+(\.\d+)?", text) for text in numeric_texts):
        # Dates can be the headers of numeric columns.
        dates = [bool(re.search(r"\d[-/:]\d|\d\.\d+\.\d", text)) for text in numeric_texts]
        return not all(dates)
    steps = np.diff([float(text) for text in numeric_texts])
    # A few numbers can increase by chance, so unless the first cell is a name they must be consecutive.
    is_sequence = (
        (steps == 1).all()
        if top_block.is_numeric[0, 0] and len(numeric_texts) < 8
        else (steps > 0).all() or (steps < 0).all()
    )
    return not is_sequence


def _read_header_labels(grid: Grid, rows: np.ndarray, row_index: int) -> list[str]:
    """Return the header's cells. In a two-row header, a blank cell takes the text above it."""
    labels = grid.take_rows(rows[row_index : row_index + 1])[0]
    if row_index and rows[row_index - 1] == rows[row_index] - 1:
        above = grid.take_rows(rows[row_index - 1 : row_index])[0]
        if (above != "").sum() > 1:
            labels = np.where(labels == "", above, labels)
    return [unicodedata.normalize("NFC", label) for label in labels]


def _is_units_row(top_block: _RowBlock, row_index: int) -> bool:
    if (
        row_index + 2 >= len(top_block.rows)
        or top_block.is_numeric[row_index].any()
        or (top_block.texts[row_index] == top_block.texts[row_index - 1]).all()
    ):
        return False
    if set(top_block.texts[row_index]) == {"", "-"}:  # the dash of a dimensionless quantity
        return True
    columns = top_block.find_numeric_columns(row_index + 1)
    units = int(top_block.is_text[row_index, columns].sum())
    if units != 1 or len(columns) == 1:
        return units >= 2
    if not top_block.is_text[row_index, ~columns].any():
        return True
    # A row of descriptions is complete, and none of its cells is a level of a categorical column.
    below = top_block.texts[row_index + 1 :]
    has_categories = any(3 * len(set(column)) <= len(column) for column in below[:, ~columns].T)
    return bool(
        has_categories and top_block.is_text[row_index].all() and not (below == top_block.texts[row_index]).any()
    )


def find_repeated_headers(grid: Grid, headers: Iterable[Sequence[str]], data_rows: np.ndarray) -> np.ndarray:
    """Return the sorted rows of `data_rows` that equal one of the header rows `headers`."""
    return np.unique(
        np.concatenate([data_rows[:0], *(find_rows_equal_to(grid, header, data_rows) for header in headers)])
    )


def find_rows_equal_to(grid: Grid, header: Sequence[str], data_rows: np.ndarray) -> np.ndarray:
    """Return the `data_rows` whose cells equal `header`."""
    for column, label in zip(grid.columns, header, strict=True):
        # Concatenated files keep their byte-order marks.
        if name := label.strip('"').encode():  # the first byte rules out most rows cheaply
            offsets, data = get_string_buffers(column)
            first_bytes = take_bytes(data, offsets[:-1])
            is_candidate = (first_bytes == name[0]) | (first_bytes == ord('"')) | (first_bytes == codecs.BOM_UTF8[0])
            data_rows = data_rows[is_candidate[data_rows]]
        cells = pc.utf8_trim(column.take(data_rows), '\ufeff"')
        data_rows = data_rows[pc.equal(cells, label.strip('"')).to_numpy(zero_copy_only=False)]
        if not len(data_rows):
            break
    return data_rows


def _count_footer_rows(grid: Grid, bottom_rows: np.ndarray, rows: np.ndarray) -> int:
    """Count the trailing rows that are footnotes. A row that is merely sparse counts as data."""
    bottom_block = _RowBlock(grid, bottom_rows)
    numeric_columns = bottom_block.is_numeric.sum(0) > bottom_block.is_text.sum(0)
    counts = bottom_block.is_filled.sum(1)
    size = 0
    for row in range(len(counts) - 1, 0, -1):
        if bottom_rows[row] in grid.sum_rows:  # without cached results, a total row holds only its label
            break
        first = int(bottom_block.is_filled[row].argmax())
        text, is_only_cell = bottom_block.texts[row, first], counts[row] == 1 < counts.max()
        has_no_numbers = numeric_columns.any() and not bottom_block.is_numeric[row, numeric_columns].any()
        sparse = is_only_cell or (
            bottom_block.is_text[row, first] and counts[row] <= counts.max() / 2 and has_no_numbers
        )
        is_footnote = bool(_FOOTNOTE_PATTERN.match(text)) and (counts[row] == 1 or has_no_numbers)
        follows_empty_row = bottom_block.rows[row] - 1 not in rows
        if not (sparse or is_footnote or (follows_empty_row and has_no_numbers and len(text.split()) > 3)) or not (
            bottom_block.is_text[row].any() or is_footnote
        ):
            break
        max_word_count = max(len(cell.split()) for cell in bottom_block.texts[:row, first])
        if (
            is_footnote
            or follows_empty_row
            or (is_only_cell and (numeric_columns[first] or len(text.split()) > max_word_count + 3))
        ):
            size = len(counts) - row
    return size


def _check_widths(
    widths: np.ndarray,
    columns: list[pa.Array],
    header_row: int,
    data_rows: np.ndarray,
    format_row_address: Callable[[int], str],
) -> None:
    extra_columns = columns[widths[header_row] :]
    if extra_columns and len(overlong_rows := data_rows[find_filled_rows(extra_columns, len(widths))[data_rows]]):
        raise InputError(
            f"{format_row_address(overlong_rows[0])} has {widths[overlong_rows[0]]} cells, "
            f"but the header on {format_row_address(header_row)} has {widths[header_row]}. "
            "Quote any cell that contains the delimiter, or check --delimiter and --header.",
            code=ErrorCode.LIMIT_EXCEEDED,
        )


def deduplicate_names(names: list[str], notes: list[str]) -> list[str]:
    """Add suffixes to duplicates as pandas does (price, price.1), comparing case-insensitively."""
    used_names = {name.casefold() for name in names}
    seen: set[str] = set()
    unique = []
    for name in names:
        candidate, number = name, 0
        while candidate.casefold() in (used_names if number else seen):
            number += 1
            candidate = f"{name}.{number}"
        if number:
            notes.append(f"The header repeats {name!r}; the repeat is called {candidate!r}")
        seen.add(candidate.casefold())
        used_names.add(candidate.casefold())
        unique.append(candidate)
    return unique


def _format_row_list(rows: np.ndarray, format_row_address: Callable[[int], str]) -> str:
    return ", ".join(map(format_row_address, rows[:5])) + (f" and {len(rows) - 5:,} more" if len(rows) > 5 else "")
