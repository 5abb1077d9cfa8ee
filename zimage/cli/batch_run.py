"""The work of `zimage generate` for a batch, which is drawn into a folder and can be resumed."""

import contextlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from zimage.batch.folder import SEED_FILE, holding, read_seed, shows_prompt
from zimage.batch.manifest import FACTS, PHOTO, PICTURE, SEED, check_manifest, following_states, update_manifest
from zimage.batch.rows import Row, Rows, by_line, with_seeds, with_suffix
from zimage.cli.announcing import announce
from zimage.cli.runs import OpenEngine, Planned, Results
from zimage.files import refuse_to_replace
from zimage.notices import tell
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import peek_any_record
from zimage.request.model import ModelSpec
from zimage.request.seeds import random_seed
from zimage.service.cluster import RayOptions

if TYPE_CHECKING:
    from zimage.batch.drawing import Task
    from zimage.request.aspect import Aspect
    from zimage.request.wildcards import Wildcards


@dataclass(frozen=True, kw_only=True)
class BatchRun:
    source: Path
    """The file of prompts, or the folder of photos."""
    rows: Rows
    inputs: list[Path]
    """Every file that the command reads. None may be replaced or renamed."""
    seed: int | None
    count: int
    output: Path | None
    """Only a dry run may lack it."""
    encoding: Encoding
    spec: ModelSpec
    ray: RayOptions | None
    wildcards: "Wildcards | None"
    aspect: "Aspect | None"

    def __call__(self, open_engine: OpenEngine, results: Results) -> list[Path]:
        assert self.output
        encoding, ray = self.encoding, self.ray
        with holding(self.output, encoding.suffix, named_by_prompt=encoding.metadata) as folder:
            rows = self._pictures(folder.first_seed() if self.seed is None else self.seed)
            has_manifest = any(row.filename or row.others for _, row in rows)
            if has_manifest:
                check_manifest(folder, self.source)
            engine = open_engine()
            from tqdm import tqdm

            from zimage.batch.drawing import draw_here, draw_on_workers, plan_batch
            from zimage.engine import Observer

            if aspect := self.aspect:
                side = engine.description.default_size
                rows = by_line(self.source, rows, lambda row: row._replace(request=aspect.applied(row.request, side)))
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

    def planned(self) -> Iterable[Planned]:
        folder, seed = self.output or Path(), self.seed
        if seed is None:
            has_begun = self.output and os.path.exists(folder / SEED_FILE)
            seed = read_seed(folder / SEED_FILE) if has_begun else random_seed()

        def planned(row: Row) -> Planned:
            row.request.check()
            file = folder / with_suffix(row.filename, self.encoding.suffix) if row.filename else None
            return Planned(row.request, file, row.others)

        return [picture for _, picture in by_line(self.source, self._pictures(seed), planned)]

    def _pictures(self, first_seed: int) -> Rows:
        """Returns a row for each picture, with its seed and the prompt that is drawn."""
        rows = with_seeds(self.source, self.rows, first_seed, self.count)
        return by_line(self.source, rows, self._expanded) if self.wildcards else rows

    def _expanded(self, row: Row) -> Row:
        assert self.wildcards
        unexpanded = row.request if self.wildcards.appear_in(row.request) else None
        return row._replace(request=self.wildcards.expanded(row.request), unexpanded=unexpanded)

    def _entry(self, row: Row, task: "Task") -> dict[str, str]:
        request, path = task.request, task.destination.path
        prompt, seed = request.prompt, request.seed
        if task.done and (row.first_seed is not None or row.unexpanded):
            # The row may have moved since it was drawn. It would now get another seed, and pick other wildcards.
            record = peek_any_record(path) or {}
            seed = record.get("seed")
            if row.unexpanded:
                prompt = record.get("prompt")
        entry = {PICTURE: path.name} | ({"prompt": prompt or ""} if self.encoding.metadata else {})
        for name, cell in row.others.items():
            entry[f"{name} (given)" if name in (PICTURE, "prompt", *FACTS) else name] = cell
        if seed is not None:
            entry[SEED] = str(seed)
        if request.init_image:
            entry[PHOTO] = request.init_image.name
        return entry
