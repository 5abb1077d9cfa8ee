"""The names of a server's LoRAs."""

import os

from zimage.serve.lora_folder import LoraFolder


def test_the_folder_is_walked_once_for_any_number_of_names(tmp_path, monkeypatch):
    for name in ("styles/ink", "a/film", "b/film"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.safetensors").touch()
    walks, walk = [], os.walk
    monkeypatch.setattr(os, "walk", lambda *arguments, **options: walks.append(1) or walk(*arguments, **options))
    name_of = LoraFolder((tmp_path,)).namer()
    assert walks == []
    recorded = ["ink.safetensors", "old\\ink.safetensors", "film.safetensors", "gone.safetensors"]
    assert list(map(name_of, recorded)) == ["styles/ink", "styles/ink", "film.safetensors", "gone.safetensors"]
    assert walks == [1]
