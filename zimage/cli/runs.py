"""The work of `zimage generate`. It runs in the command's own process, or in the warm one."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from zimage.batch.folder import holding, shows_prompt
from zimage.batch.manifest import PICTURE, check_manifest, update_manifest
from zimage.batch.prompt_files import Row, with_seeds
from zimage.cli.announcing import announce, open_model
from zimage.cli.from_picture import notice_other_weights
from zimage.cli.sweeping import Axis
from zimage.files import refuse_to_replace
from zimage.notices import came_from_picture, printable, tell
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import Record
from zimage.pictures.reading import check_mask, decode_images
from zimage.pictures.saving import Destination
from zimage.pictures.sheets import save_grid
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.service.cluster import RayOptions

if TYPE_CHECKING:
    from zimage.batch.drawing import Save, Task
    from zimage.engine import Engine

OpenEngine = Callable[[], "Engine"]


class Sheet(NamedTuple):
    """A contact sheet of all the pictures."""

    axes: list[Axis]
    path: Path | None = None


@dataclass(frozen=True)
class Drawing:
    pictures: Callable[[OpenEngine], list[Path]]
    """It draws and saves them, and returns their files."""
    spec: ModelSpec
    minutes: float
    """How long the model is to stay warm."""
    sheet: Sheet | None
    on_ray: bool = False
    from_picture: frozenset[str] = frozenset()
    """The settings that `--from` gave, and no flag."""

    def run(self, open_engine: OpenEngine) -> None:
        came_from_picture(self.from_picture)
        paths = self.pictures(open_engine)
        if self.sheet:
            axes, path = self.sheet
            headings = axes[0].labels if axes else []
            row_labels = axes[1].labels if len(axes) > 1 else []
            print(printable(str(save_grid(paths, headings, row_labels, path))))

    def run_here(self) -> None:
        # With Ray, this process only checks the rows and writes the files.
        self.run(lambda: open_model(replace(self.spec, device="cpu") if self.on_ray else self.spec))


@dataclass(frozen=True)
class PromptRun:
    requests: list[Request]
    """They share their photos, which travel as files: pixels take longer to send than to decode."""
    count: int
    """Each request gives so many pictures."""
    destination: Destination
    encoding: Encoding
    recorded: Record
    """The record of a picture that is being drawn again, or nothing."""

    def __call__(self, open_engine: OpenEngine) -> list[Path]:
        for request in self.requests:
            request.check()  # A mistake should not wait for a download.
        photos: dict[str, Any] = decode_images(self.requests[0]).images
        requests = [replace(request, **photos) for request in self.requests]
        check_mask(requests[0])
        engine = open_engine()
        from zimage.batch.drawing import Task, draw_here
        from zimage.engine import ProgressBar

        for index, request in enumerate(requests):
            resolved = engine.prepare(request)
            record = engine.record(resolved)
            self.encoding.check(record, resolved.output_size)
            if index == 0:
                notice_other_weights(self.recorded, record)
                announce(engine, resolved)
        tasks = (Task(request.nth(index), self.destination) for request in requests for index in range(self.count))
        return _save_and_print(draw_here(engine, tasks, self.encoding, ProgressBar()))


@dataclass(frozen=True)
class FileRun:
    file: Path
    rows: list[tuple[int, Row]]
    inputs: list[Path]
    """Every file that the command reads. None may be replaced or renamed."""
    seed: int | None
    count: int
    output: Path
    encoding: Encoding
    spec: ModelSpec
    ray: RayOptions | None

    def __call__(self, open_engine: OpenEngine) -> list[Path]:
        encoding, ray = self.encoding, self.ray
        with holding(self.output, encoding.suffix, named_by_prompt=encoding.metadata) as folder:
            rows = with_seeds(self.file, self.rows, folder.first_seed() if self.seed is None else self.seed, self.count)
            has_manifest = any(row.filename or row.others for _, row in rows)
            if has_manifest:
                check_manifest(folder, self.file)
            engine = open_engine()
            from tqdm import tqdm

            from zimage.batch.drawing import draw_here, draw_on_workers, plan_batch
            from zimage.engine import Observer

            tasks = plan_batch(engine, self.file, rows, folder, encoding, check_memory=not ray)
            pending = [task for task in tasks if not task.done]
            refuse_to_replace((task.destination.path for task in pending), self.inputs)
            announce(engine, engine.prepare(tasks[0].request, check_memory=False), ray)
            tell(f"{len(pending)} of {len(tasks)} pictures are still to be drawn")
            if not encoding.metadata and (showing := sum(map(shows_prompt, folder.found.values()))):
                tell(f"earlier pictures keep the prompts in their names and metadata, and the folder has {showing}")
            renamed = folder.set_aside_outdated()
            if has_manifest:
                entries = [self._entry(row, task) for (_, row), task in zip(rows, tasks, strict=True)]
                update_manifest(folder, self.file, entries, renamed)
            if ray:
                saves = draw_on_workers(ray, self.spec, pending, encoding)
            else:
                saves = draw_here(engine, pending, encoding, Observer())
            _save_and_print(tqdm(saves, total=len(pending), unit=" pictures", smoothing=0.05, disable=not pending))
        return [task.destination.path for task in tasks]

    def _entry(self, row: Row, task: "Task") -> dict[str, str]:
        prompt = {"prompt": row.request.prompt or ""} if self.encoding.metadata else {}
        others = {f"{name} (given)" if name == PICTURE else name: cell for name, cell in row.others.items()}
        return {PICTURE: task.destination.path.name} | prompt | others


def _save_and_print(saves: Iterable["Save"]) -> list[Path]:
    from zimage.batch.drawing import save_all

    paths = []
    results = sys.stdout

    def report(path: Path) -> None:
        paths.append(path)
        print(printable(str(path)), file=results, flush=True)

    # Whatever a library prints meanwhile, as Ray does when a worker dies, is no result.
    with contextlib.redirect_stdout(sys.stderr):
        save_all(saves, report)
    return paths
