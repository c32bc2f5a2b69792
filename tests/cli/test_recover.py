import pandas as pd
import pytest

import itp


def test_recover_restores_only_lost_columns(run_cli, sales, model_path, read_csv_text):
    sales.loc[7, "luck"] = ""
    sales.loc[9, "luck"] = "?"
    sales.drop(columns="zone").assign(units="").to_csv("data.csv", index=False)
    result = run_cli("recover", "data.csv", "--model", model_path)
    assert result.status == 0
    assert read_csv_text("data.recovered.csv").equals(sales)
    assert "Restored 2 columns" in result.output_text
    assert "held-out error" in result.output_text


@pytest.mark.usefixtures("short_training")
def test_recover_with_reference_matches_python_api(run_cli, sales, reference_path):
    sales.drop(columns="total").to_csv("data.csv", index=False)
    assert (
        run_cli("recover", "data.csv", "--reference", reference_path, "--effort", "quick", "-o", "out.csv").status == 0
    )
    restored = itp.recover(itp.read_table("data.csv"), itp.read_table(reference_path), effort="quick").frame
    pd.testing.assert_frame_equal(itp.read_table("out.csv").frame, restored, check_dtype=False)


def test_unpredictable_column_stays_blank(run_cli, sales, model_path, read_csv_text):
    sales.drop(columns=["luck", "code", "zone"]).to_csv("data.csv", index=False)
    result = run_cli("recover", "data.csv", "--model", model_path, "-o", "out.csv")
    assert result.status == 1
    assert read_csv_text("out.csv").equals(sales.assign(luck="", code=""))
    assert "luck: it cannot be predicted" in result.output_text
    assert "code: ids and free text are never invented" in result.output_text


def test_lost_option_resolves_renamed_column_error(run_cli, sales, model_path, read_csv_text):
    sales.rename(columns={"zone": "area"}).to_csv("data.csv", index=False)
    assert "--lost 'zone'" in run_cli("recover", "data.csv", "--model", model_path).err
    for command in ("recover", "fill"):
        assert run_cli(command, "data.csv", "--model", model_path, "--lost", "zone", "-o", "out.csv").status == 0
        assert read_csv_text("out.csv").drop(columns="area").equals(sales)
    assert run_cli("verify", "data.csv", "--model", model_path, "--lost", "zone").status in (0, 1)
