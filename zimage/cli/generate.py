"""`zimage generate`"""

import random
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from zimage.cli import options
from zimage.cli.terminal import printable, tell
from zimage.request import DEFAULT_MODEL, DEFAULT_STEPS, LARGEST_SEED, Request, check_range
from zimage.saving import Destination, choose_destination

if TYPE_CHECKING:
    from PIL import Image

MOST_PICTURES = 100_000


def generate(
    prompt: Annotated[str, Option("--prompt", "-p", help="What to draw.")],
    output: Annotated[
        str | None,
        Option(
            "--output", "-o", metavar="FILE", help="A .png, .jpg or .webp file, or a folder. [default: zimage-SEED.png]"
        ),
    ] = None,
    width: options.Width = None,
    height: options.Height = None,
    steps: Annotated[int, Option(help="Euler steps.")] = DEFAULT_STEPS,
    seed: Annotated[int | None, Option(help="From 0 to 2^63. [default: a random one, which is printed]")] = None,
    batch_count: Annotated[int, Option(help="Pictures to draw, with consecutive seeds.")] = 1,
    model: options.Model = DEFAULT_MODEL,
    diffusion_model: options.DiffusionModel = None,
    llm: options.Llm = None,
    vae: options.Vae = None,
    tokenizer: options.Tokenizer = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    quant: options.Quant = None,
    max_vram: options.MaxVram = None,
) -> None:
    """Draw a picture, 1024x1024 by default, and print its file's name."""
    request = Request(prompt, width, height, steps, random.getrandbits(32) if seed is None else seed)
    check_range("--batch-count", batch_count, 1, MOST_PICTURES, "leave it out for one picture")
    check_range("the last seed", request.seed + batch_count - 1, 0, LARGEST_SEED, "start from a smaller one")
    destination = choose_destination(output, batch_count)

    pipe = options.open_pipeline(model, diffusion_model, llm, vae, tokenizer, device, dtype, quant, max_vram)
    from zimage.devices import dtype_name

    width, height = pipe.size(request)
    precision = dtype_name(pipe.dtype) + f" with {quant}" * bool(quant)
    tell(f"{width}x{height}, {steps} steps, seed {request.seed}, {precision} on {pipe.device}")
    if not any((plan := pipe.plan).away):  # Any other plan is told as it is carried out.
        tell(str(plan))

    # A picture is encoded and written while the next is drawn. Leaving the block waits for it, after Ctrl-C too.
    with ThreadPoolExecutor(1) as writer:
        saving: Future[None] | None = None
        for each_seed in range(request.seed, request.seed + batch_count):
            picture = pipe.draw(replace(request, seed=each_seed))
            if saving:
                saving.result()
            saving = writer.submit(_save, destination, picture, each_seed)
        if saving:
            saving.result()


def _save(destination: Destination, picture: "Image.Image", seed: int) -> None:
    print(printable(str(destination.save(picture, seed))), flush=True)
