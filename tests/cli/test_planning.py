"""What a command would draw: `--dry-run`, `--wildcards` and `--aspect`."""

import csv
import json
import random
from fractions import Fraction
from pathlib import Path

import pytest
from PIL import Image

from zimage.cli.runs import Drawing
from zimage.errors import InputError
from zimage.pictures.metadata import peek_any_record
from zimage.request.aspect import Aspect
from zimage.request.request import Request

QUICK = ["generate", "--model", "demo", "--device", "cpu", "--steps", 1]
SMALL = [*QUICK, "-W", 16, "-H", 16]


def test_a_dry_run_prints_what_is_then_drawn_and_touches_nothing(zimage, plan, monkeypatch):
    Path("a.csv").write_text('SKU,Colour\n7,"red\n{a|b}"\n8,blue')
    flags = [*SMALL[1:], "--prompts", "a.csv", "-p", "{Colour} {circle|square}", "--column", "filename=SKU"]
    flags += "-b", 2, "--wildcards", "-o", "out"
    with monkeypatch.context() as patch:
        patch.setattr(Drawing, "run", lambda *_: pytest.fail("the model was opened"))
        run = zimage("generate", *flags, "--dry-run", "--seed", 4, "--keep-warm", 5)
    assert run.files == ["a.csv"]
    assert (
        run.out.splitlines()[0]
        == rf"seed 4: red\n{{a|b}} circle  (width 16, height 16, steps 1)  -> {Path('out/7-1.png')}"
    )
    drawn = [json.loads(line) for line in zimage("generate", *flags, "--json").out.splitlines()]
    assert (len(drawn), plan(*flags)) == (4, drawn)
    assert [peek_any_record(Path(each["file"]))["prompt"] for each in drawn] == [each["prompt"] for each in drawn]


def test_a_dry_run_finds_mistakes(zimage):
    Path("a.csv").write_text("prompt,strength\na,1")
    for flags in (["--prompts", "a.csv"], ["-p", "a", "--strength", 1]):
        run = zimage(*QUICK, *flags, "--dry-run")
        assert (run.code, run.out, "strength is used only with" in run.err) == (2, "", True)


def test_wildcards_follow_the_seed_and_the_record_has_what_was_drawn(zimage, plan):
    Path("shapes").mkdir()
    Path("shapes/shape.txt").write_text("circle\nsquare\n\\{a\\|b\\}")
    flags = ["-p", "a {red|green|blue} __shape__", "--wildcards", "shapes"]
    many = [each["prompt"] for each in plan(*flags, "--seed", 0, "-b", 20)]
    seed = next(seed for seed, prompt in enumerate(many) if "{a|b}" in prompt)
    assert [each["prompt"] for each in plan(*flags, "--sweep", "seed=0,1,2")] == many[:3]
    assert len({each["prompt"] for each in plan(*flags, "--variation", 0.1, "-b", 9)}) == 1
    assert "drawn as words" not in zimage(*SMALL, *flags, "--seed", seed, "-o", "a.png").err
    assert peek_any_record(Path("a.png"))["prompt"] == many[seed]
    assert "drawn as words" not in zimage("generate", "--from", "a.png", "--device", "cpu", "-o", "b.png").err
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    assert plan("-p", "--wildcards", "--wildcards")[0]["prompt"] == "--wildcards"


def test_rows_with_wildcards_keep_their_pictures_when_they_move(zimage):
    wildcard = "{" + "|".join(map(str, range(999))) + "}"
    batch = [*SMALL, "--prompts", "a.csv", "--wildcards", "-o", "out", "--seed", 1]
    Path("a.csv").write_text(f"prompt,sku\n{wildcard} cats,1\n{wildcard} dogs,2")
    zimage(*batch)
    Path("a.csv").write_text(f"prompt,sku\nnew,3\n{wildcard} dogs,2\n{wildcard} cats,1")
    assert "1 of 3 pictures" in zimage(*batch).err
    rows = list(csv.DictReader(Path("out/manifest.csv").read_text("utf-8-sig").splitlines()))
    records = [peek_any_record(Path("out", row["picture"])) for row in rows]
    assert [(row["prompt"], int(row["picture_seed"])) for row in rows] == [
        (each["prompt"], each["seed"]) for each in records
    ]
    assert [row["sku"] for row in rows] == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("prompt", "told"),
    [
        *((f"a {signs} hat", signs) for signs in ("{red|blue}", "__animals__", "((cat))", "(cat:1.3)")),
        ("{a|b} (c:2)", "(c:2)"),
        ('a sign (16:9) at (10:30), (small), {"a": 1}, ____ or a|b', None),
    ],
)
def test_one_line_says_which_signs_are_only_words(zimage, prompt, told):
    Path("a.txt").write_text(f"plain\n{prompt}\n{prompt} again")
    for flags in (["-p", prompt], ["--prompts", "a.txt"]):
        lines = zimage(*QUICK, *flags, "--dry-run").err.splitlines()
        assert [f"'{told}' is drawn as words" in line for line in lines] == ([True] if told else [])


@pytest.mark.parametrize(
    ("typed", "given", "size"),
    [
        ("16:9", {}, (1280, 720)),
        ("2x3", {}, (832, 1248)),
        ("1.91:1", {}, (1406, 736)),
        ("16:9", {"width": 1920}, (1920, 1080)),
        ("16:9", {"height": 90}, (160, 90)),
        ("16:9", {"width": 64, "height": 64}, (64, 64)),
    ],
)
def test_an_aspect_gives_the_sides_that_are_missing(typed, given, size):
    request = Aspect.parse("it", typed).applied(Request(**given), 1024)
    assert (request.width, request.height) == size


def test_any_aspect_has_its_shape_and_about_the_usual_pixels():
    generator = random.Random(0)
    for _ in range(300):
        ratio = Fraction(generator.randint(1, 32), generator.randint(1, 32))
        request = Aspect(ratio).applied(Request(), 1024)
        assert min(abs(request.width - request.height * ratio), abs(request.height - request.width / ratio)) <= 0.5
        assert 0.8 <= request.width * request.height / 1024**2 < 1.1
    for typed in ("16", "0:0", "1:0", "100:1", "-4:3"):
        with pytest.raises(InputError, match="try 16:9"):
            Aspect.parse("it", typed)


def test_an_aspect_follows_the_model_and_overrides_a_recorded_or_default_size(zimage, monkeypatch):
    monkeypatch.setenv("ZIMAGE_WIDTH", "16")
    Path("a.txt").write_text("a")
    for flags in (["-p", "a", "-o", "a.png"], ["--prompts", "a.txt", "-o", "out"]):
        assert Image.open(zimage(*QUICK, *flags, "--aspect", "4:1").out.strip()).size == (256, 64)
    assert Image.open(zimage("generate", "--from", "a.png", "--aspect", "1:2", "-W", 16).out.strip()).size == (16, 32)
    assert "leave out --width" in zimage(*SMALL, "-p", "a", "--aspect", "4:1").err
    assert (
        "keeps the photo's shape" in zimage(*QUICK, "-p", "a", "--aspect", "4:1", "-i", "a.png", "--mask", "a.png").err
    )
