"""The commands and the chunked functions on a database."""

import os
import signal
from pathlib import Path

import pandas as pd
import pytest

import itp
from experiments.postgresql import PASSWORD
from itp.files.database.postgresql import PostgresqlDatabase
from itp.files.database.writer import KeyedUpdateWriter, NewTableWriter


@pytest.mark.parametrize("is_chunked", [False, True])
def test_fill_writes_new_tables_and_files_and_then_updates(
    database, sales, sales_with_gaps, model_path, run_cli, request, is_chunked
):
    if is_chunked:
        request.getfixturevalue("small_chunks")
    database.create_sales(sales_with_gaps)
    before, fill = database.read_frame("sales"), ("fill", database.source, "--model", model_path, "--blanks", "fill")
    status, output = run_cli(*fill, "--changes", "changes.csv", "--report", "report.html")
    assert (status, "Filled 30 cells" in output, "Wrote the new table sales_filled in" in output) == (0, True, True)
    pd.testing.assert_frame_equal(database.read_frame("sales_filled"), sales)
    assert pd.read_csv("changes.csv").loc[0, ["position", "column"]].tolist() == ["id=1004", "zone"]
    assert PASSWORD not in Path("report.html").read_text()
    fill += ("--table", "sales")
    assert "sales_filled_2" in run_cli(*fill)[1]
    for name, read_file in (("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)):
        run_cli(*fill, "-o", name)
        pd.testing.assert_frame_equal(read_file(name).astype({"price": float}), sales)
    pd.testing.assert_frame_equal(database.read_frame("sales"), before)
    assert "Wrote the source table" in run_cli(*fill, "--update")[1]
    pd.testing.assert_frame_equal(database.read_frame("sales"), sales)


def test_fill_trains_on_a_sample_of_a_long_table(sqlite, sales, sales_with_gaps, small_chunks, run_cli):
    sqlite.create_sales(sales_with_gaps)
    options = ("--effort", "quick", "--order", "none", "--only", "zone", "-o", "zones")
    assert run_cli("fill", sqlite.source, "--query", "SELECT id, city, zone FROM sales", *options)[0] == 0
    pd.testing.assert_frame_equal(sqlite.read_frame("zones"), sales[["id", "city", "zone"]])


@pytest.mark.usefixtures("short_training")
def test_recover_adds_a_column_and_fit_stores_no_password(postgresql, sales, run_cli):
    postgresql.create_sales(sales)
    postgresql.execute("CREATE TABLE recent AS SELECT id, city FROM sales")
    query = ("--query", "SELECT id, zone, city FROM sales")
    assert run_cli("fit", postgresql.source, *query, "--effort", "quick", "--order", "none")[0] == 0
    assert PASSWORD.encode() not in Path("postgres.itp").read_bytes()
    recover = ("recover", postgresql.source, "--table", "recent", "--model", "postgres.itp")
    assert "cannot add the column 'zone'" in run_cli(*recover, "--update", "--key", "id")[1]
    assert run_cli(*recover)[0] == 0
    pd.testing.assert_frame_equal(
        postgresql.read_frame("recent_recovered"), sales[["id", "city", "zone"]], check_like=True
    )


def test_verify_repairs_by_key(sqlite, sales, model_path, small_chunks, run_cli):
    sqlite.create_sales(sales.assign(total=sales.total.mask(sales.id == 1250, sales.total * 100)))
    verify = ("verify", sqlite.source, "--table", "sales", "--model", model_path, "--only", "total")
    assert "id=1250 total" in run_cli(*verify, "--repair", "repaired")[1]
    assert "to the source table" in run_cli(*verify, "--update")[1]
    for name in ("repaired", "sales"):
        pd.testing.assert_frame_equal(sqlite.read_frame(name), sales)


def test_draws_are_all_written_or_none_is(database, sales_with_gaps, model_path, run_cli, monkeypatch):
    database.create_sales(sales_with_gaps)
    fill, write_rows = ("fill", database.source, "--model", model_path, "--draws", 2), NewTableWriter.write_rows
    calls = []

    def interrupt_second_table(*arguments):
        calls.append(write_rows(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(NewTableWriter, "write_rows", interrupt_second_table)
    assert (run_cli(*fill)[0], database.list_tables()) == (130, ["sales"])
    assert (run_cli(*fill)[0], database.list_tables()) == (0, ["sales", "sales_draw_1", "sales_draw_2"])


@pytest.mark.parametrize("output", [("-o", "filled"), ("--update",)])
def test_lost_connection_changes_nothing(
    postgresql, sales_with_gaps, model_path, small_chunks, run_cli, monkeypatch, output
):
    postgresql.create_sales(sales_with_gaps)
    before, insert_batch = postgresql.read_frame("sales"), PostgresqlDatabase.insert_batch

    def insert_then_disconnect(self, connection, *arguments):
        insert_batch(self, connection, *arguments)
        postgresql.execute(
            f"SELECT pg_terminate_backend({connection.connection.driver_connection.info.backend_pid}, 60000)"
        )

    monkeypatch.setattr(PostgresqlDatabase, "insert_batch", insert_then_disconnect)
    status, message = run_cli("fill", postgresql.source, "--model", model_path, "--changes", "changes.csv", *output)
    assert (status, "was lost" in message, "database is unchanged" in message) == (3, True, True)
    assert (postgresql.list_tables(), Path("changes.csv").exists()) == (["sales"], False)
    pd.testing.assert_frame_equal(postgresql.read_frame("sales"), before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked process")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(("writer", "output"), [(NewTableWriter, "copy"), (KeyedUpdateWriter, None)])
def test_process_that_is_killed_before_its_commit_changes_nothing(database, sales, writer, output):
    database.create_sales(sales)
    table, write_rows = itp.read_table(database.source), writer.write_rows

    def write_then_die(*arguments):
        write_rows(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            writer.write_rows = write_then_die
            table.write(table.frame.assign(zone="all"), output, overwrite_input=True)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    pd.testing.assert_frame_equal(itp.read_table(database.source).frame, table.frame)


def test_misdirected_outputs_are_rejected(sqlite, sales, run_cli):
    sqlite.create_sales(sales)
    sales.to_csv("sales.csv", index=False)
    for arguments, message in [
        (("sales.csv", "--update"), "update changes a database table"),
        (("sales.csv", "-o", "shop.db"), "it is a SQLite database"),
        (("sales.csv", "-o", f"postgresql://itp:{PASSWORD}@/shop"), "only to the database that is read"),
        (("sales.csv", "-o", "new.sqlite"), "use .csv"),
        (("shop.db", "-o", "shop.db"), "it is a SQLite database"),
        (("sqlite:///shop.db", "--changes", "shop.db"), "it is a SQLite database"),
        (("shop.db", "-o", "copy", "--update"), "cannot be combined"),
        (("shop.db", "-o", "SALES"), "already exists"),
    ]:
        status, output = run_cli("fill", *arguments)
        assert (status, message in output) == (2, True), output
    pd.testing.assert_frame_equal(sqlite.read_frame("sales"), sales)
