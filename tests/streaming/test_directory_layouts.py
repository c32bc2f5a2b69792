from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq


def test_files_with_different_arrow_layouts_are_one_table_and_keep_them(run_cli, sales, model_path):
    Path("parts").mkdir()
    text_types = [pa.dictionary(pa.int32(), pa.string()), pa.string(), pa.large_string(), pa.string_view()]
    for index, text_type in enumerate(text_types):
        part = pa.Table.from_pandas(sales[index::30], preserve_index=False)
        zones = pa.array([None, *part["zone"].to_pylist()[1:]], text_type)
        tags = pa.array([["a"]] * len(part), pa.large_list(pa.large_string()) if index % 2 else pa.list_(pa.string()))
        pq.write_table(part.set_column(1, "zone", zones).append_column("tags", tags), f"parts/{index}.parquet")
    assert run_cli("fill", "parts", "--model", model_path, "-o", "out")[0] == 0
    for index in range(len(text_types)):
        output = pq.read_table(f"out/{index}.parquet")
        assert output.schema.types == pq.read_schema(f"parts/{index}.parquet").types
        assert output["zone"].to_pylist() == sales.zone[index::30].tolist()
    assert run_cli("fit", "parts", "--effort", "quick")[0] == 0


def test_conversion_to_a_workbook_keeps_unanswered_marks(run_cli, sales, model_path):
    Path("parts").mkdir()
    sales[:5].assign(note=["a", "?", None, "b", "c"]).to_parquet("parts/0.parquet")
    assert run_cli("fill", "parts", "--model", model_path, "-o", "all.xlsx")[0] == 0
    assert pd.read_excel("all.xlsx", engine="openpyxl").note.fillna("").tolist() == ["a", "?", "", "b", "c"]
