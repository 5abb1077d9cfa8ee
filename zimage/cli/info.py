"""`zimage info`"""

from zimage import files
from zimage.cli import options
from zimage.cli.defaults import config_file, read_defaults, with_defaults
from zimage.cli.warm import client
from zimage.notices import printable
from zimage.request.model import ModelSpec


@options.with_flags("spec", ModelSpec, only=["device", "dtype"])
def info(*, spec: ModelSpec) -> None:
    from zimage import devices
    from zimage.bench.timing import versions
    from zimage.conformance.survey import survey
    from zimage.cuda.card import why_no_kernels
    from zimage.engine import Engine, why_gpu_unseen
    from zimage.model import PICTURE_OPS

    engine = Engine.with_random_weights(with_defaults(spec))
    model = engine.description
    device, dtype = model.device, model.dtype
    needed = engine.weight_bytes() / devices.GIB
    print("versions  " + ", ".join(f"{name} {version}" for name, version in versions(device).items()))
    print(f"device    {device}: {devices.device_name(device)}, {devices.capacity(device) / devices.GIB:.1f} GiB")
    print(f"dtype     {devices.dtype_name(dtype)}, in which Z-Image's weights take {needed:.1f} GiB")
    print(printable(f"cache     {files.cache_folder()}"))
    print(printable(f"config    {config_file()}{'' if config_file().exists() else ' (absent)'}"))
    for name, (typed, origin) in read_defaults().items():
        print(printable(f"default   --{name.replace('_', '-')} {typed}, from {origin}"))
    print(printable(f"warm      {client.ask('status') or 'no model'}"))
    if unseen := why_gpu_unseen():
        print(f"GPU       {unseen}")
    reason = why_no_kernels(device)
    print(f"kernels   off: {reason}\n" if reason else "kernels   on\n")
    reasons = {op.name: reason for op in PICTURE_OPS} if reason else survey(PICTURE_OPS, device, model.activation_dtype)
    for name, why in sorted(reasons.items()):
        print(f"{name:14}{f'PyTorch reference: {why}' if why else 'kernel'}")
