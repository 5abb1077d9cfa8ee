"""A list of products as its owner keeps it, in a workbook or a CSV file."""

import contextlib
import csv
import datetime
import io
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zimage.batch import workbook
from zimage.batch.columns import Layout
from zimage.batch.prompt_files import read_prompts
from zimage.batch.template import Template
from zimage.errors import InputError
from zimage.files import STDIN
from zimage.request.request import Request

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
TEMPLATE = "a {Colour} {shape} on marble"
HEADER = ["SKU", "Colour", "Shape", "Width", "Height"]
PRODUCTS = [["0042", "red", "circle", 30, 45], ["0043", "blue, dark", "square", 12.5, 8]]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(rows, name="a.xlsx", delimiter=",", formats=None, merged=()):
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        for cell, number_format in (formats or {}).items():
            book.active[cell].number_format = number_format
        for cells in merged:
            book.active.merge_cells(cells)
        book.create_sheet("Hidden", 0).sheet_state = "hidden"
        book.active = book.create_sheet("Prices")
        book.save(name)
    else:
        with Path(name).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
    return Path(name)


def read(path, template=None, *choices, hides_prompt=False):
    return [
        row
        for _, row in read_prompts(
            path, Request(), Layout.parse(template and Template(template), choices, hides_prompt)
        )
    ]


def rewritten(path, change, compression=zipfile.ZIP_DEFLATED):
    """Changes the XML of the sheet that has the rows."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    name = "xl/worksheets/sheet2.xml"
    with zipfile.ZipFile(path, "w", compression) as archive:
        for own, data in (parts | {name: change(parts[name])}).items():
            archive.writestr(own, data)
    return path


@pytest.mark.parametrize(("name", "delimiter"), [("a.xlsx", ""), ("a.csv", ","), ("a.csv", ";"), ("a.txt", "\t")])
@pytest.mark.parametrize("above", [[], [['Spring, "new"; draft'], [], ["", "Details", "", "Sizes"]]])
def test_a_template_fills_in_columns_and_no_column_is_a_setting(name, delimiter, above, capsys):
    rows = read(saved([*above, HEADER, *PRODUCTS, [], ["Total", "", "", 42.5, 53]], name, delimiter), TEMPLATE)
    prompts = ["a red circle on marble", "a blue, dark square on marble"]
    assert [row.request for row in rows] == [Request(prompt=prompt) for prompt in prompts]
    assert [row.others for row in rows] == [dict(zip(HEADER, map(str, cells), strict=True)) for cells in PRODUCTS]
    said = capsys.readouterr().err
    assert ("Only carried into the manifest: Width, Height." in said, "is a total" in said) == (True, True)
    assert ("4 names the columns" in said) == bool(above)


@pytest.mark.parametrize(("name", "delimiter"), [("a.xlsx", ""), ("a.csv", ";"), ("a.txt", "\t")])
def test_without_a_template_settings_are_settings_and_a_products_columns_are_carried(name, delimiter):
    own = {"Weight": "250", "Images": "a.jpg", "Model": "X1", "Size": "XL", "Height cm": "45", "Image 2": "b.jpg"}
    [row] = read(saved([["Spring"], ["Prompt", "Width", *own], ["a cat", 64, *own.values()]], name, delimiter))
    assert (row.request, row.others) == (Request(prompt="a cat", width=64), own)


def test_the_command_says_which_columns_are_settings():
    path = saved([HEADER, PRODUCTS[0]])
    [row] = read(path, r"\{{Colour}\} {a|b}", "filename=sku", "width", "cfg-scale=Height", hides_prompt=True)
    assert (row.request, row.filename) == (Request(prompt="{red} {a|b}", width=30, guidance=44), "0042")
    assert row.others == {"SKU": "0042", "Shape": "circle", "Height": "45"}
    [row] = read(saved([["prompt", "guidance", "seed"], ["a", 2, 7]]), None, "guidance_scale=guidance")
    assert row.request == Request(prompt="a", guidance=2, seed=7)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("prompt,guidance\na,3", [], "line 1: 'guidance' .* cfg_scale, where 1 is off, and guidance_scale"),
        ("prompt,shift\na,3", [], "very like flow_shift"),
        ("prompt,sampler_name\na,euler", [], "very like sampler"),
        ("prompt,Denoising strength\na,1", [], "very like strength"),
        ("prompt,hieght\na,64", [], "very like height"),
        ("prompt,size\na,1024x768", [], "line 2: .* the columns width and height"),
        ("prompt,quant\na,int8", [], "cannot change from row to row"),
        ("Shop\nColour,Shape\nred,ring", ["a {Color}"], "line 2: no column is named 'Color'.* 'Colour', 'Shape'"),
        ("Colour,Shape\nred,ring", [], "give a template"),
        ("Colour,Shape\nred,ring", ["a cat"], "name a column in it"),
        ("Colour,Shape\nred,ring", ["{Shape}", "colour=Colour"], "does not start with a setting"),
        ("Colour,Shape\nred,ring", [None, "prompt=Shape"], "a template makes a column the prompt"),
        ("Colour,Shape\nred,ring", ["{Shape}", "seed=SKU"], "no column is named 'SKU'"),
        ("Colour,colour\nred,blue", ["{Colour}"], "several columns are named"),
        ("Colour,Shape\n,ring\n#N/A,ring", ["{Colour}"], "line 2: .*'Colour', which is empty.*\n.*line 3: .*#N/A"),
    ],
)
def test_what_is_in_doubt_is_refused_by_name(text, arguments, message):
    Path("a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(Path("a.csv"), *arguments)


def test_a_table_that_was_copied_with_its_code_fence():
    Path("a.csv").write_text("```csv\nprompt,seed\na cat,1\n```\n")
    assert [row.request for row in read(Path("a.csv"))] == [Request(prompt="a cat", seed=1)]


def test_no_cell_is_lost_under_a_missing_or_repeated_name():
    [row] = read(saved([[None, "prompt", "Tag", "Tag"], [1, "a", "x", "y", "note"]]))
    assert row.others == {"column 1": "1", "Tag": "x", "Tag (2)": "y", "column 5": "note"}


@pytest.mark.parametrize(
    "data",
    [
        lambda: b"prompt,sku\na cat,7",
        lambda: b'{"prompt": "a cat", "sku": 7}',
        lambda: b' [{"prompt": "a cat", "sku": 7}]',
        lambda: saved([["prompt", "sku"], ["a cat", 7]]).read_bytes(),
    ],
)
def test_stdin_takes_every_format(data, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data())))
    [row] = read(STDIN, "{prompt} on marble")
    assert (row.request.prompt, row.others) == ("a cat on marble", {"sku": "7"})


def test_a_list_of_lines_is_a_column_named_prompt():
    Path("a.txt").write_text("a cat, asleep\n{red|blue}")
    assert [row.request.prompt for row in read(Path("a.txt"), "{prompt}!")] == ["a cat, asleep!", "{red|blue}!"]


def test_a_workbooks_cells_are_read_as_the_sheet_shows_them():
    cells = [42, 12.5, 2.555, 0.07, 0.1 + 0.2, True, datetime.date(2024, 2, 1), "a_x000D_\nb\xa0c", 2**40]
    formats = {"B2": "0000", "C2": "0.00", "D2": "0.0", "E2": "0%"}
    [row] = read(saved([["prompt", *"ABCDEFGHI"], ["a", *cells]], formats=formats))
    shown = ["0042", "12.50", "2.555", "7%", "0.3", "TRUE", "2024-02-01", "a\nb c", "1099511627776"]
    assert list(row.others.values()) == shown


def test_a_formula_gives_its_result_and_is_refused_without_one():
    path = saved([["prompt", "width"], ["a", "=8*8"]])
    with pytest.raises(InputError, match="row 2: 'width' is #NOT-CALCULATED"):
        read(path)
    rewritten(path, lambda xml: xml.replace(b"<v />", b"<v>64</v>").replace(b"<v></v>", b"<v>64</v>"))
    assert read(path)[0].request.width == 64


@pytest.mark.parametrize("total", [["Total", None, None, "=SUM(D2:D3)"], [2, None, "Total:", 42.5]])
def test_a_total_is_left_out_wherever_its_label_is_and_though_never_calculated(total):
    assert len(read(saved([HEADER, *PRODUCTS, total]), TEMPLATE)) == 2


def test_a_merged_cell_counts_in_each_of_its_rows():
    table = [
        ["Spring"],
        ["prompt", "Sizes", None, "steps"],
        [None, "cm", "in"],
        ["a", 5, 2, 4],
        ["b"],
        [],
        ["c"],
        ["d"],
    ]
    rows = read(saved(table, merged=["A1:D1", "A2:A3", "B2:C2", "D2:D3", "D4:D7"]))
    assert [(row.request.prompt, row.request.steps) for row in rows] == [("a", 4), ("b", 4), ("c", 4), ("d", None)]


def test_merged_cells_count_towards_a_workbooks_limits(monkeypatch):
    monkeypatch.setattr(workbook, "MAX_CHARACTERS", 1000)
    with pytest.raises(InputError, match="1,000 characters"):
        read(saved([["prompt", "note"], ["a", "x" * 400], *[["b"]] * 5], merged=["B2:B7"]))


def test_the_header_of_a_second_file_that_was_joined_on_is_not_drawn(capsys):
    Path("both.csv").write_bytes(2 * saved([["prompt", "SKU"], ["a cat", "1"]], "a.csv").read_bytes())
    assert [row.request.prompt for row in read(Path("both.csv"))] == ["a cat", "a cat"]
    assert "line 3 repeats the header" in capsys.readouterr().err


def test_a_row_with_a_seed_is_drawn_though_its_prompt_is_the_columns_name():
    rows = read(saved([["prompt", "seed", "Sales"], ["prompt", "seed", 2024], ["PROMPT", 1, 5]]))
    assert [(row.request.prompt, row.request.seed) for row in rows] == [("PROMPT", 1)]


@pytest.mark.parametrize("name", ["Size", "Aspect ratio", "Weight", "Images", "Model"])
def test_a_carried_column_that_could_be_taken_for_a_setting_is_named(name, capsys):
    assert read(saved([["prompt", name], ["a", 512]]))[0].others == {name: "512"}
    assert f"Only carried into the manifest: {name}." in capsys.readouterr().err


def test_a_negative_prompt_is_no_template(zimage):
    flags = ["--prompts", saved([HEADER, *PRODUCTS]), "-p", TEMPLATE, "--dry-run"]
    run = zimage("generate", *flags, "-n", "not {Shape}")
    assert (run.code, "--column negative_prompt=NAME" in run.err) == (2, True)
    assert "negative_prompt circle" in zimage("generate", *flags, "--column", "negative_prompt=Shape").out


def test_a_wrong_size_in_a_workbook_cuts_nothing():
    path = rewritten(saved([["prompt"], ["a"], ["b"]]), lambda xml: xml.replace(b'ref="A1:A3"', b'ref="A1:A2"'))
    assert len(read(path)) == 2


@pytest.mark.parametrize(
    ("change", "compression", "message"),
    [
        (lambda xml: xml + b" " * (1 << 20), zipfile.ZIP_DEFLATED, "unpacks to more than 1 MiB"),
        (lambda xml: xml.replace(b">a<", b">" + b"a" * 60 + b"<"), zipfile.ZIP_DEFLATED, "50 characters"),
        (lambda xml: xml, zipfile.ZIP_BZIP2, "compresses it"),
        (lambda xml: xml.replace(b'<row r="2"', b'<row r="999999999"'), zipfile.ZIP_DEFLATED, "1,000 cells"),
        (lambda xml: xml.replace(b'r="A2"', b'r="XFD2"'), zipfile.ZIP_DEFLATED, "1,000 cells"),
        (lambda xml: b'<!DOCTYPE a [<!ENTITY b "c">]>' + xml, zipfile.ZIP_DEFLATED, "cannot read"),
    ],
)
def test_a_small_workbook_cannot_become_huge(change, compression, message, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 1 << 20)
    monkeypatch.setattr(workbook, "MAX_CELLS", 1000)
    monkeypatch.setattr(workbook, "MAX_CHARACTERS", 50)
    with pytest.raises(InputError, match=message):
        read(rewritten(saved([["prompt"], ["a"]]), change, compression))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "prompt\ncafé".encode("cp1252"), "line 2: .*give the .xlsx workbook.*CSV UTF-8"),
        ("a.xls", b"\xd0\xcf", "save it as .xlsx"),
        ("a.xlsx", b"\xd0\xcf", "with no password"),
    ],
)
def test_other_files_of_a_spreadsheet_get_the_way_out(name, data, message):
    Path(name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        read(Path(name))


WORDS = st.text("aé猫 ,;\"'{}|\\\n", min_size=1, max_size=6).map(str.strip).filter(bool)


@seeded
@given(st.lists(WORDS, max_size=2), st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3), st.sampled_from(",;\t"))
def test_a_workbook_and_its_csv_give_the_same_rows(titles, products, delimiter):
    table = [*([title] for title in titles), ["Name", "Note"], *products]
    expected = [(f"<{name}>", {"Name": name, "Note": note}) for name, note in products]
    for path in (saved(table), saved(table, "a.csv", delimiter)):
        assert [(row.request.prompt, row.others) for row in read(path, "<{Name}>")] == expected


@seeded
@given(st.integers(0, 900), st.integers(0, 9), st.sampled_from([b"", b"<", b'"', b"9" * 30, b"-1", b"\0"]))
def test_a_damaged_workbook_is_read_or_refused(start, length, new):
    path = rewritten(saved([["prompt", "seed"], ["a", 1]]), lambda xml: xml[:start] + new + xml[start + length :])
    with contextlib.suppress(InputError):
        assert all(row.request.prompt for row in read(path))
