"""The savings of a large fill, on short tables with lowered size limits."""

import numpy as np
import pandas as pd
import pytest

from itp import api
from itp.config import ModelConfig
from itp.engine import fold_model, training
from itp.engine.predictor import Engine

ROW_COUNT = 3000
pytestmark = pytest.mark.usefixtures("short_training")


@pytest.fixture(autouse=True)
def lower_size_limits(monkeypatch):
    monkeypatch.setattr(training, "LARGE_TABLE_CELLS", 1000)
    monkeypatch.setattr(fold_model, "MAX_SECOND_STAGE_ROWS", 2000)


def fit_with_gaps(complete, **settings):
    incomplete = complete.mask(np.random.default_rng(0).random(complete.shape) < 0.1)
    return api.fit_fill_model(incomplete, ModelConfig(**settings), blanks="fill"), incomplete


def test_linear_table_drops_second_stage_and_mixture():
    rng = np.random.default_rng(1)
    complete = pd.DataFrame(rng.normal(size=(ROW_COUNT, 1)) + 0.3 * rng.normal(size=(ROW_COUNT, 6)))
    model, incomplete = fit_with_gaps(complete)
    engine = model.state.engine
    assert engine.second_stage == {"gaps": {}}
    assert engine.first_stage.keys() == {"line", "mixture 2"}
    errors = (model.fill(incomplete, blanks="fill") - complete).to_numpy()[incomplete.isna()]
    assert np.sqrt(np.mean(errors**2)) < 0.36  # the best possible is about 0.33


def test_trees_are_kept_if_one_column_needs_them():
    complete = pd.DataFrame(np.random.default_rng(1).random((ROW_COUNT, 3)), columns=["a", "b", "c"])
    complete["step"] = (complete["a"] * 12).astype(int) % 2 + 0.1 * complete["b"]
    model, _ = fit_with_gaps(complete, without=["rules", "neighbours"])
    assert "trees" in model.state.engine.second_stage["gaps"]
    filled = model.fill(complete[:200], mask=["step", "c"])
    assert (filled["step"] - complete["step"][:200]).abs().median() < 0.15


def test_only_dependent_gaps_take_second_pass(monkeypatch):
    rng = np.random.default_rng(1)
    complete = pd.DataFrame(rng.normal(size=(3 * ROW_COUNT, 9)), columns=list("abcdefghi"))
    complete["b"] = complete["a"] ** 2 + 0.05 * complete["b"]
    complete["size"] = np.where(complete["c"] + 0.1 * rng.normal(size=len(complete)) > 0, "large", "small")
    model, _ = fit_with_gaps(complete, effort="quick", without=["rules", "neighbours"])
    pairs = np.argwhere(np.triu(model.state.engine.dependent_columns))
    assert complete.columns.to_numpy()[pairs].tolist() == [["a", "b"], ["c", "size"]]

    target_counts, predict = [], Engine.predict

    def count_targets(engine, cells, target_mask):
        target_counts.append(target_mask.sum())
        return predict(engine, cells, target_mask)

    monkeypatch.setattr(Engine, "predict", count_targets)
    filled = model.fill(complete[:50], mask=["c", "size", "d", "e"])
    assert target_counts == [200, 50]
    assert ((filled["c"] > 0) == (filled["size"] == "large")).all()
