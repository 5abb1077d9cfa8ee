"""Keeps the stock transformer's weights in main memory while ours are on the GPU, so the card holds one copy.

diffusers still owns them: it loads, fuses and saves them where they are. Only the two pad tokens stay on the device,
since a pipeline takes the place of the first parameter for the transformer's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# diffusers' ControlNet borrows these from the transformer, and runs them itself.
BORROWED = ("t_embedder", "cap_embedder", "all_x_embedder", "noise_refiner", "context_refiner")


class Parking:
    def __init__(self, transformer: nn.Module, on_move: Callable[[], None]) -> None:
        """`on_move` is called before the transformer changes its device or its type."""
        self.transformer, self.on_move = transformer, on_move
        self.device = self.pad_token.device
        self.is_parked = False
        transformer._apply = self._apply  # type: ignore[method-assign, assignment]
        for name in BORROWED:
            borrowed = transformer.get_submodule(name)
            for each in borrowed.children() if isinstance(borrowed, nn.ModuleList | nn.ModuleDict) else [borrowed]:
                each.register_forward_pre_hook(bring_to_input)

    @property
    def pad_token(self) -> Tensor:
        return self.transformer.get_parameter("x_pad_token")

    def park(self) -> None:
        self.is_parked = True
        self._move_children(torch.device("cpu"))

    def bring_back(self) -> None:
        if self.is_parked:
            self._move_children(self.device)
            self.is_parked = False

    def _move_children(self, where: torch.device | torch.dtype) -> None:
        # A weight that was moved in inference mode could never again take a gradient or a fused LoRA.
        with torch.inference_mode(False):
            for child in self.transformer.children():
                child.to(where)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """torch's `to`, `cuda` and `half` all come here, and so does offloading."""
        before = self.pad_token.new_empty(0)
        after = convert(before)
        if (after.device, after.dtype) != (before.device, before.dtype):
            self.on_move()
        self.device = after.device
        if not self.is_parked:
            return nn.Module._apply(self.transformer, convert, recurse)
        if after.dtype != before.dtype:
            self._move_children(after.dtype)
        if after.is_cpu:
            self.park()
        return nn.Module._apply(self.transformer, convert, recurse=False)


def bring_to_input(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    if inputs and next(module.parameters()).is_cpu and not inputs[0].is_cpu:
        with torch.inference_mode(False):
            module.to(inputs[0].device)
