"""Inputs, manifests and grids outlive a command. released/ was written by commit 7685a61, from the demo model."""

import csv
import io
import shutil
from pathlib import Path

import pytest
import tiny

from zimage.batch.drawing import Task

RELEASED = Path(__file__).with_name("released")
QUICK = ["generate", "--model", "demo", "--device", "cpu", "--steps", 2, "-W", 32, "-H", 32]
MANIFEST = Path("out/manifest.csv")
FIRST_SEED = 3595717059
BLUE = "00001-a-blue-square-0d7450621967.png"


@pytest.fixture
def draw(zimage):
    """Draws a prompt file into a copy of a released batch, whose SKUs are 0042, 0043 and 0044."""
    shutil.copytree(RELEASED / "products", "out")
    shutil.copy(RELEASED / "products.csv", ".")

    def run(name="products.csv", text=None, *flags):
        if text:
            Path(name).write_text(text, "utf-8")
        return zimage(*QUICK, "--prompts", name, "-o", "out", *flags)

    return run


def table(delimiter=","):
    return list(csv.reader(io.StringIO(MANIFEST.read_text("utf-8-sig")), delimiter=delimiter))


def save_as_a_spreadsheet(rows, delimiter=",", encoding="utf-8"):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    MANIFEST.write_bytes(text.getvalue().encode(encoding))


def edit(old, new, name="products.csv"):
    assert old.encode() in Path(name).read_bytes()
    Path(name).write_bytes(Path(name).read_bytes().replace(old.encode(), new.encode()))


def contents():
    return {path.name: path.read_bytes() for path in Path("out").iterdir() if not path.name.startswith(".")}


def test_released_folders_resume(draw):
    before, listed = contents(), table()
    assert "0 of 3 pictures" in draw().err
    assert contents() == before | {MANIFEST.name: MANIFEST.read_bytes()}
    facts = [["picture_state", "picture_seed"], *(["drawn", str(FIRST_SEED + index)] for index in range(3))]
    assert table() == [old + new for old, new in zip(listed, facts, strict=True)]
    shutil.rmtree("out")
    shutil.copytree(RELEASED / "headed", "out")
    second = next(Path("out").glob("00002-*"))
    second.unlink()
    assert draw(RELEASED / "headed.txt").out.split() == [str(second)]


@pytest.mark.parametrize("output", ["theirs.png", "link.png"])
@pytest.mark.parametrize("flags", [[], ["--sweep", "steps=1,2"]])
def test_the_picture_of_from_is_not_replaced(zimage, output, flags):
    picture = shutil.copy(RELEASED / "products/mug.png", "theirs.png")
    Path("link.png").hardlink_to(picture)
    run = zimage("generate", "--from", picture, "--seed", 1, *flags, "-o", output)
    assert (run.code, run.files) == (2, ["link.png", "theirs.png"])
    assert "would replace an input" in run.err


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("prompt,filename,image\nblue,mug,out/mug.png", []),
        ("prompt,filename,image\nblue,mug,\ngreen,cup,out/mug.png", []),
        ("prompt,filename,image,mask\nblue,mug,photo.png,out/mug.png", []),
        ("prompt,filename\nblue,mug", ["-i", "out/mug.png"]),
        ("prompt,filename\nblue,mug", ["--from", "out/mug.png"]),
    ],
)
def test_an_earlier_output_that_is_an_input_stays(draw, text, flags):
    tiny.photo(32, 32).save("photo.png")
    before = contents()
    assert "mug.png would replace an input" in draw("edits.csv", text, *flags).err
    assert contents() == before


def test_an_earlier_output_can_be_edited_into_another(draw):
    assert draw("edits.csv", "prompt,filename,image\nblue,cup,out/mug.png").out.split() == [str(Path("out/cup.png"))]


def test_the_manifest_is_not_replaced_when_it_is_the_prompt_file(draw):
    assert "manifest.csv would replace an input" in draw(MANIFEST).err


def test_a_file_that_takes_a_rows_name_during_the_batch_is_kept(draw, monkeypatch):
    save = Task.save

    def save_too_late(task, data):
        task.destination.path.write_bytes(b"theirs")
        return save(task, data)

    monkeypatch.setattr(Task, "save", save_too_late)
    assert draw("more.csv", "prompt,filename\nblue,cup").code == 0
    assert [path.read_bytes() for path in Path("out").glob("cup-was-*")] == [b"theirs"]


def test_an_edited_grid_is_kept(draw):
    grid = Path(draw("products.csv", None, "--grid").out.strip())
    assert Path(draw("products.csv", None, "--grid").out.strip()) == grid
    grid.write_bytes(b"edited")
    assert Path(draw("products.csv", None, "--grid").out.strip()) != grid
    assert grid.read_bytes() == b"edited"


def test_a_second_prompt_file_adds_to_the_manifest(draw):
    """Its first row gives the same picture as a row of the first file."""
    before = table()
    draw("more.csv", "prompt,sku,colour\na blue square,7,blue\na red square,8,red")
    expected = [["'0042", ""], ["'0043", ""], ["'0044", ""], ["7", "blue"], ["8", "red"]]
    assert ([row[2:4] for row in table()[1:]], [row[:3] for row in table()[:4]]) == (expected, before)
    assert (draw().out, [row[2:4] for row in table()[1:]]) == ("", expected)
    merged = table()
    assert ([draw(name).out for name in ("more.csv", "products.csv")], table()) == (["", ""], merged)


@pytest.mark.parametrize(
    ("delimiter", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), (",", "cp1252"), ("\t", "utf-16")]
)
def test_a_manifest_saved_by_a_spreadsheet_resumes_and_keeps_its_edits(draw, delimiter, encoding):
    draw()
    header, *rows = table()
    rows = [["approved", *header], *(["sí", *row] for row in reversed(rows)), ["=COUNTA(A2:A4)", *[""] * 5, "stray"]]
    save_as_a_spreadsheet(rows, delimiter, encoding)
    saved = MANIFEST.read_bytes()
    assert ("0 of 3 pictures" in draw().err, MANIFEST.read_bytes()) == (True, saved)
    draw("more.csv", "prompt,filename,名\n方块,cup,=1+1")
    assert [row[: len(old)] for row, old in zip(table(delimiter), rows, strict=False)] == rows
    added = ["", "cup.png", "方块", "", "drawn", str(FIRST_SEED), "", "'=1+1"]
    assert (table(delimiter)[0][-1], table(delimiter)[-1]) == ("名", added)
    originals = [path.read_bytes() for path in Path("out").glob("manifest-was-*")]
    assert originals == ([saved] if encoding == "cp1252" else [])


def test_a_cell_follows_the_prompt_file_unless_someone_has_changed_it(draw):
    draw()
    for old, new in (("'0043", "mine"), ("'0044", "also mine")):
        edit(old, new, MANIFEST)
    for old, new in (("0042", "52"), ("0044", "54")):
        edit(old, new)
    draw()
    cells = [(row[0], row[2]) for row in table()[1:]]
    assert cells == [("mug.png", "52"), (BLUE, "mine"), ("plate.png", "also mine"), ("plate.png", "54")]


def test_a_row_stays_with_its_picture_and_goes_if_that_was_never_drawn(draw):
    draw()
    save_as_a_spreadsheet([[*row, note] for row, note in zip(table(), ["note", "lovely", "", ""], strict=True)])
    Path("out", BLUE).unlink()
    edit("a red circle", "a red square")
    edit("a blue square", "a blue circle")
    draw()
    [earlier], [blue] = Path("out").glob("mug-was-*"), Path("out").glob("00001-*")
    assert [[*row[:3], row[-1]] for row in table()[1:]] == [
        [earlier.name, "a red circle", "'0042", "lovely"],
        ["plate.png", "a green triangle", "'0044", ""],
        ["mug.png", "a red square", "'0042", ""],
        [blue.name, "a blue circle", "'0043", ""],
    ]


@pytest.mark.parametrize("text", ["name,price\nmug,3", "picture,price\nholiday.png,3"])
def test_someone_elses_manifest_is_left_alone(draw, text):
    MANIFEST.write_text(text)
    assert (draw().code, MANIFEST.read_text()) == (2, text)


def test_a_folder_resumes_once_a_column_that_is_now_refused_is_renamed(draw):
    text = (RELEASED / "products.csv").read_text()
    assert "very like cfg_scale" in draw("products.csv", text.replace("sku", "guidance")).err
    assert "0 of 3 pictures" in draw("products.csv", text.replace("sku", "our guidance")).err


def test_a_users_own_state_column_is_not_ours(draw):
    draw("more.csv", "prompt,state,picture_state\nblue,Ohio,good")
    last = dict(zip(table()[0], table()[-1], strict=True))
    assert (last["state"], last["picture_state (given)"], last["picture_state"]) == ("Ohio", "good", "drawn")
