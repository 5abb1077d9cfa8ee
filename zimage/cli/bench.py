"""`zimage bench`"""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from zimage.bench.protocol import BENCH_STEPS, WARM_UP_STEPS, bench_request
from zimage.cli import options
from zimage.cli.announcing import open_model
from zimage.cli.defaults import with_defaults
from zimage.cli.options import option
from zimage.cli.terminal import print_json, print_lines, print_table
from zimage.cli.warm import client
from zimage.errors import InputError
from zimage.notices import tell
from zimage.pictures.encoding import Encoding
from zimage.pictures.saving import Destination, choose_destination
from zimage.pictures.sheets import contact_sheet
from zimage.request.kinds import MAX_STEPS, Integer
from zimage.request.model import DEFAULT_MODEL, ModelSpec
from zimage.request.request import Request
from zimage.service.opening import open_engine

if TYPE_CHECKING:
    from zimage.engine import Engine

PROFILED_KERNELS = 12
TIMED_STEPS = Integer(WARM_UP_STEPS + 1, MAX_STEPS, f"the protocol has {BENCH_STEPS}")


@options.with_imitation
@options.with_flags("asked", Request, only=["width", "height", "progressive", "cache"])
@options.with_flags("spec", ModelSpec, without=["control_net"])
def bench(
    *,
    asked: Request,
    steps: Annotated[
        int | None, option(metavar="N", help=f"[default: {BENCH_STEPS}; with --quality, the model's]")
    ] = None,
    random_weights: Annotated[bool, option("--random-weights", help="The full-size model, with no file.")] = False,
    as_json: options.AsJson = False,
    profile: Annotated[bool, option("--profile", help="Show where a picture's time goes, for one size.")] = False,
    quality: Annotated[bool, option("--quality", help="Compare each inexact mode's pictures with BF16's.")] = False,
    output: Annotated[str | None, option("--output", "-o", metavar="FILE", help="For --quality's sheet.")] = None,
    spec: ModelSpec,
) -> None:
    if quality and (profile or random_weights):
        raise InputError("--quality takes neither --profile nor --random-weights; leave one out")
    if output and not quality:
        raise InputError("-o is for --quality; give that too, or leave it out")
    named_files = spec.diffusion_model or spec.llm or spec.vae or spec.tokenizer
    if random_weights and (spec.model not in (None, DEFAULT_MODEL) or named_files):
        raise InputError("--random-weights uses no model files; leave out either it or the flags that name them")
    if (asked.progressive or asked.cache) and not quality:
        raise InputError("the protocol times whole steps, so --progressive and --cache are only for --quality")
    spec = with_defaults(spec, own_model=random_weights)
    client.ask("give way")
    if quality:
        request = replace(asked, steps=steps)
        sheet = choose_destination(output, 1, "zimage-quality.png")
        _compare_quality(open_model(replace(spec, dtype=spec.dtype or "bfloat16")), request, sheet, as_json)
        return

    steps = TIMED_STEPS.check("--steps", BENCH_STEPS if steps is None else steps)
    one_size = as_json or profile or asked.width or asked.height
    sizes = [asked] if one_size else [replace(asked, width=side, height=side) for side in (512, 1024)]
    engine = open_engine(spec, random_weights=True) if random_weights else open_model(spec)
    if random_weights:
        tell("Using random weights of the published sizes: the pictures would be noise.")
    from zimage.bench import timing

    requests = [bench_request(size, steps) for size in sizes]
    if as_json:
        result = timing.measure(engine, requests[0])
        print_json(result | ({"profile": timing.profile(engine, requests[0])} if profile else {}))
    elif profile:
        _print_profile(timing.profile(engine, requests[0]))
    else:
        _print_comparison(engine, requests)


def _compare_quality(engine: "Engine", request: Request, destination: Destination, as_json: bool) -> None:
    from zimage import devices
    from zimage.bench import quality

    device = engine.description.device
    plain = devices.dtype_name(engine.description.dtype)
    modes = quality.modes_to_compare(engine, request)
    results = []
    for result in quality.compare(engine, request, modes):
        tell(f"drew {len(result.pictures)} pictures in {result.mode or plain}")
        results.append(result)
    by_prompt = [picture for row in zip(*(result.pictures for result in results), strict=True) for picture in row]
    sheet = contact_sheet(by_prompt, len(results), [plain, *modes])
    path = destination.write(Encoding(destination.path.suffix).encode(sheet))
    if as_json:
        scores = {
            each.mode: {"psnr": each.psnr, "worst_psnr": each.worst_psnr, "ssim": each.ssim} for each in results[1:]
        }
        print_json({"card": devices.device_name(device), "dtype": plain, "sheet": str(path), "modes": scores})
        return
    rows = [[str(r.mode), f"{r.psnr:.1f}", f"{r.worst_psnr:.1f}", f"{r.ssim:.4f}"] for r in results[1:]]
    print_table([[f"against {plain}", "mean PSNR", "worst PSNR", "mean SSIM"], *rows])
    print_lines([str(path)])


def _print_comparison(engine: "Engine", requests: list[Request]) -> None:
    from zimage import ops
    from zimage.bench import timing
    from zimage.cuda.card import why_no_kernels

    def cells(result: dict[str, Any] | None) -> list[str]:
        return [f"{result['it_per_s']:.2f}", f"{result['image_seconds']:.3f}"] if result else ["-", "-"]

    no_kernels = why_no_kernels(engine.description.device)
    rows = [["size", "fused it/s", "s/picture", "unfused it/s", "s/picture", "speed-up"]]
    for request in requests:
        fused = None if no_kernels else timing.measure(engine, request)
        with ops.policy(kernels=False):
            plain = timing.measure(engine, request)
        ratio = f"{fused['it_per_s'] / plain['it_per_s']:.2f}x" if fused else "-"
        rows.append([f"{plain['width']}x{plain['height']}", *cells(fused), *cells(plain), ratio])
    heading = f"{plain['model']}, {plain['quant'] or plain['dtype']} on {plain['card']}, {requests[0].steps} steps"
    print_lines([heading])
    print_table(rows)
    if no_kernels:
        print_lines([f"No fused kernels: {no_kernels}."])


def _print_profile(profile: dict[str, dict[str, float]]) -> None:
    for title, seconds in profile.items():
        if seconds:
            total = sum(seconds.values())
            shown = list(seconds.items())[:PROFILED_KERNELS]
            rows = [[name[:60], f"{1000 * time:.1f}", f"{time / total:.1%}"] for name, time in [*shown, ("all", total)]]
            print_table([[title, "ms", "share"], *rows])
            print_lines([""])
