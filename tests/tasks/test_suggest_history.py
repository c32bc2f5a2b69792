"""`TableModel.suggest` with `history`."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import itp
from itp.model import build_model
from tests.training import shorten_training

TRAINING_ROW_COUNT = 120


@pytest.fixture(scope="module")
def ledger():
    rng, positions = np.random.default_rng(0), np.arange(130)
    days, amounts = pd.date_range("2024-01-01", periods=130), rng.integers(100, 90000, 130) / 100
    terms = rng.choice(["short", "long"], 130)
    return pd.DataFrame(
        {
            "invoice": [f"INV-{number:04d}" for number in positions],
            "day": days.strftime("%d/%m/%Y"),
            "shift": np.array(["early", "late", "night"])[positions % 3],
            "client": np.repeat(rng.choice(["Acme", "Bolt", "Core", "Dune"], 13), 10),
            "terms": terms,
            "due": (days + pd.to_timedelta(np.where(terms == "long", 30, 7), "D")).strftime("%d/%m/%Y"),
            "amount": amounts,
            "double": 2 * amounts,
            "balance": amounts.cumsum().round(2),
        }
    )


@pytest.fixture(scope="module")
@shorten_training()
def model(ledger):
    return itp.TableModel(effort="quick").fit(ledger[:TRAINING_ROW_COUNT])


def get_top_values(suggestions):
    return {name: ranked[0].value for name, ranked in suggestions.items() if ranked}


@pytest.mark.parametrize("name", ["invoice", "day", "shift", "client", "due", "double", "balance"])
def test_first_suggestion_continues_the_ledger(model, ledger, name):
    for position in range(123, 128):
        typed = ledger.iloc[position, : ledger.columns.get_loc(name)].to_dict()
        best = model.suggest(typed, history=ledger[:position])[name][0]
        assert best.value == ledger[name][position]
        assert best.probability > 0.5


def test_probability_is_that_of_the_exact_value(model, ledger):
    assert model.suggest({}, history=ledger)["amount"][0].probability < 0.05


def test_frame_records_and_table_give_equal_suggestions(model, ledger, tmp_path):
    ledger.to_csv(tmp_path / "ledger.csv", index=False)
    expected = model.suggest({"terms": "long"}, history=ledger)
    for history in (ledger.to_dict("records"), ledger.astype(str), itp.read_table(tmp_path / "ledger.csv")):
        assert model.suggest({"terms": "long"}, history=history) == expected


def test_new_value_is_suggested_in_the_next_row(model, ledger):
    history = ledger[:121].copy()
    history.loc[120, "client"] = "Zenith"
    assert model.suggest({}, history=history)["client"][0].value == "Zenith"
    assert (
        model.suggest({}, prefix={"client": "z"}, history=pd.concat([history, ledger]))["client"][0].value == "Zenith"
    )


def test_prefix_and_passed_apply_to_every_kind(model, ledger):
    prefix = {"invoice": "inv-01", "day": "1", "client": "B", "balance": "5"}
    suggestions = model.suggest({}, 20, prefix, history=ledger)
    assert [item.value for item in suggestions["invoice"]] == ["INV-0130"]  # the other matches are in use
    for name, text in prefix.items():
        assert {str(item.value).lower()[: len(text)] for item in suggestions[name]} == {text.lower()}
    best = get_top_values(model.suggest({}, history=ledger))
    passed = {name: [best[name]] for name in ("due", "client", "shift")}
    second = get_top_values(model.suggest({}, passed=passed, history=ledger))
    assert all(second[name] != best[name] for name in passed)


def test_date_keeps_its_order_with_a_typed_date(model, ledger):
    suggestions = model.suggest({"day": "20/03/2031"}, 10, history=ledger)["due"]
    assert {item.value for item in suggestions[:2]} == {"27/03/2031", "19/04/2031"}
    for item in suggestions:
        assert min(pd.to_datetime([item.value, item.low], dayfirst=True)) >= pd.Timestamp("2031-03-20")


def test_absent_history_column_is_not_suggested_as_empty(model, ledger):
    suggestions = model.suggest({}, history=ledger[["day"]])
    assert suggestions["invoice"] == []
    assert suggestions["client"] == model.suggest({})["client"]


def test_history_changes_no_other_call_and_is_never_stored(model, ledger, tmp_path):
    expected = model.suggest({"client": "Acme"})
    model.suggest({}, history=ledger.assign(client="Confidential"))
    assert model.suggest({"client": "Acme"}) == model.suggest({"client": "Acme"}, history=[]) == expected
    model.save(tmp_path / "model.itp")
    for content in (pickle.dumps(model), (tmp_path / "model.itp").read_bytes()):
        assert b"Confidential" not in content
        assert b"INV-" not in content
    for copy in (pickle.loads(pickle.dumps(model)), itp.load(tmp_path / "model.itp")):
        assert copy.suggest({}, history=ledger) == model.suggest({}, history=ledger)


def test_model_without_a_history_model_fits_one(model, ledger):
    old_model = build_model(replace(model.state, history_model=None))
    assert get_top_values(old_model.suggest({}, history=ledger[:125]))["invoice"] == "INV-0125"


@pytest.mark.parametrize("history", [{"client": "Acme"}, "ledger.csv", [{"colour": "red"}], [[1, 2]]])
def test_invalid_history_is_rejected(model, history):
    with pytest.raises(itp.InputError):
        model.suggest({}, history=history)
