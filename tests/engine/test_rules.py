from dataclasses import fields, is_dataclass

import numpy as np
import pytest

from itp.columns.encoding import Column, EncodedTable
from itp.engine.rules import find_rules
from itp.stored import TAG_BY_CLASS

SECONDS_PER_DAY = 86400


def make_table(**column_specs):
    """Build an encoded table and its columns from `(values, kind, step)` tuples. NaN is an empty cell."""
    values = np.column_stack([column[0] for column in column_specs.values()]).astype(float)
    columns = [
        Column(name, kind, int(np.nanmax(data)) + 1 if kind == "category" else 0, step)
        for name, (data, kind, step) in column_specs.items()
    ]
    return EncodedTable(values, np.isnan(values)), columns


def make_number_column(values, decimals=0):
    return (values, "number", 0.0) if decimals is None else (np.round(values, decimals), "number", 10.0**-decimals)


def make_category_column(values):
    return values, "category", 1.0


def make_date_column(seconds, step=SECONDS_PER_DAY):
    return seconds, "date", step


def find_seeded_rules(cells, columns):
    return find_rules(cells, columns, np.random.default_rng(0))


def get_rule_texts(rules):
    return [rule.text for rule in rules]


def make_rows(*lines):
    """Build an encoded table from lists in which None is a masked cell and "" is an empty cell."""
    values = np.array([[np.nan if cell in (None, "") else cell for cell in line] for line in lines], float)
    return EncodedTable(values, np.array([[cell == "" for cell in line] for line in lines]))


def mask_randomly(cells, rng, fraction=0.2):
    return cells.apply_mask(rng.random(cells.values.shape) < fraction)


def corrupt_cells(cells, rng):
    """Replace 2% of the cells with values from the previous row, and mask 20%."""
    values = np.where(rng.random(cells.values.shape) < 0.02, np.roll(cells.values, 1, axis=0), cells.values)
    return mask_randomly(EncodedTable(values, np.isnan(values)), rng)


def make_formula_tables(rng, n=1200):
    price, quantity = make_number_column(rng.uniform(1, 80, n), 2), make_number_column(rng.integers(0, 9, n))
    amount, order = price[0] * quantity[0], {"price": price, "quantity": quantity}
    shipping, discount = (
        make_number_column(rng.choice([0, 4.99, 15], n), 2),
        make_number_column(rng.choice([0, 0.05, 0.1, 0.25], n), 2),
    )
    parts = {name: make_number_column(rng.integers(0, 100, n)) for name in "abcdef"}
    a, b, c = (parts[name][0] for name in "abc")
    rare = make_number_column(rng.integers(50, 500, n) * (rng.random(n) < 0.02))
    size = make_number_column(rng.lognormal(5, 1, n), 1)
    start = rng.integers(18000, 19000, n) * SECONDS_PER_DAY
    return {
        "y = a + b + c + d + e + f": {**parts, "y": make_number_column(sum(part[0] for part in parts.values()))},
        "y = a + b - c": {**parts, "y": make_number_column(a + b - c)},
        "y = a + b + rare": {**parts, "rare": rare, "y": make_number_column(a + b + rare[0])},
        "y = 1.8 x price + 32": {**order, "y": make_number_column(1.8 * price[0] + 32, 1)},
        "y = price": {**order, "y": price},
        "y = price x quantity": {**order, "y": make_number_column(amount, 2)},
        "y = shipping + price x quantity": {
            **order,
            "shipping": shipping,
            "y": make_number_column(amount + shipping[0], 2),
        },
        "y = price x quantity x (1 - off)": {
            **order,
            "off": discount,
            "y": make_number_column(amount * (1 - discount[0]), 2),
        },
        "y = 3 x size^2 / price": {**order, "size": size, "y": make_number_column(3 * size[0] ** 2 / price[0], None)},
        "y = 3 x ln(size) + 2": {"size": size, "y": make_number_column(3 * np.log(size[0]) + 2, 3)},
        "y = start + 30 days": {"start": make_date_column(start), "y": make_date_column(start + 30 * SECONDS_PER_DAY)},
        "y = start + a (in days)": {
            "start": make_date_column(start),
            **parts,
            "y": make_date_column(start + a * SECONDS_PER_DAY),
        },
        "y = start + a (in minutes)": {
            "start": make_date_column(start),
            **parts,
            "y": make_date_column(start + a * 60, 60),
        },
    }


FORMULAS = list(make_formula_tables(np.random.default_rng(0), 10))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("text", FORMULAS)
def test_formula_is_found_despite_gaps_and_errors_and_solves_each_term(text, seed):
    rng = np.random.default_rng(seed)
    cells, columns = make_table(**make_formula_tables(rng)[text])
    rule = find_seeded_rules(corrupt_cells(cells, rng), columns)[0]
    assert rule.text == text
    for j in rule.columns:
        prediction = rule.predict_column(cells, j)
        known = ~np.isnan(prediction.value)
        assert known.mean() > 0.8
        assert (np.abs(prediction.value - cells.values[:, j]) <= prediction.tolerance + 1e-9)[known].all()
        assert ((prediction.confidence[known] > 0.8) & (prediction.confidence[known] < 1)).all()
        assert "; that holds in" in rule.explain_cell(cells, int(known.argmax()), j, columns)


@pytest.fixture(scope="module")
def orders():
    rng, n = np.random.default_rng(0), 1500
    price, quantity = make_number_column(rng.uniform(1, 80, n), 2), rng.integers(0, 9, n)
    zone, moved = rng.integers(0, 40, n), rng.integers(0, 2, n)
    cells, columns = make_table(
        price=price,
        quantity=make_number_column(quantity),
        total=make_number_column(price[0] * quantity, 2),
        zone=make_category_column(zone),
        borough=make_category_column(zone // 10),
        region=make_category_column(zone // 20),
        moved=make_category_column(moved),
        age=make_number_column(np.where(moved, rng.integers(18, 70, n), np.nan)),
    )
    return cells, columns, find_seeded_rules(cells, columns)


def test_rule_text_and_explanations(orders):
    cells, columns, rules = orders
    assert get_rule_texts(rules) == [
        "total = price x quantity",
        "zone determines borough",
        "zone determines region",
        "borough determines region",
        "age is empty if moved is 0, and at no other value",
    ]
    assert str(rules[0]) == "total = price x quantity; holds in 1,500 of 1,500 rows"
    row = make_rows([3.5, 4, 41, 12, 3, 0, 0, 30])
    assert rules[0].explain_cell(row, 0, 2, columns) == "price x quantity is 14; that holds in 1,500 of 1,500 rows"
    assert rules[0].explain_cell(row, 0, 0, columns).startswith("total / quantity is 10.25;")
    count = (cells.values[:, 3] == 12).sum()
    assert rules[1].explain_cell(row, 0, 4, columns) == f"zone 12 goes with 1 in {count} of {count} rows"
    assert rules[4].explain_cell(row, 0, 7, columns).startswith("moved is 0, and then age is empty in")


def test_rule_prediction_ignores_target_cell(orders):
    cells, columns, rules = orders
    for j in range(len(columns)):
        masked = cells.apply_mask(np.arange(len(columns)) == j)
        np.testing.assert_equal(vars(rules.predict_column(cells, j)), vars(rules.predict_column(masked, j)))


def test_zero_factor_determines_product_but_not_other_factor(orders):
    *_, rules = orders
    row = make_rows([3.5, 0, 0, *[None] * 5])
    assert rules.predict_column(row, 2).value[0] == 0
    prediction = rules.predict_column(row, 0)
    assert np.isnan(prediction.value[0])
    assert prediction.rule_index[0] == -1


def test_imprecise_quotient_is_not_deduced():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(1, 10, (2, 500))
    rules = find_seeded_rules(
        *make_table(x=make_number_column(x, 2), y=make_number_column(y, 2), z=make_number_column(x * y, 2))
    )
    row = make_rows([None, 0.02, 0.1])
    assert rules.predict_column(row, 0).tolerance[0] > 1
    assert rules.deduce_cells(row).masked[0, 0]


def test_agreeing_rules_raise_confidence_and_majority_wins():
    zone = np.random.default_rng(0).integers(0, 30, 600)
    rules = find_seeded_rules(
        *make_table(
            **{name: make_category_column((zone * k) % 30) for name, k in zip("abcd", (1, 7, 11, 13), strict=True)}
        )
    )
    prediction = rules.predict_column(
        make_rows([None, 7, None, None], [None, 7, 11, 13], [None, 14, 11, 13], [None, 14, 11, None]), 0
    )
    assert prediction.value[:3].tolist() == [1, 1, 1]
    assert prediction.confidence[0] < prediction.confidence[1] < 1
    assert prediction.confidence[3] < prediction.confidence[2] < prediction.confidence[1]
    assert 1 not in rules[prediction.rule_index[2]].columns


def test_rules_restrict_allowed_levels(orders):
    *_, rules = orders
    queries = make_rows([None] * 4 + [2, None, None, 30], [None] * 8, [None] * 4 + [0, 1, None, ""])
    zones = rules.find_allowed_levels(queries, 3)
    assert np.flatnonzero(zones[0]).tolist() == list(range(20, 30))
    assert zones[1].all()
    assert zones[2].any(), "a row that contradicts itself still allows something"
    assert rules.find_allowed_levels(queries, 6).tolist() == [[False, True], [True, True], [True, False]]
    assert rules.find_allowed_levels(queries, 0) is None


def test_deduce_sets_values_and_empties(orders):
    *_, rules = orders
    queries = make_rows([1.1, 3, None, 25, None, None, 0, None], [None, 2, 7, None, None, 1, None, ""])
    expected = make_rows([1.1, 3, 3.3, 25, 2, 1, 0, ""], [3.5, 2, 7, None, None, 1, 0, ""])
    np.testing.assert_equal(vars(rules.deduce_cells(queries)), vars(expected))
    assert queries.masked[0, 2]


def test_deduce_applies_chained_rules():
    a, b, c = np.random.default_rng(0).integers(1, 500, (3, 400))
    rules = find_seeded_rules(
        *make_table(
            a=make_number_column(a),
            b=make_number_column(b),
            c=make_number_column(c),
            ab=make_number_column(a + b),
            y=make_number_column((a + b) * c),
        )
    )
    assert rules.deduce_cells(make_rows([None, 2, 10, None, 50])).values.tolist() == [[3, 2, 10, 5, 50]]


@pytest.mark.parametrize("seed", range(3))
def test_deduce_is_correct_idempotent_and_row_independent(orders, seed):
    cells, _, rules = orders
    queries = mask_randomly(cells[:150], np.random.default_rng(seed), 0.4)
    deduced = rules.deduce_cells(queries)
    assert deduced.masked.sum() < queries.masked.sum()
    np.testing.assert_equal(vars(deduced), vars(cells[:150].apply_mask(deduced.masked)))
    np.testing.assert_equal(vars(rules.deduce_cells(deduced)), vars(deduced))
    for row in range(len(queries)):
        np.testing.assert_equal(vars(rules.deduce_cells(queries[[row]])), vars(deduced[[row]]))


def test_rare_lookup_keys_have_low_confidence():
    rng = np.random.default_rng(0)
    key = np.append(rng.integers(2, 3000, 15000), [0, 1, 1])
    rules = find_seeded_rules(*make_table(key=make_category_column(key), target=make_category_column(key % 7)))
    once, twice, often, never = rules.predict_column(
        make_rows([0, None], [1, None], [np.bincount(key).argmax(), None], [5000, None]), 1
    ).confidence
    assert never == 0
    assert once < 0.95 < twice < often < 1


def test_lookup_is_found_despite_singleton_typo_levels():
    rng = np.random.default_rng(0)
    key = rng.integers(0, 45, 1000)
    key, target = (np.where(rng.random(1000) < 0.03, 50 + np.arange(1000), column) for column in (key, 44 - key))
    assert get_rule_texts(
        find_seeded_rules(*make_table(a=make_category_column(key), b=make_category_column(target)))
    ) == ["a and b determine each other"]


def test_calendar_rules_generalize_to_unseen_dates():
    days = np.random.default_rng(0).choice(np.arange(10000, 19000), 400, replace=False)
    months = days.astype("datetime64[D]").astype("datetime64[M]").astype(int) % 12
    rules = find_seeded_rules(
        *make_table(
            day=make_date_column(days * SECONDS_PER_DAY),
            month=make_category_column(months),
            weekend=make_category_column((days + 3) % 7 > 4),
        )
    )
    saturday_in_march = np.datetime64("2031-03-01", "s").astype(int)
    assert rules.deduce_cells(make_rows([saturday_in_march, None, None])).values[0, 1:].tolist() == [2, 1]


@pytest.mark.parametrize("seed", range(3))
def test_empty_if_rules_are_found_despite_random_gaps(seed):
    rng, n = np.random.default_rng(seed), 1500
    area, kind, age = rng.integers(100, 900, n) * (rng.random(n) < 0.9), rng.integers(0, 6, n), rng.integers(1, 80, n)

    def make_empty_where(condition):
        return make_number_column(np.where(condition | (rng.random(n) < 0.15), np.nan, rng.integers(0, 1000, n)))

    cells, columns = make_table(
        area=make_number_column(area),
        kind=make_category_column(kind),
        age=make_number_column(age),
        year=make_empty_where(area == 0),
        rent=make_empty_where((kind == 1) | (kind == 4)),
        wage=make_empty_where(age < 16),
    )
    rules = find_seeded_rules(mask_randomly(cells, rng), columns)
    assert get_rule_texts(rules) == [
        "year is empty if area is 0",
        "rent is empty if kind is 1 or 4",
        "wage is empty if age is at most 15",
    ]
    p_empty = rules.predict_column(make_rows([0, *[None] * 5], [300, *[None] * 5]), 3).p_empty
    assert p_empty[0] > 0.95
    assert np.isnan(p_empty[1])


def test_row_order_dates_and_other_blanks_yield_no_empty_if_rule():
    rng, row = np.random.default_rng(0), np.arange(400)
    late = make_number_column(np.where(row < 150, np.nan, rng.normal(size=400)), 2)
    both = [make_number_column(np.where(row % 7 == 0, np.nan, rng.normal(size=400)), 2) for _ in range(2)]
    cells, columns = make_table(
        row=make_number_column(row), batch=make_category_column(row // 50), late=late, a=both[0], b=both[1]
    )
    assert not [text for text in get_rule_texts(find_seeded_rules(cells, columns)) if "empty" in text]
    cells, columns = make_table(day=make_date_column(row * SECONDS_PER_DAY), late=late)
    assert not find_seeded_rules(cells[rng.permutation(400)], columns)


@pytest.mark.parametrize("n", [0, 1, 5, 20, 50, 600])
def test_independent_columns_yield_no_rules(n):
    for seed in range(8):
        rng = np.random.default_rng([n, seed])
        generators = [
            lambda rng: make_number_column(rng.normal(size=600), 1),
            lambda rng: make_number_column(rng.integers(0, 3, 600)),
            lambda rng: make_number_column(rng.exponential(9, 600) * (rng.random(600) < 0.05)),
            lambda rng: make_number_column(np.where(rng.random(600) < 0.5, np.nan, rng.lognormal(size=600)), None),
            lambda rng: make_number_column(np.ones(600)),
            lambda rng: make_category_column(rng.random(600) < 0.03),
            lambda rng: make_category_column(rng.integers(0, 30, 600)),
            lambda rng: make_date_column(rng.integers(0, 900, 600) * SECONDS_PER_DAY),
        ]
        cells, columns = make_table(**{f"c{k}": generate(rng) for k, generate in enumerate(generators * 2)})
        rules = find_seeded_rules(cells[:n], columns)
        assert not rules
        assert rules.deduce_cells(cells) is cells
        assert rules.predict_column(cells, 0) is None


def test_approximate_relations_are_not_rules():
    rng, n = np.random.default_rng(0), 2000
    x, month, weekday = rng.normal(50, 10, n), rng.integers(0, 12, n), rng.integers(0, 7, n)
    working = (weekday < 5) & ~((weekday == 0) & (rng.random(n) < 0.2))
    cells, columns = make_table(
        x=make_number_column(x),
        near=make_number_column(x + rng.normal(0, 0.8, n)),
        month=make_number_column(month),
        season=make_number_column(month // 3),
        weekday=make_category_column(weekday),
        working=make_category_column(working),
    )
    assert get_rule_texts(find_seeded_rules(cells, columns)) == ["month determines season"]


def test_rules_are_serializable(orders):
    def assert_storable(value):
        if is_dataclass(value):
            assert type(value) in TAG_BY_CLASS
            assert_storable([getattr(value, field.name) for field in fields(value)])
        elif isinstance(value, list | tuple):
            for item in value:
                assert_storable(item)
        elif isinstance(value, np.ndarray):
            assert value.dtype.kind in "bif"
        else:
            assert value is None or type(value) in (bool, int, float, str)

    assert_storable(orders[2])


def test_deduce_leaves_mostly_empty_column_masked():
    rng = np.random.default_rng(0)
    street = rng.integers(0, 8, 2000)
    rules = find_seeded_rules(
        *make_table(
            street=make_category_column(street),
            alley=make_category_column(np.where(rng.random(2000) < 0.8, np.nan, street % 2)),
        )
    )
    row = make_rows([3, None])
    assert rules.predict_column(row, 1).value[0] == 1
    assert rules.deduce_cells(row).masked[0, 1]
