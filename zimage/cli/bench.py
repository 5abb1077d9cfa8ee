"""`zimage bench`"""

import json
import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from zimage.cli import options
from zimage.cli.terminal import print_table, printable, tell
from zimage.errors import InputError
from zimage.pictures.saving import Destination, choose_destination
from zimage.request.request import (
    BENCH_STEPS,
    BENCH_WARM_UP_STEPS,
    DEFAULT_MODEL,
    DEFAULT_STEPS,
    MOST_STEPS,
    QUANT_MODES,
    Request,
    bench_request,
    check_range,
)

if TYPE_CHECKING:
    from zimage.pipeline.pipeline import ZImagePipeline

PROFILED_KERNELS = 12


def bench(
    width: options.Width = None,
    height: options.Height = None,
    steps: Annotated[int | None, Option(help=f"[default: {BENCH_STEPS}; with --quality, {DEFAULT_STEPS}]")] = None,
    random_weights: Annotated[bool, Option("--random-weights", help="The full-size model, with no file.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one object, for one size.")] = False,
    profile: Annotated[bool, Option("--profile", help="Show where a picture's time goes, for one size.")] = False,
    quality: Annotated[bool, Option("--quality", help="Compare each --quant mode's pictures with BF16's.")] = False,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="For --quality's sheet.")] = None,
    model: options.Model = None,
    diffusion_model: options.DiffusionModel = None,
    llm: options.Llm = None,
    vae: options.Vae = None,
    tokenizer: options.Tokenizer = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    quant: options.Quant = None,
    max_vram: options.MaxVram = None,
) -> None:
    """Measure it/s, by default at 512x512 and 1024x1024, fused beside unfused."""
    if (quality and (profile or random_weights)) or (output and not quality):
        raise InputError("-o is for --quality, which takes neither --profile nor --random-weights; leave one out")
    steps = (DEFAULT_STEPS if quality else BENCH_STEPS) if steps is None else steps
    if quality:
        sheet, dtype = choose_destination(output, 1, "zimage-quality.png"), dtype or options.Precision.BFLOAT16
    else:
        check_range("steps", steps, BENCH_WARM_UP_STEPS + 1, MOST_STEPS, f"the protocol has {BENCH_STEPS}")
    one_size = quality or as_json or profile or width is not None or height is not None
    requests = [bench_request(*size, steps) for size in ([(width, height)] if one_size else [(512, 512), (1024, 1024)])]
    if random_weights and (model not in (None, DEFAULT_MODEL) or diffusion_model or llm or vae or tokenizer):
        raise InputError("--random-weights uses no model files; leave out either it or the flags that name them")

    flags = options.ModelFlags(model, diffusion_model, llm, vae, tokenizer, device, dtype, quant, max_vram)

    from zimage.bench import timing as benchmark
    from zimage.checkpoint.checkpoint import random_checkpoint
    from zimage.pipeline.pipeline import ZImagePipeline

    if random_weights:
        pipe = options.placed(ZImagePipeline(random_checkpoint(), dtype, flags.mode, max_vram), device)
        tell("Using random weights of the published sizes: the pictures would be noise.")
    else:
        pipe = options.open_pipeline(flags)
    for request in requests:
        pipe.settle(request)

    if quality:
        _compare_quality(pipe, requests[0], sheet, as_json)
    elif as_json:
        result = benchmark.measure(pipe, requests[0])
        print(json.dumps(result | ({"profile": benchmark.profile(pipe, requests[0])} if profile else {})))
    elif profile:
        _print_profile(benchmark.profile(pipe, requests[0]))
    else:
        _print_comparison(pipe, requests)


def _compare_quality(pipe: "ZImagePipeline", request: Request, destination: Destination, as_json: bool) -> None:
    from zimage import devices
    from zimage.bench import quality
    from zimage.engine.placement import why_not
    from zimage.pictures.sheets import contact_sheet

    asked, plain, results = pipe.residence.quant, devices.dtype_name(pipe.dtype), []
    modes = [asked] if asked else [mode for mode in QUANT_MODES if not why_not(mode, pipe.device)]
    for result in quality.compare(pipe, request, modes):
        tell(f"drew {len(result.pictures)} pictures in {result.mode or plain}")
        results.append(result)
    by_prompt = [picture for row in zip(*(result.pictures for result in results), strict=True) for picture in row]
    path = destination.save(contact_sheet(by_prompt, len(results), [plain, *modes]), 0)
    if as_json:
        # JSON has no infinity, which is the PSNR of equal pictures.
        scores = {
            mode: dict(zip(("psnr", "worst_psnr", "ssim"), (x if x < math.inf else None for x in rest), strict=True))
            for mode, _, *rest in results[1:]
        }
        print(
            json.dumps({"card": devices.device_name(pipe.device), "dtype": plain, "sheet": str(path), "modes": scores})
        )
        return
    rows = [[str(r.mode), f"{r.psnr:.1f}", f"{r.worst_psnr:.1f}", f"{r.ssim:.4f}"] for r in results[1:]]
    print_table([[f"against {plain}", "mean PSNR", "worst PSNR", "mean SSIM"], *rows])
    print(printable(str(path)))


def _print_comparison(pipe: "ZImagePipeline", requests: list[Request]) -> None:
    from zimage import ops
    from zimage.bench import timing as benchmark
    from zimage.cuda.card import why_no_kernels

    def cells(result: dict[str, Any]) -> list[str]:
        return [f"{result['it_per_s']:.2f}", f"{result['image_seconds']:.3f}"]

    no_kernels = why_no_kernels(pipe.device)
    rows = [["size", "fused it/s", "s/picture", "unfused it/s", "s/picture", "speed-up"]]
    for request in requests:
        fused = None if no_kernels else benchmark.measure(pipe, request)
        with ops.policy(kernels=False):
            plain = benchmark.measure(pipe, request)
        ratio = f"{fused['it_per_s'] / plain['it_per_s']:.2f}x" if fused else "-"
        rows.append([f"{plain['width']}x{plain['height']}", *(cells(fused) if fused else "--"), *cells(plain), ratio])
    print(
        printable(f"{plain['model']}, {plain['quant'] or plain['dtype']} on {plain['card']}, {requests[0].steps} steps")
    )
    print_table(rows)
    if no_kernels:
        print(f"No fused kernels: {no_kernels}.")


def _print_profile(profile: dict[str, dict[str, float]]) -> None:
    for title, seconds in profile.items():
        if seconds:
            total, shown = sum(seconds.values()), list(seconds.items())[:PROFILED_KERNELS]
            rows = [[name[:60], f"{1000 * time:.1f}", f"{time / total:.1%}"] for name, time in [*shown, ("all", total)]]
            print_table([[title, "ms", "share"], *rows])
            print()
