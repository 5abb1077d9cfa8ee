"""Each feature from Python, from a warm command and from the server, at sizes and a rank that nothing was tuned to."""

import contextlib
import itertools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from engine import ROUNDS, seconds
from hosts import INT8
from large_pictures import photo
from loras import write_lora
from PIL import Image
from quantized import medians
from startup import ROOT, run

from zimage import ZImagePipeline

RANK = 48
MODEL_FLAGS = [f"--{name}={value}" for name, value in INT8.items()]
PORTRAIT = {"width": 832, "height": 1216}
# Each job's settings have the flags' names. Every round has a LoRA of its own, which comes in at "lora_strength".
JOBS: dict[str, dict] = {
    "small": {"width": 640, "height": 384},
    "portrait": PORTRAIT,
    "unseen_lora": PORTRAIT | {"lora_strength": 1.0},
    "new_strength": PORTRAIT | {"lora_strength": 0.7},
    "no_lora_again": PORTRAIT,
    "nag": PORTRAIT | {"nag": 2, "negative_prompt": "blurry"},
    "hires": PORTRAIT | {"hires": 1.5},
    "enlarged": {"image": "small.jpg", "hires": 2.5},
    "only_masked": {"image": "large.jpg", "mask": "mask.png", "only_masked": True},
}
PICTURES = ("image", "mask")


def write_pictures(folder: Path) -> None:
    photo((800, 608)).save(folder / "small.jpg")
    photo((3000, 2000)).save(folder / "large.jpg")
    mask = Image.new("L", (3000, 2000))
    mask.paste(255, (700, 500, 1900, 1400))
    mask.save(folder / "mask.png")


def from_python(pipe: ZImagePipeline, folder: Path, lora: Path, settings: dict) -> None:
    """It ends with the pixels. The other two also encode a PNG."""
    if strength := settings.pop("lora_strength", None):
        if not pipe.get_active_adapters():
            pipe.load_lora_weights(lora, adapter_name="style")
        pipe.set_adapters(["style"], [strength])
    else:
        pipe.unload_lora_weights()
    for name, argument in zip(PICTURES, ("image", "mask_image"), strict=True):
        if name in settings:
            settings[argument] = Image.open(folder / settings.pop(name))
    pipe(**settings)


def from_command(model: Path, folder: Path, lora: Path, settings: dict) -> None:
    flags = ["--model", model, *MODEL_FLAGS, "--keep-warm", 2, "-o", folder / "drawn.png"]
    if strength := settings.pop("lora_strength", None):
        flags += ["--lora", f"{lora}:{strength}"]
    for name, flag in zip(PICTURES, ("--init-img", "--mask"), strict=True):
        if name in settings:
            flags += [flag, folder / settings.pop(name)]
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        flags.append(flag if value is True else f"{flag}={value}")
    run("-m", "zimage", "generate", *flags)


def from_server(client: httpx.Client, folder: Path, lora: Path, settings: dict) -> None:
    if strength := settings.pop("lora_strength", None):
        settings["loras"] = [{"name": lora.stem, "strength": strength}]
    if files := {name: (folder / settings.pop(name)).read_bytes() for name in PICTURES if name in settings}:
        reply = client.post("/v1/images/edits", data=settings, files=files)
    else:
        reply = client.post("/v1/images/generations", json=settings)
    assert reply.is_success, reply.text


@contextlib.contextmanager
def server(model: Path, folder: Path) -> Iterator[httpx.Client]:
    flags = ["--model", model, *MODEL_FLAGS, "--port=0", "--lora-dir", folder, "--gallery", folder / "gallery"]
    log = folder / "server.log"
    with log.open("w") as stream:
        process = subprocess.Popen([sys.executable, "-m", "zimage", "serve", *flags], cwd=ROOT, stderr=stream)
    try:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        with httpx.Client(base_url=address[0], timeout=300, trust_env=False) as client:
            yield client
    finally:
        process.terminate()
        process.wait()


def measure(checkpoint: Path) -> dict:
    model, count = checkpoint.absolute() / "hub", itertools.count()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=checkpoint.absolute())))
        write_pictures(folder)
        pipe = ZImagePipeline.from_pretrained(model, **INT8)
        pipe.set_progress_bar_config(disable=True)
        transformer = pipe.engine._model.checkpoint.transformer
        loras = [write_lora(folder / f"{index}.safetensors", transformer, RANK) for index in range(1 + ROUNDS)]
        stack.callback(run, "-m", "zimage", "stop")
        interfaces = {
            "python": (from_python, pipe),
            "command": (from_command, model),
            "server": (from_server, stack.enter_context(server(model, folder))),
        }

        def timed(interface: str, lora: Path, settings: dict) -> float:
            draw, target = interfaces[interface]
            return seconds(lambda: draw(target, folder, lora, settings | {"prompt": f"a lovely cat {next(count)}"}))

        rounds: dict[str, list] = {interface: [] for interface in interfaces}
        for lora, interface in itertools.product(loras, interfaces):
            rounds[interface].append({job: timed(interface, lora, settings) for job, settings in JOBS.items()})
    return {interface: medians(own[1:]) for interface, own in rounds.items()}
