"""The docs say what is so."""

import re

import ops_doc
import other_tools_doc
import performance_doc
import pytest
import sdapi_doc
from tiny import ROOT
from typer.main import get_command

from zimage.cli.app import make_app

PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "script", [performance_doc, ops_doc, sdapi_doc, other_tools_doc], ids=["figures", "ops", "sdapi", "tools"]
)
def test_generated_tables_are_not_stale(script):
    stale = [path.name for path, text in script.generated().items() if path.read_text("utf-8") != text]
    assert not stale, f"run scripts/{script.__name__}.py"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_tables_have_headers(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)
    assert [header for header in re.findall(r"(?m)^(\|.*)\n\| ---", text) if re.search(r"\| +\|", header)] == []


def test_every_flag_is_documented():
    manual = (ROOT / "docs/command-line.md").read_text("utf-8")
    commands = get_command(make_app()).commands
    for command in [*commands.values(), *commands["ops"].commands.values()]:
        for option in command.params:
            if option.param_type_name == "option" and not option.hidden:
                assert any(f"`{flag}`" in manual for flag in option.opts), option.opts


def example(page):
    return re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"))[1]


def test_the_quantisation_example_runs():
    names = {}
    exec(example("quantization-library.md"), names)
    assert names["x"].shape == (256, 512)


def test_the_ops_example_runs():
    names = {}
    exec(example("ops.md"), names)
    assert [names[name].shape for name in ("gated", "sums", "rows")] == [(8, 256), (8, 8), (2, 512)]


def test_the_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example("python.md"), {})
    assert (tmp_path / "circle.png").exists()


def test_the_notebook_runs_and_shows_pictures(tmp_path):
    nbclient = pytest.importorskip("nbclient")
    notebook = pytest.importorskip("nbformat").read(ROOT / "examples/notebook.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path)
    showing = [
        any("image/png" in output.get("data", {}) for output in cell.get("outputs", [])) for cell in notebook.cells
    ]
    assert sum(showing) == 4
    assert (tmp_path / "diamond.png").exists()
