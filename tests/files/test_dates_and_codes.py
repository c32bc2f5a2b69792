"""Two-digit years, YYYYMMDD dates, and codes that look like decimals."""

import numpy as np
import pandas as pd
import pytest

import itp
from itp.columns.continuous import NumberColumn
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema
from itp.columns.temporal import format_compact_dates, parse_compact_dates

pytestmark = pytest.mark.usefixtures("short_training")


def join_column(name, cells):
    return f"{name},n\n" + "".join(f"{cell},{index % 7}\n" for index, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("name", "years"),
    [
        ("dob", [1944, 1950]),
        ("Date of birth", [1938, 1975, 2004]),
        ("joined", list(range(1948, 1999, 3))),
        ("sold", [1970, 1995, 2020, 2024]),
        ("matures", list(range(2040, 2078, 4))),
        ("when", list(range(2020, 2050, 2))),
    ],
)
def test_century_of_two_digit_years(name, years, read_both):
    table = read_both(join_column(name, [f"08/30/{year % 100:02}" for year in years]))
    assert table.frame[name].dt.year.tolist() == years


@pytest.mark.parametrize(
    ("dates", "template"),
    [
        (pd.date_range("2024-03-01", periods=26), "%y-%m-%d"),
        (pd.date_range("2019-11-05", periods=90, freq="9D"), "%y/%m/%d"),
        (pd.date_range("2022-01-01", periods=30, freq="MS"), "%y.%m.%d"),
        (pd.date_range("1995-03-01", periods=30, freq="20D"), "%y-%m-%d"),
        (pd.date_range("2024-03-01", periods=26), "%d-%m-%y"),
        (pd.date_range("2001-12-31", periods=20, freq="YE"), "%d-%m-%y"),
        (pd.date_range("1998-01-01", periods=90, freq="97D"), "%m/%d/%y"),
    ],
)
def test_position_of_a_two_digit_year(dates, template, read_both):
    table = read_both(join_column("day", dates.strftime(template)))
    assert table.frame["day"].tolist() == dates.tolist()
    assert table.show("day", pd.Timestamp("2021-04-15")) == pd.Timestamp("2021-04-15").strftime(template)


def test_compact_dates_round_trip():
    days = pd.Timestamp("1900-01-01") + pd.to_timedelta(np.random.default_rng(0).integers(0, 70_000, 300), "D")
    numbers, seconds = days.strftime("%Y%m%d").astype(float).to_numpy(), days.as_unit("s").asi8.astype(float)
    assert np.array_equal(parse_compact_dates(numbers), seconds)
    assert np.array_equal(format_compact_dates(seconds), numbers)
    assert np.isnan(parse_compact_dates(np.array([20230231, 20231301, 20230100, 20230101.5, 5, np.nan, np.inf]))).all()


@pytest.mark.parametrize("dtype", ["Int64", "float64", "str", "object"])
def test_compact_dates_keep_their_type(dtype):
    numbers = pd.Series([20230130, 20230228, 20240229, 0, 20231231])
    rows = InputFrame.from_data(
        pd.DataFrame({"closed": numbers.astype(dtype), "order_id": numbers, "amount": numbers + 40})
    )
    closed, *others = Schema.infer_columns(rows).columns
    assert [column.kind == "date" for column in (closed, *others)] == [True, False, False]
    values = closed.encode(rows.raw_columns[0])[0]
    assert list(closed.render_cells(values, rows.raw_columns[0])) == numbers.astype(dtype).tolist()
    assert closed.format_value(values[1] + 86400) == "20230301"


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_filled_compact_dates_are_calendar_dates(suffix, tmp_path):
    opened = pd.Series(pd.date_range("2023-01-01", periods=60, freq="5D"))
    dates = pd.DataFrame({"opened": opened, "closed": opened + pd.Timedelta(days=20)})
    expected = dates.apply(lambda column: column.dt.strftime("%Y%m%d")).astype(int)
    source, output = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    itp.files.write_frame(expected.astype("Int64").assign(closed=lambda f: f["closed"].mask(f.index % 9 == 4)), source)
    itp.fill_file(source, output, effort="quick", blanks="fill")
    assert itp.read_table(output).frame.equals(expected)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("icd9", ["250.0", "250.00", "401.9"]),
        ("version", ["1.8", "1.9", "1.10"]),
        ("x", ["250.0", "250.00", "401.9", "428.0", "272.4"] * 8),
        ("x", [f"{major}.{minor}" for major in (1, 2) for minor in range(1, 13)]),
    ],
)
def test_trailing_zeros_keep_codes_distinct(name, cells, read_both):
    assert read_both(join_column(name, cells)).frame[name].tolist() == cells


@pytest.mark.parametrize("seed", range(10))
def test_carelessly_padded_measurements_stay_numbers(seed, read_content):
    rng = np.random.default_rng(seed)
    values = rng.choice(rng.integers(10, 60, rng.choice([5, 40])), 200) / 10
    cells = [f"{value:.{1 + (draw < seed / 10 + 0.01)}f}" for value, draw in zip(values, rng.random(200), strict=True)]
    assert read_content(join_column("x", cells)).frame["x"].tolist() == values.tolist()


def test_filled_months_and_clock_times_have_valid_last_digits(tmp_path):
    rng = np.random.default_rng(0)
    months, minutes = rng.integers(0, 60, 120) + 2015 * 12, rng.integers(360, 1300, 120)
    rows = pd.DataFrame(
        {"period": months // 12 * 100 + months % 12 + 1, "departure": minutes // 60 * 100 + minutes % 60}
    )
    rows["months"], rows["minutes"] = months + rng.normal(0, 4, 120), minutes + rng.normal(0, 20, 120)
    itp.TableModel(effort="quick").fit(rows).save(tmp_path / "model.itp")
    model, mask = itp.load(tmp_path / "model.itp"), ["period", "departure"]
    for filled in (model.fill(rows, mask), *model.sample(rows, mask, n=1)):
        assert (filled["period"] % 100).between(1, 12).all()
        assert (filled["departure"] % 100).between(0, 59).all()


@pytest.mark.parametrize("values", [[*range(60), 120, 231], range(100, 160), range(5, 2000, 7), range(0, 2400, 50)])
def test_ordinary_integers_are_not_rounded_as_clock_times(values):
    column = NumberColumn("x", "number").fit_values(np.array(values, float), np.float64)
    assert column.round_to_step(180.0) == 180
