"""Files as people have them: fine-tunes load, and damaged or misplaced ones are named."""

import gc
import json
import random
import shutil
import signal

import numpy as np
import psutil
import pytest
import tiny
import torch
from tiny import paint, placed

from zimage import ZImagePipeline
from zimage.checkpoint import reader
from zimage.checkpoint.containers.headers import read_header
from zimage.checkpoint.tokenizer import tokenizer, tokenizer_file
from zimage.errors import CheckpointError, NotFiniteError


def load(files, **changes):
    return placed(ZImagePipeline.from_files(**files | changes, dtype=torch.float32), "cpu")


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def test_a_fine_tune(files, tensors, pipe, tmp_path):
    dit = tensors["diffusion_model"] | {"norm_final.weight": torch.full([384], torch.nan)}
    dit["x_pad_token"] = dit["x_pad_token"][0]
    path = tiny.save(tmp_path / "tuned", prefixed("model.diffusion_model.", {n: t.bfloat16() for n, t in dit.items()}))
    assert np.array_equal(paint(load(files, diffusion_model=path)), paint(pipe))


def test_an_all_in_one_file(files, tensors, pipe, tmp_path):
    everything = prefixed("model.diffusion_model.", tensors["diffusion_model"]) | prefixed("vae.", tensors["vae"])
    everything |= prefixed("text_encoders.qwen3_4b.transformer.", tensors["llm"])
    path = tiny.save(tmp_path / "all", everything | {"text_encoders.qwen3_4b.logit_scale": torch.ones(())})
    assert np.array_equal(paint(load(files, diffusion_model=path, llm=path, vae=path)), paint(pipe))


def test_parts_that_are_not_named_come_from_the_model(files, folder, pipe):
    mixed = load({"model": folder, "vae": files["vae"], "llm": folder / "text_encoder"})
    assert np.array_equal(paint(mixed), paint(pipe))


def test_tensors_larger_than_a_buffer(files, pipe, monkeypatch):
    monkeypatch.setattr(reader, "BUFFER_BYTES", 20_000)
    assert np.array_equal(paint(load(files)), paint(pipe))


def test_a_loaded_text_encoder_outlives_its_file_but_notices_writes(files, pipe, tmp_path):
    path = shutil.copy(files["llm"], tmp_path / "llm")
    loaded = load(files, llm=path).to("cpu")
    with path.open("r+b") as file:
        path.unlink()
        assert np.array_equal(paint(loaded), paint(pipe))
        file.truncate(100)
    with pytest.raises(CheckpointError, match=r"llm has changed since"):
        paint(loaded, "another prompt")


def test_a_tokenizer_in_the_older_layout(files, reference, pipe, tmp_path):
    reference.tokenizer.save_pretrained(tmp_path)
    reference.tokenizer.backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert load(files, tokenizer=tmp_path).engine._model.checkpoint.tokenize(
        "a cat 猫"
    ) == pipe.engine._model.checkpoint.tokenize("a cat 猫")


def test_a_large_tokenizer_is_read_in_another_process(files, pipe, monkeypatch):
    settings = {"prompt": "a cat 猫", "width": 16, "height": 16, "steps": 1, "seed": 0}
    expected = tiny.draw(pipe, **settings)
    monkeypatch.setattr(tokenizer, "SLOW_FILE_BYTES", 0)
    monkeypatch.setattr(tokenizer_file, "read_tokenizer", lambda _: pytest.fail("it was read here"))
    own = load(files)
    assert np.array_equal(tiny.draw(own, **settings), expected)
    for prompt in ("a later prompt", "", "two\nlines\r\n", "cat " * 50_000):
        assert own.engine._model.checkpoint.tokenizer(prompt) == pipe.engine._model.checkpoint.tokenizer(prompt)
    child = psutil.Process(own.engine._model.checkpoint.tokenizer.process.process.pid)
    del own
    gc.collect()
    assert not child.is_running()


@pytest.mark.parametrize("mishap", ["killed", "interrupted"])
def test_a_prompt_never_gets_anothers_tokens(files, pipe, monkeypatch, mishap):
    monkeypatch.setattr(tokenizer, "SLOW_FILE_BYTES", 0)
    own = tokenizer.Tokenizer(files["tokenizer"] / "tokenizer.json")
    own.prepare()
    process = own.process.process
    if mishap == "killed":
        process.kill()
    else:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(process.stdout, "readline", lambda: signal.raise_signal(signal.SIGINT))
            own("a cat")
    assert own("a dog") == pipe.engine._model.checkpoint.tokenizer("a dog")


def test_a_tokenizer_saved_with_truncation_cuts_nothing(files, pipe, tmp_path):
    settings = json.loads((files["tokenizer"] / "tokenizer.json").read_bytes())
    settings["truncation"] = {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    assert load(files, tokenizer=tmp_path).engine._model.checkpoint.tokenize(
        "a cat"
    ) == pipe.engine._model.checkpoint.tokenize("a cat")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><html></html>", "web page"),
        (lambda data: b"GGUF\x03\0\0\0" + data, "damaged header"),
        (lambda data: b"GGUF\x01\0\0\0" + data, "GGUF version 1"),
        (lambda data: b"PK\x03\x04\0\0\x08\x08" + data, "pickle"),
        (lambda data: b"just some text, in a file", "not a safetensors file"),
        (lambda data: data[:20] + b"\xff" + data[21:], "damaged header"),
    ],
)
def test_a_spoilt_file(files, tmp_path, spoil, message):
    path = tmp_path / "spoilt.sft"
    path.write_bytes(spoil(files["vae"].read_bytes()))
    with pytest.raises(CheckpointError, match=f"spoilt.sft.*{message}"):
        load(files, vae=path)


def test_any_damage_to_a_header_is_explained(tmp_path):
    path, rng = tiny.save(tmp_path / "small", {"a": torch.ones(3, 2), "b": torch.ones(4)}), random.Random(0)
    good, refused = path.read_bytes(), 0
    for _ in range(300):
        at = rng.randrange(len(good) - 40)
        path.write_bytes(good[:at] + bytes([rng.choice(b'0159-.,:"[]{}\0')]) + good[at + 1 :])
        try:
            assert sorted(tensor.count for tensor in read_header(path).tensors.values()) == [4, 6]
        except CheckpointError:
            refused += 1
    assert refused > 200


def test_a_missing_file(files, tmp_path):
    with pytest.raises(CheckpointError, match=r"absent.sft: No such file"):
        load(files, vae=tmp_path / "absent.sft")


@pytest.mark.parametrize(
    ("slot", "given", "message"),
    [
        ("diffusion_model", "llm", r"qwen_3_4b.*is a text encoder.*give it to llm"),
        ("llm", "vae", r"ae.sft.*is a VAE.*give it to vae"),
        ("vae", "diffusion_model", r"z_image.*is a diffusion transformer.*give it to diffusion_model"),
    ],
)
def test_a_file_in_the_wrong_slot(files, slot, given, message):
    with pytest.raises(CheckpointError, match=message):
        load(files, **{slot: files[given]})


@pytest.mark.parametrize("slot", ["diffusion_model", "llm", "vae"])
def test_any_missing_tensor_is_named(files, tensors, tmp_path, slot):
    used = [name for name in tensors[slot] if not name.startswith(("encoder.", "model.layers.2.", "model.norm"))]
    for name in [*used[:3], *random.Random(0).sample(used, 10)]:
        path = tiny.save(tmp_path / "lacking", {key: value for key, value in tensors[slot].items() if key != name})
        with pytest.raises(CheckpointError, match=f"lacking.*{name.removeprefix('model.')}"):
            load(files, **{slot: path})


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("layers.1.feed_forward.w2.weight", torch.ones(1024, 384), r"w2.weight is \[1024, 384\]"),
        ("layers.1.ffn_norm2.weight", torch.ones(383), r"layers.1.ffn_norm2.weight \[383\]"),
        ("layers.0.attention.qkv.scale_weight", torch.ones(1), "no place for .*scale_weight"),
        ("layers.0.attention.out.weight", torch.ones(384, 384).to(torch.int8), "out.weight is I8"),
        ("layers.0.attention.q_norm.weight", torch.ones(64), "heads of 64.*config.json"),
    ],
)
def test_a_tensor_that_does_not_fit(files, tensors, tmp_path, name, tensor, message):
    with pytest.raises(CheckpointError, match=message):
        load(files, diffusion_model=tiny.save(tmp_path / "odd", tensors["diffusion_model"] | {name: tensor}))


def test_an_encoder_of_another_width(files, tmp_path):
    path = tiny.save(tmp_path / "wide", tiny.single_file_tensors(tiny.make_reference({"hidden_size": 96}))["llm"])
    with pytest.raises(CheckpointError, match=r"wide has a width of 96.*needs 64"):
        load(files, llm=path)


@pytest.mark.parametrize(
    ("slot", "name", "stage"),
    [
        ("llm", "model.layers.1.mlp.down_proj.weight", "text encoder"),
        ("diffusion_model", "layers.1.attention.out.weight", "diffusion transformer"),
        ("vae", "decoder.conv_out.weight", "VAE"),
    ],
)
def test_one_nan_names_its_stage(files, tensors, tmp_path, slot, name, stage):
    spoilt = tensors[slot][name].clone()
    spoilt.view(-1)[7] = torch.nan
    with pytest.raises(NotFiniteError, match=f"the {stage} gave NaN"):
        paint(load(files, **{slot: tiny.save(tmp_path / "nan", tensors[slot] | {name: spoilt})}))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("vae/config.json", "{", "config.json as JSON"),
        ("vae/config.json", '{"norm_num_groups": "many"}', "bad value"),
        ("vae/config.json", None, "has no vae/config.json"),
        ("transformer/config.json", '{"n_layers": 3}', "lacks .*layers.2"),
        ("transformer/diffusion_pytorch_model.safetensors.index.json", "{}", "not an index"),
        ("scheduler/scheduler_config.json", '{"use_dynamic_shifting": true}', "use_dynamic_shifting"),
        ("tokenizer/tokenizer.json", "version https://git-lfs", "cannot read the tokenizer"),
        ("tokenizer/tokenizer.json", None, "with tokenizer"),
    ],
)
def test_a_spoilt_folder(folder, tmp_path, name, text, message):
    path = shutil.copytree(folder, tmp_path / "copy") / name
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(CheckpointError, match=message):
        ZImagePipeline.from_pretrained(tmp_path / "copy").to("cpu")
