"""The examples in the README and the manual run as written."""

import pkgutil
import re
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest

from itp.cli import main
from itp.engine.training_config import EFFORT_PRESETS
from itp.vision.backbones import load_pretrained

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "experiments/README.md"]
ORDERS_PATH = ROOT / "itp/data/orders.csv"
FULL_TABLE_PAGES = ("README.md", "tutorial.md")
SAMPLE_ROW_COUNT = 100


@pytest.fixture
def minimal_effort(short_training):
    """Also give the default effort the other budgets of `effort="quick"`."""
    with patch.dict(EFFORT_PRESETS, normal=EFFORT_PRESETS["quick"]):
        yield


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.usefixtures("minimal_effort")
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Avoids a second download.
    monkeypatch.setattr("itp.vision.classifiers.load_pretrained", lambda name: load_pretrained("resnet18.a1_in1k"))
    line_count = None if page.name in FULL_TABLE_PAGES else 1 + SAMPLE_ROW_COUNT
    content = b"".join(ORDERS_PATH.read_bytes().splitlines(keepends=True)[:line_count])
    (tmp_path / "orders.csv").write_bytes(content)
    namespace = {}
    for example in extract_examples(page):
        exec(example, namespace)
    if page.name in ("README.md", "python.md", "tutorial.md"):
        assert namespace["filled"]["region"].notna().all()
    assert (tmp_path / "orders.csv").read_bytes() == content


def extract_commands(page):
    lines = "".join(
        re.findall(r"^```(?:sh)?\n((?:itp |pip |export |dask ).*?)```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
    return [
        shlex.split(re.split(r" {2,}", line)[0], comments=True)[1:]
        for line in re.findall(r"^itp .*", lines, re.MULTILINE)
    ]


@pytest.mark.usefixtures("minimal_effort")
def test_readme_commands_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [words for words in extract_commands(ROOT / "README.md") if words[0] != "app"]
    assert {words[0]: main(words) for words in commands} == {"demo": 0, "fill": 0, "verify": 1}


@pytest.mark.usefixtures("minimal_effort")
def test_tutorial_commands_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "orders.csv").write_bytes(ORDERS_PATH.read_bytes())
    commands = [words for words in extract_commands(ROOT / "docs/tutorial.md") if words[0] not in ("demo", "app")]
    statuses = {words[0]: main(words) for words in commands}
    assert statuses == {"inspect": 0, "fill": 0, "verify": 1, "fit": 0, "suggest": 0}
    assert "Tolouse" in (tmp_path / "filled.csv").read_text()
    assert "Tolouse" not in (tmp_path / "repaired.csv").read_text()


@pytest.mark.parametrize("page", list(filter(extract_commands, PAGES)), ids=lambda page: page.name)
def test_documented_options_exist(page, capsys):
    for command, *words in extract_commands(page):
        assert main([command, "--help"]) == 0
        known_options = re.findall(r"--?[a-z][\w-]*", capsys.readouterr().out)
        assert {word for word in words if re.match(r"--?[a-z]", word)} <= set(known_options), command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_documented_names_and_paths_exist(page):
    text = page.read_text()
    for name in re.findall(r"`((?:itp|synth)(?:\.\w+)+)", text):
        pkgutil.resolve_name(name)
    paths = re.findall(r"`((?:itp|experiments|tests)/[\w./]+)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
