"""`quantize_model` on torch's and transformers' own modules."""

import copy

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from zimage.errors import InputError
from zimage.quant import MODES, QuantizedLinear, dequantize_tensor, quantize_model, quantize_tensor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 8, bias=False))


def size(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.mark.parametrize("mode", MODES)
def test_it_is_the_model_of_the_dequantised_weights(mode):
    model, x = mlp(), torch.randn(3, 5, 64)
    expected = copy.deepcopy(model)
    for layer in expected[::2]:
        layer.weight.copy_(dequantize_tensor(quantize_tensor(layer.weight, mode)))
    assert quantize_model(model, mode) is model
    assert torch.equal(model(x), expected(x))
    assert size(model) < 0.3 * size(expected)


def test_it_can_be_saved_and_cast():
    model, other, x = (
        quantize_model(mlp(), "nvfp4", outliers=2),
        quantize_model(mlp(), "nvfp4", outliers=2),
        torch.randn(64),
    )
    other.load_state_dict(load(save(model.state_dict())))
    assert torch.equal(other(x), model(x))
    assert other.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(other.float()[2].weight, model[2].weight)


def test_outlier_weights_stay_in_16_bits():
    layer, x = nn.Linear(64, 32).bfloat16(), torch.randn(50, 64).bfloat16()
    layer.weight[:, [7, 40]] *= 100
    x[:, [7, 40]] /= 100
    plain, kept = quantize_model(layer, "w8a16"), quantize_model(layer, "w8a16", outliers=2)
    assert torch.equal(kept.weight[:, [7, 40]], layer.weight[:, [7, 40]])
    assert (kept(x) - layer(x)).norm() < 0.1 * (plain(x) - layer(x)).norm()


def test_calibration_finds_outlier_activations():
    layer, x = nn.Linear(64, 32), torch.randn(50, 64)
    x[:, 9] *= 100
    assert quantize_model(layer, outliers=1, calibrate=lambda model: model(x)).outlier_columns.tolist() == [9]


def test_a_language_model_keeps_its_tied_output_layer_and_what_is_skipped():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=99, tie_word_embeddings=True, **sizes)), torch.arange(20)[None]
    before = model(ids).logits
    quantize_model(model, skip=["model.layers.0.mlp"])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert sum(isinstance(module, QuantizedLinear) for module in model.modules()) == 11
    assert 0 < (model(ids).logits - before).norm() < 0.02 * before.norm()


def test_parents_that_read_the_weight_and_layers_used_twice():
    block, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(1, 5, 32)
    before = block(x)
    assert 0 < (quantize_model(block)(x) - before).norm() < 0.02 * before.norm()
    twice = quantize_model(nn.Sequential(*[nn.Linear(4, 4)] * 2))
    assert twice[0] is twice[1]
    assert isinstance(twice[1], QuantizedLinear)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "q4_0"}, r"layer '3'.*blocks of 32"),
        ({"skip": ["head"]}, "head"),
        ({"outliers": -1}, "outliers is -1"),
    ],
)
def test_an_error_leaves_the_model_whole(options, message):
    model = mlp().append(nn.Linear(8, 8))
    with pytest.raises(InputError, match=message):
        quantize_model(model, **options)
    assert not any(isinstance(module, QuantizedLinear) for module in model.modules())
