import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import itp
from itp.files import limits

pytestmark = pytest.mark.usefixtures("short_training")


@pytest.fixture(scope="module")
def complete_rows():
    rng = np.random.default_rng(0)
    city, price = rng.choice(["Lyon", "Nice", "Metz"], 240), rng.uniform(2, 40, 240).round(2)
    zone = pd.Categorical(np.where(city == "Nice", "south", "east"))
    return pd.DataFrame(
        {"city": city, "zone": zone, "price": price, "tax": (price / 5 + rng.normal(size=240)).round(1)}
    )


@pytest.fixture
def rows(complete_rows):
    rows = complete_rows.copy()
    rows.loc[3::20, "zone"] = rows.loc[7::20, "tax"] = None
    return dd.from_pandas(rows, npartitions=3)


def test_model_fills_lazily_with_the_cells_and_dtypes_of_a_fill_in_memory(complete_rows, rows):
    model, computed_lengths = itp.TableModel(effort="quick", order=None).fit(complete_rows), []

    def record_partition(partition):
        computed_lengths.append(len(partition))
        return partition

    rows = rows.map_partitions(lambda partition: partition[partition.index // 80 != 1])  # empties the second
    rows = rows.drop(columns="price")
    filled = model.fill(rows.map_partitions(record_partition, meta=rows), blanks="fill")
    assert (computed_lengths, filled.divisions) == ([], rows.divisions)
    expected = model.fill(rows.compute(), blanks="fill")
    pd.testing.assert_frame_equal(filled.compute(scheduler="threads"), expected)
    assert filled.dtypes.to_dict() == expected.dtypes.to_dict()
    east_rows = dd.from_pandas(complete_rows.assign(zone=pd.Categorical([None, "east"] * 120)), npartitions=2)
    assert not model.fill(east_rows)["zone"].cat.known  # the fill can add "south"
    for options in ({"mask": rows.isna()}, {"reference": complete_rows}, {"estimate": "median"}):
        with pytest.raises(itp.InputError, match=next(iter(options))):
            model.fill(rows, **options)


def test_one_call_fill_of_a_series_equals_that_in_memory():
    level = np.random.default_rng(0).normal(size=240).cumsum().round(2)
    rows = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=240), "level": level})
    rows.loc[[40, 79, 80, 160], "level"] = None  # three are at the edge of a partition
    partitioned = dd.from_pandas(rows, npartitions=3)
    filled = itp.fill(partitioned, effort="quick")
    assert filled.divisions == partitioned.divisions
    pd.testing.assert_frame_equal(filled.compute(), itp.fill(rows, effort="quick"))


def test_one_call_fill_trains_on_a_sample_of_a_large_frame(complete_rows, rows, monkeypatch):
    monkeypatch.setattr(limits, "SERIES_CELLS", 100)
    monkeypatch.setattr(limits, "SAMPLE_ROWS", 120)
    filled = itp.fill(rows[["city", "zone"]], effort="quick").compute()
    assert filled["zone"].tolist() == complete_rows["zone"].tolist()
    with pytest.raises(itp.InputError, match="order and entity need the whole table"):
        itp.fill(rows, order="rows")


def test_absent_columns_are_declared_with_their_computed_dtypes(complete_rows):
    training = complete_rows[["city", "zone"]].assign(id=np.arange(240), code=pd.Categorical(complete_rows.city.str[0]))
    model = itp.TableModel(effort="quick", order=None, without=["network"]).fit(training)
    filled = model.fill(dd.from_pandas(training[["city"]], npartitions=2))
    assert filled.dtypes.to_dict() == filled.compute(scheduler="sync").dtypes.to_dict()


def test_other_tasks_ask_for_a_computed_frame(rows):
    with pytest.raises(itp.InputError, match=r"Call its compute\(\)"):
        itp.verify(rows)
