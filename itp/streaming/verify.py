"""`verify_file`: fit on a sample of a file, then verify and repair it chunk by chunk."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from itp import api
from itp.columns.edits import CellEdits
from itp.columns.frames import ColumnLookup, InputFrame, to_name_list
from itp.columns.schema import MAX_COLUMNS
from itp.config import ModelConfig, ModelSettings
from itp.errors import ErrorCode, InputError
from itp.files import Table
from itp.files.chunked import Chunk, TableReader, open_table
from itp.files.chunked.base import ChunkedReader, FilePath
from itp.files.chunked.parts import SharedPart, share_part
from itp.files.chunked.sampling import draw_sample
from itp.files.chunked.writers import TableWriter, open_copy_writer
from itp.files.database import resolve_update
from itp.files.export import serialize_frame
from itp.files.limits import limit_columns
from itp.files.output import stage_outputs
from itp.files.table import copy_texts_on_edit
from itp.model import TableModel, get_batch_verifier
from itp.streaming.executor import (
    ChunkMapper,
    check_highlight,
    check_output_paths,
    get_cluster,
    offload_scans,
    open_executor,
    process_chunks,
)
from itp.streaming.findings import (
    LEVELS,
    FileColumnFinding,
    FileFinding,
    FileRowFinding,
    FindingStore,
    to_file_findings,
)
from itp.streaming.fitting import (
    SeriesTable,
    configure_model,
    fit_verifier_on_sample,
    load_series_table,
    select_training_rows,
)
from itp.tasks.fitting import fit_batch_verifier
from itp.tasks.verify import BatchVerifier, Report
from itp.tasks.verify.profile import ReferenceProfile
from itp.tasks.verify.report import ColumnFinding, RowFinding, check_confidence, select_report_findings
from itp.tasks.verify.row_faults import RowKeys, find_repeated_rows, merge_row_findings

MAX_COMPARED_ROWS = 5_000_000  # consecutive rows whose hashes are held in memory
_FINDINGS_BATCH_SIZE = 50_000


@dataclass
class VerifySummary:
    """The result of `verify_file`.

    Attributes
    ----------
    rows : int
        The number of rows in the file.
    findings : FindingStore
        The flagged cells. It has a length, and iterates by descending error probability.
    repairs : int
        The number of cells that the repaired copy changes.
    passed : bool
        As `Report.passed`.
    row_findings, column_findings : list of named tuples
        As in `Report`. A row finding's `position` is its address in the file, and its `row` counts from 0.

    Examples
    --------
    >>> import itp, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "cities.csv")
    ...     _ = path.write_text("city,country\\n" + "Lyon,FR\\nBern,CH\\n" * 100 + "Bren,CH\\n")
    ...     summary = itp.verify_file(path, effort="quick")
    >>> summary.rows, summary.findings.worst(1)[0].position
    (201, 'line 202')
    """

    rows: int
    findings: FindingStore
    repairs: int = 0
    passed: bool = True

    @property
    def row_findings(self) -> list[FileRowFinding]:
        """The duplicate, nearly duplicate and shifted rows, and those that repeat an id."""
        return self.findings.row_findings

    @property
    def column_findings(self) -> list[FileColumnFinding]:
        """The columns that do not conform to the model or the reference."""
        return self.findings.column_findings


def verify_file(
    source: FilePath | TableReader,
    findings: FilePath | None = None,
    *,
    model: TableModel | None = None,
    reference: Any = None,
    mask: list[Any] | None = None,
    only: list[Any] | None = None,
    repair: FilePath | None = None,
    update: bool = False,
    confidence: float = 0.9,
    highlight: bool = False,
    scheduler: str | ChunkMapper | None = None,
    on_findings: Callable[[FindingStore], None] | None = None,
    **settings: Unpack[ModelSettings],
) -> VerifySummary:
    """Find the wrong cells, rows and columns of a file, a directory of Parquet files or a database table.

    Parameters
    ----------
    source : str, path-like or TableReader
        The input file, directory or database, or the result of `open_table`.
    findings : str or path-like, optional
        The path of a table that lists the flagged cells, by descending error probability.
    model : TableModel, optional
        A fitted model. By default, one is fitted on the file, or on a sample of a long file.
    reference : DataFrame, ndarray, list of dict or Table, optional
        Correct rows to fit instead of the file. It cannot be combined with `model`.
    mask : list, optional
        The columns to ignore.
    only : list, optional
        The columns to report and repair, or the levels "cells", "rows" and "columns". The rest is still evidence.
    repair : str or path-like, optional
        The path of a copy with the confident repairs applied, or for a database the name of a new table.
    update : bool, default=False
        Whether to apply those repairs to the database table itself, by key and in one transaction.
    confidence : float, default=0.9
        The minimum `repair_probability` of an applied repair.
    highlight : bool, default=False
        Whether to colour the changed cells of a workbook.
    scheduler : str, optional
        The address of a Dask scheduler whose workers process the chunks.
    on_findings : callable, optional
        Called with the findings before the source can be replaced.
    **settings
        The parameters of `TableModel`.

    Returns
    -------
    VerifySummary
        The findings, and the numbers of rows and repairs.

    Raises
    ------
    InputError
        If the input cannot be read, an option is invalid, or an output is not writable. No output is changed.

    Examples
    --------
    >>> import itp, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "cities.csv")
    ...     _ = path.write_text("city,country\\n" + "Lyon,FR\\nBern,CH\\n" * 100 + "Bren,CH\\n")
    ...     summary = itp.verify_file(path, effort="quick")
    >>> summary.rows, summary.findings.worst(1)[0].position
    (201, 'line 202')
    """
    config = ModelConfig(**settings)
    check_confidence(confidence)
    repair = resolve_update(repair, update, "repair", source)
    check_highlight(highlight, copies := [repair] if repair else [])
    if model and reference is not None:
        message = "Give a model or a reference, not both. A model describes the table that it was fitted on."
        raise InputError(message, code=ErrorCode.INVALID_OPTION, option="reference")
    model = model and configure_model(model, settings)
    with (
        limit_columns(None if model or reference is not None else MAX_COLUMNS),
        open_executor(scheduler) as map_chunks,
        open_table(source) as reader,
        offload_scans(reader, map_chunks),
        stage_outputs(),
        ExitStack() as stack,
    ):
        file = reader.adapt_to_outputs(copies)
        check_output_paths(file, copies, [findings] if findings else [])
        copy = (
            stack.enter_context(open_copy_writer(file, repair, highlight, get_cluster(map_chunks))) if repair else None
        )
        findings_writer = stack.enter_context(TableWriter(findings)) if findings else None
        selection = _Selection.parse(only, [*file.head.frame.columns], model)
        plan = _plan_verification(file, _get_batch_verifier(model, reference, mask, config), mask, config)
        task = _VerifyTask(plan.verify_chunk, selection)
        if copy:
            task = _VerifyTask(
                plan.verify_chunk, selection, confidence, copy.part_suffix, highlight, copy.shared_directory
            )
        summary, rows = VerifySummary(file.row_count, FindingStore()), _RowCollector(plan.profile)
        show_progress = settings.get("progress", model and model.progress) is True
        for result in process_chunks(file, task, map if plan.is_series else map_chunks, "Verifying", show_progress):
            summary.findings.add_findings(result.findings)
            summary.findings.column_findings = result.column_findings
            rows.add_chunk(result.row_findings, result.row_keys)
            summary.repairs += result.repairs
            if copy:
                copy.add_part(result.repaired, result.file_name)
        summary.findings.row_findings = rows.locate_findings(file) if "rows" in selection.levels else []
        summary.passed = plan.profile.accepts_batch(
            file.row_count,
            [finding.kind for finding in summary.column_findings],
            np.array([finding.probability for finding in summary.row_findings]),
            np.array(summary.findings.list_row_probabilities()),
        )
        if findings_writer:
            _write_findings(summary.findings, findings_writer)
        if on_findings:
            on_findings(summary.findings)
        if copy:
            copy.commit_output()
    return summary


def _get_batch_verifier(
    model: TableModel | None, reference: Any, mask: list[Any] | None, config: ModelConfig
) -> BatchVerifier | None:
    if model:
        return get_batch_verifier(model.state, mask)
    return None if reference is None else fit_batch_verifier(reference, mask, config)


@dataclass
class _Selection:
    """The findings that the option `only` selects."""

    levels: list[str]
    names: list[Any] | None  # None for all columns

    @classmethod
    def parse(cls, only: list[Any] | None, labels: list[Any], model: TableModel | None) -> "_Selection":
        present, items = ColumnLookup(labels), [] if only is None else to_name_list(only)
        absent = [column.name for column in model.columns if present.find_index(column.name) is None] if model else []
        lookup = ColumnLookup([*labels, *absent])
        levels = [item for item in items if item in LEVELS and lookup.find_index(item) is None]
        names = [lookup.names[lookup.get_index(item, "only")] for item in items if item not in levels]
        return cls(levels or list(LEVELS), names or None)


class _ChunkReport(NamedTuple):
    report: Report
    row_keys: RowKeys | None = None  # if exact repeats are still to be found, among all chunks
    series: SeriesTable | None = None  # if `report` covers these rows, of which the chunk is a part


class _Plan(NamedTuple):
    verify_chunk: Callable[[Table], _ChunkReport]
    profile: ReferenceProfile
    is_series: bool = False


def _plan_verification(
    file: TableReader, batch_verifier: BatchVerifier | None, mask: list[Any] | None, config: ModelConfig
) -> _Plan:
    """Fit a verifier if there is none, and find the column faults of a long file, which apply to every chunk."""
    series = None
    if batch_verifier and batch_verifier.verifier.context:
        series = load_series_table(file)
    elif not batch_verifier and isinstance(file, ChunkedReader):
        source, config = select_training_rows(file, mask, config, for_verify=True)
        if isinstance(source, SeriesTable):
            series = source
        else:
            batch_verifier = BatchVerifier(*fit_verifier_on_sample(source, mask, config), mask, has_reference=False)
    verify: Callable[[InputFrame], Report] = partial(api.verify_table, mask=mask, config=config)
    profile = ReferenceProfile()
    if batch_verifier:
        verify, profile = batch_verifier.verify_table, batch_verifier.verifier.profile
    if series:
        result = _ChunkReport(verify(series.rows), series=series)
        return _Plan(lambda _: result, profile, is_series=True)
    if not (batch_verifier and isinstance(file, ChunkedReader)):
        return _Plan(lambda table: _ChunkReport(verify(InputFrame.from_data(table))), profile)
    column_findings = []
    if batch_verifier.has_reference:
        sample = draw_sample(file)
        rows = replace(InputFrame.from_data(sample.table), format_cell=file.head.show)
        column_findings = batch_verifier.find_column_faults(replace(rows, totals=rows.totals | ~sample.is_uniform))
    return _Plan(partial(_verify_chunk, batch_verifier, column_findings), profile)


def _verify_chunk(batch_verifier: BatchVerifier, column_findings: list[ColumnFinding], table: Table) -> _ChunkReport:
    return _ChunkReport(*batch_verifier.verify_chunk(InputFrame.from_data(table), column_findings))


class _VerifyChunkResult(NamedTuple):
    file_name: str
    row_count: int
    findings: list[FileFinding]
    row_findings: list[RowFinding]  # by position within the file
    row_keys: RowKeys | None
    column_findings: list[FileColumnFinding]
    repaired: bytes | SharedPart = b""
    repairs: int = 0


@dataclass
class _VerifyTask:
    """Verifies one chunk, and serializes its repaired copy if `confidence` is set. It is sent to Dask's workers."""

    verify_chunk: Callable[[Table], _ChunkReport]
    selection: _Selection
    confidence: float | None = None
    target_suffix: str | None = None
    highlight: bool = False
    shared_directory: Path | None = None
    _cached: tuple[Report, CellEdits] | None = None  # the same for all chunks of a series

    def __call__(self, chunk: Chunk) -> _VerifyChunkResult:
        table = chunk.to_table()
        report, keys, series = self.verify_chunk(table)
        report, edits = self._cached or self._select_findings(report)
        findings, row_findings = report.findings, report.row_findings
        file_rows = chunk.row_offset + np.arange(chunk.row_count)
        if series:
            self._cached, file_rows = (report, edits), series.row_indices
            is_inside, positions = series.locate_rows(findings["position"].to_numpy(), chunk)
            findings, edits = findings[is_inside].assign(position=positions), series.select_edits(edits, chunk)
            row_findings = row_findings[series.locate_rows(row_findings["position"].to_numpy(), chunk)[0]]
        result = _VerifyChunkResult(
            chunk.file_name,
            chunk.row_count,
            to_file_findings(table, findings),
            [_move_row_finding(record, file_rows) for record in row_findings.to_dict("records")],
            keys and replace(keys, positions=file_rows[keys.positions]),
            [FileColumnFinding(*record) for record in report.column_findings.itertuples(index=False)],
        )
        if self.confidence is None:
            return result
        if faults := [finding for finding in result.column_findings if finding.column in edits.columns]:
            table = self._adapt_to_repairs(table, faults, edits)
        repaired, _ = table.serialize_edits(edits, self.target_suffix, self.highlight)
        return result._replace(repaired=share_part(repaired, self.shared_directory), repairs=table.count_changes(edits))

    def _adapt_to_repairs(self, table: Table, faults: list[FileColumnFinding], edits: CellEdits) -> Table:
        """A faulty column's notation or type could round its repaired values."""
        faults = [fault for fault in faults if fault.repair_probability >= (self.confidence or 1e-9)]
        for fault in faults if table.is_strictly_typed and self.target_suffix not in (".csv", ".tsv") else ():
            dtype = table.frame[fault.column].dtype
            if edits.columns[fault.column].values.dtype.kind != dtype.kind:
                raise InputError(
                    f"The column {fault.column!r} has the type {dtype}, which cannot hold its repair ({fault.repair}). "
                    "Write the repaired table as CSV, or leave that column out with --only.",
                    code=ErrorCode.UNWRITABLE_OUTPUT,
                    column=fault.column,
                )
        swaps = {fault.column: str(fault.other_column) for fault in faults if fault.kind == "swapped"}
        return copy_texts_on_edit(table.without_rounding(), swaps if table.row_unit == "line" else {})

    def _select_findings(self, report: Report) -> tuple[Report, CellEdits]:
        report = select_report_findings(report, self.selection.levels, self.selection.names)
        return report, CellEdits({}, []) if self.confidence is None else report.select_repairs(self.confidence)


def _move_row_finding(record: dict[Any, Any], file_rows: np.ndarray) -> RowFinding:
    other = None if pd.isna(record["other_position"]) else int(file_rows[record["other_position"]])
    return RowFinding(
        int(file_rows[record["position"]]), other, record["kind"], record["probability"], record["reason"]
    )


class _RowCollector:
    """Collects the row findings of each chunk, and finds the exact repeats among all chunks."""

    def __init__(self, profile: ReferenceProfile) -> None:
        self._profile = profile
        self._findings: list[RowFinding] = []
        self._keys: list[RowKeys] = []

    def add_chunk(self, findings: list[RowFinding], keys: RowKeys | None) -> None:
        self._findings += findings
        self._keys += [keys] if keys else []
        if sum(len(each.hashes) for each in self._keys) >= MAX_COMPARED_ROWS:
            self._find_repeats()

    def _find_repeats(self) -> None:
        keys, self._keys = self._keys, []
        self.add_chunk(find_repeated_rows(RowKeys.concatenate_all(keys), self._profile) if keys else [], None)

    def locate_findings(self, file: TableReader) -> list[FileRowFinding]:
        """Return all findings in file order, with their addresses."""
        self._find_repeats()
        if not (findings := merge_row_findings(self._findings)):
            return []
        rows = np.unique([row for each in findings for row in (each.position, each.other_position) if row is not None])
        scan = partial(_read_row_addresses, rows)
        addresses = file.run_scan(scan) if isinstance(file, ChunkedReader) else scan(file)
        return [
            FileRowFinding(
                addresses[each.position],
                each.position,
                addresses.get(each.other_position),
                each.other_position,
                each.kind,
                each.probability,
                each.reason,
            )
            for each in findings
        ]


def _read_row_addresses(rows: np.ndarray, file: TableReader) -> dict[int | None, str]:
    addresses: dict[int | None, str] = {}
    for chunk in file.iter_chunks():
        if len(inside := rows[(rows >= chunk.row_offset) & (rows < chunk.row_offset + chunk.row_count)]):
            chunk_addresses = chunk.to_table().get_addresses(inside - chunk.row_offset)
            addresses.update(zip(inside.tolist(), chunk_addresses, strict=True))
    return addresses


def _write_findings(findings: FindingStore, findings_writer: TableWriter) -> None:
    remaining = iter(findings)
    while (batch := list(islice(remaining, _FINDINGS_BATCH_SIZE))) or not findings_writer.parts:
        frame = pd.DataFrame(batch, columns=list(FileFinding._fields)).round(4)
        findings_writer.add_part(serialize_frame(frame, findings_writer.part_suffix, header=not findings_writer.parts))
    findings_writer.commit_output()
