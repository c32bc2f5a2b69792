from importlib.resources import files

import numpy as np
import pandas as pd
import pytest

import synth
from synth.__main__ import main


@pytest.mark.parametrize(("row_count", "seed"), [(1, 0), (40, 1), (700, 2), (5000, 3)])
def test_orders_satisfy_rules(row_count, seed):
    table = synth.orders(row_count, seed)
    assert table.order_id.nunique() == row_count
    for key, value in [("city", "region"), ("product", "unit_price"), ("customer", "phone")]:
        assert table.groupby(key)[value].nunique().max() == 1
    assert np.allclose(table.total, table.unit_price * table.quantity)
    assert (table.ship_date - table.order_date).dt.days.between(1, 8).all()
    assert (table.return_reason.isna() == (table.returned == "no")).all()
    assert table.drop(columns="return_reason").notna().all(axis=None)


def test_bundled_demo_matches_generator_output(tmp_path):
    main(["demo", "-o", str(tmp_path / "orders.csv")])
    assert (tmp_path / "orders.csv").read_text() == (files("itp") / "data" / "orders.csv").read_text()


def test_command_supports_custom_relation(tmp_path, monkeypatch, capsys):
    (tmp_path / "custom_relation.py").write_text("def compute_area(x):\n    return x[:, 0] * x[:, 1]\n")
    monkeypatch.syspath_prepend(tmp_path)
    main(
        [
            "table",
            "custom_relation:compute_area",
            "--rows",
            "30",
            "--noise",
            "0.01",
            "--best",
            "-o",
            str(tmp_path / "t.csv"),
        ]
    )
    table = pd.read_csv(tmp_path / "t.csv")
    assert np.allclose(table.x3, table.x1 * table.x2, atol=0.02)
    assert "NRMSE" in capsys.readouterr().err


def test_command_writes_injected_error_list(tmp_path, capsys):
    main(["orders", "--rows", "100", "--errors", "0.01", "--truth", str(tmp_path / "truth.csv")])
    assert len(capsys.readouterr().out.splitlines()) == 101
    assert len(pd.read_csv(tmp_path / "truth.csv")) == 16


def test_invalid_option_prints_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["table", "cubic"])
    assert capsys.readouterr().err == "Unknown relation 'cubic'. Choose from linear, exponential.\n"
