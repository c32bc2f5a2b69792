"""JSON Lines, Arrow IPC, .xls, .xlsb, .ods, Stata and SPSS give the cells of the same table in CSV."""

import json
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import feather

from itp.cli.outputs import make_sibling_path
from itp.errors import InputError
from itp.files import read_table, write_frame

WORKBOOKS = sorted((Path(__file__).parent / "workbooks").iterdir())
ORDERS = """item,zip,price,units,sold,paid
tea,00501,2.5,3,2024-01-13,true
crème,10001,,12,2024-02-01,false
=rice,02134,1.25,?,,true
tea,00501,4.75,7,2024-03-09,false
"""
ORDERS_JSONL = """\ufeff{"item": "tea", "zip": "00501", "price": 2.50, "units": 3, "sold": "2024-01-13", "paid": true}\r
{"item":"cr\\u00e8me","zip":"10001","units":12,"sold":"2024-02-01","paid":false}\r
\r
{ "zip": "02134", "item": "=rice", "price": 1.25, "units": "?", "sold": null, "paid": true }\r
{"item": "tea", "zip": "00501", "price": 4.75, "units": 7, "sold": "2024-03-09", "paid": false}\r
"""


def assert_same_cells(table, expected):
    pd.testing.assert_frame_equal(table.frame, expected.frame)
    pd.testing.assert_frame_equal(table.mask, expected.mask)


def fill_orders(frame):
    return frame.fillna({"price": 3.0, "units": 5, "sold": pd.Timestamp("2024-02-20")})


def test_json_lines_edit_changes_only_the_edited_values(read_both, read_content, write_to_bytes):
    table = read_both(ORDERS_JSONL, "in.jsonl")
    assert_same_cells(table, read_content(ORDERS))
    assert table.address(2, "units") == "line 4"
    expected = ORDERS_JSONL.replace('"?"', "5").replace("null", '"2024-02-20"')
    expected = expected.replace('"paid":false}', '"paid":false,"price":3.00}')
    assert write_to_bytes(table, fill_orders(table.frame), "out.jsonl").decode() == expected


def test_json_lines_keeps_nested_values_and_the_storage_of_each_key(read_both, write_to_bytes):
    lines = [f'{{"tags": [{n}, {{"a": "}}"}}], "cost": "{n},5 €", "id": {2**60 + n}}}' for n in range(4)]
    table = read_both("\n".join([*lines, '{"late": 1}']), "export.json")
    assert table.locked["tags"].all()
    assert table.frame.loc[1].tolist()[:3] == ['[1, {"a": "}"}]', 1.5, str(2**60 + 1)]
    frame = table.frame.fillna({"cost": 7.5, "id": "9"}).assign(tags="x", new=True)
    output = write_to_bytes(table, frame, "out.json", appended=pd.DataFrame({"cost": [1.0]}))
    assert list(map(json.loads, output.splitlines()))[3:] == [
        {"tags": [3, {"a": "}"}], "cost": "3,5 €", "id": 2**60 + 3, "new": True},
        {"late": 1, "cost": "7,5 €", "id": 9, "new": True},
        {"tags": None, "cost": "1,0 €", "id": None, "late": None, "new": None},
    ]


@pytest.mark.parametrize("name", ["out.jsonl", "out.arrow", "out.arrows", "out.feather.zst"])
def test_converted_table_reads_back(read_content, tmp_path, name):
    table = read_content(ORDERS)
    table.write(fill_orders(table.frame), tmp_path / name)
    pd.testing.assert_frame_equal(read_table(tmp_path / name).frame, fill_orders(table.frame), check_dtype=False)


@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
def test_arrow_file_keeps_its_schema(tmp_path, compression):
    sizes = pa.DictionaryArray.from_arrays(pa.array([1, None, 0], pa.int8()), ["S", "L"], ordered=True)
    arrow = pa.table({"size": sizes, "at": pa.array([0, 60, None], pa.timestamp("s"))}, metadata={"owner": "me"})
    feather.write_feather(arrow, path := tmp_path / "in.feather", compression=compression, chunksize=2)
    table = read_table(path)
    table.write(table.frame.fillna({"size": "M"}), path)
    assert feather.read_table(path).schema.equals(arrow.schema, check_metadata=True)
    assert feather.read_table(path)["size"].to_pylist() == ["L", "M", "S"]
    assert (b"\x28\xb5\x2f\xfd" in path.read_bytes()) == (compression == "zstd")


@pytest.mark.parametrize("workbook", WORKBOOKS, ids=lambda path: path.suffix)
def test_read_only_workbook_is_copied_to_xlsx(read_content, tmp_path, workbook):
    table = read_table(path := shutil.copy(workbook, tmp_path))
    assert_same_cells(table, read_content(ORDERS))
    assert (table.address(1, "price"), read_table(path, sheet="notes").frame.shape) == ("C5", (1, 1))
    output = make_sibling_path(path, "filled")
    assert Path(output).name == "orders.filled.xlsx"
    assert "Formulas, formatting" in table.write(fill_orders(table.frame), output)[0]
    copy = openpyxl.load_workbook(output)
    cells = [copy["Orders"]["A1"], copy["Orders"]["C5"], copy["Orders"]["A6"], copy["Notes"]["A2"]]
    assert [cell.value for cell in cells] == ["Orders of 2024", 3, "=rice", "Keep me"]
    assert cells[2].data_type == "s"
    for target, message in ((path, "Cannot replace"), (tmp_path / f"new{workbook.suffix}", "use .csv")):
        with pytest.raises(InputError, match=message):
            table.write(table.frame, target)
    assert Path(path).read_bytes() == workbook.read_bytes()


def test_text_export_named_xls_keeps_its_extension(read_content):
    assert make_sibling_path(str(read_content(ORDERS, "in.xls").path), "filled").endswith("in.filled.xls")


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
def test_statistical_file_shows_labels_and_keeps_codes(read_content, tmp_path, suffix):
    is_stata, path, output = suffix == ".dta", tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    refused, read_file = ("r", pyreadstat.read_dta) if is_stata else (99, pyreadstat.read_sav)
    stored = pd.DataFrame(
        {
            "sex": [1, 2, refused, refused, 2],
            "rating": [1, 3, 5, 4, 2],
            "income": [1.5, refused, 2.25, np.nan, 1234.5],
            "born": pd.to_datetime(["1950-03-01", None, "2001-12-31", "1999-01-02", "1980-06-07"]).date,
            "city": ["Zürich", "", "Bern", "Bern", "?"],
        }
    )
    labels = {"sex": {1: "male", 2: "female", refused: "refused"}, "rating": {1: "worst", 5: "best"}}
    missing = {"missing_user_values" if is_stata else "missing_ranges": {"sex": [refused], "income": [refused]}}
    write_file = pyreadstat.write_dta if is_stata else pyreadstat.write_sav
    write_file(stored, path, variable_value_labels=labels, column_labels={"sex": "Sex at birth"}, **missing)
    table = read_table(path)
    csv = "male,1,1.5,1950-03-01,Zürich\nfemale,3,,,\n,5,2.25,2001-12-31,Bern\n,4,,1999-01-02,Bern\n"
    assert_same_cells(table, read_content(f"sex,rating,income,born,city\n{csv}female,2,1234.5,1980-06-07,?\n"))
    assert table.written(2, "sex") == (".r" if is_stata else "99")

    frame = table.frame.fillna({"born": pd.Timestamp("1970-01-05"), "city": "La Chaux-de-Fonds"})
    frame.loc[2, "sex"], frame["p(male)"] = "female", 0.5
    assert "stay only in the original" in table.write(frame, output, appended=pd.DataFrame({"sex": ["male"]}))[0]
    copy, metadata = read_file(output, user_missing=True)
    assert (copy["sex"].tolist(), copy["income"][1]) == ([1, 2, 2, refused, 2, 1], refused)
    assert (str(copy["born"][1]), *copy["city"][4:]) == ("1970-01-05", "La Chaux-de-Fonds", "")
    assert metadata.variable_value_labels == labels
    assert list(filter(None, metadata.column_labels)) == ["Sex at birth", "p(male)"]
    assert read_table(output).frame["sex"].isna().sum() == 1
    assert "in place of their codes" in table.write(frame, tmp_path / "out.csv")[0]
    for target, value, message in ((path, "male", "Cannot replace"), (output, "other", "value labels")):
        with pytest.raises(InputError, match=message):
            table.write(frame.assign(sex=value), target)
    with pytest.raises(InputError, match="file is damaged"):
        read_content(path.read_bytes()[:300], f"cut{suffix}")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ('{"a": 1}\n{"a": 2', "in.jsonl", "line 2 is not one complete JSON object"),
        ('{\n  "a": [1, 2]\n}', "in.json", "line 1 is not one complete JSON object"),
        ('{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}', "in.json", "line 1 is a JSON document"),
        ('{"a": 1}\n{"a": ' + "[" * 5000, "in.jsonl", "line 2 is not"),
        (b'{"a": 1}\n{"a": "\xe9"}', "in.jsonl", "line 2 is not valid UTF-8"),
        ('{"a": "\\ud800"}', "in.jsonl", "unpaired surrogate"),
        ("{}\n{}", "in.jsonl", "it is empty"),
        ("a,b\n1,2\n", "in.arrow", "Arrow IPC file is damaged"),
        ("a,b\n1,2\n", "in.dta", "Stata file is damaged"),
        (b"\xd0\xcf\x11\xe0" + bytes(600), "in.xls", "workbook is damaged"),
    ],
    ids=range(10),
)
def test_invalid_file_names_the_cause(read_content, content, name, message):
    with pytest.raises(InputError, match=message):
        read_content(content, name)


def test_new_json_lines_file_keeps_all_digits(tmp_path):
    write_frame(pd.DataFrame({"x": [0.1 + 0.2, None], "n": [2**60, 1]}), tmp_path / "out.ndjson")
    assert (tmp_path / "out.ndjson").read_text() == f'{{"x":{0.1 + 0.2},"n":{2**60}}}\n{{"x":null,"n":1}}\n'


def test_stata_float_keeps_its_printed_digits(tmp_path):
    expected = pd.DataFrame({"mass": [39.1, np.nan, 0.0001], "code": [2.0**31, 1.0, np.nan]})
    expected.astype("float32").to_stata(tmp_path / "in.dta", write_index=False)
    table = read_table(tmp_path / "in.dta")
    table.write(table.frame.fillna({"code": 2}), tmp_path / "out.dta")
    pd.testing.assert_frame_equal(table.frame, expected, check_exact=True)
    pd.testing.assert_frame_equal(
        read_table(tmp_path / "out.dta").frame[["mass"]], expected[["mass"]], check_exact=True
    )


@pytest.mark.parametrize(
    ("display_format", "numbers", "texts"),
    [
        ("%tm", [769, -1, 771], ["2024-02-01", "1959-12-01", "2024-04-01"]),
        ("%tq", [257, -1, 258], ["2024-04-01", "1959-10-01", "2024-07-01"]),
        ("%tw", [3379, 3380, 3329], ["2024-12-23", "2025-01-01", "2024-01-08"]),
        ("%th", [129, -1, 130], ["2024-07-01", "1959-07-01", "2025-01-01"]),
        ("%tcHH:MM:SS", [45e6, 1000, 0], ["12:30:00", "00:00:01", "00:00:00"]),
        ("%tcHH:MM", [9e7, 1000, 0], ["1960-01-02 01:00:00", "1960-01-01 00:00:01", "1960-01-01 00:00:00"]),
        ("TIME8", [45_000, 1, 86_399], ["12:30:00", "00:00:01", "23:59:59"]),
        ("TIME11.2", [90_000.25, -60, 0], ["25:00:00.250", "-00:01:00.000", "00:00:00.000"]),
    ],
)
def test_periods_and_times_are_read_as_in_csv_and_stored_again(read_content, tmp_path, display_format, numbers, texts):
    is_stata = display_format.startswith("%")
    path = tmp_path / ("in.dta" if is_stata else "in.sav")
    stored = pd.DataFrame({"n": range(4), "at": [*numbers, np.nan]})
    (pyreadstat.write_dta if is_stata else pyreadstat.write_sav)(stored, path, variable_format={"at": display_format})
    table = read_table(path)
    assert_same_cells(table, read_content("n,at\n" + "".join(f"{n},{text}\n" for n, text in enumerate([*texts, ""]))))
    table.write(table.frame.assign(at=np.roll(table.frame["at"], 1)), output_path := path.with_stem("out"))
    written = (pyreadstat.read_dta if is_stata else pyreadstat.read_sav)(output_path, disable_datetime_conversion=True)
    np.testing.assert_array_equal(written[0]["at"], [np.nan, *numbers])


def test_unresolved_mark_is_null_among_json_numbers(read_content, write_to_bytes):
    table = read_content("item,units,paid\n?,?,?\ntea,2,true\n")
    converted = write_to_bytes(table, table.frame, "out.jsonl", unanswered=table.mask)
    assert json.loads(converted.splitlines()[0]) == {"item": "?", "units": None, "paid": None}
    table = read_content(converted, "in.jsonl")
    frame = table.frame.assign(item="?", units="?", paid="?", added=[1.5, "?"])
    edited = write_to_bytes(table, frame, "out.jsonl", appended=frame[1:])
    assert list(map(json.loads, edited.splitlines()))[1:] == [dict.fromkeys(frame) | {"item": "?"}] * 2
