"""Sets zimage up in `.venv`, and runs the linters, the type checker and the tests. Arguments go on to pytest."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from environment import PYTHON, ROOT, run, set_up

# The files of a test that has passed are removed at once, since together they come to gigabytes.
PYTEST = PYTHON, "-m", "pytest", "-q", "-o", "tmp_path_retention_policy=failed"


@contextlib.contextmanager
def compiling_bytecode() -> Iterator[None]:
    """Collects the tests on a spare core. That compiles the libraries once, where each worker would do it again."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*PYTEST, "--collect-only"], cwd=ROOT, **quiet) as collector:
        try:
            yield
        finally:
            collector.kill()


is_new = set_up("[dev]")
run(PYTHON, "-m", "ruff", "check", cwd=ROOT)
run(PYTHON, "-m", "ruff", "format", "--check", cwd=ROOT)
run(PYTHON.parent / "lint-imports", "--no-cache", cwd=ROOT)

with compiling_bytecode() if is_new else contextlib.nullcontext():
    run(PYTHON, "-m", "mypy", cwd=ROOT)

# Most tests keep one core busy, so they go quickest side by side with a thread each.
os.environ["OMP_NUM_THREADS"] = "1"
# With huge pages for its large tensors, torch spends half as long in page faults.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
# The tests of servers and browsers spend much of their time waiting, which one more worker fills.
workers = min(4, (os.cpu_count() or 1) + 1)
run(*PYTEST, "-n", workers, "--dist", "worksteal", *sys.argv[1:], cwd=ROOT)
