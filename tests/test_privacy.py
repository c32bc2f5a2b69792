"""A saved or pickled model holds no identifiers, free text or rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import itp
from itp.api import fit_general_model
from itp.cli import main
from itp.columns.frames import InputFrame
from itp.columns.redaction import contains_identifier, find_supported_values, redact_schema
from itp.columns.schema import Schema
from itp.config import ModelConfig
from itp.model import LocalTableModel
from itp.vision import BarEncoder, StackedClassifier
from tests.training import shorten_training

pytestmark = pytest.mark.usefixtures("short_training")

PRIVATE_TEXT_COLUMNS = ["ssn", "reach", "note"]


def make_visits(row_count=240, person_count=30):
    """Different rows for each person, so that every identifier is a well-supported category."""
    rng = np.random.default_rng(0)
    people = pd.DataFrame(
        {
            "customer": [f"customer {index}" for index in range(person_count)],
            "ssn": [f"9{index:02}-45-{rng.integers(1000, 9999)}" for index in range(person_count)],
            "reach": [f"person{index}@example.org" for index in range(person_count)],
            "note": [f"asked us to call after {index} days" for index in range(person_count)],
            "x": rng.integers(2 * 10**9, 10**10, person_count),
        }
    )
    visits = people.iloc[np.arange(row_count) % person_count].reset_index(drop=True)
    visits = visits.assign(amount=rng.normal(50, 9, row_count).round(2), ward=rng.choice(["east", "west"], row_count))
    visits.loc[0, "ward"] = "quarantine"
    return pd.concat([visits, visits.iloc[[0, 0]]], ignore_index=True)


def assert_no_personal_data(data, visits):
    texts = ["quarantine", *np.unique(visits[PRIVATE_TEXT_COLUMNS])]
    assert [text for text in texts if text.encode() in data] == []
    numbers = visits["x"].unique()
    patterns = [pattern for x in numbers for pattern in (str(x).encode(), float(x).hex().encode(), x.tobytes())]
    patterns += [np.float64(x).tobytes()[::order] for x in numbers for order in (1, -1)]
    assert not any(pattern in data for pattern in patterns)


def redact_frame(frame, kinds=None):
    rows = InputFrame.from_data(frame)
    schema = Schema.infer_columns(rows, kinds=kinds)
    return redact_schema(schema, schema.align_rows(rows).cells.values, kinds)


@pytest.fixture(scope="module")
def visits():
    return make_visits()


@pytest.fixture(scope="module")
@shorten_training()
def model(visits):
    return itp.TableModel(effort="quick").fit(visits)


def test_table_model_stores_no_personal_data(model, visits, tmp_path):
    model.save(tmp_path / "model.itp")
    data = (tmp_path / "model.itp").read_bytes()
    assert b"customer 17" in data
    assert_no_personal_data(data, visits)
    assert_no_personal_data(pickle.dumps(model), visits)
    assert set(itp.load(tmp_path / "model.itp").suggest({"customer": "customer 3"})) == {"amount", "ward"}


@pytest.mark.parametrize(
    "estimator",
    [
        itp.Imputer(effort="quick"),
        itp.Regressor(effort="quick"),
        BarEncoder(effort="quick"),
        StackedClassifier(["masked", "trees"], combine="soft", effort="quick"),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_pickled_estimator_stores_no_personal_data(estimator, visits):
    estimator.fit(visits, (visits["amount"] > 50).astype(int))
    assert_no_personal_data(pickle.dumps(estimator), visits)


def test_pickled_imputer_holds_no_rows_and_gives_the_same_result():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("abc")).mask(rng.random((300, 3)) < 0.1)
    imputer = itp.Imputer(effort="quick").fit(frame)
    expected, data = imputer.transform(frame), pickle.dumps(imputer)
    assert np.mean([value.tobytes() in data for value in frame["a"].dropna().to_numpy()]) < 0.05
    assert_frame_equal(pickle.loads(data).transform(frame), expected)


def test_duplicated_rows_leave_no_lookup_or_recurring_number(tmp_path):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"salary": rng.permutation(60) * 997.0 + 20_011, "age": rng.integers(20, 70, 60)})
    people = people.assign(name=[f"Person{index}" for index in range(60)], team=rng.choice(list("abc"), 60))
    itp.TableModel(effort="quick").fit(pd.concat([people] * 6)).save(tmp_path / "model.itp")
    data = (tmp_path / "model.itp").read_bytes()
    assert b"Person" not in data
    assert np.mean([salary.tobytes() in data for salary in people["salary"].to_numpy()]) < 0.6


def test_reference_and_one_call_still_use_identifiers(model, visits):
    rows = visits[1:7].assign(ssn="?")
    expected = visits["ssn"][1:7].tolist()
    assert model.fill(rows)["ssn"].isna().all()
    assert model.fill(rows, reference=visits)["ssn"].tolist() == expected
    assert model.recover(rows.drop(columns="ssn"), reference=visits).frame["ssn"].tolist() == expected
    assert itp.fill(pd.concat([rows, visits[7:]]), effort="quick")["ssn"][:6].tolist() == expected


def test_local_model_uses_identifiers_but_does_not_save_them(visits, tmp_path):
    model = LocalTableModel(effort="quick").fit(visits)
    assert model.suggest({"customer": "customer 3"})["ssn"][0].value == visits["ssn"][3]
    model.save(tmp_path / "model.itp")
    assert_no_personal_data((tmp_path / "model.itp").read_bytes(), visits)


def test_one_call_model_cannot_be_saved(visits, tmp_path):
    with pytest.raises(itp.InputError, match="cannot be saved"):
        fit_general_model(visits[:5], ModelConfig(effort="quick")).save(tmp_path / "model.itp")


def test_fit_command_lists_stored_columns_and_keeps_settings(visits, tmp_path, capsys):
    visits.to_csv(tmp_path / "visits.csv", index=False)
    options = ["--effort", "quick", "--kind", "ssn=category", "--missing", "amount=-1"]
    assert main(["fit", str(tmp_path / "visits.csv"), *options]) == 0
    stored, redacted = capsys.readouterr().out.partition("The model stores")[2].split("Not stored")
    assert "customer (30), ssn (30), ward (2)" in stored
    assert "reach, note, x" in redacted
    loaded = itp.load(tmp_path / "visits.itp")
    assert (loaded.kinds, loaded.missing) == ({"ssn": "category"}, {"amount": ["-1"]})


def test_loaded_classifier_keeps_kinds_and_missing(visits, tmp_path):
    settings = {"kinds": {"ward": ["east", "west"]}, "missing": {"amount": [-1]}}
    itp.Classifier(effort="quick", **settings).fit(visits, visits["amount"] > 50).save(tmp_path / "model.itp")
    assert_no_personal_data((tmp_path / "model.itp").read_bytes(), visits)
    assert itp.load_classifier(tmp_path / "model.itp").get_params().items() >= settings.items()


@pytest.mark.parametrize(
    ("name", "make_value", "expected_kind"),
    [
        ("a", lambda rng: f"({rng.integers(200, 999)}) 555-{rng.integers(1000, 9999)}", "id"),
        ("a", lambda rng: f"DE89 3704 0044 {rng.integers(1000, 9999)} 0130 00", "id"),
        ("a", lambda rng: f"0{rng.integers(10**8, 10**9)}", "id"),
        ("a", lambda rng: int(rng.integers(4 * 10**15, 5 * 10**15)), "id"),
        ("account_no", lambda rng: int(rng.integers(10**4, 10**5)), "id"),
        ("HomePhone", lambda rng: float(rng.integers(10**6, 10**7)), "id"),
        ("passport", lambda rng: f"X{rng.integers(10**6, 10**7)}", "id"),
        ("a", lambda rng: f"left a message about invoice {rng.integers(10**4)}", "text"),
        ("account_balance", lambda rng: int(rng.integers(10**8, 10**9)), "number"),
        ("a", lambda rng: int(rng.integers(16 * 10**8, 17 * 10**8)), "number"),
        ("a", lambda rng: int(10 ** rng.uniform(6, 12)), "number"),
        ("phone_service", lambda rng: str(rng.choice(["yes", "no"])), "category"),
        ("a", lambda rng: f"Wireless Optical Mouse With Receiver M{rng.integers(999)}", "category"),
    ],
)
def test_columns_are_redacted_by_name_and_content(name, make_value, expected_kind):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: [make_value(rng) for _ in range(40)] * 3, "other": rng.normal(size=120)})
    assert redact_frame(frame).columns[0].kind == expected_kind


@pytest.mark.parametrize("text", ["100000-199999", "2024-01-05 10:30", "05.01.2024 10", "0.123456789", "A-1234"])
def test_ranges_dates_and_decimals_are_not_identifiers(text):
    assert not contains_identifier(text)


def test_identifier_levels_and_unused_categories_are_removed():
    levels = ["post"] * 20 + ["ann@example.org"] * 4 + ["none"] * 6
    frame = pd.DataFrame({"a": pd.Categorical(levels, [*set(levels), "Bob"]), "b": np.arange(30) / 7})
    column = redact_frame(frame).columns[0]
    assert sorted(column.levels) == sorted(column.categories) == ["none", "post"]


def test_common_answer_with_a_blank_follow_up_is_retained():
    frame = pd.DataFrame({"has_loan": ["no", "yes"] * 20, "loan": np.where(np.arange(40) % 2, np.arange(40.0), np.nan)})
    assert redact_frame(frame).columns[0].levels == ["no", "yes"]


@pytest.mark.parametrize("seed", range(5))
def test_copies_with_other_gaps_add_no_support(seed):
    rng = np.random.default_rng(seed)
    values = np.column_stack([rng.integers(60, size=80), rng.normal(size=(80, 20))])
    copies = np.tile(values, (3, 1))
    copies[80:][rng.random((160, 21)) < 0.3] = np.nan
    distinct, counts = np.unique(values[:, 0], return_counts=True)
    assert find_supported_values(copies, 0).tolist() == distinct[counts > 1].tolist()
