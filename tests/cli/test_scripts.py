"""The command in a pipeline or a script, by itself and with a warm process."""

import errno
import io
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from PIL import Image

from zimage import cli
from zimage.cli.runs import Drawing
from zimage.cli.warm import client, contact

QUICK = ["generate", "--model", "demo", "--device", "cpu", "--steps", 1, "-W", 32, "-H", 32, "--seed", 1]


class Stream(io.BytesIO):
    is_terminal, error = False, None

    def isatty(self):
        return self.is_terminal

    def write(self, data):
        if self.error:
            raise self.error
        return super().write(data)


@pytest.fixture
def shell(monkeypatch, tmp_path):
    """Runs the command with streams of bytes, as a shell gives them."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b"", terminal=None, stdout_error=None, **variables):
        streams = {"stdin": Stream(stdin), "stdout": Stream(), "stderr": Stream()}
        streams["stdout"].error = stdout_error
        with monkeypatch.context() as patch:
            for name, stream in streams.items():
                stream.is_terminal = name == terminal
                patch.setattr(sys, name, io.TextIOWrapper(stream, "utf-8", write_through=True))
            for name, value in variables.items():
                patch.setenv(name, value)
            patch.setattr(sys, "argv", ["zimage", *map(str, arguments)])
            with pytest.raises(SystemExit) as ending:
                cli.main()
            out = b"" if stdout_error else streams["stdout"].getvalue()
            return SimpleNamespace(code=ending.value.code, out=out, err=streams["stderr"].getvalue().decode())

    return run


def objects(run):
    return [json.loads(line) for line in run.out.splitlines()]


def test_a_pipe_gives_what_a_file_gives(shell):
    shell(*QUICK, "-p", "a red circle 猫", "-o", "a.png")
    picture = shell(*QUICK, "-p", "-", "-o", "-", stdin="\ufeffa red circle 猫\r\n".encode()).out
    assert picture == Path("a.png").read_bytes()
    shell(*QUICK, "-p", "blue", "-i", "a.png", "-o", "b.webp")
    edited = shell(*QUICK, "-p", "blue", "-i", "-", "-o", "-", "--format", "webp", stdin=picture).out
    assert edited == Path("b.webp").read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["a.png", "b.webp"]


@pytest.mark.parametrize(
    ("flags", "surroundings", "status", "message"),
    [
        (["-p", "-"], {}, 2, "stdin is empty"),
        (["-p", "-"], {"stdin": b" \n"}, 2, "only blank lines"),
        (["-p", "-"], {"stdin": b"caf\xe9"}, 2, "it is not UTF-8"),
        (["-p", "-", "-i", "-"], {"stdin": b"a cat"}, 2, "one flag only"),
        (["-p", "a", "-i", "-"], {"stdin": b"a cat"}, 2, "<stdin> is not a PNG"),
        (["-p", "a", "-o", "-"], {"terminal": "stdout"}, 2, "stdout is a terminal"),
        (["-p", "a", "-o", "-", "-b", 2], {}, 2, "one picture"),
        (["-p", "a", "-o", "-", "--json"], {}, 2, "one picture"),
        (["-p", "a", "-o", "-"], {"stdout_error": OSError(errno.ENOSPC, "No space left")}, 2, "No space left"),
        (["-p", "a", "--vae", "absent.sft"], {}, 3, "absent.sft"),
        (["-p", "a", "--models-dir", ".", "--vae", "absent"], {}, 3, "no file of that name"),
        (["-p", "a", "--models-dir", ".", "--lora", "absent"], {}, 2, "no file of that name"),
        (["-p", "a", "--lora", __file__], {}, 2, "test_scripts.py"),
    ],
)
def test_a_failure_has_its_status_and_is_not_hidden_by_quiet(shell, flags, surroundings, status, message):
    run = shell(*QUICK, "--quiet", *flags, **surroundings)
    assert (run.code, run.out, list(Path().iterdir())) == (status, b"", [])
    assert re.fullmatch(f"error: .*{message}.*\n", run.err)


@pytest.mark.parametrize(
    "command", ["--version", "ops support silu", "ops support silu --csv", "ops test neg --device cpu"]
)
def test_other_commands_end_as_generate_does_when_stdout_fails(shell, command):
    full = shell(*command.split(), stdout_error=OSError(errno.ENOSPC, "No space left"))
    assert (full.code, full.err) == (2, "error: cannot write to stdout: No space left\n")
    assert shell(*command.split(), stdout_error=BrokenPipeError()).code == 141


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_closed_stream_stops_no_picture(zimage, monkeypatch, stream):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        run = zimage(*QUICK, "-p", "a")
    assert (run.code, run.files) == (0, ["zimage-1.png"])
    assert run.out == ("zimage-1.png\n" if stream == "stderr" else "")


def test_bars_need_a_terminal_and_quiet_hides_all_but_the_results(shell):
    Path("a.txt").write_text("a red circle")
    commands = {
        "1/1": lambda output: [*QUICK, "-p", "a", "-n", "no effect", "-o", f"{output}.png"],
        "pictures/s|s/ pictures": lambda output: [*QUICK, "--prompts", "a.txt", "-o", output],
        "tensors": lambda output: ["convert", "--model", "demo", "--quant", "q8_0", "-o", f"{output}.gguf"],
    }
    for bar, command in commands.items():
        assert re.search(bar, shell(*command("seen"), terminal="stderr").err)
        assert "\r" not in shell(*command("logged")).err
        quiet = shell(*command("quiet"), "-q", terminal="stderr")
        assert (quiet.err, quiet.out[:5]) == ("", b"quiet")


def test_json_names_each_picture(shell):
    first, second, grid = objects(shell(*QUICK, "-p", "猫\n\x9b", "-b", 2, "--cfg-scale", 3, "--grid", "--json"))
    settings = {"width": 32, "height": 32, "steps": 1, "guidance": 2}
    assert first == {"file": "zimage-1.png", "prompt": "猫\n\x9b", "seed": 1, "settings": settings, "columns": {}}
    assert (second["seed"], grid["grid"], Image.open(grid["file"]).width) == (2, True, 76)
    Path("a.csv").write_text("prompt,sku,image\ncat,007,zimage-1.png")
    [row] = objects(shell(*QUICK, "--prompts", "a.csv", "-o", "out", "--json"))
    assert (row["columns"], row["settings"]["init_image"]) == ({"sku": "007"}, "zimage-1.png")
    [facts] = objects(shell("inspect", "zimage-1.png", "--json"))
    assert (facts["kind"], facts["width"], facts["record"]["prompt"]) == ("picture", 32, first["prompt"])


def test_inspect_info_and_models_print_json(shell, files):
    vae = files["vae"]
    [facts] = objects(shell("inspect", vae, "--json"))
    assert (facts["bytes"], facts["parts"][0]["setting"]) == (vae.stat().st_size, "vae")
    (exif := Image.Exif())[0x8769] = {0x9286: b"ASCII\0\0\0a cat <lora:film:0.5>\nSteps: 4, Seed: 7, Size: 64x32"}
    Image.new("RGB", (8, 8)).save("theirs.jpg", exif=exif)
    [recipe] = objects(shell("inspect", "theirs.jpg", "--json"))[0]["recipes"]
    assert (recipe["settings"]["steps"], recipe["loras"]) == (4, [{"name": "film", "strength": 0.5}])
    assert shell("inspect", "absent.png", "--json").code == 2

    Path("vae").mkdir()
    Path("vae/ae.sft").write_text("abc")
    [listing] = objects(shell("models", "--models-dir", ".", "--json"))
    assert (listing["vae"], listing["loras"]) == ([{"name": "ae", "file": str(Path("vae/ae.sft")), "bytes": 3}], [])
    [info] = objects(shell("info", "--json", ZIMAGE_DEVICE="cpu"))
    assert info["defaults"] == {"device": {"value": "cpu", "from": "ZIMAGE_DEVICE"}}
    assert (info["device"], info["warm"], info["ops"]["swiglu_gemm"]["kernel"]) == ("cpu", None, False)


def everything(shell, folder):
    """Returns the status and output of many commands, and the files that they leave."""
    tiny.photo(32, 32).save(photo := io.BytesIO(), "PNG")
    results = [
        shell(*QUICK, "-p", "-", "-o", "-", stdin=b"a red circle\n"),
        shell(*QUICK, "-p", "a red circle", "-o", "-", "--format", "jpg"),
        shell(*QUICK, "-p", "a red circle", "-o", "-", terminal="stdout"),
        shell(*QUICK, "-p", "blue", "-i", "-", "--json", stdin=photo.getvalue()),
        shell(*QUICK, "--prompts", "-", "-o", "out", "--json", "--grid", stdin=b"red\nblue"),
        shell(*QUICK, "-p", "a", "-n", "no effect", "--quiet", terminal="stderr"),
        shell(*QUICK, "-p", "a", "-n", "no effect"),
        shell(*QUICK, "-p", "a", "--cache", "--quiet"),
        shell(*QUICK, "-p", "a", "-o", "bar.png", terminal="stderr"),
        shell(*QUICK, "-p", "a", "--control-image", "bar.png", "--control-net", "absent.sft"),
        shell(*QUICK, "-p", "((a))", "--json", ZIMAGE_CFG_SCALE="2", ZIMAGE_FORMAT="jpg", ZIMAGE_HOME="x"),
        shell(*QUICK, "-p", "a", ZIMAGE_STPES="2"),
        shell(*QUICK[:-6], "-p", "{red|blue}", "--wildcards", "--aspect", "2:1", "-H", 16, "-s", 3, "--json"),
        shell(*QUICK, "--prompts", "-", "-p", "{A} {b|c}", "--wildcards", "-o", "sheet", stdin=b"Title\nA,B\n1,2"),
        shell(*QUICK, "-p", "a", "--dry-run", "--quant", "int8"),
        shell(*QUICK, "-p", "a", "-o", "piped.png", "-q", stdout_error=BrokenPipeError()),
    ]
    assert [run.code for run in results] == [0, 0, 2, 0, 0, 0, 0, 2, 0, 3, 0, 2, 0, 0, 0, 141]
    for run in results:
        # A bar's times and the free memory vary.
        run.err = re.sub(r"(\r[^\r\n]*)+", "BAR", re.sub(r"in [\d.]+ GiB", "", run.err)).replace(str(folder), "")
    return results, {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*.*")}


@pytest.mark.skipif(sys.platform == "win32", reason="the warm process is tested on POSIX")
def test_a_warm_command_behaves_as_a_cold_one(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("cold", "warm"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cold")
    cold = everything(shell, Path.cwd())
    monkeypatch.chdir(tmp_path / "warm")
    monkeypatch.setattr(Drawing, "run_here", lambda _: pytest.fail("it was not drawn by the warm process"))
    try:
        assert shell(*QUICK, "-p", "a", "-o", tmp_path / "first.png", "--keep-warm", 5, "-q").err == ""
        assert everything(shell, Path.cwd()) == cold
    finally:
        client.ask("stop")
        shutil.rmtree(contact.folder(), ignore_errors=True)
