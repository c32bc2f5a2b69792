import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from itp import InputError
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema


def infer_first_column(values, name="x", **options):
    frame = pd.DataFrame({name: values})
    frame["other"] = 1.5
    return Schema.infer_predictable(InputFrame.from_data(frame), **options).columns[0]


def make_rng():
    return np.random.default_rng(0)


def add_blanks(values):
    return pd.Series(values).mask(make_rng().random(len(values)) < 0.2)


def add_typos(values):
    return [f"{text}x{index}" if index % 33 == 0 else text for index, text in enumerate(values)]


KIND_CASES = {
    "counter": (np.arange(1, 200), "x", "id"),
    "repeated long integers": (2**60 + np.arange(100) % 4, "x", "category"),
    "long integer objects": (pd.Series([None, 2**70 + 1, 2**70 + 2] * 30, dtype=object), "x", "category"),
    "unique long integers": (2**60 + 7919 * np.arange(100) ** 2, "user", "id"),
    "nanoseconds": (10**18 + 10**9 * (np.arange(100) % 9), "timestamp", "number"),
    "long sentinel": ([2**63 - 1, 3, 2**63 - 1, 5, 8] * 20, "x", "number"),
    "short counter": (np.arange(14), "x", "id"),
    "shuffled counter": (make_rng().permutation(500) + 7000, "x", "id"),
    "counter with gaps": (make_rng().choice(5000, 1000, replace=False), "x", "id"),
    "counter with blanks": (add_blanks(np.arange(300)), "x", "id"),
    "named code": (make_rng().choice(10**9, 100), "PID", "id"),
    "camel case": (make_rng().choice(10**6, 20), "customerId", "id"),
    "short codes": ([f"AB-{n:04}" for n in range(50)], "x", "id"),
    "account numbers": (add_blanks(make_rng().integers(10**7, 10**8, 12)), "acct", "id"),
    "compound name": (make_rng().integers(10**5, 10**6, 25), "Kundennr", "id"),
    "abbreviated name": (make_rng().integers(10**5, 10**6, 25), "CUSTNO", "id"),
    "policy numbers": (make_rng().integers(40_000, 60_000, 25), "Policy", "id"),
    "unnamed account numbers": (make_rng().integers(10**7, 10**8, 200), "x", "id"),
    "a gas reading": (make_rng().choice(np.arange(1000, 2500), 20, replace=False), "sensor (NO2)", "number"),
    "account balances": (make_rng().integers(10**7, 10**8, 200), "account_balance", "number"),
    "unique prices": (make_rng().choice(10**7, 500, replace=False), "paid", "number"),
    "dense measurement": (make_rng().normal(50_000, 10_000, 3000).round(), "x", "number"),
    "years": (np.arange(1880, 2023), "x", "number"),
    "ages": (np.arange(90), "age", "number"),
    "a few distinct integers": ([3, 8, 1, 9, 4, 12], "x", "number"),
    "a repeated id": (make_rng().integers(5, size=100), "store_id", "number"),
    "two numbers": ([0, 1] * 10, "x", "number"),
    "constant number": ([4.0] * 10, "x", "number"),
    "constant text": (["a"] * 10, "x", "category"),
    "booleans": ([True, False, None] * 5, "x", "category"),
    "small table": (list("abcdabcdabcdaa"), "x", "category"),
    "three of each": (add_blanks([f"level {n % 100}" for n in range(300)]), "x", "category"),
    "a long tail": (["common"] * 601 + [f"rare {n}" for n in range(299)], "x", "category"),
    "many cities": ([f"city {n}" for n in make_rng().integers(3000, size=20_000)], "x", "category"),
    "long levels": (add_typos([f"a long sentence {'again ' * 20}{n % 25}" for n in range(1000)]), "x", "category"),
    "postcodes": (["00501", "02134", "10001"] * 10, "x", "category"),
    "timetable": (["09:15", "10:40", "17:05"] * 10, "x", "category"),
    "times of day": ([f"{n // 60:02}:{n % 60:02}" for n in range(0, 1400, 7)], "x", "date"),
    "names": (add_blanks([f"Person {chr(65 + n)}" for n in range(14)]), "x", "text"),
    "comments": (["fine"] * 700 + [f"the parcel {n} came late" for n in range(400)], "x", "text"),
    "lists": ([[n] for n in range(30)], "x", "text"),
    "ordered": (pd.Categorical(list("SML") * 4, list("SML"), ordered=True), "x", "ordinal"),
    "numbers as text": (["1.5", "n/a", "2.25", "7"] * 10 + ["oops"], "x", "number"),
    "decimals": ([Decimal("1.50"), Decimal("2.25")] * 3, "x", "number"),
    "date objects": ([dt.date(2024, 1, 1), dt.date(2024, 2, 1)], "x", "date"),
    "durations": (pd.to_timedelta([1, 5, 9], unit="h"), "x", "number"),
    "blank": ([None, " ", ""], "x", "empty"),
    "only marks": (["?", "?"], "x", "empty"),
}


@pytest.mark.parametrize(("values", "name", "kind"), KIND_CASES.values(), ids=KIND_CASES)
def test_column_kind_is_inferred(values, name, kind):
    assert infer_first_column(values, name).kind == kind


@pytest.mark.parametrize("power", [-12, -9, -4, -2, -1, 0, 3, 9])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_step_matches_decimal_resolution(power, dtype):
    step = float(f"1e{power}")
    column = infer_first_column((make_rng().integers(-2000, 2000, 400) * step).astype(dtype))
    assert column.step == step


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (make_rng().normal(size=300), 0),
        (make_rng().normal(size=300).astype("float32"), 0),
        (make_rng().random(300) * 1e-9, 0),
        (1e12 + make_rng().integers(10**6, size=300) / 100, 0.01),
        (2**52 + make_rng().integers(10**12, size=300), 1),
        ([*make_rng().integers(100, size=300), 2.5], 1),
        ([0] * 990 + [0.25, 1.75, 3.01] * 3, 0.01),
        ([10, 20] * 5, 1),
        (pd.date_range("2024-01-01", periods=30), 86400),
        (pd.date_range("2024-03-20", periods=30, tz="Europe/Paris"), 86400),
        (pd.date_range("2024-01-01", periods=30, freq="7min"), 60),
    ],
)
def test_step_is_inferred_for_edge_cases(values, step):
    assert infer_first_column(values).step == step


def test_rounding_to_step_leaves_no_float_artifacts():
    assert infer_first_column([0.1, 0.7, 1.2]).round_to_step(np.array([0.31, -0.01])).astype(str).tolist() == [
        "0.3",
        "0.0",
    ]


def test_levels_are_sorted_by_frequency_and_keep_case_variants():
    assert infer_first_column(["b", "Lyon", "Lyon", "a", "lyon"] * 3).levels == ["Lyon", "a", "b", "lyon"]


def test_kinds_option_overrides_inference():
    assert infer_first_column([75001, 69001] * 3, kinds={" X": "category"}).levels == [69001, 75001]
    assert infer_first_column(np.arange(50), kinds={"x": "number"}).kind == "number"
    assert infer_first_column(["10", "9", "2"], kinds={"x": "ordinal"}).levels == ["2", "9", "10"]
    assert infer_first_column(["m", "S", "m"], kinds={"x": ["S", "M", "L"]}).levels == ["S", "m", "L"]
    assert infer_first_column([1, 2, 3], kinds={"x": ["3", "2", "1"]}).levels == [3, 2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": {"sise": "text"}}, "Did you mean 'size'"),
        ({"missing": {"sise": 0}}, "Did you mean 'size'"),
        ({"mask": ["sise"]}, "Did you mean 'size'"),
        ({"kinds": {"size": "float"}}, "not a valid kind"),
        ({"kinds": {"size": "number"}}, "not a number"),
        ({"kinds": {"size": "date"}}, "not a date"),
        ({"kinds": {"size": "ordinal"}}, "List its levels"),
        ({"kinds": {"size": ["S", "M"]}}, "holds 'L'"),
        ({"mask": ["size", "other"]}, "No column holds"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        infer_first_column(list("SML") * 3, "size", **options)


@pytest.mark.parametrize(
    ("frame", "message"), [(pd.DataFrame({"a": []}), "no rows"), (pd.DataFrame(np.ones((1, 2001))), "2,000")]
)
def test_empty_or_too_wide_table_is_rejected(frame, message):
    with pytest.raises(InputError, match=message):
        Schema.infer_predictable(InputFrame.from_data(frame))


def test_ambiguous_date_error_suggests_to_datetime():
    with pytest.raises(InputError, match=r"'x'.*pd\.to_datetime"):
        infer_first_column(["01/02/2024", "03/04/2024"])


def test_masked_cells_do_not_affect_schema():
    rng = make_rng()
    frame = pd.DataFrame(
        {"n": rng.integers(9, size=60) * 1.0, "c": rng.choice(list("abc"), 60), "d": ["2024-01-05"] * 60}
    )
    mask = pd.DataFrame(rng.random(frame.shape) < 0.4, columns=frame.columns)
    corrupted = frame.mask(mask, pd.DataFrame({"n": rng.random(60), "c": "secret", "d": "soon"}))
    assert Schema.infer_predictable(InputFrame.from_data(frame), mask=mask) == Schema.infer_predictable(
        InputFrame.from_data(corrupted), mask=mask
    )


def test_schema_stores_no_ids_or_free_text():
    frame = pd.DataFrame({"code": [f"K{n}77" for n in range(40)], "who": [f"Ann {n}" for n in range(40)], "v": 1})
    schema_repr = repr(Schema.infer_predictable(InputFrame.from_data(frame.astype({"who": "category"}))))
    assert "K177" not in schema_repr
    assert "Ann" not in schema_repr


@pytest.mark.parametrize("cell", [[1, 2], {"a": 1}, b"ab", np.array([1, 2])])
def test_nested_cells_are_passed_through(cell):
    frame = pd.DataFrame({"n": [4, 5, 4, 7], "nested": [None, cell, cell, cell]})
    assert [column.kind for column in Schema.infer_predictable(InputFrame.from_data(frame)).columns] == [
        "number",
        "text",
    ]
