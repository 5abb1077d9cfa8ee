"""`zimage generate`: from flags to the work that `runs.py` does."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from zimage.cli import options
from zimage.cli.defaults import lora_folder, models_folder, warm_minutes, with_defaults
from zimage.cli.from_picture import Flags, from_picture
from zimage.cli.options import choice_option, option
from zimage.cli.other_flags import with_other_flags
from zimage.cli.runs import Drawing, Pictures, PromptRun, Sheet
from zimage.cli.sweeping import Axis, parse_sweeps, swept, swept_settings
from zimage.errors import InputError
from zimage.files import STDIN, as_text, home_expanded, read_input, refuse_to_replace
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import Record
from zimage.pictures.reading import decode_images
from zimage.pictures.saving import Destination, choose_destination
from zimage.request.folders import NamedFiles
from zimage.request.kinds import Choice, Integer
from zimage.request.lora_tags import with_lora_files
from zimage.request.model import ModelSpec
from zimage.request.request import CONTROL_STRENGTH, Request
from zimage.request.seeds import MAX_PICTURES, consecutive_seeds

FORMATS = Choice.of(("png", "jpg", "webp"))
BATCH_COUNT = Integer(1, MAX_PICTURES, "leave it out for one picture")
MAX_STDIN_PROMPT_BYTES = 1 << 20


@options.with_quiet
@with_other_flags
@options.with_flags("request", Request, without=["prompt", "init_image"])
@options.with_flags("spec", ModelSpec)
def generate(
    *,
    prompt: Annotated[
        list[str] | None,
        option(
            "--prompt",
            "-p",
            group="Picture",
            metavar="TEXT",
            help="What to draw. - reads stdin. It may be given several times.",
        ),
    ] = None,
    init_image: Annotated[
        str | None,
        option(
            "--init-image",
            "-i",
            "--init-img",
            group="Photos",
            metavar="FILE",
            help="A photo to start from, or - for stdin. With a folder, each of its photos is edited into -o FOLDER.",
        ),
    ] = None,
    request: Request,
    origin: Annotated[
        str | None,
        option(
            "--from",
            group="Picture",
            metavar="FILE",
            help="Draw this picture again, ours or another tool's, or a ComfyUI graph. Any flag overrides.",
        ),
    ] = None,
    without: Annotated[
        list[str] | None,
        option(group="Picture", metavar="NAME", help="Drop this setting, field or node of --from's picture."),
    ] = None,
    output: Annotated[
        str | None,
        option(
            "--output",
            "-o",
            group="Output",
            metavar="FILE",
            help="A .png, .jpg or .webp, a folder, or - for stdout. [default: zimage-SEED.png]",
        ),
    ] = None,
    format: Annotated[
        str | None,
        choice_option(
            "--format",
            choice=FORMATS,
            group="Output",
            help="The format of stdout, or of the files in a folder. [default: png]",
        ),
    ] = None,
    no_metadata: options.NoMetadata = False,
    as_json: Annotated[bool, option("--json", group="Output", help="Print a line of JSON for each picture.")] = False,
    batch_count: Annotated[
        str,
        option(
            "--batch-count",
            "-b",
            group="Exploring",
            metavar="N",
            help="Pictures to draw of each prompt, with consecutive seeds. [default: 1]",
        ),
    ] = "1",
    grid: Annotated[bool, option("--grid", group="Exploring", help="Also save a contact sheet.")] = False,
    sweep: Annotated[
        list[str] | None,
        option(
            group="Exploring",
            metavar="SETTING=VALUES",
            help="Make a labelled grid, such as steps=4,8,12. Once or twice.",
        ),
    ] = None,
    prompts: Annotated[
        str | None,
        option(
            group="Many pictures",
            metavar="FILE",
            help="One prompt a line, or .xlsx, .csv or .jsonl. -p may be a template of its {columns}.",
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        option(group="Many pictures", metavar="SETTING=NAME", help="Take a setting from a column: filename=SKU."),
    ] = None,
    workers: Annotated[
        int | None, option(group="Many pictures", metavar="N", help="Draw a batch on so many GPUs, on Ray.")
    ] = None,
    ray_address: options.RayAddress = None,
    spec: ModelSpec,
    lora_model_dir: Annotated[
        str | None, option(group="Model", metavar="FOLDER", help="Where named LoRAs are. [default: in --models-dir]")
    ] = None,
    keep_warm: Annotated[
        str | None,
        option(group="Model", metavar="MINUTES", help="Leave the model loaded for later commands, until so long idle."),
    ] = None,
) -> Drawing:
    texts, axes = list(map(_prompt, prompt or [])), parse_sweeps(sweep or [])
    count = BATCH_COUNT.parse("--batch-count", batch_count)
    suffix = format and f".{FORMATS.parse('--format', format)}"
    ray = options.ray_options("--workers", workers, ray_address)
    photos = None
    if init_image and init_image != "-" and os.path.isdir(home_expanded(init_image)):
        photos = home_expanded(init_image)
    elif init_image is not None:
        request = replace(request, init_image=options.parse_flag(Request.settings()["init_image"], init_image))
    source = _file_or_stdin(prompts) if prompts else photos
    has_prompt = bool(texts) or any(axis.name == "prompt" for axis in axes)
    if not (has_prompt or prompts or origin):
        raise InputError("give either --prompt or --prompts, or a picture to draw again with --from")
    if request.steps and request.sigmas:
        raise InputError("--sigmas sets the number of steps too; leave out --steps")
    if photos and (prompts or origin):
        raise InputError("-i FOLDER takes neither --prompts nor --from; give --prompt, or name each photo in a row")
    if source and len(texts) > 1:
        raise InputError("a batch takes one --prompt; run the command once for each")
    if column and not prompts:
        raise InputError("--column names a column of --prompts; give that too, or leave it out")
    if ray and not source:
        raise InputError("--workers shares out a batch; give one with --prompts, or with -i FOLDER")
    if ray and keep_warm:
        raise InputError("--keep-warm holds one model on this machine, so it cannot take --workers; leave one out")
    if without and not origin:
        raise InputError("--without drops a setting of --from's picture; give one, or leave it out")
    if axes and (source or count > 1 or len(texts) > 1):
        raise InputError("--sweep varies one picture; to vary its seed or its prompt, sweep seed=1,2,3 or prompt=A|B")
    if output == "-" and (source or axes or grid or as_json or count > 1 or len(texts) > 1):
        raise InputError("-o - fills stdout with one picture; for several, or for --json, name a file or a folder")

    loras = lora_folder(spec, lora_model_dir)
    request = replace(with_lora_files(request, loras), prompt=texts[0] if texts else None)
    recorded: Record = {}
    not_typed: frozenset[str] = frozenset()
    if origin:
        varied = {"prompt"} if prompts else swept_settings(axes)
        flags = Flags(request, replace(spec, models_dir=models_folder(spec)), loras, without or [], varied)
        request, spec, recorded = from_picture(home_expanded(origin), flags)
        not_typed = frozenset(name for name in request.given() if not flags.gives(name))
    control_net_repaints = spec.control_net and request.mask and not request.control_image and not prompts
    if control_net_repaints and request.control_strength is None:
        request = replace(request, control_strength=CONTROL_STRENGTH)

    sheet = Sheet(axes) if grid or axes else None
    pictures: Pictures
    if source:
        from zimage.batch.columns import Layout
        from zimage.batch.photos import read_photos
        from zimage.batch.prompt_files import read_prompts
        from zimage.batch.rows import by_line
        from zimage.cli.batch_run import BatchRun, choose_folder, usual_suffix

        folder = choose_folder(output, source)
        if photos:
            rows = read_photos(photos, decode_images(request), suffix or ".png")
        else:
            layout = Layout.parse(texts[0] if texts else None, column or [], hides_prompt=no_metadata)
            rows = read_prompts(source, decode_images(request), layout)
        rows = by_line(source, rows, lambda row: row._replace(request=with_lora_files(row.request, loras)))
        requests = [row.request for _, row in rows]
        spec = _model_for(requests, spec, use_defaults=not origin)
        encoding = Encoding(suffix or usual_suffix(rows) or ".png", not no_metadata)
        inputs = [source, *_inputs(requests, spec, origin)]
        pictures = BatchRun(source, rows, inputs, request.seed, count, folder, encoding, spec, ray)
    else:
        requests = _requests(request, texts, count, axes, loras)
        spec = _model_for(requests, spec, use_defaults=not origin)
        destination, encoding = _output(output, 1 if axes else len(requests) * count, suffix, not no_metadata)
        if destination and destination.exact:
            refuse_to_replace([destination.path], _inputs(requests, spec, origin))
            if axes:  # The name is the grid's, and the pictures add their seeds to it.
                sheet, destination = Sheet(axes, destination.path), replace(destination, exact=False)
        pictures = PromptRun(requests, count, destination, encoding, recorded)
    minutes = warm_minutes(keep_warm)
    return Drawing(
        pictures=pictures,
        spec=spec,
        minutes=minutes,
        sheet=sheet,
        on_ray=bool(ray),
        not_typed=not_typed,
        as_json=as_json,
    )


def _file_or_stdin(typed: str) -> Path:
    return STDIN if typed == "-" else home_expanded(typed)


def _prompt(typed: str) -> str:
    if typed != "-":
        return typed
    if not (text := as_text(read_input(STDIN, MAX_STDIN_PROMPT_BYTES), STDIN).strip()):
        raise InputError("stdin has only blank lines; pipe a prompt into it")
    return text


def _requests(request: Request, texts: Sequence[str], count: int, axes: list[Axis], loras: NamedFiles) -> list[Request]:
    """Returns a request for each prompt, or for each cell of a grid. All have their seeds."""
    texts = texts or [request.prompt or ""]
    seeds = consecutive_seeds(request.seed, count * len(texts))[::count]
    requests = [replace(request, prompt=text, seed=seed) for text, seed in zip(texts, seeds, strict=True)]
    return swept(requests[0], axes, loras) if axes else [with_lora_files(each, loras) for each in requests]


def _model_for(requests: list[Request], spec: ModelSpec, use_defaults: bool) -> ModelSpec:
    """A default ControlNet is loaded only if a request asks for one."""
    controlled = any(each.control_image or (each.mask and each.control_strength is not None) for each in requests)
    spec = with_defaults(spec, control=controlled) if use_defaults else spec
    if bool(spec.control_net) != controlled:
        raise InputError("--control-net and --control-image go together; give both, or the first with --mask")
    return spec.located()


def _inputs(requests: list[Request], spec: ModelSpec, origin: str | None) -> set[Path]:
    """Returns the files that the pictures are made from."""
    paths = {Path(image.name) for request in requests for image in request.images.values()}
    weights = [*spec.given().values(), *(lora.source for request in requests for lora in request.loras or ())]
    paths |= {each for each in weights if isinstance(each, Path)}
    if origin:
        paths.add(home_expanded(origin))
    if STDIN in paths:  # A shell may have opened a file as stdin.
        paths.add(Path("/dev/stdin"))
    return paths


def _output(output: str | None, count: int, suffix: str | None, metadata: bool) -> tuple[Destination | None, Encoding]:
    if output == "-":
        return None, Encoding(suffix or ".png", metadata)
    destination = choose_destination(output, count, f"zimage{suffix or '.png'}")
    encoding = Encoding(destination.path.suffix, metadata)
    if suffix and encoding.container != Encoding(suffix).container:
        raise InputError(f"--format {suffix[1:]} is for a folder, and {output} has an ending of its own; leave it out")
    return destination, encoding
