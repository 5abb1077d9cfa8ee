"""From what `zimage generate` was asked, to the rows of its batch."""

import os
from collections.abc import Sequence
from pathlib import Path

from zimage.batch.columns import Layout
from zimage.batch.photos import read_photos
from zimage.batch.prompt_files import read_prompts
from zimage.batch.rows import Rows, by_line
from zimage.batch.template import Template
from zimage.cli.announcing import tell_of_syntax
from zimage.cli.batch_run import BatchRun
from zimage.cli.order import Order
from zimage.errors import InputError
from zimage.files import home_expanded
from zimage.pictures.encoding import SUFFIXES, Encoding
from zimage.pictures.reading import decode_images
from zimage.service.cluster import RayOptions


def photo_rows(order: Order, folder: Path) -> Rows:
    if order.output and os.path.isdir(output := home_expanded(order.output)) and output.samefile(folder):
        raise InputError(f"the pictures would be mixed with the photos in {folder}; name another folder with -o")
    return read_photos(folder, decode_images(order.request), order.suffix or order.default_suffix)


def file_rows(order: Order, file: Path, prompt: str | None, columns: Sequence[str]) -> Rows:
    template = None if prompt is None else Template(prompt, has_wildcards=bool(order.wildcards))
    if template and (names := Template(order.request.negative_prompt or "").names):
        raise InputError(
            f"only --prompt is a template, so {{{names[0]}}} in --negative-prompt would be drawn as words; "
            "to take the negative prompt from a column, give --column negative_prompt=NAME"
        )
    layout = Layout.parse(template, columns, hides_prompt=not order.metadata)
    return read_prompts(file, decode_images(order.request), layout)


def batch_run(order: Order, source: Path, rows: Rows, ray: RayOptions | None) -> BatchRun:
    rows = by_line(source, rows, lambda row: row._replace(request=order.completed(row.request)))
    requests = [row.request for _, row in rows]
    tell_of_syntax(requests, expands_wildcards=bool(order.wildcards))
    spec = order.model_for(requests)
    return BatchRun(
        source=source,
        rows=rows,
        inputs=[source, *order.inputs(requests, spec)],
        seed=order.request.seed,
        count=order.count,
        output=None if order.output is None else home_expanded(order.output),
        encoding=Encoding(order.suffix or _usual_suffix(rows) or order.default_suffix, order.metadata),
        spec=spec,
        ray=ray,
        wildcards=order.wildcards,
        aspect=order.aspect,
    )


def _usual_suffix(rows: Rows) -> str | None:
    """Returns the ending that the rows give their files."""
    suffixes = (Path(row.filename).suffix.lower() for _, row in rows if row.filename)
    return next((suffix for suffix in suffixes if suffix in SUFFIXES), None)
