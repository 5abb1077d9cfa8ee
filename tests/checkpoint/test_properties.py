"""Whatever a file holds, our readers give a result or a ZImageError, and what we write reads back."""

import contextlib
import csv
import json

import gguf
import numpy as np
import pytest
import tiny
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from zimage import ZImageError
from zimage.batch.prompt_files import read_prompts
from zimage.checkpoint.containers.headers import read_header
from zimage.checkpoint.lora.reading import from_tensors
from zimage.cli.from_picture import Flags, from_picture
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import MODEL_KEYS, info_entries, read_metadata, request_of
from zimage.request.dialects import FIELDS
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
    record, picture = RECORD | {"prompt": prompt, "seed": seed}, Image.new("RGB", (1, 1))
    picture.info = info_entries(record)
    (path := tmp_path / "a").write_bytes(Encoding(suffix).encode(picture))
    assert request_of(read_metadata(path).record) == request_of(record)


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
