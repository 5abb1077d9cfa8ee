"""Random numbers, drawn as diffusers draws them."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zimage.request.seeds import MAX_SEED, NO_SEED


def draw_noise(shape: Sequence[int], generator: torch.Generator | None, device: torch.device) -> Tensor:
    """Returns FP32 noise on `device`. It is drawn on the generator's own, so a seed means the same everywhere."""
    origin = generator.device if generator else device
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=origin).to(device)


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def seed_of(generator: torch.Generator | None) -> int:
    """Returns the seed that would give this generator's next numbers on any machine, or NO_SEED."""
    if generator is None or generator.device.type != "cpu" or generator.initial_seed() > MAX_SEED:
        return NO_SEED
    seed = generator.initial_seed()
    return seed if torch.equal(generator.get_state(), seeded(seed).get_state()) else NO_SEED


def add_noise(clean: Tensor, noise: Tensor, sigma: float) -> Tensor:
    return sigma * noise + (1 - sigma) * clean


def varied(noise: Tensor, amount: float, seed: int, variation_seed: int) -> Tensor:
    """Turns noise towards other noise. It stays white, and at 1 nothing of it is left."""
    mixed = hashlib.sha256(f"{seed} {variation_seed}".encode()).digest()
    other = draw_noise(noise.shape, seeded(int.from_bytes(mixed[:7])), noise.device)
    return math.cos(amount * math.pi / 2) * noise + math.sin(amount * math.pi / 2) * other


def jittered(text: Tensor, amount: float, generator: torch.Generator | None) -> Tensor:
    """Adds uniform noise, of up to `amount` standard deviations, to half of a text encoding's values."""
    origin = generator.device if generator else text.device
    chosen, uniform = torch.rand((2, *text.shape), generator=generator, device=origin).to(text.device)
    return (text + (chosen < 0.5) * (2 * uniform - 1) * (amount * text.float().std())).to(text.dtype)
