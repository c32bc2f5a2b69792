import numpy as np
import pandas as pd
import pytest

from itp import InputError
from itp.columns.continuous import infer_notation
from itp.columns.date_notation import DateNotation
from itp.columns.number_notation import NumberNotation


def infer_test_notation(texts, **options):
    return infer_notation(texts, name="x", **options)


def to_epoch_seconds(*timestamps):
    return [pd.Timestamp(timestamp).timestamp() for timestamp in timestamps]


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["1", "-2.5", "1000"], [1, -2.5, 1000]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["1,5", "2,25", "1.234,5"], [1.5, 2.25, 1234.5]),
        (["950", "1,234"], [950, 1234]),
        (["1\u00a0234,50", "12,00"], [1234.5, 12]),
        (["1'234.50", "12.00"], [1234.5, 12]),
        (["$65,548", "-$1,200"], [65548, -1200]),
        (["5.51 €", "(3.00 €)"], [5.51, -3]),
        (["+5%", "-3%", "0%"], [5, -3, 0]),
        (["-.17", ".05", "1.20"], [-0.17, 0.05, 1.2]),
        (["\u22124", "5"], [-4, 5]),
        (["4.50-", "5.25"], [-4.5, 5.25]),
        (["1.5e-05", "2.0e+03"], [1.5e-5, 2000]),
        (["12 kg", "7.5 kg"], [12, 7.5]),
        (["1", "inf", "-inf"], [1, np.inf, -np.inf]),
        (["2024-03-01", "1999-12-31"], to_epoch_seconds("2024-03-01", "1999-12-31")),
        (["13/01/2012", "01/02/2012"], to_epoch_seconds("2012-01-13", "2012-02-01")),
        (["1/20/17", "11/3/99"], to_epoch_seconds("2017-01-20", "1999-11-03")),
        (["01.02.2024"], to_epoch_seconds("2024-02-01")),
        (["March 3rd, 2020", "May 11th, 2021"], to_epoch_seconds("2020-03-03", "2021-05-11")),
        (["05-JAN-24"], to_epoch_seconds("2024-01-05")),
        (["Fri, 5 Jan 2024 09:30"], to_epoch_seconds("2024-01-05 09:30")),
        (["2024-03", "2024-11"], to_epoch_seconds("2024-03-01", "2024-11-01")),
        (["2020-01-01T10:00:00.250+02:00"], to_epoch_seconds("2020-01-01 08:00:00.25")),
        (["7:10 a.m.", "12:05 a.m.", "1:00 p.m."], [25800, 300, 46800]),
    ],
)
def test_parse_and_format_round_trip(texts, values):
    notation = infer_test_notation(texts)
    assert notation.parse(texts).tolist() == values
    assert [notation.format(value) for value in values] == texts


@pytest.mark.parametrize(
    "texts",
    [
        [],
        ["NA", "None"],
        ["red", "green"],
        ["00501", "12345"],
        ["12345"] * 5000 + ["00501"],
        ["+33612345678", "+4915112345678"],
        ["555-123-4567", "555-987-6543"],
        ["9007199254740993", "12"],
        ["1.2.10", "1.3.11"],
        ["10.0.0.1", "10.0.0.2"],
        ["12A", "14C"],
        ["1", "2", "3"] * 30 + ["4+"] * 8,
        ["$5", "€6", "£7"],
    ],
)
def test_codes_and_words_have_no_notation(texts):
    assert infer_test_notation(texts) is None


def test_unparsable_and_blank_texts_parse_to_nan():
    texts = [str(number) for number in range(30)] + ["1x", "n/a", "***", "", " - "]
    notation = infer_test_notation(texts)
    assert np.isnan(notation.parse(texts)).sum() == 5
    assert notation.is_blank(texts)[-5:].tolist() == [False, True, True, True, True]


def test_date_with_ambiguous_order_is_unparsable():
    texts = [f"2024-01-{day:02}" for day in range(1, 29)] + ["01/02/2024", "13/02/2024"]
    last = infer_test_notation(texts).parse(texts)[-2:]
    assert np.isnan(last[0])
    assert last[1:].tolist() == to_epoch_seconds("2024-02-13")


def test_rare_decimal_sets_output_precision():
    assert infer_test_notation(["1"] * 20_000 + ["1.25"]).format(2.75) == "2.75"


@pytest.mark.parametrize(
    ("texts", "option", "resolving_options", "value"),
    [
        (["1,234", "5,678"], "--decimal", {"decimal": ","}, 1.234),
        (["01/02/2024", "03/04/2024"], "--day-first", {"day_first": True}, to_epoch_seconds("2024-02-01")[0]),
    ],
)
def test_ambiguity_error_names_column_value_and_option(texts, option, resolving_options, value):
    with pytest.raises(InputError, match=f"'x'.*{texts[0]}.*{option}"):
        infer_test_notation(texts)
    assert infer_test_notation(texts, **resolving_options).parse(texts)[0] == value


@pytest.mark.parametrize("seed", range(40))
def test_random_number_notation_round_trips(seed):
    rng = np.random.default_rng(seed)
    decimal, decimal_count = str(rng.choice([".", ","])), int(rng.choice([0, 1, 2, 4]))
    template = str(rng.choice(["{}", "${}", "{} €", "{}%", "CHF {}"]))
    notation = NumberNotation(
        decimal=decimal,
        thousands=str(rng.choice(["", "'", "\u202f", "," if decimal == "." else "."])),
        positive=template,
        negative=str(rng.choice(["-{}", "({})"])).replace("{}", template),
        min_decimals=decimal_count,
        max_decimals=decimal_count,
    )
    values = np.round(rng.normal(size=60) * 10.0 ** rng.integers(0, 8, 60), decimal_count)
    texts = [notation.format(value) for value in values]
    inferred = infer_test_notation(texts)
    assert inferred.parse(texts).tolist() == values.tolist()
    assert [inferred.format(value) for value in values] == texts


@pytest.mark.parametrize("time", ["", " <HH>:<mm>", " <h>:<mm>:<ss> <AM>"])
@pytest.mark.parametrize(
    "day", ["<YYYY>-<MM>-<DD>", "<DD>/<MM>/<YYYY>", "<M>/<D>/<YY>", "<D> <Month> <YYYY>", "<Wkd> <Mon> <DD>, <YYYY>"]
)
def test_random_date_notation_round_trips(day, time):
    texts = [DateNotation(day + time).format(value) for value in np.random.default_rng(0).integers(0, 2e9, 60)]
    inferred = infer_test_notation(texts)
    assert [inferred.format(value) for value in inferred.parse(texts)] == texts


@pytest.mark.parametrize(
    "notation",
    [
        NumberNotation(),
        NumberNotation(",", ".", "€", "{} €", "({} €)", 2, 2),
        NumberNotation(positive="+{}", min_decimals=1, max_decimals=3, leading_zero=False),
        NumberNotation(max_decimals=0),
        NumberNotation(max_decimals=17),
        NumberNotation(max_decimals=2, exponent="E"),
    ],
)
def test_vectorized_and_scalar_formatting_agree(notation):
    rng = np.random.default_rng(0)
    values = rng.normal(size=200) * 10.0 ** rng.integers(-9, 18, 200)
    values = np.concatenate([values, values.round(2), values.round(), [0, -0.0, 2.675, 999.995, np.inf, np.nan]])
    assert notation.format_all(values) == [notation.format(value) for value in values]
