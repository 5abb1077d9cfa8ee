"""The diffusion transformer as a torch module, with its kernels, formats, graphs, LoRAs and streaming."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from zimage import devices, ops
from zimage.checkpoint.lora.reading import read_lora
from zimage.checkpoint.part import Part, list_named, part_in_memory
from zimage.checkpoint.part_kinds import TRANSFORMER
from zimage.checkpoint.reader import Reader
from zimage.cuda.launch import compiling_in_background
from zimage.errors import InputError, NotFiniteError
from zimage.files import home_expanded
from zimage.loading.arithmetic import precision_for, why_unavailable
from zimage.loading.kernels import kernel_sources
from zimage.loading.layers import rereading
from zimage.loading.merging import ActiveLoras
from zimage.loading.pinned_copies import PinnedCopies
from zimage.loading.planning import (
    MAX_KEPT_FOR_DECODING,
    BlockPlan,
    Footprint,
    activation_bytes,
    footprint,
    plan_blocks,
)
from zimage.model import PICTURE_OPS
from zimage.model.dit import DiTConfig, Hints
from zimage.model.positions import PATCH, padded, patchify, unpatchify
from zimage.model.precision import Precision
from zimage.notices import tell
from zimage.request.dialects import Dialect
from zimage.request.model import ModelSpec
from zimage.transformer.graphs import Graphs
from zimage.transformer.other_programs import OtherPrograms
from zimage.transformer.weights import LoadedWeights

# A step of fewer tokens times width squared is quicker to run than to launch, so it is worth a graph.
LAUNCH_BOUND_WORK = 1600 * 3840**2
# In eight bits a step has more launches and less time for them. A graph keeps its memory, so a large one needs room.
EIGHT_BIT_LAUNCH_BOUND_WORK = 3 * LAUNCH_BOUND_WORK
ROOM_FOR_LARGE_GRAPHS = 8 * devices.GIB
# A caller's VAE may need this many times a step's memory. Half of what is left beside that stays the caller's too.
CALLERS_SHARE = 6
OWN_OPS = [op for op in PICTURE_OPS if op not in (ops.conv, ops.group_norm, ops.wide_attention)]
# It gets the embedded picture and the RoPE table of all tokens, and returns what to add after each block.
Control = Callable[[Tensor, Tensor], Hints]
in_python_terms = Dialect.PYTHON.errors


class Transformer(torch.nn.Module):
    """It reads its weights at the first call, and keeps as many on the device as there is room for.

    It is for inference, and has no parameters that torch can see. One thread at a time may call it.
    """

    def __init__(
        self, part: Part, device: torch.device, precision: Precision, quant: str | None, max_bytes: float = math.inf
    ) -> None:
        super().__init__()
        self.part, self.config = part, part.config
        self.device, self.precision, self.quant, self.max_bytes = device, precision, quant, max_bytes
        self.loras: ActiveLoras = ()
        self.graphs = Graphs(device)
        self.plan = BlockPlan()
        self._weights: LoadedWeights | None = None
        self._copies = PinnedCopies()
        self._rope: Any = None
        self._planned_tokens: float = 0
        """The longest sequence that the plan leaves room for. It is infinite while the caller makes the plan."""
        self._others: OtherPrograms | None = None
        """They are watched only while this module makes its own plan."""

    @classmethod
    @in_python_terms()
    def from_file(cls, path: str | Path, **options: Any) -> Self:
        """Opens a safetensors or GGUF file, or a folder. The options are those of `from_tensors`."""
        return cls._with_options(list_named(TRANSFORMER, home_expanded(path)).open(), **options)

    @classmethod
    @in_python_terms()
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], config: Mapping[str, Any] | None = None, **options: Any
    ) -> Self:
        """Takes a state dict in diffusers' names or ComfyUI's, and any keys of diffusers' config.json.

        The tensors are read again for streamed blocks and for LoRAs, so they must not change. The options are
        `device`, `dtype`, `quant`, `attention` and `max_vram`.
        """
        return cls._with_options(part_in_memory(TRANSFORMER, tensors, dict(config or {})), **options)

    @classmethod
    def _with_options(
        cls,
        part: Part,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        quant: str | None = None,
        attention: str | None = None,
        max_vram: float | None = None,
    ) -> Self:
        dtype_name = devices.dtype_name(dtype) if dtype else None
        spec = ModelSpec(dtype=dtype_name, quant=quant, attention=attention, max_vram=max_vram)
        where = devices.choose_device(device)
        dtype = dtype or devices.default_dtype(where, lambda: footprint(part, Precision(torch.float32)).total)
        precision = precision_for(where, dtype, spec.attention == "int8")
        return cls(part, where, precision, spec.quant_mode, (max_vram or math.inf) * devices.GIB)

    @property
    def dtype(self) -> torch.dtype:
        return self.precision.weights

    @property
    def footprint(self) -> Footprint:
        return footprint(self.part, self.precision, self.quant)

    @property
    def resident_bytes(self) -> int:
        return self._weights.resident_bytes if self._weights else 0

    @property
    def cached_bytes(self) -> int:
        return self._weights.cached_bytes if self._weights else 0

    @property
    def weights(self) -> LoadedWeights:
        assert self._weights, "the transformer has not been loaded"
        return self._weights

    # The forward pass

    @in_python_terms()
    def forward(
        self,
        latents: Sequence[Tensor] | Tensor,
        times: Tensor,
        texts: Sequence[Tensor] | Tensor,
        controls: Sequence[Control] | None = None,
    ) -> list[Tensor]:
        """Returns each picture's direction from noise to picture, in its latent's shape and type.

        latents: [channels, height, width] each. times: [pictures], from 0 for noise to 1. texts: the text encoder's
        output, [tokens, text_dim] each. The sizes and the lengths may differ from picture to picture.
        """
        if fault := why_not_inputs(self.config, latents, times, texts):
            raise InputError(fault)
        if torch.is_grad_enabled() and any(each.requires_grad for each in (*latents, times, *texts)):
            raise InputError("zimage's transformer computes no gradients; call it under torch.no_grad()")
        tokens = max(latent[0].numel() // PATCH**2 + len(text) for latent, text in zip(latents, texts, strict=True))
        with devices.working(self.device, "running the transformer", "try a smaller size, or `quant=int8`"):
            if tokens > self._planned_tokens or (self._others and self._others.have_changed()):
                self._fit_free_memory(int(max(tokens, self._planned_tokens)))
            inputs = zip(latents, times.to(self.device).float().split(1), texts, strict=True)
            directions = [self._one(*each, controls[index] if controls else None) for index, each in enumerate(inputs)]
        if self.precision.fused_fp16 and not all(math.isfinite(each.sum().item()) for each in directions):
            if not all(each.isfinite().all() for each in (*latents, *texts)):
                raise NotFiniteError("the transformer was given NaN or infinity; try bfloat16 for the text encoder")
            tell("The transformer passed FP16's range, so it is loaded again with FP32 activations, which are slower.")
            self._reload(self.device, replace(self.precision, fused_fp16=False))
            return self.forward(latents, times, texts, controls)
        return [direction.to(latent.dtype) for direction, latent in zip(directions, latents, strict=True)]

    def run(self, network: Callable[..., Tensor], patches: Tensor, caption: Tensor, *inputs: Tensor) -> Tensor:
        """Calls the loaded network or one of its methods. A step that is slower to launch than to run is a graph."""
        limit = LAUNCH_BOUND_WORK
        if (self.quant or "int8" in self._stored_modes) and self.plan.spare_bytes > ROOM_FOR_LARGE_GRAPHS:
            limit = EIGHT_BIT_LAUNCH_BOUND_WORK
        if (len(patches) + len(caption)) * self.config.dim**2 < limit and not self.plan.streamed:
            return self.graphs.run(network, patches, caption, *inputs)
        return network(patches, caption, *inputs)

    def _one(self, latent: Tensor, time: Tensor, text: Tensor, control: Control | None) -> Tensor:
        """The caption is refined at each call. That costs less than finding out whether its values have changed."""
        dit, grid = self.weights.dit, (latent.shape[1] // PATCH, latent.shape[2] // PATCH)
        caption = dit.embed_caption(text.to(self.device).contiguous())
        inputs = patchify(latent.to(self.device).float()), caption, self._rope(len(caption), *grid), time
        direction = dit.whole_step(*inputs, control) if control else self.run(dit.whole_step, *inputs)
        return unpatchify(direction, *grid)

    @functools.cached_property
    def _stored_modes(self) -> set[str]:
        return self.part.modes

    # LoRAs

    @in_python_terms()
    def set_loras(self, strengths: Mapping[str | Path, float]) -> None:
        """Takes each LoRA's file and strength. They replace any earlier ones."""
        self.use_loras(tuple((read_lora(home_expanded(path), self.part), each) for path, each in strengths.items()))

    def use_loras(self, loras: ActiveLoras) -> None:
        is_merged = self._weights and self._weights.merger.holds(loras)
        if loras != self.loras or (self._weights and not is_merged):
            self._copies.outdate()
        self.loras = loras
        if not self._weights or is_merged:
            return
        graphs_hold = False
        try:
            with devices.working(self.device, "changing the LoRAs", "free some memory"):
                graphs_hold = self._weights.merge(loras, self.plan)
        finally:
            if not graphs_hold:
                self.graphs.clear()

    # The weights

    def fit(self, weight_bytes: float, spare_bytes: float, idle_bytes: float = 0) -> None:
        """Keeps at most so many bytes of weights on the device. From then on the caller decides, until `unload`."""
        host_bytes = devices.capacity(torch.device("cpu"))
        plan = plan_blocks(self.footprint, weight_bytes, spare_bytes, self.device, host_bytes)
        with devices.working(self.device, "loading the transformer", "free some memory, or try `quant=int8`"):
            self.follow(replace(plan, idle_bytes=idle_bytes))
        self._planned_tokens, self._others = math.inf, None

    def release(self, size: float, only_with_copies: bool = False) -> None:
        """Frees at least so many bytes, if it holds them. The blocks that leave are kept in pinned memory.

        With no room there they are read from their file again, or with `only_with_copies` they all stay.
        """
        if self._weights:
            self.graphs.clear()
            released = self._weights.release(size, only_with_copies)
            self.plan = replace(self.plan, streamed=self.plan.streamed | released, idle_bytes=0)

    def follow(self, plan: BlockPlan) -> None:
        """Reads the blocks whose home changes, and no others."""
        if self._weights and plan.idle_bytes < self.plan.idle_bytes:
            self._weights.shrink_caches(plan.idle_bytes)
        if not self._weights:
            sources = kernel_sources(OWN_OPS, self._stored_modes, self.quant, self.precision, self.device)
            try:
                with Reader(self.device) as reader, compiling_in_background(self.device, sources):
                    self.read(plan, reader)
            except BaseException:
                self.unload()
                raise
        elif moves := self._weights.moves(plan):
            self.graphs.clear()  # They hold the blocks' addresses.
            with rereading(moves, self.device) as reader:
                self._weights.follow(plan, reader)
        self.plan = plan

    def read(self, plan: BlockPlan, reader: Reader, control: Part | None = None) -> None:
        """Loads the weights through a reader that may serve other networks too. They are whole once it has ended."""
        if reason := why_unavailable(self.quant, self.device):
            raise InputError(reason)
        self._weights = LoadedWeights(self.part, self.precision, self.quant, self.loras, self._copies, reader)
        self._rope = functools.lru_cache(maxsize=4)(self._weights.dit.rope)
        if control:
            self._weights.read_control(control, reader)
        self._weights.follow(plan, reader)
        self.plan = plan

    def set_aside(self) -> None:
        """Frees the device like `unload`, but keeps the blocks in pinned memory if there is room for them."""
        copies = self._copies
        if self._weights and self._weights.merger.holds(self.loras):
            for block in self._weights.blocks:
                block.save_copy()
        self.unload()
        self._copies = copies

    def unload(self) -> None:
        # A host may unload it in the middle of a step. That step then reads each block when it needs it.
        for block in self._weights.blocks if self._weights else ():
            block.release()
        self._weights = self._rope = None
        self._copies = PinnedCopies()
        self._planned_tokens, self._others = 0, None
        self.plan = BlockPlan()
        self.graphs.clear()

    def _fit_free_memory(self, tokens: int) -> None:
        others = OtherPrograms(self.device)
        free = devices.capacity(self.device) + (self.resident_bytes if self.device.type == "cuda" else 0)
        room, sizes = min(free, self.max_bytes), self.footprint
        working: float = activation_bytes(self.config, padded(tokens), self.precision)
        if sizes.total + working > room:  # On a card this small, the caller's VAE needs room to be left for it.
            working = max(working, min(MAX_KEPT_FOR_DECODING, room / 4))
        spare = max(working, room - sizes.total)
        self.fit(room - working, spare, max(0, spare - CALLERS_SHARE * working) / 2)
        self._planned_tokens, self._others = tokens, others

    def _reload(self, device: torch.device, precision: Precision) -> None:
        was_fitted, resident, spare = self._planned_tokens == math.inf, self.resident_bytes, self.plan.spare_bytes
        is_same_device = device == self.device
        self.unload()
        self.device, self.precision = device, precision
        if not is_same_device:
            self.graphs = Graphs(device)
        if was_fitted and is_same_device:
            self.fit(resident, spare)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch's `to`, `cuda` and `half` all come here. The weights are read again, so no precision is lost."""
        moved = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if (moved.device, moved.dtype) != (self.device, self.dtype):
            self._reload(moved.device, precision_for(moved.device, moved.dtype, self.precision.int8_attention))
        return self


def why_not_inputs(
    config: DiTConfig, latents: Sequence[Tensor] | Tensor, times: Tensor, texts: Sequence[Tensor] | Tensor
) -> str | None:
    if not len(latents) or times.shape != (len(latents),) or len(texts) != len(latents):
        return f"there are {len(latents)} latents, {list(times.shape)} times and {len(texts)} texts; give one of each"
    _, max_rows, max_columns = config.rope_lengths
    for latent, text in zip(latents, texts, strict=True):
        if latent.ndim != 3 or len(latent) != config.latent_channels or latent.shape[1] % 2 or latent.shape[2] % 2:
            return f"a latent is {list(latent.shape)}, but must be [{config.latent_channels}, height, width], both even"
        if latent.shape[1] > PATCH * max_rows or latent.shape[2] > PATCH * max_columns:
            return f"a latent is {list(latent.shape)}, but the positions end at {PATCH * min(max_rows, max_columns)}"
        if text.ndim != 2 or text.shape[1] != config.text_dim or not 0 < len(text) <= config.max_caption_tokens:
            return f"a text is {list(text.shape)}, but must be [1 to {config.max_caption_tokens}, {config.text_dim}]"
    return None
