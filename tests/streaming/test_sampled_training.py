import numpy as np
import pandas as pd
import pytest

import itp
from itp import api
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.config import ModelConfig
from itp.engine import training_config
from itp.files import limits
from itp.streaming.fitting import load_training_rows


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(training_config, "MAX_TRAINING_ROWS", 1600)
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 1600)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("whole_orders_missing", [False, True])
def test_the_reported_error_is_that_of_the_filled_cells(tmp_path, set_chunk_bytes, streamed, whole_orders_missing):
    rng = np.random.default_rng(0)
    order = rng.permutation(np.arange(2400) // 2)
    truth = pd.DataFrame({"order": order + 5000, "shop": rng.choice(list("abcdef"), 1200)[order]})
    truth["amount"] = rng.uniform(1, 99, len(truth)).round(2)
    is_gap = (rng.random(1200) < 0.2)[order] if whole_orders_missing else rng.random(len(truth)) < 0.2
    truth.assign(shop=truth.shop.mask(is_gap)).to_csv(tmp_path / "data.csv", index=False)
    if streamed:
        set_chunk_bytes(9000)
    filled = itp.fill_file(tmp_path / "data.csv", tmp_path / "out.csv", effort="quick")
    actual_error = (pd.read_csv(tmp_path / "out.csv").shop != truth.shop)[is_gap].mean()
    assert "order determines shop" in [rule.text for rule in filled.model.rules]
    assert filled.outcomes[0].score.error == pytest.approx(actual_error, abs=0.1)
    assert streamed or whole_orders_missing or actual_error < 0.25


def test_a_held_out_row_does_not_confirm_its_own_lookup_entry():
    rng = np.random.default_rng(0)
    order = np.concatenate([np.arange(450) // 3, 1000 + np.arange(450)])
    frame = pd.DataFrame({"order": order, "shop": rng.choice(list("abcdef"), 1500)[order]})
    frame = frame.assign(shop=frame.shop.mask(rng.random(900) < 0.02))
    model_path = api.fit_fill_model(frame, ModelConfig(effort="quick"))
    assert model_path.rules
    assert 0.3 < model_path.evaluate().error["shop"] < 0.55


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
@pytest.mark.parametrize("row_count", [6000, 20_000])
def test_a_sample_has_the_kinds_of_the_whole_file(tmp_path, set_chunk_bytes, name, row_count):
    rng, index = np.random.default_rng(0), np.arange(row_count)
    frame = pd.DataFrame({"order": index // 2, "order_id": index // 2 + 7, "line": index, "x": rng.random(row_count)})
    frame = frame.assign(code=[f"K{i // 2}" for i in index], uuid=[f"u-{i}" for i in index])
    frame = frame.assign(note=[f"note about {i}" for i in index], cents=rng.integers(0, 20 * row_count, row_count))
    itp.files.write_frame(frame, tmp_path / name)
    expected = Schema.infer_columns(InputFrame.from_data(itp.read_table(tmp_path / name)))
    set_chunk_bytes(20_000)
    with itp.open_table(tmp_path / name) as file:
        sample, _ = load_training_rows(file, ModelConfig(order=None))
    assert len(sample) < row_count
    assert [c.kind for c in Schema.infer_columns(InputFrame.from_data(sample)).columns] == [
        c.kind for c in expected.columns
    ]
