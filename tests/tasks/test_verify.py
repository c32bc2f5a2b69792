import numpy as np
import pandas as pd
import polars as pl
import pytest

import itp
import synth
from tests.training import shorten_training

QUICK = {"effort": "quick"}


def inject_errors(clean):
    """Inject one error of each kind, each in its own row.

    Returns the corrupted frame and {row: (column, kind, whether the repair is unique)}.
    """
    dirty = clean.astype({"weight_kg": object})
    other_region = next(region for region in clean["region"] if region != clean.loc[30, "region"])
    unreturned_row = clean.index[(clean["returned"] == "no") & (clean.index > 200)][0]
    changes = {
        10: ("total", round(clean.loc[10, "total"] * 10, 2), "decimal", True),
        20: ("total", round(clean.loc[20, "total"] * 1.13, 2), "rule", True),
        30: ("region", other_region, "rule", True),
        40: ("product", clean.loc[40, "product"][:2] + clean.loc[40, "product"][3:], "typo", True),
        50: ("city", clean.loc[50, "city"].upper(), "variant", True),
        60: ("order_id", clean.loc[60, "order_id"].replace("-", ""), "pattern", True),
        70: ("quantity", 999, "placeholder", True),
        80: ("weight_kg", f"about {clean.loc[80, 'weight_kg']}", "unreadable", True),
        90: ("unit_price", np.nan, "blank", True),
        100: ("payment", "TBD", "placeholder", False),
        110: ("ship_date", pd.Timestamp("1900-01-01"), "placeholder", False),
        120: ("unit_price", -clean.loc[120, "unit_price"], "sign", True),
        unreturned_row: ("return_reason", clean["return_reason"].dropna().iloc[0], None, False),
    }
    for row, (column, value, *_) in changes.items():
        dirty.loc[row, column] = value
    return dirty, {row: (column, kind, confident) for row, (column, _, kind, confident) in changes.items()}


@pytest.fixture(scope="module")
def clean():
    return synth.orders(800, seed=1)


@pytest.fixture(scope="module")
def corrupted(clean):
    return inject_errors(clean)


@pytest.fixture(scope="module")
def report(corrupted):
    return itp.verify(corrupted[0], **QUICK)


@pytest.fixture(scope="module")
def model(corrupted):
    return itp.TableModel(**QUICK).fit(corrupted[0])


@pytest.fixture(scope="module")
@shorten_training()
def reference_model(clean):
    return itp.TableModel(**QUICK).fit(clean)


def get_flagged_cells(report):
    return set(zip(report.findings["row"], report.findings["column"], strict=True))


def test_each_error_kind_is_detected_classified_and_repaired(report, corrupted, clean):
    findings = report.findings.set_index("row")
    for row, (column, kind, confident) in corrupted[1].items():
        assert row in findings.index
        if kind:
            assert (findings.loc[row, "column"], findings.loc[row, "kind"]) == (column, kind)
        if confident:
            assert findings.loc[row, "suggestion"] == clean.loc[row, column]


def test_one_error_does_not_flag_other_cells_in_row(report, corrupted):
    assert report.findings["row"].is_unique
    assert len(report.findings) <= len(corrupted[1]) + 2


def test_reasons_cite_evidence(report, corrupted, clean):
    reasons = report.findings.set_index("row")["reason"]
    assert f"but unit_price x quantity is {clean.loc[20, 'total']:g}; that holds in" in reasons[20]
    assert "decimal point" in reasons[10]
    assert f'typo of "{clean.loc[40, "product"]}"' in reasons[40]
    assert '-999999" of 799 of 800 rows' in reasons[60]


def test_scores_and_findings_agree(report, corrupted):
    scores, findings = report.scores, report.findings
    assert scores.index.equals(corrupted[0].index)
    assert scores.columns.equals(corrupted[0].columns)
    assert ((scores >= 0) & (scores < 1)).all(axis=None)
    assert findings["probability"].is_monotonic_decreasing
    assert (findings["repair_probability"] <= findings["probability"]).all()
    assert [scores.loc[row, name] for row, name in findings[["row", "column"]].to_numpy()] == list(
        findings["probability"]
    )
    assert scores["weight_kg"].nunique() > 700
    assert repr(report).startswith(f"{len(findings)} flagged cells in 800 rows")


def test_repaired_changes_only_cells_above_confidence(report, corrupted):
    dirty = corrupted[0]
    for confidence in (0.5, 0.9, 1):
        repaired = report.repaired(confidence)
        changed = ((repaired != dirty) & ~(repaired.isna() & dirty.isna())).stack()
        confident = report.findings[report.findings["repair_probability"] >= confidence]
        assert set(changed[changed].index) == set(zip(confident["row"], confident["column"], strict=True))
        assert repaired.dtypes.equals(dirty.dtypes)
    with pytest.raises(itp.InputError, match="confidence"):
        report.repaired(90)


def test_clean_table_has_few_false_positives(clean):
    assert len(itp.verify(clean, **QUICK).findings) <= clean.size / 2000


def test_model_flags_errors_in_its_training_data(model, corrupted):
    assert {(row, column) for row, (column, kind, _) in corrupted[1].items() if kind} <= get_flagged_cells(
        model.verify(corrupted[0])
    )


def test_new_rows_are_verified_against_reference_model(reference_model, corrupted):
    findings = get_flagged_cells(reference_model.verify(corrupted[0][:130]))
    assert findings == {(row, column) for row, (column, *_) in corrupted[1].items() if row < 130}


def test_scores_are_independent_of_batch(model, corrupted):
    batch_scores = model.verify(corrupted[0]).scores
    for rows in ([10], [80, 3, 40], list(range(0, 800, 10))):
        pd.testing.assert_frame_equal(
            model.verify(corrupted[0].loc[rows]).scores, batch_scores.loc[rows], rtol=0.02, atol=1e-6
        )


def test_saved_model_reproduces_findings_and_stores_no_ids(model, corrupted, tmp_path):
    model.save(tmp_path / "orders.itp")
    rows = corrupted[0][:150]
    pd.testing.assert_frame_equal(itp.load(tmp_path / "orders.itp").verify(rows).findings, model.verify(rows).findings)
    saved = (tmp_path / "orders.itp").read_bytes()
    assert not any(order[-6:].encode() + b"\\" in saved for order in rows["order_id"])


def test_masked_cells_are_not_scored(model, corrupted):
    rows = corrupted[0][:130].copy()
    rows.loc[40, "product"] = "?"
    report = model.verify(rows, mask=["total", "order_id"])
    assert not report.scores[["total", "order_id"]].any(axis=None)
    assert report.scores.loc[40, "product"] == 0
    assert report.repaired().loc[40, "product"] == "?"


def test_absent_extra_and_case_variant_columns_are_supported(model, corrupted):
    rows = corrupted[0][:60].rename(columns={"city": " City"})
    rows.index = [f"order {number}" for number in range(60)]
    for frame in (rows.drop(columns=["phone", "payment"]), rows.assign(note="x")):
        report = model.verify(frame)
        assert report.scores.columns.equals(frame.columns)
        assert report.repaired().columns.equals(frame.columns)
        assert ("order 50", " City") in get_flagged_cells(report)


def test_verify_accepts_zero_rows(model, clean):
    report = model.verify(clean[:0])
    assert report.findings.empty
    assert report.repaired().shape == (0, clean.shape[1])


def test_repaired_returns_input_container_type(reference_model, clean):
    rows = clean[:20].copy()
    rows.loc[3, "city"] = rows.loc[3, "city"].lower()
    assert reference_model.verify(rows.to_dict("records")).repaired()[3]["city"] == clean.loc[3, "city"]
    assert reference_model.verify(pl.from_pandas(rows)).repaired()["city"][3] == clean.loc[3, "city"]


@pytest.mark.usefixtures("short_training")
def test_total_rows_are_not_scored(tmp_path):
    frame = pd.DataFrame({"shop": list("abcd") * 20, "sold": np.random.default_rng(0).integers(10, 30, 80)})
    (tmp_path / "sales.csv").write_text(frame.to_csv(index=False) + f"Total,{frame['sold'].sum()}\n")
    report = itp.verify(itp.read_table(tmp_path / "sales.csv"), **QUICK)
    assert report.findings.empty
    assert not report.scores.iloc[-1].any()


def test_locked_cells_are_flagged_but_never_repaired(reference_model, clean, tmp_path):
    rows = clean[:30].copy()
    rows.loc[3, "city"] = rows.loc[3, "city"].lower()
    rows.to_csv(tmp_path / "orders.csv", index=False)
    table = itp.read_table(tmp_path / "orders.csv")
    table.locked.loc[3, "city"] = True
    report = reference_model.verify(table)
    assert (3, "city") in get_flagged_cells(report)
    assert report.repaired().loc[3, "city"] == rows.loc[3, "city"]


@pytest.mark.usefixtures("short_training")
def test_random_gaps_are_not_flagged(clean):
    incomplete = clean.assign(weight_kg=clean["weight_kg"].mask(np.random.default_rng(0).random(len(clean)) < 0.05))
    assert "blank" not in set(itp.verify(incomplete, **QUICK).findings["kind"])


def test_frequent_rows_of_low_cardinality_table_score_low():
    rng = np.random.default_rng(0)
    smoker = rng.random(600) < 0.3
    frame = pd.DataFrame({"smoker": smoker * 1, "cough": np.where(rng.random(600) < 0.2 + 0.5 * smoker, "yes", "no")})
    assert itp.verify(frame, **QUICK).scores.max(axis=None) < 0.1


def test_unseen_level_scores_lower_than_typo(reference_model, clean):
    rows = clean[:2].assign(payment=["barter", clean.loc[1, "payment"][:-1]])
    new, typo = reference_model.verify(rows).scores["payment"]
    assert new < 0.5 < typo


def test_progress_is_monotonic(clean):
    for run_task in (itp.verify, lambda rows, **settings: itp.TableModel(**settings).fit(rows)):
        fractions = []
        run_task(clean.loc[:99, ["city", "region", "quantity", "weight_kg"]], progress=fractions.append, **QUICK)
        assert fractions[-1] == 1
        assert np.diff(fractions).min() > -0.05


@pytest.mark.parametrize("seed", range(2))
def test_precision_and_recall_on_injected_errors(seed):
    dirty, errors = synth.plant_errors(synth.orders(600, seed), rate=0.01, seed=seed)
    findings, injected = (
        get_flagged_cells(itp.verify(dirty, **QUICK)),
        set(zip(errors["row"], errors["column"], strict=True)),
    )
    assert len(findings & injected) >= 0.85 * len(findings)
    assert len(findings & injected) >= 0.6 * len(injected)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.usefixtures("short_training")
def test_random_small_table_yields_valid_report(seed):
    rng = np.random.default_rng(seed)
    row_count = [1, 2, 5, 13, 40, 90][seed % 6]
    generators = {
        "constant": lambda: np.full(row_count, 7.0),
        "huge": lambda: rng.normal(0, 1e40, row_count),
        "tiny": lambda: rng.lognormal(-40, 5, row_count),
        "sparse": lambda: rng.exponential(5, row_count).round(2) * (rng.random(row_count) < 0.1),
        "flag": lambda: rng.random(row_count) < 0.5,
        "level": lambda: rng.choice(["a", "bb", "Bb", "N/A", ""], row_count),
        "size": lambda: pd.Categorical(rng.choice(["S", "M", "L"], row_count), ["S", "M", "L"], ordered=True),
        "day": lambda: (
            pd.Timestamp("2024-01-01", tz="Europe/Paris") + pd.to_timedelta(rng.integers(0, 400, row_count), "D")
        ),
        "wait": lambda: pd.to_timedelta(rng.integers(0, 4000, row_count), "s"),
        "note": lambda: [f"note {word}" for word in rng.integers(0, 10**6, row_count)],
        "nothing": lambda: np.full(row_count, np.nan),
        "endless": lambda: np.where(rng.random(row_count) < 0.1, np.inf, rng.normal(size=row_count)),
    }
    frame = pd.DataFrame({name: generators[name]() for name in rng.permutation(list(generators))[:7].tolist()})
    frame = frame.assign(count=rng.integers(0, 50, row_count)).mask(
        np.c_[rng.random((row_count, 7)) < 0.05, np.zeros(row_count, bool)]
    )
    report = itp.verify(frame, **QUICK)
    assert ((report.scores >= 0) & (report.scores < 1)).all(axis=None)
    assert report.repaired(0).shape == frame.shape


@pytest.mark.usefixtures("short_training")
def test_jointly_missing_blanks_do_not_override_observed_value():
    rng = np.random.default_rng(0)
    area = np.where(rng.random(1500) < 0.2, 0, rng.integers(15, 60, 1500))
    details = {name: np.where(area == 0, None, rng.choice(["a", "b"], 1500)) for name in ("door", "floor", "roof")}
    table = pd.DataFrame({"area": area, "rooms": rng.integers(2, 9, 1500), **details})
    row = int(area.argmax())
    table.loc[row, list(details)] = None
    report = itp.verify(table, **QUICK)
    assert row in report.findings["row"].tolist()
    assert report.repaired().loc[row, "area"] == area[row]


@pytest.mark.usefixtures("short_training")
def test_a_dirty_table_gets_a_second_pass_that_keeps_the_precision():
    dirty, errors = synth.plant_errors(synth.orders(400), rate=0.03)
    fractions, injected = [], set(zip(errors["row"], errors["column"], strict=True))
    repeated, single = itp.verify(dirty, progress=fractions.append), itp.verify(dirty, max_seconds=1e6)
    assert not np.allclose(repeated.scores, single.scores, atol=0.01)
    flagged = get_flagged_cells(repeated)
    assert len(flagged & injected) > max(0.85 * len(flagged), 0.6 * len(injected))
    assert fractions[-1] == 1
    assert np.diff(fractions).min() > -0.05


def test_unseen_price_that_violates_a_formula_is_no_new_entity(reference_model, clean):
    rows = clean[100:140].assign(unit_price=lambda frame: frame["unit_price"].mask(frame.index == 120, 47.35))
    assert get_flagged_cells(reference_model.verify(rows)) == {(120, "unit_price")}
