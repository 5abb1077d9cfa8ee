"""Makes `.venv` in the checkout, with zimage and a torch that suits the machine."""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
# Compiling every module would take a minute. Python compiles and caches those that are used.
PIP_INSTALL = PYTHON, "-m", "pip", "install", "--no-compile"
TORCH = "torch==2.13.0"
TORCH_INDEX = "https://download.pytorch.org/whl"


def _attempt(*command: object) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, check=False)


def _succeeds(*command: object) -> bool:
    return _attempt(*command).returncode == 0


def run(*command: object, cwd: Path | None = None) -> None:
    """Exits with the command's status if it fails."""
    if code := subprocess.run(list(map(str, command)), cwd=cwd, check=False).returncode:
        sys.exit(code)


def _torch_build() -> str | None:
    """Returns the build to ask for, or None if PyPI's is right. PyPI has CUDA for Linux, and the CPU for Windows."""
    has_nvidia_gpu = bool(shutil.which("nvidia-smi")) and _succeeds("nvidia-smi", "-L")
    if sys.platform == "linux" and not has_nvidia_gpu:
        return "cpu"
    if sys.platform == "win32" and has_nvidia_gpu:
        return "cu130"
    return None


def _install_torch() -> None:
    if build := _torch_build():
        install = [*PIP_INSTALL, "--no-deps", f"{TORCH}+{build}"]
        # pip's own settings may already lead to that build.
        if not _succeeds(*install):
            run(*install, "--index-url", f"{TORCH_INDEX}/{build}")


def _install_uv() -> bool:
    """Returns whether uv can be used. It is several times faster than pip, but knows nothing of pip's settings."""
    settings = _attempt(PYTHON, "-m", "pip", "config", "list").stdout
    avoids_pypi = b".index-url=" in settings or b".no-index=" in settings
    return not avoids_pypi and _succeeds(*PIP_INSTALL, "uv")


def _install(package: str) -> None:
    with ThreadPoolExecutor(1) as background:
        has_uv = background.submit(_install_uv)
        if not _succeeds(PYTHON, "-c", "import importlib.metadata as m; m.version('torch')"):
            _install_torch()
    if has_uv.result() and _succeeds(PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, "--editable", package):
        return
    run(*PIP_INSTALL, "--quiet", "--editable", package, cwd=ROOT)


def set_up(extras: str = "") -> bool:
    """Returns whether anything had to be installed."""
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything has checked the version)
        sys.exit(f"zimage needs Python 3.11 or later, and this is {sys.version.split()[0]}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise every process would compile torch's modules again.
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + extras.encode()).hexdigest()
    done = VENV / f".ready-{digest[:12]}"
    if done.exists():
        return False
    print(f"Setting up {VENV}", file=sys.stderr)
    if not (PYTHON.exists() and _succeeds(PYTHON, "-m", "pip", "--version")):
        venv.create(VENV, with_pip=True)
    _install(f".{extras}")
    done.touch()
    return True
