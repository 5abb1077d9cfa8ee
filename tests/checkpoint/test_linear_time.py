"""Every reader takes time in proportion to its input.

No clock is read. A reader that loops in Python is given a small input and one four times as large, and the lines that
it runs are counted. Work inside a regular expression or another routine in C cannot be counted so. Those readers get
an input that takes a moment in linear time, and far too long for a test in quadratic time.
"""

import contextlib
import json
import struct
import sys

import pytest
import torch
from comfyui_graphs import PLAIN, graph, node, picture, wire

from zimage import ZImageError
from zimage.batch import rows
from zimage.batch.folder import BatchFolder
from zimage.batch.manifest import check_manifest
from zimage.batch.prompt_files import read_prompts
from zimage.batch.table import Table
from zimage.checkpoint.containers.headers import read_header
from zimage.checkpoint.lora import keys
from zimage.checkpoint.lora.reading import from_tensors
from zimage.cli import defaults
from zimage.cli.from_picture import Flags, from_picture
from zimage.pictures.metadata import read_metadata
from zimage.pictures.other_tools.comfyui import graph as wires
from zimage.pictures.other_tools.reading import recipes_of
from zimage.request.lora_tags import split_tags
from zimage.request.request import Request

HUGE = 1_000_000
SETTINGS = "cat\nSteps: 2, Seed: 1,"


def lines_run(read):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(ZImageError):
            read()
    finally:
        sys.settrace(before)
    return count


def written(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def text_with_fields(path, size):
    picture(path / "a.png", parameters=SETTINGS + "".join(f' a{index}: "[{index}]",' for index in range(size)))
    return lambda: from_picture(path / "a.png", Flags())


def chain_of_nodes(path, size):
    """Each is on the way to the model, and to the picture."""
    chain = {"0": node("Unknown", model=wire("unet"), image=wire("decode"))}
    chain |= {str(at + 1): node(f"Lora{at}", model=wire(str(at)), image=wire(str(at))) for at in range(size)}
    nodes = graph(PLAIN | chain, shift={"model": wire(str(size))}, save={"images": wire(str(size))})
    return lambda: from_picture(written(path / "a.json", json.dumps(nodes)), Flags())


def record_with_loras(path, size):
    record = {"version": 2, "model": "demo", "seed": 1}
    record["loras"] = [{"name": str(index), "sha256": str(index)} for index in range(size)]
    picture(path / "a.png", zimage=record)
    return lambda: from_picture(path / "a.png", Flags())


def json_prompts(path, size):
    rows = [{"prompt": "a", f"column {index}": 1} for index in range(size // 5)]
    return lambda: read_prompts(written(path / "a.json", json.dumps(rows, indent=1)), Request())


def wide_manifest(path, size):
    def read():
        columns = ["picture", *map(str, range(size))]
        table = Table.parse(",".join(columns).encode(), "picture")
        table.append(dict.fromkeys(columns, "a"))
        assert all(table.get(table.rows[0], column) == "a" for column in columns)

    return read


def safetensors_header(path, size):
    entries = {str(at): {"dtype": "U8", "shape": [1], "data_offsets": [at, at + 1]} for at in range(size)}
    header = json.dumps(entries).encode()
    return lambda: read_header(written(path / "a", struct.pack("<Q", len(header)) + header + bytes(size)))


@pytest.mark.parametrize(
    "reader", [text_with_fields, chain_of_nodes, record_with_loras, json_prompts, wide_manifest, safetensors_header]
)
def test_four_times_the_input_runs_about_four_times_the_lines(tmp_path, reader):
    lines_run(reader(tmp_path, 5))  # The first run also imports and compiles.
    small, large = (lines_run(reader(tmp_path, size)) for size in (50, 200))
    assert small < large < 5 * small


TEXTS = {
    "spaces": SETTINGS + " " * HUGE,
    "no colon": SETTINGS + "a" * HUGE,
    "open quotes": SETTINGS + ' a: "' + '\\"' * (HUGE // 10),
    "open brackets": SETTINGS + " a: [," * (HUGE // 10),
    "a long number": SETTINGS + " Hires Shift: " + "1" * HUGE + "x",
    "commas": SETTINGS + "," * (HUGE // 10),
    "no settings": "\nSteps:" * (HUGE // 10),
    "brackets in SwarmUI's prompt": json.dumps({"sui_image_params": {"prompt": "[" * 99_999}}),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_huge_text(tmp_path, name):
    metadata = read_metadata(picture(tmp_path / "a.png", parameters=TEXTS[name]))
    try:
        assert len(recipes_of(metadata, "it")) == (name != "no settings")
    except ZImageError as error:
        assert "cut short" in str(error)


def test_a_graph_with_a_circle_or_with_countless_ways_through_it(tmp_path, monkeypatch):
    monkeypatch.setattr(wires, "MAX_VISITS", 2000)
    doubling = {"0": node("PrimitiveString", value="")}
    for at in range(100):
        doubling[str(at + 1)] = node("StringConcatenate", string_a=wire(str(at)), string_b=wire(str(at)), delimiter="")
    for nodes in (graph(shift={"model": wire("shift")}), graph(PLAIN | doubling, text={"text": wire("100")})):
        with pytest.raises(ZImageError, match="run in a circle, or are too many"):
            from_picture(written(tmp_path / "a.json", json.dumps(nodes)), Flags())


def test_huge_lora_tags_and_keys():
    prompt = "<lora:" * (HUGE // 10) + "<lora:a:" + " " * HUGE
    assert split_tags(prompt) == (prompt, {})
    assert keys.parse(".lora_A" * HUGE) is None


def test_a_lora_with_many_idle_modules(pipe):
    """Whether a module is idle must be looked up, and not searched for."""
    comparisons = []

    class Module(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZImageError, match="no place for"):
        patch.setattr(keys, "parse", lambda key: (Module(key), "up"))
        from_tensors({str(at): torch.zeros(1) for at in range(200)}, pipe.engine._model.checkpoint.transformer)
    assert len(comparisons) < 5 * 200


def test_a_gguf_tensor_with_a_huge_number_of_axes(tmp_path):
    data = b"GGUF" + struct.pack("<IQQQsI", 3, 1, 0, 1, b"a", HUGE) + b"\xff" * 8 * HUGE + struct.pack("<IQ", 0, 0)
    with pytest.raises(ZImageError, match="more than 8 axes"):
        read_header(written(tmp_path / "a", data))


def test_a_config_key_with_a_huge_number_of_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "config_file", lambda: written(tmp_path / "config.toml", "a." * HUGE + "a = 1"))
    with pytest.raises(ZImageError, match="line 1 has more than"):
        defaults.read_defaults()


def test_many_short_rows_under_a_huge_header(tmp_path):
    path = written(tmp_path / "a.csv", "prompt" + "," * (2 * HUGE) + "\na" * (HUGE // 100))
    assert len(read_prompts(path, Request())) == HUGE // 100


def test_a_filename_of_many_accents_is_not_normalised(tmp_path, monkeypatch):
    """Normalising sorts them by insertion."""
    monkeypatch.setattr(rows, "unicodedata", None)
    name = "a" + "\N{COMBINING ACUTE ACCENT}" * 5000 + "\N{COMBINING CEDILLA}" * 5000
    with pytest.raises(ZImageError, match="longer than 200 bytes"):
        read_prompts(written(tmp_path / "a.jsonl", json.dumps({"prompt": "a", "filename": name})), Request())


def test_the_manifest_of_a_small_file_stays_small(tmp_path):
    """Every row gets a cell in every column."""
    row = {"prompt": "a"} | dict.fromkeys(map(str, range(1001)), 1)
    with pytest.raises(ZImageError, match="more than 1,000 columns"):
        read_prompts(written(tmp_path / "a.jsonl", json.dumps(row)), Request())
    written(tmp_path / "manifest.csv", "picture" + "," * 20_000)
    with pytest.raises(ZImageError, match="the limit is 16,384"):
        check_manifest(BatchFolder(tmp_path, ".png"), tmp_path / "a.jsonl")
