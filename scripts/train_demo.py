"""Train the demo model on the pictures of `shapes.py`, and save it as a hub folder.

    python scripts/train_demo.py models/demo

The modules are diffusers' and transformers' own, so the result is a checkpoint that zimage did not write.
"""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import shapes
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, ZImagePipeline, ZImageTransformer2DModel
from torch import Tensor, nn
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3Model

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
CAPTION_TOKENS = 32
GRID = shapes.SIZE // 16
TEXT_DIM = 64


def orthogonalised(update: Tensor) -> Tensor:
    """Returns Muon's direction, by Newton-Schulz iteration. torch's own Muon takes no convolutions."""
    x = update.flatten(1).bfloat16()
    tall = x.shape[0] > x.shape[1]
    x = (x.T if tall else x) / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.T if tall else x).reshape(update.shape) * 0.2 * max(x.shape) ** 0.5


def fit(name: str, model: nn.Module, loss_of_batch: Callable[[], Tensor], steps: int, rate: float) -> None:
    """Trains with Muon for hidden matrices and Adam for the rest, with a warm-up and a linear decay."""
    momenta = {
        weight: torch.zeros_like(weight)
        for key, weight in model.named_parameters()
        if weight.ndim > 1 and min(weight.shape[:2]) >= 16 and "embed_tokens" not in key
    }
    adam = torch.optim.Adam([weight for weight in model.parameters() if weight not in momenta], betas=(0.9, 0.98))
    for step in range(steps):
        adam.param_groups[0]["lr"] = now = rate * min((step + 1) / 50, 1, 1.4 * (1 - step / steps))
        with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
            loss = loss_of_batch()
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        for weight, momentum in momenta.items():
            if weight.grad is not None:
                momentum.lerp_(weight.grad, 0.1)
                weight.data.sub_(orthogonalised(weight.grad.lerp(momentum, 0.9)), alpha=now)
        if step % 100 == 0 or step == steps - 1:
            print(f"{name} {step}/{steps}: loss {loss.item():.5f}", flush=True)


def pixels(scenes: list[shapes.Scene], rng: random.Random, device: str) -> Tensor:
    pictures = np.stack([shapes.draw(scene, rng) for scene in scenes])
    return torch.from_numpy(pictures).to(device).permute(0, 3, 1, 2) / 127.5 - 1


def train_vae(steps: int, rng: random.Random, device: str) -> AutoencoderKL:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 32, 48, 64),
        layers_per_block=1,
        latent_channels=16,
        norm_num_groups=4,
        sample_size=shapes.SIZE,
        scaling_factor=1.0,
        shift_factor=0.0,
        use_quant_conv=False,
        use_post_quant_conv=False,
    ).to(device, memory_format=torch.channels_last)

    def loss_of_batch() -> Tensor:
        target = pixels([shapes.random_scene(rng) for _ in range(4)], rng, device)
        latents = vae.encode(target).latent_dist.mean.float()
        # The noise teaches the decoder to clean up after an imperfect transformer.
        noisy = latents + 0.4 * torch.rand(len(latents), 1, 1, 1, device=device) * torch.randn_like(latents)
        error = vae.decode(noisy).sample.float() - target
        return error.abs().mean() + 2 * error.square().mean() + 0.05 * (latents.square().mean() - 1).square()

    fit("vae", vae, loss_of_batch, steps, rate=3e-3)
    # The posterior's variance took no part in training: make it negligible.
    vae.encoder.conv_out.weight.data[16:] = 0
    vae.encoder.conv_out.bias.data[16:] = -12
    return vae.to(memory_format=torch.contiguous_format)


def train_tokenizer(rng: random.Random) -> Qwen2Tokenizer:
    captions = [f"user\n{shapes.caption(shapes.random_scene(rng), rng)}\nassistant\n" for _ in range(20_000)]
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(
        captions, vocab_size=512, new_special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False
    )
    tokenizer.chat_template = CHAT.format("{{ messages[0].content }}") + "\n"  # Jinja drops a last newline.
    return tokenizer


def predict(dit: ZImageTransformer2DModel, patches: Tensor, sigma: Tensor, text: Tensor, real: Tensor) -> Tensor:
    """Runs diffusers' forward pass for a batch of equal lengths, without its loops over the pictures."""
    grid = dit.create_coordinate_grid
    image_rope = dit.rope_embedder(grid((1, GRID, GRID), (CAPTION_TOKENS + 1, 0, 0), text.device).flatten(0, 2))
    text_rope = dit.rope_embedder(grid((CAPTION_TOKENS, 1, 1), (1, 0, 0), text.device).flatten(0, 2))
    time = dit.t_embedder((1 - sigma) * 1000)
    image = dit.noise_refiner[0](dit.all_x_embedder["2-1"](patches).float(), None, image_rope[None], time)
    text = torch.where(real[..., None], dit.cap_embedder(text), dit.cap_pad_token)
    x = torch.cat([image, dit.context_refiner[0](text, None, text_rope[None])], dim=1)
    for layer in dit.layers:
        x = layer(x, None, torch.cat([image_rope, text_rope])[None], time)
    return dit.all_final_layer["2-1"](x[:, : GRID * GRID], time)


def train_transformer(
    vae: AutoencoderKL, tokenizer: Qwen2Tokenizer, steps: int, rng: random.Random, device: str
) -> tuple[Qwen3Model, ZImageTransformer2DModel]:
    encoder = Qwen3Model(
        Qwen3Config(
            vocab_size=len(tokenizer),
            hidden_size=TEXT_DIM,
            intermediate_size=128,
            num_hidden_layers=3,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=32,
            use_cache=False,
        )
    )
    dit = ZImageTransformer2DModel(
        dim=192,
        n_layers=4,
        n_refiner_layers=1,
        n_heads=3,
        n_kv_heads=3,
        cap_feat_dim=TEXT_DIM,
        axes_dims=[16, 24, 24],
        axes_lens=[1536, 512, 512],
    )
    scenes = [shapes.random_scene(rng) for _ in range(12_000)]
    with torch.no_grad():
        batches = (pixels(scenes[first : first + 50], rng, device) for first in range(0, len(scenes), 50))
        latents = torch.cat([vae.encode(batch).latent_dist.mean for batch in batches])
    patches = latents.reshape(-1, 16, GRID, 2, GRID, 2).permute(0, 2, 4, 3, 5, 1).reshape(-1, GRID * GRID, 64)

    def loss_of_batch() -> Tensor:
        chosen = rng.sample(range(len(scenes)), 32)
        prompts = [CHAT.format(shapes.caption(scenes[index], rng)) for index in chosen]
        tokens = tokenizer(prompts, padding="max_length", max_length=CAPTION_TOKENS, return_tensors="pt").to(device)
        text = encoder(tokens.input_ids, output_hidden_states=True).hidden_states[-2]
        clean = patches[chosen]
        noise = torch.randn_like(clean)
        # Most sigmas are high, where only the caption tells what to draw. Some are exactly 1, where sampling starts.
        level = (0.08 + torch.rand(len(clean), device=device)).clamp(max=1)
        sigma = 4 * level / (1 + 3 * level)
        output = predict(dit, clean.lerp(noise, sigma[:, None, None]), sigma, text, tokens.attention_mask.bool())
        return F.mse_loss(output.float(), clean - noise)

    fit("transformer", nn.ModuleList([encoder, dit]).to(device), loss_of_batch, steps, rate=2e-3)
    return encoder, dit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vae-steps", type=int, default=4000)
    parser.add_argument("--transformer-steps", type=int, default=6000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = train_tokenizer(rng)
    vae = train_vae(args.vae_steps, rng, args.device)
    encoder, dit = train_transformer(vae, tokenizer, args.transformer_steps, rng, args.device)
    pipeline = ZImagePipeline(FlowMatchEulerDiscreteScheduler(shift=3.0), vae, encoder, tokenizer, dit)
    pipeline.to("cpu", torch.bfloat16).save_pretrained(args.folder)
    index = args.folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_default_size": shapes.SIZE}, indent=2) + "\n")


if __name__ == "__main__":
    main()
