"""Checks a command's pictures, draws them, and saves each while the next is drawn."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from zimage import files
from zimage.batch import version_1
from zimage.batch.earlier_masks import EarlierMasks
from zimage.batch.folder import BatchFolder, has_picture, set_aside, with_wildcards
from zimage.batch.rows import Row, Rows, by_line
from zimage.engine import Engine, Observer
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import Record
from zimage.pictures.saving import Destination
from zimage.request.lora_tags import with_tags_as_words
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.service.background import Background
from zimage.service.cluster import RayOptions


@dataclass(frozen=True)
class Task:
    """It holds no decoded photo of its own, so a long batch takes no more memory than a short one."""

    request: Request
    destination: Destination
    done: bool = False
    on_saved: Callable[[], None] | None = None
    """Only a row that names its file has this."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The cells that its row carries."""

    def save(self, data: bytes) -> Path:
        if self.on_saved and has_picture(self.destination.path):  # Someone has taken the name since the batch began.
            with files.writing(self.destination.path):
                set_aside(self.destination.path)
        path = self.destination.write(data, self.request.seed or 0)
        if self.on_saved:
            self.on_saved()
        return path


@dataclass(frozen=True)
class Save:
    """A picture that has been drawn, and is still to be written."""

    task: Task
    encode: Callable[[], bytes]


def plan_batch(
    engine: Engine,
    file: Path,
    rows: Rows,
    folder: BatchFolder,
    encoding: Encoding,
    check_memory: bool = True,
) -> list[Task]:
    """Checks every row against the model, and finds the pictures that the folder already has."""
    masks = EarlierMasks(engine, folder, rows)
    rows = [(line, row._replace(request=masks.continued(row.request))) for line, row in rows]

    def check(row: Row) -> tuple[Record, list[Record]]:
        # Whether its tags may really stay as words is known only once the folder has been searched.
        resolved = engine.prepare(with_tags_as_words(row.request), check_memory=check_memory)
        record = masks.as_keyed(engine.record(resolved))
        encoding.check(lambda: record, resolved.output_size)
        return record, version_1.possible_records(record, row.request, resolved, engine.description.default_size)

    checked = [records for _, records in by_line(file, rows, check)]
    earlier = version_1.find_pictures(folder, rows, [old_records for _, old_records in checked])
    numbers = itertools.count(1 + earlier.seed_offset)

    def place(index: int) -> Task:
        row, record = rows[index][1], checked[index][0]
        request = earlier.continued(row.request)
        request.check()
        if row.unexpanded:
            record = with_wildcards(record, row.unexpanded)
        if row.filename:
            path, done, on_saved = folder.place_named(row.filename, record, row.first_seed)
            return Task(request, Destination(path), done, on_saved, row.others)
        path, done = folder.place(next(numbers), record, row.first_seed, earlier.pictures[index])
        return Task(request, Destination(path), done, columns=row.others)

    indices = ((line, index) for index, (line, _) in enumerate(rows))
    return [task for _, task in by_line(file, indices, place)]


def draw_here(engine: Engine, tasks: Iterable[Task], encoding: Encoding, observer: Observer) -> Iterator[Save]:
    tasks, to_draw = itertools.tee(tasks)
    pictures = engine.generate_many((task.request for task in to_draw), observer)
    for task, generated in zip(tasks, pictures, strict=True):
        yield Save(task, functools.partial(encoding.encode, generated.to_pil(), threads=generated.is_last))


def draw_on_workers(options: RayOptions, spec: ModelSpec, tasks: Sequence[Task], encoding: Encoding) -> Iterator[Save]:
    from zimage.service.pool import draw_on_ray

    for index, data in draw_on_ray(options, spec, [task.request for task in tasks], encoding) if tasks else ():
        yield Save(tasks[index], functools.partial(bytes, data))


def save_all(saves: Iterable[Save], on_saved: Callable[[Task, Path], object]) -> None:
    def save_and_report(save: Save) -> None:
        on_saved(save.task, save.task.save(save.encode()))

    Background().run_all(functools.partial(save_and_report, save) for save in saves)
