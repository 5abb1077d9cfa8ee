"""One rival of hosts.py, in a process of its own. Each imports only what its users would."""

import contextlib
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from PIL import Image

TIMED_STEPS = {1024: 20, 512: 40}
WARM_UP_STEPS = 5
OnStep = Callable[[], object]


class ZImage:
    def __init__(self, folder: Path, **options: str) -> None:
        from zimage import ZImagePipeline

        self.pipe = ZImagePipeline.from_pretrained(folder / "hub", dtype=torch.bfloat16, **options)

    def draw(self, prompt: str, side: int, steps: int, on_step: OnStep) -> Image.Image:
        from zimage.engine import Observer
        from zimage.request.request import Request

        observer = Observer()
        observer.step = lambda _: on_step()
        return self.pipe.engine.generate(
            Request(prompt=prompt, width=side, height=side, steps=steps), observer
        ).to_pil()


class Diffusers:
    def __init__(self, folder: Path, compiled: bool = False, accelerate: dict | None = None) -> None:
        import diffusers

        self.pipe = diffusers.ZImagePipeline.from_pretrained(folder / "hub", dtype=torch.bfloat16)
        if accelerate:
            import zimage

            zimage.accelerate(self.pipe, **accelerate)
        self.pipe.to("cuda").set_progress_bar_config(disable=True)
        if compiled:
            self.pipe.transformer.compile_repeated_blocks(dynamic=False)

    def draw(self, prompt: str, side: int, steps: int, on_step: OnStep) -> Image.Image:
        callback = {"callback_on_step_end": lambda *_: on_step() or {}}
        return self.pipe(prompt, side, side, steps, guidance_scale=0.0, **callback).images[0]

    def load_lora(self, path: Path) -> None:
        self.pipe.unload_lora_weights()
        self.pipe.load_lora_weights(path.parent, weight_name=path.name, adapter_name="style")

    def set_strength(self, strength: float) -> None:
        self.pipe.set_adapters(["style"], [strength])


class ComfyUI:
    def __init__(
        self, folder: Path, flags: tuple[str, ...] = (), int8_file: bool = False, node: dict | None = None
    ) -> None:
        sys.path.insert(0, os.environ["COMFYUI_FOLDER"])
        sys.argv[1:] = flags
        import comfy.options

        comfy.options.enable_args_parsing()
        import comfy.sample
        import comfy.sd
        import comfy.utils

        self.comfy = comfy
        name = f"z_image_turbo_{'int8' if int8_file else 'bf16'}.safetensors"
        self.model = comfy.sd.load_diffusion_model(str(folder / name))
        self.clip = comfy.sd.load_clip([str(folder / "qwen_3_4b.safetensors")], clip_type=comfy.sd.CLIPType.LUMINA2)
        self.vae = comfy.sd.VAE(comfy.utils.load_torch_file(str(folder / "ae.sft")))
        if node:
            from zimage.hosts.comfyui.node import Accelerate

            [self.model] = Accelerate().accelerate(self.model, **node)
        self.plain_model = self.model

    def load_lora(self, path: Path) -> None:
        self.lora = self.comfy.utils.load_torch_file(str(path), safe_load=True)
        self.set_strength(1)

    def set_strength(self, strength: float) -> None:
        self.model, _ = self.comfy.sd.load_lora_for_models(self.plain_model, None, self.lora, strength, 0)

    @torch.inference_mode()
    def draw(self, prompt: str, side: int, steps: int, on_step: OnStep) -> Image.Image:
        text = self.clip.encode_from_tokens_scheduled(self.clip.tokenize(prompt))
        empty = torch.zeros(1, 16, side // 8, side // 8)
        inputs = self.comfy.sample.prepare_noise(empty, 42), steps, 1.0, "euler", "simple", text, text, empty
        latent = self.comfy.sample.sample(self.model, *inputs, callback=lambda *_: on_step(), disable_pbar=True)
        [picture] = self.vae.decode(latent)
        return Image.fromarray((255 * picture).clamp(0, 255).byte().cpu().numpy())


def step_seconds(rival: ZImage | Diffusers | ComfyUI, side: int) -> float:
    marks = []

    def mark() -> None:
        marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))

    rival.draw("a lovely cat", side, TIMED_STEPS[side], mark)
    return statistics.fmean(a.elapsed_time(b) / 1000 for a, b in itertools.pairwise(marks[WARM_UP_STEPS:]))


def picture_seconds(rival: ZImage | Diffusers | ComfyUI, prompt: str) -> float:
    start = time.perf_counter()
    rival.draw(prompt, 1024, 8, lambda: None)
    return time.perf_counter() - start


def lora_seconds(rival: Diffusers | ComfyUI, files: list[Path]) -> dict[str, float]:
    """Each time is of a change and the picture after it. The first file only fills the caches."""
    count = itertools.count(100)

    def timed(change: Callable[[Any], None], value: object) -> float:
        start = time.perf_counter()
        change(value)
        changing = time.perf_counter() - start
        return changing + picture_seconds(rival, f"a lovely cat {next(count)}")

    times = [(timed(rival.load_lora, file), timed(rival.set_strength, 0.8)) for file in files]
    unseen, new_strength = map(statistics.median, zip(*times[1:], strict=True))
    return {"unseen_lora": unseen, "new_strength": new_strength}


def main(kind: str, options: str, folder: str, picture: str, *loras: str) -> None:
    chosen = json.loads(options)
    with contextlib.ExitStack() as imitation:
        if sm := chosen.pop("as_sm", None):
            from zimage.cuda.card import imitating

            imitation.enter_context(imitating(sm))
        rival = globals()[kind](Path(folder), **chosen)
        rival.draw("a lovely cat", 1024, 8, lambda: None).save(picture, compress_level=1)
        result = {"1024": step_seconds(rival, 1024)}
        result["picture"] = statistics.median(picture_seconds(rival, f"a lovely cat {n}") for n in range(3))
        result["peak_memory_bytes"] = torch.cuda.max_memory_reserved()
        result["512"] = step_seconds(rival, 512)
        print(json.dumps(result | (lora_seconds(rival, list(map(Path, loras))) if loras else {})))


if __name__ == "__main__":
    main(*sys.argv[1:])
