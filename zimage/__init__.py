"""Z-Image Turbo on fused CUDA kernels.

from zimage import ZImagePipeline

pipe = ZImagePipeline.from_pretrained("Tongyi-MAI/Z-Image-Turbo").to("cuda")
pipe("a lovely cat").images[0].save("cat.png")
"""

from typing import TYPE_CHECKING

from zimage.errors import ZImageError
from zimage.version import __version__

if TYPE_CHECKING:
    from zimage.hosts.diffusers.accelerator import accelerate
    from zimage.pictures.saving import save_picture
    from zimage.pipeline.components import (
        AutoencoderKL,
        FlowMatchEulerDiscreteScheduler,
        GGUFQuantizationConfig,
        ZImageControlNetModel,
        ZImageTransformer2DModel,
    )
    from zimage.pipeline.kinds import (
        AutoPipelineForImage2Image,
        AutoPipelineForInpainting,
        AutoPipelineForText2Image,
        DiffusionPipeline,
        ZImageControlNetInpaintPipeline,
        ZImageControlNetPipeline,
        ZImageImg2ImgPipeline,
        ZImageInpaintPipeline,
    )
    from zimage.pipeline.pipeline import ZImagePipeline
    from zimage.transformer import Transformer

__all__ = [
    "AutoPipelineForImage2Image",
    "AutoPipelineForInpainting",
    "AutoPipelineForText2Image",
    "AutoencoderKL",
    "DiffusionPipeline",
    "FlowMatchEulerDiscreteScheduler",
    "GGUFQuantizationConfig",
    "Transformer",
    "ZImageControlNetInpaintPipeline",
    "ZImageControlNetModel",
    "ZImageControlNetPipeline",
    "ZImageError",
    "ZImageImg2ImgPipeline",
    "ZImageInpaintPipeline",
    "ZImagePipeline",
    "ZImageTransformer2DModel",
    "__version__",
    "accelerate",
    "save_picture",
]
_MODULES = {
    "Transformer": "zimage.transformer",
    "accelerate": "zimage.hosts.diffusers.accelerator",
    "save_picture": "zimage.pictures.saving",
}


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `zimage --help` and a mistyped flag should not wait for.
    if name in _MODULES:
        import importlib

        return getattr(importlib.import_module(_MODULES[name]), name)
    if name in __all__:
        from zimage.pipeline import components, kinds

        return getattr(kinds if hasattr(kinds, name) else components, name)
    raise AttributeError(f"module 'zimage' has no attribute {name!r}")
