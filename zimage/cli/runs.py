"""The part of `zimage generate` that needs the model. It runs in the command's process, or in the warm one."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from zimage.batch.folder import holding, shows_prompt
from zimage.batch.prompt_files import Row, with_seeds
from zimage.cli.announcing import announce
from zimage.cli.recall import notice_other_weights
from zimage.notices import printable, tell
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import Record
from zimage.pictures.saving import Destination
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.service.cluster import RayOptions

if TYPE_CHECKING:
    from zimage.batch.drawing import Save
    from zimage.engine.engine import Engine

OpenEngine = Callable[[], "Engine"]


@dataclass(frozen=True)
class PromptRun:
    requests: list[Request]
    seeds: Sequence[int]
    """Each request takes an equal share of them."""
    destination: Destination
    encoding: Encoding
    recorded: Record
    """The record of a picture that is being drawn again, or nothing."""

    def __call__(self, open_engine: OpenEngine) -> list[Path]:
        engine = open_engine()
        from zimage.batch.drawing import Task, draw_here
        from zimage.engine.observers import ProgressBar

        resolved = [engine.resolve(replace(request, seed=self.seeds[0])) for request in self.requests]
        for request in self.requests[1:]:  # The first is checked while the weights load.
            engine.checkpoint.check_prompts(request)
        for each in resolved:
            self.encoding.check(engine.record(each), each.output_size)
        notice_other_weights(self.recorded, engine.record(resolved[0]))
        announce(engine, resolved[0])
        count = len(self.seeds) // len(resolved)
        tasks = (
            Task(self.requests[index // count], replace(resolved[index // count], seed=seed), self.destination)
            for index, seed in enumerate(self.seeds)
        )
        return _save_and_print(draw_here(engine, tasks, self.encoding, ProgressBar()))


@dataclass(frozen=True)
class FileRun:
    file: Path
    rows: list[Row]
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
            engine = open_engine()
            from tqdm import tqdm

            from zimage.batch.drawing import draw_here, draw_on_workers, plan_batch
            from zimage.engine.observers import Observer

            tasks = plan_batch(engine, self.file, rows, folder, encoding, check_memory=not ray)
            pending = [task for task in tasks if not task.done]
            announce(engine, tasks[0].resolved, ray)
            tell(f"{len(pending)} of {len(tasks)} pictures are still to be drawn")
            if not encoding.metadata and (showing := sum(map(shows_prompt, folder.found.values()))):
                tell(f"prompts stay in the names and any metadata of earlier pictures, of which there are {showing}")
            folder.remove_drafts()
            if ray:
                saves = draw_on_workers(ray, self.spec, pending, encoding)
            else:
                saves = draw_here(engine, pending, encoding, Observer())
            _save_and_print(tqdm(saves, total=len(pending), unit=" pictures", smoothing=0.05, disable=not pending))
        return [task.destination.path for task in tasks]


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
