import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from itp import InputError
from itp.files import limits, read_table

HEADER = "id,city,price,day\n"
ROWS = "1,Köln,1234.5,2024-01-13\n2,None,,2024-02-01\n3,Genève,-0.25,2024-03-25\n4,NA,8.0,2024-04-02\n"
CLEAN = HEADER + ROWS
EXPECTED = pd.DataFrame(
    {
        "id": [1, 2, 3, 4],
        "city": ["Köln", "None", "Genève", "NA"],
        "price": [1234.5, np.nan, -0.25, 8],
        "day": np.array(["2024-01-13", "2024-02-01", "2024-03-25", "2024-04-02"], "datetime64[us]"),
    }
)
FILE_VARIANTS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "sep line": "sep=|\n" + CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " , ").replace("Köln", '"Köln"'),
    "all quoted": '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "currency": CLEAN.replace("1234.5", '"$1,234.50 "').replace("-0.25", "($0.25)").replace(",,", ",n/a,"),
    "day first": HEADER + "1,Köln,1234.5,13/01/2024\n2,None,-,01/02/2024\n3,Genève,-.25,25/03/2024\n4,NA,8,02/04/2024",
    "title": "Sales, by city\n\n" + CLEAN,
    "wide title": "Sales, by city, by day, in euros, for 2024\n\n" + CLEAN,
    "full-width digits": CLEAN.replace("8.0", "\uff18\uff0e\uff10"),
    "padded title": "Sales,,,\n,,,\n" + CLEAN,
    "export details": "Exported,by,Ann\nRows,4\n\n" + CLEAN,
    "group names": "Who,Who,Sale,Sale\n" + CLEAN,
    "units": HEADER + ",,EUR,\n" + ROWS,
    "footer": CLEAN + "\nFrom the ledger, as of May\nCheck before use\n",
    "footer without a gap": CLEAN + "Source: the ledger\n",
    "empty rows": CLEAN.replace("\n3", "\n,,,\n  \n3") + ",,,\n\n",
    "repeated header": CLEAN.replace("\n3", "\n\ufeff" + HEADER + "3"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "offset": ",,,,\n," + CLEAN.replace("\n", "\n,"),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_variant_parses_as_clean_file_and_round_trips_bytes(variant, read_content, write_to_bytes):
    table = read_content(FILE_VARIANTS[variant])
    pd.testing.assert_frame_equal(table.frame, EXPECTED)
    assert write_to_bytes(table, table.frame) == table.path.read_bytes()
    frame = table.frame.copy()
    frame.loc[1, "price"], frame.loc[3, "city"] = 7.25, "Zürich; a, b"
    pd.testing.assert_frame_equal(read_content(write_to_bytes(table, frame), "again.csv").frame, frame)


@pytest.mark.parametrize(
    "text",
    [
        ",a,b\n0,1.5,x\n1,2.5,y\n",
        ",value\nx,1\ny,2\n",
        "a,a,b\n1,2,True\n3,4,False\n",
        "a,b\nTRUE,1\n,2\nFALSE,3\n",
        'a,b\n5" nail,1\n"two\nlines, ""quoted""",2\n',
        "a,b,c\n1,2\n3,4,5\n6\n",
        "name,age,score\nAnn,3,4\nBob,5,6\nCy,,\n",
        "country,2015,2016,2017\nPeru,1.5,2,3\nChad,2.5,4,1\n",
        "0,1,2\n5,3,1\n2,2,8\n",
        "country,2015\nPeru,1.5\nChad,2.5\n",
        "tags,n\na;b;c,1\nd;e;f,2\n",
        "name\nAnn\nBob\n",
        "a,b\nx,y\n",
        "a,b,\nx,y,note\nz,w,\n",
        "grade,n\nGood,1\nAverage,2\nPoor,3\nAverage,4\nAverage,5\n",
        "firm,n\nShell,10\nTotal,25\nBP,30\n",
    ],
)
def test_ordinary_files_match_pandas(text, read_content):
    table = read_content(text)
    pd.testing.assert_frame_equal(table.frame, pd.read_csv(io.StringIO(text), keep_default_na=False, na_values=[""]))
    assert not table.totals.any()


def test_marks_unparsable_cells_and_codes_are_read(read_content):
    table = read_content("zip,n,at\n" + "00501,1,7:10\n" * 10 + "?,?,8:00\n12345,1O,9:15\n", text_columns=["AT"])
    assert table.frame["zip"][0] == "00501"
    assert table.frame["n"].tolist()[-3::2] == [1, "1O"]
    assert table.mask.sum().tolist() == [1, 1, 0]
    assert table.frame[table.mask].isna().all(axis=None)
    assert any("'1O'" in note for note in table.notes)


def test_single_column_keeps_gaps_and_decimal_commas(read_content):
    assert read_content("price\n1,5\n\n2,25\n").frame["price"].fillna(0).tolist() == [1.5, 0, 2.25]


def test_headerless_file_keeps_first_row(read_content):
    assert read_content("5.1,3.5,setosa\n4.9,3.0,setosa\n").frame["column 1"].tolist() == [5.1, 4.9]
    assert read_content("a,b\nc,d\n", header=0).frame.shape == (2, 2)
    assert list(read_content("a,b\nc,d\ne,f\n", header=2).frame) == ["c", "d"]


def test_line_numbers_count_titles_and_embedded_newlines(read_content):
    table = read_content('Title\n\na,b,c\n"x\ny",1.50,p\nz,2.00,q\n')
    assert [table.address(0, "a"), table.address(0, "b"), table.address(1, "a")] == ["line 4", "line 5", "line 6"]
    assert (table.written(0, "b"), table.show("b", 3)) == ("1.50", "3.00")


def test_total_rows_are_locked(read_content, write_to_bytes):
    table = read_content("id,n\n1,10\n2,?\nNorth total,10\n3,5\nTotal,?\n".replace("\n1,", "\n" + "9,0\n" * 20 + "1,"))
    assert np.flatnonzero(table.totals).tolist() == [22, 24]
    assert table.frame["id"].dtype == float
    assert write_to_bytes(table, table.frame.fillna(7)).endswith(b"2,7\nNorth total,10\n3,5\nTotal,?\n")


def test_other_columns_resolve_ambiguous_notation(read_content):
    frame = read_content("a;b;c;d\n1,5;1.234;13/01/2024;01/02/2024\n2,5;950;14/01/2024;01/03/2024\n").frame
    assert (frame["b"][0], frame["d"][0]) == (1234, pd.Timestamp("2024-02-01"))
    assert read_content('a,b\n"1,234",x\n"5,678",y\n').frame["a"][0] == 1234
    assert read_content("a;b\n1.234;x\n5.678;y\n", decimal=".").frame["a"][0] == 1.234


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("\ufeff\n,,\n", "empty"),
        ("a,b\n", "no rows"),
        (np.random.default_rng(0).bytes(3000), "not a table"),
        (bytes(500), "not a table"),
        (b"PK\x03\x04junk", "damaged"),
        (b"\xd0\xcf\x11\xe0junk", "password"),
        ('[{"a": 1}]', "JSON"),
        ('a,b\n1,y\n2,"x', "line 3 opens a quote"),
        ('a,b\n1,"x, z\n2,"y"\n', "line 2 opens a quote"),
        ("a,b\n1,x\n2,y,z\n3,w\n", "line 3 has 3 cells"),
        ("a,b\n1,x,p\n2,y,q\n3,w,r\n", "line 2 has 3 cells"),
        ("a;b\n1.234;x\n5.678;y\n", "'a'.*1.234.*--decimal"),
        ("a,b\n01/02/2024,x\n", "'a'.*01/02/2024.*--day-first"),
        ("a," * limits.MAX_COLUMNS + "a\n1\n", "16,384"),
        ("a,b\n1," + "x" * (limits.MAX_CELL_BYTES + 1), "line 2 is longer"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_read_errors_name_file_and_cause(content, message, read_content):
    with pytest.raises(InputError, match=f"in.csv: .*{message}") as error_info:
        read_content(content)
    assert "\n" not in str(error_info.value)


def test_invalid_paths_and_options_are_rejected(tmp_path, read_content):
    with pytest.raises(InputError, match="no such file") as error_info:
        read_table(tmp_path / "absent.csv")
    assert error_info.value.code == "file_not_found"
    with pytest.raises(InputError, match="directory"):
        read_table(tmp_path)
    for option in ("encoding", "delimiter", "decimal", "text_columns"):
        with pytest.raises(InputError, match="wrong"):
            read_content(CLEAN, **{option: "wrong"})
    assert read_content("a,b\nЩит,1\n".encode("cp1251"), encoding="cp1251").frame["a"][0] == "Щит"


def test_read_errors_keep_their_fields(read_content):
    with pytest.raises(InputError, match="Cannot read") as error_info:
        read_content("a;b\n1.234;x\n5.678;y\n")
    error = error_info.value
    assert (error.code, error.column, error.option) == ("ambiguous_notation", "a", "decimal")


def test_pipe_round_trip_avoids_heavy_imports():
    script = (
        "import sys, itp; table = itp.read_table('-'); table.write(table.frame.fillna(2), '-');"
        "assert not {'torch', 'sklearn', 'scipy'} & set(sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], input=b"a;b\r\n1,5;1\r\n?;2\r\n", capture_output=True, check=True
    )
    assert result.stdout == b"a;b\r\n1,5;1\r\n2,0;2\r\n"


@pytest.mark.parametrize(
    "cells",
    [
        ["Smith, John", "Doe, Jane", "Lee, Al"],
        ["Cher", "Smith, John", "Bo", "Doe, Jane", "Lee, Al"],
        ["Paris,France", "Lyon,France", "Rome,Italy"],
        ["1 High St, Leeds, 12345", "20 Low Rd, York, 54321", "The Mill, Bath, 11111"],
    ],
)
def test_single_column_keeps_unquoted_commas(cells, read_content, write_to_bytes):
    table = read_content("\n".join(["name", *cells, ""]))
    assert table.frame.to_dict("list") == {"name": cells}
    assert write_to_bytes(table, table.frame) == table.path.read_bytes()


def test_single_currency_column_keeps_thousands_separators(read_content):
    assert read_content("amount\n$1,234.50\n$2,500.00\n$12.00\n").frame["amount"].tolist() == [1234.5, 2500, 12]


@pytest.mark.parametrize("text", ["T\na,b\nx,y\nz,w\n", "T\na, b\nx, 1\nz, 2\n", "T\n\na, b\nx, y\nz, w\n"])
def test_title_above_two_columns_is_skipped(text, read_content):
    assert list(read_content(text).frame) == ["a", "b"]


@pytest.mark.parametrize(
    "words", [["20°C", "£ each"], ["thé", "café €"], ["Élève", "çà", "été"], ["Ann\u2019s", "Bo\u2019s"]]
)
def test_windows_1252_is_detected_with_many_non_ascii_characters(words, read_content):
    text = "word,n\n" + "".join(f"{word},1\n" for word in words * 30)
    assert read_content(text.encode("cp1252")).frame["word"].tolist() == words * 30
    assert read_content("word,n\nélan,1\n".encode("cp1252")).frame["word"].tolist() == ["élan"]


@pytest.mark.parametrize(
    ("codec", "words"),
    [
        ("cp1251", ["Москва", "Омск"]),
        ("cp932", ["東京", "山本", "①ソフト"]),
        ("cp1252", ["£3 each", "£k", "£m"]),
        ("cp1252", ["µm", "Bodø"]),
        ("utf-32", ["Łódź"]),
    ],
)
def test_encoding_is_detected(codec, words, read_both):
    data = ("city,day\n" + "".join(f"{word},2024-01-13\n" for word in words * 30)).encode(codec)
    assert read_both(data).frame["city"].tolist() == words * 30


@pytest.mark.parametrize("codec", ["cp1252", "utf-8"])
def test_first_accent_beyond_the_first_blocks(codec, read_content):
    assert read_content(("a,b\n" + "plain,1\n" * 20_000 + "café,2\n").encode(codec)).frame["a"].iloc[-1] == "café"


def test_shift_jis_keeps_the_bytes_that_windows_wrote(read_content, write_to_bytes):
    data = "名前,n\nさとう,1\n".encode("cp932") + b"\xfb\xfc\x8b\xb4,?\n"
    table = read_content(data)
    assert write_to_bytes(table, table.frame.fillna(2)) == data.replace(b"?", b"2")
