"""Draws a command's pictures, and saves each while the next is drawn."""

import contextlib
import functools
import hashlib
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from zimage.batch.folder import KEY_DIGITS, BatchFolder
from zimage.batch.prompt_files import by_line
from zimage.cli.terminal import printable, tell
from zimage.errors import InputError
from zimage.pictures import metadata as records
from zimage.pictures import saving
from zimage.pictures.reading import Photos, open_image
from zimage.pictures.saving import Destination
from zimage.pictures.sheets import grid
from zimage.request.request import MOST_PICTURES, Request

if TYPE_CHECKING:
    from zimage.pipeline.pipeline import ZImagePipeline

WAITING_SAVES = 3
GRID_SIDE = 8192


@contextlib.contextmanager
def saved_behind(paths: list[Path]) -> Iterator[Callable[[Callable[[], Path]], None]]:
    """Runs saves in the background, and prints their files in order. Leaving waits for them, after Ctrl-C too."""
    waiting: deque[Future[None]] = deque()
    results = sys.stdout

    def save(write: Callable[[], Path]) -> None:
        paths.append(write())
        print(printable(str(paths[-1])), file=results, flush=True)

    def submit(write: Callable[[], Path]) -> None:
        waiting.append(writer.submit(save, write))
        while waiting and (len(waiting) > WAITING_SAVES or waiting[0].done()):
            waiting.popleft().result()

    # Whatever a library prints meanwhile, as Ray does when a worker dies, is no result.
    with contextlib.redirect_stdout(sys.stderr), ThreadPoolExecutor(1) as writer:
        yield submit
        for each in waiting:
            each.result()


class Crew(NamedTuple):
    workers: int
    ray_address: str | None
    device: str | None
    open_pipeline: Callable[[], "ZImagePipeline"]


@dataclass(frozen=True)
class Run:
    pipe: "ZImagePipeline"
    photos: Photos
    metadata: bool
    crew: Crew | None

    def checked(self, request: Request, suffix: str) -> Request:
        from zimage.engine.generate import settled

        pipe, photos = self.pipe, self.photos
        request = settled(request, photos, pipe.checkpoint) if self.crew else pipe.settle(request, photos)
        if self.metadata and saving.FORMATS[suffix.lower()]["format"] == "JPEG":
            records.save_options(records.entries(self.pipe.record(request, self.photos)), "JPEG")
        return request

    def announce(self, request: Request) -> None:
        from zimage.devices import dtype_name

        pipe, quant = self.pipe, self.pipe.residence.quant
        extras = {name: getattr(request, name) for name in ("strength", "control_strength", "hires")}
        place = f" in {dtype_name(pipe.dtype)}{f' with {quant}' * bool(quant)} on {pipe.device}"
        place = f" on {self.crew.workers} worker{'s' * (self.crew.workers > 1)}" if self.crew else place
        settings = [
            f"{request.width}x{request.height}, {request.steps} steps, seed {request.seed}",
            f"CFG scale {(request.guidance or 0) + 1:g}, shift {request.shift:g}",
            *(f"{name.replace('_', ' ')} {value:g}" for name, value in extras.items() if value is not None),
            *(f"LoRA {lora.name} at {strength:g}" for lora, strength in pipe.active_loras),
            pipe.checkpoint.variant + place,
        ]
        tell(", ".join(settings))
        if not self.crew and not any((plan := pipe.plan).away):  # Any other plan is told as it is carried out.
            tell(str(plan))

    def one_prompt(self, request: Request, count: int, destination: Destination) -> list[Path]:
        request = self.checked(request, destination.path.suffix)
        self.announce(request)
        paths: list[Path] = []
        with saved_behind(paths) as save:
            for seed in range(request.seed or 0, (request.seed or 0) + count):
                picture = self.pipe.draw(replace(request, seed=seed), photos=self.photos)
                save(functools.partial(destination.save, picture, seed, self.metadata))
        return paths

    def many_prompts(self, file: Path, rows: list[tuple[int, Request]], folder: BatchFolder) -> list[Path]:
        from tqdm import tqdm

        def check(request: Request) -> Request:
            for prompt in filter(None, (request.prompt, request.negative_prompt)):
                self.pipe.tokenize(prompt)
            return self.checked(request, folder.suffix)

        requests = [request for _, request in by_line(file, rows, check)]
        places = [folder.place(n, self.pipe.record(request, self.photos)) for n, request in enumerate(requests, 1)]
        jobs = [(request, path) for request, (path, done) in zip(requests, places, strict=True) if not done]
        self.announce(requests[0])
        tell(f"{len(jobs)} of {len(requests)} pictures are still to be drawn")
        folder.sweep()
        drawn = self._by_crew(self.crew, jobs) if self.crew and jobs else self._here(jobs)
        with saved_behind([]) as save:
            for write in tqdm(drawn, total=len(jobs), unit=" pictures", smoothing=0.05, disable=not jobs):
                save(write)
        return [path for path, _ in places]

    def _here(self, jobs: list[tuple[Request, Path]]) -> Iterator[Callable[[], Path]]:
        for request, path in jobs:
            picture = self.pipe.draw(request, lambda: None, self.photos)
            yield functools.partial(Destination(path, exact=True).save, picture, 0, self.metadata)

    def _by_crew(self, crew: Crew, jobs: list[tuple[Request, Path]]) -> Iterator[Callable[[], Path]]:
        from zimage.service.cluster import connect

        options = connect(crew.ray_address, crew.workers, crew.device)
        from zimage.service.pool import draw_all

        setup = crew.open_pipeline, self.photos, jobs[0][1].suffix, self.metadata
        for index, data in draw_all([request for request, _ in jobs], crew.workers, options, *setup):
            yield functools.partial(Destination(jobs[index][1], exact=True).write, data, 0)


def with_seeds(file: Path, rows: list[tuple[int, Request]], first_seed: int, count: int) -> list[tuple[int, Request]]:
    """`count` pictures a row. The seeds run on from the first, but for a row that has its own."""
    if len(rows) * count > MOST_PICTURES:
        raise InputError(f"that is {len(rows) * count:,} pictures, and the limit is {MOST_PICTURES:,}; split {file}")
    seeded = (
        (line, (row, extra + (first_seed + index * count if row.seed is None else row.seed)))
        for index, (line, row) in enumerate(rows)
        for extra in range(count)
    )
    return by_line(file, seeded, lambda each: replace(each[0], seed=each[1]))


def save_grid(paths: list[Path]) -> None:
    """Named after what it shows, so it replaces no other."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    sheet = paths[0].with_name(f"grid-{digest.hexdigest()[: KEY_DIGITS // 2]}.png")
    print(printable(str(saving.save_picture(grid(paths, GRID_SIDE, lambda path: open_image(path, path)), sheet))))
