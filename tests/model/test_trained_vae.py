"""Our VAE's code on trained weights and a real photo. Stability AI's sd-vae-ft-mse has the same layers."""

from types import SimpleNamespace

import diffusers
import pytest
import skimage.data
import torch
from huggingface_hub import snapshot_download
from tiny import psnr

from zimage.checkpoint.part import checked_part, part_in_memory
from zimage.checkpoint.part_kinds import VAE, VAE_ENCODER
from zimage.engine.networks import load_alone
from zimage.loading.arithmetic import precision_for

STRIP_BYTES = 1 << 20


@pytest.fixture(scope="module")
def trained():
    try:
        folder = snapshot_download("stabilityai/sd-vae-ft-mse", allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded ({type(error).__name__})")
    theirs = diffusers.AutoencoderKL.from_pretrained(folder).requires_grad_(False)
    photo = torch.from_numpy(skimage.data.astronaut()[90:154, 190:238]) / 255
    latent = theirs.encode(2 * photo.permute(2, 0, 1)[None] - 1).latent_dist.mean
    decoded = theirs.decode(latent).sample[0].permute(1, 2, 0)
    return SimpleNamespace(tensors=theirs.state_dict(), photo=photo, latent=latent[0], decoded=decoded)


@pytest.mark.parametrize(("dtype", "decibels"), [(torch.float32, 80), (torch.float16, 50), (torch.bfloat16, 40)])
def test_both_halves_whole_and_in_strips(trained, dtype, decibels):
    device = torch.device("cpu")
    part = part_in_memory(VAE, trained.tensors, {"scaling_factor": 1, "shift_factor": 0})
    parts = checked_part(VAE_ENCODER, part.tensors, part.config, part.origin), part
    encoder, decoder = (load_alone(part, device, precision_for(device, dtype, False)) for part in parts)
    for spare_bytes in (None, STRIP_BYTES):
        latent = encoder(trained.photo, None, spare_bytes)
        assert psnr(latent, trained.latent, trained.latent.abs().max().item()) > decibels
        assert psnr(decoder(trained.latent, spare_bytes).float(), trained.decoded, 2) > decibels
