from xml.etree import ElementTree

import cv2
import numpy as np
import pandas as pd
import pytest

import itp
from itp.vision import BarEncoder


@pytest.fixture
def data(sales, tmp_path):
    rows = sales[["code", "city", "price", "units", "gift"]][:40]
    rows.to_csv(tmp_path / "data.csv", index=False)
    return rows


def read_rgb_image(path):
    return cv2.imread(str(path))[:, :, ::-1]


def test_image_files_match_encoder_output(run_cli, data, tmp_path):
    result = run_cli("draw", "data.csv", "--size", "60x20", "--bar-rows", 2, "--limit", 12)
    assert result.status == 0
    assert "Not drawn: code (id)" in result.output_text
    directory = tmp_path / "data.images"
    index, legend = pd.read_csv(directory / "index.csv"), pd.read_csv(directory / "legend.csv").set_index("feature")
    assert index.iloc[-1].tolist() == ["12.png", 12, "line 13", 0]
    expected = BarEncoder(size=(20, 60), rows=2).fit_transform(itp.read_table("data.csv"))[:12]
    np.testing.assert_array_equal([read_rgb_image(directory / name) for name in index["file"]], expected)
    legend_entry = legend.loc[f"city={data['city'][0]}"]
    assert "#" + expected[0, legend_entry["top"], legend_entry["left"]].tobytes().hex() == legend_entry["colour"]
    assert float(legend.loc["price", "high"]) == data["price"].astype(float).max()


def test_label_selects_subdirectory_and_is_not_drawn(run_cli, data, tmp_path, read_csv_text):
    data.assign(gift=data["gift"][::-1].to_numpy()).to_csv("other.csv", index=False)
    for name in ("data", "other"):
        options = ("--label", "GIFT", "--kind", "gift=category", "--augment", 2, "--size", 64)
        assert run_cli("draw", f"{name}.csv", "-o", f"out/{name}", *options).status == 0
    index, other = read_csv_text("out/data/index.csv"), read_csv_text("out/other/index.csv")
    assert index["file"][:3].tolist() == [f"{data['gift'][0]}/01{end}.png" for end in ("", "-a1", "-a2")]
    images = [(tmp_path / "out/data" / name).read_bytes() for name in index["file"]]
    assert images == [(tmp_path / "out/other" / name).read_bytes() for name in other["file"]]
    assert len(set(images)) == 120


def test_labels_and_column_names_are_sanitized(run_cli, data, tmp_path, read_csv_text):
    labels = ["../up", "a/b", "A/B", "CON", "<=50K", ">50K", "=1+1", "", "?", "index.csv", "x" * 300, "été", "..", "-1"]
    rows = data.assign(gift=np.resize(labels, 40)).rename(columns={"price": "</text><b>&\x07"})
    rows.to_csv("data.csv", index=False)
    assert run_cli("draw", "data.csv", "-o", "out", "--label", "gift", "--encoder", "tinto").status == 0
    index = read_csv_text("out/index.csv")
    assert {path.name for path in tmp_path.iterdir()} == {"data.csv", "out"}
    assert set(tmp_path.glob("out/*/*.png")) == {tmp_path / "out" / name for name in index["file"]}
    class_directories = index["file"].str.partition("/")[0].str.casefold()
    assert class_directories.nunique() == len(labels) - 1
    assert (class_directories[7], class_directories[8], class_directories[3]) == ("unlabelled", "unlabelled", "con_")
    assert not index["label"].str.startswith("=").any()
    assert "</text><b>&" in "".join(ElementTree.parse("out/legend.svg").getroot().itertext())


def test_gaps_are_imputed_and_continuous_label_creates_no_subdirectories(run_cli, sales, tmp_path):
    rows = pd.concat([sales, sales[:20]])[["price", "units", "zone"]].assign(score=np.linspace(0, 1, 220))
    rows.iloc[3, 0], rows.iloc[4, 2] = "", "?"
    rows.to_csv("data.csv", index=False)
    result = run_cli("draw", "data.csv", "-o", "out", "--label", "score", "--encoder", "igtd", "--effort", "quick")
    assert "not sorted by score" in result.output_text
    assert len(list(tmp_path.glob("out/*.png"))) == 220


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "."], "is not empty"),
        (["-o", "data.csv"], "not a directory"),
        (["-o", "-"], "standard output"),
        (["--size", "big"], "WIDTHxHEIGHT"),
        (["--size", "0"], "size must be"),
        (["--size", "4", "--bar-rows", "1"], "more rows of bars"),
        (["--encoder", "bie", "--bar-rows", "2"], "does not go with"),
        (["--label", "gifts"], "'gift'"),
        (["--augment", "10"], "--augment"),
    ],
)
def test_invalid_options_are_rejected_without_output(run_cli, data, tmp_path, arguments, message):
    result = run_cli("draw", "data.csv", *arguments)
    assert result.status == 2
    assert message in result.output_text
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]
