import dataclasses
import random
import string
from datetime import datetime, timedelta

import pandas as pd
import pytest

from itp.engine.rules.string_formats import parse_date, parse_numbers
from itp.engine.rules.string_learning import learn_string_rules


def generate_table(row_count=30):
    rng = random.Random(0)

    def generate_name():
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 9))).title()

    return pd.DataFrame(
        {
            "first": generate_name(),
            "last": generate_name(),
            "amount": f"{rng.uniform(1000, 99999):.3f}",
            "count": str(rng.randint(1, 999)),
            "created": str(datetime(2001, 1, 1) + timedelta(seconds=rng.randrange(10**9))),
        }
        for _ in range(row_count)
    )


def learn_from_head(table, expected, example_count=6):
    table = table.assign(target=pd.Series(expected).iloc[:example_count])
    (rule,) = learn_string_rules(table, {"target": list(table)})
    return rule


def build_emails(table):
    return (table["first"] + "." + table["last"]).str.lower() + "@example.com"


@pytest.mark.parametrize(
    "compute_target",
    [
        lambda row: f"{row['last'].upper()}, {row['first'][0]}.",
        lambda row: f"{row['first'][:3].lower()}-{int(row['count']):05}",
        lambda row: row["last"].ljust(12, "*"),
        lambda row: f"${float(row['amount']):,.0f}",
        lambda row: datetime.fromisoformat(row["created"]).strftime("%a %d %B %Y"),
        lambda row: datetime.fromisoformat(row["created"]).strftime("%I:%M %p"),
    ],
    ids=["initial", "zero_padding", "padding", "rounding", "date", "time"],
)
def test_rule_from_few_examples_reproduces_remaining_rows(compute_target):
    table = generate_table()
    expected = table.apply(compute_target, axis=1)
    assert learn_from_head(table, expected).predict_values(table).values.tolist() == expected.tolist()


def test_rule_from_three_examples_prints_readably_and_stores_no_cell():
    table = generate_table()
    rule = learn_from_head(table, build_emails(table), 3)
    assert str(rule) == 'target = lower(first) + "." + lower(last) + "@example.com"'
    stored = str(dataclasses.asdict(rule)).lower()
    assert not any(name.lower() in stored for name in [*table["first"], *table["last"]])


@pytest.mark.parametrize(("row_count", "wrong_rows"), [(6, [2]), (200, [0, 1, 50, 51, 120])])
def test_wrong_examples_are_reported_as_violations(row_count, wrong_rows):
    table = generate_table(row_count)
    expected = build_emails(table)
    table["email"] = expected.mask(table.index.isin(wrong_rows), expected.str[1:])
    (rule,) = learn_string_rules(table, {"email": list(table)})
    rows, prediction = rule.find_violations(table)
    assert rows.tolist() == wrong_rows
    assert prediction.values.tolist() == expected[wrong_rows].tolist()


def test_rule_abstains_on_ambiguous_and_missing_input():
    dates = ["01/01/2020", "02/02/2021", "05/05/1999", "11/11/2004", "03/04/2020", None]
    table = pd.DataFrame({"date": dates})
    rule = learn_from_head(table, ["January", "February", "May", "November"])
    values, confidence = rule.predict_values(table)
    assert values[3:].tolist() == ["November", None, None]
    assert confidence[3] > 0.9
    assert confidence[4:].tolist() == [0, 0]


def test_conditional_rule_selects_branch_by_input_shape():
    names = generate_table(40)
    has_comma = names.index % 2 == 0
    table = pd.DataFrame(
        {"name": (names["last"] + ", " + names["first"]).where(has_comma, names["first"] + " " + names["last"])}
    )
    expected = names["first"].str[0] + ". " + names["last"]
    assert learn_from_head(table, expected, 20).predict_values(table).values.tolist() == expected.tolist()


@pytest.mark.parametrize("row_count", [0, 2, 4, 6, 100])
def test_unrelated_columns_yield_no_rule(row_count):
    assert learn_string_rules(generate_table(100).iloc[:row_count]) == []


def test_invalid_dates_and_overlong_numbers_are_not_parsed():
    assert parse_date("31 February 2020", "dmy") is None
    assert parse_numbers("1" * 40) == []
