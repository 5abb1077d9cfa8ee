"""The command line, as a user types it."""

import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image, PngImagePlugin
from tiny import ROOT

from zimage import devices, files
from zimage.checkpoint.reader import Reader


@pytest.fixture
def generate(zimage, folder):
    small = ["-W", 48, "-H", 32, "--steps", 2, "--device", "cpu"]
    return lambda *arguments: zimage("generate", "-p", "a cat", "--model", folder, *small, *arguments)


def test_the_picture_is_the_pipelines(generate, pipe):
    result = generate("--seed", 0, "-o", "cat.png")
    assert (result.code, result.out, result.files) == (0, "cat.png\n", ["cat.png"])
    expected = tiny.paint(pipe, "a cat", width=48, height=32, num_inference_steps=2, output_type="pil")[0]
    assert np.array_equal(Image.open("cat.png"), expected)


def test_the_printed_seed_draws_the_picture_again_and_nothing_is_overwritten(generate):
    seed = re.search(r"seed (\d+)", generate().err)[1]
    names = generate("--seed", seed).files
    assert names == [f"zimage-{seed}-2.png", f"zimage-{seed}.png"]
    assert Path(names[0]).read_bytes() == Path(names[1]).read_bytes()


def test_a_batch_takes_consecutive_seeds(generate):
    assert generate("--seed", 7, "--batch-count", 2, "-o", "cat.png").out.split() == ["cat-7.png", "cat-8.png"]
    generate("--seed", 8, "-o", "solo.png")
    assert Path("cat-8.png").read_bytes() == Path("solo.png").read_bytes()


@pytest.mark.parametrize(("name", "kind"), [("a.JPG", "JPEG"), ("猫 b.webp", "WEBP"), (".", "PNG")])
def test_the_ending_chooses_the_format(generate, name, kind):
    assert Image.open(generate("-o", name).out.strip()).format == kind


def test_a_choice_may_be_typed_in_capitals(generate, zimage):
    assert generate("--format", "JPG").out.endswith(".jpg\n")
    assert zimage("convert", "--model", "demo", "--quant", "Q8_0", "-o", "a.gguf", "--device", "cpu").out == "a.gguf\n"


@pytest.mark.parametrize("before", [[], ["ops"], ["inspect", "a.png"], ["generate"], ["generate", "--format"]])
@pytest.mark.parametrize("dashes", ["", "--"])
def test_a_usage_error_shows_control_characters(zimage, before, dashes):
    result = zimage(*before, f"{dashes}\x1b]0;title\x07")
    assert result.code == 2
    assert ("\x1b" in result.err, r"\x1b]0;title\x07" in result.err) == (False, True)


def test_ctrl_c_has_the_shells_exit_status(generate, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Reader, "read", interrupt)
    result = generate()
    assert (result.code, result.files) == (130, [])


def test_a_failed_write_keeps_the_old_picture(generate, monkeypatch):
    def fsync(descriptor):
        if files.os.fstat(descriptor).st_size:
            raise OSError(28, "No space left on device")

    Path("cat.png").write_bytes(b"old")
    monkeypatch.setattr(files.os, "fsync", fsync)
    result = generate("-o", "cat.png")
    assert (result.code, result.files, Path("cat.png").read_bytes()) == (2, ["cat.png"], b"old")
    assert "No space left" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-W", 0, "-H", 0], "width 0 .* try 16 .*, and --height 0"),
        (["-W", 8208], "past the limit of 8192"),
        (["--steps", 0], "steps 0 is not from 1 to 1000"),
        (["--seed", -2], "--seed -2"),
        (["--seed", 2**63, "--batch-count", 2], "the last seed"),
        (["--batch-count", 0], "--batch-count 0"),
        (["-o", "absent/cat.png"], "absent/cat.png: the folder does not exist"),
        (["-o", "x" * 300 + ".png"], "cannot write"),
        (["-o", "cat.txt"], "end it in .png"),
        (["--dtype", "int8"], "float32"),
        (["--device", "gpu"], "'gpu'.*try cuda"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--model", "./absent"], "./absent is not a folder"),
        (["--model", __file__], "is a file.*--diffusion-model"),
        (["--vae", "\x1b[2Jname"], r"\\x1b\[2Jname"),
    ],
)
def test_bad_input_is_refused_before_loading(generate, monkeypatch, arguments, message):
    monkeypatch.setattr(Reader, "read", lambda *_: pytest.fail("weights were read"))
    result = generate(*arguments)
    assert result.code
    assert result.files == []
    assert re.search(message, result.err), result.err


def test_cuda_without_a_gpu(generate, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--device cpu" in generate("--device", "cuda").err


@pytest.mark.parametrize(
    ("room", "message"),
    [(1 << 20, "the model in .* needs"), (1 << 30, "16 megapixels needs"), (3 << 30, "decoding 16 megapixels")],
)
def test_too_little_memory(generate, monkeypatch, room, message):
    monkeypatch.setattr(devices, "capacity", lambda _: room)
    result = generate("-W", 4096, "-H", 4096)
    assert (result.code, result.files) == (4, [])
    assert re.search(message, result.err)


def test_bench_json(zimage, folder):
    result = json.loads(zimage("bench", "--model", folder, "-W", 32, "-H", 16, "--device", "cpu", "--json").out)
    assert len(result["step_seconds"]) == 40
    assert result["it_per_s"] == pytest.approx(1 / statistics.fmean(result["step_seconds"][5:]))
    assert (result["width"], result["height"], result["fused"], result["random_weights"]) == (32, 16, False, False)
    assert min(result["image_seconds"], result["peak_memory_bytes"]) > 0
    assert result["versions"]["torch"] == torch.__version__


def test_bench_table_and_profile(zimage, folder):
    bench = ["bench", "--model", folder, "-W", 16, "-H", 16, "--device", "cpu", "--steps", 6]
    assert re.search(r"16x16 +- +- +\d.*\n.*not an NVIDIA or AMD GPU", zimage(*bench).out)
    assert re.search(r"8 steps +[\d.]+ +[\d.]+%", zimage(*bench, "--profile").out)
    assert "no model files" in zimage(*bench, "--random-weights").err


def test_info_says_why(zimage):
    assert re.search(
        r"swiglu_gemm +PyTorch reference: cpu is not an NVIDIA or AMD GPU", zimage("info", "--device", "cpu").out
    )


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "zimage", *map(str, arguments)]
    log = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stderr
    return set(re.findall(r"\| +([\w.]+)$", log, re.MULTILINE))


@pytest.mark.parametrize(
    "arguments", [["--help"], ["generate", "-p", "a cat", "-W", 9000], ["-p", "a cat", "--model", "demo", "--dry-run"]]
)
def test_help_bad_flags_and_a_dry_run_do_not_wait_for_torch(arguments):
    modules = imported_by(*arguments)
    assert "typer" in modules
    assert modules.isdisjoint({"torch", "numpy"})


def test_a_picture_imports_no_slow_library(folder, tmp_path):
    modules = imported_by("generate", "-p", "a cat", "--model", folder, "-W", 16, "-H", 16, "-o", tmp_path / "a.png")
    assert (tmp_path / "a.png").exists()
    assert modules.isdisjoint({"transformers", "diffusers", "huggingface_hub", "torch._dynamo", "sympy", "rich"})
    assert modules.isdisjoint({"openpyxl", "zimage.batch.prompt_files", "zimage.request.wildcards"})


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("gen", ["generate"]), ("generate --hires-str", ["--hires-strength"]), ("generate --quant q4", ["q4_1", "q4_0"])],
)
def test_the_shell_completes_commands_flags_and_choices(zimage, monkeypatch, typed, offered):
    monkeypatch.setenv("_ZIMAGE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"zimage {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert zimage().out.split() == offered


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode names")
def test_a_name_that_is_not_utf_8_passes_the_parser(generate, zimage):
    name = os.fsdecode(b"caf\xe9.png")
    assert generate("-o", name).files == [name]
    assert generate("-i", name).code == zimage("inspect", name).code == 0


def test_inspect_says_what_else_a_picture_carries(zimage):
    (exif := Image.Exif())[0x8825] = {1: "N"}
    Image.new("RGB", (8, 8)).save("a.jpg", exif=exif)
    (chunks := PngImagePlugin.PngInfo()).add_text("prompt", "{}")
    Image.new("RGB", (8, 8)).save("a.png", pnginfo=chunks)
    assert zimage("inspect", "a.jpg").out.endswith("also has  a GPS position\n")
    assert zimage("inspect", "a.png").out.endswith("also has  a ComfyUI workflow\n")


def test_a_gpu_that_torch_cannot_use_is_reported_before_the_model_is_looked_for(zimage, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("zimage.engine.advice.driver_cuda_version", lambda: (12, 4))
    monkeypatch.setattr("zimage.notices._told", set())
    first, second = zimage("generate", "-p", "a cat", "--model", "absent").err.splitlines()
    assert ("runs CUDA up to 12.4" in first, second.startswith("error")) == (True, True)
