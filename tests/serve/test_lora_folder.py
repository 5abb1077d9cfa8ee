"""The names and trigger words of a server's LoRAs."""

import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from zimage.serve.lora_folder import LoraFolder
from zimage.serve.trigger_words import trigger_words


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


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"modelspec.trigger_phrase": " ink wash "}, "ink wash"),
        ({"ss_tag_frequency": '{"1_ohwx": {"ohwx": 1}}'}, "ohwx"),
        ({"ss_tag_frequency": '{"photos": {"a cat": 9, "indoors": 2}}'}, ""),
        ({"ss_tag_frequency": "[1"}, ""),
        ({"modelspec.trigger_phrase": "x" * 1000}, ""),
        (None, ""),
    ],
)
def test_trigger_words(tmp_path, metadata, words):
    save_file({"a": np.zeros(1)}, file := tmp_path / "a.safetensors", metadata)
    assert trigger_words(file) == words
    file.write_text("<html>")
    assert trigger_words(file) == ""
