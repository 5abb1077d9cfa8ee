"""Sets zimage up in `.venv`, and runs the linters, the type checker and the tests. Arguments go on to pytest."""

import sys

from environment import PYTHON, ROOT, run, set_up

set_up("[dev]")
run(PYTHON, "-m", "ruff", "check", cwd=ROOT)
run(PYTHON, "-m", "ruff", "format", "--check", cwd=ROOT)
run(PYTHON, "-m", "mypy", cwd=ROOT)
run(PYTHON.parent / "lint-imports", "--no-cache", cwd=ROOT)
run(PYTHON, "-m", "pytest", "-q", *sys.argv[1:], cwd=ROOT)
