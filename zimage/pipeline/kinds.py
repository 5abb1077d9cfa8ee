"""diffusers has a class for each task. Ours does them all, so these differ only in the order of their arguments."""

from typing import Any, ClassVar

from zimage.pipeline.pipeline import ZImagePipeline

SAMPLING = ("height", "width", "num_inference_steps", "sigmas", "guidance_scale")


class _Reordered(ZImagePipeline):
    positional: ClassVar[tuple[str, ...]]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > len(self.positional):
            raise TypeError(f"give the arguments after {self.positional[-1]} by name")
        return super().__call__(**dict(zip(self.positional, arguments, strict=False)), **keywords)


class ZImageImg2ImgPipeline(_Reordered):
    positional = ("prompt", "image", "strength", *SAMPLING)


class ZImageInpaintPipeline(_Reordered):
    positional = ("prompt", "image", "mask_image")


class ZImageControlNetPipeline(_Reordered):
    positional = ("prompt", *SAMPLING, "control_image", "controlnet_conditioning_scale")


class ZImageControlNetInpaintPipeline(_Reordered):
    positional = ("prompt", *SAMPLING, "image", "mask_image", "control_image", "controlnet_conditioning_scale")


DiffusionPipeline = AutoPipelineForText2Image = ZImagePipeline
AutoPipelineForImage2Image = ZImageImg2ImgPipeline
AutoPipelineForInpainting = ZImageInpaintPipeline
