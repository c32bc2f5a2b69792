"""`fill_file`: fit on a sample of a file, then fill and write it chunk by chunk."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from itp.columns.edits import CellEdits
from itp.columns.frames import InputFrame, to_name_list
from itp.columns.schema import MAX_COLUMNS
from itp.config import ModelConfig, ModelSettings, make_rng
from itp.draws.options import DrawOptions, Formula
from itp.draws.sampler import Draws, TableSampler
from itp.engine.experts.series import SERIES_GENERATOR
from itp.engine.runtime import map_overlapped
from itp.errors import ErrorCode, InputError, check_choice
from itp.files import Table
from itp.files.chunked import Chunk, TableReader, open_table
from itp.files.chunked.base import FilePath, InMemoryReader
from itp.files.chunked.parts import SharedPart, share_part
from itp.files.chunked.writers import TableWriter, open_copy_writer
from itp.files.database import resolve_update
from itp.files.export import serialize_frame
from itp.files.limits import limit_columns
from itp.files.output import is_same_file, stage_outputs
from itp.model import TableModel, build_model
from itp.streaming.executor import (
    ChunkMapper,
    check_highlight,
    check_output_paths,
    get_cluster,
    offload_scans,
    open_executor,
    process_chunks,
)
from itp.streaming.fitting import SeriesTable, configure_model, fit_fill_model_on_file, load_series_table
from itp.tasks.completion import sample_completions
from itp.tasks.fill import ESTIMATES
from itp.tasks.request import BlankPolicy, Completion, Outcome, check_min_confidence

CONFIDENCE_BIN_COUNT = 100
CHANGE_FIELDS = ("position", "column", "old", "new", "probability", "low", "high")


@dataclass
class FillSummary:
    """The summary of a fill. With several random draws, it describes the first.

    Attributes
    ----------
    model : TableModel
        The model that filled the file. If it was fitted for random draws, it only describes the columns and rules.
    outcomes : list of Outcome
        One for each column that had blank or masked cells.
    mostly_filled_row_count : int
        The number of rows in which most cells were filled.
    confidence_histogram : ndarray, shape (2, 101)
        The number of filled and withheld cells, and the sum of their probabilities, in bins of width 0.01.
    draws : object or None
        Internal: the random draws of the training rows, unless a `model` was given.

    Examples
    --------
    >>> import itp, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "cities.csv")
    ...     _ = path.write_text("city,country\\n" + "Lyon,FR\\nBern,CH\\n" * 20 + "Bern,?\\n")
    ...     summary = itp.fill_file(path, path.with_stem("filled"), effort="quick")
    >>> [(outcome.column, outcome.filled) for outcome in summary.outcomes]
    [('country', 1)]
    """

    model: TableModel
    outcomes: list[Outcome] = field(default_factory=list)
    mostly_filled_row_count: int = 0
    confidence_histogram: np.ndarray = field(
        default_factory=lambda: np.zeros((2, CONFIDENCE_BIN_COUNT + 1)), repr=False, compare=False
    )
    draws: Draws | None = field(default=None, repr=False, compare=False)

    def find_threshold(self, precision: float = 0.95) -> tuple[float, float]:
        """Return the lowest `min_confidence` at which the mean probability of the filled cells reaches `precision`.

        Parameters
        ----------
        precision : float, default=0.95
            The expected fraction of filled cells that are exactly right.

        Returns
        -------
        tuple of float
            The threshold, and the fraction of the answered cells that it fills. They are 1 and 0 if there is none.
        """
        counts, sums = self.confidence_histogram[:, ::-1].cumsum(axis=1)[:, ::-1]
        indices = np.flatnonzero((self.confidence_histogram[0] > 0) & (sums >= precision * counts))
        if not len(indices):
            return 1.0, 0.0
        return int(indices[0]) / CONFIDENCE_BIN_COUNT, float(counts[indices[0]] / counts[0])


def summarize_completion(model: TableModel, completion: Completion) -> FillSummary:
    positions = [edits.positions for edits in completion.edits.columns.values()]
    counts_by_row = np.bincount(np.concatenate([np.arange(0), *positions]))
    column_count = len(model.state.schema.modelled) or len(model.columns)
    summary = FillSummary(model, completion.outcomes, int((2 * counts_by_row > column_count).sum()))
    for edits in (*completion.edits.columns.values(), *completion.withheld.columns.values()):
        if edits.probabilities is not None:
            probabilities = edits.probabilities[edits.values.notna().to_numpy() & ~np.isnan(edits.probabilities)]
            bins = (probabilities * CONFIDENCE_BIN_COUNT).astype(int)
            summary.confidence_histogram += [
                np.bincount(bins, weights, CONFIDENCE_BIN_COUNT + 1) for weights in (None, probabilities)
            ]
    return summary


def fill_file(
    source: FilePath | TableReader,
    output: FilePath | Sequence[FilePath] | None = None,
    *,
    update: bool = False,
    model: TableModel | None = None,
    mask: list[Any] | None = None,
    blanks: BlankPolicy = "auto",
    estimate: str = "likely",
    only: Iterable[Any] | None = None,
    min_confidence: float = 0.0,
    bounds: Mapping[Any, tuple[Any, Any]] | None = None,
    derived: Mapping[Any, Formula] | None = None,
    exclude: Mapping[Any, Any] | None = None,
    delta: Mapping[Any, float] | None = None,
    changes: FilePath | None = None,
    highlight: bool = False,
    scheduler: str | ChunkMapper | None = None,
    on_filled: Callable[[FillSummary, tuple[InputFrame, CellEdits] | None], None] | None = None,
    **settings: Unpack[ModelSettings],
) -> FillSummary:
    """Write a filled copy of a file, a directory of Parquet files or a database table, of any length.

    Parameters
    ----------
    source : str, path-like or TableReader
        The input file, directory or database, or the result of `open_table`.
    output : str, path-like or list of them, optional
        The path of the copy. For a database, a name without a directory or a file extension is a new table. With a
        list, each path gets one random draw. It is required unless `update` is set.
    update : bool, default=False
        Whether to change the filled cells in the database table itself, by key and in one transaction.
    model : TableModel, optional
        A fitted model. By default, one is fitted on the file, or on a sample of a long file.
    mask : list, optional
        The columns to predict in every row.
    blanks : {"auto", "fill", "keep"} or dict, default="auto"
        Which blanks are gaps, as in `TableModel.fill`.
    estimate : {"likely", "mean"}, default="likely"
        The point estimate, as in `TableModel.fill`.
    only : list, optional
        The columns to fill. By default, all.
    min_confidence : float, default=0
        The probability below which a cell is not filled, as in `TableModel.fill`. Its "?" stays in the file.
    bounds, derived, exclude, delta : dict, optional
        As in `impute_multiple`. They need a list as `output`, and no `model`.
    changes : str or path-like, optional
        The path of a table that lists the changed cells, each with its probability and 90% interval.
    highlight : bool, default=False
        Whether to colour the changed cells of a workbook.
    scheduler : str, optional
        The address of a Dask scheduler whose workers process the chunks.
    on_filled : callable, optional
        Called before any output is replaced, with the summary and with the pair of all rows and their edits. The pair
        is None for a long file whose chunks are filled independently.
    **settings
        The parameters of `TableModel`.

    Returns
    -------
    FillSummary
        The model, and the counts of filled and unfilled cells by column.

    Raises
    ------
    InputError
        If the input cannot be read, an option is invalid, or an output is not writable. No output is changed.

    Examples
    --------
    >>> import itp, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "cities.csv")
    ...     _ = path.write_text("city,country\\n" + "Lyon,FR\\nBern,CH\\n" * 20 + "Bern,?\\n")
    ...     summary = itp.fill_file(path, path.with_stem("filled"), effort="quick")
    >>> [(outcome.column, outcome.filled) for outcome in summary.outcomes]
    [('country', 1)]
    """
    config = ModelConfig(**settings)
    check_choice("estimate", estimate, ESTIMATES)
    check_min_confidence(min_confidence)
    if (output := resolve_update(output, update, "output", source)) is None:
        raise InputError("output is required, unless update=True.", code=ErrorCode.INVALID_OPTION, option="output")
    paths = [output] if isinstance(output, str | os.PathLike) else list(output)
    is_sampling, only = not isinstance(output, str | os.PathLike), None if only is None else to_name_list(only)
    if is_sampling and (not paths or estimate != "likely" or min_confidence):
        raise InputError(
            "A list as output requests random draws: it needs a path, and takes no estimate or min_confidence.",
            code=ErrorCode.INVALID_OPTION,
            option="output",
        )
    options = DrawOptions(bounds=bounds, derived=derived, exclude=exclude, delta=delta)
    if (given := options.list_given()) and (model or not is_sampling):
        message = f"{given[0]} applies only to random draws (--draws) without a saved model."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option=given[0])
    check_highlight(highlight, paths)
    model = model and configure_model(model, settings)
    with (
        limit_columns(None if model else MAX_COLUMNS),
        open_executor(scheduler) as map_chunks,
        open_table(source) as reader,
        offload_scans(reader, map_chunks),
        stage_outputs(),
        ExitStack() as stack,
    ):
        file = reader.adapt_to_outputs(paths)
        check_output_paths(file, paths, [changes] if changes else [])
        copies = [
            stack.enter_context(open_copy_writer(file, path, highlight, get_cluster(map_chunks))) for path in paths
        ]
        changes_writer = stack.enter_context(TableWriter(changes)) if changes else None
        draws = None
        if model is None:
            draw_count = len(paths) * is_sampling
            model, series, draws = fit_fill_model_on_file(file, mask, blanks, only, config, draw_count, options)
        else:
            series = load_series_table(file) if SERIES_GENERATOR in model.state.engine.generators else None
        seed = settings.get("random_state", model.random_state)
        completer = _Completer(
            build_model(replace(model.state, verifier=None, history_model=None)),  # less to send to workers
            {"mask": mask, "blanks": blanks, "only": only},
            estimate,
            min_confidence,
            (int(make_rng(None).integers(2**63)) if seed is None else seed) if is_sampling else None,
            len(copies),
            draws.sampler if draws else None,
        )
        summary, column_order = FillSummary(model, draws=draws), []
        complete_chunk: Callable[[Chunk, Table], _ChunkEdits] = completer.complete_chunk
        filled_rows = None
        if series:
            edits, summary.outcomes, summary.mostly_filled_row_count, histogram = completer.complete_rows(
                series.rows, 0, draws
            )
            summary.confidence_histogram += histogram
            complete_chunk, map_chunks = partial(_select_chunk_edits, series, edits), map
            filled_rows = series.rows, edits[0]
        elif (on_filled or draws) and isinstance(file, InMemoryReader):
            completed, map_chunks = completer.complete_rows(file.head, 0, draws), map
            complete_chunk, filled_rows = lambda *_: completed, (InputFrame.from_data(file.head), completed.edits[0])
        elif map_chunks is map and not is_sampling:
            map_chunks = map_overlapped
        changes_suffix = changes_writer.part_suffix if changes_writer else None
        task = _FillTask(
            complete_chunk, [(copy.part_suffix, copy.shared_directory) for copy in copies], changes_suffix, highlight
        )
        for result in process_chunks(
            file, task, map_chunks, "Filling", settings.get("progress", model.progress) is True
        ):
            for copy, data in zip(copies, result.copies, strict=True):
                copy.add_part(data, result.file_name)
            for draw, data in enumerate(result.changes):
                assert changes_writer
                changes_writer.add_part(data, sort_key=draw)
            summary.outcomes, column_order = _merge_outcomes(summary.outcomes, result.outcomes), result.columns
            summary.mostly_filled_row_count += result.mostly_filled_row_count
            summary.confidence_histogram += result.confidence_histogram
        summary.outcomes.sort(key=lambda outcome: column_order.index(outcome.column))
        if on_filled:
            on_filled(summary, filled_rows)
        # Replace the input last, after the list of changes and the other copies, which depend on it, are written.
        if changes_writer:
            changes_writer.commit_output()
        for copy in sorted(copies, key=lambda copy: is_same_file(copy.path, file.origin.location or "-")):
            copy.commit_output()
    return summary


class _FillChunkResult(NamedTuple):
    file_name: str
    row_count: int
    copies: list[bytes | SharedPart]
    changes: list[bytes]
    outcomes: list[Outcome]
    mostly_filled_row_count: int
    confidence_histogram: np.ndarray | float
    columns: list[Any]


class _ChunkEdits(NamedTuple):
    edits: list[CellEdits]  # one for each draw
    outcomes: list[Outcome]
    mostly_filled_row_count: int
    confidence_histogram: np.ndarray | float = 0.0


@dataclass
class _Completer:
    """A model with the options of one fill."""

    model: TableModel
    fill_kwargs: dict[str, Any]
    estimate: str
    min_confidence: float
    seed: int | None  # None unless drawing random completions
    draw_count: int
    sampler: TableSampler | None  # it makes the draws instead of `model`

    def complete_rows(self, rows: Table | InputFrame, first_row: int, draws: Draws | None = None) -> _ChunkEdits:
        """`draws` are those of `rows`, if the fit has made them already."""
        if self.sampler:
            draws = draws or self.sampler.sample_rows(
                InputFrame.from_data(rows), first_row=first_row, **self.fill_kwargs
            )
            intervals = draws.compute_intervals()
            completions = [draws.build_completion(index, intervals) for index in range(self.draw_count)]
        elif self.seed is None:
            completions = [
                self.model.complete(
                    rows, estimate=self.estimate, min_confidence=self.min_confidence, **self.fill_kwargs
                )
            ]
        else:
            completions = sample_completions(
                self.model.state,
                rows,
                n=self.draw_count,
                random_state=self.seed,
                first_row=first_row,
                **self.fill_kwargs,
            )
        summary = summarize_completion(self.model, completions[0])
        return _ChunkEdits(
            [each.edits for each in completions],
            summary.outcomes,
            summary.mostly_filled_row_count,
            summary.confidence_histogram,
        )

    def complete_chunk(self, chunk: Chunk, table: Table) -> _ChunkEdits:
        return self.complete_rows(table, chunk.row_offset)


def _select_chunk_edits(series: SeriesTable, edits: list[CellEdits], chunk: Chunk, table: Table) -> _ChunkEdits:
    return _ChunkEdits([series.select_edits(draw_edits, chunk) for draw_edits in edits], [], 0)


@dataclass
class _FillTask:
    """A picklable callable that fills one chunk and serializes its outputs."""

    complete_chunk: Callable[[Chunk, Table], _ChunkEdits]
    targets: list[tuple[str | None, Path | None]]  # each copy's `part_suffix` and `shared_directory`
    changes_suffix: str | None
    highlight: bool

    def __call__(self, chunk: Chunk) -> _FillChunkResult:
        table = chunk.to_table()
        draws, outcomes, mostly_filled_row_count, histogram = self.complete_chunk(chunk, table)
        copies = [
            share_part(table.serialize_edits(edits, suffix, self.highlight)[0], directory)
            for edits, (suffix, directory) in zip(draws, self.targets, strict=True)
        ]
        changes = []
        for draw, edits in enumerate(draws, 1) if self.changes_suffix else ():
            change_frame = list_changes(table, edits)
            if len(draws) > 1:
                change_frame.insert(CHANGE_FIELDS.index("new") + 1, "draw", draw)
            changes.append(
                serialize_frame(change_frame, str(self.changes_suffix), header=draw == 1 and not chunk.row_offset)
            )
        return _FillChunkResult(
            chunk.file_name,
            chunk.row_count,
            copies,
            changes,
            outcomes,
            mostly_filled_row_count,
            histogram,
            draws[0].column_names,
        )


def _merge_outcomes(accumulated: list[Outcome], new_outcomes: list[Outcome]) -> list[Outcome]:
    """Add up the per-column counts of two lists of outcomes."""
    by_column = {outcome.column: outcome for outcome in accumulated}
    for outcome in new_outcomes:
        if previous := by_column.get(outcome.column):
            if previous.score and outcome.score and outcome.score.lookup_errors and previous.filled:
                errors, weights = [previous.score.error, outcome.score.error], [previous.filled, outcome.filled]
                outcome = replace(outcome, score=outcome.score.mix_errors(errors, weights))
            counts = {name: n for name, n in vars(previous).items() if isinstance(n, int) and name != "column"}
            outcome = replace(outcome, **{name: n + getattr(outcome, name) for name, n in counts.items()})
        by_column[outcome.column] = outcome
    return list(by_column.values())


def write_edits(table: Table, edits: CellEdits, path: str, highlight: bool = False) -> None:
    """Save the file of `table` with `edits` applied."""
    table.save_bytes(table.serialize_edits(edits, table.get_target_suffix(path), highlight)[0], path)


def list_changes(table: Table, edits: CellEdits) -> pd.DataFrame:
    """Return one row of `CHANGE_FIELDS` per changed cell, in the file's order and notation."""
    frames = [pd.DataFrame(columns=list(CHANGE_FIELDS), dtype="str").astype({"probability": float})]
    for name, column_edits in edits.columns.items():
        positions, is_in_file = column_edits.positions, name in table.frame.columns
        cells = {
            "position": table.get_addresses(positions, name if is_in_file else None),
            "column": name,
            "old": table.get_cell_texts(positions, name) if is_in_file else "",
            "new": table.format_values(name, column_edits.values),
        }
        for key, bounds in zip(("low", "high"), column_edits.decode_ranges(), strict=True):
            cells[key] = table.format_values(name, pd.Series(bounds).infer_objects())
        probabilities = np.nan if column_edits.probabilities is None else column_edits.probabilities.round(4)
        frames.append(pd.DataFrame(cells, index=positions, dtype="str").assign(probability=probabilities))
    changes = pd.concat(frames).sort_index(kind="stable")
    return changes[changes["old"] != changes["new"]].reset_index(drop=True)
