"""The flags that several commands share, and the pipeline that they describe."""

import enum
import gc
import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from zimage.cli.terminal import tell
from zimage.cuda.wake import wake_first_gpu
from zimage.errors import InputError
from zimage.request.request import DEFAULT_MODEL, QUANT_MODES, VARIANTS, check_memory_options, check_range

if TYPE_CHECKING:
    import torch

    from zimage.pipeline.pipeline import ZImagePipeline


class Precision(enum.StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


Mode = enum.StrEnum("Mode", ("none", *QUANT_MODES))  # type: ignore[misc]
Recipe = enum.StrEnum("Recipe", tuple(VARIANTS))  # type: ignore[misc]

Model = Annotated[
    str | None,
    Option(metavar="HUB_ID|FOLDER|demo", help=f"Supplies every part that is not named. [default: {DEFAULT_MODEL}]"),
]
Variant = Annotated[Recipe | None, Option(help="Whose steps, guidance and shift to use. [default: that of --model]")]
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
NoMetadata = Annotated[bool, Option("--no-metadata", help="Keep the prompt and settings out of the pictures.")]
RayAddress = Annotated[str | None, Option(metavar="HOST:PORT", help="A running Ray cluster. [default: this machine]")]


def check_workers(flag: str, count: int | None, ray_address: str | None) -> None:
    if count is not None:
        check_range(flag, count, 1, 10_000, "give the number of GPUs")
    elif ray_address:
        raise InputError(f"--ray-address is used only with {flag}; give that too")


def import_engine(device: str | None) -> None:
    """The slow imports, made as quick as they can be."""
    if device in (None, "cuda", "cuda:0"):
        wake_first_gpu()
    # What importing creates lives for ever: the collector would walk it again and again, and once more at exit.
    gc.disable()
    try:
        importlib.import_module("zimage.pipeline.pipeline")
    finally:
        gc.freeze()
        gc.enable()


@dataclass(frozen=True)
class ModelFlags:
    model: str | None = None
    diffusion_model: Path | None = None
    llm: Path | None = None
    vae: Path | None = None
    tokenizer: Path | None = None
    device: str | None = None
    dtype: str | None = None
    quant: str | None = None
    max_vram: float | None = None
    variant: str | None = None
    control_net: Path | None = None

    @property
    def mode(self) -> str | None:
        return None if self.quant in (None, "none") else str(self.quant)

    def absolute(self) -> "ModelFlags":
        """For a worker, whose current folder is another."""
        paths: dict[str, Any] = {
            key: path.expanduser().absolute() for key, path in vars(self).items() if isinstance(path, Path)
        }
        folder = Path(self.model).expanduser() if self.model not in (None, "demo") and self.model else None
        return replace(self, model=str(folder.absolute()) if folder and folder.is_dir() else self.model, **paths)


def open_pipeline(flags: ModelFlags, loras: Sequence[tuple[Path, float]] = ()) -> "ZImagePipeline":
    check_memory_options(flags.mode, flags.max_vram)
    import_engine(flags.device)
    from zimage.devices import choose_device
    from zimage.pipeline.pipeline import ZImagePipeline

    chosen = choose_device(flags.device)  # Before any download.
    pipe = ZImagePipeline.from_files(
        *(flags.diffusion_model, flags.llm, flags.vae),
        tokenizer=flags.tokenizer,
        model=flags.model or DEFAULT_MODEL,
        dtype=flags.dtype,
        quant=flags.mode,
        max_vram=flags.max_vram,
        variant=flags.variant and str(flags.variant),
        controlnet=flags.control_net,
    )
    for path, _ in loras:
        pipe.load_lora_weights(path)
    pipe.set_adapters(pipe.get_active_adapters(), [strength for _, strength in loras])
    if flags.model == "demo" and flags.diffusion_model is None:
        tell('This is the demo model, not Z-Image. It draws one shape, such as "a blue square in the top left".')
    return placed(pipe, chosen)


def placed(pipe: "ZImagePipeline", device: "torch.device | str | None") -> "ZImagePipeline":
    """The process is ours, so its allocator is held to --max-vram too."""
    from zimage.devices import cap_memory

    pipe.place(device)
    if pipe.residence.max_vram:
        cap_memory(pipe.device, pipe.residence.max_vram)
    return pipe
