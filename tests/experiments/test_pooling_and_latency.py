import numpy as np
import pandas as pd
import pytest

from experiments.__main__ import main
from experiments.suggest_latency import iterate_row_prefixes


def test_row_prefixes_grow_left_to_right():
    rows = pd.DataFrame({"a": [1], "b": [np.nan], "c": ["x"]})
    assert list(iterate_row_prefixes(rows)) == [{}, {"a": 1}, {"a": 1, "b": None}]


def test_pooling_command_resumes_from_its_results(tmp_path, capsys):
    arguments = ["pooling", "--designs", "skip", "--draws", "2", "--results", str(tmp_path / "results.csv")]
    for repeat_count in (1, 2):
        assert main([*arguments, "--repeats", str(repeat_count)]) == 0
        [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| skip | smoker | itp |")]
        assert line.endswith(f"| {repeat_count} |")


@pytest.mark.usefixtures("short_training")
def test_latency_command_reports_every_suggestion(table_directory, capsys):
    assert main(["latency", str(table_directory / "orders.csv"), "--typed-rows", "3", "--effort", "quick"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].endswith("| 21 |")
    assert lines[4].startswith("| with history |")
    assert lines[4].endswith("| 21 |")
