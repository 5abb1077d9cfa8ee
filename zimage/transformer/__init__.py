"""The diffusion transformer by itself. The engine is one of its callers, and ComfyUI and diffusers are others."""

from zimage.transformer.transformer import Control, Transformer

__all__ = ["Control", "Transformer"]
