import re
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import itp
from itp.reporting import pages
from itp.streaming.findings import FileFinding


@pytest.fixture
def dirty_sales(sales, tmp_path):
    rows = sales.copy()
    rows.loc[10, "total"] = f"{float(rows.total[10]) * 100:.2f}"
    rows.loc[20, "luck"] = "?"
    (tmp_path / "data.csv").write_text("Sales\n\n" + rows.to_csv(index=False))
    return rows


@pytest.mark.usefixtures("short_training")
def test_findings_match_python_api_with_file_positions(run_cli, dirty_sales, sales, read_csv_text):
    result = run_cli("verify", "data.csv", "--effort", "quick", "-o", "findings.csv")
    assert result.status == 1
    assert "line 14 total" in result.output_text
    actual, expected = read_csv_text("findings.csv"), itp.verify(itp.read_table("data.csv"), effort="quick").findings
    assert actual.position.tolist() == [f"line {row + 4}" for row in expected.position]
    assert actual.reason.tolist() == expected.reason.tolist()
    assert actual.loc[0, ["column", "value", "suggestion"]].tolist() == [
        "total",
        dirty_sales.total[10],
        sales.total[10],
    ]


def test_repair_changes_only_repaired_cells(run_cli, dirty_sales, sales, model_path):
    before = Path("data.csv").read_text()
    assert "1 repair," in run_cli("verify", "data.csv", "--model", model_path, "--repair", "out.csv").output_text
    assert Path("out.csv").read_text() == before.replace(dirty_sales.total[10], sales.total[10])


def test_clean_table_exits_0_and_writes_nothing(run_cli, sales, model_path, tmp_path):
    sales.to_csv("data.csv", index=False)
    assert run_cli("verify", "data.csv", "--model", model_path).status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


def test_cell_text_is_escaped_in_all_outputs(run_cli, sales, model_path, read_csv_text):
    texts = ["=SUM(A1:A9)", '"><script>x()</script>', "[/bold]\x1b[2J"]
    sales.loc[[1, 2, 3], "price"] = texts
    sales.to_csv("data.csv", index=False)
    result = run_cli("verify", "data.csv", "--model", model_path, "-o", "findings.csv", "--report", "report.html")
    assert "\x1b" not in result.out
    assert r"[/bold]\x1b[2J" in result.out
    assert "'=SUM(A1:A9)" in read_csv_text("findings.csv").value.tolist()
    page = Path("report.html").read_text()
    assert "&quot;&gt;&lt;script&gt;" in page
    assert not re.search(r"<script|<link|src=|url\(|https?:", page)
    run_cli("verify", "data.csv", "--model", model_path, "-o", "findings.xlsx")
    assert all(cell.data_type != "f" for row in openpyxl.load_workbook("findings.xlsx").active for cell in row)


def test_report_size_is_bounded_for_large_table(tmp_path):
    pd.DataFrame({"a": range(50_000), "b": "x"}).to_csv(tmp_path / "long.csv", index=False)
    findings = [
        FileFinding(f"line {row + 2}", row, "a", str(row), "1", 0.9, "why", "typo", 0.5) for row in range(0, 50_000, 5)
    ]
    pages.write_verify_report(itp.read_table(tmp_path / "long.csv"), findings, str(tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text()
    assert "10,000 cells" in page
    assert len(page) < 1_000_000
    assert set(re.findall(r'href="#(\w+)"', page)) == set(re.findall(r'id="(\w+)"', page))
