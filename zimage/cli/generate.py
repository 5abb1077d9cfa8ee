"""`zimage generate`"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import click

from zimage.batch.prompt_files import Row, by_line, read_prompts
from zimage.cli import options
from zimage.cli.announcing import open_model
from zimage.cli.options import option
from zimage.cli.other_flags import with_other_flags
from zimage.cli.recall import recall
from zimage.cli.remembered import remembered, with_defaults
from zimage.cli.runs import FileRun, OpenEngine, PromptRun
from zimage.cli.sweeping import Axis, parse_sweeps, swept
from zimage.cli.warm import client
from zimage.errors import InputError
from zimage.files import home_expanded, refuse_to_replace
from zimage.notices import printable
from zimage.pictures.encoding import SUFFIXES, Encoding
from zimage.pictures.metadata import Record
from zimage.pictures.reading import decode_images
from zimage.pictures.saving import Destination, choose_destination
from zimage.pictures.sheets import save_grid
from zimage.request.folders import NamedFiles
from zimage.request.kinds import Integer, Number
from zimage.request.lora_tags import with_lora_files
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.request.seeds import MAX_PICTURES, consecutive_seeds

WARM_MINUTES = Number(0, 7 * 24 * 60, "try 10")
FORMATS = click.Choice(["png", "jpg", "webp"], case_sensitive=False)


@click.command(cls=options.GroupedCommand)
@option("Picture", "--prompt", "-p", multiple=True, help="What to draw. It may be given several times.")
@options.with_flags("request", Request, without=["prompt"])
@option(
    "Picture",
    "--from",
    "origin",
    type=Path,
    metavar="FILE",
    help="Draw this picture again, ours or another tool's. Any flag overrides.",
)
@option("Picture", "--without", multiple=True, metavar="NAME", help="Drop this setting of --from's picture.")
@option(
    "Output", "--output", "-o", metavar="FILE", help="A .png, .jpg or .webp, or a folder. [default: zimage-SEED.png]"
)
@option("Output", "--format", type=FORMATS, help="The format of the files in a folder. [default: png]")
@options.no_metadata
@option(
    "Exploring",
    "--batch-count",
    "-b",
    default=1,
    metavar="N",
    help="Pictures to draw of each prompt, with consecutive seeds. [default: 1]",
)
@option("Exploring", "--grid", is_flag=True, help="Also save a contact sheet.")
@option(
    "Exploring",
    "--sweep",
    multiple=True,
    metavar="SETTING=VALUES",
    help="Make a labelled grid, such as steps=4,8,12. Once or twice.",
)
@option(
    "Many pictures",
    "--prompts",
    type=Path,
    metavar="FILE",
    help="One prompt a line, or .csv or .jsonl with settings. Needs -o FOLDER.",
)
@option("Many pictures", "--workers", type=int, metavar="N", help="Draw --prompts on so many GPUs, on Ray.")
@options.ray_address
@options.with_flags("spec", ModelSpec)
@option(
    "Model", "--lora-model-dir", type=Path, metavar="FOLDER", help="Where named LoRAs are. [default: in --models-dir]"
)
@option(
    "Model", "--keep-warm", metavar="MINUTES", help="Leave the model loaded for later commands, until so long idle."
)
@with_other_flags
def generate(
    *,
    prompt: Sequence[str],
    request: Request,
    origin: Path | None,
    without: Sequence[str],
    output: str | None,
    format: str | None,
    no_metadata: bool,
    batch_count: int,
    grid: bool,
    sweep: Sequence[str],
    prompts: Path | None,
    workers: int | None,
    ray_address: str | None,
    spec: ModelSpec,
    lora_model_dir: Path | None,
    keep_warm: str | None,
) -> None:
    axes = parse_sweeps(sweep)
    if prompt:
        request = replace(request, prompt=prompt[0])
    if bool(prompt or any(axis.name == "prompt" for axis in axes)) == bool(prompts) and (prompts or not origin):
        raise InputError("give either --prompt or --prompts, or a picture to draw again with --from")
    if request.steps and request.sigmas:
        raise InputError("--sigmas sets the number of steps too; leave out --steps")
    if workers is not None and not prompts:
        raise InputError("--workers shares out a file of prompts; give one with --prompts")
    if without and not origin:
        raise InputError("--without drops a setting of --from's picture; give one, or leave it out")
    if axes and (prompts or batch_count > 1 or len(prompt) > 1):
        raise InputError("--sweep varies one picture; to vary its seed or its prompt, sweep seed=1,2,3 or prompt=A|B")
    Integer(1, MAX_PICTURES, "leave it out for one picture").check("--batch-count", batch_count)
    ray = options.ray_options("--workers", workers, ray_address)
    if keep_warm and ray:
        raise InputError("--keep-warm holds one model on this machine, so it cannot take --workers; leave one out")
    minutes = _warm_minutes(keep_warm)

    models = with_defaults(ModelSpec(models_dir=spec.models_dir), own_model=True).located().models_dir
    loras = (
        NamedFiles("loras", (home_expanded(lora_model_dir),)) if lora_model_dir else NamedFiles.within(models, "loras")
    )
    request = replace(with_lora_files(replace(request, prompt=None), loras), prompt=request.prompt)
    recorded: Record = {}
    if origin:
        request, spec, recorded = recall(home_expanded(origin), request, replace(spec, models_dir=models), without)
    rows = read_prompts(file := home_expanded(prompts), decode_images(request)) if prompts else []
    controlled = any(each.control_image for each in (request, *(row.request for _, row in rows)))
    spec = (spec if origin else with_defaults(spec, controlled)).located()
    if bool(spec.control_net) != controlled:
        raise InputError("--control-net and --control-image go together; give both")

    work: Callable[[OpenEngine], list[Path]]
    sheet = None
    if prompts:
        if output is None or Path(output).suffix.lower() in SUFFIXES:
            raise InputError("--prompts draws into a folder; name one with -o, such as -o pictures/")
        rows = by_line(file, rows, lambda row: row._replace(request=with_lora_files(row.request, loras)))
        encoding = Encoding(f".{format}" if format else _usual_suffix(rows), not no_metadata)
        work = FileRun(file, rows, request.seed, batch_count, home_expanded(output), encoding, spec, ray)
    else:
        requests = _requests(request, prompt, batch_count, axes, loras)
        destination, encoding = _output(
            output, 1 if axes else len(requests) * batch_count, format, not no_metadata, request
        )
        if axes and destination.exact:  # The name is the grid's, and the pictures add their seeds to it.
            sheet, destination = destination.path, replace(destination, exact=False)
        work = PromptRun(requests, batch_count, destination, encoding, recorded)
    if ray:  # This process only checks the rows and writes the files.
        client.ask("give way")
        paths = work(lambda: open_model(replace(spec, device="cpu")))
    else:
        paths = client.run(work, spec, minutes)
    if grid or axes:
        columns, lines = [*(axis.labels for axis in axes), [], []][:2]
        print(printable(str(save_grid(paths, columns, lines, sheet))))


def _warm_minutes(typed: str | None) -> float:
    if typed is None and (usual := remembered().get("keep_warm")):
        return WARM_MINUTES.parse(f"keep_warm in {usual.origin}", usual.typed)
    return WARM_MINUTES.parse("--keep-warm", typed or 0)


def _requests(
    request: Request, prompts: Sequence[str], count: int, axes: list[Axis], loras: NamedFiles
) -> list[Request]:
    """Returns a request for each prompt, or for each cell of a grid. All have their seeds."""
    seeds = consecutive_seeds(request.seed, count * max(1, len(prompts)))[::count]
    texts = prompts or [request.prompt or ""]
    requests = [replace(request, prompt=text, seed=seed) for text, seed in zip(texts, seeds, strict=True)]
    if axes:
        requests = swept(with_lora_files(requests[0], loras), axes)
    requests = [
        with_lora_files(replace(each, seed=seeds[0]) if each.seed is None else each, loras) for each in requests
    ]
    for each in requests:
        each.check()
    return requests


def _usual_suffix(rows: list[tuple[int, Row]]) -> str:
    suffixes = (Path(row.filename).suffix.lower() for _, row in rows if row.filename)
    return next((suffix for suffix in suffixes if suffix in SUFFIXES), ".png")


def _output(
    output: str | None, count: int, format: str | None, metadata: bool, request: Request
) -> tuple[Destination, Encoding]:
    destination = choose_destination(output, count, f"zimage.{format or 'png'}")
    if destination.exact:
        refuse_to_replace(destination.path, [Path(image.name) for image in request.images.values()])
    encoding = Encoding(destination.path.suffix, metadata)
    if format and encoding.container != Encoding(f".{format}").container:
        raise InputError(f"--format {format} is for a folder, and {output} has an ending of its own; leave it out")
    return destination, encoding
