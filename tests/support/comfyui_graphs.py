"""Graphs in ComfyUI's API format, and pictures that carry other tools' settings."""

import json

from PIL import Image, PngImagePlugin

PROMPT = "a kettle on a stove"


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def wire(source, output=0):
    return [source, output]


SAMPLING = {"model": wire("shift"), "positive": wire("text"), "negative": wire("zero"), "latent_image": wire("empty")}
SCHEDULE = {"steps": 3, "cfg": 1, "sampler_name": "res_multistep", "scheduler": "simple"}
# This has the shape of ComfyUI's own template for Z-Image Turbo.
PLAIN = {
    "unet": node("UNETLoader", unet_name="z_image_turbo_bf16.safetensors", weight_dtype="default"),
    "clip": node("CLIPLoader", clip_name="qwen_3_4b.safetensors", type="lumina2", device="default"),
    "vae": node("VAELoader", vae_name="ae.sft"),
    "shift": node("ModelSamplingAuraFlow", model=wire("unet"), shift=5),
    "text": node("CLIPTextEncode", clip=wire("clip"), text=PROMPT),
    "zero": node("ConditioningZeroOut", conditioning=wire("text")),
    "empty": node("EmptySD3LatentImage", width=48, height=32, batch_size=1),
    "sampler": node("KSampler", **SAMPLING, **SCHEDULE, seed=31, denoise=1),
    "decode": node("VAEDecode", samples=wire("sampler"), vae=wire("vae")),
    "save": node("SaveImage", images=wire("decode"), filename_prefix="out"),
}


def graph(base=PLAIN, **changes):
    """Each change is a whole node, or else new inputs for the node of that id."""
    result = dict(base)
    for key, change in changes.items():
        is_whole = "class_type" in change
        result[key] = change if is_whole else node(base[key]["class_type"], **base[key]["inputs"] | change)
    return result


FROM_PHOTO = graph(
    photo=node("LoadImage", image="photo.png"),
    encode=node("VAEEncode", pixels=wire("photo"), vae=wire("vae")),
    sampler={"latent_image": wire("encode"), "denoise": 0.4},
)
CUSTOM = graph(
    noise=node("RandomNoise", noise_seed=31),
    guider=node("BasicGuider", model=wire("shift"), conditioning=wire("text")),
    select=node("KSamplerSelect", sampler_name="res_multistep"),
    sigmas=node("BasicScheduler", model=wire("shift"), scheduler="simple", steps=3, denoise=1),
    sampler=node(
        "SamplerCustomAdvanced",
        noise=wire("noise"),
        guider=wire("guider"),
        sampler=wire("select"),
        sigmas=wire("sigmas"),
        latent_image=wire("empty"),
    ),
)
ADVANCED = graph(
    sampler=node(
        "KSamplerAdvanced",
        **SAMPLING,
        **SCHEDULE,
        noise_seed=31,
        add_noise="enable",
        start_at_step=0,
        end_at_step=10000,
        return_with_leftover_noise="disable",
    )
)
TWO_PASSES = graph(
    enlarge=node("ImageScaleBy", image=wire("decode"), upscale_method="lanczos", scale_by=2),
    encode=node("VAEEncode", pixels=wire("enlarge"), vae=wire("vae")),
    second=node(
        "KSampler",
        **SAMPLING | {"latent_image": wire("encode")},
        **SCHEDULE | {"steps": 2, "sampler_name": "euler", "scheduler": "beta"},
        seed=7,
        denoise=0.3,
    ),
    last=node("VAEDecode", samples=wire("second"), vae=wire("vae")),
    save={"images": wire("last")},
)


def picture(name="theirs.png", size=(48, 32), **texts):
    """Writes `prompt`, `parameters` or another text where the tools put it in that kind of file."""
    texts = {key: text if isinstance(text, str) else json.dumps(text) for key, text in texts.items()}
    chunks, exif = PngImagePlugin.PngInfo(), Image.Exif()
    for key, text in texts.items():
        chunks.add_text(key, text)
    if "prompt" in texts:
        exif[0x0110] = f"prompt:{texts['prompt']}"
    if "parameters" in texts:
        encoding = "utf-16-le" if str(name).endswith("webp") else "utf-16-be"
        exif[0x8769] = {0x9286: b"UNICODE\0" + texts["parameters"].encode(encoding)}
    Image.new("RGB", size).save(name, **{"pnginfo": chunks} if str(name).endswith("png") else {"exif": exif})
    return name
