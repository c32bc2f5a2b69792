"""Fit a model or a verifier on a file: on all its rows if it is short or ordered, and otherwise on a sample."""

import gc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from itp import api
from itp.columns.edits import CellEdits
from itp.columns.frames import ColumnLookup, InputFrame
from itp.columns.schema import AlignedTable, Schema
from itp.config import AUTO, ModelConfig
from itp.draws.options import DrawOptions
from itp.draws.sampler import Draws, fit_sampler
from itp.engine.experts.series import fit_series_feature_generator
from itp.engine.monitor import monitor_training
from itp.engine.rules.lookup import KeyHasher, KeyLookupRule, build_key_lookups, find_key_pairs
from itp.errors import ErrorCode, InputError
from itp.files import Table, limits
from itp.files.chunked import Chunk, TableReader
from itp.files.chunked.base import ChunkedReader
from itp.files.chunked.sampling import TrainingSample, draw_sample, read_data_rows
from itp.model import TableModel, build_model
from itp.tasks import fitting
from itp.tasks.request import BlankPolicy, select_columns
from itp.tasks.verify import Verifier, fit_verifier
from itp.tasks.verify.context import fit_context_checks
from itp.tasks.verify.pipeline import CHUNK_CELLS
from itp.tasks.verify.univariate import ObservedTable


def configure_model(model: TableModel, settings: Mapping[str, Any]) -> TableModel:
    """Return `model` with the codes in `settings["missing"]` added. Reject settings that need a new fit."""
    state, config = model.state, ModelConfig(**settings)
    conflicts = [
        name
        for name in ("body", "effort", "without", "log_dir")
        if settings.get(name) and getattr(config, name) != getattr(state.config, name)
    ]
    conflicts += [
        name
        for name in ("order", "entity")
        if name in settings and getattr(config, name) != getattr(state.config, name)
    ]
    for name, kind in (config.kinds or {}).items():
        column = state.schema.get_column(name)
        if not (kind == column.kind if isinstance(kind, str) else list(kind) == column.levels):
            conflicts.append("kinds")
    if conflicts:
        message = f"The setting {conflicts[0]} cannot change a fitted model. Omit it, or fit a new model."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option=conflicts[0])
    if not config.missing:
        return model
    state = replace(state, schema=state.schema.add_missing_codes(config.missing))
    return build_model(state, replace(model.config, missing=None))


@dataclass
class SeriesTable:
    """All data rows of a long ordered file. Rows inform each other, so they are predicted together."""

    rows: InputFrame
    row_indices: np.ndarray  # (n_rows,) ascending, among the file's rows, which also include total rows

    def locate_rows(self, positions: np.ndarray, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of the `positions` in `rows` that lie in `chunk`, and their positions within it."""
        start, stop = self.row_indices.searchsorted([chunk.row_offset, chunk.row_offset + chunk.row_count])
        is_inside = (positions >= start) & (positions < stop)
        return is_inside, self.row_indices[positions[is_inside]] - chunk.row_offset

    def select_edits(self, edits: CellEdits, chunk: Chunk) -> CellEdits:
        """Return the `edits` of `rows` that lie in `chunk`, by position within it."""
        columns = {}
        for name, column_edits in edits.columns.items():
            is_inside, positions = self.locate_rows(column_edits.positions, chunk)
            columns[name] = replace(column_edits[is_inside], positions=positions)
        return CellEdits(columns, edits.column_names)


def select_training_rows(
    file: ChunkedReader, mask: Any, config: ModelConfig, *, for_verify: bool = False
) -> tuple[SeriesTable | TrainingSample, ModelConfig]:
    """Return all rows of an ordered file, or else a sample. Also return the settings that apply to those rows."""
    is_explicit = config.order not in (AUTO, None) or config.entity not in (AUTO, None)
    if is_explicit and not _fits_in_memory(file):
        raise InputError(
            f"order and entity need the whole table in memory, which is limited to {limits.SERIES_CELLS:,} cells and "
            f"{limits.SERIES_BYTES // 10**6} MB. Split the file by entity, or set order to none.",
            code=ErrorCode.LIMIT_EXCEEDED,
            option="order",
        )
    may_be_series = config.order is not None and _fits_in_memory(file)
    # The first chunk shows the order of a sorted file, and the sample that of a shuffled one.
    if may_be_series and (is_explicit or _is_series(file.head, mask, config, for_verify)):
        return _read_series_table(file), config
    sample = _draw_training_sample(file, config.kinds)
    if may_be_series and _is_series(sample.table, mask, config, for_verify):
        return _read_series_table(file), config
    return sample, replace(config, order=None, entity=AUTO)  # the rows of a sample are not consecutive


def load_series_table(file: TableReader) -> SeriesTable | None:
    """Return all rows of a long `file` for a fitted model that reads other rows, if they fit in memory."""
    return _read_series_table(file) if isinstance(file, ChunkedReader) and _fits_in_memory(file) else None


def _fits_in_memory(file: ChunkedReader) -> bool:
    cell_count = file.row_count * file.head.frame.shape[1]
    return cell_count <= limits.SERIES_CELLS and file.uncompressed_bytes <= limits.SERIES_BYTES


def _is_series(table: Table, mask: Any, config: ModelConfig, for_verify: bool) -> bool:
    rows = InputFrame.from_data(table)
    schema = Schema.infer_columns(rows, mask=mask, kinds=config.kinds, missing=config.missing)
    if not schema.modelled:
        return False
    aligned = schema.align_rows(rows, mask)
    if for_verify:
        return fit_context_checks(ObservedTable.from_rows(schema, rows, aligned, mask), config) is not None
    targets = np.ones(len(schema.modelled), bool)
    return fit_series_feature_generator(schema, aligned, aligned.cells, config, targets) is not None


def _read_series_table(file: ChunkedReader) -> SeriesTable:
    table, row_indices = read_data_rows(file)
    rows = replace(InputFrame.from_data(table), source=table.frame, format_cell=file.head.show)
    # `table` also holds the text of every cell, and Arrow's allocator would keep that memory from numpy.
    del table
    gc.collect()
    pa.default_memory_pool().release_unused()
    return SeriesTable(rows, row_indices)


def load_training_rows(file: TableReader, config: ModelConfig) -> tuple[Table | InputFrame, ModelConfig]:
    """Return the rows of an in-memory or ordered file, or else a sample, with the settings that apply to them."""
    if not isinstance(file, ChunkedReader):
        return file.head, config
    source, config = select_training_rows(file, None, config)
    return source.rows if isinstance(source, SeriesTable) else source.table, config


def fit_fill_model_on_file(
    file: TableReader,
    mask: Any,
    blanks: BlankPolicy,
    only: Iterable[Any] | None,
    config: ModelConfig,
    draw_count: int = 0,
    options: DrawOptions | None = None,
) -> tuple[TableModel, SeriesTable | None, Draws | None]:
    """Fit a model for the gaps of `file`. For a long ordered file, also return its rows.

    With a `draw_count`, also return the draws of the training rows, whose sampler can draw the other rows.
    """
    series, sample = None, None
    extra_targets: bool | np.ndarray = False
    if isinstance(file, ChunkedReader):
        source, config = select_training_rows(file, mask, config)
        series, sample = (None, source) if isinstance(source, TrainingSample) else (source, None)
    rows = InputFrame.from_data(series.rows if series else sample.table if sample else file.head)
    if not (sample or draw_count):
        return api.fit_fill_model(rows, config, mask, blanks, only), series, None
    schema, aligned = fitting.encode_training_data(rows, mask, config)
    if sample:  # all of a column's gaps may be outside the sample
        may_have_gaps = np.array(
            [column.name in sample.columns_with_gaps or bool(column.missing) for column in schema.modelled], bool
        )
        extra_targets = may_have_gaps & select_columns(schema, only)
    draws = None
    if draw_count:
        draws = fit_sampler(rows, schema, aligned, config, draw_count, blanks, only, options, extra_targets)
    state = draws.state if draws else fitting.fit_for_fill(schema, aligned, config, blanks, only, extra_targets)
    if sample and "rules" not in config.without:
        assert isinstance(file, ChunkedReader)
        state.engine = state.engine.add_key_lookups(_build_file_lookups(file, schema, aligned, mask, may_have_gaps))
    return build_model(state), series, draws


def _build_file_lookups(
    file: ChunkedReader, schema: Schema, sample: AlignedTable, mask: Any, may_have_gaps: np.ndarray
) -> list[KeyLookupRule]:
    """Return the look-ups whose keys `sample` does not cover, counted in all rows of `file`."""
    # A sample rarely holds two adjacent rows, so the first chunk is searched too.
    tables = (sample, schema.align_rows(InputFrame.from_data(file.head), mask))
    pairs = dict.fromkeys(pair for table in tables for pair in find_key_pairs(schema, table, ids_only=False))
    selected = [(hasher, j) for hasher, j in pairs if may_have_gaps[j]]
    while (
        selected
        and sum(len(set(part)) for part in zip(*selected, strict=True)) * file.row_count > limits.KEY_LOOKUP_CELLS
    ):
        selected.pop()
    return file.run_scan(partial(_count_key_lookups, selected, schema, mask)) if selected else []


def _count_key_lookups(
    pairs: list[tuple[KeyHasher, int]], schema: Schema, mask: Any, file: ChunkedReader
) -> list[KeyLookupRule]:
    chunks = (schema.align_rows(InputFrame.from_data(chunk.to_table()), mask) for chunk in file.iter_chunks())
    return build_key_lookups(pairs, chunks)


def fit_verifier_on_sample(sample: TrainingSample, mask: Any, config: ModelConfig) -> tuple[Verifier, Schema]:
    """Fit a verifier on `sample`, with the level counts of the whole file.

    A row's fold depends on its values, so sampled rows are also scored out of sample within their chunks.
    """
    schema, aligned = fitting.encode_training_data(sample.table, mask, config)
    observed = ObservedTable.from_rows(schema, InputFrame.from_data(sample.table), aligned, mask)
    uniform_rows = np.random.default_rng(0).permutation(np.flatnonzero(sample.is_uniform))
    rate_rows = uniform_rows[: CHUNK_CELLS // max(len(schema.modelled), 1)]
    with monitor_training(config) as monitor:
        verifier, _ = fit_verifier(
            observed, config, monitor, keep_rows=True, rate_rows=rate_rows, level_counts=sample.level_counts
        )
    return verifier, schema


def _draw_training_sample(file: ChunkedReader, kinds: Mapping[Any, Any] | None) -> TrainingSample:
    names = ColumnLookup(list(file.head.frame.columns))
    category_columns = [name for name, kind in (kinds or {}).items() if isinstance(kind, str) and kind == "category"]
    return draw_sample(file, [str(names.names[names.get_index(name, "kinds")]) for name in category_columns])
