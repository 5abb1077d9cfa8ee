"""A custom node file for the tests.

It lets ComfyUI's own loaders open a small Z-Image, stands in for its CLIP, and demands our kernels on a GPU.
"""

import functools
import logging

import comfy.ldm.lumina.controlnet
import comfy.model_detection
import comfy.supported_models
import torch

from zimage import ops
from zimage.hosts.comfyui.diffusion_model import DiffusionModel

# Below a width of 1024, ComfyUI's time embedder is not Z-Image's.
SMALL = {"dim": 1152, "n_heads": 9, "n_kv_heads": 9}
SETTINGS = {"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "rope_theta": 256.0, "time_scale": 1000.0}
SETTINGS |= {"ffn_dim_multiplier": 8 / 3, "z_image_modulation": True, "pad_tokens_multiple": 32}
detect = comfy.model_detection.detect_unet_config


def detect_small(*arguments, **keywords):
    config = detect(*arguments, **keywords)
    return config | SMALL | SETTINGS if config and config.get("dim") == SMALL["dim"] else config


comfy.model_detection.detect_unet_config = detect_small
comfy.supported_models.ZImage.unet_config = {"image_model": "lumina2", "dim": SMALL["dim"]}
control = comfy.ldm.lumina.controlnet.ZImage_Control
control.__init__ = functools.partialmethod(control.__init__, **SMALL)
step = DiffusionModel.__call__


def step_on_kernels(self, x, *arguments, **keywords):
    if (cache := self.transformer.graphs.cache) and cache.graphs:
        logging.info("zimage has a CUDA graph")
    with ops.policy(demand=x.is_cuda):
        return step(self, x, *arguments, **keywords)


DiffusionModel.__call__ = step_on_kernels


class RandomText:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"tokens": ("INT",), "seed": ("INT",)}}

    def make(self, tokens, seed):
        return ([[torch.randn(1, tokens, 64, generator=torch.Generator().manual_seed(seed)), {}]],)


NODE_CLASS_MAPPINGS = {"RandomText": RandomText}
