"""Multi-row headers and comment lines, read in memory and in chunks."""

import pytest

SALES = "".join(f"S{i},{10 + i},{300 - i},{7 * i},{i % 5}\n" for i in range(12))
ANSWERS = "".join(
    f"{50 + i},{'Yes' if i % 2 else 'No'},{'Tea' * (i % 3 > 0)},{'Milk' * (i % 4 > 0)}\n" for i in range(12)
)
SCORES = "".join(f"{'AB'[i % 2]},{i + 20}\n" for i in range(12))
READINGS = "".join(f"{i},{20 + i / 4}\n" for i in range(12))
GROUPED = ["Shop", "Web - Units", "Web - Sum", "Till - Units", "Till - Sum"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Shop,Web,,Till,\n,Units,Sum,Units,Sum\n" + SALES, GROUPED),
        ("Title\n,Web,,Till,\nShop,Units,Sum,Units,Sum\n" + SALES, GROUPED),
        ("T,T,T,T,T\nShop,Web,Web,Till,Till\nShop,Units,Sum,Units,Sum\n" + SALES, GROUPED),
        (",Web,Web,Till,Till\n,Units,Sum,Units,Sum\nShop,,,,\n" + SALES, GROUPED),
        ("Shop,Web,,Till,\n,Units,Sum,Units,Sum\n,n,EUR,n,EUR\n" + SALES, GROUPED),
        ("Shop,A,,B,\n,2023,2024,2023,2024\n" + SALES, ["Shop", "A - 2023", "A - 2024", "B - 2023", "B - 2024"]),
        ("Shop,2023,2023,2024,2024\nShop,m,f,m,f\n" + SALES, ["Shop", "2023 - m", "2023 - f", "2024 - m", "2024 - f"]),
        (",Y,,,\n,A,,B,\nShop,m,f,m,f\n" + SALES, ["Shop", "A - m", "A - f", "B - m", "B - f"]),
        (",Y,,Z,\n,A,,A,\nShop,m,f,m,f\n" + SALES, ["Shop", "Y - A - m", "Y - A - f", "Z - A - m", "Z - A - f"]),
        ("Id,Ok?,Drinks,\n,Response,Tea,Milk\n" + ANSWERS, ["Id", "Ok? - Response", "Drinks - Tea", "Drinks - Milk"]),
        ("Id,Ok?,Drinks,\n,,Tea,Milk\n" + ANSWERS, ["Id", "Ok?", "Drinks - Tea", "Drinks - Milk"]),
        ('Q1,Q2\nTeam?,Age?\n"{""ImportId"":""a""}","{""ImportId"":""b""}"\n' + SCORES, ["Q1", "Q2"]),
        ("Q1,Q2\nWhich team?,How old are you?\n" + SCORES, ["Q1", "Q2"]),
        ("Table 7\n,Census\n,30.06.2021\n" + SCORES + "______\nSource: us\n", ["Unnamed: 0", "Census - 30.06.2021"]),
        ("# probe 2, roof\n# checked\nt,v\n" + READINGS, ["t", "v"]),
        ("#probe 2,roof\nt,v\n" + READINGS, ["t", "v"]),
        ("# a; b; c, d, e\n" * 200 + "t,v\n" + READINGS, ["t", "v"]),
        ("t,v\n# start\n" + READINGS.replace("\n5,", "\n#pause\n# wind, rain\n# a, b, c\n5,") + "# end\n", ["t", "v"]),
        ("team,n\n" + SCORES.replace("B,25", "# break, then more\n# padded,\nB,25"), ["team", "n"]),
        ("# t v\n" + READINGS.replace(",", " ").replace("\n5 ", "\n# wind and rain\n5 "), ["column 1", "column 2"]),
        ("Title\n#,team\n" + "".join(f"{i},x\n" for i in range(12)), ["#", "team"]),
        ("## version 2\n#t,v\n" + READINGS, ["#t", "v"]),
        ("# t,v\n" + READINGS, ["# t", "v"]),
        ("#,team\n" + "".join(f"#{i},x\n" for i in range(12)), ["#", "team"]),
        ("colour,note\n" + "#FF0000,red\n# of coats,two\n# Heading,text\n" * 4, ["colour", "note"]),
        ("name,amount\n,2010\n" + SCORES[5:], ["name", "amount"]),
    ],
    ids=lambda value: repr(value[:30]) if isinstance(value, str) else "",
)
def test_column_names_and_row_count(text, expected, read_both):
    frame = read_both(text).frame
    assert list(frame) == expected
    assert len(frame) == 12


@pytest.mark.parametrize("header", ["Shop,Web,,Till,\n,Units,Sum,Units,Sum\n", "Shop,a,b,c,d\n,kg,kg,m,m\n"])
def test_inserted_column_keeps_header_rows_aligned(header, read_content, write_to_bytes):
    table = read_content(header + SALES)
    frame = table.frame.copy()
    frame.insert(2, "new", 5)
    output = write_to_bytes(table, frame)
    assert {line.count(b",") for line in output.splitlines()} == {5}
    assert read_content(output, "again.csv").frame.equals(frame)


def test_repeated_two_row_header_is_skipped(read_both):
    assert read_both(("Shop,Web,,Till,\n,Units,Sum,Units,Sum\n" + SALES) * 2).frame.shape == (24, 5)
