"""`zimage info`"""

from collections.abc import Iterator
from typing import Any

from zimage import files
from zimage.cli import options
from zimage.cli.defaults import config_file, read_defaults, with_defaults
from zimage.cli.terminal import print_json, print_lines
from zimage.cli.warm import client
from zimage.request.model import ModelSpec


@options.with_flags("spec", ModelSpec, only=["device", "dtype"])
def info(*, spec: ModelSpec, as_json: options.AsJson = False) -> None:
    facts = _facts(with_defaults(spec, own_model=True))
    if as_json:
        print_json(facts)
    else:
        print_lines(_lines(facts))


def _facts(spec: ModelSpec) -> dict[str, Any]:
    from zimage import devices
    from zimage.bench.timing import versions
    from zimage.conformance.survey import survey
    from zimage.cuda.card import why_no_kernels
    from zimage.engine import Engine, why_gpu_unseen
    from zimage.model import PICTURE_OPS

    engine = Engine.with_random_weights(spec)
    model = engine.description
    device = model.device
    reason = why_no_kernels(device)
    reasons = {op.name: reason for op in PICTURE_OPS} if reason else survey(PICTURE_OPS, device, model.activation_dtype)
    return {
        "versions": versions(device),
        "device": str(device),
        "card": devices.device_name(device),
        "memory_bytes": devices.capacity(device),
        "dtype": devices.dtype_name(model.dtype),
        "weight_bytes": engine.weight_bytes(),
        "cache": str(files.cache_folder()),
        "config": str(config_file()),
        "defaults": {
            name: {"value": "(hidden)" if name == "api_key" else typed, "from": origin}
            for name, (typed, origin) in read_defaults().items()
        },
        "warm": client.ask("status"),
        "why_gpu_unseen": why_gpu_unseen(),
        "why_no_kernels": reason,
        "ops": {name: {"kernel": not why, "why_not": why or None} for name, why in sorted(reasons.items())},
    }


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    yield "versions  " + ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    yield f"device    {facts['device']}: {facts['card']}, {facts['memory_bytes'] / 2**30:.1f} GiB"
    yield f"dtype     {facts['dtype']}, in which Z-Image's weights take {facts['weight_bytes'] / 2**30:.1f} GiB"
    yield f"cache     {facts['cache']}"
    yield f"config    {facts['config']}{'' if config_file().exists() else ' (absent)'}"
    for name, default in facts["defaults"].items():
        yield f"default   --{name.replace('_', '-')} {default['value']}, from {default['from']}"
    yield f"warm      {facts['warm'] or 'no model'}"
    if unseen := facts["why_gpu_unseen"]:
        yield f"GPU       {unseen}"
    yield f"kernels   off: {facts['why_no_kernels']}\n" if facts["why_no_kernels"] else "kernels   on\n"
    for name, op in facts["ops"].items():
        yield f"{name:14}" + ("kernel" if op["kernel"] else f"PyTorch reference: {op['why_not']}")
