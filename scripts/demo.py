"""Sets zimage up in `.venv` and draws a demo picture. Arguments go on to `zimage generate`."""

import sys

from environment import PYTHON, run, set_up

set_up()
run(PYTHON, "-m", "zimage", "generate", "--model", "demo", "--prompt", "a red circle", *sys.argv[1:])
