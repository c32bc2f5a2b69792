"""Errors that fill much of a column. Most tests call the detectors directly, as they need no training."""

import numpy as np
import pandas as pd
import pytest

import itp
import synth
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.files import limits
from itp.tasks.verify import ObservedTable
from itp.tasks.verify.frequent import find_frequent_errors

ROW_COUNT = 400
STREETS = ["Station", "Church", "Victoria", "Meadow", "Orchard", "Harbour", "Windmill", "Chestnut"]


def find_suspects(data):
    rows = InputFrame.from_data(data)
    schema = Schema.infer_columns(rows)
    errors = find_frequent_errors(ObservedTable.from_rows(schema, rows, schema.align_rows(rows), None))
    return {(suspect.position, suspect.column): suspect for suspect in errors.suspects}


def assert_found(dirty, clean, min_recall=0.9, min_repaired=0.9):
    suspects = find_suspects(dirty)
    is_wrong = dirty.fillna("") != clean.fillna("")
    expected = {(row, name) for name in dirty for row in np.flatnonzero(is_wrong[name])}
    assert len(expected & suspects.keys()) >= min_recall * len(expected) > 0
    assert len(suspects.keys() - expected) <= 0.05 * len(expected)
    repaired = [cell for cell in expected & suspects.keys() if suspects[cell].suggestion == clean.at[cell]]
    assert len(repaired) >= min_repaired * len(expected)
    assert not find_suspects(clean)


def corrupt_column(clean, name, corrupt, rate=0.2):
    rows = np.flatnonzero(np.random.default_rng(1).random(len(clean)) < rate)
    dirty = clean.copy()
    dirty.loc[rows, name] = [corrupt(value) for value in clean.loc[rows, name]]
    return dirty


@pytest.fixture(scope="module")
def people():
    rng = np.random.default_rng(0)
    branch = rng.integers(30, size=ROW_COUNT)
    return pd.DataFrame(
        {
            "branch": [f"B{number}" for number in branch],
            "manager": [f"M{number * 7 % 30}" for number in branch],
            "address": [f"{rng.integers(1, 999)} {rng.choice(STREETS)} Road" for _ in branch],
            "grade": rng.choice(["junior", "senior", "principal"], ROW_COUNT),
            "height": rng.normal(172, 8, ROW_COUNT).round(1),
            "latitude": rng.normal(48.2, 0.05, ROW_COUNT).round(8),
            "phone": [f"{rng.integers(200, 999)}-{rng.integers(1000, 9999)}" for _ in branch],
            "weight": [f"{number} kg" for number in rng.integers(50, 99, ROW_COUNT)],
            "start": (pd.Timestamp(2020, 1, 1) + pd.to_timedelta(rng.integers(900, size=ROW_COUNT), "D")).astype(str),
        }
    )


def insert_letter(text, rng):
    index = rng.integers(len(text) - 8, len(text))
    return text[:index] + rng.choice(list("qwxzkj")) + text[index:]


@pytest.mark.parametrize(
    ("name", "corrupt", "min_repaired"),
    [
        ("manager", lambda value, rng: None, 0.9),
        ("grade", lambda value, rng: "N/A", 0),
        ("grade", lambda value, rng: value.upper(), 1),
        ("grade", lambda value, rng: "".join(rng.choice([letter, letter, "q", "z"]) for letter in value), 0.8),
        ("height", lambda value, rng: 999, 0),
        ("height", lambda value, rng: round(value / 2.54, 1), 0.2),
        ("latitude", lambda value, rng: value + rng.normal(0, 20), 0),
        ("address", insert_letter, 0.85),
        ("address", lambda value, rng: value.replace("Road", "Straße").encode().decode("cp1252"), 0),
        ("phone", lambda value, rng: value.replace("-", " "), 1),
        ("weight", lambda value, rng: value.replace(" kg", " kilos"), 1),
        ("start", lambda value, rng: pd.Timestamp(value).strftime("%d %b %Y"), 1),
    ],
)
def test_an_error_in_a_fifth_of_a_column_is_found(people, name, corrupt, min_repaired):
    rng = np.random.default_rng(2)
    assert_found(corrupt_column(people, name, lambda value: corrupt(value, rng)), people, 0.85, min_repaired)


def test_frequent_conflicts_under_a_key_are_settled_by_agreement(people):
    rng, clean = np.random.default_rng(2), people.assign(office=people.branch.str.replace("B", "Floor "))
    assert_found(corrupt_column(clean, "manager", lambda _: f"M{rng.integers(30)}"), clean)


def test_values_copied_into_unrelated_rows_are_flagged_without_a_repair(people):
    dirty = people.copy()
    dirty.loc[100:111, "latitude"] = np.tile(people.latitude[:3], 4)
    suspects = find_suspects(dirty)
    assert {(row, "latitude") for row in range(100, 112)} <= suspects.keys()
    assert {(suspect.kind, suspect.repair_probability) for suspect in suspects.values()} == {("copied", 0)}


def test_reliable_sources_outvote_sources_that_copy_each_other():
    rng, records = np.random.default_rng(0), []
    for book in range(60):
        truth = rng.integers(100, 900, 3)
        copied = truth + (rng.random(3) < 0.5)
        for source in ["ann", "bob", "cid", "mirror", "echo", "clone", "twin"]:
            report = truth + 5 * (rng.random(3) < 0.03) if len(source) == 3 else copied
            records.append([f"book {book}", source, *report, *truth])
    frame = pd.DataFrame(records, columns=["book", "shop", *"abc", *"ABC"])
    clean = frame[["book", "shop", *"ABC"]].rename(columns=str.lower)
    assert_found(frame[clean.columns], clean)


def test_conventions_habits_and_subpopulations_are_not_flagged(people):
    rng, is_junior = np.random.default_rng(3), people.grade == "junior"
    habit = np.array(["card", "cash", "invoice"])[people.branch.factorize()[0] % 3]
    frame = people.assign(
        manager=people.manager.mask(is_junior),
        bonus=np.where(is_junior, "N/A", rng.choice(["cash", "shares"], ROW_COUNT)),
        height=people.height.mask(is_junior, people.height / 2.54),
        income=rng.lognormal(10, 2, ROW_COUNT).round(),
        profit=rng.standard_cauchy(ROW_COUNT).round(3),
        payment=np.where(rng.random(ROW_COUNT) < 0.25, rng.permutation(habit), habit),
    )
    assert not find_suspects(frame)
    assert not find_suspects(synth.orders(800))


def test_symbols_and_blank_tokens_of_a_file_are_flagged_and_rewritten(tmp_path):
    prices = [f"${row}.5" if row % 5 == 0 else f"{row}.5" for row in range(10, 70)]
    frame = pd.DataFrame({"price": prices, "size": ["N/A", 1, 2] * 20, "note": ["", "a", "b", "b"] * 15})
    frame.to_csv(tmp_path / "data.csv", index=False)
    itp.verify_file(tmp_path / "data.csv", repair=tmp_path / "out.csv", confidence=0.3, effort="quick")
    actual = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert actual.price.tolist() == [price.lstrip("$") for price in prices]
    assert actual["size"].tolist() == ["", "1", "2"] * 20


@pytest.mark.usefixtures("short_training")
def test_a_long_file_and_a_model_flag_a_frequent_placeholder(people, tmp_path, monkeypatch):
    dirty = corrupt_column(people[["branch", "manager", "height"]], "manager", lambda _: "***")
    expected = set(np.flatnonzero(dirty.manager == "***"))
    findings = itp.TableModel(effort="quick").fit(dirty).verify(dirty[:50]).findings
    assert set(findings.position[findings.column == "manager"]) == {row for row in expected if row < 50}
    dirty.to_csv(tmp_path / "data.csv", index=False)
    monkeypatch.setattr(limits, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(limits, "CHUNK_BYTES", 2000)
    findings = itp.verify_file(tmp_path / "data.csv", effort="quick").findings
    assert {finding.row for finding in findings if finding.column == "manager"} == expected


def test_a_small_table_reports_text_conflicts_typos_and_invisible_characters():
    rng = np.random.default_rng(0)
    kinds, cities = rng.choice(["Stuhl", "Tisch", "Lampe"], 120), rng.choice(["Berlin", "Hamburg", "Bonn"], 120)
    kinds[:2], cities[:4] = "Stuhl", ["Berlin", "Berlin", "Berlin", "Hamburg"]
    titles = [f"{kind} Modell {number}" for number, kind in enumerate(kinds)]
    frame = pd.DataFrame({"title": titles, "kind": kinds, "city": cities})
    frame["zone"] = frame.city.map({"Berlin": "Ost", "Hamburg": "Nord", "Bonn": "West"})
    frame.loc[[0, 1], "kind"], frame.loc[[2, 3], "city"] = ["Lampe", "Stuhl\u200b"], "Hamburk"
    findings = itp.verify(frame, effort="quick").findings.set_index(["position", "column"])
    assert findings.suggestion[[(0, "kind"), (1, "kind"), (3, "city")]].tolist() == ["Stuhl", "Stuhl", "Hamburg"]
    assert findings.suggestion.get((2, "city"), "Hamburg") == "Hamburg"
    assert 'is "Stuhl\\u200b"' in findings.reason[1, "kind"]
