"""The transformer as a sampler's `denoise(x, sigma)`."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from zimage.engine.runner import ModelRunner
from zimage.model.dit import Nag
from zimage.sampling.denoising import Denoise, Prediction, model_times

STEPS_MODULATED_AT_ONCE = 8


class Control(NamedTuple):
    patches: Tensor
    scale: float


class Denoiser:
    """It takes any sigma. Those of the schedule cost least, since their modulation is made several at a time."""

    def __init__(self, runner: ModelRunner, grid: tuple[int, int], sigmas: list[float], controlled: bool) -> None:
        self.transformer, self.grid = runner.networks.transformer, grid
        self.dit = self.transformer.weights.dit
        self.control_net = self.transformer.weights.control if controlled else None
        self.scheduled = sigmas[:-1]
        self.times = model_times(self.scheduled).to(runner.device, non_blocking=True)
        self.ready: dict[float, tuple[Tensor, ...]] = {}
        self.ropes: dict[int, Tensor] = {}

    def nag(self, caption: Tensor, negative: Tensor, scale: float) -> Nag:
        rope = torch.cat([self.dit.rope.of_negative(len(negative), len(caption)), self._rope(caption)])
        return Nag(negative, rope, self.times.new_full([1], scale))

    def for_caption(self, caption: Tensor, control: Control | None = None, nag: Nag | None = None) -> Denoise:
        rope = self._rope(caption)

        def denoise(x: Tensor, sigma: float) -> Prediction:
            affines, final_scale, *control_affines = self._modulation(sigma)
            inputs = x, caption, rope, affines, final_scale
            if control and self.control_net:
                hints = functools.partial(self.control_net.start, self.dit, *control, *control_affines)
                direction = self.dit(*inputs, hints, nag)
            elif nag:
                direction = self.transformer.run(self.dit.step_with_nag, *inputs, *nag)
            else:
                direction = self.transformer.run(self.dit, *inputs)
            return Prediction(x, sigma, direction)

        return denoise

    def _rope(self, caption: Tensor) -> Tensor:
        if len(caption) not in self.ropes:
            self.ropes[len(caption)] = self.dit.rope(len(caption), *self.grid)
        return self.ropes[len(caption)]

    def _modulation(self, sigma: float) -> tuple[Tensor, ...]:
        """Returns the blocks' affines, the final norm's scale, and any ControlNet's affines."""
        if sigma not in self.ready:
            if sigma not in self.scheduled:
                return self._modulate(self.times.new_full([1], model_times([sigma]).item()))[0]
            first = self.scheduled.index(sigma)
            run = slice(first, first + STEPS_MODULATED_AT_ONCE)
            self.ready = dict(zip(self.scheduled[run], self._modulate(self.times[run]), strict=True))
        return self.ready[sigma]

    def _modulate(self, times: Tensor) -> list[tuple[Tensor, ...]]:
        embedded = self.dit.embed_times(times)
        for_all_steps = list(self.dit.modulate(embedded))
        if self.control_net:
            for_all_steps.append(self.control_net.modulation(embedded))
        return list(zip(*for_all_steps, strict=True))
