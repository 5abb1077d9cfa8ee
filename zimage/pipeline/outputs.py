"""What the pipeline returns, and what it tells a callback."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from zimage.engine import ProgressBar, Step
from zimage.errors import InputError
from zimage.pictures.encoding import Encoding
from zimage.pictures.sheets import grid
from zimage.request.kinds import Choice

OUTPUT_TYPES = Choice.of(("pil", "np", "pt", "latent"))
CALLBACK_TENSORS = ("latents", "denoised")
SHOWN_SIDE = 2048
Callback = Callable[..., dict[str, Tensor] | None]


@dataclass(frozen=True)
class Output:
    images: Any
    """A list of PIL pictures, or one array or tensor for another `output_type`."""

    def __getitem__(self, key: int | str) -> Any:
        return self.images if key == "images" else (self.images,)[cast(int, key)]

    def _repr_png_(self) -> bytes | None:
        """Returns what a notebook shows."""
        if not isinstance(self.images, list):
            return None
        return Encoding().encode(self.images[0] if len(self.images) == 1 else grid(self.images, SHOWN_SIDE))


def stacked(pictures: Iterable[Tensor], output_type: str, device: torch.device) -> Any:
    """Returns one array or tensor. After an interruption the sizes may differ, and then it returns a list of them."""
    tensors = [each.to("cpu" if output_type == "np" else device) for each in pictures]
    if output_type == "pt":
        tensors = [each.permute(2, 0, 1) for each in tensors]
    if len({each.shape for each in tensors}) > 1:
        return [each.numpy() for each in tensors] if output_type == "np" else tensors
    return torch.stack(tensors).numpy() if output_type == "np" else torch.stack(tensors)


class CallbackObserver(ProgressBar):
    """A progress bar that also calls diffusers' `callback_on_step_end`."""

    def __init__(self, pipe: Any, callback: Callback | None, wanted: Sequence[str], **tqdm_options: Any) -> None:
        if unknown := sorted(set(wanted) - set(CALLBACK_TENSORS)):
            raise InputError(f"a callback cannot be given {unknown[0]}; it gets {' and '.join(CALLBACK_TENSORS)}")
        super().__init__(**tqdm_options)
        self.pipe, self.callback = pipe, callback

    def step(self, step: Step) -> Tensor | None:
        changed = self._call(self.callback, step) if self.callback else None
        super().step(step)
        return changed

    def wants_to_stop(self) -> bool:
        return self.pipe.interrupt

    def _call(self, callback: Callback, step: Step) -> Tensor:
        latents = step.latent()[None]
        tensors = {"latents": latents, "denoised": step.denoised()[None]}
        returned = callback(self.pipe, step.index, torch.tensor(1000 * step.sigma), tensors) or tensors
        changed = returned.get("latents", latents)
        if changed.shape != latents.shape:
            raise InputError(f"the callback returned latents of {list(changed.shape)}, not {list(latents.shape)}")
        return changed[0].to(latents)
