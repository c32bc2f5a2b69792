"""The commands that print to the terminal: `inspect`, `suggest` and `demo`."""

import json
from pathlib import Path

import pytest

import itp
from itp.columns.encoding import Column
from itp.reporting.formatting import format_error


def parse_columns_by_name(result):
    return {column["name"]: column for column in json.loads(result.out)["columns"]}


def test_inspect_shows_kinds_and_blanks(run_cli, sales_with_gaps):
    result = run_cli("inspect", "data.csv", "--json", "--kind", "units=category", "--kind", "zone=south<east<north")
    columns = parse_columns_by_name(result)
    assert json.loads(result.out)["rows"] == 200
    assert [columns[name]["kind"] for name in ("code", "zone", "price", "units")] == [
        "id",
        "ordinal",
        "number",
        "category",
    ]
    assert (columns["zone"]["blank"], columns["units"]["marked"]) == (3, 1)
    assert "Delimiter: comma" in run_cli("inspect", "data.csv").output_text


def test_inspect_handles_table_without_predictable_columns(run_cli):
    Path("remarks.csv").write_text("remark\n" + "".join(f"Call back about order {n}\n" for n in range(50)))
    assert "nothing to learn" in run_cli("inspect", "remarks.csv").output_text
    assert parse_columns_by_name(run_cli("inspect", "remarks.csv", "--json"))["remark"]["kind"] == "text"


def test_read_options_resolve_ambiguous_dates(run_cli):
    Path("days.csv").write_text("day,n\n01/02/2024,1\n02/01/2024,5\n")
    assert "--day-first" in run_cli("inspect", "days.csv").err
    assert (
        parse_columns_by_name(run_cli("inspect", "days.csv", "--json", "--day-first"))["day"]["least"] == "02/01/2024"
    )
    assert (
        parse_columns_by_name(run_cli("inspect", "days.csv", "--json", "--month-first"))["day"]["least"] == "01/02/2024"
    )
    assert (
        parse_columns_by_name(run_cli("inspect", "days.csv", "--json", "--kind", "day=text"))["day"]["kind"] == "text"
    )


def test_inspect_detects_model_file_by_content(run_cli, model_path):
    Path("saved.bin").write_bytes(model_path.read_bytes())
    assert "city determines zone" in run_cli("inspect", "saved.bin").output_text
    columns = parse_columns_by_name(run_cli("inspect", model_path, "--json"))
    assert [columns[name]["predictable"] for name in ("zone", "luck", "code")] == [True, False, False]


def test_long_column_names_fit_terminal_width(run_cli, sales, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    sales.rename(columns=lambda name: f"{name} " * 40 + "end").to_csv("data.csv", index=False)
    assert max(map(len, run_cli("inspect", "data.csv").out.splitlines())) <= 80


def test_suggest_matches_python_api(run_cli, model_path):
    actual = json.loads(run_cli("suggest", model_path, "CITY=Nice", "wrap=", "-k", 2, "--json").out)
    expected = itp.load(model_path).suggest({"city": "Nice", "wrap": None}, k=2)
    assert actual == {name: [vars(item) for item in suggestions] for name, suggestions in expected.items()}
    assert "zone south" in run_cli("suggest", model_path, "city=Nice").output_text
    assert "city Metz" in run_cli("suggest", model_path, "--prefix", "city=m").output_text


@pytest.mark.parametrize("version", [1, 2])
def test_suggest_continues_the_history_file_in_its_notation(run_cli, tmp_path, version):
    model_path, path = Path(__file__).parents[1] / f"formats/{version}/model.itp", tmp_path / "history.csv"
    path.write_text("day;product\n" + "".join(f"{day}.03.2031;vase\n" for day in range(10, 20)))
    output = run_cli("suggest", model_path, "--history", path, "-k", 1).output_text
    assert "day 20.03.2031" in output
    assert "product vase" in output
    typed = json.loads(run_cli("suggest", model_path, "day=20.03.2031", "--history", path, "--json").out)
    assert typed["product"][0]["value"] == "vase"


def test_suggest_reports_unseen_level(run_cli, model_path):
    assert "never saw 'Lyons'. The nearest is 'Lyon'" in run_cli("suggest", model_path, "city=Lyons").output_text


@pytest.mark.parametrize(
    ("column", "error", "text"),
    [
        (Column("c", "category", level_count=3), 0.123, "12% wrong"),
        (Column("c", "category", level_count=3), 0.001, "<1% wrong"),
        (Column("n", "number"), 12345.6, "±12,346"),
        (Column("d", "date", step=86400), 43200, "±0.5 days"),
        (Column("d", "date", step=1), 9000, "±2.5 hours"),
    ],
)
def test_errors_are_formatted_in_column_units(column, error, text):
    assert format_error(column, error) == text


@pytest.mark.usefixtures("short_training")
def test_demo_writes_files_only_with_output_option(run_cli, tmp_path):
    result = run_cli("demo")
    assert result.status == 0
    for phrase in ("total = unit_price x quantity", "city determines region", "Filled", "Flagged", "498"):
        assert phrase in result.output_text
    assert not list(tmp_path.iterdir())
    assert run_cli("demo", "-o", "kept").status == 0
    assert len(list(Path("kept").iterdir())) == 4
    assert run_cli("demo", "-o", "kept").status == 2
