import datetime as dt
import io
import re
import zipfile

import openpyxl
import pandas as pd
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font
from openpyxl.utils.datetime import CALENDAR_MAC_1904
from openpyxl.worksheet.table import Table as ExcelTable

import itp
from itp import InputError
from itp.files import limits

SHEET = "xl/worksheets/sheet1.xml"


def build_workbook(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def serialize_workbook(workbook):
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def read_parts(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite_sheet_xml(data, change):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in read_parts(data).items():
            archive.writestr(name, change(content.decode()) if name == SHEET else content)
    return buffer.getvalue()


def load_first_sheet(data, **options):
    return openpyxl.load_workbook(io.BytesIO(data), **options).worksheets[0]


@pytest.fixture
def orders():
    workbook = build_workbook(
        [
            ["Orders"],
            [],
            ["item", "price", "day", "double", "note"],
            ["pen", 1.5, dt.date(2024, 1, 13), "=B4*2", "merged"],
            ["ink", "?", None, "=B5*2"],
            ["?", 2.25, dt.date(2024, 3, 1), "=B6*2", "x"],
            ["All", "=SUM(B4:B6)"],
        ]
    )
    sheet = workbook.active
    sheet.merge_cells("E4:E5")
    sheet["B4"].number_format = sheet["B6"].number_format = "0.00"
    sheet["B5"].font = Font(bold=True)
    chart = BarChart()
    chart.add_data(Reference(sheet, min_col=2, min_row=4, max_row=6))
    sheet.add_chart(chart, "H2")
    workbook.create_sheet("Notes")["A1"] = "kept"
    return rewrite_sheet_xml(
        serialize_workbook(workbook), lambda xml: re.sub(r"</f><v ?/>|</f><v></v>", "</f><v>3</v>", xml)
    )


def test_values_and_locked_cells_are_read(orders, read_content, write_to_bytes):
    table = read_content(orders, "in.xlsx")
    assert table.frame["double"].tolist()[:3] == [3, 3, 3]
    assert table.frame["day"][0] == pd.Timestamp("2024-01-13")
    assert table.totals.tolist() == [False, False, False, True]
    assert table.locked.sum().tolist() == [1, 1, 1, 4, 3]
    assert (table.address(1, "price"), table.written(1, "price")) == ("B5", "?")
    assert write_to_bytes(table, table.frame, "out.xlsx", unanswered=table.mask) == orders


def test_write_modifies_only_changed_cells(orders, read_content, write_to_bytes):
    table = read_content(orders, "in.xlsx")
    frame = table.frame.copy()
    frame.loc[1] = ["ink", 4.12345, pd.Timestamp("2024-02-02"), 99, "lost"]
    frame.loc[2, "item"], frame.loc[3, "price"] = "=A1 & <b>", 0
    data = write_to_bytes(table, frame, "out.xlsx", highlight=True)
    before, after = read_parts(orders), read_parts(data)
    assert {name for name in before if before[name] != after[name]} <= {SHEET, "xl/styles.xml", "xl/workbook.xml"}
    assert b'fullCalcOnLoad="1"' in after["xl/workbook.xml"]
    sheet = load_first_sheet(data)
    assert [cell.value for cell in sheet[5]] == ["ink", 4.12, dt.datetime(2024, 2, 2), "=B5*2", None]
    assert (sheet["B5"].font.b, sheet["B5"].number_format) == (True, "0.00")
    assert (sheet["A6"].value, sheet["A6"].data_type, sheet["B7"].value) == ("=A1 & <b>", "s", "=SUM(B4:B6)")
    assert [cell.coordinate for row in sheet for cell in row if cell.fill.fill_type] == ["B5", "C5", "A6"]
    assert [cell.value for cell in load_first_sheet(data, data_only=True)["D"][3:6]] == [3, None, 3]


def test_new_column_is_inserted_or_appended_when_cells_cannot_move(orders, read_content, write_to_bytes):
    table = read_content(serialize_workbook(build_workbook([["a", "b"], [1, "x"], [2, "y"]])), "in.xlsx")
    frame = table.frame.copy()
    frame.insert(1, "new", pd.to_datetime(["2024-01-13", None]))
    data = write_to_bytes(table, frame, "out.xlsx")
    assert list(load_first_sheet(data, read_only=True).values)[:2] == [
        ("a", "new", "b"),
        (1, dt.datetime(2024, 1, 13), "x"),
    ]
    table = read_content(orders, "in.xlsx")
    frame = table.frame.copy()
    frame.insert(1, "new", [1, 2, 3, 4])
    sheet = load_first_sheet(write_to_bytes(table, frame, "out.xlsx"))
    assert [cell.value for cell in sheet["F"]][2:] == ["new", 1, 2, 3, None]
    assert sheet["D4"].value == "=B4*2"


@pytest.mark.parametrize(
    "change",
    [
        lambda xml: xml,
        lambda xml: re.sub(r' r="\w+"', "", xml),
        lambda xml: re.sub(r"<(/?)(\w)", r"<\1x:\2", xml).replace("xmlns=", "xmlns:x="),
        lambda xml: re.sub(r'ref="[\w:]+"', 'ref="A1"', xml),
    ],
    ids=["plain", "no positions", "prefixed", "wrong extent"],
)
def test_cell_types_round_trip_in_xml_variants(change, read_content, write_to_bytes):
    workbook = build_workbook(
        [
            ["day", "at", "ok", "as text", "mixed", "zip"],
            [dt.datetime(2024, 1, 13, 9, 30), dt.time(7, 10), True, "1,50 €", 1.234, "00501"],
            [dt.datetime(2024, 1, 14), dt.time(8), False, "2,50 €", "2,5", 12345],
            ["?"] * 6,
        ]
    )
    workbook.epoch = CALENDAR_MAC_1904
    table = read_content(rewrite_sheet_xml(serialize_workbook(workbook), change), "in.xlsx")
    assert table.frame.loc[0].tolist() == [pd.Timestamp("2024-01-13 09:30"), "07:10:00", True, 1.5, 1.234, "00501"]
    assert table.frame["mixed"][1] == 2.5
    frame = table.frame.copy()
    frame.loc[2] = [pd.Timestamp("2024-02-01 10:00"), "09:15:00", True, 3, 4.5, "00777"]
    row = [cell.value for cell in load_first_sheet(write_to_bytes(table, frame, "out.xlsx"))[4]]
    assert row == [dt.datetime(2024, 2, 1, 10), dt.time(9, 15), True, "3,00 €", 4.5, "00777"]


def test_gap_in_single_column_creates_row(read_content, write_to_bytes):
    table = read_content(serialize_workbook(build_workbook([["a"], [1], [], [3]])), "in.xlsx")
    assert list(load_first_sheet(write_to_bytes(table, table.frame.fillna(2), "out.xlsx")).values) == [
        ("a",),
        (1,),
        (2,),
        (3,),
    ]


def test_text_numbers_follow_sheet_decimal_separator(read_content, write_to_bytes):
    table = read_content(
        serialize_workbook(build_workbook([["a", "b"], ["1,5", 3], ["2,5", "1.500"], ["3,5", 4], ["4,5", "?"]])),
        "in.xlsx",
    )
    assert table.frame["b"][1] == 1500
    assert load_first_sheet(write_to_bytes(table, table.frame.fillna(2500.2), "out.xlsx"))["B5"].value == 2500


def test_sheet_is_selected_by_name_index_or_default(read_content):
    workbook = build_workbook([["About"], ["Read me first"]])
    sheet = workbook.create_sheet("Data")
    for row in [["a", "b"], *[[n, n] for n in range(9)]]:
        sheet.append(row)
    data = serialize_workbook(workbook)
    tables = [read_content(data, "in.xlsx", sheet=name) for name in (None, "data", 2, "1")]
    assert list(map(len, tables)) == [9, 9, 9, 1]
    assert {table.sheet_name.lower() for table in tables[:3]} == {"data"}
    with pytest.raises(InputError, match=r"no sheet 'x'.*'Data'"):
        read_content(data, "in.xlsx", sheet="x")


def test_corrupt_empty_or_oversized_workbook_is_rejected(orders, read_content, monkeypatch):
    for data, message in [
        (orders[:-200], "damaged"),
        (rewrite_sheet_xml(orders, lambda xml: xml[:-300]), "damaged"),
        (serialize_workbook(openpyxl.Workbook()), "empty"),
    ]:
        with pytest.raises(InputError, match=message):
            read_content(data, "in.xlsx")
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to"):
        read_content(orders, "in.xlsx")


def test_custom_general_format_inherits_column_format(read_content, write_to_bytes):
    workbook = build_workbook([["n", "day"], [1, dt.date(2024, 1, 13)], [2, dt.date(2024, 1, 14)], [3, "?"]])
    workbook.active["B4"].number_format = "GENERAL"
    table = read_content(serialize_workbook(workbook), "in.xlsx")
    sheet = load_first_sheet(write_to_bytes(table, table.frame.fillna(pd.Timestamp("2024-02-02")), "out.xlsx"))
    assert sheet["B4"].value == dt.datetime(2024, 2, 2)


@pytest.mark.parametrize("formula_kind", ["plain", "range", "shared", "table"])
def test_formula_depending_on_gap_is_masked(formula_kind, read_content):
    rows = [[None if n % 10 == 5 else 3 + n % 4, 10 + n % 7, None] for n in range(80)]

    def build_formula_cell(match):
        row, column = int(match[2]), match[1]
        count, price, _ = rows[row - 2]
        formula = {
            "plain": f"<f>$A{row}*B{row}-C{row}</f>",
            "range": f"<f>PRODUCT(A{row}:B{row})</f>",
            "shared": '<f t="shared" si="0"/>' if row > 2 else '<f t="shared" ref="D2:D81" si="0">A2*B2</f>',
            "table": "<f>T[[#This Row],[count]]*T[[#This Row],[price]]</f>",
        }[formula_kind]
        formula, factor = (formula, 1) if column == "D" else (f"<f>D{row}*2</f>", 2)
        return f'<c r="{column}{row}">{formula}<v>{(count or 0) * price * factor}</v></c>'

    workbook = build_workbook(
        [["count", "price", "discount", "total", "double"], *([*row, "=1", "=1"] for row in rows)]
    )
    workbook.active.add_table(ExcelTable(displayName="T", ref="A1:E81"))
    data = rewrite_sheet_xml(
        serialize_workbook(workbook), lambda xml: re.sub(r'<c r="([DE])(\d+)"><f>.*?</c>', build_formula_cell, xml)
    )
    table = read_content(data, "in.xlsx")
    gaps = table.frame["count"].isna().tolist()
    assert table.void["total"].tolist() == table.void["double"].tolist() == gaps
    if formula_kind == "plain":
        filled = itp.fill(table, effort="quick")
        assert filled["count"].between(3, 6).all()
        assert filled["total"].equals(table.frame["total"])
