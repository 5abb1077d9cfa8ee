"""`zimage generate`"""

import enum
import functools
import os
import random
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from zimage.cli import options
from zimage.errors import InputError
from zimage.pictures.saving import FORMATS, choose_destination
from zimage.request.request import LARGEST_SEED, MOST_PICTURES, Request, check_range, guidance_of


class Format(enum.StrEnum):
    PNG = "png"
    JPG = "jpg"
    WEBP = "webp"


def _file(help: str, *names: str) -> Any:
    return Option(*names, metavar="FILE", help=help)


def generate(
    prompt: Annotated[str | None, Option("--prompt", "-p", help="What to draw.")] = None,
    prompts: Annotated[
        Path | None, _file("One prompt a line, or .csv or .jsonl with settings. Needs -o FOLDER.")
    ] = None,
    origin: Annotated[Path | None, _file("Draw this picture again. Any flag overrides.", "--from")] = None,
    output: Annotated[
        str | None, _file("A .png, .jpg or .webp file, or a folder. [default: zimage-SEED.png]", "--output", "-o")
    ] = None,
    format: Annotated[Format | None, Option(help="Of the files in a folder. [default: png]")] = None,
    width: options.Width = None,
    height: options.Height = None,
    steps: Annotated[int | None, Option(help="Euler steps. [default: 8; the base model: 50]")] = None,
    seed: Annotated[int | None, Option(help="From 0 to 2^63. [default: a random one, which is printed]")] = None,
    batch_count: Annotated[int, Option(help="Pictures to draw of each prompt, with consecutive seeds.")] = 1,
    grid: Annotated[bool, Option("--grid", help="Also save a contact sheet.")] = False,
    no_metadata: options.NoMetadata = False,
    workers: Annotated[int | None, Option(help="Draw --prompts on so many GPUs, on Ray.")] = None,
    ray_address: options.RayAddress = None,
    cfg_scale: Annotated[float | None, Option(help="Guidance; 1 is off. [default: 1; the base model: 5]")] = None,
    negative_prompt: Annotated[str | None, Option("--negative-prompt", "-n", help="What guidance avoids.")] = None,
    cfg_truncation: Annotated[float | None, Option(help="No guidance after this time, from 0 to 1.")] = None,
    cfg_normalization: Annotated[
        float | None, Option(help="The most that guidance may lengthen a step, as a ratio.")
    ] = None,
    flow_shift: Annotated[float | None, Option(help="[default: 3; the base model: 6]")] = None,
    sigmas: Annotated[str | None, Option(metavar="1,0.5,...", help="Noise levels, before the shift.")] = None,
    lora: Annotated[list[str] | None, Option(metavar="FILE[:STRENGTH]", help="May be given several times.")] = None,
    init_image: Annotated[Path | None, _file("A photo to start from.", "--init-image", "-i")] = None,
    strength: Annotated[float | None, Option(help="How much of it changes. [default: 0.6; with a mask, 1]")] = None,
    mask: Annotated[Path | None, _file("White where the photo is to be repainted.")] = None,
    hires: Annotated[float | None, Option(metavar="SCALE", help="Enlarge the picture, and refine it.")] = None,
    hires_strength: Annotated[float | None, Option(help="How much the refining changes. [default: 0.35]")] = None,
    control_net: Annotated[Path | None, _file("A ControlNet Union model.")] = None,
    control_image: Annotated[Path | None, _file("Edges, depth or a pose to follow.")] = None,
    control_strength: Annotated[float | None, Option(help="[default: 0.75]")] = None,
    model: options.Model = None,
    variant: options.Variant = None,
    diffusion_model: options.DiffusionModel = None,
    llm: options.Llm = None,
    vae: options.Vae = None,
    tokenizer: options.Tokenizer = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    quant: options.Quant = None,
    max_vram: options.MaxVram = None,
) -> None:
    """Draw pictures, 1024x1024 by default, and print their files' names."""
    from zimage.batch import drawing
    from zimage.batch.folder import BatchFolder
    from zimage.batch.prompt_files import read_prompts
    from zimage.cli.recall import Recalled
    from zimage.pictures.reading import Photos, open_mask, open_photo

    if (prompt is None) == (prompts is None) and (prompts or not origin):
        raise InputError("give either --prompt or --prompts, or a picture to draw again with --from")
    if steps is not None and sigmas is not None:
        raise InputError("--sigmas sets the number of steps too; leave out --steps")
    if workers is not None and not prompts:
        raise InputError("--workers shares out a file of prompts; give one with --prompts")
    options.check_workers("--workers", workers, ray_address)
    if bool(control_net) != bool(control_image):
        raise InputError("--control-net and --control-image go together; give both")
    check_range("--batch-count", batch_count, 1, MOST_PICTURES, "leave it out for one picture")
    given = {
        "prompt": prompt,
        "negative_prompt": negative_prompt,
        "width": width,
        "height": height,
        "seed": seed,
        "steps": steps,
        "shift": flow_shift,
        "sigmas": _numbers(sigmas),
        "guidance": guidance_of(cfg_scale),
        "cfg_truncation": cfg_truncation,
        "cfg_normalization": cfg_normalization,
        "strength": strength,
        "control_strength": control_strength,
        "hires": hires,
        "hires_strength": hires_strength,
    }
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    flags = options.ModelFlags(
        model, diffusion_model, llm, vae, tokenizer, device, dtype, quant, max_vram, variant, control_net
    )
    photos = Photos(open_photo(init_image), open_mask(mask), open_photo(control_image))
    loras = [_lora(each) for each in lora or () if each != "none"]
    if origin:
        recalled = Recalled(origin.expanduser())
        request, flags, loras = (
            recalled.request(settings),
            recalled.model(flags),
            recalled.loras(loras, lora == ["none"]),
        )
        recalled.check_photos(photos)
        recalled.ask_for_the_missing()
    else:
        request = replace(Request("", seed=None), **settings)

    if prompts:
        if output is None or Path(output).suffix.lower() in FORMATS:
            raise InputError("--prompts draws into a folder; name one with -o, such as -o pictures/")
        rows = read_prompts(prompts.expanduser(), request)
        folder = BatchFolder(Path(output).expanduser(), f".{format or 'png'}")
        rows = drawing.with_seeds(
            prompts, rows, folder.first_seed() if request.seed is None else request.seed, batch_count
        )
    else:
        first = random.getrandbits(32) if request.seed is None else request.seed
        check_range("the last seed", first + batch_count - 1, 0, LARGEST_SEED, "start from a smaller one")
        destination = choose_destination(output, batch_count, f"zimage.{format or 'png'}")
        if format and destination.path.suffix.lower().replace("jpeg", "jpg") != f".{format}":
            raise InputError(f"--format {format} is for a folder, and {output} has an ending of its own; leave it out")

    strengths = [(path.absolute(), 1 if each is None else each) for path, each in loras]
    # With workers, this process only checks the requests and writes the files.
    pipe = options.open_pipeline(replace(flags, device="cpu") if workers else flags, strengths)
    opener = functools.partial(options.open_pipeline, flags.absolute(), strengths)
    run = drawing.Run(
        pipe, photos, not no_metadata, drawing.Crew(workers, ray_address, device, opener) if workers else None
    )
    if prompts:
        paths = run.many_prompts(prompts, rows, folder)
    else:
        paths = run.one_prompt(replace(request, seed=first), batch_count, destination)
    if grid:
        drawing.save_grid(paths)


def _numbers(text: str | None) -> tuple[float, ...] | None:
    try:
        return None if text is None else tuple(map(float, text.strip("[]").replace(",", " ").split()))
    except ValueError:
        raise InputError(f"--sigmas {text} is not a list of numbers, such as 1,0.75,0.5,0.25") from None


def _lora(text: str) -> tuple[Path, float | None]:
    """What follows the last colon is a strength only if the whole is no file, so drive letters are safe."""
    name, _, ending = text.rpartition(":")
    whole, named = Path(text).expanduser(), Path(name).expanduser()
    if os.path.exists(whole):  # noqa: PTH110 (Path.exists raises for some names)
        return whole, None
    if not name or not os.path.exists(named):  # noqa: PTH110
        raise InputError(f"there is no LoRA file {text}; give FILE or FILE:STRENGTH")
    try:
        return named, float(ending)
    except ValueError:
        raise InputError(f"the strength {ending!r} of {name} is not a number, such as 0.8") from None
