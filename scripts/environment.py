"""Makes `.venv` in the checkout, with zimage and a torch that suits the machine."""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
# Compiling every module would take a minute. Python caches those that are used, which `set_up` makes sure of.
PIP_INSTALL = PYTHON, "-m", "pip", "install", "--no-compile"
TORCH = "torch==2.13.0"
TORCH_INDEX = "https://download.pytorch.org/whl"


def _succeeds(*command: object) -> bool:
    return subprocess.run(list(map(str, command)), capture_output=True, check=False).returncode == 0


def run(*command: object, cwd: Path | None = None) -> None:
    if code := subprocess.run(list(map(str, command)), cwd=cwd, check=False).returncode:
        sys.exit(code)


def _install_torch() -> None:
    """PyPI's torch is the CUDA build on Linux, of several GB, and the CPU build on Windows."""
    nvidia = bool(shutil.which("nvidia-smi")) and _succeeds("nvidia-smi", "-L")
    build = {("linux", False): "cpu", ("win32", True): "cu130"}.get((sys.platform, nvidia))
    install = [*PIP_INSTALL, "--no-deps", f"{TORCH}+{build}"]
    # pip's own settings may already lead to that build.
    if build and not _succeeds(*install):
        run(*install, "--index-url", f"{TORCH_INDEX}/{build}")


def set_up(extras: str = "") -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything has checked the version)
        sys.exit(f"zimage needs Python 3.11 or later, and this is {sys.version.split()[0]}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    done = VENV / f".ready-{hashlib.sha256((ROOT / 'pyproject.toml').read_bytes() + extras.encode()).hexdigest()[:12]}"
    if done.exists():
        return
    print(f"Setting up {VENV}", file=sys.stderr)
    if not (PYTHON.exists() and _succeeds(PYTHON, "-m", "pip", "--version")):
        venv.create(VENV, with_pip=True)
    if not _succeeds(PYTHON, "-m", "pip", "show", "torch"):
        _install_torch()
    run(*PIP_INSTALL, "--quiet", "--editable", f".{extras}", cwd=ROOT)
    done.touch()
