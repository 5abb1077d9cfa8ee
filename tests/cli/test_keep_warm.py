"""Real commands, and the real process that they leave."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from pathlib import Path

import psutil
import pytest
import tiny
from tiny import ROOT

from zimage.checkpoint.reader import Reader
from zimage.cli.warm import client, contact
from zimage.cli.warm.held import HeldModel, identity
from zimage.engine import Engine
from zimage.pictures.reading import from_python
from zimage.request.inputs import InputLora
from zimage.request.model import ModelSpec
from zimage.request.request import Request

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")
DRAW = ["generate", "--model", "demo", "--device", "cpu", "-p", "a red circle", "-W", 32, "-H", 32, "--seed", 1]


@pytest.fixture(autouse=True)
def own_process(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    yield
    client.ask("stop")
    shutil.rmtree(contact.folder(), ignore_errors=True)


def start(*arguments, python=()):
    command = [sys.executable, *python, "-m", "zimage", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def warm_pid():
    status = client.ask("status")
    return status and int(re.search(r"in process (\d+)", status)[1])


def wait_for_the_end(pid):
    for _ in range(400):
        if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.05)
    pytest.fail(f"process {pid} is still there")


def test_later_commands_use_it_as_if_it_were_not_there(zimage, monkeypatch):
    cold = zimage(*DRAW, "-o", "cold.png")
    assert not contact.folder().exists()
    rivals = [start(*DRAW, "-o", f"{name}.png", "--keep-warm", 5) for name in "ab"]
    assert [rival.communicate()[0] for rival in rivals] == ["a.png\n", "b.png\n"]
    pid = warm_pid()
    hosts = [p for p in psutil.process_iter(["cmdline"]) if "zimage.cli.warm.host" in (p.info["cmdline"] or [])]
    assert [p.pid for p in hosts if p.environ().get("XDG_CACHE_HOME") == os.environ["XDG_CACHE_HOME"]] == [pid]
    assert f"demo in process {pid}, for " in zimage("info").out

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    out, err = start(*DRAW, "-o", "warm.png", python=["-X", "importtime"]).communicate()
    assert (out, "torch" in err, "typer" in err) == ("warm.png\n", False, False)
    assert cold.err.splitlines()[1] in err
    assert Path("warm.png").read_bytes() == Path("../cold.png").read_bytes() == Path("../a.png").read_bytes()

    assert zimage("generate", "--from", "warm.png", "--device", "cpu", "-o", "again.png").code == 0
    assert Path("again.png").read_bytes() == Path("warm.png").read_bytes()
    assert zimage(*DRAW, "-i", "warm.png", "-o", "edit.png").code == 0
    Path("photo.jpg").write_text("not a picture")
    assert "photo.jpg is not a PNG" in zimage(*DRAW, "-i", "photo.jpg").err
    assert warm_pid() == pid

    with monkeypatch.context() as patch:
        patch.setenv("ZIMAGE_MODEL", "demo")
        assert zimage(DRAW[0], *DRAW[3:], "-o", "default.png").out == "default.png\n"
    assert zimage(*DRAW, "--nonsense").code == 2
    assert "Usage: zimage generate" in zimage("generate", "--help").out
    piped = [sys.executable, "-m", "zimage", *map(str, DRAW), "-i", "/dev/stdin", "-o", "piped.png"]
    subprocess.run(piped, input=Path("warm.png").read_bytes(), capture_output=True, check=True)
    assert Path("piped.png").read_bytes() == Path("edit.png").read_bytes()
    assert warm_pid() == pid

    refused = zimage(*DRAW, "--cache")
    assert (refused.code, "try --progressive" in refused.err) == (2, True)
    Path("prompts.txt").write_text("a red circle\na blue square\n")
    assert len(zimage(*DRAW[:5], "--prompts", "prompts.txt", "--steps", 1, "-o", "out").out.split()) == 2

    long = start(*DRAW, "--batch-count", 10_000, "-o", "many.png")
    first = long.stdout.readline()
    long.send_signal(signal.SIGINT)
    named = [first.strip(), *long.stdout.read().split()]
    assert long.wait() == 130
    assert sorted(named) == sorted(path.name for path in Path().glob("many*"))

    address = (contact.folder() / "contact").read_bytes()[contact.KEY_BYTES :].decode()
    assert contact.folder().stat().st_mode & 0o077 == Path(address).parent.stat().st_mode & 0o077 == 0
    with pytest.raises(AuthenticationError):
        Client(address, authkey=b"a guess")
    assert warm_pid() == pid
    assert f"stopped demo in process {pid}" in zimage("stop").err
    wait_for_the_end(pid)
    assert "no model" in zimage("stop").err


def test_it_gives_way_survives_a_kill_and_ends_when_idle(zimage, tmp_path):
    model = shutil.copytree(ROOT / "models/demo", tmp_path / "model")
    draw = [*DRAW, "--model", model, "--steps", 1]
    assert zimage(*draw, "--keep-warm", 5).code == 0
    first = warm_pid()
    os.kill(first, signal.SIGKILL)
    wait_for_the_end(first)
    assert zimage(*draw, "--keep-warm", 5).code == 0
    second = warm_pid()
    assert second != first

    os.utime(next(model.glob("transformer/*.safetensors")))
    assert zimage(*draw, "--keep-warm", 5).code == 0
    wait_for_the_end(second)
    third = warm_pid()
    assert zimage(*draw, "--quant", "int8").code == 0
    wait_for_the_end(third)
    assert warm_pid() is None

    assert zimage(*draw, "--keep-warm", 0.03).code == 0
    wait_for_the_end(warm_pid())
    assert not (contact.folder() / "contact").exists()


def test_a_suspended_command_holds_up_nothing_in_silence_and_stop_stops(zimage, tmp_path, monkeypatch):
    (tmp_path / ("t" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / ("t" * 120)))
    long = start(*DRAW, "--batch-count", 10_000, "-o", "many.png", "--keep-warm", 5)
    assert long.stdout.readline() == "many-1.png\n"
    long.send_signal(signal.SIGSTOP)
    pid = warm_pid()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    queued = start(*DRAW, "-o", "queued.png")
    assert f"waiting for demo in process {pid}" in queued.stderr.readline()
    assert f"stopped demo in process {pid}" in zimage("stop").err
    wait_for_the_end(pid)
    assert queued.communicate()[0] == "queued.png\n"
    long.send_signal(signal.SIGCONT)
    assert "ended" in long.communicate()[1]
    assert long.returncode


def test_another_control_net_is_all_that_is_loaded(deep, tmp_path, monkeypatch):
    paths = [tiny.control_net(version, tmp_path / version)[1] for version in ("1", "2.1")]
    specs = [ModelSpec(model=deep[1], device="cpu", control_net=path) for path in (*paths, None)]
    plain = Request(prompt="a cat", width=32, height=32, steps=1, seed=1)
    controlled = replace(plain, control_image=from_python("control_image", tiny.photo(32, 32)))
    original = Reader.read
    held = HeldModel(specs[-1])
    held.engine.generate(plain)
    for spec in specs:
        request = controlled if spec.control_net else plain
        expected = Engine.open(spec).generate(request)
        assert held.can_serve(spec)
        with monkeypatch.context() as patch:
            read = []
            patch.setattr(Reader, "read", lambda *inputs, read=read: read.extend(inputs[1]) or original(*inputs))
            held.follow(spec)
            held.engine.load(held.engine.prepare(request))
        assert {stored.file.path for stored in read} == {spec.control_net} - {None}
        drawn = held.engine.generate(request)
        assert (drawn.record, drawn.to_pil().tobytes()) == (expected.record, expected.to_pil().tobytes())


def test_a_folder_that_others_can_read_is_never_used(zimage):
    contact.folder().mkdir()
    contact.folder().chmod(0o755)
    assert "not a folder of yours alone" in zimage(*DRAW, "--keep-warm", 5).err


def test_an_environment_is_the_same_under_each_name_of_its_python(monkeypatch):
    first = contact.installation()
    monkeypatch.setattr(sys, "executable", f"{sys.executable}3")
    assert contact.installation() == first
    monkeypatch.setattr(sys, "prefix", "another")
    assert contact.installation() != first


def test_a_lora_is_not_taken_for_one_of_its_name_in_another_folder(pipe, reference, tmp_path, monkeypatch):
    hashes = set()
    for seed in (1, 2):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        os.utime(tiny.save(Path("film.safetensors"), tiny.spelled(tiny.make_lora(reference, seed))), (1, 1))
        [lora] = pipe.engine.prepare(Request(loras=(InputLora(Path("film.safetensors")),))).loras
        hashes.add(lora.loaded.sha256)
    assert len(hashes) == 2


def test_a_file_is_the_same_from_any_folder(tmp_path):
    (tmp_path / "deep/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep/inner")
    plain, roundabout, other = (
        identity(ModelSpec(vae=tmp_path / name)) for name in ("ae.sft", "deep/../ae.sft", "link/../ae.sft")
    )
    assert plain == roundabout != other


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        ({}, {"variant": "turbo", "dtype": "float32", "quant": "none", "attention": "exact"}, True),
        ({"quant": "int8"}, {"quant": "int8", "variant": "turbo"}, True),
        ({}, {"variant": "base"}, False),
        ({}, {"dtype": "bfloat16"}, False),
        ({}, {"quant": "int8"}, False),
        ({}, {"attention": "int8"}, False),
    ],
)
def test_a_default_and_its_value_are_the_same_model(first, second, alike):
    specs = [ModelSpec(model="demo", device="cpu", **choices) for choices in (first, second)]
    assert identity(specs[0]) == identity(specs[1])
    for own, asked in (specs, reversed(specs)):
        assert Engine.open(own).can_serve(asked) == alike


def test_a_model_that_cannot_be_opened_leaves_nothing_running(zimage):
    run = zimage("generate", "-p", "a cat", "--model", "demo", "--vae", "absent.sft", "--keep-warm", 5)
    assert (run.code, "absent.sft" in run.err, warm_pid()) == (3, True, None)


@pytest.mark.parametrize(
    ("argument", "is_handed_over"),
    [
        *((path, True) for path in ("/dev/shm/model", "/home/me/dev/model", "--model=dev/proc/model")),
        *((path, False) for path in ("/dev/stdin", "-i/dev/fd/63", "--mask=/proc/self/fd/0")),
    ],
)
def test_only_a_stream_keeps_the_arguments_from_the_warm_process(monkeypatch, argument, is_handed_over):
    attempts = []
    monkeypatch.setattr(contact, "connect", lambda: attempts.append(argument))
    client.hand_over([argument])
    assert bool(attempts) == is_handed_over


def test_on_windows_the_process_gets_a_hidden_console(zimage, monkeypatch):
    """With DETACHED_PROCESS it would have none, and the Python that a venv's launcher starts would open its own."""
    flags = []

    def refuse(*_, creationflags, **__):
        flags.append(creationflags)
        raise OSError("no process is started in this test")

    for name, value in {"CREATE_NO_WINDOW": 0x08000000, "DETACHED_PROCESS": 8, "Popen": refuse}.items():
        monkeypatch.setattr(subprocess, name, value, raising=False)
    with pytest.raises(OSError, match="in this test"):
        zimage(*DRAW, "--keep-warm", 1)
    assert flags == [0x08000000]
