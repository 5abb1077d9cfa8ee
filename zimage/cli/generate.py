"""`zimage generate`: its flags, and which of them go together."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zimage.cli import options
from zimage.cli.defaults import WARM_MINUTES, flag_or_default, lora_folder, models_folder, picture_defaults
from zimage.cli.from_picture import Flags, from_picture
from zimage.cli.options import choice_option, option
from zimage.cli.order import Order, prompt_run
from zimage.cli.other_flags import with_other_flags
from zimage.cli.runs import Drawing, Pictures, Sheet
from zimage.cli.sweeping import parse_sweeps, swept_settings
from zimage.errors import InputError
from zimage.files import STDIN, as_text, home_expanded, read_input
from zimage.pictures.encoding import SUFFIXES
from zimage.pictures.metadata import Record
from zimage.request.folders import NamedFiles
from zimage.request.kinds import Choice, File, Integer, Switch, Text
from zimage.request.lora_tags import with_lora_files
from zimage.request.model import ModelSpec
from zimage.request.request import CONTROL_STRENGTH, Request
from zimage.request.seeds import MAX_PICTURES

if TYPE_CHECKING:
    from zimage.request.aspect import Aspect
    from zimage.request.wildcards import Wildcards

FORMATS = Choice.of(("png", "jpg", "webp"))
BATCH_COUNT = Integer(1, MAX_PICTURES, "leave it out for one picture")
MAX_STDIN_PROMPT_BYTES = 1 << 20


@options.with_quiet
@with_other_flags
@options.with_flags("request", Request, without=["prompt", "init_image"])
@options.with_flags("spec", ModelSpec)
def generate(
    *,
    context: typer.Context,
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
    aspect: Annotated[
        str | None, option(group="Picture", metavar="W:H", help="A shape such as 16:9, at the model's usual size.")
    ] = None,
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
        option(group="Picture", metavar="NAME", help="Drop this default, or this part of --from's picture."),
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
    dry_run: Annotated[
        bool, option("--dry-run", group="Output", help="Print what would be drawn, and load nothing.")
    ] = False,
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
    wildcards: Annotated[
        str | None,
        option(
            group="Exploring",
            metavar="[FOLDER]",
            help="Expand {red|blue} in prompts, and __animals__ from FOLDER/animals.txt, by each picture's seed.",
        ),
    ] = None,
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
) -> Drawing | None:
    texts, axes = list(map(_prompt, prompt or [])), parse_sweeps(sweep or [])
    count = BATCH_COUNT.parse("--batch-count", batch_count)
    suffix = format and f".{FORMATS.parse('--format', format)}"
    if workers is not None:
        ray_address = flag_or_default("ray_address", ray_address, Text())
    ray = options.ray_options("--workers", workers, ray_address)
    request, photos = _with_photo(request, init_image)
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
    if aspect and request.width and request.height:
        raise InputError("--aspect works out the side that is not given; leave out --width or --height")
    if source and ((output is None and not dry_run) or Path(output or "").suffix.lower() in SUFFIXES):
        raise InputError("a batch is drawn into a folder; name one with -o, such as -o pictures/")
    if axes and (source or count > 1 or len(texts) > 1):
        raise InputError("--sweep varies one picture; to vary its seed or its prompt, sweep seed=1,2,3 or prompt=A|B")
    if output == "-" and (source or axes or grid or as_json or count > 1 or len(texts) > 1):
        raise InputError("-o - fills stdout with one picture; for several, or for --json, name a file or a folder")

    loras = lora_folder(spec, flag_or_default("lora_model_dir", lora_model_dir or None, File()))
    request = replace(with_lora_files(request, loras), prompt=texts[0] if texts else None)
    varied = {"prompt"} if prompts else swept_settings(axes)
    flags = Flags(request, spec, loras, without or [], varied)
    recorded: Record = {}
    defaults: dict[str, Any] = {}
    default_aspect = None
    if origin:
        flags = replace(flags, spec=replace(spec, models_dir=models_folder(spec)))
        request, spec, recorded = from_picture(home_expanded(origin), flags)
        if aspect:
            request = replace(request, width=flags.request.width, height=flags.request.height)
    else:
        defaults = picture_defaults(without or [])
        default_aspect = defaults.pop("aspect", None)
        if aspect:
            defaults = {name: value for name, value in defaults.items() if name not in ("width", "height")}
        default_seed = defaults.pop("seed", None)
        if context.params["seed"] is None:  # The request has no seed after --seed -1 either.
            request = replace(request, seed=default_seed)
    not_typed = frozenset(name for name in (*request.given(), *defaults) if not flags.gives(name))
    control_net_repaints = spec.control_net and request.mask and not request.control_image and not prompts
    if control_net_repaints and request.control_strength is None:
        request = replace(request, control_strength=defaults.get("control_strength", CONTROL_STRENGTH))

    order = Order(
        request=request,
        spec=spec,
        origin=home_expanded(origin) if origin else None,
        defaults=defaults,
        loras=loras,
        wildcards=None if wildcards is None else _wildcards(wildcards, loras),
        aspect=default_aspect if aspect is None else _aspect(aspect),
        count=count,
        output=output,
        suffix=suffix,
        default_suffix=f".{flag_or_default('format', None, FORMATS) or 'png'}",
        metadata=not flag_or_default("no_metadata", no_metadata or None, Switch()),
    )
    pictures: Pictures
    if source:
        from zimage.cli.batch_order import batch_run, file_rows, photo_rows

        rows = photo_rows(order, photos) if photos else file_rows(order, source, flags.request.prompt, column or [])
        pictures = batch = batch_run(order, source, rows, ray)
        spec, sheet = batch.spec, Sheet([])
    else:
        pictures, spec, sheet = prompt_run(order, texts, axes, recorded)
    if dry_run:
        from zimage.cli.dry_run import print_plan

        print_plan(pictures.planned(), order.aspect, as_json)
        return None
    return Drawing(
        pictures=pictures,
        spec=spec,
        minutes=flag_or_default("keep_warm", keep_warm or None, WARM_MINUTES) or 0,
        sheet=sheet if grid or axes else None,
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


def _with_photo(request: Request, typed: str | None) -> tuple[Request, Path | None]:
    """Returns the request with its photo, or else with the folder of photos that `-i` names."""
    if typed is None:
        return request, None
    if typed not in ("", "-") and os.path.isdir(folder := home_expanded(typed)):
        return request, folder
    return replace(request, init_image=options.parse_flag(Request.settings()["init_image"], typed)), None


def _wildcards(folder: str, loras: NamedFiles) -> "Wildcards":
    from zimage.request.wildcards import Wildcards

    return Wildcards(flag_or_default("wildcards", folder or None, File()), loras)


def _aspect(typed: str) -> "Aspect":
    from zimage.request.aspect import Aspect

    return Aspect.parse("--aspect", typed)
