"""Files of prompts, going on after a stop, and pictures that remember."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image, PngImagePlugin
from safetensors.torch import load_file, save_file
from tiny import ROOT, spelled

from zimage import ZImagePipeline, save_picture
from zimage.batch.folder import BatchFolder, Keys, holding
from zimage.batch.prompt_files import read_prompts
from zimage.checkpoint.reader import Reader
from zimage.checkpoint.sources import Hub
from zimage.pictures.metadata import read_metadata
from zimage.request.request import Request

QUICK = ["--model", "demo", "--device", "cpu", "--steps", 1, "-W", 32, "-H", 32]
ROWS = [("a red circle, large", 64, 2.5), ('a "blue" 方块', None, None)]
# What version 1 wrote. It must open in every later release.
RECORD = {
    "version": 1,
    "prompt": "a red circle",
    "width": 32,
    "height": 48,
    "steps": 2,
    "seed": 7,
    "guidance": 1.5,
    "negative_prompt": "blue",
    "shift": 3.0,
    "model": "demo",
    "variant": "turbo",
    "dtype": "float32",
}


def pictures(folder="out"):
    return sorted(path.name for path in Path(folder).glob("[0-9]*"))


def record_of(path):
    return read_metadata(Path(path))[2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt,width,cfg_scale\n"a red circle, large",64,2.5\n"a ""blue"" 方块",,\n'),
        ("a.CSV", '\ufeffPrompt;Width;CFG Scale;;\r\na red circle, large;64,0;2,5;;\r\n;;;;\r\n"a ""blue"" 方块"\r\n'),
        ("a.csv", 'sep=;\nprompt;width;cfg-scale\na red circle, large;64;2.5\na "blue" 方块;;'),
        (
            "a.csv",
            'width, prompt, guidance_scale\r64, "a red circle, large" , 1.5\r,a "blue" 方块'.replace('" ,', '",'),
        ),
        ("a.csv", 'prompt,width,cfg_scale,Notes\n"a\xa0red circle, large",64,2.5E+00,best\n"a ""blue"" 方块"'),
        ("a.tsv", 'prompt\twidth\tcfg_scale\na red circle, large\t64\t2.5\na "blue" 方块\t\t\n\n'),
        (
            "a.jsonl",
            '\ufeff{"prompt": "a red circle, large", "width": 64.0, "cfg_scale": 2.5}\r\n\r\n"a \\"blue\\" 方块"',
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    rows = [row.request for _, row in read_prompts(tmp_path / name, Request())]
    assert [(row.prompt, row.width, row.guidance and row.guidance + 1) for row in rows] == ROWS


def test_a_text_file_splits_only_at_line_ends(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffa, b\u2028c \r\n\r\n# d\r\n".encode())
    assert [(line, row.request.prompt) for line, row in read_prompts(tmp_path / "a.txt", Request())] == [
        (1, "a, b\u2028c"),
        (3, "# d"),
    ]


@pytest.mark.parametrize(
    ("name", "data", "messages"),
    [
        (
            "a.csv",
            b'prompt,width\n"two\nlines",32\ncat,9000\ndog,x\n,32',
            ["line 4: width 9000", "line 5: width 'x'", "line 6: it has no"],
        ),
        ("a.csv", b"prompt,seed\na cat, sleeping", ["line 2: seed 'sleeping'"]),
        ("a.csv", b"prompt\na cat, sleeping", ["line 2: 'sleeping' is in no column"]),
        ("a.csv", b"prompt,seed\na cat,1.23E+15", ["plain digits"]),
        ("a.csv", b"a cat\na dog", ["line 1: no column is named 'prompt', and this row has 'a cat'"]),
        ("a.csv", b'prompt\na cat\n"a dog\na fox', ["line 3", "quote"]),
        (
            "a.jsonl",
            b'{"prompt": "a"}\n{"prompt": "b",}\n{"prompt": "c", "sed": 1}',
            ["line 2: it is not JSON", "line 3: 'sed'"],
        ),
        ("a.jsonl", b'{"prompt": "a", "strength": 1}', ["line 1: strength is used only"]),
        ("a.txt", b"a cat\n" + b"x " * 2000, ["line 2: prompt has"]),
        ("a.txt", "a cat\ncafé".encode("cp1252"), ["line 2: it is not UTF-8"]),
        ("a.txt", "a cat".encode("utf-16"), ["UTF-8"]),
        ("a.txt", b"\r\n \r\n", ["has no prompts"]),
    ],
)
def test_the_whole_file_is_checked_before_the_model_loads(zimage, monkeypatch, name, data, messages):
    monkeypatch.setattr(Reader, "read", lambda *_: pytest.fail("weights were read"))
    Path(name).write_bytes(data)
    run = zimage("generate", *QUICK, "--prompts", name, "-o", "out/")
    assert (run.code, pictures()) == (2, [])
    assert all(message in run.err for message in messages), run.err


def test_seeds_run_on_and_each_picture_is_its_solo_run(zimage):
    Path("a.csv").write_text("prompt,seed\na red circle,\na blue square,100\na red circle,\n")
    run = zimage("generate", *QUICK, "--prompts", "a.csv", "-o", "out", "--seed", 0, "--batch-count", 2, "--grid")
    assert [record_of(f"out/{name}")["seed"] for name in pictures()] == [0, 1, 100, 101, 4, 5]
    assert Image.open(run.out.split()[-1]).size == (3 * 36 + 4, 2 * 36 + 4)
    zimage("generate", *QUICK, "-p", "a red circle", "--seed", 4, "-o", "solo.png")
    assert Path("solo.png").read_bytes() == Path("out", pictures()[4]).read_bytes()


def test_only_what_changed_is_drawn_again(zimage):
    Path("a.csv").write_text("prompt,seed\na red circle,\nsame,1\nsame,1\na blue square,\n")
    generate = ["generate", *QUICK, "--prompts", "a.csv", "-o", "out/", "--no-metadata", "--format", "webp"]
    zimage(*generate)
    first = {name: Path("out", name).stat().st_mtime_ns for name in pictures()}
    assert (len(first), zimage(*generate).out) == (4, "")
    Path("a.csv").write_text("prompt,seed\na red circle,\nsame,1\nsame,1\na blue square!,\n")
    assert zimage(*generate).out.startswith("out/00004-")
    assert len(pictures()) == 5
    assert all(Path("out", name).stat().st_mtime_ns == time for name, time in first.items())


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_it_goes_on_after_ctrl_c_and_after_a_kill(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"a red circle {index}\n" for index in range(150)))
    out, arguments = tmp_path / "out", [*map(str, QUICK), "--prompts", tmp_path / "a.txt", "-o", tmp_path / "out"]
    for stop, after in ((signal.SIGINT, 5), (signal.SIGKILL, 40), (None, 0)):
        process = subprocess.Popen([sys.executable, "-m", "zimage", "generate", *arguments], cwd=ROOT)
        while stop and len(pictures(out)) < after and process.poll() is None:
            time.sleep(0.005)
        if stop:
            process.send_signal(stop)
            (out / ".zimage-left.tmp").touch()
        assert (process.wait() == 0) == (stop is None)
    assert [name[:5] for name in pictures(out)] == [f"{number:05}" for number in range(1, 151)]
    assert len({record_of(out / name)["seed"] - index for index, name in enumerate(pictures(out))}) == 1
    assert not list(out.glob("*.tmp"))


def test_names_are_safe_whatever_the_prompt_holds(tmp_path):
    rng, bits = (
        random.Random(0),
        ["../", "\\", "CON", ":", "\0", "\x1b[2J", "\u202e", "猫", "𠀀", " ", ".", "*", "\n", "℀"],
    )
    for prompt in ("".join(rng.choices(bits, k=rng.choice([1, 5, 300]))) for _ in range(300)):
        path, _ = BatchFolder(tmp_path, ".png").place(1, RECORD | {"prompt": prompt}, None)
        assert path.parent == tmp_path
        assert len(path.name.encode()) < 200
        assert path.stem.replace("-", "").isalnum()


def test_version_1_of_a_record_and_of_a_folder(zimage):
    zimage(
        "generate",
        "--model",
        "demo",
        "--device",
        "cpu",
        "-p",
        "a red circle",
        "-n",
        "blue",
        "--cfg-scale",
        2.5,
        "-W",
        32,
        "-H",
        48,
        "--steps",
        2,
        "--seed",
        7,
        "-o",
        "a.png",
    )
    record = record_of("a.png")
    assert record == RECORD | {"version": 2, "weights": record["weights"]}
    Path("out").mkdir()
    assert Keys().next_for(RECORD) == "fb195c91beed"
    Path("out/.zimage-batch.json").write_text('{"version": 1, "seed": 5}')
    assert BatchFolder(Path("out"), ".png").first_seed() == 5
    assert Image.open("a.png").info["parameters"] == (
        "a red circle\nNegative prompt: blue\n"
        "Steps: 2, Sampler: Euler, CFG scale: 2.5, Seed: 7, Size: 32x48, Model: demo, Shift: 3, "
        f"Model hash: {record['weights'][:10]}"
    )


@pytest.mark.parametrize("ending", ["png", "jpg", "webp"])
def test_a_picture_is_drawn_again_from_its_file(zimage, ending):
    prompt = "a red circle 猫🙂\nNegative prompt: no\nSteps: 99, Seed: 1 \x1b[2J"
    flags = [
        "--cfg-scale",
        1.1,
        "--cfg-truncation",
        0,
        "--sigmas",
        "1,0.3",
        "--flow-shift",
        2,
        "--hires",
        1.5,
        "--quant",
        "int8",
    ]
    zimage("generate", "--model", "demo", "-W", 32, "-H", 32, "-p", prompt, *flags, "-o", f"a.{ending}")
    assert zimage("generate", "--from", f"a.{ending}", "-o", f"b.{ending}").code == 0
    assert Path(f"a.{ending}").read_bytes() == Path(f"b.{ending}").read_bytes()
    assert read_metadata(Path(f"a.{ending}"))[1].startswith(
        f"{prompt}\nSteps: 2, Sampler: Euler, CFG scale: 1.1, Seed: "
    )
    shown = zimage("inspect", f"a.{ending}").out
    assert ("猫🙂" in shown, '"hires": 1.5' in shown, "\x1b" in shown) == (True, True, False)

    zimage("generate", "--from", f"a.{ending}", "--steps", 1, "--seed", 0, "--quant", "none", "-o", "c.png")
    before, after = record_of(f"a.{ending}"), record_of("c.png")
    assert {key for key in before if before[key] != after.get(key)} == {"steps", "sigmas", "seed", "quant"}

    zimage("generate", *QUICK, "-p", "a secret", "--no-metadata", "-o", f"d.{ending}")
    assert read_metadata(Path(f"d.{ending}"))[1:] == (None, None)
    assert "has no settings of zimage" in zimage("generate", "--from", f"d.{ending}").err


def test_from_asks_for_the_files_that_it_lacks(zimage, folder, reference):
    for seed in (1, 2):
        tiny.save(Path(f"lora{seed}.safetensors"), spelled(tiny.make_lora(reference, seed)))
    tiny.photo(48, 32).save("photo.png")
    loras = ["--lora", "lora1.safetensors:0.5", "--lora", Path("lora2.safetensors").absolute()]
    zimage("generate", "--model", folder, "-p", "a cat", "--steps", 2, "-i", "photo.png", *loras, "-o", "a.png")
    assert str(Path.cwd()).encode() not in Path("a.png").read_bytes()
    assert b"photo" not in Path("a.png").read_bytes()
    assert str(folder.parent).encode() not in Path("a.png").read_bytes()
    assert "a cat <lora:lora1:0.5> <lora:lora2:1>\n" in Image.open("a.png").info["parameters"]

    run = zimage("generate", "--from", "a.png", "--lora", "lora2.safetensors", "-o", "b.png")
    asked = [line.split()[:2] for line in run.err.splitlines()[1:]]
    assert sorted(asked) == [["--init-image", "a"], ["--lora", "lora1.safetensors"], ["--model", folder.name]]
    Path("lora1.safetensors").rename("renamed")
    zimage(
        "generate",
        "--from",
        "a.png",
        "--model",
        folder,
        "-i",
        "photo.png",
        "--lora",
        "lora2.safetensors",
        "--lora",
        "renamed",
        "-o",
        "b.png",
    )
    assert np.array_equal(tiny.pixels("a.png"), tiny.pixels("b.png"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "someone/else"}, "--model someone/else"),
        ({"diffusion_model": "/etc/passwd"}, "--diffusion-model /etc/passwd"),
        ({"version": 3}, "upgrade zimage"),
        ({"tiling": True}, "'tiling', which this zimage lacks"),
        ({"width": 10**9}, "past the limit"),
        ({"loras": "x"}, "cannot be used"),
        ({"steps": [1]}, "cannot be used"),
        ({"dtype": "os.system"}, "not known"),
        ({"seed": None}, "--seed"),
    ],
)
def test_a_record_is_only_data(zimage, monkeypatch, changes, message):
    monkeypatch.setattr(Hub, "first", lambda *_: pytest.fail("the hub was asked"))
    (chunks := PngImagePlugin.PngInfo()).add_text(
        "zimage", json.dumps({k: v for k, v in (RECORD | changes).items() if v})
    )
    Image.new("RGB", (8, 8)).save("a.png", pnginfo=chunks)
    run = zimage("generate", "--from", "a.png")
    assert (run.code, run.files) == (2, ["a.png"])
    assert message in run.err


def test_pictures_from_python_remember_too(zimage):
    pipe = ZImagePipeline.from_pretrained("demo").to("cpu")
    result = pipe(
        ["a red circle", "a blue square"], 32, 32, 2, generator=[torch.Generator().manual_seed(s) for s in (3, 4)]
    )
    save_picture(result.images[1], "a.png")
    zimage("generate", "--from", "a.png", "--device", "cpu", "-o", "b.png")
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    shared = pipe(["a", "b"], 32, 32, 1, generator=torch.Generator().manual_seed(3))
    assert all("seed" not in json.loads(picture.info["zimage"]) for picture in shared.images)
    assert result._repr_png_().startswith(b"\x89PNG")


def test_a_model_is_known_by_its_content(zimage):
    for run in ("run1", "run2"):
        shutil.copytree(ROOT / "models/demo", f"{run}/final")
    path = next(Path("run2/final/transformer").glob("*.safetensors"))
    tensors = {name: tensor * (1 + ("layers.1.feed_forward.w2" in name)) for name, tensor in load_file(path).items()}
    save_file(tensors, path)
    Path("a.txt").write_text("a red circle\n")
    generate = ["generate", *QUICK, "--prompts", "a.txt", "-o", "out"]
    first = zimage(*generate, "--model", "run1/final").out.strip()
    assert "1 of 1" in zimage(*generate, "--model", "run2/final").err
    Path("run1/final").rename("renamed")
    assert "0 of 1" in zimage(*generate, "--model", "renamed").err
    assert "not the weights" in zimage("generate", "--from", first, "--model", "run2/final").err
    assert "not the weights" not in zimage("generate", "--from", first, "--model", "renamed").err


def test_rows_keep_their_pictures_when_they_move_and_an_empty_file_is_drawn_again(zimage):
    generate = ["generate", *QUICK, "--prompts", "a.txt", "-o", "out"]
    Path("a.txt").write_text("one\ntwo\nthree\n")
    *_, third = zimage(*generate).out.split()
    Path("a.txt").write_text("new\nthree\ntwo\n")
    assert zimage(*generate).out.count("\n") == 1
    Path(third).write_bytes(b"")
    assert zimage(*generate).out.split() == [third]
    with holding(Path("out"), ".png", True):
        assert "in use by another command" in zimage(*generate).err


def test_without_metadata_no_prompt_is_anywhere(zimage):
    Path("a.txt").write_text("secret\n")
    generate = ["generate", *QUICK, "--prompts", "a.txt"]
    zimage(*generate, "-o", "private", "--no-metadata")
    assert not any("secret" in path.name or b"secret" in path.read_bytes() for path in Path("private").iterdir())
    zimage(*generate, "-o", "out")
    assert "and metadata, and the folder has 1" in zimage(*generate, "-o", "out", "--no-metadata").err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Prompt\tseed\na cat, asleep\t1\n\na dog\t2\n"),
        ("a.json", '[\n {"prompt": "a cat, asleep", "seed": 1},\n\n {"prompt": "a dog",\n "seed": 2}\n]'),
        ("a.jsonl", '[\n {"prompt": "a cat, asleep", "seed": 1},\n\n {"prompt": "a dog", "seed": 2}]'),
    ],
)
def test_a_table_in_a_text_file_and_a_json_array(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    expected = [(2, Request(prompt="a cat, asleep", seed=1)), (4, Request(prompt="a dog", seed=2))]
    assert [(line, row.request) for line, row in read_prompts(tmp_path / name, Request())] == expected


def test_each_prompt_that_is_given_is_drawn(zimage):
    names = zimage("generate", *QUICK, "-p", "one", "-p", "two", "--seed", 5, "--batch-count", 2).out.split()
    assert [(record_of(name)["prompt"], record_of(name)["seed"]) for name in names] == [
        ("one", 5),
        ("one", 6),
        ("two", 7),
        ("two", 8),
    ]
