import errno
import os
from pathlib import Path

import pandas as pd
import pytest

import itp
from itp.files import atomic_write

requires_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="assigns another owner")


def test_missing_codes_apply_beside_a_model(run_cli, sales, model_path):
    sales.loc[[3, 300], "total"] = -999
    sales.to_csv("data.csv", index=False)
    expected = (sales.price * sales.units).round(2)
    fitted = itp.load(model_path)
    itp.fill_file("data.csv", "python.csv", model=fitted, missing={"total": -999})
    assert run_cli("fill", "data.csv", "--model", model_path, "--missing", "total=-999", "-o", "cli.csv")[0] == 0
    for name in ("python.csv", "cli.csv"):
        assert pd.read_csv(name).total.tolist() == expected.tolist()
    for missing, expected_rows in (({"total": -999}, set()), (None, {3, 300})):
        findings = itp.verify_file("data.csv", model=fitted, missing=missing).findings
        assert {flag.row for flag in findings if flag.column == "total"} == expected_rows


@pytest.mark.parametrize("function", [itp.fill_file, itp.verify_file])
@pytest.mark.parametrize(
    "setting",
    [{"kinds": {"units": "category"}}, {"body": "mlp"}, {"effort": "best"}, {"without": "rules"}, {"highlight": True}],
)
def test_a_setting_that_cannot_take_effect_is_rejected(function, setting, model_path, tmp_path):
    with pytest.raises(itp.InputError, match=next(iter(setting))):
        function(tmp_path / "data.csv", tmp_path / "out.csv", model=itp.load(model_path), **setting)


def test_draws_do_not_train_on_masked_columns(sales, tmp_path):
    sales[:60].to_csv(tmp_path / "data.csv", index=False)
    filled = itp.fill_file(tmp_path / "data.csv", [tmp_path / "draw.csv"], mask=["tax"], effort="quick")
    assert filled.model.state.schema.get_column("tax").kind == "empty"


@pytest.mark.parametrize("failing_call", ["fsync", "replace"])
@pytest.mark.parametrize(
    "command",
    [
        "verify data.csv -o list.csv --report report.html --repair data.csv",
        "fill data.csv --draws 2 -o out.csv --changes list.csv",
    ],
)
def test_no_output_is_replaced_if_the_last_one_fails(
    run_cli, dirty_sales, model_path, read_tree, monkeypatch, command, failing_call
):
    dirty_sales.to_csv("data.csv", index=False)
    for name in ("list.csv", "out.2.csv"):
        Path(name).write_text("previous")
    before, original, calls = read_tree(Path()), getattr(os, failing_call), []

    def fail_third_call(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(*arguments)

    monkeypatch.setattr(os, failing_call, fail_third_call)
    status, output = run_cli(*command.split(), "--model", model_path)
    assert (status, read_tree(Path())) == (3, before)
    assert f"Cannot write {'data.csv' if 'verify' in command else 'out.2.csv'}: No space left" in output


@requires_root
@pytest.mark.parametrize("may_chown", [True, False])
def test_a_write_in_place_keeps_owner_group_and_mode(tmp_path, monkeypatch, may_chown):
    path = tmp_path / "data.csv"
    path.write_text("previous")
    os.chown(path, 1234, 5678)
    path.chmod(0o660)

    def deny_chown(*_):
        raise PermissionError

    if not may_chown:
        monkeypatch.setattr(os, "chown", deny_chown)
    with atomic_write(path) as file:
        file.write(b"new")
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 5678, 0o660)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]


@requires_root
def test_a_replaced_directory_keeps_its_owners(dataset_directory, model_path):
    for path in (dataset_directory, *dataset_directory.rglob("*")):
        os.chown(path, 1234, 5678)
    itp.fill_file(dataset_directory, dataset_directory, model=itp.load(model_path))
    assert {
        (path.stat().st_uid, path.stat().st_gid) for path in (dataset_directory, *dataset_directory.rglob("*"))
    } == {(1234, 5678)}
