"""Checks a command's pictures, draws them, and saves each while the next is drawn."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from zimage.batch.folder import BatchFolder
from zimage.batch.prompt_files import Row, by_line
from zimage.engine import Engine, Observer
from zimage.pictures.encoding import Encoding
from zimage.pictures.saving import Destination
from zimage.pictures.version_1 import as_version_1
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.service.background import Background
from zimage.service.cluster import RayOptions

# It encodes a picture if need be, writes it, and returns its file.
Save = Callable[[], Path]


@dataclass(frozen=True)
class Task:
    """It holds no decoded photo of its own, so a long batch takes no more memory than a short one."""

    request: Request
    destination: Destination
    done: bool = False
    on_saved: Callable[[], None] | None = None

    def save(self, data: bytes) -> Path:
        path = self.destination.write(data, self.request.seed or 0)
        if self.on_saved:
            self.on_saved()
        return path


def plan_batch(
    engine: Engine,
    file: Path,
    rows: Iterable[tuple[int, Row]],
    folder: BatchFolder,
    encoding: Encoding,
    check_memory: bool = True,
) -> list[Task]:
    """Checks every row against the model, and finds the pictures that the folder already has."""
    numbers = itertools.count(1)

    def plan(row: Row) -> Task:
        resolved = engine.prepare(row.request, check_memory=check_memory)
        record = engine.record(resolved)
        encoding.check(record, resolved.output_size)
        if row.filename:
            path, done, on_saved = folder.place_named(row.filename, record, row.first_seed)
            return Task(row.request, Destination(path), done, on_saved)
        path, done = folder.place(next(numbers), record, row.first_seed, as_version_1(record, resolved))
        return Task(row.request, Destination(path), done)

    return [task for _, task in by_line(file, rows, plan)]


def draw_here(engine: Engine, tasks: Iterable[Task], encoding: Encoding, observer: Observer) -> Iterator[Save]:
    def save(task: Task, picture: Image.Image, is_last: bool) -> Path:
        return task.save(encoding.encode(picture, threads=is_last))

    tasks, to_draw = itertools.tee(tasks)
    pictures = engine.generate_many((task.request for task in to_draw), observer)
    for task, generated in zip(tasks, pictures, strict=True):
        yield functools.partial(save, task, generated.to_pil(), generated.is_last)


def draw_on_workers(options: RayOptions, spec: ModelSpec, tasks: Sequence[Task], encoding: Encoding) -> Iterator[Save]:
    from zimage.service.pool import draw_on_ray

    for index, data in draw_on_ray(options, spec, [task.request for task in tasks], encoding) if tasks else ():
        yield functools.partial(tasks[index].save, data)


def save_all(saves: Iterable[Save], on_saved: Callable[[Path], object]) -> None:
    def save_and_report(save: Save) -> None:
        on_saved(save())

    Background().run_all(functools.partial(save_and_report, save) for save in saves)
