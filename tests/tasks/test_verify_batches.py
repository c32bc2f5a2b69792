import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import itp
from itp.cli import main
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.files import limits
from itp.tasks.verify import ObservedTable
from itp.tasks.verify.batch import find_row_faults
from itp.tasks.verify.profile import ReferenceProfile
from tests.training import shorten_training


def make_trips(row_count, seed):
    rng = np.random.default_rng(seed)
    distance, payment = rng.lognormal(1, 0.6, row_count).round(2), rng.choice(["card", "cash"], row_count, p=[0.7, 0.3])
    fare = (3 + 2.5 * distance + rng.normal(0, 0.6, row_count)).round(1)
    return pd.DataFrame(
        {
            "trip_id": [f"T{seed}-{number:05}" for number in rng.permutation(row_count)],
            "riders": rng.integers(1, 6, row_count),
            "distance": distance,
            "minutes": (4 * distance * rng.lognormal(0, 0.15, row_count)).round(1),
            "fare": fare,
            "payment": payment,
            "tip": ((payment == "card") * fare * rng.uniform(0.1, 0.3, row_count)).round(2),
        }
    )


@pytest.fixture(scope="module")
@shorten_training()
def model():
    return itp.TableModel(effort="quick").fit(make_trips(600, 0))


@pytest.fixture
def trips():
    return make_trips(200, 1)


@pytest.fixture
def run_verify(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("trips.itp")

    def run_verify(rows, *options):
        rows.to_csv("batch.csv", index=False)
        return main(["verify", "batch.csv", "--model", "trips.itp", *options]), capsys.readouterr().out

    return run_verify


def swap_columns(rows, first, second):
    return rows.assign(**{first: rows[second], second: rows[first]})


def list_row_findings(rows):
    rows = InputFrame.from_data(rows.reset_index(drop=True) if isinstance(rows, pd.DataFrame) else rows)
    schema = Schema.infer_columns(rows)
    findings, _ = find_row_faults(
        ObservedTable.from_rows(schema, rows, schema.align_rows(rows), None), ReferenceProfile()
    )
    return [(finding.position, finding.other_position, finding.kind) for finding in findings]


REPAIRABLE_FAULTS = {
    "scale": (lambda rows: rows.assign(fare=(rows.fare * 100).round().astype(int)), ["fare"]),
    "unit": (lambda rows: rows.assign(distance=(rows.distance * 1.609344).round(2)), ["distance"]),
    "swapped": (lambda rows: swap_columns(rows, "riders", "fare"), ["riders", "fare"]),
    "recoded": (lambda rows: rows.assign(payment=rows.payment.map({"card": 2, "cash": 1})), ["payment"]),
}
OTHER_FAULTS = [
    ("misaligned", "fare", lambda rows: rows.assign(fare=np.sort(rows.fare))),
    (
        "misaligned",
        "minutes",
        lambda rows: rows.assign(minutes=rows.minutes.where(rows.index < 90, rows.minutes.shift())),
    ),
    ("default", "minutes", lambda rows: rows.assign(minutes=rows.minutes.where(rows.index % 3 > 0, 10))),
    ("default", "payment", lambda rows: rows.assign(payment="cash")),
    ("new_levels", "payment", lambda rows: rows.assign(payment=rows.payment.where(rows.index % 3 > 0, "voucher"))),
    ("blanks", "tip", lambda rows: rows.assign(tip=np.nan)),
    ("blanks", "trip_id", lambda rows: rows.assign(trip_id=rows.trip_id.where(rows.index % 2 > 0))),
    ("unreadable", "minutes", lambda rows: rows.assign(minutes="soon")),
    ("absent", "riders", lambda rows: rows.drop(columns="riders")),
]


@pytest.mark.parametrize(
    ("kind", "chunk_bytes"), [("scale", 4000), ("unit", None), ("swapped", 4000), ("recoded", None)]
)
def test_repair_restores_a_faulty_column_in_a_file(run_verify, trips, kind, chunk_bytes, monkeypatch):
    for name in ("IN_MEMORY_BYTES", "CHUNK_BYTES") if chunk_bytes else ():
        monkeypatch.setattr(limits, name, chunk_bytes)
    corrupt, columns = REPAIRABLE_FAULTS[kind]
    status, output = run_verify(corrupt(trips), "--json", "--repair", "repaired.csv", "--only", "columns")
    assert status == 1
    assert [(each["column"], each["kind"]) for each in json.loads(output)["column_findings"]] == [
        (c, kind) for c in columns
    ]
    pd.testing.assert_frame_equal(pd.read_csv("repaired.csv"), trips, check_dtype=False)


def test_repair_of_swapped_columns_restores_their_texts(run_verify, trips):
    rows = trips.assign(fare=trips.fare.map("${:.2f}".format))
    rows.loc[5, "fare"], rows.loc[6, "minutes"] = "n/a", np.nan
    run_verify(swap_columns(rows, "minutes", "fare"), "--repair", "repaired.csv", "--only", "columns")
    assert Path("repaired.csv").read_text().splitlines() == rows.to_csv(index=False).splitlines()


def test_repair_never_rounds_to_the_type_of_a_faulty_column(model, trips, tmp_path):
    REPAIRABLE_FAULTS["scale"][0](trips).to_parquet(tmp_path / "batch.parquet")
    with pytest.raises(itp.InputError, match="cannot hold its repair"):
        itp.verify_file(tmp_path / "batch.parquet", model=model, repair=tmp_path / "repaired.parquet")
    REPAIRABLE_FAULTS["scale"][0](trips).to_csv(tmp_path / "batch.csv", index=False)
    for name in ("repaired.parquet", "repaired.xlsx"):
        itp.verify_file(tmp_path / "batch.csv", model=model, repair=tmp_path / name)
        assert itp.read_table(tmp_path / name).frame.fare.tolist() == trips.fare.tolist()


@pytest.mark.parametrize("kind", REPAIRABLE_FAULTS)
def test_column_finding_replaces_cell_findings_and_repairs_a_frame(model, trips, kind):
    corrupt, columns = REPAIRABLE_FAULTS[kind]
    report = model.verify(corrupt(trips))
    assert not report.findings["column"].isin(columns).any()
    pd.testing.assert_frame_equal(report.repaired()[columns], trips[columns], check_dtype=False)


@pytest.mark.parametrize(("kind", "column", "corrupt"), OTHER_FAULTS)
def test_fault_without_a_repair_is_named_once(model, trips, kind, column, corrupt):
    report = model.verify(corrupt(trips))
    assert report.column_findings[["column", "kind"]].to_numpy().tolist() == [[column, kind]]
    assert not report.passed
    assert column not in report.select_repairs().columns


def test_conversion_of_most_rows_is_not_applied_to_the_others(model, trips):
    rows = trips.assign(fare=trips.fare.where(trips.index < 30, trips.fare * 100))
    assert model.verify(rows).repaired().fare[:30].tolist() == trips.fare[:30].tolist()


@pytest.mark.parametrize("query", ["distance > 4", "fare < 8", "payment == 'cash'", "riders < 3"])
def test_other_part_of_the_population_is_no_fault(model, query):
    report = model.verify(make_trips(600, 2).query(query))
    assert report.column_findings.empty
    assert report.passed


def make_readings(start, stop):
    """Readings of one site after another. `signal` drifts away from `load`, and `alarm` is only set early on."""
    rng, index = np.random.default_rng(start), np.arange(start, stop)
    load = 100 + 30 * np.sin(index / 9) + rng.normal(0, 1, len(index))
    signal = 2 * load * (1 + index / 1500) + rng.normal(0, 2, len(index))
    alarm = (index < 150) * rng.choice([0, 0.2, 0.4], len(index), p=[0.9, 0.05, 0.05])
    site = np.array(list("ABCDEFGHIJKLMNOP"))[index // 80]
    time = pd.Timestamp("2024-03-01") + pd.to_timedelta(index * 600 + rng.integers(0, 500, len(index)), "s")
    return pd.DataFrame({"time": time, "site": site, "load": load.round(1), "signal": signal.round(1), "alarm": alarm})


@pytest.mark.usefixtures("short_training")
def test_later_period_is_no_fault_but_its_changed_unit_is():
    model, rows = itp.TableModel(effort="quick").fit(make_readings(0, 400)), make_readings(600, 800)
    report = model.verify(rows.assign(time=rows.time.mask(rows.index == 7, pd.Timestamp("2042-03-05"))))
    assert report.column_findings.empty
    assert report.findings.query("column == 'time'")["position"].tolist() == [7]
    findings = model.verify(rows.assign(load=rows.load * 2.20462)).column_findings
    assert findings[["column", "kind"]].to_numpy().tolist() == [["load", "unit"]]


def test_masked_absent_column_and_extra_column_pass(model, trips):
    assert model.verify(trips.drop(columns="tip"), mask=["tip"]).column_findings.empty
    report = model.verify(trips.assign(note="x"))
    assert report.column_findings["kind"].tolist() == ["extra"]
    assert report.passed


def test_batch_passes_unless_its_findings_exceed_the_rate_of_the_reference():
    profile, no_findings = ReferenceProfile(cell_finding_rate=(10, 1000)), np.zeros(0)
    assert profile.accepts_batch(1000, [], no_findings, np.ones(14))
    assert not profile.accepts_batch(1000, [], no_findings, np.ones(50))
    assert not ReferenceProfile().accepts_batch(1000, [], no_findings, np.ones(1))


def test_fail_on_and_only_select_findings(run_verify, trips):
    rows = pd.concat([trips, trips[:1]]).assign(tip=np.nan)
    status, output = run_verify(rows, "--report", "report.html", "--fail-on", "cells")
    assert status == 0
    for text in (output, Path("report.html").read_text()):
        assert "tip is entirely blank" in text
        assert "Duplicate rows: 1" in text
    assert run_verify(rows, "--only", "fare,columns")[0] == 0
    assert run_verify(rows, "--fail-on", "sometimes")[0] == 2


@pytest.mark.usefixtures("short_training")
def test_reference_file_and_duplicates_across_chunks(trips, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_trips(100, 0).to_csv("old.csv", index=False)
    pd.concat([trips, trips[3:4]]).drop(columns="tip").to_csv("new.csv", index=False)
    for name in ("IN_MEMORY_BYTES", "CHUNK_BYTES"):
        monkeypatch.setattr(limits, name, 5000)
    assert main(["verify", "new.csv", "--reference", "old.csv", "--effort", "quick", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert [(each["position"], each["other_position"]) for each in result["row_findings"]] == [("line 202", "line 5")]
    assert [each["kind"] for each in result["column_findings"]] == ["absent"]


def test_each_kind_of_row_fault_is_found(trips):
    shifted = [*trips.iloc[9, :2], None, *trips.iloc[9, 2:-1]]
    added = [
        trips[3:4],
        trips[5:6].assign(trip_id="T9-00001"),
        trips[7:8].assign(trip_id=trips.trip_id[8], fare=9.9, tip=1),
    ]
    rows = pd.concat([trips, *added, pd.DataFrame([shifted], columns=trips.columns)])
    assert list_row_findings(trips) == []
    assert list_row_findings(rows) == [
        (200, 3, "duplicate"),
        (201, 5, "near_duplicate"),
        (202, 8, "repeated_id"),
        (203, None, "shifted"),
    ]


@pytest.mark.parametrize("template", ["{:.2f}", "{:.2f} €", "{:.1f}%"])
@pytest.mark.parametrize(("decimal", "date_format"), [(".", "%m/%d/%Y"), (",", "%d.%m.%Y")])
def test_shifted_row_is_found_in_any_notation(trips, tmp_path, template, decimal, date_format):
    rows = trips[["trip_id", "riders", "fare", "payment"]].assign(
        fare=[template.format(fare).replace(".", decimal) for fare in trips.fare],
        day=(pd.Timestamp("2024-01-01") + pd.to_timedelta(trips.index % 60, "D")).strftime(date_format),
        note="paid",
    )
    rows = rows.astype(object)
    rows.iloc[14] = [*rows.iloc[14, :2], None, *rows.iloc[14, 2:-1]]
    rows.to_csv(tmp_path / "rows.csv", index=False, sep=";")
    assert list_row_findings(itp.read_table(tmp_path / "rows.csv")) == [(14, None, "shifted")]


def test_repeat_in_a_unique_number_column_is_found(trips):
    rows = trips.assign(invoice=np.random.default_rng(0).permutation(260)[:200] + 5000)
    assert list_row_findings(rows) == []
    rows.loc[150, "invoice"] = rows.invoice[20]
    assert list_row_findings(rows) == [(150, 20, "repeated_id")]


def test_repair_leaves_shifted_and_duplicate_rows_unchanged(model, trips):
    rows = pd.concat([trips, trips[:1]], ignore_index=True).astype(object)
    rows.iloc[9] = [*trips.iloc[9, :2], None, *trips.iloc[9, 2:-1]]
    report = model.verify(rows)
    assert report.row_findings["kind"].tolist() == ["shifted", "duplicate"]
    pd.testing.assert_frame_equal(report.repaired(0).iloc[[9, 200]], rows.iloc[[9, 200]])


def test_table_that_is_appended_twice_is_found(trips):
    rows = trips.drop(columns="trip_id")
    assert list_row_findings(pd.concat([rows, rows])) == [(200 + row, row, "duplicate") for row in range(200)]


@pytest.mark.parametrize("column_count", [2, 4, 6, 8, 10])
def test_chance_repeats_are_not_reported(column_count):
    rng = np.random.default_rng(column_count)
    answers = np.clip(rng.normal(3, 1, (1000, 1)) + rng.normal(0, 0.8, (1000, column_count)), 1, 5).round()
    assert list_row_findings(pd.DataFrame(answers)) == []


@pytest.mark.usefixtures("short_training")
def test_one_call_verify_checks_columns_against_a_reference(trips):
    report = itp.verify(trips.assign(fare=trips.fare * 100), reference=make_trips(100, 0), effort="quick")
    assert report.column_findings[["column", "kind"]].to_numpy().tolist() == [["fare", "scale"]]
