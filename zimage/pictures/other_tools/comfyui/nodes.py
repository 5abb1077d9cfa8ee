"""The nodes that map onto our passes. Any other node on the way to the picture is refused by name."""

import enum
from typing import NamedTuple

from zimage.pictures.other_tools.rules import NO_EFFECT, READ_BY_MODULE, Differs, Only, Rule, Table


class Job(enum.Enum):
    """The values are the headings of the table in the docs."""

    LOADER = "Load the model"
    LORA = "Load LoRAs"
    SHIFT = "Set the shift"
    SPEED = "Run the model on our kernels"
    CONTROL = "Apply a ControlNet"
    PROMPT = "Encode a prompt"
    NO_PROMPT = "Stand for the negative prompt, at a CFG of 1"
    EMPTY_LATENT = "Start from noise"
    PICTURE = "Load a photo or a control image"
    PICTURE_SIZE = "Take the size of the control image"
    VAE = "Encode and decode"
    SAMPLER = "Sample"
    SAMPLER_PART = "Make up a custom sampler"
    ENLARGE = "Enlarge between two samplers"
    VALUE = "Hold a value"
    SWITCH = "Choose a wire"
    SAVE = "Save the picture"
    PREVIEW = "Show the picture, if no node saves one"


class Known(NamedTuple):
    job: Job
    inputs: Table
    """An input that is not here is refused by name."""


def known(job: Job, honoured: str = "", **others: Rule) -> Known:
    """`honoured` has the names of the inputs that are read, with spaces between them."""
    return Known(job, dict.fromkeys(honoured.split(), READ_BY_MODULE) | others)


SAMPLING = "model positive negative latent_image cfg"
WEIGHT_TYPE = Differs("its rounding of the weights", unless=("default",))
TILES = dict.fromkeys(("tile_size", "overlap", "temporal_size", "temporal_overlap"), Differs("its VAE's tiles"))
ADDS_NOISE = Only("enable", True)
LANCZOS = Only("lanczos")
ANY_OTHERS = {"*": NO_EFFECT}
# ComfyUI finds the kind of text encoder from its weights. Only these two types make it read a prompt in another way.
FLUX_TYPES = ("flux", "flux2")
NODES = {
    "UNETLoader": known(Job.LOADER, "unet_name", weight_dtype=WEIGHT_TYPE),
    "UnetLoaderGGUF": known(Job.LOADER, "unet_name"),
    "CLIPLoader": known(Job.LOADER, "clip_name type", device=NO_EFFECT),
    "CLIPLoaderGGUF": known(Job.LOADER, "clip_name type"),
    "VAELoader": known(Job.LOADER, "vae_name"),
    "CheckpointLoaderSimple": known(Job.LOADER, "ckpt_name"),
    "ModelPatchLoader": known(Job.LOADER, "name"),
    # A LoRA that has weights for the text encoder is refused when it is loaded.
    "LoraLoader": known(Job.LORA, "model clip lora_name strength_model", strength_clip=NO_EFFECT),
    "LoraLoaderModelOnly": known(Job.LORA, "model lora_name strength_model"),
    "Power Lora Loader (rgthree)": known(
        Job.LORA, "model clip lora_*", PowerLoraLoaderHeaderWidget=NO_EFFECT, **{"* Add Lora": NO_EFFECT}
    ),
    "ModelSamplingAuraFlow": known(Job.SHIFT, "model shift"),
    "ZImageAccelerate": known(
        Job.SPEED,
        "model",
        quant=Differs("its rounding of the weights without `quant`", unless=("none",)),
        attention=Differs("its rounding of attention without `attention`", unless=("exact",)),
    ),
    "QwenImageDiffsynthControlnet": known(Job.CONTROL, "model model_patch vae image strength"),
    "ZImageFunControlnet": known(Job.CONTROL, "model model_patch vae image strength"),
    "CLIPTextEncode": known(Job.PROMPT, "clip text"),
    "ConditioningZeroOut": known(Job.NO_PROMPT, "conditioning"),
    "EmptySD3LatentImage": known(Job.EMPTY_LATENT, "width height", batch_size=Only(1)),
    "EmptyLatentImage": known(Job.EMPTY_LATENT, "width height", batch_size=Only(1)),
    "LoadImage": known(Job.PICTURE, "image", upload=NO_EFFECT),
    "GetImageSize": known(Job.PICTURE_SIZE, "image"),
    "VAEEncode": known(Job.VAE, "pixels vae"),
    "VAEDecode": known(Job.VAE, "samples vae"),
    "VAEEncodeTiled": known(Job.VAE, "pixels vae", **TILES),
    "VAEDecodeTiled": known(Job.VAE, "samples vae", **TILES),
    "KSampler": known(Job.SAMPLER, f"{SAMPLING} seed steps sampler_name scheduler denoise"),
    "KSamplerAdvanced": known(
        Job.SAMPLER,
        f"{SAMPLING} noise_seed steps sampler_name scheduler end_at_step",
        add_noise=ADDS_NOISE,
        start_at_step=Only(0),
        return_with_leftover_noise=NO_EFFECT,  # None is left after the last step.
    ),
    "SamplerCustom": known(Job.SAMPLER, f"{SAMPLING} noise_seed sampler sigmas", add_noise=ADDS_NOISE),
    "SamplerCustomAdvanced": known(Job.SAMPLER, "noise guider sampler sigmas latent_image"),
    "RandomNoise": known(Job.SAMPLER_PART, "noise_seed"),
    "BasicGuider": known(Job.SAMPLER_PART, "model conditioning"),
    "CFGGuider": known(Job.SAMPLER_PART, "model positive negative cfg"),
    "KSamplerSelect": known(Job.SAMPLER_PART, "sampler_name"),
    "BasicScheduler": known(Job.SAMPLER_PART, "model scheduler steps denoise"),
    "ImageScaleBy": known(Job.ENLARGE, "image scale_by", upscale_method=LANCZOS),
    "ImageScale": known(Job.ENLARGE, "image width height", upscale_method=LANCZOS, crop=NO_EFFECT),
    "PrimitiveString": known(Job.VALUE, "value"),
    "PrimitiveStringMultiline": known(Job.VALUE, "value"),
    "PrimitiveInt": known(Job.VALUE, "value"),
    "PrimitiveFloat": known(Job.VALUE, "value"),
    "PrimitiveBoolean": known(Job.VALUE, "value"),
    "SeedNode": known(Job.VALUE, "seed"),
    "Seed (rgthree)": known(Job.VALUE, "seed"),
    "StringConcatenate": known(Job.VALUE, "string_a string_b delimiter"),
    "ComfySwitchNode": known(Job.SWITCH, "switch on_true on_false"),
    "Any Switch (rgthree)": known(Job.SWITCH, "any_*"),
    "SaveImage": known(Job.SAVE, "images", **ANY_OTHERS),
    "SaveImageAdvanced": known(Job.SAVE, "images", **ANY_OTHERS),
    "SaveAnimatedWEBP": known(Job.SAVE, "images", **ANY_OTHERS),
    "Image Saver": known(Job.SAVE, "images", **ANY_OTHERS),
    "Image Saver Simple": known(Job.SAVE, "images", **ANY_OTHERS),
    "Image Save": known(Job.SAVE, "images", **ANY_OTHERS),
    "PreviewImage": known(Job.PREVIEW, "images"),
}
