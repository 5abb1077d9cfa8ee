"""Which model draws, from which files, and on what."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from zimage.files import home_expanded
from zimage.request.folders import SUBFOLDERS, NamedFiles, models_folder_of
from zimage.request.kinds import Choice, File, Kind, Number, Text
from zimage.request.settings import Declared, setting

DEFAULT_MODEL = "Tongyi-MAI/Z-Image-Turbo"
BASE_MODEL = "Tongyi-MAI/Z-Image"
DEFAULT_SIZE = 1024
QUANT_MODES = ("int8", "fp8", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
# These say where and how a model runs. `Placement` resolves each, under the same name.
PLACEMENT_SETTINGS = ("device", "dtype", "activations", "quant", "attention")


class Defaults(NamedTuple):
    """The settings that a model was trained for."""

    steps: int
    guidance: float
    shift: float
    sampler: str = "euler"
    scheduler: str = "even"


VARIANTS = {
    "turbo": Defaults(8, 0.0, 3.0),
    "base": Defaults(50, 4.0, 6.0),
    "twinflow": Defaults(4, 0.0, 1.0, "twinflow", "twinflow"),
}


class ModelName(Kind):
    metavar = "HUB_ID|FOLDER|demo"
    is_plain = False

    def check(self, name: str, value: Any) -> Any:
        if isinstance(value, str | Path):
            File().check(name, value)
        return value

    def to_json(self, value: str | Path) -> str:
        folder = home_expanded(value)
        return str(folder.absolute() if value != "demo" and folder.is_dir() else value)


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Declared):
    model: str | Path | None = setting(
        ModelName(), f"Supplies every part that is not named. [default: {DEFAULT_MODEL}]"
    )
    variant: str | None = setting(
        Choice.of(VARIANTS), "Whose steps, guidance and schedule to use. [default: that of the model]"
    )
    diffusion_model: Path | None = setting(File(), "The transformer, as one safetensors or GGUF file.")
    llm: Path | None = setting(File(), "The Qwen3 text encoder, as one safetensors or GGUF file.")
    vae: Path | None = setting(File(), "The VAE, as one safetensors file.")
    tokenizer: Path | None = setting(File("FOLDER"), "A folder with Qwen3's tokenizer.json.")
    control_net: Path | None = setting(File(), "A ControlNet Union model.", argument="controlnet")
    models_dir: Path | None = setting(
        File("FOLDER"), "Another tool's models folder, or extra_model_paths.yaml. Its files can then be given by name."
    )
    device: str | None = setting(Text("NAME"), "cuda, cuda:1, mps or cpu. [default: the best present]")
    dtype: str | None = setting(Choice.of(("float32", "bfloat16", "float16")), "[default: what suits the device]")
    activations: str | None = setting(
        Choice.of(("auto", "float32")),
        "With float16 weights, float32 is slower but cannot overflow. [default: auto, which turns to it if need be]",
    )
    quant: str | None = setting(
        Choice.of(("none", *QUANT_MODES)), "Quantise the transformer as it loads. int8 and fp8 are also faster."
    )
    attention: str | None = setting(
        Choice.of(("exact", "int8")), "int8 is faster, above all for large pictures, but less exact. [default: exact]"
    )
    max_vram: float | None = setting(
        Number(0.001, 100_000, "leave it out to use what is free", "GIB"),
        "The most GPU memory to use. [default: what is free]",
    )
    hub_options: Mapping[str, Any] = field(default_factory=dict)
    """huggingface_hub's `revision`, `cache_dir`, `token` and `local_files_only`."""
    modules: Mapping[str, Any] = field(default_factory=dict)
    """Live torch modules of diffusers or transformers, by the settings whose files they replace."""

    def located(self) -> Self:
        """Returns the spec with a file of the models folder for each name that is no path."""
        if self.models_dir is None:
            return self
        folder = models_folder_of(self.models_dir)
        found: dict[str, Any] = {
            name: NamedFiles.within(folder, name).find(str(path))
            for name, path in self.given().items()
            if name in SUBFOLDERS and not os.path.exists(path)
        }
        return replace(self, models_dir=folder, **found)

    @property
    def quant_mode(self) -> str | None:
        return None if self.quant == "none" else self.quant
