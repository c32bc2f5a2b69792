import datetime as dt
import io
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.comments import Comment
from openpyxl.workbook.defined_name import DefinedName
from openpyxl.worksheet.datavalidation import DataValidation
from openpyxl.worksheet.table import Table as ExcelTable

from itp import InputError, read_table

APPENDED_ROWS = pd.DataFrame({"Item ": ["=A1", "c; d", None], "price": [1234.5, None, None]})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("item,price\na,1.00\nb,2.00\n", "item,price\na,1.00\nb,2.00\n'=A1,1234.50\nc; d,\n"),
        ("item;price\r\na;1,00\r\nb;2,00", 'item;price\r\na;1,00\r\nb;2,00\r\n\'=A1;1234,50\r\n"c; d";'),
        ('"item","price"\r"a",1.0\r"b",2.0\r', '"item","price"\r"a",1.0\r"b",2.0\r"\'=A1",1234.5\r"c; d",\r'),
        (
            "Shop\n\nitem,price\na,1.0\nb,2.0\nTotal,3.0\n\nSource: till\n",
            "Shop\n\nitem,price\na,1.0\nb,2.0\n'=A1,1234.5\nc; d,\nTotal,3.0\n\nSource: till\n",
        ),
    ],
)
def test_appended_rows_use_csv_notation(read_content, tmp_path, before, after):
    table = read_content(before)
    notes = table.write(table.frame, tmp_path / "out.csv", appended=APPENDED_ROWS)
    assert (tmp_path / "out.csv").read_bytes() == after.encode()
    assert bool(notes) == ("Total" in before)


def test_appended_rows_combine_with_edits_new_columns_and_conversion(read_content, write_to_bytes):
    table = read_content("item,price\na,1.0\nb,\n")
    frame = table.frame.fillna(2.0).assign(shop="x")[["item", "shop", "price"]]
    appended = pd.DataFrame({"item": ["c"], "shop": ["y"]})
    assert write_to_bytes(table, frame, appended=appended) == b"item,shop,price\na,x,1.0\nb,x,2.0\nc,y,\n"
    assert (
        write_to_bytes(table, frame, "out.tsv", appended=appended) == b"item\tshop\tprice\na\tx\t1\nb\tx\t2\nc\ty\t\n"
    )
    with pytest.raises(InputError, match="'colour', which the table lacks"):
        write_to_bytes(table, frame, appended=appended.assign(colour="red"))


def make_workbook_bytes(*footer_rows):
    workbook = openpyxl.Workbook()
    for row in [
        ("item", "price", "day"),
        ("a", 1.5, dt.date(2024, 1, 2)),
        ("b", 2.5, dt.date(2024, 1, 3)),
        *footer_rows,
    ]:
        workbook.active.append(row)
    workbook.active.add_table(ExcelTable(displayName="Sales", ref="A1:C3"))
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def test_appended_rows_extend_excel_table(read_content, tmp_path):
    table = read_content(make_workbook_bytes(), "in.xlsx")
    assert not table.write(
        table.frame, tmp_path / "out.xlsx", appended=APPENDED_ROWS.assign(day=pd.Timestamp("2024-02-01"))[:2]
    )
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [cell.value for cell in sheet[4]] == ["=A1", 1234.5, dt.datetime(2024, 2, 1)]
    assert sheet["A4"].data_type == "s"
    assert sheet.tables["Sales"].ref == "A1:C5"
    assert len(read_table(tmp_path / "out.xlsx")) == 4


def test_uncached_total_row_with_label_in_numeric_column_moves_down(read_content, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("number", "price"), (1, 1.5), (2, 3), (3, 4), ("Total", "=SUM(B2:B4)")]:
        workbook.active.append(row)
    workbook.save(buffer := io.BytesIO())
    table = read_content(buffer.getvalue(), "in.xlsx")
    table.write(table.frame, tmp_path / "out.xlsx", appended=pd.DataFrame({"number": [4], "price": [2.5]}))
    (sheet,) = openpyxl.load_workbook(tmp_path / "out.xlsx")
    assert list(sheet.values)[-2:] == [(4, 2.5), ("Total", "=SUM(B2:B5)")]


def test_total_rows_move_down_with_all_references(read_content, tmp_path):
    workbook = openpyxl.Workbook()
    (sheet := workbook.active).title = "Bob's"
    rows = [("a", 1.5, "=B2/B$4"), ("b", 3, "=SUM(B$2:B3)"), ("Total", "=SUM(B2:B3)", "=SUM(C2:C3)"), (), ("Till 4",)]
    for row in [("item", "price", "share"), *rows]:
        sheet.append(row)
    sheet.merge_cells("A6:C6")
    sheet.add_data_validation(DataValidation(formula1="$B$4", sqref="B2:B3 A6"))
    sheet.add_table(ExcelTable(displayName="Sales", ref="A1:C4", totalsRowCount=1))
    workbook.create_sheet("Summary").append(["='Bob''s'!B4&\"B4\"", "=B4+LOG10('Bob''s'!B3)"])
    workbook.defined_names["Total"] = DefinedName("Total", attr_text="'Bob''s'!$B$4")
    workbook.save(original := io.BytesIO())
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in source.namelist():  # as Excel stores them
            xml = source.read(name).replace(b"<f>SUM(C2:C3)</f>", b'<f t="shared" si="0"/>')
            archive.writestr(name, xml.replace(b"<f>SUM(B2:B3)", b'<f t="shared" ref="B4:C4" si="0">SUM(B2:B3)'))
        archive.writestr("xl/calcChain.xml", '<calcChain><c r="B4" i="1"/><c r="C4"/><c r="B4" i="2"/></calcChain>')

    table = read_content(buffer.getvalue(), "in.xlsx")
    frame = table.frame.assign(shop=["x", "y", None])
    notes = table.write(frame, tmp_path / "out.xlsx", appended=APPENDED_ROWS.assign(shop="z")[:2])
    assert "above the totals" in notes[0]
    workbook = openpyxl.load_workbook(tmp_path / "out.xlsx")
    sheet, summary = workbook
    assert list(sheet.values)[1:6] == [
        ("a", 1.5, "=B2/B$6", "x"),
        ("b", 3, "=SUM(B$2:B3)", "y"),
        ("=A1", 1234.5, None, "z"),
        ("c; d", None, None, "z"),
        ("Total", "=SUM(B2:B5)", "=SUM(C2:C5)", None),
    ]
    [validation] = sheet.data_validations.dataValidation
    assert (str(sheet.merged_cells), sheet["A8"].value, sheet.tables["Sales"].ref) == ("A8:C8", "Till 4", "A1:D6")
    assert (validation.formula1, str(validation.sqref)) == ("$B$6", "A8 B2:B5")
    assert list(summary.values) == [("='Bob''s'!B6&\"B4\"", "=B4+LOG10('Bob''s'!B3)")]
    assert workbook.defined_names["Total"].attr_text == "'Bob''s'!$B$6"
    with zipfile.ZipFile(tmp_path / "out.xlsx") as archive:
        assert b'<c r="B6" i="1"/><c r="C6"/><c r="B4" i="2"/>' in archive.read("xl/calcChain.xml")
    assert read_table(tmp_path / "out.xlsx").totals.tolist() == [False] * 4 + [True]


@pytest.mark.parametrize("footer_rows", [[("Total", "=SUM(B2:B3)")], [(), ("Source: the till",)]])
def test_appended_rows_go_to_new_sheet_when_footer_cannot_move(read_content, tmp_path, footer_rows):
    workbook = openpyxl.load_workbook(io.BytesIO(make_workbook_bytes(*footer_rows)))
    workbook.active["A4"].comment = Comment("checked", "Bob")
    workbook.save(buffer := io.BytesIO())
    table = read_content(buffer.getvalue(), "in.xlsx")
    assert "'New rows'" in table.write(table.frame, tmp_path / "out.xlsx", appended=APPENDED_ROWS)[0]
    old, new = (openpyxl.load_workbook(tmp_path / name) for name in ("in.xlsx", "out.xlsx"))
    assert list(new.worksheets[0].values) == list(old.active.values)
    assert list(new["New rows"].values) == [("item", "price", "day"), ("=A1", 1234.5, None), ("c; d", None, None)]


def test_parquet_keeps_types_with_appended_rows(read_content, tmp_path):
    frame = pd.DataFrame({"item": pd.Categorical(["a", "b"]), "price": [1.0, 2.0], "tags": [[1], [2]]}, index=[7, 4])
    table = read_content(frame.astype({"price": "float32"}).to_parquet(index=True), "in.parquet")
    table.write(table.frame, tmp_path / "out.parquet", appended=APPENDED_ROWS)
    after = pd.read_parquet(tmp_path / "out.parquet")
    assert after["item"].tolist() == ["a", "b", "=A1", "c; d"]
    assert after.index.tolist() == [7, 4, 8, 9]
    assert pq.read_schema(tmp_path / "out.parquet").field("price").type == pa.float32()
