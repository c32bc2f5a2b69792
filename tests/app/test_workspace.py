"""The page's state and logic, without a browser."""

import datetime as dt
import io
import random
import re
import threading
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest

import itp
from itp.app.page.state.export import list_changes, write_changes, write_sheets
from itp.app.page.state.forms import Draft
from itp.app.page.state.grid import GridQuery
from itp.app.page.state.repairs import RepairProposals
from itp.app.page.state.source import FileSource, strip_cli_hints
from itp.app.page.state.workspace import Workspace
from itp.config import ModelConfig


def open_workspace(path, model=None, **settings):
    workspace, source = (
        Workspace(path.parent, ModelConfig(**{"effort": "quick"} | settings), model),
        FileSource(path, path.name),
    )
    workspace.open_table(source, source.read_table())
    return workspace


def export_bytes(workspace):
    write_sheets(workspace.document.edited_sheets or [workspace.sheet], path := workspace.make_temp_path())
    return path.read_bytes()


def wait_for_task(workspace):
    workspace.task.wait()
    assert not workspace.is_busy
    return workspace


def get_suggestions(workspace, focus, typed="", **completed):
    return workspace.active.new_row_form.suggest_fields(Draft(completed | {focus: typed}, set(completed), focus))


def query_grid(workspace, **query):
    return workspace.active.grid.get_rows(GridQuery(**query), 0, 1000)["rows"]


@pytest.fixture
def workspace(shop_bytes, shop_model, tmp_path):
    (tmp_path / "shop.csv").write_bytes(shop_bytes())
    return open_workspace(tmp_path / "shop.csv", shop_model)


@pytest.fixture
def make_workspace(tmp_path):
    def open_text(text):
        (tmp_path / "small.csv").write_text(text)
        return open_workspace(tmp_path / "small.csv")

    return open_text


def test_only_accepted_proposals_are_exported(workspace, shop_bytes):
    workspace.active.fills.update()
    assert sorted(workspace.active.fills.list_cells()) == [(3, "region"), (5, "region"), (8, "total"), (9, "total")]
    assert "total is predicted to be" in workspace.active.fills.explain_cell((8, "total"))
    assert export_bytes(workspace) == shop_bytes()
    workspace.active.fills.accept_cells([(8, "total")])
    workspace.active.fills.dismiss_cell((5, "region"))
    workspace.active.fills.accept_cells(workspace.active.fills.list_cells("region"))
    assert export_bytes(workspace) == shop_bytes(restored_cells=[(8, 7), (3, 3)])
    assert [(item.position, item.old, item.how) for item in list_changes(workspace.document.edited_sheets)] == [
        ("line 6", "", "filled"),
        ("line 11", "?", "filled"),
    ]


def test_training_input_excludes_accepted_fills_and_includes_edits(workspace):
    workspace.active.fills.update()
    workspace.sheet.edit_cell(5, "region", "East")
    workspace.active.fills.accept_cells(workspace.active.fills.list_cells())
    assert np.argwhere(workspace.sheet.build_training_input().marked).tolist() == [[3, 3], [8, 7], [9, 7]]


def test_proposal_is_updated_after_row_edit(workspace):
    workspace.active.fills.update()
    workspace.sheet.edit_cell(8, "quantity", "2")
    workspace.sheet.edit_cell(40, "region", "?")
    workspace.sheet.edit_cell(50, "order", "?")
    workspace.active.fills.update()
    assert workspace.active.fills.get((8, "total")).value == 2 * workspace.sheet.frame["price"][8]
    assert workspace.active.fills.get((50, "order")).value == "SO-1050"
    assert workspace.active.fills.get((40, "region")).value == workspace.sheet.frame["region"][40]


def test_findings_can_be_accepted_edited_dismissed_and_undone(workspace, shop_bytes):
    repairs = workspace.active.repairs
    repairs.update()
    findings = repairs.list_findings()
    assert {(20, "city"), (30, "total")} <= {cell for cell, _ in findings}
    assert [item.probability for _, item in findings] == sorted(
        (item.probability for _, item in findings), reverse=True
    )
    repairs.resolve_finding((20, "city"), "Nantes")
    repairs.resolve_finding((30, "total"), "9999,00")
    repairs.update()
    assert len(repairs) == len(findings) - 2
    assert export_bytes(workspace) == shop_bytes(restored_cells=[(20, 2)])
    workspace.sheet.undo_step()
    repairs.update()
    repairs.resolve_finding((30, "total"), "1,5")
    assert [(item.new, item.how) for item in list_changes(workspace.document.edited_sheets)] == [
        ("Nantes", "repaired"),
        ("1,50", "corrected"),
    ]
    workspace.sheet.edit_cell(40, "total", "77777")
    repairs.update()
    assert (repairs.get((30, "total")), repairs.get((40, "total")).repair.origin) == (None, "repaired")
    repairs.accept_cells([(40, "total")])
    assert workspace.sheet.change_count == 2


def test_random_edits_are_undoable_and_keep_findings_current(workspace, shop_bytes):
    rng, sheet, snapshots = random.Random(0), workspace.sheet, []
    workspace.active.fills.update()
    workspace.active.repairs.update()
    for _ in range(25):
        steps, before, row = len(sheet.history), export_bytes(workspace), rng.randrange(sheet.row_count)
        rng.choice(
            [
                lambda: workspace.active.fills.accept_cells(workspace.active.fills.list_cells()[:1]),
                lambda: workspace.active.fills.dismiss_cell((3, "region")),
                lambda: sheet.add_row({"city": "Lyon", "quantity": rng.randrange(9)}),
                lambda row=row: sheet.edit_cell(row, "total", rng.choice(["", "?", "1,125", "77"])),
                lambda row=row: sheet.edit_cell(row, "city", rng.choice(["", "?", "Lille", "a;b"])),
            ]
        )()
        snapshots += [before] * (len(sheet.history) - steps)
    workspace.active.repairs.update()
    recomputed = RepairProposals(sheet, workspace.active.model)
    recomputed.update()
    assert dict(recomputed.list_findings()).keys() == dict(workspace.active.repairs.list_findings()).keys()
    while sheet.undo_step():
        assert export_bytes(workspace) == snapshots.pop()
    assert export_bytes(workspace) == shop_bytes()
    assert not workspace.document.has_unsaved_work


def test_changes_are_unsaved_until_downloaded(workspace):
    workspace.sheet.edit_cell(0, "city", "Metz")
    assert workspace.document.has_unsaved_work
    workspace.sheet.mark_downloaded()
    workspace.active.repairs.dismiss_cell((1, "city"))
    assert not workspace.document.has_unsaved_work
    workspace.document.save_draft(workspace.active, "tab", Draft({"city": "Ly"}))
    assert workspace.document.has_unsaved_work


def test_prefix_filters_choices_and_completed_fields_condition_others(workspace):
    suggestions = get_suggestions(workspace, "city", "li")
    assert [item.text for item in suggestions["city"].choices] == ["Lille"]
    assert (suggestions["region"].choices[0].text, suggestions["region"].firm) == ("North", True)
    suggestions = get_suggestions(workspace, "reason", product="Mug", quantity="3", returned="no")
    assert suggestions["total"].choices[0].text == "21,75"
    assert (suggestions["reason"].choices[0].text, suggestions["reason"].firm) == ("", True)


def test_exact_match_is_not_autocompleted_further(workspace):
    assert get_suggestions(workspace, "product", "des")["product"].choices[0].text == "Desk lamp"
    assert get_suggestions(workspace, "product", "desk")["product"].choices[0].text == "Desk"
    quantity = get_suggestions(workspace, "quantity", "1")["quantity"]
    assert "12" in [item.text for item in quantity.choices]
    assert not quantity.firm


def test_low_confidence_suggestions_are_not_prefilled(workspace):
    suggestions = get_suggestions(workspace, "order")
    assert (suggestions["order"].choices[0].text, suggestions["order"].firm) == ("SO-1240", True)
    assert not suggestions["day"].firm
    assert suggestions["day"].choices[0].note.count("/2025") == 2


def test_improbable_and_unparsable_entries_get_warnings(workspace):
    def get_warnings(**texts):
        return workspace.active.new_row_form.verify_fields(Draft(texts, set(texts)))

    valid_row = {"city": "Lyon", "region": "East", "product": "Mug", "price": "7,25", "quantity": "2", "total": "14,5"}
    assert get_warnings(**valid_row) == {}
    assert get_warnings(**valid_row | {"total": "145"})["total"].repair == "14,50"
    assert "region" in get_warnings(city="Lyon", region="West") or "city" in get_warnings(city="Lyon", region="West")
    assert "not a date like 31/01/2025" in get_warnings(day="31/02/2025")["day"].reason
    assert get_suggestions(workspace, "total", day="soon", price="dear")["total"].choices


def test_added_rows_are_written_in_file_notation(workspace, shop_bytes):
    workspace.active.new_row_form.add_row(
        Draft({"order": "=1+1", "day": "2025-03-04", "price": "7,125", "quantity": "1,5", "total": "lots"})
    )
    workspace.sheet.remove_row(workspace.active.new_row_form.add_row(Draft({"city": "Lyon"})))
    workspace.active.new_row_form.add_row(Draft({"city": " Sète ", "day": "4/3/2025", "price": "7.5", "total": "?"}))
    appended_lines = ["'=1+1;04/03/2025;;;;7,125;1,5;lots;;", ";04/03/2025;Sète;;;7,50;;?;;"]
    assert export_bytes(workspace) == shop_bytes(appended_lines=appended_lines)
    assert [row["name"] for row in query_grid(workspace, row_filter="changed")] == ["new 1", "new 3"]
    with pytest.raises(itp.InputError, match="empty"):
        workspace.active.new_row_form.add_row(Draft({"city": " "}))


def test_model_without_table_exports_new_rows(shop_model, tmp_path):
    workspace = Workspace(tmp_path, ModelConfig(), shop_model)
    assert get_suggestions(workspace, "total", price="7.25", quantity="2")["total"].choices[0].text == "14.5"
    workspace.active.new_row_form.add_row(Draft({"order": "007", "price": "7.25"}))
    assert export_bytes(workspace).decode().splitlines()[1] == "007,,,,,7.25,,,,"


def test_workbook_keeps_formulas_and_gets_typed_cells(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["day", "size", "double"])
    for row in range(2, 8):
        workbook.active.append([dt.date(2025, 1, row), row, f"=B{row}*2"])
    workbook.save(tmp_path / "book.xlsx")
    workspace = open_workspace(tmp_path / "book.xlsx")
    with pytest.raises(itp.InputError, match="C2 is a formula"):
        workspace.sheet.edit_cell(0, "double", "5")
    with pytest.raises(itp.InputError, match="not a date"):
        workspace.sheet.edit_cell(0, "day", "2025-01-01 10:30")
    workspace.sheet.edit_cell(0, "size", "2.75")
    workspace.sheet.add_row({"day": workspace.sheet.get_converter("day").parse_text("2025-02-01"), "size": "=1+1"})
    (tmp_path / "out.xlsx").write_bytes(export_bytes(workspace))
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [cell.value for cell in sheet[2]] == [dt.datetime(2025, 1, 2), 2.75, "=B2*2"]
    assert [(cell.value, cell.data_type) for cell in sheet[8][:2]] == [(dt.datetime(2025, 2, 1), "d"), ("=1+1", "s")]


def test_parquet_keeps_dtypes_and_rejects_lossy_edits(tmp_path):
    frame = pd.DataFrame({"n": [1, 2], "on": [True, False], "at": pd.to_datetime(["2025-01-01"] * 2, utc=True)})
    frame.to_parquet(tmp_path / "a.parquet")
    workspace = open_workspace(tmp_path / "a.parquet")
    with pytest.raises(itp.InputError, match="whole number"):
        workspace.sheet.edit_cell(0, "n", "1.5")
    for name, text in {"n": "7", "on": "false", "at": "2025-05-06 07:08"}.items():
        workspace.sheet.edit_cell(0, name, text)
    (tmp_path / "b.parquet").write_bytes(export_bytes(workspace))
    frame.loc[0] = [7, False, pd.Timestamp("2025-05-06 07:08", tz="UTC")]
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "b.parquet"), frame)


def test_category_codes_keep_leading_zeros(make_workspace):
    workspace = make_workspace("zip,n\n" + "75001,1\n69002,2\n" * 10)
    workspace.override_column("zip", "category")
    workspace.sheet.edit_cell(0, "zip", "01000")
    assert export_bytes(workspace).splitlines()[1] == b"01000,1"


def test_ids_are_written_verbatim(make_workspace):
    workspace = make_workspace("part,n\n" + "".join(f"{n}.5,{n}\n" for n in range(20)))
    workspace.override_column("part", "id")
    for row, text in enumerate(["1.10", "12E3"]):
        workspace.sheet.edit_cell(row, "part", text)
    workspace.sheet.edit_cell(0, "n", "12345678901234567890123")
    assert export_bytes(workspace).splitlines()[1:3] == [b"1.10,12345678901234567890123", b"12E3,1"]
    assert len(query_grid(workspace, filters=(("part", ">007"),), sort="n")) == 20


def test_ambiguous_thousands_separator_follows_column_notation(make_workspace):
    sheet = make_workspace("plain;grouped\n1,5;1.200,5\n2,25;3.400,25\n").sheet
    assert [sheet.get_converter("grouped").parse_text(text) for text in ("12.125", "12,125")] == [12125, 12.125]
    with pytest.raises(itp.InputError, match="could be -12125 or -12,125"):
        sheet.edit_cell(0, "plain", "-12.125")


def test_no_op_edit_is_not_recorded(make_workspace):
    workspace = make_workspace("a;b\n7,50;1\nN/A;2\n-9,90;3\n1,25;4\n")
    workspace.sheet.edit_cell(0, "a", "7,5")
    workspace.sheet.edit_cell(1, "a", "")
    assert workspace.sheet.history == []
    workspace.override_column("a", missing=["-9,9"])
    assert workspace.active.column_summaries[0]["marked"] == 1


def test_export_includes_changes_to_every_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    for sheet in (workbook.active, workbook.create_sheet("Second")):
        for row in (["a", "b"], [1, 2], [3, 4]):
            sheet.append(row)
    workbook.save(tmp_path / "book.xlsx")
    workspace = open_workspace(tmp_path / "book.xlsx")
    workspace.sheet.edit_cell(0, "a", "7")
    for _ in range(2):  # the second iteration only reloads the sheet
        other = replace(workspace.active.source, options={"sheet": "Second"})
        workspace.open_table(other, other.read_table())
        assert workspace.document.has_unsaved_work
    workspace.sheet.edit_cell(1, "b", "8")
    workbook = openpyxl.load_workbook(io.BytesIO(export_bytes(workspace)))
    assert [list(sheet.values)[1:] for sheet in workbook] == [[(7, 2), (3, 4)], [(1, 2), (3, 8)]]
    assert [item.position for item in list_changes(workspace.document.edited_sheets)] == ["Sheet!A2", "Second!B3"]


def test_change_list_escapes_formulas(make_workspace):
    workspace = make_workspace("name,n\n=1+1,1\nb,2\nc,3\n")
    workspace.sheet.edit_cell(0, "name", "@SUM(A1)")
    write_changes([workspace.sheet], path := workspace.make_temp_path(".csv"))
    assert path.read_text().splitlines() == ["position,column,old,new,how", "line 2,name,'=1+1,'@SUM(A1),edited"]


def test_filter_and_sort_use_displayed_values(workspace):
    frame = workspace.sheet.frame
    assert [row["row"] for row in query_grid(workspace, filters=(("total", "?"),))] == [8, 9]
    assert len(query_grid(workspace, filters=(("product", "DESK"),))) == frame["product"].str.startswith("Desk").sum()
    assert len(query_grid(workspace, filters=(("product", "=desk"),))) == (frame["product"] == "Desk").sum()
    expected = (frame["price"] > 34.5) & (frame["day"] <= "2025-06-01")
    assert len(query_grid(workspace, filters=(("price", ">34,5"), ("day", "<=01/06/2025")))) == expected.sum()
    workspace.active.fills.update()
    assert query_grid(workspace, filters=(("region", "="),)) == []
    assert [row["states"][7] for row in query_grid(workspace, row_filter="proposed", column="total")] == ["p", "p"]
    workspace.sheet.edit_cell(7, "total", "-1")
    workspace.active.new_row_form.add_row(Draft({"total": "lots", "day": "soon"}))
    order = [row["row"] for row in query_grid(workspace, sort="total")]
    assert (order[0], order[-2], order[-1]) == (7, 30, 240)
    assert query_grid(workspace, sort="day", descending=True)[0]["texts"][1] == f"{frame['day'].max():%d/%m/%Y}"
    assert workspace.active.grid.get_rows(GridQuery(), 238, 300)["total"] == 241


@pytest.mark.parametrize("source", ["table", "model"])
def test_recovered_column_is_inserted_at_original_index(source, shop_file, shop_model, clean_rows, make_workspace):
    rows = clean_rows[40:50]
    workspace = make_workspace("city,product,extra\n" + "".join(f"{row[2]},{row[4]},1\n" for row in rows))
    before, reference = export_bytes(workspace), itp.read_table(shop_file)
    workspace.start_recovery(shop_model if source == "model" else reference)
    wait_for_task(workspace).active.fills.update()
    assert export_bytes(workspace) == before
    assert "day" in workspace.notices[0]
    workspace.active.fills.accept_cells(workspace.active.fills.list_cells("region"))
    assert export_bytes(workspace).decode().splitlines() == [
        "city,region,product,extra",
        *(f"{row[2]},{row[3]},{row[4]},1" for row in rows),
    ]


def test_saved_model_is_ignored_for_incompatible_table(shop_model, tmp_path):
    (tmp_path / "other.csv").write_text("town,region\nLyon,East\nLille,North\n")
    workspace = open_workspace(tmp_path / "other.csv", shop_model)
    assert workspace.active.model is None
    assert "not used" in workspace.notices[0]
    assert "--" not in workspace.notices[0]


def test_column_override_resets_model_unless_invalid(workspace):
    with pytest.raises(itp.InputError, match="city"):
        workspace.override_column("city", "number")
    assert workspace.active.model
    workspace.override_column("quantity", missing=["12"])
    assert workspace.active.model is None
    assert workspace.active.column_summaries[6]["marked"] == (workspace.sheet.frame["quantity"] == 12).sum()


def test_cancelled_fit_leaves_no_model(shop_file):
    workspace = open_workspace(shop_file)
    workspace.fit_model()
    with pytest.raises(itp.InputError, match="under way"):
        workspace.fit_model()
    workspace.cancel_task()
    assert wait_for_task(workspace).active.model is None
    assert workspace.task.fraction_done is None or workspace.task.fraction_done < 1
    assert workspace.notices == []


def test_task_result_is_discarded_after_cancel(workspace):
    release, results = threading.Event(), []
    workspace.start_task("Waiting", lambda progress: release.wait(), results.append)
    workspace.cancel_task()
    release.set()
    wait_for_task(workspace)
    assert results == []


def test_single_row_is_classified_with_contributions(workspace):
    workspace.fit_classifier("region", "table")
    form = wait_for_task(workspace).active.classify_form
    form.texts |= {"city": "lille", "price": "dear"}
    prediction = form.predict_case()
    assert prediction.probabilities[0][0] == "North"
    assert prediction.contributions[0].column == "city"
    assert prediction.contributions[0].contribution > 0.3
    assert {bar.feature: bar.value for bar in prediction.bars}["city=Lille"] == 1
    assert "not a number" in form.get_field_error("price")

    classifier_workspace = Workspace(workspace.temp_directory, ModelConfig(), classifier=form.classifier)
    classifier_workspace.active.classify_form.texts["city"] = "Nantes"
    assert (
        classifier_workspace.screen,
        classifier_workspace.active.classify_form.predict_case().probabilities[0][0],
        classifier_workspace.active.classify_form.predict_case().bars,
    ) == ("Classify", "West", [])
    classifier_workspace.open_table(workspace.active.source, workspace.sheet.table)
    assert classifier_workspace.active.classify_form.predict_case().bars
    workspace.override_column("quantity", "category")
    assert workspace.active.classify_form is None


def test_error_messages_omit_cli_hints(tmp_path):
    (tmp_path / "x.csv").write_text("day,n\n01/02/2024,1\n03/04/2024,2\n")
    with pytest.raises(itp.InputError) as error_info:
        FileSource(tmp_path / "x.csv", "mine.csv").read_table()
    expected = "Cannot read mine.csv: Column 'day': '01/02/2024' could have the day or the month first."
    assert strip_cli_hints(error_info.value) == expected


def test_saved_model_sets_the_kinds_and_missing_codes(tmp_path):
    frame = pd.DataFrame({"Floor": [1, 2, 3] * 10, "Rent": [500.5, 0, 700.25] * 10})
    model = itp.TableModel(effort="quick", kinds={"Floor": "category"}, missing={"Rent": 0}).fit(frame)
    model.save(tmp_path / "rents.itp")
    frame.rename(columns=str.lower).to_csv(tmp_path / "rents.csv", index=False)
    state = open_workspace(tmp_path / "rents.csv", itp.load(tmp_path / "rents.itp")).active
    assert [(item["kind"], item["marked"]) for item in state.column_summaries] == [("category", 0), ("number", 10)]
    assert (state.kinds, state.missing) == ({"floor": "category"}, {"rent": [0]})


def test_series_is_predicted_from_adjacent_rows_after_an_edit_and_plotted(tmp_path):
    levels = np.random.default_rng(0).normal(size=200).cumsum().round(1)
    frame = pd.DataFrame({"day": pd.date_range("2025-01-01", periods=200), "<b>level": levels})
    frame.to_csv(tmp_path / "levels.csv", index=False)
    workspace = open_workspace(tmp_path / "levels.csv", itp.TableModel(effort="quick").fit(frame))
    fills, sheet = workspace.active.fills, workspace.sheet
    fills.update()
    for row, text in ((99, "30"), (100, "?"), (101, "30"), (150, "?")):
        sheet.edit_cell(row, "<b>level", text)
        fills.update()
    assert fills.get((100, "<b>level")).value > levels[100] + 5
    fills.accept_cells([(150, "<b>level")])
    assert fills.stale_cell_count == 0
    fills.write_plots(path := tmp_path / "plots.html")
    assert "&lt;b&gt;level" in path.read_text()
    assert re.search(r'class="ranges c1" d="(M[^M]+){2}"', path.read_text())
