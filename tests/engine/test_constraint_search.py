"""The acceptance criteria of inequalities, partial look-ups, two-key look-ups and unique columns."""

import numpy as np
import pytest

from itp.columns.encoding import Column, EncodedTable
from itp.engine.rules import find_rules

ROW_COUNT = 800


def list_rule_texts(**columns):
    """Search integer columns. A name that starts with "c_" is a category."""
    values = np.column_stack(list(columns.values())).round().astype(float)
    codecs = [
        Column(name, "category", int(column.max()) + 1, 1.0) if name[:2] == "c_" else Column(name, "number", 0, 1.0)
        for name, column in zip(columns, values.T, strict=True)
    ]
    rules = find_rules(EncodedTable(values, np.isnan(values)), codecs, np.random.default_rng(0))
    return {rule.text for rule in rules.list_reported_rules()}


def make_columns(rng):
    total, size, role = rng.integers(50, 1000, ROW_COUNT), *rng.integers(0, 4, (2, ROW_COUNT))
    part, product = total * rng.random(ROW_COUNT), rng.integers(0, 6, ROW_COUNT)
    return {
        "total": total,
        "part": part,
        "subpart": part * rng.random(ROW_COUNT) ** 0.2,
        "c_role": role,
        "c_sex": np.where(role < 2, role, rng.integers(0, 2, ROW_COUNT)),
        "c_product": product,
        "c_size": size,
        "price": rng.integers(2000, 9000, (6, 4))[product, size],
    }


@pytest.mark.parametrize("seed", range(5))
def test_rules_survive_wrong_cells_and_implied_ones_are_not_listed(seed):
    rng = np.random.default_rng(seed)
    columns = {
        name: np.where(rng.random(ROW_COUNT) < 0.007, np.roll(column, 1), column)
        for name, column in make_columns(rng).items()
    }
    texts = list_rule_texts(**columns)
    assert {text for text in texts if ">" in text} == {"total >= part", "part >= subpart"}
    assert "c_product and c_size determine price" in texts
    assert sum(text.startswith("c_sex is") for text in texts) == 1


@pytest.mark.parametrize("seed", range(10))
def test_shuffled_columns_have_no_rule(seed):
    rng = np.random.default_rng(seed)
    assert not list_rule_texts(**{name: rng.permutation(column) for name, column in make_columns(rng).items()})


@pytest.mark.parametrize("seed", range(5))
def test_a_trivial_order_or_a_tendency_is_no_inequality(seed):
    rng = np.random.default_rng(seed)
    base, noise = rng.normal(5000, 300, ROW_COUNT), rng.normal(0, 30, ROW_COUNT)
    assert not list_rule_texts(low=base, high=base + 1000 + noise)
    assert not list_rule_texts(low=base, high=base + 65 + noise)


@pytest.mark.parametrize("seed", range(3))
def test_clock_times_that_pass_midnight_give_no_inequality(seed):
    rng = np.random.default_rng(seed)
    departure = rng.uniform(300, 1320, ROW_COUNT)
    arrival = departure + rng.uniform(0, 300, ROW_COUNT)
    assert list_rule_texts(departure=departure, arrival=arrival) == {"arrival >= departure"}
    assert not list_rule_texts(departure=departure, arrival=arrival % 1500)


def test_an_inequality_that_a_sum_implies_is_not_listed():
    first, second = np.random.default_rng(0).integers(0, 500, (2, ROW_COUNT))
    assert list_rule_texts(a=first, b=second, total=first + second) == {"total = a + b"}


def test_exceptions_that_another_column_explains_reject_a_partial_lookup():
    rng = np.random.default_rng(0)
    columns, is_exception = make_columns(rng), rng.random(ROW_COUNT) < 0.02
    role, sex = columns["c_role"], columns["c_sex"] ^ is_exception
    assert any(text.startswith("c_sex is") for text in list_rule_texts(c_role=role, c_sex=sex))
    assert not list_rule_texts(c_role=role, c_sex=sex, c_flag=is_exception)


def test_only_a_dense_column_is_unique():
    rng = np.random.default_rng(0)
    texts = list_rule_texts(rank=rng.permutation(ROW_COUNT), amount=rng.choice(10**7, ROW_COUNT, replace=False))
    assert texts == {"rank is unique"}
