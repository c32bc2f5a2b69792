"""A table that is too wide to learn is refused by the reader, before its columns are typed."""

import numpy as np
import pandas as pd
import pytest

import itp
from itp.app.page.state.source import FileSource
from itp.cli import main
from itp.files.limits import limit_columns

EXPECTED_MESSAGE = "it has 2,001 columns, and the limit is 2,000"


@pytest.mark.parametrize(("suffix", "method"), [("csv", "to_csv"), ("xlsx", "to_excel"), ("parquet", "to_parquet")])
def test_wide_file_is_refused_while_reading(suffix, method, tmp_path, capsys):
    path = tmp_path / f"wide.{suffix}"
    getattr(pd.DataFrame(np.ones((2, 2001))).add_prefix("c"), method)(path, index=False)
    assert main(["fit", str(path)]) == 2
    assert EXPECTED_MESSAGE in capsys.readouterr().err
    for read_content in (
        lambda: itp.fill_file(path, path),
        lambda: itp.verify_file(path),
        FileSource(path, path.name).read_table,
    ):
        with pytest.raises(itp.InputError, match=EXPECTED_MESSAGE):
            read_content()


def test_limit_ignores_empty_fields_and_ends_with_its_block(tmp_path):
    path = tmp_path / "padded.csv"
    path.write_text("a,b,,,,\n1,2,,,,\n3,4,,,,\n")
    with limit_columns(2):
        assert list(itp.read_table(path).frame.columns[:2]) == ["a", "b"]
    with limit_columns(1), pytest.raises(itp.InputError, match="2 columns"):
        itp.read_table(path)
    assert len(itp.read_table(path)) == 2
