"""Files are found by name in the folders of ComfyUI, Stability Matrix, Forge and SwarmUI."""

from pathlib import Path

import pytest

from zimage.errors import InputError
from zimage.request.folders import NamedFiles
from zimage.request.model import ModelSpec

NAMES = {"diffusion_model": "turbo", "llm": "qwen", "vae": "ae"}


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def found(models_dir):
    spec = ModelSpec(models_dir=models_dir, **NAMES).located()
    return [spec.diffusion_model, spec.llm, spec.vae, NamedFiles.within(spec.models_dir, "loras").find("film")]


@pytest.mark.parametrize(
    ("models", "subfolders"),
    [
        ("Models", ["DiffusionModels", "TextEncoders", "VAE", "Lora"]),
        ("models", ["Stable-diffusion", "text_encoder", "VAE", "Lora"]),
        ("Models", ["diffusion_models", "clip", "VAE", "Lora"]),
    ],
    ids=["Stability Matrix", "Forge", "SwarmUI"],
)
def test_each_tools_folders(tmp_path, models, subfolders):
    names = zip(subfolders, [*NAMES.values(), "film"], strict=True)
    files = [touch(tmp_path / models / folder / f"{name}.safetensors") for folder, name in names]
    for given in (tmp_path, tmp_path / models):
        assert all(map(Path.samefile, found(given), files))


def test_extra_model_paths(tmp_path, monkeypatch, zimage):
    comfyui, disk = tmp_path / "ComfyUI", tmp_path / "disk"
    monkeypatch.setenv("DISK", str(disk))
    files = [disk / "b/turbo.gguf", comfyui / "near/qwen.gguf", comfyui / "models/vae/ae.sft", disk / "l/film.sft"]
    hidden = [comfyui / "models/loras/film.sft", comfyui / "near/ae.sft"]
    for file in (*files, *hidden):
        touch(file)
    paths_file = comfyui / "extra_model_paths.yaml"
    paths_file.write_text(
        "central:\n  base_path: $DISK\n  is_default: true\n  loras: l\n  unet: |\n    a\n    b\n"
        "unused:\nrelative:\n  clip: near\n  vae: near\n"
    )
    for given in (comfyui, comfyui / "models", paths_file):
        assert found(given) == files
    assert NamedFiles.within(paths_file, "vae").find("ae.sft") == files[2]
    assert "GiB  turbo" in zimage("models", "--models-dir", paths_file).out


@pytest.mark.parametrize(
    ("text", "message"),
    [("a:\n  b: [", "line 2: it is not YAML"), ("- a", "sections of folders"), ("a:\n  vae: [x]", "vae of 'a'")],
)
def test_a_mistake_in_extra_model_paths_is_named(tmp_path, text, message):
    (tmp_path / "paths.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        ModelSpec(models_dir=tmp_path / "paths.yaml", vae="ae").located()


def test_a_file_that_is_linked_twice_is_one_file(tmp_path):
    file = touch(tmp_path / "Lora/film.sft")
    (tmp_path / "loras").mkdir()
    (tmp_path / "loras/linked").symlink_to(tmp_path / "Lora")
    (tmp_path / "LyCORIS").mkdir()
    (tmp_path / "LyCORIS/again").symlink_to(tmp_path / "Lora")
    assert NamedFiles.within(tmp_path, "loras").find("film.sft").samefile(file)
