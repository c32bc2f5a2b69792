import io
import re
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import itp
from itp.files import limits
from itp.streaming.fill import fill_file
from itp.streaming.verify import verify_file

pytestmark = pytest.mark.usefixtures("short_training")

QUICK = ("--effort", "quick")


@pytest.mark.parametrize(
    "command",
    [
        "fill data.csv -o out/a.csv --changes out/b.csv --lost units",
        "verify data.csv -o out/a.csv --report out/b.html --repair out/c.csv --lost units",
    ],
)
def test_chunked_output_matches_in_memory_with_saved_model(
    command, run_cli, dirty_sales, sales, model_path, set_chunk_bytes, read_tree
):
    # Avoids ties among blank cells, whose order is undefined.
    dirty_sales = dirty_sales.fillna(sales) if "verify" in command else dirty_sales
    text = dirty_sales.drop(columns="units").assign(note="two\nlines").to_csv(index=False)
    Path("data.csv").write_text(f"Sales\n\n{text}Total,,,{dirty_sales.total.sum():.2f}\n\nSource: the till\n")
    Path("out").mkdir()
    in_memory = run_cli(*command.split(), "--model", model_path), read_tree(Path("out"))
    set_chunk_bytes(6000)
    assert (run_cli(*command.split(), "--model", model_path), read_tree(Path("out"))) == in_memory
    assert in_memory[0][0] == command.startswith("verify")


def test_sampled_fill_is_independent_of_chunk_size(run_cli, dirty_sales, sales, set_chunk_bytes, monkeypatch):
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 200)
    dirty_sales.loc[301, "total"] = None  # the column's only gap, outside the sample
    output = []
    for size in (3000, 8000):
        set_chunk_bytes(size)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(dirty_sales.to_csv(index=False).encode())))
        output.append(run_cli("fill", "-", *QUICK, "-o", f"{size}.csv")[1].replace(str(size), ""))
    filled = pd.read_csv("3000.csv")
    pd.testing.assert_frame_equal(filled, pd.read_csv("8000.csv"))
    assert output[0] == output[1]
    assert f"Filled {dirty_sales.isna().sum().sum()} cells in 3 columns" in output[0]
    assert filled.zone.tolist() == sales.zone.tolist()
    assert filled.total[301] == sales.total[301]


def drop_blanks(findings):
    """Blanks that a key's other rows fill are counted within each chunk, so they depend on its size."""
    return findings[findings.kind != "blank"].reset_index(drop=True)


def test_verify_is_independent_of_chunk_size_and_counts_levels_globally(
    dirty_sales, set_chunk_bytes, monkeypatch, tmp_path
):
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 150)
    # A rare but valid level.
    dirty_sales.loc[dirty_sales.index[dirty_sales.city == "Lille"][:9], ["city", "zone"]] = ["Lillo", "abroad"]
    dirty_sales.loc[200, "city"], dirty_sales["tax"] = "Lyonn", dirty_sales.tax.astype(object)
    dirty_sales.loc[400, "tax"] = "about 5"
    dirty_sales.to_csv(tmp_path / "data.csv", index=False)
    actual = []
    for size in (3000, 8000):
        set_chunk_bytes(size)
        actual.append(drop_blanks(pd.DataFrame(verify_file(tmp_path / "data.csv", effort="quick").findings)))
    pd.testing.assert_frame_equal(*actual, atol=1e-4)
    cells = set(zip(actual[0].row, actual[0].column, strict=True))
    assert cells >= {(7, "total"), (550, "total"), (200, "city"), (400, "tax")}
    assert "Lillo" not in actual[0].value.tolist()
    assert actual[0].probability.is_monotonic_decreasing


def test_chunked_verify_scores_training_rows_as_in_memory(dirty_sales, set_chunk_bytes, tmp_path):
    dirty_sales.to_csv(tmp_path / "data.csv", index=False)
    in_memory = drop_blanks(itp.verify(itp.read_table(tmp_path / "data.csv"), effort="quick").findings)
    set_chunk_bytes(6000)
    actual = drop_blanks(pd.DataFrame(verify_file(tmp_path / "data.csv", effort="quick").findings))
    assert actual.row.tolist() == in_memory.position.tolist()
    np.testing.assert_allclose(actual.probability, in_memory.probability, atol=1e-4)


def test_chunks_draw_independent_noise(run_cli, sales, model_path, set_chunk_bytes):
    pd.concat([sales[:1].assign(tax=None)] * 400).to_csv("data.csv", index=False)
    set_chunk_bytes(4000)
    assert (
        run_cli("fill", "data.csv", "--model", model_path, "--draws", 2, "-o", "out.csv", "--changes", "list.xlsx")[0]
        == 0
    )
    taxes = pd.read_csv("out.1.csv").tax.to_numpy()
    windows = np.lib.stride_tricks.sliding_window_view(taxes, 10)
    assert len(np.unique(windows, axis=0)) == len(windows)
    assert pd.read_excel("list.xlsx", engine="openpyxl").draw.tolist() == [1] * 400 + [2] * 400


def test_fit_samples_across_sorted_file(run_cli, sales, set_chunk_bytes, monkeypatch):
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 100)
    sales.to_parquet("data.parquet")
    set_chunk_bytes(2000)
    assert re.search(r"a sample of 1\d\d from 600 rows", run_cli("fit", "data.parquet", *QUICK)[1])
    assert set(itp.load("data.itp").columns[0].levels) == set(sales.city)


def test_chunked_file_converts_to_highlighted_workbook(run_cli, dirty_sales, model_path, set_chunk_bytes):
    dirty_sales[:50].to_csv("data.csv", index=False)
    set_chunk_bytes(500)
    assert (
        run_cli("fill", "data.csv", "--model", model_path, "--blanks", "fill", "--highlight", "-o", "out.xlsx")[0] == 0
    )
    highlighted = [cell for row in openpyxl.load_workbook("out.xlsx").active for cell in row if cell.fill.fill_type]
    assert len(highlighted) == dirty_sales[:50].isna().sum().sum()


def test_fill_file_keeps_unparsable_cells_and_marks_in_workbook(dirty_sales, model_path, set_chunk_bytes, tmp_path):
    rows = dirty_sales[:50].assign(tax=["about 5", *dirty_sales.tax[1:50]], note=["?", *"x" * 49])
    rows.to_csv(tmp_path / "data.csv", index=False)
    set_chunk_bytes(500)
    fill_file(tmp_path / "data.csv", tmp_path / "out.xlsx", model=itp.load(model_path))
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [sheet[cell].value for cell in ("F2", "F3", "G2")] == ["about 5", dirty_sales.tax[1], "?"]


@pytest.mark.parametrize("outputs", ["-o out.xlsx", "-o data.csv --changes list.xlsx"])
def test_exceeding_sheet_row_limit_writes_nothing(
    outputs, run_cli, dirty_sales, model_path, set_chunk_bytes, monkeypatch, read_tree
):
    dirty_sales.to_csv("data.csv", index=False)
    set_chunk_bytes(6000)
    monkeypatch.setattr("itp.files.export.MAX_SHEET_ROWS", 5)
    before = read_tree(Path())
    status, output = run_cli("fill", "data.csv", "--model", model_path, *outputs.split())
    assert (status, "A sheet cannot hold" in output, read_tree(Path())) == (2, True, before)


def test_lost_column_present_in_any_chunk_is_rejected(run_cli, sales, model_path, set_chunk_bytes):
    sales.assign(tax=sales.tax.where(sales.index == 590)).to_csv("data.csv", index=False)
    set_chunk_bytes(4000)
    assert "has that column" in run_cli("fill", "data.csv", "--model", model_path, "--lost", "tax")[1]


def test_fill_file_rejects_change_list_at_input_path(dirty_sales, tmp_path):
    dirty_sales.to_csv(path := tmp_path / "data.csv", index=False)
    with pytest.raises(itp.InputError, match="being read"):
        fill_file(path, tmp_path / "out.csv", changes=path)
