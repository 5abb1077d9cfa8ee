"""Checks a command's pictures, draws them, and saves each while the next is drawn."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from zimage.batch.folder import BatchFolder
from zimage.batch.prompt_files import Seeded, by_line
from zimage.engine.engine import Engine
from zimage.engine.observers import Observer
from zimage.pictures.encoding import Encoding
from zimage.pictures.saving import Destination
from zimage.pictures.version_1 import as_version_1
from zimage.request.model import ModelSpec
from zimage.request.request import Request, Resolved
from zimage.service.background import Background
from zimage.service.cluster import RayOptions

# It encodes a picture if need be, writes it, and returns its file.
Save = Callable[[], Path]


@dataclass(frozen=True)
class Task:
    request: Request
    resolved: Resolved
    destination: Destination
    done: bool = False


def plan_batch(
    engine: Engine,
    file: Path,
    rows: Iterable[tuple[int, Seeded]],
    folder: BatchFolder,
    encoding: Encoding,
    check_memory: bool = True,
) -> list[Task]:
    """Checks every row against the model, and finds the pictures that the folder already has."""

    def check(row: Seeded) -> tuple[Seeded, Resolved]:
        engine.checkpoint.check_prompts(row.request)
        resolved = engine.resolve(row.request, check_memory)
        encoding.check(engine.record(resolved), resolved.output_size)
        return row, resolved

    tasks = []
    for number, (_, (row, resolved)) in enumerate(by_line(file, rows, check), 1):
        record = engine.record(resolved)
        path, done = folder.place(number, record, row.first_seed, as_version_1(record, resolved))
        tasks.append(Task(row.request, resolved, Destination(path), done))
    return tasks


def draw_here(engine: Engine, tasks: Iterable[Task], encoding: Encoding, observer: Observer) -> Iterator[Save]:
    def save(task: Task, picture: Image.Image) -> Path:
        return task.destination.write(encoding.encode(picture), task.resolved.seed)

    remaining = iter(tasks)
    while task := next(remaining, None):
        remaining, later = itertools.tee(remaining)
        upcoming = (prompt for each in later for prompt in each.resolved.prompts)
        yield functools.partial(save, task, engine.generate(task.resolved, observer, upcoming=upcoming).to_pil())


def draw_on_workers(options: RayOptions, spec: ModelSpec, tasks: Sequence[Task], encoding: Encoding) -> Iterator[Save]:
    from zimage.service.pool import draw_on_ray

    for index, data in draw_on_ray(options, spec, [task.request for task in tasks], encoding) if tasks else ():
        yield functools.partial(tasks[index].destination.write, data)


def save_all(saves: Iterable[Save], on_saved: Callable[[Path], object]) -> None:
    def save_and_report(save: Save) -> None:
        on_saved(save())

    Background().run_all(functools.partial(save_and_report, save) for save in saves)
