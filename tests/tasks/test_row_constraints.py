"""Inequalities, partial and two-key look-ups and unique columns, through the tasks."""

import numpy as np
import pandas as pd
import pytest

import itp
from tests.training import shorten_training

ROW_COUNT = 400
PRICES = np.array([[40, 65, 90], [55, 60, 120], [35, 80, 85], [70, 75, 150]])
ROOMS, SEASONS = np.array(["single", "double", "twin", "suite"]), np.array(["low", "mid", "high"])


@pytest.fixture(scope="module")
def bookings():
    rng = np.random.default_rng(0)
    arrival = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, ROW_COUNT), "D")
    room, season = rng.integers(0, 4, ROW_COUNT), rng.integers(0, 3, ROW_COUNT)
    title, bill = rng.choice(["Mr", "Ms", "Dr", "Prof"], ROW_COUNT), rng.lognormal(5, 0.7, ROW_COUNT).round(2)
    sex = np.select([title == "Mr", title == "Ms"], ["male", "female"], rng.choice(["male", "female"], ROW_COUNT))
    return pd.DataFrame(
        {
            "booking": [f"BK-{number:05}" for number in rng.permutation(90_000)[:ROW_COUNT]],
            "arrival": arrival,
            "departure": arrival + pd.to_timedelta(rng.geometric(0.3, ROW_COUNT), "D"),
            "room": ROOMS[room],
            "season": SEASONS[season],
            "price": PRICES[room, season],
            "title": title,
            "sex": sex,
            "bill": bill,
            "paid": (bill * rng.random(ROW_COUNT)).round(2),
            "locker": rng.permutation(ROW_COUNT + 20)[:ROW_COUNT] + 1,
        }
    )


@pytest.fixture(scope="module")
@shorten_training()
def model(bookings, tmp_path_factory):
    path = tmp_path_factory.mktemp("bookings") / "bookings.itp"
    itp.TableModel(effort="quick", kinds={"locker": "number"}).fit(bookings).save(path)
    return itp.load(path)


@pytest.fixture(scope="module")
def incomplete(bookings):
    is_gap = np.random.default_rng(1).random(bookings.shape) < 0.2
    return bookings.mask(is_gap & (bookings.columns != "booking"))


def test_each_rule_is_listed_in_words(model):
    texts = {rule.text for rule in model.rules}
    assert {"departure > arrival", "bill >= paid", "locker is unique", "booking is unique"} <= texts
    [partial] = [rule for rule in model.rules if rule.column_names == ("sex", "title")]
    assert "male if title is Mr" in partial.text
    assert "female if title is Ms" in partial.text
    assert "room and season determine price" in texts


@pytest.mark.parametrize("method", ["likely", "mean", "sample"])
def test_filled_rows_satisfy_every_rule(model, incomplete, method):
    if method == "sample":
        [filled] = model.sample(incomplete, blanks="fill", n=1)
    else:
        filled = model.fill(incomplete, blanks="fill", estimate=method)
    assert filled.notna().all(axis=None)
    assert (filled.departure > filled.arrival).all()
    assert (filled.paid <= filled.bill).all()
    assert not (filled.title + filled.sex).isin(["Mrfemale", "Msmale"]).any()
    assert filled.locker.is_unique
    rows = filled[incomplete.price.isna() & incomplete.room.notna() & incomplete.season.notna()]
    assert (
        rows.price.tolist()
        == PRICES[pd.Index(ROOMS).get_indexer(rows.room), pd.Index(SEASONS).get_indexer(rows.season)].tolist()
    )


def test_intervals_respect_inequalities_and_keep_their_coverage(model, bookings):
    departure = model.predict(bookings, mask=["departure"])
    assert (departure.low.to_numpy() > bookings.arrival).all()
    paid = model.predict(bookings, mask=["paid"])
    assert (paid.high.to_numpy() <= bookings.bill).all()
    assert 0.84 < bookings.paid.between(paid.low.to_numpy(), paid.high.to_numpy()).mean() < 0.96


@pytest.mark.parametrize("with_history", [False, True])
def test_suggestions_respect_inequalities_beyond_the_training_range(model, bookings, with_history):
    arrival = pd.Timestamp("2031-05-01")
    suggestions = model.suggest({"arrival": arrival, "bill": 3.0}, history=bookings if with_history else None)
    assert min(min(item.value, item.low) for item in suggestions["departure"]) > arrival
    assert 4 <= (suggestions["departure"][0].high - arrival).days <= 20
    assert max(max(item.value, item.high) for item in suggestions["paid"]) <= 3


def test_suggestions_repeat_no_unique_value_of_the_history(model, bookings):
    suggestions = model.suggest({"room": "twin"}, history=bookings)
    assert suggestions["locker"]
    for name in ("locker", "booking"):
        assert not bookings[name].isin([item.value for item in suggestions.get(name, [])]).any()


def test_verify_flags_each_violation_with_its_rule(model, bookings):
    rows, mister = bookings.copy(), bookings.index[bookings.title == "Mr"][5]
    rows.loc[0, "departure"] = rows.arrival[0] - pd.Timedelta(days=1)
    rows.loc[1, "paid"] = rows.bill[1] + 1
    rows.loc[2, "price"] = 60 if rows.price[2] != 60 else 65
    rows.loc[mister, "sex"] = "female"
    findings = model.verify(rows).findings
    reasons = findings.groupby("row").reason.sum()
    assert set(reasons.index) == {0, 1, 2, mister}
    assert "departure > arrival in 400 of 400 rows" in reasons[0]
    assert "bill >= paid" in reasons[1]
    assert "title Mr goes with sex male" in reasons[mister]
    assert set(findings.kind) == {"rule"}


def test_a_string_rule_does_not_repeat_a_unique_id():
    names = [
        f"{first} {last}"
        for first in ["Ann", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal"]
        for last in ["Ito", "Jung", "Kim", "Lee", "Moss", "Ng", "Oz", "Paz"]
    ]
    table = pd.DataFrame(
        {"name": [*names, names[0]], "login": [name.replace(" ", "_") + "01" for name in names] + [None]}
    )
    table.loc[5, "login"] = None
    filled = itp.fill(table, kinds={"login": "id", "name": "text"}, effort="quick")
    assert filled.login[5] == "Ann_Ng01"
    assert pd.isna(filled.login.iloc[-1])


@pytest.mark.parametrize("estimate", ["mean", "likely"])
def test_month_derived_from_a_decimal_year_stays_a_month(estimate):
    rng = np.random.default_rng(0)
    year, month = rng.integers(2000, 2008, 1500), rng.integers(1, 13, 1500)
    complete = pd.DataFrame({"year": year, "month": month, "date": year + (month - 1) / 12})
    incomplete = complete.mask(rng.random(complete.shape) < 0.2)
    filled = itp.fill(incomplete, blanks="fill", estimate=estimate, effort="quick").astype(float)
    assert filled.month.between(1, 12).all()
    np.testing.assert_allclose(filled.date, filled.year + (filled.month - 1) / 12, rtol=0, atol=1e-6)
