"""From a prompt to the caption that the transformer reads."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zimage import ops
from zimage.checkpoint.checkpoint import Checkpoint
from zimage.engine.networks import Networks
from zimage.engine.pixels import require_finite
from zimage.errors import InputError
from zimage.model.positions import padded
from zimage.transformer.graphs import Graphs

RECENT_PROMPTS = 16
# The most that share one pass of the text encoder's weights, and the most later prompts that are searched for them.
MAX_PROMPTS_A_PASS = 16
MAX_LOOKAHEAD = 256


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint, networks: Networks, graphs: Graphs) -> None:
        self.checkpoint, self.networks, self.graphs = checkpoint, networks, graphs
        self.captions: dict[object, Tensor] = {}
        self.encoded: dict[object, Tensor] = {}
        """The results of the last `encode_ahead`. No LoRA changes them."""
        self._has_streamed = False

    def forget(self) -> None:
        self.captions.clear()
        self.encoded.clear()

    def caption(self, prompt: str, embeds: Tensor | None = None, min_tokens: int = 0) -> Tensor:
        """Returns what the transformer's main layers read of a prompt, or of its encoding. Recent prompts are kept.

        An encoding of fewer than `min_tokens` is filled up with its last vector.
        """
        dit = self.networks.transformer.weights.dit

        def refine(text: Tensor) -> Tensor:
            if len(text) < min_tokens:
                text = torch.cat([text, text[-1:].expand(min_tokens - len(text), -1)])
            return dit.refine_caption(dit.embed_caption(text))

        if embeds is not None:
            return refine(embeds.contiguous())
        key, recent = (_key(prompt), min_tokens) if min_tokens else _key(prompt), self.captions
        recent[key] = recent.pop(key) if key in recent else refine(self.encode(prompt))
        if len(recent) > RECENT_PROMPTS:
            del recent[next(iter(recent))]
        return recent[key]

    def encode(self, prompt: str) -> Tensor:
        """Returns the text encoder's output, [tokens, text_dim]."""
        encoded = self.encoded.get(_key(prompt))
        if encoded is None:
            [encoded] = self._pass([self.checkpoint.tokenize(prompt)])
        return require_finite(encoded.to(self.networks.device), "text encoder", self.networks.precision.weights)

    def encode_ahead(self, needed: Sequence[str], upcoming: Iterable[str]) -> None:
        """Queues the text encoder without waiting for it, so the host can make the noise and fit the photos meanwhile.

        If it must be brought in for the `needed` prompts, it encodes later ones too.
        """
        known = self.captions.keys() | self.encoded.keys()
        if known >= set(map(_key, needed)):
            return
        streams = bool(self.networks.plan.streamed_text_layers)
        ids: dict[object, list[int]] = {}
        for prompt in itertools.chain(needed, itertools.islice(upcoming, MAX_LOOKAHEAD if streams else 0)):
            if len(ids) < MAX_PROMPTS_A_PASS and _key(prompt) not in self.captions.keys() | ids.keys():
                with contextlib.suppress(InputError):  # A bad prompt is refused in its own turn.
                    ids[_key(prompt)] = self.checkpoint.tokenize(prompt)
        if ids:
            outputs = zip(ids, self._pass(list(ids.values())), strict=True)
            self.encoded = {key: output.cpu() if streams else output for key, output in outputs}

    def _pass(self, prompts: list[list[int]]) -> list[Tensor]:
        encoder = self.networks.text_encoder
        # Attention is causal, so filling up to one of a few graph lengths changes no real token.
        lengths = [padded(len(ids)) if self.graphs.cache else len(ids) for ids in prompts]
        inputs = [encoder.embed(ids + ids[-1:] * (n - len(ids))) for ids, n in zip(prompts, lengths, strict=True)]
        # A choice by timing would change the bits of a picture whose own products are exact.
        with ops.policy(autotune=False):
            if self.networks.plan.streamed_text_layers:
                if self._has_streamed:
                    self.networks.keep_text_encoder_in_host()
                self._has_streamed = True
                outputs = encoder.encode_all(inputs)
            else:
                outputs = [self.graphs.run(encoder, x) for x in inputs]
        return [output[: len(ids)] for output, ids in zip(outputs, prompts, strict=True)]


def _key(prompt: str) -> object:
    return ops.current_policy(), prompt
