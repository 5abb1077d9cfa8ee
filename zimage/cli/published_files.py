"""The default model's files in the user's models folder, which spare them its download."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from zimage.notices import tell_once
from zimage.request.folders import NamedFiles, models_folder_of
from zimage.request.model import DEFAULT_MODEL, ModelSpec

# Each part's name in ComfyUI's release, and its folder on the hub.
PUBLISHED = {
    "diffusion_model": ("z_image_turbo_bf16.safetensors", "transformer"),
    "llm": ("qwen_3_4b.safetensors", "text_encoder"),
    "vae": ("ae.safetensors", "vae"),
}


def with_published_files(spec: ModelSpec) -> ModelSpec:
    """A part that has been downloaded stays in use: with other files, a batch would be drawn all over again."""
    assert spec.models_dir
    models = models_folder_of(spec.models_dir)
    found: dict[str, Any] = {}
    for setting, (name, hub_folder) in PUBLISHED.items():
        file = None if getattr(spec, setting) else NamedFiles.within(models, setting).search(name)
        if file and not _is_downloaded(hub_folder):
            found[setting] = file
    if found:
        tell_once(f"Using {', '.join(file.name for file in found.values())} from {models}, in the place of a download.")
    return replace(spec, **found)


def _is_downloaded(folder: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    # The VAE's weights are fetched last, so a download that was cut short lacks them.
    vae = try_to_load_from_cache(DEFAULT_MODEL, "vae/diffusion_pytorch_model.safetensors")
    return isinstance(vae, str) and any(Path(vae).parent.parent.glob(f"{folder}/*.safetensors"))
