"""`zimage generate`"""

import contextlib
import enum
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from zimage.batch.folder import BatchFolder
from zimage.batch.prompt_files import read_prompts, with_seeds
from zimage.cli import options
from zimage.cli.announcing import announce, open_model
from zimage.cli.recall import recall
from zimage.errors import InputError
from zimage.notices import printable, tell
from zimage.pictures.encoding import SUFFIXES, Encoding
from zimage.pictures.reading import decode_images
from zimage.pictures.saving import choose_destination
from zimage.pictures.sheets import save_grid
from zimage.request.kinds import Integer
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.request.seeds import MAX_PICTURES, consecutive_seeds
from zimage.service.cluster import RayOptions

if TYPE_CHECKING:
    from zimage.batch.drawing import Save


class Format(enum.StrEnum):
    PNG = "png"
    JPG = "jpg"
    WEBP = "webp"


@options.with_flags(Request)
@options.with_flags(ModelSpec)
def generate(
    *,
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
    workers: Annotated[int | None, Option(help="Draw --prompts on so many GPUs, on Ray.")] = None,
    ray_address: options.RayAddress = None,
    spec: ModelSpec,
) -> None:
    """Draw pictures, 1024x1024 by default, and print their files' names."""
    if (request.prompt is None) == (prompts is None) and (prompts or not origin):
        raise InputError("give either --prompt or --prompts, or a picture to draw again with --from")
    if request.steps and request.sigmas:
        raise InputError("--sigmas sets the number of steps too; leave out --steps")
    if workers is not None and not prompts:
        raise InputError("--workers shares out a file of prompts; give one with --prompts")
    if bool(spec.control_net) != bool(request.control_image):
        raise InputError("--control-net and --control-image go together; give both")
    Integer(1, MAX_PICTURES, "leave it out for one picture").check("--batch-count", batch_count)
    ray = options.ray_options("--workers", workers, ray_address)
    if origin:
        request, spec = recall(origin.expanduser(), request, spec)
    request = decode_images(request)

    if prompts:
        if output is None or Path(output).suffix.lower() in SUFFIXES:
            raise InputError("--prompts draws into a folder; name one with -o, such as -o pictures/")
        encoding = Encoding(f".{format or 'png'}", not no_metadata)
        paths = _draw_file(prompts.expanduser(), request, spec, batch_count, Path(output).expanduser(), encoding, ray)
    else:
        paths = _draw_prompt(request, spec, batch_count, output, format, not no_metadata)
    if grid:
        print(printable(str(save_grid(paths))))


def _draw_prompt(
    request: Request, spec: ModelSpec, count: int, output: str | None, format: Format | None, metadata: bool
) -> list[Path]:
    request.check_combination()
    seeds = consecutive_seeds(request.seed, count)
    destination = choose_destination(output, count, f"zimage.{format or 'png'}")
    encoding = Encoding(destination.path.suffix, metadata)
    if format and encoding.container != Encoding(f".{format}").container:
        raise InputError(f"--format {format} is for a folder, and {output} has an ending of its own; leave it out")

    engine = open_model(spec)
    from zimage.batch.drawing import Task, draw_here
    from zimage.engine.observers import ProgressBar

    resolved = engine.resolve(replace(request, seed=seeds[0]))
    encoding.check(engine.record(resolved))
    announce(engine, resolved)
    tasks = (Task(request, replace(resolved, seed=seed), destination) for seed in seeds)
    return _save_and_print(draw_here(engine, tasks, encoding, ProgressBar()))


def _draw_file(
    file: Path, base: Request, spec: ModelSpec, count: int, output: Path, encoding: Encoding, ray: RayOptions | None
) -> list[Path]:
    rows = read_prompts(file, base)
    folder = BatchFolder(output, encoding.suffix)
    rows = with_seeds(file, rows, folder.first_seed() if base.seed is None else base.seed, count)

    # With workers, this process only checks the rows and writes the files.
    engine = open_model(replace(spec, device="cpu") if ray else spec)
    from tqdm import tqdm

    from zimage.batch.drawing import draw_here, draw_on_workers, plan_batch
    from zimage.engine.observers import Observer

    tasks = plan_batch(engine, file, rows, folder, encoding, check_memory=not ray)
    pending = [task for task in tasks if not task.done]
    announce(engine, tasks[0].resolved, ray)
    tell(f"{len(pending)} of {len(tasks)} pictures are still to be drawn")
    folder.remove_drafts()
    saves = draw_on_workers(ray, spec, pending, encoding) if ray else draw_here(engine, pending, encoding, Observer())
    _save_and_print(tqdm(saves, total=len(pending), unit=" pictures", smoothing=0.05, disable=not pending))
    return [task.destination.path for task in tasks]


def _save_and_print(saves: Iterable["Save"]) -> list[Path]:
    from zimage.batch.drawing import save_all

    paths = []
    results = sys.stdout

    def report(path: Path) -> None:
        paths.append(path)
        print(printable(str(path)), file=results, flush=True)

    # Whatever a library prints meanwhile, as Ray does when a worker dies, is no result.
    with contextlib.redirect_stdout(sys.stderr):
        save_all(saves, report)
    return paths
