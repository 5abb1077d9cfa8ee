"""What a person waits for beyond a plain picture: a warm command, a large photo, and a long guided schedule."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from engine import ROUNDS, full_size, protocol, seconds
from large_pictures import photo_and_mask
from quantized import medians
from startup import run

from zimage import ZImagePipeline
from zimage.bench import timing


def _warm_command(folder: Path) -> float:
    """Returns the time from start to exit, for a prompt that the warm process has not seen."""
    with tempfile.TemporaryDirectory() as scratch:
        command = ["-m", "zimage", "generate", "--model", folder.absolute() / "hub", "-o", Path(scratch, "a.png")]
        try:
            times = [run(*command, "-p", f"a lovely cat {count}", "--keep-warm", 1) for count in range(7)]
        finally:
            run("-m", "zimage", "stop")
    return statistics.median(times[2:])


def measure(folder: Path | None) -> dict:
    result = {"warm_command": _warm_command(folder)} if folder else {}
    engine = full_size()
    pipe = ZImagePipeline(engine)
    pipe.set_progress_bar_config(disable=True)
    image, mask = photo_and_mask()
    rivals = {
        "picture": partial(timing.image_seconds, engine, protocol(1024, 8)),
        "masked_edit": partial(pipe, "a lovely cat", image=image, mask_image=mask),
        "edit": partial(pipe, "a lovely cat", image=image, strength=1),
    }
    rounds = [{name: seconds(rival) for name, rival in rivals.items()} for _ in range(2 + ROUNDS)][2:]
    result |= medians(rounds)
    guided = partial(pipe, "a lovely cat", num_inference_steps=50, guidance_scale=4)
    return result | {"guided": seconds(guided), "guided_cache": seconds(partial(guided, cache=True))}
