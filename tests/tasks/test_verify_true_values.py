"""Rare true values are not rewritten, while errors with corroborating evidence are."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import itp

QUICK = {"effort": "quick"}
COUNTRIES = ["Slovakia", "Nigeria", "Ireland", "Zambia", "Portugal"]


def make_people(row_count=300):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "country": rng.choice(COUNTRIES, row_count),
            "name": rng.choice(["Daniel", "Gabriel", "Robert", "Manuel", "Martin"], row_count),
            "age": rng.integers(18, 80, row_count),
        }
    )


def make_clinics():
    """One row for each clinic and measure. `benchmark` joins the state and the measure."""
    clinics = [
        (f"{name} clinic", f"{name}ville", f"{name}shire", "al") for name in ("ash", "birch", "cedar", "douglas")
    ]
    clinics += [(f"{a} {b}", f"{a}{b}ton", f"{b}{a}land", "al") for a in ("north", "lower") for b in ("elm", "poplar")]
    clinics *= 3
    measures = [f"{condition}-{step}" for condition in ("heart", "lung", "kidney") for step in ("entry", "discharge")]
    rows = [(*clinic, measure) for clinic in clinics * 2 for measure in measures]
    rows += [("yukon centre", "bethel", "tundra", "ak", measure) for measure in measures]
    rows += [("general hospital", "decatur", "ashshire", "al", measures[0])]
    frame = pd.DataFrame(rows, columns=["clinic", "city", "county", "state", "measure"])
    return frame.assign(benchmark=frame["state"] + "_" + frame["measure"])


def test_rare_levels_that_resemble_frequent_ones_are_kept():
    people = make_people()
    people.loc[:3, "country"] = ["Slovenia", "Niger", "Iceland", "Gambia"]
    people.loc[4:8, "name"] = ["Daniela", "Gabriela", "Roberta", "Manuela", "Martina"]
    pd.testing.assert_frame_equal(itp.verify(people, **QUICK).repaired(), people)


@pytest.mark.usefixtures("short_training")
def test_an_edit_that_recurs_in_the_table_is_repaired():
    clean = make_people()
    dirty = clean.copy()
    for row in range(12):
        name = ["country", "name"][row % 2]
        text, index = clean.loc[row, name], row // 2
        dirty.loc[row, name] = text[:index] + "q" + text[index + 1 :]
    dirty.loc[20, "country"] = clean.loc[20, "country"] = "Iceland"
    pd.testing.assert_frame_equal(itp.verify(dirty, **QUICK).repaired(), clean)


@pytest.mark.usefixtures("short_training")
def test_a_model_repairs_a_typo_that_the_row_confirms_and_keeps_an_unseen_category():
    rng = np.random.default_rng(0)
    accounts = pd.DataFrame({"code": ["K020", "L100", "M310"], "label": ["Vehicle Fuel", "Stationery", "Catering"]})
    reference = accounts.iloc[rng.integers(0, 3, 200)].assign(amount=rng.integers(5, 90, 200))
    rows = pd.DataFrame(
        {"code": ["K020", "K025", "K020"], "label": ["Vehicle Fule", "Vehicle R&M", "Vehicle Hire"], "amount": 40}
    )
    repaired = itp.TableModel(**QUICK).fit(reference).verify(rows).repaired()
    assert repaired["label"].tolist() == ["Vehicle Fuel", "Vehicle R&M", "Vehicle Hire"]
    assert repaired["code"].equals(rows["code"])


def list_flagged_rows(table):
    return sorted(itp.verify(table, **QUICK).findings["row"])


@pytest.mark.usefixtures("short_training")
def test_a_group_that_violates_a_formula_is_not_flagged():
    amount = np.random.default_rng(0).uniform(5, 200, 800).round(2)
    table = pd.DataFrame({"currency": "GBP", "amount": amount, "billed": amount})
    table.loc[:5, "currency"], table.loc[:5, "billed"] = "EUR", (0.87 * amount[:6]).round(2)
    table.loc[50, "billed"] += 40
    assert list_flagged_rows(table) == [50]


@pytest.mark.usefixtures("short_training")
def test_a_second_value_that_recurs_under_one_key_is_not_flagged():
    centre = np.random.default_rng(0).integers(0, 24, 1000)
    table = pd.DataFrame({"centre": [f"centre {index}" for index in centre], "country": np.take(COUNTRIES, centre % 5)})
    table.loc[np.flatnonzero(centre == 0)[:5], "country"] = COUNTRIES[1]
    table.loc[wrong_row := np.flatnonzero(centre == 7)[0], "country"] = COUNTRIES[4]
    assert list_flagged_rows(table) == [wrong_row]


def test_a_guess_of_the_experts_is_suggested_but_not_applied():
    table = make_people().assign(volume=12.0)
    table.loc[3, "volume"], table.loc[4, "volume"] = np.nan, 7.3
    report = itp.verify(table, **QUICK)
    assert report.findings.set_index("row")["suggestion"][3] == 12
    pd.testing.assert_frame_equal(report.repaired(), table)


def test_two_of_three_rows_of_an_entity_do_not_overwrite_the_third():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"customer_id": [f"C{index:04d}" for index in range(100)], "born": rng.integers(40, 99, 100)})
    table = table.loc[table.index.repeat(3)].reset_index(drop=True).assign(amount=rng.integers(5, 90, 300))
    table.loc[1, "born"] = 139 - table.loc[1, "born"]
    report = itp.verify(table, **QUICK)
    assert report.findings.set_index("row")["suggestion"][1] == table.loc[0, "born"]
    pd.testing.assert_frame_equal(report.repaired(), table)


def test_a_consistent_group_and_an_entity_seen_once_are_kept():
    clean = make_clinics()
    dirty = clean.copy()
    dirty.loc[7, "benchmark"] = clean.loc[7, "benchmark"][:-2] + clean.loc[7, "benchmark"][-1]
    dirty.loc[30, "city"] = clean.loc[0, "city"]
    pd.testing.assert_frame_equal(itp.verify(dirty, **QUICK).repaired(), clean)


def round_significant(values, digit_count):
    return np.array([float(f"{value:.{digit_count}g}") for value in values])


@pytest.mark.parametrize("shape", ["p_value", "concentration", "cents"])
def test_a_clean_column_of_many_magnitudes_is_not_flagged(shape):
    rng = np.random.default_rng(0)
    z = rng.normal(0, 1, 400) * (rng.choice([1, 6], 400, p=[0.7, 0.3]) if shape == "p_value" else 1)
    concentration = np.exp(4 * z + rng.normal(0, 1, 400))
    values = {
        "p_value": round_significant(2 * norm.sf(np.abs(z)), 3),
        "concentration": concentration,
        "cents": np.ceil(concentration * 1e4) / 100,
    }[shape]
    frame = pd.DataFrame({"z": z.round(3), "value": values})
    report = itp.verify(frame, **QUICK)
    assert len(report.findings) <= 2
    pd.testing.assert_frame_equal(report.repaired(), frame)


@pytest.mark.usefixtures("short_training")
def test_huge_values_are_flagged_with_true_reasons_and_do_not_affect_fills():
    rng = np.random.default_rng(0)
    x = rng.normal(50, 10, 120).round(1)
    frame = pd.DataFrame({"x": x, "y": (2 * x + rng.normal(0, 1, 120)).round(1), "overflow": 1e200 * x})
    frame.loc[:7, "y"] = [np.inf, -1e200, 1e149, *[9.99e37] * 5]
    findings = itp.verify(frame, **QUICK).findings.set_index(["column", "row"])["reason"].sort_index()
    assert "not finite" in findings["y", 0]
    assert all("orders of magnitude too large" in findings["y", row] for row in range(1, 8))
    assert findings["overflow"].str.contains("too large").sum() == 120
    frame.loc[10:14, "y"] = np.nan
    filled = itp.fill(frame, blanks="fill", **QUICK)
    np.testing.assert_allclose(filled.loc[10:14, "y"], 2 * x[10:15], atol=8)
    assert filled["y"][:8].equals(frame["y"][:8])


@pytest.mark.usefixtures("short_training")
def test_reasons_use_the_notation_of_the_file(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        [f"{day}.03.2024", f"{cents / 100:.2f} €".replace(".", ",")]
        for day, cents in rng.integers([13, 1000], [29, 2000], (100, 2))
    ]
    rows[3][0], rows[5][1] = "01.01.1900", "1520,50 €"
    (tmp_path / "costs.csv").write_text("day;cost\n" + "\n".join(map(";".join, rows)) + "\n", encoding="utf-8")
    reasons = itp.verify(itp.read_table(tmp_path / "costs.csv"), **QUICK).findings.set_index("row")["reason"]
    assert reasons[3].startswith("day is 01.01.1900, but")
    assert reasons[5].startswith("cost is 1520,50 €, but")
