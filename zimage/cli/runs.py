"""The work of `zimage generate`. It runs in the command's own process, or in the warm one."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from zimage.cli.announcing import announce, open_model
from zimage.cli.from_picture import notice_other_weights
from zimage.cli.sweeping import Axis
from zimage.errors import InputError
from zimage.files import write_result
from zimage.notices import printable, quietly, were_not_typed
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import Record
from zimage.pictures.reading import check_mask, decode_images
from zimage.pictures.saving import Destination
from zimage.pictures.sheets import save_grid
from zimage.request.model import ModelSpec
from zimage.request.request import Request

if TYPE_CHECKING:
    from zimage.batch.drawing import Save, Task
    from zimage.engine import Engine
    from zimage.request.aspect import Aspect

OpenEngine = Callable[[], "Engine"]


class Planned(NamedTuple):
    """A picture, as far as it is known without the model."""

    request: Request
    file: Path | None
    columns: Mapping[str, str]


class Pictures(Protocol):
    def __call__(self, open_engine: OpenEngine, results: "Results") -> list[Path]:
        """Draws and saves them, and returns their files."""

    def planned(self) -> Iterable[Planned]: ...


class Sheet(NamedTuple):
    """A contact sheet of all the pictures."""

    axes: list[Axis]
    path: Path | None = None


class Results:
    """Prints a line on stdout for each file, as soon as it is saved."""

    def __init__(self, as_json: bool) -> None:
        self.as_json, self.stdout = as_json, sys.stdout

    def report(self, path: Path, details: Mapping[str, Any]) -> None:
        line = json.dumps({"file": str(path), **details}) if self.as_json else printable(str(path))
        write_result(self.stdout, f"{line}\n")

    def save_all(self, saves: Iterable["Save"], on_saved: Callable[[Path], object]) -> None:
        from zimage.batch.drawing import save_all

        def report_saved(task: "Task", path: Path) -> None:
            self.report(path, described(task.request, task.columns))
            on_saved(path)

        # Whatever a library prints meanwhile, as Ray does when a worker dies, is no result.
        with contextlib.redirect_stdout(sys.stderr):
            save_all(saves, report_saved)


def described(request: Request, columns: Mapping[str, str]) -> dict[str, Any]:
    """Returns what `--json` says of a picture."""
    settings = request.given() | {name: image.name for name, image in request.images.items()}
    if settings.pop("loras", None):
        settings["loras"] = [{"file": str(lora.source), "strength": lora.strength} for lora in request.loras or ()]
    prompt, seed = settings.pop("prompt"), settings.pop("seed")
    return {"prompt": prompt, "seed": seed, "settings": settings, "columns": dict(columns)}


@dataclass(frozen=True, kw_only=True)
class Drawing:
    pictures: Pictures
    spec: ModelSpec
    minutes: float
    """How long the model is to stay warm."""
    sheet: Sheet | None
    on_ray: bool
    not_typed: frozenset[str]
    """The settings that `--from` or a default gave, and no flag."""
    as_json: bool
    quiet: bool = False

    def run(self, open_engine: OpenEngine) -> None:
        were_not_typed(self.not_typed)
        results = Results(self.as_json)
        with quietly(self.quiet):
            paths = self.pictures(open_engine, results)
        if self.sheet:
            axes, path = self.sheet
            headings = axes[0].labels if axes else []
            row_labels = axes[1].labels if len(axes) > 1 else []
            results.report(save_grid(paths, headings, row_labels, path), {"grid": True})

    def run_here(self) -> None:
        def open_engine() -> "Engine":
            # With Ray, this process only checks the rows and writes the files.
            engine = open_model(replace(self.spec, device="cpu") if self.on_ray else self.spec)
            engine.expect_one_command()
            return engine

        self.run(open_engine)


@dataclass(frozen=True)
class PromptRun:
    requests: list[Request]
    """They share their photos, which travel as files: pixels take longer to send than to decode."""
    count: int
    """Each request gives so many pictures."""
    destination: Destination | None
    """With none, the one picture goes to stdout."""
    encoding: Encoding
    recorded: Record
    """The record of a picture that is being drawn again, or nothing."""
    aspect: "Aspect | None"

    def __call__(self, open_engine: OpenEngine, results: Results) -> list[Path]:
        if self.destination is None and results.stdout.isatty():
            raise InputError("-o - writes the picture's bytes, and stdout is a terminal; add a pipe, or > FILE")
        engine, requests = self._checked(open_engine)
        from zimage.batch.drawing import Task, draw_here
        from zimage.engine import ProgressBar

        bar = ProgressBar(disable=not sys.stderr.isatty())
        paths: list[Path] = []
        if self.destination is None:
            [generated] = engine.generate_many(requests, bar)
            write_result(results.stdout.buffer, self.encoding.encode(generated.to_pil()))
        else:
            tasks = (Task(request.nth(index), self.destination) for request in requests for index in range(self.count))
            results.save_all(draw_here(engine, tasks, self.encoding, bar), paths.append)
        return paths

    def planned(self) -> Iterable[Planned]:
        file = self.destination.path if self.destination and self.destination.exact else None
        return (Planned(request.nth(index), file, {}) for request in self._decoded() for index in range(self.count))

    def _decoded(self) -> list[Request]:
        """This comes before the model is opened, since a mistake should not wait for a download."""
        for request in self.requests:
            request.check()
        photos: dict[str, Any] = decode_images(self.requests[0]).images
        requests = [replace(request, **photos) for request in self.requests]
        check_mask(requests[0])
        return requests

    def _checked(self, open_engine: OpenEngine) -> tuple["Engine", list[Request]]:
        requests = self._decoded()
        engine = open_engine()
        if self.aspect:
            requests = [self.aspect.applied(request, engine.description.default_size) for request in requests]
        for index, request in enumerate(requests):
            resolved = engine.prepare(request)
            # A record waits for the LoRAs' hashes, which are otherwise made while the picture is drawn.
            make_record = functools.partial(engine.record, resolved)
            self.encoding.check(make_record, resolved.output_size)
            if index == 0:
                if self.recorded:
                    notice_other_weights(self.recorded, make_record())
                announce(engine, resolved)
        return engine, requests
