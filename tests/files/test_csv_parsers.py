"""The fast paths through Arrow give the same cells and values as the general code."""

import random
import re

import numpy as np
import pytest

from itp.columns.date_notation import DateNotation
from itp.errors import InputError
from itp.files import limits
from itp.files.csv import columns, fields
from itp.files.csv.fields import FieldIndex, FieldSyntax

FIELDS = [
    "",
    "1",
    " 2.5 ",
    "é\u00a0",
    "\0",
    "a\\",
    '""',
    '" b "',
    '"c,d"',
    '"e""f"',
    '"g\nh"',
    '"\r\n"',
    '""""',
    "\ufeff",
]
IRREGULAR_FIELDS = ['5" nail', ' "a"', '"a" ', '"a"b', '"open', '"', "1,2", "\n", "\r", "title\n"]


def make_text(rng):
    def make_field():
        return rng.choice(IRREGULAR_FIELDS if rng.random() < 0.04 else FIELDS)

    line_end = rng.choice(["\n", "\r\n", "\r"])
    lines = [",".join(make_field() for _ in range(3)) for _ in range(rng.randint(1, 8))]
    return (line_end.join(lines) + line_end * rng.randint(0, 2)).encode()


@pytest.mark.parametrize("block_bytes", [7, 64, 1000])
def test_quote_scan_matches_the_grammar_at_any_block_size(monkeypatch, block_bytes):
    monkeypatch.setattr(fields, "_CACHE_BLOCK_BYTES", block_bytes)
    rng, field = random.Random(0), rb'(?:"(?:[^"]|"")*+(?:"|\Z)|[^",\r\n]*)'
    for text in (make_text(rng) + make_text(rng) for _ in range(100)):
        expected = None
        if re.fullmatch(rb"%s(?:[,\r\n]%s)*" % (field, field), text):
            expected = (text.count(b'"') % 2 == 0, bool(re.search(rb"[\r\n]", b"".join(text.split(b'"')[1::2]))))
        assert fields.scan_standard_quotes(text, FieldSyntax(","), is_complete=True) == expected, text


@pytest.mark.parametrize("in_memory_bytes", [0, limits.IN_MEMORY_BYTES], ids=["threaded", "serial"])
def test_parsers_agree_on_random_text(monkeypatch, in_memory_bytes):
    monkeypatch.setattr(limits, "IN_MEMORY_BYTES", in_memory_bytes)
    monkeypatch.setattr(columns, "MIN_TEXT_BYTES", 0)
    rng, syntax, parsed_count = random.Random(0), FieldSyntax(",", 3), 0
    for text in (make_text(rng) for _ in range(300)):
        if (grid := columns.parse_regular_text(text, syntax)) is None:
            continue
        parsed_count += 1
        index = FieldIndex(text, syntax)
        expected = [index.read_column(column).to_pylist() for column in range(max(3, index.widths.max()))]
        assert [cells.to_pylist() for cells in grid.columns] == expected, text
        assert all(grid.widths[row] == index.widths[row] for row in range(len(grid)) if any(grid.take_rows([row])[0]))
    assert parsed_count > 120


def test_large_file_with_title_is_patched_and_has_limits(read_content, write_to_bytes):
    text = 'Title\r\nid,"name",x\r\n' + "".join(f'{n},"a, {n % 7}",{n % 9}.5\r\n' for n in range(8000)) + "8000,b\r\n"
    table = read_content(text)
    assert (table.address(8000), table.frame["name"][3]) == ("line 8003", "a, 3")
    assert write_to_bytes(table, table.frame.fillna({"x": 1})).decode() == text[:-2] + ",1.0\r\n"
    with pytest.raises(InputError, match="a cell at line 8004 is longer"):
        read_content(text + f"1,{'z' * 1_000_001},2\r\n")


@pytest.mark.parametrize("other", ["2024-02-30", "2024-01-13 09", "0000-01-01", "13 Jan 2024", "2024-01-13T09+01", "?"])
def test_iso_dates_parse_alike_in_bulk_and_alone(other):
    texts, notation = ["2024-01-13", "", "1999-12-31T23:59", "9999-12-31 01:02:03.456", other], DateNotation()
    np.testing.assert_allclose(notation.parse(texts), list(map(notation._parse_one, texts)), rtol=1e-15)
