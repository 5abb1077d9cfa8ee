"""Sets zimage up in `.venv`, and runs the linters, the type checker and the tests. Arguments go on to pytest."""

import os
import sys

from environment import PYTHON, ROOT, run, set_up

set_up("[dev]")
run(PYTHON, "-m", "ruff", "check", cwd=ROOT)
run(PYTHON, "-m", "ruff", "format", "--check", cwd=ROOT)
run(PYTHON, "-m", "mypy", cwd=ROOT)
run(PYTHON.parent / "lint-imports", "--no-cache", cwd=ROOT)
# Most tests keep one core busy, so they go quickest side by side with a thread each.
os.environ["OMP_NUM_THREADS"] = "1"
run(PYTHON, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", 4, "--dist", "worksteal", *sys.argv[1:], cwd=ROOT)
