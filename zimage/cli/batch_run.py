"""The work of `zimage generate` for a batch, which is drawn into a folder and can be resumed."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from zimage.batch.folder import holding, shows_prompt
from zimage.batch.manifest import PICTURE, check_manifest, update_manifest
from zimage.batch.prompt_files import Row, with_seeds
from zimage.cli.announcing import announce
from zimage.cli.runs import OpenEngine, Results
from zimage.files import refuse_to_replace
from zimage.notices import tell
from zimage.pictures.encoding import Encoding
from zimage.request.model import ModelSpec
from zimage.service.cluster import RayOptions

if TYPE_CHECKING:
    from zimage.batch.drawing import Task


@dataclass(frozen=True)
class BatchRun:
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

    def __call__(self, open_engine: OpenEngine, results: Results) -> list[Path]:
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
            has_bar = bool(pending) and sys.stderr.isatty()
            with tqdm(total=len(pending), unit=" pictures", smoothing=0.05, disable=not has_bar) as bar:
                results.save_all(saves, lambda _: bar.update())
        return [task.destination.path for task in tasks]

    def _entry(self, row: Row, task: "Task") -> dict[str, str]:
        prompt = {"prompt": row.request.prompt or ""} if self.encoding.metadata else {}
        others = {f"{name} (given)" if name == PICTURE else name: cell for name, cell in row.others.items()}
        return {PICTURE: task.destination.path.name} | prompt | others
