"""Infer a column's kind from its name and its observed cells, and fit its codec."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from datetime import date, time, timedelta
from typing import Any, get_args

import numpy as np
import pandas as pd

from itp.columns.continuous import (
    SECONDS_PER_DAY,
    ContinuousColumn,
    NumberColumn,
    infer_cell_type,
    infer_frame_notation,
)
from itp.columns.date_notation import DateNotation
from itp.columns.encoding import CategoryColumn, Column, Kind, infer_time_step, normalize_level
from itp.columns.identifiers import has_quantity_name, is_account_number_column, is_id_name, is_id_number, is_id_text
from itp.columns.notation import find_missing_tokens, is_mostly_parsed, strip_texts
from itp.columns.series import Level, RawColumn, is_number, to_level, to_number
from itp.columns.temporal import (
    DATE_PLACEHOLDERS,
    CompactDateColumn,
    DateColumn,
    DurationColumn,
    get_timezone_name,
    parse_compact_dates,
)
from itp.errors import ErrorCode, InputError
from itp.stored import stored

DIGITS = frozenset("0123456789")
KINDS = [kind for kind in get_args(Kind) if kind != "empty"]
MAX_UNLISTED_LEVEL_FRACTION = 0.05  # above this, the order is wrong rather than the cells
_DATE_NAME = re.compile(r"(?i)date|datum|fecha|day|ymd|(?<![a-z])(dt|dob)(?![a-z])")
LOW_CARDINALITY = 20
HIGH_CARDINALITY = 300
MIN_REPEATED_CELL_FRACTION, MAX_LABEL_WORDS = 0.3, 3  # of an open category; the word count is a mean
MIN_TOKEN_WORD_CELLS, MIN_TOKEN_FRACTION = 10, 0.9


@stored("columns.open_category_column")
@dataclass(repr=False)
class OpenCategoryColumn(CategoryColumn):
    """A category whose cells often hold a new level, such as a city. Only its probable values are written."""


def infer_column(
    name: str | int,
    raw: RawColumn,
    input_mask: np.ndarray,
    requested_kind: Any,
    missing: list[Level],
    *,
    has_targets: bool = False,
) -> Column:
    """Fit a codec to the cells of `raw` that are neither blank nor selected by `input_mask`.

    `requested_kind` is a kind, a list of ordinal levels in order, or None to infer the kind. With `has_targets`, the
    user asked for some of the cells, so free text whose values repeat becomes an `OpenCategoryColumn`.
    """
    order = None
    if pd.api.types.is_list_like(requested_kind, allow_sets=False):
        order, requested_kind = [to_level(level) for level in requested_kind], "ordinal"
    elif requested_kind is not None and requested_kind not in KINDS:
        raise InputError(
            f"Column {name!r}: {requested_kind!r} is not a valid kind. Use {', '.join(KINDS)}, or a list of levels.",
            code=ErrorCode.INVALID_OPTION,
            option="kinds",
            column=name,
        )
    common_fields: dict[str, Any] = {"name": name, "dtype": _get_dtype_name(raw.dtype), "missing": missing}
    observed = ~input_mask & ~raw.blank
    if requested_kind in ("text", "id"):
        return Column(kind=requested_kind, **common_fields)
    if not observed.any():
        return Column(kind="empty", **common_fields)
    if requested_kind is None and isinstance(
        raw.series.iloc[int(observed.argmax())], list | dict | set | bytes | np.ndarray
    ):
        return Column(kind="text", **common_fields)  # a prediction could only be the string form of such a cell
    categorical = isinstance(raw.dtype, pd.CategoricalDtype)
    if requested_kind == "ordinal" or (requested_kind is None and categorical and raw.dtype.ordered):
        return _build_category_column("ordinal", _resolve_level_order(name, raw, observed, order), raw, common_fields)
    has_long_integers = requested_kind is None and _holds_long_integers(raw, observed)
    if has_long_integers and _are_near_unique_cells(raw, observed):
        return Column(kind="id", **common_fields)
    has_long_codes = has_long_integers and not has_quantity_name(name)
    if requested_kind in ("number", "date") or (requested_kind is None and not categorical and not has_long_codes):
        continuous_column = _infer_continuous_column(raw, observed, requested_kind, common_fields)
        if continuous_column:
            return continuous_column
    values, counts = raw.count_values(observed)
    levels = [to_level(value) for value in values]
    texts = [level for level in levels if isinstance(level, str)]
    is_open = requested_kind is None and 2 * len(texts) > len(levels) and is_near_unique(list(map(str, levels)), counts)
    if is_open and not (has_targets and _are_repeated_labels(texts, counts)):
        return Column(kind="id" if is_id_text(name, sorted(texts), counts) else "text", **common_fields)
    level_counts: Counter[Level] = Counter()
    for level, count in zip(levels, counts.tolist(), strict=True):
        level_counts[level] += count
    levels = sorted(level_counts, key=lambda level: (-level_counts[level], str(level)))
    column = _build_category_column("category", levels, raw, common_fields)
    return OpenCategoryColumn(**vars(column)) if is_open else column


def _holds_long_integers(raw: RawColumn, observed: np.ndarray) -> bool:
    """Whether the `observed` cells are integers above 2**53, which a number codec would round."""
    may_be_long = (np.abs(raw.numbers) >= 2**53).any() if raw.dtype.kind in "iu" else raw.dtype == object
    if not may_be_long:
        return False
    values, _ = raw.count_values(observed)
    # Distinct values are counted, so that neither a frequent 0 nor a sentinel such as 2**63 - 1 decides.
    long_count = sum(isinstance(value, int | np.integer) and abs(int(value)) > 2**53 for value in values)
    return 2 * long_count > len(values)


def _are_near_unique_cells(raw: RawColumn, observed: np.ndarray) -> bool:
    values, counts = raw.count_values(observed)
    return is_near_unique(list(map(str, values)), counts)


def _are_repeated_labels(texts: list[str], counts: np.ndarray) -> bool:
    """Whether near-unique `texts`, with these `counts`, are short names of which many recur."""
    has_repeats = counts[counts > 1].sum() >= MIN_REPEATED_CELL_FRACTION * counts.sum()
    is_short = sum(len(text.split()) for text in texts) <= MAX_LABEL_WORDS * len(texts)
    return bool(len(texts) > LOW_CARDINALITY and has_repeats and is_short and not any("@" in text for text in texts))


def holds_tokens_of_text(column: Column, raw: RawColumn, observed: np.ndarray, texts: list[RawColumn]) -> bool:
    """Whether a number column repeats a part of one of the free `texts`, even in the cells that hold words.

    Those words, such as "NV" among vintages, are then values rather than errors, so the column is a category.
    """
    if column.kind != "number" or raw.is_native or not texts:
        return False
    observed = observed & ~raw.blank & ~raw.missing_tokens
    is_word = observed & np.isnan(column.encode(raw)[0])
    if is_word.sum() < MIN_TOKEN_WORD_CELLS:
        return False
    if _are_near_unique_cells(raw, observed):
        return False
    tokens = raw.format_texts(~observed)

    def is_copied(text: RawColumn, row_mask: np.ndarray) -> bool:
        pairs = zip(tokens[row_mask], text.format_texts(~observed)[row_mask], strict=True)
        return sum(token in cell for token, cell in pairs) >= MIN_TOKEN_FRACTION * row_mask.sum()

    return any(is_copied(text, is_word) and is_copied(text, observed) for text in texts)


def _get_dtype_name(dtype: Any) -> str:
    if isinstance(dtype, pd.DatetimeTZDtype):
        return f"datetime64[{dtype.unit}, {get_timezone_name(dtype.tz)}]"
    return str(dtype)


def _build_category_column(
    kind: Kind, levels: list[Level], raw: RawColumn, common_fields: dict[str, Any]
) -> CategoryColumn:
    column = CategoryColumn(kind=kind, level_count=len(levels), step=1.0, levels=levels, **common_fields)
    if isinstance(raw.dtype, pd.CategoricalDtype):
        column.categories = list(dict.fromkeys(map(to_level, raw.dtype.categories)))
        column.ordered = bool(raw.dtype.ordered)
    return column


def _resolve_level_order(
    name: str | int, raw: RawColumn, observed: np.ndarray, requested_order: list[Level] | None
) -> list[Level]:
    """Return an ordinal's levels: in `requested_order`, else in the dtype's order, else in numeric order."""
    values, counts = raw.count_values(observed)
    observed_levels = [to_level(value) for value in values]
    if requested_order is None:
        if isinstance(raw.dtype, pd.CategoricalDtype) and raw.dtype.ordered:
            return list(dict.fromkeys(map(to_level, raw.dtype.categories)))
        if any(isinstance(normalize_level(level), str) for level in observed_levels):
            raise InputError(
                f"Column {name!r} holds text, which has no order of its own. List its levels in order.",
                code=ErrorCode.INVALID_OPTION,
                option="kinds",
                column=name,
            )
        return sorted(set(observed_levels), key=lambda level: (normalize_level(level), str(level)))
    if not requested_order or len(set(requested_order)) < len(requested_order):
        raise InputError(
            f"Column {name!r}: the order must name each of its levels once.",
            code=ErrorCode.INVALID_OPTION,
            option="kinds",
            column=name,
        )
    # Use the column's own spelling and type for each level: "1" from the command line is the number 1.
    order_codec = CategoryColumn(name, "ordinal", levels=requested_order)
    order, unlisted_counts = list(requested_order), {}
    for count, level in sorted(
        zip(counts.tolist(), observed_levels, strict=True), key=lambda pair: (pair[0], str(pair[1]))
    ):
        index = order_codec.find_level_index(level, normalize_text=True)
        if index is None:
            unlisted_counts[level] = count
        else:
            order[index] = level
    if sum(unlisted_counts.values()) > MAX_UNLISTED_LEVEL_FRACTION * counts.sum():
        raise InputError(
            f"Column {name!r} holds {list(unlisted_counts)[-1]!r}, which its order lacks. Add it to the list.",
            code=ErrorCode.INVALID_OPTION,
            option="kinds",
            column=name,
        )
    return order


def _infer_continuous_column(
    raw: RawColumn, observed: np.ndarray, requested_kind: str | None, common_fields: dict[str, Any]
) -> Column | None:
    """Return a number, duration or date codec, or None if the cells do not parse as one.

    Numbers that only label rows give an id column, and cells that are all missing codes give an empty column.
    """
    column = (
        _infer_native_codec(raw, common_fields)
        if raw.is_native
        else _infer_object_codec(raw, observed, requested_kind, common_fields)
    )
    may_be_dates = isinstance(column, NumberColumn) and requested_kind != "number"
    if (
        column
        and may_be_dates
        and _holds_compact_dates(column.name, raw, observed, is_declared=requested_kind == "date")
    ):
        counts = Counter({code: int((raw.match_codes([code]) & observed).sum()) for code in DATE_PLACEHOLDERS})
        placeholder = counts.most_common(1)[0][0] if counts.total() else None
        column = CompactDateColumn(kind="date", cell_type=column.cell_type, placeholder=placeholder, **common_fields)
    if requested_kind and (column is None or column.kind != requested_kind):
        column = (
            NumberColumn(kind="number", **common_fields)
            if requested_kind == "number"
            else DateColumn(kind="date", **common_fields)
        )
        column.cell_type = "" if raw.is_native else infer_cell_type(*raw.count_values(observed))
    if column is None:
        return None
    values, blank = column.encode(raw)
    parsed = observed & ~np.isnan(values)
    if requested_kind and not parsed.any():
        example = raw.series.iloc[int(observed.argmax())]
        raise InputError(
            f"Column {column.name!r} holds {str(example)!r}, which is not a {requested_kind}. "
            "Give it another kind, or convert it.",
            code=ErrorCode.INVALID_VALUE,
            column=column.name,
            option="kinds",
        )
    if (
        not requested_kind
        and not raw.is_native
        and not is_mostly_parsed(int(parsed.sum()), int((observed & ~blank).sum()))
    ):
        return None
    values = values[parsed & ~np.isin(values, column.encoded_missing_codes)]
    if not len(values):
        return Column(kind="empty", **common_fields)
    if isinstance(column, NumberColumn):
        if not requested_kind and (
            is_id_number(column.name, values, len(observed)) or is_account_number_column(column.name, values)
        ):
            return Column(kind="id", **common_fields)
        return column.fit_values(values, np.float32 if raw.is_float32 else np.float64)
    if isinstance(column, DateColumn) and column.timezone:
        local_date_column = replace(column, is_local_date=True, step=SECONDS_PER_DAY)
        if (local_date_column.encode(raw)[0][parsed] % SECONDS_PER_DAY == 0).all():
            return local_date_column
    return replace(column, step=infer_time_step(values))


def _holds_compact_dates(name: object, raw: RawColumn, observed: np.ndarray, *, is_declared: bool) -> bool:
    """Whether the `observed` cells are YYYYMMDD dates. `is_declared` says that the user gave the kind "date"."""
    if raw.is_float32:  # a float32 cannot hold eight digits
        return False
    rows = np.flatnonzero(observed)
    rows = rows[:: len(rows) // 200 + 1]
    if raw.is_numeric:
        numbers = raw.numbers[rows]
    else:
        cells = raw.series.iloc[rows].tolist()
        numbers = np.array([to_number(cell) for cell in cells])[
            ~find_missing_tokens(strip_texts(list(map(str, cells))))
        ]
    numbers = numbers[~np.isin(numbers, DATE_PLACEHOLDERS)]
    dates = numbers[(numbers >= 1800_00_00) & (numbers < 2200_00_00)]
    if not len(dates):
        return False
    dates = dates[~np.isnan(parse_compact_dates(dates))]
    if not is_mostly_parsed(len(dates), len(numbers)):
        return False
    return is_declared or bool(_DATE_NAME.search(str(name))) or (len(set(dates)) >= 3 and not is_id_name(name))


def _infer_native_codec(raw: RawColumn, common_fields: dict[str, Any]) -> ContinuousColumn | None:
    """Return the codec implied by a numeric, datetime or timedelta dtype, or None."""
    if raw.is_numeric:
        return NumberColumn(kind="number", **common_fields)
    if raw.dtype.kind == "M":
        timezone = getattr(getattr(raw.dtype, "pyarrow_dtype", raw.dtype), "tz", None)
        return DateColumn(kind="date", timezone=get_timezone_name(timezone), **common_fields)
    return DurationColumn(kind="number", **common_fields) if raw.dtype.kind == "m" else None


def _infer_object_codec(
    raw: RawColumn, observed: np.ndarray, requested_kind: str | None, common_fields: dict[str, Any]
) -> ContinuousColumn | None:
    """Return the codec implied by the most common Python type of the cells, or by their notation, or None."""
    values, counts = raw.count_values(observed & ~raw.missing_tokens)  # "n/a" may outnumber the numbers
    if not values:
        return None
    cell_type = infer_cell_type(values, counts)
    if cell_type == "str":
        has_digit = [not DIGITS.isdisjoint(text) for text in map(str, values)]
        if 2 * counts[has_digit].sum() < counts.sum() and not requested_kind:
            return None
        notation = infer_frame_notation(raw.select_texts(observed), common_fields["name"])
        if notation is None:
            return None
        if (
            isinstance(notation, DateNotation)
            and notation.time_only
            and not requested_kind
            and is_categorical_time(counts)
        ):
            return None
        codec_class = NumberColumn if notation.kind == "number" else DateColumn
        timezone = "UTC" if isinstance(notation, DateNotation) and notation.offset is not None else ""
        column = codec_class(kind=notation.kind, notation=notation, cell_type=cell_type, **common_fields)
        return replace(column, timezone=timezone) if isinstance(column, DateColumn) else column
    example = next(value for value in values if type(value).__name__ == cell_type)
    if isinstance(example, date | time | np.datetime64):
        return DateColumn(
            kind="date",
            cell_type=cell_type,
            timezone=get_timezone_name(getattr(example, "tzinfo", None)),
            **common_fields,
        )
    if isinstance(example, timedelta | np.timedelta64):
        return DurationColumn(kind="number", cell_type=cell_type, **common_fields)
    return NumberColumn(kind="number", cell_type=cell_type, **common_fields) if is_number(example) else None


def is_near_unique(texts: list[str], counts: np.ndarray) -> bool:
    """Return whether the distinct `texts`, with these `counts`, repeat too rarely to be levels."""
    cell_count, distinct_count = int(counts.sum()), len(texts)
    if distinct_count <= LOW_CARDINALITY:
        return cell_count >= 5 and distinct_count >= 0.85 * cell_count
    # Detect free text in which a few frequent values ("none", "ok") fill most of the cells.
    singleton_count = int((counts == 1).sum())
    mostly_singletons = (
        singleton_count >= 0.9 * distinct_count
        and singleton_count >= (0.2 if distinct_count > HIGH_CARDINALITY else 0.4) * cell_count
    )
    return distinct_count > 0.6 * cell_count or mostly_singletons


def is_categorical_time(counts: np.ndarray) -> bool:
    """Return whether times of day with these `counts` repeat often enough to be treated as levels."""
    return len(counts) <= HIGH_CARDINALITY and counts.mean() >= 2
