import numpy as np
import pandas as pd
import pytest

import itp
from itp import api
from itp.config import ModelConfig
from itp.engine.experts.base import FeatureBatch
from itp.engine.experts.neighbours import NeighbourExpert, NeighbourIndex

ROW_COUNT, QUERY_COUNT = 2600, 300


@pytest.fixture(scope="module")
def places():
    """`level` depends on the position alone, and four other columns are noise."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(-1, 1, (ROW_COUNT, 6)), columns=["x", "y", "a", "b", "c", "d"])
    return frame.assign(level=np.sin(4 * frame.x) * np.cos(4 * frame.y))


@pytest.fixture(scope="module")
def attention(places):
    incomplete = places.assign(level=places.level.mask(places.index < QUERY_COUNT))
    model = api.fit_fill_model(incomplete, ModelConfig(without=("trees", "network", "rules")), blanks="fill")
    (expert,) = model.state.engine.second_stage["gaps"]["attention"]
    return expert


def select_queries(index):
    return index.reference[index.reference.imputed[:, -1]]


def test_attention_learns_which_columns_matter(attention):
    index, queries = attention.index, select_queries(attention.index)
    x, y = queries.cells.values[:, :2].T
    expected = queries.binnings[-1].standardize(np.sin(4 * x) * np.cos(4 * y))
    learned, fixed = (
        np.sqrt(np.mean((expert.predict_batch(queries)[6].mean - expected) ** 2))
        for expert in (attention, NeighbourExpert(NeighbourIndex(index.reference)))
    )
    assert learned < 0.3 * fixed


def test_prediction_depends_only_on_its_row(attention):
    queries = select_queries(attention.index)
    together, alone = attention.predict_batch(queries)[6], attention.predict_batch(queries[5:6])[6]
    np.testing.assert_allclose(alone.mean, together.mean[5:6], atol=1e-5)
    np.testing.assert_allclose(together.probs.sum(1), 1, atol=1e-5)


def test_imputed_value_is_not_evidence_for_itself(attention):
    queries = select_queries(attention.index)
    changed = FeatureBatch(queries.cells.copy(), queries.binnings, queries.target_mask, queries.imputed)
    changed.cells.values[:, -1] *= -1
    np.testing.assert_array_equal(attention.predict_batch(changed)[6].mean, attention.predict_batch(queries)[6].mean)


def test_training_row_is_not_its_own_neighbour(attention):
    index, rows = attention.index, np.arange(200)
    assert (index.find_neighbours(index.reference[rows], rows).nearest.numpy() != rows[:, None]).all()


@pytest.mark.parametrize("row_count", [7, 12, 40])
def test_fewer_rows_than_neighbours_are_filled(places, row_count):
    incomplete = places.head(row_count).mask(np.eye(row_count, 7, dtype=bool))
    assert itp.fill(incomplete, blanks="fill").notna().all(axis=None)


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize(
    ("transform", "has_network"),
    [(np.abs, False), (lambda frame: np.exp(8 * frame), True), (lambda frame: frame.clip(lower=0.5), True)],
)
def test_network_is_kept_for_heavy_tails_and_repeated_values(places, transform, has_network):
    incomplete = transform(places.head(100)).mask(np.eye(100, 7, dtype=bool))
    engine = api.fit_fill_model(incomplete, ModelConfig(), blanks="fill").state.engine
    assert ("network" in engine.first_stage) == has_network
