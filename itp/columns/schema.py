"""A table's schema: infer it, align and encode new rows with it, and write predictions back into their frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from itp.columns.encoding import (
    MODELLED_KINDS,
    CategoryColumn,
    Column,
    EncodedTable,
    encode_cell,
    encode_column,
    find_marked_cells,
    to_object_array,
)
from itp.columns.frames import ColumnLookup, InputFrame, find_closest_name, parse_mask
from itp.columns.inference import holds_tokens_of_text, infer_column
from itp.columns.series import (
    Level,
    RawColumn,
    assign_cells,
    can_hold,
    make_blank_series,
    restore_dtype_if_complete,
    to_level,
)
from itp.errors import ErrorCode, InputError
from itp.stored import stored

MAX_COLUMNS = 2000


@dataclass
class AlignedColumn:
    """A schema column, paired with its data in the input frame."""

    fitted_codec: Column
    codec: Column  # `fitted_codec`, adapted to the notation and cell type of this frame
    raw: RawColumn
    frame_index: int
    is_absent: bool


@dataclass
class AlignedTable:
    """A frame aligned with a schema and encoded. All arrays are (n_rows, n_modelled_columns)."""

    frame: pd.DataFrame  # the input, with absent columns inserted as blanks
    cells: EncodedTable
    target_mask: np.ndarray  # cells to predict: the mask, "?" marks, missing codes, absent columns
    unparsed_mask: np.ndarray  # cells that the codec cannot parse: masked, but not targets
    locked: np.ndarray
    names: list[Any]  # each modelled column's name in `frame`
    absent_columns: list[str | int]
    passthrough_gap_counts: dict[Any, int]  # blank or masked cells per text, id and empty column
    _columns: list[AlignedColumn]
    _marked_rows: dict[int, np.ndarray]  # per pass-through column index, the rows with "?" or a missing code
    _raw_by_name: dict[str | int, tuple[RawColumn, np.ndarray]]  # each schema column, and its masked or total rows

    def get_raw_cells(self, name: str | int) -> tuple[RawColumn, np.ndarray]:
        """Return the cells of the schema column `name`, and the (n_rows,) mask of those that are masked or totals."""
        return self._raw_by_name[name]

    def read_texts(self, name: str | int) -> np.ndarray:
        """Return the cells of the schema column `name` as texts, (n_rows,): "" if blank, and None if masked."""
        raw, masked = self._raw_by_name[name]
        return raw.format_texts(masked)

    def require_exact_levels(self) -> "AlignedTable":
        """Return a copy in which a level in another case or with surrounding whitespace is unparsed, for reporting."""
        is_variant = np.zeros_like(self.unparsed_mask)
        for column_index, aligned_column in enumerate(self._columns):
            if isinstance(aligned_column.codec, CategoryColumn):
                is_variant[:, column_index] = aligned_column.codec.find_spelling_variants(aligned_column.raw)
        is_variant &= ~np.isnan(self.cells.values)
        if not is_variant.any():
            return self
        return replace(self, cells=self.cells.apply_mask(is_variant), unparsed_mask=self.unparsed_mask | is_variant)

    def render_column(self, column_index: int, row_indices: np.ndarray, values: np.ndarray) -> pd.Series:
        """Return a copy of one modelled column with the decoded `values` at `row_indices`."""
        return _write_column(self._columns[column_index], row_indices, values)

    def write_cells(self, values: np.ndarray, cell_mask: np.ndarray) -> pd.DataFrame:
        """Return a copy of the frame with the decoded `values` written where `cell_mask` is true.

        NaN writes a blank. In pass-through columns, "?" marks and missing-value codes are cleared.
        """
        frame = self.frame.copy()
        values, cell_mask = np.asarray(values, float), np.asarray(cell_mask, bool)
        for column_index, aligned_column in enumerate(self._columns):
            row_indices = np.flatnonzero(cell_mask[:, column_index])
            if len(row_indices) or aligned_column.is_absent:
                _replace_column(
                    frame,
                    aligned_column.frame_index,
                    _write_column(aligned_column, row_indices, values[row_indices, column_index]),
                )
        for frame_index, row_indices in self._marked_rows.items():
            _replace_column(
                frame,
                frame_index,
                assign_cells(
                    RawColumn(frame.iloc[:, frame_index]).series,
                    row_indices,
                    to_object_array([None] * len(row_indices)),
                ),
            )
        return frame


def align_columns(
    columns: list[Column], rows: InputFrame, frame_indices: list[int | None], masks: dict[int, np.ndarray]
) -> AlignedTable:
    """Encode `rows` with the codecs in `columns`.

    `frame_indices` gives each column's index in `rows`, or None if absent. `masks` maps an index in `columns`
    to a boolean (n_rows,) mask.
    """
    frame, output_indices = _insert_absent_columns(rows.frame, columns, frame_indices)
    shape = (len(rows), sum(column.kind in MODELLED_KINDS for column in columns))
    values = np.full(shape, np.nan, order="F")
    empty, target_mask, unparsed_mask, locked = (np.zeros(shape, bool, order="F") for _ in range(4))
    aligned_columns: list[AlignedColumn] = []
    gap_counts, marked_rows, raw_by_name = {}, {}, {}
    for column_index, (column, frame_index, output_index) in enumerate(
        zip(columns, frame_indices, output_indices, strict=True)
    ):
        if frame_index is None:
            raw, marked, locked_rows = RawColumn(frame.iloc[:, output_index]), np.ones(len(rows), bool), rows.totals
        else:
            raw, locked_rows = rows.raw_columns[frame_index], rows.locked[:, frame_index] | rows.totals
            marked = rows.unknown[:, frame_index] | find_marked_cells(column, raw)
        masked = marked | masks.get(column_index, False)
        raw_by_name[column.name] = raw, masked | rows.totals
        if column.kind not in MODELLED_KINDS:
            gap_counts[frame.columns[output_index]] = int(((masked | raw.blank) & ~rows.totals).sum())
            if (to_clear := marked & ~raw.blank & ~locked_rows).any():
                marked_rows[output_index] = np.flatnonzero(to_clear)
            continue
        codec = column.adapt_to_input(raw, ~masked & ~raw.blank & ~rows.totals)
        encoded = encode_column(codec, raw, masked)
        # A total row is not an observation, so it is neither an input nor a target.
        observed, modelled_index = ~rows.totals, len(aligned_columns)
        if frame_index is not None and rows.void is not None:
            observed &= ~rows.void[:, frame_index]
        values[:, modelled_index] = np.where(observed, encoded.values, np.nan)
        empty[:, modelled_index] = observed & encoded.empty
        target_mask[:, modelled_index] = encoded.masked & ~rows.totals
        unparsed_mask[:, modelled_index] = observed & encoded.unparsed
        locked[:, modelled_index] = locked_rows | (encoded.empty & codec.find_placeholders(raw))
        aligned_columns.append(AlignedColumn(column, codec, raw, output_index, frame_index is None))
    values, empty, target_mask, unparsed_mask, locked = map(
        np.ascontiguousarray, (values, empty, target_mask, unparsed_mask, locked)
    )
    names = [frame.columns[aligned_column.frame_index] for aligned_column in aligned_columns]
    absent = [column.name for column, frame_index in zip(columns, frame_indices, strict=True) if frame_index is None]
    return AlignedTable(
        frame,
        EncodedTable(values, empty),
        target_mask,
        unparsed_mask,
        locked,
        names,
        absent,
        gap_counts,
        aligned_columns,
        marked_rows,
        raw_by_name,
    )


def _insert_absent_columns(
    frame: pd.DataFrame, columns: list[Column], frame_indices: list[int | None]
) -> tuple[pd.DataFrame, list[int]]:
    """Insert each absent column, blank, after its predecessor in `columns`.

    Returns the new frame and the index in it of each of `columns`.
    """
    column_count = frame.shape[1]
    order = list(range(column_count))
    added: dict[str | int, pd.Series] = {}
    source_indices: list[int] = []
    for column, frame_index in zip(columns, frame_indices, strict=True):
        if frame_index is None:
            frame_index = column_count + len(added)
            added[column.name] = make_blank_series(column.get_fitted_dtype(), frame.index)
            order.insert(order.index(source_indices[-1]) + 1 if source_indices else 0, frame_index)
        source_indices.append(frame_index)
    if not added:
        return frame, source_indices
    combined = pd.concat([frame, pd.DataFrame(added, index=frame.index)], axis=1).iloc[:, order]
    combined.columns.name, combined.attrs = frame.columns.name, frame.attrs
    return combined, np.argsort(order)[source_indices].tolist()


def _write_column(aligned_column: AlignedColumn, row_indices: np.ndarray, values: np.ndarray) -> pd.Series:
    """Return the column's series with the encoded `values` rendered at `row_indices`."""
    target, restore_dtype = aligned_column.raw, aligned_column.is_absent
    cells = aligned_column.codec.render_cells(values, target)
    if not can_hold(target.series, cells) and target.blank.all():
        # pandas gives an all-blank column a float dtype, whatever its real type.
        target, restore_dtype = (
            RawColumn(make_blank_series(aligned_column.fitted_codec.get_fitted_dtype(), target.series.index)),
            True,
        )
        cells = aligned_column.fitted_codec.render_cells(values, target)
    series = assign_cells(target.series, row_indices, cells) if len(row_indices) else target.series
    if (
        aligned_column.raw.dtype != object
        and series.dtype == object
        and aligned_column.codec.can_restore_numbers(target)
    ):
        return series.infer_objects()
    return (
        restore_dtype_if_complete(series, aligned_column.fitted_codec.get_fitted_dtype()) if restore_dtype else series
    )


def _replace_column(frame: pd.DataFrame, frame_index: int, series: Any) -> None:
    """Replace a column in place, preserving a sparse dtype where possible."""
    dtype = frame.dtypes.iloc[frame_index]
    sparse = isinstance(dtype, pd.SparseDtype) and series.dtype == dtype.subtype
    frame.isetitem(frame_index, series.astype(dtype) if sparse else series)


@stored("columns.schema")
@dataclass
class Schema:
    """The fitted codec of each column of a table."""

    columns: list[Column]
    is_redacted: bool = False  # by `redact_schema`; a model with this schema may be saved
    # Of `itp.tasks.derive.Derivation`. They belong here, not in the engine, because they read unencoded cells.
    string_rules: list[Any] = field(default_factory=list)
    sequence_rules: list[Any] = field(default_factory=list)  # of ids and texts that follow from the row above
    unique_rules: list[Any] = field(default_factory=list)  # of the ids that never repeat

    @classmethod
    def infer_predictable(cls, rows: InputFrame, **options: Any) -> "Schema":
        """Call `infer_columns`, and raise `InputError` if no column can be predicted."""
        return cls.infer_columns(rows, **options).require_modelled()

    def require_modelled(self, *, accept_text: bool = False) -> "Schema":
        """Return this schema, or raise `InputError` if it has no modelled column, string rule or accepted text."""
        has_accepted_text = accept_text and any(column.kind == "text" for column in self.columns)
        if not (self.modelled or self.string_rules or has_accepted_text):
            summary = ", ".join(f"{column.name!r} is {column.kind}" for column in self.columns[:5])
            raise InputError(
                f"No column holds numbers, categories or dates to learn from ({summary}). "
                "If one does, name its kind with --kind (in Python, kinds=).",
                code=ErrorCode.UNPREDICTABLE_COLUMN,
                option="kinds",
            )
        return self

    @classmethod
    def infer_columns(
        cls,
        rows: InputFrame,
        *,
        mask: Any = None,
        kinds: Mapping[Any, Any] | None = None,
        missing: Mapping[Any, Any] | None = None,
    ) -> "Schema":
        """Infer each column's codec from its observed cells.

        `kinds` overrides the inferred kinds, and `missing` gives missing-value codes. Both are keyed by column name.
        """
        row_count, column_count = rows.frame.shape
        if not row_count or not column_count:
            raise InputError(
                f"The table has no {'columns' if row_count else 'rows'}, so there is nothing to learn from.",
                code=ErrorCode.EMPTY_TABLE,
            )
        if column_count > MAX_COLUMNS:
            raise InputError(
                f"The table has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. Pass fewer.",
                code=ErrorCode.LIMIT_EXCEEDED,
            )
        names = ColumnLookup(list(rows.frame.columns))
        requested_kinds, codes = (
            _key_by_column_index(kinds, names, "kinds"),
            _key_by_column_index(missing, names, "missing"),
        )
        requested_kinds = _key_by_column_index(rows.inferred_kinds, names, "kinds") | requested_kinds
        masks = parse_mask(mask, rows, names, list(range(column_count)))
        columns, input_masks = [], []
        for index, (name, raw) in enumerate(zip(names.names, rows.raw_columns, strict=True)):
            missing_codes = _parse_codes(codes.get(index, []))
            input_mask = rows.marked[:, index] | rows.totals | raw.match_codes(missing_codes) | masks.get(index, False)
            kind = requested_kinds.get(index)
            has_targets = bool((rows.marked[:, index] | masks.get(index, False)).any())
            columns.append(infer_column(name, raw, input_mask, kind, missing_codes, has_targets=has_targets))
            input_masks.append(input_mask)
        texts = [raw for column, raw in zip(columns, rows.raw_columns, strict=True) if column.kind == "text"]
        for index, (column, raw, input_mask) in enumerate(zip(columns, rows.raw_columns, input_masks, strict=True)):
            if index not in requested_kinds and holds_tokens_of_text(column, raw, ~input_mask, texts):
                columns[index] = infer_column(column.name, raw, input_mask, "category", column.missing)
        return cls(columns)

    def redetect(self, rows: InputFrame, names: list[str | int]) -> "Schema":
        """Return a copy in which the columns `names` are inferred again from `rows`, if `rows` has them."""
        columns = list(self.columns)
        for index, (column, source_index) in enumerate(zip(self.columns, self._match_columns(rows), strict=True)):
            if column.name in names and source_index is not None:
                raw = rows.raw_columns[source_index]
                input_mask = rows.unknown[:, source_index] | rows.totals | find_marked_cells(column, raw)
                columns[index] = infer_column(column.name, raw, input_mask, None, column.missing)
        return Schema(columns)

    @cached_property
    def modelled(self) -> list[Column]:
        """The number, category, ordinal and date columns, in the order of an `EncodedTable`."""
        return [column for column in self.columns if column.kind in MODELLED_KINDS]

    @cached_property
    def _lookup(self) -> ColumnLookup:
        return ColumnLookup([column.name for column in self.columns])

    def get_column(self, name: Any) -> Column:
        return self.columns[self._lookup.get_index(name)]

    def add_missing_codes(self, missing: Mapping[Any, Any]) -> "Schema":
        """Return a copy whose columns also treat the codes in `missing`, by column name, as unknown."""
        columns = list(self.columns)
        for index, codes in _key_by_column_index(missing, self._lookup, "missing").items():
            merged = dict.fromkeys([*columns[index].missing, *_parse_codes(codes)])
            columns[index] = replace(columns[index], missing=list(merged))
        return replace(self, columns=columns)

    def align_rows(self, rows: InputFrame, mask: Any = None) -> AlignedTable:
        """Match the columns of `rows` to the schema, and encode their cells."""
        frame_indices = self._match_columns(rows)
        masks = parse_mask(mask, rows, self._lookup, frame_indices)
        unmasked_absent = [
            index
            for index, frame_index in enumerate(frame_indices)
            if frame_index is None and not np.all(masks.get(index, False))
        ]
        matched_indices = set(frame_indices)
        extra_labels = [label for index, label in enumerate(rows.frame.columns) if index not in matched_indices]
        if unmasked_absent and extra_labels:
            name = self.columns[unmasked_absent[0]].name
            raise InputError(
                f"The rows lack the column {name!r} but have {find_closest_name(name, extra_labels)!r}, "
                "which looks like a rename. "
                f"Rename it back, or say that it is gone with --lost {name!r} (in Python, list it in mask or lost).",
                code=ErrorCode.RENAMED_COLUMN,
                column=name,
            )
        return align_columns(self.columns, rows, frame_indices, masks)

    def match_partial_row(self, labels: Sequence[Any]) -> list[Column | None]:
        """Return the column of each label, or None for an extra column. See `ColumnLookup.match_partial_row`."""
        return [None if index is None else self.columns[index] for index in self._lookup.match_partial_row(labels)]

    def encode_row(
        self, row: Mapping[Any, Any] | pd.Series, mask: Column | None = None
    ) -> tuple[EncodedTable, np.ndarray]:
        """Return the `cells` and the `target_mask` that `align_rows` gives for one row, without building a frame.

        Absent columns and the column `mask` are targets. Raises `InputError` for an unparsable number or date.
        """
        if not hasattr(row, "items"):
            raise InputError(f"row must be a dict or a Series by column name, not {type(row).__name__}.", option="row")
        items = list(row.items())
        index_by_name = {column.name: index for index, column in enumerate(self.modelled)}
        shape = (1, len(index_by_name))
        cells, target_mask = EncodedTable(np.full(shape, np.nan), np.zeros(shape, bool)), np.ones(shape, bool)
        for column, (_, value) in zip(self.match_partial_row([label for label, _ in items]), items, strict=True):
            if column is not None and column is not mask and column.name in index_by_name:
                encoded, index = encode_cell(column, value), (0, index_by_name[column.name])
                cells.values[index], cells.empty[index] = encoded.values[0], encoded.empty[0]
                target_mask[index] = encoded.masked[0]
        return cells, target_mask

    def _match_columns(self, rows: InputFrame) -> list[int | None]:
        """Return each schema column's index in `rows`, or None if it is absent."""
        row_count, column_count = rows.frame.shape
        if rows.has_column_names or not (row_count or column_count):
            return self._lookup.match_labels(list(rows.frame.columns))
        if column_count != len(self.columns):
            raise InputError(
                f"The rows have {column_count} columns and the model has {len(self.columns)}. "
                "Rows without column names must have every column, in the training order.",
                code=ErrorCode.INVALID_INPUT,
            )
        return list(range(column_count))


def _parse_codes(codes: Any) -> list[Level]:
    return [to_level(code) for code in (codes if pd.api.types.is_list_like(codes) else [codes])]


def _key_by_column_index(option: Mapping[Any, Any] | None, names: ColumnLookup, option_name: str) -> dict[int, Any]:
    if option is not None and not isinstance(option, Mapping):
        raise InputError(
            f"{option_name} must be a dict by column name, not {option!r}.",
            code=ErrorCode.INVALID_OPTION,
            option=option_name,
        )
    return {names.get_index(name, option_name): value for name, value in (option or {}).items()}
