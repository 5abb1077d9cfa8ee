"""A loaded model, with its caches of prompts and graphs."""

import torch
from torch import Tensor

from zimage.checkpoint.checkpoint import Checkpoint
from zimage.engine.autoencoder import Autoencoder
from zimage.engine.networks import Networks
from zimage.engine.pixels import is_finite, require_finite
from zimage.engine.prompts import PromptEncoder
from zimage.loading.merging import ActiveLoras
from zimage.loading.planning import Plan
from zimage.model.positions import padded, patchify


class ModelRunner:
    def __init__(self, checkpoint: Checkpoint, networks: Networks) -> None:
        self.checkpoint, self.networks = checkpoint, networks
        self.device = networks.device
        self.autoencoder = Autoencoder(checkpoint, networks)
        self.graphs = networks.transformer.graphs
        self.prompts = PromptEncoder(checkpoint, networks, self.graphs)
        self._largest_picture = 0

    @property
    def plan(self) -> Plan:
        return self.networks.plan

    def follow(self, plan: Plan) -> None:
        """Moves the layers that this plan places elsewhere."""
        self.networks.follow(plan)
        if self.device.type == "cuda" and plan.pixels > self._largest_picture:
            # Blocks cached for smaller pictures cannot serve this one, while its own will serve them.
            torch.cuda.empty_cache()
            self._largest_picture = plan.pixels

    def use_loras(self, active: ActiveLoras) -> None:
        transformer = self.networks.transformer
        if not transformer.weights.merger.holds(active):
            self.prompts.captions.clear()
            transformer.use_loras(active)

    def warm_up(self) -> None:
        """Runs each network once on a small input, so that the libraries start up before the first picture."""
        if self.plan.streams:
            return  # That would read the streamed layers for nothing.
        encoder, dit = self.networks.text_encoder, self.networks.transformer.weights.dit
        caption = dit.refine_caption(dit.embed_caption(encoder(encoder.embed([0] * padded(1)))))
        affines, final_scales = dit.modulate(dit.embed_times(torch.zeros(8, device=self.device)))
        latent = torch.zeros(dit.config.latent_channels, 8, 8, device=self.device)
        patches = patchify(latent)
        torch.add(patches, dit(patches, caption, dit.rope(len(caption), 4, 4), affines[0], final_scales[0]))
        is_finite(self.networks.vae(latent).float())

    def finite(self, x: Tensor, stage: str) -> Tensor:
        return require_finite(x, stage, self.networks.precision.weights)
