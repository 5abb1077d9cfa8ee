"""The work of `zimage generate` for a batch, which is drawn into a folder and can be resumed."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from zimage.batch.folder import holding, shows_prompt
from zimage.batch.manifest import FACTS, PHOTO, PICTURE, SEED, check_manifest, following_states, update_manifest
from zimage.batch.rows import Row, Rows, with_seeds
from zimage.cli.announcing import announce
from zimage.cli.runs import OpenEngine, Results
from zimage.errors import InputError
from zimage.files import home_expanded, refuse_to_replace
from zimage.notices import tell
from zimage.pictures.encoding import SUFFIXES, Encoding
from zimage.pictures.metadata import peek_any_record
from zimage.request.model import ModelSpec
from zimage.service.cluster import RayOptions

if TYPE_CHECKING:
    from zimage.batch.drawing import Task


def choose_folder(output: str | None, source: Path) -> Path:
    if output is None or Path(output).suffix.lower() in SUFFIXES:
        raise InputError("a batch is drawn into a folder; name one with -o, such as -o pictures/")
    folder = home_expanded(output)
    if os.path.isdir(folder) and os.path.isdir(source) and folder.samefile(source):
        raise InputError(f"the pictures would be mixed with the photos in {source}; name another folder with -o")
    return folder


def usual_suffix(rows: Rows) -> str | None:
    """Returns the ending that the rows give their files."""
    suffixes = (Path(row.filename).suffix.lower() for _, row in rows if row.filename)
    return next((suffix for suffix in suffixes if suffix in SUFFIXES), None)


@dataclass(frozen=True)
class BatchRun:
    source: Path
    """The file of prompts, or the folder of photos."""
    rows: Rows
    inputs: list[Path]
    """Every file that the command reads. None may be replaced or renamed."""
    seed: int | None
    count: int
    output: Path
    encoding: Encoding
    spec: ModelSpec
    ray: RayOptions | None

    def __call__(self, open_engine: OpenEngine, results: Results) -> list[Path]:
        encoding, ray = self.encoding, self.ray
        with holding(self.output, encoding.suffix, named_by_prompt=encoding.metadata) as folder:
            rows = with_seeds(
                self.source, self.rows, folder.first_seed() if self.seed is None else self.seed, self.count
            )
            has_manifest = any(row.filename or row.others for _, row in rows)
            if has_manifest:
                check_manifest(folder, self.source)
            engine = open_engine()
            from tqdm import tqdm

            from zimage.batch.drawing import draw_here, draw_on_workers, plan_batch
            from zimage.engine import Observer

            tasks = plan_batch(engine, self.source, rows, folder, encoding, check_memory=not ray)
            pending = [task for task in tasks if not task.done]
            refuse_to_replace((task.destination.path for task in pending), self.inputs)
            announce(engine, engine.prepare(tasks[0].request, check_memory=False), ray)
            tell(f"{len(pending)} of {len(tasks)} pictures are still to be drawn")
            if not encoding.metadata and (showing := sum(map(shows_prompt, folder.found.values()))):
                tell(f"earlier pictures keep the prompts in their names and metadata, and the folder has {showing}")
            renamed = folder.set_aside_outdated()
            if has_manifest:
                entries = [self._entry(row, task) for (_, row), task in zip(rows, tasks, strict=True)]
                update_manifest(folder, self.source, entries, renamed)
            if ray:
                saves = draw_on_workers(ray, self.spec, pending, encoding)
            else:
                saves = draw_here(engine, pending, encoding, Observer())
            has_bar = bool(pending) and sys.stderr.isatty()
            with (
                following_states(folder) if has_manifest else contextlib.nullcontext(lambda: None) as update_states,
                tqdm(total=len(pending), unit=" pictures", smoothing=0.05, disable=not has_bar) as bar,
            ):
                results.save_all(saves, lambda _: (bar.update(), update_states()))
        return [task.destination.path for task in tasks]

    def _entry(self, row: Row, task: "Task") -> dict[str, str]:
        request, path = task.request, task.destination.path
        entry = {PICTURE: path.name} | ({"prompt": request.prompt or ""} if self.encoding.metadata else {})
        for name, cell in row.others.items():
            entry[f"{name} (given)" if name in (PICTURE, "prompt", *FACTS) else name] = cell
        if not task.done or row.first_seed is None:
            entry[SEED] = str(request.seed)
        # The row may have moved since it was drawn, and would now get another seed.
        elif (record := peek_any_record(path)) and "seed" in record:
            entry[SEED] = str(record["seed"])
        if request.init_image:
            entry[PHOTO] = request.init_image.name
        return entry
