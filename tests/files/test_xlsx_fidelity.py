"""Workbooks from other writers, and what must survive or follow a change."""

import datetime as dt
import io
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.formatting.rule import FormulaRule
from openpyxl.styles import Font
from openpyxl.workbook.defined_name import DefinedName
from openpyxl.worksheet.datavalidation import DataValidation
from openpyxl.worksheet.formula import ArrayFormula
from openpyxl.worksheet.table import Table as ExcelTable

from itp import InputError
from itp.estimators.model_selection import make_labelled_dataset
from itp.files import read_table, write_frame

SHEET = "xl/worksheets/sheet1.xml"
ORDERS = [["item", "count", "price"], ["pen", 2, 1.5], ["ink", "?", 2.5], ["pad", 4, 3.5]]


def build_workbook(rows, merged=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged:
        workbook.active.merge_cells(cell_range)
    return workbook


def read_parts(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def serialize_workbook(workbook, *replacements, extra_parts=None):
    """Save the workbook, and apply each (pattern, replacement) to the names and contents of its parts."""
    workbook.save(original := io.BytesIO())
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, xml in (read_parts(original.getvalue()) | (extra_parts or {})).items():
            for pattern, replacement in replacements:
                name, xml = re.sub(pattern, replacement, name), re.sub(pattern, replacement, xml)
            archive.writestr(name, xml)
    return buffer.getvalue()


def load_workbook(data, **options):
    return openpyxl.load_workbook(io.BytesIO(data), **options)


MACRO_DEFAULT = '<Default Extension="bin" ContentType="application/vnd.ms-excel.sheet.binary.macroEnabled.main"/>'
SHEETJS = ("</Types>", MACRO_DEFAULT + "</Types>")
MACROS = (r"openxmlformats-officedocument\.spreadsheetml\.sheet\.main", "ms-excel.sheet.macroEnabled.main")
CACHED_RESULTS = (r"</f><v ?/>|</f><v></v>", "</f><v>77</v>")


@pytest.mark.parametrize(
    ("replacements", "input_name", "output_name"),
    [
        ([SHEETJS], "in.xlsx", "out.xlsx"),
        ([SHEETJS], "in.download", "out.xlsx"),
        ([MACROS], "in.xlsx", "out.XLSX"),
        ([], "in.xlsm", "out.xlsm"),
        ([], "in.xls", "out.xls"),
        ([], "in.csv", "out.csv"),
    ],
)
def test_the_same_extension_keeps_other_sheets(read_content, write_to_bytes, replacements, input_name, output_name):
    workbook = build_workbook(ORDERS)
    workbook.create_sheet("Notes")["A1"] = "=1+1"
    table = read_content(serialize_workbook(workbook, *replacements), input_name)
    output = load_workbook(write_to_bytes(table, table.frame.fillna(3), output_name))
    assert (output.active["B3"].value, output["Notes"]["A1"].value) == (3, "=1+1")


def test_cells_merged_down_are_read_in_every_row_and_stay_merged(read_content, write_to_bytes):
    rows = [["Sales by region"], ["region", "store", "sales"], ["north", "a", 1], [None, "b", "?"], ["south", "c", 3]]
    rows += [[None, "d", 4], [], ["Source: the tills"]]
    merged = ["A1:C1", "A3:A4", "A5:A6", "A8:C9"]
    table = read_content(serialize_workbook(build_workbook(rows, merged)), "in.xlsx")
    assert table.frame["region"].tolist() == ["north", "north", "south", "south"]
    data = write_to_bytes(table, table.frame.fillna(2).assign(region="east"), "out.xlsx")
    assert sorted(map(str, load_workbook(data).active.merged_cells.ranges)) == merged
    assert list(load_workbook(data, read_only=True).active.values)[2:4] == [("north", "a", 1), (None, "b", 2)]


def test_merges_that_only_enlarge_cells_add_no_rows_or_columns(read_content, write_to_bytes):
    rows = [["item", None, "count"], [], ["pen", None, 2], [], ["ink", None, 3], []]
    merged = [f"{left}{row}:{right}{row + 1}" for row in (1, 3, 5) for left, right in ("AB", "CD")]
    table = read_content(serialize_workbook(build_workbook(rows, merged)), "in.xlsx")
    assert table.frame.to_dict("list") == {"item": ["pen", "ink"], "count": [2, 3]}
    assert load_workbook(write_to_bytes(table, table.frame.assign(new=[5, 6]), "out.xlsx")).active["E3"].value == 5


def test_a_number_merged_across_a_data_row_is_not_duplicated(read_content):
    rows = [["item", "a", "b"], ["pen", 1, 2], ["ink", 9], ["pad", 3, 4]]
    assert read_content(serialize_workbook(build_workbook(rows, ["B3:C3"])), "in.xlsx").frame["b"].isna().tolist() == [
        0,
        1,
        0,
    ]


def test_merged_group_headers_name_their_columns(read_content):
    rows = [["Report"], ["store", "online", None, 2024], [None, "units", "revenue", "units", "revenue"]]
    rows += [[f"s{n}", n, 2 * n, 3 * n, 5 * n] for n in range(8)]
    table = read_content(serialize_workbook(build_workbook(rows, ["A1:E1", "A2:A3", "B2:C2", "D2:E2"])), "in.xlsx")
    groups = [f"{group} - {name}" for group in ("online", 2024) for name in ("units", "revenue")]
    assert (list(table.frame), len(table)) == (["store", *groups], 8)


def test_a_filled_cell_takes_only_the_number_format_of_its_column(read_content, write_to_bytes):
    workbook = build_workbook([["item", "price"], ["a", 1.5], ["b"], ["c", 2.5], ["d", 3.5], ["e"]])
    sheet = workbook.active
    sheet["B2"].number_format = sheet["B5"].number_format = "0.00"
    sheet["B4"].font, sheet["B4"].number_format = Font(bold=True), "0%"
    sheet.row_dimensions[6].font = Font(italic=True)
    table = read_content(serialize_workbook(workbook), "in.xlsx")
    appended = pd.DataFrame({"item": ["f"], "price": [1.0]})
    sheet = load_workbook(write_to_bytes(table, table.frame.fillna(2), "out.xlsx", appended=appended)).active
    styles = [
        (cell.number_format, bool(cell.font.b), bool(cell.font.i)) for cell in (sheet[f"B{n}"] for n in (3, 6, 7))
    ]
    assert styles == [("0.00", False, False), ("0.00", False, True), ("0.00", False, False)]


def test_filters_and_rules_follow_new_rows_and_columns(read_content, write_to_bytes):
    workbook = build_workbook(ORDERS)
    sheet = workbook.active
    sheet.auto_filter.ref, sheet.print_area = "A1:C4", "A1:C4"
    sheet.add_data_validation(DataValidation(type="whole", formula1="0", formula2="9", sqref="B2:B4 A2"))
    for cell_range in ("A2:C4", "A1:C1", "C2:C99"):
        sheet.conditional_formatting.add(cell_range, FormulaRule(["$B2>3"]))
    extension = (
        '<extLst xmlns:x14="urn:x14" xmlns:xm="urn:xm"><ext uri="rules"><x14:dataValidations><x14:dataValidation>'
        "<xm:sqref>A2:A4</xm:sqref></x14:dataValidation></x14:dataValidations></ext></extLst></worksheet>"
    )
    table = read_content(serialize_workbook(workbook, ("</worksheet>", extension)), "in.xlsx")
    frame = table.frame.assign(shop="x")[["shop", "item", "count", "price"]]
    data = write_to_bytes(table, frame, "out.xlsx", appended=frame[:2])
    xml, names = read_parts(data)[SHEET], read_parts(data)["xl/workbook.xml"]
    assert re.findall(r'(?:sqref="|<xm:sqref>|autoFilter ref=")([^"<]+)', xml[xml.rindex("sheetData") :]) == [
        "A1:D6",
        "A2:D6",
        "A1:D1",
        "C2:C99",
        "A2 B2:B6",
        "A2:A6",
    ]
    assert names.count("!$A$1:$D$6<") == 2


def test_a_new_column_does_not_move_the_source_of_another_sheets_validation(read_content, write_to_bytes):
    workbook = build_workbook(ORDERS)
    workbook.create_sheet("Form").add_data_validation(
        DataValidation(type="list", formula1="Sheet!$A$2:$A$4", sqref="A1")
    )
    table = read_content(serialize_workbook(workbook), "in.xlsx")
    sheet = load_workbook(write_to_bytes(table, table.frame.assign(shop="x").iloc[:, ::-1], "out.xlsx")).active
    assert [cell.value for cell in sheet[1]] == ["item", "count", "price", "shop"]


def test_an_excel_table_takes_a_new_column(read_content, write_to_bytes):
    workbook = build_workbook(ORDERS)
    workbook.active.add_table(ExcelTable(displayName="Orders", ref="A1:C4"))
    table = read_content(serialize_workbook(workbook), "in.xlsx")
    sheet = load_workbook(write_to_bytes(table, table.frame.assign(**{"P&L's": 1}), "out.xlsx")).active
    excel_table = sheet.tables["Orders"]
    assert (excel_table.ref, excel_table.autoFilter.ref) == ("A1:D4", "A1:D4")
    assert excel_table.column_names == [cell.value for cell in sheet[1]] == ["item", "count", "price", "P&L's"]


def test_a_new_column_does_not_displace_uncalculated_formulas(read_content, write_to_bytes):
    table = read_content(
        serialize_workbook(build_workbook([["a", "b"], [1, 2, "=A2+B2"], [3, 4, "=A3+B3"]])), "in.xlsx"
    )
    sheet = load_workbook(write_to_bytes(table, table.frame.assign(new=[5, 6]), "out.xlsx")).active
    assert [cell.value for cell in sheet[2]] == [1, 2, "=A2+B2", 5]


def test_escapes_in_shared_strings_are_decoded(read_content):
    strings = [
        "<t>a_x005F_x0041_b</t>",
        "<t>x005F_ c_x000D_d</t>",
        "<t>_xD83D__xDE00_</t>",
        "<r><t>東</t></r><r><t>京</t></r><rPh><t>トウキョウ</t></rPh>",
    ]
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    part = f'<sst xmlns="{namespace}">{"".join(f"<si>{text}</si>" for text in strings)}</sst>'
    link_type = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/sharedStrings"
    data = serialize_workbook(
        build_workbook([["text"], [0], [1], [2], [3]]),
        ('t="n"', 't="s"'),
        ("</Relationships>", f'<Relationship Id="s" Type="{link_type}" Target="strings.xml"/></Relationships>'),
        extra_parts={"xl/strings.xml": part},
    )
    assert read_content(data, "in.xlsx").frame["text"].tolist() == ["a_x0041_b", "x005F_ c\rd", "\U0001f600", "東京"]


def test_any_text_survives_a_round_trip(read_content, tmp_path):
    rng, fragments = np.random.default_rng(0), ["_", "_x0041", "_x005F_", "x005F_", "\x01", "\r", "\n", "<&"]
    frame = pd.DataFrame({"_x0041_": [f"a{''.join(rng.choice(fragments, 4))}z" for _ in range(200)], "n": range(200)})
    write_frame(frame, tmp_path / "new.xlsx")
    table = read_table(tmp_path / "new.xlsx")
    pd.testing.assert_frame_equal(table.frame, frame)
    reversed_frame = frame[::-1].reset_index(drop=True)
    table.write(reversed_frame, tmp_path / "patched.xlsx")
    pd.testing.assert_frame_equal(read_table(tmp_path / "patched.xlsx").frame, reversed_frame)


@pytest.mark.parametrize("format_id", [27, 31, 36, 55, 58, 81])
def test_the_built_in_date_formats_of_other_locales(read_content, write_to_bytes, format_id):
    workbook = build_workbook([["n", "day"], [1, 45304], [2], [3, 45306]])
    workbook.active["B2"].number_format = workbook.active["B4"].number_format = "0.00"
    table = read_content(serialize_workbook(workbook, ('numFmtId="2"', f'numFmtId="{format_id}"')), "in.xlsx")
    frame = table.frame.fillna(pd.Timestamp("2024-01-14"))
    assert frame["day"].tolist() == list(pd.date_range("2024-01-13", periods=3))
    assert read_content(write_to_bytes(table, frame, "out.xlsx"), "again.xlsx").frame.equals(frame)


STRICT = [
    (r"schemas\.openxmlformats\.org/spreadsheetml/2006/main", "purl.oclc.org/ooxml/spreadsheetml/main"),
    (r"schemas\.openxmlformats\.org/officeDocument/2006/", "purl.oclc.org/ooxml/officeDocument/"),
    ("T09:30:00", "T09:29:59.9999999790452"),
]


@pytest.mark.parametrize("replacements", [STRICT, [(r"workbook\.xml", "book2.xml")]], ids=["strict", "renamed"])
def test_other_packages_are_read_and_written_back(read_content, tmp_path, replacements):
    rows = [["at", "count"], [dt.datetime(2024, 1, 13, 9, 30), 1], ["?", 2], [None, "=SUM(B2:B3)"]]
    workbook = build_workbook(rows)
    workbook.iso_dates = True
    data = serialize_workbook(workbook, CACHED_RESULTS, *replacements)
    table = read_content(data, "in.xlsx")
    table.write(table.frame.fillna(pd.Timestamp("2024-02-01")), tmp_path / "out.xlsx", appended=table.frame[:1])
    assert read_table(tmp_path / "out.xlsx").frame["at"][:2].tolist() == [rows[1][0], pd.Timestamp("2024-02-01")]
    assert read_table(tmp_path / "out.xlsx").frame["at"][2] == rows[1][0]
    before, after = (
        set(re.findall(r'xmlns(?::\w+)?="([^"]+)', "".join(read_parts(item).values())))
        for item in (data, (tmp_path / "out.xlsx").read_bytes())
    )
    assert before == after


def test_another_office_document_is_refused(read_content):
    with pytest.raises(InputError, match=r"not an \.xlsx workbook"):
        read_content(serialize_workbook(build_workbook(ORDERS), (r"<(/?)workbook\b", r"<\1document")), "in.xlsx")


# Whether each formula on the second sheet depends on B3 of the first.
IS_STALE = {
    "='My data'!B3": True,
    "='My data'!B2+'my DATA'!$C$3": False,
    "=A1*2": True,
    "=A2*2": False,
    "=SUM(A3:A4)": True,
    "=SUM('My data'!B:B)": True,
    "=SUM('My data'!C:C)": False,
    "=SUM('My data'!3:3)": True,
    "=SUM('My data'!B4:B400)": False,
    "=SUM('My data:Report'!B3)": True,
    "=[1]Other!B3&\"'My data'!B3\"&LOG10(5)": False,
    "=SUM(Counts)": True,
    "=Alias": True,
    "=Rate+Cycle": False,
    "=SUM(Orders[count])": True,
    "=SUM(Orders[[#Data],[price]])": False,
    "=SUM(Orders[[item]:[price]])": True,
    "=ROWS(Orders)": True,
    '=INDIRECT("x")': True,
    "=OFFSET('My data'!A1,2,1)": True,
    "=D2": True,
    "=TODAY()": False,
}


def test_only_results_that_depend_on_a_changed_cell_are_removed(read_content, write_to_bytes):
    workbook = build_workbook(ORDERS)
    workbook.active.title = "My data"
    workbook.active.add_table(ExcelTable(displayName="Orders", ref="A1:C4"))
    names = {"Counts": "'My data'!$B$2:$B$4", "Alias": "MAX(Counts)", "Rate": "'My data'!$C$2", "Cycle": "Cycle+1"}
    for name, definition in names.items():
        workbook.defined_names[name] = DefinedName(name, attr_text=definition)
    report = workbook.create_sheet("Report")
    for formula in IS_STALE:
        report.append([formula])
    report["D1"], report["D2"] = ArrayFormula("D1:D2", "='My data'!B2:B3"), 77
    table = read_content(serialize_workbook(workbook, CACHED_RESULTS), "in.xlsx", sheet=1)
    data = write_to_bytes(table, table.frame.fillna(3), "out.xlsx")
    assert [cell.value for cell in load_workbook(data)["Report"]["A"]] == list(IS_STALE)
    results = load_workbook(data, data_only=True)["Report"]
    assert {formula: cell.value is None for formula, cell in zip(IS_STALE, results["A"], strict=True)} == IS_STALE
    assert (results["D1"].value, results["D2"].value) == (None, None)


def test_a_shared_running_total_is_stale_from_the_changed_row_on(read_content, write_to_bytes):
    workbook = build_workbook([["amount", "balance"], *(["?" if n == 20 else n, "=1"] for n in range(30))])
    first = ('(r="B2">)<f>1</f>', r'\1<f t="shared" ref="B2:B31" si="0">SUM(A$2:A2)</f>')
    table = read_content(
        serialize_workbook(workbook, CACHED_RESULTS, first, ("<f>1</f>", '<f t="shared" si="0"/>')), "in.xlsx"
    )
    output = read_content(write_to_bytes(table, table.frame.fillna(20), "out.xlsx"), "again.xlsx")
    assert output.frame["balance"].isna().tolist() == output.void["balance"].tolist() == [n >= 20 for n in range(30)]


def test_a_classifier_learns_nothing_from_a_formula_that_read_a_gap(read_content):
    rows = [[None if n % 10 == 5 else n % 4, f"=A{n + 2}*2", f"=A{n + 2}>1", n % 2] for n in range(30)]
    workbook = build_workbook([["count", "total", "large", "label"], *rows])
    table = read_content(
        serialize_workbook(workbook, CACHED_RESULTS, (r"(A\d*[02468]&gt;1</f><v>)77", r"\g<1>78")), "in.xlsx"
    )
    assert make_labelled_dataset(table, "label", None, {}, {}).frame["total"].eq("?").tolist() == [
        n % 10 == 5 for n in range(30)
    ]
    assert make_labelled_dataset(table, "large", None, {}, {}).unlabelled_count == 3
