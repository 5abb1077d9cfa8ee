"""Installed away from the checkout, zimage has its kernels and its demo."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from PIL import Image
from tiny import ROOT


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy(origin, tmp_path):
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if origin == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, ROOT)
        [package] = tmp_path.glob("zimage-*.whl")
        assert package.stat().st_size < 15e6
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    site = tmp_path / "site"
    run(*pip, "install", *offline, "--no-compile", "--target", site, package)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"zimage", "bin"}

    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    run(sys.executable, "-m", "zimage", "generate", "--model", "demo", "-p", "a red circle", "-o", "a.png", **away)
    red, green, _ = Image.open(tmp_path / "a.png").getpixel((64, 64))
    assert red > 200 > 60 > green
    program = """if True:
        import sys
        from zimage import ops
        from zimage.cuda import compiler
        if sys.platform != "darwin":
            compiler.compile_source([*ops.swiglu_gemm.sources.values()][-1][-1], compiler.Target(90))
        print(compiler.KERNELS)"""
    assert Path(run(sys.executable, "-c", program, **away).strip()) == site / "zimage/kernels"


@pytest.mark.parametrize(("package", "version"), [("torch", "2.10.0+cu128"), ("psutil", "5.9.5")])
def test_installing_keeps_what_kaggle_and_colab_have(package, version):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [requirement] = (each for each in map(Requirement, listed) if each.name == package)
    assert version in requirement.specifier
