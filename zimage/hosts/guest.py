"""What both hosts need: to refuse, to notice changed tensors, and to keep their sampling in step with the GPU."""

from collections import defaultdict

import torch
from torch import Tensor

from zimage.cuda.card import why_no_kernels
from zimage.notices import tell_once

# Each place that is sampled costs a cache miss at every step, so the values come in a few runs.
SAMPLED_RUNS, RUN_LENGTH = 4, 16


class Unsupported(Exception):
    """Only the host's own code can do what is asked. The message completes "zimage cannot run ..."."""


def fingerprint(tensors: list[Tensor]) -> object:
    """Returns something that changes when the tensors do, wherever they lie.

    torch counts each change in place, except in inference mode and through `.data`, which is how PEFT fuses a LoRA. So
    values from all over each tensor are compared too.
    """
    counts = [(id(each), each.dtype, 0 if each.is_inference() else each._version) for each in tensors]
    samples: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        size = tensor.numel()
        runs, stride = min(SAMPLED_RUNS, size // RUN_LENGTH), max(0, size - RUN_LENGTH) // (SAMPLED_RUNS - 1)
        samples[tensor.dtype].append(tensor.contiguous().as_strided([runs, RUN_LENGTH], [stride, 1]).cpu())
    return counts, [torch.cat(own).view(torch.uint8).numpy().tobytes() for own in samples.values()]


def tell_if_no_kernels(device: torch.device) -> None:
    if reason := why_no_kernels(device):
        tell_once(f"zimage's kernels are off, since {reason}. Plain PyTorch runs in their place, which is no faster.")


class Pacer:
    """A step is queued far more quickly than it runs. Unchecked, a host's progress bar and Cancel would be ahead."""

    def __init__(self) -> None:
        self.previous: torch.cuda.Event | None = None

    def wait_for_previous_step(self, device: torch.device) -> None:
        """It is called once a step has been queued, so the GPU always has work."""
        if device.type == "cuda":
            previous, self.previous = self.previous, torch.cuda.current_stream(device).record_event()
            if previous:
                previous.synchronize()
