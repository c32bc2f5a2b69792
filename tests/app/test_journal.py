"""Random sequences of edits, and the journal that restores them, without a browser."""

import csv
import datetime as dt
import errno
import io
import itertools
import multiprocessing
import os
import random
import sqlite3
import stat
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest

import itp
from itp.app.page.state.fills import FillProposals, Proposal, Recovery
from itp.app.page.state.forms import Draft
from itp.app.page.state.grid import PROPOSED, GridQuery
from itp.app.page.state.journal import RECORDS_NAME
from itp.app.page.state.source import FileSource
from itp.app.page.state.workspace import Workspace
from itp.config import ModelConfig
from tests.app.page_actions import build_workbook

TEXTS = {"city": ["Metz", "a;b", "Łódź", "?", ""], "total": ["7,5", "1,125", "?", ""], "day": ["01/02/2025", "?", ""]}


@pytest.fixture
def start_workspace(tmp_path):
    """Return a function that starts a run of the page, after ending the previous one as a crash does."""
    workspaces = []

    def start(path=None, model=None, keep_running=False):
        if workspaces and not keep_running:
            workspaces[-1].document.journal.close(remove=False)
        source = path and FileSource(path, path.name)
        options = {"source": source, "table": source and source.read_table(), "journal_root": tmp_path / "journals"}
        workspaces.append(Workspace(tmp_path, ModelConfig(effort="quick"), model, **options))
        return workspaces[-1]

    return start


@pytest.fixture
def small_file(shop_bytes, tmp_path):
    (path := tmp_path / "shop.csv").write_bytes(b"".join(shop_bytes().splitlines(keepends=True)[:14]))
    return path


def download_bytes(workspace):
    workspace.document.write_download(path := workspace.make_temp_path())
    return path.read_bytes()


def describe_sheet(sheet):
    return sheet.edits, sheet.dismissed, sheet.row_count, [step.label for step in sheet.history]


def make_random_step(sheet, rng):
    """Make one call that changes at most one step of the history. It needs no model."""
    row, name, fills = rng.randrange(sheet.row_count), rng.choice(list(TEXTS)), FillProposals(sheet, None)
    fills.pending = {"total": {row: Proposal(rng.random(), "filled", 1)}}
    rng.choice(
        [
            lambda: sheet.edit_cell(row, name, rng.choice(TEXTS[name])),
            lambda: sheet.paste_cells([row], [name], [[rng.choice(TEXTS[name])] for _ in range(3)]),
            lambda: sheet.add_row({"quantity": rng.randrange(9)}),
            lambda: sheet.remove_row(sheet.row_count - 1),
            lambda: fills.accept_cells([(row, "total")]),
            lambda: fills.dismiss_cell((row, name)),
            sheet.undo_step,
        ]
    )()


@pytest.mark.skipif(os.name == "nt", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("seed", range(8))
def test_every_acknowledged_edit_is_restored_after_a_kill(seed, start_workspace, small_file):
    context = multiprocessing.get_context("fork")
    acknowledged_count = context.RawValue("i", 0)

    def edit_until_killed():
        sheet, rng = start_workspace(small_file).sheet, random.Random(seed)
        for count in itertools.count(1):
            make_random_step(sheet, rng)
            acknowledged_count.value = count

    (process := context.Process(target=edit_until_killed)).start()
    while process.is_alive() and acknowledged_count.value < 8 * seed + 1:
        time.sleep(0.001)
    time.sleep(random.Random(seed).random() / 100)
    process.kill()
    process.join()
    assert process.exitcode == -9

    restored = start_workspace(small_file).sheet
    expected, rng = start_workspace(small_file, keep_running=True).sheet, random.Random(seed)
    for _ in range(acknowledged_count.value):
        make_random_step(expected, rng)
    if describe_sheet(restored) != describe_sheet(expected):  # the kill came between a write and its acknowledgement
        make_random_step(expected, rng)
    assert describe_sheet(restored) == describe_sheet(expected)


@pytest.mark.parametrize("seed", range(10))
def test_download_equals_grid_after_random_actions(seed, start_workspace, small_file, shop_model):
    """`expected` is kept apart from the sheet, as a stack of the texts by row index and column."""
    workspace, rng, query = start_workspace(small_file, shop_model), random.Random(seed), GridQuery(snapshot_id="")
    fills, grid, sheet = workspace.active.fills, workspace.active.grid, workspace.sheet
    expected = [list(csv.reader(small_file.read_text("cp1252").splitlines()[2:], delimiter=";"))]
    for index in range(16):
        fills.update()
        records, texts = grid.get_rows(query, 0, 100)["rows"], [list(row) for row in expected[-1]]
        for record in records:
            cells = zip(record["texts"], record["states"], texts[record["row"]], strict=True)
            assert all(state == PROPOSED or text == expected_text for text, state, expected_text in cells)
        proposed = [(item, j) for item in records for j, state in enumerate(item["states"]) if state == PROPOSED]
        action, step_count = (
            rng.choice(["edit", "edit", "accept", "skip", "filter", "sort", "undo"]),
            len(sheet.history),
        )
        if action == "edit" and records:
            row, name = rng.choice(records)["row"], rng.choice(list(TEXTS))
            sheet.edit_cell(row, name, text := rng.choice(TEXTS[name]))
            texts[row][sheet.names.index(name)] = "7,50" if text == "7,5" else text
        elif action == "accept":
            fills.accept_cells(grid.list_proposed_cells(query))
            for record, j in proposed:
                texts[record["row"]][j] = record["texts"][j]
        elif action == "skip" and proposed:
            record, j = rng.choice(proposed)
            fills.dismiss_cell((row := record["row"], sheet.names[j]))
            texts[row][j] = next((past[row][j] for past in reversed(expected) if past[row][j] != "?"), "?")
        elif action == "filter":
            query = replace(query, filters=(("city", rng.choice(["", "n", "l"])),), snapshot_id=str(index))
        elif action == "sort":
            query = replace(query, sort=rng.choice(list(TEXTS)), descending=rng.random() < 0.5, snapshot_id=str(index))
        elif action == "undo" and sheet.undo_step():
            expected.pop()
        expected += [texts] * (len(sheet.history) > step_count)
        if index % 4 == 3:
            content = download_bytes(workspace)
            lines = content.decode("utf-8" if "Ł".encode() in content else "cp1252").splitlines()
            assert list(csv.reader(lines[2:], delimiter=";")) == expected[-1]


def test_all_work_on_a_workbook_is_restored_although_the_file_is_gone(start_workspace, tmp_path):
    rows = [["town", "zone", "day"], *(["AB"[n % 2], "EW"[n % 2], dt.date(2025, 1, 1 + n % 9)] for n in range(30))]
    (path := tmp_path / "book.xlsx").write_bytes(build_workbook(First=rows, Second=rows))
    workspace = start_workspace(path)
    workspace.override_column("town", missing=["X"])
    workspace.sheet.edit_cell(0, "day", "2025-03-04")
    workspace.sheet.edit_cell(1, "zone", "?")
    workspace.fit_model()
    second = workspace.document.source.select_sheet("Second")
    workspace.open_table(second, second.read_table())
    workspace.task.wait()
    workspace.active.add_recovery(
        Recovery(["zone", "n"], {"n": {row: Proposal(np.int64(row), "recovered", 0.5) for row in (0, 1)}})
    )
    workspace.active.fills.accept_cells([(0, "n")])
    workspace.document.save_draft(workspace.active, "tab", Draft({"town": "Ly"}, {"zone"}, "town"))
    expected = download_bytes(workspace)
    path.unlink()

    restarted = start_workspace()
    restarted.restore_journal(*restarted.offers)
    first, second = restarted.document.states.values()
    assert (restarted.active, restarted.offers, restarted.document.has_unsaved_changes) == (second, {}, False)
    assert second.claim_draft("other tab", ["other tab"]) == Draft({"town": "Ly"}, {"zone"}, "town")
    second.fills.update()
    assert (second.fills.list_cells(), second.model, first.missing) == ([(1, "n")], None, {"town": ["X"]})
    first.fills.update()
    assert first.fills.get((1, "zone")).value == "W"
    first.model.save(tmp_path / "redacted.itp")
    assert itp.load(tmp_path / "redacted.itp").state.schema.is_redacted
    contents = (expected, download_bytes(restarted))
    before, after = ([list(sheet.values) for sheet in openpyxl.load_workbook(io.BytesIO(data))] for data in contents)
    assert before == after
    assert (after[0][1][2], after[1][1][2]) == (dt.datetime(2025, 3, 4), 0)
    assert first.sheet.undo_step() == "the edit of zone, B3"


def test_typed_values_keep_their_types_in_the_journal(start_workspace, tmp_path):
    times = pd.to_datetime(["2025-01-01"] * 2).tz_localize("Europe/Paris")
    pd.DataFrame({"n": [1, 2], "on": [True, False], "at": times, "x": [0.5, 1.5]}).to_parquet(tmp_path / "a.parquet")
    workspace = start_workspace(tmp_path / "a.parquet")
    workspace.active.grid.paste_text(GridQuery(), 1, "n", f"{2**60 + 1}\ttrue\t2025-07-06 07:08\t0.1\n3\tfalse")
    assert repr(start_workspace(tmp_path / "a.parquet").sheet.edits) == repr(workspace.sheet.edits)


def test_rows_typed_for_a_saved_model_are_offered_after_a_restart(start_workspace, shop_model, tmp_path, monkeypatch):
    workspace = start_workspace(model=shop_model)
    workspace.active.new_row_form.add_row(Draft({"city": "Metz"}))
    workspace.close()
    restarted = start_workspace(model=shop_model)
    restarted.restore_journal(*restarted.offers)
    assert restarted.active.model is shop_model
    assert download_bytes(restarted).splitlines()[1] == b",,Metz,,,,,,,"
    monkeypatch.chdir(tmp_path)
    assert start_workspace().offers == {}


@pytest.mark.skipif(os.name == "nt", reason="checks POSIX permissions")
def test_journal_is_private_and_exists_only_while_work_is_unsaved(start_workspace, small_file):
    workspace = start_workspace(small_file)
    assert not workspace.journal_root.exists()
    workspace.sheet.edit_cell(0, "city", "Metz")
    workspace.close()
    [directory] = workspace.journal_root.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory.parent, directory)] == [0o700, 0o700]

    for finish in (download_bytes, Workspace.discard_changes):
        workspace = start_workspace(small_file)
        workspace.sheet.edit_cell(0, "city", "Metz")
        finish(workspace)
        workspace.close()
        assert list(workspace.journal_root.iterdir()) == []


def test_edits_are_not_applied_to_a_file_that_has_changed(start_workspace, small_file):
    start_workspace(small_file).sheet.edit_cell(0, "city", "Metz")
    small_file.write_bytes(small_file.read_bytes().replace(b"SO-1000", b"SO-999"))
    workspace = start_workspace(small_file)
    assert workspace.sheet.history == []
    workspace.discard_journal(*workspace.offers)
    assert list(workspace.journal_root.iterdir()) == []


def test_torn_last_record_is_dropped_and_damaged_journal_is_kept(start_workspace, small_file):
    workspace = start_workspace(small_file)
    for row in range(2):
        workspace.sheet.edit_cell(row, "city", "Metz")
    path = workspace.document.journal.directory / RECORDS_NAME
    path.write_bytes(path.read_bytes()[:-9])
    start_workspace(small_file).sheet.edit_cell(2, "city", "Metz")
    assert list(start_workspace(small_file).sheet.edits["city"]) == [0, 2]
    path.write_bytes(damaged := path.read_bytes().replace(b'"step"', b"\0", 1))
    assert "Line 3 of records.jsonl is damaged" in start_workspace(small_file).notices[0]
    assert path.read_bytes() == damaged


def test_edit_is_refused_if_the_disk_is_full(start_workspace, small_file, monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    workspace = start_workspace(small_file)
    for row in (0, 2):  # the first iteration creates the journal
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail_to_sync)
            with pytest.raises(itp.InputError, match="No space left"):
                workspace.sheet.edit_cell(row, "city", "Metz")
        workspace.sheet.edit_cell(row + 1, "city", "Metz")
    assert list(workspace.sheet.edits["city"]) == list(start_workspace(small_file).sheet.edits["city"]) == [1, 3]


@pytest.mark.parametrize(("name", "download_name"), [("a.tsv.gz", "a.edited.tsv"), ("a.db", "table.edited.parquet")])
def test_compressed_file_and_database_are_restored_and_downloaded(start_workspace, tmp_path, name, download_name):
    frame = pd.DataFrame({"town": ["Lyon", "Metz"], "n": [1, 2]})
    if name.endswith(".db"):
        with closing(sqlite3.connect(tmp_path / name)) as connection:
            frame.to_sql("towns", connection, index=False)
    else:
        frame.to_csv(tmp_path / name, sep="\t", index=False)
    start_workspace(tmp_path / name).sheet.edit_cell(0, "n", "7")
    workspace = start_workspace(tmp_path / name)
    (path := tmp_path / workspace.document.download_name).write_bytes(download_bytes(workspace))
    assert (path.name, itp.read_table(path).frame["n"].tolist()) == (download_name, [7, 2])
