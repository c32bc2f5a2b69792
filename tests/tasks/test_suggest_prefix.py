"""A typed prefix restricts the suggestions for a number, date or ordinal column."""

import numpy as np
import pandas as pd
import pytest

import itp
from tests.training import shorten_training

SIZES = [f"size {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"] + [f"extra {number}" for number in range(20)]


@pytest.fixture(scope="module")
def table():
    rng, count = np.random.default_rng(0), 300
    days = pd.Timestamp("2025-03-01") + pd.to_timedelta(rng.integers(0, 120 * 86400, count), "s")
    cost = rng.uniform(1000, 3000, count)
    return pd.DataFrame(
        {
            "hours": np.where(rng.random(count) < 0.6, 40, rng.integers(10, 70, count)),
            "change": rng.normal(0, 5, count).round(2),
            "ratio": rng.random(count),
            "dollars": [f"${value:,.2f}" for value in cost],
            "euros": [f"{value:.2f} €".replace(".", ",") for value in cost],
            "moment": days,
            "day": days.strftime("%d/%m/%Y"),
            "named": [f"{day:%B} {day.day}, {day.year}" for day in days],
            "size": rng.choice(SIZES, count),
        }
    )


@pytest.fixture(scope="module")
@shorten_training()
def model(table):
    return itp.TableModel(effort="quick", kinds={"size": SIZES}).fit(table)


def get_suggestions(model, name, text):
    return model.suggest({}, k=100, prefix={name: text})[name]


def test_typing_a_prefix_runs_the_engine_once(model, monkeypatch):
    calls, predict = [], type(model.state.engine).predict
    monkeypatch.setattr(type(model.state.engine), "predict", lambda *arguments: calls.append(1) or predict(*arguments))
    results = [model.suggest({"hours": 41}, prefix={"size": text}) for text in ("", "e", "ex", "")]
    assert (len(calls), results[0]) == (1, results[-1])
    assert all(item.value.startswith("extra") for item in results[2]["size"])
    model.suggest({"hours": None})
    assert len(calls) == 2


def test_every_prefix_of_observed_value_is_completed(model, table):
    for name, cells in table.sample(2, random_state=0).items():
        column = model.state.schema.get_column(name)
        for text in (cell if isinstance(cell, str) else column.format_value(column.encode_one(cell)) for cell in cells):
            for size in range(1, len(text) + 1):
                suggestions = get_suggestions(model, name, text[:size])
                assert sum(item.probability for item in suggestions) == pytest.approx(1), (name, text[:size])
            assert column.encode_one(suggestions[0].value) == pytest.approx(column.encode_one(text)) or name == "size"


@pytest.mark.parametrize(
    ("name", "text", "low", "high"),
    [
        ("hours", "4", 40, 40),
        ("hours", "2", 20, 29),
        ("hours", "95", 95, 95),
        ("hours", "40.0", 40, 40),
        ("change", "-", -20, -0.01),
        ("change", "-73.1", -73.19, -73.1),
        ("change", "1.2345", 1.2345, 1.2345),
        ("ratio", ".5", 0.5, 0.6),
        ("dollars", "$1,2", 1200, 1299.99),
        ("dollars", "1234", 1234, 1234.99),
        ("euros", "2500,5", 2500.5, 2500.59),
        ("moment", "2025-04", "2025-04-01", "2025-04-30T23:59:59"),
        ("moment", "2025-1", "2025-10-01", "2025-12-31T23:59:59"),
        ("moment", "2031-02-", "2031-02-01", "2031-02-28T23:59:59"),
        ("day", "31/1", "2025-10-31", "2025-12-31"),
        ("named", "nov", "2024-11-01", "2025-11-30"),
    ],
)
def test_top_suggestion_matches_prefix(model, name, text, low, high):
    best, encode = get_suggestions(model, name, text)[0], model.state.schema.get_column(name).encode_one
    assert encode(low) <= encode(best.value) <= encode(high)
    assert encode(best.low) <= encode(best.value) <= encode(best.high)


def test_prefix_narrows_interval_without_collapsing_it(model):
    [best] = get_suggestions(model, "dollars", "12")
    assert 1200 <= best.low < best.high < 1300
    for start in range(150, 160):
        [best] = get_suggestions(model, "dollars", str(start))
        assert 10 * start <= best.low < best.value < best.high < 10 * start + 10


def test_every_level_of_long_ordinal_is_reachable(model):
    assert {item.value for item in get_suggestions(model, "size", "EX")} == set(SIZES[26:])


@pytest.mark.parametrize(("name", "text"), [("hours", "x"), ("hours", "4..2"), ("moment", "2025-13"), ("day", "32")])
def test_unmatched_prefix_returns_no_suggestions(model, name, text):
    assert get_suggestions(model, name, text) == []


def test_rejected_suggestion_ranks_last_unless_exact_match(model):
    def rank_suggestions(text, passed):
        suggestions = model.suggest({}, 100, {"size": text}, {"size": passed})
        return suggestions["size"]

    default_ranking = rank_suggestions("extra 1", [])
    first = next(item for item in default_ranking if item.value != "extra 1")
    assert rank_suggestions("extra 1", [first.value, "extra 1"]) == [
        item for item in default_ranking if item != first
    ] + [first]
    assert rank_suggestions("extra 1", SIZES)[0].value == "extra 1"
    assert [item.value for item in rank_suggestions("size q", ["size q"])] == ["size q"]
