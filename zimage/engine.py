"""A loaded model, and the three stages of a picture: text, sampling, decoding."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from zimage import devices, ops, sampling
from zimage.cuda.card import why_no_kernels
from zimage.cuda.graphs import GraphCache
from zimage.errors import NotEnoughMemoryError, NotFiniteError
from zimage.loading.networks import Networks
from zimage.loading.planning import Plan
from zimage.model.positions import PATCH, padded, patchify, unpatchify
from zimage.model.vae import Decoder

RECENT_PROMPTS = 16
STEPS_MODULATED_AT_ONCE = 8
# A step of fewer tokens times width squared is quicker to run than to launch, so it is worth a graph.
LAUNCH_BOUND_WORK = 1600 * 3840**2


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
        return self._finite(text[: len(ids)], "text encoder")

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

    def sample(
        self,
        noise: Tensor,
        sigmas: Tensor,
        caption: Tensor,
        negative: Tensor | None = None,
        guidance: float = 0,
        on_step: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """From noise: [channels, height, width] to the latent. `on_step` is called at the start and after each step."""
        if self.device.type == "cuda" and noise.numel() > self.largest_latent:
            # Blocks cached for smaller pictures cannot serve this one, while its own will serve them.
            torch.cuda.empty_cache()
            self.largest_latent = noise.numel()
        dit = self.networks.transformer
        rows, columns = noise.shape[1] // PATCH, noise.shape[2] // PATCH
        texts = [(text, dit.rope(len(text), rows, columns)) for text in (caption, negative) if text is not None]
        launch_bound = (rows * columns + len(caption)) * dit.config.dim**2 < LAUNCH_BOUND_WORK
        forward = functools.partial(self._graphed, dit) if launch_bound and not self.plan.away[1] else dit

        def predict(affines: Tensor, final_scale: Tensor, patches: Tensor) -> Tensor:
            outputs = [forward(patches, text, turns, affines, final_scale) for text, turns in texts]
            return outputs[0] if negative is None else sampling.guided(outputs[0], outputs[1], guidance)

        times, patches = sampling.model_times(sigmas).to(self.device), patchify(noise)

        def predictors() -> Iterator[sampling.Predict]:
            for run in times.split(STEPS_MODULATED_AT_ONCE):
                for modulation in zip(*dit.modulate(run), strict=True):
                    yield functools.partial(predict, *modulation)

        on_step()
        for stepped in sampling.euler(patches, sigmas, predictors()):
            patches = stepped
            on_step()
        return self._finite(unpatchify(patches, rows, columns), "diffusion transformer")

    def decode(self, latent: Tensor, at_once: bool = True, on_cpu: Callable[[], Decoder] | None = None) -> Tensor:
        """The picture, [height, width, 3] in FP32 from 0 to 1. Each way is tried if the one before lacks memory."""
        vae, spare = self.networks.vae, self.plan.spare_bytes
        ways = [lambda: vae(latent)] * at_once + [lambda: vae(latent, spare), lambda: vae(latent, spare / 8)]
        if on_cpu and self.device.type != "cpu":
            ways.append(lambda: on_cpu()(latent.cpu(), devices.GIB))
        for way in ways:
            try:
                return ops.scale(self._finite(way().float(), "VAE"), 0.5, 0.5).clamp_(0, 1)
            except (MemoryError, RuntimeError) as error:
                if not devices.is_out_of_memory(error):
                    raise
        failure = NotEnoughMemoryError(
            f"{self.device} ran out of memory while decoding; free some and give this error's `latents` to "
            "`pipe.decode`, or try a smaller size"
        )
        failure.latents = latent.cpu()[None]
        raise failure

    def rehearse(self) -> None:
        """Runs each network once on a small input, so that the libraries start up before the first picture."""
        dit, new = self.networks.transformer, functools.partial(torch.zeros, device=self.device)
        if any(self.plan.away):
            return  # That would read the layers that are away, for nothing.
        caption = dit.refine_caption(self.networks.text_encoder(self.networks.text_encoder.embed([0] * padded(1))))
        affines, final_scales = dit.modulate(new(STEPS_MODULATED_AT_ONCE))
        latent = new(dit.config.latent_channels, 8, 8)
        patches = patchify(latent)
        patches = torch.add(patches, dit(patches, caption, dit.rope(len(caption), 4, 4), affines[0], final_scales[0]))
        self.networks.vae(latent).float().isfinite().all()

    def _graphed(self, network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        policy = ops.current_policy()
        if self.graphs is None or not policy.kernels:
            return network(*inputs)
        return self.graphs.run((network, policy), network, *inputs)

    def _finite(self, x: Tensor, stage: str) -> Tensor:
        if not x.isfinite().all():
            other = " or try --dtype bfloat16 or float32" if self.dtype == torch.float16 else ""
            raise NotFiniteError(
                f"the {stage} gave NaN or infinity; its weights may be damaged, so download them again{other}"
            )
        return x
