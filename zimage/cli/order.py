"""From what `zimage generate` was asked, to its requests and its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zimage.cli.announcing import tell_of_syntax
from zimage.cli.defaults import with_defaults, with_found_files
from zimage.cli.runs import PromptRun, Sheet
from zimage.cli.sweeping import Axis, swept
from zimage.errors import InputError
from zimage.files import STDIN, refuse_to_replace
from zimage.pictures.encoding import Encoding
from zimage.pictures.metadata import Record
from zimage.pictures.saving import Destination, choose_destination
from zimage.request.folders import NamedFiles
from zimage.request.lora_tags import with_lora_files
from zimage.request.model import ModelSpec
from zimage.request.request import Request
from zimage.request.seeds import consecutive_seeds

if TYPE_CHECKING:
    from zimage.request.aspect import Aspect
    from zimage.request.wildcards import Wildcards


@dataclass(frozen=True, kw_only=True)
class Order:
    """What all of a command's pictures share."""

    request: Request
    spec: ModelSpec
    origin: Path | None
    """The picture of `--from`, whose settings are in the request already."""
    defaults: Mapping[str, Any]
    loras: NamedFiles
    wildcards: "Wildcards | None"
    aspect: "Aspect | None"
    count: int
    output: str | None
    suffix: str | None
    """The ending that `--format` gives."""
    default_suffix: str
    metadata: bool

    def completed(self, request: Request) -> Request:
        """Gives a request its defaults, and its LoRAs' files. With wildcards, the files wait for what they pick."""
        request = request.with_defaults(self.defaults)
        if self.aspect and not self.aspect.is_default and request.repaints:
            raise InputError("a masked edit keeps the photo's shape, so it cannot take --aspect; leave one out")
        return request if self.wildcards else with_lora_files(request, self.loras)

    def model_for(self, requests: Sequence[Request]) -> ModelSpec:
        """A default ControlNet is loaded only if a request asks for one."""
        controlled = any(each.control_image or (each.mask and each.control_strength is not None) for each in requests)
        spec = with_found_files(self.spec) if self.origin else with_defaults(self.spec, control=controlled)
        if bool(spec.control_net) != controlled:
            raise InputError("--control-net and --control-image go together; give both, or the first with --mask")
        return spec.located()

    def inputs(self, requests: Sequence[Request], spec: ModelSpec) -> set[Path]:
        """Returns the files that the pictures are made from."""
        paths = {Path(image.name) for request in requests for image in request.images.values()}
        others = [self.origin, *spec.given().values(), *(lora.source for each in requests for lora in each.loras or ())]
        paths |= {each for each in others if isinstance(each, Path)}
        if STDIN in paths:  # A shell may have opened a file as stdin.
            paths.add(Path("/dev/stdin"))
        return paths


def prompt_run(
    order: Order, texts: Sequence[str], axes: list[Axis], recorded: Record
) -> tuple[PromptRun, ModelSpec, Sheet]:
    """Returns the pictures of a command that is no batch, their model, and how a contact sheet would show them."""
    requests, count = _requests(order, texts, axes)
    if texts or axes:
        tell_of_syntax(requests, expands_wildcards=bool(order.wildcards))
    spec, sheet = order.model_for(requests), Sheet(axes)
    destination, encoding = _output(order, 1 if axes else len(requests) * count)
    if destination and destination.exact:
        refuse_to_replace([destination.path], order.inputs(requests, spec))
        if axes:  # The name is the grid's, and the pictures add their seeds to it.
            sheet, destination = Sheet(axes, destination.path), replace(destination, exact=False)
    return PromptRun(requests, count, destination, encoding, recorded, order.aspect), spec, sheet


def _requests(order: Order, texts: Sequence[str], axes: list[Axis]) -> tuple[list[Request], int]:
    """Returns requests that have their seeds, and how many pictures each gives."""
    texts, count, wildcards = texts or [order.request.prompt or ""], order.count, order.wildcards
    seeds = consecutive_seeds(order.request.seed, count * len(texts))[::count]
    requests = [replace(order.request, prompt=text, seed=seed) for text, seed in zip(texts, seeds, strict=True)]

    def finished(cell: Request) -> Request:
        return wildcards.expanded(order.completed(cell)) if wildcards else order.completed(cell)

    if axes:
        return swept(requests[0], axes, finished), 1
    requests = list(map(order.completed, requests))
    if wildcards:  # Each seed gives another prompt.
        return [wildcards.expanded(request.nth(index)) for request in requests for index in range(count)], 1
    return requests, count


def _output(order: Order, count: int) -> tuple[Destination | None, Encoding]:
    output, suffix = order.output, order.suffix
    if output == "-":
        return None, Encoding(suffix or order.default_suffix, order.metadata)
    destination = choose_destination(output, count, f"zimage{suffix or order.default_suffix}")
    encoding = Encoding(destination.path.suffix, order.metadata)
    if suffix and encoding.container != Encoding(suffix).container:
        raise InputError(f"--format {suffix[1:]} is for a folder, and {output} has an ending of its own; leave it out")
    return destination, encoding
