"""A models folder, remembered defaults, other tools' command lines and pictures, grids, and a shop's spreadsheet."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from comfyui_graphs import graph, node, picture, wire
from PIL import Image
from tiny import box_mask, make_lora, photo, psnr, spelled

from zimage import ZImagePipeline
from zimage.cli.defaults import config_file
from zimage.pictures.metadata import read_metadata
from zimage.request.request import Request

DEMO = ["generate", "--model", "demo", "--device", "cpu", "--seed", 1]
QUICK = [*DEMO, "--steps", 2, "-W", 32, "-H", 32]


def record_of(name):
    return read_metadata(Path(name.strip())).record


@pytest.fixture
def comfy(files, reference, tmp_path, monkeypatch):
    """A ComfyUI folder, which a config file names."""
    models = tmp_path / "ComfyUI/models"
    for slot, folder in [("diffusion_model", "diffusion_models/z"), ("llm", "text_encoders"), ("vae", "vae")]:
        (models / folder).mkdir(parents=True)
        shutil.copy(files[slot], models / folder)
    (tmp_path / "other disk").mkdir()
    (models / "loras").mkdir()
    (models / "loras/styles").symlink_to(tmp_path / "other disk")
    (tmp_path / "other disk/loop").symlink_to(models / "loras")
    tiny.save(models / "loras/styles/film.safetensors", spelled(make_lora(reference)))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    config_file().parent.mkdir(parents=True)
    lines = [
        f"models-dir = '{models.parent}'",
        "diffusion_model = 'z_image_turbo_bf16'",
        "llm = 'qwen_3_4b.safetensors'",
    ]
    config_file().write_text("\r\n".join([*lines, "vae = 'ae'", f"tokenizer = '{files['tokenizer']}'"]), "utf-8-sig")
    monkeypatch.setenv("ZIMAGE_DEVICE", "cpu")
    return models


def test_it_remembers_and_flags_win(zimage, comfy, files, monkeypatch):
    assert "GiB  styles/film" in zimage("models").out
    info = zimage("info").out
    assert (f"--vae ae, from {config_file()}" in info, "--device cpu, from ZIMAGE_DEVICE" in info) == (True, True)
    generate = ["generate", "-W", 32, "-H", 32, "--steps", 2, "--seed", 1]
    tagged = zimage(*generate, "-p", "a cat <lora:film:0.8>").out.strip()
    assert (record_of(tagged)["prompt"], record_of(tagged)["loras"][0]["strength"]) == ("a cat", 0.8)
    for again in ([*generate, "-p", "a cat", "--lora", "styles/film:0.8"], ["generate", "--from", tagged]):
        monkeypatch.setenv("ZIMAGE_QUANT", "int8" if "--from" in again else "")
        assert Path(zimage(*again).out.strip()).read_bytes() == Path(tagged).read_bytes()
    assert "loras" not in record_of(zimage("generate", "--from", tagged, "--without", "lora").out)
    assert record_of(zimage(*generate, "-p", "a cat", "--model", "demo").out).keys().isdisjoint({"vae", "llm"})
    assert "the nearest is styles/film" in zimage(*generate, "-p", "a cat <lora:styles/flim:1>").err
    assert "no file of that name" in zimage(*generate, "-p", "a cat <lora:../vae/ae:1>").err

    pipe = ZImagePipeline.from_files(
        "z_image_turbo_bf16", "qwen_3_4b", "ae", tokenizer=files["tokenizer"], models_dir=comfy
    )
    [drawn] = pipe.to("cpu")("a cat <lora:film:0.8>", 32, 32, 2, generator=torch.Generator().manual_seed(1)).images
    assert np.array_equal(drawn, Image.open(tagged))
    config_file().write_text("models_dir = ''")
    assert "--models-dir" not in zimage("info").out
    config_file().write_text("quantt = 'int8'")
    assert "sets 'quantt'" in zimage("info").err


def test_a_command_line_of_stable_diffusion_cpp(zimage, comfy):
    line = (
        "--cfg-scale 1.0 -v --offload-to-cpu --diffusion-fa -H 32 -W 16 --steps 2 -t 8 --vae-tiling --clip-on-cpu -b 2"
    )
    line += (
        f" --sampling-method euler_a --scheduler simple --seed -1 --lora-model-dir {comfy}/loras -p <lora:film:0.5>cat"
    )
    first, second = map(record_of, zimage(*line.split()).out.split())
    assert (first["sampler"], second["seed"] - first["seed"], first["prompt"]) == ("euler_ancestral", 1, "cat")
    assert "--rng 'cuda' is not known" in zimage(*line.split(), "--rng", "cuda").err
    assert zimage(*line.split(), "--eta", "1").code == 2
    placed = zimage(*line.split(), "--backend", "clip=cpu", "--stream-layers", "--disable-image-metadata").out.split()
    assert [Image.open(name).text for name in placed] == [{}, {}]
    assert "--diffusion-fa" not in zimage("generate", "--help").out


GRAPH = graph(
    unet={"unet_name": "z\\z_image_turbo_bf16.safetensors"},
    lora=node("LoraLoaderModelOnly", model=wire("unet"), lora_name="styles/film.safetensors", strength_model=0.5),
    shift={"model": wire("lora")},
    text={"text": "一只猫, asleep"},
    zero=node("CLIPTextEncode", clip=wire("clip"), text="blurry"),
    sampler={"cfg": 2, "sampler_name": "dpmpp_2m", "scheduler": "beta"},
)
TEXT = (
    "一只猫, asleep <lora:film:0.5>\nNegative prompt: blurry\nSteps: 3, Sampler: DPM++ 2M, Schedule type: Beta, "
    'CFG scale: 2, Shift: 5, Seed: 31, Size: 48x32, Model: z_image_turbo_bf16, Lora hashes: "film: 1", RNG: CPU'
)


def test_other_tools_pictures_are_drawn_again_from_every_kind_of_file(zimage, comfy):
    flags = "--steps 3 --sampler dpmpp_2m --scheduler beta --cfg-scale 2 --flow-shift 5 -s 31 -W 48 -H 32 -n blurry"
    zimage("generate", *flags.split(), "--lora", "film:0.5", "-p", "一只猫, asleep", "-o", "expected.png")
    Path("graph.json").write_text(json.dumps(GRAPH), "utf-8-sig")
    files = ["graph.json"]
    for suffix in ("png", "jpg", "webp"):
        files += [picture(f"graph.{suffix}", prompt=GRAPH), picture(f"text.{suffix}", parameters=TEXT)]
    for file in files:
        run = zimage("generate", "--from", file)
        assert (Path(run.out.strip()).read_bytes(), "differ" in run.err) == (Path("expected.png").read_bytes(), False)


def test_only_a_typed_setting_is_said_to_have_no_effect(zimage):
    """In two steps, ComfyUI's usual scheduler has the sigmas of our default."""
    generate = ["generate", "--model", "demo", "--from", picture(prompt=graph(sampler={"steps": 2}))]
    assert "no effect" not in zimage(*generate).err
    assert "--scheduler has no effect" in zimage(*generate, "--scheduler", "simple").err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--scheduler discrete --flow-shift 3 --steps 4", [3 * t / (1 + 2 * t) for t in (1, 0.667, 0.334, 0.001)]),
        ("--sigmas 0.9,0.6,0.2,0 --flow-shift 1 --denoise 1", [0.9, 0.6, 0.2]),
    ],
)
def test_the_documented_flags_give_stable_diffusion_cpps_sigmas(pipe, flags, expected):
    """It spaces its steps evenly over the timesteps 1000 to 1, and takes `--sigmas` as they are."""
    typed = dict(zip(flags.split()[::2], flags.split()[1::2], strict=True))
    spellings = {each.as_flag.name: each.as_flag for each in Request.settings().values()}
    request = Request(**{spellings[flag].setting.name: spellings[flag].parse(text) for flag, text in typed.items()})
    [only] = pipe.engine.prepare(request).passes
    assert (only.sigmas, only.noise_scale) == (pytest.approx([*expected, 0]), pytest.approx(expected[0]))


def test_a_sweep_makes_a_labelled_grid(zimage):
    *names, sheet = zimage(
        *QUICK, "-p", "a red circle", "--sweep", "steps=1,2,3", "--sweep", "cfg-scale=1,2", "-o", "grid.png"
    ).out.split()
    assert [(record_of(name)["steps"], record_of(name)["guidance"]) for name in names] == [
        (steps, guidance) for guidance in (0, 1) for steps in (1, 2, 3)
    ]
    grid = np.asarray(Image.open(sheet))
    assert (sheet, grid.shape) == ("grid.png", (24 + 2 * 36 + 4, 24 + 3 * 36 + 4, 3))
    assert np.array_equal(grid[-36:-4, -36:-4], Image.open(names[-1]))
    assert grid[:24].min() < 128 > grid[:, :24].min()
    assert "cannot change 'quant'" in zimage(*QUICK, "-p", "a", "--sweep", "quant=int8,fp8").err


def test_a_sweep_of_a_loras_strength(zimage, comfy):
    run = zimage("generate", "-W", 16, "-H", 16, "--steps", 1, "-p", "a cat <lora:film>", "--sweep", "lora:film=0.5,2")
    assert [record_of(name)["loras"][0]["strength"] for name in run.out.split()[:2]] == [0.5, 2]


def test_variations_are_neighbours_and_variety_repeats(zimage, folder):
    generate = [*QUICK, "--model", folder, "-p", "a cat"]
    plain, other = map(tiny.pixels, zimage(*generate, "-b", 2).out.split())
    near = zimage(*generate, "--variation", 0.1, "-b", 2).out.split()
    assert [(record_of(name)["seed"], record_of(name)["variation_seed"]) for name in near] == [(1, 0), (1, 1)]
    assert 60 > min(psnr(tiny.pixels(name), plain) for name in near) > psnr(other, plain) + 6
    assert psnr(*map(tiny.pixels, near)) < 60
    varied = zimage(*generate, "--variety", 1).out.strip()
    assert not np.array_equal(tiny.pixels(varied), plain)
    for name in (near[1], varied):
        assert (
            Path(zimage("generate", "--from", name, "--model", folder, "--device", "cpu").out.strip()).read_bytes()
            == Path(name).read_bytes()
        )


def test_any_size_is_the_middle_of_the_next_multiple(zimage):
    odd, whole = (
        tiny.pixels(zimage(*QUICK, "-p", "a red circle", "-W", width, "-H", height).out.strip())
        for width, height in ((40, 27), (48, 32))
    )
    assert np.array_equal(odd, whole[2:29, 4:44])


def test_only_masked_outpainting_and_enlarging(zimage):
    (original := photo(600, 400)).save("photo.png")
    box_mask((300, 200), (200, 20, 220, 40)).save("mask.png")
    edit = [*DEMO, "-p", "a red circle", "-i", "photo.png"]
    run = zimage(*edit, "--mask", "mask.png", "--only-masked")
    changed = (np.asarray(Image.open(run.out.strip())) != np.asarray(original)).any(-1)
    assert ("128x128" in run.err, changed[40:80, 400:440].mean() > 0.99) == (True, True)
    assert changed.sum() == changed[8:112, 368:472].sum()

    wider = zimage(*edit, "--outpaint", "100,0,0,50").out.strip()
    assert np.array_equal(np.asarray(Image.open(wider))[:300, 200:], np.asarray(original)[:300, 100:])
    assert Image.open(wider).size == (700, 450)
    assert (
        Path(zimage("generate", "--from", wider, "-i", "photo.png", "--device", "cpu").out.strip()).read_bytes()
        == Path(wider).read_bytes()
    )

    photo(208, 128).save("photo.png")
    large = zimage(*edit, "--hires", 2, "--hires-strength", 0.125).out.strip()
    assert (record_of(large)["hires_tile"], Image.open(large).size) == (128, (416, 256))
    steps = np.abs(np.diff(tiny.pixels(large), axis=1)).mean((0, 2))
    assert steps[[95, 127, 191, 223, 287, 319]].max() < 1.2 * np.delete(steps[15::16], [5, 7, 11, 13, 17, 19]).max()


def test_a_shops_spreadsheet(zimage):
    Path("sheet").mkdir()
    photo(32, 32).save("sheet/mug.png")
    rows = [
        "SKU;Prompt;File name;Photo;Price",
        "00123;a red circle;../mugs/red.jpg;mug.png;=1+1",
        "7;a blue square;CON;;4,50",
    ]
    Path("sheet/a.csv").write_text("\n".join(rows))
    generate = [*QUICK, "--prompts", "sheet/a.csv", "-o", "out"]
    assert zimage(*generate).out.split() == ["out/_mugs_red.jpg", "out/_CON.jpg"]
    assert "init_image" in record_of("out/_mugs_red.jpg")
    seed = str(record_of("out/_mugs_red.jpg")["seed"])
    with Path("out/manifest.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[:2] == [
            ["picture", "prompt", "SKU", "Price", "picture_state", "picture_seed", "picture_photo"],
            ["_mugs_red.jpg", "a red circle", "'00123", "'=1+1", "drawn", seed, str(Path("sheet/mug.png"))],
        ]
    assert zimage(*generate).out == ""
    Path("sheet/a.csv").write_text("\n".join(rows).replace("blue", "green"))
    assert zimage(*generate).out.split() == ["out/_CON.jpg"]
    assert len(list(Path("out").glob("_CON-was-*.jpg"))) == 1

    Path("out/mine.png").write_bytes(b"not ours")
    for text, message in [
        ("prompt,filename\na,mine", "would be replaced"),
        ("prompt,filename\na,x\nb,X", "also has the filename"),
        ("prompt,negativ_prompt\na,b", "very like negative_prompt"),
    ]:
        Path("sheet/a.csv").write_text(text)
        assert message in zimage(*generate).err
