"""`zimage info`"""

from zimage import files
from zimage.cli import options
from zimage.cli.terminal import printable


def info(device: options.Device = None, dtype: options.Dtype = None) -> None:
    """Say what runs on this machine, and why."""
    from zimage import devices
    from zimage.bench import timing as benchmark
    from zimage.checkpoint.checkpoint import random_checkpoint
    from zimage.conformance.survey import survey
    from zimage.cuda.card import why_no_kernels
    from zimage.model import PICTURE_OPS
    from zimage.pipeline.pipeline import ZImagePipeline

    pipe = ZImagePipeline(random_checkpoint(), dtype).place(device)
    needed = pipe.residence.weight_bytes(pipe.dtype) / devices.GIB
    room = devices.capacity(pipe.device) / devices.GIB
    print("versions  " + ", ".join(f"{name} {version}" for name, version in benchmark.versions(pipe.device).items()))
    print(f"device    {pipe.device}: {devices.device_name(pipe.device)}, {room:.1f} GiB")
    print(f"dtype     {devices.dtype_name(pipe.dtype)}, in which Z-Image's weights take {needed:.1f} GiB")
    print(printable(f"cache     {files.cache_folder()}"))
    reason = why_no_kernels(pipe.device)
    print(f"kernels   off: {reason}\n" if reason else "kernels   on\n")
    reasons = {op.name: reason for op in PICTURE_OPS} if reason else survey(PICTURE_OPS, pipe.device, pipe.dtype)
    for name, why in sorted(reasons.items()):
        print(f"{name:14}{f'PyTorch reference: {why}' if why else 'kernel'}")
