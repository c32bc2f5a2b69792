"""Failure cases reported for other imputers, tested with both `itp.fill` and `TableModel.fill`."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import itp
from tests.training import shorten_training

QUICK = {"effort": "quick"}
ESTIMATES = ("likely", "mean")


def bind_model(frame, mask=None):
    return partial(itp.TableModel(**QUICK).fit(frame, mask).fill, frame, mask)


def bind_function(frame, mask=None):
    return partial(itp.fill, frame, mask, **QUICK)


@pytest.fixture(params=[bind_function, bind_model], ids=["function", "model"])
def bind_fill(request):
    """Return a function that binds a fill to `frame` and `mask`, so that calls with other options share the model."""
    return request.param


@pytest.fixture
def fill(bind_fill):
    return lambda frame: bind_fill(frame)()


def make_shop_table(row_count=150):
    """Generate a table in which price and size depend on weight."""
    rng = np.random.default_rng(0)
    weight = rng.uniform(1, 10, row_count).round(2)
    size = np.array(["S", "M", "L"])[np.digitize(weight, [4, 7])]
    return pd.DataFrame({"weight": weight, "price": (5 * weight + rng.normal(0, 1, row_count)).round(2), "size": size})


def make_gap_mask(frame, stride=3):
    """Return a boolean mask with one gap in every `stride`-th row, cycling through the columns."""
    gaps, rows = np.zeros(frame.shape, bool), np.arange(0, len(frame), stride)
    gaps[rows, np.arange(len(rows)) % frame.shape[1]] = True
    return gaps


def assert_shop_restored(filled, truth, gaps):
    assert filled.notna().all().all()
    assert_frame_equal(filled.mask(gaps), truth.mask(gaps))
    weight, price, size = (filled.iloc[:, j].to_numpy()[gaps[:, j]] for j in range(3))
    true_weight, true_price, true_size = (truth.iloc[:, j].to_numpy()[gaps[:, j]] for j in range(3))
    assert np.abs(weight - true_weight).mean() < 0.5
    assert np.abs(price - true_price).mean() < 2.5
    assert (size == true_size).mean() > 0.75


@pytest.fixture(scope="module")
@shorten_training()
def model():
    return itp.TableModel(**QUICK).fit(make_shop_table())


@pytest.mark.usefixtures("short_training")
def test_blank_column_is_kept_and_constant_column_is_filled(bind_fill):
    truth = make_shop_table().assign(never=np.nan, rate=0.19, shop="Lyon", day=pd.Timestamp("2024-03-01"), zero=0.0)
    incomplete = truth.copy()
    for index, name in enumerate(["rate", "shop", "day", "zero"]):
        incomplete.loc[index::9, name] = None
    fill = bind_fill(incomplete)
    assert_frame_equal(fill(blanks="fill"), truth, check_exact=True)
    # One label and blanks is also how a checkbox is exported.
    assert_frame_equal(fill(blanks="auto"), truth.assign(shop=incomplete["shop"]), check_exact=True)


@pytest.mark.usefixtures("short_training")
def test_dtypes_are_preserved(bind_fill):
    high = np.random.default_rng(0).random(160) < 0.5
    days = pd.to_datetime(np.where(high, "2024-07-01 09:30", "2024-01-01 18:00")).tz_localize("Europe/Paris")
    columns = {
        "uint8": np.where(high, 255, 0).astype(np.uint8),
        "Int64": pd.array(np.where(high, 7, -3), "Int64"),
        "boolean": pd.array(high, "boolean"),
        "category": pd.Categorical(np.where(high, "b", "a"), ["unused", "b", "a"]),
        "ordered": pd.Categorical(np.where(high, "high", "low"), ["low", "high"], ordered=True),
        "string": pd.array(np.where(high, "yes", "no"), "string"),
        "zoned": days,
    }
    truth = pd.DataFrame(columns)
    gaps = make_gap_mask(truth)
    marked = pd.DataFrame(gaps & (truth.columns == "uint8"), columns=truth.columns)
    incomplete = truth.mask(gaps).assign(uint8=truth["uint8"].where(~marked["uint8"], 99))
    fill = bind_fill(incomplete, marked)
    for estimate in ESTIMATES:
        assert_frame_equal(fill(estimate=estimate), truth)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(1000, 1150),
        pd.Index(np.random.default_rng(0).permutation(150), name="key"),
        pd.Index(["a", "b", "a"] * 50),
        pd.MultiIndex.from_product([range(50), list("xxy")], names=["shelf", "slot"]),
    ],
    ids=["from 1000", "shuffled", "repeats", "two levels"],
)
@pytest.mark.usefixtures("short_training")
def test_index_and_integer_column_names_are_preserved(fill, index):
    truth = make_shop_table().set_axis(index).set_axis([2, 0, 17], axis=1)
    gaps = make_gap_mask(truth)
    assert_shop_restored(fill(truth.mask(gaps)), truth, gaps)


@pytest.fixture(params=["model", "reference"])
def fill_new(request, model):
    return model.fill if request.param == "model" else lambda rows: itp.fill(rows, reference=make_shop_table(), **QUICK)


@pytest.mark.usefixtures("short_training")
def test_unseen_level_is_kept_and_its_row_is_filled(fill_new):
    filled = fill_new(pd.DataFrame({"weight": [2.0, 9.0], "price": np.nan, "size": ["XS", "XL"]}))
    assert filled["size"].tolist() == ["XS", "XL"]
    assert filled["price"].tolist() == pytest.approx([10, 45], abs=4)


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.usefixtures("short_training")
def test_rows_with_subset_of_levels_are_filled(fill_new, dtype):
    size = pd.Series(["L", None, None], dtype=dtype)
    filled = fill_new(pd.DataFrame({"weight": [9, 9, 2], "price": [45, 45, 10], "size": size}))
    assert filled["size"].tolist() == ["L", "L", "S"]


@pytest.mark.usefixtures("short_training")
def test_reordered_and_extra_columns_are_preserved(fill_new):
    rows = pd.DataFrame({"memo": ["?", None], "size": [None, "L"], "price": [10, np.nan], "weight": [2.0, 9.0]})
    filled = fill_new(rows)
    assert_frame_equal(filled[["memo", "weight"]], rows[["memo", "weight"]])
    assert list(filled.columns) == list(rows.columns)
    assert filled["size"].tolist() == ["S", "L"]
    assert filled["price"].tolist() == pytest.approx([10, 45], abs=4)


@pytest.mark.usefixtures("short_training")
def test_gap_in_column_complete_at_fit_is_filled(fill_new):
    truth = make_shop_table(300)[150:]
    gaps = make_gap_mask(truth)
    assert_shop_restored(fill_new(truth.mask(gaps)), truth, gaps)


@pytest.mark.usefixtures("short_training")
def test_fill_accepts_zero_rows(fill_new):
    assert_frame_equal(fill_new(make_shop_table()[:0]), make_shop_table()[:0])


@pytest.mark.usefixtures("short_training")
def test_strictly_positive_column_stays_positive(bind_fill):
    rng = np.random.default_rng(0)
    level = rng.normal(size=200)
    truth = pd.DataFrame({"level": level, "dose": np.exp(3 * level + rng.normal(0, 0.3, 200))})
    fill = bind_fill(truth.assign(dose=truth["dose"].mask((level < -1.5) | (np.arange(200) % 9 == 0))))
    for estimate in ESTIMATES:
        filled = fill(blanks="fill", estimate=estimate)
        assert (filled["dose"] > 0).all()
        assert filled["dose"][level < -1.5].max() < truth["dose"].mean() / 10


@pytest.mark.parametrize(("offset", "scale"), [(1e12, 1), (0, 1e12), (0, 1e-9)])
@pytest.mark.usefixtures("short_training")
def test_extreme_offsets_and_scales_are_filled(fill, offset, scale):
    truth = make_shop_table().assign(price=lambda frame: offset + scale * frame["price"])
    gaps = truth.index % 6 == 0
    filled = fill(truth.assign(price=truth["price"].mask(gaps)))
    assert_frame_equal(filled[~gaps], truth[~gaps], check_exact=True)
    assert (filled["price"] - truth["price"])[gaps].abs().mean() < 2.5 * scale


@pytest.mark.parametrize(("dtype", "start"), [("Int64", 2**60 + 1), ("UInt64", 2**63 + 1), (object, 2**70 + 1)])
@pytest.mark.usefixtures("short_training")
def test_integers_above_2_pow_53_stay_exact(dtype, start):
    truth = make_shop_table()
    truth["bytes"] = pd.Series([start + round(price * 100) * 10**7 for price in truth.pop("price")], dtype=dtype)
    gaps = truth.index % 6 == 0
    rows = truth.assign(bytes=truth["bytes"].mask(gaps))
    assert_frame_equal(itp.fill(rows, **QUICK), rows, check_exact=True)  # by default, they are ids
    filled = itp.fill(rows, kinds={"bytes": "number"}, **QUICK)
    assert filled["bytes"].dtype == dtype
    assert filled["bytes"][~gaps].tolist() == truth["bytes"][~gaps].tolist()
    errors = [
        abs(int(actual) - int(expected))
        for actual, expected in zip(filled["bytes"][gaps], truth["bytes"][gaps], strict=True)
    ]
    assert np.mean(errors) < 2.5e9


@pytest.mark.usefixtures("short_training")
def test_values_whose_square_underflows_are_filled_in_range(fill):
    tiny = make_shop_table()["price"] * 1e-200
    assert (
        fill(make_shop_table().assign(price=tiny.mask(tiny.index % 6 == 0)))["price"]
        .between(tiny.min(), tiny.max())
        .all()
    )


@pytest.mark.usefixtures("short_training")
def test_infinities_are_preserved_and_do_not_affect_fills(fill):
    truth = make_shop_table()
    truth.loc[[1, 2, 4], "price"] = np.inf, -np.inf, np.finfo(float).max
    gaps = make_gap_mask(truth)
    assert_shop_restored(fill(truth.mask(gaps)), truth, gaps)


def test_fourteen_row_table_is_filled(fill):
    truth = make_shop_table(14)
    incomplete = truth.copy()
    incomplete.loc[3, "price"] = incomplete.loc[8, "weight"] = incomplete.loc[11, "size"] = None
    filled = fill(incomplete)
    assert filled.loc[3, "price"] == pytest.approx(truth.loc[3, "price"], abs=5)
    assert filled.loc[8, "weight"] == pytest.approx(truth.loc[8, "weight"], abs=1.2)
    assert filled.loc[11, "size"] in {"S", "M", "L"}


def test_table_with_nearly_as_many_columns_as_rows_is_filled(fill):
    rng = np.random.default_rng(0)
    truth = pd.DataFrame(rng.normal(size=(76, 3)) @ rng.normal(size=(3, 40)) + rng.normal(0, 0.3, (76, 40)))
    gaps = rng.random(truth.shape) < 0.1
    errors = (fill(truth.mask(gaps)) - truth).to_numpy()[gaps]
    assert np.sqrt(np.mean(errors**2)) < 0.5


@pytest.mark.usefixtures("short_training")
def test_single_column_table_is_filled(fill):
    numbers = fill(pd.DataFrame({"x": [*np.linspace(10, 20, 40).round(2), np.nan]}))
    assert numbers["x"].iloc[-1] == pytest.approx(15, abs=2)
    assert fill(pd.DataFrame({"x": ["a", "b", "b", "b"] * 10 + [None]}))["x"].iloc[-1] == "b"


@pytest.mark.usefixtures("short_training")
def test_all_categorical_table_is_filled(fill):
    city = np.random.default_rng(0).integers(0, 4, 150)
    names = {"city": ["Lyon", "Oslo", "Bern", "Rome"], "country": ["FR", "NO", "CH", "IT"], "euro": list("ynny")}
    truth = pd.DataFrame({name: np.array(levels)[city] for name, levels in names.items()})
    assert_frame_equal(fill(truth.mask(make_gap_mask(truth))), truth)


@pytest.mark.usefixtures("short_training")
def test_all_blank_row_is_filled(fill):
    incomplete = make_shop_table()
    incomplete.loc[7] = None
    weight, price, size = fill(incomplete).loc[7]
    assert 1 <= weight <= 10
    assert price == pytest.approx(5 * weight, abs=6)
    assert abs("SML".index(size) - np.digitize(weight, [4, 7])) <= 1


@pytest.mark.usefixtures("short_training")
def test_dependent_column_is_empty_when_predicted_condition_is_false(bind_fill):
    rng = np.random.default_rng(0)
    restless = rng.uniform(-3, 3, 400).round(2)
    moved = restless + rng.normal(size=400) > 0
    age = np.where(moved, rng.integers(18, 60, 400), np.nan)
    frame = pd.DataFrame({"restless": restless, "moved?": np.where(moved, "yes", "no"), "age at move": age})
    mask = pd.DataFrame({"moved?": frame.index < 120, "age at move": frame.index < 120})
    fill = bind_fill(frame, mask)
    for estimate in ESTIMATES:
        filled = fill(estimate=estimate)
        assert_series_equal(filled["age at move"].isna(), filled["moved?"] == "no", check_names=False)
        assert ((filled["moved?"] == "yes") == moved)[:120].mean() > 0.75


@pytest.mark.usefixtures("short_training")
def test_near_unique_text_is_left_blank_and_reported():
    frame = make_shop_table().assign(name=[f"{a}{b} {c}son" for a in "ABCDE" for b in "aeiouy" for c in "KLMNO"])
    frame.loc[::10, "name"], frame.loc[1, "name"] = None, frame.loc[2, "name"]
    model = itp.TableModel(**QUICK).fit(frame)
    for blanks in ("auto", "fill"):
        assert_frame_equal(itp.fill(frame, blanks=blanks, **QUICK), frame)
        assert_frame_equal(model.fill(frame, blanks=blanks), frame)
        [outcome] = model.complete(frame, blanks=blanks).outcomes
        assert (outcome.column, outcome.kind, outcome.carried, outcome.filled) == ("name", "text", 15, 0)


def make_random_frame(rng):
    row_count = int(rng.choice([3, 12, 40, 90]))
    level = rng.normal(size=row_count)
    codes, days = rng.integers(0, 3, row_count), pd.to_timedelta((level * 50).round(), "D")
    generators = {
        "float": lambda: level * 10.0 ** rng.integers(-9, 13),
        "float32": lambda: (level + rng.normal(size=row_count)).astype(np.float32),
        "Int64": lambda: pd.array(rng.integers(0, 50, row_count) * 10**6 + 2**60 + 1, "Int64"),
        "uint8": lambda: rng.integers(0, 256, row_count, np.uint8),
        "bool": lambda: level > 0,
        "boolean": lambda: pd.array(codes > 0, "boolean"),
        "category": lambda: pd.Categorical.from_codes(codes, ["b", "a", "c", "unused"]),
        "text": lambda: np.array(["Lyon", " lyon", "None"])[codes],
        "numerals": lambda: [f"${abs(value) * 1000:,.2f}" for value in level],
        "objects": lambda: np.array([1, "one", 2.5], object)[codes],
        "zoned": lambda: pd.Timestamp("2024-03-31 00:00:00.000000001", tz="Europe/Paris") + days,
        "duration": lambda: days,
        "name": lambda: [f"person {number}" for number in rng.permutation(row_count)],
        "wild": lambda: np.where(codes == 0, rng.choice([np.inf, -np.inf, -0.0], row_count), level),
        "constant": lambda: np.full(row_count, 0.1),
        "blank": lambda: np.full(row_count, np.nan),
    }
    frame = pd.DataFrame(
        {name: generators[name]() for name in rng.choice(list(generators), rng.integers(2, 8), replace=False)}
    )
    gaps = (rng.random(frame.shape) < rng.choice([0, 0.1, 0.6], frame.shape[1])) & ~frame.columns.isin(
        ["uint8", "bool"]
    )
    return frame.mask(gaps).assign(level=level).set_axis(rng.integers(0, row_count, row_count))


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.usefixtures("short_training")
def test_fill_never_modifies_non_target_cells(seed):
    rng = np.random.default_rng(seed)
    frame = make_random_frame(rng)
    before, mask = frame.copy(), rng.random(frame.shape) < rng.choice([0, 0.15])
    mask[0] = False
    blanks, estimate = str(rng.choice(["auto", "fill", "keep"])), str(rng.choice(["likely", "mean"]))
    only = ["level"] if rng.random() < 0.2 else None
    filled = (bind_function, bind_model)[seed % 2](frame, mask)(blanks=blanks, estimate=estimate, only=only)

    assert_frame_equal(frame, before, check_exact=True)
    assert_frame_equal(filled[:0], frame[:0])
    assert filled.index.equals(frame.index)
    target_mask = (mask | (frame.isna().to_numpy() & (blanks != "keep"))) & frame.columns.isin(only or frame.columns)
    # Compare reprs, so that 1 differs from 1.0, 0.0 from -0.0, and None from NaN.
    assert list(map(repr, filled.to_numpy(object)[~target_mask])) == list(
        map(repr, frame.to_numpy(object)[~target_mask])
    )


@pytest.mark.parametrize(("template", "unparsable_text"), [("{}.25", '"1,5"'), ("2024-03-{:02}", "01/02/2024")])
@pytest.mark.usefixtures("short_training")
def test_cell_in_different_notation_is_flagged(template, unparsable_text, tmp_path):
    cells = [unparsable_text if row == 7 else template.format(row % 28 + 1) for row in range(80)]
    (tmp_path / "t.csv").write_text("a,b\n" + "".join(f"{cell},{row % 3}\n" for row, cell in enumerate(cells)))
    assert itp.verify(itp.read_table(tmp_path / "t.csv"), **QUICK).scores["a"][7] > 0.9
