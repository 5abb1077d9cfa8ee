"""The flags that several commands share, and the pipeline that they describe."""

import enum
import gc
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from zimage.cli.terminal import tell
from zimage.cuda.wake import wake_first_gpu
from zimage.request import QUANT_MODES, check_memory_options

if TYPE_CHECKING:
    import torch

    from zimage.pipeline import ZImagePipeline


class Precision(enum.StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


Mode = enum.StrEnum("Mode", QUANT_MODES)  # type: ignore[misc]

Model = Annotated[str, Option(metavar="HUB_ID|FOLDER|demo", help="Supplies every part that is not named below.")]
DiffusionModel = Annotated[
    Path | None, Option(metavar="FILE", help="The transformer, as one safetensors or GGUF file.")
]
Llm = Annotated[Path | None, Option(metavar="FILE", help="The Qwen3 text encoder, as one safetensors or GGUF file.")]
Vae = Annotated[Path | None, Option(metavar="FILE", help="The VAE, as one safetensors file.")]
Tokenizer = Annotated[Path | None, Option(metavar="FOLDER", help="A folder with Qwen3's tokenizer.json.")]
Width = Annotated[int | None, Option("--width", "-W", help="A multiple of 16, up to 8192.")]
Height = Annotated[int | None, Option("--height", "-H", help="A multiple of 16, up to 8192.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cuda, cuda:1, mps or cpu. [default: the best present]")]
Dtype = Annotated[Precision | None, Option(help="[default: what suits the device]")]
Quant = Annotated[Mode | None, Option(help="Quantise the transformer as it loads. int8 and fp8 are also faster.")]
MaxVram = Annotated[float | None, Option(metavar="GB", help="The most GPU memory to use. [default: what is free]")]


def import_engine(device: str | None) -> None:
    """The slow imports, made as quick as they can be."""
    if device in (None, "cuda", "cuda:0"):
        wake_first_gpu()
    # What importing creates lives for ever: the collector would walk it again and again, and once more at exit.
    gc.disable()
    try:
        importlib.import_module("zimage.pipeline")
    finally:
        gc.freeze()
        gc.enable()


def open_pipeline(
    model: str,
    diffusion_model: Path | None,
    llm: Path | None,
    vae: Path | None,
    tokenizer: Path | None,
    device: str | None,
    dtype: Precision | None,
    quant: Mode | None,
    max_vram: float | None,
) -> "ZImagePipeline":
    check_memory_options(quant, max_vram)
    import_engine(device)
    from zimage.devices import choose_device
    from zimage.pipeline import ZImagePipeline

    chosen = choose_device(device)  # Before any download.
    pipe = ZImagePipeline.from_files(
        diffusion_model,
        llm,
        vae,
        tokenizer=tokenizer,
        model=model,
        dtype=dtype,
        quant=quant and str(quant),
        max_vram=max_vram,
    )
    if model == "demo" and diffusion_model is None:
        tell('This is the demo model, not Z-Image. It draws one shape, such as "a blue square in the top left".')
    return placed(pipe, chosen)


def placed(pipe: "ZImagePipeline", device: "torch.device | str | None") -> "ZImagePipeline":
    """The process is ours, so its allocator is held to --max-vram too."""
    from zimage.devices import cap_memory

    pipe.place(device)
    if pipe.residence.max_vram:
        cap_memory(pipe.device, pipe.residence.max_vram)
    return pipe
