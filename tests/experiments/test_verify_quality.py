import pytest

import synth
from experiments import verify_quality
from experiments.__main__ import main

pytestmark = pytest.mark.usefixtures("short_training")


def test_clean_and_dirty_file_pair_is_scored(tmp_path, capsys):
    clean = synth.orders(300, seed=0)
    dirty, _ = synth.plant_errors(clean, rate=0.02, seed=0, kinds=["variant"], columns=["city", "product"])
    clean.to_csv(tmp_path / "clean.csv", index=False)
    dirty.to_csv(tmp_path / "dirty.csv", index=False)
    assert main(["verify", str(tmp_path), "--effort", "quick"]) == 0
    names, _, values = (line.split(" | ") for line in capsys.readouterr().out.splitlines())
    assert float(values[names.index("repair F1")]) > 0.8


def test_synthetic_tables_are_scored_per_error_kind(capsys, monkeypatch):
    monkeypatch.setattr(verify_quality, "RELATIONS", verify_quality.RELATIONS[-1:])
    assert main(["verify", "--rows", "150", "--rate", "0.05", "--repeats", "1", "--effort", "quick"]) == 0
    assert "| wrong_row |" in capsys.readouterr().out


def test_directory_without_file_pair_is_rejected(tmp_path):
    assert main(["verify", str(tmp_path)]) == 2
