import io
import sys
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import itp


def find_changed_cells(frame, other):
    rows, columns = (frame != other).to_numpy().nonzero()
    return set(zip(rows.tolist(), frame.columns[columns], strict=True))


@pytest.mark.usefixtures("short_training")
def test_fill_matches_python_api(run_cli, sales_with_gaps):
    assert run_cli("fill", "data.csv", "--effort", "quick", "--seed", 3, "-o", "out.csv").status == 0
    table = itp.read_table("data.csv")
    filled = itp.fill(table, effort="quick", random_state=3)
    pd.testing.assert_frame_equal(itp.read_table("out.csv").frame, filled, check_dtype=False)


def test_fill_with_model_matches_python_api(run_cli, sales_with_gaps, model_path):
    run_cli("fill", "data.csv", "--model", model_path, "-o", "out.csv")
    filled = itp.load(model_path).fill(itp.read_table("data.csv"))
    pd.testing.assert_frame_equal(itp.read_table("out.csv").frame, filled, check_dtype=False)


def test_only_gaps_change_and_are_reported(run_cli, sales_with_gaps, sales, model_path, read_csv_text):
    result = run_cli("fill", "data.csv", "--model", model_path, "--changes", "changes.csv")
    filled = read_csv_text("data.filled.csv")
    assert find_changed_cells(filled, sales_with_gaps) == {
        (3, "zone"),
        (40, "zone"),
        (77, "zone"),
        (5, "total"),
        (90, "total"),
        (8, "units"),
    }
    assert find_changed_cells(filled, sales) == {(8, "code")}
    assert filled.loc[8, "code"] == "?"
    assert read_csv_text("data.csv").equals(sales_with_gaps)
    assert "Filled 6 cells in 3 columns" in result.output_text
    assert f"wrap ({(sales.wrap == '').sum()})" in result.output_text
    assert "never invented" in result.output_text
    changes = read_csv_text("changes.csv")
    assert len(changes) == 6
    assert changes.iloc[2, :4].tolist() == ["line 10", "units", "?", sales.units[8]]


def test_unchanged_bytes_are_preserved(run_cli, sales_with_gaps, sales, model_path):
    def serialize_rows(rows):
        text = rows.replace(r"\.", ",", regex=True).to_csv(sep=";", index=False, lineterminator="\r\n")
        return f"Ventes d'été\r\n\r\n{text}".encode("cp1252")

    Path("french.csv").write_bytes(serialize_rows(sales_with_gaps.assign(code=sales.code)))
    run_cli("fill", "french.csv", "--model", model_path)
    assert Path("french.filled.csv").read_bytes() == serialize_rows(sales)


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        (["--only", "ZONE,total"], {"zone", "total"}),
        (["--blanks", "keep"], {"units"}),
        (["--blanks", "zone=fill", "--blanks", "keep"], {"units", "zone"}),
        (["--blanks", "wrap=fill", "--only", "wrap"], {"wrap"}),
    ],
)
def test_only_and_blanks_options_select_columns(run_cli, sales_with_gaps, model_path, read_csv_text, options, changed):
    run_cli("fill", "data.csv", "--model", model_path, "-o", "out.csv", *options)
    assert {column for _, column in find_changed_cells(read_csv_text("out.csv"), sales_with_gaps)} == changed


@pytest.mark.usefixtures("short_training")
def test_missing_codes_are_filled_except_in_id_columns(run_cli, sales, read_csv_text):
    rows = sales.copy()
    rows.loc[4, ["code", "units"]] = ["none", "0"]
    rows.to_csv("data.csv", index=False)
    run_cli("fill", "data.csv", "--effort", "quick", "--missing", "units=0", "--missing", "code=none", "-o", "out.csv")
    assert find_changed_cells(read_csv_text("out.csv"), rows) == {(4, "units")}


def test_draws_match_python_api(run_cli, sales, model_path, read_csv_text):
    sales.assign(luck=sales.luck.mask(sales.index < 20, "")).to_csv("data.csv", index=False)
    options = ["--draws", 2, "--seed", 5, "-o", "out.csv", "--changes", "changes.csv"]
    output = run_cli("fill", "data.csv", "--model", model_path, *options).output_text
    assert "luck (20)" in output
    assert "baseline" not in output
    draws = itp.load(model_path).sample(itp.read_table("data.csv"), n=2, random_state=5)
    assert [pd.read_csv(f"out.{n}.csv").luck.tolist() for n in (1, 2)] == [item.luck.tolist() for item in draws]
    assert not draws[0].luck.equals(draws[1].luck)
    assert read_csv_text("changes.csv").draw.value_counts().to_dict() == {"1": 20, "2": 20}


def test_min_confidence_withholds_uncertain_cells(run_cli, sales_with_gaps, sales, model_path, read_csv_text):
    sales_with_gaps.assign(luck=sales.luck.mask(sales.index < 4, "?")).to_csv("data.csv", index=False)
    run_cli("fill", "data.csv", "--model", model_path, "-o", "all.csv", "--changes", "changes.csv")
    changes = pd.read_csv("changes.csv").set_index("column")
    assert changes.probability["luck"].max() < 0.5 < changes.probability["zone"].min()
    assert (changes.low["luck"] < changes.high["luck"]).all()
    assert changes.low["zone"].isna().all()
    result = run_cli("fill", "data.csv", "--model", model_path, "-o", "out.csv", "--min-confidence", 0.5)
    assert read_csv_text("out.csv").luck[:4].tolist() == ["?"] * 4
    assert read_csv_text("out.csv").zone.equals(sales.zone)
    assert "luck (4)" in result.output_text
    assert "60% of the cells can be filled at 95% precision" in result.output_text


@pytest.mark.parametrize("dtype", [None, "str"])
def test_withheld_cells_are_blank_in_frames(sales_with_gaps, model_path, dtype, tmp_path):
    rows, model = pd.read_csv(tmp_path / "data.csv", dtype=dtype)[10:30], itp.load(model_path)
    completion = model.complete(rows, ["luck", "zone"], min_confidence=0.5)
    assert completion.frame.luck.isna().all()
    assert completion.frame.zone.equals(rows.zone)
    assert len(completion.withheld) == len(completion.edits) == completion.changed.sum() == 20
    assert {item.column: item.withheld for item in completion.outcomes if item.withheld} == {"luck": 20}
    with pytest.raises(itp.InputError, match="min_confidence"):
        model.fill(rows, min_confidence=90)


def test_default_output_name_does_not_overwrite(run_cli, sales_with_gaps, model_path):
    Path("data.filled.csv").write_text("edited by hand")
    assert "data.filled-2.csv" in run_cli("fill", "data.csv", "--model", model_path).output_text
    assert Path("data.filled.csv").read_text() == "edited by hand"


def test_input_is_overwritten_when_named_as_output(run_cli, sales_with_gaps, sales, model_path, read_csv_text):
    assert run_cli("fill", "data.csv", "--model", model_path, "-o", "data.csv").status == 0
    assert read_csv_text("data.csv").zone.equals(sales.zone)


def test_piped_stdout_contains_only_table(run_cli, sales_with_gaps, sales, model_path, read_csv_text, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("data.csv").read_bytes())))
    result = run_cli("fill", "-", "--model", model_path)
    assert read_csv_text(io.StringIO(result.out)).total.equals(sales.total)
    assert "Filled" in result.err


def test_workbook_changes_are_highlighted(run_cli, sales_with_gaps, sales, model_path, read_csv_text):
    pd.read_csv("data.csv").to_excel("book.xlsx", index=False)
    run_cli("fill", "book.xlsx", "--model", model_path, "--highlight", "--changes", "changes.csv")
    sheet = openpyxl.load_workbook("book.filled.xlsx").active
    assert sheet["C5"].value == sales.zone[3]
    highlighted = {cell.coordinate for row in sheet for cell in row if cell.fill.fill_type}
    assert highlighted == set(read_csv_text("changes.csv").position)


def test_absent_column_appears_in_change_list(run_cli, sales, model_path, read_csv_text):
    sales.drop(columns="zone").to_csv("data.csv", index=False)
    run_cli("fill", "data.csv", "--model", model_path, "--changes", "changes.csv")
    assert read_csv_text("changes.csv").iloc[0, :4].tolist() == ["line 2", "zone", "", sales.zone[0]]
