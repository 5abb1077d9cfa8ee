"""`zimage generate`: from flags to the work that `runs.py` does."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from zimage.batch.prompt_files import Row, by_line, read_prompts
from zimage.cli import options
from zimage.cli.batch_run import BatchRun
from zimage.cli.defaults import lora_folder, models_folder, warm_minutes, with_defaults
from zimage.cli.from_picture import Flags, from_picture
from zimage.cli.options import choice_option, option
from zimage.cli.other_flags import with_other_flags
from zimage.cli.runs import Drawing, PromptRun, Sheet
from zimage.cli.sweeping import Axis, parse_sweeps, swept, swept_settings
from zimage.errors import InputError
from zimage.files import STDIN, as_text, home_expanded, read_input, refuse_to_replace
from zimage.pictures.encoding import SUFFIXES, Encoding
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
@options.with_flags("request", Request, without=["prompt"])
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
            help="One prompt a line, or .csv or .jsonl with settings. Needs -o FOLDER.",
        ),
    ] = None,
    workers: Annotated[
        int | None, option(group="Many pictures", metavar="N", help="Draw --prompts on so many GPUs, on Ray.")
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
    has_prompt = bool(texts) or any(axis.name == "prompt" for axis in axes)
    if has_prompt and prompts:
        raise InputError("give either --prompt or --prompts, not both")
    if not (has_prompt or prompts or origin):
        raise InputError("give either --prompt or --prompts, or a picture to draw again with --from")
    if request.steps and request.sigmas:
        raise InputError("--sigmas sets the number of steps too; leave out --steps")
    if ray and not prompts:
        raise InputError("--workers shares out a file of prompts; give one with --prompts")
    if ray and keep_warm:
        raise InputError("--keep-warm holds one model on this machine, so it cannot take --workers; leave one out")
    if without and not origin:
        raise InputError("--without drops a setting of --from's picture; give one, or leave it out")
    if axes and (prompts or count > 1 or len(texts) > 1):
        raise InputError("--sweep varies one picture; to vary its seed or its prompt, sweep seed=1,2,3 or prompt=A|B")
    if output == "-" and (prompts or axes or grid or as_json or count > 1 or len(texts) > 1):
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
    if prompts:
        file = STDIN if prompts == "-" else home_expanded(prompts)
        if output is None or Path(output).suffix.lower() in SUFFIXES:
            raise InputError("--prompts draws into a folder; name one with -o, such as -o pictures/")
        rows = read_prompts(file, decode_images(request))
        rows = by_line(file, rows, lambda row: row._replace(request=with_lora_files(row.request, loras)))
        spec = _model_for([row.request for _, row in rows], spec, use_defaults=not origin)
        encoding = Encoding(suffix or _usual_suffix(rows), not no_metadata)
        inputs = [file, *_inputs([row.request for _, row in rows], spec, origin)]
        pictures: BatchRun | PromptRun = BatchRun(
            file, rows, inputs, request.seed, count, home_expanded(output), encoding, spec, ray
        )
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


def _usual_suffix(rows: list[tuple[int, Row]]) -> str:
    suffixes = (Path(row.filename).suffix.lower() for _, row in rows if row.filename)
    return next((suffix for suffix in suffixes if suffix in SUFFIXES), ".png")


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
