import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ITP = [sys.executable, "-m", "itp"]


@pytest.fixture
def assert_rejected(run_cli, sales_with_gaps, model_path, tmp_path):
    """Return a function that asserts exit status 2, a one-line error message and no created or modified file."""
    Path("header.csv").write_text("a,b\n")
    Path("remarks.csv").write_text("remark\n" + "".join(f"Call back about order {n}\n" for n in range(50)))
    sales_with_gaps.rename(columns={"zone": "area"}).to_csv("renamed.csv", index=False)
    Path("m.itp").write_bytes(model_path.read_bytes())
    Path("cut.itp").write_bytes(model_path.read_bytes()[:-100])
    os.link("data.csv", "data.1.csv")

    def check_command(command, message):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        result = run_cli(*command.split())
        assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
        assert message in result.err
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    return check_command


@pytest.mark.parametrize("command", ["fit", "fill", "verify", "recover data.csv --reference"])
@pytest.mark.parametrize(
    ("file", "message"), [("absent.csv", "no such file"), ("header.csv", "no rows"), ("remarks.csv", "No column holds")]
)
def test_invalid_table_is_rejected(assert_rejected, command, file, message):
    assert_rejected(f"{command} {file} -o out.csv", message)


@pytest.mark.parametrize("command", ["fill", "recover", "verify"])
def test_renamed_column_is_rejected(assert_rejected, command):
    assert_rejected(f"{command} renamed.csv --model m.itp -o out.csv", "'zone' but have 'area'")


@pytest.mark.parametrize(
    "command", ["fill data.csv --model", "recover data.csv --model", "verify data.csv --model", "suggest", "inspect"]
)
def test_corrupt_model_file_is_rejected(assert_rejected, command):
    assert_rejected(f"{command} cut.itp", "damaged")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit data.csv -o data.csv", "which this command reads"),
        ("fill data.csv --changes ./data.csv", "which this command reads"),
        ("fill data.csv --model m.itp -o m.itp", "which this command reads"),
        ("fill data.csv --draws 2 -o data.csv", "which this command reads"),
        ("recover renamed.csv --reference data.csv -o data.csv", "which this command reads"),
        ("verify data.csv -o data.1.csv", "which this command reads"),
        ("verify data.csv -o out.csv --repair out.csv", "both write"),
        ("fill data.csv -o - --changes -", "both write"),
        ("fill data.csv -o out.csv --changes nowhere/changes.csv", "directory does not exist"),
        ("verify data.csv -o out.csv --report .", "is a directory"),
        ("verify data.csv -o out.csv --repair out.pdf", "use .csv"),
        ("fill data.csv --log-dir data.csv/logs", "not a directory"),
        ("fill data.csv --highlight", "workbook"),
        ("fill data.csv --draws 2 -o -", "needs a file name"),
        ("fill data.csv --effort hard", "'quick'"),
        ("fill data.csv --blanks zone=maybe", "--blanks"),
        ("fill data.csv --only zoen", "Did you mean 'zone'"),
        ("fill data.csv --kind zone", "COLUMN=KIND"),
        ("fill data.csv --max-seconds 0", "--max-seconds"),
        ("fill data.csv --model m.itp --kind units=category", "saved model"),
        ("recover data.csv --model m.itp --lost zone", "has that column"),
        ("recover data.csv", "--reference"),
        ("verify data.csv --confidence 90", "--confidence"),
        ("suggest m.itp Lyon", "COLUMN=VALUE"),
        ("suggest m.itp price=cheap", "not a number"),
        ("fill m.itp", "Cannot read"),
        ("fill", "DATA"),
        ("fil data.csv", "No such command"),
    ],
)
def test_invalid_usage_is_rejected_before_training(assert_rejected, monkeypatch, command, message):
    monkeypatch.setattr("itp.engine.monitor.TrainingMonitor.advance_progress", lambda *_: pytest.fail("training began"))
    assert_rejected(command, message)


def test_unexpected_exception_prints_one_line_and_exits_3(run_cli, sales_with_gaps, monkeypatch):
    monkeypatch.delenv("ITP_DEBUG", raising=False)
    monkeypatch.setattr("itp.files.read_table", lambda *_, **__: 1 / 0)
    result = run_cli("inspect", "data.csv")
    assert (result.status, result.err.count("\n")) == (3, 1)


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], {"torch", "pandas", "numpy"}),
        (["fill", "--help"], {"torch", "pandas", "numpy"}),
        (["--version"], {"torch", "pandas", "numpy"}),
        (["inspect", "data.csv"], {"torch"}),
    ],
)
def test_lightweight_commands_avoid_heavy_imports(sales_with_gaps, tmp_path, arguments, forbidden_modules):
    command = [sys.executable, "-X", "importtime", "-m", "itp", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout
    assert not forbidden_modules & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_broken_pipe_exits_silently(sales_with_gaps, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*ITP, "inspect", "data.csv"], cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_sigint_during_training_exits_silently_without_output_file(run_cli, sales_with_gaps, tmp_path, monkeypatch):
    from itp.engine.monitor import TrainingMonitor

    advance, pending_signals = TrainingMonitor.advance_progress, [signal.SIGINT]

    def raise_signal_once(monitor, work):
        if pending_signals:
            signal.raise_signal(pending_signals.pop())
        advance(monitor, work)

    monkeypatch.setattr(TrainingMonitor, "advance_progress", raise_signal_once)
    # Background jobs inherit SIGINT as ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = run_cli("fit", "data.csv", "--effort", "quick")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert (result.status, result.output_text) == (130, "")
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]
