"""One picture: for each pass, make the first latent, sample, and decode."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from zimage.engine.editing import Edit
from zimage.engine.frames import frame_of
from zimage.engine.generated import Generated
from zimage.engine.observers import Observer
from zimage.engine.runner import ModelRunner
from zimage.engine.sample import Overrides, sample
from zimage.request.resolved import Resolved
from zimage.sampling.noise import seeded


def generate(runner: ModelRunner, request: Resolved, observer: Observer, overrides: Overrides) -> Generated:
    if overrides.noise is None:
        overrides = replace(overrides, generator=seeded(request.seed))
    picture = None
    with ThreadPoolExecutor(2) as background:
        inputs, finish = frame_of(request, background)
        for this in request.passes:
            noise = overrides.noise if picture is None else None
            if this.seed is not None:
                overrides = replace(overrides, generator=seeded(this.seed))
            edit = Edit(runner, this, inputs, picture, noise or overrides.generator, request.seed, background)
            edit.begin()
            if picture is None:  # Any earlier, the hashing would hold Python's lock while the device has no work.
                for image in request.images.values():
                    background.submit(image.compute_hash)
            is_last = this is request.passes[-1]
            if this.steps or (is_last and not overrides.decode):
                latent = sample(runner, this, request.prompt, edit, observer, overrides)
                if not overrides.decode and (is_last or observer.wants_to_stop()):
                    return Generated(request, latent=latent)
                picture = edit.finish(runner.autoencoder.decode(latent))
            else:
                picture = edit.unchanged_photo()
            if this.steps and observer.wants_to_stop():
                break
        assert picture is not None
        return Generated(request, picture=finish(picture))
