"""Text as an input to every task."""

import numpy as np
import pandas as pd
import pytest

import itp
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.features.text_hashing import TOKEN, hash_texts
from tests.training import shorten_training

KEYWORDS = {"Transport": "petrol", "Groceries": "супермаркет", "Lodging": "hostel"}


def generate_words(count, seed):
    return ["".join(word) for word in np.random.default_rng(seed).choice(list("abcdefghijklmnop"), (count, 7))]


def generate_expenses(count=150, seed=0):
    rng = np.random.default_rng(seed)
    categories = rng.choice(list(KEYWORDS), count)
    memos = [f"{word} {KEYWORDS[c]} receipt" for word, c in zip(generate_words(count, seed), categories, strict=True)]
    return pd.DataFrame({"item": memos, "amount": rng.uniform(5, 90, count).round(2), "category": categories})


def list_stored_hashes(value):
    if isinstance(value, np.ndarray):
        return value.ravel().tolist() if value.dtype == np.uint32 else []
    children = vars(value) if hasattr(value, "__dataclass_fields__") else value
    children = list(children.values()) if isinstance(children, dict) else children
    return [h for child in children for h in list_stored_hashes(child)] if isinstance(children, list | tuple) else []


def is_word_stored(word, state):
    hashes = hash_texts([word]).get_features(TOKEN).hashes
    return bool(np.isin(hashes[hashes % 2 == 0], list_stored_hashes(state)).any())


@pytest.fixture(scope="module")
@shorten_training()
def model(tmp_path_factory):
    table = generate_expenses()
    table.loc[:5, "item"] += " jdoe@example.org"
    table.loc[6, "item"] += " duplicated"
    table["contact"] = [
        f"{word}.{KEYWORDS[c]}@firm.com" for word, c in zip(generate_words(150, 1), table["category"], strict=True)
    ]
    table["code"] = [f"{c[:4]}x-{index}" for index, c in enumerate(table["category"])]
    path = tmp_path_factory.mktemp("text") / "expenses.itp"
    itp.TableModel(effort="quick").fit(pd.concat([table, table.loc[[6, 6]]], ignore_index=True)).save(path)
    return itp.load(path)


def test_a_loaded_model_fills_and_recovers_from_text(model):
    expected = generate_expenses(30, seed=2)
    assert model.fill(expected.assign(category="?"))["category"].tolist() == expected["category"].tolist()
    assert model.recover(expected.drop(columns="category")).frame["category"].tolist() == expected["category"].tolist()


def test_a_row_without_text_is_predicted_as_if_no_row_had_text(model):
    rows = pd.DataFrame({"item": ["?", "petrol"], "amount": 20.0, "category": "?"})
    expected = model.predict(rows[:1].drop(columns="item"))["probability"][0]
    assert model.predict(rows)["probability"][0] == pytest.approx(expected, abs=1e-4)
    assert expected < 0.6


def test_the_model_holds_no_hash_of_personal_data(model):
    assert is_word_stored("petrol", model.state)
    assert not any(is_word_stored(word, model.state) for word in ("jdoe", "firm", "tranx", "duplicated"))


def test_explanation_names_the_decisive_word(model):
    explanation = model.explain({"item": "Northern PETROL receipt", "amount": 20}, "category")
    assert explanation.prediction == "Transport"
    assert (explanation.influences[0].column, explanation.influences[0].words[0]) == ("item", "PETROL")
    assert 'item containing "PETROL"' in explanation.reason


def test_an_unseen_level_resembles_the_seen_ones():
    rng = np.random.default_rng(3)
    table = pd.DataFrame({"category": rng.choice(list(KEYWORDS), 240)})
    table["merchant"] = [f"{KEYWORDS[c]} kings {rng.integers(570, 588)}" for c in table["category"]]
    rows = pd.DataFrame({"merchant": [f"{keyword} kings 588" for keyword in KEYWORDS.values()]})
    assert itp.recover(rows, table, effort="quick").frame["category"].tolist() == list(KEYWORDS)


def test_levels_that_share_a_bin_are_distinguished():
    makers = np.tile(generate_words(300, 4), 3)
    table = pd.DataFrame(
        {
            "name": [
                f"{a} {b} {c}" for a, b, c in zip(generate_words(900, 5), makers, generate_words(900, 6), strict=True)
            ],
            "maker": makers,
        }
    )
    actual = itp.fill(table, mask=pd.DataFrame({"maker": table.index >= 600}), effort="quick", without=["rules"])
    assert (actual["maker"] == makers)[600:].mean() > 0.97


def test_estimators_learn_from_text_alone():
    train, test = generate_expenses(), generate_expenses(30, seed=7)
    assert (
        itp.Classifier(effort="quick").fit(train[["item"]], train["category"]).score(test[["item"]], test["category"])
        == 1
    )
    prices = {"Transport": 60.0, "Groceries": 20.0, "Lodging": 150.0}
    regressor = itp.Regressor(effort="quick").fit(train[["item"]], train["category"].map(prices))
    assert regressor.score(test[["item"]], test["category"].map(prices)) > 0.95


def test_a_table_without_informative_text_has_no_text_expert():
    table = generate_expenses().assign(item=generate_words(150, 8))
    assert not itp.Classifier(effort="quick").fit(table[["item", "amount"]], table["category"]).model_.engine.generators


def test_a_column_that_is_given_the_kind_text_stays_out_of_a_saved_model():
    table = generate_expenses()
    classifier = itp.Classifier(effort="quick", kinds={"item": "text"}).fit(
        table[["item", "amount"]], table["category"]
    )
    assert not is_word_stored("petrol", classifier.model_)


def test_suggestions_follow_a_text_while_it_is_typed(model):
    assert model.suggest({"item": "new hostel"})["category"][0].value == "Lodging"
    assert model.suggest({}, prefix={"item": "new petr"})["category"][0].value == "Transport"


def test_words_among_numbers_are_levels_if_they_come_from_a_text():
    vintages = np.resize(["NV", *map(str, range(2001, 2020))], 240)
    table = pd.DataFrame(
        {"wine": [f"{w} red {v}" for w, v in zip(generate_words(240, 15), vintages, strict=True)], "vintage": vintages}
    )
    assert Schema.infer_columns(InputFrame.from_data(table)).columns[1].kind == "category"
    assert Schema.infer_columns(InputFrame.from_data(table.assign(vintage=vintages[::-1]))).columns[1].kind == "number"


def test_verify_ranks_first_a_category_that_contradicts_its_text(model):
    table = generate_expenses(seed=9)
    table.loc[5, "category"] = next(level for level in KEYWORDS if level != table.loc[5, "category"])
    for report in (model.verify(table), itp.verify(table[["item", "category"]], effort="quick")):
        assert report.scores["category"][5] > 20 * report.scores["category"].drop(5).max()


def test_masked_free_text_is_filled_only_where_its_values_repeat():
    cities = np.array(
        generate_words(30, 10) * 3 + generate_words(110, 11) + generate_words(30, 10)[:10] + generate_words(10, 12)
    )
    streets = zip(generate_words(220, 13), cities, generate_words(220, 14), strict=True)
    table = pd.DataFrame({"address": [" ".join(words) for words in streets], "city": cities})
    mask = pd.DataFrame({"city": table.index >= 200})
    actual = itp.fill(table, mask=mask, effort="quick", without=["rules"])["city"]
    assert actual[200:210].tolist() == cities[200:210].tolist()
    assert actual[210:].isna().all()
