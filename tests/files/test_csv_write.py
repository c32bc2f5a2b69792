import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

from itp import InputError
from itp.files import atomic_write, write_frame


def test_cells_are_written_in_column_notation(read_content, write_to_bytes):
    table = read_content('cost;day;ok;zip\r\n"1.234,50 €";13.01.2024;TRUE;00501\r\n ? ;?;?;?\r\n7,00 €\r\n')
    frame = table.frame.copy()
    frame.loc[1] = [2000.004, pd.Timestamp("2024-02-01"), False, "00777"]
    frame.loc[2, "ok"] = True
    assert write_to_bytes(table, frame).decode().split("\r\n")[1:] == [
        '"1.234,50 €";13.01.2024;TRUE;00501',
        " 2.000,00 € ;01.02.2024;FALSE;00777",
        "7,00 €;;TRUE",
        "",
    ]


def test_question_mark_is_erased_unless_unanswered(read_content, write_to_bytes):
    table = read_content("a,b\n1,?\n?,x\n")
    assert write_to_bytes(table, table.frame) == b"a,b\n1,\n,x\n"
    assert write_to_bytes(table, table.frame, unanswered=table.mask[["b"]]) == b"a,b\n1,?\n,x\n"


def test_change_detection_sees_mutation_and_ignores_dtype_and_order(read_content, write_to_bytes):
    table = read_content("a,b\n0.10,x\n1.3,y\n")
    other = table.frame.astype({"a": "float32", "b": "category"})[::-1][["b", "a"]]
    assert write_to_bytes(table, other) == b"a,b\n0.10,x\n1.3,y\n"
    table.frame.loc[1, "a"] = 2.5
    assert write_to_bytes(table, table.frame) == b"a,b\n0.10,x\n2.5,y\n"


def test_new_columns_are_written_at_frame_position(read_content, write_to_bytes):
    table = read_content("Title\na;b;c\n1,5;x;p\n2,5\n")
    frame = table.frame.assign(last=["u;v", None])
    frame.insert(1, "new", [0.25, 3])
    frame.insert(0, "first", [1, 2])
    assert write_to_bytes(table, frame) == b'Title\nfirst;a;new;b;c;last\n1;1,5;0,25;x;p;"u;v"\n2;2,5;3;;;\n'


def test_formula_like_text_is_escaped(read_content, write_to_bytes):
    table = read_content("a,b\n1,+ve\n2,=SUM(1)\n3,?\n4,?\n5,?\n6,?\n")
    frame = table.frame.assign(b=["+ve", "=SUM(1)", "+ve", "=SUM(1)", "=1+1", "-"])
    assert write_to_bytes(table, frame) == b"a,b\n1,+ve\n2,=SUM(1)\n3,+ve\n4,'=SUM(1)\n5,'=1+1\n6,-\n"


def test_write_frame_escapes_formula_like_text(tmp_path):
    frame = pd.DataFrame({"=a": ["=1+1", "@x", "-3%", -2.5, None], "n": [1, -2.5, np.nan, 4, 5]})
    write_frame(frame, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "'=a,n\n'=1+1,1\n'@x,-2.5\n-3%,\n-2.5,4\n,5\n"
    write_frame(frame, tmp_path / "out.xlsx")
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
    write_frame(frame, tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["=a"][3] == "-2.5"


@pytest.mark.parametrize("name", ["out.tsv", "out.xlsx", "out.parquet"])
def test_output_extension_selects_format(name, read_content, write_to_bytes):
    table = read_content("n;x;day;zip;ok\n1;1,5;13/01/2024;00501;true\n2;?;14/01/2024;12345;false\n")
    converted = read_content(write_to_bytes(table, table.frame, name, unanswered=table.mask, highlight=True), name)
    pd.testing.assert_frame_equal(converted.frame, table.frame)
    assert converted.mask["x"][1] == (name != "out.parquet")


def test_input_is_overwritten_only_on_request(read_content):
    table = read_content("a,b\n1,?\n2,3\n")
    frame = table.frame.fillna(9)
    with pytest.raises(InputError, match="path is required"):
        table.write(frame)
    table.write(frame, overwrite_input=True)
    table.write(frame, table.path)
    assert table.path.read_text() == "a,b\n1,9\n2,3\n"
    table.path.write_text("saved by someone else")
    with pytest.raises(InputError, match="changed since"):
        table.write(frame, table.path)


def test_invalid_frame_or_output_path_is_rejected(read_content, write_to_bytes):
    table = read_content("a,b\nKöln,1\nGenève,2\n".encode("cp1252"))
    for frame, name, message in [
        (table.frame[:1], "out.csv", "1 rows"),
        (table.frame[["a"]], "out.csv", "lacks.*'b'"),
        (table.frame.assign(a="Łódź"), "out.csv", "cp1252"),
        (table.frame, "out.xls", "use .csv"),
        (table.frame, "absent/out.csv", "directory does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            write_to_bytes(table, frame, name)


def test_failed_write_leaves_existing_output_intact(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("earlier")
    path.chmod(0o600)

    def raise_disk_full():
        with atomic_write(path) as file:
            file.write(b"half")
            raise OSError("No space left on device")

    with pytest.raises(OSError, match="space"):
        raise_disk_full()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
    mode = path.stat().st_mode
    with atomic_write(path) as file:
        file.write(b"later")
    assert (path.read_text(), path.stat().st_mode) == ("later", mode)


@pytest.mark.parametrize("seed", range(40))
def test_only_target_cells_change_in_random_dialects(seed, read_content, write_to_bytes):
    rng = np.random.default_rng(seed)
    words = ["plain", "a,b", "c;d", 'say "hi"', "two\r\nlines", "tab\there", "Köln", "None"]
    rows = [["id", "word", "amount", "code"]]
    rows += [[str(n), rng.choice(words), f"{rng.normal() * 100:.2f}", f"{rng.integers(999):05}"] for n in range(25)]
    target_mask = rng.random((25, 4)) < [0, 0.2, 0.2, 0.2]
    dialect = {
        "delimiter": rng.choice(list(",;\t|")),
        "lineterminator": rng.choice(["\n", "\r\n"]),
        "quoting": int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    }
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])

    def serialize_rows(cells):
        stream = io.StringIO()
        csv.writer(stream, **dialect).writerows(cells)
        return stream.getvalue().encode(encoding)

    complete = read_content(serialize_rows(rows)).frame
    assert complete["word"].tolist() == [row[1] for row in rows[1:]]
    masked_bytes = serialize_rows([rows[0], *np.where(target_mask, "?", rows[1:]).tolist()])
    table = read_content(masked_bytes)
    assert (table.mask.to_numpy() == target_mask).all()
    assert write_to_bytes(table, table.frame, unanswered=table.mask) == masked_bytes
    assert write_to_bytes(table, complete) == serialize_rows(rows)
