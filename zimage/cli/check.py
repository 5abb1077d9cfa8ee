"""`zimage check`"""

import sys
from dataclasses import replace
from typing import Annotated

from zimage.cli import options
from zimage.cli.announcing import open_model
from zimage.cli.defaults import with_defaults
from zimage.cli.terminal import print_json, print_lines
from zimage.cli.warm import client
from zimage.request.kinds import Size
from zimage.request.model import ModelSpec
from zimage.request.request import Request

# This size has enough tokens for our GEMMs, and is quick on a small card.
SIDE = 512


@options.with_imitation
@options.with_flags("request", Request, only=["steps"])
@options.with_flags("spec", ModelSpec, without=["control_net"])
def check(
    *,
    size: Annotated[int | None, options.option(metavar="PIXELS", help=f"The pictures' side. [default: {SIDE}]")] = None,
    request: Request,
    as_json: options.AsJson = False,
    spec: ModelSpec,
) -> None:
    if size is not None:
        Size().check("--size", size)
    client.ask("give way")
    engine = open_model(with_defaults(spec))
    side = size or min(SIDE, engine.description.default_size)
    from zimage.selfcheck import findings, report

    facts = findings.find(engine, replace(request, width=side, height=side))
    if as_json:
        print_json(facts)
    else:
        print_lines(report.as_markdown(facts))
    if facts["problems"]:
        sys.exit(1)
