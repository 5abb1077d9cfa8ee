"""Whole workflows through ComfyUI's server, with its defaults, on cards of two sizes.

Another process holds the rest of the card. Each time is the server's own, from a workflow's start to its saved picture.
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from engine import ROUNDS
from hosts import RIVALS, write_int8_file, write_loras

from scripts.comfyui_server import Server, Workflow, serving
from zimage.devices import GIB

CARDS_IN_GIB = 8, 24
IN_THE_SERVER = "comfyui", "comfyui_int8_ck_attention", "node", "node_int8"


@dataclass(frozen=True)
class Picture:
    node: dict | None = None
    int8_file: bool = False
    prompt: str = "a lovely cat"
    seed: int = 0
    side: int = 1024
    lora: str | None = None
    strength: float = 1

    def workflow(self) -> Workflow:
        """It is the node's template, with a LoRA loader if one is asked for."""
        workflow = Workflow()
        add = workflow.add
        file = f"z_image_turbo_{'int8' if self.int8_file else 'bf16'}.safetensors"
        model = add("UNETLoader", unet_name=file, weight_dtype="default")
        if self.lora:
            model = add("LoraLoaderModelOnly", model=model, lora_name=self.lora, strength_model=self.strength)
        if self.node:
            model = add("ZImageAccelerate", model=model, **self.node)
        clip = add("CLIPLoader", clip_name="qwen_3_4b.safetensors", type="lumina2")
        text = add("CLIPTextEncode", clip=clip, text=self.prompt)
        empty = add("EmptySD3LatentImage", width=self.side, height=self.side, batch_size=1)
        settings = {"seed": self.seed, "steps": 8, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
        inputs = {"positive": text, "negative": add("ConditioningZeroOut", conditioning=text), "latent_image": empty}
        latent = add("KSampler", model=model, denoise=1, **settings, **inputs)
        picture = add("VAEDecode", samples=latent, vae=add("VAELoader", vae_name="ae.sft"))
        add("SaveImage", images=picture, filename_prefix="picture")
        return workflow


def seconds(server: Server, picture: Picture) -> float:
    events = dict(server.run(picture.workflow())["status"]["messages"])
    return (events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]) / 1000


@contextlib.contextmanager
def serving_models(folder: Path, *flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch)
        (base / "models").mkdir()
        for kind in ("diffusion_models", "text_encoders", "vae", "loras"):
            (base / "models" / kind).symlink_to(folder)
        with serving(base, *flags) as server:
            yield server


def measure_one(name: str, folder: Path, lora: Path) -> dict[str, float]:
    _, options = RIVALS[name]
    plain = Picture(options.get("node"), options.get("int8_file", False))
    seeds = itertools.count(1)
    styled = replace(plain, lora=lora.name)
    # The first picture of each kind only fills the caches.
    kinds = {
        "new_seed": (replace(plain, seed=seed) for seed in seeds),
        "small": (replace(plain, seed=seed, side=512) for seed in seeds),
        "new_prompt": (replace(plain, prompt=f"a lovely cat {seed}") for seed in seeds),
        "new_strength": (replace(styled, strength=1 - seed / 100) for seed in seeds),
    }
    result = {}
    with serving_models(folder, *options.get("flags", ())) as server:
        for kind, pictures in kinds.items():
            _, *times = (seconds(server, picture) for picture in itertools.islice(pictures, 1 + ROUNDS))
            result[kind] = statistics.median(times)
        if "zimage cannot run" in server.log or "kernels are off" in server.log:
            raise SystemExit(f"the node did not run on its kernels:\n{server.log}")
    print(name, result, file=sys.stderr, flush=True)
    return result


@contextlib.contextmanager
def card_of(gib: int) -> Iterator[None]:
    torch.cuda.empty_cache()
    _held = torch.empty(torch.cuda.mem_get_info()[0] - gib * GIB, dtype=torch.uint8, device="cuda")
    yield


def measure(folder: Path) -> dict:
    folder = folder.absolute()
    write_int8_file(folder)
    [lora] = write_loras(folder, 1)
    results = {}
    for gib in CARDS_IN_GIB:
        with card_of(gib):
            results[str(gib)] = {name: measure_one(name, folder, lora) for name in IN_THE_SERVER}
    return results
