"""Guidance, photos, masks and ControlNets, against diffusers."""

import copy
import io
import shutil

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image, ImageCms
from tiny import (
    CONTROL_NETS,
    DEVICES,
    as_its_authors,
    box_mask,
    control_net,
    make_lora,
    paint,
    photo,
    psnr,
    spelled,
    squeezed,
)

from zimage import ZImagePipeline
from zimage.errors import CheckpointError, InputError
from zimage.pictures.fitting import working_size
from zimage.pictures.reading import from_python
from zimage.request.request import Request

SIZE = {"width": 160, "height": 128}


@pytest.fixture(autouse=True)
def exact_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def as_kind(kind, reference, **more):
    return getattr(diffusers, kind)(**reference.components, **more)


@pytest.mark.parametrize(
    "settings",
    [
        {"cfg_truncation": 0.2},
        {"cfg_truncation": 0.0},
        {"cfg_normalization": True},
        {"cfg_normalization": 0.9, "sigmas": [1.0, 0.9, 0.4, 0.1]},
    ],
)
def test_guidance(pipe, reference, settings):
    guided = {"guidance_scale": 4.0, "negative_prompt": "blurry"}
    ours = paint(pipe, **guided, **settings)
    assert psnr(ours, paint(reference, **guided, **settings)) > 80 > 50 > psnr(ours, paint(pipe, **guided))


def test_flow_shift(pipe):
    assert psnr(paint(pipe, flow_shift=1.5), paint(tiny.make_reference(shift=1.5))) > 80


def test_the_base_model_gets_its_own_settings(folder, files, tmp_path, zimage):
    base = shutil.copytree(folder, tmp_path / "base")
    diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0).save_config(base / "scheduler")
    for pipe, expected in [
        (ZImagePipeline.from_pretrained(base), (50, 4, 6)),
        (ZImagePipeline.from_pretrained(base, variant="turbo"), (8, 0, 3)),
        (ZImagePipeline.from_files(**files), (8, 0, 3)),
        (ZImagePipeline.from_files(**files, variant="base"), (50, 4, 6)),
    ]:
        request = pipe.engine.prepare(Request(prompt="a cat"))
        assert (request.steps, request.guidance, request.shift) == expected
    for name, variant in [
        ("z_image_bf16.safetensors", "base"),
        ("z-image-Q4_K_M.gguf", "base"),
        ("z_image_cats.sft", None),
    ]:
        path = shutil.copy(files["diffusion_model"], tmp_path / name)
        checkpoint = ZImagePipeline.from_files(**files | {"diffusion_model": path}).engine._model.checkpoint
        assert (checkpoint.variant, checkpoint.variant_is_assumed) == (variant or "turbo", not variant)
    zimage("convert", "--model", base, "--quant", "int8", "-o", "mine.safetensors")
    for path in ("mine.safetensors", base / "transformer"):
        defaults = ZImagePipeline.from_files(**files | {"diffusion_model": path}).engine._model.checkpoint.defaults
        assert defaults == (50, 4, 6, "euler", "even")
    part = next(base.glob("vae/*.safetensors"))
    assert "holds a model's VAE" in zimage("convert", "--model", base, "--quant", "int8", "-o", part).err
    generate = ["generate", "--model", base, "-p", "a cat", "-W", 16, "-H", 16, "--steps", 1, "--device", "cpu"]
    assert "CFG scale 5, shift 6, base in" in zimage(*generate, "--negative-prompt", "blurry").err
    assert "--cfg-scale above 1" in zimage(*generate, "--negative-prompt", "blurry", "--cfg-scale", 1).err
    assert "1 is off" in zimage(*generate, "--cfg-scale", 0).err


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [{}, {"strength": 1.0}, {"strength": 0.3, "num_images_per_prompt": 2}])
def test_a_photo_to_start_from(folder, reference, device, settings):
    pipe, settings = (
        ZImagePipeline.from_pretrained(folder, dtype=torch.float32).to(device),
        settings | {"image": photo(80, 48)},
    )
    assert psnr(paint(pipe, **settings), paint(as_kind("ZImageImg2ImgPipeline", reference), **settings)) > 80


def test_single_files_a_photo_for_each_prompt_and_arrays(files, reference):
    pipe, pictures = ZImagePipeline.from_files(**files).to("cpu"), [photo(80, 48, seed) for seed in (1, 2)]
    theirs = paint(as_kind("ZImageImg2ImgPipeline", reference), ["a", "b"], image=pictures)
    arrays = np.stack([np.asarray(picture) / 255 for picture in pictures])
    for given in (pictures, arrays, torch.from_numpy(arrays).permute(0, 3, 1, 2)):
        assert psnr(paint(pipe, ["a", "b"], image=given), theirs) > 80


def test_a_photo_of_another_shape_is_cropped_or_stretched(pipe):
    wide, settings = photo(240, 48), {"strength": 0, "output_type": "pil"}
    assert np.array_equal(paint(pipe, image=wide, **settings)[0], wide.crop((80, 0, 160, 48)))
    stretched = wide.resize((80, 48), Image.LANCZOS)
    assert np.array_equal(paint(pipe, image=wide, image_fit="stretch", **settings)[0], stretched)


def test_strength_0_is_the_photo(pipe):
    assert np.array_equal(paint(pipe, image=photo(80, 48), strength=0, output_type="pil")[0], photo(80, 48))


@pytest.mark.parametrize("device", DEVICES)
def test_encoding_in_strips(folder, device):
    vae = ZImagePipeline.from_pretrained(folder, dtype=torch.float32).to(device).engine._model.runner.autoencoder
    whole = vae.encode(picture := torch.from_numpy(np.asarray(photo(80, 112), np.float32) / 255))
    torch.testing.assert_close(vae.loaded["encoder"](picture, None, 1 << 20), whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("settings", "box", "fit"),
    [({}, (3, 5, 90, 70), "nearest"), ({"strength": 0.7}, (3, 5, 90, 70), "nearest"), ({}, (0, 0, 88, 64), None)],
)
def test_a_masked_edit(folder, reference, device, settings, box, fit):
    settings = settings | SIZE | {"image": photo(160, 128), "mask_image": box_mask((160, 128), box)}
    ours = paint(ZImagePipeline.from_pretrained(folder, dtype=torch.float32).to(device), mask_fit=fit, **settings)[0]
    theirs = paint(as_kind("ZImageInpaintPipeline", reference), **settings)[0]
    inside = slice(box[1], box[3]), slice(box[0], box[2])
    assert psnr(ours[inside], theirs[inside]) > 80
    original = np.asarray(settings["image"], np.float32) / 255
    assert np.array_equal(ours[87:], original[87:])
    assert np.array_equal(ours[:, 107:], original[:, 107:])


def test_a_masked_edit_goes_back_into_the_full_size_photo(zimage):
    original = photo(1003, 499)
    original.save("photo.png")
    box_mask((1003, 499), (100, 100, 300, 300)).save("mask.png")
    run = zimage(
        "generate", "--model", "demo", "-p", "a red circle", "-i", "photo.png", "--mask", "mask.png", "-o", "a.png"
    )
    assert "176x80" in run.err
    changed = (np.asarray(Image.open("a.png")) != np.asarray(original)).any(-1)
    assert changed[100:300, 100:300].mean() > 0.99
    assert not changed[:, 300 + 32 * 1003 // 176 :].any()


def test_a_thin_stroke_is_repainted(pipe):
    settings = {"image": photo(800, 480), "mask_image": box_mask((800, 480), (105, 125, 500, 128))}
    cat, dog = (paint(pipe, prompt, output_type="latent", **settings)[0] for prompt in ("a cat", "a dog"))
    assert (cat != dog).any(0).nonzero().tolist() == [[1, column] for column in range(1, 7)]


def test_hires_on_a_photo_multiplies_the_photos_size(pipe):
    request = Request(init_image=from_python("init_image", photo(2048, 1024)), hires=2)
    assert pipe.engine.prepare(request, check_memory=False).output_size == (4096, 2048)


def test_a_picture_too_large_for_its_format_is_refused_before_it_is_drawn(zimage, monkeypatch):
    monkeypatch.setattr("zimage.engine.engine.Engine.generate_many", lambda *_, **__: pytest.fail("it was drawn"))
    Image.new("L", (17_000, 40), 255).save("wide.png")
    run = zimage("generate", "--model", "demo", "-p", "a cat", "-i", "wide.png", "--mask", "wide.png", "-o", "a.webp")
    assert "ends at 16383 a side" in run.err


def test_hires_is_a_second_pass_over_the_enlarged_picture(pipe, reference):
    generator = torch.Generator().manual_seed(0)
    first = paint(reference, generator=generator, output_type="pil")[0].resize((128, 80), Image.LANCZOS)
    theirs = paint(
        as_kind("ZImageImg2ImgPipeline", reference),
        image=first,
        width=128,
        height=80,
        strength=0.35,
        generator=generator,
    )
    assert psnr(paint(pipe, hires=1.6), theirs) > 65


def saved(image, **options):
    image.save(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def turned(image, format):
    (exif := Image.Exif())[0x0112] = 6
    return saved(image.transpose(Image.Transpose.ROTATE_90), format=format, exif=exif, quality=98, subsampling=0)


@pytest.mark.parametrize(
    ("write", "grey"),
    [
        (lambda image: turned(image, "JPEG"), False),
        (lambda image: turned(image, "PNG"), False),
        (lambda image: turned(image, "WEBP"), False),
        (lambda image: saved(image.convert("CMYK"), format="JPEG", quality=98), False),
        (lambda image: saved(image.convert("RGBA"), format="PNG"), False),
        (lambda image: saved(image.quantize(), format="PNG"), False),
        (lambda image: saved(image.convert("LA"), format="PNG"), True),
        (
            lambda image: saved(Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257), format="PNG"),
            True,
        ),
    ],
)
def test_photos_as_people_have_them(tmp_path, write, grey):
    (path := tmp_path / "photo.jpg").write_bytes(write(image := photo(90, 50)))
    assert psnr(from_python("init_image", path).image, image.convert("L").convert("RGB") if grey else image, 255) > 28


def test_transparency_is_white_in_a_photo():
    (layer := Image.new("RGBA", (3, 1), (255, 0, 255, 0))).putpixel((1, 0), (255, 255, 255, 255))
    assert np.asarray(from_python("init_image", layer).image).min() == 255


def test_an_edit_keeps_the_photos_colour_profile_and_not_its_place(zimage):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    (exif := Image.Exif())[0x8825] = {1: "N"}
    photo(64, 64).save("photo.jpg", icc_profile=profile, exif=exif)
    zimage("generate", "--model", "demo", "-p", "a red circle", "-i", "photo.jpg", "--steps", 2, "-o", "a.jpg")
    assert Image.open("a.jpg").info["icc_profile"] == profile
    assert 0x8825 not in Image.open("a.jpg").getexif()


@pytest.mark.parametrize(
    "settings", [{"strength": 0}, {"strength": 0.5}, {"mask_image": Image.new("L", (70, 70), 255)}]
)
def test_a_callers_photo_is_not_changed_and_lends_no_metadata(settings):
    given = photo(70, 70)
    given.info = {"comment": "private"}
    before = given.tobytes()
    [picture] = ZImagePipeline.from_pretrained("demo")("a red circle", image=given, num_inference_steps=2, **settings)[
        0
    ]
    assert "comment" not in picture.info
    assert (given.tobytes(), given.info) == (before, {"comment": "private"})


@pytest.mark.parametrize(
    ("size", "given", "expected"),
    [
        ((4032, 3024), (None, None), (1168, 880)),
        ((1024, 1024), (None, None), (1024, 1024)),
        ((500, 333), (None, None), (496, 320)),
        ((3, 3), (None, None), (16, 16)),
        ((30_000, 20), (None, None), (8192, 16)),
        ((4000, 2000), (512, None), (512, 256)),
    ],
)
def test_the_working_size(size, given, expected):
    assert working_size(size, *given, 1 << 20) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-i", "absent.png"], "cannot read absent.png: No such file"),
        (["-i", "text.png"], "not a PNG, JPEG, WebP"),
        (["-i", "cut.png"], "cannot read cut.png"),
        (["-i", "photo.png", "--mask", "black.png"], "has no white"),
        (["-i", "photo.png", "--mask", "tall.png"], "the mask is 32x64"),
        (["--mask", "photo.png"], "--init-image"),
        (["--strength", 0.5], "--init-image"),
        (["-i", "photo.png", "--strength", 1.5], "strength 1.5"),
        (["-i", "photo.png", "--mask", "photo.png", "--hires", 2], "cannot take --hires"),
        (["--control-image", "photo.png"], "go together"),
        (["--sigmas", "0.5,1"], "fall towards 0"),
        (["-i", "photo.png", "-o", "./photo.png"], "would replace an input"),
        (["-o", "~nobody9/x.png"], "the folder does not exist"),
        (["--sigmas", "one"], "not a list of numbers"),
    ],
)
def test_bad_flags(zimage, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    for name, image in [
        ("photo", photo(64, 64)),
        ("black", Image.new("L", (64, 64))),
        ("tall", Image.new("L", (32, 64), 255)),
    ]:
        image.save(f"{name}.png")
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "cut.png").write_bytes((tmp_path / "photo.png").read_bytes()[:300])
    run = zimage("generate", "--model", "demo", "-p", "a cat", "-o", "here/a.png", *flags)
    assert (run.code, run.files) == (2, [])
    assert message in run.err


def test_a_vae_with_no_encoder_draws_but_cannot_edit(files, tensors, tmp_path):
    path = tiny.save(tmp_path / "half", {name: t for name, t in tensors["vae"].items() if name.startswith("decoder")})
    with pytest.raises(CheckpointError, match="half cannot encode"):
        paint(ZImagePipeline.from_files(**files | {"vae": path}), image=photo(80, 48))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("version", CONTROL_NETS)
def test_control_nets(deep, tmp_path, version, device):
    net, path = control_net(version, tmp_path / "union")
    pipe = ZImagePipeline.from_pretrained(deep[1], controlnet=path, dtype=torch.float32).to(device)
    theirs = as_kind("ZImageControlNetPipeline", deep[0], controlnet=net)
    for settings in ({}, {"controlnet_conditioning_scale": 0.4, "guidance_scale": 2.0}):
        settings["control_image"] = photo(80, 48)
        with as_its_authors(net, deep[0].transformer, settings.get("controlnet_conditioning_scale", 0.75)):
            assert psnr(paint(pipe, **settings), paint(theirs, **settings)) > 80
    assert (psnr(paint(pipe, **settings), paint(theirs, **settings)) > 80) == (version == "1")
    assert psnr(paint(pipe), paint(deep[0])) > 80 > 40 > psnr(paint(pipe, control_image=photo(80, 48)), paint(pipe))


def test_a_lora_leaves_the_control_nets_weights_alone(deep, tmp_path):
    """Both networks have a weight named `modulation.weight`."""
    net, path = control_net("1", tmp_path / "union")
    lora = spelled(make_lora(deep[0]), "transformer.{}.lora_{}.weight")
    theirs = copy.deepcopy(deep[0])
    theirs.load_lora_weights(dict(lora))
    theirs = as_kind("ZImageControlNetPipeline", theirs, controlnet=net)
    pipe = ZImagePipeline.from_pretrained(deep[1], controlnet=path).to("cpu")
    pipe.load_lora_weights(lora)
    assert psnr(paint(pipe, control_image=photo(80, 48)), paint(theirs, control_image=photo(80, 48))) > 80


def test_a_control_net_that_inpaints(deep, tmp_path):
    net, path = control_net("2.1", tmp_path / "union")
    settings = SIZE | {
        "image": photo(160, 128),
        "mask_image": box_mask((160, 128), (3, 5, 90, 70)),
        "control_image": photo(160, 128, 1),
    }
    ours = paint(ZImagePipeline.from_pretrained(deep[1], controlnet=path).to("cpu"), mask_fit="nearest", **settings)[0]
    with as_its_authors(net, deep[0].transformer, 0.75):
        theirs = paint(as_kind("ZImageControlNetInpaintPipeline", deep[0], controlnet=net), **settings)[0]
    assert psnr(ours[5:70, 3:90], theirs[5:70, 3:90]) > 80


@pytest.mark.parametrize("device", DEVICES)
def test_a_control_net_quantised_and_streamed(deep, tmp_path, device):
    options, edges = {"controlnet": control_net("2.0", tmp_path / "union")[1], "quant": "int8"}, photo(80, 48)
    small, roomy = (
        squeezed(deep[1], device, 2, **options),
        ZImagePipeline.from_pretrained(deep[1], **options).to(device),
    )
    exact = ZImagePipeline.from_pretrained(deep[1], controlnet=options["controlnet"], dtype=torch.float32).to("cpu")
    assert np.array_equal(paint(small, control_image=edges), paint(roomy, control_image=edges))
    assert psnr(paint(roomy, control_image=edges), paint(exact, control_image=edges)) > 33
    assert any(name.startswith("control") for name in small.plan.streamed_blocks)


def test_a_control_net_of_another_model(folder, pipe, tmp_path):
    with pytest.raises(CheckpointError, match="3 blocks do not suit a transformer of 2 layers"):
        ZImagePipeline.from_pretrained(folder, controlnet=control_net("1", tmp_path / "union")[1])
    with pytest.raises(InputError, match="needs a ControlNet"):
        paint(pipe, control_image=photo(80, 48))


def test_callbacks_see_and_change_what_diffusers_do(pipe, reference):
    seen = {pipe: [], reference: []}

    def callback(caller, step, timestep, tensors):
        seen[caller].append(torch.cat([tensors["latents"].flatten(), timestep.view(1), torch.tensor([step])]))
        return {"latents": tensors["latents"] * 0.9}

    assert psnr(*(paint(each, callback_on_step_end=callback) for each in seen)) > 80
    torch.testing.assert_close(seen[pipe], seen[reference], atol=1e-3, rtol=0)


def test_a_preview_looks_like_the_picture():
    pipe, previews = ZImagePipeline.from_pretrained("demo").to("cpu"), []
    settings = {"width": None, "height": None, "num_inference_steps": 8, "output_type": "pil"}
    [picture] = paint(
        pipe,
        "a red circle",
        callback_on_step_end=lambda p, i, t, x: previews.append(p.preview(x["denoised"])),
        **settings,
    )
    assert psnr(previews[3], picture.reduce(8), 255) > 18
