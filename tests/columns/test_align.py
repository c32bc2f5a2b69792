import random

import numpy as np
import pandas as pd
import polars as pl
import pytest

from itp import InputError, TableModel
from itp.columns.frames import InputFrame
from itp.columns.schema import Schema


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "id": range(101, 107),
            "City": ["Lyon", "Nice", "Lyon", None, "Nice", "Lyon"],
            "note": ["one", "two", "?", "four", "five", "six"],
            "dose": [0, 5, 8, 5, 0, 9],
            "power": ["1.5", "?", "n/a", "2.0", "3.5", "1.0"],
        },
        index=[9, 4, 7, 1, 3, 8],
    )


@pytest.fixture
def schema(frame):
    return Schema.infer_predictable(InputFrame.from_data(frame), missing={"dose": "0"})


def find_true_indices(flags):
    return np.argwhere(flags).tolist()


def test_alignment_distinguishes_target_masked_and_empty_cells(frame, schema):
    aligned = schema.align_rows(InputFrame.from_data(frame))
    assert aligned.names == ["City", "dose", "power"]
    assert find_true_indices(aligned.target_mask) == find_true_indices(aligned.cells.masked) == [[0, 1], [1, 2], [4, 1]]
    assert find_true_indices(aligned.cells.empty) == [[2, 2], [3, 0]]
    assert aligned.passthrough_gap_counts == {"id": 0, "note": 1}
    assert np.isnan(schema.get_column(" DOSE").encode_one(0))


def test_unparsable_cells_are_masked_and_preserved(frame, schema):
    frame.loc[9, ["City", "power"]] = ["Oslo", "lots"]
    aligned = schema.align_rows(InputFrame.from_data(frame))
    assert find_true_indices(aligned.unparsed_mask) == [[0, 0], [0, 2]]
    assert aligned.cells.masked[aligned.unparsed_mask].all()
    output = aligned.write_cells(np.ones(aligned.target_mask.shape), aligned.target_mask)
    assert output.loc[9].tolist() == [101, "Oslo", "one", 1, "lots"]
    assert output.loc[4, "power"] == "1.0"


def test_text_and_id_columns_are_not_filled(frame, schema):
    aligned = schema.align_rows(InputFrame.from_data(frame), ["note", "id"])
    output = aligned.write_cells(aligned.cells.values, aligned.target_mask & False)
    assert aligned.passthrough_gap_counts == {"id": 6, "note": 6}
    pd.testing.assert_frame_equal(output, frame.assign(note=frame["note"].mask(frame["note"] == "?")))


def test_reordered_renamed_case_and_extra_columns_align(frame, schema):
    rows = frame.iloc[:, ::-1].rename(columns={"City": " city "}).assign(extra="?")
    aligned = schema.align_rows(InputFrame.from_data(rows))
    np.testing.assert_array_equal(aligned.cells.values, schema.align_rows(InputFrame.from_data(frame)).cells.values)
    assert aligned.names[0] == " city "
    output = aligned.write_cells(aligned.cells.values, aligned.target_mask)
    assert list(output) == list(rows)
    assert (output["extra"] == "?").all()


def test_absent_columns_are_restored_at_original_index(frame, schema):
    aligned = schema.align_rows(InputFrame.from_data(frame.drop(columns=["id", "dose"])))
    assert aligned.absent_columns == ["id", "dose"]
    assert aligned.target_mask[:, 1].all()
    output = aligned.write_cells(np.ones(aligned.target_mask.shape), aligned.target_mask)
    assert list(output) == list(frame)
    assert output["id"].isna().all()
    assert output["dose"].dtype == "int64"


def test_renamed_column_is_rejected_unless_masked(frame, schema):
    rows = InputFrame.from_data(frame.rename(columns={"dose": "dosis"}))
    with pytest.raises(InputError, match=r"'dose'.*'dosis'"):
        schema.align_rows(rows)
    assert schema.align_rows(rows, "dose").absent_columns == ["dose"]


def test_exact_name_match_takes_precedence():
    frame = pd.DataFrame({"a": [1, 2], "A": [3, 4]})
    schema = Schema.infer_predictable(InputFrame.from_data(frame))
    assert schema.align_rows(InputFrame.from_data(frame[["A", "a"]])).names == ["a", "A"]
    assert schema.align_rows(InputFrame.from_data(frame[["A"]])).absent_columns == ["a"]
    with pytest.raises(InputError, match="Spell it exactly"):
        schema.get_column("a ")


def test_integer_column_names_are_supported():
    frame = pd.DataFrame({10: [1.5, 2.5], 3: [3, 4]})
    aligned = Schema.infer_predictable(InputFrame.from_data(frame)).align_rows(InputFrame.from_data(frame[[3]]), [10])
    pd.testing.assert_frame_equal(aligned.write_cells(frame.to_numpy(), aligned.target_mask), frame)


def test_all_mask_formats_are_equivalent(frame, schema):
    mask = pd.DataFrame(False, frame.index, frame.columns)
    mask.loc[7, "City"] = True
    partial = mask[["City"]].rename(columns=str.upper)
    mask_variants = [mask, mask.sort_index(), partial, partial.loc[[7]], mask.to_numpy(), mask.to_numpy().tolist()]
    for mask_variant in [*mask_variants, mask.astype("boolean").where(mask)]:
        assert find_true_indices(schema.align_rows(InputFrame.from_data(frame), mask_variant).target_mask[:, 0]) == [
            [2]
        ]


def test_duplicate_index_is_matched_by_position(frame, schema):
    frame.index = [1] * 6
    assert find_true_indices(
        schema.align_rows(InputFrame.from_data(frame), frame[["City"]].isna()).target_mask[:, 0]
    ) == [[3]]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.zeros((6, 2), bool), "shape"),
        (np.zeros(6, bool), "boolean frame"),
        (np.full((6, 5), 0.5), "True or False"),
        (pd.DataFrame({"dose": [True] * 6}), "index"),
        (pd.DataFrame({"dos": [True]}, index=[9]), "Did you mean 'dose'"),
    ],
)
def test_invalid_mask_is_rejected(frame, schema, mask, message):
    with pytest.raises(InputError, match=message):
        schema.align_rows(InputFrame.from_data(frame), mask)


def test_row_encoding_is_independent_of_batch():
    frame = pd.DataFrame({"day": ["01/02/2024", "25/02/2024"], "price": ["1.200", "3,5"]})
    schema = Schema.infer_predictable(InputFrame.from_data(pd.concat([frame] * 3)))
    batch_values = schema.align_rows(InputFrame.from_data(frame)).cells.values
    np.testing.assert_array_equal(schema.align_rows(InputFrame.from_data(frame[:1])).cells.values, batch_values[:1])


CELLS_BY_COLUMN = {
    "city": ["Lyon", "Nice", "Lyon", " lyon", "Oslo", 7],
    "wrap": [True, False, True, "TRUE", "maybe", 1],
    "dose": [5, 8, 13, "8", " 2.5", "-9", -9.0, "lots", np.inf, np.float32(0.5)],
    "price": ["$1.50", "$1,200.00", "$3.25", 4, "4.5", "$0.00", "1e999"],
    "day": ["25/03/2024", "26/03/2024", "01/04/2024", "2024-05-01", pd.Timestamp("2024-05-02"), "31/02/2024", 5],
    "closed": [20240301, 20240315, 20240420, "20240302", 0, "0", 99991231, 20240231],
}
MARKERS = [None, np.nan, pd.NA, pd.NaT, "", " ", "?", " ? ", "n/a", "NULL", "-"]


@pytest.mark.parametrize("seed", range(3))
def test_row_and_frame_encodings_agree(seed):
    training = pd.DataFrame({name: cells[:3] * 2 for name, cells in CELLS_BY_COLUMN.items()})
    schema = Schema.infer_predictable(InputFrame.from_data(training), missing={"dose": -9, "price": 0, "city": "-"})
    rng = random.Random(seed)
    rows = training.to_dict("records") * 20  # a majority in the fitted notation
    for _ in range(60):
        names = rng.sample(list(CELLS_BY_COLUMN), rng.randint(1, 6))
        rows.append({name: rng.choice(CELLS_BY_COLUMN[name] * 2 + MARKERS) for name in names} | {"extra": "x"})
    aligned = schema.align_rows(InputFrame.from_data(rows))
    for index in range(len(rows) - 60, len(rows)):
        if aligned.unparsed_mask[index, 2:].any():
            with pytest.raises(InputError) as error:
                schema.encode_row(rows[index])
            assert aligned.unparsed_mask[index, aligned.names.index(error.value.column)]
            continue
        cells, target_mask = schema.encode_row(rows[index])
        np.testing.assert_array_equal(cells.values[0], aligned.cells.values[index])
        assert cells.empty[0].tolist() == aligned.cells.empty[index].tolist()
        assert target_mask[0].tolist() == aligned.target_mask[index].tolist()


@pytest.mark.parametrize("row", [{"dosee": 5, "City": "Lyon"}, {"unrelated": 5}])
def test_row_rejects_misspelled_or_only_unknown_columns(schema, row):
    with pytest.raises(InputError) as error:
        schema.encode_row(row)
    assert (error.value.code, error.value.column) == ("unknown_column", next(iter(row)))


def test_spelling_variant_is_unparsed_only_with_exact_levels(frame, schema):
    rows = InputFrame.from_data(frame[:1].assign(City="lyon "))
    assert schema.align_rows(rows).cells.values[0, 0] == 0
    assert schema.align_rows(rows).require_exact_levels().unparsed_mask[0, 0]


@pytest.mark.parametrize("container", [list, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("cells", [["?"], ["n/a"], ["?", "n/a"]])
def test_column_of_markers_is_filled_with_numbers(container, cells):
    schema = Schema.infer_predictable(InputFrame.from_data(pd.DataFrame({"x": [1.25, 4.03, 2.5]})))
    rows = InputFrame.from_data(container([{"x": cell} for cell in cells]))
    shape = (len(cells), 1)
    output = rows.to_source_type(schema.align_rows(rows).write_cells(np.full(shape, 4.03), np.ones(shape, bool)))
    assert ([row["x"] for row in output] if container is list else output["x"].to_list()) == [4.03] * len(cells)


def test_missing_code_matches_formatted_cell():
    rows = InputFrame.from_data(pd.DataFrame({"x": ["$0.00", "$1.50", "$2.00"]}))
    aligned = Schema.infer_predictable(rows, missing={"x": 0}).align_rows(rows)
    assert aligned.target_mask[:, 0].tolist() == [True, False, False]


def test_text_dates_with_offset_are_zoned():
    rows = InputFrame.from_data(pd.DataFrame({"x": ["2024-03-01T10:00:00+02:00", "2024-03-02T11:30:00+02:00"]}))
    [column] = Schema.infer_predictable(rows).columns
    assert column.encode_one(pd.Timestamp("2024-03-01T10:00:00+02:00")) == column.encode_one(rows.frame["x"][0])


@pytest.mark.parametrize("placeholder", [0, 99991231])
def test_date_placeholder_is_preserved_and_does_not_shift_estimates(placeholder):
    days = pd.date_range("2024-01-01", periods=90).strftime("%Y%m%d").astype(int)
    is_open = np.random.default_rng(0).random(90) < 0.4
    table = pd.DataFrame({"is_open": is_open, "closed_date": np.where(is_open, placeholder, days)})
    model = TableModel(effort="quick").fit(table)
    assert model.fill(table.drop(columns="is_open"))["closed_date"].equals(table["closed_date"])
    filled = model.fill(table, mask=["closed_date"], estimate="mean")["closed_date"]
    assert filled[~is_open].between(20240101, 20240331).all()
    assert (filled[is_open] == placeholder).all()
