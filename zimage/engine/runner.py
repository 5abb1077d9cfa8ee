"""A loaded model, with its caches of prompts and graphs."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from zimage import ops
from zimage.checkpoint.checkpoint import Checkpoint
from zimage.cuda.card import why_no_kernels
from zimage.cuda.graphs import GraphCache
from zimage.engine.autoencoder import Autoencoder
from zimage.engine.pixels import require_finite
from zimage.loading.merging import ActiveLoras
from zimage.loading.networks import Networks
from zimage.loading.planning import Plan
from zimage.model.positions import padded, patchify

RECENT_PROMPTS = 16


class ModelRunner:
    def __init__(self, checkpoint: Checkpoint, networks: Networks) -> None:
        self.checkpoint, self.networks = checkpoint, networks
        self.device, self.dtype = networks.device, networks.dtype
        self.autoencoder = Autoencoder(checkpoint, networks)
        self.graphs = GraphCache(self.device) if why_no_kernels(self.device) is None else None
        self.recent_captions: dict[object, Tensor] = {}
        self._largest_picture = 0

    @property
    def plan(self) -> Plan:
        return self.networks.plan

    def follow(self, plan: Plan) -> None:
        """Moves the layers that this plan places elsewhere."""
        if self.graphs and self.networks.must_move(plan):
            self.graphs.clear()  # They hold the layers' addresses.
        self.networks.follow(plan)
        if self.device.type == "cuda" and plan.pixels > self._largest_picture:
            # Blocks cached for smaller pictures cannot serve this one, while its own will serve them.
            torch.cuda.empty_cache()
            self._largest_picture = plan.pixels

    def use_loras(self, active: ActiveLoras) -> None:
        if self.networks.merger.holds(active):
            return
        self.recent_captions.clear()
        if self.graphs:
            self.graphs.clear()
        self.networks.merge(active)

    def encode(self, prompt: str) -> Tensor:
        """Returns the text encoder's output, [tokens, text_dim]."""
        ids = self.checkpoint.tokenize(prompt)
        encoder = self.networks.text_encoder
        # Attention is causal, so filling up to one of a few graph lengths changes no real token.
        filler = ids[-1:] * (padded(len(ids)) - len(ids)) if self.graphs else []
        forward = encoder if self.plan.streamed_text_layers else functools.partial(self.graphed, encoder)
        return self.finite(forward(encoder.embed(ids + filler))[: len(ids)], "text encoder")

    def caption(self, prompt: str, embeds: Tensor | None = None) -> Tensor:
        """Returns what the transformer's main layers read of a prompt, or of its encoding. Recent prompts are kept."""
        refine = self.networks.transformer.refine_caption
        if embeds is not None:
            return refine(embeds.contiguous())
        key = (ops.current_policy(), prompt)
        recent = self.recent_captions
        recent[key] = recent.pop(key) if key in recent else refine(self.encode(prompt))
        if len(recent) > RECENT_PROMPTS:
            del recent[next(iter(recent))]
        return recent[key]

    def warm_up(self) -> None:
        """Runs each network once on a small input, so that the libraries start up before the first picture."""
        if self.plan.streams:
            return  # That would read the streamed layers for nothing.
        encoder, dit = self.networks.text_encoder, self.networks.transformer
        caption = dit.refine_caption(encoder(encoder.embed([0] * padded(1))))
        affines, final_scales = dit.modulate(dit.embed_times(torch.zeros(8, device=self.device)))
        latent = torch.zeros(dit.config.latent_channels, 8, 8, device=self.device)
        patches = patchify(latent)
        torch.add(patches, dit(patches, caption, dit.rope(len(caption), 4, 4), affines[0], final_scales[0]))
        self.networks.vae(latent).float().isfinite().all()

    def graphed(self, network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        policy = ops.current_policy()
        if self.graphs is None or not policy.kernels:
            return network(*inputs)
        return self.graphs.run((network, policy), network, *inputs)

    def finite(self, x: Tensor, stage: str) -> Tensor:
        return require_finite(x, stage, self.dtype)
