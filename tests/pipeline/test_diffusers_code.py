"""Code as people write it for diffusers, run with each library's names."""

import json

import diffusers
import numpy as np
import pytest
import tiny
import torch
from tiny import box_mask, make_lora, paint, photo, psnr, spelled

import zimage
from zimage.errors import InputError


def memory_and_speed(library, folder, **_):
    pipe = library.DiffusionPipeline.from_pretrained(
        folder, torch_dtype=torch.float32, use_safetensors=True, device_map="cpu"
    )
    pipe.enable_attention_slicing()
    pipe.vae.enable_slicing()
    pipe.transformer.set_attention_backend("native")
    return pipe(
        "a cat",
        48,
        80,
        2,
        guidance_scale=0.0,
        negative_prompt="blurry",
        max_sequence_length=512,
        generator=seeded(),
        output_type="np",
    )[0]


def another_scheduler(library, folder, **_):
    pipe = library.ZImagePipeline.from_pretrained(folder).to("cpu")
    pipe.scheduler = library.FlowMatchEulerDiscreteScheduler.from_config(
        pipe.scheduler.config, shift=pipe.scheduler.config.shift + 4
    )
    return paint(pipe)


def from_pipe(library, folder, **_):
    pipe = library.ZImageImg2ImgPipeline.from_pipe(library.ZImagePipeline.from_pretrained(folder).to("cpu"))
    return pipe("a cat", photo(80, 48), 0.5, 48, 80, 4, guidance_scale=0.0, generator=seeded(), output_type="np").images


def components(library, folder, **_):
    pipe = library.ZImageInpaintPipeline(**library.ZImagePipeline.from_pretrained(folder).to("cpu").components)
    return paint(pipe, image=photo(80, 48), mask_image=box_mask((80, 48), (0, 0, 40, 48)))[:, :, :40]


def own_transformer(library, folder, other, **_):
    transformer = library.ZImageTransformer2DModel.from_pretrained(
        other, subfolder="transformer", torch_dtype=torch.float32
    )
    return paint(library.ZImagePipeline.from_pretrained(folder, transformer=transformer).to("cpu"))


def fused_loras(library, folder, lora, **_):
    pipe, pictures = library.ZImagePipeline.from_pretrained(folder).to("cpu"), []
    pipe.load_lora_weights(str(lora), adapter_name="film")
    assert pipe.get_list_adapters() == {"transformer": ["film"]}
    for change in (pipe.disable_lora, pipe.enable_lora, lambda: pipe.fuse_lora(lora_scale=0.5), pipe.unfuse_lora):
        change()
        pictures.append(paint(pipe))
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    return np.concatenate([*pictures, paint(pipe)])


def interrupted(library, folder, **_):
    def stop(pipe, step, timestep, tensors):
        pipe._interrupt = step == pipe.num_timesteps // 2
        return tensors

    return paint(library.ZImagePipeline.from_pretrained(folder).to("cpu"), callback_on_step_end=stop)


def torchs_own_seed(library, folder, **_):
    pipe = library.ZImagePipeline.from_pretrained(folder).to("cpu")
    torch.manual_seed(3)
    return pipe("a cat", 48, 80, 2, guidance_scale=0.0, output_type="np").images


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize(
    "program",
    [
        memory_and_speed,
        another_scheduler,
        from_pipe,
        components,
        own_transformer,
        fused_loras,
        interrupted,
        torchs_own_seed,
    ],
)
def test_it_gives_diffusers_picture(program, folder, deep, reference, tmp_path):
    files = {
        "folder": folder,
        "other": deep[1],
        "lora": tiny.save(tmp_path / "film.safetensors", spelled(make_lora(reference))),
    }
    assert psnr(program(zimage, **files), program(diffusers, **files)) > 80


def test_single_files_a_control_net_and_what_the_engine_sees_to(deep, folder, files, pipe, tmp_path):
    config = zimage.GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
    transformer = zimage.ZImageTransformer2DModel.from_single_file(files["diffusion_model"], quantization_config=config)
    own = zimage.ZImagePipeline.from_pretrained(folder, transformer=transformer).to("cpu")
    engine = own.engine
    for call in (
        own.enable_model_cpu_offload,
        own.enable_sequential_cpu_offload,
        own.vae.enable_tiling,
        own.transformer.compile,
    ):
        call()
    own.transformer = torch.compile(own.transformer)
    assert own.engine is engine is zimage.ZImageImg2ImgPipeline.from_pipe(own).engine
    whole = zimage.ZImagePipeline.from_single_file(files["diffusion_model"], config=folder).to("cpu")
    assert np.array_equal(paint(own), paint(pipe))
    assert np.array_equal(paint(whole), paint(pipe))

    own.transformer = zimage.ZImageTransformer2DModel.from_pretrained(deep[1], subfolder="transformer")
    net = zimage.ZImageControlNetModel.from_single_file(tiny.control_net("1", tmp_path / "union")[1])
    controlled = zimage.ZImageControlNetPipeline.from_pipe(own, controlnet=net)
    assert psnr(paint(own), paint(deep[0])) > 80 > psnr(paint(controlled, control_image=photo(80, 48)), paint(own))


def test_the_loras_scale_in_a_call(folder, reference):
    pipe = zimage.ZImagePipeline.from_pretrained(folder).to("cpu")
    pipe.load_lora_weights(spelled(make_lora(reference)), "a")
    scaled = paint(pipe, joint_attention_kwargs={"scale": 0.5})
    pipe.set_adapters("a", 0.5)
    assert np.array_equal(scaled, paint(pipe))


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("pipe.scheduler = diffusers.DDIMScheduler()", "choose with sampler"),
        ("pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)", "sets use_karras"),
        ("pipe.vae = reference.vae.decoder", "give its file or folder"),
        ("pipe.transformer.set_attention_backend('sage')", 'attention="int8"'),
        ("pipe('a cat ' * 20, max_sequence_length=12)", "leave out max_sequence_length"),
        ("pipe.from_pretrained('demo', quantization_config=object())", 'quant="int8"'),
    ],
)
def test_what_cannot_be_honoured_names_what_to_use(pipe, reference, code, advice):
    with pytest.raises(InputError, match=advice):
        exec(code, {"pipe": pipe, "reference": reference, "diffusers": diffusers})


def test_with_no_generator_each_picture_records_its_seed(pipe):
    pictures = pipe("a cat", 32, 32, 2, num_images_per_prompt=2).images
    for picture in pictures:
        generator = torch.Generator().manual_seed(json.loads(picture.info["zimage"])["seed"])
        assert np.array_equal(pipe("a cat", 32, 32, 2, generator=generator).images[0], picture)
    assert not np.array_equal(*pictures)
