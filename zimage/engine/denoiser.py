"""The transformer as a sampler's `denoise(x, sigma)`."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from zimage.devices import GIB
from zimage.engine.runner import ModelRunner
from zimage.model.positions import patchify
from zimage.sampling.denoising import Denoise, Prediction, model_times

STEPS_MODULATED_AT_ONCE = 8
# A step of fewer tokens times width squared is quicker to run than to launch, so it is worth a graph.
LAUNCH_BOUND_WORK = 1600 * 3840**2
# In eight bits a step has more launches and less time for them. A graph's memory serves nothing else.
EIGHT_BIT_LAUNCH_BOUND_WORK = 3 * LAUNCH_BOUND_WORK
ROOM_FOR_LARGE_GRAPHS = 8 * GIB


class Control(NamedTuple):
    latent: Tensor
    scale: float


class Denoiser:
    """It takes any sigma. Those of the schedule cost least, since their modulation is made several at a time."""

    def __init__(
        self, runner: ModelRunner, grid: tuple[int, int], sigmas: list[float], control: Control | None
    ) -> None:
        self.runner, self.grid, self.control = runner, grid, control
        self.dit = runner.networks.transformer
        self.scheduled = sigmas[:-1]
        self.times = model_times(self.scheduled).to(runner.device, non_blocking=True)
        self.ready: dict[float, tuple[Any, ...]] = {}

    def for_caption(self, caption: Tensor) -> Denoise:
        rope = self.dit.rope(len(caption), *self.grid)
        graphed = self._is_worth_a_graph(self.grid[0] * self.grid[1] + len(caption))
        forward = functools.partial(self.runner.graphs.run, self.dit) if graphed else self.dit
        return lambda x, sigma: Prediction(x, sigma, forward(x, caption, rope, *self._conditioning(sigma)))

    def _is_worth_a_graph(self, tokens: int) -> bool:
        plan, limit = self.runner.plan, LAUNCH_BOUND_WORK
        if self.runner.networks.eight_bits and plan.spare_bytes > ROOM_FOR_LARGE_GRAPHS:
            limit = EIGHT_BIT_LAUNCH_BOUND_WORK
        return tokens * self.dit.config.dim**2 < limit and not plan.streamed_blocks and not self.control

    def _conditioning(self, sigma: float) -> tuple[Any, ...]:
        """Returns the transformer's arguments that depend only on the noise level."""
        if sigma not in self.ready:
            if sigma not in self.scheduled:
                return self._modulate(self.times.new_full([1], model_times([sigma]).item()))[0]
            first = self.scheduled.index(sigma)
            run = slice(first, first + STEPS_MODULATED_AT_ONCE)
            self.ready = dict(zip(self.scheduled[run], self._modulate(self.times[run]), strict=True))
        return self.ready[sigma]

    def _modulate(self, times: Tensor) -> list[tuple[Any, ...]]:
        embedded = self.dit.embed_times(times)
        arguments = list(zip(*self.dit.modulate(embedded), strict=True))
        control_net = self.runner.networks.control
        if not (self.control and control_net):
            return arguments
        hints = functools.partial(control_net.start, self.dit, patchify(self.control.latent), self.control.scale)
        each_step = zip(arguments, control_net.modulation(embedded), strict=True)
        return [(*own, functools.partial(hints, affines)) for own, affines in each_step]
