"""diffusers has a class for each task. Ours does them all, so these differ only in the order of their arguments."""

from typing import Any, ClassVar

from zimage.pipeline.pipeline import ZImagePipeline
from zimage.request.request import CONTROL_STRENGTH

SAMPLING = ("height", "width", "num_inference_steps", "sigmas", "guidance_scale")


class _Reordered(ZImagePipeline):
    positional: ClassVar[tuple[str, ...]]
    masked_defaults: ClassVar[dict[str, Any]] = {}
    """The defaults of a masked edit on a model with a ControlNet."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > len(self.positional):
            raise TypeError(f"give the arguments after {self.positional[-1]} by name")
        given = dict(**dict(zip(self.positional, arguments, strict=False)), **keywords)
        if given.get("mask_image") is not None and self.engine.description.has_control_net:
            given = self.masked_defaults | given
        return super().__call__(**given)


class ZImageImg2ImgPipeline(_Reordered):
    positional = ("prompt", "image", "strength", *SAMPLING)


class ZImageInpaintPipeline(_Reordered):
    positional = ("prompt", "image", "mask_image")


class ZImageControlNetPipeline(_Reordered):
    positional = ("prompt", *SAMPLING, "control_image", "controlnet_conditioning_scale")


class ZImageControlNetInpaintPipeline(_Reordered):
    positional = ("prompt", *SAMPLING, "image", "mask_image", "control_image", "controlnet_conditioning_scale")
    # The ControlNet then repaints the mask even with no control image.
    masked_defaults = {"controlnet_conditioning_scale": CONTROL_STRENGTH}


DiffusionPipeline = AutoPipelineForText2Image = ZImagePipeline
AutoPipelineForImage2Image = ZImageImg2ImgPipeline
AutoPipelineForInpainting = ZImageInpaintPipeline
