"""A loaded model, and its two costly stages: text and sampling."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zimage import ops
from zimage.cuda.card import why_no_kernels
from zimage.cuda.graphs import GraphCache
from zimage.errors import NotFiniteError
from zimage.loading.networks import Networks
from zimage.loading.planning import Plan
from zimage.model.positions import PATCH, padded, patchify, unpatchify
from zimage.pipeline.adapters import Active
from zimage.sampling import schedules as sampling

RECENT_PROMPTS = 16
STEPS_MODULATED_AT_ONCE = 8
# A step of fewer tokens times width squared is quicker to run than to launch, so it is worth a graph.
LAUNCH_BOUND_WORK = 1600 * 3840**2


# Of a step's index, its latent and its estimate of the finished one. It returns the latent to go on from.
AfterStep = Callable[[int, Tensor, Tensor], Tensor]


class Control(NamedTuple):
    latent: Tensor
    scale: float


class Engine:
    def __init__(self, networks: Networks, plan: Plan, device: torch.device, dtype: torch.dtype) -> None:
        self.networks, self.plan, self.device, self.dtype = networks, plan, device, dtype
        self.graphs = GraphCache(device) if why_no_kernels(device) is None else None
        self.recent_captions: dict[object, Tensor] = {}
        self.largest_latent = 0

    def encode(self, ids: list[int]) -> Tensor:
        """The text encoder's output, [tokens, text_dim]."""
        # Attention is causal, so filling up to one of a few graph lengths changes no real token.
        filled = ids + ids[-1:] * (padded(len(ids)) - len(ids) if self.graphs else 0)
        encoder = self.networks.text_encoder
        text = (encoder if self.plan.away[0] else functools.partial(self._graphed, encoder))(encoder.embed(filled))
        return self.finite(text[: len(ids)], "text encoder")

    def caption(self, text: list[int] | Tensor) -> Tensor:
        """What the transformer's main layers read, from tokens or from their encoding. Recent tokens are remembered."""
        refine = self.networks.transformer.refine_caption
        if isinstance(text, Tensor):
            return refine(text.contiguous())
        key, recent = (ops.current_policy(), *text), self.recent_captions
        recent[key] = recent.pop(key) if key in recent else refine(self.encode(text))
        if len(recent) > RECENT_PROMPTS:
            del recent[next(iter(recent))]
        return recent[key]

    def use_loras(self, active: Active) -> None:
        self.recent_captions.clear()
        if self.graphs:
            self.graphs.clear()
        if self.networks.conveyor:
            self.networks.conveyor.forget()
        self.networks.merger.change(active, self.networks.refills, self.device)

    def sample(
        self,
        noise: Tensor,
        sigmas: Tensor,
        caption: Tensor,
        guidance: sampling.Guidance | None = None,
        on_step: Callable[[], None] = lambda: None,
        control: Control | None = None,
        after_step: AfterStep | None = None,
    ) -> Tensor:
        """Euler's method from noise: [channels, height, width]. `on_step` is called first, and after each step."""
        if self.device.type == "cuda" and noise.numel() > self.largest_latent:
            # Blocks cached for smaller pictures cannot serve this one, while its own will serve them.
            torch.cuda.empty_cache()
            self.largest_latent = noise.numel()
        dit, grid = self.networks.transformer, (noise.shape[1] // PATCH, noise.shape[2] // PATCH)
        texts = [(text, dit.rope(len(text), *grid)) for text in (caption, *([guidance.negative] if guidance else []))]
        times, levels, patches = sampling.model_times(sigmas), sigmas.tolist(), patchify(noise)
        steps = self._steps(times.to(self.device), len(patches) + len(caption), control)
        on_step()
        for index, (predict, time) in enumerate(zip(steps, times.tolist(), strict=True)):
            direction = predict(patches, *texts[0])
            if guidance and guidance.applies_at(time):
                direction = guidance(direction, predict(patches, *texts[1]))
            patches = torch.add(patches, direction, alpha=(sigmas[index] - sigmas[index + 1]).item())
            if after_step:
                finished = torch.add(patches, direction, alpha=levels[index + 1])
                patches = patchify(after_step(index, unpatchify(patches, *grid), unpatchify(finished, *grid)))
            on_step()
        return self.finite(unpatchify(patches, *grid), "diffusion transformer")

    def _steps(self, times: Tensor, tokens: int, control: Control | None) -> Iterator[Callable[..., Tensor]]:
        """Each step's forward pass, as a function of the patches, a caption and its turns."""
        dit, net = self.networks.transformer, self.networks.control
        launch_bound = tokens * dit.config.dim**2 < LAUNCH_BOUND_WORK and not self.plan.away[1] and not control
        forward = functools.partial(self._graphed, dit) if launch_bound else dit
        for run in times.split(STEPS_MODULATED_AT_ONCE) if len(times) else ():
            time = dit.embed_times(run)
            arguments: list[tuple[Any, ...]] = list(zip(*dit.modulate(time), strict=True))
            if control and net:
                hints = functools.partial(net.hints, dit, patchify(control.latent), control.scale)
                each_step = zip(arguments, net.modulation(time), strict=True)
                arguments = [(*own, functools.partial(hints, affines)) for own, affines in each_step]
            for own in arguments:
                yield lambda *inputs, own=own: forward(*inputs, *own)

    def rehearse(self) -> None:
        """Runs each network once on a small input, so that the libraries start up before the first picture."""
        dit, new = self.networks.transformer, functools.partial(torch.zeros, device=self.device)
        if any(self.plan.away):
            return  # That would read the layers that are away, for nothing.
        caption = dit.refine_caption(self.networks.text_encoder(self.networks.text_encoder.embed([0] * padded(1))))
        affines, final_scales = dit.modulate(dit.embed_times(new(STEPS_MODULATED_AT_ONCE)))
        latent = new(dit.config.latent_channels, 8, 8)
        patches = patchify(latent)
        patches = torch.add(patches, dit(patches, caption, dit.rope(len(caption), 4, 4), affines[0], final_scales[0]))
        self.networks.vae(latent).float().isfinite().all()

    def _graphed(self, network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        policy = ops.current_policy()
        if self.graphs is None or not policy.kernels:
            return network(*inputs)
        return self.graphs.run((network, policy), network, *inputs)

    def finite(self, x: Tensor, stage: str) -> Tensor:
        if not x.isfinite().all():
            other = " or try --dtype bfloat16 or float32" if self.dtype == torch.float16 else ""
            raise NotFiniteError(
                f"the {stage} gave NaN or infinity; its weights may be damaged, so download them again{other}"
            )
        return x
