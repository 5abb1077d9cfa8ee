"""Errors that a user can mend. Each message gives the value, the rule and the way out.

A message mentions a setting in backticks, and the front end spells it: see request/dialects.py.
"""

import re
from typing import Any


class ZImageError(Exception):
    """The base of every error that zimage raises on purpose."""

    exit_status = 1
    """The command ends with this."""


class InputError(ZImageError, ValueError):
    """A setting or argument that cannot be used."""

    exit_status = 2


class CheckpointError(ZImageError, OSError):
    """Model files that are missing, damaged or not of this model."""

    exit_status = 3


class UnknownModelError(InputError):
    """The name of a model's file, which the models folder lacks."""

    exit_status = CheckpointError.exit_status


class LoraError(CheckpointError):
    """A LoRA that is missing, damaged or not for this model."""

    exit_status = InputError.exit_status


class NotEnoughMemoryError(ZImageError, MemoryError):
    """The model or the picture does not fit on the device."""

    exit_status = 4
    latents: Any = None
    """The finished latents, if it was their decoding that failed."""


class NotFiniteError(ZImageError, ArithmeticError):
    """A stage produced NaN or infinity."""


class KernelError(ZImageError, RuntimeError):
    """A CUDA kernel failed, or was demanded where it cannot run."""


class KernelBuildError(KernelError):
    """A kernel did not compile or load. Unless it is demanded, its op runs the reference."""


def is_out_of_memory(error: Exception) -> bool:
    """torch, cuBLAS, CUDA's driver and HIP each say so in their own words. Few of them have a class for it."""
    says_so = re.search("out.?of.?memory|allocate memory|alloc_failed", str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(says_so))
