import numpy as np
import pandas as pd
import pytest

import itp
from itp.columns.frames import InputFrame
from itp.config import ModelConfig
from itp.tasks.fitting import encode_training_data
from itp.tasks.verify import ObservedTable
from itp.tasks.verify.context import fit_context_checks


def make_ledger(seed, row_count=120):
    rng = np.random.default_rng(seed)
    amount = rng.normal(0, 80, row_count).round(2)
    level = 50 + 20 * np.sin(np.arange(row_count) / 9) + rng.normal(0, 0.2, row_count)
    dates = pd.date_range("2024-01-01", periods=row_count)
    return pd.DataFrame(
        {"date": dates, "amount": amount, "balance": (900 + amount.cumsum()).round(2), "level": level.round(2)}
    )


def make_visits(seed):
    rng = np.random.default_rng(seed)
    patient = rng.permutation(np.arange(120) // 4)
    birth_year = rng.integers(1930, 2000, 30)[patient]
    return pd.DataFrame({"patient": patient + 100, "birth_year": birth_year, "pulse": rng.integers(50, 100, 120)})


def find_context_errors(frame, **settings):
    rows, config = InputFrame.from_data(frame), ModelConfig(**settings)
    schema, aligned = encode_training_data(rows, None, config)
    observed = ObservedTable.from_rows(schema, rows, aligned, None)
    checks = fit_context_checks(observed, config)
    findings = checks.find_errors(observed) if checks else []
    return {(finding.position, finding.column): finding for finding in findings if finding.probability >= 0.5}


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize(("column", "row"), [("balance", 40), ("amount", 70), ("balance", 119), ("balance", 0)])
def test_a_broken_balance_flags_only_the_wrong_cell(newest_first, column, row):
    clean = make_ledger(row)[:: -1 if newest_first else 1].reset_index(drop=True)
    dirty = clean.copy()
    dirty.loc[row, column] = round(clean[column][row] * 10, 2)
    findings = find_context_errors(dirty)
    assert list(findings) == [(row, column)]
    assert findings[row, column].suggestion == clean[column][row]
    assert findings[row, column].repair_probability > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_a_clean_series_a_level_shift_and_a_balance_reset_are_not_flagged(seed):
    frame = make_ledger(seed)
    frame.loc[60:, "level"] += 15
    frame.loc[80:, "balance"] = frame.amount[80:].cumsum().round(2)
    assert not find_context_errors(frame)


def test_a_stuck_value_is_flagged_but_not_repaired_by_default():
    frame = make_ledger(0)
    frame.loc[51:59, "level"] = frame.level[50]
    findings = find_context_errors(frame)
    assert list(findings) == [(row, "level") for row in range(51, 60)]
    assert all(finding.kind == "stuck" and finding.repair_probability < 0.5 for finding in findings.values())


def test_a_changed_constant_of_an_id_is_flagged():
    clean = make_visits(0)
    dirty = clean.copy()
    dirty.loc[17, "birth_year"] += 3
    findings = find_context_errors(dirty, kinds={"patient": "id"})
    assert list(findings) == [(17, "birth_year")]
    assert findings[17, "birth_year"].suggestion == clean.birth_year[17]
    assert f"patient {clean.patient[17]} goes with" in findings[17, "birth_year"].reason
    assert not find_context_errors(dirty, kinds={"patient": "id"}, order=None)


@pytest.mark.usefixtures("short_training")
def test_a_saved_model_checks_new_rows_against_each_other(tmp_path):
    itp.TableModel(effort="quick").fit(make_ledger(0)).save(tmp_path / "ledger.itp")
    model, clean = itp.load(tmp_path / "ledger.itp"), make_ledger(0)
    dirty = clean.copy()
    dirty.loc[30, "level"] += 8
    dirty.loc[90, "balance"] += 25
    report = model.verify(dirty)
    findings = report.findings.set_index(["position", "column"])
    assert sorted(findings.index) == [(30, "level"), (90, "balance")]
    assert findings.kind[30, "level"] == "spike"
    assert findings.suggestion[30, "level"] == pytest.approx(clean.level[30], abs=1)
    assert report.scores.level[30] > 0.9
    assert report.repaired().balance.tolist() == pytest.approx(clean.balance.tolist())
    assert model.verify(clean.sample(60, random_state=0)).findings.empty
    assert model.verify(clean[:1]).findings.empty
