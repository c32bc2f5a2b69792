"""Lone quotes, backslash escapes, space delimiters and null tokens, read in memory and in chunks."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

from itp import InputError


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize(
    "special",
    [
        {3: '"Open'},
        {3: '"Open', 15: 'Pipe 12"'},
        {3: '"Open', 4: 'Pipe 12"'},
        {0: '"Open', 9: '"Heroes" live'},
        {5: '"', 6: '"', 19: '"Last'},
    ],
)
def test_lone_quote_swallows_no_row(special, delimiter, read_both, read_content, write_to_bytes):
    titles = [special.get(index, f"Item {index}") for index in range(20)]
    rows = [("title", "year", "price"), *((title, str(1990 + i), str(7 * i)) for i, title in enumerate(titles))]
    table = read_both("".join(delimiter.join(row) + "\n" for row in rows))
    assert table.frame["title"].tolist() == titles
    frame = table.frame.copy()
    frame.loc[7, "price"] = 1
    assert read_content(write_to_bytes(table, frame, "out.txt"), "again.csv").frame.equals(frame)


@pytest.mark.parametrize("seed", range(12))
def test_multiline_fields_from_a_csv_writer_stay_whole(seed, read_both):
    rng = np.random.default_rng(seed)
    notes = ["Flat 2, High St\nLeeds", "a,b\nc", "x\n\ny", 'say "hi"\nok, bye', "C:\\temp, old\\", "a\n\tb", 'q\\"r']
    frame = pd.DataFrame({"n": np.arange(20), "note": rng.choice(notes, 20)}).iloc[:, rng.permutation(2)]
    text = frame.to_csv(index=False, sep=",\t"[seed % 2], quoting=[csv.QUOTE_MINIMAL, csv.QUOTE_ALL][seed % 3 == 0])
    assert read_both(text).frame["note"].tolist() == frame["note"].tolist()


@pytest.mark.parametrize("name", ['Screen 20", black', 'Screen 20"', 'say "hi"', 'a\\b "c"\nd'])
def test_backslash_escapes_are_read_and_written(name, read_both, write_to_bytes):
    def serialize_names(names):
        buffer = io.StringIO()
        writer = csv.writer(buffer, doublequote=False, escapechar="\\", quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([("name", "n"), *((item, index) for index, item in enumerate(names))])
        return buffer.getvalue()

    names = ["plain"] * 8 + [name, '5" nail', "plain"]
    table = read_both(serialize_names(names))
    assert table.frame["name"].tolist() == names
    names[0] = 'new \\ "one"'
    assert write_to_bytes(table, table.frame.assign(name=names)) == serialize_names(names).encode()


@pytest.mark.parametrize(
    "text",
    [
        "run count\n1 864\n2 672\n10 559\n",
        "  run   count\n    1     864\n    2     672  \n   10     559\n",
        "# from the rig, day 2\nrun count\r\n1 864\r\n2 672\r\n10 559\r\n",
        '"run" "count"\n1 864\n2 672\n10 559\n',
        "Log of the rig\n\nrun count\n1e+00 8.64e+02\n2e+00 6.72e+02\n1e+01 5.59e+02\n",
        "run count\n1,0 864\n2,0 672\n10,0 559\n",
    ],
)
def test_space_separated_columns(text, read_both, read_content, write_to_bytes):
    table = read_both(text, "in.txt")
    assert table.frame.to_dict("list") == {"run": [1, 2, 10], "count": [864, 672, 559]}
    frame = table.frame.astype(float).assign(note=["a b", "c", "d"])
    frame.loc[1, "run"] = np.nan
    output = read_content(write_to_bytes(table, frame, "out.txt"), "again.txt").frame
    pd.testing.assert_frame_equal(output, frame, check_dtype=False)


@pytest.mark.parametrize(
    "text",
    [
        "Full name\nAnn Lee\nBo Chan\nCy Diaz\n",
        "Net weight\n12 kg\n15 kg\n9 kg\n",
        "Start time\n2024-01-02 10:00\n2024-01-03 11:00\n2024-01-04 12:00\n",
        "Product name\nItem 1\nItem 2\nItem 3\n",
        "Total amount\n1 234\n950\n12 500\n3 000\n",
        "amount\n1 234\n2 950\n12 500\n",
    ],
)
def test_spaces_inside_one_column(text, read_content):
    assert read_content(text).frame.shape == (text.count("\n") - 1, 1)


def test_thousands_or_two_columns_in_a_csv_is_refused(read_content):
    with pytest.raises(InputError, match="--delimiter"):
        read_content("Total amount\n1 234\n2 950\n12 500\n")


@pytest.mark.parametrize("token", ["NA", "NULL", "\\N"])
def test_null_token_of_numeric_columns_applies_to_text(token, read_both, write_to_bytes):
    text = "sex,ok,country,mass\n" + "f,TRUE,NA,3.5\nm,FALSE,ZA,4.5\n" * 5 + f"{token},{token},DE,{token}\n"
    table = read_both(text)
    assert table.frame.isna().sum().tolist() == [1, 1, 0, 1]
    assert table.frame["ok"][0] is True
    assert write_to_bytes(table, table.frame.fillna({"sex": "f"})).endswith(f"f,{token},DE,{token}\n".encode())
    assert read_both(text, text_columns=["sex"]).frame["sex"].iloc[-1] == token


def test_na_is_text_where_numeric_blanks_are_empty(read_both):
    assert read_both("zone,n\nNA,1\nEurope,\nAsia,3\n").frame["zone"][0] == "NA"
