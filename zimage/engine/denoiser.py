"""The transformer as a sampler's `denoise(x, sigma)`."""

import functools
from typing import NamedTuple

from torch import Tensor

from zimage.devices import GIB
from zimage.engine.runner import ModelRunner
from zimage.sampling.denoising import Denoise, Prediction, model_times

STEPS_MODULATED_AT_ONCE = 8
# A step of fewer tokens times width squared is quicker to run than to launch, so it is worth a graph.
LAUNCH_BOUND_WORK = 1600 * 3840**2
# In eight bits a step has more launches and less time for them. A graph keeps its memory, so a large one needs room.
EIGHT_BIT_LAUNCH_BOUND_WORK = 3 * LAUNCH_BOUND_WORK
ROOM_FOR_LARGE_GRAPHS = 8 * GIB


class Control(NamedTuple):
    patches: Tensor
    scale: float


class Denoiser:
    """It takes any sigma. Those of the schedule cost least, since their modulation is made several at a time."""

    def __init__(self, runner: ModelRunner, grid: tuple[int, int], sigmas: list[float], controlled: bool) -> None:
        self.runner, self.grid = runner, grid
        self.dit = runner.networks.transformer
        self.control_net = runner.networks.control if controlled else None
        self.scheduled = sigmas[:-1]
        self.times = model_times(self.scheduled).to(runner.device, non_blocking=True)
        self.ready: dict[float, tuple[Tensor, ...]] = {}
        self.ropes: dict[int, Tensor] = {}

    def for_caption(self, caption: Tensor, control: Control | None = None) -> Denoise:
        if len(caption) not in self.ropes:
            self.ropes[len(caption)] = self.dit.rope(len(caption), *self.grid)
        rope = self.ropes[len(caption)]
        graphed = self._is_worth_a_graph(self.grid[0] * self.grid[1] + len(caption))
        forward = functools.partial(self.runner.graphs.run, self.dit) if graphed else self.dit

        def denoise(x: Tensor, sigma: float) -> Prediction:
            affines, final_scale, *control_affines = self._modulation(sigma)
            if not (control and self.control_net):
                return Prediction(x, sigma, forward(x, caption, rope, affines, final_scale))
            hints = functools.partial(self.control_net.start, self.dit, *control, *control_affines)
            return Prediction(x, sigma, self.dit(x, caption, rope, affines, final_scale, hints))

        return denoise

    def _is_worth_a_graph(self, tokens: int) -> bool:
        plan, limit = self.runner.plan, LAUNCH_BOUND_WORK
        if self.runner.networks.eight_bits and plan.spare_bytes > ROOM_FOR_LARGE_GRAPHS:
            limit = EIGHT_BIT_LAUNCH_BOUND_WORK
        return tokens * self.dit.config.dim**2 < limit and not plan.streamed_blocks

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
