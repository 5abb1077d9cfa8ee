"""`zimage generate`"""

import enum
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from zimage.batch.prompt_files import read_prompts
from zimage.cli import options
from zimage.cli.announcing import open_model
from zimage.cli.recall import recall
from zimage.cli.runs import FileRun, OpenEngine, PromptRun
from zimage.cli.warm import client
from zimage.errors import InputError
from zimage.files import home_expanded, refuse_to_replace
from zimage.notices import printable
from zimage.pictures.encoding import SUFFIXES, Encoding
from zimage.pictures.metadata import Record
from zimage.pictures.reading import decode_images
from zimage.pictures.saving import Destination, choose_destination
from zimage.pictures.sheets import save_grid
from zimage.request.kinds import Integer, Number
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.request.seeds import MAX_PICTURES, consecutive_seeds

WARM_MINUTES = Number(0.01, 7 * 24 * 60, "try 10")


class Format(enum.StrEnum):
    PNG = "png"
    JPG = "jpg"
    WEBP = "webp"


@options.with_flags(Request, without=["prompt"])
@options.with_flags(ModelSpec)
def generate(
    *,
    prompt: Annotated[
        list[str] | None, Option("--prompt", "-p", metavar="TEXT", help="What to draw. It may be given several times.")
    ] = None,
    request: Request,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="One prompt a line, or .csv or .jsonl with settings. Needs -o FOLDER.")
    ] = None,
    origin: Annotated[
        Path | None, Option("--from", metavar="FILE", help="Draw this picture again. Any flag overrides.")
    ] = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="A .png, .jpg or .webp, or a folder. [default: zimage-SEED.png]"),
    ] = None,
    format: Annotated[Format | None, Option(help="The format of the files in a folder. [default: png]")] = None,
    batch_count: Annotated[int, Option(help="Pictures to draw of each prompt, with consecutive seeds.")] = 1,
    grid: Annotated[bool, Option("--grid", help="Also save a contact sheet.")] = False,
    no_metadata: options.NoMetadata = False,
    keep_warm: Annotated[
        str | None, Option(metavar="MINUTES", help="Leave the model loaded for later commands, until so long idle.")
    ] = None,
    workers: Annotated[int | None, Option(help="Draw --prompts on so many GPUs, on Ray.")] = None,
    ray_address: options.RayAddress = None,
    spec: ModelSpec,
) -> None:
    """Draw pictures, 1024x1024 by default, and print their files' names."""
    if prompt:
        request = replace(request, prompt=prompt[0])
    if (prompt is None) == (prompts is None) and (prompts or not origin):
        raise InputError("give either --prompt or --prompts, or a picture to draw again with --from")
    if request.steps and request.sigmas:
        raise InputError("--sigmas sets the number of steps too; leave out --steps")
    if workers is not None and not prompts:
        raise InputError("--workers shares out a file of prompts; give one with --prompts")
    if bool(spec.control_net) != bool(request.control_image):
        raise InputError("--control-net and --control-image go together; give both")
    Integer(1, MAX_PICTURES, "leave it out for one picture").check("--batch-count", batch_count)
    ray = options.ray_options("--workers", workers, ray_address)
    minutes = None if keep_warm is None else WARM_MINUTES.parse("--keep-warm", keep_warm)
    if minutes and ray:
        raise InputError("--keep-warm holds one model on this machine, so it cannot take --workers; leave one out")
    recorded: Record = {}
    if origin:
        request, spec, recorded = recall(home_expanded(origin), request, spec)
    request = decode_images(request)

    work: Callable[[OpenEngine], list[Path]]
    if prompts:
        if output is None or Path(output).suffix.lower() in SUFFIXES:
            raise InputError("--prompts draws into a folder; name one with -o, such as -o pictures/")
        file, encoding = home_expanded(prompts), Encoding(f".{format or 'png'}", not no_metadata)
        work = FileRun(
            file, read_prompts(file, request), request.seed, batch_count, home_expanded(output), encoding, spec, ray
        )
    else:
        request.check_combination()
        texts = prompt or [request.prompt or ""]
        seeds = consecutive_seeds(request.seed, batch_count * len(texts))
        destination, encoding = _output(output, len(seeds), format, not no_metadata, request)
        work = PromptRun([replace(request, prompt=text) for text in texts], seeds, destination, encoding, recorded)
    if ray:  # This process only checks the rows and writes the files.
        client.ask("give way")
        paths = work(lambda: open_model(replace(spec, device="cpu")))
    else:
        paths = client.run(work, spec, minutes)
    if grid:
        print(printable(str(save_grid(paths))))


def _output(
    output: str | None, count: int, format: Format | None, metadata: bool, request: Request
) -> tuple[Destination, Encoding]:
    destination = choose_destination(output, count, f"zimage.{format or 'png'}")
    if destination.exact:
        refuse_to_replace(destination.path, [Path(image.name) for image in request.images.values()])
    encoding = Encoding(destination.path.suffix, metadata)
    if format and encoding.container != Encoding(f".{format}").container:
        raise InputError(f"--format {format} is for a folder, and {output} has an ending of its own; leave it out")
    return destination, encoding
