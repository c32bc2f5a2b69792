"""String rules in fill, recover, suggest, explain and verify, and in model files."""

import numpy as np
import pandas as pd
import pytest

import itp
from itp.engine.rules.string_programs import check_pattern
from itp.engine.rules.string_search import propose_tokens
from itp.files import limits

pytestmark = pytest.mark.usefixtures("short_training")

EMAIL_RULE = 'email = lower(first) + "." + lower(last) + "@example.com"'


@pytest.fixture(scope="module")
def people():
    """A table without a modelled column."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghiklmnoprstu"), rng.integers(5, 9))).title() for _ in range(120)]
    table = pd.DataFrame({"first": words[:60], "last": words[60:]})
    return table.assign(email=(table["first"] + "." + table["last"]).str.lower() + "@example.com")


@pytest.fixture(scope="module")
def model_path(people, tmp_path_factory):
    path = tmp_path_factory.mktemp("derive") / "people.itp"
    itp.TableModel(effort="quick").fit(people).save(path)
    return path


def keep_examples(table, name, count):
    return table.assign(**{name: table[name].where(table.index < count)})


@pytest.mark.parametrize("example_count", [3, 6, 50])
def test_blanks_are_filled_from_examples(people, example_count):
    assert itp.fill(keep_examples(people, "email", example_count), effort="quick").equals(people)


def test_number_like_and_date_like_outputs_are_verbatim():
    days = pd.Series(pd.date_range("2021-01-03", periods=20, freq="47D"))
    numbers = pd.Series(np.random.default_rng(0).permutation(150)[:20]).astype(str)
    for source, target in ((days.dt.strftime("%Y-%m-%d"), days.dt.strftime("%b %Y")), (numbers, numbers.str.zfill(4))):
        table = pd.DataFrame({"source": source, "target": target})
        assert itp.fill(keep_examples(table, "target", 6), effort="quick", without=["network"]).equals(table)


def test_cell_without_a_source_or_a_rule_stays_blank(people):
    rows = keep_examples(people.assign(note=people["first"].to_numpy()[::-1] + " called"), "email", 40)
    rows.loc[50, ["last", "note"]] = None
    filled = itp.fill(rows, effort="quick")
    assert filled.isna().sum().to_dict() == {"first": 0, "last": 1, "email": 1, "note": 1}


def test_blanks_that_a_category_explains_stay(people):
    rows = keep_examples(people.assign(status=np.where(people.index < 45, "staff", "left")), "email", 45)
    rows.loc[50, "email"] = "?"
    assert itp.fill(rows, effort="quick", only="email").email[45:].dropna().to_dict() == {50: people.email[50]}


def test_options_select_the_derived_cells(people, model_path):
    model, rows = itp.load(model_path), keep_examples(people, "email", 6)
    assert model.fill(rows, blanks="keep").equals(rows)
    assert model.fill(rows, only="first").equals(rows)
    assert model.fill(rows, min_confidence=0.9999).equals(rows)
    [outcome] = model.complete(rows, only="email").outcomes
    assert (outcome.filled, outcome.derived, outcome.carried) == (54, 54, 0)
    assert model.sample(rows, n=1)[0].equals(people)
    assert model.recover(people.drop(columns="email")).frame.equals(people)


def test_saved_rule_is_readable_and_holds_no_cell(people, model_path):
    rule = itp.load(model_path).rules[0]
    assert (rule.text, rule.support_count, rule.tested_count) == (EMAIL_RULE, 60, 60)
    content = model_path.read_bytes().lower()
    assert not [name for name in people["last"] if name.lower().encode() in content]


def test_derived_value_is_suggested_and_explained(model_path):
    model, row = itp.load(model_path), {"first": "Ann", "last": "Lee"}
    assert model.suggest(row, prefix={"email": "an"})["email"][0].value == "ann.lee@example.com"
    assert not model.suggest(row, prefix={"email": "x"})
    assert not model.suggest({"first": "Ann"})
    explanation = model.explain(row | {"email": "other"}, "email")
    assert explanation.prediction == "ann.lee@example.com"
    assert EMAIL_RULE in str(explanation)


def test_violation_is_one_finding_with_a_repair(people):
    rows = people.copy()
    rows.loc[3, "email"] = people.email[4]
    report = itp.verify(rows, effort="quick")
    assert report.findings[["position", "column", "kind"]].to_numpy().tolist() == [[3, "email", "rule"]]
    assert report.repaired(0.7).equals(people)


def test_file_is_filled_in_its_notation(people, tmp_path):
    days = pd.Series(pd.date_range("2021-01-13", periods=len(people), freq="11D"))
    table = people[["last"]].assign(day=days.dt.strftime("%d/%m/%Y"))
    table["file"] = people["last"].str.lower() + days.dt.strftime("_%Y%m%d.pdf")
    keep_examples(table, "file", 5).to_csv(tmp_path / "in.csv", index=False)
    itp.fill_file(tmp_path / "in.csv", tmp_path / "out.csv", effort="quick")
    assert (tmp_path / "out.csv").read_text() == table.to_csv(index=False)


def test_chunked_file_is_filled_and_verified(people, tmp_path, monkeypatch):
    for name in ("IN_MEMORY_BYTES", "CHUNK_BYTES"):
        monkeypatch.setattr(limits, name, 500)
    keep_examples(people, "email", 6).to_csv(tmp_path / "in.csv", index=False)
    itp.fill_file(tmp_path / "in.csv", tmp_path / "out.csv", effort="quick")
    assert (tmp_path / "out.csv").read_text() == people.to_csv(index=False)
    people.assign(email=people.email.mask(people.index == 50, people.email[4])).to_csv(tmp_path / "in.csv", index=False)
    itp.verify_file(tmp_path / "in.csv", findings=tmp_path / "findings.csv", effort="quick")
    assert pd.read_csv(tmp_path / "findings.csv").suggestion.tolist() == [people.email[50]]


def test_only_patterns_of_the_rule_language_are_accepted():
    for pattern in propose_tokens("Ab (12-3.45)|x?{y}\\ *+\n[z], é"):
        check_pattern(pattern)
    for pattern in ("(a+)+b", "a*a*a*a*b", "(a|a){9,}"):
        with pytest.raises(ValueError, match="not part of"):
            check_pattern(pattern)
