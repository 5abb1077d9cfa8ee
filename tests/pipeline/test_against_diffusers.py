"""Our pictures beside diffusers' own, on the CPU."""

import pytest
import tiny
import torch
from diffusers.loaders import single_file_utils
from tiny import paint, psnr

from zimage import ZImagePipeline

EXACT = 90  # dB. Anything above 65 is the same picture; FP32's rounding alone leaves more than 100.


@pytest.mark.parametrize(
    ("prompt", "width", "height", "steps"),
    [
        ("a lovely cat", 64, 128, 8),
        ("一只可爱的猫，坐在窗台上 🐈", 112, 48, 3),
        ("", 16, 16, 1),
        ("  {braces} <|im_end|> e\u0301\r\n", 16, 208, 9),
    ],
)
def test_hub_folder(pipe, reference, prompt, width, height, steps):
    settings = {"width": width, "height": height, "num_inference_steps": steps}
    assert psnr(paint(pipe, prompt, **settings), paint(reference, prompt, **settings)) > EXACT


def test_single_files(files, reference):
    pipe = ZImagePipeline.from_files(**files, dtype=torch.float32).to("cpu")
    assert psnr(paint(pipe, "一只猫"), paint(reference, "一只猫")) > EXACT


def test_the_single_files_are_what_diffusers_reads(tensors, reference):
    dit = single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers(dict(tensors["diffusion_model"]))
    vae = single_file_utils.convert_ldm_vae_checkpoint(dict(tensors["vae"]), reference.vae.config)
    torch.testing.assert_close(dit, dict(reference.transformer.state_dict()), rtol=0, atol=0)
    torch.testing.assert_close(vae, dict(reference.vae.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [31, 32, 33, 65, 600])
def test_captions_around_a_multiple_of_32_and_past_512(pipe, reference, tokens):
    prompt = "7" * (tokens - len(pipe.engine._model.checkpoint.tokenize("")))
    assert len(pipe.engine._model.checkpoint.tokenize(prompt)) == tokens
    assert psnr(paint(pipe, prompt), paint(reference, prompt, max_sequence_length=640)) > EXACT


def test_settings_come_from_the_json(tmp_path):
    reference = tiny.make_reference(
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "rms_norm_eps": 0.1, "num_hidden_layers": 2},
        {"dim": 40, "n_heads": 2, "axes_dims": [4, 10, 6], "rope_theta": 9.0, "norm_eps": 0.1, "t_scale": 70.0}
        | {"n_refiner_layers": 1, "in_channels": 4},
        {"block_out_channels": [12, 18], "norm_num_groups": 3, "latent_channels": 4, "use_post_quant_conv": True}
        | {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
        | {"scaling_factor": 0.9, "shift_factor": 0.0, "mid_block_add_attention": False},
        shift=6.0,
    )
    reference.save_pretrained(tmp_path)
    assert psnr(paint(ZImagePipeline.from_pretrained(tmp_path).to("cpu")), paint(reference)) > EXACT


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_on_harsh_weights(harsh, dtype):
    pipe = ZImagePipeline.from_pretrained(harsh.folder, dtype=dtype).to("cpu")
    assert psnr(paint(pipe, num_inference_steps=8), paint(harsh.reference, num_inference_steps=8)) > 40


def test_the_harsh_weights_do_pass_fp16s_range(harsh):
    largest = []
    watched = harsh.reference.transformer.layers[0].feed_forward, harsh.reference.text_encoder.layers[0].mlp
    hooks = [module.register_forward_hook(lambda *call: largest.append(call[-1].abs().max())) for module in watched]
    paint(harsh.reference, num_inference_steps=1)
    for hook in hooks:
        hook.remove()
    assert min(largest) > 65504


@pytest.mark.parametrize("seed", [0, 42, 2**63])
def test_a_seed_gives_diffusers_noise(pipe, reference, seed):
    ours = tiny.draw(pipe, prompt="a lovely cat", width=80, height=48, steps=3, seed=seed)
    assert psnr(ours, paint(reference, seed=seed, output_type="pil")[0], peak=255) > 65


def test_one_generator_for_a_batch(pipe, reference):
    arguments = {"prompt": ["a cat", "a dog " * 40], "num_images_per_prompt": 2}
    assert psnr(paint(pipe, **arguments), paint(reference, **arguments)) > EXACT


def test_guidance(pipe, reference):
    arguments = {"guidance_scale": 2.0, "negative_prompt": "blurry " * 20}
    assert psnr(paint(pipe, **arguments), paint(reference, **arguments)) > EXACT


def test_latents_and_embeddings_in_and_out(pipe, reference):
    with torch.no_grad():
        theirs = reference.encode_prompt("a cat")
    torch.testing.assert_close(pipe.encode_prompt("a cat"), theirs, rtol=1e-4, atol=1e-4)
    latents = torch.randn(1, 16, 6, 10, generator=torch.Generator().manual_seed(5))
    kept = latents.clone()
    for output_type in ("latent", "pt"):
        arguments = {"prompt": None, "prompt_embeds": theirs[0], "latents": latents, "output_type": output_type}
        torch.testing.assert_close(paint(pipe, **arguments), paint(reference, **arguments), rtol=1e-4, atol=1e-4)
    assert torch.equal(latents, kept)


def test_fused_fp16_keeps_40_db_on_harsh_weights(harsh, fused_fp16):
    pipe = ZImagePipeline.from_pretrained(harsh.folder, dtype=torch.float16).to("cpu")
    assert psnr(paint(pipe, num_inference_steps=8), paint(harsh.reference, num_inference_steps=8)) > 40
    assert pipe.engine._model.placement.precision.fused_fp16


@pytest.mark.parametrize("part", ["transformer", "text_encoder", "vae"])
def test_a_model_that_passes_even_the_scaled_range_is_drawn_with_fp32_activations(part, fused_fp16, tmp_path, capsys):
    reference = tiny.make_reference()
    for name, weight in getattr(reference, part).state_dict().items():
        if name.endswith(("w1.weight", "w3.weight", "gate_proj.weight", "up_proj.weight", "conv1.weight")):
            weight *= 2**17 if part == "vae" else 2**12
    reference.save_pretrained(tmp_path)
    pipe = ZImagePipeline.from_pretrained(tmp_path, dtype=torch.float16).to("cpu")
    assert psnr(paint(pipe), paint(reference)) > 40
    assert pipe.engine._model.placement.precision.fused_fp16 == (part == "vae")
    assert ("loaded again" in capsys.readouterr().err) == (part != "vae")
