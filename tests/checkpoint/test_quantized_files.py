"""GGUF and ComfyUI files, written by gguf and comfy-kitchen, give the picture of their dequantised weights."""

import itertools
import json
import random
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import DEVICES, paint, placed, psnr
from torch.utils._python_dispatch import TorchDispatchMode

from zimage import ZImagePipeline, ops
from zimage.checkpoint import reader
from zimage.checkpoint.containers.headers import read_header
from zimage.errors import CheckpointError
from zimage.formats import numbers
from zimage.formats.blocks import BLOCK_FORMATS

Type = gguf.GGMLQuantizationType
PROJECTIONS = ("qkv.weight", "out.weight", "w1.weight", "w2.weight", "w3.weight", "_proj.weight")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows of 256 and 768, which every format's blocks divide."""
    text_encoder = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
    transformer = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 1, "cap_feat_dim": 256}
    pipe = tiny.make_reference(text_encoder, transformer, ffn_dim=768)
    pipe.save_pretrained(folder := tmp_path_factory.mktemp("wide"))
    return pipe, folder, tiny.single_file_tensors(pipe)


@pytest.fixture(autouse=True)
def several_runs_a_tensor(monkeypatch):
    monkeypatch.setattr(reader, "CONVERTED_VALUES", 1)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def load(wide, device="cpu", **files):
    return placed(ZImagePipeline.from_files(model=wide[1], dtype=torch.float32, **files), device)


def expect_picture_of(wide, slot, path, dense, device="cpu"):
    ours = load(wide, device, **{slot: path})
    plain = load(wide, **{slot: tiny.save(path.with_name("dense"), {n: t.contiguous() for n, t in dense.items()})})
    assert psnr(paint(ours), paint(plain)) > 80
    assert ours.plan.resident_bytes < 0.8 * plain.plan.resident_bytes or slot == "llm"
    assert psnr(paint(plain), paint(load(wide))) < 70, "the quantised weights must differ, or this proves nothing"


def gguf_data(tensor, kind):
    """The stored array, and the values that gguf reads from it. It cannot write K-quants, so those are drawn."""
    if kind.name.lower() in ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "f32", "f16", "bf16", "mxfp4"):
        data = gguf.quantize(tensor.numpy(), kind)
    else:
        values, size = gguf.GGML_QUANT_SIZES[kind]
        data = np.random.default_rng(tensor.numel()).integers(0, 256, (tensor.numel() // values, size), np.uint8)
        fields = BLOCK_FORMATS[kind.name.lower()].fields
        scales = {"Q2_K": [2, 3], "Q3_K": [4], "Q4_K": [0, 1], "Q5_K": [0, 1], "Q6_K": [3]}.get(kind.name, [0])
        for size in (1, None):
            size = size or tensor.std().item() / gguf.dequantize(data, kind).std()
            for field in scales:
                data[:, sum(fields[:field]) :][:, :2] = np.array([size], np.float16).view(np.uint8)
        data = data.reshape(len(tensor), -1)
    return data, torch.from_numpy(gguf.dequantize(data, kind).astype(np.float32)).reshape(tensor.shape)


def write_gguf(path, architecture, tensors, kind_of, describe=lambda writer: None, rename=lambda name: name):
    writer, dense = gguf.GGUFWriter(path, architecture), {}
    describe(writer)
    for name, tensor in tensors.items():
        data, dense[name] = gguf_data(tensor, kind := kind_of(name, tensor))
        writer.add_tensor(rename(name), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return dense


def in_turn(*names):
    kinds = itertools.cycle(Type[name.upper()] for name in names)
    return lambda name, tensor: next(kinds) if name.endswith((*PROJECTIONS, "tokens.weight")) else Type.F32


@pytest.mark.parametrize("device", DEVICES)
def test_a_gguf_transformer_of_every_type_at_once(wide, tmp_path, device):
    path, kinds = tmp_path / "model.bin", in_turn(*BLOCK_FORMATS, "f16", "bf16", "f32")
    dense = write_gguf(path, "lumina2", wide[2]["diffusion_model"], kinds, rename="model.diffusion_model.{}".format)
    expect_picture_of(wide, "diffusion_model", path, dense, device)


def test_a_gguf_with_split_qkv_flat_pad_tokens_reshaped_tensors_and_no_metadata(wide, tmp_path):
    tensors, path = dict(wide[0].transformer.state_dict()), tmp_path / "model.gguf"
    tensors["x_pad_token"], embedder = tensors["x_pad_token"][0], "all_x_embedder.2-1.weight"
    tensors[embedder] = tensors[embedder].reshape(-1, 256)

    def kind_of(name, tensor):
        return Type.Q6_K if name == embedder else Type.BF16 if "pad" in name else Type.Q8_0

    def describe(writer):
        writer.kv_data[0].clear()
        writer.add_array(f"comfy.gguf.orig_shape.{embedder}", [256, 64])

    dense = write_gguf(path, "", tensors, kind_of, describe)
    expect_picture_of(wide, "diffusion_model", path, dense | {embedder: dense[embedder].view(256, 64)})


def write_qwen(wide, path, architecture="qwen3", theta=1e6):
    saved, names = (
        json.loads(wide[0].tokenizer.backend_tokenizer.to_str()),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 3),
    )
    added = {token["content"]: token["id"] for token in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | added

    def describe(writer):
        tokens = sorted(ids, key=ids.get)
        writer.add_block_count(3)
        writer.add_rope_freq_base(theta)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(tokens)
        writer.add_token_types([3 if token in added else 1 for token in tokens])
        writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])

    kinds = in_turn("q6_k", "q4_k", "q8_0")
    return write_gguf(
        path, architecture, wide[2]["llm"], kinds, describe, lambda name: names.get_name(name, [".weight"])
    )


@pytest.mark.parametrize("device", DEVICES)
def test_llama_cpps_qwen3(wide, tmp_path, device):
    expect_picture_of(wide, "llm", tmp_path / "qwen.gguf", write_qwen(wide, tmp_path / "qwen.gguf"), device)


def test_its_own_tokenizer_and_settings(wide, files, tmp_path):
    write_qwen(wide, path := tmp_path / "qwen.gguf", theta=5e6)
    transformer = tiny.save(tmp_path / "dit", wide[2]["diffusion_model"])
    ours, theirs = ZImagePipeline.from_files(transformer, path, files["vae"]), load(wide)
    assert ours.engine._model.checkpoint.text_encoder.config.rope_theta == 5e6
    rng, bits = (
        random.Random(0),
        ["a", " cat", "'S", "'ll", " ", "\n", "\r\n", "123", "猫", "e\u0301", "!?", "<|im_end|>", "🙂"],
    )
    for _ in range(200):
        prompt = "".join(rng.choices(bits, k=8))
        assert ours.engine._model.checkpoint.tokenize(prompt) == theirs.engine._model.checkpoint.tokenize(prompt)


def test_other_ggufs_are_refused_by_name(wide, tmp_path):
    write_qwen(wide, tmp_path / "llama.gguf", "llama")
    with pytest.raises(CheckpointError, match=r"llama\.gguf: this is a llama model"):
        load(wide, llm=tmp_path / "llama.gguf")
    write_gguf(tmp_path / "odd.gguf", "lumina2", wide[2]["diffusion_model"], in_turn("q8_0"))
    data, shape = (tmp_path / "odd.gguf").read_bytes(), b"".join(n.to_bytes(8, "little") for n in (256, 256))
    (tmp_path / "odd.gguf").write_bytes(data.replace(shape + b"\x08", shape + bytes([Type.IQ2_XXS]), 1))
    with pytest.raises(CheckpointError, match=r"attention\.out\.weight is IQ2_XXS"):
        load(wide, diffusion_model=tmp_path / "odd.gguf")


def test_any_damage_to_a_gguf_header_is_explained(tmp_path):
    path, rng, refused = tmp_path / "small.gguf", random.Random(0), 0
    write_gguf(path, "pig", {"a": torch.ones(2, 32)}, lambda *_: Type.Q8_0, lambda w: w.add_array("b", ["c", "d"]))
    good = path.read_bytes()
    for cut in range(4, len(good) - 32):
        path.write_bytes(good[:cut])
        with pytest.raises(CheckpointError, match="cut short"):
            read_header(path)
    for _ in range(500):
        at = rng.randrange(4, 170)
        path.write_bytes(good[:at] + bytes([rng.randrange(256)]) + good[at + 1 :])
        try:
            assert all(tensor.end <= len(good) for tensor in read_header(path).tensors.values())
        except CheckpointError:
            refused += 1
    assert refused > 200


def kitchen():
    return pytest.importorskip("comfy_kitchen")


def as_bytes(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def fp8(weight, ending="weight_scale", dtype=torch.float8_e4m3fn):
    scale = weight.abs().max() / 400
    codes = (weight / scale).to(dtype)
    return {"weight": codes, ending: scale, "input_scale": torch.tensor(7.0)}, codes.float() * scale, str(dtype)[6:]


def nvfp4(weight):
    scale = weight.abs().max() / 2688
    codes, blocks = kitchen().quantize_nvfp4(weight, scale)
    dense = kitchen().dequantize_nvfp4(codes, scale, blocks, torch.float32)
    return (
        {"weight": codes, "weight_scale": blocks, "weight_scale_2": scale},
        dense,
        {"format": "nvfp4", "group_size": 16},
    )


def smoothed_nvfp4(weight):
    columns = torch.linspace(0.5, 2, weight.shape[1])
    stored, dense, name = nvfp4(weight / columns)
    return (
        stored | {"pre_quant_scale": columns, "weight_scale": stored["weight_scale"].view(torch.uint8)},
        dense * columns,
        name,
    )


def int8(weight, convrot=False):
    layout = pytest.importorskip("comfy_kitchen.tensor").TensorWiseINT8Layout
    codes, params = layout.quantize(weight, is_weight=True, per_channel=True, convrot=convrot)
    settings = {"format": "int8_tensorwise", "convrot": convrot}
    return {"weight": codes, "weight_scale": params.scale}, layout.dequantize(codes, params), settings


def mxfp8(weight):
    codes, scales = kitchen().quantize_mxfp8(weight)
    dense = kitchen().dequantize_mxfp8(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale": scales.view(torch.uint8)}, dense, "mxfp8"


def w4a4(weight):
    eager = pytest.importorskip("comfy_kitchen.backends.eager.convrot_w4a4")
    codes, scales = eager.quantize_convrot_w4a4_weight(weight)
    settings = {"format": "convrot_w4a4", "convrot_groupsize": 256, "linear_dtype": "int4"}
    return {"weight": codes, "weight_scale": scales}, eager.dequantize_convrot_w4a4_weight(codes, scales), settings


def grouped(bits, **options):
    def quantize(weight):
        eager = pytest.importorskip("comfy_kitchen.backends.eager.w4a8_int8")
        codes, groups, rows, _, codebook = eager.quantize_w4a8_int8_weight(weight, bits=bits, **options)
        stored = {"weight": codes, "weight_s_rel": groups, "weight_s_channel": rows}
        stored |= {} if codebook is None else {"weight_codebook": codebook.clone()}
        dense = eager.dequantize_w4a8_int8_weight(codes, groups, rows, codebook, output_dtype=torch.float32)
        return stored, dense, {"format": "w6a8_int8" if bits == 6 else "asym_w4a8_int8", "group_size": 16}

    return quantize


def write_comfy(path, tensors, ways, marker, prefix=""):
    """Each block's matrices, adaLN and embedding too, take the `ways` in turn."""
    stored, dense, layers, ways = {}, dict(tensors), {}, itertools.cycle(ways)
    for name, weight in tensors.items():
        layer, parts = name.removesuffix(".weight"), {"weight": weight}
        if name.endswith((*PROJECTIONS, "adaLN_modulation.0.weight", "embed_tokens.weight")):
            parts, dense[name], settings = next(ways)(weight)
            layers[layer] = {"format": settings} if isinstance(settings, str) else settings
            parts |= {"comfy_quant": as_bytes(layers[layer])} if marker == "tensors" else {}
        stored |= {prefix + (name if key == "weight" else f"{layer}.{key}"): value for key, value in parts.items()}
    stored |= {f"{prefix}scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)} if marker == "old" else {}
    listed = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    save_file(stored, path, listed if marker == "header" else None)
    return dense


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("slot", "ways", "marker", "prefix"),
    [
        ("diffusion_model", [lambda w: fp8(w, "scale_weight")], "old", "model.diffusion_model."),
        ("diffusion_model", [fp8, lambda w: fp8(w, dtype=torch.float8_e5m2)], "tensors", ""),
        ("diffusion_model", [fp8], "header", "model.diffusion_model."),
        ("diffusion_model", [fp8], None, ""),
        ("diffusion_model", [nvfp4], "header", ""),
        ("diffusion_model", [smoothed_nvfp4, int8, fp8], "tensors", ""),
        ("diffusion_model", [mxfp8], "tensors", ""),
        ("llm", [nvfp4, fp8], "tensors", ""),
    ],
)
def test_comfys_formats(wide, tmp_path, slot, ways, marker, prefix, device):
    path = tmp_path / "model.safetensors"
    expect_picture_of(wide, slot, path, write_comfy(path, wide[2][slot], ways, marker, prefix), device)


class WithoutFp8(TorchDispatchMode):
    """As on a Mac's GPU, FP8 values can be allocated and viewed, and nothing else."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = [each for each in (*args, result) if isinstance(each, torch.Tensor)]
        if not (op.is_view or "empty" in str(op)) and any("float8" in str(each.dtype) for each in tensors):
            raise TypeError(f"{op} has no FP8 on this device")
        return result


@pytest.mark.parametrize("quant", [None, "int8"])
def test_a_mac_draws_from_every_format_that_has_fp8_in_it(wide, tmp_path, monkeypatch, quant):
    ways = [fp8, lambda w: fp8(w, dtype=torch.float8_e5m2), fp8, nvfp4, mxfp8, grouped(4), smoothed_nvfp4]
    write_comfy(path := tmp_path / "mixed", wide[2]["diffusion_model"], ways, "tensors")
    write_comfy(llm := tmp_path / "llm", wide[2]["llm"], [nvfp4, fp8], "tensors")
    expected = paint(load(wide, diffusion_model=path, llm=llm, quant=quant))

    monkeypatch.setattr(numbers, "lacks_fp8", lambda _: True)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        numbers._fp8_values(dtype, torch.device("cpu"))  # A Mac makes these on its CPU.
    # A dispatch mode reaches only its own thread.
    monkeypatch.setattr(reader.Reader, "_submit", lambda self, *job: self._run(*job))
    in_place = SimpleNamespace(submit=lambda work: SimpleNamespace(result=work))
    monkeypatch.setattr(reader, "_converting_thread", lambda _: in_place)
    with WithoutFp8():
        assert np.array_equal(paint(load(wide, diffusion_model=path, llm=llm, quant=quant)), expected)


def test_plain_fp8_of_every_tensor(wide, tmp_path):
    stored = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in wide[2]["diffusion_model"].items()}
    dense = {name: tensor.float() for name, tensor in stored.items()}
    expect_picture_of(wide, "diffusion_model", tiny.save(tmp_path / "fp8", stored), dense)


def test_comfys_rotated_int8_takes_eight_bit_products_as_stored(wide, tmp_path):
    path = tmp_path / "int8"
    dense = write_comfy(path, wide[2]["diffusion_model"], [lambda w: int8(w, convrot=True)], "tensors")
    pipe = load(wide, diffusion_model=path)
    with ops.trace() as calls:
        picture = paint(pipe)
    assert "rms_affine_8bit" in {name for name, _ in calls}
    assert torch.equal(
        pipe.engine._model.load().networks.transformer.weights.dit.layers[0]._layer.qkv.weight.data,
        load_file(path)["layers.0.attention.qkv.weight"],
    )
    assert psnr(picture, paint(load(wide, diffusion_model=tiny.save(tmp_path / "dense", dense)))) > 45


@pytest.mark.parametrize("device", DEVICES)
def test_comfys_low_bits_stay_compressed_and_multiply_in_int8(wide, tmp_path, device):
    ways = [w4a4, grouped(4), grouped(6), grouped(4, codebook=False, scale_dtype=torch.float32), grouped(3), grouped(5)]
    dense = write_comfy(path := tmp_path / "low", wide[2]["diffusion_model"], ways, "tensors")
    pipe, plain = load(wide, device, diffusion_model=path), load(wide, diffusion_model=tiny.save(tmp_path / "a", dense))
    with ops.trace() as calls:
        picture = paint(pipe)
    assert {"unpack_low_bits", "rms_affine_8bit"} <= {name for name, _ in calls}
    assert pipe.plan.transformer.largest_layer < 0.75 * load(wide, quant="int8").plan.transformer.largest_layer
    assert psnr(picture, paint(plain)) > 45 > psnr(picture, paint(load(wide)))
    for each in (pipe, plain):
        each.load_lora_weights(tiny.spelled(tiny.make_lora(wide[0])))
    assert psnr(paint(pipe), paint(plain)) > 80


def test_what_comfy_saves_beside_a_model_is_ignored(files, tensors, pipe, tmp_path):
    strays = {"diffusion_model": "model_sampling.sigmas", "llm": "logit_scale"}
    paths = {slot: tiny.save(tmp_path / slot, tensors[slot] | {name: torch.ones(3)}) for slot, name in strays.items()}
    assert np.array_equal(paint(ZImagePipeline.from_files(**files | paths).to("cpu")), paint(pipe))


def test_a_layer_that_asks_for_full_precision_gets_it(wide, tmp_path):
    def exact(weight):
        stored, dense, settings = int8(weight, convrot=True)
        return stored, dense, {"format": "int8_tensorwise", "params": settings, "full_precision_matrix_mult": True}

    path = tmp_path / "int8"
    expect_picture_of(wide, "diffusion_model", path, write_comfy(path, wide[2]["diffusion_model"], [exact], "header"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"comfy_quant": as_bytes({"format": "awq_w4a16"})}, "format awq_w4a16"),
        ({"qweight": torch.ones(2), "wscales": torch.ones(2)}, "for Nunchaku"),
        ({"weight": torch.ones(2, 2, dtype=torch.int8), "scale": torch.ones(2, 1), "comfy_quant": None}, "for SDNQ"),
        ({"comfy_quant": as_bytes({"format": "float8_e4m3fn", "block": 128})}, "setting block"),
        ({"comfy_quant": as_bytes({"format": "int8_tensorwise"})}, "stored as F8_E4M3"),
        ({"comfy_quant": as_bytes({"format": "float8_e4m3fn", "convrot": True, "convrot_groupsize": 128})}, "128"),
        ({"comfy_quant": as_bytes([1])}, "not a JSON object"),
        ({"weight_scale": None}, "lacks its weight_scale"),
        ({"weight_scale": torch.ones(6, 6)}, r"weight_scale of \[6, 6\]"),
        ({"weight_scale": torch.ones(1, 256)}, r"weight_scale of \[1, 256\]"),
        ({"weight_scale_inv": torch.ones(6, 6)}, "no place for .*weight_scale_inv"),
        ({"scale_weight": torch.ones(())}, "no place for .*scale_weight"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(wide, tmp_path, changes, message):
    write_comfy(tmp_path / "good", wide[2]["diffusion_model"], [fp8], "tensors")
    tensors = load_file(tmp_path / "good") | {f"layers.0.attention.out.{key}": value for key, value in changes.items()}
    path = tiny.save(tmp_path / "odd", {name: tensor for name, tensor in tensors.items() if tensor is not None})
    with pytest.raises(CheckpointError, match=f"odd: .*{message}"):
        load(wide, diffusion_model=path)


def read_back(path):
    """A converted file's weights, as other programs read them."""
    if path.suffix == ".gguf":
        return {
            tensor.name: torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())
            for tensor in gguf.GGUFReader(path).tensors
        }
    tensors = load_file(path)
    for layer in [name.removesuffix(".comfy_quant") for name in tensors if name.endswith(".comfy_quant")]:
        settings = json.loads(bytes(tensors.pop(f"{layer}.comfy_quant").tolist()))
        codes, scale = tensors[f"{layer}.weight"], tensors.pop(f"{layer}.weight_scale")
        if settings["format"] == "nvfp4":
            dense = kitchen().dequantize_nvfp4(codes, tensors.pop(f"{layer}.weight_scale_2"), scale, torch.float32)
        elif settings["format"] == "int8_tensorwise":
            layout = pytest.importorskip("comfy_kitchen.tensor").TensorWiseINT8Layout
            rotation = {key: settings[key] for key in ("convrot", "convrot_groupsize")}
            dense = layout.dequantize(codes, layout.Params(scale, torch.float32, codes.shape, **rotation))
        else:
            dense = codes.float() * scale
        tensors[f"{layer}.weight"] = dense
    return tensors


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("mode", "error"), [("int8", 0.01), ("fp8", 0.03), ("nvfp4", 0.11), ("q8_0", 0.01), ("q4_0", 0.1), ("iq4_nl", 0.1)]
)
def test_other_programs_read_what_convert_writes(wide, zimage, mode, error, device):
    name = f"out.{'gguf' if '_' in mode else 'safetensors'}"
    run = zimage("convert", "--model", wide[1], "--quant", mode, "-o", name, "--device", device)
    assert (run.code, run.out, run.files) == (0, f"{name}\n", [name])
    original, dense = wide[2]["diffusion_model"], read_back(Path(name))
    assert {name: tensor.shape for name, tensor in dense.items()} == {n: t.shape for n, t in original.items()}
    assert all((dense[name] - tensor).norm() <= error * tensor.norm() for name, tensor in original.items())
    if mode != "int8":
        expect_picture_of(wide, "diffusion_model", Path(name).absolute(), dense)
    elif device == "cpu":
        assert np.array_equal(paint(load(wide, diffusion_model=name)), paint(load(wide, quant="int8")))


def test_a_converted_file_keeps_what_its_shapes_cannot_tell(zimage):
    zimage("convert", "--model", "demo", "--quant", "q8_0", "-o", "demo.gguf", "--device", "cpu")
    ours, plain = (placed(ZImagePipeline.from_files(file, model="demo"), "cpu") for file in ("demo.gguf", None))
    assert ours.engine._model.checkpoint.transformer.config == plain.engine._model.checkpoint.transformer.config
    size = {"width": None, "height": None, "num_inference_steps": 8}
    assert psnr(paint(ours, "a red circle", **size), paint(plain, "a red circle", **size)) > 40


def test_convert_loses_nothing(wide, zimage):
    tensors = wide[2]["diffusion_model"]
    source = tiny.save(
        Path("a.safetensors"), tensors | {"layers.0.attention.out.weight": torch.full([256, 256], torch.nan)}
    )
    Path("b.safetensors").write_text("an older file")
    for output, status, message in [
        ("b.safetensors", 3, "out.weight has NaN"),
        ("./a.safetensors", 2, "would be lost"),
        ("c.gguf", 2, "give it that ending"),
        ("no/c.sft", 2, "does not exist"),
    ]:
        run = zimage("convert", "--diffusion-model", source, "--quant", "int8", "-o", output, "--device", "cpu")
        assert (run.code, run.files) == (status, ["a.safetensors", "b.safetensors"])
        assert message in run.err
    assert Path("b.safetensors").read_text() == "an older file"


def test_inspect(wide, zimage, files):
    write_qwen(wide, Path("qwen.gguf"))
    out = zimage("inspect", "qwen.gguf").out
    assert all(part in out for part in ("GGUF", "a text encoder", "with a tokenizer", "--llm", "Q4_K", "MiB"))
    write_comfy(Path("dit"), wide[2]["diffusion_model"], [nvfp4, fp8, lambda w: int8(w, convrot=True)], "tensors")
    out = zimage("inspect", "dit").out
    assert all(
        part in out for part in ("transformer", "dim 256", "NVFP4", "F8_E4M3 scaled", "INT8 rotated", "streamed")
    )
    assert "a VAE" in zimage("inspect", files["vae"]).out
    run = zimage("inspect", tiny.save(Path("other"), {"\x1b[2Jname": torch.ones(1)}))
    assert (run.code, "\x1b" in run.err, "no part of Z-Image" in run.err) == (3, False, True)
