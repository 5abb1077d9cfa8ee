"""Whatever a file holds, our readers give a result or a ZImageError, and what we write reads back."""

import contextlib
import csv
import json
import struct

import gguf
import numpy as np
import pytest
import tiny
import torch
from comfyui_graphs import TWO_PASSES, graph, picture
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from zimage import ZImageError
from zimage.batch.prompt_files import read_prompts
from zimage.checkpoint.containers.headers import read_header
from zimage.checkpoint.lora.reading import from_tensors
from zimage.cli import defaults
from zimage.cli.from_picture import Flags, from_picture
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import MODEL_KEYS, info_entries, read_metadata, request_of
from zimage.request.dialects import FIELDS
from zimage.request.model import ModelSpec
from zimage.request.request import Request

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "sha256", "strength"]), inner),
    max_leaves=6,
)
EDITS = st.lists(st.tuples(st.integers(0, 250), st.binary(max_size=8), st.integers(0, 8)), max_size=4)
PROMPTS = (
    st.text(st.characters(exclude_categories=["Cs", "Cc", "Zs", "Zl", "Zp"], include_characters=' ,;"\n'), min_size=1)
    .map(str.strip)
    .filter(bool)
)
RECORD = {"version": 2, "prompt": "a", "negative_prompt": "", "width": 16, "height": 16, "steps": 2, "seed": 1}
RECORD |= {"guidance": 0.0, "model": "demo"}


def edited(data, edits):
    for at, new, length in edits:
        data = data[:at] + new + data[at + length :]
    return data


def write_gguf(path, tensors, metadata):
    """`tensors` has arrays of FP32 or, as bytes, of Q8_0 blocks."""
    writer = gguf.GGUFWriter(path, "")
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, data in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.Q8_0 if data.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("container", ["gguf", "safetensors"])
@seeded
@given(EDITS)
def test_any_header(tmp_path, container, edits):
    path = tmp_path / "file"
    if container == "gguf":
        tensors = {"a": np.zeros((2, 34), np.uint8), "b": np.zeros(8, np.float32)}
        data = write_gguf(path, tensors, {"k": "v", "n": 2}).read_bytes()
    else:
        data = tiny.save(path, {"a": torch.ones(2, 3), "b": torch.ones(4).half()}).read_bytes()
    path.write_bytes(data := edited(data, edits))
    with contextlib.suppress(ZImageError):
        assert all(0 <= each.start <= each.end <= len(data) for each in read_header(path).tensors.values())


@seeded
@given(
    st.dictionaries(
        st.text(min_size=1, max_size=9), st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple), max_size=4
    ),
    st.text(),
)
def test_a_gguf_header_reads_back(tmp_path, shapes, text):
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    read = read_header(write_gguf(tmp_path / "file", tensors, {"key": text}))
    assert ({name: each.shape for name, each in read.tensors.items()}, read.metadata["key"]) == (shapes, text)


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".json", ".jsonl"])
@seeded
@given(st.lists(st.dictionaries(st.sampled_from(sorted(FIELDS)), VALUES, max_size=3), max_size=2), EDITS)
def test_any_file_of_prompts(tmp_path, suffix, rows, edits):
    rows = [{"prompt": "a cat"} | row for row in rows]
    texts = {".json": json.dumps(rows), ".jsonl": "\n".join(map(json.dumps, rows))}
    table = "".join(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n" for row in rows)
    (path := tmp_path / f"a{suffix}").write_bytes(edited(texts.get(suffix, table).encode(), edits))
    with contextlib.suppress(ZImageError):
        assert all(row.request.prompt for _, row in read_prompts(path, Request()))


@seeded
@given(st.lists(PROMPTS, min_size=1, max_size=3), st.sampled_from(",;\t"))
def test_a_spreadsheet_reads_back(tmp_path, prompts, delimiter):
    with (path := tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "seed"), *((prompt, 1) for prompt in prompts)])
    assert [row.request.prompt for _, row in read_prompts(path, Request())] == prompts


@pytest.mark.parametrize("version", [1, 2])
@seeded
@given(st.dictionaries(st.sampled_from([*RECORD, *MODEL_KEYS, *Request.settings()]), VALUES, max_size=2))
def test_any_record(tmp_path, version, changes):
    (chunks := PngImagePlugin.PngInfo()).add_text("zimage", json.dumps(RECORD | {"version": version} | changes))
    Image.new("RGB", (1, 1)).save(path := tmp_path / "a.png", pnginfo=chunks)
    with contextlib.suppress(ZImageError):
        assert isinstance(from_picture(path, Flags())[0], Request)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp"])
@seeded
@given(st.text(), st.integers(0, 2**63))
def test_a_record_reads_back(tmp_path, suffix, prompt, seed):
    record, image = RECORD | {"prompt": prompt, "seed": seed}, Image.new("RGB", (1, 1))
    image.info = info_entries(record)
    (path := tmp_path / "a").write_bytes(Encoding(suffix).encode(image))
    assert request_of(read_metadata(path).record) == request_of(record)


WIRES = st.tuples(st.sampled_from(sorted(TWO_PASSES)), st.integers(0, 1)).map(list)
INPUTS = sorted((key, name) for key, each in TWO_PASSES.items() for name in each["inputs"])


def draws_or_refuses(path):
    """A message may name no exception, and must be text that a server can send."""
    try:
        assert isinstance(from_picture(path, Flags(spec=ModelSpec(model="demo")))[0], Request)
    except ZImageError as error:
        assert b"Error" not in str(error).encode()


@seeded
@given(st.dictionaries(st.sampled_from(INPUTS), WIRES | VALUES | st.just("\ud800"), min_size=1, max_size=3))
def test_any_graph(tmp_path, changes):
    nodes = TWO_PASSES
    for (key, name), value in changes.items():
        nodes = graph(nodes, **{key: {name: value}})
    (path := tmp_path / "a.json").write_text(json.dumps(nodes))
    draws_or_refuses(path)


TEXTS = [
    'a\nSteps: 2, Seed: 1, Size: 16x16, Hires resize: 32x32, Hashes: "a: 1", Civitai resources: [{"type": "lora"}]',
    'a\nSteps: 2, Sampler: euler, Version: stable-diffusion.cpp, SDCPP: {"sampling": {"custom_sigmas": [1, 0]}}',
    '{"sui_image_params": {"prompt": "a", "seed": 1, "loras": ["a"], "loraweights": "1"}}',
]


@seeded
@given(st.sampled_from(TEXTS), EDITS)
def test_any_text_of_another_tool(tmp_path, text, edits):
    draws_or_refuses(picture(tmp_path / "a.png", (1, 1), parameters=edited(text.encode(), edits).decode("latin-1")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('vae = "~\\u0000"', "null character"),
        (f'models_dir = "{"a" * 300}"', "longer than any path"),
        (f'model = "{"a" * 300}"', "longer than any path"),
        ("vae = " + "[\n" * 2000, "nested too deeply"),
        ("max_vram = 0x" + "f" * 5000, "line 1 has more than"),
    ],
    ids=["null", "long folder", "long model", "deep", "long number"],
)
def test_a_config_file_of_any_kind_gives_a_message(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(defaults, "config_file", lambda: tmp_path / "config.toml")
    defaults.config_file().write_text(text)
    with pytest.raises(ZImageError, match=message):
        defaults.with_defaults(ModelSpec()).located()


@pytest.mark.filterwarnings("error")
def test_damaged_exif_counts_as_none(tmp_path):
    # Its one entry points to a second directory, which promises an entry and then ends.
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIIIH", 8, 1, 0x8769, 4, 1, 26, 0, 1)
    Image.new("RGB", (1, 1)).save(tmp_path / "a.jpg", exif=exif)
    assert read_metadata(tmp_path / "a.jpg").text is None


ROLES = "lora_A.weight lora_B.weight alpha diff diff_b dora_scale lokr_w1 lokr_w2 lokr_w2_a lokr_w2_b hada_w1_a x"
MODULES = ["layers.0.attention.to_q", "lora_unet_layers_0_attention_out", "layers.0.ffn_norm1", "norm_final", ""]


@seeded
@given(
    st.sampled_from(MODULES),
    st.dictionaries(
        st.sampled_from(ROLES.split()),
        st.sampled_from([(), (0, 384), (384,), (384, 1), (1, 384), (1, 1), (384, 0), (2, 2, 2)]),
        max_size=4,
    ),
)
def test_any_lora_keys(pipe, module, shapes):
    tensors = {f"{module}.{role}": torch.ones(shape) for role, shape in shapes.items()}
    with contextlib.suppress(ZImageError):
        assert from_tensors(tensors, pipe.engine._model.checkpoint.transformer).deltas
