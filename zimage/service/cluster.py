"""Joins or starts Ray, which is imported only then."""

import logging
import os
import re
import secrets
import socket
from typing import Any, NamedTuple

from zimage.errors import InputError

ANSWER_SECONDS = 10
# One is drawn while the other is encoded and sent. The rest wait for whichever worker is free first.
JOBS_PER_WORKER = 2


class RayOptions(NamedTuple):
    workers: int
    address: str | None = None
    """With none, a Ray is started on this machine."""


def _require_an_answer(address: str) -> None:
    """Ray itself would go on trying a mistyped address for minutes."""
    if match := re.fullmatch(r"\[?([^/\]]+)\]?:(\d{1,5})", address):
        try:
            socket.create_connection((match[1], int(match[2])), ANSWER_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"no Ray answers at {address} ({error}); give the address that `ray start` printed"
            ) from None


def connect(options: RayOptions, device: str | None) -> dict[str, Any]:
    """Returns the options of one worker: a GPU to itself, or the threads that this process would use."""
    import torch

    workers, address = options
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"Ray gives each worker its GPU, so `device` {device} has no meaning; use cuda or cpu")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        # Ray runs whatever reaches its ports, so ours are for this machine only, and behind a token.
        os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    else:
        _require_an_answer(address)
    try:
        import ray
    except ImportError:
        raise InputError("several workers need Ray; install zimage with the extra [ray]") from None
    local = {} if address else {"include_dashboard": False, "object_store_memory": 512 << 20}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **local)  # type: ignore[arg-type]
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot join Ray at {address}: {error}") from None
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if device == "cpu" or (device is None and not gpus):
        # A sum's order, and so a picture's last bit, can depend on the number of threads.
        return {"num_cpus": 0, "runtime_env": {"env_vars": {"OMP_NUM_THREADS": str(torch.get_num_threads())}}}
    if workers > gpus:
        raise InputError(f"{workers} workers need as many GPUs, but Ray has {gpus}; ask for fewer")
    return {"num_cpus": 0, "num_gpus": 1, "runtime_env": {"env_vars": {"OMP_NUM_THREADS": "4"}}}
