"""The process of the `zimage` command."""

import atexit
import os
import sys
from pathlib import Path

from zimage.cli import main

# NVIDIA's profilers set this. They may write their last records as the libraries unload.
PROFILER_VARIABLE = "CUDA_INJECTION64_PATH"


def run() -> None:
    """After a success the process ends without taking torch apart, which a user would wait 0.1 s for."""
    # Exit handlers run once the threads have ended, and in reverse order, so this one comes after all the others.
    atexit.register(_exit_at_once)
    succeeded = False
    try:
        main()
    except SystemExit as ending:
        succeeded = not ending.code
        raise
    finally:
        if not succeeded or not _is_own_process() or PROFILER_VARIABLE in os.environ:
            atexit.unregister(_exit_at_once)


def _is_own_process() -> bool:
    """It is not if a notebook or a test runs the command, as with `%run -m zimage`."""
    program, *_ = sys.orig_argv[-len(sys.argv) :]
    return Path(program).stem == "zimage"


def _exit_at_once() -> None:
    for stream in filter(None, [sys.stdout, sys.stderr]):
        stream.flush()
    os._exit(0)


if __name__ == "__main__":
    run()
