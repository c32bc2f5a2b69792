import numpy as np
import pandas as pd
import pytest

import itp
from tests.training import shorten_training


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    row_count = 600
    price, quantity = rng.uniform(1, 50, row_count).round(2), rng.integers(1, 9, row_count)
    height, pet = rng.normal(170, 10, row_count).round(1), rng.choice(["yes", "no"], row_count)
    return pd.DataFrame(
        {
            "id": [f"R-{number:05}" for number in range(row_count)],
            "price": price,
            "quantity": quantity,
            "total": (price * quantity).round(2),
            "height": height,
            "weight": (height - 100 + rng.normal(0, 2, row_count)).round(1),
            "shirt": np.where(height + rng.normal(0, 3, row_count) > 170, "large", "small"),
            "pet": pet,
            "pet_age": np.where(pet == "yes", rng.integers(1, 15, row_count), np.nan),
        }
    )


@pytest.fixture(scope="module")
@shorten_training()
def model(table):
    return itp.TableModel(effort="quick").fit(table)


def test_explanation_includes_rule_and_support(model):
    explanation = model.explain({"price": 3.5, "quantity": 4}, "total")
    assert explanation.prediction == 14
    assert "price x quantity is 14" in explanation.rule
    assert "600 of 600 rows" in str(explanation)
    assert {influence.column for influence in explanation.influences if influence.moves > 0.9} == {"price", "quantity"}


def test_most_influential_cell_is_ranked_first(model):
    explanation = model.explain({"height": 188, "price": 20, "pet": "no"}, "weight")
    assert explanation.rule is None
    assert explanation.low < 88 < explanation.high
    assert explanation.influences[0].column == "height"
    assert explanation.influences[0].moves > 3 * explanation.influences[1].moves
    assert explanation.influences[0].without == pytest.approx(70, abs=6)
    assert "height being 188" in str(explanation)


def test_category_explanation_has_probability_and_no_interval(model):
    explanation = model.explain({"height": 150}, "Shirt")
    assert (explanation.column, explanation.prediction, explanation.low) == ("shirt", "small", None)
    assert explanation.probability > 0.8


def test_empty_prediction_is_explained(model):
    explanation = model.explain({"pet": "no"}, "pet_age")
    assert explanation.prediction is None
    assert "blank" in str(explanation)
    assert "pet is no" in str(explanation)


def test_explain_matches_predict_and_ignores_target_cell(model, table):
    for row in range(3):
        cells = table.iloc[row].copy()
        explanation = model.explain(cells, "weight")
        assert explanation.prediction == pytest.approx(
            model.predict(table.iloc[[row]], ["weight"])["value"][0], abs=0.11
        )
        cells["weight"] = "heavy"
        assert model.explain(cells, "weight") == explanation


def test_empty_row_has_no_influences(model):
    explanation = model.explain({}, "height")
    assert explanation.influences == []
    assert "no other cell" in str(explanation)


@pytest.mark.parametrize(("row", "column"), [({}, "id"), ({}, "colour"), ({"colour": 1}, "total"), ([1, 2], "total")])
def test_invalid_input_is_rejected(model, row, column):
    with pytest.raises(itp.InputError):
        model.explain(row, column)
