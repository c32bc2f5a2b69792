"""The faulty columns and rows that Review lists by cause, without a browser."""

import pytest

from itp.app.page.state.numbers import NumberStyle
from itp.app.page.state.source import FileSource
from itp.app.page.state.workspace import Workspace
from itp.config import ModelConfig


@pytest.fixture
def review_rows(shop_bytes, shop_model, tmp_path):
    """Return a function that opens `rows` under the header of the sales table, and verifies them."""

    def open_rows(rows):
        header = shop_bytes().splitlines(keepends=True)[1]
        (path := tmp_path / "batch.csv").write_bytes(header + "".join(f"{';'.join(row)}\r\n" for row in rows).encode())
        source = FileSource(path, path.name)
        workspace = Workspace(tmp_path, ModelConfig(), shop_model, source=source, table=source.read_table())
        workspace.active.repairs.update()
        return workspace, workspace.active.repairs

    return open_rows


def download_rows(workspace):
    workspace.document.write_download(path := workspace.make_temp_path())
    return [line.split(";") for line in path.read_text().splitlines()[1:]]


def test_swapped_columns_are_one_cause_and_are_repaired_in_one_step(review_rows, clean_rows):
    workspace, repairs = review_rows([[*row[:2], row[3], row[2], *row[4:]] for row in clean_rows[:100]])
    workspace.sheet.paste_cells([0], ["city", "region"], [clean_rows[0][2:4]])
    repairs.update()
    [cause] = repairs.list_causes()
    assert (cause.title, len(repairs)) == ("Columns city and region", 0)
    cause.repair()
    repairs.update()
    assert (repairs.list_causes(), download_rows(workspace)) == ([], clean_rows[:100])
    workspace.sheet.undo_step()
    repairs.update()
    repairs.faults.dismiss_cause(*repairs.list_causes())
    assert repairs.list_causes() == []


def test_shifted_row_is_moved_back_and_added_duplicate_is_removed(review_rows, clean_rows):
    clean_rows = [[text.replace(",", ".") for text in row] for row in clean_rows[:100]]
    rows = list(clean_rows)
    index = next(index for index, row in enumerate(rows) if not row[-1])
    rows[index] = [*rows[index][:2], "", *rows[index][2:-1]]
    workspace, repairs = review_rows(rows)
    workspace.active.grid.append_text("\t".join(rows[50]))
    repairs.update()
    causes = repairs.list_causes()
    assert ([cause.repair_label for cause in causes], len(repairs)) == (["Move 1 row back", "Remove 1 added row"], 0)
    assert causes[1].details[0].startswith("new row 1: ")
    assert causes[1].details[0].endswith("(line 52).")
    for cause in [*causes, causes[0]]:
        cause.repair()
        repairs.update()
    assert (repairs.list_causes(), download_rows(workspace)) == ([], clean_rows[:100])


def test_absent_and_extra_columns_are_no_faults(shop_model, clean_rows, tmp_path):
    (path := tmp_path / "a.csv").write_text("city,visits\n" + "".join(f"{row[2]},{row[0]}\n" for row in clean_rows))
    source = FileSource(path, path.name)
    repairs = Workspace(tmp_path, ModelConfig(), shop_model, source=source, table=source.read_table()).active.repairs
    repairs.update()
    assert repairs.list_causes() == []


def test_typed_value_changes_only_by_its_own_repair(review_rows, clean_rows):
    rows = [list(row) for row in clean_rows[:100]]
    rows[20][2] = "Nanttes"
    workspace, repairs = review_rows(rows)
    workspace.sheet.edit_cell(5, "total", "9999")
    repairs.update()
    assert repairs.get((5, "total")).repair_probability > 0.9
    assert repairs.list_repairable_cells(min_probability=0) == [(20, "city")]
    repairs.resolve_finding((5, "total"), clean_rows[5][7])
    assert download_rows(workspace) == rows


def test_explanations_and_counts_use_the_decimal_mark_of_the_file(review_rows, clean_rows):
    workspace, _ = review_rows([[*clean_rows[0][:4], "Mug", "7,25", "1", "?", "no", ""], *clean_rows[1:50]])
    (fills := workspace.active.fills).update()
    assert fills.explain_cell((0, "total")).startswith("total is predicted to be 7,25")
    assert workspace.sheet.numbers.format_count(10_635, "row") == "10635 rows"


@pytest.mark.parametrize(
    ("text", "has_cell_values", "expected"),
    [
        ("±10,635 or ±1.125, in 4,981 of 4,990 rows.", False, "±10.635 or ±1,125, in 4.981 of 4.990 rows."),
        ('PM 2.5 is 0.5, for "v 1.5" on 01.02.2025', False, 'PM 2.5 is 0,5, for "v 1.5" on 01.02.2025'),
        (
            "1,125 to 1.250 or 1.250,5; 0.19 x net in 1,125 rows",
            True,
            "1,125 to 1.250 or 1.250,5; 0,19 x net in 1.125 rows",
        ),
    ],
)
def test_plain_numbers_in_a_text_are_localized(text, has_cell_values, expected):
    assert NumberStyle(",", ".", ["PM 2.5"]).localize_text(text, has_cell_values=has_cell_values) == expected


def test_shifted_row_with_a_typed_value_is_moved_only_by_its_own_button(review_rows, clean_rows):
    rows = [[text.replace(",", ".") for text in row] for row in clean_rows[:100]]
    first, second = [index for index, row in enumerate(rows) if not row[-1]][:2]
    for index in (first, second):
        rows[index] = [*rows[index][:2], "", *rows[index][2:-1]]
    workspace, repairs = review_rows(rows)
    workspace.sheet.edit_cell(first, "order", "SO-2000")
    for label in ("Move 1 row back", f"Move line {first + 2} back"):
        repairs.update()
        [cause] = repairs.list_causes()
        assert (cause.repair_label, workspace.sheet.get_text(first, "city")) == (label, "")
        cause.repair()
