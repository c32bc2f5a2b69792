import re

import numpy as np
import pandas as pd
import pytest

import synth
from itp.files import limits
from itp.reporting import pages

OPTIONS = ("--effort", "quick", "--blanks", "fill", "-o", "out.csv", "--report", "report.html")


def write_panel(path, **settings):
    recipe = synth.SeriesRecipe(width=2, **settings)
    table = recipe.generate_table("shuffled")
    table = table.mask(recipe.generate_gaps(table))
    table.to_csv(path, index=False)
    return table


def parse_plots(html):
    """Return, by title, the pixel coordinates of the line, of the filled points and of the ranges."""
    pattern = r'<h3>(.*?)</h3>.*?points="(.*?)".*?"ranges c1" d="(.*?)".*?"fills c1" d="(.*?)"'
    return {
        title: [
            np.array(re.findall(r"\d+\.\d", text), float).reshape(-1, width)
            for text, width in ((line, 2), (fills, 2), (ranges, 3))
        ]
        for title, line, ranges, fills in re.findall(pattern, html, re.DOTALL)
    }


def test_report_plots_each_series_in_time_order_with_escaped_names(run_cli, tmp_path):
    table = write_panel(tmp_path / "data.csv", length=50, entities=3)
    table = table.replace({"E0001": "<script>a"}).rename(columns={"y2": "<b>y2"})
    table.to_csv(tmp_path / "data.csv", index=False)
    assert run_cli("fill", "data.csv", *OPTIONS).status == 0
    html, filled = (tmp_path / "report.html").read_text(), pd.read_csv(tmp_path / "out.csv")
    assert f"Filled {table.isna().sum().sum()} cells" in html
    assert not re.search("<script|<b>y2", html)
    plots = parse_plots(html)
    assert len(plots) == 6
    line, fills, ranges = plots["entity &lt;script&gt;a: &lt;b&gt;y2"]
    rows = table[table["entity"] == "<script>a"].sort_values("date")
    assert np.corrcoef(line[:, 1], filled.loc[rows.index, "<b>y2"])[0, 1] < -0.9999
    assert fills.tolist() == line[rows["<b>y2"].isna()].tolist()
    assert ((ranges[:, 1] > fills[:, 1]) & (fills[:, 1] > ranges[:, 2])).all()


def test_report_is_bounded_and_says_what_it_omits(run_cli, tmp_path, monkeypatch):
    for name, limit in {"MAX_SERIES_PLOTS": 4, "MAX_OBSERVED_POINTS": 15, "MAX_FILLED_POINTS": 2}.items():
        monkeypatch.setattr(pages, name, limit)
    write_panel(tmp_path / "data.csv", length=40, entities=5)
    assert run_cli("fill", "data.csv", *OPTIONS).status == 0
    html = (tmp_path / "report.html").read_text()
    assert [len(line) for line, _, _ in parse_plots(html).values()] == [17] * 4
    assert "Only the first 4 series" in html
    assert "A sample of 17 of 40 values" in html


def test_chunked_file_gives_the_same_report(run_cli, tmp_path, monkeypatch):
    write_panel(tmp_path / "data.csv", length=40, entities=2)
    assert run_cli("fill", "data.csv", *OPTIONS).status == 0
    expected = (tmp_path / "report.html").read_text()
    for name in ("IN_MEMORY_BYTES", "CHUNK_BYTES"):
        monkeypatch.setattr(limits, name, 1000)
    assert run_cli("fill", "data.csv", *OPTIONS).status == 0
    assert len(parse_plots(expected)) == 4
    assert (tmp_path / "report.html").read_text() == expected


def test_report_of_unordered_table_has_only_the_summary(run_cli, tmp_path, sales_with_gaps, model_path):
    assert run_cli("fill", "data.csv", "--model", model_path, "--report", "report.html").status == 0
    html = (tmp_path / "report.html").read_text()
    assert "<th>zone</th><td>3</td>" in html
    assert "<svg" not in html


@pytest.mark.parametrize("path", ["data.csv", "out.csv", "absent/report.html"])
def test_unusable_report_path_is_rejected_before_any_output(run_cli, tmp_path, sales_with_gaps, path):
    assert run_cli("fill", "data.csv", "-o", "out.csv", "--report", path).status == 2
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]
