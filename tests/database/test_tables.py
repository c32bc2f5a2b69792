"""Reading and writing through `Table`, which needs no model."""

import datetime as dt
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

import itp
from experiments.postgresql import PASSWORD
from itp.files import write_frame
from itp.files.database import SOURCE_TABLE, base


def edit_cell(table, row, column, value):
    frame = table.frame.copy()
    frame.loc[row, column] = value
    return frame


def test_table_and_query_give_the_cells_of_the_same_csv(database, tmp_path):
    database.execute(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, name TEXT, price NUMERIC(5, 2), size INTEGER, day DATE, "
        "seen TIMESTAMP, paid BOOLEAN)",
        "INSERT INTO t VALUES (1, 'thé', 1.5, 3, '2024-03-01', '2024-03-01 10:30:00', true), "
        "(2, '?', NULL, NULL, NULL, NULL, NULL), (3, '', 4, 7, '2024-12-31', '2024-03-02 00:00:01', false)",
    )
    (tmp_path / "t.csv").write_text(
        "id,name,price,size,day,seen,paid\n1,thé,1.5,3,2024-03-01,2024-03-01 10:30:00,true\n2,?,,,,,\n"
        "3,,4,7,2024-12-31,2024-03-02 00:00:01,false\n"
    )
    expected = itp.read_table(tmp_path / "t.csv")
    query = "SELECT * FROM t WHERE 'a :b%' LIKE '% :b%' ORDER BY id; "
    for table in (itp.read_table(database.source), itp.read_table(database.source, query=query)):
        pd.testing.assert_frame_equal(table.frame.fillna(np.nan), expected.frame, check_dtype=False)
        assert table.mask.equals(expected.mask)
    assert (itp.read_table(database.source).address(2), table.address(2)) == ("id=3", "row 3")
    table.write(edit_cell(table, 1, "size", 5), "copy")
    assert database.execute("SELECT size FROM copy ORDER BY id") == [(3,), (5,), (7,)]


def test_postgresql_copy_keeps_every_type_and_every_other_cell(postgresql):
    postgresql.execute(
        "CREATE TYPE mood AS ENUM ('sad', 'happy')",
        "CREATE DOMAIN positive AS integer NOT NULL CHECK (VALUE > 0)",
        "CREATE TABLE t (id bigint PRIMARY KEY, amount numeric, price numeric(6, 2), ratio real, x float8, code char(4)"
        ", note text, mood mood, count positive, day date, last_day date, at timestamptz, paid boolean, doc json,"
        " tags text[], raw bytea, spot point, span interval, twice int GENERATED ALWAYS AS (count * 2) STORED)",
        r"""INSERT INTO t VALUES
        (9007199254740993, 1.500, 2.5, 0.1, 'NaN', 'ab', E'\uFEFF a,"b"\r\n\\.\n', 'sad', 1, '2024-01-01', 'infinity',
         '2024-01-01 10:00:00.123456+05:30', true, '{"b":  1, "a": null}', '{a,NULL}', '\x00ff', '(1,2)', '1 mon 2s'),
        (2, 0.1234567890123456789012345, 'NaN', 'Infinity', 0.30000000000000004, '', '', NULL, 2, NULL, '2024-01-01',
         NULL, NULL, 'null', NULL, '', NULL, NULL)""",
    )
    table = itp.read_table(postgresql.source)
    assert list(table.locked.columns[table.locked.all()]) == ["id", "doc", "tags", "raw", "spot", "span", "twice"]
    table.write(table.frame, "same")
    select_types = "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = '{}'::regclass"
    for statement in ("SELECT r::text FROM {} r ORDER BY id", select_types + " ORDER BY attnum"):
        assert postgresql.execute(statement.format("same")) == postgresql.execute(statement.format("t"))
    edits = {"amount": 7.25, "price": 3.456, "ratio": 0.5, "code": "xy", "note": "it's", "mood": "happy", "count": 4}
    edits |= {"day": pd.Timestamp("2024-02-29"), "at": pd.Timestamp("2024-05-01 08:00", tz="UTC"), "paid": False}
    table.write(table.frame.assign(**edits), "edited")
    table.write(table.frame.assign(**edits), overwrite_input=True)
    select = f"SELECT DISTINCT concat_ws('|', {', '.join(edits)})".replace(" at,", " at AT TIME ZONE 'UTC',")
    expected = [("7.25|3.46|0.5|xy  |it's|happy|4|2024-02-29|2024-05-01 08:00:00|f",)]
    assert postgresql.execute(f"{select} FROM edited") == postgresql.execute(f"{select} FROM t") == expected


def test_sqlite_copy_keeps_declared_types_storage_classes_and_date_formats(sqlite):
    sqlite.execute(
        'CREATE TABLE t (id INTEGER PRIMARY KEY, size INT, anything, seen DATETIME, raw BLOB, odd "x); --", '
        "name VARCHAR(20), later REAL)",
        "INSERT INTO t VALUES (1, 3, 1, '2024-01-01T10:00', x'00ff', 1, ' a ', NULL), "
        "(2, '', 1.0, NULL, NULL, 2, '007', NULL), (3, 'n/a', '1', NULL, 'text', 3, NULL, NULL)",
    )
    table = itp.read_table(sqlite.source)
    frame = edit_cell(table, 1, "size", "4")
    frame.loc[1, "seen"], frame.loc[2, "later"] = pd.Timestamp("2024-02-03 04:05"), 2.5
    table.write(frame, "copy")
    sqlite.execute(
        "UPDATE t SET size = 4, seen = '2024-02-03T04:05' WHERE id = 2", "UPDATE t SET later = 2.5 WHERE id = 3"
    )
    for statement in ("SELECT * FROM {}", "SELECT name, type, pk FROM pragma_table_info('{}')"):
        assert repr(sqlite.execute(statement.format("copy"))) == repr(sqlite.execute(statement.format("t")))


def test_names_and_values_with_sql_syntax_are_only_data(database):
    names = ['a"; DROP TABLE t; --', "100% :x", "Returning", "it's ?"]
    columns = ", ".join('"{}" TEXT'.format(name.replace('"', '""')) for name in names)
    database.execute(
        f'CREATE TABLE "my ""t"" %s" ({columns})', """INSERT INTO "my ""t"" %s" VALUES ('k', NULL, 'a', 'b')"""
    )
    table, value = itp.read_table(database.source, table='my "t" %s', key=names[0]), "'); DROP TABLE t; -- %s :y \\"
    frame = table.frame.assign(**dict.fromkeys(names[1:], value))
    table.write(frame, 'new"; -- %')
    table.write(frame, overwrite_input=True)
    for quoted_name in ('"new""; -- %"', '"my ""t"" %s"'):
        assert database.execute(f"SELECT * FROM {quoted_name}") == [("k", value, value, value)]


def test_update_keeps_concurrent_edits_of_other_cells_and_rejects_those_of_its_own(database, sales):
    database.create_sales(sales)
    table = itp.read_table(database.source)
    database.execute("UPDATE sales SET city = 'Caen', units = 77 WHERE id = 1001")
    frame = edit_cell(table, 0, "zone", "west")
    frame.loc[1, "units"] = 50
    table.write(frame, overwrite_input=True)
    sales.loc[0, ["city", "zone", "units"]], sales.loc[1, "units"] = ("Caen", "west", 77), 50
    pd.testing.assert_frame_equal(database.read_frame("sales"), sales)
    for statement in ("UPDATE sales SET zone = NULL WHERE id = 1201", "DELETE FROM sales WHERE id = 1201"):
        table = itp.read_table(database.source)
        database.execute(statement)
        before = database.read_frame("sales")
        with pytest.raises(itp.InputError, match=r"id=1201 was changed or deleted.*database is unchanged"):
            table.write(table.frame.assign(zone="all"), overwrite_input=True)
        pd.testing.assert_frame_equal(database.read_frame("sales"), before)


def test_update_waits_for_an_uncommitted_edit_and_then_reports_it(postgresql, sales):
    postgresql.create_sales(sales)
    table = itp.read_table(postgresql.source)
    with ThreadPoolExecutor(1) as pool, postgresql.engine.connect() as connection:
        connection.exec_driver_sql("UPDATE sales SET zone = 'theirs' WHERE id = 1201")
        future = pool.submit(table.write, table.frame.assign(zone="ours"), overwrite_input=True)
        while not (future.done() or postgresql.execute("SELECT 1 FROM pg_locks WHERE NOT granted")):
            pass
        connection.commit()
        with pytest.raises(itp.InputError, match="id=1201 was changed"):
            future.result()
    assert postgresql.execute("SELECT count(*) FROM sales WHERE zone = 'ours'") == [(0,)]


def test_lock_timeout_and_violated_constraint_change_nothing(database, monkeypatch):
    monkeypatch.setattr(base, "LOCK_TIMEOUT_SECONDS", 0.05)
    on_conflict = "ON CONFLICT REPLACE" * (database.engine.name == "sqlite")
    database.execute(
        f"CREATE TABLE t (id INTEGER PRIMARY KEY, x INTEGER UNIQUE {on_conflict})",
        "INSERT INTO t VALUES (1, 1), (2, 2)",
    )
    table = itp.read_table(database.source)
    with pytest.raises(itp.InputError, match=r"(?i)unique constraint.*database is unchanged"):
        table.write(edit_cell(table, 0, "x", 2), overwrite_input=True)
    with database.engine.connect() as connection:
        connection.exec_driver_sql("UPDATE t SET x = 9 WHERE id = 1")
        with pytest.raises(itp.InputError, match=r"lock.*database is unchanged"):
            table.write(edit_cell(table, 0, "x", 3), overwrite_input=True)
    assert database.execute("SELECT * FROM t ORDER BY id") == [(1, 1), (2, 2)]


INVALID_REQUESTS = [
    ({}, None, "name the table to read.*'other', 't'"),
    ({"table": "nope"}, None, "no table 'nope'"),
    ({"table": "other"}, None, "no rows"),
    ({"table": "t", "query": "SELECT 1"}, None, "not both"),
    ({"table": "t", "key": "nope"}, None, "no column 'nope'"),
    ({"query": "SELECT nope FROM t"}, None, "nope"),
    ({"query": "DELETE FROM t RETURNING *"}, None, "syntax error"),
    ({"query": "SELECT * FROM t", "key": "id"}, None, "query cannot be updated"),
    ({"table": "t"}, None, "no primary key"),
    ({"table": "t", "key": "id"}, None, "unique and never NULL.*id=1"),
    ({"table": "t", "key": ["id", "x"]}, None, "id=1, x=NULL"),
    ({"table": "t"}, "other", "already exists"),
    ({"table": "t"}, "t", "already exists"),
    ({"table": "t"}, "nope.copy", "no schema 'nope'"),
    ({"table": "t"}, "copy.db", "use .csv"),
    ({"table": "t"}, "./copy", "name a new table"),
]


def test_invalid_requests_are_explained_and_change_nothing(database):
    database.execute(
        "CREATE TABLE other (id INTEGER)",
        "CREATE TABLE t (id INTEGER, x INTEGER)",
        "INSERT INTO t VALUES (1, 5), (1, NULL)",
    )

    def read_and_write(options, output):
        table = itp.read_table(database.source, **options)
        table.write(table.frame.assign(x=7), output, overwrite_input=True)

    for options, output, message in INVALID_REQUESTS:
        with pytest.raises(itp.InputError, match=message):
            read_and_write(options, output)
    assert (database.list_tables(), database.execute("SELECT x FROM t")) == (["other", "t"], [(5,), (None,)])


def test_postgresql_reads_are_read_only_and_accept_a_schema(postgresql):
    postgresql.execute('CREATE SCHEMA "Sales"', 'CREATE TABLE "Sales".t AS SELECT 1 AS x', "CREATE SEQUENCE numbers")
    with pytest.raises(itp.InputError, match="read-only transaction"):
        itp.read_table(postgresql.source, query="SELECT nextval('numbers')")
    with pytest.raises(itp.InputError, match="two columns named 'x'"):
        itp.read_table(postgresql.source, query="SELECT 1 AS x, 2 AS x")
    table = itp.read_table(postgresql.source, table="Sales.t")
    table.write(table.frame, "copy")
    assert postgresql.execute('SELECT x FROM "Sales".copy') == [(1,)]
    assert PASSWORD.encode() not in (data := pickle.dumps(table))
    assert pickle.loads(data).frame.equals(table.frame)


def test_read_that_fails_midway_gives_no_partial_table(postgresql):
    query = "SELECT n, CASE WHEN n = 9000 THEN {} END AS x FROM generate_series(1, 10000) n"
    with pytest.raises(itp.InputError, match="division by zero"):
        itp.read_table(postgresql.source, query=query.format("1 / (n - 9000)"))
    with pytest.raises(ConnectionError, match="was lost"):
        itp.read_table(postgresql.source, query=query.format("pg_terminate_backend(pg_backend_pid())"))


def test_column_type_holds_the_cells_of_all_batches(sqlite, small_chunks):
    sqlite.execute(
        "CREATE TABLE t (size NUMERIC, paid BOOLEAN, day DATE)",
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 500) "
        "INSERT INTO t SELECT n, n % 2, '2024-01-01' FROM r",
        "INSERT INTO t VALUES (0.5, 2, 'soon')",
    )
    with itp.open_table(sqlite.source) as reader:
        frames = [chunk.to_table().frame for chunk in reader.iter_chunks()]
    assert len(frames) == 3
    assert (frames[0].iloc[0].tolist(), frames[2].iloc[-1].tolist()) == ([1, 1, "2024-01-01"], [0.5, 2, "soon"])
    assert frames[0].dtypes.equals(frames[2].dtypes)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://itp:{0}@/postgres?host={1}",
        "postgres://itp@/postgres?host={1}&password={0}",
        "postgresql+psycopg2://itp:{0}@/postgres?host={1}/absent",
        "postgresql://itp:a@{0}@/postgres?host={1}",
        "postgresql://itp:a/{0}?b@/postgres?host={1}",
        "postgresql://:5432/postgres?host={1}&password=a@{0}",
        "postgresql://itp:{0}@/postgres?host={1}&unknown=1",
        "mysql+unknown://itp:{0}@/shop",
    ],
)
def test_password_is_not_in_a_message_or_a_traceback(postgresql_url, template):
    password = "wrongSecret"
    with pytest.raises(itp.InputError) as caught:
        itp.read_table(template.format(password, sa.make_url(postgresql_url).query["host"]), table="t")
    assert password not in "".join(traceback.format_exception(caught.value))


def test_sqlite_file_is_neither_created_nor_replaced(sqlite, tmp_path):
    for source in (sqlite.source, f"sqlite:///{sqlite.source}"):
        with pytest.raises(itp.InputError, match="no such file"):
            itp.read_table(source, table="t")
    sqlite.execute("CREATE TABLE t AS SELECT 1 AS x")
    with pytest.raises(itp.InputError, match="never creates or replaces a database"):
        write_frame(itp.read_table(f"sqlite:///{sqlite.source}").frame, sqlite.source)
    (tmp_path / "t.csv").write_text("x\n1\n")
    with pytest.raises(itp.InputError, match="not a database"):
        itp.read_table(tmp_path / "t.csv", table="t")


@pytest.mark.parametrize("name", ["sales", "main.SALES", "recent"])
def test_sqlite_table_names_ignore_case(sqlite, name):
    sqlite.execute(
        "CREATE TABLE Sales (id INTEGER PRIMARY KEY, size INTEGER)",
        "INSERT INTO Sales VALUES (1, 3)",
        "CREATE VIEW Recent AS SELECT * FROM Sales",
    )
    assert itp.read_table(sqlite.source, table=name).frame.to_dict("list") == {"id": [1], "size": [3]}


def test_invalid_port_is_an_input_error(tmp_path):
    with pytest.raises(itp.InputError, match="invalid host or port"):
        itp.read_table(f"postgresql:///shop?host={tmp_path}&port=x")


def test_long_integer_codes_are_recovered_exactly(sqlite, sales):
    accounts = sales.city.map({city: 2**60 + index for index, city in enumerate(sales.city.unique())})
    rows = sales[["id", "city"]].assign(account=accounts)[:100]
    rows.to_sql("old", sqlite.engine, index=False)
    table = itp.read_table(sqlite.source, query="SELECT id, city FROM old")
    recovered = itp.recover(table, itp.read_table(sqlite.source), effort="quick", without=["network"])
    table.write(recovered.frame, "new")
    assert sqlite.read_frame("new").account.tolist() == rows.account.tolist()


def test_new_values_are_stored_like_the_others_in_an_untyped_sqlite_column(sqlite):
    sqlite.execute(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, size, price, code)",
        "INSERT INTO t VALUES (1, 3, 1.5, '7'), (2, 4, 2.5, '8'), (3, '', '?', '')",
    )
    table = itp.read_table(sqlite.source)
    frame = table.frame.copy()
    frame.iloc[2, 1:] = frame.iloc[0, 1:]
    table.write(frame, overwrite_input=True)
    assert sqlite.execute("SELECT * FROM t WHERE id = 3") == [(3, 3, 1.5, "7")]


def test_added_dates_and_timestamps_get_their_own_types(database, sales):
    database.create_sales(sales[:3])
    table, days = itp.read_table(database.source), pd.to_datetime(["2024-03-01", None, "1959-01-02"])
    table.write(table.frame.assign(day=days, at=days + pd.Timedelta(hours=5)), "new")
    types = {column["name"]: column["type"].python_type for column in sa.inspect(database.engine).get_columns("new")}
    assert (types["day"], types["at"]) == (dt.date, dt.datetime)
    assert [str(day) for (day,) in database.execute("SELECT day FROM new")] == ["2024-03-01", "None", "1959-01-02"]


def test_sqlite_numbers_with_empty_strings_are_recovered_as_numbers(sqlite, sales):
    rows = sales[["id", "city"]].assign(rate=sales.city.str.len() + 0.5)[:100]
    rows.to_sql("old", sqlite.engine, index=False)
    sqlite.execute("UPDATE old SET rate = '' WHERE id = 1001", "UPDATE old SET rate = '?' WHERE id = 1002")
    table = itp.read_table(sqlite.source, query="SELECT id, city FROM old")
    recovered = itp.recover(table, itp.read_table(sqlite.source), effort="quick", without=["network"])
    table.write(recovered.frame, "new")
    assert sqlite.execute("SELECT rate FROM new")[2:] == [(rate,) for rate in rows.rate[2:]]


def test_view_that_cannot_be_updated_is_rejected_before_training(database, sales):
    database.create_sales(sales)
    database.execute("CREATE VIEW cities AS SELECT DISTINCT city, zone FROM sales")
    with pytest.raises(itp.InputError, match="is a view that cannot be updated"):
        itp.read_table(database.source, table="cities", key="city").check_format(SOURCE_TABLE)
