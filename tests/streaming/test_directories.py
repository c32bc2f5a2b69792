import datetime as dt
import os
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import itp


def test_partitioned_directory_is_filled_per_file(run_cli, dataset_directory, dirty_sales, model_path, read_tree):
    empty = pq.read_table(dataset_directory / "city=Nice" / "part-0.parquet", partitioning=None)[:0]
    pq.write_table(empty, dataset_directory / "city=Nice" / "part-1")
    before = read_tree(dataset_directory)
    assert run_cli("fill", "sales", "--model", model_path, "--changes", "changes.csv")[0] == 0
    assert read_tree(dataset_directory) == before
    assert set(read_tree(Path("sales.filled"))) == {name for name in before if not name.endswith(".crc")}
    filled = pd.read_parquet("sales.filled")[dirty_sales.columns].astype({"city": "str"})
    pd.testing.assert_frame_equal(filled, itp.load(model_path).fill(dirty_sales))
    assert pd.read_csv("changes.csv").position[0] == "city=Lille/part-0.parquet row 11"
    assert run_cli("fill", "sales", "--model", model_path, "-o", "all.csv")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("all.csv")[dirty_sales.columns], filled, check_dtype=False)


def test_draws_are_written_to_numbered_directories(run_cli, dataset_directory, model_path):
    assert run_cli("fill", "sales/", "--model", model_path, "--draws", 2)[0] == 0
    assert not pd.read_parquet("sales.draw.1").tax.equals(pd.read_parquet("sales.draw.2").tax)


def test_directory_is_repaired_in_place(run_cli, dataset_directory, sales):
    status, output = run_cli("verify", "sales", "--effort", "quick", "--repair", "sales", "--report", "report.html")
    assert (status, "city=Lille/part-0.parquet row 8" in output) == (1, True)
    assert pd.read_parquet(dataset_directory).total.tolist() == sales.total.tolist()
    assert {path.name for path in dataset_directory.parent.iterdir()} == {"sales", "report.html"}


def test_null_typed_column_takes_type_from_other_files(run_cli, sales, model_path):
    Path("parts").mkdir()
    sales[:20].assign(zone=None).to_parquet("parts/2.parquet")
    sales[20:40].to_parquet("parts/10.parquet")
    assert run_cli("fill", "parts", "--model", model_path, "-o", "out.parquet")[0] == 0
    assert pq.read_schema("out.parquet/2.parquet").types == pq.read_schema("parts/10.parquet").types
    assert pd.read_parquet("out.parquet/2.parquet").zone.tolist() == sales.zone[:20].tolist()


def test_replaced_directory_keeps_permissions(run_cli, dataset_directory, model_path):
    modes = {
        dataset_directory: 0o750,
        dataset_directory / "city=Nice": 0o700,
        dataset_directory / "city=Lyon" / "part-0.parquet": 0o600,
    }
    for path, mode in modes.items():
        path.chmod(mode)
    before = [path.stat().st_mode for path in modes]
    assert run_cli("fill", "sales", "--model", model_path, "-o", "sales")[0] == 0
    assert [path.stat().st_mode for path in modes] == before


def test_partition_column_stored_in_files_is_unchanged(run_cli, sales, model_path):
    Path("parts/city=__HIVE_DEFAULT_PARTITION__").mkdir(parents=True)
    part = sales[:20].assign(city=pd.array([None] * 20, "str"), tax=float("nan"))
    part.to_parquet("parts/city=__HIVE_DEFAULT_PARTITION__/0.parquet")
    assert run_cli("fill", "parts", "--model", model_path, "-o", "out")[0] == 0
    filled = pq.ParquetFile("out/city=__HIVE_DEFAULT_PARTITION__/0.parquet").read()
    assert (filled["city"].null_count, filled["tax"].null_count) == (20, 0)


def test_out_of_range_timestamp_in_one_file_keeps_common_schema(run_cli, dirty_sales, model_path):
    Path("parts").mkdir()
    for year in (2024, 9999):
        part = pa.table(dirty_sales[:20]).append_column("until", pa.array([dt.datetime(year, 12, 31)] * 20))
        pq.write_table(part, f"parts/{year}.parquet", flavor="spark", store_schema=False)
    assert run_cli("fill", "parts", "--model", model_path, "-o", "all.csv")[0] == 0
    assert pd.read_csv("all.csv").until.unique().tolist() == ["2024-12-31", "9999-12-31"]


@pytest.mark.parametrize("command", ["fit sales -o", "verify sales --report", "recover new.csv --reference sales -o"])
def test_output_inside_input_directory_is_rejected(run_cli, dataset_directory, command):
    status, output = run_cli(*command.split(), "sales/city=Nice/part-0.parquet")
    assert (status, "is inside the directory" in output) == (2, True)


def test_working_directory_and_read_only_file_are_not_replaced(run_cli, dataset_directory, monkeypatch):
    access = os.access  # os.access always grants write permission to root
    monkeypatch.setattr(os, "access", lambda path, mode: access(path, mode) and not (mode and "part-" in str(path)))
    assert "part-0.parquet: it is read-only" in run_cli("fill", "sales", "-o", "sales")[1]
    monkeypatch.chdir(dataset_directory)
    assert "contains the working directory" in run_cli("fill", ".", "-o", ".")[1]


def make_part_writer(change):
    def write_part(dataset_directory):
        table = pq.read_table(dataset_directory / "city=Nice" / "part-0.parquet", partitioning=None)
        pq.write_table(change(table), dataset_directory / "city=Nice" / "part-1.parquet")

    return write_part


@pytest.mark.parametrize(
    ("corrupt", "options", "message"),
    [
        (
            make_part_writer(lambda t: t.drop_columns("tax")),
            "",
            "city=Nice/part-1.parquet differ: only one has the column 'tax'",
        ),
        (
            make_part_writer(lambda t: t.set_column(2, "units", t[2].cast(pa.int64()))),
            "",
            "int64 in city=Nice/part-1.parquet",
        ),
        (
            lambda dataset_directory: (dataset_directory / "cut.parquet").write_text("PAR1"),
            "",
            "cut.parquet is damaged",
        ),
        (lambda dataset_directory: (dataset_directory / "_delta_log").mkdir(), "", "Delta Lake"),
        (
            lambda dataset_directory: (dataset_directory / "notes.txt").touch(),
            "-o sales",
            "notes.txt in it would be lost",
        ),
        (
            lambda dataset_directory: (dataset_directory / "sums.crc").touch(),
            "-o sales",
            "sums.crc in it would be lost",
        ),
        (
            lambda dataset_directory: (dataset_directory / "latest").symlink_to("city=Nice"),
            "",
            "rows would count twice",
        ),
        (
            lambda dataset_directory: (dataset_directory / "city=Nice" / "up").symlink_to(".."),
            "",
            "a link to a folder that it lies in",
        ),
        (lambda dataset_directory: (dataset_directory / "part-9").symlink_to("gone"), "", "is a link to nothing"),
        (lambda dataset_directory: None, "-o sales/filled", "is inside the directory"),
        (lambda dataset_directory: None, "--changes sales/changes.parquet", "is inside the directory"),
        (lambda dataset_directory: (dataset_directory.parent / "out").touch(), "-o out", "a file has that name"),
        (lambda dataset_directory: None, "-o all.xlsx --highlight", "highlight is not supported"),
        (lambda dataset_directory: None, "-o nowhere/out", "nowhere/out: its directory does not exist"),
    ],
)
def test_invalid_directory_or_output_is_rejected(run_cli, dataset_directory, corrupt, options, message, read_tree):
    corrupt(dataset_directory)
    before = read_tree(dataset_directory.parent)
    status, output = run_cli("fill", "sales", *options.split())
    assert (status, read_tree(dataset_directory.parent)) == (2, before)
    assert message in output
